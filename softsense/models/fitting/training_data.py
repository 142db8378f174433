"""Training data in two forms with one interface: `RowData` keeps the rows, `MomentData` their moments.

Vectors and matrices over all columns list the `n_features` columns of X first, then those of Y.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.linalg.lapack import dpotrf, dpstrf

from softsense.errors import InputError
from softsense.models.core.imputation import GaussianImputer, fit_imputer, fit_imputer_by_em
from softsense.models.core.linalg import FEATURES_PER_PASS, GramOperator, multiply_few_rows
from softsense.models.core.moments import Moments, merge_moments
from softsense.models.core.splitters import DEFAULT_FOLD_COUNT, FoldIndices, FoldSplitter, split_fold_in_half
from softsense.utils.arrays import Bools, Floats
from softsense.utils.blas_threads import map_in_threads, select_blas_threads

MAX_MOMENT_COLUMNS = 700  # above either limit, the moments cost more than the rows
MAX_MOMENT_FOLDS = 30
MAX_SINGLE_THREAD_CELLS = 2_000_000
MIN_SAMPLES_PER_FEATURE_TO_HALVE = 100  # with fewer, merging the halves of a fold costs more than it saves
MAX_LAZY_CELLS = 250_000
MAX_COPIED_CELLS = 10_000_000  # limit on copying the rows only because that is faster than their moments
OVERHEAD_PASS_COUNT = 15  # passes over the rows that a fit needs in addition to one per component

type TrainingData = MomentData | RowData


class RowData:
    """A centred copy of the rows, for wide data, missing values and methods that need individual samples.

    If `origin` is given, `x` and `y` are relative to it, and are centred in place instead of copied.
    """

    def __init__(
        self, x: Floats, y: Floats, folds: list[FoldIndices] | None = None, origin: Floats | None = None
    ):
        self.n_samples, self.n_features = x.shape
        self.folds = folds or FoldSplitter()(self.n_samples)
        self.x, x_statistics = _centre_columns(x, inplace=origin is not None)
        self.y, y_statistics = _centre_columns(y, inplace=origin is not None)
        mean, self.std, observed_counts = np.hstack([x_statistics, y_statistics])
        if not np.isfinite(self.std).all():
            raise InputError("X or y has a value that is infinite or overflows. Replace it with NaN.")
        self.mean = mean if origin is None else origin + mean
        self.has_missing = bool(observed_counts.min() < self.n_samples)
        self.observed_fractions = np.maximum(observed_counts, 1) / self.n_samples

    @cached_property
    def imputer(self) -> GaussianImputer:
        return fit_imputer_by_em(self.x, self.mean[: self.n_features])

    @property
    def imputed(self) -> RowData:
        """The data without missing values. X is imputed from X alone, to avoid leaking the targets."""
        if not self.has_missing:
            return self
        rows = self.compute_centred_rows(self.mean)
        if np.isnan(self.y).any():
            rows = fit_imputer_by_em(rows, self.mean).impute_rows(rows, self.mean)
        return RowData(rows[:, : self.n_features], rows[:, self.n_features :], self.folds, self.mean)

    def to_moments(self) -> MomentData:
        row_data = self.imputed
        folds = compute_fold_moments(row_data.x, row_data.y, row_data.folds)
        return MomentData(self.n_features, [replace(fold, mean=fold.mean + row_data.mean) for fold in folds])

    def prepare_for_validation(self) -> MomentData | RowData:
        """Return the representation that is cheapest to cross-validate."""
        if not self.has_missing and should_use_moments(self.x, self.y, self.folds):
            return self.to_moments()
        return self

    def compute_covariances(self, scale_factors: Floats) -> tuple[GramOperator, Floats]:
        """Return the covariances of scaled X with itself, as an operator, and with scaled Y."""
        variances = np.square(self.std * scale_factors)[: self.n_features]
        covariance_factors = scale_factors / np.sqrt(max(self.n_samples - 1, 1))
        x_factors, y_factors = covariance_factors[: self.n_features], covariance_factors[self.n_features :]
        yx = multiply_few_rows((self.y * y_factors).T, self.x) * x_factors
        return GramOperator(self.x, x_factors, variances), yx.T

    def compute_centred_rows(self, centre: Floats | float, reference: RowData | None = None) -> Floats:
        """Return [X, Y] minus `centre`. X is imputed by the imputer of `reference`, by default this data."""
        rows = np.hstack([self._impute_x(reference or self), self.y])
        rows += self.mean - centre
        return rows

    def select_rows(self, mask: Bools) -> Self:
        return type(self)(self.x[mask], self.y[mask], origin=self.mean)

    def iter_splits(self) -> Iterator[tuple[Self, Self]]:
        """Yield the training data and the test data of each fold."""
        for fold in self.folds:
            test_mask = np.zeros(self.n_samples, bool)
            test_mask[fold] = True
            yield self.select_rows(~test_mask), self.select_rows(test_mask)

    def _impute_x(self, reference: RowData) -> Floats:
        if self.has_missing and np.isnan(self.x).any():
            return reference.imputer.impute_rows(self.x, self.mean[: self.n_features])
        return self.x


class MomentData:
    """Complete rows, of which only the moments of each fold are kept."""

    def __init__(self, n_features: int, folds: list[Moments]) -> None:
        self.n_features, self._fold_moments = n_features, folds
        self.total_moments = (
            folds[0] if len(folds) == 1 else merge_moments(folds, np.ones((1, len(folds))))[0]
        )
        self.n_samples, self.mean = self.total_moments.weight, self.total_moments.mean

    @property
    def folds(self) -> list[Moments]:
        return self._fold_moments

    @cached_property
    def std(self) -> Floats:
        return self.total_moments.std

    @property
    def observed_fractions(self) -> Floats:
        """The fraction of each column that is not missing."""
        return np.ones(len(self.mean))

    @property
    def imputed(self) -> Self:
        return self

    def to_moments(self) -> Self:
        return self

    def prepare_for_validation(self) -> Self:
        return self

    @cached_property
    def imputer(self) -> GaussianImputer:
        return fit_imputer(
            self.mean[: self.n_features],
            self.compute_centred_rows(self.mean)[:, : self.n_features],
            self.n_samples,
        )

    def compute_covariances(self, scale_factors: Floats) -> tuple[Floats, Floats]:
        """Return the covariances of scaled X with itself and with scaled Y."""
        covariances = self.total_moments.scatter[: self.n_features] * scale_factors
        covariances *= scale_factors[: self.n_features, None] / max(self.n_samples - 1, 1)
        return covariances[:, : self.n_features], covariances[:, self.n_features :]

    def compute_centred_rows(self, centre: Floats) -> Floats:
        """Return at most n_columns synthetic rows with the same cross-products about `centre` as the data."""
        cholesky, is_singular = dpotrf(self.total_moments.compute_scatter_about(centre).T, overwrite_a=True)
        if not is_singular:
            return np.asarray(cholesky)
        scatter = self.total_moments.compute_scatter_about(centre)
        column_norms = np.sqrt(np.abs(scatter.diagonal())) + np.finfo(float).tiny ** 0.5
        cholesky, pivots, rank, _ = dpstrf(scatter / column_norms / column_norms[:, None])
        return np.asarray(np.triu(cholesky[:rank])[:, np.argsort(pivots)] * column_norms)

    def iter_splits(self) -> Iterator[tuple[MomentData, MomentData]]:
        """Yield the training data and the test data of each fold."""
        training_moments = merge_moments(self.folds, 1 - np.eye(len(self.folds)))
        for training, test in zip(training_moments, self.folds, strict=True):
            yield MomentData(self.n_features, [training]), MomentData(self.n_features, [test])

    def append_folds(self, new_folds: list[Moments], forgetting_factor: float = 1.0) -> MomentData:
        """Return the data with `new_folds` appended, after applying `forgetting_factor` to the others.

        Adjacent folds of lowest weight are merged, so that the folds remain consecutive blocks of time.
        """
        folds = [fold.apply_forgetting(forgetting_factor) for fold in self.folds] + new_folds
        while len(folds) > DEFAULT_FOLD_COUNT:
            index = int(np.argmin([first.weight + second.weight for first, second in pairwise(folds)]))
            folds[index : index + 2] = [folds[index] + folds[index + 1]]
        return MomentData(self.n_features, folds)


class LazyMomentData(MomentData):
    """Small data, which are copied so that the moments of each fold can be computed on first use."""

    def __init__(self, x: Floats, y: Floats, folds: list[FoldIndices]) -> None:
        super().__init__(x.shape[1], compute_fold_moments(x, y, [slice(None)]))
        self._source = x.copy("K"), y.copy(), folds

    @cached_property
    def folds(self) -> list[Moments]:
        return compute_fold_moments(*self._source)


def should_use_moments(x: Floats, y: Floats, folds: list[FoldIndices]) -> bool:
    n_columns = x.shape[1] + y.shape[1]
    return n_columns <= min(len(x), MAX_MOMENT_COLUMNS) and len(folds) <= MAX_MOMENT_FOLDS


def compute_fold_moments(x: Floats, y: Floats, folds: list[FoldIndices]) -> list[Moments]:
    def compute_moments(row_indices: FoldIndices) -> Moments:
        return Moments.from_xy(x[row_indices], y[row_indices])

    if x.size <= MAX_SINGLE_THREAD_CELLS:
        with select_blas_threads(x.shape[1]):
            return [compute_moments(fold) for fold in folds]
    if len(x) < MIN_SAMPLES_PER_FEATURE_TO_HALVE * x.shape[1]:
        return map_in_threads(compute_moments, folds)
    # With seven whole folds, one of two cores would be idle during the last.
    half_moments = map_in_threads(
        compute_moments, [half for fold in folds for half in split_fold_in_half(fold, len(x))]
    )
    return [first + second for first, second in zip(half_moments[::2], half_moments[1::2], strict=True)]


def build_training_data(
    x: Floats,
    y: Floats,
    splitter: Callable[[int], list[FoldIndices]],
    keep_rows: bool = False,
    n_components: int | None = None,
) -> TrainingData:
    """Return the cheapest representation of the data. Rows with no input or no target are dropped.

    Pass `n_components` for a single fit of that size, whose folds may never be needed.
    """
    folds = splitter(len(x))
    # A few passes over many columns cost less than forming their cross-products.
    are_passes_cheaper = n_components and x.shape[1] > FEATURES_PER_PASS * (
        n_components + OVERHEAD_PASS_COUNT
    )
    use_rows = keep_rows or (are_passes_cheaper and x.size <= MAX_COPIED_CELLS)
    if should_use_moments(x, y, folds) and not use_rows:
        with np.errstate(invalid="ignore", over="ignore"):
            is_lazy = n_components and x.size <= MAX_LAZY_CELLS
            moment_data = (
                LazyMomentData(x, y, folds)
                if is_lazy
                else MomentData(x.shape[1], compute_fold_moments(x, y, folds))
            )
            if np.isfinite(moment_data.std).all():  # missing values make the moments NaN
                return moment_data
    row_data = RowData(x, y, folds)
    if not row_data.has_missing or (is_usable := find_usable_rows(x, y)).all():
        return row_data
    if is_usable.sum() < 2:
        raise InputError("Fewer than 2 rows have both an input and a target that is not NaN. Give more data.")
    return build_training_data(x[is_usable], y[is_usable], splitter, keep_rows, n_components)


def find_usable_rows(x: Floats, y: Floats) -> Bools:
    """Return a mask of the rows that have an observed input and, if `y` has columns, an observed target."""
    is_empty = np.isnan(x).all(1)
    if y.shape[1]:
        is_empty |= np.isnan(y).all(1)
    return np.asarray(~is_empty)


@np.errstate(invalid="ignore", over="ignore")
def _centre_columns(matrix: Floats, inplace: bool) -> tuple[Floats, Floats]:
    """Return the centred matrix, and each column's mean, std and observed count as a (3, n_columns) array."""
    ones, observed_counts = np.ones(len(matrix)), np.full(matrix.shape[1], len(matrix))
    mean, missing_mask = ones @ matrix / observed_counts, None
    if not np.isfinite(mean).all():
        missing_mask = np.isnan(matrix)
        observed_counts -= missing_mask.sum(0)
        mean = ones @ np.where(missing_mask, 0.0, matrix) / np.maximum(observed_counts, 1)
    centred = np.subtract(matrix, mean, out=matrix if inplace else None, order="C")
    zero_filled = centred if missing_mask is None else np.where(missing_mask, 0.0, centred)
    sums_of_squares = np.einsum("nk,nk->k", zero_filled, zero_filled)
    std = np.sqrt(sums_of_squares / np.maximum(observed_counts - 1, 1))
    return centred, np.array([mean, std, observed_counts])
