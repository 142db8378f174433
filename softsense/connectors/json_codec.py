"""Decodes JSON readings and encodes JSON results and events, for MQTT, HTTP push and the webhook."""

import time
from collections.abc import Iterator
from itertools import pairwise
from math import nan
from typing import Any, NamedTuple
from uuid import NAMESPACE_OID, uuid5

import msgspec

from softsense.connectors.base import OutboundEvent, OutputPayload, PollResult, SourceRequest
from softsense.errors import InputError
from softsense.records import MAX_GAP_STEPS, TRUNCATED_GAP_STEPS, LabResult
from softsense.tables.options import normalize_name
from softsense.tables.samples import build_readings, parse_lab_result
from softsense.utils.durations import MINUTE, format_duration
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, format_iso, parse_timestamp

MAX_PAYLOAD_BYTES = 4 << 20
MAX_PAYLOAD_STEPS = 250_000  # grid steps that the timestamps of one payload may span
LIVE_TOLERANCE = 15 * MINUTE  # between a live message's timestamp and this machine's clock
_TIME_KEYS = "time", "timestamp", "ts"
_RESERVED_KEYS = {*_TIME_KEYS, "available", "tag", "value", "values"}


class _JsonSample(NamedTuple):
    name: str  # as the message spells it
    timestamp: int
    available: int | None
    value: float | str | None


class SampleCollector:
    """Collects the samples of several messages into one PollResult.

    Steps up to `after` are already stored.
    """

    def __init__(self, request: SourceRequest, after: int = MIN_TIMESTAMP) -> None:
        self._reading_tags, self._period, self._after = set(request.tags), request.period, after
        self._zone = request.read_options.timezone
        self._names = {normalize_name(name): name for name in request.names} | {
            name: name for name in request.names
        }
        self._tags, self._timestamps, self._values = list[str](), list[int](), list[object]()
        self._labs: list[LabResult] = []
        self._unreadable_count = 0
        self.ignored_names: set[str] = set()  # keys and tags that the model does not have

    @property
    def is_empty(self) -> bool:
        return not (self._tags or self._labs)

    def match_name(self, name: str) -> str:
        """Return the model's tag or target that matches `name`, ignoring case, or ""."""
        return self._names.get(name) or self._names.get(normalize_name(name), "")

    def add_payload(self, payload: bytes, received_timestamp: int | None, tag: str = "") -> str:
        """Add the valid entries of `payload`, and return the error of the first invalid one, or "".

        An entry with no time takes `received_timestamp`, and a bare value belongs to `tag`.
        If InputError is raised, nothing was added.
        """
        entries, samples, error_count, first_error = _decode_entries(payload, tag), list[_JsonSample](), 0, ""
        for entry in entries:
            try:
                samples += list(self._parse_entry(entry, received_timestamp, None, tag))
            except InputError as error:
                error_count, first_error = error_count + 1, first_error or str(error)
        if error_count and error_count == len(entries):
            raise InputError(first_error)
        names = {name: self.match_name(name) for name in {sample.name for sample in samples}}
        self._check_step_count(
            {sample.timestamp for sample in samples if names[sample.name] in self._reading_tags}
        )
        self._unreadable_count += error_count
        for name, timestamp, available, value in samples:
            if not (model_name := names[name]):
                self.ignored_names.add(name)
            elif available is not None or (value is None and not self._reading_tags):
                self._labs.append(parse_lab_result(model_name, timestamp, available, value))
            else:
                self._tags.append(model_name)
                self._timestamps.append(timestamp)
                self._values.append(nan if value is None else value)
        return first_error

    def to_poll_result(self) -> PollResult:
        readings = build_readings(self._tags, self._timestamps, self._values)
        return PollResult(readings, self._labs, unreadable_count=self._unreadable_count)

    def _parse_entry(
        self, entry: object, timestamp: int | None, available: int | None, tag: str, is_nested: bool = False
    ) -> Iterator[_JsonSample]:
        """Yield the samples of `entry`. `timestamp`, `available` and `tag` are its defaults."""
        fields: dict[str, Any] = dict(entry) if isinstance(entry, dict) else {"value": entry}
        # A tag of the model may be named "TS" or "Value". Then only the lower-case key is reserved.
        keys = {
            name: key
            for key in fields
            if (name := key.lower()) in _RESERVED_KEYS
            and (key == name or is_nested or not self.match_name(key))
        }
        time_value = next((fields.pop(keys[name]) for name in _TIME_KEYS if name in keys), None)
        if time_value is not None:
            timestamp = parse_json_timestamp(time_value, self._zone)
        if "available" in keys and (time_value := fields.pop(keys["available"])) is not None:
            available = parse_json_timestamp(time_value, self._zone)

        cells = None  # None: the remaining fields are the cells
        if "value" in keys or is_nested:
            name = fields.pop(keys["tag"]) if "tag" in keys and not is_nested else tag
            if not name:
                raise InputError('A value has no tag. Send {"tag": NAME, "value": X}, or {NAME: X, ...}.')
            cells = {str(name): fields.pop(keys["value"]) if "value" in keys else None}
        elif "values" in keys and isinstance(fields[keys["values"]], dict):
            cells = fields.pop(keys["values"])
        quality_keys = [
            key for key in fields if key.lower() == "quality" and not (cells is None and self.match_name(key))
        ]
        qualities = [fields.pop(key) for key in quality_keys]
        is_good = all(map(_is_good_quality, qualities))
        if cells is not None:
            self.ignored_names.update(fields)

        for name, cell in (fields if cells is None else cells).items():
            if isinstance(cell, dict) and not is_nested and self.match_name(name):
                for sample in self._parse_entry(cell, timestamp, available, name, is_nested=True):
                    yield sample if is_good else sample._replace(value=None)
            elif timestamp is None:
                raise InputError('A reading has no time. Add "time".')
            else:
                yield _JsonSample(name, timestamp, available, _parse_value(cell) if is_good else None)

    def _check_step_count(self, timestamps: set[int]) -> None:
        """Raise if the readings would add over MAX_PAYLOAD_STEPS rows to the store.

        Every step between two readings becomes a row. Late and future readings add none.
        """
        max_timestamp = time.time_ns() + LIVE_TOLERANCE
        steps = sorted(
            timestamp // self._period for timestamp in timestamps if self._after < timestamp <= max_timestamp
        )
        gaps = (later - earlier for earlier, later in pairwise(steps))
        step_count = sum(gap if gap <= MAX_GAP_STEPS else TRUNCATED_GAP_STEPS for gap in gaps)
        if step_count > MAX_PAYLOAD_STEPS:
            raise InputError(
                f"The timestamps span {step_count:,} steps of {format_duration(self._period)}, and the limit "
                f"for one message is {MAX_PAYLOAD_STEPS:,}. Correct them, or send a shorter period at a time."
            )


