"""Updates the sufficient statistics with exponential forgetting, from blocks that are mostly normal."""

from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
from scipy.linalg import eigh

from softsense.models.core.moments import Moments
from softsense.monitor.detection.mspc.charts import ChartResult, ControlCharts
from softsense.monitor.detection.mspc.noc_model import NocModel, SufficientStatistics
from softsense.monitor.detection.mspc.var_predictor import LAG_COUNT, build_lagged_rows
from softsense.utils.arrays import Bools, Floats

MAX_ABNORMAL_FRACTION = 0.3  # a block with more abnormal rows is rejected
# Admitting only rows within limits would truncate the distribution, and shrink the limits at every refit.
MAX_ADMITTED_SCORE = 2.0
MAX_MEAN_GROWTH = 3.0  # of a statistic's mean in one refit's rows, so that limits do not follow a fault
REFIT_WEIGHT_FRACTION = 0.2  # the pending weight that triggers a refit, relative to the model's weight
REJECTED_HALF_LIFE_ROWS = 500.0
GLITCH_SCORE_RATIO = 100.0  # a row above this multiple of its block's median abnormal score is never accepted


@dataclass(slots=True)
class BufferedBlock:
    """The fields of a `ChartResult` that are kept until BLOCK_ROW_COUNT rows have been scored."""

    imputed_values: Floats
    reconstruction_std: Floats | None
    lagged_rows: Floats
    innovations: Floats
    statistics: Floats
    anomaly_score: Floats

    @staticmethod
    def from_result(result: ChartResult) -> BufferedBlock:
        return BufferedBlock(
            result.imputed_values,
            result.reconstruction_std,
            result.lagged_rows,
            result.innovations,
            result.statistics,
            result.anomaly_score,
        )


@dataclass
class AdaptationState:
    statistics: SufficientStatistics | None = None  # None: those of the trained model
    buffer: list[BufferedBlock] = field(default_factory=list)
    buffered_row_count: int = 0
    # The anomaly scores of the LAG_COUNT rows before the buffer.
    previous_scores: Floats = field(default_factory=lambda: np.zeros(LAG_COUNT))
    pending_statistics: SufficientStatistics | None = None  # of rows admitted since the last refit
    rejected_statistics: SufficientStatistics | None = None  # of abnormal rows since the last admitted block
    rejected_row_count: int = 0  # all rows since that block

    def get_buffered_scores(self) -> Floats:
        return np.concatenate([[], *(block.anomaly_score for block in self.buffer)])

    def start_block(self) -> None:
        self.previous_scores = self.get_buffered_scores()[-LAG_COUNT:]
        self.buffer, self.buffered_row_count = [], 0


def update_statistics(state: AdaptationState, noc_model: NocModel) -> SufficientStatistics | None:
    """Admit or reject the full buffer. If `state.statistics` changes, return what was merged into it."""
    normal_row_count = np.count_nonzero(state.get_buffered_scores() <= 1)
    if normal_row_count < (1 - MAX_ABNORMAL_FRACTION) * state.buffered_row_count:
        state.rejected_statistics = compute_rejected_statistics(state, noc_model)
        state.rejected_row_count += state.buffered_row_count
        return None
    state.rejected_statistics, state.rejected_row_count = None, 0
    admitted = _compute_buffer_statistics(state, -np.inf, MAX_ADMITTED_SCORE, noc_model)
    pending = admitted if state.pending_statistics is None else state.pending_statistics + admitted
    state.pending_statistics = pending
    current = state.statistics or noc_model.statistics
    # A refit costs O(tag_count³), so it is deferred until enough rows are pending.
    if pending.values.weight < max(REFIT_WEIGHT_FRACTION * current.values.weight, noc_model.tag_count):
        return None
    max_means = MAX_MEAN_GROWTH * np.maximum(current.statistic_means, noc_model.min_statistic_means)
    pending = replace(pending, statistic_means=np.minimum(pending.statistic_means, max_means))
    state.statistics = _merge_with_forgetting(current, pending, noc_model.half_life_rows)
    state.pending_statistics = None
    return pending


def compute_rejected_statistics(state: AdaptationState, noc_model: NocModel) -> SufficientStatistics | None:
    """Return the statistics of the abnormal rows since the last admitted block, including the buffer's."""
    anomaly_scores = state.get_buffered_scores()
    if not len(abnormal_scores := anomaly_scores[anomaly_scores > 1]):
        return state.rejected_statistics
    max_score = GLITCH_SCORE_RATIO * float(np.median(abnormal_scores))
    buffered = _compute_buffer_statistics(state, 1, max_score, noc_model)
    return _merge_with_forgetting(state.rejected_statistics, buffered, REJECTED_HALF_LIFE_ROWS)


def compute_accepted_statistics(
    current: SufficientStatistics, rejected: SufficientStatistics, charts: ControlCharts
) -> SufficientStatistics:
    """Return `current` with its mean moved to the `rejected` rows, and its covariance covering them."""
    noc_model, value_model, loadings = charts.noc_model, charts.value_model, charts.loadings
    # Normal variation along the principal components is not part of the change. A score counts as normal up
    # to one standard deviation, and only while it changes no tag's deviation by more than 0.2.
    deviation_gains = np.abs(loadings.T * value_model.scale @ value_model.residual_projection).max(1)
    max_scores = np.minimum(np.sqrt(charts.variances), 0.2 / deviation_gains)
    scores = (rejected.values.mean - value_model.mean) / value_model.scale @ loadings
    mean = rejected.values.mean - loadings @ np.clip(scores, -max_scores, max_scores) * value_model.scale
    # With less weight, adaptation learns the remainder of the change sooner.
    current = current.scale_weight(min(noc_model.half_life_rows / 2 / current.values.weight, 1))
    values = _expand_covariance(current.values, rejected.values, noc_model.value_inflation)
    innovations = _expand_covariance(
        current.innovations, rejected.innovations, noc_model.innovation_inflation
    )
    return _set_mean(replace(current, values=values, innovations=innovations), mean, noc_model)


