"""The HTTP routes. Each calls one library function and returns the command line's JSON."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Annotated, Any
from urllib.parse import unquote

from anyio import to_thread
from fastapi import APIRouter, Depends, Request
from fastapi.responses import Response

from speakerid.errors import SpeakerIdError
from speakerid.server import schemas
from speakerid.server.jobs import Job, cancel_on_disconnect
from speakerid.server.options import (
    AudioOptions,
    ConvertOptions,
    DiarizeOptions,
    EnrollOptions,
    IdentifyOptions,
    MergeOptions,
    RemoveRecordingOptions,
    RenameOptions,
    VerifyOptions,
    parse_options,
)
from speakerid.server.responses import JsonResponse
from speakerid.server.schemas import (
    MEDIA_TYPE_BY_FORMAT,
    describe_error,
    describe_json_body,
    describe_query,
    describe_responses,
    describe_upload,
)
from speakerid.server.uploads import Upload, read_json_options, read_upload
from speakerid.speakers import SpeakerDatabase
from speakerid.timelines.cues import Cue
from speakerid.timelines.playback import encode_mp3
from speakerid.timelines.reading import parse_timeline
from speakerid.timelines.timeline import Timeline, format_timelines
from speakerid.timelines.transcripts import parse_transcript

router = APIRouter()
_TIMELINE_MEDIA_TYPES = tuple(MEDIA_TYPE_BY_FORMAT.values())


async def _decode_name(name: str) -> str:
    """Decode the path parameter, which the guard leaves percent-encoded."""
    try:
        return unquote(name, errors="strict")
    except UnicodeDecodeError:
        cause = f"the name is {name!r:.60}; expected percent-encoded UTF-8, such as Jos%C3%A9"
        raise SpeakerIdError(cause, "bad-name") from None


Name = Annotated[str, Depends(_decode_name)]


@router.get(
    "/health",
    responses={200: {"model": schemas.Health}, 403: describe_error(403)},
    openapi_extra={"security": []},
)
async def check_health() -> Response:
    """Report that the server is running. No token is required."""
    return JsonResponse({"status": "ok"})


@router.get("/speakers", responses=describe_responses(list[schemas.Speaker]))
def list_speakers(request: Request) -> Response:
    """List the enrolled speakers."""
    return JsonResponse([asdict(speaker) for speaker in request.app.state.database.speakers()])


@router.get(
    "/speakers/{name}", responses=describe_responses(list[schemas.Recording], 404, 409, 422)
)
def list_recordings(request: Request, name: Name) -> Response:
    """List a speaker's recordings."""
    database = request.app.state.database
    sufficiency = database.assess_speaker(name)
    assessment = {"enough_speech": sufficiency.enough_speech, "advice": sufficiency.advice}
    recordings = database.recordings(name)
    return JsonResponse([recording.to_dict() | assessment for recording in recordings])


@router.patch(
    "/speakers/{name}",
    responses=describe_responses(schemas.Renamed, 404, 408, 409, 422),
    openapi_extra=describe_json_body(RenameOptions),
)
async def rename_speaker(request: Request, name: Name) -> Response:
    """Rename a speaker."""
    options = await read_json_options(request, RenameOptions)
    await to_thread.run_sync(request.app.state.database.rename, name, options.name)
    return JsonResponse({"renamed": name, "to": options.name})


@router.post(
    "/speakers/{name}/merge",
    responses=describe_responses(schemas.Merged, 404, 408, 409, 422),
    openapi_extra=describe_json_body(MergeOptions),
)
async def merge_speakers(request: Request, name: Name) -> Response:
    """Move all of a speaker's recordings to another speaker. This cannot be undone."""
    options = await read_json_options(request, MergeOptions)
    merge = request.app.state.database.merge
    await to_thread.run_sync(partial(merge, name, **options.to_keyword_arguments()))
    return JsonResponse({"merged": name, "into": options.into})


@router.delete(
    "/speakers/{name}", responses=describe_responses(schemas.RemovedSpeaker, 404, 409, 422)
)
def remove_speaker(request: Request, name: Name) -> Response:
    """Remove a speaker and erase their data."""
    request.app.state.database.remove(name)
    return JsonResponse({"removed": name})


@router.delete(
    "/speakers/{name}/recordings/{id}",
    responses=describe_responses(schemas.RemovedRecording, 404, 409, 422),
    openapi_extra=describe_query(RemoveRecordingOptions),
)
def remove_recording(request: Request, name: Name, id: str) -> Response:
    """Remove one recording. A speaker is removed with their last recording."""
    options = parse_options(RemoveRecordingOptions, request)
    request.app.state.database.remove_recording(name, unquote(id), **options.to_keyword_arguments())
    return JsonResponse({"removed": id, "from": name})


@router.post(
    "/speakers/{name}/recordings",
    responses=describe_responses(schemas.Enrollment, 408, 409, 422),
    openapi_extra=describe_upload(EnrollOptions),
)
async def enroll_recording(request: Request, name: Name) -> Response:
    """Enroll the upload, or segments of it, for a new or an enrolled speaker."""
    return await _respond_with_method(request, EnrollOptions, "enroll", name)


