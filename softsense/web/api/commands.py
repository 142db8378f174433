"""The POST routes. They need the `act` permission, and respond once the change is stored."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Response

from softsense.daemon.ingest.lab_results import parse_manual_result
from softsense.daemon.service import Daemon
from softsense.daemon.store.records import ModelChange, RetrainingPeriod, UserRequest
from softsense.errors import InputError, MonitorStoppedError, ShutdownError
from softsense.monitor.persistence import from_bytes
from softsense.records import Action
from softsense.web.access_control import AccessControl, read_limited_body
from softsense.web.api.queries import build_json_response, get_runner
from softsense.web.api.schemas import ActionBody, LabResultBody, ModelChangeBody, parse_body

REQUEST_TIMEOUT_SECONDS = 60
LimitedBody = Annotated[bytes, Depends(read_limited_body)]


def create_command_router(daemon: Daemon, access_control: AccessControl) -> APIRouter:
    act_permission = Depends(access_control.require_permission("act"))
    # A dependency of the router too, so that it is checked before a body is read.
    router = APIRouter(prefix="/api/monitors/{name}", dependencies=[act_permission])
    UserName = Annotated[str, act_permission]

    def execute_request(request: UserRequest) -> Response:
        get_runner(daemon, request.monitor)  # raises a 404 for an unknown monitor
        try:
            rejection_reason = daemon.submit_request(request).result(REQUEST_TIMEOUT_SECONDS)
        except TimeoutError:
            detail = "The daemon is busy. It will do this when it can: do not repeat it."
            raise HTTPException(504, detail) from None
        except ShutdownError, MonitorStoppedError:
            detail = "The monitor has stopped, and nothing changed. Try again later."
            raise HTTPException(503, detail) from None
        if rejection_reason:
            raise HTTPException(409, rejection_reason)
        return build_json_response({"done": request.format_summary()})

    @router.post("/actions")
    def submit_action(name: str, user: UserName, body: LimitedBody) -> Response:
        command = parse_body(ActionBody, body)
        if command.verb == "comment" and not command.comment:
            raise InputError('`comment` is empty. Give its text when `verb` is "comment".')
        action = Action(command.verb, user, command.alarm, command.duration, command.comment)
        return execute_request(UserRequest(name, user, action))

    @router.post("/lab-results")
    def submit_lab_result(name: str, user: UserName, body: LimitedBody) -> Response:
        entry = parse_body(LabResultBody, body)
        model = getattr(get_runner(daemon, name), "model", None)  # absent until it has loaded
        lab = parse_manual_result(entry.target, entry.time, entry.value, model)
        return execute_request(UserRequest(name, user, lab=lab))

    @router.post("/model-changes")
    def submit_model_change(name: str, user: UserName, body: LimitedBody) -> Response:
        command = parse_body(ModelChangeBody, body)
        if command.verb != "retrain":
            change = ModelChange(command.verb, command.version, command.comment)
            return execute_request(UserRequest(name, user, change=change))
        default_history = get_runner(daemon, name).settings.retrain.history
        period = RetrainingPeriod(
            command.history or default_history, command.start, command.end, command.with_alarms
        )
        try:
            daemon.trainer.start(name, user, period, command.comment)
        except InputError as error:
            raise HTTPException(409, str(error)) from None
        return build_json_response({"started": "retrain"}, 202)

    @router.post("/candidate")
    def submit_candidate(name: str, user: UserName, body: LimitedBody) -> Response:
        change = ModelChange("propose", from_bytes(body, "The body").version, file=body)
        return execute_request(UserRequest(name, user, change=change))

    return router
