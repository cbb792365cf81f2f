"""Reading a transcript in any supported format."""

import os

from speakerid.errors import SpeakerIdError
from speakerid.files import PathLike
from speakerid.timelines.cues import Cue
from speakerid.timelines.text import decode_text, read_file
lazy from speakerid.timelines.asr_json import parse_asr_json
lazy from speakerid.timelines.srt import parse_srt
lazy from speakerid.timelines.vtt import parse_vtt


def read_transcript(path: PathLike) -> tuple[Cue, ...]:
    """Read a transcript file. See `parse_transcript`."""
    return parse_transcript(read_file(path), os.fspath(path))


def parse_transcript(content: bytes | str, name: str = "the transcript") -> tuple[Cue, ...]:
    """Parse a speech recognizer's JSON, SRT or WebVTT. The content determines the format.

    Parameters
    ----------
    content
        The text of the file, or its UTF-8 bytes.
    name
        The name of the file in messages.

    Returns
    -------
    tuple of Cue
        The cues in file order, without styling or speakers.

    Raises
    ------
    SpeakerIdError
        If the content is malformed or has no timestamps.
    """
    text = decode_text(content, name) if isinstance(content, bytes) else content
    stripped_text = text.lstrip()
    if stripped_text.startswith(("{", "[")):
        return tuple(parse_asr_json(text, name))
    if stripped_text.startswith("WEBVTT"):
        return tuple(parse_vtt(stripped_text, name))
    cues = parse_srt(text, name)
    if not cues:
        raise SpeakerIdError(f"{name}: has no timed text; expected JSON, SRT or WebVTT")
    return tuple(cues)
