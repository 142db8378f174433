"""The routes of the JSON API, on a running daemon."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.browsers import ApiClient
from support.servers import find_free_port, wait_until

from softsense import Monitor
from softsense.monitor.grid.aligner import align_readings
from softsense.tables.frames import convert_readings_frame
from softsense.web.app import create_app

FAULT_ROWS = slice(300, None)


def test_explanation_equals_the_results_of_the_engine_at_that_row(web_site, model):
    web_site.prepare_data(1500, slice(1400, None))
    rows = align_readings(model.grid, convert_readings_frame(web_site.readings))
    results = Monitor(model).step(rows)
    assert not np.allclose(
        results.expected[1200], Monitor(model, adapt=False).step(rows).expected[1200], 0, 1e-4
    )
    with web_site.run_in_thread():
        normal_explanation = web_site.api.get(
            "explanation", time=web_site.readings.index[1200].isoformat(), tag="TI-101"
        )
        (alarm,) = (alarm for alarm in web_site.api.get()["alarms"] if alarm["active"])
        alarm_explanation = web_site.api.get(f"alarms/{alarm['id']}")["explanation"]
    assert (normal_explanation["model"], normal_explanation["results"]["health"]) == (
        model.version,
        pytest.approx(results.columns["health"][1200]),
    )
    assert normal_explanation["suspects"][0]["expected"] == pytest.approx(
        results.expected[1080:1261, 0], abs=1e-6
    )
    deviations = {entry["tag"]: entry["deviation"] for entry in normal_explanation["contributions"]}
    assert deviations == pytest.approx(
        dict(zip(web_site.tags, results.deviations[1200], strict=True)), abs=0.01
    )
    assert alarm_explanation["blamed"] == alarm_explanation["contributions"][0]["tag"] == web_site.faulty_tag


def test_downsampled_trend_keeps_the_peak_and_health_has_the_true_rmse(web_site):
    web_site.prepare_data(3000, slice(1000, 1002), specs={web_site.target: [90, 99]})
    with web_site.run_in_thread():
        trend, health = web_site.api.get("trend", span="1w"), web_site.api.get("health")
    stored, series = web_site.read_results(), trend["targets"][web_site.target]
    peak_index = np.argmax(trend["health"]["value"])
    assert trend["thinned"] and trend["rows"] == 3000
    assert (
        pd.Timestamp(trend["health"]["time"][peak_index])
        == stored["health"].idxmax()
        == web_site.readings.index[1001]
    )
    assert (series["spec"], series["labs"]["value"]) == ([90, 99], web_site.labs[web_site.target].tolist())
    errors = (stored[f"{web_site.target}_pred"] - web_site.labs[web_site.target]).dropna()
    assert health["accuracy"][web_site.target]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert (
        sum(health["alarms"]["counts"])
        == health["alarms"]["raised"]
        == len(web_site.list_events(change="raised"))
    )


def test_health_reports_a_drifting_tag_and_a_blocked_outbox(web_site):
    unreachable_output = {"type": "webhook", "url": f"http://127.0.0.1:{find_free_port()}"}
    web_site.prepare_data(6000, initial_rows=0, outputs=[unreachable_output])
    web_site.readings["PI-105"] += np.linspace(0, 1, 6000)
    web_site.readings.iloc[-50:, 2] += 6
    web_site.append_csv(web_site.readings)
    with web_site.run_in_thread():
        wait_until(lambda: web_site.api.get("health")["outputs"][0]["fault"])
        health, (warning,) = web_site.api.get("health"), web_site.api.get()["warnings"]
    assert health["outputs"][0]["fault"] in warning
    assert health["drift"]["tags"][0] == "PI-105"
    assert health["outputs"][0]["events_waiting"] > 0


def test_overview_is_sorted_by_urgency_and_stale_or_absent_data_is_never_normal(web_site):
    web_site.prepare_data(400)
    upset = web_site.readings + np.outer(np.arange(400) > 350, [9, -9, 9, 0, -9, 0])
    for name, frame in {
        "upset": upset,
        "old": web_site.readings[:200],
        "empty": web_site.readings[:0],
    }.items():
        web_site.append_csv(frame, f"{name}.csv")
    other_monitors = [
        web_site.make_monitor_settings(name=name, readings={"path": f"{name}.csv"})
        for name in ("empty", "old", "upset")
    ]
    broken = web_site.make_monitor_settings(name="broken", model="absent.model")
    web_site.prepare_data(
        400,
        initial_rows=0,
        top={
            "monitors": [
                web_site.make_monitor_settings(labs={"type": "file", "path": "labs.csv"}),
                *other_monitors,
                broken,
            ]
        },
    )
    with web_site.run_in_thread():
        states = {
            monitor["name"]: monitor["state"] for monitor in web_site.api.get("/api/monitors")["monitors"]
        }
        assert ApiClient(web_site.url, "broken").send_request("trend")[0] == 409
        empty = ApiClient(web_site.url, "empty")
        assert empty.get("trend")["rows"] == empty.get("health")["alarms"]["raised"] == 0
        assert empty.send_request("explanation")[0] == 404
    assert [*states][::4] == ["upset", "column"]
    assert states.items() >= {"broken": "failed", "old": "stale", "empty": "waiting"}.items()


def test_view_and_act_are_separate_permissions_and_each_action_records_its_user(web_site, monkeypatch):
    permissions = {"viewer": ["view"], "operator": ["view", "act"], "gateway": ["push"]}
    for name in permissions:
        monkeypatch.setenv(name.upper(), f"{name}-secret")
    users = [
        {"name": name, "password": {"env": name.upper()}, "rights": granted}
        for name, granted in permissions.items()
    ]
    web_site.prepare_data(400, FAULT_ROWS, top={"web": {"listen": "127.0.0.1:0", "users": users}})
    with web_site.run_in_thread() as daemon:
        viewer, operator, gateway = (
            ApiClient(web_site.url, user=f"{name}:{name}-secret") for name in permissions
        )
        api_manual = (Path(__file__).parents[2] / "docs" / "api.md").read_text("utf-8")
        for pattern, methods in create_app(daemon, daemon.plant.web).openapi()["paths"].items():
            if pattern == "/healthz" or "{role}" in pattern:
                continue
            path, body = re.sub(r"\{\w+\}", "column", pattern), {} if "post" in methods else None
            assert [api.send_request(path, body)[0] for api in (web_site.api, gateway)] == [401, 403], path
            assert body is None or viewer.send_request(path, body)[0] == 403, path
            assert pattern.removeprefix("/api/monitors/{name}") in api_manual or "/api" not in pattern
        assert viewer.get("/api/monitors")["user"] == {"name": "viewer", "may_act": False}
        alarm = viewer.get()["alarms"][0]["id"]
        operator.post("actions", verb="shelve", alarm=alarm, duration="2h", comment="work order\n17")
        assert viewer.get()["alarms"][-1]["state"] == "shelved"
        (entry,) = viewer.get("audit")
    assert (entry["who"], entry["what"]) == ("operator", f"shelve {alarm} for 2 h 'work order 17'")
    assert abs(pd.Timestamp(entry["time"]) - pd.Timestamp.now("UTC")) < pd.Timedelta("2min")


def test_cross_site_page_cannot_act_read_or_frame(web_site):
    web_site.prepare_data(400, FAULT_ROWS)
    with web_site.run_in_thread():
        action = {"verb": "acknowledge", "alarm": web_site.api.get()["alarms"][0]["id"]}
        for headers, status in [
            ({"Origin": "http://elsewhere.example"}, 403),
            ({"Host": "elsewhere.example"}, 421),
        ]:
            client = ApiClient(web_site.url, **headers)
            for request in ["actions", action], ["trend"], ["/"]:
                assert client.send_request(*request)[0] == status
        assert "frame-ancestors 'none'" in web_site.api.get("/").headers["Content-Security-Policy"]
        assert web_site.api.get("audit") == []


def test_origin_on_another_port_is_rejected_but_same_origin_behind_a_proxy_is_accepted(web_site, monkeypatch):
    monkeypatch.setenv("SECRET", "secret")
    users = [{"name": "panel", "password": {"env": "SECRET"}, "rights": ["view", "act"]}]
    web_site.prepare_data(
        400, FAULT_ROWS, top={"web": {"listen": "127.0.0.1:0", "users": users, "hosts": ["plant.example"]}}
    )
    with web_site.run_in_thread():
        alarm = ApiClient(web_site.url, user="panel:secret").get()["alarms"][0]["id"]
        for headers, status in [
            ({"Host": "plant.example:8050", "Origin": "http://plant.example:3000"}, 403),
            ({"Host": "plant.example:8050", "Origin": "http://plant.example:8050"}, 200),
            ({"Origin": "https://plant.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ]:
            api = ApiClient(web_site.url, user="panel:secret", **headers)
            assert (
                api.send_request("actions", {"verb": "comment", "alarm": alarm, "comment": "x"})[0] == status
            )


def test_a_quality_alarm_is_explained_by_the_strongest_inputs(web_site, model):
    web_site.prepare_data(400, specs={web_site.target: [200, 300]})
    with web_site.run_in_thread():
        (alarm,) = (alarm for alarm in web_site.api.get()["alarms"] if alarm["kind"] == "quality")
        explanation = web_site.api.get(f"alarms/{alarm['id']}")["explanation"]
    assert (explanation["target"], explanation["blamed"]) == (web_site.target, None)
    assert [series["tag"] for series in explanation["suspects"]] == [
        importance.tag for importance in model.regression_models[0].validation_report.influences[:3]
    ]


def test_a_short_history_has_no_daily_rate_and_any_lab_result_is_found_by_its_time(web_site):
    web_site.prepare_data(400, FAULT_ROWS)
    with web_site.run_in_thread():
        assert web_site.api.get("health")["alarms"].items() >= {"raised": 1, "per_day": None}.items()
        oldest = web_site.api.get("lab-results")[-1]
        assert web_site.api.get("lab-results", time=oldest["time"], limit=1) == [oldest]


def test_invalid_request_gets_a_one_line_error_and_changes_nothing(web_site):
    web_site.prepare_data(400, FAULT_ROWS)
    with web_site.run_in_thread():
        api, alarm = web_site.api, web_site.api.get()["alarms"][0]["id"]
        lab = {"target": web_site.target, "time": web_site.readings.index[5].isoformat()}
        initial_labs = api.get("lab-results")
        for path, body, expected_status, expected_text in [
            ("actions", b"verb=acknowledge", 400, "JSON"),
            ("actions", b"[" * 100_000, 400, "JSON"),
            ("actions", {"verb": "delete"}, 400, "`verb`"),
            ("actions", {"verb": "comment", "alarm": alarm, "comment": "x" * 1001}, 400, "1000"),
            ("actions", {"verb": "comment", "alarm": alarm, "comment": " "}, 400, "empty"),
            ("actions", {"verb": "acknowledge", "alarm": alarm, "who": "boss"}, 400, "`who`"),
            ("actions", {"verb": "shelve", "alarm": alarm}, 409, "such as 8h"),
            ("actions", {"verb": "acknowledge", "alarm": "a0"}, 409, "alarm has the id"),
            ("lab-results", lab, 400, "`value`"),
            ("lab-results", lab | {"value": True}, 400, "`value`"),
            ("lab-results", lab | {"value": float("nan")}, 400, "`value`"),
            *(
                ("lab-results", lab | {"value": text}, 400, "not a number")
                for text in ("", " ", "1,250", "nan", "<nan", "inf", 1e300)
            ),
            ("lab-results", lab | {"value": 95, "time": "yesterday"}, 400, "`time`"),
            ("lab-results", lab | {"value": 95, "time": "9999-01-01"}, 400, "`time`"),
            ("lab-results", lab | {"value": 95, "time": "2100-01-01"}, 409, "future"),
            ("lab-results", lab | {"value": 95, "target": "other"}, 409, "no target"),
            ("model-changes", {"verb": "promote"}, 409, "no candidate"),
            ("candidate", b"not a model", 400, "not a softsense model"),
            ("trend?span=long", None, 400, "length of time"),
            ("trend?from=2030-01-01&to=2020-01-01", None, 400, "Swap"),
            ("explanation?time=2020-01-01", None, 404, "No row"),
            ("events?limit=0", None, 400, "`limit`"),
            ("models/none", None, 404, "no model"),
            ("/api/monitors/other", None, 404, "no monitor"),
            ("/static/site.py", None, 404, "Not Found"),
        ]:
            actual_status, response = api.send_request(path, body)
            assert (actual_status, expected_text in response["detail"]) == (expected_status, True), (
                path,
                body,
                response,
            )
        assert api.send_request("actions", b" " * 5_000_000)[0] == 413
        assert api.get()["alarms"][0]["state"] == "unacknowledged"
        assert api.get("lab-results") == initial_labs
        assert api.get("health", **{"from": "1700-01-01", "to": "2260-01-01"})["alarms"]["raised"]


def test_a_time_in_a_query_needs_no_escapes(web_site):
    web_site.prepare_data(10)
    with web_site.run_in_thread():
        for text in "2025-01-31T07:00+01:00", "2025-01-31%2006:00":
            assert web_site.api.send_request(f"trend?to={text}")[1]["to"] == "2025-01-31T06:00:00Z"


def test_a_lab_result_time_without_a_zone_is_utc(web_site):
    web_site.prepare_data(400)
    sample_time = web_site.readings.index[395]
    with web_site.run_in_thread():
        web_site.api.post(
            "lab-results", target=web_site.target, time=f"{sample_time:%Y-%m-%dT%H:%M}", value=95
        )
        (result,) = (result for result in web_site.api.get("lab-results") if result["who"])
    assert result["time"] == f"{sample_time:%Y-%m-%dT%H:%M:%SZ}"
