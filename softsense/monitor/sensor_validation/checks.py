"""Classify each reading as valid, missing, stuck, out of range or a spike."""

from dataclasses import dataclass
from math import copysign, isnan

import numpy as np

from softsense.monitor.sensor_validation.limits import SensorLimits
from softsense.utils.arrays import Bools, Codes, Floats, Ints, split_constant_runs
from softsense.utils.jit import compiled

# Fault codes. A cell whose code is above VALID is unusable.
SPIKE_ENDED, VALID, MISSING, STUCK, OUT_OF_RANGE, SPIKE = range(-1, 5)
# Values are clipped at this multiple of the valid range, so that their squares stay finite and accurate.
MAX_RANGE_MULTIPLE = 1e6
SENTINEL_VALUES = (999.0, 999.9, 999.99, 9999.0, 99999.0, 999999.0, 32767.0, 32768.0, 65535.0)


@dataclass
class SensorValidationState:
    """What validation carries from one block to the next."""

    last_rows: Floats  # (2, tags)
    unchanged_row_counts: Ints
    lower_limits: Floats  # of the valid range
    upper_limits: Floats

    @staticmethod
    def from_limits(limits: SensorLimits) -> SensorValidationState:
        tag_count = len(limits.max_step)
        return SensorValidationState(
            np.full((2, tag_count), np.nan), np.zeros(tag_count, np.int64), *limits.compute_valid_range()
        )

    def clear_history(self) -> None:
        """Reset the step and flatline checks, for rows that do not follow `last_rows`."""
        self.last_rows = np.full_like(self.last_rows, np.nan)
        self.unchanged_row_counts = np.zeros_like(self.unchanged_row_counts)


@dataclass(frozen=True)
class Spike:
    """A step over `SensorLimits.max_step` that the next row reversed."""

    row: int  # the index of the row that reversed it
    tag: int
    value: float


@dataclass(frozen=True)
class Outliers:
    """The spikes and range violations of a block. Each array has one element per row."""

    limit_ratios: Floats  # the largest violation, as a multiple of its limit
    tag_indices: Ints  # of that violation
    is_common_mode: Bools  # so many tags are out of range that the process, not an instrument, has changed
    spikes: list[Spike]


@dataclass(slots=True)
class ValidationResult:
    values: Floats  # (rows, tags), clipped at MAX_RANGE_MULTIPLE
    faults: Codes  # (rows, tags)
    missing_mask: Bools | None  # the unusable cells; None if there are none
    segments: list[tuple[slice, bool]]  # runs of rows, each with whether it has too few usable tags
    outliers: Outliers | None  # None if there is no spike or range violation
    all_valid: bool


def validate_readings(rows: Floats, limits: SensorLimits, state: SensorValidationState) -> ValidationResult:
    """Validate `rows`, of shape (rows, monitored tags), and advance `state` past them."""
    window = np.concatenate([state.last_rows, rows])
    state.last_rows = window[-2:].copy()
    faults, max_missing_count, has_outliers = _classify_cells(
        window,
        state.lower_limits,
        state.upper_limits,
        limits.max_step,
        limits.flatline_rows,
        (limits.min_values, limits.max_values, limits.saturated_flatline_rows),
        state.unchanged_row_counts,
    )
    values = window[2:].copy() if has_outliers else window[2:]  # `_score_outliers` clips the copy
    outliers = _find_outliers(window, values, faults, limits, state) if has_outliers else None
    missing_mask = faults > VALID if max_missing_count else None
    segments = [(slice(0, len(rows)), False)]
    if missing_mask is not None and max_missing_count > _compute_max_missing_tags(rows.shape[1]):
        segments = _split_segments(has_insufficient_data(missing_mask))
    all_valid = not (max_missing_count or has_outliers)
    return ValidationResult(values, faults, missing_mask, segments, outliers, all_valid)


def skip_validation(rows: Floats, is_insufficient_data: Bools) -> ValidationResult:
    """Return the result for rows in which the plant is off: no reading is faulty, but all may be absent."""
    faults, segments = np.zeros(rows.shape, np.int8), _split_segments(is_insufficient_data)
    return ValidationResult(rows, faults, None, segments, None, not is_insufficient_data.any())


def has_insufficient_data(missing_mask: Bools) -> Bools:
    """Mark the rows of `missing_mask` that have too few usable tags to be scored."""
    return np.asarray(missing_mask.sum(1) > _compute_max_missing_tags(missing_mask.shape[1]))


def is_sentinel_value(values: Floats) -> Bools:
    """Mark the numbers, such as -9999, that instruments and historians write for a bad value."""
    is_sentinel = np.empty(values.size, bool)
    _mark_sentinel_values(values.flatten(), is_sentinel)
    return is_sentinel.reshape(values.shape)


def _compute_max_missing_tags(tag_count: int) -> float:
    """Return how many tags of a scored row may be unusable: half of them, provided that two remain."""
    return tag_count - max(2, tag_count / 2)


def _split_segments(is_insufficient_data: Bools) -> list[tuple[slice, bool]]:
    return [(run, bool(is_insufficient_data[run.start])) for run in split_constant_runs(is_insufficient_data)]


