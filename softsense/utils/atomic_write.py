"""Atomic writes: an output file appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from softsense.errors import InputError


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once the block has ended without error."""
    check_writable(path)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):  # a full disk names no file
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a directory. Give the name of a file to write.")
    if not path.parent.is_dir():
        raise InputError(
            f"The directory {path.parent} does not exist. Create it, or write {path.name} elsewhere."
        )
