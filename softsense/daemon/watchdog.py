"""Raises the no-data alarm on a source. Only new readings count as activity, not an open connection."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from softsense.daemon.ingest.runner import MonitorRunner
from softsense.daemon.writer import WriterThread
from softsense.utils.durations import format_duration


class SourceWatchdog:
    def __init__(self, runner: MonitorRunner, role: str, writer: WriterThread) -> None:
        self._runner, self._role, self._writer = runner, role, writer
        self._last_activity_time = time.monotonic_ns()
        self._has_seen_activity = self._is_paused = False
        self._pending_report: Future[None] | None = None  # queued for the writer

    def record_activity(self) -> None:
        self._last_activity_time, self._has_seen_activity = time.monotonic_ns(), True

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Exclude from the timeout the time in which the daemon is busy, such as compiling the engine."""
        self._is_paused, start = True, time.monotonic_ns()
        try:
            yield
        finally:
            self._last_activity_time += time.monotonic_ns() - start
            self._is_paused = False

    def check_timeout(self) -> None:
        """Raise or clear the alarm. Any thread may call this, so the alarm works even while a poll hangs."""
        runner, timeout = self._runner, self._runner.health.no_data_timeout
        if self._is_paused or not (runner.is_running and timeout):
            return
        is_silent = time.monotonic_ns() - self._last_activity_time > timeout
        if is_silent == (self._role in runner.checkpoint.silent_sources) or (
            self._pending_report and not self._pending_report.done()
        ):
            return
        if is_silent:
            cause = (
                runner.health.source_errors[self._role]
                or "The source returns no new samples. Try `softsense check`."
            )
            self._submit_report(f"No {self._role} for {format_duration(timeout)}. {cause}")
        elif self._has_seen_activity:  # a restart alone does not clear the alarm
            self._submit_report("")

    def _submit_report(self, message: str) -> None:
        self._pending_report = self._writer.submit_job(
            partial(self._runner.report_no_data, self._role, message)
        )
