"""Converts result columns to the JSON series that the operator page and the reports plot.

A table is a pair of timestamps (ns since the epoch) and columns by name, as in results.csv.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from softsense.columns import TargetColumns
from softsense.monitor.model import Model
from softsense.monitor.soft_sensors.classification.model import format_class_label
from softsense.records import LabResult
from softsense.tables.options import normalize_name
from softsense.utils.arrays import Bools, Floats, Ints
from softsense.utils.durations import SECOND

type Columns = dict[str, NDArray[Any]]
type Json = dict[str, Any]

BUCKET_COUNT = 700  # about one for every two pixels


class MinMaxDownsampler:
    """Splits the time axis into equal buckets, and keeps the rows of a series' minimum and maximum in each.

    `period` is the sampling period. `bounds` are the first and last timestamp of the axis, if `timestamps`
    cover only a part of it. An axis of up to 2 * `bucket_count` periods is not downsampled.
    """

    def __init__(
        self,
        timestamps: Ints,
        period: int,
        bucket_count: int = BUCKET_COUNT,
        bounds: tuple[int, int] | None = None,
    ) -> None:
        self.timestamps, self._period = timestamps, period
        start, end = bounds or ((int(timestamps[0]), int(timestamps[-1])) if len(timestamps) else (0, 0))
        span = end - start
        self.bucket_width = period if span <= 2 * bucket_count * period else span // bucket_count + 1
        self._bucket_by_row = (timestamps - start) // self.bucket_width
        self._bucket_starts = np.flatnonzero(np.diff(self._bucket_by_row, prepend=-1))  # of non-empty buckets
        self._bucket_sizes = np.diff(self._bucket_starts, append=len(timestamps))
        follows_gap = np.diff(self._bucket_by_row[self._bucket_starts]) > 1
        self._rows_before_gaps = self._bucket_starts[1:][follows_gap] - 1

    def find_extrema(self, values: Floats) -> Ints:
        """Return the sorted indices of each bucket's minimum and maximum, and of the first and last row.

        A bucket that is all NaN keeps its first row, which breaks the plotted line.
        """
        starts = self._bucket_starts
        if not len(values):
            return starts
        indices = []
        for reduction in np.fmin, np.fmax:
            extrema = reduction.reduceat(values, starts)
            # The appended 0 is a sentinel for trailing buckets that have no match.
            matches = np.append(np.flatnonzero(values == extrema.repeat(self._bucket_sizes)), 0)
            indices.append(np.where(np.isnan(extrema), starts, matches[matches[:-1].searchsorted(starts)]))
        return np.unique(np.concatenate([*indices, [0, len(values) - 1]]))

    def find_edges(self, mask: Bools) -> Ints:
        """Return the indices of the first and last row in each bucket for which `mask` is true."""
        indices: Ints = np.flatnonzero(mask)
        is_boundary = np.diff(self._bucket_by_row[indices], prepend=-1, append=-1) != 0
        return indices.compress(is_boundary[:-1] | is_boundary[1:])

    def find_intervals(self, mask: Bools) -> list[list[str]]:
        """Return [start, end] of each run where `mask` is true, merging runs less than a bucket apart."""
        timestamps = self.timestamps[mask]
        if not len(timestamps):
            return []
        breaks = np.flatnonzero(np.diff(timestamps) > self.bucket_width)
        starts = format_timestamps(timestamps[np.r_[0, breaks + 1]])
        ends = format_timestamps(timestamps[np.r_[breaks, -1]] + self._period)
        return [[start, end] for start, end in zip(starts, ends, strict=True)]

    def build_series(self, values: Floats, **extra_columns: NDArray[Any]) -> Json:
        """Return `time`, `value` and `extra_columns` at the extrema of `values`, with a null in each gap."""
        indices = self.find_extrema(values)
        gap_indices = indices.searchsorted(self._rows_before_gaps, "right")
        gap_times = self.timestamps[self._rows_before_gaps] + self._period
        series: Json = {
            "time": format_timestamps(np.insert(self.timestamps[indices], gap_indices, gap_times))
        }
        for name, column in {"value": values, **extra_columns}.items():
            cells = np.insert(column[indices], gap_indices, np.nan)
            if cells.dtype == object:
                series[name] = [cell if isinstance(cell, str) else None for cell in cells]
            else:
                series[name] = to_json_numbers(cells)
        return series


def build_trend(
    timestamps: Ints,
    columns: Columns,
    model: Model,
    labs: Sequence[LabResult] = (),
    bounds: tuple[int, int] | None = None,
) -> Json:
    """Return the downsampled series of a trend (see docs/api.md).

    `labs` are the results sampled in the period, in order of arrival. `bounds` is as in MinMaxDownsampler.
    """
    period = model.grid.period
    downsampler = MinMaxDownsampler(timestamps, period, bounds=bounds)

    def get_column(name: str, dtype: type = float) -> NDArray[Any]:
        return columns[name] if name in columns else np.full(len(timestamps), np.nan, dtype)

    def build_prediction_series(target: str) -> Json:
        names = TargetColumns(target)
        results = [lab for lab in select_current_labs(labs, target) if not isinstance(lab.value, str)]
        return downsampler.build_series(
            get_column(names.prediction),
            low=get_column(names.low),
            high=get_column(names.high),
            quality=get_column(names.quality, object),
        ) | {
            "labs": _build_lab_series(results, np.array([lab.value for lab in results], float), period),
            "spec": to_json_limits(model.specs.get(target)),
        }

    def build_probability_series(target: str, class_name: str) -> Json:
        """Each lab result of this class is plotted at the class's probability at its sample time."""
        probabilities = get_column(TargetColumns(target).get_probability_column(class_name))
        target_labs = select_current_labs(labs, target) if len(timestamps) else []
        results = [lab for lab in target_labs if is_lab_of_class(lab, class_name)]
        lab_series = _build_lab_series(
            results, probabilities[find_lab_rows(timestamps, results, period)], period
        )
        return downsampler.build_series(probabilities) | {"labs": lab_series}

    statuses = get_column("status", object)
    return {
        "rows": len(timestamps),
        "thinned": downsampler.bucket_width > period,
        "health": downsampler.build_series(get_column("health"), suspect=get_column("suspect", object)),
        "t2": downsampler.build_series(get_column("t2"), limit=get_column("t2_limit")),
        "spe": downsampler.build_series(get_column("spe"), limit=get_column("spe_limit")),
        "unknown": downsampler.find_intervals(statuses == "unknown"),
        "off": downsampler.find_intervals(statuses == "off"),
        "targets": {
            sensor.target: build_prediction_series(sensor.target) for sensor in model.regression_models
        },
        "classes": {
            sensor.target: {name: build_probability_series(sensor.target, name) for name in sensor.classes}
            for sensor in model.classification_models
        },
    }


