"""Principal component regression and kernel PLS from cross-product matrices."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from softsense.models.core.linalg import (
    RANK_TOLERANCE,
    GramOperator,
    compute_dominant_direction,
    compute_principal_axes,
    compute_sign_flips,
    get_diagonal,
)
from softsense.utils.arrays import Floats, Ints

MIN_WEIGHT_NORM_RATIO = 1e-14  # a weight with a smaller norm, relative to the first, is rounding error

# Returns the direction of the next weight from the deflated XᵀY and the previous weights and loadings, which
# are passed as rows and are not normalized.
type WeightFunction = Callable[[Floats, Floats, Floats], Floats]


@dataclass(frozen=True)
class LatentComponents:
    """The matrices of a latent-variable regression, or a stack of them. Components beyond `rank` are zero."""

    weights: Floats  # W, (n_features, n_components)
    loadings: Floats  # P, (n_features, n_components)
    rotations: Floats  # W* = W(PᵀW)⁻¹, (n_features, n_components); the scores are X W*
    y_loadings: Floats  # C, (n_targets, n_components)
    variances: Floats  # tᵀt of each score, in the units of `xx`, (n_components,)

    @property
    def rank(self) -> Ints:
        return np.asarray((self.variances > 0).sum(-1))

    @property
    def coefficients(self) -> Floats:
        """Shape (n_components, n_features, n_targets). Entry a - 1 uses the first a components."""
        return (self.rotations.mT[..., None] * self.y_loadings.mT[..., None, :]).cumsum(-3)

    def select_components(self, indices: slice | Ints) -> LatentComponents:
        return LatentComponents(*(array[..., indices] for array in vars(self).values()))

    def apply_signs(self, signs: Floats) -> LatentComponents:
        directions = self.weights, self.loadings, self.rotations, self.y_loadings
        weights, loadings, rotations, y_loadings = (array * signs for array in directions)
        return LatentComponents(weights, loadings, rotations, y_loadings, self.variances)

    def split_stack(self) -> list[LatentComponents]:
        return [LatentComponents(*arrays) for arrays in zip(*vars(self).values(), strict=True)]


def fit_pcr(xx: Floats | GramOperator, xy: Floats, n_components: int) -> LatentComponents:
    """Fit principal components to XᵀX, and regress Y on their scores. `xy` may have no columns."""
    variances, loadings = compute_principal_axes(xx, n_components)
    return LatentComponents(loadings, loadings, loadings, xy.T @ loadings / variances, variances)


def fit_kernel_pls(
    xx: Floats | GramOperator, xy: Floats, n_components: int, compute_weight: WeightFunction | None = None
) -> LatentComponents:
    """Fit PLS by the improved kernel algorithm (Dayal and MacGregor, 1997).

    `xx` is XᵀX (..., n_features, n_features) and `xy` is XᵀY (..., n_features, n_targets). Leading axes
    index independent problems, which together cost little more than one. SIMPLS, sparse PLS and OPLS
    differ only in `compute_weight`.
    """
    *stack_shape, n_features, n_targets = xy.shape
    weights, loadings, rotations = np.empty((3, *stack_shape, n_components, n_features))
    y_loadings = np.empty((*stack_shape, n_components, n_targets))
    variances = np.empty((*stack_shape, n_components, 1))
    xy = xy.copy()
    # On small problems the number of numpy calls dominates the cost. So the weights are normalized, and
    # components beyond the rank are zeroed, only after the loop.
    with np.errstate(all="ignore"):
        for a in range(n_components):
            previous_loadings = loadings[..., :a, :]
            w = weights[..., a, :] = (
                compute_weight(xy, weights[..., :a, :], previous_loadings)
                if compute_weight
                else compute_dominant_direction(xy)
            )
            correction = np.vecmat(np.matvec(previous_loadings, w), rotations[..., :a, :])
            r = np.subtract(w, correction, out=rotations[..., a, :])
            xt = xx.dot(r) if isinstance(xx, GramOperator) else np.matvec(xx, r)
            tt = np.matvec(r[..., None, :], xt, out=variances[..., a, :])
            p = np.divide(xt, tt, out=loadings[..., a, :])
            yt = np.vecmat(r, xy, out=y_loadings[..., a, :])
            xy -= p[..., None] * yt[..., None, :]
        weight_norms = np.sqrt(np.vecdot(weights, weights))[..., None]
        weights *= 1 / weight_norms
        rotations *= 1 / weight_norms
        loadings *= weight_norms
        y_loadings *= weight_norms / variances
        variances /= weight_norms**2
        term_magnitudes = np.square(weights) @ get_diagonal(xx)[..., None]
        is_within_rank = (variances > RANK_TOLERANCE * term_magnitudes) & (
            weight_norms > MIN_WEIGHT_NORM_RATIO * weight_norms[..., :1, :]
        )
    if not is_within_rank.all():
        beyond_rank = ~np.logical_and.accumulate(is_within_rank[..., 0], -1)
        for array in (weights, loadings, rotations, y_loadings, variances):
            array[beyond_rank] = 0
    components = LatentComponents(weights.mT, loadings.mT, rotations.mT, y_loadings.mT, variances[..., 0])
    return components.apply_signs(compute_sign_flips(components.y_loadings)) if n_targets > 1 else components
