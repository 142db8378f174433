"""The output and the errors of the commands that take a plant.toml."""

import numpy as np
import pytest
from support.plants import create_lab_table, train_model
from support.servers import fetch_url
from support.sites import make_live_data

from softsense.monitor.persistence import save


def test_check_reports_a_model_error_once(site, command):
    site.write_config(labs={"type": "file", "path": "labs.csv"}, specs={"colour": [0, 1]})
    error, output = command("check", site.config)
    assert output.count("specification for 'colour'") == 1
    assert "1 of the checks failed" in error


def test_check_tests_the_certificate(site, command):
    site.append_csv(make_live_data(2)[0])
    site.write_config(top={"web": {"certificate": "absent.pem", "key": "absent.key"}})
    assert "FAULT web: Cannot use [web] certificate" in command("check", site.config)[1]


def test_export_overwrites_nothing_that_the_daemon_needs(site, command):
    site.append_csv(make_live_data(5)[0])
    site.run_until_idle()
    for path in (
        site.config,
        site.model,
        site.directory / "readings.csv",
        site.directory / "state/softsense.db",
    ):
        original_content = path.read_bytes()
        assert "would be overwritten" in command("export", site.config, "column", "-o", path)[0]
        assert path.read_bytes() == original_content
    output_path = site.directory / "stored.csv"
    assert command("export", site.config, "column", "-o", output_path) == (0, f"Wrote {output_path}.\n")


def test_run_and_status_report_progress_and_counts(site, command):
    site.append_csv(make_live_data(5)[0])
    log_lines = command("run", site.config, "--until-idle")[1].splitlines()
    assert "Starting 'column'." in log_lines[0]
    assert "Caught up." in log_lines[-1]
    output = command("status", site.config)[1]
    assert "no active alarms" in output
    assert "30 readings accepted" in output


def test_a_file_that_lacks_a_tag_gets_no_advice_on_dates(site, command):
    site.append_csv(make_live_data(2)[0].iloc[:, 1:])
    output = command("check", site.config)[1]
    assert "lacks the model's tag 'TI-101'" in output
    assert "dayfirst" not in output


def test_lab_accepts_a_class(site, command):
    readings, purity = make_live_data(600)
    site.append_csv(readings)
    site.append_csv(
        purity[::10].gt(purity.median()).map({True: "pale", False: "dark"}).to_frame("colour"), "labs.csv"
    )
    site.model = site.directory / "classes.model"
    command("train", site.directory / "readings.csv", "--labs", site.directory / "labs.csv", "-o", site.model)
    site.write_config()
    site.run_until_idle()
    lab_arguments = "lab", site.config, "column", "colour", readings.index[-1].isoformat(), "--value"
    assert "not a class of colour" in command(*lab_arguments, "green")[0]
    assert command(*lab_arguments, "pale")[0] == 0
    assert "pale" in command("audit", site.config, "column")[1]


def test_version_is_printed(command):
    exit_code, output = command("--version")
    assert (exit_code, output.startswith("softsense 0.")) == (0, True)


def test_check_tests_the_store_and_backup_directories_without_creating_them(site, command):
    site.append_csv(make_live_data(5)[0])
    site.write_config(top={"backup": {"folder": "backups/daily"}})
    assert command("check", site.config)[0] == 0
    assert not (site.directory / "backups").exists()
    (site.directory / "backups").write_text("a file")
    assert "FAULT backup: Cannot write" in command("check", site.config)[1]
    site.write_config(top={"store": "backups/state"})
    assert "FAULT store: Cannot write" in command("check", site.config)[1]


def test_check_and_run_agree_on_specs(site, command, class_model_file):
    site.append_csv(make_live_data(30)[0])
    site.write_config(specs={"PURITY": [0, 1]})
    assert command("check", site.config)[0] == command("run", site.config, "--until-idle")[0] == 0
    assert site.list_events(kind="quality", change="raised")
    site.write_config(model=class_model_file, specs={"grade": [0, 1]})
    assert "specification for 'grade'" in command("check", site.config)[1]


def test_metrics_are_served_for_a_class_named_like_a_column(site, class_model_file):
    site.append_csv(make_live_data(30, ending="0min")[0])
    site.write_config(model=class_model_file, top={"web": {"listen": "127.0.0.1:0"}})
    with site.run_in_thread():
        site.wait_for_rows(30)
        metrics = fetch_url(f"{site.url}/metrics").read().decode()
    assert 'softsense_prediction{monitor="column",target="purity"}' in metrics
    assert 'target="grade' not in metrics


@pytest.fixture(scope="module")
def class_model_file(tmp_path_factory):
    readings, quality = make_live_data(800, ending="48h")
    labs = create_lab_table(quality, every=10)
    labs["grade"] = np.where(labs["purity"] < 95, "low", "high")
    path = tmp_path_factory.mktemp("classes") / "classes.model"
    save(train_model(readings, labs=labs), path)
    return path
