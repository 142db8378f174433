"""Tracks the steps that closed without their readings, and collects the samples that arrive late."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from softsense.daemon.store.gaps import Gap
from softsense.daemon.store.writer import StoreWriter
from softsense.monitor.grid.aligner import Aligner
from softsense.monitor.grid.blocks import SampleBlock, merge_blocks
from softsense.records import Results, Rows
from softsense.utils.arrays import Ints, find_runs
from softsense.utils.durations import DAY
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP

HORIZON = 14 * DAY  # a gap expires this long after its end, in event time
GRACE_PERIOD = DAY  # a filled gap is kept this long, for the samples of the remaining tags
MAX_GAP_COUNT = 200  # per monitor; beyond this count the shortest gaps expire
BUCKET_STEPS = 500  # late samples are stored and aligned in buckets of this length, to bound the memory
QUIET_WAITS = 4  # an incomplete backfill is scored once nothing has arrived for this many times `wait`


class GapTracker:
    """Call its methods inside a transaction. Other threads may read `ranges`."""

    def __init__(self, store: StoreWriter, monitor: str, aligner: Aligner, wait: int) -> None:
        self._store, self._monitor, self._period = store, monitor, aligner.grid.period
        # The first steps of an outage still hold the last values, so its samples start this much earlier.
        self._margin = int(aligner.max_hold[-1])
        self._regular_columns = np.flatnonzero(aligner.max_hold[:-1] <= self._margin)
        self._quiet_time = QUIET_WAITS * wait
        self._last_time = store.get_end_offset(monitor).time
        self._gaps = store.list_gaps(monitor)
        self._deadlines: dict[int, int] = {}  # on the monotonic clock, by the first step of a pending gap

    @property
    def ranges(self) -> list[tuple[int, int]]:
        """The times (start, end] of the samples that would fill each gap that has ended."""
        return [(gap.first - self._margin, gap.last) for gap in self._gaps if gap.last < self._last_time]

    def update_gaps(self, rows: Rows, results: Results, counts: Counter[str]) -> None:
        """Open, extend and expire gaps. Call it before the snapshot moves past `rows`."""
        gaps, previous_time, self._last_time = self._gaps, self._last_time, rows.time.item(-1)
        if gaps and gaps[-1].last == previous_time:  # including the steps that a very long gap leaves out
            gaps = [*gaps[:-1], replace(gaps[-1], last=rows.time.item(0) - self._period)]
        is_missing = results.columns["status"] == "unknown"
        if is_missing.any():
            is_missing &= np.isnan(rows.values).any(axis=1)
            new_gaps = [
                Gap(rows.time.item(start), rows.time.item(end - 1)) for start, end in find_runs(is_missing)
            ]
            if gaps and new_gaps and gaps[-1].last + self._period == new_gaps[0].first:
                gaps = [*gaps[:-1], replace(gaps[-1], last=new_gaps.pop(0).last, filled_time=None)]
            if new_gaps:
                self._store.copy_live_snapshot(self._monitor)
            gaps = gaps + new_gaps
        if gaps:
            kept_gaps = [gap for gap in gaps if self._last_time <= self._get_expiry(gap)]
            if len(kept_gaps) > MAX_GAP_COUNT:
                kept_gaps = sorted(
                    sorted(kept_gaps, key=self._count_steps)[-MAX_GAP_COUNT:], key=lambda gap: gap.first
                )
            if len(kept_gaps) < len(gaps):
                counts["expired"] += self._count_unknown_rows(gaps) - self._count_unknown_rows(kept_gaps)
            if kept_gaps != self._gaps or len(kept_gaps) < len(gaps):
                self._save_gaps(kept_gaps)

    def add_samples(self, blocks: list[SampleBlock], monotonic_time: int) -> tuple[int, int]:
        """Keep the late samples that fall into a gap. Return their count, and that of the new ones."""
        sample_count = new_count = 0
        first_time = min((block.timestamps.item(0) for block in blocks), default=MAX_TIMESTAMP)
        for gap in [gap for gap in self._gaps if gap.last >= first_time]:
            gap_blocks = _select_samples(blocks, gap.first - self._margin, gap.last)
            blocks = _select_samples(blocks, gap.last, MAX_TIMESTAMP)
            sample_count += _count_samples(gap_blocks)
            if added_count := sum(self._merge_samples(gap, gap_blocks)):
                new_count += added_count
                self._replace_gap(replace(gap, is_pending=True))
                self._deadlines[gap.first] = (
                    MIN_TIMESTAMP
                    if self._covers_both_ends(gap, gap_blocks)
                    else monotonic_time + self._quiet_time
                )
        return sample_count, new_count

    def list_due_gaps(self, monotonic_time: int) -> list[Gap]:
        """Return the gaps whose new samples are due to be scored."""
        pending = (gap for gap in self._gaps if gap.is_pending)
        return [
            gap
            for gap in pending
            if self._deadlines.setdefault(gap.first, monotonic_time + self._quiet_time) <= monotonic_time
        ]

    def mark_scored(self, gap: Gap, scored_count: int) -> None:
        filled_time = self._last_time if scored_count == self._count_steps(gap) else None
        self._replace_gap(replace(gap, scored_count=scored_count, filled_time=filled_time, is_pending=False))
        del self._deadlines[gap.first]

    def _merge_samples(self, gap: Gap, blocks: list[SampleBlock]) -> Iterator[int]:
        """Add `blocks` to the gap's buckets, and yield for each the count of values that it gained."""
        for bucket_end in sorted(
            {
                end
                for block in blocks
                for end in np.unique(self._get_bucket_end(gap, block.timestamps)).tolist()
            }
        ):
            stored = self._store.get_gap_samples(self._monitor, gap, bucket_end)
            combined = merge_blocks(
                stored + _select_samples(blocks, bucket_end - BUCKET_STEPS * self._period, bucket_end)
            )
            if (added_count := _count_values(combined) - _count_values(stored)) > 0:
                self._store.set_gap_samples(self._monitor, gap, bucket_end, combined)
                yield added_count

    def _get_bucket_end[Times: (int, Ints)](self, gap: Gap, timestamps: Times) -> Times:
        """Return the last step of each timestamp's bucket. The first bucket starts in the margin."""
        start = gap.first - -(-self._margin // self._period) * self._period
        return timestamps + (start - timestamps) % (BUCKET_STEPS * self._period)

    def _covers_both_ends(self, gap: Gap, new_blocks: list[SampleBlock]) -> bool:
        """Return whether, with `new_blocks`, every regularly sampled tag reaches both ends of the gap."""
        end_ranges = (gap.first - self._margin, gap.first), (gap.last - self._margin, gap.last)
        if not any(_select_samples(new_blocks, *bounds) for bounds in end_ranges):
            return False
        for start, end in end_ranges:
            buckets = {self._get_bucket_end(gap, start + 1), self._get_bucket_end(gap, end)}
            stored = [
                block
                for bucket_end in buckets
                for block in self._store.get_gap_samples(self._monitor, gap, bucket_end)
            ]
            columns = [column for block in _select_samples(stored, start, end) for column in block.columns]
            if not np.isin(self._regular_columns, columns).all():
                return False
        return True

    def _get_expiry(self, gap: Gap) -> int:
        return gap.last + HORIZON if gap.filled_time is None else gap.filled_time + GRACE_PERIOD

    def _count_steps(self, gap: Gap) -> int:
        return (gap.last - gap.first) // self._period + 1

    def _count_unknown_rows(self, gaps: list[Gap]) -> int:
        return sum(self._count_steps(gap) - gap.scored_count for gap in gaps)

    def _replace_gap(self, gap: Gap) -> None:
        self._save_gaps([gap if existing.first == gap.first else existing for existing in self._gaps])

    def _save_gaps(self, gaps: list[Gap]) -> None:
        self._store.set_gaps(self._monitor, gaps)
        self._gaps = gaps


def _select_samples(blocks: list[SampleBlock], start: int, end: int) -> list[SampleBlock]:
    """Return the samples in (start, end]."""
    gap_blocks = (
        block.select_cells(slice(*block.timestamps.searchsorted([start, end], "right"))) for block in blocks
    )
    return [part for part in gap_blocks if len(part.timestamps)]


def _count_samples(blocks: list[SampleBlock]) -> int:
    return sum(block.values.size for block in blocks)


def _count_values(blocks: list[SampleBlock]) -> int:
    return sum(int(np.count_nonzero(~np.isnan(block.values))) for block in blocks)
