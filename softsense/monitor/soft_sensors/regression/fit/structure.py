"""Adds an RBF kernel to the lag model, and reduces both to a few features that Kalman filters can update."""

from dataclasses import dataclass

import numpy as np

from softsense.models.core.linalg import compute_principal_axes
from softsense.monitor.soft_sensors.dataset import LabeledDataset
from softsense.monitor.soft_sensors.input_transform import InputTransform
from softsense.monitor.soft_sensors.regression.features import FeatureMap
from softsense.monitor.soft_sensors.regression.fit.ard import ArdFit, compute_rbf_kernel, fit_ard
from softsense.monitor.soft_sensors.regression.fit.lags import SAMPLE_ROW_COUNT, fit_lag_model
from softsense.monitor.soft_sensors.regression.online.disturbances import LEVEL_INDEX, compute_state_variances
from softsense.monitor.soft_sensors.regression.online.kalman import KalmanPriors
from softsense.utils.arrays import Floats

MAX_ARD_RESULTS = 600  # the cost of the fit is cubic in their number
MAX_LINEAR_FEATURES, MAX_RBF_CHANNELS, RBF_COUNT = 40, 10, 32
LEVEL_DRIFT_RATE = 1e-4  # the level's process noise per lab interval, as a fraction of the noise variance


@dataclass(frozen=True)
class KalmanTuning:
    """How one Kalman filter's priors follow from the variances of an `ArdFit`."""

    name: str
    uses_rbf: bool
    drift_rate: float  # the coefficients' process noise per lab interval, as a fraction of their variance
    coefficient_factor: float  # multiplies their initial variances
    disturbance_factor: float  # multiplies the variances of the disturbances


KALMAN_TUNINGS = [
    KalmanTuning("steady linear", False, 1e-5, 0.5, 1.0),
    KalmanTuning("quick linear", False, 3e-3, 1.0, 2.0),
    KalmanTuning("steady curved", True, 5e-5, 0.5, 1.0),
    KalmanTuning("quick curved", True, 3e-3, 1.0, 2.5),
]


@dataclass(frozen=True)
class RegressionStructure:
    """The inputs, features and priors of a model whose coefficients are not yet estimated."""

    input_transform: InputTransform
    feature_map: FeatureMap
    priors: KalmanPriors
    ard: ArdFit


def fit_adaptive_structure(
    dataset: LabeledDataset, target_mean: float, target_std: float
) -> RegressionStructure:
    """Fit a linear and a nonlinear Gaussian process, and approximate both with one `FeatureMap`."""
    transform, lag_model = fit_lag_model(dataset.sample_results(MAX_ARD_RESULTS), target_mean, target_std)
    window_edges, lag_filters, linear_ard = lag_model.window_edges, lag_model.lag_filters, lag_model.ard
    sample_sums = dataset.compute_window_sums(transform, window_edges, dataset.sample_steps(SAMPLE_ROW_COUNT))
    filtered_sample = sample_sums[..., :-1].mT @ lag_filters.T  # rows × inputs × filters

    # A channel is one of the strongest inputs, through its own mixture of the relevant lag filters.
    squared_variances = linear_ard.coefficient_variances**2
    filter_weights = squared_variances / squared_variances.sum(1, keepdims=True)  # inputs × filters
    input_filters = filter_weights @ lag_filters  # inputs × windows
    effect_stds = np.vecdot(lag_model.window_sums, lag_model.coefficients @ lag_filters).std(0)
    selected = np.argsort(-effect_stds, kind="stable")[:MAX_RBF_CHANNELS]
    channel_stds = np.maximum(np.vecdot(filtered_sample, filter_weights)[:, selected].std(0), 0.05)
    channels = np.vecdot(lag_model.window_sums, input_filters)[:, selected] / channel_stds
    rbf_ard = fit_ard(
        lag_model.window_sums,
        lag_filters,
        lag_model.interval_times,
        lag_model.values,
        channels,
        linear_ard.parameters,
    )

    def to_cell_projection(projection: Floats) -> Floats:
        """Convert inputs × filters × outputs to cells of the window sums × outputs."""
        cells = np.zeros((*sample_sums.shape[1:], projection.shape[2]))
        cells[:, :-1] = np.einsum("fw,ifo->wio", lag_filters, projection)
        return cells.reshape(sample_sums[0].size, projection.shape[2])

    channel_scales = (
        np.eye(transform.input_count)[:, selected] * np.sqrt(rbf_ard.rbf_precisions) / channel_stds
    )
    rbf_projection = to_cell_projection(filter_weights[..., None] * channel_scales[:, None])
    centers = _select_rbf_centers(sample_sums.reshape(len(sample_sums), -1) @ rbf_projection)
    # The Nyström approximation of the RBF kernel.
    eigenvalues, eigenvectors = np.linalg.eigh(compute_rbf_kernel(centers, centers))
    whitening = eigenvectors * np.sqrt(rbf_ard.rbf_variance / (np.maximum(eigenvalues, 0) + 1e-6))
    directions, linear_variances = _compute_linear_directions(
        filtered_sample, linear_ard.coefficient_variances, rbf_ard.coefficient_variances
    )
    feature_map = FeatureMap(
        window_edges,
        to_cell_projection(directions),
        rbf_projection,
        centers,
        whitening,
        rpls_filters=np.array([lag_filters[0][:, None] * np.ones(transform.input_count), input_filters.T]),
        window_importance=effect_stds @ filter_weights @ lag_filters / (effect_stds.sum() or 1),
    )

    linear_prior = linear_ard, np.r_[linear_variances, np.zeros(len(centers))]
    rbf_prior = rbf_ard, np.r_[1 - linear_variances, np.ones(len(centers))]
    members = [(tuning, *(rbf_prior if tuning.uses_rbf else linear_prior)) for tuning in KALMAN_TUNINGS]
    priors = build_priors(members, dataset.schedule.concurrent_samples)
    return RegressionStructure(transform, feature_map, priors, rbf_ard)


