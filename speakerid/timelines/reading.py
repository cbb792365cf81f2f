"""Reading timelines that were saved as JSON or RTTM."""

import filecmp
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from speakerid.data.catalog import MAX_TIME_SECONDS
from speakerid.errors import SpeakerIdError, format_truncated_list
from speakerid.files import PathLike
from speakerid.timelines.cues import Cue
from speakerid.timelines.rttm import parse_rttm, to_rttm_field
from speakerid.timelines.segment import Segment
from speakerid.timelines.text import decode_text, read_file, sanitize_line
from speakerid.timelines.timeline import Timeline

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_TIME_SECONDS)]
_NON_WHITESPACE = re.compile(r"\S")


class _IntervalRecord(msgspec.Struct):
    """A turn, a cue or a word in a JSON timeline."""

    start: _Seconds
    end: _Seconds
    speaker: str | None = None
    channel: Annotated[int, msgspec.Meta(ge=1)] | None = None
    text: str = ""
    word: str = ""
    words: list[_IntervalRecord] = []

    def to_segment(self) -> Segment:
        return Segment(self.start, self.end, self._get_speaker(), self.channel)

    def to_cue(self) -> Cue:
        words = tuple(word.to_cue() for word in self.words)
        return Cue(self.start, self.end, self.text or self.word, self._get_speaker(), words)

    def _get_speaker(self) -> str | None:
        return sanitize_line(self.speaker or "") or None


class _TimelineRecord(msgspec.Struct):
    """The object that `Timeline.to_dict` returns."""

    file: str
    segments: list[_IntervalRecord]
    turns: list[_IntervalRecord] | None = None
    duration: _Seconds = 0
    warnings: list[str] = []

    def to_timeline(self) -> Timeline:
        """Convert to a `Timeline`. If `turns` is present, `segments` holds the transcript."""
        turn_records, transcript = self.segments, None
        if self.turns is not None:
            turn_records = self.turns
            transcript = tuple(record.to_cue() for record in self.segments)
        turns = _sort_turns([record.to_segment() for record in turn_records])
        return Timeline(self.file, turns, self.duration, tuple(self.warnings), transcript)


def read_timeline(path: PathLike, recording: PathLike | None = None) -> Timeline:
    """Read one recording's timeline from a JSON or RTTM file.

    Parameters
    ----------
    path
        A JSON file as `Timeline.write` writes it, or an RTTM file from any tool.
    recording
        The audio file whose timeline to return. Optional if `path` contains only one timeline.

    Raises
    ------
    SpeakerIdError
        If the file is malformed, or does not name `recording`.
    """
    return select_timeline(read_timelines(path), recording, os.fspath(path))


def read_timelines(path: PathLike) -> list[Timeline]:
    """Read the timelines of all recordings in a JSON or RTTM file."""
    return parse_timelines(read_file(path), os.fspath(path))


def parse_timeline(content: bytes | str, name: str = "the timeline") -> Timeline:
    """Parse JSON or RTTM that covers one recording. See `parse_timelines`."""
    return select_timeline(parse_timelines(content, name), None, name)


def parse_timelines(content: bytes | str, name: str = "the timeline") -> list[Timeline]:
    """Parse JSON or RTTM, as text or UTF-8 bytes, into at least one timeline.

    Raises `SpeakerIdError`, with `name`, if the content is malformed.
    """
    text = decode_text(content, name) if isinstance(content, bytes) else content
    if text.lstrip().startswith(("{", "[")):
        return _parse_json_timelines(text, name)
    return [
        Timeline(file_id, _sort_turns(segments), file_id=file_id)
        for file_id, segments in parse_rttm(text, name).items()
    ]


def select_timeline(
    timelines: Sequence[Timeline], recording: PathLike | None, name: str
) -> Timeline:
    """Return the timeline of `recording`, or the only timeline if `recording` is None.

    Raises `SpeakerIdError`, with the timeline file's `name`, unless exactly one matches.
    """
    file_names = format_truncated_list([sanitize_line(timeline.file) for timeline in timelines])
    matches = list(timelines)
    if recording is not None:
        scores = [_score_name_match(timeline, Path(recording)) for timeline in timelines]
        best_score = max(scores)
        if best_score == 0:
            raise SpeakerIdError(
                f"{name}: is the timeline of {file_names}, not of {recording}; use that recording, "
                "or correct the file name in the timeline"
            )
        matches = [
            timeline
            for timeline, score in zip(timelines, scores, strict=True)
            if score == best_score
        ]
    if len(matches) > 1:
        raise SpeakerIdError(f"{name}: covers the recordings {file_names}; expected exactly one")
    return matches[0]


def _score_name_match(timeline: Timeline, recording: Path) -> int:
    """Return how specifically `timeline.file` names `recording`: 0 for no match.

    A match of a longer path suffix scores higher, and a match of only the stem scores 1.
    """
    absolute_path = Path(os.path.normpath(recording.absolute()))
    stated_name = to_rttm_field(Path(timeline.file).as_posix())
    for path in absolute_path, absolute_path.parent / absolute_path.stem:
        if f"/{to_rttm_field(path.as_posix())}".endswith(f"/{stated_name}"):
            return 1 + len(stated_name)
    # Fall back to comparing stems: the file in a JSON timeline may have been moved or transcoded.
    stated_path = Path(timeline.file)
    if timeline.file_id or to_rttm_field(stated_path.stem) != to_rttm_field(recording.stem):
        return 0
    both_exist = stated_path.is_file() and recording.is_file()
    if both_exist and stated_path.suffix == recording.suffix:
        return int(filecmp.cmp(stated_path, recording, shallow=False))
    return 1


def _parse_json_timelines(text: str, name: str) -> list[Timeline]:
    """Parse concatenated JSON objects or arrays, with any whitespace, into timelines."""
    decoder = json.JSONDecoder()
    documents, offset = [], 0
    try:
        while match := _NON_WHITESPACE.search(text, offset):
            value, offset = decoder.raw_decode(text, match.start())
            documents += value if isinstance(value, list) else [value]
        # Skip the error objects that `diarize --json` prints for unusable recordings.
        timelines = [
            msgspec.convert(document, _TimelineRecord).to_timeline()
            for document in documents
            if not (isinstance(document, dict) and "error" in document)
        ]
    except (ValueError, RecursionError) as error:
        raise SpeakerIdError(f"{name}: is not a valid JSON timeline: {error}") from None
    if not timelines:
        raise SpeakerIdError(f"{name}: contains no timeline")
    return timelines


def _sort_turns(turns: list[Segment]) -> tuple[Segment, ...]:
    return tuple(sorted(turns, key=lambda turn: (turn.start, turn.end)))
