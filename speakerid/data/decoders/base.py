"""The decoder interface, its limits, and file access shared by the decoders."""

import io
import os
import stat
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from speakerid.errors import AudioError

type PathOrBytes = str | bytes
"""The path of an audio file, or its content."""

MAX_CHANNELS = 64
MIN_RATE, MAX_RATE = 4_000, 384_000
BLOCK_SAMPLES = 1 << 19  # Summed over all channels.


class Decoder:
    """An open recording. Errors state only the cause; the caller adds the recording's name.

    Attributes
    ----------
    rate
        The sample rate of the decoded blocks, in Hz.
    channels
        The number of channels, summed over all audio tracks.
    seconds
        The duration in the header, or None if there is none.
    original_rate
        The sample rate before encoding, for a codec that decodes to a fixed rate (Opus).
    truncation_reason
        Why only part of the file could be decoded. Final once `iter_blocks` is exhausted.
    warnings
        Non-fatal decoding problems. Final once `iter_blocks` is exhausted.
    """

    rate: int
    channels: int
    seconds: float | None
    original_rate: int | None = None
    truncation_reason: str | None = None
    warnings: Sequence[str] = ()

    @property
    def block_length(self) -> int:
        """The preferred number of samples per channel in one block."""
        return BLOCK_SAMPLES // self.channels

    def iter_blocks(self, start_sample: int) -> Iterator[np.ndarray]:
        """Yield float blocks of shape (n_samples, n_channels), from `start_sample` to the end."""
        raise NotImplementedError

    def measure_duration(self, max_seconds: float) -> float:
        """Return the duration in seconds without decoding. Counting may stop at `max_seconds`."""
        return self.seconds or 0.0


class UnknownFormatError(AudioError):
    """FFmpeg cannot open the file."""


class MemoryFile(io.BytesIO):
    """A `BytesIO` for C libraries: an invalid seek returns -1, as a callback must not raise."""

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        try:
            return super().seek(offset, whence)
        except ValueError, OverflowError:
            return -1


def open_binary(file: PathOrBytes) -> BinaryIO:
    """Open a regular file, or wrap its content, for unbuffered reading."""
    if isinstance(file, bytes):
        return io.BytesIO(file)
    if "\0" in file:
        raise FileNotFoundError(file)
    mode = os.stat(file).st_mode  # noqa: PTH116 - Building a Path costs as much as a short read.
    if not stat.S_ISREG(mode):  # Opening a named pipe could block indefinitely.
        raise AudioError("is a directory" if stat.S_ISDIR(mode) else "is not a regular file")
    return io.FileIO(file)


def check_rate(rate: float) -> None:
    """Raise `AudioError` unless `rate` is a supported sample rate in Hz."""
    if not MIN_RATE <= rate <= MAX_RATE:
        message = f"has a sample rate of {rate} Hz; expected {MIN_RATE} to {MAX_RATE} Hz"
        raise AudioError(message, "unsupported")


def check_channel_count(channel_count: int) -> None:
    """Raise `AudioError` unless `channel_count` is supported."""
    if not 1 <= channel_count <= MAX_CHANNELS:
        message = f"has {channel_count} channels; expected 1 to {MAX_CHANNELS}"
        raise AudioError(message, "unsupported")


def convert_to_float(samples: np.ndarray) -> np.ndarray:
    """Return a floating-point copy of `samples`. Integer full scale maps to [-1, 1)."""
    converted = samples.astype(np.promote_types(samples.dtype, np.float32))
    if samples.dtype.kind != "f":
        converted *= 2.0 ** (1 - 8 * samples.itemsize)
    if samples.dtype.kind == "u":
        converted -= 1
    return converted
