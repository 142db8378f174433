"""Detection of file formats and table layouts. Each of `EXPORTS` holds the same six readings."""

import gzip
import io
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

from softsense.connectors.files import loading
from softsense.connectors.files.fast_csv import read_uniform_csv
from softsense.errors import InputError
from softsense.monitor.grid import Grid

CLEAN = """time,TI-101,FI-2
2025-01-31 08:00:00,51.5,1200.25
2025-01-31 08:01:00,-52.5,1201.5
2025-01-31 08:02:00,53.5,1202.75
"""
HEADER, BODY = CLEAN.split("\n", 1)
TIMES = pd.date_range("2025-01-31 08:00", periods=3, freq="min")
EXPECTED = pd.DataFrame({"TI-101": [51.5, -52.5, 53.5], "FI-2": [1200.25, 1201.5, 1202.75]}, TIMES)
GRID = Grid(60 * 10**9, 0, ["TI-101", "FI-2"])


def format_wide(header, row):
    return header + "\n" + "".join(row.format(t=t, a=a, b=b) + "\n" for t, a, b in EXPECTED.itertuples())


def format_long(header, row, tags=("TI-101", "FI-2")):
    return (
        header
        + "\n"
        + "".join(row.format(t=t, tag=tag, v=EXPECTED[tag][t]) + "\n" for t in TIMES for tag in tags)
    )


def build_workbook(**sheets):
    workbook, output = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(output)
    return output.getvalue()


