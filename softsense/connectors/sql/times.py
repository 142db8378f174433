"""Converts between nanoseconds and a time column: aware or naive datetimes, dates, ISO text or Unix time."""

from collections.abc import Sequence
from datetime import date, datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from softsense.connectors.json_codec import infer_epoch_unit
from softsense.errors import InputError
from softsense.tables.samples import get_index_timestamps
from softsense.utils.arrays import Ints
from softsense.utils.durations import DAY, HOUR
from softsense.utils.timestamps import to_datetime

INVALID_TIMESTAMP = pd.NaT.value
_MIN_TIME, _MAX_TIME = pd.Timestamp("1700-01-01"), pd.Timestamp("2250-01-01")  # within int64 nanoseconds
_ZONE_SUFFIX = r":\d\d(?:\.\d*)? ?(?:Z|[+-]\d\d)|T\d+(?:Z|[+-]\d\d)"


def compute_query_bounds(start: int, end: int, example: object, zone: ZoneInfo) -> Sequence[object]:
    """Return two bounds of the type of `example` that enclose (start, end], with a margin."""
    if isinstance(example, int | float):
        unit = infer_epoch_unit(example)
        return start // unit, end // unit + 1
    if isinstance(example, datetime) and example.tzinfo:
        return to_datetime(start), to_datetime(end)
    if isinstance(example, datetime):
        # Around a daylight saving transition, local times are not monotonic.
        has_constant_offset = (
            to_datetime(start - HOUR, zone).utcoffset() == to_datetime(end + HOUR, zone).utcoffset()
        )
        margin = 0 if has_constant_offset else 2 * HOUR
        return [
            to_datetime(timestamp, zone).replace(tzinfo=None) for timestamp in (start - margin, end + margin)
        ]
    # Dates, or ISO text with an unknown separator and UTC offset.
    days = to_datetime(start - DAY).date(), to_datetime(end + 2 * DAY).date()
    return days if isinstance(example, date) else list(map(str, days))


def select_example(cells: pd.Series[Any], column: str) -> object:
    """Return the median of the cells that are times, or None if there are only placeholders."""
    cells = cells[[not (cell in (0, "") or str(cell).startswith("0000-00-00")) for cell in cells]]
    valid = cells[parse_timestamps(cells, ZoneInfo("UTC"))[0] != INVALID_TIMESTAMP].tolist()
    if len(cells) and not valid and not isinstance(cells.iloc[0], date):  # such as 9999-12-31
        raise InputError(
            f"The column {column!r} holds {cells.iloc[0]!r}, which is not "
            "a timestamp, ISO text or Unix time. Convert it in a `query`."
        )
    return sorted(valid)[len(valid) // 2] if valid else None


def parse_timestamps(cells: pd.Series[Any], zone: ZoneInfo) -> tuple[Ints, Ints]:
    """Return the earlier and the later interpretation of each cell, in nanoseconds.

    They differ only in the hour that repeats when daylight saving ends. Both are INVALID_TIMESTAMP for
    a null, a nonexistent local time, or a cell that is not a time.
    """
    if cells.isna().all():
        return (np.full(len(cells), INVALID_TIMESTAMP),) * 2
    if cells.dtype.kind in "if":
        unit = infer_epoch_unit(cells.median())
        is_valid = (cells.abs() < _MAX_TIME.value // unit).to_numpy()
        epoch_times = np.where(is_valid, cells, 0)
        if cells.dtype.kind == "f":  # which is exact only to a microsecond
            unit, epoch_times = 1000, (epoch_times * (unit / 1000)).round().astype(np.int64)
        return (np.where(is_valid, epoch_times * unit, INVALID_TIMESTAMP),) * 2
    if cells.dtype.kind == "M":
        has_zone = np.full(len(cells), cells.dt.tz is not None)
    else:
        has_zone = cells.astype(str).str.contains(_ZONE_SUFFIX, na=False).to_numpy()
    index = pd.DatetimeIndex(pd.to_datetime(cells, utc=True, format="ISO8601", errors="coerce"))
    index = index.tz_localize(None)
    index = pd.DatetimeIndex(index.where((index > _MIN_TIME) & (index < _MAX_TIME)))
    if has_zone.all():
        return (get_index_timestamps(index),) * 2
    daylight_timestamps, standard_timestamps = (
        np.where(
            has_zone,
            get_index_timestamps(index),
            get_index_timestamps(
                index.tz_localize(zone, ambiguous=np.full(len(index), is_dst), nonexistent="NaT")
            ),
        )
        for is_dst in (True, False)
    )
    return np.minimum(daylight_timestamps, standard_timestamps), np.maximum(
        daylight_timestamps, standard_timestamps
    )
