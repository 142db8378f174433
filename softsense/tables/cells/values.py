"""Converts one tag's parsed cells to numbers, or to the texts of a digital state. NaN is a bad value."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd

from softsense.tables.cells.numbers import (
    EMPTY_CODE,
    NUMBER_CODE,
    ParsedCells,
    is_empty_marker,
    parse_lab_value,
)
from softsense.tables.options import TagSchema, normalize_name
from softsense.tables.parse_context import ParseContext
from softsense.tables.samples import TagValues
from softsense.tables.vocabulary import is_bad_value_text, normalize_keyword
from softsense.utils.arrays import Bools, Floats

MAX_STATE_COUNT = 50  # a column with more distinct texts holds comments or identifiers


class ValueConverter:
    """Converts cells to values. `schema` says which of its tags are digital; for others that is inferred."""

    def __init__(self, context: ParseContext, schema: TagSchema | None) -> None:
        self.context = context
        self.is_digital_by_tag = (
            {normalize_name(tag): tag in schema.levels for tag in schema.tags} if schema else {}
        )
        self.targets = context.normalized_requested_names - self.is_digital_by_tag.keys()
        self.missing_markers = {normalize_name(text) for text in context.options.missing}
        self.free_text_tags: list[str] = []

    def convert_cells(self, tag: str, cells: ParsedCells, good_mask: Bools | None) -> TagValues | None:
        """Return the values of `tag`, or None if its cells are free text. Invalid cells are counted."""
        invalid_counts = self.context.invalid_cell_counts
        if good_mask is not None and not good_mask.all():
            invalid_counts[tag]["bad quality"] += int((~good_mask).sum())
            codes = np.where(good_mask, cells.get_codes(), EMPTY_CODE).astype(np.int32)
            cells = ParsedCells(np.where(good_mask, cells.numbers, np.nan), codes, cells.texts)
        if cells.codes is None or not (cells.texts or self.is_digital_by_tag.get(normalize_name(tag))):
            return cells.numbers
        is_numeric = ~np.isnan(cells.numbers)
        text_counts = _count_texts(cells[~is_numeric])
        if normalize_name(tag) in self.targets and (limits := self._find_detection_limits(text_counts)):
            invalid_counts[tag].update({text: n for text, n in text_counts.items() if text not in limits})
            return np.where(is_numeric, cells.numbers, _map_texts(cells, limits))
        state_counts = Counter(
            {text: n for text, n in text_counts.items() if self._is_possible_state(tag, text)}
        )
        is_digital = self.is_digital_by_tag.get(normalize_name(tag))
        if is_digital is None:
            # An analog tag that is faulty most of the time still has many distinct numbers.
            numbers = cells.numbers[is_numeric]
            is_digital = state_counts.total() > len(numbers) and len(pd.unique(numbers)) <= 2 * len(
                state_counts
            )
            if is_digital and len(state_counts) > min(MAX_STATE_COUNT, max(5, state_counts.total() / 2)):
                self.free_text_tags.append(tag)
                return None
        invalid_counts[tag] += text_counts - state_counts if is_digital else text_counts
        if is_digital:
            return _to_state_texts(cells, state_counts)
        return self._drop_other_units(tag, cells, _count_texts(cells[is_numeric]))

    def _find_detection_limits(self, texts: Iterable[str]) -> dict[str, str]:
        """Map each text such as "< 0,05" to its canonical form, "<0.05"."""
        parsed = {text: parse_lab_value(text, self.context) for text in texts}
        return {text: f"{result[0]}{result[1]!r}" for text, result in parsed.items() if result and result[0]}

    def _is_possible_state(self, tag: str, text: str) -> bool:
        if is_empty_marker(text) or normalize_name(text) in self.missing_markers:
            return False
        return not is_bad_value_text(text) or (
            normalize_keyword(text) == "bad" and normalize_name(tag) in self.targets
        )

    def _drop_other_units(self, tag: str, cells: ParsedCells, unit_counts: Counter[str]) -> Floats:
        """Return the numbers, with NaN outside the tag's main unit: dashboards rescale, as from kW to MW."""
        if not unit_counts:
            return cells.numbers
        main_unit = self.context.dialect.cell_units.setdefault(tag, unit_counts.most_common(1)[0][0])
        self.context.invalid_cell_counts[tag].update(
            {f"in {unit}": n for unit, n in unit_counts.items() if unit != main_unit}
        )
        is_usable = cells.map_codes(
            [text == main_unit for text in cells.texts], for_number=True, for_empty=True
        )
        return np.where(is_usable, cells.numbers, np.nan)


def map_canonical_spellings(texts: Iterable[str]) -> dict[str, str]:
    """Map each text to the first that differs from it only in case, whitespace or a trailing full stop.

    >>> map_canonical_spellings(["Run.", "RUN", "run"])
    {'RUN': 'RUN', 'run': 'RUN', 'Run.': 'RUN'}
    """
    canonical_texts: dict[str, str] = {}
    ordered_texts = sorted(texts, key=lambda text: text.endswith("."))
    return {
        text: canonical_texts.setdefault(normalize_name(text).rstrip("."), text) for text in ordered_texts
    }


def _count_texts(cells: ParsedCells) -> Counter[str]:
    codes = cells.get_codes()
    unique_codes, counts = np.unique(codes[codes >= 0], return_counts=True)
    return Counter({cells.texts[code]: int(n) for code, n in zip(unique_codes, counts, strict=True)})


def _to_state_texts(cells: ParsedCells, state_counts: Counter[str]) -> TagValues:
    states = _map_texts(cells, map_canonical_spellings(text for text, _ in state_counts.most_common()))
    is_numeric = cells.get_codes() == NUMBER_CODE
    states[is_numeric] = [f"{value:g}" for value in cells.numbers[is_numeric]]
    return states


def _map_texts(cells: ParsedCells, replacements: dict[str, str]) -> TagValues:
    """Return each cell's entry in `replacements`, and NaN for all other cells."""
    return cells.map_codes([replacements.get(text, np.nan) for text in cells.texts], np.nan, np.nan, object)
