"""Builds a monitor's pipeline: from the store at startup, and from the previous one at a model change."""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from weakref import WeakValueDictionary

from softsense.config.plant import MonitorSettings
from softsense.daemon.ingest.checkpoint import IngestCheckpoint
from softsense.daemon.ingest.event_log import EventLog
from softsense.daemon.ingest.pipeline import IngestPipeline, create_no_data_event
from softsense.daemon.ingest.watermark import WatermarkState
from softsense.daemon.store.records import StandbyModel
from softsense.daemon.store.writer import StoreWriter
from softsense.errors import InputError
from softsense.monitor.engine import Monitor, merge_specs
from softsense.monitor.grid.regrid import describe_grid_mismatch
from softsense.monitor.model import Model
from softsense.monitor.persistence import load, to_bytes
from softsense.utils.redaction import format_error
from softsense.utils.timestamps import MIN_TIMESTAMP

log = logging.getLogger("softsense")

_SHARED_MODELS = WeakValueDictionary[str, Model]()  # monitors with the same model share its memory


def load_model(settings: MonitorSettings) -> Model:
    model = load(settings.model)
    merge_specs(model, settings.specs)  # raises InputError if the specs do not fit the model
    return _SHARED_MODELS.setdefault(model.version, model)


class PipelineFactory:
    """Call its methods inside a transaction."""

    def __init__(self, settings: MonitorSettings, store: StoreWriter, schedule_offset: float) -> None:
        self._name, self._settings, self._store, self._schedule_offset = (
            settings.name,
            settings,
            store,
            schedule_offset,
        )
        self._event_log = EventLog(store, settings.name)

    def create_from_config(self) -> IngestPipeline:
        """Resume from the store, with the model and settings of the current config."""
        configured_model, settings = load_model(self._settings), self._settings
        model = self._find_promoted_model(configured_model) or configured_model
        pipeline = self._resume_pipeline(model) or self.replace_engine(
            Monitor(model, adapt=settings.adapt, specs=settings.specs)
        )
        engine, checkpoint = pipeline.engine, self._correct_start(pipeline.checkpoint, model)
        if (checkpoint.adapt, checkpoint.specs) != (settings.adapt, settings.specs):
            checkpoint = replace(checkpoint, adapt=settings.adapt, specs=settings.specs)
            engine = checkpoint.restore_engine(model, engine.snapshot())
            self._event_log.add_note("configured", f"Now adapt = {settings.adapt}, specs = {settings.specs}.")
        if checkpoint is not pipeline.checkpoint:
            pipeline = self._create_pipeline(checkpoint, engine)
            pipeline.save_snapshot()
        checkpoint.configured_version = configured_model.version
        pipeline.save_checkpoint()
        return pipeline

    def restore_from_store(self) -> IngestPipeline | None:
        """Resume with the stored model and settings, ignoring the config. Return None if that fails."""
        stored = self._store.get_checkpoint(self._name)
        return self._resume_pipeline(self._store.load_model(stored[0])) if stored else None

    def replace_engine(self, engine: Monitor, note_suffix: str = "and starts afresh.") -> IngestPipeline:
        """Continue from the next step with `engine`, and clear the previous engine's alarms.

        `note_suffix` ends the message of the `replaced` event.
        """
        model, stored = engine.model, self._store.get_checkpoint(self._name)
        self._store.add_model(model.version, to_bytes(model), is_live=True)
        if stored is None:
            checkpoint = IngestCheckpoint.create_initial(self._settings, model.grid)
        else:
            checkpoint = self._transfer_checkpoint(stored[0], IngestCheckpoint.from_bytes(stored[1]), model)
            if any(gap.filled_time is None for gap in self._store.list_gaps(self._name)):
                note_suffix += " Gaps from before now can no longer be backfilled."
            self._store.set_gaps(self._name, [])  # their snapshots and samples fit only the outgoing model
            self._event_log.end_engine_alarms(f"Ended by the change to model {model.version}.")
            self._event_log.add_note("replaced", f"Model {model.version} follows {stored[0]}, {note_suffix}")
            end_offset = self._store.get_end_offset(self._name)
            # If a source is still silent, its watchdog raises the alarm again.
            engine.report_conditions(
                [
                    create_no_data_event("readings", end_offset.time),
                    create_no_data_event("labs", end_offset.time),
                ]
            )
            self._event_log.add_events(
                engine.reissue_alarms(end_offset.time, str(end_offset.event)), engine.alarms
            )
        pipeline = self._create_pipeline(checkpoint, engine)
        pipeline.save_checkpoint()
        pipeline.save_snapshot()
        return pipeline

    def _find_promoted_model(self, configured_model: Model) -> Model | None:
        """Return the live model if it was promoted. That lasts until the config's model file changes."""
        live_version, encoded_checkpoint = self._store.get_checkpoint(self._name) or (
            configured_model.version,
            b"",
        )
        if (
            live_version != configured_model.version
            and IngestCheckpoint.from_bytes(encoded_checkpoint).configured_version == configured_model.version
        ):
            with suppress(InputError):
                return self._store.load_model(live_version)
        return None

    def _resume_pipeline(self, model: Model) -> IngestPipeline | None:
        """Restore the snapshot and replay the rows since. Return None if `model` has no usable one."""
        stored = self._store.get_checkpoint(self._name)
        if stored is None or stored[0] != model.version:
            return None
        checkpoint = IngestCheckpoint.from_bytes(stored[1], model.grid)
        snapshot_time, snapshot = self._store.get_snapshot(self._name)
        try:
            engine = checkpoint.restore_engine(model, snapshot)
        except InputError as error:
            log.warning("%s cannot use its saved state: %s", self._name, format_error(error))
            return None
        pipeline = self._create_pipeline(checkpoint, engine)
        pipeline.recorder.replay_inputs(engine, snapshot_time)
        self._event_log.reconcile_alarms(engine.alarms)
        return pipeline

    def _correct_start(self, checkpoint: IngestCheckpoint, model: Model) -> IngestCheckpoint:
        """Apply a changed `start` if no row is stored yet, so that a wrong first config can be corrected."""
        if self._store.get_end_offset(self._name).time > MIN_TIMESTAMP:
            return checkpoint
        initial = IngestCheckpoint.create_initial(self._settings, model.grid)
        starts_now = self._settings.start is None and MIN_TIMESTAMP not in (initial.start, checkpoint.start)
        if starts_now or initial.start == checkpoint.start:
            return checkpoint
        self._store.delete_cursors(self._name)
        return replace(checkpoint, start=initial.start, watermark=initial.watermark)

    def _transfer_checkpoint(
        self, outgoing_version: str, old_checkpoint: IngestCheckpoint, model: Model
    ) -> IngestCheckpoint:
        """Return the checkpoint for the incoming `model`. Keep the outgoing snapshot for a rollback."""
        if outgoing_version != model.version:
            previous = StandbyModel(
                outgoing_version, *self._store.get_snapshot(self._name), "", time.time_ns()
            )
            self._store.set_standby_model(self._name, "previous", previous)
        checkpoint = replace(
            old_checkpoint, adapt=self._settings.adapt, specs=self._settings.specs, silent_sources=[]
        )
        with suppress(InputError):  # the outgoing model cannot be read
            if not describe_grid_mismatch(grid := self._store.load_model(outgoing_version).grid, model.grid):
                return replace(
                    checkpoint,
                    watermark=old_checkpoint.watermark.replace_grid(grid).convert_to_grid(model.grid),
                )
        self._store.delete_cursors(self._name)
        return replace(
            checkpoint,
            watermark=WatermarkState.create_initial(model.grid, old_checkpoint.watermark.closed_until),
        )

    def _create_pipeline(self, checkpoint: IngestCheckpoint, engine: Monitor) -> IngestPipeline:
        return IngestPipeline(self._settings, self._store, checkpoint, engine, self._schedule_offset)
