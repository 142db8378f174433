"""Processes one poll of one monitor: readings to rows, rows to results, and both into the store.

`prepare_poll` closes steps into rows and stores new lab results. `store_poll` then calls `Monitor.step` on
each block of rows, with the lab results that are due, and stores the results, the events, the alarm states
and the source's cursor. With a cluster, `create_job` comes between them, and a worker does the scoring.
"""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from softsense.config.plant import MonitorSettings
from softsense.connectors.base import PollResult
from softsense.daemon.cluster.tasks import PackedEngine, ScoringJob, ScoringResult
from softsense.daemon.ingest.backfill import BackfillScorer
from softsense.daemon.ingest.checkpoint import IngestCheckpoint
from softsense.daemon.ingest.event_log import EventLog
from softsense.daemon.ingest.gaps import GapTracker
from softsense.daemon.ingest.lab_results import add_source_results
from softsense.daemon.ingest.recorder import ResultRecorder
from softsense.daemon.ingest.watermark import WatermarkAligner
from softsense.daemon.store.writer import StoreWriter
from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.alarms.manager import ManagedAlarm
from softsense.monitor.engine import Monitor
from softsense.monitor.grid.blocks import SampleBlock
from softsense.records import Action, Event, Rows
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP


@dataclass(frozen=True)
class ReceivedPoll:
    """A poll result, with its source and the time at which it was received."""

    result: PollResult
    role: str = "readings"  # or "labs"
    cursor_key: str = ""  # identifies the source's cursor in the store
    # Steps close by the time at which their readings arrived, not when the writer processes them.
    now: int = field(default_factory=time.time_ns)
    monotonic_time: int = field(default_factory=time.monotonic_ns)


@dataclass
class PendingPoll:
    """A poll whose readings have been aligned into rows, which are yet to be scored and stored."""

    poll: ReceivedPoll
    blocks: Iterable[Rows]
    counts: Counter[str]  # by outcome; complete once the poll is stored
    previous_watermark: int  # the last closed step before this poll
    late_blocks: list[SampleBlock] = field(default_factory=list)  # its samples of steps that had closed
    first_replaced_time: int = MAX_TIMESTAMP  # of the stored rows that a backfill has changed
    job_id: str = ""  # set if the rows were sent to a worker
    worker_result: ScoringResult | None = None
    is_stored: bool = False


