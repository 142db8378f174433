"""Runs a `RegressionModel` on live rows, and updates it with each lab result."""

from dataclasses import dataclass
from math import sqrt

import numpy as np

from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.soft_sensors.lab_results import KnownResults, LabResultOutcome
from softsense.monitor.soft_sensors.lag_buffer import BLOCK_ROWS
from softsense.monitor.soft_sensors.performance import LabComparison, PerformanceMonitor
from softsense.monitor.soft_sensors.regression.model import RegressionModel
from softsense.monitor.soft_sensors.regression.online.disturbances import STATE_COUNT
from softsense.monitor.soft_sensors.regression.online.result_log import LabResultLog, OnlineState, get_content
from softsense.monitor.soft_sensors.runtime import RuntimeOutput, RuntimeState, TargetRuntime
from softsense.records import LabResult
from softsense.utils.arrays import Bools, Floats
from softsense.utils.formatting import format_number
from softsense.utils.jit import compiled

MAX_WIDENING_RATIO = 1.5  # a row is uncertain if missing readings widen its interval by a larger factor
MAX_HALF_WIDTH_RATIO = 6.0  # or if its half-width exceeds this multiple of the validation RMSE
IMPUTED_STEP_ERROR_STD = 0.7  # of a prediction from imputed steps alone, in target standard deviations
# The ratio of the recent RMSE to that of validation at which the accuracy alarm is raised and cleared.
DEGRADED_RMSE_RATIO, RECOVERED_RMSE_RATIO = 2.0, 1.5
_NO_RECONSTRUCTION = np.empty((0, 0))


@dataclass
class RegressorState(RuntimeState):
    result_log: LabResultLog


@dataclass(slots=True)
class NumericPrediction(RuntimeOutput):
    """The columns of `values` are the prediction and the bounds of its 95% interval."""

    @property
    def value(self) -> Floats:
        return self.values[:, 0]

    @property
    def low(self) -> Floats:
        return self.values[:, 1]

    @property
    def high(self) -> Floats:
        return self.values[:, 2]


