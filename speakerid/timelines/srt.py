"""SubRip (SRT) captions.

SRT has no specification and no escapes. The caption libraries on PyPI drop text that resembles a
tag or a cue number, or reject files without cue numbers, so the format is parsed here.
"""

import re
from collections.abc import Iterable
from itertools import pairwise

from speakerid.errors import SpeakerIdError, warn
from speakerid.timelines.cues import Cue
from speakerid.timelines.text import format_timestamp, sanitize_line

_TIMESTAMP = r"(?:(\d{1,6}):)?(\d{1,2}):(\d{1,2})(?:[.,](\d{1,3}))?"
_TIMING = re.compile(rf"{_TIMESTAMP}\s*-->\s*{_TIMESTAMP}(?:\s.*)?")
_ARROW = r"\s*(?:-+ ?>|[\u2013\u2014\u2192])"
_APPROXIMATE_TIMING = re.compile(rf"-?\d+:\d[\d:.,]*{_ARROW}|\S*\d:\S*\s*-->")
_FULL_TIMING_PREFIX = re.compile(r"\d+:\d+:\d+(?:[.,]\d+)?\s*-+>")
_TAG = re.compile(r"</?(?:[ibu]|font)>|<font\s+\w+\s*=[^<>]*>|\{\\[^{}]*\}", re.IGNORECASE)
_MARKUP_PREFIX = re.compile(r"<(?=[/\w])|\{(?=\\)|--(?=>)")
_WORD_JOINER = "\u2060"  # Invisible, so it breaks up markup without changing the displayed text.


def parse_srt(text: str, name: str) -> list[Cue]:
    """Parse SRT, with or without cue numbers, and remove its styling.

    Raises `SpeakerIdError`, with `name` and the line number, for a malformed timing line.
    """
    # Concatenated files have a byte order mark at the start of each part.
    lines = [line.removeprefix("\ufeff").strip() for line in text.split("\n")]
    timing_indices = [index for index in range(len(lines)) if _is_timing_line(lines, index)]
    if not timing_indices:
        return []
    is_numbered = any(line.isdecimal() for line in lines[: timing_indices[0]])

    cues = []
    for index, next_index in pairwise([*timing_indices, len(lines)]):
        start, end = _parse_timing(lines[index], f"{name}, line {index + 1}")
        text_lines = lines[index + 1 : next_index]
        if next_index < len(lines):
            text_lines = _remove_next_cue_number(text_lines, is_numbered)
        cues.append(Cue(start, end, _TAG.sub("", "\n".join(text_lines))))
    return cues


def format_srt(cues: Iterable[Cue]) -> str:
    """Format cues as SRT, with ``speaker: `` before the text."""
    blocks = []
    for number, cue in enumerate(cues, 1):
        timing = f"{format_timestamp(cue.start)} --> {format_timestamp(cue.end)}".replace(".", ",")
        speaker = sanitize_line(cue.speaker or "")
        text = cue.text
        if speaker and speaker != text:
            text = f"{speaker}: {text}"
        text = _MARKUP_PREFIX.sub(rf"\g<0>{_WORD_JOINER}", text)
        blocks.append(f"{number}\n{timing}\n{text}\n\n")
    return "".join(blocks)


def _is_timing_line(lines: list[str], index: int) -> bool:
    """Return whether a line is intended as a timing line, even if it is malformed."""
    if _FULL_TIMING_PREFIX.match(lines[index]):
        return True
    if not _APPROXIMATE_TIMING.match(lines[index]):
        return False
    # An abbreviated time range is caption text unless it starts a block.
    block_start = index - 1 if index > 0 and lines[index - 1].isdecimal() else index
    return block_start == 0 or not lines[block_start - 1]


def _parse_timing(line: str, location: str) -> tuple[float, float]:
    """Return the start and end in seconds. If end < start, warn and set the end to the start."""
    match = _TIMING.fullmatch(line)
    if not match:
        raise SpeakerIdError(
            f"{location}: invalid timing {line[:80]!r}; expected 00:01:02,500 --> 00:01:04,000"
        )
    fields = match.groups("0")
    start, end = _convert_to_seconds(*fields[:4]), _convert_to_seconds(*fields[4:])
    if end < start:
        warn(
            f"{location}: end {end} s is before start {start} s; setting the cue's end to {start} s"
        )
    return start, max(start, end)


def _convert_to_seconds(hours: str, minutes: str, seconds: str, fraction: str) -> float:
    return round(3600 * int(hours) + 60 * int(minutes) + float(f"{seconds}.{fraction}"), 3)


def _remove_next_cue_number(lines: list[str], is_numbered: bool) -> list[str]:
    """Remove the next cue's number from `lines`, which lie between two timing lines.

    `is_numbered` tells whether the file's first cue has a number. If not, a number counts as a cue
    number only if it both starts a block and directly precedes the timing line.
    """
    last_index = max((index for index, line in enumerate(lines) if line), default=None)
    if last_index is None or not lines[last_index].isdecimal():
        return lines
    precedes_timing = last_index == len(lines) - 1
    starts_block = last_index > 0 and not lines[last_index - 1]
    if is_numbered:
        is_cue_number = precedes_timing or starts_block
    else:
        is_cue_number = precedes_timing and starts_block
    return lines[:last_index] if is_cue_number else lines
