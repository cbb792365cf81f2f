"""The data that passes between the stages of scoring: statistics, speaker models and trials."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from speakerid.kernels.memory import allocate_aligned


@dataclass(frozen=True, eq=False)
class SpeakerStats:
    """Sufficient statistics of a speaker's speech. Instances from one fusion support ``+``.

    Attributes
    ----------
    streams
        The statistics of each stream, in the fusion's order.
    seconds, wideband_seconds
        The duration of all the speech, and of its wideband part.
    measures
        For each quality measure, its duration-weighted sum and the total duration.
    signatures
        Duration-weighted sums of the vectors from `AuxiliaryFeatures.analyze`.
    """

    streams: tuple[Any, ...]
    seconds: float = 0
    wideband_seconds: float = 0
    measures: dict[str, tuple[float, float]] = field(default_factory=dict)
    signatures: dict[str, np.ndarray] = field(default_factory=dict)

    def __add__(self, other: SpeakerStats) -> SpeakerStats:
        if not self.seconds:
            return other
        measures = dict(self.measures)
        for name, (other_sum, other_seconds) in other.measures.items():
            weighted_sum, seconds = measures.get(name, (0, 0))
            measures[name] = weighted_sum + other_sum, seconds + other_seconds
        signatures = dict(self.signatures)
        for name, vector in other.signatures.items():
            signatures[name] = signatures.get(name, 0) + vector
        return SpeakerStats(
            tuple(left + right for left, right in zip(self.streams, other.streams, strict=True)),
            self.seconds + other.seconds,
            self.wideband_seconds + other.wideband_seconds,
            measures,
            signatures,
        )


@dataclass(frozen=True, eq=False)
class RecordingStats:
    """The statistics of one recording, with the diagnostics from decoding it.

    Attributes
    ----------
    clipped
        The fraction of samples at full scale.
    digest
        A hash of the samples, independent of the file's name and lossless format.
    clusters
        The speaker clusters, longest first, if a `SpeakerCheck` found more than one. `stats` is
        then that of the first cluster only.
    """

    name: str
    stats: SpeakerStats
    warnings: tuple[str, ...] = ()
    clipped: float = 0
    digest: bytes = b""
    clusters: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class SpeakerModels:
    """A batch of n speaker models or probes. Indexing selects rows of every array.

    Attributes
    ----------
    vectors
        One array of shape (n, ...) for each stream.
    moments
        (n, n_streams, 2): the mean and standard deviation of the scores against the cohort.
    quality
        (n, 2) structured array: the quality measures for wideband and for narrowband trials.
    signatures
        (n, size) int8, from `AuxiliaryFeatures.pack_signatures`. The size is usually 0.
    """

    vectors: tuple[np.ndarray, ...]
    moments: np.ndarray
    quality: np.ndarray
    signatures: np.ndarray

    def __len__(self) -> int:
        return len(self.quality)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return self._from_arrays([array[rows] for array in self._arrays])

    @property
    def is_narrow(self) -> np.ndarray:
        """(n,) bool: whether each model is of telephone-band speech."""
        return self.quality["narrowband"][:, 0] > 0

    @property
    def seconds(self) -> np.ndarray:
        """(n,): the duration of the speech in each model."""
        return self.quality["seconds"][:, 0]

    @property
    def nbytes(self) -> int:
        """The total size of the arrays in bytes."""
        return sum(array.nbytes for array in self._arrays)

    def stack(self, models: Iterable[SpeakerModels], count: int) -> Self:
        """Stack `count` batches of one model into a new batch.

        This batch serves only as the template for the shapes and dtypes of the arrays.
        """
        arrays = [  # Alignment speeds up the SIMD kernels that score the models.
            allocate_aligned(count, array[0].size, array.dtype).reshape(count, *array.shape[1:])
            for array in self._arrays
        ]
        for row, model in enumerate(models):
            for destination, source in zip(arrays, model._arrays, strict=True):
                destination[row] = source[0]
        return self._from_arrays(arrays)

    @property
    def _arrays(self) -> list[np.ndarray]:
        """The streams' `vectors`, followed by `moments`, `quality` and `signatures`."""
        return [*self.vectors, self.moments, self.quality, self.signatures]

    @classmethod
    def _from_arrays(cls, arrays: list[np.ndarray]) -> Self:
        """Create an instance from `arrays` in the order of `_arrays`."""
        *vectors, moments, quality, signatures = arrays
        return cls(tuple(vectors), moments, quality, signatures)


class ScoredTrials(NamedTuple):
    """The scores of n trials, with the side information that calibration uses.

    Attributes
    ----------
    scores
        (n,): the fused scores.
    stream_scores
        (n, n_streams): each stream's normalized score, or 0 where its weight is 0.
    weights
        (n, n_streams): the fusion weights. Each row sums to 1.
    model_quality, test_quality
        (n,) structured arrays with one field for each quality measure.
    signature_similarity
        (n,) structured array from `AuxiliaryFeatures.compare_signatures`. It usually has no fields.
    """

    scores: np.ndarray
    stream_scores: np.ndarray
    weights: np.ndarray
    model_quality: np.ndarray
    test_quality: np.ndarray
    signature_similarity: np.ndarray

    @property
    def is_narrow(self) -> np.ndarray:
        """(n,) bool: whether the model or the test is telephone-band speech."""
        return (self.model_quality["narrowband"] > 0) | (self.test_quality["narrowband"] > 0)

    def select(self, rows: np.ndarray | slice) -> ScoredTrials:
        """Return the trials selected by `rows`: a boolean mask, an index array or a slice."""
        return ScoredTrials(*(column[rows] for column in self))

    def iter_chunks(self, chunk_size: int = 20_000) -> Iterator[ScoredTrials]:
        """Yield consecutive chunks of at most `chunk_size` trials."""
        for start in range(0, len(self.scores), chunk_size):
            yield self.select(slice(start, start + chunk_size))

    @classmethod
    def concatenate(cls, chunks: Iterable[ScoredTrials]) -> ScoredTrials:
        """Concatenate one or more sets of trials of the same fusion."""
        return cls(*map(np.concatenate, zip(*chunks, strict=True)))
