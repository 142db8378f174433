"""Fitting a grid, encoding values and aligning samples on it."""

from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from softsense.errors import InputError
from softsense.monitor.grid import UNKNOWN_LEVEL_CODE, Grid, fit_grid
from softsense.monitor.grid.aligner import Aligner, align_readings, align_segments
from softsense.records import Readings
from softsense.tables.frames import convert_readings_frame
from softsense.tables.samples import build_readings
from softsense.utils.durations import DAY, MINUTE, SECOND
from softsense.utils.serialization import pack_value, unpack_value

START = 20_000 * DAY


def create_readings(times, tag="a"):
    return build_readings([tag] * len(times), START + np.asarray(times, np.int64), np.arange(len(times)))


def create_history(row_count=600):
    """Return a noisy tag, a set point that moves every 100 steps, and an analyser that reports every 15."""
    steps = np.arange(row_count)
    columns = {
        "flow": np.sin(steps),
        "setpoint": steps // 100 * 1.0,
        "analyser": np.where(steps % 15, np.nan, steps),
    }
    return pd.DataFrame(columns, pd.to_datetime(START + MINUTE * steps))


@pytest.fixture(scope="module")
def grid():
    return fit_grid([convert_readings_frame(create_history())])


def align_frame(grid, frame):
    return pd.DataFrame(align_readings(grid, convert_readings_frame(frame)).values, columns=grid.tags)


def test_a_step_takes_no_later_sample():
    rows = align_readings(Grid(MINUTE, 0, ["a"]), create_readings([0, MINUTE - 1, MINUTE + 1, 3 * MINUTE]))
    assert rows.values[:, 0].tolist() == [0, 1, 2, 3]


def test_each_tag_is_held_for_its_own_time(grid):
    live = create_history(100)
    live.iloc[31:, [0, 2]] = np.nan
    value_counts = align_frame(grid, live).notna().sum()
    assert (value_counts["flow"], value_counts["analyser"]) == (33, 60)


def test_a_live_source_may_store_only_changes(grid):
    live = create_history()
    on_change = live.mask(live == live.shift())
    pd.testing.assert_frame_equal(align_frame(grid, on_change), align_frame(grid, live))


def test_a_missing_sample_expires_in_a_source_that_repeats_values(grid):
    live = create_history(100)
    live.iloc[50:, 1] = np.nan
    assert align_frame(grid, live)["setpoint"].notna().sum() == 52


def test_nothing_is_held_during_a_source_outage(grid):
    live = create_history(200)
    live.iloc[101:] = np.nan
    assert align_frame(grid, live).iloc[103:].isna().all(axis=None)


def test_a_slower_source_is_held_between_its_samples(grid):
    assert align_frame(grid, create_history().iloc[::5])["flow"][5:].notna().all()


@given(st.integers(0, 2**32), st.lists(st.integers(0, 300), max_size=6))
def test_any_split_gives_the_same_rows(grid, seed, split_indices):
    rng = np.random.default_rng(seed)
    tags = rng.choice(grid.tags, 300).tolist()
    times = START + np.cumsum(rng.choice([0, 1, 30, 60, 900], 300, p=[0.4, 0.1, 0.2, 0.25, 0.05])) * SECOND
    values = rng.choice([1.0, 2.0, 3.0, np.nan], 300)
    is_unique = ~pd.DataFrame({"tag": tags, "time": times}).duplicated().to_numpy()
    tags, times, values = np.array(tags)[is_unique].tolist(), times[is_unique], values[is_unique]
    unsplit = align_readings(grid, build_readings(tags, times, values))

    aligner, chunks = Aligner.from_grid(grid), []
    boundaries = [0, *sorted(min(index, len(tags) - 1) for index in split_indices), len(tags)]
    for start, end in pairwise(boundaries):
        until = times[end] - 1 - rng.choice([0, 5 * MINUTE]) if end < len(tags) else unsplit.time[-1]
        chunks.append(
            aligner.push_readings(
                build_readings(tags[start:end], times[start:end], values[start:end]), int(until)
            )
        )
        aligner = unpack_value(Aligner, pack_value(aligner))
    np.testing.assert_equal(np.concatenate([chunk.time for chunk in chunks]), unsplit.time)
    np.testing.assert_equal(np.vstack([chunk.values for chunk in chunks]), unsplit.values)


