"""The SQL source."""

import re
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
from support.harnesses import SqlHarness, create_unique_name
from support.mariadb_server import MariaDbServer
from support.readers import get_tag_series, open_source
from support.servers import wait_until
from support.sites import TAGS, make_live_data

from softsense.connectors.sql import client, drivers
from softsense.errors import InputError, RetryableError
from softsense.utils.durations import DAY, HOUR, MINUTE

START = pd.Timestamp("2025-01-15 12:00", tz="UTC").value
BERLIN_CHANGE = pd.Timestamp("2025-10-26 01:00", tz="UTC").value  # 03:00 becomes 02:00


@pytest.fixture(scope="module")
def mariadb_west():
    with MariaDbServer("--default-time-zone=-05:00") as server:
        yield server


@pytest.fixture(params=["mariadb", "postgres", "sqlite"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/plant.db"
    return request.getfixturevalue("mariadb_west" if request.param == "mariadb" else "postgres").url


@pytest.fixture
def queries(monkeypatch):
    """The list of queries that sources have run."""
    recorded, run_query = [], client.SqlClient.run_query
    monkeypatch.setattr(
        client.SqlClient, "run_query", lambda self, query: (recorded.append(query), run_query(self, query))[1]
    )
    return recorded


def execute_statements(url, *statements):
    """Return the rows of the last statement, if it has any."""
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        for statement in statements:
            result = connection.execute(sa.text(statement))
        return result.all() if result.returns_rows else None


def insert_rows(settings, rows):
    values = ", ".join(
        f"({', '.join('NULL' if cell is None else repr(cell) for cell in row)})" for row in rows
    )
    execute_statements(settings["url"], f"INSERT INTO {settings['table']} VALUES {values}")


def create_table(url, rows, columns="time BIGINT, tag VARCHAR(40), value FLOAT8"):
    """Create a table with `rows`, and return the settings of a source that reads it."""
    settings = {"type": "sql", "url": url, "table": create_unique_name()} | (
        {"tag_column": "tag"} if "tag" in columns else {}
    )
    execute_statements(url, f"CREATE TABLE {settings['table']} ({columns})")
    if rows:
        insert_rows(settings, rows)
    return settings


def get_values(readings):
    return {tag: frame[tag].tolist() for frame in readings.frames for tag in frame}


def format_berlin_time(timestamp):
    return f"{pd.Timestamp(timestamp, tz='Europe/Berlin'):%Y-%m-%d %H:%M:%S}"


def create_local_table(url, rows, columns="tag VARCHAR(9), value FLOAT8"):
    settings = create_table(url, rows, f"time {'TIMESTAMP' if 'postgres' in url else 'DATETIME'}, {columns}")
    return settings | {"timezone": "Europe/Berlin"}


def test_sql_local_times_are_not_taken_for_utc(postgres):
    harness, readings = SqlHarness(postgres, True, time_type=sa.DateTime), make_live_data(3, ending="0min")[0]
    harness.write(readings.tz_convert("Asia/Tokyo").tz_localize(None))
    with pytest.raises(InputError, match="Set `timezone`"):
        open_source(harness.settings, TAGS)
    with open_source(harness.settings | {"timezone": "Asia/Tokyo"}, TAGS) as reader:
        assert reader.check_connection() == []


@pytest.mark.parametrize(
    ("time_type", "convert_time", "zone"),
    [
        (sa.BigInteger, lambda timestamp: timestamp.value // 10**6, "UTC"),
        (sa.Double, lambda timestamp: timestamp.value / 10**9, "UTC"),
        (sa.Text, lambda timestamp: timestamp.tz_convert("America/Chicago").isoformat(), "UTC"),
        (sa.Text, lambda timestamp: f"{timestamp.tz_convert('Asia/Tokyo'):%Y-%m-%d %H:%M:%S}", "Asia/Tokyo"),
        (
            sa.DateTime,
            lambda timestamp: timestamp.tz_convert("Asia/Tokyo").tz_localize(None).to_pydatetime(),
            "Asia/Tokyo",
        ),
    ],
)
def test_sql_reads_each_kind_of_time_column(site, postgres, time_type, convert_time, zone):
    harness = SqlHarness(
        postgres, True, f"sqlite:///{site.directory}/plant.db" if time_type is sa.Text else None, time_type
    )
    readings = make_live_data(30)[0]
    harness.write(readings, convert_time)
    site.write_config(
        readings=harness.settings | {"timezone": zone}, start=readings.index[0] - pd.Timedelta(days=4)
    )
    site.run_until_idle()
    site.assert_as_replayed(readings)


@pytest.mark.parametrize("indexed", [False, True])
def test_sql_history_of_the_hour_that_repeats_is_resolved_by_the_order_of_rows(url, indexed):
    timestamps = [BERLIN_CHANGE + index * MINUTE for index in range(-120, 120)]
    rows = [(format_berlin_time(timestamp), index, -index) for index, timestamp in enumerate(timestamps)]
    settings = create_local_table(url, rows, "x FLOAT8, y FLOAT8")
    if indexed:
        execute_statements(url, f"CREATE INDEX {create_unique_name()} ON {settings['table']} (time)")
    with open_source(settings, ["x", "y"]) as reader:
        poll_results = [
            reader.source.read_range(start - 1, start + 40 * MINUTE - 1) for start in timestamps[::40]
        ]
        for index in 70, 119, 120, 150:
            assert reader.source.find_last_timestamp(0, timestamps[index]) == timestamps[index]
            last_values = reader.source.read_last_values(["y"], 0, timestamps[index])
            assert get_values(last_values) == {"y": [-index]}
    readings = pd.concat(get_tag_series(poll_result, "x") for poll_result in poll_results)
    assert (readings.index.asi8.tolist(), readings.tolist()) == (timestamps, list(range(240)))
    assert not any(poll_result.unreadable_count for poll_result in poll_results)


def test_sql_does_not_guess_a_repeated_time_without_evidence(url):
    rows = [("2025-10-26 02:10:00", "x", 1), ("2025-10-26 02:20:00", "x", 2), ("2025-10-26 03:00:00", "x", 3)]
    with open_source(create_local_table(url, rows), ["x"]) as reader:
        poll_result = reader.source.read_range(BERLIN_CHANGE - DAY, BERLIN_CHANGE + DAY)
        assert (get_tag_series(poll_result, "x").tolist(), poll_result.unreadable_count) == ([3], 2)
        assert reader.source.read_range(BERLIN_CHANGE + HOUR - 1, BERLIN_CHANGE + DAY).unreadable_count == 0


def test_sql_follows_the_hour_that_repeats_live_whatever_the_order_of_rows(url, monkeypatch):
    table = create_local_table(url, [])
    query = f"SELECT * FROM {table['table']} ORDER BY value - 7 * CAST(value / 7 AS INTEGER) LIMIT 1000"
    timestamps = [BERLIN_CHANGE + index * 293 * 10**9 for index in range(-16, 17)]  # no local time is equal
    with open_source(table | {"table": None, "query": query}, ["x"]) as reader:
        for index, timestamp in enumerate(timestamps):
            insert_rows(table, [(format_berlin_time(timestamp), "x", index)])
            monkeypatch.setattr("softsense.connectors.sql.reader.time_ns", lambda now=timestamp + 10**9: now)
            poll_result = reader.source.read_range(timestamps[0] - 1, timestamp + 10**9)
            assert get_tag_series(poll_result, "x").index.asi8.tolist() == timestamps[: index + 1]
            assert (get_tag_series(poll_result, "x").tolist(), poll_result.unreadable_count) == (
                list(range(index + 1)),
                0,
            )


def test_sql_quality_and_a_lab_query(postgres):
    query = """SELECT now() - interval '9 h' + n * interval '1 h' AS "Drawn", now() AS done,
               'y'::text AS test, result, code, n::numeric / 2 AS number, '100%' AS unused
               FROM (VALUES (1, '<0.05', 192), (2, '0.3', 0), (3, '0.4', 192)) AS v (n, result, code);"""
    settings = {
        "type": "sql",
        "url": postgres.url,
        "query": query,
        "time_column": "drawn",
        "quality_column": "code",
    }
    after = time.time_ns() - DAY
    with open_source(settings, ["number"]) as reader:
        np.testing.assert_array_equal(get_tag_series(reader.poll(b"", after), "number"), [0.5, np.nan, 1.5])
    narrow = {"tag_column": "test", "value_column": "result", "available_column": "done"}
    with open_source(settings | narrow, targets=["y"]) as reader:
        labs = reader.source.read_range(after, after + 2 * DAY).labs
    assert [(lab.qualifier, lab.value) for lab in labs] == [("<", 0.05), ("", None), ("", 0.4)]
    assert labs[0].available - labs[0].time == 480 * MINUTE
    with pytest.raises(InputError, match="does not exist"):
        open_source({"type": "sql", "url": postgres.url, "table": "r; DROP TABLE r"}, ["x"])


def test_sql_matches_tags_in_any_case(url, queries):
    rows = [(START + index * MINUTE, tag, index) for index in range(-3000, 2) for tag in ("TI-1.pv", "other")]
    settings = create_table(url, [*rows, (START - 9 * DAY, "PUMP", 7), (START, "PURITY", 9)])
    with open_source(settings, ["ti-1.PV", "Pump"], ["purity"]) as reader:
        poll_result = reader.poll(b"", START - 1)
    assert sorted(get_tag_series(poll_result, "ti-1.PV")) == [-1, 0, 1]
    assert get_tag_series(poll_result, "Pump").tolist() == [7]
    assert [(lab.target, lab.value) for lab in poll_result.labs] == [("purity", 9)]
    assert len(queries) < 20
    with open_source(settings, ["ti-1.PV", "Pump"]) as reader:
        assert reader.check_connection() == []
    with open_source(settings, ["Pump", "absent"]) as reader:
        assert reader.check_connection() == ["absent"]


def test_sql_distinguishes_two_tags_that_differ_in_case(postgres):
    settings = create_table(postgres.url, [(START - DAY, "Flow", 1), (START, "FLOW", 2)])
    with open_source(settings, ["Flow"]) as reader:
        assert not reader.source.read_range(START - 1, START).readings.frames
        assert get_values(reader.source.read_last_values(["Flow"], 0, START)) == {"Flow": [1]}
    with open_source(settings, ["Flow", "FLOW"]) as reader:
        assert get_values(reader.source.read_range(0, START).readings) == {"Flow": [1], "FLOW": [2]}


def test_sql_reads_the_exact_names_if_the_search_in_any_case_times_out(postgres, monkeypatch):
    def execute_unless_lower(self, query):
        if "lower(" in str(query):
            raise client.QueryTimeoutError("timed out")
        return run_query(self, query)

    run_query = client.SqlClient.run_query
    monkeypatch.setattr(client.SqlClient, "run_query", execute_unless_lower)
    with open_source(create_table(postgres.url, [(START, "x", 1)]), ["x", "absent"]) as reader:
        assert get_values(reader.poll(b"", START - 1).readings) == {"x": [1]}


def test_sql_finds_the_last_values_of_many_slow_tags_in_few_queries(url, queries):
    tags = [f"t{index}" for index in range(600)]
    rows = [
        (START - index * HOUR - age, tag, index + age) for index, tag in enumerate(tags) for age in (0, 5)
    ]
    rows += [(START - index * 10 * MINUTE, "other", 0) for index in range(4000)]
    with open_source(create_table(url, rows), [*tags, "absent"]) as reader:
        last_values = reader.source.read_last_values([*tags, "absent"], START - 30 * DAY, START)
        assert get_values(last_values) == {tag: [index] for index, tag in enumerate(tags)}
        assert len(queries) < 40
        queries.clear()
        assert not reader.source.read_last_values(["t599", "absent"], START - 2 * DAY, START).frames
        assert len(queries) == 1
        assert not reader.source.read_last_values(["t1"], START - HOUR, START).frames


@pytest.mark.parametrize("zone", [None, "Etc/GMT+5", "Asia/Tokyo"])
def test_a_mariadb_timestamp_does_not_depend_on_any_zone(mariadb_west, zone):
    row = "2025-01-15 07:00:00", "x", 1, "2025-01-15 08:00:00"  # in the server's zone
    settings = create_table(mariadb_west.url, [row], "time TIMESTAMP, tag TEXT, value FLOAT8, done TIMESTAMP")
    with open_source(settings | {"timezone": zone, "available_column": "DONE"}, targets=["x"]) as reader:
        assert reader.assumes_utc() is False
        assert [(lab.time, lab.available) for lab in reader.source.read_range(START - 1, START).labs] == [
            (START, START + HOUR)
        ]


@pytest.mark.parametrize("zone", [None, "Etc/GMT+5"])
def test_a_time_that_a_query_converts_is_in_the_zone_of_the_source(mariadb_west, postgres, zone):
    postgres_url = f"{postgres.url}?options=-cTimeZone%3DAsia/Tokyo"
    for url, cell in (mariadb_west.url, "FROM_UNIXTIME({})"), (postgres_url, "to_timestamp({})::timestamp"):
        query = f"SELECT {cell.format(START // 10**9)} AS time, 1 AS x"
        with open_source({"type": "sql", "url": url, "query": query, "timezone": zone}, ["x"]) as reader:
            assert reader.source.find_last_timestamp(0, START + DAY) == START


def test_postgres_times_with_a_zone_are_right_in_the_hour_that_repeats(postgres):
    timestamps = [BERLIN_CHANGE + index * 20 * MINUTE for index in range(-5, 5)]
    rows = [(pd.Timestamp(timestamp, tz="UTC").isoformat(), 1) for timestamp in timestamps]
    settings = create_table(postgres.url, rows, "time TIMESTAMPTZ, x FLOAT8") | {"timezone": "Europe/Berlin"}
    with open_source(settings, ["x"]) as reader:
        assert (
            get_tag_series(reader.source.read_range(0, timestamps[-1]), "x").index.asi8.tolist() == timestamps
        )


@pytest.mark.parametrize(
    ("good", "expected"),
    [
        ({}, [1, np.nan, np.nan, 0]),
        ({"good": [1]}, [1, np.nan, np.nan, 0]),
        ({"good": [0]}, [np.nan, 1, np.nan, np.nan]),
    ],
)
def test_bit_and_boolean_columns_as_quality_and_value(mariadb_west, postgres, good, expected):
    cells = [(True, True), (True, False), (True, None), (False, True)]
    rows = [(START + index * MINUTE, *row) for index, row in enumerate(cells)]
    for url, kind in (mariadb_west.url, "BIT(1)"), (postgres.url, "BOOLEAN"):
        settings = create_table(url, rows, f"time BIGINT, x {kind}, ok {kind}")
        with open_source(settings | good | {"quality_column": "ok"}, ["x"]) as reader:
            np.testing.assert_array_equal(
                get_tag_series(reader.source.read_range(0, START + DAY), "x"), expected
            )


def test_a_mariadb_bit_field_is_a_number(mariadb_west):
    settings = create_table(mariadb_west.url, [(START, 300, 192)], "time BIGINT, x BIT(16), code BIT(8)")
    with open_source(settings | {"quality_column": "code"}, ["x"]) as reader:
        assert get_tag_series(reader.source.read_range(0, START), "x").tolist() == [300]


def test_one_bad_time_drops_only_its_row(mariadb_west, tmp_path):
    sqlite_url = f"sqlite:///{tmp_path}/plant.db"
    for url, kind, cells in [
        (mariadb_west.url, "DATETIME", ["0000-00-00 00:00:00", "2025-01-15 12:00:00", "9999-12-31 00:00:00"]),
        (sqlite_url, "TEXT", ["n/a", "2025-01-15 25:61", "2025-01-15T13:00:00+01:00", "2025-01-16 00:00"]),
        (sqlite_url, "BIGINT", [0, 17, START // 10**6, START // 10**6 + 10**8, START // 10**6 + 10**9]),
    ]:
        with open_source(
            create_table(url, [(cell, 1) for cell in cells], f"time {kind}, x FLOAT8"), ["x"]
        ) as reader:
            assert get_tag_series(
                reader.source.read_range(START - HOUR, START + HOUR), "x"
            ).index.asi8.tolist() == [START]
    rows = [("2025-01-15 12:00:00", 1, "0000-00-00 00:00:00"), ("2025-01-15 13:00:00", 2, "9999-12-31")]
    settings = create_table(mariadb_west.url, rows, "time DATETIME, y FLOAT8, done DATETIME")
    with open_source(settings | {"available_column": "done"}, targets=["y"]) as reader:
        assert [lab.available for lab in reader.source.read_range(0, START + DAY).labs] == [None, None]


def test_a_refused_login_or_query_is_an_error_in_the_settings(mariadb_west, postgres, monkeypatch):
    monkeypatch.setenv("SQL_PASSWORD", "hunter2")
    user, table = create_unique_name(), create_table(mariadb_west.url, [(START, "x", 1)])
    other_table = create_table(mariadb_west.url, [])["table"]
    execute_statements(
        mariadb_west.url,
        f"CREATE USER {user}@'127.0.0.1' IDENTIFIED BY 'hunter2'",
        f"GRANT SELECT ON {other_table} TO {user}@'127.0.0.1'",
    )
    password = {"password": {"env": "SQL_PASSWORD"}}
    for invalid_settings, message in [
        (password, "refused the login.*Access denied"),
        ({"url": f"{mariadb_west.url}2"}, "refused the login.*Unknown database"),
        ({"url": postgres.url, "username": "nobody"}, "refused the login.*role"),
        ({"url": f"{postgres.url}2"}, "refused the login.*database"),
        (password | {"username": user}, "command denied.*rights"),
        ({"table": None, "query": "SELECT absent"}, "Unknown column"),
    ]:
        with pytest.raises(InputError, match=message) as caught:
            open_source(table | invalid_settings, ["x"])
        assert "hunter2" not in str(caught.value)
    mariadb_west.kill()
    try:
        with pytest.raises(RetryableError, match="Cannot reach"):
            open_source(table, ["x"])
    finally:
        mariadb_west.start()


def test_a_slow_query_times_out_and_the_server_cancels_it(mariadb_west, postgres):
    for url, sleep, sessions in [
        (mariadb_west.url, "SLEEP(600) = 0", "information_schema.processlist WHERE info"),
        (postgres.url, "pg_sleep(600) IS NOT NULL", "pg_stat_activity WHERE state = 'active' AND query"),
    ]:
        table = create_table(url, [(START, 1), (START + 1, 1)], "time BIGINT, x FLOAT8")["table"]
        query = f"SELECT time, CASE WHEN {sleep} THEN x END AS x FROM {table}"
        with (
            pytest.raises(RetryableError, match="timed out"),
            open_source({"type": "sql", "url": url, "query": query, "timeout": "3s"}, ["x"]) as reader,
        ):
            reader.source.read_range(0, START)
        running_query = f"SELECT 1 FROM {sessions} LIKE CONCAT('%', 'CASE', ' WHEN%')"
        wait_until(lambda url=url, running_query=running_query: not execute_statements(url, running_query))


def test_queries_that_hang_in_any_driver_time_out_and_do_not_accumulate(tmp_path):
    settings = create_table(f"sqlite:///{tmp_path}/plant.db?timeout=600", [(START, "x", 1)])
    with open_source(settings | {"timeout": "1s"}, ["x"]) as reader:
        reader.source.read_range(0, START)
        abandoned = client._abandoned_queries[reader.source._client._source_key]
        with closing(sqlite3.connect(tmp_path / "plant.db")) as writer:
            writer.execute("BEGIN EXCLUSIVE")
            for _ in range(client.MAX_ABANDONED_QUERIES + 2):
                with pytest.raises(RetryableError, match="timed out"):
                    reader.source.read_range(0, START)
            assert len(abandoned) == client.MAX_ABANDONED_QUERIES
        wait_until(lambda: all(future.done() for future in abandoned))
        assert get_tag_series(reader.source.read_range(0, START), "x").tolist() == [1]


def test_pyodbc_gets_a_query_timeout():
    connection = SimpleNamespace(timeout=0)
    drivers.configure_session(connection, sa.make_url("mssql+pyodbc://").get_dialect()(), "UTC", 30)
    assert connection.timeout == 30


def test_the_ignition_example_of_the_manual(url):
    manual = (Path(__file__).parents[2] / "docs" / "sql.md").read_text("utf-8")
    query = re.search(r'query = """(.*?)"""', manual, re.DOTALL)[1]
    execute_statements(
        url,
        "CREATE TABLE sqlth_te (id INT, tagpath VARCHAR(255))",
        "INSERT INTO sqlth_te VALUES (1, 'column/ti-101'), (2, 'column/pump'), (3, 'column/ti-101')",
        "CREATE TABLE sqlth_1_data (tagid INT, intvalue BIGINT, floatvalue FLOAT8, "
        "dataintegrity INT, t_stamp BIGINT)",
    )
    timestamp = START // 10**6
    rows = [(1, None, 80.5, 192, timestamp), (2, 1, None, 192, timestamp), (3, None, 81.5, 0, timestamp + 1)]
    insert_rows({"url": url, "table": "sqlth_1_data"}, rows)
    settings = {"type": "sql", "url": url, "query": query, "time_column": "t_stamp", "tag_column": "tagpath"}
    with open_source(
        settings | {"quality_column": "dataintegrity"}, ["Column/TI-101", "Column/Pump"]
    ) as reader:
        assert reader.check_connection() == []
        poll_result = reader.poll(b"", START - 1)
    np.testing.assert_array_equal(get_tag_series(poll_result, "Column/TI-101"), [80.5, np.nan])
    assert get_tag_series(poll_result, "Column/Pump").tolist() == [1]
