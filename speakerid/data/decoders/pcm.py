"""Decoders for arrays, 16-bit PCM, and the formats that libsndfile reads."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import BinaryIO

import numpy as np
lazy import soundfile

from speakerid.data.decoders.base import MAX_CHANNELS, Decoder, PathOrBytes, convert_to_float
from speakerid.errors import AudioError
lazy from speakerid.data.decoders.container import ContainerDecoder

# Encoders that write to a pipe put at least this value in the header's size field.
_UNKNOWN_SIZE = 0x7FFF0000
# libsndfile corrects a chunk size that exceeds the file size, and reports it only in its log.
_SIZE_CORRECTION = re.compile(
    r"^\s*(?:data|SSND|Data Size|riff|Riff size)\s*: (\d+) \(should be (\d+)", re.MULTILINE
)


class ArrayDecoder(Decoder):
    """Samples of shape (n_samples,), (n_samples, n_channels) or (n_channels, n_samples)."""

    def __init__(self, samples: np.ndarray, rate: int) -> None:
        if samples.dtype.kind not in "iuf" or samples.ndim not in (1, 2):
            raise AudioError(
                f"has dtype {samples.dtype} and shape {samples.shape}; expected real numbers of "
                "shape (samples,) or (samples, channels)"
            )
        if not samples.size:
            raise AudioError("contains no samples", "empty")
        samples = samples.reshape(len(samples), -1)
        if len(samples) <= MAX_CHANNELS < samples.shape[1]:
            samples = samples.T  # librosa and PyTorch put the channel axis first.
        self._samples = samples
        self.rate = rate
        self.channels = samples.shape[1]
        self.seconds = len(samples) / rate

    def iter_blocks(self, start_sample: int) -> Iterator[np.ndarray]:
        for block_start in range(start_sample, len(self._samples), self.block_length):
            yield convert_to_float(self._samples[block_start : block_start + self.block_length])


class Pcm16Decoder(Decoder):
    """Interleaved 16-bit little-endian samples in the `size` bytes at `offset` of a file."""

    def __init__(self, stream: BinaryIO, offset: int, size: int, rate: int, channels: int) -> None:
        self._stream = stream
        self._start_offset = offset
        self._end_offset = offset + size
        self.rate = rate
        self.channels = channels
        self.seconds = size // (2 * channels) / rate

    def iter_blocks(self, start_sample: int) -> Iterator[np.ndarray]:
        """Yield float32 (n_samples, n_channels) blocks from `start_sample` to the end."""
        bytes_per_frame = 2 * self.channels
        block_size = self.block_length * bytes_per_frame
        first_offset = self._start_offset + start_sample * bytes_per_frame
        for offset in range(first_offset, self._end_offset, block_size):
            self._stream.seek(offset)
            data = self._stream.read(min(block_size, self._end_offset - offset))
            samples = np.ndarray((len(data) // bytes_per_frame, self.channels), "<i2", data)
            yield convert_to_float(samples)


class SoundFileDecoder(Decoder):
    """A file that libsndfile has opened. If libsndfile fails, FFmpeg decodes the remainder."""

    def __init__(
        self, sound_file: soundfile.SoundFile, header: bytes, file: PathOrBytes, stack: ExitStack
    ) -> None:
        self._sound_file = sound_file
        self._file = file
        self._stack = stack
        self.rate = sound_file.samplerate
        self.channels = sound_file.channels
        self.seconds = sound_file.frames / self.rate
        if _is_truncated(sound_file, header):
            self.truncation_reason = "is truncated"

    def iter_blocks(self, start_sample: int) -> Iterator[np.ndarray]:
        """Yield (n_samples, n_channels) blocks from `start_sample`, falling back to FFmpeg."""
        sound_file, position = self._sound_file, start_sample
        # NumPy converts int16 to float32 four times as fast as libsndfile does.
        dtype = {"DOUBLE": "float64", "PCM_16": "int16"}.get(sound_file.subtype, "float32")
        try:
            if sound_file.seekable():
                sound_file.seek(min(position, sound_file.frames))
                # A segment may be short, so after a seek the read length starts at 1 s and doubles.
                read_length = self.block_length if position == 0 else self.rate
                while len(block := sound_file.read(read_length, dtype, always_2d=True)):
                    yield convert_to_float(block) if dtype == "int16" else block
                    position += len(block)
                    read_length = min(2 * read_length, self.block_length)
                    if position >= sound_file.frames:
                        break
                return
        except soundfile.SoundFileError:
            self.truncation_reason = "is truncated or corrupt"
        fallback_decoder = ContainerDecoder(self._file, self._stack)
        if (fallback_decoder.rate, fallback_decoder.channels) != (self.rate, self.channels):
            raise AudioError("has a corrupt header: its sample rate or channel count is ambiguous")
        yield from fallback_decoder.iter_blocks(position)


def _is_truncated(sound_file: soundfile.SoundFile, header: bytes) -> bool:
    """Return whether `header` declares more audio than `sound_file` contains."""
    sizes = _SIZE_CORRECTION.findall(sound_file.extra_info)
    if header.startswith(b"NIST"):
        declared_counts = re.findall(rb"sample_count -i (\d+)", header)
        sizes = [(count, sound_file.frames) for count in declared_counts]
    return any(int(actual) + 64 < int(declared) < _UNKNOWN_SIZE for declared, actual in sizes)
