"""The HTTP server: push, access control, metrics, TLS and connection limits."""

import json
import re
import socket
import ssl
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from threading import Event
from types import SimpleNamespace
from urllib.parse import quote, urlsplit

import pytest
from support.browsers import ApiClient
from support.harnesses import MqttHarness, PushHarness, to_documents
from support.servers import (
    TIMEOUT_SECONDS,
    HttpReceiver,
    PrometheusServer,
    create_certificate,
    fetch_url,
    find_free_port,
    wait_until,
)
from support.sites import make_live_data

from softsense.web import access_control, server

WEB_SETTINGS = {"listen": "127.0.0.1:0"}


@pytest.fixture
def push(site):
    site.write_config(readings={"type": "push"}, labs={"type": "push"}, top={"web": WEB_SETTINGS})
    with site.run_in_thread():
        yield PushHarness(site)


def test_push_responds_with_outcome_counts_once_the_rows_are_stored(site, push):
    readings = make_live_data(5)[0]
    assert push.write(readings.assign(other=1)) == {"accepted": 30, "rows": 5, "ignored": ["other"]}
    assert len(site.read_results()) == 5
    assert push.write(readings[:1]) == {"late": 6, "ignored": []}
    lab = {"time": readings.index[2].isoformat(), "purity": "<95"}
    assert push.post(lab, "column/labs")[1]["labs"] == 1
    assert push.post(lab, "column/labs")[1] == {"ignored": []}
    assert push.post(lab | {"purity": None}, "column/labs")[1]["labs"] == 1


def test_invalid_pushes_are_rejected_and_store_nothing(site, push):
    valid_rows = to_documents(make_live_data(2)[0])
    for body, expected_text in [
        (b"time,a\n1,2", "Send JSON"),
        (b"[" * 100_000, "Send JSON"),
        ([{"time": "31/01/2025", "TI-101": 1}], "is not a time"),
        ([{"time": 1_600_000_000 + month * 30 * 86400, "TI-101": 1} for month in range(7)], "259,200 steps"),
        ({"TI-999": 1}, "None of these names"),
        (7, "has no tag"),
    ]:
        status, response = push.post(body)
        assert (status, expected_text in response["detail"]) == (400, True)
    assert push.post(valid_rows, "other/readings")[0] == 404
    assert push.post(valid_rows, Origin="http://elsewhere.example")[0] == 403
    assert push.post(valid_rows, Origin="null")[0] == 403
    assert push.post(valid_rows, Sec_Fetch_Site="cross-site")[0] == 403
    assert push.post(valid_rows, Host="elsewhere.example")[0] == 421
    for header, body in (
        (("Content-Length", 10**9), b""),
        (("Transfer-Encoding", "chunked"), b"400001\r\n" + b" " * 0x400001),
    ):
        connection = HTTPConnection(site.url.removeprefix("http://"))
        connection.putrequest("POST", "/api/monitors/column/readings")
        connection.putheader(*header)
        connection.endheaders(body)
        assert connection.getresponse().status == 413
        connection.close()
    assert site.read_results().empty
    assert push.post(valid_rows, Origin=site.url)[0] == 200


def test_with_users_each_permission_is_separate(site, monkeypatch):
    monkeypatch.setenv("VIEW", "look-only")
    (site.directory / "secret").write_text("may-push\n")
    users = [
        {"name": "viewer", "password": {"env": "VIEW"}},
        {"name": "gateway", "password": {"file": "secret"}, "rights": ["push"]},
    ]
    site.write_config(readings={"type": "push"}, top={"web": WEB_SETTINGS | {"users": users}})
    push, body = PushHarness(site), to_documents(make_live_data(1)[0])
    with site.run_in_thread():
        for credentials, status in [
            (b"gateway:may-push", 200),
            (b"viewer:look-only", 403),
            (b"viewer:may-push", 401),
        ]:
            assert push.post(body, Authorization=f"Basic {b64encode(credentials).decode()}")[0] == status
        assert push.post(body, Authorization="Bearer may-push")[0] == 200
        assert push.post(body, Authorization="Bearer ")[0] == push.post(body)[0] == 401
        with pytest.raises(OSError, match="401"):
            fetch_url(f"{site.url}/metrics")
        assert json.load(fetch_url(f"{site.url}/healthz")) == {"status": "ok", "faults": 0}


def test_failed_logins_block_one_address_until_the_window_ends(site, monkeypatch):
    monkeypatch.setenv("VIEW", "correct")
    site.write_config(
        readings={"type": "push"},
        top={"web": WEB_SETTINGS | {"users": [{"name": "viewer", "password": {"env": "VIEW"}}]}},
    )
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("softsense.web.access_control.time", clock)

    def get_status(token, **headers):
        return ApiClient(site.url, Authorization=f"Bearer {token}", **headers).send_request("")[0]

    with site.run_in_thread():
        assert [get_status(token) for token in [*["stale"] * 12, "correct"]] == [401] * 12 + [200]
        assert [get_status(token) for token in [*range(10), "correct"]] == [401] * 9 + [429] * 2
        # A proxy names another client in this header.
        assert get_status("correct", **{"X-Forwarded-For": "127.0.0.2"}) == 200
        clock.monotonic = lambda: 60
        assert get_status("correct") == 200


