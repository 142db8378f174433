"""Extracts the result cells of a wide or long lab table, each with the sample metadata of its row."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from softsense.errors import InputError
from softsense.tables.cells.numbers import QUALIFIERS, infer_decimal_mark
from softsense.tables.layout.long import detect_long_layout, encode_tags
from softsense.tables.options import normalize_name
from softsense.tables.parse_context import ParseContext
from softsense.tables.samples import group_row_indices
from softsense.tables.table import Column, RawTable, encode_column, sample_cells
from softsense.tables.times.columns import (
    TimeColumns,
    find_time_columns,
    parse_time_columns,
    select_time_columns,
    validate_row_times,
)
from softsense.tables.times.dates import ParsedTimes
from softsense.tables.times.zones import compute_utc_candidates, find_skipped_times, is_newest_first
from softsense.tables.vocabulary import (
    AVAILABLE_NAMES,
    LAB_METADATA_NAMES,
    LAB_QUALIFIER_NAMES,
    LAB_STATUS_NAMES,
    LOCATION_NAMES,
    REPLICATE_NAMES,
    ROW_COUNTER_NAMES,
    TIME_NAMES,
    UNIT_NAMES,
    find_column,
    normalize_keyword,
)
from softsense.utils.arrays import Bools, Ints
from softsense.utils.durations import DAY, SECOND
from softsense.utils.formatting import format_quoted

_NON_RESULT_NAMES = {*LAB_METADATA_NAMES, *UNIT_NAMES, *ROW_COUNTER_NAMES, *LOCATION_NAMES, ""}


@dataclass(frozen=True)
class SampleMetadata:
    """The cells that describe the results in one row. A text is "" if the table has no such column."""

    time: int
    available: int | None
    status: str
    qualifier: str
    replicate: str
    unit: str


type LabEntry = tuple[SampleMetadata, str]  # with the text of the result


def iter_lab_entries(table: RawTable, context: ParseContext) -> Iterator[tuple[str, list[LabEntry]]]:
    """Yield the name and the entries of each result column or analysis, oldest first."""
    names, candidates = table.names, find_time_columns(table)
    requested_names = context.normalized_requested_names
    available_index = find_column(names, AVAILABLE_NAMES)
    sample_columns, available_columns = _select_lab_time_columns(table, candidates, available_index, context)
    long_layout = detect_long_layout(table, candidates, context)
    unrequested_columns = [k for k, name in enumerate(names) if normalize_name(name) not in requested_names]
    # In the order of the text fields of `SampleMetadata`.
    keyword_lists = LAB_STATUS_NAMES, LAB_QUALIFIER_NAMES, REPLICATE_NAMES, UNIT_NAMES if long_layout else []
    metadata_columns = [find_column(names, keywords, unrequested_columns) for keywords in keyword_lists]
    if metadata_columns[1] is None:  # a column such as "Operator" or "Remark" may hold the qualifiers
        metadata_columns[1] = next(
            (k for k in unrequested_columns if _is_qualifier_column(table.columns[k])), None
        )
    non_result_columns = {
        available_index,
        *metadata_columns,
        *(k for columns in candidates for k in columns.indices),
    }
    non_result_columns |= {k for k in unrequested_columns if normalize_keyword(names[k]) in _NON_RESULT_NAMES}
    if long_layout:
        value_columns = long_layout.value_columns[:1]
    else:
        value_columns = [k for k in range(len(names)) if k not in non_result_columns]
    infer_decimal_mark([table.columns[k] for k in value_columns], context)

    has_time, sample_times, available_times = _parse_lab_times(
        table, sample_columns, available_columns, value_columns, context
    )
    table = table.filter_rows(has_time)

    def get_texts(column_index: int | None) -> list[str]:
        if column_index is None:
            return [""] * len(sample_times)
        codes, texts = encode_column(table.columns[column_index])
        return [texts[code] for code in codes.tolist()]

    metadata_rows = zip(
        sample_times.tolist(), available_times, *map(get_texts, metadata_columns), strict=True
    )
    samples = [SampleMetadata(*row) for row in metadata_rows]
    direction = -1 if is_newest_first(sample_times) else 1
    context.row_count += len(sample_times)
    context.sample_times += sample_times[::direction].tolist()
    if long_layout:
        analysis_codes, analyses = encode_tags(table, long_layout, context)
        cells = get_texts(value_columns[0])
        for code, rows in group_row_indices(analysis_codes):
            yield analyses[code], [(samples[row], cells[row]) for row in rows[::direction]]
        return
    for name, column_count in Counter(names[k] for k in value_columns).items():
        if column_count > 1:
            raise InputError(f"two columns are named {name!r}. Rename or remove one.")
    # Results from different sample points are different targets.
    locations = get_texts(find_column(names, LOCATION_NAMES, unrequested_columns))
    has_several_locations = len({normalize_name(location) for location in locations if location}) > 1
    for k in value_columns:
        entries = defaultdict(list)
        for sample, text, location in list(zip(samples, get_texts(k), locations, strict=True))[::direction]:
            entries[f"{location}.{names[k]}" if has_several_locations else names[k]].append((sample, text))
        yield from entries.items()


def _is_qualifier_column(column: Column) -> bool:
    cells = set(sample_cells(column))
    return bool(cells) and cells <= {*QUALIFIERS, "="}


def _select_lab_time_columns(
    table: RawTable, candidates: list[TimeColumns], available_index: int | None, context: ParseContext
) -> tuple[TimeColumns, TimeColumns | None]:
    """Return the columns of the sample time and of the availability time.

    `available_index` is the column whose name is in `AVAILABLE_NAMES`, if there is one.
    """
    names = table.names
    available_columns = next((columns for columns in candidates if columns.date == available_index), None)
    candidates = [columns for columns in candidates if columns is not available_columns]
    if not candidates:
        raise InputError("it does not say when each sample was drawn. Add a column named time.")
    # Without digits, a column named "Approved" is a boolean flag.
    if (
        not available_columns
        and available_index is not None
        and re.search(r"\d\d", " ".join(encode_column(table.columns[available_index])[1]))
    ):
        raise InputError(
            f"the column {names[available_index]!r} has no times. Write them as 2025-01-31 14:30:00."
        )
    sample_columns = select_time_columns(table, candidates)
    if unused_names := [names[columns.date] for columns in candidates if columns is not sample_columns]:
        if normalize_keyword(names[sample_columns.date]) not in TIME_NAMES:
            raise InputError(
                f"any of {format_quoted(names[columns.date] for columns in candidates)} could say when a "
                "sample was drawn. Name that column time, and the one for when its result was known "
                "available."
            )
        if available_columns is None:
            context.notes.append(
                f"did not use {format_quoted(unused_names)}; if one is when results were known, "
                "name it available"
            )
    return sample_columns, available_columns


def _parse_lab_times(
    table: RawTable,
    sample_columns: TimeColumns,
    available_columns: TimeColumns | None,
    value_columns: list[int],
    context: ParseContext,
) -> tuple[Bools, Ints, list[int | None]]:
    """Return the mask of rows with a valid sample time, and their sample and availability times in UTC."""
    parsed = parse_time_columns(
        table, [sample_columns, available_columns] if available_columns else [sample_columns], context
    )
    has_time = validate_row_times(table, sample_columns, parsed[0], value_columns, context)
    sample_times = _to_utc(parsed[0].filter_rows(has_time), context, prefer_later=False)
    if available_columns is None:
        return has_time, sample_times, [None] * len(sample_times)
    sampled, available = parsed
    available = replace(
        available, is_valid=available.is_valid & has_time & ~find_skipped_times(available, context)
    )
    if (sampled.timestamps[has_time] % DAY).any() and not (
        available.timestamps[available.is_valid] % DAY
    ).any():
        # A date without a time of day means the end of that day.
        available = replace(available, timestamps=available.timestamps + DAY - SECOND)
    available_times = _to_utc(available, context, prefer_later=True)[has_time]
    has_available = available.is_valid[has_time]
    is_too_early = has_available & (available_times < sample_times)
    line_number = table.line_numbers[has_time][is_too_early.argmax()] if len(is_too_early) else 0
    if is_too_early.sum() > max(1, len(sample_times) / 2) and not context.is_live:
        raise InputError(
            f"results are available before their samples were drawn, as on line {line_number}. "
            "Check that the two columns are not swapped, and are in one zone."
        )
    if is_too_early.any():
        context.notes.append(
            f"ignored times of arrival before the sample's own: {is_too_early.sum()}, "
            f"first on line {line_number}"
        )
    time_pairs = zip(available_times.tolist(), has_available & ~is_too_early, strict=True)
    return has_time, sample_times, [time if is_usable else None for time, is_usable in time_pairs]


def _to_utc(times: ParsedTimes, context: ParseContext, *, prefer_later: bool) -> Ints:
    """Return UTC timestamps. In the repeated autumn hour, `prefer_later` selects the second occurrence.

    Sample times take the first and availability times the second, so that no result is used too early.
    """
    timestamps, is_local = times.timestamps.copy(), times.is_valid & ~times.has_zone
    context.zone_flags |= set(times.has_zone[times.is_valid].tolist())
    if context.options.timezone and is_local.any():
        earlier, later = compute_utc_candidates(timestamps[is_local], context.options.timezone)
        timestamps[is_local] = later if prefer_later else earlier
    return timestamps
