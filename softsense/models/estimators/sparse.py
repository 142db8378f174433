"""Feature selection by sparse PLS or by VIP."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from sklearn.base import clone
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted

from softsense.models.base.estimator import ArrayLike, LabelledArray, TabularEstimator, validate_integer
from softsense.models.base.latent import LatentEstimator
from softsense.models.core.linalg import GramOperator, compute_dominant_direction
from softsense.models.core.pls_kernel import LatentComponents, fit_kernel_pls
from softsense.models.estimators.pls import PLS
from softsense.utils.arrays import Bools, Floats

MAX_ITERATIONS = 1000


class SparseEstimator(LatentEstimator):
    """Base class of the PLS variants whose weight vectors each have `keep` nonzero entries."""

    keep: int | Sequence[int]
    _supports_stacking = False

    @property
    def selected_(self) -> LabelledArray:
        """Whether each feature has a nonzero weight in any component, of shape (n_features,)."""
        return self._attach_labels(np.count_nonzero(self._fit.components.weights, 1) > 0, self._feature_names)

    def _solve_components(self, xx: Floats | GramOperator, xy: Floats, n_components: int) -> LatentComponents:
        return _fit_sparse_pls(xx, xy, n_components, self.keep)


class SparsePLS(SparseEstimator, PLS):
    """PLS in which each weight vector is soft-thresholded to `keep` nonzero entries.

    Parameters
    ----------
    n_components, scale
        As for `PLS`.
    keep : int or sequence of int, default=10
        The number of features in each component. The last entry of a sequence applies to later components.

    Attributes
    ----------
    selected_ : ndarray or Series of shape (n_features,)
        The mask of the features in use. The other attributes are those of `PLS`.

    References
    ----------
    Lê Cao, Rossouw, Robert-Granié and Besse (2008). A sparse PLS for variable selection when integrating
    omics data.

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> int(SparsePLS(1, keep=2).fit(*reactor()).selected_.sum())
    2
    """

    def __init__(
        self, n_components: int | None = None, *, keep: int | Sequence[int] = 10, scale: bool = True
    ):
        self.n_components = n_components
        self.keep = keep
        self.scale = scale


class VIPSelector(SelectorMixin, TabularEstimator):  # type: ignore[misc]
    """Select the features whose VIP reaches `cutoff`.

    In a pipeline, cross-validation repeats the selection inside each fold.

    Parameters
    ----------
    model : latent-variable estimator or None, default=None
        The model that supplies the VIPs. None uses `PLS()`.
    cutoff : float, default=1.0
        The minimum VIP. The feature with the highest VIP is always selected.

    Attributes
    ----------
    model_ : estimator
        The fitted clone of `model`.

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> "ambient" in VIPSelector().fit(*reactor()).get_feature_names_out()
    False
    """

    _allows_missing = True
    _fitted_attribute = "model_"

    def __init__(self, model: LatentEstimator | None = None, *, cutoff: float = 1.0) -> None:
        self.model = model
        self.cutoff = cutoff

    def fit(self, X: ArrayLike, y: ArrayLike = None) -> Self:
        """Fit a clone of `model`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_targets)

        Returns
        -------
        self
        """
        self._validate_training_inputs(X, y)
        self.model_ = (PLS() if self.model is None else clone(self.model)).fit(X, y)
        return self

    def _get_support_mask(self) -> Bools:
        check_is_fitted(self)
        vip = np.asarray(self.model_.vip_)
        return np.asarray(vip >= min(self.cutoff, vip.max()))


def _fit_sparse_pls(
    xx: Floats | GramOperator, xy: Floats, n_components: int, keep: int | Sequence[int]
) -> LatentComponents:
    nonzero_counts = [
        validate_integer("keep", n_nonzero) for n_nonzero in np.atleast_1d(np.array(keep, object))
    ]

    def compute_weight(xy: Floats, weights: Floats, _: Floats) -> Floats:
        n_nonzero = nonzero_counts[min(len(weights), len(nonzero_counts) - 1)]
        w = _apply_soft_threshold(compute_dominant_direction(xy), n_nonzero)
        for _iteration in range(MAX_ITERATIONS if xy.shape[1] > 1 else 0):
            y_weights = w @ xy
            previous_w, w = w, _apply_soft_threshold(xy @ (y_weights / np.linalg.norm(y_weights)), n_nonzero)
            if not np.linalg.norm(w - previous_w) > 1e-10 * np.linalg.norm(w):
                break
        return w

    return fit_kernel_pls(xx, xy, n_components, compute_weight)


def _apply_soft_threshold(weights: Floats, n_nonzero: int) -> Floats:
    """Soft-threshold `weights` to `n_nonzero` entries. Entries that tie for the maximum are all kept."""
    if n_nonzero >= len(weights):
        return weights
    magnitudes = np.abs(weights)
    threshold = np.partition(magnitudes, -n_nonzero - 1)[-n_nonzero - 1]
    if threshold >= magnitudes.max() * (1 - 1e-9):
        return np.where(magnitudes >= threshold * (1 - 1e-9), weights, 0.0)
    return np.asarray(np.sign(weights) * np.maximum(magnitudes - threshold, 0))
