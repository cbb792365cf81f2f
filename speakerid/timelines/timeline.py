"""The result of diarization: one recording's speaker turns, and its output formats."""

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any
lazy import json

from speakerid.data.source import Source
from speakerid.errors import SpeakerIdError, format_truncated_list, warn
from speakerid.files import PathLike, atomic_write
from speakerid.timelines.segment import (
    Segment,
    find_exclusive_intervals,
    get_speaker_channels,
    merge_overlapping_turns,
)
from speakerid.timelines.text import format_timestamp, sanitize_line
lazy from speakerid.data.tables import quote_cell
lazy from speakerid.timelines.cues import Cue
lazy from speakerid.timelines.html import render_html
lazy from speakerid.timelines.rttm import format_rttm, to_rttm_field
lazy from speakerid.timelines.srt import format_srt
lazy from speakerid.timelines.transcripts import read_transcript
lazy from speakerid.timelines.vtt import format_vtt

SUFFIXES = (".rttm", ".vtt", ".srt", ".json", ".html", ".txt", ".csv")
CAPTION_SUFFIXES = (".vtt", ".srt")
CSV_COLUMNS = ("file", "start", "end", "speaker", "channel", "text")
MAX_CUE_DISTANCE_SECONDS = 1.0  # A cue in a pause gets the speaker of a turn within this distance.
MAX_OPEN_CUE_SECONDS = 30.0  # Whisper's input window.
MISSING_SPEAKER = "?"


