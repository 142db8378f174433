"""The alarm manager: the only owner of alarm state. The store saves that state for all other readers."""

from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import chain
from math import hypot, sumprod
from operator import itemgetter

from softsense.errors import InputError
from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.alarms.states import TRANSITIONS, AlarmState, AlarmTrigger
from softsense.records import Action, Event, Kind, Priority
from softsense.utils.durations import DAY, format_duration

MAX_SHELVING_DURATION = 30 * DAY
MIN_SIGNATURE_COSINE = 0.7  # between two signatures of the same cause
DEFAULT_PRIORITIES: dict[Kind, Priority] = {
    "process": "high",
    "quality": "high",
    "sensor": "medium",
    "data": "medium",
    "drift": "low",
    "model": "low",
}
_NOT_RUNNING_MESSAGE = "The plant is not running."
_SUPPRESSED_TRIGGERS = {
    AlarmTrigger.RAISE: AlarmTrigger.RAISE_SUPPRESSED,
    AlarmTrigger.UNSHELVE: AlarmTrigger.UNSHELVE_SUPPRESSED,
}


@dataclass
class ManagedAlarm:
    alarm_key: str
    id: str
    kind: Kind
    tag: str
    message: str
    priority: Priority
    state: AlarmState
    since: int  # when it was last raised
    causes: list[str] = field(default_factory=list)
    shelved_until: int | None = None
    is_shelved_by_clock: bool = False  # if so, row timestamps do not end the shelving
    signature: tuple[float, ...] = field(default=(), compare=False, repr=False)  # see ConditionEvent

    @property
    def active(self) -> bool:
        return self.state.is_active

    def has_same_cause(self, condition: ConditionEvent) -> bool:
        """Compare the signatures by their cosine, or the tags if either signature is empty."""
        left, right = self.signature, condition.signature
        if not (left and right):
            return self.tag == condition.tag
        return sumprod(left, right) > MIN_SIGNATURE_COSINE * hypot(*left) * hypot(*right)


