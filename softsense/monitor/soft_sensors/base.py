"""The interface that trained regression and classification models share."""

from abc import ABC, abstractmethod
from typing import Literal

from softsense.utils.serialization import Tagged

type Recommendation = Literal["deploy", "do-not-deploy"]


class SoftSensorModel(Tagged, ABC):
    """A trained, immutable model of one lab target. A `TargetRuntime` runs it."""

    target: str

    @property
    @abstractmethod
    def recommendation(self) -> Recommendation:
        """The conclusion of its walk-forward validation."""

    @property
    @abstractmethod
    def validation_error(self) -> float | None:
        """The RMSE in the target's units, or the misclassification rate. None if it was not validated."""

    @property
    @abstractmethod
    def value_columns(self) -> list[str]:
        """The names of its result columns, except the quality column."""
