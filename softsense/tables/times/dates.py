"""Parses a column of cells as times. Times without a zone stay local; `zones` converts them to UTC."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from time import time_ns

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from softsense.errors import InputError
from softsense.tables.cells.numbers import parse_number_candidates
from softsense.tables.options import normalize_name
from softsense.tables.parse_context import ParseContext
from softsense.tables.table import Column, encode_column, get_filled_mask, is_text_column, sample_cells
from softsense.utils.arrays import Bools, Floats, Ints
from softsense.utils.durations import DAY, HOUR, MINUTE, SECOND

UNIX_EPOCH_SERIAL_DATE = 25569  # 1970-01-01 as a spreadsheet's day number

_COMMON_DATE_ROW_COUNT = 20  # if any date has this many rows, a date with one row may be mistyped
_MIN_VALID_TIME, _MAX_VALID_TIME = -20 * 365 * DAY, 230 * 365 * DAY  # about 1950 and 2200
_TIME_OF_DAY = (
    r"(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,:](?P<fraction>\d{1,9})\d*)?)?"
    r" ?(?P<meridiem>[AaPp]\.? ?[Mm]\.?)?"
    r" ?(?P<zone>[A-Z]{0,4} ?(?:[-+]\d{1,2}(?::?\d\d)?)?)(?: ?[\[(].*| UTC)?"
)
_TIMESTAMP = rf"^(?P<date>.*?)(?:(?:^|[ T_,-]+){_TIME_OF_DAY})?$"
_COMPACT_ISO_SUBSTITUTION = r"^(\d{8})T(\d\d)(\d\d)(\d\d)", r"\1T\2:\3:\4"  # for 20250131T143000
_MONTH_BY_PREFIX = {
    name: month
    for month, names in enumerate(
        [
            "jan ene gen jän", "feb fév fev", "mar mär mrz maa mrt", "apr avr abr", "may mai mei mag maj",
            "jun juin giu", "jul juil lug", "aug aoû aou ago", "sep set", "oct okt out ott", "nov",
            "dec dez déc dic des",
        ],
        start=1,
    )
    for name in names.split()
}  # fmt: skip
_DATE = re.compile(
    r"(?:[^\W\d]{2,9}\.?,? )?(\w{1,10})(?:[-/.年] ?| )(\w{1,10})(?:[-/.,月] ?| )(\d{1,4})[.日]?"
)
# Abbreviations that differ between countries (CST, IST, BST) are omitted, and need --timezone.
_ZONE_OFFSET_HOURS = {
    "Z": 0,
    "UTC": 0,
    "GMT": 0,
    "WET": 0,
    "WEST": 1,
    "CET": 1,
    "MEZ": 1,
    "CEST": 2,
    "MESZ": 2,
    "EET": 2,
}
_ZONE_OFFSET_HOURS |= {
    "EEST": 3,
    "JST": 9,
    "EST": -5,
    "EDT": -4,
    "CDT": -5,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
}


class AmbiguousDatesError(InputError):
    """The dates do not determine the order of day and month."""


@dataclass(frozen=True)
class ParsedTimes:
    """A parsed time column, with one item in each array for each row."""

    timestamps: Ints  # nanoseconds since 1970: UTC where `has_zone`, and local time elsewhere
    is_valid: Bools
    has_zone: Bools

    def filter_rows(self, mask: Bools) -> ParsedTimes:
        if mask.all():
            return self
        return ParsedTimes(self.timestamps[mask], self.is_valid[mask], self.has_zone[mask])


def is_date(text: str) -> bool:
    """Whether `text` is a date, with or without a time of day."""
    if not 6 <= len(text) <= 80 or (text[-1].isdigit() and text.lstrip("-").replace(".", "", 1).isdigit()):
        return False
    match = re.match(_TIMESTAMP, _normalize_time_text(text))
    return match is not None and _split_date(match["date"]) is not None


def is_time_of_day(text: str) -> bool:
    # A workbook stores a time of day as a time on its day zero.
    return re.fullmatch(rf"(?:1899-12-3\d[ T])?{_TIME_OF_DAY}", _normalize_time_text(text)) is not None


def is_numeric_time(text: str) -> bool:
    """Whether `text` is a plausible Unix time, spreadsheet serial date, or date such as 20250131."""
    value = next((candidate for candidate in parse_number_candidates(text) if candidate is not None), np.nan)
    return _infer_time_unit(value) is not None


def is_date_column(column: Column) -> bool:
    if not is_text_column(column):
        return bool(pa.types.is_timestamp(column.type))
    # The first rows are tested separately, since a short series may be padded with comments.
    samples = (sample_cells(part, 8) for part in (column[:2], column))
    return any(cells and sum(map(is_date, cells)) >= len(cells) / 2 for cells in samples)


def infer_iso_type(column: Column) -> pa.DataType | None:
    """Return the Arrow timestamp type of the first cell, or None if it is not in ISO 8601 form."""
    for data_type in pa.timestamp("ns"), pa.timestamp("ns", "UTC"):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return column[:1].cast(data_type).type
    return None


def parse_times(
    column: Column, context: ParseContext, time_of_day_column: Column | None = None
) -> ParsedTimes:
    """Parse typed, numeric or text times. With `time_of_day_column`, `column` supplies only the dates."""
    if time_of_day_column is not None:
        dates = parse_times(column, context)
        texts = time_of_day_column.cast(pa.string())
        offsets = _parse_text_times(
            pc.replace_substring_regex(texts, r"^\s*(1899-12-3\d[ T])?", "1970-01-01 "), context
        )
        timestamps = dates.timestamps // DAY * DAY + offsets.timestamps
        return ParsedTimes(timestamps, dates.is_valid & offsets.is_valid, offsets.has_zone)
    cells = sample_cells(column)
    if pa.types.is_timestamp(column.type):
        times = _convert_arrow_timestamps(column)
    elif sum(map(is_numeric_time, cells)) > len(cells) / 2:
        times = _parse_numeric_times(column, context)
    else:
        times = _parse_iso_times(column, context) or _parse_text_times(column.cast(pa.string()), context)
    is_in_range = (times.timestamps > _MIN_VALID_TIME) & (times.timestamps < _MAX_VALID_TIME)
    return ParsedTimes(times.timestamps, times.is_valid & is_in_range, times.has_zone)


def _convert_arrow_timestamps(column: Column) -> ParsedTimes:
    unit = {"s": SECOND, "ms": 10**6, "us": 1000, "ns": 1}[column.type.unit]
    integers = column.cast(pa.int64())
    ticks = np.asarray(integers.fill_null(0) if column.null_count else integers)
    timestamps = (
        ticks if unit == 1 else np.clip(ticks, _MIN_VALID_TIME // unit, _MAX_VALID_TIME // unit) * unit
    )
    return ParsedTimes(
        timestamps, get_filled_mask(column), np.full(len(timestamps), column.type.tz is not None)
    )


def _parse_iso_times(column: Column, context: ParseContext) -> ParsedTimes | None:
    """Cast the cells that have the first cell's length with Arrow, and parse the others as text."""
    if not is_text_column(column) or (data_type := infer_iso_type(column)) is None:
        return None
    lengths = pc.binary_length(column)
    has_other_length = pc.not_equal(lengths, lengths[0]).fill_null(False)
    other_rows = np.flatnonzero(has_other_length)
    try:
        iso_cells = pc.if_else(has_other_length, None, column) if len(other_rows) else column
        times = _convert_arrow_timestamps(iso_cells.cast(data_type))
    except pa.ArrowInvalid:
        return None
    if len(other_rows):
        times = replace(times, timestamps=times.timestamps.copy())
        other_times = _parse_text_times(column.take(other_rows), context)
        times.timestamps[other_rows] = other_times.timestamps
        times.is_valid[other_rows], times.has_zone[other_rows] = other_times.is_valid, other_times.has_zone
    return times


