"""The fitting procedure that PCA, PLS and their variants share."""

from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from softsense.errors import InputError
from softsense.models.base.diagnostics import LatentDiagnostics
from softsense.models.base.estimator import ArrayLike, validate_integer, validate_targets
from softsense.models.core.linalg import GramOperator
from softsense.models.core.moments import is_constant
from softsense.models.core.pls_kernel import LatentComponents
from softsense.models.core.splitters import FoldSplitter
from softsense.models.fitting.cross_validation import ElementwiseFoldFits, FoldFits, RegressionFoldFits
from softsense.models.fitting.latent_fit import LatentFit
from softsense.models.fitting.training_data import RowData, TrainingData, build_training_data
from softsense.utils.arrays import Floats
from softsense.utils.blas_threads import select_blas_threads
from softsense.utils.formatting import format_quoted

MAX_SUPERVISED_COMPONENTS = 20  # upper bounds of the search when n_components is None
MAX_UNSUPERVISED_COMPONENTS = 40


class LatentEstimator(TransformerMixin, LatentDiagnostics):  # type: ignore[misc]
    """Base class of the latent-variable models. A subclass implements `_solve_components`."""

    n_components: int | None
    scale: bool
    _allows_missing = True
    _requires_rows = False
    _requires_targets = False

    def fit(self, X: ArrayLike, y: ArrayLike = None) -> Self:
        """Fit the model. If `n_components` is None, select it by cross-validation on seven blocks of rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            NaN marks a missing value.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Ignored by models without targets.

        Returns
        -------
        self
        """
        x, targets = self._validate_xy(X, y)
        training_data = build_training_data(
            x, targets, FoldSplitter(), self._requires_rows, self._requested_n_components
        )
        self.rows_dropped_ = len(x) - int(training_data.n_samples)
        return self._fit_training_data(training_data)

    def transform(self, X: ArrayLike) -> Floats:
        """Compute the scores T.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            NaN for a sample with too few observed values.
        """
        return self._compute_scores(X)

    def inverse_transform(self, scores: ArrayLike) -> Floats:
        """Reconstruct samples from their scores.

        Parameters
        ----------
        scores : array-like of shape (n_samples, n_components)

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            In the units of X.
        """
        check_is_fitted(self)
        fit = self._fit
        scaled_x = np.asarray(scores, float) @ fit.components.loadings.T
        return np.asarray(
            fit.mean[: fit.n_features]
            + scaled_x / np.where(fit.x_scale_factors > 0, fit.x_scale_factors, np.inf)
        )

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        """Return the names of the scores, "t1", "t2", ..., as an array. `input_features` is ignored."""
        check_is_fitted(self)
        return np.array([f"t{component}" for component in self._component_index], object)

    def _compute_scores(self, X: ArrayLike) -> Floats:
        """Return the scores as an array. scikit-learn may wrap the output of `transform` in a DataFrame."""
        return self._apply_projection(self._validate_new_inputs(X), self._fit.score_projection)

    def _solve_components(self, xx: Floats | GramOperator, xy: Floats, n_components: int) -> LatentComponents:
        """Return nested components: the first few must be the solution for a smaller `n_components`."""
        raise NotImplementedError

    def _validate_xy(self, X: ArrayLike, y: ArrayLike) -> tuple[Floats, Floats]:
        x = self._validate_training_inputs(X, y)
        return x, self._validate_training_targets(X, y, len(x))

    def _validate_training_targets(self, X: ArrayLike, y: ArrayLike, n_samples: int) -> Floats:
        self._target_names, self._is_single_target = [], False
        if not self._requires_targets:
            return np.empty((n_samples, 0))
        targets, self._target_names, self._is_single_target = validate_targets(X, y, n_samples)
        return targets

    def _validate_new_targets(self, X: ArrayLike, y: ArrayLike, n_samples: int) -> Floats:
        """Return `y` as an array for a fitted model. The columns of a DataFrame are matched by name."""
        if not self._target_names:
            return np.empty((n_samples, 0))
        match_by_name = isinstance(y, pd.DataFrame) and set(self._target_names) <= set(y.columns)
        targets = validate_targets(X, y[self._target_names] if match_by_name else y, n_samples)[0]
        if targets.shape[1] != len(self._target_names):
            raise InputError(
                f"y has {targets.shape[1]} columns. Give one for each of {format_quoted(self._target_names)}."
            )
        return targets

    def _check_training_data(self, training_data: TrainingData) -> None:
        constant_mask = is_constant(training_data.mean, training_data.std)
        if constant_mask[: training_data.n_features].all():
            raise InputError("No column of X varies. Give data with at least one non-constant column.")
        if constant_mask[training_data.n_features :].any():
            names = format_quoted(np.array(self._target_names)[constant_mask[training_data.n_features :]])
            raise InputError(f"The target {names} does not vary, so it cannot be modelled. Remove it from y.")

    @property
    def _requested_n_components(self) -> int | None:
        return None if self.n_components is None else validate_integer("n_components", self.n_components)

    def _get_max_components(self, training_data: TrainingData) -> int:
        max_rank = min(training_data.n_features, max(int(training_data.n_samples) - 1, 1))
        if requested := self._requested_n_components:
            return min(requested, max_rank)
        if self._target_names:
            return min(MAX_SUPERVISED_COMPONENTS, max_rank)
        return max(1, min(MAX_UNSUPERVISED_COMPONENTS, max_rank - 1))

    def _fit_training_data(self, training_data: TrainingData) -> Self:
        self._check_training_data(training_data)
        n_components, cache = self._get_max_components(training_data), {}
        with select_blas_threads(training_data.n_features):
            if self.n_components is None and n_components > 1:
                cache["fold_fits"] = self._run_cross_validation(training_data, n_components)
                n_components = cache["fold_fits"].best_n_components
            fit = self._fit_components(training_data, n_components).truncate_components(n_components)
        if not fit.n_components:
            raise InputError("No column of X is correlated with the targets at all. Give other columns.")
        final_fit = self._finalize_fit(fit, training_data)
        self._training_data, self._cache, self._fit = training_data, cache, final_fit
        self._params_at_fit = {name: value for name, value in vars(self).items() if name == name.strip("_")}
        self.n_components_ = fit.n_components
        return self

    def _finalize_fit(self, fit: LatentFit, training_data: TrainingData) -> LatentFit:
        """Return `fit` after any step that needs the final number of components."""
        return fit

    def _compute_scale_factors(self, training_data: TrainingData) -> Floats:
        scales = training_data.std if self.scale else np.ones(len(training_data.mean))
        return 1 / np.where(is_constant(training_data.mean, training_data.std), np.inf, scales)

    def _fit_components(self, training_data: TrainingData, n_components: int) -> LatentFit:
        training_data = training_data.imputed
        scale_factors = self._compute_scale_factors(training_data)
        xx, xy = training_data.compute_covariances(scale_factors)
        return build_latent_fit(training_data, scale_factors, self._solve_components(xx, xy, n_components))

    def _fit_folds(self, training_sets: Sequence[TrainingData], n_components: int) -> list[LatentFit]:
        return [self._fit_components(training_data, n_components) for training_data in training_sets]

    def _run_cross_validation(self, training_data: TrainingData, n_components: int) -> FoldFits:
        if isinstance(training_data, RowData):  # one fold at a time, since each copies the rows
            fits, held_out_rows = [], []
            for train, test in training_data.iter_splits():
                fits.append(self._fit_components(train, n_components))
                held_out_rows.append(test.compute_centred_rows(fits[-1].mean, train))
        else:
            training_sets, test_sets = zip(*training_data.iter_splits(), strict=True)
            fits = self._fit_folds(training_sets, n_components)
            held_out_rows = [
                test.compute_centred_rows(train.mean)
                for train, test in zip(training_sets, test_sets, strict=True)
            ]
        fold_fits_class = RegressionFoldFits if self._target_names else ElementwiseFoldFits
        return fold_fits_class(training_data, n_components, fits, held_out_rows)

    def _build_comparable_fits(self, fold_fits: FoldFits, n_components: int) -> list[LatentFit]:
        """Return each fold's fit in the form that `_finalize_fit` gives to the full fit."""
        return [fit.truncate_components(n_components) for fit in fold_fits.fits]

    def _validate_fitted_model(self) -> FoldFits:
        """Cross-validate the training data with the parameters that the model had when it was fitted."""
        model = copy(self)  # `set_params` may have been called since `fit`
        model.__dict__.update(self._params_at_fit)
        training_data = (
            self._training_data if model._requires_rows else self._training_data.prepare_for_validation()
        )
        return model._run_cross_validation(training_data, self._fit.n_components)


def build_latent_fit(
    training_data: TrainingData, scale_factors: Floats, components: LatentComponents
) -> LatentFit:
    return LatentFit(
        training_data.n_samples,
        training_data.mean,
        scale_factors,
        np.square(training_data.std * scale_factors),
        components,
    )
