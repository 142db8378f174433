"""The base class of sources that support time-range queries, and their polling in slices."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from itertools import compress, cycle
from threading import Thread
from time import time_ns
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from softsense.connectors.base import PollResult, Source, SourceRequest
from softsense.connectors.historians.late_data import LOOK_BACK, MAX_QUERY_SPAN, LateDataDetector, Rescanner
from softsense.errors import InputError
from softsense.records import Readings, get_min_jump
from softsense.tables.options import normalize_name
from softsense.tables.samples import build_frames, get_timestamps, make_name_index, make_time_index
from softsense.utils.arrays import Ints
from softsense.utils.durations import DAY, MINUTE
from softsense.utils.formatting import format_quoted
from softsense.utils.timestamps import MAX_CLOCK_SKEW, format_iso

MAX_SLICE_SPAN = MAX_QUERY_SPAN
SLICE_CELLS = 200_000  # the slice span adapts so that one query returns about this many values
# How far before the newest lab result successive polls search for late and corrected results.
LAB_LOOK_BACKS = [14 * DAY] + [DAY] * 9
MIN_STALE_AGE = 15 * MINUTE  # a tag that lags the others by less may only have ingestion latency
MAX_ISOLATED_TIMESTAMPS = 3  # at the end of the data; more indicate a slowly sampled source
_POLLED_CURSOR = b"primed"


class Historian(Source):
    """A source that supports queries of a time range. Every range is (start, end]."""

    selector_keys = ""  # the settings that select the readings, for error messages

    def __init__(self, request: SourceRequest) -> None:
        self.request = request
        initial_span = (
            SLICE_CELLS // 10 // len(request.tags) * request.period if request.tags else MAX_SLICE_SPAN
        )
        self._slice_span = self._clip_span(initial_span)
        self._newest_timestamp, self._lab_look_backs = 0, cycle(LAB_LOOK_BACKS)
        self._prefetcher = SlicePrefetcher(self._read_slice)
        self._late_data_detector = LateDataDetector(self.read_range, request.period)
        self._rescanner = Rescanner(self, request, self._slice_span)

    @abstractmethod
    def read_range(self, start: int, end: int) -> PollResult:
        """Return all samples of the requested tags and targets in the range."""

    @abstractmethod
    def read_last_values(self, tags: list[str], start: int, end: int) -> Readings:
        """Return the last sample of each of `tags` in the range."""

    @abstractmethod
    def find_last_timestamp(self, start: int, end: int) -> int | None:
        """Return the timestamp of the last sample in the range, or None if it is empty."""

    @abstractmethod
    def list_names(self) -> list[str]:
        """Return the source's tag names: at least the requested ones, or all if none is requested."""

    def check_connection(self) -> list[str]:
        """Return the names that the source lacks. Raise if its newest values are absent, old or bad."""
        present_names, tags = set(self.list_names()), self.request.tags
        if absent := [name for name in tags or self.request.targets if name not in present_names]:
            return absent
        remedy = f"Check {self.selector_keys}."
        if (last_timestamp := self.find_last_timestamp(0, time_ns())) is None:
            raise InputError(f"The source knows the names, but gives no values. {remedy}")
        if not tags:
            self.read_range(last_timestamp - 1, last_timestamp)
            return []
        frames = self.read_last_values(tags, last_timestamp - LOOK_BACK, last_timestamp).frames
        if absent := _find_absent_tags(tags, frames):
            raise InputError(
                f"The source has no value of {format_quoted(absent)} in its last 30 days. {remedy}"
            )
        frames.sort(key=lambda frame: get_timestamps(frame)[-1])
        last_by_tag = {
            normalize_name(name): get_timestamps(frame).item(-1) for frame in frames for name in frame.columns
        }
        max_ages = {tag: max(self.request.max_holds.get(tag, LOOK_BACK), MIN_STALE_AGE) for tag in tags}
        if stale_tags := [
            tag for tag in tags if last_timestamp - last_by_tag[normalize_name(tag)] > max_ages[tag]
        ]:
            stale_time = format_iso(last_by_tag[normalize_name(stale_tags[0])])
            raise InputError(
                f"The last value of {format_quoted(stale_tags)} is from {stale_time}, and the other tags go "
                f"on to {format_iso(last_timestamp)}. Check its collector, or map its new name with `tags`."
            )
        if all(frame.isna().all(axis=None) for frame in frames):
            raise InputError(f"The newest value of every tag is bad. {remedy}")
        return []

    def poll(self, cursor: bytes, after: int) -> PollResult:
        now = time_ns()
        if not self.request.tags:
            return self._poll_labs(int(cursor or after), after, now)
        end, poll_result = self._prefetcher.collect_slice(after) or self._read_next_slice(after, now)
        has_backlog, frames = end < self._newest_timestamp, poll_result.readings.frames
        complete_until = end if has_backlog and not frames else None
        frames = self._late_data_detector.find_late_readings(after, frames, has_backlog) + frames
        frames = self._rescanner.find_held_values(after, frames) + frames
        if (
            cursor != _POLLED_CURSOR
            and (frames or not has_backlog)
            and (absent := _find_absent_tags(self.request.tags, frames))
        ):
            poll_result.notes.append(f"no readings of {format_quoted(absent)} so far. Try `softsense check`")
        backfill = self._rescanner.find_backfill()
        newest_timestamp = self._newest_timestamp if has_backlog else None
        if has_backlog and self._get_slice_end(end) < self._newest_timestamp:
            self._prefetcher.start_read(end, self._get_slice_end(end))
        return replace(
            poll_result,
            readings=Readings(backfill + frames),
            cursor=_POLLED_CURSOR,
            has_more=has_backlog or bool(backfill),
            has_backfill=bool(backfill),
            complete_until=complete_until,
            window_end=end,
            newest_timestamp=newest_timestamp,
        )

    def _read_next_slice(self, after: int, now: int) -> tuple[int, PollResult]:
        end = min(self._get_slice_end(after), now)
        if end < now and self._newest_timestamp <= end:
            # Queried first, so that the slice has every sample that was written before this one.
            self._newest_timestamp = self._find_newest_timestamp(end, now)
        return end, self._read_slice(after, end)

    def _find_newest_timestamp(self, start: int, now: int) -> int:
        """Return the newest timestamp after `start`, skipping isolated ones as possibly mistyped."""
        newest_timestamp, min_jump = self.find_last_timestamp(start, now), get_min_jump(self.request.period)
        for _ in range(MAX_ISOLATED_TIMESTAMPS):
            if (
                newest_timestamp is None
                or newest_timestamp > now - MAX_CLOCK_SKEW
                or self.find_last_timestamp(newest_timestamp - min_jump, newest_timestamp - 1)
            ):
                break
            newest_timestamp = self.find_last_timestamp(start, newest_timestamp - 1)
        return newest_timestamp or 0

    def _get_slice_end(self, start: int) -> int:
        """Return the end of the slice from `start`, aligned to a step so that slices are contiguous."""
        end = start + self._slice_span
        return end - (end - self.request.origin) % self.request.period

    def _poll_labs(self, newest_timestamp: int, start: int, now: int) -> PollResult:
        poll_result = self.read_lab_range(max(start, newest_timestamp - next(self._lab_look_backs)), now)
        timestamps = [lab.time for lab in poll_result.labs] + [
            frame.index[-1].value for frame in poll_result.readings.frames
        ]
        return replace(poll_result, cursor=b"%d" % max([newest_timestamp, *timestamps]))

    def read_lab_range(self, start: int, end: int) -> PollResult:
        """Read the lab results in the range, and the day before to tell new results from repeats."""
        slices = list(self.iter_slices(start - max(DAY, 2 * self.request.period), end))
        readings = Readings([frame for poll_result in slices for frame in poll_result.readings.frames])
        labs = [lab for poll_result in slices for lab in poll_result.labs if lab.time > start]
        return PollResult(readings, labs, complete_until=start, window_end=end)

    def iter_slices(self, start: int, end: int) -> Iterator[PollResult]:
        """Yield the range in consecutive slices, skipping long gaps."""
        end = self.find_last_timestamp(start, end) or start
        while start < end:
            slice_end = min(start + self._slice_span, end)
            yield (poll_result := self._read_slice(start, slice_end))
            start, skip_span = slice_end, self._slice_span
            # Exponential search for the end of a gap. With no `start`, the first gap is centuries long.
            while not (poll_result.readings.frames or poll_result.labs) and start + skip_span < end:
                if self.find_last_timestamp(start, start + skip_span) is not None:
                    break
                start, skip_span = start + skip_span, 2 * skip_span

    def _read_slice(self, start: int, end: int) -> PollResult:
        """Read the range, and adapt the span of the next slice to its density."""
        poll_result = self.read_range(start, end)
        cell_count = sum(frame.size for frame in poll_result.readings.frames) + len(poll_result.labs)
        # An empty slice gives no estimate of the density.
        if cell_count and 2 * (end - start) > self._slice_span:
            self._slice_span = self._clip_span(int((end - start) * min(SLICE_CELLS / cell_count, 4)))
        return poll_result

    def _clip_span(self, span: int) -> int:
        return max(min(span, MAX_SLICE_SPAN), 3 * self.request.period)


