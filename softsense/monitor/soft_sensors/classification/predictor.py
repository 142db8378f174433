"""Runs a `ClassificationModel` on live rows, and updates it with each lab result."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from softsense.models.core.discriminant import Discriminant
from softsense.models.core.moments import Moments
from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.soft_sensors.classification.model import (
    FORGETTING_FACTOR,
    ClassificationModel,
    compute_log_likelihoods,
    compute_recency_weights,
    format_class_label,
)
from softsense.monitor.soft_sensors.lab_results import (
    Agreement,
    KnownResults,
    LabResultOutcome,
    ResultContent,
)
from softsense.monitor.soft_sensors.performance import LabComparison, PerformanceMonitor
from softsense.monitor.soft_sensors.runtime import RuntimeOutput, RuntimeState, TargetRuntime
from softsense.records import LabResult
from softsense.tables.options import normalize_name
from softsense.utils.arrays import Bools, Floats

MAX_EXAMPLES = 200  # results that can still be corrected or withdrawn
ERROR_FORGETTING_FACTOR = 0.95  # of the recent error rate, per result
# A fit is expensive, so a result triggers one only if the last fit is REFIT_INTERVAL_STEPS old, or if
# `ClassifierState.unfitted_weight` has reached REFIT_WEIGHT.
REFIT_INTERVAL_STEPS, REFIT_WEIGHT = 200, 0.1
# The recent error rate minus that of validation, at which the accuracy alarm is raised and cleared.
DEGRADED_ERROR_MARGIN, RECOVERED_ERROR_MARGIN = 0.3, 0.15
MAX_SCORE_NOISE_STD = 0.5  # in within-class standard deviations; above it, a row is uncertain
GROSS_PROBABILITY = 0.001  # a result is gross if its class was given a lower probability


@dataclass
class ClassExample:
    """A result that can still be corrected or withdrawn, with the features of its sample time."""

    sample_time: int
    class_index: int
    features: Floats
    update_index: int  # the number of results learned before it
    is_learned: bool = True  # False while it is held, and without adaptation
    agreement: Agreement | None = None  # None: it is counted in `ClassifierState.initial_error_rate`


@dataclass
class ClassifierState(RuntimeState):
    class_moments: list[Moments]
    discriminant: Discriminant
    initial_error_rate: float  # before `examples`
    last_fit_time: int | None = None  # of `discriminant`; None: it is the one from training
    unfitted_weight: float = 0.0  # the results since that fit, each as a fraction of its class's weight
    last_sample: tuple[int, int] | None = None  # the step and class index of the latest learned sample
    examples: list[ClassExample] = field(default_factory=list)
    update_count: int = 0
    known_results: KnownResults = field(default_factory=KnownResults)  # the values are class indices


@dataclass(slots=True, kw_only=True)
class ClassPrediction(RuntimeOutput):
    labels: NDArray[Any]  # the class labels, followed by None

    @property
    def probabilities(self) -> Floats:
        return self.values

    @property
    def label(self) -> NDArray[Any]:
        """The likeliest class of each row, or None on rows without readings."""
        class_indices = self.values.argmax(1)
        class_indices[np.isnan(self.values[:, 0])] = -1
        return np.asarray(self.labels[class_indices])

    def get_columns(self) -> list[NDArray[Any]]:
        return [self.label, *self.values.T]


class OnlineClassifier(TargetRuntime[ClassifierState, ClassPrediction]):
    """The runtime of a class target. It changes `state`, and never `model`."""

    def __init__(
        self, model: ClassificationModel, adapt: bool = True, state: ClassifierState | None = None
    ) -> None:
        self.model, self.adapt = model, adapt
        self.state = state or ClassifierState(
            model.class_moments,
            model.settings.fit_discriminant(model.class_moments),
            model.validation_error or 0,
            lag_buffer=model.lag_buffer.copy_without_archive(),
            performance=PerformanceMonitor(model.target, "classifier"),
        )
        self._schedule, self._input_transform = model.schedule, model.input_transform
        self._window_edges = model.settings.window_edges
        self._pending_training_results = model.pending_results
        self._index_by_label = {normalize_name(label): index for index, label in enumerate(model.classes)}
        self._labels = np.array([*model.classes, None], object)
        if not self.state.known_results.contents:  # a snapshot of format 1 has only the examples
            self.state.known_results.contents = {
                example.sample_time: (example.class_index, 0) for example in self.state.examples
            }

    @property
    def _known_results(self) -> KnownResults:
        return self.state.known_results

    def _create_output(self, row_count: int) -> ClassPrediction:
        probabilities = np.empty((row_count, len(self._index_by_label)))
        return ClassPrediction(probabilities, np.empty(row_count, bool), labels=self._labels)

    def _prepare_model(self, follows_training: bool) -> None:
        if follows_training:
            lab = self.model.last_result
            class_index = self._index_by_label[normalize_name(lab.value)]
            self.state.last_sample = self._schedule.to_step(lab.time), class_index

    def _predict_block(
        self, step: int, reconstruction_std: Floats | None, values: Floats, is_uncertain: Bools
    ) -> None:
        window_sums = self.state.lag_buffer.compute_latest_sums(len(values), self._window_edges)
        features = self.model.settings.compute_features(window_sums)
        log_likelihoods = compute_log_likelihoods(self.state.discriminant, features)
        is_uncertain[:] = self.model.validation_report.verdict != "deploy"
        if reconstruction_std is not None or np.count_nonzero(window_sums[:, :, -1]):
            noise_variance = self._compute_score_noise(window_sums, reconstruction_std)
            log_likelihoods /= 1 + noise_variance[:, None]
            is_uncertain |= noise_variance > MAX_SCORE_NOISE_STD**2
        values[:] = self._compute_probabilities(log_likelihoods, step)

    def _compute_probabilities(self, log_likelihoods: Floats, step: int) -> Floats:
        """Return the posteriors from `step` on. The last result counts only after its own step."""
        state, recency = self.state, np.zeros(log_likelihoods.shape)
        if state.last_sample and (age := step - state.last_sample[0]) > 0:
            ages = np.arange(age, age + len(recency))
            recency[:, state.last_sample[1]] = compute_recency_weights(self._schedule, ages)
        priors = state.discriminant.priors[None]
        return self.model.settings.compute_probabilities(log_likelihoods, priors, recency)

    def _compute_score_noise(self, window_sums: Floats, reconstruction_std: Floats | None) -> Floats:
        """Return the variance that backfilled steps and reconstructed cells add to each row's scores."""
        transform, lengths = self._input_transform, self.model.settings.window_lengths
        directions = self.state.discriminant.directions.reshape(len(lengths), transform.input_count, -1)
        variance = np.square(window_sums[:, :, -1] / lengths) @ np.square(directions).sum((1, 2))
        if reconstruction_std is not None:
            gains = np.square(directions.sum(0)).sum(1)
            gains = gains if transform.projection is None else transform.projection @ gains
            variance += np.square(reconstruction_std[:, transform.tag_indices] * transform.scale) @ gains
        return np.asarray(variance)

    def _get_validation_error(self, lab: LabResult) -> str | None:
        if lab.value is None or normalize_name(format_class_label(lab.value)) in self._index_by_label:
            return None
        return "Training had no such class. Correct it, or train again."

    def _get_content(self, lab: LabResult) -> ResultContent:
        if lab.value is None:
            return None
        return self._index_by_label[normalize_name(format_class_label(lab.value))], 0

    def _is_new_result(self, lab: LabResult) -> bool:
        model, state = self.model, self.state
        is_from_training = lab.time <= model.last_result.time < (state.start_time or 0)
        if is_from_training and lab not in model.pending_results:
            return False
        return state.known_results.is_new_result(lab.time, self._get_content(lab))

    def _record_result(
        self, lab: LabResult, window_sums: Floats | None, now: int
    ) -> tuple[LabResultOutcome, LabComparison | None]:
        state, content = self.state, self._get_content(lab)
        outcome: LabResultOutcome = "corrected" if lab.time in state.known_results.contents else "taken"
        state.known_results.record_content(lab.time, content)
        features = None if window_sums is None else self.model.settings.compute_features(window_sums[None])[0]
        if previous := next((example for example in state.examples if example.sample_time == lab.time), None):
            self._remove_example(previous)
            features = previous.features
        if content is None or features is None:
            self._refit_if_due(now)
            return "withdrawn" if previous else "ignored", None

        class_index = int(content[0])
        log_likelihoods = compute_log_likelihoods(state.discriminant, features[None])
        probabilities = self._compute_probabilities(log_likelihoods, self._schedule.to_step(lab.time))[0]
        agreement: Agreement = "close" if probabilities.argmax() == class_index else "distant"
        if probabilities[class_index] < GROSS_PROBABILITY:
            agreement = "gross"
        example = ClassExample(lab.time, class_index, features, state.update_count, False, agreement)
        state.examples = [*state.examples[1 - MAX_EXAMPLES :], example]
        if agreement == "gross" and not state.performance.gross_count:
            outcome = "held"
        elif self.adapt:
            # A second gross result confirms the held one, so both are learned.
            for confirmed in state.examples[-2 if agreement == "gross" else -1 :]:
                if not confirmed.is_learned:
                    self._update_moments(confirmed)
        self._refit_if_due(now)
        return outcome, LabComparison(lab, self.model.classes[probabilities.argmax()], agreement)

    def _check_accuracy(self, now: int) -> list[ConditionEvent]:
        validation_rate, performance = self.model.validation_error, self.state.performance
        if validation_rate is None:
            return []
        # Recomputed from all examples, so that a corrected or withdrawn result has no lasting effect.
        rate = self.state.initial_error_rate
        for example in self.state.examples:
            if example.agreement:
                is_wrong = example.agreement != "close"
                rate = ERROR_FORGETTING_FACTOR * rate + (1 - ERROR_FORGETTING_FACTOR) * is_wrong
        margin = RECOVERED_ERROR_MARGIN if performance.is_degraded else DEGRADED_ERROR_MARGIN
        is_degraded = rate > validation_rate + margin
        remedy = " Check the lab, or train again." if is_degraded else ""
        text = f"is now wrong for {rate:.0%} of results, against {validation_rate:.0%} in validation.{remedy}"
        return performance.set_degraded(now, is_degraded, text)

    def _refit_if_due(self, now: int) -> None:
        state, interval = self.state, REFIT_INTERVAL_STEPS * self._schedule.period
        has_expired = state.last_fit_time is None or now - state.last_fit_time >= interval
        if state.unfitted_weight >= REFIT_WEIGHT or (state.unfitted_weight and has_expired):
            state.discriminant = self.model.settings.fit_discriminant(state.class_moments)
            state.last_fit_time, state.unfitted_weight = now, 0.0

    def _update_moments(self, example: ClassExample) -> None:
        """Apply the forgetting factor to all classes, and add `example` to its own."""
        state, step = self.state, self._schedule.to_step(example.sample_time)
        state.class_moments = [
            moments.add_row(example.features, FORGETTING_FACTOR)
            if index == example.class_index
            else moments.apply_forgetting(FORGETTING_FACTOR)
            for index, moments in enumerate(state.class_moments)
        ]
        state.unfitted_weight += 1 / state.class_moments[example.class_index].weight
        example.is_learned, example.update_index = True, state.update_count
        state.update_count += 1
        if not state.last_sample or step >= state.last_sample[0]:
            state.last_sample = step, example.class_index

    def _remove_example(self, example: ClassExample) -> None:
        """Drop `example`, subtract its remaining weight from the moments, and force a refit."""
        state, index, to_step = self.state, example.class_index, self._schedule.to_step
        state.examples = [other for other in state.examples if other is not example]
        if not example.is_learned:
            return
        weight = FORGETTING_FACTOR ** (state.update_count - 1 - example.update_index)
        state.class_moments, state.unfitted_weight = list(state.class_moments), REFIT_WEIGHT
        state.class_moments[index] = state.class_moments[index].add_row(example.features, weight=-weight)
        if state.last_sample == (to_step(example.sample_time), index):
            learned = (other for other in state.examples if other.is_learned)
            samples = ((to_step(other.sample_time), other.class_index) for other in learned)
            state.last_sample = max(samples, default=None)
