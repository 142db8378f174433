"""OPC UA source: reads all nodes at every poll, and fills missed steps from the server's history.

Unlike a subscription, a read cannot fail silently, and it confirms that an unchanged value is current.
"""

import re
import time
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import nan
from operator import itemgetter

from asyncua import ua

from softsense.config.connections import OpcSource
from softsense.connectors.base import PollResult, Source, SourceRequest
from softsense.connectors.opcua.connection import OpcConnection
from softsense.connectors.opcua.history import read_previous, read_slice
from softsense.connectors.opcua.session import acquire_session, parse_node_id
from softsense.connectors.opcua.values import get_status_code, get_timestamp, get_value
from softsense.errors import InputError
from softsense.records import Readings
from softsense.tables.samples import build_readings
from softsense.utils.durations import DAY
from softsense.utils.formatting import format_quoted
from softsense.utils.timestamps import MAX_CLOCK_SKEW

DEFAULT_HISTORY_SPAN = 30 * DAY  # for a monitor without a start time
LAB_LOOK_BACK = 14 * DAY  # at each connection
CELLS_PER_SLICE = 20_000  # steps times nodes
_ABSENT_NODE_CODES = ua.StatusCodes.BadNodeIdUnknown, ua.StatusCodes.BadNodeIdInvalid
_NO_HISTORY_STATUS = re.compile("History|Unsupported|NotSupported|NodeId|NotReadable|Access|NotImpl")

type _Sample = tuple[str, int, object]  # name, timestamp and value


