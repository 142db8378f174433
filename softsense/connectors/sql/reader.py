"""SQL source, for a wide table (a column for each tag) or a narrow one (a row for each sample)."""

from datetime import date
from itertools import batched
from time import time_ns
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import sqlalchemy as sa

from softsense.config.connections import SqlSource
from softsense.connectors.base import PollResult, SourceRequest
from softsense.connectors.historians.source import Historian, build_sparse_frames
from softsense.connectors.sql import times
from softsense.connectors.sql.ambiguous_times import AmbiguousTimeResolver
from softsense.connectors.sql.client import SqlClient
from softsense.connectors.sql.spellings import MAX_LISTED_NAMES, TagSpellings, strip_padding
from softsense.connectors.sql.times import INVALID_TIMESTAMP
from softsense.errors import InputError
from softsense.records import Readings
from softsense.tables.options import match_names, normalize_name
from softsense.tables.samples import build_readings, parse_lab_result
from softsense.utils.arrays import Bools
from softsense.utils.durations import HOUR, MINUTE
from softsense.utils.formatting import format_quoted

MAX_WINDOW_STEPS = 5000  # in one query of `read_last_values`
EXAMPLE_ROWS = 100  # rows from which the type and unit of a time column are inferred


class SqlReader(Historian):
    selector_keys = "the table or query, and the keys that name its columns"

    def __init__(self, settings: SqlSource, request: SourceRequest) -> None:
        super().__init__(request)
        self._settings, self._client = settings, SqlClient(settings, request.client_id)
        self._relation: sa.FromClause
        if settings.table:
            schema, _, name = settings.table.rpartition(".")
            self._relation = sa.table(name, schema=schema or None)
        else:
            text = (settings.query or "").strip().rstrip(";").replace(":", r"\:")
            self._relation = sa.text(f"{text}\n").columns().subquery("source")  # it may end in a comment
        time_columns = [name for name in (settings.time_column, settings.available_column) if name]
        self._column_names = self._client.read_columns(self._relation, time_columns)
        self._time_column = self._get_column(settings.time_column)
        self._tag_column = self._get_column(settings.tag_column) if settings.tag_column else None
        self._example_time: object = None
        self._spellings = (
            None if self._tag_column is None else TagSpellings(self._client, self._relation, self._tag_column)
        )
        self._resolver = AmbiguousTimeResolver()
        self._zone = self._get_zone(self._time_column)
        if settings.available_column:
            self._read_example(self._get_column(settings.available_column))  # raises if it holds no times
        if request.tags and self.assumes_utc():
            self._reject_local_times()

    def read_range(self, start: int, end: int) -> PollResult:
        return self._read_samples(self.request.names, start, end)

    def read_last_values(self, tags: list[str], start: int, end: int) -> Readings:
        """Search backward in windows that grow eightfold. The first usually has most tags."""
        frames = []
        for chunk in batched(tags, MAX_LISTED_NAMES, strict=False):
            remaining_tags, window_start, window_steps = list(chunk), end, 3
            while (
                remaining_tags
                and (last_timestamp := self._find_last_timestamp(remaining_tags, start, window_start))
                is not None
            ):
                window_start = max(start, last_timestamp - window_steps * self.request.period)
                window_steps = min(8 * window_steps, MAX_WINDOW_STEPS)
                last_rows = [
                    frame.iloc[-1:]
                    for frame in self._read_samples(
                        remaining_tags, window_start, last_timestamp
                    ).readings.frames
                ]
                found_names = {name for frame in last_rows for name in frame.columns}
                remaining_tags = [tag for tag in remaining_tags if tag not in found_names]
                frames += last_rows
        return Readings(frames)

    def find_last_timestamp(self, start: int, end: int) -> int | None:
        return self._find_last_timestamp(self.request.tags or self.request.targets, start, end)

    def list_names(self) -> list[str]:
        if self._spellings and self.request.names:
            return self._spellings.find_present_names(self.request.names, self._time_column)
        if self._tag_column is not None:
            query = sa.select(self._tag_column).select_from(self._relation).distinct()
            return self._client.run_query(query).iloc[:, 0].dropna().map(strip_padding).tolist()
        settings = self._settings
        metadata_columns = settings.time_column, settings.quality_column, settings.available_column
        requested_names = match_names(self.request.names, self._column_names)
        return [
            requested_names.get(name, name)
            for name in self._column_names
            if normalize_name(name) not in map(normalize_name, metadata_columns)
        ]

    def assumes_utc(self) -> bool | None:
        if (example := self._get_example_time()) is None:
            return None
        is_naive = isinstance(example, str | date) and pd.Timestamp(example).tzinfo is None
        return (
            is_naive
            and self._settings.timezone is None
            and self._time_column.name not in self._client.utc_columns
        )

    def close(self) -> None:
        self._client.close()

    def _reject_local_times(self) -> None:
        """Raise if two naive times are in the future when taken as UTC. A single one may be mistyped.

        East of UTC, such readings would be scored hours late, yet shown as current.
        """
        start = time_ns() + 10 * MINUTE
        last_timestamp = self.find_last_timestamp(start, start + 15 * HOUR)
        if last_timestamp and self.find_last_timestamp(start, last_timestamp - 1):
            raise InputError(
                f"Taken as UTC, the times in {self._settings.time_column!r} run into the future. "
                'Set `timezone` on the source, to "UTC" if that is right.'
            )

    def _find_last_timestamp(self, names: list[str], start: int, end: int) -> int | None:
        query = (
            sa.select(self._time_column)
            .select_from(self._relation)
            .where(self._build_range_condition(start, end))
        )
        if self._tag_column is None:
            has_value = (sa.column(name).is_not(None) for name in match_names(names, self._column_names))
            query = query.where(sa.or_(sa.false(), *has_value))
        # The bounds are wide for some kinds of time, so the newest rows may lie beyond `end`: page back.
        query, offset, page_size = query.order_by(self._time_column.desc()), 0, 1
        while len(cells := self._query_rows(query.offset(offset or None).limit(page_size), names).iloc[:, 0]):
            earlier, later = times.parse_timestamps(cells, self._zone)
            timestamps = np.r_[earlier, later]
            if not len(in_range := timestamps[(timestamps > start) & (timestamps <= end)]):
                offset += page_size
            elif (
                earlier[-1] == later[-1] or len(cells) < page_size
            ):  # a repeated hour is not in order of time
                return int(in_range.max())
            page_size *= 30
        return None

    def _read_samples(self, names: list[str], start: int, end: int) -> PollResult:
        now = time_ns()
        wide_columns = match_names(names, self._column_names) if self._tag_column is None else {}
        query = self._build_query(list(wide_columns)).where(self._build_range_condition(start, end))
        table = self._query_rows(query, names)
        timestamps, later = times.parse_timestamps(table["time"], self._zone)
        invalid_count, is_ambiguous = int((timestamps == INVALID_TIMESTAMP).sum()), timestamps != later
        # The rows of a repeated hour are resolved together, in the query's order.
        order = np.where(is_ambiguous, INVALID_TIMESTAMP, timestamps).argsort(kind="stable")
        order = order[(is_ambiguous | (timestamps > start) & (timestamps <= end))[order]]
        table, timestamps, later = table.iloc[order], timestamps[order], later[order]
        is_good = (
            self._compute_good_mask(table["quality"]) if "quality" in table else np.ones(len(table), bool)
        )

        # Flatten to one entry for each sample. `rows` has the index of its row in `table`.
        if self._spellings is None:
            cells = table[[f"c{index}" for index in range(len(wide_columns))]].to_numpy()
            wide_names = list(wide_columns.values())
            if self.request.tags and is_good.all() and not is_ambiguous.any():
                frames = build_sparse_frames([(timestamps, wide_names, cells)])
                return PollResult(Readings(frames), unreadable_count=invalid_count)
            rows, column_indices = np.nonzero(pd.notna(cells))
            tags, values = np.array(wide_names, object)[column_indices], cells[rows, column_indices]
        else:
            codes, spellings = pd.factorize(table["tag"], use_na_sentinel=False)
            matched_names = np.array(self._spellings.match_names(names, spellings), object)
            rows = np.flatnonzero(pd.notna(matched_names)[codes])
            tags, values = matched_names[codes[rows]], table["value"].to_numpy()[rows]
        timestamps, later, values = timestamps[rows], later[rows], np.where(is_good[rows], values, np.nan)

        if (is_ambiguous := timestamps != later).any():
            earlier = timestamps[is_ambiguous]
            # A lab result is entered late and may be retested, so neither arrival nor order shows its time.
            samples = tags[is_ambiguous], earlier, later[is_ambiguous], values[is_ambiguous]
            resolved = self._resolver.resolve_times(*samples, now) if self.request.tags else INVALID_TIMESTAMP
            timestamps[is_ambiguous] = resolved
            invalid_count += int(
                ((resolved == INVALID_TIMESTAMP) & (earlier > start) & (earlier <= end)).sum()
            )
            in_range = (timestamps > start) & (timestamps <= end)
            rows, tags, timestamps, values = (array[in_range] for array in (rows, tags, timestamps, values))
            if names == self.request.names and end > now - MINUTE:
                self._resolver.record_poll(now)
        if self.request.tags:
            return PollResult(build_readings(tags, timestamps, values), unreadable_count=invalid_count)

        available_times = np.full(len(rows), INVALID_TIMESTAMP)
        if available_column := self._settings.available_column:
            zone = self._get_zone(self._get_column(available_column))
            # Of two interpretations, the later cannot make a result available too early.
            available_times = times.parse_timestamps(table["available"], zone)[1][rows]
        # A good value with no available time may be a repeat. It stays a sample, for MappedSource to filter.
        is_lab = bool(available_column) | ~is_good[rows]
        labs = [
            parse_lab_result(
                tag, int(timestamp), None if available == INVALID_TIMESTAMP else int(available), value
            )
            for tag, timestamp, available, value in zip(
                tags[is_lab], timestamps[is_lab], available_times[is_lab], values[is_lab], strict=True
            )
        ]
        readings = build_readings(tags[~is_lab], timestamps[~is_lab], values[~is_lab])
        return PollResult(readings, labs, unreadable_count=invalid_count)

    def _query_rows(self, query: sa.Select[Any], names: list[str]) -> pd.DataFrame:
        return self._spellings.query_rows(query, names) if self._spellings else self._client.run_query(query)

    def _build_query(self, wide_columns: list[str]) -> sa.Select[Any]:
        """Return the SELECT with fixed column labels. `wide_columns` are labelled c0, c1 and so on."""
        settings = self._settings
        extras = {"quality": settings.quality_column, "available": settings.available_column}
        columns = {"time": self._time_column} | {
            key: self._get_column(name) for key, name in extras.items() if name
        }
        columns |= {f"c{index}": sa.column(name) for index, name in enumerate(wide_columns)}
        if self._tag_column is not None:
            columns |= {"tag": self._tag_column, "value": self._get_column(settings.value_column)}
        query = sa.select(*(column.label(key) for key, column in columns.items())).select_from(self._relation)
        return query.order_by(columns.get("available"))  # so that a retest comes after the first test

    def _compute_good_mask(self, qualities: pd.Series[Any]) -> Bools:
        codes, distinct_qualities = pd.factorize(qualities, use_na_sentinel=False)
        good_texts = set(map(normalize_name, self._settings.good))
        # A Boolean column is good where it is true, unless `good` says the opposite.
        good_boolean = good_texts.isdisjoint({"0", "false"})

        def is_good(quality: object) -> bool:
            if isinstance(quality, bool | np.bool_):
                return bool(quality == good_boolean)
            return normalize_name(f"{quality:.15g}" if isinstance(quality, float) else quality) in good_texts

        return np.array(list(map(is_good, distinct_qualities)), bool)[codes]

    def _get_example_time(self) -> object:
        """Return a cell of the time column, whose type determines that of the query bounds."""
        if self._example_time is None:
            self._example_time = self._read_example(self._time_column)
            if self._example_time is None:  # the first rows may all hold a placeholder, which sorts first
                self._example_time = self._read_example(self._time_column, self._time_column.desc())
        return self._example_time

    def _read_example(self, column: sa.ColumnClause[Any], *order: sa.ColumnElement[Any]) -> object:
        query = sa.select(column).select_from(self._relation).where(column.is_not(None)).order_by(*order)
        return times.select_example(self._client.run_query(query.limit(EXAMPLE_ROWS)).iloc[:, 0], column.name)

    def _build_range_condition(self, start: int, end: int) -> sa.ColumnElement[bool]:
        """Return a condition that selects a superset of the rows in (start, end]."""
        if (example := self._get_example_time()) is None:
            return sa.false()
        first, last = times.compute_query_bounds(start, end, example, self._zone)
        return self._time_column.between(first, last)

    def _get_zone(self, column: sa.ColumnClause[Any]) -> ZoneInfo:
        is_utc = column.name in self._client.utc_columns
        return ZoneInfo("UTC" if is_utc else self._settings.timezone or "UTC")

    def _get_column(self, name: str) -> sa.ColumnClause[Any]:
        for column_name in match_names([name], self._column_names):
            return sa.column(column_name)
        raise InputError(
            f"The SQL source has no column {name!r}. Name one of {format_quoted(self._column_names, 12)}."
        )
