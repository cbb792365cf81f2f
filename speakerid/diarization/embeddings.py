"""Stage 2: embed overlapping windows of subsegments, and compare them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from speakerid.diarization.segmentation import SUBSEGMENT_FRAMES, Block, get_start_frame
from speakerid.diarization.statistics import SubsegmentStats, accumulate_subsegments
from speakerid.parallel import Workers
from speakerid.streams import OnnxStream, Stream
from speakerid.streams.base import l2_normalize
from speakerid.streams.embedding import EmbeddingStream

WINDOW_SUBSEGMENTS, HOP_SUBSEGMENTS = 7, 3  # About 1.4 s every 0.6 s.
SUPERVECTOR_RELEVANCE = 4
# The weight of the embedding cosines, against the supervector cosines.
OWN_NETWORK_WEIGHT, ONNX_NETWORK_WEIGHT = 0.4, 0.7
ADJACENT_WEIGHT = 0.5  # The weight of the two adjacent subsegments in a subsegment's embedding.
NEIGHBOR_FRACTION, MIN_NEIGHBORS, MAX_NEIGHBORS = 0.1, 4, 40
MAX_DENSE_WINDOWS = 60  # Above this count, an external network embeds every second window.


@dataclass(frozen=True, eq=False)
class Windows:
    """The W windows over the S subsegments of `stats`.

    Attributes
    ----------
    follows_pause
        (S,) bool, or None if the subsegments are not consecutive and must not be resegmented.
    originals
        (A,): `Block.originals`, or None if `follows_pause` is None.
    embeddings, subsegment_embeddings
        (W, D) and (S, D) unit vectors from a network, if the model has one.
    network_stats
        (S, 3, C): the statistics of an `EmbeddingStream`, if that is the network.
    """

    stats: SubsegmentStats
    follows_pause: np.ndarray | None = None
    originals: np.ndarray | None = None
    embeddings: np.ndarray | None = None
    subsegment_embeddings: np.ndarray | None = None
    network_stats: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.centers)

    @cached_property
    def centers(self) -> np.ndarray:
        """(W,): the index of each window's central subsegment."""
        return get_window_centers(len(self.stats))

    @cached_property
    def are_disjoint(self) -> np.ndarray:
        """(W, W) bool: whether two windows share no subsegment."""
        return abs(self.centers[:, None] - self.centers) >= WINDOW_SUBSEGMENTS

    @cached_property
    def similarities(self) -> np.ndarray:
        """(W, W): the supervector cosines, fused with the embedding cosines if there are any."""
        counts, first_order = sum_windows(self.stats.counts), sum_windows(self.stats.first)
        first_order *= (counts[..., None] + SUPERVECTOR_RELEVANCE) ** -0.5
        supervectors = l2_normalize(first_order.reshape(len(first_order), -1))
        cosines = supervectors @ supervectors.T
        if self.embeddings is None:
            return cosines
        centered = l2_normalize(self.embeddings - self.embeddings.mean(axis=0))
        network_cosines = centered @ centered.T
        network_cosines *= cosines.std() / (network_cosines.std() + 1e-6)
        weight = ONNX_NETWORK_WEIGHT if self.network_stats is None else OWN_NETWORK_WEIGHT
        fused = (1 - weight) * cosines + weight * network_cosines
        # Two windows of one speaker are similar to the same other windows, whatever their words.
        profiles = fused * self.are_disjoint
        profiles = l2_normalize(profiles - profiles.mean(axis=1, keepdims=True))
        correlations = profiles @ profiles.T
        return fused + correlations * (fused.std() / (correlations.std() + 1e-6))

    @cached_property
    def embedding_stats(self) -> SubsegmentStats | None:
        """The standardized `subsegment_embeddings`, as the statistics of a single Gaussian."""
        if self.subsegment_embeddings is None:
            return None
        centered = self.subsegment_embeddings - self.subsegment_embeddings.mean(axis=0)
        first_order = centered * (SUBSEGMENT_FRAMES**0.5 / (centered.std() + 1e-6))
        counts = np.full((len(centered), 1), SUBSEGMENT_FRAMES, np.float32)
        return SubsegmentStats(counts, first_order[:, None].astype(np.float32))

    @cached_property
    def neighbors(self) -> np.ndarray:
        """(W, W): the k-nearest-neighbor graph of disjoint windows. Non-mutual edges weigh 0.5."""
        similarities = np.where(self.are_disjoint, self.similarities, -np.inf)
        neighbor_count = int(np.clip(NEIGHBOR_FRACTION * len(self), MIN_NEIGHBORS, MAX_NEIGHBORS))
        rank = max(len(self) - neighbor_count, 0)
        is_neighbor = similarities >= np.partition(similarities, rank)[:, rank, None]
        links = (is_neighbor & self.are_disjoint).astype(np.float32)
        return (links + links.T) / 2


