"""The options of each route, and their validation."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema
from pydantic_core import ErrorDetails, from_json
from starlette.requests import HTTPConnection

from speakerid.errors import SpeakerIdError
from speakerid.scoring.decisions import DEFAULT_FAR
from speakerid.timelines.timeline import Segment

# The bound on numeric options: above any practical value, but low enough to prevent overflow.
MAX_MAGNITUDE = 10_000_000
_TYPE_DESCRIPTIONS = {
    "boolean": "true or false",
    "integer": "an integer",
    "number": "a number",
    "string": "a string",
    "array": "a list of strings",
}

TimelineFormat = Literal["txt", "csv", "srt", "vtt", "rttm", "json", "html"]
TIMELINE_FORMATS = get_args(TimelineFormat)


def _parse_segments(text: object) -> object:
    """Parse `text` as a JSON list of timeline segment objects or of [start, end] pairs."""
    segments = from_json(text) if isinstance(text, str) else text
    if not isinstance(segments, list):
        return segments
    if all(isinstance(segment, list) and len(segment) == 2 for segment in segments):
        return [{"start": start, "end": end} for start, end in segments]
    return segments


PositiveInteger = Annotated[int, Field(ge=1, le=MAX_MAGNITUDE)]
Score = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
Segments = Annotated[
    list[Segment],
    Field(min_length=1),
    BeforeValidator(_parse_segments),
    WithJsonSchema({"type": "string", "examples": ['[{"start": 1.5, "end": 9}]']}),
]


class Options(BaseModel):
    """Base class of a route's options."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    file_fields: ClassVar[tuple[str, ...]] = ()
    """The multipart file fields. The first is required, and may be sent as the request body."""

    def to_keyword_arguments(self) -> dict[str, Any]:
        """Return the options that the client set, except those that the server itself handles."""
        names = self.model_fields_set - {"rate", "format", "progress"}
        return {name: getattr(self, name) for name in names}


class RenameOptions(Options):
    name: str = Field(description="The new name.")


class MergeOptions(Options):
    into: str = Field(description="The speaker who receives the recordings.")
    force: bool = Field(False, description="Merge even if the two speakers do not match.")


class RemoveRecordingOptions(Options):
    keep_speaker: bool = Field(False, description="Fail if it is the speaker's last recording.")


class DecisionOptions(Options):
    far: float = Field(DEFAULT_FAR, description="The target false-accept rate.")
    threshold: Score | None = Field(None, description="A score threshold to use instead of `far`.")


class CandidateOptions(DecisionOptions):
    among: list[str] | None = Field(None, description="A candidate speaker's name. Repeatable.")
    closed_set: bool = Field(False, description="Always accept the best-scoring speaker.")


class ListenOptions(CandidateOptions):
    rate: PositiveInteger = Field(description="The sample rate in Hz.")
    progress: bool = Field(False, description="Acknowledge each message with a progress event.")


class AudioOptions(Options):
    file_fields: ClassVar[tuple[str, ...]] = ("file",)
    rate: PositiveInteger | None = Field(None, description="The sample rate of raw 16-bit PCM.")


class ChannelOptions(AudioOptions):
    channel: str | None = Field(None, description="The channel: 1, 2, ..., A, B, left or right.")


class EnrollOptions(ChannelOptions):
    force: bool = Field(False, description="Enroll even if a speaker check fails.")
    segments: Segments | None = Field(None, description="The segments to enroll, as JSON.")


class VerifyOptions(ChannelOptions, DecisionOptions):
    pass


class IdentifyOptions(ChannelOptions, CandidateOptions):
    top: PositiveInteger = Field(3, description="The number of candidates to list.")


class DiarizeOptions(ChannelOptions, DecisionOptions):
    file_fields = ("file", "transcript")
    speakers: PositiveInteger | None = Field(None, description="The exact number of speakers.")
    min_speakers: PositiveInteger | None = Field(
        None, description="The minimum number of speakers."
    )
    max_speakers: PositiveInteger | None = Field(
        None, description="The maximum number of speakers."
    )
    format: TimelineFormat = Field("json", description="The format of the response.")


class ConvertOptions(AudioOptions):
    file_fields = ("timeline", "transcript", "file")
    format: TimelineFormat = Field("json", description="The format of the response.")


def parse_options[T: Options](
    options_type: type[T], connection: HTTPConnection, fields: Iterable[tuple[str, Any]] = ()
) -> T:
    """Validate a request's query parameters together with the `fields` of its body.

    Raises
    ------
    SpeakerIdError
        If an option is unknown, missing or invalid.
    """
    connection.state.parameter_names = options_type.model_fields.keys()  # For `serialize_error`.
    values: dict[str, Any] = {}
    for name, value in [*connection.query_params.multi_items(), *fields]:
        if name == "among":
            values.setdefault(name, []).append(value)
        elif name != "token":
            values[name] = value
    try:
        return options_type.model_validate(values)
    except ValidationError as error:
        raise SpeakerIdError(
            _format_validation_error(options_type, error.errors()[0], values)
        ) from None


def get_option_schemas(options_type: type[Options]) -> dict[str, dict[str, Any]]:
    """Return the JSON schema of each option by name, without the alternative `null`."""
    schemas = {}
    for name, schema in options_type.model_json_schema()["properties"].items():
        if "anyOf" in schema:
            schema = schema["anyOf"][0] | {"description": schema["description"]}
        schemas[name] = schema
    return schemas


def _format_validation_error(
    options_type: type[Options], details: ErrorDetails, values: dict[str, Any]
) -> str:
    """Format a Pydantic validation error with the option's name, value and expected type."""
    schemas = get_option_schemas(options_type)
    name = str(details["loc"][0]) if details["loc"] else ""
    if name not in schemas:
        return f"{name!r:.60} is not a parameter of this route; expected {', '.join(schemas)}"
    if isinstance(cause := details.get("ctx", {}).get("error"), SpeakerIdError):
        return f"{name}: {cause.cause}"
    received = f"{values[name]!r:.60}" if name in values else "missing"
    return f"{name} is {received}; expected {_format_allowed_values(schemas[name])}"


def _format_allowed_values(schema: dict[str, Any]) -> str:
    """Format the values that a JSON schema allows, such as ``an integer from 1 to 10``."""
    if "enum" in schema:
        return f"one of {', '.join(schema['enum'])}"
    if "examples" in schema:
        return f"a value such as {schema['examples'][0]}"
    description = _TYPE_DESCRIPTIONS[schema["type"]]
    if "maximum" in schema:
        return f"{description} from {schema['minimum']:,} to {schema['maximum']:,}"
    return description
