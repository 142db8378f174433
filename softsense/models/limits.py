"""Control limits for T² and SPE. `confidence` is the fraction of in-control samples below the limit."""

import numpy as np
from scipy.special import chdtri, fdtri, ndtri

from softsense.errors import InputError
from softsense.utils.arrays import Floats


def t2_limit(components: int, rows: float, confidence: float = 0.99, *, new: bool = True) -> float:
    """Return the control limit of Hotelling's T², from the F distribution.

    Parameters
    ----------
    components : int
        Number of components, A.
    rows : float
        Number of training samples, N. It must exceed `components`.
    confidence : float, default=0.99
        Quantile of F(A, N − A).
    new : bool, default=True
        True gives A(N²−1)/(N(N−A))·F, for a new sample. False gives SIMCA's A(N−1)/(N−A)·F.

    Returns
    -------
    float

    Examples
    --------
    >>> round(t2_limit(9, 500), 2)
    22.39
    """
    if not 0 < components < rows:
        raise InputError(
            f"components ({components}) must be positive and less than rows ({rows:g}). "
            "Use fewer components or more rows."
        )
    limit = components * (rows - 1) / (rows - components) * fdtri(components, rows - components, confidence)
    return float(limit * (rows + 1) / rows if new else limit)


def compute_box_limit(mean: float, variance: float, confidence: float = 0.99) -> float:
    """Return the quantile of the scaled χ² distribution with this `mean` and `variance` (Box, 1954)."""
    if mean <= 0 or variance <= 0:
        return float(mean)
    return float(variance / (2 * mean) * chdtri(2 * mean**2 / variance, 1 - confidence))


def compute_spe_limit(residual_variances: Floats, confidence: float = 0.99) -> float:
    """Return the SPE limit of Jackson and Mudholkar (1979) from the discarded eigenvalues.

    Where their exponent h₀ is near zero or negative, return Box's limit instead.
    """
    theta1, theta2, theta3 = (float(np.sum(residual_variances**power)) for power in (1, 2, 3))
    if theta2 <= 0:
        raise InputError("The components leave no residual, so SPE has no limit. Use fewer components.")
    h0 = 1 - 2 * theta1 * theta3 / (3 * theta2**2)
    if h0 < 1e-3:
        return compute_box_limit(theta1, 2 * theta2, confidence)
    base = ndtri(confidence) * h0 * np.sqrt(2 * theta2) / theta1 + 1 + theta2 * h0 * (h0 - 1) / theta1**2
    return float(theta1 * base ** (1 / h0))
