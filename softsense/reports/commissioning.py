"""The commissioning report of a newly trained model: recommendations, then the validation results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from softsense.analysis.model_summary import describe_alarms, describe_classification_model, describe_data
from softsense.analysis.trends import Json, build_trend, format_timestamps, to_json_limits, to_json_numbers
from softsense.monitor.alarms.delays import MIN_BUDGET_INTERVALS
from softsense.monitor.model import Model
from softsense.monitor.soft_sensors.classification.model import ClassificationModel
from softsense.monitor.soft_sensors.regression.model import RegressionModel
from softsense.records import LabResult, Readings
from softsense.reports.page import write_page
from softsense.reports.plots import MAX_BAR_COUNT, build_pca_plots, build_pls_plots, score_training_data
from softsense.utils.durations import format_duration
from softsense.utils.formatting import format_number

MIN_PLOTTED_IMPORTANCE = 0.02  # the delay of a less important tag is not plotted


@dataclass(frozen=True)
class ReportRecommendation:
    is_deployable: bool
    headline: str
    reason: str


def write_commissioning_report(
    path: Path, model: Model, runs: list[Readings], labs: Sequence[LabResult] = (), notes: Sequence[str] = ()
) -> None:
    """Write the report to `path`. `runs` and `labs` are the training data; `notes` say how they were read."""
    data = score_training_data(model, runs)
    charts = {
        "trend": build_trend(data.timestamps, data.columns, replace(model, soft_sensors=[])),
        "excluded_intervals": [
            format_timestamps(interval)
            for removal in model.provenance.removals
            if not removal.tag
            for interval in removal.periods
        ],
        "modes": [build_pca_plots(model, mode_index, data) for mode_index in range(len(model.modes))],
        "soft_sensors": [
            build_pls_plots(model, sensor, labs, data) | _build_validation_plots(model, sensor)
            for sensor in model.regression_models
        ],
    }
    write_page(
        path,
        "commissioning.html",
        model,
        model.provenance.start,
        charts,
        recommendations=[
            *map(_build_regression_recommendation, model.regression_models),
            *map(_build_classification_recommendation, model.classification_models),
            _build_detector_recommendation(model),
        ],
        data_lines=[*describe_data(model), *notes],
        alarm_lines=describe_alarms(model),
        classification_summaries=[
            (sensor, describe_classification_model(sensor)[1:]) for sensor in model.classification_models
        ],
        max_bar_count=MAX_BAR_COUNT,
    )


def _build_regression_recommendation(sensor: RegressionModel) -> ReportRecommendation:
    report, target = sensor.validation_report, sensor.target
    if report.verdict != "deploy" or report.rmse is None:
        return ReportRecommendation(False, f"Do not rely on the soft sensor for {target}.", report.reason)
    accuracy = f"On lab results that it had not seen, it was typically off by {format_number(report.rmse)}."
    headline = f"The soft sensor for {target} is fit to deploy."
    return ReportRecommendation(True, headline, f"{accuracy} {report.reason}")


def _build_classification_recommendation(sensor: ClassificationModel) -> ReportRecommendation:
    report, target = sensor.validation_report, sensor.target
    if report.verdict != "deploy":
        return ReportRecommendation(False, f"Do not rely on the predicted class of {target}.", report.reason)
    return ReportRecommendation(True, f"The predicted class of {target} is fit to deploy.", report.reason)


def _build_detector_recommendation(model: Model) -> ReportRecommendation:
    false_alarms = model.provenance.false_alarms
    summary = (
        f"It monitors {model.monitored_tag_count} tags. "
        f"On {format_duration(false_alarms.history)} of history that it had not seen, "
        f"it would have raised {false_alarms.alarms or 'no'} alarm{'s' * (false_alarms.alarms != 1)}; "
        f"the budget is one false alarm in {format_duration(false_alarms.interval)}."
    )
    if not false_alarms.is_within_budget:
        advice = "If those were real upsets, leave them out and train again."
        headline = "The process monitor alarms more often than its budget allows."
        return ReportRecommendation(False, headline, f"{summary} {advice}")
    if not false_alarms.is_supported:
        required_history = format_duration(MIN_BUDGET_INTERVALS * false_alarms.interval)
        advice = f"Confirming that takes {required_history} of history."
        return ReportRecommendation(True, "The process monitor is ready for a trial.", f"{summary} {advice}")
    return ReportRecommendation(True, "The process monitor is fit to deploy.", summary)


def _build_validation_plots(model: Model, sensor: RegressionModel) -> Json:
    """Return the walk-forward predictions, their RMSE beside the baselines', and each tag's delay in ms."""
    report, trace = sensor.validation_report, sensor.validation_report.trace
    rmse_by_method = {"this soft sensor": report.rmse} | report.baselines if report.rmse is not None else {}
    delays = {
        importance.tag: importance.delay / 1e6
        for importance in report.influences[:MAX_BAR_COUNT]
        if importance.share >= MIN_PLOTTED_IMPORTANCE
    }
    return {
        "target": sensor.target,
        "spec": to_json_limits(model.specs.get(sensor.target)),
        "walk_forward": {
            "time": format_timestamps(trace.time),
            "value": to_json_numbers(trace.predicted),
            "low": to_json_numbers(trace.low),
            "high": to_json_numbers(trace.high),
            "lab": to_json_numbers(trace.lab),
        },
        "errors": {"name": list(rmse_by_method), "value": list(rmse_by_method.values())},
        "delays": {"name": list(delays), "value": list(delays.values())},
    }
