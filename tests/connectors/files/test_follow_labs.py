"""Following a file of lab results as it grows, is edited and is rotated."""

import os
import time

import pandas as pd
import pytest

from softsense.connectors.files import ReadOptions, follow_labs


class LabFollowerHarness:
    """Writes a labs file and polls it, keeping the cursor between polls."""

    def __init__(self, path, **options):
        self.path, self.options, self.cursor, self.labs = path, ReadOptions(**options), b"", []
        self.dropped_row_count = 0

    def save_labs(self, *rows, age_seconds=60, end="\n"):
        write_labs(self.path, *rows, age_seconds=age_seconds, end=end)
        return self.poll_labs()

    def poll_labs(self):
        """Return the changes as pairs of sample hour and value."""
        update = follow_labs.poll_labs_file(self.path, self.options, ["purity"], self.cursor)
        self.cursor, self.labs = update.cursor, update.labs
        self.dropped_row_count += update.dropped_row_count
        return [(pd.Timestamp(lab.time).hour, lab.value) for lab in update.labs]


@pytest.fixture
def follower(tmp_path):
    return LabFollowerHarness(tmp_path / "live.csv")


def write_labs(path, *rows, age_seconds=60, end="\n", date="2025-01-31 "):
    path.write_text("\n".join(["time,purity", *(f"{date}{row}" for row in rows)]) + end)
    os.utime(path, (time.time() - age_seconds,) * 2)


def format_lab_rows(*hours):
    return [f"{hour:02}:00,{hour}" for hour in hours]


def test_edits_to_a_labs_file_correct_and_withdraw_results(follower):
    assert follower.save_labs() == []
    assert follower.save_labs("01:00,1", "02:00,2", "03:00,3") == [(1, 1), (2, 2), (3, 3)]
    assert follower.save_labs("03:00,3.0", "02:00,2", "01:00,1") == []
    assert follower.save_labs("01:00,1", "02:00,2.5", "03:00,3", "04:00,4") == [(2, 2.5), (4, 4)]
    assert follower.save_labs("01:00,1", "02:00,2.5", "04:00,4") == [(3, None)]
    assert follower.save_labs("04:00,4") == []  # old rows were archived
    assert follower.save_labs("04:00,") == [(4, None)]


def test_a_partially_saved_labs_file_changes_nothing(follower):
    follower.save_labs("01:00,1", "02:00,2")
    assert follower.save_labs("01:00,1", age_seconds=0) == []
    assert follower.save_labs("01:00,1", "02:00,2", "03:00,3", age_seconds=0, end="") == []
    assert follower.save_labs("01:00,1", "02:00,2", "03:00,3.5", end="") == [(3, 3.5)]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([1, 2, 4, 5, 6], [3, 7], [(3, 3), (7, 7)]),  # rotated, and starts with a late result
        ([1, 2, 3, 4, 5], [4, 6], [(6, 6)]),  # rotated, and repeats a sample
        ([2, 3, 4, 1, 5, 6], [4, 1, 5, 6], []),  # the first rows are archived, and a late result stays
        ([2, 3, 1, 4, 5, 6], [2, 3, 4, 5, 6], []),  # the oldest sample is archived
        ([2, 3, 4, 5, 1, 6], [2, 3, 4, 5, 6], [(1, None)]),  # a mistyped time is deleted
        ([1, 2, 3, 4, 5], [2, 3, 5], [(4, None)]),
        ([5, 4, 3, 2, 1], [4, 3, 2], [(5, None)]),
    ],
)
def test_only_deleted_lab_rows_are_withdrawn(follower, before, after, expected):
    follower.save_labs(*format_lab_rows(*before))
    assert follower.save_labs(*format_lab_rows(*after)) == expected
    assert follower.save_labs(*format_lab_rows(*after, 9)) == [(9, 9)]


@pytest.mark.parametrize("first_hours", [[], [1]])
@pytest.mark.parametrize("last_hours", [[], [5]])
def test_unread_results_of_rotated_labs_files(follower, first_hours, last_hours):
    write_labs(follower.path.with_name("labs-2.csv"), "08:00,8", age_seconds=30)
    write_labs(follower.path.with_name("live.csv.3"), "09:00,9", age_seconds=90)
    follower.save_labs(*format_lab_rows(*first_hours))
    write_labs(follower.path.with_name("live.csv.2"), *format_lab_rows(*first_hours, 2), age_seconds=50)
    write_labs(follower.path.with_name("live.csv.1"), *format_lab_rows(3, 4), age_seconds=40)
    expected = [(hour, hour) for hour in [2, 3, 4, *last_hours]]
    assert follower.save_labs(*format_lab_rows(*last_hours), age_seconds=30) == expected
    assert follower.save_labs(*format_lab_rows(*last_hours, 6), age_seconds=20) == [(6, 6)]


def test_a_labs_file_that_is_saved_under_a_new_inode(follower):
    follower.save_labs(*format_lab_rows(1, 2, 3))
    follower.path.rename(follower.path.with_name("live.csv.bak"))
    assert follower.save_labs(*format_lab_rows(1, 2, 3), age_seconds=50) == []
    follower.path.replace(follower.path.with_name("live.csv.bak"))
    assert follower.save_labs(*format_lab_rows(1, 3), age_seconds=40) == [(2, None)]


def test_an_invalid_lab_row_is_counted_once(tmp_path):
    follower = LabFollowerHarness(tmp_path / "labs.csv", timezone="Europe/Berlin")
    rows = ["2025-03-29 02:30,1", "2025-03-30 02:30,2", "2025-03-41 02:30,3", "2025-03-31 02:30,4"]
    for extra_rows, expected in ([], [1, 4]), (["2025-04-01 02:30,5"], [5]):
        write_labs(follower.path, *rows, *extra_rows, date="")
        assert [value for _, value in follower.poll_labs()] == expected
    assert follower.dropped_row_count == 2


def test_a_future_lab_result_is_redelivered_at_its_sample_time(follower, monkeypatch):
    write_labs(follower.path, "01:00,1", "09:00,9")
    for now, expected in ("02:00", [(1, 1), (9, 9)]), ("03:00", []), ("09:00", [(9, 9)]), ("10:00", []):
        monkeypatch.setattr(time, "time_ns", lambda now=now: pd.Timestamp(f"2025-01-31 {now}").value)
        assert follower.poll_labs() == expected


def test_lab_results_move_when_the_file_overrides_the_default_order(tmp_path):
    follower = LabFollowerHarness(tmp_path / "labs.csv", default_dayfirst=True)
    write_labs(follower.path, "04/03/2025 08:00,1", date="")
    follower.poll_labs()
    write_labs(follower.path, "04/03/2025 08:00,1", "04/13/2025 08:00,2", "04/14/2025 08:00,3", date="")
    follower.poll_labs()
    changes = [(f"{pd.Timestamp(lab.time):%m-%d}", lab.value) for lab in follower.labs]
    assert changes == [("03-04", None), ("04-03", 1), ("04-13", 2), ("04-14", 3)]
