"""OPC UA against node-opcua's server, which shares no code with the client library."""

import re
import ssl
import subprocess
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.harnesses import NodeOpcHarness
from support.readers import open_source
from support.servers import create_certificate, find_executable, wait_until

from softsense.config.connections import OpcOutputSettings, OpcSource
from softsense.connectors.base import OutputPayload, SourceRequest
from softsense.connectors.opcua import connection, history
from softsense.connectors.opcua.reader import OpcReader
from softsense.connectors.opcua.session import acquire_session
from softsense.connectors.registry import connect_output
from softsense.errors import InputError, RetryableError
from softsense.utils.durations import DAY, MINUTE, SECOND


def make_frame(row_count, tags="ab", step="1min", age="1h"):
    end = pd.Timestamp.now("UTC").floor("min") - pd.Timedelta(age)
    index = pd.date_range(end=end, periods=row_count, freq=step, unit="ns")
    return pd.DataFrame(
        {tag: np.arange(row_count) + 1e6 * tag_index for tag_index, tag in enumerate(tags)}, index
    )


def poll_until_live(reader, after):
    poll_results = [reader.poll(b"", after)]
    while poll_results[-1].has_more:
        poll_results.append(reader.poll(poll_results[-1].cursor, after))
    return poll_results


def merge_readings(poll_results):
    frames = [frame for poll_result in poll_results for frame in poll_result.readings.frames]
    return pd.concat(frames).groupby(level=0).last()


def assert_readings_equal(poll_results, expected):
    pd.testing.assert_frame_equal(
        merge_readings(poll_results),
        expected,
        check_like=True,
        check_names=False,
        check_freq=False,
        check_column_type=False,
    )


def get_notes(poll_results):
    return " ".join(note for poll_result in poll_results for note in poll_result.notes)


def get_secure_settings(harness, certificate, key):
    server_certificate = harness.server.directory / harness.server.execute_command("getCertificatePath")
    return harness.settings | {
        "security": "encrypt",
        "server_certificate": server_certificate,
        "certificate": certificate,
        "key": key,
    }


def trust_certificate(server, path):
    server.execute_command("trust", b64encode(ssl.PEM_cert_to_DER_cert(Path(path).read_text())).decode())


def test_the_documented_certificate_is_accepted_once_it_is_trusted(node_opcua, tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "opcua.md").read_text()
    find_executable("openssl")
    subprocess.run(re.search(r"^openssl [^`]*", manual, re.M)[0], shell=True, cwd=tmp_path, check=True)
    certificate, key = tmp_path / "softsense.pem", tmp_path / "softsense-key.pem"
    with open_source(get_secure_settings(NodeOpcHarness(node_opcua, "a"), certificate, key), "a") as reader:
        with pytest.raises(InputError, match="No trust"):
            reader.check_connection()
        trust_certificate(node_opcua, certificate)
        assert reader.check_connection() == []


def test_a_certificate_without_key_usage_gets_a_message_about_its_extensions(node_opcua, tmp_path):
    certificate, key = create_certificate(tmp_path / "client", "URI:urn:softsense")
    trust_certificate(node_opcua, certificate)
    settings = get_secure_settings(NodeOpcHarness(node_opcua, "a"), certificate, key)
    with open_source(settings, "a") as reader, pytest.raises(InputError, match=r"No trust.*extensions"):
        reader.check_connection()


@pytest.mark.parametrize("always_return_bounds", [False, True])
def test_interpolated_bounds_are_neither_lab_results_nor_rows(node_opcua, always_return_bounds):
    harness, results = NodeOpcHarness(node_opcua, "a"), make_frame(5, "a", step="5D") ** 2
    harness.write(results)
    harness.configure_history("a", alwaysReturnBounds=always_return_bounds)
    after = results.index[0].value + DAY
    with open_source(harness.settings, targets="a") as reader:
        labs = {
            lab.time: lab.value for poll_result in poll_until_live(reader, after) for lab in poll_result.labs
        }
    assert labs == {timestamp.value: value for timestamp, value in results["a"][1:].items()}
    with open_source(harness.settings, "a") as reader:
        assert_readings_equal(poll_until_live(reader, after), results[1:])


def test_history_starts_with_the_recorded_value_that_held(node_opcua):
    harness, readings = NodeOpcHarness(node_opcua, "ab"), make_frame(10)
    readings["b"] = [1.0] + [np.nan] * 7 + [2.0, np.nan]
    harness.write(readings)
    with open_source(harness.settings, "ab") as reader:
        assert_readings_equal(poll_until_live(reader, readings.index[2].value), readings.ffill()[3:])


