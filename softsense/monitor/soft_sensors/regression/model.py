"""The trained model of a numeric target, and its validation report."""

from dataclasses import dataclass, field

import numpy as np

from softsense.columns import TargetColumns
from softsense.monitor.options import RegressionOptions
from softsense.monitor.soft_sensors.base import Recommendation, SoftSensorModel
from softsense.monitor.soft_sensors.lag_buffer import LagBuffer
from softsense.monitor.soft_sensors.regression.online.result_log import OnlineState
from softsense.monitor.soft_sensors.regression.parameters import RegressionParameters
from softsense.records import LabResult
from softsense.utils.arrays import Floats, Ints


@dataclass(frozen=True)
class TagImportance:
    """One tag's effect on the prediction. `train --json` prints these fields by name."""

    tag: str
    share: float  # the RMS of its effect, as a fraction of the sum over all tags
    gain: float  # at steady state, in the target's units per unit of the tag
    delay: int  # nanoseconds until the step response reaches half of its peak
    rmse_if_lost: float  # estimated for when the tag is reconstructed from the others


@dataclass(frozen=True)
class ValidationTrace:
    """Lab values, and the walk-forward predictions and intervals for their sample times."""

    time: Ints
    lab: Floats
    predicted: Floats
    low: Floats
    high: Floats


@dataclass(frozen=True)
class RegressionReport:
    """The result of walk-forward validation, in the target's units. `train --json` prints these fields."""

    verdict: Recommendation = "do-not-deploy"
    reason: str = ""
    results: int = 0  # the number of lab results used
    left_out: dict[str, int] = field(default_factory=dict)  # the number of excluded results, by cause
    rmse: float | None = None  # None: too few results to validate
    baselines: dict[str, float] = field(default_factory=dict)  # their RMSE
    coverage: float | None = None  # of the 95% interval
    structure: list[str] = field(default_factory=list)  # warnings, and a description of the model
    influences: list[TagImportance] = field(default_factory=list)  # in descending order of `share`
    comparison: dict[str, float] = field(default_factory=dict)  # cross-validated RMSE of the static methods
    trace: ValidationTrace = field(
        default_factory=lambda: ValidationTrace(np.zeros(0, np.int64), *np.zeros((4, 0)))
    )


@dataclass(frozen=True)
class RegressionModel(SoftSensorModel):
    """The model of a numeric target. `OnlineRegressor` runs it."""

    target: str
    options: RegressionOptions
    parameters: RegressionParameters
    # The state at the end of training, from which the first live rows continue.
    lag_buffer: LagBuffer
    online_state: OnlineState
    known_values: dict[int, tuple[float, int]]  # as `KnownResults.contents`
    pending_results: list[LabResult]  # sampled during training, and not available at its end
    validation_report: RegressionReport = field(default_factory=RegressionReport)
    type: str = "regression"

    @property
    def recommendation(self) -> Recommendation:
        return self.validation_report.verdict

    @property
    def validation_error(self) -> float | None:
        return self.validation_report.rmse

    @property
    def value_columns(self) -> list[str]:
        columns = TargetColumns(self.target)
        return [columns.prediction, columns.low, columns.high]
