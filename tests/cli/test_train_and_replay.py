"""`softsense train` and `softsense replay`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.plants import inject_fault

import softsense as package

COLUMNS = "time status t2 t2_limit spe spe_limit health alarm suspect"


def read_table(name):
    return pd.read_csv(name, index_col="time", parse_dates=True)


def test_train_and_replay_detect_a_sensor_fault_and_match_the_python_api(softsense):
    output = softsense("train history.csv --labs labs.csv -o m")
    assert "Used 1,200 of 1,200 steps of 1 min" in output
    assert "purity: deploy" in output
    inject_fault(read_table("live.csv"), slice(100, 150), "TI-103", offset=5).to_csv("live.csv")
    original_content = Path("m").read_bytes()

    output = softsense("replay m live.csv --labs new-labs.csv -o results.csv --events events.csv")
    results, events = pd.read_csv("results.csv"), pd.read_csv("events.csv")
    assert " ".join(results) == f"{COLUMNS} purity_pred purity_low purity_high purity_quality"
    assert " ".join(events) == "time id kind change tag message"
    assert events[["kind", "change", "tag"]].iloc[0].tolist() == ["sensor", "raised", "TI-103"]
    assert "TI-103 reads" in output
    assert Path("m").read_bytes() == original_content
    api_results = package.Monitor(package.load("m")).run(
        read_table("live.csv"), pd.read_csv("new-labs.csv", index_col=0, parse_dates=[0, 2])
    )
    np.testing.assert_allclose(results["purity_pred"], api_results["purity_pred"])


def test_runs_may_share_a_few_rows_or_their_timestamps(softsense):
    history = read_table("history.csv")
    history[:605].to_csv("first.csv")
    history[600:].to_csv("second.csv")
    read_table("live.csv").set_axis(history.index[:300]).to_csv("rerun.csv")
    assert json.loads(softsense("train first.csv second.csv rerun.csv -o m --json"))["rows_read"] == 1505


def test_json_is_all_that_is_printed(softsense):
    summary = json.loads(softsense("train history.csv --labs labs.csv -o m --json --exclude ti-101"))
    assert summary["rows_read"] == 1200
    assert summary["targets"]["purity"]["verdict"] == "deploy"
    assert list(summary["modes"][0]["detectable_bias"]) == [f"TI-{n}" for n in range(102, 107)]


def test_a_span_of_one_file_trains_and_the_rest_replays(softsense):
    flags = "--to 2025-01-01T16:59 --skip 2025-01-01T02:00..2025-01-01T02:59 --timezone UTC"
    assert json.loads(softsense(f"train history.csv -o m --json {flags}"))["rows_used"] == 16 * 60
    softsense("replay m history.csv --from 2025-01-01T17:00 -o results.csv")
    assert len(read_table("results.csv")) == 3 * 60


def test_the_lab_delay_postpones_results(softsense):
    for name in "labs.csv", "new-labs.csv":
        read_table(name).drop(columns="available").to_csv(name)
    softsense("train history.csv --labs labs.csv --lab-delay 45min -o m")
    softsense("replay m live.csv --labs new-labs.csv -o with.csv")
    softsense("replay m live.csv -o without.csv")
    assert (read_table("with.csv")["purity_pred"] != read_table("without.csv")["purity_pred"]).argmax() == 45


def test_a_class_target_gives_a_class_with_probabilities(softsense):
    labs = read_table("labs.csv")
    labs.assign(purity=np.where(labs["purity"] > 95, "good", "bad")).to_csv("labs.csv")
    assert "purity: deploy" in softsense("train history.csv --labs labs.csv -o m")
    softsense("replay m live.csv -o results.csv")
    results, is_good = read_table("results.csv"), read_table("new-labs.csv")["purity"] > 95
    np.testing.assert_allclose(results["purity_p_good"] + results["purity_p_bad"], 1)
    assert ((results["purity_class"][is_good.index] == "good") == is_good).mean() > 0.8


def test_known_faults_come_from_periods_and_files(softsense):
    inject_fault(read_table("history.csv"), slice(120, 240), ["TI-101", "TI-102"], offset=4).to_csv(
        "history.csv"
    )
    inject_fault(read_table("live.csv"), slice(None), ["TI-105", "TI-106"], offset=-4).to_csv("live.csv")
    flags = "--fault leak=2025-01-01T02:00..2025-01-01T03:59 --fault blockage=live.csv"
    summary = json.loads(softsense(f"train history.csv -o m --json {flags}"))
    assert (summary["faults"], summary["rows_used"]) == (["leak", "blockage"], 1080)
    assert 'like the known fault "blockage"' in softsense("replay m live.csv -o results.csv")


def test_replay_can_accept_a_new_normal(softsense):
    softsense("train history.csv -o m")
    inject_fault(read_table("live.csv"), slice(None), "TI-103", offset=5).to_csv("live.csv")
    softsense("replay m live.csv -o results.csv --accept 2025-01-01T22:00")
    assert read_table("results.csv")["alarm"].iloc[[120, 121, -1]].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("train absent.csv -o out", "absent.csv"),
        ("train words.csv -o out", "num"),
        ("train short.csv -o out", "needs 50 usable rows"),
        ("train history.csv -o out --target absent", "absent"),
        ("train history.csv -o out --spec purity=9", "no range"),
        ("train history.csv -o out --from 01/02/2025", "--from"),
        ("train history.csv -o out --from 2030-01-01", "no rows between"),
        ("train history.csv -o out --budget weekly", "not a length of time"),
        ("train history.csv -o out --budget 6m", "minutes or months"),
        (
            "train history.csv -o out --budget 30s",
            "--budget (30 s) must be at least the sampling period (1 min)",
        ),
        ("train history.csv -o out --block TI-101", "--block 'TI-101' has no name"),
        ("train history.csv -o out --components 2", "--components applies to the soft sensor"),
        ("train history.csv -o out --method pls", "--method applies"),
        ("train history.csv -o out --lags 0,5", "--lags applies"),
        ("train history.csv -o out --block top=TI-101", "--block applies"),
        ("train history.csv -o out --compare", "--compare applies"),
        ("train history.csv -o out --spec purity=1..2", "--spec applies"),
        ("train history.csv -o out --lab-delay 2h", "--lab-delay applies"),
        ("train history.csv -o out --settle 2h", "without --running or --mode"),
        ("train history.csv -o out --monitor unit", "--monitor applies"),
        ("train untimed.csv -o out --target TI-101 --lab-delay 2h", "Add --period"),
        ("train untimed.csv -o out --running TI-101>0 --settle 2h", "Add --period"),
        ("train untimed.csv -o out --budget 1d", "Add --period"),
        ("train history.csv -o nowhere/out", "does not exist"),
        ("train history.csv -o history.csv", "would be overwritten"),
        ("train history.csv labs.csv -o out", "labs.csv has 'purity', but lacks the other"),
        ("train left.csv right.csv -o out", "left.csv has 'TI-101', 'TI-102', 'TI-103', but lacks"),
        ("train live.csv short.csv -o out", "100% of short.csv is also in live.csv"),
        ("replay m narrow.csv -o out", "TI-106"),
        ("replay m live.csv -o out.xlsx", "writes no .xlsx"),
        ("replay m live.csv -o m", "would be overwritten"),
        ("replay m live.csv -o out --period 5min", "steps of 1 min"),
        ("replay absent live.csv -o out", "Cannot read the model"),
        ("replay live.csv live.csv -o out", "not a softsense model"),
        ("replay cut live.csv -o out", "damaged"),
        ("replay flipped live.csv -o out", "damaged"),
        ("replay newer live.csv -o out", "Upgrade"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(softsense, command_line, expected_message):
    live = read_table("live.csv")
    live[:20].to_csv("short.csv")
    live.to_csv("untimed.csv", index=False)
    live.iloc[:, :5].to_csv("narrow.csv")
    live.iloc[:, :3].to_csv("left.csv")
    live.iloc[:, 3:].to_csv("right.csv")
    live.map(lambda _: "text").to_csv("words.csv")
    if command_line.startswith("replay"):
        softsense("train live.csv -o m")
        model = Path("m").read_bytes()
        Path("cut").write_bytes(model[:-100])
        Path("flipped").write_bytes(model[:500] + bytes([model[500] ^ 1]) + model[501:])
        Path("newer").write_bytes(model.replace(b"model 2", b"model 3", 1))
    original_content = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(SystemExit) as exit_info:
        softsense(command_line)
    assert expected_message in exit_info.value.code
    assert "\n" not in exit_info.value.code
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_content


@pytest.mark.parametrize(
    ("code", "heavy_modules"),
    [
        (
            "sys.argv = ['', '--help']; from softsense.cli import main; main()",
            {"numpy", "pandas", "pydantic"},
        ),
        ("from softsense import Monitor, load", {"sklearn", "river", "plotly", "scipy.stats"}),
    ],
)
def test_heavy_libraries_are_imported_lazily(code, heavy_modules):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    imported_modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not heavy_modules & set(imported_modules.split())


def test_data_without_timestamps_is_replayed_by_sample_number(softsense):
    read_table("history.csv").to_csv("history.csv", index=False)
    inject_fault(read_table("live.csv"), slice(100, 150), "TI-103", offset=5).to_csv("live.csv", index=False)
    softsense("train history.csv -o m")
    output = softsense("replay m live.csv -o results.csv")
    results = pd.read_csv("results.csv")
    assert results["sample"].tolist() == list(range(1, 301))
    assert f"  sample {results['alarm'].argmax() + 1}  sensor" in output


def test_a_period_gives_durations_a_meaning_without_a_time_column(softsense):
    read_table("history.csv").to_csv("history.csv", index=False)
    softsense("train history.csv --target TI-101 --method pls --lab-delay 2h --period 30min -o m")
    model = package.load("m")
    assert model.lab_delay["TI-101"] == 4 * model.grid.period
