"""One open OPC UA session, and the requests that must obey its server's operation limits."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Self

from asyncua import Client, ua

from softsense.tables.options import normalize_name

MAX_NODES_PER_READ = 500
MAX_CONTINUATION_POINTS = 8
MAX_BROWSE_REQUESTS, MAX_BROWSED_NODES, MAX_REFERENCES_PER_PAGE = 1000, 100_000, 1000


class OpcConnection:
    def __init__(self, client: Client, max_nodes_per_read: int, max_continuation_points: int) -> None:
        self.client, self._max_nodes_per_read = client, max_nodes_per_read
        self.history_semaphore = asyncio.Semaphore(max_continuation_points)
        self._browse_lock = asyncio.Lock()
        self._nodes_by_folded_id: dict[str, set[ua.NodeId]] | None = None

    @classmethod
    async def from_client(cls, client: Client) -> Self:
        async def read_limit(identifier: int, maximum: int) -> int:
            """Return the server's limit, capped at `maximum`. A limit that is 0 or absent means none."""
            (data,) = await client.uaclient.read_attributes([ua.NodeId(identifier)], ua.AttributeIds.Value)
            limit = data.to_python()
            return min(limit, maximum) if isinstance(limit, int) and limit > 0 else maximum

        ids = ua.ObjectIds
        return cls(
            client,
            await read_limit(
                ids.Server_ServerCapabilities_OperationLimits_MaxNodesPerRead, MAX_NODES_PER_READ
            ),
            await read_limit(
                ids.Server_ServerCapabilities_MaxHistoryContinuationPoints, MAX_CONTINUATION_POINTS
            ),
        )

    async def verify_session(self) -> None:
        """Raise if the session is broken. A failed request alone does not show that."""
        await self.client.nodes.server_state.read_data_value(raise_on_bad_status=False)

    async def read_values(self, nodes: list[ua.NodeId]) -> list[ua.DataValue]:
        values: list[ua.DataValue] = []
        while requested := nodes[len(values) : len(values) + self._max_nodes_per_read]:
            parameters = ua.ReadParameters(
                TimestampsToReturn=ua.TimestampsToReturn.Both,
                NodesToRead=[ua.ReadValueId(node, ua.AttributeIds.Value) for node in requested],
            )
            try:
                results = await self.client.uaclient.read(parameters)
            except ua.uaerrors.BadTooManyOperations:  # a limit that the server does not publish
                if len(requested) == 1:
                    raise
                self._max_nodes_per_read = len(requested) // 2
                continue
            if len(results) != len(requested):
                raise ua.UaError(f"it returned {len(results)} values for {len(requested)} nodes")
            values += results
        return values

    async def match_node(self, node: ua.NodeId) -> ua.NodeId:
        """Return the only node whose string id differs from `node` just in case or spacing, else `node`."""
        if not isinstance(node.Identifier, str):
            return node
        async with self._browse_lock:
            if self._nodes_by_folded_id is None:
                self._nodes_by_folded_id = await self._index_variables()
        matches = self._nodes_by_folded_id.get(normalize_name(node.to_string()), set())
        return next(iter(matches)) if len(matches) == 1 else node

    async def _index_variables(self) -> dict[str, set[ua.NodeId]]:
        """Browse the Objects folder breadth first, one node and so one continuation point at a time."""
        index: dict[str, set[ua.NodeId]] = {}
        queue, visited = deque([ua.NodeId(ua.ObjectIds.ObjectsFolder)]), set[ua.NodeId]()
        continuation_point = None
        try:
            for _ in range(MAX_BROWSE_REQUESTS):
                if len(visited) >= MAX_BROWSED_NODES or not (continuation_point or queue):
                    break
                page = await (
                    self._browse_next(continuation_point)
                    if continuation_point
                    else self._browse_node(queue.popleft())
                )
                continuation_point = page.ContinuationPoint
                for reference in page.References or []:
                    node = ua.NodeId(reference.NodeId.Identifier, reference.NodeId.NamespaceIndex)
                    if reference.NodeClass == ua.NodeClass.Variable:
                        index.setdefault(normalize_name(node.to_string()), set()).add(node)
                    elif node.NamespaceIndex and node not in visited:  # namespace 0 has no plant data
                        queue.append(node)
                    visited.add(node)
            if continuation_point:
                with suppress(IndexError):  # a server may return no result for a release
                    await self._browse_next(continuation_point, release=True)
        except ua.UaStatusCodeError:  # a server may refuse browsing and still allow reading
            await self.verify_session()
        return index

    async def _browse_node(self, node: ua.NodeId) -> ua.BrowseResult:
        description = ua.BrowseDescription(
            NodeId=node,
            BrowseDirection=ua.BrowseDirection.Forward,
            ReferenceTypeId=ua.NodeId(ua.ObjectIds.HierarchicalReferences),
            IncludeSubtypes=True,
            NodeClassMask=ua.NodeClass.Object | ua.NodeClass.Variable,
            ResultMask=ua.BrowseResultMask.NodeClass,
        )
        parameters = ua.BrowseParameters(
            RequestedMaxReferencesPerNode=MAX_REFERENCES_PER_PAGE, NodesToBrowse=[description]
        )
        return (await self.client.uaclient.browse(parameters))[0]

    async def _browse_next(self, continuation_point: bytes, release: bool = False) -> ua.BrowseResult:
        parameters = ua.BrowseNextParameters(release, [continuation_point])
        return (await self.client.uaclient.browse_next(parameters))[0]
