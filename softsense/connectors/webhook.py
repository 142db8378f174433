"""Output that sends each event as one JSON POST."""

from http.client import responses

import urllib3

from softsense.config.connections import WebhookOutputSettings
from softsense.config.types import resolve_secret
from softsense.connectors import http
from softsense.connectors.base import Output, OutputPayload
from softsense.connectors.json_codec import encode_event
from softsense.errors import InputError, RetryableError
from softsense.utils.durations import SECOND

MAX_REPLY_BYTES = 1 << 20


class WebhookWriter(Output):
    max_event_count = 1  # so that a rejection or a retry affects only one event

    def __init__(self, settings: WebhookOutputSettings) -> None:
        self._url = resolve_secret(settings.url).strip()
        try:
            url = urllib3.util.parse_url(self._url)
        except ValueError:  # its message quotes the URL
            url = urllib3.util.Url()
        if url.scheme not in ("http", "https") or not url.host:  # with no scheme it would go unencrypted
            raise InputError("The webhook's `url` is not an address. Write it like https://HOST/PATH.")
        self._description = f"the webhook at {url.host}"  # its path may be the secret
        self._headers = {"Content-Type": "application/json"}
        if settings.token:
            self._headers["Authorization"] = f"Bearer {http.read_token(settings.token)}"
        # No redirects: they could leak the token, or end at a login page that returns 200.
        self._pool = urllib3.PoolManager(
            retries=False,
            timeout=urllib3.Timeout(total=settings.timeout / SECOND),
            ca_certs=http.get_ca_path(settings.ca),
        )
        http.limit_replies(self._pool, MAX_REPLY_BYTES)

    def send_payloads(self, payloads: list[OutputPayload]) -> None:
        for payload in payloads:
            for outbound in payload.events:
                key, body = encode_event(payload.monitor, outbound)
                response = self._send_request("POST", body, {"Idempotency-Key": key})
                if not 200 <= response.status < 300:
                    # The receiver's own reason phrase may quote the URL.
                    raise http.create_status_error(
                        self._description,
                        response.status,
                        response.headers,
                        responses.get(response.status, ""),
                    )

    def check_connection(self) -> None:
        self._send_request("OPTIONS", None, {})  # any status passes: many receivers allow only POST

    def close(self) -> None:
        self._pool.clear()

    def _send_request(
        self, method: str, body: bytes | None, headers: dict[str, str]
    ) -> urllib3.BaseHTTPResponse:
        try:
            response = self._pool.request(
                method,
                self._url,
                body,
                headers=self._headers | headers,
                redirect=False,
                preload_content=False,
            )
        except urllib3.exceptions.HTTPError as error:
            raise RetryableError(
                f"Cannot reach {self._description}: {http.format_root_cause(error)}"
            ) from None
        # Only the status counts. A body of known length is read only so that the connection can be reused.
        if "Content-Length" in response.headers or response.status == 204:
            response.drain_conn()
        response.close()
        response.release_conn()
        return response
