"""Sends InfluxQL queries and line protocol, and converts every failure to a softsense error."""

from base64 import b64encode
from dataclasses import dataclass, field
from typing import Any

import msgspec
from influxdb_client import InfluxDBClient
from influxdb_client.rest import ApiException
from urllib3.exceptions import HTTPError

from softsense.config.connections import InfluxServerSettings
from softsense.config.types import resolve_secret
from softsense.connectors import http
from softsense.errors import InputError, PermanentError, RetryableError
from softsense.utils.durations import SECOND

MAX_REPLY_BYTES = 512 << 20


@dataclass
class InfluxSeries:
    columns: list[str]
    values: list[list[Any]] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)


@dataclass
class _QueryResponse:
    error: str = ""
    series: list[InfluxSeries] = field(default_factory=list)
    results: list[_QueryResponse] = field(default_factory=list)


class _PayloadTooLargeError(PermanentError):
    """HTTP 413: the lines may be accepted in smaller requests."""


_DECODER = msgspec.json.Decoder(_QueryResponse)


class InfluxClient:
    def __init__(self, settings: InfluxServerSettings) -> None:
        self._description = f"InfluxDB at {settings.url}"
        self._database_parameters = {"db": settings.database}
        if settings.retention_policy:
            self._database_parameters["rp"] = settings.retention_policy
        self._headers = {}
        if settings.token:
            self._headers["Authorization"] = f"Token {http.read_token(settings.token)}"
        elif settings.username:
            credentials = f"{settings.username}:{resolve_secret(settings.password)}"
            self._headers["Authorization"] = f"Basic {b64encode(credentials.encode()).decode()}"
        self._client = InfluxDBClient(
            settings.url.rstrip("/"),
            timeout=settings.timeout * 1000 // SECOND,
            ssl_ca_cert=http.get_ca_path(settings.ca),
        )
        http.limit_replies(self._client.api_client.rest_client.pool_manager, MAX_REPLY_BYTES)

    def run_query(self, query: str) -> list[InfluxSeries]:
        # Chunked, since otherwise a server with max-row-limit silently truncates the result.
        options = {"epoch": "ns", "chunked": "true"}
        try:
            content_type = "application/x-www-form-urlencoded"
            _, body = self._send_post("/query", options, content_type, post_params=[("q", query)])
            chunks = _DECODER.decode_lines(body)
        except PermanentError as error:
            raise InputError(f"{error}. Check the source's settings.") from None
        except msgspec.DecodeError:
            raise RetryableError(
                f"{self._description} gave an answer that is cut short, or is not InfluxDB's."
            ) from None
        responses = [response for chunk in chunks for response in (chunk, *chunk.results)]
        for error_text in filter(None, (response.error for response in responses)):
            if "not found" in error_text:
                raise InputError(f"{self._description} says: {error_text}. Create it, or correct its name.")
            raise RetryableError(f"{self._description} says: {error_text}")
        return [series for response in responses for series in response.series]

    def write_lines(self, lines: list[str]) -> None:
        """Write `lines`, halving the request for as long as the server rejects it as too large."""
        body = "\n".join(lines).encode(errors="replace")
        try:
            status, _ = self._send_post("/write", {"precision": "ns"}, "text/plain; charset=utf-8", body=body)
        except _PayloadTooLargeError:
            if len(lines) == 1:
                raise
            try:
                self.write_lines(lines[: len(lines) // 2])
            except PermanentError:  # the second half is still written
                self.write_lines(lines[len(lines) // 2 :])
                raise
            self.write_lines(lines[len(lines) // 2 :])
            return
        if status != 204:  # such as a proxy's login page
            raise InputError(
                f"{self._description} answered a write with {status}, not 204. Check the address."
            )

    def close(self) -> None:
        self._client.close()

    def _send_post(
        self, path: str, options: dict[str, str], content_type: str, **content: object
    ) -> tuple[int, bytes]:
        # influxdb-client's query_api() and write_api() use only /api/v2, which InfluxDB 1.6 lacks, and its
        # queries are Flux, which InfluxDB 3 lacks. So /query and /write need call_api. Its two documented
        # underscore arguments select the raw response; by default it discards the body.
        try:
            response = self._client.api_client.call_api(
                path,
                "POST",
                query_params=list((self._database_parameters | options).items()),
                header_params=self._headers | {"Content-Type": content_type, "Accept": "application/json"},
                _preload_content=False,
                _return_http_data_only=True,
                **content,
            )
            return response.status, response.data
        except ApiException as error:
            if not error.status:
                raise RetryableError(f"Cannot reach {self._description}: {error.reason}") from None
            detail = (
                error.body.decode(errors="replace") if isinstance(error.body, bytes) else error.body or ""
            )
            status_error = http.create_status_error(
                self._description, error.status, error.headers or {}, detail
            )
            raise (
                _PayloadTooLargeError(*status_error.args) if error.status == 413 else status_error
            ) from None
        except (HTTPError, OSError) as error:
            raise RetryableError(
                f"Cannot reach {self._description}: {http.format_root_cause(error)}"
            ) from None
