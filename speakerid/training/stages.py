"""The stages of training that read audio: frames, statistics and cohort models."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import add
from typing import Any

import numpy as np

from speakerid.augmentation.channels import Augmenter
from speakerid.features.precomputed import PrecomputedFeatures
from speakerid.features.store import ArrayWriter, Store, StoredArray, compute_cache_key
from speakerid.features.utterance import Preprocessor
from speakerid.streams.gmm import FrameSource
from speakerid.streams.isv import subtract_speaker_mean
from speakerid.streams.subspace import Alignment
from speakerid.training.corpus import RecordingGroup, Shard
from speakerid.training.reader import SPEEDS, TrainingReader

MAX_BUFFERED_CHUNKS = 200  # Per speaker. ISV computes the speaker mean within each buffer.
COHORT_CHUNKS = 8  # The maximum number of chunks in a cohort member's model.
COHORT_PROBE_FRAMES = 300


@dataclass(frozen=True)
class ShardResult:
    """The output of one stage for one shard. `blocks` is keyed by name and stream index."""

    blocks: dict[str, tuple[StoredArray, ...]]
    seconds: float
    failures: dict[str, str]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class TrainingContext:
    """The inputs that all stages share. `key` is a hash of every other field except `store`."""

    store: Store
    key: str
    preprocessor: Preprocessor | PrecomputedFeatures
    frontends: tuple[FrameSource, ...]
    augmenter: Augmenter | None
    seed: int

    @property
    def speeds(self) -> tuple[float, ...]:
        """The speed perturbation factors: `SPEEDS`, or only 1.0 without augmentation."""
        return SPEEDS if self.augmenter else SPEEDS[:1]


@dataclass(frozen=True)
class Stage(ABC):
    """A training step that processes one shard, and caches its result in the feature store.

    `key` is a hash of all the stage's inputs except the shard.
    """

    context: TrainingContext
    key: str

    @property
    @abstractmethod
    def seed_label(self) -> bytes:
        """A per-stage suffix of the random seed, which decorrelates the stages."""

    @abstractmethod
    def process_group(
        self, writer: ArrayWriter, reader: TrainingReader, group: RecordingGroup
    ) -> None:
        """Write the arrays of one speaker's recordings."""

    def __call__(self, shard: Shard) -> ShardResult:
        """Return the cached result for `shard`, or compute and cache it."""
        context, store = self.context, self.context.store
        key = compute_cache_key(str(store.directory), self.key, shard.key)
        result = store.get(key, ShardResult)
        if result and all(blocks[-1].is_complete for blocks in result.blocks.values()):
            return result
        seed = [context.seed, shard.index, *self.seed_label]
        reader = TrainingReader(context.preprocessor, context.frontends, context.augmenter, seed)
        with store.open_array_writer(key) as writer:
            for group in shard.groups:
                self.process_group(writer, reader, group)
            blocks = writer.blocks()
        result = ShardResult(blocks, reader.seconds, reader.failures, tuple(reader.warnings))
        store.put(key, result)
        return result


@dataclass(frozen=True)
class FrameStage(Stage):
    """Writes the labelled ``frames`` of a `fraction` of the speech, some of it augmented."""

    fraction: float

    seed_label = b"FramePass"

    def process_group(
        self, writer: ArrayWriter, reader: TrainingReader, group: RecordingGroup
    ) -> None:
        """Write each stream's frames of the group's recordings, labelled by speaker."""
        needs_chunks = self.fraction < 1 or self.context.augmenter
        label = len(SPEEDS) * group.speaker_index
        for utterance in reader.iter_utterances(group.recordings):
            chunks = reader.iter_chunks(utterance, fraction=self.fraction)
            for chunk in chunks if needs_chunks else [utterance]:
                stream_frames = reader.extract_frames(chunk, augment_probability=0.4)
                for stream_index, frames in stream_frames.items():
                    _write_labelled_rows(writer, f"frames{stream_index}", frames, label)


