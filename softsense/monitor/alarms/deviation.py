"""The alarm rule for abnormal rows: one alarm for each sensor fault, and one for a process upset."""

from dataclasses import dataclass, field, replace
from math import isnan

from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.alarms.delays import MIN_ON_DELAY_ROWS, AlarmDelays
from softsense.monitor.alarms.messages import format_sensor_message, format_upset_message
from softsense.monitor.detection.base import NO_TAG, Detector, DetectorOutput
from softsense.monitor.grid.tag_formatter import TagFormatter
from softsense.utils.arrays import Floats, Ints

PROPAGATION_ROWS = 30  # an upset this soon after a sensor alarm reclassifies that alarm as its first sign
ESCALATION_RATIO = 5.0  # an anomaly score above this multiple of an upset's peak score is a new upset
PEAK_DECAY = 0.998  # of that peak, on each row
MIN_PRECISION_FRACTION = 0.25  # at or below it, a tag is treated as missing
MIN_SENSOR_COUNTER_RATIO = 1.5  # of the on-delay counter from single-sensor rows to that from all other rows


@dataclass
class ActiveDeviation:
    tag_index: int
    is_sensor_fault: bool  # otherwise a process upset
    age_rows: int = 0
    off_delay_counter: int = 0
    missing_off_delay_counter: int = 0  # advances instead while the tag is missing, and clears no alarm
    peak_score: float = 0.0
    escalated_row_count: int = 0  # rows above ESCALATION_RATIO times `peak_score`


@dataclass
class DeviationState:
    active_deviations: list[ActiveDeviation] = field(default_factory=list)
    on_delay_counter: float = 0.0  # for the anomaly that no active deviation explains
    # The counter's increments by the tag of a single sensor fault. Those of all other rows are under NO_TAG.
    counter_by_tag: dict[int, float] = field(default_factory=dict)


