"""Finds and sanitizes the lines in undecoded bytes of a followed file.

`file_prefix` is the start of the file. Its byte order mark shows whether a code unit has one byte or two.
"""

import csv
import re

import numpy as np
from numpy.typing import NDArray

from softsense.connectors.files.limits import MAX_COLUMN_COUNT, MAX_LINE_BYTES

UTF16_DTYPE_BY_BOM = {b"\xff\xfe": "<u2", b"\xfe\xff": ">u2"}


def get_code_unit_size(file_prefix: bytes) -> int:
    return 2 if file_prefix[:2] in UTF16_DTYPE_BY_BOM else 1


def find_line_ends(data: bytes, file_prefix: bytes) -> list[int]:
    """Return the byte offset after each line feed in `data`."""
    code_units = _to_code_units(data, file_prefix)
    offsets: list[int] = (code_units.itemsize * (np.flatnonzero(code_units == ord("\n")) + 1)).tolist()
    return offsets


def remove_unbalanced_quotes(data: bytes, file_prefix: bytes) -> bytes:
    """Replace the quotes of a line that has an odd number by spaces, so that it cannot absorb later lines."""
    code_units = _to_code_units(data, file_prefix).copy()
    quote_offsets = np.flatnonzero(code_units == ord('"'))
    line_indices = np.flatnonzero(code_units == ord("\n")).searchsorted(quote_offsets)
    code_units[quote_offsets[np.bincount(line_indices)[line_indices] % 2 == 1]] = ord(" ")
    return code_units.tobytes()


def clear_long_lines(data: bytes, line_ends: list[int], file_prefix: bytes) -> tuple[bytes, list[int]]:
    """Empty each line that exceeds the parser's limits. Return the new data and those lines' numbers."""
    line_starts = [0, *line_ends]
    parts, line_numbers, offset = [], [], 0
    for index in np.flatnonzero(np.diff(line_starts) > MAX_COLUMN_COUNT).tolist():
        line = data[line_starts[index] : line_ends[index]]
        cells = (
            re.split(rb"[,;|\t]", line, maxsplit=MAX_COLUMN_COUNT) if len(line) <= MAX_LINE_BYTES else [line]
        )
        if len(cells) > MAX_COLUMN_COUNT or max(map(len, cells)) >= csv.field_size_limit():
            parts.append(data[offset : line_starts[index]])
            line_numbers.append(index + 1)
            offset = line_ends[index] - get_code_unit_size(file_prefix)
    return b"".join([*parts, data[offset:]]), line_numbers


def _to_code_units(data: bytes, file_prefix: bytes) -> NDArray[np.integer]:
    dtype = np.dtype(UTF16_DTYPE_BY_BOM.get(file_prefix[:2], "u1"))
    return np.frombuffer(data, dtype, len(data) // dtype.itemsize)
