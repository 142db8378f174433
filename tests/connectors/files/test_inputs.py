"""Errors, notes and size limits for invalid input files."""

import gzip
import io
import zipfile

import openpyxl
import pytest

from softsense.connectors.files import ReadOptions, limits, read_history_files
from softsense.errors import InputError
from softsense.utils.durations import parse_duration

ROWS = "".join(f"2025-01-31 08:{n:02}:00,{n}.5,2\n" for n in range(30))
CLEAN = f"time,a,b\n{ROWS}"


def build_zip(name, content):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return output.getvalue()


def build_workbook_with_distant_cell():
    workbook, output = openpyxl.Workbook(), io.BytesIO()
    workbook.active["A1"], workbook.active["XFD1048576"] = "time", 1
    workbook.save(output)
    return output.getvalue()


CONTENT_BY_ERROR = {
    "is empty": "",
    "no rows of numbers": "time,a,b\n",
    "no column of numbers": "time,a\n2025-01-31,x\n2025-02-01,x\n",
    "no names": ROWS,
    "two columns are named 'a'": CLEAN.replace("a,b", "a,a"),
    "more cells than the header": CLEAN.replace(".5", ",5"),
    "quote on line 4 is not closed": CLEAN.replace(",2.5", ',"2.5'),
    "'08:00:00' in the column 'time' is not a date": CLEAN.replace("2025-01-31 ", ""),
    "share a time but differ": "time,a\n" + "".join(f"2025-01-31 08:0{n // 10},{n}\n" for n in range(40)),
    "rows of 'a' share a time": "time,line,tag,value\n"
    + "".join(f"2025-01-31 08:{n // 2:02},L{n % 2},a,{n}\n" for n in range(40)),
    "any of 'Min', 'Avg' could be its value": "time,Tag,Min,Avg\n2025-01-30,a,1,2\n2025-01-31,b,3,4\n",
    "a time that cannot be read": CLEAN.replace("-01-31 08:1", "-01-32 08:1"),
    "time starts again on line 33, below 'FI-2'": f"time,a\n{ROWS}FI-2\n{ROWS}".replace(",2\n", "\n"),
    "damaged or incomplete": gzip.compress(CLEAN.encode())[:-20],
    "Parquet file is damaged": b"PAR1 and no more",
    "zip archive": build_zip("data.csv", CLEAN),
    "workbook cannot be opened": build_zip("xl/workbook.xml", "<"),
    "Delete stray cells": build_workbook_with_distant_cell(),
    "20,000": "a," * 30_000 + "\n" + "1," * 30_000,
    "first line is longer": "x" * 5_000_000,
}


@pytest.mark.parametrize("cause", CONTENT_BY_ERROR)
def test_an_error_is_one_line_with_the_file_and_the_cause(inputs, cause):
    with pytest.raises(InputError, match=f"data.csv.*{cause}") as error:
        inputs(CONTENT_BY_ERROR[cause])
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("compress", [gzip.compress, lambda content: build_zip("xl/workbook.xml", content)])
def test_an_excessive_compression_ratio_is_rejected(inputs, monkeypatch, compress):
    monkeypatch.setattr(limits, "_RATIO_EXEMPT_BYTES", 10**6)
    with pytest.raises(InputError, match="expands to more than 200 times"):
        inputs(compress(b"0" * 3 * 10**6))


def test_a_path_that_is_not_a_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_history_files([tmp_path / "absent.csv"], None, ReadOptions())
    with pytest.raises(InputError, match="is a directory"):
        read_history_files([tmp_path], None, ReadOptions())


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (CLEAN.replace("7.5", "7,5", 1), "line 9, with more cells"),
        (CLEAN + "2025-01-31 08:30:00,3", "line 32, the last, which is not complete"),
        (CLEAN + "Resize to show all values,,\n", "cut short"),
        (CLEAN + ROWS[-27:], "repeat an earlier row's time: 1"),
    ],
)
def test_dropped_data_is_noted(inputs, text, note):
    assert note in " ".join(inputs(text).notes)


def test_invalid_options_are_rejected():
    with pytest.raises(InputError, match="not a time zone"):
        ReadOptions(timezone="Berlin")
    for text in "2", "soon", "2 parsecs", "-1h":
        with pytest.raises(InputError, match="not a length of time"):
            parse_duration(text)
