"""The ensemble's features, and the single formula into which their weighted sum reduces for live rows."""

from dataclasses import dataclass
from functools import cached_property
from math import exp

import numpy as np

from softsense.utils.arrays import Floats, Ints
from softsense.utils.jit import compiled


@dataclass(frozen=True)
class FeatureMap:
    """Maps the window sums of one row (see `lag_buffer`) to features. "Cells" are those sums, flattened.

    The features are, in order: linear features; radial basis functions (RBFs) of a few filtered inputs,
    called channels; and the inputs of recursive PLS, once for each filter (current and lagged values).
    """

    window_edges: Ints
    linear_projection: Floats  # cells × linear features
    rbf_projection: Floats  # cells × channels, in units of the kernel's length scale
    rbf_centers: Floats  # RBFs × channels
    rbf_whitening: Floats  # RBFs × RBFs: makes their coefficients independent under the prior
    rpls_filters: Floats  # filters × windows × inputs
    window_importance: Floats  # each window's fraction of the prediction, divided by its length

    @property
    def kalman_feature_count(self) -> int:
        """The number of linear and RBF features, which the Kalman filters use."""
        return len(self.linear_projection.T) + len(self.rbf_centers)

    @cached_property
    def centers_by_channel(self) -> Floats:
        return np.ascontiguousarray(self.rbf_centers.T)

    def compute_features(self, window_sums: Floats) -> Floats:
        """Return the feature vector of one row's `window_sums`."""
        cells = window_sums.ravel()
        rpls_inputs = (self.rpls_filters * window_sums[:, :-1]).sum(1)
        rbf_features = self.compute_rbf_features(cells.dot(self.rbf_projection)[None])[0]
        return np.concatenate(
            [cells.dot(self.linear_projection), rbf_features.dot(self.rbf_whitening), rpls_inputs.ravel()]
        )

    def compute_rbf_features(self, channels: Floats) -> Floats:
        """Map rows × channels to rows × RBFs, before whitening."""
        return _compute_rbf_rows(channels, self.centers_by_channel)

    def build_formula(self, weights: Floats) -> PredictionFormula:
        """Return the formula that equals `compute_features(window_sums) @ weights`."""
        linear_count, kalman_count = self.linear_projection.shape[1], self.kalman_feature_count
        filter_count, window_count, input_count = self.rpls_filters.shape
        slopes = self.linear_projection.dot(weights[:linear_count]).reshape(window_count, -1)
        rpls_weights = weights[kalman_count:].reshape(filter_count, 1, input_count)
        slopes[:, :-1] += (self.rpls_filters * rpls_weights).sum(0)
        coefficients = self._coefficient_template.copy()
        coefficients[0] = slopes.ravel()
        rbf_weights = self.rbf_whitening.dot(weights[linear_count:kalman_count])
        return PredictionFormula(self, coefficients, rbf_weights)

    @cached_property
    def _coefficient_template(self) -> Floats:
        """`PredictionFormula.coefficients` with zeros in row 0, the only row that depends on the weights."""
        rows = np.zeros((2, len(self.window_importance), self.rpls_filters.shape[2] + 1))
        rows[1, :, -1] = self.window_importance
        return np.vstack([rows.reshape(2, -1), self.rbf_projection.T])


@dataclass(frozen=True)
class PredictionFormula:
    """A weighted sum of the features, at the cost of one matrix product and the RBFs."""

    feature_map: FeatureMap
    coefficients: Floats  # (2 + channels) × cells: the linear part, the backfilled fraction, the channels
    rbf_weights: Floats

    def __call__(self, window_sums: Floats) -> Floats:
        """Return each row's value in column 0, and in column 1 its fraction that is from backfilled steps."""
        outputs: Floats = window_sums.reshape(len(window_sums), -1).dot(self.coefficients.T)
        _add_rbf_terms(outputs, self.feature_map.centers_by_channel, self.rbf_weights)
        return outputs

    def compute_gradient(self, window_sums: Floats) -> Floats:
        """Return the derivative of each row's value with respect to `window_sums`, in their shape."""
        feature_map = self.feature_map
        channels = window_sums.reshape(len(window_sums), -1) @ feature_map.rbf_projection
        terms = feature_map.compute_rbf_features(channels) * self.rbf_weights
        channel_gradient = terms @ feature_map.rbf_centers - terms.sum(1, keepdims=True) * channels
        gradient = self.coefficients[0] + channel_gradient @ feature_map.rbf_projection.T
        return np.reshape(gradient, window_sums.shape)


@compiled
def _compute_rbf_rows(channels: Floats, centers: Floats) -> Floats:
    activations = np.empty((len(channels), centers.shape[1]))
    for row in range(len(channels)):
        _fill_rbf_row(channels[row], centers, activations[row])
    return activations


@compiled
def _add_rbf_terms(outputs: Floats, centers: Floats, weights: Floats) -> None:
    """Add the weighted RBFs of the channels in `outputs[:, 2:]` to `outputs[:, 0]`."""
    activations = np.empty(len(weights))
    for row in range(len(outputs)):
        _fill_rbf_row(outputs[row, 2:], centers, activations)
        for k in range(len(weights)):
            outputs[row, 0] += weights[k] * activations[k]


@compiled
def _fill_rbf_row(channels: Floats, centers: Floats, activations: Floats) -> None:
    """Write one row's Gaussian RBFs to `activations`. `centers` is channels × RBFs."""
    for k in range(len(activations)):
        activations[k] = 0
    for channel in range(len(centers)):
        for k in range(len(activations)):
            activations[k] -= 0.5 * (channels[channel] - centers[channel, k]) ** 2
    for k in range(len(activations)):
        activations[k] = exp(activations[k])
