"""Select the tags for the control charts: all but the sparse, constant, cumulative and collinear ones."""

import numpy as np

from softsense.models.core.moments import FLOAT32_EPSILON, Moments, is_constant
from softsense.monitor.sensor_validation.redundant_tags import RedundantTag
from softsense.monitor.training.dataset import TrainingDataset
from softsense.utils.arrays import Floats

MIN_OBSERVED_FRACTION = 0.3
MIN_COPY_CORRELATION = 1 - 1e-9


def select_monitored_tags(
    dataset: TrainingDataset, tags: list[str]
) -> tuple[list[str], list[RedundantTag], dict[str, str]]:
    """Return which of `tags`, the first columns, are monitored and redundant, and why any is dropped."""
    columns, redundant_tags, reason_by_tag = [], [], {}
    for column, values in enumerate(dataset.iter_columns(dataset.is_used, len(tags))):
        tag, observed = tags[column], values[~np.isnan(values)]
        if len(observed) < MIN_OBSERVED_FRACTION * len(values) or len(observed) < 2:
            reason_by_tag[tag] = "mostly missing" if len(observed) else "no values"
        elif is_constant(observed.mean(), observed.std()) or observed.min() == observed.max():
            reason_by_tag[tag], level = "flat", float(np.median(observed))
            tolerance = 2 * np.ptp(observed) + 4 * FLOAT32_EPSILON * abs(level)
            redundant_tags.append(RedundantTag(tag, tag, 0.0, level, tolerance))
        elif _is_counter(observed):
            reason_by_tag[tag] = "a counter or total"
        else:
            columns.append(column)

    for reference_column, column in _find_collinear_pairs(dataset, columns):
        tag, reference_tag = tags[column], tags[reference_column]
        pair = dataset.values[:, [reference_column, column]][dataset.is_used]
        moments = Moments.from_rows(pair[~np.isnan(pair).any(1)])
        if abs(moments.correlation[0, 1]) > MIN_COPY_CORRELATION and reference_tag not in reason_by_tag:
            slope = moments.scatter[0, 1] / moments.scatter[0, 0]
            offset = moments.mean[1] - slope * moments.mean[0]
            reason_by_tag[tag] = f"a copy of {reference_tag}"
            redundant_tags.append(RedundantTag(tag, reference_tag, slope, offset, 0.05 * moments.std[1]))
    monitored_tags = [tags[column] for column in columns if tags[column] not in reason_by_tag]
    return monitored_tags, redundant_tags, reason_by_tag


def _find_collinear_pairs(dataset: TrainingDataset, columns: list[int]) -> list[tuple[int, int]]:
    """Return (earlier column, column) for the `columns` that are collinear on a sample of rows."""
    sample = dataset.sample_rows(dataset.is_used, 2000)[:, columns]
    means = np.nansum(sample, 0) / np.maximum((~np.isnan(sample)).sum(0), 1)
    correlation = Moments.from_rows(np.where(np.isnan(sample), means, sample)).correlation
    is_collinear = np.triu(np.abs(correlation) > MIN_COPY_CORRELATION, 1)
    return [
        (columns[is_collinear[:, index].argmax()], columns[index])
        for index in np.flatnonzero(is_collinear.any(0))
    ]


def _is_counter(values: Floats) -> bool:
    """Return whether `values` only increase, apart from rare resets, and so have no normal range."""
    differences = np.diff(values)
    return int((differences > 0).sum()) >= max(45, 100 * int((differences < 0).sum()))
