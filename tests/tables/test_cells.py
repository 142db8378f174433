"""Parsing of cells as numbers, digital states and quality codes."""

import numpy as np
import pandas as pd
import pytest

from softsense.errors import InputError
from softsense.monitor.grid import Grid
from softsense.tables.frames import convert_readings_frame

nan = np.nan


def format_table(header, *rows):
    return f"time;{header}\n" + "".join(f"2025-01-31 08:{n:02}:00;{row}\n" for n, row in enumerate(rows))


def assert_values_equal(column, expected):
    np.testing.assert_equal(column.tolist(), expected)


@pytest.mark.parametrize(
    "cell", ["I/O Timeout", "Störung", "[-11059] No Good Data", "#N/A", "about 2", "inf", "2e30"]
)
def test_a_text_cell_is_missing_and_counted(inputs, read, cell):
    text = format_table("a", 1.5, cell, 2.5, 3.5)
    assert_values_equal(read(text)["a"], [1.5, nan, 2.5, 3.5])
    assert "(1)" in inputs(text).notes[0]


def test_a_tag_that_is_mostly_text_is_still_numeric(read):
    assert_values_equal(
        read(format_table("a", *["Kaputt"] * 6, 1.5, 2.5, 3.5))["a"], [nan] * 6 + [1.5, 2.5, 3.5]
    )


def test_the_missing_option_marks_bad_values(read):
    assert_values_equal(read(format_table("a", 1, "-9999.0", 2), missing=("-9999",))["a"], [1, nan, 2])


@pytest.mark.parametrize("empty", ["", " ", "NULL", "undefined", "NaN"])
def test_an_empty_cell_is_held_and_text_ends_the_hold(read, empty):
    cells = [1, empty, empty, 2, "Bad", empty, 3, empty]
    assert_values_equal(
        read(format_table("a;b", *(f"{cell};{n}" for n, cell in enumerate(cells))))["a"],
        [1, 1, 1, 2, nan, nan, 3, 3],
    )


def test_values_in_another_unit_are_missing(read):
    assert_values_equal(read(format_table("a", "950 kW", "990 kW", "1.02 MW"))["a"], [950, 990, nan])


def test_an_ambiguous_decimal_mark_is_inferred_or_required(read):
    text = 'time,a\n2025-01-31,"1,234"\n'
    with pytest.raises(InputError, match="--decimal"):
        read(text)
    assert_values_equal(read(text, decimal="point")["a"], [1234])
    assert_values_equal(read(text, decimal="comma")["a"], [1.234])
    assert_values_equal(read(format_table("a;b", "1.234;0,5"))["a"], [1234])
    assert_values_equal(read(format_table("a;b", "1.234;5"))["a"], [1.234])
    assert_values_equal(read(format_table("a", "1,5", "2.5"))["a"], [1.5, 2.5])


def test_a_digital_state_is_a_category(read):
    frame = read(format_table("mode;a", "RUN;1", "run ;2", "Bad;3", "STOP;4", "RUN;5", "300;6"))
    assert_values_equal(frame["mode"], ["RUN", "RUN", nan, "STOP", "RUN", "300"])


def test_the_schema_determines_which_tags_are_digital(read):
    grid = Grid(60 * 10**9, 0, ["mode", "a"], {"mode": ["300", "RUN"]})
    frame = read(format_table("mode;a", "300;Kaputt", "PURGE;Kaputt"), grid)
    assert_values_equal(frame["mode"], ["300", "?"])
    assert_values_equal(frame["a"], [nan, nan])


def test_a_comment_column_is_not_a_tag(inputs, read):
    text = format_table("a;visit", *(f"{n};visit number {n}" for n in range(20)))
    assert list(read(text)) == ["a"]
    assert "'visit'" in inputs(text).notes[0]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("quality", "Good", "Uncertain"),
        ("Quality", 192, 0),
        ("Quality", 0, 1),
        ("Quality", 1, 0),
        ("QualityDetail", 192, 249),
        ("Validity", 1, 0),
        ("Confidence", 100, -1),
        ("Status", "", "E"),
        ("StatusCode", "0x00000000", "0x80000000"),
        ("Questionable", "False", "True"),
    ],
)
def test_bad_quality_is_missing(read, name, good, bad):
    rows = [f"a;{n};{bad if n == 2 else good}" for n in range(6)]
    assert_values_equal(read(format_table(f"tag;value;{name}", *rows))["a"], [0, 1, nan, 3, 4, 5])


def test_ambiguous_quality_codes_are_rejected(read):
    with pytest.raises(InputError, match="Validity if 1 is good"):
        read(format_table("tag;value;quality", "a;1;0", "a;2;1", "a;3;0", "a;4;1"))


def test_quality_in_a_wide_table(read):
    frame = read(format_table("a;a.Quality;b;Pump status", "1;Good;2;RUN", "0;Bad;3;STOP"))
    assert list(frame) == ["a", "b", "Pump status"]
    assert_values_equal(frame["a"], [1, nan])
    assert read(format_table("a;b;Status", "1;2;Good", "0;0;Bad")).iloc[1].isna().all()


def test_a_product_quality_is_not_a_quality_code(inputs, read):
    assert list(read(format_table("a;quality", "1;9.5", "2;9.7"))) == ["a", "quality"]
    labs = inputs(format_table("a;quality", "1;good", "2;bad", "3;OK"), targets=["quality"]).labs
    assert [lab.value for lab in labs] == ["good", "bad", "OK"]


def test_a_tag_may_be_named_like_a_time(read):
    assert list(read(format_table("TS;Index;Day", "45000;7;1", "44000;5;1", "46000;6;2"))) == ["TS", "Index"]


def test_an_empty_value_in_a_long_file_is_a_sample_only_with_bad_quality(read):
    rows = "a;1;Good", "a;;Good", "a;;Bad", "a;2;Good", "a;NULL;Good"
    assert_values_equal(read(format_table("tag;value;quality", *rows))["a"], [1, 1, nan, 2, nan])


def test_a_dataframe_may_hold_text_and_empty_cells():
    time = pd.date_range("2025-01-31", periods=3, freq="min")
    frame = pd.DataFrame({"a": [1.5, "Bad", 2.5], "b": [1, nan, 3], "mode": ["RUN", "RUN", "STOP"]}, time)
    columns = {tag: part[tag] for part in convert_readings_frame(frame).frames for tag in part}
    assert_values_equal(columns["a"], [1.5, nan, 2.5])
    assert_values_equal(columns["b"], [1, 3])
    assert_values_equal(columns["mode"], ["RUN", "RUN", "STOP"])


def test_integers_in_parquet_are_values_times_and_qualities(read):
    columns = {"t_stamp": [1_740_000_000_000 + 60_000 * n for n in range(3)], "tagid": 7}
    frame = read(pd.DataFrame(columns | {"intvalue": [4, 5, 6], "dataintegrity": [192, 0, 192]}).to_parquet())
    np.testing.assert_equal(frame["7"].tolist(), [4, np.nan, 6])
    assert frame.index[0] == pd.Timestamp("2025-02-19 21:20")


@pytest.mark.parametrize(("name", "good", "bad"), [("Good", "True", "False"), ("Status", "{ok}", "{down}")])
def test_the_quality_column_of_a_single_tag(read, name, good, bad):
    rows = "".join(f"2025-01-31 08:0{n},{n}.5,{quality}\n" for n, quality in enumerate([good, bad, good]))
    frame = read(f"Timestamp,Value,{name}\n{rows}")
    assert list(frame) == ["Value"]
    assert_values_equal(frame["Value"], [0.5, np.nan, 2.5])
