"""A simulated distillation column whose purity follows its tags with dead time, for soft-sensor tests."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.signal import lfilter
from support.plants import simulate_ar1

from softsense.monitor.grid import Grid
from softsense.monitor.options import RegressionOptions
from softsense.monitor.soft_sensors.regression.fit.trainer import train_regression_model
from softsense.monitor.soft_sensors.regression.predictor import OnlineRegressor
from softsense.records import LabResult, Rows
from softsense.utils.durations import MINUTE

START_TIME = 29_000_000 * MINUTE
SPLIT_ROW = 3000


@dataclass(frozen=True)
class ColumnPlant:
    """One-minute rows and their lab results. A range of rows starts at `split_row` by default."""

    values: np.ndarray  # rows × tags
    truth: np.ndarray  # the purity on every row
    interval_rows: int = 20  # between lab samples
    delay_rows: int = 10  # from sample to result
    split_row: int = SPLIT_ROW  # the first row after training

    def to_timestamp(self, row):
        return START_TIME + row * MINUTE

    def get_rows(self, start=None, end=None):
        start = self.split_row if start is None else start
        return Rows(self.to_timestamp(np.arange(len(self.truth)))[start:end], self.values[start:end])

    def create_lab_result(self, row, **changed_fields):
        return replace(
            LabResult(
                "purity", self.to_timestamp(row), self.to_timestamp(row + self.delay_rows), self.truth[row]
            ),
            **changed_fields,
        )

    def list_lab_results(self, start=None, end=None):
        sample_rows = np.arange(0, len(self.truth), self.interval_rows)
        start = self.split_row if start is None else start
        return [
            self.create_lab_result(row)
            for row in sample_rows[(sample_rows >= start) & (sample_rows < (end or np.inf))].tolist()
        ]

    def build_grid(self, **grid_options):
        return Grid(MINUTE, 0, [f"TI-{k}" for k in range(self.values.shape[1])], **grid_options)

    def train_model(self, labs=None, runs=None, grid=None, **options):
        labs = self.list_lab_results(0, self.split_row) if labs is None else labs
        covariance = np.atleast_2d(np.cov(self.values[: self.split_row].T))
        runs = runs or [self.get_rows(0, self.split_row)]
        return train_regression_model(
            "purity", runs, labs, grid or self.build_grid(), covariance, RegressionOptions(**options)
        )

    def run_regressor(self, model, labs=None, **options):
        return OnlineRegressor(model, **options).step(
            self.get_rows(), None, self.list_lab_results() if labs is None else labs
        )

    def compute_rmse(self, prediction, start=0):
        return np.sqrt(np.mean((prediction.value - self.truth[self.split_row :])[start:] ** 2))


def simulate_column(row_count=6000, seed=0, tag_count=8, curvature=0.0, **schedule):
    """Tag 0 has a dead time of 15 rows and a gain of 1. Tag 1 has a first-order lag and a gain of -0.6.

    `curvature` is the gain of their product, and the noise has a standard deviation of 0.05.
    """
    rng = np.random.default_rng(seed)
    factors = simulate_ar1(rng, row_count, 3, 0.97)
    values = np.c_[factors[:, :2], factors[:, 2:] + 0.3 * rng.normal(size=(row_count, tag_count - 2))]
    delayed, filtered = np.roll(factors[:, 0], 15), lfilter([0.2], [1, -0.8], factors[:, 1])
    truth = 95 + delayed - 0.6 * filtered + curvature * delayed * filtered + 0.05 * rng.normal(size=row_count)
    return ColumnPlant(80 + values, truth, **schedule)


def list_event_changes(prediction):
    """Return the first word of each event's alarm key, with its change."""
    return [(event.alarm_key.split()[0], event.change) for event in prediction.condition_events]
