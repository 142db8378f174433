"""The InfluxDB source."""

import json
import re
import time
from urllib.parse import parse_qs

import pytest
from support.harnesses import InfluxHarness
from support.readers import get_tag_series, open_source
from support.servers import HttpReceiver, InfluxDbServer

from softsense.errors import InputError, RetryableError
from softsense.utils.durations import DAY, HOUR, MINUTE, SECOND


def test_influxdb_labs_count_a_held_value_once_and_detect_a_late_entry(influx):
    harness, start = InfluxHarness(influx), time.time_ns() // MINUTE * MINUTE - DAY
    held_lines = [f"readings y={1.5 if index < 5 else 2.5} {start + index * MINUTE}" for index in range(10)]
    influx.write(harness.database, [*held_lines, f"readings y=2.5 {start + 300 * MINUTE}"])
    with open_source(harness.settings | {"tags": {"purity": "y"}}, targets=["purity"]) as reader:
        first = reader.poll(b"", start - 1)
        assert [(lab.target, lab.value) for lab in first.labs] == [
            ("purity", 1.5),
            ("purity", 2.5),
            ("purity", 2.5),
        ]
        influx.write(harness.database, [f"readings y=3.5 {start + 100 * MINUTE}"])
        assert [lab.value for lab in reader.poll(first.cursor, start - 1).labs] == [1.5, 2.5, 3.5, 2.5]


def test_influxdb_rejects_simultaneous_series_and_reads_text(influx):
    harness, now = InfluxHarness(influx), time.time_ns() - MINUTE
    influx.write(
        harness.database,
        [f'readings,unit={unit} x={x},state="RUN" {now}' for unit, x in [("a", 1), ("b", 2)]],
    )
    with (
        open_source(harness.settings, ["x", "state"]) as reader,
        pytest.raises(InputError, match="Pick one with where"),
    ):
        reader.poll(b"", now - 1)
    with open_source(harness.settings | {"where": {"unit": "b"}}, ["x", "state"]) as reader:
        poll_result = reader.poll(b"", now - 1)
    assert (get_tag_series(poll_result, "x").tolist(), get_tag_series(poll_result, "state").tolist()) == (
        [2],
        ["RUN"],
    )


@pytest.mark.parametrize("line_format", ["readings,unit={} x=1 {}", "readings,point=x,unit={} value=1 {}"])
def test_influxdb_rejects_interleaved_series_but_not_a_renamed_one(influx, line_format):
    harness, start = InfluxHarness(influx, "point" in line_format), time.time_ns() - 20 * MINUTE
    influx.write(
        harness.database, [line_format.format("ab"[index > 5], start + index * MINUTE) for index in range(10)]
    )
    with open_source(harness.settings, ["x"]) as reader:
        assert len(get_tag_series(reader.poll(b"", start - 1), "x")) == 10
    influx.write(
        harness.database, [line_format.format("c", start + index * MINUTE + SECOND) for index in range(10)]
    )
    with open_source(harness.settings, ["x"]) as reader, pytest.raises(InputError, match="in turn"):
        reader.check_connection()


def test_influxdb_with_a_password_and_a_row_limit(monkeypatch):
    with InfluxDbServer("auth-enabled = true\nmax-row-limit = 10") as server:
        server.query("", "CREATE USER me WITH PASSWORD 'hunter2' WITH ALL PRIVILEGES")
        server.query("", "CREATE DATABASE plant", u="me", p="hunter2")
        start = time.time_ns() - 100 * MINUTE
        server.write("plant&u=me&p=hunter2", [f"r x={index} {start + index * MINUTE}" for index in range(50)])
        settings = {"type": "influxdb", "url": server.url, "database": "plant", "measurement": "r"}
        settings |= {"username": "me", "password": {"env": "SECRET"}}
        monkeypatch.setenv("SECRET", "hunter2")
        with open_source(settings, ["x"]) as reader:
            assert len(get_tag_series(reader.poll(b"", start - 1), "x")) == 50
        with (
            open_source(settings | {"database": "other"}, ["x"]) as reader,
            pytest.raises(InputError, match="not found"),
        ):
            reader.check_connection()
        monkeypatch.setenv("SECRET", "hunter3")
        with open_source(settings, ["x"]) as reader, pytest.raises(InputError, match="401"):
            reader.check_connection()


def get_values(readings):
    return {tag: frame[tag].tolist() for frame in readings.frames for tag in frame}


