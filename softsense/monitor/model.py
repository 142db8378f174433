"""The trained model: the contents of a model file."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Literal

import numpy as np

from softsense.monitor.alarms.delays import AlarmDelays, FalseAlarmEstimate
from softsense.monitor.detection.base import DetectorModel
from softsense.monitor.detection.mspc.noc_model import NocModel
from softsense.monitor.fault_classification.library import FaultLibrary
from softsense.monitor.grid import Grid
from softsense.monitor.operating_state import OperatingStateRules
from softsense.monitor.options import TrainingOptions
from softsense.monitor.sensor_validation.limits import SensorLimits
from softsense.monitor.sensor_validation.redundant_tags import RedundantTag
from softsense.monitor.soft_sensors.base import SoftSensorModel
from softsense.monitor.soft_sensors.classification.model import ClassificationModel
from softsense.monitor.soft_sensors.regression.model import RegressionModel
from softsense.utils.arrays import Floats
from softsense.utils.serialization import pack_value

VERSION_DIGIT_COUNT = 12


@dataclass(frozen=True)
class Removal:
    """Data that screening removed for one reason. The field names are keys of `train --json`."""

    reason: str
    tag: str  # empty if whole rows were removed
    rows: int  # the number of rows affected
    episodes: int  # the number of runs of consecutive rows
    periods: list[tuple[int, int]]  # the first and last timestamp of the longest runs


@dataclass(frozen=True)
class ModeModel:
    """The detector of one grade or operating mode. A plant without a mode tag has one, with an empty name."""

    name: str
    detector: DetectorModel
    row_count: int  # used in training
    q2: Floats  # of PCA, for each component count
    detectable_bias: Floats  # each monitored tag's smallest constant bias that makes 90% of rows abnormal
    random_walk_tags: list[str]  # tags whose variance is mostly inflation for a random walk

    @property
    def noc_model(self) -> NocModel:
        """`detector`, for code that needs its PCA or its moments. Raises TypeError for another kind."""
        if not isinstance(self.detector, NocModel):
            raise TypeError(f"mode {self.name!r} has a detector of type {self.detector.type!r}, not 'mspc'")
        return self.detector


@dataclass(frozen=True)
class Provenance:
    """The options and data that a model was trained with, and the trainer's diagnostics."""

    options: TrainingOptions
    start: int  # the first timestamp of the history
    end: int  # its last timestamp
    step_count: int  # before screening
    removals: list[Removal]
    dropped_tags: dict[str, str]  # the reason, by tag
    false_alarms: FalseAlarmEstimate
    advice: list[str]


@dataclass(frozen=True)
class ModelVariable:
    """A column of the rows that the engine's stages process.

    A `monitored` variable is an input of the detector and the soft sensors, and a `digital_state` only of the
    soft sensors. An `auxiliary` variable determines the operating state, or is a redundant tag.
    """

    name: str
    role: Literal["monitored", "digital_state", "auxiliary"]


@dataclass(frozen=True)
class Model:
    """The immutable result of training, from which a `Monitor` is created.

    Attributes
    ----------
    grid : Grid
        The sampling period and the source tags, which are read, aligned and stored.
    variables : list of ModelVariable
        The columns that the engine's stages process, ordered by role.
    targets : list of str
        The lab quantities that the soft sensors predict.
    version : str
        A hash of the model as it was trained, which migrations do not change.
    """

    grid: Grid
    variables: list[ModelVariable]
    sensor_limits: SensorLimits
    redundant_tags: list[RedundantTag]
    operating_state_rules: OperatingStateRules
    modes: list[ModeModel]
    delays: AlarmDelays
    fault_library: FaultLibrary | None
    soft_sensors: list[SoftSensorModel]
    lab_delay: dict[str, int]  # nanoseconds, by target; for results that have no time of availability
    specs: dict[str, tuple[float, float]]  # the low and high specification limit, by target
    provenance: Provenance

    @property
    def targets(self) -> list[str]:
        return list(self.lab_delay)

    @property
    def regression_models(self) -> list[RegressionModel]:
        return [model for model in self.soft_sensors if isinstance(model, RegressionModel)]

    @property
    def classification_models(self) -> list[ClassificationModel]:
        return [model for model in self.soft_sensors if isinstance(model, ClassificationModel)]

    @cached_property
    def monitored_tag_count(self) -> int:
        """The count of leading variables that the detector monitors."""
        return sum(variable.role == "monitored" for variable in self.variables)

    @cached_property
    def input_count(self) -> int:
        """The count of leading variables that the soft sensors read."""
        return sum(variable.role != "auxiliary" for variable in self.variables)

    @cached_property
    def variable_grid(self) -> Grid:
        """The grid with a column for each variable."""
        return self.grid.select_tags(variable.name for variable in self.variables)

    def compute_variables(self, source_values: Floats) -> Floats:
        """Map (row_count, source tag count) values to a C-ordered (row_count, variable count) array."""
        return np.ascontiguousarray(source_values[:, self._source_columns], float)

    @cached_property
    def _source_columns(self) -> slice | list[int]:
        if self.variable_grid.tags == self.grid.tags:
            return slice(None)  # a slice avoids a copy
        return [self.grid.tags.index(variable.name) for variable in self.variables]

    @cached_property
    def version(self) -> str:
        return sha256(pack_value(self)).hexdigest()[:VERSION_DIGIT_COUNT]

    def __repr__(self) -> str:
        return f"<softsense model {self.version}: {self.monitored_tag_count} tags, targets {self.targets}>"
