"""Runs the daemon: a thread for each source and each output, the writer thread, and the periodic jobs."""

import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from operator import attrgetter
from threading import Thread

from softsense.config import PlantConfig
from softsense.config.connections import OutputSettings, SourceSettings
from softsense.connectors.base import Output, Source, SourceRequest
from softsense.daemon import inbox
from softsense.daemon.cluster.dispatcher import Dispatcher
from softsense.daemon.delivery import OutputWorker
from softsense.daemon.deployment.background import BackgroundTrainer
from softsense.daemon.ingest.runner import MonitorRunner
from softsense.daemon.periodic_jobs import PeriodicJobs
from softsense.daemon.poller import PollerContext, SourcePoller
from softsense.daemon.store.records import DaemonHealth, UserRequest
from softsense.daemon.store.writer import StoreWriter
from softsense.daemon.writer import WriterThread
from softsense.errors import InputError, MonitorStoppedError, ShutdownError
from softsense.utils.redaction import format_error

log = logging.getLogger("softsense")

LOCK_TIMEOUT_SECONDS = 3  # a CLI command may briefly hold the store's lock while no daemon runs
COMMIT_DELAY_SECONDS = 0.004  # a live row waits this long per other monitor, to share a group commit
MAX_COMMIT_DELAY_SECONDS = 1
SHUTDOWN_SNAPSHOT_SECONDS = 2  # monitors that get no snapshot in this time replay their rows at startup
SHUTDOWN_TIMEOUT_SECONDS = 5  # for polls and deliveries in flight


