"""The OPC UA source, against asyncua's server."""

import time
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from support.readers import get_tag_series, open_source
from support.servers import AsyncuaServer, create_certificate

from softsense.errors import InputError, RetryableError
from softsense.utils.durations import DAY, SECOND


def test_opcua_status_codes_source_times_and_unchanged_values():
    start = datetime.now(UTC) - timedelta(minutes=10)
    with AsyncuaServer(dict.fromkeys("abc", 0.0), history=False) as server:
        settings = {"type": "opcua", "url": server.url, "security": "none", "tags": {"A": "ns=2;s=a"}}
        server.write(
            [("a", start, 1.0, "Good"), ("b", start, 2.0, "Uncertain"), ("c", start, 3.0, "BadSensorFailure")]
        )
        for policy, expected_b in ("missing", np.nan), ("use", 2.0):
            with open_source(settings | {"uncertain": policy}, "Abc") as reader:
                while (poll_result := reader.poll(b"", time.time_ns() - DAY)).has_more:
                    pass
                np.testing.assert_array_equal(
                    [get_tag_series(poll_result, tag)[start] for tag in "Abc"], [1.0, expected_b, np.nan]
                )
                assert not reader.poll(b"", 0).readings.frames
                if policy == "use":
                    later = start + timedelta(minutes=5)
                    server.write([("a", later, 1.5, "Good")])
                    assert get_tag_series(reader.poll(b"", 0), "b")[later] == 2.0


def test_opcua_history_holds_a_value_that_last_changed_before_the_gap():
    start = datetime.now(UTC) - timedelta(hours=1)
    with AsyncuaServer(dict.fromkeys("ab", 0.0)) as server:
        server.write(
            [("a", start + timedelta(minutes=index), float(index), "Good") for index in range(1, 10)]
        )
        server.write([("b", start - timedelta(days=3), 7.0, "Good")])
        with open_source({"type": "opcua", "url": server.url, "security": "none"}, "ab") as reader:
            assert get_tag_series(reader.poll(b"", pd.Timestamp(start).value), "b").tolist()[:9] == [7.0] * 9


def test_opcua_reaches_live_reads_if_the_server_clock_is_ahead():
    with AsyncuaServer({"a": 0.0}) as server:
        server.write([("a", datetime.now(UTC) + timedelta(seconds=40), 1.0, "Good")])
        with open_source(
            {"type": "opcua", "url": server.url, "security": "none"}, "a", period=SECOND
        ) as reader:
            after = time.time_ns()
            assert [reader.poll(b"", after).has_more for _ in range(4)] == [True, False, False, False]


def test_opcua_connects_only_to_the_server_with_the_configured_certificate(tmp_path):
    client_identity = create_certificate(tmp_path / "client", "URI:urn:softsense")
    server_identity = create_certificate(tmp_path / "server", "URI:urn:freeopcua:python:server")
    with AsyncuaServer({"a": 1.0}, identity=server_identity) as server:
        settings = {
            "type": "opcua",
            "url": server.url,
            "certificate": client_identity[0],
            "key": client_identity[1],
            "timeout": "3s",
        }
        with open_source(settings | {"server_certificate": server_identity[0]}, "ab") as reader:
            assert reader.check_connection() == ["ns=2;s=b"]
        with (
            open_source(settings | {"server_certificate": client_identity[0]}, "a") as reader,
            pytest.raises((InputError, RetryableError)),
        ):
            reader.check_connection()
