"""The training data of one target: runs of rows, and the lab results joined to them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from softsense.monitor.grid import Grid
from softsense.monitor.soft_sensors.input_transform import InputTransform
from softsense.monitor.soft_sensors.lab_results import CENSORING_BY_QUALIFIER
from softsense.monitor.soft_sensors.lab_schedule import LabSchedule
from softsense.monitor.soft_sensors.lag_buffer import LagBuffer
from softsense.records import LabResult, Rows
from softsense.utils.arrays import Bools, Floats, Ints, find_runs, sample_row_indices

SAMPLE_GROUP_SIZE = 5  # consecutive results that `sample_results` keeps together
MAX_EXACT_DELAY_STEPS = 256  # a result that arrives later is joined to the archive's bin means
CHUNK_CELLS = 60_000  # fit in the processor's cache


@dataclass(frozen=True)
class LabeledDataset:
    """Runs and results in order of time. Each result has readings, and is the final one for its sample."""

    grid: Grid
    schedule: LabSchedule
    runs: list[Rows]
    running_steps: Ints  # the steps that have readings, ascending
    labs: list[LabResult]
    # Columns that leak the target. `get_rows` returns them as constants, so that they get a scale of 0.
    backdated_columns: list[int] = field(default_factory=list)

    @cached_property
    def values(self) -> Floats:
        """The value of each result, for a numeric target."""
        return np.array([lab.value for lab in self.labs], float)

    @cached_property
    def steps(self) -> Ints:
        """The grid step of each sample."""
        return np.array([self.schedule.to_step(lab.time) for lab in self.labs], np.int64)

    @cached_property
    def interval_times(self) -> Floats:
        """The sample times in lab intervals."""
        return np.asarray(self.steps * self.schedule.intervals_per_step, float)

    @cached_property
    def censoring(self) -> Ints:
        """-1 or 1 where the true value is below or above the reported limit, and 0 elsewhere."""
        return np.array([CENSORING_BY_QUALIFIER[lab.qualifier] for lab in self.labs], np.int64)

    @cached_property
    def effective_times(self) -> Ints:
        """The timestamp from which each result affects predictions."""
        return np.array([self.schedule.get_effective_time(lab) for lab in self.labs], np.int64)

    @cached_property
    def latest_known_indices(self) -> Ints:
        """For each result, the index of the latest result that was available at its sample time, or -1."""
        order = np.argsort(self.effective_times, kind="stable")
        arrived_counts = np.searchsorted(self.effective_times[order], self.to_timestamps(self.steps), "right")
        return np.append(-1, np.maximum.accumulate(order))[arrived_counts]

    @cached_property
    def is_available(self) -> Bools:
        """The mask of results that had arrived when the rows ended. The others are left to the runtime.

        If fewer than half had arrived, the samples were analyzed after the run, and all count as available.
        """
        end_time = max(int(run.time[-1]) for run in self.runs) + self.schedule.period
        has_arrived = self.effective_times <= end_time
        return np.asarray(has_arrived | (2 * has_arrived.sum() < len(has_arrived)))

    def to_timestamps(self, steps: Ints) -> Ints:
        return self.schedule.origin + steps * self.schedule.period

    def slice_runs(self, start_time: int, end_time: int) -> list[Rows]:
        """Return the nonempty parts of the runs in the half-open range of time."""
        parts = [(run, slice(*np.searchsorted(run.time, [start_time, end_time]))) for run in self.runs]
        return [Rows(run.time[part], run.values[part]) for run, part in parts if part.stop > part.start]

    def truncate_at(self, end_time: int) -> LabeledDataset:
        """Keep the rows before the grid time `end_time`, and the results that were sampled in them."""
        end_step = self.schedule.to_step(end_time)
        return replace(
            self.select_results(self.steps < end_step),
            runs=self.slice_runs(int(self.runs[0].time[0]), end_time),
            running_steps=self.running_steps[: self.running_steps.searchsorted(end_step)],
        )

    def select_results(self, selection: Ints | Bools) -> LabeledDataset:
        return replace(self, labs=[self.labs[index] for index in np.arange(len(self.labs))[selection]])

    def sample_results(self, max_count: int) -> LabeledDataset:
        """Keep evenly spaced groups of consecutive results, which preserve the errors' autocorrelation."""
        if len(self.labs) <= max_count:
            return self
        starts = np.linspace(0, len(self.labs) - SAMPLE_GROUP_SIZE, max_count // SAMPLE_GROUP_SIZE)
        return self.select_results(np.unique(starts.astype(int)[:, None] + np.arange(SAMPLE_GROUP_SIZE)))

    def sample_steps(self, max_count: int) -> Ints:
        """Return at most `max_count` evenly spaced steps that have readings."""
        return self.running_steps[sample_row_indices(len(self.running_steps), max_count)]

    def get_rows(self, steps: Ints) -> Floats:
        """Return the readings at `steps`, which must all have them: steps × tags."""
        rows = np.empty((len(steps), len(self.grid.tags)))
        for run in self.runs:
            step_indices, row_indices = self._find_steps(run, steps)
            rows[step_indices] = run.values[row_indices]
        rows[:, self.backdated_columns] = 0
        return rows

    def compute_window_sums(self, transform: InputTransform, window_edges: Ints, steps: Ints) -> Floats:
        """Return what a `LagBuffer` would at the ascending `steps`: steps × windows × (inputs + 1)."""
        window_sums = np.zeros((len(steps), len(window_edges) - 1, transform.input_count + 1))
        for run in self.runs:
            step_indices, row_indices = self._find_steps(run, steps)
            if len(step_indices):
                window_sums[step_indices] = _compute_run_sums(
                    run.values, row_indices, transform, window_edges
                )
        return window_sums

    def build_lag_buffer(self, transform: InputTransform, window_edges: Ints) -> LagBuffer:
        """Return the buffer as of the last row, deep enough for the results that are still in the lab."""
        period = self.schedule.period
        delay_steps = min(2 * self.schedule.delay // period + 2, MAX_EXACT_DELAY_STEPS)
        retained_rows = int(window_edges[-1]) + delay_steps
        buffer = LagBuffer.create_empty(transform.input_count, retained_rows, period)
        end_time = int(self.to_timestamps(self.running_steps[-1])) + period
        tail = self.slice_runs(end_time - (retained_rows + MAX_EXACT_DELAY_STEPS) * period, end_time)[-1]
        for start, stop in find_runs(np.isfinite(tail.values[:, 0])).tolist():
            while start < stop:
                step = self.schedule.to_step(int(tail.time[start]))
                start += buffer.append(step, transform.transform(tail.values[start:stop]))
        return buffer.copy_without_archive()

    def _find_steps(self, run: Rows, steps: Ints) -> tuple[Ints, Ints]:
        """Return the indices of the `steps` that have readings in `run`, and their row indices there."""
        row_indices = steps - self.schedule.to_step(int(run.time[0]))
        in_range = np.flatnonzero((row_indices >= 0) & (row_indices < len(run.time)))
        step_indices = in_range[np.isfinite(run.values[row_indices[in_range], 0])]
        return step_indices, row_indices[step_indices]


def _compute_run_sums(
    values: Floats, row_indices: Ints, transform: InputTransform, window_edges: Ints
) -> Floats:
    """Return the window sums at `row_indices` of one run, reading only the rows that the windows cover."""
    lookback = int(window_edges[-1])
    new_row_counts = np.minimum(np.diff(row_indices, prepend=row_indices[0] - lookback), lookback)
    ends = np.cumsum(new_row_counts)
    covered_rows = np.arange(ends[-1]) + np.repeat(row_indices + 1 - ends, new_row_counts)
    # As in `LagBuffer`, the next row with readings backfills each gap.
    source_rows = np.maximum(covered_rows, 0)
    if (is_gap := np.isnan(values[source_rows, 0])).any():
        valid_rows = np.flatnonzero(np.isfinite(values[:, 0]))
        source_rows[is_gap] = valid_rows[valid_rows.searchsorted(source_rows[is_gap])]

    # Rows are summed between the boundaries of all windows and chunks, and projected only afterwards.
    edge_positions = ends[:, None] - window_edges
    chunk_starts = np.arange(0, len(covered_rows), max(CHUNK_CELLS // len(transform.tag_indices), 64))
    boundaries = np.union1d(edge_positions, chunk_starts)
    sums = np.zeros((len(boundaries), transform.input_count + 1))
    projection, unprojected = transform.projection, replace(transform, projection=None)
    for first, last in pairwise([*boundaries.searchsorted(chunk_starts), len(boundaries) - 1]):
        terms = unprojected.transform(values[source_rows[boundaries[first] : boundaries[last]]])
        partial_sums = np.add.reduceat(terms, boundaries[first:last] - boundaries[first])
        sums[first + 1 : last + 1, :-1] = partial_sums if projection is None else partial_sums @ projection
    sums[1:, -1] = np.add.reduceat(source_rows != covered_rows, boundaries[:-1], dtype=float)
    np.cumsum(sums, 0, out=sums)
    edge_indices = boundaries.searchsorted(edge_positions)
    return np.asarray(sums[edge_indices[:, :-1]] - sums[edge_indices[:, 1:]])
