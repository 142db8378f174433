"""Compares a model with its lab results: overdue and accuracy alarms, and outliers among the results."""

from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.soft_sensors.lab_results import Agreement, LabResultOutcome
from softsense.monitor.soft_sensors.lab_schedule import LabSchedule
from softsense.records import LabResult
from softsense.utils.arrays import Bools, Floats
from softsense.utils.durations import format_duration
from softsense.utils.formatting import format_number, format_timestamp

MAX_COMPARISONS = 10
CONFIRMING_RESULT_COUNT = 2  # a single result may be a typo
INTERMITTENT_RUN_COUNT = 3  # separate runs of gross results among the comparisons that raise the alarm

MAX_ERROR_RATIO = 15  # to the median absolute error, which is about 10 standard deviations
MAX_OUTLIER_FRACTION, MAX_OUTLIER_COUNT = 0.05, 2  # beyond both, the errors are attributed to the model

_MESSAGE_BY_OUTCOME = {
    "held": "holds back {value} for the sample of {time} until another result agrees. Check it for a typo.",
    "corrected": "now takes {value} for the sample of {time}.",
    "withdrawn": "no longer uses the result for the sample of {time}: the lab withdrew it.",
    "ignored": "cannot act on the lab report for the sample of {time}: it is too old, or has no readings.",
}


@dataclass(frozen=True)
class LabComparison:
    """A lab result, and the prediction for its sample time."""

    lab: LabResult
    predicted: float | str
    agreement: Agreement

    def format_values(self) -> str:
        lab, predicted = self.lab, self.predicted
        if isinstance(predicted, str):
            reported, predicted = f'"{lab.value}"', f'"{predicted}"'
        else:
            reported = f"{lab.qualifier}{lab.value:g}"
            predicted = format_number(predicted, float(lab.value or 0) - predicted)
        return (
            f"{reported} for the sample of {format_timestamp(lab.time)}, against a prediction of {predicted}"
        )


