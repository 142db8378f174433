"""The directory through which other processes pass requests to the store's single writer."""

import logging
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from softsense.config import PlantConfig
from softsense.daemon.store.reader import StoreReader
from softsense.daemon.store.records import REQUEST_CODEC, UserRequest
from softsense.daemon.store.writer import StoreWriter
from softsense.errors import InputError, MonitorStoppedError, StoreLockedError
from softsense.utils.atomic_write import write_atomically
from softsense.utils.redaction import format_error
lazy from softsense.daemon.ingest.runner import MonitorRunner

log = logging.getLogger("softsense")

REQUEST_TIMEOUT_SECONDS = 60


def submit_request(plant: PlantConfig, request: UserRequest) -> None:
    """Return once `request` has taken effect, or raise InputError with its rejection reason.

    If no daemon is running, this process takes the write lock and executes the request itself.
    """
    with StoreReader(plant.store) as reader:
        write_request(plant.store, request)
        deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
        while (rejection_reason := reader.get_rejection_reason(request)) is None:
            if time.monotonic() > deadline:
                raise InputError(
                    "The daemon is busy. It will execute the request when it can: do not repeat it."
                )
            with suppress(StoreLockedError), StoreWriter(plant.store, lock_timeout_seconds=0.1) as store:
                runners = {settings.name: MonitorRunner(settings, store) for settings in plant.monitors}
                execute_pending_requests(store, runners, is_offline=True)
    if rejection_reason:
        raise InputError(rejection_reason)


def write_request(store_directory: Path, request: UserRequest) -> None:
    with write_atomically(store_directory / "inbox" / f"{request.time}-{request.id}.request") as file:
        file.write(REQUEST_CODEC.encode(request))


def list_pending_requests(store_directory: Path) -> list[Path]:
    """Return the request files, oldest first."""
    return sorted((store_directory / "inbox").glob("*.request"))


def execute_pending_requests(
    store: StoreWriter, runners: dict[str, MonitorRunner], is_offline: bool = False
) -> None:
    """Execute the requests, and delete their files after the commit.

    `is_offline` means that no daemon is running, so each monitor is first opened from the store.
    """
    for path in list_pending_requests(store.directory):
        try:
            request = REQUEST_CODEC.decode(path.read_bytes())
        except (OSError, ValueError) as error:
            message = (
                "The request %s is unreadable, and is now *.unreadable: %s. Repeat it as the daemon's user."
            )
            log.error(message, path.name, format_error(error))
            path.replace(path.with_suffix(".unreadable"))
            continue
        try:
            if request.monitor not in runners:
                raise MonitorStoppedError(
                    f"The daemon has no monitor {request.monitor!r}. Restart it to load the config."
                )
            if is_offline:
                runners[request.monitor].open_from_store()
            runners[request.monitor].execute_request(request)
        except (MonitorStoppedError, InputError) as error:
            if store.get_rejection_reason(request) is None:
                store.add_request(request, str(error))
        store.run_after_commit(partial(_remove_file, path))


def _remove_file(path: Path) -> None:
    with suppress(OSError):  # requests are idempotent, so a leftover file is harmless
        path.unlink()
