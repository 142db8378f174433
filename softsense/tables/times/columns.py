"""Finds the time columns of a table, parses them, and validates each row's time."""

import re
from dataclasses import dataclass, replace

import numpy as np

from softsense.errors import InputError
from softsense.tables.cells.numbers import is_number, parse_cells, parse_number_candidates
from softsense.tables.parse_context import ParseContext
from softsense.tables.table import Column, RawTable, get_filled_mask, is_text_column, sample_cells
from softsense.tables.times.dates import (
    UNIX_EPOCH_SERIAL_DATE,
    AmbiguousDatesError,
    ParsedTimes,
    is_date_column,
    is_numeric_time,
    is_time_of_day,
    parse_times,
)
from softsense.tables.times.zones import convert_local_times, find_skipped_times
from softsense.tables.vocabulary import (
    AVAILABLE_NAMES,
    MILLISECOND_NAMES,
    SUMMARY_LABELS,
    TIME_NAMES,
    find_column,
    find_columns,
    normalize_keyword,
)
from softsense.utils.arrays import Bools, Ints
from softsense.utils.durations import DAY, HOUR, MINUTE

_COMPACT_TIMESTAMP = re.compile(r"20\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d[0-5]\d[0-5]\d(\.0)?")
_HEADER_OFFSET = re.compile(r"(?i)(?:utc|gmt) ?([-+])(\d\d?)(?::?(\d\d))?[)\]]?$")
_TIME_FRAGMENT = re.compile(r"\d[-/.:]\w")


@dataclass(frozen=True)
class TimeColumns:
    """The indices of the columns that form one timestamp."""

    date: int  # the whole timestamp, unless the table has separate columns for the other parts
    time_of_day: int | None = None
    milliseconds: int | None = None

    @property
    def indices(self) -> list[int]:
        return [k for k in (self.date, self.time_of_day, self.milliseconds) if k is not None]


def find_time_columns(table: RawTable) -> list[TimeColumns]:
    """Return every set of columns that forms a timestamp, from left to right."""
    names, columns = table.names, table.columns
    date_indices = [
        k for k, column in enumerate(columns) if not _is_first_cell_numeric(column) and is_date_column(column)
    ]
    # Beside a date column, a numeric column is a measurement whatever its name: "TS" may be total solids.
    date_indices = date_indices or [k for k in range(len(names)) if _is_numeric_time_column(table, k)]
    candidates: list[TimeColumns] = []
    for k in date_indices:
        time_of_day = next(
            (j for j in (k + 1, k - 1) if 0 <= j < len(names) and _is_time_of_day_column(columns[j])), None
        )
        if not _is_time_of_day_column(columns[k]):
            if any(time_of_day == candidate.time_of_day for candidate in candidates):
                time_of_day = None
            candidates.append(TimeColumns(k, time_of_day, find_column(names, MILLISECOND_NAMES)))
    if not candidates:
        for k in find_columns(names, TIME_NAMES):
            cells = sample_cells(columns[k])
            if cells and sum(map(is_number, cells)) < len(cells) / 2:
                raise InputError(
                    f"{cells[0][:40]!r} in the column {names[k]!r} is not a date and time. Write times as "
                    "2025-01-31 14:30:00, or remove the column if the rows are consecutive samples."
                )
    return candidates


def select_time_columns(table: RawTable, candidates: list[TimeColumns]) -> TimeColumns:
    """Return the candidate whose name best denotes the sample time, or else the first."""
    index = find_column(table.names, TIME_NAMES, [candidate.date for candidate in candidates])
    best = next((candidate for candidate in candidates if candidate.date == index), candidates[0])
    utc_name = f"{normalize_keyword(table.names[best.date])}utc"  # the same time, which needs no time zone
    return next(
        (candidate for candidate in candidates if normalize_keyword(table.names[candidate.date]) == utc_name),
        best,
    )


