"""Trains a `ClassificationModel`, and selects and tests its settings by walk-forward validation."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from softsense.errors import InputError
from softsense.models.core.moments import Moments
from softsense.monitor.grid import Grid
from softsense.monitor.soft_sensors.classification.model import (
    FORGETTING_FACTOR,
    ClassificationModel,
    ClassificationReport,
    ClassifierSettings,
    compute_log_likelihoods,
    compute_recency_weights,
    format_class_label,
)
from softsense.monitor.soft_sensors.dataset import LabeledDataset
from softsense.monitor.soft_sensors.dataset_builder import DatasetBuilder
from softsense.monitor.soft_sensors.input_transform import InputTransform, fit_input_transform
from softsense.records import LabResult, Rows
from softsense.tables.options import normalize_name
from softsense.utils.arrays import Bools, Floats, Ints

WINDOW_EDGES = np.array([0, 1, 2, 4, 8, 16, 32, 64])
CANDIDATE_SETTINGS = [
    ClassifierSettings(WINDOW_EDGES[:edge_count], shrinkage)
    for edge_count in (2, 5, 8)
    for shrinkage in (None, 0.3)
]
CANDIDATE_LIKELIHOOD_WEIGHTS = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0)
CANDIDATE_LAST_CLASS_LOG_ODDS = (0.0, 1.0, 2.0, 3.0, 5.0)
FALLBACK_SETTINGS = replace(CANDIDATE_SETTINGS[1], likelihood_weight=0.5)  # with too few results to select
# Fractions of the results. Those between the two select the settings that the remainder tests.
TUNING_START_FRACTION, TEST_START_FRACTION = 0.25, 0.6
REFIT_COUNT = 20  # during one walk forward
CLIP_LIMIT = 6.0  # in standard deviations
MIN_Z_SCORE, MIN_ERROR_REDUCTION = 1.65, 0.1  # to beat a baseline; the second is a fraction of its errors
SCALING_ROW_COUNT = 2000  # rows from which the inputs' means and scales are estimated
REPORTED_TAG_COUNT = 6
MIN_RESULTS_PER_CLASS, MIN_TEST_RESULTS = 2, 12
MAX_CLASSES, MAX_INPUTS, MAX_RESULTS = 20, 30, 3000


@dataclass(frozen=True)
class ClassWalkForwardResult:
    """The terms of each result's posterior, from the data available at its sample time: results × classes."""

    settings: ClassifierSettings
    log_likelihoods: Floats
    priors: Floats
    recency: Floats

    def compute_probabilities(self, part: slice) -> Floats:
        return self.settings.compute_probabilities(
            self.log_likelihoods[part], self.priors[part], self.recency[part]
        )


