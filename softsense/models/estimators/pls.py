"""Partial least squares."""

from collections.abc import Sequence

import numpy as np

from softsense.errors import InputError
from softsense.models.base.incremental import IncrementalEstimator
from softsense.models.base.latent import build_latent_fit
from softsense.models.base.regression import LatentRegressor
from softsense.models.core.linalg import GramOperator, compute_dominant_direction
from softsense.models.core.pls_kernel import LatentComponents, fit_kernel_pls
from softsense.models.fitting.latent_fit import LatentFit
from softsense.models.fitting.nipals import fit_nipals
from softsense.models.fitting.training_data import RowData, TrainingData
from softsense.utils.arrays import Floats

MAX_STACKED_FEATURES = 200  # a stack of wider folds does not fit in the cache


class PLS(LatentRegressor, IncrementalEstimator):
    """Partial least squares: regression on the directions in X of maximum covariance with the targets.

    Parameters
    ----------
    n_components : int or None, default=None
        The number of components, capped at the rank of X. None selects up to 20 by cross-validation.
    scale : bool, default=True
        Whether to scale each feature to unit variance. X and Y are always centred.
    scale_y : bool or None, default=None
        Whether to scale each target to unit variance. None follows `scale`.
    algorithm : {"kernel", "nipals", "simpls"}, default="kernel"
        On complete data the first two agree, and for one target so does the third. NIPALS skips missing
        values; the others impute them.

    Attributes
    ----------
    weights_, rotations_ : array of shape (n_features, n_components)
        W, and W* = W(PᵀW)⁻¹.
    y_loadings_, r2y_by_variable_ : array of shape (n_targets, n_components)
        C, and the cumulative R² of each target.
    r2y_ : array of shape (n_components,)
        The fraction of the variance of scaled Y that each component explains.
    coef_, scaled_coef_ : array of shape (n_features,) or (n_targets, n_features)
        The coefficients in the units of the data, and in scaled units.
    intercept_, rmse_ : float or array of shape (n_targets,)
        The intercept, and the cross-validated RMSE.

    Notes
    -----
    It also has all attributes of `PCA`.

    References
    ----------
    Dayal and MacGregor (1997). Improved PLS algorithms.

    de Jong (1993). SIMPLS: an alternative approach to partial least squares regression.

    Wold, Sjöström and Eriksson (2001). PLS-regression: a basic tool of chemometrics.

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> X, y = reactor()
    >>> model = PLS(2).fit(X, y)
    >>> model.vip_.idxmin()
    'ambient'
    >>> list(model.diagnose(X))[-3:]
    ['purity_pred', 'purity_low', 'purity_high']
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        scale: bool = True,
        scale_y: bool | None = None,
        algorithm: str = "kernel",
    ) -> None:
        self.n_components = n_components
        self.scale = scale
        self.scale_y = scale_y
        self.algorithm = algorithm

    # Defaults for subclasses whose constructors omit these parameters.
    scale_y: bool | None = None
    algorithm = "kernel"
    _supports_stacking = True  # whether `_solve_components` accepts a stack of problems

    @property
    def _requires_rows(self) -> bool:  # type: ignore[override]
        return self.algorithm == "nipals"

    def _check_training_data(self, training_data: TrainingData) -> None:
        if self.algorithm not in ("kernel", "nipals", "simpls"):
            raise InputError(f"algorithm must be 'kernel', 'nipals' or 'simpls', not {self.algorithm!r}.")
        super()._check_training_data(training_data)

    def _compute_scale_factors(self, training_data: TrainingData) -> Floats:
        scale_factors = super()._compute_scale_factors(training_data)
        if self.scale_y is not None:
            y_factors = scale_factors[training_data.n_features :]
            y_factors[y_factors > 0] = (
                1 / training_data.std[training_data.n_features :][y_factors > 0] if self.scale_y else 1
            )
        return scale_factors

    def _solve_components(self, xx: Floats | GramOperator, xy: Floats, n_components: int) -> LatentComponents:
        return fit_kernel_pls(
            xx, xy, n_components, _compute_simpls_weight if self.algorithm == "simpls" else None
        )

    def _fit_components(self, training_data: TrainingData, n_components: int) -> LatentFit:
        if not (self.algorithm == "nipals" and isinstance(training_data, RowData)):
            return super()._fit_components(training_data, n_components)
        scale_factors = self._compute_scale_factors(training_data)
        x = training_data.x * scale_factors[: training_data.n_features]
        y = training_data.y * scale_factors[training_data.n_features :]
        return build_latent_fit(training_data, scale_factors, fit_nipals(x, y, n_components))

    def _fit_folds(self, training_sets: Sequence[TrainingData], n_components: int) -> list[LatentFit]:
        if not self._supports_stacking or training_sets[0].n_features > MAX_STACKED_FEATURES:
            return super()._fit_folds(training_sets, n_components)
        scale_factors = [self._compute_scale_factors(training_data) for training_data in training_sets]
        covariances = [
            training_data.compute_covariances(fold_factors)
            for training_data, fold_factors in zip(training_sets, scale_factors, strict=True)
        ]
        stacked_components = self._solve_components(
            np.array([xx for xx, _ in covariances]), np.array([xy for _, xy in covariances]), n_components
        )
        return [
            build_latent_fit(*arguments)
            for arguments in zip(training_sets, scale_factors, stacked_components.split_stack(), strict=True)
        ]


def _compute_simpls_weight(xy: Floats, weights: Floats, loadings: Floats) -> Floats:
    """Return the next SIMPLS direction, found orthogonally to the previous `loadings`.

    It is then orthogonalized against the previous `weights`. That changes no prediction, and gives W and VIP
    the same meaning as in NIPALS.
    """
    basis = np.linalg.qr(loadings.mT)[0]
    direction = compute_dominant_direction(xy - basis @ (basis.mT @ xy))
    projections = np.matvec(weights, direction) / np.vecdot(weights, weights)
    return np.asarray(direction - np.vecmat(projections, weights))
