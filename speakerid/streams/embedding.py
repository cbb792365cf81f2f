"""speakerid's own embedding model as a stream: pooled frame features, scored by the cosine."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from speakerid.errors import require
from speakerid.features.utterance import Utterance
from speakerid.formats.embedding import EmbeddingRecord
from speakerid.formats.records import Storable
from speakerid.streams.base import compute_int8_dot_products, l2_normalize
from speakerid.streams.embedding_model import EmbeddingModel

SAMPLE_RATE = 16000
LEVELS_PER_STD = 32  # Quantization steps per standard deviation of an int8 speaker model.


class FrameStatistics(NamedTuple):
    """The network's per-step outputs for an utterance. Non-speech frames are omitted.

    Attributes
    ----------
    frame_indices
        (n_steps,): the utterance's 10 ms frame on which each step is centered.
    values
        (n_steps, 3, C) float32. The sum over any steps is the stream's statistics of those steps.
    """

    frame_indices: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class EmbeddingStream(Storable):
    """A stream whose statistics are (3, C) float64 sums of the network's frame statistics.

    Attributes
    ----------
    whitening
        (D + 1, D): an affine map of the embeddings. The pretrained model only centers them.
    distortion_hidden, distortion_output
        (2 * C + 1, H) and (H + 1,): the ReLU layer and the output of an MLP that detects severe
        distortion from the pooled statistics. The last row of each is the bias.
    speech_range_db, margin_frames
        The network's input is the frames within `speech_range_db` of the speech level, padded
        by `margin_frames` on each side.
    """

    network: EmbeddingModel
    whitening: np.ndarray
    distortion_hidden: np.ndarray
    distortion_output: np.ndarray
    speech_range_db: float = 30
    margin_frames: int = 12

    record = EmbeddingRecord
    is_symmetric = True

    def __post_init__(self) -> None:
        dimension = self.network.embedding_size
        require(
            self.whitening.shape == (dimension + 1, dimension),
            f"whitening has shape {self.whitening.shape}; expected {(dimension + 1, dimension)}",
        )
        shape = self.distortion_hidden.shape
        expected = 2 * self.network.feature_count + 1, self.distortion_output.size - 1
        require(shape == expected, f"distortion_hidden has shape {shape}; expected {expected}")

    @classmethod
    def from_network(cls, network: EmbeddingModel) -> Self:
        """Create a stream with identity whitening, whose distortion log odds are always 0."""
        dimension, feature_count = network.embedding_size, network.feature_count
        whitening = np.eye(dimension + 1, dimension, dtype=np.float32)
        hidden = np.zeros((2 * feature_count + 1, 1), np.float32)
        return cls(network, whitening, hidden, np.zeros(2, np.float32))

    @property
    def empty(self) -> np.ndarray:
        """The (3, C) zero statistics: the identity element of ``+``."""
        return np.zeros((3, self.network.feature_count))

    def compute_frame_statistics(self, utterance: Utterance) -> FrameStatistics:
        """Run the network once on the speech of an utterance, for pooling over any windows."""
        rate = utterance.rate
        require(
            rate == SAMPLE_RATE,
            f"unsupported sample rate: the embedding model needs {SAMPLE_RATE} Hz, not {rate} Hz",
        )
        frame_indices = self._select_frames(utterance)
        if not len(frame_indices):
            return FrameStatistics(frame_indices, np.zeros((0, *self.empty.shape), np.float32))
        energies = utterance.compute_power(utterance.framing).T @ self.network.filters
        inputs = self.network.compute_inputs(energies[frame_indices])
        values = self.network.compute_frame_statistics(inputs)
        return FrameStatistics(frame_indices[:: self.network.frame_stride], values)

    def accumulate(self, utterance: Utterance, *, probe_only: bool = False) -> np.ndarray:
        """Return the (3, C) sum of the utterance's frame statistics."""
        return self.compute_frame_statistics(utterance).values.sum(axis=0).astype(float)

    def embed(self, stats: np.ndarray) -> np.ndarray:
        """Map (..., 3, C) statistics to (..., D) float32 unit vectors, or zeros for no speech."""
        embeddings = l2_normalize(self.network.project(stats))
        embeddings = embeddings @ self.whitening[:-1] + self.whitening[-1]
        return l2_normalize(embeddings) * stats[..., 0, :].any(axis=-1, keepdims=True)

    def model(self, stats: np.ndarray) -> np.ndarray:
        """Return the (D,) embedding of the (3, C) `stats`, quantized to int8."""
        scale = LEVELS_PER_STD * math.sqrt(self.network.embedding_size)
        return np.rint(self.embed(stats) * scale).clip(-127, 127).astype(np.int8)

    def probe(self, stats: np.ndarray) -> np.ndarray:
        """Return the same (D,) int8 embedding as `model`, because scoring is symmetric."""
        return self.model(stats)

    def score(self, models: np.ndarray, which: np.ndarray, probe: np.ndarray) -> np.ndarray:
        """Return the cosines between ``models[which]`` and `probe`."""
        return compute_int8_dot_products(models, which, probe) / (LEVELS_PER_STD**2 * len(probe))

    def quality(self, stats: np.ndarray) -> dict[str, float]:
        """Return `distortion`: the log odds that the audio is not natural speech."""
        hidden, output = self.distortion_hidden, self.distortion_output
        activations = np.maximum(self.network.pool(stats) @ hidden[:-1] + hidden[-1], 0)
        return {"distortion": float(activations @ output[:-1] + output[-1])}

    def signatures(self, stats: np.ndarray) -> dict[str, np.ndarray]:
        """Return no auxiliary embeddings: this stream has none."""
        return {}

    def pack(self, stats: np.ndarray) -> dict[str, np.ndarray]:
        """Return the (3, C) `stats` as a named float32 array, for storage in a database."""
        return {"sums": stats.astype(np.float32)}

    def unpack(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """Rebuild the statistics from the arrays that `pack` returns."""
        return arrays["sums"].astype(float)

    def _select_frames(self, utterance: Utterance) -> np.ndarray:
        """Return the indices of the frames within `margin_frames` of a speech frame."""
        near_indices, selection = utterance.select_speech_frames(
            self.speech_range_db, utterance.framing
        )
        speech_indices = near_indices[selection]
        window_starts = np.searchsorted(speech_indices, near_indices - self.margin_frames)
        window_stops = np.searchsorted(
            speech_indices, near_indices + self.margin_frames, side="right"
        )
        return near_indices[window_stops > window_starts]
