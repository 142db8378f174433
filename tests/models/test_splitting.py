"""The `folds`, `split` and `groups` arguments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import model_selection
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneOut,
    PredefinedSplit,
    RepeatedKFold,
    ShuffleSplit,
    StratifiedKFold,
    TimeSeriesSplit,
)

from softsense.errors import InputError
from softsense.models import LDA, MLR, PCA, PLS, PLSDA, compare, cross_validate, permutation_test
from softsense.models.examples import graded_reactor, reactor

X, Y = (part[:60] for part in reactor())
LABELS = np.array(list("abcd"))[np.arange(60) // 5 % 4]
SPLITTERS = [
    KFold(4),
    KFold(4, shuffle=True, random_state=0),
    LeaveOneOut(),
    PredefinedSplit(np.arange(60) % 4 - 1),
    TimeSeriesSplit(2, gap=2),
    ShuffleSplit(3, test_size=0.2, random_state=0),
    RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
]


def compute_rmse(model, splits):
    errors = [
        model.fit(X.iloc[train], Y.iloc[train]).predict(X.iloc[test]) - Y.iloc[test] for train, test in splits
    ]
    return np.sqrt(np.mean(np.square(np.concatenate(errors))))


@pytest.mark.parametrize("model", [PLS(2), MLR()], ids=repr)
@pytest.mark.parametrize("splitter", SPLITTERS, ids=lambda splitter: type(splitter).__name__)
def test_any_splitter_gives_the_error_of_its_own_folds(model, splitter):
    expected = compute_rmse(model, splitter.split(X))
    for folds in splitter, splitter.split(X):
        assert_allclose(cross_validate(model, X, Y, folds=folds).rmse.iloc[-1], expected)
    assert_allclose(compare(X, Y, {"model": model}, folds=splitter)["rmse purity"], expected)


def test_labels_and_groups_define_the_folds():
    expected = compute_rmse(PLS(2), GroupKFold(4).split(X, Y, LABELS))
    for options in {"split": LABELS}, {"split": list(LABELS)}, {"folds": GroupKFold(4), "groups": LABELS}:
        assert_allclose(cross_validate(PLS(2), X, Y, **options).rmse.iloc[-1], expected)
        assert permutation_test(PLS(2), X, Y, rounds=9, **options).p == 0.1
    assert cross_validate(PCA(2), X, split=LABELS).jackknife().loadings.low.notna().all(axis=None)


def test_rows_that_are_dropped_do_not_shift_the_folds():
    is_kept = np.arange(60) % 7 > 0
    targets = Y.where(is_kept)
    expected = cross_validate(PLS(2), X[is_kept], Y[is_kept], split=LABELS[is_kept]).rmse.iloc[-1]
    assert_allclose(cross_validate(PLS(2), X, targets, split=LABELS).rmse.iloc[-1], expected)
    assert_allclose(compare(X, targets, {"PLS": PLS(2)}, split=LABELS)["rmse purity"], expected)


@pytest.mark.parametrize("model", [LDA(), PLSDA(2)], ids=repr)
def test_a_stratified_splitter_is_given_the_classes(model):
    inputs, grades = graded_reactor()
    expected = model_selection.cross_val_predict(
        model, inputs, grades, cv=StratifiedKFold(3), method="predict_proba"
    )
    assert_allclose(cross_validate(model, inputs, grades, folds=StratifiedKFold(3)).predictions, expected)


def test_rows_sorted_by_class_are_validated_by_default():
    classes = np.repeat(np.arange(8), 10)
    inputs = 10 * np.eye(8)[classes] + np.random.default_rng(0).normal(size=(80, 8))
    assert cross_validate(LDA(), inputs, classes).error_rate == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": LABELS[:5]}, "each of the 60 rows"),
        ({"split": np.where(LABELS == "a", None, LABELS)}, "each of the 60 rows"),
        ({"split": KFold()}, "splitter as folds"),
        ({"split": np.zeros(60)}, "at least 2 folds"),
        ({"folds": LABELS}, "as split"),
        ({"folds": [([0, 1, 2], [60])]}, "below 60"),
        ({"folds": [([0, 1, 2], [2, 3])]}, "rows that it tests"),
        ({"folds": KFold(), "split": "random"}, "one of them"),
        ({"folds": 3, "split": LABELS}, "one of them"),
        ({"folds": 1}, "at least 2"),
        ({"groups": LABELS}, "needs a splitter"),
    ],
)
def test_invalid_folds_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        cross_validate(PLS(2), X, Y, **options)
    with pytest.raises(InputError, match=message):
        compare(X, Y, **options)


def test_pca_rejects_folds_that_are_not_a_partition():
    with pytest.raises(InputError, match="test each row once"):
        cross_validate(PCA(2), X, folds=TimeSeriesSplit())
