"""Parsing of timestamps, date orders and time zones."""

import numpy as np
import pandas as pd
import pytest

from softsense.connectors.files import ReadOptions, read_history_files
from softsense.errors import InputError

TRANSITION_NIGHT = pd.date_range("2024-10-26 23:00", "2024-10-27 03:00", freq="10min", tz="UTC")


def format_table(timestamps, header="time"):
    return f"{header};a\n" + "".join(f"{timestamp};{n}.5\n" for n, timestamp in enumerate(timestamps))


def format_local_times(times):
    return list(times.tz_convert("Europe/Berlin").strftime("%F %T"))


@pytest.mark.parametrize(
    "timestamp",
    [
        "2025-01-31T14:30:00Z",
        "2025-01-31 15:30:00+01:00",
        "2025-01-31 20:00:00 +0530",
        "2025-01-31 14:30:00.0000000",
        "2025-01-31 15:30:00 CET",
        "2025/1/31 14:30",
        "31.01.2025 14:30:00,000",
        "31.01.25 14:30",
        "1/31/2025 2:30:00 PM",
        "1/31/2025 2:30\u202fpm",
        "31-Jan-25 14:30:00",
        "31-JAN-2025 14:30",
        "31 janv. 2025 14:30",
        "Fri, 31 Jan 2025 14:30:00 GMT",
        "January 31, 2025 2:30 PM",
        "20250131T143000",
        "20250131143000",
        "1738333800",
        "1738333800000",
        "1738333800000000000",
        "45688.604167",
        "45688,6041666667",
    ],
)
def test_timestamp_formats(read, timestamp):
    assert list(read(format_table([timestamp])).index) == [pd.Timestamp("2025-01-31 14:30")]


def test_midnight_may_lack_its_time_or_be_twelve_am(read):
    frame = read(
        format_table(["1/30/2025 11:00 PM", "1/31/2025", "1/31/2025 12:30 AM", "1/31/2025 12:00 PM"]),
        period=1800 * 10**9,
    )
    assert frame["a"][["2025-01-31 00:00", "2025-01-31 00:30", "2025-01-31 12:00"]].tolist() == [
        1.5,
        2.5,
        3.5,
    ]


@pytest.mark.parametrize("timestamp", ["03/04/2025 10:00", "03.04.2025 10:00", "3-4-25 10:00"])
def test_day_and_month_are_never_guessed(read, timestamp):
    with pytest.raises(InputError, match="--dayfirst or --monthfirst"):
        read(format_table([timestamp]))
    assert read(format_table([timestamp]), dayfirst=True).index[0].month == 4
    assert read(format_table([timestamp]), dayfirst=False).index[0].month == 3


def test_one_date_determines_the_order_for_all(read):
    assert read(format_table(["12/04/2025", "13/04/2025"])).index[0] == pd.Timestamp("2025-04-12")
    with pytest.raises(InputError, match="one order"):
        read(format_table(["13/04/2025", "04/14/2025"]))


def test_a_two_digit_year_may_come_first(read):
    assert read(format_table(["25-01-30", "25-01-31", "25-02-01"])).index[0] == pd.Timestamp("2025-01-30")


def test_the_serial_date_of_wincc_determines_the_order(read):
    text = "VarName;TimeString;VarValue;Validity;Time_ms\na;03.04.2025 12:00:00;1,5;1;45750500000\n"
    assert read(text).index[0] == pd.Timestamp("2025-04-03 12:00")


@pytest.mark.parametrize("order", ["as logged", "newest first", "sorted", "hourly"])
def test_the_repeated_hour(read, order):
    times = TRANSITION_NIGHT[::6] if order == "hourly" else TRANSITION_NIGHT
    header, *rows = format_table(format_local_times(times)).splitlines()
    rows = (
        rows[::-1]
        if order == "newest first"
        else sorted(rows, key=lambda row: row[:19])
        if order == "sorted"
        else rows
    )
    text = "\n".join([header, *rows])
    with pytest.raises(InputError, match=r"comes twice.*--timezone"):
        read(text)
    frame = read(text, timezone="Europe/Berlin")
    assert list(frame.index) == list(times.tz_localize(None))
    assert frame["a"].tolist() == list(np.arange(len(times)) + 0.5)


@pytest.mark.parametrize("by_tag", [False, True])
def test_the_repeated_hour_in_a_long_file(read, by_tag):
    rows = [
        (tag, f"{timestamp},{tag},{n}\n")
        for n, timestamp in enumerate(format_local_times(TRANSITION_NIGHT))
        for tag in "ab"
    ]
    text = "time,tag,value\n" + "".join(row for _, row in sorted(rows, key=lambda row: row[0] * by_tag))
    with pytest.raises(InputError, match="--timezone"):
        read(text)
    assert (
        read(text, timezone="Europe/Berlin").to_numpy().T.tolist() == [list(range(len(TRANSITION_NIGHT)))] * 2
    )


def test_an_hour_of_each_tag_is_not_a_repeated_hour(read):
    rows = "".join(f"{t:%F %T},{tag},1\n" for tag in "ab" for t in TRANSITION_NIGHT[:6])
    assert read(f"time,tag,value\n{rows}").shape == (6, 2)


def test_a_nonexistent_local_time_is_rejected(read):
    with pytest.raises(InputError, match="skipped 2025-03-30 02:30"):
        read(format_table(["2025-03-30 01:30", "2025-03-30 02:30"]), timezone="Europe/Berlin")