def _infer_time_unit(value: float) -> int | None:
    """Return the unit in nanoseconds that puts `value` between about 1980 and 2100, or 0 for 20250131."""
    if 29_000 < value < 73_000:
        return DAY
    if any(1950 < value / 10**digits < 2100 for digits in (4, 8, 10)):
        return 0
    return next((unit for unit in (SECOND, 10**6, 1000, 1) if 3e17 < value * unit < 4.1e18), None)


def _parse_numeric_times(column: Column, context: ParseContext) -> ParsedTimes:
    texts = pc.replace_substring(pc.utf8_trim_whitespace(column.cast(pa.string())), ",", ".")
    texts = pc.if_else(pc.match_substring_regex(texts, r"^\d+(\.\d*)?([eE]\+?\d+)?$"), texts, None)
    numbers: Floats = np.asarray(texts.cast(pa.float64()))
    unit = (
        _infer_time_unit(float(np.median(numbers[get_filled_mask(texts)])))
        if texts.null_count < len(texts)
        else None
    )
    if not unit:
        padded = pc.utf8_rpad(texts, 14, "0")
        iso_texts = pc.replace_substring_regex(padded, r"^(....)(..)(..)(..)(..)(..)$", r"\1-\2-\3 \4:\5:\6")
        return _parse_text_times(iso_texts, context)
    is_serial_date = unit == DAY
    context.format_details["Time numbers"] = (
        "days since 1900, as in a spreadsheet" if is_serial_date else "counted from 1970"
    )
    seconds = np.clip(numbers, 0, 1e19) * (unit / SECOND) - (
        UNIX_EPOCH_SERIAL_DATE * 86400 if is_serial_date else 0
    )
    is_valid = np.abs(seconds) < _MAX_VALID_TIME / SECOND
    seconds = np.where(is_valid, seconds, 0)
    # A serial date has few decimals, so it is rounded to seconds unless the data is sampled faster.
    intervals = np.diff(np.sort(seconds))
    resolution = SECOND if is_serial_date and not ((intervals > 0) & (intervals < 0.8)).any() else 10**6
    timestamps = np.rint(seconds * (SECOND / resolution)).astype(np.int64) * resolution
    return ParsedTimes(timestamps, is_valid, np.full(len(is_valid), not is_serial_date))


