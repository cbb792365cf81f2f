"""The state of a speaker turn, and its schedule of interim decisions.

A turn is tested repeatedly as it grows. As in a group-sequential test with alpha spending, each
decision uses a fraction of the false-accept rate, so that together they stay within it.
"""

from dataclasses import dataclass, field

from speakerid.live.tracking import OnlineSpeaker

# The turn's speech frame count at each scheduled decision, and the interval of later decisions.
DECISION_FRAMES = (110, 175, 300, 500)
DECISION_INTERVAL_FRAMES = 400
FAR_FRACTIONS = (0.1, 0.65, 0.1, 0.08)  # One for each of DECISION_FRAMES.


@dataclass
class Turn:
    """Continuous speech of one speaker.

    Attributes
    ----------
    start
        The first frame.
    remaining_far
        The part of the false-accept rate that no decision has used.
    frame_count, checked_frame_count
        The current number of speech frames, and the number at the last speaker change test.
    decision_count
        The number of interim decisions.
    change_cusum
        The CUSUM statistic of the evidence for a speaker change.
    speaker, label
        The enrolled name, and the label of an unknown speaker.
    is_reported
        Whether a ``speaker`` event was emitted.
    snapshots
        The end frame and the accumulated speech at each of the last three decisions.
    """

    start: int
    remaining_far: float
    frame_count: int = 0
    checked_frame_count: int = 0
    decision_count: int = 0
    change_cusum: float = 0
    speaker: str | None = None
    label: str | None = None
    is_reported: bool = False
    snapshots: list[tuple[int, OnlineSpeaker]] = field(default_factory=list)

    @property
    def is_decision_due(self) -> bool:
        """Whether `frame_count` has reached the frame count of the next scheduled decision."""
        extra_count = max(self.decision_count - len(DECISION_FRAMES) + 1, 0)
        scheduled_frames = DECISION_FRAMES[self.decision_count - extra_count]
        return self.frame_count >= scheduled_frames + extra_count * DECISION_INTERVAL_FRAMES

    @property
    def is_frozen(self) -> bool:
        """Whether interim decisions are suspended for this identified turn.

        They stop after three decisions or while `change_cusum` is positive, so that `snapshots`,
        the reference for change detection, contains no frames of the next speaker.
        """
        return bool(self.speaker) and (self.decision_count > 2 or self.change_cusum > 0)

    def allocate_far(self) -> float:
        """Return the next decision's false-accept rate, and subtract it from `remaining_far`.

        The first decisions use `FAR_FRACTIONS` of the turn's initial rate. Later decisions use 1/2,
        1/3 and so on of `remaining_far`.
        """
        index = self.decision_count
        if index < len(FAR_FRACTIONS):
            fraction = FAR_FRACTIONS[index] / (1 - sum(FAR_FRACTIONS[:index]))
        else:
            fraction = 1 / (index - len(FAR_FRACTIONS) + 2)
        far = fraction * self.remaining_far
        self.remaining_far -= far
        return far
