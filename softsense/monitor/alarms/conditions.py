"""The record that alarm rules send to the alarm manager."""

from dataclasses import dataclass, field

from softsense.records import Kind, Priority


@dataclass(frozen=True)
class ConditionEvent:
    """A condition that became true (`change` is "raised") or false ("cleared"), or else a log-only notice."""

    time: int
    kind: Kind
    alarm_key: str  # such as "overdue purity"; at most one alarm with a given key is active
    change: str
    tag: str
    message: str
    cause: str = ""  # several causes can hold one alarm, which clears with the last of them
    is_consequential: bool = False  # a process upset could cause it, so a process alarm suppresses it
    priority: Priority | None = None  # None: the default of `kind`
    # A vector whose direction distinguishes the faults under one key, so that shelving one hides no other.
    signature: tuple[float, ...] = field(default=(), compare=False, repr=False)
