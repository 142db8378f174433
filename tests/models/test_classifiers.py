"""LDA, PLS-DA and their sparse variants."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import f_oneway
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import ElasticNet

from softsense.errors import InputError
from softsense.models import LDA, PLSDA, SparseLDA, SparsePLSDA, cross_validate
from softsense.models.core.discriminant import fit_discriminant, fit_discriminant_from_rows
from softsense.models.core.moments import Moments
from softsense.models.estimators.sparse_lda import solve_elastic_net
from softsense.models.examples import graded_reactor

SEEDS = st.integers(0, 10_000)


def simulate_classes(seed, n_samples=90, n_features=6, n_informative=6):
    rng = np.random.default_rng(seed)
    class_indices = np.arange(n_samples) % 5 % 3
    means = 2 * rng.normal(size=(3, n_features)) * (np.arange(n_features) < n_informative)
    return means[class_indices] + rng.normal(size=(n_samples, n_features)), class_indices


@given(SEEDS)
def test_fisher_scores_match_anova_and_scikit_learn(seed):
    x, y = simulate_classes(seed)
    model = LDA(shrinkage=0).fit(x, y)
    scores, reference_model = model.transform(x), LinearDiscriminantAnalysis().fit(x, y)
    residuals = scores - np.array([scores[y == class_index].mean(0) for class_index in range(3)])[y]
    assert_allclose(residuals.T @ residuals / (90 - 3), np.eye(2), atol=1e-9)
    assert_allclose(
        model.f_statistics_, f_oneway(*(scores[y == class_index] for class_index in range(3))).statistic
    )
    assert (
        model.f_statistics_[0] >= f_oneway(*(x[y == class_index] for class_index in range(3))).statistic.max()
    )
    assert (model.distances(x).argmin(1) == model.predict(x)).all()
    assert_allclose(
        np.abs(np.corrcoef(scores.T, reference_model.transform(x).T)[:2, 2:]), np.eye(2), atol=1e-8
    )


def test_priors_scale_the_odds_by_bayes_rule():
    x, y = simulate_classes(0)
    uniform, weighted = (LDA(priors=priors).fit(x, y).predict_proba(x) for priors in ([1, 1, 1], [8, 1, 1]))
    assert_allclose(weighted[:, 0] / weighted[:, 1], 8 * uniform[:, 0] / uniform[:, 1])


@given(SEEDS, st.sampled_from([None, 0.2]))
def test_woodbury_solution_equals_covariance_solution(seed, shrinkage):
    x, y = simulate_classes(seed, 20, 50)
    from_rows_result = fit_discriminant_from_rows(x, y, shrinkage)
    from_moments_result = fit_discriminant(
        [Moments.from_rows(x[y == class_index]) for class_index in range(3)], shrinkage
    )
    assert_allclose(from_rows_result.directions, from_moments_result.directions, atol=1e-9)


@given(SEEDS, st.sampled_from([1, 5, 30]))
def test_elastic_net_matches_scikit_learn(seed, keep):
    noise = np.random.default_rng(seed).normal(size=(20, 61))
    x, y = noise[:, 1:] / np.sqrt(20), noise[:, 0]
    coefficients = solve_elastic_net(x, y @ x, keep, 0.5)
    penalty = np.abs((y - x @ coefficients) @ x - 0.5 * coefficients).max()
    reference_model = ElasticNet(
        (penalty + 0.5) / 20, l1_ratio=penalty / (penalty + 0.5), fit_intercept=False, tol=1e-12
    )
    assert np.count_nonzero(coefficients) == keep
    assert_allclose(coefficients, reference_model.fit(x, y).coef_, atol=1e-7)


@pytest.mark.parametrize("model", [SparseLDA(keep=4), SparsePLSDA(2, keep=4)], ids=repr)
def test_sparse_methods_select_the_informative_features(model):
    x, y = simulate_classes(1, 260, 500, n_informative=8)
    assert model.fit(x[:60], y[:60]).score(x[60:], y[60:]) > 0.9
    assert model.selected_[8:].sum() <= 2


@pytest.mark.parametrize("model", [LDA(), SparseLDA(), PLSDA(), SparsePLSDA()], ids=repr)
def test_intermediate_class_is_predicted_with_calibrated_probabilities(model):
    x, y = graded_reactor(900)
    model.fit(x[:300].loc[y[:300].sort_values().index], y[:300].sort_values())
    is_correct = model.predict(x[300:]) == y[300:]
    assert is_correct[y == "OK"].mean() > 0.8
    assert model.predict_proba(x[300:]).max(1).mean() == pytest.approx(is_correct.mean(), abs=0.1)
    validation = cross_validate(model, x[:300], y[:300], folds=3)
    assert validation.confusion.sum(axis=1).to_dict() == y[:300].value_counts().to_dict()
    assert validation.error_rate < 0.2


@pytest.mark.parametrize("model", [LDA(), SparseLDA(), PLSDA(), SparsePLSDA(keep=2)], ids=repr)
def test_degenerate_classes(model):
    x, y = simulate_classes(0)
    degenerate_x = np.c_[x, x[:, 0], np.full(90, 14.62), y]
    assert model.fit(degenerate_x, y).score(degenerate_x, y) > 0.97
    assert np.isfinite(model.fit(x, np.r_[7, y[1:]]).predict_proba(x)).all()
    with pytest.raises(InputError, match="one class"):
        model.fit(x, 0 * y)
    with pytest.raises(InputError, match="1 rows have NaN"):
        model.fit(x, np.r_[np.nan, y[1:]])


def test_lda_rejects_singular_covariance():
    x, y = simulate_classes(0)
    for singular in (np.c_[x, x[:, 0]], np.c_[x, y], simulate_classes(0, 90, 200)[0]):
        with pytest.raises(InputError, match="singular"):
            LDA(shrinkage=0).fit(singular, y)
    with pytest.raises(InputError, match="single row"):
        LDA().fit(x[:3], y[:3])
