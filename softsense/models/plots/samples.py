"""Plots of the scores, statistics and predictions of samples."""

from typing import Any

import numpy as np
import plotly.graph_objects as go

from softsense.errors import InputError
from softsense.models.base.estimator import ArrayLike
from softsense.models.base.latent import LatentEstimator
from softsense.models.base.regression import LatentRegressor, SupervisedLatentEstimator
from softsense.models.estimators.lda import LDA
from softsense.models.limits import t2_limit
from softsense.models.plots.elements import (
    REFERENCE_LINE_STYLE,
    add_identity_line,
    add_points,
    create_control_chart,
    create_figure,
    escape_labels,
    get_component_index,
    get_row_labels,
)
from softsense.utils.formatting import format_quoted


def scores(
    model: LatentEstimator,
    X: ArrayLike,
    components: tuple[int, int] = (1, 2),
    colour: ArrayLike = None,
    confidence: float = 0.95,
) -> go.Figure:
    """Plot one score against another, with Hotelling's T² ellipse for those two.

    Parameters
    ----------
    model : fitted latent-variable estimator
    X : array-like of shape (n_samples, n_features)
    components : pair of int, default=(1, 2)
        The components on the two axes, counted from 1.
    colour : array-like of shape (n_samples,) or None, default=None
        Numbers give a colour scale; other values give groups.
    confidence : float, default=0.95
        The level of the ellipse.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    x_index, y_index = (get_component_index(model, component) for component in components)
    score_values, fit = model._compute_scores(X), model._fit
    titles = (f"t{a + 1} ({np.asarray(model.r2x_)[a]:.0%} of X)" for a in (x_index, y_index))
    figure = add_points(
        create_figure("Scores", *titles),
        score_values[:, x_index],
        score_values[:, y_index],
        get_row_labels(X),
        colour,
    )
    x_radius, y_radius = np.sqrt(
        t2_limit(2, fit.n_samples, confidence) * fit.components.variances[[x_index, y_index]]
    )
    angles, name = np.linspace(0, 2 * np.pi, 101), f"T² limit, {100 * confidence:g}%"
    return figure.add_scatter(
        x=x_radius * np.cos(angles),
        y=y_radius * np.sin(angles),
        mode="lines",
        line=REFERENCE_LINE_STYLE,
        name=name,
    )


def inner_relation(
    model: SupervisedLatentEstimator, X: ArrayLike, y: ArrayLike, component: int = 1, colour: ArrayLike = None
) -> go.Figure:
    """Plot the Y score u against the X score t. Curvature indicates a nonlinear relation.

    Parameters
    ----------
    model : fitted latent-variable estimator with targets
    X : array-like of shape (n_samples, n_features)
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
    component : int, default=1
        Counted from 1.
    colour : array-like of shape (n_samples,) or None, default=None
        As for `scores`.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    a = get_component_index(model, component)
    t, u = model._compute_scores(X)[:, a], model.y_scores(X, y)[:, a]
    return add_identity_line(
        add_points(
            create_figure("Inner relation", f"t{component}", f"u{component}"), t, u, get_row_labels(X), colour
        ),
        t,
    )


def t2(model: LatentEstimator, X: ArrayLike, confidence: float = 0.99) -> go.Figure:
    """Plot the T² control chart.

    Parameters
    ----------
    model : fitted latent-variable estimator
    X : array-like of shape (n_samples, n_features)
    confidence : float, default=0.99
        The level of the control limit.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    return create_control_chart("T²", "t2", model.diagnose(X, confidence))


def spe(model: LatentEstimator, X: ArrayLike, confidence: float = 0.99) -> go.Figure:
    """Plot the SPE control chart.

    Parameters
    ----------
    model : fitted latent-variable estimator
    X : array-like of shape (n_samples, n_features)
    confidence : float, default=0.99
        The level of the control limit.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    return create_control_chart("SPE in X", "spe", model.diagnose(X, confidence))


