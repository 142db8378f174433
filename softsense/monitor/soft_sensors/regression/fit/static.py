"""Static linear models that can be exported as an equation: PLS, PCR or MLR on the given lags."""

from dataclasses import dataclass, replace

import numpy as np

from softsense.errors import InputError
from softsense.models.core.component_selection import compute_regression_press, select_n_components_by_press
from softsense.models.core.moments import Moments
from softsense.models.core.pls_kernel import LatentComponents, fit_kernel_pls, fit_pcr
from softsense.models.core.splitters import FoldSplitter, iter_splits
from softsense.monitor.options import RegressionOptions
from softsense.monitor.soft_sensors.dataset import LabeledDataset
from softsense.monitor.soft_sensors.input_transform import InputTransform, fit_input_transform
from softsense.monitor.soft_sensors.regression.features import FeatureMap
from softsense.monitor.soft_sensors.regression.fit.ard import fit_ard
from softsense.monitor.soft_sensors.regression.fit.lags import find_inliers
from softsense.monitor.soft_sensors.regression.fit.structure import (
    MAX_ARD_RESULTS,
    KalmanTuning,
    RegressionStructure,
    build_priors,
)
from softsense.utils.arrays import Floats, Ints
lazy from softsense.models import compare

MAX_COMPONENTS = 20  # that cross-validation tries
MAX_DESIGN_COLUMNS = 4000
MAX_LAG_STEPS = 10_000
CLIP_LIMIT = 1e9  # an equation does not clip; this limit only preserves the cumulative sums' precision
BIAS_UPDATE_TUNING = KalmanTuning(
    "bias update", uses_rbf=False, drift_rate=0, coefficient_factor=0, disturbance_factor=1
)


@dataclass(frozen=True)
class LaggedDesign:
    """A design matrix with one row for each lab result, and one column for each lag and term."""

    input_transform: InputTransform
    lags: Ints  # ascending, in grid steps
    x: Floats
    y: Floats  # in raw units
    column_weights: Floats  # block scaling


@dataclass(frozen=True)
class LinearFit:
    slopes: Floats  # on the columns of `LaggedDesign.x`
    intercept: float
    component_count: int

    def compute_residuals(self, design: LaggedDesign) -> Floats:
        return design.y - design.x @ self.slopes - self.intercept


def build_lagged_design(dataset: LabeledDataset, options: RegressionOptions) -> LaggedDesign:
    lags = np.unique(options.lags)
    if not len(lags) or lags[0] < 0 or lags[-1] > MAX_LAG_STEPS:
        raise InputError(
            f"lags is {options.lags}. Give at least one, each from 0 to {MAX_LAG_STEPS:,} steps."
        )
    transform = fit_input_transform(dataset.grid, dataset.get_rows(dataset.steps), CLIP_LIMIT)
    if len(lags) * transform.input_count > MAX_DESIGN_COLUMNS and len(lags) > 1:
        raise InputError(
            f"{transform.input_count} tags at {len(lags)} lags make over {MAX_DESIGN_COLUMNS:,} terms. "
            "Give fewer of either."
        )
    window_edges = _build_window_edges(lags)
    window_sums = dataset.compute_window_sums(transform, window_edges, dataset.steps)
    x = window_sums[:, np.searchsorted(window_edges, lags), :-1].reshape(len(window_sums), -1)
    column_weights = np.tile(_compute_block_weights(dataset, options, transform), len(lags))
    return LaggedDesign(transform, lags, x, dataset.values, column_weights)


def fit_linear_model(design: LaggedDesign, method: str, component_count: int | None) -> LinearFit:
    """Fit by PLS, unless `method` is "pcr" or "mlr". A `component_count` of None is cross-validated."""
    if component_count is not None and (component_count < 1 or method == "mlr"):
        raise InputError(
            f"{method.upper()} cannot have {component_count} components. Give 1 or more, with PLS or PCR."
        )
    rows = np.c_[design.x, design.y]
    if component_count is None and method != "mlr":
        component_count = select_n_components_by_press(_compute_press(rows, design.column_weights, method))
    moments = Moments.from_rows(rows)
    components = _fit_components(moments, design.column_weights, method, component_count)
    slopes = components.rotations @ components.y_loadings[0]
    intercept = float(moments.mean[-1] - slopes @ moments.mean[:-1])
    return LinearFit(slopes, intercept, max(int(components.rank), 1))


def fit_static_structure(
    dataset: LabeledDataset, options: RegressionOptions, target_std: float
) -> tuple[RegressionStructure, LinearFit]:
    """Fit the equation, and express it as one input per lag, one feature, and one filter for the bias."""
    design = build_lagged_design(dataset, options)
    fit = fit_linear_model(design, options.method, options.components)
    if not (is_inlier := find_inliers(fit.compute_residuals(design), min_std=0.05 * target_std)).all():
        dataset = dataset.select_results(is_inlier)
        design = replace(design, x=design.x[is_inlier], y=design.y[is_inlier])
        fit = fit_linear_model(design, options.method, options.components)
    _check_mlr_rank(design, options, fit)
    slopes = fit.slopes.reshape(len(design.lags), -1)
    transform = replace(design.input_transform, projection=slopes.T / target_std)
    # Without inputs, the Gaussian process estimates only the disturbances and the noise.
    residuals = fit.compute_residuals(design)[-MAX_ARD_RESULTS:] / target_std
    interval_times = dataset.interval_times[-MAX_ARD_RESULTS:]
    ard = fit_ard(np.zeros((len(residuals), 0, 0)), np.zeros((0, 0)), interval_times, residuals)
    priors = build_priors([(BIAS_UPDATE_TUNING, ard, np.zeros(1))], concurrent_samples=1)
    return RegressionStructure(transform, _build_feature_map(design.lags, slopes), priors, ard), fit


