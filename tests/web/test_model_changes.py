"""Retraining, comparison, promotion and rollback, through the API and the CLI."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.servers import wait_until

from softsense import Monitor, load
from softsense.daemon.deployment.retraining import retrain_model
from softsense.daemon.ingest.watermark import WatermarkState
from softsense.daemon.store.records import RetrainingPeriod
from softsense.monitor.grid import Grid
from softsense.monitor.grid.aligner import Aligner
from softsense.monitor.persistence import save, to_bytes
from softsense.monitor.state import SNAPSHOT_CODEC
from softsense.monitor.training.trainer import fit_model
from softsense.tables.frames import convert_readings_frame
from softsense.tables.samples import build_readings
from softsense.utils.durations import DAY, MINUTE


def list_row_versions(web_site):
    """Return the model version of each stored row."""
    with web_site.open_reader() as reader:
        return [block.model for block in reader.iter_results("column") for _ in block.time]


def append_and_wait(web_site, start, stop):
    web_site.append_csv(web_site.readings[start:stop])
    web_site.wait_for_rows(stop)


def assert_equals_replay(web_site, model, rows, start=0):
    """Assert that the stored `rows` equal those of a replay of `model` from row `start`."""
    labs = web_site.labs[web_site.labs["available"] >= web_site.readings.index[start]]
    replayed = Monitor(model).run(web_site.readings[start:], labs).loc[web_site.readings.index[rows]]
    for name in "health", f"{web_site.target}_pred":
        np.testing.assert_allclose(web_site.read_results()[name][rows], replayed[name], rtol=1e-6)


def test_retrain_shadow_promote_and_roll_back_while_the_daemon_runs(web_site, model):
    web_site.prepare_data(2400, initial_rows=2000)
    with web_site.run_in_thread():
        api = web_site.api
        api.post("model-changes", verb="retrain")
        assert api.send_request("model-changes", {"verb": "retrain"})[0] == 409
        candidate = wait_until(lambda: api.get("models")["candidate"])
        append_and_wait(web_site, 2000, 2100)
        assert set(list_row_versions(web_site)) == {model.version}

        comparison = candidate["comparison"]
        assert comparison["rows"] == 400 and comparison["from"] > candidate["to"]
        live, shadow = comparison["targets"][web_site.target].values()
        assert live["results"] == shadow["results"] == 20 and shadow["rmse"] < 2 * live["rmse"]

        assert api.send_request("model-changes", {"verb": "promote", "version": "other"})[0] == 409
        api.post("model-changes", verb="promote", version=candidate["version"], comment="better")
        append_and_wait(web_site, 2100, 2200)
        (web_site.directory / "new.model").write_bytes(api.get(f"models/{candidate['version']}").data)
    with web_site.run_in_thread():  # the config still names the old file
        append_and_wait(web_site, 2200, 2300)
        web_site.api.post("model-changes", verb="rollback")
        append_and_wait(web_site, 2300, 2400)
        models = web_site.api.get("models")
    assert (
        list_row_versions(web_site)
        == [model.version] * 2100 + [candidate["version"]] * 200 + [model.version] * 100
    )
    assert_equals_replay(web_site, load(web_site.directory / "new.model"), slice(2100, 2300), start=1600)
    assert_equals_replay(web_site, model, slice(2300, 2400))
    assert (models["candidate"], models["previous"]["version"]) == (None, candidate["version"])
    executed = [
        (entry["who"], entry["what"].split()[0]) for entry in models["changes"] if not entry["refusal"]
    ]
    assert executed == [("local user", verb) for verb in ("rollback", "promote", "retrain")]


def test_commands_work_without_a_daemon_and_an_active_fault_alarms_after_the_change(web_site, get_cli_output):
    web_site.prepare_data(2100, slice(1900, None), initial_rows=2000)
    web_site.run_until_idle()
    (old_alarm,) = web_site.list_events(change="raised", tag=web_site.faulty_tag)
    assert "no candidate" in get_cli_output("promote", web_site.config, "column")
    assert "would be overwritten" in get_cli_output(
        "retrain", web_site.config, "column", "-o", web_site.model
    )
    assert "Alarms raised: 1 against 1" in get_cli_output(
        "retrain", web_site.config, "column", "--who", "shift B"
    )
    # The shadow's alarms are not published.
    assert len(web_site.list_events(change="raised", tag=web_site.faulty_tag)) == 1
    get_cli_output("promote", web_site.config, "column")
    assert web_site.list_events(id=old_alarm.id)[-1].change == "cleared"
    with web_site.open_reader() as reader:
        (new_alarm,) = reader.list_alarms("column")
    assert new_alarm.tag == web_site.faulty_tag
    assert "Done" in get_cli_output("acknowledge", web_site.config, "column", new_alarm.id)
    assert "shift B  retrain" in get_cli_output("audit", web_site.config, "column")
    get_cli_output("rollback", web_site.config, "column")
    assert web_site.faulty_tag in get_cli_output("alarms", web_site.config)


def test_scheduled_candidate_is_not_promoted_and_never_replaces_a_manual_one(web_site, model, training_data):
    web_site.prepare_data(1500, retrain={"every": "2s"})
    manual_candidate = fit_model(training_data[0], training_data[1][:50])
    with web_site.run_in_thread() as daemon:
        assert wait_until(lambda: web_site.api.get("models")["candidate"])["who"] == "the schedule"
        first_request = daemon.trainer.request
        wait_until(lambda: daemon.trainer.request not in (None, first_request))
        assert web_site.api.send_request("candidate", to_bytes(manual_candidate))[0] == 200
        wait_until(lambda: web_site.api.get("models")["changes"][0]["refusal"])
        models = web_site.api.get("models")
    assert (models["live"]["version"], models["candidate"]["version"]) == (
        model.version,
        manual_candidate.version,
    )


def test_failed_or_interrupted_retraining_reports_its_reason_and_monitoring_continues(web_site):
    web_site.prepare_data(60, initial_rows=40)
    with web_site.run_in_thread():
        web_site.api.post("model-changes", verb="retrain")
        (entry,) = wait_until(lambda: web_site.api.get("models")["changes"])
        append_and_wait(web_site, 40, 60)
        web_site.api.post("model-changes", verb="retrain")
    assert "usable rows" in entry["refusal"] and "Traceback" not in entry["refusal"]
    with web_site.run_in_thread():
        assert "stopped before" in web_site.api.get("audit")[0]["refusal"]
    assert web_site.list_events(change="abandoned")


def test_retraining_excludes_alarm_periods_but_keeps_the_rows_and_tag_of_a_failed_sensor(web_site, model):
    save(
        replace(model, grid=replace(model.grid, max_hold=dict.fromkeys(web_site.tags, 5 * MINUTE))),
        web_site.model,
    )
    web_site.prepare_data(2000, slice(500, 700), initial_rows=0)
    web_site.readings["TI-101"] = np.where(np.arange(2000) < 50, web_site.readings["TI-101"], np.nan)
    web_site.append_csv(web_site.readings)
    web_site.run_until_idle()
    with web_site.open_reader() as reader:
        without_alarms, with_alarms = (
            retrain_model(reader, "column", RetrainingPeriod(30 * DAY, with_alarms=include_alarms))[0]
            for include_alarms in (False, True)
        )
    ((start, end),) = without_alarms.provenance.options.skip[-1:]
    assert start <= web_site.readings.index[500].value and web_site.readings.index[700].value <= end
    assert 1200 < without_alarms.modes[0].row_count < 1400 and with_alarms.provenance.options.skip == []
    assert set(without_alarms.grid.tags) - set(without_alarms.variable_grid.tags) == {"TI-101"}
    assert without_alarms.grid.max_hold == load(web_site.model).grid.max_hold


@pytest.mark.parametrize("tag_change", ["fewer tags", "another tag"])
def test_a_model_with_other_tags_takes_over_without_losing_a_row(web_site, get_cli_output, tag_change):
    readings = web_site.simulate_rows(0, 1500)[0]
    readings = (
        readings.iloc[:, :0:-1]
        if tag_change == "fewer tags"
        else readings.assign(extra=np.sin(np.arange(1500)))
    )
    save(successor := fit_model([convert_readings_frame(readings)]), web_site.directory / "other.model")
    web_site.prepare_data(600, initial_rows=0)
    (web_site.directory / "readings.csv").unlink()
    web_site.readings["extra"] = np.sin(np.arange(600))
    web_site.append_csv(web_site.readings[:400])
    with web_site.run_in_thread():
        output = get_cli_output("propose", web_site.config, "column", web_site.directory / "other.model")
        assert f"does not predict {web_site.target}" in output
        assert ("cannot run in shadow" in output) == (tag_change == "another tag")
        get_cli_output("promote", web_site.config, "column")
        append_and_wait(web_site, 400, 500)
        assert web_site.api.get("trend")["models"][1]["model"] == successor.version
        get_cli_output("rollback", web_site.config, "column")
        append_and_wait(web_site, 500, 600)
    stored = web_site.read_results()
    assert stored.index.equals(web_site.readings.index) and (stored["status"] == "normal").mean() > 0.9
    assert list_row_versions(web_site).count(successor.version) == 100


def test_new_model_file_in_the_config_overrides_a_promotion_and_discard_deletes_the_candidate(
    web_site, get_cli_output, training_data
):
    first_model, second_model = (
        fit_model(training_data[0], training_data[1][:lab_count]) for lab_count in (50, 60)
    )
    web_site.prepare_data(300)
    web_site.run_until_idle()
    save(first_model, web_site.directory / "first.model")
    get_cli_output("propose", web_site.config, "column", web_site.directory / "first.model")
    get_cli_output("discard", web_site.config, "column")
    with web_site.open_reader() as reader:
        assert (
            reader.get_standby_model("column", "candidate") is reader.get_last_row("column/candidate") is None
        )
    get_cli_output("propose", web_site.config, "column", web_site.directory / "first.model")
    get_cli_output("promote", web_site.config, "column")
    save(second_model, web_site.model)
    web_site.run_until_idle()
    models = json.loads(get_cli_output("compare", web_site.config, "column", "--json"))
    assert (models["live"]["version"], models["previous"]["version"]) == (
        second_model.version,
        first_model.version,
    )


def test_held_and_pending_samples_convert_to_a_grid_with_other_columns_and_codes():
    max_hold = dict.fromkeys(["a", "b", "pump"], 60 * MINUTE)
    old_grid = Grid(MINUTE, 0, ["a", "b", "pump"], {"pump": ["off", "on"]}, max_hold=max_hold)
    new_grid = Grid(MINUTE, 0, ["pump", "b"], {"pump": ["on", "trip"]}, max_hold=max_hold)
    times = np.array([0, 0, 0, 3, 3]) * MINUTE
    samples = build_readings(["a", "b", "pump", "pump", "a"], times, [1.0, 2.0, "on", "off", 5.0])
    state = WatermarkState.create_initial(old_grid, 0)
    state.aligner.push_readings(samples, MINUTE)
    converted_rows = state.convert_to_grid(new_grid).aligner.push_readings(
        replace(samples, frames=[]), 4 * MINUTE
    )
    assert (
        converted_rows.values.tolist()
        == Aligner.from_grid(new_grid).push_readings(samples, 4 * MINUTE).values[2:].tolist()
    )
    assert pd.Series(converted_rows.values[:, 0]).tolist() == [0, -1, -1]


def test_one_mistyped_lab_result_does_not_change_the_comparison(web_site, get_cli_output):
    web_site.prepare_data(1500)
    with web_site.run_in_thread():
        get_cli_output("retrain", web_site.config, "column")
        before = web_site.api.get("models")["candidate"]["comparison"]
        web_site.api.post(
            "lab-results", target=web_site.target, time=web_site.readings.index[-7].isoformat(), value=950
        )
        after = web_site.api.get("models")["candidate"]
    assert after["comparison"]["targets"] == before["targets"]
    assert "far from both models: 1." in after["findings"][0]


def test_health_excludes_a_mistyped_result_and_uses_its_correction(web_site):
    web_site.prepare_data(600)
    with web_site.run_in_thread():
        web_site.wait_for_rows(600)
        sample = {"target": web_site.target, "time": web_site.labs.index[5].isoformat()}
        metrics = [web_site.api.get("health")["accuracy"][web_site.target]]
        for value in 950, web_site.labs[web_site.target].iloc[5]:
            web_site.api.post("lab-results", **sample, value=value)
            metrics.append(web_site.api.get("health")["accuracy"][web_site.target])
    before, mistyped, corrected = metrics
    assert (before["left_out"], mistyped["left_out"], mistyped["results"]) == (0, 1, before["results"] - 1)
    assert mistyped["rmse"] < 1.1 * before["rmse"] and corrected == before


@pytest.mark.parametrize("has_later_rows", [False, True])
def test_retraining_learns_the_latest_value_of_each_sample(web_site, has_later_rows):
    web_site.prepare_data(1500, initial_rows=1400)
    corrected, withdrawn = web_site.labs.index[[3, 4]]
    with web_site.run_in_thread():
        web_site.wait_for_rows(1400)
        web_site.api.post("lab-results", target=web_site.target, time=corrected.isoformat(), value=95.5)
        web_site.api.post("lab-results", target=web_site.target, time=withdrawn.isoformat(), value=None)
        if has_later_rows:
            append_and_wait(web_site, 1400, 1500)
    with web_site.open_reader() as reader:
        candidate, _, labs = retrain_model(reader, "column", RetrainingPeriod(30 * DAY))
    expected = web_site.labs[web_site.target][: pd.Timestamp(candidate.provenance.end, tz="UTC")].drop(
        withdrawn
    )
    expected[corrected] = 95.5
    assert [(lab.time, lab.value) for lab in labs] == [
        (time.value, value) for time, value in expected.items()
    ]
    assert {lab.available - lab.time for lab in labs} == {10 * MINUTE}


def accept_step(web_site, get_cli_output):
    """Store 1,200 of 2,400 rows, with a step at row 900, and accept it."""
    web_site.prepare_data(2400, slice(900, None), initial_rows=1200)
    web_site.run_until_idle()
    assert "Done" in get_cli_output("accept", web_site.config, "column")


def store_rows(web_site, start, stop):
    web_site.append_csv(web_site.readings[start:stop])
    web_site.run_until_idle()


def get_candidate(web_site, get_cli_output):
    return json.loads(get_cli_output("compare", web_site.config, "column", "--json"))["candidate"]


def test_retraining_starts_after_an_accept_and_so_does_the_next_model(web_site, get_cli_output):
    accept_step(web_site, get_cli_output)
    error_message = get_cli_output("retrain", web_site.config, "column")
    assert "needs 200 rows, and has 0" in error_message and "--from" in error_message
    for start, stop in (1200, 2200), (2200, 2400):
        store_rows(web_site, start, stop)
        assert "Earlier history was left out" in get_cli_output("retrain", web_site.config, "column")
        candidate = get_candidate(web_site, get_cli_output)
        assert pd.Timestamp(candidate["from"]) == web_site.readings.index[1200]
        assert all(loss["candidate"] < 3 * loss["live"] for loss in candidate["lost_sensitivity"])
        get_cli_output("promote", web_site.config, "column")


def test_retraining_finds_an_accept_in_a_snapshot_of_format_1(web_site, get_cli_output, monkeypatch):
    accept_step(web_site, get_cli_output)
    store_rows(web_site, 1200, 2400)
    with web_site.open_reader() as reader:
        time, snapshot = reader.get_snapshot("column")
        state = SNAPSHOT_CODEC.decode(snapshot)
        state.detection.accept_times = []  # the default, which format 1 decodes to
        # In format 1, an accept event has the timestamp of the last row.
        events = {
            key: replace(event, time=web_site.readings.index[1199].value)
            for key, event in reader.get_events("column").items()
        }
        monkeypatch.setattr(reader, "get_snapshot", lambda _: (time, SNAPSHOT_CODEC.encode(state)))
        monkeypatch.setattr(reader, "get_events", lambda _: events)
        assert (
            retrain_model(reader, "column", RetrainingPeriod(30 * DAY))[0].provenance.start
            == web_site.readings.index[1200].value
        )


def test_retraining_ignores_an_accept_that_was_undone(web_site, get_cli_output):
    accept_step(web_site, get_cli_output)
    get_cli_output("undo", web_site.config, "column")
    assert "Earlier history" not in get_cli_output("retrain", web_site.config, "column")
    assert pd.Timestamp(get_candidate(web_site, get_cli_output)["from"]) == web_site.readings.index[0]


def test_compare_reports_the_sensitivity_lost_by_training_across_a_step(web_site, get_cli_output):
    accept_step(web_site, get_cli_output)
    store_rows(web_site, 1200, 2400)
    output = get_cli_output(
        "retrain", web_site.config, "column", "--from", web_site.readings.index[0].isoformat()
    )
    assert "If --from precedes that change" in output
    assert (
        f"lost sensitivity: the smallest detectable bias has grown for {web_site.faulty_tag} (from" in output
    )
    loss = get_candidate(web_site, get_cli_output)["lost_sensitivity"][0]
    assert loss["tag"] == web_site.faulty_tag and loss["candidate"] > 5 * loss["live"]
