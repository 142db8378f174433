"""Compiled kernels that impute missing tags and correct the charts for them.

A failed sensor gives the same missing pattern in every row. Each kernel therefore takes the factorization
for the previous pattern, and recomputes it only when the pattern changes.
"""

from math import sqrt
from typing import NamedTuple

import numpy as np

from softsense.monitor.detection.mspc.statistics import MAHALANOBIS, SPE, T2
from softsense.utils.arrays import Bools, Floats, Ints
from softsense.utils.jit import compiled, compute_dot, subtract_scaled

# Inflates the standard deviation of a reconstruction, whose error is autocorrelated and so accumulates.
RECONSTRUCTION_STD_FACTOR = 3.0


class SweptPrecision(NamedTuple):
    """A Gaussian conditioned on the observed tags, in scaled units."""

    precision: Floats  # of all tags, not swept
    full_conditional_std: Floats  # of each tag, given all the others
    missing_indices: Ints
    # A row for each missing tag: its conditional covariance with each missing tag, and minus its regression
    # coefficient on each observed tag.
    swept_rows: Floats
    conditional_std: Floats  # given the other observed tags; 0 for a missing tag, so it has no contribution


@compiled
def compute_swept_precision(missing_mask: Bools, previous: SweptPrecision) -> SweptPrecision:
    """Apply the sweep operator to the missing tags' rows of the precision. Return `previous` if it fits."""
    precision, tag_count, is_same_pattern = previous.precision, len(missing_mask), True
    for tag in range(tag_count):
        is_same_pattern &= missing_mask[tag] == (previous.conditional_std[tag] == 0)
    if is_same_pattern:
        return previous
    (missing_indices,) = np.nonzero(missing_mask)
    swept_rows, diagonal = np.empty((len(missing_indices), tag_count)), np.empty(tag_count)
    for tag in range(tag_count):
        diagonal[tag] = precision[tag, tag]
    for k in range(len(missing_indices)):
        for tag in range(tag_count):
            swept_rows[k, tag] = precision[missing_indices[k], tag]
    for k in range(len(missing_indices)):
        pivot_tag = missing_indices[k]
        pivot, swept_rows[k, pivot_tag] = swept_rows[k, pivot_tag], 1
        for tag in range(tag_count):
            diagonal[tag] -= swept_rows[k, tag] ** 2 / pivot
            swept_rows[k, tag] /= pivot
        for j in range(len(missing_indices)):
            if j != k:
                factor, swept_rows[j, pivot_tag] = swept_rows[j, pivot_tag], 0
                subtract_scaled(swept_rows[j], factor, swept_rows[k])
    conditional_std = np.empty(tag_count)
    for tag in range(tag_count):
        conditional_std[tag] = 0 if missing_mask[tag] else 1 / sqrt(diagonal[tag])
    full_conditional_std = previous.full_conditional_std
    return SweptPrecision(precision, full_conditional_std, missing_indices, swept_rows, conditional_std)


@compiled
def impute_conditional_means(
    rows: Floats, missing_mask: Bools, mean: Floats, scale: Floats, swept: SweptPrecision
) -> tuple[Floats, Floats, Floats]:
    """Return the imputed rows, the reconstruction standard deviations and the precision fractions."""
    imputed_rows, reconstruction_std = rows.copy(), np.zeros(rows.shape)
    precision_fractions, observed = np.empty(rows.shape), np.empty(len(mean))
    for row in range(len(rows)):
        swept = compute_swept_precision(missing_mask[row], swept)
        for tag in range(len(mean)):
            is_missing = missing_mask[row, tag]
            observed[tag] = 0 if is_missing else (rows[row, tag] - mean[tag]) / scale[tag]
            precision_fractions[row, tag] = (
                0 if is_missing else (swept.full_conditional_std[tag] / swept.conditional_std[tag]) ** 2
            )
        for k, tag in enumerate(swept.missing_indices):
            imputed_rows[row, tag] = mean[tag] - compute_dot(swept.swept_rows[k], observed) * scale[tag]
            reconstruction_std[row, tag] = sqrt(swept.swept_rows[k, tag]) * scale[tag]
    return imputed_rows, reconstruction_std, precision_fractions


