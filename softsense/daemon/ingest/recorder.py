"""Stores an engine's results, with the inputs and snapshots from which a restart restores the engine."""

from collections.abc import Iterator

import numpy as np

from softsense.daemon.ingest.watermark import get_max_block_rows
from softsense.daemon.store.blocks import EXPECTED_OFFSET_KEY, Columns, StoredBlock
from softsense.daemon.store.writer import StoreWriter
from softsense.monitor.engine import Monitor
from softsense.monitor.model import Model
from softsense.records import Contribution, Results, Rows
from softsense.utils.arrays import Bools, Ints
from softsense.utils.timestamps import MAX_TIMESTAMP

MERGE_INTERVAL_STEPS = 24  # between merges of recent blocks
MAX_ROWS_BETWEEN_SNAPSHOTS = 20_000  # bounds the replay at a restart
# The write budget for snapshots, each about as large as its model and thousands of times a row.
SNAPSHOT_BYTES_PER_ROW = 500
MAX_CONTRIBUTIONS = 5
_MAX_FLOAT16_DEVIATION = 6e4


class ResultRecorder:
    def __init__(self, store: StoreWriter, monitor: str, model: Model, schedule_offset: float) -> None:
        """`schedule_offset`, from 0 to 1, spreads the monitors' merges and snapshots over time."""
        self._store, self._monitor, self._model = store, monitor, model
        self._merge_offset = int(schedule_offset * MERGE_INTERVAL_STEPS)
        budgeted_rows = store.get_model_size(model.version) / SNAPSHOT_BYTES_PER_ROW
        self._snapshot_interval_rows = min(budgeted_rows, MAX_ROWS_BETWEEN_SNAPSHOTS / 1.5) * (
            0.5 + schedule_offset
        )
        self.rows_since_snapshot = 0

    def add_rows(self, rows: Rows, results: Results) -> None:
        # Merges follow the rows' timestamps, so monitors of similar offset free their shared pages together.
        period = self._model.grid.period
        step = int(rows.time[0]) // period + self._merge_offset
        should_merge = -step % MERGE_INTERVAL_STEPS < len(rows.time)  # a row is at a multiple of the interval
        add_block = self._store.add_merged_block if should_merge else self._store.add_recent_block
        add_block(self._monitor, _build_block_parts(self._model, rows, results))
        self._add_contributions(rows, results, results.columns["status"] == "abnormal")
        self.rows_since_snapshot += len(rows.time)

    def replace_rows(self, rows: Rows, results: Results, mask: Bools) -> None:
        """Replace the stored rows at the timestamps that `mask` selects."""
        self._store.replace_rows(
            self._monitor, [part[mask] for part in _build_block_parts(self._model, rows, results)]
        )
        self._add_contributions(rows, results, mask & (results.columns["status"] == "abnormal"))

    def _add_contributions(self, rows: Rows, results: Results, mask: Bools) -> None:
        if len(indices := mask.nonzero()[0]):
            variables = Rows(rows.time, self._model.compute_variables(rows.values))
            contributions = _iter_top_contributions(
                self._model.variable_grid.tags, variables, results, indices
            )
            self._store.add_contributions(self._monitor, contributions)

    def is_snapshot_due(self, is_backlog: bool, pending_row_count: int = 0) -> bool:
        return self.rows_since_snapshot + pending_row_count >= (
            MAX_ROWS_BETWEEN_SNAPSHOTS if is_backlog else self._snapshot_interval_rows
        )

    def save_snapshot(self, snapshot: bytes) -> None:
        """Store `snapshot`, which must be of the engine after the newest stored row."""
        self._store.set_snapshot(self._monitor, snapshot)
        self.rows_since_snapshot = 0

    def replay_inputs(self, engine: Monitor, snapshot_time: int) -> None:
        """Advance the live engine from its snapshot at `snapshot_time` to the newest stored row."""
        self.rows_since_snapshot = self.run_stored_inputs(engine, snapshot_time, MAX_TIMESTAMP)

    def run_stored_inputs(self, engine: Monitor, after: int, until: int) -> int:
        """Step `engine` through the stored inputs in (after, until], in large blocks. Return their count."""
        blocks = [rows for _, rows in self._store.iter_inputs(self._monitor, after + 1, until)]
        if not blocks:
            return 0
        timestamps = np.concatenate([rows.time for rows in blocks])
        values = np.concatenate([rows.values for rows in blocks])
        labs = self._store.get_applied_lab_results(self._monitor, after + 1)
        is_block_start = (np.diff(timestamps) != self._model.grid.period) | np.isin(
            timestamps[1:], list(labs)
        )
        max_block_rows = get_max_block_rows(self._model.grid)
        is_block_start[max_block_rows - 1 :: max_block_rows] = True
        split_indices = 1 + np.flatnonzero(is_block_start)
        for rows in map(
            Rows, np.split(timestamps, split_indices), np.split(values, split_indices), strict=True
        ):
            engine.step(rows, labs.get(int(rows.time[0]), []))
        return len(timestamps)


def _build_block_parts(model: Model, rows: Rows, results: Results) -> list[StoredBlock]:
    """Return the blocks to store: the results, the inputs and, at reduced precision, the tag residuals."""
    observed = model.compute_variables(rows.values)
    with np.errstate(over="ignore"):
        expected_offset = (results.expected - np.where(np.isnan(observed), 0, observed)).astype(np.float32)
    deviations = np.minimum(np.maximum(results.deviations, -_MAX_FLOAT16_DEVIATION), _MAX_FLOAT16_DEVIATION)
    tag_residuals: Columns = {
        EXPECTED_OFFSET_KEY: expected_offset,
        "deviations": deviations.astype(np.float16),
    }
    return [
        StoredBlock(model.version, rows.time, part)
        for part in (results.columns, {"values": rows.values}, tag_residuals)
    ]


def _iter_top_contributions(
    tags: list[str], rows: Rows, results: Results, abnormal_indices: Ints
) -> Iterator[Contribution]:
    """Yield the MAX_CONTRIBUTIONS largest deviations of each row in `abnormal_indices`."""
    ranked_tags = np.argsort(-np.abs(results.deviations[abnormal_indices]), kind="stable")[
        :, :MAX_CONTRIBUTIONS
    ]
    row_indices, tag_indices = abnormal_indices.repeat(ranked_tags.shape[1]), ranked_tags.ravel()
    value_lists = [
        matrix[row_indices, tag_indices].tolist()
        for matrix in (results.deviations, rows.values, results.expected)
    ]
    for timestamp, tag_index, deviation, *observed_and_expected in zip(
        rows.time[row_indices].tolist(), tag_indices.tolist(), *value_lists, strict=True
    ):
        if abs(deviation) > 0:
            yield Contribution(timestamp, tags[tag_index], deviation, *observed_and_expected)
