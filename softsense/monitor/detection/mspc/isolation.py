"""Fault isolation by reconstruction-based contributions (Alcala and Qin, 2009)."""

from math import inf, sqrt

import numpy as np

from softsense.monitor.detection.base import FaultExplanation, FaultIsolation, Symptom
from softsense.monitor.detection.mspc.charts import MAX_CONDITIONAL_STD, ChartResult, ControlCharts
from softsense.monitor.detection.mspc.missing_data import (
    SweptPrecision,
    compute_smearing,
    compute_swept_precision,
)
from softsense.monitor.detection.mspc.statistics import (
    INNOVATION_VARIANCE,
    MAHALANOBIS,
    T2,
    TAG_INNOVATION_VARIANCE,
    TAG_RESIDUAL,
    TAG_RESIDUAL_EWMA,
)
from softsense.utils.arrays import Bools, Floats, Ints
from softsense.utils.jit import compiled

MIN_UPSET_REMAINING_SCORE = 1.5  # with the top contributor reconstructed; above it, several tags have moved
MIN_INNOVATION_EWMA = 0.5  # standard deviations of an innovation, which is three of its EWMA
MIN_FAULTY_DEVIATION = 4.0  # standard deviations, for a tag to be added to an explanation
MIN_EVIDENT_DEVIATION = 2.0  # standard deviations, for a single reading to show the fault
MIN_CONFOUNDED_SMEARING = 0.95  # two tags that only validate each other smear almost fully
MAX_ISOLATED_TAGS = 8
# Lower bounds on the fraction of a deviation's variance that remains once another tag is reconstructed.
MIN_VARIANCE_FRACTION = 1e-9
MIN_EWMA_VARIANCE_FRACTION = 0.5


def isolate_faults(
    charts: ControlCharts, result: ChartResult, missing_mask: Bools | None
) -> tuple[Ints, FaultIsolation]:
    """Return each row's top contributor, or -1 for a row within limits, and how much it explains.

    The smearing of a single sensor fault is removed from `result.deviations` and `result.expected`.
    """
    if missing_mask is None:
        missing_mask = np.zeros(result.imputed_values.shape, bool)
    swept = charts.value_model.get_swept_precision(missing_mask[0])
    tag_values = result.scaled_values, result.deviations, result.deviation_ewma
    top_contributors, remaining_scores, is_sensor_fault = _isolate_faults(
        result.limit_ratios, result.statistics, charts.limits, tag_values, missing_mask, swept
    )
    if np.count_nonzero(is_sensor_fault):
        _remove_smearing(
            is_sensor_fault, top_contributors, missing_mask, swept, charts.value_model.scale,
            result.imputed_values, result.deviations, result.expected,
        )  # fmt: skip
    return top_contributors, FaultIsolation(remaining_scores, is_sensor_fault, result.deviation_ewma)


def select_upset_tag(charts: ControlCharts, result: ChartResult, row: int, top_contributor: int) -> int:
    """Return the tag that leads a process upset.

    That is `top_contributor`, unless it deviates only because it stayed constant while another tag moved.
    """
    contributions = _compute_innovation_contributions(charts, result, row)
    magnitudes = np.abs(result.deviations[row])
    moved_tag = int((magnitudes * contributions**2).argmax())
    return (
        moved_tag if contributions[top_contributor] < 0.5 and magnitudes[moved_tag] > 3 else top_contributor
    )


def explain_fault(charts: ControlCharts, result: ChartResult, row: int, first_tag: int) -> FaultExplanation:
    """Reconstruct `first_tag`, then greedily further tags, until no deviation is significant.

    At most MAX_ISOLATED_TAGS are reconstructed, and no more once half of the tags would be unobserved.
    """
    value_model, values = charts.value_model, result.imputed_values[row]
    missing_mask = np.zeros(len(values), bool)
    if result.precision_fractions is not None:
        missing_mask = result.precision_fractions[row] == 0
    contributions = _compute_innovation_contributions(charts, result, row)
    faulty_tags, excluded_mask = [first_tag], missing_mask.copy()
    while True:
        excluded_mask[faulty_tags] = True
        (reconstructed,), (reconstruction_std,), _ = value_model.impute_missing(
            values[None], excluded_mask[None]
        )
        conditional_std = value_model.get_swept_precision(excluded_mask).conditional_std
        scaled_values = (reconstructed - value_model.mean) / value_model.scale
        deviations = scaled_values @ value_model.precision * conditional_std
        is_at_limit = len(faulty_tags) >= MAX_ISOLATED_TAGS or 2 * (excluded_mask.sum() + 1) > len(values)
        if is_at_limit or np.abs(deviations).max() < MIN_FAULTY_DEVIATION:
            break
        faulty_tags.append(int(np.abs(deviations * contributions).argmax()))
    expected = reconstructed - deviations * conditional_std * value_model.scale
    deviations[faulty_tags] = (values - expected)[faulty_tags] / reconstruction_std[faulty_tags]
    expected = np.where(missing_mask, result.expected[row], expected)
    deviations = np.where(missing_mask, result.deviations[row], deviations)
    symptom = _classify_symptom(result, row, first_tag, deviations[first_tag])
    confounded_tag = _find_confounded_tag(first_tag, value_model.get_swept_precision(missing_mask))
    return FaultExplanation(faulty_tags, symptom, values, expected, deviations, confounded_tag)


