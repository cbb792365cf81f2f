"""JSON from speech recognizers: Whisper, WhisperX, OpenAI's API, whisper.cpp and transformers."""

import re
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate
from typing import Any
lazy import json

from speakerid.data.catalog import MAX_TIME_SECONDS
from speakerid.errors import SpeakerIdError, format_truncated_list, warn
from speakerid.timelines.cues import UNSPACED_SCRIPTS, Cue, merge_words, partition_text

SEGMENT_KEYS = ("segments", "transcription", "chunks")
WORD_KEYS = ("words", "word_segments")
# Limits on a cue that is assembled from words.
MAX_PAUSE_SECONDS = 1.0
MAX_CUE_SECONDS = 8.0

_SPECIAL_TOKEN = re.compile(r"\[_[A-Z]+_\w*\]|<\|[^|]*\|>")  # [_BEG_], [_TT_150], <|en|>
_UNSPACED_CHARACTER = re.compile(f"[{UNSPACED_SCRIPTS}]")
_SENTENCE_END = re.compile(r"[.?!\u3002\uff1f\uff01]\W*$")


def parse_asr_json(text: str, name: str) -> list[Cue]:
    """Parse a speech recognizer's JSON into cues, with word timestamps if they are present.

    Raises `SpeakerIdError`, with `name` and the entry's number, for a malformed entry.
    """
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SpeakerIdError(f"{name}: is not valid JSON: {error}") from None
    if isinstance(document, list):
        document = {"segments": document}
    parser = _EntryParser(name)
    cues = parser.parse_document(document)
    has_list = any(isinstance(document.get(key), list) for key in SEGMENT_KEYS + WORD_KEYS)
    if not has_list or (not cues and str(document.get("text") or "").strip()):
        raise SpeakerIdError(
            f'{name}: has no timestamps; expected a list named "segments", "words", '
            '"transcription" or "chunks"'
        )
    if parser.reversed_locations:
        locations = format_truncated_list(parser.reversed_locations)
        warn(
            f"{name}: the end time is before the start time in {locations}; "
            "setting the end time to the start time"
        )
    return cues


