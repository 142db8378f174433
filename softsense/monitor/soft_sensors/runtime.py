"""The loop over rows and due lab results that numeric and class targets share.

It reads no clock, and any split of the rows into blocks gives the same results.
"""

from abc import ABC, abstractmethod
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.soft_sensors.input_transform import InputTransform
from softsense.monitor.soft_sensors.lab_results import KnownResults, LabResultOutcome
from softsense.monitor.soft_sensors.lab_schedule import LabSchedule
from softsense.monitor.soft_sensors.lag_buffer import BLOCK_ROWS, LagBuffer
from softsense.monitor.soft_sensors.performance import LabComparison, PerformanceMonitor
from softsense.records import LabResult, Rows
from softsense.utils.arrays import Bools, Floats, Ints, split_constant_runs
from softsense.utils.formatting import format_timestamp


@dataclass(kw_only=True)
class RuntimeState:
    """The part of a target's snapshot that does not depend on the kind of model."""

    lag_buffer: LagBuffer
    performance: PerformanceMonitor
    pending_results: list[LabResult] = field(default_factory=list)  # in order of effective time
    start_time: int | None = None  # the timestamp of the first row


@dataclass(slots=True)
class RuntimeOutput:
    """One target's predictions and events for a block of rows."""

    values: Floats  # rows × outputs; NaN on rows without readings
    is_uncertain: Bools  # rows whose quality must not be `good`
    condition_events: list[ConditionEvent] = field(default_factory=list)
    # `PerformanceMonitor.comparisons`, by the index of each row at which a lab result changed them.
    comparisons: dict[int, list[LabComparison]] = field(default_factory=dict)

    def get_columns(self) -> list[NDArray[Any]]:
        """Return the result columns, in the order of `SoftSensorModel.value_columns`."""
        return list(self.values.T)


