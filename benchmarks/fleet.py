"""One daemon with 1,000 monitors, and what a row costs the coordinator with and without Dask workers.

Needs Linux, the test extra, and the InfluxDB that .ci/install installs. Name parts to run only those:
python benchmarks/fleet.py [thousand] [long_run] [coordinator]
"""

import logging
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Event, Thread

import numpy as np
import pandas as pd
import psutil
from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.clusters import start_cluster
from support.harnesses import InfluxHarness
from support.plants import create_lab_table, inject_fault, simulate_plant, train_model
from support.servers import InfluxDbServer
from support.sites import DaemonFixture

from softsense import Monitor
from softsense.config import read_config
from softsense.connectors.base import PollResult, Source
from softsense.connectors.registry import connect_output
from softsense.daemon.ingest.pipeline import ReceivedPoll
from softsense.daemon.ingest.runner import MonitorRunner
from softsense.daemon.service import Daemon
from softsense.daemon.store.writer import StoreWriter
from softsense.errors import InputError
from softsense.monitor.persistence import save
from softsense.records import LabResult, Readings

MONITOR_COUNT, TAG_COUNT, TRAINING_ROWS, PERIOD = 1000, 50, 3000, pd.Timedelta("10s")
LAB_INTERVAL_ROWS = 180  # half an hour
READINGS, QUALITY = simulate_plant(TRAINING_ROWS + 20_000, 7, TAG_COUNT)
START_TIME = pd.Timestamp("2026-01-01", tz="UTC")  # of the rows from `iter_poll_results`
QUIET_LOG = {"log": {"level": "error"}}


def select_segment(first, row_count, start):
    time = pd.date_range(start, periods=row_count, freq=PERIOD, name="time", unit="ns")
    return READINGS[first : first + row_count].set_axis(time), QUALITY[first : first + row_count].set_axis(
        time
    )


def get_cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def get_written_bytes(process):
    return process.io_counters().write_bytes


def measure_fleet(site, models):
    """A real process reads InfluxDB and writes to it. Each monitor has its own model and its own queries."""
    for index in range(
        MONITOR_COUNT
    ):  # training them all would take minutes; under its own version, none is shared
        model = models[index % len(models)]
        versioned_model = replace(model, provenance=replace(model.provenance, advice=[str(index)]))
        save(versioned_model, site.directory / f"{index}.model")
    # The backlog is long enough for each monitor to adapt, and so to hold matrices of its own.
    backlog_rows, names, stop = 110, [str(index) for index in range(MONITOR_COUNT)], Event()
    readings, quality = select_segment(
        TRAINING_ROWS, 200, pd.Timestamp.now("UTC").floor(PERIOD) - backlog_rows * PERIOD
    )
    readings["purity"] = quality.where(np.arange(200) % 25 == 0).ffill()

    with InfluxDbServer() as server:
        harness = InfluxHarness(server)
        harness.write(readings[:backlog_rows])

        def write_live_rows():
            for index in range(backlog_rows, len(readings)):
                if stop.wait(max(readings.index[index].timestamp() - time.time(), 0)):
                    return
                harness.write(readings[index : index + 1])

        def get_end_times():
            try:
                with site.open_reader() as reader:
                    return np.array([reader.get_end_offset(name).time for name in names]) / 1e9
            except InputError:
                return np.zeros(1)

        def wait_for_monitors(since):
            while get_end_times().min() < since:
                assert daemon.poll() is None, daemon.stderr.read()
                time.sleep(0.5)

        def stop_daemon():
            status, start = Path(f"/proc/{daemon.pid}/status").read_text(), time.time()
            peaks.append(int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9)
            daemon.send_signal(signal.SIGTERM)
            assert daemon.wait() == 0
            return time.time() - start

        template = {"assets": names, "model": "{asset}.model", "readings": harness.settings}
        site.write_config(
            [InfluxHarness(server).output],
            QUIET_LOG | {"monitors": [template | {"start": readings.index[0]}]},
        )
        Thread(target=write_live_rows, daemon=True).start()
        peaks, start = [], time.time()
        with site.run_in_process() as daemon:
            wait_for_monitors(start - 10)
            yield (
                "First start, until every monitor has scored its backlog of 110 rows",
                format_elapsed(start, daemon),
            )
            stops = [stop_daemon()]
        newest = get_end_times().max()
        time.sleep(max(newest + 11 - time.time(), 0))  # so that a new row is waiting
        start = time.time()
        with site.run_in_process() as daemon:
            wait_for_monitors(newest + 1)
            yield "Restart, until every monitor has scored a new row", format_elapsed(start, daemon)
            wait_for_monitors(time.time())  # what came during the restart
            time.sleep(10)
            process, ages = psutil.Process(daemon.pid), []
            before = get_end_times()
            cpu_seconds = get_cpu_seconds(process)
            initial_bytes = get_written_bytes(process)
            start = time.time()
            while time.time() < start + 30:
                time.sleep(1)
                ages.append(time.time() - get_end_times().min())
            row_count = (get_end_times() - before).sum() / 10
            cpu_seconds = get_cpu_seconds(process) - cpu_seconds
            elapsed_seconds = time.time() - start
            yield "Rows stored, of 100 a second that come", f"{row_count / elapsed_seconds:.0f} a second"
            yield "Greatest age of any monitor's newest stored row", f"{max(ages):.0f} s"
            yield "CPU for a row, with its query and delivery", f"{1000 * cpu_seconds / row_count:.1f} ms"
            yield (
                "Written to disk for a row, without snapshots",
                f"{(get_written_bytes(process) - initial_bytes) / row_count / 1e3:.1f} kB",
            )
            stops.append(stop_daemon())
        stop.set()
    yield "Stop, the slower of two", f"{max(stops):.1f} s"
    yield "Peak memory", f"{max(peaks):.2f} GB"