@pytest.mark.parametrize("line_format", ["readings {}={} {}", "readings,point={} value={} {}"])
def test_influxdb_matches_names_in_any_case_and_prefers_the_exact_one(influx, line_format, monkeypatch):
    harness, start = InfluxHarness(influx, "point" in line_format), time.time_ns() - 20 * MINUTE
    samples = [("TÉMP.in", 1, start), ("Flow", 2, start - 9 * DAY), ("FLOW", 3, start), ("PURITY", 4, start)]
    influx.write(harness.database, [line_format.format(*sample) for sample in samples])
    with open_source(harness.settings, ["Témp.In", "Flow"], ["purity"]) as reader:
        assert reader.check_connection() == []
        poll_result = reader.poll(b"", start - 1)
    assert get_values(poll_result.readings) == {"Témp.In": [1], "Flow": [2]}
    assert [(lab.target, lab.value) for lab in poll_result.labs] == [("purity", 4)]

    monkeypatch.setattr("softsense.connectors.influxdb.reader.NAME_SEARCH_SECONDS", 0)
    with open_source(harness.settings, ["FLOW", "level"]) as reader:
        assert reader.check_connection() == ["level"]
        influx.write(harness.database, [line_format.format("Level", 5, start)])
        assert get_values(reader.source.read_range(start - 1, start).readings) == {"FLOW": [3], "level": [5]}


class InfluxDb3(HttpReceiver):
    """Adds two documented limits of InfluxDB 3 Core to a real InfluxDB 1, whose data are `samples`.

    A query fails if its range covers over `max_span` of stored time. SHOW TAG VALUES lists only the values
    that have a point in its range, which by default is the last day.
    """

    def __init__(self, harness, samples, max_span=3 * DAY):
        super().__init__(self.handle_query)
        self.harness, self.samples, self.max_span, self.query_count = harness, samples, max_span, 0
        self.settings = harness.settings | {"url": self.url}
        line_format = "readings,point={} value={} {}" if harness.narrow else "readings {}={} {}"
        harness.server.write(harness.database, [line_format.format(*sample) for sample in samples])

    def handle_query(self, _, body):
        self.query_count += 1
        query, now = parse_qs(body.decode())["q"][0], time.time_ns()
        span = re.search(r"time > (-?\d+) AND time <= (\d+)", query)
        start, end = map(int, span.groups()) if span else (now - DAY, now)
        if span and min(end, now) - max(start, min(sample[2] for sample in self.samples)) > self.max_span:
            return 500, {}, b"Query would scan 432 Parquet files, exceeding the file limit"
        series_list = [
            series
            for statement in query.split(";")
            for series in self.harness.server.query(self.harness.database, statement)
        ]
        if query.startswith("SHOW TAG VALUES"):
            names = {name for name, _, timestamp in self.samples if start < timestamp <= end}
            series_list = [
                series | {"values": [row for row in series["values"] if row[1] in names]}
                for series in series_list
            ]
        return 200, {}, json.dumps({"results": [{"series": series_list}]}).encode()


@pytest.mark.parametrize("narrow", [False, True])
def test_influxdb_3_returns_tags_that_last_changed_weeks_ago(influx, narrow):
    now = time.time_ns() - MINUTE
    samples = [("x", 1, now), ("SLOW", 2, now - 9 * DAY), ("SLOW", 3, now - 20 * DAY)]
    samples += [("slower", 4, now - 27 * DAY), ("retired", 5, now - 60 * DAY)]
    with InfluxDb3(InfluxHarness(influx, narrow), samples) as server:
        with open_source(server.settings) as reader:
            assert set(reader.source.list_names()) == {"x", "SLOW", "slower", "retired"}
        with open_source(server.settings, ["x", "slow", "slower"]) as reader:
            assert reader.check_connection() == []
            assert get_values(reader.poll(b"", now - 1).readings) == {"x": [1], "slow": [2], "slower": [4]}
            server.query_count = 0
            assert get_values(reader.source.read_last_values(["slower"], now - 30 * DAY, now)) == {
                "slower": [4]
            }
            assert server.query_count <= 31
            server.query_count = 0
            assert not reader.source.read_last_values(["slow", "slower"], now - 2 * DAY, now).frames
            assert server.query_count == 1
        with (
            open_source(server.settings, ["x", "retired"]) as reader,
            pytest.raises(InputError, match="retired"),
        ):
            reader.check_connection()


def test_influxdb_3_splits_a_slice_that_has_too_many_files(influx):
    now = time.time_ns() - MINUTE
    samples = [("x", index, now - (40 - index) * HOUR) for index in range(40)]
    with (
        InfluxDb3(InfluxHarness(influx), samples, 5 * HOUR) as server,
        open_source(server.settings, ["x"]) as reader,
    ):
        assert get_tag_series(reader.source.read_range(now - 2 * DAY, now), "x").tolist() == list(range(40))
        assert reader.poll(b"", now - 10 * DAY).newest_timestamp == now - HOUR
        server.handle_request = lambda *_: (200, {}, b'{"results": [{"series": [{"colu')
        with pytest.raises(RetryableError, match="cut short"):
            reader.source.read_range(now - 1, now)
