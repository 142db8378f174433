"""Wrote the fixtures in this directory. Run it with the interpreter of commit ee85450, outside the checkout.

The plant uses every feature that has stored fields, so that a missing migration fails a test.
"""

import json
import lzma
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.signal import lfilter

ROW_COUNT, HISTORY_END, SNAPSHOT_END = 3000, 1500, 2700
CONFIG = """[[monitors]]
name = "unit"
model = "unit.model"
specs = { purity = [90, 99] }
readings = { type = "file", path = "live.csv" }
labs = { type = "file", path = "labs.csv" }

[[monitors]]
name = "plain"
model = "plain.model"
readings = { type = "file", path = "plain.csv" }
"""
UNREACHABLE_OUTPUT = '\n[[outputs]]\ntype = "webhook"\nurl = { env = "SOFTSENSE_TEST_HOOK" }\n'


def simulate_plant():
    rng = np.random.default_rng(5)
    causes = lfilter([0.44], [1, -0.9], rng.normal(size=(ROW_COUNT, 2)), axis=0)
    values = 80 + causes @ rng.normal(size=(2, 5)) + 0.2 * rng.normal(size=(ROW_COUNT, 5))
    index = pd.date_range("2025-01-01", periods=ROW_COUNT, freq="min", tz="UTC", name="time")
    readings = pd.DataFrame(values.round(2), index, list("ABCDE"))
    rows = np.arange(ROW_COUNT)
    readings["RELIEF"] = np.where(rows < 2690, 0, 7)
    readings["PUMP"] = np.where((rows >= 300) & (rows < 340), "STOP", "RUN")
    readings["GRADE"] = np.where((rows >= 900) & (rows < 1400), "heavy", "light")
    readings.loc[readings["GRADE"] == "heavy", "A"] += 5
    for start, end in (500, 560), (2450, 2500):  # a known fault, and its return
        readings.iloc[start:end, [0, 1, 2]] += [4, -4, 4]
    readings.iloc[1900:, 3] += 3  # accepted as normal
    readings.iloc[2600:, 1] += 4  # an active alarm
    readings.iloc[2650:2720, 4] = np.nan
    purity = 95 + causes @ [0.8, -0.5] + 0.08 * rng.normal(size=ROW_COUNT)
    labs = pd.DataFrame({"purity": purity.round(2), "colour": np.where(purity > 95, "clear", "amber")}, index)
    labs = labs[::10].assign(available=index[::10] + pd.Timedelta("15min"))
    labs.loc[index[2680], "purity"] = 9.5  # held as an outlier
    return readings.round(2), labs


def write_inputs(directory, end):
    """Write the live files as they stood before row `end`."""
    readings, labs = simulate_plant()
    live, options = readings[HISTORY_END:end], {"date_format": "%Y-%m-%dT%H:%M:%SZ", "lineterminator": "\n"}
    labs = labs[(labs.index >= live.index[0]) & (labs["available"] <= live.index[-1])]
    live.to_csv(directory / "live.csv", **options)
    labs.to_csv(directory / "labs.csv", **options)
    live.assign(purity=labs["purity"]).ffill().to_csv(directory / "plain.csv", **options)


def run_command(directory, *arguments, check=True):
    command = [sys.executable, "-m", "softsense", *map(str, arguments)]
    return subprocess.run(command, cwd=directory, check=check, stdout=subprocess.PIPE, text=True).stdout


