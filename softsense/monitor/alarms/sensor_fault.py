"""The alarm rule for invalid readings: one alarm for each failed instrument or group of instruments."""

from dataclasses import dataclass, field, replace

import numpy as np

from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.grid.tag_formatter import TagFormatter
from softsense.monitor.sensor_validation.checks import (
    MISSING,
    OUT_OF_RANGE,
    SPIKE,
    STUCK,
    VALID,
    Spike,
    ValidationResult,
)
from softsense.monitor.sensor_validation.limits import SensorLimits
from softsense.utils.arrays import Bools, Codes, Floats, Ints
from softsense.utils.durations import format_duration
from softsense.utils.formatting import format_list
from softsense.utils.jit import compiled

ON_DELAY_ROWS, OFF_DELAY_ROWS = 3, 10
MIN_GROUP_TAG_COUNT = 3  # tags that fail together, for a common cause to be assumed
MAX_GROUP_ONSET_ROWS = 3  # between the failures of a group
MIN_BURST_SPIKE_COUNT = 5  # each within OFF_DELAY_ROWS of the previous spike
# A tag's state on one row. ALARMED means invalid, with an alarm, and within a restarted on-delay.
UNEVALUATED, NO_ALARM, ALARMED, ALARM_DUE = range(-1, 3)


@dataclass
class ActiveSensorFault:
    tag_indices: list[int]  # empty for the alarm on insufficient data
    alarm_key: str
    recovered_row_count: int = 0


