"""Cross-validation and permutation tests of any estimator."""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.utils import _safe_indexing

from softsense.errors import InputError
from softsense.models.base.estimator import ArrayLike, encode_classes, validate_integer, validate_targets
from softsense.models.base.latent import LatentEstimator
from softsense.models.core.moments import is_constant
from softsense.models.core.splitters import (
    DEFAULT_FOLD_COUNT,
    FoldSplitter,
    PredefinedSplitter,
    build_stratified_folds,
    iter_splits,
)
from softsense.models.estimators.adaptive import AdaptiveEstimator
from softsense.models.estimators.mlr import MLR
from softsense.models.fitting.training_data import build_training_data, find_usable_rows
from softsense.models.validation.results import (
    CrossValidationResult,
    LatentCrossValidationResult,
    PermutationTestResult,
    RefitCrossValidationResult,
)
from softsense.models.validation.splitting import build_splitter
from softsense.utils.blas_threads import select_blas_threads


def cross_validate(
    model: Any,
    X: ArrayLike,
    y: ArrayLike = None,
    *,
    folds: Any = DEFAULT_FOLD_COUNT,
    split: Any = "blocks",
    seed: int = 0,
    groups: ArrayLike = None,
) -> CrossValidationResult:
    """Cross-validate an estimator or pipeline, repeating every step, including scaling, in each fold.

    Parameters
    ----------
    model : estimator
        It is not modified.
    X : array-like of shape (n_samples, n_features)
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        None for PCA.
    folds : int, scikit-learn splitter or iterable, default=7
        The number of folds, a splitter, or (train, test) pairs of row indices.
    split : {"blocks", "interleaved", "random"} or array-like of shape (n_samples,), default="blocks"
        How rows are assigned to folds, or a fold label for each row. "blocks" are consecutive rows. The
        other two strategies are optimistic for autocorrelated data, such as process data.
    seed : int, default=0
        Seed for `split="random"`.
    groups : array-like of shape (n_samples,) or None, default=None
        Passed to the splitter in `folds`.

    Returns
    -------
    CrossValidationResult
        With `press`, `rmse`, `q2`, `overall_q2` and `best`. PCA and the latent-variable regressors add
        `jackknife()`; classifiers add `predictions`, `confusion` and `error_rate`.

    Examples
    --------
    >>> from softsense.models import PLS
    >>> from softsense.models.examples import reactor
    >>> validation = cross_validate(PLS(5), *reactor())
    >>> validation.press.shape, float(validation.overall_q2[validation.best].round(1))
    ((5, 1), 1.0)
    """
    return _validate_model(model, X, y, build_splitter(X, y, folds, split, seed, groups))


def permutation_test(
    model: Any,
    X: ArrayLike,
    y: ArrayLike,
    *,
    rounds: int = 99,
    folds: Any = DEFAULT_FOLD_COUNT,
    split: Any = "blocks",
    seed: int = 0,
    groups: ArrayLike = None,
) -> PermutationTestResult:
    """Test whether the best cross-validated Q² could arise with `y` independent of `X`.

    `y` is shifted circularly, which preserves its autocorrelation. With `split="interleaved"` or "random"
    it is shuffled instead.

    Parameters
    ----------
    model, X, y, folds, split, groups
        As for `cross_validate`.
    rounds : int, default=99
        The number of permutations. There are at most `n_samples - 1` circular shifts.
    seed : int, default=0
        Seed for the permutations and for `split="random"`.

    Returns
    -------
    PermutationTestResult

    Examples
    --------
    >>> from softsense.models import PLS
    >>> from softsense.models.examples import reactor
    >>> permutation_test(PLS(2), *reactor(), rounds=19).p
    0.05
    """
    splitter = build_splitter(X, y, folds, split, seed, groups)

    def compute_best_q2(targets: ArrayLike) -> float:
        return float(_validate_model(model, X, targets, splitter).overall_q2.max())

    rng, values, observed_q2 = np.random.default_rng(seed), np.asarray(y), compute_best_q2(y)
    rounds = validate_integer("rounds", rounds)
    if isinstance(splitter, PredefinedSplitter) or splitter.strategy == "blocks":
        shifts = rng.permutation(np.arange(1, len(values)))[:rounds]
        return PermutationTestResult(
            observed_q2, np.array([compute_best_q2(np.roll(values, shift, 0)) for shift in shifts])
        )
    return PermutationTestResult(
        observed_q2, np.array([compute_best_q2(rng.permutation(values)) for _ in range(rounds)])
    )


