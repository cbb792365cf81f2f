"""Building the cohorts for score normalization.

Besides speakers, an ISV cohort holds channel models: each is the mean of several speakers through
one simulated channel. Speech from a similar channel scores high against these models, so
normalization removes much of the score bias that a shared channel causes.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from speakerid.augmentation.channels import truncate_recording
from speakerid.data.recordings import Recording
from speakerid.features.utterance import Preprocessor, Utterance
from speakerid.parallel import Workers
from speakerid.scoring.normalization import MIN_COHORT_SIZE, Cohort, Norm
from speakerid.streams import Isv
from speakerid.training.blocks import collect_blocks
from speakerid.training.corpus import Corpus
from speakerid.training.reader import CHUNK_SECONDS, TrainingReader
from speakerid.training.stages import CohortStage, TrainingContext

MAX_COHORT_BYTES = 21 << 20
MAX_COHORT_SIZE = 600
PROBE_SIZE_FACTOR = 1.6  # The size of a member with its probe, relative to its model.
SUFFICIENT_MEMBER_SECONDS = 20
MIN_SPEAKERS_FOR_CHANNELS = 40
SPEAKERS_PER_CHANNEL = 14
TELEPHONE_PROBABILITY = 0.15


class _ChannelTask(NamedTuple):
    channel_index: int
    recordings: list[Recording]


@dataclass(frozen=True)
class CohortBuilder:
    """Builds a cohort for each stream from the corpus, without `excluded_speakers`."""

    corpus: Corpus
    context: TrainingContext
    workers: Workers
    streams: Sequence[Any]
    excluded_speakers: Collection[int]

    def build(self, norm: Norm, key: str) -> list[Cohort] | None:
        """Return one cohort per stream, or None if one has fewer than `MIN_COHORT_SIZE` models.

        `norm` is the score normalization method, and `key` the cache key of the cohort stage.
        """
        cohort_size = self._choose_cohort_size()
        channel_count = min(cohort_size, len(self._speaker_indices)) // 3
        channel_models = self._build_channel_models(channel_count)
        members = self._select_members(cohort_size - len(channel_models))
        stage = CohortStage(self.context, key, tuple(self.streams), members)
        shards = self.corpus.shards
        results = list(self.workers.map(stage, shards, "Building the cohort", fork=True))

        cohorts = []
        for stream_index in range(len(self.streams)):
            models: list[Any] = collect_blocks(results, f"models{stream_index}")
            if sum(map(len, models)) < MIN_COHORT_SIZE:
                return None
            models += [
                models_by_stream[stream_index][None]
                for models_by_stream in channel_models
                if stream_index in models_by_stream
            ]
            probes = collect_blocks(results, f"probes{stream_index}")
            frames = np.concatenate(probes) if probes else None
            cohorts.append(Cohort(norm, np.concatenate(models), frames))
        return cohorts

    @property
    def _speaker_indices(self) -> np.ndarray:
        """The indices of the corpus's speakers, without `excluded_speakers`."""
        return np.setdiff1d(np.arange(self.corpus.speaker_count), list(self.excluded_speakers))

    def _choose_cohort_size(self) -> int:
        """Return the number of cohort members that fit in `MAX_COHORT_BYTES`.

        The result is clipped to the range from ``5 * MIN_COHORT_SIZE`` to `MAX_COHORT_SIZE`.
        """
        member_bytes = sum(
            stream.model(stream.empty).nbytes * (1 if stream.is_symmetric else PROBE_SIZE_FACTOR)
            for stream in self.streams
        )
        return int(np.clip(MAX_COHORT_BYTES // member_bytes, 5 * MIN_COHORT_SIZE, MAX_COHORT_SIZE))

    def _select_members(self, max_count: int) -> frozenset[tuple[int, float]]:
        """Select up to `max_count` (speaker index, speed) pairs as cohort members.

        Speakers with more speech have priority. Speed-perturbed copies fill the remainder.
        """
        rng, speaker_indices = np.random.default_rng(self.context.seed), self._speaker_indices
        seconds = np.minimum(self.corpus.speaker_seconds, SUFFICIENT_MEMBER_SECONDS)[
            speaker_indices
        ]
        priorities = seconds * rng.uniform(0.5, 1, len(seconds))
        speakers = speaker_indices[np.argsort(-priorities)[:max_count]].tolist()
        members = [(speaker, 1.0) for speaker in speakers]
        perturbed_members = [
            (speaker, speed) for speaker in speakers for speed in self.context.speeds[1:]
        ]
        members += [perturbed_members[index] for index in rng.permutation(len(perturbed_members))]
        return frozenset(members[:max_count])

    def _build_channel_models(self, count: int) -> list[dict[int, np.ndarray]]:
        """Return the models of `count` simulated channels, each keyed by stream index.

        The list is empty unless all streams are `Isv`, augmentation is enabled, and there are at
        least `MIN_SPEAKERS_FOR_CHANNELS` speakers.
        """
        is_isv = all(isinstance(stream, Isv) for stream in self.streams)
        has_min_speaker_count = len(self._speaker_indices) >= MIN_SPEAKERS_FOR_CHANNELS
        if not (is_isv and has_min_speaker_count and self.context.augmenter):
            return []
        rng = np.random.default_rng(self.context.seed)
        speaker_recordings = [
            group.recordings
            for group in self.corpus.groups
            if group.is_first and group.speaker_index not in self.excluded_speakers
        ]
        tasks = []
        for channel_index in range(count):
            indices = rng.permutation(len(speaker_recordings))[:SPEAKERS_PER_CHANNEL]
            recordings = [
                speaker_recordings[index][rng.integers(len(speaker_recordings[index]))]
                for index in indices
            ]
            clips = [truncate_recording(recording, CHUNK_SECONDS) for recording in recordings]
            tasks.append(_ChannelTask(channel_index, clips))
        build_models = _ChannelModelBuilder(self.context, tuple(self.streams))
        return list(self.workers.map(build_models, tasks, "Simulating channels", fork=True))


@dataclass(frozen=True)
class _ChannelModelBuilder:
    """A callable that builds one simulated channel's models, keyed by stream index."""

    context: TrainingContext
    streams: tuple[Isv, ...]

    def __call__(self, task: _ChannelTask) -> dict[int, np.ndarray]:
        """Pass the task's recordings through one random channel, and average their models."""
        context, preprocessor = self.context, self.context.preprocessor
        assert context.augmenter and isinstance(preprocessor, Preprocessor)
        seed = [context.seed, task.channel_index, *b"channel"]
        reader = TrainingReader(preprocessor, context.frontends, None, seed)
        is_telephone = reader.rng.random() < TELEPHONE_PROBABILITY
        channel = context.augmenter.sample_channel(reader.rng, telephone=is_telephone)
        speaker_models = defaultdict(list)
        for utterance in reader.iter_utterances(task.recordings):
            augmented = Utterance(channel(utterance.cleaned, reader.rng), preprocessor)
            if augmented.rejection_reason:
                continue
            for index, frames in reader.extract_frames(augmented).items():
                stream = self.streams[index]
                speaker_models[index].append(stream.model(stream.statistics(frames)))
        return {
            index: self.streams[index].quantize(np.mean(models, axis=0, dtype=np.float32))
            for index, models in speaker_models.items()
            if len(models) > SPEAKERS_PER_CHANNEL // 2
        }
