"""Opens the store's SQLite file, and checks or migrates its layout."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from softsense.daemon.store.migrations import copy_database, migrate_store
from softsense.errors import InputError
from softsense.utils.serialization import FORMAT

DATABASE_FILENAME = "softsense.db"
_PRAGMAS = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;  -- a source forgets what we acknowledge, so a commit must survive a power cut
    PRAGMA wal_autocheckpoint = 12000;  -- pages that change again and again reach the main file rarely
    PRAGMA journal_size_limit = 67108864;
    PRAGMA cache_size = -16384;  -- a commit's pages fit in, and so are written once
    PRAGMA secure_delete = OFF;
    PRAGMA temp_store = MEMORY;  -- for savepoints
"""


def connect_writer(directory: Path) -> sqlite3.Connection:
    """Open the store for writing, creating or migrating it first. The caller holds the writer's lock."""
    connection = sqlite3.connect(directory / DATABASE_FILENAME, isolation_level=None, check_same_thread=False)
    try:
        connection.executescript(_PRAGMAS)
        migrate_store(connection, directory / DATABASE_FILENAME)
    except BaseException:
        connection.close()
        raise
    return connection


def _connect_reader(directory: Path) -> sqlite3.Connection:
    if not (directory / DATABASE_FILENAME).is_file():
        raise InputError(f"There is no store in {directory} yet. Start with `softsense run`.")
    uri = f"{(directory / DATABASE_FILENAME).absolute().as_uri()}?mode=ro"
    return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)


def _read_layout(connection: sqlite3.Connection, directory: Path) -> int:
    layout: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if not 0 < layout <= FORMAT:
        connection.close()
        raise InputError(
            f"The store in {directory} has layout {layout}, and this softsense reads layouts 1 to {FORMAT}. "
            "Upgrade softsense, or set another `store` directory."
        )
    return layout


def check_layout(directory: Path) -> None:
    """Raise an error if there is a store that cannot be opened. Nothing is migrated."""
    if (directory / DATABASE_FILENAME).exists():
        with closing(_connect_reader(directory)) as connection:
            _read_layout(connection, directory)


class StoreConnection:
    """A read-only connection. Opening it migrates an older layout. Only one thread may use it at a time."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        try:
            self._db = self._connect()
            if _read_layout(self._db, directory) < FORMAT:
                self._migrate()
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"Cannot open the store in {directory}: {error}. Check its permissions and the free "
                "disk space (an upgrade needs twice the store's size), or restore a backup."
            ) from None

    def _connect(self) -> sqlite3.Connection:
        return _connect_reader(self.directory)

    def _migrate(self) -> None:
        self._db.close()
        try:
            with FileLock(self.directory / "lock", timeout=0):
                connect_writer(self.directory).close()
        except Timeout:
            raise InputError(
                f"The store in {self.directory} needs an upgrade, but is in use. Stop the daemon of the "
                "older softsense, or wait until the new one has upgraded the store."
            ) from None
        self._db = self._connect()

    def close(self) -> None:
        self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _error_type: object, error: object, _traceback: object) -> None:
        self.close()
        if isinstance(error, sqlite3.Error):
            raise InputError(
                f"Cannot use the store in {self.directory}: {error}. Check its disk, or restore a backup."
            ) from error

    @property
    def identity(self) -> str:
        return str(self._fetch_value("SELECT id FROM identity"))

    def copy_to(self, path: Path) -> None:
        copy_database(self._db, path)

    def _execute(self, sql: str, *parameters: object) -> None:
        self._db.execute(sql, parameters)

    def _fetch_all(self, sql: str, *parameters: object) -> list[Any]:
        return self._db.execute(sql, parameters).fetchall()

    def _fetch_row(self, sql: str, *parameters: object) -> Any:
        """Return the first row, or None."""
        rows = self._fetch_all(sql, *parameters)
        return rows[0] if rows else None

    def _fetch_value(self, sql: str, *parameters: object) -> Any:
        row = self._fetch_row(sql, *parameters)
        return row and row[0]
