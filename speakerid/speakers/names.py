"""Validation of speaker names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from speakerid.data.catalog import normalize_unicode
from speakerid.errors import SpeakerIdError
from speakerid.formats.database import fold_name

MAX_NAME_LENGTH = 500
# The labels of unidentified speakers in results and RTTM, and the dot segments of URL paths.
_RESERVED_NAME = re.compile(r"unknown(-\d+)?|<na>|\.\.?")
_SESSION_NAME = re.compile(
    r"(day|week|session|sess|take|part|rec|recording|visit)[ _-]?\d+"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day|today|yesterday"
    r"|(19|20)\d\d[ _.-]?(0\d|1[012])[ _.-]?[0-3]\d|[0-3]?\d[ _.-][0-3]?\d[ _.-](19|20)\d\d",
    re.IGNORECASE,
)


def validate_name(name: str) -> str:
    """Return `name` in NFC form without surrounding whitespace.

    Raises `SpeakerIdError` (``bad-name``) for an invalid length, a control character or an
    undecodable byte.
    """
    name = normalize_unicode(str(name)).strip()
    categories = {unicodedata.category(character) for character in name}
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        cause = f"has {len(name)} characters; expected 1 to {MAX_NAME_LENGTH}"
    elif "Cs" in categories:  # Python decodes such bytes in arguments and paths to surrogates.
        cause = "contains bytes that are not valid UTF-8"
    elif "Cc" in categories:
        cause = "contains a control character"
    else:
        return name
    raise SpeakerIdError(f"the speaker name {name!r:.60} {cause}", "bad-name")


def check_new_name(name: str, similar_names: Sequence[str]) -> None:
    """Reject a new name that is invisible, reserved or confusable with an enrolled name.

    `similar_names` are the enrolled names with the same `fold_name`. Raises `SpeakerIdError` with
    the code ``bad-name`` or ``name-taken``.
    """
    if not fold_name(name):
        raise SpeakerIdError(f"the speaker name {name!a} has no visible character", "bad-name")
    if "\N{REPLACEMENT CHARACTER}" in name:
        cause = "contains U+FFFD, the replacement for bytes that are not valid UTF-8"
        raise SpeakerIdError(f"the speaker name {name!r} {cause}", "bad-name")
    if _RESERVED_NAME.fullmatch(fold_name(name)):
        cause = "is reserved; choose another name"
        raise SpeakerIdError(f"the speaker name {name!r} {cause}", "bad-name")
    if similar_names:
        raise SpeakerIdError(
            f"the speaker name {name!r} differs from the enrolled {similar_names[0]!r} only in "
            "case, spacing or invisible characters; use that name or a distinct one",
            "name-taken",
        )


def are_session_names(names: Iterable[str]) -> bool:
    """Return whether every name is a date or a session label, such as ``day1``."""
    return all(_SESSION_NAME.fullmatch(name) for name in names)
