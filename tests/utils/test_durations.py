import pytest

from softsense.errors import InputError
from softsense.utils.durations import DAY, HOUR, MINUTE, SECOND, parse_duration


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5m", 5 * MINUTE),
        ("5 Min", 5 * MINUTE),
        ("1H30M", 90 * MINUTE),
        ("1,5h", 90 * MINUTE),
        (".5d", 12 * HOUR),
        ("0.250s", SECOND // 4),
        ("1000d", 1000 * DAY),
    ],
)
def test_unambiguous_durations(text, expected):
    assert parse_duration(text) == expected


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("6M", "6min, or 180d"),
        ("6 MS", "6min, or 180d"),
        ("1M 15d", "6min, or 180d"),
        ("1,000d", "1000d or 1.0000d"),
        ("1.095 days", "1095days or 1.0950days"),
        ("1h,30min", "a number and a unit"),
        ("1 000d", "a number and a unit"),
        ("6 months", "180d"),
        ("1s" * 50 + "?1d", "a number and a unit"),
    ],
)
def test_ambiguous_durations_are_refused(text, remedy):
    with pytest.raises(InputError, match=remedy):
        parse_duration(text)


def test_a_long_term_setting_refuses_a_lowercase_m():
    assert parse_duration("6min", is_long_term=True) == 6 * MINUTE
    with pytest.raises(InputError, match="minutes or months"):
        parse_duration("6m", is_long_term=True)
