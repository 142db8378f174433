"""Retention, backups and the scheduling of periodic jobs."""

import shutil
import time
from threading import Event

import pytest
from support.servers import HttpReceiver, wait_until
from support.sites import make_live_data

from softsense.config.plant import BackupSettings
from softsense.daemon import inbox, periodic_jobs, service
from softsense.daemon.deployment.promotion import get_shadow_name
from softsense.daemon.ingest import recorder
from softsense.daemon.store.backup import create_backup, get_backup_delay
from softsense.daemon.store.records import ModelChange, UserRequest
from softsense.daemon.store.writer import StoreWriter
from softsense.errors import InputError
from softsense.utils.durations import HOUR


def test_retention_deletes_old_rows_but_none_that_an_output_still_needs(site):
    readings = make_live_data(3300, ending="30D")[0]
    with HttpReceiver(lambda *_: (503, {}, b"")) as receiver:
        output = {"type": "influxdb", "url": receiver.url, "database": "plant"}
        site.append_csv(readings[:1100])
        site.run_until_idle()
        site.write_config([output], top={"retention": "7d"})
        for part in readings[1100:2200], readings[2200:]:
            site.append_csv(part)
            with pytest.raises(InputError, match="503"):
                site.run_until_idle()
        assert len(site.read_results()) == 3300
        with site.run_in_thread():
            wait_until(lambda: len(site.read_results()) == 2200)


def test_retention_does_not_wait_for_a_snapshot(site, monkeypatch):
    monkeypatch.setattr(service, "SHUTDOWN_SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(recorder, "SNAPSHOT_BYTES_PER_ROW", 1)
    readings = make_live_data(1200, ending="30D")[0]
    for part in readings[:1100], readings[1100:]:
        site.append_csv(part)
        site.run_until_idle()
    site.write_config(top={"retention": "7d"})
    with site.run_in_thread():
        wait_until(lambda: len(site.read_results()) == 100)


@pytest.mark.parametrize("snapshot_seconds", [0, 60], ids=["killed", "stopped"])
def test_retention_applies_to_a_monitor_that_was_renamed(site, monkeypatch, snapshot_seconds):
    monkeypatch.setattr(service, "SHUTDOWN_SNAPSHOT_SECONDS", snapshot_seconds)
    monkeypatch.setattr(recorder, "SNAPSHOT_BYTES_PER_ROW", 1)
    readings = make_live_data(1200, ending="30D")[0]
    for part in readings[:1100], readings[1100:]:
        site.append_csv(part)
        site.run_until_idle()
    site.write_config(name="renamed", top={"retention": "7d"})
    with site.run_in_thread():
        wait_until(lambda: len(site.read_results("column")) == 100)


def test_periodic_jobs_continue_after_the_clock_is_set_back(site, active_alarm, monkeypatch):
    monkeypatch.setattr(periodic_jobs, "HEARTBEAT_INTERVAL_SECONDS", 0.05)
    site.write_config(top={"backup": {"folder": "copies", "every": "100ms", "keep": 100}})
    with site.run_in_thread() as daemon:
        start, get_time = time.time_ns(), time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: get_time() - HOUR)
        wait_until(lambda: daemon.health.time < start)
        copy_count = len(list(site.directory.glob("copies/*.db")))
        wait_until(lambda: len(list(site.directory.glob("copies/*.db"))) > copy_count)


def test_a_periodic_job_that_raises_is_logged_and_runs_again(caplog):
    stopped, calls = Event(), []

    def run_job():
        calls.append(None)
        if len(calls) == 1:
            raise OSError("no space")
        stopped.set()

    periodic_jobs.run_periodically(run_job, 0, stopped)
    assert len(calls) == 2
    assert "A periodic job failed: no space" in caplog.text


def test_a_restart_takes_no_backup_before_it_is_due(tmp_path):
    settings = BackupSettings.model_construct(folder=tmp_path / "copies", every=HOUR, keep=1)
    with StoreWriter(tmp_path / "state") as store:
        assert get_backup_delay(store.directory, settings) == 0
        create_backup(store.directory, settings)
        assert 0 < get_backup_delay(store.directory, settings) <= 3600


def test_retention_applies_to_a_candidate_that_is_left_waiting(site, other_model):
    readings = make_live_data(1200, ending="20D")[0]
    site.append_csv(readings[:1100])
    site.run_until_idle()
    inbox.write_request(
        site.directory / "state",
        UserRequest("column", "A", change=ModelChange("propose", file=other_model.read_bytes())),
    )
    site.run_until_idle()
    site.append_csv(readings[1100:])
    site.run_until_idle()
    with site.run_in_thread():
        site.wait_for_rows(1200, get_shadow_name("column"))
    site.write_config(top={"retention": "7d"})
    with site.run_in_thread():
        wait_until(lambda: len(site.read_results(get_shadow_name("column"))) == 100)


def test_stores_of_one_name_may_share_a_backup_directory(tmp_path):
    for unit in "ab":
        with StoreWriter(tmp_path / unit / "state") as store:
            create_backup(store.directory, BackupSettings.model_construct(folder=tmp_path / "copies", keep=1))
    assert len(list((tmp_path / "copies").iterdir())) == 2


def test_a_backup_is_a_whole_store_and_old_ones_are_removed(site, active_alarm):
    readings, directory = active_alarm[0], site.directory / "copies"
    directory.mkdir()
    with site.open_reader() as reader:
        prefix = f"state-{reader.identity}"
    for name in f"{prefix}-20200101T000000Z.db", f"{prefix}-20200102T000000Z.db", "notes.db":
        (directory / name).touch()
    site.write_config(top={"backup": {"folder": "copies", "every": "100ms", "keep": 1}})
    with site.run_in_thread():
        wait_until(lambda: not list(directory.glob(f"{prefix}-2020*")))
    assert (directory / "notes.db").exists()
    shutil.rmtree(site.directory / "state")
    (site.directory / "state").mkdir()
    shutil.copy(max(directory.glob("state-*")), site.directory / "state" / "softsense.db")
    assert len(site.read_results()) == 150
    site.append_csv(readings[150:])
    site.run_until_idle()
    site.assert_as_replayed(readings)