def _classify_symptom(result: ChartResult, row: int, tag: int, deviation: float) -> Symptom:
    if abs(deviation) > MIN_EVIDENT_DEVIATION:
        return "deviation"
    worst_chart = result.limit_ratios[row].argmax()
    if worst_chart in (TAG_INNOVATION_VARIANCE, INNOVATION_VARIANCE):
        return "dynamics"
    if worst_chart == T2:
        return "joint_excursion"
    return "high_bias" if result.deviation_ewma[row, tag] > 0 else "low_bias"


def _find_confounded_tag(tag: int, swept: SweptPrecision) -> int | None:
    smearing = np.abs(compute_smearing(tag, swept))
    smearing[tag] = 0
    return int(smearing.argmax()) if smearing.max() > MIN_CONFOUNDED_SMEARING else None


def _compute_innovation_contributions(charts: ControlCharts, result: ChartResult, row: int) -> Floats:
    """Return each tag's absolute innovation EWMA, relative to the largest, or ones if none is large."""
    eigenvalues, eigenvectors = charts.innovation_model.spectrum
    shifts = np.abs(result.innovation_ewma[row] @ eigenvectors * np.sqrt(eigenvalues) @ eigenvectors.T)
    return shifts / shifts.max() if shifts.max() > MIN_INNOVATION_EWMA else np.ones(len(shifts))