@dataclass(frozen=True)
class ClassWalkForwardValidator:
    """Predicts each result, in order of sample time, from the results that were available before it."""

    dataset: LabeledDataset
    window_sums: Floats  # results × windows × (inputs + 1)
    indicators: Floats  # the one-hot classes: results × classes

    def compute_class_moments(self, settings: ClassifierSettings, indices: Ints) -> list[Moments]:
        features = settings.compute_features(self.window_sums[indices])
        weights = FORGETTING_FACTOR ** np.arange(len(indices))[::-1]
        return [Moments.from_rows(features[mask], weights[mask]) for mask in self.indicators[indices].T > 0]

    def run_walk_forward(self, settings: ClassifierSettings, start_index: int) -> ClassWalkForwardResult:
        dataset, result_count = self.dataset, len(self.indicators)
        log_likelihoods, priors = np.zeros((2, *self.indicators.shape))
        block_count = min(REFIT_COUNT, result_count - start_index)
        for block in np.array_split(np.arange(start_index, result_count), block_count):
            training_indices = np.flatnonzero(dataset.effective_times <= dataset.labs[block[0]].time)
            if len(training_indices):
                discriminant = settings.fit_discriminant(
                    self.compute_class_moments(settings, training_indices)
                )
                features = settings.compute_features(self.window_sums[block])
                log_likelihoods[block] = compute_log_likelihoods(discriminant, features)
                priors[block] = discriminant.priors
        latest = dataset.latest_known_indices
        weights = compute_recency_weights(dataset.schedule, dataset.steps - dataset.steps[latest])
        # The weight must not underflow, since the last result's class is also a baseline.
        weights = np.maximum(weights, 1e-9) * (latest >= 0)
        recency = self.indicators[latest] * weights[:, None]
        return ClassWalkForwardResult(settings, log_likelihoods, priors, recency)

    def select_best(self, results: list[ClassWalkForwardResult], part: slice) -> ClassWalkForwardResult:
        """Return the result, with the likelihood weight and log odds, of lowest log loss on `part`."""

        def compute_log_loss(result: ClassWalkForwardResult) -> float:
            probabilities = np.vecdot(result.compute_probabilities(part), self.indicators[part])
            return float(-np.log(probabilities + 1e-3).sum())

        grid_points = product(results, CANDIDATE_LIKELIHOOD_WEIGHTS, CANDIDATE_LAST_CLASS_LOG_ODDS)
        candidates = (
            replace(
                result, settings=replace(result.settings, likelihood_weight=weight, last_class_log_odds=odds)
            )
            for result, weight, odds in grid_points
        )
        return min(candidates, key=compute_log_loss)

    def evaluate_result(
        self, result: ClassWalkForwardResult, part: slice, report: ClassificationReport
    ) -> ClassificationReport:
        """Return `report` with the error rates on `part`, and the recommendation that follows from them."""
        indicators = self.indicators[part]
        actual, predicted = indicators.argmax(1), result.compute_probabilities(part).argmax(1)
        is_wrong = predicted != actual
        baselines = {"the commonest class": result.priors[part], "the last result": result.recency[part]}
        baseline_errors = {name: scores.argmax(1) != actual for name, scores in baselines.items()}
        unbeaten = [name for name, errors in baseline_errors.items() if not _is_better_than(is_wrong, errors)]
        objection = f"It is not clearly better than {unbeaten[0]}." if unbeaten else ""
        if np.diff(self.indicators, axis=0).any(1).all():  # the last result is then always wrong
            objection = (
                "Only changes of class are on record, which cannot test it. Give every result in a labs file."
            )
        return replace(
            report,
            verdict="do-not-deploy" if objection else "deploy",
            reason=objection or "It beats both the commonest class and the last result.",
            error=float(is_wrong.mean()),
            baselines={name: float(errors.mean()) for name, errors in baseline_errors.items()},
            confusion=(indicators.T @ np.eye(indicators.shape[1])[predicted]).astype(int).tolist(),
        )


def is_class_target(labs: list[LabResult]) -> bool:
    """Return whether more than half of one target's results are text."""
    is_text = [isinstance(lab.value, str) for lab in labs if lab.value is not None]
    return 2 * sum(is_text) > len(is_text)


def train_classification_model(
    target: str, runs: list[Rows], labs: list[LabResult], grid: Grid
) -> ClassificationModel:
    """Fit and validate the model of a class target.

    Each row of `runs` must be all finite or all NaN, and each of `labs` must have its `available` time.
    """
    dataset, classes, excluded_counts = _build_class_dataset(target, runs, labs, grid)
    dataset = dataset.sample_results(MAX_RESULTS)
    class_indices = np.array([classes.index(str(lab.value)) for lab in dataset.labs])
    transform = _select_inputs(dataset, class_indices)
    window_sums = dataset.compute_window_sums(transform, WINDOW_EDGES, dataset.steps)
    validator = ClassWalkForwardValidator(dataset, window_sums, np.eye(len(classes))[class_indices])

    result_count = len(class_indices)
    tuning_start, test_start = (
        int(TUNING_START_FRACTION * result_count),
        int(TEST_START_FRACTION * result_count),
    )
    class_counts = dict(
        zip(classes, np.bincount(class_indices, minlength=len(classes)).tolist(), strict=True)
    )
    required_count = round(MIN_TEST_RESULTS / (1 - TEST_START_FRACTION))
    reason = f"{result_count} results are too few to test it. It needs {required_count}."
    settings, report = (
        FALLBACK_SETTINGS,
        ClassificationReport("do-not-deploy", reason, class_counts, excluded_counts),
    )
    if result_count - test_start >= MIN_TEST_RESULTS:
        results = [validator.run_walk_forward(candidate, tuning_start) for candidate in CANDIDATE_SETTINGS]
        settings = validator.select_best(results, slice(tuning_start, None)).settings
        tuned = validator.select_best(results, slice(tuning_start, test_start))
        report = validator.evaluate_result(tuned, slice(test_start, None), report)

    class_moments = validator.compute_class_moments(settings, np.flatnonzero(dataset.is_available))
    directions = settings.fit_discriminant(class_moments).directions
    return ClassificationModel(
        target,
        classes,
        dataset.schedule,
        transform,
        settings,
        class_moments,
        dataset.build_lag_buffer(transform, WINDOW_EDGES),
        last_result=dataset.select_results(dataset.is_available).labs[-1],
        pending_results=dataset.select_results(~dataset.is_available).labs,
        validation_report=replace(report, tags=_list_top_tags(grid, transform, directions)),
    )


