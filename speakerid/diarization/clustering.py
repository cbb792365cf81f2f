"""Stage 3: spectral clustering of the windows (Ng, Jordan and Weiss, 2002).

It tends to overestimate the cluster count, which `merging` corrects. Values for the P pairs of C
clusters are in the order of ``np.triu_indices(C, 1)``.
"""

from itertools import combinations

import numpy as np
from scipy.cluster.vq import vq
from scipy.linalg import qr

from speakerid.diarization.embeddings import Windows, expand_windows
from speakerid.diarization.resegmentation import (
    compact_labels,
    compute_held_out_llrs,
    encode_one_hot,
    resegment,
)
from speakerid.diarization.statistics import refine_centroids
from speakerid.streams.base import l2_normalize

MIN_WINDOWS_PER_CLUSTER = 3
KMEANS_ITERATIONS = 8
MAX_FAILED_COUNTS = 2
LARGE_COUNT = 12  # The search stops at this cluster count if the clusters are not separated.
MAX_SHORT_WINDOWS = 25  # Up to this count, the graph is too small and PCA splits the windows.
# The adjacent subsegments do not vote, because they may be part of the same phone.
VOTING_KERNEL = np.array([1, 1, 1, 0, 0, 0, 1, 1, 1])


def cluster_windows(windows: Windows, min_count: int, min_separation: float) -> np.ndarray:
    """Return the (S,) cluster labels of the subsegments, by spectral clustering of `windows`.

    The cluster count is increased from `min_count`. The result has the highest count at which the
    separation of every pair of clusters exceeds `min_separation`. The search stops after more than
    `MAX_FAILED_COUNTS` consecutive counts fail that test, or if `LARGE_COUNT` fails it.
    """
    best_labels, failure_count = np.zeros(len(windows.stats), int), 0
    max_count = len(windows) // MIN_WINDOWS_PER_CLUSTER
    if max_count < 2:
        return best_labels
    # Symmetric normalization by the inverse square roots of the node degrees.
    scales = (windows.neighbors.sum(axis=1) + 1e-3) ** -0.5
    normalized_affinities = windows.neighbors * scales * scales[:, None]
    eigenvectors = np.linalg.eigh(normalized_affinities)[1][:, ::-1]  # Largest eigenvalue first.
    for cluster_count in range(min(max(min_count, 2), max_count), max_count + 1):
        is_short = cluster_count == 2 and len(windows) <= MAX_SHORT_WINDOWS
        if is_short:
            window_labels = np.linalg.eigh(windows.similarities)[1][:, -1] > 0
        else:
            window_labels = _assign_clusters(eigenvectors[:, :cluster_count])
        labels = compact_labels(expand_windows(window_labels, len(windows.stats)))
        is_required = is_short or cluster_count <= min_count
        labels = compact_labels(resegment(windows, labels, cluster_count if is_required else 1))
        if is_required or (
            labels.max() > best_labels.max()
            and _measure_min_separation(windows, labels) > min_separation
        ):
            best_labels, failure_count = labels, 0
        else:
            failure_count += 1
            if failure_count > MAX_FAILED_COUNTS or cluster_count == LARGE_COUNT:
                break
    return best_labels


def measure_link_ratios(windows: Windows, labels: np.ndarray) -> np.ndarray:
    """Return the (P,) log ratios of within-cluster to between-cluster edge density.

    The edges are those of `windows.neighbors`, and `labels` has shape (S,).
    """
    membership = encode_one_hot(labels)[windows.centers]
    link_counts = membership.T @ windows.neighbors @ membership
    pair_counts = membership.T @ windows.are_disjoint @ membership
    log_densities = np.log((link_counts + 0.5) / (pair_counts + 3))
    first, second = np.triu_indices(len(log_densities), 1)
    within_log_densities = (log_densities[first, first] + log_densities[second, second]) / 2
    return within_log_densities - log_densities[first, second]


def measure_d_primes(windows: Windows, labels: np.ndarray) -> np.ndarray:
    """Return the (P,) sensitivity indices d' of the LLR differences of each pair of clusters.

    Each subsegment is classified by its temporal neighbors. Speaker turns last for seconds, so a
    split by speaker has a high d', and a split by phonetic content has a low d'.
    """
    llrs, d_primes = compute_held_out_llrs(windows.stats, labels), []
    for first, second in combinations(range(llrs.shape[1]), 2):
        mask = (labels == first) | (labels == second)
        differences = llrs[mask, first] - llrs[mask, second]
        d_primes.append(_compute_context_d_prime(differences, labels[mask] == first))
    return np.array(d_primes)


def _measure_min_separation(windows: Windows, labels: np.ndarray) -> float:
    """Return the lowest separation (link ratio plus half of d') of any pair of clusters."""
    separations = measure_link_ratios(windows, labels) + measure_d_primes(windows, labels) / 2
    return float(separations.min())


def _compute_context_d_prime(scores: np.ndarray, is_first: np.ndarray) -> float:
    """Return d' between the subsegments that their neighbors' votes assign to each cluster.

    `scores` holds the (n,) LLR differences, and the (n,) mask `is_first` marks the first cluster.
    """
    first_scores, second_scores = scores[is_first], scores[~is_first]
    deviation = np.sqrt((first_scores.var() + second_scores.var()) / 2 + 1e-3)
    scores = (scores - (first_scores.mean() + second_scores.mean()) / 2) / deviation
    radius = len(VOTING_KERNEL) // 2
    votes = np.convolve(np.tanh(scores), VOTING_KERNEL)[radius:-radius] > 0
    if votes.all() or not votes.any():
        return 0
    weights = np.where(is_first, 1 / len(first_scores), 1 / len(second_scores))
    high_mean, low_mean = (
        np.average(scores[mask], weights=weights[mask]) for mask in (votes, ~votes)
    )
    return float(high_mean - low_mean)


def _assign_clusters(eigenvectors: np.ndarray) -> np.ndarray:
    """Return (W,) k-means labels for the rows of the (W, C) `eigenvectors`.

    The initial centroids are the rows that a column-pivoted QR decomposition selects.
    """
    points = l2_normalize(eigenvectors)
    pivots = qr(eigenvectors.T, mode="r", pivoting=True)[1][: points.shape[1]]
    return vq(points, refine_centroids(points, points[pivots], KMEANS_ITERATIONS))[0]