class OpcReader(Source):
    def __init__(self, settings: OpcSource, request: SourceRequest) -> None:
        self._request = request
        self._get_value = partial(get_value, use_uncertain=settings.uncertain == "use")
        self._nodes = {name: parse_node_id(_format_node_id(name, settings.node)) for name in request.names}
        self._historized_names = list(self._nodes)
        self._history_start: int | None = None  # nothing before this is read from the history
        self._read_until = 0  # the timestamp up to which values have been read
        self._labs_after = 0  # earlier samples serve only to tell a new result from a repeat
        self._is_backfilling = True
        self._held_values: dict[str, object] = {}  # the values at `_read_until`
        self._live_values: dict[str, ua.DataValue] = {}  # from the last live read
        self._last_samples: dict[str, tuple[int, object]] = {}
        self._notes: list[str] = []  # of the poll in progress
        self._unreadable_count = 0  # of the poll in progress
        self._session = acquire_session(settings)

    def poll(self, cursor: bytes, after: int) -> PollResult:
        self._notes, self._unreadable_count = [], 0
        if self._history_start is None:
            self._history_start = self._read_until = self._initialize_history(cursor, after)
        if self._is_backfilling and self._historized_names:
            poll_result = self._poll_history(self._read_until)
        elif self._request.tags:
            poll_result = self._poll_live_values(max(after, self._history_start))
        else:
            poll_result = self._poll_lab_results(cursor, after)
        return replace(poll_result, notes=self._notes, unreadable_count=self._unreadable_count)

    def check_connection(self) -> list[str]:
        self._session.run_operation(self._match_nodes)
        required = self._request.tags or self._request.targets
        return [self._nodes[name].to_string() for name in required if self._is_absent(name)]

    def close(self) -> None:
        self._session.close()

    def _initialize_history(self, cursor: bytes, after: int) -> int:
        """Check the nodes, and return the time from which the history is needed."""
        if absent := self.check_connection():
            server = self._session.description
            message = f"There is no node {format_quoted(absent)} on {server}. Set `node` or `tags`."
            if len(absent) == len(self._request.tags or self._request.targets):
                raise InputError(message)
            self._notes.append(message)
        now, cursor_timestamp = time.time_ns(), int(cursor or 0)
        # Only lab results have a cursor. They are read again, since some are entered with an earlier time.
        # A cursor in the future was stored under a wrong clock, and is ignored.
        self._labs_after = cursor_timestamp - LAB_LOOK_BACK if cursor_timestamp <= now else 0
        start = max(after if after > 0 else now - DEFAULT_HISTORY_SPAN, self._labs_after - DAY)
        self._held_values = {
            name: self._get_value(data)
            for name, data in self._live_values.items()
            if get_timestamp(data) <= start
        }
        return start

    def _poll_live_values(self, after: int) -> PollResult:
        is_reconnected = not self._last_samples
        changed = self._read_changes()
        now = time.time_ns()
        if future_names := [name for name, timestamp, _ in changed if timestamp > now + MAX_CLOCK_SKEW]:
            self._notes.append(
                f"the timestamps of {format_quoted(future_names)} are in the future. Check the source's clock"
            )
        # All tags get the newest timestamp, so one that is ahead of the clock would close future steps.
        changed = [
            (name, timestamp if name in future_names else min(timestamp, now), value)
            for name, timestamp, value in changed
        ]
        # A change of any tag confirms the others at its timestamp. With no change, there is no new data.
        change_timestamps = [
            timestamp for _, timestamp, value in changed if value is not nan and timestamp <= now
        ]
        if not change_timestamps and (is_reconnected or all(value is not nan for _, _, value in changed)):
            return PollResult(_to_readings(changed))
        newest = max(change_timestamps, default=now)
        has_missed_step = newest - self._read_until > 1.5 * self._request.period
        # Not directly after a history read: a slow server, or a fast server clock, would cause a loop.
        if has_missed_step and self._historized_names and not is_reconnected:
            self._is_backfilling, self._last_samples = True, {}
            return PollResult(has_more=True)
        # A timestamp in the distant past must not start a read of all the history since.
        self._read_until = max(newest, after)
        self._held_values = {name: value for name, (_, value) in self._last_samples.items()}
        if is_reconnected and newest <= after:
            return PollResult()
        earlier = [sample for sample in changed if after < sample[1] < newest]
        return PollResult(
            _to_readings(earlier + [(name, newest, value) for name, (_, value) in self._last_samples.items()])
        )

    def _poll_lab_results(self, cursor: bytes, after: int) -> PollResult:
        """Read the live values, and from history any results that they superseded since the last poll."""
        previous, now = dict(self._last_samples), time.time_ns()
        changed, skipped = self._read_changes(), list[_Sample]()
        for name, timestamp, _ in changed:
            if name in previous and name in self._historized_names:
                start, end = max(previous[name][0], after, now - DEFAULT_HISTORY_SPAN), min(timestamp, now)
                if start < end:
                    samples, _, _ = self._read_history([name], start, end)
                    skipped += [sample for sample in samples if sample[1] > start]
        return PollResult(_to_readings(skipped + changed), cursor=b"%d" % now if changed else cursor)

    def _read_changes(self) -> list[_Sample]:
        """Return the samples whose value or source timestamp has changed since the last poll."""
        self._session.run_operation(self._read_live_values)
        changed, now = list[_Sample](), time.time_ns()
        for name, data in self._live_values.items():
            timestamp, value = get_timestamp(data, now), self._get_value(data)
            previous = self._last_samples.get(name)
            if (
                not previous
                or repr(previous[1]) != repr(value)
                or (data.SourceTimestamp and previous[0] != timestamp)
            ):
                changed.append((name, timestamp, value))
            self._last_samples[name] = timestamp, value
        return changed

    def _poll_history(self, start: int) -> PollResult:
        now = time.time_ns()
        if start >= now:  # a server would read such a range backwards
            self._is_backfilling = False
            return PollResult(has_more=True)
        end = min(start + max(CELLS_PER_SLICE // len(self._nodes), 10) * self._request.period, now)
        samples, end, names_read = self._read_history(self._historized_names, start, end)
        if self._request.tags:
            poll_result = PollResult(
                _to_readings(self._fill_steps(samples, start, names_read)),
                has_more=True,
                complete_until=end - 1,
            )
        else:
            new_samples = [sample for sample in samples if sample[1] > start]
            poll_result = PollResult(
                _to_readings(new_samples), cursor=b"%d" % end, has_more=True, complete_until=self._labs_after
            )
        self._read_until, self._is_backfilling = end, end < now
        return poll_result

    def _fill_steps(self, samples: list[_Sample], start: int, names_read: list[str]) -> list[_Sample]:
        """Forward-fill all tags in each step in which any tag changed, as a live read would.

        The history holds only changes.
        """
        self._held_values = {
            name: self._held_values[name] for name in names_read if name in self._held_values
        }
        for name in names_read if samples else []:
            if name not in self._held_values and (
                data := self._session.run_operation(partial(read_previous, self._nodes[name], start))
            ):
                self._held_values[name] = self._get_value(data)
        # Of a node without history, only the current value is known, and only since its timestamp.
        live_samples = [
            (name, get_timestamp(self._live_values[name]), self._get_value(self._live_values[name]))
            for name in self._nodes.keys() - names_read
        ]
        filled, origin = list[_Sample](), self._request.origin
        for _, group in groupby(samples, lambda sample: (origin - sample[1]) // self._request.period):
            step = list(group)
            self._held_values |= {name: value for name, _, value in step}
            if (newest := step[-1][1]) > start:
                filled += [(name, newest, value) for name, value in self._held_values.items()]
                filled += [
                    (name, newest, value if live_timestamp <= newest else nan)
                    for name, live_timestamp, value in live_samples
                ]
        return filled

    def _read_history(self, names: list[str], start: int, end: int) -> tuple[list[_Sample], int, list[str]]:
        """Return the samples in time order, the time that they reach, and the names whose read succeeded."""
        history = self._session.run_operation(
            partial(read_slice, {name: self._nodes[name] for name in names}, start, end)
        )
        self._unreadable_count += history.unreadable_count
        for status in sorted(set(history.failures.values())):
            failed = [name for name, failure in history.failures.items() if failure == status]
            self._notes.append(
                f"{self._session.description} returned no history for {format_quoted(failed)} ({status}), "
                "so values that were not read live are missing"
            )
            if _NO_HISTORY_STATUS.search(status):
                self._historized_names = [name for name in self._historized_names if name not in failed]
        samples = [
            (name, get_timestamp(data), self._get_value(data))
            for name, values in history.values.items()
            for data in values
        ]
        return sorted(samples, key=itemgetter(1)), history.end, list(history.values)

    async def _match_nodes(self, connection: OpcConnection) -> None:
        """Match absent node ids ignoring case, as every source does for tag names."""
        await self._read_live_values(connection)
        if absent := [name for name in self._nodes if self._is_absent(name)]:
            self._nodes |= {name: await connection.match_node(self._nodes[name]) for name in absent}
            await self._read_live_values(connection)

    async def _read_live_values(self, connection: OpcConnection) -> None:
        values = await connection.read_values(list(self._nodes.values()))
        self._live_values = dict(zip(self._nodes, values, strict=True))

    def _is_absent(self, name: str) -> bool:
        return get_status_code(self._live_values[name].StatusCode) in _ABSENT_NODE_CODES


def _format_node_id(name: str, pattern: str) -> str:
    return name if name.startswith(("ns=", "i=", "s=")) else pattern.replace("{tag}", name)


def _to_readings(samples: list[_Sample]) -> Readings:
    return build_readings(*zip(*samples, strict=True)) if samples else Readings([])
