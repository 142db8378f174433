"""Linear discriminant analysis from the moments of each class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from softsense.errors import InputError
from softsense.models.core.linalg import RANK_TOLERANCE, compute_principal_axes, compute_sign_flips
from softsense.models.core.moments import Moments, is_constant
from softsense.utils.arrays import Floats, Ints

MIN_SHRINKAGE = 1e-6  # lower bound of the estimate; keeps duplicated columns invertible
MIN_WITHIN_CLASS_STD_RATIO = 1e-4  # relative to the standard deviation between the classes


@dataclass(frozen=True)
class Discriminant:
    """Fisher's discriminant directions, scaled so that the scores have unit covariance within each class."""

    centre: Floats
    directions: Floats  # (n_features, n_components)
    class_means: Floats  # (n_classes, n_components), in score space
    priors: Floats
    f_statistics: Floats  # (n_components,)
    shrinkage: float

    def compute_scores(self, rows: Floats) -> Floats:
        return (rows - self.centre) @ self.directions

    def compute_squared_distances(self, scores: Floats) -> Floats:
        """Return the squared Mahalanobis distance to each class mean, of shape (n_samples, n_classes)."""
        return np.asarray(np.square(scores[:, None, :] - self.class_means).sum(2))

    def compute_logits(self, scores: Floats) -> Floats:
        """Return the log posteriors up to a constant in each row, of shape (n_samples, n_classes)."""
        with np.errstate(divide="ignore"):
            return np.asarray(
                scores @ self.class_means.T + (np.log(self.priors) - np.square(self.class_means).sum(1) / 2)
            )

    def compute_posteriors(self, scores: Floats) -> Floats:
        return compute_softmax(self.compute_logits(scores))


def compute_softmax(logits: Floats) -> Floats:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(odds / odds.sum(-1, keepdims=True))


def fit_discriminant(
    class_moments: Sequence[Moments], shrinkage: float | None = None, priors: Floats | None = None
) -> Discriminant:
    """Fit LDA from the moments of each class.

    `shrinkage`, from 0 to 1, shrinks the pooled correlations towards zero; None estimates it.
    `priors` default to the class proportions.
    """
    class_counts = np.array([moments.weight for moments in class_moments])
    class_means = np.array([moments.mean for moments in class_moments])
    degrees_of_freedom = max(class_counts.sum() - np.count_nonzero(class_counts), 1.0)
    pooled_covariance = sum((moments.scatter for moments in class_moments), np.zeros(())) / degrees_of_freedom
    scale_factors = _compute_within_class_scale_factors(
        class_counts, class_means, pooled_covariance.diagonal()
    )
    correlation = pooled_covariance * scale_factors * scale_factors[:, None]
    applied_shrinkage = (
        _estimate_shrinkage(correlation, scale_factors, degrees_of_freedom)
        if shrinkage is None
        else shrinkage
    )
    shrunk_correlation = (1 - applied_shrinkage) * correlation + np.diag(
        np.where(scale_factors > 0, applied_shrinkage, 1.0)
    )
    try:
        cholesky = cho_factor(shrunk_correlation, check_finite=False)
        if cholesky[0].diagonal().min() ** 2 < RANK_TOLERANCE:
            raise _create_singular_covariance_error()
    except np.linalg.LinAlgError:
        raise _create_singular_covariance_error() from None
    return _build_discriminant(
        class_counts,
        class_means,
        priors,
        scale_factors,
        applied_shrinkage,
        lambda offsets: cho_solve(cholesky, offsets),
    )


