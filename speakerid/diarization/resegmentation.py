"""Stage 4: Viterbi resegmentation with one MAP-adapted GMM for each cluster.

A model that was adapted to a subsegment is biased towards it. Each subsegment is therefore scored
with its own statistics and those of its neighbors subtracted from the models.
"""

import numpy as np

from speakerid.diarization.embeddings import Windows
from speakerid.diarization.statistics import SubsegmentStats
from speakerid.kernels.jit import compiled

RELEVANCE = 16.0
HELD_OUT_RADIUS = 4  # In subsegments.
SWITCH_PENALTY, SWITCH_PENALTY_AT_PAUSE = 50.0, 14.0  # In nats.
FULL_PENALTY_RANGE = 40  # The penalties shrink if the clusters' LLRs differ by less than this.
EMBEDDING_LLR_WEIGHT = 0.5
MAX_ITERATIONS = 2


def resegment(windows: Windows, labels: np.ndarray, min_count: int = 1) -> np.ndarray:
    """Return the (S,) `labels` after Viterbi resegmentation, which may leave some labels unused.

    A label change costs `SWITCH_PENALTY`, or `SWITCH_PENALTY_AT_PAUSE` after a pause. An iteration
    that would leave fewer than `min_count` clusters is discarded, and ends the loop.
    """
    if windows.follows_pause is None or not labels.any():
        return labels
    penalties = np.where(windows.follows_pause, SWITCH_PENALTY_AT_PAUSE, SWITCH_PENALTY)
    for _ in range(MAX_ITERATIONS):
        used_labels, indices = np.unique(labels, return_inverse=True)
        llrs = compute_held_out_llrs(windows.stats, indices)
        if windows.embedding_stats is not None:
            llrs += EMBEDDING_LLR_WEIGHT * compute_held_out_llrs(windows.embedding_stats, indices)
        scale = min(np.ptp(llrs, axis=1).mean() / FULL_PENALTY_RANGE, 1)
        path = decode_viterbi(llrs, scale * penalties)
        if len(np.unique(path)) < min_count or np.array_equal(path, indices):
            break
        labels = used_labels[path]
    return labels


def compact_labels(labels: np.ndarray) -> np.ndarray:
    """Renumber `labels` from 0 without gaps, keeping their order."""
    return np.unique(labels, return_inverse=True)[1]


def encode_one_hot(labels: np.ndarray) -> np.ndarray:
    """Return the (S, C) float32 membership matrix of (S,) `labels`."""
    return np.eye(labels.max() + 1, dtype=np.float32)[labels]


def compute_held_out_llrs(stats: SubsegmentStats, labels: np.ndarray) -> np.ndarray:
    """Return the (S, C) log-likelihood ratios of the clusters against the recording's mixture."""
    membership = encode_one_hot(labels)
    cluster_counts, cluster_first = (
        membership.T @ stats.counts,
        np.tensordot(membership, stats.first, (0, 0)),
    )
    llrs = np.zeros(membership.shape)
    _fill_held_out_llrs(stats.counts, stats.first, labels, cluster_counts, cluster_first, llrs)
    return llrs


def decode_viterbi(scores: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return the best (S,) path through (S, C) `scores`. Switching at t costs ``penalties[t]``."""
    path = np.empty(len(scores), np.int64)
    _fill_viterbi_path(scores.copy(), penalties, np.empty(scores.shape, np.int64), path)
    return path


@compiled
def _fill_held_out_llrs(
    counts: np.ndarray,
    first: np.ndarray,
    labels: np.ndarray,
    cluster_counts: np.ndarray,
    cluster_first: np.ndarray,
    llrs: np.ndarray,
) -> None:
    """Add each subsegment's LLR against each cluster's held-out MAP model to the (S, C) `llrs`.

    `counts` (S, K) and `first` (S, K, D) are the zeroth- and first-order statistics n and f. The
    LLR sums ``m.f - n |m|^2 / 2`` over the MAP means m. `cluster_counts` (C, K) and `cluster_first`
    (C, K, D) hold the clusters' totals, and are overwritten.
    """
    n_subsegments, n_components, n_features = first.shape
    for t in range(-HELD_OUT_RADIUS, n_subsegments):
        # Subtract the subsegment that enters the held-out window, and restore the one that leaves.
        for index, sign in ((t + HELD_OUT_RADIUS, -1), (t - HELD_OUT_RADIUS - 1, 1)):
            if 0 <= index < n_subsegments:
                c, weight = labels[index], np.float32(sign)
                for k in range(n_components):
                    cluster_counts[c, k] += weight * counts[index, k]
                    for d in range(n_features):
                        cluster_first[c, k, d] += weight * first[index, k, d]
        # Negative t only initializes the held-out window, so no LLR is computed for it.
        for c in range(len(cluster_counts) if t >= 0 else 0):
            for k in range(n_components):
                dot_product, squared_norm = np.float32(0), np.float32(0)
                for d in range(n_features):
                    dot_product += cluster_first[c, k, d] * first[t, k, d]
                    squared_norm += cluster_first[c, k, d] * cluster_first[c, k, d]
                scale = 1 / (cluster_counts[c, k] + RELEVANCE)
                llrs[t, c] += scale * (dot_product - counts[t, k] * scale * squared_norm / 2)


@compiled
def _fill_viterbi_path(
    totals: np.ndarray, penalties: np.ndarray, backpointers: np.ndarray, path: np.ndarray
) -> None:
    """Write the Viterbi path to the (S,) `path`.

    `totals` holds the (S, C) scores and is overwritten with the cumulative scores. `penalties` has
    shape (S,), and `backpointers` is an (S, C) work buffer.
    """
    n_steps, n_states = totals.shape
    best_state = 0
    for t in range(n_steps):
        for c in range(n_states if t else 0):  # Step 0 has no predecessor.
            stay_score, switch_score = totals[t - 1, c], totals[t - 1, best_state] - penalties[t]
            backpointers[t, c] = c if stay_score >= switch_score else best_state
            totals[t, c] += stay_score if stay_score >= switch_score else switch_score
        for c in range(n_states):
            if totals[t, c] > totals[t, best_state]:
                best_state = c
    for t in range(n_steps - 1, -1, -1):
        path[t] = best_state
        best_state = backpointers[t, best_state]
