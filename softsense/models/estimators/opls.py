"""Orthogonal projections to latent structures (OPLS)."""

from dataclasses import replace

import numpy as np
from scipy.linalg import null_space

from softsense.models.base.estimator import ArrayLike
from softsense.models.core.linalg import compute_sign_flips
from softsense.models.core.pls_kernel import fit_kernel_pls
from softsense.models.estimators.pls import PLS
from softsense.models.fitting.cross_validation import FoldFits
from softsense.models.fitting.latent_fit import LatentFit
from softsense.models.fitting.training_data import TrainingData
from softsense.utils.arrays import Floats


class OPLS(PLS):
    """PLS, rotated so that only the first `n_predictive_` scores correlate with Y.

    Predictions, T² and SPE equal those of `PLS` with the same `n_components`.

    Parameters
    ----------
    n_components : int or None, default=None
        The number of predictive and orthogonal components together. None selects it by cross-validation.
    scale : bool, default=True
        As for `PLS`.

    Attributes
    ----------
    n_predictive_ : int
        The number of predictive components. The other attributes are those of `PLS`.

    References
    ----------
    Trygg and Wold (2002). Orthogonal projections to latent structures (O-PLS).

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> model = OPLS(2).fit(*reactor())
    >>> model.n_predictive_, float(model.r2y_[2].round(9))
    (1, 0.0)
    """

    def __init__(self, n_components: int | None = None, *, scale: bool = True) -> None:
        self.n_components = n_components
        self.scale = scale

    def corrected(self, X: ArrayLike) -> Floats:
        """Remove the variation that is orthogonal to Y.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            In the units of X.
        """
        x = self._validate_new_inputs(X)
        orthogonal_scores = self._compute_scores(x) * (
            np.arange(self._fit.n_components) >= self.n_predictive_
        )
        return x - (self.inverse_transform(orthogonal_scores) - self._fit.mean[: self._fit.n_features])

    def _finalize_fit(self, fit: LatentFit, training_data: TrainingData) -> LatentFit:
        xx, xy = training_data.imputed.compute_covariances(fit.scale_factors)
        weights = fit.components.weights
        left_vectors, singular_values, _ = np.linalg.svd(weights.T @ xy, full_matrices=False)
        predictive_basis = left_vectors[:, singular_values > 1e-8 * singular_values[0]]
        self.n_predictive_ = n_predictive = predictive_basis.shape[1]
        # Choose the basis of the orthogonal subspace that follows the order of the later PLS weights.
        orthogonal_basis = null_space(predictive_basis.T)
        orthogonal_basis = orthogonal_basis @ np.linalg.qr(orthogonal_basis[n_predictive:].T)[0]
        rotated_weights = weights @ np.hstack([orthogonal_basis, predictive_basis])
        components = fit_kernel_pls(
            xx,
            xy,
            fit.n_components,
            lambda _, previous_weights, __: rotated_weights[:, len(previous_weights)],
        )
        components = components.select_components(np.roll(np.arange(fit.n_components), n_predictive))
        signs = np.where(
            np.arange(fit.n_components) < n_predictive,
            compute_sign_flips(components.y_loadings),
            compute_sign_flips(components.loadings),
        )
        return replace(fit, components=components.apply_signs(signs))

    def _build_comparable_fits(self, fold_fits: FoldFits, n_components: int) -> list[LatentFit]:
        training_sets = (train for train, _ in fold_fits.training_data.iter_splits())
        return [
            OPLS()._finalize_fit(fit.truncate_components(n_components), train)
            for fit, train in zip(fold_fits.fits, training_sets, strict=True)
        ]
