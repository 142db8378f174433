"""Selection of the number of components from cross-validated errors."""

from collections.abc import Sequence

import numpy as np

from softsense.models.core.linalg import compute_principal_axes
from softsense.models.core.moments import Moments, merge_moments
from softsense.utils.arrays import Floats

MIN_Q2_GAIN = 0.01  # further components must raise Q² by more than this
LOOKAHEAD_COMPONENTS = 4
PRESS_TOLERANCE = 0.05  # relative to the minimum PRESS
MAX_HELD_OUT_STD_RATIO = 3.0  # root mean square of a held-out column, in training standard deviations
MAX_EXACT_FEATURES = 300  # above this, the principal axes are approximated


def select_n_components_by_press(press: Floats) -> int:
    """Return the smallest count within `PRESS_TOLERANCE` of the minimum. `press[0]` is for one component."""
    return int(np.argmax(press <= press.min() * (1 + PRESS_TOLERANCE) + 1e-9 * press[0])) + 1


def select_n_components_by_q2(q2: Floats) -> int:
    """Return the first count that the next `LOOKAHEAD_COMPONENTS` improve by at most `MIN_Q2_GAIN`.

    The global maximum is unsuitable: the Q² of PCA often rises again near full rank, where nearly
    collinear columns predict each other.
    """
    return next(
        a + 1 for a in range(len(q2)) if q2[a : a + LOOKAHEAD_COMPONENTS + 1].max() <= q2[a] + MIN_Q2_GAIN
    )


def select_pca_components(folds: Sequence[Moments], max_components: int = 50) -> tuple[int, Floats]:
    """Cross-validate autoscaled PCA element-wise, from the unscaled moments of each fold's rows.

    Return the selected number of components, and Q² for 1, 2, ... components.
    """
    training_moments = merge_moments(folds, 1 - np.eye(len(folds)))
    max_components = max(
        1, min(max_components, max(int((~training.constant_mask).sum()) for training in training_moments) - 1)
    )
    press, total_sum_of_squares = np.zeros(max_components), 0.0
    for held_out, training in zip(folds, training_moments, strict=True):
        scale_factors = training.scale_factors
        pairwise_factors = scale_factors * scale_factors[:, None]
        covariance = training.covariance * pairwise_factors
        held_out_scatter = held_out.compute_scatter_about(training.mean) * pairwise_factors
        clip_factors = compute_clip_factors(
            held_out_scatter.diagonal(), held_out.weight * covariance.diagonal()
        )
        held_out_scatter *= clip_factors * clip_factors[:, None]
        variances, loadings = _estimate_principal_axes(covariance, max_components)
        noise_variances = compute_noise_variances(covariance.diagonal(), variances)
        press += compute_elementwise_press(
            variances,
            loadings,
            noise_variances,
            held_out_scatter.diagonal(),
            held_out_scatter @ loadings,
            max_components,
        ).sum(1)
        total_sum_of_squares += held_out_scatter.trace()
    q2 = 1 - press / (total_sum_of_squares or 1)
    return select_n_components_by_q2(q2), q2


def compute_clip_factors(sums_of_squares: Floats, expected_sums: Floats) -> Floats:
    """Return factors up to 1 that limit each held-out column to `MAX_HELD_OUT_STD_RATIO` standard deviations.

    A column that is nearly constant outside one fold would otherwise outweigh all others by a factor of
    millions. `expected_sums` are the sums of squares that the training variances predict.
    """
    return np.asarray(
        np.sqrt(
            np.minimum(MAX_HELD_OUT_STD_RATIO**2 * expected_sums / np.maximum(sums_of_squares, 1e-200), 1)
        )
    )


def compute_noise_variances(column_variances: Floats, variances: Floats) -> Floats:
    """Return the mean discarded eigenvalue for 1, 2, ... components: probabilistic PCA's noise variance."""
    total_variance, n_features = column_variances.sum(), np.count_nonzero(column_variances)
    n_discarded = np.maximum(n_features - np.arange(1, len(variances) + 1), 1)
    return np.asarray(
        np.maximum(
            (total_variance - variances.cumsum()) / n_discarded,
            1e-9 * total_variance / max(int(n_features), 1),
        )
    )


def compute_regression_press(
    held_out: Floats, rotations: Floats, y_loadings: Floats, max_components: int
) -> Floats:
    """Return one fold's squared prediction errors for 1, 2, ... components: `max_components` × targets.

    `held_out` holds the fold's X and then Y, centered on the training mean. NaN targets are skipped.
    `rotations` (features × components) and `y_loadings` (targets × components) apply to its units.
    """
    x, targets = held_out[:, : len(rotations)], held_out[:, len(rotations) :].T
    # Scores beyond the fold's rank are zero, so the errors stay constant from there.
    scores = pad_components(rotations, max_components).T @ x.T
    errors = scores[:, None, :] * pad_components(y_loadings, max_components).T[:, :, None]
    errors[0] -= targets
    errors.cumsum(0, out=errors)
    errors[:, np.isnan(targets)] = 0
    return np.asarray(np.vecdot(errors, errors))


def pad_components(matrix: Floats, n_components: int) -> Floats:
    """Append zero columns up to `n_components`, for a fold of lower rank."""
    n_padded = n_components - matrix.shape[1]
    return np.pad(matrix, ((0, 0), (0, n_padded))) if n_padded else matrix


def compute_elementwise_press(
    variances: Floats,
    loadings: Floats,
    noise_variances: Floats,
    sums_of_squares: Floats,
    scatter_loadings: Floats,
    max_components: int,
) -> Floats:
    """Return the PRESS of predicting each held-out cell from the rest of its row by probabilistic PCA.

    With S the held-out scatter matrix, `sums_of_squares` is diag(S) and `scatter_loadings` is
    `S @ loadings`. The result has shape (max_components, n_features).
    """
    press = np.tile(sums_of_squares, (max_components, 1))
    score_scatter = loadings.T @ scatter_loadings
    for a in range(1, len(variances) + 1):
        shrunk_loadings = loadings[:, :a] * (1 - noise_variances[a - 1] / variances[:a])
        residual_squares = sums_of_squares + np.vecdot(
            shrunk_loadings, shrunk_loadings @ score_scatter[:a, :a] - 2 * scatter_loadings[:, :a]
        )
        leverage = np.vecdot(shrunk_loadings, loadings[:, :a])
        # A column that forms a component by itself cannot be predicted, and its ratio would be 0/0.
        is_unpredictable = leverage > 1 - 1e-6
        press[a - 1 :] = np.where(
            is_unpredictable,
            sums_of_squares,
            np.maximum(residual_squares, 0) / (1 - leverage + is_unpredictable) ** 2,
        )
    return press


def _estimate_principal_axes(covariance: Floats, n_components: int) -> tuple[Floats, Floats]:
    if len(covariance) <= max(MAX_EXACT_FEATURES, 3 * n_components):
        return compute_principal_axes(covariance, n_components)
    # Subspace iteration converges for the axes well above the noise, and only those affect the selection.
    basis = np.random.default_rng(0).normal(size=(len(covariance), n_components + 20))
    for _ in range(3):
        basis = np.linalg.qr(covariance @ (covariance @ basis))[0]
    variances, axes = compute_principal_axes(basis.T @ covariance @ basis, n_components)
    return variances, basis @ axes
