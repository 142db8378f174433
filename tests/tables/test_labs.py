"""Parsing of lab results, from a labs file and from a column of readings."""

import pandas as pd
import pytest

from softsense.errors import InputError
from softsense.records import LabResult
from softsense.tables.frames import convert_labs_frame

DATA = "time,a\n2025-01-31 08:00,1\n2025-01-31 09:00,2\n"


def parse_time(time_of_day):
    return pd.Timestamp(f"2025-01-31 {time_of_day}").value


def format_table(header, *rows):
    """Return CSV text, in which "@" is replaced by the date."""
    return "\n".join([header, *(row.replace("@", "2025-01-31 ") for row in rows)]) + "\n"


@pytest.fixture
def read_labs(inputs):
    return lambda *lines, targets=(): inputs(DATA, format_table(*lines), targets).labs


@pytest.mark.parametrize(
    "lines",
    [
        ["time,available,purity,sulfur", "@08:00,@09:00,98.5,", "@10:00,@11:00,,0.2"],
        ["available;sulfur;purity;time;comment", "@11:00;0,2;;@10:00;redone", "@09:00;-;98,5;@08:00;"],
        ["time,available,target,value", "@08:00,@09:00,purity,98.5", "@10:00,@11:00,sulfur,0.2"],
        [
            "Sample ID,Point,Received,Sampled,Completed,Analysis,Result,Unit,Status",
            "S-1,Top,@08:20,@08:00,@09:00,purity,98.5 H,%,Approved",
            "S-2,Top,@10:20,@10:00,@11:00,sulfur,0.2,ppm,Approved",
            "S-3,Top,@12:20,@12:00,,sulfur,,ppm,Pending",
        ],
    ],
)
def test_wide_and_long_give_the_same_results(read_labs, lines):
    assert read_labs(*lines) == [
        LabResult("purity", parse_time("08:00"), parse_time("09:00"), 98.5),
        LabResult("sulfur", parse_time("10:00"), parse_time("11:00"), 0.2),
    ]


def test_targets_select_columns_by_name(read_labs):
    lines = "time,Purity ,sulfur", "@08:00,98.5,0.2"
    assert read_labs(*lines, targets=["purity"]) == [LabResult("purity", parse_time("08:00"), None, 98.5)]
    with pytest.raises(InputError, match=r"No column is named 'flash'.*'Purity', 'sulfur'"):
        read_labs(*lines, targets=["flash"])


def test_non_detects_keep_their_qualifier(read_labs):
    cells = "0.3", "<0.05", "BDL", "> 9", "<LOD", "see note"
    results = read_labs("time,sulfur", *(f"@0{n}:00,{cell}" for n, cell in enumerate(cells)))
    assert [(lab.qualifier, lab.value) for lab in results] == [
        ("", 0.3),
        ("<", 0.05),
        ("<", 0.05),
        (">", 9),
        ("<", 0.05),
    ]


def test_text_results_are_classes(read_labs):
    results = read_labs(
        "time,grade", "@01:00,good", "@02:00,OK", "@03:00,bad", "@04:00,Good", "@05:00,pending"
    )
    assert [lab.value for lab in results] == ["good", "OK", "bad", "good"]


def test_corrections_and_withdrawals_are_sorted_by_availability(read_labs):
    rows = "@08:00,@12:00,withdrawn", "@08:00,@09:00,89.5", "@08:00,@10:00,98.5", "@08:00,@10:00,98.5"
    assert [lab.value for lab in read_labs("time,available,purity", *rows)] == [89.5, 98.5, None]


def test_a_rejected_attempt_does_not_withdraw_its_retest(read_labs):
    header = "time,test,result,status"
    assert read_labs(header, "@08:00,purity,98.5,Approved", "@08:00,purity,89.5,Rejected")[-1].value == 98.5
    assert read_labs(header, "@08:00,purity,98.5,Approved", "@08:00,purity,98.5,Retracted")[-1].value is None


def test_replicates_are_averaged(read_labs):
    assert (
        read_labs("time,test,result,replicate", "@08:00,purity,98,1", "@08:00,purity,99,2")[-1].value == 98.5
    )


def test_one_analysis_at_two_points_is_two_targets(read_labs):
    results = read_labs("time,point,analysis,result", "@08:00,top,water,1", "@09:00,base,water,2")
    assert [lab.target for lab in results] == ["top.water", "base.water"]


def test_sample_points_do_not_mix_in_a_wide_file(read_labs):
    assert [lab.target for lab in read_labs("time,point,water", "@08:00,top,1", "@09:00,top,2")] == [
        "water"
    ] * 2
    results = read_labs("time,point,water", "@08:00,top,1", "@09:00,base,2")
    assert [lab.target for lab in results] == ["top.water", "base.water"]


def test_missing_or_swapped_times_are_rejected(read_labs, inputs):
    with pytest.raises(InputError, match="available before their samples were drawn"):
        read_labs("time,available,purity", "@08:00,@07:00,1", "@10:00,@09:00,2")
    with pytest.raises(InputError, match="when each sample was drawn"):
        read_labs("purity", "1.5", "2.5")
    with pytest.raises(InputError, match="has no time column"):
        inputs("a\n1\n2\n", format_table("time,purity", "@08:00,1"))


