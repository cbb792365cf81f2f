"""Reading training speech as short chunks, with speed perturbation and channel simulation."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from speakerid.augmentation.channels import Augmenter, change_speed
from speakerid.data.recordings import Recording
from speakerid.errors import AudioError
from speakerid.features.precomputed import FeatureUtterance, PrecomputedFeatures
from speakerid.features.utterance import FRAMES_PER_SECOND, Preprocessor, Utterance
from speakerid.streams.gmm import FrameSource

CHUNK_SECONDS = 4.5  # About the duration of a test clip.
WORD_SECONDS_RANGE = (0.4, 1.2)
SPEEDS = (1.0, 0.9, 1.1)  # Each speed of a speaker counts as another speaker.


def get_narrowband_mask(frontends: Sequence[FrameSource]) -> list[bool]:
    """Return a mask of the narrowband `frontends`, or all True if none is narrowband."""
    mask = [frontend.is_narrow for frontend in frontends]
    return mask if any(mask) else [True] * len(mask)


class TrainingReader:
    """Reads and augments training audio, extracts its frames, and collects errors and warnings.

    Attributes
    ----------
    seconds
        The duration of the speech that was read.
    failures
        The error message of each unusable recording, by its id.
    """

    def __init__(
        self,
        preprocessor: Preprocessor | PrecomputedFeatures,
        frontends: tuple[FrameSource, ...],
        augmenter: Augmenter | None,
        seed: list[int],
    ) -> None:
        self.preprocessor = preprocessor
        self.frontends = frontends
        self.augmenter = augmenter
        self.rng = np.random.default_rng(seed)
        self.seconds = 0.0
        self.failures: dict[str, str] = {}
        self.warnings: list[str] = []

    def iter_utterances(self, recordings: Iterable[Recording]) -> Iterator[Any]:
        """Yield each `Utterance` or `FeatureUtterance` of `recordings` that contains speech.

        An unusable recording is skipped, and its error message is added to `failures`.
        """
        for recording in recordings:
            try:
                utterances = self.preprocessor.read_utterances(recording)
                for utterance in utterances:
                    self.seconds += utterance.speech_seconds
                    yield utterance
                self.warnings += utterances.source.warnings
            except AudioError as error:
                self.failures[recording.id] = str(error)

    def iter_chunks(self, utterance: Any, speed: float = 1, fraction: float = 1) -> Iterator[Any]:
        """Split `utterance` into chunks of about `CHUNK_SECONDS`, and yield the usable ones.

        `utterance` is an `Utterance` or a `FeatureUtterance`, and the chunks have the same type.
        `speed` is the speed perturbation factor for audio, and `fraction` the probability that a
        chunk is kept.
        """
        is_audio = isinstance(utterance, Utterance)
        samples = change_speed(utterance.cleaned, speed) if is_audio else utterance.samples
        chunk_count = max(round(len(samples) / utterance.rate / CHUNK_SECONDS), 1)
        for chunk_samples in np.array_split(samples, chunk_count):
            if self.rng.random() >= fraction:
                continue
            if not is_audio:
                yield FeatureUtterance(chunk_samples)
            elif not (chunk := Utterance(chunk_samples, utterance.preprocessor)).rejection_reason:
                yield chunk

    def crop_word(self, chunk: Utterance) -> Utterance:
        """Return a crop around a random speech frame of `chunk`, or `chunk` if it is rejected.

        The duration is sampled uniformly from `WORD_SECONDS_RANGE`.
        """
        centre_seconds = self.rng.choice(np.flatnonzero(chunk.is_speech)) / FRAMES_PER_SECOND
        half_duration = self.rng.uniform(*WORD_SECONDS_RANGE) / 2
        word = chunk.crop(centre_seconds - half_duration, centre_seconds + half_duration)
        return chunk if word.rejection_reason else word

    def extract_frames(
        self, chunk: Any, augment_probability: float = 0, telephone_probability: float = 0
    ) -> dict[int, np.ndarray]:
        """Return each stream's (n_frames, n_features) frames of `chunk`, by stream index.

        Wideband streams are omitted if the chunk is narrowband.

        Parameters
        ----------
        augment_probability
            The probability of first applying a random channel, if there is an augmenter.
        telephone_probability
            The probability that the random channel is a telephone channel.
        """
        narrowband_mask = get_narrowband_mask(self.frontends)
        has_wideband_streams = not all(narrowband_mask)  # Otherwise, skip bandwidth detection.
        omit_wideband = has_wideband_streams and chunk.is_narrow
        if self.augmenter and self.rng.random() < augment_probability:
            is_telephone = self.rng.random() < telephone_probability
            channel = self.augmenter.sample_channel(self.rng, telephone=is_telephone)
            augmented = Utterance(channel(chunk.cleaned, self.rng), chunk.preprocessor)
            if not augmented.rejection_reason:  # The noise may have masked the speech.
                chunk = augmented
                omit_wideband = omit_wideband or (has_wideband_streams and chunk.is_narrow)
        return {
            stream_index: frontend.frames(chunk)
            for stream_index, frontend in enumerate(self.frontends)
            if narrowband_mask[stream_index] or not omit_wideband
        }