@dataclass
class SensorFaultState:
    invalid_row_counts: Ints  # consecutive, for each tag
    insufficient_data_row_count: int = 0  # consecutive rows with too few valid tags
    active_faults: list[ActiveSensorFault] = field(default_factory=list)
    # By tag index: the timestamp of its last spike, and the number of spikes in that burst.
    spike_bursts: dict[int, tuple[int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class _ValidatedRow:
    timestamp: int
    values: Floats
    fault_codes: Codes


class SensorFaultRule:
    def __init__(
        self, limits: SensorLimits, formatter: TagFormatter, period: int, state: SensorFaultState
    ) -> None:
        self._limits, self._formatter, self._period, self._state = limits, formatter, period, state
        self._has_alarm = np.zeros(len(state.invalid_row_counts), bool)
        self._tag_states = np.empty(len(state.invalid_row_counts), np.int8)  # on the last row
        self._is_idle = False  # every tag is valid, and no alarm is active
        self._reset_tag_states()

    def process_rows(self, timestamps: Ints, validation: ValidationResult) -> list[ConditionEvent]:
        """Apply the delays. A row is evaluated in Python only if a tag's state changes or a delay runs."""
        if validation.all_valid and self._is_idle:
            return []
        state, limits, fault_codes, condition_events = self._state, self._limits, validation.faults, []
        if outliers := validation.outliers:
            fault_codes = np.where(fault_codes == SPIKE, VALID, fault_codes)
            condition_events = self._report_spikes(
                timestamps, validation.values, outliers.spikes, fault_codes
            )
        for segment, is_insufficient in validation.segments:
            row = segment.start - 1
            while row + 1 < segment.stop:
                is_delay_running = self._is_delay_running(is_insufficient)
                stop = row + 2 if is_delay_running else segment.stop
                row, has_changed = _count_until_state_change(
                    fault_codes, row + 1, stop, VALID, MISSING, SPIKE, limits.missing_rows,
                    self._has_alarm, state.invalid_row_counts, self._tag_states,
                )  # fmt: skip
                if has_changed or is_delay_running:
                    row_count = min(state.insufficient_data_row_count + 1, limits.insufficient_data_rows)
                    state.insufficient_data_row_count = row_count if is_insufficient else 0
                    validated_row = _ValidatedRow(
                        timestamps.item(row), validation.values[row], fault_codes[row]
                    )
                    condition_events += self._evaluate_row(validated_row)
        self._is_idle = validation.all_valid and not state.active_faults
        return condition_events

    def clear_alarms(self, timestamp: int, message: str) -> list[ConditionEvent]:
        state = self._state
        state.invalid_row_counts = np.zeros_like(state.invalid_row_counts)
        state.insufficient_data_row_count = 0
        condition_events = [self._clear_fault(fault, timestamp, message) for fault in state.active_faults[:]]
        self._reset_tag_states()
        return condition_events

    def _is_delay_running(self, is_insufficient: bool) -> bool:
        state = self._state
        if state.insufficient_data_row_count != (
            self._limits.insufficient_data_rows if is_insufficient else 0
        ):
            return True
        return bool(state.active_faults) and any(fault.recovered_row_count for fault in state.active_faults)

    def _reset_tag_states(self) -> None:
        """Rebuild `_has_alarm` after the alarms have changed, and force the next row to be evaluated."""
        self._has_alarm[:], self._tag_states[:] = False, UNEVALUATED
        self._has_alarm[[index for fault in self._state.active_faults for index in fault.tag_indices]] = True

    def _evaluate_row(self, row: _ValidatedRow) -> list[ConditionEvent]:
        state, condition_events = self._state, []
        for fault in state.active_faults[:]:
            # A group recovers when too few of its tags are invalid. Each of those then gets its own alarm.
            invalid_tag_count = np.count_nonzero(state.invalid_row_counts[fault.tag_indices])
            min_tag_count = MIN_GROUP_TAG_COUNT if len(fault.tag_indices) > 1 else 1
            is_recovered = invalid_tag_count < min_tag_count and not state.insufficient_data_row_count
            fault.recovered_row_count = fault.recovered_row_count + 1 if is_recovered else 0
            if fault.recovered_row_count >= OFF_DELAY_ROWS:
                condition_events.append(self._clear_fault(fault, row.timestamp, "Readings are back."))
        is_insufficient = state.insufficient_data_row_count >= self._limits.insufficient_data_rows
        if is_insufficient and all(fault.tag_indices for fault in state.active_faults):
            condition_events.append(self._raise_insufficient_data(row))
        is_due = self._tag_states == ALARM_DUE
        if condition_events:
            self._reset_tag_states()
        while not state.insufficient_data_row_count and (is_new := is_due & ~self._has_alarm).any():
            condition_events.append(self._raise_fault(row, int(is_new.argmax())))
            self._reset_tag_states()
        return condition_events

    def _raise_fault(self, row: _ValidatedRow, tag_index: int) -> ConditionEvent:
        """Raise the alarm of one tag, or of the group that failed with it."""
        names, row_counts = self._formatter.names, self._state.invalid_row_counts
        fault_code, name = int(row.fault_codes[tag_index]), names[tag_index]
        is_simultaneous = np.abs(row_counts - row_counts[tag_index]) <= MAX_GROUP_ONSET_ROWS
        group_mask = (row.fault_codes == fault_code) & is_simultaneous & ~self._has_alarm
        onset = self._formatter.format_time(row.timestamp - (int(row_counts[tag_index]) - 1) * self._period)
        if group_mask.sum() >= MIN_GROUP_TAG_COUNT:
            fault = ActiveSensorFault(np.flatnonzero(group_mask).tolist(), f"lost {name}")
            symptom = "stopped changing" if fault_code == STUCK else f"have had no usable value since {onset}"
            group = format_list([names[index] for index in fault.tag_indices])
            message = f"{group} {symptom}. They failed together: check their link to the historian."
        else:
            fault = ActiveSensorFault([tag_index], f"sensor {name}")
            symptom = self._describe_symptom(row, tag_index, onset)
            message = f"{name} {symptom}. It is being reconstructed from the other tags."
        self._state.active_faults.append(fault)
        event = self._create_event(fault, row.timestamp, "raised", message)
        return replace(event, is_consequential=fault_code != MISSING)

    def _describe_symptom(self, row: _ValidatedRow, tag_index: int, onset: str) -> str:
        limits = self._limits
        value, low, high = (
            self._formatter.format_value(tag_index, values[tag_index])
            for values in (row.values, limits.min_values, limits.max_values)
        )
        flat_row_count = limits.flatline_rows[tag_index] + self._state.invalid_row_counts[tag_index] - 1
        flat_duration = format_duration(int(flat_row_count) * self._period)
        return {
            MISSING: f"has had no fresh, good value since {onset}",
            STUCK: f"is stuck: it has read {value} for at least {flat_duration}",
            OUT_OF_RANGE: f"is out of range: it reads {value}, and in history it read {low} to {high}",
            SPIKE: "keeps spiking: check its wiring",
        }[int(row.fault_codes[tag_index])]

    def _raise_insufficient_data(self, row: _ValidatedRow) -> ConditionEvent:
        fault = ActiveSensorFault([], "too few tags")
        self._state.active_faults.append(fault)
        is_stuck = np.count_nonzero(row.fault_codes == STUCK) > np.count_nonzero(row.fault_codes == MISSING)
        symptom = "have stopped changing" if is_stuck else "have no usable value"
        message = (
            f"Too many tags {symptom}, so the plant's state is unknown. Check the historian and its links."
        )
        return self._create_event(fault, row.timestamp, "raised", message)

    def _clear_fault(self, fault: ActiveSensorFault, timestamp: int, message: str) -> ConditionEvent:
        self._state.active_faults.remove(fault)
        return self._create_event(fault, timestamp, "cleared", message)

    def _create_event(
        self, fault: ActiveSensorFault, timestamp: int, change: str, message: str
    ) -> ConditionEvent:
        if len(fault.tag_indices) == 1:
            name = self._formatter.names[fault.tag_indices[0]]
            return ConditionEvent(timestamp, "sensor", fault.alarm_key, change, name, message)
        return ConditionEvent(timestamp, "data", fault.alarm_key, change, "", message)

    def _report_spikes(
        self, timestamps: Ints, rows: Floats, spikes: list[Spike], fault_codes: Codes
    ) -> list[ConditionEvent]:
        """Log the first spike of each burst, and mark long bursts as SPIKE in `fault_codes`.

        A single spike raises no alarm, because it is over before an operator could act.
        """
        formatter, bursts, condition_events = self._formatter, self._state.spike_bursts, []
        for spike in spikes:
            timestamp, tag_index = timestamps.item(spike.row), spike.tag
            previous_timestamp, spike_count = bursts.get(tag_index, (timestamp, 0))
            is_same_burst = timestamp - previous_timestamp <= OFF_DELAY_ROWS * self._period
            spike_count = spike_count + 1 if is_same_burst else 1
            bursts[tag_index] = timestamp, spike_count
            if spike_count >= MIN_BURST_SPIKE_COUNT:
                fault_codes[spike.row, tag_index] = SPIKE
            elif spike_count == 1:
                name, peak = formatter.names[tag_index], formatter.format_value(tag_index, spike.value)
                current = formatter.format_value(tag_index, rows[spike.row, tag_index])
                message = f"{name} read {peak} for one step, and is back at {current}."
                event = ConditionEvent(timestamp, "sensor", f"sensor {name}", "spike", name, message)
                condition_events.append(event)
        return condition_events


@compiled
def _count_until_state_change(
    fault_codes: Codes,
    start: int,
    stop: int,
    valid_code: int,
    missing_code: int,
    spike_code: int,
    missing_delay_rows: Ints,
    has_alarm: Bools,
    invalid_row_counts: Ints,
    tag_states: Codes,
) -> tuple[int, bool]:
    """Advance `invalid_row_counts` and `tag_states` from row `start` until a state changes, or to `stop`.

    Returns the last row counted, and whether a state changed. The three codes are arguments because numba's
    cache would not notice a change to constants in another directory.
    """
    for row in range(start, stop):
        has_changed = False
        for tag in range(len(invalid_row_counts)):
            code = fault_codes[row, tag]
            invalid_row_counts[tag] = row_count = invalid_row_counts[tag] + 1 if code > valid_code else 0
            delay_rows = missing_delay_rows[tag] if code == missing_code else ON_DELAY_ROWS
            is_due = code == spike_code or row_count >= delay_rows
            tag_state = ALARM_DUE if is_due else ALARMED if has_alarm[tag] and row_count else NO_ALARM
            has_changed |= tag_state != tag_states[tag]
            tag_states[tag] = tag_state
        if has_changed:
            return row, True
    return stop - 1, False
