"""Size limits for input files. Each is far above real use, and is checked before memory is allocated."""

from softsense.errors import InputError

MAX_FILE_BYTES = 4 * 10**9  # after decompression
MAX_COLUMN_COUNT = 20_000
MAX_CELL_COUNT = 10**9
MAX_WORKSHEET_CELL_COUNT = 50 * 10**6  # in the bounding rectangle of the filled cells
MAX_LINE_BYTES = 4 * 10**6
MAX_COMPRESSION_RATIO = 200  # real exports have 3 to 50
_RATIO_EXEMPT_BYTES = 50 * 10**6  # an archive may expand to this size at any ratio


def check_file_size(byte_count: int, compressed_byte_count: int | None = None) -> None:
    """Raise `InputError` if the uncompressed `byte_count` or the compression ratio exceeds its limit."""
    if byte_count > MAX_FILE_BYTES:
        raise InputError(
            f"it holds more than the limit of {MAX_FILE_BYTES / 1e9:g} GB. "
            "Split it by time into several files."
        )
    if compressed_byte_count is None:
        return
    if byte_count > max(_RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * compressed_byte_count):
        raise InputError(
            f"it expands to more than {MAX_COMPRESSION_RATIO} times its size, which no export does. "
            "If it is sound, unpack it or save it as CSV first."
        )


def check_shape(row_count: int, column_count: int, max_cell_count: int = MAX_CELL_COUNT) -> None:
    if column_count > MAX_COLUMN_COUNT:
        raise InputError(
            f"it has {column_count:,} columns, and the limit is {MAX_COLUMN_COUNT:,}. Export fewer tags."
        )
    if row_count * column_count > max_cell_count:
        raise InputError(
            f"it spans {row_count:,} rows and {column_count:,} columns, and the limit is {max_cell_count:,} "
            "cells. Delete stray cells far from the table, or split it by time into several files."
        )
