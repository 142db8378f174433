"""Reads a time range from a configured historian, for `train` and `replay`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from softsense.config.connections import FileSource, SourceSettings
from softsense.config.plant import MonitorSettings
from softsense.connectors.base import PollResult, SourceRequest, check_source_timezones
from softsense.connectors.files import PlantHistory
from softsense.connectors.historians.late_data import LOOK_BACK
from softsense.connectors.historians.source import Historian
from softsense.connectors.mapping import MappedSource, ValueChanges
from softsense.connectors.registry import connect_source
from softsense.errors import InputError, RetryableError
from softsense.records import LabResult, Readings
from softsense.tables.labs.historised import check_not_interpolated
from softsense.tables.options import TagSchema, normalize_name
from softsense.tables.samples import get_timestamps, make_time_index, merge_timestamps
from softsense.tables.vocabulary import EMPTY_MARKERS, is_bad_value_text
from softsense.utils.durations import MINUTE
from softsense.utils.formatting import format_quoted
from softsense.utils.timestamps import format_iso

MAX_CELL_COUNT = 5 * 10**8


def read_historian(
    monitor: MonitorSettings,
    start: int,
    end: int,
    targets: Sequence[str] = (),
    schema: TagSchema | None = None,
) -> PlantHistory:
    """Read the readings and lab results of `monitor` from `start` to `end`, both inclusive.

    With a `schema`, only its tags are read. Without one, every tag of the source is.
    """
    try:
        present_names = _list_model_names(monitor.readings)
        normalized_names = set(map(normalize_name, present_names))
        if schema and (absent := [tag for tag in schema.tags if normalize_name(tag) not in normalized_names]):
            raise InputError(
                f"The historian has no {format_quoted(absent)}. Map the model's names with `tags`."
            )
        if (
            not schema
            and not monitor.labs
            and (absent := [name for name in targets if normalize_name(name) not in normalized_names])
        ):
            raise InputError(
                f"The historian has no {format_quoted(absent)}. Correct --target, or add a `labs` source."
            )
        tags = (
            list(schema.tags)
            if schema
            else [name for name in present_names if normalize_name(name) not in map(normalize_name, targets)]
        )
        request = SourceRequest(
            "history", tags, [] if monitor.labs else list(targets), schema.period if schema else MINUTE
        )
        if schema:
            request = replace(request, levels={tag: list(levels) for tag, levels in schema.levels.items()})
        frames, labs = _read_frames(monitor.readings, request, start, end) if tags else ([], [])
        timestamps = merge_timestamps(map(get_timestamps, frames))
        if not len(timestamps):
            raise InputError(
                f"The historian has no readings from {format_iso(start)} to {format_iso(end)}. "
                "Give another span."
            )
        if schema:
            max_holds = getattr(schema, "max_hold_on_change", {})
            frames = _read_held_values(monitor.readings, request, int(timestamps[0]), max_holds) + frames
        else:
            frames = [frame.apply(_infer_column_type) for frame in frames]
        if monitor.labs and (targets or not schema):
            period = (
                schema.period if schema else int(np.median(np.diff(timestamps))) if len(timestamps) > 1 else 0
            )
            labs_request = SourceRequest("history", [], list(targets), period)
            with (
                closing(connect_source(monitor.readings, request)) as readings_source,
                closing(connect_source(monitor.labs, labs_request)) as labs_source,
            ):
                check_source_timezones(readings_source, labs_source)
            labs = _read_lab_results(monitor.labs, labs_request, start, end)
    except RetryableError as error:
        raise InputError(f"{str(error).rstrip('.')}. Try again once it answers.") from None
    for target in {lab.target for lab in labs}:  # one slice may be too short to show interpolation
        check_not_interpolated(target, [lab for lab in labs if lab.target == target])
    return PlantHistory(
        [Readings(frames)], sorted(labs, key=lambda lab: lab.available or lab.time), len(timestamps), []
    )


def _open_historian(settings: SourceSettings, request: SourceRequest) -> tuple[MappedSource, Historian]:
    if settings.type not in ("influxdb", "sql"):
        raise InputError(
            f"A {settings.type} source cannot be asked for a span: only influxdb and sql can. "
            "Give an exported file in place of plant.toml."
        )
    mapped_source = connect_source(settings, request)
    assert isinstance(mapped_source.source, Historian)
    return mapped_source, mapped_source.source


def _list_model_names(settings: SourceSettings) -> list[str]:
    """Return the source's tag names, translated by the `tags` setting."""
    model_names = {normalize_name(source_name): name for name, source_name in settings.tags.items()}
    with closing(_open_historian(settings, SourceRequest("history", [], [], MINUTE))[1]) as historian:
        return [
            model_names.get(normalize_name(name), name)
            for name in historian.list_names()
            if normalize_name(name) in model_names or name not in settings.tags
        ]


