"""Searches closed steps for samples that reached the historian late."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import pandas as pd

from softsense.connectors.base import PollResult, SourceRequest
from softsense.records import Readings
from softsense.tables.options import normalize_name
from softsense.tables.samples import build_readings, get_timestamps, merge_timestamps
from softsense.utils.arrays import Ints
from softsense.utils.durations import DAY, HOUR, MINUTE
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP

MAX_QUERY_SPAN = 48 * HOUR  # InfluxDB 3 Core refuses a query that spans about three days
LOOK_BACK = 30 * DAY  # for the first value of a tag that is stored only when it changes
LATE_STEPS = 20  # closed steps that LateDataDetector reads again
RECENT_SPANS = 2  # of MAX_QUERY_SPAN, searched in every scan; older spans are searched round robin
MAX_OUTAGE_COUNT = 200  # the latest outages that are tracked
MAX_SKIPPED_SCANS = 15  # for a gap that ended hours ago
# Searches take at most this fraction of the time, after a burst. That bounds the load on a slow historian.
DUTY_CYCLE, BURST_SECONDS = 0.02, 2.0


class RangeQueries(Protocol):
    """The queries of a historian. Each covers the range (start, end]."""

    def read_range(self, start: int, end: int) -> PollResult: ...
    def read_last_values(self, tags: list[str], start: int, end: int) -> Readings: ...
    def find_last_timestamp(self, start: int, end: int) -> int | None: ...


class Rescanner:
    """Searches old data for changes of held values, backfill of gaps, and samples in tag outages.

    A scan starts once a minute, by the clock or by the data's timestamps. It can last for several polls.
    """

    def __init__(self, historian: RangeQueries, request: SourceRequest, slice_span: int) -> None:
        self._historian, self._request, self._slice_span = historian, request, slice_span
        self._tags = {normalize_name(tag): tag for tag in request.tags}
        self._sample_times: dict[str, int] = {}  # of each tag's last sample in a closed step
        self._last_frames: list[pd.DataFrame] = []  # of the last poll, whose steps may have closed since
        self._value_counts: dict[tuple[int, int], int] = {}  # in each slice of a gap, when it was last read
        self._outages: dict[tuple[int, int], list[str]] = {}  # ranges in which these tags had no sample
        self._gap_scan: Iterator[list[pd.DataFrame]] | None = None  # None: the last one has finished
        self._scan_count, self._scan_after, self._scan_monotonic_ns = 0, MIN_TIMESTAMP, 0
        self._budget_seconds, self._budget_updated_seconds = BURST_SECONDS, time.monotonic()

    def find_held_values(self, after: int, frames: list[pd.DataFrame]) -> list[pd.DataFrame]:
        """Return each tag's last sample up to `after`, unless already returned. Start a scan if due.

        `frames` are the readings that the current poll already has.
        """
        earlier_frames, self._last_frames = self._last_frames, frames
        if not self._sample_times:
            self._sample_times = dict.fromkeys(self._request.tags, after - LOOK_BACK)
            self._start_scan(after)
            return self._read_changes(after - LOOK_BACK, after)
        self._record_samples(earlier_frames + frames, after)
        interval = min(MINUTE, 10 * self._request.period)
        is_due = (
            after - self._scan_after >= interval or time.monotonic_ns() - self._scan_monotonic_ns >= MINUTE
        )
        if not is_due or not self._has_budget():
            return []
        self._start_scan(after)
        span_count = -((min(self._sample_times.values()) - after) // MAX_QUERY_SPAN)
        span_indices = list(range(min(span_count, RECENT_SPANS)))
        if span_count > RECENT_SPANS:
            span_indices.append(RECENT_SPANS + self._scan_count % (span_count - RECENT_SPANS))
        changes, start_seconds = [], time.monotonic()
        for end in (after - index * MAX_QUERY_SPAN for index in span_indices):
            changes += self._read_changes(end - MAX_QUERY_SPAN, end)
        self._budget_seconds -= time.monotonic() - start_seconds
        return changes

    def find_backfill(self) -> list[pd.DataFrame]:
        """Return the next slice of a gap that holds more values than when it was last read, if any."""
        while self._gap_scan and self._has_budget():
            start_seconds = time.monotonic()
            if frames := next(self._gap_scan, None):
                return frames
            if frames is None:
                self._gap_scan = None
            self._budget_seconds -= time.monotonic() - start_seconds
        return []

    def _start_scan(self, after: int) -> None:
        self._gap_scan = self._gap_scan or self._scan_gaps(after, self._scan_count)
        self._scan_count += 1
        self._scan_after, self._scan_monotonic_ns = after, time.monotonic_ns()

    def _has_budget(self) -> bool:
        now = time.monotonic()
        earned_seconds = DUTY_CYCLE * (now - self._budget_updated_seconds)
        self._budget_seconds = min(self._budget_seconds + earned_seconds, BURST_SECONDS)
        self._budget_updated_seconds = now
        return self._budget_seconds > 0

    def _record_samples(self, frames: list[pd.DataFrame], after: int) -> None:
        for frame in frames:
            timestamps = get_timestamps(frame)
            if closed_count := timestamps.searchsorted(after, "right"):
                tags = list(filter(None, map(self._find_tag, frame.columns.tolist())))
                self._record_outages(tags, timestamps[:closed_count])
                for tag in tags:
                    self._sample_times[tag] = max(self._sample_times[tag], timestamps.item(closed_count - 1))

    def _record_outages(self, tags: list[str], timestamps: Ints) -> None:
        """Record each range in which one of `tags` had no sample for longer than its maximum hold."""
        largest_spacing = int(np.diff(timestamps).max(initial=0))
        for tag in tags:
            previous = self._sample_times[tag]
            max_spacing = max(self._request.max_holds.get(tag, LOOK_BACK), LATE_STEPS * self._request.period)
            if max(largest_spacing, timestamps.item(0) - previous) > max_spacing:
                sample_times = np.append(previous, timestamps[timestamps > previous])
                for index in np.flatnonzero(np.diff(sample_times) > max_spacing):
                    bounds = sample_times.item(index), sample_times.item(index + 1) - 1
                    self._outages.setdefault(bounds, []).append(tag)
        for bounds in list(self._outages)[:-MAX_OUTAGE_COUNT]:
            del self._outages[bounds]

    def _find_tag(self, name: str) -> str | None:
        return name if name in self._sample_times else self._tags.get(normalize_name(name))

    def _read_changes(self, start: int, end: int) -> list[pd.DataFrame]:
        """Return each tag's last sample in (start, end], if it is newer than the last one returned."""
        # A tag with a sample in the last step is not being held.
        tags = [
            tag
            for tag, sample_time in self._sample_times.items()
            if sample_time <= end - self._request.period
        ]
        if not tags:
            return []
        start = max(start, min(self._sample_times[tag] for tag in tags))
        changes = {}
        for frame in self._historian.read_last_values(tags, start, end).frames:
            sample_time = get_timestamps(frame).item(-1)
            for name, value in zip(frame.columns.tolist(), frame.iloc[-1].tolist(), strict=True):
                if (tag := self._find_tag(name)) and sample_time > self._sample_times[tag]:
                    self._sample_times[tag], changes[tag] = sample_time, value
        sample_times = [self._sample_times[tag] for tag in changes]
        return build_readings(list(changes), sample_times, list(changes.values())).frames if changes else []

    def _scan_gaps(self, after: int, scan_index: int) -> Iterator[list[pd.DataFrame]]:
        """Yield once for each query: the frames of a slice that has gained values, or an empty list."""
        gaps = self._request.get_gaps()
        # The monitor has scored the steps of these outages, so samples in them only count as late.
        self._outages = {
            bounds: tags for bounds, tags in self._outages.items() if bounds[1] > after - LOOK_BACK
        }
        for (start, end), tags in list(self._outages.items()):
            if any(gap_start < end and start < gap_end for gap_start, gap_end in gaps):
                if any(
                    value_count and start <= key[1] and key[0] < end
                    for key, value_count in self._value_counts.items()
                ):
                    del self._outages[start, end]  # its backfill has been found as a gap's
            elif _is_due(scan_index, after - end):
                frames = self._historian.read_last_values(tags, start, end).frames
                if frames:
                    del self._outages[start, end]
                    yield from self._read_outage(tags, start, end)
                yield []
        self._value_counts = {
            key: value_count
            for key, value_count in self._value_counts.items()
            if any(start <= key[0] < end for start, end in gaps)
        }
        for gap_start, gap_end in reversed(gaps):
            if not _is_due(scan_index, after - gap_end):
                continue
            last_time = self._historian.find_last_timestamp(gap_start, gap_end) or gap_start
            yield []
            for start in range(gap_start, last_time, self._slice_span):
                key = start, min(start + self._slice_span, gap_end)
                frames = self._historian.read_range(*key).readings.frames
                value_count = sum(np.count_nonzero(frame.notna()) for frame in frames)
                has_gained = value_count > self._value_counts.get(key, 0)
                self._value_counts[key] = int(value_count)
                yield frames if has_gained else []

    def _read_outage(self, tags: list[str], start: int, end: int) -> Iterator[list[pd.DataFrame]]:
        for slice_start in range(max(start, end - LOOK_BACK), end, self._slice_span):
            slice_end = min(slice_start + self._slice_span, end)
            frames = self._historian.read_range(slice_start, slice_end).readings.frames
            selected = (
                frame.loc[:, [self._find_tag(name) in tags for name in frame.columns]] for frame in frames
            )
            yield [frame for frame in selected if frame.size]


