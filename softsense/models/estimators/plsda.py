"""PLS discriminant analysis."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin

from softsense.errors import InputError
from softsense.models.base.estimator import ArrayLike, encode_classes
from softsense.models.base.regression import SupervisedLatentEstimator
from softsense.models.core.discriminant import compute_softmax, fit_discriminant_from_rows
from softsense.models.core.linalg import GramOperator
from softsense.models.core.pls_kernel import LatentComponents, fit_kernel_pls
from softsense.models.core.splitters import build_stratified_folds
from softsense.models.estimators.sparse import SparseEstimator
from softsense.models.fitting.training_data import build_training_data
from softsense.utils.arrays import Floats

DECISION_RULES = "largest", "bayes"


class PLSDA(ClassifierMixin, SupervisedLatentEstimator):  # type: ignore[misc]
    """PLS discriminant analysis: PLS on one indicator column for each class.

    Probabilities are calibrated by temperature scaling on held-out predictions.

    Parameters
    ----------
    n_components, scale
        As for `PLS`.
    rule : {"auto", "largest", "bayes"}, default="auto"
        "largest" chooses the largest predicted indicator, as mixOmics does. It masks a class that lies
        between two others, so "bayes" applies LDA to the predicted indicators instead. "auto" uses "bayes"
        if that makes fewer held-out errors by more than one standard error.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    rule_ : str
        The decision rule in use. The other attributes are those of `PLS`, except `rmse_`.

    References
    ----------
    Barker and Rayens (2003). Partial least squares for discrimination.

    Examples
    --------
    >>> from softsense.models.examples import graded_reactor
    >>> X, grades = graded_reactor()
    >>> list(PLSDA(2).fit(X, grades).diagnose(X))[-4:]
    ['class', 'p_OK', 'p_bad', 'p_good']
    """

    _allows_missing = False  # `predict` could not return NaN as the class of an empty row

    def __init__(self, n_components: int | None = None, *, scale: bool = True, rule: str = "auto") -> None:
        self.n_components = n_components
        self.scale = scale
        self.rule = rule

    def fit(self, X: ArrayLike, y: ArrayLike = None) -> Self:
        """Fit the components, then select and calibrate the decision rule on stratified folds.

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
        if self.rule not in ("auto", *DECISION_RULES):
            raise InputError(f"rule must be 'auto', 'bayes' or 'largest', not {self.rule!r}.")
        x, indicators = self._validate_xy(X, y)
        class_indices = indicators.argmax(1)
        folds = build_stratified_folds(class_indices)
        self._fit_training_data(build_training_data(x, indicators, lambda _: list(folds)))
        held_out_predictions = np.empty(indicators.shape)
        for row_indices, fit in zip(folds, self._fold_fits.fits, strict=True):
            fit = fit.truncate_components(self._fit.n_components)
            held_out_predictions[row_indices] = fit.predict_from_scores(fit.score_projection(x[row_indices]))
        self._discriminant = fit_discriminant_from_rows(held_out_predictions, class_indices)
        largest_errors, bayes_errors = (
            np.sum(self._compute_logits(held_out_predictions, rule).argmax(1) != class_indices)
            for rule in DECISION_RULES
        )
        best_rule = (
            "bayes" if bayes_errors + np.sqrt(largest_errors + bayes_errors) < largest_errors else "largest"
        )
        self.rule_ = best_rule if self.rule == "auto" else self.rule
        self._inverse_temperature = _fit_inverse_temperature(
            self._compute_logits(held_out_predictions, self.rule_), indicators
        )
        return self

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Compute the calibrated class probabilities.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        return self._compute_probabilities(self._compute_scores(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the most probable class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        class_indices = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[class_indices])

    def predict_indicators(self, X: ArrayLike) -> Floats:
        """Predict the class indicator columns. The values are not restricted to [0, 1].

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        scores = self._compute_scores(X)
        return self._fit.predict_from_scores(scores)

    def _compute_probabilities(self, scores: Floats) -> Floats:
        return compute_softmax(
            self._inverse_temperature
            * self._compute_logits(self._fit.predict_from_scores(scores), self.rule_)
        )

    def _compute_logits(self, indicators: Floats, rule: str) -> Floats:
        return (
            indicators
            if rule == "largest"
            else self._discriminant.compute_logits(self._discriminant.compute_scores(indicators))
        )

    def _compute_prediction_columns(
        self, scores: Floats, t2: Floats, imputation_variances: Floats
    ) -> dict[str, Any]:
        probabilities = self._compute_probabilities(scores)
        columns = {f"p_{name}": column for name, column in zip(self.classes_, probabilities.T, strict=True)}
        return {"class": self.classes_[probabilities.argmax(1)], **columns}

    def _validate_training_targets(self, X: ArrayLike, y: ArrayLike, n_samples: int) -> Floats:
        self.classes_, class_indices = encode_classes(X, y, n_samples)
        self._target_names, self._is_single_target = list(self.classes_), False
        return np.eye(len(self.classes_))[class_indices]

    def _validate_new_targets(self, X: ArrayLike, y: ArrayLike, n_samples: int) -> Floats:
        return np.asarray(np.asarray(y)[:, None] == self.classes_, float)

    def _solve_components(self, xx: Floats | GramOperator, xy: Floats, n_components: int) -> LatentComponents:
        return fit_kernel_pls(xx, xy, n_components)


class SparsePLSDA(SparseEstimator, PLSDA):
    """PLS-DA in which each weight vector has `keep` nonzero entries.

    Parameters
    ----------
    n_components, scale, rule
        As for `PLSDA`.
    keep : int or sequence of int, default=10
        As for `SparsePLS`.

    Attributes
    ----------
    selected_ : ndarray or Series of shape (n_features,)
        The mask of the features in use. The other attributes are those of `PLSDA`.

    References
    ----------
    Lê Cao, Boitard and Besse (2011). Sparse PLS discriminant analysis: biologically relevant feature
    selection and graphical displays for multiclass problems.

    Examples
    --------
    >>> from softsense.models.examples import graded_reactor
    >>> int(SparsePLSDA(1, keep=2).fit(*graded_reactor()).selected_.sum())
    2
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        keep: int | Sequence[int] = 10,
        scale: bool = True,
        rule: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.keep = keep
        self.scale = scale
        self.rule = rule


def _fit_inverse_temperature(logits: Floats, indicators: Floats) -> float:
    """Return the factor on `logits` that minimizes the log loss.

    Label smoothing with the total weight of one sample keeps it finite for separable classes.
    """
    smoothed_labels = indicators + 1 / indicators.size

    def compute_loss(log_factor: float) -> float:
        return float(-np.sum(smoothed_labels * log_softmax(np.exp(log_factor) * logits, axis=1)))

    return float(np.exp(minimize_scalar(compute_loss, bounds=(-20, 5)).x))