def _parse_text_times(column: Column, context: ParseContext) -> ParsedTimes:
    """Parse each distinct text with Arrow's regex kernels, and each distinct date and zone in Python."""
    encoded = pc.dictionary_encode(column).combine_chunks()
    texts = pa.concat_arrays([encoded.dictionary, pa.array([""])])
    texts = pc.utf8_trim(pc.replace_substring_regex(texts, r"[\s\x{a0}\x{202f}]+", " "), ' "')
    texts = pc.replace_substring_regex(texts, *_COMPACT_ISO_SUBSTITUTION)
    groups = pc.extract_regex(texts, _TIMESTAMP)

    def parse_group(name: str, digit_count: int = 1) -> Ints:
        return np.asarray(pc.utf8_rpad(groups.field(name), digit_count, "0").cast(pa.int64()))

    def encode_group(name: str) -> tuple[Ints, list[str]]:
        return encode_column(pa.chunked_array([groups.field(name)]))

    date_codes, dates = encode_group("date")
    text_codes = np.asarray(encoded.indices.fill_null(len(texts) - 1))
    days = _parse_dates(dates, np.bincount(date_codes[text_codes], minlength=len(dates)), context)[date_codes]
    hour, minute, second = parse_group("hour"), parse_group("minute"), parse_group("second")
    is_valid = ~np.isnan(days) & (minute < 60) & (second <= 60) & (hour * 60 + minute <= 24 * 60)
    meridiem_codes, meridiems = encode_group("meridiem")
    meridiem_hours = np.array([{"a": 0, "p": 12}.get(text[:1].lower(), -1) for text in meridiems])[
        meridiem_codes
    ]
    hour = np.where((meridiem_hours < 0) | (hour > 12), hour, hour % 12 + meridiem_hours)
    zone_codes, zones = encode_group("zone")
    zone_counts = np.bincount(zone_codes[is_valid], minlength=len(zones))
    is_garbled = [zone_counts[k] == 1 and _is_garbled_zone(zone, context) for k, zone in enumerate(zones)]
    is_valid &= ~np.array(is_garbled)[zone_codes]
    offsets = np.array(
        [
            _parse_utc_offset(zone, context) if zone_counts[k] and not is_garbled[k] else np.nan
            for k, zone in enumerate(zones)
        ]
    )[zone_codes]

    minutes = (np.nan_to_num(days) * 1440 + hour * 60 + minute - np.nan_to_num(offsets)).astype(np.int64)
    timestamps = minutes * MINUTE + second * SECOND + parse_group("fraction", 9)
    return ParsedTimes(timestamps[text_codes], is_valid[text_codes], ~np.isnan(offsets)[text_codes])


def _normalize_time_text(text: str) -> str:
    return re.sub(*_COMPACT_ISO_SUBSTITUTION, " ".join(text.split()))


def _is_garbled_zone(zone: str, context: ParseContext) -> bool:
    """Whether the letters after a time of day are neither a known zone nor shaped like one."""
    is_abbreviation = zone in _ZONE_OFFSET_HOURS or re.fullmatch(r"[A-Z]{2,3}T|MSK", zone)
    return zone.isalpha() and not is_abbreviation and context.options.timezone is None


