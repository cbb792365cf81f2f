"""Listing the audio files of a directory tree: ``<speaker>/<session>/**/clip``, or flat."""

import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from speakerid.data.audio import describe
from speakerid.data.catalog import (
    Recording,
    assign_default_ids,
    escape_file_name,
    escape_outer_whitespace,
)
from speakerid.errors import AudioError, format_truncated_list, warn

# A file with one of these extensions is always listed, so a decoding failure is reported.
_AUDIO_EXTENSION = re.compile(
    r"\.(3g[ap2]|aac|ac3|aif[cf]?|amr|ape|asf|au|avi|awb|caf|dss|flac|flv|gsm|m4[abrv]|mk[av]|mov"
    r"|mp[234]|mpe?g|mts|og[agv]|opus|pcm|raw|rf64|shn|snd|sph|w64|wave?|web[am]|wm[av]|wv[12]?)",
    re.IGNORECASE,
)
_DOCUMENT_EXTENSION = re.compile(
    r"\.(7z|ark|bmp|bz2|csv|db|docx?|eaf|gif|gz|h5|heic|html?|ini|jpe?g|jsonl?|lab|lnk|log|md"
    r"|np[yz]|od[st]|pdf|pk[fl]?|png|pyc?|rtf|sid|srt|svg|tar|textgrid|tgz|tsv|txt|webp|xlsx?|xml"
    r"|zip)",
    re.IGNORECASE,
)
_SYSTEM_FILE_NAME = re.compile(
    r"\..*|__MACOSX|@eaDir|\$RECYCLE\.BIN|System Volume Information|lost\+found"
)
_BINARY_HEADER = re.compile(rb"^NIST_1A|[\x00-\x08\x0e-\x1a]")


def read_directory(root: Path) -> list[Recording]:
    """List the recordings under `root`. The first two directory levels are speaker and session.

    A binary file that is not audio, and a speaker directory with no audio, are skipped with a
    warning.
    """
    recordings, undecodable_paths = [], []
    for path, path_parts in _walk_files(root.absolute()):
        relative_path = "/".join(path_parts)
        if not _AUDIO_EXTENSION.fullmatch(path.suffix):
            if not is_audio_candidate(path):
                continue
            try:
                describe(path)
            except AudioError:
                undecodable_paths.append(relative_path)
                continue
        speaker = _convert_to_label(path_parts[0]) if len(path_parts) > 1 else None
        session = _convert_to_label(path_parts[1]) if len(path_parts) > 2 else None
        recordings.append(Recording("", path, speaker, session, relative=relative_path))
    if undecodable_paths:
        names = format_truncated_list(sorted(undecodable_paths))
        warn(f"{root}: skipped files that cannot be decoded as audio: {names}")
    if recordings:  # If `recordings` is empty, the caller raises an error instead.
        _warn_about_empty_directories(root, {recording.speaker for recording in recordings})
    return assign_default_ids(recordings)


def is_audio_candidate(path: Path) -> bool:
    """Return whether `path` has an audio extension, or is binary and not a known document type."""
    if _AUDIO_EXTENSION.fullmatch(path.suffix):
        return True
    if _DOCUMENT_EXTENSION.fullmatch(path.suffix) or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return bool(_BINARY_HEADER.search(file.read(512)))
    except OSError:
        return True  # The decoder reports the error when it opens the file.


def _convert_to_label(directory_name: str) -> str:
    """Convert a directory name to a speaker or session label that round-trips in a manifest."""
    return directory_name.strip() or escape_outer_whitespace(directory_name)


def _warn_about_empty_directories(root: Path, speakers: set[str | None]) -> None:
    """Warn about the subdirectories of `root` whose names are not in `speakers`."""
    with os.scandir(root) as entries:
        names = [
            _convert_to_label(escape_file_name(entry.name))
            for entry in entries
            if _is_directory(entry) and not _SYSTEM_FILE_NAME.fullmatch(entry.name)
        ]
    if empty_names := sorted(name for name in names if name not in speakers):
        warn(f"{root}: skipped directories with no audio: {format_truncated_list(empty_names)}")


def _is_directory(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a directory. Unlike `DirEntry.is_dir`, tolerate symlink loops."""
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()


def _walk_files(root: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yield each file with its escaped path components below `root`, following symlinks."""
    queue: deque[tuple[Path, tuple[str, ...]]] = deque([(root, ())])
    visited_directories: dict[Path, Path] = {}
    real_root = root.resolve()
    while queue:
        directory, parts = queue.popleft()
        real_path = directory.resolve()
        ancestors = (real_root, directory.parent.resolve()) if parts else ()
        if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):
            continue  # Skip a symlink to an ancestor directory, which would form a cycle.
        first_path = visited_directories.setdefault(real_path, directory)
        if first_path != directory:
            warn(f"{directory}: skipped, as it is the same directory as {first_path}")
            continue
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            warn(f"{directory}: skipped: {error.strerror}")
            continue
        for entry in entries:
            if _SYSTEM_FILE_NAME.fullmatch(entry.name):
                continue
            path = directory / entry.name
            entry_parts = (*parts, escape_file_name(entry.name))
            if _is_directory(entry):
                # Symlinks are visited last, so that a directory is listed under its real name.
                enqueue = queue.append if entry.is_symlink() else queue.appendleft
                enqueue((path, entry_parts))
            elif entry.is_symlink() and not (path.suffix or path.exists()):
                warn(f"{path}: skipped, as it is a broken symlink")
            else:
                yield path, entry_parts
