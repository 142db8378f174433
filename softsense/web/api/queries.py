"""The GET routes. They need the `view` permission."""

from collections.abc import AsyncIterator, Iterator
from datetime import datetime
from time import time_ns
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Query, Response

from softsense.analysis.explanation import EXPLAINABLE_KINDS
from softsense.daemon.deployment.comparison import list_model_versions
from softsense.daemon.ingest.runner import MonitorRunner
from softsense.daemon.service import Daemon
from softsense.daemon.status import get_monitor_status, get_overview
from softsense.daemon.store.reader import StoreReader, format_json_timestamp, serialize_alarm
from softsense.errors import InputError
from softsense.utils.durations import SECOND, parse_duration
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, format_iso, to_timestamp
from softsense.web.access_control import AccessControl, RequestLimiter
from softsense.web.api.diagnostics import read_diagnostics
from softsense.web.api.history import read_explanation, read_trend

MAX_PAGE_SIZE = 1000
MAX_MODEL_CHANGES = 20  # audit entries in the response of /models

PageSize = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)]
EventNumber = Annotated[int, Query(ge=0, le=MAX_TIMESTAMP)]
StartParameter = Annotated[str | None, Query(alias="from")]
EndParameter = Annotated[str | None, Query(alias="to")]


def build_json_response(content: object, status_code: int = 200) -> Response:
    """Encode `content`, with NaN as null, in a response that must not be cached."""
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(msgspec.json.encode(content), status_code, headers, "application/json")


def get_runner(daemon: Daemon, name: str) -> MonitorRunner:
    """Return the runner of the monitor `name`, or raise a 404."""
    if name not in daemon.runners:
        raise HTTPException(404, "There is no monitor of that name. /api/monitors lists them.")
    return daemon.runners[name]


