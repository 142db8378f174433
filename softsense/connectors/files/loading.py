"""Loads a file as tables. Its magic bytes determine the format, whatever its extension."""

import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
lazy from pyarrow import parquet

from softsense.connectors.files.delimited import parse_delimited, to_utf8
from softsense.connectors.files.fast_csv import FAST_PATH_MIN_BYTES, read_uniform_csv
from softsense.connectors.files.limits import check_file_size, check_shape
from softsense.connectors.files.workbooks import check_worksheet_sizes, iter_worksheets
from softsense.errors import InputError
from softsense.tables.frames import build_typed_table
from softsense.tables.layout.headers import NoRowsError, find_tables
from softsense.tables.options import normalize_name
from softsense.tables.parse_context import ParseContext
from softsense.tables.table import RawTable
from softsense.utils.formatting import format_quoted

_GZIP_MAGIC, _ZIP_MAGIC, _XLS_MAGIC, _PARQUET_MAGIC = b"\x1f\x8b", b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"
BINARY_MAGIC_BYTES = _GZIP_MAGIC, _ZIP_MAGIC, _XLS_MAGIC, _PARQUET_MAGIC


@contextmanager
def convert_file_errors(path: Path) -> Iterator[None]:
    """Re-raise parse, archive and I/O errors as an `InputError` that names `path`."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the name and the directory.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a directory. Name the files in it.") from None
    except (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is damaged or incomplete ({error}). Copy or export it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from None


def load_file(path: Path, context: ParseContext) -> list[RawTable]:
    check_file_size(byte_count := path.stat().st_size)
    table = read_uniform_csv(path, context) if byte_count > FAST_PATH_MIN_BYTES else None
    return [table] if table else load_tables(path.read_bytes(), context)


def load_tables(data: bytes, context: ParseContext) -> list[RawTable]:
    """Return the tables in delimited text, a workbook or a Parquet file, any of which may be gzipped."""
    if data.startswith(_GZIP_MAGIC):
        data = _unpack_gzip(data)
    if data.startswith(_ZIP_MAGIC):
        archive = zipfile.ZipFile(io.BytesIO(data))
        check_file_size(sum(member.file_size for member in archive.infolist()), len(data))
        if not {"[Content_Types].xml", "mimetype", "xl/workbook.xml"} & set(archive.namelist()):
            raise InputError("it is a zip archive. Unpack it, and name the files in it.")
        check_worksheet_sizes(archive)
    if data.startswith((_ZIP_MAGIC, _XLS_MAGIC)):
        return _load_workbook(data, context)
    if data.startswith(_PARQUET_MAGIC):
        return [_load_parquet(data, context)]
    return find_tables(parse_delimited(to_utf8(data, context), context), context)


def _unpack_gzip(data: bytes) -> bytes:
    output = io.BytesIO()
    with gzip.open(io.BytesIO(data)) as file:
        while chunk := file.read(2**24):
            output.write(chunk)
            check_file_size(output.tell(), len(data))
    return output.getvalue()


def _load_workbook(data: bytes, context: ParseContext) -> list[RawTable]:
    """Load the sheet with the most requested names, or else the most cells, and all with the same columns."""
    sheets: list[tuple[str, list[RawTable], ParseContext]] = []
    errors: list[InputError] = []
    for name, sheet in iter_worksheets(data):
        try:
            sheet_context = replace(context, format_details={}, notes=[])
            sheets.append((name, find_tables(sheet, sheet_context), sheet_context))
        except InputError as error:
            errors.append(error)
    if not sheets:
        raise errors[0] if errors else NoRowsError("it has no visible sheet. Unhide the one with the data.")
    requested_names = context.normalized_requested_names

    def get_column_names(tables: list[RawTable]) -> set[str]:
        return {normalize_name(name) for table in tables for name in table.names}

    def score_sheet(tables: list[RawTable]) -> tuple[int, int]:
        cell_count = sum(len(table.line_numbers) * len(table.names) for table in tables)
        return len(requested_names & get_column_names(tables)), cell_count

    best_names = get_column_names(max((tables for _, tables, _ in sheets), key=score_sheet))
    used_sheets = [entry for entry in sheets if get_column_names(entry[1]) == best_names]
    first_name, _, first_context = used_sheets[0]
    if len(used_sheets) < len(sheets):
        unused_names = format_quoted(
            name for name, tables, _ in sheets if get_column_names(tables) != best_names
        )
        context.notes.append(f"read the sheet {first_name!r} and not {unused_names}, whose columns differ")
    context.format_details["Format"] = f"workbook, sheet {format_quoted(name for name, _, _ in used_sheets)}"
    context.format_details |= first_context.format_details
    context.notes += [note for _, _, sheet_context in used_sheets for note in sheet_context.notes]
    return [table for _, tables, _ in used_sheets for table in tables]


def _load_parquet(data: bytes, context: ParseContext) -> RawTable:
    context.format_details["Format"] = "Parquet"
    try:
        file = parquet.ParquetFile(pa.BufferReader(data))
        metadata = file.metadata
        check_shape(metadata.num_rows, metadata.num_columns)
        byte_count = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
        check_file_size(max(byte_count, metadata.num_rows * metadata.num_columns), len(data))
        table = file.read()
        names = ["" if name.startswith("__index_level_") else name for name in table.column_names]
        return build_typed_table(names, table.columns)
    except pa.ArrowException, OSError:
        raise InputError("the Parquet file is damaged or incomplete. Copy or export it again.") from None
