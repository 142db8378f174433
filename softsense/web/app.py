"""Assembles the FastAPI application: the operator page, the JSON API, /healthz and /metrics."""

import time

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from softsense.config.plant import WebSettings
from softsense.daemon.service import Daemon
from softsense.errors import InputError
from softsense.utils.durations import MINUTE
from softsense.web.access_control import AccessControl
from softsense.web.api.commands import create_command_router
from softsense.web.api.push import create_push_router
from softsense.web.api.queries import create_query_router
from softsense.web.metrics import DaemonCollector
from softsense.web.page import create_page_router

WRITER_HANG_TIMEOUT = 5 * MINUTE  # since the writer thread's last health report


def create_app(daemon: Daemon, settings: WebSettings) -> FastAPI:
    access_control = AccessControl(settings)
    app = FastAPI(
        title="softsense",
        dependencies=[Depends(access_control.check_host_and_origin)],
        openapi_url=None,  # FastAPI's documentation pages load their scripts from the internet
    )
    app.include_router(create_page_router(access_control))
    app.include_router(create_query_router(daemon, access_control))
    app.include_router(create_command_router(daemon, access_control))
    app.include_router(create_push_router(daemon, access_control))  # last: its pattern matches the commands

    registry = CollectorRegistry()
    registry.register(DaemonCollector(daemon))
    ProcessCollector(registry=registry)

    @app.get("/healthz")
    async def check_health() -> Response:  # async, so that it responds while all worker threads are busy
        """The liveness probe. It needs no password, so it reveals no names.

        An unreachable source or output gives "degraded" with status 200, because a restart would not help.
        """
        health = daemon.health
        is_hung = time.time_ns() - health.time > WRITER_HANG_TIMEOUT
        has_failed = is_hung or all(monitor.failure for monitor in health.monitors.values())
        status = "failed" if has_failed else "degraded" if health.error_messages else "ok"
        return JSONResponse(
            {"status": status, "faults": len(health.error_messages)}, 503 if has_failed else 200
        )

    @app.get("/metrics", dependencies=[Depends(access_control.require_permission("view"))])
    def get_metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(InputError)
    def handle_input_error(_: Request, error: InputError) -> Response:
        return JSONResponse({"detail": str(error)}, 400)

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        return JSONResponse({"detail": f"`{first_error['loc'][-1]}`: {first_error['msg']}."}, 400)

    return app