def write_fixtures(directory):
    from softsense.monitor.daemon.inbox import leave
    from softsense.monitor.daemon.requests import Request

    import softsense
    from softsense.records import Action

    def run(*arguments, check=True):
        return run_command(directory, *arguments, check=check)

    def advance(end, check=True):
        write_inputs(directory, end)
        run("run", "plant.toml", "--until-idle", check=check)

    readings, labs = simulate_plant()
    readings[:HISTORY_END].to_csv(directory / "history.csv")
    labs[: HISTORY_END // 10].to_csv(directory / "history-labs.csv")
    train = (
        "train",
        "history.csv",
        "--labs",
        "history-labs.csv",
        "--running",
        "PUMP == RUN",
        "--mode",
        "GRADE",
    )
    fault = f"leak={readings.index[500].isoformat()}..{readings.index[559].isoformat()}"
    summary = run(
        *train, "--fault", fault, "--spec", "purity=92..98", "--compare", "--json", "-o", "plant.model"
    )
    for name, budget in (
        ("unit", "7d"),
        ("second", "3d"),
        ("third", "5d"),
    ):  # plain equations keep the store small
        run(*train, "--fault", fault, "--method", "pls", "--budget", budget, "-o", f"{name}.model")
    run(
        *train,
        "--target",
        "purity",
        "--method",
        "pls",
        "--lags",
        "0,2",
        "--block",
        "top=A,B",
        "-o",
        "plain.model",
    )
    (directory / "summary.json").write_text(summary)
    (directory / "equation.json").write_text(run("equation", "plain.model", "--json"))

    monitor = softsense.Monitor(softsense.load(directory / "plant.model"))
    monitor.run(readings[HISTORY_END:2100], labs[HISTORY_END // 10 : SNAPSHOT_END // 10])
    monitor.apply_action(Action("accept", "anna"))
    monitor.run(readings[2100:SNAPSHOT_END])
    monitor.add_lab("purity", readings.index[2695], 95.1)
    (directory / "snapshot.bin").write_bytes(monitor.snapshot())
    monitor.run(readings[SNAPSHOT_END:]).to_csv(directory / "after-snapshot.csv", float_format="%.9g")

    monitor = softsense.Monitor(softsense.load(directory / "plain.model"))
    monitor.run(readings[HISTORY_END : HISTORY_END + 150])  # with rows that wait to be learned
    (directory / "plain-snapshot.bin").write_bytes(monitor.snapshot())
    monitor.run(readings[HISTORY_END + 150 : 1900]).to_csv(
        directory / "after-plain-snapshot.csv", float_format="%.9g"
    )

    (directory / "plant.toml").write_text(CONFIG)
    advance(1800)
    run("propose", "plant.toml", "unit", "second.model", "--who", "anna")
    run("promote", "plant.toml", "unit", "-m", "after the turnaround", "--who", "anna")
    advance(2100)
    run("accept", "plant.toml", "unit", "--who", "anna")
    run(
        "lab",
        "plant.toml",
        "unit",
        "purity",
        readings.index[2005].isoformat(),
        "--value",
        95.5,
        "--who",
        "ben",
    )
    (directory / "plant.toml").write_text(CONFIG + UNREACHABLE_OUTPUT)  # its secret is not set
    advance(SNAPSHOT_END, check=False)
    run("propose", "plant.toml", "unit", "third.model", "--who", "anna")
    run("export", "plant.toml", "unit", "--events", "events.csv")
    raised = pd.read_csv(directory / "events.csv").query("change == 'raised'")
    alarm_ids = raised.drop_duplicates("tag", keep="last").set_index("tag")["id"]
    run("acknowledge", "plant.toml", "unit", alarm_ids["B"], "--who", "ben")
    run("shelve", "plant.toml", "unit", alarm_ids["E"], "--for", "8h", "--who", "ben")
    for name in "unit", "plain":
        run("export", "plant.toml", name, "-o", f"{name}-results.csv", "--events", f"{name}-events.csv")
    (directory / "audit.txt").write_text(run("audit", "plant.toml", "unit"))
    (directory / "alarm-ids.json").write_text(json.dumps(alarm_ids[["B", "E"]].to_dict()))
    comment = Action("comment", "carla", alarm_ids["B"], comment="left in the inbox")
    leave(directory / "state", Request("unit", "carla", comment))
    with closing(sqlite3.connect(directory / "state/softsense.db")) as connection:
        connection.execute("VACUUM")
    for name in "history.csv", "history-labs.csv", "second.model", "third.model", "events.csv", "state/lock":
        (directory / name).unlink(missing_ok=True)


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        write_fixtures(Path(name))
        archive_path = Path(__file__).with_name("fixtures.tar.xz")
        with tarfile.open(archive_path, "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
            archive.add(name, ".", filter=remove_owner)
