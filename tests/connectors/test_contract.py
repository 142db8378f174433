"""The contract of every source and every output, tested against its real server."""

from contextlib import ExitStack

import pandas as pd
import pytest
from support.harnesses import (
    FileHarness,
    InfluxHarness,
    MailHarness,
    MqttHarness,
    NodeOpcHarness,
    OpcHarness,
    PushHarness,
    SqlHarness,
    WebhookHarness,
)
from support.servers import AsyncuaServer, HttpReceiver, MailServer, wait_until
from support.sites import TAGS, make_live_data

QUERYABLE_SOURCES = [
    "influxdb",
    "influxdb narrow",
    "sql",
    "sql narrow",
    "mariadb",
    "mariadb narrow",
    "opcua",
    "node-opcua",
]
SOURCES = ["file", "mqtt", "push", *QUERYABLE_SOURCES]
OUTPUTS = ["influxdb", "mqtt", "webhook", "apprise"]


@pytest.fixture
def harness(request, site):
    kind, _, narrow = request.param.partition(" ")
    get_fixture = request.getfixturevalue
    with ExitStack() as stack:
        yield {
            "file": lambda: FileHarness(site),
            "push": lambda: PushHarness(site),
            "influxdb": lambda: InfluxHarness(get_fixture("influx"), narrow),
            "sql": lambda: SqlHarness(get_fixture("postgres"), narrow),
            "mariadb": lambda: SqlHarness(get_fixture("mariadb"), narrow),
            "mqtt": lambda: stack.enter_context(MqttHarness(get_fixture("mosquitto"))),
            "opcua": lambda: OpcHarness(stack.enter_context(AsyncuaServer(dict.fromkeys(TAGS, 0.0)))),
            "node-opcua": lambda: NodeOpcHarness(get_fixture("node_opcua")),
            "webhook": lambda: WebhookHarness(stack.enter_context(HttpReceiver())),
            "apprise": lambda: MailHarness(stack.enter_context(MailServer())),
        }[kind]()


def configure_source(site, harness, readings, **monitor_settings):
    top = {"web": {"listen": "127.0.0.1:0"}} if isinstance(harness, PushHarness) else None
    site.write_config(
        readings=harness.settings, start=readings.index[0].isoformat(), top=top, **monitor_settings
    )
    if isinstance(harness, FileHarness | OpcHarness):
        harness.write(readings[:1])  # the file must exist, and the nodes must not have their initial values


@pytest.mark.parametrize("harness", SOURCES, indirect=True)
def test_a_source_loses_nothing_when_its_server_or_the_daemon_restarts(site, harness, command):
    readings = make_live_data(160, fault=slice(60, 100))[0]
    configure_source(site, harness, readings)
    with site.run_in_thread() as daemon:
        harness.write(readings[:40])
        site.wait_for_rows(40)
        if harness.server:
            harness.server.kill()
            wait_until(lambda: daemon.health.monitors["column"].source_errors["readings"])
            harness.server.start()
        harness.write(readings[40:80])
        site.wait_for_rows(80)
        assert not daemon.health.error_messages or wait_until(lambda: not daemon.health.error_messages)
    if not isinstance(harness, PushHarness):
        harness.write(readings[80:120])
    assert command("check", site.config)[0] == 0  # and it must not consume queued messages
    with site.run_in_thread():
        harness.write(readings[80 if isinstance(harness, PushHarness) else 120 :])
        site.wait_for_rows(160)
    site.assert_as_replayed(readings)
    assert site.list_events(change="raised")


@pytest.mark.parametrize("harness", SOURCES, indirect=True)
def test_no_data_raises_an_alarm_and_a_future_timestamp_closes_no_step(site, harness):
    readings = make_live_data(20)[0]
    configure_source(site, harness, readings, silence="500ms", wait="100ms")
    with site.run_in_thread():
        harness.write(readings[:10])
        site.wait_for_rows(10)
        harness.write(readings[:1].set_axis([pd.Timestamp("2099-01-01", tz="UTC")]))
        wait_until(lambda: [event.change for event in site.list_events(kind="data")][-1:] == ["raised"])
        assert len(site.read_results()) == 10
        cleared_count = len(site.list_events(kind="data", change="cleared"))
        harness.write(readings[10:])
        site.wait_for_rows(20)
        wait_until(lambda: len(site.list_events(kind="data", change="cleared")) > cleared_count)
    site.assert_as_replayed(readings)


@pytest.mark.parametrize("harness", QUERYABLE_SOURCES, indirect=True)
def test_check_names_a_tag_that_the_source_lacks(site, harness, command):
    harness.write(make_live_data(2)[0])
    site.write_config(readings=harness.settings | {"tags": {"TI-101": "TI-999"}})
    error, output = command("check", site.config)
    assert error
    assert "FAULT monitor column" in output
    assert "TI-999" in output


@pytest.mark.parametrize("harness", OUTPUTS, indirect=True)
def test_an_output_gets_everything_though_its_server_and_the_daemon_restart(site, harness, command):
    readings = make_live_data(120, ending="0min", fault=slice(40, 112))[0]
    site.write_config([harness.output])
    site.append_csv(readings[:30])
    with site.run_in_thread() as daemon:
        site.wait_for_rows(30)
        harness.server.kill()
        site.append_csv(readings[30:80])
        site.wait_for_rows(80)
        wait_until(lambda: daemon.health.error_messages)
    harness.server.start()
    site.append_csv(readings[80:])
    with site.run_in_thread():
        site.wait_for_rows(120)
        expected = sorted((event.id, event.change, event.message) for event in site.list_events())
        assert expected
        wait_until(
            lambda: (
                sorted((event["id"], event["change"], event["message"]) for event in harness.read_events())
                == expected
            )
        )
        if harness.read_rows:
            wait_until(lambda: len(harness.read_rows()) == 120)
            delivered, stored = pd.DataFrame(harness.read_rows()), site.read_results()
            for name in "t2", "purity_pred", "status", "alarm":
                assert delivered[name].tolist() == stored[name].tolist()
            assert delivered["suspect"].fillna("").tolist() == stored["suspect"].fillna("").tolist()
    assert command("check", site.config)[0] == 0
