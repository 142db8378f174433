"""A simulated linear plant, and helpers that train, corrupt and replay its data."""

from dataclasses import fields

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from softsense import Monitor
from softsense.monitor.options import TrainingOptions
from softsense.monitor.training.trainer import fit_model
from softsense.records import Event
from softsense.tables.frames import convert_labs_frame, convert_readings_frame

NOISE_STD = 0.25


def simulate_ar1(rng, row_count, column_count, autocorrelation):
    """Return independent AR(1) series of unit stationary variance, one in each column."""
    return lfilter(
        [np.sqrt(1 - autocorrelation**2)],
        [1, -autocorrelation],
        rng.normal(size=(row_count, column_count)),
        axis=0,
    )


def simulate_plant(row_count, seed=0, tag_count=10):
    """Return one-minute readings driven by three latent factors, and the true quality."""
    rng = np.random.default_rng(seed)
    gains = rng.normal(size=(3, tag_count))
    factors = simulate_ar1(rng, row_count, 3, 0.9)
    index = pd.date_range("2025-01-01", periods=row_count, freq="min", tz="UTC", name="time")
    values = 80 + factors @ gains + NOISE_STD * simulate_ar1(rng, row_count, tag_count, 0.4)
    readings = pd.DataFrame(values.round(4), index, [f"TI-{101 + k}" for k in range(tag_count)])
    quality = 95 + factors @ [0.8, -0.5, 0.3] + 0.08 * rng.normal(size=row_count)
    return readings, pd.Series(quality.round(4), index, name="purity")


def create_lab_table(quality, every=20, delay="10min"):
    """Sample `quality` once in `every` rows. Each result is available after `delay`."""
    labs = quality.iloc[::every].to_frame()
    return labs.assign(available=labs.index + pd.Timedelta(delay))


def train_model(*runs, labs=None, faults=(), **options):
    """Train on DataFrames. `faults` has (label, readings) pairs, and `options` are TrainingOptions."""
    results = [] if labs is None else convert_labs_frame(labs)
    examples = [(label, convert_readings_frame(frame)) for label, frame in faults]
    return fit_model(
        [convert_readings_frame(run) for run in runs], results, TrainingOptions(**options), examples
    )


def inject_fault(frame, rows, tags, offset=None, value=None):
    """Return a copy of `frame` in which the selected cells are shifted by `offset`, or set to `value`."""
    frame, cells = frame.copy(), (frame.index[rows], tags)
    frame.loc[cells] = value if offset is None else frame.loc[cells] + offset
    return frame


def run_monitor(model, readings, labs=None, **options):
    """Return the results table, and a table of the events with the index of each one's `row`.

    Without `labs`, events about the targets are omitted, such as the alarm on overdue results.
    """
    monitor = Monitor(model, **options)
    results = monitor.run(readings, labs)
    records = [event for event in monitor.events if labs is not None or event.tag not in model.targets]
    events = pd.DataFrame(records, columns=[field.name for field in fields(Event)])
    return results, events.assign(row=results.index.as_unit("ns").asi8.searchsorted(events["time"]))


def list_raised_alarms(events):
    return [(event.kind, event.tag) for event in events.itertuples() if event.change == "raised"]