class Daemon:
    """`run` blocks its thread. Any other thread may call `submit_request`, `save_snapshot` and `stop`.

    With `until_idle`, `run` returns once all sources have caught up and all records are delivered.
    """

    def __init__(
        self,
        plant: PlantConfig,
        connect_source: Callable[[SourceSettings, SourceRequest], Source],
        connect_output: Callable[[OutputSettings], Output],
        until_idle: bool = False,
    ) -> None:
        self.plant, self._until_idle = plant, until_idle
        self._fatal_error: InputError | None = None
        monitor_count = len(plant.monitors)
        self._store = store = StoreWriter(plant.store, LOCK_TIMEOUT_SECONDS)
        self._writer = writer = WriterThread(
            store, min(COMMIT_DELAY_SECONDS * (monitor_count - 1), MAX_COMMIT_DELAY_SECONDS)
        )

        # Staggers follow the order of the store's keys, so the rows of one commit fall on few pages.
        sorted_names = sorted(settings.name for settings in plant.monitors)
        schedule_offsets = {name: index / monitor_count for index, name in enumerate(sorted_names)}
        # With no second poll to wait for, steps close at once.
        monitors = [
            settings.model_copy(update={"wait": 0}) if until_idle else settings for settings in plant.monitors
        ]
        self.runners = {
            settings.name: MonitorRunner(
                settings, store, self._notify_outputs, schedule_offsets[settings.name]
            )
            for settings in monitors
        }
        self.health = DaemonHealth(
            time.time_ns(), {name: runner.health for name, runner in self.runners.items()}
        )
        self.trainer = BackgroundTrainer(plant, self.submit_request)
        self._periodic_jobs = PeriodicJobs(plant, store, writer, self.runners, self.health)

        self._output_workers: list[OutputWorker] = []
        self._output_workers_by_monitor: dict[str, list[OutputWorker]] = {name: [] for name in self.runners}
        for name, output in plant.named_outputs.items():
            worker = OutputWorker(
                name, output, connect_output, self.runners, store, writer, self.health, until_idle
            )
            self._output_workers.append(worker)
            for monitor in plant.get_monitor_names(output):
                self._output_workers_by_monitor[monitor].append(worker)

        self.dispatcher = Dispatcher(plant.scheduler, store, writer, self.health) if plant.scheduler else None
        context = PollerContext(connect_source, writer, until_idle, self.dispatcher, monitor_count)
        self.pollers: dict[tuple[str, str], SourcePoller] = {}
        for name in schedule_offsets:
            runner = self.runners[name]
            readings_poller = self.pollers[name, "readings"] = SourcePoller(
                runner, "readings", runner.settings.readings, context
            )
            if runner.settings.labs:
                readings_poller.lab_poller = self.pollers[name, "labs"] = SourcePoller(
                    runner, "labs", runner.settings.labs, context
                )

    def submit_request(self, request: UserRequest) -> Future[str]:
        """Queue `request`. Once it is committed, the future gives its rejection reason, or "" on success."""
        return self._writer.submit_job(partial(self.runners[request.monitor].execute_request, request))

    def save_snapshot(self, monitor: str) -> Future[None]:
        """Queue a snapshot of the monitor's engine after its newest row."""
        return self._writer.submit_job(self.runners[monitor].save_snapshot)

    def stop(self) -> None:
        """Make `run` return. This is safe in a signal handler."""
        self._writer.stop()

    def run(self) -> None:
        """Start the other threads, and run the writer in this one until `stop`."""
        components: list[SourcePoller | OutputWorker] = [*self.pollers.values(), *self._output_workers]
        threads = [Thread(target=component.run, daemon=True) for component in components]
        try:
            self._prepare_startup()
            for thread in [*threads, Thread(target=self._supervise_startup, daemon=True)]:
                thread.start()
            self._writer.run()
            self._save_final_snapshots()
            self._periodic_jobs.save_health()
        except sqlite3.Error as error:
            raise InputError(
                f"Stopped, because the store in {self.plant.store} cannot be written: {error}. "
                "Free space on that disk or check it, then start again. All that was stored is kept."
            ) from None
        finally:
            self._periodic_jobs.stop()
            self.trainer.stop()
            if self.dispatcher:
                self.dispatcher.cluster.close()
            for component in components:
                component.stop()
            deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
            for thread in filter(Thread.is_alive, threads):
                thread.join(max(deadline - time.monotonic(), 0))
            self._store.close()
        if self._fatal_error:
            raise self._fatal_error

    def _prepare_startup(self) -> None:
        if self.dispatcher:
            self.dispatcher.cluster.open()
        with self._store.open_transaction():
            for name, workers in self._output_workers_by_monitor.items():
                for worker in workers:
                    worker.register_monitor(name)
            self._periodic_jobs.save_health()  # replaces the last run's heartbeat at once
        for poller in self.pollers.values():
            poller.schedule_open()
        self._writer.submit_job(partial(inbox.execute_pending_requests, self._store, self.runners))
        if not self._until_idle:
            self._periodic_jobs.start([poller.watchdog for poller in self.pollers.values()], self.trainer)

    def _supervise_startup(self) -> None:
        """After each source's first attempt, stop an `until_idle` run, or a first run where nothing works."""
        for poller in self.pollers.values():
            poller.first_attempt_done.wait()
        errors = [(poller.runner.name, error) for poller in self.pollers.values() if (error := poller.error)]
        messages = [f"{name}: {format_error(error)}" for name, error in errors]
        unrecoverable = {
            name for name, error in errors if isinstance(error, InputError | MonitorStoppedError)
        }
        with suppress(ShutdownError):
            if self._until_idle:
                while not all(
                    worker.is_idle or self.health.output_errors[worker.name]
                    for worker in self._output_workers
                ):
                    time.sleep(0.02)
                messages += [
                    f"output {name}: {message}"
                    for name, message in self.health.output_errors.items()
                    if message
                ]
            elif len(unrecoverable) < len(self.runners) or self._writer.run_job(self._has_stored_rows):
                for message in messages:
                    log.error("%s", message)
                self._writer.submit_job(self._periodic_jobs.save_health)
                return
            self._fatal_error = InputError(messages[0]) if messages else None
            self.stop()

    def _has_stored_rows(self) -> bool:
        return any(self._store.get_last_row(name) for name in self.runners)

    def _notify_outputs(self, monitor: str) -> None:
        for worker in self._output_workers_by_monitor[monitor]:
            worker.mark_pending(monitor)

    def _save_final_snapshots(self) -> None:
        deadline = time.monotonic() + SHUTDOWN_SNAPSHOT_SECONDS
        for runner in sorted(self.runners.values(), key=attrgetter("rows_since_snapshot"), reverse=True):
            if time.monotonic() < deadline:
                with suppress(MonitorStoppedError):
                    runner.save_snapshot()
