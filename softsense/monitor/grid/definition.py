"""The time grid's period and tags, and the encoding of tag values as floats."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isfinite
from typing import Any

import numpy as np
import pandas as pd

from softsense.tables.options import normalize_name
from softsense.tables.vocabulary import EMPTY_MARKERS, is_bad_value_text
from softsense.utils.arrays import Floats, Ints

UNKNOWN_LEVEL_CODE = -1.0  # of a digital state that did not occur in training
MIN_HOLD_STEPS = 3


@dataclass(frozen=True)
class Grid:
    """A regular time axis, with steps at `origin + k * period`, and the tags that form its columns.

    Times and durations are in nanoseconds. A digital tag is encoded as an index into its `levels`.
    """

    period: int
    origin: int
    tags: list[str]
    levels: dict[str, list[str]] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    has_timestamps: bool = True  # False: the timestamps are synthesized from row numbers
    # How long a sample stays valid if its source samples periodically, and if it reports only on change.
    max_hold: dict[str, int] = field(default_factory=dict)
    max_hold_on_change: dict[str, int] = field(default_factory=dict)

    def select_tags(self, tags: Iterable[str]) -> Grid:
        """Return the same time axis with only `tags`, in their order."""
        tags = list(tags)

        def select_entries[Value](value_by_tag: dict[str, Value]) -> dict[str, Value]:
            return {tag: value_by_tag[tag] for tag in tags if tag in value_by_tag}

        return replace(
            self,
            tags=tags,
            levels=select_entries(self.levels),
            units=select_entries(self.units),
            descriptions=select_entries(self.descriptions),
            max_hold=select_entries(self.max_hold),
            max_hold_on_change=select_entries(self.max_hold_on_change),
        )

    def floor(self, timestamp: int) -> int:
        """Return the last step at or before `timestamp`."""
        return timestamp - (timestamp - self.origin) % self.period

    def ceil(self, timestamp: int) -> int:
        """Return the first step at or after `timestamp`."""
        return timestamp + (self.origin - timestamp) % self.period

    def get_sample_number[Timestamps: (int, Ints)](self, timestamp: Timestamps) -> Timestamps:
        """Return the 1-based row number from which `timestamp` was synthesized."""
        return (timestamp - self.origin) // self.period + 1

    def find_column(self, tag: object) -> int | None:
        """Return the column index of `tag`. Without an exact match, case and whitespace are ignored."""
        column = self._column_by_tag.get(tag)
        return self._column_by_normalized_tag.get(normalize_name(tag)) if column is None else column

    def encode_row(self, values: Mapping[str, Any]) -> Floats:
        """Encode one row in the order of `tags`. Absent or invalid values are NaN; other keys are ignored."""
        cells = {**self._missing_row, **values}
        if len(cells) > len(self.tags):
            for name in list(cells)[len(self.tags) :]:
                cell, column = cells.pop(name), self.find_column(name)
                if column is not None and self.tags[column] not in values:
                    cells[self.tags[column]] = cell
        for tag in self.levels:
            cells[tag] = self.encode_value(tag, cells[tag])
        try:
            row = np.fromiter(cells.values(), float, len(cells))
        except TypeError, ValueError, OverflowError:
            row = np.array([_to_finite_float(cell) for cell in cells.values()])
        np.putmask(row, np.isinf(row), np.nan)
        return row

    def encode_value(self, tag: str, value: Any) -> float:
        """Return `value` as a float, or as a level code if `tag` is digital. An invalid value is NaN."""
        if tag not in self.levels:
            return _to_finite_float(value)
        if pd.isna(value):
            return np.nan
        text = normalize_name(f"{value:g}" if isinstance(value, float) else value)
        if text in self._level_codes[tag]:
            return self._level_codes[tag][text]
        return np.nan if is_bad_value_text(text) or text in EMPTY_MARKERS else UNKNOWN_LEVEL_CODE

    @cached_property
    def _missing_row(self) -> dict[str, Any]:
        return dict.fromkeys(self.tags, np.nan)

    @cached_property
    def _column_by_tag(self) -> dict[object, int]:
        return {tag: column for column, tag in enumerate(self.tags)}

    @cached_property
    def _column_by_normalized_tag(self) -> dict[str, int]:
        return {normalize_name(tag): column for column, tag in enumerate(self.tags)}

    @cached_property
    def _level_codes(self) -> dict[str, dict[str, float]]:
        return {
            tag: {normalize_name(level): float(code) for code, level in enumerate(levels)}
            for tag, levels in self.levels.items()
        }


def _to_finite_float(value: Any) -> float:
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        return np.nan
    return number if isfinite(number) else np.nan
