"""Follows a file of readings as it grows and is rotated. All state is in a small cursor.

The head of a file is its current header with the first data rows. It is parsed again with each chunk of new
lines, so that the detected layout stays the same.
"""

import os
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd

from softsense.connectors.files.limits import MAX_LINE_BYTES
from softsense.connectors.files.lines import (
    UTF16_DTYPE_BY_BOM,
    clear_long_lines,
    find_line_ends,
    get_code_unit_size,
    remove_unbalanced_quotes,
)
from softsense.connectors.files.loading import BINARY_MAGIC_BYTES, convert_file_errors, load_tables
from softsense.connectors.files.rotation import (
    READ_ERRORS,
    find_related_files,
    find_rotated_files,
    open_rotated_file,
)
from softsense.errors import InputError
from softsense.records import Readings, ReadOptions
from softsense.tables.layout.headers import MAX_HEAD_ROW_COUNT, NoHeaderError, NoRowsError
from softsense.tables.options import TagSchema, require_tags
from softsense.tables.parse_context import Dialect, ParseContext
from softsense.tables.readings import parse_readings
from softsense.tables.samples import get_timestamps, merge_timestamps
from softsense.tables.table import RawTable
from softsense.utils.durations import DAY, SECOND
from softsense.utils.serialization import Codec, Renames, rename_fields
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP

MAX_POLL_BYTES = 2 * MAX_LINE_BYTES

_HEAD_DATA_ROW_COUNT = 20
_MAX_TITLE_LINE_COUNT = 10  # a new file with fewer lines may be unparsable without being an error
_TAIL_BYTES = 256
_PREVIEW_BYTES = 2**16
_MTIME_RESOLUTION = 2 * SECOND  # of FAT, the coarsest


@dataclass(frozen=True)
class ReadingsChunk:
    """The result of one poll of a file of readings."""

    readings: Readings
    cursor: bytes
    has_more: bool = False  # the next chunk is already on disk
    notes: list[str] = field(default_factory=list)
    is_utc_assumed: bool | None = None  # see `ParseContext.is_utc_assumed`
    dropped_row_count: int = 0
    complete_until: int | None = None  # with `has_more`: no later chunk has a reading up to this time


@dataclass
class FileCursor:
    """The read position in a file of readings, and what identifies that file after a rotation."""

    offset: int = 0  # in bytes
    line_count: int = 0  # before `offset`
    head_range: tuple[int, int] = (0, 0)  # the byte offsets of the head
    checksum: int = 0  # of the head and of the `_TAIL_BYTES` before `offset`
    inode: int = 0
    dialect: Dialect = field(default_factory=Dialect)
    mtime: int | None = None  # of the live file, when it was last read
    inherited_head: bytes = b""  # from the previous file, if this one was truncated and has no header
    is_in_long_line: bool = False  # `offset` is inside a line that is being skipped

    def reset_offset(self) -> FileCursor:
        """Return the cursor for the start of the next file."""
        return FileCursor(dialect=replace(self.dialect, encoding=None, separator=None), mtime=self.mtime)


_FORMAT_1_RENAMES: Renames = {
    "lines": "line_count",
    "head": "head_range",
    "check": "checksum",
    "dialect": {"suffixes": "cell_units", "latest": "latest_time"},
}
CURSOR_CODEC = Codec(FileCursor, {1: partial(rename_fields, _FORMAT_1_RENAMES)})