def build_priors(
    members: list[tuple[KalmanTuning, ArdFit, Floats]], concurrent_samples: float
) -> KalmanPriors:
    """Return the priors of one filter per member: its tuning, its fit, and its coefficients' variances."""
    initial_variances, process_noise = [], []
    for tuning, ard, coefficient_variances in members:
        state_variances = compute_state_variances(tuning.disturbance_factor * ard.disturbance_variances)
        initial_variances.append(np.r_[state_variances, tuning.coefficient_factor * coefficient_variances])
        level_noise = LEVEL_DRIFT_RATE * tuning.disturbance_factor * ard.noise_variance
        coefficient_noise = tuning.drift_rate / concurrent_samples * coefficient_variances
        process_noise.append(np.r_[np.zeros(LEVEL_INDEX), level_noise, coefficient_noise])
    return KalmanPriors(
        [tuning.name for tuning, _, _ in members],
        np.array(initial_variances),
        np.array(process_noise),
        np.array([ard.noise_variance for _, ard, _ in members]),
    )


def _compute_linear_directions(
    filtered_sample: Floats, first_variances: Floats, second_variances: Floats
) -> tuple[Floats, Floats]:
    """Return the combinations of filtered inputs with the largest prior variance under two priors together.

    They are inputs × filters × features, and rotated so that their coefficients are independent under both
    priors. Also return the coefficients' variances under the first prior; under the second, they are 1 minus
    those.
    """
    total_variances = first_variances + second_variances
    prior_stds = np.sqrt(total_variances).ravel()
    scaled = filtered_sample.reshape(len(filtered_sample), -1) * prior_stds
    eigenvalues, scores = compute_principal_axes(scaled @ scaled.T, MAX_LINEAR_FEATURES)
    axes = scaled.T @ scores / np.sqrt(eigenvalues)
    fractions, rotation = np.linalg.eigh(axes.T * (first_variances / total_variances).ravel() @ axes)
    directions = prior_stds[:, None] * axes @ rotation
    return directions.reshape(*first_variances.shape, len(fractions)), fractions.clip(0, 1)


def _select_rbf_centers(points: Floats) -> Floats:
    """Select `RBF_COUNT` of `points` by farthest-point sampling, starting nearest to their mean."""
    squared_distances = np.full(len(points), np.inf)
    indices = [int(((points - points.mean(0)) ** 2).sum(1).argmin())]
    for _ in range(RBF_COUNT - 1):
        squared_distances = np.minimum(squared_distances, ((points - points[indices[-1]]) ** 2).sum(1))
        indices.append(int(squared_distances.argmax()))
    return points[indices]