@dataclass(frozen=True)
class Timeline:
    """The speaker turns of one recording. A timeline with no turns is falsy.

    Attributes
    ----------
    file
        The name of the recording.
    segments
        The turns, sorted by start. They may overlap.
    duration
        The length of the recording in seconds, or 0 if it is unknown.
    warnings
        Problems that occurred while the audio was read.
    transcript
        The cues with their speakers, after `with_transcript`.
    audio
        The recording, which HTML output embeds.
    file_id
        The recording's id in RTTM. The default is the stem of `file`.
    """

    file: str
    segments: tuple[Segment, ...]
    duration: float = 0
    warnings: tuple[str, ...] = ()
    transcript: tuple[Cue, ...] | None = None
    audio: Source | None = field(default=None, repr=False, compare=False)
    file_id: str | None = field(default=None, repr=False, compare=False)

    def __bool__(self) -> bool:
        return bool(self.segments)

    @property
    def talk_time(self) -> dict[str, float]:
        """Each speaker's total seconds, in order of first turn."""
        seconds_by_speaker: dict[str, float] = defaultdict(float)
        for segment in self.segments:
            if segment.speaker is not None:
                seconds_by_speaker[segment.speaker] += segment.duration
        return {speaker: round(seconds, 3) for speaker, seconds in seconds_by_speaker.items()}

    @property
    def speakers(self) -> list[str]:
        """The speakers, in order of first turn."""
        return list(self.talk_time)

    @property
    def cues(self) -> Sequence[Cue]:
        """The transcript's cues or, if there is none, one cue per turn with the speaker's name."""
        if self.transcript is not None:
            return self.transcript
        return [
            Cue(turn.start, turn.end, sanitize_line(turn.speaker or MISSING_SPEAKER), turn.speaker)
            for turn in self.segments
        ]

    def split_cues(self) -> list[Cue]:
        """Return `cues`, each split where the speaker of its words changes."""
        return [part for cue in self.cues for part in cue.split_by_speaker()]

    def alone(self, speaker: str) -> list[Segment]:
        """Return the intervals in which `speaker` is the only speaker on their channel.

        Raises `SpeakerIdError` with the code ``not-found`` if the timeline has no such speaker.
        """
        label = self._resolve_speaker(speaker)
        channels = dict.fromkeys(turn.channel for turn in self.segments if turn.speaker == label)
        return [
            segment
            for channel in channels
            for segment in find_exclusive_intervals(self.segments, label, channel)
        ]

    def rename_speakers(self, new_names: Mapping[str, str]) -> Timeline:
        """Return a copy with speakers renamed, in the turns and in the transcript.

        Parameters
        ----------
        new_names
            The new name for each current name. Renaming is simultaneous, so names can be swapped.
            Speakers with the same resulting name are merged.

        Raises
        ------
        SpeakerIdError
            If a current name is not in the timeline, or a new name is not printable text.
        """
        new_name_by_speaker: dict[str | None, str] = {}
        for old_name, new_name in new_names.items():
            _validate_speaker_name(new_name)
            new_name_by_speaker[self._resolve_speaker(old_name)] = new_name

        def rename_cue(cue: Cue) -> Cue:
            speaker = new_name_by_speaker.get(cue.speaker, cue.speaker)
            return replace(cue, speaker=speaker, words=tuple(map(rename_cue, cue.words)))

        turns = [
            replace(turn, speaker=new_name_by_speaker.get(turn.speaker, turn.speaker))
            for turn in self.segments
        ]
        transcript = self.transcript and tuple(map(rename_cue, self.transcript))
        return replace(self, segments=merge_overlapping_turns(turns), transcript=transcript)

    def with_transcript(self, transcript: PathLike | Iterable[Cue]) -> Timeline:
        """Return a copy in which each cue and word has the speaker that overlaps it most.

        Parameters
        ----------
        transcript
            Cues, or a file: a speech recognizer's JSON, SRT or WebVTT.
        """
        if isinstance(transcript, str | os.PathLike):
            transcript = read_transcript(transcript)
        cues = tuple(map(self._assign_speakers, transcript))
        late_cue_count = sum(cue.start > self.duration for cue in cues)
        if not (self.duration and late_cue_count):
            return replace(self, transcript=cues)
        message = (
            f"{self.file}: {late_cue_count} of {len(cues)} cues start after the recording ends at "
            f"{self.duration} s; the transcript may belong to another recording"
        )
        warn(message)
        return replace(self, transcript=cues, warnings=(*self.warnings, message))

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data. With a transcript, `segments` has the cues and `turns` the turns."""
        turns = list(map(_serialize_turn, self.segments))
        document = {"file": self.file, "duration": self.duration, "speakers": self.talk_time}
        if self.transcript is None:
            document["segments"] = turns
        else:
            document["segments"] = list(map(_serialize_cue, self.transcript))
            document["turns"] = turns
        return document | {"warnings": list(self.warnings)}

    def write(self, path: PathLike) -> None:
        """Write a .rttm, .vtt, .srt, .json, .html, .txt or .csv file, by the suffix of `path`."""
        write_timelines(path, [self])

    def summary(self) -> str:
        """Return a table of the speakers and their talk time."""
        file_name, talk_time = sanitize_line(self.file), self.talk_time
        if not self.segments:
            return f"{file_name}: no speech"
        noun = "speaker" if len(talk_time) == 1 else "speakers"
        lines = [f"{file_name}: {len(talk_time)} {noun}"]
        total_seconds = sum(talk_time.values()) or 1
        for speaker, seconds in talk_time.items():
            timestamp = format_timestamp(seconds, decimals=1)
            lines.append(
                f"  {self._pad_name(speaker)}  {timestamp}  {seconds / total_seconds:4.0%}"
            )
        return "\n".join(lines)

    def __str__(self) -> str:
        lines = [self.summary(), ""]
        for cue in self.split_cues():
            start, end = format_timestamp(cue.start, 2), format_timestamp(cue.end, 2)
            text = "" if self.transcript is None else sanitize_line(cue.text)
            lines.append(f"{start}  {end}  {self._pad_name(cue.speaker)}  {text}".rstrip())
        return "\n".join(lines).rstrip()

    @cached_property
    def _name_width(self) -> int:
        """The length of the longest speaker name, which is the width of the name column."""
        return max(map(len, self.speakers), default=1)

    @cached_property
    def _cumulative_max_ends(self) -> list[float]:
        """The running maximum of the turns' end times, which is sorted for binary search."""
        return list(accumulate((segment.end for segment in self.segments), max))

    def _pad_name(self, speaker: str | None) -> str:
        return sanitize_line(speaker or MISSING_SPEAKER).ljust(self._name_width)

    def _resolve_speaker(self, name: str) -> str:
        """Return the speaker named `name`, treating whitespace and underscores as equal."""
        speakers = self.speakers
        if name in speakers:
            return name
        for speaker in speakers:
            if to_rttm_field(speaker) == to_rttm_field(name):
                return speaker
        known_names = format_truncated_list(speakers, max_count=10)
        contents = f"only {known_names}" if speakers else "no speakers"
        raise SpeakerIdError(
            f"{self.file}: has no speaker {name}; the timeline contains {contents}", "not-found"
        )

    def _assign_speakers(self, cue: Cue) -> Cue:
        """Return `cue` with a speaker for itself and for each word, and with an end time."""
        if cue.is_open_ended and self.segments:
            end = min(self._cumulative_max_ends[-1], cue.start + MAX_OPEN_CUE_SECONDS)
            cue = replace(cue, end=max(end, cue.end), is_open_ended=False)
        speaker = self._find_speaker(cue)
        words = [replace(word, speaker=self._find_speaker(word) or speaker) for word in cue.words]
        if len({word.speaker for word in words}) == 1:
            # Prefer the words' speaker, as the cue's interval often spans pauses and other turns.
            speaker = words[0].speaker
        return replace(cue, speaker=speaker, words=tuple(words))

    def _find_speaker(self, cue: Cue) -> str | None:
        """Return the speaker whose turns overlap `cue` most.

        Without overlap, return the nearest speaker within `MAX_CUE_DISTANCE_SECONDS`, or None.
        """
        first_index = bisect_left(self._cumulative_max_ends, cue.start - MAX_CUE_DISTANCE_SECONDS)
        stop_index = bisect_left(
            self.segments, cue.end + MAX_CUE_DISTANCE_SECONDS, key=lambda turn: turn.start
        )
        overlap_by_speaker: dict[str | None, float] = defaultdict(float)
        nearest_speaker, min_distance = None, MAX_CUE_DISTANCE_SECONDS
        for turn in self.segments[first_index:stop_index]:
            overlap = min(turn.end, cue.end) - max(turn.start, cue.start)
            if overlap > 0:
                overlap_by_speaker[turn.speaker] += overlap
            elif -overlap < min_distance:
                nearest_speaker, min_distance = turn.speaker, -overlap
        return max(overlap_by_speaker, key=overlap_by_speaker.__getitem__, default=nearest_speaker)


