"""Estimate a grid's period, origin and hold limits from the timestamps of a history."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from softsense.errors import InputError
from softsense.monitor.grid.definition import MIN_HOLD_STEPS, Grid
from softsense.records import MAX_PERIOD, Readings
from softsense.tables.options import match_names, normalize_name
from softsense.tables.samples import get_timestamps, merge_timestamps
from softsense.utils.arrays import Ints
from softsense.utils.durations import DAY, HOUR, MINUTE, SECOND

# A state such as RUN may validly last far longer than it did in a short history.
_MIN_DIGITAL_HOLD = 30 * DAY
_MAX_HOLD = 3650 * DAY
_ROUND_PERIODS: Ints = np.array(
    [n * SECOND // 1000 for n in (1, 2, 5, 10, 20, 50, 100, 200, 250, 500)]
    + [n * unit for unit in (SECOND, MINUTE) for n in (1, 2, 3, 5, 10, 15, 20, 30)]
    + [n * HOUR for n in (1, 2, 3, 4, 6, 8, 12)]
    + [DAY, 7 * DAY]
)


def fit_grid(runs: list[Readings], period: int | None = None) -> Grid:
    """Return a grid with the tags of all `runs`, each spelled as where it first occurs.

    `period` is in nanoseconds. By default it is estimated from the sampling intervals.
    """
    tag_by_name = _map_column_names(runs)
    frames = [frame for run in runs for frame in run.frames if frame.size]
    if not frames:
        raise InputError("The data has no readings. Give a table with a column of numbers for each tag.")
    period = period or min(_estimate_period(frames), MAX_PERIOD)
    levels = _collect_levels(frames, tag_by_name)
    max_hold: dict[str, int] = {}
    max_hold_on_change: dict[str, int] = {}
    for run in runs:
        for name, hold, hold_on_change in _estimate_holds(run):
            tag = tag_by_name[name]
            max_hold[tag] = max(max_hold.get(tag, 0), hold, MIN_HOLD_STEPS * period)
            min_hold = max(max_hold[tag], _MIN_DIGITAL_HOLD if tag in levels else 0)
            max_hold_on_change[tag] = max(max_hold_on_change.get(tag, 0), hold_on_change, min_hold)

    def merge_by_tag(mappings: Iterator[dict[str, str]]) -> dict[str, str]:
        entries = (entry for mapping in mappings for entry in mapping.items())
        return {tag_by_name[name]: text for name, text in entries if name in tag_by_name}

    return Grid(
        period=period,
        origin=_estimate_origin(frames, period),
        tags=list(dict.fromkeys(tag_by_name.values())),
        levels=levels,
        units=merge_by_tag(run.units for run in runs),
        descriptions=merge_by_tag(run.descriptions for run in runs),
        has_timestamps=all(run.has_timestamps for run in runs),
        max_hold=max_hold,
        max_hold_on_change=max_hold_on_change,
    )


def _map_column_names(runs: list[Readings]) -> dict[str, str]:
    """Map each column name to its tag: the matching name of an earlier run, or else itself."""
    tag_by_name: dict[str, str] = {}
    for run in runs:
        names = [name for frame in run.frames for name in frame.columns.tolist()]
        matches = match_names(tag_by_name.values(), names)
        tag_by_name |= {name: matches.get(name, name) for name in names}
    return tag_by_name


def _collect_levels(frames: list[pd.DataFrame], tag_by_name: dict[str, str]) -> dict[str, list[str]]:
    """Return the sorted levels of each digital tag: one that has text columns and no numeric values."""
    spellings: dict[str, dict[str, str]] = defaultdict(dict)  # by tag, then by normalized level
    numeric_tags = set()
    for frame in frames:
        for name, column in frame.items():
            tag = tag_by_name[str(name)]
            if column.dtype.kind not in "fiub":
                new_spellings = {normalize_name(level): str(level) for level in column.dropna().unique()}
                spellings[tag] = new_spellings | spellings[tag]
            elif not np.isnan(column.to_numpy(float)).all():
                numeric_tags.add(tag)
    return {
        tag: sorted(levels.values(), key=normalize_name)
        for tag, levels in spellings.items()
        if tag not in numeric_tags
    }


def _estimate_holds(run: Readings) -> Iterator[tuple[str, int, int]]:
    """Yield each column's name, and hold limits from its intervals between samples and between changes."""
    run_end = max((int(get_timestamps(frame)[-1]) for frame in run.frames if len(frame)), default=0)
    for frame in (frame for frame in run.frames if frame.size):
        timestamps = get_timestamps(frame)
        intervals = np.diff(timestamps)
        median_interval, hold = _compute_hold_limit(intervals, 0.5) // 2, _compute_hold_limit(intervals, 0.9)
        is_periodic = len(intervals) > 3 and hold <= 3 * median_interval
        for name, column in frame.items():
            values = column.to_numpy(float) if column.dtype.kind in "fiub" else column.factorize()[0]
            change_rows = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
            if is_periodic:  # count rows, so that an outage is not taken for a constant value
                change_intervals = median_interval * np.diff(change_rows, append=len(timestamps))
            else:
                change_intervals = np.diff(timestamps[change_rows], append=run_end)
            yield str(name), hold, _compute_hold_limit(change_intervals, 0.99)


