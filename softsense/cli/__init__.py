"""The command-line interface, which is the composition root of the other packages.

Heavy dependencies are lazy imports, so that `--help` is fast. Typer evaluates the annotations of commands,
so those must not name anything that is imported lazily.
"""

import atexit
import gc
import sys
from importlib import import_module
from typing import Annotated
lazy from importlib.metadata import version

import typer

from softsense.errors import InputError
from softsense.utils.redaction import redact_secrets

_COMMAND_MODULES = [
    "demo",
    "inspect",
    "train",
    "fleet",
    "replay",
    "equation",
    "daemon",
    "check",
    "status",
    "actions",
    "models",
]


def _show_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"softsense {version('softsense')}")
        raise typer.Exit


def _declare_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Declare the options that precede the command name."""


def create_app() -> typer.Typer:
    app = typer.Typer(
        help="Soft sensors and multivariate alarms that run beside a plant historian. Start with `demo`.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    app.callback()(_declare_global_options)
    for name in _COMMAND_MODULES:
        app.add_typer(import_module(f"softsense.cli.{name}").commands)
    return app


def main() -> None:
    # The libraries' objects live until exit, and scanning them for garbage takes a third of a short command.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    try:
        create_app()(prog_name="softsense")
    except InputError as error:
        sys.exit(f"softsense: {redact_secrets(str(error))}")
    except MemoryError:
        sys.exit("softsense: Out of memory. Use a shorter span, fewer tags or a longer --period.")
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        reason = error.strerror or error
        sys.exit(f"softsense: {prefix}{reason}. Check the path, your permissions and the disk space.")
