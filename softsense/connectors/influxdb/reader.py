"""InfluxDB source, for a wide schema (a field for each tag) or a narrow one (a series for each tag)."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from time import monotonic, time_ns
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from softsense.config.connections import InfluxSource
from softsense.connectors.base import PollResult, SourceRequest
from softsense.connectors.historians.source import Historian, build_sparse_frames
from softsense.connectors.influxdb.client import InfluxClient, InfluxSeries
from softsense.errors import InputError, RetryableError
from softsense.records import Readings
from softsense.tables.options import match_names
from softsense.tables.samples import get_timestamps
from softsense.utils.arrays import Ints
from softsense.utils.durations import DAY, HOUR, MINUTE

MIN_SLICE = 10 * MINUTE  # the span of one file of InfluxDB 3
RECENT_NAMES_SPAN = 30 * DAY
MAX_SERIES_RETURNS = 5  # how often a tag may switch back to an earlier series within 10 steps
NAME_SEARCH_SECONDS = 60  # between searches for names that the measurement lacks


def quote_influxql(text: str, quote: str = '"') -> str:
    r"""Quote an InfluxQL identifier, or a string literal if `quote` is a single quote.

    >>> print(quote_influxql('a"; DROP \\'))
    "a\"; DROP \\"
    """
    return quote + text.replace("\\", "\\\\").replace(quote, "\\" + quote).replace("\n", "\\n") + quote


class InfluxReader(Historian):
    selector_keys = "`field`, `where` and `retention_policy`"

    def __init__(self, settings: InfluxSource, request: SourceRequest) -> None:
        super().__init__(request)
        self._settings, self._client = settings, InfluxClient(settings)
        self._is_interleaving_checked = not request.tags
        self._requested_names: dict[str, str] = {}  # the measurement's spelling -> the requested one
        self._searched_until, self._next_search_seconds = 0, -float("inf")

    def read_range(self, start: int, end: int) -> PollResult:
        names = self._get_spellings(self.request.names)
        slices = list(self._query_slices(lambda *span: self._build_query(names, *span), start, end))
        return PollResult(self._to_readings(list(chain.from_iterable(reversed(slices)))))

    def read_last_values(self, tags: list[str], start: int, end: int) -> Readings:
        remaining_names, last_series = self._get_spellings(tags), list[InfluxSeries]()

        def build_remaining_query(start: int, end: int) -> str:
            groups = [remaining_names] if self._settings.tag_key else [[name] for name in remaining_names]
            return ";".join(self._build_last_query(names, start, end) for names in groups)

        for series_list in self._query_slices(build_remaining_query, start, end) if remaining_names else []:
            last_series += series_list
            found_names = {name for series in series_list for name in _get_names(series)}
            if not (remaining_names := [name for name in remaining_names if name not in found_names]):
                break
        return self._to_readings(last_series)

    def find_last_timestamp(self, start: int, end: int) -> int | None:
        names = self._get_spellings(self.request.tags or self.request.targets)
        slices = self._query_slices(lambda *span: self._build_last_query(names, *span), start, end)
        return max((series.values[0][0] for series in next(filter(None, slices), [])), default=None)

    def list_names(self) -> list[str]:
        self._search_names()
        names = list(self._requested_names.values()) or list(
            chain.from_iterable(self._iter_names([], 0, time_ns()))
        )
        if not names:
            key = self._settings.tag_key
            qualifier = f"with the tag {key!r}" if key else "with any field"
            raise InputError(
                f"The database has no measurement {self._settings.measurement!r} {qualifier}. "
                "Check `measurement` and `tag_key`."
            )
        return sorted(set(names))

    def close(self) -> None:
        self._client.close()

    def _get_spellings(self, names: list[str]) -> list[str]:
        """Return the measurement's spelling of each name. A name that it lacks is unchanged."""
        if monotonic() >= self._next_search_seconds:
            self._search_names()
        spellings = {name: spelling for spelling, name in self._requested_names.items()}
        return [spellings.get(name, name) for name in names]

    def _search_names(self) -> None:
        """Match the requested names, ignoring case. Old data is searched once, for required names."""
        now, matched = time_ns(), set(self._requested_names.values())
        missing = [name for name in self.request.names if name not in matched]
        required = set(self.request.tags or self.request.targets) - matched
        recent_start = max(now - RECENT_NAMES_SPAN, self._searched_until - HOUR)
        present = set[str]()
        for span in (
            [(recent_start, now), (0, recent_start)][: 1 if self._searched_until else 2] if missing else []
        ):
            for names in self._iter_names(missing, *span):
                present.update(names)
                if required <= present:
                    break
            if required <= set(match_names(missing, present).values()):
                break
        self._requested_names = self._requested_names | match_names(
            missing, sorted(present - self._requested_names.keys())
        )
        self._searched_until, self._next_search_seconds = now, monotonic() + NAME_SEARCH_SECONDS

    def _iter_names(self, names: list[str], start: int, end: int) -> Iterator[list[str]]:
        """Yield the spellings of `names`, or all names if it is empty, for each slice of the range."""
        measurement, key = quote_influxql(self._settings.measurement), self._settings.tag_key

        def build_show_query(start: int, end: int) -> str:
            if not key:
                return f"SHOW FIELD KEYS FROM {measurement}"
            # With no time range, InfluxDB 3 lists only the values of the last day.
            condition = f"time > {start} AND time <= {end}"
            if names:
                condition += f" AND {_build_membership_condition(key, names, '(?i)')}"
            return f"SHOW TAG VALUES FROM {measurement} WITH KEY = {quote_influxql(key)} WHERE {condition}"

        for series_list in self._query_slices(build_show_query, start, end):
            yield [row[bool(key)] for series in series_list for row in series.values]

    def _query_slices(
        self, build_query: Callable[[int, int], str], start: int, end: int
    ) -> Iterator[list[InfluxSeries]]:
        """Yield the series of the range, bisected newest first if over InfluxDB 3 Core's file limit."""
        try:
            series_list = self._client.run_query(build_query(start, end))
        except (RetryableError, InputError) as error:
            if "file limit" not in str(error) or end - start <= MIN_SLICE:
                raise
        else:
            yield series_list
            return
        middle = (start + end) // 2
        yield from self._query_slices(build_query, middle, end)
        yield from self._query_slices(build_query, start, middle)

    def _build_last_query(self, names: list[str], start: int, end: int) -> str:
        return f"{self._build_query(names, start, end)} ORDER BY time DESC LIMIT 1"

    def _build_query(self, names: list[str], start: int, end: int, group_by_all: bool = False) -> str:
        settings, key = self._settings, self._settings.tag_key
        conditions = [
            f"time > {start}",
            f"time <= {end}",
            *(_build_equality_condition(*pair) for pair in settings.where.items()),
        ]
        if key:
            conditions.append(_build_membership_condition(key, names))
        fields = ",".join(map(quote_influxql, [settings.field] if key else names))
        group = " GROUP BY *" if group_by_all else f" GROUP BY {quote_influxql(key)}" if key else ""
        measurement = quote_influxql(settings.measurement)
        return f"SELECT {fields} FROM {measurement} WHERE {' AND '.join(conditions)}{group}"

    def _to_readings(self, series_list: list[InfluxSeries]) -> Readings:
        frames = build_sparse_frames(map(self._to_arrays, series_list))
        if frames and not self._is_interleaving_checked:
            self._reject_interleaved_series(max(int(get_timestamps(frame)[-1]) for frame in frames))
            self._is_interleaving_checked = True
        return Readings(frames)

    def _to_arrays(self, series: InfluxSeries) -> tuple[Ints, list[str], NDArray[Any]]:
        rows, names = series.values, [self._requested_names.get(name, name) for name in _get_names(series)]
        timestamps = np.fromiter(map(itemgetter(0), rows), np.int64, len(rows))
        try:
            cells = np.fromiter(chain.from_iterable(rows), float).reshape(-1, len(names) + 1)[:, 1:]
        except ValueError:
            cells = np.array(rows, object)[:, 1:]
        if self.request.tags and not np.diff(timestamps).all():
            for name, is_present in zip(names, pd.notna(cells).T, strict=True):
                if not np.diff(timestamps[is_present]).all():
                    raise self._create_ambiguity_error(name, "at the same time")
        return timestamps, names, cells

    def _reject_interleaved_series(self, end: int) -> None:
        """Raise if a tag alternates between series in the 10 steps before `end`.

        Two process units with different timestamps would be read as one. A series may succeed another.
        """
        key, samples = self._settings.tag_key, defaultdict[str, list[tuple[int, str]]](list)
        query = self._build_query(
            self._get_spellings(self.request.tags), end - 10 * self.request.period, end, group_by_all=True
        )
        for series in self._client.run_query(query):
            series_key = str(series.tags)
            for column_index, name in enumerate([series.tags[key]] if key else series.columns[1:], 1):
                samples[name] += [
                    (row[0], series_key) for row in series.values if row[column_index] is not None
                ]
        for name, tag_samples in samples.items():
            runs = [series_key for series_key, _ in groupby(sorted(tag_samples), itemgetter(1))]
            if len(runs) - len(set(runs)) > MAX_SERIES_RETURNS:
                raise self._create_ambiguity_error(name, "in turn")

    def _create_ambiguity_error(self, name: str, detail: str) -> InputError:
        return InputError(
            f"Several series of {self._settings.measurement!r} have {name!r} {detail}. "
            'Pick one with where = { key = "value" }.'
        )


def _build_equality_condition(key: str, value: str) -> str:
    return f"{quote_influxql(key)} = " + quote_influxql(value, "'")


def _build_membership_condition(key: str, values: list[str], flags: str = "") -> str:
    """Return a regex condition, since a thousand ORs take the server seconds.

    Every character other than an ASCII letter or digit is hex-escaped.
    """
    patterns = (re.sub("[^A-Za-z0-9]", lambda match: rf"\x{{{ord(match[0]):x}}}", value) for value in values)
    return f"{quote_influxql(key)} =~ /{flags}^({'|'.join(patterns)})$/"


def _get_names(series: InfluxSeries) -> list[str]:
    return list(series.tags.values()) or series.columns[1:]
