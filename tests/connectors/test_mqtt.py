"""The MQTT source and output."""

import json
import subprocess
import time
from contextlib import closing
from socketserver import BaseRequestHandler, TCPServer
from threading import Thread

import numpy as np
import pytest
from support.harnesses import MqttHarness
from support.readers import get_tag_series, open_source
from support.servers import MosquittoServer, create_certificate, find_executable, wait_until

from softsense.config.connections import MqttOutputSettings
from softsense.connectors.base import OutputPayload
from softsense.connectors.registry import connect_output
from softsense.errors import InputError, PartialDeliveryError, RetryableError
from softsense.utils.durations import MINUTE


def test_mqtt_takes_a_topic_for_each_tag_and_redelivers_unacknowledged_messages(mosquitto):
    harness = MqttHarness(mosquitto)
    harness.publish_messages([("x", "99")], retain=True)
    settings = harness.settings | {"client_id": harness.topic}
    with open_source(settings, ["x", "state"]) as reader:
        reader.poll(b"", 0)
    bad_message = json.dumps({"value": 3, "quality": "Bad", "timestamp": time.time() + 60})
    harness.publish_messages([("x", "1.5"), ("unit/state", "RUN"), ("x", "{oops"), ("x", bad_message)])
    for acknowledged in False, True:
        with open_source(settings, ["x", "state"]) as reader:
            poll_results = []

            def has_last_message():
                poll_results.append(reader.poll(b"", 0))  # noqa: B023
                return any(frame.isna().any(axis=None) for frame in poll_results[-1].readings.frames)  # noqa: B023

            wait_until(has_last_message)
        values = [
            cell
            for poll_result in poll_results
            for frame in poll_result.readings.frames
            for cell in frame.to_numpy().flat
        ]
        assert sorted(map(str, values)) == ["1.5", "RUN", "nan"], acknowledged
        assert sum(poll_result.unreadable_count for poll_result in poll_results) == 1
        assert any(
            f"{harness.topic}/x' cannot be read" in note
            for poll_result in poll_results
            for note in poll_result.notes
        )


def test_mqtt_logs_the_received_names_if_none_matches_the_model(mosquitto):
    harness = MqttHarness(mosquitto)
    with open_source(harness.settings, ["TI-101"]) as reader:
        reader.poll(b"", 0)
        harness.publish_messages([("TI_101", "1.5")])
        assert "'TI_101', but none yet with 'TI-101'" in wait_until(lambda: reader.poll(b"", 0).notes)[0]


def test_mqtt_over_tls_with_a_password(tmp_path, monkeypatch):
    (certificate, key), users = create_certificate(tmp_path / "broker"), tmp_path / "users"
    subprocess.run([find_executable("mosquitto_passwd"), "-b", "-c", users, "me", "hunter2"], check=True)
    monkeypatch.setenv("SECRET", "hunter2")
    with MosquittoServer(f"certfile {certificate}\nkeyfile {key}\npassword_file {users}") as broker:
        settings = {"type": "mqtt", "url": f"mqtts://127.0.0.1:{broker.port}", "topic": "#", "username": "me"}
        with (
            open_source(settings) as reader,
            pytest.raises(RetryableError, match="CERTIFICATE_VERIFY_FAILED"),
        ):
            reader.check_connection()
        with (
            open_source(settings | {"ca": certificate}) as reader,
            pytest.raises(InputError, match="refused"),
        ):
            reader.check_connection()
        with open_source(settings | {"ca": certificate, "password": {"env": "SECRET"}}) as reader:
            assert reader.check_connection() == []


def wait_for_poll_result(reader):
    def poll_once():
        poll_result = reader.poll(b"", 0)
        reader.acknowledge_poll({})
        return poll_result if poll_result.readings.frames or poll_result.unreadable_count else None

    return wait_until(poll_once)


def test_mqtt_logs_each_unknown_key_once_and_counts_invalid_entries(mosquitto):
    harness = MqttHarness(mosquitto)
    with open_source(harness.settings, ["x"]) as reader:
        reader.poll(b"", 0)

        def publish_and_poll(message):
            harness.publish_messages([("unit", json.dumps(message))])
            return wait_for_poll_result(reader)

        assert publish_and_poll({"Timestamp": 1_700_000_000, "x": 1}).notes == []
        assert "'when'" in publish_and_poll({"when": 1_700_000_000, "x": 1}).notes[0]
        assert publish_and_poll({"when": 1_700_000_000, "x": 1}).notes == []
        poll_result = publish_and_poll([{"time": "soon", "x": 1}, {"x": 2}])
        assert (poll_result.unreadable_count, get_tag_series(poll_result, "x").tolist()) == (1, [2])
        assert "'soon' is not a time" in poll_result.notes[0]
        poll_result = publish_and_poll(
            [{"time": 1_600_000_000 + index * 30 * 86400, "x": 1} for index in range(7)]
        )
        assert (poll_result.unreadable_count, poll_result.readings.frames) == (1, [])
        assert "259,200 steps" in poll_result.notes[0]


def test_mqtt_reads_a_shared_subscription(mosquitto):
    harness = MqttHarness(mosquitto)
    with open_source(harness.settings | {"topic": f"$share/daemons/{harness.topic}/#"}, ["x"]) as reader:
        reader.poll(b"", 0)
        assert reader.check_connection() == []
        harness.publish_messages([("x", "1.5")])
        assert get_tag_series(wait_for_poll_result(reader), "x").tolist() == [1.5]


def create_payload(monitor, row_count=1):
    return OutputPayload(monitor, "v1", MINUTE, np.arange(row_count) * MINUTE, {})


def test_a_publish_that_the_acl_denies_is_not_delivered(tmp_path):
    (tmp_path / "acl").write_text("topic readwrite softsense/allowed/#\n")
    # With max_queued_messages 0, Mosquitto 2.0.11 disconnects after each denied publish.
    options = "allow_anonymous true\nmax_inflight_messages 3\nmax_queued_messages 1000"
    with (
        MosquittoServer(f"{options}\nacl_file {tmp_path / 'acl'}") as broker,
        closing(connect_output(MqttOutputSettings(type="mqtt", url=broker.url))) as output,
    ):
        output.send_payloads([create_payload("allowed", 50)])
        with pytest.raises(InputError, match=r"softsense/denied/results.*Not authorized"):
            output.send_payloads([create_payload("denied")])
        with pytest.raises(PartialDeliveryError) as error:
            output.send_payloads([create_payload("allowed"), create_payload("denied")])
    assert error.value.monitors == {"denied"}


@pytest.mark.parametrize("rejection", [b"\x20\x02\x00\x01", b""], ids=["connack", "disconnect"])
def test_the_output_falls_back_to_mqtt_3_1_1(rejection):
    versions = []

    class Broker(BaseRequestHandler):
        def handle(self):
            versions.append(version := self.request.recv(1000)[8])
            self.request.sendall(rejection if version == 5 else b"\x20\x02\x00\x00")
            if version != 5:
                self.request.recv(1000)

    with TCPServer(("127.0.0.1", 0), Broker) as broker:
        Thread(target=broker.serve_forever, daemon=True).start()
        settings = MqttOutputSettings(type="mqtt", url=f"mqtt://127.0.0.1:{broker.server_address[1]}")
        with closing(connect_output(settings)) as output:
            output.check_connection()
        broker.shutdown()
    assert versions == [5, 4]