class OnlineRegressor(TargetRuntime[RegressorState, NumericPrediction]):
    """The runtime of a numeric target. It changes `state`, and never `model`.

    A prediction is a formula of the inputs plus a bias. Between lab results the bias and the interval depend
    only on time, so they are forecast for many steps at once.
    """

    def __init__(
        self, model: RegressionModel, adapt: bool = True, state: RegressorState | None = None
    ) -> None:
        self.model, self.adapt = model, adapt
        self.state = state or RegressorState(
            LabResultLog.create_initial(model.online_state, model.known_values),
            lag_buffer=model.lag_buffer.copy_without_archive(),
            performance=PerformanceMonitor(model.target),
        )
        self._parameters = parameters = model.parameters
        self._schedule, self._input_transform = parameters.schedule, parameters.input_transform
        self._window_edges = parameters.feature_map.window_edges
        self._pending_training_results = model.pending_results
        self._forecast_start = self._forecast_end = 0  # the steps that `_forecast` covers
        self._is_untrusted = False
        self._rebuild_formula()

    @property
    def _known_results(self) -> KnownResults:
        return self.state.result_log

    def _create_output(self, row_count: int) -> NumericPrediction:
        return NumericPrediction(np.empty((row_count, 3)), np.empty(row_count, bool), [], {})

    def _prepare_model(self, follows_training: bool) -> None:
        if not follows_training:
            current = self.state.result_log.current
            initial = OnlineState(current.ensemble.reset_time(), current.interval)
            self.state.result_log = LabResultLog.create_initial(initial, {})
            self._rebuild_formula()

    def _predict_block(
        self, step: int, reconstruction_std: Floats | None, values: Floats, is_uncertain: Bools
    ) -> None:
        parameters, row_count = self._parameters, len(values)
        if not self._forecast_start <= step <= self._forecast_end - row_count:
            self._update_forecast(step, row_count)
        _fill_predictions(
            self._formula(self.state.lag_buffer.compute_latest_sums(row_count, self._window_edges)),
            parameters.target_std,
            (self._forecast, self._is_forecast_uncertain, step - self._forecast_start),
            _NO_RECONSTRUCTION if reconstruction_std is None else reconstruction_std,
            parameters.tag_sensitivity,
            self._is_nonnegative,
            values,
            is_uncertain,
        )

    def _update_forecast(self, step: int, min_step_count: int) -> None:
        """Forecast the bias and the half-width, in raw units, from `step` until about the next result."""
        parameters, result_log = self._parameters, self.state.result_log
        intervals_per_step, target_std = parameters.schedule.intervals_per_step, parameters.target_std
        # While no result arrives, each forecast is twice as long as the last.
        horizon = max(round(1 / intervals_per_step), 2 * (self._forecast_end - self._forecast_start))
        step_count = max(min_step_count, min(BLOCK_ROWS, horizon))
        interval_times = np.arange(step, step + step_count, dtype=float) * intervals_per_step
        bias, error_stds = result_log.snapshots[-1].predict_bias(parameters, interval_times)
        half_widths = result_log.current.interval.compute_half_widths(error_stds)
        self._forecast = np.array([parameters.target_mean + target_std * bias, target_std * half_widths])
        is_interval_too_wide = half_widths > MAX_HALF_WIDTH_RATIO * parameters.validation_rmse
        self._is_forecast_uncertain = is_interval_too_wide | self._is_untrusted
        self._forecast_start, self._forecast_end = step, step + step_count

    def _rebuild_formula(self) -> None:
        """Derive the formula and flags from the result log, and invalidate the forecast."""
        parameters, result_log = self._parameters, self.state.result_log
        feature_weights = result_log.snapshots[-1].coefficients[STATE_COUNT:]
        self._formula = parameters.feature_map.build_formula(feature_weights)
        self._forecast_start = self._forecast_end = 0
        # The quarantined result may also be the last one of training.
        has_unconfirmed_outlier = self.adapt and bool(result_log.current.ensemble.quarantined_results)
        self._is_untrusted = has_unconfirmed_outlier or self.model.recommendation != "deploy"
        self._is_nonnegative = parameters.is_nonnegative and not result_log.has_negative_result

    def _get_validation_error(self, lab: LabResult) -> str | None:
        return "Give a number." if isinstance(lab.value, str) else None

    def _is_new_result(self, lab: LabResult) -> bool:
        return self.state.result_log.is_new_result(lab.time, get_content(lab))

    def _record_result(
        self, lab: LabResult, window_sums: Floats | None, now: int
    ) -> tuple[LabResultOutcome, LabComparison | None]:
        parameters = self._parameters
        features = None if window_sums is None else parameters.feature_map.compute_features(window_sums)
        outcome, entry = self.state.result_log.record_result(parameters, lab, features, now, self.adapt)
        comparison = None
        if entry:
            predicted = parameters.target_mean + parameters.target_std * entry.predicted
            agreement = "gross" if self.adapt and outcome == "held" else entry.classify_error(parameters)
            comparison = LabComparison(
                lab, max(predicted, 0.0) if self._is_nonnegative else predicted, agreement
            )
        if outcome != "ignored":
            self._rebuild_formula()
        return outcome, comparison

    def _check_accuracy(self, now: int) -> list[ConditionEvent]:
        parameters, performance = self._parameters, self.state.performance
        max_ratio = RECOVERED_RMSE_RATIO if performance.is_degraded else DEGRADED_RMSE_RATIO
        is_degraded = sqrt(self.state.result_log.current.interval.mse_ratio) > max_ratio
        reference = (
            f"in validation (RMSE {format_number(parameters.validation_rmse * parameters.target_std)})"
        )
        text = (
            f"misses the lab by over twice as much as {reference}. Check the lab and the tags, or retrain."
            if is_degraded
            else f"is again about as accurate as {reference}."
        )
        return performance.set_degraded(now, is_degraded, text)


@compiled
def _fill_predictions(
    formula_outputs: Floats,
    target_std: float,
    forecast: tuple[Floats, Bools, int],
    reconstruction_std: Floats,
    tag_sensitivity: Floats,
    is_nonnegative: bool,
    values: Floats,
    is_uncertain: Bools,
) -> None:
    """Add the bias to `formula_outputs`, and widen the intervals for backfilled and reconstructed inputs.

    `forecast` holds the biases and half-widths (2 × steps), the mask of uncertain steps, and the index of the
    first row among those steps. `values` receives each row's prediction, low and high.
    """
    bias_and_width, is_forecast_uncertain, offset = forecast
    for row in range(len(values)):
        value = bias_and_width[0, offset + row] + target_std * formula_outputs[row, 0]
        base_half_width = bias_and_width[1, offset + row]
        input_variance = (IMPUTED_STEP_ERROR_STD * target_std * formula_outputs[row, 1]) ** 2
        for tag in range(reconstruction_std.shape[1]):
            input_variance += (reconstruction_std[row, tag] * tag_sensitivity[tag]) ** 2
        half_width = sqrt(base_half_width**2 + 4 * input_variance)  # two standard deviations
        low = value - half_width
        if is_nonnegative and low < 0:
            value, low = max(value, 0.0), 0.0
        values[row, 0], values[row, 1], values[row, 2] = value, low, value + half_width
        is_uncertain[row] = (
            is_forecast_uncertain[offset + row] or half_width > MAX_WIDENING_RATIO * base_half_width
        )
