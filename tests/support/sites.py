"""A directory with a plant.toml, and the daemon running on it in a thread or a subprocess."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from threading import Thread

import numpy as np
import pandas as pd
from support.plants import create_lab_table, simulate_plant
from support.servers import TIMEOUT_SECONDS, wait_until

from softsense import Monitor, load
from softsense.config import read_config
from softsense.connectors.registry import connect_output, connect_source
from softsense.daemon.service import Daemon
from softsense.daemon.store.reader import StoreReader
from softsense.errors import InputError
from softsense.monitor.persistence import save
from softsense.monitor.training.trainer import fit_model
from softsense.tables.frames import convert_labs_frame, convert_readings_frame
from softsense.web.app import create_app
from softsense.web.server import serve_in_thread

# Tag names with characters that every connector has to escape.
TAGS = ["TI-101", "flow, t/h = x", 'PI "103"', "it's; DROP TABLE r --", "T °C µ", "a\\b:c %s"]
FAULTY_TAG = TAGS[2]


def train_model_file(path, row_count, tags=TAGS, labs=True):
    """Train on the first `row_count` simulated rows, save the model to `path` and return `path`."""
    readings, quality = (data.iloc[:row_count] for data in simulate_plant(8000, 1, len(TAGS)))
    lab_results = convert_labs_frame(create_lab_table(quality)) if labs else []
    save(fit_model([convert_readings_frame(readings.set_axis(TAGS, axis=1)[tags])], lab_results), path)
    return path


def make_live_data(row_count, ending="1h", fault=None):
    """Return readings and true quality that continue the training data and end `ending` before now.

    `fault` selects the rows in which FAULTY_TAG has a bias.
    """
    readings, quality = (data.iloc[1500 : 1500 + row_count] for data in simulate_plant(8000, 1, len(TAGS)))
    end = pd.Timestamp.now("UTC").floor("min") - pd.Timedelta(ending)
    time = pd.date_range(end=end, periods=row_count, freq="min", name="time", unit="ns")
    readings = readings.set_axis(TAGS, axis=1).set_axis(time)
    if fault is not None:
        readings.iloc[fault, TAGS.index(FAULTY_TAG)] += 6
    return readings, quality.set_axis(time)


def format_toml(value):
    if isinstance(value, dict):
        pairs = (f"{format_toml(key)} = {format_toml(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(format_toml, value))}]"
    return json.dumps(value if isinstance(value, int | float) else str(value), ensure_ascii=False)


def format_csv(frame, header=True):
    return frame.to_csv(header=header, date_format="%Y-%m-%dT%H:%M:%SZ", lineterminator="\n")


class DaemonFixture:
    """By default the config has one monitor, `column`, which reads readings.csv."""

    def __init__(self, directory, model):
        self.directory, self.model, self.config = directory, model, directory / "plant.toml"
        self.write_config()

    def make_monitor_settings(self, **settings):
        readings = {"type": "file", "path": "readings.csv"} | settings.pop("readings", {})
        if readings["type"] != "file":
            del readings["path"]
        return {"name": "column", "model": self.model, "readings": {"poll": "50ms"} | readings} | settings

    def write_config(self, outputs=(), top=None, **monitor):
        """Write plant.toml. `top` adds or replaces top-level keys, and `monitor` the monitor's keys."""
        document = {"monitors": [self.make_monitor_settings(**monitor)], "outputs": list(outputs)}
        document |= top or {}
        self.config.write_text(
            "".join(f"{key} = {format_toml(value)}\n" for key, value in document.items()), "utf-8"
        )

    def append_csv(self, frame, name="readings.csv"):
        path = self.directory / name
        text = format_csv(frame, header=not path.exists())
        with path.open("a", encoding="utf-8") as file:
            file.write(text)

    def run_until_idle(self):
        Daemon(read_config(self.config), connect_source, connect_output, until_idle=True).run()

    @contextmanager
    def run_in_thread(self):
        settings = read_config(self.config)
        daemon = Daemon(settings, connect_source, connect_output)
        thread = Thread(target=daemon.run)
        with ExitStack() as stack:
            if settings.web:
                self.url = stack.enter_context(
                    serve_in_thread(create_app(daemon, settings.web), settings.web)
                )
            thread.start()
            try:
                pollers = daemon.pollers.values()
                wait_until(lambda: all(poller.first_attempt_done.is_set() for poller in pollers))
                yield daemon
            finally:
                daemon.stop()
                thread.join(TIMEOUT_SECONDS)

    @contextmanager
    def run_in_process(self, *flags, **options):
        command = [sys.executable, "-m", "softsense", "run", self.config, *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def open_reader(self):
        return StoreReader(self.directory / "state")

    def read_results(self, monitor="column"):
        try:
            with self.open_reader() as reader:
                frames = [
                    pd.DataFrame(block.columns, pd.to_datetime(block.time, utc=True))
                    for block in reader.iter_results(monitor)
                ]
        except InputError:  # the daemon has not created the store yet
            frames = []
        return pd.concat(frames) if frames else pd.DataFrame()

    def list_events(self, monitor="column", **field_values):
        with self.open_reader() as reader:
            events = reader.get_events(monitor).values()
        return [event for event in events if field_values.items() <= vars(event).items()]

    def wait_for_rows(self, row_count, monitor="column"):
        wait_until(lambda: len(self.read_results(monitor)) >= row_count)

    def assert_as_replayed(self, readings, labs=None, monitor="column", specs=None):
        """Assert that the stored results equal those of one offline `Monitor.run`."""
        stored = self.read_results(monitor)
        replayed = Monitor(load(self.model), specs=specs).run(readings, labs)
        assert stored.index.equals(replayed.index)
        for name, column in replayed.items():
            if column.dtype.kind == "f":
                np.testing.assert_allclose(stored[name], column, rtol=1e-7, err_msg=name)
            else:
                assert stored[name].fillna("").tolist() == column.fillna("").tolist(), name
