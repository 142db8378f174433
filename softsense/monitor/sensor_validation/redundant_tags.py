"""Raise an alarm when a tag that training left out, as constant or collinear, stops being so."""

from dataclasses import dataclass, field
from math import ceil

import numpy as np

from softsense.monitor.alarms.conditions import ConditionEvent
from softsense.monitor.alarms.delays import AlarmDelays
from softsense.monitor.alarms.messages import ACCEPT_ADVICE
from softsense.monitor.grid import Grid
from softsense.monitor.grid.tag_formatter import TagFormatter
from softsense.monitor.sensor_validation.checks import is_sentinel_value
from softsense.utils.arrays import Floats, Ints, split_constant_runs
from softsense.utils.durations import DAY
from softsense.utils.formatting import format_number

NOTICE_REARM_STEPS = 100  # steps in band, after which the next excursion is logged as "moved" again
RECURRENCE_INTERVAL = DAY  # an alarm that recurs within it gets it as its off-delay, to prevent chattering
RESIDUAL_WINDOW_ROWS = 30  # from which `accept` estimates the new level
IN_BAND, OUT_OF_BAND, MISSING = range(3)


@dataclass(frozen=True)
class RedundantTag:
    """A tag that equalled `offset + slope * reference_tag`, within `tolerance`, throughout training.

    A constant tag has a `slope` of 0 and is its own `reference_tag`.
    """

    tag: str
    reference_tag: str
    slope: float
    offset: float
    tolerance: float


@dataclass(frozen=True)
class ResidualBand:
    """A range of a tag's residual that an operator has accepted. The trained range stays normal too."""

    center: float
    tolerance: float


@dataclass
class Excursion:
    """The alarm state of a tag that is, or recently was, out of band."""

    on_delay_count: int = 0
    off_delay_count: int = 0
    off_delay_rows: int = 0  # set when the alarm is raised
    is_active: bool = False
    residuals: list[float] = field(default_factory=list)  # the latest ones that were out of band


@dataclass
class RedundantTagState:
    """Each key is an index into `Model.redundant_tags`."""

    excursions: dict[int, Excursion] = field(default_factory=dict)
    accepted_bands: dict[int, ResidualBand] = field(default_factory=dict)
    return_times: dict[int, int] = field(default_factory=dict)  # when the last alarm cleared by itself


