"""Identifies the linear dynamics: the inputs, the lag windows, and the relevance of each lag filter."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import svd

from softsense.monitor.soft_sensors.dataset import LabeledDataset
from softsense.monitor.soft_sensors.input_transform import InputTransform, fit_input_transform
from softsense.monitor.soft_sensors.regression.fit.ard import ArdFit, fit_ard
from softsense.utils.arrays import Bools, Floats, Ints

CLIP_LIMIT = 15.0  # in standard deviations
MAX_INPUTS, PRINCIPAL_COMPONENT_COUNT = 40, 8  # with more terms, the components are among the inputs
SAMPLE_ROW_COUNT = 600  # rows that represent the distribution of the inputs
MAX_BUFFER_CELLS = 42_000  # lags × inputs
MAX_SCALING_CELLS, MAX_RANKING_CELLS = 5_000_000, 10_000_000  # read to scale the terms, and to rank them
LOOKBACK_INTERVALS, MIN_LOOKBACK_STEPS = 6, 96
WINDOW_GROWTH = 1.35  # the ratio of consecutive window edges
GAUSSIAN_FILTER_STDS = (0.6, 1.3, 3.0)  # in windows
MAX_REFINEMENTS, MAX_SPLITS_PER_REFINEMENT = 2, 6
MIN_COST_REDUCTION = 3.0  # of the negative log posterior, for which finer windows are kept
OUTLIER_THRESHOLD = 8.0  # in robust standard deviations


@dataclass(frozen=True)
class LagModel:
    """A linear ARD fit and its data. Each input through each lag filter is one regressor."""

    window_edges: Ints
    lag_filters: Floats  # filters × windows: weights on the window sums
    window_sums: Floats  # results × inputs × windows
    interval_times: Floats
    values: Floats  # standardized
    ard: ArdFit

    @property
    def coefficients(self) -> Floats:
        """The posterior means: inputs × filters."""
        projections = np.tensordot(self.ard.dual_coefficients, self.window_sums, 1) @ self.lag_filters.T
        return np.asarray(self.ard.coefficient_variances * projections)


def fit_lag_model(
    dataset: LabeledDataset, target_mean: float, target_std: float
) -> tuple[InputTransform, LagModel]:
    """Select the inputs, fit, refit without outliers, and refine the windows while that lowers the cost."""

    def fit_windows(dataset: LabeledDataset, window_edges: Ints) -> LagModel:
        lag_filters, values = _build_lag_filters(window_edges), (dataset.values - target_mean) / target_std
        window_sums = dataset.compute_window_sums(transform, window_edges, dataset.steps)
        window_sums = np.ascontiguousarray(window_sums[..., :-1].mT)
        ard = fit_ard(window_sums, lag_filters, dataset.interval_times, values)
        return LagModel(window_edges, lag_filters, window_sums, dataset.interval_times, values, ard)

    window_edges = _build_window_edges(dataset)
    transform = _select_inputs(dataset, window_edges)
    model = fit_windows(dataset, window_edges)
    if not (is_inlier := find_inliers(model.ard.loo_residuals, min_std=0.3)).all():
        dataset = dataset.select_results(is_inlier)
        model = fit_windows(dataset, window_edges)
    for _ in range(MAX_REFINEMENTS):
        window_edges = _split_windows(model)
        if len(window_edges) == len(model.window_edges):
            break
        refined_model = fit_windows(dataset, window_edges)
        if refined_model.ard.cost > model.ard.cost - MIN_COST_REDUCTION:
            break
        model = refined_model
    return transform, model


def find_inliers(errors: Floats, min_std: float) -> Bools:
    """Mark the `errors` within `OUTLIER_THRESHOLD` times their median-based standard deviation."""
    absolute_errors = np.abs(errors)
    return absolute_errors < OUTLIER_THRESHOLD * max(float(np.median(absolute_errors)) / 0.675, min_std)


def _split_windows(model: LagModel) -> Ints:
    """Return edges that bisect the wide windows of largest gain, which may hide a sharp dead time."""
    edges = model.window_edges
    squared_gains = ((model.coefficients @ model.lag_filters * np.diff(edges)) ** 2).sum(0)
    for _ in range(MAX_SPLITS_PER_REFINEMENT):
        priorities = squared_gains * (np.diff(edges) - 1)
        if priorities.max() <= 0.01 * squared_gains.sum():
            break
        window = int(priorities.argmax())
        edges = np.insert(edges, window + 1, (edges[window] + edges[window + 1]) // 2)
        squared_gains[window] /= 2
        squared_gains = np.insert(squared_gains, window, squared_gains[window])
    return edges


def _build_window_edges(dataset: LabeledDataset) -> Ints:
    """Return geometrically spaced edges, since a response with a longer delay is also more dispersed."""
    schedule = dataset.schedule
    lookback = max(LOOKBACK_INTERVALS * schedule.interval // schedule.period, MIN_LOOKBACK_STEPS)
    max_lag = MAX_BUFFER_CELLS // (min(len(dataset.grid.tags), MAX_INPUTS) + 1)
    edges = [0, 1]
    while edges[-1] < min(lookback, len(dataset.running_steps) // 8, max_lag):
        edges.append(min(max(edges[-1] + 1, round(edges[-1] * WINDOW_GROWTH)), max_lag))
    return np.array(edges)


def _build_lag_filters(window_edges: Ints) -> Floats:
    """Return filters × windows, of unit gain: the identity, Gaussians at each delay, first-order lags."""
    windows = np.arange(len(window_edges) - 1)
    gaussians = [np.exp(-0.5 * ((windows - windows[1:, None]) / std) ** 2) for std in GAUSSIAN_FILTER_STDS]
    time_constants = 2 * 3.0 ** np.arange(8)
    first_order = -np.diff(
        np.exp(-window_edges / time_constants[time_constants < window_edges[-1] / 2, None])
    )
    filters = np.vstack([windows == 0, *gaussians, first_order])
    return np.asarray(filters / filters.sum(1, keepdims=True) / np.diff(window_edges))


def _select_inputs(dataset: LabeledDataset, window_edges: Ints) -> InputTransform:
    """Keep all terms, or beyond `MAX_INPUTS` the most predictive ones and a few principal components."""
    max_rows = max(MAX_SCALING_CELLS // len(dataset.grid.tags), SAMPLE_ROW_COUNT)
    rows = dataset.get_rows(dataset.sample_steps(max_rows))
    transform = fit_input_transform(dataset.grid, rows, CLIP_LIMIT)
    if transform.input_count <= MAX_INPUTS:
        return transform
    sample = transform.transform(rows[:: -(-len(rows) // SAMPLE_ROW_COUNT)])
    _, singular_values, axes = svd(sample, full_matrices=False)
    score_stds = singular_values[:PRINCIPAL_COMPONENT_COUNT] / np.sqrt(len(sample))
    components = axes[:PRINCIPAL_COMPONENT_COUNT].T / np.maximum(score_stds, 1)

    lag_filters = _build_lag_filters(window_edges)
    dataset = dataset.sample_results(
        max(MAX_RANKING_CELLS // (len(lag_filters) * transform.input_count), 100)
    )
    filtered_terms = (
        lag_filters @ dataset.compute_window_sums(transform, window_edges, dataset.steps)[..., :-1]
    )
    selected = _select_terms(filtered_terms, dataset.values, MAX_INPUTS - PRINCIPAL_COMPONENT_COUNT)
    selection = np.arange(transform.input_count)[:, None] == selected
    return replace(transform, projection=np.c_[selection, components])


def _select_terms(filtered_terms: Floats, values: Floats, selected_count: int) -> Ints:
    """Return term indices: up to half by orthogonal matching pursuit, and the others by correlation.

    `filtered_terms` is results × filters × terms.
    """
    term_count = filtered_terms.shape[2]
    # Quasi-differencing suppresses the spurious correlation between any two slow series.
    x, y = (series[1:] - 0.5 * series[:-1] for series in (filtered_terms.reshape(len(values), -1), values))
    x -= x.mean(0)
    x /= np.maximum(np.sqrt(np.einsum("ij,ij->j", x, x)), 1e-9)
    residuals = y = y - y.mean()
    columns: list[int] = []
    for _ in range(min(selected_count // 2, len(y) // 3)):
        columns.append(int(np.abs(residuals @ x).argmax()))
        residuals = y - x[:, columns] @ np.linalg.lstsq(x[:, columns], y)[0]
    by_correlation = np.argsort(-np.abs(y @ x).reshape(-1, term_count).max(0), kind="stable")
    by_pursuit = [column % term_count for column in columns]
    return np.sort(list(dict.fromkeys(by_pursuit + by_correlation.tolist()))[:selected_count])
