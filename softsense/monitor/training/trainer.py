"""Fit a model by calling each stage's fit function in order."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

import numpy as np

from softsense.errors import InputError
from softsense.monitor.alarms.delays import fit_delays
from softsense.monitor.alarms.specification import check_specs
from softsense.monitor.detection.mspc.fit import fit_noc_model
from softsense.monitor.fault_classification.fit import FaultPeriod, fit_fault_library
from softsense.monitor.fault_classification.library import FaultLibrary
from softsense.monitor.grid import UNKNOWN_LEVEL_CODE
from softsense.monitor.grid.sparse_history import align_history
from softsense.monitor.model import Model, ModelVariable, ModeModel, Provenance
from softsense.monitor.options import TrainingOptions
from softsense.monitor.sensor_validation.limits import SensorLimits, fit_sensor_limits
from softsense.monitor.soft_sensors.base import SoftSensorModel
from softsense.monitor.soft_sensors.classification.fit import is_class_target, train_classification_model
from softsense.monitor.soft_sensors.regression.fit.trainer import train_regression_model
from softsense.monitor.training.imputation import impute_missing_values
from softsense.monitor.training.preparation import PreparedData, prepare_data, require_segments
from softsense.records import LabResult, Readings, Rows
from softsense.utils.arrays import Floats
from softsense.utils.blas_threads import select_blas_threads
from softsense.utils.durations import format_duration


def fit_model(
    runs: list[Readings],
    labs: Sequence[LabResult] = (),
    options: TrainingOptions | None = None,
    faults: Sequence[tuple[str, Readings]] = (),
    progress: Callable[[str], object] = lambda _: None,
) -> Model:
    """Fit a monitor and its soft sensors on a plant's history.

    Parameters
    ----------
    runs : list of Readings
        Separate periods of one plant's history. No lag reaches from one run into the next.
    labs : sequence of LabResult
        Each of their targets gets a soft sensor.
    options : TrainingOptions, optional
        By default, `TrainingOptions()`.
    faults : sequence of (str, Readings)
        Labelled examples for fault classification. Keep their periods out of `runs`, or in `options.skip`.
    progress : callable
        Called with a description of each stage as it starts.

    Returns
    -------
    Model
    """
    tags = {tag for run in runs for frame in run.frames for tag in frame.columns}
    with select_blas_threads(len(tags)):
        return _fit_stages(runs, labs, options or TrainingOptions(), faults, progress)


def _fit_stages(
    runs: list[Readings],
    labs: Sequence[LabResult],
    options: TrainingOptions,
    faults: Sequence[tuple[str, Readings]],
    progress: Callable[[str], object],
) -> Model:
    lab_delays = _estimate_lab_delays(labs, options.lab_delay)
    labs_by_target = {
        target: [lab.fill_available(delay) for lab in labs if lab.target == target]
        for target, delay in lab_delays.items()
    }
    class_targets = [target for target, results in labs_by_target.items() if is_class_target(results)]
    numeric_targets = [target for target in labs_by_target if target not in class_targets]
    specs = check_specs(options.specs, numeric_targets)

    progress("Screening the history")
    data = prepare_data(runs, options)
    dataset, grid = data.dataset, data.grid
    if options.budget < grid.period:
        raise InputError(
            f"--budget ({format_duration(options.budget)}) must be at least the sampling period "
            f"({format_duration(grid.period)}). It is the mean time between false alarms, such as 1w."
        )

    progress("Learning normal operation")
    segments = require_segments(dataset, dataset.is_used)
    sensor_limits = fit_sensor_limits(
        [dataset.values[segment, : len(data.monitored_tags)] for segment in segments],
        data.is_insufficient_data,
    )
    mode_count = len(data.state_rules.mode_values) or 1
    modes, anomaly_scores = zip(
        *(_fit_mode(data, mode, sensor_limits) for mode in range(mode_count)), strict=True
    )
    delays, false_alarms = fit_delays(np.concatenate(anomaly_scores), grid.period, options.budget)

    input_runs, input_grid = _build_soft_sensor_rows(data), grid.select_tags(data.input_tags)
    soft_sensors: list[SoftSensorModel] = []
    for target in *numeric_targets, *class_targets:
        progress(f"Building the soft sensor for {target}")
        results = labs_by_target[target]
        if target in class_targets:
            soft_sensors.append(train_classification_model(target, input_runs, results, input_grid))
        else:
            covariance = _compute_input_covariance(modes, len(data.input_tags))
            soft_sensors.append(
                train_regression_model(
                    target, input_runs, results, input_grid, covariance, options.regression
                )
            )

    return Model(
        grid=grid,
        variables=_list_variables(data),
        sensor_limits=sensor_limits,
        redundant_tags=data.redundant_tags,
        operating_state_rules=data.state_rules,
        modes=list(modes),
        delays=delays,
        fault_library=_fit_fault_library(data, input_runs, faults) if faults else None,
        soft_sensors=soft_sensors,
        lab_delay=lab_delays,
        specs=specs,
        provenance=Provenance(
            options,
            int(dataset.timestamps.min()),
            int(dataset.timestamps.max()),
            len(dataset.timestamps),
            dataset.removals,
            data.dropped_tags,
            false_alarms,
            data.advice,
        ),
    )


def _list_variables(data: PreparedData) -> list[ModelVariable]:
    return [
        *(ModelVariable(tag, "monitored") for tag in data.monitored_tags),
        *(ModelVariable(tag, "digital_state") for tag in data.input_tags[len(data.monitored_tags) :]),
        *(ModelVariable(tag, "auxiliary") for tag in data.grid.tags[len(data.input_tags) :]),
    ]


def _fit_mode(data: PreparedData, mode: int, limits: SensorLimits) -> tuple[ModeModel, Floats]:
    """Impute the rows of `mode` in place. Return its model, and the held-out anomaly scores of its rows."""
    dataset, tag_count = data.dataset, len(data.monitored_tags)
    row_mask = (data.operating_states == mode) & dataset.is_used
    segments = require_segments(dataset, row_mask)
    # The variance of uniform quantization noise, and a minimum relative to the range.
    variance_floor = limits.resolution**2 / 12 + (1e-5 * (limits.max_values - limits.min_values)) ** 2
    variance_floor += impute_missing_values(dataset, row_mask, tag_count)
    fit = fit_noc_model([dataset.values[segment, :tag_count] for segment in segments], variance_floor)
    name = data.state_rules.get_mode_name(data.grid, mode)
    random_walk_tags = [
        data.monitored_tags[index] for index in np.flatnonzero(fit.random_walk_fractions > 0.5)
    ]
    model = ModeModel(name, fit.noc_model, int(row_mask.sum()), fit.q2, fit.detectable_bias, random_walk_tags)
    return model, fit.held_out_ratios.max(1)


def _build_soft_sensor_rows(data: PreparedData) -> list[Rows]:
    """Return each run's soft-sensor inputs as the engine gives them: a row is all finite or all NaN."""
    dataset, values = data.dataset, data.dataset.values[:, : len(data.input_tags)]
    np.nan_to_num(values[:, len(data.monitored_tags) :], copy=False, nan=UNKNOWN_LEVEL_CODE)
    values[~dataset.is_used] = np.nan
    return [Rows(dataset.timestamps[run], values[run]) for run in dataset.list_runs()]


