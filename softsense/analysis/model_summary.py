"""The training summary of a model, as lines of text and as the JSON of `softsense train --json`."""

from collections.abc import Iterable
from math import isfinite

from softsense.analysis.trends import Json, to_json_numbers
from softsense.monitor.alarms.delays import MIN_BUDGET_INTERVALS
from softsense.monitor.grid.tag_formatter import TagFormatter
from softsense.monitor.model import Model, ModeModel, Removal
from softsense.monitor.soft_sensors.classification.model import ClassificationModel, ClassificationReport
from softsense.monitor.soft_sensors.regression.model import RegressionModel, RegressionReport
from softsense.utils.durations import SECOND, format_duration
from softsense.utils.formatting import format_list, format_timestamp
from softsense.utils.timestamps import format_iso

MAX_LISTED_REMOVALS = 12
MAX_LISTED_INTERVALS = 2  # of each removal
MAX_LISTED_BIASES = 60
MAX_LISTED_TAGS = 6  # of a soft sensor's inputs
MIN_RELIABLE_ROW_COUNT = 200


def summarize_model(model: Model) -> Json:
    """Return the summary as JSON, whose keys are public. Times are ISO 8601, and durations are seconds."""
    provenance, false_alarms = model.provenance, model.provenance.false_alarms
    monitored_tags, period_seconds = model.grid.tags[: model.monitored_tag_count], model.grid.period / SECOND
    return {
        "model": model.version,
        "rows_used": sum(mode.row_count for mode in model.modes),
        "start": format_iso(provenance.start),
        "end": format_iso(provenance.end),
        "period": period_seconds,
        "tags": monitored_tags,
        "dropped": provenance.dropped_tags,
        "removed": [_serialize_removal(removal) for removal in provenance.removals],
        "advice": provenance.advice,
        "modes": [_serialize_mode(mode, monitored_tags) for mode in model.modes],
        "alarms": {
            "interval": false_alarms.interval / SECOND,
            "history": false_alarms.history / SECOND,
            "abnormal": false_alarms.abnormal,
            "excursions": false_alarms.excursions,
            "alarms": false_alarms.alarms,
            "met": false_alarms.is_within_budget,
            "supported": false_alarms.is_supported,
            "on_delay": model.delays.on_delay_rows * period_seconds,
            "off_delay": model.delays.off_delay_rows * period_seconds,
            "deadband": model.delays.deadband,
        },
        "targets": {
            sensor.target: _serialize_regression_report(sensor.validation_report)
            for sensor in model.regression_models
        }
        | {
            sensor.target: _serialize_classification_report(sensor.validation_report)
            for sensor in model.classification_models
        },
        "faults": model.fault_library.labels if model.fault_library else [],
    }


def describe_model(model: Model) -> list[str]:
    """Return the whole summary as lines of text."""
    lines = ["Data", *_indent_lines(describe_data(model))]
    for mode in model.modes:
        heading = f"Normal operation {mode.name and 'in ' + mode.name}".rstrip()
        lines += ["", heading, *_indent_lines(_describe_mode(model, mode))]
    lines += ["", "Alarms", *_indent_lines(describe_alarms(model))]
    for regression_model in model.regression_models:
        lines += ["", *describe_regression_model(regression_model)]
    for classification_model in model.classification_models:
        lines += ["", *describe_classification_model(classification_model)]
    return lines


def describe_data(model: Model) -> list[str]:
    """Describe the rows and tags that training used, and those that screening removed."""
    provenance, grid, tag_count = model.provenance, model.variable_grid, model.monitored_tag_count
    period, row_count = format_duration(grid.period), sum(mode.row_count for mode in model.modes)
    span = ""
    if grid.has_timestamps:
        span = f" of {period}, {format_timestamp(provenance.start)} to {format_timestamp(provenance.end)}"
    lines = [f"Used {row_count:,} of {provenance.step_count:,} steps{span}, and {tag_count} tags."]
    if not grid.has_timestamps:
        lines.append(f"The rows have no times, so each counts as {period}, from 1970 on.")
    if digital_tags := grid.tags[tag_count : model.input_count]:
        lines.append(f"Digital states, for soft sensors only: {format_list(digital_tags)}.")
    for reason in dict.fromkeys(provenance.dropped_tags.values()):
        tags = [tag for tag, tag_reason in provenance.dropped_tags.items() if tag_reason == reason]
        lines.append(f"Left out, {reason}: {format_list(tags, 20)}.")
    removals = sorted(provenance.removals, key=lambda removal: (bool(removal.tag), -removal.rows))
    lines += [_describe_removal(removal) for removal in removals[:MAX_LISTED_REMOVALS]]
    if remaining_tags := [removal.tag for removal in removals[MAX_LISTED_REMOVALS:]]:
        lines.append(f"Also screened: {format_list(remaining_tags, 20)}.")
    return lines + provenance.advice