ROWS = [["time", "TI-101", "FI-2"], *([t.to_pydatetime(), a, b] for t, a, b in EXPECTED.itertuples())]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
EXPORTS = {
    "clean": CLEAN,
    "gzipped": gzip.compress(CLEAN.encode()),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "byte-order mark and a sep line": f"sep=;\r\n{CLEAN.replace(',', ';')}".encode("utf-8-sig"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "padded and quoted": format_wide('"time", "TI-101", "FI-2"', '"{t}", "{a}" ,  {b}  '),
    "decimal comma": EUROPEAN,
    "thousands points": EUROPEAN.replace(";120", ";1.20"),
    "thousands spaces": EUROPEAN.replace(";120", ";1\xa020"),
    "thousands commas": format_wide(HEADER, '{t},{a},"{b:,}"'),
    "typographic minus": CLEAN.replace(",-", ",−"),
    "accountants' minus": CLEAN.replace("-52.5", "(52.5)"),
    "units in the cells": format_wide(HEADER, "{t},{a} °C,{b} m³/h"),
    "titles": f"Unit 3, weekly\nFrom:,2025-01-31 08:00:00\nTags:,2\n\n{CLEAN}",
    "comments": f"# Exported 2025-02-01\n# by the historian\n{CLEAN}",
    "units below": f"{HEADER}\n,°C,m3/h\n{BODY}",
    "groups above": f",Column,\n{CLEAN}",
    "labelled header rows": f"Description,Top temp,Feed flow\nTag,TI-101,FI-2\nUnits,degC,t/h\n{BODY}",
    "descriptions beside Timestamp": f",TI-101,FI-2\nTimestamp,Top temp,Feed flow\n{BODY}",
    "Value under each tag": f",TI-101,FI-2\nTimestamp,Value,Value\n{BODY}",
    "footers": f"{CLEAN}\nTotal,52.5,3604.5\nAverage,17.5,1201.5\nPrinted 10:30 BST\n",
    "empty rows and columns": format_wide(",time,,TI-101,FI-2,", ",{t},,{a},{b},\n,,,,,\n  "),
    "trailing separator on data only": format_wide(HEADER, "{t},{a},{b},"),
    "row numbers": ",time,TI-101,FI-2\n" + "".join(f"{n},{row}\n" for n, row in enumerate(BODY.splitlines())),
    "time last": format_wide("FI-2,TI-101,time", "{b},{a},{t}"),
    "newest first": "\n".join([HEADER, *BODY.splitlines()[::-1]]),
    "header on every page": format_wide("", f"Page 1\n{HEADER}\n{{t}},{{a}},{{b}}\n"),
    "columns change between blocks": CLEAN.rsplit("\n", 2)[0]
    + "\n\nFI-2,time,TI-101\n1202.75,2025-01-31 08:02,53.5\n",
    "a block for each tag": format_long("Tag: TI-101\nTime,Value", "{t},{v}", ["TI-101"])
    + format_long("\nTag: FI-2\nTime,Value", "{t},{v}", ["FI-2"]),
    "local time beside UTC": format_wide("Local,Time (UTC),TI-101,FI-2", "2025-01-31 09:{t:%M},{t},{a},{b}"),
    "a quality beside each tag": format_wide(
        "time,TI-101,TI-101 Quality,FI-2,FI-2 Quality", "{t},{a},Good,{b},192"
    ),
    "pairs": format_wide(
        "TI-101 Time;TI-101 ValueY;FI-2 Time;FI-2 ValueY;Curve Time;Curve ValueY", "{t};{a};{t};{b};;"
    ),
    "pairs under their tags": format_wide(
        "TI-101,,FI-2,\nTimestamp,Value,Timestamp,Value", "{t},{a},{t},{b}"
    ),
    "pairs with a count": format_wide(
        "TI-101,,,FI-2,\nNumber of Values:,3,,Number of Values:,3", "{t},{a},,{t},{b}"
    ),
    "pairs with quality": format_wide(
        "TI-101,,,FI-2,,\nTime,Value,Status,Time,Value,Status", "{t},{a},Good,{t},{b},Good"
    ),
    "long": format_long("time,tag,value", "{t},{tag},{v}"),
    "long, with unknown names": format_long("wann,was,wieviel", "{t},{tag},{v}"),
    "long, under a dated title": format_long(
        "Report\nStart,2025-01-31 08:00\nName,TS,Value,Status", "{tag},{t},{v},Good"
    ),
    "Wonderware": format_long(
        "DateTime,TagName,Value,vValue,Quality,QualityDetail", "{t}.0000000,{tag},{v},{v},0,192"
    ),
    "Ignition": format_long(
        "path,intvalue,floatvalue,dataintegrity,t_stamp", "{tag},NULL,{v},192,{t.value}"
    ).replace("000000\n", "\n"),
    "FactoryTalk": format_long(
        ";Date,Time,Millitm,Tagname,Value,Status,Marker", "{t:%m/%d/%Y},{t:%X},0  ,{tag}  ,{v},  ,B,"
    ),
    "WinCC": format_long('"VarName";"TimeString";"VarValue";"Validity"', '"{tag}";"{t:%d.%m.%y %X}";{v};1')
    + '"$RT_OFF$";"31.01.25 08:03:00";0;2\n"$RT_COUNT$";7;;;;\n',
    "InfluxDB in two tables": "".join(
        format_long(
            "#group,false,false,true,false,false,true,true\n#default,_result,,,,,,\n"
            ",result,table,_start,_time,_value,_field,_measurement",
            ",,0,2025-01-01T00:00:00Z,{t:%FT%TZ},{v},{tag},plant",
            [tag],
        )
        + "\n"
        for tag in EXPECTED
    ),
    "InfluxDB with one field": format_long(
        ",result,table,_time,_value,_field,_measurement,id", ",_result,0,{t:%FT%TZ},{v},value,plant,{tag}"
    ),
    "Parquet": EXPECTED.to_parquet(),
    "long Parquet": EXPECTED.rename_axis("time").melt(ignore_index=False, var_name="tag").to_parquet(),
    "workbook": build_workbook(
        Notes=[["Read me"], ["Made by", "the historian"]], Data=[["Unit 3"], [], *ROWS]
    ),
    "workbook on two sheets": build_workbook(Jan=ROWS[:3], Feb=[ROWS[0], ROWS[3]]),
    "workbook with date and time apart": build_workbook(
        Data=[["Date", "Time", "TI-101", "FI-2"], *([t.date(), t.time(), a, b] for t, a, b in ROWS[1:])]
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("schema", [None, GRID], ids=["training", "replay"])
def test_an_export_reads_as_the_clean_file(read, name, schema):
    frame = read(EXPORTS[name], schema)
    pd.testing.assert_frame_equal(frame, EXPECTED, check_like=True, check_index_type=False, check_freq=False)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Kühler °C", "cp1252"), ("Température", "cp1252"), ("Температура", "utf-16"), ("温度", "utf-8")],
)
def test_names_are_decoded(read, name, encoding):
    assert list(read(CLEAN.replace("TI-101", name).encode(encoding))) == [name, "FI-2"]


def test_units_and_descriptions_are_kept(inputs):
    [readings] = inputs(EXPORTS["labelled header rows"]).runs
    assert readings.units == {"TI-101": "degC", "FI-2": "t/h"}
    assert readings.descriptions == {"TI-101": "Top temp", "FI-2": "Feed flow"}


def test_pairs_join_on_time_and_not_on_row(read):
    frame = read(
        "a Time,a Value,b Time,b Value\n"
        + f"{TIMES[0]},1,{TIMES[1]},5\n{TIMES[1]},2,{TIMES[2]},6\n{TIMES[2]},3\n"
    )
    np.testing.assert_equal(frame.to_numpy(), [[1, np.nan], [2, 5], [3, 6]])


def test_a_short_pair_may_be_padded(read):
    times = pd.date_range("2025-01-31", periods=400, freq="min")
    short_pair = [f"{times[100]},7", f"{times[300]},8", "No more values:, ", *[" , "] * 397]
    frame = read(
        "a,,b,\n"
        + "".join(f"{t},1,{short_cells}\n" for t, short_cells in zip(times, short_pair, strict=True))
    )
    np.testing.assert_equal(frame["b"].iloc[[0, 100, 299, 300]].tolist(), [np.nan, 7, 7, 8])


def test_tags_match_regardless_of_case_order_and_whitespace(read):
    frame = read(format_wide("TIME, fi-2 ,extra,ti-101", "{t},{b},x,{a}"), GRID)
    np.testing.assert_equal(frame.to_numpy(), EXPECTED.to_numpy())


def test_a_missing_tag_is_named_in_the_error(read):
    with pytest.raises(InputError, match=r"lacks the model's tag 'FI-2' \(it has 'FI_2'\)"):
        read(CLEAN.replace("FI-2", "FI_2"), GRID)


def test_one_name_at_two_locations_is_two_tags(read):
    rows = "".join(f"{t},{location},temp,{n}\n" for t in TIMES for n, location in enumerate(["top", "base"]))
    assert read(f"time,device,tag,value\n{rows}").iloc[0].to_dict() == {"top.temp": 0, "base.temp": 1}


def test_one_name_under_two_groups_is_two_tags(read):
    frame = read(format_wide(",C-1,,C-2,\ntime,Temp,Flow,Temp,Level", "{t},{a},{b},{b},{a}"))
    assert list(frame) == ["C-1.Temp", "Flow", "C-2.Temp", "Level"]


@pytest.mark.parametrize("variant", ["", "word", "footer", "new columns", "European", "long"])
def test_the_fast_path_matches_the_general_path(read, monkeypatch, variant):
    frame = pd.DataFrame(
        {"a": np.arange(900) / 8, "mode": "RUN"},
        pd.date_range("2025-01-13", periods=900, freq="min", name="time"),
    )
    frame.iloc[500:505, 0] = np.nan
    text = {
        "word": frame.to_csv(na_rep="Bad"),
        "footer": frame.to_csv() + "Total,5,\n",
        "new columns": frame[:600].to_csv() + frame.iloc[600:, ::-1].to_csv(),
        "European": frame.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"),
        "long": frame[["a"]].melt(ignore_index=False, var_name="tag").to_csv(),
    }.get(variant, frame.to_csv())
    expected = read(f"Title\n\n{text}")
    fast_path_tables = []
    monkeypatch.setattr(loading, "FAST_PATH_MIN_BYTES", 0)
    monkeypatch.setattr(
        loading,
        "read_uniform_csv",
        lambda *args: fast_path_tables.append(read_uniform_csv(*args)) or fast_path_tables[0],
    )
    pd.testing.assert_frame_equal(read(f"Title\n\n{text}"), expected)
    assert (fast_path_tables[0] is not None) == (variant in ("", "European", "long"))
    assert expected["a"].iloc[-1] == 899 / 8


def test_rows_without_a_time_column_are_consecutive(inputs, read):
    text = "Run 7\na,b\nkg,bar\n1,2\n\n3,Bad\n5,6\nTotal,8\n"
    np.testing.assert_equal(read(text).to_numpy(), [[1, 2], [3, np.nan], [5, 6]])
    assert not inputs(text).runs[0].has_timestamps
    assert inputs(text).row_count == 3


def test_a_workbook_number_is_never_read_as_thousands(read):
    rows = [["time", "a", "b"], [datetime(2025, 1, 1), 1.234, "2,5"], [datetime(2025, 1, 2), 1.235, "3,5"]]
    assert read(build_workbook(Data=rows)).iloc[0].tolist() == [1.234, 2.5]


@pytest.mark.parametrize("variant", ["", "ragged", "footer", "blank"])
def test_rows_after_the_head_keep_their_order(read, variant):
    frame = pd.DataFrame(
        {"a": np.arange(900.0), "b": 1.5}, pd.date_range("2025-01-01", periods=900, freq="min")
    )
    lines = frame.to_csv().splitlines()
    if variant == "ragged":
        lines[400] += ","
        lines[600] = lines[600].removesuffix(",1.5")
    lines[700:700] = ["", "  "] if variant == "blank" else []
    lines += ["900 rows"] * (variant == "footer")
    np.testing.assert_equal(read("\n".join(lines) + "\n").to_numpy(), frame.to_numpy())


def test_real_exports_are_parsed_unmodified(read, shared_data):
    bibmon = read((shared_data / "bibmon/real_process_data.csv").read_bytes())
    assert bibmon.shape == (3169, 108)
    assert bibmon.isna().sum().sum() == 498
    assert read((shared_data / "openmv/kamyr-digester.csv").read_bytes()).shape == (301, 22)
    path = shared_data / "openmv/distillation-tower.csv"
    tower = pd.read_csv(path, index_col=0, parse_dates=True)
    np.testing.assert_allclose(read(path.read_bytes()).loc[tower.index], tower)
