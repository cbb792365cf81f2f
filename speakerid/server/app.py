"""The ASGI application: API routes, the web page, the `Guard` middleware and error handlers."""

from collections.abc import Collection
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from speakerid.errors import AudioError, SpeakerIdError
from speakerid.server import routes, streaming
from speakerid.server.guard import Guard, Limits
from speakerid.server.jobs import JobScheduler
from speakerid.server.responses import JsonResponse, create_error_response, serialize_error
from speakerid.server.static import STATIC_PREFIX, get_static_file, render_page
from speakerid.speakers import SpeakerDatabase


def create_app(
    database: SpeakerDatabase,
    token: str,
    *,
    hosts: Collection[str] = (),
    root_path: str = "",
    limits: Limits = Limits(),  # noqa: B008 - It is immutable.
) -> FastAPI:
    """Create the ASGI application for a database.

    The worker processes for long uploads import the main module, which therefore needs the usual
    ``if __name__ == "__main__"`` guard.

    Parameters
    ----------
    database
        The database to serve.
    token
        The bearer token that clients must send.
    hosts
        The host names to accept in addition to those of the loopback interface.
    root_path
        The URL prefix, such as ``/voices``. The ASGI scope's `root_path` takes precedence.
    limits
        The resource limits.

    Raises
    ------
    SpeakerIdError
        If `token` is blank.
    """
    if not token.strip():
        raise SpeakerIdError("token is empty; expected a secret string")
    app = FastAPI(
        title="speakerid",
        version=version("speakerid"),
        docs_url=None,  # FastAPI's documentation pages load scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.database = database
    app.state.scheduler = JobScheduler(database)
    app.state.limits = limits
    app.include_router(routes.router)
    app.include_router(streaming.router)
    app.add_route("/", render_page, include_in_schema=False)
    app.add_route(STATIC_PREFIX + "{name}", get_static_file, include_in_schema=False)
    app.add_middleware(Guard, token=token, hosts=hosts, root_path=root_path, limits=limits)
    for error_type in SpeakerIdError, HTTPException, ClientDisconnect, Exception:
        app.add_exception_handler(error_type, _handle_error)

    openapi = app.openapi()
    openapi["security"] = [{"token": []}]
    openapi["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    """Convert any exception to a JSON error response, without exposing internal details."""
    match error:
        case AudioError():
            error.file = getattr(request.state, "audio_name", None)
            return create_error_response(error, request)
        case SpeakerIdError():
            return create_error_response(error, request)
        case HTTPException():
            code = "not-found" if error.status_code == 404 else "invalid"
            cause = f"{request.method} {request.scope['path']:.200}: {error.detail}"
            body = serialize_error(SpeakerIdError(cause, code), request)
            return JsonResponse(body, error.status_code, error.headers)
        case ClientDisconnect():
            return create_error_response(SpeakerIdError("the client disconnected"), request)
    cause = "an internal error occurred; the server's log has the traceback"
    return create_error_response(SpeakerIdError(cause, "internal"), request)
