"""Everything that the first release stored can be opened. format1/generate.py wrote the fixtures."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from data.format1.generate import ROW_COUNT, SNAPSHOT_END, simulate_plant, write_inputs
from filelock import FileLock
from support.servers import HttpReceiver

from softsense import InputError, Monitor, load
from softsense.daemon.store.reader import StoreReader
from softsense.daemon.store.writer import StoreWriter
from softsense.monitor.persistence import save
from softsense.utils.serialization import FORMAT

# Kills the process in the middle of the migration's transaction, after some blocks have been rewritten.
KILLED_MIGRATION = """
import itertools, os, pathlib, signal
from softsense.daemon.store import migrations, reader

calls, original = itertools.count(), migrations.prepend_checksum
migrations.prepend_checksum = lambda frame: original(frame) if next(calls) < 7 else os.kill(os.getpid(), 9)
reader.StoreReader(pathlib.Path("state"))
"""


@pytest.fixture(autouse=True)
def extract_fixtures(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "data" / "format1" / "fixtures.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def dump_store(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0], list(connection.iterdump())


def export_monitor(command, name):
    assert command("export", "plant.toml", name, "-o", "results.out", "--events", "events.out")[0] == 0
    return Path("results.out").read_text(), Path("events.out").read_text()


def assert_exports_unchanged(command):
    for name in "unit", "plain":
        expected = Path(f"{name}-results.csv").read_text(), Path(f"{name}-events.csv").read_text()
        assert export_monitor(command, name) == expected


def test_a_model_keeps_its_version_also_when_it_is_saved_again():
    expected = json.loads(Path("summary.json").read_text())["model"]
    save(load("plant.model"), "saved.model")
    assert Path("saved.model").read_bytes().startswith(b"softsense model %d\n" % FORMAT)
    assert load("plant.model").version == load("saved.model").version == expected


def test_a_model_keeps_its_equation(command):
    expected = json.loads(Path("equation.json").read_text())
    assert json.loads(command("equation", "plain.model", "--json")[1]) == expected


def test_a_snapshot_resumes_as_it_did_in_the_release():
    monitor = Monitor(load("plant.model"), state=Path("snapshot.bin").read_bytes())
    assert {"B", "E"} <= {alarm.tag for alarm in monitor.alarms}
    results, expected = monitor.run(simulate_plant()[0][SNAPSHOT_END:]), pd.read_csv("after-snapshot.csv")
    for name in "t2", "spe", "alarm", "purity_pred", "purity_high", "colour_p_clear":
        np.testing.assert_allclose(results[name], expected[name], rtol=1e-6, err_msg=name)


def test_a_snapshot_keeps_the_rows_that_wait_to_be_learned():
    monitor = Monitor(load("plain.model"), state=Path("plain-snapshot.bin").read_bytes())
    results, expected = monitor.run(simulate_plant()[0][:1900]), pd.read_csv("after-plain-snapshot.csv")
    np.testing.assert_allclose(results[["t2", "spe"]], expected[["t2", "spe"]], rtol=1e-6)


def test_a_store_is_backed_up_and_keeps_its_rows_events_and_audit_trail(command):
    original = dump_store("state/softsense.db")
    assert command("audit", "plant.toml", "unit")[1].endswith(Path("audit.txt").read_text())
    assert_exports_unchanged(command)
    assert dump_store("state/softsense.db")[0] == FORMAT
    assert dump_store("state/softsense-layout1.db") == original


def test_the_daemon_resumes_with_the_cursors_outbox_inbox_alarms_and_models(command, monkeypatch):
    alarm_ids = json.loads(Path("alarm-ids.json").read_text())
    old_results, old_events = pd.read_csv("unit-results.csv"), pd.read_csv("unit-events.csv")
    lines = {line.split()[1]: line for line in command("alarms", "plant.toml", "unit")[1].splitlines()}
    assert " acknowledged" in lines[alarm_ids["B"]]
    assert " shelved" in lines[alarm_ids["E"]]
    with StoreReader(Path("state")) as reader:
        lab_counts = {name: len(reader.get_lab_results(name)) for name in ("unit", "plain")}

    old_lines = Path("plain.csv").read_text().splitlines(keepends=True)
    write_inputs(Path(), ROW_COUNT)
    new_lines = Path("plain.csv").read_text().splitlines(keepends=True)
    Path("plain.csv").write_text("".join(old_lines + new_lines[len(old_lines) :]))  # it only grows
    with HttpReceiver() as receiver:
        monkeypatch.setenv("SOFTSENSE_TEST_HOOK", receiver.url)
        assert command("run", "plant.toml", "--until-idle")[0] == 0
    assert export_monitor(command, "unit")[0].startswith(Path("unit-results.csv").read_text())
    results, events = pd.read_csv("results.out"), pd.read_csv("events.out")
    assert len(results) - len(old_results) == ROW_COUNT - SNAPSHOT_END
    assert results["model"].iloc[-1] == old_results["model"].iloc[-1] != old_results["model"].iloc[0]
    assert results["alarm"][len(old_results) :].all()
    assert events["message"][len(old_events) :].str.contains("left in the inbox").sum() == 1
    delivered = {(event["id"], event["change"]) for event in map(json.loads, receiver.accepted_bodies)}
    assert (alarm_ids["B"], "raised") in delivered  # it was waiting
    assert all(change != "accepted" for _, change in delivered)  # from before the output was added
    with StoreReader(Path("state")) as reader:
        for name, target_count in ("unit", 2), ("plain", 1):
            assert "late" not in reader.get_health().monitors[name].counts  # no file was read again
            assert 28 <= (len(reader.get_lab_results(name)) - lab_counts[name]) / target_count <= 30
    for verb in "undo", "promote", "rollback":
        assert command(verb, "plant.toml", "unit")[0] == 0, verb


def test_a_migrated_store_has_the_schema_of_a_new_one():
    StoreReader(Path("state")).close()
    StoreWriter(Path("new")).close()
    migrated, new = (
        [line for line in dump_store(f"{name}/softsense.db")[1] if line.startswith("CREATE")]
        for name in ("state", "new")
    )
    assert sorted(migrated) == sorted(new)


def test_a_kill_in_mid_migration_loses_nothing(command):
    original = dump_store("state/softsense.db")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, "-c", KILLED_MIGRATION], env=environment, check=False)
    assert process.returncode == -signal.SIGKILL
    assert dump_store("state/softsense.db") == original
    assert_exports_unchanged(command)


def test_a_store_that_an_older_daemon_is_using_is_not_migrated():
    with FileLock("state/lock"), pytest.raises(InputError, match="Stop the daemon of the older"):
        StoreReader(Path("state"))
    assert dump_store("state/softsense.db")[0] == 1


@pytest.mark.parametrize("column", ["results", "inputs", "tag_residuals"])
def test_a_flipped_bit_in_a_migrated_block_is_reported(column):
    StoreReader(Path("state")).close()
    with closing(sqlite3.connect("state/softsense.db", isolation_level=None)) as connection:
        row_id, blob = connection.execute(
            f"SELECT rowid, {column} FROM merged_blocks WHERE monitor = 'unit'"
        ).fetchone()
        damaged = blob[:99] + bytes([blob[99] ^ 16]) + blob[100:]
        connection.execute(f"UPDATE merged_blocks SET {column} = ? WHERE rowid = ?", (damaged, row_id))
    with StoreReader(Path("state")) as reader, pytest.raises(InputError, match="damaged"):
        list(getattr(reader, f"iter_{column}")("unit"))