def test_prometheus_can_scrape_every_metric_that_the_rules_use(site):
    rules = (Path(__file__).parents[2] / "deploy" / "prometheus-rules.yaml").read_text()
    with HttpReceiver(lambda *_: (503, {}, b"")) as failing_receiver:
        site.write_config(
            [{"type": "influxdb", "url": failing_receiver.url, "database": "plant"}],
            top={"web": WEB_SETTINGS},
        )
        site.append_csv(make_live_data(50, ending="0min")[0])
        with site.run_in_thread(), PrometheusServer(site.url.removeprefix("http://")) as prometheus:
            wait_until(lambda: prometheus.query("softsense_outbox_rows == 50 and softsense_output_up == 0"))
            for name in {*re.findall(r"softsense_\w+", rules), "softsense_prediction", "softsense_health"}:
                assert prometheus.query(name), name
            assert json.load(fetch_url(f"{site.url}/healthz"))["status"] == "degraded"


def test_a_port_in_use_gives_a_one_line_error(site, command):
    with HttpReceiver() as receiver:
        site.write_config(top={"web": {"listen": f"127.0.0.1:{receiver.port}"}})
        assert "Set another `listen`" in command("run", site.config)[0]


def test_no_secret_reaches_the_log_the_store_or_an_error(site, command, monkeypatch):
    secret = "hunter2/&"
    with HttpReceiver(lambda *_: (401, {}, f"bad token {secret}".encode())) as receiver:
        monkeypatch.setenv("TOKEN", secret)
        monkeypatch.setenv("HOOK", f"http://127.0.0.1:{find_free_port()}/hunter2")
        monkeypatch.setenv("CHAT", f"json://me:hunter2@127.0.0.1:{find_free_port()}")
        outputs = [
            {"type": "influxdb", "url": receiver.url, "database": "plant", "token": {"env": "TOKEN"}},
            {"type": "webhook", "url": {"env": "HOOK"}},
            {"type": "apprise", "url": {"env": "CHAT"}, "priority": "low"},
        ]
        site.write_config(outputs, top={"log": {"format": "json", "level": "debug"}})
        site.append_csv(make_live_data(100, fault=slice(50, 100))[0])
        error, log = command("run", site.config, "--until-idle")
        printed_texts = [error, log, *command("check", site.config), command("status", site.config)[1]]
    assert "bad token ***" in error
    assert sum(json.loads(line)["level"] == "warning" for line in log.splitlines()) == 3
    assert "hunter2" not in "".join(printed_texts)
    assert b"hunter2" not in (site.directory / "state" / "softsense.db").read_bytes()


def test_extreme_and_invalid_values_do_not_stop_the_monitor(site, push):
    readings = make_live_data(300)[0]
    push.write(readings[:100])
    invalid_values = [
        "I/O Timeout",
        1e300,
        -1e300,
        1e25,
        1e25,
        10**400,
        True,
        [1],
        {},
        None,
        "",
        "inf",
        1e-320,
    ]
    rows = to_documents(readings[100:])
    for row, value in zip(rows, invalid_values, strict=False):
        row["TI-101"] = value
        assert push.post({"time": row["time"], "purity": value}, "column/labs")[0] in (200, 400)
        assert push.post(row)[0] in (200, 400)
    assert push.post(rows[len(invalid_values) :])[0] == 200
    assert not site.list_events(kind="model", priority="high")
    assert site.read_results()["purity_pred"][-20:].between(90, 100).all()


def test_tls_and_allowed_host_names(site, monkeypatch):
    monkeypatch.setenv("VIEW", "look-only")
    certificate, key = create_certificate(site.directory / "web")
    users = [{"name": "viewer", "password": {"env": "VIEW"}}]
    web = WEB_SETTINGS | {"certificate": certificate, "key": key, "users": users, "hosts": ["plant.example"]}
    site.write_config(readings={"type": "push"}, top={"web": web})
    with site.run_in_thread():
        tls_context = ssl.create_default_context(cafile=certificate)
        for host, status in ("plant.example", 200), ("elsewhere.example", 421):
            with closing(
                HTTPSConnection(site.url.removeprefix("https://"), context=tls_context)
            ) as connection:
                connection.request("GET", "/healthz", headers={"Host": host})
                assert connection.getresponse().status == status


def test_an_invalid_entry_is_skipped_and_counted(site, push):
    rows = to_documents(make_live_data(5)[0])
    status, response = push.post([*rows[:2], {"time": "31/01/2025", "TI-101": 1}, 7, *rows[2:]])
    assert (status, response["rows"], response["unreadable"]) == (200, 5, 2)
    assert "'31/01/2025' is not a time" in response["error"]


PARTIAL_REQUESTS = [
    b"",
    b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\nX-Slow: ",
    b"POST /api/monitors/column/readings HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 99999\r\n\r\n[",
]


