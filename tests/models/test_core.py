"""The numerical routines of `models.core`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from softsense.errors import InputError
from softsense.models.core.component_selection import select_pca_components
from softsense.models.core.imputation import (
    compute_conditional_gaussian,
    compute_precision,
    group_rows_by_missing_pattern,
)
from softsense.models.core.linalg import GramOperator, compute_principal_axes
from softsense.models.core.moments import Moments, merge_moments
from softsense.models.core.pls_kernel import fit_kernel_pls
from softsense.models.limits import compute_box_limit, compute_spe_limit, t2_limit
from softsense.utils.serialization import pack_value, unpack_value

SEEDS = st.integers(0, 10_000)


def assert_moments_close(actual, expected):
    for field in ("weight", "mean", "scatter"):
        assert_allclose(getattr(actual, field), getattr(expected, field), rtol=1e-9, atol=1e-8)


def test_correlations_of_a_textbook_example():
    pressure = [1600, 1670, 1730, 1830, 1880, 1920, 2000, 2100, 2170, 2200]
    humidity = [42, 48, 45, 49, 41, 46, 48, 48, 45, 49]
    correlation = Moments.from_rows(
        np.column_stack([np.arange(273.0, 382, 12), pressure, humidity])
    ).correlation
    assert_allclose(correlation[np.triu_indices(3, 1)], [0.997, 0.380, 0.379], atol=6e-4)


@given(SEEDS, st.integers(0, 40))
def test_moment_arithmetic_matches_recomputation_from_rows(simulate, seed, split_index):
    x = simulate(seed, 40)[0]
    total = Moments.from_rows(x)
    early = Moments.from_rows(x[:split_index])
    late = Moments.from_rows(x[split_index:])
    assert_moments_close(early + late, total)
    assert_moments_close(total - late, early)
    assert_moments_close(
        early.apply_forgetting(0.5) + late,
        Moments.from_rows(x, np.where(np.arange(40) < split_index, 0.5, 1)),
    )
    assert_moments_close(early.add_row(x[-1], 0.9), early.apply_forgetting(0.9) + Moments.from_rows(x[-1:]))
    assert_moments_close(total.select_columns([3, 1]), Moments.from_rows(x[:, [3, 1]]))
    assert_moments_close(merge_moments([early, late, total], np.array([[1.0, 1, 0]]))[0], total)
    assert_moments_close(unpack_value(Moments, pack_value(total)), total)
    assert_allclose(total.covariance, np.cov(x.T), atol=1e-9)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("n_targets", [0, 1, 5])
def test_single_pass_moments_equal_two_pass_moments(simulate, order, n_targets):
    x, y = simulate(n_samples=50_001, n_targets=n_targets)
    assert_moments_close(Moments.from_xy(np.asarray(x, order=order), y), Moments.from_rows(np.hstack([x, y])))


def test_moments_are_exactly_symmetric_and_accurate_at_large_offsets(simulate):
    x, y = simulate(n_samples=700, n_features=37)
    parts = [Moments.from_xy(x[rows] + 1e9, y[rows]) for rows in np.split(np.arange(700), 7)]
    merged = [merge_moments(parts, np.ones((1, 7)))[0], sum(parts[1:], parts[0])]
    for moments in (*parts, *merged, merged[1] - parts[2], merged[1].add_row(parts[0].mean, 0.9)):
        assert (moments.scatter == moments.scatter.T).all()
    for moments in merged:
        assert_allclose(moments.correlation, np.corrcoef(np.hstack([x, y]).T), atol=1e-5)


@pytest.mark.parametrize("form", ["rows", "products"])
@pytest.mark.parametrize("leading", [[9, 7, 5, 3], [9, 9, 9, 3], [9], [9, 2], []], ids=str)
@pytest.mark.parametrize("noise", [0, 1])
def test_leading_axes_are_exact_for_tied_and_clustered_eigenvalues(form, leading, noise):
    singular_values = np.r_[leading, noise * np.linspace(1, 0.1, 300 - len(leading))]
    rows = singular_values[:, None] * np.linalg.qr(np.random.default_rng(0).normal(size=(300, 300)))[0]
    products = rows.T @ rows
    covariance = products if form == "products" else GramOperator(rows, np.ones(300), products.diagonal())
    variances, axes = compute_principal_axes(covariance, 4)
    assert_allclose(variances, np.trim_zeros(singular_values[:4]) ** 2)
    assert_allclose(products @ axes, axes * variances, atol=1e-10)
    assert_allclose(axes.T @ axes, np.eye(len(variances)), atol=1e-10)


def test_constant_detection_is_relative_to_magnitude():
    noise = np.random.default_rng(0).normal(size=1000)
    jitter = np.where(noise > 0, np.float32(14.62), np.nextafter(np.float32(14.62), 15))
    rows = np.column_stack([np.full(1000, 14.62), jitter, 0 * noise, 1e-12 * noise, 1e9 + noise])
    for moments in (Moments.from_rows(rows), Moments.from_xy(rows, rows[:, :0])):
        assert moments.constant_mask.tolist() == [True, True, True, False, False]
        assert moments.std[4] == pytest.approx(noise.std(ddof=1), rel=1e-6)


@pytest.mark.parametrize("n_targets", [1, 3, 9])
def test_stacked_pls_equals_separate_fits(simulate, n_targets):
    problems = np.array(
        [Moments.from_rows(np.hstack(simulate(s, 50, 6, n_targets))).correlation for s in range(3)]
    )
    stacked = fit_kernel_pls(problems[:, :6, :6], problems[:, :6, 6:], 4)
    for problem, components in zip(problems, stacked.split_stack(), strict=True):
        assert_allclose(
            components.weights, fit_kernel_pls(problem[:6, :6], problem[:6, 6:], 4).weights, atol=1e-9
        )


def test_components_stop_at_the_rank(simulate):
    x, y = simulate(n_features=3)
    products = Moments.from_rows(np.hstack([x, x, y])).correlation
    components = fit_kernel_pls(products[:6, :6], products[:6, 6:], 6)
    assert components.rank == len(compute_principal_axes(products[:6, :6])[0]) == 3
    assert_allclose(components.coefficients[5], components.coefficients[2])
    assert not fit_kernel_pls(products[:6, :6], np.zeros((6, 2)), 3).coefficients.any()


@given(SEEDS)
def test_conditional_mean_equals_regression_on_observed_columns(simulate, seed):
    x = simulate(seed)[0]
    x, missing_mask = x - x.mean(0), np.arange(12) % 5 == 0
    expected_coefficients = np.linalg.lstsq(x[:, ~missing_mask], x[:, missing_mask])[0]
    covariance = np.cov(x.T)
    coefficients, conditional_covariance = compute_conditional_gaussian(
        compute_precision(covariance), missing_mask
    )
    assert_allclose(coefficients, expected_coefficients, atol=1e-5)
    assert_allclose(
        conditional_covariance,
        np.cov((x[:, missing_mask] - x[:, ~missing_mask] @ expected_coefficients).T),
        atol=1e-5,
    )


def test_rows_are_grouped_by_missing_pattern():
    groups = group_rows_by_missing_pattern(np.array([[0, 1], [0, 0], [1, 0], [0, 1]], bool))
    assert [(list(mask), list(rows)) for mask, rows in groups] == [
        ([False, True], [0, 3]),
        ([True, False], [2]),
    ]


def test_t2_limit_has_the_nominal_false_alarm_rate_with_few_rows():
    rows = np.random.default_rng(0).normal(size=(20_000, 13, 3))
    centred = rows - rows[:, :12].mean(1, keepdims=True)
    solved = np.linalg.solve(centred[:, :12].mT @ centred[:, :12] / 11, centred[:, 12, :, None])[..., 0]
    assert np.mean(np.vecdot(solved, centred[:, 12]) > t2_limit(3, 12, 0.95)) == pytest.approx(
        0.05, abs=0.005
    )
    with pytest.raises(InputError, match="more rows"):
        t2_limit(12, 12)


@pytest.mark.parametrize("variances", [np.linspace(0.1, 1, 10), np.r_[5, np.full(200, 0.05)]])
def test_spe_limit_false_alarm_rate_for_positive_and_negative_h0(variances):
    spe = np.random.default_rng(0).normal(size=(20_000, len(variances))) ** 2 @ variances
    assert 0.005 < np.mean(spe > compute_spe_limit(variances)) < 0.03


def test_the_box_limit_is_exact_for_equal_terms():
    assert compute_box_limit(5, 10) == pytest.approx(stats.chi2.ppf(0.99, 5))


@pytest.mark.parametrize(("n_features", "n_factors"), [(30, 2), (30, 5), (400, 4)])
def test_elementwise_cross_validation_selects_the_number_of_factors(simulate, n_features, n_factors):
    x = simulate(1, 700, n_features, n_factors=n_factors)[0]
    assert select_pca_components([Moments.from_rows(part) for part in np.split(x, 7)], 20)[0] == n_factors
