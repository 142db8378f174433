"""MQTT source and output, at QoS 1.

The source uses MQTT 3.1.1. The output prefers MQTT 5, since only that version reports a denied publish.
"""

import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from queue import Empty, SimpleQueue
from urllib.parse import urlsplit

from paho.mqtt.client import Client, MQTTMessage, topic_matches_sub
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from softsense.config.connections import MqttOutputSettings, MqttServerSettings, MqttSource
from softsense.config.types import resolve_secret
from softsense.connectors.base import Output, OutputPayload, PollResult, Source, SourceRequest
from softsense.connectors.http import get_ca_path
from softsense.connectors.json_codec import SampleCollector, encode_event, encode_results
from softsense.errors import InputError, PartialDeliveryError, RetryableError
from softsense.utils.durations import SECOND
from softsense.utils.formatting import format_quoted

MAX_QUEUED_MESSAGES = 100_000  # at QoS 0, which has no acknowledgements to apply backpressure
MAX_LOGGED_KEYS = 1000  # unknown keys and tags, for each connection
MAX_IN_FLIGHT = 20  # unacknowledged publishes


class _ProtocolVersionError(RetryableError):
    """The broker refused the protocol version, or closed the connection, as some older ones do instead."""


class _BrokerConnection:
    """One connection. It never reconnects itself, so a subscription cannot be lost unnoticed."""

    def __init__(
        self,
        settings: MqttServerSettings,
        client_id: str = "",
        handle_message: Callable[[MQTTMessage], None] = lambda message: None,
        handle_disconnect: Callable[[], None] = lambda: None,
        protocol: MQTTProtocolVersion = MQTTProtocolVersion.MQTTv311,
    ) -> None:
        url, self.timeout_seconds = urlsplit(settings.url), settings.timeout / SECOND
        self.description = f"the broker at {url.scheme}://{url.netloc.rpartition('@')[2]}"
        self._reason_codes = SimpleQueue[ReasonCode | None]()  # None: the connection has closed
        self._pubacks = SimpleQueue[tuple[int, ReasonCode] | None]()
        self._max_in_flight = MAX_IN_FLIGHT
        self.client = client = Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if protocol == MQTTProtocolVersion.MQTTv5 else not client_id,
            protocol=protocol,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        client.on_publish = lambda _client, _data, mid, code, _properties: self._pubacks.put((mid, code))
        client.on_subscribe = lambda _client, _data, _id, codes, _properties: self._reason_codes.put(codes[0])
        client.on_message = lambda _client, _data, message: handle_message(message)

        def on_connect(
            _client: Client, _data: object, _flags: object, code: ReasonCode, properties: Properties | None
        ) -> None:
            self._max_in_flight = min(getattr(properties, "ReceiveMaximum", MAX_IN_FLIGHT), MAX_IN_FLIGHT)
            self._reason_codes.put(code)

        def on_disconnect(*_: object) -> None:
            self._reason_codes.put(None)
            self._pubacks.put(None)
            handle_disconnect()

        client.on_connect, client.on_disconnect = on_connect, on_disconnect
        if settings.username:
            client.username_pw_set(settings.username, resolve_secret(settings.password))
        try:
            if url.scheme == "mqtts":
                client.tls_set(get_ca_path(settings.ca))
            client.connect(
                url.hostname or "", url.port or (8883 if url.scheme == "mqtts" else 1883), keepalive=30
            )
        except OSError as error:
            raise RetryableError(f"Cannot reach {self.description}: {error}") from None
        client.loop_start()
        self._wait_for_acceptance("The connection")

    def subscribe_topic(self, topic: str) -> None:
        try:
            self.client.subscribe(topic, qos=1)
        except ValueError:
            self.close()
            raise InputError(
                f"{topic!r} is not a topic filter. Use + for one level, and # at the end."
            ) from None
        self._wait_for_acceptance(f"A subscription to {topic!r}")

    def publish_messages(self, messages: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, ReasonCode]]:
        """Publish each topic and payload, and yield the topic with the reason code of its PUBACK."""
        in_flight: dict[int, str] = {}  # the topic of each message id
        for topic, payload in messages:
            if len(in_flight) == self._max_in_flight:
                yield self._receive_puback(in_flight)
            in_flight[self.client.publish(topic, payload, qos=1).mid] = topic
        while in_flight:
            yield self._receive_puback(in_flight)

    def _receive_puback(self, in_flight: dict[int, str]) -> tuple[str, ReasonCode]:
        try:
            puback = self._pubacks.get(timeout=self.timeout_seconds)
        except Empty:
            raise RetryableError(f"No acknowledgement from {self.description}.") from None
        if puback is None:
            raise RetryableError(f"Lost the connection to {self.description}.")
        return in_flight.pop(puback[0]), puback[1]

    def require_connected(self) -> None:
        if not self.client.is_connected():
            raise RetryableError(f"Lost the connection to {self.description}.")

    def close(self) -> None:
        self.client.disconnect()
        self.client.loop_stop()

    def _wait_for_acceptance(self, operation: str) -> None:
        """Wait for the CONNACK or SUBACK of `operation`. On failure, close and raise."""
        try:
            code = self._reason_codes.get(timeout=self.timeout_seconds)
        except Empty:
            self.close()
            raise RetryableError(f"No answer from {self.description}.") from None
        if code is None or code.is_failure:
            self.close()
            if code is None or code == "Unsupported protocol version":
                raise _ProtocolVersionError(f"No answer from {self.description}.")
            if code in ("Server unavailable", "Server busy", "Quota exceeded", "Connection rate exceeded"):
                raise RetryableError(f"{operation} was refused by {self.description}: {code}.")
            raise InputError(
                f"{operation} was refused by {self.description}: {code}. Check the user and its rights."
            )


