"""The engine's entry point for one target: its runtime, its specification alarm and its quality column."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from softsense.columns import TargetColumns
from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.alarms.specification import SpecificationAlarmRule, SpecificationState
from softsense.monitor.detection.base import NORMAL
from softsense.monitor.soft_sensors.base import SoftSensorModel
from softsense.monitor.soft_sensors.classification.model import ClassificationModel
from softsense.monitor.soft_sensors.classification.predictor import ClassifierState, OnlineClassifier
from softsense.monitor.soft_sensors.regression.model import RegressionModel
from softsense.monitor.soft_sensors.regression.predictor import OnlineRegressor, RegressorState
from softsense.records import LabResult, Rows
from softsense.utils.arrays import Bools, Floats, Ints
from softsense.utils.jit import compiled

QUALITY_LABELS = np.array(["good", "uncertain", "bad"], object)
GOOD, UNCERTAIN, BAD = range(3)


@dataclass
class TargetState:
    """One target's part of a snapshot. Only the field for its kind of model is set."""

    regressor: RegressorState | None = None
    classifier: ClassifierState | None = None
    specification: SpecificationState = field(default_factory=SpecificationState)


class TargetStage:
    """Produces the result columns of one target. Specification `limits` apply only to a numeric target."""

    def __init__(
        self, model: SoftSensorModel, limits: tuple[float, float] | None, adapt: bool, state: TargetState
    ) -> None:
        self._target = target = model.target
        self._runtime: OnlineRegressor | OnlineClassifier
        self._specification: SpecificationAlarmRule | None = None
        if isinstance(model, ClassificationModel):
            self._runtime = OnlineClassifier(model, adapt, state.classifier)
            state.classifier = self._runtime.state
        else:
            assert isinstance(model, RegressionModel)
            self._runtime = OnlineRegressor(model, adapt, state.regressor)
            state.regressor = self._runtime.state
            # An active alarm must still clear after its specification has been removed.
            if limits is not None or state.specification.is_active:
                low, high = limits or (-np.inf, np.inf)
                period = model.parameters.schedule.period
                self._specification = SpecificationAlarmRule(target, low, high, period, state.specification)
        self._column_names = [*model.value_columns, TargetColumns(target).quality]

    def step(
        self,
        rows: Rows,
        reconstruction_std: Floats | None,
        status: Ints,
        labs: Sequence[LabResult],
        condition_events: list[ConditionEvent],
    ) -> dict[str, NDArray[Any]]:
        """Return the result columns by name, and append to `condition_events`.

        `status` is the detection status of each row. Results of other targets in `labs` are skipped.
        """
        target_labs = [lab for lab in labs if lab.target == self._target]
        output = self._runtime.step(rows, reconstruction_std, target_labs)
        condition_events += output.condition_events
        if self._specification:
            condition_events += self._specification.process_rows(rows.time, status, output)
        quality = _classify_quality(np.isnan(output.values[:, 0]), output.is_uncertain, status, NORMAL)
        return dict(zip(self._column_names, (*output.get_columns(), QUALITY_LABELS[quality]), strict=True))


@compiled
def _classify_quality(is_missing: Bools, is_uncertain: Bools, status: Ints, normal_status: int) -> Ints:
    """Return indices into `QUALITY_LABELS`. A prediction is good only if its row is within every limit."""
    quality = np.empty(len(status), np.int64)
    for row in range(len(status)):
        is_good = status[row] == normal_status and not is_uncertain[row]
        quality[row] = BAD if is_missing[row] else GOOD if is_good else UNCERTAIN
    return quality
