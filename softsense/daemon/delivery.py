"""Delivers stored records to one output, in its own thread so that no output waits for another.

The store holds a delivery offset for each output and monitor. It advances only after the output has accepted
or permanently rejected the records, so delivery is at least once.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from softsense.config.connections import OutputSettings
from softsense.connectors.base import OutboundEvent, Output, OutputPayload, compute_backoff
from softsense.daemon.ingest.runner import MonitorRunner
from softsense.daemon.store.blocks import StoredBlock, join_blocks
from softsense.daemon.store.reader import StoreReader
from softsense.daemon.store.records import DaemonHealth, DeliveryOffset, Rejection
from softsense.daemon.store.writer import StoreWriter
from softsense.daemon.writer import WriterThread
from softsense.errors import (
    InputError,
    NothingToSendError,
    PartialDeliveryError,
    PermanentError,
    RateLimitedError,
    RetryableError,
    ShutdownError,
)
from softsense.records import BACKFILL_PREFIX, Event
from softsense.utils.durations import SECOND
from softsense.utils.redaction import format_error
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, format_iso

log = logging.getLogger("softsense")

STALE_AGE = 15 * 60 * SECOND  # or three sampling periods, if that is longer
MAX_HOLD_SECONDS = 600  # the limit on holding events back while their monitor catches up
BACKLOG_IDLE_TIMEOUT = 2 * SECOND  # a pushed backlog has ended once no row has arrived for this long
_NO_ROWS = StoredBlock("", np.empty(0, np.int64), {})
_PRIORITY_RANKS = {"low": 0, "medium": 1, "high": 2}


@dataclass(frozen=True)
class _PendingDelivery:
    payload: OutputPayload
    start_offset: DeliveryOffset
    end_offset: DeliveryOffset
    has_more: bool  # the store holds more for this output


class OutputWorker:
    def __init__(
        self,
        name: str,
        settings: OutputSettings,
        connect: Callable[[OutputSettings], Output],
        runners: Mapping[str, MonitorRunner],
        store: StoreWriter,
        writer: WriterThread,
        health: DaemonHealth,
        until_idle: bool,
    ) -> None:
        self.name, self._settings, self._connect = name, settings, connect
        self._runners, self._store, self._writer, self._health = runners, store, writer, health
        self._pending_monitors: dict[str, None] = {}  # may have new records; in FIFO order
        self._held_since: dict[str, float] = {}
        self._wakeup, self._stop_requested = threading.Event(), threading.Event()
        self._is_busy, self._backlog_quiet_time = False, 0 if until_idle else BACKLOG_IDLE_TIMEOUT
        self._until_idle, self._status_lock = until_idle, threading.Lock()
        self._retry_error = ""  # why the last attempt failed
        # The reason for each monitor whose last delivery was rejected. A cursor keeps it over a restart.
        self._rejection_key = f"output/{name}"  # no monitor's name contains "/"
        self._rejections: dict[str, str] = {}
        health.output_errors[name] = ""

    @property
    def is_idle(self) -> bool:
        with self._status_lock:
            return not self._pending_monitors and not self._is_busy

    def register_monitor(self, monitor: str) -> None:
        """Call this in the writer thread. A new output starts at the end of the monitor's records."""
        if self._store.get_delivery_offset(self.name, monitor) is None:
            self._store.set_delivery_offset(self.name, monitor, self._store.get_end_offset(monitor))
        if reason := self._store.get_cursor(self._rejection_key, monitor):
            self._rejections[monitor] = reason.decode()
        self.mark_pending(monitor)

    def mark_pending(self, monitor: str) -> None:
        with self._status_lock:
            self._pending_monitors[monitor] = None
            self._update_health()
        self._wakeup.set()

    def stop(self) -> None:
        self._stop_requested.set()
        self._wakeup.set()

    def run(self) -> None:
        """Deliver until stopped. After an error, retry with exponential backoff."""
        output, backoff_seconds = None, 0.0
        with StoreReader(self._store.directory) as reader, suppress(ShutdownError):
            while not self._stop_requested.wait(backoff_seconds):
                self._wakeup.clear()
                try:
                    output = output or self._connect(self._settings)
                    output.on_tick()
                    if not self._deliver_pending(reader, output):
                        self._wakeup.wait(1)
                    backoff_seconds = 0
                except ShutdownError:
                    raise
                except Exception as error:
                    retry_after = error.retry_after if isinstance(error, RetryableError) else 0
                    backoff_seconds = retry_after or compute_backoff(backoff_seconds)
                    self._report_error(None if isinstance(error, RateLimitedError) else error)
        if output:
            output.close()

    def _deliver_pending(self, reader: StoreReader, output: Output) -> bool:
        """Send as many records as fit into one call of `output`. Return whether there were any."""
        self._is_busy, unfinished = True, dict[str, None]()
        try:
            deliveries: list[_PendingDelivery] = []
            row_capacity, event_capacity = output.max_row_count, output.max_event_count
            for monitor in list(self._pending_monitors):
                if (output.max_row_count and row_capacity <= 0) or (
                    output.max_event_count and event_capacity <= 0
                ):
                    break
                del self._pending_monitors[monitor]
                unfinished[monitor] = None
                if delivery := self._read_delivery(reader, output, monitor, row_capacity, event_capacity):
                    deliveries.append(delivery)
                    row_capacity -= len(delivery.payload.timestamps)
                    event_capacity -= len(delivery.payload.events)
                elif monitor not in self._held_since:
                    del unfinished[monitor]
            self._send_deliveries(output, deliveries)
            for delivery in deliveries:
                if not delivery.has_more:
                    del unfinished[delivery.payload.monitor]
            return bool(deliveries)
        finally:
            with self._status_lock:
                self._pending_monitors.update(unfinished)
                self._is_busy = False
                self._update_health()

    def _read_delivery(
        self, reader: StoreReader, output: Output, monitor: str, max_row_count: int, max_event_count: int
    ) -> _PendingDelivery | None:
        """Read the monitor's next undelivered records. The offset skips a kind of record whose limit is 0."""
        delivered, end = reader.get_delivery_offset(self.name, monitor), reader.get_end_offset(monitor)
        if not (is_behind := self._has_backlog(monitor, end)):
            self._held_since.pop(monitor, None)
        if delivered is None or delivered == end:
            return None
        new_offset, block, labs, outbound_events = end, _NO_ROWS, {}, {}
        if max_row_count and end.time > delivered.time:
            stored_block = (
                reader.get_last_row(monitor)
                if output.is_latest_only
                else _read_rows(reader, monitor, delivered.time, max_row_count)
            )
            if stored_block:
                block, new_offset = stored_block, replace(new_offset, time=int(stored_block.time[-1]))
        if max_row_count and end.lab > delivered.lab:
            labs = reader.get_lab_results(monitor, delivered.lab, max_row_count)
            new_offset = replace(new_offset, lab=max(labs))
        if max_event_count and end.event > delivered.event:
            outbound_events = self._read_events(reader, monitor, delivered.event, max_event_count, is_behind)
            new_offset = replace(new_offset, event=max(outbound_events, default=delivered.event))
        if new_offset == delivered:
            return None
        first, last = (
            (int(block.time[0]), int(block.time[-1])) if len(block.time) else (MAX_TIMESTAMP, MIN_TIMESTAMP)
        )
        payload = OutputPayload(
            monitor,
            block.model,
            self._get_period(monitor),
            block.time,
            block.columns,
            [outbound for outbound in outbound_events.values() if self._matches_filter(outbound.event)],
            list(labs.values()),
            reader.list_contributions(monitor, first, last),
        )
        return _PendingDelivery(payload, delivered, new_offset, has_more=new_offset != end)

    def _get_period(self, monitor: str) -> int:
        runner = self._runners[monitor]
        return runner.model.grid.period if runner.is_running else 0

    def _get_stale_cutoff(self, monitor: str) -> int:
        """Return the timestamp before which a record is stale."""
        return time.time_ns() - max(STALE_AGE, 3 * self._get_period(monitor))

    def _has_backlog(self, monitor: str, end: DeliveryOffset) -> bool:
        """Return whether the monitor has a backlog. A push source has one while old rows keep arriving."""
        health = self._health.monitors[monitor]
        is_receiving = 0 <= time.time_ns() - health.last_scored_time < self._backlog_quiet_time
        return health.is_catching_up or (is_receiving and end.time < self._get_stale_cutoff(monitor))

    def _read_events(
        self, reader: StoreReader, monitor: str, after: int, max_event_count: int, is_behind: bool
    ) -> dict[int, OutboundEvent]:
        """Read the events numbered above `after`.

        While the monitor `is_behind`, old events are held back for up to MAX_HOLD_SECONDS, since it is not
        yet known which of their alarms are still active.
        """
        stale_cutoff, outbound_events = self._get_stale_cutoff(monitor), {}
        for number, event in reader.get_events(monitor, after, max_event_count).items():
            alarm = reader.get_alarm(monitor, event.id)
            if is_behind and event.time < stale_cutoff:
                since = self._held_since.setdefault(monitor, time.monotonic())
                if time.monotonic() - since < MAX_HOLD_SECONDS:
                    break
            end_time = max(event.time, alarm.cleared or time.time_ns()) if alarm else event.time
            is_stale = end_time < stale_cutoff or event.id.startswith(BACKFILL_PREFIX)
            outbound_events[number] = OutboundEvent(number, event, is_stale, bool(alarm and alarm.shelved))
        return outbound_events

    def _matches_filter(self, event: Event) -> bool:
        kinds, min_rank = self._settings.kinds, _PRIORITY_RANKS[self._settings.priority]
        return (kinds is None or event.kind in kinds) and _PRIORITY_RANKS[event.priority] >= min_rank

    def _send_deliveries(self, output: Output, deliveries: list[_PendingDelivery]) -> None:
        rejection_reasons: dict[str, str] = {}  # by monitor with records sent; "" if they were accepted
        payloads = [delivery.payload for delivery in deliveries if _has_records(delivery.payload)]
        if payloads:
            monitors = [payload.monitor for payload in payloads]
            try:
                output.send_payloads(payloads)
                rejection_reasons = dict.fromkeys(monitors, "")
            except NothingToSendError:
                # The output drops stale events, so a resend of them succeeds by sending nothing.
                rejected = self._rejections.keys() & monitors
                rejection_reasons = {
                    name: ""
                    for name in rejected
                    if self._writer.run_job(partial(self._is_resend_requested, name))
                }
            except PartialDeliveryError as error:
                rejection_reasons = {
                    name: format_error(error) if name in error.monitors else "" for name in monitors
                }
            except PermanentError as error:
                if len(deliveries) > 1:
                    for delivery in deliveries:
                        self._send_deliveries(output, [delivery])
                    return
                rejection_reasons = dict.fromkeys(monitors, format_error(error))
        if deliveries:
            self._writer.run_job(lambda: self._record_deliveries(deliveries, rejection_reasons))
        for payload in payloads:
            if reason := rejection_reasons.get(payload.monitor):
                log.error("Output %s rejected %s: %s", self.name, _describe_payload(payload), reason)
        with self._status_lock:
            for monitor, reason in rejection_reasons.items():
                if reason:
                    self._rejections[monitor] = reason
                else:
                    self._rejections.pop(monitor, None)
        if payloads:
            self._report_error(None)

    def _is_resend_requested(self, monitor: str) -> bool:
        """Return whether a resend to this output was requested after its newest rejection."""
        since = max(
            (rejection.recorded for rejection in self._store.get_rejections(self.name)[1]),
            default=MIN_TIMESTAMP,
        )
        requests = self._store.list_requests(monitor, since)
        return any(request.resend and request.resend.output == self.name for request, _ in requests)

    def _record_deliveries(
        self, deliveries: list[_PendingDelivery], rejection_reasons: dict[str, str]
    ) -> None:
        for delivery in deliveries:
            monitor = delivery.payload.monitor
            # A resend or a backfill may have moved the offset back meanwhile.
            if self._store.get_delivery_offset(self.name, monitor) == delivery.start_offset:
                self._store.set_delivery_offset(self.name, monitor, delivery.end_offset)
            if reason := rejection_reasons.get(monitor):
                description = _describe_payload(delivery.payload)
                self._store.add_rejection(Rejection(self.name, monitor, time.time_ns(), description, reason))
            if reason is not None and reason != self._rejections.get(monitor, ""):
                self._store.set_cursor(self._rejection_key, monitor, reason.encode())

    def _report_error(self, error: Exception | None) -> None:
        error_message = format_error(error) if error else ""
        if bool(error_message) != bool(self._retry_error):
            if error:
                is_unexpected = not isinstance(error, RetryableError | InputError)
                log.warning(
                    "Output %s will be tried again: %s", self.name, error_message, exc_info=is_unexpected
                )
            elif not self._rejections:
                log.info("Output %s works again.", self.name)
        with self._status_lock:
            self._retry_error = error_message
            self._update_health()

    def _update_health(self) -> None:
        """The caller holds `_status_lock`."""
        error_message = self._retry_error
        # A run until idle ends at an output's first error, which must not cut off the remaining deliveries.
        if (
            not error_message
            and self._rejections
            and not (self._until_idle and (self._pending_monitors or self._is_busy))
        ):
            monitor, reason = next(iter(self._rejections.items()))
            others_suffix = f" and {len(self._rejections) - 1} more" * (len(self._rejections) > 1)
            error_message = (
                f"Records of {monitor}{others_suffix} were rejected: {reason}. "
                "Correct that, then resend them."
            )
        self._health.output_errors[self.name] = error_message


def _read_rows(reader: StoreReader, monitor: str, after: int, max_row_count: int) -> StoredBlock | None:
    """Return up to `max_row_count` rows of results after the timestamp `after`, all of one model."""
    blocks: list[StoredBlock] = []
    with closing(reader.iter_results(monitor, after + 1)) as stored_blocks:
        for block in stored_blocks:
            if max_row_count <= 0 or (blocks and block.model != blocks[0].model):
                break
            blocks.append(block[:max_row_count])
            max_row_count -= len(block.time)
    return join_blocks(blocks) if blocks else None


def _has_records(payload: OutputPayload) -> bool:
    return bool(len(payload.timestamps) or payload.events or payload.labs)


def _describe_payload(payload: OutputPayload) -> str:
    parts = [f"{len(payload.labs)} lab results"] if payload.labs else []
    if len(payload.timestamps):
        parts.append(
            f"the rows from {format_iso(payload.timestamps[0])} to {format_iso(payload.timestamps[-1])}"
        )
    if payload.events:
        parts.append(f"{len(payload.events)} events from {format_iso(payload.events[0].event.time)}")
    return " and ".join(parts)