class TargetRuntime[State: RuntimeState, Output: RuntimeOutput](ABC):
    """Runs one target's model on live rows, and applies each lab result at its effective time.

    A subclass supplies the model: how it predicts, and how it learns from one result.
    """

    state: State
    adapt: bool  # False: results are compared with the predictions, but not learned
    _schedule: LabSchedule
    _input_transform: InputTransform
    _window_edges: Ints  # of the lag windows that the model reads from the buffer
    _pending_training_results: list[LabResult]  # sampled during training, and not available at its end

    def step(
        self, rows: Rows, reconstruction_std: Floats | None = None, labs: Sequence[LabResult] = ()
    ) -> Output:
        """Queue `labs`, then predict `rows`.

        `rows` are consecutive steps in raw units, each all finite or all NaN. Time may jump between calls.
        `reconstruction_std` (rows × tags) is the standard deviation of each reconstructed cell, and 0 where
        a cell was measured.
        """
        state, schedule, row_count = self.state, self._schedule, len(rows.time)
        start_time = rows.time.item(0) if row_count else 0
        if row_count and state.start_time is None:
            self._start_at(start_time)
        for lab in labs:
            if lab.value is None or isinstance(lab.value, str) or isfinite(lab.value):
                insort(state.pending_results, lab, key=schedule.get_effective_time)
        output = self._create_output(row_count)
        values, is_uncertain, performance = output.values, output.is_uncertain, state.performance
        for start, segment_end, has_readings in _split_segments(rows.values):
            while start < segment_end:  # each block ends where the next result takes effect
                now, stop = start_time + start * schedule.period, segment_end
                if state.pending_results:
                    self._apply_due_results(now, start, output)
                if state.pending_results:
                    next_time = schedule.get_effective_time(state.pending_results[0])
                    stop = min(segment_end, start + (next_time - now) // schedule.period)
                if has_readings:
                    step, block = schedule.to_step(now), rows.values[start : min(stop, start + BLOCK_ROWS)]
                    stop = start + state.lag_buffer.append(step, self._input_transform.transform(block))
                    block_std = None if reconstruction_std is None else reconstruction_std[start:stop]
                    self._predict_block(step, block_std, values[start:stop], is_uncertain[start:stop])
                    if performance.is_untrusted:
                        is_uncertain[start:stop] = True
                    if self.adapt:
                        output.condition_events += performance.check_overdue(schedule, now, stop - start)
                else:
                    values[start:stop], is_uncertain[start:stop] = np.nan, True
                start = stop
        if self._input_transform.level_codes is not None:
            is_uncertain |= self._input_transform.find_unseen_levels(rows.values)
        return output

    def _start_at(self, start_time: int) -> None:
        """Continue from the end of training, unless `start_time` precedes it."""
        state, schedule = self.state, self._schedule
        state.start_time = start_time
        follows_training = schedule.to_step(start_time) >= state.lag_buffer.end_step
        if follows_training:
            pending_results = [*self._pending_training_results, *state.pending_results]
            state.pending_results = sorted(pending_results, key=schedule.get_effective_time)
        else:
            state.lag_buffer.clear()
        self._prepare_model(follows_training)

    def _apply_due_results(self, now: int, row_index: int, output: Output) -> None:
        state, due_count = self.state, 0
        for lab in state.pending_results:
            if self._schedule.get_effective_time(lab) > now:
                break
            due_count += 1
            previous_comparisons = state.performance.comparisons
            output.condition_events += self._apply_result(lab, now)
            if state.performance.comparisons != previous_comparisons:
                output.comparisons[row_index] = state.performance.comparisons
        del state.pending_results[:due_count]

    def _apply_result(self, lab: LabResult, now: int) -> list[ConditionEvent]:
        state, performance = self.state, self.state.performance
        if remedy := self._get_validation_error(lab):
            text = f'cannot use "{str(lab.value)[:40]}" for the sample of {format_timestamp(lab.time)}.'
            return [performance.create_event(now, "lab", "ignored", f"{text} {remedy}")]
        if not self._is_new_result(lab):
            return []
        events = [] if lab.time in self._known_results.contents else performance.clear_overdue(now)
        performance.remove_comparison(lab.time)
        window_sums = state.lag_buffer.compute_sums_at(self._schedule.to_step(lab.time), self._window_edges)
        outcome, comparison = self._record_result(lab, window_sums, now)
        if comparison:
            performance.add_comparison(comparison)
            if not self.adapt and comparison.agreement == "gross" and performance.gross_count == 1:
                outcome = "held"  # a frozen model learns nothing, but still logs a possible typo
        # A labs file may go back for years, so unusable results from before the first row are not logged.
        if outcome != "ignored" or lab.time >= (state.start_time or 0):
            events += performance.report_outcome(now, lab, outcome)
        return [*events, *self._check_accuracy(now), *performance.check_agreement(now)]

    @property
    @abstractmethod
    def _known_results(self) -> KnownResults: ...

    @abstractmethod
    def _create_output(self, row_count: int) -> Output:
        """Return an output whose arrays are not initialized."""

    @abstractmethod
    def _prepare_model(self, follows_training: bool) -> None:
        """Adjust the model's state before the first row."""

    @abstractmethod
    def _predict_block(
        self, step: int, reconstruction_std: Floats | None, values: Floats, is_uncertain: Bools
    ) -> None:
        """Fill `values` and `is_uncertain` for the rows from `step` on, just appended to the lag buffer."""

    @abstractmethod
    def _get_validation_error(self, lab: LabResult) -> str | None:
        """Return the remedy if the model cannot use `lab.value`. A withdrawal is always usable."""

    @abstractmethod
    def _is_new_result(self, lab: LabResult) -> bool: ...

    @abstractmethod
    def _record_result(
        self, lab: LabResult, window_sums: Floats | None, now: int
    ) -> tuple[LabResultOutcome, LabComparison | None]:
        """Add, correct or withdraw a result. `window_sums` is None if its sample time has no readings."""

    @abstractmethod
    def _check_accuracy(self, now: int) -> list[ConditionEvent]:
        """Raise or clear the accuracy alarm from the recent errors."""


def _split_segments(values: Floats) -> list[tuple[int, int, bool]]:
    """Return (start, end, has_readings) for each run of rows that all have readings, or all have none."""
    if len(values) == 1:  # fast path for a live row
        return [(0, 1, isfinite(values[0, 0]))]
    has_readings = np.isfinite(values[:, 0])
    return [(run.start, run.stop, bool(has_readings[run.start])) for run in split_constant_runs(has_readings)]
