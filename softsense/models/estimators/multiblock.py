"""Multiblock PCA and PLS, in which each group of features has equal weight regardless of its size."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from softsense.errors import InputError
from softsense.models.base.estimator import ArrayLike
from softsense.models.base.latent import LatentEstimator
from softsense.models.estimators.pca import PCA
from softsense.models.estimators.pls import PLS
from softsense.models.fitting.training_data import TrainingData
from softsense.utils.arrays import Floats
from softsense.utils.formatting import format_quoted

DEFAULT_BLOCK_NAME = "other"

type BlockColumns = Mapping[str, Sequence[Any]]


class MultiblockEstimator(LatentEstimator):
    """Block scaling, which gives the super scores of multiblock PCA and PLS (Westerhuis and others, 1998)."""

    def __init__(
        self, n_components: int | None = None, *, blocks: BlockColumns | None = None, scale: bool = True
    ):
        self.n_components = n_components
        self.blocks = blocks
        self.scale = scale

    @property
    def block_importance_(self) -> pd.Series:
        """Each block's fraction of the sum of squared VIPs, of shape (n_blocks,)."""
        return self._sum_by_block(np.square(self.vip_) / self._fit.n_features)

    @property
    def block_r2_(self) -> pd.Series:
        """The fraction of each block's variance that the model explains, of shape (n_blocks,)."""
        fit = self._fit
        return self._sum_by_block(fit.explained_variances[: fit.n_features].sum(1)) / self._sum_by_block(
            fit.scaled_variances[: fit.n_features]
        )

    def block_spe(self, X: ArrayLike) -> pd.DataFrame:
        """Compute the SPE of each sample within each block.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        DataFrame of shape (n_samples, n_blocks)
            Each row sums to the sample's SPE.
        """
        return self.contributions(X).T.groupby(self._map_columns_to_blocks(), sort=False).sum(min_count=1).T

    def _sum_by_block(self, values: Floats) -> pd.Series:
        return pd.Series(np.asarray(values)).groupby(self._map_columns_to_blocks(), sort=False).sum()

    def _map_columns_to_blocks(self) -> np.ndarray:
        """Validate `blocks`, and return the block name of each feature."""
        columns = pd.RangeIndex(self.n_features_in_) if self._columns is None else self._columns
        if not isinstance(self.blocks, Mapping | None) or any(map(np.isscalar, (self.blocks or {}).values())):
            raise InputError("blocks must map each name to a list of columns, such as {'heat': ['inlet']}.")
        column_counts = Counter(
            column for block_columns in (self.blocks or {}).values() for column in block_columns
        )
        if unknown_columns := [column for column in column_counts if column not in columns]:
            raise InputError(
                f"blocks names {format_quoted(unknown_columns)}, which X lacks. "
                "Use its column names or indices."
            )
        if duplicate_columns := [column for column, block_count in column_counts.items() if block_count > 1]:
            raise InputError(
                f"blocks names {format_quoted(duplicate_columns)} more than once. Give each column one block."
            )
        block_by_column = {
            column: block for block, block_columns in (self.blocks or {}).items() for column in block_columns
        }
        return np.array([block_by_column.get(column, DEFAULT_BLOCK_NAME) for column in columns], object)

    def _compute_scale_factors(self, training_data: TrainingData) -> Floats:
        scale_factors = super()._compute_scale_factors(training_data)
        block_indices = pd.factorize(self._map_columns_to_blocks())[0]
        block_variances = np.bincount(
            block_indices, np.square(training_data.std * scale_factors)[: training_data.n_features]
        )
        scale_factors[: training_data.n_features] /= np.sqrt(
            np.where(block_variances > 0, block_variances, 1.0)
        )[block_indices]
        return scale_factors


class MultiblockPCA(MultiblockEstimator, PCA):
    """PCA in which each block of features is scaled to a total variance of 1.

    Parameters
    ----------
    n_components, scale
        As for `PCA`.
    blocks : mapping of str to sequence, or None, default=None
        The column names or indices of each block, such as a plant area or an instrument. Columns in no
        block form the block "other".

    Attributes
    ----------
    block_importance_, block_r2_ : Series of shape (n_blocks,)
        Each block's fraction of the squared VIPs, and its R². The other attributes are those of `PCA`.

    References
    ----------
    Westerhuis, Kourti and MacGregor (1998). Analysis of multiblock and hierarchical PCA and PLS models.

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> X, _ = reactor()
    >>> list(MultiblockPCA(2, blocks={"heat": ["inlet", "outlet", "jacket"]}).fit(X).block_spe(X))
    ['heat', 'other']
    """


class MultiblockPLS(MultiblockEstimator, PLS):
    """PLS in which each block of features is scaled to a total variance of 1.

    Parameters
    ----------
    n_components, scale
        As for `PLS`.
    blocks : mapping of str to sequence, or None, default=None
        As for `MultiblockPCA`.

    Attributes
    ----------
    block_importance_, block_r2_ : Series of shape (n_blocks,)
        Each block's fraction of the squared VIPs, and its R². The other attributes are those of `PLS`.

    References
    ----------
    Westerhuis, Kourti and MacGregor (1998). Analysis of multiblock and hierarchical PCA and PLS models.

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> model = MultiblockPLS(2, blocks={"weather": ["ambient"]}).fit(*reactor())
    >>> model.block_importance_.idxmin()
    'weather'
    """
