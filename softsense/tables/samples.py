"""Builds `Readings` and lab results from individual samples, and handles their timestamp arrays."""

import re
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha1
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from softsense.records import LabResult, Readings
from softsense.tables.cells.numbers import MAX_MAGNITUDE, Qualifier
from softsense.utils.arrays import Ints

type TagValues = NDArray[Any]  # floats, or objects for the texts of a digital state

_UTC_DTYPE = pd.DatetimeTZDtype("ns", "UTC")


class SparseReadings(Readings):
    """Readings for the aligner only, in which NaN is an empty cell and only infinity is a bad value.

    A table with a few empty cells can thus stay one frame, instead of being split into one for each tag.
    """


def build_readings(
    tags: Sequence[str] | TagValues, times: ArrayLike, values: Sequence[Any] | TagValues
) -> Readings:
    """Return the samples in three parallel sequences, in any order. NaN and None are bad values."""
    tag_codes, tag_names = pd.factorize(np.asarray(tags, object))
    timestamps = np.asarray(times, np.int64)
    is_numeric_array = isinstance(values, np.ndarray) and values.dtype.kind in "fiub"
    has_text = not is_numeric_array and any(isinstance(value, str) for value in values)
    cells = np.asarray(values, object if has_text else float)

    def convert_numeric_values(tag_values: TagValues) -> TagValues:
        if has_text and not any(isinstance(value, str) for value in tag_values):
            return tag_values.astype(float)
        return tag_values

    series = (
        (tag_names[code], timestamps[rows], convert_numeric_values(cells[rows]))
        for code, rows in group_row_indices(tag_codes)
    )
    return Readings(build_frames(series))


def group_row_indices(codes: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each non-negative value of `codes` with the ascending indices at which it occurs."""
    max_code = codes.max(initial=0)
    narrow_codes = codes.astype(np.min_scalar_type(-max_code - 1))  # up to 16 bits sort in linear time
    order = narrow_codes.argsort(kind="stable")
    starts = narrow_codes.searchsorted(
        np.arange(max_code + 1, dtype=narrow_codes.dtype), sorter=order
    ).tolist()
    for code, (start, end) in enumerate(pairwise([*starts, len(narrow_codes)])):
        if start < end:
            yield code, order[start:end]


def build_frames(series: Iterable[tuple[str, Ints, TagValues]]) -> list[pd.DataFrame]:
    """Combine (tag, timestamps, values) series into frames, one for each distinct array of timestamps.

    Of two samples of a tag at one time, the later in input order is kept.
    """
    groups: dict[bytes, tuple[Ints, dict[str, TagValues]]] = {}  # by a digest of the timestamps
    previous_timestamps, columns = None, dict[str, TagValues]()
    for tag, timestamps, values in series:
        if timestamps is not previous_timestamps:
            digest = sha1(np.ascontiguousarray(timestamps).data, usedforsecurity=False).digest()
            previous_timestamps, columns = timestamps, groups.setdefault(digest, (timestamps, {}))[1]
        if tag in columns:  # the tag was exported twice
            values = np.where(pd.isna(values), columns[tag], values)
        columns[tag] = values
    return [_build_frame(timestamps, columns) for timestamps, columns in groups.values()]


def find_last_occurrences(timestamps: Ints) -> Ints:
    """Return the index of the last occurrence of each distinct timestamp, in order of time."""
    order = timestamps.argsort(kind="stable")
    return order[np.r_[np.diff(timestamps[order]) > 0, True]]


def make_name_index(names: list[str]) -> pd.Index[str]:
    """Return an index of dtype object, which is much faster to create and read than pandas' `str` dtype."""
    return pd.Index(names, dtype=object)


def make_time_index(timestamps: Ints) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(timestamps, dtype=_UTC_DTYPE, name="time", copy=False)


def get_timestamps(frame: pd.DataFrame) -> Ints:
    """Return the index of `frame` as nanoseconds since 1970, UTC."""
    index = frame.index if isinstance(frame.index, pd.DatetimeIndex) else pd.DatetimeIndex(frame.index)
    return get_index_timestamps(index)


def get_index_timestamps(index: pd.DatetimeIndex) -> Ints:
    return np.asarray(index, "M8[ns]").view(np.int64)


def merge_timestamps(arrays: Iterable[Ints]) -> Ints:
    """Return the sorted union of `arrays`. On timestamps, `np.unique` takes a hundred times as long."""
    parts = [array for array in arrays if len(array)]
    if len(parts) == 1 and (parts[0][1:] > parts[0][:-1]).all():
        return parts[0]
    timestamps: Ints = np.concatenate([np.empty(0, np.int64), *parts])
    timestamps.sort()
    return timestamps[np.append(True, timestamps[1:] > timestamps[:-1])] if parts else timestamps


def expand_missing_values(missing: Sequence[str | float]) -> set[str | float]:
    """Return each missing-value marker both as text and as a number, since a source may deliver either."""
    numbers = (
        pd.to_numeric(pd.Series(missing, dtype=object), errors="coerce").dropna().tolist() if missing else []
    )
    return {*missing, *numbers, *(f"{number:.15g}" for number in numbers)}


def parse_lab_result(target: str, time: int, available: int | None, cell: object) -> LabResult:
    """Parse `cell` as a number, a detection limit or a class. An empty cell withdraws the result.

    >>> parse_lab_result("sulfur", 0, None, "< 0.05")
    LabResult(target='sulfur', time=0, available=None, value=0.05, qualifier='<')
    """
    text = "" if cell is None or cell is pd.NA else str(cell).strip()
    qualifier: Qualifier = "<" if text.startswith("<") else ">" if text.startswith(">") else ""
    try:
        number = float(re.sub(r"^[<>]=?", "", text))
    except ValueError:
        return LabResult(target, time, available, text or None)
    return LabResult(target, time, available, number if abs(number) < MAX_MAGNITUDE else None, qualifier)


def _build_frame(timestamps: Ints, columns: dict[str, TagValues]) -> pd.DataFrame:
    if not (timestamps[1:] > timestamps[:-1]).all():
        rows = find_last_occurrences(timestamps)
        timestamps, columns = timestamps[rows], {tag: values[rows] for tag, values in columns.items()}
    index = make_time_index(timestamps)
    arrays = list(columns.values())
    if any(values.dtype != float for values in arrays):
        return pd.DataFrame(columns, index)
    block = arrays[0].base  # the columns of a wide table are already views of one array
    if (
        block is None
        or block.shape != (len(arrays), len(timestamps))
        or any(values.base is not block for values in arrays)
    ):
        block = np.array(arrays) if len(arrays) > 1 or block is not None else arrays[0][None]
    return pd.DataFrame(block.T, index, make_name_index(list(columns)), copy=False)
