"""The accepted types of audio input, and their conversion to a re-readable `Source`."""

import io
import os
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, BinaryIO

import numpy as np

from speakerid.data.catalog import Recording
from speakerid.errors import SpeakerIdError
from speakerid.files import PathLike

BytesLike = bytes | bytearray | memoryview


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """A named recording that can be read repeatedly and pickled. `as_source` creates one.

    Attributes
    ----------
    name
        The name to use in error and warning messages.
    content
        A path, a `Recording`, a file's bytes, or an array of samples.
    raw_rate
        The sample rate in Hz of content that has no header.
    max_seconds
        The maximum duration in seconds. Reading a longer recording raises `AudioError`.
    """

    name: str
    content: str | Recording | bytes | np.ndarray
    raw_rate: float | None = None
    max_seconds: float | None = None

    @property
    def time_range(self) -> tuple[float, float | None]:
        """The start and end in seconds. An end of None means the end of the file."""
        if isinstance(self.content, Recording):
            return self.content.start or 0.0, self.content.end
        return 0.0, None

    @property
    def channel(self) -> int | None:
        """The 1-based channel that the recording specifies, if any."""
        return self.content.channel if isinstance(self.content, Recording) else None

    @property
    def whole_file_path(self) -> str | None:
        """The path, if the source is a whole audio file on disk."""
        content = self.content
        if isinstance(content, Recording):
            return None if _is_partial(content) else str(content.path)
        return content if isinstance(content, str) else None

    @property
    def is_strict(self) -> bool:
        """The value of `Recording.strict`, or False for other content."""
        return isinstance(self.content, Recording) and self.content.strict


Audio = PathLike | Recording | Source | BytesLike | BinaryIO | tuple[np.ndarray | BytesLike, int]


def is_audio(value: object) -> bool:
    """Return whether `value` is a single `Audio` input, as opposed to a collection of them."""
    if isinstance(value, str | os.PathLike | Recording | Source | BytesLike):
        return True
    return hasattr(value, "read") or _is_samples_and_rate(value)


def get_audio_name(audio: Audio) -> str:
    """Return the name by which messages refer to `audio`."""
    if isinstance(audio, Recording):
        return f"{audio.id} (in {audio.path})" if _is_partial(audio) else str(audio.path)
    if isinstance(audio, (str, os.PathLike)):
        return os.fspath(audio)
    if isinstance(audio, tuple):
        return "the array of samples"
    name = getattr(audio, "name", None)
    return name if isinstance(name, str) else "the audio in memory"


def as_source(
    audio: Audio,
    name: str | None = None,
    *,
    raw_rate: int | None = None,
    max_seconds: float | None = None,
) -> Source:
    """Convert any audio input to a `Source`, which can be read repeatedly.

    Parameters
    ----------
    audio
        A file object is read into memory, from its start if it is seekable, and is left open.
    name
        The name to use in messages.
    raw_rate
        Read a file that has no header as mono 16-bit little-endian PCM at this rate, in Hz.
    max_seconds
        Reading a longer recording raises `AudioError`.

    Raises
    ------
    SpeakerIdError
        If `audio` has an unsupported type.
    """
    source = audio if isinstance(audio, Source) else _create_source(audio)
    if name is None and raw_rate is None and max_seconds is None:
        return source
    return replace(
        source,
        name=name or source.name,
        raw_rate=raw_rate if source.raw_rate is None else source.raw_rate,
        max_seconds=source.max_seconds if max_seconds is None else max_seconds,
    )


def _create_source(audio: Any) -> Source:
    """Wrap `audio` in a `Source`. Raise `SpeakerIdError` if its type is unsupported."""
    name = get_audio_name(audio)
    if isinstance(audio, Recording):
        return Source(name, audio)
    if isinstance(audio, (str, os.PathLike)):
        return Source(name, name)
    if isinstance(audio, BytesLike):
        return Source(name, bytes(audio))
    if _is_samples_and_rate(audio):
        samples, rate = audio
        # A memoryview with itemsize > 1 is a typed array of samples, not raw PCM bytes.
        is_bytes = isinstance(samples, BytesLike) and memoryview(samples).itemsize == 1
        return Source(name, bytes(samples) if is_bytes else np.asarray(samples), rate)
    if isinstance(audio, io.TextIOBase):
        raise SpeakerIdError(f'{name}: is open in text mode; open it with mode "rb"')
    if hasattr(audio, "read"):
        if hasattr(audio, "seekable") and audio.seekable():
            audio.seek(0)
        return Source(name, bytes(audio.read()))
    raise SpeakerIdError(
        f"audio has type {type(audio).__name__}; expected a path, a file's bytes, a binary file "
        "object, or (samples, rate)"
    )


def _is_partial(recording: Recording) -> bool:
    """Return whether a recording is a segment, a command or an archive entry."""
    if recording.start or recording.command or recording.features:
        return True
    return recording.end is not None or recording.offset is not None


def _is_samples_and_rate(value: object) -> bool:
    """Return whether `value` is a ``(samples, sample_rate)`` tuple."""
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Real)
