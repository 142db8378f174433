"""Assigns local times that occur twice, when daylight saving ends, to the first or second occurrence."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from softsense.connectors.sql.times import INVALID_TIMESTAMP
from softsense.tables.samples import group_row_indices
from softsense.utils.arrays import Bools, Ints
from softsense.utils.durations import DAY, MINUTE

MAX_CLOCK_SKEW = 5 * MINUTE
MIN_BACKWARD_STEP = 10 * MINUTE  # a smaller one is a sample that was inserted late


class AmbiguousTimeResolver:
    """Uses the time at which a sample first appeared when live, and row order in history."""

    def __init__(self) -> None:
        self._first_samples: set[Hashable] = set()  # read while their second occurrence was in the future
        self._poll_times: list[int] = []  # at which all tags were read during a repeated hour

    def record_poll(self, now: int) -> None:
        """Record that every sample of the repeated hour that exists at `now` has been resolved."""
        self._poll_times.append(now)

    def resolve_times(
        self, tags: NDArray[Any], earlier: Ints, later: Ints, values: NDArray[Any], now: int
    ) -> Ints:
        """Return `earlier`, `later` or INVALID_TIMESTAMP for each ambiguous sample, in the query's order."""
        if self._poll_times and now - self._poll_times[0] > 100 * DAY:  # of the year before
            self._first_samples, self._poll_times = set(), []
        is_first, is_second = np.zeros((2, len(tags)), bool)
        for _, rows in group_row_indices(pd.factorize(pd.MultiIndex.from_arrays([tags, earlier // DAY]))[0]):
            is_first[rows], is_second[rows] = _classify_by_order(earlier[rows])
        cells = [None if pd.isna(value) else value for value in values]  # NaN is not equal to itself
        samples = pd.Series(list(zip(tags, earlier.tolist(), cells, strict=True)))
        deadline = later - MAX_CLOCK_SKEW
        self._first_samples.update(samples[now < deadline])
        was_seen = np.array([sample in self._first_samples for sample in samples], bool)
        was_seen &= ~samples.duplicated().to_numpy() | (now < deadline)
        # A poll between the two occurrences, and well after the first, found all samples of the first.
        was_polled = np.searchsorted(self._poll_times, deadline) > np.searchsorted(
            self._poll_times, earlier + (later - earlier) // 2
        )
        return np.select([was_seen | is_first, was_polled | is_second], [earlier, later], INVALID_TIMESTAMP)


def _classify_by_order(times: Ints) -> tuple[Bools, Bools]:
    """Return masks of one tag's first and second occurrences. A row in neither is undecided."""
    steps = np.diff(times)
    if len(backward := np.flatnonzero(steps < -MIN_BACKWARD_STEP)) == 1:  # in order of insertion
        is_second = np.arange(len(times)) > backward[0]
        return ~is_second, is_second
    # Read through an index on the time column, equal times are in order of insertion.
    is_pair = (steps == 0) & (steps >= 0).all()
    return np.append(is_pair, False), np.append(False, is_pair)
