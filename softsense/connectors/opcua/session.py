"""A synchronous interface to the OPC UA session that the sources and outputs of one server share."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from threading import Lock, Thread

from asyncua import Client, ua
from asyncua.crypto import uacrypto
from asyncua.crypto.security_policies import SecurityPolicyBasic256Sha256
from cryptography import x509

from softsense.config.connections import OpcServerSettings
from softsense.config.types import resolve_secret
from softsense.connectors.opcua.connection import OpcConnection
from softsense.errors import InputError, RetryableError
from softsense.utils.durations import SECOND

SESSION_TIMEOUT_MILLISECONDS = 120_000  # servers allow few sessions, and keep a killed daemon's this long
MAX_MESSAGE_BYTES = 64 * 2**20
_SECURITY_ERROR = re.compile("[Cc]ertificate|Security|Identity|UserAccess|No matching endpoints")

_sessions: dict[tuple[object, ...], OpcSession] = {}
_sessions_lock = Lock()


def parse_node_id(text: str) -> ua.NodeId:
    try:
        return ua.NodeId.from_string(text)
    except ua.UaError, ValueError:
        raise InputError(
            f"{text!r} is not a node id. Write it like ns=2;s=Column.TI-101 or ns=3;i=1001."
        ) from None


def acquire_session(settings: OpcServerSettings) -> OpcSession:
    """Return the one session for these connection settings. Each caller must `close` it once."""
    with _sessions_lock:
        if (key := _get_session_key(settings)) not in _sessions:
            _sessions[key] = OpcSession(settings)
        _sessions[key].reference_count += 1
        return _sessions[key]


def _get_session_key(settings: OpcServerSettings) -> tuple[object, ...]:
    names = (name for name in OpcServerSettings.model_fields if name != "url")
    return settings.url.rstrip("/"), *(getattr(settings, name) for name in names)


class OpcSession:
    """Connects on first use, and again after a broken connection. Any thread may call it."""

    def __init__(self, settings: OpcServerSettings) -> None:
        self._settings, self.description = settings, f"the OPC UA server at {settings.url}"
        self.reference_count = 0
        self._connecting: asyncio.Task[OpcConnection] | None = None  # concurrent callers share one attempt
        self._loop = asyncio.new_event_loop()  # runs between calls too, to keep the channel alive
        self._thread = Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run_operation[T](self, operation: Callable[[OpcConnection], Awaitable[T]]) -> T:
        """Run `operation` on the session's event loop, and return its result."""
        return asyncio.run_coroutine_threadsafe(self._run_operation(operation), self._loop).result()

    def close(self) -> None:
        with _sessions_lock:
            self.reference_count -= 1
            if self.reference_count:
                return
            del _sessions[_get_session_key(self._settings)]
        asyncio.run_coroutine_threadsafe(self._close_connection(self._connecting), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _run_operation[T](self, operation: Callable[[OpcConnection], Awaitable[T]]) -> T:
        self._connecting = connecting = self._connecting or asyncio.create_task(self._open_connection())
        try:
            try:
                return await operation(await connecting)
            except BaseException:
                await self._close_if_broken(connecting)
                raise
        except (OSError, ua.UaError, asyncio.CancelledError) as error:
            cause = str(error) or type(error).__name__
            if _SECURITY_ERROR.search(cause):
                raise InputError(
                    f"No trust with {self.description}: {cause}. Check the certificates and user."
                ) from None
            if isinstance(error, TimeoutError) and self._settings.security == "encrypt":
                cause = "no answer. If it is up, check that `server_certificate` is its present one."
            raise RetryableError(f"Cannot reach {self.description}: {cause}") from None

    async def _open_connection(self) -> OpcConnection:
        settings, timeout_seconds = self._settings, self._settings.timeout / SECOND
        client = Client(settings.url, timeout=timeout_seconds, watchdog_intervall=timeout_seconds)
        client.session_timeout, client.max_messagesize = SESSION_TIMEOUT_MILLISECONDS, MAX_MESSAGE_BYTES
        if settings.username:
            client.set_user(settings.username)
            client.set_password(resolve_secret(settings.password))
        if settings.security == "encrypt":
            await self._configure_security(client)
        try:
            await client.connect()
        except AssertionError:  # how asyncua reports a ServiceFault in reply to OpenSecureChannel
            raise InputError(
                f"No trust with {self.description}: it refused the secure channel. Make it trust "
                "`certificate`, which needs the extensions that the manual's openssl command sets."
            ) from None
        try:
            return await OpcConnection.from_client(client)
        except BaseException:
            await _close_client(client)
            raise

    async def _configure_security(self, client: Client) -> None:
        """Encrypt the channel to `server_certificate`, so that only its owner can respond."""
        settings = self._settings
        certificate_path, key_path, server_path = map(
            str, (settings.certificate, settings.key, settings.server_certificate)
        )
        try:
            certificate = await uacrypto.load_certificate(certificate_path)
            names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
            client.application_uri = names.value.get_values_for_type(x509.UniformResourceIdentifier)[0]
            await client.set_security(
                SecurityPolicyBasic256Sha256, certificate_path, key_path, server_certificate=server_path
            )
        except (OSError, ValueError, TypeError, IndexError, x509.ExtensionNotFound) as error:
            raise InputError(
                f"Cannot use the certificates: {error}. "
                "Give .der or .pem files, and a URI name in `certificate`."
            ) from None

    async def _close_if_broken(self, connecting: asyncio.Task[OpcConnection]) -> None:
        """Close only a broken connection, so that one caller's failed request spares the others."""
        try:
            await (await connecting).verify_session()
        except Exception, asyncio.CancelledError:
            await self._close_connection(connecting)

    async def _close_connection(self, connecting: asyncio.Task[OpcConnection] | None) -> None:
        """Close the connection of `connecting`, unless another caller has already replaced it."""
        if connecting and connecting is self._connecting:
            self._connecting = None
            with suppress(Exception):  # a failed attempt has nothing to close
                await _close_client((await connecting).client)


async def _close_client(client: Client) -> None:
    with suppress(Exception):  # the connection may be broken
        await asyncio.wait_for(client.disconnect(), 2)
    with suppress(Exception):
        client.disconnect_socket()
