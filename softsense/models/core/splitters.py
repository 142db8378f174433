"""Assignment of samples to cross-validation folds."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from softsense.errors import InputError
from softsense.utils.arrays import Bools, Ints

DEFAULT_FOLD_COUNT = 7

type FoldIndices = slice | Ints
type TrainTestSplit = tuple[Ints | None, Ints]  # training indices (None: all other rows), test indices


@dataclass(frozen=True)
class FoldSplitter:
    """K-fold splitter. `strategy` is "blocks", "interleaved" or "random"."""

    fold_count: int = DEFAULT_FOLD_COUNT
    strategy: str = "blocks"
    seed: int = 0

    def __call__(self, n_samples: int) -> list[FoldIndices]:
        """Return the test indices of each fold. The first folds are one larger if the split is uneven."""
        fold_count = min(self.fold_count, n_samples)
        if self.strategy == "blocks":
            fold_size, remainder = divmod(n_samples, fold_count)
            edges = [fold * fold_size + min(fold, remainder) for fold in range(fold_count + 1)]
            return [slice(start, stop) for start, stop in pairwise(edges)]
        if self.strategy == "interleaved":
            return [slice(fold, None, fold_count) for fold in range(fold_count)]
        if self.strategy == "random":
            order = np.random.default_rng(self.seed).permutation(n_samples)
            return [np.sort(order[fold::fold_count]) for fold in range(fold_count)]
        raise InputError(f"split must be 'blocks', 'interleaved' or 'random', not {self.strategy!r}.")


@dataclass(frozen=True)
class PredefinedSplitter:
    """A splitter whose training and test indices are supplied by the caller."""

    splits: list[TrainTestSplit]

    def __call__(self, n_samples: int) -> list[FoldIndices]:
        return [test for _, test in self.splits]

    def is_partition(self, n_samples: int) -> bool:
        """Return whether each row is tested exactly once, by a fit on all other folds."""
        test_indices = np.sort(np.concatenate([test for _, test in self.splits]))
        return all(train is None for train, _ in self.splits) and np.array_equal(
            test_indices, np.arange(n_samples)
        )

    def select_rows(self, mask: Bools) -> PredefinedSplitter:
        """Return the same folds for the data without the rows where `mask` is False."""
        new_indices = np.cumsum(mask) - 1
        splits = [
            (None if train is None else new_indices[train[mask[train]]], new_indices[test[mask[test]]])
            for train, test in self.splits
            if mask[test].any()
        ]
        if not splits or any(len(test) == mask.sum() for _, test in splits):
            raise InputError("The folds leave no usable rows to test or to train on. Give at least 2 folds.")
        return PredefinedSplitter(splits)


def iter_splits(splitter: FoldSplitter | PredefinedSplitter, n_samples: int) -> Iterator[tuple[Ints, Ints]]:
    """Yield the training indices and the test indices of each fold."""
    indices = np.arange(n_samples)
    if isinstance(splitter, FoldSplitter):
        splitter = PredefinedSplitter([(None, indices[fold]) for fold in splitter(n_samples)])
    for train, test in splitter.splits:
        yield np.delete(indices, test) if train is None else train, test


def build_stratified_folds(class_indices: Ints, fold_count: int = DEFAULT_FOLD_COUNT) -> list[Ints]:
    """Return test indices with one consecutive block of each class per fold, for data sorted by class."""
    fold_indices = np.empty(len(class_indices), int)
    for class_index, class_count in enumerate(np.bincount(class_indices)):
        fold_indices[class_indices == class_index] = (
            np.arange(class_count) * fold_count // class_count + class_index
        ) % fold_count
    return [np.flatnonzero(fold_indices == fold) for fold in np.unique(fold_indices)]


def split_fold_in_half(fold: FoldIndices, n_samples: int) -> list[FoldIndices]:
    if not isinstance(fold, slice):
        return list(np.array_split(fold, 2))
    row_indices = range(n_samples)[fold]
    middle = row_indices[len(row_indices) // 2]
    return [
        slice(row_indices.start, middle, row_indices.step),
        slice(middle, row_indices.stop, row_indices.step),
    ]
