"""The `Detector` that combines the control charts, fault isolation, adaptation and drift monitoring."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from softsense.errors import InputError
from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.alarms.messages import ACCEPT_ADVICE
from softsense.monitor.detection.base import (
    ABNORMAL,
    NO_TAG,
    UNKNOWN,
    DetectorContext,
    DetectorOutput,
    DetectorState,
    DriftReport,
    FaultExplanation,
)
from softsense.monitor.detection.mspc.adaptation import (
    AdaptationState,
    BufferedBlock,
    apply_offsets,
    compute_accepted_statistics,
    compute_rejected_statistics,
    update_statistics,
)
from softsense.monitor.detection.mspc.charts import BLOCK_ROW_COUNT, ChartResult, ChartState, ControlCharts
from softsense.monitor.detection.mspc.drift import (
    DRIFT_CLEAR_DISTANCE,
    DRIFT_RAISE_DISTANCE,
    MAX_REFIT_HISTORY,
    DriftMonitor,
    DriftState,
    RefitMean,
)
from softsense.monitor.detection.mspc.isolation import explain_fault, isolate_faults, select_upset_tag
from softsense.monitor.detection.mspc.noc_model import NocModel, SufficientStatistics
from softsense.monitor.detection.mspc.statistics import EWMA_WEIGHT
from softsense.monitor.detection.mspc.var_predictor import LAG_COUNT
from softsense.utils.arrays import Bools, Floats, Ints
from softsense.utils.blas_threads import select_blas_threads
from softsense.utils.durations import DAY, format_duration
from softsense.utils.formatting import format_list

MIN_ROWS_TO_ACCEPT = 30  # abnormal rows
MIN_SUSPENSION_ROWS = 3 * BLOCK_ROW_COUNT  # rejected in succession, and for at least a day
MIN_NAMED_DISTANCE_FRACTION = 0.7  # of the largest distance, for a tag to be named in a drift alarm
# Prefixes of alarm keys. They are stored in snapshots and hashed into alarm ids.
_SUSPENSION_KEY, _DRIFT_KEY = "stranded", "drifted"
_NO_CONTRIBUTORS = np.full(BLOCK_ROW_COUNT, NO_TAG)


@dataclass
class MspcState(DetectorState):
    charts: ChartState
    last_time: int | None = None  # of the last scored row
    adaptation: AdaptationState = field(default_factory=AdaptationState)
    drift: DriftState = field(default_factory=DriftState)
    is_adaptation_suspended: bool = False
    type: str = "mspc"

    @property
    def has_accepted_baseline(self) -> bool:
        return self.drift.accepted_reference is not None

    def reset_alarms(self) -> None:
        self.is_adaptation_suspended = self.drift.is_drifted = False


class MspcDetector:
    """Implements `Detector`. The charts change only after a whole block of BLOCK_ROW_COUNT rows."""

    # Of the last scored rows, from `score` until `update`.
    _result: ChartResult
    _top_contributors: Ints

    def __init__(self, noc_model: NocModel, state: MspcState, context: DetectorContext) -> None:
        self._noc_model, self._state, self._context = noc_model, state, context

    @property
    def max_block_rows(self) -> int:
        return BLOCK_ROW_COUNT - self._state.adaptation.buffered_row_count

    def score(self, timestamps: Ints, rows: Floats, missing_mask: Bools | None) -> DetectorOutput:
        state = self._state
        if state.last_time is not None:
            skipped_row_count = (timestamps.item(0) - state.last_time) // self._context.period - 1
            if skipped_row_count >= 1 / EWMA_WEIGHT:
                state.charts = ChartState.create_empty(rows.shape[1])
            elif skipped_row_count:
                state.charts = state.charts.drop_lag_buffer()
        state.last_time = timestamps.item(-1)
        result = self._charts.score(rows, missing_mask, state.charts)
        status, top_contributors, isolation = (
            np.zeros(len(rows), np.int64),
            _NO_CONTRIBUTORS[: len(rows)],
            None,
        )
        if result.has_abnormal_rows:
            status[result.anomaly_score > 1], status[np.isnan(result.anomaly_score)] = ABNORMAL, UNKNOWN
            top_contributors, isolation = isolate_faults(self._charts, result, missing_mask)
        self._result, self._top_contributors = result, top_contributors
        return DetectorOutput(
            status, result.anomaly_score, top_contributors, result.t2, result.t2_limit, result.spe,
            result.spe_limit, result.expected, result.deviations, result.reconciled_values,
            result.reconstruction_std, isolation, result.precision_fractions,
        )  # fmt: skip

    def explain(self, row: int, sensor_index: int | None) -> FaultExplanation:
        first_tag = sensor_index
        if first_tag is None:
            first_tag = select_upset_tag(self._charts, self._result, row, int(self._top_contributors[row]))
        return explain_fault(self._charts, self._result, row, first_tag)

    def update(self) -> list[ConditionEvent]:
        state, adaptation = self._state, self._state.adaptation
        adaptation.buffer.append(BufferedBlock.from_result(self._result))
        adaptation.buffered_row_count += len(self._result.anomaly_score)
        del self._result
        if self.max_block_rows:
            return []
        assert state.last_time is not None
        condition_events = self._learn_block(state.last_time) if self._context.adapt else []
        adaptation.start_block()
        return condition_events

    def get_drift(self) -> DriftReport:
        distances = self._state.drift.distances
        if distances is None:
            distances = np.zeros(self._noc_model.tag_count)
        return DriftReport(distances, DRIFT_RAISE_DISTANCE)

    def accept_baseline(self, out_of_range_values: Floats, has_active_alarm: bool) -> MspcState | None:
        state, adaptation, statistics = self._state, self._state.adaptation, self._statistics
        anomaly_scores = np.concatenate([adaptation.previous_scores, adaptation.get_buffered_scores()])
        # The abnormal rows of an upset that has ended are not the current operating point.
        is_abnormal = (
            has_active_alarm or state.is_adaptation_suspended or any(anomaly_scores[-LAG_COUNT:] > 1)
        )
        rejected = compute_rejected_statistics(adaptation, self._noc_model) if is_abnormal else None
        has_range_violation = not np.isnan(out_of_range_values).all()
        if rejected is not None and rejected.values.weight >= MIN_ROWS_TO_ACCEPT:
            statistics = compute_accepted_statistics(statistics, rejected, self._charts)
        elif has_active_alarm:
            abnormal_row_count = 0 if rejected is None else int(rejected.values.weight)
            raise InputError(
                f"A new normal needs {MIN_ROWS_TO_ACCEPT} abnormal rows, and has {abnormal_row_count}. "
                "Try again a little later."
            )
        elif not (state.drift.is_drifted or has_range_violation):
            return None
        if has_range_violation:
            offsets = np.nan_to_num(out_of_range_values - state.charts.lag_buffer[-1])
            statistics = apply_offsets(statistics, offsets, self._charts)
        chart_state = ChartState.create_empty(self._noc_model.tag_count)
        return MspcState(chart_state, None, AdaptationState(statistics), DriftState(statistics.values))

    def list_clearing_events(self, timestamp: int, message: str) -> list[ConditionEvent]:
        alarms = {
            _SUSPENSION_KEY: self._state.is_adaptation_suspended,
            _DRIFT_KEY: self._state.drift.is_drifted,
        }
        return [
            self._create_event(timestamp, key, "cleared", "", message)
            for key, is_active in alarms.items()
            if is_active
        ]

    @property
    def _statistics(self) -> SufficientStatistics:
        return self._state.adaptation.statistics or self._noc_model.statistics

    @cached_property
    def _charts(self) -> ControlCharts:
        with select_blas_threads(self._noc_model.tag_count):
            return ControlCharts(self._noc_model, self._statistics)

    @cached_property
    def _drift_monitor(self) -> DriftMonitor:
        reference = self._state.drift.accepted_reference or self._noc_model.statistics.values
        return DriftMonitor(self._noc_model, reference)

    def _learn_block(self, timestamp: int) -> list[ConditionEvent]:
        with select_blas_threads(self._noc_model.tag_count):
            learned = update_statistics(self._state.adaptation, self._noc_model)
        condition_events = self._check_suspension(timestamp)
        if learned is not None:
            del self._charts
            condition_events += self._check_drift(timestamp, learned.values.mean)
        return condition_events

    def _check_suspension(self, timestamp: int) -> list[ConditionEvent]:
        """Raise or clear the alarm that adaptation has been rejecting every block."""
        period, adaptation = self._context.period, self._state.adaptation
        rejected, rejected_row_count = adaptation.rejected_statistics, adaptation.rejected_row_count
        is_suspended = rejected is not None and rejected_row_count >= max(MIN_SUSPENSION_ROWS, DAY // period)
        if is_suspended == self._state.is_adaptation_suspended:
            return []
        self._state.is_adaptation_suspended = is_suspended
        if rejected is None:
            message = "The monitor is learning again."
            return [self._create_event(timestamp, _SUSPENSION_KEY, "cleared", "", message)]
        distances = DriftMonitor(self._noc_model, self._statistics.values).compute_distances(rejected.values)
        tag_names = self._list_furthest_tags(distances)
        message = (
            f"The plant has been away from normal for {format_duration(rejected_row_count * period)}, "
            f"most of all in {format_list(tag_names)}, so the monitor has stopped learning. {ACCEPT_ADVICE}"
        )
        return [self._create_event(timestamp, _SUSPENSION_KEY, "raised", tag_names[0], message)]

    def _check_drift(self, timestamp: int, refit_mean: Floats) -> list[ConditionEvent]:
        """Record a refit, and raise or clear the drift alarm."""
        drift, drift_monitor, formatter = self._state.drift, self._drift_monitor, self._context.formatter
        drift.refit_history = [*drift.refit_history, RefitMean(timestamp, refit_mean)][-MAX_REFIT_HISTORY:]
        drift.distances = distances = drift_monitor.compute_distances(self._statistics.values)
        threshold = DRIFT_CLEAR_DISTANCE if drift.is_drifted else DRIFT_RAISE_DISTANCE
        is_drifted = bool(distances.max() > threshold)
        if is_drifted == drift.is_drifted:
            return []
        drift.is_drifted = is_drifted
        if not is_drifted:
            message = "The plant is close to the trained one again."
            return [self._create_event(timestamp, _DRIFT_KEY, "cleared", "", message)]
        tag_names, tag_index = self._list_furthest_tags(distances), int(distances.argmax())
        onset_time = drift_monitor.find_onset(drift.refit_history, tag_index)
        onset_text = "" if onset_time is None else f" since {formatter.format_time(onset_time)}"
        expected = drift_monitor.compute_expected_value(refit_mean, tag_index)
        reading_text = formatter.format_reading(tag_index, refit_mean[tag_index], expected)
        message = (
            f"{format_list(tag_names)} drifted from the trained model{onset_text}, and adaptation has "
            f"followed. On average {reading_text}. Check the calibration. {ACCEPT_ADVICE}"
        )
        return [self._create_event(timestamp, _DRIFT_KEY, "raised", tag_names[0], message)]

    def _list_furthest_tags(self, distances: Floats) -> list[str]:
        tag_names, min_distance = self._context.formatter.names, MIN_NAMED_DISTANCE_FRACTION * distances.max()
        return [tag_names[index] for index in np.argsort(-distances) if distances[index] >= min_distance]

    def _create_event(self, timestamp: int, key: str, change: str, tag: str, message: str) -> ConditionEvent:
        return ConditionEvent(timestamp, "drift", f"{key} {self._context.mode_name}", change, tag, message)