def validate_by_refitting(
    model: Any, X: ArrayLike, y: ArrayLike, splitter: FoldSplitter | PredefinedSplitter
) -> RefitCrossValidationResult:
    """Cross-validate through `fit` and `predict` alone, so that any tuning is repeated inside each fold."""
    if y is None:
        raise InputError(f"{type(model).__name__} can be cross-validated only against a target. Pass y.")
    if is_classifier(model):
        classes, class_indices = encode_classes(X, y, len(X))
        observed, names = np.eye(len(classes))[class_indices], list(classes)
        is_sorted = np.count_nonzero(np.diff(class_indices)) == len(classes) - 1
        if is_sorted and isinstance(splitter, FoldSplitter) and splitter.strategy == "blocks":
            # An unstratified block could contain a whole class, which its training set would then lack.
            splitter = PredefinedSplitter(
                [(None, test) for test in build_stratified_folds(class_indices, splitter.fold_count)]
            )
    else:
        observed, names, _ = validate_targets(X, y, len(X))
    test_indices, fold_predictions = [], []
    for train, test in iter_splits(splitter, len(X)):
        train_x, test_x = _safe_indexing(X, train), _safe_indexing(X, test)
        predicted = np.zeros((len(test), len(names)))
        if is_classifier(model):
            fitted_model = clone(model).fit(train_x, _safe_indexing(y, train))
            column_indices = [names.index(name) for name in fitted_model.classes_]
            predicted[:, column_indices] = fitted_model.predict_proba(test_x)
        else:
            # A target that is constant in the training set is predicted as that constant.
            targets = observed[train]
            predicted[:] = target_means = np.nanmean(targets, 0)
            if len(varying_indices := np.flatnonzero(~is_constant(target_means, np.nanstd(targets, 0)))):
                fitted_model = clone(model).fit(
                    train_x, targets[:, 0] if np.ndim(y) == 1 else targets[:, varying_indices]
                )
                predicted[:, varying_indices] = np.reshape(fitted_model.predict(test_x), (len(test), -1))
        test_indices.append(test)
        fold_predictions.append(predicted)
    order = np.argsort(np.concatenate(test_indices), kind="stable")
    row_indices, predicted = np.concatenate(test_indices)[order], np.vstack(fold_predictions)[order]
    observed = observed[row_indices]
    press = np.nanmean(np.square(predicted - observed), 0, keepdims=True) * len(row_indices)
    predictions = pd.DataFrame(
        predicted, X.index[row_indices] if isinstance(X, pd.DataFrame) else row_indices, names
    )
    return RefitCrossValidationResult(
        press, np.nanvar(observed, 0) * len(row_indices), len(row_indices), names, predictions, observed
    )


def _validate_model(
    model: Any, X: ArrayLike, y: ArrayLike, splitter: FoldSplitter | PredefinedSplitter
) -> CrossValidationResult:
    is_partition = isinstance(splitter, FoldSplitter) or splitter.is_partition(len(X))
    if not isinstance(model, LatentEstimator) or (isinstance(model, MLR) and not is_partition):
        return validate_by_refitting(model, X, y, splitter)
    if not (is_partition or model._requires_targets):
        raise InputError(
            f"{type(model).__name__} needs folds that test each row once and train on all other rows. "
            "Use a splitter such as KFold or GroupKFold."
        )
    if is_classifier(model) or (isinstance(model, AdaptiveEstimator) and y is not None) or not is_partition:
        # These fits cannot be derived from the folds' moments, so each component count is refitted.
        max_components = model.n_components or clone(model).fit(X, y).n_components_
        validations = [
            validate_by_refitting(clone(model).set_params(n_components=a + 1), X, y, splitter)
            for a in range(max_components)
        ]
        return replace(validations[-1], _press=np.vstack([validation._press for validation in validations]))
    model = copy(model)
    x, targets = model._validate_xy(X, y)
    if isinstance(splitter, PredefinedSplitter):  # dropping these rows later would shift the indices
        is_usable = find_usable_rows(x, targets)
        x, targets, splitter = x[is_usable], targets[is_usable], splitter.select_rows(is_usable)
    training_data = build_training_data(x, targets, splitter, model._requires_rows)
    model._check_training_data(training_data)
    with select_blas_threads(training_data.n_features):
        fold_fits = model._run_cross_validation(training_data, model._get_max_components(training_data))
        press = fold_fits.press[-1:] if isinstance(model, MLR) else fold_fits.press
    return LatentCrossValidationResult(
        press,
        fold_fits.total_sum_of_squares,
        training_data.n_samples,
        model._target_names or list(model._feature_names),
        model,
        fold_fits,
    )
