"""Upgrades of model files and snapshots. Each function changes a plain dict to the next format, in place."""

from itertools import zip_longest
from typing import Any

from softsense.monitor.migrations import renamed_fields
from softsense.utils.serialization import Migration, rename_fields


def _migrate_model_from_format_1(model: dict[str, Any]) -> None:
    # Roles were offsets into the grid's tags, and each kind of soft sensor had its own list.
    monitored_count, input_count = model.pop("watched"), model.pop("inputs")
    roles = ["monitored"] * monitored_count + ["digital_state"] * (input_count - monitored_count)
    variables = zip_longest(model["grid"]["tags"], roles, fillvalue="auxiliary")
    model["variables"] = [{"name": name, "role": role} for name, role in variables]
    rename_fields(renamed_fields.REGRESSION_MODEL, model["sensors"])
    rename_fields(renamed_fields.CLASSIFICATION_MODEL, model["graders"])
    model["soft_sensors"] = [
        *(sensor | {"type": "regression"} for sensor in model.pop("sensors")),
        *(sensor | {"type": "classification"} for sensor in model.pop("graders")),
    ]
    rename_fields(renamed_fields.MODEL, model)
    for mode in model["modes"]:
        mode["detector"]["type"] = "mspc"  # the only detector of format 1


def _migrate_snapshot_from_format_1(state: dict[str, Any]) -> None:
    # Alarms were a dict by alarm key, so a shelved alarm hid every other cause with its key.
    manager = state["board"]
    manager["alarms"] = [alarm | {"alarm_key": key} for key, alarm in manager["alarms"].items()]
    rename_fields(renamed_fields.MONITOR_STATE, state)
    detection = state["detection"]
    for detector in detection["detectors"]:
        detector["type"] = "mspc"
    if (checkpoint := detection["checkpoint"]) and checkpoint["detector"]:
        checkpoint["detector"]["type"] = "mspc"


MODEL_MIGRATIONS: dict[int, Migration] = {1: _migrate_model_from_format_1}
SNAPSHOT_MIGRATIONS: dict[int, Migration] = {1: _migrate_snapshot_from_format_1}
