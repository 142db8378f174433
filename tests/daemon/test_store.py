"""What the store holds, how it merges blocks, and which files it refuses."""

import json
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
from support.servers import wait_until
from support.sites import FAULTY_TAG, TAGS, make_live_data

from softsense.daemon.ingest import recorder


def test_export_gives_what_replay_gives(site, command):
    readings = make_live_data(300, fault=slice(100, 160))[0]
    site.append_csv(readings)
    assert command("run", site.config, "--until-idle")[0] == 0
    paths = [site.directory / name for name in ("a.csv", "a-events.csv", "b.csv", "b-events.csv")]
    assert command("export", site.config, "column", "-o", paths[0], "--events", paths[1])[0] == 0
    command("replay", site.model, site.directory / "readings.csv", "-o", paths[2], "--events", paths[3])
    for exported, replayed in zip(paths[:2], paths[2:], strict=True):
        pd.testing.assert_frame_equal(
            pd.read_csv(exported).drop(columns="model", errors="ignore"), pd.read_csv(replayed)
        )
    command("export", site.config, "column", "-o", paths[0], "--from", readings.index[290].isoformat())
    assert len(pd.read_csv(paths[0])) == 10
    with site.open_reader() as reader:
        contribution = reader.list_contributions(
            "column", readings.index[120].value, readings.index[120].value
        )[0]
    assert (contribution.tag, contribution.observed) == (FAULTY_TAG, readings[FAULTY_TAG].iloc[120])
    assert contribution.observed - contribution.expected == pytest.approx(6, abs=1.5)


def test_rows_that_come_one_by_one_end_up_in_few_blocks(site):
    readings = make_live_data(70)[0]
    site.write_config(readings={"poll": "5ms"})
    site.append_csv(readings[:1])
    with site.run_in_thread() as daemon:
        for row in range(1, 70):
            site.append_csv(readings[row : row + 1])
            wait_until(lambda: daemon.health.monitors["column"].counts["rows"] > row)  # noqa: B023
        with site.open_reader() as reader:
            assert len(list(reader.iter_results("column"))) <= 3 + recorder.MERGE_INTERVAL_STEPS
            inputs = [row for _, block in reader.iter_inputs("column") for row in block.values.tolist()]
    assert inputs == readings[TAGS].to_numpy().tolist()
    site.assert_as_replayed(readings)


def test_a_newer_or_damaged_store_is_refused_and_not_modified(site, active_alarm, command):
    path = site.directory / "state" / "softsense.db"
    assert json.loads(command("status", site.config, "--json")[1])["monitors"]["column"]["alarms"] >= 1
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    assert "layout 99" in command("run", site.config)[0]
    path.write_bytes(b"not a database" * 100)
    assert "restore a backup" in command("run", site.config)[0]
    assert path.read_bytes() == b"not a database" * 100
