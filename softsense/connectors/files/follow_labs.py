"""Follows a file of lab results, which may grow, be rotated, or be edited anywhere."""

import os
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path

from softsense.connectors.files.inputs import check_file_timezones
from softsense.connectors.files.limits import check_file_size
from softsense.connectors.files.lines import find_line_ends
from softsense.connectors.files.loading import BINARY_MAGIC_BYTES, convert_file_errors, load_file, load_tables
from softsense.connectors.files.rotation import find_related_files, find_rotated_files
from softsense.errors import InputError
from softsense.records import LabResult, ReadOptions
from softsense.tables.labs.results import parse_labs, sort_by_availability
from softsense.tables.layout.headers import NoRowsError
from softsense.tables.parse_context import Dialect, ParseContext
from softsense.tables.table import RawTable
from softsense.utils.durations import SECOND
from softsense.utils.formatting import format_quoted
from softsense.utils.serialization import Codec, Renames, rename_fields

_SAVE_IDLE_SECONDS = 2.0  # a file that is unmodified for this long is not being saved
_LAST_LINE_IDLE_SECONDS = 10.0  # after this long, a last line without a line end counts as complete
_MAX_TRACKED_SAMPLE_COUNT = 5000
_FUTURE_MARKER = (
    -1
)  # follows the checksums of a sample with a future time, so that it is delivered again then

type _SampleKey = tuple[str, int]  # target and sample time
type _LabsBySample = dict[_SampleKey, list[LabResult]]


@dataclass(frozen=True)
class LabFileUpdate:
    """The result of one poll of a labs file: new results, corrections and withdrawals."""

    labs: list[LabResult]
    cursor: bytes
    notes: list[str] = field(default_factory=list)
    is_utc_assumed: bool | None = None  # see `ParseContext.is_utc_assumed`
    dropped_row_count: int = 0


@dataclass
class LabFileCursor:
    """The results that have been delivered from a labs file, and the version of the file that had them."""

    checksum: int = 0  # of the content and modification time, when the file was last processed in full
    min_sample_time: int | None = None  # older samples are not tracked, and cannot be corrected
    # Each sample's target, time and result checksums, in the order of the file's rows.
    delivered_samples: list[tuple[str, int, list[int]]] = field(default_factory=list)
    dayfirst: bool | None = None
    mtime: int | None = None  # of the file, when it was last read
    inode: int = 0
    dropped_row_count: int = 0  # invalid rows in the file, so that each is reported only once


_FORMAT_1_RENAMES: Renames = {"check": "checksum", "since": "min_sample_time", "given": "delivered_samples"}
CURSOR_CODEC = Codec(LabFileCursor, {1: partial(rename_fields, _FORMAT_1_RENAMES)})


def poll_labs_file(
    path: Path, options: ReadOptions, targets: Sequence[str], encoded_cursor: bytes
) -> LabFileUpdate:
    """Return the changes to a CSV file or workbook since `encoded_cursor`, which is b"" for the first poll.

    An edited value corrects its result, and a deleted row withdraws it. Rotation withdraws nothing.
    """
    cursor = CURSOR_CODEC.decode(encoded_cursor) if encoded_cursor else LabFileCursor()
    empty_update, now = LabFileUpdate([], encoded_cursor), time.time_ns()
    context = ParseContext(options, list(targets), Dialect(dayfirst=cursor.dayfirst), is_live=True)
    with convert_file_errors(path):
        try:
            with path.open("rb") as file:
                check_file_size(os.fstat(file.fileno()).st_size)
                data, file_status = file.read(), os.fstat(file.fileno())
        except FileNotFoundError:
            return empty_update
        idle_seconds = abs(now - file_status.st_mtime_ns) / SECOND
        if not data.startswith(BINARY_MAGIC_BYTES) and idle_seconds < _LAST_LINE_IDLE_SECONDS:
            data = data[: max(find_line_ends(data, data), default=0)]
        file_checksum = zlib.crc32(data, file_status.st_mtime_ns % 2**32)
        is_redelivery_due = any(
            checksums[-1] == _FUTURE_MARKER and sample_time <= now
            for _, sample_time, checksums in cursor.delivered_samples
        )
        if encoded_cursor and file_checksum == cursor.checksum and not is_redelivery_due:
            return empty_update
        try:
            current_labs = _parse_samples(load_tables(data, context), context)
        except NoRowsError:
            current_labs = {}
        except Exception:
            if idle_seconds < _SAVE_IDLE_SECONDS and data.startswith(BINARY_MAGIC_BYTES):
                return empty_update
            raise
    check_file_timezones([(path, context)], options)
    if not current_labs and (result_names := context.format_details.get("Results")):
        context.notes.append(f"no results for {format_quoted(targets)} yet; it has {result_names}")

    delivered = {
        (target, sample_time): checksums for target, sample_time, checksums in cursor.delivered_samples
    }
    missing_samples = [sample for sample in delivered if sample not in current_labs]
    deleted_samples = _find_deleted_samples(list(delivered), missing_samples, context)
    if missing_samples and cursor.dayfirst is None and context.dialect.dayfirst is not None:
        misread_labs = _parse_with_default_order(data, context)
        misread_samples = [sample for sample in missing_samples if sample in misread_labs]
        deleted_samples = list(dict.fromkeys(deleted_samples + misread_samples))
    is_replaced = bool(encoded_cursor) and (not delivered or len(deleted_samples) < len(missing_samples))
    rotated_labs = _read_rotated_files(path, cursor, context) if is_replaced else {}
    rotated_labs = {sample: labs for sample, labs in rotated_labs.items() if sample not in deleted_samples}

    changes = []
    for sample, labs in (rotated_labs | current_labs).items():
        if cursor.min_sample_time is not None and sample[1] < cursor.min_sample_time:
            continue
        checksums = [zlib.crc32(repr(lab).encode()) for lab in labs] + [_FUTURE_MARKER] * (sample[1] > now)
        if checksums != (previous_checksums := delivered.get(sample, [])):
            is_appended = checksums[: len(previous_checksums)] == previous_checksums
            changes += labs[len(previous_checksums) :] if is_appended else labs[-1:]
            delivered[sample] = checksums
    # Rows that are missing from an empty file, or from one that is being saved, are not withdrawn yet.
    is_stable = not missing_samples or idle_seconds >= _SAVE_IDLE_SECONDS
    if is_stable and context.sample_times:
        changes += [LabResult(*sample, None, None) for sample in deleted_samples]
        delivered = {sample: delivered[sample] for sample in current_labs if sample in delivered}
    if cursor.mtime is None or (is_stable and context.sample_times):
        cursor.mtime, cursor.inode = file_status.st_mtime_ns, file_status.st_ino

    if len(delivered) > _MAX_TRACKED_SAMPLE_COUNT:
        sample_times = sorted(sample_time for _, sample_time in delivered)
        cursor.min_sample_time = min(sample_times[-_MAX_TRACKED_SAMPLE_COUNT], now)
    cursor.delivered_samples = [
        (target, sample_time, checksums)
        for (target, sample_time), checksums in delivered.items()
        if sample_time >= (cursor.min_sample_time or sample_time)
    ]
    reported_count, cursor.dropped_row_count = cursor.dropped_row_count, context.dropped_row_count
    if is_stable:
        cursor.dayfirst = context.dialect.dayfirst
    cursor.checksum = file_checksum if is_stable else 0
    return LabFileUpdate(
        sort_by_availability(changes),
        CURSOR_CODEC.encode(cursor),
        [f"{path.name}: {note}" for note in context.notes],
        context.is_utc_assumed,
        max(context.dropped_row_count - reported_count, 0),
    )


