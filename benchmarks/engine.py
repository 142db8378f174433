"""The engine's speed through Python and the command line, compared with process-improve's AdaptivePLS.

Usage: python benchmarks/engine.py
Needs process-improve. Each model has one soft sensor, with a lab result every 480 rows.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from detection import print_row, print_table_header, simulate_plant
from process_improve.multivariate import AdaptivePLS

from softsense import Monitor
from softsense.monitor.persistence import save
from softsense.monitor.training.trainer import fit_model
from softsense.tables.frames import convert_labs_frame, convert_readings_frame

TRAINING_ROW_COUNT = 3000


def measure_seconds(function, repeat_count=3):
    """Return the shortest wall time of `repeat_count` calls."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def simulate_plant_with_quality(tag_count, live_row_count):
    rng = np.random.default_rng(tag_count)
    readings = simulate_plant(rng, TRAINING_ROW_COUNT + live_row_count, tag_count, "plain")[0].round(3)
    quality = (readings.iloc[:, :5].sum(axis=1) + 0.2 * rng.normal(size=len(readings))).rename("quality")
    return readings, quality


def create_lab_table(quality, interval_rows):
    labs = quality.iloc[::interval_rows].to_frame()
    return labs.assign(available=labs.index + pd.Timedelta("10min"))


def measure_update(model, records):
    """Return the seconds for each row of `Monitor.update`, after one warm-up row."""
    monitor = Monitor(model)
    monitor.update(*records[0])
    return measure_seconds(lambda: [monitor.update(*record) for record in records[1:]], 1) / len(records)


def measure_run(model, readings, labs, repeat_count):
    """Return the seconds for each row of `Monitor.run`."""
    return measure_seconds(lambda: Monitor(model).run(readings, labs), repeat_count) / len(readings)


def measure_python_api(tag_count, row_count):
    """Print a table row for each kind of fault, and return the trained model."""
    readings, quality = simulate_plant_with_quality(tag_count, row_count)
    history, live = readings[:TRAINING_ROW_COUNT], readings[TRAINING_ROW_COUNT:]
    training_labs = convert_labs_frame(create_lab_table(quality[: TRAINING_ROW_COUNT - 20], 20))
    start = time.perf_counter()
    model = fit_model([convert_readings_frame(history)], training_labs)
    training_seconds = time.perf_counter() - start
    peer = AdaptivePLS(3, update_when_out_of_control=True).fit(
        history, quality[:TRAINING_ROW_COUNT].to_frame()
    )
    sample = live[: 1000 if tag_count < 1000 else 100]
    peer_seconds = measure_seconds(lambda: [peer.update(row) for row in sample.to_numpy()], 2) / len(sample)

    live_labs, short_live = create_lab_table(quality[TRAINING_ROW_COUNT:], 480), live[: row_count // 4]
    cases = {
        "none": live,
        "2 dead tags": live.assign(T1=np.inf, T2=np.inf),
        "1% at random": short_live.mask(np.random.default_rng(0).random(short_live.shape) < 0.01, np.inf),
        "1 biased tag": short_live.assign(T3=live["T3"] + 3 * history["T3"].std()),
    }
    for name, frame in cases.items():
        records = list(frame[: len(sample)].to_dict("index").items())
        update_seconds = min(measure_update(model, records) for _ in range(2))
        run_seconds = measure_run(model, frame, live_labs, 2 if tag_count < 1000 else 1)
        cells = (
            f"{1e6 * seconds:,.0f} µs ({peer_seconds / seconds:.1f}×)"
            for seconds in (update_seconds, run_seconds)
        )
        print_row(
            f"{tag_count:,}", name, f"{training_seconds:.1f} s", f"{1e6 * peer_seconds:,.0f} µs", *cells
        )
    return model


def measure_replay_command(model, tag_count, row_count):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        save(model, directory / "model")
        live = simulate_plant_with_quality(tag_count, row_count)[0][TRAINING_ROW_COUNT:]
        live.rename_axis("time").to_parquet(directory / "live.parquet")
        command = [sys.executable, "-m", "softsense", "replay", "model", "live.parquet", "-o", "results.csv"]
        seconds = measure_seconds(
            partial(subprocess.run, command, cwd=directory, check=True, capture_output=True), 1
        )
    print_row(tag_count, f"{row_count:,}", f"{seconds:.1f} s")


if __name__ == "__main__":
    print_table_header("Tags, Faults, Training, Peer, `update`, `run`")
    models = {
        tag_count: measure_python_api(tag_count, row_count)
        for tag_count, row_count in [(10, 50_000), (50, 50_000), (300, 10_000), (2000, 4000)]
    }
    print_table_header("Tags, Rows, `softsense replay`")
    for row_count in 1000, 500_000, 5_000_000:
        measure_replay_command(models[10], 10, row_count)
    help_command = [sys.executable, "-m", "softsense", "--help"]
    help_seconds = measure_seconds(partial(subprocess.run, help_command, capture_output=True), 5)
    print(f"\n`softsense --help`: {help_seconds:.2f} s")
