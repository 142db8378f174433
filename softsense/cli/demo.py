"""`softsense demo`: train on a simulated plant, and run the daemon on it."""

import shlex
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer

from softsense.cli.progress import show_progress
lazy from softsense.cli.daemon import run_daemon
lazy from softsense.cli.train import train
lazy from softsense.config import read_config
lazy from softsense.demo.plant import DemoPlant
lazy from softsense.demo.playback import DemoPlayback

commands = typer.Typer()


@commands.command()
def demo(
    directory: Annotated[
        Path, typer.Argument(metavar="folder", help="The directory for the data, model and plant.toml.")
    ] = Path("softsense-demo"),
    port: Annotated[int, typer.Option(min=1, max=65535, help="Of the operator page, if it is free.")] = 8050,
    stay: Annotated[
        bool | None, typer.Option(help="Keep running until Ctrl-C. Default: on a terminal.")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the operator page, when staying.")] = True,
) -> None:
    """Train on a simulated distillation column, then monitor it live."""
    stay = sys.stdout.isatty() if stay is None else stay
    demo_plant = DemoPlant(directory, port)
    data_path, labs_path, model_path = (
        directory / name for name in ("history.csv", "history-labs.csv", "column.model")
    )
    typer.echo("Simulated two weeks of a column.\n")
    typer.echo(_format_command("train", data_path, "--labs", labs_path, "-o", model_path))
    train([data_path], model_path, labs=labs_path)
    typer.echo(f"\n{_format_command('run', demo_plant.config_path)}")

    stop_event = threading.Event()
    playback = DemoPlayback(demo_plant, typer.echo, lambda: show_progress("Scoring"), stop_event)

    def run_playback() -> None:
        try:
            playback.run_accelerated()
            typer.echo(f"\nThe data, model and plant.toml are in {directory}: copy them for your own plant.")
            if stay and not stop_event.is_set():
                typer.echo(
                    f"The operator page is at {page_url}. The column now runs in real time; Ctrl-C stops it."
                )
                if browser:
                    typer.launch(page_url)
                playback.run_in_real_time()
        finally:
            if not stop_event.is_set():
                signal.raise_signal(signal.SIGINT)

    port = _find_free_port(port)  # only now, since another program may take a port during the training
    page_url = f"http://127.0.0.1:{port}/#/monitors/column"
    demo_plant.write_config(port)
    plant = read_config(demo_plant.config_path)
    playback_thread = threading.Thread(target=run_playback, daemon=True)
    playback_thread.start()
    try:
        run_daemon(plant.model_copy(update={"log": plant.log.model_copy(update={"level": "error"})}))
    finally:
        stop_event.set()


def _format_command(*arguments: object) -> str:
    return f"$ softsense {shlex.join(map(str, arguments))}"


def _find_free_port(port: int) -> int:
    """Return `port` if it is free on the loopback address, and otherwise one that the system assigns."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return int(listener.getsockname()[1])
