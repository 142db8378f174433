"""Behaviour that all historians share: held values, late readings, time ranges and time zones."""

import time
from threading import Event

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
from support.harnesses import InfluxHarness, SqlHarness, list_samples
from support.plants import create_lab_table
from support.readers import get_tag_series, open_source
from support.servers import HttpReceiver, wait_until
from support.sites import TAGS, make_live_data

from softsense import load
from softsense.config import read_config
from softsense.connectors.historians.history import read_historian
from softsense.errors import InputError, RetryableError
from softsense.monitor.grid import Grid, fit_grid
from softsense.monitor.grid.aligner import align_readings
from softsense.utils.durations import DAY, MINUTE


@pytest.fixture(params=["influxdb", "influxdb narrow", "sql", "sql narrow"])
def historian(request):
    kind, _, narrow = request.param.partition(" ")
    if kind == "sql":
        return SqlHarness(request.getfixturevalue("postgres"), narrow)
    return InfluxHarness(request.getfixturevalue("influx"), narrow)


def test_a_historian_returns_the_value_of_a_tag_that_last_changed_days_ago(historian):
    readings = make_live_data(5)[0]
    old_row = readings[:1].set_axis(readings.index[:1] - pd.Timedelta(days=9))
    historian.write(old_row)
    historian.write(readings.assign(**{TAGS[0]: None}).astype(object))
    with open_source(historian.settings, TAGS) as reader:
        assert get_tag_series(reader.poll(b"", readings.index[0].value - 1), TAGS[0]).index.equals(
            old_row.index
        )


def test_a_reading_that_reaches_a_historian_late_is_returned_once(historian):
    readings = make_live_data(8)[0]
    timestamps, late = (
        readings.index.asi8.tolist(),
        readings[2:4][TAGS[:1]].reindex(columns=TAGS).astype(object),
    )
    readings = readings.astype(object)
    readings.iloc[2:, 0] = None
    with open_source(historian.settings, TAGS) as reader:
        historian.write(readings[:5])
        cursor = reader.poll(b"", timestamps[0] - 1).cursor
        historian.write(late.where(late.notna(), None))
        for row, expected in (5, [(TAGS[0], timestamps[2]), (TAGS[0], timestamps[3])]), (6, []), (7, []):
            historian.write(readings[row : row + 1])
            samples = [
                sample
                for frame in reader.poll(cursor, timestamps[row - 1]).readings.frames
                for sample in list_samples(frame)
            ]
            assert [
                (tag, timestamp.value) for tag, timestamp, _ in samples if timestamp.value < timestamps[row]
            ] == expected


def test_a_tag_that_always_lags_in_a_historian_is_held_and_counted(site, influx):
    harness, readings = InfluxHarness(influx), make_live_data(10)[0]
    harness.write(readings[:1])
    site.write_config(readings=harness.settings, start=readings.index[0], wait="0s")
    with site.run_in_thread() as daemon:
        for row in range(1, 10):
            harness.write(readings[row : row + 1][TAGS[1:]])
            site.wait_for_rows(row + 1)
            harness.write(readings[row : row + 1][TAGS[:1]])
    with site.open_reader() as store_reader:
        stored_values = np.vstack([rows.values for _, rows in store_reader.iter_inputs("column", 0)])
    np.testing.assert_array_equal(stored_values[1:, 0], readings[TAGS[0]][:-1])
    # The last late value races the shutdown. With no wait, a poll in mid-write may add other tags.
    assert 8 <= daemon.health.monitors["column"].counts["late"] < 8 + 2 * len(TAGS)


def test_a_boolean_maps_to_the_true_and_false_levels_of_the_model(influx):
    harness, start = InfluxHarness(influx), time.time_ns() // MINUTE * MINUTE - DAY
    influx.write(
        harness.database,
        [f"readings open={index > 0},x={index} {start + index * MINUTE}" for index in range(2)],
    )
    grid = Grid(MINUTE, 0, ["open", "x"], {"open": ["TRUE", "FALSE"]})
    with open_source(harness.settings, grid.tags, levels=grid.levels) as reader:
        assert align_readings(grid, reader.poll(b"", start - 1).readings).values.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("kind", ["text", "float"])
def test_a_configured_missing_value_is_bad(postgres, kind):
    query = f"""SELECT now() - n * interval '1 h' AS time, now() AS done, x::{kind}
                FROM (VALUES (2, -9999), (1, 5)) AS v (n, x)"""
    settings, after = (
        {"type": "sql", "url": postgres.url, "query": query, "missing": [-9999]},
        time.time_ns() - DAY,
    )
    with open_source(settings, ["x"]) as reader:
        assert get_tag_series(reader.poll(b"", after), "x").isna().tolist() == [True, False]
    with open_source(settings | {"available_column": "done"}, targets=["x"]) as reader:
        assert [
            lab.value for lab in reader.map_poll_result(reader.source.read_range(after, after + DAY), {}).labs
        ] == [None, 5]


