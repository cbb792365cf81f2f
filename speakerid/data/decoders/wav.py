"""The RIFF WAVE header, and a fast path for short 16-bit mono files."""

import io
import os
import stat
import struct
from typing import BinaryIO, NamedTuple

import numpy as np

from speakerid.data.decoders.base import convert_to_float

MAX_TRAILING_SIZE = 256  # More bytes than this after the data chunk may be further samples.
_MAX_SHORT_FILE_SIZE = 1 << 20
_CHUNK_HEADER = struct.Struct("<4sI")
_FORMAT_CHUNK = struct.Struct("<HHIIHH")
_WAVE_FORMAT_PCM = 1


class WavHeader(NamedTuple):
    """The byte range of a WAV file's data chunk, and its sample format."""

    data_offset: int
    data_size: int
    is_pcm16: bool
    rate: int
    channels: int


def parse_wav_header(stream: BinaryIO, prefix: bytes) -> WavHeader | None:
    """Parse the chunks of `stream`, which starts with `prefix`. Return None if it is not a WAV."""
    if not (prefix.startswith(b"RIFF") and prefix[8:12] == b"WAVE"):
        return None
    read_size = _CHUNK_HEADER.size + _FORMAT_CHUNK.size
    offset, encoding, channels, rate, bit_depth = 12, 0, 0, 0, 0
    while True:
        chunk = prefix[offset : offset + read_size]
        if len(chunk) < read_size:
            stream.seek(offset)
            chunk = stream.read(read_size)
        if len(chunk) < _CHUNK_HEADER.size:
            return None
        chunk_id, chunk_size = _CHUNK_HEADER.unpack_from(chunk)
        offset += _CHUNK_HEADER.size
        if chunk_id == b"data":
            is_pcm16 = encoding == _WAVE_FORMAT_PCM and bit_depth == 16 and channels * rate > 0
            return WavHeader(offset, chunk_size, is_pcm16, rate, channels)
        if chunk_id == b"fmt " and len(chunk) == read_size:
            fields = _FORMAT_CHUNK.unpack_from(chunk, _CHUNK_HEADER.size)
            encoding, channels, rate, _, _, bit_depth = fields
        offset += chunk_size + chunk_size % 2


def read_short_wav(path: str, rate: int) -> np.ndarray | None:
    """Read an intact 16-bit mono WAV of at most 1 MiB at `rate` Hz, with a single read.

    On short files, the setup of a `Decoder` takes longer than reading the samples.

    Returns
    -------
    ndarray of shape (n_samples,), or None
        float32 samples. None for any other file and for any error, which a `Decoder` then handles.
    """
    if not path.endswith((".wav", ".WAV")):
        return None
    try:
        status = os.stat(path)  # noqa: PTH116 - Building a Path costs as much as a short read.
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_SHORT_FILE_SIZE:
            return None
        with io.FileIO(path) as file:
            content = file.read(status.st_size)
            header = parse_wav_header(file, content)
    except OSError, ValueError:
        return None
    if header is None or not (header.is_pcm16 and header.channels == 1 and header.rate == rate):
        return None
    trailing_size = len(content) - header.data_offset - header.data_size
    if header.data_size < 2 or not 0 <= trailing_size < MAX_TRAILING_SIZE:
        return None
    return convert_to_float(np.ndarray(header.data_size // 2, "<i2", content, header.data_offset))
