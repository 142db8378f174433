"""A multivariate Gaussian, with the matrices needed for distances, residuals and imputation."""

from functools import cached_property

import numpy as np

from softsense.models.core.moments import Moments
from softsense.monitor.detection.mspc.missing_data import (
    SweptPrecision,
    compute_swept_precision,
    impute_conditional_means,
)
from softsense.utils.arrays import Bools, Floats
from softsense.utils.jit import compiled


class GaussianModel:
    """The Gaussian whose covariance is that of `moments` plus `inflation`, which must give it full rank.

    `mean` and `scale` (the standard deviations) are in the tags' units, and all else in scaled units.
    """

    def __init__(self, moments: Moments, inflation: Floats) -> None:
        covariance = moments.covariance + inflation
        self.mean = moments.mean
        self.scale = np.sqrt(covariance.diagonal())
        self.correlation = covariance / self.scale / self.scale[:, None]
        self._missing_pattern = b""

    @cached_property
    def spectrum(self) -> tuple[Floats, Floats]:
        """All eigenvalues in descending order, and their eigenvectors. The first few alone cost far less."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.correlation)
        return eigenvalues[::-1], eigenvectors[:, ::-1].copy()

    @cached_property
    def precision(self) -> Floats:
        return np.asarray(np.linalg.inv(self.correlation), float)

    @cached_property
    def conditional_std(self) -> Floats:
        """The standard deviation of each tag, given all the others."""
        return np.asarray(self.precision.diagonal() ** -0.5)

    @cached_property
    def whitening_matrix(self) -> Floats:
        """The ZCA whitening of centered, unscaled rows, which keeps each column closest to its tag."""
        eigenvalues, eigenvectors = self.spectrum
        factor = eigenvectors * eigenvalues**-0.25
        return np.asarray(factor @ factor.T / self.scale[:, None])

    @cached_property
    def residual_projection(self) -> Floats:
        """The matrix that maps a centered, unscaled row to the deviations of its tags."""
        return np.asarray(self.precision * self.conditional_std / self.scale[:, None])

    def scale_rows(self, rows: Floats) -> Floats:
        return _scale_rows(rows, self.mean, self.scale)

    def get_swept_precision(self, missing_mask: Bools) -> SweptPrecision:
        """Return the precision swept for one row's `missing_mask`. The last result is cached."""
        if (pattern := missing_mask.tobytes()) != self._missing_pattern:
            self._swept_precision = compute_swept_precision(missing_mask, self._swept_precision)
            self._missing_pattern = pattern
        return self._swept_precision

    def impute_missing(self, rows: Floats, missing_mask: Bools) -> tuple[Floats, Floats, Floats]:
        """Return the imputed rows, the reconstruction standard deviations and the precision fractions."""
        swept_precision = self.get_swept_precision(missing_mask[0])
        return impute_conditional_means(rows, missing_mask, self.mean, self.scale, swept_precision)

    @cached_property
    def _swept_precision(self) -> SweptPrecision:
        """The initial value of the cache: no tag is missing."""
        std = self.conditional_std
        return SweptPrecision(self.precision, std, np.empty(0, np.int64), self.precision[:0], std)


@compiled
def _scale_rows(rows: Floats, mean: Floats, scale: Floats) -> Floats:
    scaled_rows = np.empty(rows.shape)
    for row in range(len(rows)):
        for tag in range(len(mean)):
            scaled_rows[row, tag] = (rows[row, tag] - mean[tag]) / scale[tag]
    return scaled_rows
