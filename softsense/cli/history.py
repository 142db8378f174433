"""Load the history for `train`, `train-fleet` and `replay`, from files or from a plant.toml's historian."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from softsense.cli.options import parse_period_flag, parse_time_flag, reject_flags
from softsense.errors import InputError
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
lazy from softsense.config import read_config
lazy from softsense.config.plant import MonitorSettings
lazy from softsense.connectors.files import PlantHistory, read_history_files
lazy from softsense.connectors.historians.history import read_historian
lazy from softsense.monitor.persistence import load
lazy from softsense.records import Readings, ReadOptions
lazy from softsense.tables.options import TagSchema
lazy from softsense.tables.samples import get_timestamps, merge_timestamps


def load_history(
    data_paths: Sequence[Path],
    labs_path: Path | None,
    options: ReadOptions,
    time_range: tuple[str | None, str | None],
    monitor_name: str | None,
    targets: Sequence[str],
    schema: TagSchema | None = None,
    defaults: ReadOptions | None = None,
) -> PlantHistory:
    """Read `data_paths`, which are data files or one plant.toml.

    `options` come from the flags, and override the model's `defaults`. `time_range` holds --from and --to.
    """
    start_text, end_text = time_range
    if data_paths[0].suffix != ".toml":
        reject_flags({"--monitor": monitor_name}, "applies only when DATA is a plant.toml. Leave it out.")
        options = options.apply_defaults(defaults or ReadOptions())
        start, end = MIN_TIMESTAMP, MAX_TIMESTAMP
        if start_text is not None:
            start = parse_time_flag(start_text, "--from", options.timezone)
        if end_text is not None:
            end = parse_time_flag(end_text, "--to", options.timezone, is_end=True)
        history = read_history_files(data_paths, labs_path, options, targets, schema)
        if start_text is None and end_text is None:
            return history
        return _select_time_range(history, start, end, "between --from and --to")

    if start_text is None or end_text is None or labs_path or len(data_paths) > 1:
        raise InputError("To read a historian, give one plant.toml with --from and --to, and no other file.")
    reject_flags(
        {
            "--missing": options.missing,
            "--decimal": options.decimal,
            "--dayfirst": options.dayfirst,
            "--monthfirst": options.dayfirst is False,
        },
        "applies only to files. For a historian, set the keys of its source in plant.toml.",
    )
    monitor = read_config(data_paths[0]).get_monitor(monitor_name)
    defaults = defaults or load_read_defaults(monitor)
    return read_monitor_sources(monitor, (start_text, end_text), options.timezone, defaults, targets, schema)


def read_monitor_sources(
    monitor: MonitorSettings,
    time_range: tuple[str, str],
    timezone: str | None,
    defaults: ReadOptions,
    targets: Sequence[str],
    schema: TagSchema | None = None,
) -> PlantHistory:
    """Read the sources as the daemon would for a model with `defaults`. `time_range` is in `timezone`."""
    readings = monitor.readings.apply_defaults(defaults)
    labs = monitor.labs and monitor.labs.apply_defaults(defaults)
    timezone = timezone or defaults.timezone
    start = parse_time_flag(time_range[0], "--from", timezone)
    end = parse_time_flag(time_range[1], "--to", timezone, is_end=True)
    monitor = monitor.model_copy(update={"readings": readings, "labs": labs})
    history = read_historian(monitor, start, end, targets, schema)
    # Store only the options that both sources share, since the model's become the defaults of both.
    sources = [source for source in (readings, labs) if source]
    timezones = {source.read_options.timezone for source in sources if hasattr(source, "timezone")}
    missing_values = {source.read_options.missing for source in sources}
    read_options = replace(
        defaults,
        timezone=timezones.pop() if len(timezones) == 1 else defaults.timezone,
        missing=missing_values.pop() if len(missing_values) == 1 else defaults.missing,
    )
    return replace(history, read_options=read_options)


def load_read_defaults(monitor: MonitorSettings) -> ReadOptions:
    """Return the read options of the monitor's model file, on which its sources may rely."""
    with suppress(InputError):  # it has no model yet
        return load(monitor.model).provenance.options.read_options
    return ReadOptions()


def check_time_flags(history: PlantHistory, period: int | None, is_set_by_flag: Mapping[str, object]) -> None:
    """Reject flags that take a duration if the rows have no timestamps and no `period` was given."""
    if period is None and not all(run.has_timestamps for run in history.runs):
        reject_flags(
            is_set_by_flag,
            "is a length of time, but the data has no time column. Add --period with the time between its "
            "rows, such as 1min.",
        )


def read_faults(
    flag_values: Sequence[str], history: PlantHistory, options: ReadOptions
) -> tuple[list[tuple[str, Readings]], list[tuple[int, int]]]:
    """Return the labelled readings that --fault names, and the periods of those taken from `history`."""
    examples, periods = [], []
    for text in flag_values:
        label, _, source = (part.strip() for part in text.partition("="))
        if not label or not source:
            raise InputError(
                f"--fault {text!r} is incomplete. Write it like leak=2025-03-01T08:00..2025-03-01T12:00."
            )
        if Path(source).is_file() or not source[:4].isdigit():
            runs = read_history_files([Path(source)], None, options.apply_defaults(history.read_options)).runs
        else:
            periods.append(parse_period_flag(source, "--fault", options.timezone))
            runs = _select_time_range(history, *periods[-1], f"in the period of --fault {label}").runs
        examples += [(label, run) for run in runs]
    return examples, periods


def _select_time_range(history: PlantHistory, start: int, end: int, range_description: str) -> PlantHistory:
    """Return the readings and lab results from `start` to `end`, both included."""
    runs, row_count = [], 0
    for run in history.runs:
        frames = [
            frame.iloc[slice(*get_timestamps(frame).searchsorted([start, end + 1]))] for frame in run.frames
        ]
        if run_row_count := len(merge_timestamps(map(get_timestamps, frames))):
            runs.append(replace(run, frames=frames))
            row_count += run_row_count
    if not runs:
        raise InputError(f"The data has no rows {range_description}. `softsense inspect` shows its span.")
    labs = [lab for lab in history.labs if start <= lab.time <= end]
    return replace(history, runs=runs, labs=labs, row_count=row_count)
