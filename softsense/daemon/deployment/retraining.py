"""Trains a candidate on a monitor's stored history, with the training options of its live model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np
import pandas as pd

from softsense.analysis.model_summary import MIN_RELIABLE_ROW_COUNT
from softsense.daemon.store.reader import StoreReader
from softsense.daemon.store.records import RetrainingPeriod, StoredAlarm
from softsense.errors import InputError
from softsense.monitor.grid import Grid
from softsense.monitor.grid.tag_formatter import TagFormatter
from softsense.monitor.model import Model
from softsense.monitor.state import read_accept_times
from softsense.monitor.training.trainer import fit_model
from softsense.records import LabResult, Readings
from softsense.tables.samples import make_time_index
from softsense.utils.durations import DAY
from softsense.utils.formatting import format_list
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP

# The newest part of the history is held out, so that the candidate can be compared at once.
HOLDOUT_FRACTION, MAX_HOLDOUT = 0.2, 7 * DAY


def retrain_model(
    reader: StoreReader,
    monitor: str,
    period: RetrainingPeriod,
    progress: Callable[[str], object] = lambda _: None,
) -> tuple[Model, Readings, list[LabResult]]:
    """Return the candidate, and the readings and lab results that it was trained on."""
    end_time = reader.get_end_offset(monitor).time
    if end_time == MIN_TIMESTAMP:
        raise InputError(f"Nothing is stored for {monitor} yet. Let it run, or use `softsense train`.")
    live = reader.load_model(reader.get_live_versions()[monitor])
    first = (period.last or end_time) - period.history if period.first is None else period.first
    first, last = max(first, reader.get_start_time(monitor)), end_time if period.last is None else period.last

    # Across an accepted change, the step would be learned as normal variation.
    accept_times = [
        time for time in _list_accept_times(reader, monitor, live) if time < (period.last or MAX_TIMESTAMP)
    ]
    accept_time = max((time for time in accept_times if time >= first), default=None)
    advice, hint = [], ""
    if accept_time is not None:
        change = f"an accepted normal begins at {TagFormatter(live.grid).format_time(accept_time)}"
        if period.first is None:
            first = accept_time + 1
            advice = [f"Earlier history was left out, because {change}."]
            hint = (
                f" Earlier history is left out, because {change}: "
                "retrain later, or give the time of the change itself as --from, with --with-alarms."
            )
        else:
            advice = [
                f"Within this period {change}. If --from precedes that change, the limits are too wide."
            ]
    if period.last is None:
        last -= min(int(HOLDOUT_FRACTION * (end_time - first)), MAX_HOLDOUT)

    frames = list(_iter_input_frames(reader, monitor, live.grid, first, last))
    if hint and (row_count := sum(map(len, frames))) < MIN_RELIABLE_ROW_COUNT:
        raise InputError(f"Retraining needs {MIN_RELIABLE_ROW_COUNT} rows, and has {row_count}.{hint}")
    if not frames:
        raise InputError("No rows are stored in that period. Give a longer or a later one.")
    readings = Readings(frames, live.grid.units, live.grid.descriptions)
    labs = [lab for lab in _list_latest_labs(reader, monitor, first, last) if lab.target in live.targets]
    if missing_targets := [target for target in live.targets if all(lab.target != target for lab in labs)]:
        remedy = hint or " Give a longer one."
        raise InputError(f"That period has no lab results for {format_list(missing_targets)}.{remedy}")

    live_options = live.provenance.options
    alarm_periods = (
        [] if period.with_alarms else _list_alarm_periods(reader, monitor, live, first, last, accept_times)
    )
    options = replace(
        live_options,
        period=live.grid.period,
        exclude=[tag for tag in live_options.exclude if live.grid.find_column(tag) is not None],
        skip=[
            *(bounds for bounds in live_options.skip if bounds[0] != MIN_TIMESTAMP and bounds[1] >= first),
            *alarm_periods,
        ],
    )
    try:
        model = fit_model([readings], labs, options, progress=progress)
    except InputError as error:
        if alarm_periods and not hint:
            hint = (
                " Periods of alarm were left out: if the plant has changed permanently, learn from them too."
            )
        raise InputError(f"{error}{hint}") from None

    # The engine's state ends with the live model, so its successor carries the change as a period to skip.
    if accept_times:
        options = replace(options, skip=[(MIN_TIMESTAMP, min(max(accept_times), first - 1)), *options.skip])
    provenance = replace(model.provenance, options=options, advice=model.provenance.advice + advice)
    return _inherit_from_live_model(replace(model, provenance=provenance), live), readings, labs


def _list_accept_times(reader: StoreReader, monitor: str, live: Model) -> list[int]:
    """Return the last row's time at each accept that still applies, of the live model or its predecessors."""
    times = read_accept_times(reader.get_snapshot(monitor)[1])
    if times is None:
        times = []
        # A snapshot of format 1 has no `accept_times`, but the events of that release carry the row's time.
        for event in reader.get_events(monitor).values():
            if event.change == "accepted":
                times.append(event.time)
            elif event.change == "undone":
                del times[-1:]
    return [*times, *(end for start, end in live.provenance.options.skip if start == MIN_TIMESTAMP)]


