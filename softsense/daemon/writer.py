"""The single writer thread, which changes the store and runs the engines. Other threads submit jobs.

All ready jobs share one transaction (a group commit), since a commit writes whole pages and waits for the
disk. No future is resolved before the commit. A job that raises is not rolled back: one that must be atomic
opens a nested transaction.
"""

import sqlite3
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from softsense.daemon.store.writer import StoreWriter
from softsense.errors import ShutdownError

MAX_GROUP_SECONDS = 0.2  # a group is committed after this much work, even if more jobs are ready


@dataclass(frozen=True)
class _WriteJob:
    function: Callable[[], Any]
    is_deferrable: bool
    future: Future[Any]


class WriterThread:
    def __init__(self, store: StoreWriter, commit_delay_seconds: float) -> None:
        self._store = store
        self.commit_delay_seconds = commit_delay_seconds
        self._queue = SimpleQueue[_WriteJob | None]()
        self._ready, self._deferred = deque[_WriteJob](), deque[_WriteJob]()
        self._group: list[_WriteJob] = []  # in the open transaction
        self._commit_deadline = 0.0  # when the deferred jobs become ready
        self.is_stopping = self._is_queue_closed = self._has_stopped = False

    def submit_job[T](self, function: Callable[[], T], is_deferrable: bool = False) -> Future[T]:
        """Queue `function`. A deferrable job waits up to `commit_delay_seconds` for a group commit."""
        future = Future[T]()
        future.set_running_or_notify_cancel()  # so that it cannot be cancelled
        self._queue.put(_WriteJob(function, is_deferrable, future))
        if self._has_stopped:
            self._reject_queued_jobs()
        return future

    def run_job[T](self, function: Callable[[], T], is_deferrable: bool = False) -> T:
        return self.submit_job(function, is_deferrable).result()

    def stop(self) -> None:
        """End `run` after the jobs that are already queued. This is safe in a signal handler."""
        self.is_stopping = True
        self._queue.put(None)

    def run(self) -> None:
        """Run jobs until stopped. A `sqlite3.Error` propagates, since the daemon needs its store."""
        try:
            while self._wait_for_jobs():
                self._commit_group()
        finally:
            self.is_stopping = self._has_stopped = True
            for job in *self._group, *self._ready, *self._deferred:
                if not job.future.done():
                    job.future.set_exception(ShutdownError())
            self._reject_queued_jobs()

    def _wait_for_jobs(self) -> bool:
        """Block until a job is ready. Return False once the queue is closed and empty."""
        with suppress(Empty):
            while not self._is_queue_closed:
                self._schedule_job(self._queue.get(timeout=self._get_queue_timeout()))
        if self._is_queue_closed or time.monotonic() >= self._commit_deadline:
            self._ready += self._deferred
            self._deferred.clear()
        return bool(self._ready) or not self._is_queue_closed

    def _get_queue_timeout(self) -> float | None:
        if self._ready:
            return 0
        return max(self._commit_deadline - time.monotonic(), 0) if self._deferred else None

    def _schedule_job(self, job: _WriteJob | None) -> None:
        if job is None:
            self._is_queue_closed = True
        elif not job.is_deferrable:
            self._ready.append(job)
        else:
            if not self._deferred:
                self._commit_deadline = time.monotonic() + self.commit_delay_seconds
            self._deferred.append(job)

    def _commit_group(self) -> None:
        deadline = time.monotonic() + MAX_GROUP_SECONDS
        with self._store.open_transaction():
            while self._ready and time.monotonic() < deadline:
                self._group.append(job := self._ready.popleft())
                try:
                    resolve_future = partial(job.future.set_result, job.function())
                except sqlite3.Error:
                    raise
                except Exception as error:
                    resolve_future = partial(job.future.set_exception, error)
                self._store.run_after_commit(resolve_future)
        self._group = []

    def _reject_queued_jobs(self) -> None:
        with suppress(Empty):
            while True:
                if job := self._queue.get_nowait():
                    job.future.set_exception(ShutdownError())
