"""Resample irregular samples onto the time grid, identically for training, replay and the daemon.

The method is a causal zero-order hold: a step takes each tag's last sample at or before it, until that
sample expires. All times are in nanoseconds.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from softsense.errors import InputError
from softsense.monitor.grid import MIN_HOLD_STEPS, Grid
from softsense.monitor.grid.blocks import SampleBlock, build_sample_blocks, join_small_blocks, merge_blocks
from softsense.records import MAX_GAP_STEPS, TRUNCATED_GAP_STEPS, Readings, Rows
from softsense.tables.samples import get_timestamps, merge_timestamps
from softsense.utils.arrays import Bools, Floats, Ints
from softsense.utils.durations import format_duration
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, format_iso

MAX_CELL_COUNT = 10**9  # 8 GB
_MAX_CELLS_PER_PUSH = 5_000_000
_MAX_EXTENDED_HOLD_STEPS = 30  # for a source that samples more slowly than it did in training
_SOURCE_COLUMN = np.array([-1])  # the last element of the aligner's arrays


@dataclass
class Aligner:
    """An incremental zero-order hold, whose rows do not depend on how samples are split between pushes.

    A sample that arrives after its step was emitted applies from the next step, unless its tag has a newer
    one. Each array has one element per tag, and a last one for the source as a whole: once that expires, the
    absence of samples means an outage, and no longer "unchanged".
    """

    grid: Grid
    max_hold: Ints
    max_hold_on_change: Ints
    last_timestamps: Ints
    last_values: Floats
    expiry_timestamps: Ints  # of `last_values`
    next_step: int | None = None  # None: the first step at or after the first sample
    pending_blocks: list[SampleBlock] = field(default_factory=list)  # samples after the last emitted step

    @classmethod
    def from_grid(cls, grid: Grid, start_time: int | None = None) -> Aligner:
        holds = [grid.max_hold.get(tag, MIN_HOLD_STEPS * grid.period) for tag in grid.tags]
        holds_on_change = [
            grid.max_hold_on_change.get(tag, hold) for tag, hold in zip(grid.tags, holds, strict=True)
        ]
        source_hold = sorted(holds)[len(holds) // 2] if holds else grid.period
        return cls(
            grid,
            max_hold=np.array([*holds, source_hold]),
            max_hold_on_change=np.array([*holds_on_change, source_hold]),
            last_timestamps=np.full(len(holds) + 1, MIN_TIMESTAMP),
            last_values=np.full(len(holds) + 1, np.nan),
            expiry_timestamps=np.full(len(holds) + 1, MIN_TIMESTAMP),
            next_step=None if start_time is None else grid.ceil(start_time),
        )

    def push_readings(self, readings: Readings, until: int) -> Rows:
        """Add `readings`, and emit the steps from `next_step` to `until`. Later samples stay pending."""
        grid = self.grid
        if readings.frames:
            self.pending_blocks = merge_blocks(self.pending_blocks + build_sample_blocks(grid, readings))
        if self.next_step is None and self.pending_blocks:
            self.next_step = grid.ceil(min(int(block.timestamps[0]) for block in self.pending_blocks))
        if self.next_step is None or until < self.next_step:
            return Rows(np.empty(0, np.int64), np.empty((0, len(grid.tags))))
        last_step = grid.floor(until)
        steps = self.next_step + grid.period * np.arange((last_step - self.next_step) // grid.period + 1)
        self.next_step = last_step + grid.period

        due_blocks = join_small_blocks(self._pop_due_blocks(last_step), len(steps))
        values = self._fill_steps(steps, due_blocks, slice(0, -1))
        values[self._find_source_outages(steps, due_blocks)] = np.nan
        return Rows(steps, values)

    def iter_rows(self, until: int, max_row_count: int) -> Iterator[Rows]:
        """Yield the steps up to `until` from the pending samples, truncating gaps as `align_segments` does.

        After TRUNCATED_GAP_STEPS of a gap it yields nothing until the next sample shows the gap's length.
        """
        period, segments = self.grid.period, [(MIN_TIMESTAMP, until)]
        if until - self.last_timestamps[-1] > TRUNCATED_GAP_STEPS * period:
            last_sample_time = self.last_timestamps[-1:][self.last_timestamps[-1:] > MIN_TIMESTAMP]
            pending_times = (block.timestamps for block in self.pending_blocks)
            segments = _find_segment_bounds(self.grid, [merge_timestamps([last_sample_time, *pending_times])])
            segments[-1:] = [(start, end + TRUNCATED_GAP_STEPS * period) for start, end in segments[-1:]]
        for start, end in segments:
            if self.next_step is not None and start <= until:
                self.skip_to(start)
                while self.next_step <= (segment_end := min(until, self.grid.ceil(end))):
                    chunk_end = min(segment_end, self.next_step + (max_row_count - 1) * period)
                    yield self.push_readings(Readings([]), chunk_end)

    def skip_to(self, timestamp: int) -> None:
        """Omit the steps before `timestamp`, as after a long gap."""
        step = self.grid.ceil(timestamp)
        self.next_step = max(step, MIN_TIMESTAMP if self.next_step is None else self.next_step)

    def _pop_due_blocks(self, until: int) -> list[SampleBlock]:
        """Remove and return the pending samples up to `until`."""
        due_blocks, later_blocks = [], []
        for block in self.pending_blocks:
            due_count = int(block.timestamps.searchsorted(until, "right"))
            is_all_due = due_count == len(block.timestamps)
            if due_count:
                due_blocks.append(block if is_all_due else block.select_cells(slice(due_count)))
            if not is_all_due:
                later_blocks.append(block.select_cells(slice(due_count, None)))
        self.pending_blocks = later_blocks
        return due_blocks

    def _find_source_outages(self, steps: Ints, blocks: list[SampleBlock]) -> Bools:
        """Mark the steps of an outage. The source is held like a tag that has a sample when any tag has."""
        timestamps = merge_timestamps(block.sample_timestamps for block in blocks)
        source_blocks = []
        if len(timestamps):
            source_blocks.append(SampleBlock(timestamps, _SOURCE_COLUMN, np.zeros((len(timestamps), 1))))
        return np.isnan(self._fill_steps(steps, source_blocks, slice(-1, None))[:, 0])

    def _fill_steps(self, steps: Ints, blocks: list[SampleBlock], columns: slice) -> Floats:
        """Return `columns` at `steps`: the values held from earlier pushes, overwritten by `blocks`."""
        expiry_times = self.expiry_timestamps[columns]
        # With many blocks each is narrow, and is written faster in column-major order.
        values = np.full((len(steps), len(expiry_times)), np.nan, order="F" if len(blocks) > 4 else "C")
        end = steps.searchsorted(expiry_times.max(initial=MIN_TIMESTAMP))
        np.copyto(values[:end], self.last_values[columns], where=steps[:end, None] < expiry_times)
        for block in blocks:
            for new_samples in self._drop_outdated_samples(block):
                self._write_held_values(new_samples, steps, values)
                self._store_last_samples(new_samples)
        return values

    def _drop_outdated_samples(self, block: SampleBlock) -> list[SampleBlock]:
        """Split `block` so as to omit the samples that are not newer than their tag's last one."""
        last_times = self.last_timestamps[block.columns]
        if block.timestamps[0] > last_times.max():
            return [block]
        start_rows = block.timestamps.searchsorted(last_times, "right")
        return [
            block.select_cells(slice(start_row, None), np.flatnonzero(start_rows == start_row))
            for start_row in np.unique(start_rows[start_rows < len(block.timestamps)])
        ]

    def _write_held_values(self, block: SampleBlock, steps: Ints, out: Floats) -> None:
        """Write the held values of `block` into `out`, from the first step at or after its first sample."""
        start = steps.searchsorted(block.timestamps[0])
        steps, out, columns = steps[start:], out[start:], block.columns
        if np.array_equal(steps, block.timestamps):
            rows, empty_mask = np.arange(len(steps)), block.empty_mask
            out[:, _to_slice_if_contiguous(columns)] = block.values
        else:
            first_steps = np.maximum(-((steps[0] - block.timestamps) // self.grid.period), 0)  # of each row
            rows = np.arange(len(first_steps)).repeat(np.diff(first_steps, append=len(steps)))  # of each step
            empty_mask = None if block.empty_mask is None else block.empty_mask[rows]
            out[:, _to_slice_if_contiguous(columns)] = block.values[rows]
            stale_steps = np.flatnonzero(steps - block.timestamps[rows] >= self.max_hold[columns].min())
            if len(stale_steps):  # only at these can a sample have expired
                stale_rows, inverse = np.unique(rows[stale_steps], return_inverse=True)
                _, values, expiry_times = self._find_held_samples(
                    block, stale_rows[:, None], np.arange(len(columns))
                )
                is_held = steps[stale_steps, None] < expiry_times[inverse]
                out[stale_steps[:, None], columns] = np.where(is_held, values[inverse], np.nan)
        if empty_mask is not None:
            column_indices, step_indices = np.divmod(np.flatnonzero(empty_mask.T), len(steps))
            _, values, expiry_times = self._find_held_samples(block, rows[step_indices], column_indices)
            is_held = steps[step_indices] < expiry_times
            out[step_indices, columns[column_indices]] = np.where(is_held, values, np.nan)

    def _store_last_samples(self, block: SampleBlock) -> None:
        columns, last_row = block.columns, np.array([len(block.timestamps) - 1])
        samples = self._find_held_samples(block, last_row, np.arange(len(columns)))
        self.last_timestamps[columns], self.last_values[columns], self.expiry_timestamps[columns] = samples

    def _find_held_samples(
        self, block: SampleBlock, rows: Ints, column_indices: Ints
    ) -> tuple[Ints, Floats, Ints]:
        """Return the timestamp, value and expiry time of the last sample at or before each cell of `block`.

        A source that reports on change sends nothing while a tag is constant, even if the training data was
        sampled at every step, so `max_hold_on_change` applies. A source that repeats a value samples
        periodically, so `max_hold` applies. Either is extended to twice the last sampling interval.
        """
        columns = block.columns[column_indices]
        stored_times, stored_values = self.last_timestamps[columns], self.last_values[columns]
        hold_on_change = self.max_hold_on_change[columns]

        def get_samples(sample_rows: Ints) -> tuple[Ints, Floats]:
            is_in_block = sample_rows >= 0
            return (
                np.where(is_in_block, block.timestamps[sample_rows], stored_times),
                np.where(is_in_block, block.values[sample_rows, column_indices], stored_values),
            )

        rows = block.find_last_sample_rows(rows, column_indices)
        timestamps, values = get_samples(rows)
        previous_rows = block.find_last_sample_rows(np.maximum(rows - 1, -1), column_indices)
        previous_times, previous_values = get_samples(previous_rows)
        trained_hold = np.where(values == previous_values, self.max_hold[columns], hold_on_change)
        max_extended_hold = np.maximum(hold_on_change, _MAX_EXTENDED_HOLD_STEPS * self.grid.period)
        intervals = np.minimum(timestamps - previous_times, max_extended_hold // 2)
        extended_hold = np.where(previous_times == MIN_TIMESTAMP, 0, 2 * intervals)
        expiry_times = timestamps + np.maximum(trained_hold, extended_hold)
        return timestamps, values, np.where(rows >= 0, expiry_times, self.expiry_timestamps[columns])


def align_readings(grid: Grid, readings: Readings) -> Rows:
    """Return every step from the first sample to the last."""
    segments = _find_segment_bounds(grid, map(get_timestamps, readings.frames))
    if not segments:
        return Aligner.from_grid(grid).push_readings(readings, 0)
    start, end = segments[0][0], segments[-1][1]
    _check_cell_count(grid, [(start, end)])
    return Aligner.from_grid(grid, start).push_readings(readings, grid.ceil(end))


def align_segments(grid: Grid, readings: Readings, aligner: Aligner | None = None) -> Iterator[Rows]:
    """As `align_readings`, but a gap over MAX_GAP_STEPS ends a segment after TRUNCATED_GAP_STEPS.

    Pass `aligner` to continue from earlier readings. Long segments are then also yielded in chunks.
    """
    segments = _find_segment_bounds(grid, map(get_timestamps, readings.frames))
    _check_cell_count(grid, segments)
    chunk_duration = (
        _MAX_CELLS_PER_PUSH // max(len(grid.tags), 50) * grid.period if aligner else MAX_TIMESTAMP
    )
    aligner = aligner or Aligner.from_grid(grid)
    for start, end in segments:
        aligner.skip_to(start)
        for until in *range(start + chunk_duration, end, chunk_duration), end:
            yield aligner.push_readings(readings, grid.ceil(until))
            readings = Readings([])


def check_sampling_rate(grid: Grid, readings: Readings) -> None:
    """Raise InputError if `readings` are sampled periodically, but too slowly for `grid`.

    To a model of the tags' dynamics, the held values between such samples would look like a fault.
    """
    hold = max(min(grid.max_hold.values(), default=0), MIN_HOLD_STEPS * grid.period)
    frame_times = [get_timestamps(frame) for frame in readings.frames]
    densest_times = max(frame_times, key=len, default=np.arange(0))
    if not grid.max_hold or 2 * np.count_nonzero(2 * np.diff(densest_times) <= hold) > len(densest_times):
        return  # one frame alone is sampled fast enough
    intervals = np.diff(merge_timestamps(frame_times))
    median_interval = int(np.median(intervals)) if len(intervals) >= 10 else 0
    if 2 * median_interval > hold and np.mean(intervals == median_interval) > 0.9:
        actual, expected = format_duration(median_interval), format_duration(grid.period)
        raise InputError(
            f"These readings come every {actual}, but the model needs one every {expected}. "
            f"Export them at that rate, or train with --period {actual.replace(' ', '')}."
        )


def _find_segment_bounds(grid: Grid, timestamps: Iterable[Ints]) -> list[tuple[int, int]]:
    """Return the start and end time of each segment between gaps over MAX_GAP_STEPS that all frames share.

    `timestamps` has one sorted array per frame. A segment includes TRUNCATED_GAP_STEPS of the following gap.
    """
    frame_times = [times for times in timestamps if len(times)]
    if not frame_times:
        return []
    max_gap = MAX_GAP_STEPS * grid.period
    frame_gaps = [(times, np.flatnonzero(np.diff(times) > max_gap)) for times in frame_times]
    starts = np.sort(np.concatenate([times[np.append(0, gaps + 1)] for times, gaps in frame_gaps]))
    ends = np.sort(np.concatenate([times[np.append(gaps, -1)] for times, gaps in frame_gaps]))
    is_shared_gap = starts[1:] - ends[:-1] > max_gap
    padded_ends = [end + TRUNCATED_GAP_STEPS * grid.period for end in ends[:-1][is_shared_gap].tolist()]
    segment_starts = starts[np.append(True, is_shared_gap)].tolist()
    return list(zip(segment_starts, [*padded_ends, int(ends[-1])], strict=True))


def _check_cell_count(grid: Grid, segments: list[tuple[int, int]]) -> None:
    step_count = sum((end - start) // grid.period for start, end in segments)
    max_step_count = MAX_CELL_COUNT // max(len(grid.tags), 10)
    if step_count > max_step_count:
        first_day, last_day = format_iso(segments[0][0])[:10], format_iso(segments[-1][1])[:10]
        raise InputError(
            f"From {first_day} to {last_day} there are {step_count:,} steps of "
            f"{format_duration(grid.period)}, too many for {len(grid.tags)} tags: the limit is "
            f"{max_step_count:,}. Check those dates, use a shorter span, or train with a longer --period."
        )


def _to_slice_if_contiguous(columns: Ints) -> slice | Ints:
    """Return consecutive `columns` as a slice, which numpy assigns to much faster."""
    is_contiguous = len(columns) == 1 or (columns[1:] == columns[:-1] + 1).all()
    return slice(columns[0], columns[-1] + 1 or None) if is_contiguous else columns
