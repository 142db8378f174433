"""The names of the columns in results.csv. No other module builds or parses one."""

from dataclasses import dataclass

# Of every row, before those of the targets.
DETECTION_COLUMNS = "status", "t2", "t2_limit", "spe", "spe_limit", "health", "alarm", "suspect"


@dataclass(frozen=True)
class TargetColumns:
    """The columns of one target. A number has the first three, and a class the next two."""

    target: str

    @property
    def prediction(self) -> str:
        return f"{self.target}_pred"

    @property
    def low(self) -> str:
        return f"{self.target}_low"

    @property
    def high(self) -> str:
        return f"{self.target}_high"

    @property
    def predicted_class(self) -> str:
        return f"{self.target}_class"

    def get_probability_column(self, class_name: str) -> str:
        return f"{self.target}_p_{class_name}"

    @property
    def quality(self) -> str:
        return f"{self.target}_quality"
