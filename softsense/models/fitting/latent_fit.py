"""The fitted parameters that all latent-variable methods share."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from softsense.models.core.linalg import AffineProjection, multiply_column_major
from softsense.models.core.pls_kernel import LatentComponents
from softsense.utils.arrays import Floats


@dataclass(frozen=True)
class LatentFit:
    """Latent components with their centring and scaling. Vectors list the columns of X, then those of Y."""

    n_samples: float  # the total weight, if samples are weighted
    mean: Floats
    scale_factors: Floats  # scaled = (raw − mean) × scale_factors; 0 for a constant column
    scaled_variances: Floats
    components: LatentComponents

    @property
    def n_features(self) -> int:
        return len(self.components.loadings)

    @property
    def n_components(self) -> int:
        return len(self.components.variances)

    @property
    def x_scale_factors(self) -> Floats:
        return self.scale_factors[: self.n_features]

    @property
    def total_x_variance(self) -> float:
        return float(self.scaled_variances[: self.n_features].sum())

    @property
    def y_scale(self) -> Floats:
        """The size of one scaled unit of each target, in the target's units."""
        scale_factors = self.scale_factors[self.n_features :]
        return 1 / np.where(scale_factors > 0, scale_factors, np.inf)

    @property
    def unscaled_rotations(self) -> Floats:
        """The matrix that maps centred, unscaled X to the scores."""
        return self.components.rotations * self.x_scale_factors[:, None]

    @property
    def scaled_coefficients(self) -> Floats:
        return self.components.rotations @ self.components.y_loadings.T

    @property
    def coefficients(self) -> Floats:
        """Shape (n_features, n_targets), in the units of the data."""
        return self.scaled_coefficients * self.x_scale_factors[:, None] * self.y_scale

    @property
    def intercepts(self) -> Floats:
        return self.mean[self.n_features :] - self.mean[: self.n_features] @ self.coefficients

    @property
    def explained_variances(self) -> Floats:
        """The variance that each component explains in each scaled column, (n_columns, n_components)."""
        return (
            np.square(np.vstack([self.components.loadings, self.components.y_loadings]))
            * self.components.variances
        )

    @cached_property
    def score_projection(self) -> AffineProjection:
        return AffineProjection(
            self.mean[: self.n_features], self.unscaled_rotations, np.sqrt(self.components.variances)
        )

    @cached_property
    def target_projection(self) -> AffineProjection:
        target_std = np.sqrt(self.scaled_variances[self.n_features :]) * self.y_scale
        return AffineProjection(
            self.mean[: self.n_features], self.coefficients, target_std, self.mean[self.n_features :]
        )

    def truncate_components(self, max_components: int) -> LatentFit:
        n_components = min(max_components, int(self.components.rank))
        return (
            self
            if n_components == self.n_components
            else replace(self, components=self.components.select_components(slice(n_components)))
        )

    def align_signs(self, reference: LatentFit) -> LatentFit:
        """Return this fit with the sign of each component chosen to agree with `reference`."""
        n_shared, signs = min(self.n_components, reference.n_components), np.ones(self.n_components)
        inner_products = np.vecdot(
            self.components.weights.T[:n_shared], reference.components.weights.T[:n_shared]
        )
        signs[:n_shared] = np.where(inner_products < 0, -1.0, 1.0)
        return replace(self, components=self.components.apply_signs(signs))

    def compute_vip(self, of: str = "y") -> Floats:
        """Return each feature's VIP, with components weighted by the variance explained in "y" or "x"."""
        explained_variances = self.explained_variances
        component_weights = (
            explained_variances[self.n_features :] if of == "y" else explained_variances[: self.n_features]
        ).sum(0)
        return np.asarray(
            np.sqrt(
                self.n_features
                * np.square(self.components.weights)
                @ component_weights
                / (component_weights.sum() or 1)
            )
        )

    def scale_inputs(self, x: Floats) -> Floats:
        scaled_x = x - self.mean[: self.n_features]
        scaled_x *= self.x_scale_factors
        return scaled_x

    def compute_scores_and_residuals(self, scaled_x: Floats) -> tuple[Floats, Floats]:
        """Return the scores T and the residuals X − TPᵀ, whose squares sum to SPE."""
        scores = multiply_column_major(scaled_x, self.components.rotations)
        reconstruction = np.matmul(scores, self.components.loadings.T, out=np.empty_like(scaled_x))
        return scores, np.subtract(scaled_x, reconstruction, out=reconstruction)

    def predict_from_scores(self, scores: Floats) -> Floats:
        return scores @ self.components.y_loadings.T * self.y_scale + self.mean[self.n_features :]
