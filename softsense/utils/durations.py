"""The parser and formatter of durations. A duration is a count of nanoseconds."""

import re

from softsense.errors import InputError

SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_UNITS = {
    SECOND // 1000: "ms millisecond",
    SECOND: "s sec second",
    MINUTE: "min m minute",
    HOUR: "h hr hour",
    DAY: "d day",
    7 * DAY: "w week",
}
_NANOSECONDS_BY_UNIT = {
    name + end: unit_length
    for unit_length, names in _UNITS.items()
    for name in names.split()
    for end in ("s", "")
}
_NANOSECONDS_BY_UNIT["ms"] = SECOND // 1000
_TERM = r"(\d+(?:[.,]\d+)?|^[.,]\d+)\s*([a-z]+)\s*"
_MAX_TEXT_LENGTH = 100


def parse_duration(text: str, *, is_long_term: bool = False) -> int:
    """Return the duration in `text`.

    `is_long_term` marks a setting that is often months long, so that "6m" is as ambiguous as "6M".

    >>> parse_duration("1h 30min") // MINUTE
    90
    """
    spelling = text.strip().lower()
    if spelling == "0":
        return 0
    is_valid = len(spelling) <= _MAX_TEXT_LENGTH and re.fullmatch(f"(?:{_TERM})+", spelling)
    terms = re.findall(_TERM, spelling) if is_valid else []
    if not terms or any(unit not in _NANOSECONDS_BY_UNIT for _, unit in terms):
        raise InputError(
            f"{text[:_MAX_TEXT_LENGTH]!r} is not a length of time. Give a number and a unit: 30s, 5min, 2h, "
            "1w or 180d."
        )
    # Before seconds or after hours, as in 1H30M, it can only be minutes.
    has_clock_unit = any(_NANOSECONDS_BY_UNIT[unit] in (HOUR, SECOND) for _, unit in terms)
    month_pattern = "(M[Ss]?|m)" if is_long_term else "M[Ss]?"
    if not has_clock_unit and re.search(rf"(?<![A-Za-z]){month_pattern}(?![A-Za-z])", text):
        raise InputError(f"{text!r} could mean minutes or months. Write it like 6min, or 180d.")
    for number, unit in terms:
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", number):
            whole, fraction = re.split("[.,]", number)
            raise InputError(
                f"{text!r} has a mark that could separate thousands or decimals. "
                f"Write {whole}{fraction}{unit} or {whole}.{fraction}0{unit}."
            )
    length = sum(float(number.replace(",", ".")) * _NANOSECONDS_BY_UNIT[unit] for number, unit in terms)
    if length > 36500 * DAY:
        raise InputError(f"{text!r} is more than 100 years. Give a shorter time.")
    return round(length)


def format_duration(length: int) -> str:
    """Return `length` in the largest unit that suits it.

    >>> format_duration(2 * HOUR), format_duration(90 * SECOND), format_duration(100_000 * SECOND)
    ('2 h', '90 s', '27.8 h')
    """
    for unit_length, unit in (DAY, "d"), (HOUR, "h"), (MINUTE, "min"), (SECOND, "s"):
        if abs(length) >= 2 * unit_length or abs(length) == unit_length:
            return f"{round(length / unit_length, 1):g} {unit}"
    return f"{length / SECOND:g} s"
