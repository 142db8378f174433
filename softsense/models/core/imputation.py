"""Imputation of missing values by their conditional means under a multivariate Gaussian model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from softsense.models.core.component_selection import compute_noise_variances
from softsense.models.core.linalg import GramOperator, compute_principal_axes
from softsense.models.core.moments import compute_scale_factors, is_constant
from softsense.utils.arrays import Bools, Floats, Ints

PRECISION_RIDGE = 1e-10  # relative to each variance; keeps duplicated columns invertible
CORRELATION_RIDGE = 1e-6
MIN_SAMPLES_PER_FEATURE = 3  # with fewer, probabilistic PCA replaces the full covariance matrix
MAX_PPCA_COMPONENTS = 20
# EM subsamples to this or to MAX_EM_SAMPLES_PER_FEATURE * n_features, whichever is larger.
MAX_EM_SAMPLES = 5000
MAX_EM_SAMPLES_PER_FEATURE = 40
MAX_ITERATIONS = 30
CONVERGENCE_TOLERANCE = 3e-3  # RMS change of the imputed cells per iteration, in standard deviations
MAX_GROUP_CELLS = 1_000_000


def compute_precision(covariance: Floats) -> Floats:
    """Return the inverse of `covariance`, regularized to exist for constant or duplicated columns."""
    std = np.sqrt(np.maximum(covariance.diagonal(), 0))
    std[std == 0] = 1
    scale = std * std[:, None]
    return np.asarray(np.linalg.inv(covariance / scale + PRECISION_RIDGE * np.eye(len(scale))) / scale)


def compute_conditional_gaussian(precision: Floats, missing_mask: Bools) -> tuple[Floats, Floats]:
    """Return the regression coefficients and conditional covariance of missing columns given the others.

    For centred rows, `rows[:, ~missing_mask] @ coefficients` is the conditional mean of
    `rows[:, missing_mask]`.

    Examples
    --------
    >>> precision = compute_precision(np.array([[1, 0.8], [0.8, 1]]))
    >>> compute_conditional_gaussian(precision, np.array([False, True]))
    (array([[0.8]]), array([[0.36]]))
    """
    missing_precision = precision[missing_mask]
    conditional_covariance = np.asarray(np.linalg.inv(missing_precision[:, missing_mask]))
    return -missing_precision[:, ~missing_mask].T @ conditional_covariance, conditional_covariance


def group_rows_by_missing_pattern(missing_mask: Bools) -> list[tuple[Bools, np.ndarray]]:
    """Return each distinct row of `missing_mask` that has a missing value, with the indices of its rows."""
    groups: dict[bytes, list[int]] = {}
    for row_index in np.flatnonzero(missing_mask.any(1)).tolist():
        groups.setdefault(missing_mask[row_index].tobytes(), []).append(row_index)
    return [(missing_mask[row_indices[0]], np.array(row_indices)) for row_indices in groups.values()]


@dataclass(frozen=True)
class MissingRowGroup:
    """Rows with the same number of missing values, whose linear systems are solved as one stack."""

    row_indices: Ints
    # (n_patterns, n_missing) column indices. Consecutive rows with the same missing columns, as in an outage,
    # share one pattern.
    patterns: Ints
    pattern_indices: Ints  # for each row, an index into `patterns`

    @cached_property
    def cell_indices(self) -> tuple[Ints, Ints]:
        return self.row_indices[:, None], self.patterns[self.pattern_indices]


def group_rows_by_missing_count(missing_mask: Bools) -> list[MissingRowGroup]:
    """Group the incomplete rows. `MAX_GROUP_CELLS` bounds the working memory of each group."""
    n_features = missing_mask.shape[1]
    missing_counts, groups = np.count_nonzero(missing_mask, 1), []
    for n_missing in np.unique(missing_counts[missing_counts > 0]).tolist():
        matching_rows = np.flatnonzero(missing_counts == n_missing)
        max_group_size = 1 + MAX_GROUP_CELLS // max(n_missing**2, MAX_PPCA_COMPONENTS**2, n_features)
        for start in range(0, len(matching_rows), max_group_size):
            row_indices = matching_rows[start : start + max_group_size]
            column_indices = (
                np.flatnonzero(missing_mask[row_indices]).reshape(len(row_indices), n_missing) % n_features
            )
            is_new_pattern = np.append(True, (column_indices[1:] != column_indices[:-1]).any(1))
            groups.append(
                MissingRowGroup(row_indices, column_indices[is_new_pattern], is_new_pattern.cumsum() - 1)
            )
    return groups


@dataclass(frozen=True)
class GaussianImputer(ABC):
    """A Gaussian model of the columns that replaces missing values with their conditional means."""

    mean: Floats
    std: Floats  # 1 for a constant column

    def impute_rows(self, rows: Floats, origin: Floats | float = 0.0) -> Floats:
        """Return a copy of `rows` with non-finite values imputed. Both are relative to `origin`."""
        missing_mask, mean = ~np.isfinite(rows), self.mean - origin
        is_incomplete = missing_mask.any(1)
        incomplete_mask, scaled_rows = missing_mask[is_incomplete], (rows[is_incomplete] - mean) / self.std
        self.impute_inplace(scaled_rows, group_rows_by_missing_count(incomplete_mask))
        column_indices, imputed_rows = np.flatnonzero(incomplete_mask) % len(mean), rows.copy()
        imputed_rows[missing_mask] = (
            mean[column_indices] + scaled_rows[incomplete_mask] * self.std[column_indices]
        )
        return imputed_rows

    def impute_inplace(
        self, scaled_rows: Floats, groups: list[MissingRowGroup], scatter_correction: Floats | None = None
    ) -> None:
        """Impute the cells of `groups` in the standardized `scaled_rows`.

        `FullCovarianceImputer` adds the conditional covariances to `scatter_correction`, as EM's E-step
        requires.
        """
        for group in groups:
            scaled_rows[group.cell_indices] = 0
        projections = self._project_observed(scaled_rows)
        for group in groups:
            scaled_rows[group.cell_indices] = self._compute_conditional_means(
                projections, group, scatter_correction
            )

    @abstractmethod
    def _project_observed(self, scaled_rows: Floats) -> Floats:
        """Return the linear statistics of zero-filled rows on which the conditional means depend."""

    @abstractmethod
    def _compute_conditional_means(
        self, projections: Floats, group: MissingRowGroup, scatter_correction: Floats | None
    ) -> Floats:
        """Return the standardized estimates, of shape (n_samples, n_missing)."""

    @abstractmethod
    def compute_conditional_covariance(self, patterns: Ints, directions: Floats) -> tuple[Floats, Floats]:
        """Return diag(C) and `C @ directions` for each pattern.

        C is the covariance of the pattern's standardized missing cells given the observed ones.
        """


@dataclass(frozen=True)
class FullCovarianceImputer(GaussianImputer):
    """An imputer with an unrestricted correlation matrix, whose inverse is `precision`."""

    precision: Floats

    def _project_observed(self, scaled_rows: Floats) -> Floats:
        return scaled_rows @ self.precision

    def _compute_conditional_means(
        self, projections: Floats, group: MissingRowGroup, scatter_correction: Floats | None
    ) -> Floats:
        submatrix_indices = self._compute_submatrix_indices(group.patterns)
        covariances = np.linalg.inv(self.precision.take(submatrix_indices))
        if scatter_correction is not None:
            pattern_counts = np.bincount(group.pattern_indices)[:, None, None]
            np.add.at(
                scatter_correction.ravel(), submatrix_indices.ravel(), (covariances * pattern_counts).ravel()
            )
        return np.asarray(
            -np.einsum("nij,nj->ni", covariances[group.pattern_indices], projections[group.cell_indices])
        )

    def compute_conditional_covariance(self, patterns: Ints, directions: Floats) -> tuple[Floats, Floats]:
        covariances = np.asarray(
            np.linalg.inv(self.precision.take(self._compute_submatrix_indices(patterns)))
        )
        return covariances.diagonal(0, 1, 2), covariances @ directions

    def _compute_submatrix_indices(self, patterns: Ints) -> Ints:
        """Return the indices of each pattern's submatrix in a flattened (n_features, n_features) matrix."""
        return patterns[:, :, None] * len(self.mean) + patterns[:, None, :]


