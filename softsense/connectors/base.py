"""The interfaces of sources and outputs. Timestamps and durations are in nanoseconds, UTC."""
# ruff: noqa: B027 (the empty methods are optional hooks)

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from softsense.errors import InputError
from softsense.records import Contribution, Event, LabResult, Readings, ReadOptions
from softsense.utils.arrays import Ints

MAX_BACKOFF_SECONDS = 30


def compute_backoff(previous_seconds: float) -> float:
    """Return the exponential backoff, in seconds, that follows a delay of `previous_seconds`."""
    return min(2 * previous_seconds + 0.25, MAX_BACKOFF_SECONDS)


@dataclass(frozen=True)
class SourceRequest:
    """The tags and targets that a monitor reads from one source, and its sampling grid."""

    client_id: str  # identifies this reader, and is stable across restarts
    tags: list[str]  # empty for a source of lab results only
    targets: list[str]  # optional in a source of readings
    period: int
    origin: int = 0  # the timestamp of any one step
    levels: dict[str, list[str]] = field(default_factory=dict)  # the states of each categorical tag
    request_poll: Callable[[], None] = lambda: None  # wakes the polling thread
    read_options: ReadOptions = field(default_factory=ReadOptions)  # the model's, used as defaults
    max_holds: dict[str, int] = field(default_factory=dict)  # how long each tag may go without a sample
    # Returns the ranges (start, end] of closed steps that lack readings. Backfill in them is still scored.
    get_gaps: Callable[[], list[tuple[int, int]]] = list

    @property
    def names(self) -> list[str]:
        return self.tags + self.targets


@dataclass(frozen=True)
class PollResult:
    """The readings and lab results of one poll, and the source's progress."""

    readings: Readings = field(default_factory=lambda: Readings([]))
    labs: list[LabResult] = field(default_factory=list)
    cursor: bytes = b""  # passed to the next poll, once this result is stored
    has_more: bool = False  # the source has a backlog, so the next poll should follow immediately
    has_backfill: bool = False  # `readings` include closed steps, and the next poll continues that scan
    notes: list[str] = field(default_factory=list)  # log messages
    unreadable_count: int = 0  # messages or rows that were dropped
    complete_until: int | None = None  # watermark: no reading up to this timestamp is still to come
    window_end: int | None = None  # `readings` are all those in (after, window_end], and can be read again
    newest_timestamp: int | None = None  # the source's newest timestamp, if it is after `window_end`


class Source(ABC):
    """A source of readings or lab results. One thread makes all calls.

    Invalid settings raise InputError, and transient failures raise RetryableError.
    """

    @abstractmethod
    def poll(self, cursor: bytes, after: int) -> PollResult:
        """Return the data that is new since `cursor`, without waiting. Steps up to `after` are closed."""

    @abstractmethod
    def check_connection(self) -> list[str]:
        """Test the connection without consuming data, and return the tags that the source lacks."""

    def acknowledge_poll(self, counts: Mapping[str, int]) -> None:
        """Confirm that the last poll's result is stored. `counts` has the readings of each outcome."""

    def assumes_utc(self) -> bool | None:
        """Return whether timestamps are naive and `timezone` is unset, or None before the first timestamp."""
        return False

    def close(self) -> None:
        """Close the connection. Unacknowledged data may be delivered again."""


def check_source_timezones(readings: Source, labs: Source) -> bool:
    """Raise if only one source assumes UTC, which could misalign lab results with readings.

    Return False if a source has no timestamp yet, so that the check must be repeated.
    """
    assumes_utc = readings.assumes_utc(), labs.assumes_utc()
    if set(assumes_utc) == {True, False}:
        naive_role, aware_role = ("readings", "labs") if assumes_utc[0] else ("labs", "readings")
        raise InputError(
            f"The times of the {naive_role} have no zone, but those of the {aware_role} do. "
            f'Set `timezone` on the {naive_role} source, to "UTC" if that is right.'
        )
    return None not in assumes_utc


@dataclass(frozen=True)
class OutboundEvent:
    """An event with its delivery metadata."""

    sequence_number: int  # assigned by the store, so the same in every delivery attempt
    event: Event
    is_stale: bool  # ended too long ago to page anyone
    is_shelved: bool = False


@dataclass(frozen=True)
class OutputPayload:
    """The result rows, events, lab results and contributions of one monitor, for one delivery."""

    monitor: str
    model_version: str
    period: int
    timestamps: Ints
    columns: dict[str, NDArray[Any]]
    events: list[OutboundEvent] = field(default_factory=list)
    labs: list[LabResult] = field(default_factory=list)
    contributions: list[Contribution] = field(default_factory=list)


class Output(ABC):
    """A destination for results and events. One thread makes all calls.

    Delivery is at least once: a payload is sent again if the daemon died before storing its offset.
    """

    max_row_count = 0  # result rows in one call; 0 for an output that takes no results or lab results
    max_event_count = 0  # events in one call; 0 for an output that takes none
    is_latest_only = False  # takes only the newest row of each monitor, never a backlog

    @abstractmethod
    def send_payloads(self, payloads: list[OutputPayload]) -> None:
        """Return once the receiver has accepted `payloads`, or raise RetryableError or PermanentError."""

    @abstractmethod
    def check_connection(self) -> None:
        """Test the connection without sending records."""

    def on_tick(self) -> None:
        """Do periodic work. Called about once a second."""

    def close(self) -> None:
        """Close the connection."""