class DeviationAlarmRule:
    def __init__(self, delays: AlarmDelays, formatter: TagFormatter, state: DeviationState) -> None:
        self._delays, self._formatter, self._state = delays, formatter, state

    def process_rows(
        self, timestamps: Ints, output: DetectorOutput, detector: Detector
    ) -> list[ConditionEvent]:
        """Apply the delays to `output`, the last block that `detector` scored.

        The explanation of each row that raises an alarm is recorded in `output`.
        """
        state, precision_fractions = self._state, output.precision_fractions
        condition_events: list[ConditionEvent] = []
        if not (state.active_deviations or state.on_delay_counter or output.isolation):
            return condition_events
        for row, anomaly_score in enumerate(output.anomaly_score.tolist()):
            if isnan(anomaly_score):
                continue
            if state.active_deviations:
                fractions = None if precision_fractions is None else precision_fractions[row]
                condition_events += self._update_active_deviations(
                    timestamps.item(row), anomaly_score, fractions
                )
            if (anomaly_score <= 1 and not state.on_delay_counter) or self._has_masking_upset():
                continue
            self._update_on_delay(*self._get_unexplained_anomaly(output, row, anomaly_score))
            if state.on_delay_counter >= self._delays.on_delay_rows:
                condition_events += self._raise_deviation(timestamps.item(row), output, row, detector)
        return condition_events

    def clear_alarms(self, timestamp: int, message: str) -> list[ConditionEvent]:
        self._reset_on_delay()
        deviations = self._state.active_deviations[:]
        return [self._clear_deviation(deviation, timestamp, message) for deviation in deviations]

    def _update_active_deviations(
        self, timestamp: int, anomaly_score: float, precision_fractions: Floats | None
    ) -> list[ConditionEvent]:
        """Advance the escalation test and the off-delay of each active deviation by one row."""
        delays, condition_events = self._delays, []
        for deviation in self._state.active_deviations[:]:
            deviation.age_rows += 1
            is_escalated = anomaly_score > ESCALATION_RATIO * max(deviation.peak_score, 1)
            if is_escalated and deviation.age_rows > PROPAGATION_ROWS:
                deviation.escalated_row_count += 1
            elif deviation.escalated_row_count < MIN_ON_DELAY_ROWS:
                deviation.peak_score = max(anomaly_score, PEAK_DECAY * deviation.peak_score)
                deviation.escalated_row_count = 0
            # Rows without the deviating tag score as normal, but missing data must not clear an alarm.
            if (
                precision_fractions is None
                or precision_fractions[deviation.tag_index] > MIN_PRECISION_FRACTION
            ):
                deviation.off_delay_counter = delays.update_off_delay(
                    deviation.off_delay_counter, anomaly_score
                )
                deviation.missing_off_delay_counter = 0
            elif (counter := deviation.missing_off_delay_counter) < delays.off_delay_rows:
                deviation.missing_off_delay_counter = delays.update_off_delay(counter, anomaly_score)
            if deviation.off_delay_counter >= delays.off_delay_rows:
                condition_events.append(self._clear_deviation(deviation, timestamp, "Back within limits."))
        return condition_events

    def _has_masking_upset(self) -> bool:
        """Whether an active upset accounts for any anomaly.

        It does not once the score has escalated, or if it is active only because its tag is missing.
        """
        return any(
            not deviation.is_sensor_fault
            and deviation.missing_off_delay_counter < self._delays.off_delay_rows
            and deviation.escalated_row_count < MIN_ON_DELAY_ROWS
            for deviation in self._state.active_deviations
        )

    def _get_unexplained_anomaly(
        self, output: DetectorOutput, row: int, anomaly_score: float
    ) -> tuple[float, int]:
        """Return the score that active sensor alarms do not explain, and its single faulty tag or NO_TAG."""
        if (isolation := output.isolation) is None:
            return anomaly_score, NO_TAG
        top_tag, is_sensor_fault = output.top_contributor.item(row), isolation.is_single_sensor_fault[row]
        smoothed = isolation.smoothed_deviations[row]
        for deviation in self._state.active_deviations:
            # A faulty tag smears onto strongly correlated tags, and one of those may then rank first.
            is_smearing = is_sensor_fault and abs(smoothed[deviation.tag_index]) > abs(smoothed[top_tag]) / 2
            if deviation.is_sensor_fault and (deviation.tag_index == top_tag or is_smearing):
                return isolation.remaining_score.item(row), NO_TAG
        return anomaly_score, top_tag if is_sensor_fault else NO_TAG

    def _update_on_delay(self, anomaly_score: float, tag_index: int) -> None:
        state, previous = self._state, self._state.on_delay_counter
        state.on_delay_counter = counter = self._delays.update_on_delay(previous, anomaly_score)
        if anomaly_score > 1:
            state.counter_by_tag[tag_index] = state.counter_by_tag.get(tag_index, 0) + counter - previous
        elif not counter:
            state.counter_by_tag = {}

    def _reset_on_delay(self) -> None:
        self._state.on_delay_counter, self._state.counter_by_tag = 0.0, {}

    def _raise_deviation(
        self, timestamp: int, output: DetectorOutput, row: int, detector: Detector
    ) -> list[ConditionEvent]:
        counters = self._state.counter_by_tag
        upset_counter = counters.pop(NO_TAG, 0)
        is_sensor_fault = sum(counters.values()) > MIN_SENSOR_COUNTER_RATIO * upset_counter
        explanation = detector.explain(
            row, max(counters, key=counters.__getitem__) if is_sensor_fault else None
        )
        output.record_explanation(row, explanation)
        self._reset_on_delay()
        deviation = ActiveDeviation(explanation.tag_indices[0], is_sensor_fault)
        condition_events = [] if is_sensor_fault else self._clear_superseded_deviations(timestamp)
        self._state.active_deviations.append(deviation)
        format_message = format_sensor_message if is_sensor_fault else format_upset_message
        event = self._create_event(
            deviation, timestamp, "raised", format_message(explanation, self._formatter)
        )
        # A recurring upset often has another top contributor, but a similar vector of deviations.
        signature = () if is_sensor_fault else tuple(explanation.deviations.tolist())
        return [*condition_events, replace(event, signature=signature)]

    def _clear_superseded_deviations(self, timestamp: int) -> list[ConditionEvent]:
        """Clear what a new upset replaces: the previous upset, and recent sensor alarms."""
        condition_events = []
        for deviation in self._state.active_deviations[:]:
            if not deviation.is_sensor_fault:
                message = "A new upset takes its place."
            elif deviation.age_rows <= self._delays.on_delay_rows + PROPAGATION_ROWS:
                message = "It was the first sign of a process upset."
            else:
                continue
            condition_events.append(self._clear_deviation(deviation, timestamp, message))
        return condition_events

    def _clear_deviation(self, deviation: ActiveDeviation, timestamp: int, message: str) -> ConditionEvent:
        self._state.active_deviations.remove(deviation)
        return self._create_event(deviation, timestamp, "cleared", message)

    def _create_event(
        self, deviation: ActiveDeviation, timestamp: int, change: str, message: str
    ) -> ConditionEvent:
        tag = self._formatter.names[deviation.tag_index]
        if deviation.is_sensor_fault:
            return ConditionEvent(
                timestamp, "sensor", f"sensor {tag}", change, tag, message, cause="deviation"
            )
        return ConditionEvent(timestamp, "process", "process", change, tag, message, cause="deviation")
