"""Remove shutdowns, upsets, outliers and flatlines from the training data. What recurs is kept as normal."""

import numpy as np

from softsense.monitor.sensor_validation.checks import is_sentinel_value
from softsense.monitor.training.dataset import TrainingDataset
from softsense.utils.arrays import Bools, Floats, compute_run_lengths, find_runs
from softsense.utils.formatting import format_number

MAX_RARE_EPISODES = 3
MIN_PERSISTENT_ROWS = 10
UPSET_Z_SCORE = 8.0  # the robust z-score that many tags must reach at some row of an upset
UPSET_EDGE_Z_SCORE = 3.0  # and the one that they exceed from its first row to its last
OUTLIER_THRESHOLD = 5.0  # distance from the median, in interdecile ranges
LONG_SHUTDOWN_FRACTION = 0.3  # of the rows
MIN_RUNNING_ROWS = 50
MAD_TO_STD = 1.4826  # for a normal distribution


def screen_shutdowns(dataset: TrainingDataset, row_mask: Bools, tags: list[str]) -> str | None:
    """Drop the shutdowns and rare upsets in `row_mask`: segments where many tags are far from their median.

    `tags` name the first columns. If there was a shutdown, return a running condition that would exclude it.
    """
    sample = dataset.sample_rows(row_mask & dataset.is_used)[:, : len(tags)]
    medians, stds = _estimate_location_and_scale(_select_running_rows(sample))
    min_tag_count = max(3, int(np.count_nonzero(stds)) // 4)
    stds[stds == 0] = np.inf
    is_extreme, is_deviating = np.zeros((2, len(row_mask)), bool)
    for chunk in dataset.list_chunks():
        z_scores = np.abs(dataset.values[chunk, : len(tags)] - medians) / stds
        is_extreme[chunk] = (z_scores > UPSET_Z_SCORE).sum(1) >= min_tag_count
        is_deviating[chunk] = (z_scores > UPSET_EDGE_Z_SCORE).sum(1) >= min_tag_count

    is_shutdown, is_upset, running_condition = np.zeros_like(row_mask), np.zeros_like(row_mask), None
    for segment in dataset.find_segments(is_deviating & row_mask & dataset.is_used):
        if not is_extreme[segment].any():
            continue
        values = dataset.values[segment, : len(tags)][is_extreme[segment]]
        # In a shutdown, a flow, speed or current that is normally well above zero is near zero.
        is_stopped = ((np.abs(values) < medians / 10).mean(0) > 0.5) & (medians > UPSET_EDGE_Z_SCORE * stds)
        if is_stopped.any():
            is_shutdown[segment] = True
            column = int(np.argmax(is_stopped * medians / stds))
            running_condition = f"{tags[column]} > {format_number(medians[column] / 2)}"
        else:
            is_upset[segment] = True
    dataset.drop_rows(is_shutdown, "shutdown")
    if is_upset.sum() <= 0.1 * row_mask.sum() and _is_rare(is_upset):
        dataset.drop_rows(is_upset, "gross upset")
    return running_condition


def screen_tags(dataset: TrainingDataset, row_mask: Bools, tags: list[str]) -> None:
    """Drop the gross outliers and flatlines in `row_mask` from each of `tags`, the first columns."""
    row_mask = row_mask & dataset.is_used
    row_indices = np.flatnonzero(row_mask)
    for column, values in enumerate(dataset.iter_columns(row_mask, len(tags))):
        is_observed = ~np.isnan(values)
        if not is_observed.any():
            continue
        observed = values[is_observed]
        for reason, find_invalid in ("gross outlier", _find_outliers), ("stuck", _find_flatlines):
            if (is_invalid := find_invalid(observed)).any():
                drop_mask = np.zeros_like(row_mask)
                drop_mask[row_indices[is_observed][is_invalid]] = True
                dataset.drop_cells(drop_mask, column, reason, tags[column])


def _estimate_location_and_scale(sample: Floats) -> tuple[Floats, Floats]:
    """Return each column's median and MAD-based standard deviation, or zeros if it has no value."""
    has_values = ~np.isnan(sample).all(0)
    medians, stds = np.zeros((2, sample.shape[1]))
    medians[has_values] = np.nanmedian(sample[:, has_values], axis=0)
    stds[has_values] = MAD_TO_STD * np.nanmedian(np.abs(sample[:, has_values] - medians[has_values]), axis=0)
    return medians, stds


def _select_running_rows(sample: Floats) -> Floats:
    """Omit a shutdown so long that the median of `sample` would describe it, rather than operation.

    Many tags must be at zero and most tags far from their median, so that an idle spare unit does not count.
    """
    if len(sample) < 2 * MIN_RUNNING_ROWS:
        return sample
    is_zero = np.abs(sample) < np.quantile(np.nan_to_num(sample), 0.95, axis=0) / 10
    is_zero &= is_zero.mean(0) > LONG_SHUTDOWN_FRACTION
    min_tag_count = max(3, sample.shape[1] // 4)
    is_stopped = is_zero.sum(1) >= min_tag_count
    if is_stopped.mean() <= LONG_SHUTDOWN_FRACTION or np.count_nonzero(~is_stopped) < MIN_RUNNING_ROWS:
        return sample
    medians, stds = _estimate_location_and_scale(sample[~is_stopped])
    distances = np.abs(_estimate_location_and_scale(sample[is_stopped])[0] - medians)
    stopped_tag_count = np.count_nonzero(is_zero.any(0) & (medians > UPSET_EDGE_Z_SCORE * stds))
    is_shutdown = stopped_tag_count >= min_tag_count and np.mean(distances > UPSET_Z_SCORE * stds) > 0.5
    return sample[~is_stopped] if is_shutdown else sample


def _find_outliers(values: Floats) -> Bools:
    """Mark one tag's sentinel values, and its values beyond OUTLIER_THRESHOLD if those are rare."""
    sample = values[:: len(values) // 20_000 + 1]
    p1, p10, median, p90, p99 = np.quantile(sample, [0.01, 0.1, 0.5, 0.9, 0.99])
    quantile_range = p99 - p1 if p10 == p90 else p90 - p10
    # A sentinel value far from the other values is an outlier however often it occurs.
    is_outlier = is_sentinel_value(values)
    if is_outlier.any() and not is_outlier.all():
        other_values = values[~is_outlier]
        is_outlier &= np.abs(values - np.median(other_values)) > 3 * np.ptp(other_values)
        if is_outlier.any():
            is_outlier[~is_outlier] = _find_outliers(values[~is_outlier])
            return np.asarray(is_outlier)
    is_extreme = np.abs(values - median) > OUTLIER_THRESHOLD * quantile_range
    # If the history ends at an extreme level, live data will start there, so that level is kept.
    is_level_shift = is_extreme[-MIN_PERSISTENT_ROWS:].all()
    return np.asarray(is_extreme & (_is_rare(is_extreme) and not is_level_shift))


def _is_rare(mask: Bools) -> bool:
    """Return whether `mask` has at most MAX_RARE_EPISODES runs of several rows, and few isolated rows."""
    lengths = compute_run_lengths(mask)
    max_isolated_rows = max(MAX_RARE_EPISODES, 0.005 * len(mask))
    return bool((lengths > 1).sum() <= MAX_RARE_EPISODES and (lengths == 1).sum() <= max_isolated_rows)


def _find_flatlines(values: Floats) -> Bools:
    """Mark one tag's few constant runs that are far longer than its others, unless they cover 30% of it."""
    runs = find_runs(np.diff(values) == 0)
    longest_runs = runs[np.argsort(runs[:, 0] - runs[:, 1], kind="stable")[: MAX_RARE_EPISODES + 1]]
    recurring_length = longest_runs[-1][1] - longest_runs[-1][0] if len(runs) > MAX_RARE_EPISODES else 0
    is_flatline = np.zeros(len(values), bool)
    if recurring_length > MIN_PERSISTENT_ROWS:  # a tag that is often constant may be so for long
        return is_flatline
    for start, end in longest_runs:
        # A run at the tag's minimum or maximum is more likely saturation, such as a closed valve.
        if end - start > 10 * recurring_length + 20 and values.min() < values[start] < values.max():
            is_flatline[start + 1 : end + 1] = True
    return is_flatline & bool(is_flatline.mean() < 0.3)
