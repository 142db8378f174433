"""Writes a monitor's events to the journal, and saves the alarm states that result from them."""

import logging
import time

from softsense.daemon.store.records import AlarmOwner
from softsense.daemon.store.writer import StoreWriter
from softsense.errors import InputError
from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.alarms.manager import AlarmManager, ManagedAlarm, create_event
from softsense.records import Action, Event
from softsense.utils.timestamps import format_iso

log = logging.getLogger("softsense")

_FAILURE_ALARM_KEY = "failure"


class EventLog:
    def __init__(self, store: StoreWriter, monitor: str) -> None:
        self._store, self._monitor = store, monitor

    def add_events(
        self, events: list[Event], alarms: list[ManagedAlarm], owner: AlarmOwner = "engine"
    ) -> None:
        """Store `events`, and the states of `alarms`: all that the `owner`'s manager now holds."""
        self._write_events(events)
        self._store.set_alarm_states(self._monitor, alarms, owner)

    def add_note(self, change: str, message: str) -> None:
        """Store a low-priority `model` event that belongs to no alarm."""
        event_number = self._store.get_end_offset(self._monitor).event + 1
        self._write_events(
            [Event(time.time_ns(), f"{change}-{event_number}", "model", change, "", message, "low")]
        )

    def reconcile_alarms(self, alarms: list[ManagedAlarm]) -> None:
        """Save a restored engine's `alarms`. After an upgrade, its replay may have raised a new one."""
        new_alarms = [alarm for alarm in alarms if not self._store.get_alarm(self._monitor, alarm.id)]
        events = [create_event(alarm, alarm.since, "raised", alarm.message) for alarm in new_alarms]
        events += [
            create_event(alarm, alarm.since, "cleared", "") for alarm in new_alarms if not alarm.active
        ]
        self.add_events(events, alarms)

    def end_engine_alarms(self, message: str) -> None:
        """End the alarms of an outgoing engine at its last row. The engine itself may be unreadable."""
        end_time = self._store.get_end_offset(self._monitor).time
        events = [
            Event(
                max(end_time, alarm.raised),
                alarm.id,
                alarm.kind,
                "cleared",
                alarm.tag,
                message,
                alarm.priority,
            )
            for alarm in self._store.list_current_alarms(self._monitor)
            if alarm.owner == "engine" and alarm.cleared is None
        ]
        self.add_events(events, [])

    def raise_failure(self, cause: str) -> None:
        self._report_failure("raised", f"The monitor has stopped: {cause}")

    def clear_failure(self) -> None:
        self._report_failure("cleared", "The monitor is running again.")

    def is_failure_alarm(self, alarm_id: str) -> bool:
        return any(alarm.id == alarm_id for alarm in self._load_failure_manager().alarms)

    def apply_failure_action(self, action: Action, clock_time: int) -> None:
        if action.verb not in ("acknowledge", "comment"):
            raise InputError(f"Cannot {action.verb} {action.alarm}. Acknowledge a failure, or comment on it.")
        manager = self._load_failure_manager()
        self.add_events(manager.apply_action(action, clock_time), manager.alarms, "daemon")

    def _report_failure(self, change: str, message: str) -> None:
        manager = self._load_failure_manager()
        condition = ConditionEvent(
            time.time_ns(), "model", _FAILURE_ALARM_KEY, change, "", message, priority="high"
        )
        self.add_events(manager.report_condition(condition), manager.alarms, "daemon")

    def _load_failure_manager(self) -> AlarmManager:
        """Rebuild from the store the manager of the failure alarm, since a failed monitor has no engine."""
        manager = AlarmManager()
        for alarm in self._store.list_current_alarms(self._monitor):
            if alarm.owner == "daemon":
                description = alarm.id, alarm.kind, alarm.tag, alarm.message, alarm.priority
                causes = [""] if alarm.state.is_active else []
                manager.alarms.append(
                    ManagedAlarm(_FAILURE_ALARM_KEY, *description, alarm.state, alarm.raised, causes)
                )
        return manager

    def _write_events(self, events: list[Event]) -> None:
        self._store.add_events(self._monitor, events)
        for event in events:
            log.info(
                "%s %s %s %s: %s",
                self._monitor,
                format_iso(event.time),
                event.id,
                event.change,
                event.message,
            )
