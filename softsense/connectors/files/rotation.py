"""Finds the rotated copies of a followed file in its directory."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

READ_ERRORS = OSError, EOFError, zlib.error  # of a file that is being compressed or deleted, or is damaged

_YEAR = r"(?:19|20)\d\d"
_DATE = rf"(?:{_YEAR}(?:[-_.T ]?\d\d){{1,5}}|(?:\d\d[-_.]?){{2}}{_YEAR}(?:[-_.T ]?\d\d){{0,3}})"
_ROTATION_LABEL = rf"[-_. ]?(?:{_DATE}(?:[-_.]\d+)?|old|bak|archived?|previous)"


def find_rotated_files(path: Path, min_mtime: int, previous_path: Path | None = None) -> list[Path]:
    """Return the files that are named as rotations of `path`, from the oldest modification on.

    `unit-2.csv` may be another unit's file. It counts only if `previous_path`, a known rotation, differs from
    it in digits alone.
    """
    stem, suffix = re.escape(path.stem), re.escape(path.suffix)
    patterns = [
        rf"{stem}{suffix}(?:[-_.]\d+|{_ROTATION_LABEL})",
        rf"{stem}(?:\.\d+|{_ROTATION_LABEL}){suffix}",
        rf"{stem}\.(?:\d+|old|bak)",
        rf"{_DATE}[-_. ]?{stem}{suffix}",
    ]
    if previous_path:
        parts = previous_path.name.removesuffix(".gz").split(path.stem)
        patterns.append(stem.join(re.sub(r"\d+", r"\\d+", re.escape(part)) for part in parts))
    pattern = re.compile(rf"(?:{'|'.join(patterns)})(?:\.gz)?", re.IGNORECASE)
    entries = [entry for entry in _scan_siblings(path) if pattern.fullmatch(entry.name)]
    return _select_recent_files(path, entries, min_mtime)


def find_related_files(path: Path, min_mtime: int, inode: int) -> list[Path]:
    """Return the file that has `inode`, then those whose name contains the stem of `path`."""
    entries = list(_scan_siblings(path))
    renamed = _select_recent_files(path, [entry for entry in entries if entry.inode() == inode], 0)
    similar = [entry for entry in entries if path.stem in entry.name and entry.inode() != inode]
    return renamed + _select_recent_files(path, similar, min_mtime)[::-1]


def open_rotated_file(path: Path) -> BinaryIO:
    return cast(BinaryIO, gzip.open(path)) if path.suffix == ".gz" else path.open("rb")


def _scan_siblings(path: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(path.parent) as entries:
        yield from (entry for entry in entries if entry.name != path.name)


def _select_recent_files(path: Path, entries: list[os.DirEntry[str]], min_mtime: int) -> list[Path]:
    """Return the files modified since `min_mtime`, oldest first, except the one that `path` links to."""
    mtimes = {}
    for entry in entries:
        with suppress(FileNotFoundError):
            if entry.is_file() and entry.stat().st_mtime_ns >= min_mtime and not path.samefile(entry):
                mtimes[Path(entry)] = entry.stat().st_mtime_ns
    return sorted(mtimes, key=lambda rotated_path: (mtimes[rotated_path], rotated_path))
