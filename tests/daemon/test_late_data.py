"""Late changes of held values, backfill into gaps, and timestamps in the future."""

import json
import time

import numpy as np
import pandas as pd
import pytest
from support.harnesses import InfluxHarness, PushHarness, SqlHarness
from support.plants import create_lab_table, train_model
from support.readers import get_tag_series, open_source
from support.servers import HttpReceiver, wait_until
from support.sites import TAGS, DaemonFixture, make_live_data

from softsense import Monitor, load
from softsense.connectors.historians import late_data
from softsense.daemon.ingest import gaps
from softsense.monitor.persistence import save
from softsense.utils.durations import DAY, MINUTE

OUTAGE = slice(100, 220)
HELD_STEPS = 2  # at the start of an outage, scored with the last values


@pytest.fixture(params=["influxdb", "sql narrow"])
def historian(request):
    if request.param == "influxdb":
        return InfluxHarness(request.getfixturevalue("influx"))
    return SqlHarness(request.getfixturevalue("postgres"), narrow=True)


def drop_rows(readings, rows):
    return readings.drop(readings.index[rows])


def assert_scored(site, readings, rows):
    """Assert that `rows` have the results of a replay in which no reading was late."""
    expected = Monitor(load(site.model)).run(readings).loc[readings.index[rows]]
    stored = site.read_results().loc[expected.index]
    assert stored["status"].tolist() == expected["status"].tolist()
    np.testing.assert_allclose(stored[["t2", "spe"]], expected[["t2", "spe"]], rtol=0.2, atol=0.2)
    with site.open_reader() as reader:
        blocks = reader.iter_inputs("column", expected.index[0].value, expected.index[-1].value)
        np.testing.assert_array_equal(np.vstack([block.values for _, block in blocks]), readings[rows])


def test_backfill_in_a_historian_is_scored_and_its_alarms_are_delivered_as_stale(site, historian, influx):
    readings, output = make_live_data(225, ending="0min", fault=slice(150, 215))[0], InfluxHarness(influx)
    historian.write(drop_rows(readings, OUTAGE))
    with HttpReceiver() as receiver:
        outputs = [{"type": "webhook", "url": receiver.url}, output.output]
        site.write_config(outputs, readings=historian.settings, start=readings.index[0])
        site.run_until_idle()
        before = site.read_results()
        assert (before["status"][OUTAGE][HELD_STEPS:] == "unknown").all()
        historian.write(readings[OUTAGE])
        site.run_until_idle()
        site.run_until_idle()
    assert_scored(site, readings, slice(OUTAGE.start + HELD_STEPS, OUTAGE.stop))
    was_scored = before["status"] != "unknown"
    assert site.read_results()[was_scored].to_csv() == before[was_scored].to_csv()
    assert [row["status"] for row in output.read_rows()] == site.read_results()["status"].tolist()
    [backfill_event] = site.list_events(change="backfilled")
    assert "118 unknown rows" in backfill_event.message
    delivered = [event for event in map(json.loads, receiver.accepted_bodies) if event["kind"] == "sensor"]
    assert {"raised", "cleared"} <= {event["change"] for event in delivered}
    assert all(event["stale"] and event["tag"] == TAGS[2] for event in delivered)
    with site.open_reader() as reader:
        assert not [alarm for alarm in reader.list_alarms("column") if alarm.kind == "sensor"]


def test_a_running_daemon_finds_a_weekend_of_backfill(site, historian):
    readings, weekend = make_live_data(3800)[0], slice(100, 3700)
    historian.write(drop_rows(readings[:3750], weekend))
    site.write_config(readings=historian.settings, start=readings.index[0], wait="100ms")
    with site.run_in_thread() as daemon:
        site.wait_for_rows(3750)
        historian.write(readings[weekend])
        historian.write(readings[3750:])
        wait_until(
            lambda: len(stored := site.read_results()) == 3800 and "unknown" not in set(stored["status"])
        )
    assert daemon.health.monitors["column"].counts["backfilled"] >= 3600 * len(TAGS)


