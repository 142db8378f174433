"""Aligning a history that is mostly gaps."""

import numpy as np
import pandas as pd
import pytest

from softsense.analysis.data_profile import compute_data_profile
from softsense.errors import InputError
from softsense.monitor.grid import fit_grid
from softsense.monitor.grid.sparse_history import align_history
from softsense.monitor.training.trainer import fit_model
from softsense.records import Readings
from softsense.tables.samples import make_time_index
from softsense.utils.durations import HOUR, SECOND

BURST_COUNT, TAG_COUNT = 60, 10


def generate_bursts(row_count):
    """Return `row_count` rows, one second apart, every 12 hours."""
    timestamps = (12 * HOUR * np.arange(BURST_COUNT)[:, None] + SECOND * np.arange(row_count)).ravel()
    values = np.random.default_rng(0).normal(size=(len(timestamps), TAG_COUNT))
    return Readings(
        [pd.DataFrame(values, make_time_index(timestamps), [f"T{index}" for index in range(TAG_COUNT)])]
    )


def test_gaps_take_little_memory_and_lose_no_sample():
    readings = generate_bursts(60)
    grid = fit_grid([readings])
    segments = align_history(grid, readings)
    assert len(segments) == BURST_COUNT
    assert max(len(segment.time) for segment in segments) < 200
    np.testing.assert_array_equal(
        np.vstack([segment.values[:60] for segment in segments]), readings.frames[0]
    )
    assert [length // HOUR for _, length in compute_data_profile(grid, readings).gaps] == [11] * (
        BURST_COUNT - 1
    )
    assert fit_model([readings]).modes[0].row_count >= 59 * BURST_COUNT


def test_a_history_of_held_values_is_rejected():
    readings = generate_bursts(5)
    with pytest.raises(InputError, match="longer --period"):
        align_history(fit_grid([readings]), readings)
