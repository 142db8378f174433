"""The model of normal operating conditions (NOC) in one operating mode."""

from dataclasses import dataclass

from softsense.models.core.moments import Moments
from softsense.monitor.detection.base import DetectorModel
from softsense.monitor.detection.mspc.var_predictor import VarBlock
from softsense.utils.arrays import Floats


@dataclass(frozen=True)
class SufficientStatistics:
    """The moments that determine the control charts. They are the part of the model that adapts."""

    values: Moments
    lagged_rows: list[Moments]  # one for each VarBlock
    innovations: Moments
    statistic_means: Floats  # of each monitoring statistic, on rows scored before they were learned

    def scale_weight(self, factor: float) -> SufficientStatistics:
        return SufficientStatistics(
            self.values.apply_forgetting(factor),
            [moments.apply_forgetting(factor) for moments in self.lagged_rows],
            self.innovations.apply_forgetting(factor),
            self.statistic_means,
        )

    def __add__(self, other: SufficientStatistics) -> SufficientStatistics:
        values = self.values + other.values
        other_fraction = other.values.weight / values.weight
        return SufficientStatistics(
            values,
            [left + right for left, right in zip(self.lagged_rows, other.lagged_rows, strict=True)],
            self.innovations + other.innovations,
            self.statistic_means + (other.statistic_means - self.statistic_means) * other_fraction,
        )


@dataclass(frozen=True)
class NocModel(DetectorModel):
    """The trained parameters of `MspcDetector`.

    The two inflation matrices are added to the covariance of the values and of the innovations. They cover
    what the training data understate: random walks, quantization, and the error of estimating many
    correlations from few rows.
    """

    statistics: SufficientStatistics
    value_inflation: Floats  # (tag_count, tag_count)
    innovation_inflation: Floats  # (tag_count, tag_count)
    var_blocks: list[VarBlock]
    component_count: int
    min_statistic_means: Floats  # a lower bound on `statistics.statistic_means`
    limit_factors: Floats  # each chart's limit, as a multiple of its statistic's mean
    half_life_rows: float  # of adaptation
    type: str = "mspc"

    @property
    def tag_count(self) -> int:
        return len(self.value_inflation)