@dataclass
class PerformanceMonitor:
    """The state of one target's overdue and accuracy conditions. Methods return the events of any change."""

    target: str
    model_label: str = "soft sensor"  # names the model in messages
    time_since_result: int = 0  # in nanoseconds, counting only rows with readings
    is_overdue: bool = False
    is_degraded: bool = False  # the recent error exceeds that of validation
    comparisons: list[LabComparison] = field(default_factory=list)  # the latest samples, in order of time
    gross_count: int = 0  # gross comparisons since the last close one
    is_contradicted: bool = False  # gross comparisons are repeated or intermittent

    @property
    def is_untrusted(self) -> bool:
        """Whether the lab results rule out the quality `good`."""
        return self.is_degraded or self.is_contradicted or self.gross_count > 0

    def check_overdue(self, schedule: LabSchedule, start_time: int, row_count: int) -> list[ConditionEvent]:
        """Count `row_count` rows from `start_time`, and raise the alarm where the timeout expires."""
        period, timeout, elapsed = schedule.period, schedule.overdue_timeout, self.time_since_result
        self.time_since_result = elapsed + row_count * period
        if self.time_since_result <= timeout or self.is_overdue:
            return []
        self.is_overdue = True
        timestamp = start_time + max(timeout - elapsed, 0) // period * period
        text = f"has had no lab result for {format_duration(timeout)}, so nothing corrects it. Ask the lab."
        return [self.create_event(timestamp, "overdue", "raised", text)]

    def clear_overdue(self, now: int) -> list[ConditionEvent]:
        was_overdue, self.time_since_result, self.is_overdue = self.is_overdue, 0, False
        return [self.create_event(now, "overdue", "cleared", "has lab results again.")] if was_overdue else []

    def set_degraded(self, now: int, is_degraded: bool, text: str) -> list[ConditionEvent]:
        if is_degraded == self.is_degraded:
            return []
        self.is_degraded = is_degraded
        return [self.create_event(now, "accuracy", "raised" if is_degraded else "cleared", text)]

    def add_comparison(self, comparison: LabComparison) -> None:
        ordered = sorted([*self.comparisons, comparison], key=lambda other: other.lab.time)
        self._set_comparisons(ordered[-MAX_COMPARISONS:])

    def remove_comparison(self, sample_time: int) -> None:
        self._set_comparisons([other for other in self.comparisons if other.lab.time != sample_time])

    def check_agreement(self, now: int) -> list[ConditionEvent]:
        """Report repeated gross results, learned or not, as a second cause of the accuracy alarm."""
        runs = groupby(comparison.agreement == "gross" for comparison in self.comparisons)
        is_intermittent = sum(is_gross for is_gross, _ in runs) >= INTERMITTENT_RUN_COUNT
        is_contradicted = self.gross_count >= CONFIRMING_RESULT_COUNT or is_intermittent
        if is_contradicted == self.is_contradicted:
            return []
        self.is_contradicted = is_contradicted
        if is_contradicted:
            latest = next(other for other in reversed(self.comparisons) if other.agreement == "gross")
            text = (
                f"is repeatedly contradicted by the lab, which reports {latest.format_values()}. "
                "Do not rely on its predictions. Check the product and the lab."
            )
            event = self.create_event(now, "accuracy", "raised", text)
        else:
            event = self.create_event(now, "accuracy", "cleared", "is no longer contradicted by the lab.")
        return [replace(event, cause="contradiction")]

    def report_outcome(self, now: int, lab: LabResult, outcome: LabResultOutcome) -> list[ConditionEvent]:
        """Return a log-only event, unless the result was simply taken."""
        if (template := _MESSAGE_BY_OUTCOME.get(outcome)) is None:
            return []
        text = template.format(value=f"{lab.qualifier}{lab.value}", time=format_timestamp(lab.time))
        return [self.create_event(now, "lab", outcome, text)]

    def create_event(self, timestamp: int, key_prefix: str, change: str, text: str) -> ConditionEvent:
        """Return an event of kind `model`. `text` completes a sentence whose subject is the model."""
        message = f"The {self.model_label} for {self.target} {text}"
        return ConditionEvent(timestamp, "model", f"{key_prefix} {self.target}", change, self.target, message)

    def _set_comparisons(self, comparisons: list[LabComparison]) -> None:
        self.comparisons, self.gross_count = comparisons, 0
        for comparison in reversed(comparisons):
            if comparison.agreement == "close":
                break
            self.gross_count += comparison.agreement == "gross"


def find_lab_outliers(errors: Floats, lab_values: Floats) -> Bools:
    """Mark the probable typos, which figures of accuracy exclude, among results in order of sample time.

    An outlier has a gross error that neither neighbor shares, and that comes from a jump in the lab value
    rather than in the prediction. Consecutive or frequent gross errors are a real disagreement.
    Results whose error is NaN are skipped.

    >>> find_lab_outliers(np.array([0.01, -10.1, 0.02, -0.01]), np.array([1.1, 11.2, 1.2, 1.1])).tolist()
    [False, True, False, False]
    """
    is_outlier, has_error = np.zeros(len(errors), bool), np.isfinite(errors)
    absolute_errors, values = np.abs(errors[has_error]), lab_values[has_error]
    if len(values) < 3:
        return is_outlier
    is_gross = absolute_errors > MAX_ERROR_RATIO * np.median(absolute_errors)
    is_isolated = is_gross & (np.convolve(is_gross, [1, 1, 1], "same") == 1)
    if is_isolated.sum() <= max(MAX_OUTLIER_COUNT, MAX_OUTLIER_FRACTION * len(values)):
        jumps = np.abs(np.diff(values, prepend=np.inf, append=np.inf))
        is_outlier[has_error] = is_isolated & (np.minimum(jumps[:-1], jumps[1:]) > absolute_errors / 2)
    return is_outlier