@dataclass(frozen=True)
class StatisticsStage(Stage):
    """Writes the labelled, whitened ``statistics`` of short chunks and their augmented copies.

    With `subtract_speaker`, each speaker's mean is subtracted, and speeds are not perturbed.
    """

    alignments: tuple[Alignment, ...]
    subtract_speaker: bool

    seed_label = b"StatisticsPass"

    def process_group(
        self, writer: ArrayWriter, reader: TrainingReader, group: RecordingGroup
    ) -> None:
        """Write each stream's whitened statistics of the group's chunks, in float16."""
        buffers: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)

        def flush_buffer(stream_index: int, label: int) -> None:
            whitened = np.stack(buffers.pop((stream_index, label)))
            if self.subtract_speaker:
                whitened = subtract_speaker_mean(whitened)
            _write_labelled_rows(
                writer, f"statistics{stream_index}", whitened.astype(np.float16), label
            )

        for label, stream_frames in self._iter_examples(reader, group):
            for stream_index, frames in stream_frames.items():
                alignment, buffer = self.alignments[stream_index], buffers[stream_index, label]
                buffer.append(alignment.whiten_statistics(alignment.accumulate(frames)))
                if len(buffer) == MAX_BUFFERED_CHUNKS:
                    flush_buffer(stream_index, label)
        for stream_index, label in list(buffers):
            flush_buffer(stream_index, label)

    def _iter_examples(
        self, reader: TrainingReader, group: RecordingGroup
    ) -> Iterator[tuple[int, dict[int, np.ndarray]]]:
        """Yield (label, frames by stream index) for each chunk and its augmented copies."""
        speeds = SPEEDS[:1] if self.subtract_speaker else self.context.speeds
        for utterance in reader.iter_utterances(group.recordings):
            for label, speed in enumerate(speeds, len(SPEEDS) * group.speaker_index):
                for chunk in reader.iter_chunks(utterance, speed):
                    for stream_frames in self._iter_augmented_frames(reader, chunk):
                        yield label, stream_frames

    def _iter_augmented_frames(
        self, reader: TrainingReader, chunk: Any
    ) -> Iterator[dict[int, np.ndarray]]:
        """Yield the frames of `chunk` and, with an augmenter, of three augmented copies."""
        yield reader.extract_frames(chunk)
        if self.context.augmenter:
            yield reader.extract_frames(chunk, augment_probability=1)
            yield reader.extract_frames(chunk, augment_probability=1, telephone_probability=0.6)
            # Phonetic variability is much larger in a word than in a sentence.
            yield reader.extract_frames(reader.crop_word(chunk), augment_probability=0.5)


@dataclass(frozen=True)
class CohortStage(Stage):
    """Writes the cohort's ``models``, and its ``probes`` for asymmetric streams.

    `members` holds pairs of a speaker index and a speed.
    """

    streams: tuple[Any, ...]
    members: frozenset[tuple[int, float]]

    seed_label = b"CohortPass"

    def process_group(
        self, writer: ArrayWriter, reader: TrainingReader, group: RecordingGroup
    ) -> None:
        """Write a cohort member for each selected speed of the group's speaker."""
        for speed in self.context.speeds:
            if not group.is_first or (group.speaker_index, speed) not in self.members:
                continue
            utterances = reader.iter_utterances(group.recordings)
            chunks = (
                chunk for utterance in utterances for chunk in reader.iter_chunks(utterance, speed)
            )
            chunk_frames = [
                reader.extract_frames(chunk, augment_probability=0.6)
                for chunk in islice(chunks, COHORT_CHUNKS)
            ]
            for stream_index in range(len(self.streams)):
                member_frames = [
                    frames_by_stream[stream_index]
                    for frames_by_stream in chunk_frames
                    if stream_index in frames_by_stream
                ]
                if member_frames:
                    self._write_member(writer, stream_index, member_frames)

    def _write_member(
        self, writer: ArrayWriter, stream_index: int, chunk_frames: list[np.ndarray]
    ) -> None:
        """Write one stream's model of `chunk_frames`, and a probe if the stream is asymmetric."""
        stream = self.streams[stream_index]
        stats = reduce(add, map(stream.statistics, chunk_frames))
        writer.add(f"models{stream_index}", stream.model(stats)[None])
        if not stream.is_symmetric:
            shape = 1, COHORT_PROBE_FRAMES, stream.ubm.n_features
            writer.add(f"probes{stream_index}", np.resize(np.concatenate(chunk_frames), shape))


def _write_labelled_rows(writer: ArrayWriter, name: str, rows: np.ndarray, label: int) -> None:
    """Write `rows`, and their label in the run-length encoding that `LabelledBlocks` reads."""
    writer.add(name, rows)
    writer.add(f"{name}-runs", np.array([[label, len(rows)]]))
