"""One-step prediction by a vector autoregression (VAR). Its innovations reveal dynamic faults."""

from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import product
from operator import add

import numpy as np
from scipy.linalg.lapack import dposv
lazy from scipy.cluster.hierarchy import leaves_list, linkage

from softsense.models.core.moments import Moments
from softsense.utils.arrays import Floats, Ints
from softsense.utils.blas_threads import select_blas_threads

LAG_COUNT = 2
MAX_BLOCK_TAG_COUNT = 100  # a block-diagonal VAR keeps the cost linear in the number of tags
MIN_ROWS_PER_TAG = 8  # of a block; with fewer training rows, the VAR overfits
RIDGE_CANDIDATES = (1e-5, 1e-3, 1e-2, 1e-1, 10.0)


@dataclass(frozen=True)
class VarBlock:
    """A group of correlated tags that predict each other, and the settings of its ridge regression."""

    columns: Ints  # tag indices, ascending
    scale: Floats
    random_walk_covariance: Floats
    ridge: float = 0.0
    shrinks_to_autoregression: bool = False  # towards each tag's univariate autoregression, or else towards 0

    def select_columns(self, lagged_rows: Floats) -> Floats:
        """Return the block's tags of `lagged_rows`, flattened to one column for each lag and tag."""
        has_all_tags = len(self.columns) == lagged_rows.shape[2]
        selected = lagged_rows if has_all_tags else lagged_rows.take(self.columns, 2)
        return selected.reshape(len(lagged_rows), (LAG_COUNT + 1) * len(self.columns))

    def compute_innovation_filter(self, moments: Moments) -> Floats:
        """Fit the VAR to the `moments` of flattened lagged rows.

        Returns the matrix that maps such rows, centered, to their innovations.
        """
        tag_count, scale = len(self.scale), np.tile(self.scale, LAG_COUNT + 1)
        # A slow random walk is added equally at every lag, so that the predictor learns to cancel it.
        shape = LAG_COUNT + 1, tag_count, LAG_COUNT + 1, tag_count
        covariance = moments.covariance.reshape(shape) + self.random_walk_covariance[:, None]
        covariance = covariance.reshape(len(scale), -1)[tag_count:]
        covariance /= scale * scale[tag_count:, None]
        gram, cross_covariance = covariance[:, tag_count:], covariance[:, :tag_count]
        coefficients = np.zeros_like(cross_covariance)
        if self.shrinks_to_autoregression:
            tags = np.arange(tag_count)[:, None]
            lags = tags + tag_count * np.arange(LAG_COUNT)
            tag_grams = gram[lags[:, :, None], lags[:, None, :]] + 1e-9 * np.eye(LAG_COUNT)
            autocovariances = cross_covariance[lags, tags][..., None]
            coefficients[lags, tags] = np.linalg.solve(tag_grams, autocovariances)[..., 0]
        penalized_gram = gram + self.ridge * np.eye(len(gram))
        coefficients += dposv(penalized_gram, cross_covariance - gram @ coefficients)[1]
        return np.asarray(np.vstack([np.eye(tag_count), -coefficients]) * self.scale / scale[:, None])


class VarPredictor:
    def __init__(self, blocks: list[VarBlock], lagged_moments: list[Moments]) -> None:
        with select_blas_threads(MAX_BLOCK_TAG_COUNT):
            self._filters = [
                (block, moments.mean[None], block.compute_innovation_filter(moments))
                for block, moments in zip(blocks, lagged_moments, strict=True)
            ]
        self._tag_order = np.concatenate([block.columns for block in blocks]).argsort()

    def compute_innovations(self, lagged_rows: Floats) -> Floats:
        by_block = [
            (block.select_columns(lagged_rows) - mean).dot(matrix) for block, mean, matrix in self._filters
        ]
        return by_block[0] if len(by_block) == 1 else np.concatenate(by_block, 1).take(self._tag_order, 1)

    def compute_responses(self, transform: Floats) -> Floats:
        """Return the derivatives of `innovations @ transform`, by lag, input tag and output column."""
        responses = np.empty((LAG_COUNT + 1, *transform.shape))
        for block, _, matrix in self._filters:
            matrix_by_lag = matrix.reshape(LAG_COUNT + 1, -1, matrix.shape[1])
            responses[:, block.columns] = matrix_by_lag @ transform[block.columns]
        return responses


def build_lagged_rows(rows: Floats) -> Floats:
    """Return an array indexed by row, lag (0 to LAG_COUNT) and tag, without the first LAG_COUNT rows."""
    return rows.take(_get_lag_indices(len(rows)), 0)


def fit_var_blocks(
    folds: list[list[Floats]], total: Moments, variance_floor: Floats, random_walk_covariance: Floats
) -> list[tuple[VarBlock, list[Moments]]]:
    """Partition the tags into blocks. Return each with the moments of its lagged rows in every fold.

    A fold is a list of arrays of consecutive rows, and `total` has the moments of all rows.
    """
    fitted_blocks, scale = [], np.sqrt(total.std**2 + variance_floor)
    max_tag_count = min(max(int(total.weight) // MIN_ROWS_PER_TAG, 1), MAX_BLOCK_TAG_COUNT)
    for columns in _group_correlated_tags(total, max_tag_count):
        block = VarBlock(columns, scale[columns], random_walk_covariance[columns[:, None], columns])
        fold_moments = [_compute_lagged_moments(block, fold) for fold in folds]
        with select_blas_threads(len(columns)):
            fitted_blocks.append((_select_ridge(block, fold_moments), fold_moments))
    return fitted_blocks


@lru_cache(16)
def _get_lag_indices(row_count: int) -> Ints:
    return np.arange(LAG_COUNT, row_count)[:, None] - np.arange(LAG_COUNT + 1)


def _compute_lagged_moments(block: VarBlock, chunks: list[Floats]) -> Moments:
    lagged_chunks = (block.select_columns(build_lagged_rows(rows[:, block.columns])) for rows in chunks)
    return reduce(add, map(Moments.from_rows, lagged_chunks))


def _group_correlated_tags(moments: Moments, max_tag_count: int) -> list[Ints]:
    """Split the leaf order of an average-linkage clustering on 1 − |correlation| into equal groups."""
    order = np.arange(len(moments.mean))
    if len(order) > max_tag_count:
        distances = np.maximum(1 - np.abs(moments.correlation[np.triu_indices(len(order), 1)]), 0)
        order = leaves_list(linkage(distances, "average")).astype(np.int64)
    return [np.sort(group) for group in np.array_split(order, -(-len(order) // max_tag_count))]


def _select_ridge(block: VarBlock, folds: list[Moments]) -> VarBlock:
    """Choose the ridge and its target that minimize the log-determinant of held-out innovation covariance."""
    total = reduce(add, folds)
    training_moments = [total - fold for fold in folds]
    held_out_scatters = [
        fold.compute_scatter_about(training.mean)
        for fold, training in zip(folds, training_moments, strict=True)
    ]

    def compute_log_determinant(candidate: VarBlock) -> float:
        filters = map(candidate.compute_innovation_filter, training_moments)
        scatter = sum(
            matrix.T @ held_out @ matrix for matrix, held_out in zip(filters, held_out_scatters, strict=True)
        )
        return float(np.linalg.slogdet(scatter / max(total.weight, 1) + np.diag(1e-8 * block.scale**2))[1])

    candidates = (
        replace(block, ridge=ridge, shrinks_to_autoregression=shrinks_to_autoregression)
        for ridge, shrinks_to_autoregression in product(RIDGE_CANDIDATES, (False, True))
    )
    return min(candidates, key=compute_log_determinant)