def _fit_fault_library(
    data: PreparedData, input_runs: list[Rows], faults: Sequence[tuple[str, Readings]]
) -> FaultLibrary:
    grid = data.grid.select_tags(data.monitored_tags)
    normal_runs = [Rows(run.time, run.values[:, : len(grid.tags)]) for run in input_runs]
    periods = [
        FaultPeriod(label, rows) for label, readings in faults for rows in align_history(grid, readings)
    ]
    return fit_fault_library(normal_runs, periods, grid)


def _compute_input_covariance(modes: Sequence[ModeModel], input_count: int) -> Floats:
    """Return the soft-sensor inputs' covariance over all `modes`. Digital states count as independent."""
    moments = reduce(add, (mode.noc_model.statistics.values for mode in modes))
    covariance, tag_count = np.eye(input_count), len(moments.mean)
    covariance[:tag_count, :tag_count] = moments.covariance + np.diag(1e-4 * moments.std**2)
    return covariance


def _estimate_lab_delays(labs: Sequence[LabResult], configured_delay: int | None) -> dict[str, int]:
    """Return each target's delay from sample to result: `configured_delay`, or else the observed median."""
    delays_by_target: dict[str, list[int]] = {lab.target: [] for lab in labs}
    for lab in labs:
        if lab.available is not None:
            delays_by_target[lab.target].append(lab.available - lab.time)
    return {
        target: int(np.median(delays or [0])) if configured_delay is None else configured_delay
        for target, delays in delays_by_target.items()
    }
