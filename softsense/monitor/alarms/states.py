"""The states of an alarm and the transitions between them, after ISA-18.2."""

from enum import StrEnum, auto


class AlarmState(StrEnum):
    """The values are stored, in snapshots and in the store."""

    NORMAL = "normal"
    UNACKNOWLEDGED = "unacknowledged"
    ACKNOWLEDGED = "acknowledged"
    RTN_UNACKNOWLEDGED = "returned"
    SHELVED = "shelved"
    SHELVED_CLEAR = "shelved, clear"
    SHELVED_RECURRED = "shelved, recurred"
    SUPPRESSED = "suppressed"

    @property
    def is_active(self) -> bool:
        return self in (self.UNACKNOWLEDGED, self.ACKNOWLEDGED, self.SHELVED, self.SHELVED_RECURRED)

    @property
    def is_shelved(self) -> bool:
        return self in (self.SHELVED, self.SHELVED_CLEAR, self.SHELVED_RECURRED)

    @property
    def needs_acknowledgement(self) -> bool:
        return self in (self.UNACKNOWLEDGED, self.RTN_UNACKNOWLEDGED)

    @property
    def public_name(self) -> str:
        """The name in the API and the CLI, where the three shelved states are one."""
        return (AlarmState.SHELVED if self.is_shelved else self).value


class AlarmTrigger(StrEnum):
    RAISE = auto()
    RAISE_SUPPRESSED = auto()
    CLEAR = auto()
    ACKNOWLEDGE = auto()
    SHELVE = auto()
    UNSHELVE = auto()
    UNSHELVE_SUPPRESSED = auto()
    SUPPRESS = auto()
    UNSUPPRESS = auto()


_State, _Trigger = AlarmState, AlarmTrigger

# Maps a state and a trigger to the next state and the `change` of each event. Other pairs change nothing.
# Every `raised` is followed by one `cleared`. A shelved alarm uses `recurred` and `subsided` instead.
TRANSITIONS: dict[tuple[AlarmState, AlarmTrigger], tuple[AlarmState, list[str]]] = {
    (_State.NORMAL, _Trigger.RAISE): (_State.UNACKNOWLEDGED, ["raised"]),
    (_State.NORMAL, _Trigger.RAISE_SUPPRESSED): (_State.SUPPRESSED, []),
    (_State.UNACKNOWLEDGED, _Trigger.ACKNOWLEDGE): (_State.ACKNOWLEDGED, ["acknowledged"]),
    (_State.UNACKNOWLEDGED, _Trigger.CLEAR): (_State.RTN_UNACKNOWLEDGED, ["cleared"]),
    (_State.UNACKNOWLEDGED, _Trigger.SHELVE): (_State.SHELVED, ["shelved"]),
    (_State.UNACKNOWLEDGED, _Trigger.SUPPRESS): (_State.SUPPRESSED, ["cleared"]),
    (_State.ACKNOWLEDGED, _Trigger.CLEAR): (_State.NORMAL, ["cleared"]),
    (_State.ACKNOWLEDGED, _Trigger.SHELVE): (_State.SHELVED, ["shelved"]),
    (_State.ACKNOWLEDGED, _Trigger.SUPPRESS): (_State.SUPPRESSED, ["cleared"]),
    (_State.RTN_UNACKNOWLEDGED, _Trigger.ACKNOWLEDGE): (_State.NORMAL, ["acknowledged"]),
    (_State.RTN_UNACKNOWLEDGED, _Trigger.RAISE): (_State.UNACKNOWLEDGED, ["raised"]),
    (_State.RTN_UNACKNOWLEDGED, _Trigger.RAISE_SUPPRESSED): (_State.SUPPRESSED, []),
    (_State.RTN_UNACKNOWLEDGED, _Trigger.SHELVE): (_State.SHELVED_CLEAR, ["shelved"]),
    (_State.SHELVED, _Trigger.CLEAR): (_State.SHELVED_CLEAR, ["cleared"]),
    (_State.SHELVED, _Trigger.SHELVE): (_State.SHELVED, ["shelved"]),
    (_State.SHELVED, _Trigger.UNSHELVE): (_State.UNACKNOWLEDGED, ["unshelved"]),
    (_State.SHELVED, _Trigger.UNSHELVE_SUPPRESSED): (_State.SUPPRESSED, ["unshelved", "cleared"]),
    (_State.SHELVED_CLEAR, _Trigger.RAISE): (_State.SHELVED_RECURRED, ["recurred"]),
    (_State.SHELVED_CLEAR, _Trigger.RAISE_SUPPRESSED): (_State.SHELVED_RECURRED, []),
    (_State.SHELVED_CLEAR, _Trigger.SHELVE): (_State.SHELVED_CLEAR, ["shelved"]),
    (_State.SHELVED_CLEAR, _Trigger.UNSHELVE): (_State.NORMAL, ["unshelved"]),
    (_State.SHELVED_CLEAR, _Trigger.UNSHELVE_SUPPRESSED): (_State.NORMAL, ["unshelved"]),
    (_State.SHELVED_RECURRED, _Trigger.CLEAR): (_State.SHELVED_CLEAR, ["subsided"]),
    (_State.SHELVED_RECURRED, _Trigger.SHELVE): (_State.SHELVED_RECURRED, ["shelved"]),
    (_State.SHELVED_RECURRED, _Trigger.UNSHELVE): (_State.UNACKNOWLEDGED, ["unshelved", "raised"]),
    (_State.SHELVED_RECURRED, _Trigger.UNSHELVE_SUPPRESSED): (_State.SUPPRESSED, ["unshelved"]),
    (_State.SUPPRESSED, _Trigger.CLEAR): (_State.NORMAL, []),
    (_State.SUPPRESSED, _Trigger.UNSUPPRESS): (_State.UNACKNOWLEDGED, ["raised"]),
}
