"""Runs pure functions on a Dask cluster. The caller can repeat locally any task that the cluster loses."""

import pickle
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from threading import Event, Thread
from typing import Any

from softsense.config.plant import SchedulerSettings
from softsense.errors import InputError, RetryableError, WorkerLostError
from softsense.utils.blas_threads import limit_native_threads
from softsense.utils.durations import SECOND
from softsense.utils.formatting import format_install_hint
from softsense.utils.redaction import format_error

MAX_ATTEMPTS = 3  # per task, each after the loss of a worker
POLL_INTERVAL_SECONDS = 0.25
_VERSION_MISMATCH = "has another version of softsense. Install the same one everywhere."


class ClusterConnection:
    """A background thread maintains the connection and the list of live workers. Any thread may run tasks."""

    def __init__(
        self, settings: SchedulerSettings, on_error_change: Callable[[str], object] = lambda _: None
    ) -> None:
        try:
            from softsense.daemon.cluster.client import LongLivedClient
        except ModuleNotFoundError as error:
            raise InputError(
                f"`scheduler` needs the package {error.name}. {format_install_hint('dask')}"
            ) from None
        self._settings, self._on_error_change, self._client_class = settings, on_error_change, LongLivedClient
        self.timeout = settings.timeout / SECOND
        self._client: Any = None
        self._source_hash = _compute_source_hash()  # before an upgrade can change the files
        self._busy_workers: list[str] = []  # the worker of each task in flight
        self._last_alive_time = -float("inf")  # when a worker was last available
        # Each worker's last heartbeat, by the scheduler's clock and by the local monotonic clock.
        self._heartbeats: dict[str, tuple[float, float]] = {}
        self._stop_requested = Event()
        self._heartbeat_thread = Thread(target=self._run_heartbeat_loop, daemon=True)
        self.workers: dict[str, int] = {}  # the thread count of each worker that can start a task
        self.error_message = ""

    def open(self) -> None:
        """Return after the first attempt to connect. `error_message` is empty if that succeeded."""
        self._refresh_workers()
        self._heartbeat_thread.start()

    def close(self) -> None:
        self._stop_requested.set()
        self.workers = {}
        if self._heartbeat_thread.is_alive():
            self._heartbeat_thread.join(2)

    def check_workers(self) -> None:
        """Check that every worker runs the same code. Busy workers answer too, since this is no task."""
        if self.error_message:
            raise RetryableError(self.error_message)
        try:
            source_hashes = self._client.run(_compute_source_hash, callback_timeout=self.timeout)
        except TimeoutError:
            raise RetryableError("A worker does not answer. Restart it, or raise `timeout`.") from None
        if mismatched_workers := [
            worker for worker, source_hash in source_hashes.items() if source_hash != self._source_hash
        ]:
            raise RetryableError(f"The worker at {mismatched_workers[0]} {_VERSION_MISMATCH}")

    def run_task[T](self, task: Callable[..., T], *arguments: object) -> T:
        """Call `run_on_worker` with the least loaded worker, and retry on another if that one is lost."""
        for _ in range(MAX_ATTEMPTS):
            # Workers that are being restarted, or are silent for a moment, get `timeout` to come back.
            while not (workers := self.workers):
                if time.monotonic() > self._last_alive_time + self.timeout or self._stop_requested.wait(
                    POLL_INTERVAL_SECONDS
                ):
                    raise RetryableError(self.error_message)
            with suppress(WorkerLostError):
                worker = min(
                    workers, key=lambda address: self._busy_workers.count(address) / workers[address]
                )
                return self.run_on_worker(worker, task, *arguments)
        raise RetryableError(f"The task has lost {MAX_ATTEMPTS} workers. See if they have enough memory.")

    def run_on_worker[T](
        self, worker: str, task: Callable[..., T], *arguments: object, is_urgent: bool = False
    ) -> T:
        """Return the result of `task`, waiting as long as `worker` is alive.

        The task's InputError propagates. Any other failure raises RetryableError. The caller chooses the
        worker because Dask would keep assigning tasks to a frozen one for minutes.
        """
        client, completed = self._client, Event()
        self._busy_workers.append(worker)
        try:
            # As bytes, since Dask would search the arguments and send each small array by itself.
            pickled_task = pickle.dumps((task, arguments), protocol=5)
            future = client.submit_task(
                worker, _run_pickled_task, self._source_hash, pickled_task, is_urgent=is_urgent
            )
            future.add_done_callback(lambda _: completed.set())
            while worker in self.workers:
                if completed.wait(POLL_INTERVAL_SECONDS):
                    result: T = pickle.loads(future.result(self.timeout / 2))
                    return result
            future.release()
        except TimeoutError, CancelledError:  # the worker froze with the result, or the scheduler was lost
            pass
        except InputError:
            raise
        except Exception as error:
            if client and client is self._client and client.status == "running":
                raise RetryableError(f"A task failed on the cluster: {format_error(error)}") from None
        finally:
            self._busy_workers.remove(worker)
        raise WorkerLostError(self.error_message or f"The worker at {worker} was lost.")

    def _run_heartbeat_loop(self) -> None:
        while not self._stop_requested.wait(min(self.timeout / 8, 2)):
            self._refresh_workers()
        self._disconnect()

    def _refresh_workers(self) -> None:
        try:
            client = self._client = self._client or self._client_class(self._settings)
            identity = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=self.timeout)
            self.workers = self._select_live_workers(identity["workers"])
            error_message = "" if self.workers else _describe_missing_workers(identity["workers"])
        except Exception as error:
            self.workers = {}
            error_message = f"Cannot reach {self._settings.address}: {format_error(error.__cause__ or error)}"
            self._disconnect()
        if self.workers:
            self._last_alive_time = time.monotonic()
        if error_message != self.error_message:
            self._on_error_change(error_message)
        self.error_message = error_message

    def _select_live_workers(self, workers: dict[str, Any]) -> dict[str, int]:
        """Return the thread count of each running worker whose heartbeat changed within half the timeout."""
        now, previous = time.monotonic(), self._heartbeats
        heartbeats = {name: (worker["last_seen"], now) for name, worker in workers.items()}
        self._heartbeats = {
            name: previous[name] if name in previous and previous[name][0] == heartbeat[0] else heartbeat
            for name, heartbeat in heartbeats.items()
        }
        return {
            name: workers[name]["nthreads"]
            for name, (_, received_time) in self._heartbeats.items()
            # A worker that is paused for memory still sends heartbeats, but starts no task.
            if workers[name]["status"] == "running"
            and now - received_time < self.timeout / 2
            and not self._stop_requested.is_set()
        }

    def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client:
            with suppress(Exception):
                client.close(1)


def _describe_missing_workers(workers: dict[str, Any]) -> str:
    if any(worker["status"] == "paused" for worker in workers.values()):
        return "Its workers are paused for lack of memory. Raise `--memory-limit` of `dask worker`."
    return "It has no workers. Start some with `dask worker`."


def _run_pickled_task(source_hash: str, pickled_task: bytes) -> bytes:
    """Run on a worker, and return the pickled result."""
    if source_hash != _compute_source_hash():
        raise RuntimeError(f"the worker {_VERSION_MISMATCH}")
    task, arguments = pickle.loads(pickled_task)
    with limit_native_threads():  # the other cores have workers too
        return pickle.dumps(task(*arguments), protocol=5)


@cache
def _compute_source_hash() -> str:
    """Hash the package's source files, since different code could silently give different results."""
    sources = sorted(path.read_text("utf-8") for path in Path(__file__).parents[2].rglob("*.py"))
    return sha256("".join(sources).encode()).hexdigest()
