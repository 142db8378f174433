"""Startup, failures, and changes of model and config across restarts."""

import time

import pandas as pd
import pytest
from support.servers import wait_until
from support.sites import make_live_data

from softsense import Monitor, load
from softsense.daemon.watchdog import SourceWatchdog


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model": "absent.model"}, "absent.model"),
        ({"readings": {"path": "absent.csv"}}, "absent.csv does not exist"),
        ({"readings": {"tags": {"TI-101": "TI-999"}}}, "TI-999"),
        ({"labs": {"type": "file", "path": "absent.csv"}}, "absent.csv does not exist"),
        ({"specs": {"colour": [0, 1]}}, "colour"),
    ],
)
def test_a_first_run_in_which_nothing_can_work_ends_with_one_line(site, command, change, expected):
    site.append_csv(make_live_data(10)[0])
    site.write_config(**change)
    error, log = command("run", site.config)
    assert len(log.splitlines()) == 1  # the startup message
    assert expected in error
    assert "\n" not in error


def test_a_monitor_that_fails_leaves_the_others_running_and_recovers(site, monkeypatch):
    readings = make_live_data(60)[0]
    site.write_config(
        top={
            "monitors": [
                site.make_monitor_settings(),
                site.make_monitor_settings(name="failing", adapt=False),
            ]
        }
    )
    site.append_csv(readings[:20])
    with site.run_in_thread() as daemon, monkeypatch.context() as patch:
        site.wait_for_rows(20, "failing")
        failing, step = daemon.runners["failing"], Monitor.step
        patch.setattr(
            Monitor,
            "step",
            lambda self, *arguments: 1 / 0 if self is failing._pipeline.engine else step(self, *arguments),
        )
        site.append_csv(readings[20:])
        site.wait_for_rows(60)
        wait_until(lambda: site.list_events("failing", kind="model", priority="high", change="raised"))
        assert daemon.health.error_messages == ["monitor failing: division by zero"]
        patch.undo()
        site.wait_for_rows(60, "failing")
        wait_until(lambda: not daemon.health.error_messages)
    assert [event.change for event in site.list_events("failing", kind="model", priority="high")] == [
        "raised",
        "cleared",
    ]
    site.assert_as_replayed(readings)


def test_a_new_model_continues_from_the_next_step_and_ends_the_old_alarms(
    site, active_alarm, other_model, command
):
    readings, alarm = active_alarm
    before = site.read_results()
    site.write_config(model=other_model)
    site.append_csv(readings[150:])
    site.run_until_idle()
    after = site.read_results()
    assert after.index.equals(readings.index)
    pd.testing.assert_frame_equal(after[:150], before)
    assert "change to model" in site.list_events(id=alarm, change="cleared")[0].message
    with site.open_reader() as reader:
        versions = [block.model for block in reader.iter_results("column")]
        assert reader.list_alarms("column")[0].id != alarm
    assert versions == [load(site.model).version, load(other_model).version]
    command("export", site.config, "column", "-o", site.directory / "out.csv")
    exported = pd.read_csv(site.directory / "out.csv", dtype={"model": str})
    assert exported["model"].tolist() == [versions[0]] * 150 + [versions[1]] * 150
    assert exported["purity_pred"].notna().tolist() == [True] * 150 + [False] * 150


def test_new_specs_apply_from_the_next_step_and_keep_the_state(site):
    readings = make_live_data(200)[0]
    site.append_csv(readings[:100])
    site.run_until_idle()
    site.write_config(specs={"purity": [110, 120]}, start="2001-01-01")  # `start` counts on a first run only
    site.append_csv(readings[100:])
    site.run_until_idle()
    site.assert_as_replayed(readings)
    assert site.list_events(change="configured")
    assert site.list_events(kind="quality", change="raised")[0].time >= readings.index[100].value


def test_compile_time_does_not_count_towards_the_no_data_timeout(site, monkeypatch):
    step, reports, reports_while_busy = Monitor.step, [], []

    def run_slow_step(*arguments):
        time.sleep(1)
        reports_while_busy.extend(reports)
        return step(*arguments)

    monkeypatch.setattr(Monitor, "step", run_slow_step)
    monkeypatch.setattr(SourceWatchdog, "_submit_report", lambda _, message: reports.append(message))
    site.write_config(silence="600ms")
    site.append_csv(make_live_data(10)[0])
    with site.run_in_thread():
        wait_until(lambda: reports)  # the real timeout that follows
    assert not reports_while_busy


def test_start_can_be_corrected_until_a_row_is_stored(site):
    readings = make_live_data(50)[0]
    site.append_csv(readings)
    for start, row_count in ("2099-01-01", 0), (readings.index[20], 30), (readings.index[0], 30):
        site.write_config(start=start)
        site.run_until_idle()
        assert len(site.read_results()) == row_count


def test_the_alarm_on_a_failure_can_be_acknowledged_and_ends_after_a_restart(site, active_alarm, command):
    site.write_config(model="absent.model")
    assert "absent.model" in command("run", site.config, "--until-idle")[0]
    (failure,) = site.list_events(kind="model", priority="high")
    assert command("acknowledge", site.config, "column", failure.id)[0] == 0
    site.write_config()
    site.append_csv(active_alarm[0][150:])
    site.run_until_idle()
    assert [event.change for event in site.list_events(id=failure.id)] == [
        "raised",
        "acknowledged",
        "cleared",
    ]
