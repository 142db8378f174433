"""Show the progress of long operations, including JIT compilation."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from numba.core import event
lazy from rich.console import Console
lazy from rich.text import Text

COMPILING_MESSAGE = "Compiling the engine, which happens once after an install"


@contextmanager
def show_progress(initial_text: str) -> Iterator[Callable[[str], object]]:
    """Show a spinner if stderr is a terminal, and yield a function that replaces its text."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return

    with (
        Console(stderr=True).status(Text(initial_text)) as status,
        on_compiling(lambda: status.update(Text(COMPILING_MESSAGE))),
    ):
        yield lambda text: status.update(Text(text))


@contextmanager
def on_compiling(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` whenever numba starts compiling in any thread, since that delay looks like a hang."""

    class CompileListener(event.Listener):
        def on_start(self, _: object) -> None:
            callback()

        def on_end(self, _: object) -> None:
            pass

    with event.install_listener("numba:compile", CompileListener()):
        yield
