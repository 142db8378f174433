"""`softsense inspect`: print how a data file is parsed, and a profile of each tag."""

from collections import Counter
from collections.abc import Iterator
from math import isnan
from pathlib import Path
from typing import Annotated

import typer

from softsense.cli.options import (
    Dayfirst,
    DecimalMark,
    MissingValues,
    SamplingPeriod,
    Timezone,
    parse_read_options,
)
from softsense.utils.durations import format_duration
from softsense.utils.timestamps import to_datetime
lazy from softsense.analysis.data_profile import DataProfile, TagProfile, compute_data_profile
lazy from softsense.connectors.files.inputs import check_file_timezones, read_data_file
lazy from softsense.monitor.grid import Grid, fit_grid
lazy from softsense.tables.parse_context import ParseContext

commands = typer.Typer()
MAX_PRINTED_GAPS = 3
MAX_PRINTED_TEXTS = 8  # per tag


@commands.command()
def inspect(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A CSV, xlsx or Parquet file of readings.")],
    timezone: Timezone = None,
    dayfirst: Dayfirst = None,
    period: SamplingPeriod = None,
    missing: MissingValues = None,
    decimal: DecimalMark = None,
) -> None:
    """Show how a file is parsed, and each tag's data quality."""
    options = parse_read_options(timezone, dayfirst, period, missing, decimal)
    readings, context = read_data_file(data, options)
    check_file_timezones([(data, context)], options)
    grid = fit_grid([readings], options.period)
    profile = compute_data_profile(grid, readings)
    properties = [
        ("File", str(data)),
        *_iter_file_properties(context, grid, profile),
        *(("Note", note) for note in context.notes),
    ]
    tag_rows = [
        _format_tag_row(tag_profile, grid, context.invalid_cell_counts[tag_profile.tag])
        for tag_profile in profile.tags
    ]
    _print_table([list(entry) for entry in properties])
    typer.echo()
    _print_table(
        [["Tag", "Unit", "Description", "Missing", "Lowest", "Median", "Highest", "Remarks"], *tag_rows]
    )


def _iter_file_properties(
    context: ParseContext, grid: Grid, profile: DataProfile
) -> Iterator[tuple[str, str]]:
    yield from context.format_details.items()
    if False in context.zone_flags:
        yield "Zone", context.options.timezone or "none in the file, so taken as UTC; --timezone sets another"
    elif context.zone_flags:
        yield "Zone", "given by the timestamps"
    yield "Rows", f"{context.row_count:,}"
    digital_note = f", of which {len(grid.levels)} digital" if grid.levels else ""
    yield "Tags", f"{len(grid.tags):,}{digital_note}"
    if grid.has_timestamps:
        start, end = _format_time(profile.start, grid), _format_time(profile.end, grid)
        yield "Span", f"{start} to {end} UTC ({format_duration(profile.end - profile.start)})"
        yield "Period", format_duration(grid.period)
    if profile.gaps:
        longest = ", ".join(_format_interval(*gap, grid) for gap in profile.gaps[:MAX_PRINTED_GAPS])
        yield (
            "Gaps",
            f"{len(profile.gaps):,}{'; the longest' * (len(profile.gaps) > MAX_PRINTED_GAPS)}: {longest}",
        )
    else:
        yield "Gaps", "none"


def _format_tag_row(profile: TagProfile, grid: Grid, invalid_counts: Counter[str]) -> list[str]:
    tag, common_texts = profile.tag, invalid_counts.most_common(MAX_PRINTED_TEXTS)
    remarks = {
        "no usable value": profile.missing_fraction == 1,
        f"states {', '.join(grid.levels.get(tag, []))}": tag in grid.levels,
        "flat": profile.is_constant,
        f"stuck for {_format_interval(*profile.flatline, grid)}"
        if profile.flatline
        else "": profile.flatline,
        f"duplicate of {profile.duplicate_of}": profile.duplicate_of,
        f"{profile.outlier_count:,} outlier{'s' * (profile.outlier_count > 1)}": profile.outlier_count,
        ", ".join(f"{text[:60]!r} × {cell_count:,}" for text, cell_count in common_texts): invalid_counts,
        f"{len(invalid_counts) - MAX_PRINTED_TEXTS:,} other words": len(invalid_counts) > MAX_PRINTED_TEXTS,
    }
    statistics = profile.minimum, profile.median, profile.maximum
    statistic_cells = [
        "" if isnan(value) else f"{value + 0.0:.6g}" for value in statistics
    ]  # + 0.0 turns -0 into 0
    missing = "<0.1%" if 0 < profile.missing_fraction < 0.001 else f"{profile.missing_fraction:.1%}"
    identity_cells = [tag, grid.units.get(tag, ""), grid.descriptions.get(tag, "")[:40]]
    return [
        *identity_cells,
        missing,
        *statistic_cells,
        "; ".join(remark for remark, applies in remarks.items() if applies),
    ]


def _format_time(timestamp: int, grid: Grid) -> str:
    if not grid.has_timestamps:
        return f"sample {grid.get_sample_number(timestamp):,}"
    return f"{to_datetime(timestamp):%Y-%m-%d %H:%M:%S}"


def _format_interval(start: int, length: int, grid: Grid) -> str:
    length_text = format_duration(length) if grid.has_timestamps else f"{length // grid.period + 1:,} samples"
    return f"{length_text} from {_format_time(start, grid)}"


def _print_table(rows: list[list[str]]) -> None:
    """Print `rows` in aligned columns, omitting empty columns and replacing control characters."""
    rows = [["".join(char if char.isprintable() else " " for char in cell) for cell in row] for row in rows]
    widths = {
        index: max(map(len, column))
        for index, column in enumerate(zip(*rows, strict=True))
        if any(column[1:])
    }
    for row in rows:
        typer.echo("  ".join(row[index].ljust(width) for index, width in widths.items()).rstrip())
