"""Stage 2, the operating state: whether the plant is running, and in which grade or mode."""

import re
from dataclasses import dataclass
from functools import cached_property
from math import isnan

import numpy as np

from softsense.errors import InputError
from softsense.monitor.grid import UNKNOWN_LEVEL_CODE, Grid
from softsense.monitor.sensor_validation.checks import is_sentinel_value
from softsense.utils.arrays import Bools, Floats, Ints
from softsense.utils.formatting import format_list
from softsense.utils.jit import compiled
from softsense.utils.timestamps import MIN_TIMESTAMP

OFF, UNTRAINED, UNREADABLE = -1, -2, -3  # any other operating state is an index into `Model.modes`
MAX_UNREADABLE_ROWS = 30  # without a value that determines the state, before it becomes UNREADABLE
_OPERATOR_TRUTH_TABLES = {  # the result for a reading below, at and above the condition's value
    ">=": (False, True, True),
    "<=": (True, True, False),
    "!=": (True, False, True),
    "==": (False, True, False),
    "=": (False, True, False),
    ">": (False, False, True),
    "<": (True, False, False),
}


@dataclass(frozen=True)
class RunningCondition:
    tag: str
    operator: str
    value: float  # for a digital state, the code of its level


@dataclass
class OperatingStateTracker:
    """The state that `OperatingStateRules.classify_rows` carries from one row to the next."""

    condition_results: Bools  # of each running condition, when its tag last had a value
    mode_value: float = np.nan  # the mode tag's last value
    settling_end_time: int = MIN_TIMESTAMP  # the state is OFF up to and including this timestamp
    unreadable_row_count: int = 0


@dataclass(frozen=True)
class OperatingStateRules:
    running_conditions: list[RunningCondition]  # the plant is running if all are true
    settling_time: int  # nanoseconds, after a start or a change of mode
    mode_tag: str | None
    mode_values: list[float]  # the mode tag's value in each trained mode

    @property
    def tags(self) -> list[str]:
        """The tag of each running condition, followed by the mode tag."""
        condition_tags = [condition.tag for condition in self.running_conditions]
        return [*condition_tags, self.mode_tag] if self.mode_tag else condition_tags

    def create_tracker(self) -> OperatingStateTracker:
        return OperatingStateTracker(np.ones(len(self.running_conditions), bool))

    def classify_rows(
        self, timestamps: Ints, rows: Floats, grid: Grid, tracker: OperatingStateTracker
    ) -> Ints:
        """Return the operating state of each row, and advance `tracker`.

        A missing tag holds its last value. A true running condition is held indefinitely, but a false one or
        a mode for only MAX_UNREADABLE_ROWS.
        """
        if not (tags := self.tags):
            return np.zeros(len(rows), np.int64)
        state_values = rows.take([grid.tags.index(tag) for tag in tags], 1)
        is_digital = np.array([condition.tag in grid.levels for condition in self.running_conditions], bool)
        operating_states = np.empty(len(rows), np.int64)
        scalars = tracker.mode_value, tracker.settling_end_time, tracker.unreadable_row_count
        tracker.mode_value, tracker.settling_end_time, tracker.unreadable_row_count = _classify_rows(
            timestamps, rows, state_values, is_sentinel_value(state_values), is_digital, self._rule_arrays,
            self.settling_time, tracker.condition_results, scalars, operating_states,
        )  # fmt: skip
        return operating_states

    def get_mode_name(self, grid: Grid, mode_index: int) -> str:
        if self.mode_tag is None:
            return ""
        value = self.mode_values[mode_index]
        return grid.levels[self.mode_tag][int(value)] if self.mode_tag in grid.levels else f"{value:g}"

    @cached_property
    def _rule_arrays(self) -> tuple[Floats, Bools, Floats]:
        """The conditions' values, their truth tables, and the mode values."""
        thresholds = np.array([condition.value for condition in self.running_conditions], float)
        truth_tables = [_OPERATOR_TRUTH_TABLES[condition.operator] for condition in self.running_conditions]
        return thresholds, np.array(truth_tables, bool).reshape(-1, 3), np.array(self.mode_values, float)


