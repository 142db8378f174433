"""Algebraic identities, the algorithms against each other, and scikit-learn as an oracle."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import zscore
from sklearn import cross_decomposition, decomposition, linear_model

from softsense.models import MLR, OPLS, PCA, PCR, PLS, AdaptivePLS, MultiblockPLS, SparsePLS

SEEDS, TARGET_COUNTS = st.integers(0, 10_000), st.sampled_from([1, 3])
SHAPES = st.sampled_from([(60, 8), (15, 40)])
ALGORITHMS = st.sampled_from(["kernel", "nipals", "simpls"])


def assert_diagonal(matrix):
    assert_allclose(matrix, np.diag(matrix.diagonal()), atol=1e-8 * matrix.max())


@given(SEEDS, SHAPES, TARGET_COUNTS, ALGORITHMS)
def test_pls_identities(simulate, seed, shape, n_targets, algorithm):
    x, y = simulate(seed, *shape, n_targets)
    model = PLS(4, algorithm=algorithm).fit(x, y)
    w, p, t, scaled_x = model.weights_, model.loadings_, model.transform(x), zscore(x, ddof=1)
    assert_allclose(w.T @ w, np.eye(4), atol=1e-8)
    assert_allclose(model.rotations_, w @ np.linalg.inv(p.T @ w), atol=1e-8)
    assert_allclose(t, scaled_x @ model.rotations_, atol=1e-8)
    assert_diagonal(t.T @ t)
    assert_allclose(model.predict(x), x @ model.coef_.T + model.intercept_)
    assert np.mean(model.vip_**2) == pytest.approx(1) == np.mean(model.vip("x") ** 2)
    xy = scaled_x.T @ zscore(y, ddof=1)
    assert np.linalg.norm(w[:, 0] @ xy) == pytest.approx(np.linalg.norm(xy, 2))
    assert model.r2y_.sum() == pytest.approx(model.score(x, y)) == model.r2y_by_variable_[:, -1].mean()
    diagnosis = model.diagnose(x)
    assert diagnosis.t2.sum() == pytest.approx(4 * (len(x) - 1))
    assert diagnosis.spe.sum() == pytest.approx((1 - model.r2x_.sum()) * np.sum(scaled_x**2))
    assert model.spe_y(x, y).sum() == pytest.approx((1 - model.r2y_.sum()) * n_targets * (len(x) - 1))
    for statistic in ("t2", "spe"):
        assert_allclose(model.contributions(x, statistic).sum(axis=1), diagnosis[statistic])


@given(SEEDS, SHAPES, TARGET_COUNTS)
def test_algorithms_agree_including_signs(simulate, seed, shape, n_targets):
    x, y = simulate(seed, *shape, n_targets)
    kernel = PLS(4).fit(x, y)
    models = [PLS(4, algorithm="nipals"), SparsePLS(4, keep=shape[1])]
    for model in models + [PLS(4, algorithm="simpls")] * (n_targets == 1):
        for attribute in ("weights_", "loadings_", "y_loadings_"):
            assert_allclose(getattr(model.fit(x, y), attribute), getattr(kernel, attribute), atol=1e-7)


@given(SEEDS, SHAPES, TARGET_COUNTS, st.booleans())
def test_pls_equals_that_of_scikit_learn(simulate, seed, shape, n_targets, scale):
    x, y = simulate(seed, *shape, n_targets)
    reference_model = cross_decomposition.PLSRegression(3, scale=scale, tol=1e-20, max_iter=5000).fit(x, y)
    assert_allclose(PLS(3, scale=scale).fit(x, y).predict(x), reference_model.predict(x), rtol=1e-6)


@given(SEEDS, SHAPES)
def test_pca_equals_that_of_scikit_learn(simulate, seed, shape):
    x = simulate(seed, *shape)[0]
    model, reference_model = PCA(3, scale=False).fit(x), decomposition.PCA(3, svd_solver="full").fit(x)
    assert_allclose(model.loadings_, reference_model.components_.T, atol=1e-8)
    assert_allclose(model.r2x_, reference_model.explained_variance_ratio_)
    assert_allclose(
        model.inverse_transform(model.transform(x)),
        reference_model.inverse_transform(reference_model.transform(x)),
    )


@given(SEEDS, TARGET_COUNTS)
def test_at_full_rank_every_regression_is_least_squares(simulate, seed, n_targets):
    x, y = simulate(seed, 60, 6, n_targets)
    expected = linear_model.LinearRegression().fit(x, y)
    for model in (MLR(), PCR(6), PLS(6), PLS(6, algorithm="simpls")):
        assert_allclose(model.fit(x, y).coef_, expected.coef_, atol=1e-7)
        residuals = y - model.predict(x)
        assert_allclose(zscore(np.c_[x, model.predict(x)]).T @ residuals, 0, atol=1e-6)


def test_mlr_intervals_match_the_classical_formula(simulate):
    x, y = simulate(n_samples=30, n_features=3)
    model, design = MLR().fit(x, y[:, 0]), np.c_[np.ones(30), x]
    sigma = np.sqrt(np.sum((y[:, 0] - model.predict(x)) ** 2) / 26)
    inverse = np.linalg.inv(design.T @ design)
    assert model.standard_error_ == pytest.approx(sigma)
    assert_allclose(model.coef_variance_, sigma**2 * inverse.diagonal()[1:])
    diagnosis = model.diagnose(x)
    margins = 2.055529 * sigma * np.sqrt(1 + np.vecdot(design @ inverse, design))
    assert_allclose(diagnosis.y_high - diagnosis.y_pred, margins, rtol=1e-6)
    assert (diagnosis.spe <= diagnosis.spe_limit).all()


@given(SEEDS, SHAPES, st.sampled_from([1, 2]))
def test_opls_predicts_as_pls_and_separates_the_orthogonal_part(simulate, seed, shape, n_targets):
    x, y = simulate(seed, *shape, n_targets)
    model, pls = OPLS(4).fit(x, y), PLS(4).fit(x, y)
    scores = model.transform(x)
    assert model.n_predictive_ == n_targets
    assert_diagonal(scores.T @ scores)
    assert_allclose(scores[:, n_targets:].T @ zscore(y), 0, atol=1e-7)
    assert_allclose(model.predict(x), pls.predict(x))
    assert_allclose(model.diagnose(x)[["t2", "spe"]], pls.diagnose(x)[["t2", "spe"]], rtol=1e-6)
    assert_allclose(model.transform(model.corrected(x)), scores * (np.arange(4) < n_targets), atol=1e-7)


def test_block_weight_is_invariant_to_duplicated_columns(simulate):
    x, y = simulate(n_features=6)
    repeated = np.c_[x, x[:, 3:], x[:, 3:]]
    original_model, repeated_model = (
        MultiblockPLS(2, blocks={"first": [0, 1, 2]}).fit(inputs, y) for inputs in (x, repeated)
    )
    assert_allclose(original_model.predict(x), repeated_model.predict(repeated))
    assert_allclose(original_model.block_importance_, repeated_model.block_importance_)
    assert original_model.block_importance_.sum() == pytest.approx(1)
    assert original_model.block_r2_.mean() == pytest.approx(original_model.r2x_.sum())
    assert_allclose(original_model.block_spe(x).sum(axis=1), original_model.diagnose(x).spe)


@given(
    SEEDS, st.lists(st.integers(20, 199), max_size=12, unique=True), st.sampled_from([PCA, PLS, AdaptivePLS])
)
def test_partial_fit_on_chunks_equals_fit(simulate, seed, split_indices, estimator_class):
    x, y = simulate(seed)
    full_model, chunked_model = estimator_class(3).fit(x, y), estimator_class(3)
    for row_indices in np.split(np.arange(200), sorted(split_indices)):
        chunked_model.partial_fit(x[row_indices], y[row_indices])
    assert_allclose(np.abs(chunked_model.transform(x)), np.abs(full_model.transform(x)), atol=1e-7)
    assert_allclose(chunked_model.limits(method="textbook"), full_model.limits(method="textbook"))
    assert chunked_model.limits().t2 == pytest.approx(full_model.limits().t2, rel=0.4)


@pytest.mark.parametrize(("estimator_class", "quantile"), [(PCA, 1), (PLS, 0.8), (AdaptivePLS, 0.8)])
def test_partial_fit_gives_a_similar_held_out_spe_limit(simulate, estimator_class, quantile):
    """Chunks move the fold boundaries, to which a weak PLS component is sensitive on a few data sets."""
    relative_differences = []
    for seed in range(40):
        x, y = simulate(seed)
        split_indices = np.unique(np.random.default_rng(seed).integers(20, 200, 1 + seed % 12))
        chunked_model = estimator_class(3)
        for row_indices in np.split(np.arange(200), split_indices):
            chunked_model.partial_fit(x[row_indices], y[row_indices])
        expected = estimator_class(3).fit(x, y).limits().spe
        relative_differences.append(abs(chunked_model.limits().spe / expected - 1))
    assert np.quantile(relative_differences, quantile) < 0.2


@pytest.mark.parametrize("estimator_class", [PCA, PLS])
def test_many_columns_give_the_same_model_from_rows_as_from_moments(simulate, estimator_class):
    x, y = simulate(n_samples=420, n_features=250)
    x[:, 0] += 1e9
    row_model, moment_model = estimator_class(3).fit(x, y), estimator_class(3).partial_fit(x, y)
    assert_allclose(row_model.transform(x), moment_model.transform(x), atol=1e-5)
    assert_allclose(row_model.q2_, moment_model.q2_)
    assert_allclose(row_model.limits(), moment_model.limits(), rtol=1e-6)