def poll_readings_file(
    path: Path,
    options: ReadOptions,
    schema: TagSchema,
    encoded_cursor: bytes,
    optional_tags: Sequence[str] = (),
) -> ReadingsChunk:
    """Return the readings in the complete lines after `encoded_cursor`, which is b"" for the first poll.

    After a rotation they come from the remainder of the previous file, then from each file rotated since,
    then from `path`. `optional_tags` are read in addition to `schema.tags` if the file has them.
    """
    context = ParseContext(options, [*schema.tags, *optional_tags])
    cursor = CURSOR_CODEC.decode(encoded_cursor) if encoded_cursor else FileCursor()
    with convert_file_errors(path):
        try:
            file = path.open("rb")
        except FileNotFoundError:
            return ReadingsChunk(Readings([]), encoded_cursor)
        with file:
            if not encoded_cursor or (cursor.offset and _compute_checksum(file, cursor) == cursor.checksum):
                chunk = _read_live_file(file, cursor, context, schema)
            else:
                chunk = _read_after_rotation(path, file, cursor, context, schema)
            # Even an empty file gets a cursor, since it may be filled and rotated before the next poll.
            encoded_cursor = encoded_cursor or CURSOR_CODEC.encode(
                FileCursor(mtime=os.fstat(file.fileno()).st_mtime_ns)
            )
    if chunk is None:
        return ReadingsChunk(Readings([]), encoded_cursor)
    return replace(chunk, notes=[f"{path.name}: {note}" for note in chunk.notes])


def _read_live_file(
    file: BinaryIO, cursor: FileCursor, context: ParseContext, schema: TagSchema, previous_head: bytes = b""
) -> ReadingsChunk | None:
    file_status = os.fstat(file.fileno())
    cursor.inode, cursor.mtime = file_status.st_ino, file_status.st_mtime_ns
    return _read_next_chunk(file, cursor, context, schema, previous_head)


def _read_after_rotation(
    path: Path, live_file: BinaryIO, cursor: FileCursor, context: ParseContext, schema: TagSchema
) -> ReadingsChunk | None:
    """Return the next chunk when `live_file` is not the file that `cursor` points into."""
    min_mtime = 0 if cursor.mtime is None else cursor.mtime - _MTIME_RESOLUTION
    previous_path = _find_previous_file(path, cursor, min_mtime)
    head, notes, is_line_truncated = cursor.inherited_head, [], False
    if previous_path:
        with open_rotated_file(previous_path) as file:
            if chunk := _read_next_chunk(file, cursor, context, schema):
                return replace(chunk, has_more=True)
            head = _read_head(file, cursor)
            remainder = _read_range(file, cursor.offset, cursor.offset + _TAIL_BYTES)
            is_line_truncated = bool(remainder.strip(b"\0\r\x1a\t "))
        if is_line_truncated:
            notes.append(f"left out the last line of {previous_path.name}, which has no line end")
    elif cursor.offset:
        notes.append("the file was replaced or rewritten, and is read again from its start")

    def read_start_time(other_path: Path) -> int | None:
        with open_rotated_file(other_path) as file:
            return _read_start_time(file, cursor.reset_offset(), context, schema, head)

    # The contents determine the order: names may count up or down, and a copy has a new modification time.
    start_times = {}
    for rotated_path in find_rotated_files(path, min_mtime, previous_path):
        try:
            if rotated_path != previous_path and (start_time := read_start_time(rotated_path)) is not None:
                start_times[rotated_path] = start_time
        except (InputError, *READ_ERRORS) as error:
            notes.append(f"skipped {rotated_path.name}, which cannot be read: {error}")
    if start_times:
        min_time = read_start_time(previous_path) if previous_path else None
        min_time = min(cursor.dialect.recent_times, default=MIN_TIMESTAMP) if min_time is None else min_time
        max_time = _read_start_time(live_file, cursor.reset_offset(), context, schema, head) or MAX_TIMESTAMP
        start_times = {name: start for name, start in start_times.items() if min_time < start < max_time}

    cursor = cursor.reset_offset()
    if start_times:
        next_path = min(start_times, key=start_times.__getitem__)
        notes.append(f"reading {next_path.name}, which was rotated before it had been read")
        cursor.inode = next_path.stat().st_ino
        with open_rotated_file(next_path) as file:
            chunk = _read_next_chunk(file, cursor, context, schema, head)
    else:
        chunk = _read_live_file(live_file, cursor, context, schema, head)
    return chunk and replace(
        chunk,
        has_more=chunk.has_more or bool(start_times),
        notes=notes + chunk.notes,
        dropped_row_count=chunk.dropped_row_count + is_line_truncated,
    )


