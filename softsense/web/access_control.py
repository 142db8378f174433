"""Authentication, authorization and request limits.

Every request passes the Host and Origin checks. Each route then requires one permission.
"""

import asyncio
import time
from base64 import b64decode
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from hmac import compare_digest
from math import ceil
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from softsense.config.plant import Permission, UserSettings, WebSettings, is_loopback
from softsense.connectors.json_codec import MAX_PAYLOAD_BYTES

ANONYMOUS_USER = "local user"  # the user name if no users are configured, which is allowed only on loopback
MAX_FAILED_LOGINS, LOGIN_WINDOW_SECONDS = 10, 60  # for each client address
MAX_EXPENSIVE_REQUESTS = 2
QUEUE_TIMEOUT_SECONDS = 20  # below the operator page's request timeout of 30 s


class AccessControl:
    """Provides the FastAPI dependencies that enforce the `[web]` settings."""

    def __init__(self, settings: WebSettings) -> None:
        self._allowed_hosts = [hostname.lower() for hostname in settings.hosts]
        self._user_passwords = [(user, user.password.read_value().encode()) for user in settings.users]
        self._login_limiter = LoginRateLimiter()

    async def check_host_and_origin(self, request: Request) -> None:
        """Reject cross-site requests (CSRF) with 403, and unknown host names (DNS rebinding) with 421."""
        host = request.headers.get("host", "")
        try:
            hostname = urlsplit(f"//{host}").hostname or ""
            origin = urlsplit(request.headers.get("origin", f"//{host}"))
        except ValueError:
            raise HTTPException(400, "The Host or Origin header is malformed.") from None
        # With passwords, DNS rebinding gains nothing: a browser stores credentials by host name.
        allows_any_host = self._user_passwords and not self._allowed_hosts
        if not (is_loopback(hostname) or hostname in self._allowed_hosts or allows_any_host):
            raise HTTPException(421, "The Host header's name is not allowed. Add it to `hosts` under [web].")
        fetch_site = request.headers.get("sec-fetch-site")  # browsers send it only over TLS or to loopback
        is_cross_origin_write = fetch_site in ("cross-site", "same-site") and request.method != "GET"
        # A proxy may rewrite Host. An allowed name alone is not enough: another port is another origin.
        is_proxied = fetch_site == "same-origin" and origin.hostname in self._allowed_hosts
        if is_cross_origin_write or not (origin.netloc.lower() == host.lower() or is_proxied):
            raise HTTPException(403, "Requests from another site's page are refused.")

    def has_permission(self, user_name: str, permission: Permission) -> bool:
        return not self._user_passwords or any(
            user.name == user_name and permission in user.rights for user, _ in self._user_passwords
        )

    def require_permission(self, permission: Permission) -> Callable[[Request], Awaitable[str]]:
        """Return a dependency that gives the name of the authenticated user, who must have `permission`."""

        async def get_user_name(request: Request) -> str:
            if not self._user_passwords:
                return ANONYMOUS_USER
            user = self._authenticate_user(request)
            if permission not in user.rights:
                raise HTTPException(403, f"{user.name} lacks the right to {permission}.")
            return user.name

        return get_user_name

    def _authenticate_user(self, request: Request) -> UserSettings:
        """Return the user whose Basic credentials or Bearer token `request` has."""
        address = request.client.host if request.client else ""
        # This comes first, or the response to a blocked client would still reveal a correct password.
        self._login_limiter.check_address(address)
        if authorization := request.headers.get("authorization"):
            user_name, password = _parse_credentials(authorization)
            for user, expected_password in self._user_passwords:
                if compare_digest(password, expected_password) and user_name in (None, user.name.encode()):
                    return user
            self._login_limiter.record_failure(address, authorization)
        raise HTTPException(401, "Give a user and password.", {"WWW-Authenticate": 'Basic realm="softsense"'})


class LoginRateLimiter:
    """Counts failed logins by client address, in fixed windows of LOGIN_WINDOW_SECONDS.

    Repeats of the same credentials count once, so that a client with an outdated token locks nobody out.
    """

    def __init__(self) -> None:
        self._failures_by_address = defaultdict[str, set[int]](set)  # hashes of Authorization headers
        self._window_end = 0.0

    def check_address(self, address: str) -> None:
        """Raise a 429 if `address` has reached MAX_FAILED_LOGINS in the current window."""
        if (remaining_seconds := ceil(self._window_end - time.monotonic())) <= 0:
            self._failures_by_address.clear()
        elif len(self._failures_by_address.get(address, ())) >= MAX_FAILED_LOGINS:
            detail = f"Too many wrong passwords came from this address. Try again in {remaining_seconds} s."
            raise HTTPException(429, detail, {"Retry-After": str(remaining_seconds)})

    def record_failure(self, address: str, authorization: str) -> None:
        if not self._failures_by_address:
            self._window_end = time.monotonic() + LOGIN_WINDOW_SECONDS
        self._failures_by_address[address].add(hash(authorization))


class RequestLimiter:
    """Bounds the memory of expensive requests by running few at once. Queued ones occupy no thread."""

    def __init__(self) -> None:
        self._semaphore = asyncio.Semaphore(MAX_EXPENSIVE_REQUESTS)

    @asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[None]:
        try:
            await asyncio.wait_for(self._semaphore.acquire(), QUEUE_TIMEOUT_SECONDS)
        except TimeoutError:
            detail = "The server is busy with other large requests. Try again in a moment."
            raise HTTPException(503, detail, {"Retry-After": "5"}) from None
        try:
            yield
        finally:
            self._semaphore.release()


async def read_limited_body(request: Request) -> bytes:
    """Read a body of at most MAX_PAYLOAD_BYTES. Use this, as FastAPI's body parameters have no size limit."""
    size_error = HTTPException(413, f"The request is over {MAX_PAYLOAD_BYTES >> 20} MB. Send it in parts.")
    if int(request.headers.get("content-length", 0)) > MAX_PAYLOAD_BYTES:
        raise size_error
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_PAYLOAD_BYTES:
                raise size_error
    except ClientDisconnect:  # unhandled, each disconnect would log a traceback
        raise HTTPException(400, "The body is incomplete. Send it again.") from None
    return bytes(body)


def _parse_credentials(authorization: str) -> tuple[bytes | None, bytes]:
    """Return the user name and password of an Authorization header. A Bearer token has no user name."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return None, credentials.strip().encode("latin-1")
    try:
        user_name, _, password = b64decode(credentials).partition(b":")
    except ValueError:
        return b"", b""
    return user_name, password
