"""The state-space model of the bias, the part of a lab value that the tags do not explain.

The bias is a random-walk level plus stationary disturbances with several time constants, whose variances
training estimates. First-order disturbances have the autocorrelation exp(-t/τ), and second-order ones
(1 + t/τ) exp(-t/τ): the Matérn kernels of order 1/2 and 3/2. All times are in lab intervals.
"""

from functools import lru_cache
from math import exp

import numpy as np

from softsense.utils.arrays import Floats
from softsense.utils.jit import compiled

FIRST_ORDER_TIME_CONSTANTS = np.array([1.5, 8.0, 50.0, 400.0])
SECOND_ORDER_TIME_CONSTANTS = np.array([1.0, 3.0, 10.0])
INFINITE_AGE = 1e6  # after which every disturbance has decayed
_FIRST_ORDER_COUNT, _SECOND_ORDER_COUNT = len(FIRST_ORDER_TIME_CONSTANTS), len(SECOND_ORDER_TIME_CONSTANTS)

# The states are the value of each disturbance, the slope of each second-order one, and the level.
DISTURBANCE_COUNT = _FIRST_ORDER_COUNT + _SECOND_ORDER_COUNT
STATE_COUNT = DISTURBANCE_COUNT + _SECOND_ORDER_COUNT + 1
LEVEL_INDEX = STATE_COUNT - 1
OBSERVATION_VECTOR = np.r_[np.ones(DISTURBANCE_COUNT), np.zeros(_SECOND_ORDER_COUNT), 1.0]
_VALUE_INDICES = np.arange(_FIRST_ORDER_COUNT, DISTURBANCE_COUNT)  # of the second-order disturbances
_SLOPE_INDICES = np.arange(DISTURBANCE_COUNT, LEVEL_INDEX)
_DECAY_RATES = (
    1 / np.r_[FIRST_ORDER_TIME_CONSTANTS, SECOND_ORDER_TIME_CONSTANTS, SECOND_ORDER_TIME_CONSTANTS, np.inf]
)
_LINEAR_RATES = _DECAY_RATES * np.r_[np.zeros(_FIRST_ORDER_COUNT), np.ones(2 * _SECOND_ORDER_COUNT), 0.0]


@compiled
def compute_state_decay(ages: Floats) -> Floats:
    """Return each state's coefficient in the bias after each of `ages`: ages × states.

    The first `DISTURBANCE_COUNT` columns are the autocorrelations of the disturbances.
    """
    decay = np.empty((len(ages), STATE_COUNT))
    for row, age in enumerate(ages):
        for k in range(STATE_COUNT):
            decay[row, k] = exp(-_DECAY_RATES[k] * age) * (OBSERVATION_VECTOR[k] + _LINEAR_RATES[k] * age)
    return decay


@lru_cache(16)
def build_transition_matrix(elapsed: float) -> Floats:
    """Return the matrix that advances the states by `elapsed`. It is cached, so do not modify it."""
    decay = compute_state_decay(np.array([elapsed]))[0]
    matrix = np.diag(decay)
    matrix[_VALUE_INDICES, _SLOPE_INDICES] = decay[_SLOPE_INDICES]
    matrix[_SLOPE_INDICES, _VALUE_INDICES] = -decay[_SLOPE_INDICES]
    matrix[_SLOPE_INDICES, _SLOPE_INDICES] = decay[_VALUE_INDICES] - 2 * decay[_SLOPE_INDICES]
    return matrix


def compute_state_variances(disturbance_variances: Floats) -> Floats:
    """Return the prior variance of each state. A slope has that of its disturbance, and the level has 1."""
    return np.concatenate([disturbance_variances, disturbance_variances[_VALUE_INDICES], [1.0]])
