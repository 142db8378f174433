"""Bounded reads of raw history. A node whose history fails does not stop the others."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from asyncua import ua

from softsense.connectors.opcua.connection import OpcConnection
from softsense.connectors.opcua.values import get_status_code, get_timestamp, is_recorded
from softsense.utils.durations import SECOND
from softsense.utils.timestamps import MAX_TIMESTAMP, to_datetime

MAX_VALUES_PER_SLICE = 200_000
MIN_VALUES_PER_NODE, MAX_VALUES_PER_NODE = 100, 10_000
MAX_EMPTY_PAGES = 100
RETRY_DELAYS_SECONDS = 0, 0.5, 2  # before each attempt
_RESOLUTION = SECOND // 1000  # some servers compare timestamps in whole milliseconds
_RETRYABLE = {
    "BadContinuationPointInvalid",
    "BadNoContinuationPoints",
    "BadOutOfMemory",
    "BadResourceUnavailable",
    "BadServerTooBusy",
    "BadTimeout",
    "BadTooManyOperations",
}


@dataclass
class HistorySlice:
    end: int  # earlier than requested if a node has more values than one slice may hold
    values: dict[str, list[ua.DataValue]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # the name of each failed node's status
    unreadable_count: int = 0  # values without a timestamp


async def read_slice(
    nodes: dict[str, ua.NodeId], start: int, end: int, connection: OpcConnection
) -> HistorySlice:
    """Read the values that were recorded from `start` to `end`, both included."""
    history = HistorySlice(end)
    max_count = min(max(MAX_VALUES_PER_SLICE // len(nodes), MIN_VALUES_PER_NODE), MAX_VALUES_PER_NODE)
    pending = list(nodes)
    for delay in RETRY_DELAYS_SECONDS:
        await asyncio.sleep(delay)
        for name in pending:
            # The standard excludes the end time, though not every server does.
            interval = to_datetime(start), to_datetime(history.end + _RESOLUTION)
            values, failure = await _read_node(connection, nodes[name], *interval, max_count)
            # BadNoData comes both from a node that did not change and from one that is never recorded.
            if failure and not (
                failure == "BadNoData" and await read_previous(nodes[name], start, connection)
            ):
                history.failures[name] = failure
                continue
            history.failures.pop(name, None)
            timestamps = [timestamp for data in values if (timestamp := get_timestamp(data)) < MAX_TIMESTAMP]
            history.unreadable_count += len(values) - len(timestamps)
            history.values[name] = values
            in_range = [timestamp for timestamp in timestamps if start <= timestamp <= history.end]
            if len(values) >= max_count and in_range:
                history.end = min(max(*in_range, start + _RESOLUTION), history.end)
        if not (pending := [name for name, status in history.failures.items() if status in _RETRYABLE]):
            break
    history.values = {
        name: [data for data in values if is_recorded(data) and start <= get_timestamp(data) <= history.end]
        for name, values in history.values.items()
    }
    return history


async def read_previous(node: ua.NodeId, timestamp: int, connection: OpcConnection) -> ua.DataValue | None:
    """Read the last value recorded up to `timestamp`. Unlike a bound, it is never interpolated."""
    values, _ = await _read_node(connection, node, ua.get_win_epoch(), to_datetime(timestamp), max_count=1)
    return next((data for data in values if is_recorded(data) and get_timestamp(data) <= timestamp), None)


async def _read_node(
    connection: OpcConnection, node: ua.NodeId, start: datetime, end: datetime, max_count: int
) -> tuple[list[ua.DataValue], str]:
    """Return the values and "", or no values and the name of the status that the read failed with."""
    details = ua.ReadRawModifiedDetails(
        IsReadModified=False, StartTime=start, EndTime=end, NumValuesPerNode=max_count, ReturnBounds=False
    )
    async with connection.history_semaphore:
        try:
            with suppress(ua.uaerrors.BadTimestampNotSupported):
                return await _read_pages(connection, node, details, ua.TimestampsToReturn.Source), ""
            return await _read_pages(connection, node, details, ua.TimestampsToReturn.Server), ""
        except ua.UaStatusCodeError as error:
            failure = ua.StatusCode(get_status_code(ua.StatusCode(error.code))).name
    await connection.verify_session()  # the history behind a broken session must be read again
    return [], failure


async def _read_pages(
    connection: OpcConnection,
    node: ua.NodeId,
    details: ua.ReadRawModifiedDetails,
    timestamps: ua.TimestampsToReturn,
) -> list[ua.DataValue]:
    """Page until the continuation point is empty, since a server may reuse one point for all pages."""
    item = ua.HistoryReadValueId(NodeId=node)
    parameters = ua.HistoryReadParameters(details, timestamps, False, [item])
    values, empty_page_count = list[ua.DataValue](), 0
    while len(values) < details.NumValuesPerNode and empty_page_count < MAX_EMPTY_PAGES:
        (result,) = await connection.client.uaclient.history_read(parameters)
        result.StatusCode.check()
        page = result.HistoryData.DataValues if isinstance(result.HistoryData, ua.HistoryData) else None
        values += page or []
        empty_page_count += not page
        if not result.ContinuationPoint:
            return values
        item.ContinuationPoint = result.ContinuationPoint
    parameters.ReleaseContinuationPoints = True
    with suppress(ua.UaStatusCodeError):
        await connection.client.uaclient.history_read(parameters)
    if empty_page_count == MAX_EMPTY_PAGES:
        raise ua.UaStatusCodeError(ua.StatusCodes.BadDataUnavailable)
    return values
