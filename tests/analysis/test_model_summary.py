"""The JSON summary of a trained model."""

import json
from dataclasses import replace

from softsense.analysis.model_summary import summarize_model
from softsense.monitor.model import Removal
from softsense.utils.durations import MINUTE


def test_public_keys_are_stable(model):
    removal = Removal("shutdown", "", 2, 1, [(0, MINUTE)])
    summary = summarize_model(replace(model, provenance=replace(model.provenance, removals=[removal])))
    (mode,), (target,) = summary["modes"], summary["targets"].values()
    for actual, expected_keys in [
        (summary, "model rows_used start end period tags dropped removed advice modes alarms targets faults"),
        (summary["removed"][0], "reason tag rows episodes periods"),
        (mode, "name rows components q2 detectable_bias wandering"),
        (
            summary["alarms"],
            "interval history abnormal excursions alarms met supported on_delay off_delay deadband",
        ),
        (target, "verdict reason results left_out rmse baselines coverage structure influences comparison"),
        (target["influences"][0], "tag share gain delay rmse_if_lost"),
    ]:
        assert list(actual) == expected_keys.split()


def test_nan_becomes_null_and_delays_are_in_seconds(model):
    (sensor,) = model.regression_models
    importance = replace(sensor.validation_report.influences[0], gain=float("nan"), delay=2 * MINUTE)
    report = replace(sensor.validation_report, influences=[importance], baselines={"mean": float("inf")})
    summary = summarize_model(replace(model, soft_sensors=[replace(sensor, validation_report=report)]))
    target = json.loads(json.dumps(summary, allow_nan=False))["targets"][sensor.target]
    assert target["baselines"] == {"mean": None}
    assert target["influences"][0].items() >= {"gain": None, "delay": 120}.items()
