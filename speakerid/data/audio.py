"""Reading any recording as mono float32 samples at a requested sample rate."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain

import numpy as np
lazy import soxr

from speakerid.data.channels import find_speech_channels, parse_channel
from speakerid.data.decoders import MAX_RATE, MIN_RATE, Decoder, open_decoder
from speakerid.data.decoders.wav import read_short_wav
from speakerid.data.source import Audio, Source, as_source, get_audio_name, is_audio
from speakerid.errors import AudioError, Remedy

__all__ = [
    "MAX_RATE",
    "MIN_RATE",
    "Audio",
    "AudioInfo",
    "AudioReader",
    "Source",
    "as_source",
    "describe",
    "get_audio_name",
    "is_audio",
    "read_blocks",
    "read_pieces",
    "speech_channels",
]

MAX_HOURS = 48
CHUNK_SECONDS = 60  # The last chunk includes the remainder, so it is up to twice as long.
MAX_BUFFERED_SAMPLES = 1 << 23  # A longer recording is decoded twice to select its channel.
MIN_PEAK, MAX_PEAK = 1e-6, 1e6  # In this range, sums of squares fit in float32.
_MAX_SEGMENT_OVERSHOOT_SECONDS = 0.5  # As in Kaldi's extract-segments.
_CLIPPING_LEVEL = 0.995  # Relative to the peak.


@dataclass(frozen=True)
class AudioInfo:
    """A recording's sample rate in Hz, channel count, and duration (None if not in the header)."""

    rate: int
    channels: int
    seconds: float | None


def describe(audio: Audio) -> AudioInfo:
    """Read a recording's sample rate, channel count and duration from its header.

    Raises
    ------
    AudioError
        If the recording cannot be opened.
    """
    source = as_source(audio)
    with _DecoderContext(source) as decoder:
        start, end = source.time_range
        end_times = [seconds for seconds in (end, decoder.seconds) if seconds is not None]
        seconds = max(min(end_times) - start, 0.0) if end_times else None
        return AudioInfo(decoder.original_rate or decoder.rate, decoder.channels, seconds)


def speech_channels(audio: Audio) -> list[int]:
    """Return the 1-based numbers of the channels that contain distinct speech.

    Both channels of a two-channel call are returned. If channels duplicate one signal, only the
    clearest is returned. The channels of all audio tracks are numbered consecutively.

    Raises
    ------
    AudioError
        If the recording cannot be decoded.
    """
    source = as_source(audio)
    with _DecoderContext(source) as decoder:
        if decoder.channels == 1:
            return [1]
        if source.channel:
            return [source.channel]
        return _find_speech_channels(_decode_segment(decoder, source), decoder.rate)


def read_blocks(
    audio: Audio, rate: int, *, channel: int | str | None = None, digest: bool = False
) -> AudioReader:
    """Read a recording incrementally, in blocks of arbitrary length.

    Parameters
    ----------
    audio
        A path, a `Recording`, a file's bytes, a binary file object, or ``(samples, rate)``.
    rate
        The output sample rate, in Hz.
    channel
        ``1``, ``2``, ..., ``A``, ``B``, ``left`` or ``right``. It applies to multichannel audio
        that does not specify its own channel. By default, the channel with speech is selected.
    digest
        Compute `AudioReader.digest`.

    Returns
    -------
    AudioReader
        An iterator over float32 arrays of shape (n_samples,). Iteration raises `AudioError` if the
        recording is unusable.
    """
    return AudioReader(as_source(audio), rate, channel, digest, chunk_seconds=None)


def read_pieces(
    audio: Audio, rate: int, *, channel: int | str | None = None, digest: bool = False
) -> AudioReader:
    """Read a recording in chunks of 60 to 120 s. A shorter recording is one chunk.

    The chunk boundaries do not depend on the file format. See `read_blocks` for the parameters.
    """
    return AudioReader(as_source(audio), rate, channel, digest, chunk_seconds=CHUNK_SECONDS)