def create_query_router(daemon: Daemon, access_control: AccessControl) -> APIRouter:
    view_permission = Depends(access_control.require_permission("view"))
    router = APIRouter(prefix="/api/monitors", dependencies=[view_permission])
    limiter = RequestLimiter()

    async def acquire_slot() -> AsyncIterator[None]:
        async with limiter.acquire_slot():
            yield

    # The slot is released before the response is sent, so that a slow client cannot hold it.
    concurrency_limit = [Depends(acquire_slot, scope="function")]

    def open_reader() -> Iterator[StoreReader]:
        with StoreReader(daemon.plant.store) as reader:
            yield reader

    Reader = Annotated[StoreReader, Depends(open_reader)]

    def validate_monitor_name(name: str) -> str:
        return get_runner(daemon, name).name

    def get_started_runner(name: str, reader: Reader) -> MonitorRunner:
        runner = get_runner(daemon, name)
        if not hasattr(runner, "model") or name not in reader.get_live_versions():
            raise HTTPException(409, f"The monitor has not started. {runner.health.failure}".strip())
        return runner

    MonitorName = Annotated[str, Depends(validate_monitor_name)]
    StartedRunner = Annotated[MonitorRunner, Depends(get_started_runner)]

    @router.get("")
    def list_monitors(reader: Reader, user: Annotated[str, view_permission]) -> Response:
        return build_json_response(
            {
                "time": format_json_timestamp(time_ns()),
                "user": {"name": user, "may_act": access_control.has_permission(user, "act")},
                "monitors": get_overview(daemon, reader),
            }
        )

    @router.get("/{name}")
    def get_monitor(reader: Reader, monitor: MonitorName) -> Response:
        return build_json_response(get_monitor_status(daemon, reader, monitor))

    @router.get("/{name}/trend", dependencies=concurrency_limit)
    def get_trend(
        reader: Reader,
        runner: StartedRunner,
        start: StartParameter = None,
        end: EndParameter = None,
        span: str = "1d",
    ) -> Response:
        period = _resolve_period(reader, runner.name, start, end, span)
        return build_json_response(read_trend(reader, runner, *period))

    @router.get("/{name}/explanation")
    def get_explanation(
        reader: Reader, runner: StartedRunner, time: str | None = None, tag: str | None = None
    ) -> Response:
        timestamp = _parse_time_parameter(time, "time") if time else reader.get_end_offset(runner.name).time
        if (explanation := read_explanation(reader, runner.name, timestamp, tag)) is None:
            raise HTTPException(404, "No row is stored for that time.")
        return build_json_response(explanation)

    @router.get("/{name}/alarms/{id}")
    def get_alarm(reader: Reader, monitor: MonitorName, id: str) -> Response:
        if (alarm := reader.get_alarm(monitor, id)) is None:
            raise HTTPException(404, "There is no alarm with that id.")
        is_explainable = alarm.kind in EXPLAINABLE_KINDS
        explanation = read_explanation(reader, monitor, alarm.raised, alarm.tag) if is_explainable else None
        events = reader.list_journal_entries(monitor, MAX_TIMESTAMP, MAX_PAGE_SIZE, id)[::-1]
        return build_json_response(serialize_alarm(alarm) | {"events": events, "explanation": explanation})

    @router.get("/{name}/events")
    def list_events(
        reader: Reader, monitor: MonitorName, before: EventNumber = MAX_TIMESTAMP, limit: PageSize = 100
    ) -> Response:
        return build_json_response(reader.list_journal_entries(monitor, before, limit))

    @router.get("/{name}/lab-results")
    def list_lab_results(
        reader: Reader, monitor: MonitorName, limit: PageSize = 50, time: str | None = None
    ) -> Response:
        sample_time = _parse_time_parameter(time, "time") if time else None
        return build_json_response(reader.list_latest_lab_results(monitor, limit, sample_time))

    @router.get("/{name}/health", dependencies=concurrency_limit)
    def get_diagnostics(
        reader: Reader,
        runner: StartedRunner,
        start: StartParameter = None,
        end: EndParameter = None,
        span: str = "30d",
    ) -> Response:
        period = _resolve_period(reader, runner.name, start, end, span)
        return build_json_response(read_diagnostics(daemon, reader, runner.name, *period))

    @router.get("/{name}/audit", dependencies=concurrency_limit)
    def list_audit_entries(reader: Reader, monitor: MonitorName, limit: PageSize = 100) -> Response:
        return build_json_response(reader.list_audit_entries(monitor)[:limit])

    @router.get("/{name}/models", dependencies=concurrency_limit)
    def list_models(reader: Reader, monitor: MonitorName) -> Response:
        request, settings = daemon.trainer.request, daemon.plant.get_monitor(monitor).retrain
        training = None
        if request and request.monitor == monitor:
            training = {"who": request.user, "since": format_json_timestamp(request.time)}
        schedule = {"every": settings.every and settings.every / SECOND, "history": settings.history / SECOND}
        changes = [entry for entry in reader.list_audit_entries(monitor) if entry["about_model"]]
        return build_json_response(
            list_model_versions(reader, monitor)
            | {"training": training, "retrain": schedule, "changes": changes[:MAX_MODEL_CHANGES]}
        )

    @router.get("/{name}/models/{version}", dependencies=concurrency_limit)
    def get_model_file(reader: Reader, monitor: MonitorName, version: str) -> Response:
        if not reader.has_model(version):
            raise HTTPException(404, "There is no model of that version.")
        headers = {"Content-Disposition": f'attachment; filename="{version}.model"'}
        return Response(reader.get_model_file(version), 200, headers, "application/octet-stream")

    return router


def _resolve_period(
    reader: StoreReader, monitor: str, start_text: str | None, end_text: str | None, span: str
) -> tuple[int, int]:
    """Return the start and end timestamps. By default the period ends at the newest row, and lasts `span`."""
    if end_text:
        end = _parse_time_parameter(end_text, "to")
    elif (end := reader.get_end_offset(monitor).time) == MIN_TIMESTAMP:  # no row is stored yet
        end = time_ns()
    if start_text:
        start = _parse_time_parameter(start_text, "from")
    else:
        start = max(end - parse_duration(span), MIN_TIMESTAMP)
    if start > end:
        raise InputError(f"`from` ({format_iso(start)}) is after `to` ({format_iso(end)}). Swap them.")
    return start, end


def _parse_time_parameter(text: str, parameter: str) -> int:
    """Parse ISO 8601 text, as UTC if it has no zone.

    Unlike `parse_timestamp`, this clamps a year that is out of range, so that a query can ask for all time.
    """
    try:
        parsed = datetime.fromisoformat(text.replace(" ", "+"))  # URL decoding turns a + into a space
    except ValueError:
        raise InputError(
            f"`{parameter}` must be a time such as 2025-01-31T06:00:00Z, not {text[:50]!r}."
        ) from None
    return min(max(to_timestamp(parsed), MIN_TIMESTAMP), MAX_TIMESTAMP)
