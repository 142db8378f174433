"""Conversion of the `folds`, `split` and `groups` arguments to a splitter."""

from collections.abc import Iterable
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from softsense.errors import InputError
from softsense.models.base.estimator import ArrayLike, validate_integer
from softsense.models.core.splitters import (
    DEFAULT_FOLD_COUNT,
    FoldSplitter,
    PredefinedSplitter,
    TrainTestSplit,
)


def build_splitter(
    X: ArrayLike, y: ArrayLike, folds: Any, split: Any, seed: int, groups: ArrayLike
) -> FoldSplitter | PredefinedSplitter:
    """Build the splitter. A scikit-learn splitter is run once, so that all fits share the same folds."""
    is_fold_count = isinstance(folds, Number | str | None)
    is_splitter = not is_fold_count and hasattr(folds, "split")
    if groups is not None and not is_splitter:
        raise InputError("groups needs a splitter. Pass folds=GroupKFold(), or pass the groups as split.")
    if is_fold_count and isinstance(split, str):
        return FoldSplitter(validate_integer("folds", folds, 2), split, seed)
    if is_fold_count and folds == DEFAULT_FOLD_COUNT:
        splits = _split_by_label(split, len(X))
    elif not is_fold_count and isinstance(split, str) and split == "blocks":
        splits = _read_splits(folds.split(X, y, groups) if is_splitter else folds, len(X))
    else:
        raise InputError("folds and split both define the folds. Pass one of them.")
    return PredefinedSplitter(splits).select_rows(np.ones(len(X), bool))


def _split_by_label(labels: ArrayLike, n_samples: int) -> list[TrainTestSplit]:
    if np.shape(labels) != (n_samples,) or pd.isna(np.asarray(labels, object)).any():
        raise InputError(
            f"split must be 'blocks', 'interleaved', 'random', or a fold label for each of the {n_samples} "
            "rows. Pass a scikit-learn splitter as folds."
        )
    label_indices, distinct_labels = pd.factorize(pd.Series(labels))
    return [
        (None, np.flatnonzero(label_indices == label_index)) for label_index in range(len(distinct_labels))
    ]


def _read_splits(pairs: Iterable[Any], n_samples: int) -> list[TrainTestSplit]:
    indices = np.arange(n_samples)
    splits: list[TrainTestSplit] = []
    for pair in pairs:
        try:
            train, test = (np.unique(indices[selection]) for selection in pair)
        except TypeError, ValueError, IndexError:
            raise InputError(
                "folds must be a number, a scikit-learn splitter, or (train, test) pairs of row indices "
                f"below {n_samples}. Pass a fold label for each row as split."
            ) from None
        if len(np.intersect1d(train, test, assume_unique=True)):
            raise InputError("A pair in folds trains on rows that it tests. Remove them from one side.")
        splits.append((None if len(train) + len(test) == n_samples else train, test))
    return splits