def fit_discriminant_from_rows(
    rows: Floats, class_indices: Ints, shrinkage: float | None = None, priors: Floats | None = None
) -> Discriminant:
    """Fit LDA as `fit_discriminant` does, without forming the covariance matrix if the data are wide.

    Every value from 0 to the maximum of `class_indices` must occur.
    """
    rows_by_class = [
        np.flatnonzero(class_indices == class_index) for class_index in range(class_indices.max() + 1)
    ]
    if len(rows) > rows.shape[1]:
        no_targets = rows[:, :0]
        return fit_discriminant(
            [Moments.from_xy(rows[row_indices], no_targets[row_indices]) for row_indices in rows_by_class],
            shrinkage,
            priors,
        )
    class_counts = np.bincount(class_indices).astype(float)
    degrees_of_freedom = max(len(rows) - len(rows_by_class), 1)
    class_means = (class_indices == np.arange(len(rows_by_class))[:, None]) @ rows / class_counts[:, None]
    residuals = class_means[class_indices]
    np.subtract(rows, residuals, out=residuals)
    scale_factors = _compute_within_class_scale_factors(
        class_counts, class_means, np.einsum("nk,nk->k", residuals, residuals) / degrees_of_freedom
    )
    residuals *= scale_factors / np.sqrt(degrees_of_freedom)
    gram = residuals @ residuals.T
    applied_shrinkage = (
        _estimate_shrinkage(gram, scale_factors, degrees_of_freedom) if shrinkage is None else shrinkage
    )
    if applied_shrinkage == 0:
        raise _create_singular_covariance_error()

    def solve_covariance(offsets: Floats) -> Floats:  # by the Woodbury identity
        dual_coefficients = np.linalg.solve(
            (1 - applied_shrinkage) * gram + applied_shrinkage * np.eye(len(gram)), residuals @ offsets
        )
        return np.asarray(
            (offsets - (1 - applied_shrinkage) * residuals.T @ dual_coefficients) / applied_shrinkage
        )

    return _build_discriminant(
        class_counts, class_means, priors, scale_factors, applied_shrinkage, solve_covariance
    )


def _create_singular_covariance_error() -> InputError:
    return InputError(
        "The covariance within the classes is singular: the rows are too few, or columns are collinear or "
        "constant within each class. Use shrinkage=None."
    )


def _compute_within_class_scale_factors(
    class_counts: Floats, class_means: Floats, within_variances: Floats
) -> Floats:
    """Return the reciprocal within-class standard deviations, with 0 for constant columns."""
    centre = class_counts @ class_means / class_counts.sum()
    between_variances = class_counts @ np.square(class_means - centre) / class_counts.sum()
    within_variances = np.maximum(within_variances, 0)
    std = np.sqrt(np.maximum(within_variances, MIN_WITHIN_CLASS_STD_RATIO**2 * between_variances))
    return 1 / np.where(is_constant(centre, np.sqrt(within_variances + between_variances)), np.inf, std)


def _estimate_shrinkage(gram: Floats, scale_factors: Floats, degrees_of_freedom: float) -> float:
    """Return the oracle approximating shrinkage (Chen and others, 2010).

    `gram` is the pooled correlation matrix, or any matrix with the same nonzero eigenvalues.
    """
    n_features = max(np.count_nonzero(scale_factors), 1)
    trace = gram.trace()
    squared_norm = np.square(gram).sum()
    denominator = (degrees_of_freedom + 1) * (squared_norm - trace**2 / n_features)
    return (
        float(np.clip((squared_norm + trace**2) / denominator, MIN_SHRINKAGE, 1)) if denominator > 0 else 1.0
    )


def _build_discriminant(
    class_counts: Floats,
    class_means: Floats,
    priors: Floats | None,
    scale_factors: Floats,
    shrinkage: float,
    solve_covariance: Callable[[Floats], Floats],
) -> Discriminant:
    """Solve Fisher's eigenproblem. `solve_covariance` applies the inverse shrunk correlation matrix."""
    priors = class_counts / class_counts.sum() if priors is None else priors
    centre = priors @ class_means
    offsets = ((class_means - centre) * scale_factors).T
    weighted_offsets = offsets * np.sqrt(priors)
    solved_offsets = solve_covariance(weighted_offsets)
    eigenvalues, eigenvectors = compute_principal_axes(
        weighted_offsets.T @ solved_offsets, len(class_counts) - 1
    )
    directions = solved_offsets @ (eigenvectors / np.sqrt(eigenvalues))
    directions *= compute_sign_flips(directions)
    f_statistics = eigenvalues * class_counts.sum() / max(int(np.count_nonzero(class_counts)) - 1, 1)
    return Discriminant(
        centre, directions * scale_factors[:, None], offsets.T @ directions, priors, f_statistics, shrinkage
    )
