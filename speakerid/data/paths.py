"""Encoding, decoding and resolving the audio paths in manifests and Kaldi lists."""

# ruff: noqa: PTH110, PTH112, PTH208 - Unlike Path, os.path accepts any name without raising.

import os
import posixpath
import re
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from speakerid.data.catalog import escape_file_name, normalize_unicode
from speakerid.errors import SpeakerIdError

_URI_SCHEME = "file:"
_WINDOWS_DRIVE = r"[A-Za-z]:[\\/]"
# Paths that a UTF-8 table cannot represent, or that `decode_path` would change.
_NEEDS_URI = re.compile(
    rf"\A(\s|{_URI_SCHEME}|{_WINDOWS_DRIVE})|\s\Z|[\\\x00-\x1f\ud800-\udfff]",
)


def encode_path(path: Path) -> str:
    """Return the table cell for `path`: the path itself, or a ``file:`` URI if it needs escapes."""
    text = path.as_posix()
    return _URI_SCHEME + quote(os.fsencode(text)) if _NEEDS_URI.search(text) else text


def decode_path(cell: str) -> str:
    """Return the path in a table cell, with forward slashes. This inverts `encode_path`.

    Raises
    ------
    SpeakerIdError
        If the path is empty, or has a drive letter on a system other than Windows.
    """
    if not cell:
        raise SpeakerIdError("the path is empty; expected the path of an audio file")
    if cell.startswith(_URI_SCHEME):
        path = os.fsdecode(unquote_to_bytes(cell.removeprefix(_URI_SCHEME)))
        return path.removeprefix("//") if path.startswith("///") else path
    if os.name != "nt" and re.match(_WINDOWS_DRIVE, cell):
        raise SpeakerIdError(f"{cell} is on a Windows drive; expected a path relative to this list")
    return cell.replace("\\", "/")


def normalize_path(path: str) -> str:
    """Return the value of `Recording.relative` for a path that `decode_path` returned."""
    return posixpath.normpath(escape_file_name(path))


class PathResolver:
    """Resolves listed paths, whose letter case or Unicode form may differ from that on disk."""

    def __init__(self, *directories: Path) -> None:
        self._directories = directories
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def resolve_path(self, path: str) -> Path:
        """Return `path` under the first of the directories in which it exists.

        A missing file is resolved against the first directory; reading it later raises the error.
        """
        for join_path in (Path.joinpath, self._join_case_insensitively):
            for directory in self._directories:
                if os.path.exists(candidate := join_path(directory, path)):
                    return candidate
        return self._directories[0] / path

    def _join_case_insensitively(self, directory: Path, path: str) -> Path:
        """Append `path` to `directory`, matching each component by its case-folded NFC form."""
        for part in Path(path).parts:
            normalized_part = normalize_unicode(part)
            names = self._list_directory(directory).get(normalized_part.casefold(), [])
            names = [name for name in names if normalize_unicode(name) == normalized_part] or names
            directory /= names[0] if len(names) == 1 else part
        return directory

    def _list_directory(self, directory: Path) -> dict[str, list[str]]:
        """Return the names in `directory`, by their case-folded NFC form."""
        if directory not in self._listings:
            listing = self._listings[directory] = {}
            for name in os.listdir(directory) if os.path.isdir(directory) else ():
                listing.setdefault(normalize_unicode(name).casefold(), []).append(name)
        return self._listings[directory]
