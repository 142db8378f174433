"""The current status of the daemon and its monitors. A stale or unknown state is never shown as normal."""

import time
from typing import Any

from softsense.columns import TargetColumns
from softsense.config import PlantConfig
from softsense.daemon.store.reader import StoreReader, serialize_alarm
from softsense.daemon.store.records import MonitorHealth
from softsense.daemon.store.writer import is_store_locked
from softsense.utils.durations import MINUTE, SECOND, format_duration
from softsense.utils.timestamps import format_iso
lazy from softsense.analysis.trends import Json, to_json_limits
lazy from softsense.daemon.ingest.runner import MonitorRunner
lazy from softsense.daemon.service import Daemon
lazy from softsense.monitor.soft_sensors.base import SoftSensorModel
lazy from softsense.monitor.soft_sensors.classification.model import ClassificationModel

_PRIORITIES = ["high", "medium", "low"]
_NOT_SCORING_STATES = ["failed", "stale", "waiting", "unknown"]
_SCORING_STATES = ["catching up", "abnormal", "normal", "off"]


def get_overview(daemon: Daemon, reader: StoreReader) -> list[Json]:
    """Return the status of every monitor, the most urgent first."""
    return sorted(
        (get_monitor_status(daemon, reader, name) for name in daemon.runners), key=_get_monitor_sort_key
    )


def _describe_target(sensor: SoftSensorModel, row: Json, specs: dict[str, tuple[float, float]]) -> Json:
    columns = TargetColumns(sensor.target)
    if isinstance(sensor, ClassificationModel):
        values: Json = {"classes": sensor.classes, "value": row.get(columns.predicted_class)}
    else:
        names = {"value": columns.prediction, "low": columns.low, "high": columns.high}
        values = {"spec": to_json_limits(specs.get(sensor.target))} | {
            key: row.get(name) for key, name in names.items()
        }
    return {"name": sensor.target, **values, "quality": row.get(columns.quality)}


def get_monitor_status(daemon: Daemon, reader: StoreReader, name: str) -> Json:
    runner, block, end = daemon.runners[name], reader.get_last_row(name), reader.get_end_offset(name)
    row = block.get_last_values() if block else {}
    state, reason = _get_non_current_state(daemon, runner, end.time if block else None)
    model = getattr(runner, "model", None)  # absent if it has never been loaded
    specs = runner.specs if model else {}
    targets = [_describe_target(sensor, row, specs) for sensor in (model.soft_sensors if model else [])]
    return {
        "name": name,
        "state": state or row["status"],
        "current": not state,
        "reason": reason,
        "warnings": _list_warnings(daemon, runner),
        "time": format_iso(end.time) if block else None,
        "period": model and model.grid.period / SECOND,
        "model": block.model if block else None,
        "health": row.get("health"),
        "suspect": row.get("suspect"),
        "targets": targets,
        "alarms": sorted(
            map(serialize_alarm, reversed(reader.list_current_alarms(name))), key=_get_alarm_sort_key
        ),
        "revision": f"{end.event}.{end.lab}",
    }


def _get_non_current_state(
    daemon: Daemon, runner: MonitorRunner, last_row_time: int | None
) -> tuple[str, str]:
    """Return a state and a reason if the newest row is not current, and two empty strings if it is."""
    now, health = time.time_ns(), runner.health
    if health.failure:
        return "failed", health.failure
    if last_row_time is None or not runner.is_running:
        return "waiting", health.source_errors.get("readings") or "No readings have been scored yet."
    if abs(now - daemon.health.time) > MINUTE:
        return "stale", "The daemon is not responding."
    if error_message := health.source_errors.get("readings"):
        return "stale", error_message
    if not health.is_current(last_row_time):
        age_message = (
            f"The newest reading is {format_duration((now - last_row_time) // SECOND * SECOND)} old."
        )
        return "catching up" if health.is_catching_up else "stale", age_message
    return "", ""


def _list_warnings(daemon: Daemon, runner: MonitorRunner) -> list[str]:
    """Return the errors that leave the rows current, and so do not show in the monitor's state."""
    plant, lab_error = daemon.plant, runner.health.source_errors.get("labs")
    return [f"Lab results for {runner.name} are not arriving: {lab_error}"] * bool(lab_error) + [
        f"The output {output} is failing: {error_message}"
        for output, settings in plant.named_outputs.items()
        if (error_message := daemon.health.output_errors.get(output))
        and runner.name in plant.get_monitor_names(settings)
    ]


def _get_alarm_sort_key(alarm: Json) -> tuple[object, ...]:
    deprioritized = alarm["state"] == "shelved", not alarm["active"], alarm["state"] == "acknowledged"
    return *deprioritized, _PRIORITIES.index(alarm["priority"])


def _get_monitor_sort_key(monitor: Json) -> tuple[object, ...]:
    """A monitor that is not scoring ranks after one with a high-priority alarm, and before all others."""
    annunciated = [alarm for alarm in monitor["alarms"] if alarm["active"] and alarm["state"] != "shelved"]
    rank = min((2 * _PRIORITIES.index(alarm["priority"]) for alarm in annunciated), default=6)
    if monitor["state"] in _NOT_SCORING_STATES:
        rank = min(rank, 1)
    is_acknowledged = all(alarm["state"] not in ("unacknowledged", "returned") for alarm in monitor["alarms"])
    # One row in a hundred is abnormal by chance, which must not reorder the list.
    state = "normal" if monitor["state"] == "abnormal" else monitor["state"]
    return rank, is_acknowledged, [*_NOT_SCORING_STATES, *_SCORING_STATES].index(state), monitor["name"]


def get_daemon_status(plant: PlantConfig, reader: StoreReader) -> dict[str, Any]:
    """Return the report of `softsense status`. It is read from the store, so no daemon need be running."""
    health, versions = reader.get_health(), reader.get_live_versions()
    is_unresponsive = abs(time.time_ns() - health.time) > MINUTE  # the clock may have been set back
    daemon_state = (
        "not running"
        if not is_store_locked(plant.store)
        else "not responding"
        if is_unresponsive
        else "running"
    )
    monitors, outputs = {}, {}
    for name in (monitor.name for monitor in plant.monitors):
        row = reader.get_last_row(name)
        monitor_health = health.monitors.get(name, MonitorHealth(failure="not started"))
        state = (
            "catching up"
            if monitor_health.is_catching_up
            and daemon_state == "running"
            and not monitor_health.error_message
            else "unknown"
        )
        if row and daemon_state == "running" and monitor_health.is_current(int(row.time[0])):
            state = row.columns["status"][0]
        monitors[name] = {
            "status": state,
            "last_row": row and format_iso(row.time[0]),
            "model": versions.get(name),
            "alarms": len(reader.list_alarms(name)),
            "counts": monitor_health.counts,
        }
    for name, output in plant.named_outputs.items():
        row_count, event_count = reader.count_backlog(output, plant.get_monitor_names(output))
        rejection_count, newest = reader.get_rejections(name)
        rejections = [
            f"{format_iso(rejection.recorded)} {rejection.monitor}, "
            f"{rejection.description}: {rejection.reason}"
            for rejection in newest
        ]
        outputs[name] = {
            "rows_waiting": row_count,
            "events_waiting": event_count,
            "rejected": rejection_count,
            "rejections": rejections,
        }
    return {"daemon": daemon_state, "monitors": monitors, "outputs": outputs, "faults": health.error_messages}
