"""Compares a candidate with the live model, on the same out-of-sample rows and lab results."""

import numpy as np

from softsense.analysis.accuracy import PredictionErrors
from softsense.analysis.model_summary import describe_model
from softsense.analysis.trends import Columns, Json, select_current_labs
from softsense.daemon.deployment.promotion import get_shadow_name
from softsense.daemon.store.reader import StoreReader, format_json_timestamp
from softsense.daemon.store.records import StandbyModel
from softsense.errors import InputError
from softsense.monitor.grid.regrid import describe_grid_mismatch
from softsense.monitor.grid.tag_formatter import TagFormatter
from softsense.monitor.model import Model
from softsense.utils.formatting import format_list, format_number
from softsense.utils.timestamps import format_iso

MAX_COMPARED_ROWS = 200_000
MIN_LAB_RESULTS = 10
EQUIVALENCE_MARGIN = 0.05  # errors within this fraction of the live model's count as equal
MAX_BIAS_GROWTH = 2.0  # a larger ratio of smallest detectable biases is a loss of sensitivity


def list_model_versions(reader: StoreReader, monitor: str) -> Json:
    """Return the live model, the previous one, and the candidate with its comparison."""
    if monitor not in reader.get_live_versions():
        raise InputError(f"{monitor} has not run yet. Start it with `softsense run`.")
    live = reader.load_model(reader.get_live_versions()[monitor])
    candidate = reader.get_standby_model(monitor, "candidate")
    previous = reader.get_standby_model(monitor, "previous")
    return {
        "live": _serialize_model(live),
        "previous": previous
        and {"version": previous.model, "replaced": format_json_timestamp(previous.recorded)},
        "candidate": candidate and _serialize_candidate(reader, monitor, live, candidate),
    }


def _serialize_model(model: Model) -> Json:
    provenance = model.provenance
    return {
        "version": model.version,
        "from": format_iso(provenance.start),
        "to": format_iso(provenance.end),
        "summary": describe_model(model),
    }


def _serialize_candidate(reader: StoreReader, monitor: str, live: Model, standby: StandbyModel) -> Json:
    candidate = reader.load_model(standby.model)
    comparison = _compare_results(reader, monitor, live, candidate)
    losses = _find_lost_sensitivity(live, candidate)
    return _serialize_model(candidate) | {
        "who": standby.user,
        "proposed": format_json_timestamp(standby.recorded),
        "failure": standby.failure or None,
        "comparison": comparison,
        "findings": []
        if standby.failure or describe_grid_mismatch(live.grid, candidate.grid)
        else _describe_comparison(comparison),
        "lost_sensitivity": losses,
        "warnings": _list_warnings(live, candidate, standby, comparison, losses),
    }


def _compare_results(reader: StoreReader, monitor: str, live: Model, candidate: Model) -> Json | None:
    """Return both models' metrics on the rows that the candidate has scored, or None if there are none."""
    shadow_name, period = get_shadow_name(monitor), candidate.grid.period
    last = reader.get_end_offset(shadow_name).time
    first = max(
        reader.get_start_time(shadow_name), reader.get_start_time(monitor), last - MAX_COMPARED_ROWS * period
    )
    if first > last:
        return None
    names = {"live": monitor, "candidate": shadow_name}
    tables = {role: reader.read_results_table(name, first, last)[:2] for role, name in names.items()}
    labs, targets, outlier_counts = reader.list_sampled_lab_results(monitor, first, last), {}, {}
    for target in (target for target in candidate.targets if target in live.targets):
        results = select_current_labs(labs, target)
        live_errors, candidate_errors = (
            PredictionErrors.from_results(target, results, *table, period) for table in tables.values()
        )
        live_errors, candidate_errors = (
            live_errors.align_with(candidate_errors),
            candidate_errors.align_with(live_errors),
        )
        targets[target] = {
            "live": live_errors.compute_metrics(),
            "candidate": candidate_errors.compute_metrics(),
        }
        outlier_counts[target] = live_errors.outlier_count
    metrics_by_model = {
        role: _compute_status_fractions(tables[role][1])
        | {"alarms": len(reader.list_raised_alarms(name, first, last))}
        for role, name in names.items()
    }
    return {
        "from": format_iso(first),
        "to": format_iso(last),
        "rows": len(tables["candidate"][0]),
        "targets": targets,
        "left_out": outlier_counts,
    } | metrics_by_model


def _get_monitored_tags(model: Model) -> list[str]:
    return model.variable_grid.tags[: model.monitored_tag_count]


