"""Stage 5: agglomerative merging of clusters, within a block and across blocks.

The values for the P pairs of C clusters are in the order of ``np.triu_indices(C, 1)``.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from speakerid.diarization.clustering import measure_d_primes, measure_link_ratios
from speakerid.diarization.clusters import SpeakerCluster, concatenate_samples
from speakerid.diarization.embeddings import Windows
from speakerid.diarization.resegmentation import encode_one_hot, resegment
from speakerid.diarization.segmentation import SUBSEGMENT_FRAMES
from speakerid.diarization.settings import CountRange, DiarizationSettings
from speakerid.diarization.statistics import accumulate_subsegments
from speakerid.formats.diarization import MergeFeature
from speakerid.scoring.calibration import Calibration
from speakerid.scoring.decisions import Gallery
from speakerid.scoring.fusion import FusedStream, Fusion
from speakerid.scoring.networks import get_network_stream
from speakerid.scoring.stats import ScoredTrials
from speakerid.streams import Isv
from speakerid.streams.base import l2_normalize
from speakerid.streams.embedding import EmbeddingStream

MAX_D_PRIME, TYPICAL_D_PRIME, MAX_LINK_RATIO = 4.5, 4, 2.75
MAX_SECONDS = 30
MAX_ALTERNATIONS, RECENT_INTERVALS = 16, 500
# Clusters from different blocks cannot alternate, so these counts are imputed for them.
IMPUTED_ALTERNATIONS, IMPUTED_WEIGHTED_ALTERNATIONS = 4, 3
LOW_SCORE, VERY_LOW_SCORE = 7, 3  # A shared channel raises all scores, so only low ones count.
NETWORK_SCORE_RANGE, MAX_CLUSTER_COUNT = (-2, 12), 8
MIN_COHORT_SIZE = 200  # With a smaller cohort, normalized scores have no reliable scale.
GALLERY_EVIDENCE_RANGE = -4, 1  # Clipped, because it is correlated with the other features.
LINK_SHORTLIST_SIZE = 8


class Partition(NamedTuple):
    """The (S,) labels of the subsegments, and the cluster of each label."""

    labels: np.ndarray
    clusters: Sequence[SpeakerCluster]


@dataclass(frozen=True, eq=False)
class Merger:
    """Merges the most probable pair of clusters while its log odds exceed `threshold`.

    If `gallery` is given, the log odds are lower for clusters that match different speakers in it.
    """

    fusion: Fusion
    calibration: Calibration | None
    settings: DiarizationSettings
    gallery: Gallery | None = None
    threshold: float = 0
    _posteriors: WeakKeyDictionary[SpeakerCluster, np.ndarray] = field(
        default_factory=WeakKeyDictionary
    )

    def merge(self, windows: Windows, partition: Partition, counts: CountRange) -> Partition:
        """Merge pairs until the log odds are below `threshold` and the cluster count is valid.

        The count is at most `counts.maximum`, and is not reduced below `counts.minimum`.
        """
        return next(
            merged_partition
            for merged_partition, log_odds in self.iter_merges(windows, partition, counts.minimum)
            if log_odds < self.threshold and len(merged_partition.clusters) <= counts.maximum
        )

    def iter_merges(
        self, windows: Windows, partition: Partition, min_count: int = 1
    ) -> Iterator[tuple[Partition, float]]:
        """Yield each partition with the log odds of its best pair, and then merge that pair.

        The last partition has at most `min_count` clusters, and is yielded with log odds of -inf.
        """
        while len(partition.clusters) > min_count:
            log_odds = self.compute_log_odds(partition, self.measure_pairs(windows, partition))
            yield partition, log_odds.max()
            partition = merge_pair(windows, partition, int(log_odds.argmax()), min_count)
        yield partition, -np.inf

    def link(
        self, previous: Sequence[SpeakerCluster], new: Sequence[SpeakerCluster], min_count: int
    ) -> list[SpeakerCluster]:
        """Merge a block's `new` clusters with the `previous` clusters of earlier blocks.

        Only the highest-scoring ``max(len(new), LINK_SHORTLIST_SIZE)`` of `previous` can merge.
        Returns all clusters after merging, which does not reduce their count below `min_count`.
        """
        rankings = [self._rank_by_score(previous, cluster) for cluster in new]
        # Interleave the rankings, so that the best match of every new cluster comes first.
        interleaved = chain.from_iterable(zip(*rankings, strict=True))
        candidates = list(dict.fromkeys(interleaved))
        shortlist = candidates[: max(len(new), LINK_SHORTLIST_SIZE)]
        unmatched_clusters = [cluster for cluster in previous if cluster not in shortlist]
        counts = CountRange(max(min_count - len(unmatched_clusters), 1))
        return unmatched_clusters + self._merge_samples([*shortlist, *new], counts)

    def reduce(self, clusters: Sequence[SpeakerCluster], max_count: float) -> list[SpeakerCluster]:
        """Merge clusters until at most `max_count` remain.

        Each step merges one pair among the shortest cluster and its highest-scoring matches.
        """
        clusters = list(clusters)
        while len(clusters) > max_count:
            shortest = min(clusters, key=lambda cluster: cluster.stats.seconds)
            clusters.remove(shortest)
            shortlist = self._rank_by_score(clusters, shortest)[:LINK_SHORTLIST_SIZE]
            clusters = [cluster for cluster in clusters if cluster not in shortlist]
            counts = CountRange(len(shortlist), len(shortlist))
            clusters += self._merge_samples([*shortlist, shortest], counts)
        return clusters

    @property
    def weights_name(self) -> str:
        """The field of `DiarizationSettings` whose weights apply to this model."""
        network = find_network(self.fusion)
        if network and network.cohort:
            is_own_network = isinstance(network.stream, EmbeddingStream)
            return "embedding_weights" if is_own_network else "network_weights"
        has_reliable_scores = all(
            isinstance(fused.stream, Isv)
            and fused.cohort
            and len(fused.cohort.models) >= MIN_COHORT_SIZE
            for fused in self.fusion.streams
        )
        return "score_weights" if has_reliable_scores else "basic_weights"

    def measure_pairs(
        self, windows: Windows, partition: Partition
    ) -> dict[MergeFeature, np.ndarray]:
        """Compute the (P,) features of all pairs of clusters."""
        labels, clusters = partition
        first, second = np.triu_indices(len(clusters), 1)
        d_primes = measure_d_primes(windows, labels)
        other_d_primes = np.full(len(first), TYPICAL_D_PRIME)
        if len(first) > 1:
            other_d_primes = np.array(
                [np.median(np.delete(d_primes, pair_index)) for pair_index in range(len(first))]
            )
        d_primes = d_primes.clip(0, MAX_D_PRIME)
        link_ratios = measure_link_ratios(windows, labels).clip(0, MAX_LINK_RATIO)
        alternations, direct_changes, pause_changes = _count_changes(windows, partition)
        is_link = windows.follows_pause is None
        min_alternations = IMPUTED_ALTERNATIONS if is_link else 1
        log_alternations = np.log(alternations.clip(min_alternations, MAX_ALTERNATIONS))
        min_alternations = IMPUTED_WEIGHTED_ALTERNATIONS if is_link else 1
        unweighted_alternations = np.log(alternations.clip(min_alternations, MAX_ALTERNATIONS))

        models = self.fusion.empty_model.stack(
            (cluster.model for cluster in clusters), len(clusters)
        )
        trials = ScoredTrials.concatenate(
            self.fusion.score(models, cluster.probe, second[first == index])
            for index, cluster in enumerate(clusters[:-1])
        )
        seconds = np.minimum(models.seconds[first], models.seconds[second]).clip(0.1, MAX_SECONDS)
        reliability = ((seconds - 1) / 1.5).clip(0, 1)  # Even targets score low at 1 s of speech.
        low_scores = reliability * (LOW_SCORE - trials.scores).clip(0, 12)
        features: dict[MergeFeature, np.ndarray] = {
            "bias": np.ones(len(first)),
            "link_ratio": link_ratios,
            "d_prime": d_primes,
            "other_d_prime": (other_d_primes - TYPICAL_D_PRIME).clip(-2, 1.5),
            "log_seconds": np.log(seconds),
            "log_alternations": log_alternations,
            "log_direct_changes": np.log1p(direct_changes),
            "log_pause_changes": np.log1p(pause_changes),
            "log_cluster_count": np.full(len(first), np.log(min(len(clusters), MAX_CLUSTER_COUNT))),
            # The separation of short clusters is mostly due to their words.
            "weighted_link_ratio": np.log(seconds) * link_ratios,
            "weighted_d_prime": np.log(seconds) * d_primes,
            "weighted_alternations": np.log(seconds) * unweighted_alternations,
            "low_score": low_scores,
            "very_low_score": reliability * (VERY_LOW_SCORE - trials.scores).clip(0, 8),
            "alternating_low_score": np.minimum(low_scores, 4) * log_alternations,
        }
        if self.calibration and self.calibration.has_llrs:
            features["low_llr"] = reliability * (-self.calibration.to_llr(trials)).clip(0, 8)
        if network := find_network(self.fusion):
            stream_index = self.fusion.streams.index(network)
            vectors = l2_normalize(models.vectors[stream_index].astype(np.float32))
            features["cosine"] = np.vecdot(vectors[first], vectors[second])
            network_scores = trials.stream_scores[:, stream_index]
            features["network_score"] = network_scores.clip(*NETWORK_SCORE_RANGE)
        return features

    def compute_log_odds(
        self, partition: Partition, features: dict[MergeFeature, np.ndarray]
    ) -> np.ndarray:
        """Return the (P,) log odds that each pair of clusters has the same speaker."""
        weights, clusters = getattr(self.settings, self.weights_name), partition.clusters
        log_odds = np.sum([weights.get(name, 0) * features[name] for name in features], axis=0)
        if self.gallery is None or not (self.calibration and self.calibration.has_llrs):
            return log_odds
        for cluster in clusters:
            if cluster not in self._posteriors:
                trials = self.fusion.score(self.gallery.models, cluster.probe)
                self._posteriors[cluster] = compute_posteriors(self.calibration.to_llr(trials))
        posteriors = np.array([self._posteriors[cluster] for cluster in clusters])
        return log_odds + compute_gallery_evidence(posteriors)

    def _merge_samples(
        self, clusters: Sequence[SpeakerCluster], counts: CountRange
    ) -> list[SpeakerCluster]:
        """Merge clusters of different blocks, with their `sample` frames as the only features."""
        if len(clusters) <= counts.minimum:
            return list(clusters)
        ends = np.cumsum([len(cluster.sample) for cluster in clusters])
        bounds = zip([0, *ends[:-1]], ends, strict=True)
        starts = np.concatenate([np.arange(*bound, SUBSEGMENT_FRAMES) for bound in bounds])
        rows = np.column_stack([starts, np.append(starts[1:], ends[-1])])
        windows = Windows(accumulate_subsegments(concatenate_samples(clusters), rows))
        partition = Partition(np.searchsorted(ends, starts, "right"), clusters)
        return list(self.merge(windows, partition, counts).clusters)

    def _rank_by_score(
        self, candidates: Sequence[SpeakerCluster], cluster: SpeakerCluster
    ) -> list[SpeakerCluster]:
        """Return `candidates` in order of decreasing score against `cluster`."""
        models = self.fusion.empty_model.stack(
            (candidate.model for candidate in candidates), len(candidates)
        )
        scores = self.fusion.score(models, cluster.probe).scores
        return [candidates[index] for index in np.argsort(-scores)]


def find_network(fusion: Fusion) -> FusedStream | None:
    """Return the external network's stream if there is one, or else speakerid's own, or None."""
    own_networks = (fused for fused in fusion.streams if isinstance(fused.stream, EmbeddingStream))
    return get_network_stream(fusion) or next(own_networks, None)


def merge_pair(
    windows: Windows, partition: Partition, pair_index: int, min_count: int = 1
) -> Partition:
    """Merge one pair of clusters, and resegment to at least `min_count` clusters.

    Only windows with `network_stats` are resegmented: with GMM statistics alone, a merged cluster
    absorbs other speakers. Few labels change, so the statistics are not accumulated again.
    """
    labels, clusters = partition.labels, list(partition.clusters)
    kept_index, removed_index = np.transpose(np.triu_indices(len(clusters), 1))[pair_index]
    clusters[kept_index] += clusters[removed_index]
    labels = np.where(labels == removed_index, kept_index, labels)
    if windows.network_stats is not None:
        labels = resegment(windows, labels, min_count)
    used_labels, labels = np.unique(labels, return_inverse=True)
    return Partition(labels, [clusters[label] for label in used_labels])


def compute_posteriors(llrs: np.ndarray) -> np.ndarray:
    """Map the LLRs of N enrolled speakers to (N + 1,) posteriors, the last for an unknown speaker.

    The prior probability of an unknown speaker is one half.
    """
    log_weights = np.append(llrs - np.log(len(llrs)), 0)
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def compute_gallery_evidence(posteriors: np.ndarray) -> np.ndarray:
    """Map (C, N + 1) posteriors to the (P,) log Bayes factors for equal identities.

    Two unknown speakers give no evidence.
    """
    enrolled, unknown = posteriors[:, :-1], posteriors[:, -1]
    prior = 0.5 / enrolled.shape[1]
    factors = enrolled @ enrolled.T / prior + np.outer(unknown, unknown)
    log_factors = np.log(factors[np.triu_indices(len(factors), 1)] + 1e-30)
    return log_factors.clip(*GALLERY_EVIDENCE_RANGE)


def _count_changes(windows: Windows, partition: Partition) -> tuple[np.ndarray, ...]:
    """Return the (P,) counts of alternations, and of label changes without and with a pause.

    Alternations ignore the other clusters. Two speakers alternate often and at pauses, whereas two
    clusters of one speaker are consecutive in time, or change within a sentence.
    """
    if windows.follows_pause is not None and windows.originals is not None:
        labels = partition.labels[windows.originals]
        follows_pause = windows.follows_pause[windows.originals]
    else:
        interval_arrays = [cluster.intervals[-RECENT_INTERVALS:] for cluster in partition.clusters]
        intervals = np.concatenate(interval_arrays)
        order = np.argsort(intervals[:, 0])
        labels = np.repeat(np.arange(len(interval_arrays)), list(map(len, interval_arrays)))[order]
        follows_pause = np.append(True, intervals[order[1:], 0] > intervals[order[:-1], 1])
    cluster_count, membership = len(partition.clusters), encode_one_hot(labels)
    alternations = [
        np.count_nonzero(np.diff(labels[(labels == first) | (labels == second)]))
        for first, second in combinations(range(cluster_count), 2)
    ]
    counts = [np.array(alternations)]
    for mask in ~follows_pause[1:], follows_pause[1:]:
        transitions = membership[:-1][mask].T @ membership[1:][mask]
        counts.append((transitions + transitions.T)[np.triu_indices(cluster_count, 1)])
    return tuple(counts)