@dataclass
class AlarmManager:
    # Every alarm that is not NORMAL. At most one with a given key has `causes`.
    alarms: list[ManagedAlarm] = field(default_factory=list)
    is_plant_off: bool = False

    def has_detection_alarm(self) -> bool:
        """Whether a process or sensor alarm is active, which is the value of the `alarm` column."""
        return any(alarm.kind in ("process", "sensor") and alarm.active for alarm in self.alarms)

    def report_condition(self, condition: ConditionEvent) -> list[Event]:
        """Apply a condition event, after any shelving that expires before it. Return the events to log."""
        timestamp, events = condition.time, self.expire_shelving(condition.time)
        if condition.change == "raised":
            return events + self._raise_alarm(condition)
        if condition.change == "cleared":
            return events + self._clear_alarm(condition)
        if condition.change in ("stopped", "started"):
            events += self._set_plant_off(timestamp, condition.change == "stopped")
        event_id = _compute_event_id(
            f"{condition.alarm_key} {condition.change} {condition.message}", timestamp
        )
        notice = Event(
            timestamp, event_id, condition.kind, condition.change, condition.tag, condition.message, "low"
        )
        return [*events, notice]

    def expire_shelving(self, timestamp: int, is_clock_time: bool = False) -> list[Event]:
        """End all shelving that expires by `timestamp`, which is a row's unless `is_clock_time`."""
        expired = [
            (alarm.shelved_until, alarm)
            for alarm in self.alarms
            if alarm.shelved_until is not None and (is_clock_time or not alarm.is_shelved_by_clock)
            if alarm.shelved_until <= timestamp
        ]
        events = []
        for expiry_time, alarm in sorted(expired, key=itemgetter(0)):
            trigger = self._resolve_trigger(AlarmTrigger.UNSHELVE, alarm)
            events += self._apply_trigger(alarm, trigger, expiry_time, "Shelving expired.")
        return events

    def apply_action(self, action: Action, timestamp: int, is_clock_time: bool = False) -> list[Event]:
        """Acknowledge, shelve, unshelve or comment on an alarm. Raise InputError if that is invalid."""
        alarm = next((alarm for alarm in self.alarms if alarm.id == action.alarm), None)
        if alarm is None or alarm.state is AlarmState.SUPPRESSED:
            raise InputError(f"No active alarm has the id {action.alarm!r}. `softsense alarms` lists them.")
        note = format_attribution(action)
        if action.verb == "comment":
            return [create_event(alarm, timestamp, "commented", note)]
        trigger = self._resolve_trigger(AlarmTrigger(action.verb), alarm)
        if (alarm.state, trigger) not in TRANSITIONS:
            raise InputError(
                f"Alarm {alarm.id} is {alarm.state.public_name}, so there is nothing to {action.verb}."
            )
        if trigger is AlarmTrigger.SHELVE:
            if not 0 < action.duration <= MAX_SHELVING_DURATION:
                raise InputError(
                    f"The shelving duration ({format_duration(action.duration)}) is out of range. "
                    f"Give one above 0 and up to {format_duration(MAX_SHELVING_DURATION)}, such as 8h."
                )
            alarm.shelved_until, alarm.is_shelved_by_clock = timestamp + action.duration, is_clock_time
            note = f"For {format_duration(action.duration)}. {note}"
        return self._apply_trigger(alarm, trigger, timestamp, note)

    def reissue_alarms(self, timestamp: int, salt: str) -> list[Event]:
        """Raise the active alarms again, with ids changed by `salt`, if no event was published so far."""
        for alarm in self.alarms[:]:
            if alarm.state.is_shelved:
                self._apply_trigger(alarm, self._resolve_trigger(AlarmTrigger.UNSHELVE, alarm), timestamp)
            elif alarm.state is AlarmState.RTN_UNACKNOWLEDGED:  # no operator ever saw it
                self._apply_trigger(alarm, AlarmTrigger.ACKNOWLEDGE, timestamp)
        events = []
        for alarm in self.alarms:
            if alarm.active:
                alarm.id = _compute_event_id(f"{alarm.alarm_key} {salt}", timestamp)
                alarm.state, alarm.since = AlarmState.UNACKNOWLEDGED, timestamp
                events.append(create_event(alarm, timestamp, "raised", alarm.message))
        return events

    def _raise_alarm(self, condition: ConditionEvent) -> list[Event]:
        alarm, events = self._find_alarm(condition), []
        if alarm is None:
            priority = condition.priority or DEFAULT_PRIORITIES[condition.kind]
            alarm = ManagedAlarm(
                condition.alarm_key, "", condition.kind, "", "", priority, AlarmState.NORMAL, condition.time
            )
            self.alarms.append(alarm)
        is_update = alarm.active and alarm.message != condition.message
        alarm.tag, alarm.message = condition.tag, condition.message
        if not alarm.state.is_shelved:  # or successive recurrences could drift to another cause
            alarm.signature = condition.signature
        alarm.causes = sorted({*alarm.causes, condition.cause})
        if is_update:
            events.append(create_event(alarm, condition.time, "updated", condition.message))
        trigger = self._resolve_trigger(AlarmTrigger.RAISE, alarm)
        has_process_alarm = any(other.alarm_key == "process" and other.active for other in self.alarms)
        if condition.is_consequential and has_process_alarm:
            trigger = AlarmTrigger.RAISE_SUPPRESSED
        return events + self._apply_trigger(alarm, trigger, condition.time, condition.message)

    def _find_alarm(self, condition: ConditionEvent) -> ManagedAlarm | None:
        """Return the alarm that a `raised` condition continues. A shelved alarm covers only its own cause."""
        candidates = [alarm for alarm in self.alarms if alarm.alarm_key == condition.alarm_key]
        matches = chain(
            (alarm for alarm in candidates if alarm.causes),
            (alarm for alarm in candidates if alarm.state.is_shelved and alarm.has_same_cause(condition)),
            (alarm for alarm in candidates if not alarm.state.is_shelved),
        )
        return next(matches, None)

    def _clear_alarm(self, condition: ConditionEvent) -> list[Event]:
        candidates = (alarm for alarm in self.alarms if alarm.alarm_key == condition.alarm_key)
        if (alarm := next((alarm for alarm in candidates if condition.cause in alarm.causes), None)) is None:
            return []
        alarm.causes.remove(condition.cause)
        events = []
        if not alarm.causes:
            events += self._apply_trigger(alarm, AlarmTrigger.CLEAR, condition.time, condition.message)
        if alarm.alarm_key == "process" and not self.is_plant_off:
            events += self._set_plant_off(condition.time, False)  # releases consequential alarms
        return events

    def _set_plant_off(self, timestamp: int, is_off: bool) -> list[Event]:
        """Suppress all but the data alarms, or unsuppress every alarm."""
        self.is_plant_off, events = is_off, []
        trigger = AlarmTrigger.SUPPRESS if is_off else AlarmTrigger.UNSUPPRESS
        for alarm in self.alarms[:]:
            if alarm.kind != "data" or not is_off:
                events += self._apply_trigger(alarm, trigger, timestamp)
        return events

    def _resolve_trigger(self, trigger: AlarmTrigger, alarm: ManagedAlarm) -> AlarmTrigger:
        """Return the suppressed form of `trigger` while the plant is off."""
        # Data alarms are never suppressed, because without data the plant is not known to be off.
        is_suppressed = self.is_plant_off and alarm.kind != "data"
        return _SUPPRESSED_TRIGGERS.get(trigger, trigger) if is_suppressed else trigger

    def _apply_trigger(
        self, alarm: ManagedAlarm, trigger: AlarmTrigger, timestamp: int, note: str = ""
    ) -> list[Event]:
        """Make one transition. Its events carry `note`, and the alarm's message if they annunciate it."""
        alarm.state, changes = TRANSITIONS.get((alarm.state, trigger), (alarm.state, []))
        events = []
        for change in changes:
            message = note
            if change == "raised":
                alarm.id, alarm.since, message = (
                    _compute_event_id(alarm.alarm_key, timestamp),
                    timestamp,
                    alarm.message,
                )
            elif change == "cleared" and alarm.state is AlarmState.SUPPRESSED:
                message = _NOT_RUNNING_MESSAGE
            elif changes == ["unshelved"] and alarm.active:
                message = f"{note} {alarm.message}"
            events.append(create_event(alarm, timestamp, change, message))
        if not alarm.state.is_shelved:
            alarm.shelved_until, alarm.is_shelved_by_clock = None, False
        if alarm.state is AlarmState.NORMAL:
            self.alarms.remove(alarm)
        return events


def format_attribution(action: Action) -> str:
    return f"By {action.who}: {action.comment}" if action.comment else f"By {action.who}."


def create_event(alarm: ManagedAlarm, timestamp: int, change: str, message: str) -> Event:
    """Create an event no earlier than its alarm's `raised`, since row time and clock time may differ."""
    return Event(
        max(timestamp, alarm.since), alarm.id, alarm.kind, change, alarm.tag, message, alarm.priority
    )


def _compute_event_id(key: str, timestamp: int) -> str:
    """Return an id that is equal in a replay and the daemon. The letter makes spreadsheets read text."""
    return "a" + blake2b(f"{key} {timestamp}".encode(), digest_size=5).hexdigest()
