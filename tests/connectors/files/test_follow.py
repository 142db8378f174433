"""Following a file of readings as it grows and is rotated."""

import gzip
import shutil

import numpy as np
import pandas as pd
import pytest

from softsense.config.connections import FileSource
from softsense.connectors.base import SourceRequest
from softsense.connectors.files import ReadOptions, follow, follow_labs
from softsense.connectors.registry import connect_source
from softsense.errors import InputError
from softsense.monitor.grid import Grid
from softsense.utils.durations import MINUTE
from softsense.utils.timestamps import MIN_TIMESTAMP

GRID = Grid(MINUTE, 0, ["a", "b"])


class FollowerHarness:
    """Writes to a file and polls it, keeping the cursor and the notes between polls."""

    def __init__(self, path, **options):
        self.path, self.options, self.cursor, self.notes = path, ReadOptions(**options), b"", []
        self.dropped_row_count = 0

    def append(self, content):
        with self.path.open("ab") as file:
            file.write(content if isinstance(content, bytes) else content.encode())
        return self.poll()

    def poll(self):
        """Return the new samples of tag a, as pairs of UTC time and value."""
        samples = []
        while True:
            chunk = follow.poll_readings_file(self.path, self.options, GRID, self.cursor)
            self.cursor, self.notes = chunk.cursor, self.notes + chunk.notes
            self.dropped_row_count += chunk.dropped_row_count
            samples += [
                (f"{timestamp:%m-%d %H:%M}", value)
                for frame in chunk.readings.frames
                if "a" in frame
                for timestamp, value in frame["a"].items()
            ]
            if not chunk.has_more:
                return samples


@pytest.fixture
def follower(tmp_path):
    return FollowerHarness(tmp_path / "live.csv")


def format_lines(first, last):
    return "".join(f"2025-01-31 08:{n:02}:00,{n}.5,1\n" for n in range(first, last))


def get_values(samples):
    return [int(value) for _, value in samples]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("bytes_per_poll", [7, 200])
@pytest.mark.parametrize("layout", ["wide", "long"])
def test_each_complete_line_is_delivered_once(follower, encoding, bytes_per_poll, layout):
    text = "Unit 3\r\n\r\ntime;a;b\r\n;°C;bar\r\n" if layout == "wide" else "time;tag;value;unit\r\n"
    for n in range(25):
        timestamp = f"31.01.2025 08:{n:02}"
        text += (
            f"{timestamp};{n},5;1\r\n"
            if layout == "wide"
            else f"{timestamp};a;{n},5;°C\r\n{timestamp};b;1;bar\r\n"
        )
    data = text.encode(encoding)
    assert follower.poll() == []
    samples = [
        sample
        for offset in range(0, len(data), bytes_per_poll)
        for sample in follower.append(data[offset : offset + bytes_per_poll])
    ]
    assert samples == [(f"01-31 08:{n:02}", n + 0.5) for n in range(25)]
    assert len(follower.cursor) < 300
    assert follower.notes == []


def test_a_backlog_is_read_in_chunks(follower, monkeypatch):
    monkeypatch.setattr(follow, "MAX_POLL_BYTES", 300)
    follower.path.write_text("time,a,b\n" + format_lines(0, 60))
    first = follow.poll_readings_file(follower.path, follower.options, GRID, b"")
    assert first.has_more
    assert len(first.readings.frames[0]) < 12
    assert get_values(follower.poll()) == list(range(60))


def test_the_detected_dialect_persists_between_polls(follower):
    follower.append("time;a;b\n" + "".join(f"31/01/2025 08:{n:02};1,5;1\n" for n in range(30)))
    assert follower.append("01/02/2025 08:00;1.234;1\n") == [("02-01 08:00", 1234)]


