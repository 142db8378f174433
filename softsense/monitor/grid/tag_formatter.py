"""Format times and tag values for messages, with the names and units of a grid."""

from dataclasses import dataclass

from softsense.monitor.grid import Grid
from softsense.utils.formatting import format_number, format_timestamp


@dataclass(frozen=True)
class TagFormatter:
    grid: Grid

    @property
    def names(self) -> list[str]:
        return self.grid.tags

    def format_time(self, timestamp: int) -> str:
        """Format `timestamp`, or its sample number if the grid's timestamps are synthesized."""
        if self.grid.has_timestamps:
            return format_timestamp(timestamp)
        return f"sample {self.grid.get_sample_number(timestamp):,}"

    def format_value(self, tag_index: int, value: float, difference: float | None = None) -> str:
        """Format `value` with the tag's unit, and with enough digits to resolve `difference`."""
        unit = self.grid.units.get(self.names[tag_index], "")
        return f"{format_number(value, difference)} {unit}".rstrip()

    def format_reading(self, tag_index: int, value: float, expected: float) -> str:
        """Return a phrase such as "TI-104 reads 58.3 °C, expected 55.8"."""
        residual = value - expected
        reading = self.format_value(tag_index, value, residual)
        return f"{self.names[tag_index]} reads {reading}, expected {format_number(expected, residual)}"
