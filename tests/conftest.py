import logging
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support.mariadb_server import MariaDbServer
from support.servers import InfluxDbServer, MosquittoServer, NodeOpcServer, PostgresServer
from threadpoolctl import threadpool_limits

from softsense.cli import main

pytest_plugins = ["support.command_fixtures", "support.file_fixtures", "support.web_fixtures"]

# Tests run side by side, and BLAS threads that compete for cores slow each other many times over.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
threadpool_limits(1)
# Compiled loops check their indices only here, so that code is kept apart from what users run.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".numba_cache")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of public plant data, which is not part of the project."""
    if "SOFTSENSE_DATA" in os.environ:  # then missing data fail the tests rather than skip them
        return Path(os.environ["SOFTSENSE_DATA"])
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are absent: set SOFTSENSE_DATA to their directory")
    return directory


@pytest.fixture
def exit_of(monkeypatch):
    """Runs `softsense` in this process. Gives its exit code, or its one-line error."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["softsense", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code

    return run_command


@pytest.fixture
def command(exit_of, monkeypatch, capsys):
    """Runs `softsense` in this process. Gives its exit code, or its one-line error, and what it printed."""

    def run_command(*arguments):
        return exit_of(*arguments), "".join(capsys.readouterr())

    monkeypatch.setattr(logging.root, "handlers", [])
    level = logging.root.level
    yield run_command
    logging.root.setLevel(level)


@pytest.fixture(scope="session")
def influx():
    with InfluxDbServer() as server:
        yield server


@pytest.fixture(scope="session")
def mosquitto():
    with MosquittoServer() as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with MariaDbServer() as server:
        yield server


@pytest.fixture(scope="session")
def node_opcua():
    with NodeOpcServer() as server:
        yield server


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    from support.sites import train_model_file  # which imports the whole daemon

    return train_model_file(tmp_path_factory.mktemp("model") / "column.model", 1500)


@pytest.fixture
def site(tmp_path, model_file):
    from support.sites import DaemonFixture

    return DaemonFixture(tmp_path, model_file)