@dataclass(frozen=True)
class PpcaImputer(GaussianImputer):
    """Probabilistic PCA (Tipping and Bishop, 1999), for too few samples to estimate a full covariance."""

    loadings: Floats
    noise_variance: float

    def _project_observed(self, scaled_rows: Floats) -> Floats:
        return scaled_rows @ self.loadings

    def _compute_conditional_means(
        self, projections: Floats, group: MissingRowGroup, scatter_correction: Floats | None
    ) -> Floats:
        missing_loadings = self.loadings[group.patterns]
        scores = np.linalg.solve(
            self._compute_observed_gram(missing_loadings)[group.pattern_indices],
            projections[group.row_indices, :, None],
        )
        return np.asarray((missing_loadings[group.pattern_indices] @ scores)[..., 0])

    def compute_conditional_covariance(self, patterns: Ints, directions: Floats) -> tuple[Floats, Floats]:
        missing_loadings = self.loadings[patterns]
        gain = missing_loadings @ np.linalg.inv(self._compute_observed_gram(missing_loadings))
        diagonal = 1 + np.vecdot(gain, missing_loadings)
        product = directions + gain @ (missing_loadings.mT @ directions)
        return self.noise_variance * diagonal, self.noise_variance * product

    def _compute_observed_gram(self, missing_loadings: Floats) -> Floats:
        """Return WᵀW + σ²I over the observed rows of the loadings W, for each pattern."""
        return self._regularized_gram - missing_loadings.mT @ missing_loadings

    @cached_property
    def _regularized_gram(self) -> Floats:
        return np.diag(np.square(self.loadings).sum(0) + self.noise_variance)


