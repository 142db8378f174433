"""Per-tag limits of range, step size, flatline length and gap length, estimated from history."""

from dataclasses import dataclass

import numpy as np

from softsense.utils.arrays import Bools, Floats, Ints, compute_run_lengths

MIN_RECURRENCE_COUNT = 3  # a gap length that history reached this often is normal
RANGE_MARGIN_MULTIPLE = 10  # of the training range, on either side of it


@dataclass(frozen=True)
class SensorLimits:
    """The limits that a working instrument stays within. Each array has one element per monitored tag."""

    min_values: Floats  # in training
    max_values: Floats
    max_step: Floats  # a larger change between consecutive rows may be a spike
    flatline_rows: Ints  # unchanged rows after which the tag is stuck
    saturated_flatline_rows: Ints  # the same, at an end of its range
    missing_rows: Ints  # rows without a value after which the tag is reported as missing
    resolution: Floats  # the quantization step, or 0
    insufficient_data_rows: int  # rows with too few valid tags after which an alarm is raised

    def compute_valid_range(self) -> tuple[Floats, Floats]:
        """Return the lower and upper limits beyond which a value is implausible even in a process upset."""
        magnitude = np.maximum(np.abs(self.min_values), np.abs(self.max_values))
        margin = np.maximum(RANGE_MARGIN_MULTIPLE * (self.max_values - self.min_values), magnitude / 2)
        return self.min_values - margin, self.max_values + margin


def fit_sensor_limits(segments: list[Floats], is_insufficient_data: Bools) -> SensorLimits:
    """Estimate the limits from `segments` of consecutive rows, each (rows, tags) with NaN where missing.

    `is_insufficient_data` marks the steps of the history that had too few valid tags.
    """
    tag_limits = [
        _fit_tag_limits([segment[:, column].copy() for segment in segments])
        for column in range(segments[0].shape[1])
    ]
    min_values, max_values, max_step, resolution, *row_counts = np.array(tag_limits).T.copy()
    flatline_rows, saturated_flatline_rows, missing_rows = (counts.astype(np.int64) for counts in row_counts)
    return SensorLimits(
        min_values,
        max_values,
        max_step,
        flatline_rows,
        saturated_flatline_rows,
        missing_rows,
        resolution,
        insufficient_data_rows=min(3 + 2 * _find_longest_run(is_insufficient_data, MIN_RECURRENCE_COUNT), 60),
    )


def _fit_tag_limits(segments: list[Floats]) -> tuple[float, ...]:
    """Return one tag's minimum, maximum, step limit and resolution, and its three limits in rows."""
    values = np.concatenate(segments)
    min_value, max_value = np.nanmin(values), np.nanmax(values)
    steps = np.abs(np.concatenate([np.diff(segment) for segment in segments]))
    nonzero_steps = steps[steps > 0]
    if not len(nonzero_steps):
        nonzero_steps = np.array([max_value - min_value])

    # A tag that seldom changed in training may stay constant for far longer than was observed.
    safety_factor = 5 + 100 / len(nonzero_steps)
    values_after_step = np.concatenate([segment[1:] for segment in segments])
    is_unsaturated = (
        (values_after_step > min_value) & (values_after_step < max_value) & (values_after_step != 0)
    )
    varies_unsaturated = np.count_nonzero(is_unsaturated & (steps > 0)) >= 30
    is_unchanged = steps == 0
    is_flatline = is_unchanged & is_unsaturated if varies_unsaturated else is_unchanged
    flatline_rows = safety_factor * _find_longest_run(is_flatline) + 10
    saturated_flatline_rows = safety_factor * _find_longest_run(is_unchanged) + 10

    is_missing = np.isnan(values)
    longest_gap, recurring_gap = (_find_longest_run(is_missing, rank) for rank in (1, MIN_RECURRENCE_COUNT))
    missing_rows = 2 * max(min(longest_gap, 50), recurring_gap) + 5

    # The smallest step is the resolution only if it occurs repeatedly.
    min_step, max_step = nonzero_steps.min(), 2 * nonzero_steps.max()
    resolution = min_step if np.count_nonzero(nonzero_steps < 1.5 * min_step) >= 10 else 0.0
    return min_value, max_value, max_step, resolution, flatline_rows, saturated_flatline_rows, missing_rows


def _find_longest_run(mask: Bools, rank: int = 1) -> int:
    """Return the length of the `rank`-th longest run of True in `mask`, or 0 if there are fewer runs."""
    lengths = compute_run_lengths(mask)
    return int(np.partition(lengths, -rank)[-rank]) if len(lengths) >= rank else 0
