"""PLS by NIPALS (Wold, Sjöström and Eriksson, 2001), whose inner regressions skip missing values."""

from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.blas import dger
from scipy.sparse import csr_array

from softsense.models.core.linalg import RANK_TOLERANCE, compute_dominant_direction, compute_sign_flips
from softsense.models.core.pls_kernel import LatentComponents
from softsense.utils.arrays import Floats

MAX_ITERATIONS = 500
CONVERGENCE_TOLERANCE = 1e-10


class ResidualMatrix:
    """A scaled matrix that is deflated in place, with zeros in its missing cells."""

    def __init__(self, scaled: Floats) -> None:
        self.values = np.ascontiguousarray(scaled)
        self.missing_indices = np.flatnonzero(np.isnan(self.values))
        self.values.put(self.missing_indices, 0.0)
        row_indices, column_indices = np.divmod(self.missing_indices, scaled.shape[1])
        row_offsets = np.searchsorted(row_indices, np.arange(len(scaled) + 1))
        self.missing_mask = csr_array((np.ones(len(row_indices)), column_indices, row_offsets), scaled.shape)
        self.transposed_missing_mask = self.missing_mask.T

    def regress_rows(self, direction: Floats) -> Floats:
        """Return the least-squares slope of each row on `direction`, over its observed cells."""
        return _compute_slopes(self.values @ direction, direction**2, self.missing_mask @ direction**2)

    def regress_columns(self, scores: Floats) -> Floats:
        """Return the least-squares slope of each column on `scores`, over its observed cells."""
        return _compute_slopes(scores @ self.values, scores**2, self.transposed_missing_mask @ scores**2)

    def remove_component(self, scores: Floats, loadings: Floats) -> None:
        dger(-1.0, loadings, scores, a=self.values.T, overwrite_a=True)
        self.values.put(self.missing_indices, 0.0)


def fit_nipals(scaled_x: Floats, scaled_y: Floats, n_components: int) -> LatentComponents:
    """Fit PLS, overwriting `scaled_x` and `scaled_y`. Score variances have N − 1 degrees of freedom."""
    x, y = ResidualMatrix(scaled_x), ResidualMatrix(scaled_y)
    sums_of_squares = np.einsum("nk,nk->k", x.values, x.values)
    weights, loadings = np.zeros((2, len(sums_of_squares), n_components))
    y_loadings, variances = np.zeros((scaled_y.shape[1], n_components)), np.zeros(n_components)
    min_explained = 0.0
    for a in range(n_components):
        # Starting from the solution for zero-filled data saves most of the iterations.
        u = (
            y.values[:, 0]
            if len(y_loadings) == 1
            else y.values @ compute_dominant_direction(y.values.T @ x.values)
        )
        w = np.zeros(len(sums_of_squares))
        for _ in range(MAX_ITERATIONS):
            previous_w, w = w, x.regress_columns(u)
            w /= np.linalg.norm(w) or 1
            t = x.regress_rows(w)
            c = y.regress_columns(t)
            if len(c) == 1 or np.linalg.norm(w - previous_w) < CONVERGENCE_TOLERANCE:
                break
            u = y.regress_rows(c)
        explained = float(t @ t * (c @ c))
        if t @ t <= RANK_TOLERANCE * (w**2 @ sums_of_squares) or explained <= min_explained:
            break
        min_explained = min_explained or 1e-28 * explained
        p = x.regress_columns(t)
        x.remove_component(t, p)
        y.remove_component(t, c)
        weights[:, a], loadings[:, a], y_loadings[:, a], variances[a] = w, p, c, t @ t / max(len(t) - 1, 1)
    # With missing values PᵀW is not exactly triangular. Sequential scoring of a complete row uses only its
    # upper triangle.
    rotations = solve_triangular(loadings.T @ weights, weights.T, trans="T", unit_diagonal=True).T
    return LatentComponents(weights, loadings, rotations, y_loadings, variances).apply_signs(
        compute_sign_flips(y_loadings)
    )


def _compute_slopes(products: Floats, squares: Floats, missing_squares: Any) -> Floats:
    total = squares.sum()
    return np.asarray(
        products / np.where(total - missing_squares > 1e-12 * total, total - missing_squares, np.inf)
    )
