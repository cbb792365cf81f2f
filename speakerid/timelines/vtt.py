"""WebVTT captions, including the word times and rolling lines of YouTube's automatic captions."""

import html
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

lazy import webvtt

from speakerid.errors import SpeakerIdError, warn
from speakerid.timelines.cues import Cue
from speakerid.timelines.text import format_timestamp, sanitize_line, sanitize_text

_INLINE_TIMESTAMP = re.compile(r"<((?:\d{1,6}:)?[0-5]\d:[0-5]\d\.\d{3})>")
_SRT_TIMING = re.compile(r"^([\d:]+),(\d+\s*-->\s*[\d:]+),", re.MULTILINE)
_TIME_OR_ARROW = re.compile(r"\d:\d\d[.,:]\d|-->")
# In rolling captions, a cue of 10 ms repeats each finished line.
MAX_TRANSITION_MILLISECONDS = 50


def parse_vtt(text: str, name: str) -> list[Cue]:
    """Parse WebVTT, and remove its styling and voice spans.

    Raises `SpeakerIdError`, with `name` and the line number, for a malformed cue.
    """
    captions = _parse_captions(text, name)
    is_rolling = any(_INLINE_TIMESTAMP.search(caption.raw_text) for caption in captions)
    cues: list[Cue] = []
    for caption in captions:
        start, end = caption.start_in_milliseconds / 1000, caption.end_in_milliseconds / 1000
        if end < start:
            warn(
                f"{name}: end {end} s is before start {start} s; setting the cue's end to {start} s"
            )
            end = start
        markup = caption.raw_text
        if is_rolling and cues and _has_repeated_first_line(caption, cues[-1]):
            markup = markup.partition("\n")[2]
        cue = Cue(start, end, _remove_tags(markup))
        if cue.text or not is_rolling:
            cues.append(replace(cue, words=_parse_words(markup, cue)))
    return cues


def format_vtt(cues: Iterable[Cue]) -> str:
    """Format cues as WebVTT, with the speaker in a voice span."""
    blocks = ["WEBVTT\n"]
    for cue in cues:
        timing = f"{format_timestamp(cue.start)} --> {format_timestamp(cue.end)}"
        speaker = html.escape(sanitize_line(cue.speaker or ""), quote=False)
        voice_tag = f"<v {speaker}>" if speaker else ""
        blocks.append(f"{timing}\n{voice_tag}{html.escape(cue.text, quote=False)}\n")
    return "\n".join(blocks)


def _parse_captions(text: str, name: str) -> list[webvtt.Caption]:
    """Parse the captions. Raise for a malformed cue, and warn about text outside any cue."""
    try:
        # Files that were converted from SRT by adding the header keep their decimal commas.
        document = webvtt.from_string(_SRT_TIMING.sub(r"\1.\2.", text))
    except webvtt.WebVTTError as error:
        raise SpeakerIdError(f"{name}: is not valid WebVTT: {error}") from None
    for issue in document.parse_issues:
        block = "\n".join(issue.lines)
        location = f"{name}, line {issue.line}"
        if _TIME_OR_ARROW.search(block):
            raise SpeakerIdError(
                f"{location}: invalid cue {block[:80]!r}; expected a line such as "
                "00:01:02.500 --> 00:01:04.000, then text without blank lines or '-->'"
            )
        warn(f"{location}: skipped {block[:80]!r}, which is outside any cue")
    return list(document.captions)


def _has_repeated_first_line(caption: webvtt.Caption, previous_cue: Cue) -> bool:
    """Return whether the caption's first line repeats the last line of `previous_cue`.

    A single-line caption counts only if it lasts at most `MAX_TRANSITION_MILLISECONDS`.
    """
    first_line, _, other_lines = caption.raw_text.partition("\n")
    if _INLINE_TIMESTAMP.search(first_line):
        return False
    milliseconds = caption.end_in_milliseconds - caption.start_in_milliseconds
    is_scrolled = bool(other_lines) or milliseconds <= MAX_TRANSITION_MILLISECONDS
    previous_line = previous_cue.text.rpartition("\n")[2]
    return is_scrolled and _remove_tags(first_line).split() == previous_line.split()


def _parse_words(markup: str, cue: Cue) -> tuple[Cue, ...]:
    """Return a cue for each span of `markup` between inline timestamps, within `cue`'s times."""
    fields = _INLINE_TIMESTAMP.split(markup)
    if len(fields) == 1:
        return ()
    times = [cue.start]
    for timestamp in fields[1::2]:
        seconds = webvtt.Timestamp.from_string(timestamp).in_milliseconds() / 1000
        times.append(min(max(seconds, times[-1]), cue.end))
    spans = zip(pairwise([*times, cue.end]), map(_remove_tags, fields[::2]), strict=True)
    return tuple(Cue(start, end, text) for (start, end), text in spans if text)


def _remove_tags(markup: str) -> str:
    """Convert WebVTT cue text to plain text."""
    lines = [line for line in markup.split("\n") if line.strip()]
    return sanitize_text(webvtt.Caption(text=lines).text)
