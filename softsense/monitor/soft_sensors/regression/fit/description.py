"""The warnings and the description of the model that a training report prints."""

from softsense.monitor.soft_sensors.dataset import LabeledDataset
from softsense.monitor.soft_sensors.regression.model import RegressionModel
from softsense.utils.durations import format_duration
from softsense.utils.formatting import format_list

MIN_REPORTED_WEIGHT = 0.05  # of a group of ensemble members


def list_warnings(dataset: LabeledDataset) -> list[str]:
    lines = []
    if dataset.backdated_columns:
        tags = format_list([dataset.grid.tags[column] for column in dataset.backdated_columns])
        lines.append(f"It does not use {tags}: a tag that changes only at sample times is a lab result too.")
    if not dataset.schedule.delay:
        lines.append("Results are taken as known at once. If the lab takes time, add --lab-delay.")
    return lines


def describe_model(model: RegressionModel) -> list[str]:
    return _describe_static_model(model) if model.options.is_static else _describe_ensemble(model)


def _describe_static_model(model: RegressionModel) -> list[str]:
    options, period = model.options, model.parameters.schedule.period
    method = "PLS" if options.method == "auto" else options.method.upper()
    if options.method != "mlr":
        method += f" with {options.components} component{'s' * (options.components != 1)}"
    lags = ", ".join(format_duration(lag * period) if lag else "0" for lag in sorted(set(options.lags)))
    blocks = f", scaled in the blocks {', '.join(options.blocks)}" if options.blocks else ""
    return [
        f"A fixed equation: {method} on the tags at lags {lags}{blocks}.",
        "Lab results move only its bias.",
    ]


def _describe_ensemble(model: RegressionModel) -> list[str]:
    parameters, weights = model.parameters, model.online_state.ensemble.member_weights
    kalman_names = [f"a {name} model" for name in parameters.priors.names]
    rpls_names = ["recursive PLS on present values", "recursive PLS on delayed values"]
    rpls_weights = weights[len(kalman_names) :].reshape(len(rpls_names), -1).sum(1)
    group_weights = [*weights[: len(kalman_names)], *rpls_weights]
    ranked = sorted(zip(group_weights, kalman_names + rpls_names, strict=True), reverse=True)
    members = ", ".join(f"{weight:.0%} {name}" for weight, name in ranked if weight >= MIN_REPORTED_WEIGHT)
    lookback = format_duration(int(parameters.feature_map.window_edges[-1]) * parameters.schedule.period)
    return [
        f"It looks back up to {lookback}, and each lab result updates its members and their weights.",
        f"The ensemble is now {members}.",
    ]
