"""`softsense run` and `softsense export`: start the daemon, and write out its stored results."""

import gc
import sys
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Annotated
lazy import logging
lazy import signal

import typer
lazy import numpy as np

from softsense.cli.options import (
    ConfigFile,
    MonitorName,
    check_output_paths,
    get_live_timezone,
    list_daemon_files,
    parse_time_flag,
)
from softsense.cli.progress import COMPILING_MESSAGE, on_compiling
from softsense.errors import InputError
from softsense.utils.formatting import format_quoted
lazy from softsense.cli import logs
lazy from softsense.config import PlantConfig, read_config
lazy from softsense.connectors.files import write_events, write_results
lazy from softsense.connectors.registry import connect_output, connect_source
lazy from softsense.daemon.service import Daemon
lazy from softsense.daemon.store.blocks import StoredBlock
lazy from softsense.daemon.store.reader import StoreReader
lazy from softsense.records import Results
lazy from softsense.utils.blas_threads import limit_native_threads
lazy from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
lazy from softsense.web.app import create_app
lazy from softsense.web.server import serve_in_thread

commands = typer.Typer()
MAX_THREAD_WAKEUPS_PER_SECOND = 10_000


@commands.command()
def run(
    config: ConfigFile,
    until_idle: Annotated[bool, typer.Option("--until-idle", help="Catch up, deliver, and exit.")] = False,
) -> None:
    """Monitor the plant: read, score, store and deliver."""
    run_daemon(read_config(config), until_idle)


def run_daemon(plant: PlantConfig, until_idle: bool = False) -> None:
    """Run the daemon until a signal stops it or, with `until_idle`, it has caught up. Main thread only."""
    logs.configure_logging(plant.log)
    logger = logging.getLogger("softsense")
    with ExitStack() as stack:
        stack.enter_context(
            on_compiling(cache(lambda: logger.info("%s. Rows wait for it.", COMPILING_MESSAGE)))
        )
        daemon = Daemon(plant, connect_source, connect_output, until_idle)
        for name in {"SIGINT", "SIGTERM", "SIGBREAK"} & set(dir(signal)):  # SIGBREAK exists only on Windows
            signal_number = getattr(signal, name)
            stack.callback(
                signal.signal, signal_number, signal.signal(signal_number, lambda *_: daemon.stop())
            )
        stack.enter_context(limit_native_threads())  # the matrices are too small to gain from threads
        if plant.web and not until_idle:
            url = stack.enter_context(serve_in_thread(create_app(daemon, plant.web), plant.web))
            logger.info("Listening on %s", url)
        logger.info(
            "Starting %s. Ctrl-C stops it.", format_quoted(monitor.name for monitor in plant.monitors)
        )
        # Each thread that waits for the GIL wakes once per switch interval. In an overloaded fleet, those
        # wakeups would use all the CPU time.
        stack.callback(sys.setswitchinterval, default_interval := sys.getswitchinterval())
        sys.setswitchinterval(max(default_interval, len(daemon.pollers) / MAX_THREAD_WAKEUPS_PER_SECOND))
        gc.freeze()  # parsing a backlog triggers many collections, which need not scan the libraries' objects
        daemon.run()
    logger.info("Caught up. `softsense export` writes the results." if until_idle else "Stopped.")


@commands.command()
def export(
    config: ConfigFile,
    monitor: MonitorName,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the results here.")] = None,
    events: Annotated[Path | None, typer.Option(help="Write the events here.")] = None,
    start: Annotated[str | None, typer.Option("--from", metavar="TIME", help="The start time.")] = None,
    end: Annotated[
        str | None, typer.Option("--to", metavar="TIME", help="The end time. A date includes its day.")
    ] = None,
) -> None:
    """Write a monitor's stored results and events as CSV. The daemon may be running."""
    if not output and not events:
        raise InputError(
            "Neither --output nor --events is set. Give -o results.csv, --events events.csv, or both."
        )
    plant = read_config(config)
    check_output_paths(list_daemon_files(config, plant), [output, events])
    timezone = get_live_timezone(plant, monitor) if start or end else None
    start_time = parse_time_flag(start, "--from", timezone) if start else MIN_TIMESTAMP
    end_time = parse_time_flag(end, "--to", timezone, is_end=True) if end else MAX_TIMESTAMP
    with StoreReader(plant.store) as reader:
        if (
            monitor not in reader.get_live_versions()
        ):  # a monitor that was removed from the config can still be exported
            raise InputError(
                f"Nothing is stored for {plant.get_monitor(monitor).name} yet. See `softsense status`."
            )
        if output:
            column_names = reader.list_columns(monitor)

            with closing(reader.iter_results(monitor, start_time, end_time)) as blocks:
                write_results(output, (_convert_block(block, column_names) for block in blocks))
        if events:
            stored_events = reader.get_events(monitor).values()
            write_events(events, (event for event in stored_events if start_time <= event.time <= end_time))
    typer.echo(f"Wrote {' and '.join(str(path) for path in (output, events) if path)}.")


def _convert_block(block: StoredBlock, column_names: list[str]) -> Results:
    """Add the model version, and NaN for those of `column_names` that only other models produce."""
    row_count = len(block.time)
    columns = dict.fromkeys(column_names, np.full(row_count, np.nan)) | block.columns
    return Results(block.time, columns | {"model": np.full(row_count, block.model, object)}, [])
