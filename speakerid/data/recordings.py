"""`read_recordings`: directories, manifests, Kaldi data directories and files as recordings."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from speakerid.data.catalog import (
    Catalog,
    Recording,
    assign_default_ids,
    escape_file_name,
    escape_outer_whitespace,
)
from speakerid.data.channels import parse_channel
from speakerid.data.directories import is_audio_candidate, read_directory
from speakerid.errors import SpeakerIdError, format_truncated_list
from speakerid.files import PathLike
lazy from speakerid.data.kaldi_lists import read_kaldi_list
lazy from speakerid.data.manifests import read_manifest

__all__ = ["Catalog", "Data", "Recording", "read_recordings"]

Data = PathLike | Recording | Iterable[PathLike | Recording]


def read_recordings(
    data: Data, *, channel: int | str | None = None, allow_commands: bool = False
) -> list[Recording]:
    """List recordings without reading their samples.

    Parameters
    ----------
    data
        A directory, a manifest, a Kaldi data directory, an audio file, a `Recording`, or an
        iterable of these.
    channel
        The channel of the recordings that do not specify one.
    allow_commands
        Accept shell commands in a ``wav.scp``. They run when the audio is read.

    Returns
    -------
    list of Recording
        Sorted by id, so the order depends on neither the files' location nor the input order.

    Raises
    ------
    SpeakerIdError
        If an input is missing, malformed, or contains no recordings.
    """
    default_channel = parse_channel(channel)
    inputs = [data] if isinstance(data, str | os.PathLike | Recording) else data
    recordings = [
        recording for data_input in inputs for recording in _read_input(data_input, allow_commands)
    ]
    if not recordings:
        raise SpeakerIdError("data contains no recordings; expected at least one", "no-recordings")
    if default_channel:
        recordings = [
            recording if recording.channel else replace(recording, channel=default_channel)
            for recording in recordings
        ]
    recordings_by_key = {
        (recording.id, recording.speaker or "", recording.model or ""): recording
        for recording in _disambiguate_ids(recordings)
    }
    return [recordings_by_key[key] for key in sorted(recordings_by_key)]


def _read_input(data_input: PathLike | Recording, allow_commands: bool) -> list[Recording]:
    """Return the recordings of one directory, Kaldi list, manifest, audio file or `Recording`."""
    if isinstance(data_input, Recording):
        return [data_input]
    if not isinstance(data_input, str | os.PathLike):
        raise SpeakerIdError(
            f"data has type {type(data_input).__name__}; expected a path or a Recording"
        )
    if not os.path.exists(data_input):  # noqa: PTH110 - Path("") is the current directory.
        raise SpeakerIdError(f"{data_input}: no such file or directory", "not-found")
    path = Path(data_input)
    if path.is_dir():
        path = next(filter(Path.exists, [path / "wav.scp", path / "feats.scp"]), path)
    if path.is_dir():
        recordings = read_directory(path)
    elif path.suffix.lower() in (".scp", ".ark"):
        recordings = read_kaldi_list(path, allow_commands)
    elif is_audio_candidate(path):
        recordings = assign_default_ids([Recording("", path, relative=escape_file_name(path.name))])
    else:
        recordings = read_manifest(path)
    if not recordings:
        raise SpeakerIdError(f"{path}: contains no recordings", "no-recordings")
    return recordings


def _disambiguate_ids(recordings: list[Recording]) -> list[Recording]:
    """Add a path prefix to each id that is shared by recordings of different audio."""
    recordings_by_id = defaultdict(list)
    for recording in recordings:
        recordings_by_id[recording.id].append(recording)
    duplicate_ids = [
        recording_id
        for recording_id, group in recordings_by_id.items()
        if len(group) > 1 and len({recording.source for recording in group}) > 1
    ]
    for recording_id in duplicate_ids:
        recordings_by_id[recording_id] = _prefix_ids(recordings_by_id[recording_id])
    renamed_recordings = [recording for group in recordings_by_id.values() for recording in group]
    return (
        _disambiguate_ids(renamed_recordings) if duplicate_ids else renamed_recordings
    )  # New ids may also collide.


def _prefix_ids(recordings: list[Recording]) -> list[Recording]:
    """Rename recordings that share an id by their paths below their common directory."""
    shared_id = recordings[0].id
    path_count = len({escape_file_name(str(recording.path)) for recording in recordings})
    if path_count < len({recording.source for recording in recordings}):
        paths = format_truncated_list([recording.path for recording in recordings])
        raise SpeakerIdError(
            f"{shared_id}: is the id of different audio in {paths}; rename one recording"
        )
    common_directory = os.path.commonpath([recording.path.parent for recording in recordings])
    renamed_recordings = []
    for recording in recordings:
        path = escape_file_name(recording.path.relative_to(common_directory).as_posix())
        stem = escape_file_name(recording.path.stem).strip()
        is_default_id = shared_id == stem or f"/{path}".endswith(f"/{shared_id}")
        new_id = path if is_default_id else f"{path}/{shared_id}"
        renamed_recordings.append(replace(recording, id=escape_outer_whitespace(new_id)))
    return renamed_recordings
