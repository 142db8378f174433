"""Finds the tables in a sheet of cells, among titles, multi-row headers, repeated headers and footers.

The anchor column is the one that best separates data rows from other rows: the time column, if there is one.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from softsense.errors import InputError
from softsense.tables.cells.numbers import is_number
from softsense.tables.options import normalize_name
from softsense.tables.parse_context import ParseContext
from softsense.tables.table import Column, RawTable, get_filled_mask, strip_cell
from softsense.tables.times.dates import is_date
from softsense.tables.vocabulary import (
    DESCRIPTION_NAMES,
    TAG_NAMES,
    TIME_NAMES,
    UNIT_NAMES,
    VALUE_NAMES,
    find_column,
    is_unit,
    normalize_keyword,
)
from softsense.utils.arrays import Bools, Ints

MAX_HEAD_ROW_COUNT = 200  # the data must begin within so many rows

_GENERIC_NAMES = {*VALUE_NAMES, *TIME_NAMES, "quality", "status"}
_DESCRIPTION_TEXT = re.compile(r"\D\S* .*[^:]")

type _TextRows = list[list[str]]


class NoRowsError(InputError):
    """The sheet has no data rows, or none yet."""


class NoHeaderError(InputError):
    """The first row of the sheet is data."""


@dataclass(frozen=True)
class Sheet:
    """All cells of a text file or worksheet as text columns, in which short rows are padded with nulls."""

    columns: list[Column]
    row_lengths: Ints  # the number of cells in each row before padding

    def get_rows(self, indices: Ints) -> _TextRows:
        """Return the stripped cells of the rows at the ascending `indices`, with "" for nulls."""
        if not len(indices):
            return []
        start, length = int(indices[0]), int(indices[-1] - indices[0]) + 1
        columns = (
            column.slice(start, length) if length == len(indices) else column.take(indices)
            for column in self.columns
        )
        rows = zip(*(column.to_pylist() for column in columns), strict=True)
        return [[strip_cell(cell) if cell else "" for cell in row] for row in rows]


def find_tables(sheet: Sheet, context: ParseContext) -> list[RawTable]:
    """Return one table for each distinct header. The last table is the one in which the sheet ends."""
    row_count = len(sheet.row_lengths)
    head = sheet.get_rows(
        np.arange(min(row_count, MAX_HEAD_ROW_COUNT, 30 + 20_000 // max(len(sheet.columns), 1)))
    )
    anchor, data_start = _find_data_start(head)
    header = _parse_header(head[:data_start], head[data_start:], anchor, context)
    header_keywords = {normalize_keyword(row[anchor]) for row in head[header.header_line - 1 : data_start]}
    header_keywords -= {"", *UNIT_NAMES}

    blocks, block_ends = [(header, data_start)], []
    candidates = data_start + _find_header_candidates(
        sheet.columns[anchor][data_start:], header.names[anchor], is_date(head[data_start][anchor])
    )
    for row_index, row in zip(candidates.tolist(), sheet.get_rows(candidates), strict=True):
        if any("resize to show" in cell.lower() for cell in row):
            context.notes.append("the export was cut short ('Resize to show all values'): export it again")
        block_anchor = next(
            (k for k, cell in enumerate(row) if normalize_keyword(cell) in header_keywords), None
        )
        if block_anchor is not None and row_index >= blocks[-1][1]:
            first_row = max(row_index - 3, blocks[-1][1])
            blocks.append(_parse_block_header(sheet, first_row, row_index, block_anchor, context))
            block_ends.append(row_index)

    blocks_by_header: dict[tuple[str, ...], list[tuple[RawTable, Ints]]] = {}
    for (block_header, start), end in zip(blocks, [*block_ends, row_count], strict=True):
        has_tag_column = find_column(block_header.names, TAG_NAMES) is not None
        value_labels = [
            label
            for label, name in zip(block_header.group_labels, block_header.names, strict=True)
            if normalize_keyword(name) in VALUE_NAMES
        ]
        key = (*block_header.names, *([] if has_tag_column else value_labels))
        blocks_by_header[key] = [
            *blocks_by_header.pop(key, []),
            (block_header, np.arange(start, max(start, end))),
        ]
    if len(blocks) > 1:
        context.format_details["Blocks"] = f"{len(blocks)}, each under a header"
    context.format_details["Header"] = f"line {header.header_line}"
    is_only_table = len(blocks_by_header) == 1
    return [_build_table(sheet, group, anchor, is_only_table, context) for group in blocks_by_header.values()]


def _count_filled_cells(row: list[str]) -> int:
    return sum(map(bool, row))


def _find_data_start(head: _TextRows) -> tuple[int, int]:
    """Return the index of the anchor column and of the first data row."""
    filled_rows = [i for i, row in enumerate(head) if any(row)]
    if not filled_rows:
        raise NoRowsError("it is empty. Export it again.")
    body = [head[i] for i in filled_rows[len(filled_rows) // 2 :]][-12:]
    date_counts = Counter(k for row in body for k, cell in enumerate(row) if is_date(cell))
    number_counts = Counter(k for row in body for k, cell in enumerate(row) if cell and is_number(cell))
    if date_counts and max(date_counts.values()) >= len(body) / 3:
        anchor = min(k for k in date_counts if date_counts[k] >= max(date_counts.values()) / 2)
        data_rows = [i for i in filled_rows if is_date(head[i][anchor])]
    elif number_counts:
        numeric_columns = sorted(
            k for k in number_counts if number_counts[k] >= max(number_counts.values()) / 2
        )
        upper_rows = head[: filled_rows[len(filled_rows) // 2] + 1]
        time_indices = [
            k for row in upper_rows for k in numeric_columns if normalize_keyword(row[k]) in TIME_NAMES
        ]
        tested_columns = time_indices[:1] or numeric_columns[:20]
        anchor = tested_columns[0]
        data_rows = [
            i
            for i in filled_rows
            if 2 * sum(is_number(head[i][k]) for k in tested_columns) >= len(tested_columns)
        ]
    else:
        raise NoRowsError(
            "it has no rows of numbers. Give a table with a column for each tag, or time, tag and value."
        )

    # Export metadata above the table may contain dates and numbers too, but has no header above it.
    median_cell_count = np.median([_count_filled_cells(row) for row in body])
    text_rows = [i for i in filled_rows if i not in data_rows]
    full_text_rows = [i for i in text_rows if _count_filled_cells(head[i]) >= 0.7 * median_cell_count]
    time_header_rows = [i for i in full_text_rows if normalize_keyword(head[i][anchor]) in TIME_NAMES]
    for header_rows in filter(None, (time_header_rows, full_text_rows, text_rows)):
        rows_below = [i for i in data_rows if i > header_rows[0]]
        full_rows_above = [
            i
            for i in data_rows
            if i < header_rows[0] and _count_filled_cells(head[i]) >= max(median_cell_count, 3)
        ]
        if rows_below and len(full_rows_above) < 2:
            return anchor, rows_below[0]
    if (
        len(data_rows) > 1
        and not date_counts
        and any(cell and not is_number(cell) for cell in head[data_rows[0]])
    ):
        return anchor, data_rows[1]  # numeric column names, such as wavelengths
    if text_rows and (not data_rows or text_rows[-1] > data_rows[-1]) and len(data_rows) < 3:
        raise NoRowsError("it has no rows of data. Export it again.")
    raise NoHeaderError("its first row is data, so the columns have no names. Add a row of names above it.")


def _parse_header(rows: _TextRows, body: _TextRows, anchor: int, context: ParseContext) -> RawTable:
    """Return an empty table with the names, group labels, units and descriptions in `rows`, above `body`."""
    data_columns = [k for k in range(len(rows[0])) if k != anchor and any(row[k] for row in body)]
    data_columns = data_columns or [k for k in range(len(rows[0])) if k != anchor] or [anchor]
    filled_rows = [i for i, row in enumerate(rows) if any(row)]
    last_filled_row = max(filled_rows)
    last_blank_row = max((i for i in range(last_filled_row) if not any(rows[i])), default=-1)
    requested_names = context.normalized_requested_names

    def compute_match_fraction(row: list[str], predicate: Callable[[str], object]) -> float:
        return sum(bool(predicate(row[k])) for k in data_columns) / len(data_columns)

    def score_name_row(index: int) -> float:
        """Return a heuristic score that is high for a row of distinct names in the style of tags."""
        row, label, column_count = rows[index], normalize_keyword(rows[index][anchor]), len(data_columns)
        cells = [row[k] for k in data_columns if row[k] and not is_unit(row[k]) and not is_number(row[k])]
        names = {cell for cell in cells if normalize_keyword(cell) not in _GENERIC_NAMES}
        has_requested_name = any(normalize_name(cell) in requested_names for cell in row)
        return (
            4 * (len(names) + sum(normalize_keyword(cell) in _GENERIC_NAMES for cell in cells)) / column_count
            + sum((" " not in name) + bool(re.search(r"\d", name)) for name in names) / column_count
            + 10 * has_requested_name * (_count_filled_cells(row) > column_count * 0.7)
            + 1.5 * any(normalize_keyword(cell) in TIME_NAMES for cell in row)
            + 2 * (label in TAG_NAMES)
            - 5 * (label in UNIT_NAMES or label in DESCRIPTION_NAMES)
            - 3 * (row[0].startswith("#") + (index < last_blank_row))
        )

    name_row = max(filled_rows, key=score_name_row) if len(filled_rows) > 1 else last_filled_row
    names = list(rows[name_row])
    adjacent_rows = [
        i
        for i in filled_rows
        if i != name_row and i > min(last_blank_row, name_row) and not rows[i][0].startswith("#")
    ]
    for i in adjacent_rows:
        for k, cell in enumerate(rows[i]):
            if normalize_keyword(cell) in _GENERIC_NAMES and (
                not names[k] or (k == anchor and normalize_keyword(names[k]) in TAG_NAMES)
            ):
                names[k] = cell

    def find_labeled_row(keywords: list[str], fallback_rows: list[int]) -> list[str]:
        labeled_rows = [i for i in adjacent_rows if normalize_keyword(rows[i][anchor]) in keywords]
        return next((rows[i] for i in labeled_rows + fallback_rows), [])

    units = find_labeled_row(
        UNIT_NAMES, [i for i in adjacent_rows if compute_match_fraction(rows[i], is_unit) >= 0.4]
    )
    description_rows = [
        i
        for i in adjacent_rows
        if rows[i] is not units and compute_match_fraction(rows[i], _DESCRIPTION_TEXT.fullmatch) >= 0.5
    ]
    rows_above = [i for i in filled_rows if i < name_row and rows[i] is not units]
    tag_label_rows = [
        i
        for i in rows_above
        if normalize_keyword(re.split("[:=]", next(filter(None, rows[i])))[0]) in TAG_NAMES
    ]
    label_row = max(
        tag_label_rows or rows_above[::-1],
        key=lambda i: (i > last_blank_row, " " not in "".join(rows[i])),
        default=None,
    )
    return RawTable(
        names,
        columns=[],
        line_numbers=np.empty(0, np.int64),
        header_line=name_row + 1,
        group_labels=[""] * len(names) if label_row is None else _fill_labels_forward(rows[label_row]),
        units=[unit.strip("[]()").strip("-") for unit in units],
        descriptions=find_labeled_row(DESCRIPTION_NAMES, description_rows),
    )


def _fill_labels_forward(row: list[str]) -> list[str]:
    """Strip prefixes such as "Tag:", and fill each label into the empty cells to its right."""
    labels: list[str] = []
    for cell in row:
        label = re.sub(r"(?i)^#? *(tag ?name|tag|name|point) *([:=] *|$)", "", cell)
        labels.append(label or (labels[-1] if labels else ""))
    return labels


def _find_header_candidates(anchor_column: Column, name: str, has_dates: bool) -> Ints:
    """Return the rows whose anchor cell repeats `name` or, in a time column, does not resemble a time."""
    is_candidate = np.asarray(pc.equal(anchor_column, name).fill_null(False))
    if has_dates or normalize_keyword(name) in TIME_NAMES:
        lengths = np.asarray(pc.binary_length(anchor_column).fill_null(0))
        has_other_length = (lengths != lengths[0]) & (lengths > 0)
        cells = anchor_column.filter(pa.array(has_other_length))
        is_time_like = pc.match_substring_regex(cells, r"\d:\d\d|^\s*\d[\d\s/.,-]+$")
        is_candidate[np.flatnonzero(has_other_length)[~np.asarray(is_time_like, bool)]] = True
    return np.flatnonzero(is_candidate)


def _parse_block_header(
    sheet: Sheet, first_row: int, header_row: int, anchor: int, context: ParseContext
) -> tuple[RawTable, int]:
    """Return the header around `header_row`, from `first_row` at the earliest, and its first data row."""
    rows = sheet.get_rows(np.arange(first_row, min(header_row + 8, len(sheet.row_lengths))))
    data_rows = [i for i, row in enumerate(rows) if is_date(row[anchor]) or is_number(row[anchor])]
    start = 1 + max((i for i in data_rows if first_row + i < header_row), default=-1)
    end = next((i for i in data_rows if first_row + i > header_row), header_row - first_row + 1)
    header = _parse_header(rows[start:end], rows[end:], anchor, context)
    return replace(header, header_line=first_row + start + header.header_line), first_row + end


def _has_filled_cell(columns: list[Column], rows: Ints) -> Bools:
    """Return for each of `rows` whether any of `columns` is filled in it."""
    is_filled = np.zeros(len(rows), bool)
    for column in columns:
        if is_filled.all():
            break
        is_filled |= get_filled_mask(column)[rows]
    return is_filled


def _build_table(
    sheet: Sheet, blocks: list[tuple[RawTable, Ints]], anchor: int, is_only_table: bool, context: ParseContext
) -> RawTable:
    """Return the rows of `blocks`, each a header and row indices, as one table."""
    header = blocks[0][0]
    rows = np.concatenate([block_rows for _, block_rows in blocks])
    column_count = int(sheet.row_lengths[header.header_line - 1])
    column_count = max(column_count, max((k + 1 for k, name in enumerate(header.names) if name), default=0))
    # A cell beyond the header's last means that an unquoted separator has shifted the row's other cells.
    is_too_long = (
        _has_filled_cell(sheet.columns[column_count:], rows) & get_filled_mask(sheet.columns[anchor])[rows]
    )
    remedy = "Name every column, and put quotes round values that contain the separator."
    context.record_dropped_rows(rows[is_too_long] + 1, len(rows), "more cells than the header", remedy)
    rows = rows[~is_too_long]

    is_contiguous = len(rows) and rows[-1] - rows[0] + 1 == len(rows)
    indices = None if is_contiguous else pa.array(rows)
    columns = [
        column.slice(int(rows[0]), len(rows)) if is_contiguous else column.take(indices)
        for column in sheet.columns[:column_count]
    ]
    # A title names a single "Value" column only if it resembles a tag.
    names = header.names[:column_count]
    has_single_value = (
        is_only_table and sum(normalize_keyword(name) in VALUE_NAMES or not name for name in names) <= 1
    )
    labels = [
        label if not has_single_value or re.fullmatch(r"\S*\d\S*", label) else ""
        for label in header.group_labels
    ]
    return replace(
        header,
        names=names,
        columns=columns,
        line_numbers=rows + 1,
        group_labels=labels,
        header_line=blocks[-1][0].header_line,
    )