def parse_time_columns(
    table: RawTable, column_sets: list[TimeColumns], context: ParseContext
) -> list[ParsedTimes]:
    """Parse each of `column_sets`. Any of them may determine the order of day and month for the others."""
    parsed: dict[TimeColumns, ParsedTimes] = {}
    for time_columns in column_sets:
        try:
            parsed[time_columns] = _parse_column_set(table, time_columns, context)
        except AmbiguousDatesError:
            context.dialect.dayfirst = _infer_dayfirst_from_serial(table, time_columns, context)
    if len(parsed) < len(column_sets) and context.dialect.dayfirst is None:
        # The default is not stored in the dialect, so that later rows of a live file can override it.
        context = replace(
            context, options=replace(context.options, dayfirst=context.options.default_dayfirst)
        )
    return [
        parsed.get(time_columns) or _parse_column_set(table, time_columns, context)
        for time_columns in column_sets
    ]


def validate_row_times(
    table: RawTable,
    time_columns: TimeColumns,
    times: ParsedTimes,
    value_columns: list[int],
    context: ParseContext,
) -> Bools:
    """Return the mask of rows with a usable time. Other rows that hold data are recorded as dropped."""
    if not times.is_valid.all():
        _record_unreadable_times(table, time_columns, times, value_columns, context)
    has_time, row_count = times.is_valid, len(table.line_numbers)
    if (is_skipped := find_skipped_times(times, context)).any():
        reason = f"a time that {context.options.timezone} skipped (does the logger ignore daylight saving?)"
        context.record_dropped_rows(table.line_numbers[is_skipped], row_count, reason, "Correct --timezone.")
        has_time = has_time & ~is_skipped
    if context.options.timezone is None and np.count_nonzero(has_time) > 2:
        for mask, description in (times.has_zone, "has a zone"), (~times.has_zone, "has no zone"):
            if np.count_nonzero(is_outlier := has_time & mask) == 1:
                reason = f"the only time that {description}"
                context.record_dropped_rows(table.line_numbers[is_outlier], row_count, reason, "")
                has_time = has_time & ~is_outlier
    return has_time


def resolve_utc_timestamps(times: ParsedTimes, tag_codes: Ints | None, context: ParseContext) -> Ints:
    """Return the valid `times` in UTC. `tag_codes` identifies each row's tag in a long table."""
    timestamps, is_local = _advance_midnights(times.timestamps), ~times.has_zone
    context.zone_flags |= {flag for flag, mask in [(True, times.has_zone), (False, is_local)] if mask.any()}
    if is_local.all():
        return convert_local_times(timestamps, tag_codes, context)
    if is_local.any():
        timestamps = timestamps.copy()
        local_tag_codes = None if tag_codes is None else tag_codes[is_local]
        timestamps[is_local] = convert_local_times(timestamps[is_local], local_tag_codes, context)
    return timestamps


def _is_numeric_time_column(table: RawTable, index: int) -> bool:
    """Whether a column holds Unix times, spreadsheet serial dates, or digits such as 20250131143000."""
    keyword = normalize_keyword(table.names[index])
    is_paired = all(table.names[k].lower().endswith(" time") for k in (0, index))
    has_time_name = keyword in TIME_NAMES or keyword in AVAILABLE_NAMES or is_paired
    if index > 0 and not has_time_name:  # only the form 20250131143000 cannot be a measurement
        first_cells = sample_cells(table.columns[index][:3])
        return bool(first_cells) and all(map(_COMPACT_TIMESTAMP.fullmatch, first_cells))
    cells = sample_cells(table.columns[index])
    candidates = [parse_number_candidates(cell) for cell in cells if is_numeric_time(cell)]
    numbers = [point_value or comma_value or 0 for point_value, comma_value in candidates]
    if not cells or len(numbers) < 0.7 * len(cells):
        return False
    # Without a time name, only strictly increasing values can be distinguished from a measurement.
    is_increasing = len(numbers) > 2 and bool((np.diff(numbers) > 0).all())
    return has_time_name or (is_increasing and (not keyword or numbers[0] > 1e9))


def _is_first_cell_numeric(column: Column) -> bool:
    """A cheap test that saves sampling each of thousands of tag columns for dates."""
    return len(column) > 0 and is_text_column(column) and is_number(column[0].as_py() or "")


def _is_time_of_day_column(column: Column) -> bool:
    cells = sample_cells(column, 8)
    return bool(cells) and sum(map(is_time_of_day, cells)) > len(cells) / 2


