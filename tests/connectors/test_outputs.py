"""The outbox, and the webhook, Apprise, InfluxDB and OPC UA outputs."""

import json
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from support.harnesses import InfluxHarness, MailHarness, PushHarness, WebhookHarness
from support.servers import TIMEOUT_SECONDS, AsyncuaServer, HttpReceiver, MailServer, wait_until
from support.sites import make_live_data

from softsense.config.connections import (
    AppriseOutputSettings,
    InfluxOutputSettings,
    OpcOutputSettings,
    WebhookOutputSettings,
)
from softsense.connectors import apprise
from softsense.connectors.base import OutboundEvent, OutputPayload
from softsense.connectors.registry import connect_output
from softsense.daemon.delivery import OutputWorker
from softsense.errors import (
    InputError,
    NothingToSendError,
    PartialDeliveryError,
    RateLimitedError,
    RetryableError,
)
from softsense.records import Event
from softsense.utils.durations import HOUR, MINUTE
from softsense.utils.timestamps import MAX_TIMESTAMP


def create_payload(timestamps=(), events=(), **columns):
    arrays = {
        name: np.array(cells, object if isinstance(cells[0], str) else None)
        for name, cells in columns.items()
    }
    outbound_events = [OutboundEvent(index, event, False) for index, event in enumerate(events)]
    return OutputPayload("column", "v1", MINUTE, np.array(timestamps, np.int64), arrays, outbound_events)


def create_event(index=0, message="high", priority="medium"):
    return Event(
        time.time_ns() // MINUTE * MINUTE, f"a{index}", "process", "raised", "TI-101", message, priority
    )


def test_a_hanging_output_delays_neither_scoring_nor_the_others(site):
    release = threading.Event()
    with (
        HttpReceiver(lambda *_: (release.wait(TIMEOUT_SECONDS), (204, {}, b""))[1]) as slow,
        HttpReceiver() as fast,
    ):
        site.write_config([WebhookHarness(slow).output | {"name": "slow"}, WebhookHarness(fast).output])
        readings = make_live_data(300, fault=slice(50, 100))[0]
        site.append_csv(readings[:90])
        with site.run_in_thread():
            wait_until(lambda: fast.accepted_bodies)
            site.append_csv(readings[90:])
            site.wait_for_rows(300)
            wait_until(lambda: len(fast.accepted_bodies) == len(site.list_events()))
            assert not slow.accepted_bodies
            release.set()
            wait_until(lambda: len(slow.accepted_bodies) == len(fast.accepted_bodies))


def test_a_rejected_record_is_recorded_and_reported_and_can_be_resent(site, command):
    with HttpReceiver(lambda _, body: (422 if b'"raised"' in body else 200, {}, b"")) as hook:
        site.write_config([WebhookHarness(hook).output])
        site.append_csv(make_live_data(300, fault=slice(50, 100))[0])
        site.run_until_idle()  # the last delivery succeeds
        assert (
            len(hook.accepted_bodies) == len(site.list_events()) - len(site.list_events(change="raised")) > 0
        )
        assert "answered 422" in command("status", site.config)[1]
        hook.handle_request = lambda *_: (200, {}, b"")
        assert command("resend", site.config, "column", "webhook", "--from", "2001-01-01")[0] == 0
        site.run_until_idle()
        assert len(WebhookHarness(hook).read_events()) == len(site.list_events())
        assert hook.headers[0]["Idempotency-Key"] == json.loads(hook.accepted_bodies[0])["key"]


def test_a_redirect_is_not_followed_nor_taken_for_delivery(site, command):
    with HttpReceiver(
        lambda path, _: (307, {"Location": "/login"}, b"") if path == "/hook" else (200, {}, b"")
    ) as hook:
        site.write_config([WebhookHarness(hook).output])
        site.append_csv(make_live_data(100, fault=slice(50, 100))[0])
        with pytest.raises(InputError, match="307"):
            site.run_until_idle()
    assert not hook.accepted_bodies
    assert json.loads(command("status", site.config, "--json")[1])["outputs"]["webhook"]["events_waiting"]


