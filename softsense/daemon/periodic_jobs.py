"""The daemon's periodic jobs, on the monotonic clock. Those that change the store run in the writer."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from threading import Event, Thread

from softsense.config import PlantConfig
from softsense.config.plant import BackupSettings
from softsense.daemon import inbox
from softsense.daemon.deployment.background import BackgroundTrainer
from softsense.daemon.deployment.promotion import get_shadow_name
from softsense.daemon.ingest.pipeline import has_expired_shelving
from softsense.daemon.ingest.runner import MonitorRunner
from softsense.daemon.store.backup import create_backup, get_backup_delay
from softsense.daemon.store.records import HEARTBEAT_INTERVAL_SECONDS, DaemonHealth
from softsense.daemon.store.writer import StoreWriter
from softsense.daemon.watchdog import SourceWatchdog
from softsense.daemon.writer import WriterThread
from softsense.errors import InputError, MonitorStoppedError, ShutdownError
from softsense.utils.durations import SECOND
from softsense.utils.redaction import format_error

log = logging.getLogger("softsense")

POLL_INTERVAL_SECONDS = 0.25  # for the watchdogs and the inbox
SHELVING_CHECK_SECONDS = 1
SHADOW_INTERVAL_SECONDS = 10
SLOW_INTERVAL_SECONDS = 60  # for the checks on whether a retraining or a backup is due
PRUNE_INTERVAL_SECONDS = 3600
# Each advance of a candidate writes its whole snapshot, so the lag that triggers one grows with their count.
SHADOW_STEPS_PER_CANDIDATE, MAX_SHADOW_STEPS = 10, 2000


class PeriodicJobs:
    def __init__(
        self,
        plant: PlantConfig,
        store: StoreWriter,
        writer: WriterThread,
        runners: dict[str, MonitorRunner],
        health: DaemonHealth,
    ) -> None:
        self._plant, self._store, self._writer = plant, store, writer
        self._runners, self._health = runners, health
        self._stopped = Event()
        self._next_backup_time: float | None = None  # on the monotonic clock
        self._lagging_shadows: set[str] = set()  # monitors whose candidate is catching up

    def start(self, watchdogs: list[SourceWatchdog], trainer: BackgroundTrainer) -> None:
        plant, submit_job = self._plant, self._submit_job
        self._schedule_job(POLL_INTERVAL_SECONDS, partial(self._check_watchdogs_and_inbox, watchdogs))
        self._schedule_job(SHELVING_CHECK_SECONDS, self._expire_shelving)
        self._schedule_job(HEARTBEAT_INTERVAL_SECONDS, partial(submit_job, self.save_health))
        self._schedule_job(SHADOW_INTERVAL_SECONDS, partial(submit_job, self._run_shadows))
        if intervals := [
            settings.retrain.every / SECOND for settings in plant.monitors if settings.retrain.every
        ]:
            self._schedule_job(
                min(SLOW_INTERVAL_SECONDS, min(intervals) / 10), partial(self._retrain_if_due, trainer)
            )
        if plant.retention:
            self._schedule_job(PRUNE_INTERVAL_SECONDS, partial(self._prune_monitors, plant.retention))
        if plant.backup:
            self._schedule_job(
                min(SLOW_INTERVAL_SECONDS, plant.backup.every / SECOND),
                partial(self._create_backup_if_due, plant.backup),
            )

    def stop(self) -> None:
        self._stopped.set()

    def save_health(self) -> None:
        """Save the heartbeat. This runs in the writer thread, so an old heartbeat shows that it is stuck."""
        self._health.time = time.time_ns()
        self._store.set_health(self._health)

    def _schedule_job(self, interval_seconds: float, job: Callable[[], object]) -> None:
        Thread(target=run_periodically, args=[job, interval_seconds, self._stopped], daemon=True).start()

    def _submit_job(self, function: Callable[[], object]) -> None:
        self._writer.submit_job(function).add_done_callback(_log_failure)

    def _check_watchdogs_and_inbox(self, watchdogs: list[SourceWatchdog]) -> None:
        for watchdog in watchdogs:
            watchdog.check_timeout()
        if inbox.list_pending_requests(self._plant.store):
            self._submit_job(partial(inbox.execute_pending_requests, self._store, self._runners))

    def _expire_shelving(self) -> None:
        now = time.time_ns()
        for runner in self._runners.values():
            if has_expired_shelving(runner.alarms, now):
                self._submit_job(runner.expire_shelving)

    def _run_shadows(self) -> None:
        candidates = self._store.get_candidate_times()
        min_lag_steps = min(SHADOW_STEPS_PER_CANDIDATE * len(candidates), MAX_SHADOW_STEPS)
        for name in candidates.keys() & self._runners.keys() - self._lagging_shadows:
            runner, lag = self._runners[name], self._store.get_end_offset(name).time - candidates[name]
            if runner.is_running and lag >= min_lag_steps * runner.model.grid.period:
                self._lagging_shadows.add(name)
                self._submit_job(partial(self._run_shadow_step, name))

    def _run_shadow_step(self, name: str) -> None:
        """Run one block of rows, and queue the next behind the live jobs that have arrived meanwhile."""
        self._lagging_shadows.remove(name)
        if self._runners[name].run_shadow_step():
            self._lagging_shadows.add(name)
            self._submit_job(partial(self._run_shadow_step, name))

    def _retrain_if_due(self, trainer: BackgroundTrainer) -> None:
        caught_up = [
            runner.name
            for runner in self._runners.values()
            if runner.is_running and not runner.health.is_catching_up
        ]
        with suppress(InputError):  # a user has just started a training
            trainer.start_if_due(caught_up)

    def _prune_monitors(self, retention: int) -> None:
        """Prune each monitor in a separate job, so that live rows are processed in between."""
        monitors_by_output = {
            name: set(self._plant.get_monitor_names(settings))
            for name, settings in self._plant.named_outputs.items()
        }
        for name in self._writer.run_job(self._store.get_live_versions):  # also those no longer configured
            outputs = [output for output, monitors in monitors_by_output.items() if name in monitors]
            self._writer.run_job(partial(self._prune_monitor, name, time.time_ns() - retention, outputs))

    def _prune_monitor(self, name: str, cutoff_time: int, outputs: list[str]) -> None:
        """Delete old rows, except those that an output still awaits and those that a restart replays."""
        store = self._store
        if store.get_snapshot_time(name) < min(cutoff_time, store.get_end_offset(name).time):
            with suppress(MonitorStoppedError, InputError):
                (self._runners.get(name) or self._open_unconfigured_monitor(name)).save_snapshot()
        delivered_times = [
            offset.time for output in outputs if (offset := store.get_delivery_offset(output, name))
        ]
        store.prune_rows(name, min(cutoff_time, store.get_snapshot_time(name), *delivered_times))
        store.prune_rows(get_shadow_name(name), cutoff_time)

    def _open_unconfigured_monitor(self, name: str) -> MonitorRunner:
        """Restoring from the store reads no setting but the name, so any monitor's settings serve."""
        runner = MonitorRunner(self._plant.monitors[0].model_copy(update={"name": name}), self._store)
        runner.open_from_store()
        return runner

    def _create_backup_if_due(self, settings: BackupSettings) -> None:
        try:
            if self._next_backup_time is None:
                self._next_backup_time = time.monotonic() + get_backup_delay(self._plant.store, settings)
            if (now := time.monotonic()) >= self._next_backup_time:
                create_backup(self._plant.store, settings)
                self._next_backup_time = now + settings.every / SECOND
            self._health.backup_error = ""
        except (OSError, InputError) as error:
            if not self._health.backup_error:
                log.error("The backup failed: %s", format_error(error))
            self._health.backup_error = format_error(error)


def run_periodically(job: Callable[[], object], interval_seconds: float, stopped: Event) -> None:
    """Run `job` now and after each interval, until `stopped`. Setting the system clock has no effect."""
    while not stopped.is_set():
        try:
            job()
        except Exception as error:
            _log_error(error)
        stopped.wait(interval_seconds)


def _log_failure(future: Future[object]) -> None:
    """Log the exception of a job whose result no caller reads."""
    if error := future.exception():
        _log_error(error)


def _log_error(error: BaseException) -> None:
    if not isinstance(error, ShutdownError | MonitorStoppedError):
        log.error("A periodic job failed: %s", format_error(error), exc_info=error)
