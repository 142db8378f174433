"""`softsense check`: test the models, connections and directories of a config."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
lazy from tempfile import TemporaryFile

import typer
lazy from fastapi import FastAPI

from softsense.cli.options import ConfigFile
from softsense.errors import InputError
from softsense.utils.formatting import format_quoted
lazy from softsense.cli import logs
lazy from softsense.config import PlantConfig, read_config
lazy from softsense.config.plant import MonitorSettings, SchedulerSettings, WebSettings
lazy from softsense.connectors.base import check_source_timezones
lazy from softsense.connectors.registry import connect_output, connect_source
lazy from softsense.daemon.cluster.connection import ClusterConnection
lazy from softsense.daemon.ingest.factory import load_model
lazy from softsense.daemon.poller import build_source_request
lazy from softsense.daemon.store.connection import check_layout
lazy from softsense.utils.redaction import format_error
lazy from softsense.web.server import build_server_config, open_listener

commands = typer.Typer()


@commands.command()
def check(config: ConfigFile) -> None:
    """Test every model, connection and tag in the config. Nothing is consumed, stored or sent."""
    plant, error_lines = read_config(config), set()
    logs.configure_logging(plant.log)
    # Each check is a generator, which yields a line for each success and raises at its first failure.
    checks = [
        (f"monitor {monitor.name}", _check_source(monitor, role))
        for monitor in plant.monitors
        for role in ("readings", "labs")
        if getattr(monitor, role)
    ]
    checks += [(f"output {name}", _check_output(plant, name)) for name in plant.named_outputs]
    checks += [("store", _check_store(plant.store))]
    checks += [("backup", _check_directory(plant.backup.folder))] if plant.backup else []
    checks += [("web", _check_web(plant.web))] if plant.web else []
    checks += [("scheduler", _check_scheduler(plant.scheduler))] if plant.scheduler else []
    for component, messages in checks:
        try:
            for message in messages:
                typer.echo(f"ok    {component}: {message}")
        except Exception as error:  # whatever a library raises, the other checks still run
            error_line = f"FAULT {component}: {format_error(error)}"
            if error_line not in error_lines:  # an invalid model fails both sources
                typer.echo(error_line)
            error_lines.add(error_line)
    if error_lines:
        raise InputError(f"{len(error_lines)} of the checks failed. Correct them, and check again.")


def _check_source(monitor: MonitorSettings, role: str) -> Iterator[str]:
    settings = getattr(monitor, role)
    model = load_model(monitor)
    request = build_source_request(monitor, model, role, "")
    if unused_tags := settings.tags.keys() - set(request.names):
        raise InputError(
            f"{role}.tags maps {format_quoted(unused_tags)}, which the model does not use. "
            "Correct or remove it."
        )
    with closing(connect_source(settings, request)) as source:
        if missing_tags := source.check_connection():
            raise InputError(
                f"The {role} source lacks {format_quoted(missing_tags, 20)}. "
                "Map the model's names with `tags`."
            )
        if role == "labs":
            readings_request = build_source_request(monitor, model, "readings", "")
            with closing(connect_source(monitor.readings, readings_request)) as readings_source:
                check_source_timezones(readings_source, source)
    if settings.type in ("mqtt", "push"):
        yield f"{role} from {settings.type}; its tags show only once messages come"
    elif role == "labs":
        yield f"labs from {settings.type}, for {format_quoted(request.targets) or 'no target'}"
    else:
        yield f"readings from {settings.type}, with all {len(request.tags)} tags"


def _check_output(plant: PlantConfig, name: str) -> Iterator[str]:
    if (settings := plant.named_outputs[name]).type == "opcua":
        targets = [
            sensor.target for sensor in load_model(plant.get_monitor(settings.monitor)).regression_models
        ]
        if settings.target not in targets:
            advice = f"Give one of {format_quoted(targets)}." if targets else "Remove this output."
            raise InputError(f"The model predicts no number {settings.target!r}. {advice}")
    with closing(connect_output(settings)) as output:
        output.check_connection()
    yield "its URL is valid; nothing was sent" if settings.type == "apprise" else "connected"


def _check_store(directory: Path) -> Iterator[str]:
    check_layout(directory)
    yield from _check_directory(directory)


def _check_directory(directory: Path) -> Iterator[str]:
    """Check that the nearest existing ancestor is writable, since `run` creates a missing `directory`."""
    ancestor = next(path for path in (directory, *directory.parents) if path.exists(follow_symlinks=False))
    try:
        TemporaryFile(dir=ancestor).close()
    except OSError as error:
        raise InputError(
            f"Cannot write in {directory}: {error.strerror}. Set another one, or run as the daemon's user."
        ) from None
    yield f"{directory} can be written"


def _check_web(settings: WebSettings) -> Iterator[str]:
    open_listener(settings, port=0).close()  # a running daemon may hold the port itself
    yield f"{settings.host} is an address of this machine"
    for user in settings.users:
        user.password.read_value()
        yield f"{user.name} has a password"
    if settings.certificate:
        build_server_config(FastAPI(), settings)
        yield "the certificate and key match"


def _check_scheduler(settings: SchedulerSettings) -> Iterator[str]:
    with closing(ClusterConnection(settings)) as cluster:
        cluster.open()
        cluster.check_workers()
        yield f"{len(cluster.workers)} workers, all with this version of softsense"