def _parse_utc_offset(zone: str, context: ParseContext) -> float:
    """Return the offset in minutes east of UTC, or NaN for local time."""
    if match := re.search(r"([-+])(\d{1,2}?):?(\d\d)?$", zone):
        return int(f"{match[1]}1") * (60 * int(match[2]) + int(match[3] or 0))
    if zone and zone not in _ZONE_OFFSET_HOURS and context.options.timezone is None:
        raise InputError(
            f"the zone {zone!r} of its timestamps is not unique. Add --timezone, such as Europe/London."
        )
    return _ZONE_OFFSET_HOURS.get(zone, np.nan) * (HOUR // MINUTE)


def _split_date(text: str) -> tuple[int, int, int, bool] | None:
    """Return the year, month and day, assuming day before month, and whether that order is ambiguous."""
    if len(text) == 8 and text.isdecimal():
        text = f"{text[:4]}-{text[4:6]}-{text[6:]}"
    if not (match := _DATE.fullmatch(re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", normalize_name(text)))):
        return None
    first, middle, last = match.groups()
    if not first.isdecimal():
        first, middle = middle, first
    month = (
        int(middle)
        if middle.isdecimal()
        else _MONTH_BY_PREFIX.get(middle[:4], _MONTH_BY_PREFIX.get(middle[:3]))
    )
    if month is None or not first.isdecimal() or month > 31:
        return None
    if len(first) == 4:
        return (int(first), month, int(last), False) if len(last) <= 2 else None
    return (
        (int(last), month, int(first), middle.isdecimal())
        if len(first) <= 2 and len(last) in (2, 4)
        else None
    )


def _parse_dates(texts: list[str], row_counts: Ints, context: ParseContext) -> Floats:
    """Return days since 1970, or NaN, for distinct dates that occur in `row_counts` rows each.

    The order of day and month is `context.options.dayfirst`, or else inferred from the dates.
    """
    dates = [_split_date(text) for text in texts]

    def compute_days(*order: int) -> Floats:
        return np.array([_to_epoch_days(*(parts[i] for i in order)) if parts else np.nan for parts in dates])

    day_first = compute_days(0, 1, 2)
    is_ambiguous = np.array([bool(parts and parts[3]) for parts in dates])
    if not is_ambiguous.any():
        return day_first
    month_first, year_first = np.where(is_ambiguous, compute_days(0, 2, 1), day_first), compute_days(2, 1, 0)
    is_reliable = is_ambiguous & (
        (row_counts > 1) | (row_counts[is_ambiguous].max() < _COMMON_DATE_ROW_COUNT)
    )
    if not context.options.dayfirst and 20 * np.ptp(year_first[is_reliable]) < np.ptp(day_first[is_reliable]):
        return np.where(is_ambiguous, year_first, day_first)  # 25-01-31, 25-02-01: the last number is the day

    dayfirst = context.options.dayfirst
    if dayfirst is None:
        if context.dialect.dayfirst is None:
            context.dialect.dayfirst = _infer_dayfirst(texts, row_counts, day_first, month_first, context)
        dayfirst = context.dialect.dayfirst
    if dayfirst is None:
        if (is_unresolved := np.abs(day_first - month_first) > 0).any():
            raise AmbiguousDatesError(
                f"the date {texts[is_unresolved.argmax()]!r} could have the day or the month first, and no "
                "other date settles it. Add --dayfirst or --monthfirst."
            )
        return np.where(np.isnan(day_first), month_first, day_first)
    context.format_details["Dates"] = "day first" if dayfirst else "month first"
    return day_first if dayfirst else month_first


def _infer_dayfirst(
    texts: list[str], row_counts: Ints, day_first: Floats, month_first: Floats, context: ParseContext
) -> bool | None:
    """Return the order shown by the dates that are valid in only one order, or None if they show none."""
    only_day = np.isnan(month_first) & ~np.isnan(day_first)
    only_month = np.isnan(day_first) & ~np.isnan(month_first)
    day_count, month_count = int(row_counts[only_day].sum()), int(row_counts[only_month].sum())
    minority, majority = sorted([day_count, month_count])
    if not majority:
        return None
    if minority == majority or minority > max(1, 0.05 * row_counts.sum()):
        day_example, month_example = texts[only_day.argmax()], texts[only_month.argmax()]
        raise AmbiguousDatesError(
            f"{day_example!r} has the day first and {month_example!r} the month. "
            "Write all dates in one order."
        )
    dayfirst = day_count > month_count
    if majority > 1:
        return dayfirst
    # A single row may be mistyped. It counts if its order gives the narrower date range, or if it is today's.
    days, other_days = (day_first, month_first) if dayfirst else (month_first, day_first)
    is_today = context.is_live and abs(days[only_day | only_month][0] - time_ns() // DAY) <= 1
    days, other_days = days[~np.isnan(days)], other_days[~np.isnan(other_days)]
    return dayfirst if is_today or not len(other_days) or np.ptp(days) <= np.ptp(other_days) + 1 else None


def _to_epoch_days(year: int, month: int, day: int) -> float:
    """Return days since 1970, or NaN for an invalid date. A two-digit year is in 1970 to 2069."""
    year += 0 if year > 99 else 2000 if year < 70 else 1900
    try:
        return (date(year, month, day) - date(1970, 1, 1)).days if 1950 < year < 2199 else np.nan
    except ValueError:
        return np.nan
