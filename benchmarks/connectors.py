"""Measures each connector's CPU time per row, reading and writing in bulk against its real server.

The time is this process's, so it excludes the servers, except the OPC UA one, which runs in-process.
Needs the test extra, and the servers that .ci/install installs: python benchmarks/connectors.py
"""

import gc
import json
import logging
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import sqlalchemy as sa
from pydantic import TypeAdapter

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.harnesses import InfluxHarness, MqttHarness, OpcHarness, create_unique_name, to_documents
from support.plants import simulate_plant, train_model
from support.readers import open_source
from support.servers import AsyncuaServer, InfluxDbServer, MosquittoServer, PostgresServer

from softsense import Monitor
from softsense.config.connections import OutputSettings
from softsense.connectors.base import OutputPayload
from softsense.connectors.registry import connect_output
from softsense.tables.samples import get_timestamps

TAG_COUNTS, CELL_COUNT = (10, 100, 1000), 60_000  # a row of PostgreSQL holds about 1,000 numbers
OPC_CELL_COUNT, RESULT_ROW_COUNT = 4000, 5000


def create_readings(tag_count, cell_count):
    frame = simulate_plant(max(cell_count // tag_count, 10), 3, tag_count)[0]
    end = pd.Timestamp.now("UTC").floor("min") - pd.Timedelta("5min")
    return frame.set_axis(pd.date_range(end=end, periods=len(frame), freq="min", name="time", unit="ns"))


def mask_random_cells(frame):
    return frame.mask(np.random.default_rng(0).random(frame.shape) < 0.01)


def measure_source(settings, frame, preload=lambda reader: None):
    """Return CPU seconds per row, polling as the daemon does until the last row arrives."""
    after, last_timestamp, cursor = frame.index[0].value - 1, frame.index[-1].value, b""
    with open_source(settings, frame.columns) as reader:
        gc.freeze()  # as the daemon does
        preload_seconds = preload(reader) or 0
        start = time.process_time()
        while after < last_timestamp:
            poll_result = reader.poll(cursor, after)
            reader.acknowledge_poll({})
            cursor, after = (
                poll_result.cursor,
                max(
                    [
                        after,
                        *(get_timestamps(polled_frame)[-1] for polled_frame in poll_result.readings.frames),
                    ]
                ),
            )
            time.sleep(0 if poll_result.readings.frames else 0.005)
        return (preload_seconds + time.process_time() - start) / len(frame)


def measure_file(frame, directory):
    frame.to_csv(path := directory / f"{create_unique_name()}.csv")
    return measure_source({"type": "file", "path": path}, frame)


def measure_influxdb(frame, server, narrow):
    harness = InfluxHarness(server, narrow)
    harness.write(frame)
    return measure_source(harness.settings, frame)


def measure_sql(frame, server, narrow):
    name, engine = create_unique_name(), sa.create_engine(server.url, poolclass=sa.NullPool)
    table = frame.melt(var_name="tag", ignore_index=False) if narrow else frame
    table.to_sql(name, engine)
    return measure_source(
        {"type": "sql", "url": server.url, "table": name} | ({"tag_column": "tag"} if narrow else {}), frame
    )


def measure_mqtt(frame, server):
    harness = MqttHarness(server)
    settings = harness.settings | {"client_id": harness.topic}
    with open_source(settings, frame.columns) as reader:
        reader.poll(b"", 0)  # creates the persistent session, for which the broker queues messages
    harness.write(frame)
    return measure_source(settings, frame)


def measure_push(frame):
    body = json.dumps(to_documents(frame)).encode()

    def submit_body(reader):
        start = time.process_time()
        reader.source.submit_payload(body)
        return time.process_time() - start

    return measure_source({"type": "push"}, frame, submit_body)


def measure_opcua(frame):
    with AsyncuaServer(dict.fromkeys(frame.columns, 0.0)) as server:
        (harness := OpcHarness(server)).write(frame)
        return measure_source(harness.settings, frame)


def measure_output(settings, payload):
    output, start = connect_output(TypeAdapter(OutputSettings).validate_python(settings)), time.process_time()
    for start_row in range(0, len(payload.timestamps), output.max_row_count):
        rows = slice(start_row, start_row + output.max_row_count)
        columns = {name: cells[rows] for name, cells in payload.columns.items()}
        output.send_payloads(
            [
                OutputPayload(
                    payload.monitor, payload.model_version, payload.period, payload.timestamps[rows], columns
                )
            ]
        )
    output.close()
    return (time.process_time() - start) / len(payload.timestamps)


def create_payload():
    frame, quality = simulate_plant(1500 + RESULT_ROW_COUNT)
    model = train_model(frame[:1500], labs=quality[:1500:20].to_frame())
    table = Monitor(model).run(frame[1500:])
    columns = {name: np.asarray(cells) for name, cells in table.items()}
    return OutputPayload("column", model.version, model.grid.period, get_timestamps(table), columns)


def main(directory):
    with InfluxDbServer() as influx, PostgresServer() as postgres, MosquittoServer() as broker:
        sources = {
            "file": lambda frame: measure_file(frame, directory),
            "influxdb, wide": lambda frame: measure_influxdb(frame, influx, False),
            "influxdb, wide, 1% absent": lambda frame: measure_influxdb(
                mask_random_cells(frame), influx, False
            ),
            "influxdb, narrow": lambda frame: measure_influxdb(frame, influx, True),
            "sql, wide": lambda frame: measure_sql(frame, postgres, False),
            "sql, narrow": lambda frame: measure_sql(frame, postgres, True),
            "mqtt, a message a row": lambda frame: measure_mqtt(frame, broker),
            "push": measure_push,
            "opcua, history": measure_opcua,
        }
        headings = " | ".join(f"{tag_count:,} tags" for tag_count in TAG_COUNTS)
        print(f"| Source, µs a row | {headings} |\n|---|--:|--:|--:|")
        for name, measure in sources.items():
            frames = [
                create_readings(tag_count, OPC_CELL_COUNT if measure is measure_opcua else CELL_COUNT)
                for tag_count in TAG_COUNTS
            ]
            print(
                f"| {name} | {' | '.join(f'{measure(frame) * 1e6:,.0f}' for frame in frames)} |", flush=True
            )
        print("\n| Output | µs a row |\n|---|--:|")
        payload = create_payload()
        for harness in InfluxHarness(influx), MqttHarness(broker):
            print(
                f"| {harness.output['type']} | {measure_output(harness.output, payload) * 1e6:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # the OPC UA server warns that it has no security policy
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
