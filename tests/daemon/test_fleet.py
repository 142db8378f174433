"""Monitor templates, `train-fleet`, and a daemon with many monitors."""

import sys

import pytest
from support.harnesses import InfluxHarness
from support.plants import create_lab_table
from support.servers import find_free_port
from support.sites import make_live_data

from softsense import load
from softsense.cli import daemon
from softsense.config import read_config
from softsense.daemon import poller, service
from softsense.daemon.ingest import recorder
from softsense.daemon.store import writer
from softsense.errors import InputError

TEMPLATE_CONFIG = """
[[monitors]]
name = "column"
model = "column.model"
readings = { type = "file", path = "{not a placeholder}.csv" }

[[monitors]]
assets = [{ asset = "P-101", line = 1, minimum = 95.5 }, { asset = "P-102", line = 2, minimum = 90 }]
model = "models/{asset}.model"
specs = { purity = ["{minimum}", inf] }
[monitors.readings]
type = "opcua"
url = "opc.tcp://127.0.0.1:484{line}"
security = "none"
node = "ns=2;s={{x}}.{asset}.{tag}"
tags = { "{asset} flow" = "FI-{line}" }
"""


def parse_config(tmp_path, text):
    (tmp_path / "plant.toml").write_text(text)
    return read_config(tmp_path / "plant.toml")


def test_a_template_gives_a_monitor_for_each_asset(tmp_path):
    column, first, second = parse_config(tmp_path, TEMPLATE_CONFIG).monitors
    assert [column.name, first.name, second.name] == ["column", "P-101", "P-102"]
    assert second.model == tmp_path / "models/P-102.model"
    assert first.specs["purity"][0] == 95.5
    assert second.readings.url.endswith(":4842")
    assert second.readings.node == "ns=2;s={x}.P-102.{tag}"
    assert second.readings.tags == {"P-102 flow": "FI-2"}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("models/{asset}", "models/{aset}", "monitors[2] uses {aset}, which the asset 'P-101' does not give"),
        ("minimum = 90", 'minimum = "high"', "For the asset 'P-102', monitors[2].specs.purity"),
        ('"P-102"', '"P-101"', "2 monitors are named 'P-101'"),
        ('asset = "P-102", ', "", "monitors[2].assets must hold names"),
        ("assets = [{", 'assets = "P-1"\n# [{', "monitors[2].assets must be a list"),
        ("assets = [{", f"assets = {list(range(20_000))}\n# [{{", "over 20,000 monitors"),
        ("\n", 'scheduler = "tcp://dask.example:8786"\n', "scheduler is on another machine, with no TLS"),
        ("\n", 'scheduler = "tls://127.0.0.1:8786"\n', "ca, certificate and key"),
        ("\n", 'scheduler = "127.0.0.1:8786"\n', "must be an address such as tls://HOST:PORT"),
    ],
    ids=lambda text: text[:20],
)
def test_an_error_names_the_template_and_the_asset(tmp_path, old, new, expected):
    with pytest.raises(InputError) as error:
        parse_config(tmp_path, TEMPLATE_CONFIG.replace(old, new, 1))
    assert expected in str(error.value)


def test_an_asset_that_cannot_be_trained_does_not_block_the_others(site, command):
    readings, quality = make_live_data(900)
    site.append_csv(readings, "b.csv")
    site.append_csv(create_lab_table(quality), "labs.csv")
    labs = {"type": "file", "path": "labs.csv"}
    template = site.make_monitor_settings(
        name="{asset}", assets=["a", "b"], readings={"path": "{asset}.csv"}, labs=labs
    )
    train_arguments = "train-fleet", site.config, "--from", "2020-01-01", "--to", readings.index[799]
    site.write_config(top={"monitors": [template | {"model": "one.model"}]})
    assert "2 monitors share" in command(*train_arguments)[0]

    site.write_config(top={"monitors": [template | {"model": "{asset}.model"}]})
    error, output = command(*train_arguments)
    assert "1 of the monitors failed" in error
    assert "FAULT a" in output
    assert "800 rows" in output
    assert load(site.directory / "b.model").targets == ["purity"]
    assert not command(*train_arguments, "--monitor", "b*", "--replace")[0]


def test_a_restart_replays_merged_rows_with_their_lab_results(site, monkeypatch):
    monkeypatch.setattr(service, "SHUTDOWN_SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(writer, "FULL_BLOCK_ROWS", 100)
    monkeypatch.setattr(recorder, "SNAPSHOT_BYTES_PER_ROW", 1)
    readings, quality = make_live_data(400, fault=slice(130, 260))
    site.append_csv(create_lab_table(quality), "labs.csv")
    site.write_config(labs={"type": "file", "path": "labs.csv"})
    site.append_csv(readings[:0])
    for start in 0, 200:
        with site.run_in_thread():
            for first in range(start, start + 200, 40):
                site.append_csv(readings[first : first + 40])
                site.wait_for_rows(first + 40)
    with site.open_reader() as reader:
        assert reader.get_snapshot("column")[0] < readings.index[0].value
        assert len(list(reader.iter_results("column"))) < 5
    site.assert_as_replayed(readings, create_lab_table(quality))


def test_check_refuses_an_opcua_output_for_a_target_that_the_model_lacks(site, command):
    nodes = dict.fromkeys(["value", "quality", "heartbeat"], "ns=2;s=x")
    server = {"type": "opcua", "url": f"opc.tcp://127.0.0.1:{find_free_port()}", "security": "none"}
    site.write_config([server | nodes | {"monitor": "column", "target": "colour"}])
    assert "predicts no number 'colour'. Give one of 'purity'" in command("check", site.config)[1]


def test_threads_switch_less_often_while_a_large_fleet_runs(site, command, monkeypatch):
    default_interval, intervals, run = sys.getswitchinterval(), [], service.Daemon.run
    monkeypatch.setattr(daemon, "MAX_THREAD_WAKEUPS_PER_SECOND", 100)
    monkeypatch.setattr(
        service.Daemon, "run", lambda self: intervals.append(sys.getswitchinterval()) or run(self)
    )
    site.append_csv(make_live_data(5)[0])
    site.write_config(top={"monitors": [site.make_monitor_settings(name="{asset}", assets=["a", "b", "c"])]})
    assert not command("run", site.config, "--until-idle")[0]
    assert intervals == [pytest.approx(3 / 100, rel=0.01)]
    assert sys.getswitchinterval() == pytest.approx(default_interval, rel=0.01)


def test_all_backlogs_are_read_when_their_concurrency_is_limited(site, influx, monkeypatch):
    monkeypatch.setattr(poller, "MAX_CONCURRENT_BACKLOGS", 1)
    harness, readings = InfluxHarness(influx), make_live_data(6000)[0]
    harness.write(readings)
    template = site.make_monitor_settings(
        name="{asset}", assets=["a", "b", "c"], readings=harness.settings, start=readings.index[0]
    )
    site.write_config(top={"monitors": [template]})
    site.run_until_idle()
    assert [len(site.read_results(name)) for name in "abc"] == [6000] * 3
