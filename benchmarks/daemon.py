"""The daemon as a real process: push latency, catch-up, memory, and servers killed in mid-stream.

Needs Linux, the test extra, and the servers that .ci/install installs. Name parts to run only those:
python benchmarks/daemon.py [latency] [catch_up] [memory] [kills]
"""

import json
import logging
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.harnesses import (
    InfluxHarness,
    MailHarness,
    MqttHarness,
    OpcHarness,
    SqlHarness,
    WebhookHarness,
    to_documents,
)
from support.plants import create_lab_table, simulate_plant
from support.servers import (
    AsyncuaServer,
    HttpReceiver,
    InfluxDbServer,
    MailServer,
    MosquittoServer,
    PostgresServer,
    fetch_url,
    find_free_port,
    wait_until,
)
from support.sites import DaemonFixture

from softsense.errors import InputError
from softsense.monitor.persistence import save
from softsense.monitor.training.trainer import fit_model
from softsense.tables.frames import convert_labs_frame, convert_readings_frame

TAG_COUNT, TRAINING_ROWS = 20, 3000
READINGS, QUALITY = simulate_plant(TRAINING_ROWS + 100_000, 7, TAG_COUNT)
QUIET_LOG = {"log": {"level": "error"}}


def make_readings(row_count):
    """Return rows that continue the training data, repeated if necessary, and end now."""
    values = np.resize(READINGS.to_numpy()[TRAINING_ROWS:], (row_count, TAG_COUNT))
    timestamps = pd.date_range(
        end=pd.Timestamp.now("UTC").floor("min"), periods=row_count, freq="min", name="time", unit="ns"
    )
    return pd.DataFrame(values, timestamps, READINGS.columns)


def has_stored(site, readings, monitor="column"):
    try:
        with site.open_reader() as reader:
            return reader.get_end_offset(monitor).time >= readings.index[-1].value
    except InputError:
        return False


def measure_latency(site):
    port = find_free_port()
    site.write_config(
        readings={"type": "push", "poll": "5s"}, top=QUIET_LOG | {"web": {"listen": f"127.0.0.1:{port}"}}
    )
    with site.run_in_process():
        wait_until(lambda: b"softsense_source_up" in fetch_url(f"http://127.0.0.1:{port}/metrics").read())
        time.sleep(1)
        connection, latencies = HTTPConnection("127.0.0.1", port), []
        for body in map(json.dumps, to_documents(make_readings(1500))):
            start = time.perf_counter()
            connection.request("POST", "/api/monitors/column/readings", body.encode())
            assert json.load(connection.getresponse())["rows"] == 1
            latencies.append(1000 * (time.perf_counter() - start))
    median, percentile_99 = np.percentile(latencies, [50, 99])
    yield (
        "Pushed row to stored result, median and 99th percentile of 1,500",
        f"{median:.1f} ms, {percentile_99:.1f} ms",
    )


def measure_catch_up(site):
    readings = make_readings(100_000)
    with InfluxDbServer() as server:
        harness = InfluxHarness(server)
        line_format = "readings " + ",".join(f"{tag}=%r" for tag in readings) + " %d"
        lines = [
            line_format % (*row, timestamp)
            for row, timestamp in zip(readings.to_numpy().tolist(), readings.index.asi8, strict=True)
        ]
        for first in range(0, len(lines), 5000):
            server.write(harness.database, lines[first : first + 5000])
        query = urlencode(
            {"db": harness.database, "q": "SELECT * FROM readings", "epoch": "ns", "chunked": "true"}
        )
        site.write_config(readings=harness.settings | {"poll": "5s"}, start=readings.index[0], top=QUIET_LOG)
        rates = []
        for _ in range(3):
            start = time.perf_counter()
            chunks = [json.loads(line) for line in fetch_url(f"{server.url}/query", query.encode())]
            row_count = sum(len(chunk["results"][0]["series"][0]["values"]) for chunk in chunks)
            query_rate = row_count / (time.perf_counter() - start)
            with site.run_in_process():  # timed from its first stored rows, so without its start-up
                wait_until(lambda: has_stored(site, readings[:1]))
                with site.open_reader() as reader:
                    start = time.perf_counter()
                    remaining_rows = (readings.index.asi8 > reader.get_end_offset("column").time).sum()
                    while reader.get_end_offset("column").time < readings.index[-1].value:
                        time.sleep(0.01)
                rates.append((remaining_rows / (time.perf_counter() - start), query_rate))
            shutil.rmtree(site.directory / "state")
    daemon_rate, query_rate = np.median(rates, axis=0)
    yield (
        "Catch-up from InfluxDB, and the bare query parsed as JSON (medians of 3)",
        f"{daemon_rate:,.0f} and {query_rate:,.0f} rows/s",
    )
    yield "Catch-up as a share of the bare query", f"{daemon_rate / query_rate:.2f}"


