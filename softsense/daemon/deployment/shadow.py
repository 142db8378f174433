"""Runs a model that is not live over the rows and lab results that the live model has stored."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from softsense.config.plant import MonitorSettings
from softsense.daemon.store.reader import StoreReader
from softsense.daemon.store.records import StandbyModel
from softsense.monitor.engine import Monitor
from softsense.monitor.grid import Grid
from softsense.monitor.grid.regrid import describe_grid_mismatch, regrid_rows
from softsense.records import Results, Rows

MAX_CELLS_PER_STRIDE = 500_000  # bounds the time for which the live monitors wait


class ShadowEngine:
    def __init__(self, reader: StoreReader, settings: MonitorSettings, standby: StandbyModel) -> None:
        self.model, self.time = reader.load_model(standby.model), standby.time
        self.engine = Monitor(self.model, adapt=settings.adapt, specs=settings.specs, state=standby.state)
        self.skip_reason = ""  # why the last block could not be mapped to this model's grid
        self.stride = max(MAX_CELLS_PER_STRIDE // len(self.model.grid.tags), 500) * self.model.grid.period
        self._reader, self._monitor = reader, settings.name

    def run_stride(self) -> Iterator[Results]:
        """Advance by about `stride`. Each lab result applies from the row at which the live engine got it."""

        @cache
        def get_grid(version: str) -> Grid:
            return self._reader.load_model(version).grid

        target_grid, remaining_duration = self.model.grid, self.stride
        for version, rows in self._reader.iter_inputs(self._monitor, self.time + 1):
            labs = self._reader.list_effective_lab_results(self._monitor, self.time + 1, int(rows.time[-1]))
            self.time = int(rows.time[-1])
            self.skip_reason = describe_grid_mismatch(get_grid(version), target_grid)
            if not self.skip_reason:
                for segment in split_at_gaps(
                    regrid_rows(rows, get_grid(version), target_grid), target_grid.period
                ):
                    yield self.engine.step(segment, labs)
                    labs = []
            if (remaining_duration := remaining_duration - len(rows.time) * target_grid.period) <= 0:
                return

    def run_to_end(self) -> None:
        """Advance to the last stored row, skipping the rows that are more than one stride before it."""
        end = self._reader.get_end_offset(self._monitor).time
        self.time = max(self.time, end - self.stride)
        while self.time < end:
            for _ in self.run_stride():
                pass


def split_at_gaps(rows: Rows, period: int) -> Iterator[Rows]:
    """Split `rows` into runs of consecutive steps, since a stored block may span a gap."""
    split_indices = np.flatnonzero(np.diff(rows.time) != period) + 1
    return map(Rows, np.split(rows.time, split_indices), np.split(rows.values, split_indices), strict=True)
