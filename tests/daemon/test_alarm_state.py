"""The store holds the alarm manager's state, every reader shows it, and user actions use the clock."""

import sqlite3
import time
from contextlib import closing
from importlib.resources import files

import pytest
from support.browsers import ApiClient
from support.servers import wait_until
from support.sites import TAGS, DaemonFixture, make_live_data, train_model_file

from softsense.config import read_config
from softsense.connectors.base import PollResult
from softsense.daemon.cluster.tasks import score_shard
from softsense.daemon.deployment.promotion import get_shadow_name
from softsense.daemon.ingest.pipeline import ReceivedPoll
from softsense.daemon.ingest.runner import MonitorRunner
from softsense.daemon.store import migrations
from softsense.daemon.store.reader import StoreReader
from softsense.daemon.store.records import ModelChange, UserRequest
from softsense.daemon.store.writer import StoreWriter
from softsense.records import Action, Event
from softsense.tables.frames import convert_readings_frame
from softsense.utils.durations import HOUR, SECOND

WEB = {"web": {"listen": "127.0.0.1:0"}}


@pytest.fixture
def site(tmp_path, other_model):
    """Its model has no target, so no alarm on overdue lab results joins the one under test."""
    return DaemonFixture(tmp_path, other_model)


@pytest.fixture
def store(site):
    with StoreWriter(read_config(site.config).store) as store:
        yield store


def open_runner(site, store):
    runner = MonitorRunner(read_config(site.config).monitors[0], store)
    runner.open_from_config()
    return runner


def create_poll(readings):
    return ReceivedPoll(PollResult(convert_readings_frame(readings)))


def run_action(runner, verb, alarm_id, duration=0):
    request = UserRequest("column", "anna", Action(verb, "anna", alarm_id, duration))
    assert runner.execute_request(request) == ""
    return request.time


def list_states(reader, monitor="column"):
    return [alarm.state for alarm in reader.list_alarms(monitor, only_active=False)]


def test_the_cli_the_api_and_the_metrics_show_one_state(site, command):
    site.write_config(top=WEB, silence="1d")
    readings = make_live_data(300, fault=slice(100, 200))[0]
    site.append_csv(readings[:150])
    with site.run_in_thread():
        api = ApiClient(site.url)
        alarm_id = api.get()["alarms"][0]["id"]

        def assert_state(expected, expected_count):
            (line,) = command("alarms", site.config, "--all")[1].splitlines()
            detail = api.get(f"alarms/{alarm_id}")
            assert line.split("  ")[5] == detail["state"] == expected
            assert [alarm["state"] for alarm in api.get()["alarms"]] == [expected] * (expected != "normal")
            assert bool(detail["shelved"]) == bool(detail["shelved_until"]) == (expected == "shelved")
            gauge = f'softsense_alarms{{monitor="column",priority="{detail["priority"]}"}} {expected_count}'
            assert gauge in api.get("/metrics").data.decode()

        for verb, expected, expected_count in [
            ("acknowledge", "acknowledged", 1),
            ("shelve", "shelved", 0),
            ("unshelve", "unacknowledged", 1),
        ]:
            api.post("actions", verb=verb, alarm=alarm_id, duration="1h")
            assert_state(expected, expected_count)
        assert api.get(f"alarms/{alarm_id}")["acknowledged"] is None
        site.append_csv(readings[150:])
        site.wait_for_rows(300)
        assert_state("returned", 0)
        api.post("actions", verb="acknowledge", alarm=alarm_id)
        assert_state("normal", 0)


def test_a_failed_monitor_shows_the_states_that_its_alarms_had(site, command):
    site.append_csv(make_live_data(150, fault=slice(100, None))[0])
    site.run_until_idle()
    alarm_id = site.list_events(change="raised")[0].id
    for verb in "acknowledge", "shelve", "unshelve":
        assert command(verb, site.config, "column", alarm_id)[0] == 0
    site.write_config(model="absent.model", top=WEB)
    with site.run_in_thread():
        api = ApiClient(site.url)
        failure_id = wait_until(lambda: site.list_events(kind="model", priority="high"))[0].id
        api.post("actions", verb="acknowledge", alarm=failure_id)
        states = {alarm["id"]: alarm["state"] for alarm in api.get()["alarms"]}
    assert states == {alarm_id: "unacknowledged", failure_id: "acknowledged"}


def test_shelving_ends_by_the_clock_while_no_rows_arrive(site):
    site.write_config(silence="1d")
    site.append_csv(make_live_data(150, ending="2h", fault=slice(100, None))[0])
    with site.run_in_thread() as daemon:
        (raised,) = site.list_events(change="raised")
        request = UserRequest("column", "anna", Action("shelve", "anna", raised.id, SECOND))
        assert daemon.submit_request(request).result() == ""
        wait_until(lambda: site.list_events(change="unshelved"))
    site.run_until_idle()
    assert [(event.change, event.time) for event in site.list_events(id=raised.id)[1:]] == [
        ("shelved", request.time),
        ("unshelved", request.time + SECOND),
    ]


