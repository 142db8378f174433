"""The `Detector` protocol, and the records that it exchanges with the pipeline and the alarm rules."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Literal, Protocol

import numpy as np

from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.grid.tag_formatter import TagFormatter
from softsense.monitor.sensor_validation.checks import Outliers
from softsense.utils.arrays import Bools, Floats, Ints
from softsense.utils.serialization import Tagged

STATUS_NAMES = np.array(["normal", "abnormal", "unknown", "off"], object)
NORMAL, ABNORMAL, UNKNOWN, NOT_RUNNING = range(4)
NO_TAG = -1  # instead of a tag index
MOVED_TAG_ANOMALY_SCORE = 2.0  # a constant or copied tag has no variance by which to scale its change

type Symptom = Literal["deviation", "high_bias", "low_bias", "dynamics", "joint_excursion"]


class DetectorModel(Tagged):
    """The trained parameters of a detector for one operating mode, as stored in a model file."""


class DetectorState(Tagged, ABC):
    """The mutable state of a detector for one operating mode, as stored in a snapshot."""

    @property
    @abstractmethod
    def has_accepted_baseline(self) -> bool:
        """Whether `Detector.accept_baseline` has replaced the trained baseline."""

    @abstractmethod
    def reset_alarms(self) -> None:
        """Mark the detector's own alarms inactive, so that a condition that still holds raises a new one."""


@dataclass(frozen=True)
class DetectorContext:
    """What a detector needs besides its model and its state."""

    mode_name: str
    period: int  # nanoseconds
    adapt: bool
    formatter: TagFormatter


@dataclass(slots=True)
class DetectionResult:
    """The outcome of stages 2 to 4 for consecutive rows. Rows that were not scored hold NaN."""

    # Shape (row_count,).
    status: Ints  # an index into STATUS_NAMES
    anomaly_score: Floats  # the largest ratio of a statistic to its limit; above 1 is abnormal
    top_contributor: Ints  # a tag index, or NO_TAG
    t2: Floats
    t2_limit: Floats
    spe: Floats
    spe_limit: Floats
    # Shape (row_count, monitored_tag_count).
    expected: Floats  # the conditional mean of each tag, given the others
    deviations: Floats  # from `expected`, in standard deviations; the square is the tag's contribution
    reconciled_values: Floats  # the readings, with missing and faulty ones reconstructed
    reconstruction_std: Floats | None  # 0 for a measured value; None if every value is measured

    @staticmethod
    def create_unscored(status: Ints, tag_count: int) -> DetectionResult:
        row_count = len(status)
        anomaly_score, t2, t2_limit, spe, spe_limit = np.full((5, row_count), np.nan)
        nan_values = np.full((row_count, tag_count), np.nan)
        return DetectionResult(
            status, anomaly_score, np.full(row_count, NO_TAG), t2, t2_limit, spe, spe_limit,
            nan_values, np.zeros((row_count, tag_count)), nan_values, None,
        )  # fmt: skip

    @staticmethod
    def join_blocks(blocks: list[DetectionResult]) -> DetectionResult:
        if len(blocks) == 1:
            return blocks[0]
        reconstruction_std = None
        if any(block.reconstruction_std is not None for block in blocks):
            reconstruction_std = np.concatenate([block._get_dense_std() for block in blocks])
        names = (field.name for field in fields(DetectionResult) if field.name != "reconstruction_std")
        arrays = {name: np.concatenate([getattr(block, name) for block in blocks]) for name in names}
        return DetectionResult(**arrays, reconstruction_std=reconstruction_std)

    def flag_outliers(self, outliers: Outliers, rows: slice) -> None:
        """Make rows with a spike or a range violation abnormal, although the detector saw those as missing.

        `rows` selects the rows of `outliers` that this result covers.
        """
        limit_ratios = outliers.limit_ratios[rows]
        is_dominant = limit_ratios > np.maximum(self.anomaly_score, 1)
        self.status = np.where(is_dominant, ABNORMAL, self.status)
        self.anomaly_score = np.where(is_dominant, limit_ratios, self.anomaly_score)
        self.top_contributor = np.where(is_dominant, outliers.tag_indices[rows], self.top_contributor)
        self.reconciled_values = np.where(outliers.is_common_mode[rows, None], np.nan, self.reconciled_values)

    def flag_moved_tags(self, deviating_tag_indices: Ints) -> None:
        """Make abnormal each normal row for which `deviating_tag_indices` is not NO_TAG."""
        is_flagged = (deviating_tag_indices >= 0) & (self.status == NORMAL)
        self.status = np.where(is_flagged, ABNORMAL, self.status)
        self.anomaly_score = np.where(is_flagged, MOVED_TAG_ANOMALY_SCORE, self.anomaly_score)
        self.top_contributor = np.where(is_flagged, deviating_tag_indices, self.top_contributor)

    def _get_dense_std(self) -> Floats:
        return np.zeros(self.expected.shape) if self.reconstruction_std is None else self.reconstruction_std