@given(st.integers(0, 2**32), st.booleans(), st.lists(st.integers(0, 200), max_size=4))
def test_a_table_with_empty_cells_gives_the_same_rows_whole_as_tag_by_tag(
    grid, seed, is_on_grid, split_indices
):
    rng = np.random.default_rng(seed)
    intervals = (
        np.full(200, 60) if is_on_grid else rng.choice([1, 30, 60, 900], 200, p=[0.1, 0.2, 0.65, 0.05])
    )
    values = rng.choice([1.0, 2.0, 3.0, np.inf, np.nan], (200, 3), p=[0.5, 0.2, 0.1, 0.05, 0.15])
    for start, tag in zip(rng.integers(0, 200, 4), [0, 1, 2, slice(None)], strict=True):
        values[start : start + 12, tag] = np.nan
    frame = pd.DataFrame(values, pd.to_datetime(START + SECOND * intervals.cumsum()), grid.tags[::-1])
    unsplit, per_tag, joined = (Aligner.from_grid(grid, START) for _ in range(3))
    for start, end in pairwise([0, *sorted(split_indices), 200]):
        chunk = frame[max(start - 3, 0) : end + 1]
        until = chunk.index[-1].value - rng.choice([0, 5 * MINUTE])
        with patch("softsense.monitor.grid.blocks.BLOCK_OVERHEAD_CELLS", 0):
            expected = per_tag.push_readings(convert_readings_frame(chunk), until).values
        np.testing.assert_equal(
            unsplit.push_readings(convert_readings_frame(chunk, grid), until).values, expected
        )
        np.testing.assert_equal(joined.push_readings(convert_readings_frame(chunk), until).values, expected)


def test_a_late_sample_counts_from_the_next_step_unless_there_is_a_newer_one():
    aligner = Aligner.from_grid(Grid(MINUTE, 0, ["a", "b"]))
    aligner.push_readings(build_readings(["a", "b"], [START, START + MINUTE], [1, 2]), START + MINUTE)
    rows = aligner.push_readings(build_readings(["a", "b"], [START + SECOND] * 2, [3, 4]), START + 2 * MINUTE)
    assert rows.values.tolist() == [[3, 2]]


@pytest.mark.parametrize(
    ("times", "period"),
    [
        (np.arange(100) * 7 * MINUTE, 7 * MINUTE),
        (np.cumsum([2, 3, 2, 5, 2, 1] * 9) * DAY, DAY),
        (np.arange(100) * MINUTE + np.random.default_rng(0).integers(-SECOND, SECOND, 100), MINUTE),
        (np.arange(100) * MINUTE + np.random.default_rng(0).integers(-1, 2, 100) * SECOND, MINUTE),
        (np.arange(100) * MINUTE + 17 * SECOND, MINUTE),
    ],
)
def test_the_grid_loses_no_row_of_a_scan(times, period):
    grid = fit_grid([create_readings(times)])
    assert grid.period == period
    assert len(np.unique(align_readings(grid, create_readings(times)).values)) >= 0.98 * len(times)


def test_a_distant_timestamp_does_not_enlarge_the_grid():
    grid, readings = Grid(SECOND, 0, ["a"]), create_readings([-19_000 * DAY, 0, SECOND])
    assert [len(rows.time) for rows in align_segments(grid, readings)] == [1001, 2]
    with pytest.raises(InputError, match="too many"):
        align_readings(grid, readings)


def test_a_gap_is_long_only_if_no_tag_has_a_sample_in_it():
    grid, hours = Grid(SECOND, 0, ["a", "b"]), 3600 * SECOND * np.array([0, 10, 20, 40])
    readings = build_readings(["a", "b", "a", "b"], START + hours, [1, 2, 3, 4])
    assert [len(rows.time) for rows in align_segments(grid, readings)] == [20 * 3600 + 1001, 1]


def test_a_stream_is_aligned_in_bounded_chunks_with_the_same_rows(grid):
    readings = convert_readings_frame(create_history(250_000))
    chunks = [rows.values for rows in align_segments(grid, readings, Aligner.from_grid(grid))]
    assert len(chunks) == 3
    np.testing.assert_equal(np.vstack(chunks), align_readings(grid, readings).values)


def test_no_samples_give_no_rows(grid):
    assert align_readings(grid, Readings([])).values.shape == (0, 3)


def test_one_row_is_encoded_by_name():
    grid = Grid(MINUTE, 0, ["a", "mode"], {"mode": ["RUN", "STOP"]})
    np.testing.assert_equal(grid.encode_row({"MODE": "stop", " A": "1.5", "extra": 0}), [1.5, 1])
    np.testing.assert_equal(grid.encode_row({"a": "Bad", "mode": "PURGE"}), [np.nan, UNKNOWN_LEVEL_CODE])
    np.testing.assert_equal(grid.encode_row({"a": 1, "mode": "Bad Input"}), [1, np.nan])
    np.testing.assert_equal(grid.select_tags(["a"]).encode_row({"a": np.inf}), [np.nan])
