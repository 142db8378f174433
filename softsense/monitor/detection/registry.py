"""Selects the detector implementation for a stored model. A new detector adds a case to both functions."""

from softsense.monitor.detection.base import Detector, DetectorContext, DetectorModel, DetectorState
from softsense.monitor.detection.mspc.charts import ChartState
from softsense.monitor.detection.mspc.detector import MspcDetector, MspcState
from softsense.monitor.detection.mspc.noc_model import NocModel


def create_detector_state(model: DetectorModel) -> DetectorState:
    """Return the state of a detector that has scored no rows."""
    match model:
        case NocModel():
            return MspcState(ChartState.create_empty(model.tag_count))
    raise TypeError(f"no detector has a model of type {model.type!r}")


def create_detector(model: DetectorModel, state: DetectorState, context: DetectorContext) -> Detector:
    match model, state:
        case NocModel(), MspcState():
            return MspcDetector(model, state, context)
    raise TypeError(f"no detector has a model of type {model.type!r} and a state of type {state.type!r}")
