"""A bank of recursive PLS models with bias update."""

from dataclasses import dataclass

import numpy as np

from softsense.utils.arrays import Floats
from softsense.utils.jit import compiled, compute_dot, subtract_scaled

RIDGE = 0.01  # keeps the slopes finite for an input that has been constant throughout a member's memory
FORGETTING_FACTORS = np.array([1.0, 0.95])
COMPONENT_COUNTS = np.array([0, 2, 4, 8])  # with 0, a member follows the lab results alone
BIAS_GAINS = np.array([0.0, 0.2])


@dataclass(frozen=True)
class RecursivePlsBank:
    """One member for each input filter (see `FeatureMap`), forgetting factor, component count and bias gain.

    Every array starts with the axes filters × forgetting factors. Only lab results update the moments: input
    means that followed every row would no longer match the target's mean.
    """

    effective_counts: Floats  # the total weight of the results
    means: Floats  # ... × (inputs + 1); the last column is the target
    scatters: Floats  # ... × (inputs + 1) × (inputs + 1)
    coefficients: Floats  # ... × component counts × (inputs + 1); the last column is the intercept
    biases: Floats  # ... × component counts × bias gains

    @staticmethod
    def create_initial(filter_count: int, input_count: int) -> RecursivePlsBank:
        leading_shape, column_count = (filter_count, len(FORGETTING_FACTORS)), input_count + 1
        return RecursivePlsBank(
            np.zeros(leading_shape),
            np.zeros((*leading_shape, column_count)),
            np.zeros((*leading_shape, column_count, column_count)),
            np.zeros((*leading_shape, len(COMPONENT_COUNTS), column_count)),
            np.zeros((*leading_shape, len(COMPONENT_COUNTS), len(BIAS_GAINS))),
        )

    def predict(self, inputs: Floats) -> Floats:
        """Return each member's prediction. `inputs` is filters × inputs, flattened."""
        return _predict_members(self.coefficients, self.biases, inputs).ravel()

    def update(self, inputs: Floats, value: float, errors: Floats, is_level_shift: bool) -> RecursivePlsBank:
        """Return the bank after one result, for which the members had `errors`.

        At a level shift, every nonzero bias gain is 1.
        """
        gains = BIAS_GAINS > 0 if is_level_shift else BIAS_GAINS
        biases = self.biases + gains * errors.reshape(self.biases.shape)
        moments = self.effective_counts.copy(), self.means.copy(), self.scatters.copy()
        coefficients = self.coefficients.copy()
        _refit_members(inputs, value, *moments, coefficients)
        return RecursivePlsBank(*moments, coefficients, biases)

    def add_weighted_slopes(self, slopes: Floats, member_weights: Floats) -> float:
        """Add the members' weighted slopes to `slopes` in place, and return their weighted intercept."""
        weights = member_weights.reshape(self.biases.shape)
        return _add_weighted_slopes(self.coefficients, self.biases, weights, slopes)


@compiled
def _predict_members(coefficients: Floats, biases: Floats, inputs: Floats) -> Floats:
    predictions, input_count = biases.copy(), coefficients.shape[-1] - 1
    for filter_index, forgetting_index, component_index, gain_index in np.ndindex(biases.shape):
        model = coefficients[filter_index, forgetting_index, component_index]
        prediction = model[input_count] + compute_dot(
            model[:input_count], inputs[filter_index * input_count :]
        )
        predictions[filter_index, forgetting_index, component_index, gain_index] += prediction
    return predictions


@compiled
def _add_weighted_slopes(coefficients: Floats, biases: Floats, weights: Floats, slopes: Floats) -> float:
    intercept, input_count = 0.0, coefficients.shape[-1] - 1
    for member in np.ndindex(biases.shape):
        filter_index, forgetting_index, component_index, _ = member
        weight, model = weights[member], coefficients[filter_index, forgetting_index, component_index]
        intercept += weight * (model[input_count] + biases[member])
        for i in range(input_count):
            slopes[filter_index * input_count + i] += weight * model[i]
    return intercept


@compiled
def _refit_members(
    inputs: Floats, value: float, counts: Floats, means: Floats, scatters: Floats, coefficients: Floats
) -> None:
    """Add one row to each set of moments, and refit its `coefficients`, all in place."""
    input_count = means.shape[-1] - 1
    deviation = np.empty(input_count + 1)
    for filter_index, forgetting_index in np.ndindex(counts.shape):
        mean, scatter = means[filter_index, forgetting_index], scatters[filter_index, forgetting_index]
        forgetting = FORGETTING_FACTORS[forgetting_index]
        total_weight = forgetting * counts[filter_index, forgetting_index] + 1
        counts[filter_index, forgetting_index] = total_weight
        for i in range(input_count + 1):
            deviation[i] = (inputs[filter_index * input_count + i] if i < input_count else value) - mean[i]
            mean[i] += deviation[i] / total_weight
        for i in range(input_count + 1):
            updated_deviation = deviation[i] * (total_weight - 1) / total_weight
            for j in range(input_count + 1):
                scatter[i, j] = forgetting * scatter[i, j] + updated_deviation * deviation[j]
        path = _compute_pls_path(scatter, total_weight)
        for component_index, component_count in enumerate(COMPONENT_COUNTS):
            model = coefficients[filter_index, forgetting_index, component_index]
            for i in range(input_count):
                model[i] = path[component_count, i]
            model[input_count] = mean[input_count] - compute_dot(path[component_count], mean)


@compiled
def _compute_pls_path(scatter: Floats, total_weight: float) -> Floats:
    """Return the slopes for 0, 1, 2, ... components by conjugate gradients, which is PLS for one target.

    The result equals that of `fit_kernel_pls`, whose call overhead would dominate the cost of a lab result.
    """
    input_count = len(scatter) - 1
    path = np.zeros((COMPONENT_COUNTS[-1] + 1, input_count))
    directions, products = np.zeros(path.shape), np.zeros(path.shape)
    residual, variances, curvatures = np.empty(input_count), np.empty(input_count), np.empty(len(path))
    for i in range(input_count):
        # The variances precondition: an input far more variable than in training must not dominate.
        residual[i], variances[i] = scatter[input_count, i], scatter[i, i] / total_weight + 0.5
    for a in range(1, len(path)):
        direction, product = directions[a], products[a]
        for i in range(input_count):
            direction[i] = residual[i] / variances[i]
        for b in range(1, a):
            subtract_scaled(direction, compute_dot(direction, products[b]) / curvatures[b], directions[b])
        for i in range(input_count):
            total = RIDGE * variances[i] * direction[i]
            for j in range(input_count):
                total += scatter[i, j] * direction[j]
            product[i] = total
        curvatures[a] = compute_dot(direction, product) + 1e-200  # beyond the rank, the direction is zero
        step = compute_dot(direction, residual) / curvatures[a]
        for i in range(input_count):
            path[a, i] = path[a - 1, i] + step * direction[i]
            residual[i] -= step * product[i]
    return path