def test_history_from_text_columns_with_a_state_that_changed_before_the_span(site, postgres):
    query = """SELECT timestamptz '1990-01-01 00:00Z' + n * interval '1 min' AS time, tag::char(9), value
               FROM (VALUES (0, 'pump', 'RUN'), (0, 'dead', '7'), (10, 'x', '1.5'), (11, 'x', 'Bad Input'),
                            (12, 'x', '2'), (12, 'pump', 'STOP')) AS v (n, tag, value) -- as PI has them"""
    site.write_config(readings={"type": "sql", "url": postgres.url, "query": query, "tag_column": "tag"})
    monitor, start = read_config(site.config).get_monitor(None), pd.Timestamp("1990-01-01 00:10").value
    assert fit_grid(read_historian(monitor, start, start + DAY).runs).levels == {"pump": ["STOP"]}
    grid = Grid(MINUTE, 0, ["x", "pump", "dead"], {"pump": ["RUN", "STOP"]}, max_hold_on_change={"pump": DAY})
    rows = align_readings(grid, read_historian(monitor, start, start + DAY, schema=grid).runs[0])
    np.testing.assert_array_equal(rows.values.T, [[1.5, np.nan, 2], [0, 0, 1], [np.nan] * 3])


def test_check_finds_settings_that_match_the_names_but_select_no_values(influx, postgres, tmp_path):
    narrow, table = InfluxHarness(influx, True), SqlHarness(postgres, True)
    for harness in narrow, table:
        harness.write(make_live_data(2)[0])
    for harness, invalid_settings, cause in [
        (narrow, {"field": "val"}, "`field`"),
        (narrow, {"where": {"unit": "b"}}, "`where`"),
        (narrow, {"measurement": "r"}, "no measurement 'r'"),
        (narrow, {"ca": "none.pem"}, "none.pem does not exist"),
        (table, {"value_column": "val"}, "no column 'val'"),
        (table, {"quality_column": "tag"}, "every tag is bad"),
        (table, {"time_column": "tag"}, "not a timestamp"),
        (table, {"url": f"sqlite:///{tmp_path}/None.db"}, "None.db does not exist"),
    ]:
        with (
            pytest.raises(InputError, match=cause),
            open_source(harness.settings | invalid_settings, TAGS) as reader,
        ):
            reader.check_connection()


def test_train_and_replay_can_read_a_span_of_a_historian(site, historian):
    readings, quality = make_live_data(300)
    historian.write(readings)
    site.append_csv(create_lab_table(quality), "labs.csv")
    site.write_config(readings=historian.settings, labs={"type": "file", "path": "labs.csv"})
    monitor, grid = read_config(site.config).get_monitor(None), load(site.model).grid
    for schema, targets in (None, []), (grid, ["purity"]):
        history = read_historian(
            monitor, readings.index[100].value, readings.index[199].value, targets, schema
        )
        np.testing.assert_array_equal(align_readings(grid, history.runs[0]).values, readings[100:200])
        assert (history.row_count, [lab.value for lab in history.labs]) == (100, quality[100:200:20].tolist())
    with pytest.raises(InputError, match="no readings from"):
        read_historian(monitor, 0, DAY)


def test_catching_up_crosses_a_long_gap_and_a_dead_tag_in_slices(site, influx):
    harness, readings = InfluxHarness(influx), make_live_data(400)[0]
    readings.index = readings.index[:200].shift(-5, "D").append(readings.index[200:])
    harness.write(readings[:100])
    harness.write(readings[100:].drop(columns=TAGS[0]))
    site.write_config(
        readings=harness.settings, start=readings.index[0] - pd.Timedelta(days=20), wait="200ms"
    )
    with site.run_in_thread():
        site.wait_for_rows(400 + 5 * 1440)
    readings.iloc[100:, 0] = np.nan
    site.assert_as_replayed(readings)


def test_a_historian_that_hangs_times_out():
    release = Event()
    with HttpReceiver(lambda *_: (release.wait(60), (200, {}, b""))[1]) as server:
        settings = {"type": "influxdb", "url": server.url, "database": "plant", "measurement": "r"}
        with (
            open_source(settings | {"timeout": "200ms"}, ["x"]) as reader,
            pytest.raises(RetryableError, match="timed out"),
        ):
            reader.check_connection()
        release.set()


def test_lab_results_from_a_historian_beside_readings_from_a_file(site, postgres):
    harness, (readings, quality) = SqlHarness(postgres, True), make_live_data(200)
    harness.write(quality[::20].to_frame())
    site.append_csv(readings)
    site.write_config(labs=harness.settings)
    site.run_until_idle()
    site.assert_as_replayed(readings, quality[::20].to_frame())


def test_a_model_is_trained_from_a_historian_and_replayed_on_it(site, influx, command):
    harness, (readings, quality) = InfluxHarness(influx), make_live_data(700)
    harness.write(readings.assign(purity=quality[::10]).ffill())
    site.write_config(readings=harness.settings, model="new.model")
    first, middle, last = (readings.index[row].isoformat() for row in (0, 599, -1))
    model, output_path = site.directory / "new.model", site.directory / "out.csv"
    code, output = command(
        "train", site.config, "-o", model, "--target", "purity", "--from", first, "--to", middle
    )
    assert code == 0, output
    assert (sorted(load(model).grid.tags), load(model).targets) == (sorted(TAGS), ["purity"])
    assert command("replay", model, site.config, "-o", output_path, "--from", middle, "--to", last)[0] == 0
    assert len(pd.read_csv(output_path)) == 101