def downsample_rows(
    timestamps: Ints, columns: Columns, model: Model, labs: Sequence[LabResult], bounds: tuple[int, int]
) -> tuple[Ints, Columns]:
    """Return the rows of one chunk of a period that `build_trend` needs for the same `labs` and `bounds`."""
    downsampler = MinMaxDownsampler(timestamps, model.grid.period, bounds=bounds)
    names = ["health", "t2", "spe"]
    names += [TargetColumns(sensor.target).prediction for sensor in model.regression_models]
    names += [
        TargetColumns(sensor.target).get_probability_column(class_name)
        for sensor in model.classification_models
        for class_name in sensor.classes
    ]
    masks = np.ones(len(timestamps), bool), columns["status"] == "unknown", columns["status"] == "off"
    indices = [downsampler.find_extrema(columns[name]) for name in names if name in columns]
    indices += [*map(downsampler.find_edges, masks), find_lab_rows(timestamps, labs, model.grid.period)]
    return select_rows(timestamps, columns, np.unique(np.concatenate(indices)))


def downsample_labs(labs: Sequence[LabResult], model: Model) -> list[LabResult]:
    """Return the current results that a chart can show, for each numeric target and for each class."""
    labs_by_series = defaultdict[tuple[str, object], list[LabResult]](list)
    numeric_targets = {sensor.target for sensor in model.regression_models}
    for target in model.targets:
        for lab in select_current_labs(labs, target):
            if not (target in numeric_targets and isinstance(lab.value, str)):
                labs_by_series[target, None if target in numeric_targets else lab.value].append(lab)
    selected_labs = []
    for (_, label), results in labs_by_series.items():
        values = np.array([lab.value if label is None else 0 for lab in results], float)
        selected_labs += [results[index] for index in _select_lab_indices(results, values, model.grid.period)]
    return selected_labs


