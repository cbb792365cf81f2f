"""JSON responses, and the translation of errors into the API's terms."""

import json
import logging
from typing import Any

from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse

from speakerid.errors import Remedy, SpeakerIdError

DEFAULT_ERROR_STATUS = 422
STATUS_BY_ERROR_CODE = {
    "unauthorized": 401,
    "forbidden": 403,
    "not-found": 404,
    "timeout": 408,
    "name-taken": 409,
    "nobody-enrolled": 409,
    "last-recording": 409,
    "too-large": 413,
    "too-long": 413,
    "database": 500,
    "internal": 500,
    "busy": 503,
}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_API_NAME_BY_LIBRARY_PARAMETER = {"raw_rate": "rate"}

logger = logging.getLogger(__name__)


class JsonResponse(JSONResponse):
    """ASCII-only JSON, because an enrolled file's name may contain lone surrogates."""

    def render(self, content: Any) -> bytes:
        """Encode the JSON-serializable `content` as one line of ASCII."""
        return f"{json.dumps(content, allow_nan=False)}\n".encode()


def create_error_response(error: SpeakerIdError, connection: HTTPConnection) -> JsonResponse:
    """Return the error's JSON body with the HTTP status of its code."""
    status = STATUS_BY_ERROR_CODE.get(error.code, DEFAULT_ERROR_STATUS)
    return JsonResponse(serialize_error(error, connection), status, _HEADERS_BY_STATUS.get(status))


def serialize_error(error: SpeakerIdError, connection: HTTPConnection) -> dict[str, Any]:
    """Convert an error to the fields of `schemas.Error`.

    The remedy is included only if the route of `connection` accepts its parameter.
    """
    cause = error.cause
    if error.code == "database":  # The cause may contain a path on the server.
        logger.error("%s", error)
        cause = "the database cannot be used; the server's log has the cause"
    body: dict[str, Any] = {"error": cause, "code": error.code, "cause": cause}
    if file_name := getattr(error, "file", None):
        body["file"] = file_name
    if remedy := _translate_remedy(error.remedy, connection):
        assignment = remedy.parameter
        if remedy.value is not None:
            assignment += "=" + json.dumps(remedy.value).strip('"')
        body["error"] = f"{cause}; set `{assignment}` {remedy.purpose}"
        body["remedy"] = vars(remedy)
    return body


def _translate_remedy(remedy: Remedy | None, connection: HTTPConnection) -> Remedy | None:
    """Return `remedy` with its API parameter name, or None if the route lacks that parameter."""
    if remedy is None:
        return None
    parameter = _API_NAME_BY_LIBRARY_PARAMETER.get(remedy.parameter, remedy.parameter)
    if parameter not in getattr(connection.state, "parameter_names", ()):
        return None
    return Remedy(parameter, remedy.purpose, remedy.value)
