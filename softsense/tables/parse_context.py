"""The parser's state for one file: its options, the detected format, and notes for the user."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from softsense.errors import InputError
from softsense.records import ReadOptions
from softsense.tables.options import normalize_name
from softsense.utils.arrays import Ints

_MAX_DROPPED_FRACTION = 0.05


@dataclass
class Dialect:
    """The detected conventions of a file. A followed file's cursor stores them between polls."""

    encoding: str | None = None
    separator: str | None = None
    dayfirst: bool | None = None
    decimal: str | None = None
    good_code: int | None = None  # of a quality column whose name does not determine it
    cell_units: dict[str, str] = field(default_factory=dict)  # by tag, for cells such as "1.5 kW"
    latest_time: int | None = None  # the newest timestamp of the last poll that had any
    previous_time: int | None = None  # the one before it, in case `latest_time` is mistyped

    @property
    def recent_times(self) -> list[int]:
        return [time for time in (self.previous_time, self.latest_time) if time is not None]


@dataclass
class ParseContext:
    """The inputs of parsing one file, and what the parser detects and drops. The parser mutates it."""

    options: ReadOptions
    requested_names: list[str] = field(default_factory=list)  # known tags and targets
    dialect: Dialect = field(default_factory=Dialect)
    is_live: bool = False  # a growing file, in which invalid lines are dropped and must not block later ones
    head_line_count: int = 0  # leading lines from an earlier poll, which only determine the layout
    skipped_line_count: int = 0  # lines of the file between the head and the new lines
    sample_times: list[int] = field(default_factory=list)  # of a labs file, in order of entry
    trailing_times: list[int] = field(default_factory=list)  # of the last few rows of readings
    is_decimal_assumed: bool = False  # `dialect.decimal` is a default, which later cells may override
    # Holds True if any timestamp had a time zone, and False if any had none.
    zone_flags: set[bool] = field(default_factory=set)
    format_details: dict[str, str] = field(default_factory=dict)  # what `softsense inspect` prints
    notes: list[str] = field(default_factory=list)  # on dropped data
    # For each tag, the texts that stood in place of values.
    invalid_cell_counts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    row_count: int = 0
    dropped_row_count: int = 0

    @property
    def normalized_requested_names(self) -> set[str]:
        return {normalize_name(name) for name in self.requested_names}

    @property
    def is_utc_assumed(self) -> bool | None:
        """Whether timestamps were read as UTC for lack of a time zone. None if there were no timestamps."""
        return (False in self.zone_flags and self.options.timezone is None) if self.zone_flags else None

    def record_dropped_rows(self, line_numbers: Ints, row_count: int, reason: str, remedy: str) -> None:
        """Count and note the invalid rows at `line_numbers`, of `row_count` rows in all.

        Over 5% suggest that the format was misread, and raise `InputError` unless the file is live.
        """
        line_numbers = line_numbers[line_numbers > self.head_line_count] + self.skipped_line_count
        dropped_count = len(line_numbers)
        if not dropped_count:
            return
        if dropped_count > max(1, _MAX_DROPPED_FRACTION * row_count) and not self.is_live:
            raise InputError(
                f"{dropped_count:,} of {row_count:,} rows, first on line {line_numbers[0]}, have {reason}. "
                f"{remedy}"
            )
        self.dropped_row_count += dropped_count
        rows_text = "1 row," if dropped_count == 1 else f"{dropped_count:,} rows, first"
        self.notes.append(f"left out {rows_text} on line {line_numbers[0]}, with {reason}")
