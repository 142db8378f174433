"""The mutable state of a `Monitor`, which a snapshot holds, and queries on stored snapshots."""

from dataclasses import dataclass, field

from softsense.monitor.alarms.manager import AlarmManager
from softsense.monitor.detection.base import DriftReport
from softsense.monitor.fault_classification.labeler import FaultLabelerState
from softsense.monitor.grid.aligner import Aligner
from softsense.monitor.migrations import SNAPSHOT_MIGRATIONS
from softsense.monitor.model import Model
from softsense.monitor.pipeline import DetectionPipeline, DetectionState
from softsense.monitor.soft_sensors.target import TargetState
from softsense.records import LabResult
from softsense.utils.serialization import Codec


@dataclass
class MonitorState:
    detection: DetectionState
    targets: dict[str, TargetState]
    fault_labeler: FaultLabelerState = field(default_factory=FaultLabelerState)
    alarm_manager: AlarmManager = field(default_factory=AlarmManager)
    pending_labs: list[LabResult] = field(default_factory=list)  # received since the last row
    last_time: int | None = None  # of the last row
    aligner: Aligner | None = None  # used only by `Monitor.run` and `Monitor.replay`
    model_version: str = ""

    @staticmethod
    def from_model(model: Model) -> MonitorState:
        targets = {target: TargetState() for target in model.targets}
        return MonitorState(DetectionState.from_model(model), targets)


SNAPSHOT_CODEC = Codec(MonitorState, SNAPSHOT_MIGRATIONS)


def read_drift(snapshot: bytes, model: Model) -> tuple[DriftReport, bool]:
    """Return the drift in `snapshot`, and whether it is measured from an accepted baseline.

    A snapshot of another model, which the store may hold briefly after a promotion, shows no drift.
    """
    state = SNAPSHOT_CODEC.decode(snapshot)
    detection = state.detection if state.model_version == model.version else DetectionState.from_model(model)
    return DetectionPipeline(model, adapt=False, state=detection).get_drift(), detection.has_accepted_baseline


def read_accept_times(snapshot: bytes) -> list[int] | None:
    """Return the last row's timestamp at each accept that changed a detector's baseline and still applies.

    Returns None if there is such an accept but no timestamp, as in a state migrated from format 1.
    """
    detection = SNAPSHOT_CODEC.decode(snapshot).detection
    if detection.has_accepted_detector_baseline and not detection.accept_times:
        return None
    return detection.accept_times
