"""Append the fault class to a deviation alarm's message, and update the message when the class changes."""

from dataclasses import dataclass, field, replace

from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.fault_classification.library import FaultClassifier, FaultClassifierState, FaultLibrary
from softsense.monitor.fault_classification.signatures import SIGNATURE_WINDOW_ROWS
from softsense.records import Rows
from softsense.utils.arrays import Bools

RELABEL_INTERVAL_ROWS = 10


@dataclass
class LabeledAlarm:
    activation: ConditionEvent  # with the original message
    reported_label: str = ""  # the sentence that the message now ends with
    pending_label: str = ""  # the sentence from the latest classification
    clear_time: int | None = None


@dataclass
class FaultLabelerState:
    classifier: FaultClassifierState | None = None
    labeled_alarms: list[LabeledAlarm] = field(default_factory=list)


class FaultLabeler:
    """Classifies an alarm every RELABEL_INTERVAL_ROWS during its first SIGNATURE_WINDOW_ROWS."""

    def __init__(self, library: FaultLibrary, state: FaultLabelerState) -> None:
        self._classifier = FaultClassifier(library, state.classifier)
        self._state, self._period = state, library.period
        state.classifier = self._classifier.state

    def label_alarms(self, rows: Rows, is_normal: Bools, condition_events: list[ConditionEvent]) -> None:
        """Label the deviation alarms that `condition_events` raise, in place, and append label changes."""
        state, start_time, end_time = self._state, int(rows.time[0]), int(rows.time[-1])
        self.track_alarms(condition_events)
        schedule = [
            (timestamp, alarm)
            for alarm in state.labeled_alarms
            for timestamp in range(
                alarm.activation.time,
                alarm.activation.time + SIGNATURE_WINDOW_ROWS * self._period,
                RELABEL_INTERVAL_ROWS * self._period,
            )
            if start_time <= timestamp <= end_time
            and (alarm.clear_time is None or timestamp < alarm.clear_time)
        ]
        row_indices = [(timestamp - start_time) // self._period for timestamp, _ in schedule]
        matches = self._classifier.classify_rows(rows, row_indices, is_normal)
        for (timestamp, alarm), match in zip(schedule, matches, strict=True):
            activation, label = alarm.activation, str(match or "")
            event = replace(activation, time=timestamp, message=f"{activation.message} {label}".rstrip())
            if timestamp == activation.time:
                condition_events[condition_events.index(activation)] = event
                alarm.reported_label = label
            elif label and label == alarm.pending_label != alarm.reported_label:
                # A new label must occur twice in succession, to prevent chattering.
                condition_events.append(event)
                alarm.reported_label = label
            alarm.pending_label = label
        state.labeled_alarms = [alarm for alarm in state.labeled_alarms if alarm.clear_time is None]

    def track_alarms(self, condition_events: list[ConditionEvent]) -> None:
        """Record which deviation alarms `condition_events` raise and clear."""
        for event in condition_events:
            if event.cause == "deviation" and event.change == "raised":
                self._state.labeled_alarms.append(LabeledAlarm(event))
            elif event.cause == "deviation":
                for alarm in self._state.labeled_alarms:
                    if alarm.activation.alarm_key == event.alarm_key and alarm.clear_time is None:
                        alarm.clear_time = event.time
