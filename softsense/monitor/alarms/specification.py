"""The alarm rule for a target outside its specification, by its prediction or by confirmed lab results."""

from dataclasses import dataclass, field
from math import isnan
from typing import Literal

import numpy as np

from softsense.errors import InputError
from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.detection.base import NORMAL, NOT_RUNNING
from softsense.monitor.soft_sensors.performance import CONFIRMING_RESULT_COUNT, LabComparison
from softsense.monitor.soft_sensors.runtime import RuntimeOutput
from softsense.tables.options import normalize_name
from softsense.utils.arrays import Ints
from softsense.utils.formatting import format_list, format_number

ON_DELAY_ROWS, OFF_DELAY_ROWS = 5, 10
DEADBAND_FRACTION = 0.5  # of the interval's half width, which is about one standard deviation of the error

type SpecificationCondition = Literal["within", "below", "above", "lab"]


@dataclass
class SpecificationState:
    is_active: bool = False
    delay_counter: int = 0
    condition: SpecificationCondition | None = None  # the last one reported
    prediction_time: int | None = None  # of the last prediction, while the alarm is active or a delay runs
    comparisons: list[LabComparison] = field(default_factory=list)  # the latest lab results


class SpecificationAlarmRule:
    def __init__(self, target: str, low: float, high: float, period: int, state: SpecificationState) -> None:
        self._state, self._target, self._low, self._high = state, target, low, high
        self._timeout = OFF_DELAY_ROWS * period  # without a prediction, after which the alarm clears
        self._set_comparisons(state.comparisons)

    def process_rows(self, timestamps: Ints, status: Ints, output: RuntimeOutput) -> list[ConditionEvent]:
        """Apply the delays, and set `output.is_uncertain` on rows where lab results hold the alarm."""
        state, values = self._state, output.values[:, 0]
        margins = np.minimum(values - self._low, self._high - values)
        is_pending = state.is_active or state.delay_counter or self._is_lab_outside or output.comparisons
        if not (is_pending or (margins < 0).any()):
            return []
        deadbands = np.minimum(
            DEADBAND_FRACTION * (output.values[:, 2] - values), (self._high - self._low) / 4
        )
        condition_events: list[ConditionEvent] = []
        for row, (timestamp, value) in enumerate(zip(timestamps.tolist(), values.tolist(), strict=True)):
            is_tracking = state.is_active or state.delay_counter or self._is_lab_outside
            if state.prediction_time is None or not is_tracking:
                state.prediction_time = timestamp
            is_expired = timestamp - state.prediction_time > self._timeout
            if is_expired:
                condition_events += self._reset_alarm(timestamp)
            if row in output.comparisons:
                self._set_comparisons(output.comparisons[row])
            if status[row] == NOT_RUNNING:  # clear at once, or the manager would raise it again on restart
                condition_events += self._reset_alarm(timestamp)
            if isnan(value):
                continue
            state.prediction_time = timestamp
            output.is_uncertain[row] |= self._is_lab_outside
            condition = "lab" if self._is_lab_outside else self._classify_value(value)
            if self._update_delay(condition, margins[row] > deadbands[row]):
                is_good = status[row] == NORMAL and not output.is_uncertain[row]
                message = self._format_message(condition, value, is_good)
                condition_events.append(self._report_condition(timestamp, condition, message))
        return condition_events

    def _update_delay(self, condition: SpecificationCondition, is_past_deadband: bool) -> bool:
        """Count one row, and return whether `condition` is due to be reported."""
        state = self._state
        if "lab" in (condition, state.condition):
            return condition != state.condition
        if condition == "within":
            is_changing = state.is_active and is_past_deadband
        else:
            is_changing = condition != state.condition
        state.delay_counter = state.delay_counter + 1 if is_changing else 0
        return state.delay_counter >= (OFF_DELAY_ROWS if state.is_active else ON_DELAY_ROWS)

    def _classify_value(self, value: float) -> SpecificationCondition:
        return "below" if value < self._low else "above" if value > self._high else "within"

    def _set_comparisons(self, comparisons: list[LabComparison]) -> None:
        latest = self._state.comparisons = comparisons[-CONFIRMING_RESULT_COUNT:]
        self._is_lab_outside = sum(map(self._is_missed_excursion, latest)) == CONFIRMING_RESULT_COUNT

    def _is_missed_excursion(self, comparison: LabComparison) -> bool:
        """Whether a result is outside the limits, and the prediction for its sample did not show that."""
        lab, value = comparison.lab, float(comparison.lab.value or 0)
        is_above = value >= self._high if lab.qualifier == ">" else not lab.qualifier and value > self._high
        is_below = value <= self._low if lab.qualifier == "<" else not lab.qualifier and value < self._low
        is_predicted = self._classify_value(float(comparison.predicted)) != "within"
        return (is_above or is_below) and (comparison.agreement == "gross" or not is_predicted)

    def _reset_alarm(self, timestamp: int) -> list[ConditionEvent]:
        self._state.delay_counter = 0
        self._set_comparisons([])
        message = f"{self._target} has no current prediction, so its specification is not checked."
        return [self._report_condition(timestamp, "within", message)] if self._state.is_active else []

    def _report_condition(
        self, timestamp: int, condition: SpecificationCondition, message: str
    ) -> ConditionEvent:
        """Record `condition` and return its event. Raising an active alarm again updates its message."""
        state = self._state
        state.is_active, state.condition, state.delay_counter = condition != "within", condition, 0
        change = "raised" if state.is_active else "cleared"
        signature = tuple(float(condition == name) for name in ("below", "above", "lab"))
        alarm_key = f"quality {self._target}"
        return ConditionEvent(
            timestamp, "quality", alarm_key, change, self._target, message, signature=signature
        )

    def _format_message(self, condition: SpecificationCondition, value: float, is_good: bool) -> str:
        if condition == "lab":
            return (
                f"{self._target} is outside its specification in {CONFIRMING_RESULT_COUNT} lab results in a "
                f"row. The last is {self._state.comparisons[-1].format_values()}."
            )
        if condition == "within":
            return f"{self._target} is predicted at {format_number(value)}, within its specification."
        limit = self._low if condition == "below" else self._high
        warning = "" if is_good else " The prediction is uncertain: confirm it with a lab sample."
        value_text = format_number(value, value - limit)
        return f"{self._target} is predicted at {value_text}, {condition} its limit of {limit:g}.{warning}"


def check_specs(specs: dict[str, tuple[float, float]], targets: list[str]) -> dict[str, tuple[float, float]]:
    """Validate `specs`, and return them keyed by the exact names in `targets`."""
    targets_by_key = {normalize_name(target): target for target in targets}
    for name, (low, high) in specs.items():
        if normalize_name(name) not in targets_by_key:
            remedy = f"Use one of {format_list(targets)}" if targets else "Train with lab results"
            raise InputError(f"There is a specification for {name!r}, which is not a target. {remedy}.")
        if not low < high:
            raise InputError(
                f"The specification of {name} runs from {low:g} to {high:g}. Put the lower limit first."
            )
    return {targets_by_key[normalize_name(name)]: limits for name, limits in specs.items()}