@dataclass(slots=True)
class FaultIsolation:
    """How much of each row's anomaly its top contributor explains."""

    remaining_score: Floats  # the anomaly score with the top contributor reconstructed
    is_single_sensor_fault: Bools  # the top contributor disagrees with tags that still agree with each other
    smoothed_deviations: Floats  # a moving average of the deviations, (row_count, monitored_tag_count)


@dataclass(slots=True)
class DetectorOutput(DetectionResult):
    """The result of `Detector.score`, with the additional inputs of the deviation alarm rule."""

    isolation: FaultIsolation | None  # None: every row is within limits
    # The fraction of each tag's conditional precision that the missing tags leave, 0 for a missing tag
    # itself. None: no tag is missing.
    precision_fractions: Floats | None

    def record_explanation(self, row: int, explanation: FaultExplanation) -> None:
        """Store the figures that an alarm quotes in the row that raised it, so that the two agree."""
        self.expected[row], self.deviations[row] = explanation.expected, explanation.deviations


@dataclass(frozen=True)
class FaultExplanation:
    """The tags that account for one abnormal row. The arrays have the shape (monitored_tag_count,)."""

    tag_indices: list[int]  # the faulty tags, most important first
    symptom: Symptom  # of the first; any but "deviation" means that this row's reading is near `expected`
    values: Floats
    expected: Floats  # with all faulty tags reconstructed together
    deviations: Floats  # from `expected`, in standard deviations
    confounded_tag_index: int | None  # a tag whose fault would be indistinguishable from one of the first


@dataclass(frozen=True)
class DriftReport:
    """How far adaptation has moved the baseline from the trained or accepted one."""

    # The RMS distance of each monitored tag, in standard deviations: about 1 without drift, and 0 until the
    # baseline has adapted.
    distances: Floats
    limit: float  # the distance above which a drift alarm is raised


class Detector(Protocol):
    """Scores the rows of one operating mode against a baseline, which it may adapt.

    For each block, the pipeline calls `score`, then `explain` for any row that raises an alarm, then
    `update`. All that must survive a restart is in the `DetectorState`, which the detector changes in place.
    Results must not depend on how the rows are split into blocks.
    """

    @property
    def max_block_rows(self) -> int:
        """The maximum row count of the next call of `score`."""

    def score(self, timestamps: Ints, rows: Floats, missing_mask: Bools | None) -> DetectorOutput:
        """Score consecutive rows of the monitored tags. `missing_mask` marks the cells to reconstruct."""

    def explain(self, row: int, sensor_index: int | None) -> FaultExplanation:
        """Explain an abnormal row of the last scored block, without changing any state or result.

        `sensor_index` is the tag already isolated as a faulty sensor, or None for a process upset.
        """

    def update(self) -> list[ConditionEvent]:
        """Adapt to the last scored block. Return the changes of the detector's own alarms, such as drift."""

    def get_drift(self) -> DriftReport:
        """Return the drift as of the last `update`."""

    def accept_baseline(self, out_of_range_values: Floats, has_active_alarm: bool) -> DetectorState | None:
        """Return a new state whose baseline is the current operating point, or None if it already is.

        `out_of_range_values` has the last reading of each tag that is outside its valid range, and NaN for
        the others. `has_active_alarm` says whether a deviation alarm is active. The current state is not
        changed, so it can serve as a checkpoint. Raises InputError if there are too few abnormal rows.
        """

    def list_clearing_events(self, timestamp: int, message: str) -> list[ConditionEvent]:
        """Return the events that clear the detector's own active alarms, for when its state is replaced."""
