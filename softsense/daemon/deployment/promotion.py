"""Changes a monitor's model: a candidate runs in shadow until a user promotes or discards it."""

import sqlite3
from collections.abc import Callable
from dataclasses import replace

from softsense.config.plant import MonitorSettings
from softsense.daemon.deployment.shadow import ShadowEngine
from softsense.daemon.store.blocks import StoredBlock
from softsense.daemon.store.records import ModelChange, StandbyModel, StandbyRole, UserRequest
from softsense.daemon.store.writer import StoreWriter
from softsense.errors import InputError
from softsense.monitor.engine import Monitor
from softsense.monitor.grid.regrid import describe_grid_mismatch
from softsense.monitor.persistence import from_bytes
from softsense.utils.durations import DAY
from softsense.utils.redaction import format_error

SCHEDULER_USER = "the schedule"  # the user of a scheduled retraining
MAX_SHADOW_LOOK_BACK = 30 * DAY  # a new candidate starts at most this long before the newest row


def get_shadow_name(monitor: str) -> str:
    """Return the name under which a candidate's results and alarms are stored. No monitor can have it."""
    return f"{monitor}/candidate"


class ModelDeployer:
    """Runs in the writer thread, inside a transaction. InputError is raised before any model is changed."""

    def __init__(
        self,
        settings: MonitorSettings,
        store: StoreWriter,
        replace_engine: Callable[[Monitor, str], None],
        add_note: Callable[[str, str], None],
    ) -> None:
        self._name, self._settings, self._store = settings.name, settings, store
        self._replace_engine, self._add_note = replace_engine, add_note

    def execute_change(self, request: UserRequest, change: ModelChange) -> None:
        attribution = f"By {request.user}: {change.comment}" if change.comment else f"By {request.user}."
        if self._store.get_checkpoint(self._name) is None:
            raise InputError(f"{self._name} has not run yet. Start it with `softsense run`.")
        if change.failure:
            self._add_note("abandoned", f"Retraining failed: {change.failure}")
            raise InputError(change.failure)
        if change.verb in ("retrain", "propose"):
            self._propose_candidate(request, change.file, attribution)
        elif change.verb == "discard":
            self._add_note(
                "discarded",
                f"Candidate {self._require_standby_model('candidate', change).model}. {attribution}",
            )
            self._drop_candidate()
        else:
            self._activate_standby_model(
                "candidate" if change.verb == "promote" else "previous", change, attribution
            )

    def resolve_version(self, request: UserRequest) -> UserRequest:
        """Return `request` with its model version filled in, so that the audit trail names the model."""
        change = request.change
        if change and not change.version and change.verb in ("promote", "discard", "rollback"):
            role: StandbyRole = "previous" if change.verb == "rollback" else "candidate"
            standby = self._store.get_standby_model(self._name, role)
            return replace(request, change=replace(change, version=standby.model if standby else ""))
        return request

    def run_shadow_step(self) -> bool:
        """Advance the candidate by one block of rows, and return whether it is still behind.

        An exception from the candidate is stored as its `failure`, and does not affect the live model.
        """
        end_time, shadow_name = self._store.get_end_offset(self._name).time, get_shadow_name(self._name)
        standby = self._store.get_standby_model(self._name, "candidate")
        if standby is None or standby.failure or standby.time >= end_time:
            return False
        try:
            shadow = ShadowEngine(self._store, self._settings, standby)
            blocks = list(shadow.run_stride())
            standby = replace(standby, time=shadow.time, state=shadow.engine.snapshot())
        except sqlite3.Error:
            raise
        except Exception as error:
            blocks, standby = [], replace(standby, failure=format_error(error))
        else:
            for results in blocks:
                empty_block = StoredBlock(standby.model, results.time, {})
                self._store.add_merged_block(
                    shadow_name, [replace(empty_block, columns=results.columns), empty_block, empty_block]
                )
                self._store.add_events(shadow_name, results.events)
            self._store.set_alarm_states(shadow_name, shadow.engine.alarms)
        self._store.set_standby_model(self._name, "candidate", standby)
        return bool(blocks) and standby.time < end_time

    def restart_shadow(self, changed_time: int) -> None:
        """Rerun the candidate from its start if it has scored the replaced row at `changed_time`."""
        standby = self._store.get_standby_model(self._name, "candidate")
        shadow_name = get_shadow_name(self._name)
        if standby and self._store.get_start_time(shadow_name) <= changed_time <= standby.time:
            standby = replace(standby, time=self._store.get_start_time(shadow_name) - 1, state=None)
            self._store.delete_shadow(shadow_name)
            self._store.set_standby_model(self._name, "candidate", standby)
            self.run_shadow_step()

    def _propose_candidate(self, request: UserRequest, model_file: bytes, attribution: str) -> None:
        model = from_bytes(model_file)
        live = self._store.load_model(self._store.get_live_versions()[self._name])
        candidate = self._store.get_standby_model(self._name, "candidate")
        if model.version == live.version:
            raise InputError(f"Model {model.version} is live already. Propose another.")
        if request.user == SCHEDULER_USER and candidate and candidate.user != SCHEDULER_USER:
            raise InputError(f"The candidate from {candidate.user} is still waiting. Promote or discard it.")
        Monitor(model, specs=self._settings.specs)  # raises InputError if the specs do not fit
        self._drop_candidate()
        self._store.add_model(model.version, model_file, is_live=False)
        end_time = self._store.get_end_offset(self._name).time
        start = min(max(model.provenance.end, end_time - MAX_SHADOW_LOOK_BACK), end_time)
        standby = StandbyModel(model.version, start, None, request.user, request.time)
        self._store.set_standby_model(self._name, "candidate", standby)
        if not describe_grid_mismatch(live.grid, model.grid):
            self.run_shadow_step()
        self._add_note(
            "proposed", f"Model {model.version} is a candidate, until a person promotes it. {attribution}"
        )

    def _activate_standby_model(self, role: StandbyRole, change: ModelChange, attribution: str) -> None:
        standby = self._require_standby_model(role, change)
        if standby.failure:
            raise InputError(f"The candidate failed in shadow: {standby.failure} Discard it.")
        try:
            shadow = ShadowEngine(self._store, self._settings, standby)
            shadow.run_to_end()
        except InputError, sqlite3.Error:
            raise
        except Exception as error:
            raise InputError(
                f"Model {standby.model} cannot run: {format_error(error)} Nothing changed."
            ) from None
        outcome = "promoted" if role == "candidate" else "brought back"
        self._replace_engine(shadow.engine, f"and was {outcome}. {attribution}")
        if role == "candidate":
            self._drop_candidate()

    def _require_standby_model(self, role: StandbyRole, change: ModelChange) -> StandbyModel:
        standby = self._store.get_standby_model(self._name, role)
        if standby is None:
            description = "candidate" if role == "candidate" else "earlier model"
            raise InputError(f"{self._name} has no {description}. See `softsense compare`.")
        # A scheduled retraining may have replaced the candidate that the user reviewed.
        if change.version and change.version != standby.model:
            raise InputError(f"The {role} model is {standby.model}, not {change.version}. Compare again.")
        return standby

    def _drop_candidate(self) -> None:
        self._store.drop_candidate(self._name, get_shadow_name(self._name))
