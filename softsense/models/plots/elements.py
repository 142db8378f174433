"""Layout, traces and labels that the plots share."""

from html import escape
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import qualitative

from softsense.errors import InputError
from softsense.models.base.estimator import ArrayLike
from softsense.models.base.latent import LatentEstimator
from softsense.models.validation.reliability import ReliabilityInterval
from softsense.utils.arrays import Floats

REFERENCE_LINE_STYLE = {"color": "#777", "dash": "dash", "width": 1}


def create_figure(title: str, x_title: str, y_title: str) -> go.Figure:
    layout = {"title": title, "xaxis_title": x_title, "yaxis_title": y_title, "colorway": qualitative.Safe}
    return go.Figure().update_layout(template="plotly_white", **layout)


def get_component_index(model: LatentEstimator, component: int) -> int:
    """Validate a component number, counted from 1, and return its zero-based index."""
    if not 1 <= component <= model.n_components_:
        raise InputError(
            f"component must be from 1 to {model.n_components_}, not {component}. Fit more components."
        )
    return component - 1


def escape_labels(names: Any) -> list[str]:
    """Return `names` as HTML-escaped strings, since plotly interprets markup in labels."""
    return [escape(str(name), quote=False) for name in names]


def get_row_labels(X: ArrayLike) -> list[str]:
    return escape_labels(X.index if isinstance(X, pd.DataFrame) else range(len(X)))


def add_points(
    figure: go.Figure, x: Floats, y: Floats, labels: list[str], colour: ArrayLike = None
) -> go.Figure:
    """Add a scatter plot. A numeric `colour` gives a colour scale; any other gives one trace per group."""
    if colour is None or np.asarray(colour).dtype.kind in "fiu":
        marker = {} if colour is None else {"color": np.asarray(colour), "colorbar": {"len": 0.7}}
        return figure.add_scatter(x=x, y=y, text=labels, mode="markers", marker=marker, showlegend=False)
    groups = np.array(escape_labels(colour))
    for group in np.unique(groups):
        is_member = groups == group
        figure.add_scatter(
            x=x[is_member], y=y[is_member], text=np.array(labels)[is_member], mode="markers", name=group
        )
    return figure


def add_identity_line(figure: go.Figure, x: Floats) -> go.Figure:
    endpoints = [np.nanmin(x), np.nanmax(x)]
    return figure.add_scatter(
        x=endpoints, y=endpoints, mode="lines", line=REFERENCE_LINE_STYLE, showlegend=False
    )


def create_control_chart(title: str, column: str, table: pd.DataFrame) -> go.Figure:
    figure = create_figure(title, "", title)
    row_labels = table.index if table.index.dtype.kind in "fiuM" else escape_labels(table.index)
    figure.add_scatter(
        x=row_labels, y=table[column].to_numpy(), mode="lines+markers", marker_size=3, name=title
    )
    if f"{column}_limit" in table:
        figure.add_scatter(
            x=row_labels,
            y=table[f"{column}_limit"].to_numpy(),
            mode="lines",
            line=REFERENCE_LINE_STYLE,
            name="limit",
        )
    return figure


def add_interval_bars(figure: go.Figure, interval: ReliabilityInterval, order: Any) -> go.Figure:
    estimates, margins = interval.estimate.iloc[order], (interval.high - interval.estimate).iloc[order]
    for column, name in zip(estimates, escape_labels(estimates), strict=True):
        error_bars = {"array": margins[column].to_numpy(), "thickness": 1}
        figure.add_bar(
            x=escape_labels(estimates.index), y=estimates[column].to_numpy(), error_y=error_bars, name=name
        )
    return figure.update_xaxes(type="category")
