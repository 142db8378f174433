"""Compiled kernels for the monitoring statistics of the eight control charts.

A row of statistics has five plant-wide values, then three groups of `tag_count` values, in the order of
`ChartKind`. Each statistic has its own limit. A per-tag chart shows the largest ratio of statistic to limit.
An array that is said to broadcast may have a single row, which then applies to all rows.
"""

from enum import IntEnum
from math import isnan, nan, sqrt

import numpy as np

from softsense.utils.arrays import Floats
from softsense.utils.jit import compiled

EWMA_WEIGHT = 0.05
EWMA_CLIP_STD = 4.0  # so that one outlying row cannot hold an EWMA chart above its limit


class ChartKind(IntEnum):
    T2 = 0  # Hotelling's T² of the principal components
    SPE = 1  # the squared prediction error of PCA
    MAHALANOBIS = 2  # the squared distance at full rank
    INNOVATION_VARIANCE = 3  # the EWMA of the mean squared whitened innovation
    INNOVATION_MEWMA = 4  # the mean square of the EWMA of the whitened innovations
    TAG_RESIDUAL = 5  # a tag's squared deviation
    TAG_RESIDUAL_EWMA = 6  # the squared EWMA of a tag's deviation
    TAG_INNOVATION_VARIANCE = 7  # the squared excess of a tag's EWMA innovation variance over 1


# Plain integers, which compiled code can use as indices.
T2, SPE, MAHALANOBIS, INNOVATION_VARIANCE, INNOVATION_MEWMA = map(int, list(ChartKind)[:5])
TAG_RESIDUAL, TAG_RESIDUAL_EWMA, TAG_INNOVATION_VARIANCE = map(int, list(ChartKind)[5:])
PLANT_CHART_COUNT, TAG_CHART_COUNT = TAG_RESIDUAL, len(ChartKind) - TAG_RESIDUAL

# For each tag: its standard deviation, its conditional standard deviation in scaled units, and the squared
# deviation above which it may be reconstructed.
type TagScales = tuple[Floats, Floats, Floats]


def get_tag_statistics(statistics: Floats, chart: ChartKind) -> Floats:
    """Return a view of the statistics, or limits, of one per-tag chart."""
    tag_count = (statistics.shape[-1] - PLANT_CHART_COUNT) // TAG_CHART_COUNT
    start = PLANT_CHART_COUNT + (chart - PLANT_CHART_COUNT) * tag_count
    return statistics[..., start : start + tag_count]


@compiled
def compute_static_statistics(
    rows: Floats,
    scaled_rows: Floats,
    projections: Floats,
    precision_fractions: Floats,
    tag_scales: TagScales,
    component_variances: Floats,
) -> tuple[Floats, Floats, Floats, bool]:
    """Compute the statistics that need no earlier rows: T², SPE, Mahalanobis and the tag residuals.

    `projections` has each scaled row times the precision matrix, followed by its PCA scores.
    `precision_fractions` broadcasts. Returns the expected values, the deviations, the partly filled
    statistics, and whether any deviation is above its reconstruction threshold.
    """
    (row_count, tag_count), has_faulty_tag = rows.shape, False
    scale, full_conditional_std, reconstruction_thresholds = tag_scales
    expected, deviations = np.empty(rows.shape), np.empty(rows.shape)
    statistics = np.empty((row_count, PLANT_CHART_COUNT + TAG_CHART_COUNT * tag_count))
    for row in range(row_count):
        fractions = precision_fractions[row % len(precision_fractions)]
        t2 = spe = mahalanobis = 0.0
        for tag in range(tag_count):
            conditional_std = full_conditional_std[tag] / sqrt(fractions[tag]) if fractions[tag] else 0.0
            deviations[row, tag] = deviation = projections[row, tag] * conditional_std
            expected[row, tag] = rows[row, tag] - deviation * conditional_std * scale[tag]
            statistics[row, TAG_RESIDUAL + tag] = deviation**2
            has_faulty_tag |= deviation**2 > reconstruction_thresholds[tag]
            spe += scaled_rows[row, tag] ** 2
            mahalanobis += scaled_rows[row, tag] * projections[row, tag]
        for component in range(len(component_variances)):
            t2 += projections[row, tag_count + component] ** 2 / component_variances[component]
            spe -= projections[row, tag_count + component] ** 2
        statistics[row, T2], statistics[row, SPE], statistics[row, MAHALANOBIS] = t2, spe, mahalanobis
    return expected, deviations, statistics, has_faulty_tag