@pytest.mark.parametrize("order", ["in time", "newest first", "tag by tag"])
def test_pushed_backfill_is_scored_once_all_its_pieces_are_there(site, order):
    readings, harness = make_live_data(300, fault=slice(150, 200))[0], PushHarness(site)
    site.write_config(readings=harness.settings, top={"web": {"listen": "127.0.0.1:0"}})
    pieces = [readings[start : start + 30] for start in range(OUTAGE.start, OUTAGE.stop, 30)]
    pieces = {"newest first": pieces[::-1], "tag by tag": [readings[OUTAGE][[tag]] for tag in TAGS]}.get(
        order, pieces
    )
    with site.run_in_thread():
        harness.write(drop_rows(readings, OUTAGE))
        responses = [harness.write(piece) for piece in pieces[:2]]
    with site.run_in_thread():  # a restart in mid-backfill
        responses += [harness.write(piece) for piece in pieces[2:]]
    assert sum(response["backfilled"] for response in responses) == readings[OUTAGE].size
    assert not any(response.get("late") for response in responses)
    assert_scored(site, readings, slice(OUTAGE.start + HELD_STEPS, OUTAGE.stop))
    assert (
        len(site.list_events(change="backfilled"))
        == len(site.list_events(kind="sensor", change="raised"))
        == 1
    )


def test_backfill_in_parts_leaves_the_live_engine_as_it_was(site, monkeypatch):
    monkeypatch.setattr(gaps, "GRACE_PERIOD", 50 * MINUTE)
    readings, quality = make_live_data(400)
    site.append_csv(create_lab_table(quality), "labs.csv")
    site.write_config(labs={"type": "file", "path": "labs.csv"})
    for part in readings[:100], readings[220:300], readings[100:150], readings[150:220], readings[300:]:
        site.append_csv(part)
        site.run_until_idle()
    assert_scored(site, readings, slice(OUTAGE.start + HELD_STEPS, OUTAGE.stop))
    undisturbed = Monitor(load(site.model)).run(drop_rows(readings, OUTAGE), create_lab_table(quality))
    for name in "spe", "purity_pred":
        np.testing.assert_allclose(site.read_results()[name][220:], undisturbed[name][220:], rtol=1e-7)
    with site.open_reader() as reader:
        for table in "gaps", "gap_snapshots", "gap_samples":
            assert reader._fetch_all(f"SELECT * FROM {table}") == []


def test_backfill_fills_the_steps_that_a_very_long_gap_left_out(site):
    readings = make_live_data(300)[0]
    readings.index = readings.index[:100].shift(-40, "D").append(readings.index[100:])
    for part in drop_rows(readings, OUTAGE), readings[OUTAGE]:
        site.append_csv(part)
        site.run_until_idle()
    assert site.read_results().index.is_monotonic_increasing
    assert_scored(site, readings, OUTAGE)


def test_what_arrives_beyond_the_horizon_is_counted_and_changes_nothing(site, monkeypatch):
    monkeypatch.setattr(gaps, "HORIZON", 50 * MINUTE)
    readings, harness = make_live_data(300)[0], PushHarness(site)
    site.write_config(readings=harness.settings, top={"web": {"listen": "127.0.0.1:0"}})
    with site.run_in_thread():
        assert harness.write(drop_rows(readings, OUTAGE))["expired"] == 120 - HELD_STEPS
        before = site.read_results()
        assert harness.write(readings[OUTAGE])["late"] == readings[OUTAGE].size
    pd.testing.assert_frame_equal(site.read_results(), before)


@pytest.mark.parametrize("restart", [False, True])
def test_a_late_start_of_the_pump_ends_the_off_state(site, historian, pump_model_file, restart):
    readings = make_live_data(400)[0]
    pump = pd.Series(1.0, readings.index, name=TAGS[0]).to_frame()
    analogue = readings.assign(**{TAGS[0]: np.nan})
    site.write_config(readings=historian.settings, model=pump_model_file, start=readings.index[0], wait="0s")
    historian.write(analogue[:150])
    historian.write(pd.concat([pump[:1], 0 * pump[60:61]]))
    with site.run_in_thread():
        site.wait_for_rows(150)
        if not restart:
            historian.write(pump[100:101])
            historian.write(analogue[150:160])
            site.wait_for_rows(160)
    if restart:
        historian.write(pump[100:101])
    historian.write(analogue[150 if restart else 160 :])
    site.run_until_idle()
    statuses = site.read_results()["status"]
    assert set(statuses[60:150]) == {"off"}  # no stored row changes
    assert set(statuses[200:]) <= {"normal", "abnormal"}


