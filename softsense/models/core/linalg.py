"""Matrix products and symmetric eigendecompositions, with the algorithm chosen by the shape of the data."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dsyevr
lazy from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

from softsense.utils.arrays import Floats

CACHE_CELL_COUNT = 70_000
MIN_CACHED_SAMPLES = 32
FEATURES_PER_PASS = 10  # forming XᵀX costs about one `GramOperator.dot` per this many features
MAX_VECMAT_ROWS = 3
MAX_OFFSET_TO_STD_RATIO = 1e4  # at this ratio about 12 significant digits survive cancellation
# Cross-products have about 16 significant digits. A variance below this fraction of its terms is rounding
# error.
RANK_TOLERANCE = 1e-12
MAX_PARTIAL_EIGH_FRACTION = 0.2  # a partial decomposition is faster up to this fraction of the eigenpairs
MIN_LANCZOS_FEATURES = 150


@dataclass(frozen=True)
class GramOperator:
    """XᵀX for X = `rows * scale_factors`, as a linear operator: for wide data the matrix is too large."""

    rows: Floats
    scale_factors: Floats
    diagonal: Floats

    def dot(self, vector: Floats) -> Floats:
        chunk_size = CACHE_CELL_COUNT // len(vector)
        vector = vector * self.scale_factors
        if chunk_size < MIN_CACHED_SAMPLES:
            return (self.rows @ vector) @ self.rows * self.scale_factors
        # Each chunk is multiplied twice while it is in the cache.
        chunks = (self.rows[start : start + chunk_size] for start in range(0, len(self.rows), chunk_size))
        return np.asarray(sum((chunk @ vector) @ chunk for chunk in chunks) * self.scale_factors)


def get_diagonal(xx: Floats | GramOperator) -> Floats:
    return xx.diagonal if isinstance(xx, GramOperator) else xx.diagonal(0, -2, -1)


def multiply_few_rows(rows: Floats, matrix: Floats) -> Floats:
    """Return `rows @ matrix`. For very few rows, avoid the cost of packing the operands in BLAS's GEMM."""
    return np.asarray(np.vecmat(rows, matrix) if len(rows) <= MAX_VECMAT_ROWS else rows @ matrix)


def multiply_column_major(rows: Floats, matrix: Floats) -> Floats:
    """Return `rows @ matrix` in column-major order, which is faster to compute and use for few columns."""
    return (matrix.T @ rows.T).T


def compute_weighted_outer(vector: Floats, weight: float) -> Floats:
    """Return `weight * np.outer(vector, vector)`, computed in one pass and exactly symmetric."""
    scaled_vector = vector * abs(weight) ** 0.5
    return np.asarray(np.dot(scaled_vector[:, None], (scaled_vector if weight > 0 else -scaled_vector)[None]))


class AffineProjection:
    """The map `(rows - centre) @ matrix + output_mean`. NaN and inf propagate.

    `output_std`, the standard deviation of each output, decides whether the rows must be centred first.
    """

    def __init__(
        self, centre: Floats, matrix: Floats, output_std: Floats | float, output_mean: Floats | float = 0.0
    ):
        # Centring costs several times as much as the product, so it is folded into the offset unless that
        # would lose too many digits.
        self.requires_centring = bool(
            (np.abs(centre) @ np.abs(matrix) > MAX_OFFSET_TO_STD_RATIO * output_std).any()
        )
        self.centre, self.matrix = centre, matrix
        self.offset = output_mean if self.requires_centring else output_mean - centre @ matrix

    @np.errstate(invalid="ignore", over="ignore")
    def __call__(self, rows: Floats) -> Floats:
        product = multiply_column_major(rows - self.centre if self.requires_centring else rows, self.matrix)
        product += self.offset
        return product


def compute_sign_flips(columns: Floats) -> Floats:
    """Return the ±1 that makes each column's largest absolute entry positive. Ties go to the first entry."""
    magnitudes = np.abs(columns)
    largest_indices = (magnitudes >= magnitudes.max(-2, keepdims=True) * (1 - 1e-9)).argmax(-2, keepdims=True)
    return np.where(np.take_along_axis(columns, largest_indices, -2) < 0, -1.0, 1.0)


