"""The back end of the embedding stream: its centering, its distortion detector and its cohort."""

from dataclasses import dataclass, replace

import numpy as np
from sklearn.neural_network import MLPClassifier

import speakerid as sid
from speakerid.augmentation.channels import Augmenter
from speakerid.augmentation.distortions import sample_distortion
from speakerid.calibration.simulation import sample_channel
from speakerid.data.audio import read_pieces
from speakerid.features.utterance import Preprocessor, Utterance
from speakerid.parallel import Workers
from speakerid.scoring.fusion import FusedStream
from speakerid.scoring.normalization import Cohort
from speakerid.streams.base import l2_normalize
from speakerid.streams.embedding import EmbeddingStream

# Whether each version of a speaker is severely distorted. The first version is as recorded, and
# the other natural ones pass through a channel.
IS_DISTORTED = np.array([False, False, False, True, False, True, True])
COHORT_VERSION_COUNT = 4  # The remaining versions train only the distortion detector.
MAX_CLIP_SECONDS = 4
CROP_PROBABILITY, CROP_SECONDS = 0.3, (0.5, 2)
STEPS_PER_SECOND = 25
NEAREST_COUNT = 200  # Cohort members that adaptive S-norm uses.
DETECTOR_UNITS, DETECTOR_PENALTY, DETECTOR_EPOCHS = 32, 0.3, 25


@dataclass(frozen=True)
class CohortSampler:
    """Accumulates the versions of one speaker."""

    stream: EmbeddingStream
    preprocessor: Preprocessor
    augmenter: Augmenter

    def __call__(self, task: tuple[int, list[sid.Recording]]) -> np.ndarray:
        """Return (n_versions, 3, C) statistics, with zeros for a rejected clip."""
        seed, recordings = task
        rng, rate = np.random.default_rng(seed), self.preprocessor.rate
        channels = [None] + [
            sample_distortion(rng) if is_distorted else sample_channel(self.augmenter, rng)
            for is_distorted in IS_DISTORTED[1:]
        ]
        statistics = np.stack([self.stream.empty] * len(channels))
        for index, channel in enumerate(channels):
            samples = next(read_pieces(recordings[index % len(recordings)], rate))
            samples = samples[: MAX_CLIP_SECONDS * rate]
            utterance = Utterance(channel(samples, rng) if channel else samples, self.preprocessor)
            if utterance.rejection_reason:
                continue
            steps = self.stream.compute_frame_statistics(utterance).values
            if index and rng.random() < CROP_PROBABILITY:
                length = min(round(STEPS_PER_SECOND * rng.uniform(*CROP_SECONDS)), len(steps))
                steps = steps[rng.integers(len(steps) - length + 1) :][:length]
            statistics[index] = steps.sum(axis=0)
        return statistics


def accumulate_cohort(sampler: CohortSampler, speakers: list[list[sid.Recording]]) -> np.ndarray:
    """Return the (n_speakers, n_versions, 3, C) statistics of the cohort."""
    tasks = list(enumerate(speakers))
    return np.stack(list(Workers().map(sampler, tasks, "Embedding the cohort", fork=True)))


def fit_distortion_detector(
    pooled: np.ndarray, is_distorted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit an MLP to (n, D) `pooled`. Return its (D + 1, H) and (H + 1,) weights, biases last."""
    means, deviations = pooled.mean(axis=0), pooled.std(axis=0) + 1e-3
    random_state = np.random.RandomState(0)  # An integer would repeat one order in every epoch.
    classifier = MLPClassifier((DETECTOR_UNITS,), alpha=DETECTOR_PENALTY, random_state=random_state)
    standardized = (pooled - means) / deviations
    for _ in range(DETECTOR_EPOCHS):
        classifier.partial_fit(standardized, is_distorted, classes=[False, True])
    hidden_weights = classifier.coefs_[0] / deviations[:, None]
    hidden = np.vstack([hidden_weights, classifier.intercepts_[0] - means @ hidden_weights])
    output = np.append(classifier.coefs_[1], classifier.intercepts_[1])
    return hidden.astype(np.float32), output.astype(np.float32)


def fit_back_end(stream: EmbeddingStream, statistics: np.ndarray) -> FusedStream:
    """Fit the stream to the result of `accumulate_cohort`.

    The cohort includes the distorted versions, which lowers the normalized scores of such audio.
    """
    has_speech = statistics.any(axis=(2, 3))
    members, version_indices = statistics[has_speech], np.nonzero(has_speech)[1]
    is_distorted = IS_DISTORTED[version_indices]
    center = l2_normalize(stream.network.project(members[~is_distorted])).mean(axis=0)
    hidden, output = fit_distortion_detector(stream.network.pool(members), is_distorted)
    stream = replace(
        stream,
        whitening=np.vstack([np.eye(len(center)), -center]).astype(np.float32),
        distortion_hidden=hidden,
        distortion_output=output,
    )
    models = stream.model(members[version_indices < COHORT_VERSION_COUNT])
    cohort = Cohort("adaptive-s", models, None, 0, NEAREST_COUNT)
    return FusedStream(stream, cohort)
