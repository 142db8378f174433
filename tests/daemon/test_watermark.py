"""When steps close, and how late, repeated and out-of-order readings are handled."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from softsense.connectors.base import PollResult
from softsense.daemon.ingest.watermark import WatermarkAligner, WatermarkState
from softsense.monitor.grid import Grid
from softsense.monitor.grid.aligner import align_segments
from softsense.records import Readings
from softsense.utils.durations import MINUTE, SECOND
from softsense.utils.timestamps import MIN_TIMESTAMP

ORIGIN = 29_000_000 * MINUTE
NOW = ORIGIN + 10**6 * MINUTE


def create_aligner(closed_until=MIN_TIMESTAMP):
    return WatermarkAligner(
        WatermarkState.create_initial(Grid(MINUTE, 0, ["a", "b"]), closed_until), wait=30 * SECOND
    )


def align_samples(aligner, seconds=0, now=NOW, poll_fields=None, **tags):
    """Align one poll, in which each tag is {minute: value}. Return the rows by minute, and the counts."""
    frames = [
        pd.DataFrame(
            {tag: map(float, samples.values())},
            pd.to_datetime([ORIGIN + int(minute * MINUTE) for minute in samples], utc=True),
        )
        for tag, samples in tags.items()
    ]
    blocks, counts, _ = aligner.align_poll(
        PollResult(Readings(frames), **(poll_fields or {})), now, seconds * SECOND
    )
    rows = {
        (timestamp - ORIGIN) // MINUTE: row
        for block in blocks
        for timestamp, row in zip(block.time, block.values.tolist(), strict=True)
    }
    return rows, +counts


def test_a_step_closes_at_once_when_every_tag_has_reached_it():
    aligner = create_aligner()
    assert align_samples(aligner, a={0: 1, 1: 2})[0] == {}
    assert align_samples(aligner, b={0: 5})[0] == {0: [1, 5]}


def test_a_tag_that_lags_is_waited_for_and_then_held():
    aligner = create_aligner()
    align_samples(aligner, a={0: 1, 1: 2}, b={0: 5})
    assert align_samples(aligner, 29)[0] == {}
    assert align_samples(aligner, 30)[0] == {1: [2, 5]}
    assert align_samples(aligner, 3000)[0] == {}  # the clock alone closes nothing


def test_repeated_and_out_of_order_readings_count_and_a_late_one_changes_no_row():
    aligner = create_aligner()
    align_samples(aligner, a={0: 1, 2: 3}, b={0: 5})
    assert align_samples(aligner, a={1: 2, 2: 4})[1] == {"out_of_order": 1, "repeated": 1}
    assert align_samples(aligner, b={2: 6})[0] == {1: [2, 5], 2: [4, 6]}
    assert align_samples(aligner, a={1: 99}) == ({}, {"late": 1})
    assert align_samples(aligner, 60, b={3: 7})[0] == {}
    assert align_samples(aligner, 90)[0] == {3: [4, 7]}


def test_one_fast_clock_does_not_make_the_other_tags_late():
    aligner, now = create_aligner(), ORIGIN + 10 * SECOND
    align_samples(aligner, 0, now, a={0: 1, 4: 1}, b={0: 5})
    assert align_samples(aligner, 40, now + 40 * SECOND)[0] == {}
    assert align_samples(aligner, 60, now + MINUTE, b={1: 6}) == ({1: [1, 6]}, {"accepted": 1})


def test_a_mistyped_date_in_the_past_does_not_move_the_cursor():
    aligner = create_aligner()
    assert list(align_samples(aligner, a={0: 1, 1: 1, 40_000: 1}, b={0: 1, 1: 1, 40_000: 1})[0]) == [0, 1]
    assert align_samples(aligner, 100)[0] == {}
    assert align_samples(aligner, 101, a={2: 2}, b={2: 3})[0] == {2: [2, 3]}


def test_two_mistyped_dates_in_a_backlog_lose_only_those_rows():
    aligner, mistyped = create_aligner(), {1440: 9, 1441: 9}
    assert list(align_samples(aligner, a={0: 1, 1: 1} | mistyped, b={0: 1, 1: 1} | mistyped)[0]) == [0, 1]
    later = dict.fromkeys(range(2, 1440), 2)
    rows, counts = align_samples(aligner, 100, a=later, b=later)
    assert rows == {minute: [2, 2] for minute in later}
    assert counts == {"accepted": 2 * len(later), "future": 4}
    assert align_samples(aligner, 200, a={1442: 3}, b={1442: 3})[0] == {
        1440: [2, 2],
        1441: [2, 2],
        1442: [3, 3],
    }


def test_two_readings_that_agree_with_the_clock_end_an_outage():
    aligner, now = create_aligner(), ORIGIN + 501 * MINUTE
    align_samples(aligner, 0, now, a={0: 1}, b={0: 1})
    assert align_samples(aligner, 0, now, a={500: 2}, b={500: 2})[0] == {}
    assert list(align_samples(aligner, 1, now, a={501: 2}, b={501: 2})[0]) == list(range(1, 502))


@pytest.mark.parametrize("gap", [500, 1500, 50_000, 50_001, 900_000])
@pytest.mark.parametrize("window", [None, 7000])
def test_a_gap_gives_the_same_rows_as_in_a_replay(gap, window):
    minutes, aligner, rows = [0, *range(gap, gap + 10)], create_aligner(), {}
    ends = range(window, gap + 10 + window, window) if window else [gap + 10]
    for start, end in pairwise([-1, *ends]):  # a historian gives a window at a time
        samples = {minute: minute for minute in minutes if start < minute <= end}
        times = dict.fromkeys(["window_end", "complete_until"], ORIGIN + end * MINUTE)
        times["newest_timestamp"] = ORIGIN + minutes[-1] * MINUTE
        rows |= align_samples(aligner, poll_fields=times if window else None, a=samples, b=samples)[0]
    frame = pd.DataFrame(
        {"a": minutes, "b": minutes}, pd.to_datetime(ORIGIN + np.array(minutes) * MINUTE, utc=True)
    )
    expected = list(align_segments(aligner.state.aligner.grid, Readings([frame])))
    assert [ORIGIN + minute * MINUTE for minute in rows] == np.concatenate(
        [segment.time for segment in expected]
    ).tolist()
    np.testing.assert_array_equal(list(rows.values()), np.vstack([segment.values for segment in expected]))


def test_rows_begin_at_the_start_with_the_values_that_held_then():
    rows, counts = align_samples(
        create_aligner(ORIGIN + 5 * MINUTE - 1), a={1: 1, 4: 2, 6: 3}, b={5: 1, 6: 1}
    )
    assert rows == {5: [2, 1], 6: [3, 1]}
    assert "late" not in counts
