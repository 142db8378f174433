"""Fits one regression model to one dataset, for each validation fold and for the final model."""

from dataclasses import replace

import numpy as np

from softsense.monitor.options import RegressionOptions
from softsense.monitor.soft_sensors.dataset import LabeledDataset
from softsense.monitor.soft_sensors.regression.fit.static import fit_static_structure
from softsense.monitor.soft_sensors.regression.fit.structure import fit_adaptive_structure
from softsense.monitor.soft_sensors.regression.model import RegressionModel
from softsense.monitor.soft_sensors.regression.online.conformal import ConformalInterval
from softsense.monitor.soft_sensors.regression.online.disturbances import STATE_COUNT
from softsense.monitor.soft_sensors.regression.online.ensemble import Ensemble
from softsense.monitor.soft_sensors.regression.online.result_log import LabResultLog, OnlineState
from softsense.monitor.soft_sensors.regression.parameters import RegressionParameters

MAX_ENSEMBLE_RESULTS = 1500  # results that the ensemble is trained on
MIN_UNCENSORED_RESULTS = 15  # with fewer, the structure is fitted to the censored results too
MAX_DESIGN_CELLS = 10_000_000  # in a static model's design matrix
RESIDUAL_DISTURBANCE_FRACTION = 0.02  # of the disturbances' variance, which remains just after a result


def fit_regression_model(target: str, dataset: LabeledDataset, options: RegressionOptions) -> RegressionModel:
    """Fit the structure, then the ensemble. Parameters that need validation get placeholder values."""
    pending_results = dataset.select_results(~dataset.is_available).labs
    dataset = dataset.select_results(dataset.is_available)
    target_mean, target_std = float(dataset.values.mean()), float(dataset.values.std()) or 1.0
    if options.is_static:
        max_results = max(MAX_DESIGN_CELLS // (len(dataset.grid.tags) * max(len(options.lags), 1)), 1000)
        structure, linear_fit = fit_static_structure(dataset.sample_results(max_results), options, target_std)
        target_mean, options = linear_fit.intercept, replace(options, components=linear_fit.component_count)
    else:
        structure = fit_adaptive_structure(_drop_censored_results(dataset), target_mean, target_std)
    ard = structure.ard
    parameters = RegressionParameters(
        dataset.schedule,
        structure.input_transform,
        structure.feature_map,
        structure.priors,
        target_mean,
        target_std,
        ard.disturbance_variances,
        ard.noise_variance + RESIDUAL_DISTURBANCE_FRACTION * float(ard.disturbance_variances.sum()),
        validation_rmse=1.0,
        error_std_by_age=np.zeros(1),
        tag_sensitivity=np.zeros(len(dataset.grid.tags)),
        is_nonnegative=bool(dataset.values.min() >= 0) and not options.is_static,
    )
    result_log = _train_ensemble(parameters, dataset.sample_results(MAX_ENSEMBLE_RESULTS), options.is_static)
    trained = result_log.current
    online_state = OnlineState(trained.ensemble, ConformalInterval(trained.interval.error_scale))
    lag_buffer = dataset.build_lag_buffer(parameters.input_transform, parameters.feature_map.window_edges)
    return RegressionModel(
        target, options, parameters, lag_buffer, online_state, result_log.contents, pending_results
    )


def _train_ensemble(
    parameters: RegressionParameters, dataset: LabeledDataset, is_static: bool
) -> LabResultLog:
    """Apply the results one by one to a new ensemble, as `OnlineRegressor` would."""
    feature_map, transform = parameters.feature_map, parameters.input_transform
    ensemble = Ensemble.create_initial(
        parameters.priors, len(feature_map.rpls_filters), transform.input_count
    )
    if is_static:  # the only feature is the equation
        ensemble.kalman_bank.states[:, STATE_COUNT] = 1
    result_log = LabResultLog.create_initial(OnlineState(ensemble, ConformalInterval()), {})
    effective_times = np.maximum.accumulate(dataset.effective_times).tolist()
    window_sums = dataset.compute_window_sums(transform, feature_map.window_edges, dataset.steps)
    for lab, effective_time, row_sums in zip(dataset.labs, effective_times, window_sums, strict=True):
        features = feature_map.compute_features(row_sums)
        result_log.record_result(parameters, lab, features, effective_time, adapt=True)
    if is_static:  # until the first live result, the prediction equals the equation
        result_log.current.ensemble.kalman_bank.states[:, :STATE_COUNT] = 0
    return result_log


def _drop_censored_results(dataset: LabeledDataset) -> LabeledDataset:
    """The structure fit would mistake a detection limit for saturation. The ensemble models the censoring."""
    uncensored = dataset.select_results(dataset.censoring == 0)
    return uncensored if len(uncensored.labs) >= MIN_UNCENSORED_RESULTS else dataset
