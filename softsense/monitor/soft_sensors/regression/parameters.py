"""The parameters of a regression model that training fixes, and that lab results do not change."""

from dataclasses import dataclass
from math import log, sqrt

import numpy as np

from softsense.monitor.soft_sensors.input_transform import InputTransform
from softsense.monitor.soft_sensors.lab_schedule import LabSchedule
from softsense.monitor.soft_sensors.regression.features import FeatureMap
from softsense.monitor.soft_sensors.regression.online.kalman import KalmanPriors
from softsense.utils.arrays import Floats
from softsense.utils.jit import compiled

AGE_BIN_RATIO = 4.0  # between the ages of consecutive entries of `RegressionParameters.error_std_by_age`
MAX_STANDARDIZED_VALUE = 1e9  # keeps squares from overflowing


@dataclass(frozen=True)
class RegressionParameters:
    """Errors and variances refer to the standardized target, `(value - target_mean) / target_std`.

    An age is the time since the latest learned sample, in lab intervals.
    """

    schedule: LabSchedule
    input_transform: InputTransform
    feature_map: FeatureMap
    priors: KalmanPriors
    target_mean: float
    target_std: float
    disturbance_variances: Floats  # one for each time constant in `online.disturbances`
    noise_variance: float  # of the prediction error at age 0
    validation_rmse: float
    error_std_by_age: Floats  # in validation, at the typical age times AGE_BIN_RATIO**i; entry 0 is 0
    tag_sensitivity: Floats  # the prediction's change, in raw units, per unit of each of the grid's tags
    is_nonnegative: bool  # no training result was negative, so predictions are clipped at 0

    def standardize(self, value: float) -> float:
        standardized = (value - self.target_mean) / self.target_std
        return min(max(standardized, -MAX_STANDARDIZED_VALUE), MAX_STANDARDIZED_VALUE)

    def to_interval_time(self, timestamp: int) -> float:
        """Convert `timestamp` to lab intervals since the grid's origin."""
        return self.schedule.to_step(timestamp) * self.schedule.intervals_per_step

    def compute_error_stds(self, ages: Floats, state_decay: Floats) -> Floats:
        """Return the error's standard deviation at `ages`, 2 × ages: as modeled, and as met in validation.

        `state_decay` is `compute_state_decay(ages)`.
        """
        return _compute_error_stds(
            ages,
            state_decay,
            self.noise_variance,
            self.disturbance_variances,
            self.error_std_by_age,
            self.schedule.typical_result_age,
        )


@compiled
def _compute_error_stds(
    ages: Floats,
    state_decay: Floats,
    noise_variance: float,
    disturbance_variances: Floats,
    std_by_age: Floats,
    typical_age: float,
) -> Floats:
    stds, last_bin = np.empty((2, len(ages))), len(std_by_age) - 1
    for row, age in enumerate(ages):
        variance = noise_variance
        for k, disturbance_variance in enumerate(disturbance_variances):
            # The part of each disturbance that the last result no longer explains.
            variance += (1 - state_decay[row, k] ** 2) * disturbance_variance
        position = log(max(age / typical_age, 1.0)) / log(AGE_BIN_RATIO)
        lower, upper = std_by_age[min(int(position), last_bin)], std_by_age[min(int(position) + 1, last_bin)]
        stds[0, row], stds[1, row] = sqrt(variance), lower + position % 1 * (upper - lower)
    return stds
