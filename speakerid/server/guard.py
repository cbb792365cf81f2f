"""ASGI middleware that checks a request's host, origin and token, and enforces the limits."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speakerid.errors import SpeakerIdError
from speakerid.server.responses import create_error_response
from speakerid.server.static import STATIC_PREFIX, render_page

MEGABYTE = 1_000_000
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
MAX_BUFFERED_UPLOADS = 4  # The limit on all buffered request bodies, in units of `max_megabytes`.


@dataclass(frozen=True)
class Limits:
    """Resource limits of the server.

    Attributes
    ----------
    max_megabytes
        The size of one request body.
    max_hours
        The decoded duration of one upload.
    max_requests, max_listeners
        The number of concurrent HTTP requests and WebSocket connections.
    idle_timeout
        The maximum time in seconds between messages of an upload or a WebSocket.
    """

    max_megabytes: float = 256
    max_hours: float = 4
    max_requests: int = 64
    max_listeners: int = 16
    idle_timeout: float = 60


class Guard:
    """Reject a request before routing unless it passes every check. See `create_app`."""

    def __init__(
        self, app: ASGIApp, *, token: str, hosts: Collection[str], root_path: str, limits: Limits
    ) -> None:
        self._app = app
        self._token = token.encode()
        self._allowed_hosts = {host.lower() for host in (*LOOPBACK_NAMES, *hosts)}
        self._root_path = root_path
        self._limits = limits
        self._active_counts: Counter[str] = Counter()  # By ASGI scope type.
        self._buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Validate the request, then pass it to the application or send an error response."""
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        route_path = self._normalize_path(scope)
        connection = HTTPConnection(scope)
        is_public = route_path == "/health" or route_path.startswith(STATIC_PREFIX)
        try:
            self._check_host_and_origin(connection)
            if not is_public:
                self._check_token(connection)
                self._check_concurrency(scope["type"])
                self._check_size(int(connection.headers.get("content-length", 0)))
        except SpeakerIdError as error:
            is_browser = route_path == "/" and "text/html" in connection.headers.get("accept", "")
            if is_browser and error.code == "unauthorized":  # The page has the token form.
                return await render_page(connection, status=401)(scope, receive, send)
            return await create_error_response(error, connection)(scope, receive, send)
        if is_public:
            return await self._app(scope, receive, send)
        await self._call_with_limits(scope, receive, send)

    def _normalize_path(self, scope: Scope) -> str:
        """Set the scope's `root_path` and `path`, and return the path relative to `root_path`.

        Both remain percent-encoded, so that a speaker name can contain a slash. A reverse proxy
        may forward the path with or without the `root_path` prefix.
        """
        root_path = quote(scope.get("root_path") or self._root_path).rstrip("/")
        path = quote(scope.get("raw_path") or scope["path"], safe="/%:@!$&'()*+,;=")
        if path == root_path or path.startswith(f"{root_path}/"):
            path = path.removeprefix(root_path) or "/"
        scope.update(root_path=root_path, path=root_path + path)
        return path

    def _check_host_and_origin(self, connection: HTTPConnection) -> None:
        """Reject an unknown Host or a foreign Origin, against DNS rebinding and CSRF."""
        host = connection.headers.get("host", "").lower()
        try:
            host_name = urlsplit(f"//{host}").hostname
        except ValueError:
            host_name = None
        local_address, _ = connection.scope.get("server") or ("localhost", None)
        if host_name not in self._allowed_hosts and host_name != local_address:
            cause = f"the Host header is {host!r}; expected one of the server's allowed host names"
            raise SpeakerIdError(cause, "forbidden")
        origin = connection.headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise SpeakerIdError(
                f"the Origin header is {origin!r}; expected the host and port of the Host header, "
                f"{host!r}, which a reverse proxy must forward unchanged",
                "forbidden",
            )

    def _check_token(self, connection: HTTPConnection) -> None:
        """Raise `SpeakerIdError` (``unauthorized``) unless the header or query has the token."""
        scheme, _, credentials = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            token = credentials.encode("latin-1")  # Starlette decodes headers as Latin-1.
        else:  # A browser cannot set a header on a link or a WebSocket.
            token = connection.query_params.get("token", "").encode()
        if not secrets.compare_digest(token.strip(), self._token):
            cause = "the token is missing or incorrect; expected `Authorization: Bearer TOKEN`"
            raise SpeakerIdError(cause, "unauthorized")

    def _check_concurrency(self, scope_type: str) -> None:
        """Raise `SpeakerIdError` (``busy``) at the connection limit of the ASGI `scope_type`."""
        if scope_type == "http":
            limit, connection_kind = self._limits.max_requests, "requests"
        else:
            limit, connection_kind = self._limits.max_listeners, "listeners"
        if self._active_counts[scope_type] >= limit:
            raise SpeakerIdError(
                f"the limit of {limit} concurrent {connection_kind} is reached", "busy"
            )

    def _check_size(self, byte_count: int) -> None:
        """Raise `SpeakerIdError` (``too-large``) if `byte_count` exceeds `max_megabytes`."""
        if byte_count > self._limits.max_megabytes * MEGABYTE:
            cause = f"the upload is larger than the limit of {self._limits.max_megabytes:g} MB"
            raise SpeakerIdError(cause, "too-large")

    def _check_buffered_size(self) -> None:
        """Raise `SpeakerIdError` (``busy``) if all buffered request bodies exceed their limit.

        The limit is `MAX_BUFFERED_UPLOADS` times `max_megabytes`.
        """
        limit = MAX_BUFFERED_UPLOADS * self._limits.max_megabytes
        if self._buffered_bytes > limit * MEGABYTE:
            raise SpeakerIdError(f"the uploads in progress exceed {limit:g} MB in total", "busy")

    async def _call_with_limits(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Call the application, enforcing the idle timeout and the upload size limits.

        Received bytes are counted, because a chunked upload has no Content-Length header.
        """
        received_bytes = 0
        timeout: float | None = self._limits.idle_timeout

        async def receive_with_limits() -> Message:
            nonlocal received_bytes, timeout
            try:
                async with asyncio.timeout(timeout):
                    message = await receive()
            except TimeoutError:
                raise SpeakerIdError(
                    f"idle timeout: no data received for {timeout:g} s", "timeout"
                ) from None
            if message["type"] == "http.request" and not message.get("more_body"):
                timeout = None  # The request body is complete, so disable the idle timeout.
            if body := message.get("body"):
                received_bytes += len(body)
                self._buffered_bytes += len(body)
                self._check_size(received_bytes)
                self._check_buffered_size()
            return message

        self._active_counts[scope["type"]] += 1
        try:
            await self._app(scope, receive_with_limits, send)
        finally:
            self._active_counts[scope["type"]] -= 1
            self._buffered_bytes -= received_bytes
