"""Text utilities for all timeline formats: decoding, sanitizing and timestamp formatting."""

import io
import re
from pathlib import Path

from speakerid.errors import SpeakerIdError
from speakerid.files import PathLike, make_read_error

# A terminal interprets control characters, and UTF-8 cannot encode surrogates.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")
_ANSI_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def read_file(path: PathLike) -> bytes:
    """Read a whole file, or raise a `SpeakerIdError` that names it."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise make_read_error(path, error) from error


def decode_text(data: bytes, name: str) -> str:
    """Decode UTF-8 with universal newlines, or raise a `SpeakerIdError` that contains `name`."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise SpeakerIdError(
            f"{name}: is not UTF-8 text; save it as UTF-8", "unreadable"
        ) from error


def sanitize_line(text: str) -> str:
    """Replace control characters, including line breaks, with spaces, and strip the result."""
    text = _CONTROL_CHARACTERS.sub(" ", _ANSI_SEQUENCE.sub("", text))
    return _SURROGATE.sub("\ufffd", text).strip()


def sanitize_text(text: str) -> str:
    """Apply `sanitize_line` to each line, and drop blank lines, which would end a caption."""
    return "\n".join(filter(None, map(sanitize_line, text.splitlines())))


def format_timestamp(seconds: float, decimals: int = 3) -> str:
    """Format a time as ``01:02:03.450``, truncated to `decimals` digits after the point."""
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    hours, minutes = divmod(minutes, 60)
    whole_seconds, milliseconds = divmod(milliseconds, 1000)
    fraction = f"{milliseconds:03}"[:decimals]
    return f"{hours:02}:{minutes:02}:{whole_seconds:02}.{fraction}".removesuffix(".")