def describe_alarms(model: Model) -> list[str]:
    """Describe the alarm delays, and the false alarms that they gave on held-out history."""
    false_alarms, delays = model.provenance.false_alarms, model.delays
    on_delay, min_on_delay, off_delay = (
        format_duration(int(row_count * model.grid.period))
        for row_count in (delays.on_delay_rows, delays.min_on_delay_rows, delays.off_delay_rows)
    )
    lines = [
        f"The budget is one false alarm in {format_duration(false_alarms.interval)}.",
        f"An alarm comes after {on_delay} just beyond a limit, or {min_on_delay} far beyond. "
        f"It clears after {off_delay} below {delays.deadband:.0%} of every limit.",
        f"On {format_duration(false_alarms.history)} of held-out history, "
        f"{false_alarms.abnormal:.1%} of rows were abnormal. Excursions: {false_alarms.excursions}, "
        f"of which {false_alarms.alarms or 'none'} would have alarmed.",
    ]
    removals = model.provenance.removals
    if any(removal.tag or removal.reason in ("shutdown", "gross upset") for removal in removals):
        lines.append("That does not count what screening removed, which would have alarmed too.")
    if model.fault_library:
        labels = format_list(model.fault_library.labels, 20)
        lines.append(f"Alarms are compared with the known faults {labels}.")
    if not false_alarms.is_within_budget:
        lines.append(
            "That is over the budget. Find them with `softsense replay`, and --skip the real upsets."
        )
    if not false_alarms.is_supported:
        required_history = format_duration(MIN_BUDGET_INTERVALS * false_alarms.interval)
        lines.append(f"The history is too short to confirm the budget: that takes {required_history}.")
    return lines


def describe_regression_model(sensor: RegressionModel) -> list[str]:
    """Return the recommendation, followed by indented lines on validation and on tag importance."""
    report = sensor.validation_report
    lines = [f"{report.results:,} lab results used{_format_exclusions(report.left_out)}."]
    if report.rmse is not None:
        coverage = f"{report.coverage:.0%} inside the 95% interval"
        lines.append(f"RMSE walking forward: {report.rmse:.3g}, with {coverage}.")
        lines.append(f"For comparison: {_format_errors(report.baselines.items(), '.3g')}.")
    if report.comparison:
        ranking = sorted(report.comparison.items(), key=lambda item: item[1])
        lines.append(f"Plain methods, cross-validated: {_format_errors(ranking, '.3g')}.")
    lines += report.structure
    importances = report.influences[:MAX_LISTED_TAGS]
    tag_width = max(len("Tag"), *(len(importance.tag) for importance in importances))
    lines.append(f"{'Tag':{tag_width}}  Share       Gain     Delay  RMSE if lost")
    for importance in importances:
        delay = format_duration(importance.delay) if importance.delay else "none"
        lines.append(
            f"{importance.tag:{tag_width}}  {importance.share:5.0%}  {importance.gain:9.3g}  "
            f"{delay:>8}  {importance.rmse_if_lost:12.3g}"
        )
    return [f"{sensor.target}: {report.verdict}. {report.reason}", *_indent_lines(lines)]


def describe_classification_model(sensor: ClassificationModel) -> list[str]:
    """Return the recommendation, followed by indented lines on validation and on each class's recall."""
    report = sensor.validation_report
    class_counts = ", ".join(f"{result_count:,} {name}" for name, result_count in report.counts.items())
    lines = [f"Lab results used: {class_counts}{_format_exclusions(report.left_out)}."]
    if report.error is not None:
        baselines = _format_errors(report.baselines.items(), ".0%")
        lines.append(f"Wrong class walking forward: {report.error:.0%}. For comparison: {baselines}.")
        for class_index, (name, counts) in enumerate(zip(sensor.classes, report.confusion, strict=True)):
            lines.append(f"{name}: found in {counts[class_index]} of {sum(counts)} results.")
    lines.append(f"Most important tags: {', '.join(report.tags)}.")
    return [f"{sensor.target}: {report.verdict}. {report.reason}", *_indent_lines(lines)]


