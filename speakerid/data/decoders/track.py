"""Decoding one audio track of a container with FFmpeg, on the container's clock."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import Any

import av
import numpy as np

from speakerid.data.decoders.clock import MAX_SILENCE_SECONDS, MIN_GAP_SECONDS, TrackClock
from speakerid.errors import AudioError

_BLOCK_SECONDS = 5
# Playback of these formats starts at timestamp 0. Others start at their earliest timestamp.
_ZERO_BASED_FORMATS = ("matroska", "mov")
# FFmpeg estimates the duration of these from the bit rate or the timestamps.
_FORMATS_WITHOUT_DURATION = ("aac", "ac3", "eac3", "amr", "loas", "mpeg", "mpegts")


class AudioTrack:
    """One audio stream. It has its own demuxer, so tracks need not be interleaved.

    Parameters
    ----------
    container
        An open PyAV container, for the exclusive use of this track.
    index
        The index among the container's audio streams.
    reopen
        Opens the container again, for a second pass.

    Attributes
    ----------
    rate, channels
        The format of the first frame.
    seconds
        The end time that the header declares, relative to the start of playback, or None.
    end_sample
        The length of the track in samples, once `iter_blocks` is exhausted.
    is_corrupt
        Whether a packet could not be read or decoded.
    invalid_jump_seconds
        The length of a timestamp jump that was ignored, or None. See `TrackClock`.

    Raises
    ------
    AudioError
        If no frame can be decoded.
    """

    def __init__(self, container: Any, index: int, reopen: Callable[[], Any]) -> None:
        self._index = index
        self._reopen = reopen
        self.end_sample = 0
        self.is_corrupt = False
        self.invalid_jump_seconds: float | None = None
        self._unread_frames: Iterator[Any] | None = None
        self._start_decoding(container)
        self.rate: int = self._first_frame.sample_rate
        self.channels: int = self._first_frame.layout.nb_channels
        self._time_base = float(self._stream.time_base)
        # In other Ogg codecs, FFmpeg starts the first page at 0, ignoring its granule position.
        codec_name = self._stream.codec_context.codec.canonical_name
        self._can_have_gaps = container.format.name != "ogg" or codec_name in ("opus", "vorbis")
        self._first_time = self._get_timestamp(self._first_frame) or 0.0
        self._origin = self._find_origin()
        self.seconds = self._read_duration()

    @property
    def original_rate(self) -> int:
        """The sample rate before encoding. For Opus, it is read from the ``OpusHead`` header."""
        header = self._stream.codec_context.extradata or b""
        if not header.startswith(b"OpusHead"):
            return self.rate
        input_rate = int.from_bytes(header[12:16], "little")
        return input_rate if 8000 <= input_rate < self.rate else self.rate

    def measure_duration(self, max_seconds: float) -> float:
        """Sum packet durations and gaps without decoding, stopping past `max_seconds`."""
        self._unread_frames = None
        seconds = self._first_time - self._origin
        clock = self._create_clock(self._first_time)
        with suppress(av.FFmpegError, IndexError):
            for packet in self._container.demux(self._stream):
                duration = (packet.duration or 0) * self._time_base
                seconds += self._advance_clock(clock, packet, duration) + duration
                if seconds > max_seconds:
                    break
        return seconds

    def iter_blocks(self, start_sample: int, rate: int) -> Iterator[np.ndarray]:
        """Yield float32 (n_samples, n_channels) blocks at `rate`, with silence in the gaps.

        Sample 0 is the start of playback.
        """
        start_time, frames = self._seek_to_time(start_sample / rate)
        position = round((start_time - self._origin) * rate)
        clock = self._create_clock(start_time)
        try:
            for block in self._convert_frames(self._insert_gaps(frames, clock), rate):
                if position + len(block) > start_sample:
                    yield block[max(start_sample - position, 0) :]
                position += len(block)
                self.invalid_jump_seconds = clock.invalid_jump_seconds
        except av.FFmpegError, ValueError:
            raise AudioError("is corrupt: its audio frames cannot be converted") from None
        self.end_sample = position

    def _start_decoding(self, container: Any) -> None:
        """Select the stream in `container`, and decode its first frame."""
        self._container = container
        self._stream = container.streams.audio[self._index]
        if self._stream.codec_context is None:
            raise AudioError("has audio in an unsupported codec", "unsupported")
        self._stream.codec_context.thread_count = 1  # Files are already decoded in parallel.
        self._unread_frames = self._decode_frames()
        self._first_frame: Any = next(self._unread_frames, None)
        if self._first_frame is None:
            if self.is_corrupt:
                raise AudioError("contains no samples that can be decoded")
            raise AudioError("contains no samples", "empty")

    def _get_timestamp(self, frame_or_packet: Any) -> float | None:
        """Return the presentation timestamp in seconds, or None if there is none."""
        pts = frame_or_packet.pts
        return None if pts is None else pts * self._time_base

    def _advance_clock(self, clock: TrackClock, frame_or_packet: Any, duration: float) -> float:
        """Advance `clock` by `duration` seconds, and return the seconds of silence to insert."""
        timestamp = self._get_timestamp(frame_or_packet) if self._can_have_gaps else None
        return clock.advance(timestamp, duration)

    def _find_origin(self) -> float:
        """Return the timestamp of the start of playback, in seconds."""
        earliest_time = (self._container.start_time or 0) / av.time_base
        is_zero_based = self._container.format.name.startswith(_ZERO_BASED_FORMATS)
        # A live capture may count from the start of the broadcast, or from the Unix epoch.
        origin = 0.0 if is_zero_based and earliest_time <= MAX_SILENCE_SECONDS else earliest_time
        # With a single stream, a late first frame is encoder delay or a corrupt packet.
        has_offset = is_zero_based or len(self._container.streams) > 1
        if has_offset and self._first_time - origin > MIN_GAP_SECONDS:
            return origin
        return self._first_time

    def _read_duration(self) -> float | None:
        """Return the declared end time in seconds from the start of playback, or None."""
        container, stream = self._container, self._stream
        format_name = container.format.name
        # An MP3 has a duration only in its Xing header, which also sets a start time.
        if format_name in _FORMATS_WITHOUT_DURATION or (
            format_name == "mp3" and not stream.start_time
        ):
            return None
        if stream.duration:
            return self._first_time - self._origin + stream.duration * self._time_base
        if container.duration and len(container.streams) == len(container.streams.audio):
            seconds = container.duration / av.time_base
            # FFmpeg writes the last timestamp as a Matroska file's duration.
            return seconds - self._origin if 0 < self._origin < seconds else seconds
        return None

    def _create_clock(self, start_time: float) -> TrackClock:
        """Return a clock that starts at `start_time` and ends at the declared duration."""
        seconds = self.seconds or (self._container.duration or math.inf) / av.time_base
        if self._container.format.name in _FORMATS_WITHOUT_DURATION:
            seconds = math.inf
        return TrackClock(start_time, self._first_time + seconds)

    def _decode_frames(self) -> Iterator[Any]:
        """Yield the decoded frames, skipping corrupt packets and setting `is_corrupt`."""
        try:
            for packet in self._container.demux(self._stream):
                try:
                    yield from self._stream.decode(packet)
                except av.FFmpegError:
                    self.is_corrupt = True
        except av.FFmpegError, IndexError:  # IndexError: corruption that resembles a new stream.
            self.is_corrupt = True

    def _seek_to_time(self, start_seconds: float) -> tuple[float, Iterator[Any]]:
        """Seek to `start_seconds` or earlier; return the timestamp reached and a frame iterator."""
        if self._unread_frames is None:
            self._start_decoding(self._reopen())
        frames, self._unread_frames = self._unread_frames or iter(()), None
        start_time = self._origin + start_seconds
        seek_time = start_time - 1  # The decoder needs a pre-roll to converge.
        is_seekable = (
            self._first_frame.pts is not None and self._stream.codec_context.name != "shorten"
        )
        if seek_time <= self._first_time or not is_seekable:
            return self._origin, chain([self._first_frame], frames)
        with suppress(av.FFmpegError, OverflowError):
            self._container.seek(int(seek_time / self._time_base), stream=self._stream)
            frames = self._decode_frames()
            frame = next(frames, None)
            frame_time = None if frame is None else self._get_timestamp(frame)
            if frame_time is not None and frame_time <= start_time:
                return frame_time, chain([frame], frames)
        return self._seek_to_time(0)

    def _insert_gaps(self, frames: Iterator[Any], clock: TrackClock) -> Iterator[Any]:
        """Yield the frames, and the length in seconds (a float) of each gap between them."""
        for frame in frames:
            duration = frame.samples / (frame.sample_rate or self.rate)
            if gap_seconds := self._advance_clock(clock, frame, duration):
                yield gap_seconds
            yield frame

    def _convert_frames(self, frames_and_gaps: Iterator[Any], rate: int) -> Iterator[np.ndarray]:
        """Convert frames and gaps to float32 blocks at `rate`, in the first frame's layout."""
        block_length = _BLOCK_SECONDS * rate
        # The format can change between frames, as in concatenated MP3 files.
        for frame_format, run in groupby(frames_and_gaps, _get_frame_format):
            if frame_format is None:
                gap_length = round(sum(run) * rate)
                for offset in range(0, gap_length, block_length):
                    length = min(block_length, gap_length - offset)
                    yield np.zeros((length, self.channels), np.float32)
                continue
            resampler = av.AudioResampler("flt", self._first_frame.layout, rate)
            for frame in chain(_concatenate_frames(run, block_length), [None]):  # None flushes.
                for converted in resampler.resample(frame):
                    yield converted.to_ndarray().reshape(-1, self.channels)


def _get_frame_format(frame: Any) -> tuple[int, str, str] | None:
    """Return a frame's sample rate, channel layout and sample format; None for a gap."""
    if isinstance(frame, float):
        return None
    return frame.sample_rate, frame.layout.name, frame.format.name


def _concatenate_frames(frames: Iterator[Any], min_length: int) -> Iterator[Any]:
    """Concatenate frames of one format to `min_length` samples, to reduce conversion overhead."""
    fifo = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        fifo.write(frame)
        if fifo.samples >= min_length:
            yield fifo.read()
    if fifo.samples:
        yield fifo.read()
