"""The arguments and options that several commands share, and their parsing and validation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from softsense.errors import InputError
from softsense.utils.durations import parse_duration
from softsense.utils.timestamps import parse_timestamp
lazy from softsense.config import PlantConfig
lazy from softsense.daemon.store.connection import DATABASE_FILENAME
lazy from softsense.daemon.store.reader import StoreReader
lazy from softsense.records import ReadOptions
lazy from softsense.utils.atomic_write import check_writable

# These are plain assignments, because Typer does not resolve the aliases of `type` statements.
ConfigFile = Annotated[
    Path, typer.Argument(metavar="PLANT.TOML", help="The daemon's config.", show_default=False)
]
MonitorName = Annotated[str, typer.Argument(metavar="MONITOR", help="A monitor's name in the config.")]
Comment = Annotated[str, typer.Option("--comment", "-m", help="The reason, for the journal.")]
User = Annotated[str | None, typer.Option("--who", help="The user name to record. Default: your login.")]
LabsFile = Annotated[Path | None, typer.Option("--labs", metavar="FILE", help="Lab results, by sample time.")]
ReportFile = Annotated[
    Path | None, typer.Option("--report", metavar="FILE", help="Also write a report, as one HTML file.")
]
StartTime = Annotated[
    str | None, typer.Option("--from", metavar="WHEN", help="Use only history from this time on.")
]
EndTime = Annotated[
    str | None, typer.Option("--to", metavar="WHEN", help="Up to this time. A date includes its day.")
]
HistorianMonitor = Annotated[
    str | None,
    typer.Option("--monitor", metavar="NAME", help="If DATA is a plant.toml: whose historian to read."),
]
Timezone = Annotated[
    str | None,
    typer.Option(
        "--timezone",
        metavar="ZONE",
        help="Zone of timestamps that have none, such as Europe/Berlin. Default: the model's, or UTC.",
    ),
]
Dayfirst = Annotated[
    bool | None,
    typer.Option(
        "--dayfirst/--monthfirst",
        show_default=False,
        help="How to read a date such as 03/04/2025. Default: as the file shows, or the model's.",
    ),
]
SamplingPeriod = Annotated[
    str | None,
    typer.Option(
        "--period", metavar="TIME", help="Step of the time grid, such as 1min. Default: from the data."
    ),
]
MissingValues = Annotated[
    list[str] | None,
    typer.Option(
        "--missing", metavar="VALUE", help="A value that means 'bad', such as -9999. May be repeated."
    ),
]
DecimalMark = Annotated[
    str | None,
    typer.Option(
        "--decimal", metavar="MARK", help="'point' or 'comma', where 1,234 is ambiguous in the file."
    ),
]


def parse_read_options(
    timezone: str | None,
    dayfirst: bool | None,
    period: str | None,
    missing: list[str] | None,
    decimal: str | None = None,
) -> ReadOptions:
    parsed_period = None if period is None else parse_duration(period)
    return ReadOptions(timezone, dayfirst, parsed_period, tuple(missing or ()), decimal)


def parse_time_flag(text: str, flag: str, timezone: str | None = None, is_end: bool = False) -> int:
    """Parse the value of `flag` as a timestamp. With `is_end`, a bare date means the end of that day."""
    try:
        return parse_timestamp(text, timezone, is_end=is_end)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def parse_period_flag(text: str, flag: str, timezone: str | None) -> tuple[int, int]:
    """Parse START..END, or a single date, as a pair of timestamps."""
    start_text, separator, end_text = text.partition("..")
    start = parse_time_flag(start_text, flag, timezone)
    end = parse_time_flag(end_text if separator else start_text, flag, timezone, is_end=True)
    if end <= start:
        raise InputError(
            f"{flag} {text} does not end after it starts. Write it like 2025-03-01T08:00..2025-03-02."
        )
    return start, end


def get_live_timezone(plant: PlantConfig, monitor: str) -> str | None:
    """Return the time zone of the monitor's live model, which applies to times given without one."""
    with StoreReader(plant.store) as reader:
        version = reader.get_live_versions().get(monitor)
        return reader.load_model(version).provenance.options.read_options.timezone if version else None


def reject_flags(is_set_by_flag: Mapping[str, object], reason: str) -> None:
    """Raise InputError for the first flag that is set. The message is its name followed by `reason`."""
    for flag, is_set in is_set_by_flag.items():
        if is_set:
            raise InputError(f"{flag} {reason}")


def check_output_paths(input_paths: Sequence[Path | None], output_paths: Sequence[Path | None]) -> None:
    """Raise InputError if an output cannot be written, or would overwrite an input or another output."""
    reserved_paths = {path.resolve() for path in input_paths if path}
    for path in filter(None, output_paths):
        check_writable(path)
        if path.suffix.lower() in (".xlsx", ".xls", ".parquet"):
            raise InputError(f"softsense writes no {path.suffix} files. For a table, give a name in .csv.")
        if path.resolve() in reserved_paths:
            raise InputError(
                f"{path} would be overwritten, but it is still needed. Choose another output name."
            )
        reserved_paths.add(path.resolve())


def list_daemon_files(config_path: Path, plant: PlantConfig) -> list[Path]:
    """Return the files that the daemon depends on: its config, the paths in that, and the database."""
    return [config_path, *plant.iter_paths(), *plant.store.glob(f"{DATABASE_FILENAME}*")]
