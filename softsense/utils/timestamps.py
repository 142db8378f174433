"""The parser and formatter of single timestamps. A timestamp is nanoseconds since 1970, UTC."""

from datetime import UTC, datetime, timedelta, tzinfo
from typing import SupportsInt
from zoneinfo import ZoneInfo

from softsense.errors import InputError
from softsense.utils.durations import MINUTE

MIN_TIMESTAMP, MAX_TIMESTAMP = -(2**62), 2**62  # before and after every timestamp
MAX_CLOCK_SKEW = 5 * MINUTE  # a timestamp further ahead of our clock is in the future
MIN_YEAR, MAX_YEAR = 1900, 2115  # within MIN_TIMESTAMP and MAX_TIMESTAMP
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def parse_timestamp(
    value: object, zone: str | None = None, *, is_end: bool = False, near: range = range(0)
) -> int:
    """Return the timestamp of a datetime, a date or ISO 8601 text.

    Parameters
    ----------
    value : datetime, date, numpy.datetime64 or str
    zone : str, optional
        The time zone of a `value` that has none. The default is UTC.
    is_end : bool
        If true, a date stands for the last instant of its day rather than the first.
    near : range
        Of a local time that occurs twice, take the occurrence in this range of timestamps.

    Examples
    --------
    >>> format_iso(parse_timestamp("2025-03-01T08:00", "Europe/Berlin"))
    '2025-03-01T07:00:00Z'
    """
    if isinstance(value, datetime) and (value.tzinfo or not zone) and MIN_YEAR <= value.year <= MAX_YEAR:
        return to_timestamp(value)
    text = str(value).strip()
    try:
        parsed = datetime.fromisoformat(text)
        if isinstance(value, int | float) or not MIN_YEAR <= parsed.year <= MAX_YEAR:
            raise ValueError(text)
    except ValueError:
        raise InputError(
            f"{text[:40]!r} is not a time. Write it like 2025-03-01T08:00, or with a zone."
        ) from None
    if parsed.tzinfo:
        return to_timestamp(parsed)
    parsed = parsed.replace(tzinfo=ZoneInfo(zone) if zone else UTC)
    if len(text) <= len("2025-03-01"):
        return to_timestamp(parsed + timedelta(days=1)) - 1 if is_end else to_timestamp(parsed)
    first, second = to_timestamp(parsed), to_timestamp(parsed.replace(fold=1))
    for candidate in (first, second) if first <= second else ():
        if first == second or candidate in near:
            return candidate
    problem = "occurs twice" if first < second else "does not exist"
    raise InputError(f"{text} {problem} in {zone}. Add its UTC offset, such as +01:00.")


def to_datetime(time: SupportsInt, zone: tzinfo = UTC) -> datetime:
    return (_EPOCH + timedelta(microseconds=int(time) // 1000)).astimezone(zone)


def to_timestamp(when: datetime) -> int:
    """A time without a zone is UTC."""
    if hasattr(when, "nanosecond"):  # a pandas Timestamp, on which the arithmetic below is slow and inexact
        return int(when.value)  # type: ignore[attr-defined]
    return ((when if when.tzinfo else when.replace(tzinfo=UTC)) - _EPOCH) // timedelta(microseconds=1) * 1000


def format_iso(time: SupportsInt) -> str:
    """Return ISO 8601 text in UTC.

    >>> format_iso(86400 * 10**9)
    '1970-01-02T00:00:00Z'
    """
    return to_datetime(time).isoformat().replace("+00:00", "Z")
