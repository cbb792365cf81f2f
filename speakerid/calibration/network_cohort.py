"""Fitting the backend of an external network: its mean embedding, WCCN and cohort."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from speakerid.augmentation.channels import Augmenter, Sounds, change_speed
from speakerid.calibration.pairing import list_entries_and_speakers
from speakerid.calibration.training import MIN_NONTARGETS, MIN_TARGETS
from speakerid.data.audio import read_pieces
from speakerid.data.recordings import Catalog, Recording
from speakerid.data.trials import Trials
from speakerid.errors import AudioError
from speakerid.features.utterance import Preprocessor, Utterance
from speakerid.parallel import Workers, limit_blas_threads
from speakerid.scoring.fusion import FusedStream, Fusion
from speakerid.scoring.networks import replace_network_stream
from speakerid.scoring.normalization import Cohort
from speakerid.streams.onnx import EmbeddingSum, OnnxStream

MIN_SPEAKERS, MAX_SPEAKERS = 10, 1000
COHORT_FRACTION = 1 / 3  # The fraction of a trial list's speakers used as the cohort.
MAX_SPEED_PERTURBED_SPEAKERS = 200  # Smaller cohorts are extended by speed perturbation.
PERTURBED_SPEEDS = (0.9, 1.1)
MAX_CLIPS, CLIP_SECONDS = 2, 4
MIN_AUGMENTED_SECONDS = 1
TELEPHONE_PROBABILITY = 0.35
TOP_COHORT_FRACTION = 0.1
# The network is trained for cosine scoring, so full whitening reduces its accuracy.
WCCN_SHRINKAGE = 5


class _SpeakerTask(NamedTuple):
    recordings: list[Recording]
    speed: float
    seed: list[int]


class _SpeakerEmbeddings(NamedTuple):
    clean: list[EmbeddingSum]
    augmented: list[EmbeddingSum]


def fit_network_backend(
    fusion: Fusion,
    speakers: Sequence[list[Recording]],
    sounds: tuple[Sounds, Sounds],
    seed: int,
    workers: Workers,
) -> Fusion:
    """Fit the mean, the WCCN transform and the cohort of the fusion's network.

    Parameters
    ----------
    speakers
        The recordings of each speaker. With fewer than `MIN_SPEAKERS`, `fusion` is returned as is.
    sounds
        Noises and impulse responses for augmentation.
    """
    preprocessor, stream = fusion.preprocessor, fusion.find_stream(OnnxStream)
    assert isinstance(preprocessor, Preprocessor) and stream
    speeds = (1.0, *PERTURBED_SPEEDS) if len(speakers) < MAX_SPEED_PERTURBED_SPEAKERS else (1.0,)
    speaker_indices = np.random.default_rng(seed).permutation(len(speakers))[:MAX_SPEAKERS]
    tasks = [
        _SpeakerTask(speakers[speaker_index], speed, [seed, speaker_index, speed_index])
        for speaker_index in speaker_indices
        for speed_index, speed in enumerate(speeds)
    ]
    embedder = _SpeakerEmbedder(stream, preprocessor, Augmenter(preprocessor.rate, *sounds))
    results = workers.map(embedder, tasks, "Embedding", fork=True)
    members = [result for result in results if result.clean]
    if len(members) < MIN_SPEAKERS * len(speeds):
        return fusion

    speaker_embeddings = [
        np.array([clip.mean for clip in clean + augmented]) for clean, augmented in members
    ]
    with limit_blas_threads():
        centre = np.concatenate(speaker_embeddings).mean(axis=0).astype(np.float32)
        whitening = compute_wccn(speaker_embeddings).astype(np.float32)
    stream = replace(stream, centre=centre, whitening=whitening)
    models = np.stack([stream.model(sum(member.clean, stream.empty)) for member in members])
    cohort = Cohort("adaptive-s", models, nearest_share=TOP_COHORT_FRACTION)
    return replace_network_stream(fusion, FusedStream(stream, cohort))


def compute_wccn(groups: Sequence[np.ndarray], shrinkage: float = WCCN_SHRINKAGE) -> np.ndarray:
    """Return the (D, D) within-class covariance normalization of Hatch et al. (2006).

    Parameters
    ----------
    groups
        One (n_clips, D) array of embeddings for each speaker.
    shrinkage
        This multiple of the mean variance is added to the covariance's diagonal.
    """
    residuals = np.concatenate([group - group.mean(axis=0) for group in groups])
    eigenvalues, eigenvectors = np.linalg.eigh(residuals.T @ residuals)
    relative_variances = eigenvalues / (eigenvalues.mean() + 1e-30)
    return eigenvectors / np.sqrt(relative_variances + shrinkage) @ eigenvectors.T


def fit_cohort_on_trials(
    fusion: Fusion,
    trials: Trials,
    catalogs: tuple[Catalog, Catalog],
    sounds: tuple[Sounds, Sounds],
    seed: int,
    workers: Workers,
) -> tuple[Fusion, Trials]:
    """Fit the network's backend on a speaker subset. Return the fusion and remaining trials.

    Cohort members get lower normalized scores, so calibrating on them would lower the thresholds.
    If too few speakers or trials would remain, the arguments are returned unchanged.
    """
    trials = trials.in_name_order()[0]
    if trials.labels is None:
        return fusion, trials
    recording_lists, speaker_ids = list_entries_and_speakers(trials, *catalogs)
    enrolled_ids = np.unique(speaker_ids[: len(trials.models)])
    cohort_size = min(int(COHORT_FRACTION * len(enrolled_ids)), MAX_SPEAKERS)
    cohort_ids = np.random.default_rng(seed).permutation(enrolled_ids)[:cohort_size]
    model_in_cohort, test_in_cohort = np.split(
        np.isin(speaker_ids, cohort_ids), [len(trials.models)]
    )
    is_kept = ~(model_in_cohort[trials.model_index] | test_in_cohort[trials.test_index])

    target_count = np.count_nonzero(trials.labels & is_kept)
    nontarget_count = np.count_nonzero(~trials.labels & is_kept)
    min_targets = MIN_TARGETS if trials.labels.any() else 0
    if cohort_size < MIN_SPEAKERS or target_count < min_targets or nontarget_count < MIN_NONTARGETS:
        return fusion, trials
    speakers = [
        [
            recording
            for index in np.flatnonzero(speaker_ids == speaker_id)
            for recording in recording_lists[index]
        ]
        for speaker_id in cohort_ids
    ]
    return fit_network_backend(fusion, speakers, sounds, seed, workers), trials.select(is_kept)


@dataclass(frozen=True, eq=False)
class _SpeakerEmbedder:
    """Embeds up to `MAX_CLIPS` clean clips of a speaker, and one channel-augmented crop."""

    stream: OnnxStream
    preprocessor: Preprocessor
    augmenter: Augmenter

    def __call__(self, task: _SpeakerTask) -> _SpeakerEmbeddings:
        rng, clips = np.random.default_rng(task.seed), []
        for index in rng.permutation(len(task.recordings))[:MAX_CLIPS]:
            try:
                samples = next(read_pieces(task.recordings[index], self.preprocessor.rate))
            except AudioError:  # Training and calibration report unreadable recordings.
                continue
            clips.append(self._crop_randomly(change_speed(samples, task.speed), CLIP_SECONDS, rng))
        if not clips:
            return _SpeakerEmbeddings([], [])
        crop = self._crop_randomly(clips[0], rng.uniform(MIN_AUGMENTED_SECONDS, CLIP_SECONDS), rng)
        channel = self.augmenter.sample_channel(rng, telephone=rng.random() < TELEPHONE_PROBABILITY)
        return _SpeakerEmbeddings(self._embed_clips(clips), self._embed_clips([channel(crop, rng)]))

    def _crop_randomly(
        self, samples: np.ndarray, seconds: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Crop at most `seconds` from the (n_samples,) `samples`, at a random offset."""
        length = min(round(seconds * self.preprocessor.rate), len(samples))
        start = rng.integers(len(samples) - length + 1)
        return samples[start : start + length]

    def _embed_clips(self, clips: list[np.ndarray]) -> list[EmbeddingSum]:
        """Return the embedding statistics of each usable clip."""
        utterances = (Utterance(clip, self.preprocessor) for clip in clips)
        usable = (utterance for utterance in utterances if not utterance.rejection_reason)
        return [self.stream.accumulate(utterance) for utterance in usable]
