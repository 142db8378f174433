"""Align raw readings, and select the rows and tags that the model is fitted on."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from softsense.errors import InputError
from softsense.monitor.grid import Grid, fit_grid
from softsense.monitor.grid.sparse_history import align_history
from softsense.monitor.operating_state import (
    OFF,
    UNREADABLE,
    UNTRAINED,
    OperatingStateRules,
    parse_running_conditions,
    resolve_tag_name,
)
from softsense.monitor.options import TrainingOptions
from softsense.monitor.sensor_validation.checks import has_insufficient_data
from softsense.monitor.sensor_validation.redundant_tags import RedundantTag
from softsense.monitor.training.dataset import TrainingDataset
from softsense.monitor.training.screening import screen_shutdowns, screen_tags
from softsense.monitor.training.tag_selection import select_monitored_tags
from softsense.records import Readings
from softsense.utils.arrays import Bools, Ints
from softsense.utils.formatting import format_list, format_timestamp

MIN_ROW_COUNT = 50
MIN_ROWS_PER_MODE = 100
MAX_TAG_COUNT = 3000
MAX_MODE_COUNT = 30
MAX_MODE_TAG_VALUES = 300  # distinct values, including those too rare to be a mode
DEFAULT_SETTLING_STEPS = 30


@dataclass(frozen=True)
class PreparedData:
    """The screened dataset. Its columns are `grid.tags`: monitored tags, digital states, then the others."""

    dataset: TrainingDataset
    grid: Grid
    monitored_tags: list[str]
    input_tags: list[str]  # of the soft sensors: the monitored tags and the digital states
    redundant_tags: list[RedundantTag]
    state_rules: OperatingStateRules
    operating_states: Ints  # of each row
    is_insufficient_data: Bools  # the rows with too few valid tags
    dropped_tags: dict[str, str]  # the reason for each
    advice: list[str]


def prepare_data(runs: list[Readings], options: TrainingOptions) -> PreparedData:
    """Fit a grid to `runs`, align them on it, and screen their rows and tags."""
    grid = fit_grid(runs, options.period)
    excluded_tags = {resolve_tag_name(grid, name, "--exclude") for name in options.exclude}
    rules = OperatingStateRules(
        parse_running_conditions(options.running, grid) if options.running else [],
        DEFAULT_SETTLING_STEPS * grid.period if options.settle is None else options.settle,
        resolve_tag_name(grid, options.mode, "--mode") if options.mode else None,
        mode_values=[],
    )
    rule_tags = rules.tags
    digital_tags = [tag for tag in grid.levels if tag not in excluded_tags]
    numeric_tags = [
        tag
        for tag in grid.tags
        if tag not in excluded_tags and tag not in grid.levels and tag != rules.mode_tag
    ]
    _check_tag_count(numeric_tags, {})
    grid = grid.select_tags(dict.fromkeys([*numeric_tags, *digital_tags, *rule_tags]))
    dataset = TrainingDataset.from_runs([rows for run in runs for rows in align_history(grid, run)])

    advice = _drop_skipped_periods(dataset, options.skip)
    dataset.drop_rows(np.asarray(np.isnan(dataset.values).all(1)), "no readings")
    rules, operating_states = _find_modes(dataset, grid, rules)
    running_condition = _screen_modes(dataset, operating_states, numeric_tags)
    if running_condition and not rules.running_conditions:
        advice.append(
            "The history has a shutdown. So that the next raises no alarm, "
            f'add --running "{running_condition}".'
        )
    monitored_tags, redundant_tags, dropped_tags = select_monitored_tags(dataset, numeric_tags)
    _check_tag_count(monitored_tags, dropped_tags)

    redundant_tags = [relation for relation in redundant_tags if relation.tag not in rule_tags]
    input_tags = monitored_tags + digital_tags
    tags = list(dict.fromkeys([*input_tags, *rule_tags, *(relation.tag for relation in redundant_tags)]))
    dataset.select_columns([grid.tags.index(tag) for tag in tags])
    is_insufficient_data = has_insufficient_data(np.isnan(dataset.values[:, : len(monitored_tags)]))
    dataset.drop_rows(is_insufficient_data, "too few tags")
    require_segments(dataset, dataset.is_used)
    if is_insufficient_data.any():  # a selected tag may have had its values only in those rows
        _require_overlap(dataset, monitored_tags)
    return PreparedData(
        dataset,
        grid.select_tags(tags),
        monitored_tags,
        input_tags,
        redundant_tags,
        rules,
        operating_states,
        is_insufficient_data,
        dropped_tags,
        advice,
    )


def require_segments(dataset: TrainingDataset, row_mask: Bools) -> list[slice]:
    """Return the segments of `row_mask`, or raise InputError if it has fewer than MIN_ROW_COUNT rows."""
    if row_mask.sum() < MIN_ROW_COUNT:
        removals = [f"{removal.rows} ({removal.reason})" for removal in dataset.removals if not removal.tag]
        details = f" Left out: {format_list(removals)}." if removals else ""
        raise InputError(
            f"Training needs {MIN_ROW_COUNT} usable rows, and the data has {row_mask.sum()}.{details} "
            "Export a longer period of normal operation."
        )
    return dataset.find_segments(row_mask)


def _drop_skipped_periods(dataset: TrainingDataset, periods: list[tuple[int, int]]) -> list[str]:
    """Drop the rows in `periods`, ends included. Return a warning for each period that has no rows."""
    warnings = []
    for start, end in periods:
        is_skipped = (dataset.timestamps >= start) & (dataset.timestamps <= end)
        dataset.drop_rows(is_skipped, "excluded")
        if not is_skipped.any():
            warnings.append(
                f"The period to skip from {format_timestamp(start)} is not in the data. Check its dates."
            )
    return warnings


def _find_modes(
    dataset: TrainingDataset, grid: Grid, rules: OperatingStateRules
) -> tuple[OperatingStateRules, Ints]:
    """Return `rules` with the modes that have MIN_ROWS_PER_MODE rows, and each row's operating state.

    The rows that are in none of these modes are dropped.
    """
    if rules.mode_tag is not None:
        values = dataset.values[dataset.is_used, grid.tags.index(rules.mode_tag)]
        if (value_count := len(np.unique(values))) > MAX_MODE_TAG_VALUES:
            raise InputError(
                f"{rules.mode_tag} has {value_count:,} values, but --mode allows at most "
                f"{MAX_MODE_TAG_VALUES}. Give a tag that names the grade."
            )
    dataset.drop_rows(_classify_rows(dataset, grid, rules) == OFF, "not running, or settling")
    require_segments(dataset, dataset.is_used)
    if rules.mode_tag is not None:
        values = dataset.values[dataset.is_used, grid.tags.index(rules.mode_tag)]
        row_counts = Counter(values[~np.isnan(values)].tolist())
        modes = sorted(value for value, row_count in row_counts.items() if row_count >= MIN_ROWS_PER_MODE)
        if not 0 < len(modes) <= MAX_MODE_COUNT:
            raise InputError(
                f"{rules.mode_tag} has {len(modes)} values that last for {MIN_ROWS_PER_MODE} rows, but "
                f"--mode needs 1 to {MAX_MODE_COUNT}. Name a tag that holds the grade, or give more history."
            )
        rules = replace(rules, mode_values=modes)
    operating_states = _classify_rows(dataset, grid, rules)
    dataset.drop_rows(operating_states == UNTRAINED, "a mode with too few rows")
    dataset.drop_rows(operating_states == UNREADABLE, "state unknown")
    return rules, operating_states


def _classify_rows(dataset: TrainingDataset, grid: Grid, rules: OperatingStateRules) -> Ints:
    """Return each row's operating state, classifying each run independently."""
    return np.concatenate(
        [
            rules.classify_rows(dataset.timestamps[run], dataset.values[run], grid, rules.create_tracker())
            for run in dataset.list_runs()
        ]
    )


