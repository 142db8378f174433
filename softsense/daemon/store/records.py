"""The records that the store holds beside rows, events and lab results. Times are nanoseconds."""

import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Literal
from uuid import uuid4

from softsense.monitor.alarms.states import AlarmState
from softsense.records import Action, Kind, LabResult, Priority
from softsense.utils.durations import format_duration
from softsense.utils.serialization import Codec, rename_fields
from softsense.utils.timestamps import format_iso

HEARTBEAT_INTERVAL_SECONDS = 5  # between saves of DaemonHealth

type StandbyRole = Literal["candidate", "previous"]
type AlarmOwner = Literal["engine", "daemon"]  # the daemon owns the alarm on a monitor that has failed


@dataclass(frozen=True)
class ResendRequest:
    """A request to deliver all records from the timestamp `since` to `output` again."""

    output: str
    since: int


@dataclass(frozen=True)
class RetrainingPeriod:
    """The stored history to retrain on."""

    history: int  # the duration before the end, unless `first` is given
    first: int | None = None
    last: int | None = None  # None: the newest rows are held out for the comparison
    with_alarms: bool = False


@dataclass(frozen=True)
class ModelChange:
    """A change of a monitor's model. `retrain` and `propose` carry the candidate's `file`, or a `failure`."""

    verb: Literal["retrain", "propose", "promote", "rollback", "discard"]
    version: str = ""  # if set, the request is rejected unless it applies to this model version
    comment: str = ""
    file: bytes = b""
    failure: str = ""


@dataclass(frozen=True)
class UserRequest:
    """An action, a lab result, a resend or a model change. Its `id` makes executing it idempotent."""

    monitor: str
    user: str
    action: Action | None = None
    lab: LabResult | None = None
    resend: ResendRequest | None = None
    change: ModelChange | None = None
    time: int = field(default_factory=time.time_ns)
    id: str = field(default_factory=lambda: uuid4().hex)

    def format_summary(self) -> str:
        if action := self.action:
            duration = f"for {format_duration(action.duration)}" if action.duration else ""
            return _format_phrase(action.verb, action.alarm, duration, comment=action.comment)
        if change := self.change:
            return _format_phrase(change.verb, change.version, comment=change.comment)
        if lab := self.lab:
            value = "withdrawn" if lab.value is None else f"{lab.qualifier}{lab.value}"
            return f"lab result for {lab.target} at {format_iso(lab.time)}: {value}"
        return f"resend to {self.resend.output} from {format_iso(self.resend.since)}" if self.resend else ""


@dataclass
class MonitorHealth:
    failure: str = ""  # why the monitor is not running
    source_errors: dict[str, str] = field(default_factory=dict)  # of "readings" and "labs"; "" if none
    is_silent: bool = False  # the no-data alarm on its readings is active
    is_catching_up: bool = True
    last_scored_time: int = 0  # when rows were last scored
    no_data_timeout: int = 0  # the age beyond which a row is stale
    counts: dict[str, int] = field(default_factory=Counter)  # since the daemon started

    def add_counts(self, counts: Counter[str]) -> None:
        self.counts = Counter(self.counts) + counts  # a new object, since other threads read it
        if counts["rows"]:
            self.last_scored_time = time.time_ns()

    def is_current(self, row_time: int) -> bool:
        """Return whether the row at `row_time` still shows the present state of the plant."""
        return not (self.failure or self.is_silent) and time.time_ns() - row_time <= self.no_data_timeout

    @property
    def error_message(self) -> str:
        messages = [
            self.failure,
            *(f"{role}: {message}" for role, message in self.source_errors.items() if message),
        ]
        return next(filter(None, messages), "no new readings" if self.is_silent else "")


@dataclass
class DaemonHealth:
    """The daemon's heartbeat, from which `softsense status`, /healthz and /metrics are built."""

    time: int = 0
    monitors: dict[str, MonitorHealth] = field(default_factory=dict)
    output_errors: dict[str, str] = field(default_factory=dict)  # by output name; "" if none
    backup_error: str = ""  # why the last backup failed
    scheduler_error: str = ""  # why the cluster is not in use

    @property
    def error_messages(self) -> list[str]:
        errors = {f"monitor {name}": monitor.error_message for name, monitor in self.monitors.items()}
        errors |= {f"output {name}": message for name, message in self.output_errors.items()}
        errors |= {"backup": self.backup_error, "scheduler": self.scheduler_error}
        return [f"{component}: {message}" for component, message in errors.items() if message]


@dataclass(frozen=True)
class StoredAlarm:
    """`state` and `shelved_until` are the alarm manager's. The other times are those of its events."""

    monitor: str
    id: str
    kind: Kind
    tag: str
    message: str
    priority: Priority
    raised: int
    cleared: int | None
    acknowledged: int | None
    shelved: int | None  # None unless `state` is shelved
    shelved_until: int | None
    owner: AlarmOwner
    state: AlarmState


@dataclass(frozen=True)
class DeliveryOffset:
    """An offset into a monitor's records: a row's timestamp, and an event's and a lab result's number."""

    time: int
    event: int
    lab: int


@dataclass(frozen=True)
class Rejection:
    """A delivery that an output rejected permanently."""

    output: str
    monitor: str
    recorded: int
    description: str
    reason: str


@dataclass(frozen=True)
class StandbyModel:
    """A model that is not live, with the snapshot `state` of its engine after the row at `time`."""

    model: str
    time: int
    state: bytes | None
    user: str  # who proposed it
    recorded: int
    failure: str = ""  # the error that stopped it in shadow


REQUEST_CODEC = Codec(UserRequest, {1: partial(rename_fields, {"who": "user"})})
HEALTH_CODEC = Codec(DaemonHealth)


def _format_phrase(*words: str, comment: str) -> str:
    return " ".join(word for word in (*words, comment and repr(comment)) if word)