def test_a_token_is_neither_quoted_in_an_error_nor_sent_without_a_scheme(monkeypatch):
    with HttpReceiver() as hook:
        settings = WebhookOutputSettings(type="webhook", url={"env": "HOOK"}, token={"env": "TOKEN"})
        monkeypatch.setenv("HOOK", hook.url)
        monkeypatch.setenv("TOKEN", "hunter2\r\n")
        connect_output(settings).send_payloads([create_payload(events=[create_event()])])
        assert hook.headers[0]["Authorization"] == "Bearer hunter2"
        monkeypatch.setenv("TOKEN", "hunter\n2")
        with pytest.raises(InputError, match="line break"):
            connect_output(settings)
        monkeypatch.setenv("HOOK", f"127.0.0.1:{hook.port}/hook")
        with pytest.raises(InputError, match="not an address"):
            connect_output(settings)


def test_catching_up_pages_only_for_active_alarms(site, influx):
    readings = make_live_data(3000, ending="0min", fault=np.r_[20:2000, 2800:3000])[0]
    source = InfluxHarness(influx)
    source.write(readings)
    with MailServer() as mail, HttpReceiver() as hook:
        mail_harness, webhook_harness = MailHarness(mail), WebhookHarness(hook)
        site.write_config(
            [mail_harness.output, webhook_harness.output], readings=source.settings, start=readings.index[0]
        )
        site.run_until_idle()
    with site.open_reader() as store_reader:
        active_ids = {alarm.id for alarm in store_reader.list_alarms("column")}
    assert {event["id"] for event in mail_harness.read_events()} == active_ids != set()
    assert {event["id"] for event in webhook_harness.read_events() if not event["stale"]} == active_ids
    assert len(webhook_harness.read_events()) == len(site.list_events()) > len(mail_harness.read_events())


def test_events_are_routed_by_monitor_kind_and_priority(site):
    with HttpReceiver() as hook:
        routes = {
            "all": {},
            "kind": {"kinds": ["quality"]},
            "high": {"priority": "high"},
            "none": {"monitors": []},
        }
        outputs = [
            {"type": "webhook", "name": name, "url": f"{hook.url}/{name}"} | routes[name] for name in routes
        ]
        request_counts = {f"/{name}": 0 for name in routes}
        hook.handle_request = lambda path, _: (
            request_counts.update({path: request_counts[path] + 1}),
            (200, {}, b""),
        )[1]
        site.write_config(outputs, specs={"purity": [110, 120]})
        site.append_csv(make_live_data(200, fault=slice(50, 100))[0])
        site.run_until_idle()
    expected_counts = [
        len(site.list_events(**route)) for route in ({}, {"kind": "quality"}, {"priority": "high"})
    ]
    assert list(request_counts.values()) == [*expected_counts, 0]
    assert expected_counts[0] > expected_counts[1] > 0


def test_a_flood_becomes_a_digest_with_high_priority_first():
    with MailServer() as mail:
        output = connect_output(AppriseOutputSettings(type="apprise", url=mail.url, burst=2, spacing="1h"))
        output.send_payloads([create_payload(events=[create_event(message="<b>1</b>")])])
        output.send_payloads(
            [create_payload(events=[*map(create_event, range(99)), create_event(99, "urgent", "high")])]
        )
        with pytest.raises(RateLimitedError) as caught:
            output.send_payloads([create_payload(events=[create_event()])])
    assert caught.value.retry_after == pytest.approx(3600, abs=100)
    assert mail.messages[0].get_content_type() == "text/plain"
    lines = MailHarness(mail).read_texts()[1].splitlines()
    assert lines[0].endswith("urgent")
    assert lines[20].startswith("And 80 more")


def test_line_protocol_keeps_text_as_text_and_numbers_as_floats(influx):
    harness, text = InfluxHarness(influx), 'x" y=1\\'
    output = connect_output(InfluxOutputSettings(**harness.output))
    columns = {"a, b=\\": [np.inf, 2.5], "alarm": [0, 1], "suspect": [text, "a\nsoftsense x=1"]}
    for _ in range(2):
        output.send_payloads(
            [create_payload([HOUR, 2 * HOUR], [create_event(0, text), create_event(1)], **columns)]
        )
    assert [(row["a, b=/"], row["suspect"]) for row in harness.read_rows()] == [
        (None, text),
        (2.5, "a softsense x=1"),
    ]
    assert [event["message"] for event in harness.read_events()] == [text, "high"]
    assert {"fieldKey": "alarm", "fieldType": "float"} in harness.query_rows("SHOW FIELD KEYS")