def test_history_is_paged_until_the_continuation_point_is_empty(node_opcua):
    harness, readings = NodeOpcHarness(node_opcua, "ab"), make_frame(300)
    harness.write(readings)
    for tag in "ab":
        harness.configure_history(tag, pageSize=49)

    def read_all(_):
        with open_source(harness.settings, "ab") as reader:
            return poll_until_live(reader, readings.index[0].value - MINUTE)

    with ThreadPoolExecutor(3) as executor:  # the server allows one continuation point
        for poll_results in executor.map(read_all, range(3)):
            assert_readings_equal(poll_results, readings)


def test_a_slice_is_bounded_and_the_next_resumes_without_loss(node_opcua, monkeypatch):
    monkeypatch.setattr(history, "MAX_VALUES_PER_NODE", 40)
    harness, readings = NodeOpcHarness(node_opcua, "ab"), make_frame(200)
    readings.iloc[1::2, 0] = np.nan
    harness.write(readings)
    with open_source(harness.settings, "ab") as reader:
        poll_results = poll_until_live(reader, readings.index[0].value - MINUTE)
    assert max(len(frame) for poll_result in poll_results for frame in poll_result.readings.frames) <= 40
    assert_readings_equal(poll_results, readings.ffill())


def test_a_result_at_the_end_of_a_slice_is_read_from_a_server_that_excludes_the_end(node_opcua):
    harness, results = NodeOpcHarness(node_opcua, "a"), make_frame(4, "a", step="20000min") ** 2
    harness.write(results)
    harness.configure_history("a", exclusiveEnd=True)
    with open_source(harness.settings, targets="a") as reader:
        poll_results = poll_until_live(reader, results.index[0].value)
    assert {lab.value for poll_result in poll_results for lab in poll_result.labs} == {1, 4, 9}


@pytest.mark.parametrize("status", ["BadTimestampNotSupported", "BadNoData", "BadDataUnavailable"])
def test_a_node_whose_history_fails_is_reported_and_read_live(node_opcua, status):
    harness, readings = NodeOpcHarness(node_opcua, "ab"), make_frame(12)
    harness.configure_history("b", status=status)
    harness.write(readings[:1])
    with open_source(harness.settings, "ab") as reader:
        poll_results = poll_until_live(reader, readings.index[0].value - MINUTE)
        assert re.search(f"'b'.*{status}", get_notes(poll_results))
        harness.write(readings[1:11])
        poll_results += poll_until_live(reader, readings.index[0].value)
        harness.write(readings[11:])
        poll_results += poll_until_live(reader, readings.index[10].value)
    readings.iloc[1:10, 1] = np.nan  # unknown, not held from before the gap
    assert_readings_equal(poll_results, readings)


@pytest.mark.parametrize(
    "options",
    [
        {"timestamps": "Source"},
        {"timestamps": "Server"},
        {"status": "BadNoContinuationPoints", "failureCount": 1},
    ],
)
def test_history_is_complete_after_a_recoverable_error_status(node_opcua, options):
    harness, readings = NodeOpcHarness(node_opcua, "ab"), make_frame(10)
    harness.write(readings)
    harness.configure_history("b", **options)
    with open_source(harness.settings, "ab") as reader:
        poll_results = poll_until_live(reader, readings.index[0].value - MINUTE)
    assert_readings_equal(poll_results, readings)
    assert not get_notes(poll_results)


def test_no_data_for_an_unchanged_node_is_not_a_failure(node_opcua):
    harness, readings = NodeOpcHarness(node_opcua, "ab"), make_frame(4, step="5D")
    readings["b"] = [1.0, np.nan, np.nan, 2.0]
    harness.write(readings)
    harness.configure_history("b", emptyStatus="BadNoData")
    with open_source(harness.settings, "ab") as reader:
        poll_results = poll_until_live(reader, readings.index[0].value + MINUTE)
    assert_readings_equal(poll_results, readings.ffill()[1:])
    assert not get_notes(poll_results)


def test_sources_and_outputs_share_one_session_that_survives_a_restart(node_opcua):
    harness = NodeOpcHarness(node_opcua, "abcdefghivqz")  # more nodes than MaxNodesPerRead
    harness.write(make_frame(1, "abcdefghi"))
    nodes = {
        key: f"ns=2;s={harness.prefix}{tag}"
        for key, tag in zip(("value", "quality", "heartbeat"), "vqz", strict=True)
    }
    settings = OpcOutputSettings(
        type="opcua", url=f"{node_opcua.url}/", security="none", monitor="m", target="y", **nodes
    )
    columns = {"y_pred": np.array([2.5]), "y_quality": np.array(["good"], object)}
    with ExitStack() as stack, ThreadPoolExecutor(12) as executor:
        readers = [stack.enter_context(open_source(harness.settings, "abcdefghi")) for _ in range(12)]
        output = stack.enter_context(closing(connect_output(settings)))
        assert list(executor.map(lambda reader: reader.check_connection(), readers)) == [[]] * 12
        node_opcua.kill()
        with pytest.raises(RetryableError):
            readers[0].check_connection()
        node_opcua.start()
        assert list(executor.map(lambda reader: reader.check_connection(), readers)) == [[]] * 12
        with open_source(harness.settings, ["absent"]) as failing, pytest.raises(InputError, match="no node"):
            failing.poll(b"", 0)
        output.send_payloads([OutputPayload("m", "v1", MINUTE, np.array([time.time_ns()]), columns)])
        assert [harness.read_value(tag) for tag in "vqz"] == [2.5, 2, 1]
        assert node_opcua.execute_command("countSessions") == 1
    wait_until(lambda: node_opcua.execute_command("countSessions") == 0)


