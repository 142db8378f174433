"""Notification output through Apprise: mail, Teams, Slack, SMS and its other services."""

import textwrap
import time
from dataclasses import dataclass, field
from typing import Any
from zoneinfo import ZoneInfo

from apprise import Apprise, NotifyFormat, NotifyType, OverflowMode
from apprise.plugins.base import _delivery_tracker
from apprise.plugins.email import NotifyEmail
from apprise.utils.format import text_size

from softsense.config.connections import AppriseOutputSettings
from softsense.config.types import resolve_secret
from softsense.connectors.base import Output, OutputPayload
from softsense.errors import (
    InputError,
    NothingToSendError,
    PartialDeliveryError,
    RateLimitedError,
    RetryableError,
)
from softsense.records import Event
from softsense.utils.durations import SECOND
from softsense.utils.redaction import register_secret
from softsense.utils.timestamps import to_datetime

RECIPIENT_RETRY_SECONDS = 600  # for a recipient that refuses a message which others have accepted
MAX_MESSAGE_LINES = 20
_IGNORED_CHANGES = {"acknowledged", "commented", "shelved", "updated"}
_PRIORITY_RANKS = {"high": 0, "medium": 1, "low": 2}


@dataclass
class _Notification:
    title: str
    body: str
    notify_type: NotifyType
    event_keys: set[tuple[str, int]]  # the monitor and sequence number of each event
    created_seconds: float  # time.monotonic()
    # Apprise's record of who accepted it: the index of a message part (None for an icon), and a recipient.
    accepted: set[tuple[int | None, Any]] = field(default_factory=set)
    is_delivered: bool = False


