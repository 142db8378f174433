"""The demo's directory: a plant's config and data files, to which simulated rows are appended."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from softsense.daemon.store.writer import is_store_locked
from softsense.demo.column import TAGS, TARGET, simulate_column
from softsense.errors import InputError
from softsense.utils.atomic_write import write_atomically

ROWS_PER_HOUR, ROWS_PER_DAY = 60, 1440
HISTORY_ROWS, PLAYBACK_ROWS, REAL_TIME_ROWS = 14 * ROWS_PER_DAY, 2 * ROWS_PER_DAY, 7 * ROWS_PER_DAY
# TI-104 has a positive bias.
SENSOR_FAULT_ROWS = slice(HISTORY_ROWS + 14 * ROWS_PER_HOUR, HISTORY_ROWS + 19 * ROWS_PER_HOUR)
# The upset is still in progress when the playback reaches the present.
UPSET_ROWS = slice(HISTORY_ROWS + PLAYBACK_ROWS - 90, HISTORY_ROWS + PLAYBACK_ROWS + 30)
LAB_INTERVAL_ROWS, LAB_DELAY_ROWS = 2 * ROWS_PER_HOUR, 75
_TIMESTAMP_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
_CONFIG_MARKER = "# Written by `softsense demo`"
_CONFIG_TEMPLATE = f"""{_CONFIG_MARKER}, which replaces it on its next run. Copy it for your own plant.
store = "state"  # a directory; paths are relative to this file

[web]
listen = "127.0.0.1:{{port}}"

[[monitors]]
name = "column"
model = "column.model"
readings = {{{{ type = "file", path = "live.csv", poll = "0.2s" }}}}  # this short only for the demo
labs = {{{{ type = "file", path = "live-labs.csv", poll = "0.2s" }}}}
specs = {{{{ "{TARGET}" = [0, 2.0] }}}}
"""


class DemoPlant:
    """The history ends two days ago. The live files start there, and are empty until `publish_rows`."""

    def __init__(self, directory: Path, port: int) -> None:
        self.directory, self.config_path = directory, directory / "plant.toml"
        self.published_row_count = HISTORY_ROWS
        self._prepare_directory()
        self.write_config(port)  # first, since it marks the directory as the demo's
        row_count = HISTORY_ROWS + PLAYBACK_ROWS + REAL_TIME_ROWS
        start = pd.Timestamp.now("UTC").floor("min") - pd.Timedelta(minutes=HISTORY_ROWS + PLAYBACK_ROWS - 1)
        self.timestamps = pd.date_range(start, periods=row_count, freq="min", name="time")
        readings, true_quality = simulate_column(row_count, UPSET_ROWS)
        readings.loc[SENSOR_FAULT_ROWS.start : SENSOR_FAULT_ROWS.stop, "TI-104"] += 2.5
        self._readings = readings.set_axis(self.timestamps)
        sample_rows = np.arange(0, row_count - LAB_DELAY_ROWS, LAB_INTERVAL_ROWS)
        results = true_quality[sample_rows] + 0.02 * np.random.default_rng(1).normal(size=len(sample_rows))
        self._labs = pd.DataFrame(
            {"available": self.timestamps[sample_rows + LAB_DELAY_ROWS], TARGET: results.round(3)},
            self.timestamps[sample_rows],
        )

        descriptions, units = zip(*TAGS.values(), strict=True)
        header = "".join(
            ",".join(cells) + "\n" for cells in (["time", *TAGS], ["", *descriptions], ["", *units])
        )
        for name in "history.csv", "live.csv":
            (directory / name).write_text(header, "utf-8")
        for name in "history-labs.csv", "live-labs.csv":
            (directory / name).write_text(f"time,available,{TARGET}\n", "utf-8")
        self._append_rows("history", 0, HISTORY_ROWS)

    def write_config(self, port: int) -> None:
        with write_atomically(self.config_path) as file:
            file.write(_CONFIG_TEMPLATE.format(port=port).encode())

    def publish_rows(self, max_row_count: int) -> None:
        """Append at most `max_row_count` rows to the live files, and none with a future timestamp."""
        past_row_count = int(self.timestamps.searchsorted(pd.Timestamp.now("UTC"), "right"))
        end = min(self.published_row_count + max_row_count, past_row_count)
        if end > self.published_row_count:
            self._append_rows("live", self.published_row_count, end)
            self.published_row_count = end

    def _append_rows(self, prefix: str, start: int, end: int) -> None:
        available_labs = self._labs[
            self._labs["available"].between(self.timestamps[start], self.timestamps[end - 1])
        ]
        for table, suffix in (available_labs, "-labs.csv"), (self._readings[start:end], ".csv"):
            path = self.directory / f"{prefix}{suffix}"
            table.to_csv(path, mode="a", header=False, date_format=_TIMESTAMP_FORMAT, lineterminator="\n")

    def _prepare_directory(self) -> None:
        """Create the directory, or delete an earlier demo's store. Reject a directory with other contents."""
        marker = _CONFIG_MARKER.encode()
        is_demo_directory = self.config_path.is_file() and self.config_path.read_bytes().startswith(marker)
        if self.directory.exists() and any(self.directory.iterdir()) and not is_demo_directory:
            raise InputError(f"{self.directory} holds other files. Give the demo a new or empty directory.")
        if (self.directory / "state").is_dir() and is_store_locked(self.directory / "state"):
            raise InputError(
                f"A daemon is still running in {self.directory}. Stop it, or give the demo another directory."
            )
        self.directory.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(self.directory / "state", ignore_errors=True)