def _decode_entries(payload: bytes, tag: str) -> list[object]:
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise InputError(f"The message is over 4 MB ({len(payload):,} bytes). Send it in parts.")
    try:
        message = msgspec.json.decode(payload)
    except (ValueError, RecursionError) as error:
        if not tag or payload.lstrip()[:1] in (b"{", b"["):
            raise InputError(f"{error}. Send JSON, with null for a bad value.") from None
        message = payload.decode(errors="replace").strip()  # a bare word, such as RUN
    return message if isinstance(message, list) else [message]


def _is_good_quality(quality: object) -> bool:
    return quality is True or quality == 192 or str(quality).lower().startswith("good")


def _parse_value(cell: object) -> float | str | None:
    if isinstance(cell, (int, float)):
        return float(cell) if abs(cell) < 1e308 else None
    return cell if isinstance(cell, str) else None


def infer_epoch_unit(epoch_time: float) -> int:
    """Return the nanoseconds per unit (s, ms, µs or ns) of a Unix time from 1973 to 2100."""
    return 10**9 if epoch_time < 1e11 else 10**6 if epoch_time < 1e14 else 10**3 if epoch_time < 1e17 else 1


def parse_json_timestamp(time_value: object, zone: str | None = None) -> int:
    """Convert Unix time or ISO 8601 text to nanoseconds. Naive text is local time in `zone`.

    >>> {parse_json_timestamp(value) for value in ("2025-01-01T01:00:00+01:00", 1735689600, 1735689600000)}
    {1735689600000000000}
    """
    if isinstance(time_value, int):
        timestamp = time_value * infer_epoch_unit(time_value)
    elif isinstance(time_value, float):
        timestamp = (
            round(time_value * infer_epoch_unit(time_value) / 1000) * 1000
            if 0 < time_value < MAX_TIMESTAMP
            else 0
        )
    else:
        # A local time that is ambiguous at the end of daylight saving is resolved only if it is near now.
        now = time.time_ns()
        timestamp = parse_timestamp(time_value, zone, near=range(now - LIVE_TOLERANCE, now + LIVE_TOLERANCE))
    if not 10**17 <= timestamp < MAX_TIMESTAMP:
        raise InputError(
            f"{str(time_value)[:40]!r} is not a time. Send one like 2025-01-31T06:00:00Z, or Unix time."
        )
    return timestamp


def encode_event(monitor: str, outbound: OutboundEvent) -> tuple[str, bytes]:
    """Return the event's idempotency key, which is the same in every attempt, and its JSON."""
    event = outbound.event
    key = str(uuid5(NAMESPACE_OID, f"{monitor}/{outbound.sequence_number}/{event.id}/{event.time}"))
    fields = {"key": key, "monitor": monitor, **vars(event), "time": format_iso(event.time)}
    return key, msgspec.json.encode(fields | {"stale": outbound.is_stale, "shelved": outbound.is_shelved})


def encode_results(payload: OutputPayload) -> list[bytes]:
    """Return one JSON document for each result row. NaN is encoded as null."""
    names = ["monitor", "model", "time", *payload.columns]
    rows = zip(
        map(format_iso, payload.timestamps),
        *(cells.tolist() for cells in payload.columns.values()),
        strict=True,
    )
    return [
        msgspec.json.encode(dict(zip(names, [payload.monitor, payload.model_version, *row], strict=True)))
        for row in rows
    ]
