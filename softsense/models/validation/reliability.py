"""Jackknife reliability intervals from the cross-validation fits (Martens and Martens, 2000)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit
from sklearn.utils.validation import check_is_fitted

from softsense.models.base.estimator import check_confidence
from softsense.models.base.latent import LatentEstimator
from softsense.models.fitting.cross_validation import FoldFits
from softsense.models.fitting.latent_fit import LatentFit
from softsense.utils.arrays import Floats


@dataclass(frozen=True)
class ReliabilityInterval:
    """Estimates with their jackknife standard errors and bounds. Each table has one row for each feature."""

    estimate: pd.DataFrame
    standard_error: pd.DataFrame
    low: pd.DataFrame
    high: pd.DataFrame


@dataclass(frozen=True)
class JackknifeResult:
    """Reliability intervals of a model's parameters.

    Attributes
    ----------
    loadings, weights : ReliabilityInterval
        Tables of shape (n_features, n_components).
    coefficients, scaled_coefficients : ReliabilityInterval
        Tables of shape (n_features, n_targets).
    vip : ReliabilityInterval
        Tables of shape (n_features, 1).
    """

    loadings: ReliabilityInterval
    weights: ReliabilityInterval
    coefficients: ReliabilityInterval
    scaled_coefficients: ReliabilityInterval
    vip: ReliabilityInterval


def jackknife(model: LatentEstimator, confidence: float = 0.95) -> JackknifeResult:
    """Compute reliability intervals from seven blocks of a fitted model's training data.

    They measure how much each estimate changes when a block is left out, and are not confidence intervals.

    Parameters
    ----------
    model : fitted latent-variable estimator
    confidence : float, default=0.95
        The level of the Student's t quantile that multiplies the standard error.

    Returns
    -------
    JackknifeResult

    References
    ----------
    Martens and Martens (2000). Modified jack-knife estimation of parameter uncertainty in bilinear modelling
    by partial least squares regression (PLSR).

    Examples
    --------
    >>> from softsense.models import PLS
    >>> from softsense.models.examples import reactor
    >>> interval = jackknife(PLS(2).fit(*reactor())).coefficients
    >>> bool(interval.low.loc["inlet", "purity"] > 0)
    True
    """
    check_is_fitted(model)
    return compute_jackknife(model, model._fit, model._fold_fits, confidence)


def compute_jackknife(
    model: LatentEstimator, full_fit: LatentFit, fold_fits: FoldFits, confidence: float
) -> JackknifeResult:
    check_confidence(confidence)
    fits = [
        fit.align_signs(full_fit) for fit in model._build_comparable_fits(fold_fits, full_fit.n_components)
    ]
    quantile = stdtrit(len(fits) - 1, (1 + confidence) / 2)

    def compute_interval(get_parameter: Callable[[LatentFit], Floats], columns: Any) -> ReliabilityInterval:
        estimate = get_parameter(full_fit)
        # Components that a fold of lower rank lacks count as zero.
        fold_estimates = [
            np.pad(fold_estimate, ((0, 0), (0, estimate.shape[1] - fold_estimate.shape[1])))
            for fold_estimate in map(get_parameter, fits)
        ]
        standard_error = np.sqrt((len(fits) - 1) * np.var(fold_estimates, 0))
        tables = (
            estimate,
            standard_error,
            estimate - quantile * standard_error,
            estimate + quantile * standard_error,
        )
        return ReliabilityInterval(*(pd.DataFrame(table, model._feature_names, columns) for table in tables))

    component_index = pd.RangeIndex(1, full_fit.n_components + 1, name="component")
    return JackknifeResult(
        compute_interval(lambda fit: fit.components.loadings, component_index),
        compute_interval(lambda fit: fit.components.weights, component_index),
        compute_interval(lambda fit: fit.coefficients, model._target_names),
        compute_interval(lambda fit: fit.scaled_coefficients, model._target_names),
        compute_interval(lambda fit: fit.compute_vip("y" if model._target_names else "x")[:, None], ["vip"]),
    )
