"""JIT compilation is reported to the user."""

import sys

from numba import njit
from support.sites import make_live_data

from softsense.cli.progress import COMPILING_MESSAGE, show_progress
from softsense.daemon.service import Daemon


def compile_function():
    njit(lambda: 1)()


def test_the_spinner_reports_compilation(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    with show_progress("Reading"):
        pass
    assert COMPILING_MESSAGE not in capsys.readouterr().err
    with show_progress("Reading"):
        compile_function()
    assert COMPILING_MESSAGE in capsys.readouterr().err


def test_the_daemon_logs_compilation_once(site, command, monkeypatch):
    original_run = Daemon.run
    monkeypatch.setattr(
        Daemon, "run", lambda self: (compile_function(), compile_function(), original_run(self))
    )
    site.append_csv(make_live_data(5)[0])
    assert command("run", site.config, "--until-idle")[1].count(COMPILING_MESSAGE) == 1
