"""The FFmpeg decoder for compressed formats and containers. Audio tracks become channels."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import av
import numpy as np

from speakerid.data.decoders.base import (
    Decoder,
    MemoryFile,
    PathOrBytes,
    UnknownFormatError,
    check_channel_count,
    open_binary,
)
from speakerid.data.decoders.track import AudioTrack
from speakerid.errors import AudioError

# Only self-contained formats: a playlist would make FFmpeg open other files or URLs.
_ALLOWED_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dss,eac3,flac,flv,gsm,loas,matroska,mov,mp3,mpeg,mpegts,"
    "mxf,nistsphere,ogg,rm,shn,sox,tta,voc,w64,wav,wv"
)
_DURATION_TOLERANCE_SECONDS = 0.25
_OGG_HEADER_SIZE = 27
_MAX_OGG_PAGE_SIZE = 65_536


class ContainerDecoder(Decoder):
    """Decodes all audio tracks to the highest of their sample rates.

    Channels are numbered in track order. With `ignore_length`, a WAV file is read to its end,
    regardless of the size that its header declares.
    """

    def __init__(self, file: PathOrBytes, stack: ExitStack, *, ignore_length: bool = False) -> None:
        self._file = file
        self._stack = stack
        self._options = {"protocol_whitelist": "file", "format_whitelist": _ALLOWED_FORMATS}
        if ignore_length:
            self._options["ignore_length"] = "1"
        container = self._open_container()
        self._tracks = self._open_tracks(container)
        self.rate = max(track.rate for track in self._tracks)
        self.channels = sum(track.channels for track in self._tracks)
        self.original_rate = max(track.original_rate for track in self._tracks)
        durations = [track.seconds for track in self._tracks if track.seconds is not None]
        has_duration = len(durations) == len(self._tracks) and not ignore_length
        self.seconds = max(durations) if has_duration else None
        # An Ogg file's duration is that of its last page, so it cannot reveal truncation.
        self._is_ogg = container.format.name == "ogg"
        if self._is_ogg and _ends_inside_ogg_page(file):
            self.truncation_reason = "is truncated"

    def measure_duration(self, max_seconds: float) -> float:
        """Return the longest track's duration in seconds, stopping past `max_seconds`."""
        return max(track.measure_duration(max_seconds) for track in self._tracks)

    def iter_blocks(self, start_sample: int) -> Iterator[np.ndarray]:
        """Yield (n_samples, n_channels) blocks from `start_sample`, then check for truncation."""
        tracks = self._tracks
        iterators = [track.iter_blocks(start_sample, self.rate) for track in tracks]
        if len(tracks) == 1:
            yield from iterators[0]
        else:
            yield from _stack_tracks(iterators, [track.channels for track in tracks])
        self._record_decoding_problems()

    def _record_decoding_problems(self) -> None:
        """Set `warnings` and `truncation_reason` from the state of the exhausted tracks."""
        tracks = self._tracks
        end_sample = max(track.end_sample for track in tracks)
        missing_seconds = (self.seconds or 0) - end_sample / self.rate
        if jump_seconds := max(track.invalid_jump_seconds or 0.0 for track in tracks):
            warning = (
                f"ignored an invalid timestamp jump of {jump_seconds:,.1f} s; "
                "times after the jump may differ from the playback position"
            )
            self.warnings = list(dict.fromkeys([*self.warnings, warning]))
        elif missing_seconds > _DURATION_TOLERANCE_SECONDS and not self._is_ogg:
            self.truncation_reason = "is truncated"
        if not self.truncation_reason and any(track.is_corrupt for track in tracks):
            self.truncation_reason = "is truncated or corrupt"

    def _open_container(self) -> Any:
        """Open the file with PyAV. Raise `UnknownFormatError` if FFmpeg cannot parse it."""
        file = MemoryFile(self._file) if isinstance(self._file, bytes) else f"file:{self._file}"
        try:
            return self._stack.enter_context(av.open(file, "r", options=self._options))
        except av.FFmpegError:
            raise UnknownFormatError("is corrupt, or is not audio in a known format") from None

    def _open_tracks(self, container: Any) -> list[AudioTrack]:
        """Open the audio tracks, skipping undecodable ones. Raise `AudioError` if all fail."""
        track_count = len(container.streams.audio)
        if not track_count:
            raise AudioError("has no audio track", "empty")
        check_channel_count(track_count)  # Each track has a channel, and needs a file descriptor.
        tracks, errors = [], {}
        for index in range(track_count):
            track_container = self._open_container() if index else container
            try:
                tracks.append(AudioTrack(track_container, index, self._open_container))
            except AudioError as error:
                errors[index] = error
        if not tracks:
            raise errors[0]
        self.warnings = [
            f"skipped audio track {index + 1}, which {error}" for index, error in errors.items()
        ]
        return tracks


def _stack_tracks(
    iterators: Sequence[Iterator[np.ndarray]], channel_counts: Sequence[int]
) -> Iterator[np.ndarray]:
    """Join the tracks' blocks along the channel axis, padding shorter tracks with silence."""
    pending_blocks: list[np.ndarray | None] = [next(iterator, None) for iterator in iterators]
    channel_offsets = np.cumsum([0, *channel_counts])
    while lengths := [len(block) for block in pending_blocks if block is not None]:
        length = min(lengths)
        stacked = np.zeros((length, channel_offsets[-1]), np.float32)
        for index, block in enumerate(pending_blocks):
            if block is not None:
                stacked[:, channel_offsets[index] : channel_offsets[index + 1]] = block[:length]
                is_consumed = len(block) == length
                pending_blocks[index] = (
                    next(iterators[index], None) if is_consumed else block[length:]
                )
        yield stacked


def _ends_inside_ogg_page(file: PathOrBytes) -> bool:
    """Detect truncation from the last page's segment table (RFC 3533, section 6)."""
    with open_binary(file) as stream:
        stream.seek(max(stream.seek(0, os.SEEK_END) - _MAX_OGG_PAGE_SIZE, 0))
        tail = stream.read()
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < _OGG_HEADER_SIZE:
        return True
    table_end = _OGG_HEADER_SIZE + page[_OGG_HEADER_SIZE - 1]
    return len(page) < table_end + sum(page[_OGG_HEADER_SIZE:table_end])
