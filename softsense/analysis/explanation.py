"""Explains one row: ranks its tags by contribution, and compares observed with expected values."""

from dataclasses import dataclass

import numpy as np

from softsense.analysis.trends import Json, format_timestamps, to_json_numbers
from softsense.monitor.model import Model
from softsense.utils.arrays import Floats, Ints

ROWS_BEFORE, ROWS_AFTER = 120, 60  # the window around the explained row
DEVIATION_THRESHOLD = 3.0  # standard deviations
# No row explains an alarm about a source or about the model.
EXPLAINABLE_KINDS = "process", "sensor", "quality", "drift"


@dataclass(frozen=True)
class ResidualWindow:
    """Consecutive rows. The matrices have shape (row_count, variable_count)."""

    timestamps: Ints
    observed: Floats
    expected: Floats  # given the other tags; NaN where the tag was not scored
    deviations: Floats  # observed minus expected, in standard deviations


def explain_row(
    model: Model,
    window: ResidualWindow,
    row_index: int,
    subject: str | None,
    max_contributions: int,
    max_plotted_tags: int,
) -> Json:
    """Return the explanation (see docs/api.md) of row `row_index` of `window`.

    Tags are ranked by absolute deviation. If `subject` is a tag, it comes first: a small persistent bias or a
    flatline need not have the largest deviation on any one row. If `subject` is a numeric target, tags beyond
    DEVIATION_THRESHOLD come first, then the target's most important inputs: no tag deviates when the plant
    merely runs at the wrong operating point.
    """
    grid, magnitudes = model.variable_grid, np.abs(window.deviations[row_index])
    is_deviating = magnitudes > DEVIATION_THRESHOLD
    is_scored = np.isfinite(window.expected[row_index])
    soft_sensor = next((sensor for sensor in model.regression_models if sensor.target == subject), None)
    subject_index = grid.find_column(subject) if subject and not soft_sensor else None
    ranking = np.argsort(-magnitudes, kind="stable").tolist()
    ranking = [index for index in ranking if is_scored[index] and index != subject_index]
    if soft_sensor:
        weights = {
            importance.tag: importance.share for importance in soft_sensor.validation_report.influences
        }
        ranking.sort(key=lambda index: -np.inf if is_deviating[index] else -weights.get(grid.tags[index], 0))
    if subject_index is not None:
        ranking.insert(0, subject_index)
    plotted_indices = [
        index
        for rank, index in enumerate(ranking[:max_plotted_tags])
        if soft_sensor or rank == 0 or is_deviating[index]
    ]

    def describe_tag(tag_index: int) -> Json:
        tag = grid.tags[tag_index]
        return {"tag": tag, "unit": grid.units.get(tag, ""), "description": grid.descriptions.get(tag, "")}

    def build_contribution(tag_index: int) -> Json:
        cells = [
            matrix[row_index, tag_index] for matrix in (window.deviations, window.observed, window.expected)
        ]
        deviation, observed, expected = to_json_numbers(np.array(cells))
        return describe_tag(tag_index) | {"deviation": deviation, "observed": observed, "expected": expected}

    def build_tag_series(tag_index: int) -> Json:
        return describe_tag(tag_index) | {
            "observed": to_json_numbers(window.observed[:, tag_index]),
            "expected": to_json_numbers(window.expected[:, tag_index]),
        }

    return {
        "time": format_timestamps(window.timestamps[row_index : row_index + 1])[0],
        "blamed": None if subject_index is None else grid.tags[subject_index],
        "target": soft_sensor and soft_sensor.target,
        "contributions": [build_contribution(index) for index in ranking[:max_contributions]],
        "window": format_timestamps(window.timestamps),
        "suspects": [build_tag_series(index) for index in plotted_indices],
    }
