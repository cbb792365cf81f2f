"""Running the application under uvicorn until a signal stops it."""

import os
import signal
import socket
import warnings
from collections.abc import Callable
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from speakerid.errors import SpeakerIdError, SpeakerIdWarning
from speakerid.parallel import limit_blas_threads

MAX_CONNECTIONS = 256
MAX_MESSAGE_BYTES = 1 << 20
SHUTDOWN_TIMEOUT = 30  # Seconds for the requests in progress to finish.
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def run_server(
    app: FastAPI,
    host: str,
    port: int,
    *,
    certificate: Path | None = None,
    key: Path | None = None,
    on_ready: Callable[[str], object] = print,
) -> None:
    """Serve `app` until SIGINT or SIGTERM.

    Parameters
    ----------
    host, port
        The address to bind. Port 0 selects a free port.
    certificate, key
        PEM files for HTTPS.
    on_ready
        Called with the server's origin, such as ``http://127.0.0.1:8000``, once it is bound.

    Raises
    ------
    SpeakerIdError
        If the address cannot be bound or the certificate cannot be loaded.
    """
    config = uvicorn.Config(
        app,
        log_level="warning",  # Level "info" logs speaker names and a WebSocket's token.
        access_log=False,
        server_header=False,
        limit_concurrency=MAX_CONNECTIONS,
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
        ssl_certfile=certificate,
        ssl_keyfile=key and str(key),
    )
    try:
        config.load()
    except OSError as error:
        raise SpeakerIdError(f"{certificate}: cannot be used for TLS: {error}") from None
    warnings.simplefilter("ignore", SpeakerIdWarning)  # Each response contains its warnings.
    os.environ["PYTHONSAFEPATH"] = "1"  # Workers must not import from the working directory.
    server = uvicorn.Server(config)
    # After shutdown uvicorn raises the signal again. This handler lets the function return.
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, lambda *_: setattr(server, "should_exit", True))
    with _bind_socket(host, port) as server_socket, limit_blas_threads():
        on_ready(_format_origin(host, server_socket.getsockname()[1], uses_tls=bool(certificate)))
        server.run([server_socket])


def _format_origin(host: str, port: int, uses_tls: bool) -> str:
    """Return the origin of a bound address. A wildcard `host` becomes the loopback address."""
    url_host = _LOOPBACK_BY_WILDCARD.get(host, host)
    if ":" in url_host:
        url_host = f"[{url_host}]"
    scheme = "https" if uses_tls else "http"
    return f"{scheme}://{url_host}:{port}"


def _bind_socket(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket. Raises `SpeakerIdError` if the address cannot be bound."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        server_socket = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise SpeakerIdError(f"cannot listen on {host}, port {port}: {cause}") from None
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server_socket
