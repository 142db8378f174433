"""Estimates the covariance that a short or coarsely quantized training history understates."""

from functools import reduce
from operator import add

import numpy as np
from scipy.linalg import eigh, inv

from softsense.models.core.linalg import compute_principal_axes
from softsense.models.core.moments import Moments
from softsense.utils.arrays import Floats

RIDGE_FRACTIONS = np.geomspace(2e-4, 2, 25)  # of each column's variance
LARGE_TAG_COUNT = 500  # from this count on, fewer folds and refinements are used, to save factorizations
REFINEMENT_COUNT = 3
SEGMENTS_PER_FOLD = 4  # whose means are tested for a random walk


def select_ridge_variances(folds: list[Moments], variance_floor: Floats) -> Floats:
    """Return `variance_floor` plus the ridge that maximizes the Gaussian likelihood of held-out folds."""
    total = reduce(add, folds)
    variances = total.std**2 + variance_floor
    losses, scale_products = np.zeros(len(RIDGE_FRACTIONS)), np.sqrt(variances * variances[:, None])
    for fold in folds[:: 1 if len(variances) < LARGE_TAG_COUNT else 3]:
        training = total - fold
        # Single precision takes half the time, and is accurate enough for so coarse a grid.
        covariance = ((training.covariance + np.diag(variance_floor)) / scale_products).astype(np.float32)
        scatter = (fold.compute_scatter_about(training.mean) / scale_products).astype(np.float32)
        eigenvalues, eigenvectors = eigh(covariance, driver="evd")
        held_out_squares = np.vecdot(eigenvectors.T @ scatter, eigenvectors.T)
        ridged_eigenvalues = np.maximum(eigenvalues, 0) + RIDGE_FRACTIONS[:, None]
        losses += (fold.weight * np.log(ridged_eigenvalues) + held_out_squares / ridged_eigenvalues).sum(1)
    return np.asarray(variance_floor + RIDGE_FRACTIONS[losses.argmin()] * variances)


def estimate_random_walk_covariance(
    folds: list[Moments],
    segment_means: Floats,
    variance_floor: Floats,
    component_count: int,
    horizon_rows: float,
) -> Floats:
    """Return the covariance that random walks accumulate in `horizon_rows`, the lag of adaptation.

    `segment_means` has the shape (len(folds), SEGMENTS_PER_FOLD, tag_count). A series whose segment means are
    autocorrelated has not yet shown its range. That is tested for each tag's residual, then for the principal
    components.
    """
    total = reduce(add, folds)
    horizon_segments = horizon_rows * len(folds) * SEGMENTS_PER_FOLD / total.weight
    tag_variances = _estimate_tag_random_walks(folds, segment_means, variance_floor, horizon_segments)
    scale = np.sqrt(total.covariance.diagonal() + variance_floor + tag_variances)
    correlation = (total.covariance + np.diag(variance_floor + tag_variances)) / scale / scale[:, None]
    component_variances, loadings = compute_principal_axes(correlation, component_count)
    component_std = np.sqrt(component_variances)
    scores = (segment_means - total.mean) / scale @ loadings / component_std
    rotation = np.linalg.svd(scores.reshape(-1, len(component_std)))[2].T  # separates slow from fast factors
    factor_loadings = (loadings * component_std * scale[:, None]) @ rotation
    factor_variances = _predict_random_walk_variance(scores @ rotation, horizon_segments)
    return np.asarray(np.diag(tag_variances) + (factor_loadings * factor_variances) @ factor_loadings.T)


def _estimate_tag_random_walks(
    folds: list[Moments], segment_means: Floats, variance_floor: Floats, horizon_segments: float
) -> Floats:
    """Return the random-walk variance of each tag's residual from its conditional mean."""
    total = reduce(add, folds)
    scale = np.sqrt(total.std**2 + variance_floor)

    def compute_residuals(centered: Floats, covariance: Floats, added_variances: Floats) -> Floats:
        inflated = covariance + np.diag(variance_floor + added_variances)
        precision = inv(inflated / scale / scale[:, None], assume_a="pos")
        return np.asarray(centered / scale @ precision / precision.diagonal() * scale)

    # Independent random walks are spuriously correlated over a whole history. So start from the within-fold
    # covariance, then refine with the tags that were found to be random walks downweighted as predictors.
    within_covariance = np.sum([fold.scatter for fold in folds], axis=0) / total.weight
    residuals = compute_residuals(segment_means - total.mean, within_covariance, np.zeros_like(scale))
    variances = _predict_random_walk_variance(residuals, horizon_segments)
    for _ in range(REFINEMENT_COUNT if len(scale) < LARGE_TAG_COUNT else 1):
        training_moments = (total - fold for fold in folds)
        fold_residuals = [
            compute_residuals(means - training.mean, training.covariance, variances)
            for means, training in zip(segment_means, training_moments, strict=True)
        ]
        refined_variances = _predict_random_walk_variance(np.array(fold_residuals), horizon_segments)
        variances = np.minimum(variances, refined_variances)
    return variances


def _predict_random_walk_variance(segment_means: Floats, horizon_segments: float) -> Floats:
    """Return each column's variance plus its growth over the horizon if it is a random walk, else 0.

    The result is phased in between lag-1 autocorrelations of 0.4 and 0.75.
    """
    variance = np.mean(segment_means**2, axis=(0, 1))
    step_variance = np.mean(np.diff(segment_means, axis=1) ** 2, axis=(0, 1))
    autocorrelation = 1 - step_variance / (2 * variance + 1e-300)
    weight = np.clip((autocorrelation - 0.4) / 0.35, 0, 1) ** 2
    # Averaging over a segment removes a third of a random walk's step variance, hence 1.5.
    return np.asarray(weight * (1.5 * step_variance * horizon_segments + variance))
