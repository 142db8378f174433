"""Sparse discriminant analysis by optimal scoring."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from softsense.errors import InputError
from softsense.models.base.estimator import LabelledArray, validate_integer
from softsense.models.core.discriminant import Discriminant, fit_discriminant_from_rows
from softsense.models.core.linalg import compute_dominant_direction
from softsense.models.core.moments import compute_scale_factors
from softsense.models.estimators.lda import LDA
from softsense.utils.arrays import Floats, Ints

MAX_ITERATIONS = 30
CONVERGENCE_TOLERANCE = 1e-3


class SparseLDA(LDA):
    """LDA on sparse directions found by optimal scoring, for many more features than samples.

    Parameters
    ----------
    keep : int, default=10
        The number of features in each elastic-net direction.
    ridge : float, default=0.01
        The elastic net's L2 penalty, on columns of unit norm. Must be positive.
    priors : array-like of shape (n_classes,), mapping or None, default=None
        As for `LDA`.

    Attributes
    ----------
    selected_ : ndarray or Series of shape (n_features,)
        The mask of the features in use. The other attributes are those of `LDA`.

    References
    ----------
    Clemmensen, Hastie, Witten and Ersbøll (2011). Sparse discriminant analysis.

    Examples
    --------
    >>> from softsense.models.examples import graded_reactor
    >>> bool(SparseLDA(keep=2).fit(*graded_reactor()).selected_.sum() <= 4)
    True
    """

    def __init__(self, *, keep: int = 10, ridge: float = 0.01, priors: Sequence[float] | None = None) -> None:
        self.keep = keep
        self.ridge = ridge
        self.priors = priors

    @property
    def selected_(self) -> LabelledArray:
        """Whether each feature has a nonzero entry in any direction, of shape (n_features,)."""
        return self._attach_labels(
            np.count_nonzero(self._discriminant.directions, 1) > 0, self._feature_names
        )

    def _fit_discriminant(self, x: Floats, class_indices: Ints, priors: Floats | None) -> Discriminant:
        keep = validate_integer("keep", self.keep)
        if not self.ridge > 0:
            raise InputError(f"ridge must be positive, not {self.ridge!r}.")
        scale_factors = compute_scale_factors(x.mean(0), x.std(0)) / np.sqrt(len(x))
        scaled_x = (x - x.mean(0)) * scale_factors
        # With class indicators of unit norm, the optimal scorings are orthonormal vectors.
        class_counts = np.bincount(class_indices)
        xy = scaled_x.T @ ((class_indices[:, None] == np.arange(len(class_counts))) / np.sqrt(class_counts))
        scorings, sparse_directions = np.sqrt(class_counts / len(x))[:, None], []
        for _ in range(len(class_counts) - 1):
            deflated_xy = xy - xy @ scorings @ scorings.T
            scoring = _normalize_vector(compute_dominant_direction(deflated_xy.T))
            direction = np.zeros(len(scale_factors))
            for _ in range(MAX_ITERATIONS):
                direction = solve_elastic_net(scaled_x, deflated_xy @ scoring, keep, self.ridge)
                previous_scoring, scoring = scoring, _normalize_vector(direction @ deflated_xy)
                if np.linalg.norm(scoring - previous_scoring) < CONVERGENCE_TOLERANCE:
                    break
            scorings = np.column_stack([scorings, scoring])
            sparse_directions.append(direction)
        directions = np.array(sparse_directions).T * scale_factors[:, None]
        discriminant = fit_discriminant_from_rows(x @ directions, class_indices, None, priors)
        centre = discriminant.priors @ np.array(
            [x[class_indices == class_index].mean(0) for class_index in range(len(class_counts))]
        )
        return replace(discriminant, centre=centre, directions=directions @ discriminant.directions)


def solve_elastic_net(x: Floats, xy: Floats, keep: int, ridge: float) -> Floats:
    """Return the elastic-net coefficients just before feature `keep` + 1 enters the regularization path.

    This is LARS-EN (Zou and Hastie, 2005). `xy` is Xᵀy and `ridge` is the L2 penalty.
    """
    coefficients, correlations = np.zeros(len(xy)), xy.copy()
    penalty = float(np.abs(correlations).max())
    active, min_penalty = [int(np.abs(correlations).argmax())], 1e-10 * penalty
    for _ in range(8 * keep):
        if penalty <= min_penalty:
            break
        active_x = x[:, active]
        direction = np.linalg.solve(
            active_x.T @ active_x + ridge * np.eye(len(active)), np.sign(correlations[active])
        )
        correlation_rates = (active_x @ direction) @ x
        correlation_rates[active] += ridge * direction
        with np.errstate(divide="ignore", invalid="ignore"):
            positive_entry_steps = np.where(
                correlation_rates < 1 - 1e-12,
                np.maximum(penalty - correlations, 0) / (1 - correlation_rates),
                np.inf,
            )
            negative_entry_steps = np.where(
                correlation_rates > 1e-12 - 1,
                np.maximum(penalty + correlations, 0) / (1 + correlation_rates),
                np.inf,
            )
            exit_steps = np.where(
                coefficients[active] * direction < 0, -coefficients[active] / direction, np.inf
            )
        entry_steps = np.minimum(positive_entry_steps, negative_entry_steps)
        entry_steps[active] = np.inf
        step = min(penalty, entry_steps.min(), exit_steps.min())
        coefficients[active] += step * direction
        correlations -= step * correlation_rates
        penalty -= step
        if step == exit_steps.min():
            coefficients[active.pop(int(exit_steps.argmin()))] = 0
        elif len(active) < keep and step == entry_steps.min():
            active.append(int(entry_steps.argmin()))
        else:
            break
    return coefficients


def _normalize_vector(vector: Floats) -> Floats:
    return vector / (np.linalg.norm(vector) or 1)