def test_the_influxdb_output_handles_413_429_and_a_login_page():
    with HttpReceiver(lambda _, body: (413 if body.count(b"\n") > 1 else 204, {}, b"")) as server:
        output = connect_output(InfluxOutputSettings(type="influxdb", url=server.url, database="plant"))
        output.send_payloads([create_payload(range(7), t2=[1.0] * 7)])
        assert b"\n".join(server.accepted_bodies).count(b"t2=1.0") == 7
        server.handle_request = lambda *_: (429, {"Retry-After": "17"}, b"")
        with pytest.raises(RetryableError) as caught:
            output.check_connection()
        assert caught.value.retry_after == 17
        server.handle_request = lambda *_: (200, {}, b"<html>Sign in</html>")
        with pytest.raises(InputError, match="not 204"):
            output.check_connection()


def test_write_back_never_shows_a_stale_value_as_current():
    nodes = {"value": "ns=2;s=v", "quality": "ns=2;s=q", "heartbeat": "ns=2;s=h"}
    with AsyncuaServer({"v": 0.0, "q": 0, "h": 0, "locked": 0.0}) as server:
        settings = {
            "type": "opcua",
            "url": server.url,
            "security": "none",
            "monitor": "column",
            "target": "y",
        }
        output = connect_output(OpcOutputSettings(**settings, **nodes, max_age="3s"))

        def send_prediction(value, quality, age=0):
            output.send_payloads(
                [create_payload([time.time_ns() - age], y_pred=[value], y_quality=[quality])]
            )
            return [server.read(name) for name in "vqh"]

        output.check_connection()
        assert send_prediction(1.5, "good", age=HOUR) == [0.0, 0, 0]
        assert send_prediction(2.5, "good") == [2.5, 2, 1]
        assert send_prediction(np.nan, "bad") == [2.5, 0, 2]
        assert send_prediction(3.5, "uncertain") == [3.5, 1, 3]
        wait_until(lambda: output.on_tick() or server.read("q") == 0)
        server.kill()
        with pytest.raises(RetryableError):
            send_prediction(4.5, "good")
        server.start()
        assert send_prediction(5.5, "good")[:2] == [5.5, 2]
        output.close()
        assert server.read("q") == 0

        output = connect_output(OpcOutputSettings(**settings, **nodes | {"value": "ns=2;s=locked"}))
        with pytest.raises(InputError, match="read-only"):
            output.check_connection()
        output.close()


def test_write_back_sends_the_newest_row_and_no_backlog(site):
    with AsyncuaServer({"v": 0.0, "q": 0, "h": 0}) as server:
        output = {
            "type": "opcua",
            "url": server.url,
            "security": "none",
            "monitor": "column",
            "target": "purity",
        }
        site.write_config([output | {"value": "ns=2;s=v", "quality": "ns=2;s=q", "heartbeat": "ns=2;s=h"}])
        site.append_csv(make_live_data(200, ending="0min")[0])
        with site.run_in_thread():
            wait_until(lambda: server.read("h"))
            assert server.read("v") == site.read_results()["purity_pred"].iloc[-1]
            assert server.read("q") > 0
        assert server.read("q") == 0


def test_a_backlog_that_is_pushed_in_chunks_marks_cleared_alarms_as_stale(site):
    readings = make_live_data(400, fault=slice(50, 100))[0]
    with HttpReceiver() as hook:
        site.write_config(
            [WebhookHarness(hook).output], {"web": {"listen": "127.0.0.1:0"}}, readings={"type": "push"}
        )
        with site.run_in_thread():
            for start_row in range(0, 400, 20):
                PushHarness(site).write(readings[start_row : start_row + 20])
            wait_until(lambda: len(hook.accepted_bodies) == len(site.list_events()))
    assert {event["stale"] for event in WebhookHarness(hook).read_events() if event["kind"] == "sensor"} == {
        True
    }


def test_a_run_until_idle_attempts_every_delivery_and_then_reports_the_rejections(site, command):
    with HttpReceiver(lambda *_: (400, {}, b"")) as hook:
        site.write_config([WebhookHarness(hook).output])
        site.append_csv(make_live_data(300, fault=slice(50, 100))[0])
        with pytest.raises(InputError, match="Records of column were rejected"):
            site.run_until_idle()
        with site.open_reader() as store_reader:
            assert store_reader.get_rejections("webhook")[0] == len(site.list_events()) > 1
        hook.handle_request = lambda *_: (200, {}, b"")
        command("resend", site.config, "column", "webhook", "--from", "2001-01-01")
        site.run_until_idle()
    assert len(hook.accepted_bodies) == len(site.list_events())


