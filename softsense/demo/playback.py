"""Feed the last two simulated days to the daemon faster than real time, and print its results."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from threading import Event

from softsense.columns import TargetColumns
from softsense.daemon.store.reader import StoreReader
from softsense.demo.column import TARGET
from softsense.demo.plant import (
    HISTORY_ROWS,
    PLAYBACK_ROWS,
    ROWS_PER_HOUR,
    SENSOR_FAULT_ROWS,
    UPSET_ROWS,
    DemoPlant,
)
from softsense.errors import InputError
from softsense.utils.timestamps import format_iso

ROWS_PER_UPDATE = 3 * ROWS_PER_HOUR
_ANNOTATIONS = {
    SENSOR_FAULT_ROWS.start: "thermocouple TI-104 starts to read 2.5 °C high",
    SENSOR_FAULT_ROWS.stop: "TI-104 is repaired",
    UPSET_ROWS.start: "the condenser loses cooling water",
}


class DemoPlayback:
    """Publishes rows and prints their results. `show_waiting` is entered while the daemon scores them."""

    def __init__(
        self,
        plant: DemoPlant,
        print_line: Callable[[str], object],
        show_waiting: Callable[[], AbstractContextManager[object]],
        stop_event: Event,
    ) -> None:
        self._plant, self._print_line, self._show_waiting = plant, print_line, show_waiting
        self._stop_event, self._last_event_id = stop_event, 0

    def run_accelerated(self) -> None:
        self._print_line(f"{'Time (UTC)':16}  {'Status':8}  Health  {TARGET}, mol % (95% interval)")
        while (
            self._plant.published_row_count < HISTORY_ROWS + PLAYBACK_ROWS and not self._stop_event.is_set()
        ):
            self._publish_and_print()

    def run_in_real_time(self) -> None:
        while not self._stop_event.wait(1):
            self._publish_and_print()

    def _publish_and_print(self) -> None:
        plant, start = self._plant, self._plant.published_row_count
        plant.publish_rows(ROWS_PER_UPDATE)
        if plant.published_row_count == start:
            return
        annotation_lines = [
            (plant.timestamps[row].value, f"({annotation})")
            for row, annotation in _ANNOTATIONS.items()
            if start <= row < plant.published_row_count
        ]
        last_time = plant.timestamps[plant.published_row_count - 1].value
        with self._show_waiting():
            while not (result_lines := self._read_output_lines(last_time)):
                if self._stop_event.wait(0.05):
                    return
        for timestamp, text in sorted(annotation_lines + result_lines, key=lambda line: line[0]):
            self._print_line(f"{format_iso(timestamp)[:16].replace('T', ' ')}  {text}")

    def _read_output_lines(self, last_time: int) -> list[tuple[int, str]]:
        """Return (timestamp, text) for the new events and the last row, or [] until `last_time` is stored."""
        try:
            with StoreReader(self._plant.directory / "state") as reader:
                block, events = (
                    reader.get_last_row("column"),
                    reader.get_events("column", self._last_event_id),
                )
        except InputError:  # the store has not been created yet
            return []
        if block is None or block.time[-1] < last_time:
            return []
        self._last_event_id = max(events, default=self._last_event_id)
        row = {name: column[-1] for name, column in block.columns.items()}
        columns = TargetColumns(TARGET)
        value, low, high = row[columns.prediction], row[columns.low], row[columns.high]
        contributor_note = f"; top contributor {row['suspect']}" if row["status"] == "abnormal" else ""
        prediction = f"{value:.2f} ({low:.2f} to {high:.2f}), {row[columns.quality]}"
        line = f"{row['status']:8}  {row['health']:6.1f}  {prediction}{contributor_note}"
        event_lines = [
            (
                event.time,
                f"{'ALARM' if event.change == 'raised' else event.change:8}  {event.kind}: {event.message}",
            )
            for event in events.values()
        ]
        return [*event_lines, (last_time, line)]
