"""Closes the steps of the time grid by event time, and aligns their readings into rows.

The watermark follows the data's timestamps, never the clock alone, so a historian that is hours behind and
then catches up loses nothing. A step closes once every tag has a reading at or after it, or else `wait` after
the first such reading arrived.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from softsense.connectors.base import PollResult
from softsense.monitor.grid import Grid
from softsense.monitor.grid.aligner import Aligner
from softsense.monitor.grid.blocks import SampleBlock, build_sample_blocks, merge_blocks
from softsense.monitor.grid.regrid import convert_level_codes, find_source_columns
from softsense.records import Rows, get_min_jump
from softsense.utils.arrays import Ints
from softsense.utils.timestamps import MAX_CLOCK_SKEW, MAX_TIMESTAMP, MIN_TIMESTAMP

MAX_BLOCK_CELLS = 250_000  # in one block of rows
CONFIRMING_TIMESTAMPS = 10  # after a jump in time, this many show that the data continue from there


def get_max_block_rows(grid: Grid) -> int:
    return min(max(MAX_BLOCK_CELLS // len(grid.tags), 100), 5000)


@dataclass
class WatermarkState:
    aligner: Aligner
    closed_until: int  # steps up to here have been emitted, or are before the start
    newest_by_tag: Ints  # each tag's newest timestamp
    newest_timestamps: list[int]  # the newest timestamps of all tags together, up to CONFIRMING_TIMESTAMPS

    @classmethod
    def create_initial(cls, grid: Grid, closed_until: int) -> WatermarkState:
        return cls(Aligner.from_grid(grid), closed_until, np.full(len(grid.tags), MIN_TIMESTAMP), [])

    def replace_grid(self, grid: Grid) -> WatermarkState:
        return replace(self, aligner=replace(self.aligner, grid=grid))

    def convert_to_grid(self, target_grid: Grid) -> WatermarkState:
        """Return the state on another model's grid, with the held values of tags that report by exception."""
        old_aligner, source_grid = self.aligner, self.aligner.grid
        source_columns = find_source_columns(source_grid, target_grid)
        pending_blocks = []
        for block in old_aligner.pending_blocks:
            if len(columns := np.flatnonzero(np.isin(source_columns, block.columns))):
                values = block.values[
                    :, [block.columns.tolist().index(column) for column in source_columns[columns]]
                ]
                values = convert_level_codes(
                    values, source_grid, target_grid, [target_grid.tags[index] for index in columns]
                )
                pending_blocks.append(replace(block, columns=columns, values=values))
        aligner_columns = np.append(source_columns, len(source_grid.tags))
        aligner = replace(
            Aligner.from_grid(target_grid),
            last_timestamps=old_aligner.last_timestamps[aligner_columns],
            last_values=convert_level_codes(
                old_aligner.last_values[None, aligner_columns], source_grid, target_grid, target_grid.tags
            )[0],
            expiry_timestamps=old_aligner.expiry_timestamps[aligner_columns],
            next_step=old_aligner.next_step,
            pending_blocks=pending_blocks,
        )
        return replace(self, aligner=aligner, newest_by_tag=self.newest_by_tag[source_columns])


class AlignedPoll(NamedTuple):
    rows: Iterator[Rows]  # of the steps that the poll closes
    counts: Counter[str]  # of its readings, by outcome
    late_blocks: list[SampleBlock]  # its samples of steps that had closed before


