"""The engine behind both replay and live use. `Monitor.step` runs its seven stages in order.

It has no clock, I/O or randomness, and any split of the rows into blocks gives the same results, to rounding.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from softsense.columns import DETECTION_COLUMNS
from softsense.errors import InputError
from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.alarms.manager import ManagedAlarm, format_attribution
from softsense.monitor.alarms.specification import check_specs
from softsense.monitor.alarms.states import AlarmState
from softsense.monitor.detection.base import NORMAL, STATUS_NAMES, DetectionResult
from softsense.monitor.fault_classification.labeler import FaultLabeler
from softsense.monitor.grid import UNKNOWN_LEVEL_CODE
from softsense.monitor.grid.aligner import Aligner, align_segments, check_sampling_rate
from softsense.monitor.model import Model
from softsense.monitor.persistence import restore_state
from softsense.monitor.pipeline import DetectionPipeline
from softsense.monitor.soft_sensors.target import TargetStage
from softsense.monitor.state import SNAPSHOT_CODEC, MonitorState
from softsense.records import Action, Event, LabResult, Readings, Results, Rows
from softsense.tables.frames import convert_labs_frame, convert_readings_frame
from softsense.tables.samples import expand_missing_values, parse_lab_result
from softsense.utils.arrays import Floats, Ints
from softsense.utils.blas_threads import select_blas_threads
from softsense.utils.formatting import format_list, format_timestamp
from softsense.utils.timestamps import parse_timestamp

REPLAY_BLOCK_CELL_COUNT = 200_000
MIN_REPLAY_BLOCK_ROWS = 100
_get_event_time = attrgetter("time")

type TimeLike = datetime | np.datetime64 | str
type Columns = dict[str, NDArray[Any]]


class Monitor:
    """Score plant readings against a trained model, predict its targets and raise alarms.

    Parameters
    ----------
    model : Model
        The trained model. It never changes: all that is learned online is part of the monitor's state.
    adapt : bool, default=True
        Whether the detector and the soft sensors go on learning.
    specs : mapping of str to (float, float), optional
        The low and high specification limit of each target, overriding those given in training.
    state : bytes, optional
        A `snapshot` of a monitor with the same model, from which to continue.

    Attributes
    ----------
    events : list of Event
        The events of the last call of `update` or `run`.
    """

    def __init__(
        self,
        model: Model,
        *,
        adapt: bool = True,
        specs: Mapping[str, tuple[float, float]] | None = None,
        state: bytes | None = None,
    ) -> None:
        self.model = model
        self.events: list[Event] = []
        self._state = MonitorState.from_model(model) if state is None else restore_state(state, model)
        self._read_options = model.provenance.options.read_options
        self._missing_values = expand_missing_values(self._read_options.missing)
        self._contributor_names = np.array([*model.variable_grid.tags, None], object)  # NO_TAG is the last
        self._pipeline = DetectionPipeline(model, adapt, self._state.detection)
        library = model.fault_library
        self._fault_labeler = FaultLabeler(library, self._state.fault_labeler) if library else None
        specs = merge_specs(model, specs or {})
        self._targets = [
            TargetStage(sensor, specs.get(sensor.target), adapt, self._state.targets[sensor.target])
            for sensor in model.soft_sensors
        ]

    def step(self, rows: Rows, labs: Sequence[LabResult] = ()) -> Results:
        """Score consecutive grid steps of the source tags. Each of `labs` is queued until it is available."""
        model, state, timestamps = self.model, self._state, rows.time
        self._check_shape(rows)
        for lab in labs:
            if lab.target in model.lab_delay:
                state.pending_labs.append(lab.fill_available(model.lab_delay[lab.target]))
        if not len(timestamps):
            return Results(timestamps, {}, [])
        condition_events: list[ConditionEvent] = []

        # 1. Grid: the rows are already aligned, and their source tags become the model's variables.
        self._check_order(first_timestamp := timestamps.item(0))
        follows_gap = state.last_time != first_timestamp - model.grid.period
        variables = model.compute_variables(rows.values)
        # 2. Operating state, 3. sensor validation, and 4. detection.
        detection = self._pipeline.process_rows(timestamps, variables, follows_gap, condition_events)
        state.last_time = timestamps.item(-1)
        # 5. Fault classification.
        if self._fault_labeler:
            monitored_rows = Rows(timestamps, variables[:, : model.monitored_tag_count])
            self._fault_labeler.label_alarms(monitored_rows, detection.status == NORMAL, condition_events)
        # 6. Soft sensors.
        predictions = self._run_soft_sensors(timestamps, variables, detection, condition_events)
        # 7. Alarms.
        alarm_column, events = self._update_alarms(timestamps, condition_events)
        return self._build_results(timestamps, detection, alarm_column, predictions, events)

    def update(self, time: TimeLike, values: Mapping[str, Any]) -> dict[str, Any]:
        """Score one row.

        Parameters
        ----------
        time : datetime, numpy.datetime64 or str
            Rounded to the nearest grid step, which must be later than the previous row's.
        values : mapping of str to number or str
            The reading of each tag. A tag that is absent or NaN is missing.

        Returns
        -------
        dict
            The columns of results.csv, and the row's events under "events".
        """
        grid = self.model.grid
        timestamp = grid.floor(parse_timestamp(time, self._read_options.timezone) + grid.period // 2)
        if self._missing_values:
            values = {tag: value for tag, value in values.items() if value not in self._missing_values}
        results = self.step(Rows(np.array([timestamp]), grid.encode_row(values)[None]))
        self.events = results.events
        row: dict[str, Any] = {"time": pd.Timestamp(timestamp, tz=UTC)}
        for name, column in results.columns.items():
            row[name] = column.item()
        row["events"] = results.events
        return row

    def run(self, readings: pd.DataFrame, labs: pd.DataFrame | None = None) -> pd.DataFrame:
        """Score a table of readings, continuing from earlier calls. Its events are left in `events`.

        Parameters
        ----------
        readings : DataFrame
            Indexed by time, with a column for each tag. Steps that were already scored are skipped.
        labs : DataFrame, optional
            Indexed by sample time, with a column for each target and optionally one named "available".

        Returns
        -------
        DataFrame
            The columns of results.csv, with a row for each new grid step.
        """
        grid, options = self.model.grid, self._read_options
        lab_results = [] if labs is None else convert_labs_frame(labs, self.model.targets, grid, options)
        timestamps, tables, self.events = [], [], []
        if len(readings):
            for block in self.replay(convert_readings_frame(readings, grid, options), lab_results):
                timestamps.append(block.time)
                tables.append(block.columns)
                self.events += block.events
        if not timestamps:
            self.step(Rows(np.empty(0, np.int64), np.empty((0, 0))), lab_results)  # only queues them
            return _create_empty_table(self.model)
        return _create_table(timestamps, tables)

    def replay(
        self, readings: Readings, labs: Sequence[LabResult] = (), actions: Sequence[tuple[int, Action]] = ()
    ) -> Iterator[Results]:
        """Align `readings` to the grid and score them in blocks. An action follows the row at its time."""
        state, grid = self._state, self.model.grid
        block_row_count = max(REPLAY_BLOCK_CELL_COUNT // len(grid.tags), MIN_REPLAY_BLOCK_ROWS)
        pending_actions = sorted(actions, key=itemgetter(0))
        check_sampling_rate(grid, readings)
        state.aligner = state.aligner or Aligner.from_grid(grid)
        if state.last_time is not None:
            state.aligner.skip_to(state.last_time + 1)
        for rows in align_segments(grid, readings, state.aligner):
            start = 0
            while start < len(rows.time):
                end = min(start + block_row_count, len(rows.time))
                if pending_actions:
                    end = min(end, int(rows.time.searchsorted(pending_actions[0][0])) + 1)
                with select_blas_threads(self.model.monitored_tag_count):
                    results = self.step(Rows(rows.time[start:end], rows.values[start:end]), labs)
                while pending_actions and pending_actions[0][0] <= results.time[-1]:
                    results.events.extend(self.apply_action(pending_actions.pop(0)[1]))
                yield results
                start, labs = end, ()
        if pending_actions:
            action_time = format_timestamp(pending_actions[0][0])
            raise InputError(f"The readings end before {action_time}. Give an earlier time.")

    def add_lab(self, target: str, time: TimeLike, value: float | str | None) -> None:
        """Add, correct or withdraw a lab result. It takes effect from the next row.

        Parameters
        ----------
        target : str
            One of the model's targets.
        time : datetime, numpy.datetime64 or str
            When the sample was drawn.
        value : float, str or None
            A number, a censored value such as "<0.05", or a class. None withdraws the sample's result.
            NaN and empty text change nothing.
        """
        if target not in self.model.targets:
            targets = format_list(self.model.targets) or "none"
            raise InputError(f"{target!r} is not a target. The model has {targets}.")
        sample_time = parse_timestamp(time, self._read_options.timezone)
        if value in self._missing_values:
            return
        lab = parse_lab_result(target, sample_time, sample_time, value)
        if value is None or lab.value is not None:
            self._state.pending_labs.append(lab)
        elif not (pd.isna(value) or str(value).strip().lower() in ("", "nan")):
            raise InputError(f"{value!r} is not a usable result for {target}. Give a finite number.")

    def apply_action(self, action: Action, clock_time: int | None = None) -> list[Event]:
        """Execute an operator's action at `clock_time`, or by default at the timestamp of the last row.

        Shelving that starts at a `clock_time` ends only through `expire_shelving`, whatever rows arrive.
        """
        row_time, manager = self._state.last_time, self._state.alarm_manager
        timestamp = clock_time or row_time or 0
        if action.verb not in ("accept", "undo"):
            return manager.apply_action(action, timestamp, is_clock_time=clock_time is not None)
        if row_time is None:
            raise InputError(f"The monitor has seen no readings yet, so there is nothing to {action.verb}.")
        execute = self._pipeline.accept_baseline if action.verb == "accept" else self._pipeline.undo_accept
        condition_events = execute(row_time, format_attribution(action))
        if self._fault_labeler:
            self._fault_labeler.track_alarms(condition_events)
        return self.report_conditions([replace(condition, time=timestamp) for condition in condition_events])

    def expire_shelving(self, clock_time: int) -> list[Event]:
        """End all shelving that expires by `clock_time`."""
        return self._state.alarm_manager.expire_shelving(clock_time, is_clock_time=True)

    def report_conditions(self, condition_events: list[ConditionEvent]) -> list[Event]:
        """Pass conditions to the alarm manager, such as the daemon's about a source that sends no data."""
        manager = self._state.alarm_manager
        return [event for condition in condition_events for event in manager.report_condition(condition)]

    def reissue_alarms(self, timestamp: int, salt: str) -> list[Event]:
        """Raise the active alarms again with new ids, when a shadow monitor goes live."""
        return self._state.alarm_manager.reissue_alarms(timestamp, salt)

    def snapshot(self) -> bytes:
        """Serialize the monitor's whole state.

        Returns
        -------
        bytes
            A value for the `state` parameter of a `Monitor` with the same model.
        """
        self._state.model_version = self.model.version
        return SNAPSHOT_CODEC.encode(self._state)

    @property
    def alarms(self) -> list[ManagedAlarm]:
        """The alarms that are active, shelved or unacknowledged."""
        alarms = self._state.alarm_manager.alarms
        return [alarm for alarm in alarms if alarm.state is not AlarmState.SUPPRESSED]

    @property
    def last_time(self) -> int | None:
        """The timestamp of the last scored row, in nanoseconds since the epoch."""
        return self._state.last_time

    def _check_shape(self, rows: Rows) -> None:
        row_count, tag_count = len(rows.time), len(self.model.grid.tags)
        if row_count and rows.values.shape != (row_count, tag_count):
            raise InputError(
                f"The rows have the shape {rows.values.shape}. Give one for each of the {row_count} times, "
                f"with a column for each of the model's {tag_count} tags."
            )

    def _check_order(self, timestamp: int) -> None:
        if (last_time := self._state.last_time) is not None and timestamp <= last_time:
            raise InputError(
                f"The row at {format_timestamp(timestamp)} is not after the last one, at "
                f"{format_timestamp(last_time)}. Give rows in order, one for each step of the model's "
                "period, or start a new Monitor."
            )

    def _run_soft_sensors(
        self,
        timestamps: Ints,
        variables: Floats,
        detection: DetectionResult,
        condition_events: list[ConditionEvent],
    ) -> Columns:
        """Predict each target from the reconciled tags and the digital states, and learn due lab results."""
        columns: Columns = {}
        if not self._targets:
            return columns
        model, values, std = self.model, detection.reconciled_values, detection.reconstruction_std
        if model.input_count > model.monitored_tag_count:
            digital_states = variables[:, model.monitored_tag_count : model.input_count]
            digital_states = np.nan_to_num(digital_states, nan=UNKNOWN_LEVEL_CODE)
            values = np.hstack([values, np.where(np.isnan(values[:, :1]), np.nan, digital_states)])
            std = None if std is None else np.hstack([std, np.zeros_like(digital_states)])
        inputs = Rows(timestamps, values)
        labs, self._state.pending_labs = self._state.pending_labs, []
        for target in self._targets:
            columns |= target.step(inputs, std, detection.status, labs, condition_events)
        return columns

    def _update_alarms(
        self, timestamps: Ints, condition_events: list[ConditionEvent]
    ) -> tuple[Ints, list[Event]]:
        """Apply the conditions in time order. Return the `alarm` column and the events."""
        manager, alarm_column = self._state.alarm_manager, np.zeros(len(timestamps), np.int64)
        events: list[Event] = []
        if not (condition_events or manager.alarms):  # the usual case for a live row
            return alarm_column, events
        if manager.has_detection_alarm():
            alarm_column.fill(1)
        condition_events.sort(key=_get_event_time)
        for condition in condition_events:
            events += manager.report_condition(condition)
            alarm_column[timestamps.searchsorted(condition.time) :] = manager.has_detection_alarm()
        return alarm_column, events + manager.expire_shelving(timestamps.item(-1))

    def _build_results(
        self,
        timestamps: Ints,
        detection: DetectionResult,
        alarm_column: Ints,
        predictions: Columns,
        events: list[Event],
    ) -> Results:
        detection_values = (
            STATUS_NAMES[detection.status], detection.t2, detection.t2_limit, detection.spe,
            detection.spe_limit, detection.anomaly_score, alarm_column,
            self._contributor_names[detection.top_contributor],
        )  # fmt: skip
        columns = dict(zip(DETECTION_COLUMNS, detection_values, strict=True)) | predictions
        expected, deviations = detection.expected, detection.deviations
        if (variable_count := len(self.model.variables)) > self.model.monitored_tag_count:
            expected = _pad_columns(expected, variable_count, np.nan)
            deviations = _pad_columns(deviations, variable_count, 0)
        return Results(timestamps, columns, events, expected, deviations)


def merge_specs(model: Model, specs: Mapping[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    """Return the model's specifications, overridden by `specs`, which must name numeric targets."""
    return model.specs | check_specs(dict(specs), [sensor.target for sensor in model.regression_models])


def _create_table(timestamps: list[Ints], tables: list[Columns]) -> pd.DataFrame:
    index = pd.DatetimeIndex(np.concatenate(timestamps).view("M8[ns]"), tz=UTC, name="time")
    columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    return pd.DataFrame(columns, index, copy=False)


def _create_empty_table(model: Model) -> pd.DataFrame:
    """Return a results table without rows. A temporary monitor scores one row to get the columns' types."""
    row = Rows(np.array([model.grid.origin]), np.full((1, len(model.grid.tags)), np.nan))
    return _create_table([row.time], [Monitor(model).step(row).columns])[:0]


def _pad_columns(values: Floats, column_count: int, fill_value: float) -> Floats:
    padded = np.full((len(values), column_count), fill_value, float)
    padded[:, : values.shape[1]] = values
    return padded