def select_current_labs(labs: Iterable[LabResult], target: str) -> list[LabResult]:
    """Return the latest result of each sample of `target` that is not withdrawn, in order of sample time.

    `labs` must be in order of arrival.
    """
    latest_by_time = {lab.time: lab for lab in labs if lab.target == target}
    return [lab for _, lab in sorted(latest_by_time.items()) if lab.value is not None]


def is_lab_of_class(lab: LabResult, class_name: str) -> bool:
    return normalize_name(format_class_label(lab.value or 0)) == normalize_name(class_name)


def find_lab_rows(timestamps: Ints, labs: Sequence[LabResult], period: int) -> Ints:
    """Return the index of the row nearest to each sample time, or of the next row if that falls in a gap."""
    return timestamps.searchsorted([lab.time - period // 2 for lab in labs]).clip(max=len(timestamps) - 1)


def select_rows(timestamps: Ints, columns: Columns, indices: Ints) -> tuple[Ints, Columns]:
    return timestamps[indices], {name: column[indices] for name, column in columns.items()}


def concatenate_tables(tables: Sequence[tuple[Ints, Columns]]) -> tuple[Ints, Columns]:
    """Stack tables by row. A column is NaN in the rows of a table that lacks it, as after a model change."""
    dtypes = {name: column.dtype for _, columns in tables for name, column in columns.items()}
    return np.concatenate([np.empty(0, np.int64), *(timestamps for timestamps, _ in tables)]), {
        name: np.concatenate(
            [
                columns[name] if name in columns else np.full(len(timestamps), np.nan, dtype)
                for timestamps, columns in tables
            ]
        )
        for name, dtype in dtypes.items()
    }


def format_timestamps(timestamps: Ints | Sequence[int]) -> list[str]:
    """Return ISO 8601 strings in UTC, with milliseconds if any timestamp has a fraction of a second.

    >>> format_timestamps([86400 * SECOND]), format_timestamps([SECOND // 2])
    (['1970-01-02T00:00:00Z'], ['1970-01-01T00:00:00.500Z'])
    """
    nanoseconds = np.asarray(timestamps, np.int64)
    has_fraction = (nanoseconds % SECOND).any()
    return list(
        np.datetime_as_string(nanoseconds.view("M8[ns]"), "ms" if has_fraction else "s", "UTC").tolist()
    )


def to_json_numbers(values: NDArray[Any]) -> list[float | None]:
    """Return Python floats, with None for NaN and infinity."""
    return list(np.where(np.isfinite(values), values.astype(object), None))  # type: ignore[call-overload]


def to_json_limits(spec: tuple[float, float] | None) -> list[float | None]:
    """Return the specification limits as [low, high], with None for an absent limit."""
    return to_json_numbers(np.array(spec or (np.nan, np.nan), float))


def _select_lab_indices(labs: Sequence[LabResult], values: Floats, period: int) -> Ints:
    if len(labs) <= 2 * BUCKET_COUNT:
        return np.arange(len(labs))
    return MinMaxDownsampler(np.array([lab.time for lab in labs], np.int64), period).find_extrema(values)


def _build_lab_series(labs: Sequence[LabResult], values: Floats, period: int) -> Json:
    indices = _select_lab_indices(labs, values, period)
    return {
        "time": format_timestamps([labs[index].time for index in indices]),
        "value": to_json_numbers(values[indices]),
        "qualifier": [labs[index].qualifier for index in indices],
    }
