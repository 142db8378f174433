"""Preprocessing steps for pipelines: dummy coding and imputation."""

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from softsense.errors import InputError
from softsense.models.base.estimator import ArrayLike, TabularEstimator
from softsense.models.fitting.training_data import RowData
from softsense.utils.arrays import Floats
from softsense.utils.formatting import format_quoted

MAX_LEVEL_COUNT = 100


class UnseenLevelWarning(UserWarning):
    """A categorical column has a level that did not occur in the training data."""


class Dummies(TransformerMixin, TabularEstimator):  # type: ignore[misc]
    """Encode each text or categorical column of a DataFrame as one indicator column for each level.

    An unseen level raises `UnseenLevelWarning` and is encoded as NaN, which PCA and PLS impute.

    Parameters
    ----------
    drop_first : bool, default=False
        Whether to omit each column's first level. `MLR` needs this, since the full set is collinear.

    Attributes
    ----------
    levels_ : dict
        The sorted levels of each categorical column.

    Examples
    --------
    >>> Dummies().fit_transform(pd.DataFrame({"feed": [4.0, 5.0], "grade": ["A", "B"]}))
       feed  grade=A  grade=B
    0   4.0      1.0      0.0
    1   5.0      0.0      1.0
    """

    _allows_missing = True
    _fitted_attribute = "levels_"

    def __init__(self, *, drop_first: bool = False) -> None:
        self.drop_first = drop_first

    def fit(self, X: ArrayLike, y: ArrayLike = None) -> Self:
        """Record the levels of each categorical column.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            A column may have at most 100 levels.
        y : ignored

        Returns
        -------
        self
        """
        categorical: Any = (
            X.select_dtypes(["object", "string", "category"]) if isinstance(X, pd.DataFrame) else {}
        )
        levels = {name: sorted(column.dropna().unique(), key=str) for name, column in categorical.items()}
        if high_cardinality_names := [
            name for name, column_levels in levels.items() if len(column_levels) > MAX_LEVEL_COUNT
        ]:
            raise InputError(
                f"More than {MAX_LEVEL_COUNT} levels are in {format_quoted(high_cardinality_names)}. "
                "Drop or group them."
            )
        self._validate_training_inputs(self._replace_categorical_columns(X, levels), y)
        self.levels_ = levels
        return self

    def transform(self, X: ArrayLike) -> Any:
        """Replace each categorical column with its indicator columns.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        DataFrame or ndarray of shape (n_samples, n_features_out)
            A DataFrame if `X` and the training data are both DataFrames.
        """
        check_is_fitted(self)
        x = self._validate_new_inputs(self._replace_categorical_columns(X, self.levels_))
        if self._columns is None or not (self.levels_ or isinstance(X, pd.DataFrame)):
            return x
        if not isinstance(X, pd.DataFrame):
            raise InputError(
                "Dummies was fitted on a DataFrame with text columns. Pass a DataFrame here too."
            )
        for name, levels in self.find_unseen_levels(X).items():
            warnings.warn(
                f"{name!r} has the unseen level {format_quoted(levels)}: taken as missing.",
                UnseenLevelWarning,
                2,
            )
        encoded_columns = []
        for name, column in zip(self._columns, x.T, strict=True):
            if name in self.levels_:
                level_indices = pd.Index(self.levels_[name]).get_indexer(X[name])[:, None]
                column = np.where(
                    level_indices < 0,
                    np.nan,
                    level_indices == np.arange(self.drop_first, len(self.levels_[name])),
                )
            encoded_columns.append(column)
        return pd.DataFrame(np.column_stack(encoded_columns), X.index, self.get_feature_names_out())

    def find_unseen_levels(self, X: pd.DataFrame) -> dict[Any, list[Any]]:
        """Find the levels that did not occur in the training data.

        Parameters
        ----------
        X : DataFrame of shape (n_samples, n_features)

        Returns
        -------
        dict
            The unseen levels of each column that has any.
        """
        unseen_levels = {
            name: X[name][~X[name].isin(levels)].dropna().unique() for name, levels in self.levels_.items()
        }
        return {name: list(levels) for name, levels in unseen_levels.items() if len(levels)}

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        """Return the output names as an array, "column=level" for indicators. `input_features` is ignored."""
        check_is_fitted(self)
        indicator_names = {
            name: [f"{name}={level}" for level in levels[self.drop_first :]]
            for name, levels in self.levels_.items()
        }
        return np.array(
            [column for name in self._feature_names for column in indicator_names.get(name, [str(name)])],
            object,
        )

    @staticmethod
    def _replace_categorical_columns(X: ArrayLike, levels: dict[Any, Any]) -> ArrayLike:
        """Return `X` with zeros in the categorical columns, so that only the others are validated."""
        if isinstance(X, pd.DataFrame):
            X = X.copy()
            X[[name for name in levels if name in X]] = 0.0
        return X


class Impute(OneToOneFeatureMixin, TransformerMixin, TabularEstimator):  # type: ignore[misc]
    """Replace each missing value with its Gaussian conditional mean, given the rest of its row.

    Use it before `MLR` and the classifiers. PCA and PLS impute internally.

    Attributes
    ----------
    imputer_ : GaussianImputer
        The fitted Gaussian model.

    Examples
    --------
    >>> rows = np.array([[1, 2], [2, 4], [3, 6], [4, 8], [5, 10], [6, 12.0]])
    >>> Impute().fit(rows).transform([[7, np.nan]]).round(2)
    array([[ 7., 14.]])
    """

    _allows_missing = True
    _fitted_attribute = "imputer_"

    def fit(self, X: ArrayLike, y: ArrayLike = None) -> Self:
        """Estimate the mean and covariance by expectation-maximization.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            NaN marks a missing value.
        y : ignored

        Returns
        -------
        self
        """
        x = self._validate_training_inputs(X, y)
        self.imputer_ = RowData(x, x[:, :0]).imputer
        return self

    def transform(self, X: ArrayLike) -> Floats:
        """Impute the values that are not finite.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_features)
        """
        x = self._validate_new_inputs(X)
        return self.imputer_.impute_rows(x)
