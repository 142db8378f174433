"""Checks rows with duplicate timestamps. A few are corrections; many mean that the layout was misread."""

import numpy as np
import pandas as pd

from softsense.errors import InputError
from softsense.tables.parse_context import ParseContext
from softsense.tables.samples import TagValues, merge_timestamps
from softsense.tables.table import RawTable, encode_column, get_filled_mask, sample_cells
from softsense.tables.times.columns import TimeColumns
from softsense.tables.times.zones import is_newest_first
from softsense.utils.arrays import Bools, Ints


def count_wide_duplicates(
    table: RawTable,
    time_columns: TimeColumns,
    value_columns: list[int],
    has_time: Bools,
    timestamps: Ints,
    context: ParseContext,
) -> int:
    """Return how many of `timestamps`, those of the rows in the mask `has_time`, repeat an earlier one."""
    if (timestamps[1:] > timestamps[:-1]).all():
        return 0
    if len(value_columns) == 1 and not has_time.all() and not context.is_live:
        _check_single_series(table, time_columns, np.flatnonzero(has_time), timestamps)
    duplicate_count = len(timestamps) - len(merge_timestamps([timestamps]))
    if duplicate_count > max(10, len(timestamps) / 3) and not context.is_live:
        _check_duplicates_agree(table.filter_rows(has_time), value_columns, timestamps)
    return duplicate_count


def count_tag_conflicts(
    tag: str, timestamps: Ints, values: TagValues, line_numbers: Ints, context: ParseContext
) -> int:
    """Return how many of a tag's samples in a long table are overwritten by a different value."""
    conflict_lines = _find_conflicting_lines(
        pd.DataFrame({"time": timestamps, "value": values}, line_numbers)
    )
    if len(conflict_lines) > max(10, len(timestamps) / 4) and not context.is_live:
        raise InputError(
            f"many rows of {tag!r} share a time but differ, as on line {conflict_lines[0]}. Export the times "
            "with their seconds; or, if a column tells its sources apart, name that column Location."
        )
    return len(conflict_lines)


def record_duplicates(duplicate_count: int, context: ParseContext) -> None:
    if duplicate_count:
        context.notes.append(
            f"rows that repeat an earlier row's time: {duplicate_count:,}; the later value counts"
        )


def _check_single_series(table: RawTable, time_columns: TimeColumns, rows: Ints, timestamps: Ints) -> None:
    """Raise if time restarts below a line of text, which is then the undetected header of another tag."""
    steps = np.diff(timestamps) * (-1 if is_newest_first(timestamps) else 1)
    for i in np.flatnonzero((steps < 0) & (np.diff(rows) > 1)):
        if texts := sample_cells(table.columns[time_columns.date][rows[i] + 1 : rows[i + 1]]):
            raise InputError(
                f"time starts again on line {table.line_numbers[rows[i + 1]]}, below {texts[0][:40]!r}. "
                "Give each block a header, such as time and its tag's name."
            )


def _find_conflicting_lines(samples: pd.DataFrame) -> Ints:
    """Return the index labels of the rows that have an earlier row's time and a different value."""
    samples = samples.drop_duplicates()
    return np.asarray(samples.index[samples.duplicated("time")])


def _check_duplicates_agree(table: RawTable, value_columns: list[int], timestamps: Ints) -> None:
    """Raise if many values would be overwritten: the seconds are truncated, or the table is really long."""
    for column in (table.columns[k] for k in value_columns[:5]):
        samples = pd.DataFrame({"time": timestamps, "value": encode_column(column)[0]}, table.line_numbers)
        conflict_lines = _find_conflicting_lines(samples[get_filled_mask(column)])
        if len(conflict_lines) > len(timestamps) / 4:
            raise InputError(
                f"many rows share a time but differ, as on line {conflict_lines[0]}. Export the times with "
                "their seconds; or, if a row is one tag's sample, name the columns time, tag and value."
            )
