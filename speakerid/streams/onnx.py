"""An external network as a stream: embeddings are averaged, whitened and scored by the cosine."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
import soxr

from speakerid.errors import require
from speakerid.features.utterance import FRAMES_PER_SECOND, Utterance
from speakerid.formats.model import OnnxRecord
from speakerid.formats.records import from_record, to_record
from speakerid.streams.base import l2_normalize
from speakerid.streams.network import Network

TELEPHONE_RATE = 8000
MIN_WINDOW_SECONDS = 0.1  # Shorter audio is repeated, as pooling needs several frames.


@dataclass(frozen=True, eq=False)
class EmbeddingSum:
    """Duration-weighted sums of unit embeddings (`total`) and of their original log norms."""

    total: np.ndarray
    seconds: float = 0
    log_norms: float = 0

    def __add__(self, other: EmbeddingSum) -> EmbeddingSum:
        return EmbeddingSum(
            self.total + other.total, self.seconds + other.seconds, self.log_norms + other.log_norms
        )

    @property
    def mean(self) -> np.ndarray:
        """(D,): the duration-weighted mean of the unit embeddings."""
        return self.total / self.seconds


@dataclass(frozen=True, eq=False)
class OnnxStream:
    """A stream that embeds windows of speech with a `Network`.

    Attributes
    ----------
    centre
        (D,): the mean embedding of the cohort's speakers.
    whitening
        (D, D): the within-class covariance normalization.
    min_gap_seconds
        Shorter pauses are kept, because each cut adds a discontinuity.
    min_level
        Quieter audio is amplified to this RMS, to stay above the network's log-energy floor.
    """

    network: Network
    centre: np.ndarray
    whitening: np.ndarray
    max_window_seconds: float = 10
    min_gap_seconds: float = 0.25
    min_level: float = 0.02

    record: ClassVar[Any] = OnnxRecord
    is_symmetric = True

    def __post_init__(self) -> None:
        require(
            self.centre.ndim == 1 and self.whitening.shape == 2 * self.centre.shape,
            f"centre and whitening have shapes {self.centre.shape} and {self.whitening.shape}; "
            "expected (D,) and (D, D)",
        )
        require(
            1 <= self.max_window_seconds <= 60,
            f"max_window_seconds is {self.max_window_seconds}; expected 1 to 60",
        )

    @classmethod
    def from_network(cls, network: Network) -> Self:
        """Create a stream without centring or whitening."""
        dimension = len(network.signature)
        return cls(network, np.zeros(dimension, np.float32), np.eye(dimension, dtype=np.float32))

    @property
    def empty(self) -> EmbeddingSum:
        """The zero statistics: the identity element of ``+``."""
        return EmbeddingSum(np.zeros(len(self.centre)))

    def accumulate(self, utterance: Utterance, *, probe_only: bool = False) -> EmbeddingSum:
        """Embed the utterance's speech in windows, and return the duration-weighted sum."""
        windows, rate = self._split_speech(utterance), utterance.rate
        if utterance.is_mirrored:  # A resampler's spectral image makes all speakers more similar.
            windows = [soxr.resample(window, rate, TELEPHONE_RATE) for window in windows]
            rate = TELEPHONE_RATE
        return sum((self._embed_window(window, rate) for window in windows), self.empty)

    def model(self, stats: EmbeddingSum) -> np.ndarray:
        """Return the (D,) mean embedding, centred, whitened and L2-normalized."""
        if not stats.seconds:
            return np.zeros(len(self.centre), np.float32)
        return l2_normalize((stats.mean - self.centre) @ self.whitening).astype(np.float32)

    def probe(self, stats: EmbeddingSum) -> np.ndarray:
        """Return the same (D,) embedding as `model`, because scoring is symmetric."""
        return self.model(stats)

    def embed(self, stats: EmbeddingSum) -> np.ndarray:
        """Return the (D,) unit embedding that `model` computes."""
        return self.model(stats)

    def score(self, models: np.ndarray, which: np.ndarray, probe: np.ndarray) -> np.ndarray:
        """Return the cosine similarity of `probe` and each model whose index is in `which`.

        The scores are multiplied by ``sqrt(D)``, so random unit vectors give unit variance.
        """
        return np.vecdot(models[which], probe).astype(float) * math.sqrt(len(probe))

    def quality(self, stats: EmbeddingSum) -> dict[str, float]:
        """Return the mean log norm of the embeddings before normalization."""
        # The norm indicates how close the speech is to the network's training data.
        return {"embedding_log_norm": stats.log_norms / (stats.seconds or 1)}

    def signatures(self, stats: EmbeddingSum) -> dict[str, np.ndarray]:
        """Return no auxiliary embeddings: this stream has none."""
        return {}

    def pack(self, stats: EmbeddingSum) -> dict[str, np.ndarray]:
        """Return the fields of `stats` as float64 arrays, by name."""
        names = (field.name for field in fields(stats))
        return {name: np.asarray(getattr(stats, name), float) for name in names}

    def unpack(self, arrays: Mapping[str, np.ndarray]) -> EmbeddingSum:
        """Rebuild the statistics from the arrays that `pack` returns."""
        return EmbeddingSum(arrays["total"], float(arrays["seconds"]), float(arrays["log_norms"]))

    def store(self) -> OnnxRecord:
        """Return the stream's record for a model file, including the bytes of the ONNX file."""
        return to_record(self, OnnxRecord, network=np.frombuffer(self.network.data, np.uint8))

    @classmethod
    def restore(cls, record: OnnxRecord) -> Self:
        """Deserialize the record that `store` returns."""
        return from_record(record, cls, network=Network(record.network.tobytes()))

    def _embed_window(self, window: np.ndarray, rate: int) -> EmbeddingSum:
        """Embed the (n_samples,) `window` at `rate` Hz, and weight the result by its duration.

        The audio is first tiled to at least `MIN_WINDOW_SECONDS`, and amplified to an RMS of at
        least `min_level`.
        """
        samples = np.resize(window, max(len(window), round(MIN_WINDOW_SECONDS * rate)))
        samples *= max(self.min_level / (samples.std(dtype=float) + 1e-10), 1)
        embedding = self.network.embed(samples, rate)
        require(
            embedding.shape == self.centre.shape,
            f"the network's embedding has shape {embedding.shape}; expected {self.centre.shape}",
        )
        seconds, norm = len(window) / rate, float(np.linalg.norm(embedding))
        return EmbeddingSum(seconds / norm * embedding, seconds, seconds * math.log(norm))

    def _split_speech(self, utterance: Utterance) -> list[np.ndarray]:
        """Concatenate the speech, and split it into equal windows of at most `max_window_seconds`.

        The margins of the speech, and pauses shorter than `min_gap_seconds`, are included.
        """
        is_kept, samples = utterance.is_near_speech.copy(), utterance.samples
        if not is_kept.any():
            return []
        gaps = np.flatnonzero(np.diff(is_kept, prepend=True, append=True)).reshape(-1, 2)
        for start, end in gaps:
            is_kept[start:end] = end - start < self.min_gap_seconds * FRAMES_PER_SECOND
        if not is_kept.all():
            frame_indices = np.arange(len(samples)) * FRAMES_PER_SECOND // utterance.rate
            samples = samples[is_kept.take(frame_indices, mode="clip")]
        window_count = math.ceil(len(samples) / utterance.rate / self.max_window_seconds)
        return np.array_split(samples, window_count)