def _list_latest_labs(reader: StoreReader, monitor: str, first: int, last: int) -> list[LabResult]:
    """Return the latest value of each sample drawn in the period, however late it came.

    Each is available from when the sample's first result arrived, since that is the lab's delay.
    """
    latest = {
        (lab.target, lab.time): lab
        for lab in reader.get_lab_results(monitor).values()
        if first <= lab.time <= last
    }
    first_available_times = {
        (lab.target, lab.time): lab.available
        for lab in reversed(reader.list_effective_lab_results(monitor, first, MAX_TIMESTAMP))
    }
    return [
        replace(lab, available=first_available_times.get(sample, lab.available))
        for sample, lab in latest.items()
        if lab.value is not None
    ]


def _iter_input_frames(
    reader: StoreReader, monitor: str, live_grid: Grid, first: int, last: int
) -> Iterator[pd.DataFrame]:
    """Yield the stored inputs as one frame per run of a model version, with the tags of `live_grid`."""
    for version, blocks in groupby(reader.iter_inputs(monitor, first, last), lambda block: block[0]):
        grid, row_blocks = reader.load_model(version).grid, [rows for _, rows in blocks]
        index = make_time_index(np.concatenate([rows.time for rows in row_blocks]))
        frame = pd.DataFrame(
            np.concatenate([rows.values for rows in row_blocks]), index, grid.tags, copy=False
        )
        for tag, levels in grid.levels.items():
            frame[tag] = frame[tag].map(dict(enumerate(levels)))
        yield frame[[tag for tag in grid.tags if live_grid.find_column(tag) is not None]]


def _list_alarm_periods(
    reader: StoreReader, monitor: str, live: Model, first: int, last: int, accept_times: list[int]
) -> list[tuple[int, int]]:
    """Return the periods of faults, which training must skip. Each starts one on-delay before its alarm."""
    on_delay = int(live.delays.on_delay_rows) * live.grid.period
    periods = []
    for alarm in [*reader.list_alarms(monitor, only_active=False), *_list_recurrences(reader, monitor)]:
        # An accept clears an alarm at the clock's time, which may be after the last row that it covers.
        end = min(alarm.cleared or last, last, *(time for time in accept_times if time >= alarm.raised))
        if alarm.raised - on_delay > last or end < first:
            continue
        if alarm.kind == "process":
            periods.append((alarm.raised - on_delay, end))
        elif alarm.kind == "sensor":
            # Only while the tag is the top contributor. A dead sensor is screened per cell, so costs no rows.
            blocks = reader.iter_results(monitor, max(alarm.raised - on_delay, first), end)
            top_contributor_times = [
                time for block in blocks for time in block.time[block.columns["suspect"] == alarm.tag][-1:]
            ]
            periods += [
                (alarm.raised - on_delay, int(time))
                for time in top_contributor_times[-1:]
                if time >= alarm.raised
            ]
    return periods


def _list_recurrences(reader: StoreReader, monitor: str) -> list[StoredAlarm]:
    """Return each recurrence of a shelved alarm's condition as a separate alarm."""
    recurrences: list[StoredAlarm] = []
    active_indices: dict[str, int] = {}
    for event in reader.get_events(monitor).values():
        if event.change == "recurred" and (alarm := reader.get_alarm(monitor, event.id)):
            active_indices[event.id] = len(recurrences)
            recurrences.append(replace(alarm, raised=event.time, cleared=None))
        elif event.change in ("subsided", "unshelved") and event.id in active_indices:
            index = active_indices.pop(event.id)
            recurrences[index] = replace(recurrences[index], cleared=event.time)
    return recurrences


def _inherit_from_live_model(model: Model, live: Model) -> Model:
    """Return `model` with the live model's source grid and, if their inputs match, its fault library.

    Stored rows do not show how the source reports each tag, so that comes from the live model. Tags that
    training dropped remain source tags: they are still stored, and a later model can use them.
    """
    trained_grid, live_grid = model.grid, live.grid
    levels = {
        tag: names for tag, names in live_grid.levels.items() if trained_grid.find_column(tag) is None
    } | trained_grid.levels
    grid = replace(live_grid, levels=levels)
    inputs, live_inputs = model.variables[: model.input_count], live.variables[: live.input_count]
    has_same_inputs = inputs == live_inputs and grid.levels == live_grid.levels
    library_advice = ["The tags have changed, so this model does not name the known faults."]
    advice = model.provenance.advice + library_advice * (
        live.fault_library is not None and not has_same_inputs
    )
    return replace(
        model,
        grid=grid,
        fault_library=live.fault_library if has_same_inputs else None,
        provenance=replace(model.provenance, advice=advice),
    )
