"""Prediction intervals that adapt to the recent errors."""

from dataclasses import dataclass
from math import exp, sqrt

import numpy as np

from softsense.utils.arrays import Floats

COVERAGE, NORMAL_QUANTILE = 0.95, 1.96
FAST_EWMA_WEIGHT, SLOW_EWMA_WEIGHT = 0.12, 0.05  # of each result's squared error
COVERAGE_STEP = 0.1  # the learning rate of the logarithm of `coverage_factor`
MIN_COVERAGE_FACTOR, MAX_COVERAGE_FACTOR = 1.5, 6.0
MAX_STANDARDIZED_ERROR = 3.5  # larger errors are clipped


@dataclass(frozen=True)
class ConformalInterval:
    """An adaptive conformal interval, after Gibbs and Candès (2021).

    The half-width is `coverage_factor` × `error_scale` × the modeled standard deviation. The factor rises
    with each result outside the interval and falls with each inside, which holds the miss rate at
    1 - COVERAGE for any distribution of the errors.

    Recent errors carry no information about greater ages than their own. So the half-width is at least what
    validation needed at that age, times `stale_scale`, which is updated only where that bound is active.
    """

    error_scale: float = 1.0  # the recent RMS of the errors over their modeled standard deviations
    coverage_factor: float = 2.25
    mse_ratio: float = 1.0  # the recent mean squared error over that of validation
    stale_scale: float = 1.0

    def compute_half_widths(self, error_stds: Floats) -> Floats:
        """Return the standardized half-widths for the output of `RegressionParameters.compute_error_stds`."""
        recent_factor, stale_factor = (
            self.coverage_factor * self.error_scale,
            NORMAL_QUANTILE * self.stale_scale,
        )
        return np.asarray(np.maximum(recent_factor * error_stds[0], stale_factor * error_stds[1]))

    def update(
        self, error: float, modeled_std: float, stale_std: float, validation_rmse: float, weight: float
    ) -> ConformalInterval:
        """Return the interval after one `error`, whose prediction had the two given standard deviations.

        `weight`, from 0 to 1, scales all learning rates.
        """
        magnitude, half_width = abs(error), self.coverage_factor * self.error_scale * modeled_std
        is_outside = magnitude > half_width
        factor = self.coverage_factor * exp(weight * COVERAGE_STEP * (is_outside - (1 - COVERAGE)))
        squared_ratio = min(magnitude / validation_rmse, MAX_STANDARDIZED_ERROR) ** 2
        stale_scale = self.stale_scale
        if NORMAL_QUANTILE * stale_scale * stale_std > half_width:
            stale_scale = _update_scale(stale_scale, magnitude / stale_std, weight * SLOW_EWMA_WEIGHT)
        return ConformalInterval(
            _update_scale(self.error_scale, magnitude / modeled_std, weight * FAST_EWMA_WEIGHT),
            min(max(factor, MIN_COVERAGE_FACTOR), MAX_COVERAGE_FACTOR),
            self.mse_ratio + weight * SLOW_EWMA_WEIGHT * (squared_ratio - self.mse_ratio),
            stale_scale,
        )


def _update_scale(scale: float, score: float, ewma_weight: float) -> float:
    """Return the exponentially weighted RMS `scale` after one more `score`, which is clipped."""
    clipped_score = min(score, MAX_STANDARDIZED_ERROR * scale)
    return max(sqrt(scale**2 + ewma_weight * (clipped_score**2 - scale**2)), 1e-3)
