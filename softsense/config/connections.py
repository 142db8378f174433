"""The settings of each type of source and output. Field names are the keys of plant.toml."""
# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from softsense.config.types import (
    ConfigName,
    ConfigPath,
    ConfigTable,
    PositiveDuration,
    Secret,
    TimezoneName,
    create_url_validator,
)
from softsense.records import Kind, Priority, ReadOptions
from softsense.utils.durations import SECOND

# For a URL that may itself be a credential, as that of a chat service is.
type TextOrSecret = Annotated[
    Annotated[str, Tag("text")] | Annotated[Secret, Tag("secret")],
    Discriminator(lambda value: "secret" if isinstance(value, dict | Secret) else "text"),
]


class ServerSettings(ConfigTable):
    username: str | None = None
    password: Secret | None = None
    timeout: PositiveDuration = 30 * SECOND


class InfluxServerSettings(ServerSettings):
    type: Literal["influxdb"]
    url: Annotated[str, create_url_validator("http", "https")]
    database: str
    retention_policy: str | None = None
    token: Secret | None = None
    ca: ConfigPath | None = None


class MqttServerSettings(ServerSettings):
    type: Literal["mqtt"]
    url: Annotated[str, create_url_validator("mqtt", "mqtts")]
    ca: ConfigPath | None = None


class OpcServerSettings(ServerSettings):
    type: Literal["opcua"]
    url: Annotated[str, create_url_validator("opc.tcp")]
    server_certificate: ConfigPath | None = None
    certificate: ConfigPath | None = None
    key: ConfigPath | None = None
    security: Literal["encrypt", "none"] = "encrypt"

    @model_validator(mode="after")
    def _validate_security(self) -> Self:
        if self.security == "encrypt" and not (self.server_certificate and self.certificate and self.key):
            raise ValueError('needs server_certificate, certificate and key, or else security = "none"')
        if self.security == "none" and self.password:
            raise ValueError('would send its password unprotected. Use security = "encrypt"')
        return self


class BaseSourceSettings(ConfigTable):
    cursor_prefix: ClassVar[str]  # stored in `identity`; changing it invalidates every stored cursor
    tags: dict[str, str] = {}  # tag name in the model -> tag name in the source
    poll: PositiveDuration | None = None
    missing: list[str | float] = []

    @property
    def identity(self) -> str:
        """The key that ties a stored cursor to these settings.

        It has a file's name without its directory, so that the directory can be moved.
        """
        file_key = ""
        if isinstance(self, FileSource):
            file_key = f"{self.path.name} {self.timezone} {self.dayfirst} {self.decimal}"
        return f"{self.cursor_prefix} {file_key} {sorted(self.tags.items())}"

    @property
    def read_options(self) -> ReadOptions:
        options = self.model_dump(include={"timezone", "dayfirst", "decimal"})
        return ReadOptions(missing=tuple(map(str, self.missing)), **options)

    def apply_defaults(self, defaults: ReadOptions) -> Self:
        """Return a copy whose unset `timezone` and `missing` come from the model's `defaults`.

        Take `identity` from the original, so that a cursor does not depend on the model.
        """
        values = {"timezone": defaults.timezone, "missing": list(defaults.missing)}
        unset_keys = type(self).model_fields.keys() - self.model_fields_set
        return self.model_copy(
            update={key: values[key] for key in values if values[key] and key in unset_keys}
        )


class FileSource(BaseSourceSettings):
    cursor_prefix = "FileSource"
    type: Literal["file"]
    path: ConfigPath
    timezone: TimezoneName | None = None
    dayfirst: bool | None = None
    decimal: Literal["point", "comma"] | None = None


class InfluxSource(BaseSourceSettings, InfluxServerSettings):
    cursor_prefix = "InfluxSource"
    measurement: str
    tag_key: str | None = None  # narrow schema: the InfluxDB tag whose value is the process tag's name
    field: str = "value"
    where: dict[str, str] = {}


class SqlSource(BaseSourceSettings, ServerSettings):
    cursor_prefix = "SqlSource"
    type: Literal["sql"]
    url: Annotated[TextOrSecret, create_url_validator()]
    table: str | None = None
    query: str | None = None
    time_column: str = "time"
    tag_column: str | None = None  # narrow schema: the column that holds the tag name
    value_column: str = "value"
    quality_column: str | None = None
    good: list[int | str] = ["good", 192]
    available_column: str | None = None
    timezone: TimezoneName | None = None

    @model_validator(mode="after")
    def _validate_relation(self) -> Self:
        if (self.table is None) == (self.query is None):
            raise ValueError("needs exactly one of table and query")
        return self


class OpcSource(BaseSourceSettings, OpcServerSettings):
    cursor_prefix = "OpcSource"
    node: str = "ns=2;s={tag}"
    uncertain: Literal["missing", "use"] = "missing"


class MqttSource(BaseSourceSettings, MqttServerSettings):
    cursor_prefix = "MqttSource"
    topic: str
    client_id: str | None = None


class PushSource(BaseSourceSettings):
    cursor_prefix = "PushSource"
    type: Literal["push"]


class BaseOutputSettings(ConfigTable):
    accepts_rows: ClassVar[bool] = True
    name: ConfigName | None = None
    monitors: list[str] | None = None
    kinds: list[Kind] | None = None
    priority: Priority = "low"


class InfluxOutputSettings(BaseOutputSettings, InfluxServerSettings):
    measurement: str = "softsense"


class WebhookOutputSettings(BaseOutputSettings):
    accepts_rows = False
    type: Literal["webhook"]
    url: Annotated[TextOrSecret, create_url_validator("http", "https")]
    token: Secret | None = None
    ca: ConfigPath | None = None
    timeout: PositiveDuration = 30 * SECOND


class MqttOutputSettings(BaseOutputSettings, MqttServerSettings):
    topic: Annotated[str, Field(pattern=r"^[^#+]+$")] = "softsense"


class AppriseOutputSettings(BaseOutputSettings):
    accepts_rows = False
    type: Literal["apprise"]
    url: TextOrSecret
    priority: Priority = "medium"
    burst: Annotated[int, Field(ge=1)] = 5
    spacing: PositiveDuration = 60 * SECOND
    timezone: TimezoneName = "UTC"


class OpcOutputSettings(BaseOutputSettings, OpcServerSettings):
    monitor: str
    target: str
    value: str
    quality: str
    heartbeat: str
    max_age: PositiveDuration | None = None


type SourceSettings = Annotated[
    FileSource | InfluxSource | SqlSource | OpcSource | MqttSource | PushSource, Field(discriminator="type")
]
type OutputSettings = Annotated[
    InfluxOutputSettings
    | WebhookOutputSettings
    | MqttOutputSettings
    | AppriseOutputSettings
    | OpcOutputSettings,
    Field(discriminator="type"),
]
