"""Fixtures that run the command-line interface."""

import shlex
import subprocess
import sys

import pytest
from support.plants import create_lab_table, simulate_plant


@pytest.fixture
def softsense(exit_of, tmp_path, monkeypatch, capsys):
    """A function that runs a command among a plant's files, and returns its stdout or raises SystemExit."""
    readings, purity = simulate_plant(1500, seed=2, tag_count=6)
    readings[:1200].to_csv(tmp_path / "history.csv")
    readings[1200:].to_csv(tmp_path / "live.csv")
    create_lab_table(purity[:1180], every=10).to_csv(tmp_path / "labs.csv")
    create_lab_table(purity[1200:], every=10).to_csv(tmp_path / "new-labs.csv")
    monkeypatch.chdir(tmp_path)

    def run_command(command_line):
        if exit_code := exit_of(*shlex.split(command_line)):
            raise SystemExit(exit_code)
        return capsys.readouterr().out

    return run_command


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The directory that `softsense demo` creates, and its stdout."""
    directory, command = tmp_path_factory.mktemp("demo"), [sys.executable, "-m", "softsense", "demo"]
    process = subprocess.run(
        command, cwd=directory, capture_output=True, encoding="utf-8", check=True, timeout=200
    )
    return directory / "softsense-demo", process.stdout
