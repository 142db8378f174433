"""The records that connectors, the engine and the daemon exchange. Times are nanoseconds since 1970, UTC."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from softsense.errors import InputError
from softsense.utils.arrays import Floats, Ints
from softsense.utils.durations import DAY, HOUR, SECOND, format_duration

# Of a gap of more than MAX_GAP_STEPS between two timestamps, only the first TRUNCATED_GAP_STEPS become rows.
MAX_GAP_STEPS, TRUNCATED_GAP_STEPS = 50_000, 1000
BACKFILL_PREFIX = "backfill-"  # starts the id of every event from late data, which is always stale
MAX_PERIOD = 366 * DAY

Kind = Literal["process", "sensor", "data", "quality", "drift", "model"]
Priority = Literal["low", "medium", "high"]


@dataclass(frozen=True)
class Readings:
    """Samples as a file or a historian holds them, not yet on a time grid.

    Tags that were sampled together share a frame, indexed by ascending UTC time; a tag may be in several.
    A column holds floats or, for a digital state, text. Every cell is a sample: NaN is a bad value, which
    ends a hold.
    """

    frames: list[pd.DataFrame]
    units: dict[str, str] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    has_timestamps: bool = True  # False: consecutive samples, whose timestamps are synthetic


@dataclass(slots=True)
class Rows:
    """Readings on consecutive steps of the time grid: a column for each of its tags, NaN if unknown."""

    time: Ints
    values: Floats


@dataclass(frozen=True)
class LabResult:
    """One analysis. A later result for the same target and sample time corrects the earlier one."""

    target: str
    time: int  # when the sample was drawn
    available: int | None  # when the result was known; None: after the delay that the model was trained with
    value: float | str | None  # text is a class, such as "off-spec"; None withdraws the result
    qualifier: Literal["", "<", ">"] = ""  # the value is a detection limit, as in "<0.05"

    def fill_available(self, delay: int) -> LabResult:
        """Return the result, available `delay` after its sample time unless it says otherwise."""
        return replace(self, available=self.time + delay) if self.available is None else self


@dataclass(frozen=True)
class Event:
    """One entry of the journal. All events of one alarm share its id."""

    time: int
    id: str
    kind: Kind
    change: str
    tag: str
    message: str
    priority: Priority


@dataclass(slots=True)
class Results:
    """The engine's output for a block of rows; `columns` are those of results.csv."""

    time: Ints
    columns: dict[str, NDArray[Any]]
    events: list[Event]
    # For each row and variable: what the other tags imply (NaN if not scored), and how many standard
    # deviations the reading is above that. The square of a deviation is the tag's contribution.
    expected: Floats = field(default_factory=lambda: np.empty((0, 0)))
    deviations: Floats = field(default_factory=lambda: np.empty((0, 0)))


@dataclass(frozen=True)
class Contribution:
    """One of the tags that best explain an abnormal row."""

    time: int
    tag: str
    deviation: float  # from what the other tags imply, in standard deviations
    observed: float | None
    expected: float | None


@dataclass(frozen=True)
class Action:
    """A user's action on a monitor.

    Parameters
    ----------
    verb : str
        `accept` takes the current operation as the baseline, and `undo` reverses that. The others act on
        `alarm`.
    who : str
        The user's name, for the journal.
    alarm : str
        The alarm's id.
    duration : int
        Of shelving, in nanoseconds.
    comment : str
    """

    verb: Literal["acknowledge", "shelve", "unshelve", "comment", "accept", "undo"]
    who: str
    alarm: str = ""
    duration: int = 0
    comment: str = ""


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table of readings or lab results."""

    timezone: str | None = None  # of timestamps that have none
    dayfirst: bool | None = None  # None: inferred from the table
    period: int | None = None
    missing: tuple[str, ...] = ()  # values that mean "bad"
    decimal: str | None = None  # "point" or "comma"; None: inferred from the table
    default_dayfirst: bool | None = None  # a model's; applies only where the table leaves the order ambiguous
    default_decimal: str | None = None  # likewise

    def __post_init__(self) -> None:
        if self.timezone is not None:
            try:
                ZoneInfo(self.timezone)
            except KeyError, ValueError, OSError:
                raise InputError(
                    f"{self.timezone!r} is not a time zone. Give a name such as Europe/Berlin, "
                    "America/Chicago or UTC."
                ) from None
        if self.period is not None and not SECOND // 1000 <= self.period <= MAX_PERIOD:
            raise InputError(
                f"period ({format_duration(self.period)}) must be between 1 ms and a year. "
                "Give one such as 1min."
            )
        if self.decimal not in (None, "point", "comma"):
            raise InputError(f"{self.decimal!r} is not a decimal mark. Give 'point' or 'comma'.")

    def apply_defaults(self, defaults: ReadOptions) -> ReadOptions:
        """Return these options, with a model's `defaults` for those that are not set."""
        return replace(
            self,
            timezone=self.timezone or defaults.timezone,
            missing=self.missing or defaults.missing,
            default_dayfirst=defaults.dayfirst,
            default_decimal=defaults.decimal,
        )


def get_min_jump(period: int) -> int:
    """Return the lead over all other timestamps from which one may be a typo: an hour and 100 steps."""
    return max(HOUR, 100 * period)