def _parse_samples(tables: list[RawTable], context: ParseContext) -> _LabsBySample:
    """Return the results in `tables`, grouped by sample in the order of the file's rows."""
    labs = chain.from_iterable(parse_labs(tables, context).values())
    row_indices = {
        sample_time: index for index, sample_time in enumerate(dict.fromkeys(context.sample_times))
    }
    labs_by_sample: _LabsBySample = defaultdict(list)
    for lab in sorted(labs, key=lambda lab: row_indices[lab.time]):
        labs_by_sample[lab.target, lab.time].append(lab)
    return dict(labs_by_sample)


def _find_deleted_samples(
    previous_samples: list[_SampleKey], missing_samples: list[_SampleKey], context: ParseContext
) -> list[_SampleKey]:
    """Return those of `missing_samples` that a user deleted, as opposed to archived or rotated ones.

    `previous_samples` are those of the previous version of the file, in the order of its rows.
    """
    previous_times = list(dict.fromkeys(sample_time for _, sample_time in previous_samples))
    current_times = set(context.sample_times)
    kept_times = [sample_time for sample_time in previous_times if sample_time in current_times]
    if not kept_times:
        return []
    # Archiving removes the first rows or the oldest samples. An old time in the second half is a typo.
    archived_times, oldest_time = set(previous_times[: previous_times.index(kept_times[0])]), min(kept_times)
    archived_times |= {
        sample_time for sample_time in previous_times[: len(previous_times) // 2] if sample_time < oldest_time
    }
    deleted_samples = [sample for sample in missing_samples if sample[1] not in archived_times]
    if deleted_samples and 2 * len(kept_times) < len(previous_times):  # a new file that repeats a few samples
        context.notes.append(
            "most of its rows are gone, so it counts as a new file and no result is withdrawn"
        )
        return []
    return deleted_samples


def _parse_with_default_order(data: bytes, context: ParseContext) -> _LabsBySample:
    """Return the samples as they were parsed before the file determined its date order."""
    if context.options.default_dayfirst in (None, context.dialect.dayfirst):
        return {}
    options = replace(context.options, dayfirst=context.options.default_dayfirst)
    default_context = ParseContext(options, context.requested_names, is_live=True)
    return _parse_samples(load_tables(data, default_context), default_context)


def _read_rotated_files(path: Path, cursor: LabFileCursor, context: ParseContext) -> _LabsBySample:
    """Return the results in the files that were rotated since the last poll. Newer files take precedence."""
    min_mtime = cursor.mtime
    if min_mtime is None:  # a cursor of format 1
        sample_times = (sample_time for _, sample_time, _ in cursor.delivered_samples)
        min_mtime = max(
            (sample_time for sample_time in sample_times if sample_time < time.time_ns()), default=0
        )
    # An inode is reused once its file is deleted, so the name must be related too.
    renamed_paths = [
        related_path
        for related_path in find_related_files(path, min_mtime, cursor.inode)[:1]
        if related_path.stat().st_ino == cursor.inode and path.stem in related_path.name
    ]
    labs_by_sample: _LabsBySample = {}
    for rotated_path in find_rotated_files(path, min_mtime, *renamed_paths):
        dialect = Dialect(dayfirst=context.dialect.dayfirst)
        file_context = ParseContext(context.options, context.requested_names, dialect, is_live=True)
        try:
            with convert_file_errors(rotated_path):
                labs_by_sample |= _parse_samples(load_file(rotated_path, file_context), file_context)
        except NoRowsError:
            continue
        except InputError as error:
            context.notes.append(f"skipped a rotated file: {error}")
        context.notes += [f"in {rotated_path.name}, {note}" for note in file_context.notes]
    return labs_by_sample
