"""Source for readings that are posted to the web server. The response waits until they are stored."""

import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress

from softsense.config.connections import PushSource
from softsense.connectors.base import PollResult, Source, SourceRequest
from softsense.connectors.json_codec import SampleCollector
from softsense.errors import InputError, RetryableError
from softsense.utils.formatting import format_quoted
from softsense.utils.timestamps import MIN_TIMESTAMP

MAX_QUEUED_REQUESTS = 16


class PushReader(Source):
    def __init__(self, settings: PushSource, request: SourceRequest) -> None:
        self._request, self._is_open = request, True
        self._queue: deque[tuple[PollResult, Future[Mapping[str, int]]]] = deque()
        self._is_polled, self._after = False, MIN_TIMESTAMP

    def submit_payload(self, payload: bytes) -> tuple[Future[Mapping[str, int]], set[str], str]:
        """Queue `payload` for the next poll. Any thread may call this.

        Return a future for the outcome counts, the unknown names, and the first invalid entry's error.
        """
        if len(self._queue) >= MAX_QUEUED_REQUESTS:
            raise RetryableError("Too many requests are waiting. Send this again in a moment.")
        collector, future_counts = SampleCollector(self._request, self._after), Future[Mapping[str, int]]()
        entry_error = collector.add_payload(payload, time.time_ns())
        if collector.ignored_names and collector.is_empty:
            names = format_quoted(self._request.names)
            raise InputError(entry_error or f"None of these names is known. Use the model's: {names}.")
        future_counts.set_running_or_notify_cancel()  # a client that disconnects cannot cancel the readings
        self._queue.append((collector.to_poll_result(), future_counts))
        self._request.request_poll()
        if not self._is_open:
            self.close()
        return future_counts, collector.ignored_names, entry_error

    def poll(self, cursor: bytes, after: int) -> PollResult:
        self._is_polled, self._after = bool(self._queue), after
        return self._queue[0][0] if self._is_polled else PollResult()

    def acknowledge_poll(self, counts: Mapping[str, int]) -> None:
        if self._is_polled:
            self._queue.popleft()[1].set_result(counts)
        if self._queue:
            self._request.request_poll()

    def check_connection(self) -> list[str]:
        return []

    def close(self) -> None:
        self._is_open = False
        with suppress(IndexError):
            while True:
                self._queue.popleft()[1].set_exception(
                    RetryableError("The monitor is not running. Send this again.")
                )
