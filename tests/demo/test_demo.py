"""`softsense demo`."""

import pandas as pd
import pytest


def test_the_demo_reports_its_faults_and_leaves_a_working_config(softsense, demo):
    directory, output = demo
    alarms = [line.partition("ALARM")[2].split() for line in output.splitlines() if "ALARM" in line]
    assert [words[:2] for words in alarms] == [["sensor:", "TI-104"], ["process:", "Process"]]
    assert "TI-115" not in alarms[1]  # the cooling water's inlet has a large residual, but did not change
    assert "Butane in top: deploy" in output
    assert "top contributor TI-104" in output

    softsense(f"export {directory}/plant.toml column -o stored.csv")
    softsense(f"replay {directory}/column.model {directory}/live.csv -o replayed.csv")
    stored, replayed = pd.read_csv("stored.csv"), pd.read_csv("replayed.csv")
    assert len(stored) >= 2880
    pd.testing.assert_series_equal(stored["spe"], replayed["spe"][: len(stored)])


def test_the_demo_rejects_a_directory_with_other_files(softsense):
    with pytest.raises(SystemExit, match="holds other files"):
        softsense("demo .")
