"""Exports a static model as an equation in raw units, for a control system or a spreadsheet."""

from dataclasses import dataclass

import numpy as np

from softsense.errors import InputError
from softsense.monitor.grid import Grid
from softsense.monitor.soft_sensors.regression.model import RegressionModel
from softsense.utils.durations import format_duration

SIGNIFICANT_DIGITS = 7  # those of a control system's single precision


@dataclass(frozen=True)
class EquationTerm:
    coefficient: float
    tag: str
    lag: int  # in grid steps
    level: str | None  # of a digital state: the term is 1 while the tag has this level, and 0 otherwise


@dataclass(frozen=True)
class StaticEquation:
    """`equation --json` prints these fields, and those of the terms, by name."""

    target: str
    intercept: float
    terms: list[EquationTerm]


def build_equation(model: RegressionModel, grid: Grid) -> StaticEquation:
    """Return the rounded coefficients of a static `model`. Raise `InputError` for an ensemble."""
    parameters, transform = model.parameters, model.parameters.input_transform
    if not model.options.is_static or transform.projection is None:
        raise InputError(
            f"The soft sensor for {model.target} is an adaptive ensemble, which has no fixed equation. "
            "Train with --method pls, pcr or mlr."
        )
    terms, intercept = [], parameters.target_mean
    level_codes = transform.tag_indices if transform.level_codes is None else transform.level_codes
    for lag, slopes in zip(sorted(set(model.options.lags)), transform.projection.T, strict=True):
        for index in np.flatnonzero(slopes * transform.scale):
            exact_coefficient = parameters.target_std * slopes[index] * transform.scale[index]
            coefficient = float(f"{exact_coefficient:.{SIGNIFICANT_DIGITS}g}")
            # The intercept uses the rounded coefficient. Otherwise a tag with a large mean would add a bias.
            intercept -= coefficient * float(transform.mean[index])
            tag = grid.tags[transform.tag_indices[index]]
            level = grid.levels[tag][int(level_codes[index])] if tag in grid.levels else None
            terms.append(EquationTerm(coefficient, tag, lag, level))
    decimals = SIGNIFICANT_DIGITS - int(np.floor(np.log10(parameters.target_std)))
    return StaticEquation(model.target, round(intercept, decimals), terms)


def format_equation(equation: StaticEquation, grid: Grid) -> list[str]:
    """Return one line for the intercept and one for each term, with its unit and lag in a comment."""
    lines = [f"{equation.target} = {equation.intercept!r}"]
    for term in equation.terms:
        operand = term.tag + (f"[t - {term.lag}]" if term.lag else "")
        if term.level is not None:
            operand = f"({operand} == {term.level!r})"
        age = f"{format_duration(term.lag * grid.period)} ago" if term.lag else ""
        comment = ", ".join(filter(None, [grid.units.get(term.tag, ""), age]))
        line = f"  {'-' if term.coefficient < 0 else '+'} {abs(term.coefficient)!r} * {operand}"
        lines.append(f"{line}  # {comment}" if comment else line)
    return lines
