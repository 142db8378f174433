"""Trains a `RegressionModel`: fits it, validates it, and calibrates its intervals from the validation."""

from dataclasses import replace

import numpy as np

from softsense.monitor.grid import Grid
from softsense.monitor.options import RegressionOptions
from softsense.monitor.soft_sensors.dataset_builder import build_numeric_dataset
from softsense.monitor.soft_sensors.regression.fit.description import describe_model, list_warnings
from softsense.monitor.soft_sensors.regression.fit.estimation import fit_regression_model
from softsense.monitor.soft_sensors.regression.fit.importance import compute_tag_importances
from softsense.monitor.soft_sensors.regression.fit.static import compare_methods
from softsense.monitor.soft_sensors.regression.fit.walk_forward import validate_walk_forward
from softsense.monitor.soft_sensors.regression.model import RegressionModel
from softsense.monitor.soft_sensors.regression.online.disturbances import compute_state_decay
from softsense.records import LabResult, Rows
from softsense.utils.arrays import Floats

MAX_COMPARED_RESULTS = 2000
MIN_INITIAL_STD_RATIO = 0.8  # of the first interval's standard deviation to the validation RMSE


def train_regression_model(
    target: str,
    runs: list[Rows],
    labs: list[LabResult],
    grid: Grid,
    tag_covariance: Floats,
    options: RegressionOptions,
) -> RegressionModel:
    """Fit and validate the model of a numeric target.

    Each row of `runs` must be all finite or all NaN. `tag_covariance` (tags × tags) is in raw units.
    """
    dataset, excluded_counts = build_numeric_dataset(target, runs, labs, grid)
    model = fit_regression_model(target, dataset, options)
    report, error_std_by_age = validate_walk_forward(target, dataset, options)
    parameters, interval, target_std = (
        model.parameters,
        model.online_state.interval,
        model.parameters.target_std,
    )
    rmse = target_std if report.rmse is None else max(report.rmse, 1e-3 * target_std)
    importances, tag_sensitivity = compute_tag_importances(model, dataset, tag_covariance, rmse)

    # Training errors are optimistic, so the validation RMSE bounds the first interval from below.
    ages = np.array([dataset.schedule.concurrent_samples])
    modeled_std = target_std * parameters.compute_error_stds(ages, compute_state_decay(ages)).item(0)
    error_scale = max(interval.error_scale, MIN_INITIAL_STD_RATIO * rmse / modeled_std)
    comparison = (
        compare_methods(dataset.sample_results(MAX_COMPARED_RESULTS), options) if options.compare else {}
    )
    return replace(
        model,
        parameters=replace(
            parameters,
            validation_rmse=rmse / target_std,
            error_std_by_age=error_std_by_age / target_std,
            tag_sensitivity=tag_sensitivity,
        ),
        online_state=replace(model.online_state, interval=replace(interval, error_scale=error_scale)),
        validation_report=replace(
            report,
            results=len(dataset.labs),
            left_out=excluded_counts | report.left_out,
            structure=[*list_warnings(dataset), *describe_model(model)],
            influences=importances,
            comparison=comparison,
        ),
    )
