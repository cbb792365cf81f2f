"""The scoring pipeline: decode, detect speech, accumulate, model, score and fuse."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import compress
from typing import Any, Self

import msgspec
import numpy as np

from speakerid.data.audio import Audio, as_source
from speakerid.errors import AudioError, require
from speakerid.features.precomputed import PrecomputedFeatures
from speakerid.features.utterance import Preprocessor, Utterance
from speakerid.features.vad import VADS
from speakerid.formats.features import PreprocessorRecord
from speakerid.formats.model import CohortRecord, FusedStreamRecord, FusionRecord
from speakerid.formats.records import from_record, restore_part, to_builtins, to_record
from speakerid.parallel import limit_blas_threads
from speakerid.scoring.auxiliary import AuxiliaryFeatures
from speakerid.scoring.normalization import Cohort, normalize_scores
from speakerid.scoring.quality import (
    QualityMeasure,
    average_measures,
    build_quality_array,
    build_quality_dtype,
)
from speakerid.scoring.stats import RecordingStats, ScoredTrials, SpeakerModels, SpeakerStats
from speakerid.streams import STREAMS, Stream
from speakerid.timelines.timeline import Segment

WIDE, NARROW = 0, 1  # Band indices.

type SpeakerCheck = Callable[[Iterator[Utterance]], tuple[Sequence[Any], Iterable[Utterance]]]
"""A function that clusters a recording's utterances by speaker.

