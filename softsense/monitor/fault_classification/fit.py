"""Fit a fault library from normal rows and labelled fault periods."""

from dataclasses import dataclass

import numpy as np

from softsense.errors import InputError
from softsense.models.core.discriminant import fit_discriminant
from softsense.models.core.moments import Moments, compute_scale_factors
from softsense.monitor.fault_classification.library import FaultLibrary, apply_soft_threshold
from softsense.monitor.fault_classification.signatures import (
    FEATURES_PER_TAG,
    SIGNATURE_WINDOW_ROWS,
    SignatureBaseline,
    fit_signature_baseline,
)
from softsense.monitor.grid import Grid
from softsense.records import Rows
from softsense.utils.arrays import Floats, Ints, sample_row_indices

SHRINKAGE = 0.1  # fixed: signatures are so autocorrelated that an estimate for independent rows is too small
MIN_ROWS_PER_LABEL = 5
MIN_NORMAL_ROWS = 50
MAX_NORMAL_ROWS = 20_000
NORMAL_SEGMENT_ROWS = 1000
MAX_NORMAL_SIGNATURES = 2000
MAX_SIGNATURES_PER_LABEL = 500
MAX_EXAMPLES_PER_LABEL = 60
MAX_DISCRIMINANT_FEATURES = 400


@dataclass(frozen=True)
class FaultPeriod:
    label: str
    rows: Rows


def fit_fault_library(normal_runs: list[Rows], periods: list[FaultPeriod], grid: Grid) -> FaultLibrary:
    """Fit a shrinkage discriminant, with equal priors, on the signatures of `periods`.

    Several periods may share a label. Each should start at about the onset of its fault.
    """
    if not periods:
        raise InputError("No fault period is labelled. Give at least one, with its start and end.")
    segments = _select_normal_segments(normal_runs)
    baseline = fit_signature_baseline(segments, grid)
    max_count = MAX_NORMAL_SIGNATURES // len(segments) + 1
    normal_signatures = np.vstack(
        [_sample_signatures(baseline, segment, min(len(segment) // 4, 40), max_count) for segment in segments]
    )
    mean = normal_signatures.mean(0)
    scale = compute_scale_factors(mean, normal_signatures.std(0))
    squared_norms = np.square(apply_soft_threshold(normal_signatures, mean, scale)).sum(1)

    labels = list(dict.fromkeys(period.label for period in periods))
    class_signatures = [
        _compute_label_signatures(baseline, label, periods, segments[index % len(segments)])
        for index, label in enumerate(labels)
    ]
    features = _select_features(class_signatures)
    class_moments = [Moments.from_rows(signatures[:, features]) for signatures in class_signatures]
    return FaultLibrary(
        period=grid.period,
        baseline=baseline,
        signature_mean=mean,
        signature_scale=scale,
        # Doubled, because the baseline was fitted on the rows that these norms come from.
        noise_tolerance=2 * float(np.quantile(squared_norms, 0.99)),
        labels=labels,
        example_signatures=[
            _select_examples(apply_soft_threshold(signatures, mean, scale)) for signatures in class_signatures
        ],
        feature_indices=features,
        discriminant=fit_discriminant(class_moments, SHRINKAGE, np.full(len(labels), 1 / len(labels))),
    )


def _select_normal_segments(runs: list[Rows]) -> list[Floats]:
    """Return evenly spaced segments of `runs` that have complete rows, about MAX_NORMAL_ROWS in all."""

    def count_complete_rows(values: Floats) -> int:
        return int(np.isfinite(values).all(1).sum())

    segments = [
        segment
        for run in runs
        for segment in np.split(run.values, range(NORMAL_SEGMENT_ROWS, len(run.time), NORMAL_SEGMENT_ROWS))
        if count_complete_rows(segment[len(segment) // 4 :]) >= MIN_ROWS_PER_LABEL
    ]
    if (row_count := sum(map(count_complete_rows, segments))) < MIN_NORMAL_ROWS:
        raise InputError(
            f"--fault needs {MIN_NORMAL_ROWS} normal rows to compare with, and the data has {row_count}. "
            "Give more history."
        )
    fraction = MAX_NORMAL_ROWS / sum(map(len, segments))
    return [segments[index] for index in sample_row_indices(len(segments), int(fraction * len(segments)) + 1)]


def _compute_label_signatures(
    baseline: SignatureBaseline, label: str, periods: list[FaultPeriod], normal_segment: Floats
) -> Floats:
    """Return signatures from the `periods` with `label`, each preceded by normal rows as it would be live."""
    period_values = [period.rows.values for period in periods if period.label == label]
    row_count = sum(len(_find_rows_with_readings(values)) for values in period_values)
    if row_count < MIN_ROWS_PER_LABEL:
        raise InputError(
            f'The fault "{label}" has {row_count} rows with readings, and needs {MIN_ROWS_PER_LABEL}. '
            "Check that its period lies within the data."
        )
    prefix = normal_segment[-SIGNATURE_WINDOW_ROWS:]
    max_count = MAX_SIGNATURES_PER_LABEL // len(period_values) + 1
    return np.vstack(
        [
            _sample_signatures(baseline, np.vstack([prefix, values]), len(prefix), max_count)
            for values in period_values
        ]
    )


def _select_features(class_signatures: list[Floats]) -> Ints:
    """Return the features with the largest Fisher ratio: between-class over within-class variance."""
    between_variance = np.array([signatures.mean(0) for signatures in class_signatures]).var(0)
    within_variance = np.mean([signatures.var(0) for signatures in class_signatures], 0)
    return np.sort(np.argsort(-between_variance / (within_variance + 1e-12))[:MAX_DISCRIMINANT_FEATURES])


def _select_examples(thresholded: Floats) -> Floats:
    """Subsample the signatures, without the weak ones from the onset, which any mild upset would match."""
    squared_norms = np.vecdot(thresholded, thresholded)
    strong = thresholded[squared_norms >= 0.1 * np.median(squared_norms)]
    return np.asarray(strong[sample_row_indices(len(strong), MAX_EXAMPLES_PER_LABEL)])


def _sample_signatures(baseline: SignatureBaseline, values: Floats, start_row: int, max_count: int) -> Floats:
    """Return the signatures of at most `max_count` evenly spaced rows of `values`, from `start_row` on."""
    end_rows = start_row + _find_rows_with_readings(values[start_row:])
    end_rows = end_rows[sample_row_indices(len(end_rows), max_count)]
    # Grouping nearby rows bounds the size of the weight matrix.
    groups = np.split(end_rows, np.flatnonzero(np.diff(end_rows // (4 * SIGNATURE_WINDOW_ROWS))) + 1)
    signatures = [baseline.compute_signatures(values, group)[0] for group in groups if len(group)]
    return np.vstack([np.empty((0, FEATURES_PER_TAG * len(baseline.whitening))), *signatures])


def _find_rows_with_readings(values: Floats) -> Ints:
    return np.flatnonzero(~np.isnan(values).all(1))