class LateDataDetector:
    """Rereads the last LATE_STEPS closed steps when a step is about to close, and finds the added samples."""

    def __init__(self, read_range: Callable[[int, int], PollResult], period: int) -> None:
        self._read_range, self._period = read_range, period
        self._window_start = self._after = self._last_search_after = MAX_TIMESTAMP
        self._closed_frames: list[pd.DataFrame] = []  # already returned, of closed steps in the window
        self._open_frames: list[pd.DataFrame] = []  # the last poll's readings, which are later than `_after`

    def find_late_readings(
        self, after: int, frames: list[pd.DataFrame], has_backlog: bool
    ) -> list[pd.DataFrame]:
        """Return each late sample once. `frames` are the current poll's readings, later than `after`."""
        if has_backlog or after < self._after:
            self._window_start, self._closed_frames = after, []
        elif after > self._after:
            self._closed_frames += self._open_frames
        self._after, self._open_frames = after, frames
        is_closing = any(get_timestamps(frame)[-1] >= after + self._period for frame in frames)
        # A search at every step would double the number of queries.
        interval = min(MINUTE, LATE_STEPS // 2 * self._period)
        if not is_closing or after == self._window_start or 0 <= after - self._last_search_after < interval:
            return []
        self._window_start = max(self._window_start, after - LATE_STEPS * self._period)
        self._last_search_after = after
        old_frames = self._closed_frames
        self._closed_frames = self._read_range(self._window_start, after).readings.frames
        return _find_added_samples(old_frames, self._closed_frames)


def _find_added_samples(old_frames: list[pd.DataFrame], new_frames: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Return the parts of `new_frames` whose tag and timestamp are not in `old_frames`."""
    frame_indices_by_tag = defaultdict[str, tuple[int, ...]](tuple)
    for frame_index, frame in enumerate(old_frames):
        for tag in frame.columns.tolist():
            frame_indices_by_tag[tag] += (frame_index,)
    added_frames = []
    for frame in new_frames:
        groups = defaultdict(list)  # tags that share the same old frames are compared together
        for column_index, tag in enumerate(frame.columns.tolist()):
            groups[frame_indices_by_tag[tag]].append(column_index)
        for frame_indices, column_indices in groups.items():
            old_timestamps = merge_timestamps(get_timestamps(old_frames[index]) for index in frame_indices)
            if (is_added := np.isin(get_timestamps(frame), old_timestamps, invert=True)).any():
                added_frames.append(frame.iloc[is_added, column_indices])
    return added_frames


def _is_due(scan_index: int, age: int) -> bool:
    """Return whether this scan searches a range that ended `age` ago: one scan in 1 + its age in hours."""
    return scan_index % min(1 + max(age, 0) // HOUR, MAX_SKIPPED_SCANS) == 0
