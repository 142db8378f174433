"""The commissioning and backtest reports, in Chromium."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from support.plants import create_lab_table, simulate_plant, train_model

from softsense import Monitor
from softsense.monitor.grid.aligner import align_readings
from softsense.records import Rows
from softsense.reports import backtest
from softsense.reports.commissioning import write_commissioning_report
from softsense.tables.frames import convert_labs_frame, convert_readings_frame


def read_chart_data(path):
    return json.loads(re.search(r'id="charts">(.*?)</script>', path.read_text("utf-8"))[1])


def open_report(page, path):
    """Wait until every visible chart is drawn, check that no name became markup, and return the text."""
    page.goto(path.as_uri())
    expect(page.locator(".chart:visible:not(:has(svg))")).to_have_count(0)
    assert page.locator("main img, main a").count() == 0
    return page.locator("main").inner_text()


def test_commissioning_report_starts_with_the_recommendation_and_draws_every_chart(
    page, web_site, model, training_data
):
    write_commissioning_report(path := web_site.directory / "report.html", model, *training_data)
    text = open_report(page, path)
    expect(page.locator("h2").first).to_have_text(
        f"✓ The soft sensor for {web_site.target} is fit to deploy."
    )
    chart_kinds = page.locator(".chart").evaluate_all("nodes => nodes.map(node => node.dataset.chart)")
    assert set(chart_kinds) >= {"walk-forward", "parity", "errors", "q2", "vip", "bars", "scores"}
    assert set(chart_kinds) >= {"anomaly-score", "t2", "spe"}
    for expected_text in (
        "Data used and removed",
        "Sensor loss",
        "Tag delays",
        "Smallest detectable faults",
        "False alarms",
        *web_site.tags,
    ):
        assert expected_text in text
    assert web_site.tags[1] in page.locator("[data-chart=vip] .ytick").all_text_contents()

    charts = read_chart_data(path)
    scores = charts["modes"][0]["scores"]
    is_outside_ellipse = np.hypot(*(np.array([scores["t1"], scores["t2"]]).T / scores["semi_axes"]).T) > 1
    assert is_outside_ellipse.mean() < 0.03
    vip = charts["soft_sensors"][0]["vip"]
    assert np.mean(np.square(vip["value"])) == pytest.approx(1)
    assert min(vip["margin"]) > 0
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")


def test_an_unpredictable_target_a_class_two_modes_and_a_shutdown_are_all_reported(
    page, tmp_path, get_cli_output
):
    readings, quality = simulate_plant(3000, 2, 5)
    readings = readings.assign(grade=np.where(np.arange(3000) < 1500, "A", "<i>B</i>"), feed=10.0)
    readings.iloc[1500:, :5] += 5
    readings.iloc[700:800, -1] = 0
    labs = create_lab_table(quality).assign(noise=np.random.default_rng(0).normal(size=150))
    labs = labs.assign(colour=np.where(labs.pop("purity") > 95, "pale", "<u>dark</u>"))
    readings_file, lab_file, model_file, path = (
        tmp_path / name for name in ("d.csv", "l.csv", "m", "r.html")
    )
    readings.to_csv(readings_file)
    labs.to_csv(lab_file)
    options = "--mode", "grade", "--running", "feed > 5", "--report", path
    get_cli_output("train", readings_file, "--labs", lab_file, "-o", model_file, *options)
    text = open_report(page, path)
    assert "✗ Do not rely on the soft sensor for noise." in text
    assert re.search("Normal operation in .*<i>B</i>", text)
    assert "Predicted <u>dark</u>" in text
    assert read_chart_data(path)["trend"]["off"][0][0] == "2025-01-01T11:40:00Z"

    get_cli_output(
        "replay", model_file, readings_file, "--labs", lab_file, "-o", tmp_path / "r.csv", "--report", path
    )
    text = open_report(page, path)
    assert "overlaps the training data" in text
    assert int(re.search(r"The class of colour was wrong for (\d+)%", text)[1]) < 30


def test_data_without_timestamps_is_counted_in_samples(page, tmp_path, get_cli_output):
    readings = simulate_plant(1400, 3, 2)[0]
    readings.iloc[1200:, 0] += 8
    history_file, live_file, model_file, path = (
        tmp_path / name for name in ("a.csv", "b.csv", "m", "r.html")
    )
    readings[:1000].to_csv(history_file, index=False)
    readings[1000:].to_csv(live_file, index=False)
    get_cli_output("train", history_file, "-o", model_file, "--report", path)
    assert "UTC" not in open_report(page, path).partition("Data used")[2]
    get_cli_output("replay", model_file, live_file, "-o", tmp_path / "r.csv", "--report", path)
    assert re.search(r"sample 20\d still active", open_report(page, path))


def run_backtest(model, readings, path, block_size):
    """Replay in blocks of `block_size` rows, write the report, and return its sensor alarms."""
    report, monitor, run = backtest.BacktestReport(model), Monitor(model), convert_readings_frame(readings)
    rows = align_readings(model.grid, run)
    for start in range(0, len(rows.time), block_size):
        report.add_results(
            monitor.step(Rows(rows.time[start : start + block_size], rows.values[start : start + block_size]))
        )
    report.write_html(path, run)
    return [alarm for alarm in read_chart_data(path)["alarms"] if alarm["kind"] == "sensor"]


def test_backtest_explanation_does_not_depend_on_the_block_size(page, web_site, model):
    readings = web_site.simulate_rows(1500, 600)[0].copy()
    readings.iloc[300:340, 2] += 6
    path = web_site.directory / "backtest.html"
    (split,), (whole,) = (run_backtest(model, readings, path, block_size) for block_size in (7, 600))
    explanation, series = whole["explanation"], whole["explanation"]["suspects"][0]
    assert explanation["window"] == split["explanation"]["window"]
    assert series["expected"] == pytest.approx(split["explanation"]["suspects"][0]["expected"])
    assert (
        series["observed"]
        == readings.loc[pd.to_datetime(explanation["window"]), web_site.faulty_tag].tolist()
    )
    assert explanation["contributions"][0]["observed"] - explanation["contributions"][0][
        "expected"
    ] == pytest.approx(6, abs=1.5)
    open_report(page, path)
    expect(page.locator(".alarm td").first).to_have_text(web_site.faulty_tag)


def test_alarm_flood_is_counted_in_full_but_listed_and_plotted_up_to_the_limits(web_site, model, monkeypatch):
    monkeypatch.setattr(backtest, "MAX_LISTED_ALARMS", 12)
    monkeypatch.setattr(backtest, "MAX_PLOTTED_ALARMS", 3)
    readings = web_site.simulate_rows(1500, 6000)[0].copy()
    readings.iloc[np.arange(6000) % 300 < 10, 2] += 6
    alarms = run_backtest(model, readings, path := web_site.directory / "backtest.html", 1000)
    text = path.read_text("utf-8")
    assert text.count('class="alarm"') == 12
    assert 0 < sum("explanation" in alarm for alarm in alarms) <= 3
    assert int(re.search(r"(\d+) sensor", text.partition('id="summary"')[2])[1]) >= 18


def test_backtest_counts_a_mistyped_lab_result_and_explains_a_change_in_a_constant_tag(page, tmp_path):
    readings, quality = simulate_plant(2100, seed=1, tag_count=6)
    readings["RELIEF"] = np.where(np.arange(2100) < 1900, 0.0, 800.0)
    model = train_model(readings[:1500], labs=create_lab_table(quality[:1500]))
    lab_frame = create_lab_table(quality[1500:])
    lab_frame.iloc[5, 0] *= 10
    live, labs = convert_readings_frame(readings[1500:]), convert_labs_frame(lab_frame)
    report = backtest.BacktestReport(model)
    for results in Monitor(model).replay(live, labs):
        report.add_results(results)
    report.write_html(path := tmp_path / "backtest.html", live, labs)
    text = open_report(page, path)
    assert "left out as isolated outliers: 1." in text and "RELIEF reads 800" in text
    assert float(re.search(r"typically off by (\d+\.\d+)", text)[1]) < 0.3
