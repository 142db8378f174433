"""Cross-validation, permutation tests, the jackknife and the comparison of methods."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from support.plants import simulate_ar1

from softsense.errors import InputError
from softsense.models import (
    OPLS,
    PCA,
    PCR,
    PLS,
    AdaptivePLS,
    MultiblockPLS,
    RobustPLS,
    SparsePLS,
    VIPSelector,
    compare,
    cross_validate,
    jackknife,
    permutation_test,
)
from softsense.models.examples import graded_reactor, reactor

MODELS = [
    PLS(3),
    PLS(3, scale=False, algorithm="simpls"),
    PLS(3, algorithm="nipals"),
    PCR(3),
    OPLS(3),
    SparsePLS(3, keep=4),
    RobustPLS(3),
    AdaptivePLS(3, half_life=10),
    MultiblockPLS(3, blocks={"a": [0, 1]}),
]


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize(("shape", "missing_fraction"), [((60, 8), 0), ((60, 8), 0.05), ((20, 30), 0)])
@pytest.mark.parametrize("split", ["blocks", "random"])
def test_fast_cross_validation_equals_refitting_each_fold(simulate, model, shape, missing_fraction, split):
    x, y = simulate(4, *shape, 2)
    x[np.random.default_rng(0).random(shape) < missing_fraction] = np.nan
    fast, refitted = (
        cross_validate(estimator, x, y, split=split) for estimator in (model, make_pipeline(model))
    )
    assert_allclose(fast.press.loc[3], refitted.press.iloc[0], rtol=1e-6)
    assert not hasattr(model, "n_features_in_")


@pytest.mark.parametrize("model", [PCA(), PLS()], ids=repr)
@pytest.mark.parametrize("shape", [(300, 20), (60, 100)])
def test_automatic_n_components_matches_the_number_of_factors(simulate, model, shape):
    assert model.fit(*simulate(2, *shape, 3)).n_components_ in (3, 3 + isinstance(model, PLS))


def test_q2_of_pca_is_not_positive_on_noise():
    assert cross_validate(PCA(8), np.random.default_rng(0).normal(size=(300, 10))).overall_q2.max() < 0.01


@given(st.floats(1e-6, 1e6))
def test_overall_q2_is_invariant_to_target_units(simulate, unit):
    x, y = simulate(n_targets=2)
    assert_allclose(
        cross_validate(PLS(4), x, y * [unit, 1]).overall_q2, cross_validate(PLS(4), x, y).overall_q2
    )


def test_block_folds_and_circular_shifts_reject_autocorrelated_noise():
    rng, results = np.random.default_rng(0), []
    for _ in range(5):
        x, y = simulate_ar1(rng, 600, 30, 0.98), simulate_ar1(rng, 600, 1, 0.98)
        shuffled_q2, block_q2 = (
            cross_validate(PLS(5), x, y, split=split).overall_q2.max() for split in ("random", "blocks")
        )
        results.append((shuffled_q2, block_q2, permutation_test(PLS(5), x, y, rounds=19).p))
    shuffled_q2, block_q2, p = np.median(results, 0)
    assert block_q2 < 0.1 < 0.6 < shuffled_q2
    assert p > 0.05
    assert permutation_test(PLS(5), x, x[:, :3].sum(1), rounds=39).p == 1 / 40


@pytest.mark.parametrize(
    "model", [make_pipeline(VIPSelector(PLS(2), cutoff=2), PLS(2)), SparsePLS(2, keep=20)]
)
def test_feature_selection_inside_folds_detects_signal_without_leakage(model):
    noise = np.random.default_rng(0).normal(size=(60, 501))
    x, y = noise[:, 1:], noise[:, 0]
    assert cross_validate(model, x, y).overall_q2.max() < 0.1
    assert cross_validate(model, x + 1.5 * y[:, None] * (np.arange(500) < 10), y).overall_q2.max() > 0.85


@pytest.mark.parametrize("model", [PLS(3), OPLS(3)], ids=repr)
def test_jackknife_separates_relevant_from_irrelevant_features(model):
    x, y = reactor(400)
    intervals = jackknife(model.fit(x, y))
    assert intervals.coefficients.low.loc["inlet", "purity"] > 0
    assert intervals.vip.high.loc["ambient", "vip"] < 1
    assert intervals.weights.standard_error[1].max() < 0.1
    assert_allclose(intervals.weights.estimate, model.weights_)
    assert_allclose(cross_validate(model, x, y).jackknife().loadings.low, intervals.loadings.low, atol=1e-9)


def test_the_jackknife_aligns_signs_that_the_sign_rule_would_flip():
    noise = np.random.default_rng(0).normal(size=(200, 4))
    x = noise[:, :1] * [1, -1, 0.3] + 0.2 * noise[:, 1:]
    assert jackknife(PCA(1, scale=False).fit(x)).loadings.standard_error.max(axis=None) < 0.05


def test_grid_search_in_a_pipeline_with_labelled_output():
    x, y = reactor()
    pipeline = make_pipeline(PCA().set_output(transform="pandas"), PLS(2))
    search = GridSearchCV(pipeline, {"pca__n_components": [1, 2]}).fit(x, y)
    assert list(search.best_estimator_[-1].coef_.index) == ["t1", "t2"]


def test_methods_are_compared_on_data_with_missing_values():
    x, y = reactor(80)
    x.iloc[::9, 0], x["copy"], y[5] = np.nan, x["feed"], np.nan
    table = compare(x, y, folds=3)
    assert "collinear" in table.refusal["MLR"]
    assert table.q2.drop("MLR").min() > 0.9
    assert table.q2.dropna().is_monotonic_decreasing
    assert compare(*graded_reactor(90), folds=3).error_rate.max() < 0.3


@pytest.mark.parametrize(
    ("options", "message"), [({"folds": 1}, "at least 2"), ({"split": "time"}, "'blocks', 'interleaved' or")]
)
def test_invalid_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        cross_validate(PLS(2), *reactor(), **options)


def test_errors_are_in_the_units_of_the_target():
    x, y = reactor()
    rmse = cross_validate(PLS(3), x, pd.DataFrame({"small": y, "large": 1000 * y})).rmse.loc[3]
    assert rmse["large"] == pytest.approx(1000 * rmse["small"]) == 1000 * PLS(3).fit(x, y).rmse_