def _parse_column_set(table: RawTable, time_columns: TimeColumns, context: ParseContext) -> ParsedTimes:
    """Combine the parts of a timestamp, and apply any time zone in the column's name."""
    name = table.names[time_columns.date]
    time_of_day = None if time_columns.time_of_day is None else table.columns[time_columns.time_of_day]
    times = parse_times(table.columns[time_columns.date], context, time_of_day)
    if time_columns.milliseconds is not None:
        milliseconds = np.nan_to_num(parse_cells(table.columns[time_columns.milliseconds], context).numbers)
        times = replace(
            times, timestamps=times.timestamps + milliseconds.clip(0, 999).astype(np.int64) * 10**6
        )
    if re.search(r"(?i)(utc|gmt)(?! ?[-+]\d)", name):
        times = replace(times, has_zone=np.ones_like(times.has_zone))
    elif context.options.timezone is None and (match := _HEADER_OFFSET.search(name)):
        offset = int(f"{match[1]}1") * (int(match[2]) * HOUR + int(match[3] or 0) * MINUTE)
        times = ParsedTimes(
            times.timestamps - offset * ~times.has_zone, times.is_valid, np.ones_like(times.has_zone)
        )
    return times


def _infer_dayfirst_from_serial(
    table: RawTable, time_columns: TimeColumns, context: ParseContext
) -> bool | None:
    """Return the date order that agrees with WinCC's Time_ms column, a serial date times 10**6, or None."""
    if (index := find_column(table.names, ["timems"])) is None:
        return None
    days = parse_cells(table.columns[index], context).numbers / 1e6 - UNIX_EPOCH_SERIAL_DATE
    for dayfirst in True, False:
        times = _parse_column_set(
            table, time_columns, ParseContext(replace(context.options, dayfirst=dayfirst))
        )
        if (np.abs(times.timestamps / 86400e9 - days)[times.is_valid] < 1).all():
            return dayfirst
    return None


def _record_unreadable_times(
    table: RawTable,
    time_columns: TimeColumns,
    times: ParsedTimes,
    value_columns: list[int],
    context: ParseContext,
) -> None:
    """Record the data rows with an invalid time. Rows without a number and footers are not data rows."""
    rows = _filter_numeric_rows(
        [table.columns[k] for k in value_columns[:50]], np.flatnonzero(~times.is_valid)
    )
    cells = table.columns[time_columns.date].take(rows).to_pylist()
    last_valid_row = np.flatnonzero(times.is_valid).max(initial=-1)
    texts = {row: str(cell or "") for row, cell in zip(rows.tolist(), cells, strict=True)}

    def is_data_row(row: int, text: str) -> bool:
        if context.is_live:  # its last row is not a footer
            return normalize_keyword(text) not in SUMMARY_LABELS
        return bool(_TIME_FRAGMENT.search(text) or is_number(text) if text else row < last_valid_row)

    if dropped_rows := [row for row, text in texts.items() if is_data_row(row, text)]:
        reason = f"a time that cannot be read ({texts[dropped_rows[0]][:40]!r})"
        remedy = "Write times as 2025-01-31 14:30:00"
        remedy += "." if context.options.dayfirst is None else ", or correct --dayfirst or --monthfirst."
        context.record_dropped_rows(table.line_numbers[dropped_rows], len(table.line_numbers), reason, remedy)


def _filter_numeric_rows(columns: list[Column], rows: Ints) -> Ints:
    """Return the `rows` with a number. After a column's first 1,000, any filled cell counts as one."""
    has_number = np.zeros(len(rows), bool)
    for column in columns:
        filled_indices = np.flatnonzero(get_filled_mask(column)[rows])
        cells = column.take(rows[filled_indices[:1000]]).to_pylist()
        has_number[filled_indices[:1000]] |= np.array([is_number(str(cell).strip()) for cell in cells], bool)
        has_number[filled_indices[1000:]] = True
    return rows[has_number]


def _advance_midnights(timestamps: Ints) -> Ints:
    """Add a day to each 00:00 that is dated by the day it ends, if these are the only backward steps."""
    rows = np.flatnonzero(timestamps[1:] < timestamps[:-1]) + 1
    if not len(rows) or rows[-1] == len(timestamps) - 1 or (timestamps[rows] % DAY).any():
        return timestamps
    advanced = timestamps.copy()
    advanced[rows] += DAY
    return advanced if (advanced[1:] > advanced[:-1]).all() else timestamps
