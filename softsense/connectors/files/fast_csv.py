"""The fast path for a large CSV file whose rows all have the column types of its first rows.

The head is parsed as in any file. Arrow then converts the body directly to numbers and timestamps, in half
the time and memory of parsing it as text. If any cell does not convert, the general path is used.
"""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from softsense.connectors.files.delimited import parse_delimited, to_utf8
from softsense.connectors.files.limits import MAX_LINE_BYTES
from softsense.errors import InputError
from softsense.tables.cells.numbers import infer_decimal_mark, to_floats
from softsense.tables.layout.headers import MAX_HEAD_ROW_COUNT, find_tables
from softsense.tables.parse_context import ParseContext
from softsense.tables.table import Column, RawTable
from softsense.tables.times.dates import infer_iso_type
from softsense.tables.vocabulary import LOCATION_NAMES, TAG_NAMES, normalize_keyword

FAST_PATH_MIN_BYTES = 2 * 10**6


def read_uniform_csv(path: Path, context: ParseContext) -> RawTable | None:
    """Return the file as a typed table, or None, with `context` unchanged, if it needs the general path."""
    trial_context = deepcopy(context)
    with path.open("rb") as file:
        lines = file.readlines(FAST_PATH_MIN_BYTES // 4)[:MAX_HEAD_ROW_COUNT]
    try:
        if b"\0" in (head := b"".join(lines)):
            return None
        sheet = parse_delimited(to_utf8(head, trial_context), trial_context)
        table, *other_tables = find_tables(sheet, trial_context)
        infer_decimal_mark(table.columns, trial_context)
        dialect = trial_context.dialect
        is_decimal_unknown = dialect.decimal is None or trial_context.is_decimal_assumed
        if other_tables or trial_context.notes or len(sheet.row_lengths) != len(lines) or is_decimal_unknown:
            return None
        first_line, has_decimal_comma = int(table.line_numbers[0]), dialect.decimal == "comma"
        column_types = {
            str(k): _infer_column_type(name, column, has_decimal_comma)
            for k, (name, column) in enumerate(zip(table.names, table.columns, strict=True))
        }
        with pa.OSFile(str(path)) as file:
            file.seek(sum(map(len, lines[: first_line - 1])))
            body = pa.csv.read_csv(
                file,
                pa.csv.ReadOptions(column_names=list(column_types), block_size=MAX_LINE_BYTES),
                pa.csv.ParseOptions(delimiter=dialect.separator, ignore_empty_lines=False),
                pa.csv.ConvertOptions(
                    column_types=column_types,
                    null_values=[""],
                    strings_can_be_null=True,
                    decimal_point="," if has_decimal_comma else ".",
                ),
            )
    except InputError, pa.ArrowInvalid:
        return None
    text_columns = [column for column in body.columns if column.type == pa.string()]
    if (
        len(text_columns) == len(column_types)
        or dialect.separator == " "
        or any(map(_has_line_break, text_columns))
    ):
        return None
    context.dialect, context.format_details = dialect, trial_context.format_details
    return replace(table, columns=body.columns, line_numbers=np.arange(first_line, first_line + len(body)))


def _infer_column_type(name: str, head_cells: Column, has_decimal_comma: bool) -> pa.DataType:
    if normalize_keyword(name) in (*TAG_NAMES, *LOCATION_NAMES) or head_cells.null_count == len(head_cells):
        return pa.string()
    try:
        to_floats(head_cells, has_decimal_comma)
    except pa.ArrowInvalid:
        return infer_iso_type(head_cells) or pa.string()
    return pa.float64()


def _has_line_break(column: Column) -> bool:
    """Whether any cell contains a line break, as after an unclosed quote."""
    return any(b"\n" in bytes(chunk.buffers()[2] or b"") for chunk in column.chunks)
