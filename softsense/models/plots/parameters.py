"""Plots of the parameters and fit statistics of a model."""

import numpy as np
import plotly.graph_objects as go

from softsense.errors import InputError
from softsense.models.base.latent import LatentEstimator
from softsense.models.base.regression import SupervisedLatentEstimator
from softsense.models.plots.elements import (
    REFERENCE_LINE_STYLE,
    add_interval_bars,
    create_figure,
    escape_labels,
    get_component_index,
)
from softsense.models.validation.reliability import jackknife
from softsense.utils.formatting import format_quoted

MAX_LABELLED_POINTS = 60  # with more points, labels appear only on hover


def loadings(
    model: LatentEstimator, kind: str = "p", components: int | tuple[int, int] = (1, 2)
) -> go.Figure:
    """Plot loadings or weights.

    Parameters
    ----------
    model : fitted latent-variable estimator
    kind : {"p", "w", "w*", "c", "w*c"}, default="p"
        X loadings, weights, rotations, Y loadings, or the last two together. PCA has only "p".
    components : int or pair of int, default=(1, 2)
        Counted from 1. A pair gives a scatter plot, and one gives a bar chart.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    matrices = model._fit.components
    feature_names = escape_labels(model._feature_names)
    target_names = escape_labels(model._target_names)
    groups = {"p": {"X": (matrices.loadings, feature_names)}}
    if target_names:
        rotations = {"X": (matrices.rotations, feature_names)}
        y_loadings = {"Y": (matrices.y_loadings, target_names)}
        groups |= {
            "w": {"X": (matrices.weights, feature_names)},
            "w*": rotations,
            "c": y_loadings,
            "w*c": rotations | y_loadings,
        }
    if kind not in groups:
        raise InputError(
            f"kind {kind!r} is not available for this model. Use one of {format_quoted(list(groups))}."
        )
    indices = [get_component_index(model, int(component)) for component in np.atleast_1d(components)]
    titles = [f"{kind}{a + 1}" for a in indices]
    figure = create_figure("Loadings", *(titles if len(indices) > 1 else ["", *titles]))
    for group, (values, labels) in groups[kind].items():
        if len(indices) == 1:
            figure.add_bar(x=labels, y=values[:, indices[0]], name=group).update_xaxes(type="category")
        else:
            mode = "markers+text" if len(labels) <= MAX_LABELLED_POINTS else "markers"
            x, y = values[:, indices].T
            figure.add_scatter(
                x=x, y=y, text=labels, mode=mode, textposition="top center", name=group, cliponaxis=False
            )
    return figure


def coefficients(
    model: SupervisedLatentEstimator, scaled: bool = True, confidence: float = 0.95
) -> go.Figure:
    """Plot the regression coefficients with their jackknife reliability intervals.

    Parameters
    ----------
    model : fitted latent-variable estimator with targets
    scaled : bool, default=True
        Whether to plot `scaled_coef_` instead of `coef_`.
    confidence : float, default=0.95

    Returns
    -------
    plotly.graph_objects.Figure
    """
    intervals = jackknife(model, confidence)
    figure = create_figure("Coefficients", "", "scaled" if scaled else "in the units of the data")
    return add_interval_bars(
        figure, intervals.scaled_coefficients if scaled else intervals.coefficients, slice(None)
    )


def vip(model: LatentEstimator, confidence: float = 0.95) -> go.Figure:
    """Plot the VIPs in descending order, with jackknife reliability intervals and the cut-off of 1.

    Parameters
    ----------
    model : fitted latent-variable estimator
    confidence : float, default=0.95

    Returns
    -------
    plotly.graph_objects.Figure
    """
    interval = jackknife(model, confidence).vip
    figure = add_interval_bars(
        create_figure("Variable importance", "", "VIP"),
        interval,
        np.argsort(-interval.estimate["vip"].to_numpy()),
    )
    return figure.add_hline(1, line=REFERENCE_LINE_STYLE)


def explained(model: LatentEstimator) -> go.Figure:
    """Plot cumulative R² and Q² by component count: of Y if the model has targets, and of X otherwise.

    Parameters
    ----------
    model : fitted latent-variable estimator

    Returns
    -------
    plotly.graph_objects.Figure
    """
    r2 = np.cumsum(np.asarray(model.r2y_ if isinstance(model, SupervisedLatentEstimator) else model.r2x_))
    figure = create_figure("Fit and prediction", "components", "fraction explained")
    component_counts = np.arange(1, len(r2) + 1)
    figure.add_bar(x=component_counts, y=r2, name="R²").add_bar(
        x=component_counts, y=np.asarray(model.q2_), name="Q²"
    )
    return figure.update_xaxes(dtick=1)


def explained_by_variable(model: LatentEstimator) -> go.Figure:
    """Plot the R² of each feature and target, stacked by component.

    Parameters
    ----------
    model : fitted latent-variable estimator

    Returns
    -------
    plotly.graph_objects.Figure
    """
    figure = create_figure("R² by variable", "", "R²")
    names = escape_labels([*model._feature_names, *model._target_names])
    for a, component_r2 in enumerate(np.diff(model._cumulative_r2, prepend=0).T):
        figure.add_bar(x=names, y=component_r2, name=f"component {a + 1}")
    return figure.update_layout(barmode="stack").update_xaxes(type="category")
