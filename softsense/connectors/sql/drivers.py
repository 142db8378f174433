"""What differs between databases and their drivers: timeouts, the session's time zone and error codes."""

import re
from contextlib import closing, suppress
from typing import Any

import sqlalchemy as sa

MYSQL_DIALECTS = "mysql", "mariadb"
CASE_SENSITIVE_DIALECTS = "postgresql", "sqlite", "oracle"  # the others' default collations ignore case
MYSQL_TIMESTAMP, MYSQL_BIT = 7, 16  # type codes in a cursor's description

_LOGIN_ERROR = re.compile(
    r"^\(?(1044|1045|1049|1130|1251|1698|1820|1862|3118|4151)\b"  # MySQL and MariaDB
    r"|authentication failed|no password supplied|pg_hba\.conf|not permitted to log in"  # PostgreSQL
    r'|(role|database) ".*" does not exist|permission denied for database'
    r"|\b(28000|28P01|IM002|18456)\b['\],]"  # ODBC and SQL Server
    r"|ORA-(01017|01045|28000|28001)"
)
# Drivers raise these as OperationalError or DatabaseError, like a lost connection.
_QUERY_ERROR = re.compile(
    r"^\(?(1046|1052|1054|1060|1142|1143|1305|1356|1370)\b"  # MySQL and MariaDB
    r"|no such|syntax error|ambiguous column|not a database"  # SQLite
    r"|ORA-009\d\d"
)


def is_login_error(error: sa.exc.DBAPIError) -> bool:
    return bool(_LOGIN_ERROR.search(str(error.orig)))


def is_query_error(error: sa.exc.DBAPIError) -> bool:
    return isinstance(error, sa.exc.ProgrammingError) or bool(_QUERY_ERROR.search(str(error.orig)))


def get_connect_arguments(driver: str, timeout_seconds: int) -> dict[str, int]:
    """Return the driver's own timeouts, which end a call that the client has abandoned."""
    libpq = {
        "connect_timeout": timeout_seconds,
        "tcp_user_timeout": 1000 * timeout_seconds,
        "keepalives_idle": timeout_seconds,
    }
    mysql = dict.fromkeys(["connect_timeout", "read_timeout", "write_timeout"], timeout_seconds)
    return {
        "psycopg": libpq,
        "psycopg2": libpq,
        "pymysql": mysql,
        "mysqldb": mysql,
        "pymssql": {"login_timeout": timeout_seconds, "timeout": timeout_seconds},
        "pyodbc": {"timeout": timeout_seconds},  # of the login only
    }.get(driver, {})


def configure_session(connection: Any, dialect: sa.Dialect, zone: str, timeout_seconds: int) -> None:
    """Set the time zone of a new DBAPI `connection`, and make the server cancel slow statements."""
    if dialect.driver == "pyodbc":
        connection.timeout = timeout_seconds
    elif dialect.driver == "oracledb":
        connection.call_timeout = 1000 * timeout_seconds
    milliseconds = 1000 * timeout_seconds
    if dialect.name == "postgresql":
        set_zone, optional = f"SET TIME ZONE '{zone}'", [f"SET statement_timeout = {milliseconds}"]
    elif dialect.name in MYSQL_DIALECTS:
        set_zone = f"SET time_zone = '{'+00:00' if zone == 'UTC' else zone}'"
        # MariaDB has only the first variable, and MySQL only the second.
        optional = [f"SET max_statement_time = {timeout_seconds}", f"SET max_execution_time = {milliseconds}"]
    elif dialect.name == "oracle":
        set_zone, optional = f"ALTER SESSION SET TIME_ZONE = '{zone}'", []
    else:
        return
    if zone == "UTC":
        _execute_statement(connection, set_zone)
    else:  # a server that lacks the time zone tables keeps its own zone
        optional.append(set_zone)
    for statement in optional:
        with suppress(dialect.loaded_dbapi.Error):
            _execute_statement(connection, statement)


def _execute_statement(connection: Any, statement: str) -> None:
    try:
        with closing(connection.cursor()) as cursor:
            cursor.execute(statement)
        connection.commit()
    finally:
        connection.rollback()  # on PostgreSQL a failed statement aborts its transaction
