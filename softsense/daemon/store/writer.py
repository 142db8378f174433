"""Writes the store: SQLite in WAL mode, with a single writer that holds a lock file."""

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from softsense.daemon.store.blocks import (
    StoredBlock,
    compress_blob,
    decode_block,
    decompress_blob,
    encode_block,
    join_blocks,
)
from softsense.daemon.store.connection import connect_writer
from softsense.daemon.store.gaps import GapTables
from softsense.daemon.store.reader import LAB_COLUMNS, StoreReader
from softsense.daemon.store.records import (
    HEALTH_CODEC,
    HEARTBEAT_INTERVAL_SECONDS,
    REQUEST_CODEC,
    AlarmOwner,
    DaemonHealth,
    DeliveryOffset,
    Rejection,
    StandbyModel,
    StandbyRole,
    UserRequest,
)
from softsense.errors import InputError, StoreLockedError
from softsense.monitor.alarms.manager import ManagedAlarm
from softsense.monitor.alarms.states import AlarmState
from softsense.records import Contribution, Event, LabResult, Rows
from softsense.tables.samples import find_last_occurrences
from softsense.utils.durations import SECOND
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP

FULL_BLOCK_ROWS = 1000  # a year of one-minute rows is then about 500 blocks
SMALL_BLOCK_ROWS = 250  # a larger block is not worth rewriting

_TIMESTAMPED_CHANGES = "cleared", "acknowledged", "shelved"  # each has a column in `alarms`