@compiled
def replace_faulty_tags(
    statistics: Floats,
    missing_contribution: Floats,
    limits: Floats,
    precision_fractions: Floats,
    tag_scales: TagScales,
    expected: Floats,
    reconciled_values: Floats,
    reconstruction_std: Floats,
) -> None:
    """Reconstruct each row's worst tag, in `reconciled_values` and `reconstruction_std`, if it is faulty.

    It is faulty if it is above its reconstruction threshold, and the Mahalanobis distance without it is
    within its limit. `missing_contribution` and `precision_fractions` broadcast.
    """
    row_count, tag_count = reconciled_values.shape
    scale, full_conditional_std, reconstruction_thresholds = tag_scales
    for row in range(row_count):
        squares, worst_tag = statistics[row, TAG_RESIDUAL:], 0
        for tag in range(tag_count):
            worst_tag = tag if squares[tag] > squares[worst_tag] else worst_tag
        missing_distance = missing_contribution[row % len(missing_contribution), MAHALANOBIS]
        remaining_distance = statistics[row, MAHALANOBIS] + missing_distance - squares[worst_tag]
        if (
            squares[worst_tag] > reconstruction_thresholds[worst_tag]
            and remaining_distance / tag_count <= limits[MAHALANOBIS]
        ):
            fraction = precision_fractions[row % len(precision_fractions), worst_tag]
            reconciled_values[row, worst_tag] = expected[row, worst_tag]
            reconstruction_std[row, worst_tag] = (
                full_conditional_std[worst_tag] * scale[worst_tag] / sqrt(fraction)
            )


@compiled
def update_ewma_statistics(
    deviations: Floats,
    whitened_innovations: Floats,
    precision_fractions: Floats,
    ewma_variance: Floats,
    ewma: Floats,
    statistics: Floats,
) -> tuple[Floats, Floats]:
    """Advance `ewma` (see `ChartState`), and fill in the three innovation charts of `statistics`.

    `whitened_innovations` covers only the last rows, if the first ones have too few predecessors.
    `ewma_variance` is the normal variance of each tag's deviation EWMA. `precision_fractions` broadcasts.
    Returns the EWMA of the deviations and that of the whitened innovations, after each row.
    """
    row_count, tag_count = deviations.shape
    bias, shift, excess_variance = ewma[0], ewma[1], ewma[2]
    deviation_ewma, innovation_ewma = np.empty((row_count, tag_count)), np.empty((row_count, tag_count))
    no_innovations = np.zeros(tag_count)
    for row in range(row_count):
        fractions = precision_fractions[row % len(precision_fractions)]
        index = row - (row_count - len(whitened_innovations))
        innovations, normal_variance = (whitened_innovations[index], 1) if index >= 0 else (no_innovations, 0)
        deviation_factor = _compute_clip_factor(deviations[row])
        innovation_factor = _compute_clip_factor(innovations)
        for tag in range(tag_count):
            # The variation that a missing tag explained may be slow, and the EWMA would not attenuate it.
            std_ratio = sqrt(fractions[tag] + (1 - fractions[tag]) / ewma_variance[tag])
            deviation = deviation_factor * deviations[row, tag] / std_ratio
            deviation_ewma[row, tag] = bias[tag] = bias[tag] + EWMA_WEIGHT * (deviation - bias[tag])
        total_excess = squared_shift = 0.0
        for tag in range(tag_count):
            innovation = innovation_factor * innovations[tag]
            innovation_ewma[row, tag] = shift[tag] = shift[tag] + EWMA_WEIGHT * (innovation - shift[tag])
            excess_variance[tag] += EWMA_WEIGHT * (innovation**2 - normal_variance - excess_variance[tag])
            statistics[row, TAG_RESIDUAL + 2 * tag_count + tag] = max(excess_variance[tag], 0) ** 2
            total_excess, squared_shift = total_excess + excess_variance[tag], squared_shift + shift[tag] ** 2
        statistics[row, INNOVATION_VARIANCE] = 1 + total_excess / tag_count
        statistics[row, INNOVATION_MEWMA] = squared_shift / tag_count
    return deviation_ewma, innovation_ewma