def _find_absent_tags(tags: list[str], frames: list[pd.DataFrame]) -> list[str]:
    present_names = {normalize_name(name) for frame in frames for name in frame.columns.tolist()}
    return [tag for tag in tags if normalize_name(tag) not in present_names]


def build_sparse_frames(tables: Iterable[tuple[Ints, list[str], NDArray[Any]]]) -> list[pd.DataFrame]:
    """Build frames from (timestamps, names, cells). A null is an absent sample, not a bad one."""
    frames, series = [], []
    for timestamps, names, cells in tables:
        is_present = pd.notna(cells)
        has_samples = np.count_nonzero(is_present, axis=0) > 0
        if not has_samples.all():  # such as a target that the readings lack
            names, cells, is_present = (
                list(compress(names, has_samples)),
                cells[:, has_samples],
                is_present[:, has_samples],
            )
        if len(names) > 1 and cells.dtype == float and is_present.all():
            frames.append(
                pd.DataFrame(cells, make_time_index(timestamps), make_name_index(names), copy=False)
            )
            continue
        for name, row_mask, column in zip(names, is_present.T, cells.T, strict=True):
            values = column[row_mask]
            with suppress(TypeError, ValueError):  # a digital state stays text
                values = values.astype(float)
            series.append((name, timestamps[row_mask], values))
    return frames + build_frames(series)


class SlicePrefetcher:
    """Reads the next slice of a backlog in a thread, while the current one is scored."""

    def __init__(self, read_slice: Callable[[int, int], PollResult]) -> None:
        self._read_slice = read_slice
        self._pending: tuple[int, int, Future[PollResult]] | None = None

    def start_read(self, start: int, end: int) -> None:
        future = Future[PollResult]()

        def run_read() -> None:
            try:
                future.set_result(self._read_slice(start, end))
            except Exception as error:
                future.set_exception(error)

        self._pending = start, end, future
        Thread(target=run_read, daemon=True).start()  # an executor's thread would block a shutdown

    def collect_slice(self, after: int) -> tuple[int, PollResult] | None:
        """Wait for the pending slice. Return its end and its data if it starts at `after`, else None."""
        if self._pending is None:
            return None
        (start, end, future), self._pending = self._pending, None
        poll_result = future.result()
        return (end, poll_result) if start == after else None
