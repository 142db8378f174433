"""Detects long tables, which have one row for each sample: time, tag and value."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from softsense.errors import InputError
from softsense.tables.cells.numbers import is_number
from softsense.tables.cells.quality import QUALITY_NAMES
from softsense.tables.cells.values import map_canonical_spellings
from softsense.tables.options import normalize_name
from softsense.tables.parse_context import ParseContext
from softsense.tables.table import Column, RawTable, encode_column, sample_cells
from softsense.tables.times.columns import TimeColumns, select_time_columns
from softsense.tables.vocabulary import (
    LAB_METADATA_NAMES,
    LOCATION_NAMES,
    TAG_NAMES,
    UNIT_NAMES,
    VALUE_NAMES,
    find_columns,
    normalize_keyword,
)
from softsense.utils.arrays import Ints
from softsense.utils.formatting import format_quoted


@dataclass(frozen=True)
class LongLayout:
    """The column indices of a long table."""

    tag_column: int
    value_columns: list[int]  # each row fills one of them
    location_columns: list[int] = field(default_factory=list)  # distinguish tags of the same name


def detect_long_layout(
    table: RawTable, time_candidates: list[TimeColumns], context: ParseContext
) -> LongLayout | None:
    """Return the layout of `table` from its column names or else its content, or None if it is not long."""
    names, requested_names = table.names, context.normalized_requested_names
    time_indices = {k for time_columns in time_candidates for k in time_columns.indices}
    candidates = [
        k
        for k, name in enumerate(names)
        if k not in time_indices and name and normalize_name(name) not in requested_names
    ]
    value_columns = find_columns(names, VALUE_NAMES, candidates)
    tag_columns = find_columns(names, TAG_NAMES, candidates)
    if not time_candidates or len(value_columns) > 4 or (not value_columns and len(names) > 8):
        return None
    text_columns = [k for k in candidates if k not in value_columns and _is_mostly_text(table.columns[k])]
    if not (value_columns and tag_columns):
        metadata_names = *QUALITY_NAMES, *UNIT_NAMES, *LAB_METADATA_NAMES
        data_columns = [k for k in candidates if normalize_keyword(names[k]) not in metadata_names]
        value_columns = value_columns or [
            k for k in data_columns if k not in text_columns and k not in tag_columns
        ]
        tag_columns = tag_columns or [k for k in data_columns if k in text_columns]
        time_columns = select_time_columns(table, time_candidates)
        if not _is_long_by_content(table, time_columns, tag_columns, value_columns, requested_names):
            return None
    elif any(normalize_keyword(names[k]) == "value" for k in value_columns):
        value_columns = [k for k in value_columns if normalize_keyword(names[k]) != "result"]
    location_columns = find_columns(names, LOCATION_NAMES, candidates)
    if "_field" in names:  # InfluxDB: every other text column is a series key
        non_key_names = "result", *QUALITY_NAMES, *UNIT_NAMES
        location_columns += [
            k
            for k in text_columns
            if not names[k].startswith("_") and normalize_keyword(names[k]) not in non_key_names
        ]
    tag_column, alternatives = tag_columns[0], tag_columns[1:] + location_columns
    if (
        all(normalize_keyword(cell) in VALUE_NAMES for cell in sample_cells(table.columns[tag_column]))
        and alternatives
    ):
        # A field named "value" identifies nothing, so the key with the most names is the tag.
        tag_column = max(alternatives, key=lambda k: _count_names(table.columns[k], requested_names))
    return LongLayout(
        tag_column, value_columns, [k for k in dict.fromkeys(location_columns) if k != tag_column]
    )


def encode_tags(table: RawTable, layout: LongLayout, context: ParseContext) -> tuple[Ints, list[str]]:
    """Return each row's index into the list of tags, or -1 if it has no tag, and that list."""
    codes, names = encode_column(table.columns[layout.tag_column])
    for k in layout.location_columns:
        codes, names = _add_location_prefixes(
            codes, names, table.columns[k], context.normalized_requested_names
        )
    # WinCC's system rows have names such as $RT_OFF$.
    tag_by_name = map_canonical_spellings(
        name for name in names if name and not re.fullmatch(r"\$.*\$", name)
    )
    index_by_tag = {tag: index for index, tag in enumerate(dict.fromkeys(tag_by_name.values()))}
    tag_indices = np.array([index_by_tag.get(tag_by_name.get(name, ""), -1) for name in names])
    return tag_indices[codes], list(index_by_tag)


def _is_long_by_content(
    table: RawTable,
    time_columns: TimeColumns,
    tag_columns: list[int],
    value_columns: list[int],
    requested_names: set[str],
) -> bool:
    """Whether a table with unfamiliar names has one numeric column, a text column and repeating times."""
    names = table.names
    if not tag_columns or any(normalize_name(name) in requested_names for name in names):
        return False
    keywords = [normalize_keyword(names[k]) for k in tag_columns]
    has_tag_header = any(keyword in TAG_NAMES and keyword.startswith(("tag", "var")) for keyword in keywords)
    if len(value_columns) > 1 and has_tag_header and _is_mostly_text(table.columns[tag_columns[0]]):
        raise InputError(
            f"it names a tag on each row, and any of {format_quoted(names[k] for k in value_columns)} could "
            "be its value. Rename that column Value."
        )
    if len(value_columns) != 1:
        return False
    times = table.columns[time_columns.time_of_day or time_columns.date]
    has_requested_tag = any(
        normalize_name(cell) in requested_names for cell in sample_cells(table.columns[tag_columns[0]])
    )
    return has_tag_header or has_requested_tag or bool(pc.count_distinct(times).as_py() <= 0.75 * len(times))


def _count_names(column: Column, requested_names: set[str]) -> tuple[int, int]:
    """Return the number of requested names, and of all distinct names, in `column`."""
    names = {normalize_name(name) for name in encode_column(column)[1]}
    return len(names & requested_names), len(names)


def _is_mostly_text(column: Column) -> bool:
    cells = sample_cells(column)
    return sum(map(is_number, cells)) < len(cells) / 2


def _add_location_prefixes(
    tag_codes: Ints, tags: list[str], location_column: Column, requested_names: set[str]
) -> tuple[Ints, list[str]]:
    """Return new codes and names, in which a tag at several locations is one for each, such as "top.temp"."""
    location_codes, locations = encode_column(location_column)
    codes, pair_ids = pd.factorize(tag_codes.astype(np.int64) * len(locations) + location_codes)
    pairs = [
        (pair_id // len(locations), locations[pair_id % len(locations)]) for pair_id in pair_ids.tolist()
    ]
    location_counts = Counter(tag_code for tag_code, location in pairs if location)

    def format_name(tag_code: int, location: str) -> str:
        tag = tags[tag_code]
        prefixed_name = f"{location}.{tag}"
        needs_prefix = location_counts[tag_code] > 1 or normalize_name(prefixed_name) in requested_names
        return prefixed_name if location and tag and needs_prefix else tag

    return codes, [format_name(*pair) for pair in pairs]
