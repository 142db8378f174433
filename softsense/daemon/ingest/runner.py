"""The daemon's interface to one monitor. Its methods run in the writer thread.

Each change is a transaction. After an error the store is unchanged, and the in-memory state is discarded
until the next `open_from_config`. Other threads read the attributes. `alarms` and the counts in `health` are
updated, and `on_commit` is called with the monitor's name, only after a change has been committed.
"""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from softsense.config.plant import MonitorSettings
from softsense.daemon.cluster.tasks import ScoringJob
from softsense.daemon.deployment.promotion import ModelDeployer
from softsense.daemon.ingest.checkpoint import IngestCheckpoint
from softsense.daemon.ingest.event_log import EventLog
from softsense.daemon.ingest.factory import PipelineFactory
from softsense.daemon.ingest.lab_results import add_manual_result
from softsense.daemon.ingest.pipeline import IngestPipeline, PendingPoll, ReceivedPoll
from softsense.daemon.store.records import MonitorHealth, UserRequest
from softsense.daemon.store.writer import StoreWriter
from softsense.errors import InputError, MonitorStoppedError
from softsense.monitor.alarms.manager import ManagedAlarm
from softsense.monitor.engine import Monitor, merge_specs
from softsense.monitor.model import Model
from softsense.utils.durations import MINUTE
from softsense.utils.redaction import format_error
from softsense.utils.timestamps import MAX_TIMESTAMP

log = logging.getLogger("softsense")

NO_DATA_STEPS, MIN_NO_DATA_TIMEOUT = 10, 5 * MINUTE  # the larger applies, unless `silence` is set


