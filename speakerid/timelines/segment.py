"""Time intervals of a recording, and operations on lists of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from speakerid.data.catalog import MAX_TIME_SECONDS
from speakerid.errors import SpeakerIdError


@dataclass(frozen=True)
class Segment:
    """A time interval of a recording.

    Attributes
    ----------
    start, end
        Seconds from the start of the recording, with ``0 <= start < end <= 1e12``.
    speaker
        The speaker's name or label, if it is known.
    channel
        The channel number, from 1, if the segment belongs to one channel only.
    """

    start: float
    end: float
    speaker: str | None = None
    channel: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.end <= MAX_TIME_SECONDS:
            raise SpeakerIdError(
                f"segment has start={self.start} and end={self.end}; "
                f"expected 0 <= start < end <= {MAX_TIME_SECONDS:g} seconds"
            )

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.end - self.start


def find_exclusive_intervals(
    turns: Sequence[Segment], speaker: str, channel: int | None
) -> list[Segment]:
    """Return the intervals of `channel` in which only `speaker` is active, using a sweep line."""
    boundaries = sorted(
        (time, count_change, turn.speaker == speaker)
        for turn in turns
        if turn.channel == channel
        for time, count_change in ((turn.start, 1), (turn.end, -1))
    )
    intervals: list[Segment] = []
    target_count = other_count = 0
    previous_time = 0.0
    for time, count_change, is_target in boundaries:
        if target_count and not other_count and time > previous_time:
            is_adjacent = intervals and intervals[-1].end == previous_time
            start = intervals.pop().start if is_adjacent else previous_time
            intervals.append(Segment(start, time, speaker, channel))
        if is_target:
            target_count += count_change
        else:
            other_count += count_change
        previous_time = time
    return intervals


def merge_overlapping_turns(turns: Iterable[Segment]) -> tuple[Segment, ...]:
    """Merge sorted turns that overlap and share a speaker and a channel."""
    merged: list[Segment] = []
    last_indices: dict[tuple[str | None, int | None], int] = {}
    for turn in turns:
        index = last_indices.get((turn.speaker, turn.channel))
        if index is not None and turn.start < merged[index].end:
            merged[index] = replace(merged[index], end=max(merged[index].end, turn.end))
        else:
            last_indices[turn.speaker, turn.channel] = len(merged)
            merged.append(turn)
    return tuple(merged)


def get_speaker_channels(turns: Sequence[Segment]) -> dict[str | None, int | None]:
    """Return each speaker's channel, or None for a speaker with turns on several channels."""
    channels: dict[str | None, int | None] = {}
    for turn in turns:
        if channels.setdefault(turn.speaker, turn.channel) != turn.channel:
            channels[turn.speaker] = None
    return channels
