"""Each tag's share of the prediction, its gain and delay, and the error if it fails."""

from dataclasses import replace

import numpy as np

from softsense.models.core.imputation import compute_precision
from softsense.monitor.soft_sensors.dataset import LabeledDataset
from softsense.monitor.soft_sensors.regression.model import RegressionModel, TagImportance
from softsense.monitor.soft_sensors.regression.online.disturbances import STATE_COUNT
from softsense.utils.arrays import Floats, Ints

MAX_GRADIENT_ROWS, MAX_GRADIENT_CELLS = 500, 200_000  # bound the rows at which the model is linearized


def compute_tag_importances(
    model: RegressionModel, dataset: LabeledDataset, tag_covariance: Floats, rmse: float
) -> tuple[list[TagImportance], Floats]:
    """Return the importances in descending order, and `RegressionParameters.tag_sensitivity`.

    `tag_covariance` (tags × tags) and the validation `rmse` are in raw units.
    """
    parameters, tags = model.parameters, dataset.grid.tags
    transform, window_edges = parameters.input_transform, parameters.feature_map.window_edges
    projection = np.eye(transform.input_count) if transform.projection is None else transform.projection
    steps = dataset.sample_steps(
        min(MAX_GRADIENT_ROWS, MAX_GRADIENT_CELLS // len(transform.tag_indices) + 10)
    )
    # `term_sums` and `gradient` are rows × windows × terms.
    term_sums = dataset.compute_window_sums(replace(transform, projection=None), window_edges, steps)[
        ..., :-1
    ]
    formula = parameters.feature_map.build_formula(
        model.online_state.ensemble.compute_coefficients()[STATE_COUNT:]
    )
    input_gradient = formula.compute_gradient(np.pad(term_sums @ projection, [(0, 0), (0, 0), (0, 1)]))
    gradient = parameters.target_std * input_gradient[..., :-1] @ projection.T * (transform.scale > 0)
    first_terms = np.searchsorted(transform.tag_indices, np.arange(len(tags)))  # a state has several terms

    def compute_rms_effects(changes: Floats) -> Floats:
        """Return, for each tag, the RMS change of the prediction for these `changes` of `term_sums`."""
        effects = np.add.reduceat((gradient * changes).sum(1), first_terms, 1)
        return np.asarray(np.sqrt(np.mean(effects**2, 0)))

    # A failed numeric tag is replaced by its conditional mean, so only its residual is lost. A state is not.
    residuals = term_sums.copy()
    is_numeric = transform.level_codes is None or np.isnan(transform.level_codes)
    numeric_terms = np.flatnonzero((transform.scale > 0) & is_numeric)
    scale, columns = transform.scale[numeric_terms], transform.tag_indices[numeric_terms]
    precision = compute_precision(tag_covariance[np.ix_(columns, columns)] * scale * scale[:, None])
    residuals[..., numeric_terms] = term_sums[..., numeric_terms] @ precision / precision.diagonal()
    total_effects, rmse_if_lost = (
        compute_rms_effects(term_sums),
        np.hypot(rmse, compute_rms_effects(residuals)),
    )

    step_responses = np.cumsum(gradient * np.diff(window_edges)[:, None], 1)
    gains = step_responses[:, -1].mean(0) * transform.scale
    delay_steps = _compute_half_rise_lags(np.sqrt(np.mean(step_responses**2, 0)), window_edges)
    dominant_terms = [
        first_term + np.abs(tag_gains).argmax()
        for first_term, tag_gains in zip(first_terms, np.split(gains, first_terms[1:]), strict=True)
    ]
    shares, period = total_effects / (total_effects.sum() or 1), dataset.schedule.period
    importances = [
        TagImportance(tag, float(share), float(gains[term]), int(delay_steps[term]) * period, float(error))
        for tag, term, share, error in zip(tags, dominant_terms, shares, rmse_if_lost, strict=True)
    ]
    importances.sort(key=lambda importance: -importance.share)
    return importances, total_effects * transform.scale[dominant_terms]


def _compute_half_rise_lags(step_responses: Floats, window_edges: Ints) -> Floats:
    """Interpolate the lag at which each step response reaches half of its peak.

    `step_responses` is windows × terms, and holds the responses at the end of each window.
    """
    half_peaks, terms = step_responses.max(0) / 2, np.arange(step_responses.shape[1])
    windows = np.argmax(step_responses >= half_peaks, 0)
    previous = np.where(windows > 0, step_responses[windows - 1, terms], 0)
    fractions = (half_peaks - previous) / np.maximum(step_responses[windows, terms] - previous, 1e-300)
    return np.asarray(window_edges[windows] + np.diff(window_edges)[windows] * fractions)
