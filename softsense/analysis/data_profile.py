"""Descriptive statistics of a plant's history for `softsense inspect`: span, gaps and each tag's quality."""

from dataclasses import dataclass, replace
from zlib import crc32

import numpy as np

from softsense.models.core.moments import is_constant
from softsense.monitor.grid import Grid
from softsense.monitor.grid.sparse_history import align_history
from softsense.records import Readings
from softsense.utils.arrays import Bools, Floats, Ints

# An outlier lies outside the range from the 5th to the 95th percentile by this multiple of that range.
OUTLIER_RANGE_MULTIPLE = 3
MIN_FLATLINE_ROWS = 20
MIN_FLATLINE_RATIO = 10  # of its length to the 90th percentile of the tag's run lengths
MIN_RUN_COUNT = 10  # fewer runs of equal values do not show a tag's typical run length


@dataclass(frozen=True)
class TagProfile:
    tag: str
    missing_fraction: float  # of the steps at which any tag has a reading
    minimum: float = np.nan
    median: float = np.nan
    maximum: float = np.nan
    is_constant: bool = False
    flatline: tuple[int, int] | None = None  # start and duration, in ns, of an unusually long constant run
    outlier_count: int = 0
    duplicate_of: str | None = None  # an earlier tag with the same values


@dataclass(frozen=True)
class DataProfile:
    start: int
    end: int
    gaps: list[tuple[int, int]]  # start and duration, in ns, of each interval with no reading; longest first
    tags: list[TagProfile]


def compute_data_profile(grid: Grid, readings: Readings) -> DataProfile:
    """Align `readings` to `grid`, and profile the resulting rows."""
    blocks = align_history(grid, readings)
    timestamps = np.concatenate([block.time for block in blocks])
    values = blocks[0].values if len(blocks) == 1 else np.vstack([block.values for block in blocks])
    has_reading = ~np.isnan(values).all(axis=1)
    reading_times = timestamps[has_reading]
    edges = np.r_[timestamps[0] - grid.period, reading_times, timestamps[-1] + grid.period]
    starts, durations = edges[:-1] + grid.period, np.diff(edges) - grid.period
    gaps = zip(starts[durations > 0].tolist(), durations[durations > 0].tolist(), strict=True)

    profiles, index_by_checksum = [], dict[int, int]()
    for tag_index, tag in enumerate(grid.tags):
        column = values[has_reading, tag_index]
        profile = _compute_tag_profile(tag, reading_times, column, tag in grid.levels)
        checksum = crc32((column + 0.0).tobytes())  # adding 0.0 turns -0.0 into 0.0
        original_index = index_by_checksum.setdefault(checksum, tag_index)
        if (
            original_index != tag_index
            and profile.missing_fraction < 1
            and not profile.is_constant
            and np.array_equal(column, values[has_reading, original_index], equal_nan=True)
        ):
            profile = replace(profile, duplicate_of=grid.tags[original_index])
        profiles.append(profile)
    return DataProfile(
        int(timestamps[0]), int(timestamps[-1]), sorted(gaps, key=lambda gap: -gap[1]), profiles
    )


def _compute_tag_profile(tag: str, timestamps: Ints, column: Floats, is_digital_state: bool) -> TagProfile:
    is_present: Bools = ~np.isnan(column)
    if not is_present.any():
        return TagProfile(tag, 1.0)
    values, missing_fraction = column[is_present], 1 - float(is_present.mean())
    if is_digital_state:
        return TagProfile(tag, missing_fraction, is_constant=not np.ptp(values))
    minimum, low, median, high, maximum = _compute_quantiles(values, [0, 0.05, 0.5, 0.95, 1])
    profile = TagProfile(tag, missing_fraction, minimum, median, maximum)
    if is_constant(values.mean(keepdims=True), values.std(keepdims=True))[0]:
        return replace(profile, is_constant=True)
    margin = OUTLIER_RANGE_MULTIPLE * (high - low)
    outlier_count = int(((values < low - margin) | (values > high + margin)).sum()) if margin else 0
    return replace(
        profile, flatline=_find_flatline(timestamps[is_present], values), outlier_count=outlier_count
    )


def _compute_quantiles(values: Floats | Ints, probabilities: list[float]) -> list[float]:
    """Equivalent to `np.quantile`, which is several times slower than a sort."""
    positions = np.multiply(probabilities, len(values) - 1)
    sorted_values, lower_indices = np.sort(values), positions.astype(int)
    lower, upper = sorted_values[lower_indices], sorted_values[np.ceil(positions).astype(int)]
    return list(map(float, lower + (positions - lower_indices) * (upper - lower)))


def _find_flatline(timestamps: Ints, values: Floats) -> tuple[int, int] | None:
    """Return the start and duration of the longest run of one value, if it is unusually long for this tag.

    The limit is relative to the tag's own run lengths, so that a set point's long runs do not count.
    """
    run_starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
    if len(run_starts) < MIN_RUN_COUNT:
        return None
    run_lengths = np.diff(run_starts, append=len(values))
    start, length = run_starts[run_lengths.argmax()], run_lengths.max()
    if length < max(MIN_FLATLINE_ROWS, MIN_FLATLINE_RATIO * _compute_quantiles(run_lengths, [0.9])[0]):
        return None
    return int(timestamps[start]), int(timestamps[start + length - 1] - timestamps[start])
