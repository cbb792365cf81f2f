"""The `Recording` record, default ids, and lookup of recordings by the names in a trial list."""

import math
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from speakerid.data.channels import parse_channel
from speakerid.errors import SpeakerIdError, format_truncated_list

MAX_TIME_SECONDS = 1e12  # At the highest sample rate, a sample index still fits in int64.
SEX_COLUMNS = "sex", "gender"
_SEX_ALIASES = {"female": "f", "woman": "f", "male": "m", "man": "m"}
_UNKNOWN_SEX_VALUES = {"", "-", "?", "u", "na", "n/a", "unknown"}
_CONTROL_OR_UNDECODABLE = re.compile(r"[\x00-\x1f\udc80-\udcff]")


@dataclass(frozen=True)
class Recording:
    """The location and metadata of an utterance. Creating one reads no samples.

    Raises
    ------
    SpeakerIdError
        If `start` or `end` is negative, not finite, or over `MAX_TIME_SECONDS`.
    """

    id: str
    path: Path
    speaker: str | None = None
    session: str | None = None
    model: str | None = None
    start: float | None = None
    """Seconds from the start of the file."""
    end: float | None = None
    """Seconds from the start of the file. None means the end of the file."""
    channel: int | None = None
    """The 1-based channel number."""
    command: str | None = None
    """A shell command that writes the audio to stdout; `path` is then its ``wav.scp``."""
    features: str | None = None
    """The features' location in the Kaldi archive `path`: ``offset[rows,columns]`` or an offset."""
    vad: tuple[Path, str] | None = None
    """The archive and offset of the per-frame VAD decisions for `features`."""
    offset: int | None = None
    """The byte offset of a WAV file in the Kaldi archive `path`."""
    strict: bool = field(default=False, compare=False)
    """Whether it is an error if the audio lacks `channel`, or ends over 0.5 s before `end`."""
    relative: str | None = field(default=None, compare=False)
    """The path relative to the directory or manifest that listed the recording."""
    columns: dict[str, str] = field(default_factory=dict, compare=False, repr=False)
    """All cells of the recording's manifest row, by column name."""

    def __post_init__(self) -> None:
        # Make `path` absolute, because a worker process may have a different working directory.
        if not (isinstance(self.path, Path) and self.path.is_absolute()):
            object.__setattr__(self, "path", Path(self.path).absolute())
        for name, seconds in ("start", self.start), ("end", self.end):
            if seconds is not None and not 0 <= seconds <= MAX_TIME_SECONDS:
                raise SpeakerIdError(
                    f"{name} is {seconds}; expected a time from 0 to {MAX_TIME_SECONDS:g} s"
                )

    @property
    def file(self) -> tuple[object, ...]:
        """A key that is equal for all segments and channels of a file, command or archive entry."""
        return self.path, self.command, self.features, self.offset

    @property
    def source(self) -> tuple[object, ...]:
        """A key that is equal for the same segment and channel of the same file."""
        return *self.file, self.channel, self.start or 0.0, self.end

    @property
    def sex(self) -> str | None:
        """The speaker's sex, from the column ``sex`` or ``gender``."""
        cells = (self.columns.get(column, "") for column in SEX_COLUMNS)
        return next(filter(None, map(parse_sex, cells)), None)


class CallSide(str):
    """The test name for one channel of a call in a NIST trial list.

    Its string value is ``x`` for side ``a`` of segment ``x``, and ``x-b`` for side ``b``, so it
    matches the names in score files that have no ``side`` column.
    """

    segment: str
    side: str

    def __new__(cls, segment: str, side: str) -> Self:
        name = super().__new__(cls, segment if side == "a" else f"{segment}-{side}")
        name.segment, name.side = segment, side
        return name

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return CallSide, (self.segment, self.side)


type _Matches = dict[str, list[Recording]]
"""The recordings that a name matches, by name type: model, speaker, recording or file."""


