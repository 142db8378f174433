"""Reads spreadsheet workbooks as sheets of text cells."""

import io
import re
import zipfile
from collections.abc import Iterator
from datetime import datetime, timedelta

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from softsense.connectors.files.delimited import build_sheet
from softsense.connectors.files.limits import MAX_WORKSHEET_CELL_COUNT, check_shape
from softsense.errors import InputError
from softsense.tables.layout.headers import Sheet
from softsense.tables.table import AMBIGUOUS_FLOAT_PATTERN

_AMBIGUOUS_FLOAT = re.compile(AMBIGUOUS_FLOAT_PATTERN)
_FILLED_ROW = re.compile(rb'<row r="(\d{1,9})"[^<>]*>(?:<c [^<>]*/>)*+<c ')
_FILLED_COLUMN = re.compile(rb'<c r="([A-Z]{1,3})\d+"[^<>]*(?<!/)>')


def iter_worksheets(data: bytes) -> Iterator[tuple[str, Sheet]]:
    """Yield the name and cells of each visible worksheet."""
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        for metadata in workbook.sheets_metadata:
            if metadata.visible == SheetVisibleEnum.Visible and metadata.typ == SheetTypeEnum.WorkSheet:
                rows = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
                yield metadata.name, build_sheet([[_format_cell(cell) for cell in row] for row in rows])
    except CalamineError as error:
        raise InputError(
            f"the workbook cannot be opened ({error}). Save it again, without a password."
        ) from None


def check_worksheet_sizes(archive: zipfile.ZipFile) -> None:
    """Limit each sheet's bounding rectangle. It is loaded densely, so a distant cell exhausts memory."""
    for name in archive.namelist():
        if name.startswith("xl/worksheets/") and name.endswith(".xml"):
            xml = archive.read(name)
            row_count = max(map(int, _FILLED_ROW.findall(xml)), default=0)
            column_numbers = [
                sum(26**power * (letter - 64) for power, letter in enumerate(letters[::-1]))
                for letters in set(_FILLED_COLUMN.findall(xml))
            ]
            # A filled cell takes about 30 bytes, so the bound `len(xml)` requires 1 in 30 to be filled.
            max_cell_count = min(MAX_WORKSHEET_CELL_COUNT, max(len(xml), 2 * 10**6))
            check_shape(row_count, max(column_numbers, default=1), max_cell_count)


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        text = repr(cell).removesuffix(".0")
        return f"{text}0" if _AMBIGUOUS_FLOAT.fullmatch(text) else text
    if isinstance(cell, datetime):
        # A timestamp is stored as a fraction of a day, so one within 2 ms of a second is rounded to it.
        shifted = cell + timedelta(milliseconds=2)
        return (shifted.replace(microsecond=0) if shifted.microsecond <= 4000 else cell).isoformat(" ")
    return str(cell)