@pytest.mark.parametrize("rows_per_poll", [1, 4])
@pytest.mark.parametrize("row", ["{},1,1\n", "{0},a,1\n{0},b,1\n"], ids=["wide", "long"])
def test_the_repeated_hour_across_polls(tmp_path, rows_per_poll, row):
    night = pd.date_range("2024-10-26 23:30", "2024-10-27 02:30", freq="10min", tz="UTC")
    rows = [row.format(timestamp) for timestamp in night.tz_convert("Europe/Berlin").strftime("%F %T")]
    polls = ["".join(rows[n : n + rows_per_poll]) for n in range(0, len(rows), rows_per_poll)]
    polls[0] = ("time,tag,value\n" if "a" in row else "time,a,b\n") + polls[0]
    follower = FollowerHarness(tmp_path / "live.csv", timezone="Europe/Berlin")
    assert [timestamp for poll in polls for timestamp, _ in follower.append(poll)] == list(
        night.strftime("%m-%d %H:%M")
    )
    without_zone = FollowerHarness(tmp_path / "zoneless.csv")
    with pytest.raises(InputError, match="comes twice"):
        [without_zone.append(poll) for poll in polls]


def test_a_rewritten_file_is_read_again(follower):
    follower.append("time,a,b\n" + format_lines(10, 13))
    follower.path.write_text("time,b,a\n" + format_lines(20, 23).replace(",1\n", ",7\n"))
    assert get_values(follower.poll()) == [7, 7, 7]
    assert "rewritten" in follower.notes[0]
    follower.path.write_text("")
    assert follower.poll() == []
    assert get_values(follower.append("time,a,b\n" + format_lines(30, 31))) == [30]


def test_rotation_loses_no_line(follower):
    follower.append("time,a,b\n" + format_lines(0, 3))
    with follower.path.open("a") as file:
        file.write(format_lines(3, 5))
    follower.path.rename(follower.path.with_suffix(".1"))
    assert get_values(follower.append("time,a,b\n" + format_lines(5, 7))) == [3, 4, 5, 6]


@pytest.mark.parametrize("is_one_poll", [False, True])
def test_a_logger_may_restart_with_other_columns(follower, is_one_poll):
    follower.append("time,a,b\n" + format_lines(0, 30))
    header, row = "time,extra,b,a\n", "2025-01-31 09:00,0,0,7\n"
    assert get_values(
        follower.append(header + row) if is_one_poll else follower.append(header) + follower.append(row)
    ) == [7]
    assert get_values(follower.append("2025-01-31 09:01,0,0,8\n")) == [8]


def test_invalid_lines_do_not_block_later_ones(follower):
    follower.append("time,a,b\n" + format_lines(0, 30))
    for line in (
        "2125-01-31 08:30:00,1,1",
        "2025-01-31 08:30:00,1,5,1",
        "2025-01-41 08:30,1,1",
        'x,"1,1',
        "\0\0\0",
    ):
        assert follower.append(line + "\n") == []
    assert np.isnan(follower.append("2025-01-31 08:30:00,Kaputt,1\n")[0][1])
    assert get_values(follower.append(format_lines(31, 32))) == [31]
    assert "future" in follower.notes[0]
    assert "line 33" in follower.notes[1]


def test_an_optional_column_is_read_if_present(follower):
    follower.path.write_text("time,a,b,y,other\n2025-01-31 08:00,1,2,3,4\n")
    chunk = follow.poll_readings_file(follower.path, follower.options, GRID, b"", ["y", "z"])
    assert list(chunk.readings.frames[0]) == ["a", "b", "y"]


def test_a_poll_reports_whether_utc_was_assumed(follower):
    follower.path.write_text("time,a,b\n" + format_lines(0, 1))
    assert follow.poll_readings_file(follower.path, ReadOptions(), GRID, b"").is_utc_assumed
    assert follow_labs.poll_labs_file(follower.path, ReadOptions("UTC"), ["a"], b"").is_utc_assumed is False


def test_a_missing_tag_is_named_in_the_error(follower):
    with pytest.raises(InputError, match="lacks the model's tag 'b'"):
        follower.append("time,a,c\n" + format_lines(0, 1))


