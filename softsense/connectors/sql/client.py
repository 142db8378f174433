"""Runs SQL queries with a timeout, and classifies each failure as transient or as invalid settings."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from threading import Thread
from typing import Any

import pandas as pd
import sqlalchemy as sa

from softsense.config.connections import SqlSource
from softsense.config.types import resolve_secret
from softsense.connectors.sql import drivers
from softsense.errors import InputError, RetryableError
from softsense.tables.options import match_names
from softsense.utils.durations import SECOND, format_duration
from softsense.utils.redaction import register_secret

MAX_ABANDONED_QUERIES = 3  # of one source; each holds a thread and a connection until its driver returns
# By source, and not in the SqlClient, which is replaced after each error.
_abandoned_queries = defaultdict[str, list[Future[pd.DataFrame]]](list)


class QueryTimeoutError(RetryableError):
    """The database did not answer within `timeout`."""


class SqlClient:
    def __init__(self, settings: SqlSource, client_id: str) -> None:
        self._timeout, self._zone = settings.timeout, settings.timezone or "UTC"
        # Later than `timeout`, so that every driver gives the same error.
        self._driver_timeout_seconds = settings.timeout // SECOND + 2
        self._engine = _create_engine(settings, self._driver_timeout_seconds)
        self._host = self._engine.url.host or self._engine.url.database
        self._source_key = f"{client_id} {self._engine.url}"
        self.dialect_name = self._engine.dialect.name
        self.utc_columns: set[str] = set()  # whose times have no zone, but are in UTC
        sa.event.listen(self._engine, "connect", self._configure_session)

    def read_columns(self, relation: sa.FromClause, time_columns: Sequence[str]) -> list[str]:
        """Return the column names of `relation`, and set `utc_columns`.

        MySQL converts a TIMESTAMP to the session's zone and drops the offset, so that zone must be UTC.
        """
        table = self.run_query(sa.select(sa.text("*")).select_from(relation).where(sa.false()))
        self.utc_columns = set(table.attrs["timestamp_columns"]) & set(
            match_names(time_columns, table.columns)
        )
        if self.utc_columns and self._zone != "UTC":
            self._zone = "UTC"
            self._engine.dispose()
        return table.columns.tolist()

    def run_query(self, query: sa.Select[Any]) -> pd.DataFrame:
        """Run `query` in a thread, since no driver has a timeout for every way in which a call can hang."""
        abandoned = _abandoned_queries[self._source_key]
        abandoned[:] = [future for future in abandoned if not future.done()]
        if len(abandoned) < MAX_ABANDONED_QUERIES:
            future = Future[pd.DataFrame]()

            def execute_in_thread() -> None:
                try:
                    future.set_result(self._execute_query(query))
                except Exception as error:
                    future.set_exception(error)

            # An executor's thread would block a shutdown.
            Thread(target=execute_in_thread, daemon=True).start()
            if wait([future], self._timeout / SECOND).done:
                return future.result()
            abandoned.append(future)
        raise QueryTimeoutError(
            f"A query to the database at {self._host} timed out after {format_duration(self._timeout)}. "
            "If the database is up, index `time_column` or raise `timeout`."
        )

    def close(self) -> None:
        self._engine.dispose()

    def _configure_session(self, connection: Any, _: object) -> None:
        drivers.configure_session(connection, self._engine.dialect, self._zone, self._driver_timeout_seconds)

    def _execute_query(self, query: sa.Select[Any]) -> pd.DataFrame:
        try:
            connection = self._engine.connect()
        except sa.exc.DBAPIError as error:
            if drivers.is_login_error(error):
                raise InputError(
                    f"The database at {self._host} refused the login: {_format_cause(error)}. "
                    "Check `url`, `username` and `password`."
                ) from None
            raise RetryableError(f"Cannot reach the database at {self._host}: {error.orig}") from None
        try:
            with connection:
                return self._fetch_table(connection.execute(query))
        except sa.exc.DBAPIError as error:
            message = f"The database at {self._host} says: {_format_cause(error)}"
            if drivers.is_query_error(error):
                raise InputError(f"{message}. Check `table` or `query`, and the account's rights.") from None
            raise RetryableError(message) from None

    def _fetch_table(self, result: sa.CursorResult[Any]) -> pd.DataFrame:
        columns = result.cursor.description if self.dialect_name in drivers.MYSQL_DIALECTS else []
        rows = list(map(tuple, result.all()))  # pandas probes each Row for attributes, which is slow
        table = pd.DataFrame.from_records(rows, columns=list(result.keys()), coerce_float=True)
        for name, type_code, _, bit_count, *_ in columns:
            if type_code == drivers.MYSQL_BIT:
                convert = bool if bit_count == 1 else int
                table[name] = (
                    table[name].map(_decode_bits, na_action="ignore").map(convert, na_action="ignore")
                )
        table.attrs["timestamp_columns"] = [
            column[0] for column in columns if column[1] == drivers.MYSQL_TIMESTAMP
        ]
        return table


def _decode_bits(cell: bytes | int) -> int:
    return int.from_bytes(cell) if isinstance(cell, bytes) else cell


def _format_cause(error: sa.exc.DBAPIError) -> str:
    return str(error.orig).partition("\n")[0].rstrip(".")


def _create_engine(settings: SqlSource, timeout_seconds: int) -> sa.Engine:
    address, password = resolve_secret(settings.url), resolve_secret(settings.password)
    try:
        url = sa.make_url(address)
        url = url.set(
            username=settings.username, password=register_secret(password or url.password or "") or None
        )
        if url.get_backend_name() == "sqlite" and not (url.query or Path(url.database or "").is_file()):
            # SQLite would create it.
            raise InputError(
                f"The file {url.database} does not exist. Write `url` like sqlite:////FULL/PATH."
            )
        arguments = drivers.get_connect_arguments(url.get_driver_name(), timeout_seconds)
        return sa.create_engine(url, pool_pre_ping=True, connect_args=arguments)
    except ImportError as error:
        raise InputError(f"This database needs the driver {error.name}. Install it with pip.") from None
    except InputError:
        raise
    except sa.exc.ArgumentError, ValueError:
        raise InputError(
            "`url` is not a database address. Write it like postgresql://USER@HOST/NAME."
        ) from None