@router.post(
    "/speakers/{name}/verify",
    responses=describe_responses(schemas.Decision, 404, 408, 409, 422),
    openapi_extra=describe_upload(VerifyOptions),
)
async def verify_speaker(request: Request, name: Name) -> Response:
    """Verify that the speaker of the upload is the enrolled speaker `name`."""
    return await _respond_with_method(request, VerifyOptions, "verify", name)


@router.post(
    "/identify",
    responses=describe_responses(schemas.Identification, 404, 408, 409, 422),
    openapi_extra=describe_upload(IdentifyOptions),
)
async def identify_speaker(request: Request) -> Response:
    """Identify the speaker of the upload among the enrolled speakers."""
    return await _respond_with_method(request, IdentifyOptions, "identify")


@router.post(
    "/diarize",
    responses=describe_responses(schemas.Timeline, 408, 422, media_types=_TIMELINE_MEDIA_TYPES),
    openapi_extra=describe_upload(DiarizeOptions),
)
async def diarize_recording(request: Request) -> Response:
    """Diarize the upload, and assign speakers to the optional `transcript`."""
    upload = await read_upload(request, DiarizeOptions)
    text = await _run_job(request, upload, partial(_diarize_upload, upload))
    return _create_timeline_response(text, upload.options.format)


@router.post(
    "/timeline",
    responses=describe_responses(schemas.Timeline, 408, 422, media_types=_TIMELINE_MEDIA_TYPES),
    openapi_extra=describe_upload(ConvertOptions),
)
async def convert_timeline(request: Request) -> Response:
    """Convert a JSON `timeline`, with a `transcript` if given. HTML embeds the audio in `file`."""
    upload = await read_upload(request, ConvertOptions)
    job = partial(_convert_upload, upload)
    if "file" in upload.files:
        text = await _run_job(request, upload, job)
    else:
        text = await to_thread.run_sync(job, request.app.state.database)
    return _create_timeline_response(text, upload.options.format)


@router.post(
    "/playback",
    response_class=Response,
    responses=describe_responses(None, 408, 422, media_types=("audio/mpeg",)),
    openapi_extra=describe_upload(AudioOptions),
)
async def transcode_audio(request: Request) -> Response:
    """Transcode the upload to mono MP3, which every browser plays."""
    upload = await read_upload(request, AudioOptions)
    mp3_data = await _run_job(request, upload, partial(_transcode_upload, upload))
    return Response(mp3_data, media_type="audio/mpeg")


async def _respond_with_method(
    request: Request, options_type: type[AudioOptions], method_name: str, *arguments: str
) -> Response:
    """Respond with the result of ``database.method_name(*arguments, audio, **options)``."""
    upload = await read_upload(request, options_type)
    job = partial(_call_method, method_name, arguments, upload)
    return JsonResponse(await _run_job(request, upload, job))


async def _run_job[Result](request: Request, upload: Upload[Any], job: Job[Result]) -> Result:
    """Schedule `job` in the queue of the request's route, and cancel it on disconnection."""
    job_coroutine = request.app.state.scheduler.run(job, upload.audio, queue=type(upload.options))
    return await cancel_on_disconnect(request, job_coroutine)


def _create_timeline_response(text: str, timeline_format: str) -> Response:
    content = text.encode(errors="replace")
    return Response(content, media_type=MEDIA_TYPE_BY_FORMAT[timeline_format])


# The jobs are module-level functions, so that they can be pickled for a worker process.


def _call_method(
    method_name: str, arguments: tuple[str, ...], upload: Upload[Any], database: SpeakerDatabase
) -> dict[str, Any]:
    """Call the database method `method_name` on the upload, and return its result as JSON data."""
    method = getattr(database, method_name)
    return method(*arguments, upload.audio, **upload.options.to_keyword_arguments()).to_dict()


def _diarize_upload(upload: Upload[DiarizeOptions], database: SpeakerDatabase) -> str:
    """Diarize the uploaded audio, and return the timeline in the requested format."""
    cues = _parse_transcript_field(upload)  # Reject an invalid transcript before diarizing.
    timeline = database.diarize(upload.audio, **upload.options.to_keyword_arguments())
    return _format_timeline(timeline, cues, upload.options.format)


def _convert_upload(upload: Upload[ConvertOptions], _: SpeakerDatabase) -> str:
    """Parse the uploaded timeline, and return it in the requested format."""
    file = upload.files["timeline"]
    timeline = parse_timeline(file.data, file.name)
    if "file" in upload.files:
        timeline = replace(timeline, audio=upload.audio)
    return _format_timeline(timeline, _parse_transcript_field(upload), upload.options.format)


def _transcode_upload(upload: Upload[AudioOptions], _: SpeakerDatabase) -> bytes:
    """Return the uploaded audio as MP3. The `Job` signature's database is unused."""
    return encode_mp3(upload.audio)


def _parse_transcript_field(upload: Upload[Any]) -> Sequence[Cue] | None:
    """Return the cues of the form field `transcript`, or None if it is absent."""
    file = upload.files.get("transcript")
    return parse_transcript(file.data, file.name) if file else None


def _format_timeline(timeline: Timeline, cues: Sequence[Cue] | None, timeline_format: str) -> str:
    """Attach the transcript `cues`, if any, and serialize the timeline in `timeline_format`."""
    if cues is not None:
        timeline = timeline.with_transcript(cues)
    return format_timelines([timeline], f".{timeline_format}")
