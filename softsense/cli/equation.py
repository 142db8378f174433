"""`softsense equation`: print static soft sensors as linear equations."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from softsense.errors import InputError
from softsense.utils.durations import SECOND
lazy from softsense.monitor.persistence import load
lazy from softsense.monitor.soft_sensors.regression.equation import build_equation, format_equation

commands = typer.Typer()


@commands.command()
def equation(
    path: Annotated[Path, typer.Argument(metavar="MODEL", help="A model trained with --method.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print a static soft sensor's equation in raw units."""
    model = load(path)
    if not model.regression_models:
        raise InputError(f"{path} has no soft sensor. Train with --labs or --target, and --method.")
    equations = [build_equation(sensor, model.variable_grid) for sensor in model.regression_models]
    for sensor in model.regression_models:
        if (report := sensor.validation_report).verdict != "deploy":
            typer.echo(f"{sensor.target}: {report.verdict}. {report.reason}", err=True)
    if as_json:
        document = {
            "step_seconds": model.variable_grid.period / SECOND,
            "equations": [*map(asdict, equations)],
        }
        typer.echo(json.dumps(document, indent=1))
    else:
        texts = ("\n".join(format_equation(equation, model.variable_grid)) for equation in equations)
        typer.echo("\n\n".join(texts))
