"""Shared by the HTTP connectors: credentials, bounded responses, and the errors for status codes."""

import time
from collections.abc import Buffer, Mapping
from http.client import BadStatusLine, HTTPResponse, UnknownProtocol
from io import BufferedReader, RawIOBase
from pathlib import Path
from socket import socket
from typing import Any

from urllib3 import PoolManager

from softsense.config.types import Secret
from softsense.errors import InputError, PermanentError, RetryableError
from softsense.utils.redaction import redact_secrets, register_secret

DEFAULT_TIMEOUT_SECONDS = 30


class _BoundedStream(RawIOBase):
    """Reads one response. The socket's timeout is a deadline for all reads together."""

    def __init__(self, connection: socket, max_bytes: int) -> None:
        self._connection, self._stream = connection, connection.makefile("rb", buffering=0)
        self._deadline = time.monotonic() + (connection.gettimeout() or DEFAULT_TIMEOUT_SECONDS)
        self._max_bytes, self._byte_count = max_bytes, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        if (remaining_seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._connection.settimeout(remaining_seconds)
        byte_count = self._stream.readinto(buffer) or 0
        self._byte_count += byte_count
        if self._byte_count > self._max_bytes:
            raise OSError(f"the reply is over {self._max_bytes:,} bytes")
        return byte_count

    def close(self) -> None:
        self._stream.close()
        super().close()


def limit_replies(manager: PoolManager, max_bytes: int) -> None:
    """Fail each response in `manager` that exceeds `max_bytes` or the request's timeout."""

    class BoundedResponse(HTTPResponse):
        def __init__(self, connection: socket, *args: Any, **kwargs: Any) -> None:
            super().__init__(connection, *args, **kwargs)
            self.fp.close()
            self.fp = BufferedReader(_BoundedStream(connection, max_bytes))

        def begin(self) -> None:
            super().begin()
            del self.headers["Content-Encoding"]  # none is requested, and decoding would bypass `max_bytes`

    def create_pool_class(base: Any) -> type:
        connection_class = type("Connection", (base.ConnectionCls,), {"response_class": BoundedResponse})
        return type(base.__name__, (base,), {"ConnectionCls": connection_class})

    pool_classes = manager.pool_classes_by_scheme
    manager.pool_classes_by_scheme = {
        scheme: create_pool_class(base) for scheme, base in pool_classes.items()
    }


def read_token(secret: Secret) -> str:
    """Return the token, if it is valid in a header.

    urllib3 would quote an invalid header in its error, in an escaped form that redaction misses.
    """
    token = register_secret(secret.read_value().strip())
    if not (token.isascii() and token.isprintable()):
        raise InputError("`token` holds a line break, or a character that is not ASCII. Copy it again.")
    return token


def get_ca_path(ca: Path | None) -> str | None:
    if ca and not ca.is_file():
        raise InputError(f"The file {ca} does not exist. Correct `ca`.")
    return str(ca) if ca else None


def create_status_error(description: str, status: int, headers: Mapping[str, str], detail: str) -> Exception:
    """Return the error for a failed HTTP `status` from the server that `description` names.

    PermanentError if the payload is rejected, InputError if the settings are wrong, and otherwise
    RetryableError with the delay of the Retry-After header.
    """
    message = (
        f"{description} answered {status} {redact_secrets(detail[:100_000]).strip()[:300]}".strip().rstrip(
            "."
        )
    )
    if status in (400, 413, 415, 422):
        return PermanentError(message)
    if status in (401, 403):
        return InputError(f"{message}. Check the credentials, and their rights.")
    if "database not found" in detail:
        return InputError(f"{message}. Create it, or correct `database`.")
    if status < 500 and status not in (408, 409, 423, 425, 429):
        return InputError(f"{message}. Check the address.")
    retry_after = headers.get("Retry-After", "")
    return RetryableError(message, min(int(retry_after), 3600) if retry_after.isdecimal() else 0)


def format_root_cause(error: BaseException) -> str:
    """Return the redacted text of the innermost exception. Its wrappers repeat the URL."""
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    # The text of these comes from the server, which may echo the request.
    if type(error) in (BadStatusLine, UnknownProtocol):
        return "the reply is not HTTP"
    return redact_secrets(str(error)) or type(error).__name__