@pytest.mark.parametrize(
    ("cells", "expected_values"),
    [
        (["5", "5", "Bad", "5", "6", "6", "5"], [5, 6, 5]),
        (["5", "", "", "5", "", "", "6", "", ""], [5, 5, 6]),
    ],
)
def test_a_target_column_counts_a_held_value_once(inputs, cells, expected_values):
    history = inputs(
        format_table("time,a,y", *(f"@0{n}:00,{n},{cell}" for n, cell in enumerate(cells))), targets=["Y"]
    )
    assert [(lab.target, lab.value) for lab in history.labs] == [("Y", value) for value in expected_values]
    assert [tag for frame in history.runs[0].frames for tag in frame] == ["a"]


def test_a_dataframe_is_converted_to_results():
    time = pd.to_datetime([parse_time("08:00"), parse_time("10:00")], utc=True)
    frame = pd.DataFrame({"purity": [98.5, "<90"], "other": 1.0, "available": [time[1], pd.NaT]}, time)
    assert convert_labs_frame(frame, ["purity"]) == [
        LabResult("purity", parse_time("08:00"), parse_time("10:00"), 98.5),
        LabResult("purity", parse_time("10:00"), None, 90.0, "<"),
    ]


def test_limits_in_a_column_of_the_readings_keep_their_qualifier(inputs):
    cells = "0,07", "< 0,05", "< 0,05", "I/O Timeout", "0,09", "0,09"
    history = inputs(
        format_table("time;a;sulfur", *(f"@08:0{n};{n};{cell}" for n, cell in enumerate(cells))),
        None,
        ["sulfur"],
    )
    assert [(lab.qualifier, lab.value) for lab in history.labs] == [("", 0.07), ("<", 0.05), ("", 0.09)]
    assert history.notes == ["data.csv: cells taken as missing: 'I/O Timeout' (1)"]


@pytest.mark.parametrize("lines", [["time,test,result,unit", "@0{}:00,S,{},{}"], ["time,S", "@0{}:00,{} {}"]])
def test_results_in_another_unit_are_dropped(inputs, lines):
    rows = (lines[1].format(*row) for row in [(1, 500, "ppm"), (2, 0.05, "%"), (3, 510, "PPM")])
    history = inputs(DATA, format_table(lines[0], *rows))
    assert [lab.value for lab in history.labs] == [500, 510] and "in '%' and not 'ppm'" in history.notes[0]


def test_two_products_under_one_name_are_not_corrections(read_labs):
    rows = [f"@0{n}:00,{location},{n + k}" for n in range(6) for k, location in enumerate(["top", "base"])]
    with pytest.raises(InputError, match=r"several results for 'S'.*Location"):
        read_labs("time,Sample,S", *rows)
    assert len({(lab.target, lab.time) for lab in read_labs("time,Location,S", *rows)}) == 12


def test_a_result_with_only_a_date_is_available_at_the_end_of_that_day(read_labs):
    results = read_labs("Sampled,Reported,S", "@08:00,2025-01-31,5", "@12:00,2025-01-31,6")
    assert [lab.available for lab in results] == [parse_time("23:59:59")] * 2


def test_time_columns_with_unknown_names_are_not_guessed(inputs):
    with pytest.raises(InputError, match="any of 'Eingang', 'Entnahme' could say when"):
        inputs(DATA, format_table("Eingang,Entnahme,S", "@09:00,@08:00,5"))
    assert "name it available" in inputs(DATA, format_table("time,Freigabe,S", "@08:00,@09:00,5")).notes[0]


def test_held_values_in_a_labs_file_yield_each_result_once(read_labs):
    results = read_labs("time,S", *(f"@08:{n:02},{5 + n // 20}" for n in range(60)))
    assert [(lab.time, lab.value) for lab in results] == [
        (parse_time("08:00"), 5),
        (parse_time("08:20"), 6),
        (parse_time("08:40"), 7),
    ]


def test_interpolated_results_are_rejected(inputs):
    rows = (f"@{n // 60:02}:{n % 60:02},{n},{abs(n % 40 - 20) / 7}" for n in range(200))
    with pytest.raises(InputError, match="S runs in straight lines"):
        inputs(format_table("time,a,S", *rows), None, ["S"])


def test_constant_columns_are_not_targets(inputs):
    history = inputs(DATA, format_table("time,Product,S,Max", *(f"@0{n}:00,Diesel,{n},10" for n in range(8))))
    assert {lab.target for lab in history.labs} == {"S"} and "'Product', 'Max'" in history.notes[0]


def test_a_trailing_full_stop_is_ignored_in_an_analysis_name(read_labs):
    lines = "time,analysis,result", "2025-01-01 08:00,sulfur.,1", "2025-01-01 09:00,sulfur,2"
    assert [lab.target for lab in read_labs(*lines)] == ["sulfur", "sulfur"]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("RESULT_LETTER", "<,0.25"),
        ("Operator", "<,0.25"),
        ("Qualifier", "ND,0.25"),
        ("Qualifier", "U,0.25"),
        ("Qualifier", ",<LLOQ"),
        ("Qualifier", ",Detected but < 0.25"),
    ],
)
def test_detection_limit_formats(inputs, name, cells):
    labs = f"time,analysis,{name},result\n2025-01-31 08:00,nitrite,,0.25\n2025-01-31 12:00,nitrite,{cells}\n"
    results = inputs("time,a\n2025-01-31 08:00,1\n", labs).labs
    assert [(lab.qualifier, lab.value) for lab in results] == [("", 0.25), ("<", 0.25)]
