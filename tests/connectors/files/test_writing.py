"""The CSV files of results and events."""

import csv

import numpy as np
import pandas as pd

from softsense.connectors.files import write_events, write_results
from softsense.records import Event, Results


def read_rows(path):
    return list(csv.reader(path.open(newline="", encoding="utf-8")))


def test_results_round_trip_exactly(tmp_path):
    values = np.random.default_rng(0).normal(size=4)
    columns = {"status": np.array(["normal"] * 4, object), "spe": values, "alarm": values > 0}
    blocks = (
        Results(
            10**9 * np.arange(n, n + 2), {name: column[n : n + 2] for name, column in columns.items()}, []
        )
        for n in (0, 2)
    )
    write_results(tmp_path / "results.csv", blocks)
    frame = pd.read_csv(tmp_path / "results.csv", engine="pyarrow")
    assert [row[0] for row in read_rows(tmp_path / "results.csv")[1:]] == [
        f"1970-01-01T00:00:0{n}Z" for n in range(4)
    ]
    assert frame["spe"].tolist() == values.tolist()
    assert frame["alarm"].tolist() == (values > 0).astype(int).tolist()


def test_formulas_are_escaped_and_numbers_are_not(tmp_path):
    top_contributors = np.array(["=1+1", "-A;@B", None], object)
    columns = {"suspect": top_contributors, "+y_pred": np.array([-1.5, np.nan, 2])}
    write_results(tmp_path / "results.csv", [Results(np.zeros(3, np.int64), columns, [])])
    assert [row[1:] for row in read_rows(tmp_path / "results.csv")] == [
        ["suspect", "'+y_pred"],
        ["'=1+1", "-1.5"],
        ["'-A;@B", ""],
        ["", "2"],
    ]


def test_events_are_escaped_and_quoted(tmp_path):
    write_events(
        tmp_path / "events.csv", [Event(10**8, "7", "sensor", "raised", "@T", 'at 5 °C, "flat"\n', "low")]
    )
    assert read_rows(tmp_path / "events.csv") == [
        ["time", "id", "kind", "change", "tag", "message"],
        ["1970-01-01T00:00:00.100Z", "7", "sensor", "raised", "'@T", 'at 5 °C, "flat"\n'],
    ]