def compute_principal_axes(
    covariance: Floats | GramOperator, max_components: int | None = None
) -> tuple[Floats, Floats]:
    """Return the leading eigenvalues, descending, and their eigenvectors (n_features, n_components).

    Eigenpairs beyond the numerical rank are omitted, so there may be fewer than `max_components`.
    """
    n_components = len(get_diagonal(covariance)) if max_components is None else max_components
    variances, axes = _try_lanczos(covariance, n_components) or _solve_dense(covariance, n_components)
    is_within_rank = variances > RANK_TOLERANCE * variances.max(initial=0)
    axes = axes * compute_sign_flips(axes)
    return variances[is_within_rank], np.ascontiguousarray(axes[:, is_within_rank])


def compute_dominant_direction(xy: Floats) -> Floats:
    """Return the first left singular vector of `xy` (..., n_features, n_targets) times its singular value."""
    n_features, n_targets = xy.shape[-2:]
    if n_targets == 1:
        return xy[..., 0]
    gram = xy.mT @ xy if n_targets <= n_features else xy @ xy.mT
    eigenvalues, eigenvectors = _compute_leading_eigenpairs(np.where(np.isfinite(gram), gram, 0.0), 1)
    return np.asarray(
        np.matvec(xy, eigenvectors[..., 0])
        if n_targets <= n_features
        else eigenvectors[..., 0] * np.sqrt(eigenvalues)
    )


def _try_lanczos(covariance: Floats | GramOperator, n_components: int) -> tuple[Floats, Floats] | None:
    """Compute a few eigenpairs of a large matrix to full precision by Lanczos iteration.

    Return None if the matrix is too small to gain, or once the cost has reached that of `_solve_dense`.
    """
    n_features, n_lanczos_vectors = len(get_diagonal(covariance)), 2 * n_components + 3
    max_passes = (
        min(covariance.rows.shape) // FEATURES_PER_PASS
        if isinstance(covariance, GramOperator)
        else n_features // 2
    )
    if n_features < MIN_LANCZOS_FEATURES or not n_components or max_passes < 2 * n_lanczos_vectors:
        return None
    operator = LinearOperator((n_features, n_features), covariance.dot, dtype=float)
    initial_vector = np.random.default_rng(0).normal(size=n_features)
    try:
        variances, axes = eigsh(
            operator,
            n_components,
            which="LA",
            v0=initial_vector,
            ncv=n_lanczos_vectors,
            maxiter=2 * max_passes // n_lanczos_vectors,
        )
    except ArpackError:
        return None
    return variances[::-1], axes[:, ::-1]


def _solve_dense(covariance: Floats | GramOperator, n_components: int) -> tuple[Floats, Floats]:
    """Decompose the covariance matrix; for a `GramOperator`, the smaller of XᵀX and XXᵀ."""
    if not isinstance(covariance, GramOperator):
        return _compute_leading_eigenpairs(covariance, n_components)
    rows = covariance.rows * covariance.scale_factors
    if len(rows) >= rows.shape[1]:
        return compute_principal_axes(rows.T @ rows, n_components)
    variances, left_vectors = compute_principal_axes(rows @ rows.T, n_components)
    return variances, ((left_vectors / np.sqrt(variances)).T @ rows).T


def _compute_leading_eigenpairs(matrix: Floats, n_components: int) -> tuple[Floats, Floats]:
    """Return the largest eigenvalues of a symmetric matrix or a stack of them, and their eigenvectors."""
    dimension = matrix.shape[-1]
    if matrix.ndim == 2 and 0 < n_components <= max(MAX_PARTIAL_EIGH_FRACTION * dimension, 1):
        first_index = dimension - n_components + 1
        eigenvalues, eigenvectors = dsyevr(matrix, range="I", il=first_index, iu=dimension)[:2]
        eigenvalues = eigenvalues[:n_components]
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvalues[..., ::-1][..., :n_components], eigenvectors[..., ::-1][..., :n_components]