class SelectiveMail(MailServer):
    """Refuses the addresses in `refused`, and records the recipients of the rest."""

    def __init__(self):
        super().__init__()
        self.refused, self.recipients = {"absent@example.org"}, []

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.refused:
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        self.recipients.append(address.partition("@")[0])
        return "250 OK"


@pytest.mark.parametrize("separator", [",", "&cc=", "&bcc="])
def test_a_refused_recipient_neither_duplicates_nor_delays_the_messages_of_others(separator):
    with SelectiveMail() as mail:
        url = mail.url.replace("shift@example.org", f"shift@example.org{separator}absent@example.org")
        output = connect_output(AppriseOutputSettings(type="apprise", url=url))
        for event_count in 1, 1, 2:
            with pytest.raises(RetryableError, match="Some recipients"):
                output.send_payloads([create_payload(events=map(create_event, range(event_count)))])
        assert mail.recipients == ["shift"] * 2
        mail.refused.clear()
        output.send_payloads([create_payload(events=map(create_event, range(2)))])
    assert mail.recipients == ["shift"] * 2 + ["absent"] * 2


def test_a_recipient_that_keeps_refusing_is_a_fault_until_the_resend(site, command, monkeypatch):
    monkeypatch.setattr(apprise, "RECIPIENT_RETRY_SECONDS", 0)
    with SelectiveMail() as mail:
        site.write_config([MailHarness(mail).output | {"url": f"{mail.url}&cc=absent@example.org"}])
        site.append_csv(make_live_data(100, ending="0min", fault=slice(90, 100))[0])
        with pytest.raises(InputError, match="rejected: Some recipients"):
            site.run_until_idle()
        alarm_id = site.list_events(change="raised")[0].id
        assert command("comment", site.config, "column", alarm_id, "seen")[0] == 0
        with pytest.raises(InputError, match="rejected: Some recipients"):
            site.run_until_idle()  # a comment pages nobody, so it does not show that the output works
        # Make every event stale.
        monkeypatch.setattr(OutputWorker, "_get_stale_cutoff", lambda *_: MAX_TIMESTAMP)
        command("resend", site.config, "column", "apprise", "--from", "2001-01-01")
        site.run_until_idle()
    assert mail.recipients == ["shift"]


def test_an_event_that_becomes_stale_during_an_outage_is_reported_as_lost():
    fresh = create_payload(events=[create_event()])
    stale = replace(fresh, events=[replace(fresh.events[0], is_stale=True)])
    with HttpReceiver(lambda *_: (500, {}, b"")) as service:
        output = connect_output(AppriseOutputSettings(type="apprise", url=f"json://127.0.0.1:{service.port}"))
        with pytest.raises(NothingToSendError):
            output.send_payloads([stale])
        with pytest.raises(RetryableError):
            output.send_payloads([fresh])
        with pytest.raises(PartialDeliveryError, match="became stale"):
            output.send_payloads([stale])


@pytest.mark.parametrize(("max_length", "expected_end"), [(600, "the active alarms."), (100, "123456...")])
def test_a_digest_fits_the_body_limit_of_the_service(monkeypatch, max_length, expected_end):
    monkeypatch.setattr("apprise.plugins.custom_json.NotifyJSON.body_maxlen", max_length)
    monkeypatch.setattr("apprise.plugins.custom_json.NotifyJSON.title_maxlen", 0)  # as with SMS
    with HttpReceiver(lambda *_: (200, {}, b"")) as service:
        output = connect_output(AppriseOutputSettings(type="apprise", url=f"json://127.0.0.1:{service.port}"))
        output.send_payloads(
            [
                create_payload(
                    events=[
                        *map(create_event, range(29)),
                        create_event(29, "urgent" + " 123456" * 20, "high"),
                    ]
                )
            ]
        )
    body = json.loads(service.accepted_bodies[0])["message"]
    assert len(body) <= max_length
    assert "(and 29 more)" in body and "urgent" in body
    assert body.endswith(expected_end)