@compiled
def compute_missing_contribution(
    missing_mask: Bools, swept: SweptPrecision, loadings: Floats, component_variances: Floats
) -> Floats:
    """Return the expected amount that the missing tags would add to T², SPE and Mahalanobis, for each row."""
    contribution = np.zeros((len(missing_mask), 3))
    for row in range(len(missing_mask)):
        swept = compute_swept_precision(missing_mask[row], swept)
        for k, tag in enumerate(swept.missing_indices):
            contribution[row, SPE] += swept.swept_rows[k, tag]
            contribution[row, MAHALANOBIS] += 1
            for other_tag in swept.missing_indices:
                covariance = swept.swept_rows[k, other_tag]
                for component in range(len(component_variances)):
                    term = loadings[tag, component] * covariance * loadings[other_tag, component]
                    contribution[row, T2] += term / component_variances[component]
                    contribution[row, SPE] -= term
    return contribution


@compiled
def remove_missing_from_ewma(deviation_ewma: Floats, missing_mask: Bools, swept: SweptPrecision) -> None:
    """Subtract from `deviation_ewma` what the missing tags contributed while they still had values."""
    std = swept.full_conditional_std
    for row in range(len(missing_mask)):
        swept = compute_swept_precision(missing_mask[row], swept)
        for k, missing_tag in enumerate(swept.missing_indices):
            factor = deviation_ewma[row, missing_tag] / std[missing_tag]
            deviation_ewma[row, missing_tag] = 0
            for tag in range(len(std)):
                smearing = 0 if missing_mask[row, tag] else factor * swept.swept_rows[k, tag] * std[tag]
                deviation_ewma[row, tag] -= smearing


@compiled
def compute_smearing(tag: int, swept: SweptPrecision) -> Floats:
    """Return the deviation of every tag when a fault in `tag` alone gives it a deviation of 1."""
    precision, _, missing_indices, swept_rows, conditional_std = swept
    smearing: Floats = precision[tag].copy()
    for k in range(len(missing_indices)):
        subtract_scaled(smearing, swept_rows[k, tag], precision[missing_indices[k]])
    for other_tag in range(len(smearing)):
        smearing[other_tag] *= conditional_std[other_tag] * conditional_std[tag]
    return smearing


@compiled
def apply_innovation_damping(
    whitened_innovations: Floats, lagged_std: Floats, responses: Floats, cached_std: Floats, basis: Floats
) -> Floats:
    """Remove from `whitened_innovations`, in place, the part that reconstruction errors could explain.

    The columns of `lagged_std` and the rows of `responses` are the cells of a lagged row. `basis` was built
    for `cached_std`, which is updated. Returns the basis for the last row.
    """
    for row in range(len(whitened_innovations)):
        is_cached = True
        for cell in range(len(cached_std)):
            is_cached &= lagged_std[row, cell] == cached_std[cell]
            cached_std[cell] = lagged_std[row, cell]
        if not is_cached:
            basis = _build_damping_basis(cached_std, responses)
        _remove_projection(whitened_innovations[row], basis)
    return basis


@compiled
def _build_damping_basis(cell_std: Floats, responses: Floats) -> Floats:
    """Return B such that I − BᵀB = (I + DᵀD)⁻¹, by one Sherman–Morrison update for each row of D.

    D has the `responses` of the reconstructed cells, each times its inflated standard deviation.
    """
    reconstructed_count = 0
    for std in cell_std:
        reconstructed_count += std > 0
    basis, rank = np.empty((reconstructed_count, responses.shape[1])), 0
    for cell in range(len(cell_std)):
        if cell_std[cell] > 0:
            direction = basis[rank]
            for tag in range(len(direction)):
                direction[tag] = responses[cell, tag]
            _remove_projection(direction, basis[:rank])
            cell_precision = (RECONSTRUCTION_STD_FACTOR * cell_std[cell]) ** -2
            norm = sqrt(cell_precision + max(compute_dot(direction, responses[cell]), 0))
            for tag in range(len(direction)):
                direction[tag] /= norm
            rank += 1
    return basis


@compiled
def _remove_projection(vector: Floats, basis: Floats) -> None:
    """Multiply `vector` in place by I − BᵀB, where B is `basis`."""
    coefficients = np.empty(len(basis))
    for k in range(len(basis)):
        coefficients[k] = compute_dot(basis[k], vector)
    for k in range(len(basis)):
        subtract_scaled(vector, coefficients[k], basis[k])
