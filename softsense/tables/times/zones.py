"""Converts local times to UTC. Row order resolves the hour that repeats when daylight saving time ends."""

import numpy as np
import pandas as pd

from softsense.errors import InputError
from softsense.tables.parse_context import ParseContext
from softsense.tables.samples import get_index_timestamps, merge_timestamps
from softsense.tables.times.dates import ParsedTimes
from softsense.utils.arrays import Bools, Ints
from softsense.utils.durations import DAY, HOUR, MINUTE

_NAT = np.iinfo(np.int64).min


def convert_local_times(local_times: Ints, tag_codes: Ints | None, context: ParseContext) -> Ints:
    """Return `local_times`, which are in file order, in UTC. Without a time zone they are taken as UTC.

    `tag_codes` identifies each row's tag in a long table, in which timestamps repeat between tags.
    """
    zone = context.options.timezone
    oldest_first = slice(None, None, -1 if is_newest_first(local_times) else 1)
    local_times, tag_codes = local_times[oldest_first], None if tag_codes is None else tag_codes[oldest_first]
    if zone is None:
        _check_no_repeated_hour(local_times, tag_codes, context)
        return local_times[oldest_first]
    timestamps, later_timestamps = compute_utc_candidates(local_times, zone)
    ambiguous_rows = np.flatnonzero(timestamps != later_timestamps)
    for day in np.unique(local_times[ambiguous_rows] // DAY):
        rows = ambiguous_rows[local_times[ambiguous_rows] // DAY == day]
        is_second_pass = _find_second_pass(local_times[rows], None if tag_codes is None else tag_codes[rows])
        if rows[0] == 0 and not is_second_pass.any():
            tolerance = 0 if tag_codes is None else 20 * MINUTE  # the tags of one scan may be out of order
            is_second_pass[:] = any(
                timestamps[0] + tolerance <= time < later_timestamps[0] + HOUR
                for time in context.dialect.recent_times
            )
        timestamps[rows[is_second_pass]] = later_timestamps[rows[is_second_pass]]
    return timestamps[oldest_first]


def compute_utc_candidates(local_times: Ints, zone: str) -> tuple[Ints, Ints]:
    """Return the earlier and the later UTC timestamp of each local time. They differ in the repeated hour."""
    codes, quarter_hours, daylight_times, standard_times = _localize_quarter_hours(local_times, zone)
    min_offsets = np.minimum(daylight_times, standard_times) - quarter_hours
    max_offsets = np.maximum(daylight_times, standard_times) - quarter_hours
    return local_times + min_offsets[codes], local_times + max_offsets[codes]


def find_skipped_times(times: ParsedTimes, context: ParseContext) -> Bools:
    """Return the mask of local times that do not exist, because the zone skipped them in spring."""
    zone, is_skipped = context.options.timezone, times.is_valid & ~times.has_zone
    if zone is None or not is_skipped.any():
        return np.zeros_like(is_skipped)
    codes, _, utc_times, _ = _localize_quarter_hours(times.timestamps[is_skipped], zone)
    is_skipped[is_skipped.copy()] = (utc_times == _NAT)[codes]
    if is_skipped.any() and not context.is_live:
        skipped_times = merge_timestamps([times.timestamps[is_skipped]])
        steps = np.diff(merge_timestamps([times.timestamps]))
        # Rows that fill the hour at the file's sampling rate are no typing error: the time zone is wrong.
        if len(skipped_times) > 1 or not len(steps) or HOUR // 2 <= np.median(steps) <= HOUR:
            raise InputError(
                f"clocks in {zone} skipped {pd.Timestamp(skipped_times[0]):%Y-%m-%d %H:%M}, yet a row has "
                "that time. If the logger ignores daylight saving, give --timezone a fixed zone: UTC, or "
                "Etc/GMT-1 for an hour east of it."
            )
    return is_skipped


def is_newest_first(timestamps: Ints) -> bool:
    return bool((timestamps[1:] < timestamps[:-1]).sum() > (timestamps[1:] > timestamps[:-1]).sum())


def _localize_quarter_hours(local_times: Ints, zone: str) -> tuple[Ints, Ints, Ints, Ints]:
    """Return each time's code, the distinct quarter hours, and their UTC as daylight and as standard time."""
    # Localizing is slow, and a zone's offset changes only on a quarter hour.
    codes, quarter_hours = pd.factorize(local_times // (15 * MINUTE) * (15 * MINUTE))
    index = pd.DatetimeIndex(quarter_hours.view("M8[ns]"))
    daylight_times, standard_times = (
        get_index_timestamps(
            index.tz_localize(zone, ambiguous=np.full(len(index), is_dst), nonexistent="NaT")
        )
        for is_dst in (True, False)
    )
    return codes, quarter_hours, daylight_times, standard_times


def _find_second_pass(local_times: Ints, tag_codes: Ints | None) -> Bools:
    """Return which of the rows in a repeated hour belong to its second occurrence."""
    backward_steps = np.flatnonzero(np.diff(local_times) < -10 * MINUTE)
    if len(backward_steps) == 1:
        return np.arange(len(local_times)) > int(backward_steps[0])
    rows = pd.DataFrame({"tag": 0 if tag_codes is None else tag_codes, "time": local_times})
    follows_backward_step = (rows.groupby("tag")["time"].diff() < 0).groupby(rows["tag"]).cummax()
    # A sorted file has no backward step, but has each timestamp twice.
    is_second_pass: Bools = (follows_backward_step | rows.duplicated()).to_numpy(bool, copy=True)
    return is_second_pass


def _check_no_repeated_hour(local_times: Ints, tag_codes: Ints | None, context: ParseContext) -> None:
    """Raise `InputError` if an hour repeats, since the times are then local and cannot be taken as UTC."""
    if context.is_live:
        # One late sample must not stop a live file, so only a possible transition night counts.
        if context.dialect.latest_time is not None:
            local_times = np.r_[context.dialect.latest_time, local_times]
        steps, next_times = np.diff(local_times), local_times[1:]
        repeated_times = next_times[
            (steps >= -HOUR) & (steps <= -HOUR // 2) & (next_times % HOUR < 5 * MINUTE)
        ]
        repeated_times = repeated_times[_is_transition_night(repeated_times)]
    else:
        repeated_times = _find_repeated_hours(local_times, tag_codes)
    if len(repeated_times):
        raise InputError(
            f"the hour from {pd.Timestamp(repeated_times[0]):%Y-%m-%d %H:%M} comes twice, as when clocks go "
            "back. Add --timezone with the plant's zone, such as Europe/Berlin, or UTC if the rows are "
            "repeats."
        )


def _find_repeated_hours(local_times: Ints, tag_codes: Ints | None) -> Ints:
    """Return the times at which a tag's timestamps step back by an hour, less its median step."""
    if tag_codes is None:
        steps = np.diff(local_times)
    else:
        if (local_times[1:] >= local_times[:-1]).all():  # sorted, so only transition nights need checking
            hours = (
                np.arange(local_times[0] // HOUR, local_times[-1] // HOUR + 1) * HOUR
                if len(local_times)
                else local_times
            )
            hours = hours[_is_transition_night(hours)]
            spans = zip(local_times.searchsorted(hours), local_times.searchsorted(hours + HOUR), strict=True)
            rows = np.concatenate([np.arange(0), *(np.arange(*span) for span in spans)])
            local_times, tag_codes = local_times[rows], tag_codes[rows]
        order = tag_codes.argsort(kind="stable")
        local_times, is_same_tag = local_times[order], np.diff(tag_codes[order]) == 0
        steps = np.where(is_same_tag, np.diff(local_times), DAY)
    forward_steps = steps[:100_000][steps[:100_000] > 0]
    median_step = int(np.median(forward_steps)) if len(forward_steps) else 0
    if (steps < 0).sum() > 2 + len(local_times) / 10:
        return local_times[:0]  # the rows are unordered
    min_backward_step = max(HOUR - 2 * median_step - 5 * MINUTE, HOUR // 2)
    repeated_times: Ints = local_times[1:][(steps >= -HOUR) & (steps <= -min_backward_step)]
    if len(repeated_times):
        return repeated_times
    # An hourly or sorted file has no backward step, but has the timestamps of that hour twice.
    duplicate_times: Ints = local_times[1:][steps == 0]
    if len(duplicate_times) * median_step >= HOUR // 2 and _is_transition_night(duplicate_times).all():
        return duplicate_times
    return repeated_times


def _is_transition_night(local_times: Ints) -> Bools:
    """Whether each time is before 04:00 on a Sunday of a month in which any hemisphere ends daylight time."""
    months = local_times.view("M8[ns]").astype("M8[M]").astype(int) % 12 + 1
    is_sunday_night = (local_times // DAY % 7 == 3) & (local_times % DAY < 4 * HOUR)
    is_transition: Bools = is_sunday_night & np.isin(months, [4, 10, 11])
    return is_transition
