"""Selecting a decoder by a file's signature: NumPy for 16-bit PCM, libsndfile, or FFmpeg."""

import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO
lazy import subprocess
lazy import tempfile

import numpy as np
lazy import soundfile

from speakerid.data.catalog import Recording
from speakerid.data.decoders.base import (
    MAX_RATE,
    MIN_RATE,
    Decoder,
    MemoryFile,
    PathOrBytes,
    UnknownFormatError,
    check_channel_count,
    check_rate,
    open_binary,
)
from speakerid.data.decoders.pcm import ArrayDecoder, Pcm16Decoder, SoundFileDecoder
from speakerid.data.decoders.wav import MAX_TRAILING_SIZE, WavHeader, parse_wav_header
from speakerid.data.source import Source
from speakerid.errors import AudioError, Remedy
lazy from speakerid.data.decoders.container import ContainerDecoder

__all__ = ["MAX_RATE", "MIN_RATE", "Decoder", "open_decoder"]

# libsndfile also reads Ogg and MP3, but it is slower than FFmpeg on Ogg and logs to stderr on MP3.
_LIBSNDFILE_SIGNATURES = (
    *(b"RIFF", b"RIFX", b"RF64", b"riff"),
    *(b"FORM", b"NIST", b".snd", b"caff", b"fLaC"),
)
# Ogg, Matroska, MP4, WMA, AMR, FLV, and MP3 or AAC.
_COMPRESSED_SIGNATURE = re.compile(
    rb"OggS|\x1aE\xdf\xa3|....ftyp|0&\xb2u|#!AMR|FLV|ID3|\xff[\xe0-\xfd]", re.DOTALL
)
_TAG_OR_CHUNK_HEADER = re.compile(rb"\0?(?:ID3|TAG|[\w ]{4}...\0)", re.DOTALL)
_HEADER_SIZE = 1024


def open_decoder(source: Source, stack: ExitStack) -> Decoder:
    """Open a recording. Its content selects the decoder; its file extension is ignored.

    Parameters
    ----------
    source
        The recording.
    stack
        Owns the open files. The decoder is valid until `stack` is closed.

    Raises
    ------
    AudioError
        If the format is unknown, or the sample rate or channel count is unsupported.
    OSError
        If the file cannot be opened.
    """
    content, raw_rate = source.content, source.raw_rate
    if raw_rate is not None:
        check_rate(raw_rate)
        raw_rate = round(raw_rate)
    decoder: Decoder
    if isinstance(content, np.ndarray):
        assert raw_rate is not None
        decoder = ArrayDecoder(content, raw_rate)
    else:
        file = _resolve_recording(content, stack) if isinstance(content, Recording) else content
        decoder = _open_file(file, raw_rate, stack)
    check_rate(decoder.rate)
    check_channel_count(decoder.channels)
    return decoder


def _resolve_recording(recording: Recording, stack: ExitStack) -> PathOrBytes:
    """Return the audio file of a recording: its path, a command's output or an archive entry."""
    if recording.features:
        raise AudioError("contains features; expected audio", "unsupported")
    if recording.command:
        return _run_command(recording.command, stack)
    if recording.offset is None:
        return str(recording.path)
    with open_binary(str(recording.path)) as archive:
        archive.seek(recording.offset)
        header = archive.read(8)
        if not header.startswith(b"RIFF"):
            raise AudioError(f"has no WAV header at byte {recording.offset}")
        return header + archive.read(int.from_bytes(header[4:], "little"))


def _run_command(command: str, stack: ExitStack) -> str:
    """Run a ``wav.scp`` command, and return the path of a temporary file with its output."""
    directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="speakerid-command-"))
    output_path = Path(directory, "stdout")
    # The file is closed before a decoder opens it, as Windows requires.
    with output_path.open("wb") as output:
        process = subprocess.run(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE
        )
    if process.returncode:
        last_line = process.stderr.decode(errors="replace").strip().splitlines()[-1:]
        message = ": ".join([f"the command failed with status {process.returncode}", *last_line])
        raise AudioError(message, "command-failed")
    return str(output_path)


def _open_file(file: PathOrBytes, raw_rate: int | None, stack: ExitStack) -> Decoder:
    """Select a decoder by the signature of `file`, falling back to raw PCM at `raw_rate`."""
    stream = stack.enter_context(open_binary(file))
    header = stream.read(_HEADER_SIZE)
    if not header:
        raise AudioError("is an empty file", "empty")
    if wav_header := parse_wav_header(stream, header):
        if decoder := _open_wav(file, stream, wav_header, stack):
            return decoder
    elif header.startswith(b"NIST") and b"law,embedded-shorten" in header:
        message = "is SPHERE with shorten-compressed μ-law; convert it with `sph2pipe -f wav`"
        raise AudioError(message, "unsupported")
    if header.startswith(_LIBSNDFILE_SIGNATURES):
        return _open_with_libsndfile(file, stream, header, stack) or ContainerDecoder(file, stack)

    has_signature = _COMPRESSED_SIGNATURE.match(header)
    try:
        if has_signature or raw_rate is None:
            return ContainerDecoder(file, stack)
    except UnknownFormatError:
        # Raw samples can match the two-byte MPEG sync word by chance, but not a longer signature.
        if has_signature and header[0] != 0xFF:
            raise
    if raw_rate is None:
        remedy = Remedy("raw_rate", "to read it as raw 16-bit PCM")
        raise AudioError("is not audio in a known format", remedy=remedy)
    return Pcm16Decoder(stream, 0, stream.seek(0, os.SEEK_END), raw_rate, channels=1)


def _open_wav(
    file: PathOrBytes, stream: BinaryIO, header: WavHeader, stack: ExitStack
) -> Decoder | None:
    """Open a WAV that is 16-bit PCM or longer than its header declares; otherwise return None."""
    data_offset, data_size = header.data_offset, header.data_size
    trailing_size = stream.seek(0, os.SEEK_END) - data_offset - data_size
    if trailing_size >= MAX_TRAILING_SIZE:
        stream.seek(data_offset + data_size + data_size % 2)
        # Samples continue past the declared size if the recorder crashed, or beyond 4 GB.
        if not _TAG_OR_CHUNK_HEADER.match(stream.read(MAX_TRAILING_SIZE)):
            return ContainerDecoder(file, stack, ignore_length=True)
    if header.is_pcm16 and data_size > 0 and trailing_size >= 0:
        return Pcm16Decoder(stream, data_offset, data_size, header.rate, header.channels)
    return None


def _open_with_libsndfile(
    file: PathOrBytes, stream: BinaryIO, header: bytes, stack: ExitStack
) -> Decoder | None:
    """Return a libsndfile decoder, or None if `file` is unsupported or declares no length."""
    stream.seek(0)
    with suppress(soundfile.SoundFileError):
        # With a descriptor, neither the extension nor the encoding of the file name matters.
        handle = MemoryFile(file) if isinstance(file, bytes) else os.dup(stream.fileno())
        sound_file = stack.enter_context(soundfile.SoundFile(handle))
        # If the header has no length, libsndfile reports 0 or the largest int64.
        if 0 < sound_file.frames < 1 << 62 and not sound_file.subtype.startswith("MPEG"):
            return SoundFileDecoder(sound_file, header, file, stack)
    return None
