"""Handles lab results that a historian exports as readings: held on every row, or linearly interpolated."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from softsense.errors import InputError
from softsense.records import LabResult, Readings
from softsense.tables.cells.numbers import QUALIFIERS
from softsense.tables.options import match_names
from softsense.tables.samples import get_timestamps
from softsense.utils.durations import HOUR

_MIN_ARTIFACT_FRACTION = 0.8  # of a target's values, for it to count as held or interpolated
_DETECTION_LIMIT = re.compile(r"([<>])(-?[\d.]+(?:e[-+]\d+)?)")  # in the canonical form of `ValueConverter`


def extract_targets(
    readings: Readings, targets: Sequence[str]
) -> tuple[Readings, dict[str, list[LabResult]]]:
    """Return `readings` without the columns of `targets`, and the lab results in those columns."""
    target_by_column = match_names(targets, {tag for frame in readings.frames for tag in frame.columns})
    if not target_by_column:
        return readings, {}
    labs_by_target = {}
    for name, target in target_by_column.items():
        column = pd.concat([frame[name] for frame in readings.frames if name in frame])
        column = column.sort_index(kind="stable").dropna()
        is_repeat = (column == column.shift()).to_numpy()
        is_categorical = all(
            isinstance(cell, str) and not _DETECTION_LIMIT.fullmatch(cell) for cell in column.unique()
        )
        # If only the rows of samples are filled, two equal consecutive values are two results.
        is_sparse = 2 * len(column) < max(map(len, readings.frames))
        if not is_sparse or (not is_categorical and is_repeat.sum() > len(column) / 2):
            column = column[~is_repeat]
        samples = zip(get_timestamps(column.to_frame()).tolist(), column.tolist(), strict=True)
        labs_by_target[target] = [_to_lab_result(target, time, cell) for time, cell in samples]
    frames = [frame.drop(columns=list(target_by_column), errors="ignore") for frame in readings.frames]
    return replace(readings, frames=frames), labs_by_target


def drop_held_results(labs: list[LabResult]) -> list[LabResult]:
    """Drop the repeats from one target's results, if most repeat the previous number within an hour.

    No lab reports the same number that often, so the repeats are a historian's zero-order hold.
    """
    is_repeat = [
        (previous.value, previous.qualifier) == (lab.value, lab.qualifier)
        and 0 < lab.time - previous.time <= HOUR
        for previous, lab in pairwise(labs)
    ]
    is_uncensored = [isinstance(lab.value, float) and not lab.qualifier for lab in labs[1:]]
    if np.logical_and(is_repeat, is_uncensored).sum() <= max(_MIN_ARTIFACT_FRACTION * sum(is_uncensored), 10):
        return labs
    return [lab for lab, is_held in zip(labs, [False, *is_repeat], strict=True) if not is_held]


def check_not_interpolated(target: str, labs: list[LabResult]) -> None:
    """Raise `InputError` if the values are piecewise linear, since each then leaks the next result."""
    slopes = np.diff([lab.value for lab in labs if isinstance(lab.value, float)])
    slope_changes, slope_magnitudes = np.abs(np.diff(slopes)), np.abs(slopes[1:])
    is_linear, is_breakpoint = slope_changes < 0.01 * slope_magnitudes, slope_changes > 0.5 * slope_magnitudes
    if is_breakpoint.sum() >= 5 and is_linear.mean() > _MIN_ARTIFACT_FRACTION:
        raise InputError(
            f"{target} runs in straight lines from one result to the next, so each row gives the next "
            "result away. Export its recorded values, not interpolated ones."
        )


def _to_lab_result(target: str, time: int, cell: float | str) -> LabResult:
    if isinstance(cell, str) and (match := _DETECTION_LIMIT.fullmatch(cell)):
        return LabResult(target, time, None, float(match[2]), QUALIFIERS[match[1]])
    return LabResult(target, time, None, cell)
