"""Recursive PCA and PLS with exponential forgetting."""

from typing import Self

import numpy as np

from softsense.errors import InputError
from softsense.models.base.estimator import ArrayLike, is_number
from softsense.models.base.incremental import IncrementalEstimator
from softsense.models.core.moments import Moments
from softsense.models.core.splitters import DEFAULT_FOLD_COUNT
from softsense.models.estimators.pca import PCA
from softsense.models.estimators.pls import PLS
from softsense.models.fitting.latent_fit import LatentFit
from softsense.models.fitting.training_data import TrainingData
from softsense.utils.arrays import Floats


class AdaptiveEstimator(IncrementalEstimator):
    """A sample's weight halves every `half_life` samples, regardless of how they are split into chunks."""

    def __init__(self, n_components: int | None = None, *, half_life: float = 1000, scale: bool = True):
        self.n_components = n_components
        self.half_life = half_life
        self.scale = scale

    def fit(self, X: ArrayLike, y: ArrayLike = None) -> Self:
        """Discard any previous fit, then call `partial_fit` with the same arguments. Return self."""
        self._reset_fit()
        self.partial_fit(X, y)
        if not self.__sklearn_is_fitted__():
            raise InputError("No row has both an input and a target that is not NaN. Give more data.")
        return self

    def _compute_chunk_moments(self, x: Floats, targets: Floats) -> tuple[list[Moments], float]:
        if not (is_number(self.half_life) and self.half_life >= 2):
            raise InputError(f"half_life must be at least 2 rows, not {self.half_life}.")
        rows, weights = np.hstack([x, targets]), 0.5 ** (np.arange(len(x))[::-1] / self.half_life)
        # The folds have equal weight. With equal lengths, the last would hold nearly all of it.
        fold_indices = (weights.cumsum() / weights.sum() * DEFAULT_FOLD_COUNT - 1e-9).astype(int)
        fold_moments = [
            Moments.from_rows(rows[fold_indices == fold], weights[fold_indices == fold])
            for fold in np.unique(fold_indices)
        ]
        return fold_moments, float(0.5 ** (len(x) / self.half_life))

    def _finalize_fit(self, fit: LatentFit, training_data: TrainingData) -> LatentFit:
        return fit.align_signs(self._fit) if self.__sklearn_is_fitted__() else fit


class AdaptivePCA(AdaptiveEstimator, PCA):
    """Recursive PCA, which tracks a drifting process through `partial_fit`.

    It adapts to every sample that it is given, so pass only those that count as in control.
    Component signs are kept consistent between updates. The attributes are those of `PCA`.

    Parameters
    ----------
    n_components, scale
        As for `PCA`.
    half_life : float, default=1000
        The number of samples after which a sample's weight has halved. At least 2.

    References
    ----------
    Li, Yue, Valle-Cervantes and Qin (2000). Recursive PCA for adaptive process monitoring.

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> X, _ = reactor()
    >>> model, later = AdaptivePCA(2, half_life=20).fit(X), X + 5
    >>> model.partial_fit(later).diagnose(later.tail(1))["status"].item()
    'normal'
    """


class AdaptivePLS(AdaptiveEstimator, PLS):
    """Recursive PLS, which tracks a drifting process through `partial_fit`.

    Component signs are kept consistent between updates. The attributes are those of `PLS`.

    Parameters
    ----------
    n_components, scale
        As for `PLS`.
    half_life : float, default=1000
        The number of samples after which a sample's weight has halved. At least 2.

    References
    ----------
    Dayal and MacGregor (1997). Recursive exponentially weighted PLS and its applications to adaptive control
    and prediction.

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> X, y = reactor()
    >>> model = AdaptivePLS(2, half_life=20).fit(X, y)
    >>> round(model.partial_fit(X, y + 3).score(X, y + 3), 1)
    1.0
    """