def test_shelving_survives_a_backlog_and_ends_once_across_restarts(site, store, monkeypatch):
    readings, runner = make_live_data(600, fault=slice(100, None))[0], open_runner(site, store)
    runner.process_poll(create_poll(readings[:150]), runner.generation)
    (alarm,) = store.list_alarms("column")
    shelved_until = run_action(runner, "shelve", alarm.id, HOUR) + HOUR
    runner.process_poll(create_poll(readings[150:]), runner.generation)
    assert open_runner(site, store).alarms == runner.alarms
    assert (list_states(store), store.list_alarms("column")[0].shelved_until) == (["shelved"], shelved_until)
    monkeypatch.setattr(time, "time_ns", lambda: shelved_until + HOUR)
    for _ in range(2):
        open_runner(site, store)
    assert list_states(store) == ["unacknowledged"]
    assert [event.time for event in site.list_events(change="unshelved")] == [shelved_until]


def test_rows_scored_on_a_worker_save_the_state(site, store):
    readings, runner = make_live_data(300, fault=slice(100, 200))[0], open_runner(site, store)
    for part, expected in (readings[:150], "unacknowledged"), (readings[150:], "returned"):
        pending, job = runner.prepare_remote_poll(create_poll(part), runner.generation, runner.is_on_worker)
        (pending.worker_result,) = score_shard([job])
        runner.store_remote_poll(pending)
        assert (pending.counts["remote"], list_states(store)) == (150, [expected])


def test_a_candidate_saves_its_state_and_its_promotion_ends_a_shelved_alarm(site, store):
    candidate = train_model_file(site.directory / "candidate.model", 1200, TAGS[:5], labs=False).read_bytes()
    runner = open_runner(site, store)
    runner.process_poll(create_poll(make_live_data(150, fault=slice(100, None))[0]), runner.generation)
    run_action(runner, "shelve", store.list_alarms("column")[0].id, HOUR)
    start = time.time_ns()
    assert not runner.execute_request(
        UserRequest("column", "A", change=ModelChange("propose", file=candidate))
    )
    assert list_states(store, get_shadow_name("column")) == ["unacknowledged"]
    assert not runner.execute_request(UserRequest("column", "A", change=ModelChange("promote")))
    assert list_states(store) == ["normal", "unacknowledged"]
    assert all(site.list_events(change=change)[0].time >= start for change in ("proposed", "replaced"))


def test_an_alarm_that_no_manager_holds_is_normal(store):
    changes = enumerate(["raised", "cleared"], 1)
    store.add_events(
        "column", [Event(timestamp, "a1", "process", change, "", "", "high") for timestamp, change in changes]
    )
    assert list_states(store) == ["normal"]
    assert (store.get_alarm("column", "a1").cleared, store.list_current_alarms("column")) == (2, [])


def test_a_restart_journals_an_alarm_that_only_its_replay_raised(site, store):
    runner = open_runner(site, store)
    runner.process_poll(create_poll(make_live_data(150, fault=slice(100, None))[0]), runner.generation)
    expected = site.list_events(), store.list_alarms("column")
    for table in "events", "alarms":
        store._execute(f"DELETE FROM {table}")
    open_runner(site, store)
    assert (site.list_events(), store.list_alarms("column")) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("raised", ["unacknowledged"]),
        ("raised acknowledged", ["acknowledged"]),
        ("raised acknowledged shelved", ["shelved"]),
        ("raised acknowledged shelved unshelved", ["unacknowledged"]),
        ("raised acknowledged cleared", ["normal"]),
        ("raised cleared", ["returned"]),
        ("raised cleared acknowledged", ["normal"]),
        ("raised cleared raised", ["normal", "unacknowledged"]),
        ("raised cleared replaced", ["normal"]),
        ("raised shelved cleared", ["shelved, clear"]),
        ("raised shelved cleared unshelved", ["normal"]),
        ("raised shelved unshelved cleared", ["returned"]),
        ("raised shelved cleared recurred", ["shelved, recurred"]),
        ("raised shelved cleared recurred subsided", ["shelved, clear"]),
        ("raised shelved cleared recurred raised", ["normal", "unacknowledged"]),
    ],
)
def test_a_store_of_layout_1_gets_the_states_of_its_alarms(tmp_path, changes, expected):
    with closing(sqlite3.connect(tmp_path / "softsense.db")) as connection, connection:
        connection.executescript(files(migrations).joinpath("0001_initial.sql").read_text("utf-8"))
        connection.execute("PRAGMA user_version = 1")
        for timestamp, change in enumerate(changes.split(), 1):
            if change == "raised":
                alarm_id = f"a{timestamp}"
                sql = (
                    "INSERT INTO alarms VALUES ('column', ?, 'process', '', '', 'high', ?, NULL, NULL, NULL)"
                )
                connection.execute(sql, (alarm_id, timestamp))
            elif change in ("cleared", "acknowledged", "shelved", "unshelved"):
                sql = f"UPDATE alarms SET {change.removeprefix('un')} = ? WHERE id = ?"
                connection.execute(sql, (None if change == "unshelved" else timestamp, alarm_id))
            sql = "INSERT INTO events VALUES (NULL, 'column', ?, ?, 'process', ?, '', '', 'high')"
            connection.execute(sql, (timestamp, alarm_id, change))
    with StoreReader(tmp_path) as reader:
        assert list_states(reader) == expected
        assert all(
            bool(alarm.shelved) == alarm.state.is_shelved for alarm in reader.list_alarms("column", False)
        )
