"""Input validation and labelling of results, shared by all estimators."""

from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from softsense.errors import InputError
from softsense.utils.arrays import Floats, Ints
from softsense.utils.formatting import format_quoted

type ArrayLike = Any  # an array, a DataFrame or nested lists
type LabelledArray = Any  # a DataFrame or Series if the model was fitted on a DataFrame, else an array


class TabularEstimator(BaseEstimator):  # type: ignore[misc]
    """A scikit-learn estimator that matches DataFrame columns by name and labels its results with them."""

    _allows_missing = False
    _fitted_attribute: str  # name of the attribute whose presence marks a completed fit
    _columns: pd.Index | None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, self._fitted_attribute)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._allows_missing
        return tags

    def _reset_fit(self) -> None:
        """Mark the estimator as unfitted, so that a failed refit cannot pair old results with new names."""
        for name in (self._fitted_attribute, "feature_names_in_"):
            self.__dict__.pop(name, None)

    def _validate_training_inputs(self, X: ArrayLike, y: ArrayLike) -> Floats:
        """Reset the fit, record the columns of `X`, and return it as a float array."""
        self._reset_fit()
        if y is None and self.__sklearn_tags__().target_tags.required:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        x = self._convert_to_floats(X, min_samples=2)
        self.n_features_in_, self._columns = x.shape[1], X.columns if isinstance(X, pd.DataFrame) else None
        if self._columns is not None:
            if self._columns.has_duplicates:
                duplicate_names = self._columns[self._columns.duplicated()].unique()
                raise InputError(
                    f"More than one column is named {format_quoted(duplicate_names)}. Give each its own name."
                )
            if self._columns.inferred_type == "string":
                self.feature_names_in_ = self._columns.to_numpy(object)
        return x

    def _validate_new_inputs(self, X: ArrayLike) -> Floats:
        """Return `X` as a float array. The columns of a DataFrame are matched by name."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)  # only to raise its error: it is slower than predicting one row
        if isinstance(X, pd.DataFrame) and self._columns is not None and not X.columns.equals(self._columns):
            if len(missing_names := self._columns.difference(X.columns, sort=False)):
                raise InputError(
                    f"X lacks {format_quoted(missing_names)}. Give every column used in training."
                )
            X = X[self._columns]
        x = self._convert_to_floats(X, min_samples=1)
        if x.shape[1] != self.n_features_in_:
            raise InputError(
                f"X has {x.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return x

    def _convert_to_floats(self, X: ArrayLike, min_samples: int) -> Floats:
        if isinstance(X, pd.DataFrame):
            X = _convert_frame_to_floats(
                X, "Drop such columns, or put Dummies() before the model to code them."
            )
        if not (_is_float_array(X) and X.ndim == 2 and X.size and len(X) >= min_samples):
            X = check_array(
                X, dtype=float, ensure_all_finite=False, ensure_min_samples=min_samples, estimator=self
            )
        if not self._allows_missing and not np.isfinite(X).all():
            raise InputError(
                f"{type(self).__name__} cannot use NaN or inf. Put Impute() before it, or drop those rows."
            )
        return np.asarray(X)

    @property
    def _feature_names(self) -> pd.Index:
        if self._columns is None:
            return pd.Index([f"x{column}" for column in range(self.n_features_in_)])
        return self._columns

    def _attach_labels(self, values: np.ndarray, index: Any, columns: Any = None) -> LabelledArray:
        """Return a Series or DataFrame if the model was fitted on a DataFrame, and `values` otherwise."""
        if self._columns is None:
            return values
        return pd.Series(values, index) if values.ndim == 1 else pd.DataFrame(values, index, columns)


def validate_targets(X: ArrayLike, y: ArrayLike, n_samples: int) -> tuple[Floats, list[Any], bool]:
    """Return `y` with shape (n_samples, n_targets), the target names, and whether `y` was one-dimensional."""
    names = list(y.columns) if isinstance(y, pd.DataFrame) else [getattr(y, "name", None) or "y"]
    values = y
    if isinstance(y, pd.Series | pd.DataFrame):
        values = _convert_frame_to_floats(pd.DataFrame(y), "To predict classes, use LDA or PLSDA.").reshape(
            y.shape
        )
    if not (_is_float_array(values) and values.ndim in (1, 2)):
        values = check_array(y, dtype=float, ensure_2d=False, ensure_all_finite=False, input_name="y")
    _check_row_alignment(X, y, n_samples, len(values))
    targets = values.reshape(n_samples, -1)
    if len(names) != targets.shape[1]:
        names = [f"y{target_index}" for target_index in range(targets.shape[1])]
    return targets, names, values.ndim == 1


def encode_classes(X: ArrayLike, y: ArrayLike, n_samples: int) -> tuple[np.ndarray, Ints]:
    """Return the sorted classes, and each sample's index into them."""
    labels = column_or_1d(y, warn=True)
    _check_row_alignment(X, y, n_samples, len(labels))
    if unlabelled_count := int(pd.isna(labels).sum()):
        raise InputError(f"{unlabelled_count} rows have NaN for their class in y. Drop them.")
    class_indices, classes = pd.factorize(labels, sort=True)
    if classes.dtype.kind == "f" and np.isinf(classes).any():
        raise InputError("The classes in y include inf. Drop those rows.")
    # Tiled to avoid its warning that most labels are unique.
    check_classification_targets(np.tile(classes, 3))
    if len(classes) < 2:
        raise InputError(f"y has only one class, {classes[0]}. Give rows of at least 2 classes.")
    return np.asarray(classes, labels.dtype), class_indices


def validate_integer(name: str, value: object, minimum: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def is_number(value: object) -> bool:
    return isinstance(value, Real)


def check_confidence(confidence: float) -> None:
    if not (is_number(confidence) and 0 < confidence < 1):
        raise InputError(f"confidence must be between 0 and 1, such as 0.99, not {confidence!r}.")


def get_row_index(X: ArrayLike) -> pd.Index | None:
    return X.index if isinstance(X, pd.DataFrame) else None


def _check_row_alignment(X: ArrayLike, y: ArrayLike, x_row_count: int, y_row_count: int) -> None:
    if x_row_count != y_row_count:
        raise InputError(f"X has {x_row_count} rows but y has {y_row_count}. Give one target for each row.")
    are_labelled = isinstance(X, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame)
    if are_labelled and not X.index.equals(y.index) and X.index.sort_values().equals(y.index.sort_values()):
        raise InputError("X and y have the same row labels in different orders. Pass y.loc[X.index].")


def _is_float_array(values: ArrayLike) -> bool:
    return type(values) is np.ndarray and values.dtype == float


def _convert_frame_to_floats(frame: pd.DataFrame, remedy: str) -> Floats:
    if all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in set(frame.dtypes.to_numpy())):
        return frame.to_numpy(float)
    if non_numeric_names := [name for name, column in frame.items() if not _is_numeric_column(column)]:
        raise InputError(f"Not all values are numbers in {format_quoted(non_numeric_names)}. {remedy}")
    return frame.to_numpy(float, na_value=np.nan)


def _is_numeric_column(column: pd.Series) -> bool:
    if column.dtype == object:
        column = column.dropna().infer_objects()
    return column.empty or pd.api.types.is_numeric_dtype(column)
