"""Training a fusion: frames, UBMs, subspaces and cohorts, each sized to the data."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from speakerid.errors import SpeakerIdError, warn
from speakerid.features.store import compute_cache_key
from speakerid.features.utterance import FRAMES_PER_SECOND
from speakerid.gmm import Mixture, Step, train_ubm
from speakerid.parallel import Workers
from speakerid.scoring.fusion import FusedStream, Fusion
from speakerid.scoring.normalization import MIN_COHORT_SIZE, Cohort
from speakerid.streams import GmmUbm, Isv, IVector, Stream
from speakerid.streams.base import l2_normalize
from speakerid.streams.plda import Plda
from speakerid.streams.subspace import MAX_RANK_PER_FEATURE, Alignment, Subspace, train_subspace
from speakerid.training.blocks import LabelledBlocks
from speakerid.training.cohort import CohortBuilder
from speakerid.training.corpus import Corpus
from speakerid.training.reader import get_narrowband_mask
from speakerid.training.settings import Settings
from speakerid.training.stages import (
    FrameStage,
    ShardResult,
    Stage,
    StatisticsStage,
    TrainingContext,
)

MIN_FRAMES_PER_COMPONENT = 250  # Limits the default `n_components`.
MAX_ALIGNMENT_FRAMES_PER_COMPONENT = 2500  # More frames do not improve an alignment UBM.
MIN_STREAM_FRAME_FRACTION = 0.2  # Relative to the stream with the most frames.
CHUNKS_PER_FACTOR, SPEAKERS_PER_FACTOR = 10, 2.5
SUBSPACE_ITERATIONS = 5
REESTIMATION_ITERATIONS = 2  # EM iterations that refit a UBM without the held-out speakers.
# A better-estimated session subspace also removes more speaker information, so the precision of
# ISV's prior is interpolated by the duration of the corpus.
PRIOR_SECONDS, PRIOR_PRECISIONS = (7200, 18_000), (2.5, 5.0)

log = logging.getLogger(__name__)


class FusionTrainer:
    """Trains the streams of one corpus.

    Each stage's cache key depends only on that stage's inputs. An interrupted run therefore
    resumes, and a run with different settings reuses the unaffected stages.

    Attributes
    ----------
    speech_seconds, failures
        After `train`: the duration of speech, and the error of each unusable recording by its id.
    """

    def __init__(
        self, corpus: Corpus, settings: Settings, context: TrainingContext, workers: Workers
    ) -> None:
        self.corpus = corpus
        self.settings = settings
        self.context = context
        self.workers = workers
        self.speech_seconds = 0.0
        self.failures = dict(corpus.failures)

    def train(self, excluded_speakers: frozenset[int] = frozenset()) -> Fusion:
        """Train the streams and their cohorts, and return the fusion.

        `excluded_speakers` are held out for calibration. The result then has the dimensions of
        the full fusion, and is derived from its cached frames, UBMs and statistics.
        """
        streams: Sequence[Stream]
        if self.settings.method == "gmm-ubm":
            streams = list(self._iter_gmm_ubm_streams(excluded_speakers))
        else:
            streams = list(self._iter_subspace_streams(excluded_speakers))
        cohorts = self._build_cohorts(streams, excluded_speakers)
        wideband_count = self.settings.count_wideband_streams(self.context.frontends)
        narrowband_mask = get_narrowband_mask(self.context.frontends)
        fused_streams = tuple(
            FusedStream(
                stream,
                cohort,
                wideband_weight=float(index < wideband_count),
                narrowband_weight=float(narrowband_mask[index]),
            )
            for index, (stream, cohort) in enumerate(zip(streams, cohorts, strict=True))
        )
        return Fusion(self.context.preprocessor, fused_streams)

    @cached_property
    def _frame_fraction(self) -> float:
        """The fraction of the speech on which the UBMs are trained."""
        if self.settings.method == "gmm-ubm":
            return 1.0
        n_components = self.settings.n_components or self.settings.defaults.components
        seconds = MAX_ALIGNMENT_FRAMES_PER_COMPONENT * n_components / FRAMES_PER_SECOND
        return min(seconds / self.corpus.seconds, 1.0)

    @cached_property
    def _frames(self) -> list[LabelledBlocks]:
        """The frames of each stream. Frontends with too few frames are removed from `context`."""
        results = self._run_frame_stage()

        frontends = self.context.frontends
        frames = [
            LabelledBlocks.from_results(results, f"frames{index}")
            for index in range(len(frontends))
        ]
        min_frame_count = MIN_STREAM_FRAME_FRACTION * max(blocks.row_count for blocks in frames)
        kept_indices = [
            index for index, blocks in enumerate(frames) if blocks.row_count >= min_frame_count
        ]
        if len(kept_indices) < len(frames):
            log.info("The audio is telephone-band, so the wideband streams are omitted.")
            kept_frontends = tuple(frontends[index] for index in kept_indices)
            self.context = replace(self.context, frontends=kept_frontends)
        return [frames[index] for index in kept_indices]

    def _run_frame_stage(self) -> list[ShardResult]:
        """Extract the frames of every shard, and report unusable recordings as warnings."""
        key = compute_cache_key(self.context.key, "labelled frames", self._frame_fraction)
        stage = FrameStage(self.context, key, self._frame_fraction)
        results = []
        for result in self._run_stage(stage, "Reading"):
            results.append(result)
            self.speech_seconds += result.seconds
            self.failures |= result.failures
            self.corpus.check_failures(self.failures)
        for message in self.failures.values():
            warn(f"skipped {message}")
        for result in results:
            for message in result.warnings:
                warn(message)
        return results

    @cached_property
    def _n_components(self) -> int:
        """The configured number of UBM components, or a default limited by the frame count."""
        frame_count = min(blocks.row_count for blocks in self._frames)
        max_components = max(
            _round_down_to_power_of_two(frame_count // MIN_FRAMES_PER_COMPONENT), 4
        )
        return self.settings.n_components or min(self.settings.defaults.components, max_components)

    @cached_property
    def _ubm_key(self) -> str:
        """The cache key of the inputs of UBM training."""
        inputs = self.context.key, self.corpus.key, self._frame_fraction
        return compute_cache_key(inputs, self._n_components, self.settings.start)

    @cached_property
    def _ubms(self) -> list[Mixture]:
        """The UBM of each stream, from the cache or newly trained."""
        return [
            self.context.store.get_or_compute(
                compute_cache_key(self._ubm_key, "ubm", index),
                Mixture,
                partial(self._train_ubm, index),
            )
            for index in range(len(self._frames))
        ]

    def _train_ubm(self, stream_index: int) -> Mixture:
        """Train one stream's UBM, resuming from and saving a checkpoint at each EM iteration."""
        store, stream_count = self.context.store, len(self._frames)
        key = compute_cache_key(self._ubm_key, "checkpoint", stream_index)

        def save_checkpoint(step: Step) -> None:
            store.put(key, replace(step, gain=min(step.gain, 1e300)))  # JSON has no infinity.
            if stream_count == 1:
                log.info("UBM %s", step.progress)

        ubm = train_ubm(
            self._frames[stream_index].blocks,
            self._n_components,
            start=self.settings.start,
            seed=self.settings.seed + stream_index,
            workers=self.workers,
            on_step=save_checkpoint,
            resume=store.get(key, Step),
        )
        if stream_count > 1 and (last_step := store.get(key, Step)):
            log.info("UBM %d of %d, %s", stream_index + 1, stream_count, last_step.progress)
        return ubm

    def _iter_gmm_ubm_streams(self, excluded_speakers: frozenset[int]) -> Iterator[Stream]:
        """Yield a GMM-UBM stream per frontend, re-estimating its UBM if speakers are excluded."""
        settings = self.settings
        for index, ubm in enumerate(self._ubms):
            if excluded_speakers:
                ubm = train_ubm(
                    self._frames[index].exclude_speakers(excluded_speakers).blocks,
                    ubm.n_components,
                    workers=self.workers,
                    max_passes=REESTIMATION_ITERATIONS,
                    resume=Step(mixture=ubm),
                )
            frontend = self.context.frontends[index]
            yield GmmUbm(frontend, ubm, settings.relevance, settings.top, settings.adapt)

    @cached_property
    def _alignments(self) -> tuple[Alignment, ...]:
        """The frame alignment model of each stream, from the cache or newly trained."""
        return tuple(
            self.context.store.get_or_compute(
                compute_cache_key(self._ubm_key, "alignment", index),
                Alignment,
                partial(Alignment.train, ubm, self._frames[index].blocks, self.workers),
            )
            for index, ubm in enumerate(self._ubms)
        )

    @cached_property
    def _statistics(self) -> list[LabelledBlocks]:
        """Each stream's whitened statistics of short chunks."""
        alignments, is_isv = self._alignments, self.settings.method == "isv"
        key = compute_cache_key(self._ubm_key, "statistics", is_isv)
        stage = StatisticsStage(self.context, key, alignments, subtract_speaker=is_isv)
        results = list(self._run_stage(stage, "Collecting statistics"))
        return [
            LabelledBlocks.from_results(results, f"statistics{index}")
            for index in range(len(alignments))
        ]

    def _iter_subspace_streams(self, excluded_speakers: frozenset[int]) -> Iterator[Stream]:
        """Yield an ISV or i-vector stream per frontend, trained without `excluded_speakers`."""
        method = self.settings.method
        for index, ubm in enumerate(self._ubms):
            statistics = self._statistics[index].exclude_speakers(excluded_speakers)
            rank, seed = self._choose_rank(index), self.settings.seed + index
            subspace = self.context.store.get_or_compute(
                compute_cache_key(self._ubm_key, method, index, rank, sorted(excluded_speakers)),
                Subspace,
                partial(
                    train_subspace, statistics.blocks, rank, SUBSPACE_ITERATIONS, seed, self.workers
                ),
            )
            frontend, alignment = self.context.frontends[index], self._alignments[index]
            if method == "isv":
                precision = float(np.interp(self.corpus.seconds, PRIOR_SECONDS, PRIOR_PRECISIONS))
                yield Isv(frontend, ubm, alignment, subspace, prior_precision=precision)
            else:
                plda = self._train_plda(subspace, statistics)
                yield IVector(frontend, ubm, alignment, subspace, plda)

    def _choose_rank(self, stream_index: int) -> int:
        """Return the configured subspace rank, or a default limited by the amount of data."""
        if self.settings.rank:
            return self.settings.rank
        limits = [
            self.settings.defaults.rank,
            max(self._statistics[stream_index].row_count // CHUNKS_PER_FACTOR, 2),
            MAX_RANK_PER_FEATURE * self._ubms[stream_index].n_features,
        ]
        if self.settings.method == "ivector":  # The speaker count bounds the useful rank.
            limits.append(max(int(self.corpus.speaker_count / SPEAKERS_PER_FACTOR), 20))
        return min(limits)

    def _train_plda(self, subspace: Subspace, statistics: LabelledBlocks) -> Plda:
        """Train PLDA on the i-vectors that `subspace` extracts from `statistics`."""
        labels, blocks = statistics.labels, statistics.blocks
        class_count = len(np.unique(labels))
        if not 2 < class_count < len(labels):
            raise SpeakerIdError(
                f"the corpus has {len(labels):,} chunks of {class_count:,} speakers; "
                "i-vectors need at least 3 speakers, and more chunks than speakers"
            )
        ivectors = self.workers.map(partial(_extract_ivectors, subspace), blocks)
        block_labels = np.split(labels, np.cumsum([len(block) for block in blocks])[:-1])
        dimensions = min(subspace.rank, class_count - 1)
        return Plda.train(zip(ivectors, block_labels, strict=True), dimensions)

    def _build_cohorts(
        self, streams: Sequence[Stream], excluded_speakers: frozenset[int]
    ) -> Sequence[Cohort | None]:
        """Return each stream's cohort, or None for each if the scores are not normalized."""
        settings, cohorts = self.settings, None
        if settings.cohort_norm:
            stream_settings = settings.method, settings.rank, settings.relevance, settings.adapt
            excluded = sorted(excluded_speakers)
            key = compute_cache_key(self._ubm_key, "cohort", stream_settings, excluded)
            builder = CohortBuilder(self.corpus, self.context, self.workers, streams, excluded)
            cohorts = builder.build(settings.cohort_norm, key)
            if cohorts is None and settings.norm:
                raise SpeakerIdError(
                    f"norm {settings.norm!r} needs a cohort of at least {MIN_COHORT_SIZE} "
                    f"speakers, but the corpus has {self.corpus.speaker_count - len(excluded)}"
                )
        return cohorts or [None] * len(streams)

    def _run_stage(self, stage: Stage, progress_label: str) -> Iterator[ShardResult]:
        """Run `stage` on the shards in parallel, and return an iterator over the results."""
        return self.workers.map(stage, self.corpus.shards, progress_label, fork=True)


def _extract_ivectors(subspace: Subspace, block: Any) -> np.ndarray:
    """Return the (n, rank) length-normalized i-vectors of a block of whitened statistics."""
    ivectors = [subspace.estimate_factors(whitened) for whitened in np.asarray(block, np.float32)]
    return l2_normalize(np.stack(ivectors))


def _round_down_to_power_of_two(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)