It returns ``(clusters, utterances)``. The clusters are sorted by descending duration, and each has
`stats`. If `clusters` is empty, `utterances` are accumulated as the speech of a single speaker.
"""


class Role(Enum):
    """How statistics will be used, so that accumulation can skip unneeded computation."""

    ANY = auto()
    """As a model or as a probe."""
    TEST = auto()
    """Only as a probe."""
    WIDEBAND_TEST = auto()
    """Only as a probe, and only against wideband models."""

    @classmethod
    def for_test(cls, models: SpeakerModels, model_indices: np.ndarray | None = None) -> Role:
        """Return the role of a probe scored against `models` or ``models[model_indices]``."""
        is_narrow = models.is_narrow if model_indices is None else models.is_narrow[model_indices]
        return cls.TEST if is_narrow.any() else cls.WIDEBAND_TEST


@dataclass(frozen=True, eq=False)
class FusedStream:
    """A stream with its cohort and its fusion weights.

    `narrowband_weight` applies to trials in which the model or the test is telephone-band audio,
    and `wideband_weight` to all others. A weight of 0 excludes the stream from those trials.
    """

    stream: Stream
    cohort: Cohort | None = None
    wideband_weight: float = 1
    narrowband_weight: float = 1

    def __post_init__(self) -> None:
        weights = self.wideband_weight, self.narrowband_weight
        require(
            min(weights) >= 0,
            f"wideband_weight and narrowband_weight are {weights}; expected at least 0",
        )
        if self.cohort is None:
            return
        expected, actual = self.stream.model(self.stream.empty), self.cohort.models[0]
        require(
            (actual.shape, actual.dtype) == (expected.shape, expected.dtype),
            f"the cohort's models have shape {actual.shape} and dtype {actual.dtype}; "
            f"expected {expected.shape} and {expected.dtype}",
        )
        require(
            (self.cohort.frames is None) == self.stream.is_symmetric,
            f"cohort.frames is of type {type(self.cohort.frames).__name__} and is_symmetric is "
            f"{self.stream.is_symmetric}; expected None for a symmetric stream, otherwise an array",
        )

    def store(self) -> FusedStreamRecord:
        """Return the record of the stream, its cohort and its weights for a model file."""
        cohort = self.cohort and to_record(self.cohort, CohortRecord)
        return to_record(self, FusedStreamRecord, stream=self.stream.store(), cohort=cohort)

    @classmethod
    def restore(cls, record: FusedStreamRecord) -> Self:
        """Deserialize the record that `store` returns."""
        cohort = from_record(record.cohort, Cohort) if record.cohort else None
        stream = restore_part(record.stream, STREAMS)
        return cls(stream, cohort, record.wideband_weight, record.narrowband_weight)


@dataclass(frozen=True, eq=False)
class Fusion:
    """Streams that share a preprocessor. A trial's score is the weighted mean of their scores.

    Attributes
    ----------
    enough_wideband_seconds
        Mixed-band speech counts as wideband if at least half of it, or at least this many
        seconds, is wideband.
    auxiliary_type
        The side information to compute. `System` sets it from its calibration; it is not stored.
    """

    preprocessor: Preprocessor | PrecomputedFeatures
    streams: tuple[FusedStream, ...]
    enough_wideband_seconds: float = 10
    auxiliary_type: type[AuxiliaryFeatures] = AuxiliaryFeatures

    def __post_init__(self) -> None:
        require(
            any(fused.wideband_weight and fused.narrowband_weight for fused in self.streams),
            f"none of the {len(self.streams)} streams has both a positive wideband_weight and a "
            "positive narrowband_weight; expected at least one stream with both",
        )

    @cached_property
    def weights(self) -> np.ndarray:
        """(2, n_streams): the weights in `WIDE` and in `NARROW` trials. Each row sums to 1."""
        pairs = [(fused.wideband_weight, fused.narrowband_weight) for fused in self.streams]
        weights = np.array(pairs).T
        return weights / weights.sum(axis=1, keepdims=True)

    @property
    def is_normalized(self) -> bool:
        """Whether every stream has a cohort."""
        return all(fused.cohort for fused in self.streams)

    @property
    def is_symmetric(self) -> bool:
        """Whether a model can also serve as a probe."""
        return all(fused.stream.is_symmetric for fused in self.streams)

    @cached_property
    def empty(self) -> SpeakerStats:
        """The zero statistics: the identity element of ``+``."""
        return SpeakerStats(tuple(fused.stream.empty for fused in self.streams))

    @cached_property
    def empty_model(self) -> SpeakerModels:
        """The model built from `empty`: a template for the shapes and dtypes of all models."""
        return self.model(self.empty)

    @cached_property
    def auxiliary(self) -> AuxiliaryFeatures:
        """The extractor of the side information that the calibration requires."""
        return self.auxiliary_type([fused.stream for fused in self.streams], self.weights > 0)

    def find_stream[S](self, stream_type: type[S]) -> S | None:
        """Return the first stream that is an instance of `stream_type`, or None."""
        streams = (fused.stream for fused in self.streams)
        return next((stream for stream in streams if isinstance(stream, stream_type)), None)

    # Threaded BLAS rounds differently, and a score must not depend on the thread count.
    @limit_blas_threads()
    def accumulate(
        self,
        audio: Audio,
        *,
        channel: int | str | None = None,
        segments: Sequence[Segment] | None = None,
        role: Role = Role.ANY,
        speaker_check: SpeakerCheck | None = None,
    ) -> RecordingStats:
        """Read a recording and accumulate every stream's statistics.

        Parameters
        ----------
        segments
            The parts of the recording to use. By default, all of it.
        role
            How the result will be used. `model` and the audio digest require `Role.ANY`.
        speaker_check
            Detects multiple speakers, which the result then lists in `clusters`.

        Raises
        ------
        AudioError
            If the recording is unreadable or has no speech.
        """
        audio = as_source(audio)
        clusters: Sequence[Any] = ()
        try:
            reader = self.preprocessor.read_utterances(
                audio, channel=channel, segments=segments, digest=role is Role.ANY
            )
            utterances: Iterable[Any] = reader
            if speaker_check and isinstance(self.preprocessor, Preprocessor):
                clusters, utterances = speaker_check(iter(utterances))
            stats = clusters[0].stats if clusters else self._sum_utterances(utterances, role)
        except AudioError as error:
            error.file = audio.name
            raise
        is_mixed_band = self.is_narrow(stats) and stats.wideband_seconds
        if role is Role.WIDEBAND_TEST and is_mixed_band and not clusters:
            # The recording is classified as narrowband, but the narrowband-only streams skipped
            # its wideband utterances. Accumulate it again with those streams enabled.
            return self.accumulate(audio, channel=channel, segments=segments, role=Role.TEST)

        source = reader.source
        digest = _extend_digest(source.digest.digest(), segments) if role is Role.ANY else b""
        clusters = tuple(clusters) if len(clusters) > 1 else ()
        warnings = tuple(source.warnings)
        return RecordingStats(audio.name, stats, warnings, source.clipped, digest, clusters)

    def try_accumulate(self, audio: Audio, **options: Any) -> RecordingStats | AudioError:
        """Call `accumulate`, but return an `AudioError` instead of raising it."""
        try:
            return self.accumulate(audio, **options)
        except AudioError as error:
            return error

    def accumulate_utterance(self, utterance: Any, role: Role = Role.ANY) -> SpeakerStats:
        """Accumulate one utterance in the streams that can score its band in this `role`."""
        is_narrow, seconds = utterance.is_narrow, utterance.speech_seconds
        is_active = self.weights[NARROW if is_narrow else WIDE] > 0
        if role is not Role.WIDEBAND_TEST:
            is_active |= self.weights[NARROW] > 0
        stream_stats = list(self.empty.streams)
        for index in np.flatnonzero(is_active):
            stream = self.streams[index].stream
            stream_stats[index] = stream.accumulate(utterance, probe_only=role is not Role.ANY)

        measures, signatures = self.auxiliary.analyze(utterance)
        measures |= utterance.quality()
        return SpeakerStats(
            tuple(stream_stats),
            seconds,
            0 if is_narrow else seconds,
            {name: (value * seconds, seconds) for name, value in measures.items()},
            {name: vector * seconds for name, vector in signatures.items()},
        )

    def pool(self, recordings: Iterable[RecordingStats]) -> SpeakerStats:
        """Sum the statistics of a speaker's recordings. Duplicate recordings count once."""
        total, seen_digests = self.empty, set()
        for recording in recordings:
            if not recording.digest or recording.digest not in seen_digests:
                seen_digests.add(recording.digest)
                total += recording.stats
        return total

    def is_narrow(self, stats: SpeakerStats) -> bool:
        """Return whether `stats` has too little wideband speech to be scored as wideband."""
        return stats.wideband_seconds < min(stats.seconds / 2, self.enough_wideband_seconds)

    def model(self, stats: SpeakerStats) -> SpeakerModels:
        """Build the speaker model of enrollment speech, as a batch of one."""
        return self._build_models(stats, is_probe=False)

    def probe(self, stats: SpeakerStats, model: SpeakerModels | None = None) -> SpeakerModels:
        """Build the probe of test speech, as a batch of one.

        If given, `model` must be the model of `stats`. A symmetric fusion returns it as the probe.
        """
        if model is not None and self.is_symmetric:
            return model
        return self._build_models(stats, is_probe=True)

    def score(
        self, models: SpeakerModels, probe: SpeakerModels, model_indices: np.ndarray | None = None
    ) -> ScoredTrials:
        """Score one probe against `models`, or against ``models[model_indices]``."""
        indices = np.arange(len(models)) if model_indices is None else model_indices
        bands = (models.is_narrow[indices] | probe.is_narrow).astype(int)
        weights = self.weights[bands]
        is_active = weights > 0

        raw_scores = np.zeros(weights.shape)
        for stream_index in np.flatnonzero(is_active.any(axis=0)):
            trial_mask = is_active[:, stream_index]
            raw_scores[trial_mask, stream_index] = self.streams[stream_index].stream.score(
                models.vectors[stream_index], indices[trial_mask], probe.vectors[stream_index][0]
            )
        stream_scores = is_active * normalize_scores(
            raw_scores, models.moments[indices], probe.moments, self._z_weights
        )
        return ScoredTrials(
            scores=(stream_scores * weights).sum(axis=1),
            stream_scores=stream_scores,
            weights=weights,
            model_quality=models.quality[indices, bands],
            test_quality=probe.quality[0, bands],
            signature_similarity=self.auxiliary.compare_signatures(
                models.signatures, indices, probe.signatures[0], bands
            ),
        )

    def store(self) -> FusionRecord:
        """Return the record of the preprocessor and the streams for a model file."""
        fields = {
            "preprocessor": self.preprocessor.store(),
            "streams": [fused.store() for fused in self.streams],
            "enough_wideband_seconds": self.enough_wideband_seconds,
        }
        return msgspec.convert(to_builtins(fields), FusionRecord)

    @classmethod
    def restore(cls, record: FusionRecord) -> Self:
        """Deserialize the record that `store` returns."""
        preprocessor: Preprocessor | PrecomputedFeatures
        if isinstance(stored := record.preprocessor, PreprocessorRecord):
            preprocessor = from_record(stored, Preprocessor, vad=restore_part(stored.vad, VADS))
        else:
            preprocessor = PrecomputedFeatures.restore(stored)
        streams = tuple(map(FusedStream.restore, record.streams))
        return cls(preprocessor, streams, record.enough_wideband_seconds)

    def _sum_utterances(self, utterances: Iterable[Any], role: Role) -> SpeakerStats:
        """Sum the statistics of `utterances`, each an `Utterance` or a `FeatureUtterance`."""
        utterance_stats = (self.accumulate_utterance(utterance, role) for utterance in utterances)
        return sum(utterance_stats, self.empty)

    def _build_models(self, stats: SpeakerStats, is_probe: bool) -> SpeakerModels:
        """Build a batch of one model or probe, with its cohort moments and quality measures."""
        vectors, has_speech = [], []
        moments = np.tile([0.0, 1.0], (len(self.streams), 1))
        for index, fused in enumerate(self.streams):
            stream, stream_stats = fused.stream, stats.streams[index]
            vector = stream.probe(stream_stats) if is_probe else stream.model(stream_stats)
            vectors.append(vector[None])
            has_speech.append(stream_stats is not self.empty.streams[index] and bool(vector.any()))
            if fused.cohort and has_speech[index]:
                if is_probe:
                    moments[index] = fused.cohort.compute_probe_moments(stream, vector)
                else:
                    moments[index] = fused.cohort.compute_model_moments(stream, vector)
        quality = self._measure_quality(stats, moments)
        signatures = self.auxiliary.pack_signatures(stats, has_speech)
        return SpeakerModels(tuple(vectors), moments[None], quality, signatures[None])

    def _measure_quality(self, stats: SpeakerStats, moments: np.ndarray) -> np.ndarray:
        """Return the quality measures for both bands, as a structured array of shape (1, 2).

        Per-stream measures are averaged over the streams of each band. `moments` has shape
        (n_streams, 2): the mean and standard deviation of each stream's cohort scores.
        """
        stream_measures = [
            fused.stream.quality(stream_stats)
            | {QualityMeasure.COHORT_MEAN: mean, QualityMeasure.COHORT_LOG_STD: math.log(std)}
            for fused, stream_stats, (mean, std) in zip(
                self.streams, stats.streams, moments.tolist(), strict=True
            )
        ]
        shared_measures = {
            name: total / seconds for name, (total, seconds) in stats.measures.items()
        }
        shared_measures[QualityMeasure.SECONDS] = stats.seconds
        shared_measures[QualityMeasure.NARROWBAND] = self.is_narrow(stats)
        band_mask = self.auxiliary.band_mask
        # Likelihoods are not comparable between frontends, so both bands use the same streams.
        dual_band_measures = compress(stream_measures, band_mask.all(axis=0))
        shared_measures["log_likelihood"] = sum(
            measures.get("log_likelihood", 0) for measures in dual_band_measures
        )
        band_measures = [
            average_measures(compress(stream_measures, mask)) | shared_measures
            for mask in band_mask
        ]
        return build_quality_array(self._quality_dtype, band_measures)

    @cached_property
    def _quality_dtype(self) -> np.dtype:
        """The structured dtype with one field for each quality measure."""
        streams = (fused.stream for fused in self.streams)
        names = [name for stream in streams for name in stream.quality(stream.empty)]
        return build_quality_dtype([*names, *self.auxiliary.measure_names])

    @cached_property
    def _z_weights(self) -> np.ndarray:
        """(n_streams,): each stream's `Cohort.z_weight`, or 0.5 if it has no cohort."""
        return np.array([fused.cohort.z_weight if fused.cohort else 0.5 for fused in self.streams])


def _extend_digest(digest: bytes, segments: Sequence[Segment] | None) -> bytes:
    """Hash the `segments` times into `digest`, so that each selection has a distinct digest."""
    if segments is None:
        return digest
    times = sorted((round(segment.start * 100), round(segment.end * 100)) for segment in segments)
    return hashlib.sha256(digest + np.array(times, "<i8").tobytes()).digest()
