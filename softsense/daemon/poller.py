"""Polls one source of one monitor, in its own thread so that no source waits for another.

Each poll result goes to `MonitorRunner.process_poll` in the writer thread, or to the cluster's dispatcher.
The source is acknowledged only after the commit.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Event, Semaphore

from softsense.config.connections import SourceSettings
from softsense.config.plant import MonitorSettings
from softsense.connectors.base import (
    PollResult,
    Source,
    SourceRequest,
    check_source_timezones,
    compute_backoff,
)
from softsense.daemon.cluster.dispatcher import Dispatcher
from softsense.daemon.ingest.pipeline import PendingPoll, ReceivedPoll
from softsense.daemon.ingest.runner import MonitorRunner
from softsense.daemon.watchdog import SourceWatchdog
from softsense.daemon.writer import WriterThread
from softsense.errors import InputError, MonitorStoppedError, RetryableError, ShutdownError
from softsense.monitor.model import Model
from softsense.utils.durations import MINUTE, SECOND
from softsense.utils.redaction import format_error

log = logging.getLogger("softsense")

LAB_WAIT_SECONDS = 300  # at startup, readings wait up to this long so that a backlog has its lab results
MAX_CONCURRENT_BACKLOGS = 16  # their slices take memory, and live rows queue behind them
MAX_POLLS_PER_SECOND = 100  # over all monitors, unless `poll` or a short sampling period requires more
# The default polling interval, before MAX_POLLS_PER_SECOND is applied.
POLLS_PER_STEP, MIN_POLL_INTERVAL, MAX_POLL_INTERVAL = 12, SECOND // 4, 10 * SECOND
WARNING_INTERVAL_SECONDS = 3600  # between repetitions of one warning
_DROP_WARNINGS = {
    "late": "came after their step had closed. Raise `wait` if this goes on",
    "future": "have timestamps in the future, and were dropped. Check the source's clock and time zone",
    "unreadable": "could not be read, and were dropped",
}


def build_source_request(
    settings: MonitorSettings,
    model: Model,
    role: str,
    client_id: str,
    request_poll: Callable[[], None] = lambda: None,
) -> SourceRequest:
    """Return the tags, targets and grid that `model` needs from its "readings" or "labs" source."""
    grid, read_options = model.grid, model.provenance.options.read_options
    if role == "labs":
        return SourceRequest(
            client_id, [], model.targets, grid.period, request_poll=request_poll, read_options=read_options
        )
    targets = [] if settings.labs else model.targets
    return SourceRequest(
        client_id,
        grid.tags,
        targets,
        grid.period,
        grid.origin,
        grid.levels,
        request_poll,
        read_options,
        grid.max_hold_on_change,
    )


@dataclass(frozen=True)
class PollerContext:
    """The dependencies that all pollers share."""

    connect: Callable[[SourceSettings, SourceRequest], Source]
    writer: WriterThread
    until_idle: bool  # each poller ends once it has caught up, or at its first error
    dispatcher: Dispatcher | None
    monitor_count: int
    backlog_semaphore: Semaphore = field(default_factory=lambda: Semaphore(MAX_CONCURRENT_BACKLOGS))


class SourcePoller:
    def __init__(
        self, runner: MonitorRunner, role: str, settings: SourceSettings, context: PollerContext
    ) -> None:
        self.runner, self.role, self.settings, self._context = runner, role, settings, context
        self._writer, self._is_continuous = context.writer, not context.until_idle
        self._cursor_key = f"{role} {settings.identity}"
        self._open_future: Future[tuple[Model, int, bytes]] | None = None
        self._poll_requested, self._stop_requested = Event(), Event()
        self._has_backlog_permit = False
        self._backoff_seconds = 0.0
        self._warning_deadlines: dict[str, float] = {}  # by message: when it may be logged again
        self.watchdog = SourceWatchdog(runner, role, context.writer)
        self.first_attempt_done = Event()  # set once it has caught up, or failed
        self.source: Source | None = None
        self.lab_poller: SourcePoller | None = None  # set on the poller of readings
        self.error: Exception | None = None
        runner.health.source_errors[role] = ""

    def schedule_open(self) -> None:
        """Queue the opening of the monitor ahead of any request. Polling starts as soon as it is open."""
        self._open_future = self._writer.submit_job(self._open_monitor)

    def stop(self) -> None:
        self._stop_requested.set()
        self.first_attempt_done.set()
        self._poll_requested.set()

    def run(self) -> None:
        """Poll until stopped. After an error, reconnect with exponential backoff."""
        if self.lab_poller:
            self.lab_poller.first_attempt_done.wait(LAB_WAIT_SECONDS)
        with suppress(ShutdownError):
            while not self._stop_requested.wait(self._backoff_seconds):
                try:
                    self._connect_and_poll()
                    return
                except ShutdownError:
                    raise
                except Exception as error:
                    self._backoff_seconds = compute_backoff(self._backoff_seconds)
                    self._report_error(error)
                    if not self._is_continuous:
                        return
                finally:
                    self._release_backlog_permit()

    def _open_monitor(self) -> tuple[Model, int, bytes]:
        self.runner.open_from_config()
        return self.runner.model, self.runner.generation, self.runner.get_cursor(self._cursor_key)

    def _connect_and_poll(self) -> None:
        open_future = self._open_future or self._writer.submit_job(self._open_monitor)
        self._open_future = None
        with self.watchdog.pause_timer():
            model, generation, cursor = open_future.result()
        checkpoint = self.runner.checkpoint
        if (
            self.lab_poller
            and isinstance(self.lab_poller.error, InputError)
            and checkpoint.watermark.aligner.next_step is None
        ):
            # A first backlog is scored only once, so not without its lab results.
            raise InputError(str(self.lab_poller.error))
        client_id = f"softsense-{checkpoint.id}-{self.role[0]}"
        request = build_source_request(
            self.runner.settings, model, self.role, client_id, self._poll_requested.set
        )
        request = replace(request, get_gaps=lambda: self.runner.gap_ranges)
        with closing(self._context.connect(self.settings, request)) as self.source:
            self._run_poll_loop(self.source, generation, cursor)

    def _run_poll_loop(self, source: Source, generation: int, cursor: bytes) -> None:
        runner, is_readings = self.runner, self.role == "readings"
        are_timezones_checked, idle_seconds = is_readings, 0.0
        while not self._writer.is_stopping:
            self._poll_requested.clear()
            after = runner.checkpoint.watermark.closed_until if is_readings else runner.checkpoint.start - 1
            poll_result = source.poll(cursor, after)
            poll = ReceivedPoll(poll_result, self.role, self._cursor_key)
            if not are_timezones_checked and (poll_result.labs or poll_result.readings.frames):
                are_timezones_checked = self._check_timezones(source)
            # A poller with idle time can wait for a group commit. A push source has a client waiting.
            is_deferrable = idle_seconds > self._writer.commit_delay_seconds and self.settings.type != "push"
            counts = self._submit_poll(poll, generation, is_deferrable).counts
            source.acknowledge_poll(counts)
            cursor, idle_seconds = poll_result.cursor, 0
            self._record_poll(poll_result, counts)
            # A window that closed no step would only be read again as it is.
            has_advanced = runner.checkpoint.watermark.closed_until > after or poll_result.has_backfill
            if poll_result.has_more and (poll_result.window_end is None or has_advanced):
                self._acquire_backlog_permit()
                continue
            self._release_backlog_permit()
            self.first_attempt_done.set()
            if not self._is_continuous:
                return
            idle_seconds = self._wait_for_next_poll()

    def _check_timezones(self, lab_source: Source) -> bool:
        settings = self.runner.settings
        request = build_source_request(settings, self.runner.model, "readings", "")
        with closing(self._context.connect(settings.readings, request)) as readings_source:
            return check_source_timezones(readings_source, lab_source)

    def _submit_poll(self, poll: ReceivedPoll, generation: int, is_deferrable: bool) -> PendingPoll:
        with self.watchdog.pause_timer():
            if self._context.dispatcher:
                return self._context.dispatcher.process_poll(self.runner, poll, generation, is_deferrable)
            return self._writer.run_job(partial(self.runner.process_poll, poll, generation), is_deferrable)

    def _wait_for_next_poll(self) -> float:
        """Wait until the monitor's next staggered polling time, or a wakeup. Return the seconds waited."""
        interval, start = (self.settings.poll or self._compute_default_interval()) / SECOND, time.monotonic()
        self._poll_requested.wait(interval - (start - self.runner.schedule_offset * interval) % interval)
        return time.monotonic() - start

    def _compute_default_interval(self) -> int:
        if self.role == "labs":
            return MINUTE
        period = self.runner.model.grid.period
        unthrottled_interval = min(max(period // POLLS_PER_STEP, MIN_POLL_INTERVAL), MAX_POLL_INTERVAL)
        return max(
            unthrottled_interval, min(self._context.monitor_count * SECOND // MAX_POLLS_PER_SECOND, period)
        )

    def _acquire_backlog_permit(self) -> None:
        if not self._has_backlog_permit and self.role == "readings":
            with self.watchdog.pause_timer():
                self._has_backlog_permit = self._context.backlog_semaphore.acquire()

    def _release_backlog_permit(self) -> None:
        if self._has_backlog_permit:
            self._has_backlog_permit = False
            self._context.backlog_semaphore.release()

    def _record_poll(self, poll_result: PollResult, counts: Counter[str]) -> None:
        """Update the backoff, the warnings, the watchdog and the health after a poll has been stored."""
        if not self.runner.health.failure:
            self._backoff_seconds = 0
        self._report_error(None)
        self._log_warnings(
            poll_result.notes
            + [
                f"some {self.role} {message}"
                for outcome, message in _DROP_WARNINGS.items()
                if counts[outcome]
            ]
        )
        if counts["accepted"] or self.role == "labs":  # days may pass between lab results
            self.watchdog.record_activity()
        if self._is_continuous:
            self.watchdog.check_timeout()
        if self.role == "readings":
            self.runner.health.is_catching_up = poll_result.has_more

    def _report_error(self, error: Exception | None) -> None:
        self.error, health = error, self.runner.health
        error_message = "" if error is None or isinstance(error, MonitorStoppedError) else format_error(error)
        # The daemon reports a configuration error at startup, since it may be fatal.
        is_startup_error = isinstance(error, InputError) and not self.first_attempt_done.is_set()
        if (
            bool(error_message) != bool(health.source_errors[self.role])
            and self._is_continuous
            and not is_startup_error
        ):
            if error_message:
                is_unexpected = not isinstance(error, RetryableError | InputError)
                log.warning("%s %s: %s", self.runner.name, self.role, error_message, exc_info=is_unexpected)
            else:
                log.info("%s %s: connected again.", self.runner.name, self.role)
        health.source_errors[self.role] = error_message
        if error:
            health.is_catching_up &= self._is_continuous and self.runner.is_running
            self.first_attempt_done.set()

    def _log_warnings(self, messages: list[str]) -> None:
        now = time.monotonic()
        self._warning_deadlines = {
            message: deadline for message, deadline in self._warning_deadlines.items() if deadline > now
        }
        for message in messages:
            if message not in self._warning_deadlines:
                self._warning_deadlines[message] = now + WARNING_INTERVAL_SECONDS
                log.warning("%s: %s.", self.runner.name, message.rstrip("."))
