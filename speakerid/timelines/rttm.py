"""RTTM, NIST's format for speaker turns: space-separated fields with no quoting."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from speakerid.data.catalog import MAX_TIME_SECONDS
from speakerid.errors import SpeakerIdError
from speakerid.timelines.segment import Segment
from speakerid.timelines.text import sanitize_line

MISSING_VALUE = "<NA>"
_CONFIDENCE = re.compile(r"<na>|[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_CHANNEL = re.compile(r"\d{1,4}")
_CHANNEL_LETTERS = {"a": 1, "b": 2}
_EXPECTED_LINE = (
    "expected SPEAKER file channel onset duration <NA> <NA> name <NA> <NA>, "
    "with no space in the file and name fields"
)


def to_rttm_field(text: str) -> str:
    """Replace whitespace and control characters with underscores."""
    return re.sub(r"\s+", "_", sanitize_line(unicodedata.normalize("NFC", text))) or "_"


def format_rttm(file_id: str, segments: Sequence[Segment]) -> str:
    """Format one recording's segments as RTTM, with a distinct label for each speaker."""
    speakers = dict.fromkeys(segment.speaker for segment in segments if segment.speaker is not None)
    labels: dict[str | None, str] = {None: MISSING_VALUE}
    # Label the names that are already valid RTTM fields first, so that they stay unchanged.
    for speaker in sorted(speakers, key=lambda speaker: speaker != to_rttm_field(speaker)):
        label = to_rttm_field(speaker)
        while label in labels.values() or label.upper() == MISSING_VALUE:
            label += "_"
        labels[speaker] = label
    file_field = to_rttm_field(file_id)
    return "".join(
        f"SPEAKER {file_field} {segment.channel or 1} {segment.start:.3f} {segment.duration:.3f} "
        f"<NA> <NA> {labels[segment.speaker]} <NA> <NA>\n"
        for segment in segments
    )


def parse_rttm(text: str, name: str) -> dict[str, list[Segment]]:
    """Parse the SPEAKER records of an RTTM file into segments, keyed by file id.

    Raises `SpeakerIdError`, with `name` and the line number, for a malformed record.
    """
    segments_by_file: dict[str, list[Segment]] = defaultdict(list)
    integer_confidences: dict[tuple[str, str], str] = {}
    for line_number, line in enumerate(unicodedata.normalize("NFC", text).split("\n"), 1):
        fields = line.removeprefix("\ufeff").split()
        if not fields or fields[0].upper() != "SPEAKER":
            continue
        location = f"{name}, line {line_number}"
        confidence = fields[8] if len(fields) > 8 else MISSING_VALUE
        if not 8 <= len(fields) <= 10 or not _CONFIDENCE.fullmatch(confidence):
            raise SpeakerIdError(f"{location}: {_EXPECTED_LINE}")
        file_id, speaker = fields[1], fields[7]
        if confidence.isdecimal():
            # "Speaker 2" would otherwise be read as the name "Speaker" with confidence 2.
            first_confidence = integer_confidences.setdefault((file_id, speaker), confidence)
            if confidence != first_confidence or confidence not in ("0", "1"):
                raise SpeakerIdError(f"{location}: {_EXPECTED_LINE}")
        if segment := _parse_segment(fields, location):
            segments_by_file[file_id].append(segment)
    if not segments_by_file:
        raise SpeakerIdError(f"{name}: has no SPEAKER lines; expected an RTTM or JSON timeline")
    return {
        file_id: _normalize_channels(segments) for file_id, segments in segments_by_file.items()
    }


def _parse_segment(fields: list[str], location: str) -> Segment | None:
    """Convert a SPEAKER record to a segment, or to None if its duration is 0."""
    _, _, channel_field, onset_field, duration_field, _, _, label, *_ = fields
    speaker = None if label.upper() == MISSING_VALUE else sanitize_line(label)
    channel = _CHANNEL_LETTERS.get(channel_field.lower())
    if _CHANNEL.fullmatch(channel_field):
        channel = int(channel_field)
    try:
        start = float(onset_field.replace(",", "."))
        duration = float(duration_field.replace(",", "."))
        return Segment(start, round(start + duration, 6), speaker, channel) if duration else None
    except ValueError:
        raise SpeakerIdError(
            f"{location}: invalid onset {onset_field!r:.40} or duration {duration_field!r:.40}; "
            f"expected seconds from 0 to {MAX_TIME_SECONDS:g}"
        ) from None


def _normalize_channels(segments: list[Segment]) -> list[Segment]:
    """Return `segments` with 1-based channel numbers.

    Every channel becomes None if any is missing, or if all are the placeholder 0 or 1.
    """
    channels = {segment.channel for segment in segments}
    if channels in ({0}, {1}) or None in channels:
        return [replace(segment, channel=None) for segment in segments]
    if 0 in channels:
        return [replace(segment, channel=(segment.channel or 0) + 1) for segment in segments]
    return segments
