"""Stages 2 to 4 of the engine for a block of rows: operating state, sensor validation and detection."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from softsense.errors import InputError
from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.alarms.deviation import DeviationAlarmRule, DeviationState
from softsense.monitor.alarms.sensor_fault import SensorFaultRule, SensorFaultState
from softsense.monitor.detection.base import (
    NOT_RUNNING,
    UNKNOWN,
    DetectionResult,
    Detector,
    DetectorContext,
    DetectorState,
    DriftReport,
)
from softsense.monitor.detection.registry import create_detector, create_detector_state
from softsense.monitor.grid.tag_formatter import TagFormatter
from softsense.monitor.model import Model
from softsense.monitor.operating_state import OFF, UNREADABLE, UNTRAINED, OperatingStateTracker
from softsense.monitor.sensor_validation.checks import (
    SensorValidationState,
    ValidationResult,
    has_insufficient_data,
    is_sentinel_value,
    skip_validation,
    validate_readings,
)
from softsense.monitor.sensor_validation.redundant_tags import (
    RedundantTagRule,
    RedundantTagState,
    ResidualBand,
)
from softsense.records import Kind
from softsense.utils.arrays import Floats, Ints, split_constant_runs
from softsense.utils.formatting import format_list

MAX_UNDO_DEPTH = 5  # each checkpoint is about as large as the model
MAX_ACCEPT_TIMES = 100
_INDETERMINATE_ALARM_KINDS: dict[int, Kind] = {UNTRAINED: "model", UNREADABLE: "data"}


@dataclass(frozen=True)
class BaselineCheckpoint:
    """The state before an accept, which `undo_accept` restores."""

    mode_index: int
    detector: DetectorState | None  # None: only redundant tags were accepted
    range_low: Floats  # the valid range of each monitored tag
    range_high: Floats
    accepted_bands: dict[int, ResidualBand] = field(default_factory=dict)


@dataclass
class DetectionState:
    operating_state_tracker: OperatingStateTracker
    validation: SensorValidationState
    sensor_faults: SensorFaultState
    detectors: list[DetectorState]  # one for each mode
    deviations: DeviationState = field(default_factory=DeviationState)
    redundant_tag_counters: dict[int, int] = field(default_factory=dict)
    operating_state: int = 0  # of the last row
    checkpoint: BaselineCheckpoint | None = None  # of the last accept
    older_checkpoints: list[BaselineCheckpoint] = field(default_factory=list)  # oldest first
    redundant_tags: RedundantTagState = field(default_factory=RedundantTagState)
    # The last row's timestamp at each accept that changed a detector's baseline and has not been undone.
    accept_times: list[int] = field(default_factory=list)

    @staticmethod
    def from_model(model: Model) -> DetectionState:
        return DetectionState(
            model.operating_state_rules.create_tracker(),
            SensorValidationState.from_limits(model.sensor_limits),
            SensorFaultState(np.zeros(model.monitored_tag_count, np.int64)),
            [create_detector_state(mode.detector) for mode in model.modes],
        )

    @property
    def has_accepted_detector_baseline(self) -> bool:
        return any(detector.has_accepted_baseline for detector in self.detectors)

    @property
    def has_accepted_baseline(self) -> bool:
        return self.has_accepted_detector_baseline or bool(self.redundant_tags.accepted_bands)


class DetectionPipeline:
    """Runs the three stages and their alarm rules. It changes `state` in place."""

    def __init__(self, model: Model, adapt: bool, state: DetectionState) -> None:
        self._model, self._adapt, self._state = model, adapt, state
        self._formatter = TagFormatter(model.variable_grid)
        self._sensor_fault_rule = SensorFaultRule(
            model.sensor_limits, self._formatter, model.grid.period, state.sensor_faults
        )
        self._deviation_rule = DeviationAlarmRule(model.delays, self._formatter, state.deviations)
        self._redundant_tag_rule = RedundantTagRule(
            model.redundant_tags,
            model.variable_grid,
            model.delays,
            state.redundant_tag_counters,
            state.redundant_tags,
        )
        self._detectors = [self._create_detector(index) for index in range(len(model.modes))]

    def process_rows(
        self, timestamps: Ints, rows: Floats, follows_gap: bool, condition_events: list[ConditionEvent]
    ) -> DetectionResult:
        """Score consecutive rows of the model's variables, and append to `condition_events`."""
        if follows_gap:
            self._state.validation.clear_history()
        results = []
        for segment, operating_state in self._split_by_operating_state(timestamps, rows):
            if operating_state != self._state.operating_state:
                condition_events += self._set_operating_state(operating_state, int(timestamps[segment][0]))
            process_segment = self._process_idle_rows if operating_state < 0 else self._process_running_rows
            results.append(process_segment(timestamps[segment], rows[segment], condition_events))
        return DetectionResult.join_blocks(results)

    def get_drift(self) -> DriftReport:
        """Return each tag's largest drift in any mode."""
        reports = [detector.get_drift() for detector in self._detectors]
        return DriftReport(np.fmax.reduce([report.distances for report in reports]), reports[0].limit)

    def accept_baseline(self, timestamp: int, note: str) -> list[ConditionEvent]:
        """Make the current operating point normal for the detector, range checks and redundant tags."""
        state, mode_index, validation = self._state, self._state.operating_state, self._state.validation
        if mode_index < 0:
            raise InputError(
                "The plant is not running in a trained mode, so there is no new normal to accept."
            )
        values, low, high = validation.last_rows[-1], validation.lower_limits, validation.upper_limits
        # A sentinel or a frozen value is a failed instrument, not a new level.
        is_live = ~is_sentinel_value(values) & (validation.unchanged_row_counts == 0)
        out_of_range_values = np.where(((values < low) | (values > high)) & is_live, values, np.nan)
        has_active_alarm = bool(state.deviations.active_deviations)
        detector_state = self._detectors[mode_index].accept_baseline(out_of_range_values, has_active_alarm)
        bands, previous_bands = self._redundant_tag_rule.estimate_bands(), state.redundant_tags.accepted_bands
        if detector_state is None and not bands:
            raise InputError(
                "There is nothing to accept: the readings show no lasting change from the present normal. "
                "If the plant has just changed, wait for its alarm."
            )
        out_of_range_indices = np.flatnonzero(~np.isnan(out_of_range_values))
        details = [f"the new range of {self._formatter.names[index]}" for index in out_of_range_indices]
        details += [self._redundant_tag_rule.describe_band(index, band) for index, band in bands.items()]
        if details:
            note = f"That includes {format_list(details)}. {note}"

        if state.checkpoint:
            state.older_checkpoints = [*state.older_checkpoints, state.checkpoint][1 - MAX_UNDO_DEPTH :]
        previous_detector_state = detector_state and state.detectors[mode_index]
        state.checkpoint = BaselineCheckpoint(mode_index, previous_detector_state, low, high, previous_bands)
        if detector_state:
            state.accept_times = [*state.accept_times, timestamp][-MAX_ACCEPT_TIMES:]
        half_range = (high - low) / 2
        validation.lower_limits = np.fmin(low, out_of_range_values - half_range)
        validation.upper_limits = np.fmax(high, out_of_range_values + half_range)
        message = f"The present is accepted as normal. {note}"
        cleared = self._replace_baseline(
            mode_index, detector_state, previous_bands | bands, timestamp, message
        )
        return [ConditionEvent(timestamp, "drift", "normal", "accepted", "", message), *cleared]

    def undo_accept(self, timestamp: int, note: str) -> list[ConditionEvent]:
        """Restore the checkpoint of the last accept that has not been undone."""
        state, checkpoint = self._state, self._state.checkpoint
        if checkpoint is None:
            raise InputError(
                f"There is nothing to undo: only the last {MAX_UNDO_DEPTH} accepts can be undone, each once."
            )
        state.checkpoint = state.older_checkpoints.pop() if state.older_checkpoints else None
        state.validation.lower_limits = checkpoint.range_low
        state.validation.upper_limits = checkpoint.range_high
        if checkpoint.detector:
            checkpoint.detector.reset_alarms()
            del state.accept_times[-1:]
        message = f"The last accept is undone. {note}"
        cleared = self._replace_baseline(
            checkpoint.mode_index, checkpoint.detector, checkpoint.accepted_bands, timestamp, message
        )
        outcome = "The previous baseline is restored."
        if state.has_accepted_baseline:
            remedy = "undo again to reverse it" if state.checkpoint else "it can no longer be undone"
            outcome = f"The last accept is undone, but an earlier one still applies: {remedy}."
        return [ConditionEvent(timestamp, "drift", "normal", "undone", "", f"{outcome} {note}"), *cleared]

    def _split_by_operating_state(self, timestamps: Ints, rows: Floats) -> list[tuple[slice, int]]:
        """Stage 2. Return each run of rows with a constant operating state, and that state."""
        rules = self._model.operating_state_rules
        if not (rules.running_conditions or rules.mode_tag):
            return [(slice(None), 0)]
        tracker = self._state.operating_state_tracker
        operating_states = rules.classify_rows(timestamps, rows, self._model.variable_grid, tracker)
        return [(run, operating_states.item(run.start)) for run in split_constant_runs(operating_states)]

    def _set_operating_state(self, operating_state: int, timestamp: int) -> list[ConditionEvent]:
        """Clear the alarms of the previous operating state, and report the new one."""
        state, rules = self._state, self._model.operating_state_rules
        previous_state, state.operating_state = state.operating_state, operating_state
        state.validation.clear_history()
        reason = "The plant's state has changed."
        if operating_state == OFF:
            reason = "The plant is not running, or is settling."
        events = self._sensor_fault_rule.clear_alarms(timestamp, reason)
        events += self._deviation_rule.clear_alarms(timestamp, reason)
        events += self._redundant_tag_rule.clear_alarms(timestamp, reason)
        if kind := _INDETERMINATE_ALARM_KINDS.get(previous_state):
            alarm_key = f"state {previous_state}"
            events.append(ConditionEvent(timestamp, kind, alarm_key, "cleared", rules.tags[-1], reason))
        if operating_state == OFF:
            message = f"{reason} Alarms are suppressed."
            events.append(ConditionEvent(timestamp, "process", "running", "stopped", "", message))
        elif previous_state == OFF:
            message = "Alarms are no longer suppressed."
            events.append(ConditionEvent(timestamp, "process", "running", "started", "", message))
        if kind := _INDETERMINATE_ALARM_KINDS.get(operating_state):
            cause = f"There is no usable value of {' or '.join(rules.tags)}"
            if operating_state == UNTRAINED:
                cause = f"{rules.mode_tag} shows a mode that the model was not trained on"
            alarm_key, message = f"state {operating_state}", f"{cause}, so the plant's state is unknown."
            events.append(ConditionEvent(timestamp, kind, alarm_key, "raised", rules.tags[-1], message))
        return events

    def _process_idle_rows(
        self, timestamps: Ints, rows: Floats, condition_events: list[ConditionEvent]
    ) -> DetectionResult:
        """Leave rows outside a trained mode unscored. The plant counts as off only while data arrive."""
        model, monitored_rows = self._model, rows[:, : self._model.monitored_tag_count]
        conditions = model.operating_state_rules.running_conditions
        condition_columns = [model.variable_grid.tags.index(condition.tag) for condition in conditions]
        is_insufficient = has_insufficient_data(np.isnan(monitored_rows))
        is_insufficient = is_insufficient & np.isnan(rows[:, condition_columns]).all(1)
        validation = skip_validation(monitored_rows, is_insufficient)
        condition_events += self._sensor_fault_rule.process_rows(timestamps, validation)
        status = np.where(is_insufficient | (self._state.operating_state != OFF), UNKNOWN, NOT_RUNNING)
        return DetectionResult.create_unscored(status, model.monitored_tag_count)

    def _process_running_rows(
        self, timestamps: Ints, rows: Floats, condition_events: list[ConditionEvent]
    ) -> DetectionResult:
        """Stages 3 and 4, for rows of one trained mode."""
        model, deviating_tag_indices = self._model, None
        if model.redundant_tags:
            deviating_tag_indices = self._redundant_tag_rule.check_rows(timestamps, rows, condition_events)
        monitored_rows = rows[:, : model.monitored_tag_count]
        validation = validate_readings(monitored_rows, model.sensor_limits, self._state.validation)
        condition_events += self._sensor_fault_rule.process_rows(timestamps, validation)
        result = DetectionResult.join_blocks(
            list(self._score_blocks(timestamps, validation, condition_events))
        )
        if deviating_tag_indices is not None:
            result.flag_moved_tags(deviating_tag_indices)
        return result

    def _score_blocks(
        self, timestamps: Ints, validation: ValidationResult, condition_events: list[ConditionEvent]
    ) -> Iterator[DetectionResult]:
        """Stage 4. Score the validated rows in blocks that end wherever the detector may adapt."""
        detector = self._detectors[self._state.operating_state]
        for segment, is_insufficient in validation.segments:
            if is_insufficient:
                status = np.full(segment.stop - segment.start, UNKNOWN)
                yield DetectionResult.create_unscored(status, self._model.monitored_tag_count)
                continue
            start = segment.start
            while start < segment.stop:
                block = slice(start, min(start + detector.max_block_rows, segment.stop))
                block_timestamps, missing_mask = timestamps[block], None
                if validation.missing_mask is not None and np.count_nonzero(validation.missing_mask[block]):
                    missing_mask = validation.missing_mask[block]
                output = detector.score(block_timestamps, validation.values[block], missing_mask)
                condition_events += self._deviation_rule.process_rows(block_timestamps, output, detector)
                condition_events += detector.update()
                if validation.outliers:
                    output.flag_outliers(validation.outliers, block)
                yield output
                start = block.stop

    def _create_detector(self, mode_index: int) -> Detector:
        mode = self._model.modes[mode_index]
        context = DetectorContext(mode.name, self._model.grid.period, self._adapt, self._formatter)
        return create_detector(mode.detector, self._state.detectors[mode_index], context)

    def _replace_baseline(
        self,
        mode_index: int,
        detector_state: DetectorState | None,
        bands: dict[int, ResidualBand],
        timestamp: int,
        message: str,
    ) -> list[ConditionEvent]:
        """Install `bands` and any `detector_state`. Return the events that clear the old alarms."""
        cleared = self._redundant_tag_rule.set_bands(bands, timestamp, message)
        if detector_state:
            cleared += self._detectors[mode_index].list_clearing_events(timestamp, message)
            cleared += self._deviation_rule.clear_alarms(timestamp, message)
            self._state.detectors[mode_index] = detector_state
            self._detectors[mode_index] = self._create_detector(mode_index)
        return cleared