def test_inputs_with_and_without_zones_need_the_flag(inputs):
    data, labs = format_table(["2025-01-31T14:30:00Z"]), "time,purity\n2025-01-31 15:30,9\n"
    with pytest.raises(
        InputError, match=r"data.csv have a zone and those in .*labs.csv have none.*--timezone"
    ):
        inputs(data, labs)
    history = inputs(data, labs, timezone="Europe/Berlin")
    assert history.labs[0].time == history.runs[0].frames[0].index[0].value
    with pytest.raises(InputError, match="--timezone"):
        inputs(format_table(["2025-01-31T14:30:00Z", "2025-01-31 15:31:00"]))


@pytest.mark.parametrize(
    "outlier", ["1970-01-01 00:00:00", "2125-01-01 00:00:00", "9999-12-31 00:00:00", "2025-13-45 00:00"]
)
def test_an_outlier_timestamp_is_dropped_with_a_note(inputs, read, outlier):
    timestamps = list(TRANSITION_NIGHT.strftime("%F %T"))
    timestamps[7] = outlier
    assert len(read(format_table(timestamps))) == len(TRANSITION_NIGHT)
    assert "left out" in inputs(format_table(timestamps)).notes[0]


def test_an_old_stored_value_is_the_initial_value(read):
    rows = "".join(f"{t:%F %T},flow,{n}\n" for n, t in enumerate(TRANSITION_NIGHT))
    frame = read(f"time,tag,value\n2023-01-01 00:00:00,setpoint,7\n{rows}")
    assert frame["setpoint"].tolist() == [7] * len(TRANSITION_NIGHT)


def test_files_without_times_are_separated_by_a_gap(save):
    paths = [save("a,y\n1,2\n3,4\n", name) for name in ("one.csv", "two.csv")]
    times = [lab.time for lab in read_history_files(paths, None, ReadOptions(), ["y"]).labs]
    assert times[2] - times[1] > 100 * (times[1] - times[0])


def test_iso_timestamps_may_differ_in_length_above_a_footer(read):
    times = "2025-01-31 08:00:00", "2025-01-31T09:01:00+01:00", "2025-01-31 08:02", "Total"
    frame = read("time,a\n" + "".join(f"{time},{n}\n" for n, time in enumerate(times)), timezone="UTC")
    assert frame["a"].to_dict() == {pd.Timestamp(f"2025-01-31 08:0{n}"): n for n in range(3)}


@pytest.mark.parametrize(
    ("date", "outlier", "options"),
    [
        ("04/03/2025", "04/13/2025 01:00", {"dayfirst": True}),
        ("04/03/2025", "04/13/2025 01:00", {"default_dayfirst": True}),
        ("04/03/25", "04/03/05 01:00", {"default_dayfirst": True}),
        ("2025-03-04", "2025-03-04 01:00 XX", {}),
        ("2025-03-04", "2025-03-04 01:00Z", {}),
        ("2025-03-04", "2025-03-30 01:30", {"timezone": "Europe/London"}),
    ],
)
def test_one_invalid_time_drops_only_its_row(inputs, date, outlier, options):
    timestamps = [f"{date} 00:{minute:02}" for minute in range(40)]
    result = inputs(format_table([*timestamps[:20], outlier, *timestamps[20:]]), **options)
    [times] = [frame.index for frame in result.runs[0].frames if frame.size]
    assert list(times) == list(pd.date_range("2025-03-04", periods=40, freq="min", tz="UTC"))
    assert "left out" in result.notes[0]


def test_one_outlier_does_not_determine_the_date_order(read):
    timestamps = [f"0{day}/03/2025 0{hour}:00" for day in range(1, 6) for hour in range(9)]
    with pytest.raises(InputError, match="--dayfirst or --monthfirst"):
        read(format_table([*timestamps, "04/13/2025 01:00"]))
    frame = read(format_table([*timestamps, "04/13/2025 01:00", "13/03/2025 00:00", "13/03/2025 01:00"]))
    assert set(frame.index.month) == {3}


def test_an_explicit_date_order_that_the_file_contradicts_is_rejected(read):
    with pytest.raises(InputError, match="correct --dayfirst"):
        read(format_table(["04/12/2025", "04/13/2025", "04/14/2025"]), dayfirst=True)


@pytest.mark.parametrize(
    "text",
    [
        "Date Time, GMT-04:00;a\n2025-01-31 10:30;1.5\n",
        "Time (UTC+5:30);a\n2025-01-31 20:00;1.5\n",
        "DateTime;DateTimeUTC;a\n2025-01-31 06:30;2025-01-31 14:30;1.5\n",
        "a;START\n1.5;20250131143000\n",
    ],
)
def test_the_time_column_and_its_zone_are_detected(read, text):
    assert read(text)["a"].to_dict() == {pd.Timestamp("2025-01-31 14:30"): 1.5}


def test_midnight_may_have_the_date_of_the_day_that_it_ends(read):
    timestamps = ["2025-01-30 16:00", "2025-01-30 20:00", "2025-01-30 00:00", "2025-01-31 04:00"]
    assert read(format_table(timestamps))["a"].tolist() == [0.5, 1.5, 2.5, 3.5]


def test_an_unreadable_time_column_with_a_chinese_name_is_rejected(read):
    with pytest.raises(InputError, match="not a date and time"):
        read(format_table([f"2025/06/17 上午 0{hour}:00:00" for hour in range(1, 9)], "时间"))


def test_two_pairs_of_one_name_must_agree(read):
    def format_pairs(day):
        rows = "".join(f"2025-01-30 0{n}:00,1,2025-01-{day} 0{n}:00,2\n" for n in range(4))
        return f"a Time,a Value,a Time,a Value\n{rows}"

    assert read(format_pairs(31))["a"].iloc[[0, -1]].tolist() == [1, 2]
    with pytest.raises(InputError, match="two columns are named 'a'"):
        read(format_pairs(30))
