"""The schema of plant.toml. Durations and timestamps are in nanoseconds."""
# ruff: noqa: RUF012 (pydantic copies defaults)

from collections import Counter
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator, model_validator

from softsense.config.connections import OpcOutputSettings, OutputSettings, SourceSettings
from softsense.config.types import (
    ConfigName,
    ConfigPath,
    ConfigTable,
    ConfigTimestamp,
    Duration,
    LongDuration,
    PositiveDuration,
    Secret,
    create_url_validator,
)
from softsense.errors import InputError
from softsense.utils.durations import DAY, SECOND

type Permission = Literal["view", "act", "push"]


def _validate_limits(limits: tuple[float, float]) -> tuple[float, float]:
    if not limits[0] < limits[1]:
        raise ValueError(
            f"must be [low, high], with low below high, not {list(limits)}. "
            "Write -inf or inf for an open side"
        )
    return limits


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class RetrainSettings(ConfigTable):
    every: LongDuration | None = None
    history: LongDuration = 90 * DAY


class MonitorSettings(ConfigTable):
    name: ConfigName
    model: ConfigPath
    readings: SourceSettings
    labs: SourceSettings | None = None
    start: ConfigTimestamp | None = None
    adapt: bool = True
    specs: dict[str, Annotated[tuple[float, float], AfterValidator(_validate_limits)]] = {}
    wait: Duration = 30 * SECOND
    silence: PositiveDuration | None = None
    retrain: RetrainSettings = RetrainSettings()


class UserSettings(ConfigTable):
    name: ConfigName
    password: Secret
    rights: list[Permission] = ["view"]


class WebSettings(ConfigTable):
    listen: str = "127.0.0.1:8050"
    hosts: list[str] = []
    users: list[UserSettings] = []
    certificate: ConfigPath | None = None
    key: ConfigPath | None = None

    @property
    def host(self) -> str:
        return urlsplit(f"//{self.listen}").hostname or ""

    @property
    def port(self) -> int:
        return urlsplit(f"//{self.listen}").port or 0

    @field_validator("listen")
    @classmethod
    def _validate_listen(cls, listen: str) -> str:
        try:
            if (parts := urlsplit(f"//{listen}")).hostname and parts.port is not None:
                return listen
        except ValueError:
            pass
        raise ValueError('must be HOST:PORT, such as "127.0.0.1:8050"')

    @model_validator(mode="after")
    def _validate_security(self) -> Self:
        # A non-loopback name in `hosts` implies a reverse proxy, which also exposes the server.
        if not self.users and not all(map(is_loopback, [self.host, *self.hosts])):
            raise ValueError(
                "is open to other machines, with no passwords. Add [[web.users]], or use 127.0.0.1"
            )
        if (self.certificate is None) != (self.key is None):
            raise ValueError("needs both certificate and key for TLS")
        return self


class SchedulerSettings(ConfigTable):
    address: Annotated[str, create_url_validator("tls", "tcp")]
    ca: ConfigPath | None = None
    certificate: ConfigPath | None = None
    key: ConfigPath | None = None
    timeout: PositiveDuration = 30 * SECOND

    @model_validator(mode="before")
    @classmethod
    def _expand_address(cls, value: object) -> object:
        return {"address": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_security(self) -> Self:
        parts, tls_paths = urlsplit(self.address), [self.ca, self.certificate, self.key]
        if not all(tls_paths) if parts.scheme == "tls" else any(tls_paths):
            raise ValueError("needs a tls:// address, ca, certificate and key for TLS. Give all four")
        # Task results are unpickled, so an unauthenticated peer could run code in this process.
        if parts.scheme == "tcp" and not is_loopback(parts.hostname or ""):
            raise ValueError("is on another machine, with no TLS. Use tls:// with ca, certificate and key")
        return self


class BackupSettings(ConfigTable):
    folder: ConfigPath
    every: LongDuration = DAY
    keep: Annotated[int, Field(ge=1)] = 7


class LogSettings(ConfigTable):
    format: Literal["plain", "json"] = "plain"
    level: Literal["debug", "info", "warning", "error"] = "info"


class PlantConfig(ConfigTable):
    store: Annotated[ConfigPath, Field(validate_default=True)] = Path("state")
    retention: LongDuration | None = None
    backup: BackupSettings | None = None
    log: LogSettings = LogSettings()
    web: WebSettings | None = None
    scheduler: SchedulerSettings | None = None
    monitors: Annotated[list[MonitorSettings], Field(min_length=1)]
    outputs: list[OutputSettings] = []

    @property
    def named_outputs(self) -> dict[str, OutputSettings]:
        return {output.name or output.type: output for output in self.outputs}

    def get_monitor(self, name: str | None) -> MonitorSettings:
        """Return the monitor called `name`, or the only monitor if `name` is None."""
        for monitor in self.monitors:
            if monitor.name == name or (name is None and len(self.monitors) == 1):
                return monitor
        names = ", ".join(monitor.name for monitor in self.monitors[:20])
        cause = "There are several monitors" if name is None else f"There is no monitor named {name!r}"
        raise InputError(f"{cause}. Name one of: {names}.")

    def get_monitor_names(self, output: OutputSettings) -> list[str]:
        """Return the names of the monitors whose records go to `output`."""
        if isinstance(output, OpcOutputSettings):
            return [output.monitor]
        return [monitor.name for monitor in self.monitors] if output.monitors is None else output.monitors

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        monitors = Counter(monitor.name for monitor in self.monitors)
        outputs = Counter(output.name or output.type for output in self.outputs)
        for table_name, name_counts in ("monitors", monitors), ("outputs", outputs):
            for name, name_count in name_counts.items():
                if name_count > 1:
                    raise ValueError(
                        f"{name_count} {table_name} are named {name!r}. Give each its own `name`"
                    )
        sources = [
            source for monitor in self.monitors for source in (monitor.readings, monitor.labs) if source
        ]
        if self.web is None and any(source.type == "push" for source in sources):
            raise ValueError("a push source needs the web server. Add a [web] table")
        for output_name, output in self.named_outputs.items():
            for name in self.get_monitor_names(output):
                if name not in monitors:
                    raise ValueError(
                        f"the output {output_name!r} names the monitor {name!r}. Add it, or correct the name"
                    )
        return self