def measure_memory(site):
    readings, memory_sizes = make_readings(1_000_000), []
    site.write_config(top=QUIET_LOG)
    # Only the timestamps differ between the parts, which saves most of the formatting time.
    cells = readings[:100_000].to_csv(header=False, index=False).splitlines()
    site.append_csv(readings[:0])
    with site.run_in_process() as daemon, (site.directory / "readings.csv").open("a") as file:
        for first in range(0, len(readings), len(cells)):
            part = readings[first : first + len(cells)]
            timestamps = np.datetime_as_string(part.index.tz_localize(None).to_numpy(), "s", "UTC")
            file.writelines(
                f"{timestamp},{line}\n" for timestamp, line in zip(timestamps, cells, strict=True)
            )
            file.flush()
            wait_until(lambda: has_stored(site, part))  # noqa: B023
            status = Path(f"/proc/{daemon.pid}/status").read_text()
            memory_sizes.append(int(status.split("VmRSS:")[1].split()[0]) / 1024)
        daemon.send_signal(signal.SIGTERM)
        daemon.wait()
    yield (
        "Memory after each 100,000 of a million rows",
        f"{', '.join(f'{megabytes:.0f}' for megabytes in memory_sizes)} MB",
    )
    yield (
        "Store, for each row",
        f"{(site.directory / 'state' / 'softsense.db').stat().st_size / 10**6:.0f} bytes",
    )
    with site.open_reader() as reader:
        start = time.perf_counter()
        row_count = sum(
            len(block.time) for block in reader.iter_results("column", readings.index[-525_600].value)
        )
        yield f"Reading a year of results ({row_count:,} rows)", f"{time.perf_counter() - start:.2f} s"
    export_seconds = time_command("export", site.config, "column", "-o", site.directory / "results.csv")
    yield (
        "`export` of a million rows, and `status`",
        f"{export_seconds:.1f} s, {time_command('status', site.config):.1f} s",
    )


def time_command(*arguments):
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-m", "softsense", *arguments], capture_output=True, check=False
    )
    assert not process.stderr, process.stderr
    return time.perf_counter() - start


def check_recovery(site):
    readings = make_readings(360)
    readings.iloc[100:160, 3] += 6
    readings.iloc[250:, 5] -= 6
    with ExitStack() as stack:
        servers = [
            InfluxDbServer(),
            PostgresServer(),
            MosquittoServer(),
            AsyncuaServer(dict.fromkeys(readings, 0.0)),
            HttpReceiver(),
            MailServer(),
        ]
        influx, postgres, broker, opc, receiver, mail = map(stack.enter_context, servers)
        sources = {
            "influxdb": InfluxHarness(influx),
            "sql": SqlHarness(postgres, True),
            "mqtt": MqttHarness(broker),
        }
        sources["opcua"] = OpcHarness(opc)
        outputs = [
            InfluxHarness(influx),
            stack.enter_context(MqttHarness(broker)),
            WebhookHarness(receiver),
            MailHarness(mail),
        ]
        # Steps close once all tags have come. On a busy machine the OPC UA server takes seconds to give them.
        monitors = [
            site.make_monitor_settings(
                name=name, readings=harness.settings | {"poll": "200ms"}, start=readings.index[0], wait="15s"
            )
            for name, harness in sources.items()
        ]
        site.write_config([harness.output for harness in outputs], QUIET_LOG | {"monitors": monitors})
        sources["opcua"].write(readings[:1])
        parts = iter([readings[first : first + 40] for first in range(0, 360, 40)])

        def write_chunk():
            part = next(parts)
            for harness in sources.values():
                harness.write(part)

        with site.run_in_process():
            wait_until(lambda: has_stored(site, readings[:1], "opcua"))
            time.sleep(1)  # for the MQTT session to exist
            for server in servers:
                write_chunk()
                time.sleep(0.1)
                server.kill()
                time.sleep(0.5)
                server.start()
            write_chunk()
            time.sleep(0.2)
        write_chunk()
        with site.run_in_process():
            write_chunk()
            for name in sources:
                wait_until(lambda: has_stored(site, readings, name))  # noqa: B023
                site.assert_as_replayed(readings, monitor=name)
            events = [event for name in sources for event in site.list_events(name)]
            with site.open_reader() as reader:
                active_count = sum(len(reader.list_alarms(name)) for name in sources)
            wait_until(lambda: all(len(harness.read_rows()) == 360 * len(sources) for harness in outputs[:2]))
            wait_until(lambda: all(len(harness.read_events()) == len(events) for harness in outputs[:3]))
            wait_until(
                lambda: sum(event["change"] == "raised" for event in outputs[3].read_events()) >= active_count
            )
    yield (
        "Six servers and the daemon each killed in mid-stream",
        f"all {360 * len(sources):,} rows as replayed, and delivered with all {len(events)} events",
    )


def main():
    logging.disable()  # the test servers log errors when they are killed
    parts = {
        "latency": measure_latency,
        "catch_up": measure_catch_up,
        "memory": measure_memory,
        "kills": check_recovery,
    }
    print(f"| {TAG_COUNT} tags and one soft sensor | Measured |\n|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        labs = convert_labs_frame(create_lab_table(QUALITY[:TRAINING_ROWS]))
        save(fit_model([convert_readings_frame(READINGS[:TRAINING_ROWS])], labs), Path(directory, "model"))
        for name in [name for name in parts if name in sys.argv] or parts:
            Path(directory, name).mkdir()
            for label, figure in parts[name](DaemonFixture(Path(directory, name), Path(directory, "model"))):
                print(f"| {label} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
