"""Decodes CSV and other delimited text, and splits it into a sheet of text cells."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from charset_normalizer import from_bytes

from softsense.connectors.files.limits import MAX_LINE_BYTES, check_shape
from softsense.errors import InputError
from softsense.tables.cells.numbers import is_number
from softsense.tables.layout.headers import MAX_HEAD_ROW_COUNT, Sheet
from softsense.tables.parse_context import ParseContext
from softsense.tables.table import strip_cell
from softsense.tables.times.dates import is_date, is_time_of_day

SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}

# Unicode and Western Windows only. With more code pages, the few letters of a header mislead the detection.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_SEPARATING_SPACES = re.compile(rb"(?m)(?<!^)(?<! )(?: {2,}| (?!\d\d?:\d\d|[AP]M\b))(?=\S)")


def to_utf8(data: bytes, context: ParseContext) -> bytes:
    """Detect the encoding of `data`, record it in `context.dialect`, and return the text in UTF-8."""
    if context.dialect.encoding:  # a followed file, whose earlier lines determined it
        return data.decode(context.dialect.encoding, "replace").encode()
    detected = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1).best()
    if context.head_line_count and (
        detected is None or detected.encoding not in ("ascii", "utf_8", "cp1252")
    ):
        return data.decode(errors="replace").encode()  # a corrupt line after lines of ASCII
    if detected is None:
        raise InputError(
            "it is not Unicode or Western text, a workbook or Parquet. Save it as CSV in UTF-8, or as xlsx."
        )
    if detected.encoding != "ascii":
        context.dialect.encoding = context.format_details["Encoding"] = detected.encoding
    return data if detected.encoding in ("ascii", "utf_8") else detected.output()


def parse_delimited(text: bytes, context: ParseContext) -> Sheet:
    """Split UTF-8 `text` into cells. `csv` parses the head, where titles make rows ragged; Arrow the body."""
    if not re.search(rb"[\r\n]", text[:MAX_LINE_BYTES]) and len(text) > MAX_LINE_BYTES:
        raise InputError(f"its first line is longer than {MAX_LINE_BYTES / 1e6:g} MB. Is it a CSV file?")
    separator = context.dialect.separator = context.dialect.separator or _detect_separator(text)
    context.format_details["Format"] = f"text separated by {SEPARATOR_NAMES[separator]}"
    is_space_separated = separator == " "
    if is_space_separated:
        text, separator = _SEPARATING_SPACES.sub(b"\t", text), "\t"
    head_rows, body_offset = _parse_head(text, separator)
    column_count = max(map(len, head_rows), default=0)
    check_shape(len(head_rows), column_count)
    sheet = build_sheet(head_rows, column_count)
    if body_offset < len(text):
        lengths = sheet.row_lengths[MAX_HEAD_ROW_COUNT // 2 :]
        modal_length = int(np.bincount(lengths[lengths > 0]).argmax()) if lengths.any() else column_count
        sheet = _join_sheets([sheet, _parse_body(text, body_offset, separator, max(modal_length, 1))])
    if is_space_separated and len(set(sheet.row_lengths[sheet.row_lengths > 0])) > 1:
        sheet = _clear_ragged_rows(sheet, context)
    _check_quotes_closed(text, sheet, separator)
    return _drop_truncated_line(text, sheet, context)


def build_sheet(rows: Sequence[Sequence[str]], min_column_count: int = 0) -> Sheet:
    columns = [
        pa.chunked_array([[cell or None for cell in cells]], pa.string()) for cells in zip_longest(*rows)
    ]
    return _add_null_columns(Sheet(columns, np.array([len(row) for row in rows], np.int64)), min_column_count)


def _detect_separator(text: bytes) -> str:
    """Return the separator that yields the most cells that are numbers or times."""
    has_short_lines = text.count(b"\n", 0, 100_000) > 30
    lines = text[: 100_000 if has_short_lines else MAX_LINE_BYTES].splitlines()[: MAX_HEAD_ROW_COUNT // 2]

    def score_separator(separator: str) -> float:
        rows = (
            next(csv.reader([line[:1000].decode(errors="replace")], delimiter=separator), [])
            for line in lines[-20:]
        )
        cells = [cell for row in rows for raw_cell in row if (cell := strip_cell(raw_cell))]
        parsable_count = sum(is_number(cell) or is_date(cell) or is_time_of_day(cell) for cell in cells)
        return parsable_count**2 / (len(cells) + 1)

    candidates = [
        separator
        for separator in SEPARATOR_NAMES
        if separator != " " and any(separator.encode() in line for line in lines)
    ]
    if not candidates:
        return " " if score_separator(" ") > score_separator(",") else ","
    return candidates[0] if len(candidates) == 1 else max(candidates, key=score_separator)


def _parse_head(text: bytes, separator: str) -> tuple[list[list[str]], int]:
    """Return the first `MAX_HEAD_ROW_COUNT` rows, and the byte offset at which they end."""
    end_offset = 0

    def iter_lines() -> Iterator[str]:
        nonlocal end_offset
        for line in _LINE.finditer(text):
            end_offset = line.end()
            yield line[0].decode(errors="replace").lstrip("\ufeff")

    try:
        rows = list(
            islice(csv.reader(iter_lines(), delimiter=separator, skipinitialspace=True), MAX_HEAD_ROW_COUNT)
        )
    except csv.Error:
        raise InputError(
            "a cell never ends. Look for a quote that is not closed, and save it as CSV again."
        ) from None
    return rows, end_offset


def _parse_body(text: bytes, offset: int, separator: str, column_count: int) -> Sheet:
    """Parse `text` from `offset` with Arrow. Rows without `column_count` cells are parsed with `csv`."""
    names = [str(k) for k in range(column_count)]
    ragged_lines: dict[int, str] = {}  # by row number, from 1

    def collect_ragged_line(row: pa.csv.InvalidRow) -> str:
        ragged_lines[row.number] = row.text
        return "skip"

    def read_table(is_strict: bool) -> pa.Table:
        return pa.csv.read_csv(
            pa.BufferReader(pa.py_buffer(text).slice(offset)),
            pa.csv.ReadOptions(column_names=names, use_threads=is_strict, block_size=4 * MAX_LINE_BYTES),
            pa.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=text.find(b'"', offset) >= 0,
                ignore_empty_lines=False,
                invalid_row_handler=None if is_strict else collect_ragged_line,
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )

    try:
        try:
            table = read_table(is_strict=True)
        except pa.ArrowInvalid:
            table = read_table(is_strict=False)  # Arrow reports row numbers only when single-threaded
        ragged_rows = [
            next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            for line in ragged_lines.values()
        ]
    except pa.ArrowInvalid, csv.Error:
        raise InputError(
            "a row cannot be read. Look for a quote that is not closed, and save it as CSV again."
        ) from None
    sheet = Sheet(table.columns, np.full(len(table), column_count))
    if not ragged_rows:
        return sheet
    check_shape(len(table) + len(ragged_rows), max(map(len, ragged_rows)))
    sheet = _join_sheets([sheet, build_sheet(ragged_rows)])
    ragged_indices = np.array(list(ragged_lines)) - 1
    if ragged_indices[0] == len(table):  # a footer, which is already in order
        return sheet
    ranks = np.arange(len(ragged_indices))
    order = np.insert(np.arange(len(table)), ragged_indices - ranks, len(table) + ranks)
    return Sheet([column.take(order) for column in sheet.columns], sheet.row_lengths[order])


def _add_null_columns(sheet: Sheet, column_count: int) -> Sheet:
    """Return `sheet` with at least `column_count` columns."""
    added_count = column_count - len(sheet.columns)
    if added_count <= 0:
        return sheet
    null_column = pa.chunked_array([pa.nulls(len(sheet.row_lengths), pa.string())])
    return Sheet(sheet.columns + [null_column] * added_count, sheet.row_lengths)


def _join_sheets(sheets: list[Sheet]) -> Sheet:
    """Concatenate the rows of `sheets`."""
    column_count = max(len(sheet.columns) for sheet in sheets)
    column_parts = zip(*(_add_null_columns(sheet, column_count).columns for sheet in sheets), strict=True)
    columns = [
        pa.chunked_array([chunk for part in parts for chunk in part.chunks], pa.string())
        for parts in column_parts
    ]
    return Sheet(columns, np.concatenate([sheet.row_lengths for sheet in sheets]))


def _clear_ragged_rows(sheet: Sheet, context: ParseContext) -> Sheet:
    """Empty the space-separated rows whose length differs from the header's: their columns are unknown."""
    if not context.is_live:
        raise InputError("spaces separate its cells, but rows differ in length. Save it with commas or tabs.")
    lengths = sheet.row_lengths
    is_ragged = (lengths > 0) & (lengths != lengths[lengths > 0][0])
    context.record_dropped_rows(
        np.flatnonzero(is_ragged) + 1, len(is_ragged), "another cell count than the header", ""
    )
    columns = [pc.if_else(pa.array(is_ragged), None, column) for column in sheet.columns]
    return Sheet(columns, np.where(is_ragged, 0, lengths))


def _check_quotes_closed(text: bytes, sheet: Sheet, separator: str) -> None:
    """Raise `InputError` if a cell contains whole rows, which an unclosed quote causes without any error."""
    if b'"' not in text or text.count(b"\n") <= len(sheet.row_lengths) - (not text.endswith(b"\n")):
        return
    embedded_row = rf"\n([^\n]*[{separator}]){{{min(max(len(sheet.columns) - 1, 1), 5)}}}"
    for column in sheet.columns:
        row_index = pc.index(pc.match_substring_regex(column, embedded_row), True).as_py()
        if row_index >= 0:
            raise InputError(f"a quote on line {row_index + 1} is not closed. Remove it, or add the other.")


def _drop_truncated_line(text: bytes, sheet: Sheet, context: ParseContext) -> Sheet:
    """Drop a short last line without a line end, since a truncated file may end inside a number."""
    lengths = sheet.row_lengths
    if len(lengths) < 3 or text.endswith((b"\n", b"\r")) or not 1 < lengths[-1] < min(lengths[-3:-1]):
        return sheet
    context.notes.append(f"left out line {len(lengths)}, the last, which is not complete")
    return Sheet([column[:-1] for column in sheet.columns], lengths[:-1])
