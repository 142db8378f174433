"""The trained classifier: a linear discriminant on lag-window means, combined with the last lab result."""

from dataclasses import dataclass, field
from functools import cached_property
from math import exp, inf

import numpy as np

from softsense.columns import TargetColumns
from softsense.models.core.discriminant import Discriminant, fit_discriminant
from softsense.models.core.moments import Moments
from softsense.monitor.soft_sensors.base import Recommendation, SoftSensorModel
from softsense.monitor.soft_sensors.input_transform import InputTransform
from softsense.monitor.soft_sensors.lab_schedule import LabSchedule
from softsense.monitor.soft_sensors.lag_buffer import LagBuffer
from softsense.records import LabResult
from softsense.utils.arrays import Floats, Ints
from softsense.utils.jit import compiled

FORGETTING_FACTOR = 0.999  # of the class moments, per result
MIN_LOG_LIKELIHOOD = -20.0  # relative to the likeliest class, so that no probability is 0


@dataclass(frozen=True)
class ClassifierSettings:
    """The hyperparameters that walk-forward validation selects."""

    window_edges: Ints  # the features are each input's means over these lag windows
    shrinkage: float | None  # of the pooled correlations; None: estimated from the data
    likelihood_weight: float = 1.0  # multiplies the log likelihoods; below 1 if they were overconfident
    last_class_log_odds: float = 0.0  # added to the class of the last result, times its recency weight

    @cached_property
    def window_lengths(self) -> Ints:
        return np.diff(self.window_edges)

    def compute_features(self, window_sums: Floats) -> Floats:
        """Map rows × windows × (inputs + 1) to the window means, rows × (windows · inputs)."""
        return _compute_window_means(window_sums, self.window_lengths)

    def fit_discriminant(self, class_moments: list[Moments]) -> Discriminant:
        return fit_discriminant(class_moments, self.shrinkage)

    def compute_probabilities(self, log_likelihoods: Floats, priors: Floats, recency: Floats) -> Floats:
        """Return the posterior probabilities. All arrays are rows × classes; `priors` may have a single row.

        `recency` is the last result's recency weight in the column of its class, and 0 elsewhere.
        """
        return _compute_posteriors(
            log_likelihoods, priors, recency, self.likelihood_weight, self.last_class_log_odds
        )


@dataclass(frozen=True)
class ClassificationReport:
    """The result of walk-forward validation. `train --json` prints these fields by name."""

    verdict: Recommendation
    reason: str
    counts: dict[str, int]  # of the results used, by class
    left_out: dict[str, int]  # the number of excluded results, by cause
    error: float | None = None  # the misclassification rate; None: too few results to validate
    baselines: dict[str, float] = field(default_factory=dict)  # their misclassification rates
    confusion: list[list[int]] = field(default_factory=list)  # lab class × predicted class
    tags: list[str] = field(default_factory=list)  # the most discriminative first


@dataclass(frozen=True)
class ClassificationModel(SoftSensorModel):
    """The model of a class target, with the state at the end of training. `OnlineClassifier` runs it."""

    target: str
    classes: list[str]
    schedule: LabSchedule
    input_transform: InputTransform
    settings: ClassifierSettings
    class_moments: list[Moments]  # of the features, in the order of `classes`
    lag_buffer: LagBuffer
    last_result: LabResult
    pending_results: list[LabResult]  # sampled during training, and not available at its end
    validation_report: ClassificationReport
    type: str = "classification"

    @property
    def recommendation(self) -> Recommendation:
        return self.validation_report.verdict

    @property
    def validation_error(self) -> float | None:
        return self.validation_report.error

    @property
    def value_columns(self) -> list[str]:
        columns = TargetColumns(self.target)
        return [columns.predicted_class, *map(columns.get_probability_column, self.classes)]


def format_class_label(value: float | str) -> str:
    """Return a lab value as a class label, with its whitespace collapsed."""
    return " ".join(value.split()) if isinstance(value, str) else f"{value:g}"


def compute_log_likelihoods(discriminant: Discriminant, features: Floats) -> Floats:
    """Return the log likelihoods relative to each row's likeliest class: rows × classes."""
    scores = discriminant.compute_scores(features)
    return _compute_relative_log_likelihoods(scores, discriminant.class_means, discriminant.priors)


def compute_recency_weights(schedule: LabSchedule, age_steps: Ints) -> Floats:
    """Return weights that decay from 1 with `age_steps`, with a half-life of the typical result age."""
    rate = -schedule.intervals_per_step / schedule.typical_result_age
    return np.asarray(np.exp2(np.maximum(age_steps, 0) * rate))


@compiled
def _compute_window_means(window_sums: Floats, window_lengths: Ints) -> Floats:
    input_count = window_sums.shape[2] - 1
    means = np.empty((len(window_sums), len(window_lengths) * input_count))
    for row in range(len(window_sums)):
        for window, length in enumerate(window_lengths):
            for column in range(input_count):
                means[row, window * input_count + column] = window_sums[row, window, column] / length
    return means


@compiled
def _compute_relative_log_likelihoods(scores: Floats, class_means: Floats, priors: Floats) -> Floats:
    log_likelihoods = np.zeros((len(scores), len(class_means)))
    for row, values in enumerate(log_likelihoods):
        for k in range(len(values)):
            values[k] = 0.0 if priors[k] > 0 else -inf
            for axis in range(scores.shape[1]):
                values[k] -= (scores[row, axis] - class_means[k, axis]) ** 2 / 2
        maximum = values.max()
        for k in range(len(values)):
            values[k] = max(values[k] - maximum, MIN_LOG_LIKELIHOOD)
    return log_likelihoods


@compiled
def _compute_posteriors(
    log_likelihoods: Floats, priors: Floats, recency: Floats, likelihood_weight: float, log_odds: float
) -> Floats:
    posteriors = np.empty(log_likelihoods.shape)
    for row, values in enumerate(posteriors):
        for k in range(len(values)):
            prior = priors[row % len(priors), k] + 1e-3
            values[k] = prior * exp(likelihood_weight * log_likelihoods[row, k] + log_odds * recency[row, k])
        total = values.sum()
        for k in range(len(values)):
            values[k] /= total
    return posteriors