def _screen_modes(dataset: TrainingDataset, operating_states: Ints, tags: list[str]) -> str | None:
    """Screen the rows of each mode separately. Return a running condition if any has a shutdown."""
    running_condition = None
    for mode in np.unique(operating_states[dataset.is_used]):
        row_mask = operating_states == mode
        running_condition = screen_shutdowns(dataset, row_mask, tags) or running_condition
        screen_tags(dataset, row_mask, tags)
    return running_condition


def _require_overlap(dataset: TrainingDataset, tags: list[str]) -> None:
    """Raise InputError if any of `tags`, the first columns, does not vary within the used rows."""
    disjoint_tags = [
        tag
        for tag, values in zip(tags, dataset.iter_columns(dataset.is_used, len(tags)), strict=True)
        if not np.nanmax(values, initial=-np.inf) > np.nanmin(values, initial=np.inf)
    ]
    if disjoint_tags:
        raise InputError(
            f"The values of {format_list(disjoint_tags)} come from other times than those of most tags. "
            "Export the same period for all, or leave these out with --exclude."
        )


def _check_tag_count(tags: list[str], dropped_tags: dict[str, str]) -> None:
    if len(tags) > MAX_TAG_COUNT:
        raise InputError(
            f"{len(tags)} tags are more than the limit of {MAX_TAG_COUNT}. Train one model for each unit."
        )
    if len(tags) < 2:
        reasons = [f"{tag} ({reason})" for tag, reason in dropped_tags.items()]
        details = f" Left out: {format_list(reasons)}." if reasons else ""
        raise InputError(
            f"A monitor needs 2 numeric tags that vary, and the data has {len(tags)}.{details} "
            "Export more tags, or see how the file was read with `softsense inspect`."
        )
