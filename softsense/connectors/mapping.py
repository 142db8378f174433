"""Maps a source's data to the model's: tag names, missing values, and samples that are lab results."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from time import time_ns
from typing import Any

import pandas as pd

from softsense.config.connections import BaseSourceSettings
from softsense.connectors.base import PollResult, Source, SourceRequest
from softsense.errors import InputError
from softsense.records import LabResult, Readings
from softsense.tables.labs.historised import check_not_interpolated, drop_held_results
from softsense.tables.options import normalize_name
from softsense.tables.samples import expand_missing_values, get_timestamps, make_name_index, parse_lab_result
from softsense.utils.serialization import Codec
from softsense.utils.timestamps import MAX_CLOCK_SKEW, MIN_TIMESTAMP

MAX_CHANGE_COUNT = 20  # for each target

type Sample = tuple[int, float | str]  # timestamp and value
# For each target, the first sample of each of its latest values, in time order.
type ValueChanges = dict[str, list[Sample]]


@dataclass
class _MappingCursor:
    source_cursor: bytes = b""
    changes: ValueChanges = field(default_factory=dict)


def _migrate_cursor_1(cursor: dict[str, Any]) -> None:
    """Convert format 1's one sample per target. A future one would block all earlier results."""
    cursor["source_cursor"] = cursor.pop("theirs")
    last_samples = cursor.pop("last").items()
    cursor["changes"] = {
        target: [sample] for target, sample in last_samples if sample[0] <= time_ns() + MAX_CLOCK_SKEW
    }


CURSOR_CODEC = Codec(_MappingCursor, {1: _migrate_cursor_1})


class MappedSource(Source):
    """Wraps the source that `connect` returns, and translates between its tag names and the model's."""

    def __init__(
        self, connect: Callable[[SourceRequest], Source], settings: BaseSourceSettings, request: SourceRequest
    ) -> None:
        self._request = request
        self._missing_values = expand_missing_values(settings.missing)
        source_names = {name: settings.tags.get(name, name) for name in request.names}
        self._model_names = {
            normalize_name(source_name): name for name, source_name in source_names.items()
        } | {source_name: name for name, source_name in source_names.items()}
        # A Boolean is read as 0 or 1, but the training data may have had it as "false" or "true".
        self._boolean_labels = {
            tag: {1.0: "true", 0.0: "false"}
            for tag, levels in request.levels.items()
            if set(map(normalize_name, levels)) <= {"true", "false"}
        }
        self.source = connect(
            replace(
                request,
                tags=[source_names[tag] for tag in request.tags],
                targets=[source_names[target] for target in request.targets],
                max_holds={source_names[tag]: hold for tag, hold in request.max_holds.items()},
                levels={source_names[tag]: levels for tag, levels in request.levels.items()},
            )
        )

    def poll(self, cursor: bytes, after: int) -> PollResult:
        try:
            state = CURSOR_CODEC.decode(cursor) if cursor else _MappingCursor()
        except ValueError as error:
            raise InputError(f"The source's stored cursor is damaged: {error}. Restore a backup.") from None
        poll_result = self.map_poll_result(self.source.poll(state.source_cursor, after), state.changes)
        return replace(
            poll_result, cursor=CURSOR_CODEC.encode(_MappingCursor(poll_result.cursor, state.changes))
        )

    def map_poll_result(self, poll_result: PollResult, changes: ValueChanges) -> PollResult:
        """Rename tags, mask missing values, and convert samples of targets to lab results.

        `changes` is updated in place.
        """
        frames, samples = [], {target: list[tuple[int, object]]() for target in self._request.targets}
        for frame in poll_result.readings.frames:
            if self._missing_values:
                frame = frame.mask(frame.isin(self._missing_values))
            source_names = frame.columns.tolist()
            names = [self._get_model_name(name) for name in source_names]
            for index, name in enumerate(names):
                if name in samples:
                    is_present = pd.notna(cells := frame.iloc[:, index].to_numpy())
                    samples[name] += zip(
                        get_timestamps(frame)[is_present].tolist(), cells[is_present].tolist(), strict=True
                    )
            tag_indices = [index for index, name in enumerate(names) if name and name not in samples]
            if len(tag_indices) < len(names) or names != source_names:
                frame = frame.take(tag_indices, axis=1)
                frame.columns = make_name_index([names[index] for index in tag_indices])
            if not self._boolean_labels.keys().isdisjoint(names):
                frame = frame.replace(self._boolean_labels)
            if tag_indices:
                frames.append(frame)
        labs = [
            replace(lab, target=name, value=None if lab.value in self._missing_values else lab.value)
            for lab in poll_result.labs
            if (name := self._get_model_name(lab.target)) in samples
        ]
        for target, target_samples in samples.items():
            results = (
                parse_lab_result(target, timestamp, None, cell)
                for timestamp, cell in sorted(target_samples, key=itemgetter(0))
            )
            labs += self._select_results(target, results, poll_result, changes.setdefault(target, []))
        return replace(poll_result, readings=Readings(frames), labs=labs)

    def _get_model_name(self, source_name: str) -> str:
        return self._model_names.get(source_name) or self._model_names.get(normalize_name(source_name), "")

    def _select_results(
        self, target: str, samples: Iterable[LabResult], poll_result: PollResult, changes: list[Sample]
    ) -> list[LabResult]:
        """Return the samples that are new lab results, as opposed to repeats of a held value.

        In a source of lab results only, equal values over two periods apart are separate results.
        """
        has_readings, max_timestamp = bool(self._request.tags), time_ns() + MAX_CLOCK_SKEW
        # Such a source rereads the whole window, to find results that were entered late.
        if poll_result.window_end and not has_readings:
            changes.clear()
        results = []
        for lab in samples:
            if lab.value is None:
                continue
            if has_readings:
                is_new = lab.time <= max_timestamp and _record_change(changes, lab.time, lab.value)
            else:
                max_spacing = 2 * self._request.period
                is_new = not any(
                    0 <= lab.time - timestamp <= max_spacing and lab.value == value
                    for timestamp, value in changes
                )
                changes[:] = [(lab.time, lab.value)]
            if is_new:
                results.append(lab)
        check_not_interpolated(target, results)
        if has_readings:
            return results
        return [
            lab
            for lab in drop_held_results(results)
            if lab.time > (poll_result.complete_until or MIN_TIMESTAMP)
        ]

    def acknowledge_poll(self, counts: Mapping[str, int]) -> None:
        self.source.acknowledge_poll(counts)

    def check_connection(self) -> list[str]:
        return self.source.check_connection()

    def assumes_utc(self) -> bool | None:
        return self.source.assumes_utc()

    def close(self) -> None:
        self.source.close()


def _record_change(changes: list[Sample], timestamp: int, value: float | str) -> bool:
    """Insert a sample into `changes` and return True, unless it repeats the value held then.

    Samples may arrive in any order.
    """
    index = bisect_right(changes, timestamp, key=itemgetter(0))
    if changes[index - 1][1] == value if index else len(changes) == MAX_CHANGE_COUNT:
        return False
    if index < len(changes) and changes[index][1] == value:  # the same change, which began earlier
        changes[index] = timestamp, value
        return False
    changes.insert(index, (timestamp, value))
    del changes[:-MAX_CHANGE_COUNT]
    return True
