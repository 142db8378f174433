"""Walk-forward validation: trains on earlier data, and runs the live code on the data that follow.

It also measures how the error grows when lab results stop. The disturbance model underestimates that, since
with frequent results the ensemble relies on coefficients that are valid only briefly. So snapshots of the
coefficients are scored on the later samples.
"""

from itertools import pairwise

import numpy as np
import pandas as pd

from softsense.errors import InputError
from softsense.monitor.options import RegressionOptions
from softsense.monitor.soft_sensors.dataset import LabeledDataset
from softsense.monitor.soft_sensors.dataset_builder import MIN_RESULT_COUNT
from softsense.monitor.soft_sensors.regression.fit.acceptance import (
    BIAS_UPDATE_PLS,
    MIN_VALIDATION_RESULTS,
    PREDICTION_COLUMNS,
    STATIC_PLS,
    evaluate_walk_forward,
)
from softsense.monitor.soft_sensors.regression.fit.estimation import fit_regression_model
from softsense.monitor.soft_sensors.regression.fit.static import build_lagged_design, fit_linear_model
from softsense.monitor.soft_sensors.regression.model import RegressionModel, RegressionReport
from softsense.monitor.soft_sensors.regression.online.conformal import COVERAGE, NORMAL_QUANTILE
from softsense.monitor.soft_sensors.regression.online.disturbances import compute_state_decay
from softsense.monitor.soft_sensors.regression.online.result_log import WeightSnapshot
from softsense.monitor.soft_sensors.regression.parameters import AGE_BIN_RATIO, RegressionParameters
from softsense.monitor.soft_sensors.regression.predictor import OnlineRegressor
from softsense.utils.arrays import Floats, Ints, sample_row_indices

FOLD_BOUNDARIES = (0.4, 0.7, 1.0)  # fractions of the results; a new model is trained at each fold's start
MAX_FOLD_RESULTS = 1500
BASELINE_BIAS_GAIN = 0.3
BASELINE_WARM_UP_RESULTS = 100  # before a fold, on which the baseline's bias update converges
SNAPSHOTS_PER_FOLD = 30
MAX_RESULTS_AFTER_FOLD = 200  # on which its snapshots are scored too
MIN_ERRORS_PER_AGE_BIN = 20


def validate_walk_forward(
    target: str, dataset: LabeledDataset, options: RegressionOptions
) -> tuple[RegressionReport, Floats]:
    """Return the report, and `RegressionParameters.error_std_by_age` in raw units."""
    result_count = len(dataset.labs)
    boundaries = [round(fraction * result_count) for fraction in FOLD_BOUNDARIES]
    folds, errors_by_age = [], [np.zeros((0, 2))]
    for start, end in pairwise(boundaries if result_count >= MIN_VALIDATION_RESULTS else ()):
        if fold := _run_fold(target, dataset, options, start, min(end, start + MAX_FOLD_RESULTS)):
            folds.append(fold[0])
            errors_by_age.append(fold[1])
    error_std_by_age = _estimate_error_std_by_age(
        np.vstack(errors_by_age), dataset.schedule.typical_result_age
    )
    return evaluate_walk_forward(folds, dataset), error_std_by_age


def _run_fold(
    target: str, dataset: LabeledDataset, options: RegressionOptions, start: int, end: int
) -> tuple[pd.DataFrame, Floats] | None:
    """Train on the data available when result `start` was sampled, and predict the results before `end`.

    Return the table for `evaluate_walk_forward` and the errors by age, or None if no model can be fitted.
    """
    timestamps = dataset.to_timestamps(dataset.steps[start:end])
    earlier = dataset.truncate_at(int(timestamps[0]))
    training_set = earlier.select_results(earlier.effective_times <= timestamps[0])
    if len(training_set.labs) < MIN_RESULT_COUNT:
        return None
    try:
        model = fit_regression_model(target, training_set, options)
    except InputError:  # MLR may need more results than this fold has; the final fit reports other errors
        return None
    predictions, snapshots = _simulate_runtime(model, dataset.select_results(np.arange(end)), timestamps)
    table = pd.DataFrame(predictions, np.arange(start, end), PREDICTION_COLUMNS)
    table["time"], table["lab"] = [lab.time for lab in dataset.labs[start:end]], dataset.values[start:end]
    baseline_set = dataset.select_results(np.arange(max(start - BASELINE_WARM_UP_RESULTS, 0), end))
    table[[STATIC_PLS, BIAS_UPDATE_PLS]] = _predict_pls_baselines(training_set, baseline_set)[-len(table) :]
    later_indices = end + sample_row_indices(len(dataset.labs) - end, MAX_RESULTS_AFTER_FOLD)
    test_set = dataset.select_results(np.r_[start:end, later_indices])
    return table, _compute_errors_by_age(model.parameters, snapshots, test_set)