class RedundantTagRule:
    """The alarm rule for redundant tags.

    Their residuals have no variance by which to scale an excursion, so each takes the full on-delay.
    """

    def __init__(
        self,
        redundant_tags: list[RedundantTag],
        grid: Grid,
        delays: AlarmDelays,
        last_excursion_times: dict[int, int],
        state: RedundantTagState,
    ) -> None:
        self._redundant_tags, self._formatter, self._period = redundant_tags, TagFormatter(grid), grid.period
        self._last_excursion_times, self._state = last_excursion_times, state
        self._on_delay_rows, self._off_delay_rows = ceil(delays.on_delay_rows), delays.off_delay_rows
        self._columns = np.array([grid.find_column(relation.tag) for relation in redundant_tags], np.int64)
        self._reference_columns = np.array(
            [grid.find_column(relation.reference_tag) for relation in redundant_tags], np.int64
        )
        self._slopes = np.array([relation.slope for relation in redundant_tags])
        self._offsets = np.array([relation.offset for relation in redundant_tags])
        self._tolerances = np.array([relation.tolerance for relation in redundant_tags])

    def check_rows(
        self, timestamps: Ints, rows: Floats, condition_events: list[ConditionEvent]
    ) -> Ints | None:
        """Check `rows`, of shape (rows, grid tags), and append any changes to `condition_events`.

        Return, for each row, the grid column of a tag that is out of band, or -1. None means all -1.
        """
        state = self._state
        residuals = rows[:, self._columns] - (self._offsets + self._slopes * rows[:, self._reference_columns])
        is_out_of_band = np.abs(residuals) > self._tolerances
        for index, band in state.accepted_bands.items():
            is_out_of_band[:, index] &= np.abs(residuals[:, index] - band.center) > band.tolerance
        if not (state.excursions or np.count_nonzero(is_out_of_band)):
            return None
        out_of_band_columns = np.full(len(timestamps), -1)
        for index in sorted({*is_out_of_band.any(0).nonzero()[0].tolist(), *state.excursions}):
            values, tag_residuals = rows[:, self._columns[index]], residuals[:, index]
            statuses = np.where(np.isnan(tag_residuals), MISSING, is_out_of_band[:, index])
            if self._redundant_tags[index].slope:  # a failed reference tag has its own alarm
                statuses[is_sentinel_value(rows[:, self._reference_columns[index]])] = MISSING
            for run in split_constant_runs(statuses):
                status = statuses[run.start]
                if status == OUT_OF_BAND:
                    condition_events += self._update_on_delay(
                        index, timestamps[run], values[run], tag_residuals[run]
                    )
                elif status == IN_BAND:
                    condition_events += self._update_off_delay(index, timestamps[run])
                if status == OUT_OF_BAND or self._is_active_and_out_of_band(index):
                    out_of_band_columns[run] = self._columns[index]
        return out_of_band_columns

    def estimate_bands(self) -> dict[int, ResidualBand]:
        """Return the current residual range of each tag that is in alarm and still out of band."""
        return {
            index: ResidualBand(
                float(np.median(excursion.residuals)),
                self._redundant_tags[index].tolerance + 2 * float(np.ptp(excursion.residuals)),
            )
            for index, excursion in self._state.excursions.items()
            if excursion.residuals and self._is_active_and_out_of_band(index)
        }

    def describe_band(self, index: int, band: ResidualBand) -> str:
        relation = self._redundant_tags[index]
        center = band.center if relation.slope else relation.offset + band.center
        text = f"{relation.tag} at {self._formatter.format_value(self._columns[index], center, band.center)}"
        if band.tolerance > relation.tolerance:
            text += f" ± {format_number(band.tolerance)}"
        return f"{text} from its relation to {relation.reference_tag}" if relation.slope else text

    def set_bands(self, bands: dict[int, ResidualBand], timestamp: int, message: str) -> list[ConditionEvent]:
        """Replace the accepted bands, and clear the alarms of the tags whose band changes."""
        state, previous_bands = self._state, self._state.accepted_bands
        state.accepted_bands = bands
        indices = [index for index in state.excursions if bands.get(index) != previous_bands.get(index)]
        return [event for index in indices for event in self._end_excursion(index, timestamp, message)]

    def clear_alarms(self, timestamp: int, message: str) -> list[ConditionEvent]:
        indices = list(self._state.excursions)
        return [event for index in indices for event in self._end_excursion(index, timestamp, message)]

    def _is_active_and_out_of_band(self, index: int) -> bool:
        """Return whether the tag is in alarm, and its last valid value was out of band."""
        excursion = self._state.excursions.get(index)
        return excursion is not None and excursion.is_active and not excursion.off_delay_count

    def _update_on_delay(
        self, index: int, timestamps: Ints, values: Floats, residuals: Floats
    ) -> list[ConditionEvent]:
        """Count consecutive out-of-band rows, and raise the alarm at the row that completes the on-delay."""
        state, events = self._state, []
        excursion = state.excursions.setdefault(index, Excursion())
        if not excursion.is_active:
            start_time, previous_time = timestamps.item(0), self._last_excursion_times.get(index)
            if previous_time is None or start_time - previous_time > NOTICE_REARM_STEPS * self._period:
                message = self._describe_excursion(index, values[0], residuals[0])
                events.append(self._create_event(index, start_time, "moved", message))
            row = self._on_delay_rows - excursion.on_delay_count - 1
            excursion.on_delay_count += len(timestamps)
            if row < len(timestamps):
                raise_time, return_time = timestamps.item(row), state.return_times.get(index)
                is_recurring = return_time is not None and raise_time - return_time <= RECURRENCE_INTERVAL
                excursion.is_active, excursion.on_delay_count = True, 0
                excursion.off_delay_rows = max(
                    self._off_delay_rows, is_recurring * RECURRENCE_INTERVAL // self._period
                )
                message = f"{self._describe_excursion(index, values[row], residuals[row])} {ACCEPT_ADVICE}"
                events.append(self._create_event(index, raise_time, "raised", message))
        # A sentinel value, such as -9999, is a failed instrument and cannot become a new level.
        valid_residuals = residuals[~is_sentinel_value(values)][-RESIDUAL_WINDOW_ROWS:].tolist()
        excursion.residuals = (excursion.residuals + valid_residuals)[-RESIDUAL_WINDOW_ROWS:]
        excursion.off_delay_count, self._last_excursion_times[index] = 0, timestamps.item(-1)
        return events

    def _update_off_delay(self, index: int, timestamps: Ints) -> list[ConditionEvent]:
        """Count consecutive in-band rows, and clear the alarm at the row that completes the off-delay."""
        excursion = self._state.excursions.get(index)
        if excursion is None:
            return []
        if not excursion.is_active:
            excursion.on_delay_count -= len(timestamps)
            if excursion.on_delay_count <= 0:
                del self._state.excursions[index]
            return []
        row = excursion.off_delay_rows - excursion.off_delay_count - 1
        excursion.off_delay_count += len(timestamps)
        if row >= len(timestamps):
            return []
        self._state.return_times[index] = timestamps.item(row)
        return self._end_excursion(index, timestamps.item(row), "Back at its normal value.")

    def _end_excursion(self, index: int, timestamp: int, message: str) -> list[ConditionEvent]:
        was_active = self._state.excursions.pop(index).is_active
        return [self._create_event(index, timestamp, "cleared", message)] if was_active else []

    def _describe_excursion(self, index: int, value: float, residual: float) -> str:
        relation, band = self._redundant_tags[index], self._state.accepted_bands.get(index)
        expected = (value - residual if relation.slope else relation.offset) + (band.center if band else 0)
        reading = self._formatter.format_reading(self._columns[index], value, expected)
        redundancy = f"a copy of {relation.reference_tag}" if relation.slope else "flat"
        return f"{reading}. In history it was {redundancy}, so the model does not know its effect."

    def _create_event(self, index: int, timestamp: int, change: str, message: str) -> ConditionEvent:
        tag = self._redundant_tags[index].tag
        return ConditionEvent(
            timestamp, "model" if change == "moved" else "sensor", f"moved {tag}", change, tag, message
        )
