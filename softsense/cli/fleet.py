"""`softsense train-fleet`: train the monitors of a config, locally or on a Dask cluster."""

from collections import Counter
from dataclasses import replace
from typing import Annotated
lazy from concurrent.futures import ThreadPoolExecutor
lazy from contextlib import ExitStack, closing
lazy from fnmatch import fnmatchcase

import typer

from softsense.cli.history import load_history, load_read_defaults, read_monitor_sources
from softsense.cli.options import ConfigFile, parse_period_flag, reject_flags
from softsense.cli.progress import show_progress
from softsense.errors import InputError, RetryableError
from softsense.utils.durations import parse_duration
lazy from softsense.config import read_config
lazy from softsense.config.connections import FileSource
lazy from softsense.config.plant import MonitorSettings
lazy from softsense.connectors.files import PlantHistory
lazy from softsense.daemon.cluster.connection import ClusterConnection
lazy from softsense.daemon.cluster.tasks import train_model
lazy from softsense.monitor.options import TrainingOptions
lazy from softsense.monitor.persistence import from_bytes, save
lazy from softsense.utils.blas_threads import limit_native_threads
lazy from softsense.utils.redaction import format_error

commands = typer.Typer()
MAX_CONCURRENT_TRAININGS = 16  # each keeps its history in this process's memory


@commands.command("train-fleet")
def train_fleet(
    config: ConfigFile,
    start: Annotated[str, typer.Option("--from", metavar="WHEN", help="The start of the history.")],
    end: Annotated[str, typer.Option("--to", metavar="WHEN", help="Its end. A date includes its day.")],
    patterns: Annotated[
        list[str] | None,
        typer.Option("--monitor", metavar="PATTERN", help="Only these monitors, such as 'pump *'."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--replace", help="Also those that have a model.")] = False,
    target: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A quality to predict. Default: all in `labs`.")
    ] = None,
    exclude: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A tag to leave out.")] = None,
    lab_delay: Annotated[str | None, typer.Option(metavar="TIME", help="From sample to result.")] = None,
    running: Annotated[str | None, typer.Option(metavar="TEST", help="When it runs: 'flow > 5'.")] = None,
    mode: Annotated[str | None, typer.Option(metavar="TAG", help="The grade or mode.")] = None,
    budget: Annotated[str, typer.Option(metavar="TIME", help="Time between false alarms.")] = "1w",
) -> None:
    """Train each monitor of a plant.toml from its source."""
    plant = read_config(config)
    parse_period_flag(f"{start}..{end}", "--from..--to", None)
    delay = None if lab_delay is None else parse_duration(lab_delay)
    options = TrainingOptions(
        exclude=exclude or [],
        running=running,
        mode=mode,
        budget=parse_duration(budget, is_long_term=True),
        lab_delay=delay,
    )
    matching_monitors = [
        monitor
        for monitor in plant.monitors
        if any(fnmatchcase(monitor.name, pattern) for pattern in patterns or ["*"])
    ]
    if not matching_monitors:
        raise InputError(f"No monitor's name matches {patterns}. Correct --monitor.")
    if not target and not any(monitor.labs for monitor in matching_monitors):
        reject_flags(
            {"--lab-delay": lab_delay},
            "needs a target, and no monitor has `labs`. Add --target, or leave it out.",
        )
    pending_monitors = [monitor for monitor in matching_monitors if overwrite or not monitor.model.exists()]
    for path, monitor_count in Counter(monitor.model for monitor in pending_monitors).items():
        if monitor_count > 1:
            raise InputError(
                f"{monitor_count} monitors share {path}. "
                "Put {{asset}} in `model`, or pick one with --monitor."
            )

    with ExitStack() as stack:
        stack.enter_context(limit_native_threads())
        cluster = (
            stack.enter_context(closing(ClusterConnection(plant.scheduler))) if plant.scheduler else None
        )
        if cluster:
            cluster.open()
            if cluster.error_message:
                raise InputError(f"The scheduler cannot be used. {cluster.error_message}")

        def try_training(monitor: MonitorSettings) -> tuple[bool, str]:
            """Return whether training succeeded, and its summary or error."""
            try:
                history = _read_monitor_history(monitor, (start, end), target or [])
                return True, _train_monitor(monitor, history, options, cluster)
            except Exception as error:  # one monitor's failure must not stop the others
                return False, format_error(error)

        pool = ThreadPoolExecutor(
            min(sum(cluster.workers.values()) + 1, MAX_CONCURRENT_TRAININGS) if cluster else 1
        )
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        trained_count, outcomes = 0, pool.map(try_training, pending_monitors)
        for monitor in pending_monitors:
            with show_progress(f"Training {monitor.name}"):
                succeeded, message = next(outcomes)
            typer.echo(f"{'ok   ' if succeeded else 'FAULT'} {monitor.name}: {message}")
            trained_count += succeeded
    kept_count = len(matching_monitors) - len(pending_monitors)
    kept_note = f" Kept the models of {kept_count}; --replace trains those too." if kept_count else ""
    typer.echo(f"Trained {trained_count}.{kept_note}")
    if trained_count < len(pending_monitors):
        raise InputError(
            f"{len(pending_monitors) - trained_count} of the monitors failed. "
            "Correct them, and run this again."
        )


def _read_monitor_history(
    monitor: MonitorSettings, time_range: tuple[str, str], targets: list[str]
) -> PlantHistory:
    source, labs, defaults = monitor.readings, monitor.labs, load_read_defaults(monitor)
    if not isinstance(source, FileSource):
        return read_monitor_sources(monitor, time_range, None, defaults, targets)
    shared_keys = {"timezone", "dayfirst", "decimal", "missing", "tags", "type"}
    if source.tags or (
        labs and labs.model_dump(include=shared_keys) != source.model_dump(include=shared_keys)
    ):
        raise InputError(
            "File sources must have no `tags`, and `readings` and `labs` must have the same read options. "
            "Use `softsense train` for this monitor."
        )
    labs_path = labs.path if isinstance(labs, FileSource) else None
    read_options, defaults = source.apply_defaults(defaults).read_options, replace(defaults, missing=())
    history = load_history(
        [source.path], labs_path, read_options, time_range, None, targets, defaults=defaults
    )
    if not history.runs[0].has_timestamps:
        raise InputError(f"{source.path} has no time column, which a live file needs. Add one named time.")
    return history


def _train_monitor(
    monitor: MonitorSettings,
    history: PlantHistory,
    options: TrainingOptions,
    cluster: ClusterConnection | None,
) -> str:
    """Train on `cluster`, or locally if it is absent or unreachable. Save the model and return a summary."""
    task_arguments = history.runs, history.labs, replace(options, read_options=history.read_options)
    model_bytes, notes = b"", history.notes
    if cluster:
        try:
            model_bytes = cluster.run_task(train_model, *task_arguments)
        except RetryableError as error:
            notes = [*notes, f"Trained here. {error}"]
    model = from_bytes(model_bytes or train_model(*task_arguments))
    monitor.model.parent.mkdir(parents=True, exist_ok=True)
    save(model, monitor.model)
    summary_fields = [
        f"version {model.version}",
        f"{history.row_count:,} rows",
        f"{model.monitored_tag_count} tags",
    ]
    summary_fields += [f"{sensor.target}: {sensor.recommendation}" for sensor in model.soft_sensors]
    return "\n        ".join([", ".join(summary_fields), *notes, *model.provenance.advice])