def spe_y(model: SupervisedLatentEstimator, X: ArrayLike, y: ArrayLike) -> go.Figure:
    """Plot each sample's squared prediction error in scaled Y.

    Parameters
    ----------
    model : fitted latent-variable estimator with targets
    X : array-like of shape (n_samples, n_features)
    y : array-like of shape (n_samples,) or (n_samples, n_targets)

    Returns
    -------
    plotly.graph_objects.Figure
    """
    return create_control_chart("SPE in Y", "spe_y", model.spe_y(X, y).to_frame())


def contributions(model: LatentEstimator, X: ArrayLike, row: Any, to: str = "spe") -> go.Figure:
    """Plot the contribution of each feature to one sample's SPE or T².

    Parameters
    ----------
    model : fitted latent-variable estimator
    X : array-like of shape (n_samples, n_features)
    row : label or int
        An index label if `X` is a DataFrame, and a row index otherwise.
    to : {"spe", "t2"}, default="spe"

    Returns
    -------
    plotly.graph_objects.Figure
    """
    table = model.contributions(X, to)
    if row not in table.index:
        raise InputError(
            f"row {row!r} is not in X. Give an index label of a DataFrame, or a row index of an array."
        )
    row_contributions = table.loc[[row]].mean()
    figure = create_figure(f"Contributions at {escape_labels([row])[0]}", "", "SPE" if to == "spe" else "T²")
    return figure.add_bar(
        x=escape_labels(row_contributions.index), y=row_contributions.to_numpy()
    ).update_xaxes(type="category")


def observed_against_predicted(
    model: LatentRegressor, X: ArrayLike, y: ArrayLike, target: Any = None
) -> go.Figure:
    """Plot observed against predicted values of one target, with the RMSE in the title.

    Parameters
    ----------
    model : fitted latent-variable regressor
    X : array-like of shape (n_samples, n_features)
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
    target : label or None, default=None
        The name of the target. None plots the first.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    if target is not None and target not in model._target_names:
        raise InputError(
            f"The model has no target {target!r}. Use one of {format_quoted(model._target_names)}."
        )
    target_index = 0 if target is None else model._target_names.index(target)
    predicted = model._fit.predict_from_scores(model._compute_scores(X))[:, target_index]
    observed = model._validate_new_targets(X, y, len(predicted))[:, target_index]
    rmse = np.sqrt(np.nanmean((observed - predicted) ** 2))
    title = f"{escape_labels(model._target_names)[target_index]}: RMSE {rmse:.3g}"
    return add_identity_line(
        add_points(create_figure(title, "predicted", "observed"), predicted, observed, get_row_labels(X)),
        predicted,
    )


def discriminant_scores(model: LDA | LatentEstimator, X: ArrayLike, y: ArrayLike) -> go.Figure:
    """Plot the first two scores by class. A single score is plotted against the row index.

    Parameters
    ----------
    model : fitted LDA or latent-variable estimator
    X : array-like of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
        Class labels.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    score_values = model._compute_scores(X)
    if score_values.shape[1] == 1:
        figure = create_figure("Discriminant scores", "row", "score 1")
        score_values = np.c_[np.arange(len(score_values)), score_values]
    else:
        figure = create_figure("Discriminant scores", "score 1", "score 2")
    return add_points(
        figure, score_values[:, 0], score_values[:, 1], get_row_labels(X), np.asarray(y).astype(str)
    )


def confusion(model: Any, X: ArrayLike, y: ArrayLike) -> go.Figure:
    """Plot the confusion matrix, with the error rate in the title.

    Parameters
    ----------
    model : fitted classifier
    X : array-like of shape (n_samples, n_features)
        Samples that were not used for fitting.
    y : array-like of shape (n_samples,)
        Class labels.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    observed, predicted = np.asarray(y), np.asarray(model.predict(X))
    classes = np.unique(np.concatenate([observed, predicted]))
    counts = (observed[:, None] == classes).T.astype(int) @ (predicted[:, None] == classes)
    figure = create_figure(f"Wrong class: {np.mean(observed != predicted):.1%}", "predicted", "true")
    names = escape_labels(classes)
    figure.add_heatmap(z=counts, x=names, y=names, texttemplate="%{z}", colorscale="Blues", showscale=False)
    return figure.update_xaxes(type="category").update_yaxes(type="category", autorange="reversed")