def fit_imputer(
    mean: Floats, centred_rows: Floats, n_samples: float, scatter_correction: Floats | None = None
) -> GaussianImputer:
    """Fit an imputer to `n_samples` complete rows, or to any `centred_rows` with the same scatter matrix."""
    degrees_of_freedom = max(n_samples - 1, 1)
    if n_samples >= MIN_SAMPLES_PER_FEATURE * len(mean):
        covariance = (
            centred_rows.T @ centred_rows + (0.0 if scatter_correction is None else scatter_correction)
        ) / degrees_of_freedom
        scale_factors = compute_scale_factors(mean, np.sqrt(covariance.diagonal()))
        correlation = covariance * scale_factors * scale_factors[:, None]
        np.fill_diagonal(correlation, 1 + CORRELATION_RIDGE)
        return FullCovarianceImputer(
            mean, _invert_scale_factors(scale_factors), np.asarray(np.linalg.inv(correlation))
        )
    scale_factors = compute_scale_factors(
        mean, np.sqrt(np.einsum("nk,nk->k", centred_rows, centred_rows) / degrees_of_freedom)
    )
    column_variances = (scale_factors > 0).astype(float)
    n_components = int(np.clip(n_samples // MIN_SAMPLES_PER_FEATURE, 1, MAX_PPCA_COMPONENTS))
    variances, axes = compute_principal_axes(
        GramOperator(centred_rows, scale_factors / np.sqrt(degrees_of_freedom), column_variances),
        n_components,
    )
    noise_variance = max(
        float(compute_noise_variances(column_variances, variances)[-1]) if len(variances) else 1.0,
        CORRELATION_RIDGE,
    )
    return PpcaImputer(
        mean,
        _invert_scale_factors(scale_factors),
        axes * np.sqrt(np.maximum(variances - noise_variance, 0)),
        noise_variance,
    )


def fit_imputer_by_em(centred_rows: Floats, centre: Floats) -> GaussianImputer:
    """Fit an imputer by expectation-maximization, starting from the column means.

    `centred_rows` are relative to `centre`, with NaN for missing values.
    """
    stride = 1 + len(centred_rows) // max(MAX_EM_SAMPLES, MAX_EM_SAMPLES_PER_FEATURE * len(centre))
    rows = centred_rows[::stride]
    missing_mask = np.isnan(rows)
    mean = np.nansum(rows, 0) / np.maximum((~missing_mask).sum(0), 1)
    rows, mean = np.where(missing_mask, 0.0, rows - mean), centre + mean
    # Constant columns keep their mean.
    missing_mask &= ~is_constant(mean, np.sqrt(np.einsum("nk,nk->k", rows, rows) / len(rows)))
    imputer = fit_imputer(mean, rows, len(rows))
    groups = group_rows_by_missing_count(missing_mask)
    cell_indices = np.flatnonzero(missing_mask)
    column_indices = cell_indices % len(mean)
    for _ in range(MAX_ITERATIONS if groups else 0):
        scatter_correction = (
            np.zeros((len(mean), len(mean))) if isinstance(imputer, FullCovarianceImputer) else None
        )
        scaled_rows = rows / imputer.std
        previous_estimates = scaled_rows.take(cell_indices)
        imputer.impute_inplace(scaled_rows, groups, scatter_correction)
        estimates = scaled_rows.take(cell_indices)
        if np.mean(np.square(estimates - previous_estimates)) < CONVERGENCE_TOLERANCE**2:
            break
        rows.put(cell_indices, estimates * imputer.std[column_indices])
        if scatter_correction is not None:
            scatter_correction *= np.outer(imputer.std, imputer.std)
        mean_shift = rows.mean(0)
        rows -= mean_shift
        imputer = fit_imputer(imputer.mean + mean_shift, rows, len(rows), scatter_correction)
    return imputer


def _invert_scale_factors(scale_factors: Floats) -> Floats:
    return 1 / np.where(scale_factors > 0, scale_factors, 1.0)
