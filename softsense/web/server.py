"""Runs uvicorn in a thread of the daemon, with limits on connections and on slow clients."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from softsense.config.plant import WebSettings
from softsense.errors import InputError

MAX_CONNECTIONS = 256
HEADER_TIMEOUT_SECONDS = 10
TRANSFER_TIMEOUT_SECONDS = 120  # for a request's body, or for a response
TIMEOUT_CHECK_SECONDS = 1


class BoundedProtocol(H11Protocol):
    """Adds the timeouts that uvicorn lacks, and keeps slow clients from occupying every connection."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        if len(self.connections) >= MAX_CONNECTIONS - 1:
            self._evict_connection()
        super().connection_made(transport)
        self._waiting_since = self.loop.time()
        self._timer = self.loop.call_later(TIMEOUT_CHECK_SECONDS, self._check_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._waiting_since = self.loop.time()
        super().on_response_complete()

    @property
    def _is_waiting_for_client(self) -> bool:
        cycle = self.cycle
        return cycle is None or cycle.response_complete or cycle.more_body or self.flow.write_paused

    def _check_timeout(self) -> None:
        self._timer = self.loop.call_later(TIMEOUT_CHECK_SECONDS, self._check_timeout)
        is_receiving = self.cycle is not None and self.cycle.more_body
        is_sending = self.transport.is_closing() or self.transport.get_write_buffer_size() > 0
        timeout = TRANSFER_TIMEOUT_SECONDS if is_receiving or is_sending else HEADER_TIMEOUT_SECONDS
        if not self._is_waiting_for_client:
            self._waiting_since = self.loop.time()
        elif self.loop.time() - self._waiting_since >= timeout:
            self.transport.abort()  # close() would wait for the client to read the write buffer

    def _evict_connection(self) -> None:
        """Abort the connection that has waited longest for its client. With none, uvicorn answers 503."""
        waiting = [
            connection
            for connection in self.connections
            if isinstance(connection, BoundedProtocol) and connection._is_waiting_for_client
        ]
        if oldest := min(waiting, key=lambda connection: connection._waiting_since, default=None):
            self.connections.discard(oldest)
            oldest.transport.abort()


def build_server_config(app: FastAPI, settings: WebSettings) -> uvicorn.Config:
    """Return uvicorn's configuration, with the TLS certificate already loaded and so validated."""
    config = uvicorn.Config(
        app,
        ssl_certfile=settings.certificate,
        ssl_keyfile=settings.key,
        log_config=None,
        access_log=False,
        lifespan="off",
        server_header=False,
        http=BoundedProtocol,
        ws="none",
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=2,
    )
    try:
        config.load()
    except OSError as error:
        raise InputError(
            f"Cannot use [web] certificate and key: {error}. Give two PEM files that match."
        ) from None
    return config


def open_listener(settings: WebSettings, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {settings.listen}: {error.strerror}. Set another `listen`."
        ) from None


@contextmanager
def serve_in_thread(app: FastAPI, settings: WebSettings) -> Iterator[str]:
    """Serve `app` until the context exits. Yield the base URL, with the assigned port if `listen` has 0."""
    config = build_server_config(app, settings)
    listener = open_listener(settings, settings.port)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each response waits 40 ms for an ACK
    server = uvicorn.Server(config)
    thread = Thread(target=server.run, args=[[listener]], daemon=True)
    address = f"{settings.listen.rpartition(':')[0]}:{listener.getsockname()[1]}"
    thread.start()
    try:
        yield f"{'https' if settings.certificate else 'http'}://{address}"
    finally:
        server.should_exit = True
        thread.join(3)
