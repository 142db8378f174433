"""Encode readings as numeric blocks of samples, indexed by the columns of a grid."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from softsense.monitor.grid import Grid
from softsense.records import Readings
from softsense.tables.samples import SparseReadings, find_last_occurrences, get_timestamps, merge_timestamps
from softsense.utils.arrays import Bools, Floats, Ints

BLOCK_OVERHEAD_CELLS = 1000  # aligning this many cells costs as much as the fixed overhead of one block


@dataclass(frozen=True)
class SampleBlock:
    """The samples of tags that share their timestamps.

    NaN in `values` is a bad sample, unless `empty_mask` marks the cell as having no sample. In the methods,
    `column_indices` index the columns of this block, not those of the grid.
    """

    timestamps: Ints
    columns: Ints  # the grid column of each column of `values`
    values: Floats  # (timestamps, columns)
    empty_mask: Bools | None = None

    @property
    def sample_timestamps(self) -> Ints:
        """The timestamps at which any tag has a sample."""
        return self.timestamps if self.empty_mask is None else self.timestamps[~self.empty_mask.all(axis=1)]

    def select_cells(
        self, rows: slice | Ints | Bools, column_indices: slice | Ints = slice(None)
    ) -> SampleBlock:
        empty_mask = None if self.empty_mask is None else self.empty_mask[rows][:, column_indices]
        values = self.values[rows][:, column_indices]
        return SampleBlock(self.timestamps[rows], self.columns[column_indices], values, empty_mask)

    def find_last_sample_rows(self, rows: Ints, column_indices: Ints) -> Ints:
        """Return, for each cell, the last row up to its own in which its column has a sample, or -1."""
        if self.empty_mask is None:
            return rows
        rows, column_indices = np.broadcast_arrays(rows, column_indices)
        is_empty = self.empty_mask[rows, column_indices] & (rows >= 0)
        column_starts = column_indices[is_empty] * len(self.timestamps)
        empty_cells, preceding_samples = self._empty_cells
        sample_cells = preceding_samples[empty_cells.searchsorted(column_starts + rows[is_empty])]
        rows = rows.copy()
        rows[is_empty] = np.maximum(sample_cells - column_starts, -1)
        return rows

    @cached_property
    def _empty_cells(self) -> tuple[Ints, Ints]:
        """The column-major index of each empty cell, and that of the last sample before it."""
        assert self.empty_mask is not None
        cells = np.flatnonzero(self.empty_mask.T)
        is_run_start = np.diff(cells, prepend=-2) > 1
        return cells, np.maximum.accumulate(cells * is_run_start) - 1


def build_sample_blocks(grid: Grid, readings: Readings) -> list[SampleBlock]:
    """Encode each frame of `readings` as one block, without the tags that `grid` does not have."""
    blocks = []
    for frame in readings.frames:
        index_by_column = _map_columns(grid, frame.columns.tolist())
        if len(index_by_column) < frame.shape[1]:
            frame = frame.iloc[:, list(index_by_column.values())]
        if frame.size:
            values = _encode_frame(grid, frame, [grid.tags[column] for column in index_by_column])
            empty_mask = None
            if not np.isfinite(values).all():
                empty_mask = np.isnan(values) if isinstance(readings, SparseReadings) else None
                if (is_infinite := np.isinf(values)).any():
                    values = np.where(is_infinite, np.nan, values)
            blocks.append(
                SampleBlock(get_timestamps(frame), np.array(list(index_by_column)), values, empty_mask)
            )
    return blocks


def merge_blocks(blocks: list[SampleBlock]) -> list[SampleBlock]:
    """Return the samples with each tag in one block, sorted by time. Of equal timestamps the last is kept."""
    if len(blocks) > 1 and np.bincount(np.concatenate([block.columns for block in blocks])).max() > 1:
        blocks = _regroup_blocks(
            [dense_block for block in blocks for dense_block in _drop_empty_cells(block)]
        )
    return [
        block
        if len(block.timestamps) == 1 or (block.timestamps[1:] > block.timestamps[:-1]).all()
        else block.select_cells(find_last_occurrences(block.timestamps))
        for block in blocks
    ]


def join_small_blocks(blocks: list[SampleBlock], step_count: int) -> list[SampleBlock]:
    """Outer-join blocks of different tags on their timestamps, if one block is cheaper to align.

    That is the case for one poll of a source that gives each tag its own timestamp.
    """
    column_count = sum(len(block.columns) for block in blocks)
    max_cell_count = BLOCK_OVERHEAD_CELLS * len(blocks)
    if (
        len(blocks) < 2
        or column_count * max(step_count, *(len(block.timestamps) for block in blocks)) > max_cell_count
    ):
        return blocks
    timestamps = merge_timestamps(block.timestamps for block in blocks)
    if column_count * len(timestamps) > max_cell_count:
        return blocks
    values = np.full((len(timestamps), column_count), np.nan)
    empty_mask, start = np.ones(values.shape, bool), 0
    for block in blocks:
        cells = timestamps.searchsorted(block.timestamps), slice(start, start + len(block.columns))
        values[cells] = block.values
        empty_mask[cells] = False if block.empty_mask is None else block.empty_mask
        start += len(block.columns)
    return [SampleBlock(timestamps, np.concatenate([block.columns for block in blocks]), values, empty_mask)]


def _map_columns(grid: Grid, names: list[str]) -> dict[int, int]:
    """Map grid columns to indices in `names`. If several names match a tag, the exact spelling is used."""
    if names == grid.tags:
        return {index: index for index in range(len(names))}
    matches = [
        (column, index) for index, name in enumerate(names) if (column := grid.find_column(name)) is not None
    ]
    return dict(matches) | {column: index for column, index in matches if names[index] == grid.tags[column]}


def _encode_frame(grid: Grid, frame: pd.DataFrame, tags: list[str]) -> Floats:
    if grid.levels.keys().isdisjoint(tags):
        try:
            return frame.to_numpy(float)
        except TypeError, ValueError:
            pass
    values = np.empty(frame.shape, order="F")
    for index, (tag, (_, column)) in enumerate(zip(tags, frame.items(), strict=True)):
        if column.dtype.kind == "f" and tag not in grid.levels:
            values[:, index] = column
        else:
            codes, uniques = column.factorize()
            values[:, index] = np.array([*(grid.encode_value(tag, value) for value in uniques), np.nan])[
                codes
            ]
    return values


def _drop_empty_cells(block: SampleBlock) -> list[SampleBlock]:
    """Split a block that has empty cells into one block per tag, which has none."""
    if block.empty_mask is None:
        return [block]
    unmasked = SampleBlock(block.timestamps, block.columns, block.values)
    return [
        unmasked.select_cells(~is_empty, slice(index, index + 1))
        for index, is_empty in enumerate(block.empty_mask.T)
        if not is_empty.all()
    ]


def _regroup_blocks(blocks: list[SampleBlock]) -> list[SampleBlock]:
    """Concatenate each tag's samples. Tags that occur in the same input blocks share an output block."""
    positions: dict[int, dict[int, int]] = defaultdict(dict)  # by grid column, then by block index
    for block_index, block in enumerate(blocks):
        for position, column in enumerate(block.columns.tolist()):
            positions[column][block_index] = position
    columns_by_blocks: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for column, position_by_block in positions.items():
        columns_by_blocks[tuple(position_by_block)].append(column)
    return [
        SampleBlock(
            np.concatenate([blocks[i].timestamps for i in block_indices]),
            np.array(columns),
            np.vstack(
                [blocks[i].values[:, [positions[column][i] for column in columns]] for i in block_indices]
            ),
        )
        for block_indices, columns in columns_by_blocks.items()
    ]