def _find_previous_file(path: Path, cursor: FileCursor, min_mtime: int) -> Path | None:
    """Return the renamed, copied or compressed file that matches `cursor.checksum`."""
    for candidate in find_related_files(path, min_mtime, cursor.inode) if cursor.offset else ():
        with suppress(*READ_ERRORS), open_rotated_file(candidate) as file:
            if _compute_checksum(file, cursor) == cursor.checksum:
                return candidate
    return None


def _read_start_time(
    file: BinaryIO, cursor: FileCursor, context: ParseContext, schema: TagSchema, head: bytes
) -> int | None:
    """Return the second earliest time at the start of `file`, since the earliest may be mistyped."""
    for max_bytes in _PREVIEW_BYTES, MAX_POLL_BYTES:
        if chunk := _read_next_chunk(file, cursor, context, schema, head, max_bytes):
            timestamps = merge_timestamps(map(get_timestamps, chunk.readings.frames))
            return int(timestamps[:2][-1]) if len(timestamps) else None
    return None


def _read_head(file: BinaryIO, cursor: FileCursor) -> bytes:
    """Return the head, preceded by the file's UTF-16 byte order mark if it has one."""
    file_prefix = _read_range(file, 0, 2)
    byte_order_mark = file_prefix if cursor.head_range[0] and file_prefix in UTF16_DTYPE_BY_BOM else b""
    return cursor.inherited_head or byte_order_mark + _read_range(file, *cursor.head_range)


