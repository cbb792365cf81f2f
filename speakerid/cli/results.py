"""Argument handling and result printing for the commands that take audio."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from speakerid.cli.messages import format_error, format_message
from speakerid.cli.options import read_data_argument
from speakerid.errors import AudioError, SpeakerIdError
lazy from speakerid.data.audio import Source, as_source

AudioPaths = Annotated[
    list[Path],
    Argument(metavar="AUDIO", help="Audio files, directories, or - for standard input."),
]
MANIFEST_SUFFIXES = (".csv", ".tsv", ".scp", ".ark")
MESSAGE_KEYS = ("warnings", "left_out")  # JSON keys whose values are lists of messages.

log = logging.getLogger(__name__)


def create_source(path: Path, rate: int | None) -> Source:
    """Wrap a file, or standard input for ``-``. `rate` is the sample rate of headerless PCM."""
    if str(path) == "-":
        return as_source(sys.stdin.buffer, "standard input", raw_rate=rate)
    return as_source(path, raw_rate=rate)


def print_results(
    process: Callable[[Source], Any],
    paths: list[Path],
    as_json: bool,
    rate: int | None = None,
    as_text: Callable[[Any], str] = str,
) -> Iterator[Any]:
    """Print and yield ``process(source)`` for each recording in `paths`.

    Each result is printed as the JSON of its `to_dict` method if `as_json` is true, otherwise as
    ``as_text(result)``. `rate` is the sample rate of headerless PCM. For an unusable recording,
    print its error and yield None.
    """
    for path in paths:
        try:
            sources = _list_sources(path, rate)
        except SpeakerIdError as error:
            print_error(str(path), error, as_json)
            yield None
            continue
        for source in sources:
            try:
                result = process(source)
            except AudioError as error:
                print_error(error.file or source.name, error, as_json)
                yield None
                continue
            if as_json:
                print_json(result.to_dict())
            else:
                print(as_text(result), flush=True)
            yield result


def print_json(fields: dict[str, Any]) -> None:
    """Print one JSON line, with the remedies in its messages written as options."""
    messages = {
        key: list(map(format_message, fields[key])) for key in MESSAGE_KEYS if key in fields
    }
    print(json.dumps(fields | messages), flush=True)


def print_error(file: str, error: SpeakerIdError, as_json: bool) -> None:
    """Log the error of one recording, and also print it as JSON if `as_json` is true."""
    message = format_error(error)
    log.error("error: %s", message)
    if as_json:
        print_json({"file": file, "error": message, "code": error.code})


def list_audio_paths(paths: list[Path]) -> list[Path]:
    """Expand the directories and manifests in `paths` to the files of their recordings."""
    audio_paths = []
    for path in paths:
        if _is_collection(path):
            audio_paths += [recording.path for recording in read_data_argument(path, None, False)]
        else:
            audio_paths.append(path)
    return audio_paths


def _is_collection(path: Path) -> bool:
    """Return whether `path` is a directory or a manifest instead of an audio file."""
    return path.is_dir() or path.suffix.lower() in MANIFEST_SUFFIXES


def _list_sources(path: Path, rate: int | None) -> list[Source]:
    """Return the audio sources of a file, directory or manifest, with headerless PCM at `rate`."""
    if not _is_collection(path):
        return [create_source(path, rate)]
    recordings = read_data_argument(path, None, False)
    return [as_source(recording, raw_rate=rate) for recording in recordings]
