"""The minimum-variance combination of the Kalman and recursive PLS members, and its outlier gate."""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from softsense.monitor.soft_sensors.lab_results import MIN_DISTINCT_CONFIRMATIONS
from softsense.monitor.soft_sensors.regression.online.disturbances import INFINITE_AGE, LEVEL_INDEX
from softsense.monitor.soft_sensors.regression.online.kalman import (
    KalmanBank,
    KalmanPriors,
    compute_censored_innovation,
)
from softsense.monitor.soft_sensors.regression.online.recursive_pls import RecursivePlsBank
from softsense.utils.arrays import Floats
from softsense.utils.jit import compiled

ERROR_FORGETTING_FACTOR = 0.99  # of `Ensemble.error_scatter`, per result
WEIGHT_RIDGE = 0.1  # relative to the diagonal of `error_scatter`; evens out the weights of similar members
WARM_UP_RESULTS = 10  # their errors do not affect the member weights
MAX_SWEEPS, WEIGHT_TOLERANCE = 2000, 1e-6  # of the coordinate descent
VARIANCE_EWMA_WEIGHT = 0.05
MAX_STANDARDIZED_ERROR = 3.0  # larger errors are clipped

# Thresholds on a result's error. A Z score is in standard deviations of the error, and the others are in
# standard deviations of the target.
DISTANT_Z_SCORE = 4.0
GROSS_Z_SCORE, MIN_GROSS_ERROR = 8.0, 2.0  # a gross error exceeds both
MIN_EXTREME_ERROR = 20.0  # it needs MIN_DISTINCT_CONFIRMATIONS instead of two results
MAX_ERROR_GROWTH = 4.0  # an upset builds up, so an error up to this multiple of the last one is plausible


@dataclass(frozen=True)
class RegressionExample:
    """A lab result with the features of its sample time."""

    interval_time: float  # the sample time in lab intervals
    value: float  # standardized
    censoring: int  # -1 or 1: the true value is below or above `value`, a detection limit; otherwise 0
    features: Floats


