"""Formats numbers, lists and timestamps for messages."""

import math
from collections.abc import Iterable, Sequence

from softsense.utils.timestamps import to_datetime


def format_number(value: float, contrast: float | None = None) -> str:
    """Return three significant digits, or enough more to show two digits of the difference `contrast`.

    >>> format_number(83.1234, 3.7), format_number(2705.234, 0.31)
    ('83.1', '2705.23')
    >>> format_number(0.00012345), format_number(-9999.0)
    ('0.000123', '-9999')
    """
    if not 1e-6 < abs(value) < 1e15:
        return f"{value:.3g}"
    decimals = 2 - math.floor(math.log10(abs(value)))
    if contrast:
        decimals = min(max(decimals, 1 - math.floor(math.log10(abs(contrast)))), decimals + 9)
    return f"{value:.{max(decimals, 0)}f}"


def format_list(names: Sequence[str], max_count: int = 4) -> str:
    """Join `names` with commas and "and", counting those beyond `max_count`.

    >>> format_list("abc"), format_list("abcdefg")
    ('a, b and c', 'a, b, c, d and 3 more')
    """
    shown = (
        list(names) if len(names) <= max_count + 1 else [*names[:max_count], f"{len(names) - max_count} more"]
    )
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def format_timestamp(time: int) -> str:
    return to_datetime(time).strftime("%Y-%m-%d %H:%M UTC")


def format_quoted(names: Iterable[object], max_count: int = 5) -> str:
    """Quote and truncate names from the user's input, counting those beyond `max_count`.

    >>> format_quoted("abc", 2)
    "'a', 'b' and 1 more"
    """
    shown = [repr(str(name)[:60]) for name in names]
    return ", ".join(shown[:max_count]) + (
        f" and {len(shown) - max_count} more" if len(shown) > max_count else ""
    )


def format_install_hint(name: str) -> str:
    """Return the remedy for a missing extra."""
    return f'In the clone of softsense, run pip install ".[{name}]".'
