"""A model's zone, date order, decimal mark and missing values are the defaults wherever it is used."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from softsense import load
from softsense.config.connections import FileSource, SqlSource
from softsense.connectors.files import read_history_files
from softsense.records import ReadOptions
from softsense.tables.frames import convert_labs_frame, convert_readings_frame

EXPECTED = ReadOptions("America/Chicago", dayfirst=True, missing=("77",), decimal="comma")
LIVE_START = pd.Timestamp("2025-03-04 14:00", tz="UTC")


def write_local_file(name, start):
    frame = pd.read_csv(name, index_col="time")
    frame.index = pd.date_range(start, periods=len(frame), freq="min", name="time").tz_convert(
        "America/Chicago"
    )
    frame.iloc[100:110] = 77
    frame.to_csv(name, sep=";", decimal=",", date_format="%d/%m/%Y %H:%M")


def write_config(source_keys=""):
    readings = f'{{ type = "file", path = "live.csv"{source_keys} }}'
    Path("plant.toml").write_text(f'[[monitors]]\nname = "unit"\nmodel = "m"\nreadings = {readings}')


def read_results():
    return pd.read_csv("results.csv", index_col="time", parse_dates=True)


@pytest.fixture
def model(softsense):
    write_local_file("history.csv", pd.Timestamp("2025-01-20", tz="UTC"))
    write_local_file("live.csv", LIVE_START)
    softsense("train history.csv -o m --timezone America/Chicago --missing 77")
    return load("m")


def test_replay_uses_the_read_options_of_the_model(softsense, model):
    assert model.provenance.options.read_options == EXPECTED
    softsense("replay m live.csv -o results.csv --from 2025-03-04T08:05")
    assert read_results().index[0] == LIVE_START + pd.Timedelta(minutes=5)
    assert set(read_results()["status"][95:105]) == {"unknown"}
    softsense("replay m live.csv -o results.csv --timezone UTC --monthfirst")
    assert read_results().index[0] == pd.Timestamp("2025-04-03 08:00", tz="UTC")
    with pytest.raises(SystemExit, match="end before 2025-03-05 02:00"):
        softsense("replay m live.csv -o results.csv --accept 2025-03-04T20:00")


def test_the_daemon_uses_the_read_options_of_the_model(softsense, command, model):
    write_config()
    assert not command("check", "plant.toml")[0]
    assert not command("run", "plant.toml", "--until-idle")[0]
    softsense("export plant.toml unit -o results.csv")
    assert read_results().index[0] == LIVE_START
    assert set(read_results()["status"][100:110]) == {"unknown"}


def test_train_fleet_keeps_the_read_options_of_the_model_that_it_replaces(softsense, model):
    write_config()
    softsense("train-fleet plant.toml --from 2025-03-04T08:00 --to 2025-03-04 --replace")
    provenance = load("m").provenance
    assert (provenance.options.read_options, provenance.start) == (EXPECTED, LIVE_START.value)
    write_config(', timezone = "UTC", missing = []')
    softsense("train-fleet plant.toml --from 2025-03-04 --to 2025-03-04 --replace")
    assert load("m").provenance.options.read_options == ReadOptions("UTC", True, decimal="comma")


@pytest.mark.parametrize(
    ("source_type", "keys"),
    [
        (FileSource, {"type": "file", "path": "a.csv"}),
        (SqlSource, {"type": "sql", "url": "sqlite://", "table": "t"}),
    ],
)
def test_the_keys_of_a_source_override_the_defaults(source_type, keys):
    merged = source_type(**keys).apply_defaults(EXPECTED)
    assert (merged.timezone, merged.missing) == ("America/Chicago", ["77"])
    merged = source_type(**keys, timezone="UTC", missing=[]).apply_defaults(EXPECTED)
    assert (merged.timezone, merged.missing) == ("UTC", [])


def test_a_default_decimal_comma_does_not_apply_to_comma_separated_text(softsense, model):
    Path("labs.csv").write_text("time,purity\n2025-01-20 08:00,1.234\n")
    history = read_history_files(
        [Path("history.csv")], Path("labs.csv"), ReadOptions().apply_defaults(EXPECTED)
    )
    assert history.labs[0].value == 1.234
    assert history.read_options.decimal is None  # the two files disagree


def test_data_frames_take_the_defaults():
    frame = pd.DataFrame({"a": [1.0, 77]}, pd.date_range("2025-03-04 08:00", periods=2, freq="min"))
    readings = convert_readings_frame(frame, defaults=EXPECTED).frames[0]
    assert readings.index[0] == LIVE_START
    np.testing.assert_array_equal(readings["a"], [1, np.nan])
    assert [(lab.time, lab.value) for lab in convert_labs_frame(frame, defaults=EXPECTED)] == [
        (LIVE_START.value, 1)
    ]