class AppriseWriter(Output):
    """Rate limited by a token bucket of `burst` messages, refilled by one every `spacing`.

    Events that wait for a token are sent together, as one digest.
    """

    max_event_count = 2000

    def __init__(self, settings: AppriseOutputSettings) -> None:
        self._settings, self._zone, self._service = settings, ZoneInfo(settings.timezone), Apprise()
        url = register_secret(resolve_secret(settings.url))
        self._scheme = url.partition("://")[0][:12] if "://" in url else "?"
        if not self._service.add(url):
            raise InputError(
                "Apprise cannot use this `url`. Its documentation gives the form for each service."
            )
        self._token_count, self._refill_seconds = float(settings.burst), time.monotonic()
        # Sent to some recipients, while their events are still in the outbox.
        self._messages: list[_Notification] = []
        self._failed_keys: set[tuple[str, int]] = set()  # of events that no recipient has accepted
        self._plugins: list[Any] = list(self._service)
        for plugin in self._plugins:
            plugin.retry = 0  # the outbox retries, and Apprise's own retries would reset `accepted`
            if plugin.overflow_mode == OverflowMode.UPSTREAM:
                plugin.overflow_mode = OverflowMode.TRUNCATE  # conversion to HTML can lengthen a fitted text
            if isinstance(plugin, NotifyEmail):  # Apprise tracks only the To addresses
                copy_addresses = (plugin.cc | plugin.bcc) - {address for _, address in plugin.targets}
                plugin.targets += [(False, address) for address in sorted(copy_addresses)]
                plugin.cc, plugin.bcc = set(), set()

    def send_payloads(self, payloads: list[OutputPayload]) -> None:
        """Retry each message for the recipients that lack it, then send the new events."""
        sent_keys = {key for message in self._messages for key in message.event_keys}
        new_events = {
            (payload.monitor, outbound.sequence_number): outbound.event
            for payload in payloads
            for outbound in payload.events
            if not (outbound.is_stale or outbound.is_shelved or outbound.event.change in _IGNORED_CHANGES)
            and (payload.monitor, outbound.sequence_number) not in sent_keys
        }
        expired_monitors = {
            payload.monitor
            for payload in payloads
            for outbound in payload.events
            if outbound.is_stale and (payload.monitor, outbound.sequence_number) in self._failed_keys
        }
        if not (new_events or self._messages or expired_monitors):
            raise NothingToSendError
        for message in self._messages:
            self._send_message(message)
        delay_seconds = self._send_events(new_events) if new_events else 0
        undelivered = [message for message in self._messages if not message.is_delivered]
        cause = f"Some recipients of the {self._scheme}:// service did not take a message"
        if undelivered and (
            delay_seconds or time.monotonic() - undelivered[0].created_seconds < RECIPIENT_RETRY_SECONDS
        ):
            raise RetryableError(f"{cause}. Check those in `url`.")
        if delay_seconds:
            raise RateLimitedError("flood control", delay_seconds)
        self._messages, self._failed_keys = [], set()
        if expired_monitors:
            cause = f"Events became stale while the {self._scheme}:// service did not take them"
        if monitors := expired_monitors | {name for message in undelivered for name, _ in message.event_keys}:
            raise PartialDeliveryError(cause, monitors)

    def _send_events(self, events: dict[tuple[str, int], Event]) -> float:
        """Send `events` as one message and return 0, or return the seconds until the next token."""
        spacing_seconds, now = self._settings.spacing / SECOND, time.monotonic()
        self._token_count = min(
            self._token_count + (now - self._refill_seconds) / spacing_seconds, self._settings.burst
        )
        self._refill_seconds = now
        if self._token_count < 1:
            return (1 - self._token_count) * spacing_seconds
        title, body = self._format_message([(monitor, event) for (monitor, _), event in events.items()])
        is_alarm = any(event.change == "raised" for event in events.values())
        message = _Notification(
            title, body, NotifyType.WARNING if is_alarm else NotifyType.INFO, set(events), now
        )
        self._send_message(message)
        if not (message.is_delivered or any(part is not None for part, _ in message.accepted)):
            self._failed_keys |= message.event_keys
            raise RetryableError(
                f"The {self._scheme}:// service did not take the message. Check it, and `url`."
            )
        self._messages.append(message)
        self._failed_keys -= message.event_keys
        self._token_count -= 1
        return 0

    def _send_message(self, message: _Notification) -> None:
        if not message.is_delivered:
            with _delivery_tracker.set(message.accepted):
                result = self._service.notify(
                    message.body, message.title, message.notify_type, NotifyFormat.TEXT
                )
            message.is_delivered = bool(result)

    def check_connection(self) -> None:
        """Do nothing: Apprise cannot test a service without sending, and the URL is validated."""

    def _format_message(self, events: list[tuple[str, Event]]) -> tuple[str, str]:
        """Return a title and a body that fit the service's limits. `events` are (monitor, event)."""
        cleared_keys = {(monitor, event.id) for monitor, event in events if event.change == "cleared"}
        # Active alarms of high priority come first, so that truncation keeps them.
        ranked = sorted(
            events,
            key=lambda item: ((item[0], item[1].id) in cleared_keys, _PRIORITY_RANKS[item[1].priority]),
        )
        lines = [
            f"{to_datetime(event.time, self._zone):%Y-%m-%d %H:%M %Z} {monitor} {event.id} "
            f"{event.change}: {event.message}"
            for monitor, event in ranked[:MAX_MESSAGE_LINES]
        ]
        monitor, top_event = ranked[0]
        title = f"{monitor}: {top_event.kind} {top_event.change} {top_event.tag}"
        title = " ".join(title.split()) + f" (and {len(events) - 1} more)" * (len(events) > 1)
        for line_count in range(len(lines), 0, -1):
            body = "\n".join(lines[:line_count])
            if omitted_count := len(events) - line_count:
                body += f"\nAnd {omitted_count} more. `softsense alarms` lists the active alarms."
            if self._is_within_limits(title, body):
                return title, body
        # Truncate between words, since a truncated number would read as another value.
        body = top_event.message
        while len(body) > 3 and not self._is_within_limits(title, body):
            body = textwrap.shorten(
                top_event.message, len(body) - 1, placeholder="...", break_on_hyphens=False
            )
        return title, body

    def _is_within_limits(self, title: str, body: str) -> bool:
        for plugin in self._plugins:
            if plugin.overflow_mode != OverflowMode.TRUNCATE:
                continue  # `url` asks to split or attach a long text
            shares_limit = plugin.title_maxlen <= 0 or plugin.overflow_amalgamate_title
            text = f"{title}\r\n{body}" if shares_limit else body
            text_length = text_size(text, plugin.maxlen_in_bytes) + plugin.body_reserved
            if 0 < plugin.body_maxlen < text_length or 0 < plugin.body_max_line_count <= text.count("\n"):
                return False
        return True
