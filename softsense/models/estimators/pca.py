"""Principal component analysis and regression."""

from softsense.models.base.incremental import IncrementalEstimator
from softsense.models.base.regression import LatentRegressor
from softsense.models.core.linalg import GramOperator
from softsense.models.core.pls_kernel import LatentComponents, fit_pcr
from softsense.utils.arrays import Floats


class PCA(IncrementalEstimator):
    """Principal component analysis, with T² and SPE for process monitoring.

    Parameters
    ----------
    n_components : int or None, default=None
        The number of components, capped at the rank of X. None selects up to 40 by element-wise
        cross-validation.
    scale : bool, default=True
        Whether to scale each feature to unit variance. Features are always centred.

    Attributes
    ----------
    n_components_ : int
        The number of components fitted.
    loadings_ : array of shape (n_features, n_components)
    score_variances_, r2x_, q2_ : array of shape (n_components,)
        The variance and R² of each component, and the cumulative cross-validated Q².
    r2x_by_variable_ : array of shape (n_features, n_components)
        The cumulative R² of each feature.
    vip_, flat_ : array of shape (n_features,)
        The variable importance, and the mask of constant features, which are excluded.
    rows_dropped_ : int
        The number of training samples that had no observed input, or no observed target.

    Notes
    -----
    After fitting on a DataFrame, the array attributes are DataFrames or Series.

    References
    ----------
    Jackson (1991). A User's Guide to Principal Components.

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> X, _ = reactor()
    >>> model = PCA().fit(X)
    >>> model.n_components_
    2
    >>> model.diagnose(X.head(1).assign(pressure=14.0))[["status", "suspect"]]
         status   suspect
    0  abnormal  pressure
    """

    def __init__(self, n_components: int | None = None, *, scale: bool = True) -> None:
        self.n_components = n_components
        self.scale = scale

    def _solve_components(self, xx: Floats | GramOperator, xy: Floats, n_components: int) -> LatentComponents:
        return fit_pcr(xx, xy, n_components)


class PCR(LatentRegressor, PCA):
    """Principal component regression: least squares on the leading principal components.

    The attributes are those of `PLS`.

    Parameters
    ----------
    n_components : int or None, default=None
        The number of components, capped at the rank of X. None selects up to 20 by cross-validation.
    scale : bool, default=True
        Whether to scale each feature and target to unit variance.

    Examples
    --------
    >>> from softsense.models.examples import reactor
    >>> X, y = reactor()
    >>> round(PCR(2).fit(X, y).score(X, y), 1)
    1.0
    """
