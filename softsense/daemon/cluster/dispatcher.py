"""Sends the monitors' rows to Dask workers in shards. A job that times out is scored locally."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from threading import Event, Lock, Thread

from softsense.config.plant import SchedulerSettings
from softsense.daemon.cluster.connection import ClusterConnection
from softsense.daemon.cluster.tasks import PackedEngine, ScoringJob, score_shard
from softsense.daemon.ingest.pipeline import PendingPoll, ReceivedPoll
from softsense.daemon.ingest.runner import MonitorRunner
from softsense.daemon.store.records import DaemonHealth
from softsense.daemon.store.writer import StoreWriter
from softsense.daemon.writer import WriterThread
from softsense.errors import RetryableError, WorkerLostError
from softsense.utils.redaction import format_error

log = logging.getLogger("softsense")

MAX_ENGINES_IN_FLIGHT = 32  # each takes megabytes
WORKER_BACKOFF_SECONDS = 60  # a worker gets no jobs for this long after a task has failed on it


@dataclass
class _Shard:
    """The jobs for one worker that were created within one of the writer's commits."""

    worker: str
    deadline: float
    polls: list[PendingPoll] = field(default_factory=list)
    jobs: list[ScoringJob] = field(default_factory=list)
    engine_count: int = 0  # of the packed engines in its jobs
    completed: Event = field(default_factory=Event)


class Dispatcher:
    def __init__(
        self, settings: SchedulerSettings, store: StoreWriter, writer: WriterThread, health: DaemonHealth
    ) -> None:
        self.cluster = ClusterConnection(settings, self._report_error)
        self._store, self._writer, self._health = store, writer, health
        self._shard_timeout_seconds = self.cluster.timeout
        self._backoff_deadlines: dict[str, float] = {}  # by worker
        self._monitor_locks = {name: Lock() for name in health.monitors}  # serializes a monitor's two pollers
        # Only the writer thread uses these.
        self._worker_by_monitor: dict[str, str] = {}
        self._monitor_counts = Counter[str]()  # by worker
        self._unsent_shards: dict[str, _Shard] = {}  # by worker
        self._shards: list[_Shard] = []  # that may still be in flight

    def process_poll(
        self, runner: MonitorRunner, poll: ReceivedPoll, generation: int, is_deferrable: bool
    ) -> PendingPoll:
        """Replace `MonitorRunner.process_poll`. A poller calls this in its own thread."""
        with self._monitor_locks[runner.name]:  # a poll of lab results would flush the rows in flight
            pending, shard = self._writer.run_job(
                partial(self._dispatch_poll, runner, poll, generation), is_deferrable
            )
            if shard:
                shard.completed.wait(shard.deadline - time.monotonic())
                self._writer.run_job(partial(runner.store_remote_poll, pending))
        return pending

    def _dispatch_poll(
        self, runner: MonitorRunner, poll: ReceivedPoll, generation: int
    ) -> tuple[PendingPoll, _Shard | None]:
        """Add the poll to a shard. With no worker available, score it locally, so that it is not delayed."""
        now = time.monotonic()
        self._shards = [shard for shard in self._shards if not shard.completed.is_set()]
        # An overdue worker may be compiling the engine, or training. It gets jobs again once it answers.
        overdue_workers = {shard.worker for shard in self._shards if shard.deadline < now}
        available_workers = [
            address
            for address in self.cluster.workers
            if address not in overdue_workers and self._backoff_deadlines.get(address, 0) < now
        ]
        if not available_workers:
            return runner.process_poll(poll, generation), None
        worker = self._choose_worker(runner.name, available_workers)
        is_engine_cached = runner.is_on_worker and worker == self._worker_by_monitor.get(runner.name)
        engines_in_flight = (
            shard.engine_count for shard in self._shards if shard.worker not in overdue_workers
        )
        if not is_engine_cached and sum(engines_in_flight) >= MAX_ENGINES_IN_FLIGHT:
            return runner.process_poll(poll, generation), None
        pending, job = runner.prepare_remote_poll(poll, generation, is_engine_cached)
        if job is None:
            return pending, None
        self._assign_monitor(runner.name, worker)
        shard = self._get_open_shard(worker)
        shard.polls.append(pending)
        shard.jobs.append(job)
        shard.engine_count += isinstance(job.engine, PackedEngine)
        return pending, shard

    def _choose_worker(self, monitor: str, available_workers: list[str]) -> str:
        """Keep a monitor on the worker that caches its engine, unless another has 2 or more fewer."""
        current = self._worker_by_monitor.get(monitor)
        least_loaded = min(available_workers, key=self._monitor_counts.__getitem__)
        return (
            current
            if current in available_workers
            and self._monitor_counts[current] <= self._monitor_counts[least_loaded] + 1
            else least_loaded
        )

    def _assign_monitor(self, monitor: str, worker: str) -> None:
        if monitor in self._worker_by_monitor:
            self._monitor_counts[self._worker_by_monitor[monitor]] -= 1
        self._worker_by_monitor[monitor] = worker
        self._monitor_counts[worker] += 1

    def _get_open_shard(self, worker: str) -> _Shard:
        """Return the worker's shard that accepts jobs until the writer's next commit, and is then sent."""
        if worker not in self._unsent_shards:
            self._unsent_shards[worker] = _Shard(worker, time.monotonic() + self._shard_timeout_seconds)
            self._shards.append(self._unsent_shards[worker])
            self._store.run_after_commit(partial(self._start_shard, worker))
        return self._unsent_shards[worker]

    def _start_shard(self, worker: str) -> None:
        Thread(target=self._run_shard, args=[self._unsent_shards.pop(worker)], daemon=True).start()

    def _run_shard(self, shard: _Shard) -> None:
        try:
            results = self.cluster.run_on_worker(shard.worker, score_shard, shard.jobs, is_urgent=True)
            for pending, result in zip(shard.polls, results, strict=True):
                pending.worker_result = result
            if max(self._backoff_deadlines.values(), default=0) < time.monotonic():
                self._report_error("")
        except WorkerLostError:
            pass  # the connection reports the loss of the last worker
        except RetryableError as error:
            self._backoff_deadlines[shard.worker] = time.monotonic() + WORKER_BACKOFF_SECONDS
            self._report_error(format_error(error))
        finally:
            shard.completed.set()

    def _report_error(self, error_message: str) -> None:
        if error_message and not self._health.scheduler_error:
            log.warning("Scoring locally until the cluster is available. %s", error_message)
        elif self._health.scheduler_error and not error_message:
            log.info("The cluster works again.")
        self._health.scheduler_error = error_message
