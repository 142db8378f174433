"""`softsense status`: print the state of the daemon, its monitors and its outputs."""

from collections.abc import Iterator
from typing import Annotated, Any
lazy import json

import typer

from softsense.cli.options import ConfigFile
lazy from softsense.config import read_config
lazy from softsense.daemon.status import get_daemon_status
lazy from softsense.daemon.store.reader import StoreReader

commands = typer.Typer()
# The other counters are outcomes of readings.
_COUNTER_LABELS = {
    "rows": "rows",
    "labs": "lab results",
    "remote": "remote rows",
    "expired": "unknown rows expired",
}


@commands.command()
def status(
    config: ConfigFile, as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False
) -> None:
    """Show the state of each monitor and output. Exits with 3 if the daemon is down or has a fault."""
    plant = read_config(config)
    with StoreReader(plant.store) as reader:
        report = get_daemon_status(plant, reader)
    typer.echo(json.dumps(report, indent=2) if as_json else "\n".join(_format_status(report)))
    if report["daemon"] != "running" or report["faults"]:
        raise typer.Exit(3)


def _format_status(report: dict[str, Any]) -> Iterator[str]:
    yield f"The daemon is {report['daemon']}."
    for name, monitor in report["monitors"].items():
        alarms = f"{monitor['alarms'] or 'no'} active alarm{'s' * (monitor['alarms'] != 1)}"
        yield (
            f"monitor {name}: {monitor['status']}, last row {monitor['last_row'] or 'none'}, "
            f"{alarms}, model {monitor['model'] or 'none'}"
        )
        if monitor["counts"]:
            yield "  since the start: " + ", ".join(
                f"{total:,} {_COUNTER_LABELS.get(counter, 'readings ' + counter.replace('_', ' '))}"
                for counter, total in monitor["counts"].items()
            )
    for name, output in report["outputs"].items():
        rows, events, rejected = output["rows_waiting"], output["events_waiting"], output["rejected"]
        yield f"output {name}: {rows:,} rows and {events:,} events waiting, {rejected} rejected"
        yield from (f"  rejected {rejection}" for rejection in output["rejections"])
    yield from (f"FAULT {error_message}" for error_message in report["faults"])
