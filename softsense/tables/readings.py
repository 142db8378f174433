"""Parses wide and long tables as readings."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from softsense.errors import InputError
from softsense.records import Readings
from softsense.tables.cells.numbers import (
    EMPTY_CODE,
    ParsedCells,
    infer_decimal_mark,
    is_empty_marker,
    is_number,
    parse_cells,
)
from softsense.tables.cells.quality import parse_quality_column, parse_row_quality
from softsense.tables.cells.values import ValueConverter
from softsense.tables.duplicates import count_tag_conflicts, count_wide_duplicates, record_duplicates
from softsense.tables.layout.long import LongLayout, detect_long_layout, encode_tags
from softsense.tables.layout.wide import TagColumn, detect_wide_layout
from softsense.tables.options import TagSchema, match_names
from softsense.tables.parse_context import ParseContext
from softsense.tables.samples import TagValues, build_frames, group_row_indices, make_time_index
from softsense.tables.table import (
    Column,
    RawTable,
    encode_column,
    get_filled_mask,
    is_text_column,
    sample_cells,
    to_text,
)
from softsense.tables.times.columns import (
    TimeColumns,
    find_time_columns,
    parse_time_columns,
    resolve_utc_timestamps,
    select_time_columns,
    validate_row_times,
)
from softsense.tables.times.dates import ParsedTimes
from softsense.tables.times.zones import is_newest_first
from softsense.tables.vocabulary import (
    DESCRIPTION_NAMES,
    SUMMARY_LABELS,
    UNIT_NAMES,
    find_column,
    normalize_keyword,
)
from softsense.utils.arrays import Bools, Ints
from softsense.utils.durations import MINUTE
from softsense.utils.formatting import format_quoted

MAX_TAG_COUNT = 20_000

_TRAILING_ROW_COUNT = 5
_NO_TIMESTAMPS = np.empty(0, np.int64)

type _TagSeries = tuple[str, Ints, TagValues]  # tag, timestamps and values


def parse_readings(
    tables: list[RawTable], context: ParseContext, schema: TagSchema | None = None, start_time: int = 0
) -> Readings:
    """Return the readings in `tables`. Without a time column, rows get timestamps from `start_time` on.

    With `schema`, a tag that is not in `context.requested_names` is listed without samples.
    """
    parser = _ReadingsParser(context, schema, start_time)
    frames = build_frames(
        series for table in tables if len(table.line_numbers) for series in parser.parse_table(table)
    )
    if free_text_tags := parser.converter.free_text_tags:
        context.notes.append(
            f"left out {format_quoted(free_text_tags)}: text with too many values for a digital state"
        )
    if parser.span_bounds:  # rows that have only a timestamp still extend the time span
        frames.append(pd.DataFrame(index=make_time_index(np.unique(parser.span_bounds))))
    return Readings(
        frames, context.dialect.cell_units | parser.units, parser.descriptions, parser.has_timestamps
    )


class _ReadingsParser:
    """Yields the series of each table of a file, and accumulates their units, descriptions and time span."""

    def __init__(self, context: ParseContext, schema: TagSchema | None, start_time: int) -> None:
        self.context, self.schema, self.next_synthetic_time = context, schema, start_time
        self.converter = ValueConverter(context, schema)
        self.has_timestamps = True
        self.span_bounds: list[int] = []
        self.units: dict[str, str] = {}
        self.descriptions: dict[str, str] = {}

    def parse_table(self, table: RawTable) -> Iterator[_TagSeries]:
        context, candidates = self.context, find_time_columns(table)
        if long_layout := detect_long_layout(table, candidates, context):
            groups, value_columns = [], long_layout.value_columns
            used_time_columns = [select_time_columns(table, candidates)]
        else:
            groups = detect_wide_layout(table, candidates, context)
            value_columns = [tag_column.index for _, tag_columns in groups for tag_column in tag_columns]
            used_time_columns = [time_columns for time_columns, _ in groups if time_columns]
        infer_decimal_mark([table.columns[k] for k in value_columns], context)
        if used_time_columns:
            context.format_details["Time"] = " and ".join(
                repr(table.names[k]) if table.names[k] else f"column {k + 1}"
                for k in used_time_columns[0].indices
            )
        is_new_row = table.line_numbers > context.head_line_count
        times = [
            parsed.filter_rows(is_new_row) for parsed in parse_time_columns(table, used_time_columns, context)
        ]
        table = table.filter_rows(is_new_row)
        if long_layout:
            yield from self._parse_long_table(table, long_layout, used_time_columns[0], times[0])
        else:
            yield from self._parse_wide_table(table, groups, dict(zip(used_time_columns, times, strict=True)))

    def _parse_wide_table(
        self,
        table: RawTable,
        groups: list[tuple[TimeColumns | None, list[TagColumn]]],
        times: dict[TimeColumns, ParsedTimes],
    ) -> Iterator[_TagSeries]:
        has_sample = np.zeros(len(table.line_numbers), bool)
        tag_counts = Counter(tag_column.tag for _, tag_columns in groups for tag_column in tag_columns)
        first_series: dict[str, pd.Series[Any]] = {}  # of each tag that several groups have
        for time_columns, tag_columns in groups:
            if time_columns:
                rows, timestamps = self._resolve_timestamps(
                    table, time_columns, times[time_columns], tag_columns
                )
            else:
                rows, timestamps = self._generate_timestamps(table)
            if is_newest_first(timestamps):
                rows, timestamps = rows[::-1], timestamps[::-1]
            self._update_span(timestamps)
            for tag, tag_times, values in self._parse_tag_columns(
                table, tag_columns, rows, timestamps, has_sample
            ):
                if tag_counts[tag] > 1 and len(groups) > 1:
                    series = pd.Series(values, tag_times).groupby(level=0).last().dropna()
                    _check_series_agree(tag, first_series.setdefault(tag, series), series)
                yield tag, tag_times, values
        self.context.row_count += int(has_sample.sum())

    def _update_span(self, timestamps: Ints) -> None:
        if len(timestamps):
            self.span_bounds += [int(timestamps.min()), int(timestamps.max())]

    def _resolve_timestamps(
        self, table: RawTable, time_columns: TimeColumns, times: ParsedTimes, tag_columns: list[TagColumn]
    ) -> tuple[Ints, Ints]:
        """Return the indices of the rows that have a valid time, and their UTC timestamps."""
        context, value_columns = self.context, [tag_column.index for tag_column in tag_columns]
        has_time = validate_row_times(table, time_columns, times, value_columns, context)
        timestamps = resolve_utc_timestamps(times.filter_rows(has_time), None, context)
        context.trailing_times += timestamps[-_TRAILING_ROW_COUNT:].tolist()
        duplicate_count = count_wide_duplicates(
            table, time_columns, value_columns, has_time, timestamps, context
        )
        record_duplicates(duplicate_count, context)
        return np.flatnonzero(has_time), timestamps

    def _generate_timestamps(self, table: RawTable) -> tuple[Ints, Ints]:
        """Return the indices of the data rows of a table without times, and synthetic timestamps for them."""
        self.has_timestamps = False
        self.context.format_details["Time"] = "none: the rows are consecutive samples"
        rows = _find_data_rows(table)
        period = self.schema.period if self.schema else self.context.options.period or MINUTE
        self.next_synthetic_time += period * len(rows)
        return rows, self.next_synthetic_time + period * np.arange(-len(rows), 0)

    def _parse_tag_columns(
        self, table: RawTable, tag_columns: list[TagColumn], rows: Ints, timestamps: Ints, has_sample: Bools
    ) -> Iterator[_TagSeries]:
        """Yield the series of `tag_columns` at `rows`, and set `has_sample` for each row with a sample."""
        context = self.context
        if self.schema:
            requested_tags = match_names(context.requested_names, [column.tag for column in tag_columns])
            for tag_column in tag_columns:
                if tag_column.tag not in requested_tags:
                    yield tag_column.tag, _NO_TIMESTAMPS, np.empty(0)
            tag_columns = [column for column in tag_columns if column.tag in requested_tags]
        selection = slice(None) if len(rows) == len(table.line_numbers) and not rows[:1].any() else rows
        good_masks = {
            (keyword, k): parse_quality_column(keyword, table.columns[k], context)[selection]
            for keyword, k in sorted({column.quality for column in tag_columns if column.quality})
        }

        values_by_tag: dict[str, TagValues] = {}
        for tag_column, all_cells in zip(
            tag_columns, _parse_columns(table, tag_columns, context), strict=True
        ):
            tag = tag_column.tag
            for metadata, header_row in (self.units, table.units), (self.descriptions, table.descriptions):
                if header_row and header_row[tag_column.index]:
                    metadata[tag] = header_row[tag_column.index]
            cells = all_cells[selection]
            good_mask = good_masks[tag_column.quality] if tag_column.quality else None
            values = self.converter.convert_cells(tag, cells, good_mask)
            if values is None:
                continue
            first_values = values_by_tag.setdefault(tag, values)
            if first_values is not values and not pd.Series(values).equals(pd.Series(first_values)):
                raise InputError(f"two columns are named {tag!r}, and they differ. Rename or remove one.")
            is_sample = _compute_sample_mask(cells, good_mask)
            has_sample[selection] |= is_sample
            yield (
                (tag, timestamps, values)
                if is_sample.all()
                else (tag, timestamps[is_sample], values[is_sample])
            )

    def _parse_long_table(
        self, table: RawTable, layout: LongLayout, time_columns: TimeColumns, times: ParsedTimes
    ) -> Iterator[_TagSeries]:
        context, names = self.context, table.names
        context.format_details["Layout"] = (
            f"long: tags in {names[layout.tag_column]!r}, values in {names[layout.value_columns[0]]!r}"
        )
        tag_codes, tags = encode_tags(table, layout, context)
        if len(tags) > MAX_TAG_COUNT:
            raise InputError(f"it has {len(tags):,} tags, and the limit is {MAX_TAG_COUNT:,}. Export fewer.")
        if not (has_tag := tag_codes >= 0).all():
            table, times, tag_codes = (
                table.filter_rows(has_tag),
                times.filter_rows(has_tag),
                tag_codes[has_tag],
            )
        has_time = validate_row_times(table, time_columns, times, layout.value_columns, context)
        if not has_time.all():
            table, tag_codes = table.filter_rows(has_time), tag_codes[has_time]
        timestamps = resolve_utc_timestamps(times.filter_rows(has_time), tag_codes, context)
        context.trailing_times += timestamps[-_TRAILING_ROW_COUNT:].tolist()
        context.row_count += len(timestamps)
        self._update_span(timestamps)

        cells = parse_cells(_merge_value_columns([table.columns[k] for k in layout.value_columns]), context)
        good_mask = parse_row_quality(table, context)
        # An empty cell is not a sample, unless its quality is bad.
        is_sample = (
            None
            if cells.codes is None
            else (cells.codes != EMPTY_CODE) | (good_mask is not None and ~good_mask)
        )
        unit_column, description_column = (
            find_column(names, UNIT_NAMES),
            find_column(names, DESCRIPTION_NAMES),
        )
        requested_tags = match_names(context.requested_names, tags)
        direction = -1 if is_newest_first(timestamps) else 1
        conflict_count = 0
        for code, rows in group_row_indices(tag_codes):
            tag, rows = tags[code], rows[::direction]
            for metadata, k in (self.units, unit_column), (self.descriptions, description_column):
                if k is not None and (texts := sample_cells(table.columns[k].slice(int(rows[0]), 1))):
                    metadata[tag] = texts[0]
            if self.schema and tag not in requested_tags:
                yield tag, _NO_TIMESTAMPS, np.empty(0)
                continue
            rows = rows if is_sample is None else rows[is_sample[rows]]
            values = self.converter.convert_cells(
                tag, cells[rows], None if good_mask is None else good_mask[rows]
            )
            if values is not None:
                tag_times = timestamps[rows]
                if not (tag_times[1:] > tag_times[:-1]).all():
                    conflict_count += count_tag_conflicts(
                        tag, tag_times, values, table.line_numbers[rows], context
                    )
                yield tag, tag_times, values
        record_duplicates(conflict_count, context)


def _check_series_agree(tag: str, first: pd.Series[Any], second: pd.Series[Any]) -> None:
    """Two column pairs may hold different periods of one tag, but not different values at the same times."""
    first, second = first.align(second, join="inner")
    if (first != second).sum() > max(1, len(first) / 4):
        raise InputError(f"two columns are named {tag!r}, and they differ. Rename or remove one.")


def _parse_columns(
    table: RawTable, tag_columns: list[TagColumn], context: ParseContext
) -> Iterator[ParsedCells]:
    """Yield each column's cells. Their numbers share one array, which backs the frame if no cell is empty."""
    columns, row_count = [table.columns[column.index] for column in tag_columns], len(table.line_numbers)
    block = np.empty((len(columns), row_count))
    with ThreadPoolExecutor(pa.cpu_count()) as pool:  # Arrow releases the GIL while it converts
        yield from (pool.map if row_count > 10_000 else map)(parse_cells, columns, repeat(context), block)


