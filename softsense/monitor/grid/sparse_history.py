"""Align a whole history in memory proportional to its sample count, however long its gaps are."""

from collections.abc import Iterator

import numpy as np

from softsense.errors import InputError
from softsense.monitor.grid import Grid
from softsense.monitor.grid.aligner import Aligner, align_segments
from softsense.records import Readings, Rows
from softsense.tables.samples import get_timestamps
from softsense.utils.arrays import find_runs
from softsense.utils.durations import format_duration

SMALL_CELL_COUNT = 2 * 10**7  # a grid of up to this size is never compacted or rejected
MAX_DENSE_RATIO = 10  # grid cells per sample, above which gaps are truncated
MAX_SPARSE_RATIO = 200  # grid cells per sample after truncation, above which the history is rejected
KEPT_GAP_STEPS = 100


def align_history(grid: Grid, readings: Readings) -> list[Rows]:
    """As `align_segments`. In a large history that is mostly gaps, each gap keeps KEPT_GAP_STEPS rows."""
    ends = [int(end) for frame in readings.frames if len(frame) for end in get_timestamps(frame)[[0, -1]]]
    cell_count = (max(ends, default=0) - min(ends, default=0)) // grid.period * len(grid.tags)
    sample_count = sum(frame.size for frame in readings.frames)
    if cell_count <= max(SMALL_CELL_COUNT, MAX_DENSE_RATIO * sample_count):
        return list(align_segments(grid, readings))

    segments: list[list[Rows]] = []
    remaining_cell_count = max(SMALL_CELL_COUNT, MAX_SPARSE_RATIO * sample_count)
    for rows in _truncate_gaps(grid, readings):
        if (remaining_cell_count := remaining_cell_count - rows.values.size) < 0:
            raise InputError(
                f"Steps of {format_duration(grid.period)} would repeat each of the {sample_count:,} samples "
                f"more than {MAX_SPARSE_RATIO} times. Give a longer --period, or export more samples."
            )
        if not segments or rows.time[0] != segments[-1][-1].time[-1] + grid.period:
            segments.append([])
        segments[-1].append(rows)
    return [
        Rows(np.concatenate([rows.time for rows in chunks]), np.concatenate([rows.values for rows in chunks]))
        for chunks in segments
    ]


def _truncate_gaps(grid: Grid, readings: Readings) -> Iterator[Rows]:
    """Yield copies of the runs of consecutive rows that are within KEPT_GAP_STEPS of the last value."""
    last_value_time = None
    for rows in align_segments(grid, readings, Aligner.from_grid(grid)):
        if not len(rows.time):
            continue
        has_value = ~np.isnan(rows.values).all(axis=1)
        last_value_time = rows.time[0] if last_value_time is None else last_value_time
        value_times = np.maximum.accumulate(np.where(has_value, rows.time, last_value_time))
        last_value_time = value_times[-1]
        for start, end in find_runs(rows.time - value_times <= KEPT_GAP_STEPS * grid.period).tolist():
            yield Rows(rows.time[start:end].copy(), rows.values[start:end].copy())