class Catalog:
    """An index of recordings by model, speaker, id and relative path."""

    def __init__(self, recordings: Iterable[Recording]) -> None:
        self.recordings = list(recordings)
        self._index: dict[str, _Matches] = defaultdict(dict)
        for recording in self.recordings:
            names = {
                "model": recording.model,
                "speaker": recording.speaker,
                "recording": recording.id,
                "file": recording.relative,
            }
            for name_type, name in names.items():
                if name:
                    self._index[_to_index_key(name)].setdefault(name_type, []).append(recording)

    def find(self, name: str) -> list[Recording]:
        """Return the recordings of the model, speaker, id or path `name`.

        Raises
        ------
        SpeakerIdError
            With code ``not-found``, or ``ambiguous`` if `name` matches different recordings.
        """
        if isinstance(name, CallSide):
            return self._find_call_side(name)
        return self._resolve_matches(name, self._get_matches(name))

    def models(self) -> dict[str, list[Recording]]:
        """Group the recordings by model name, which defaults to the speaker."""
        recordings_by_model = defaultdict(list)
        for recording in self.recordings:
            if name := recording.model or recording.speaker:
                recordings_by_model[name].append(recording)
        return dict(sorted(recordings_by_model.items()))

    @cached_property
    def _partial_path_index(self) -> dict[str, list[Recording]]:
        """A fallback index of the recordings by path, with directory and extension optional."""
        index = defaultdict(list)
        for recording in self.recordings:
            path = _to_index_key(recording.relative or recording.path.name)
            for name in {path, posixpath.basename(path)}:
                for key in {name, posixpath.splitext(name)[0]}:
                    index[key].append(recording)
        return index

    def _find_call_side(self, name: CallSide) -> list[Recording]:
        """Return the recordings named ``segment-side``, or else channel `side` of `segment`."""
        channel = parse_channel(name.side)
        side_name = f"{name.segment}-{name.side}"
        if any(self._get_matches(side_name).values()):
            return [
                replace(recording, channel=recording.channel or channel)
                for recording in self.find(side_name)
            ]
        matches = {}
        for name_type, recordings in self._get_matches(name.segment).items():
            same_channel = [recording for recording in recordings if recording.channel == channel]
            matches[name_type] = same_channel or recordings
        recordings = self._resolve_matches(name.segment, matches)
        if channel != 1 and any(recording.features for recording in recordings):
            raise SpeakerIdError(
                f"{name.segment}: features have no channels; expected features named {side_name}",
                "not-found",
            )
        # Without `strict`, a mono file would be scored as both channels of the call.
        strict = channel != 1
        return [
            replace(recording, id=str(name), channel=channel, strict=strict or recording.strict)
            for recording in recordings
        ]

    def _get_matches(self, name: str) -> _Matches:
        """Return the recordings that match `name` exactly, or else as a partial path."""
        key = _to_index_key(name)
        return self._index.get(key) or {"file": self._partial_path_index.get(key, [])}

    def _resolve_matches(self, name: str, matches: _Matches) -> list[Recording]:
        """Return the distinct recordings in `matches`; raise if `name` is unknown or ambiguous."""
        if not any(matches.values()):
            first_ids = [recording.id for recording in self.recordings[:3]]
            ids = format_truncated_list(first_ids, len(self.recordings))
            raise SpeakerIdError(
                f"{name}: no model, speaker, recording or file has this name (the ids are {ids})",
                "not-found",
            )
        file_matches = matches.get("file", [])
        if len({(recording.path, recording.channel) for recording in file_matches}) > 1:
            ids = format_truncated_list([recording.id for recording in file_matches])
            raise SpeakerIdError(
                f"{name}: matches {ids}; expected one recording, so use one of these ids",
                "ambiguous",
            )
        (name_type, recordings), *other_matches = matches.items()
        recordings_by_source = {recording.source: recording for recording in recordings}
        for other_type, other_recordings in other_matches:
            if {recording.source for recording in other_recordings} != recordings_by_source.keys():
                raise SpeakerIdError(
                    f"{name}: matches a {name_type} and a {other_type} with different audio; "
                    "rename one of them",
                    "ambiguous",
                )
        return list(recordings_by_source.values())


def normalize_unicode(name: str) -> str:
    """Return `name` in Unicode NFC. macOS stores file names in decomposed form."""
    return unicodedata.normalize("NFC", name)


def escape_file_name(name: str) -> str:
    """Return a file name in NFC, with ``%xx`` for control characters and invalid UTF-8 bytes."""
    if name.isascii() and name.isprintable():
        return name
    name = os.fsencode(name).decode(errors="surrogateescape")
    return normalize_unicode(_CONTROL_OR_UNDECODABLE.sub(_percent_encode, name))


def escape_outer_whitespace(name: str) -> str:
    """Percent-encode leading and trailing whitespace, which the table reader would strip."""
    return re.sub(r"\A\s+|\s+\Z", _percent_encode, name)


def parse_sex(cell: str) -> str | None:
    """Normalize ``F``, ``female`` and similar values to ``f`` or ``m``. None means unknown."""
    value = cell.lower()
    return None if value in _UNKNOWN_SEX_VALUES else _SEX_ALIASES.get(value, value)


def assign_default_ids(recordings: list[Recording]) -> list[Recording]:
    """Replace each empty id with the file's stem, or its relative path if the stem is not unique.

    If a file has several segments or channels, the channel and the time range are appended.
    """
    stems = [
        posixpath.splitext(posixpath.basename(str(recording.relative)))[0].strip()
        for recording in recordings
    ]
    paths_by_name, sources_by_path = defaultdict(set), defaultdict(set)
    for stem, recording in zip(stems, recordings, strict=True):
        paths_by_name[recording.id or stem].add(recording.path)
        sources_by_path[recording.path].add(recording.source)

    def get_default_id(stem: str, recording: Recording) -> str:
        """Return `stem` if unique, else the relative path, plus any channel and time suffix."""
        is_unique = stem and len(paths_by_name[stem]) == 1
        name = stem if is_unique else escape_outer_whitespace(str(recording.relative))
        if len(sources_by_path[recording.path]) > 1:
            if recording.channel:
                name += f"-{recording.channel}"
            if recording.start or recording.end:
                name += f"-{recording.start or 0:.10g}-{recording.end or math.inf:.10g}"
        return name

    return [
        recording if recording.id else replace(recording, id=get_default_id(stem, recording))
        for stem, recording in zip(stems, recordings, strict=True)
    ]


def _percent_encode(match: re.Match[str]) -> str:
    """Return the matched text as ``%xx`` escapes of its UTF-8 bytes."""
    return "".join(f"%{byte:02x}" for byte in match[0].encode(errors="surrogateescape"))


def _to_index_key(name: str) -> str:
    """Normalize `name` for lookup: NFC, forward slashes and no leading ``./``."""
    return normalize_unicode(name).replace("\\", "/").removeprefix("./")
