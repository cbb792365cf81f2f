"""The command that serves a database."""

import os
from pathlib import Path
from typing import Annotated
lazy import secrets
lazy from importlib.util import find_spec
lazy from urllib.parse import quote

from typer import Option

from speakerid.cli.options import Database, Model, Network, declare_option
from speakerid.errors import SpeakerIdError, warn
lazy from speakerid.server.app import create_app
lazy from speakerid.server.guard import LOOPBACK_NAMES, Limits
lazy from speakerid.server.running import run_server
lazy from speakerid.speakers import SpeakerDatabase

REQUIRED_MODULES = ("fastapi", "uvicorn", "websockets", "python_multipart")


def serve_database(
    db: Database,
    host: Annotated[str, declare_option("ADDRESS", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, declare_option("N", "The TCP port; 0 selects an unused port.")] = 8000,
    model: Model = None,
    network: Network = None,
    allow_host: Annotated[
        list[str] | None,
        declare_option("NAME", "An additional host name to accept in the Host header."),
    ] = None,
    root_path: Annotated[
        str, declare_option("PATH", "The URL prefix behind a reverse proxy.")
    ] = "",
    certificate: Annotated[
        Path | None, declare_option("FILE", "Serve HTTPS with this PEM TLS certificate.")
    ] = None,
    key: Annotated[Path | None, declare_option("FILE", "The certificate's private key.")] = None,
    max_megabytes: Annotated[
        float | None, Option(min=0.001, metavar="MB", help="The maximum size of an upload.")
    ] = None,
    max_hours: Annotated[
        float | None, Option(min=0.001, metavar="H", help="The maximum duration of an upload.")
    ] = None,
) -> None:
    """Serve a database over HTTP, with a web page.

    Clients need the token in the printed address, or SPEAKERID_TOKEN if that is set.
    """
    if not all(map(find_spec, REQUIRED_MODULES)):
        raise SpeakerIdError(
            "the optional `server` dependencies are not installed; in the project directory, run "
            "pip install '.[server]'"
        )
    _check_server_options(host, port, root_path, certificate, key)
    if host not in LOOPBACK_NAMES and not certificate:
        warn("without --certificate, the token and the audio cross the network unencrypted")

    configured_token = os.environ.get("SPEAKERID_TOKEN", "").strip()
    token = configured_token or secrets.token_urlsafe()
    app = create_app(
        SpeakerDatabase(db, model, network=network),
        token,
        hosts=[host, *(allow_host or ())],
        root_path=root_path,
        limits=Limits(max_megabytes or Limits.max_megabytes, max_hours or Limits.max_hours),
    )

    def print_address(origin: str) -> None:
        suffix = " with the token in SPEAKERID_TOKEN" if configured_token else f"?token={token}"
        print(f"Serving {db} at {origin}{quote(root_path.rstrip('/'))}/{suffix}", flush=True)

    run_server(app, host, port, certificate=certificate, key=key, on_ready=print_address)


def _check_server_options(
    host: str, port: int, root_path: str, certificate: Path | None, key: Path | None
) -> None:
    """Raise `SpeakerIdError` for an invalid address, URL prefix or TLS option."""
    if not 0 <= port <= 65535:
        raise SpeakerIdError(f"--port is {port}; expected a number from 0 to 65535")
    if key and not certificate:
        raise SpeakerIdError("--key requires --certificate")
    if not host.strip():  # An empty host would bind every interface.
        raise SpeakerIdError("--host is empty; expected an address, such as 127.0.0.1")
    if root_path and not root_path.startswith("/"):
        raise SpeakerIdError(f"--root-path is {root_path!r}; expected a path such as /voices")
