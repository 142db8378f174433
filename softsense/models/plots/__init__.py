"""Plotly figures of fitted models. A notebook displays them, and `write_html` saves them.

Examples
--------
>>> from softsense.models import PLS, plots
>>> from softsense.models.examples import reactor
>>> X, y = reactor()
>>> plots.scores(PLS(2).fit(X, y), X, colour=y).layout.title.text
'Scores'
"""

from softsense.models.plots.parameters import coefficients, explained, explained_by_variable, loadings, vip
from softsense.models.plots.samples import (
    confusion,
    contributions,
    discriminant_scores,
    inner_relation,
    observed_against_predicted,
    scores,
    spe,
    spe_y,
    t2,
)

__all__ = [
    "coefficients",
    "confusion",
    "contributions",
    "discriminant_scores",
    "explained",
    "explained_by_variable",
    "inner_relation",
    "loadings",
    "observed_against_predicted",
    "scores",
    "spe",
    "spe_y",
    "t2",
    "vip",
]
