"""Extreme quantiles of a sample, for control limits and alarm delays."""

import numpy as np

from softsense.utils.arrays import Floats

TAIL_SAMPLE_COUNT = 15  # a quantile with fewer values above it is extrapolated


def estimate_exceedance_level(values: Floats, exceedance_count: float) -> float:
    """Return the level that a sample like `values` exceeds `exceedance_count` times on average.

    `exceedance_count` may be far below 1: an exponential tail is fitted to the largest values.
    """
    if exceedance_count >= TAIL_SAMPLE_COUNT:
        return float(np.quantile(values, max(1 - exceedance_count / len(values), 0)))
    tail = np.sort(values)[-TAIL_SAMPLE_COUNT - 1 :]
    return float(tail[0] + (tail[1:] - tail[0]).mean() * np.log((len(tail) - 1) / exceedance_count))
