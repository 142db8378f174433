"""Accuracy of a soft sensor: lab results compared with the predictions for their sample times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from softsense.analysis.trends import Columns, Json, find_lab_rows, format_timestamps, is_lab_of_class
from softsense.columns import TargetColumns
from softsense.monitor.soft_sensors.performance import find_lab_outliers
from softsense.records import LabResult
from softsense.utils.arrays import Bools, Floats, Ints

METRIC_NAMES = "results", "rmse", "bias", "coverage", "wrong"
MIN_RESULTS_PER_GROUP = 10
MAX_GROUP_COUNT = 60


@dataclass(frozen=True)
class PredictionErrors:
    """The errors of one target, with one element for each lab result.

    For a numeric target, `error` is the prediction minus the result. For a class, it is 1 if the predicted
    class was wrong and 0 otherwise, and `is_covered` is None. It is NaN where there was no prediction.
    """

    timestamps: Ints  # sample times
    error: Floats
    is_covered: Bools | None  # the result lies inside the prediction interval
    is_outlier: Bools  # excluded from every metric

    @staticmethod
    def from_results(
        target: str, labs: Sequence[LabResult], timestamps: Ints, columns: Columns, period: int
    ) -> PredictionErrors:
        """Compare each of `labs` with the result row within half a `period` of its sample time."""
        column_names = TargetColumns(target)
        is_classification = column_names.predicted_class in columns
        if not is_classification:  # a censored result, such as "<0.05", has no measurable error
            labs = [lab for lab in labs if not (lab.qualifier or isinstance(lab.value, str))]
        sample_times = np.array([lab.time for lab in labs], np.int64)
        all_false = np.zeros(len(labs), bool)
        if not (is_classification or column_names.prediction in columns):
            return PredictionErrors(sample_times, np.full(len(labs), np.nan), all_false, all_false)
        row_indices = find_lab_rows(timestamps, labs, period)
        has_row = np.abs(timestamps[row_indices] - sample_times) <= period // 2
        if is_classification:
            is_wrong = [
                not is_lab_of_class(lab, label) if isinstance(label, str) else np.nan
                for lab, label in zip(labs, columns[column_names.predicted_class][row_indices], strict=True)
            ]
            return PredictionErrors(sample_times, np.where(has_row, is_wrong, np.nan), None, all_false)
        measured = np.array([lab.value for lab in labs], float)
        low, high = columns[column_names.low][row_indices], columns[column_names.high][row_indices]
        error = np.where(has_row, columns[column_names.prediction][row_indices] - measured, np.nan)
        is_covered = (low <= measured) & (measured <= high)
        return PredictionErrors(sample_times, error, is_covered, find_lab_outliers(error, measured))

    def __getitem__(self, key: Bools | Ints) -> PredictionErrors:
        is_covered = None if self.is_covered is None else self.is_covered[key]
        return PredictionErrors(self.timestamps[key], self.error[key], is_covered, self.is_outlier[key])

    @property
    def outlier_count(self) -> int:
        return int(self.is_outlier.sum())

    @property
    def has_prediction(self) -> Bools:
        return np.isfinite(self.error)

    def align_with(self, other: PredictionErrors) -> PredictionErrors:
        """Keep the results that `other` has an error for too. An outlier must be one for both."""
        is_shared = self.has_prediction & np.isin(self.timestamps, other.timestamps[other.has_prediction])
        is_outlier = self.is_outlier & np.isin(self.timestamps, other.timestamps[other.is_outlier])
        return replace(self, is_outlier=is_outlier)[is_shared]

    def compute_metrics(self) -> Json:
        """Return the value of each of METRIC_NAMES, or None for a metric that does not apply."""
        inliers = self[self.has_prediction & ~self.is_outlier]
        metrics = dict.fromkeys(METRIC_NAMES) | {"results": len(inliers.timestamps)}
        if not len(inliers.timestamps):
            return metrics
        if inliers.is_covered is None:
            return metrics | {"wrong": float(inliers.error.mean())}
        return metrics | {
            "rmse": float(np.sqrt(np.mean(inliers.error**2))),
            "bias": float(inliers.error.mean()),
            "coverage": float(inliers.is_covered.mean()),
        }

    def compute_metrics_over_time(self) -> Json:
        """Return the metrics of each group of consecutive results, at the sample time of its last result."""
        indices = np.flatnonzero(self.has_prediction & ~self.is_outlier)
        group_count = min(max(len(indices) // MIN_RESULTS_PER_GROUP, 1), MAX_GROUP_COUNT)
        groups = [group for group in np.array_split(indices, group_count) if len(group)]
        group_metrics = [self[group].compute_metrics() for group in groups]
        return {"time": format_timestamps([self.timestamps[group[-1]] for group in groups])} | {
            name: [metrics[name] for metrics in group_metrics] for name in METRIC_NAMES
        }