def test_a_poll_that_hangs_still_ends_in_an_alarm(site):
    release = Event()
    with HttpReceiver(lambda *_: (200, {}, b"{}")) as server:
        settings = {"type": "influxdb", "url": server.url, "database": "plant", "measurement": "r"}
        site.write_config(readings=settings | {"timeout": "1h"}, silence="1s")
        with site.run_in_thread() as daemon:
            server.handle_request = lambda *_: (release.wait(120), (200, {}, b"{}"))[1]
            wait_until(lambda: daemon.health.error_messages == ["monitor column: no new readings"])
            release.set()
    assert site.list_events(kind="data", change="raised")


@pytest.mark.parametrize("kind", ["file", "sql"])
def test_local_lab_times_beside_zoned_readings_need_their_zone(site, postgres, command, kind):
    harness, (readings, quality) = SqlHarness(postgres, True), make_live_data(100)
    harness.write(readings)
    labs = quality[::20].to_frame()
    local, settings = labs.tz_convert("Asia/Tokyo").tz_localize(None), {"type": "file", "path": "labs.csv"}
    local.to_csv(site.directory / "labs.csv")
    if kind == "sql":
        (table := SqlHarness(postgres, True, time_type=sa.DateTime)).write(local.shift(-1, "D"))
        table.write(local)
        settings = table.settings
    site.write_config(
        readings=harness.settings, labs=settings, start=readings.index[0] - pd.Timedelta(days=2)
    )
    assert "Set `timezone` on the labs source" in command("check", site.config)[1]
    with pytest.raises(InputError, match="timezone"):
        read_historian(read_config(site.config).get_monitor(None), 0, readings.index[-1].value)
    assert "timezone" in command("run", site.config, "--until-idle")[0]
    site.write_config(readings=harness.settings, labs=settings | {"timezone": "Asia/Tokyo"})
    site.run_until_idle()
    with site.open_reader() as store_reader:
        assert [lab.time for lab in store_reader.get_lab_results("column").values()][
            -5:
        ] == labs.index.asi8.tolist()


@pytest.mark.parametrize("every", [1, 15])
@pytest.mark.parametrize("extra_settings", [{}, {"quality_column": "quality"}])
def test_a_lab_result_that_a_historian_repeats_counts_once(site, postgres, every, extra_settings):
    harness, (readings, quality) = SqlHarness(postgres, True), make_live_data(1200)
    harness.write(quality[::120].reindex(quality.index[::every], method="ffill").to_frame())
    query = f"SELECT *, 192 AS quality FROM {harness.table.name}"
    labs = {"type": "sql", "url": postgres.url, "query": query, "tag_column": "tag"} | extra_settings
    (readings_harness := SqlHarness(postgres)).write(readings)
    site.write_config(readings=readings_harness.settings, labs=labs)
    start, end, expected = readings.index[130].value, readings.index[-1].value, quality[240::120].tolist()
    training_labs = read_historian(read_config(site.config).get_monitor(None), start, end).labs
    with open_source(labs, targets=["purity"]) as reader:
        assert [lab.value for lab in reader.poll(b"", start).labs] == expected
    assert [lab.value for lab in training_labs] == expected


def test_lab_results_that_a_historian_interpolates_are_rejected(site, influx):
    harness, (readings, quality) = InfluxHarness(influx), make_live_data(600)
    harness.write(readings.assign(purity=quality[::30]).interpolate())
    site.write_config(readings=harness.settings)
    start, end = readings.index[0].value, readings.index[-1].value
    with pytest.raises(InputError, match="straight lines"):
        read_historian(read_config(site.config).get_monitor(None), start, end, ["purity"])
    for tags in TAGS, []:
        with (
            open_source(harness.settings, tags, ["purity"]) as reader,
            pytest.raises(InputError, match="straight"),
        ):
            reader.poll(b"", start)


def test_a_result_that_is_entered_days_late_is_found_within_ten_polls(influx):
    harness, labs = InfluxHarness(influx), make_live_data(1)[1].to_frame()
    harness.write(labs)
    with open_source(harness.settings, targets=["purity"]) as reader:
        cursor = reader.poll(b"", 0).cursor
        harness.write(labs.shift(-13, "D"))
        assert sorted(len(reader.poll(cursor, 0).labs) for _ in range(10)) == [1] * 9 + [2]


def test_check_finds_a_tag_that_is_stale_while_the_others_are_current(site, historian, command):
    readings = make_live_data(200)[0]
    historian.write(readings[:100])
    historian.write(readings[100:].assign(**{TAGS[0]: None}).astype(object))
    site.write_config(readings=historian.settings)
    assert f"The last value of '{TAGS[0]}'" in command("check", site.config)[1]