@compiled
def _isolate_faults(
    limit_ratios: Floats,
    statistics: Floats,
    limits: Floats,
    tag_values: tuple[Floats, Floats, Floats],
    missing_mask: Bools,
    swept: SweptPrecision,
) -> tuple[Ints, Floats, Bools]:
    """Return each row's top contributor, its remaining score, and whether it is a single sensor fault.

    `tag_values` has the `scaled_values`, `deviations` and `deviation_ewma` of a `ChartResult`.
    """
    (row_count, tag_count), (scaled_values, deviations, deviation_ewma) = missing_mask.shape, tag_values
    top_contributors, remaining_scores = np.full(row_count, -1), np.zeros(row_count)
    is_sensor_fault, contributions = np.zeros(row_count, np.bool_), np.empty(tag_count)
    residual_limits, ewma_limits = limits[TAG_RESIDUAL:], limits[TAG_RESIDUAL + tag_count :]
    variance_limits = limits[TAG_RESIDUAL + 2 * tag_count :]
    # A faulty tag is only guaranteed the largest contribution if all tags have the same weight.
    residual_scale, ewma_scale = inf, inf
    for tag in range(tag_count):
        residual_scale = min(residual_scale, residual_limits[tag])
        ewma_scale = min(ewma_scale, ewma_limits[tag])
    for row in range(row_count):
        ratios, residuals, ewma, worst_chart = limit_ratios[row], deviations[row], deviation_ewma[row], T2
        for chart in range(len(ratios)):
            worst_chart = chart if ratios[chart] > ratios[worst_chart] else worst_chart
        if ratios[worst_chart] <= 1:
            continue
        swept = compute_swept_precision(missing_mask[row], swept)
        conditional_std = swept.conditional_std
        variance_statistics = statistics[row, TAG_RESIDUAL + 2 * tag_count :]
        is_level_fault = ratios[TAG_RESIDUAL] > 1 or ratios[TAG_RESIDUAL_EWMA] > 1
        is_variance_fault = not is_level_fault and worst_chart in (
            TAG_INNOVATION_VARIANCE,
            INNOVATION_VARIANCE,
        )
        for tag in range(tag_count):
            if is_variance_fault:
                contributions[tag] = variance_statistics[tag] / variance_limits[tag]
            elif not is_level_fault and worst_chart == T2:  # the correlations hold, but the scores are large
                contributions[tag] = abs(scaled_values[row, tag])
            else:
                contributions[tag] = residuals[tag] ** 2 / residual_scale + ewma[tag] ** 2 / ewma_scale
        top_tag = _find_top_contributor(contributions, missing_mask[row])

        smearing = compute_smearing(top_tag, swept)
        remaining = ratios[MAHALANOBIS] - residuals[top_tag] ** 2 / tag_count / limits[MAHALANOBIS]
        ratio = _compute_remaining_ratio(top_tag, residuals, smearing, residual_limits, MIN_VARIANCE_FRACTION)
        remaining = max(remaining, ratio)
        if ratios[TAG_RESIDUAL] <= 1:  # only as a fallback: the EWMA depends on earlier missing patterns
            ratio = _compute_remaining_ratio(top_tag, ewma, smearing, ewma_limits, MIN_EWMA_VARIANCE_FRACTION)
            remaining = max(remaining, ratio)
        for tag in range(tag_count):
            if is_variance_fault and tag != top_tag:
                remaining = max(remaining, contributions[tag])
        is_tag_fault = is_level_fault or (is_variance_fault and ratios[TAG_INNOVATION_VARIANCE] > 1)
        is_redundant = conditional_std[top_tag] < MAX_CONDITIONAL_STD
        is_sensor_fault[row] = is_tag_fault and remaining <= 1 and is_redundant
        if is_level_fault and remaining > MIN_UPSET_REMAINING_SCORE and ratios[MAHALANOBIS] > 1:
            # In an upset, the largest deviation often belongs to a tag that did not move. Rank the tags by
            # their terms of the Mahalanobis distance instead.
            for tag in range(tag_count):
                contributions[tag] = residuals[tag] / conditional_std[tag] * scaled_values[row, tag]
            top_tag = _find_top_contributor(contributions, missing_mask[row])
        top_contributors[row], remaining_scores[row] = top_tag, remaining
    return top_contributors, remaining_scores, is_sensor_fault


@compiled
def _compute_remaining_ratio(
    faulty_tag: int, deviations: Floats, smearing: Floats, limits: Floats, min_variance_fraction: float
) -> float:
    """Return the limit ratio of a per-tag chart of `deviations`, with `faulty_tag` reconstructed."""
    max_ratio = 0.0
    for tag in range(len(smearing)):
        residual = deviations[tag] - smearing[tag] * deviations[faulty_tag]
        variance_fraction = max(1 - smearing[tag] ** 2, min_variance_fraction)
        max_ratio = max(max_ratio, residual**2 / variance_fraction / limits[tag])
    return max_ratio


@compiled
def _find_top_contributor(contributions: Floats, missing_mask: Bools) -> int:
    top_tag = -1
    for tag in range(len(missing_mask)):
        if not missing_mask[tag] and (top_tag < 0 or contributions[tag] > contributions[top_tag]):
            top_tag = tag
    return top_tag


@compiled
def _remove_smearing(
    is_sensor_fault: Bools,
    top_contributors: Ints,
    missing_mask: Bools,
    swept: SweptPrecision,
    scale: Floats,
    values: Floats,
    deviations: Floats,
    expected: Floats,
) -> None:
    """Recompute `deviations` and `expected` in place, with each row's single faulty sensor left out."""
    for row in range(len(is_sensor_fault)):
        if is_sensor_fault[row]:
            swept, faulty_tag = compute_swept_precision(missing_mask[row], swept), top_contributors[row]
            smearing, conditional_std = compute_smearing(faulty_tag, swept), swept.conditional_std
            faulty_deviation, faulty_expected = deviations[row, faulty_tag], expected[row, faulty_tag]
            for tag in range(len(smearing)):
                std_ratio = sqrt(max(1 - smearing[tag] ** 2, MIN_VARIANCE_FRACTION))
                deviation = (deviations[row, tag] - smearing[tag] * faulty_deviation) / std_ratio
                deviations[row, tag] = deviation
                residual = deviation / std_ratio * conditional_std[tag] * scale[tag]
                expected[row, tag] = values[row, tag] - residual
            deviations[row, faulty_tag], expected[row, faulty_tag] = faulty_deviation, faulty_expected
