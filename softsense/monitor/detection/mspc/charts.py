"""Scores rows on the eight control charts, for fixed sufficient statistics."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from softsense.models.core.linalg import compute_principal_axes
from softsense.monitor.detection.mspc.gaussian import GaussianModel
from softsense.monitor.detection.mspc.missing_data import (
    apply_innovation_damping,
    compute_missing_contribution,
    remove_missing_from_ewma,
)
from softsense.monitor.detection.mspc.noc_model import NocModel, SufficientStatistics
from softsense.monitor.detection.mspc.statistics import (
    EWMA_CLIP_STD,
    PLANT_CHART_COUNT,
    TAG_CHART_COUNT,
    ChartKind,
    compare_with_limits,
    compute_static_statistics,
    get_tag_statistics,
    replace_faulty_tags,
    update_ewma_statistics,
)
from softsense.monitor.detection.mspc.var_predictor import LAG_COUNT, VarPredictor, build_lagged_rows
from softsense.utils.arrays import Bools, Floats

BLOCK_ROW_COUNT = 100  # the maximum number of rows scored at once, and the interval of adaptation
RECONSTRUCTION_LIMIT_RATIO = 2.0  # a tag may be reconstructed above this multiple of its limit
MAX_CONDITIONAL_STD = 0.7  # in scaled units; above it, the other tags cannot show a tag to be faulty
_NO_MISSING_CONTRIBUTION = np.zeros((1, 3))


@dataclass
class ChartState:
    """The state that the charts carry from one row to the next."""

    lag_buffer: Floats  # the reconciled values of up to LAG_COUNT last rows
    lag_buffer_std: Floats | None  # their reconstruction standard deviations
    ewma: Floats  # (3, tag_count): of the deviations, the whitened innovations, and their squares minus 1

    @staticmethod
    def create_empty(tag_count: int) -> ChartState:
        return ChartState(np.empty((0, tag_count)), None, np.zeros((3, tag_count)))

    def drop_lag_buffer(self) -> ChartState:
        """Return the state after a short gap, which invalidates the lagged rows but not the EWMA."""
        return ChartState(self.lag_buffer[:0], None, self.ewma)


@dataclass(slots=True)
class ChartResult:
    """All outputs of the charts. Fields without a comment are as in `DetectorOutput`."""

    imputed_values: Floats  # the rows, with missing cells replaced by their conditional means
    scaled_values: Floats  # `imputed_values`, centered and divided by the standard deviations
    reconciled_values: Floats
    reconstruction_std: Floats | None
    precision_fractions: Floats | None
    expected: Floats
    deviations: Floats
    deviation_ewma: Floats  # after each row
    lagged_rows: Floats  # of the last rows: those that have LAG_COUNT predecessors
    innovations: Floats  # of the same rows
    innovation_ewma: Floats  # of the whitened innovations, after each row
    statistics: Floats  # in the layout that the module `statistics` describes
    t2: Floats
    t2_limit: Floats
    spe: Floats
    spe_limit: Floats
    limit_ratios: Floats  # (row_count, len(ChartKind))
    anomaly_score: Floats
    has_abnormal_rows: bool  # some anomaly score is above 1 or NaN


class ControlCharts:
    def __init__(self, noc_model: NocModel, statistics: SufficientStatistics) -> None:
        tag_count, component_count = noc_model.tag_count, noc_model.component_count
        self.noc_model = noc_model
        self.value_model = value_model = GaussianModel(statistics.values, noc_model.value_inflation)
        self.innovation_model = GaussianModel(statistics.innovations, noc_model.innovation_inflation)
        self.predictor = VarPredictor(noc_model.var_blocks, statistics.lagged_rows)
        self.variances, self.loadings = compute_principal_axes(value_model.correlation, component_count)

        statistic_means = np.maximum(statistics.statistic_means, noc_model.min_statistic_means)
        statistic_counts = [1] * PLANT_CHART_COUNT + [tag_count] * TAG_CHART_COUNT
        self.limits = statistic_means * np.repeat(noc_model.limit_factors, statistic_counts)
        residual_limits = get_tag_statistics(self.limits, ChartKind.TAG_RESIDUAL)
        thresholds = np.maximum(RECONSTRUCTION_LIMIT_RATIO * residual_limits, EWMA_CLIP_STD**2)
        thresholds = np.where(value_model.conditional_std < MAX_CONDITIONAL_STD, thresholds, np.inf)
        self._tag_scales = value_model.scale, value_model.conditional_std, thresholds

        self._projection = np.hstack([value_model.precision, self.loadings])
        self._nominal_means = np.array([component_count, tag_count - self.variances.sum(), tag_count])
        self._innovation_mean = self.innovation_model.mean[None]
        self._ewma_variance = np.minimum(get_tag_statistics(statistic_means, ChartKind.TAG_RESIDUAL_EWMA), 1)
        self._full_precision_fractions = np.ones((1, tag_count))
        # The cache of `apply_innovation_damping`.
        self._damping_std = np.zeros((LAG_COUNT + 1) * tag_count)
        self._damping_basis = np.empty((0, tag_count))

    def score(self, rows: Floats, missing_mask: Bools | None, state: ChartState) -> ChartResult:
        """Score consecutive rows and advance `state`. `missing_mask` marks the cells to reconstruct."""
        value_model, reconstruction_std = self.value_model, None
        precision_fractions, missing_contribution = self._full_precision_fractions, _NO_MISSING_CONTRIBUTION
        if missing_mask is not None:
            rows, reconstruction_std, precision_fractions = value_model.impute_missing(rows, missing_mask)
            swept_precision = value_model.get_swept_precision(missing_mask[0])
            missing_contribution = compute_missing_contribution(
                missing_mask, swept_precision, self.loadings, self.variances
            )
        scaled_rows = value_model.scale_rows(rows)
        projections = scaled_rows.dot(self._projection)
        expected, deviations, statistics, has_faulty_tag = compute_static_statistics(
            rows, scaled_rows, projections, precision_fractions, self._tag_scales, self.variances
        )
        reconciled_values = rows
        if has_faulty_tag:  # it would corrupt the one-step predictions and the soft sensors
            reconciled_values = rows.copy()
            if reconstruction_std is None:
                reconstruction_std = np.zeros(rows.shape)
            replace_faulty_tags(
                statistics, missing_contribution, self.limits, precision_fractions, self._tag_scales,
                expected, reconciled_values, reconstruction_std,
            )  # fmt: skip
        lagged_rows, innovations, whitened_innovations = self._compute_innovations(
            reconciled_values, reconstruction_std, state
        )
        deviation_ewma, innovation_ewma = update_ewma_statistics(
            deviations, whitened_innovations, precision_fractions, self._ewma_variance, state.ewma, statistics
        )
        if missing_mask is not None:
            remove_missing_from_ewma(deviation_ewma, missing_mask, swept_precision)
        (t2, t2_limit, spe, spe_limit), limit_ratios, anomaly_score, has_abnormal_rows = compare_with_limits(
            statistics, deviation_ewma, missing_contribution, self._nominal_means, self.limits
        )
        return ChartResult(
            rows, scaled_rows, reconciled_values, reconstruction_std,
            None if missing_mask is None else precision_fractions, expected, deviations, deviation_ewma,
            lagged_rows, innovations, innovation_ewma, statistics, t2, t2_limit, spe, spe_limit,
            limit_ratios, anomaly_score, has_abnormal_rows,
        )  # fmt: skip

    def _compute_innovations(
        self, rows: Floats, reconstruction_std: Floats | None, state: ChartState
    ) -> tuple[Floats, Floats, Floats]:
        """Advance the lag buffer. Return the lagged rows, their innovations, and those whitened."""
        window, window_std = np.concatenate([state.lag_buffer, rows]), None
        if reconstruction_std is not None or state.lag_buffer_std is not None:
            window_std = np.zeros(window.shape)
            if state.lag_buffer_std is not None:
                window_std[: len(state.lag_buffer)] = state.lag_buffer_std
            if reconstruction_std is not None:
                window_std[len(state.lag_buffer) :] = reconstruction_std
            last_std = window_std[-LAG_COUNT:]
            state.lag_buffer_std = last_std.copy() if np.count_nonzero(last_std) else None
        state.lag_buffer = window[-LAG_COUNT:].copy()
        lagged_rows = build_lagged_rows(window)
        innovations = self.predictor.compute_innovations(lagged_rows)
        whitened = (innovations - self._innovation_mean).dot(self.innovation_model.whitening_matrix)
        if window_std is not None:
            lagged_std = build_lagged_rows(window_std).reshape(-1, len(self._damping_std))
            self._damping_basis = apply_innovation_damping(
                whitened, lagged_std, self._responses, self._damping_std, self._damping_basis
            )
        return lagged_rows, innovations, whitened

    @cached_property
    def _responses(self) -> Floats:
        """The derivatives of the whitened innovations, with a row for each cell of a lagged row."""
        responses = self.predictor.compute_responses(self.innovation_model.whitening_matrix)
        return responses.reshape(len(self._damping_std), -1)
