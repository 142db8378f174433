"""Selects the lab results that training can use, and estimates the lab's schedule from them."""

from collections import Counter
from dataclasses import replace
from statistics import median_low

import numpy as np

from softsense.errors import InputError
from softsense.models.core.moments import is_constant
from softsense.monitor.grid import Grid
from softsense.monitor.soft_sensors.dataset import CHUNK_CELLS, LabeledDataset
from softsense.monitor.soft_sensors.lab_results import MIN_DISTINCT_CONFIRMATIONS
from softsense.monitor.soft_sensors.lab_schedule import LabSchedule
from softsense.records import LabResult, Rows
from softsense.utils.arrays import Bools, Floats, find_runs

MIN_RESULT_COUNT = 5
MAX_ABSOLUTE_VALUE = 1e100  # the square of a much larger value would overflow
OUTLIER_THRESHOLD = 8.0  # the distance beyond the interdecile range, in multiples of that range
MIN_BACKDATED_FRACTION = 0.8  # of a tag's absolute second differences, which must fall at sample times


class DatasetBuilder:
    """Filters one target's results into a `LabeledDataset`, and counts the excluded ones by cause."""

    def __init__(self, runs: list[Rows], labs: list[LabResult], grid: Grid) -> None:
        runs = sorted((run for run in runs if len(run.time)), key=lambda run: int(run.time[0]))
        timestamps = np.concatenate([run.time[np.isfinite(run.values[:, 0])] for run in runs])
        steps = np.sort((timestamps - grid.origin) // grid.period, kind="stable")
        running_steps = steps[np.diff(steps, prepend=steps[:1] - 1) > 0]  # runs may overlap
        schedule = LabSchedule(grid.period, grid.origin, interval=grid.period, delay=0, overdue_timeout=0)
        self.dataset = LabeledDataset(grid, schedule, runs, running_steps, _select_final_results(labs))
        superseded_count = sum(lab.value is not None for lab in labs) - len(self.dataset.labs)
        self.excluded_counts = +Counter({"repeated, corrected or withdrawn later": superseded_count})

    def filter_results(self, is_usable: Bools, cause: str) -> None:
        self.excluded_counts += {cause: int(np.count_nonzero(~is_usable))}
        self.dataset = self.dataset.select_results(is_usable)

    def drop_results_without_readings(self) -> None:
        running_steps, steps = self.dataset.running_steps, self.dataset.steps
        has_readings = running_steps.searchsorted(steps, "right") > running_steps.searchsorted(steps, "left")
        self.filter_results(has_readings, "sampled when readings were absent or left out")

    def build_dataset(self) -> LabeledDataset:
        """Return the dataset with the schedule and the backdated tags that the remaining results imply."""
        dataset = self.dataset
        return replace(
            dataset, schedule=_estimate_schedule(dataset), backdated_columns=_find_backdated_columns(dataset)
        )


def build_numeric_dataset(
    target: str, runs: list[Rows], labs: list[LabResult], grid: Grid
) -> tuple[LabeledDataset, dict[str, int]]:
    """Return the dataset of a numeric target, and the number of excluded results by cause."""
    builder = DatasetBuilder(runs, labs, grid)
    is_number = [
        isinstance(lab.value, int | float) and abs(lab.value) < MAX_ABSOLUTE_VALUE
        for lab in builder.dataset.labs
    ]
    builder.filter_results(np.array(is_number, bool), "not numbers")
    builder.drop_results_without_readings()
    if len(builder.dataset.labs) >= MIN_RESULT_COUNT:
        builder.filter_results(~_find_extreme_values(builder.dataset.values), "far from all others")
    values = builder.dataset.values
    if len(values) < MIN_RESULT_COUNT:
        causes = "".join(f", and {total} {cause}" for cause, total in builder.excluded_counts.items())
        raise InputError(
            f"{target} has {len(values)} usable lab results{causes}; a soft sensor needs {MIN_RESULT_COUNT}. "
            "Give more numeric results that were sampled within the history; check the time zone; "
            "or pick other targets with --target."
        )
    if is_constant(values.mean(keepdims=True), values.std(keepdims=True)):
        raise InputError(
            f"Every result for {target} is {values[0]:g}. Give a history in which it varies, "
            "or pick the targets with --target."
        )
    return builder.build_dataset(), dict(builder.excluded_counts)


def _select_final_results(labs: list[LabResult]) -> list[LabResult]:
    """Return each sample's final result, as of its first arrival. Withdrawn samples have none."""
    final_results: dict[int, LabResult] = {}
    for lab in sorted(labs, key=lambda lab: lab.time if lab.available is None else lab.available):
        previous = final_results.get(lab.time)
        if previous is None or (previous.value, previous.qualifier) != (lab.value, lab.qualifier):
            final_results[lab.time] = lab
    return [lab for _, lab in sorted(final_results.items()) if lab.value is not None]


def _find_extreme_values(values: Floats) -> Bools:
    """Mark sentinels such as 9999 and misplaced decimal points. A run of distinct extreme values is real."""
    low, high = np.quantile(values, [0.1, 0.9], method="nearest")
    if low == high:
        low, high = np.quantile(np.unique(values), [0.1, 0.9], method="nearest")
    is_extreme: Bools = np.abs(values - values.clip(low, high)) > OUTLIER_THRESHOLD * (high - low)
    for start, end in find_runs(is_extreme):
        is_extreme[start:end] = len(set(values[start:end])) < MIN_DISTINCT_CONFIRMATIONS
    return is_extreme


def _find_backdated_columns(dataset: LabeledDataset) -> list[int]:
    """Return the tags whose value or slope changes almost only at the target's sample times.

    Such a tag is another result of the same samples. A historian stores it under the sample time, hours
    before it was available, so it would leak the target.
    """
    grid = dataset.grid
    sample_times = np.unique([grid.ceil(lab.time) for lab in dataset.labs])
    if 4 * len(sample_times) > len(dataset.running_steps) + 3:  # so frequent that every tag would match
        return []
    adjacent_times = np.union1d(sample_times - grid.period, sample_times)
    total_change, change_at_samples, change_counts = np.zeros((3, len(grid.tags)))
    chunk_rows = max(CHUNK_CELLS // len(grid.tags), 64)
    for run in dataset.runs:
        center_times = run.time[1:-1]
        is_at_sample = (
            adjacent_times.take(adjacent_times.searchsorted(center_times), mode="clip") == center_times
        )
        for start in range(0, len(center_times), chunk_rows):
            second_differences = np.diff(run.values[start : start + chunk_rows + 2], 2, axis=0)
            changes = np.fmax(np.abs(second_differences), 0)  # 0 next to a gap
            sample_changes = changes[is_at_sample[start : start + chunk_rows]]
            total_change += changes.sum(0)
            change_at_samples += sample_changes.sum(0)
            change_counts += (sample_changes > 0).sum(0)
    is_frequent = change_counts >= max(2 * MIN_RESULT_COUNT, len(sample_times) / 5)
    is_digital = np.isin(grid.tags, list(grid.levels))  # a product grade is often changed, then sampled
    is_synchronous = change_at_samples >= MIN_BACKDATED_FRACTION * total_change
    return np.flatnonzero(is_frequent & ~is_digital & is_synchronous).tolist()


def _estimate_schedule(dataset: LabeledDataset) -> LabSchedule:
    period, origin = dataset.schedule.period, dataset.schedule.origin
    interval = median_low(np.diff(np.unique(dataset.steps)).tolist() or [1]) * period
    delay = max(median_low((lab.available or lab.time) - lab.time for lab in dataset.labs), 0)
    # Gaps count only running time. Their upper quantile covers a lab that closes at weekends.
    arrival_steps = np.sort((dataset.effective_times - origin) // period)
    gap_steps = np.diff(dataset.running_steps.searchsorted(arrival_steps))
    long_gap = int(np.quantile(gap_steps, 0.98, method="higher")) * period
    overdue_timeout = max(4 * interval, 2 * long_gap, 30 * period) + delay
    return LabSchedule(period, origin, interval, delay, overdue_timeout)