def _simulate_runtime(
    model: RegressionModel, dataset: LabeledDataset, timestamps: Ints
) -> tuple[Floats, list[WeightSnapshot]]:
    """Run `model` from the first of `timestamps`. Return its value, low and high at each, and snapshots."""
    regressor, snapshots = OnlineRegressor(model), []
    predictions = np.full((len(timestamps), len(PREDICTION_COLUMNS)), np.nan)
    labs = dataset.select_results(dataset.effective_times > timestamps[0]).labs
    snapshot_times = np.unique(timestamps[sample_row_indices(len(timestamps), SNAPSHOTS_PER_FOLD)])
    for start_time, end_time in pairwise([*snapshot_times, timestamps[-1] + 1]):
        snapshots.append(regressor.state.result_log.snapshots[-1])
        for run in dataset.slice_runs(start_time, end_time):
            output, labs = regressor.step(run, None, labs), []
            rows = np.searchsorted(run.time, timestamps).clip(max=len(run.time) - 1)
            is_in_run = (run.time[rows] == timestamps) & np.isfinite(output.value[rows])
            predictions[is_in_run] = output.values[rows[is_in_run]]
    return predictions, snapshots


def _predict_pls_baselines(training_set: LabeledDataset, test_set: LabeledDataset) -> Floats:
    """Predict `test_set` by PLS on the current values, without and with a bias update: results × 2."""
    design = build_lagged_design(training_set.sample_results(MAX_FOLD_RESULTS), RegressionOptions())
    fit = fit_linear_model(design, "pls", None)
    static = design.input_transform.transform(test_set.get_rows(test_set.steps)) @ fit.slopes + fit.intercept
    biases = pd.Series(test_set.values - static).ewm(alpha=BASELINE_BIAS_GAIN).mean().to_numpy()
    return np.column_stack([static, static + biases[test_set.latest_known_indices.clip(0)]])


def _compute_errors_by_age(
    parameters: RegressionParameters, snapshots: list[WeightSnapshot], test_set: LabeledDataset
) -> Floats:
    """Return a row of (age in lab intervals, absolute error in raw units) per snapshot and later result."""
    feature_map = parameters.feature_map
    window_sums = test_set.compute_window_sums(
        parameters.input_transform, feature_map.window_edges, test_set.steps
    )
    features = np.array([feature_map.compute_features(row_sums) for row_sums in window_sums])
    parts = []
    for snapshot in snapshots:
        ages = snapshot.compute_ages(test_set.interval_times)
        regressors = np.c_[compute_state_decay(ages), features]
        predicted = parameters.target_mean + parameters.target_std * regressors @ snapshot.coefficients
        errors = test_set.values - predicted
        # A correctly predicted censored result has no error.
        absolute_errors = np.where(test_set.censoring * errors < 0, 0, np.abs(errors))
        parts.append(np.c_[ages, absolute_errors][ages > 0])
    return np.vstack(parts)


def _estimate_error_std_by_age(errors_by_age: Floats, typical_age: float) -> Floats:
    """Return a nondecreasing standard deviation for each geometric bin of ages above `typical_age`.

    It is derived from the quantile that the interval needs, which is also robust against typos.
    """
    bins = np.ceil(np.log(errors_by_age[:, 0] / typical_age) / np.log(AGE_BIN_RATIO))
    groups = [errors_by_age[bins == index, 1] for index in range(1, int(bins.max(initial=0)) + 1)]
    stds = [
        np.quantile(errors, COVERAGE) / NORMAL_QUANTILE if len(errors) >= MIN_ERRORS_PER_AGE_BIN else 0.0
        for errors in groups
    ]
    return np.maximum.accumulate([0.0, *stds])
