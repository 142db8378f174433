"""Fitted attributes, control limits and per-sample diagnostics of latent-variable models."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import svdvals
from sklearn.utils.validation import check_is_fitted

from softsense.errors import InputError
from softsense.models.base.estimator import (
    ArrayLike,
    LabelledArray,
    TabularEstimator,
    check_confidence,
    get_row_index,
)
from softsense.models.core.linalg import AffineProjection
from softsense.models.fitting.cross_validation import FoldFits, compute_training_residuals
from softsense.models.fitting.latent_fit import LatentFit
from softsense.models.fitting.statistics import (
    MIN_SPE_FRACTION,
    ScaledChiSquare,
    compute_missing_contributions,
    impute_for_scoring,
)
from softsense.models.fitting.training_data import TrainingData
from softsense.models.limits import compute_spe_limit, t2_limit
from softsense.utils.arrays import Bools, Floats
from softsense.utils.blas_threads import select_blas_threads

STATUSES = pd.array(["normal", "abnormal", "unknown"], "str")


class T2SpeLimits(NamedTuple):
    """The control limits of T² and SPE for a complete sample."""

    t2: float
    spe: float


class LatentDiagnostics(TabularEstimator):
    """The read-only interface of a fitted latent-variable model."""

    _fitted_attribute = "n_components_"
    _fit: LatentFit
    _training_data: TrainingData
    _cache: dict[str, Any]  # cross-validation results, computed on first use
    _target_names: list[Any]
    _is_single_target: bool

    @property
    def loadings_(self) -> LabelledArray:
        """The X loadings P, of shape (n_features, n_components)."""
        return self._format_by_component(self._fit.components.loadings)

    @property
    def score_variances_(self) -> LabelledArray:
        """The variance of each score on the training data, of shape (n_components,)."""
        return self._attach_labels(self._fit.components.variances, self._component_index)

    @property
    def r2x_(self) -> LabelledArray:
        """The fraction of the variance of scaled X that each component explains, of shape (n_components,)."""
        fit = self._fit
        return self._attach_labels(
            fit.explained_variances[: fit.n_features].sum(0) / fit.total_x_variance, self._component_index
        )

    @property
    def r2x_by_variable_(self) -> LabelledArray:
        """The cumulative R² of each feature, of shape (n_features, n_components)."""
        return self._format_by_component(self._cumulative_r2[: self._fit.n_features])

    @property
    def q2_(self) -> LabelledArray:
        """Q² for 1 to n_components components, cross-validated on seven blocks of the training data."""
        return self._attach_labels(
            self._fold_fits.overall_q2[: self._fit.n_components], self._component_index
        )

    @property
    def vip_(self) -> LabelledArray:
        """The VIP of each feature: `vip("y")` if the model has targets, and `vip("x")` otherwise."""
        return self.vip("y" if self._target_names else "x")

    @property
    def flat_(self) -> LabelledArray:
        """Whether each feature is constant and therefore excluded, of shape (n_features,)."""
        return self._attach_labels(self._fit.x_scale_factors == 0, self._feature_names)

    def vip(self, of: str = "y") -> LabelledArray:
        """Compute the variable importance in projection (VIP).

        Parameters
        ----------
        of : {"y", "x"}, default="y"
            Each component is weighted by the variance that it explains in this matrix.

        Returns
        -------
        ndarray or Series of shape (n_features,)
            The mean of the squared values is 1.
        """
        if of not in (choices := ("x", "y") if self._target_names else ("x",)):
            raise InputError(f"of must be {' or '.join(map(repr, choices))} for this model, not {of!r}.")
        return self._attach_labels(self._fit.compute_vip(of), self._feature_names)

    def limits(self, confidence: float = 0.99, method: str = "held-out") -> T2SpeLimits:
        """Compute the control limits of T² and SPE for complete samples.

        Parameters
        ----------
        confidence : float, default=0.99
            The fraction of in-control samples below each limit.
        method : {"held-out", "textbook"}, default="held-out"
            "held-out" fits a scaled χ² distribution to cross-validated statistics. "textbook" gives the F and
            Jackson–Mudholkar limits from the training data, which are too tight for short or autocorrelated
            data.

        Returns
        -------
        T2SpeLimits
            A named tuple `(t2, spe)`.
        """
        check_is_fitted(self)
        check_confidence(confidence)
        fit = self._fit
        min_spe = MIN_SPE_FRACTION * fit.total_x_variance
        if method == "held-out":
            t2, spe = (distribution.compute_limit(confidence) for distribution in self._null_distributions)
            return T2SpeLimits(
                max(t2, ScaledChiSquare(fit.n_components, 2 * fit.n_components).compute_limit(confidence)),
                max(spe, min_spe),
            )
        if method != "textbook":
            raise InputError(f"method must be 'held-out' or 'textbook', not {method!r}.")
        residual_variances = np.square(svdvals(compute_training_residuals(fit, self._training_data))) / (
            fit.n_samples - 1
        )
        spe = (
            compute_spe_limit(residual_variances, confidence)
            if residual_variances.sum() > min_spe
            else min_spe
        )
        return T2SpeLimits(t2_limit(fit.n_components, fit.n_samples, confidence), spe)

    def diagnose(self, X: ArrayLike, confidence: float = 0.99, method: str = "held-out") -> pd.DataFrame:
        """Compute the status, monitoring statistics and predictions of each sample.

        Missing values lower a sample's limits and widen its prediction intervals.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        confidence, method
            As for `limits`.

        Returns
        -------
        DataFrame with n_samples rows
            `status` is "normal", "abnormal" or "unknown" (too few observed values). Then follow `t2`,
            `t2_limit`, `spe`, `spe_limit`, and `suspect`, the top contributor of an abnormal sample.
            Regressors add `<target>_pred` and the 95% interval `<target>_low`, `<target>_high`.
            Classifiers add `class` and `p_<class>`.
        """
        x = self._validate_new_inputs(X)
        with select_blas_threads(x.shape[1]):
            columns = self._compute_diagnosis(x, confidence, method)
        return pd.DataFrame(columns, get_row_index(X), copy=False)

    def contributions(self, X: ArrayLike, to: str = "spe") -> pd.DataFrame:
        """Compute the contribution of each feature to a monitoring statistic.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        to : {"spe", "t2"}, default="spe"

        Returns
        -------
        DataFrame of shape (n_samples, n_features)
            Each row sums to the sample's statistic.
        """
        if to not in ("spe", "t2"):
            raise InputError(f"to must be 'spe' or 't2', not {to!r}.")
        scaled_x, _ = self._impute_and_scale(self._validate_new_inputs(X))
        contributions = (
            self._compute_t2_contributions(scaled_x)
            if to == "t2"
            else np.square(self._fit.compute_scores_and_residuals(scaled_x)[1])
        )
        return pd.DataFrame(contributions, get_row_index(X), self._feature_names)

    def _compute_diagnosis(self, x: Floats, confidence: float, method: str) -> dict[str, Any]:
        fit, (scaled_x, missing_mask) = self._fit, self._impute_and_scale(x)
        scores, residuals = fit.compute_scores_and_residuals(scaled_x)
        t2 = np.square(scores) @ (1 / fit.components.variances)
        spe = np.einsum("nk,nk->n", residuals, residuals)
        t2_limits, spe_limits, imputation_variances = self._compute_row_limits(
            missing_mask, confidence, method
        )
        is_abnormal = (t2 > t2_limits) | (spe > spe_limits)
        is_t2_dominant = (t2 / t2_limits > spe / spe_limits)[is_abnormal, None]
        contributions = np.where(
            is_t2_dominant,
            self._compute_t2_contributions(scaled_x[is_abnormal]),
            np.square(residuals[is_abnormal]),
        )
        contributions[missing_mask[is_abnormal]] = -np.inf
        top_contributors = np.full(len(x), None)
        top_contributors[is_abnormal] = self._feature_names[contributions.argmax(1)]
        columns = {
            "status": STATUSES.take(np.where(np.isnan(t2), 2, is_abnormal)),
            "t2": t2,
            "t2_limit": t2_limits,
            "spe": spe,
            "spe_limit": spe_limits,
            "suspect": top_contributors,
        }
        return columns | self._compute_prediction_columns(scores, t2, imputation_variances)

    def _compute_prediction_columns(
        self, scores: Floats, t2: Floats, imputation_variances: Floats
    ) -> dict[str, Any]:
        """Return the prediction columns of `diagnose`."""
        return {}

    def _validate_fitted_model(self) -> FoldFits:
        raise NotImplementedError

    def _compute_row_limits(
        self, missing_mask: Bools, confidence: float, method: str
    ) -> tuple[Floats, Floats, Floats]:
        """Return each row's T² and SPE limits, and the variance that imputation adds to its predictions."""
        limits = np.outer(self.limits(confidence, method), np.ones(len(missing_mask)))
        if not missing_mask.any():
            return limits[0], limits[1], np.zeros((len(missing_mask), len(self._target_names)))
        *missing_contributions, imputation_variances = compute_missing_contributions(
            self._fit, missing_mask, self._training_data.imputer
        )
        for row_limits, distribution, contribution in zip(
            limits, self._null_distributions, missing_contributions, strict=True
        ):
            if distribution.mean > MIN_SPE_FRACTION * self._fit.total_x_variance:
                row_limits *= distribution.compute_limit_factors(confidence, contribution)
        return limits[0], limits[1], imputation_variances

    def _impute_and_scale(self, x: Floats) -> tuple[Floats, Bools]:
        """Return the imputed and scaled rows, and the mask of missing values."""
        missing_mask = ~np.isfinite(x)
        return self._fit.scale_inputs(
            impute_for_scoring(self._fit, x, self._training_data.imputer) if missing_mask.any() else x
        ), missing_mask

    def _apply_projection(self, x: Floats, projection: AffineProjection) -> Floats:
        """Project `x`, imputing incomplete rows. They are found in the output, which is smaller."""
        projected = projection(x)
        if not np.isfinite(projected).all():
            is_incomplete = ~np.isfinite(projected).all(1)
            projected[is_incomplete] = projection(
                impute_for_scoring(self._fit, x[is_incomplete], self._training_data.imputer)
            )
        return projected

    def _compute_t2_contributions(self, scaled_x: Floats) -> Floats:
        components = self._fit.components
        return scaled_x * ((scaled_x @ components.rotations / components.variances) @ components.rotations.T)

    def _format_by_component(self, values: Floats, index: Any = None) -> LabelledArray:
        return self._attach_labels(
            values, self._feature_names if index is None else index, self._component_index
        )

    @property
    def _component_index(self) -> pd.Index:
        return pd.RangeIndex(1, self._fit.n_components + 1, name="component")

    @property
    def _cumulative_r2(self) -> Floats:
        """The cumulative R² of each column of X and Y, of shape (n_columns, n_components)."""
        variances = self._fit.scaled_variances[:, None]
        return np.asarray(
            self._fit.explained_variances.cumsum(1) / np.where(variances > 0, variances, np.inf)
        )

    @property
    def _fold_fits(self) -> FoldFits:
        if "fold_fits" not in self._cache:
            with select_blas_threads(self._fit.n_features):
                self._cache["fold_fits"] = self._validate_fitted_model()
        fold_fits: FoldFits = self._cache["fold_fits"]
        return fold_fits

    @property
    def _null_distributions(self) -> tuple[ScaledChiSquare, ScaledChiSquare]:
        if "null_distributions" not in self._cache:
            self._cache["null_distributions"] = self._fold_fits.estimate_null_distributions(self._fit)
        distributions: tuple[ScaledChiSquare, ScaledChiSquare] = self._cache["null_distributions"]
        return distributions
