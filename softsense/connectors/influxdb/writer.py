"""Writes results, events, lab results and contributions as line protocol. Writes are idempotent."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from math import isfinite

from softsense.config.connections import InfluxOutputSettings
from softsense.connectors.base import Output, OutputPayload
from softsense.connectors.influxdb.client import InfluxClient
from softsense.errors import PermanentError


class InfluxWriter(Output):
    max_row_count, max_event_count = 5000, 1000

    def __init__(self, settings: InfluxOutputSettings) -> None:
        self._client, self._measurement = InfluxClient(settings), _escape_name(settings.measurement, " ,")

    def send_payloads(self, payloads: list[OutputPayload]) -> None:
        self._client.write_lines([line for payload in payloads for line in self._encode_lines(payload)])

    def check_connection(self) -> None:
        with suppress(PermanentError):  # versions differ on whether a write may be empty
            self._client.write_lines([])

    def close(self) -> None:
        self._client.close()

    def _encode_lines(self, payload: OutputPayload) -> Iterator[str]:
        monitor_tag = f"monitor={_escape_name(payload.monitor)}"

        def format_line(suffix: str, timestamp: int, tags: dict[str, str], **fields: object) -> str:
            tag_set = "".join(f",{key}={_escape_name(value)}" for key, value in tags.items() if value)
            field_set = ",".join(filter(None, (_format_field(key, value) for key, value in fields.items())))
            return f"{self._measurement}_{suffix},{monitor_tag}{tag_set} {field_set} {timestamp}"

        prefix = f"{self._measurement},{monitor_tag} {_format_field('model', payload.model_version)}"
        columns = [
            [_format_field(key, cell) for cell in cells.tolist()] for key, cells in payload.columns.items()
        ]
        for timestamp, *cells in zip(payload.timestamps.tolist(), *columns, strict=True):
            yield f"{prefix},{','.join(filter(None, cells))} {timestamp}"
        for outbound in payload.events:
            event = outbound.event
            # Points with equal tags and timestamps overwrite each other, so each is offset by under 1 ms.
            timestamp = event.time + outbound.sequence_number % 10**6
            texts = {"id": event.id, "tag": event.tag, "message": event.message, "priority": event.priority}
            yield format_line("events", timestamp, {"kind": event.kind, "change": event.change}, **texts)
        for lab in payload.labs:
            value = {"label" if isinstance(lab.value, str) else "value": lab.value}
            yield format_line("labs", lab.time, {"target": lab.target}, withdrawn=lab.value is None, **value)
        for contribution in payload.contributions:
            yield format_line(
                "contributions",
                contribution.time,
                {"tag": contribution.tag},
                deviation=contribution.deviation,
                observed=contribution.observed,
                expected=contribution.expected,
            )


def _format_field(key: str, value: object) -> str:
    """Return key=value, or "" for a missing value. Numbers are floats: a field's type is fixed."""
    if isinstance(value, str):
        return f"{_escape_name(key)}={_quote_string(value)}" if value else ""
    if isinstance(value, int | float) and isfinite(value):
        return f"{_escape_name(key)}={float(value)!r}"
    return ""


@lru_cache(4096)
def _quote_string(text: str) -> str:
    return '"' + re.sub(r"[\r\n]", " ", text[:10_000]).replace("\\", "\\\\").replace('"', '\\"') + '"'


@lru_cache(4096)
def _escape_name(text: str, special_characters: str = " ,=") -> str:
    r"""Escape a name, and replace what line protocol cannot carry: line breaks and some backslashes.

    >>> print(_escape_name("a b,c=d\\"))
    a\ b\,c\=d/
    """
    text = re.sub(r"\\+(?=[ ,=\"]|$)", lambda slashes: "/" * len(slashes[0]), re.sub(r"[\r\n\t]", " ", text))
    return re.sub(f"[{special_characters}]", r"\\\g<0>", text)
