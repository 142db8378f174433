from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.columns import simulate_column

from softsense.monitor.soft_sensors.dataset_builder import build_numeric_dataset
from softsense.monitor.soft_sensors.input_transform import fit_input_transform
from softsense.monitor.soft_sensors.lag_buffer import LagBuffer
from softsense.utils.arrays import find_runs
from softsense.utils.durations import DAY, MINUTE, SECOND
from softsense.utils.serialization import pack_value

WINDOW_EDGES = np.array([0, 1, 3, 10, 40])


def fill_buffer(rows, period=MINUTE, step=1000, buffer=None):
    buffer, appended_count = buffer or LagBuffer.create_empty(rows.shape[1], 50, period), 0
    while appended_count < len(rows):
        appended_count += buffer.append(step + appended_count, rows[appended_count:])
    return buffer


@given(st.integers(0, 1999))
def test_window_sums_match_direct_sums_and_the_first_row_backfills_earlier_ones(row):
    rows = np.random.default_rng(0).normal(size=(2000, 3))
    lagged = rows[np.maximum(row - np.arange(40), 0)]
    window_sums = fill_buffer(rows).compute_sums_at(1000 + row, WINDOW_EDGES)
    np.testing.assert_allclose(window_sums[:, :-1], np.add.reduceat(lagged, WINDOW_EDGES[:-1]), atol=1e-4)
    assert window_sums[:, -1].sum() == pytest.approx(max(39 - row, 0))


def test_a_gap_is_backfilled_from_the_next_row_and_has_no_window_sums():
    buffer = fill_buffer(np.full((1, 1), 5.0), step=1102, buffer=fill_buffer(np.ones((100, 1))))
    np.testing.assert_allclose(buffer.compute_sums_at(1102, WINDOW_EDGES), [[5, 0], [10, 2], [7, 0], [30, 0]])
    assert [buffer.compute_sums_at(step, WINDOW_EDGES) for step in (1100, 1101, 1103, 10)] == [None] * 4


@pytest.mark.parametrize("interval_rows", [1, 7, 130])
def test_the_dataset_and_the_live_buffer_give_the_same_window_sums(interval_rows):
    plant = simulate_column(3000, tag_count=60, interval_rows=interval_rows)
    for gap in slice(0, 3), slice(385, 388), slice(1000, 1290), slice(2990, 3000):
        plant.values[gap] = np.nan
    dataset, _ = build_numeric_dataset(
        "purity", [plant.get_rows(0)], plant.list_lab_results(0), plant.build_grid()
    )
    projection = np.random.default_rng(0).normal(size=(60, 2))
    transform = replace(
        fit_input_transform(dataset.grid, dataset.get_rows(dataset.steps), clip_limit=2.0),
        projection=projection,
    )
    live_buffer = LagBuffer.create_empty(2, 50, MINUTE)
    for start, end in find_runs(np.isfinite(plant.values[:, 0])):
        fill_buffer(
            transform.transform(plant.values[start:end]),
            step=plant.to_timestamp(start) // MINUTE,
            buffer=live_buffer,
        )
    expected = [live_buffer.compute_sums_at(step, WINDOW_EDGES) for step in dataset.steps]
    np.testing.assert_allclose(
        dataset.compute_window_sums(transform, WINDOW_EDGES, dataset.steps), expected, atol=1e-3
    )
    last_step = dataset.running_steps[-1]
    np.testing.assert_allclose(
        dataset.build_lag_buffer(transform, WINDOW_EDGES).compute_sums_at(last_step, WINDOW_EDGES),
        live_buffer.compute_sums_at(last_step, WINDOW_EDGES),
        atol=1e-9,
    )


def test_two_weeks_of_ten_second_rows_fit_in_a_megabyte():
    steps = np.arange(20 * DAY // (10 * SECOND))
    buffer = fill_buffer(np.broadcast_to(np.sin(steps / 500)[:, None], (len(steps), 40)), 10 * SECOND, 0)
    assert len(pack_value(buffer)) < 1_000_000
    old_step = len(steps) - 13 * DAY // (10 * SECOND)
    assert buffer.compute_sums_at(old_step, WINDOW_EDGES)[0, 0] == pytest.approx(
        np.sin(old_step / 500), abs=0.03
    )
    assert buffer.compute_sums_at(0, WINDOW_EDGES) is None
