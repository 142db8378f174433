"""A bounded buffer of a model's recent inputs, which returns their sums over windows of lags.

Window w covers the lags from `window_edges[w]` to `window_edges[w + 1] - 1`, in grid steps. "Window sums" are
an array of windows × (inputs + 1), whose last column counts the backfilled steps in each window.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from softsense.utils.arrays import Floats, Ints
from softsense.utils.durations import DAY
from softsense.utils.jit import compiled

MAX_RESULT_DELAY = 14 * DAY  # the archive covers the samples of results that arrive this late
MIN_ARCHIVE_STEPS = 500  # on a slow grid, this exceeds MAX_RESULT_DELAY
MAX_ARCHIVE_CELLS = 200_000  # 0.8 MB
BLOCK_ROWS = 256  # rows that move to the archive together


@dataclass
class LagBuffer:
    """Cumulative sums of the latest rows, so that a window sum is one difference, and means of older rows.

    A step without readings is backfilled with the next row that has them, and marked by a 1 in an extra
    column. Rows move to the archive at steps that do not depend on how the caller splits its blocks.
    """

    retained_rows: int  # rows that always stay in `cumulative_sums`
    bin_rows: int  # rows averaged into each bin of `archive`
    max_bins: int
    cumulative_sums: Floats  # row i is the sum of the i steps from `first_step`
    archive: NDArray[np.float32]  # bins × columns; the last bin ends just before `first_step`
    first_step: int = 0
    row_count: int = 0  # steps in `cumulative_sums`

    @staticmethod
    def create_empty(input_count: int, retained_rows: int, period: int) -> LagBuffer:
        column_count = input_count + 1
        archive_steps = max(MAX_RESULT_DELAY // period, MIN_ARCHIVE_STEPS)
        bin_rows = min(-(-archive_steps * column_count // MAX_ARCHIVE_CELLS), 4 * BLOCK_ROWS)
        block_rows = -(-BLOCK_ROWS // bin_rows) * bin_rows
        max_bins = min(-(-archive_steps // bin_rows), MAX_ARCHIVE_CELLS // column_count)
        cumulative_sums = np.zeros((retained_rows + block_rows + 1, column_count))
        archive = np.zeros((0, column_count), np.float32)
        return LagBuffer(retained_rows, bin_rows, max_bins, cumulative_sums, archive)

    @property
    def start_step(self) -> int:
        """The oldest step in the buffer, including the archive."""
        return self.first_step - len(self.archive) * self.bin_rows

    @property
    def end_step(self) -> int:
        """The step after the newest one."""
        return self.first_step + self.row_count

    def copy_without_archive(self) -> LagBuffer:
        return replace(self, cumulative_sums=self.cumulative_sums.copy(), archive=self.archive[:0].copy())

    def clear(self) -> None:
        self.archive, self.row_count = self.archive[:0], 0

    def append(self, step: int, rows: Floats) -> int:
        """Append as many of `rows`, which begin at `step`, as fit in the current block. Return that count."""
        if step != self.first_step + self.row_count or not self.row_count:
            self._fill_gap(step, rows[0])
        return self._write_rows(rows, 0.0)

    def compute_latest_sums(self, row_count: int, window_edges: Ints) -> Floats:
        """Return the window sums of the `row_count` rows just appended: rows × windows × columns."""
        return _compute_window_sums(self.cumulative_sums, self.row_count, row_count, window_edges)

    def compute_sums_at(self, step: int, window_edges: Ints) -> Floats | None:
        """Return the window sums at an earlier `step`, or None if it had no readings or has been evicted."""
        if not self.row_count or not self.start_step <= step < self.end_step:
            return None
        indices = step + 1 - window_edges - self.first_step
        edge_sums = self.cumulative_sums[np.maximum(indices, 0)]
        if indices[-1] < 0:
            edge_sums[indices < 0] = self._compute_archived_sums(indices[indices < 0])
        window_sums = edge_sums[:-1] - edge_sums[1:]
        return None if window_sums[0, -1] > 0.5 else window_sums

    def _compute_archived_sums(self, indices: Ints) -> Floats:
        """Extend `cumulative_sums` to negative, descending `indices`. The oldest bin is extrapolated."""
        bin_count = -(int(indices[-1]) // self.bin_rows)
        has_archive = len(self.archive) > 0
        means = self.archive[-bin_count:][::-1].astype(float) if has_archive else self.cumulative_sums[1:2]
        positions = -indices / self.bin_rows
        bins = np.minimum(positions.astype(int), len(means) - 1)
        excess = (bins + 1 - positions)[:, None] * means[bins]
        return np.asarray(self.bin_rows * (excess - means.cumsum(0)[bins]))

    def _fill_gap(self, step: int, row: Floats) -> None:
        """Backfill with `row` up to `step`. Start afresh if time went back or the gap exceeds the buffer."""
        capacity = self.retained_rows + self.max_bins * self.bin_rows
        if not self.row_count or not 0 < step - self.end_step <= capacity:
            self.clear()
            self.first_step = step - self.retained_rows
        while self.end_step < step:
            self._write_rows(np.tile(row, (min(step - self.end_step, BLOCK_ROWS), 1)), 1.0)

    def _write_rows(self, rows: Floats, backfill_flag: float) -> int:
        if self.row_count == len(self.cumulative_sums) - 1:
            self._flush_to_archive()
        written_count = _append_cumulative_sums(self.cumulative_sums, self.row_count, rows, backfill_flag)
        self.row_count += written_count
        return written_count

    def _flush_to_archive(self) -> None:
        sums, moved_count = self.cumulative_sums, self.row_count - self.retained_rows
        means = np.diff(sums[: moved_count + 1 : self.bin_rows], axis=0) / self.bin_rows
        self.archive = np.concatenate([self.archive, means], dtype=np.float32)[-self.max_bins :]
        sums[: self.retained_rows + 1] = sums[moved_count:] - sums[moved_count]
        self.first_step += moved_count
        self.row_count = self.retained_rows


@compiled
def _append_cumulative_sums(sums: Floats, stored_count: int, rows: Floats, backfill_flag: float) -> int:
    written_count, input_count = min(len(rows), len(sums) - 1 - stored_count), rows.shape[1]
    for row in range(written_count):
        previous, current = sums[stored_count + row], sums[stored_count + row + 1]
        for column in range(input_count):
            current[column] = previous[column] + rows[row, column]
        current[input_count] = previous[input_count] + backfill_flag
    return written_count


@compiled
def _compute_window_sums(sums: Floats, stored_count: int, row_count: int, window_edges: Ints) -> Floats:
    window_sums = np.empty((row_count, len(window_edges) - 1, sums.shape[1]))
    for row in range(row_count):
        index = stored_count - row_count + 1 + row
        for window in range(len(window_edges) - 1):
            newer, older = sums[index - window_edges[window]], sums[index - window_edges[window + 1]]
            for column in range(len(newer)):
                window_sums[row, window, column] = newer[column] - older[column]
    return window_sums