def parse_running_conditions(text: str, grid: Grid) -> list[RunningCondition]:
    """Parse comparisons joined by `and`, such as `FI-101 > 5 and PUMP == RUN`."""
    conditions = []
    for clause in re.split(r"\s+and\s+", text.strip(), flags=re.IGNORECASE):
        match = re.fullmatch(rf"(.+?)\s*({'|'.join(_OPERATOR_TRUTH_TABLES)})\s*(.+)", clause)
        if not match:
            raise InputError(
                f"The running condition {clause!r} has no comparison. Write it like 'FI-101 > 5'."
            )
        name, operator, operand = match.groups()
        tag = resolve_tag_name(grid, name.strip("\"'"), "--running")
        value = grid.encode_value(tag, operand.strip("\"'"))
        if tag in grid.levels and (value == UNKNOWN_LEVEL_CODE or operator[0] in "<>"):
            raise InputError(
                f"{tag} is a state. Compare it by == or != with one of {format_list(grid.levels[tag])}."
            )
        if np.isnan(value):
            raise InputError(
                f"{operand!r} in the running condition is not a number. Write it like '{tag} > 5'."
            )
        conditions.append(RunningCondition(tag, operator, value))
    return conditions


def resolve_tag_name(grid: Grid, name: str, flag: str) -> str:
    """Return the grid's spelling of `name`, or raise an InputError that names the command's `flag`."""
    if (column := grid.find_column(name)) is None:
        raise InputError(
            f"{flag} names {name!r}, which the data does not have. Its tags are {format_list(grid.tags, 8)}."
        )
    return grid.tags[column]


@compiled
def _classify_rows(
    timestamps: Ints,
    rows: Floats,
    state_values: Floats,
    sentinel_mask: Bools,
    is_digital: Bools,
    rule_arrays: tuple[Floats, Bools, Floats],
    settling_time: int,
    condition_results: Bools,
    tracker_scalars: tuple[float, int, int],
    operating_states: Ints,
) -> tuple[float, int, int]:
    """Fill in `operating_states`, update `condition_results`, and return the new `tracker_scalars`.

    `state_values` and `sentinel_mask` have a column for each of `OperatingStateRules.tags`.
    """
    thresholds, truth_tables, mode_values = rule_arrays
    mode_value, settling_end_time, unreadable_row_count = tracker_scalars
    for row in range(len(timestamps)):
        restarts_settling = is_unreadable = has_any_value = False
        for k in range(len(thresholds)):
            value = state_values[row, k]
            # A negative code is a level that training never saw.
            is_invalid = isnan(value) or (value < 0 if is_digital[k] else sentinel_mask[row, k])
            if not is_invalid:
                ordering = 0 if value < thresholds[k] else 1 if value == thresholds[k] else 2
                condition_results[k] = truth_tables[k, ordering]
            restarts_settling |= not condition_results[k]
            is_unreadable |= is_invalid and not condition_results[k]
        operating_state = 0
        if state_values.shape[1] > len(thresholds):
            value = state_values[row, -1]
            if isnan(value):
                is_unreadable |= not restarts_settling
            else:
                restarts_settling |= settling_time > 0 and value != mode_value and not isnan(mode_value)
                mode_value = value
            operating_state = UNTRAINED
            for mode_index in range(len(mode_values)):
                if mode_values[mode_index] == mode_value:
                    operating_state = mode_index
        if restarts_settling:
            settling_end_time = timestamps[row] + settling_time
        for tag in range(rows.shape[1] if is_unreadable else 0):
            has_any_value |= not isnan(rows[row, tag])
        # A row without any value is left to the alarm on insufficient data.
        unreadable_row_count = unreadable_row_count + 1 if has_any_value else 0
        if unreadable_row_count > MAX_UNREADABLE_ROWS:
            operating_state = UNREADABLE
        elif timestamps[row] <= settling_end_time:
            operating_state = OFF
        operating_states[row] = operating_state
    return mode_value, settling_end_time, unreadable_row_count