@pytest.mark.parametrize("age_days", [0.5, 3, 20, 100])
def test_a_change_of_a_held_value_is_found_however_late_it_arrives(historian, age_days, monkeypatch):
    monkeypatch.setattr(late_data, "BURST_SECONDS", 1e9)
    row, now = make_live_data(1)[0], time.time_ns() // MINUTE * MINUTE - 100 * MINUTE

    def write_sample(timestamp, value):
        historian.write(row.assign(**{TAGS[0]: value}).set_axis([pd.Timestamp(timestamp, tz="UTC")]))

    write_sample(now - 101 * DAY, 1.0)
    with open_source(historian.settings, TAGS[:1]) as source:
        cursor = source.poll(b"", now - 101 * DAY + MINUTE).cursor
        source.poll(cursor, now)
        write_sample(now - int(age_days * DAY), 2.0)
        poll_results = [
            source.poll(cursor, now + minute * MINUTE) for minute in range(1, 3 + int(age_days > 4) * 50)
        ]
    assert [
        get_tag_series(poll_result, TAGS[0]).tolist()
        for poll_result in poll_results
        if poll_result.readings.frames
    ] == [[2.0]]


def test_searches_of_a_slow_historian_are_limited_to_their_duty_cycle(monkeypatch):
    clock, queries = [0.0], []

    class SlowHistorian:
        def read_last_values(self, tags, start, end):
            clock[0] += 5
            queries.append(end - start)
            return late_data.Readings([])

    monkeypatch.setattr(late_data.time, "monotonic", lambda: clock[0])
    rescanner = late_data.Rescanner(SlowHistorian(), late_data.SourceRequest("", ["a"], [], MINUTE), DAY)
    for minute in range(1000):
        clock[0] += 60
        rescanner.find_held_values(minute * MINUTE, [])
    assert 0.5 * late_data.DUTY_CYCLE < 5 * len(queries) / clock[0] < 1.1 * late_data.DUTY_CYCLE
    assert max(queries[1:]) <= late_data.MAX_QUERY_SPAN


@pytest.mark.parametrize("days_ahead", [0.2, 3650])
def test_a_mistyped_row_blocks_no_lab_results_among_the_readings(site, days_ahead):
    (readings, quality), harness = make_live_data(200, ending="24h"), PushHarness(site)
    readings["purity"] = quality[::20].reindex(quality.index).ffill()
    site.write_config(readings=harness.settings, top={"web": {"listen": "127.0.0.1:0"}})
    with site.run_in_thread():
        assert harness.write(readings[:100])["labs"] == 5
        harness.write(readings[99:100].shift(freq=pd.Timedelta(days=days_ahead)))
    with site.run_in_thread():
        assert harness.write(readings[100:])["labs"] == 5
    assert len(site.read_results()) == 200


def test_a_lab_result_entered_before_its_nominal_time_is_kept_and_a_later_one_is_counted(site):
    site.append_csv(make_live_data(10, ending="0min")[0])
    times = pd.Timestamp.now("UTC").floor("min") + pd.to_timedelta(["10min", "3h"])
    site.append_csv(pd.DataFrame({"purity": [95.1, 95.2]}, pd.Index(times, name="time")), "labs.csv")
    site.write_config(labs={"type": "file", "path": "labs.csv"})
    site.run_until_idle()
    with site.open_reader() as reader:
        assert [(lab.value, lab.available) for lab in reader.get_lab_results("column").values()] == [
            (95.1, times[0].value)
        ]
        assert reader.get_health().monitors["column"].counts["future"] == 1


