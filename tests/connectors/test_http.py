"""HTTP responses that are slow, large, or quote a secret."""

import time
from contextlib import contextmanager, suppress
from itertools import chain, repeat
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Thread
from urllib.parse import quote_plus

import numpy as np
import pytest
import urllib3

from softsense.config.connections import InfluxOutputSettings, WebhookOutputSettings
from softsense.connectors import http
from softsense.connectors.base import OutboundEvent, OutputPayload
from softsense.connectors.registry import connect_output
from softsense.errors import InputError, RetryableError
from softsense.records import Event
from softsense.utils import redaction

OUTBOUND_EVENT = OutboundEvent(1, Event(0, "a1", "process", "raised", "TI-101", "high", "high"), False)
PAYLOAD = OutputPayload("column", "v1", 1, np.empty(0, np.int64), {}, [OUTBOUND_EVENT])
STATUS_LINE_OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture(autouse=True)
def isolate_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_secrets", set())


@contextmanager
def serve_bytes(create_chunks, delay_seconds=0.0):
    """Yield the URL of a server that answers a request's bytes with `create_chunks(request)`."""

    class Handler(BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                for chunk in create_chunks(self.request.recv(65536)):
                    self.request.sendall(chunk)
                    time.sleep(delay_seconds)
                while self.request.recv(65536):
                    pass

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def send_event(url):
    connect_output(WebhookOutputSettings(type="webhook", url=url, timeout="2s")).send_payloads([PAYLOAD])


@pytest.mark.parametrize("headers", [b"\r\n", b"Content-Length: 999999\r\n\r\n"])
def test_the_status_confirms_a_delivery_though_the_body_never_ends(headers):
    requests = []
    with serve_bytes(
        lambda request: requests.append(request) or chain([STATUS_LINE_OK + headers], repeat(b" ")), 0.1
    ) as url:
        send_event(url)
    assert len(requests) == 1


def test_an_influxdb_reply_that_never_ends_times_out():
    with serve_bytes(lambda _: chain([STATUS_LINE_OK + b"\r\n"], repeat(b" ")), 0.1) as url:
        output = connect_output(
            InfluxOutputSettings(type="influxdb", url=url, database="plant", timeout="1s")
        )
        with pytest.raises(RetryableError, match="timed out"):
            output.check_connection()


def test_headers_that_never_end_time_out():
    with (
        serve_bytes(lambda _: chain([STATUS_LINE_OK + b"X-Slow: "], repeat(b"x")), 0.1) as url,
        pytest.raises(RetryableError, match="timed out"),
    ):
        send_event(url)


@pytest.mark.parametrize(
    ("chunk", "delay_seconds", "cause"), [(b" ", 0.1, "timed out"), (b" " * 999, 0, "over")]
)
def test_a_body_that_is_read_has_a_deadline_and_a_size_limit(chunk, delay_seconds, cause):
    with (
        serve_bytes(lambda _: chain([STATUS_LINE_OK + b"\r\n"], repeat(chunk)), delay_seconds) as url,
        urllib3.PoolManager(retries=False, timeout=2) as manager,
    ):
        http.limit_replies(manager, 10_000)
        with pytest.raises(urllib3.exceptions.HTTPError) as error:
            manager.request("GET", url)
    assert cause in http.format_root_cause(error.value)


@pytest.mark.parametrize("reply", [b"HTTP/1.1 404 No handler for %s\r\n\r\n", b"echo %s\r\n"])
def test_an_error_never_quotes_the_path_of_a_webhook(reply):
    with (
        serve_bytes(lambda request: [reply % request.split()[1]]) as url,
        pytest.raises((InputError, RetryableError)) as error,
    ):
        send_event(f"{url}/xyz")
    assert "xyz" not in str(error.value)


def test_a_malformed_secret_url_is_not_quoted(monkeypatch):
    monkeypatch.setenv("HOOK", "http://127.0.0.1:xyz/")
    with pytest.raises(InputError, match=r"^The webhook's `url` is not an address"):
        send_event({"env": "HOOK"})


@pytest.mark.parametrize("encode", [str, repr, ascii, quote_plus, lambda text: repr(text.encode())])
def test_a_secret_is_redacted_in_any_encoding_and_before_truncation(encode):
    secret = redaction.register_secret("hunter2 \\/ä" + "x" * 20)
    assert "hunter" not in str(http.create_status_error("InfluxDB", 401, {}, "." * 280 + encode(secret)))


def test_components_of_a_secret_url_are_redacted_but_ordinary_words_are_not():
    redaction.register_secret("https://me:p%40ss@chat.example/services/v1/T0KEN12345?sig=abcd&room=Z9876543")
    text = "chat.example services v1: p@ss T0KEN12345 abcd Z9876543"
    assert redaction.redact_secrets(text) == "chat.example services v1: *** *** *** ***"


def test_credentials_that_were_never_registered_are_redacted_by_their_form():
    text = "http://h/q?u=a&p=xyz x://me:x/yz@h {'Authorization': 'Basic eHl6'}"
    assert redaction.redact_secrets(text) == "http://h/q?*** x://me:***@h {'Authorization': 'Basic ***'}"
