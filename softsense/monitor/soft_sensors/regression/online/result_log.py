"""A replayable log of lab results, which may be late, out of order, repeated, corrected or withdrawn."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np

from softsense.monitor.soft_sensors.lab_results import (
    CENSORING_BY_QUALIFIER,
    Agreement,
    KnownResults,
    LabResultOutcome,
    ResultContent,
)
from softsense.monitor.soft_sensors.regression.online.conformal import ConformalInterval
from softsense.monitor.soft_sensors.regression.online.disturbances import (
    INFINITE_AGE,
    STATE_COUNT,
    compute_state_decay,
)
from softsense.monitor.soft_sensors.regression.online.ensemble import (
    DISTANT_Z_SCORE,
    GROSS_Z_SCORE,
    MIN_GROSS_ERROR,
    Ensemble,
    RegressionExample,
)
from softsense.monitor.soft_sensors.regression.parameters import RegressionParameters
from softsense.records import LabResult
from softsense.utils.arrays import Floats

CHECKPOINT_INTERVAL = 32  # results; at least this many of the latest can be undone exactly
MAX_SNAPSHOTS = 32

_get_sample_time, _get_effective_time = attrgetter("sample_time"), attrgetter("effective_time")


@dataclass(frozen=True)
class WeightSnapshot:
    """The coefficients in use from `effective_time` on. They reproduce the prediction for a late result."""

    effective_time: int
    last_sample_time: float | None  # of the latest learned result, in lab intervals
    coefficients: Floats  # from `Ensemble.compute_coefficients`

    def compute_ages(self, interval_times: Floats) -> Floats:
        """Return the lab intervals since `last_sample_time`, or 0 for earlier times."""
        if self.last_sample_time is None:
            return np.full(len(interval_times), INFINITE_AGE)
        return np.maximum(interval_times - self.last_sample_time, 0.0)

    def predict_bias(self, parameters: RegressionParameters, interval_times: Floats) -> tuple[Floats, Floats]:
        """Return the standardized bias at `interval_times`, and `parameters.compute_error_stds` there."""
        ages = self.compute_ages(interval_times)
        state_decay = compute_state_decay(ages)
        bias = np.vecdot(state_decay, self.coefficients[:STATE_COUNT])
        return bias, parameters.compute_error_stds(ages, state_decay)


@dataclass(frozen=True)
class LabResultEntry:
    """One result, with the standardized prediction that was made at its sample time."""

    sample_time: int
    example: RegressionExample
    predicted: float  # without this result, or any other that was still in the lab
    error_stds: tuple[float, float]  # of `predicted`; see `RegressionParameters.compute_error_stds`
    adapt: bool  # False: the result only measures the accuracy

    def classify_error(self, parameters: RegressionParameters) -> Agreement:
        """Compare the error with thresholds from validation, which a run of gross errors cannot widen."""
        value, zero = self.example.value, parameters.standardize(0.0)
        is_clipped = parameters.is_nonnegative and value >= zero
        error = value - (max(self.predicted, zero) if is_clipped else self.predicted)
        error_std = max(parameters.validation_rmse, self.error_stds[1])
        if self.example.censoring * error < 0 or abs(error) <= DISTANT_Z_SCORE * error_std:
            return "close"
        return "gross" if abs(error) > max(GROSS_Z_SCORE * error_std, MIN_GROSS_ERROR) else "distant"


@dataclass(frozen=True)
class OnlineState:
    """Everything that lab results change. It is immutable, so any earlier state can serve as a checkpoint."""

    ensemble: Ensemble
    interval: ConformalInterval

    def update(self, parameters: RegressionParameters, entry: LabResultEntry) -> OnlineState:
        example, adapt = entry.example, entry.adapt
        error = example.value - entry.predicted
        ensemble = self.ensemble.update(parameters.priors, example) if adapt else self.ensemble
        is_outlier = (
            bool(ensemble.quarantined_results) if adapt else entry.classify_error(parameters) == "gross"
        )
        if is_outlier or example.censoring * error < 0:
            # Outliers have their own alarm, and a correctly predicted censored result has no error.
            return OnlineState(ensemble, self.interval)
        weight = 1 / parameters.schedule.concurrent_samples
        interval = self.interval.update(error, *entry.error_stds, parameters.validation_rmse, weight)
        return OnlineState(
            ensemble, interval if adapt else replace(self.interval, mse_ratio=interval.mse_ratio)
        )


@dataclass
class LabResultLog(KnownResults):
    """The latest results in order of sample time. Any change but an append replays them from `checkpoint`."""

    current: OnlineState  # after `entries`
    checkpoint: OnlineState  # before `entries`
    next_checkpoint: OnlineState | None = None  # after the first CHECKPOINT_INTERVAL entries
    entries: list[LabResultEntry] = field(default_factory=list)
    snapshots: list[WeightSnapshot] = field(default_factory=list)  # in order of effective time
    has_negative_result: bool = False  # a negative result has been learned

    @staticmethod
    def create_initial(state: OnlineState, contents: dict[int, tuple[float, int]]) -> LabResultLog:
        snapshot = _create_snapshot(np.iinfo(np.int64).min, state.ensemble)
        return LabResultLog(state, state, contents=dict(contents), snapshots=[snapshot])

    def record_result(
        self, parameters: RegressionParameters, lab: LabResult, features: Floats | None, now: int, adapt: bool
    ) -> tuple[LabResultOutcome, LabResultEntry | None]:
        """Add, correct or withdraw a result. `features` is None if its sample time has no readings."""
        index = bisect_left(self.entries, lab.time, key=_get_sample_time)
        is_logged = index < len(self.entries) and self.entries[index].sample_time == lab.time
        content, is_revision = get_content(lab), lab.time in self.contents
        self.record_content(lab.time, content)
        if content is not None and is_logged:
            previous, value = self.entries[index], parameters.standardize(content[0])
            example = replace(previous.example, value=value, censoring=content[1])
            self.entries[index] = replace(previous, example=example)
        elif content is not None and features is not None:
            self.entries.insert(index, self._create_entry(parameters, lab.time, content, features, adapt))
        elif is_logged:
            del self.entries[index]
        else:
            return "ignored", None
        entry = None if content is None else self.entries[index]
        is_appended = not is_logged and index == len(self.entries) - 1
        self._apply_entries(parameters, index if is_appended else 0)
        ensemble = self.current.ensemble
        if adapt:
            earlier = self.snapshots[: bisect_left(self.snapshots, now, key=_get_effective_time)]
            self.snapshots = [*earlier[1 - MAX_SNAPSHOTS :], _create_snapshot(now, ensemble)]
        if content is None:
            return "withdrawn", None
        quarantined_times = [result.interval_time for result in ensemble.quarantined_results]
        if parameters.to_interval_time(lab.time) in quarantined_times:
            return "held", entry
        self.has_negative_result |= adapt and content[0] < 0
        return "corrected" if is_revision else "taken", entry

    def _create_entry(
        self,
        parameters: RegressionParameters,
        sample_time: int,
        content: tuple[float, int],
        features: Floats,
        adapt: bool,
    ) -> LabResultEntry:
        (value, censoring), interval_time = content, parameters.to_interval_time(sample_time)
        example = RegressionExample(interval_time, parameters.standardize(value), censoring, features)
        snapshot = self.snapshots[
            max(bisect_right(self.snapshots, sample_time, key=_get_effective_time) - 1, 0)
        ]
        bias, error_stds = snapshot.predict_bias(parameters, np.array([interval_time]))
        predicted = bias.item() + float(features.dot(snapshot.coefficients[STATE_COUNT:]))
        return LabResultEntry(
            sample_time, example, predicted, (error_stds.item(0), error_stds.item(1)), adapt
        )

    def _apply_entries(self, parameters: RegressionParameters, start_index: int) -> None:
        """Update `current`, which must be valid for the entries before `start_index`, and trim the log."""
        if not start_index:
            self.current, self.next_checkpoint = self.checkpoint, None
        for index in range(start_index, len(self.entries)):
            self.current = self.current.update(parameters, self.entries[index])
            if index == CHECKPOINT_INTERVAL - 1:
                self.next_checkpoint = self.current
        if len(self.entries) >= 2 * CHECKPOINT_INTERVAL and self.next_checkpoint is not None:
            self.checkpoint, self.next_checkpoint = self.next_checkpoint, self.current
            self.entries = self.entries[CHECKPOINT_INTERVAL:]


def get_content(lab: LabResult) -> ResultContent:
    """Return the value and censoring of a numeric result, or None for a withdrawal."""
    return None if lab.value is None else (float(lab.value), CENSORING_BY_QUALIFIER[lab.qualifier])


def _create_snapshot(effective_time: int, ensemble: Ensemble) -> WeightSnapshot:
    return WeightSnapshot(effective_time, ensemble.last_sample_time, ensemble.compute_coefficients())
