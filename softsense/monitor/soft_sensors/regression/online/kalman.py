"""A bank of robust Kalman filters, each a regression with time-varying bias and coefficients."""

from dataclasses import dataclass
from math import erfc, exp, pi, sqrt

import numpy as np

from softsense.monitor.soft_sensors.regression.online.disturbances import (
    LEVEL_INDEX,
    OBSERVATION_VECTOR,
    STATE_COUNT,
    build_transition_matrix,
)
from softsense.utils.arrays import Floats
from softsense.utils.jit import compiled

HUBER_THRESHOLD = 3.0  # in standard deviations; a larger innovation has no larger effect
MAX_PROCESS_NOISE_INTERVALS = 50.0  # so that a long shutdown does not erase the estimates
MAX_LEVEL_SHIFT = 1e3  # the square of a larger one would round away the other variances
# Of the update of `KalmanBank.innovation_ratios`.
INNOVATION_EWMA_WEIGHT, MAX_STANDARDIZED_INNOVATION, MIN_INNOVATION_RATIO = 0.03, 4.0, 0.01


@dataclass(frozen=True)
class KalmanPriors:
    """The fixed parameters, with one row for each filter. Columns are the bias states, then the features."""

    names: list[str]
    initial_variances: Floats  # the diagonal of P before any result
    process_noise: Floats  # the diagonal of Q, per lab interval
    measurement_noise: Floats  # R, the variance of a lab result


@dataclass(frozen=True)
class KalmanBank:
    """The filters' estimates. A state vector holds the bias states, then the coefficients of the features."""

    states: Floats  # filters × state size
    covariances: Floats  # filters × state size × state size
    innovation_ratios: Floats  # each filter's recent squared innovations over their predicted variance

    @staticmethod
    def create_initial(priors: KalmanPriors) -> KalmanBank:
        filter_count, state_size = priors.initial_variances.shape
        covariances = priors.initial_variances[:, None] * np.eye(state_size)
        return KalmanBank(np.zeros((filter_count, state_size)), covariances, np.ones(filter_count))

    @property
    def feature_count(self) -> int:
        """The number of leading features of the `FeatureMap` that the filters use."""
        return int(self.states.shape[1]) - STATE_COUNT

    def predict(self, elapsed: float, features: Floats) -> Floats:
        """Return each filter's prediction, `elapsed` lab intervals after its last update."""
        state_decay = OBSERVATION_VECTOR.dot(build_transition_matrix(elapsed))
        return np.asarray(self.states.dot(np.concatenate([state_decay, features])))

    def compute_prediction_variance(self, features: Floats) -> float:
        """Return the largest of the filters' hᵀPh, which grows as `features` leave the region seen so far."""
        regressors = np.concatenate([OBSERVATION_VECTOR, features])
        return float(np.max(self.covariances @ regressors @ regressors))

    def update(
        self,
        priors: KalmanPriors,
        elapsed: float,
        features: Floats,
        value: float,
        censoring: int,
        level_shift: float,
    ) -> KalmanBank:
        """Return the bank after a time update by `elapsed` lab intervals and a measurement update by `value`.

        `censoring` is -1, 0 or 1. The square of a confirmed `level_shift` is added to the level's variance.
        """
        states, covariances, ratios = (
            self.states.copy(),
            self.covariances.copy(),
            self.innovation_ratios.copy(),
        )
        _predict_state(
            states,
            covariances,
            build_transition_matrix(elapsed),
            priors.initial_variances,
            priors.process_noise,
            min(elapsed, MAX_PROCESS_NOISE_INTERVALS),
            min(abs(level_shift), MAX_LEVEL_SHIFT) ** 2,
        )
        regressors = np.concatenate([OBSERVATION_VECTOR, features])
        _apply_measurement(
            states, covariances, ratios, priors.measurement_noise, regressors, value, censoring
        )
        return KalmanBank(states, covariances, ratios)


@compiled
def compute_censored_innovation(limit_error: float, std: float, censoring: int) -> tuple[float, float]:
    """Return the expected innovation of a censored value, and the fraction of its variance that is removed.

    The value is below (`censoring` -1) or above (1) a limit, which is `limit_error` from the prediction. The
    innovation is normal with standard deviation `std`, truncated at that limit, as in a Tobit model.
    """
    z = censoring * limit_error / std
    # The inverse Mills ratio. For large z, erfc underflows.
    hazard = sqrt(2 / pi) * exp(-z * z / 2) / erfc(z / sqrt(2)) if z < 35 else z + 1 / z
    return censoring * std * hazard, min(max(hazard * (hazard - z), 0.0), 1.0)


@compiled
def _predict_state(
    states: Floats,
    covariances: Floats,
    transition: Floats,
    initial_variances: Floats,
    process_noise: Floats,
    elapsed: float,
    shift_variance: float,
) -> None:
    """Apply the time update in place. Each disturbance decays, and its variance returns to its prior."""
    state_size = states.shape[1]
    for k in range(len(states)):
        covariance = covariances[k]
        for i in range(LEVEL_INDEX):  # the level does not decay
            covariance[i, i] -= initial_variances[k, i]
        bias_states = np.dot(transition, states[k, :STATE_COUNT])
        bias_rows = np.dot(transition, covariance[:STATE_COUNT])
        for i in range(STATE_COUNT):
            states[k, i] = bias_states[i]
            for j in range(i + 1):
                total = 0.0
                for m in range(STATE_COUNT):
                    total += bias_rows[i, m] * transition[j, m]
                covariance[i, j] = covariance[j, i] = total
            for j in range(STATE_COUNT, state_size):
                covariance[i, j] = covariance[j, i] = bias_rows[i, j]
        for i in range(state_size):
            covariance[i, i] += elapsed * process_noise[k, i] + (
                initial_variances[k, i] if i < LEVEL_INDEX else 0.0
            )
        covariance[LEVEL_INDEX, LEVEL_INDEX] += shift_variance


@compiled
def _apply_measurement(
    states: Floats,
    covariances: Floats,
    ratios: Floats,
    measurement_noise: Floats,
    regressors: Floats,
    value: float,
    censoring: int,
) -> None:
    """Apply the Huber-weighted measurement update in place, and update the innovation `ratios`."""
    for k in range(len(states)):
        covariance = covariances[k]
        cross_covariance = np.dot(covariance, regressors)
        innovation = value - np.dot(states[k], regressors)
        variance, variance_reduction = np.dot(cross_covariance, regressors) + measurement_noise[k], 1.0
        if censoring:
            innovation, variance_reduction = compute_censored_innovation(
                innovation, sqrt(variance), censoring
            )
        z_score = abs(innovation) / sqrt(variance * ratios[k])
        variance *= max(z_score / HUBER_THRESHOLD, 1.0)
        clipped_z_score = min(z_score, MAX_STANDARDIZED_INNOVATION)
        ratios[k] *= 1 - INNOVATION_EWMA_WEIGHT + INNOVATION_EWMA_WEIGHT * clipped_z_score**2
        ratios[k] = max(ratios[k], MIN_INNOVATION_RATIO)
        for i in range(len(regressors)):
            states[k, i] += cross_covariance[i] * innovation / variance
            cross_covariance[i] *= sqrt(variance_reduction / variance)
        for i in range(len(regressors)):
            for j in range(len(regressors)):
                covariance[i, j] -= cross_covariance[i] * cross_covariance[j]
