"""Measures how fast files are read, aligned and written.

    python benchmarks/files.py [--megabytes 500]

Each read runs in a new process, to measure its peak memory. Imports are not timed.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from softsense.analysis.data_profile import compute_data_profile
from softsense.connectors.files import ReadOptions, read_history_files, write_results
from softsense.monitor.grid import Grid, fit_grid
from softsense.monitor.grid.aligner import Aligner, align_readings
from softsense.records import Readings, Results
from softsense.tables.frames import convert_readings_frame
from softsense.tables.samples import build_readings
from softsense.utils.durations import MINUTE

TAGS = [f"TI-{100 + k}" for k in range(100)]
BLOCK_ROW_COUNT = 5000
READERS = {
    "softsense": lambda path: read_history_files([path], None, ReadOptions()),
    "pandas": lambda path: pd.read_csv(path, engine="pyarrow"),
    "pivot": lambda path: READERS["pandas"](path).pivot(index="time", columns="tag", values="value"),
}


def write_export(path: Path, layout: str, megabytes: float) -> None:
    rng, start = np.random.default_rng(0), np.datetime64("2020-01-13T00:00:00")
    write_options = pa.csv.WriteOptions(include_header=False, quoting_style="none")
    with path.open("wb") as file:
        header = "time,tag,value,quality" if layout == "long" else ",".join(["time", *TAGS])
        file.write(header.replace(",", ";" if layout == "European" else ",").encode() + b"\n")
        while file.tell() < megabytes * 1e6:
            row_count = BLOCK_ROW_COUNT // 10 if layout == "long" else BLOCK_ROW_COUNT
            times = start + np.arange(row_count) * np.timedelta64(1, "m")
            start = times[-1] + np.timedelta64(1, "m")
            values = (80 + rng.normal(size=(len(TAGS), row_count))).round(4)
            if layout == "long":
                columns = [
                    times.repeat(len(TAGS)),
                    TAGS * row_count,
                    values.T.ravel(),
                    ["Good"] * values.size,
                ]
            else:
                timestamps = (
                    pd.DatetimeIndex(times).strftime("%d/%m/%Y %H:%M") if layout == "European" else times
                )
                columns = [timestamps, *values]
            output = pa.BufferOutputStream()
            pa.csv.write_csv(pa.table(columns, names=[""] * len(columns)), output, write_options)
            text = output.getvalue().to_pybytes()
            if layout == "European":
                text = text.replace(b",", b";").replace(b".", b",")
            file.write(text.replace(b",80.0001,", b",I/O Timeout,") if layout == "words" else text)


def time_read(reader: str, path: Path) -> tuple[float, float, float]:
    """Return the wall-clock seconds, CPU seconds and peak MB of one read."""
    start_seconds, start_cpu_seconds = time.perf_counter(), time.process_time()
    READERS[reader](path)
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return time.perf_counter() - start_seconds, time.process_time() - start_cpu_seconds, peak_megabytes


def time_best_read(reader: str, path: Path) -> tuple[float, float, float]:
    spawn_context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn_context, max_tasks_per_child=1) as pool:
        return min(pool.map(time_read, [reader] * 2, [path] * 2))


def run_read_benchmarks(directory: Path, megabytes: float) -> None:
    print("| File | MB | Seconds | CPU seconds | Peak MB | pandas: seconds to parse | And to pivot |")
    print("|---|---|---|---|---|---|---|")
    cases = [("wide", 0.1), ("wide", 1), ("long", 0.1), ("long", 1), ("words", 0.1), ("European", 0.1)]
    for layout, fraction in cases:
        write_export(path := directory / "export.csv", layout, fraction * megabytes)
        seconds, cpu_seconds, peak_megabytes = time_best_read("softsense", path)
        parse_seconds = f"{time_best_read('pandas', path)[0]:.2f}" if layout in ("wide", "long") else ""
        pivot_seconds = f"{time_best_read('pivot', path)[0]:.2f}" if layout == "long" else ""
        file_megabytes = path.stat().st_size / 1e6
        print(
            f"| {layout} | {file_megabytes:.0f} | {seconds:.2f} | {cpu_seconds:.2f} | "
            f"{peak_megabytes:.0f} | {parse_seconds} | {pivot_seconds} |"
        )


def make_frame(row_count: int, tag_count: int) -> pd.DataFrame:
    index = pd.date_range("2025-01-01", periods=row_count, freq="min", tz="UTC", unit="ns")
    return pd.DataFrame(
        np.random.default_rng(0).normal(size=(row_count, tag_count)),
        index,
        [f"T{k}" for k in range(tag_count)],
    )


def run_grid_and_write_benchmarks(directory: Path) -> None:
    def time_job(job, function, repeat_count=1):
        start_seconds = time.process_time()
        for _ in range(repeat_count):
            function()
        cpu_milliseconds = 1000 * (time.process_time() - start_seconds) / repeat_count
        print(f"| {job} | {cpu_milliseconds:,.{0 if repeat_count == 1 else 2}f} |")

    print("\n| Job | CPU ms |\n|---|---|")
    year = Readings([make_frame(525_600, 100)])
    time_job("Fit the grid: a year of minutes, 100 tags", lambda: fit_grid([year]))
    grid = Grid(MINUTE, 0, list(year.frames[0]))
    time_job("Align them", lambda: align_readings(grid, year))
    time_job("Inspect them", lambda: compute_data_profile(grid, year))
    sparse_readings = convert_readings_frame(year.frames[0].where(year.frames[0] < 2))
    time_job("Align them, with 2% of the cells empty", lambda: align_readings(grid, sparse_readings))
    wide = make_frame(5000, 2000)
    staggered_readings = Readings([wide[[tag]].shift(k * 10, "ms") for k, tag in enumerate(wide)])
    time_job(
        "Align 2,000 tags, each with 5,000 timestamps of its own",
        lambda: align_readings(Grid(MINUTE, 0, list(wide)), staggered_readings),
    )
    for table in year.frames[0], wide:
        aligner = Aligner.from_grid(Grid(MINUTE, 0, list(table)))
        pushes = iter([(Readings([table[n : n + 1]]), table.index[n].value) for n in range(200)])
        time_job(
            f"Push one row of {table.shape[1]:,} tags",
            lambda aligner=aligner, pushes=pushes: aligner.push_readings(*next(pushes)),
            200,
        )
    aligner = Aligner.from_grid(Grid(MINUTE, 0, TAGS[:50]))
    steps = MINUTE * np.arange(1, 201)
    polls = iter([(build_readings(TAGS[:50], t - np.arange(50), np.ones(50)), t) for t in steps.tolist()])
    time_job(
        "Push one row of 50 tags, each with its own timestamp",
        lambda: aligner.push_readings(*next(polls)),
        200,
    )
    columns = {f"x{k}": year.frames[0].iloc[:, k].to_numpy() for k in range(8)}
    columns |= {name: np.full(525_600, "normal", object) for name in ("status", "suspect", "quality")}
    results = Results(MINUTE * np.arange(525_600), columns, [])
    time_job("Write a year of results", lambda: write_results(directory / "results.csv", [results]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="not used: the files are generated")
    parser.add_argument("--megabytes", type=float, default=500)
    megabytes = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_read_benchmarks(Path(temporary_directory), megabytes)
        run_grid_and_write_benchmarks(Path(temporary_directory))
