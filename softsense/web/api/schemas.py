"""The JSON bodies of commands, and their validation."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictFloat, ValidationError

from softsense.config.types import ConfigTimestamp, Duration, PositiveDuration
from softsense.errors import InputError

BoundedText = Annotated[str, Field(max_length=1000)]
# Whitespace is collapsed, so that a comment cannot forge a line of a log.
SingleLineText = Annotated[BoundedText, AfterValidator(lambda text: " ".join(text.split()))]


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ActionBody(RequestBody):
    verb: Literal["acknowledge", "shelve", "unshelve", "comment", "accept", "undo"]
    alarm: SingleLineText = ""
    duration: Duration = 0
    comment: SingleLineText = ""


class LabResultBody(RequestBody):
    target: BoundedText
    time: ConfigTimestamp  # UTC if it has no zone
    value: StrictFloat | SingleLineText | None  # required, so that omitting it cannot withdraw a result


class ModelChangeBody(RequestBody):
    verb: Literal["retrain", "promote", "rollback", "discard"]
    version: SingleLineText = ""
    comment: SingleLineText = ""
    history: PositiveDuration | None = None
    start: Annotated[ConfigTimestamp | None, Field(alias="from")] = None
    end: Annotated[ConfigTimestamp | None, Field(alias="to")] = None
    with_alarms: bool = False


def parse_body[Body: RequestBody](schema: type[Body], body: bytes) -> Body:
    """Validate JSON against `schema`, or raise a one-line InputError that names the first invalid field."""
    try:
        return schema.model_validate_json(body)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = f"`{str(first_error['loc'][0])[:50]}`" if first_error["loc"] else "The body"
        raise InputError(f"{location}: {first_error['msg'].removeprefix('Value error, ')}.") from None
