"""Reads all input files of one command together, since some errors show only when files are compared."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from softsense.connectors.files.loading import convert_file_errors, load_file
from softsense.connectors.files.runs import check_runs
from softsense.errors import InputError
from softsense.records import LabResult, Readings, ReadOptions
from softsense.tables.labs.historised import check_not_interpolated, extract_targets
from softsense.tables.labs.results import parse_labs, sort_by_availability
from softsense.tables.options import TagSchema, require_tags
from softsense.tables.parse_context import ParseContext
from softsense.tables.readings import parse_readings
from softsense.tables.samples import get_timestamps, make_time_index, merge_timestamps
from softsense.utils.durations import DAY, MINUTE
from softsense.utils.formatting import format_quoted

_MAX_OUTLIER_TIME_COUNT = 5  # at either end of a file


@dataclass(frozen=True)
class PlantHistory:
    """The readings and lab results for training or replay."""

    runs: list[Readings]  # one for each DATA file
    labs: list[LabResult]  # in order of availability
    row_count: int  # of the non-empty rows of DATA
    notes: list[str]  # for the user, on dropped data
    read_options: ReadOptions = field(default_factory=ReadOptions)  # for a model to store


def read_history_files(
    data_paths: Sequence[Path],
    labs_path: Path | None,
    options: ReadOptions,
    targets: Sequence[str] = (),
    schema: TagSchema | None = None,
) -> PlantHistory:
    """Read the DATA files and the labs file, and check them against each other.

    `targets` are columns of the labs file or of DATA, by default all of the labs file. With `schema`, the
    grid of a trained model, each of its tags is required and the targets are optional.
    """
    contexts: list[tuple[Path, ParseContext]] = []
    labs_by_target: dict[str, list[LabResult]] = {}
    if labs_path is not None:
        context = ParseContext(options, list(targets))
        with convert_file_errors(labs_path):
            labs_by_target = parse_labs(load_file(labs_path, context), context)
            if not labs_by_target and (schema or not targets):
                raise InputError(
                    f"it has {context.format_details['Results'] or 'no column of results'}, and no result "
                    f"for {format_quoted(targets) or 'any target'}. Check its columns."
                )
        contexts.append((labs_path, context))
    labs_file_targets = set(labs_by_target)
    targets = list(targets) or list(labs_by_target)

    runs, row_count, start_time = [], 0, schema.origin if schema else 0
    for path in data_paths:
        readings, context = read_data_file(path, options, targets, schema, start_time)
        readings, column_labs = extract_targets(readings, targets)
        for target in column_labs.keys() - labs_file_targets:
            labs_by_target.setdefault(target, []).extend(column_labs[target])
        if not readings.has_timestamps:
            if labs_path is not None:
                raise InputError(
                    f"{path} has no time column, so the results in {labs_path} cannot be matched to it. "
                    "Add one."
                )
            # Synthetic timestamps leave a gap between files, so that no lag spans two of them.
            period = schema.period if schema else options.period or MINUTE
            start_time = int(get_timestamps(readings.frames[-1])[-1]) + 1000 * period
        runs.append(readings)
        contexts.append((path, context))
        row_count += context.row_count

    if missing_targets := [target for target in targets if target not in labs_by_target and not schema]:
        if labs_path:
            hint = f"{labs_path} has {contexts[0][1].format_details['Results']}"
        else:
            tags = dict.fromkeys(tag for frame in runs[0].frames for tag in frame.columns)
            hint = f"{data_paths[0]} has {format_quoted(tags, 8)}"
        raise InputError(f"No column is named {format_quoted(missing_targets)}: {hint}. Check --target.")
    check_file_timezones(contexts, options)
    check_runs(data_paths, runs)
    for target, labs in labs_by_target.items():
        check_not_interpolated(target, labs)
    notes = [
        f"{path.name}: {note}"
        for path, context in contexts
        for note in context.notes + ([] if path == labs_path else _summarize_invalid_cells(context))
    ]
    labs = sort_by_availability([lab for target in targets for lab in labs_by_target.get(target, [])])
    read_options = _collect_read_options([context for _, context in contexts], options)
    return PlantHistory(runs, labs, row_count, notes, read_options)


def read_data_file(
    path: Path,
    options: ReadOptions,
    targets: Sequence[str] = (),
    schema: TagSchema | None = None,
    start_time: int = 0,
) -> tuple[Readings, ParseContext]:
    """Return the readings in one file, and the context with its detected format and notes.

    Without a time column, its rows get synthetic timestamps from `start_time` on.
    """
    context = ParseContext(options, [*(schema.tags if schema else []), *targets])
    with convert_file_errors(path):
        readings = parse_readings(load_file(path, context), context, schema, start_time)
        if schema:
            require_tags(schema.tags, [tag for frame in readings.frames for tag in frame.columns])
        frames = [frame for frame in readings.frames if len(frame)]
        if not frames:
            raise InputError("it has no rows of data. Export it again.")
        if not schema and not any(dtype.kind == "f" for frame in frames for dtype in frame.dtypes):
            raise InputError(
                "it has no column of numbers. Give a column for each tag, or time, tag and value."
            )
    return _drop_outlier_times(readings, context), context


def check_file_timezones(contexts: list[tuple[Path, ParseContext]], options: ReadOptions) -> None:
    """Raise `InputError` if timestamps with and without a zone are mixed and `options.timezone` is None."""
    aware_paths = [path for path, context in contexts if True in context.zone_flags]
    naive_paths = [path for path, context in contexts if False in context.zone_flags]
    if aware_paths and naive_paths and options.timezone is None:
        naive_times = "others in it" if naive_paths[0] == aware_paths[0] else f"those in {naive_paths[0]}"
        raise InputError(
            f"Timestamps in {aware_paths[0]} have a zone and {naive_times} have none, so they may be hours "
            "apart. Add --timezone with the zone of the latter, such as Europe/Berlin or UTC."
        )


def _collect_read_options(contexts: list[ParseContext], options: ReadOptions) -> ReadOptions:
    """Return `options` with the date order and decimal mark of the files, unless the files disagree."""

    def get_common_value[T](values: Iterable[T | None], default: T | None) -> T | None:
        distinct_values = {value for value in values if value is not None}
        return None if len(distinct_values) > 1 else next(iter(distinct_values), default)

    dayfirst = options.default_dayfirst if options.dayfirst is None else options.dayfirst
    return ReadOptions(
        timezone=options.timezone,
        dayfirst=get_common_value((context.dialect.dayfirst for context in contexts), dayfirst),
        missing=options.missing,
        decimal=get_common_value(
            (context.dialect.decimal for context in contexts), options.decimal or options.default_decimal
        ),
    )


def _summarize_invalid_cells(context: ParseContext) -> list[str]:
    """Return a note on the most common invalid cell texts, or [] if there are none."""
    text_counts = sum(context.invalid_cell_counts.values(), Counter[str]())
    if not text_counts:
        return []
    examples = ", ".join(f"{text[:40]!r} ({cell_count:,})" for text, cell_count in text_counts.most_common(4))
    return [f"cells taken as missing: {examples}{' and others' * (len(text_counts) > 4)}"]


def _drop_outlier_times(readings: Readings, context: ParseContext) -> Readings:
    """Drop a few first or last timestamps, such as 1970-01-01, whose gap to the others exceeds their span."""
    edge_times = merge_timestamps(
        edge
        for timestamps in map(get_timestamps, readings.frames)
        for edge in (timestamps[:100], timestamps[-100:])
    )
    max_outlier_count = min(_MAX_OUTLIER_TIME_COUNT, len(edge_times) // 10)
    if not max_outlier_count:
        return readings
    inner_times = edge_times[max_outlier_count:-max_outlier_count]
    max_gap = max(int(inner_times[-1] - inner_times[0]), 1000 * int(np.median(np.diff(inner_times))), DAY)
    gap_indices = np.flatnonzero(np.diff(edge_times) > max_gap)
    first_time = edge_times[gap_indices[gap_indices < max_outlier_count].max(initial=-1) + 1]
    last_time = edge_times[gap_indices[gap_indices >= max_outlier_count].min(initial=len(edge_times) - 1)]
    outliers = edge_times[(edge_times < first_time) | (edge_times > last_time)]
    if not len(outliers):
        return readings
    outlier_texts = format_quoted(f"{pd.Timestamp(time):%Y-%m-%d %H:%M}" for time in outliers)
    context.notes.append(f"left out times far from all others: {outlier_texts}")
    frames = [pd.DataFrame(index=make_time_index(np.array([first_time, last_time])))]
    for frame in readings.frames:
        timestamps = get_timestamps(frame)
        is_kept = (timestamps >= first_time) & (timestamps <= last_time)
        early_rows = np.flatnonzero(timestamps < first_time)
        if (
            len(early_rows)
            and first_time not in timestamps
            and context.format_details["Layout"].startswith("long")
        ):
            # An export of changes starts with each tag's last change, however old: its initial value.
            is_kept[early_rows[-1]] = True
        frames.append(frame[is_kept].set_axis(make_time_index(np.maximum(timestamps[is_kept], first_time))))
    return replace(readings, frames=frames[::-1])