def _read_range(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _compute_checksum(file: BinaryIO, cursor: FileCursor) -> int:
    head = _read_range(file, *cursor.head_range)
    return zlib.crc32(head + _read_range(file, max(cursor.offset - _TAIL_BYTES, 0), cursor.offset))


def _read_next_chunk(
    file: BinaryIO,
    cursor: FileCursor,
    context: ParseContext,
    schema: TagSchema,
    previous_head: bytes = b"",
    max_bytes: int | None = None,
) -> ReadingsChunk | None:
    """Parse the complete lines after `cursor` and advance it, or return None if none is parsable yet.

    `previous_head` is used if `file` has no header.
    """
    head = _read_head(file, cursor)
    file_prefix = head[:4] or _read_range(file, 0, 4)
    if file_prefix.startswith(BINARY_MAGIC_BYTES):
        raise InputError("only a CSV file can be followed as it grows. Have the export written as CSV.")
    max_bytes = max_bytes or MAX_POLL_BYTES
    data = _read_range(file, cursor.offset, cursor.offset + max_bytes)
    line_ends, head_line_ends = find_line_ends(data, file_prefix), find_line_ends(head, file_prefix)
    if not line_ends:
        if len(data) < MAX_POLL_BYTES:
            return None
        if not head:
            raise InputError(f"its first line is longer than {MAX_POLL_BYTES / 1e6:g} MB. Is it a CSV file?")
        cursor.offset, cursor.is_in_long_line = cursor.offset + len(data), True
        cursor.checksum = _compute_checksum(file, cursor)
        return ReadingsChunk(Readings([]), CURSOR_CODEC.encode(cursor), has_more=True)
    head_line_count = len(head_line_ends)
    context = ParseContext(
        context.options,
        context.requested_names,
        cursor.dialect,
        is_live=True,
        head_line_count=head_line_count,
        skipped_line_count=cursor.line_count - head_line_count,
    )
    may_be_title = not head_line_count and len(line_ends) < _MAX_TITLE_LINE_COUNT
    skipped_bytes = line_ends[0] - get_code_unit_size(file_prefix) if cursor.is_in_long_line else 0
    text_line_ends = head_line_ends + [len(head) - skipped_bytes + end for end in line_ends]
    text, long_lines = clear_long_lines(
        head + data[skipped_bytes : line_ends[-1]], text_line_ends, file_prefix
    )
    long_lines = [head_line_count + 1] * cursor.is_in_long_line + long_lines
    context.record_dropped_rows(np.array(long_lines, int), len(line_ends), "too many characters or cells", "")
    try:
        tables = load_tables(remove_unbalanced_quotes(text, file_prefix), context)
    except InputError as error:
        if isinstance(error, NoHeaderError) and previous_head:
            cursor.inherited_head, cursor.dialect.separator = previous_head, None
            return _read_next_chunk(file, cursor, context, schema, max_bytes=max_bytes)
        may_be_header = isinstance(error, NoRowsError) and len(line_ends) < MAX_HEAD_ROW_COUNT
        if len(data) < MAX_POLL_BYTES and (may_be_title or may_be_header):
            return None
        raise
    readings = parse_readings(tables, context, schema)
    if not readings.has_timestamps:
        if may_be_title:
            return None
        raise InputError("it has no time column, which a live file needs. Add one named time.")
    if len(tables[-1].line_numbers) and not context.format_details["Layout"].startswith("long"):
        require_tags(schema.tags, [tag for frame in readings.frames for tag in frame.columns])
    readings = _drop_future_times(readings, context)
    if context.is_decimal_assumed:
        cursor.dialect.decimal = None

    _update_head(cursor, tables, head, head_line_ends, line_ends)
    cursor.offset, cursor.line_count = cursor.offset + line_ends[-1], cursor.line_count + len(line_ends)
    cursor.checksum, cursor.is_in_long_line = _compute_checksum(file, cursor), False
    return ReadingsChunk(
        readings,
        CURSOR_CODEC.encode(cursor),
        has_more=len(data) == max_bytes,
        notes=context.notes,
        is_utc_assumed=context.is_utc_assumed,
        dropped_row_count=context.dropped_row_count,
        # The minimum ignores a time that jumps ahead. The next chunk may have more readings of the same time.
        complete_until=min(context.trailing_times) - 1 if context.trailing_times else None,
    )


def _update_head(
    cursor: FileCursor, tables: list[RawTable], head: bytes, head_line_ends: list[int], line_ends: list[int]
) -> None:
    """Move the head to a new header, or extend it up to `_HEAD_DATA_ROW_COUNT` rows.

    `tables` were parsed from `head` and the new lines, whose `line_ends` are relative to `cursor.offset`.
    """
    head_line_count = len(head_line_ends)

    def get_end_offset(line_number: int) -> int:
        new_line_count = min(line_number - head_line_count, len(line_ends))
        return cursor.offset + (line_ends[new_line_count - 1] if new_line_count > 0 else 0)

    header_line, line_numbers = tables[-1].header_line, tables[-1].line_numbers
    data_lines = line_numbers[line_numbers > header_line][:_HEAD_DATA_ROW_COUNT]
    head_end = get_end_offset(int(data_lines[-1]) if len(data_lines) else head_line_count + len(line_ends))
    if header_line > head_line_count and (head_line_count or len(tables) > 1):
        cursor.head_range, cursor.inherited_head = (get_end_offset(header_line - 1), head_end), b""
    elif cursor.head_range[1] == cursor.offset:
        cursor.head_range = cursor.head_range[0], head_end
    if cursor.inherited_head and len(data_lines) and data_lines[0] < head_line_count:
        cursor.inherited_head = head[: head_line_ends[data_lines[0] - 1]]  # one row keeps the cursor small


def _drop_future_times(readings: Readings, context: ParseContext) -> Readings:
    """Drop timestamps that jump over a day into the future, and update the dialect's recent times.

    One mistyped year would otherwise put the monitor permanently ahead of every real sample.
    """
    dialect, new_times = context.dialect, merge_timestamps(map(get_timestamps, readings.frames))
    times = merge_timestamps([new_times, np.array(dialect.recent_times, np.int64)])
    jump_times = times[1:][(np.diff(times) > DAY) & (times[1:] > time.time_ns() + DAY)]
    if len(jump_times) and (is_future := new_times >= jump_times[0]).any():
        context.notes.append(
            f"left out times in the future, from {pd.Timestamp(jump_times[0]):%Y-%m-%d %H:%M}"
        )
        context.dropped_row_count += int(is_future.sum())
        readings = replace(
            readings, frames=[frame[get_timestamps(frame) < jump_times[0]] for frame in readings.frames]
        )
        new_times = new_times[~is_future]
    for new_time in new_times[-2:].tolist():
        dialect.previous_time, dialect.latest_time = dialect.latest_time, new_time
    return replace(readings, frames=[frame for frame in readings.frames if len(frame)])