def format_elapsed(start, daemon):
    return f"{time.time() - start:.0f} s ({get_cpu_seconds(psutil.Process(daemon.pid)):.0f} s of CPU)"


def iter_poll_results(row_count, rows_per_poll, backlog=False):
    readings, quality = select_segment(TRAINING_ROWS, row_count, START_TIME)
    labs = [
        LabResult("purity", timestamp.value, timestamp.value + 60 * PERIOD.value, value)
        for timestamp, value in quality[::LAB_INTERVAL_ROWS].items()
    ]
    for first in range(0, row_count, rows_per_poll):
        poll_labs = labs[-(-first // LAB_INTERVAL_ROWS) : -(-(first + rows_per_poll) // LAB_INTERVAL_ROWS)]
        yield PollResult(
            Readings([readings[first : first + rows_per_poll]]),
            poll_labs,
            b"%d" % (first + rows_per_poll),
            backlog and first + rows_per_poll < row_count,
        )


def measure_long_run(site, models):
    """One monitor, row by row, for long enough that merges and snapshots count."""
    row_count, plant = 4000, read_config(site.config)
    poll_results, cpu_seconds, restarts, snapshots = list(iter_poll_results(row_count, 1)), 0, [], {}
    with StoreWriter(plant.store) as store:
        runner = MonitorRunner(plant.monitors[0], store, schedule_offset=0.5)
        runner.open_from_config()
        for first in range(0, row_count, 200):
            start = time.process_time()
            with store.open_transaction():  # as in a fleet, where rows share commits
                for poll_result in poll_results[first : first + 200]:
                    runner.process_poll(ReceivedPoll(poll_result), runner.generation)
            cpu_seconds, start = cpu_seconds + time.process_time() - start, time.process_time()
            MonitorRunner(plant.monitors[0], store).open_from_config()
            restarts.append(time.process_time() - start)
            timestamp, snapshot = store.get_snapshot("column")
            snapshots[timestamp] = len(snapshot)
        sizes = store._fetch_all(
            "SELECT length(results) + length(inputs) + length(tag_residuals) FROM blocks"
        )
    yield "Long run: CPU to score and store a row", f"{1000 * cpu_seconds / row_count:.2f} ms"
    rows_per_snapshot = (
        (max(snapshots) - START_TIME.value) / PERIOD.value / (len(snapshots) - 1)
    )  # the first is of the start
    written_bytes = 2 * len(snapshot) / rows_per_snapshot  # once to the WAL, and once to the main file
    yield "Long run: written for a row, in snapshots", f"{written_bytes / 1000:.1f} kB"
    yield "Long run: kept for a row", f"{np.sum(sizes) / row_count:.0f} bytes"
    yield "Long run: CPU to restart a monitor, on average", f"{1000 * np.mean(restarts):.0f} ms"
    yield "Model and state", f"{site.model.stat().st_size / 1e6:.1f} and {len(snapshot) / 1e6:.1f} MB"


class InMemorySource(Source):
    """A source with no cost of its own, so that only the daemon's is measured."""

    def __init__(self, poll_results):
        self._poll_results = iter(poll_results)

    def poll(self, cursor, after):
        return next(self._poll_results, PollResult(cursor=cursor))

    def check_connection(self):
        return []


def measure_coordinator(site, models):
    with start_cluster(2) as (scheduler, workers):
        process_groups = [[psutil.Process()], [psutil.Process(scheduler.process.pid)]]
        process_groups.append([psutil.Process(worker.process.pid) for worker in workers])
        for label, monitor_count, poll_results in (
            ("Backfill, 4,000 rows at a time", 8, list(iter_poll_results(20_000, 4000, backlog=True))),
            ("Live, 100 rows a second", 100, list(iter_poll_results(12, 1))),
        ):
            for extra in {}, {"scheduler": scheduler.address}:
                template = site.make_monitor_settings(
                    name="{asset}", assets=list(range(monitor_count)), readings={"poll": "1s"}
                )
                site.write_config(
                    top={"store": f"{monitor_count}-{len(extra)}", "monitors": [template]} | extra
                )
                daemon_cpu, scheduler_cpu, worker_cpu = measure_row_cpu(
                    site, poll_results, process_groups, "remote" if extra else "rows"
                )
                figure = f"{daemon_cpu:,.0f} µs, so at most {1e6 / daemon_cpu:,.0f} rows/s"
                if extra:
                    figure += f"; scheduler {scheduler_cpu:,.0f} µs, workers {worker_cpu:,.0f} µs"
                yield f"{label}, {'on Dask' if extra else 'alone'}: the daemon's CPU for a row", figure


def measure_row_cpu(site, poll_results, process_groups, row_counter):
    """Return each process group's CPU µs per row, after a warm-up on the first 40% of the rows."""
    daemon = Daemon(read_config(site.config), lambda *_: InMemorySource(poll_results), connect_output)
    total = len(daemon.runners) * sum(len(poll_result.readings.frames[0]) for poll_result in poll_results)

    def sum_counter(counter):
        return sum(health.counts.get(counter, 0) for health in daemon.health.monitors.values())

    def wait_for_rows(row_count):
        while sum_counter("rows") < row_count:
            time.sleep(0.02)
        return np.array(
            [
                sum_counter("rows"),
                sum_counter(row_counter),
                *(sum(map(get_cpu_seconds, group)) for group in process_groups),
            ]
        )

    with ThreadPoolExecutor() as pool:
        pool.submit(daemon.run)
        start = wait_for_rows(0.4 * total)
        row_count, counted_rows, *cpu_seconds = wait_for_rows(total) - start
        daemon.stop()
    assert counted_rows > 0.98 * row_count
    return 1e6 * np.array(cpu_seconds) / row_count


def main():
    logging.disable()
    parts = {"thousand": measure_fleet, "long_run": measure_long_run, "coordinator": measure_coordinator}
    print(f"| {TAG_COUNT} tags and one soft sensor for each monitor | Measured |\n|---|---|")
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        models, costs = [], []
        for first in range(0, TRAINING_ROWS, TRAINING_ROWS // 5):
            readings, quality = select_segment(
                len(READINGS) - TRAINING_ROWS - first, TRAINING_ROWS, START_TIME - pd.Timedelta("30D")
            )
            start = time.process_time()
            models.append(train_model(readings, labs=create_lab_table(quality)))
            costs.append(time.process_time() - start)
        print(f"| CPU to train on {TRAINING_ROWS:,} rows | {np.median(costs):.1f} s |")
        save(models[0], Path(directory, "model"))
        readings, quality = select_segment(TRAINING_ROWS, 1000, START_TIME)
        Monitor(models[0]).run(
            inject_fault(readings, slice(500, 600), "TI-101", offset=6), create_lab_table(quality)
        )  # compiles
        for name in [name for name in parts if name in sys.argv] or parts:
            Path(directory, name).mkdir()
            site = DaemonFixture(Path(directory, name), Path(directory, "model"))
            for label, figure in parts[name](site, models):
                print(f"| {label} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