class AudioReader:
    """An iterator over a recording's samples. Its attributes are final once it is exhausted.

    Attributes
    ----------
    seconds
        The decoded duration.
    clipped
        The fraction of samples at the recording's peak amplitude.
    is_truncated
        Whether the audio ends before its header or the requested segment does.
    warnings
        Warning messages. They are stored, not issued, because reading may run in a worker process.
    """

    def __init__(
        self,
        source: Source,
        rate: int,
        channel: int | str | None,
        digest: bool,
        chunk_seconds: int | None,
    ) -> None:
        self.seconds = 0.0
        self.clipped = 0.0
        self.is_truncated = False
        self.warnings: list[str] = []
        self._digest = hashlib.sha256() if digest else None
        self._source = source
        self._channel = parse_channel(source.channel or channel)
        blocks = self._iter_blocks(rate)
        self._iterator = _rechunk_blocks(blocks, chunk_seconds * rate) if chunk_seconds else blocks

    @property
    def digest(self) -> hashlib._Hash:
        """The SHA-256 hash of the float32 samples before resampling."""
        if self._digest is None:
            raise AttributeError("digest is available only after reading with digest=True")
        return self._digest

    def __iter__(self) -> AudioReader:
        return self

    def __next__(self) -> np.ndarray:
        return next(self._iterator)

    def _iter_blocks(self, rate: int) -> Iterator[np.ndarray]:
        """Yield (n_samples,) float32 blocks at `rate` Hz, then record truncation and warnings."""
        source = self._source
        if (samples := self._read_short_file(rate)) is not None:
            yield samples
            return
        with _DecoderContext(source) as decoder:
            blocks = self._iter_scaled_blocks(decoder)
            yield from (
                blocks if decoder.rate == rate else _resample_blocks(blocks, decoder.rate, rate)
            )
            start, end = source.time_range
            truncation_reason = decoder.truncation_reason if end is None else None
            if end is not None and self.seconds < end - start - _MAX_SEGMENT_OVERSHOOT_SECONDS:
                truncation_reason = f"ends before {end:g} s"
                if source.is_strict:
                    raise AudioError(truncation_reason, "past-end")
        self.warnings += [f"{source.name}: {warning}" for warning in decoder.warnings]
        if truncation_reason:
            self.is_truncated = True
            self.warnings.append(
                f"{source.name}: {truncation_reason}; using the {self.seconds:.1f} s available"
            )

    def _read_short_file(self, rate: int) -> np.ndarray | None:
        """Read a short WAV and set `seconds`, `clipped` and `digest`; otherwise return None."""
        source = self._source
        path = source.whole_file_path
        has_constraints = source.is_strict or source.max_seconds or source.raw_rate is not None
        if path is None or has_constraints or not MIN_RATE <= rate <= MAX_RATE:
            return None
        samples = read_short_wav(path, rate)
        if samples is not None:
            meter = _ClippingMeter()
            meter.add_block(samples)
            self.seconds = len(samples) / rate
            self.clipped = meter.compute_clipped_fraction()
            if self._digest:
                self._digest.update(samples.data)
        return samples

    def _iter_scaled_blocks(self, decoder: Decoder) -> Iterator[np.ndarray]:
        """Yield float32 blocks bounded by `MAX_PEAK`, and set `seconds`, `clipped` and `digest`."""
        meter = _ClippingMeter()
        scale_exponent = None
        for block in _decode_channel(decoder, self._source, self._channel):
            peak = meter.add_block(block)
            if scale_exponent is None and peak:
                scale_exponent = 0 if MIN_PEAK < peak < MAX_PEAK else self._find_scale_exponent()
            if scale_exponent:
                block = np.ldexp(block, -scale_exponent)
            elif peak >= MAX_PEAK:  # Clip outliers in a recording that is not rescaled.
                block = np.clip(block, -MAX_PEAK, MAX_PEAK)
            block = block.astype(np.float32, copy=False)
            if self._digest:
                self._digest.update((block + 0).data)  # The addition turns -0.0 into 0.0.
            yield block
        if not meter.sample_count:
            if start := self._source.time_range[0]:
                raise AudioError(f"ends before {start:g} s", "past-end")
            raise AudioError("contains no samples", "empty")
        self.seconds = meter.sample_count / decoder.rate
        self.clipped = meter.compute_clipped_fraction()

    def _find_scale_exponent(self) -> int:
        """Return the binary exponent of the recording's peak, or 0 if it needs no scaling.

        No scaling is needed once the running peak is between `MIN_PEAK` and `MAX_PEAK`.
        """
        peak = 0.0
        with ExitStack() as stack:
            decoder = open_decoder(self._source, stack)
            for block in _decode_channel(decoder, self._source, self._channel):
                peak = max(peak, float(np.abs(block).max()))
                if MIN_PEAK < peak < MAX_PEAK:
                    return 0
        return math.frexp(peak)[1]


