"""In-control distributions of T² and SPE, and the effect of missing values on limits and intervals."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from softsense.models.core.imputation import GaussianImputer, group_rows_by_missing_count
from softsense.models.fitting.latent_fit import LatentFit
from softsense.models.limits import compute_box_limit
from softsense.utils.arrays import Bools, Floats

MIN_SPE_FRACTION = 1e-9  # of the total variance of X; a smaller SPE is rounding error
MIN_OBSERVED_FRACTION = 0.05  # of a statistic's mean, however many values are missing


@dataclass(frozen=True)
class ScaledChiSquare:
    """The scaled χ² distribution with the in-control mean and variance of a sum of squares (Box, 1954)."""

    mean: float
    variance: float

    @staticmethod
    def from_terms(terms: Floats, n_samples: float) -> ScaledChiSquare:
        """Estimate it from the unsquared terms of `n_samples` rows, or any with the same cross-products."""
        gram = (terms @ terms.T if len(terms) < terms.shape[1] else terms.T @ terms) / n_samples
        mean, squared_norm = float(gram.trace()), float(np.square(gram).sum())
        # Sampling error adds mean² / n_samples to the squared norm. The true value is at least that of
        # independent terms with equal variances.
        unbiased_squared_norm = (
            n_samples * (n_samples * squared_norm - mean**2) / max((n_samples + 2) * (n_samples - 1), 1)
        )
        return ScaledChiSquare(
            mean, 2 * max(unbiased_squared_norm, mean**2 / terms.shape[1]) * (1 + 1 / n_samples)
        )

    def compute_limit(self, confidence: float) -> float:
        return compute_box_limit(self.mean, self.variance, confidence)

    def compute_limit_factors(self, confidence: float, missing_contributions: Floats) -> Floats:
        """Return the factor on each row's limit, given the part of the mean due to its missing cells.

        Imputed cells cannot deviate, so the degrees of freedom fall by the same fraction as the mean.
        """
        observed_fractions, fraction_indices = np.unique(
            np.maximum(1 - missing_contributions / self.mean, MIN_OBSERVED_FRACTION), return_inverse=True
        )
        degrees_of_freedom = 2 * self.mean**2 / self.variance
        return np.asarray(
            chdtri(degrees_of_freedom * observed_fractions, 1 - confidence)[fraction_indices]
            / chdtri(degrees_of_freedom, 1 - confidence)
        )


def impute_for_scoring(fit: LatentFit, x: Floats, imputer: GaussianImputer) -> Floats:
    """Return `x` with missing values imputed. Rows with too few observed values become all NaN."""
    rows, is_in_model = imputer.impute_rows(x), fit.x_scale_factors > 0
    min_observed_count = min(fit.n_components, (np.count_nonzero(is_in_model) + 1) // 2)
    rows[np.count_nonzero(np.isfinite(x) & is_in_model, 1) < min_observed_count] = np.nan
    return rows


def compute_missing_contributions(
    fit: LatentFit, missing_mask: Bools, imputer: GaussianImputer
) -> tuple[Floats, Floats, Floats]:
    """Return the expected T², expected SPE and prediction variances due to each row's missing cells.

    The shapes are (n_samples,), (n_samples,) and (n_samples, n_targets).
    """
    components, unit_ratios = fit.components, imputer.std * fit.x_scale_factors
    rotations = components.rotations * unit_ratios[:, None]
    loadings = components.loadings * unit_ratios[:, None]
    y_loadings = components.y_loadings.T * fit.y_scale
    # SPE is |x|² − 2tᵀPᵀx + tᵀPᵀPt. The last two terms sum to tᵀ(x @ spe_weights).
    spe_weights = rotations @ (components.loadings.T @ components.loadings) - 2 * loadings
    t2 = np.zeros(len(missing_mask))
    spe = np.zeros(len(missing_mask))
    prediction_variances = np.zeros((len(missing_mask), y_loadings.shape[1]))
    for group in group_rows_by_missing_count(missing_mask):
        missing_rotations = rotations[group.patterns]
        variances, covariance_rotations = imputer.compute_conditional_covariance(
            group.patterns, missing_rotations
        )
        total_variances = np.vecdot(variances, unit_ratios[group.patterns] ** 2)
        t2[group.row_indices] = (
            np.einsum("pga,pga->pa", missing_rotations, covariance_rotations) @ (1 / components.variances)
        )[group.pattern_indices]
        spe[group.row_indices] = (
            total_variances + np.einsum("pga,pga->p", spe_weights[group.patterns], covariance_rotations)
        )[group.pattern_indices]
        prediction_variances[group.row_indices] = np.einsum(
            "pgm,pgm->pm", missing_rotations @ y_loadings, covariance_rotations @ y_loadings
        )[group.pattern_indices]
    return t2, spe, prediction_variances
