"""The backtest report of a replay: its alarms with their explanations, accuracy and trends."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from softsense.analysis.accuracy import PredictionErrors
from softsense.analysis.explanation import (
    EXPLAINABLE_KINDS,
    ROWS_AFTER,
    ROWS_BEFORE,
    ResidualWindow,
    explain_row,
)
from softsense.analysis.trends import (
    Columns,
    Json,
    build_trend,
    concatenate_tables,
    format_timestamps,
    select_current_labs,
)
from softsense.monitor.grid.sparse_history import align_history
from softsense.monitor.model import Model
from softsense.records import Event, LabResult, Readings, Results
from softsense.reports.page import write_page
from softsense.utils.arrays import Floats, Ints

# These limits keep the file small enough for email, however many alarms there are.
MAX_LISTED_ALARMS, MAX_PLOTTED_ALARMS = 1000, 60
MAX_CONTRIBUTIONS, MAX_PLOTTED_TAGS = 4, 2  # of each alarm

type ResidualBlock = tuple[Ints, Floats, Floats]  # timestamps, expected values and deviations


@dataclass
class BacktestAlarm:
    raised: Event
    cleared: Event | None = None
    row_index: int = 0  # of the row that raised it, from the start of the replay
    window_blocks: list[ResidualBlock] = field(default_factory=list)  # the rows around that row
    explanation: Json | None = None


class BacktestReport:
    """Accumulates a replay block by block. Per-tag results are kept only for the rows around an alarm."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tables: list[tuple[Ints, Columns]] = []
        self._alarms_by_id: dict[str, BacktestAlarm] = {}
        self._incomplete_alarms: list[BacktestAlarm] = []  # their windows still need later rows
        self._row_count = self._plotted_alarm_count = 0
        no_rows = np.empty((0, len(model.variables)))
        self._tail: ResidualBlock = np.empty(0, np.int64), no_rows, no_rows  # the last ROWS_BEFORE rows

    def add_results(self, results: Results) -> None:
        """Add the next block of the replay."""
        self._tables.append((results.time, results.columns))
        block = results.time, results.expected, results.deviations
        for alarm in self._incomplete_alarms:
            alarm.window_blocks.append(
                _copy_rows(block, 0, alarm.row_index + ROWS_AFTER + 1 - self._row_count)
            )
        recent_rows = _concatenate_blocks([self._tail, block])
        for event in results.events:
            if event.change == "raised":
                self._alarms_by_id[event.id] = self._create_alarm(event, recent_rows)
            elif event.change == "cleared" and event.id in self._alarms_by_id:
                self._alarms_by_id[event.id].cleared = event
        self._row_count += len(results.time)
        self._incomplete_alarms = [
            alarm for alarm in self._incomplete_alarms if alarm.row_index + ROWS_AFTER >= self._row_count
        ]
        self._tail = _copy_rows(recent_rows, -ROWS_BEFORE, None)

    def write_html(self, path: Path, readings: Readings, labs: Sequence[LabResult] = ()) -> None:
        """Write the report to `path`. `readings` and `labs` are the inputs of the replay."""
        model, (timestamps, columns) = self._model, concatenate_tables(self._tables)
        start, end = int(timestamps[0]), int(timestamps[-1])
        alarms = list(self._alarms_by_id.values())
        listed_alarms = alarms[:MAX_LISTED_ALARMS]
        self._explain_alarms([alarm for alarm in listed_alarms if alarm.window_blocks], readings)
        accuracy = {}
        for target in model.targets:
            errors = PredictionErrors.from_results(
                target, select_current_labs(labs, target), timestamps, columns, model.grid.period
            )
            accuracy[target] = errors.compute_metrics() | {"left_out": errors.outlier_count}
        trend = build_trend(timestamps, columns, model, [lab for lab in labs if start <= lab.time <= end])
        charts = {
            "trend": trend,
            # Charts refer to a target by its index in these lists, since JSON objects have no order.
            "targets": list(trend["targets"]),
            "classes": list(trend["classes"]),
            "alarms": [_serialize_alarm(alarm) for alarm in listed_alarms],
        }
        write_page(
            path,
            "backtest.html",
            model,
            start,
            charts,
            start=start,
            end=end,
            status_counts=Counter(columns["status"].tolist()),
            alarm_counts_by_kind=Counter(alarm.raised.kind for alarm in alarms),
            alarm_time_fraction=float(columns["alarm"].mean()),
            alarms=listed_alarms,
            overlaps_training=(
                model.grid.has_timestamps and start <= model.provenance.end and end >= model.provenance.start
            ),
            accuracy=accuracy,
        )

    def _create_alarm(self, event: Event, recent_rows: ResidualBlock) -> BacktestAlarm:
        """`recent_rows` are the tail, followed by the block in which `event` was raised."""
        timestamps = recent_rows[0]
        index = _find_event_row(timestamps, event)
        alarm = BacktestAlarm(event, row_index=self._row_count - len(self._tail[0]) + index)
        if len(self._alarms_by_id) >= MAX_LISTED_ALARMS or event.kind not in EXPLAINABLE_KINDS:
            return alarm
        if self._plotted_alarm_count < MAX_PLOTTED_ALARMS:
            alarm.window_blocks.append(
                _copy_rows(recent_rows, max(index - ROWS_BEFORE, 0), index + ROWS_AFTER + 1)
            )
            self._plotted_alarm_count += 1
            self._incomplete_alarms.append(alarm)
        else:  # one row is enough for the table of contributions
            alarm.window_blocks.append(_copy_rows(recent_rows, max(index, 0), index + 1))
        return alarm

    def _explain_alarms(self, alarms: list[BacktestAlarm], readings: Readings) -> None:
        """Set the `explanation` of each alarm, with observed values from `readings`."""
        segments = align_history(self._model.grid, readings) if alarms else []
        for alarm in alarms:
            timestamps, expected, deviations = _concatenate_blocks(alarm.window_blocks)
            observed = np.full(expected.shape, np.nan)
            for segment in segments:
                is_in_segment = (segment.time[0] <= timestamps) & (timestamps <= segment.time[-1])
                source_values = segment.values[segment.time.searchsorted(timestamps[is_in_segment])]
                observed[is_in_segment] = self._model.compute_variables(source_values)
            alarm.explanation = explain_row(
                self._model,
                ResidualWindow(timestamps, observed, expected, deviations),
                _find_event_row(timestamps, alarm.raised),
                alarm.raised.tag,
                MAX_CONTRIBUTIONS,
                MAX_PLOTTED_TAGS if len(timestamps) > 1 else 0,
            )


def _serialize_alarm(alarm: BacktestAlarm) -> Json:
    """Return the data of the alarm's marker, and of its explanation if that has charts."""
    event = alarm.raised
    marker: Json = {
        "time": format_timestamps([event.time])[0],
        "kind": event.kind,
        "priority": event.priority,
    }
    if alarm.explanation and alarm.explanation["suspects"]:
        return marker | {"explanation": alarm.explanation}
    return marker


def _find_event_row(timestamps: Ints, event: Event) -> int:
    """Return the index of the first row at or after `event`, or else of the last row."""
    return min(int(timestamps.searchsorted(event.time)), len(timestamps) - 1)


def _copy_rows(block: ResidualBlock, start: int, stop: int | None) -> ResidualBlock:
    """Return a copy, because a view would keep the whole block in memory."""
    timestamps, expected, deviations = block
    return timestamps[start:stop].copy(), expected[start:stop].copy(), deviations[start:stop].copy()


def _concatenate_blocks(blocks: list[ResidualBlock]) -> ResidualBlock:
    timestamps, expected, deviations = (np.concatenate(arrays) for arrays in zip(*blocks, strict=True))
    return timestamps, expected, deviations