def expand_windows(values: np.ndarray, subsegment_count: int) -> np.ndarray:
    """Map the (W, ...) `values` of the windows to (S, ...), by the nearest window."""
    return values.take(np.arange(subsegment_count) // HOP_SUBSEGMENTS, axis=0, mode="clip")


def get_window_centers(subsegment_count: int) -> np.ndarray:
    """Return the index of each window's central subsegment."""
    return np.arange(min(1, subsegment_count - 1), subsegment_count, HOP_SUBSEGMENTS)


def sum_windows(values: np.ndarray) -> np.ndarray:
    """Sum the (S, ...) `values` of the subsegments over each window, to (W, ...)."""
    radius = WINDOW_SUBSEGMENTS // 2
    centers = get_window_centers(len(values))
    return np.array(
        [values[max(index - radius, 0) : index + radius + 1].sum(0) for index in centers]
    )


def build_windows(block: Block, network: Stream | None) -> Windows:
    """Compute the statistics of a block that has speech, and its embeddings from `network`."""
    stats = accumulate_subsegments(block.features, block.rows)
    windows = Windows(stats, block.follows_pause, block.originals)
    if isinstance(network, OnnxStream):
        embeddings = _embed_with_onnx(block, network)
        subsegment_embeddings = expand_windows(embeddings, len(stats))
        return replace(windows, embeddings=embeddings, subsegment_embeddings=subsegment_embeddings)
    if not isinstance(network, EmbeddingStream):
        return windows
    network_stats = np.zeros((len(stats), *network.empty.shape), np.float32)
    for utterance in block.utterances:
        frame_indices, step_stats = network.compute_frame_statistics(utterance)
        step_ranges = np.searchsorted(frame_indices + get_start_frame(utterance), block.times)
        for index in np.flatnonzero(step_ranges[:, 1] > step_ranges[:, 0]):
            network_stats[index] += step_stats[slice(*step_ranges[index])].sum(axis=0)
    padded = ADJACENT_WEIGHT * np.pad(network_stats, ((1, 1), (0, 0), (0, 0)))
    return replace(
        windows,
        embeddings=network.embed(sum_windows(network_stats)),
        subsegment_embeddings=network.embed(padded[:-2] + network_stats + padded[2:]),
        network_stats=network_stats,
    )


def _embed_with_onnx(block: Block, stream: OnnxStream) -> np.ndarray:
    """Return the (W, D) unit embeddings of the block's windows from an external network."""

    def embed_window(center: int) -> np.ndarray:
        mask = abs(np.arange(len(block.times)) - center) <= WINDOW_SUBSEGMENTS // 2
        utterance_stats = map(stream.accumulate, block.restrict_utterances(mask))
        return stream.embed(sum(utterance_stats, stream.empty))

    centers = get_window_centers(len(block.times))
    step = 2 if len(centers) > MAX_DENSE_WINDOWS else 1
    embeddings = np.array(list(Workers().map(embed_window, centers[::step].tolist())))
    # A skipped window gets the mean of its two neighbors.
    indices = np.arange(len(centers))
    next_embeddings = embeddings.take((indices + step - 1) // step, axis=0, mode="clip")
    return l2_normalize(embeddings[indices // step] + next_embeddings)
