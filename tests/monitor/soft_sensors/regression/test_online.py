import numpy as np
import pytest
from scipy.optimize import nnls
from scipy.stats import truncnorm

from softsense.models.core.moments import Moments
from softsense.models.core.pls_kernel import fit_kernel_pls
from softsense.monitor.soft_sensors.regression.online.disturbances import (
    DISTURBANCE_COUNT,
    OBSERVATION_VECTOR,
    build_transition_matrix,
    compute_state_decay,
    compute_state_variances,
)
from softsense.monitor.soft_sensors.regression.online.ensemble import WEIGHT_RIDGE, solve_member_weights
from softsense.monitor.soft_sensors.regression.online.kalman import (
    KalmanBank,
    KalmanPriors,
    compute_censored_innovation,
)
from softsense.monitor.soft_sensors.regression.online.recursive_pls import (
    COMPONENT_COUNTS,
    FORGETTING_FACTORS,
    RIDGE,
    RecursivePlsBank,
)


def test_the_transition_matrix_matches_the_autocorrelations():
    np.testing.assert_allclose(
        build_transition_matrix(0.7) @ build_transition_matrix(1.8), build_transition_matrix(2.5), atol=1e-12
    )
    np.testing.assert_allclose(
        OBSERVATION_VECTOR @ build_transition_matrix(2.5), compute_state_decay(np.array([2.5]))[0]
    )


def test_a_kalman_filter_predicts_the_gaussian_process_mean():
    rng, disturbance_variances = np.random.default_rng(0), np.linspace(0.1, 0.7, DISTURBANCE_COUNT)
    times, features, values = rng.random(12).cumsum(), rng.normal(size=(12, 3)), rng.normal(size=12) / 9
    variances = np.r_[compute_state_variances(disturbance_variances), np.ones(3)][None]
    priors = KalmanPriors(["one"], variances, np.zeros_like(variances), np.array([0.2]))
    bank = KalmanBank.create_initial(priors)
    for elapsed, row, value in zip(np.diff(times[:-1], prepend=0), features, values, strict=False):
        bank = bank.update(priors, elapsed, row, value, censoring=0, level_shift=0.0)
    bias_kernel = (
        compute_state_decay(np.abs(times[:, None] - times).ravel())[:, :DISTURBANCE_COUNT]
        @ disturbance_variances
    )
    covariance = features @ features.T + bias_kernel.reshape(12, 12) + 1 + 0.2 * np.eye(12)
    expected = covariance[-1, :-1] @ np.linalg.solve(covariance[:-1, :-1], values[:-1])
    assert bank.predict(times[-1] - times[-2], features[-1]) == pytest.approx([expected])


@pytest.mark.parametrize("limit", [-50.0, -1.0, 0.5, 30.0, 50.0])
def test_a_detection_limit_gives_a_truncated_normal_error(limit):
    mean, variance = truncnorm.stats(limit, np.inf)
    assert compute_censored_innovation(2 * limit, 2.0, 1) == pytest.approx((2 * mean, 1 - variance), abs=1e-3)


@pytest.mark.parametrize("result_count", [1, 10, 300])
def test_member_weights_match_non_negative_least_squares(result_count):
    rng = np.random.default_rng(0)
    errors = rng.normal(size=(result_count, 1)) + rng.normal(size=(result_count, 36)) * np.geomspace(
        0.05, 20, 36
    )
    scatter = errors.T @ errors
    cholesky = np.linalg.cholesky(scatter + np.diag(WEIGHT_RIDGE * scatter.diagonal() + 1e-9))
    expected = nnls(cholesky.T, np.linalg.solve(cholesky, np.ones(36)), maxiter=10_000)[0]
    weights = solve_member_weights(scatter, np.full(36, 1 / 36))
    np.testing.assert_allclose(weights, expected / expected.sum(), atol=1e-4)


@pytest.mark.parametrize(("result_count", "input_count"), [(60, 12), (60, 3), (4, 12), (1, 12)])
def test_recursive_pls_matches_kernel_pls(result_count, input_count):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(result_count, input_count + 1)) @ rng.normal(
        size=(input_count + 1, input_count + 1)
    )
    bank = RecursivePlsBank.create_initial(1, input_count)
    for *inputs, value in rows:
        bank = bank.update(np.array(inputs), value, np.zeros(bank.biases.size), is_level_shift=False)
    for slopes, forgetting in zip(bank.coefficients[0, ..., :-1], FORGETTING_FACTORS, strict=True):
        moments = Moments.from_rows(rows, forgetting ** np.arange(result_count)[::-1])
        scale = (moments.scatter.diagonal()[:-1] / moments.weight + 0.5) ** -0.5
        xx = moments.scatter[:-1, :-1] * scale * scale[:, None] + RIDGE * np.eye(input_count)
        path = fit_kernel_pls(xx, (moments.scatter[:-1, -1] * scale)[:, None], 8).coefficients[..., 0] * scale
        np.testing.assert_allclose(slopes, np.vstack([0 * scale, path])[COMPONENT_COUNTS], atol=1e-8)