class WatermarkAligner:
    def __init__(self, state: WatermarkState, wait: int) -> None:
        self.state, self._grid, self._wait = state, state.aligner.grid, wait
        # Each is the monotonic time at which `wait` ends, and the event time up to which steps then close.
        self._pending_watermarks: deque[tuple[int, int]] = deque()
        self._timeout_watermark = MIN_TIMESTAMP  # the newest of those event times whose `wait` has ended

    def align_poll(
        self, poll_result: PollResult, now: int, monotonic_time: int, gaps: Sequence[tuple[int, int]] = ()
    ) -> AlignedPoll:
        """Add the readings of `poll_result`, and return the rows of the steps that close.

        `now` is the wall clock. `gaps` are the ranges (start, end] that await backfill. The state advances
        only as the rows are consumed.
        """
        state, counts, is_window = self.state, Counter[str](), poll_result.window_end is not None
        blocks, late_blocks = [], []
        for block in build_sample_blocks(self._grid, poll_result.readings):
            late_count, end = block.timestamps.searchsorted(
                [state.closed_until, now + MAX_CLOCK_SKEW], "right"
            ).tolist()
            counts["future"] += (len(block.timestamps) - end) * len(block.columns)
            if late_count and state.aligner.next_step is not None:  # else they are from before the start
                late_blocks.append(block.select_cells(slice(late_count)))
                counts["late"] += self._count_late_samples(late_blocks[-1], is_window)
            # Of late readings only the last can still matter here, as the value that holds now.
            # One in a gap waits until that is scored, since the rest of the backfill may supersede it.
            is_in_gap = late_count and any(
                start < block.timestamps[late_count - 1] <= last for start, last in gaps
            )
            kept_block = block.select_cells(slice(late_count if is_in_gap else max(late_count - 2, 0), end))
            if len(kept_block.timestamps):
                blocks.append(kept_block)
        if not is_window:
            self._drop_outlying_samples(blocks, now, counts)
        last_timestamps = (block.timestamps[-CONFIRMING_TIMESTAMPS:].tolist() for block in blocks)
        state.newest_timestamps = sorted(set(state.newest_timestamps).union(*last_timestamps))[
            -CONFIRMING_TIMESTAMPS:
        ]
        max_event_time = (
            max(state.newest_timestamps, default=MIN_TIMESTAMP)
            if poll_result.newest_timestamp
            else self._find_max_event_time(now)
        )
        for block in blocks:
            self._record_samples(block, max_event_time, counts, is_window)

        until = self._advance_watermark(poll_result, max_event_time, now, monotonic_time)

        if is_window:  # the open steps will be read again, with any samples added since
            blocks = [
                block.select_cells(slice(block.timestamps.searchsorted(until, "right"))) for block in blocks
            ]
        rows = self._iter_closed_rows([block for block in blocks if len(block.timestamps)], until)
        return AlignedPoll(rows, counts, late_blocks)

    def add_held_samples(self, blocks: list[SampleBlock]) -> None:
        """Give late samples to the aligner. Each holds from the next step, unless its tag has a newer one."""
        self.state.aligner.pending_blocks = merge_blocks(blocks + self.state.aligner.pending_blocks)

    def _advance_watermark(
        self, poll_result: PollResult, max_event_time: int, now: int, monotonic_time: int
    ) -> int:
        """Return the last step to close: all tags have reached it, its `wait` is over, or it is complete."""
        source_time = max(max_event_time, poll_result.newest_timestamp or MIN_TIMESTAMP)
        if poll_result.window_end is not None or not poll_result.has_more:
            watermark = min(source_time, now)
            if watermark > (
                self._pending_watermarks[-1][1] if self._pending_watermarks else self._timeout_watermark
            ):
                self._pending_watermarks.append((monotonic_time + self._wait, watermark))
        while self._pending_watermarks and self._pending_watermarks[0][0] <= monotonic_time:
            self._timeout_watermark = self._pending_watermarks.popleft()[1]
        complete_until = min(poll_result.complete_until or MIN_TIMESTAMP, source_time)
        until = max(int(self.state.newest_by_tag.min()), self._timeout_watermark, complete_until)
        until = self._grid.floor(min(until, poll_result.window_end or MAX_TIMESTAMP))
        return max(until, self.state.closed_until)

    def _count_late_samples(self, block: SampleBlock, is_window: bool) -> int:
        if not is_window:
            return block.values.size
        # On each connection a historian returns the held value, which the aligner may already have.
        return int(
            np.count_nonzero(block.timestamps[:, None] != self.state.aligner.last_timestamps[block.columns])
        )

    def _find_max_event_time(self, now: int) -> int:
        """Return the newest timestamp that is not beyond an unconfirmed jump in time.

        A jump is confirmed by CONFIRMING_TIMESTAMPS timestamps after it, or by two that agree with the clock.
        """
        state, timestamps = self.state, self.state.newest_timestamps
        min_jump, is_current = get_min_jump(self._grid.period), self._is_current(now)
        for earlier, later in pairwise(timestamps[-2:] if is_current else timestamps):
            is_first_reading = earlier <= state.closed_until and state.aligner.next_step is None
            if later - earlier > min_jump and later > state.closed_until and not is_first_reading:
                return earlier
        return max(timestamps, default=MIN_TIMESTAMP)

    def _is_current(self, now: int) -> bool:
        return max(self.state.newest_timestamps, default=MIN_TIMESTAMP) >= now - max(
            MAX_CLOCK_SKEW, 3 * self._grid.period
        )

    def _drop_outlying_samples(self, blocks: list[SampleBlock], now: int, counts: Counter[str]) -> None:
        """Drop the samples beyond an unconfirmed jump, of the tags whose readings continue from before it."""
        state, max_event_time = self.state, self._find_max_event_time(now)
        jump_time = next((time for time in state.newest_timestamps if time > max_event_time), None)
        if jump_time is None or self._is_current(now):
            return
        midpoint = (max_event_time + jump_time) // 2
        continuing_columns = [
            block.columns
            for block in blocks
            if any((block.timestamps > max_event_time) & (block.timestamps < midpoint))
        ]
        if not continuing_columns:
            return
        pending_blocks = []
        for block in state.aligner.pending_blocks:
            is_outlying = np.isin(block.columns, np.concatenate(continuing_columns))
            end = block.timestamps.searchsorted(jump_time)
            counts["future"] += int((len(block.timestamps) - end) * is_outlying.sum())
            pending_blocks += [
                block.select_cells(slice(end), np.flatnonzero(is_outlying)),
                block.select_cells(slice(None), np.flatnonzero(~is_outlying)),
            ]
        state.aligner.pending_blocks = [block for block in pending_blocks if block.values.size]
        state.newest_timestamps = [time for time in state.newest_timestamps if time < jump_time]

    def _record_samples(
        self, block: SampleBlock, max_event_time: int, counts: Counter[str], is_window: bool
    ) -> None:
        """Update each tag's newest timestamp, and count the samples as accepted, repeated or out of order."""
        columns, newest_by_tag = block.columns, self.state.newest_by_tag[block.columns]
        timestamps = block.timestamps[
            slice(*block.timestamps.searchsorted([self.state.closed_until, max_event_time], "right"))
        ]
        if not len(timestamps):
            return
        unique_timestamps = np.append(timestamps[:-1][timestamps[:-1] < timestamps[1:]], timestamps[-1])
        # The counts of samples before, and at or before, their tag's newest timestamp.
        earlier_count, seen_count = (
            int(unique_timestamps.searchsorted(newest_by_tag, side).sum()) for side in ("left", "right")
        )
        counts["accepted"] += len(unique_timestamps) * len(columns) - seen_count
        if not is_window:
            counts["repeated"] += (
                seen_count - earlier_count + (len(timestamps) - len(unique_timestamps)) * len(columns)
            )
            counts["out_of_order"] += earlier_count
        self.state.newest_by_tag[columns] = np.maximum(newest_by_tag, timestamps[-1])

    def _iter_closed_rows(self, blocks: list[SampleBlock], until: int) -> Iterator[Rows]:
        state, aligner = self.state, self.state.aligner
        aligner.pending_blocks = merge_blocks(aligner.pending_blocks + blocks)
        if aligner.next_step is None and blocks:
            aligner.skip_to(max(min(int(block.timestamps[0]) for block in blocks), state.closed_until + 1))
        yield from aligner.iter_rows(until, get_max_block_rows(self._grid))
        state.closed_until = until
