"""The OpenAPI description: the schema of each response, and helpers that describe requests."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from speakerid.server.options import Options, get_option_schemas
from speakerid.server.responses import DEFAULT_ERROR_STATUS, STATUS_BY_ERROR_CODE

MEDIA_TYPE_BY_FORMAT = {
    "txt": "text/plain",
    "csv": "text/csv",
    "srt": "application/x-subrip",
    "vtt": "text/vtt",
    "rttm": "text/plain",
    "json": "application/json",
    "html": "text/html",
}


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Remedy(Schema):
    """A parameter of the same route that resolves the error."""

    parameter: str
    purpose: str
    value: bool | int | str | None = Field(description="Null if the client has to choose it.")


class Error(Schema):
    error: str = Field(description="The cause and the remedy, as one sentence.")
    code: str = Field(description="A stable identifier of the kind of error.")
    cause: str
    remedy: Remedy | None = None
    file: str | None = Field(None, description="The upload's name, if its audio is the cause.")


class Health(Schema):
    status: str


class Speaker(Schema):
    name: str
    recordings: int
    speech_seconds: float


class Recording(Schema):
    recording: str = Field(description="The recording's id.")
    source: str
    speech_seconds: float
    enough_speech: bool = Field(description="Whether the speaker has enough speech in total.")
    advice: list[str] = Field(description="How to improve the speaker's enrollment.")


class Renamed(Schema):
    renamed: str
    to: str


class Merged(Schema):
    merged: str
    into: str


class RemovedSpeaker(Schema):
    removed: str


class RemovedRecording(Schema):
    removed: str
    speaker: str = Field(alias="from")


class Enrollment(Schema):
    speaker: str
    is_new: bool
    added: int
    repeated: int = Field(description="The number of recordings that were already enrolled.")
    speech_seconds: float
    total_seconds: float = Field(description="The speaker's speech, with earlier enrollments.")
    recordings: list[str] = Field(description="The ids of the added recordings.")
    left_out: list[str]
    codes: list[str]
    warnings: list[str]


class TrialResult(Schema):
    file: str
    threshold: float | None
    score_threshold: float | None = Field(description="The option `threshold`, if it was set.")
    extrapolated: bool = Field(description="Whether `far` is below the calibrated range.")
    speech_seconds: float
    narrowband: bool
    warnings: list[str]


class Decision(TrialResult):
    score: float
    llr: float | None
    accepted: bool | None = Field(description="Null if the model has no threshold.")


class Candidate(Schema):
    speaker: str
    score: float
    llr: float | None


class Identification(TrialResult):
    speaker: str | None = Field(description="Null for a speaker who is not enrolled.")
    candidates: list[Candidate]


class Word(Schema):
    start: float
    end: float
    speaker: str | None
    word: str


class Segment(Schema):
    start: float
    end: float
    speaker: str | None
    channel: int | None = None
    text: str | None = None
    words: list[Word] | None = None
    parts: list[Segment] | None = Field(None, description="A cue split where the speaker changes.")


class Timeline(Schema):
    file: str
    duration: float
    speakers: dict[str, float] = Field(description="Each speaker's talk time in seconds.")
    segments: list[Segment] = Field(description="The turns or, with a transcript, its cues.")
    turns: list[Segment] | None = Field(None, description="The turns, if there is a transcript.")
    warnings: list[str]


def describe_responses(
    schema: Any, *error_statuses: int, media_types: tuple[str, ...] = ()
) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI descriptions of a route's responses, by HTTP status.

    `schema` is the type of the JSON response, and `media_types` are its other formats.
    `error_statuses` are added to those that every route can return.
    """
    content = {media_type: {"schema": {"type": "string"}} for media_type in media_types}
    content.pop("application/json", None)
    responses: dict[int | str, dict[str, Any]] = {200: {"model": schema, "content": content}}
    for status in sorted({401, 403, 413, 500, 503, *error_statuses}):
        responses[status] = describe_error(status)
    return responses


def describe_error(status: int) -> dict[str, Any]:
    """Return the OpenAPI description of the error response with the HTTP status `status`."""
    if status == DEFAULT_ERROR_STATUS:
        description = "An option, a name or an uploaded file is invalid."
    else:
        codes = [
            code for code, code_status in STATUS_BY_ERROR_CODE.items() if code_status == status
        ]
        description = f"Error code {' or '.join(f'`{code}`' for code in codes)}."
    return {"model": Error, "description": description}


def describe_query(options_type: type[Options]) -> dict[str, Any]:
    """Return the OpenAPI description of `options_type` as query parameters."""
    parameters = [
        {"name": name, "in": "query", "description": schema.pop("description"), "schema": schema}
        for name, schema in get_option_schemas(options_type).items()
    ]
    return {"parameters": parameters}


def describe_upload(options_type: type[Options]) -> dict[str, Any]:
    """Return the OpenAPI description of the request that `read_upload` accepts."""
    binary_schema = {"type": "string", "format": "binary"}
    form_schema = {
        "type": "object",
        "properties": dict.fromkeys(options_type.file_fields, binary_schema),
        "required": [options_type.file_fields[0]],
    }
    content = {
        "application/octet-stream": {"schema": binary_schema},
        "multipart/form-data": {"schema": form_schema},
    }
    return describe_query(options_type) | {"requestBody": {"required": True, "content": content}}


def describe_json_body(options_type: type[Options]) -> dict[str, Any]:
    """Return the OpenAPI description of the request that `read_json_options` accepts."""
    content = {"application/json": {"schema": options_type.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}
