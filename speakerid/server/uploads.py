"""Parsing of request bodies. No text from a client is ever opened as a path."""

import json
from dataclasses import dataclass

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from speakerid.data.audio import Source, as_source
from speakerid.errors import SpeakerIdError
from speakerid.server.options import AudioOptions, Options, parse_options

MAX_FORM_FIELDS = 256
MAX_FILE_NAME_LENGTH = 255
DEFAULT_FILE_NAME = "the upload"


@dataclass(frozen=True)
class UploadedFile:
    """The content of a file, and its name for messages."""

    data: bytes
    name: str = DEFAULT_FILE_NAME


@dataclass(frozen=True)
class Upload[T: AudioOptions]:
    """A request's options, and its files by form field."""

    options: T
    files: dict[str, UploadedFile]
    max_seconds: float

    @property
    def audio(self) -> Source:
        """The audio in the field `file`."""
        file = self.files["file"]
        return as_source(
            file.data, file.name, raw_rate=self.options.rate, max_seconds=self.max_seconds
        )


async def read_upload[T: AudioOptions](request: Request, options_type: type[T]) -> Upload[T]:
    """Read a multipart form, or a body that is the first of the route's `file_fields`.

    Raises
    ------
    SpeakerIdError
        If the required file is missing, or a field is unknown or invalid.
    """
    required_field = options_type.file_fields[0]
    fields: list[tuple[str, str]] = []
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        files, fields = await _read_form(request, options_type.file_fields)
    else:
        files = {required_field: UploadedFile(await request.body())}
    if required_field not in files:
        raise SpeakerIdError(f"the form has no file in the field `{required_field}`")
    if "file" in files:
        request.state.audio_name = files["file"].name  # For the response to an `AudioError`.
    options = parse_options(options_type, request, fields)
    return Upload(options, files, request.app.state.limits.max_hours * 3600)


async def read_json_options[T: Options](request: Request, options_type: type[T]) -> T:
    """Read options from a body that is a JSON object, and from the query."""
    body = await request.body()
    try:
        fields = json.loads(body or "{}")
    except ValueError, RecursionError:
        fields = None
    if not isinstance(fields, dict):
        names = ", ".join(options_type.model_fields)
        raise SpeakerIdError(
            f"the request body is not a JSON object; expected an object with the keys {names}"
        )
    return parse_options(options_type, request, fields.items())


async def _read_form(
    request: Request, file_fields: tuple[str, ...]
) -> tuple[dict[str, UploadedFile], list[tuple[str, str]]]:
    """Return a multipart form's files by field, and its text fields."""
    files, text_fields = {}, []
    try:
        async with request.form(max_files=len(file_fields), max_fields=MAX_FORM_FIELDS) as form:
            for name, value in form.multi_items():
                if isinstance(value, UploadFile) and name in file_fields and name not in files:
                    files[name] = UploadedFile(await value.read(), _get_file_name(value))
                elif isinstance(value, str) and name not in file_fields:
                    text_fields.append((name, value))
                else:
                    raise SpeakerIdError(
                        f"the form field {name!r:.60} is repeated or has the wrong type; expected "
                        f"one file in each of {', '.join(file_fields)}, and text in other fields"
                    )
    except HTTPException as error:
        raise SpeakerIdError(f"the multipart form is invalid: {error.detail}") from None
    return files, text_fields


def _get_file_name(file: UploadFile) -> str:
    """Return the client's file name, truncated and without unprintable characters."""
    name = (file.filename or "")[:MAX_FILE_NAME_LENGTH]
    return "".join(filter(str.isprintable, name)) or DEFAULT_FILE_NAME