@pytest.mark.parametrize("method", ["rename", "copy and truncate", "compress"])
@pytest.mark.parametrize(
    "names",
    [
        ["live.csv.3", "live.csv.2", "live.csv.1"],
        ["live.1.csv", "live.2.csv", "live.3.csv"],
        ["live_1.csv", "live_2.csv", "live_3.csv"],
        ["live-2025-01-29.csv", "live-2025-01-30.csv", "live-2025-01-31.csv"],
        ["20250129_live.csv", "20250130_live.csv", "20250131_live.csv"],
    ],
)
def test_several_rotations_between_polls(follower, monkeypatch, method, names):
    monkeypatch.setattr(follow, "MAX_POLL_BYTES", 200)
    follower.path.with_name("live.csv.9").write_text("time,a,b\n" + format_lines(0, 5))
    assert get_values(follower.append("time,a,b\n" + format_lines(5, 8))) == [5, 6, 7]
    for index, name in enumerate(names, 1):
        with follower.path.open("a") as file:
            file.write(format_lines(10 * index - 2, 10 * index))
        if method == "rename":
            follower.path.rename(follower.path.with_name(name))
        elif method == "compress":
            follower.path.with_name(f"{name}.gz").write_bytes(gzip.compress(follower.path.read_bytes()))
            follower.path.unlink()
        else:
            shutil.copy(follower.path, follower.path.with_name(name))
        follower.path.write_text("time,a,b\n" + format_lines(10 * index, 10 * index + 8))
    assert get_values(follower.poll()) == list(range(8, 38))
    assert follower.poll() == []


def test_other_files_in_the_directory_are_not_rotations(follower):
    follower.append("time,a,b\n" + format_lines(0, 3))
    follower.path.rename(follower.path.with_name("live.csv.1"))
    for name in "live2.csv", "live-2.csv", "live-2.csv.1", "live-2-20250131.csv", "other.csv":
        follower.path.with_name(name).write_text("time,a,b\n" + format_lines(5, 8))
    follower.path.with_name("live.csv.2.gz").write_bytes(b"damaged")
    assert get_values(follower.append("time,a,b\n" + format_lines(10, 12))) == [10, 11]
    assert "skipped live.csv.2.gz" in follower.notes[0]


def test_an_empty_file_is_filled_and_rotated_between_polls(follower):
    assert follower.append("time,a,b\n") == []
    follower.path.with_name("live.csv.1").write_text("time,a,b\n" + format_lines(0, 3))
    assert get_values(follower.poll()) == [0, 1, 2]
    assert get_values(follower.append(format_lines(3, 4))) == [3]


def test_a_truncated_file_keeps_its_header(follower):
    follower.append("time,a,b\n" + format_lines(0, 3))
    for first in 3, 6:
        shutil.copy(follower.path, follower.path.with_name("live.csv.1"))
        follower.path.write_text("")
        assert follower.poll() == []
        assert get_values(follower.append(format_lines(first, first + 1))) == [first]
        assert get_values(follower.append(format_lines(first + 1, first + 3))) == [first + 1, first + 2]
    assert get_values(follower.append("time,b,a\n2025-01-31 09:00,0,7\n")) == [7]
    assert get_values(follower.append("2025-01-31 09:01,0,8\n")) == [8]


def test_a_truncated_line_of_a_rotated_file_is_counted(follower):
    follower.append("time,a,b\n" + format_lines(0, 3) + "2025-01-31 08:03:00,3")
    follower.path.rename(follower.path.with_name("live.csv.1"))
    assert get_values(follower.append("time,a,b\n" + format_lines(4, 5))) == [4]
    assert follower.dropped_row_count == 1


