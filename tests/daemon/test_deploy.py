"""The checks on deploy/ that need neither Grafana nor a Docker engine."""

import json
import re
import runpy
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
from support.harnesses import InfluxHarness
from support.plants import create_lab_table, train_model
from support.servers import find_executable
from support.sites import make_live_data

from softsense.config import read_config
from softsense.monitor.persistence import save

REPOSITORY = Path(__file__).parents[2]
DEPLOY = REPOSITORY / "deploy"
DASHBOARDS = {
    path.name: json.loads(path.read_text("utf-8")) for path in DEPLOY.glob("grafana/dashboards/*.json")
}


def run_program(name, *arguments, **options):
    return subprocess.run(
        [find_executable(name), *arguments], capture_output=True, text=True, check=False, **options
    )


def test_every_dashboard_query_finds_data_that_the_daemon_wrote(site, influx):
    harness, (readings, quality) = InfluxHarness(influx), make_live_data(300, fault=slice(200, 300))
    site.append_csv(readings)
    labs = create_lab_table(quality, 3).assign(grade=lambda labs: np.where(labs["purity"] > 95, "A", "B"))
    site.append_csv(labs, "labs.csv")
    save(train_model(readings[:200], labs=labs[:66]), site.directory / "graded.model")
    site.write_config([harness.output], model="graded.model", labs={"type": "file", "path": "labs.csv"})
    site.run_until_idle()
    assert len(DASHBOARDS) == 4
    for dashboard in DASHBOARDS.values():
        values = {"timeFilter": "time >= now() - 24h AND time <= now()", "__interval": "1m"}
        for variable in dashboard["templating"]["list"]:
            if variable["type"] == "query":
                names = [row.get("value") or row["fieldKey"] for row in harness.query_rows(variable["query"])]
                pattern = variable.get("regex", "/(.*)/").strip("/")
                (values[variable["name"]],) = [
                    match[1] for name in names if (match := re.match(pattern, name))
                ]
        targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
        for target in targets + [annotation["target"] for annotation in dashboard["annotations"]["list"]]:
            text = re.sub(
                r"\$\{?(\w+)(:\w+\})?", lambda match, variables=values: variables[match[1]], target["query"]
            )
            rows = harness.query_rows(text)
            assert rows, text
            for column in rows[0]:  # a misspelt field is a column of nulls, not an error
                assert any(row[column] is not None for row in rows), (column, text)


def test_the_dashboards_are_as_built_and_no_panels_overlap():
    built = runpy.run_path(str(DEPLOY / "grafana" / "build.py"))["build_dashboards"]()
    assert {name: json.loads(text) for name, text in built.items()} == DASHBOARDS
    assert len({dashboard["uid"] for dashboard in DASHBOARDS.values()}) == len(DASHBOARDS)
    for dashboard in DASHBOARDS.values():
        for a, b in combinations((panel["gridPos"] for panel in dashboard["panels"]), 2):
            assert any(
                a[axis] + a[extent] <= b[axis] or b[axis] + b[extent] <= a[axis]
                for axis, extent in ("xw", "yh")
            )


def test_the_grade_dashboard_has_a_field_for_each_class_and_colours_it_by_name():
    predicted, measured, probabilities = DASHBOARDS["grade.json"]["panels"][:3]
    for panel in predicted, measured:
        options = {step["id"]: step["options"] for step in panel["transformations"]}
        assert options["groupingToMatrix"]["columnField"] == options["renameByRegex"]["renamePattern"]
        assert panel["targets"][0]["resultFormat"] == "table"
    for panel in predicted, measured, probabilities:
        assert panel["fieldConfig"]["defaults"]["color"] == {"mode": "palette-classic-by-name"}


def test_the_systemd_unit_has_a_home_directory_that_it_can_read():
    """libpq falls back to plain text if it is denied access to ~/.postgresql."""
    settings = (DEPLOY / "softsense.service").read_text().splitlines()
    assert {"StateDirectory=softsense", "Environment=HOME=/var/lib/softsense"} <= set(settings)


def test_the_prometheus_rules_are_valid():
    assert run_program("promtool", "check", "rules", DEPLOY / "prometheus-rules.yaml").returncode == 0


def test_the_systemd_unit_is_valid_and_hardened(tmp_path):
    unit = tmp_path / "softsense.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/softsense/bin/softsense", sys.executable))
    verification = run_program("systemd-analyze", "verify", unit)
    assert (verification.returncode, unit.name in verification.stderr) == (0, False), verification.stderr
    assert (
        run_program("systemd-analyze", "security", "--offline=true", "--threshold=20", unit).returncode == 0
    )


def test_the_compose_stack_is_valid_with_pinned_images_and_no_default_password(tmp_path):
    text = (DEPLOY / "compose.yaml").read_text()
    passwords = dict.fromkeys(re.findall(r"\$\{(\w+):\?", text), "x")
    (tmp_path / "env").touch()
    arguments = "docker-compose", "-f", DEPLOY / "compose.yaml", "--env-file", tmp_path / "env", "config"
    assert "set it in .env" in run_program(*arguments, env={}).stderr
    assert run_program(*arguments, env=passwords).returncode == 0
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    assert all(
        re.search(r":\d+\.\d+", image) for image in re.findall(r"(?:image:|FROM) (\S+)", text + dockerfile)
    )
    assert set(re.findall(r"FROM python:([\d.]+)", dockerfile)) == {
        (REPOSITORY / ".python-version").read_text().strip()
    }
    assert all((DEPLOY / path).exists() for path in re.findall(r"- (\./[^:]+):", text))
    assert all(
        (REPOSITORY / path).exists()
        for line in re.findall(r"COPY (\w.*) \S+", dockerfile)
        for path in line.split()
    )
    plant = read_config(DEPLOY / "config" / "plant.toml")
    assert {plant.web.users[0].password.env, plant.outputs[0].password.env} <= set(passwords)
