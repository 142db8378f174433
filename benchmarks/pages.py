"""Times the reports, the operator page and the HTTP routes.

`year` has a year of minutes: 20 tags, a lab result every 4 h, 120 faults. `routes` has narrow and wide
models, and a fleet. `widest` is only run if named, since its model of 2,000 tags is slow to train.
Needs the test extra, and the browser that .ci/install installs: python benchmarks/pages.py [PART]...
"""

import json
import statistics
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.browsers import ApiClient, launch_chromium
from support.harnesses import to_documents
from support.plants import create_lab_table, simulate_plant, train_model
from support.sites import DaemonFixture

from softsense import Monitor
from softsense.monitor.persistence import save
from softsense.monitor.training.trainer import fit_model
from softsense.reports.backtest import BacktestReport
from softsense.reports.commissioning import write_commissioning_report
from softsense.tables.frames import convert_labs_frame, convert_readings_frame

YEAR_ROW_COUNT, TAG_COUNT, FAULT_COUNT = 525_600, 20, 120
TRAINING_ROW_COUNT, LIVE_ROW_COUNT = 1500, 1460
MAX_PUSH_CELL_COUNT = 150_000  # a payload is then at most 3 MB
CHARTS_DRAWN_JS = "() => document.querySelectorAll('%s .js-plotly-plot').length >= %d"
VIEWS = {  # name: (URL fragment, condition that holds once the view is shown)
    "Overview": ("#/", "() => document.querySelector('.row .state')"),
    "Live, one day": ("#/monitors/column/live", CHARTS_DRAWN_JS % (".trends", 4)),
    "Lab results": ("#/monitors/column/labs", "() => document.querySelector('.labs td')"),
    "Journal": ("#/monitors/column/journal", "() => document.querySelector('.journal td')"),
    "Health, 30 days": ("#/monitors/column/health", CHARTS_DRAWN_JS % ("main", 3)),
    "Models": ("#/monitors/column/models", "() => document.querySelector('.version')"),
}
# Seconds from an action until a condition holds and the next frame is due, measured inside the browser.
TIMER_JS = """async () => {
  const start = performance.now(), isDone = %s, nextFrame = () => new Promise(requestAnimationFrame);
  %s;
  do await nextFrame(); while (!isDone());
  await nextFrame();
  return (performance.now() - start) / 1000;
}"""
CLICK_YEAR_JS = (
    "[...document.querySelectorAll('button')].find((button) => button.textContent === '1 y').click()"
)
YEAR_DRAWN_JS = "() => Date.now() - new Date(document.querySelector('%s').layout?.xaxis.range[0]) > 3e10"


def print_row(label, value):
    print(f"| {label} | {value} |", flush=True)


def create_recent_index(row_count):
    return pd.date_range(end=pd.Timestamp.now("UTC").floor("min"), periods=row_count, freq="min", name="time")


def format_file_result(path, start):
    return f"{path.stat().st_size / 1e6:.1f} MB, written in {time.perf_counter() - start:.1f} s"


def time_reports(directory, readings, faulty_readings, labs):
    lab_results, run = convert_labs_frame(labs), convert_readings_frame(readings)
    model, start = fit_model([run], lab_results), time.perf_counter()
    write_commissioning_report(directory / "report.html", model, [run], lab_results)
    print_row("Commissioning report", format_file_result(directory / "report.html", start))
    backtest, run, alarm_count = BacktestReport(model), convert_readings_frame(faulty_readings), 0
    for block in Monitor(model).replay(run, lab_results):
        backtest.add_results(block)
        alarm_count += sum(event.change == "raised" for event in block.events)
    start = time.perf_counter()
    backtest.write_html(directory / "backtest.html", run, lab_results)
    print_row(f"Backtest, with {alarm_count} alarms", format_file_result(directory / "backtest.html", start))
    return model


def time_views(page, url, alarm_id):
    def time_action(label, initial_view, action, condition):
        durations = []
        for _ in range(3):
            page.evaluate("location.hash = '#/monitors/none'")
            page.get_by_text("There is no monitor of this name").wait_for()
            if initial_view:
                page.evaluate(
                    TIMER_JS % (VIEWS[initial_view][1], f"location.hash = '{VIEWS[initial_view][0]}'")
                )
            durations.append(page.evaluate(TIMER_JS % (condition, action)))
        print_row(label, f"{statistics.median(durations):.2f} s")

    start = time.perf_counter()
    page.goto(f"{url}/{VIEWS['Live, one day'][0]}")
    page.wait_for_function(VIEWS["Live, one day"][1])
    print_row("First visit, to the live view, with an empty cache", f"{time.perf_counter() - start:.2f} s")
    for name, (fragment, condition) in VIEWS.items():
        time_action(name, None, f"location.hash = '{fragment}'", condition)
    time_action("Live, the whole year", "Live, one day", CLICK_YEAR_JS, YEAR_DRAWN_JS % "[data-chart=spe]")
    time_action(
        "Health, the whole year",
        "Health, 30 days",
        CLICK_YEAR_JS,
        YEAR_DRAWN_JS % ".panel:nth-of-type(3) .chart",
    )
    is_explained = "() => document.querySelector('.explanation .event')"
    time_action("An alarm's cause", "Live, one day", f"location.hash += '?alarm={alarm_id}'", is_explained)


