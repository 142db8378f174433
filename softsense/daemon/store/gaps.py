"""The tables behind backfill: open gaps, a snapshot from before each, and its late samples."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass

from softsense.daemon.store.blocks import compress_blob, decompress_blob
from softsense.daemon.store.reader import StoreReader
from softsense.monitor.grid.blocks import SampleBlock
from softsense.utils.serialization import Codec


@dataclass(frozen=True)
class Gap:
    """A run of steps that were `unknown` for lack of readings."""

    first: int  # the timestamp of its first step
    last: int
    scored_count: int = 0  # the count of its rows that backfill has scored
    filled_time: int | None = None  # the newest row's timestamp when all its rows had been scored
    is_pending: bool = False  # it has samples that are not yet scored


@dataclass
class _GapSamples:
    blocks: list[SampleBlock]


GAP_SAMPLES_CODEC = Codec(_GapSamples)


class GapTables(StoreReader):
    """The part of `StoreWriter` that reads and writes the backfill tables."""

    def list_gaps(self, monitor: str) -> list[Gap]:
        sql = """SELECT first, last, scored_count, filled_time, is_pending FROM gaps
                 WHERE monitor = ? ORDER BY first"""
        return [Gap(*row) for row in self._fetch_all(sql, monitor)]

    def set_gaps(self, monitor: str, gaps: list[Gap]) -> None:
        """Replace the monitor's gaps, and delete the samples and snapshots that none of them needs."""
        self._execute("DELETE FROM gaps WHERE monitor = ?", monitor)
        self._db.executemany(
            "INSERT INTO gaps VALUES (?, ?, ?, ?, ?, ?)", [(monitor, *astuple(gap)) for gap in gaps]
        )
        sql = """DELETE FROM gap_samples WHERE monitor = ?1
                 AND gap NOT IN (SELECT first FROM gaps WHERE monitor = ?1)"""
        self._execute(sql, monitor)
        sql = """DELETE FROM gap_snapshots WHERE monitor = ?1 AND time NOT IN (
                     SELECT max(time) FROM gaps JOIN gap_snapshots USING (monitor)
                     WHERE monitor = ?1 AND time < first GROUP BY first)"""
        self._execute(sql, monitor)

    def copy_live_snapshot(self, monitor: str) -> None:
        """Keep the live engine's stored snapshot, for a gap that starts after it."""
        sql = """INSERT INTO gap_snapshots SELECT monitor, time, state FROM snapshots WHERE monitor = ?
                 ON CONFLICT DO UPDATE SET state = excluded.state WHERE state != excluded.state"""
        self._execute(sql, monitor)

    def get_gap_snapshot(self, monitor: str, gap: Gap) -> tuple[int, bytes]:
        """Return the timestamp and the bytes of the newest snapshot before `gap`."""
        sql = (
            "SELECT time, state FROM gap_snapshots WHERE monitor = ? AND time < ? ORDER BY time DESC LIMIT 1"
        )
        time, snapshot = self._fetch_row(sql, monitor, gap.first)
        return time, snapshot

    def set_gap_samples(self, monitor: str, gap: Gap, last: int, blocks: list[SampleBlock]) -> None:
        samples = compress_blob(GAP_SAMPLES_CODEC.encode(_GapSamples(blocks)))
        self._execute("REPLACE INTO gap_samples VALUES (?, ?, ?, ?)", monitor, gap.first, last, samples)

    def get_gap_samples(self, monitor: str, gap: Gap, last: int) -> list[SampleBlock]:
        """Return the samples in the bucket that ends at `last`."""
        sql = "SELECT samples FROM gap_samples WHERE monitor = ? AND gap = ? AND last = ?"
        blob = self._fetch_value(sql, monitor, gap.first, last)
        return GAP_SAMPLES_CODEC.decode(decompress_blob(blob)).blocks if blob else []

    def iter_gap_samples(self, monitor: str, gap: Gap) -> Iterator[list[SampleBlock]]:
        """Yield the samples of each bucket, oldest first."""
        sql = "SELECT last FROM gap_samples WHERE monitor = ? AND gap = ? ORDER BY last"
        for (last,) in self._fetch_all(sql, monitor, gap.first):
            yield self.get_gap_samples(monitor, gap, last)