class _ClippingMeter:
    """Counts the samples at the peak amplitude, in one pass over the blocks."""

    def __init__(self) -> None:
        self.sample_count = 0
        self._levels_and_counts: list[tuple[float, int]] = []

    def add_block(self, block: np.ndarray) -> float:
        """Count the samples of `block` above `_CLIPPING_LEVEL` of its peak; return the peak."""
        # On short blocks argmax is faster than max. Both propagate NaN.
        positive_peak = float(block[block.argmax()])
        negative_peak = -float(block[block.argmin()])
        peak = max(positive_peak, negative_peak)
        if not math.isfinite(peak):
            raise AudioError("has samples that are NaN or infinite", "not-finite")
        # Lossy codecs overshoot full scale where the original was clipped.
        clipping_level = 1.0 if 1 < peak < 1.5 else peak
        threshold = _CLIPPING_LEVEL * clipping_level
        clipped_count = np.count_nonzero(block > threshold) if positive_peak > threshold else 0
        if negative_peak > threshold:
            clipped_count += np.count_nonzero(block < -threshold)
        self._levels_and_counts.append((clipping_level, int(clipped_count)))
        self.sample_count += len(block)
        return peak

    def compute_clipped_fraction(self) -> float:
        """Return the fraction of the added samples that are at the overall peak amplitude."""
        threshold = _CLIPPING_LEVEL * max(self._levels_and_counts)[0]
        counts = [count for level, count in self._levels_and_counts if level > threshold]
        return sum(counts) / self.sample_count


class _DecoderContext:
    """Opens a decoder, checks the duration limit, and adds the recording's name to errors."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._stack = ExitStack()

    def __enter__(self) -> Decoder:
        source = self._source
        try:
            decoder = open_decoder(source, self._stack)
            start, end = source.time_range
            if end is None:
                seconds = decoder.seconds
                if seconds is None and source.max_seconds:
                    seconds = decoder.measure_duration(start + source.max_seconds)
                _check_duration((seconds or 0.0) - start, source)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return decoder

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._stack.close()
        if error is None:
            return
        name = self._source.name
        if isinstance(error, AudioError):
            raise AudioError(f"{name}: {error.cause}", error.code, remedy=error.remedy) from None
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            raise AudioError(f"{name}: no such file", "not-found") from None
        if isinstance(error, OSError):
            raise AudioError(f"{name}: {error.strerror}") from None


def _check_duration(seconds: float, source: Source) -> None:
    """Raise `AudioError` if `seconds` exceeds ``source.max_seconds`` or `MAX_HOURS`."""
    max_seconds = min(source.max_seconds or math.inf, MAX_HOURS * 3600)
    if seconds > max_seconds:
        limit = f"{max_seconds / 3600:g} hours" if max_seconds > 3600 else f"{max_seconds:g} s"
        raise AudioError(f"is longer than the limit of {limit}; split the recording", "too-long")


def _decode_segment(decoder: Decoder, source: Source) -> Iterator[np.ndarray]:
    """Yield the non-empty (n_samples, n_channels) blocks within the source's time range."""
    start, end = source.time_range
    start_sample = round(start * decoder.rate)
    requested_count = None if end is None else max(round(end * decoder.rate) - start_sample, 0)
    sample_count = 0
    for block in decoder.iter_blocks(start_sample):
        if requested_count is not None:
            block = block[: requested_count - sample_count]
        sample_count += len(block)
        _check_duration(sample_count / decoder.rate, source)
        if len(block):
            yield block
        if sample_count == requested_count:
            return