class MqttReader(Source):
    def __init__(self, settings: MqttSource, request: SourceRequest) -> None:
        self._settings, self._request = settings, request
        self._connection: _BrokerConnection | None = None
        self._queue: deque[tuple[MQTTMessage, int]] = deque()
        self._polled_messages: list[tuple[MQTTMessage, int]] = []
        self._overflow_count = 0
        self._has_known_names = False
        self._logged_keys, self._logged_remedies = set[str](), set[str]()  # logged once for each connection
        # Messages of a shared subscription arrive under their own topic, without this prefix.
        self._topic_filter = re.sub(r"^(\$share/[^/]+|\$queue)/", "", settings.topic)

    def poll(self, cursor: bytes, after: int) -> PollResult:
        if self._connection is None:
            # In a persistent session the broker queues unacknowledged messages, even while disconnected.
            client_id = self._settings.client_id or self._request.client_id
            self._connection = _BrokerConnection(
                self._settings, client_id, self._on_message, self._request.request_poll
            )
            self._connection.subscribe_topic(self._settings.topic)
        if not self._queue:
            self._connection.require_connected()
        self._polled_messages = [self._queue.popleft() for _ in range(len(self._queue))]
        collector = SampleCollector(self._request, after)
        unreadable_count, self._overflow_count = self._overflow_count, 0
        notes = []
        for message, received_timestamp in self._polled_messages:
            topic = message.topic
            if not topic_matches_sub(self._topic_filter, topic) or not message.payload:
                continue  # the session still has a subscription from an earlier config
            tag = topic if collector.match_name(topic) else topic.rpartition("/")[2]
            try:
                # A retained message can be of any age, so it must carry its own time.
                error_message = collector.add_payload(
                    bytes(message.payload), None if message.retain else received_timestamp, tag
                )
            except InputError as error:
                unreadable_count += not message.retain
                error_message = str(error)
            # Errors quote timestamps, so they are deduplicated by their last sentence, the remedy.
            if (
                error_message
                and not message.retain
                and (remedy := error_message.rpartition(". ")[2]) not in self._logged_remedies
            ):
                notes.append(f"a message on {topic!r} cannot be read. {error_message}")
                self._logged_remedies.add(remedy)
        self._has_known_names |= not collector.is_empty
        notes += self._describe_unknown_keys(collector.ignored_names)
        poll_result = collector.to_poll_result()
        return replace(
            poll_result, notes=notes, unreadable_count=unreadable_count + poll_result.unreadable_count
        )

    def _describe_unknown_keys(self, keys: set[str]) -> list[str]:
        """Return a log message for those of `keys` that have not been logged yet."""
        new_keys = sorted({key[:60] for key in keys} - self._logged_keys)
        if not (new_keys := new_keys[: MAX_LOGGED_KEYS - len(self._logged_keys)]):
            return []
        self._logged_keys.update(new_keys)
        if self._has_known_names:
            return [
                f"messages have unknown keys or tags, which are ignored: {format_quoted(new_keys, 20)}. "
                'If one holds the time or the quality, rename it to "time" or "quality"'
            ]
        return [
            f"messages have come with {format_quoted(new_keys, 20)}, but none yet with "
            f"{format_quoted(self._request.names)}. If those are the same, map them with `tags`"
        ]

    def acknowledge_poll(self, counts: Mapping[str, int]) -> None:
        for message, _ in self._polled_messages:
            if self._connection:
                self._connection.client.ack(message.mid, message.qos)
        self._polled_messages = []

    def check_connection(self) -> list[str]:
        connection = _BrokerConnection(self._settings)
        # Without the $share prefix: a member of the group would take messages from the daemon.
        connection.subscribe_topic(self._topic_filter)
        connection.close()
        return []

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _on_message(self, message: MQTTMessage) -> None:
        if message.qos or len(self._queue) < MAX_QUEUED_MESSAGES:
            self._queue.append((message, time.time_ns()))
        else:
            self._overflow_count += 1
        self._request.request_poll()


class MqttWriter(Output):
    max_row_count, max_event_count = 500, 100

    def __init__(self, settings: MqttOutputSettings) -> None:
        self._settings = settings
        self._connection: _BrokerConnection | None = None

    def send_payloads(self, payloads: list[OutputPayload]) -> None:
        connection = self._ensure_connection()
        try:
            pubacks = list(connection.publish_messages(self._encode_messages(payloads)))
        except RetryableError:
            self.close()
            raise
        if not (failures := [(topic, code) for topic, code in pubacks if code.is_failure]):
            return
        topic, code = failures[0]
        cause = f"A publish to {topic!r} was refused by {connection.description}: {code}"
        if any(code == "Quota exceeded" for _, code in failures):
            raise RetryableError(cause)
        if len(failures) == len(pubacks):
            raise InputError(f"{cause}. Check `topic`, and the user's rights.")
        raise PartialDeliveryError(cause, {topic.split("/")[-2] for topic, _ in failures})

    def _encode_messages(self, payloads: list[OutputPayload]) -> Iterator[tuple[str, bytes]]:
        for payload in payloads:
            topic = f"{self._settings.topic}/{payload.monitor}"
            for row in encode_results(payload):
                yield f"{topic}/results", row
            for outbound in payload.events:
                yield f"{topic}/events", encode_event(payload.monitor, outbound)[1]

    def check_connection(self) -> None:
        self._ensure_connection()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _ensure_connection(self) -> _BrokerConnection:
        if self._connection is None or not self._connection.client.is_connected():
            self.close()
            try:
                self._connection = _BrokerConnection(self._settings, protocol=MQTTProtocolVersion.MQTTv5)
            except _ProtocolVersionError:
                self._connection = _BrokerConnection(self._settings)
        return self._connection