@compiled
def _classify_cells(
    window: Floats,
    lower_limits: Floats,
    upper_limits: Floats,
    max_step: Floats,
    flatline_rows: Ints,
    saturation_limits: tuple[Floats, Floats, Ints],
    unchanged_counts: Ints,
) -> tuple[Codes, int, bool]:
    """Classify each cell of `window[2:]` from its own tag alone, and advance `unchanged_counts`.

    Return the fault codes, the largest count of unusable cells in a row, and whether there is an outlier.
    """
    min_values, max_values, saturated_flatline_rows = saturation_limits
    faults = np.zeros((len(window) - 2, len(lower_limits)), np.int8)
    max_missing_count, has_outliers = 0, False
    for row in range(len(faults)):
        missing_count = 0
        for tag in range(len(lower_limits)):
            second_previous, previous, value = window[row, tag], window[row + 1, tag], window[row + 2, tag]
            unchanged_counts[tag] = unchanged_counts[tag] + 1 if value == previous else 0
            if not lower_limits[tag] <= value <= upper_limits[tag]:
                fault = MISSING if isnan(value) else OUT_OF_RANGE
            elif unchanged_counts[tag] >= flatline_rows[tag]:
                # A saturated tag may stay constant far longer. Saturation outside the training range is a
                # process change, which the control charts detect.
                is_saturated = (
                    value == min_values[tag] or value == max_values[tag] or value == 0 or value == 100
                )
                is_new_level = value < min_values[tag] or value > max_values[tag]
                is_within_limit = unchanged_counts[tag] < saturated_flatline_rows[tag]
                fault = VALID if is_saturated and (is_new_level or is_within_limit) else STUCK
            elif not abs(value - previous) > max_step[tag]:
                continue
            elif not abs(previous - second_previous) > max_step[tag]:
                # Only the first row counts as a spike: if the tag stays at this level, it was a real step.
                fault = SPIKE if lower_limits[tag] <= previous <= upper_limits[tag] else VALID
            else:
                fault = SPIKE_ENDED if abs(value - second_previous) <= max_step[tag] else VALID
            faults[row, tag] = fault
            missing_count += fault > VALID
            has_outliers |= fault >= OUT_OF_RANGE or fault == SPIKE_ENDED
        max_missing_count = max(max_missing_count, missing_count)
    return faults, max_missing_count, has_outliers


def _find_outliers(
    window: Floats, values: Floats, faults: Codes, limits: SensorLimits, state: SensorValidationState
) -> Outliers:
    row_count = len(faults)
    outliers = Outliers(np.zeros(row_count), np.zeros(row_count, np.int64), np.zeros(row_count, bool), [])
    has_ended_spike = _score_outliers(
        window,
        values,
        faults,
        (state.lower_limits, state.upper_limits, limits.max_step),
        (outliers.limit_ratios, outliers.tag_indices, outliers.is_common_mode),
    )
    if has_ended_spike:
        for row, tag in np.argwhere(faults == SPIKE_ENDED).tolist():
            outliers.spikes.append(Spike(row, tag, window[row + 1, tag]))
    return outliers


@compiled
def _score_outliers(
    window: Floats,
    values: Floats,
    faults: Codes,
    limits: tuple[Floats, Floats, Floats],
    out: tuple[Floats, Ints, Bools],
) -> bool:
    """Reset common-mode `faults` to VALID, clip `values`, and write the arrays of `Outliers` to `out`.

    A fault is common-mode if more than 2 tags, and more than a tenth of all, have it in the same row.
    Return whether any SPIKE_ENDED remains.
    """
    (lower_limits, upper_limits, max_step), (limit_ratios, tag_indices, is_common_mode) = limits, out
    (row_count, tag_count), has_ended_spike = faults.shape, False
    for row in range(row_count):
        row_faults = faults[row]
        for fault in SPIKE_ENDED, OUT_OF_RANGE, SPIKE:
            affected_count = 0
            for tag in range(tag_count):
                affected_count += row_faults[tag] == fault and _is_plausible_reading(fault, values[row, tag])
            if affected_count > max(2, tag_count // 10):
                is_common_mode[row] |= fault == OUT_OF_RANGE
                for tag in range(tag_count):
                    if row_faults[tag] == fault and _is_plausible_reading(fault, values[row, tag]):
                        row_faults[tag] = VALID
        for tag in range(tag_count):
            center = (upper_limits[tag] + lower_limits[tag]) / 2
            half_range = (upper_limits[tag] - lower_limits[tag]) / 2
            value = values[row, tag]
            if abs(value - center) > MAX_RANGE_MULTIPLE * half_range:
                values[row, tag] = value = center + copysign(MAX_RANGE_MULTIPLE * half_range, value - center)
            has_ended_spike |= row_faults[tag] == SPIKE_ENDED
            if row_faults[tag] >= OUT_OF_RANGE:
                step_ratio = abs(value - window[row + 1, tag]) / max_step[tag]
                ratio = step_ratio if row_faults[tag] == SPIKE else abs(value - center) / half_range
                if ratio > limit_ratios[row]:
                    limit_ratios[row], tag_indices[row] = ratio, tag
    return has_ended_spike


@compiled
def _is_plausible_reading(fault: int, value: float) -> bool:
    """Return False for a sentinel value out of range, which is a sensor fault however many tags have one."""
    return fault != OUT_OF_RANGE or not _is_sentinel_scalar(value)


@compiled
def _mark_sentinel_values(values: Floats, out: Bools) -> None:
    for index in range(len(values)):
        out[index] = _is_sentinel_scalar(values[index])


@compiled
def _is_sentinel_scalar(value: float) -> bool:
    return abs(value) > 1e20 or abs(value) in SENTINEL_VALUES