def _read_frames(
    settings: SourceSettings, request: SourceRequest, start: int, end: int
) -> tuple[list[pd.DataFrame], list[LabResult]]:
    mapped_source, historian = _open_historian(settings, request)
    frames_by_columns, labs, cell_count = defaultdict(list), [], 0
    changes: ValueChanges = {}
    with closing(historian):
        for poll_result in historian.iter_slices(start - 1, end):
            poll_result = mapped_source.map_poll_result(poll_result, changes)
            labs += poll_result.labs
            for frame in poll_result.readings.frames:
                frames_by_columns[tuple(frame.columns)].append(frame)
                cell_count += frame.size
            if cell_count > MAX_CELL_COUNT:
                raise InputError(f"That span has over {MAX_CELL_COUNT:,} readings. Give a shorter one.")
    return [pd.concat(frames) for names, frames in frames_by_columns.items() if names], labs


def _read_held_values(
    settings: SourceSettings, request: SourceRequest, first_timestamp: int, max_holds: Mapping[str, int]
) -> list[pd.DataFrame]:
    """Return the earlier samples that still hold at `first_timestamp`, moved to that time."""
    mapped_source, historian = _open_historian(settings, request)
    with closing(historian):
        last_values = mapped_source.map_poll_result(
            PollResult(
                historian.read_last_values(
                    historian.request.tags, first_timestamp - LOOK_BACK, first_timestamp - 1
                )
            ),
            {},
        )
    return [
        frame.iloc[-1:][held_tags].set_axis(make_time_index(np.array([first_timestamp])))
        for frame in last_values.readings.frames
        if (
            held_tags := [
                tag
                for tag in frame.columns
                if first_timestamp - get_timestamps(frame)[-1] < max_holds.get(tag, 0)
            ]
        )
    ]


def _infer_column_type(cells: pd.Series[Any]) -> pd.Series[Any]:
    """Convert text to floats if at least half of it is numeric. Otherwise it is categorical."""
    if cells.dtype == float:
        return cells
    missing_texts = [
        text for text in cells.dropna().unique() if isinstance(text, str) and _is_missing_text(text)
    ]
    cells = cells.mask(cells.isin(missing_texts))
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    return numbers if 2 * numbers.count() >= cells.count() else cells


def _is_missing_text(text: str) -> bool:
    return is_bad_value_text(text) or normalize_name(text) in EMPTY_MARKERS


def _read_lab_results(
    settings: SourceSettings, request: SourceRequest, start: int, end: int
) -> list[LabResult]:
    if isinstance(settings, FileSource):
        with closing(connect_source(settings, request)) as source:
            labs = (source if request.targets else source.source).poll(b"", start - 1).labs
        return [lab for lab in labs if start <= lab.time <= end]
    mapped_source, historian = _open_historian(
        settings, replace(request, targets=request.targets or _list_model_names(settings))
    )
    with closing(historian):
        return mapped_source.map_poll_result(historian.read_lab_range(start - 1, end), {}).labs