@pytest.fixture(scope="module")
def pump_model_file(tmp_path_factory):
    history, path = make_live_data(1200)[0], tmp_path_factory.mktemp("pump") / "pump.model"
    history[TAGS[0]] = (np.arange(1200) // 100 != 5).astype(float)
    save(train_model(history, running=f"{TAGS[0]} > 0.5"), path)
    return path


@pytest.mark.parametrize("order", ["in time", "newest first", "tag by tag", "state last"])
def test_pieces_that_are_scored_one_by_one_end_as_a_whole_backfill_does(tmp_path, pump_model_file, order):
    readings, outage = make_live_data(450, fault=slice(330, 380))[0], slice(100, 400)
    readings[TAGS[0]] = pd.Series([1.0, 0.0, 1.0], readings.index[[0, 150, 250]])
    late = readings[outage]
    pieces = {
        "in time": [late[:120], late[120:250], late[250:]],
        "newest first": [late[250:], late[120:250], late[:120]],
        "tag by tag": [late[[*TAGS[:2], *TAGS[3:5]]], late[[TAGS[2], TAGS[5]]]],
        "state last": [late[TAGS[1:]], late[TAGS[:1]]],
    }[order]
    for name in "whole", "pieces":
        (tmp_path / name).mkdir()
    sites = [DaemonFixture(tmp_path / name, pump_model_file) for name in ("whole", "pieces")]
    for site, parts in zip(sites, ([late], pieces), strict=True):
        site.write_config(readings={"type": "push"}, wait="0s", top={"web": {"listen": "127.0.0.1:0"}})
        with site.run_in_thread():
            for part in drop_rows(readings, outage), *parts:
                PushHarness(site).write(part.dropna(how="all"))
    assert sites[1].read_results().to_csv() == sites[0].read_results().to_csv()
    assert set(sites[1].read_results()["status"][150:280]) == {"off"}
    with sites[0].open_reader() as expected, sites[1].open_reader() as actual:
        alarms = [
            [
                (alarm.kind, alarm.tag, alarm.raised, alarm.cleared)
                for alarm in reader.list_alarms("column", only_active=False)
            ]
            for reader in (expected, actual)
        ]
    assert alarms[0] == alarms[1]
    assert ("sensor", TAGS[2]) in [alarm[:2] for alarm in alarms[0]]


def test_a_stop_in_an_unfinished_backfill_does_not_switch_the_live_monitor_off(site, pump_model_file):
    readings, harness = make_live_data(500)[0], PushHarness(site)
    readings[TAGS[0]] = pd.Series([1.0, 0.0, 1.0], readings.index[[0, 150, 250]])
    site.write_config(
        readings=harness.settings, model=pump_model_file, top={"web": {"listen": "127.0.0.1:0"}}
    )
    readings.iloc[[420, 450, 499], 0] = np.nan, np.nan, 1.0  # the last sample closes the steps
    with site.run_in_thread():
        for rows in (
            slice(100),
            slice(400, 420),
            slice(100, 200),
            slice(420, 450),
            slice(200, 400),
            slice(450, 500),
        ):
            harness.write(readings[rows])
    assert "off" not in set(site.read_results()["status"][400:])


def test_a_candidate_is_compared_on_the_backfilled_rows_too(site, other_model, command):
    readings = make_live_data(300, fault=slice(150, 200))[0]
    site.append_csv(drop_rows(readings, OUTAGE))
    site.run_until_idle()
    assert command("propose", site.config, "column", other_model)[0] == 0
    site.append_csv(readings[OUTAGE])
    site.run_until_idle()
    assert site.read_results("column/candidate")["status"][160:200].eq("abnormal").all()


def test_backfill_of_a_few_tags_is_counted_and_changes_no_scored_row(site, historian):
    readings = make_live_data(320)[0]
    partial = readings.copy()
    partial.iloc[OUTAGE, 0] = np.nan
    historian.write(partial[:300].astype(object).where(partial.notna(), None))
    site.write_config(readings=historian.settings, start=readings.index[0], wait="0s")
    with site.run_in_thread() as daemon:
        site.wait_for_rows(300)
        before = site.read_results()
        historian.write(
            readings[OUTAGE][TAGS[:1]].reindex(columns=TAGS).astype(object).replace({np.nan: None})
        )
        historian.write(readings[300:])
        wait_until(lambda: daemon.health.monitors["column"].counts.get("late") == 120)
    assert site.read_results()[:300].to_csv() == before.to_csv()


@pytest.mark.parametrize("days_ahead", [1, 5])
def test_a_mistyped_row_in_a_historian_that_lags_moves_nothing(site, historian, days_ahead):
    readings = make_live_data(200, ending="240h")[0]
    historian.write(pd.concat([readings[:100], readings[:1].shift(days_ahead, "D")]))
    site.write_config(readings=historian.settings, start=readings.index[0])
    site.run_until_idle()
    historian.write(readings[100:])
    site.run_until_idle()
    site.assert_as_replayed(readings)
