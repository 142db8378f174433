"""Convert rows from one model's grid to another's."""

import numpy as np

from softsense.monitor.grid import UNKNOWN_LEVEL_CODE, Grid
from softsense.records import Rows
from softsense.utils.arrays import Floats, Ints
from softsense.utils.durations import format_duration
from softsense.utils.formatting import format_list


def describe_grid_mismatch(source: Grid, target: Grid) -> str:
    """Return why rows on `source` cannot be converted to `target`, or "" if they can."""
    if source.period != target.period:
        return f"It steps by {format_duration(target.period)}, not by {format_duration(source.period)}."
    if target.floor(source.origin) != source.origin:
        return "Its steps fall between the stored ones."
    missing_tags = [
        tag
        for tag in target.tags
        if (column := source.find_column(tag)) is None
        or (tag in target.levels) != (source.tags[column] in source.levels)
    ]
    return f"It needs {format_list(missing_tags)}, which the stored rows lack." if missing_tags else ""


def regrid_rows(rows: Rows, source: Grid, target: Grid) -> Rows:
    """Return `rows`, which are on `source`, with the columns and level codes of `target`."""
    columns = find_source_columns(source, target)
    return Rows(rows.time, convert_level_codes(rows.values[:, columns], source, target, target.tags))


def find_source_columns(source: Grid, target: Grid) -> Ints:
    """Return the column index in `source` of each tag of `target`."""
    return np.array([source.find_column(tag) for tag in target.tags], np.int64)


def convert_level_codes(values: Floats, source: Grid, target: Grid, tags: list[str]) -> Floats:
    """Replace the level codes of `source` by those of `target`, in place. The columns are `tags`."""
    for column, tag in enumerate(tags):
        if tag in target.levels:
            levels = source.levels[source.tags[source.find_column(tag) or 0]]
            # UNKNOWN_LEVEL_CODE is -1, so it indexes the last entry.
            codes = np.array([*(target.encode_value(tag, level) for level in levels), UNKNOWN_LEVEL_CODE])
            has_value = ~np.isnan(values[:, column])
            values[has_value, column] = codes[values[has_value, column].astype(int)]
    return values
