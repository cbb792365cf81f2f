"""Mapping an audio track's timestamps to the playback position."""

import math

MIN_GAP_SECONDS = 0.1  # Smaller differences are timestamp jitter or codec delay.
MAX_SILENCE_SECONDS = 4 * 3600  # The total that may be inserted into one track.
_MAX_OVERLAP_SECONDS = 1.0  # A larger backward jump is a timestamp reset.


class TrackClock:
    """Computes the silence to insert between frames to align them with their timestamps.

    Audio is never dropped: frames that overlap are concatenated. A forward jump that ends after
    `end_time`, or exceeds the remainder of `MAX_SILENCE_SECONDS`, is invalid and gets no silence.

    Parameters
    ----------
    start_time
        The expected timestamp of the first frame, in seconds.
    end_time
        The last timestamp that the container's header allows, in seconds.

    Attributes
    ----------
    invalid_jump_seconds
        The length of the first invalid jump, or None.
    """

    def __init__(self, start_time: float, end_time: float = math.inf) -> None:
        self._expected_time = start_time
        self._end_time = end_time
        self._silence_seconds = 0.0
        self.invalid_jump_seconds: float | None = None

    def advance(self, timestamp: float | None, duration: float) -> float:
        """Advance the clock by one frame, and return the seconds of silence to insert before it."""
        gap_seconds = 0.0
        if timestamp is not None:
            jump_seconds = timestamp - self._expected_time
            if jump_seconds > MIN_GAP_SECONDS:
                exceeds_limit = self._silence_seconds + jump_seconds > MAX_SILENCE_SECONDS
                if exceeds_limit or timestamp > self._end_time:
                    self.invalid_jump_seconds = self.invalid_jump_seconds or jump_seconds
                else:
                    gap_seconds = jump_seconds
                    self._silence_seconds += jump_seconds
            if not -_MAX_OVERLAP_SECONDS <= jump_seconds <= MIN_GAP_SECONDS:
                self._expected_time = timestamp
        self._expected_time += duration
        return gap_seconds
