"""The options of training. All have defaults, and all durations and timestamps are in nanoseconds."""

from dataclasses import dataclass, field
from typing import Literal

from softsense.records import ReadOptions
from softsense.utils.durations import DAY

type RegressionMethod = Literal["auto", "pls", "pcr", "mlr"]


@dataclass(frozen=True)
class RegressionOptions:
    """Setting any field but `compare` selects a static linear model, by PLS unless `method` names another."""

    method: RegressionMethod = "auto"
    components: int | None = None  # None: chosen by cross-validation
    lags: list[int] = field(default_factory=lambda: [0])  # in grid steps
    blocks: dict[str, list[str]] = field(default_factory=dict)  # groups of tags, given equal weight
    compare: bool = False  # also cross-validate the static methods against each other

    @property
    def is_static(self) -> bool:
        return self.method != "auto" or self.components is not None or self.lags != [0] or bool(self.blocks)


@dataclass(frozen=True)
class TrainingOptions:
    """The fields are named after the flags of `softsense train`."""

    period: int | None = None  # the sampling period; None: inferred from the data
    exclude: list[str] = field(default_factory=list)  # tags
    skip: list[tuple[int, int]] = field(default_factory=list)  # time ranges, including both ends
    running: str | None = None  # the running condition, such as "FI-101 > 5"
    settle: int | None = None  # the settling time after a start or a change of mode; None: 30 steps
    mode: str | None = None  # the tag that names the grade or operating mode
    budget: int = 7 * DAY  # the mean time between false alarms
    lab_delay: int | None = None  # for lab results that have no time of availability
    specs: dict[str, tuple[float, float]] = field(default_factory=dict)  # each target's low and high limit
    regression: RegressionOptions = field(default_factory=RegressionOptions)
    read_options: ReadOptions = field(default_factory=ReadOptions)  # the defaults wherever the model is used
