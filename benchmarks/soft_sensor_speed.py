"""CPU time and memory to train and run one soft sensor, without the rest of the engine.

python benchmarks/soft_sensor_speed.py

The training times include the cost of tracing memory.
"""

import time
import tracemalloc
from collections.abc import Callable

import numpy as np
from scipy.signal import lfilter

from softsense.monitor.grid import Grid
from softsense.monitor.options import RegressionOptions
from softsense.monitor.soft_sensors.regression.fit.trainer import train_regression_model
from softsense.monitor.soft_sensors.regression.model import RegressionModel
from softsense.monitor.soft_sensors.regression.predictor import OnlineRegressor
from softsense.records import LabResult, Rows
from softsense.utils.durations import MINUTE
from softsense.utils.serialization import pack_value


def simulate_plant(row_count: int, tag_count: int, interval: int) -> tuple[Rows, list[LabResult]]:
    rng = np.random.default_rng(0)
    factors = lfilter([0.14], [1, -0.99], rng.normal(size=(row_count, 5)), axis=0)
    values = factors @ rng.normal(size=(5, tag_count)) + 0.3 * rng.normal(size=(row_count, tag_count))
    quality = np.roll(factors[:, 0], 25) - 0.5 * factors[:, 1] + 0.1 * rng.normal(size=row_count)
    labs = [
        LabResult("y", k * MINUTE, (k + 10) * MINUTE, float(quality[k]))
        for k in range(0, row_count, interval)
    ]
    return Rows(np.arange(row_count) * MINUTE, values), labs


def create_training_job(rows: Rows, labs: list[LabResult]) -> Callable[[], RegressionModel]:
    grid = Grid(MINUTE, 0, [f"TI-{k}" for k in range(rows.values.shape[1])])
    covariance = np.cov(rows.values[:5000].T)
    return lambda: train_regression_model("y", [rows], labs, grid, covariance, RegressionOptions())


def measure_cpu_seconds(job: Callable[[], object]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def main() -> None:
    print("| Job | Cost |\n|---|---|")
    for row_count, tag_count, interval in (
        (3000, 20, 20),
        (525_600, 100, 525),
        (5000, 2000, 20),
        (40_000, 20, 1),
    ):
        job = create_training_job(*simulate_plant(row_count, tag_count, interval))
        tracemalloc.start()
        elapsed = measure_cpu_seconds(job)
        cost = f"{elapsed:.1f} s, {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB beyond the input"
        tracemalloc.stop()
        size_label = f"{row_count:,} rows, {tag_count:,} tags, {row_count // interval:,} results"
        print(f"| Train on {size_label} | {cost} |", flush=True)

    rows, labs = simulate_plant(33_000, 50, 20)
    model = create_training_job(Rows(rows.time[:3000], rows.values[:3000]), labs[:150])()
    live, labs = Rows(rows.time[3000:], rows.values[3000:]), labs[150:]
    single_rows = [Rows(live.time[k : k + 1], live.values[k : k + 1]) for k in range(5000)]
    row_by_row, without_labs, with_labs = (OnlineRegressor(model) for _ in range(3))
    replay_seconds = measure_cpu_seconds(lambda: without_labs.step(live))
    lab_seconds = measure_cpu_seconds(lambda: with_labs.step(live, None, labs)) - replay_seconds
    single_seconds = measure_cpu_seconds(lambda: [*map(row_by_row.step, single_rows)])
    print(f"| One row of 50 tags | {1e6 * single_seconds / len(single_rows):.0f} µs |")
    print(f"| A row in a replay | {1e6 * replay_seconds / len(live.time):.1f} µs |")
    print(f"| A lab result | {1e6 * lab_seconds / len(labs):.0f} µs |")
    model_megabytes, state_megabytes = (len(pack_value(part)) / 1e6 for part in (model, with_labs.state))
    print(f"| Model; state after three weeks | {model_megabytes:.1f} MB; {state_megabytes:.1f} MB |")


if __name__ == "__main__":
    main()