def _find_lost_sensitivity(live: Model, candidate: Model) -> list[Json]:
    """Return the tags and modes whose smallest detectable bias grew over MAX_BIAS_GROWTH, largest first."""
    live_biases, candidate_biases = (
        {
            (mode.name, tag): bias
            for mode in model.modes
            for tag, bias in zip(_get_monitored_tags(model), mode.detectable_bias.tolist(), strict=True)
        }
        for model in (live, candidate)
    )
    losses = []
    for (mode, tag), bias in candidate_biases.items():
        # If only one model has modes, each of them is compared with the other's single baseline.
        live_modes = [mode, ""] if mode else [live_mode.name for live_mode in live.modes]
        live_bias = max(
            (live_biases[name, tag] for name in live_modes if (name, tag) in live_biases), default=np.inf
        )
        if bias > MAX_BIAS_GROWTH * live_bias:
            losses.append({"tag": tag, "mode": mode or None, "live": live_bias, "candidate": bias})
    return sorted(losses, key=lambda loss: loss["live"] / loss["candidate"])


def _describe_loss(loss: Json, model: Model) -> str:
    bias = TagFormatter(model.variable_grid).format_value(
        model.variable_grid.tags.index(loss["tag"]), loss["candidate"]
    )
    mode = f" in {loss['mode']}" if loss["mode"] else ""
    return f"{loss['tag']}{mode} (from {format_number(loss['live'])} to {bias})"


def _compute_status_fractions(columns: Columns) -> Json:
    fractions = {status: float(np.mean(columns["status"] == status)) for status in ("abnormal", "unknown")}
    return fractions | {"in_alarm": float(columns["alarm"].mean())}


def _describe_comparison(comparison: Json | None) -> list[str]:
    if comparison is None:
        return ["No rows have been compared yet. They come as the daemon runs."]
    lines = []
    for target, metrics_by_model in comparison["targets"].items():
        result_count = metrics_by_model["live"]["results"]
        metric = "rmse" if metrics_by_model["live"]["wrong"] is None else "wrong"
        live, candidate = metrics_by_model["live"][metric], metrics_by_model["candidate"][metric]
        if outlier_count := comparison["left_out"][target]:
            lines.append(
                f"{target}: lab results left out, as far from both models: {outlier_count}. Check for typos."
            )
        if result_count < MIN_LAB_RESULTS:
            lines.append(f"{target}: too few lab results to tell ({result_count} of {MIN_LAB_RESULTS}).")
            continue
        assessment = (
            "about as accurate"
            if abs(candidate - live) <= EQUIVALENCE_MARGIN * live
            else "better"
            if candidate < live
            else "worse"
        )
        errors = (
            f"RMSE {format_number(candidate)} against {format_number(live)}"
            if metric == "rmse"
            else f"{candidate:.0%} wrong against {live:.0%}"
        )
        lines.append(f"{target}: the candidate is {assessment} ({errors}, on {result_count:,} lab results).")
    live, candidate = comparison["live"], comparison["candidate"]
    return [
        *lines,
        f"Of {comparison['rows']:,} rows, the candidate found {candidate['abnormal']:.1%} abnormal "
        f"and the live model {live['abnormal']:.1%}. "
        f"Alarms raised: {candidate['alarms']} against {live['alarms']}.",
    ]


def _list_warnings(
    live: Model, candidate: Model, standby: StandbyModel, comparison: Json | None, losses: list[Json]
) -> list[str]:
    lines = [f"It failed in shadow: {standby.failure}"] if standby.failure else []
    if mismatch := describe_grid_mismatch(live.grid, candidate.grid):
        lines.append(f"It cannot run in shadow. {mismatch} Evaluate it with `softsense replay`.")
    unvalidated_targets = [
        sensor.target for sensor in candidate.soft_sensors if sensor.recommendation != "deploy"
    ]
    if unvalidated_targets:
        lines.append(f"Its own validation says do-not-deploy for {format_list(unvalidated_targets)}.")
    if missing := [target for target in live.targets if target not in candidate.targets]:
        lines.append(f"It does not predict {format_list(missing)}.")
    monitored_tags = _get_monitored_tags(candidate)
    if missing := [tag for tag in _get_monitored_tags(live) if tag not in monitored_tags]:
        lines.append(f"It does not monitor {format_list(missing)}.")
    modes = [mode.name for mode in candidate.modes]
    if all(modes) and (missing := [mode.name for mode in live.modes if mode.name and mode.name not in modes]):
        lines.append(
            f"It has no baseline for {format_list(missing)}, so rows in such a mode would be unknown."
        )
    if losses:
        lines.append(
            "It has lost sensitivity: the smallest detectable bias has grown for "
            f"{format_list([_describe_loss(loss, candidate) for loss in losses])}. "
            "Its history may be too short, or hold a step or a fault. Train on a long, steady period."
        )
    if comparison and comparison["candidate"]["in_alarm"] < comparison["live"]["in_alarm"] / 2:
        lines.append("It is quiet where the live model alarms. Make sure that it has not learned a fault.")
    return lines
