"""Array type aliases, and functions on runs of rows."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Codes = NDArray[np.int8]


def find_runs(mask: Bools) -> Ints:
    """Return the start and exclusive end index of each run of True, with shape (run_count, 2).

    >>> find_runs(np.array([True, False, True, True])).tolist()
    [[0, 1], [2, 4]]
    """
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def compute_run_lengths(mask: Bools) -> Ints:
    """Return the length of each run of True, in order."""
    starts, ends = find_runs(mask).T
    return np.asarray(ends - starts)


def split_constant_runs(values: NDArray[Any]) -> list[slice]:
    """Return a slice for each run of equal values.

    >>> split_constant_runs(np.array([7, 7, 2])), split_constant_runs(np.array([]))
    ([slice(0, 2, None), slice(2, 3, None)], [])
    """
    if len(values) < 2:  # one live row, which must be fast
        return [slice(0, 1)] * len(values)
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return [slice(*ends) for ends in pairwise([0, *changes.tolist(), len(values)])]


def sample_row_indices(row_count: int, max_samples: int) -> Ints:
    """Return at most `max_samples` evenly spaced indices from 0 to `row_count - 1`.

    >>> sample_row_indices(9, 3).tolist(), sample_row_indices(2, 5).tolist()
    ([0, 4, 8], [0, 1])
    """
    return np.linspace(0, row_count - 1, min(max_samples, row_count)).astype(np.int64)