def _decode_channel(decoder: Decoder, source: Source, channel: int | None) -> Iterator[np.ndarray]:
    """Yield (n_samples,) blocks of `channel`, or of the only channel with speech if it is None."""
    blocks: Iterable[np.ndarray] = _decode_segment(decoder, source)
    if decoder.channels == 1 and not (source.channel and source.is_strict):
        channel = 1
    elif channel is None:
        channel, blocks = _select_speech_channel(decoder, source)
    elif channel > decoder.channels:
        layout = "is mono" if decoder.channels == 1 else f"has {decoder.channels} channels"
        raise AudioError(f"{layout}, so there is no channel {channel}", "no-channel")
    for block in blocks:
        yield np.ascontiguousarray(block[:, channel - 1])


def _select_speech_channel(decoder: Decoder, source: Source) -> tuple[int, Iterable[np.ndarray]]:
    """Return the only channel with speech, and the (n_samples, n_channels) blocks of `source`.

    A second speaker may start at any time, so the whole recording is analyzed. Raises `AudioError`
    if several channels contain different speech.
    """
    blocks = _decode_segment(decoder, source)
    buffered_blocks, buffered_sample_count = [], 0
    for block in blocks:
        buffered_blocks.append(block)
        buffered_sample_count += block.size
        if buffered_sample_count > MAX_BUFFERED_SAMPLES:
            break
    channel, *other_channels = _find_speech_channels(chain(buffered_blocks, blocks), decoder.rate)
    if other_channels:
        raise AudioError(
            f"channels {channel} and {other_channels[0]} contain different speech",
            "several-channels",
            remedy=Remedy("channel", "to select one channel"),
        )
    is_fully_buffered = buffered_sample_count <= MAX_BUFFERED_SAMPLES
    return channel, buffered_blocks if is_fully_buffered else _decode_segment(decoder, source)


def _find_speech_channels(blocks: Iterable[np.ndarray], rate: int) -> list[int]:
    """Return the 1-based channels with distinct speech in (n_samples, n_channels) `blocks`."""
    # Fixed chunk boundaries make the result independent of the decoder's block length.
    return find_speech_channels(_rechunk_blocks(blocks, 4 * rate), rate)


def _resample_blocks(
    blocks: Iterable[np.ndarray], input_rate: int, output_rate: int
) -> Iterator[np.ndarray]:
    """Resample consecutive blocks with one filter state, so block boundaries have no effect."""
    resampler = soxr.ResampleStream(input_rate, output_rate, num_channels=1)
    for block in blocks:
        if len(resampled := resampler.resample_chunk(block)):
            yield resampled
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _rechunk_blocks(blocks: Iterable[np.ndarray], chunk_length: int) -> Iterator[np.ndarray]:
    """Regroup `blocks` into chunks of `chunk_length` samples; the last is up to twice as long."""
    pending_blocks: list[np.ndarray] = []
    pending_length = 0
    for block in blocks:
        pending_blocks.append(block)
        pending_length += len(block)
        if pending_length > 2 * chunk_length:
            pending_blocks = [np.concatenate(pending_blocks)]
        while pending_length > 2 * chunk_length:
            yield pending_blocks[0][:chunk_length]
            pending_blocks = [pending_blocks[0][chunk_length:]]
            pending_length -= chunk_length
    if pending_blocks:
        yield pending_blocks[0] if len(pending_blocks) == 1 else np.concatenate(pending_blocks)
