"""Detects wide tables, which have one column for each tag. In a paired table each also has a time column."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from softsense.tables.cells.numbers import parse_number_candidates
from softsense.tables.cells.quality import is_quality_column, split_quality_name
from softsense.tables.options import normalize_name
from softsense.tables.parse_context import ParseContext
from softsense.tables.table import RawTable, sample_cells
from softsense.tables.times.columns import TimeColumns, select_time_columns
from softsense.tables.vocabulary import (
    COMMENT_NAMES,
    ROW_COUNTER_NAMES,
    TIME_NAMES,
    VALUE_NAMES,
    normalize_keyword,
)
from softsense.utils.formatting import format_quoted


@dataclass(frozen=True)
class TagColumn:
    """A tag's column in a wide table."""

    tag: str
    index: int
    quality: tuple[str, int] | None = None  # the keyword and the index of its quality column


def detect_wide_layout(
    table: RawTable, time_candidates: list[TimeColumns], context: ParseContext
) -> list[tuple[TimeColumns | None, list[TagColumn]]]:
    """Return the tag columns, grouped by their time columns. Only a paired table has several groups."""
    time_indices = {k for time_columns in time_candidates for k in time_columns.indices}
    data_columns = [k for k in range(len(table.names)) if k not in time_indices]
    groups = _group_by_time_column(table, time_candidates, data_columns)
    if len(groups) > 1:
        context.format_details["Layout"] = "a time column for each tag"
        return [
            (time_columns, _find_tag_columns(table, indices, time_columns, context))
            for time_columns, indices in groups
        ]
    context.format_details["Layout"] = "wide: a column for each tag"
    time_columns = select_time_columns(table, time_candidates) if time_candidates else None
    if unused_names := [table.names[other.date] for other in time_candidates if other is not time_columns]:
        context.format_details["Other dates"] = f"{format_quoted(unused_names)}, not used"
    return [(time_columns, _find_tag_columns(table, data_columns, None, context))]


def _group_by_time_column(
    table: RawTable, time_candidates: list[TimeColumns], data_columns: list[int]
) -> list[tuple[TimeColumns, list[int]]]:
    """Assign each data column to the nearest time column on its left. An unpaired table gives []."""
    if len(time_candidates) < 2:
        return []
    date_indices = [time_columns.date for time_columns in time_candidates]
    group_indices = np.searchsorted(date_indices, data_columns) - 1
    groups: dict[int, list[int]] = {}
    for k, group_index in zip(data_columns, group_indices.tolist(), strict=True):
        groups.setdefault(group_index, []).append(k)
    filled_groups = [
        [k for k in group if table.columns[k].null_count < len(table.line_numbers)]
        for group in groups.values()
    ]
    # An unpaired table may have a second date among its tags, such as a batch's start.
    suffixes = {
        normalize_keyword(re.split(r"[ ._]", table.names[k].rstrip("0123456789._ "))[-1])
        for k in date_indices
    }
    is_paired = len(suffixes) == 1 or sum(len(group) <= 1 for group in filled_groups) > len(filled_groups) / 2
    if not is_paired or (-1 in groups and filled_groups[0]):
        return []
    return [(time_candidates[index], group) for index, group in groups.items() if index >= 0]


def _find_tag_columns(
    table: RawTable, indices: list[int], paired_time: TimeColumns | None, context: ParseContext
) -> list[TagColumn]:
    """Return the tags among the columns at `indices`. `paired_time` is their time in a paired table."""
    requested_names, is_paired = context.normalized_requested_names, paired_time is not None
    names = {k: _resolve_tag_name(table, k, paired_time, k == indices[0]) for k in indices}
    if labels := table.group_labels:  # distinguish "Temp" under "Column 1" from "Temp" under "Column 2"
        label_counts = Counter(name for name, _ in {(name, labels[k]) for k, name in names.items() if name})
        names = {k: f"{labels[k]}.{name}" if label_counts[name] > 1 else name for k, name in names.items()}
    index_by_name = {normalize_name(name): k for k, name in names.items()}
    quality_candidates = {
        k: name_parts
        for k in indices
        if normalize_name(names[k]) not in requested_names
        and (name_parts := split_quality_name(table.names[k]))
    }
    unprefixed_count = sum(not tag for tag, _ in quality_candidates.values())
    quality_by_column: dict[int, tuple[str, int]] = {}
    for k, (tag, keyword) in quality_candidates.items():
        if tag:
            covered_columns = [index_by_name.get(normalize_name(tag), -1)]
        else:
            covered_columns = [k - 1] if is_paired or unprefixed_count > 1 or len(indices) == 2 else indices
        is_beside_value = len(indices) == 2 and normalize_keyword(table.names[k - 1]) in VALUE_NAMES
        is_per_tag = bool(tag) or unprefixed_count > 1 or is_paired or is_beside_value
        if covered_columns[0] in names and is_quality_column(keyword, table.columns[k], is_per_tag):
            quality_by_column |= dict.fromkeys(covered_columns, (keyword, k))
            names[k] = ""
            context.format_details["Quality"] = f"from columns such as {table.names[k]!r}"

    tag_columns, unused_names = [], []
    for k, name in names.items():
        is_empty = table.columns[k].null_count == len(table.line_numbers)
        if normalize_name(name) in requested_names or (
            name and not (is_paired and is_empty) and not _is_metadata_column(table, k)
        ):
            tag_columns.append(TagColumn(name, k, quality_by_column.get(k)))
        elif not is_empty and k not in quality_candidates and (name or k > 0):
            unused_names.append(name or f"column {k + 1}")
    if unused_names:
        context.notes.append(
            f"left out columns that are nameless, remarks or row counts: {format_quoted(unused_names)}"
        )
    return tag_columns


def _is_metadata_column(table: RawTable, index: int) -> bool:
    """Whether a column is named as a counter, time or comment, and holds text or non-decreasing numbers."""
    if normalize_keyword(table.names[index]) not in (*ROW_COUNTER_NAMES, *TIME_NAMES, *COMMENT_NAMES):
        return False
    numbers = [parse_number_candidates(cell)[0] for cell in sample_cells(table.columns[index])]
    return None in numbers or bool((np.diff(np.array(numbers, float)) >= 0).all())


def _resolve_tag_name(table: RawTable, index: int, paired_time: TimeColumns | None, is_first: bool) -> str:
    """Return a column's tag. One named "Value", or unnamed, takes it from its time column or group label."""
    name = table.names[index]
    if paired_time is not None:
        name = re.sub(r"(?i)(?<=\S)[ ._-]+(value ?y?|wert)$", "", name)
        time_prefix = re.sub(
            r"(?i)(^|[ ._-]+)(time ?stamp|date ?time|time|date)[._]?\d*$", "", table.names[paired_time.date]
        )
        if is_first and time_prefix and (not name or normalize_keyword(name) in VALUE_NAMES):
            return time_prefix
    if table.group_labels and (
        normalize_keyword(name) in VALUE_NAMES or (not name and paired_time is not None and is_first)
    ):
        return table.group_labels[index] or name
    return name
