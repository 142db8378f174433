"""Linear discriminant analysis."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from softsense.errors import InputError
from softsense.models.base.estimator import (
    ArrayLike,
    LabelledArray,
    TabularEstimator,
    encode_classes,
    is_number,
)
from softsense.models.core.discriminant import Discriminant, fit_discriminant_from_rows
from softsense.utils.arrays import Floats, Ints
from softsense.utils.blas_threads import select_blas_threads


class LDA(ClassifierMixin, TransformerMixin, TabularEstimator):  # type: ignore[misc]
    """Linear discriminant analysis: Bayes' rule for Gaussian classes with a common covariance matrix.

    Parameters
    ----------
    shrinkage : float or None, default=None
        Shrinkage of the pooled correlations, from 0 (classical LDA) to 1 (independent features).
        None uses the oracle approximating estimate.
    priors : array-like of shape (n_classes,), mapping or None, default=None
        Class priors, in the order of `classes_` or keyed by class. None uses the class proportions.

    Attributes
    ----------
    classes_, priors_ : ndarray of shape (n_classes,)
        The sorted class labels and their normalized priors.
    shrinkage_ : float
        The shrinkage applied.
    directions_ : ndarray or DataFrame of shape (n_features, n_components)
        The discriminant directions. `n_components` is at most `n_classes - 1`.
    f_statistics_ : ndarray or Series of shape (n_components,)

    References
    ----------
    Fisher (1936). The use of multiple measurements in taxonomic problems.

    Chen, Wiesel, Eldar and Hero (2010). Shrinkage algorithms for MMSE covariance estimation.

    Examples
    --------
    >>> from softsense.models.examples import graded_reactor
    >>> X, grades = graded_reactor()
    >>> round(LDA().fit(X, grades).score(X, grades), 1)
    0.9
    """

    _fitted_attribute = "classes_"

    def __init__(
        self, *, shrinkage: float | None = None, priors: Sequence[float] | Mapping[Any, float] | None = None
    ) -> None:
        self.shrinkage = shrinkage
        self.priors = priors

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the discriminant.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Must be finite.
        y : array-like of shape (n_samples,)
            Class labels.

        Returns
        -------
        self
        """
        x = self._validate_training_inputs(X, y)
        classes, class_indices = encode_classes(X, y, len(x))
        if len(classes) == len(x):
            raise InputError(
                "Each class has a single row, so the within-class covariance is undefined. Give more rows."
            )
        priors = None if self.priors is None else np.asarray(_sort_priors(self.priors, classes), float)
        if priors is not None and not (priors.shape == classes.shape and (priors > 0).all()):
            raise InputError(
                f"priors must be {len(classes)} positive numbers, one for each class, not {priors.tolist()}."
            )
        with select_blas_threads(x.shape[1]):
            self._discriminant = self._fit_discriminant(
                x, class_indices, None if priors is None else priors / priors.sum()
            )
        self.classes_ = classes
        self.priors_ = self._discriminant.priors
        self.shrinkage_ = self._discriminant.shrinkage
        return self

    @property
    def directions_(self) -> LabelledArray:
        """The discriminant directions in the units of the data, of shape (n_features, n_components)."""
        return self._attach_labels(self._discriminant.directions, self._feature_names, self._component_index)

    @property
    def f_statistics_(self) -> LabelledArray:
        """The ratio of between-class to within-class variance of each score, of shape (n_components,)."""
        return self._attach_labels(self._discriminant.f_statistics, self._component_index)

    def transform(self, X: ArrayLike) -> Floats:
        """Compute Fisher's discriminant scores.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_components)
        """
        return self._compute_scores(X)

    def distances(self, X: ArrayLike) -> Floats:
        """Compute the squared Mahalanobis distance to each class mean, minus twice the log prior.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The predicted class has the smallest value.
        """
        scores = self._compute_scores(X)
        return np.asarray(self._discriminant.compute_squared_distances(scores) - 2 * np.log(self.priors_))

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Compute the posterior class probabilities.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        scores = self._compute_scores(X)
        return self._discriminant.compute_posteriors(scores)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the class with the highest posterior probability.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        scores = self._compute_scores(X)
        return np.asarray(self.classes_[self._discriminant.compute_logits(scores).argmax(1)])

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        """Return the names of the scores, "ld1", "ld2", ..., as an array. `input_features` is ignored."""
        check_is_fitted(self)
        return np.array([f"ld{score}" for score in self._component_index], object)

    def _fit_discriminant(self, x: Floats, class_indices: Ints, priors: Floats | None) -> Discriminant:
        if self.shrinkage is not None and not (is_number(self.shrinkage) and 0 <= self.shrinkage <= 1):
            raise InputError(f"shrinkage must be None or between 0 and 1, not {self.shrinkage!r}.")
        return fit_discriminant_from_rows(x, class_indices, self.shrinkage, priors)

    def _compute_scores(self, X: ArrayLike) -> Floats:
        x = self._validate_new_inputs(X)
        return self._discriminant.compute_scores(x)

    @property
    def _component_index(self) -> pd.Index:
        return pd.RangeIndex(1, len(self._discriminant.f_statistics) + 1, name="score")


def _sort_priors(priors: ArrayLike, classes: np.ndarray) -> ArrayLike:
    """Return `priors` in the order of `classes`. Labelled ones, such as `y.value_counts()`, are reordered."""
    is_labelled = isinstance(priors, Mapping | pd.Series) and set(priors.keys()) >= set(classes)
    return [priors[name] for name in classes] if is_labelled else list(priors) if np.ndim(priors) else []
