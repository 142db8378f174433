"""Multiple linear regression."""

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from softsense.errors import InputError
from softsense.models.base.estimator import LabelledArray, check_confidence
from softsense.models.estimators.pca import PCR
from softsense.models.fitting.latent_fit import LatentFit
from softsense.models.fitting.training_data import TrainingData
from softsense.utils.arrays import Floats
from softsense.utils.formatting import format_quoted


class MLR(PCR):
    """Multiple linear regression by ordinary least squares.

    It is computed as `PCR` with all components, so T² measures leverage, and it has the attributes of `PCR`
    too. It rejects missing values, collinear or constant features, and `n_samples <= n_features`.

    Attributes
    ----------
    standard_error_ : float, or ndarray or Series of shape (n_targets,)
        The residual standard deviation.
    coef_variance_ : same shape as `coef_`
        The sampling variance of each coefficient.

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> X, y = reactor()
    >>> list(MLR().fit(X, y).summary())
    ['estimate', 'standard_error', 'low', 'high', 'p']
    """

    scale = True
    _allows_missing = False  # imputed values would bias the standard errors downwards

    def __init__(self) -> None:
        pass

    @property
    def n_components(self) -> int:  # type: ignore[override]
        return int(self.n_features_in_)

    @property
    def standard_error_(self) -> LabelledArray:
        """The standard deviation of each target's residuals, with N − K − 1 degrees of freedom."""
        return self._format_by_target(np.sqrt(self._estimate_noise_variance()))

    @property
    def coef_variance_(self) -> LabelledArray:
        """The sampling variance of each coefficient, shaped as `coef_`."""
        return self._format_coefficients(self._compute_coefficient_variances()[1:])

    def summary(self, confidence: float = 0.95) -> pd.DataFrame:
        """Tabulate the intercept and coefficients with their standard errors and t-tests.

        Parameters
        ----------
        confidence : float, default=0.95
            The level of the confidence intervals.

        Returns
        -------
        DataFrame
            The columns are `estimate`, `standard_error`, `low`, `high` and the two-sided `p`. The index is
            the term, or (target, term) if `y` was two-dimensional.
        """
        fit = self._fit
        estimates = np.vstack([fit.intercepts, fit.coefficients]).T.ravel()
        standard_errors = np.sqrt(self._compute_coefficient_variances()).T.ravel()
        degrees_of_freedom = fit.n_samples - fit.n_components - 1
        check_confidence(confidence)
        margins = stdtrit(degrees_of_freedom, (1 + confidence) / 2) * standard_errors
        table = pd.DataFrame(
            {
                "estimate": estimates,
                "standard_error": standard_errors,
                "low": estimates - margins,
                "high": estimates + margins,
                "p": 2 * stdtr(degrees_of_freedom, -np.abs(estimates) / np.maximum(standard_errors, 1e-150)),
            },
            pd.MultiIndex.from_product([self._target_names, ["intercept", *self._feature_names]]),
        )
        return table.droplevel(0) if self._is_single_target else table

    def _compute_coefficient_variances(self) -> Floats:
        """Return the variances of the intercept and coefficients, of shape (1 + n_features, n_targets)."""
        fit = self._fit
        inverse_scatter_root = (
            fit.x_scale_factors[:, None]
            * fit.components.loadings
            / np.sqrt(fit.components.variances * (fit.n_samples - 1))
        )
        intercept_factor = (
            1 / fit.n_samples + np.square(fit.mean[: fit.n_features] @ inverse_scatter_root).sum()
        )
        return np.outer(
            [intercept_factor, *np.square(inverse_scatter_root).sum(1)], self._estimate_noise_variance()
        )

    def _estimate_noise_variance(self) -> Floats:
        fit = self._fit
        if fit.n_samples == fit.n_components + 1:
            raise InputError(
                f"{fit.n_samples:g} rows leave no degrees of freedom for the error variance. Give more rows."
            )
        residual_variances = np.maximum(
            fit.scaled_variances[fit.n_features :] - fit.explained_variances[fit.n_features :].sum(1), 0
        )
        return np.asarray(
            residual_variances * fit.y_scale**2 * (fit.n_samples - 1) / (fit.n_samples - fit.n_components - 1)
        )

    def _check_training_data(self, training_data: TrainingData) -> None:
        if training_data.n_samples <= training_data.n_features:
            raise InputError(
                f"MLR on {training_data.n_features} columns needs more rows than that, "
                f"not {training_data.n_samples:g}. Use PLS or PCR."
            )
        super()._check_training_data(training_data)

    def _finalize_fit(self, fit: LatentFit, training_data: TrainingData) -> LatentFit:
        if fit.n_components < fit.n_features:
            collinear_names = self._feature_names[np.square(fit.components.loadings).sum(1) < 1 - 1e-8]
            raise InputError(
                f"MLR cannot separate the effects of {format_quoted(collinear_names)}, which are collinear "
                "or constant. Drop one of them, or use PLS or PCR."
            )
        return fit
