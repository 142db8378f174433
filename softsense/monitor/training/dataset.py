"""The training history on the time grid, with a record of the rows and cells that are removed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from softsense.monitor.model import Removal
from softsense.records import Rows
from softsense.utils.arrays import Bools, Floats, Ints, find_runs

CHUNK_ROWS = 10_000  # processed at a time, to bound temporary arrays
COLUMNS_PER_CACHE_LINE = 8
MAX_RECORDED_PERIODS = 20  # per removal; the longest are kept


@dataclass
class TrainingDataset:
    """All runs, concatenated. Training modifies `values` in place, since a copy may not fit in memory."""

    timestamps: Ints
    values: Floats  # (rows, tags), NaN where missing
    run_boundaries: list[int]  # the first row of each run, then the row count
    is_used: Bools  # False for dropped rows
    removals: list[Removal] = field(default_factory=list)

    @staticmethod
    def from_runs(runs: list[Rows]) -> TrainingDataset:
        timestamps = np.concatenate([run.time for run in runs])
        values = runs[0].values if len(runs) == 1 else np.concatenate([run.values for run in runs])
        run_boundaries = np.cumsum([0, *(len(run.time) for run in runs)]).tolist()
        return TrainingDataset(timestamps, values, run_boundaries, np.ones(len(timestamps), bool))

    def list_runs(self) -> list[slice]:
        return [slice(start, end) for start, end in pairwise(self.run_boundaries)]

    def list_chunks(self) -> list[slice]:
        return [slice(start, start + CHUNK_ROWS) for start in range(0, len(self.timestamps), CHUNK_ROWS)]

    def find_segments(self, row_mask: Bools) -> list[slice]:
        """Return the segments of consecutive rows in `row_mask`. None crosses a run boundary."""
        return [
            slice(start, end)
            for run in self.list_runs()
            for start, end in (run.start + find_runs(row_mask[run])).tolist()
        ]

    def sample_rows(self, row_mask: Bools, max_row_count: int = 20_000) -> Floats:
        """Return a copy of at most `max_row_count` evenly spaced rows in `row_mask`."""
        row_indices = np.flatnonzero(row_mask)
        return self.values[row_indices[:: len(row_indices) // max_row_count + 1]]

    def iter_columns(self, row_mask: Bools, column_count: int) -> Iterator[Floats]:
        """Yield a copy of each of the first `column_count` columns, at the rows in `row_mask`."""
        for start in range(0, column_count, COLUMNS_PER_CACHE_LINE):
            end = min(start + COLUMNS_PER_CACHE_LINE, column_count)
            yield from self.values[:, start:end].T.compress(row_mask, 1)

    def drop_rows(self, row_mask: Bools, reason: str) -> None:
        """Mark the rows in `row_mask` as unused, and record `reason` for those that were used."""
        self._record_removal(row_mask & self.is_used, reason, "")
        self.is_used &= ~row_mask

    def drop_cells(self, row_mask: Bools, column: int, reason: str, tag: str) -> None:
        """Set `column` to NaN at the rows in `row_mask`, and record `reason` for `tag`."""
        self._record_removal(row_mask, reason, tag)
        self.values[row_mask, column] = np.nan

    def select_columns(self, columns: list[int]) -> None:
        """Keep only `columns`, in their order, in place."""
        if columns != list(range(self.values.shape[1])):
            for chunk in self.list_chunks():
                self.values[chunk, : len(columns)] = self.values[chunk, columns]
            self.values = self.values[:, : len(columns)]

    def _record_removal(self, row_mask: Bools, reason: str, tag: str) -> None:
        if segments := self.find_segments(row_mask):
            longest = sorted(segments, key=lambda rows: rows.start - rows.stop)[:MAX_RECORDED_PERIODS]
            periods = sorted(
                (int(self.timestamps[rows.start]), int(self.timestamps[rows.stop - 1])) for rows in longest
            )
            self.removals.append(Removal(reason, tag, int(row_mask.sum()), len(segments), periods))