def apply_offsets(
    current: SufficientStatistics, offsets: Floats, charts: ControlCharts
) -> SufficientStatistics:
    """Return `current` with `offsets` added to its mean.

    Each offset is estimated from a single reading, so the variance of its tag is increased too.
    """
    conditional_variances = charts.value_model.scale**2 / charts.value_model.precision.diagonal()
    values = _add_variances(current.values, 9 * conditional_variances * (offsets != 0))
    innovations = _add_variances(current.innovations, 3 * conditional_variances * (offsets != 0))
    widened = replace(current, values=values, innovations=innovations)
    return _set_mean(widened, values.mean + offsets, charts.noc_model)


def _set_mean(statistics: SufficientStatistics, mean: Floats, noc_model: NocModel) -> SufficientStatistics:
    lagged_mean = np.tile(mean, (1, LAG_COUNT + 1, 1))
    lagged_rows = [
        replace(moments, mean=var_block.select_columns(lagged_mean)[0])
        for var_block, moments in zip(noc_model.var_blocks, statistics.lagged_rows, strict=True)
    ]
    return replace(statistics, values=replace(statistics.values, mean=mean), lagged_rows=lagged_rows)


def _expand_covariance(old: Moments, new: Moments, inflation: Floats) -> Moments:
    """Return `old`, widened to match `new` along each generalized eigenvector where `new` is wider."""
    old_covariance = old.covariance + inflation
    scale = np.sqrt(old_covariance.diagonal())
    scale_products = scale * scale[:, None]
    variance_ratios, eigenvectors = eigh(new.covariance / scale_products, old_covariance / scale_products)
    loadings = old_covariance / scale_products @ eigenvectors
    added_covariance = (loadings * np.maximum(variance_ratios - 1, 0)) @ loadings.T * scale_products
    return replace(old, scatter=old.scatter + added_covariance * old.weight)


def _merge_with_forgetting(
    old: SufficientStatistics | None, new: SufficientStatistics, half_life_rows: float
) -> SufficientStatistics:
    return new if old is None else old.scale_weight(0.5 ** (new.values.weight / half_life_rows)) + new


def _compute_buffer_statistics(
    state: AdaptationState, min_score: float, max_score: float, noc_model: NocModel
) -> SufficientStatistics:
    """Return the statistics of the buffered rows with `min_score` < anomaly score <= `max_score`."""
    blocks, anomaly_scores = state.buffer, state.get_buffered_scores()
    row_mask = (anomaly_scores > min_score) & (anomaly_scores <= max_score)
    # The rows after an outlier may score as normal, but their innovations would dominate the moments.
    lagged_scores = build_lagged_rows(np.concatenate([state.previous_scores, anomaly_scores]))
    innovation_mask = row_mask & (lagged_scores.max(1) <= max_score)
    if sum(len(block.innovations) for block in blocks) < len(row_mask):  # rows after a gap have none
        ends = accumulate(len(block.anomaly_score) for block in blocks)
        innovation_mask = np.concatenate(
            [
                innovation_mask[end - len(block.innovations) : end]
                for block, end in zip(blocks, ends, strict=True)
            ]
        )
    values = Moments.from_rows(_select_rows([block.imputed_values for block in blocks], row_mask))
    innovations = Moments.from_rows(_select_rows([block.innovations for block in blocks], innovation_mask))
    lagged_rows = _select_rows([block.lagged_rows for block in blocks], innovation_mask)
    lagged_moments = [
        Moments.from_rows(var_block.select_columns(lagged_rows)) for var_block in noc_model.var_blocks
    ]
    if any(block.reconstruction_std is not None for block in blocks):
        # Reconstructed values lie exactly on the model, so their moments lack the conditional variance.
        stds = [
            0 * block.imputed_values if block.reconstruction_std is None else block.reconstruction_std
            for block in blocks
        ]
        variances = np.square(np.concatenate(stds)[row_mask]).mean(0)
        values, innovations = _add_variances(values, variances), _add_variances(innovations, variances)
        lagged_variances = np.tile(variances, (1, LAG_COUNT + 1, 1))
        lagged_moments = [
            _add_variances(moments, var_block.select_columns(lagged_variances)[0])
            for var_block, moments in zip(noc_model.var_blocks, lagged_moments, strict=True)
        ]
    statistics = _select_rows([block.statistics for block in blocks], row_mask)
    statistic_means = np.ones(len(statistics)) @ statistics / len(statistics)
    return SufficientStatistics(values, lagged_moments, innovations, statistic_means)


def _select_rows(arrays: list[Floats], mask: Bools) -> Floats:
    """Return the rows of the concatenated `arrays` under `mask`, without a copy where possible."""
    rows = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    return rows if np.count_nonzero(mask) == len(mask) else rows[mask]


def _add_variances(moments: Moments, variances: Floats) -> Moments:
    return replace(moments, scatter=moments.scatter + np.diag(moments.weight * variances))
