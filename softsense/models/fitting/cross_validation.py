"""Cross-validation of latent-variable models: PRESS, Q² and the held-out distributions of T² and SPE."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from softsense.models.core.component_selection import (
    compute_clip_factors,
    compute_elementwise_press,
    compute_noise_variances,
    compute_regression_press,
    pad_components,
    select_n_components_by_press,
    select_n_components_by_q2,
)
from softsense.models.fitting.latent_fit import LatentFit
from softsense.models.fitting.statistics import ScaledChiSquare
from softsense.models.fitting.training_data import TrainingData
from softsense.utils.arrays import Floats

REFERENCE_CONFIDENCE = 0.99  # at which candidate SPE distributions are compared


@dataclass(frozen=True)
class FoldFits(ABC):
    """One fit for each fold, trained on all other folds, with the rows that it excludes."""

    training_data: TrainingData
    max_components: int
    fits: list[LatentFit]
    held_out_rows: list[Floats]  # each fold's rows, centred on the mean of the fit that excludes them

    @property
    @abstractmethod
    def press(self) -> Floats:
        """The predicted residual sum of squares, of shape (max_components, number of predicted columns)."""

    @property
    @abstractmethod
    def total_sum_of_squares(self) -> Floats:
        """The denominator of Q² for each predicted column."""

    @property
    @abstractmethod
    def overall_q2(self) -> Floats:
        """Q² over all predicted columns, of shape (max_components,)."""

    @property
    @abstractmethod
    def best_n_components(self) -> int:
        """The number of components that the selection rule chooses."""

    def estimate_null_distributions(self, full_fit: LatentFit) -> tuple[ScaledChiSquare, ScaledChiSquare]:
        """Return the in-control distributions of T² and SPE on held-out rows, at the size of `full_fit`."""
        scores, residuals = [], []
        for fit, scaled_x in self._iter_scaled_folds():
            fit = fit.truncate_components(full_fit.n_components).align_signs(full_fit)
            fold_scores, fold_residuals = fit.compute_scores_and_residuals(scaled_x)
            scores.append(
                pad_components(fold_scores / np.sqrt(fit.components.variances), full_fit.n_components)
            )
            residuals.append(fold_residuals)
        # A weak component can differ in the full fit, and leave larger residuals than in any fold.
        residual_sets = np.vstack(residuals), compute_training_residuals(full_fit, self.training_data)
        observed_scale = np.sqrt(
            self.training_data.observed_fractions[: full_fit.n_features]
        )  # imputed cells have too small residuals
        spe_distributions = [
            ScaledChiSquare.from_terms(terms / observed_scale, full_fit.n_samples) for terms in residual_sets
        ]
        t2_distribution = ScaledChiSquare.from_terms(np.vstack(scores), full_fit.n_samples)
        return t2_distribution, max(
            spe_distributions, key=lambda distribution: distribution.compute_limit(REFERENCE_CONFIDENCE)
        )

    @property
    def _min_rank(self) -> int:
        """The lowest rank of any fold's fit, and at least 1."""
        return max(1, min(int(fit.components.rank) for fit in self.fits))

    def _iter_scaled_folds(self) -> Iterator[tuple[LatentFit, Floats]]:
        """Yield each fit with its held-out X, scaled by that fit and clipped by `compute_clip_factors`."""
        for fit, held_out in zip(self.fits, self.held_out_rows, strict=True):
            scaled_x = held_out[:, : fit.n_features] * fit.x_scale_factors
            expected_sums = (
                max(self.training_data.n_samples - fit.n_samples, 2) * fit.scaled_variances[: fit.n_features]
            )
            yield fit, scaled_x * compute_clip_factors(np.square(scaled_x).sum(0), expected_sums)


class RegressionFoldFits(FoldFits):
    """Cross-validation that predicts the targets. Errors are in the targets' units."""

    @cached_property
    def press(self) -> Floats:
        press = sum(
            self._compute_fold_press(fit, held_out)
            for fit, held_out in zip(self.fits, self.held_out_rows, strict=True)
        )
        return press / self.training_data.observed_fractions[self.training_data.n_features :]

    @property
    def total_sum_of_squares(self) -> Floats:
        return np.square(self.training_data.std[self.training_data.n_features :]) * (
            self.training_data.n_samples - 1
        )

    @property
    def overall_q2(self) -> Floats:
        """The mean Q² over the targets, so that their units do not weight them."""
        return np.asarray(1 - (self.press / self.total_sum_of_squares).mean(1))

    @property
    def best_n_components(self) -> int:
        return select_n_components_by_press(1 - self.overall_q2[: self._min_rank])

    def _compute_fold_press(self, fit: LatentFit, held_out: Floats) -> Floats:
        y_loadings = fit.components.y_loadings * fit.y_scale[:, None]
        return compute_regression_press(held_out, fit.unscaled_rotations, y_loadings, self.max_components)


class ElementwiseFoldFits(FoldFits):
    """Cross-validation that predicts each cell of X from the rest of its row. Errors are in scaled units."""

    @cached_property
    def press(self) -> Floats:
        return (
            sum(self._compute_fold_press(fit, scaled_x) for fit, scaled_x in self._iter_scaled_folds())
            / self.training_data.observed_fractions
        )

    @cached_property
    def total_sum_of_squares(self) -> Floats:
        return np.asarray(sum(np.square(scaled_x).sum(0) for _, scaled_x in self._iter_scaled_folds()))

    @property
    def overall_q2(self) -> Floats:
        return np.asarray(1 - self.press.sum(1) / (self.total_sum_of_squares.sum() or 1))

    @property
    def best_n_components(self) -> int:
        return select_n_components_by_q2(self.overall_q2[: self._min_rank])

    def _compute_fold_press(self, fit: LatentFit, scaled_x: Floats) -> Floats:
        variances, loadings = fit.components.variances, fit.components.loadings
        noise_variances = compute_noise_variances(fit.scaled_variances, variances)
        sums_of_squares, scatter_loadings = np.square(scaled_x).sum(0), scaled_x.T @ (scaled_x @ loadings)
        return compute_elementwise_press(
            variances, loadings, noise_variances, sums_of_squares, scatter_loadings, self.max_components
        )


def compute_training_residuals(fit: LatentFit, training_data: TrainingData) -> Floats:
    """Return a matrix with the same cross-products as the scaled X residuals of `training_data`."""
    return fit.compute_scores_and_residuals(
        training_data.compute_centred_rows(fit.mean)[:, : fit.n_features] * fit.x_scale_factors
    )[1]