def _compute_hold_limit(intervals: Ints, probability: float) -> int:
    """Return twice the `probability` quantile of `intervals`, or 0 if there are none."""
    if not len(intervals):
        return 0
    return min(2 * int(np.sort(intervals)[round(probability * (len(intervals) - 1))]), _MAX_HOLD)


def _compute_quantile(values: Ints, probability: float) -> int:
    """Return the lower quantile by sorting, many times faster than `np.quantile` if most values are equal."""
    return int(np.sort(values)[int(probability * (len(values) - 1))])


def _estimate_period(frames: list[pd.DataFrame]) -> int:
    """Return the median interval of the fastest quarter of the tags.

    If their intervals are not multiples of it, return a round period, up to 5 times shorter, that divides
    them; failing that, round the median.
    """
    frame_intervals, tag_counts = [], []
    for frame in frames:
        if len(intervals := np.diff(merge_timestamps([get_timestamps(frame)]))):
            frame_intervals.append(intervals)
            tag_counts.append(frame.shape[1])
    if not frame_intervals:
        return MINUTE
    medians = [_compute_quantile(intervals, 0.5) for intervals in frame_intervals]
    typical = _compute_quantile(np.repeat(medians, tag_counts), 0.25)
    fast_intervals: Ints = np.concatenate(
        [intervals for intervals, median in zip(frame_intervals, medians, strict=True) if median <= typical]
    )
    shorter_periods = _ROUND_PERIODS[(typical > _ROUND_PERIODS) & (typical <= 5 * _ROUND_PERIODS)]
    for period in typical, *shorter_periods[::-1]:
        if np.mean(fast_intervals % period == 0) >= 0.9:
            return int(period)
    if typical % SECOND and typical > 3 * SECOND:
        jitter = np.median(np.abs(fast_intervals - typical))
        if jitter < 0.05 * typical:
            return round(typical / SECOND) * SECOND
    return int(_ROUND_PERIODS[max(int(np.searchsorted(_ROUND_PERIODS, 1.1 * typical, "right")) - 1, 0)])


def _estimate_origin(frames: list[pd.DataFrame], period: int) -> int:
    """Return the offset that puts each step just after a periodic scan's samples, or 0 without a scan."""
    offsets = np.concatenate([get_timestamps(frame)[:: len(frame) // 5000 + 1] % period for frame in frames])
    median_offset = _compute_quantile(offsets, 0.5)
    if np.mean(offsets == median_offset) >= 0.9:
        return median_offset
    jitter = (offsets - median_offset + period // 2) % period - period // 2
    earliest, latest = np.quantile(jitter, [0.01, 0.99])
    if latest - earliest > period / 4:
        return 0
    resolution = SECOND if period >= 10 * SECOND else SECOND // 1000
    return -(-(median_offset + int(latest)) // resolution) * resolution % period
