"""A sliding buffer of a live stream, with incremental voice activity detection."""

from collections.abc import Iterator

import numpy as np
lazy import soxr

from speakerid.data.audio import MAX_RATE, MIN_RATE
from speakerid.errors import require
from speakerid.features.utterance import FRAMES_PER_SECOND, Preprocessor, Utterance

# Lengths in frames of 10 ms.
STEP_FRAMES = 20  # The VAD advances in fixed steps, so that chunk sizes do not affect the result.
LOOKAHEAD_FRAMES, LOOKBACK_FRAMES = 16, 176  # The VAD's context around a step.
BUFFER_FRAMES = 1000

MAX_APPEND_SAMPLES = 1 << 16
SPEECH_THRESHOLD = 0.5


class SpeechBuffer:
    """The last 10 s of samples and speech probabilities. Frame 0 is the start of the stream."""

    def __init__(self, preprocessor: Preprocessor, rate: int) -> None:
        require(
            MIN_RATE <= rate <= MAX_RATE, f"rate is {rate} Hz; expected {MIN_RATE} to {MAX_RATE}"
        )
        self._preprocessor = preprocessor
        self._hop_samples = round(preprocessor.rate / FRAMES_PER_SECOND)
        self._resampler = None
        if rate != preprocessor.rate:
            self._resampler = soxr.ResampleStream(rate, preprocessor.rate, 1)
        self._first_frame = 0  # The frame at index 0 of both arrays.
        self._samples = np.zeros(0, np.float32)
        self._speech_probabilities = np.zeros(0, np.float32)

    @property
    def end_frame(self) -> int:
        """The first frame that the VAD has not processed."""
        return self._first_frame + len(self._speech_probabilities)

    def to_seconds(self, frame: int) -> float:
        """Convert a frame index to seconds from the start of the stream."""
        return round(frame * self._hop_samples / self._preprocessor.rate, 3)

    def append(self, samples: np.ndarray) -> Iterator[np.ndarray]:
        """Append samples, and yield the speech mask of each step that they complete."""
        for start in range(0, len(samples), MAX_APPEND_SAMPLES):
            self._append_resampled(samples[start : start + MAX_APPEND_SAMPLES], is_last=False)
            while self._pending_frame_count >= STEP_FRAMES + LOOKAHEAD_FRAMES:
                yield self._run_vad(STEP_FRAMES)

    def flush(self) -> Iterator[np.ndarray]:
        """Yield the speech masks of the remaining frames, at the end of the stream."""
        self._append_resampled(np.zeros(0, np.float32), is_last=True)
        while self._pending_frame_count:
            yield self._run_vad(min(self._pending_frame_count, STEP_FRAMES))

    def get_speech_frames(self, start: int) -> np.ndarray:
        """Return the indices of the buffered speech frames that are at least `start`."""
        frames = self._first_frame + np.flatnonzero(self._speech_probabilities > SPEECH_THRESHOLD)
        return frames[frames >= start]

    def get_utterance(self, start: int, end: int) -> Utterance:
        """Return the frame range [`start`, `end`), clipped to the buffer, as an utterance."""
        start_index = max(start - self._first_frame, 0)
        end_index = min(end, self.end_frame) - self._first_frame
        samples = self._samples[start_index * self._hop_samples : end_index * self._hop_samples]
        offset = self.to_seconds(self._first_frame + start_index)
        probabilities = self._speech_probabilities[start_index:end_index]
        return Utterance(samples, self._preprocessor, offset, probabilities)

    @property
    def _pending_frame_count(self) -> int:
        """The number of buffered frames that the VAD has not processed."""
        return len(self._samples) // self._hop_samples - len(self._speech_probabilities)

    def _append_resampled(self, samples: np.ndarray, is_last: bool) -> None:
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, is_last)
        self._samples = np.concatenate([self._samples, samples])

    def _run_vad(self, frame_count: int) -> np.ndarray:
        """Classify the next `frame_count` frames, and trim the buffer to `BUFFER_FRAMES`."""
        start = len(self._speech_probabilities)
        end = start + frame_count
        context_start, context_end = max(start - LOOKBACK_FRAMES, 0), end + LOOKAHEAD_FRAMES
        context = self._samples[context_start * self._hop_samples : context_end * self._hop_samples]
        context_probabilities = Utterance(context, self._preprocessor).speech_probabilities
        probabilities = context_probabilities[start - context_start : end - context_start]

        dropped_count = max(end - BUFFER_FRAMES, 0)
        self._first_frame += dropped_count
        self._samples = self._samples[dropped_count * self._hop_samples :]
        retained = self._speech_probabilities[dropped_count:]
        self._speech_probabilities = np.concatenate([retained, probabilities])
        return probabilities > SPEECH_THRESHOLD
