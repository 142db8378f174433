"""Builds the response of a monitor's /health: drift, accuracy, alarm rates, and delivery to the outputs."""

from collections import Counter
from concurrent.futures import wait

import numpy as np

from softsense.analysis.accuracy import PredictionErrors
from softsense.analysis.trends import Json, format_timestamps, select_current_labs
from softsense.daemon.service import Daemon
from softsense.daemon.store.reader import StoreReader, format_json_timestamp
from softsense.daemon.store.records import StoredAlarm
from softsense.monitor.model import Model
from softsense.monitor.state import read_drift
from softsense.utils.durations import DAY, HOUR, SECOND
from softsense.utils.timestamps import MIN_TIMESTAMP, format_iso
from softsense.web.api.history import read_lab_rows

MAX_DRIFT_TAGS = 12
MAX_FREQUENT_ALARMS = 5
SNAPSHOT_TIMEOUT_SECONDS = 0.3  # if the daemon is busy, the drift comes from an older snapshot


def read_diagnostics(daemon: Daemon, reader: StoreReader, monitor: str, start: int, end: int) -> Json:
    """Return the diagnostics (see "Health" in docs/api.md) from `start` to `end`, inclusive."""
    runner, snapshot_future = daemon.runners[monitor], daemon.save_snapshot(monitor)
    model = runner.model
    labs, accuracy = reader.list_sampled_lab_results(monitor, start, end), {}
    timestamps, columns, status_counts = read_lab_rows(reader, monitor, start, end, labs, model.grid.period)
    validation_errors = {sensor.target: sensor.validation_error for sensor in model.soft_sensors}
    for target in model.targets:
        errors = PredictionErrors.from_results(
            target, select_current_labs(labs, target), timestamps, columns, model.grid.period
        )
        accuracy[target] = errors.compute_metrics() | {
            "left_out": errors.outlier_count,
            "trained": validation_errors[target],
            "over_time": errors.compute_metrics_over_time(),
        }
    wait([snapshot_future], SNAPSHOT_TIMEOUT_SECONDS)
    data_start = max(start, min(reader.get_start_time(monitor), end))
    return {
        "from": format_iso(data_start),
        "to": format_iso(end),
        "statuses": status_counts,
        "drift": _read_top_drift(reader, monitor, model) if runner.settings.adapt else None,
        "accuracy": accuracy,
        "alarms": _compute_alarm_rates(reader.list_raised_alarms(monitor, start, end), data_start, end)
        | {"budget_per_day": DAY / model.provenance.false_alarms.interval},
        "sources": {role: message or None for role, message in runner.health.source_errors.items()},
        "outputs": [
            _read_output_status(daemon, reader, output, monitor)
            for output, settings in daemon.plant.named_outputs.items()
            if monitor in daemon.plant.get_monitor_names(settings)
        ],
    }


def _read_top_drift(reader: StoreReader, monitor: str, model: Model) -> Json:
    """Return the tags with the largest drift over all modes, in standard deviations, and the alarm limit."""
    snapshot_time, snapshot = reader.get_snapshot(monitor)
    drift, has_accepted_baseline = read_drift(snapshot, model)
    top_indices = np.argsort(-drift.distances)[:MAX_DRIFT_TAGS]
    # A squared distance includes the tag's baseline variance of 1. It is subtracted, so that no drift is 0.
    squared_distances = np.append(drift.distances[top_indices], drift.limit) ** 2
    *shifts, limit = np.sqrt(np.maximum(squared_distances - 1, 0)).round(2).tolist()
    return {
        "time": None if snapshot_time == MIN_TIMESTAMP else format_iso(snapshot_time),
        "against": "accepted" if has_accepted_baseline else "trained",
        "limit": limit,
        "tags": [model.variable_grid.tags[tag_index] for tag_index in top_indices],
        "distances": shifts,
    }


def _compute_alarm_rates(alarms: list[StoredAlarm], start: int, end: int) -> Json:
    """Return the daily rate, the most frequent alarms, and a histogram by hour, day or multiple of a week."""
    span = end - start
    bin_width = next((unit for unit in (HOUR, DAY) if span <= 100 * unit), 7 * DAY)
    bin_width *= 1 + span // (1000 * bin_width)  # at most about 1,000 bins
    bin_edges = np.arange(end + 1, start - bin_width, -bin_width)[::-1]
    frequent_alarms = Counter((alarm.kind, alarm.tag) for alarm in alarms).most_common(MAX_FREQUENT_ALARMS)
    return {
        "raised": len(alarms),
        "per_day": len(alarms) * DAY / span if span >= DAY else None,
        "width": bin_width / SECOND,
        "time": format_timestamps(bin_edges[:-1]),
        "counts": np.diff(np.searchsorted([alarm.raised for alarm in alarms], bin_edges)).tolist(),
        "most_frequent": [
            {"kind": kind, "tag": tag, "raised": alarm_count} for (kind, tag), alarm_count in frequent_alarms
        ],
    }


def _read_output_status(daemon: Daemon, reader: StoreReader, output: str, monitor: str) -> Json:
    row_count, event_count = reader.count_backlog(daemon.plant.named_outputs[output], [monitor])
    rejection_count, rejections = reader.get_rejections(output, 1)
    return {
        "name": output,
        "fault": daemon.health.output_errors.get(output) or None,
        "rows_waiting": row_count,
        "events_waiting": event_count,
        "rejected": rejection_count,
        "last_rejection": (
            {"time": format_json_timestamp(rejections[0].recorded), "reason": rejections[0].reason}
            if rejections
            else None
        ),
    }
