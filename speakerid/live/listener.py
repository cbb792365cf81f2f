"""Segmentation of a live stream into turns, and their identification.

A speech segment lasts until a pause, and consists of one or more turns of one speaker each.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from speakerid.errors import Remedy, SpeakerIdError
from speakerid.features.utterance import Preprocessor
from speakerid.live.buffer import SpeechBuffer
from speakerid.live.pcm import Chunk, ChunkDecoder
from speakerid.live.tracking import MIN_TURN_SECONDS, OnlineSpeaker, SpeakerTracker
from speakerid.live.turns import DECISION_FRAMES, Turn
from speakerid.parallel import limit_blas_threads
from speakerid.scoring.answers import Identification
from speakerid.scoring.calibration import Calibration
from speakerid.scoring.decisions import Criterion, Gallery
from speakerid.scoring.fusion import Fusion

# Lengths in frames of 10 ms.
PAUSE_FRAMES = 50  # A pause of this length ends a segment.
MIN_SPEECH_FRAMES = 10  # The minimum number of speech frames that starts a segment.
MARGIN_FRAMES = 10  # Included before and after the speech of a turn.
UNKNOWN_REPORT_FRAMES = DECISION_FRAMES[1]  # The minimum length to report an unidentified turn.
# The minimum length to assign a new label. Shorter turns often fail to match their cluster.
NEW_LABEL_FRAMES = DECISION_FRAMES[2]
CHANGE_WINDOW_FRAMES, CHANGE_INTERVAL_FRAMES = 110, 50

# The decisions of a turn are strongly correlated, so they use only part of the false-accept rate.
# A turn is matched with identified clusters at this fraction of each decision's rate.
CLUSTER_FAR_FRACTION = 0.5
# A standardized score of the window against the turn below this reference is evidence of a change.
CHANGE_REFERENCE = 0.2
CUSUM_THRESHOLD = 0.6


@dataclass(frozen=True)
class Event:
    """A change in a live stream.

    Attributes
    ----------
    event
        ``start`` or ``end`` of a speech segment, or ``speaker`` for a new decision about a turn.
    time
        Seconds from the start of the stream.
    speaker
        The enrolled speaker, or None.
    llr
        The LLR on which a ``speaker`` event's name is based.
    label
        For an unknown speaker, ``unknown-1``, ``unknown-2``..., which is stable over the stream.
        None until there is enough speech to assign it.
    """

    event: Literal["start", "speaker", "end"]
    time: float
    speaker: str | None = None
    llr: float | None = None
    label: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible data."""
        return asdict(self)

    def __str__(self) -> str:
        name = self.speaker or self.label or "unknown"
        description = {"start": "speech", "speaker": name, "end": "pause"}[self.event]
        return f"{self.time:9.2f}  {description}"


