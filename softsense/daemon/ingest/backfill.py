"""Scores the samples that arrived late for a gap, with a copy of the engine as it was before that gap.

Each pass scores the whole gap from all its samples, so the result does not depend on the order or the chunks
in which they arrived. Only rows of the gap are replaced, and an event says which. The live engine learns
nothing from them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from softsense.daemon.ingest.checkpoint import IngestCheckpoint
from softsense.daemon.ingest.recorder import ResultRecorder
from softsense.daemon.ingest.watermark import get_max_block_rows
from softsense.daemon.store.gaps import Gap
from softsense.daemon.store.writer import StoreWriter
from softsense.monitor.grid.aligner import Aligner
from softsense.monitor.grid.blocks import SampleBlock, merge_blocks
from softsense.monitor.model import Model
from softsense.records import BACKFILL_PREFIX, Event, Rows
from softsense.utils.arrays import Bools, Floats, Ints
from softsense.utils.formatting import format_timestamp
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP


@dataclass
class BackfillResult:
    scored_count: int  # the count of the gap's rows that are no longer unknown
    first_replaced_time: int = MAX_TIMESTAMP  # MAX_TIMESTAMP if no row was replaced
    events: list[Event] = field(default_factory=list)
    last_samples: list[SampleBlock] = field(default_factory=list)  # of each tag; they may still be held now


class BackfillScorer:
    """Call its methods inside a transaction."""

    def __init__(
        self,
        store: StoreWriter,
        monitor: str,
        model: Model,
        checkpoint: IngestCheckpoint,
        recorder: ResultRecorder,
    ) -> None:
        self._store, self._monitor, self._model = store, monitor, model
        self._checkpoint, self._recorder = checkpoint, recorder

    def score_gap(self, gap: Gap) -> BackfillResult:
        """Replace the gap's rows from the first one whose inputs its samples change."""
        changes = (rows.time[is_changed] for rows, is_changed in self._iter_rows(gap) if is_changed.any())
        last_samples = self._list_last_samples(gap)
        if (changed_times := next(changes, None)) is None:
            return BackfillResult(gap.scored_count, last_samples=last_samples)
        result = BackfillResult(0, changed_times.item(0), last_samples=last_samples)
        last_time, snapshot = self._store.get_gap_snapshot(self._monitor, gap)
        engine = self._checkpoint.restore_engine(self._model, snapshot)
        events: list[Event] = []
        for rows, _ in self._iter_rows(gap):
            self._recorder.run_stored_inputs(engine, last_time, rows.time.item(0) - 1)
            last_time = rows.time.item(-1)
            results = engine.step(
                rows, self._store.list_effective_lab_results(self._monitor, rows.time.item(0), last_time)
            )
            is_replaced = (rows.time >= result.first_replaced_time) & ~np.isnan(rows.values).all(axis=1)
            if is_replaced.any():
                self._recorder.replace_rows(rows, results, is_replaced)
            result.scored_count += int(np.count_nonzero(results.columns["status"] != "unknown"))
            events += results.events
        if result.scored_count:
            summary_event = self._describe_pass(gap, result, last_time)
            result.events = [
                summary_event,
                *self._update_alarms(gap, _group_alarms(events, last_time), summary_event.id),
            ]
        return result

    def _iter_rows(self, gap: Gap) -> Iterator[tuple[Rows, Bools]]:
        """Yield the gap's inputs up to its last sample, and the mask of rows that differ from the store."""
        grid = self._model.grid
        aligner = Aligner.from_grid(grid, gap.first)
        # A tag that is stored only when it changes keeps its value from before the gap: until its first late
        # sample, and only while the backfill has no hole, in which it may have changed.
        held_values = self._read_inputs(np.array([gap.first - grid.period]))
        held_until = gap.first + aligner.max_hold_on_change[:-1] - aligner.max_hold[-1]
        for blocks in self._store.iter_gap_samples(self._monitor, gap):
            for block in blocks:
                held_until[block.columns] = np.minimum(held_until[block.columns], block.timestamps[0])
            aligner.pending_blocks = merge_blocks(aligner.pending_blocks + blocks)
            last_step = grid.ceil(max(block.timestamps.item(-1) for block in blocks))
            for rows in aligner.iter_rows(last_step, get_max_block_rows(grid)):
                hole_times = rows.time[np.isnan(rows.values).all(axis=1)]
                held_until = np.minimum(held_until, hole_times.min(initial=MAX_TIMESTAMP))
                values = np.where(rows.time[:, None] < held_until, held_values, rows.values)
                stored_values = self._read_inputs(rows.time)
                is_changed = (~np.isnan(values) & (values != stored_values)).any(axis=1)
                yield Rows(rows.time, np.where(np.isnan(values), stored_values, values)), is_changed

    def _list_last_samples(self, gap: Gap) -> list[SampleBlock]:
        last_samples: list[SampleBlock] = []
        for blocks in self._store.iter_gap_samples(self._monitor, gap):
            last_samples = [
                block.select_cells(slice(-2, None)) for block in merge_blocks(last_samples + blocks)
            ]
        return last_samples

    def _read_inputs(self, timestamps: Ints) -> Floats:
        """Return the stored inputs at `timestamps`, with NaN where there is no row of this model."""
        values = np.full((len(timestamps), len(self._model.grid.tags)), np.nan)
        for version, rows in self._store.iter_inputs(self._monitor, timestamps.item(0), timestamps.item(-1)):
            if version == self._model.version:
                values[timestamps.searchsorted(rows.time)] = rows.values
        return values

    def _describe_pass(self, gap: Gap, result: BackfillResult, last_time: int) -> Event:
        row_count = result.scored_count
        first, last = format_timestamp(result.first_replaced_time), format_timestamp(last_time)
        message = (
            f"Readings from {first} to {last} arrived late. The results "
            f"of {row_count:,} unknown row{'s' * (row_count != 1)} have been filled in."
        ) + " They replace those from the earlier part of this backfill." * bool(gap.scored_count)
        event_id = f"{BACKFILL_PREFIX}{self._store.get_end_offset(self._monitor).event + 1}"
        return Event(result.first_replaced_time, event_id, "data", "backfilled", "", message, "low")

    def _update_alarms(self, gap: Gap, alarms: list[list[Event]], pass_id: str) -> list[Event]:
        """Return the events of the `alarms` that are new, and withdraw earlier ones that are gone."""
        new_alarms = {
            (events[0].kind, events[-1].tag, events[0].time, events[-1].time): events for events in alarms
        }
        updates = []
        for alarm in self._store.list_raised_alarms(self._monitor, gap.first, gap.last):
            key = alarm.kind, alarm.tag, alarm.raised, alarm.cleared or MIN_TIMESTAMP
            if alarm.id.startswith(BACKFILL_PREFIX) and not new_alarms.pop(key, None):
                self._store.delete_alarm(self._monitor, alarm.id)
                message = "More of the late data have arrived, and they were scored again."
                updates.append(
                    Event(key[-1], alarm.id, alarm.kind, "withdrawn", alarm.tag, message, alarm.priority)
                )
        for events in new_alarms.values():
            updates += [
                replace(event, id=f"{pass_id}-{event.id}", message=f"In late data: {event.message}")
                for event in events
            ]
        return updates


def _group_alarms(events: list[Event], end_time: int) -> list[list[Event]]:
    """Return the events of each alarm that was raised, from `raised` to `cleared`.

    `data` alarms are left out, since the live engine has reported what was missing.
    """
    alarms: dict[str, list[Event]] = {}
    for event in events:
        if event.change == "raised" and event.kind != "data":
            alarms[event.id] = [event]
        elif event.id in alarms and event.change in ("updated", "cleared"):
            alarms[event.id].append(event)
    for alarm_events in alarms.values():
        if alarm_events[-1].change != "cleared":
            alarm_events.append(
                replace(alarm_events[-1], time=end_time, change="cleared", message="They end here.")
            )
    return list(alarms.values())