@compiled
def compare_with_limits(
    statistics: Floats,
    deviation_ewma: Floats,
    missing_contribution: Floats,
    nominal_means: Floats,
    limits: Floats,
) -> tuple[Floats, Floats, Floats, bool]:
    """Complete `statistics` in place, and divide them by `limits`.

    T², SPE and Mahalanobis are increased by `missing_contribution`, which broadcasts, and divided by their
    `nominal_means`. Returns a (4, row_count) array of the unnormalized T², its limit, SPE and its limit;
    each chart's limit ratio; the anomaly scores; and whether any score is above 1 or NaN.
    """
    (row_count, tag_count), has_abnormal_rows = deviation_ewma.shape, False
    pca_charts, anomaly_score = np.empty((4, row_count)), np.zeros(row_count)
    limit_ratios = np.zeros((row_count, PLANT_CHART_COUNT + TAG_CHART_COUNT))
    for row in range(row_count):
        missing = missing_contribution[row % len(missing_contribution)]
        for chart in T2, SPE:
            value, limit = statistics[row, chart], limits[chart] * nominal_means[chart] - missing[chart]
            pca_charts[2 * chart, row], pca_charts[2 * chart + 1, row] = value, limit
            limit_ratios[row, chart] = value / limit
        for chart in T2, SPE, MAHALANOBIS:
            statistics[row, chart] = (statistics[row, chart] + missing[chart]) / nominal_means[chart]
        for chart in MAHALANOBIS, INNOVATION_VARIANCE, INNOVATION_MEWMA:
            limit_ratios[row, chart] = statistics[row, chart] / limits[chart]
        squared_ewma = statistics[row, TAG_RESIDUAL + tag_count :]
        for tag in range(tag_count):
            squared_ewma[tag] = deviation_ewma[row, tag] ** 2
        for chart in TAG_RESIDUAL, TAG_RESIDUAL_EWMA, TAG_INNOVATION_VARIANCE:
            start = PLANT_CHART_COUNT + (chart - PLANT_CHART_COUNT) * tag_count
            tag_statistics = statistics[row, start : start + tag_count]
            limit_ratios[row, chart] = _compute_max_ratio(tag_statistics, limits[start:])
        for ratio in limit_ratios[row]:
            if ratio > anomaly_score[row] or isnan(ratio):
                anomaly_score[row] = ratio
        has_abnormal_rows |= not anomaly_score[row] <= 1
    return pca_charts, limit_ratios, anomaly_score, has_abnormal_rows


@compiled
def _compute_clip_factor(values: Floats) -> float:
    """Return the factor that brings `values` within EWMA_CLIP_STD. One factor keeps their direction."""
    largest = EWMA_CLIP_STD
    for value in values:
        if abs(value) > largest:
            largest = abs(value)
    return EWMA_CLIP_STD / largest


@compiled
def _compute_max_ratio(statistics: Floats, limits: Floats) -> float:
    """Return the largest ratio of a statistic to its limit, or NaN if any ratio is NaN."""
    max_ratio, has_nan = 0.0, False
    for tag in range(len(statistics)):
        ratio = statistics[tag] / limits[tag]
        max_ratio, has_nan = max(max_ratio, ratio), has_nan | isnan(ratio)
    return nan if has_nan else max_ratio
