"""`softsense train`: fit a model on history, and write it to a file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from softsense.cli import options
from softsense.cli.history import check_time_flags, load_history, read_faults
from softsense.cli.progress import show_progress
from softsense.errors import InputError
from softsense.utils.durations import parse_duration
lazy from softsense.analysis.model_summary import describe_model, summarize_model
lazy from softsense.monitor.options import RegressionMethod, RegressionOptions, TrainingOptions
lazy from softsense.monitor.persistence import save
lazy from softsense.monitor.soft_sensors.classification.fit import is_class_target
lazy from softsense.monitor.training.trainer import fit_model
lazy from softsense.records import LabResult
lazy from softsense.reports.commissioning import write_commissioning_report

commands = typer.Typer()
RepeatedOption = list[str] | None


def _create_option(flag: str, metavar: str, help_text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help_text, show_default=False)


@commands.command()
def train(
    data: Annotated[
        list[Path], typer.Argument(metavar="DATA...", help="Exports of one plant, or a plant.toml.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
    target: Annotated[
        RepeatedOption, _create_option("--target", "NAME", "A quality to predict. Default: all in --labs.")
    ] = None,
    labs: options.LabsFile = None,
    lab_delay: Annotated[
        str | None, _create_option("--lab-delay", "TIME", "From sample to result, such as 2h.")
    ] = None,
    spec: Annotated[
        RepeatedOption,
        _create_option("--spec", "NAME=LOW..HIGH", "Alarm outside these. Either may be left out."),
    ] = None,
    exclude: Annotated[RepeatedOption, _create_option("--exclude", "NAME", "A tag to leave out.")] = None,
    skip: Annotated[
        RepeatedOption, _create_option("--skip", "FROM..TO", "A period that was not normal.")
    ] = None,
    fault: Annotated[
        RepeatedOption,
        _create_option("--fault", "NAME=FROM..TO", "A past fault to classify alarms by; or NAME=FILE."),
    ] = None,
    running: Annotated[
        str | None, _create_option("--running", "TEST", "When the plant runs: 'FI-101 > 5'.")
    ] = None,
    settle: Annotated[
        str | None, _create_option("--settle", "TIME", "After a start or a new mode. Default: 30 steps.")
    ] = None,
    mode: Annotated[
        str | None, _create_option("--mode", "TAG", "The grade or mode: each gets its own normal.")
    ] = None,
    budget: Annotated[
        str | None, _create_option("--budget", "TIME", "Time between false alarms. Default: 1w.")
    ] = None,
    method: Annotated[
        Literal["auto", "pls", "pcr", "mlr"], typer.Option(help="Any but auto fits a static linear equation.")
    ] = "auto",
    components: Annotated[int | None, typer.Option(min=1, metavar="N", help="Of a static equation.")] = None,
    lags: Annotated[str, _create_option("--lags", "STEPS", "Of a static equation, such as 0,5,10.")] = "0",
    block: Annotated[
        RepeatedOption, _create_option("--block", "NAME=TAG,TAG", "A group of tags; groups get equal weight.")
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Cross-validate the static methods too.")
    ] = False,
    report: options.ReportFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only a JSON summary.")] = False,
    start: options.StartTime = None,
    end: options.EndTime = None,
    monitor: options.HistorianMonitor = None,
    timezone: options.Timezone = None,
    dayfirst: options.Dayfirst = None,
    period: options.SamplingPeriod = None,
    missing: options.MissingValues = None,
    decimal: options.DecimalMark = None,
) -> None:
    """Build a monitor and its soft sensors from history."""
    options.check_output_paths([*data, labs], [output, report])
    read_options = options.parse_read_options(timezone, dayfirst, period, missing, decimal)
    training_options = TrainingOptions(
        period=read_options.period,
        exclude=exclude or [],
        skip=[options.parse_period_flag(text, "--skip", timezone) for text in skip or []],
        running=running,
        settle=None if settle is None else parse_duration(settle),
        mode=mode,
        budget=TrainingOptions.budget if budget is None else parse_duration(budget, is_long_term=True),
        lab_delay=None if lab_delay is None else parse_duration(lab_delay),
        specs=dict(map(_parse_spec, spec or [])),
        regression=_parse_regression_options(method, components, lags, block or [], compare),
    )
    if not (running or mode):
        options.reject_flags(
            {"--settle": settle}, "has no effect without --running or --mode. Add one of them."
        )
    with show_progress("Reading") as report_progress:
        history = load_history(data, labs, read_options, (start, end), monitor, target or [])
        time_flags = {
            "--lab-delay": training_options.lab_delay,
            "--settle": training_options.settle,
            "--budget": budget,
        }
        check_time_flags(history, read_options.period, time_flags)
        _check_target_flags(training_options, history.labs)
        faults, fault_periods = read_faults(fault or [], history, read_options)
        training_options = replace(
            training_options, skip=training_options.skip + fault_periods, read_options=history.read_options
        )
        model = fit_model(history.runs, history.labs, training_options, faults, report_progress)
        save(model, output)
        if report:
            report_progress("Writing the report")
            write_commissioning_report(report, model, history.runs, history.labs, notes=history.notes)
    for note in history.notes:
        typer.echo(note, err=as_json)
    if as_json:
        typer.echo(json.dumps({"rows_read": history.row_count} | summarize_model(model), indent=1))
    else:
        typer.echo("\n".join([*describe_model(model), "", f"Wrote {output} (version {model.version})."]))


def _check_target_flags(training_options: TrainingOptions, labs: list[LabResult]) -> None:
    """Reject the regression flags if no target is numeric."""
    targets, regression = {lab.target for lab in labs}, training_options.regression
    if all(is_class_target([lab for lab in labs if lab.target == target]) for target in targets):
        options.reject_flags(
            {
                "--method": regression.method != "auto",
                "--components": regression.components,
                "--lags": regression.lags != [0],
                "--block": regression.blocks,
                "--compare": regression.compare,
                "--spec": training_options.specs,
                "--lab-delay": training_options.lab_delay is not None and not targets,
            },
            "applies to the soft sensor of a numeric target, and there is none. Add --labs or --target, or "
            "leave it out.",
        )


def _parse_spec(text: str) -> tuple[str, tuple[float, float]]:
    name, _, limits = text.rpartition("=")
    try:
        low, high = limits.split("..")
        return name.strip(), (float(low or "-inf"), float(high or "inf"))
    except ValueError:
        raise InputError(
            f"--spec {text!r} has no range. Write it like purity=98.5..99.9, or sulphur=..10."
        ) from None


def _parse_regression_options(
    method: RegressionMethod, components: int | None, lags: str, blocks: list[str], compare: bool
) -> RegressionOptions:
    if not all(lag.strip().isdecimal() for lag in lags.split(",")):
        raise InputError(f"--lags {lags!r} is not a list of whole steps. Write it like 0,5,10.")
    for block in blocks:
        if "=" not in block:
            raise InputError(f"--block {block!r} has no name. Write it like reboiler=TI-101,FI-102.")
    tags_by_block = {name: tags.split(",") for name, tags in (block.split("=", 1) for block in blocks)}
    return RegressionOptions(
        method, components, [int(lag) for lag in lags.split(",")], tags_by_block, compare
    )
