"""The value types of plant.toml. A ValueError's message is shown after the name of the key."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self
from unicodedata import category
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

from softsense.errors import InputError
from softsense.utils.durations import parse_duration
from softsense.utils.redaction import register_secret, register_url_credentials
from softsense.utils.timestamps import parse_timestamp


class ConfigTable(BaseModel):
    """An immutable TOML table that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    def iter_paths(self) -> Iterator[Path]:
        """Yield every path in this table and its nested tables."""
        for _, value in self:
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, ConfigTable):
                    yield from item.iter_paths()
                elif isinstance(item, Path):
                    yield item


def _parse_duration(text: object, is_long_term: bool = False) -> int:
    try:
        return parse_duration(str(text), is_long_term=is_long_term)
    except InputError as error:
        raise ValueError(f"is invalid: {error}".removesuffix(".")) from None


def _parse_timestamp(value: object) -> int:
    try:
        return parse_timestamp(value)
    except InputError:
        raise ValueError("must be a time such as 2025-01-31T06:00:00Z") from None


def _require_positive(duration: int) -> int:
    if duration <= 0:
        raise ValueError("must be longer than zero")
    return duration


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Return `path` relative to the directory of the configuration file."""
    if not str(path).isprintable():
        raise ValueError(r"has a \ that TOML took for an escape. Put the path in single quotes: 'C:\data'")
    return Path((info.context or {}).get("directory", ""), path.expanduser())


def _validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except LookupError, ValueError, OSError:
        raise ValueError(f'must be a time zone such as "Europe/Berlin" or "UTC", not {name[:70]!r}') from None
    return name


def _validate_name(name: str) -> str:
    # Names become parts of URLs, MQTT topics and InfluxDB tags.
    # \w lacks the combining marks and zero-width joiners with which Hindi, Thai and Persian are written.
    letters = "".join(
        "a" if category(character)[0] == "M" or character in "\u200c\u200d" else character
        for character in name
    )
    if not (re.match(r"\w", name) and re.fullmatch(r"\w([\w .-]{0,62}\w)?", letters)):
        hint = "" if name.isascii() else f". It was read as {name[:70]!r}: if that is garbled, save as UTF-8"
        raise ValueError(
            f"must be 1 to 64 letters and digits, with only spaces, '.', '_' or '-' between them{hint}"
        )
    return name


def create_url_validator(*schemes: str) -> AfterValidator:
    """Return a validator for a URL with no password and one of `schemes` (any, if empty).

    Its errors never quote the URL, which may hold a credential.
    """

    def validate_url(url: object, info: ValidationInfo) -> object:
        if not isinstance(url, str):
            return url
        try:
            parts = urlsplit(url)
            is_valid = not schemes or (parts.scheme in schemes and parts.hostname and parts.port != 0)
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ValueError(f"must be an address such as {(*schemes, 'scheme')[0]}://HOST:PORT")
        if parts.password:
            raise ValueError('holds a password. Take it out, and add password = { env = "NAME" }')
        if (parts.query or parts.fragment) and info.data.get("type") == "influxdb":
            raise ValueError("must end before the ? or #. Give credentials as `username` and `password`")
        register_url_credentials(url)
        return url

    return AfterValidator(validate_url)


type Duration = Annotated[int, BeforeValidator(_parse_duration)]
type PositiveDuration = Annotated[Duration, AfterValidator(_require_positive)]
# Often months long, so "6m" (minutes or months) is rejected as ambiguous.
type LongDuration = Annotated[
    int, BeforeValidator(lambda text: _parse_duration(text, True)), AfterValidator(_require_positive)
]
type ConfigTimestamp = Annotated[int, BeforeValidator(_parse_timestamp)]
type ConfigPath = Annotated[Path, AfterValidator(_resolve_path)]
type TimezoneName = Annotated[str, AfterValidator(_validate_timezone)]
type ConfigName = Annotated[str, AfterValidator(_validate_name)]


class Secret(ConfigTable):
    """The location of a secret. It is read on demand, so `export` and `status` work without it."""

    env: str | None = None
    file: ConfigPath | None = None

    @model_validator(mode="before")
    @classmethod
    def _reject_inline_value(cls, value: object) -> object:
        if not isinstance(value, dict | Secret):
            raise ValueError(
                'is a secret, so it stays out of this file. Write { env = "NAME" } or { file = "PATH" }'
            )
        return value

    @model_validator(mode="after")
    def _validate_location(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise ValueError("needs exactly one of env and file")
        return self

    def read_value(self) -> str:
        """Return the secret, and register it for redaction from logs and errors."""
        if self.file is None:
            if not (value := os.environ.get(self.env or "", "").strip("\r\n")):
                raise InputError(f"The environment variable {self.env} is not set. Put the secret in it.")
            return register_secret(value)
        try:
            value = self.file.read_text("utf-8-sig").strip()
        except OSError, UnicodeError:
            value = ""
        if not value:
            raise InputError(f"Cannot read a secret from {self.file}. Save it there as UTF-8 text.")
        return register_secret(value)


def resolve_secret(value: Secret | str | None) -> str:
    return value.read_value() if isinstance(value, Secret) else value or ""
