"""Writes the latest prediction to a control system, with a quality code and a heartbeat."""

import time
from contextlib import suppress
from math import isfinite

from asyncua import Client, ua

from softsense.columns import TargetColumns
from softsense.config.connections import OpcOutputSettings
from softsense.connectors.base import Output, OutputPayload
from softsense.connectors.opcua.connection import OpcConnection
from softsense.connectors.opcua.session import acquire_session, parse_node_id
from softsense.errors import InputError, RetryableError
from softsense.utils.durations import MINUTE

BAD, UNCERTAIN, GOOD = 0, 1, 2  # bad is zero, which is what a restarted controller holds
_FLOAT_TYPES = ua.VariantType.Float, ua.VariantType.Double


class OpcWriter(Output):
    max_row_count, is_latest_only = 1, True

    def __init__(self, settings: OpcOutputSettings) -> None:
        self._settings = settings
        self._value_node, self._quality_node, self._heartbeat_node = map(
            parse_node_id, (settings.value, settings.quality, settings.heartbeat)
        )
        self._session = acquire_session(settings)
        self._variant_types: dict[ua.NodeId, ua.VariantType] = {}
        self._prediction, self._quality_code, self._expiry = 0.0, BAD, 0
        self._heartbeat_counter, self._last_write_seconds = 0, 0.0

    def send_payloads(self, payloads: list[OutputPayload]) -> None:
        target, payload = self._settings.target, payloads[0]
        if not len(payload.timestamps):
            return
        column_names = TargetColumns(target)
        predictions = payload.columns.get(column_names.prediction)
        if predictions is None or predictions.dtype != float:
            self._expiry = 0
            raise InputError(f"{payload.monitor} predicts no number {target!r}. Correct `target`.")
        self._prediction = float(predictions[-1])
        quality = payload.columns[column_names.quality][-1]
        quality_code = {"good": GOOD, "uncertain": UNCERTAIN}.get(quality, BAD)
        self._quality_code = quality_code if isfinite(self._prediction) else BAD
        self._expiry = int(payload.timestamps[-1]) + (self._settings.max_age or 3 * payload.period + MINUTE)
        self._session.run_operation(self._write_prediction)

    def on_tick(self) -> None:
        """Repeat the write, to restore a restarted server and to mark an expired value as bad."""
        if time.monotonic() - self._last_write_seconds > 0.9:
            self._session.run_operation(self._write_prediction)

    def check_connection(self) -> None:
        async def check_nodes(connection: OpcConnection) -> None:
            client = connection.client
            for node in self._value_node, self._quality_node, self._heartbeat_node:
                await self._get_variant_type(client, node)
                if ua.AccessLevel.CurrentWrite not in await client.get_node(node).get_user_access_level():
                    raise InputError(
                        f"The node {node.to_string()} is read-only. Give this user the right to write."
                    )

        self._session.run_operation(check_nodes)

    def close(self) -> None:
        if self._last_write_seconds:
            self._expiry = 0
            with suppress(RetryableError, InputError):
                self._session.run_operation(self._write_prediction)
        self._session.close()

    async def _write_prediction(self, connection: OpcConnection) -> None:
        # Expiry is tested after connecting, which can be slow.
        is_current = time.time_ns() < self._expiry
        quality_code = self._quality_code if is_current else BAD
        writes = [(self._value_node, self._prediction), (self._quality_node, quality_code)]
        # The order ensures that no value is ever visible with a better quality code than its own.
        for node, value in {GOOD: writes, UNCERTAIN: writes[::-1], BAD: writes[1:]}[quality_code]:
            await self._write_node(connection.client, node, value)
        if is_current:
            self._heartbeat_counter = self._heartbeat_counter % 30_000 + 1  # fits a 16-bit register
            await self._write_node(connection.client, self._heartbeat_node, self._heartbeat_counter)
        self._last_write_seconds = time.monotonic()

    async def _write_node(self, client: Client, node: ua.NodeId, value: float) -> None:
        variant_type = await self._get_variant_type(client, node)
        # Many servers reject a write that includes a status code or a timestamp.
        data = ua.DataValue(
            ua.Variant(float(value) if variant_type in _FLOAT_TYPES else int(value), variant_type), None
        )
        (status,) = await client.uaclient.write_attributes([node], [data], ua.AttributeIds.Value)
        if not status.is_good():
            raise InputError(
                f"Cannot write {node.to_string()}: {status.name}. Check the node and the user's rights."
            )

    async def _get_variant_type(self, client: Client, node: ua.NodeId) -> ua.VariantType:
        if node not in self._variant_types:
            try:
                variant_type = await client.get_node(node).read_data_type_as_variant_type()
            except ua.uaerrors.BadNodeIdUnknown:
                raise InputError(f"There is no node {node.to_string()}. Correct its id.") from None
            if variant_type not in _FLOAT_TYPES and (
                node == self._value_node or "Int" not in variant_type.name
            ):
                expected_type = (
                    "Float or Double" if node == self._value_node else "a number of 16 bits or more"
                )
                raise InputError(
                    f"The node {node.to_string()} is of type {variant_type.name}. "
                    f"Use one that is {expected_type}."
                )
            self._variant_types[node] = variant_type
        return self._variant_types[node]