@dataclass(frozen=True)
class Ensemble:
    """The members, Kalman filters first, and their weights. `update` returns a new instance."""

    kalman_bank: KalmanBank
    rpls_bank: RecursivePlsBank
    error_scatter: Floats  # members × members: exponentially weighted cross-products of their errors
    member_weights: Floats  # nonnegative, with a sum of 1
    last_sample_time: float | None  # of the latest learned result, in lab intervals
    update_count: int
    error_variance: float  # of the ensemble's recent errors
    last_error: float
    quarantined_results: list[RegressionExample]  # outliers that wait for confirmation

    @staticmethod
    def create_initial(priors: KalmanPriors, rpls_filter_count: int, input_count: int) -> Ensemble:
        """Return an untrained ensemble, whose weight is divided equally among the Kalman filters."""
        rpls_bank = RecursivePlsBank.create_initial(rpls_filter_count, input_count)
        kalman_count = len(priors.names)
        member_count = kalman_count + rpls_bank.biases.size
        return Ensemble(
            KalmanBank.create_initial(priors),
            rpls_bank,
            error_scatter=np.zeros((member_count, member_count)),
            member_weights=(np.arange(member_count) < kalman_count) / kalman_count,
            last_sample_time=None,
            update_count=0,
            error_variance=1.0,
            last_error=0.0,
            quarantined_results=[],
        )

    def compute_coefficients(self) -> Floats:
        """Return the members' weighted sum: bias states at `last_sample_time`, then feature weights."""
        kalman_count, state_size = self.kalman_bank.states.shape
        rpls_filter_count, _, column_count = self.rpls_bank.means.shape
        coefficients = np.zeros(state_size + rpls_filter_count * (column_count - 1))
        coefficients[:state_size] = self.member_weights[:kalman_count].dot(self.kalman_bank.states)
        coefficients[LEVEL_INDEX] += self.rpls_bank.add_weighted_slopes(
            coefficients[state_size:], self.member_weights[kalman_count:]
        )
        return coefficients

    def reset_time(self) -> Ensemble:
        """Return the ensemble for a replay that starts before the last result, with unknown disturbances."""
        return replace(self, last_sample_time=None, quarantined_results=[], last_error=0.0)

    def update(self, priors: KalmanPriors, example: RegressionExample) -> Ensemble:
        """Learn `example`, or quarantine it as a possible typo until later results confirm it."""
        predictions = self._predict_members(example)
        error, last_error = self._compute_error(example, predictions), self.last_error
        is_consistent = abs(error - last_error) < 0.5 * max(abs(error), abs(last_error))
        if self._is_plausible(example, error) and not (self.quarantined_results and is_consistent):
            are_both_distant = min(abs(error), abs(last_error)) > DISTANT_Z_SCORE * sqrt(self.error_variance)
            level_shift = error if are_both_distant and error * last_error > 0 else 0.0
            return self._update_members(priors, example, predictions, level_shift)

        earlier_results = self.quarantined_results[-MIN_DISTINCT_CONFIRMATIONS:] if is_consistent else []
        confirming_results = [*earlier_results, example]
        if is_extreme := abs(error) > MIN_EXTREME_ERROR:
            is_confirmed = len({result.value for result in confirming_results}) >= MIN_DISTINCT_CONFIRMATIONS
        else:
            is_confirmed = len(confirming_results) >= 2
        if not is_confirmed:
            # Consecutive gross errors that disagree indicate a poor model, so the gate is widened.
            should_widen = self.quarantined_results and not (is_consistent or is_extreme)
            variance = self.error_variance * (2.0 if should_widen else 1.0)
            return replace(
                self, quarantined_results=confirming_results, last_error=error, error_variance=variance
            )
        ensemble, level_shift = self, error
        for result in confirming_results:
            ensemble = ensemble._update_members(
                priors, result, ensemble._predict_members(result), level_shift
            )
            level_shift = 0.0
        return ensemble

    def _is_plausible(self, example: RegressionExample, error: float) -> bool:
        is_growing = error * self.last_error > 0 and not self.quarantined_results
        growth_limit = MAX_ERROR_GROWTH * abs(self.last_error) if is_growing else 0.0
        if abs(error) <= max(GROSS_Z_SCORE * sqrt(self.error_variance), MIN_GROSS_ERROR, growth_limit):
            return True
        kalman_features = self._split_features(example)[0]
        return error**2 <= GROSS_Z_SCORE**2 * self.kalman_bank.compute_prediction_variance(kalman_features)

    def _split_features(self, example: RegressionExample) -> tuple[Floats, Floats]:
        """Return the features of the Kalman filters, and the inputs of recursive PLS."""
        feature_count = self.kalman_bank.feature_count
        return example.features[:feature_count], example.features[feature_count:]

    def _compute_age(self, example: RegressionExample) -> float:
        if self.last_sample_time is None:
            return INFINITE_AGE
        return max(example.interval_time - self.last_sample_time, 0.0)

    def _predict_members(self, example: RegressionExample) -> Floats:
        kalman_features, rpls_inputs = self._split_features(example)
        kalman_predictions = self.kalman_bank.predict(self._compute_age(example), kalman_features)
        return np.concatenate([kalman_predictions, self.rpls_bank.predict(rpls_inputs)])

    def _compute_error(self, example: RegressionExample, predictions: Floats) -> float:
        """Return the ensemble's error, or its conditional expectation if `example` is censored."""
        error = example.value - float(self.member_weights.dot(predictions))
        if example.censoring:
            return compute_censored_innovation(error, sqrt(self.error_variance), example.censoring)[0]
        return error

    def _update_members(
        self, priors: KalmanPriors, example: RegressionExample, predictions: Floats, level_shift: float
    ) -> Ensemble:
        """Update the members and their weights. `level_shift` is the size of a confirmed shift, or 0."""
        error = self._compute_error(example, predictions)
        imputed_value = float(self.member_weights.dot(predictions)) + error
        member_errors = imputed_value - predictions
        kalman_features, rpls_inputs = self._split_features(example)
        kalman_bank = self.kalman_bank.update(
            priors, self._compute_age(example), kalman_features, example.value, example.censoring, level_shift
        )
        rpls_errors = member_errors[len(priors.names) :]
        rpls_bank = self.rpls_bank.update(rpls_inputs, imputed_value, rpls_errors, bool(level_shift))

        scatter, weights, variance = self.error_scatter, self.member_weights, self.error_variance
        if self.update_count >= WARM_UP_RESULTS and len(weights) > 1:
            # Scaled by the current error, so that neither an upset nor one bad result dominates the weights.
            member_errors /= max(sqrt(variance), abs(error) / MAX_STANDARDIZED_ERROR)
            scatter = _update_error_scatter(scatter, member_errors)
            weights = solve_member_weights(scatter, weights)
        ewma_weight = max(1 / (self.update_count + 2), VARIANCE_EWMA_WEIGHT)
        squared_error = min(error**2, MAX_STANDARDIZED_ERROR**2 * variance)
        variance = max(variance + ewma_weight * (squared_error - variance), 1e-12)
        sample_time = example.interval_time
        if self.last_sample_time is not None:
            sample_time = max(sample_time, self.last_sample_time)
        return Ensemble(
            kalman_bank, rpls_bank, scatter, weights, sample_time, self.update_count + 1, variance, error, []
        )


@compiled
def solve_member_weights(error_scatter: Floats, initial_weights: Floats) -> Floats:
    """Return the nonnegative weights, with a sum of 1, that minimize the combination's recent squared error.

    They are proportional to the x ≥ 0 that minimizes xᵀAx / 2 - sum(x), where A is `error_scatter` plus the
    ridge. Coordinate descent from `initial_weights` converges fast, since one result changes them little.
    """
    weights, products = initial_weights.copy(), np.dot(error_scatter, initial_weights)
    multiplier = np.dot(products, weights) + 1e-9  # of sum(x), so that `initial_weights` has the right scale
    for _ in range(MAX_SWEEPS):
        max_step = 0.0
        for i in range(len(weights)):
            ridge = WEIGHT_RIDGE * error_scatter[i, i] + 1e-9
            gradient = products[i] + ridge * weights[i] - multiplier
            if weights[i] > 0 or gradient < 0:
                step = max(-gradient / (error_scatter[i, i] + ridge), -weights[i])
                weights[i] += step
                for j in range(len(weights)):
                    products[j] += step * error_scatter[i, j]
                max_step = max(max_step, abs(step))
        if max_step < WEIGHT_TOLERANCE:
            break
    return np.asarray(weights / weights.sum())


@compiled
def _update_error_scatter(scatter: Floats, errors: Floats) -> Floats:
    scatter = scatter.copy()
    for i in range(len(errors)):
        for j in range(len(errors)):
            scatter[i, j] = ERROR_FORGETTING_FACTOR * scatter[i, j] + errors[i] * errors[j]
    return scatter
