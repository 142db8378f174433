"""`softsense inspect`."""

import re

from support.plants import simulate_plant
from typer.testing import CliRunner

from softsense.cli.inspect import commands


def test_inspect_reports_the_defects_of_each_tag(save):
    frame = simulate_plant(600, tag_count=5)[0].astype(object)
    frame.iloc[100:200, 0] = 80.0
    frame.iloc[300, 1] = -9999
    frame.iloc[10:60, 2] = "I/O Timeout"
    frame = frame.assign(duplicate=frame["TI-104"], setpoint=14.62, mode=["RUN", "STOP\x1b[2J"] * 300)
    frame = frame.drop(frame.index[400:500])

    result = CliRunner().invoke(commands, [str(save(frame.to_csv(sep=";")))])

    assert result.exit_code == 0
    lines = dict(re.findall(r"(?m)^(\S+) +(.*)$", result.output))
    assert "semicolons" in lines["Format"]
    assert (lines["Rows"], lines["Period"]) == ("500", "1 min")
    assert lines["Span"].startswith("2025-01-01 00:00:00 to 2025-01-01 09:59:00")
    assert lines["Gaps"] == "1: 98 min from 2025-01-01 06:42:00"
    assert "stuck for 99 min from 2025-01-01 01:40:00" in lines["TI-101"]
    assert "1 outlier" in lines["TI-102"]
    assert re.match(r"10.0%.*'I/O Timeout' × 50", lines["TI-103"])
    assert re.fullmatch(r"[\d.% ]+", lines["TI-105"])
    assert "duplicate of TI-104" in lines["duplicate"]
    assert "flat" in lines["setpoint"]
    assert "states RUN, STOP" in lines["mode"]
    assert "\x1b" not in result.output
