"""A Dask client that can submit tasks for years without leaking memory on the cluster.

The scheduler and the workers keep statistics on each task group indefinitely, and a group ends whenever it
has no task. That would leak kilobytes per shard. So all tasks share one group, which never ends.
"""

import logging
from collections.abc import Callable
from typing import Any
from uuid import uuid4

import dask
from distributed import Client, Future, Security

from softsense.config.plant import SchedulerSettings
from softsense.utils.durations import SECOND

TASK_GROUP = "softsense"
MAX_CONNECT_SECONDS = 5


class LongLivedClient(Client):  # type: ignore[misc]
    def __init__(self, settings: SchedulerSettings) -> None:
        dask.config.set({"distributed.admin.large-graph-warning-threshold": "4GB"})  # the data is the graph
        for name in "distributed", "distributed.client":  # the daemon logs each lost connection itself
            logging.getLogger(name).setLevel(logging.CRITICAL)
        timeout = min(settings.timeout / SECOND, MAX_CONNECT_SECONDS)
        super().__init__(
            settings.address, security=_create_security(settings), timeout=timeout, set_as_default=False
        )
        self._anchor = self.submit(int, key=(TASK_GROUP, "anchor"))  # keeps the group from becoming empty

    def submit_task(
        self, worker: str, task: Callable[..., object], *arguments: object, is_urgent: bool
    ) -> Future:
        return self.submit(
            task, *arguments, key=(TASK_GROUP, uuid4().hex), workers=worker, priority=int(is_urgent)
        )

    def _graph_to_futures(self, *arguments: Any, **options: Any) -> Any:
        """Drop each submission's span metadata, which the scheduler would add to the group's statistics."""
        return super()._graph_to_futures(*arguments, **options | {"span_metadata": None})


def _create_security(settings: SchedulerSettings) -> Security | None:
    if not settings.ca:
        return None
    return Security(
        require_encryption=True,
        tls_ca_file=str(settings.ca),
        tls_client_cert=str(settings.certificate),
        tls_client_key=str(settings.key),
    )