def get_timeline_format(path: PathLike, recording_count: int = 1) -> str:
    """Return the lower-case suffix of `path`, which may be a bare suffix such as ``.vtt``.

    Raises `SpeakerIdError` if it is not in `SUFFIXES`, or cannot hold `recording_count` timelines.
    """
    suffix = "." + Path(path).name.rpartition(".")[2].lower()
    if suffix not in SUFFIXES:
        raise SpeakerIdError(f"{path}: unknown timeline format; expected {', '.join(SUFFIXES)}")
    if recording_count != 1 and suffix in CAPTION_SUFFIXES:
        raise SpeakerIdError(
            f"{path}: a caption file holds exactly one recording, got {recording_count}; "
            "use .rttm, .json, .html, .txt or .csv"
        )
    return suffix


def format_timelines(timelines: Sequence[Timeline], suffix: str) -> str:
    """Return the content of a file that holds `timelines`, in the format of one of `SUFFIXES`."""
    match get_timeline_format(suffix, len(timelines)):
        case ".rttm":
            pairs = zip(_choose_file_ids(timelines), timelines, strict=True)
            return "".join(format_rttm(file_id, timeline.segments) for file_id, timeline in pairs)
        case ".json":
            return "".join(json.dumps(timeline.to_dict()) + "\n" for timeline in timelines)
        case ".html":
            return render_html(timelines)
        case ".vtt":
            return format_vtt(timelines[0].split_cues())
        case ".srt":
            return format_srt(timelines[0].split_cues())
        case ".txt":
            return _format_plain_text(timelines)
        case _:
            return _format_csv(timelines)