class Listener:
    """Converts chunks of live audio of any size to events. `SpeakerDatabase.listen` creates one.

    Parameters
    ----------
    gallery
        Returns the current candidates, or None if there are none.
    rate
        The sample rate of the chunks, in Hz.
    far
        The false-accept rate per speech segment, or a `Criterion`.
    """

    def __init__(
        self,
        fusion: Fusion,
        calibration: Calibration | None,
        gallery: Callable[[], Gallery | None],
        rate: int,
        far: float | Criterion,
    ) -> None:
        if not isinstance(fusion.preprocessor, Preprocessor):
            raise SpeakerIdError("the model takes precomputed features; live input needs audio")
        self._criterion = far if isinstance(far, Criterion) else Criterion(far)
        self._uses_far = self._criterion.threshold is None and not self._criterion.closed_set
        if self._uses_far and not calibration:
            raise SpeakerIdError(
                "the model is not calibrated, so it has no threshold for a false-accept rate",
                remedy=Remedy("threshold", "to set a score threshold"),
            )
        self._fusion, self._calibration, self._get_gallery = fusion, calibration, gallery
        self._decoder = ChunkDecoder()
        self._buffer = SpeechBuffer(fusion.preprocessor, rate)
        self._tracker = SpeakerTracker(fusion, calibration) if calibration else None
        self._turn: Turn | None = None
        self._speech_end = 0  # The frame after the last speech frame.
        self._unknown_turn_count = 0  # Consecutive unidentified turns in this segment.
        self._is_closed = False

    def feed(self, chunk: Chunk) -> list[Event]:
        """Process 16-bit little-endian PCM bytes or a mono array, and return the new events.

        Raises `AudioError` for an invalid array, or for bytes in another encoding.
        """
        if self._is_closed:
            raise SpeakerIdError("cannot process the chunk: the listener is closed")
        return self._process_steps(self._buffer.append(self._decoder.decode(chunk)))

    def close(self) -> list[Event]:
        """End the stream, and return the remaining events."""
        if self._is_closed:
            return []
        self._is_closed = True
        events = self._process_steps(self._buffer.flush())
        if self._turn:
            with limit_blas_threads():
                events += self._end_segment(self._turn)
        return events

    @limit_blas_threads()  # BLAS threads would busy-wait between steps.
    def _process_steps(self, speech_masks: Iterator[np.ndarray]) -> list[Event]:
        return [event for speech_mask in speech_masks for event in self._process_step(speech_mask)]

    def _process_step(self, speech_mask: np.ndarray) -> Iterator[Event]:
        """Update the current turn with one VAD step's (n_frames,) `speech_mask`. Yield events."""
        end_frame, turn = self._buffer.end_frame, self._turn
        if turn is None:
            frames = self._buffer.get_speech_frames(max(end_frame - PAUSE_FRAMES, self._speech_end))
            if len(frames) < MIN_SPEECH_FRAMES:
                return
            self._unknown_turn_count = 0
            turn = self._start_turn(frames)
            yield Event("start", self._buffer.to_seconds(turn.start))
        else:
            turn.frame_count += int(speech_mask.sum())
        if speech_mask.any():
            self._speech_end = end_frame - int(speech_mask[::-1].argmax())

        if end_frame - self._speech_end >= PAUSE_FRAMES:
            yield from self._end_segment(turn)
        elif (new_frames := self._detect_speaker_change(turn)) is not None:
            self._unknown_turn_count = 0 if turn.speaker else self._unknown_turn_count + 1
            self._track_turn(turn, int(new_frames[0]))
            turn = self._start_turn(new_frames)
            yield from self._decide_turn(turn, turn.allocate_far(), must_report=True)
        elif turn.is_decision_due and not turn.is_frozen:
            must_report = turn.frame_count >= UNKNOWN_REPORT_FRAMES
            yield from self._decide_turn(turn, turn.allocate_far(), must_report)

    def _start_turn(self, speech_frames: np.ndarray) -> Turn:
        """Start and return a new turn that consists of the frame indices `speech_frames`."""
        # Divide `far` among consecutive unidentified turns, which may be of the same impostor.
        far = self._criterion.far / (self._unknown_turn_count + 1)
        self._turn = Turn(int(speech_frames[0]), far, len(speech_frames))
        return self._turn

    def _end_segment(self, turn: Turn) -> Iterator[Event]:
        """Close the speech segment whose last turn is `turn`, and yield its final events."""
        if not turn.speaker:
            yield from self._decide_turn(turn, turn.remaining_far, must_report=True, is_final=True)
        self._track_turn(turn, self._speech_end)
        self._turn = None
        time = self._buffer.to_seconds(self._speech_end)
        yield Event("end", time, turn.speaker, label=turn.label)

    def _track_turn(self, turn: Turn, end: int) -> None:
        """Add the speech of `turn` up to the frame `end` to the speaker clusters."""
        if self._tracker and (speech := self._accumulate_frames(turn.start, end)):
            self._tracker.add_turn(speech, turn.label)

    def _decide_turn(
        self, turn: Turn, far: float, must_report: bool, is_final: bool = False
    ) -> Iterator[Event]:
        """Identify `turn` at the false-accept rate `far`, and yield an event if the result changed.

        With `must_report=True`, the first result is reported even if the speaker is unknown.
        """
        turn.decision_count += 1
        previous_result, llr = (turn.speaker, turn.label), None
        if speech := self._accumulate_frames(turn.start, self._speech_end):
            turn.snapshots = [*turn.snapshots[-2:], (self._speech_end, speech)]
            # A closed set has no threshold, so its first decision may be revised.
            if not turn.speaker or self._criterion.closed_set:
                gallery = self._get_gallery()
                if gallery and (result := self._identify_speech(speech, gallery, far)):
                    turn.speaker, turn.label, llr = result.speaker, None, result.candidates[0].llr
                elif must_report and not turn.speaker:
                    self._assign_label(turn, speech, gallery, is_final)
        if (turn.speaker, turn.label) != previous_result or (must_report and not turn.is_reported):
            turn.is_reported = True
            time = self._buffer.to_seconds(self._speech_end)
            yield Event("speaker", time, turn.speaker, llr, turn.label)

    def _identify_speech(
        self, speech: OnlineSpeaker, gallery: Gallery, far: float
    ) -> Identification | None:
        """Identify `speech` against `gallery` at the false-accept rate `far`, or return None.

        If it is rejected, it is matched with the identified clusters at `CLUSTER_FAR_FRACTION` of
        `far`.
        """
        if result := gallery.identify(speech.probe, self._criterion.with_far(far)):
            return result
        if not (self._uses_far and self._tracker):
            return None
        match_far = CLUSTER_FAR_FRACTION * far
        return self._tracker.identify_by_cluster(speech, gallery, self._criterion, match_far)

    def _assign_label(
        self, turn: Turn, speech: OnlineSpeaker, gallery: Gallery | None, is_final: bool
    ) -> None:
        """Set `turn.label` to the label of the cluster that matches `speech`, or to a new label.

        A new label requires `MIN_TURN_SECONDS` of speech, and either `NEW_LABEL_FRAMES` frames or a
        final decision (`is_final`) that the speaker is new. It differs from every name in
        `gallery`.
        """
        if not self._tracker:
            return
        match = self._tracker.match_label(speech)
        turn.label = match.label or turn.label
        if turn.label or speech.stats.seconds < MIN_TURN_SECONDS:
            return
        if (is_final and match.is_new_speaker) or turn.frame_count >= NEW_LABEL_FRAMES:
            turn.label = self._tracker.create_label(gallery.names if gallery else ())

    def _detect_speaker_change(self, turn: Turn) -> np.ndarray | None:
        """Return the speech frame indices of a new speaker, or None if `turn` continues.

        Every `CHANGE_INTERVAL_FRAMES`, the last `CHANGE_WINDOW_FRAMES` speech frames are scored
        against the turn's earlier speech. A change is detected when `turn.change_cusum` exceeds
        `CUSUM_THRESHOLD`.
        """
        if turn.frame_count - turn.checked_frame_count < CHANGE_INTERVAL_FRAMES:
            return None
        frames = self._buffer.get_speech_frames(turn.start)[-CHANGE_WINDOW_FRAMES:]
        earlier_snapshots = [
            speech for end, speech in turn.snapshots if end <= frames[0] + MARGIN_FRAMES
        ]
        if not earlier_snapshots or not (
            window := self._accumulate_frames(frames[0], self._speech_end)
        ):
            return None
        turn.checked_frame_count = turn.frame_count
        # Page's CUSUM test: sum the evidence over windows, with a lower bound of 0.
        evidence = self._compute_change_evidence(turn, earlier_snapshots[-1], window)
        turn.change_cusum = max(turn.change_cusum + evidence, 0)
        if turn.change_cusum <= CUSUM_THRESHOLD:
            return None
        # The change is most likely at the longest pause in the first half of the window.
        gaps = np.diff(frames[: CHANGE_WINDOW_FRAMES // 2], prepend=frames[0] - 1)
        return frames[gaps.argmax() :]

    def _compute_change_evidence(
        self, turn: Turn, earlier: OnlineSpeaker, window: OnlineSpeaker
    ) -> float:
        """Return the CUSUM increment, positive if `window` scores low against `earlier`."""
        if self._calibration:
            trial = self._fusion.score(earlier.model, window.probe.voice)
            return CHANGE_REFERENCE - self._calibration.standardize_scores(trial).item()
        # Without a calibration, a change requires two successive windows that are not identified
        # as `turn.speaker`.
        gallery = self._get_gallery()
        speaker = gallery.identify(window.probe, self._criterion).speaker if gallery else None
        return CUSUM_THRESHOLD if speaker != turn.speaker else -CUSUM_THRESHOLD

    def _accumulate_frames(self, start: int, end: int) -> OnlineSpeaker | None:
        """Accumulate the statistics of frames `start` to `end`. Return None if unusable."""
        utterance = self._buffer.get_utterance(start - MARGIN_FRAMES, end + MARGIN_FRAMES)
        if utterance.rejection_reason:
            return None
        return OnlineSpeaker.from_stats(self._fusion, self._fusion.accumulate_utterance(utterance))