def run_year_benchmark(directory):
    readings, quality = simulate_plant(YEAR_ROW_COUNT, 5, TAG_COUNT)
    index = create_recent_index(YEAR_ROW_COUNT)
    readings, labs = readings.set_axis(index), create_lab_table(quality.set_axis(index), 240, "1h")
    faulty_readings = readings.copy()
    for fault_index, start in enumerate(np.linspace(2000, YEAR_ROW_COUNT - 2000, FAULT_COUNT).astype(int)):
        faulty_readings.iloc[start : start + 60, fault_index % TAG_COUNT] += 4
    print("| What | Figure |\n|---|---|")
    save(time_reports(directory, readings, faulty_readings, labs), directory / "column.model")

    site = DaemonFixture(directory, directory / "column.model")
    site.append_csv(faulty_readings)
    site.append_csv(labs, "labs.csv")
    site.write_config(
        top={"web": {"listen": "127.0.0.1:0"}},
        readings={"poll": "5s"},
        labs={"type": "file", "path": "labs.csv"},
    )
    site.run_until_idle()
    with site.run_in_thread(), launch_chromium() as browser:
        trend, stored = ApiClient(site.url).get("trend", span="366d"), site.read_results()
        has_peaks = all(
            max(filter(None, trend[name]["value"])) == stored[name].max() for name in ("health", "t2", "spe")
        )
        print_row(
            "Points in a year's line",
            f"{len(trend['spe']['time']):,} of {trend['rows']:,}, "
            f"{'with' if has_peaks else 'without'} its peaks",
        )
        time_views(
            browser.new_page(viewport={"width": 1600, "height": 1000}), site.url, trend["alarms"][0]["id"]
        )


def time_routes(directory, model, readings, monitor_count=1):
    """Return each route's median latency in ms, over one connection. The last rows have a faulty sensor."""
    save(model, directory / "column.model")
    site = DaemonFixture(directory, directory / "column.model")
    readings = readings.set_axis(create_recent_index(len(readings)))
    readings.iloc[-60:, 0] += 6
    names = ["column", *(f"unit {index}" for index in range(1, monitor_count))]
    fleet = [site.make_monitor_settings(name=name, readings={"type": "push", "poll": "1h"}) for name in names]
    site.write_config(top={"web": {"listen": "127.0.0.1:0"}, "monitors": fleet})
    rows = to_documents(readings)
    payload_size = min(MAX_PUSH_CELL_COUNT // readings.shape[1], (len(readings) - 20) // 3)

    def time_request(path, bodies=(None,) * 5):
        durations = []
        for body in bodies:
            body, start = body and json.dumps(body).encode(), time.perf_counter()
            connection.request("POST" if body else "GET", path.replace(" ", "%20"), body)
            response = connection.getresponse()
            assert response.status == 200, response.read()
            response.read()
            durations.append(time.perf_counter() - start)
        return f"{1000 * statistics.median(durations):.1f}"

    with site.run_in_thread():
        connection, monitor_path = HTTPConnection(site.url.removeprefix("http://")), "/api/monitors/column"
        for name in names[1:]:
            time_request(f"/api/monitors/{name}/readings", [rows[-3:]])
        payloads = [
            rows[:-20][start : start + payload_size] for start in range(0, len(rows) - 20, payload_size)
        ]
        timings = {
            "Push a batch": f"{time_request(f'{monitor_path}/readings', payloads)} ({payload_size:,} rows)",
            "Push one row": time_request(f"{monitor_path}/readings", rows[-20:]),
        }
        alarm_id = ApiClient(site.url).get()["alarms"][0]["id"]
        paths = {
            "Overview": "/api/monitors",
            "One monitor": monitor_path,
            "Trend of a day": f"{monitor_path}/trend",
            "An alarm's cause": f"{monitor_path}/alarms/{alarm_id}",
            "Journal": f"{monitor_path}/events",
            "Health": f"{monitor_path}/health",
            "Models": f"{monitor_path}/models",
            "`/metrics`": "/metrics",
        }
        return timings | {name: time_request(path) for name, path in paths.items()}


def print_route_table(columns):
    print(f"\n| Route, ms | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in next(iter(columns.values())):
        print_row(name, " | ".join(timings[name] for timings in columns.values()))


def run_routes_benchmark(directory):
    columns = {}
    for tag_count, monitor_count in (10, 1), (200, 1), (10, 1000):
        readings, quality = simulate_plant(TRAINING_ROW_COUNT + LIVE_ROW_COUNT, 5, tag_count)
        model = train_model(
            readings[:TRAINING_ROW_COUNT], labs=create_lab_table(quality[:TRAINING_ROW_COUNT])
        )
        (case_directory := directory / f"{tag_count}-{monitor_count}").mkdir()
        columns[f"{monitor_count:,} × {tag_count} tags"] = time_routes(
            case_directory, model, readings[TRAINING_ROW_COUNT:], monitor_count
        )
    print_route_table(columns)


def run_widest_benchmark(directory):
    readings, quality = simulate_plant(TRAINING_ROW_COUNT + 300, 5, 2000)
    faulty_readings = readings[TRAINING_ROW_COUNT:].copy()
    faulty_readings.iloc[100:160, 0] += 6
    print("\n| 2,000 tags | Figure |\n|---|---|")
    model = time_reports(
        directory,
        readings[:TRAINING_ROW_COUNT],
        faulty_readings,
        create_lab_table(quality[:TRAINING_ROW_COUNT]),
    )
    print_route_table({"1 × 2,000 tags": time_routes(directory, model, readings[TRAINING_ROW_COUNT:])})


BENCHMARKS = {"year": run_year_benchmark, "routes": run_routes_benchmark, "widest": run_widest_benchmark}

if __name__ == "__main__":
    for name in sys.argv[1:] or ["year", "routes"]:
        with tempfile.TemporaryDirectory() as directory:
            BENCHMARKS[name](Path(directory))
