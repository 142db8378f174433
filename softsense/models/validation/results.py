"""Result types of cross-validation and of the permutation test."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from softsense.models.base.estimator import validate_integer
from softsense.models.base.latent import LatentEstimator
from softsense.models.core.component_selection import select_n_components_by_press
from softsense.models.estimators.mlr import MLR
from softsense.models.fitting.cross_validation import FoldFits
from softsense.models.validation.reliability import JackknifeResult, compute_jackknife
from softsense.utils.arrays import Floats


@dataclass(frozen=True, repr=False)
class CrossValidationResult:
    """Held-out errors, in tables with one row for each component count and one column for each target.

    A model without a component count has one row. For PCA the columns are the features, in scaled units.
    For a classifier they are the classes, and the errors are those of the probabilities.
    """

    _press: Floats
    _total_sum_of_squares: Floats
    _n_samples: float
    _column_names: list[Any]

    @property
    def press(self) -> pd.DataFrame:
        """The predicted residual sum of squares."""
        return self._build_table(self._press)

    @property
    def rmse(self) -> pd.DataFrame:
        """The root mean squared error, in each target's units."""
        return self._build_table(np.sqrt(self._press / self._n_samples))

    @property
    def q2(self) -> pd.DataFrame:
        """1 − PRESS / SS, with SS about the overall mean. NaN for a constant column."""
        return self._build_table(
            1 - self._press / np.where(self._total_sum_of_squares > 0, self._total_sum_of_squares, np.nan)
        )

    @property
    def overall_q2(self) -> pd.Series:
        """The mean Q² over the targets for each component count, so that their units do not weight them."""
        return self.q2.mean(axis=1).rename("q2")

    @property
    def best(self) -> int:
        """The smallest component count whose error is within 5% of the minimum."""
        return select_n_components_by_press(1 - self.overall_q2.to_numpy())

    @property
    def _component_counts(self) -> pd.Index:
        return pd.RangeIndex(1, len(self._press) + 1, name="components")

    def _build_table(self, values: Floats) -> pd.DataFrame:
        return pd.DataFrame(values, self._component_counts, self._column_names)

    def __repr__(self) -> str:
        return f"Q², best at {self.best}:\n{self.q2}"


@dataclass(frozen=True, repr=False)
class LatentCrossValidationResult(CrossValidationResult):
    """The result for a latent-variable model, which retains the fit of each fold."""

    _model: LatentEstimator
    _fold_fits: FoldFits

    @property
    def overall_q2(self) -> pd.Series:
        """Q² for each component count: the mean over the targets, or for PCA pooled over the features."""
        return pd.Series(self._fold_fits.overall_q2[-len(self._press) :], self._component_counts, name="q2")

    @cached_property
    def best(self) -> int:
        """The component count that `fit` would select from these folds."""
        return (
            self._fold_fits.max_components
            if isinstance(self._model, MLR)
            else self._fold_fits.best_n_components
        )

    @property
    def _component_counts(self) -> pd.Index:
        max_components = self._fold_fits.max_components
        return pd.RangeIndex(max_components - len(self._press) + 1, max_components + 1, name="components")

    def jackknife(self, components: int | None = None, confidence: float = 0.95) -> JackknifeResult:
        """Compute jackknife reliability intervals from the fits of these folds.

        Parameters
        ----------
        components : int or None, default=None
            The number of components. None uses the model's `n_components`, or `best` if that is None.
        confidence : float, default=0.95

        Returns
        -------
        JackknifeResult
        """
        requested = validate_integer("components", components or self._model.n_components or self.best)
        n_components = min(requested, self._fold_fits.max_components)
        training_data = self._fold_fits.training_data
        full_fit = self._model._finalize_fit(
            self._model._fit_components(training_data, n_components).truncate_components(n_components),
            training_data,
        )
        return compute_jackknife(self._model, full_fit, self._fold_fits, confidence)


@dataclass(frozen=True, repr=False)
class RefitCrossValidationResult(CrossValidationResult):
    """The result of refitting an estimator for each fold, which retains the held-out predictions."""

    predictions: pd.DataFrame  # the held-out prediction, or class probabilities, of each test row
    _observed_values: Floats

    @property
    def confusion(self) -> pd.DataFrame:
        """A classifier's confusion matrix, with true classes as rows and predicted classes as columns."""
        predicted_indicators = np.eye(len(self._column_names))[self.predictions.to_numpy().argmax(1)]
        return pd.DataFrame(
            (self._observed_values.T @ predicted_indicators).astype(int),
            self._column_names,
            self._column_names,
        )

    @property
    def error_rate(self) -> float:
        """The fraction of the test rows that a classifier misclassified."""
        return float(1 - np.trace(self.confusion) / self._n_samples)


@dataclass(frozen=True)
class PermutationTestResult:
    """The result of `permutation_test`.

    Attributes
    ----------
    q2 : float
        The best Q² on the original targets.
    permuted_q2 : ndarray of shape (rounds,)
        The best Q² on each permutation.
    """

    q2: float
    permuted_q2: Floats

    @property
    def p(self) -> float:
        """The p-value: the fraction of all orderings, including the original, that reach `q2`."""
        return float((1 + np.sum(self.permuted_q2 >= self.q2)) / (1 + len(self.permuted_q2)))
