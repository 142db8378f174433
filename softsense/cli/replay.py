"""`softsense replay`: run the engine over recorded history, and write its results."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from softsense.cli import options
from softsense.cli.history import load_history
from softsense.cli.progress import show_progress
from softsense.errors import InputError
from softsense.utils.durations import format_duration
lazy from softsense.connectors.files import write_events, write_results
lazy from softsense.monitor.engine import Monitor
lazy from softsense.monitor.grid import Grid
lazy from softsense.monitor.grid.tag_formatter import TagFormatter
lazy from softsense.monitor.persistence import load
lazy from softsense.records import Action, Event, Results
lazy from softsense.reports.backtest import BacktestReport

commands = typer.Typer()
MAX_PRINTED_EVENTS = 20


@commands.command()
def replay(
    model_path: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A file from `train`. It is not changed.")
    ],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="An export, or a plant.toml.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The results, as CSV.")],
    labs: options.LabsFile = None,
    events: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the alarms and events.")
    ] = None,
    report: options.ReportFile = None,
    adapt: Annotated[bool, typer.Option(help="Adapt the model, as the daemon does.")] = True,
    accept: Annotated[
        list[str] | None, typer.Option(metavar="WHEN", help="Accept a new normal then, as an operator would.")
    ] = None,
    start: options.StartTime = None,
    end: options.EndTime = None,
    monitor: options.HistorianMonitor = None,
    timezone: options.Timezone = None,
    dayfirst: options.Dayfirst = None,
    period: options.SamplingPeriod = None,
    missing: options.MissingValues = None,
    decimal: options.DecimalMark = None,
) -> None:
    """Run the daemon's engine over history."""
    options.check_output_paths([model_path, data, labs], [output, events, report])
    read_options = options.parse_read_options(timezone, dayfirst, period, missing, decimal)
    all_events: list[Event] = []
    status_counts: Counter[str] = Counter()

    with show_progress("Reading") as report_progress:
        model = load(model_path)
        grid, defaults = model.grid, model.provenance.options.read_options
        accept_times = [
            options.parse_time_flag(text, "--accept", timezone or defaults.timezone) for text in accept or []
        ]
        actions = [(timestamp, Action("accept", "replay")) for timestamp in accept_times]
        if read_options.period not in (None, grid.period):
            raise InputError(
                f"--period is {period}, but {model_path} works in steps of {format_duration(grid.period)}. "
                "Leave out --period, or train with the same one."
            )
        history = load_history(
            [data], labs, read_options, (start, end), monitor, model.targets, grid, defaults
        )
        [readings] = history.runs
        backtest = BacktestReport(model) if report else None
        format_time = TagFormatter(grid).format_time

        def iter_results() -> Iterator[Results]:
            for block in Monitor(model, adapt=adapt).replay(readings, history.labs, actions):
                all_events.extend(block.events)
                status_counts.update(block.columns["status"].tolist())
                report_progress(
                    f"Replayed {status_counts.total():,} rows, up to {format_time(int(block.time[-1]))}"
                )
                if backtest:
                    backtest.add_results(block)
                yield block if readings.has_timestamps else _add_sample_numbers(block, grid)

        write_results(output, iter_results())
        if events:
            write_events(events, all_events)
        if backtest and report:
            backtest.write_html(report, readings, history.labs)
    typer.echo(
        "\n".join(
            [*history.notes, *_format_summary(status_counts, all_events, format_time), f"Wrote {output}."]
        )
    )


def _add_sample_numbers(block: Results, grid: Grid) -> Results:
    """Prepend each row's number in the input file, for data whose timestamps are synthesized."""
    return replace(block, columns={"sample": grid.get_sample_number(block.time), **block.columns})


def _format_summary(
    status_counts: Counter[str], events: list[Event], format_time: Callable[[int], str]
) -> list[str]:
    fractions = ", ".join(
        f"{row_count / status_counts.total():.1%} {status}"
        for status, row_count in status_counts.most_common()
    )
    alarms = [event for event in events if event.change == "raised"]
    lines = [
        f"{status_counts.total():,} rows: {fractions}. {len(alarms) or 'No'} alarm{'s' * (len(alarms) != 1)}."
    ]
    printed_events = [event for event in events if event.change in ("raised", "moved")]
    lines += [
        f"  {format_time(event.time)}  {event.kind:7}  {event.message}"
        for event in printed_events[:MAX_PRINTED_EVENTS]
    ]
    if len(printed_events) > MAX_PRINTED_EVENTS:
        lines.append(f"  and {len(printed_events) - MAX_PRINTED_EVENTS} more; --events writes them all.")
    return lines
