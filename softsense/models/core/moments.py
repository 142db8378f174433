"""Weighted means and scatter matrices: the sufficient statistics of most of the methods."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import iadd
from typing import Literal

import numpy as np

from softsense.models.core.linalg import compute_weighted_outer
from softsense.utils.arrays import Bools, Floats, Ints

# A column is constant if its standard deviation is at most FLOAT32_EPSILON times its mean, which covers
# float32 rounding, and also at most MAX_CONSTANT_STD: a counter near 1e9 that changes by 1 is not constant.
FLOAT32_EPSILON = 2.0**-23
MAX_CONSTANT_STD = 1e-2
ROUNDING_TOLERANCE = 1e-13  # relative rounding error of float64 sums
CHUNK_CELL_COUNT = 280_000  # centred at a time, so that they are still in the cache when multiplied
MIN_CHUNK_SAMPLES = 512
MIN_ROW_MAJOR_FEATURES = 16  # numpy iterates slowly over shorter rows


@dataclass(frozen=True)
class Moments:
    """The total weight, mean and scatter matrix of a set of rows.

    `scatter` holds the cross-products about `mean`, which preserves the variance of a column near 1e9.
    `+` merges two sets of rows and `-` removes a subset. Weights are frequency weights.

    Examples
    --------
    >>> rows = np.array([[1.0, 2], [2, 1], [3, 6], [9, 9]])
    >>> (Moments.from_rows(rows) - Moments.from_rows(rows[3:])).mean
    array([2., 3.])
    """

    weight: float
    mean: Floats
    scatter: Floats

    @staticmethod
    def create_empty(n_columns: int) -> Moments:
        return Moments(0.0, np.zeros(n_columns), np.zeros((n_columns, n_columns)))

    @staticmethod
    def from_rows(rows: Floats, weights: Floats | None = None) -> Moments:
        """Compute the moments of finite `rows` (n_samples, n_columns), optionally weighted by row."""
        weight = float(len(rows) if weights is None else weights.sum())
        if not weight:
            return Moments.create_empty(rows.shape[1])
        mean = (np.ones(len(rows)) if weights is None else weights) @ rows / weight
        centred = rows - mean
        if weights is not None:
            centred *= np.sqrt(weights)[:, None]
        return Moments(weight, mean, centred.T @ centred)

    @staticmethod
    @np.errstate(invalid="ignore", over="ignore")
    def from_xy(x: Floats, y: Floats) -> Moments:
        """Compute the moments of `np.hstack([x, y])` in one pass, without copying `x`. NaN propagates."""
        n_samples, n_features = x.shape
        # The mean is not known yet. Shifting by the first row avoids cancellation nearly as well.
        origin = np.concatenate([x[0], y[0]])
        chunk_size = max(CHUNK_CELL_COUNT // len(origin), MIN_CHUNK_SAMPLES)
        order: Literal["C", "F"] = (
            "F" if n_features < MIN_ROW_MAJOR_FEATURES or x.strides[0] < x.strides[1] else "C"
        )
        buffer = np.empty((min(chunk_size, n_samples), len(origin) + 1), order=order)
        buffer[:, -1] = 1  # the products with this column are the column sums

        def compute_chunk_products(start: int) -> Floats:
            chunk = buffer[: n_samples - start]
            np.subtract(
                x[start : start + chunk_size], origin[:n_features], out=chunk[:, :n_features], order=order
            )
            np.subtract(
                y[start : start + chunk_size], origin[n_features:], out=chunk[:, n_features:-1], order=order
            )
            return chunk.T @ chunk

        products = reduce(iadd, map(compute_chunk_products, range(0, n_samples, chunk_size)))
        offset = products[-1, :-1] / n_samples
        scatter = compute_weighted_outer(offset, -n_samples)
        scatter += products[:-1, :-1]
        return Moments(float(n_samples), origin + offset, scatter)

    def __add__(self, other: Moments) -> Moments:
        if not self.weight:
            return other
        return self._merge(other.weight, other.mean, other.scatter)

    def __sub__(self, other: Moments) -> Moments:
        return self._merge(-other.weight, other.mean, -other.scatter)

    def add_row(self, row: Floats, forgetting_factor: float = 1.0, weight: float = 1.0) -> Moments:
        """Return the moments after exponential forgetting and a rank-one update with `row`."""
        return self.apply_forgetting(forgetting_factor)._merge(weight, row)

    def apply_forgetting(self, factor: float) -> Moments:
        return Moments(self.weight * factor, self.mean, self.scatter * factor)

    def select_columns(self, columns: Ints | Bools | list[int] | slice) -> Moments:
        return Moments(self.weight, self.mean[columns], self.scatter[columns][:, columns])

    @property
    def covariance(self) -> Floats:
        return self.scatter / max(self.weight - 1, 1.0)

    @property
    def std(self) -> Floats:
        """The sample standard deviation of each column."""
        return np.sqrt(np.maximum(self.scatter.diagonal(), 0) / max(self.weight - 1, 1.0))

    @property
    def constant_mask(self) -> Bools:
        return is_constant(self.mean, self.std)

    @property
    def scale_factors(self) -> Floats:
        """The factors that scale each column to unit variance; 0 for a constant column, which excludes it."""
        return compute_scale_factors(self.mean, self.std)

    @property
    def correlation(self) -> Floats:
        """The correlation matrix. The row and column of a constant variable are zero."""
        scale_factors = self.scale_factors
        return self.covariance * scale_factors * scale_factors[:, None]

    def compute_scatter_about(self, centre: Floats) -> Floats:
        """Return the cross-products about `centre`, such as the mean of a model fitted on other rows."""
        products = compute_weighted_outer(self.mean - centre, self.weight)
        products += self.scatter
        return products

    def _merge(self, weight: float, mean: Floats, scatter: Floats | None = None) -> Moments:
        total_weight = self.weight + weight
        if total_weight <= ROUNDING_TOLERANCE * self.weight:
            return Moments.create_empty(len(mean))
        offset = mean - self.mean
        merged_scatter = compute_weighted_outer(offset, self.weight * weight / total_weight)
        merged_scatter += self.scatter
        if scatter is not None:
            merged_scatter += scatter
        return Moments(total_weight, self.mean + offset * (weight / total_weight), merged_scatter)


def merge_moments(parts: Sequence[Moments], membership: Floats) -> list[Moments]:
    """Return one sum of `parts` for each row of the 0/1 matrix `membership` (n_sums, n_parts).

    Summing the other folds is more accurate than subtracting one fold from the total, which cancels
    catastrophically if that fold holds an extreme value.
    """
    means, weights = np.array([part.mean for part in parts]), membership * [part.weight for part in parts]
    total_weights = weights.sum(1)
    centres = weights @ means / total_weights[:, None]
    offsets = (means - centres[:, None]) * np.sqrt(weights)[..., None]
    scatters = membership @ np.array([part.scatter.ravel() for part in parts])
    scatters = scatters.reshape(len(membership), *parts[0].scatter.shape)
    for scatter, part_offsets in zip(scatters, offsets, strict=True):
        scatter += part_offsets.T @ part_offsets
    return [Moments(*fields) for fields in zip(total_weights.tolist(), centres, scatters, strict=True)]


def is_constant(mean: Floats | float, std: Floats | float) -> Bools:
    """Return whether `std` is within the rounding error of values near `mean`, elementwise."""
    magnitude = np.abs(mean)
    return std <= np.maximum(
        np.minimum(FLOAT32_EPSILON * magnitude, MAX_CONSTANT_STD), ROUNDING_TOLERANCE * magnitude
    )


def compute_scale_factors(mean: Floats, std: Floats) -> Floats:
    """Return `1 / std`, with 0 for constant columns."""
    return 1 / np.where(is_constant(mean, std), np.inf, std)