def compare_methods(dataset: LabeledDataset, options: RegressionOptions) -> dict[str, float]:
    """Return the RMSE over held-out blocks of time, for each method that accepts the data."""
    design = build_lagged_design(dataset, options)
    varying_columns = design.x[:, ~Moments.from_rows(design.x).constant_mask]
    errors = compare(varying_columns, design.y).filter(like="rmse").iloc[:, 0]
    return {str(method): float(rmse) for method, rmse in errors.dropna().items()}


def _compute_press(rows: Floats, column_weights: Floats, method: str) -> Floats:
    """Return the PRESS over blocks of time for 1, 2, ... components. The last column of `rows` is y."""
    press = np.zeros(MAX_COMPONENTS)
    for training_indices, test_indices in iter_splits(FoldSplitter(), len(rows)):
        moments = Moments.from_rows(rows[training_indices])
        components = _fit_components(moments, column_weights, method, MAX_COMPONENTS)
        held_out = rows[test_indices] - moments.mean
        press += compute_regression_press(
            held_out, components.rotations, components.y_loadings, MAX_COMPONENTS
        )[:, 0]
    return press


def _fit_components(
    moments: Moments, column_weights: Floats, method: str, max_components: int | None
) -> LatentComponents:
    """Fit on autoscaled and weighted columns. The returned rotations apply to the unscaled ones."""
    factors = moments.scale_factors[:-1] * column_weights
    xx, xy = moments.scatter[:-1, :-1] * factors * factors[:, None], moments.scatter[:-1, -1] * factors
    fit_components = fit_pcr if method in ("pcr", "mlr") else fit_kernel_pls
    components = fit_components(xx, xy[:, None], min(max_components or len(xx), len(xx)))
    return replace(components, rotations=components.rotations * factors[:, None])


def _check_mlr_rank(design: LaggedDesign, options: RegressionOptions, fit: LinearFit) -> None:
    if options.method != "mlr":
        return
    level_codes, rank = design.input_transform.level_codes, fit.component_count
    varying_count = int((~Moments.from_rows(design.x).constant_mask).sum())
    # The indicators of a digital state sum to 1, so one of them is redundant at each lag.
    redundant_count = 0 if level_codes is None else int((level_codes == 0).sum()) * len(design.lags)
    if rank < varying_count - redundant_count or len(design.y) <= rank + 1:
        raise InputError(
            f"MLR cannot tell {varying_count} terms apart with {len(design.y)} lab results: "
            "they are too many, or collinear. Use PLS or PCR, or fewer tags and lags."
        )


def _build_window_edges(lags: Ints) -> Ints:
    """Return edges that give lag 0 and each of `lags` a window of one step."""
    return np.unique(np.r_[0, 1, lags, lags + 1])


def _build_feature_map(lags: Ints, slopes: Floats) -> FeatureMap:
    """Return a map with one feature, the sum of each input at its own lag. `slopes` is lags × terms."""
    window_edges = _build_window_edges(lags)
    selection = np.zeros((len(window_edges) - 1, len(lags) + 1))
    selection[np.searchsorted(window_edges, lags), np.arange(len(lags))] = 1
    lag_importance = np.abs(slopes).sum(1)
    return FeatureMap(
        window_edges,
        linear_projection=selection.reshape(-1, 1),
        rbf_projection=np.zeros((selection.size, 0)),
        rbf_centers=np.zeros((0, 0)),
        rbf_whitening=np.zeros((0, 0)),
        rpls_filters=np.zeros((0, len(selection), len(lags))),
        window_importance=selection[:, :-1] @ lag_importance / (lag_importance.sum() or 1),
    )


def _compute_block_weights(
    dataset: LabeledDataset, options: RegressionOptions, transform: InputTransform
) -> Floats:
    """Return term weights that give each block the same total variance. Tags in no block form one more."""
    block_by_tag = np.zeros(len(dataset.grid.tags), int)
    for block_index, (name, tags) in enumerate(options.blocks.items(), 1):
        for tag in tags:
            column = dataset.grid.find_column(tag)
            if column is None or block_by_tag[column] not in (0, block_index):
                problem = "is not among the model's tags" if column is None else "is in another block too"
                raise InputError(f"{tag!r} in the block {name!r} {problem}. Correct the block.")
            block_by_tag[column] = block_index
    block_by_term = block_by_tag[transform.tag_indices]
    varying_counts = np.bincount(block_by_term, transform.scale > 0)
    return np.asarray(1 / np.sqrt(np.maximum(varying_counts, 1))[block_by_term])
