"""Parses cells as numbers. Any other cell is kept as text, and digits are never extracted from it."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from softsense.errors import InputError
from softsense.tables.options import normalize_name
from softsense.tables.parse_context import ParseContext
from softsense.tables.table import (
    Column,
    encode_column,
    get_filled_mask,
    is_text_column,
    sample_cells,
    strip_cell,
)
from softsense.tables.vocabulary import EMPTY_MARKERS, is_unit
from softsense.utils.arrays import Bools, Floats, Ints

type Qualifier = Literal["", "<", ">"]

NUMBER_CODE, EMPTY_CODE = -1, -2  # in `ParsedCells.codes`
MAX_MAGNITUDE = 1e30  # historians write values this large for "no value"
QUALIFIERS: dict[str, Qualifier] = {"<": "<", "≤": "<", "<=": "<", ">": ">", "≥": ">", ">=": ">"}

_EXPONENT = r"(?:[eE][-+]?\d+)?"
_POINT_NUMBER = re.compile(rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[, ']\d{{3}})+)(?:\.\d*)?|\.\d+){_EXPONENT}")
_COMMA_NUMBER = re.compile(rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[. ']\d{{3}})+)(?:,\d*)?|,\d+){_EXPONENT}")
_NUMBER_WITH_UNIT = re.compile(r"(.*\d)(?: (\D.*)|([%°].*))")
_PLAIN_NUMBER_BY_MARK = {mark: rf"^ *-?\d+(\{mark}\d+)?{_EXPONENT} *$" for mark in ".,"}
_LAB_VALUE = re.compile(r"(?i:detected,? but )?(?P<sign>[<>≤≥]?)=? ?(?P<number>.*?)(?: [HL]{1,2}| ?\*)?")
_TYPOGRAPHIC_TO_ASCII = str.maketrans("\u2212\u2013\u2019", "--'")


@dataclass(frozen=True)
class ParsedCells:
    """A parsed column. Each of `codes` is an index into `texts`, `NUMBER_CODE` or `EMPTY_CODE`.

    If a cell has both a number and a text, the text is its unit.
    """

    numbers: Floats
    codes: NDArray[np.int32] | None = None  # None: every cell is a number
    texts: tuple[str, ...] = ()

    def __getitem__(self, rows: Ints | Bools | slice) -> ParsedCells:
        return ParsedCells(self.numbers[rows], None if self.codes is None else self.codes[rows], self.texts)

    def get_codes(self) -> NDArray[np.int32]:
        return np.full(len(self.numbers), NUMBER_CODE, np.int32) if self.codes is None else self.codes

    def map_codes(
        self, for_texts: list[Any], for_number: object, for_empty: object, dtype: type = bool
    ) -> NDArray[Any]:
        """Return for each cell `for_number`, `for_empty`, or the item of `for_texts` for its text."""
        mapped: NDArray[Any] = np.array([*for_texts, for_empty, for_number], dtype)[self.get_codes()]
        return mapped


def parse_number_candidates(text: str) -> tuple[float | None, float | None]:
    """Return the value of `text` with a decimal point and with a decimal comma, or None where invalid.

    >>> [parse_number_candidates(text) for text in ("1,234", "1.234,5", "(2)", "about 2")]
    [(1234.0, 1.234), (None, 1234.5), (-2.0, -2.0), (None, None)]
    """
    if len(text) > 60:
        return None, None
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHIC_TO_ASCII)
    text = text.removeprefix("'")
    if text.endswith("-"):
        text = f"-{text[:-1]}"
    elif text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    ungrouped = text.replace(" ", "").replace("'", "")
    return (
        float(ungrouped.replace(",", "")) if _POINT_NUMBER.fullmatch(text) else None,
        float(ungrouped.replace(".", "").replace(",", ".")) if _COMMA_NUMBER.fullmatch(text) else None,
    )


def is_number(text: str) -> bool:
    """Whether `text` is a number with either decimal mark, and optionally a unit."""
    return bool(_POINT_NUMBER.fullmatch(text)) or parse_number_candidates(split_unit(text)[0]) != (None, None)


def is_empty_marker(text: str) -> bool:
    return normalize_name(text) in EMPTY_MARKERS


def split_unit(text: str) -> tuple[str, str]:
    """Split "1.5 kW" into "1.5" and "kW". Text without a recognized unit is returned whole, with ""."""
    match = _NUMBER_WITH_UNIT.fullmatch(text.replace("\xa0", " ")) if len(text) < 60 else None
    unit = match and (match[2] or match[3])
    return (strip_cell(match[1]), unit) if match and unit and is_unit(unit) else (text, "")


def parse_number(text: str, context: ParseContext) -> float | None:
    """Return the value of `text`, or None. Raise if it depends on a decimal mark that is not known."""
    point_value, comma_value = parse_number_candidates(text)
    if point_value is None or comma_value is None or point_value == comma_value:
        return comma_value if point_value is None else point_value
    mark = context.dialect.decimal or ("point" if "." in text else None)
    if mark is None and context.dialect.separator != ";":
        raise InputError(
            f"{text!r} could mean {comma_value:g} or {point_value:g}, and the other numbers do not settle "
            "it. Add --decimal comma or --decimal point."
        )
    return point_value if mark == "point" else comma_value


def parse_lab_value(text: str, context: ParseContext) -> tuple[Qualifier, float] | None:
    """Return the qualifier and number of a result such as "< 0.05", or None if it is not numeric."""
    match = _LAB_VALUE.fullmatch(text)
    value = parse_number(split_unit(match["number"])[0], context) if match else None
    if match is None or value is None or abs(value) >= MAX_MAGNITUDE:
        return None
    return QUALIFIERS.get(match["sign"], ""), value


def infer_decimal_mark(columns: list[Column], context: ParseContext) -> None:
    """Set `context.dialect.decimal` from the cells that are valid with only one decimal mark."""
    dialect = context.dialect
    if dialect.decimal is not None:
        return
    text_columns = [column for column in columns if is_text_column(column)]
    for sample_size in 400 // (len(text_columns) + 1) + 5, 2000:
        cells = {
            split_unit(cell.lstrip("<>= "))[0]
            for column in text_columns
            for cell in sample_cells(column, sample_size)
        }
        candidates = [parse_number_candidates(cell) for cell in cells]
        marks = {
            "comma" if point is None else "point"
            for point, comma in candidates
            if (point is None) != (comma is None)
        }
        if marks or all(point == comma for point, comma in candidates):
            break
    dialect.decimal = marks.pop() if len(marks) == 1 else context.options.decimal
    if dialect.decimal is None and any(point != comma for point, comma in candidates):
        dialect.decimal, context.is_decimal_assumed = _get_default_decimal(cells, context), True
    if dialect.decimal == "comma":
        context.format_details["Numbers"] = "decimal comma"


def parse_cells(column: Column, context: ParseContext, out: Floats | None = None) -> ParsedCells:
    """Parse `column`, writing its numbers to `out` if that is given.

    Numbers in `context.options.missing`, and those not below `MAX_MAGNITUDE`, become texts.
    """
    text_codes: dict[str, int] = {}
    chunks = [_parse_chunk(chunk, context, text_codes) for chunk in column.chunks] or [
        ParsedCells(np.empty(0))
    ]
    numbers = np.concatenate([chunk.numbers for chunk in chunks], out=out)
    is_all_numeric = all(chunk.codes is None for chunk in chunks)
    codes = None if is_all_numeric else np.concatenate([chunk.get_codes() for chunk in chunks])

    missing_values = [
        value
        for text in context.options.missing
        for value in parse_number_candidates(text.strip())
        if value is not None
    ]
    if len(numbers) and (
        missing_values or not -MAX_MAGNITUDE < numbers.min() <= numbers.max() < MAX_MAGNITUDE
    ):
        codes = ParsedCells(numbers, codes).get_codes()
        bad_rows = np.flatnonzero(~(np.abs(numbers) < MAX_MAGNITUDE) | np.isin(numbers, missing_values))
        # Exclude the cells that are already text or empty.
        bad_rows = bad_rows[(codes[bad_rows] == NUMBER_CODE) | ~np.isnan(numbers[bad_rows])]
        bad_values, inverse = np.unique(numbers[bad_rows], return_inverse=True)
        bad_texts = ["NaN" if np.isnan(value) else f"{value:g}" for value in bad_values]
        bad_codes = [text_codes.setdefault(text, len(text_codes)) for text in bad_texts]
        codes[bad_rows] = np.array(bad_codes, np.int32)[inverse]
        numbers[bad_rows] = np.nan
    return ParsedCells(numbers, codes, tuple(text_codes))


def to_floats(chunk: pa.Array | Column, has_decimal_comma: bool) -> Floats:
    """Cast `chunk` with Arrow. Raises `ArrowInvalid` unless every cell is a plain number or empty."""
    cells = pc.replace_substring(chunk, ",", ".") if has_decimal_comma else chunk
    return np.asarray(cells if cells.type == pa.float64() else cells.cast(pa.float64(), safe=False))


def _get_default_decimal(cells: set[str], context: ParseContext) -> str | None:
    """Return the mark for ambiguous cells such as 1.234 or 1,234. Comma-separated text has decimal points."""
    default, has_comma = context.options.default_decimal, any("," in cell for cell in cells)
    if has_comma or (default and context.dialect.separator != ","):
        return default
    return "point"


def _parse_chunk(chunk: pa.Array, context: ParseContext, text_codes: dict[str, int]) -> ParsedCells:
    """Parse one chunk of a column, and add its new texts to `text_codes`."""
    has_decimal_comma = is_text_column(chunk) and context.dialect.decimal == "comma"
    if not (has_decimal_comma and pc.any(pc.match_substring(chunk, ".")).as_py()):
        with suppress(pa.ArrowInvalid):
            if is_text_column(chunk) and len(chunk) > 1000:
                to_floats(chunk[:10], has_decimal_comma)  # Arrow is slow to fail on a long column of text
            numbers = to_floats(chunk, has_decimal_comma)
            if not chunk.null_count:
                return ParsedCells(numbers)
            return ParsedCells(
                numbers, np.where(get_filled_mask(chunk), np.int32(NUMBER_CODE), np.int32(EMPTY_CODE))
            )

    # Only the cells that are not plain numbers are parsed in Python, and each distinct one only once.
    plain_pattern = _PLAIN_NUMBER_BY_MARK["," if has_decimal_comma else "."]
    is_plain = pc.match_substring_regex(chunk, plain_pattern).fill_null(False)
    numbers, codes = np.full(len(chunk), np.nan), np.full(len(chunk), NUMBER_CODE, np.int32)
    numbers[np.asarray(is_plain)] = to_floats(
        pc.ascii_trim_whitespace(chunk.filter(is_plain)), has_decimal_comma
    )
    inverse, texts = encode_column(pa.chunked_array([chunk.filter(pc.invert(is_plain))]))
    unique_numbers, unique_codes = zip(
        *(_parse_cell(text, context, text_codes) for text in texts), strict=True
    )
    is_other = ~np.asarray(is_plain)
    numbers[is_other], codes[is_other] = np.array(unique_numbers)[inverse], np.array(unique_codes)[inverse]
    return ParsedCells(numbers, codes)


def _parse_cell(text: str, context: ParseContext, text_codes: dict[str, int]) -> tuple[float, int]:
    """Return the number and the code of one cell."""
    if not text:
        return np.nan, EMPTY_CODE
    number_text, unit = split_unit(text)
    value = parse_number(number_text, context)
    if value is None:
        return np.nan, text_codes.setdefault(text, len(text_codes))
    return value, text_codes.setdefault(unit, len(text_codes)) if unit else NUMBER_CODE