def _describe_mode(model: Model, mode: ModeModel) -> list[str]:
    formatter, component_count = TagFormatter(model.variable_grid), mode.noc_model.component_count
    biases = [
        f"{formatter.names[tag_index]} {formatter.format_value(tag_index, bias)}"
        for tag_index, bias in enumerate(mode.detectable_bias[:MAX_LISTED_BIASES])
    ]
    truncation_note = " (--json has the rest)" if len(mode.detectable_bias) > MAX_LISTED_BIASES else ""
    lines = [
        f"PCA with {component_count} component{'s' * (component_count > 1)} on {mode.row_count:,} rows: "
        f"Q² {mode.q2[component_count - 1]:.2f}.",
        f"Smallest detectable bias: {', '.join(biases)}{truncation_note}.",
    ]
    if mode.row_count < MIN_RELIABLE_ROW_COUNT:
        lines.append(
            f"Under {MIN_RELIABLE_ROW_COUNT} rows give only rough limits: "
            "expect false alarms, and train again on more."
        )
    if mode.random_walk_tags:
        tags = format_list(mode.random_walk_tags, 10)
        lines.append(f"These wander slowly, so their limits are wide: {tags}.")
    return lines


def _describe_removal(removal: Removal) -> str:
    plural = "s" * (removal.rows > 1)
    noun = f"value{plural} of {removal.tag}" if removal.tag else f"row{plural}"
    intervals = [
        format_timestamp(start) if start == end else f"{format_timestamp(start)} to {format_timestamp(end)}"
        for start, end in removal.periods[:MAX_LISTED_INTERVALS]
    ]
    if removal.episodes > MAX_LISTED_INTERVALS:
        intervals.append(f"and {removal.episodes - MAX_LISTED_INTERVALS} more")
    return f"Removed {removal.rows:,} {noun}, {removal.reason}: {', '.join(intervals)}."


def _format_exclusions(counts_by_reason: dict[str, int]) -> str:
    return "".join(f"; left out {result_count} {reason}" for reason, result_count in counts_by_reason.items())


def _format_errors(errors_by_method: Iterable[tuple[str, float]], format_spec: str) -> str:
    return ", ".join(f"{method} {error:{format_spec}}" for method, error in errors_by_method)


def _indent_lines(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _serialize_removal(removal: Removal) -> Json:
    return {
        "reason": removal.reason,
        "tag": removal.tag,
        "rows": removal.rows,
        "episodes": removal.episodes,
        "periods": [[format_iso(start), format_iso(end)] for start, end in removal.periods],
    }


def _serialize_mode(mode: ModeModel, monitored_tags: list[str]) -> Json:
    return {
        "name": mode.name,
        "rows": mode.row_count,
        "components": mode.noc_model.component_count,
        "q2": to_json_numbers(mode.q2),
        "detectable_bias": dict(zip(monitored_tags, to_json_numbers(mode.detectable_bias), strict=True)),
        "wandering": mode.random_walk_tags,
    }


def _serialize_regression_report(report: RegressionReport) -> Json:
    return {
        "verdict": report.verdict,
        "reason": report.reason,
        "results": report.results,
        "left_out": report.left_out,
        "rmse": _to_json_number(report.rmse),
        "baselines": {method: _to_json_number(rmse) for method, rmse in report.baselines.items()},
        "coverage": _to_json_number(report.coverage),
        "structure": report.structure,
        "influences": [
            {
                "tag": importance.tag,
                "share": _to_json_number(importance.share),
                "gain": _to_json_number(importance.gain),
                "delay": importance.delay / SECOND,
                "rmse_if_lost": _to_json_number(importance.rmse_if_lost),
            }
            for importance in report.influences
        ],
        "comparison": {method: _to_json_number(rmse) for method, rmse in report.comparison.items()},
    }


def _serialize_classification_report(report: ClassificationReport) -> Json:
    return {
        "verdict": report.verdict,
        "reason": report.reason,
        "counts": report.counts,
        "left_out": report.left_out,
        "error": _to_json_number(report.error),
        "baselines": {method: _to_json_number(error) for method, error in report.baselines.items()},
        "confusion": report.confusion,
        "tags": report.tags,
    }


def _to_json_number(value: float | None) -> float | None:
    return value if value is not None and isfinite(value) else None
