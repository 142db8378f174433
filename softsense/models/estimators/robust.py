"""PCA and PLS that exclude gross outliers from the fit."""

from typing import Self

import numpy as np
from scipy.special import chdtri, ndtri

from softsense.models.base.estimator import ArrayLike
from softsense.models.base.latent import LatentEstimator
from softsense.models.core.linalg import GramOperator, compute_principal_axes
from softsense.models.core.splitters import FoldSplitter
from softsense.models.estimators.pca import PCA
from softsense.models.estimators.pls import PLS
from softsense.models.fitting.latent_fit import LatentFit
from softsense.models.fitting.training_data import (
    RowData,
    TrainingData,
    build_training_data,
    find_usable_rows,
)
from softsense.utils.arrays import Bools, Floats

OUTLIER_THRESHOLD = 4.5  # in robust standard deviations
OUTLIER_TAIL_PROBABILITY = 1e-5  # the equivalent threshold for T²
MAX_OUTLIER_FRACTION = 0.2  # a larger fraction of the samples is treated as an operating mode
SCREENING_COMPONENTS = 5
MAX_ITERATIONS = 5


class RobustEstimator(LatentEstimator):
    """Detects outliers by spherical PCA (Locantore and others, 1999), then fits the remaining samples."""

    _requires_rows = True

    def __init__(self, n_components: int | None = None, *, scale: bool = True) -> None:
        self.n_components = n_components
        self.scale = scale

    def fit(self, X: ArrayLike, y: ArrayLike = None) -> Self:
        """Detect outliers, and fit the model and its control limits without them.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Ignored by `RobustPCA`.

        Returns
        -------
        self
        """
        x, targets = self._validate_xy(X, y)
        row_data = build_training_data(x, targets, FoldSplitter(), keep_rows=True)
        is_usable = find_usable_rows(x, targets)
        assert isinstance(row_data, RowData)
        self._check_training_data(row_data)
        self.rows_dropped_, self.outliers_ = int((~is_usable).sum()), np.zeros(len(x), bool)
        self.outliers_[is_usable] = outlier_mask = self._find_outliers(row_data)
        return self._fit_training_data(ScreenedRowData.from_row_data(row_data, outlier_mask))

    def _fit_components(self, training_data: TrainingData, n_components: int) -> LatentFit:
        if type(training_data) is RowData:
            training_data = ScreenedRowData.from_row_data(training_data, self._find_outliers(training_data))
        return super()._fit_components(training_data, n_components)

    def _find_outliers(self, row_data: RowData) -> Bools:
        """Return a mask of the multivariate outliers in [X, Y] and of samples with outlying Y residuals."""
        n_components = (
            self._get_max_components(row_data)
            if self.n_components
            else min(SCREENING_COMPONENTS, (row_data.n_features + 1) // 2)
        )
        outlier_mask = multivariate_outliers = _find_multivariate_outliers(
            np.hstack([row_data.x, row_data.y]), n_components
        )
        for _ in range(MAX_ITERATIONS if self._target_names else 0):
            inliers = row_data.select_rows(~outlier_mask)
            fit = super()._fit_components(inliers, n_components)
            rows = row_data.compute_centred_rows(fit.mean, inliers)
            residuals = rows[:, fit.n_features :] - rows[:, : fit.n_features] @ fit.coefficients
            previous_mask = outlier_mask
            outlier_mask = multivariate_outliers | (
                np.abs(_compute_robust_z_scores(residuals)) > OUTLIER_THRESHOLD
            ).any(1)
            if (outlier_mask == previous_mask).all():
                break
        # If half of the samples are flagged, there are too few to identify outliers.
        return outlier_mask if outlier_mask.mean() < 0.5 else np.zeros(len(outlier_mask), bool)


class ScreenedRowData(RowData):
    """Rows from which the outliers have already been removed."""

    @staticmethod
    def from_row_data(row_data: RowData, outlier_mask: Bools) -> ScreenedRowData:
        return ScreenedRowData(row_data.x[~outlier_mask], row_data.y[~outlier_mask], origin=row_data.mean)


class RobustPCA(RobustEstimator, PCA):
    """PCA that excludes gross outliers, up to a fifth of the samples.

    Parameters
    ----------
    n_components, scale
        As for `PCA`.

    Attributes
    ----------
    outliers_ : ndarray of shape (n_samples,)
        The mask of the excluded training samples. The other attributes are those of `PCA`.

    References
    ----------
    Locantore and others (1999). Robust principal component analysis for functional data.

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> X, _ = reactor()
    >>> X.loc[7, "feed"] = -9999
    >>> X.index[RobustPCA(2).fit(X).outliers_].tolist()
    [7]
    """


class RobustPLS(RobustEstimator, PLS):
    """PLS that excludes gross outliers in X or Y, up to a fifth of the samples.

    Parameters
    ----------
    n_components, scale
        As for `PLS`.

    Attributes
    ----------
    outliers_ : ndarray of shape (n_samples,)
        The mask of the excluded training samples. The other attributes are those of `PLS`.

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> X, y = reactor()
    >>> y[7] = 9999
    >>> X.index[RobustPLS(2).fit(X, y).outliers_].tolist()
    [7]
    """


def _compute_robust_z_scores(columns: Floats) -> Floats:
    """Centre each column on its median, and divide it by the larger of two robust standard deviations.

    The estimate from the upper quantile of absolute deviations allows for multimodal process data.
    """
    columns = np.where(np.isnan(columns).all(0), 0.0, columns)
    quantile = np.nanquantile if np.isnan(columns).any() else np.quantile
    centred = columns - quantile(columns, 0.5, 0)
    median_deviation, upper_deviation = quantile(np.abs(centred), [0.5, 1 - MAX_OUTLIER_FRACTION], 0)
    robust_std = np.maximum(
        median_deviation / ndtri(0.75), upper_deviation / ndtri(1 - MAX_OUTLIER_FRACTION / 2)
    )
    robust_std = np.where(robust_std > 0, robust_std, np.nanstd(centred, 0))
    return np.asarray(centred / np.where(robust_std > 0, robust_std, np.inf))


def _find_multivariate_outliers(rows: Floats, n_components: int) -> Bools:
    """Return a mask of the rows whose T² or SPE under spherical PCA is extreme."""
    z_scores = _compute_robust_z_scores(rows)
    is_observed = ~np.isnan(z_scores)
    z_scores = np.where(is_observed, z_scores, 0.0)
    norms = np.linalg.norm(z_scores, axis=1, keepdims=True)
    ones = np.ones(z_scores.shape[1])
    # Projection onto the unit sphere gives every sample the same influence.
    axes = compute_principal_axes(
        GramOperator(z_scores / np.where(norms > 0, norms, 1.0), ones, ones), n_components
    )[1]
    for _ in range(0 if is_observed.all() else 10):
        z_scores = np.where(is_observed, z_scores, z_scores @ axes @ axes.T)
    scores = z_scores @ axes
    t2, spe = np.square(_compute_robust_z_scores(scores)).sum(1), np.square(z_scores - scores @ axes.T).sum(1)
    is_spe_outlier = (_compute_robust_z_scores(np.cbrt(spe)[:, None])[:, 0] > OUTLIER_THRESHOLD) & (
        spe > 1e-9 * len(ones)
    )
    outlier_mask = (t2 > chdtri(max(axes.shape[1], 1), OUTLIER_TAIL_PROBABILITY)) | is_spe_outlier
    return np.asarray(outlier_mask if outlier_mask.mean() < 0.5 else np.zeros(len(rows), bool))
