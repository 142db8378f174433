"""Converts DataFrames, and other tables with typed columns, to readings and lab results."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from softsense.errors import InputError
from softsense.records import LabResult, Readings, ReadOptions
from softsense.tables.labs.results import parse_labs, sort_by_availability
from softsense.tables.options import TagSchema, require_tags
from softsense.tables.parse_context import ParseContext
from softsense.tables.readings import parse_readings
from softsense.tables.samples import SparseReadings, get_timestamps, make_time_index
from softsense.tables.table import Column, RawTable
from softsense.tables.vocabulary import TIME_NAMES, normalize_keyword
from softsense.utils.durations import MINUTE

_PRESERVED_TYPE_CHECKS = pa.types.is_floating, pa.types.is_integer, pa.types.is_timestamp
_MAX_SPARSE_EMPTY_FRACTION = 1 / 3  # with more empty cells, aligning the tags separately is faster
_NO_DEFAULTS = ReadOptions()


def convert_readings_frame(
    frame: pd.DataFrame, schema: TagSchema | None = None, defaults: ReadOptions = _NO_DEFAULTS
) -> Readings:
    """Return `frame` as readings. NaN is an empty cell, infinity a bad value. An integer index counts steps.

    `defaults` are a model's read options; without a time zone there, naive timestamps are UTC. With `schema`,
    the result may be `SparseReadings`, which only the aligner can use.
    """
    try:
        frame = _convert_step_index(frame, schema)
        is_utc = isinstance(frame.index, pd.DatetimeIndex) and (frame.index.tz or not defaults.timezone)
        if not is_utc or defaults.missing or any(dtype.kind not in "fiu" for dtype in set(frame.dtypes)):
            context = _create_context(schema.tags if schema else [], defaults)
            readings = parse_readings([_to_raw_table(frame)], context, schema)
        else:
            readings = _convert_numeric_frame(frame, schema)
        if schema:
            require_tags(schema.tags, [tag for part in readings.frames for tag in part.columns.tolist()])
    except InputError as error:
        raise InputError(f"The table of readings: {error}") from None
    return readings


def convert_labs_frame(
    frame: pd.DataFrame,
    targets: Sequence[str] = (),
    schema: TagSchema | None = None,
    defaults: ReadOptions = _NO_DEFAULTS,
) -> list[LabResult]:
    """Return the lab results in `frame`, in order of availability.

    `frame` has the columns of a labs file and is indexed by sample time. An integer index counts steps.
    """
    if frame.empty:
        return []
    try:
        table = _to_raw_table(_convert_step_index(pd.DataFrame(frame), schema))
        labs_by_target = parse_labs([table], _create_context(targets, defaults))
    except InputError as error:
        raise InputError(f"The table of lab results: {error}") from None
    return sort_by_availability([lab for labs in labs_by_target.values() for lab in labs])


def build_typed_table(names: list[str], columns: list[Column]) -> RawTable:
    """Return a table in which numbers and timestamps keep their type, and all other columns are text."""
    converted_columns = []
    for column in columns:
        if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
            column = pa.chunked_array([pa.nulls(len(column), pa.string())])
        elif not any(is_type(column.type) for is_type in _PRESERVED_TYPE_CHECKS):
            column = column.cast(pa.string())
        converted_columns.append(column)
    row_count = len(converted_columns[0]) if converted_columns else 0
    return RawTable([name.strip() for name in names], converted_columns, np.arange(row_count) + 1)


def _create_context(requested_names: Sequence[str], defaults: ReadOptions) -> ParseContext:
    return ParseContext(
        ReadOptions(defaults.timezone or "UTC").apply_defaults(defaults), list(requested_names)
    )


def _convert_step_index(frame: pd.DataFrame, schema: TagSchema | None) -> pd.DataFrame:
    """Replace an integer index by the timestamps of those steps, unless `frame` has a time column."""
    if frame.index.dtype.kind not in "iu":
        return frame
    for name, dtype in frame.dtypes.items():
        if normalize_keyword(str(name)) in TIME_NAMES or (dtype.kind == "M" and name != "available"):
            return frame
    period, origin = (schema.period, schema.origin) if schema else (MINUTE, 0)
    if np.abs(frame.index.to_numpy()).max(initial=0) > 7e18 / period:  # near the int64 limit
        raise InputError("its index is neither times nor row numbers. Index it by time.")
    if "available" in frame and frame["available"].dtype.kind in "iu":
        frame = frame.assign(
            available=make_time_index(origin + period * frame["available"].to_numpy(np.int64))
        )
    return frame.set_axis(make_time_index(origin + period * frame.index.to_numpy(np.int64)))


def _to_raw_table(frame: pd.DataFrame) -> RawTable:
    def to_arrow(cells: pd.Series[float] | pd.Index[float]) -> Column:
        try:
            array = pa.array(cells, from_pandas=True)
        except pa.ArrowInvalid, pa.ArrowTypeError:  # numbers mixed with text
            array = pa.array([None if pd.isna(cell) else str(cell) for cell in cells], pa.string())
        return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])

    names, columns = [str(name) for name in frame.columns], [to_arrow(column) for _, column in frame.items()]
    if frame.index.dtype.kind in "iu":
        return build_typed_table(names, columns)
    return build_typed_table(["sample time", *names], [to_arrow(frame.index), *columns])


def _convert_numeric_frame(frame: pd.DataFrame, schema: TagSchema | None) -> Readings:
    """The fast path for numeric columns and a UTC index, which avoids copying the values."""
    if frame.index.hasnans:
        frame = frame[frame.index.notna()]
    frame = frame.set_axis(make_time_index(get_timestamps(frame)))
    if not frame.index.is_monotonic_increasing:
        frame = frame.sort_index(kind="stable")
    empty_mask = np.isnan(frame.to_numpy(float))
    empty_count = np.count_nonzero(empty_mask)
    if not empty_count:
        return Readings([frame])
    if schema and empty_count < _MAX_SPARSE_EMPTY_FRACTION * frame.size and frame.index.is_unique:
        return SparseReadings([frame])
    columns_by_mask = defaultdict(list)
    for k, column_mask in enumerate(empty_mask.T):
        columns_by_mask[np.packbits(column_mask).tobytes()].append(k)
    frames = [frame.iloc[~empty_mask[:, columns[0]], columns] for columns in columns_by_mask.values()]
    return Readings([*frames, frame.iloc[[0, -1], :0]])  # the last frame preserves the time span