class MonitorRunner:
    _pipeline: IngestPipeline  # absent until it has first been opened

    def __init__(
        self,
        settings: MonitorSettings,
        store: StoreWriter,
        on_commit: Callable[[str], object] = lambda _: None,
        schedule_offset: float = 0,
    ) -> None:
        self.name, self.settings, self.health = settings.name, settings, MonitorHealth()
        self.schedule_offset = schedule_offset  # from 0 to 1: spreads the monitors' periodic work
        self._store, self._event_log, self._on_commit = store, EventLog(store, self.name), on_commit
        self._factory = PipelineFactory(settings, store, schedule_offset)
        self._deployer = ModelDeployer(settings, store, self._replace_engine, self._event_log.add_note)
        self.is_running = False
        self.generation = 0  # incremented whenever the sources must reconnect
        self.alarms: list[ManagedAlarm] = []  # a copy of the engine's, for the check on shelving
        self._remote_poll: PendingPoll | None = None  # being scored by a worker
        self._has_scored_row = False  # since it was opened

    @property
    def model(self) -> Model:
        return self._pipeline.model

    @property
    def checkpoint(self) -> IngestCheckpoint:
        return self._pipeline.checkpoint

    @property
    def specs(self) -> dict[str, tuple[float, float]]:
        return merge_specs(self.model, self.settings.specs)

    @property
    def gap_ranges(self) -> list[tuple[int, int]]:
        return self._pipeline.gaps.ranges

    @property
    def rows_since_snapshot(self) -> int:
        return self._pipeline.recorder.rows_since_snapshot if self.is_running else 0

    @property
    def is_on_worker(self) -> bool:
        return self.is_running and bool(self._pipeline.last_job_id)

    def open_from_config(self) -> None:
        if not self.is_running:
            with self._open_transaction():
                self._pipeline = self._factory.create_from_config()
                self._pipeline.expire_shelving(time.time_ns())
                self.is_running, self._has_scored_row = True, False
                self.generation += 1

    def open_from_store(self) -> None:
        """Open with the stored model and settings, to execute a request while no daemon runs."""
        with self._store.open_transaction():
            if not self.is_running and (pipeline := self._factory.restore_from_store()):
                self._pipeline, self.is_running = pipeline, True

    def get_cursor(self, cursor_key: str) -> bytes:
        return self._store.get_cursor(self.name, cursor_key)

    def process_poll(self, poll: ReceivedPoll, generation: int) -> PendingPoll:
        """Score and store `poll`. `generation` is the one for which its source was connected."""
        self._check_generation(generation)
        with self._open_transaction():
            self._store_poll(pending := self._pipeline.prepare_poll(poll))
        return pending

    def prepare_remote_poll(
        self, poll: ReceivedPoll, generation: int, is_engine_cached: bool
    ) -> tuple[PendingPoll, ScoringJob | None]:
        """Start `process_poll`, and return the scoring as a job. With no job, the poll is already stored."""
        self._check_generation(generation)
        with self._open_transaction():
            pending = self._pipeline.prepare_poll(poll)
            if job := self._pipeline.create_job(pending, is_engine_cached):
                self._remote_poll = pending
            else:
                self._store_poll(pending)
        return pending, job

    def store_remote_poll(self, pending: PendingPoll) -> None:
        """Finish what `prepare_remote_poll` started, unless another change has already flushed the poll."""
        self._flush_remote_poll()
        if not pending.is_stored:
            raise self._create_stopped_error()

    def report_no_data(self, role: str, message: str) -> None:
        if self.is_running:
            with self._open_transaction():
                self._pipeline.report_no_data(role, message)

    def expire_shelving(self) -> None:
        if self.is_running:
            with self._open_transaction():
                self._pipeline.expire_shelving(time.time_ns())

    def save_snapshot(self) -> None:
        if self.rows_since_snapshot:
            with self._open_transaction():
                self._pipeline.save_snapshot()

    def run_shadow_step(self) -> bool:
        """Advance the candidate by one block of rows, and return whether it is still behind."""
        with self._store.open_transaction():
            return self._deployer.run_shadow_step()

    def execute_request(self, request: UserRequest) -> str:
        """Execute `request` once, and record it. Return the rejection reason, or "" if it succeeded."""
        if (earlier_reason := self._store.get_rejection_reason(request)) is not None:
            return earlier_reason
        with self._open_transaction():
            rejection_reason, request = "", self._deployer.resolve_version(request)
            try:
                self._apply_request(request)
            except InputError as error:
                rejection_reason = str(error)
            self._store.add_request(request, rejection_reason)
        return rejection_reason

    def _store_poll(self, pending: PendingPoll) -> None:
        self._pipeline.store_poll(pending)
        if pending.first_replaced_time < MAX_TIMESTAMP:
            self._deployer.restart_shadow(pending.first_replaced_time)
        # Only a scored row proves recovery: an empty poll cannot repeat an error in the readings.
        if pending.counts["rows"] and not self._has_scored_row:
            self._event_log.clear_failure()
            self._has_scored_row, self.health.failure = True, ""
        self._store.run_after_commit(partial(self.health.add_counts, pending.counts))
        pending.is_stored = True

    def _flush_remote_poll(self) -> None:
        """Store the poll that was sent to a worker, scoring it locally if no result has arrived."""
        pending, self._remote_poll = self._remote_poll, None
        if pending:
            with self._open_transaction():
                self._store_poll(pending)

    def _apply_request(self, request: UserRequest) -> None:
        action, lab = request.action, request.lab
        if request.resend:
            self._store.reset_delivery_offset(request.resend.output, self.name, request.resend.since)
        elif request.change:
            self._deployer.execute_change(request, request.change)
        elif action and self._event_log.is_failure_alarm(action.alarm):
            self._event_log.apply_failure_action(action, request.time)
        elif not self.is_running:
            raise InputError(f"The monitor {self.name} is not running. See `softsense status`.")
        elif action:
            self._pipeline.execute_action(action, request.time)
        elif lab:
            add_manual_result(self._store, self.name, self.model, lab, request.user)

    def _replace_engine(self, engine: Monitor, note_suffix: str) -> None:
        if self.rows_since_snapshot:
            self._pipeline.save_snapshot()  # for a rollback
        if self.is_running and _get_source_requirements(self.model) != _get_source_requirements(engine.model):
            self.generation += 1
        self._pipeline = self._factory.replace_engine(engine, note_suffix)

    def _check_generation(self, generation: int) -> None:
        if not self.is_running or generation != self.generation:
            raise self._create_stopped_error()

    def _create_stopped_error(self) -> MonitorStoppedError:
        return MonitorStoppedError(self.health.failure or "The monitor was restarted.")

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        """Open a transaction in which any error but SQLite's stops the monitor, with MonitorStoppedError."""
        self._flush_remote_poll()  # no change waits for a worker, or overtakes its rows
        change_count = self._store.change_count
        try:
            with self._store.open_transaction():
                yield
        except sqlite3.Error:
            self.is_running = False
            raise
        except Exception as error:
            self._record_failure(error)
            raise MonitorStoppedError(self.health.failure) from error
        if self._store.change_count != change_count:
            self._store.run_after_commit(self._publish_state)

    def _publish_state(self) -> None:
        self.alarms = [replace(alarm) for alarm in self._pipeline.alarms] if self.is_running else []
        self.health.is_silent = self.is_running and "readings" in self.checkpoint.silent_sources
        if self.is_running:
            default_timeout = max(NO_DATA_STEPS * self.model.grid.period, MIN_NO_DATA_TIMEOUT)
            self.health.no_data_timeout = self.settings.silence or default_timeout
        self._on_commit(self.name)

    def _record_failure(self, error: Exception) -> None:
        previous_failure, self.health.failure = self.health.failure, format_error(error)
        self.is_running = False
        if not self._store.get_checkpoint(self.name):
            return  # it has never run
        if self.health.failure != previous_failure:
            is_unexpected = not isinstance(error, InputError)
            log.error("%s has stopped: %s", self.name, self.health.failure, exc_info=is_unexpected)
        with self._store.open_transaction():
            self._event_log.raise_failure(self.health.failure)
        self._store.run_after_commit(self._publish_state)


def _get_source_requirements(model: Model) -> object:
    """Return the attributes of `model` that its sources are connected with."""
    return set(model.grid.tags), model.targets, model.grid.levels, model.grid.period, model.grid.origin
