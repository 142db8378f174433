"""The route for pushed readings and lab results. It needs the `push` permission."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from softsense.connectors.mapping import MappedSource
from softsense.connectors.push import PushReader
from softsense.daemon.service import Daemon
from softsense.errors import RetryableError
from softsense.web.access_control import AccessControl, RequestLimiter, read_limited_body

MAX_IGNORED_NAMES = 20  # listed in a response


def create_push_router(daemon: Daemon, access_control: AccessControl) -> APIRouter:
    router = APIRouter(dependencies=[Depends(access_control.require_permission("push"))])
    limiter = RequestLimiter()

    @router.post("/api/monitors/{name}/{role}")
    async def submit_payload(
        name: str, role: Literal["readings", "labs"], body: Annotated[bytes, Depends(read_limited_body)]
    ) -> Response:
        """Respond once the payload is stored, with the count of each outcome."""
        poller = daemon.pollers.get((name, role))
        if poller is None or poller.settings.type != "push":
            raise HTTPException(
                404, f'No such monitor takes pushed {role}. Give it {role} = {{ type = "push" }}.'
            )
        try:
            source = poller.source
            if not (isinstance(source, MappedSource) and isinstance(source.source, PushReader)):
                raise RetryableError("The monitor is not running. Send this again.")
            async with limiter.acquire_slot():  # parsed JSON is many times the size of its text
                future, ignored_names, entry_error = await run_in_threadpool(
                    source.source.submit_payload, body
                )
            outcome_counts = await asyncio.wrap_future(future)
        except RetryableError as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
        nonzero_counts = {outcome: total for outcome, total in outcome_counts.items() if total}
        content = nonzero_counts | {"ignored": sorted(ignored_names)[:MAX_IGNORED_NAMES]}
        return JSONResponse(content | {"error": entry_error} if entry_error else content)

    return router
