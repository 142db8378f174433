"""Fits a `NocModel` to training rows, with limits from blocked cross-validation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from softsense.models.core.component_selection import select_pca_components
from softsense.models.core.moments import Moments
from softsense.models.core.splitters import DEFAULT_FOLD_COUNT
from softsense.monitor.detection.mspc.charts import BLOCK_ROW_COUNT, ChartResult, ChartState, ControlCharts
from softsense.monitor.detection.mspc.control_limits import (
    clip_to_typical_fold,
    compute_theoretical_limits,
    fit_joint_limits,
)
from softsense.monitor.detection.mspc.covariance_inflation import (
    SEGMENTS_PER_FOLD,
    estimate_random_walk_covariance,
    select_ridge_variances,
)
from softsense.monitor.detection.mspc.noc_model import NocModel, SufficientStatistics
from softsense.monitor.detection.mspc.statistics import (
    EWMA_WEIGHT,
    PLANT_CHART_COUNT,
    TAG_CHART_COUNT,
    ChartKind,
    get_tag_statistics,
)
from softsense.monitor.detection.mspc.var_predictor import (
    VarBlock,
    VarPredictor,
    build_lagged_rows,
    fit_var_blocks,
)
from softsense.utils.arrays import Floats

MAX_CHUNK_ROWS = 2000  # bounds the size of temporary arrays
FOLD_SAMPLE_ROWS = 15_000  # for innovation moments and statistic means; the limits use all rows
MIN_HALF_LIFE_ROWS = 1000.0
MIN_INNOVATION_ROWS = 30  # to estimate the innovation covariance


@dataclass(frozen=True)
class NocFit:
    noc_model: NocModel
    q2: Floats  # of PCA, for each component count
    held_out_ratios: Floats  # the cross-validated limit ratios, (row_count, len(ChartKind))
    detectable_bias: Floats  # each tag's smallest constant bias that makes 90% of rows abnormal
    random_walk_fractions: Floats  # the fraction of each tag's variance that is random-walk inflation


@dataclass(frozen=True)
class _TrainingChunk:
    rows: Floats
    starts_segment: bool  # it does not continue the previous chunk


type _Fold = list[_TrainingChunk]


def fit_noc_model(segments: list[Floats], variance_floor: Floats) -> NocFit:
    """Fit the model of one mode to `segments`, which are arrays of consecutive, finite rows.

    `variance_floor` is each tag's variance that the rows lack, through quantization and imputation. It must
    be positive.
    """
    folds = _split_into_folds(segments)
    sampled_folds = [_sample_chunks(fold) for fold in folds]
    fold_rows = [[chunk.rows for chunk in fold] for fold in folds]

    # The values: their moments, component count and covariance inflation.
    fold_values = [reduce(add, map(Moments.from_rows, chunks)) for chunks in fold_rows]
    values = reduce(add, fold_values)
    tag_count = len(values.mean)
    component_count, q2 = select_pca_components(fold_values)
    ridge_variances = select_ridge_variances(fold_values, variance_floor)
    # Adaptation then has about as many effective rows as training had.
    half_life_rows = max(values.weight / 2, MIN_HALF_LIFE_ROWS)
    horizon_rows = min(half_life_rows / 2, values.weight)
    random_walk = estimate_random_walk_covariance(
        fold_values, _compute_segment_means(fold_rows), ridge_variances, component_count, horizon_rows
    )

    # The VAR, its held-out innovations and their covariance inflation.
    fitted_blocks = fit_var_blocks(fold_rows, values, ridge_variances, random_walk)
    var_blocks = [block for block, _ in fitted_blocks]
    lagged_rows = [reduce(add, fold_moments) for _, fold_moments in fitted_blocks]
    training_lagged_rows = [
        [total - fold_moments[k] for total, (_, fold_moments) in zip(lagged_rows, fitted_blocks, strict=True)]
        for k in range(len(folds))
    ]
    fold_innovations = [
        _compute_innovation_moments(var_blocks, training, sample, fold)
        for training, sample, fold in zip(training_lagged_rows, sampled_folds, folds, strict=True)
    ]
    innovations = reduce(add, fold_innovations)
    # With too few consecutive rows to validate the VAR, its innovations may exceed the tags' own variance.
    unvalidated_variances = values.std**2 * (10 if innovations.weight < MIN_INNOVATION_ROWS else 0)
    steady_state_gain = VarPredictor(var_blocks, lagged_rows).compute_responses(np.eye(tag_count)).sum(0)
    innovation_random_walk = steady_state_gain.T @ random_walk @ steady_state_gain
    innovation_ridge = select_ridge_variances(fold_innovations, variance_floor + unvalidated_variances)

    # The mean of each monitoring statistic, on held-out rows.
    unit_means = np.ones(PLANT_CHART_COUNT + TAG_CHART_COUNT * tag_count)
    uncalibrated = NocModel(
        SufficientStatistics(values, lagged_rows, innovations, unit_means),
        random_walk + np.diag(ridge_variances),
        innovation_random_walk + np.diag(innovation_ridge),
        var_blocks,
        component_count,
        min_statistic_means=unit_means,
        limit_factors=np.full(len(ChartKind), np.inf),  # so that no tag is reconstructed as faulty
        half_life_rows=half_life_rows,
    )
    fold_charts = []
    for k, training in enumerate(training_lagged_rows):
        moments = values - fold_values[k], training, innovations - fold_innovations[k]
        fold_charts.append(ControlCharts(uncalibrated, SufficientStatistics(*moments, unit_means)))
    statistic_means = _estimate_statistic_means(fold_charts, sampled_folds)
    charts = ControlCharts(uncalibrated, uncalibrated.statistics)
    min_means = _compute_min_statistic_means(charts, statistic_means, random_walk, innovation_random_walk)
    bounded_means = np.maximum(statistic_means, min_means)

    # The limits, as multiples of those means.
    for held_out_charts in fold_charts:
        held_out_charts.limits = bounded_means
    held_out = np.concatenate([result.limit_ratios for _, result in _score_held_out(fold_charts, folds)])
    value_model = charts.value_model
    min_limits = compute_theoretical_limits(value_model.spectrum[0], component_count, values.weight)
    limit_factors = fit_joint_limits(held_out, DEFAULT_FOLD_COUNT, min_limits)

    noc_model = replace(
        uncalibrated,
        statistics=replace(uncalibrated.statistics, statistic_means=statistic_means),
        min_statistic_means=min_means,
        limit_factors=limit_factors,
    )
    ewma_variances = get_tag_statistics(bounded_means, ChartKind.TAG_RESIDUAL_EWMA)
    ewma_std = np.sqrt(ewma_variances / value_model.precision.diagonal())
    detectable_multiple = np.sqrt(limit_factors[ChartKind.TAG_RESIDUAL_EWMA]) + 1.645
    return NocFit(
        noc_model,
        q2,
        held_out / limit_factors,
        detectable_bias=detectable_multiple * ewma_std * value_model.scale,
        random_walk_fractions=random_walk.diagonal() / value_model.scale**2,
    )


def _split_into_folds(segments: list[Floats]) -> list[_Fold]:
    """Split the rows into DEFAULT_FOLD_COUNT contiguous folds of equal row count."""
    edges = np.arange(1, DEFAULT_FOLD_COUNT) * sum(map(len, segments)) // DEFAULT_FOLD_COUNT
    folds: list[_Fold] = [[] for _ in range(DEFAULT_FOLD_COUNT)]
    offset = 0
    for rows in segments:
        inner_edges = edges[(edges > offset) & (edges < offset + len(rows))] - offset
        starts = sorted({*inner_edges.tolist(), *range(0, len(rows), MAX_CHUNK_ROWS)})
        for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
            fold_index = np.searchsorted(edges, offset + start, "right")
            folds[fold_index].append(_TrainingChunk(rows[start:end], start == 0))
        offset += len(rows)
    return folds


def _count_rows(fold: _Fold) -> int:
    return sum(len(chunk.rows) for chunk in fold)


def _sample_chunks(fold: _Fold) -> _Fold:
    """Draw about FOLD_SAMPLE_ROWS rows, at random because a fixed stride could alias with a weekly cycle."""
    if _count_rows(fold) <= FOLD_SAMPLE_ROWS:
        return fold
    shuffled = [_TrainingChunk(fold[k].rows, True) for k in np.random.default_rng(0).permutation(len(fold))]
    return shuffled[: np.cumsum([len(chunk.rows) for chunk in shuffled]).searchsorted(FOLD_SAMPLE_ROWS) + 1]


def _compute_segment_means(fold_rows: list[list[Floats]]) -> Floats:
    fold_segments = (np.array_split(np.vstack(chunks), SEGMENTS_PER_FOLD) for chunks in fold_rows)
    return np.array([[segment.mean(0) for segment in segments] for segments in fold_segments])


def _compute_innovation_moments(
    var_blocks: list[VarBlock], training_moments: list[Moments], sample: _Fold, fold: _Fold
) -> Moments:
    """Return the moments of the innovations of `sample`, weighted up to the row count of its `fold`."""
    predictor = VarPredictor(var_blocks, training_moments)
    innovations = (predictor.compute_innovations(build_lagged_rows(chunk.rows)) for chunk in sample)
    moments = reduce(add, map(Moments.from_rows, innovations))
    return moments.apply_forgetting(_count_rows(fold) / _count_rows(sample))


def _score_held_out(
    fold_charts: list[ControlCharts], folds: list[_Fold]
) -> Iterator[tuple[int, ChartResult]]:
    """Yield the fold index and the result of each block, scored by the charts fitted without that fold."""
    for fold_index, charts in enumerate(fold_charts):
        for chunk in folds[fold_index]:
            if chunk.starts_segment:
                state = ChartState.create_empty(chunk.rows.shape[1])
            rows = np.ascontiguousarray(chunk.rows)  # numba would compile again for another memory layout
            for start in range(0, len(rows), BLOCK_ROW_COUNT):
                yield fold_index, charts.score(rows[start : start + BLOCK_ROW_COUNT], None, state)


def _estimate_statistic_means(fold_charts: list[ControlCharts], folds: list[_Fold]) -> Floats:
    fold_means = np.zeros((len(folds), len(fold_charts[0].limits)))
    for fold_index, result in _score_held_out(fold_charts, folds):
        fold_means[fold_index] += result.statistics.sum(0) / _count_rows(folds[fold_index])
    means: Floats = fold_means.mean(0)
    # Per-tag means are not clipped: a high mean keeps one erratic tag from setting the limit of all tags.
    means[:PLANT_CHART_COUNT] = clip_to_typical_fold(means, fold_means)[:PLANT_CHART_COUNT]
    return means


def _compute_min_statistic_means(
    charts: ControlCharts, statistic_means: Floats, random_walk: Floats, innovation_random_walk: Floats
) -> Floats:
    """Return the statistics' means for white noise plus offsets with the two random-walk covariances."""
    ewma_variance = EWMA_WEIGHT / (2 - EWMA_WEIGHT)  # of unit white noise
    whitened_variances = _project_variances(innovation_random_walk, charts.innovation_model.whitening_matrix)
    deviation_variances = _project_variances(random_walk, charts.value_model.residual_projection)
    min_means = np.ones_like(statistic_means)
    min_means[ChartKind.INNOVATION_MEWMA] = ewma_variance + whitened_variances.mean()
    get_tag_statistics(min_means, ChartKind.TAG_RESIDUAL_EWMA)[:] = ewma_variance + deviation_variances
    get_tag_statistics(min_means, ChartKind.TAG_INNOVATION_VARIANCE)[:] = ewma_variance
    # An EWMA has few independent values, so a tag's mean may be below the median of all tags by chance.
    for chart in ChartKind.TAG_RESIDUAL_EWMA, ChartKind.TAG_INNOVATION_VARIANCE:
        tag_minima = get_tag_statistics(min_means, chart)
        np.maximum(tag_minima, np.median(get_tag_statistics(statistic_means, chart)), out=tag_minima)
    return min_means


def _project_variances(covariance: Floats, projection: Floats) -> Floats:
    """Return the diagonal of `projection.T @ covariance @ projection`."""
    return np.asarray(np.vecdot(projection.T @ covariance, projection.T))
