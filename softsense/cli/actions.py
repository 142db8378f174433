"""The commands for operator actions. Each works whether or not the daemon is running."""

from getpass import getuser
from pathlib import Path
from typing import Annotated, Any

import typer

from softsense.cli.options import Comment, ConfigFile, MonitorName, User, get_live_timezone, parse_time_flag
from softsense.cli.progress import show_progress
from softsense.errors import InputError
from softsense.utils.durations import SECOND, parse_duration
lazy from softsense.config import read_config
lazy from softsense.daemon import inbox
lazy from softsense.daemon.ingest.lab_results import parse_manual_result
lazy from softsense.daemon.store.reader import StoreReader
lazy from softsense.daemon.store.records import ResendRequest, UserRequest
lazy from softsense.daemon.store.writer import is_store_locked
lazy from softsense.records import Action
lazy from softsense.utils.timestamps import format_iso

commands = typer.Typer()

AlarmId = Annotated[str, typer.Argument(metavar="ALARM", help="Its id, as `softsense alarms` shows it.")]


@commands.command()
def alarms(
    config: ConfigFile,
    monitor: Annotated[str | None, typer.Argument(metavar="[MONITOR]", help="Default: all.")] = None,
    include_cleared: Annotated[bool, typer.Option("--all", help="Also those that have cleared.")] = False,
) -> None:
    """List the active alarms."""
    plant = read_config(config)
    with StoreReader(plant.store) as reader:
        monitors = [plant.get_monitor(monitor)] if monitor else plant.monitors
        stored_alarms = [
            alarm
            for settings in monitors
            for alarm in reader.list_alarms(settings.name, only_active=not include_cleared)
        ]
    for alarm in stored_alarms:
        state, raise_time = alarm.state.public_name, format_iso(alarm.raised)
        fields = alarm.monitor, alarm.id, raise_time, alarm.priority, alarm.kind, state, alarm.message
        typer.echo("  ".join(fields))
    if not stored_alarms:
        typer.echo("No alarms." if include_cleared else "No active alarms.")
    if not is_store_locked(plant.store):
        typer.echo("The daemon is not running, so this is the state at which it stopped.", err=True)


@commands.command()
def acknowledge(
    config: ConfigFile, monitor: MonitorName, alarm: AlarmId, comment: Comment = "", user: User = None
) -> None:
    """Acknowledge an alarm."""
    _submit_action(config, monitor, user, verb="acknowledge", alarm=alarm, comment=comment)


@commands.command()
def shelve(
    config: ConfigFile,
    monitor: MonitorName,
    alarm: AlarmId,
    duration: Annotated[str, typer.Option("--for", help="How long.")] = "8h",
    comment: Comment = "",
    user: User = None,
) -> None:
    """Shelve an alarm: silence it for a duration."""
    _submit_action(
        config, monitor, user, verb="shelve", alarm=alarm, duration=parse_duration(duration), comment=comment
    )


@commands.command()
def unshelve(
    config: ConfigFile, monitor: MonitorName, alarm: AlarmId, comment: Comment = "", user: User = None
) -> None:
    """End an alarm's shelving early."""
    _submit_action(config, monitor, user, verb="unshelve", alarm=alarm, comment=comment)


@commands.command()
def comment(config: ConfigFile, monitor: MonitorName, alarm: AlarmId, text: str, user: User = None) -> None:
    """Add a note to an alarm."""
    _submit_action(config, monitor, user, verb="comment", alarm=alarm, comment=text)


@commands.command()
def accept(config: ConfigFile, monitor: MonitorName, comment: Comment = "", user: User = None) -> None:
    """Accept the plant's current operation as the new normal."""
    _submit_action(config, monitor, user, verb="accept", comment=comment)


@commands.command()
def undo(config: ConfigFile, monitor: MonitorName, comment: Comment = "", user: User = None) -> None:
    """Restore the normal from before the last `accept`."""
    _submit_action(config, monitor, user, verb="undo", comment=comment)


@commands.command()
def lab(
    config: ConfigFile,
    monitor: MonitorName,
    target: str,
    sampled: Annotated[
        str, typer.Argument(metavar="TIME", help="When the sample was drawn; UTC if no zone.")
    ],
    value: Annotated[str | None, typer.Option(help="The result, such as 95.2, <0.05 or a class.")] = None,
    withdraw: Annotated[bool, typer.Option("--withdraw", help="Withdraw the sample's result.")] = False,
    user: User = None,
) -> None:
    """Enter, correct or withdraw a lab result."""
    if withdraw == (value is not None):
        raise InputError("Give either --value with the result, or --withdraw.")
    plant = read_config(config)
    with StoreReader(plant.store) as reader:
        live_version = reader.get_live_versions().get(plant.get_monitor(monitor).name)
        result = parse_manual_result(
            target,
            parse_time_flag(sampled, "TIME", get_live_timezone(plant, monitor)),
            value,
            reader.load_model(live_version) if live_version else None,
        )
    submit_request(config, monitor, user, lab=result)


@commands.command()
def resend(
    config: ConfigFile,
    monitor: MonitorName,
    output: Annotated[str, typer.Argument(help="The output's name.")],
    start: Annotated[str, typer.Option("--from", metavar="TIME", help="The start time.")],
    user: User = None,
) -> None:
    """Deliver stored results and events to an output again."""
    plant = read_config(config)
    if output not in (outputs := plant.named_outputs):
        raise InputError(f"There is no output named {output!r}. Name one of: {', '.join(outputs) or 'none'}.")
    start_time = parse_time_flag(start, "--from", get_live_timezone(plant, monitor))
    submit_request(config, monitor, user, resend=ResendRequest(output, start_time))


@commands.command()
def audit(config: ConfigFile, monitor: MonitorName) -> None:
    """List the requests made to a monitor, with user and time."""
    plant = read_config(config)
    with StoreReader(plant.store) as reader:
        for request, rejection_reason in reader.list_requests(plant.get_monitor(monitor).name):
            outcome = f"  (refused: {rejection_reason})" if rejection_reason else ""
            time_text = format_iso(request.time // SECOND * SECOND)
            typer.echo(f"{time_text}  {request.user}  {request.format_summary()}{outcome}")


def submit_request(config: Path, monitor: str, user: str | None, **payload: Any) -> None:
    """Submit a `UserRequest` with the fields in `payload`, and print its summary."""
    plant = read_config(config)
    request = UserRequest(plant.get_monitor(monitor).name, user or getuser(), **payload)
    with show_progress("Storing the request"):
        inbox.submit_request(plant, request)
    typer.echo(f"Done: {request.format_summary()}")


def _submit_action(config: Path, monitor: str, user: str | None, **action_fields: Any) -> None:
    submit_request(config, monitor, user, action=Action(who=user or getuser(), **action_fields))