class _EntryParser:
    """Converts JSON entries to cues, and records the entries that end before they start."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.reversed_locations: list[str] = []

    def parse_document(self, document: dict[str, Any]) -> list[Cue]:
        """Return the cues of a JSON document, from its segments, its words or both."""
        segment_entries = _get_first_list(document, SEGMENT_KEYS)
        word_entries = _get_first_list(document, WORD_KEYS)
        if not document.get("segments") and _is_token_list(segment_entries):
            segment_entries, word_entries = [], segment_entries
        cues = self._parse_segments(segment_entries)
        if any(cue.words for cue in cues):
            return cues
        words = self._parse_words(word_entries, 0.0, "")
        if cues:
            return _assign_words_to_cues(cues, words)
        full_text = document.get("text")
        return _group_words(words, full_text if isinstance(full_text, str) else "")

    def _parse_segments(self, entries: list[Any]) -> list[Cue]:
        """Convert segment entries to cues. A cue without an end time ends at the next one."""
        cues: list[Cue] = []
        for number, entry in enumerate(entries, 1):
            location = f"segment {number}"
            text, start, end = self._parse_entry(entry, location)
            if "timestamp" not in entry and (start is None or end is None):
                raise self._make_error(location, "has no start time or no end time")
            if start is None:
                start = cues[-1].end if cues else 0.0
            if cues and cues[-1].is_open_ended:
                cues[-1] = replace(cues[-1], end=max(start, cues[-1].end), is_open_ended=False)
            # `tokens` holds vocabulary ids in Whisper, and objects with timestamps in whisper.cpp.
            token_entries = _get_first_list(entry, ("tokens",))
            tokens = [token for token in token_entries if isinstance(token, dict)]
            word_entries = _get_first_list(entry, ("words",)) or tokens
            words = self._parse_words(word_entries, start, f"{location}, ")
            cue_end = max(start, end or 0.0)
            cues.append(Cue(start, cue_end, text, words=tuple(words), is_open_ended=end is None))
        return cues

    def _parse_words(self, entries: list[Any], start_time: float, location: str) -> list[Cue]:
        """Parse JSON word or subword token `entries` into one cue per word.

        An untimed word starts at the previous word's end, or at `start_time` if it is the first.
        `location` prefixes the word number in messages.
        """
        tokens = [
            self._parse_entry(entry, f"{location}word {number}")
            for number, entry in enumerate(entries, 1)
        ]
        tokens = [
            (text, start, end) for text, start, end in tokens if not _SPECIAL_TOKEN.fullmatch(text)
        ]
        if all(start is None for _, start, _ in tokens):
            return []
        has_leading_spaces = any(text.startswith(" ") for text, _, _ in tokens)
        words: list[Cue] = []
        previous_text = ""
        for text, start, end in tokens:
            if start is None:
                start = words[-1].end if words else start_time
            end = max(start, end or 0.0)
            if words and has_leading_spaces and _is_word_continuation(previous_text, text):
                word = words[-1]
                words[-1] = Cue(word.start, max(word.end, end), word.text + text)
            elif text.strip():
                words.append(Cue(start, end, text))
            previous_text = text or previous_text
        return words

    def _parse_entry(self, entry: Any, location: str) -> tuple[str, float | None, float | None]:
        """Return the text, and the start and end in seconds. A time that is absent is None."""
        if not isinstance(entry, dict):
            raise self._make_error(location, "is not an object")
        text = entry.get("word", entry.get("text"))
        if not isinstance(text, str):
            raise self._make_error(location, "has no text")
        match entry:
            case {"offsets": {"from": start, "to": end}}:
                units_per_second = 1000
            case {"timestamp": [start, end]}:
                units_per_second = 1
            case _:
                start, end, units_per_second = entry.get("start"), entry.get("end"), 1
        start = self._parse_time(start, units_per_second, location)
        end = self._parse_time(end, units_per_second, location)
        if start is not None and end is not None and end < start:
            self.reversed_locations.append(location)
        return text, start, end

    def _parse_time(self, value: Any, units_per_second: int, location: str) -> float | None:
        """Convert a JSON time to seconds, or None. Raises `SpeakerIdError` if it is invalid."""
        if value is None:
            return None
        try:
            seconds = float(value) / units_per_second
        except TypeError, ValueError, OverflowError:
            raise self._make_error(location, f"has the time {value!r:.40}") from None
        if not 0 <= seconds <= MAX_TIME_SECONDS:
            raise self._make_error(location, f"has the time {value!r:.40}")
        return seconds

    def _make_error(self, location: str, problem: str) -> SpeakerIdError:
        return SpeakerIdError(
            f"{self.name}: {location} {problem}; expected text with a start and an end "
            f"from 0 to {MAX_TIME_SECONDS:g} seconds"
        )


def _get_first_list(entry: dict[str, Any], keys: tuple[str, ...]) -> list[Any]:
    """Return the first non-empty list under any of `keys`, or an empty list."""
    values = (entry.get(key) for key in keys)
    return next((value for value in values if value and isinstance(value, list)), [])


def _is_token_list(entries: list[Any]) -> bool:
    """Return whether each entry has at most one word, as in word-level transformers output."""
    texts = [entry.get("text") if isinstance(entry, dict) else None for entry in entries]
    if not all(isinstance(text, str) and len(text.split()) <= 1 for text in texts):
        return False
    return len(texts) > 1 and any(str(text).startswith(" ") for text in texts)


def _is_word_continuation(previous_text: str, text: str) -> bool:
    """Return whether the subword token `text` continues the token `previous_text`.

    Whitespace starts a new word, and so does each character of a script without spaces.
    """
    if not text or text[0].isspace() or previous_text[-1].isspace():
        return False
    is_punctuation = not any(character.isalnum() for character in text)
    return is_punctuation or not _UNSPACED_CHARACTER.search(previous_text[-1] + text[0])


def _assign_words_to_cues(cues: list[Cue], words: list[Cue]) -> list[Cue]:
    """Assign each word to the last cue that starts before the word's midpoint."""
    starts = list(accumulate((cue.start for cue in cues), max))
    words_by_cue: list[list[Cue]] = [[] for _ in cues]
    for word in words:
        index = bisect_right(starts, (word.start + word.end) / 2) - 1
        words_by_cue[max(index, 0)].append(word)
    return [
        replace(cue, words=tuple(cue_words))
        for cue, cue_words in zip(cues, words_by_cue, strict=True)
    ]


def _group_words(words: list[Cue], full_text: str) -> list[Cue]:
    """Group `words` into cues, with the punctuation of `full_text`.

    A cue ends at a sentence end, at a pause longer than `MAX_PAUSE_SECONDS`, or before it would
    exceed `MAX_CUE_SECONDS`.
    """
    if not words:
        return []
    substrings = partition_text(full_text, [word.text for word in words])
    cues: list[Cue] = []
    cue_words: list[Cue] = []
    cue_text = ""
    for word, substring in zip(words, substrings, strict=True):
        if cue_words and (
            _SENTENCE_END.search(cue_text)
            or word.start - cue_words[-1].end > MAX_PAUSE_SECONDS
            or word.end - cue_words[0].start > MAX_CUE_SECONDS
        ):
            cues.append(merge_words(cue_words, cue_text))
            cue_words, cue_text = [], ""
        cue_words.append(word)
        cue_text += substring or f" {word.text}"
    return [*cues, merge_words(cue_words, cue_text)]