def is_store_locked(directory: Path) -> bool:
    """Return whether a process holds the write lock."""
    try:
        with FileLock(directory / "lock", timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # with read-only access, a recent heartbeat is the evidence of a lock
        with StoreReader(directory) as reader:
            return abs(time.time_ns() - reader.get_health().time) < 6 * HEARTBEAT_INTERVAL_SECONDS * SECOND


class StoreWriter(GapTables):
    """The store's only writer. A block's `parts` are the results, inputs and tag residuals of its rows."""

    def __init__(self, directory: Path, lock_timeout_seconds: float = 0) -> None:
        self._lock = FileLock(directory / "lock", thread_local=False)
        self._commit_callbacks: list[Callable[[], object]] = []
        try:
            (directory / "inbox").mkdir(parents=True, exist_ok=True)
            self._lock.acquire(lock_timeout_seconds)
        except Timeout:
            raise StoreLockedError(
                f"Another daemon is using the store in {directory}. "
                "Stop it, or give this one its own `store`."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot create a store in {directory}: {error.strerror}. Set another `store`."
            ) from None
        try:
            super().__init__(directory)
        except InputError:
            self._lock.release()
            raise

    def _connect(self) -> sqlite3.Connection:
        return connect_writer(self.directory)

    def close(self) -> None:
        super().close()
        self._lock.release()

    @property
    def change_count(self) -> int:
        return self._db.total_changes

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Open a transaction. A nested one can roll back alone, and is durable only with the outermost."""
        is_outermost, callback_count = not self._db.in_transaction, len(self._commit_callbacks)
        self._execute("SAVEPOINT step")
        try:
            yield
            self._execute("RELEASE step")
        except BaseException:
            del self._commit_callbacks[callback_count:]
            if is_outermost:
                self._db.rollback()
            elif self._db.in_transaction:  # at a full disk SQLite has rolled everything back
                self._execute("ROLLBACK TO step")
                self._execute("RELEASE step")
            raise
        if is_outermost:
            callbacks, self._commit_callbacks = self._commit_callbacks, []
            for callback in callbacks:
                callback()

    def run_after_commit(self, callback: Callable[[], object]) -> None:
        """Call `callback` once all changes so far are durable, and never if they are rolled back."""
        if self._db.in_transaction:
            self._commit_callbacks.append(callback)
        else:
            callback()

    def get_checkpoint(self, monitor: str) -> tuple[str, bytes] | None:
        """Return the version of the monitor's live model, and its encoded `IngestCheckpoint`."""
        row = self._fetch_row("SELECT model, checkpoint FROM monitors WHERE name = ?", monitor)
        return (row[0], decompress_blob(row[1])) if row else None

    def set_checkpoint(self, monitor: str, version: str, checkpoint: bytes) -> None:
        # Unlike REPLACE, an update writes no page of the index.
        sql = """INSERT INTO monitors VALUES (?, ?, ?)
                 ON CONFLICT (name) DO UPDATE SET model = excluded.model, checkpoint = excluded.checkpoint"""
        self._execute(sql, monitor, version, compress_blob(checkpoint))

    def get_cursor(self, monitor: str, cursor_key: str) -> bytes:
        sql = "SELECT cursor FROM cursors WHERE monitor = ? AND source = ?"
        return self._fetch_value(sql, monitor, cursor_key) or b""

    def set_cursor(self, monitor: str, cursor_key: str, cursor: bytes) -> None:
        if cursor != self.get_cursor(monitor, cursor_key):
            sql = """INSERT INTO cursors VALUES (?, ?, ?)
                     ON CONFLICT (monitor, source) DO UPDATE SET cursor = excluded.cursor"""
            self._execute(sql, monitor, cursor_key, cursor)

    def delete_cursors(self, monitor: str) -> None:
        self._execute("DELETE FROM cursors WHERE monitor = ?", monitor)

    def add_model(self, version: str, file: bytes, is_live: bool) -> None:
        sql = "INSERT INTO models VALUES (?, ?, ?) ON CONFLICT (version) DO UPDATE SET was_live = 1"
        self._execute(f"{sql} WHERE excluded.was_live AND NOT was_live", version, is_live, file)

    def get_model_size(self, version: str) -> int:
        return int(self._fetch_value("SELECT length(file) FROM models WHERE version = ?", version))

    def set_standby_model(self, monitor: str, role: StandbyRole, standby: StandbyModel) -> None:
        sql = """REPLACE INTO standby_models
                 VALUES (:monitor, :role, :model, :time, :user, :recorded, :failure, :state)"""
        self._db.execute(sql, vars(standby) | {"monitor": monitor, "role": role})

    def get_candidate_times(self) -> dict[str, int]:
        """Return the timestamp of the last row scored by each candidate that has not failed, by monitor."""
        sql = "SELECT monitor, time FROM standby_models WHERE role = 'candidate' AND failure = ''"
        return dict(self._fetch_all(sql))

    def drop_candidate(self, monitor: str, shadow_name: str) -> None:
        """Delete the candidate, its records under `shadow_name`, and its file if that was never live."""
        self._execute("DELETE FROM standby_models WHERE monitor = ? AND role = 'candidate'", monitor)
        self.delete_shadow(shadow_name)
        sql = "DELETE FROM models WHERE NOT was_live AND version NOT IN (SELECT model FROM standby_models)"
        self._execute(sql)

    def delete_shadow(self, shadow_name: str) -> None:
        for table in "merged_blocks", "events", "alarms":
            self._execute(f"DELETE FROM {table} WHERE monitor = ?", shadow_name)

    def delete_alarm(self, monitor: str, alarm_id: str) -> None:
        """Remove an alarm from the lists and counts. Its events stay in the journal."""
        self._execute("DELETE FROM alarms WHERE monitor = ? AND id = ?", monitor, alarm_id)

    def get_snapshot_time(self, monitor: str) -> int:
        return int(
            self._fetch_value("SELECT time FROM snapshots WHERE monitor = ?", monitor) or MIN_TIMESTAMP
        )

    def set_snapshot(self, monitor: str, snapshot: bytes) -> None:
        """Save the snapshot of the engine after the newest stored row."""
        self._execute(
            "REPLACE INTO snapshots VALUES (?, ?, ?)", monitor, self.get_end_offset(monitor).time, snapshot
        )

    def add_recent_block(self, monitor: str, parts: list[StoredBlock]) -> None:
        """Append a block to the small table of blocks that await merging."""
        self._insert_block("recent_blocks", monitor, parts)

    def add_merged_block(self, monitor: str, parts: list[StoredBlock]) -> None:
        """Append a block, merged with the recent blocks. Each row is rewritten at most twice."""
        self._insert_merged(monitor, [*self._pop_blocks("recent_blocks", monitor, MIN_TIMESTAMP), parts])
        sql = "SELECT last FROM merged_blocks WHERE monitor = ? AND row_count >= ? ORDER BY last DESC LIMIT 1"
        (after,) = self._fetch_row(sql, monitor, SMALL_BLOCK_ROWS) or (MIN_TIMESTAMP,)
        sql = "SELECT total(row_count) FROM merged_blocks WHERE monitor = ? AND last > ?"
        if self._fetch_value(sql, monitor, after) >= FULL_BLOCK_ROWS:
            self._insert_merged(monitor, self._pop_blocks("merged_blocks", monitor, after))

    def replace_rows(self, monitor: str, parts: list[StoredBlock]) -> None:
        """Upsert rows that are older than the newest, and move the delivery offsets back to before them."""
        first, last = parts[0].time.item(0), parts[0].time.item(-1)
        self._insert_merged(monitor, self._pop_blocks("recent_blocks", monitor, MIN_TIMESTAMP))
        next_block = self._find_block(monitor, last)
        assert next_block  # the newest row is later
        next_first, next_last, _ = next_block
        overlapped = self._pop_blocks(
            "merged_blocks", monitor, first - 1, next_last if next_first <= last else last
        )
        combined = [join_blocks(part_blocks) for part_blocks in zip(*overlapped, parts, strict=True)]
        order = find_last_occurrences(combined[0].time)
        for indices in np.array_split(order, -(-len(order) // FULL_BLOCK_ROWS)):
            self._insert_block("merged_blocks", monitor, [part[indices] for part in combined])
        self._db.executemany(
            "DELETE FROM contributions WHERE monitor = ? AND time = ?",
            [(monitor, time) for time in parts[0].time.tolist()],
        )
        # The offset always changes, so that a delivery of the old rows that is in flight is not recorded.
        self._execute("UPDATE outbox SET time = min(time, ?) - 1 WHERE monitor = ?", first, monitor)

    def _insert_merged(self, monitor: str, blocks: list[list[StoredBlock]]) -> None:
        for _, model_blocks in groupby(blocks, lambda parts: parts[0].model):
            self._insert_block(
                "merged_blocks",
                monitor,
                [join_blocks(part_blocks) for part_blocks in zip(*model_blocks, strict=True)],
            )

    def _insert_block(self, table: str, monitor: str, parts: list[StoredBlock]) -> None:
        timestamps = parts[0].time
        row = (
            monitor,
            int(timestamps[0]),
            int(timestamps[-1]),
            len(timestamps),
            parts[0].model,
            *map(encode_block, parts),
        )
        self._execute(f"INSERT INTO {table} VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *row)

    def _pop_blocks(
        self, table: str, monitor: str, after: int, until: int = MAX_TIMESTAMP
    ) -> list[list[StoredBlock]]:
        """Delete and return the blocks that end in (after, until]."""
        selection = f"FROM {table} WHERE monitor = ? AND last > ? AND last <= ?"
        values = monitor, after, until
        rows = self._fetch_all(
            f"SELECT model, results, inputs, tag_residuals {selection} ORDER BY last", *values
        )
        self._execute(f"DELETE {selection}", *values)
        return [[decode_block(model, blob) for blob in blobs] for model, *blobs in rows]

    def add_contributions(self, monitor: str, contributions: Iterable[Contribution]) -> None:
        rows = ((monitor, *vars(contribution).values()) for contribution in contributions)
        self._db.executemany("INSERT INTO contributions VALUES (?, ?, ?, ?, ?, ?)", rows)

    def add_events(self, monitor: str, events: Iterable[Event]) -> None:
        """Append to the journal, and record each alarm's times. It is `normal` until `set_alarm_states`."""
        for event in events:
            timestamp = int(event.time)  # SQLite would keep a numpy integer as a blob
            description = event.id, event.kind, event.change, event.tag, event.message, event.priority
            self._execute(
                "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", monitor, timestamp, *description
            )
            if event.change == "raised":
                sql = """REPLACE INTO alarms (monitor, id, kind, tag, message, priority, raised)
                         VALUES (?, ?, ?, ?, ?, ?, ?)"""
                self._execute(
                    sql, monitor, event.id, event.kind, event.tag, event.message, event.priority, timestamp
                )
            elif event.change == "updated":
                sql = "UPDATE alarms SET tag = ?, message = ? WHERE monitor = ? AND id = ?"
                self._execute(sql, event.tag, event.message, monitor, event.id)
            elif event.change in _TIMESTAMPED_CHANGES:
                sql = f"UPDATE alarms SET {event.change} = ? WHERE monitor = ? AND id = ?"
                self._execute(sql, timestamp, monitor, event.id)

    def set_alarm_states(
        self, monitor: str, alarms: Iterable[ManagedAlarm], owner: AlarmOwner = "engine"
    ) -> None:
        """Save all the `alarms` that a manager holds, after their events. Its other alarms become normal."""
        stored = {
            alarm.id: (alarm.state, alarm.shelved_until, alarm.tag, alarm.message)
            for alarm in self.list_current_alarms(monitor)
            if alarm.owner == owner
        }
        latest = {alarm_id: (AlarmState.NORMAL, None, *values[2:]) for alarm_id, values in stored.items()} | {
            alarm.id: (alarm.state, alarm.shelved_until, alarm.tag, alarm.message) for alarm in alarms
        }
        sql = """UPDATE alarms SET state = ?, shelved_until = ?, tag = ?, message = ?, owner = ?,
                 shelved = iif(?, shelved, NULL), acknowledged = iif(?, NULL, acknowledged)
                 WHERE monitor = ? AND id = ?"""
        for alarm_id, values in latest.items():
            if values != stored.get(alarm_id):
                state = values[0]
                self._execute(
                    sql, *values, owner, state.is_shelved, state.needs_acknowledgement, monitor, alarm_id
                )

    def add_lab(self, monitor: str, lab: LabResult, user: str = "") -> None:
        """Append a pending lab result. `user` is empty for a result from a source."""
        row = monitor, lab.target, lab.time, lab.available, lab.value, lab.qualifier, user, time.time_ns()
        self._execute("INSERT INTO labs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, NULL)", *row)

    def list_source_lab_results(self, monitor: str, since: int) -> list[LabResult]:
        return self._select_labs(monitor, "time >= ? AND user = '' ORDER BY number", since)

    def get_last_available_time(self, monitor: str, lab: LabResult) -> int:
        """Return the latest `available` of the entries for the sample of `lab`, or MIN_TIMESTAMP if none."""
        sql = "SELECT max(available) FROM labs WHERE monitor = ? AND time = ? AND target = ?"
        return self._fetch_value(sql, monitor, lab.time, lab.target) or MIN_TIMESTAMP

    def list_pending_lab_results(self, monitor: str, after: int, until: int) -> list[LabResult]:
        """Return the results not yet passed to the engine that become available in (after, until]."""
        clauses = "applied_time IS NULL AND available > ? AND available <= ? ORDER BY available, number"
        return self._select_labs(monitor, clauses, after, until)

    def dequeue_due_labs(self, monitor: str, rows: Rows) -> list[LabResult]:
        """Return the pending results that are available by the end of `rows`, and mark them as applied."""
        first, last = int(rows.time[0]), int(rows.time[-1])
        if labs := self.list_pending_lab_results(monitor, MIN_TIMESTAMP, last):
            sql = """UPDATE labs SET applied_time = ?
                     WHERE monitor = ? AND applied_time IS NULL AND available <= ?"""
            self._execute(sql, first, monitor, last)
        return labs

    def get_applied_lab_results(self, monitor: str, since: int) -> dict[int, list[LabResult]]:
        """Return the results by the first timestamp of the block with which the engine got them."""
        sql = f"""SELECT applied_time, {LAB_COLUMNS} FROM labs WHERE monitor = ? AND applied_time >= ?
                  ORDER BY applied_time, available, number"""
        groups = groupby(self._fetch_all(sql, monitor, since), itemgetter(0))
        return {applied_time: [LabResult(*row[1:]) for row in rows] for applied_time, rows in groups}

    def add_request(self, request: UserRequest, rejection_reason: str) -> None:
        if request.change:  # the file is kept with the models
            request = replace(request, change=replace(request.change, file=b""))
        row = (
            request.id,
            request.monitor,
            request.time,
            request.user,
            REQUEST_CODEC.encode(request),
            rejection_reason,
        )
        self._execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?)", *row)

    def set_delivery_offset(self, output: str, monitor: str, offset: DeliveryOffset) -> None:
        sql = "REPLACE INTO outbox VALUES (?, ?, ?, ?, ?)"
        self._execute(sql, output, monitor, offset.time, offset.event, offset.lab)

    def reset_delivery_offset(self, output: str, monitor: str, since: int) -> None:
        """Move the delivery offset back to just before the timestamp `since`."""

        def find_preceding_number(table: str, delivered_number: int) -> int:
            sql = f"SELECT min(number) FROM {table} WHERE monitor = ? AND time >= ?"
            first_number: int | None = self._fetch_value(sql, monitor, since)
            return delivered_number if first_number is None else min(first_number - 1, delivered_number)

        current = self.get_delivery_offset(output, monitor) or self.get_end_offset(monitor)
        offset = DeliveryOffset(
            min(since - 1, current.time),
            find_preceding_number("events", current.event),
            find_preceding_number("labs", current.lab),
        )
        self.set_delivery_offset(output, monitor, offset)

    def add_rejection(self, rejection: Rejection) -> None:
        self._execute("INSERT INTO rejections VALUES (?, ?, ?, ?, ?)", *astuple(rejection))

    def set_health(self, health: DaemonHealth) -> None:
        self._execute("REPLACE INTO health VALUES (1, ?)", compress_blob(HEALTH_CODEC.encode(health)))

    def prune_rows(self, monitor: str, cutoff_time: int) -> None:
        """Delete the blocks that end by `cutoff_time`, except the newest, which defines the end offset."""
        cutoff_time = min(cutoff_time, self.get_end_offset(monitor).time - 1)
        self._execute("DELETE FROM merged_blocks WHERE monitor = ? AND last <= ?", monitor, cutoff_time)
        self._execute("DELETE FROM contributions WHERE monitor = ? AND time <= ?", monitor, cutoff_time)
