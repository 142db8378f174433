"""False alarms, missed faults, fault isolation and adaptation, with default options.

Usage: python benchmarks/detection.py [DATA_DIRECTORY]
The directory holds tep/ and gas_turbine/. Without it, only the simulated plants run.
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from softsense import Monitor
from softsense.monitor.training.trainer import fit_model
from softsense.records import Action
from softsense.tables.frames import convert_readings_frame

SEEDS = range(11, 16)
ROWS_PER_WEEK = 10_080  # at one row a minute
FAULT_ONSET_ROW = 160  # in each Tennessee Eastman test run
DETECTABLE_FAULTS = [fault for fault in range(1, 22) if fault not in (3, 9, 15)]
PLANT_VARIANTS = [
    "quantised",
    "held",
    "duplicated",
    "random walk",
    "curved",
    "set points",
    "heavy tails",
    "2% bad values",
    "ageing",
]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_table_header(column_names):
    """Start a Markdown table with the comma-separated `column_names`."""
    print()
    print_row(*column_names.split(", "))
    print("|---" + "|--:" * column_names.count(", ") + "|")


def create_readings(values, period="1min", start="2025-01-01"):
    frame = pd.DataFrame(values).rename(columns=lambda name: name if isinstance(name, str) else f"T{name}")
    return frame.set_axis(pd.date_range(start, periods=len(frame), freq=period, tz="UTC"))


def train_model(*runs):
    return fit_model([convert_readings_frame(run) for run in runs])


def run_monitor(model, readings):
    """Return the results table and the `raised` events."""
    monitor = Monitor(model)
    return monitor.run(readings), [event for event in monitor.events if event.change == "raised"]


def simulate_plant(rng, row_count, tag_count, variant):
    """Return noisy readings of three latent factors, and the tags' gains on the first factor."""

    def simulate_ar1(column_count, autocorrelation, draw_noise=rng.standard_normal):
        noise = draw_noise(size=(row_count, column_count))
        return lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], noise, axis=0)

    def draw_heavy_tails(size):
        return rng.standard_t(4, size) / 1.4

    gains, factors = rng.normal(size=(3, tag_count)), simulate_ar1(3, 0.9)
    noise = simulate_ar1(
        tag_count, 0.4, draw_heavy_tails if variant == "heavy tails" else rng.standard_normal
    )
    values = 100 + factors @ gains + 0.3 * noise
    rows, affected = np.arange(row_count), slice(1, 1 + tag_count // 4)
    if variant == "quantised":
        values[:, affected] = values[:, affected].round()
    elif variant == "held":
        values[:, affected] = values[rows // 8 * 8, affected]
    elif variant == "duplicated":
        values[:, -2:] = np.c_[values[:, 1], (1.8 * values[:, 2] + 32).round(2)]
    elif variant == "random walk":
        values[:, affected] += 0.04 * rng.normal(size=values[:, affected].shape).cumsum(0)
    elif variant == "curved":
        values[:, affected] += 0.3 * factors[:, :1] * factors[:, 1:2]
    elif variant == "set points":
        values[:, affected] = 100 + rng.normal(size=(row_count // 150 + 1, tag_count // 4))[rows // 150]
    elif variant == "2% bad values":
        values[rng.random(values.shape) < 0.02] = np.inf
    elif variant == "ageing":
        age = np.maximum(rows - 3000, 0)[:, None] / (2 * ROWS_PER_WEEK)
        values += age * (0.3 * factors @ rng.normal(size=(3, tag_count)) + rng.normal(size=tag_count))
    return create_readings(values), gains[0]


def measure_simulated_plant(variant, tag_count, training_row_count, seed):
    """Return the five figures of one table row, for one seed."""
    rng = np.random.default_rng(seed)
    readings, upset_gains = simulate_plant(rng, training_row_count + ROWS_PER_WEEK, tag_count, variant)
    model, live = train_model(readings[:training_row_count]), readings[training_row_count:]
    normal_results, false_alarms = run_monitor(model, live)
    unit_bias = np.eye(tag_count)[0] * (np.arange(300) >= 100)[:, None]
    detectable_bias = model.modes[0].detectable_bias[0]
    biased_results, _ = run_monitor(model, live[:300] + unit_bias * detectable_bias)
    _, bias_alarms = run_monitor(model, live[:300] + unit_bias * max(4, 2 * detectable_bias))
    _, upset_alarms = run_monitor(model, live[:300] + 8 * unit_bias[:, :1] * upset_gains)
    return [
        (normal_results["status"] != "normal").mean(),
        sum(alarm.kind != "drift" for alarm in false_alarms),
        (biased_results["status"][180:] == "abnormal").mean(),
        [(alarm.kind, alarm.tag) for alarm in bias_alarms] == [("sensor", "T0")],
        [alarm.kind for alarm in upset_alarms] == ["process"],
    ]


def run_simulated_plants():
    print_table_header(
        "Plant, Tags, Rows trained, Abnormal rows, False alarms, Stated bias, Sensor named, Upset named"
    )
    cases = [("plain", 8, 400), ("random walk", 8, 400), ("plain", 100, 500), ("plain", 20, 3000)]
    for variant, tag_count, row_count in [*cases, *((variant, 20, 3000) for variant in PLANT_VARIANTS)]:
        figures = [measure_simulated_plant(variant, tag_count, row_count, seed) for seed in SEEDS]
        abnormal_fraction, false_alarm_count, *detection_rates = np.mean(figures, axis=0)
        cells = [variant, tag_count, f"{row_count:,}", f"{abnormal_fraction:.1%}", f"{false_alarm_count:.1f}"]
        print_row(*cells, *(f"{rate:.0%}" for rate in detection_rates))


def run_tennessee_eastman(data_directory):
    def read_run(name, start):
        return create_readings(pd.read_csv(data_directory / f"tep/{name}.csv.gz"), "3min", start)

    print_table_header(
        "Trained on, Flagged before, Alarms before, Missed, Faults in alarm, Median time to alarm"
    )
    test_runs = {fault: read_run(f"d{fault:02d}_te", "2025-03-01") for fault in range(1, 22)}
    for names in ["d00", "d00_te"], ["d00_te"], ["d00"]:
        model = train_model(*(read_run(name, f"2025-0{month}-01") for month, name in enumerate(names, 1)))
        results = {fault: run_monitor(model, readings)[0] for fault, readings in test_runs.items()}
        normal_parts = [table[:FAULT_ONSET_ROW] for table in results.values()]
        faulty_parts = [results[fault][FAULT_ONSET_ROW:] for fault in DETECTABLE_FAULTS]
        false_positive_rate = np.mean([(table["status"] != "normal").mean() for table in normal_parts])
        false_alarm_count = sum(np.diff(table["alarm"], prepend=0).clip(0).sum() for table in normal_parts)
        miss_rate = np.mean([(table["status"] == "normal").mean() for table in faulty_parts])
        delay_minutes = [3 * (table["alarm"].argmax() + 1) for table in faulty_parts if table["alarm"].any()]
        print_row(
            " and ".join(names),
            f"{false_positive_rate:.2%}",
            false_alarm_count,
            f"{miss_rate:.2%}",
            f"{len(delay_minutes)} of {len(DETECTABLE_FAULTS)}",
            f"{np.median(delay_minutes):.0f} min",
        )


def run_gas_turbine(data_directory):
    def read_year(year):
        values = pd.read_csv(data_directory / f"gas_turbine/gt_{year}.csv").iloc[:, :9]
        return create_readings(values, "1h", f"{year}-01-01")

    history, *live_years = map(read_year, range(2011, 2016))
    model = train_model(history)
    print_table_header("Operator, 2012, 2013, 2014, 2015, Accepted")
    for should_accept in False, True:
        monitor, cells, accept_months = Monitor(model), [], []
        for readings in live_years:
            status_counts, alarm_count = Counter(), 0
            for start in range(0, len(readings), 24):
                status_counts.update(monitor.run(readings[start : start + 24])["status"])
                alarms = [event for event in monitor.events if event.change == "raised"]
                alarm_count += len(alarms)
                if should_accept and any("stopped learning" in alarm.message for alarm in alarms):
                    monitor.apply_action(Action("accept", "benchmark"))
                    accept_months.append(f"{readings.index[start]:%Y-%m}")
            cells.append(f"{status_counts['abnormal'] / status_counts.total():.1%}, {alarm_count} alarms")
        print_row("accepts when told" if should_accept else "does nothing", *cells, ", ".join(accept_months))


if __name__ == "__main__":
    run_simulated_plants()
    if len(sys.argv) > 1:
        run_tennessee_eastman(Path(sys.argv[1]))
        run_gas_turbine(Path(sys.argv[1]))
