"""The daemon's state as Prometheus metrics, read at scrape time."""

from collections.abc import Iterator
from math import isfinite
from shutil import disk_usage

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from softsense.columns import TargetColumns
from softsense.daemon.service import Daemon
from softsense.daemon.store.reader import StoreReader
from softsense.utils.durations import SECOND

READING_OUTCOMES = "accepted", "late", "backfilled", "repeated", "out_of_order", "future", "unreadable"
_GAUGES = {  # name: (help text, *label names)
    "monitor_up": ("1 while the monitor is running", "monitor"),
    "source_up": ("1 if the last poll succeeded", "monitor", "role"),
    "source_silent": ("1 while no new readings come", "monitor"),
    "last_row_timestamp_seconds": ("The time of the newest row", "monitor"),
    "health": ("The newest row's anomaly score (above 1 is abnormal); absent if unknown or stale", "monitor"),
    "prediction": ("The newest row's prediction; absent if bad or stale", "monitor", "target"),
    "alarms": ("Active alarms that are not shelved", "monitor", "priority"),
    "output_up": ("1 if the last delivery succeeded", "output"),
    "outbox_rows": ("Rows that wait for delivery", "output"),
    "outbox_events": ("Events that wait for delivery", "output"),
    "outbox_rejections": ("Deliveries that were permanently rejected and skipped", "output"),
    "backup_up": ("0 if the last backup failed",),
    "store_free_bytes": ("Free space on the store's disk",),
}


class DaemonCollector(Collector):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    def collect(self) -> Iterator[Metric]:
        gauges = {
            name: GaugeMetricFamily(f"softsense_{name}", help_text, labels=label_names)
            for name, (help_text, *label_names) in _GAUGES.items()
        }
        with StoreReader(self._daemon.plant.store) as reader:
            for name, labels, value in self._iter_gauge_samples(reader):
                gauges[name].add_metric(labels, value)
        yield from gauges.values()
        readings = CounterMetricFamily(
            "softsense_readings", "Readings by outcome", labels=["monitor", "fate"]
        )
        rows = CounterMetricFamily("softsense_rows", "Rows scored and stored", labels=["monitor"])
        labs = CounterMetricFamily("softsense_lab_results", "Lab results from the source", labels=["monitor"])
        expired = CounterMetricFamily(
            "softsense_expired_rows", "Unknown rows that can no longer be backfilled", labels=["monitor"]
        )
        for name, health in self._daemon.health.monitors.items():
            expired.add_metric([name], health.counts.get("expired", 0))
            for outcome in READING_OUTCOMES:
                readings.add_metric([name, outcome], health.counts.get(outcome, 0))
            rows.add_metric([name], health.counts.get("rows", 0))
            labs.add_metric([name], health.counts.get("labs", 0))
        yield from (readings, rows, labs, expired)

    def _iter_gauge_samples(self, reader: StoreReader) -> Iterator[tuple[str, list[str], float]]:
        """Yield the gauge name, label values and value of each sample."""
        plant, daemon_health = self._daemon.plant, self._daemon.health
        for name, health in daemon_health.monitors.items():
            yield "monitor_up", [name], not health.failure
            yield "source_silent", [name], health.is_silent
            for role, error_message in health.source_errors.items():
                yield "source_up", [name, role], not error_message
            priorities = [alarm.priority for alarm in reader.list_alarms(name) if not alarm.state.is_shelved]
            for priority in "low", "medium", "high":
                yield "alarms", [name, priority], priorities.count(priority)
            if not (row := reader.get_last_row(name)):
                continue
            yield "last_row_timestamp_seconds", [name], row.time[0] / SECOND
            if not health.is_current(int(row.time[0])):
                continue
            if isfinite(row.columns["health"][0]):
                yield "health", [name], row.columns["health"][0]
            model = self._daemon.runners[name].model
            for target in (sensor.target for sensor in model.regression_models if row.model == model.version):
                if row.columns[TargetColumns(target).quality][0] != "bad":
                    yield "prediction", [name, target], row.columns[TargetColumns(target).prediction][0]
        for name, output in plant.named_outputs.items():
            row_count, event_count = reader.count_backlog(output, plant.get_monitor_names(output))
            yield "output_up", [name], not daemon_health.output_errors[name]
            yield "outbox_rows", [name], row_count
            yield "outbox_events", [name], event_count
            yield "outbox_rejections", [name], reader.get_rejections(name, 0)[0]
        yield "backup_up", [], not daemon_health.backup_error
        yield "store_free_bytes", [], disk_usage(plant.store).free
