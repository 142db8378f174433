"""Comparison of several methods on the same cross-validation folds."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LassoCV, LogisticRegression, RidgeCV
from sklearn.model_selection import KFold
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from softsense.errors import InputError
from softsense.models.base.estimator import ArrayLike
from softsense.models.core.splitters import DEFAULT_FOLD_COUNT, PredefinedSplitter
from softsense.models.estimators.lda import LDA
from softsense.models.estimators.mlr import MLR
from softsense.models.estimators.pca import PCR
from softsense.models.estimators.pls import PLS
from softsense.models.estimators.plsda import PLSDA, SparsePLSDA
from softsense.models.estimators.preprocessing import Impute
from softsense.models.estimators.robust import RobustPLS
from softsense.models.estimators.sparse import SparsePLS, VIPSelector
from softsense.models.estimators.sparse_lda import SparseLDA
from softsense.models.fitting.training_data import find_usable_rows
from softsense.models.validation.cross_validation import validate_by_refitting
from softsense.models.validation.splitting import build_splitter


def build_default_regressors(is_multi_target: bool = False) -> dict[str, Any]:
    """Return the regressors that `compare` uses by default. Each tunes itself on its training data."""
    lasso = LassoCV(cv=KFold(5), tol=1e-3)
    return {
        "PLS": PLS(),
        "PCR": PCR(),
        "MLR": make_pipeline(Impute(), MLR()),
        "sparse PLS": SparsePLS(),
        "VIP-selected PLS": make_pipeline(VIPSelector(), PLS()),
        "robust PLS": RobustPLS(),
        "ridge": make_pipeline(Impute(), StandardScaler(), RidgeCV(np.logspace(-4, 5, 19), cv=KFold(5))),
        "lasso": make_pipeline(
            Impute(), StandardScaler(), MultiOutputRegressor(lasso) if is_multi_target else lasso
        ),
    }


def build_default_classifiers() -> dict[str, Any]:
    """Return the classifiers that `compare` uses by default."""
    logistic = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    models = {"LDA": LDA(), "sparse LDA": SparseLDA(), "PLS-DA": PLSDA(), "sparse PLS-DA": SparsePLSDA()}
    return {name: make_pipeline(Impute(), model) for name, model in (models | {"logistic": logistic}).items()}


def compare(
    X: ArrayLike,
    y: ArrayLike,
    models: Mapping[str, Any] | None = None,
    *,
    folds: Any = DEFAULT_FOLD_COUNT,
    split: Any = "blocks",
    seed: int = 0,
    groups: ArrayLike = None,
) -> pd.DataFrame:
    """Cross-validate several methods on the same folds, and rank them by Q².

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
    models : mapping of str to estimator, or None, default=None
        None compares eight regressors if `y` is numeric, and five classifiers otherwise.
    folds, split, seed, groups
        As for `cross_validate`.

    Returns
    -------
    DataFrame
        One row for each method, best first, with `q2`, and `rmse <target>` or `error_rate`. `refusal` holds
        the error message of a method that rejected the data.

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> list(compare(*reactor(), {"PLS": PLS(), "MLR": MLR()}))
    ['q2', 'rmse purity', 'refusal']
    """
    if models is None:
        is_numeric = all(dtype.kind in "fiu" for dtype in pd.DataFrame(y).dtypes)
        models = build_default_regressors(np.ndim(y) > 1) if is_numeric else build_default_classifiers()
    if not isinstance(models, Mapping):
        raise InputError("models must map a name to each estimator, such as {'PLS': PLS(), 'PCR': PCR()}.")
    splitter = build_splitter(X, y, folds, split, seed, groups)
    is_usable = find_usable_rows(*(np.where(pd.DataFrame(values).isna(), np.nan, 0) for values in (X, y)))
    if not is_usable.all():
        X, y = (
            values[is_usable] if hasattr(values, "shape") else np.asarray(values)[is_usable]
            for values in (X, y)
        )
        if isinstance(splitter, PredefinedSplitter):
            splitter = splitter.select_rows(is_usable)
    metrics: dict[str, dict[str, Any]] = {}
    error_messages = {}
    for name, model in models.items():
        try:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                validation = validate_by_refitting(model, X, y, splitter)
        except ValueError as error:
            error_messages[name] = str(error).strip().splitlines()[0]
            continue
        rmse_columns = {f"rmse {target}": error for target, error in validation.rmse.iloc[0].items()}
        metrics[name] = {"q2": validation.overall_q2.iloc[0]}
        metrics[name] |= {"error_rate": validation.error_rate} if is_classifier(model) else rmse_columns
    if not metrics:
        raise InputError(next(iter(error_messages.values()), "models is empty. Pass at least one estimator."))
    table = pd.DataFrame.from_dict(metrics, orient="index").reindex(list(models))
    return table.assign(refusal=[error_messages.get(name, "") for name in models]).sort_values(
        "q2", ascending=False
    )
