"""Checks that several DATA files are separate runs of one plant."""

from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd

from softsense.errors import InputError
from softsense.records import Readings
from softsense.tables.samples import get_timestamps
from softsense.utils.formatting import format_quoted

_COMPARED_TAG_COUNT = 10  # of each file


def check_runs(paths: Sequence[Path], runs: Sequence[Readings]) -> None:
    """Raise `InputError` if the files have largely different tags, or duplicate each other's rows."""
    if len(runs) > 1:
        _check_common_tags(paths, runs)
        _check_no_overlap(paths, runs)


def _check_common_tags(paths: Sequence[Path], runs: Sequence[Readings]) -> None:
    """A tag can be trained only on rows that also have most other tags: over two thirds of all."""
    tags_by_run = [dict.fromkeys(tag for frame in run.frames for tag in frame.columns) for run in runs]
    all_tags = dict.fromkeys(tag for tags in tags_by_run for tag in tags)
    usable_tags = {tag for tags in tags_by_run if 3 * len(tags) > 2 * len(all_tags) for tag in tags}
    for path, tags in zip(paths, tags_by_run, strict=True):
        if unusable_tags := [tag for tag in tags if tag not in usable_tags]:
            missing_tags = format_quoted((tag for tag in all_tags if tag not in tags), 3)
            raise InputError(
                f"{path} has {format_quoted(unusable_tags, 3)}, but lacks the other files' {missing_tags}. "
                "Join a period's tags into one file, and give lab results with --labs."
            )


def _check_no_overlap(paths: Sequence[Path], runs: Sequence[Readings]) -> None:
    """Rows held out from one file would leak into training through the other, and bias the validation."""
    samples = [
        (path, _select_compared_tags(run))
        for path, run in zip(paths, runs, strict=True)
        if run.has_timestamps
    ]
    for (other_path, other_frames), (path, frames) in permutations(samples, 2):
        fractions = [
            _compute_overlap(frames[tag], other_frames[tag]) for tag in frames.keys() & other_frames.keys()
        ]
        if fractions and (fraction := np.median(fractions)) > 0.1:
            raise InputError(
                f"{fraction:.0%} of {path} is also in {other_path}, and would count twice. "
                "Give files that do not overlap."
            )


def _select_compared_tags(run: Readings) -> dict[str, pd.DataFrame]:
    frames = {tag: frame for frame in run.frames if len(frame) for tag in frame.columns}
    return {tag: frames[tag][[tag]] for tag in sorted(frames)[:_COMPARED_TAG_COUNT]}


def _compute_overlap(frame: pd.DataFrame, other_frame: pd.DataFrame) -> float:
    """Return the fraction of a tag's samples in `frame` that `other_frame` duplicates."""
    if frame.index[0] > other_frame.index[-1] or other_frame.index[0] > frame.index[-1]:
        return 0.0
    _, rows, other_rows = np.intersect1d(
        get_timestamps(frame), get_timestamps(other_frame), return_indices=True
    )
    values, other_values = frame.to_numpy()[rows, 0], other_frame.to_numpy()[other_rows, 0]
    # Simulated runs share timestamps and set points, so the values must vary and nearly all be equal.
    is_equal = (values == other_values) | pd.isna(values) | pd.isna(other_values)
    return len(rows) / len(frame) if len(pd.unique(values)) > 2 and is_equal.mean() > 0.99 else 0.0
