"""The commands that change a monitor's model without a restart. The daemon need not be running."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from softsense.cli.actions import submit_request
from softsense.cli.options import (
    Comment,
    ConfigFile,
    EndTime,
    MonitorName,
    ReportFile,
    StartTime,
    User,
    check_output_paths,
    get_live_timezone,
    list_daemon_files,
    parse_time_flag,
)
from softsense.cli.progress import show_progress
from softsense.utils.durations import parse_duration
lazy from softsense.analysis.model_summary import describe_model
lazy from softsense.config import read_config
lazy from softsense.daemon.deployment import retraining
lazy from softsense.daemon.deployment.comparison import list_model_versions
lazy from softsense.daemon.store.reader import StoreReader
lazy from softsense.daemon.store.records import ModelChange, RetrainingPeriod
lazy from softsense.monitor.persistence import load, save, to_bytes
lazy from softsense.reports.commissioning import write_commissioning_report

commands = typer.Typer()

ExpectedVersion = Annotated[
    str, typer.Option(help="Fail unless the model has this version.", show_default=False)
]


@commands.command()
def retrain(
    config: ConfigFile,
    monitor: MonitorName,
    duration: Annotated[
        str | None, typer.Option("--history", metavar="TIME", help="How far back to go. Default: 90d.")
    ] = None,
    start: StartTime = None,
    end: EndTime = None,
    with_alarms: Annotated[
        bool, typer.Option("--with-alarms", help="Learn from periods of alarm too: the plant has changed.")
    ] = False,
    report: ReportFile = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write the model here.")] = None,
    comment: Comment = "",
    user: User = None,
) -> None:
    """Train a candidate on stored history, to run in shadow."""
    plant = read_config(config)
    settings = plant.get_monitor(monitor)
    # A model written to the configured path would go live at the next restart, without being promoted.
    check_output_paths(list_daemon_files(config, plant), [report, output])
    timezone = get_live_timezone(plant, settings.name)
    period = RetrainingPeriod(
        parse_duration(duration, is_long_term=True) if duration else settings.retrain.history,
        parse_time_flag(start, "--from", timezone) if start else None,
        parse_time_flag(end, "--to", timezone, is_end=True) if end else None,
        with_alarms,
    )
    with show_progress("Reading") as report_progress, StoreReader(plant.store) as reader:
        model, readings, labs = retraining.retrain_model(reader, settings.name, period, report_progress)
        if output:
            save(model, output)
        if report:
            write_commissioning_report(report, model, [readings], labs)
    typer.echo("\n".join([*describe_model(model), ""]))
    _submit_model_change(
        config, monitor, user, verb="retrain", version=model.version, comment=comment, file=to_bytes(model)
    )
    compare(config, monitor)


@commands.command()
def propose(
    config: ConfigFile,
    monitor: MonitorName,
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A file from `train`.")],
    comment: Comment = "",
    user: User = None,
) -> None:
    """Run a model file in shadow, as the candidate."""
    candidate = load(model)
    _submit_model_change(
        config,
        monitor,
        user,
        verb="propose",
        version=candidate.version,
        comment=comment,
        file=to_bytes(candidate),
    )
    compare(config, monitor)


@commands.command()
def compare(
    config: ConfigFile,
    monitor: MonitorName,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Compare the candidate with the live model."""
    plant = read_config(config)
    with StoreReader(plant.store) as reader:
        versions = list_model_versions(reader, plant.get_monitor(monitor).name)
    if as_json:
        typer.echo(json.dumps(versions, indent=1))
        return
    live, previous, candidate = versions["live"], versions["previous"], versions["candidate"]
    typer.echo(f"Live:      {live['version']}, trained on {live['from']} to {live['to']}")
    if previous:
        typer.echo(f"Previous:  {previous['version']}; `softsense rollback` brings it back")
    if not candidate:
        typer.echo("There is no candidate. Make one with `softsense retrain` or `softsense propose`.")
        return
    typer.echo(f"Candidate: {candidate['version']}, trained on {candidate['from']} to {candidate['to']}")
    for line in [*candidate["findings"], *(f"Warning: {line}" for line in candidate["warnings"])]:
        typer.echo(f"  {line}")
    typer.echo("It stays in shadow until `softsense promote` or `softsense discard`.")


@commands.command()
def promote(
    config: ConfigFile,
    monitor: MonitorName,
    version: ExpectedVersion = "",
    comment: Comment = "",
    user: User = None,
) -> None:
    """Make the candidate the live model."""
    _submit_model_change(config, monitor, user, verb="promote", version=version, comment=comment)


@commands.command()
def rollback(
    config: ConfigFile,
    monitor: MonitorName,
    version: ExpectedVersion = "",
    comment: Comment = "",
    user: User = None,
) -> None:
    """Restore the previous live model."""
    _submit_model_change(config, monitor, user, verb="rollback", version=version, comment=comment)


@commands.command()
def discard(
    config: ConfigFile,
    monitor: MonitorName,
    version: ExpectedVersion = "",
    comment: Comment = "",
    user: User = None,
) -> None:
    """Drop the candidate."""
    _submit_model_change(config, monitor, user, verb="discard", version=version, comment=comment)


def _submit_model_change(config: Path, monitor: str, user: str | None, **change_fields: Any) -> None:
    submit_request(config, monitor, user, change=ModelChange(**change_fields))
