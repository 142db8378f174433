"""Data for the standard PCA and PLS plots of the training data.

These models are fitted only for the report, to explain the plant. The monitor does not use them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from softsense.analysis.trends import (
    Columns,
    Json,
    concatenate_tables,
    format_timestamps,
    select_current_labs,
    to_json_numbers,
)
from softsense.errors import InputError
from softsense.models import PCA, PLS, cross_validate, jackknife
from softsense.models.limits import t2_limit
from softsense.models.validation.reliability import ReliabilityInterval
from softsense.monitor.engine import REPLAY_BLOCK_CELL_COUNT, Monitor
from softsense.monitor.grid.sparse_history import align_history
from softsense.monitor.model import Model
from softsense.monitor.soft_sensors.regression.model import RegressionModel
from softsense.records import LabResult, Readings, Rows
from softsense.utils.arrays import Floats, Ints

MAX_BAR_COUNT = 25
MAX_FIT_ROWS = 5000
MAX_FIT_ANOMALY_SCORE = 2.0  # rows with a higher score would distort the fit to normal operation
MAX_SCORE_POINTS = 3000  # over all modes
MAX_PLOTTED_COMPONENTS = 20
MAX_PLS_COMPONENTS = 10
MIN_LAB_RESULTS = 21  # three for each cross-validation fold


@dataclass(frozen=True)
class ScoredTrainingData:
    """The training rows, with the results that the trained detector gives for them."""

    timestamps: Ints
    columns: Columns
    values: Floats  # (row_count, monitored_tag_count), with missing values imputed
    mode_indices: Ints  # negative: the row was not scored


def score_training_data(model: Model, runs: list[Readings]) -> ScoredTrainingData:
    """Replay `runs` through the detector alone, without adaptation, and merge the rows in time order."""
    detector_model = replace(model, fault_library=None, soft_sensors=[], lab_delay={}, specs={})
    block_row_count = max(REPLAY_BLOCK_CELL_COUNT // len(model.grid.tags), 100)
    state_rules, tables = model.operating_state_rules, []
    for run in runs:
        monitor, state_tracker = Monitor(detector_model, adapt=False), state_rules.create_tracker()
        for segment in align_history(model.grid, run):
            for start in range(0, len(segment.time), block_row_count):
                block = slice(start, start + block_row_count)
                rows = Rows(segment.time[block], segment.values[block])
                results = monitor.step(rows)
                values = model.compute_variables(rows.values)
                imputed = np.where(np.isnan(values), results.expected, values)[:, : model.monitored_tag_count]
                mode_indices = state_rules.classify_rows(
                    rows.time, values, model.variable_grid, state_tracker
                )
                mode_indices[~np.isfinite(results.columns["health"] + imputed.sum(1))] = -1
                tables.append((rows.time, results.columns | {"values": imputed, "mode": mode_indices}))
    timestamps, columns = concatenate_tables(sorted(tables, key=lambda table: table[0][0]))
    if (np.diff(timestamps) <= 0).any():  # the runs overlap
        timestamps, unique_indices = np.unique(timestamps, return_index=True)
        columns = {name: column[unique_indices] for name, column in columns.items()}
    values, mode_indices = columns.pop("values"), columns.pop("mode")
    return ScoredTrainingData(timestamps, columns, values, mode_indices)


def build_pca_plots(model: Model, mode_index: int, data: ScoredTrainingData) -> Json:
    """Return one mode's Q² by component and, if two components can be fitted, their scores and loadings."""
    mode, anomaly_scores = model.modes[mode_index], data.columns["health"]
    plots: Json = {"q2": _build_q2_plot(mode.q2[:MAX_PLOTTED_COMPONENTS], mode.noc_model.component_count)}
    mode_rows = np.flatnonzero(data.mode_indices == mode_index)
    fit_rows = _sample_evenly(mode_rows[anomaly_scores[mode_rows] <= MAX_FIT_ANOMALY_SCORE], MAX_FIT_ROWS)
    try:
        pca = PCA(2).fit(_to_tag_frame(model, data.values[fit_rows]))
    except InputError:
        return plots
    if pca.n_components_ < 2:
        return plots
    max_point_count = MAX_SCORE_POINTS // len(model.modes)
    top_t2_rows = mode_rows[np.argsort(-data.columns["t2"][mode_rows])[: max_point_count // 50]]
    plotted_rows = np.union1d(_sample_evenly(mode_rows, max_point_count), top_t2_rows)
    scores = np.asarray(pca.transform(_to_tag_frame(model, data.values[plotted_rows]))).round(2)
    ellipse_semi_axes = np.sqrt(t2_limit(2, len(fit_rows)) * np.asarray(pca.score_variances_))
    loadings = jackknife(pca).loadings
    return plots | {
        "scores": {
            "time": format_timestamps(data.timestamps[plotted_rows]),
            "t1": to_json_numbers(scores[:, 0]),
            "t2": to_json_numbers(scores[:, 1]),
            "abnormal": (anomaly_scores[plotted_rows] > 1).tolist(),
            "semi_axes": to_json_numbers(ellipse_semi_axes),
            "r2x": to_json_numbers(np.asarray(pca.r2x_)),
        },
        "loadings": [_build_bar_plot(loadings, component_index) for component_index in (0, 1)],
    }


def build_pls_plots(
    model: Model, sensor: RegressionModel, labs: Sequence[LabResult], data: ScoredTrainingData
) -> Json:
    """Return Q², VIP and coefficients of a static PLS on the tags, each lagged by the soft sensor's delay.

    The result is empty if fewer than MIN_LAB_RESULTS are usable, or if the fit fails.
    """
    results = [lab for lab in select_current_labs(labs, sensor.target) if not isinstance(lab.value, str)]
    sample_times = np.array([lab.time for lab in results], np.int64)
    lab_values = np.array([lab.value for lab in results])
    lab_indices = _sample_evenly(np.arange(len(results)), MAX_FIT_ROWS)
    period, tag_count = model.grid.period, model.monitored_tag_count
    delays = {importance.tag: importance.delay for importance in sensor.validation_report.influences}
    tag_delays = [delays.get(tag, 0) for tag in model.variable_grid.tags[:tag_count]]
    lagged_times = sample_times[lab_indices, None] - tag_delays  # (lab_count, tag_count)
    row_indices = data.timestamps.searchsorted(lagged_times - period // 2).clip(max=len(data.timestamps) - 1)
    is_normal_row = (
        (np.abs(data.timestamps[row_indices] - lagged_times) <= period)
        & (data.mode_indices[row_indices] >= 0)
        & (data.columns["health"][row_indices] <= MAX_FIT_ANOMALY_SCORE)
    )
    low, high = np.quantile(lab_values, [0.1, 0.9])
    # A single mistyped result would dominate the fit.
    is_inlier = np.abs(lab_values[lab_indices] - (low + high) / 2) <= 4 * (high - low)
    is_usable = is_normal_row.all(1) & is_inlier
    if is_usable.sum() < MIN_LAB_RESULTS:
        return {}
    X = _to_tag_frame(model, data.values[row_indices[is_usable], np.arange(tag_count)])
    y = lab_values[lab_indices][is_usable]
    try:
        validation = cross_validate(PLS(min(MAX_PLS_COMPONENTS, tag_count)), X, y)
        intervals = jackknife(PLS(validation.best).fit(X, y))
    except InputError:
        return {}
    return {
        "q2": _build_q2_plot(validation.overall_q2.to_numpy(), validation.best),
        "vip": _build_bar_plot(intervals.vip, 0),
        "coefficients": _build_bar_plot(intervals.scaled_coefficients, 0),
    }


def _build_q2_plot(q2: Floats, component_count: int) -> Json:
    return {"value": to_json_numbers(q2), "component_count": component_count}


def _build_bar_plot(interval: ReliabilityInterval, column_index: int) -> Json:
    """Return the MAX_BAR_COUNT estimates of largest magnitude, and the half-widths of their intervals."""
    estimate = interval.estimate.iloc[:, column_index]
    order = np.argsort(-np.abs(estimate.to_numpy()), kind="stable")[:MAX_BAR_COUNT]
    return {
        "name": estimate.index[order].tolist(),
        "value": to_json_numbers(estimate.to_numpy()[order]),
        "margin": to_json_numbers((interval.high.iloc[:, column_index] - estimate).to_numpy()[order]),
    }


def _to_tag_frame(model: Model, values: Floats) -> pd.DataFrame:
    return pd.DataFrame(values, columns=model.variable_grid.tags[: model.monitored_tag_count])


def _sample_evenly(indices: Ints, max_count: int) -> Ints:
    return indices[:: len(indices) // max_count + 1]