def _build_class_dataset(
    target: str, runs: list[Rows], labs: list[LabResult], grid: Grid
) -> tuple[LabeledDataset, list[str], dict[str, int]]:
    """Return the dataset, the classes in their commonest spelling, and the excluded counts by cause."""
    spelling_counts = Counter(format_class_label(lab.value) for lab in labs if lab.value is not None)
    spellings = {normalize_name(label): label for label, _ in reversed(spelling_counts.most_common())}
    labs = [
        lab
        if lab.value is None
        else replace(lab, value=spellings[normalize_name(format_class_label(lab.value))])
        for lab in labs
    ]
    builder = DatasetBuilder(runs, labs, grid)
    builder.drop_results_without_readings()
    class_counts = Counter(str(lab.value) for lab in builder.dataset.labs)
    classes = [label for label, total in class_counts.most_common() if total >= MIN_RESULTS_PER_CLASS]
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{target} has {len(classes)} classes with {MIN_RESULTS_PER_CLASS} or more results sampled "
            f"within the history, and a classifier needs 2 to {MAX_CLASSES}. Check their spelling "
            "and time zone, or pick other targets with --target."
        )
    is_frequent = np.array([lab.value in classes for lab in builder.dataset.labs])
    builder.filter_results(is_frequent, "of a class seen only once")
    return builder.build_dataset(), classes, dict(builder.excluded_counts)


def _select_inputs(dataset: LabeledDataset, class_indices: Ints) -> InputTransform:
    """Keep the `MAX_INPUTS` terms of largest between-class variance at any lag. Test results are not used."""
    scaling_rows = dataset.get_rows(dataset.sample_steps(SCALING_ROW_COUNT))
    transform = fit_input_transform(dataset.grid, scaling_rows, CLIP_LIMIT)
    if transform.input_count <= MAX_INPUTS:
        return transform
    before_test = slice(max(int(TEST_START_FRACTION * len(class_indices)), 2))
    indicators = np.eye(class_indices.max() + 1)[class_indices[before_test]]
    contrasts = (indicators - indicators.mean(0)) / np.sqrt(np.maximum(indicators.sum(0), 1))
    separation, running_steps = np.zeros(transform.input_count), dataset.running_steps
    for lag in WINDOW_EDGES[:-1]:
        steps = running_steps[np.searchsorted(running_steps, dataset.steps[before_test] - lag)]
        terms = transform.transform(dataset.get_rows(steps))
        separation = np.maximum(separation, np.square(contrasts.T @ terms).sum(0))
    selected = np.argsort(-separation)[:MAX_INPUTS]
    return replace(transform, projection=1.0 * (np.arange(transform.input_count)[:, None] == selected))


def _list_top_tags(grid: Grid, transform: InputTransform, directions: Floats) -> list[str]:
    """Rank the tags by their absolute weight, summed over lags, in the first discriminant direction."""
    input_count, projection = transform.input_count, transform.projection
    weights = np.abs(directions[:, :1].reshape(len(directions) // input_count, input_count, -1).sum((0, 2)))
    tag_weights = np.bincount(transform.tag_indices, weights if projection is None else projection @ weights)
    return [grid.tags[index] for index in np.argsort(-tag_weights)[:REPORTED_TAG_COUNT]]


def _is_better_than(errors: Bools, baseline_errors: Bools) -> bool:
    """Apply McNemar's test, one-sided, and require a minimum reduction of the baseline's errors."""
    reduction, discordant_count = baseline_errors.sum() - errors.sum(), (baseline_errors != errors).sum()
    threshold = max(MIN_Z_SCORE * np.sqrt(discordant_count), MIN_ERROR_REDUCTION * baseline_errors.sum())
    return bool(reduction > threshold)