def test_a_read_limit_that_the_server_does_not_publish_is_found(node_opcua):
    harness, readings = NodeOpcHarness(node_opcua, "abcdefghi"), make_frame(1, "abcdefghi")
    harness.write(readings)

    async def read_without_limit(shared_connection):
        nodes = [
            shared_connection.client.get_node_from_string(f"ns=2;s={harness.prefix}{tag}").nodeid
            for tag in readings
        ]
        return await connection.OpcConnection(shared_connection.client, 500, 1).read_values(nodes)

    with closing(acquire_session(OpcSource(**harness.settings))) as session:
        values = session.run_operation(read_without_limit)
    assert [data.to_python() for data in values] == readings.iloc[0].tolist()


def test_a_tag_matches_its_node_in_any_case_unless_that_is_ambiguous(node_opcua, monkeypatch):
    monkeypatch.setattr(connection, "MAX_REFERENCES_PER_PAGE", 2)
    tags = ["TI-101", "Flow", "FLOW", "Level", "LEVEL"]
    harness, readings = NodeOpcHarness(node_opcua, tags), make_frame(3, tags)
    harness.write(readings)
    with open_source(harness.settings, ["ti-101", "FLOW", "level"]) as reader:
        assert reader.check_connection() == [f"ns=2;s={harness.prefix}level"]
        poll_results = poll_until_live(reader, readings.index[0].value - MINUTE)
    assert "no node" in get_notes(poll_results)
    expected = pd.DataFrame({"ti-101": readings["TI-101"], "FLOW": readings["FLOW"], "level": np.nan})
    assert_readings_equal(poll_results, expected)


@pytest.mark.parametrize("offset", ["50s", "4min", "1D", "-3650D"])
def test_one_bad_timestamp_neither_closes_future_steps_nor_restarts_the_history(node_opcua, offset):
    harness = NodeOpcHarness(node_opcua, "ab")
    after = time.time_ns() - MINUTE

    def write_row(offset, **values):
        timestamp = pd.Timestamp.now("UTC").floor("ms") + pd.Timedelta(offset)
        harness.write(row := pd.DataFrame(values, [timestamp]))
        return row

    write_row("-1s", a=1.0, b=1.0)
    with open_source(harness.settings, "ab", period=SECOND) as reader:
        poll_until_live(reader, after)
        write_row(offset, a=2.0)
        poll_results = poll_until_live(reader, after)
        timestamps = merge_readings(poll_results).index
        if offset == "1D":  # the daemon counts it, and no other tag gets that timestamp
            assert list(merge_readings(poll_results)) == ["a"]
            assert "future" in get_notes(poll_results)
        else:
            assert timestamps.max() <= pd.Timestamp.now("UTC")
        row = write_row("0s", a=3.0, b=3.0)
        poll_results = poll_until_live(reader, after)
    assert len(poll_results) <= 3
    assert merge_readings(poll_results).loc[row.index[0]].tolist() == [3.0, 3.0]


def test_a_cursor_in_the_future_skips_no_lab_result(node_opcua):
    harness, results = NodeOpcHarness(node_opcua, "a"), make_frame(3, "a", step="1h")
    harness.write(results)
    with closing(
        OpcReader(OpcSource(**harness.settings), SourceRequest("labs", [], ["a"], MINUTE))
    ) as reader:
        poll_result = reader.poll(b"%d" % (time.time_ns() + DAY), results.index[0].value - 1)
    assert_readings_equal([poll_result], results)


def test_lab_results_that_are_entered_between_two_polls_are_all_read(node_opcua):
    harness, results = NodeOpcHarness(node_opcua, "a"), make_frame(4, "a", step="8h") ** 2
    harness.write(results[:1])
    with open_source(harness.settings, targets="a") as reader:
        poll_until_live(reader, after := results.index[0].value - 1)
        harness.write(results[1:])
        assert [lab.value for lab in reader.poll(b"", after).labs] == [1, 4, 9]