class IngestPipeline:
    """A running monitor's in-memory state. Call it inside a transaction, and discard it if that fails."""

    def __init__(
        self,
        settings: MonitorSettings,
        store: StoreWriter,
        checkpoint: IngestCheckpoint,
        engine: Monitor,
        schedule_offset: float,
    ) -> None:
        self._name, self._store, self._event_log = settings.name, store, EventLog(store, settings.name)
        self.model, self.checkpoint = engine.model, checkpoint
        self._aligner = WatermarkAligner(checkpoint.watermark, settings.wait)
        self.recorder = ResultRecorder(store, settings.name, self.model, schedule_offset)
        self.gaps = GapTracker(store, settings.name, checkpoint.watermark.aligner, settings.wait)
        self._backfill = BackfillScorer(store, settings.name, self.model, checkpoint, self.recorder)
        self._engine: Monitor | None = engine  # None while only a worker has it
        self._worker_alarms: list[ManagedAlarm] = []
        self.last_job_id = ""  # the id under which a worker caches the current engine; "" if none does

    @property
    def engine(self) -> Monitor:
        """The live engine. After remote scoring it is restored from the store, never from the worker."""
        if self._engine is None:
            snapshot_time, snapshot = self._store.get_snapshot(self._name)
            engine = self.checkpoint.restore_engine(self.model, snapshot)
            self.recorder.replay_inputs(engine, snapshot_time)
            self._engine = engine
        return self._engine

    @property
    def alarms(self) -> list[ManagedAlarm]:
        return self._engine.alarms if self._engine else self._worker_alarms

    def prepare_poll(self, poll: ReceivedPoll) -> PendingPoll:
        """Align the readings and store new lab results.

        The next call must be `create_job` or `store_poll`, since the checkpoint is now ahead of the stored
        rows.
        """
        poll_result = poll.result
        pending = PendingPoll(poll, [], Counter(), self.checkpoint.watermark.closed_until)
        if poll.role == "readings":
            pending.blocks, pending.counts, pending.late_blocks = self._aligner.align_poll(
                poll_result, poll.now, poll.monotonic_time, self.gaps.ranges
            )
        # Lab results are deduplicated, so it is safe to commit them before the poll's cursor.
        pending.counts.update(
            add_source_results(self._store, self._name, self.model, poll_result.labs, self.checkpoint.start)
        )
        pending.counts.update(unreadable=poll_result.unreadable_count)
        return pending

    def create_job(self, pending: PendingPoll, is_engine_cached: bool) -> ScoringJob | None:
        """Return the job that scores `pending` on a worker, or None if it has no rows.

        With `is_engine_cached`, the worker ran the last job, so the job names that instead of carrying the
        engine.
        """
        pending.blocks = blocks = list(pending.blocks)
        if not blocks:
            return None
        block_ranges = pairwise([MIN_TIMESTAMP, *(int(rows.time[-1]) for rows in blocks)])
        labs = [
            self._store.list_pending_lab_results(self._name, *block_range) for block_range in block_ranges
        ]
        needs_snapshot = self.recorder.is_snapshot_due(
            pending.poll.result.has_more, sum(len(rows.time) for rows in blocks)
        )
        engine = self.last_job_id if is_engine_cached else self._pack_engine()
        job = ScoringJob(
            self.checkpoint.id, engine, list(zip(blocks, labs, strict=True)), needs_snapshot=needs_snapshot
        )
        pending.job_id = job.id
        return job

    def store_poll(self, pending: PendingPoll) -> None:
        """Score the rows, unless a worker's result has arrived, and store them with the source's cursor."""
        poll, counts, worker_result = pending.poll, pending.counts, pending.worker_result
        events: list[Event] = []
        for block_index, rows in enumerate(pending.blocks):
            labs = self._store.dequeue_due_labs(self._name, rows)
            results = (
                worker_result.results[block_index]
                if worker_result
                else self._get_engine_for_update().step(rows, labs)
            )
            self.recorder.add_rows(rows, results)
            self.gaps.update_gaps(rows, results, counts)
            events += results.events
            counts["rows"] += len(rows.time)
        if counts["rows"]:
            self._event_log.add_events(events, worker_result.alarms if worker_result else self.alarms)
        self._store.set_cursor(self._name, poll.cursor_key, poll.result.cursor)
        if (
            poll.result.readings.frames
            or pending.previous_watermark != self.checkpoint.watermark.closed_until
        ):
            self.save_checkpoint()
        if worker_result:
            self._engine, self._worker_alarms, self.last_job_id = None, worker_result.alarms, pending.job_id
            counts["remote"] = counts["rows"]
            if worker_result.snapshot:
                self.recorder.save_snapshot(worker_result.snapshot)
        elif counts["rows"] and self.recorder.is_snapshot_due(poll.result.has_more):
            self.save_snapshot()
        if poll.role == "readings":
            self._score_backfill(pending)

    def execute_action(self, action: Action, clock_time: int) -> None:
        self.expire_shelving(clock_time)
        self._save_engine_change(self._get_engine_for_update().apply_action(action, clock_time))

    def expire_shelving(self, clock_time: int) -> None:
        if has_expired_shelving(self.alarms, clock_time):
            self._save_engine_change(self._get_engine_for_update().expire_shelving(clock_time))

    def report_no_data(self, role: str, message: str) -> None:
        """Raise the no-data alarm on `role` ("readings" or "labs"), or clear it if `message` is empty."""
        if bool(message) != (role in self.checkpoint.silent_sources):
            self.checkpoint.silent_sources = sorted({*self.checkpoint.silent_sources} ^ {role})
            condition = create_no_data_event(role, time.time_ns(), message)
            self._save_engine_change(self._get_engine_for_update().report_conditions([condition]))
            self.save_checkpoint()

    def save_snapshot(self) -> None:
        self.recorder.save_snapshot(self.engine.snapshot())

    def save_checkpoint(self) -> None:
        self._store.set_checkpoint(self._name, self.model.version, self.checkpoint.to_bytes())

    def _score_backfill(self, pending: PendingPoll) -> None:
        counts, monotonic_time = pending.counts, pending.poll.monotonic_time
        if pending.late_blocks:
            sample_count, counts["backfilled"] = self.gaps.add_samples(pending.late_blocks, monotonic_time)
            counts["late"] = max(counts["late"] - sample_count, 0)
        for gap in [] if pending.poll.result.has_more else self.gaps.list_due_gaps(monotonic_time):
            if self.recorder.rows_since_snapshot:  # a restart must not replay the new inputs
                self.save_snapshot()
            result = self._backfill.score_gap(gap)
            self.gaps.mark_scored(gap, result.scored_count)
            self._event_log.add_events(result.events, self.alarms)
            self._aligner.add_held_samples(result.last_samples)
            self.save_checkpoint()
            pending.first_replaced_time = min(pending.first_replaced_time, result.first_replaced_time)

    def _save_engine_change(self, events: list[Event]) -> None:
        """Store a change that no row caused. It needs a snapshot: a restart replays only rows and labs."""
        self._event_log.add_events(events, self.alarms)
        self.save_snapshot()

    def _get_engine_for_update(self) -> Monitor:
        """Return the engine, and invalidate the worker's cached copy."""
        self.last_job_id = ""
        return self.engine

    def _pack_engine(self) -> PackedEngine:
        model_file = self._store.get_model_file(self.model.version)
        return PackedEngine(model_file, self.engine.snapshot(), self.checkpoint.adapt, self.checkpoint.specs)


def has_expired_shelving(alarms: list[ManagedAlarm], clock_time: int) -> bool:
    return any(alarm.shelved_until is not None and alarm.shelved_until <= clock_time for alarm in alarms)


def create_no_data_event(role: str, timestamp: int, message: str = "") -> ConditionEvent:
    """Return the condition that a source is silent or, if `message` is empty, that it has resumed."""
    change = "raised" if message else "cleared"
    return ConditionEvent(
        timestamp, "data", f"silent {role}", change, "", message or f"The {role} have resumed."
    )
