"""Periodic backups of the store, taken while the daemon runs."""

import time
from datetime import UTC, datetime
from glob import escape
from pathlib import Path

from softsense.config.plant import BackupSettings
from softsense.daemon.store.reader import StoreReader
from softsense.utils.durations import SECOND


def get_backup_delay(store_directory: Path, settings: BackupSettings) -> float:
    """Return the seconds until the next backup is due. A backup that is dated in the future is ignored."""
    now, backups = time.time_ns(), _list_backups(_get_prefix(store_directory), settings)
    ages = [age for backup in backups if (age := now - backup.stat().st_mtime_ns) >= 0]
    return max(settings.every - min(ages, default=settings.every), 0) / SECOND


def create_backup(store_directory: Path, settings: BackupSettings) -> None:
    """Write a backup, and only then delete the oldest ones beyond `settings.keep`."""
    settings.folder.mkdir(parents=True, exist_ok=True)
    prefix = _get_prefix(store_directory)
    backups = _list_backups(prefix, settings)
    new_path = settings.folder / f"{prefix}-{datetime.now(UTC):%Y%m%dT%H%M%S}Z.db"
    for partial_file in settings.folder.glob(f".{escape(prefix)}-*.part*"):  # from an interrupted backup
        partial_file.unlink()
    with StoreReader(store_directory) as reader:
        reader.copy_to(new_path)
    for expired in [backup for backup in reversed(backups) if backup != new_path][settings.keep - 1 :]:
        expired.unlink()


def _get_prefix(store_directory: Path) -> str:
    with StoreReader(store_directory) as reader:
        return f"{store_directory.name}-{reader.identity}"


def _list_backups(prefix: str, settings: BackupSettings) -> list[Path]:
    """Return the backups whose names start with `prefix`, oldest first."""
    return sorted(settings.folder.glob(f"{escape(prefix)}-????????T??????Z.db"))