def _compute_sample_mask(cells: ParsedCells, good_mask: Bools | None) -> Bools:
    """Return which cells of a wide table are samples: those that are not empty, or have bad quality."""
    if cells.codes is None:
        return np.ones(len(cells.numbers), bool)
    is_sample = cells.map_codes(
        [not is_empty_marker(text) for text in cells.texts], for_number=True, for_empty=False
    )
    is_sample |= ~np.isnan(cells.numbers)  # "-" is also a unit
    return is_sample if good_mask is None else is_sample | ~good_mask


def _find_data_rows(table: RawTable) -> Ints:
    """Return the rows of a table without times, except empty rows, first-column comments and footers."""
    first_column = table.columns[0]
    filled_counts = sum(map(get_filled_mask, table.columns), np.zeros(len(table.line_numbers), int))
    has_only_first_cell = (filled_counts == 1) & get_filled_mask(first_column)
    codes, texts = encode_column(first_column.filter(pa.array(has_only_first_cell)))
    is_comment = np.array([not text or (len(table.columns) > 1 and not is_number(text)) for text in texts])
    filled_counts[np.flatnonzero(has_only_first_cell)[is_comment[codes]]] = 0
    codes, texts = encode_column(first_column[-10:])
    is_footer = np.array(
        [normalize_keyword(text) in SUMMARY_LABELS or text.startswith("```") for text in texts]
    )
    filled_counts[-10:][is_footer[codes]] = 0
    return np.flatnonzero(filled_counts)


def _merge_value_columns(columns: list[Column]) -> Column:
    """Return each row's first non-null value. Some historians have one value column for each data type."""
    columns = [column for column in columns if column.null_count < len(column)] or columns[:1]
    if len(columns) == 1 or not (columns[0].null_count or is_text_column(columns[0])):
        return columns[0]
    null_markers = pa.array(["NULL", "null", "\\N"])
    texts = [to_text(column) for column in columns]
    return pc.coalesce(*(pc.if_else(pc.is_in(text, null_markers), None, text) for text in texts))
