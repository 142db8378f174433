"""Creates the store's schema, and upgrades older layouts.

The files `NNNN_topic.sql` take layout NNNN - 1 to layout NNNN, in the order of their names. Values inside
blobs carry their own format number, and are migrated when they are read.
"""

import logging
import os
import sqlite3
from importlib.resources import files
from pathlib import Path

from softsense.daemon.store.blocks import prepend_checksum
from softsense.utils.serialization import FORMAT

log = logging.getLogger("softsense")


def migrate_store(connection: sqlite3.Connection, path: Path) -> None:
    """Bring the store at `path` to layout FORMAT, in one transaction. The caller holds the writer's lock."""
    (layout,) = connection.execute("PRAGMA user_version").fetchone()
    is_empty = not connection.execute("SELECT 1 FROM sqlite_master").fetchone()
    if not is_empty and not 0 < layout < FORMAT:
        return
    if not is_empty:
        backup_path = path.with_name(f"{path.stem}-layout{layout}{path.suffix}")
        log.info("Upgrading the store from layout %d to %d. Its backup is %s.", layout, FORMAT, backup_path)
        copy_database(connection, backup_path)
    scripts = {file.name: file for file in files(__package__).iterdir() if file.name.endswith(".sql")}
    statements = [scripts[name].read_text("utf-8") for name in sorted(scripts) if int(name[:4]) > layout]
    connection.create_function("prepend_checksum", 1, prepend_checksum)
    connection.executescript(f"BEGIN; {''.join(statements)} PRAGMA user_version = {FORMAT}; COMMIT;")
    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # the log can be as large as the store by now


def copy_database(connection: sqlite3.Connection, path: Path) -> None:
    """Write a consistent copy to `path`, atomically and durably."""
    temporary_path = path.with_name(f".{path.name}.part")
    for partial_file in path.parent.glob(
        f"{temporary_path.name}*"
    ):  # from an interrupted copy, with its journal
        partial_file.unlink()
    try:
        connection.execute("VACUUM INTO ?", [str(temporary_path)])
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