@pytest.mark.parametrize("row_count", [3, 30])
@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        pytest.param(b"2025-03-30 02:30:00,1,1", id="skipped time"),
        pytest.param(b"2125-01-31 08:30:00,1,1", id="future"),
        pytest.param(b"2025-01-41 08:30:00,1,1", id="invalid day"),
        pytest.param(b",1,1", id="empty time"),
        pytest.param(b"ERR,1,1", id="word"),
        pytest.param(b"\x81\x8d\x8f\x90\x9d,1,1", id="binary"),
        pytest.param(b"x" * 200_000, id="long cell"),
        pytest.param(b"1," * 30_000, id="many cells"),
        pytest.param(b"x" * 700_000, id="longer than a chunk"),
    ],
)
def test_an_invalid_line_drops_only_itself(tmp_path, monkeypatch, row_count, is_alone, line):
    monkeypatch.setattr(follow, "MAX_POLL_BYTES", 300_000)
    follower = FollowerHarness(tmp_path / "live.csv", timezone="Europe/Berlin")
    follower.append("time,a,b\n" + format_lines(0, row_count))
    line, valid_lines = line + b"\n", format_lines(40, 42).encode()
    assert get_values(
        follower.append(line) + follower.append(valid_lines)
        if is_alone
        else follower.append(line + valid_lines)
    ) == [40, 41]
    assert get_values(follower.append(format_lines(42, 43))) == [42]
    assert follower.dropped_row_count == 1


def test_a_ragged_space_separated_line_drops_only_itself(follower):
    follower.append(("time,a,b\n" + format_lines(0, 3)).replace(",", " "))
    assert get_values(
        follower.append(("2025-01-31 08:03:00,1\n" + format_lines(4, 5)).replace(",", " "))
    ) == [4]
    assert follower.dropped_row_count == 1


@pytest.mark.parametrize("outlier", ["2024-10-27 12:00:00", "2023-10-27 02:00:00"])
@pytest.mark.parametrize("index", [2, 10])
def test_an_outlier_time_does_not_shift_the_repeated_hour(tmp_path, outlier, index):
    night = pd.date_range("2024-10-26 23:30", "2024-10-27 02:30", freq="10min", tz="UTC")
    rows = [f"{timestamp},1,1\n" for timestamp in night.tz_convert("Europe/Berlin").strftime("%F %T")]
    rows.insert(index + 1, f"{outlier},9,9\n")
    follower = FollowerHarness(tmp_path / "live.csv", timezone="Europe/Berlin")
    samples = [sample for row in ["time,a,b\n", *rows] for sample in follower.append(row)]
    assert [timestamp for timestamp, value in samples if value == 1] == list(night.strftime("%m-%d %H:%M"))


def test_a_poll_counts_invalid_rows_and_its_watermark_ignores_a_time_jump(follower, monkeypatch):
    text = "time,a,b\n" + format_lines(0, 10) + "2025-01-41 08:10:00,1,1\n" + "2025-02-01 08:10:00,1,1\n" * 2
    monkeypatch.setattr(follow, "MAX_POLL_BYTES", len(text))
    follower.path.write_text(text + format_lines(10, 20))
    source = connect_source(
        FileSource(type="file", path=follower.path), SourceRequest("", ["a", "b"], [], MINUTE)
    )
    poll_result = source.poll(b"", MIN_TIMESTAMP)
    assert (poll_result.has_more, poll_result.unreadable_count) == (True, 1)
    assert poll_result.complete_until < pd.Timestamp("2025-01-31 08:09").value


def test_a_live_file_overrides_the_defaults_of_the_model(tmp_path):
    follower = FollowerHarness(tmp_path / "live.csv", default_dayfirst=True, default_decimal="comma")
    assert follower.append("time;a;b\n04/03/2025 08:00;1.234;1\n04/03/2025 08:01;2;1\n")[0] == (
        "03-04 08:00",
        1234,
    )
    assert follower.append("04/13/2025 08:02;1;1\n") == []
    assert follower.append("04/13/2025 08:03;1.5;1\n04/13/2025 08:04;1.234;1\n")[1] == ("04-13 08:04", 1.234)


def test_a_row_of_today_determines_the_date_order(tmp_path, monkeypatch):
    monkeypatch.setattr("softsense.tables.times.dates.time_ns", lambda: pd.Timestamp("2025-04-13").value)
    follower = FollowerHarness(tmp_path / "live.csv", default_dayfirst=True)
    follower.append("time,a,b\n04/03/2025 08:00,1,1\n")
    assert follower.append("04/13/2025 08:00,1,1\n") == [("04-13 08:00", 1)]
