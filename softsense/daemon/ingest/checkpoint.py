"""A monitor's watermark and engine settings, which are committed with every poll that has readings."""

import time
from dataclasses import dataclass, field, replace
from functools import partial
from uuid import uuid4

from softsense.config.plant import MonitorSettings
from softsense.daemon.ingest.watermark import WatermarkState
from softsense.monitor.engine import Monitor
from softsense.monitor.grid import Grid
from softsense.monitor.migrations import renamed_fields
from softsense.monitor.model import Model
from softsense.utils.serialization import Codec, Renames, rename_fields
from softsense.utils.timestamps import MIN_TIMESTAMP

_NO_GRID = Grid(1, 0, [])


@dataclass
class IngestCheckpoint:
    """The state that a restart needs in addition to the engine's snapshot."""

    id: str  # distinguishes this monitor from one of the same name in another store
    watermark: WatermarkState
    start: int  # earlier readings and lab results are ignored
    adapt: bool
    specs: dict[str, tuple[float, float]]
    silent_sources: list[str] = field(default_factory=list)  # the roles with a no-data alarm
    configured_version: str = ""  # of the config's model file; another model may have been promoted since

    @classmethod
    def create_initial(cls, settings: MonitorSettings, grid: Grid) -> IngestCheckpoint:
        # File and push sources start at their first reading. The others start now.
        default_start = MIN_TIMESTAMP if settings.readings.type in ("file", "push") else time.time_ns()
        start = default_start if settings.start is None else settings.start
        return cls(
            uuid4().hex[:10],
            WatermarkState.create_initial(grid, start - 1),
            start,
            settings.adapt,
            settings.specs,
        )

    def to_bytes(self) -> bytes:
        """Encode without the grid, which the model file holds."""
        return CHECKPOINT_CODEC.encode(replace(self, watermark=self.watermark.replace_grid(_NO_GRID)))

    @classmethod
    def from_bytes(cls, data: bytes, grid: Grid = _NO_GRID) -> IngestCheckpoint:
        checkpoint = CHECKPOINT_CODEC.decode(data)
        return replace(checkpoint, watermark=checkpoint.watermark.replace_grid(grid))

    def restore_engine(self, model: Model, snapshot: bytes) -> Monitor:
        """Return an engine in the state of `snapshot`, with this checkpoint's `adapt` and `specs`."""
        return Monitor(model, adapt=self.adapt, specs=self.specs, state=snapshot)


_FORMAT_1_RENAMES: Renames = {
    "assembler": (
        "watermark",
        {
            "aligner": renamed_fields.ALIGNER,
            "closed": "closed_until",
            "newest": "newest_by_tag",
            "latest": "newest_timestamps",
        },
    ),
    "silent": "silent_sources",
    "configured": "configured_version",
}
CHECKPOINT_CODEC = Codec(IngestCheckpoint, {1: partial(rename_fields, _FORMAT_1_RENAMES)})
