import numpy as np
import pytest
from numpy.testing import assert_allclose

from softsense.errors import InputError
from softsense.models import LDA, PCA, PLS, PLSDA, plots
from softsense.models.examples import graded_reactor, reactor
from softsense.models.limits import t2_limit

X, Y = reactor()
GRADES = graded_reactor()[1]


@pytest.mark.parametrize("labelled", [True, False])
def test_each_plot_shows_the_values_of_the_model(labelled):
    x, y = (X, Y) if labelled else (X.to_numpy(), Y.to_numpy())
    model = PLS(3).fit(x, y)
    diagnosis = model.diagnose(x)
    for figure, trace, expected in [
        (plots.scores(model, x, (1, 3), colour=y), 0, model.transform(x)[:, 2]),
        (plots.inner_relation(model, x, y, 2), 0, model.y_scores(x, y)[:, 1]),
        (plots.loadings(model), 0, np.asarray(model.loadings_)[:, 1]),
        (plots.loadings(model, "w", 3), 0, np.asarray(model.weights_)[:, 2]),
        (plots.loadings(model, "c", 1), 0, np.asarray(model.y_loadings_)[:, 0]),
        (plots.loadings(model, "w*c"), 0, np.asarray(model.rotations_)[:, 1]),
        (plots.t2(model, x), 0, diagnosis.t2),
        (plots.spe(model, x), 1, diagnosis.spe_limit),
        (plots.spe_y(model, x, y), 0, model.spe_y(x, y)),
        (plots.contributions(model, x, 5, "t2"), 0, model.contributions(x, "t2").loc[5]),
        (plots.coefficients(model), 0, model.scaled_coef_),
        (plots.vip(model), 0, np.sort(model.vip_)[::-1]),
        (plots.explained(model), 1, model.q2_),
        (
            plots.explained_by_variable(model),
            0,
            np.vstack([model.r2x_by_variable_, model.r2y_by_variable_])[:, 0],
        ),
        (plots.observed_against_predicted(model, x, y), 0, y),
    ]:
        assert_allclose(figure.data[trace].y, expected, err_msg=figure.layout.title.text)
    assert figure.layout.title.text in figure.to_html(include_plotlyjs=False)


def test_the_ellipse_lies_on_the_limit():
    model = PCA(2).fit(X)
    ellipse = plots.scores(model, X, colour=GRADES).data[-1]
    assert_allclose(np.c_[ellipse.x, ellipse.y] ** 2 @ (1 / model.score_variances_), t2_limit(2, 200, 0.95))
    assert_allclose(plots.explained(model).data[0].y, model.r2x_.cumsum())


@pytest.mark.parametrize("model", [LDA(), PLSDA(1)], ids=repr)
def test_class_plots(model):
    model.fit(X, GRADES)
    counts = {trace.name: len(trace.x) for trace in plots.discriminant_scores(model, X, GRADES).data}
    assert counts == GRADES.value_counts().to_dict()
    assert np.trace(plots.confusion(model, X, GRADES).data[0].z) == round(200 * model.score(X, GRADES))


def test_labels_are_escaped_and_invalid_arguments_are_named():
    model = PCA(1).fit(X.rename(columns={"inlet": "<b>inlet</b>"}))
    assert plots.loadings(model, "p", 1).data[0].x[0] == "&lt;b&gt;inlet&lt;/b&gt;"
    with pytest.raises(InputError, match="component must be from 1 to 1, not 2"):
        plots.loadings(model)
    with pytest.raises(InputError, match="Use one of 'p'"):
        plots.loadings(model, "w", 1)
