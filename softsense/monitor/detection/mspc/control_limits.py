"""Joint control limits for all charts, from their statistics on held-out folds.

Statistics and limits here are multiples of each statistic's mean, with one column for each `ChartKind`.
"""

import numpy as np
from scipy.special import chdtri, fdtri

from softsense.models.limits import compute_spe_limit
from softsense.monitor.detection.exceedance import estimate_exceedance_level
from softsense.monitor.detection.mspc.statistics import EWMA_WEIGHT, ChartKind
from softsense.utils.arrays import Floats

FALSE_POSITIVE_RATE = 0.01  # the fraction of normal rows that are beyond any limit


def fit_joint_limits(held_out: Floats, fold_count: int, min_limits: Floats) -> Floats:
    """Return limits of at least `min_limits` that divide FALSE_POSITIVE_RATE about equally among charts."""
    folds = np.array_split(held_out, fold_count)
    fold_limits = np.array([_compute_joint_quantiles(fold, min_limits) for fold in folds])
    limits = clip_to_typical_fold(_compute_joint_quantiles(held_out, min_limits), fold_limits)
    return np.maximum(limits, min_limits) * _compute_margin(folds)


def clip_to_typical_fold(overall: Floats, by_fold: Floats) -> Floats:
    """Cap `overall` at twice the third largest fold, which a fault in one or two folds cannot inflate."""
    return np.asarray(np.minimum(overall, 2 * np.sort(by_fold, axis=0)[-3]))


def compute_theoretical_limits(eigenvalues: Floats, component_count: int, row_count: float) -> Floats:
    """Return the limits for Gaussian data.

    They are a lower bound: limits fitted to held-out rows alone would cancel the covariance inflation.
    """
    tag_count, alpha = len(eigenvalues), FALSE_POSITIVE_RATE / 4
    residual_eigenvalues = eigenvalues[component_count:]
    ewma_sample_count = max(row_count * EWMA_WEIGHT / 2, 10)  # the effective number of independent values
    ewma_dof = (2 - EWMA_WEIGHT) / EWMA_WEIGHT  # the degrees of freedom of an EWMA of squares
    limits = np.zeros(len(ChartKind))
    limits[ChartKind.T2] = chdtri(component_count, alpha) / component_count
    limits[ChartKind.SPE] = compute_spe_limit(residual_eigenvalues, 1 - alpha) / residual_eigenvalues.sum()
    limits[[ChartKind.MAHALANOBIS, ChartKind.INNOVATION_MEWMA]] = chdtri(tag_count, alpha) / tag_count
    limits[ChartKind.INNOVATION_VARIANCE] = chdtri(ewma_dof * tag_count, alpha) / (ewma_dof * tag_count)
    tag_alpha = alpha / tag_count  # Bonferroni correction
    limits[ChartKind.TAG_RESIDUAL] = chdtri(1, tag_alpha)
    limits[ChartKind.TAG_RESIDUAL_EWMA] = fdtri(1, 2 * ewma_sample_count, 1 - tag_alpha)
    limits[ChartKind.TAG_INNOVATION_VARIANCE] = (chdtri(ewma_dof, tag_alpha) / ewma_dof - 1) ** 2 * ewma_dof
    return limits


def _compute_joint_quantiles(held_out: Floats, min_limits: Floats) -> Floats:
    """Standardize each chart by its median and an upper quantile, and threshold their maximum."""
    row_count = len(held_out)
    median, upper = np.quantile(held_out, [0.5, np.clip(1 - 60 / row_count, 0.8, 0.997)], axis=0)
    # A chart that is nearly always 0 has a scale of 0, so its few other values would set all limits.
    scale = np.maximum(upper - median, (min_limits - 1) / 4)
    row_maxima = ((held_out - median) / scale).max(1)
    return np.asarray(median + scale * estimate_exceedance_level(row_maxima, FALSE_POSITIVE_RATE * row_count))


def _compute_margin(folds: list[Floats]) -> Floats:
    """Return the factor that widens each limit by 1.5 relative standard errors of its chart's mean."""
    fold_means = np.array([fold.mean(0) for fold in folds])
    relative_error = fold_means.std(0, ddof=1) / np.sqrt(len(folds)) / (fold_means.mean(0) + 1e-12)
    return np.asarray(1 + np.minimum(1.5 * relative_error, 0.5))
