"""Timed text, and the alignment of timed words with the text that contains them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import accumulate, groupby, pairwise

from speakerid.data.catalog import MAX_TIME_SECONDS
from speakerid.errors import SpeakerIdError
from speakerid.timelines.text import sanitize_text

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han: scripts with no spaces between words.
UNSPACED_SCRIPTS = (
    r"\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)
_TOKEN = re.compile(rf"[{UNSPACED_SCRIPTS}]|[^\W{UNSPACED_SCRIPTS}]+")


@dataclass(frozen=True)
class Cue:
    """A caption or a word, with its times.

    Attributes
    ----------
    start, end
        Seconds, with ``0 <= start <= end <= 1e12``.
    text
        Plain text. Control characters and blank lines are removed from it.
    speaker
        The speaker's name or label, if it is known.
    words
        One cue for each word, if the transcript has word times.
    is_open_ended
        Whether the transcript gives no end, in which case `end` equals `start`.
    """

    start: float
    end: float
    text: str
    speaker: str | None = None
    words: tuple[Cue, ...] = ()
    is_open_ended: bool = field(default=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not 0 <= self.start <= self.end <= MAX_TIME_SECONDS:
            raise SpeakerIdError(
                f"cue has start={self.start} and end={self.end}; "
                f"expected 0 <= start <= end <= {MAX_TIME_SECONDS:g} seconds"
            )
        object.__setattr__(self, "text", sanitize_text(self.text))

    def split_by_speaker(self) -> list[Cue]:
        """Return one cue for each run of words of one speaker, with the times of those words."""
        runs = [tuple(run) for _, run in groupby(self.words, key=lambda word: word.speaker)]
        if len(runs) < 2:
            return [self]
        texts = partition_text(self.text, [" ".join(word.text for word in run) for run in runs])
        parts = [
            merge_words(run, text, run[0].speaker) for run, text in zip(runs, texts, strict=True)
        ]
        return [part for part in parts if part.text] or [self]


def merge_words(words: Sequence[Cue], text: str, speaker: str | None = None) -> Cue:
    """Return a cue with `text` that spans `words`, which must not be empty."""
    start = min(word.start for word in words)
    end = max(word.end for word in words)
    return Cue(start, end, text, speaker, tuple(words))


def partition_text(text: str, phrases: Sequence[str]) -> list[str]:
    """Split `text` into one substring for each of `phrases`.

    `phrases` need only match `text` approximately: recognizers omit punctuation from timed words,
    and users may edit the text but not the words. The substrings concatenate to `text`.
    """
    text_matches = list(_TOKEN.finditer(text))
    text_tokens = [match[0].casefold() for match in text_matches]
    tokens_by_phrase = [_TOKEN.findall(phrase) for phrase in phrases]
    phrase_tokens = [token.casefold() for tokens in tokens_by_phrase for token in tokens]
    text_indices = _align_tokens(phrase_tokens, text_tokens)

    offsets = [0]
    for phrase_token_index in accumulate(map(len, tokens_by_phrase[:-1])):
        offsets.append(_find_split_offset(text, text_matches, text_indices[phrase_token_index]))
    return [text[start:end] for start, end in pairwise([*offsets, len(text)])]


def _align_tokens(source: list[str], target: list[str]) -> list[int]:
    """Align two token lists, and return the `target` index of each `source` position.

    The result is non-decreasing and has ``len(source) + 1`` entries, the last for the end.
    """
    if source == target:
        return list(range(len(source) + 1))
    indices: list[int] = []
    opcodes = SequenceMatcher(None, source, target).get_opcodes()
    for _, source_start, source_end, target_start, target_end in opcodes:
        steps = range(source_end - source_start)
        indices += [min(target_start + step, target_end) for step in steps]
    return [*indices, len(target)]


def _find_split_offset(text: str, tokens: list[re.Match[str]], index: int) -> int:
    """Return the character offset in `text` at which to split before ``tokens[index]``.

    Opening punctuation, such as a quotation mark, stays with that token.
    """
    if index == 0:
        return 0
    if index == len(tokens):
        return len(text)
    previous_end, start = tokens[index - 1].end(), tokens[index].start()
    last_space = max(text.rfind(space, previous_end, start) for space in " \n")
    return start if last_space < 0 else last_space
