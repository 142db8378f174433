"""Creates a connector from its settings. Imports are lazy, since some connectors need an extra."""

from collections.abc import Callable, Mapping
from typing import Any

from softsense.config.connections import OutputSettings, SourceSettings
from softsense.connectors.base import Output, SourceRequest
from softsense.connectors.mapping import MappedSource
from softsense.errors import InputError
from softsense.utils.formatting import format_install_hint
lazy from softsense.connectors.apprise import AppriseWriter
lazy from softsense.connectors.files.source import FileReader
lazy from softsense.connectors.influxdb.reader import InfluxReader
lazy from softsense.connectors.influxdb.writer import InfluxWriter
lazy from softsense.connectors.mqtt import MqttReader, MqttWriter
lazy from softsense.connectors.opcua.reader import OpcReader
lazy from softsense.connectors.opcua.writer import OpcWriter
lazy from softsense.connectors.push import PushReader
lazy from softsense.connectors.sql.reader import SqlReader
lazy from softsense.connectors.webhook import WebhookWriter

# Each lambda defers the import until it is called.
_SOURCES: dict[str, Callable[[], Any]] = {
    "file": lambda: FileReader,
    "influxdb": lambda: InfluxReader,
    "mqtt": lambda: MqttReader,
    "opcua": lambda: OpcReader,
    "push": lambda: PushReader,
    "sql": lambda: SqlReader,
}
_OUTPUTS: dict[str, Callable[[], Any]] = {
    "apprise": lambda: AppriseWriter,
    "influxdb": lambda: InfluxWriter,
    "mqtt": lambda: MqttWriter,
    "opcua": lambda: OpcWriter,
    "webhook": lambda: WebhookWriter,
}


def connect_source(settings: SourceSettings, request: SourceRequest) -> MappedSource:
    source_class, settings = (
        _import_connector(settings.type, _SOURCES),
        settings.apply_defaults(request.read_options),
    )
    return MappedSource(lambda mapped_request: source_class(settings, mapped_request), settings, request)


def connect_output(settings: OutputSettings) -> Output:
    output: Output = _import_connector(settings.type, _OUTPUTS)(settings)
    return output


def _import_connector(connector_type: str, importers: Mapping[str, Callable[[], Any]]) -> Any:
    try:
        return importers[connector_type]()
    except ModuleNotFoundError as error:
        raise InputError(
            f"{connector_type} needs the package {error.name}. {format_install_hint(connector_type)}"
        ) from None
