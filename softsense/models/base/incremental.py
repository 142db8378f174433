"""Incremental fitting from chunks of rows."""

from typing import Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from softsense.models.base.estimator import ArrayLike
from softsense.models.base.latent import LatentEstimator
from softsense.models.core.moments import Moments
from softsense.models.core.splitters import FoldSplitter
from softsense.models.fitting.training_data import MomentData, RowData, find_usable_rows
from softsense.utils.arrays import Floats


class IncrementalEstimator(LatentEstimator):
    """A method that needs only moments, and so can fit data larger than memory."""

    @available_if(lambda model: not model._requires_rows)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: ArrayLike, y: ArrayLike = None) -> Self:
        """Update the model with a chunk of rows, in constant memory.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Samples that follow those of earlier calls in time.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Ignored by models without targets.

        Returns
        -------
        self
        """
        is_fitted = self.__sklearn_is_fitted__()
        if is_fitted:
            x = self._validate_new_inputs(X)
            targets = self._validate_new_targets(X, y, len(x))
        else:
            x, targets = self._validate_xy(X, y)
        is_usable = find_usable_rows(x, targets)
        self.rows_dropped_ = (self.rows_dropped_ if is_fitted else 0) + int((~is_usable).sum())
        if not is_usable.all():
            x, targets = x[is_usable], targets[is_usable]
        if not len(x):
            return self
        if not np.isfinite(x.sum() + targets.sum()):
            x, targets = self._impute_chunk(x, targets, is_fitted)
        moment_data = self._training_data.to_moments() if is_fitted else None
        chunk_moments, forgetting_factor = self._compute_chunk_moments(x, targets)
        return self._fit_training_data(
            moment_data.append_folds(chunk_moments, forgetting_factor)
            if moment_data
            else MomentData(x.shape[1], chunk_moments)
        )

    def _compute_chunk_moments(self, x: Floats, targets: Floats) -> tuple[list[Moments], float]:
        """Return the moments of the chunk's folds, and the forgetting factor for all earlier rows."""
        return [
            Moments.from_xy(x[row_indices], targets[row_indices]) for row_indices in FoldSplitter()(len(x))
        ], 1.0

    def _impute_chunk(self, x: Floats, targets: Floats, is_fitted: bool) -> list[Floats]:
        """Return `x` and `targets` with missing values imputed, by the current model if there is one."""
        row_data = RowData(x, targets)  # raises InputError for inf
        if not is_fitted:
            return np.hsplit(row_data.imputed.compute_centred_rows(0.0), [row_data.n_features])
        x = self._training_data.imputer.impute_rows(x)
        predictions = self._fit.predict_from_scores(self._fit.score_projection(x))
        return [x, np.where(np.isnan(targets), predictions, targets)]
