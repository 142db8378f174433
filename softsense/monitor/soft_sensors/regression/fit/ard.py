"""Gaussian-process regression with automatic relevance determination (ARD) over inputs and lags.

The kernel is the sum of a linear part in filtered inputs, an RBF part, the bias model of
`online.disturbances`, and white noise. Its variances maximize the marginal likelihood (Rasmussen and
Williams, 2006, chapter 5) times a log-normal prior. That trades fit against complexity without held-out data,
which matters with only about a hundred results.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, lapack
from scipy.optimize import minimize

from softsense.monitor.soft_sensors.regression.online.disturbances import (
    DISTURBANCE_COUNT,
    compute_state_decay,
)
from softsense.utils.arrays import Floats, Ints

MIN_NOISE_VARIANCE = 1e-6
FULL_PRIOR_RESULTS = 100  # with fewer results, the prior narrows so that no input is selected by chance
MAX_ITERATIONS = 20
MAX_PRIOR_Z_SCORE = 4.0  # bounds each parameter


@dataclass(frozen=True)
class ArdFit:
    """The maximum a posteriori hyperparameters. K is the covariance of the training values y."""

    coefficient_variances: Floats  # inputs × lag filters
    disturbance_variances: Floats
    noise_variance: float
    rbf_variance: float
    rbf_precisions: Floats  # each channel's inverse squared length scale
    cost: float  # the negative log posterior
    dual_coefficients: Floats  # K⁻¹y
    precision_diagonal: Floats  # the diagonal of K⁻¹
    parameters: Floats  # the log variances, standardized by their priors

    @property
    def loo_residuals(self) -> Floats:
        """The standardized leave-one-out residual of each value."""
        return self.dual_coefficients / np.sqrt(self.precision_diagonal)


def fit_ard(
    window_sums: Floats,
    lag_filters: Floats,
    interval_times: Floats,
    values: Floats,
    channels: Floats | None = None,
    initial_parameters: Floats | None = None,
) -> ArdFit:
    """Optimize the hyperparameters by L-BFGS-B, with analytic gradients.

    `window_sums` is results × inputs × windows, and `lag_filters` is filters × windows. `interval_times` are
    the sample times in lab intervals, and `values` the standardized results. `channels` (results × channels)
    are the inputs of the RBF kernel, which is omitted without them. `initial_parameters` are those of an
    earlier fit, of which all but the RBF kernel's are used.
    """
    result_count, input_count, _ = window_sums.shape
    filter_count = len(lag_filters)
    series = np.ascontiguousarray(window_sums.transpose(1, 2, 0))  # inputs × windows × results
    channels = np.zeros((result_count, 0)) if channels is None else channels
    time_differences = np.abs(interval_times[:, None] - interval_times).round(9)
    ages, age_indices = np.unique(time_differences, return_inverse=True)
    autocorrelations = compute_state_decay(ages)[:, :DISTURBANCE_COUNT].copy()
    prior_means, prior_stds, boundaries = _build_prior(
        result_count, input_count, filter_count, channels.shape[1]
    )
    best_fit: ArdFit | None = None

    def compute_cost_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        nonlocal best_fit
        common, by_input, by_filter, individual, disturbances, noise, rbf_variance, rbf_precisions = np.split(
            np.exp(prior_means + prior_stds * parameters), boundaries
        )
        variances = common * by_input[:, None] * by_filter * individual.reshape(input_count, filter_count)
        # There are three times as many filters as windows, so the kernel is factored over the windows.
        jitter = 1 + 1e-10 * np.eye(lag_filters.shape[1])
        window_covariances = lag_filters.T * variances[:, None] @ lag_filters * jitter
        linear_factor = (np.linalg.cholesky(window_covariances).mT @ series).reshape(-1, result_count)
        points = channels * np.sqrt(rbf_precisions)
        rbf_kernel = (
            rbf_variance * compute_rbf_kernel(points, points)
            if channels.size
            else np.zeros((result_count, result_count))
        )
        bias_kernel = (autocorrelations @ disturbances + 1).take(age_indices)
        covariance = linear_factor.T @ linear_factor + rbf_kernel + bias_kernel
        covariance.flat[:: result_count + 1] += noise + MIN_NOISE_VARIANCE + 1e-10 * covariance.max()
        cholesky, _ = lapack.dpotrf(covariance.T, lower=1, overwrite_a=1)
        inverse_cholesky, _ = lapack.dtrtri(cholesky, lower=1)
        lower_precision, _ = lapack.dlauum(inverse_cholesky, lower=1)
        precision = lower_precision + lower_precision.T
        np.fill_diagonal(precision, lower_precision.diagonal())
        dual = precision @ values
        cost = float(0.5 * values @ dual + np.log(cholesky.diagonal()).sum() + 0.5 * parameters @ parameters)
        if best_fit is None or cost < best_fit.cost:
            best_fit = ArdFit(
                variances,
                disturbances,
                float(noise[0]) + MIN_NOISE_VARIANCE,
                float(rbf_variance[0]),
                rbf_precisions,
                cost,
                dual,
                precision.diagonal().copy(),
                parameters.copy(),
            )

        # The gradients of the cost with respect to K, and then to each log variance.
        kernel_gradient = 0.5 * (precision - dual * dual[:, None])
        whitened_columns = blas.dtrmm(1.0, inverse_cholesky, series.reshape(-1, result_count).T, lower=1)
        whitened = whitened_columns.T.reshape(series.shape)
        trace_terms = np.vecdot(lag_filters @ (whitened @ whitened.mT), lag_filters)
        linear_gradient = 0.5 * variances * (trace_terms - (series @ dual @ lag_filters.T) ** 2)
        rbf_gradient = np.multiply(rbf_kernel, kernel_gradient, out=rbf_kernel)
        gradient = np.r_[
            linear_gradient.sum(),
            linear_gradient.sum(1),
            linear_gradient.sum(0),
            linear_gradient.ravel(),
            disturbances * (np.bincount(age_indices.ravel(), kernel_gradient.ravel()) @ autocorrelations),
            noise * kernel_gradient.trace(),
            rbf_gradient.sum(),
            (rbf_gradient @ points * points).sum(0) - rbf_gradient.sum(1) @ points**2,
        ]
        return cost, prior_stds * gradient + parameters

    start = np.zeros(len(prior_means))
    if initial_parameters is not None:
        start[: boundaries[-2]] = initial_parameters[: boundaries[-2]]
    minimize(
        compute_cost_and_gradient,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=[(-MAX_PRIOR_Z_SCORE, MAX_PRIOR_Z_SCORE)] * len(start),
        options={"maxiter": MAX_ITERATIONS, "ftol": 1e-5},
    )
    assert best_fit is not None
    return best_fit


def compute_rbf_kernel(a: Floats, b: Floats) -> Floats:
    """Return exp(-‖aᵢ - bⱼ‖² / 2) for each pair of rows."""
    return np.asarray(np.exp(a @ b.T - 0.5 * np.vecdot(a, a)[:, None] - 0.5 * np.vecdot(b, b)))


def _build_prior(
    result_count: int, input_count: int, filter_count: int, channel_count: int
) -> tuple[Floats, Floats, Ints]:
    """Return the mean and standard deviation of each log variance, and the boundaries between their groups.

    A coefficient's variance is the product of the first four groups. So the evidence for a delay is pooled
    over the inputs, and each input can still have its own delay.
    """
    width_factor = min(max(result_count / FULL_PRIOR_RESULTS, 0.5), 1.0)
    group_sizes, means, stds = zip(
        (1, np.log(0.5 / max(input_count * filter_count, 1)), 3.0),  # common to all coefficients
        (input_count, 0.0, 1.5 * width_factor),  # by input
        (filter_count, 0.0, 2.5),  # by lag filter
        (input_count * filter_count, 0.0, width_factor**2),  # individual
        (DISTURBANCE_COUNT, -4.0, 2.0),
        (1, -2.5, 3.0),  # noise
        (1, -2.5, 2.0),  # RBF variance
        (channel_count, np.log(0.15 / max(channel_count, 1)), 1.5),  # RBF precisions
        strict=True,
    )
    return np.repeat(means, group_sizes), np.repeat(stds, group_sizes), np.cumsum(group_sizes)[:-1]
