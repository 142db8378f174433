"""Attributes, predictions and prediction intervals of latent-variable models with targets."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit
from sklearn.base import MultiOutputMixin, RegressorMixin

from softsense.models.base.estimator import ArrayLike, LabelledArray, get_row_index
from softsense.models.base.latent import LatentEstimator
from softsense.utils.arrays import Floats

INTERVAL_COVERAGE = 0.95


class SupervisedLatentEstimator(LatentEstimator):
    """Base class of the latent-variable regressors and classifiers."""

    _requires_targets = True

    @property
    def weights_(self) -> LabelledArray:
        """The X weights W, of shape (n_features, n_components)."""
        return self._format_by_component(self._fit.components.weights)

    @property
    def rotations_(self) -> LabelledArray:
        """W* = W(PᵀW)⁻¹, which maps scaled X to the scores, of shape (n_features, n_components)."""
        return self._format_by_component(self._fit.components.rotations)

    @property
    def y_loadings_(self) -> LabelledArray:
        """The Y loadings C, of shape (n_targets, n_components)."""
        return self._format_by_component(self._fit.components.y_loadings, self._target_names)

    @property
    def r2y_(self) -> LabelledArray:
        """The fraction of the variance of scaled Y that each component explains, of shape (n_components,)."""
        fit = self._fit
        return self._attach_labels(
            fit.explained_variances[fit.n_features :].sum(0) / fit.scaled_variances[fit.n_features :].sum(),
            self._component_index,
        )

    @property
    def r2y_by_variable_(self) -> LabelledArray:
        """The cumulative R² of each target, of shape (n_targets, n_components)."""
        return self._format_by_component(self._cumulative_r2[self._fit.n_features :], self._target_names)

    @property
    def coef_(self) -> LabelledArray:
        """The coefficients in the units of the data, such that `y = X @ coef_.T + intercept_`.

        The shape is (n_targets, n_features), or (n_features,) if `y` was one-dimensional.
        """
        return self._format_coefficients(self._fit.coefficients)

    @property
    def scaled_coef_(self) -> LabelledArray:
        """The coefficients from scaled X to scaled Y, comparable across features. Shaped as `coef_`."""
        return self._format_coefficients(self._fit.scaled_coefficients)

    @property
    def intercept_(self) -> LabelledArray:
        """The intercepts, of shape (n_targets,), or a float if `y` was one-dimensional."""
        return self._format_by_target(self._fit.intercepts)

    def y_scores(self, X: ArrayLike, y: ArrayLike) -> Floats:
        """Compute the Y scores U, each from Y deflated by the previous components.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_targets)

        Returns
        -------
        ndarray of shape (n_samples, n_components)
        """
        scores, y_residuals = self._compute_scores_and_scaled_y(X, y)
        y_scores = np.empty_like(scores)
        for a, loadings in enumerate(self._fit.components.y_loadings.T):
            y_scores[:, a] = y_residuals @ loadings / (loadings @ loadings or np.inf)
            y_residuals = y_residuals - np.outer(scores[:, a], loadings)
        return y_scores

    def spe_y(self, X: ArrayLike, y: ArrayLike) -> pd.Series:
        """Compute the squared prediction error of each sample, summed over the scaled targets.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_targets)

        Returns
        -------
        Series of shape (n_samples,)
        """
        scores, scaled_y = self._compute_scores_and_scaled_y(X, y)
        errors = scaled_y - scores @ self._fit.components.y_loadings.T
        return pd.DataFrame(np.square(errors), get_row_index(X)).sum(axis=1, min_count=1).rename("spe_y")

    def _compute_scores_and_scaled_y(self, X: ArrayLike, y: ArrayLike) -> tuple[Floats, Floats]:
        scores, fit = self._compute_scores(X), self._fit
        return scores, (
            self._validate_new_targets(X, y, len(scores)) - fit.mean[fit.n_features :]
        ) * fit.scale_factors[fit.n_features :]

    def _format_coefficients(self, values: Floats) -> LabelledArray:
        if self._is_single_target:
            return self._attach_labels(values[:, 0], self._feature_names)
        return self._attach_labels(values.T, self._target_names, self._feature_names)

    def _format_by_target(self, values: Floats) -> LabelledArray:
        return float(values[0]) if self._is_single_target else self._attach_labels(values, self._target_names)


class LatentRegressor(RegressorMixin, MultiOutputMixin, SupervisedLatentEstimator):  # type: ignore[misc]
    """Base class of the latent-variable regressors."""

    def predict(self, X: ArrayLike) -> Floats:
        """Predict the targets. `diagnose` also returns each prediction's status and interval.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            NaN for a sample with too few observed values.
        """
        predictions = self._apply_projection(self._validate_new_inputs(X), self._fit.target_projection)
        return predictions[:, 0] if self._is_single_target else predictions

    @property
    def rmse_(self) -> LabelledArray:
        """The RMSE cross-validated on seven blocks of the training data, in each target's units."""
        return self._format_by_target(np.sqrt(self._held_out_variance))

    @property
    def _held_out_variance(self) -> Floats:
        return np.asarray(self._fold_fits.press[self._fit.n_components - 1] / self._fit.n_samples)

    def _estimate_noise_variance(self) -> Floats:
        """Return each target's error variance, excluding the part due to estimating the coefficients."""
        return self._held_out_variance / (1 + (self._fit.n_components + 1) / self._fit.n_samples)

    def _compute_prediction_columns(
        self, scores: Floats, t2: Floats, imputation_variances: Floats
    ) -> dict[str, Any]:
        fit = self._fit
        leverage = 1 / fit.n_samples + t2[:, None] / (fit.n_samples - 1)
        quantile = stdtrit(max(fit.n_samples - fit.n_components - 1, 1), (1 + INTERVAL_COVERAGE) / 2)
        predictions = fit.predict_from_scores(scores)
        margins = quantile * np.sqrt(self._estimate_noise_variance() * (1 + leverage) + imputation_variances)
        return {
            f"{name}_{suffix}": predictions[:, target_index] + sign * margins[:, target_index]
            for target_index, name in enumerate(self._target_names)
            for suffix, sign in (("pred", 0), ("low", -1), ("high", 1))
        }
