"""The operator page, in Chromium."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from support.browsers import ApiClient
from support.servers import find_free_port
from support.sites import DaemonFixture

BROWSER_TIMEZONE = "Asia/Kolkata"  # as in the `page` fixture


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def test_demo_alarm_shows_its_top_contributor_and_its_acknowledgement_survives_a_restart(page, tmp_path):
    command = [sys.executable, "-m", "softsense", "demo", tmp_path / "demo", "--no-stay"]
    subprocess.run([*command, "--port", str(find_free_port())], check=True, capture_output=True)
    site = DaemonFixture(tmp_path, None)
    site.config = tmp_path / "demo" / "plant.toml"
    site.directory = site.config.parent
    with site.run_in_thread():
        raised = site.list_events(kind="process", change="raised")[-1]
        page.goto(site.url)
        expect(page.locator(".state")).to_have_text("alarm")
        page.locator(".alarm-link").click()
        expect(page.locator(".top-contributor")).to_have_text(f"Top contributor: {raised.tag}")
        expect(page.locator(".explanation figure").first).to_contain_text(
            re.compile(f"{raised.tag}.*expected.*observed")
        )
        expect(page.locator(".trends .chart .main-svg").first).to_be_visible()
        alarm = page.locator(f".alarm[data-id={raised.id}]")
        expect(alarm).to_contain_text(
            f"{pd.Timestamp(raised.time, tz='UTC').tz_convert(BROWSER_TIMEZONE):%H:%M}"
        )

        page.locator(".alarm", has_text="TI-104 reads").get_by_role("link").click()
        expect(page.locator(".top-contributor")).to_have_text("Top contributor: TI-104")
        click_button(alarm, "Acknowledge")
        expect(alarm.locator(".alarm-state")).to_have_text("acknowledged")
        page.goto("about:blank")
    with site.run_in_thread():
        page.goto(f"{site.url}/#/monitors/column")
        expect(alarm.locator(".alarm-state")).to_have_text("acknowledged")
        alarm.get_by_role("link").click()
        expect(page.locator(".event").last).to_contain_text("acknowledged By local user")
        page.goto("about:blank")


def click_twice(page, button, second_click_count, wait_between):
    """Click one screen position twice. `wait_between` returns once the first click has changed the page."""
    button.hover()
    for click_count in 1, second_click_count:
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        wait_between()


@pytest.mark.parametrize("second_click_count", [2, 1], ids=["double-click", "two clicks"])
def test_clicking_acknowledge_twice_acknowledges_one_alarm(page, web_site, second_click_count):
    web_site.prepare_data(400, initial_rows=0)
    web_site.readings.iloc[300:, 0] = web_site.readings.iloc[330:, 4] = -9999
    web_site.append_csv(web_site.readings)
    page.clock.install()
    with web_site.run_in_thread():
        page.goto(f"{web_site.url}/#/monitors/column")
        expect(page.locator(".alarm-state")).to_have_text(["unacknowledged"] * 2)
        first_id = page.locator(".alarm").first.get_attribute("data-id")
        page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)

        def wait_for_reordering():
            expect(page.locator(".alarm").last).to_have_attribute("data-id", first_id)
            if second_click_count == 2:  # a slow double-click, which outlasts the lock on the list
                page.clock.run_for(800)

        button = page.get_by_role("button", name="Acknowledge").first
        click_twice(page, button, second_click_count, wait_for_reordering)
        page.clock.resume()
        click_button(page.locator(".alarm").first, "Comment")
        page.get_by_label("Comment").fill("unread")
        click_button(page, "Save")
        expect(page.locator("dialog")).to_be_hidden()
        assert [entry["what"].split()[0] for entry in web_site.api.get("audit")] == ["comment", "acknowledge"]
        page.goto("about:blank")


def test_the_second_click_of_a_double_click_does_not_confirm_a_dialog(page, web_site):
    web_site.prepare_data(400, slice(300, None))
    with web_site.run_in_thread():
        page.goto(f"{web_site.url}/#/monitors/column")
        click_button(page, "Shelve")
        page.locator("dialog").get_by_role("button", name="Shelve").hover()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        click_button(page, "Cancel")
        click_button(page, "Acknowledge")
        expect(page.locator(".alarm-state")).to_have_text("acknowledged")
        assert len(web_site.api.get("audit")) == 1
        page.goto("about:blank")


def test_names_and_comments_are_escaped_and_every_view_fits_a_phone(page, web_site):
    comment = "<img src=//x.example onerror=alert(1)> checked"
    web_site.prepare_data(400, slice(300, None))
    page.set_viewport_size({"width": 390, "height": 800})
    with web_site.run_in_thread():
        page.goto(f"{web_site.url}/#/monitors/column")
        click_button(page, "Comment")
        page.get_by_label("Comment").fill(comment)
        click_button(page, "Save")
        click_button(page, "Shelve")
        click_button(page.locator("dialog"), "Shelve")
        expect(page.locator(".alarm-state")).to_contain_text("shelved until")
        click_button(page, "Unshelve")
        page.locator(".alarm-link").click()
        assert page.evaluate(
            "[Charts.formatNumber(5.123e-8, 4e-10), Charts.formatNumber(95.1234, 0.04)]"
        ) == [
            "5.123e-8",
            "95.123",
        ]
        for view, text in [
            ("Live", comment),
            ("Lab results", web_site.target),
            ("Journal", comment),
            ("Health", web_site.tags[1]),
            ("Models", web_site.tags[3]),
            ("All monitors", web_site.faulty_tag),
        ]:
            if view != "Live":
                page.get_by_role("link", name=view, exact=True).click()
            expect(page.locator("main")).to_contain_text(text)
            assert page.locator("img, a[href*=example], svg a").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= 390, view
        page.goto("about:blank")


def test_a_click_on_a_peak_explains_that_row_and_a_drag_zooms_in(page, web_site):
    web_site.prepare_data(1400, initial_rows=0)
    web_site.readings.iloc[700:702, 2] += [2.5, 3]
    web_site.append_csv(web_site.readings)
    with web_site.run_in_thread():
        page.goto(f"{web_site.url}/#/monitors/column")
        chart = page.locator("[data-chart=anomaly-score]")
        expect(chart.locator(".point").first).to_be_visible()
        peak = min(
            (point.bounding_box() for point in chart.locator(".xy .point").all()), key=lambda box: box["y"]
        )
        x, y = peak["x"] + peak["width"] / 2, peak["y"] + peak["height"] / 2
        page.mouse.move(x, y)
        expect(chart.locator(".hovertext")).to_contain_text(web_site.faulty_tag)
        page.mouse.click(x, y)
        expect(page.locator(".explanation")).to_contain_text(
            f"{web_site.readings.index[701].tz_convert(BROWSER_TIMEZONE):%H:%M} · abnormal"
        )
        expect(page.locator(".top-contributor b")).to_have_text(web_site.faulty_tag)
        click_button(page, "LI-106")
        expect(page.locator(".explanation figure h3").first).to_have_text("LI-106")

        with page.expect_response(re.compile(r"trend\?from=")) as response_info:
            page.mouse.move(x - 40, y + 30)
            page.mouse.down()
            page.mouse.move(x + 40, y + 30, steps=4)
            page.mouse.up()
        trend = response_info.value.json()
        assert pd.Timestamp(trend["from"]) < web_site.readings.index[701] < pd.Timestamp(trend["to"])
        assert trend["rows"] < 200
        expect(page.locator(".spans")).to_contain_text("Not live")
        page.goto("about:blank")


def test_stale_data_and_a_lost_connection_show_banners_and_the_page_recovers(page, web_site):
    page.expected_messages += ["ERR_CONNECTION"]
    web_site.prepare_data(400, initial_rows=300, top={"web": {"listen": f"127.0.0.1:{find_free_port()}"}})
    state = page.locator(".state")
    with web_site.run_in_thread():
        page.goto(f"{web_site.url}/#/monitors/column")
        expect(state).to_have_text("? stale")
        expect(page.get_by_role("alert").filter(has_text="STALE")).to_contain_text("The newest reading is")
        expect(page.locator(".prediction s")).to_be_visible()
        web_site.append_csv(web_site.readings[300:])
        expect(state).to_have_text("normal")
    expect(page.locator("#connection-error")).to_contain_text("NO CONNECTION")
    expect(state).to_have_text("? no connection")
    with web_site.run_in_thread():
        expect(state).to_have_text("normal")
        expect(page.locator(".banner:visible")).to_have_count(0)
        page.goto("about:blank")


def test_a_monitor_without_a_model_shows_only_its_error(page, web_site):
    web_site.prepare_data(
        50,
        top={
            "monitors": [
                web_site.make_monitor_settings(),
                web_site.make_monitor_settings(name="broken", model="absent.model"),
            ]
        },
    )
    with web_site.run_in_thread():
        page.goto(f"{web_site.url}/#/monitors/broken/models")
        expect(page.locator(".banner:visible")).to_contain_text("Cannot read the model")
        expect(page.locator(".panel:visible")).to_have_count(0)
        page.goto(f"{web_site.url}/#/monitors/broken%2")
        expect(page.locator(".banner:visible")).to_have_text("There is no monitor of this name.")
        page.goto("about:blank")


def test_a_lab_result_is_entered_in_local_time_confirmed_if_outlying_and_withdrawn(page, web_site):
    web_site.prepare_data(400)
    sample_time = web_site.readings.index[395]
    with web_site.run_in_thread():
        predicted = f"{web_site.read_results().loc[sample_time, f'{web_site.target}_pred']:.2f}"
        page.goto(f"{web_site.url}/#/monitors/column/labs")
        page.get_by_label("Sample drawn at").fill(
            f"{sample_time.tz_convert(BROWSER_TIMEZONE):%Y-%m-%dT%H:%M}"
        )
        page.get_by_label("Result").fill("9.5")
        click_button(page, "Save")
        expect(page.locator("dialog")).to_contain_text("The prediction for that time was")
        click_button(page, "Cancel")
        page.get_by_label("Result").fill(predicted.replace(".", ","))
        click_button(page, "Save")
        row = page.get_by_role("row").filter(has_text="local user")
        click_button(row, "Withdraw")
        click_button(page.locator("dialog"), "Withdraw")
        expect(row).to_contain_text("withdrawn")
        page.goto("about:blank")
    with web_site.open_reader() as reader:
        assert [
            lab.value for lab in reader.get_lab_results("column").values() if lab.time == sample_time.value
        ] == [
            float(predicted),
            None,
        ]


def test_a_result_whose_timestamp_has_seconds_is_corrected_and_not_duplicated(page, web_site):
    web_site.prepare_data(400)
    sample_time = web_site.readings.index[395] + pd.Timedelta("17s")
    with web_site.run_in_thread():
        web_site.api.post(
            "lab-results", target=web_site.target, time=sample_time.isoformat(), value=95.19999694824219
        )
        page.goto(f"{web_site.url}/#/monitors/column/labs")
        page.get_by_label("Sample drawn at").fill(
            f"{sample_time.tz_convert(BROWSER_TIMEZONE):%Y-%m-%dT%H:%M}"
        )
        page.get_by_label("Result").fill("94.5")
        click_button(page, "Save")
        expect(page.locator("dialog")).to_contain_text("This replaces the result 95.2.")
        click_button(page.locator("dialog"), "Save")
        expect(page.get_by_role("row").filter(has_text="local user")).to_contain_text("94.5")
        assert [lab["value"] for lab in web_site.api.get("lab-results") if lab["who"]] == [94.5]
        page.goto("about:blank")


def test_a_model_is_retrained_compared_promoted_and_rolled_back_from_the_page(page, web_site, model):
    web_site.prepare_data(1500)
    live_version, dialog = page.locator(".version").first, page.locator("dialog")
    with web_site.run_in_thread():
        page.goto(f"{web_site.url}/#/monitors/column/models")
        click_button(page, "Retrain")
        click_button(dialog, "Retrain")
        expect(page.get_by_role("row").filter(has_text="Alarms raised")).to_be_visible()
        candidate = page.locator(".version").last.inner_text()
        expect(live_version).to_have_text(model.version)
        for button, version in ("Promote", candidate), ("Roll back", model.version):
            click_button(page, button)
            click_button(dialog, button)
            expect(live_version).to_have_text(version)
        page.goto("about:blank")


def test_cleared_alarms_are_acknowledged_together_and_an_active_one_is_not(page, web_site):
    web_site.prepare_data(1500, initial_rows=0)
    for tag_index, start in enumerate([100, 400, 700, 1000, 1480]):
        web_site.readings.iloc[start : start + 20, tag_index] += 6
    web_site.append_csv(web_site.readings)
    with web_site.run_in_thread():
        page.goto(f"{web_site.url}/#/monitors/column")
        page.get_by_role("button", name="that have cleared").click()
        expect(page.locator(".alarm-state")).to_have_text(["unacknowledged"])
        page.goto("about:blank")


def test_a_viewer_sees_a_class_target_with_no_buttons_and_it_survives_a_retrain(
    page, web_site, get_cli_output, monkeypatch
):
    monkeypatch.setenv("SECRET", "a long secret")
    users = [{"name": "viewer", "password": {"env": "SECRET"}}]
    web_site.prepare_data(3000, initial_rows=0, top={"web": {"listen": "127.0.0.1:0", "users": users}})
    rows = web_site.readings.assign(pump=np.where(np.arange(3000) % 200 < 100, "A", "B"), feed=10.0)
    rows.iloc[2800:2850, -1] = 0
    labs = web_site.labs.assign(colour=np.where(web_site.labs[web_site.target] > 95, "pale", "<u>dark</u>"))
    readings_file, lab_file = web_site.directory / "readings.csv", web_site.directory / "labs.csv"
    labs.drop(columns=web_site.target).to_csv(lab_file)
    rows.to_csv(readings_file)
    get_cli_output("train", readings_file, "--labs", lab_file, "--running", "feed > 5", "-o", web_site.model)
    with web_site.run_in_thread():
        assert re.search(
            r"colour: the candidate is .*% wrong", get_cli_output("retrain", web_site.config, "column")
        )
        assert (
            ApiClient(web_site.url, user="viewer:a long secret").get("health")["accuracy"]["colour"]["wrong"]
            < 0.3
        )
        classes = ApiClient(web_site.url, user="viewer:a long secret").get("trend", span="7d")["classes"][
            "colour"
        ]
        assert len(classes["pale"]["labs"]["time"]) == (labs["colour"] == "pale").sum()
        page.set_extra_http_headers({"Authorization": "Bearer a long secret"})
        page.goto(f"{web_site.url}/#/monitors/column")
        expect(page.locator("[data-chart='target colour']")).to_contain_text("<u>dark</u>")
        expect(page.locator("[data-chart=anomaly-score]")).to_contain_text("not running")
        for view, text in ("Health", "wrong class"), ("Models", "wrong class"), ("Lab results", "pale"):
            page.get_by_role("link", name=view, exact=True).click()
            expect(page.locator("main")).to_contain_text(text)
            expect(page.get_by_role("button", name=re.compile("Accept|Promote|Save|Withdraw"))).to_have_count(
                0
            )
        expect(page.locator(".labs form")).to_contain_text("Give one of")
        page.goto("about:blank")