def open_connection(site, request):
    connection = socket.create_connection(("127.0.0.1", urlsplit(site.url).port), TIMEOUT_SECONDS)
    connection.sendall(request)
    return connection


@pytest.mark.parametrize("partial_request", PARTIAL_REQUESTS, ids=["idle", "headers", "body"])
def test_stalled_clients_cannot_occupy_every_connection(site, push, monkeypatch, partial_request):
    monkeypatch.setattr(server, "HEADER_TIMEOUT_SECONDS", 3600)
    with ExitStack() as stack:
        for _ in range(server.MAX_CONNECTIONS + 20):
            stack.enter_context(open_connection(site, partial_request))
        assert wait_until(lambda: json.load(fetch_url(f"{site.url}/healthz")))["status"] == "ok"
        assert push.write(make_live_data(2)[0])["rows"] == 2


@pytest.mark.parametrize("partial_request", PARTIAL_REQUESTS, ids=["idle", "headers", "body"])
def test_a_slow_client_times_out_though_it_keeps_sending(site, push, monkeypatch, caplog, partial_request):
    monkeypatch.setattr(server, "HEADER_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(server, "TRANSFER_TIMEOUT_SECONDS", 0.5)
    with open_connection(site, partial_request) as connection:
        connection.setblocking(False)

        def is_closed():
            try:
                with suppress(BlockingIOError):
                    connection.send(b" " if partial_request else b"")
                    return connection.recv(1) == b""
            except ConnectionError:
                return True

        wait_until(is_closed)
    assert not [record for record in caplog.records if record.exc_info]


def test_expensive_requests_beyond_the_limit_wait_and_then_get_503(site, push, monkeypatch):
    release, started = Event(), []

    def read_trend(*_):
        started.append(True)
        return release.wait(TIMEOUT_SECONDS)

    monkeypatch.setattr("softsense.web.api.queries.read_trend", read_trend)
    monkeypatch.setattr(server, "HEADER_TIMEOUT_SECONDS", 1.5)  # a slow handler is not a slow client
    monkeypatch.setattr(access_control, "QUEUE_TIMEOUT_SECONDS", 3)
    api = ApiClient(site.url, "column")
    with ThreadPoolExecutor(access_control.MAX_EXPENSIVE_REQUESTS) as pool:
        futures = [
            pool.submit(api.send_request, "trend") for _ in range(access_control.MAX_EXPENSIVE_REQUESTS)
        ]
        wait_until(lambda: len(started) == len(futures))
        assert (api.send_request("health")[0], api.send_request("events")[0]) == (503, 200)
        release.set()
        assert {future.result()[0] for future in futures} == {200}
    assert api.send_request("health")[0] == 200


def test_a_rejected_delivery_is_a_fault_until_a_resend_succeeds(site, command):
    def get_fault_indicators():
        return [
            json.load(fetch_url(f"{site.url}/healthz"))["status"] == "degraded",
            'softsense_output_up{output="webhook"} 0' in fetch_url(f"{site.url}/metrics").read().decode(),
            "rejected" in str(json.load(fetch_url(f"{site.url}/api/monitors/column"))["warnings"]),
            "FAULT output webhook" in command("status", site.config)[1],
        ]

    with HttpReceiver(lambda *_: (400, {}, b"")) as receiver:
        site.write_config([{"type": "webhook", "url": receiver.url}], top={"web": WEB_SETTINGS})
        site.append_csv(make_live_data(100, ending="0min", fault=slice(90, 100))[0])
        with site.run_in_thread():
            wait_until(lambda: all(get_fault_indicators()))
        receiver.handle_request = lambda *_: (204, {}, b"")
        with site.run_in_thread():
            assert all(get_fault_indicators())
            assert command("resend", site.config, "column", "webhook", "--from", "2001-01-01")[0] == 0
            wait_until(lambda: not any(get_fault_indicators()))
        with site.run_in_thread():
            assert not any(get_fault_indicators())


@pytest.mark.parametrize("name", ["塔", "टंकी 1"])
def test_a_name_in_any_script_works_in_urls_topics_metrics_and_exports(site, command, mosquitto, name):
    with MqttHarness(mosquitto) as mqtt:
        site.write_config([mqtt.output], name=name, readings={"type": "push"}, top={"web": WEB_SETTINGS})
        with site.run_in_thread():
            rows = to_documents(make_live_data(3, ending="0min")[0])
            assert PushHarness(site).post(rows, f"{quote(name)}/readings")[1]["rows"] == 3
            assert json.load(fetch_url(f"{site.url}/api/monitors/{quote(name)}/trend"))["rows"] == 3
            assert (
                f'softsense_rows_total{{monitor="{name}"}} 3'
                in fetch_url(f"{site.url}/metrics").read().decode()
            )
            assert wait_until(lambda: mqtt.received_messages)[0].topic == f"{mqtt.topic}/{name}/results"
    assert command("export", site.config, name, "-o", site.directory / f"{name}.csv")[0] == 0
    assert len((site.directory / f"{name}.csv").read_text().splitlines()) == 4
