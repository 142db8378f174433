"""The queries on the store. Any process can run them, also while the daemon is writing."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import fields
from weakref import WeakValueDictionary

import numpy as np

from softsense.config.connections import OutputSettings
from softsense.daemon.store.blocks import (
    EXPECTED_OFFSET_KEY,
    StoredBlock,
    decode_block,
    decompress_blob,
    join_blocks,
)
from softsense.daemon.store.connection import StoreConnection
from softsense.daemon.store.records import (
    HEALTH_CODEC,
    REQUEST_CODEC,
    DaemonHealth,
    DeliveryOffset,
    Rejection,
    StandbyModel,
    StandbyRole,
    StoredAlarm,
    UserRequest,
)
from softsense.errors import InputError
from softsense.monitor.alarms.states import AlarmState
from softsense.records import Contribution, Event, LabResult, Rows
from softsense.utils.arrays import Ints
from softsense.utils.durations import MINUTE, SECOND
from softsense.utils.timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, format_iso
lazy from softsense.analysis.explanation import ResidualWindow
lazy from softsense.analysis.trends import Columns, Json, concatenate_tables
lazy from softsense.monitor.model import Model
lazy from softsense.monitor.persistence import from_bytes

MAX_QUERY_ROWS = 3_000_000  # in one table of results
LAB_COLUMNS = "target, time, available, value, qualifier"
_EVENT_COLUMNS = "number, time, id, kind, change, tag, message, priority"
_ALARM_COLUMNS = ", ".join(column.name for column in fields(StoredAlarm))

# A version identifies a model's content. The latest few stay loaded, since every page request needs one.
_MODEL_CACHE: WeakValueDictionary[str, Model] = WeakValueDictionary()
_RECENT_MODELS: deque[Model] = deque(maxlen=8)


class StoreReader(StoreConnection):
    """Timestamps are nanoseconds since 1970, UTC. A range from `first` to `last` includes both ends."""

    # Models and snapshots

    def get_live_versions(self) -> dict[str, str]:
        """Return the version of each monitor's live model."""
        return dict(self._fetch_all("SELECT name, model FROM monitors"))

    def has_model(self, version: str) -> bool:
        return bool(self._fetch_value("SELECT 1 FROM models WHERE version = ?", version))

    def get_model_file(self, version: str) -> bytes:
        return bytes(self._fetch_value("SELECT file FROM models WHERE version = ?", version))

    def load_model(self, version: str) -> Model:
        if (model := _MODEL_CACHE.get(version)) is None:
            model = from_bytes(self.get_model_file(version), f"The stored model {version}")
            _MODEL_CACHE[version] = model
            _RECENT_MODELS.append(model)
        return model

    def get_standby_model(self, monitor: str, role: StandbyRole) -> StandbyModel | None:
        sql = """SELECT model, time, state, user, recorded, failure FROM standby_models
                 WHERE monitor = ? AND role = ?"""
        row = self._fetch_row(sql, monitor, role)
        return StandbyModel(*row) if row else None

    def get_snapshot(self, monitor: str) -> tuple[int, bytes]:
        """Return the timestamp of the last row in the live engine's snapshot, and the snapshot."""
        timestamp, snapshot = self._fetch_row("SELECT time, state FROM snapshots WHERE monitor = ?", monitor)
        return timestamp, snapshot

    # Rows

    def get_start_time(self, monitor: str, ending_from: int = MIN_TIMESTAMP) -> int:
        """Return the first timestamp of the oldest block that ends at or after `ending_from`.

        By default that is the oldest stored row. With no such block, return MAX_TIMESTAMP.
        """
        bounds = self._find_block(monitor, ending_from)
        return bounds[0] if bounds else MAX_TIMESTAMP

    def iter_results(
        self, monitor: str, first: int = MIN_TIMESTAMP, last: int = MAX_TIMESTAMP
    ) -> Generator[StoredBlock]:
        """Yield blocks of results, oldest first. Blocks of different models can have different columns."""
        return self._iter_blocks("results", monitor, first, last)

    def iter_inputs(
        self, monitor: str, first: int = MIN_TIMESTAMP, last: int = MAX_TIMESTAMP
    ) -> Iterator[tuple[str, Rows]]:
        """Yield the engine's input rows, each block with the version of the model whose grid it is on."""
        for block in self._iter_blocks("inputs", monitor, first, last):
            yield block.model, Rows(block.time, np.ascontiguousarray(block.columns["values"]))

    def iter_tag_residuals(
        self, monitor: str, first: int = MIN_TIMESTAMP, last: int = MAX_TIMESTAMP
    ) -> Iterator[StoredBlock]:
        """Yield blocks with the columns "deviations" and EXPECTED_OFFSET_KEY, each (rows, variables)."""
        return self._iter_blocks("tag_residuals", monitor, first, last)

    def list_columns(self, monitor: str) -> list[str]:
        """Return the names of the result columns of all the monitor's models, the newest model's first."""
        sql = "SELECT model, last FROM blocks WHERE monitor = ? ORDER BY last"
        end_times = sorted(dict(self._fetch_all(sql, monitor)).values(), reverse=True)
        blocks = [block for last in end_times for block in self.iter_results(monitor, last, last)]
        return list(dict.fromkeys(name for block in blocks for name in block.columns))

    def get_last_row(self, monitor: str) -> StoredBlock | None:
        """Return the newest row of results, as a block of length 1."""
        sql = "SELECT last, model, results FROM blocks WHERE monitor = ? ORDER BY last DESC LIMIT 1"
        row = self._fetch_row(sql, monitor)
        return decode_block(*row[1:])[-1:] if row else None

    def find_row(self, monitor: str, timestamp: int) -> tuple[str, int, Json] | None:
        """Return the model version, time and results of the row at `timestamp` or under a step before it."""
        bounds = self._find_block(monitor, timestamp)
        period = self.load_model(bounds[2] if bounds else self.get_live_versions()[monitor]).grid.period
        for block in self.iter_results(monitor, timestamp - period + 1, timestamp):
            return block.model, int(block.time[-1]), block.get_last_values()
        return None

    def read_results_table(self, monitor: str, first: int, last: int) -> tuple[Ints, Columns, list[Json]]:
        """Return the timestamps, the result columns, and each model version with the time it starts at."""
        sql = "SELECT total(row_count) FROM blocks WHERE monitor = ? AND first >= ? AND last <= ?"
        if self._fetch_value(sql, monitor, first, last) > MAX_QUERY_ROWS:
            raise InputError(f"That period has over {MAX_QUERY_ROWS:,} rows. Ask for a shorter one.")
        blocks = list(self.iter_results(monitor, first, last))
        models = [
            {"model": block.model, "from": format_iso(block.time[0])}
            for previous, block in zip([None, *blocks], blocks, strict=False)
            if previous is None or previous.model != block.model
        ]
        return *concatenate_tables([(block.time, block.columns) for block in blocks]), models

    def read_window(self, monitor: str, version: str, first: int, last: int) -> ResidualWindow:
        """Return the observed and expected values and deviations that model `version` stored at the time."""
        inputs = [rows.values for model, rows in self.iter_inputs(monitor, first, last) if model == version]
        residuals = join_blocks(
            [block for block in self.iter_tag_residuals(monitor, first, last) if block.model == version]
        )
        # The daemon may have stored more rows between the two reads.
        observed = self.load_model(version).compute_variables(np.concatenate(inputs))[: len(residuals.time)]
        residuals = residuals[: len(observed)]
        expected = np.nan_to_num(observed) + residuals.columns[EXPECTED_OFFSET_KEY]
        deviations = residuals.columns["deviations"].astype(float)
        return ResidualWindow(residuals.time, observed, expected, deviations)

    def list_contributions(self, monitor: str, first: int, last: int) -> list[Contribution]:
        sql = """SELECT time, tag, deviation, observed, expected FROM contributions
                 WHERE monitor = ? AND time BETWEEN ? AND ? ORDER BY time, abs(deviation) DESC"""
        return [Contribution(*row) for row in self._fetch_all(sql, monitor, first, last)]

    # Lab results. A correction or a withdrawal is a later entry for the same target and sample time.

    def get_lab_results(self, monitor: str, after: int = 0, limit: int = -1) -> dict[int, LabResult]:
        """Return up to `limit` entries (-1: all) by sequence number, of those numbered above `after`."""
        sql = f"""SELECT number, {LAB_COLUMNS} FROM labs
                  WHERE monitor = ? AND number > ? ORDER BY number LIMIT ?"""
        return {row[0]: LabResult(*row[1:]) for row in self._fetch_all(sql, monitor, after, limit)}

    def list_sampled_lab_results(self, monitor: str, first: int, last: int) -> list[LabResult]:
        """Return all entries for the samples that were drawn in the range."""
        return self._select_labs(monitor, "time BETWEEN ? AND ? ORDER BY number", first, last)

    def list_effective_lab_results(self, monitor: str, first: int, last: int) -> list[LabResult]:
        """Return the entries that the live engine could first use in the range, as available from then."""
        sql = """SELECT target, time, max(available, applied_time) AS effective_time, value, qualifier
                 FROM labs
                 WHERE monitor = ? AND applied_time BETWEEN ? AND ? AND effective_time BETWEEN ? AND ?
                 ORDER BY effective_time, available, number"""
        rows = self._fetch_all(sql, monitor, self.get_start_time(monitor, first), last, first, last)
        return [LabResult(*row) for row in rows]

    def list_latest_lab_results(self, monitor: str, limit: int, sample_time: int | None) -> list[Json]:
        """Return each sample's latest entry, newest first. `sample_time` selects the minute from then on."""
        # With max(), SQLite takes the other columns from the row that has the maximum.
        sql = """SELECT max(number), target, time, value, qualifier, user, recorded FROM labs
                 WHERE monitor = ? AND time BETWEEN ? AND ?
                 GROUP BY time, target ORDER BY time DESC LIMIT ?"""
        first, last = MIN_TIMESTAMP, MAX_TIMESTAMP
        if sample_time is not None:
            first, last = sample_time, min(sample_time + MINUTE - 1, MAX_TIMESTAMP)
        rows = self._fetch_all(sql, monitor, first, last, limit)
        return [
            {"target": target, "time": format_iso(time), "value": value, "qualifier": qualifier}
            | {"who": user or None, "recorded": format_json_timestamp(recorded)}
            for _, target, time, value, qualifier, user, recorded in rows
        ]

    # Events and alarms

    def get_events(self, monitor: str, after: int = 0, limit: int = -1) -> dict[int, Event]:
        """Return up to `limit` events (-1: all) by sequence number, of those numbered above `after`."""
        sql = f"SELECT {_EVENT_COLUMNS} FROM events WHERE monitor = ? AND number > ? ORDER BY number LIMIT ?"
        return {row[0]: Event(*row[1:]) for row in self._fetch_all(sql, monitor, after, limit)}

    def list_journal_entries(
        self, monitor: str, before: int, limit: int, alarm_id: str | None = None
    ) -> list[Json]:
        """Return up to `limit` events with a sequence number below `before`, newest first."""
        sql = f"""SELECT {_EVENT_COLUMNS} FROM events WHERE monitor = ? AND number < ?
                  AND id = coalesce(?, id) ORDER BY number DESC LIMIT ?"""
        keys = _EVENT_COLUMNS.split(", ")
        return [
            dict(zip(keys, row, strict=True)) | {"time": format_json_timestamp(row[1])}
            for row in self._fetch_all(sql, monitor, before, alarm_id, limit)
        ]

    def get_alarm(self, monitor: str, alarm_id: str) -> StoredAlarm | None:
        return next(iter(self._select_alarms(monitor, "id = ?", alarm_id)), None)

    def list_alarms(self, monitor: str, only_active: bool = True) -> list[StoredAlarm]:
        """Return the active alarms, shelved or not. Without `only_active`, return all ever raised."""
        if only_active:
            return [alarm for alarm in self.list_current_alarms(monitor) if alarm.state.is_active]
        return self._select_alarms(monitor, "TRUE")

    def list_current_alarms(self, monitor: str) -> list[StoredAlarm]:
        """Return the alarms that are active, shelved or not yet acknowledged."""
        return self._select_alarms(monitor, "state != 'normal'")

    def list_raised_alarms(self, monitor: str, first: int, last: int) -> list[StoredAlarm]:
        return self._select_alarms(monitor, "raised BETWEEN ? AND ?", first, last)

    # User requests

    def list_requests(self, monitor: str, since: int = MIN_TIMESTAMP) -> list[tuple[UserRequest, str]]:
        """Return the requests, oldest first, each with its rejection reason ("" if it succeeded)."""
        sql = """SELECT request, rejection_reason FROM requests
                 WHERE monitor = ? AND recorded >= ? ORDER BY rowid"""
        return [(REQUEST_CODEC.decode(blob), reason) for blob, reason in self._fetch_all(sql, monitor, since)]

    def get_rejection_reason(self, request: UserRequest) -> str | None:
        """Return None until `request` has been executed; then its rejection reason, or "" if it succeeded."""
        sql = "SELECT rejection_reason FROM requests WHERE id = ?"
        reason: str | None = self._fetch_value(sql, request.id)
        return reason

    def list_audit_entries(self, monitor: str) -> list[Json]:
        """Return the requests, newest first."""
        return [
            {
                "time": format_json_timestamp(request.time),
                "who": request.user,
                "what": request.format_summary(),
                "about_model": request.change is not None,
                "refusal": rejection_reason or None,
            }
            for request, rejection_reason in reversed(self.list_requests(monitor))
        ]

    # Delivery and health

    def get_end_offset(self, monitor: str) -> DeliveryOffset:
        """Return the offset of the monitor's newest row, event and lab result."""
        sql = """SELECT (SELECT max(last) FROM recent_blocks WHERE monitor = ?),
                        (SELECT max(last) FROM merged_blocks WHERE monitor = ?),
                        (SELECT max(number) FROM events WHERE monitor = ?),
                        (SELECT max(number) FROM labs WHERE monitor = ?)"""
        recent_end, merged_end, event_number, lab_number = self._fetch_row(sql, *[monitor] * 4)
        end_time = next(time for time in (recent_end, merged_end, MIN_TIMESTAMP) if time is not None)
        return DeliveryOffset(end_time, event_number or 0, lab_number or 0)

    def get_delivery_offset(self, output: str, monitor: str) -> DeliveryOffset | None:
        sql = "SELECT time, event, lab FROM outbox WHERE output = ? AND monitor = ?"
        row = self._fetch_row(sql, output, monitor)
        return DeliveryOffset(*row) if row else None

    def count_backlog(self, output: OutputSettings, monitors: list[str]) -> tuple[int, int]:
        """Return the counts of rows and of events that have not been delivered to `output`."""
        row_count = event_count = 0
        for monitor in monitors:
            if offset := self.get_delivery_offset(output.name or output.type, monitor):
                sql = "SELECT count(*) FROM events WHERE monitor = ? AND number > ?"
                event_count += self._fetch_value(sql, monitor, offset.event)
                row_count += self._count_rows_after(monitor, offset.time) if output.accepts_rows else 0
        return row_count, event_count

    def get_rejections(self, output: str, limit: int = 5) -> tuple[int, list[Rejection]]:
        """Return the count of deliveries that `output` rejected, and the newest `limit` of them."""
        rejection_count = self._fetch_value("SELECT count(*) FROM rejections WHERE output = ?", output)
        sql = "SELECT * FROM rejections WHERE output = ? ORDER BY rowid DESC LIMIT ?"
        return rejection_count, [Rejection(*row) for row in self._fetch_all(sql, output, limit)]

    def get_health(self) -> DaemonHealth:
        """Return the daemon's last heartbeat. Its `time` shows whether that is current."""
        blob = self._fetch_value("SELECT report FROM health")
        return HEALTH_CODEC.decode(decompress_blob(blob)) if blob else DaemonHealth()

    def _find_block(self, monitor: str, timestamp: int) -> tuple[int, int, str] | None:
        """Return the first and last timestamps and the model of the oldest block to end from `timestamp`."""
        sql = "SELECT first, last, model FROM blocks WHERE monitor = ? AND last >= ? ORDER BY last LIMIT 1"
        bounds: tuple[int, int, str] | None = self._fetch_row(sql, monitor, timestamp)
        return bounds

    def _iter_blocks(self, column: str, monitor: str, first: int, last: int) -> Generator[StoredBlock]:
        sql = f"SELECT first, last, model, {column} FROM blocks WHERE monitor = ? AND last >= ? ORDER BY last"
        with closing(self._db.execute(sql, (monitor, first))) as rows:
            for start, _, model, blob in rows:
                if start > last:
                    return
                block = decode_block(model, blob).select_range(first, last)
                if len(block.time):
                    yield block

    def _count_rows_after(self, monitor: str, timestamp: int) -> int:
        """Count without decoding. The block that holds `timestamp` is taken to be evenly spaced."""
        sql = "SELECT first, last, row_count FROM blocks WHERE monitor = ? AND last > ?"
        return sum(
            row_count if first > timestamp else round((row_count - 1) * (last - timestamp) / (last - first))
            for first, last, row_count in self._fetch_all(sql, monitor, timestamp)
        )

    def _select_labs(self, monitor: str, clauses: str, *parameters: object) -> list[LabResult]:
        sql = f"SELECT {LAB_COLUMNS} FROM labs WHERE monitor = ? AND {clauses}"
        return [LabResult(*row) for row in self._fetch_all(sql, monitor, *parameters)]

    def _select_alarms(self, monitor: str, condition: str, *parameters: object) -> list[StoredAlarm]:
        sql = f"SELECT {_ALARM_COLUMNS} FROM alarms WHERE monitor = ? AND {condition} ORDER BY raised"
        rows = self._fetch_all(sql, monitor, *parameters)
        return [StoredAlarm(*row[:-1], AlarmState(row[-1])) for row in rows]  # type: ignore[call-arg]


def format_json_timestamp(timestamp: int | None) -> str | None:
    """Format as ISO 8601, truncated to milliseconds, which is the resolution of a browser's dates."""
    return None if timestamp is None else format_iso(timestamp - timestamp % (SECOND // 1000))


def serialize_alarm(alarm: StoredAlarm) -> Json:
    text_fields = "monitor", "id", "kind", "tag", "message", "priority"
    time_fields = "raised", "cleared", "acknowledged", "shelved", "shelved_until"
    return (
        {name: getattr(alarm, name) for name in text_fields}
        | {name: format_json_timestamp(getattr(alarm, name)) for name in time_fields}
        | {"state": alarm.state.public_name, "active": alarm.state.is_active}
    )