def write_timelines(path: PathLike, timelines: Sequence[Timeline]) -> None:
    """Write `timelines` atomically, in the format that the suffix of `path` selects."""
    text = format_timelines(timelines, get_timeline_format(path, len(timelines)))
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def _validate_speaker_name(name: str) -> None:
    """Raise `SpeakerIdError` (``bad-name``) if `name` is empty, unprintable or reserved."""
    if not name or name != sanitize_line(name):
        raise SpeakerIdError(
            f"invalid speaker name {name!r:.60}; expected printable text with no surrounding space",
            "bad-name",
        )
    if name.casefold() in ("unknown", "<na>", MISSING_SPEAKER):
        raise SpeakerIdError(f"the name {name!r} is reserved for a missing speaker", "bad-name")


def _choose_file_ids(timelines: Sequence[Timeline]) -> list[str]:
    """Return a distinct RTTM file id for each timeline.

    The ids are the file stems or, if two stems are equal, the paths relative to the common parent.
    """
    file_ids = [timeline.file_id or Path(timeline.file).stem for timeline in timelines]
    if len(set(map(to_rttm_field, file_ids))) == len(file_ids):
        return file_ids
    paths = [Path(timeline.file).absolute() for timeline in timelines]
    common_directory = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common_directory).as_posix() for path in paths]


def _serialize_turn(turn: Segment) -> dict[str, Any]:
    fields = {"start": turn.start, "end": turn.end, "speaker": turn.speaker}
    return (fields | {"channel": turn.channel}) if turn.channel else fields


def _serialize_cue(cue: Cue) -> dict[str, Any]:
    """Return the JSON object of `cue`, with its words and its single-speaker parts."""

    def get_fields(cue: Cue, text_key: str) -> dict[str, Any]:
        return {"start": cue.start, "end": cue.end, "speaker": cue.speaker, text_key: cue.text}

    fields = get_fields(cue, "text")
    if cue.words:
        fields["words"] = [get_fields(word, "word") for word in cue.words]
    if len(parts := cue.split_by_speaker()) > 1:
        fields["parts"] = [get_fields(part, "text") for part in parts]
    return fields


def _format_plain_text(timelines: Sequence[Timeline]) -> str:
    """Format one paragraph per speaker turn. With several timelines, each has a file heading."""
    paragraphs = []
    for timeline in timelines:
        if len(timelines) > 1:
            paragraphs.append(sanitize_line(timeline.file))
        for speaker, speaker_cues in groupby(timeline.split_cues(), key=lambda cue: cue.speaker):
            cues = list(speaker_cues)
            start = format_timestamp(cues[0].start, decimals=0)
            end = format_timestamp(max(cue.end for cue in cues), decimals=0)
            paragraph = f"[{start} - {end}] {speaker or MISSING_SPEAKER}"
            if timeline.transcript is not None:
                paragraph += ": " + " ".join(cue.text for cue in cues if cue.text)
            paragraphs.append(sanitize_line(paragraph))
    return "\n".join(f"{paragraph}\n" for paragraph in paragraphs)


def _format_csv(timelines: Sequence[Timeline]) -> str:
    """Format a row for each turn or, with a transcript, for each single-speaker cue."""
    rows: list[Sequence[str]] = [CSV_COLUMNS]
    for timeline in timelines:
        if timeline.transcript is None:
            for turn in timeline.segments:
                rows.append(_make_csv_row(timeline.file, turn, turn.channel, ""))
        else:
            channels = get_speaker_channels(timeline.segments)
            for cue in timeline.split_cues():
                rows.append(_make_csv_row(timeline.file, cue, channels.get(cue.speaker), cue.text))
    return "".join(",".join(quote_cell(cell, ",") for cell in row) + "\n" for row in rows)


def _make_csv_row(file: str, interval: Segment | Cue, channel: int | None, text: str) -> list[str]:
    """Return the sanitized cells of one turn or cue, in the order of `CSV_COLUMNS`."""
    start, end = f"{interval.start:.3f}", f"{interval.end:.3f}"
    cells = file, start, end, interval.speaker or "", str(channel or ""), text
    return list(map(sanitize_line, cells))
