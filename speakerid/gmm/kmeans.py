"""k-means that finds the same clusters as scikit-learn's from the same random state.

scikit-learn's input validation and thread setup take longer than a small mixture's whole fit.
"""

import math

import numpy as np
from numpy.random import RandomState

from speakerid.kernels.jit import compiled

TOLERANCE = 1e-4  # On the squared shift of the centres, as a fraction of the mean feature variance.
CHUNK_SIZE = 2_048  # The number of frames whose distances are in memory at a time.


def kmeans_plusplus(frames: np.ndarray, n_clusters: int, rng: RandomState) -> np.ndarray:
    """Choose initial centres by greedy k-means++ (Arthur and Vassilvitskii, 2007).

    Returns `n_clusters` indices of `frames`, which is float64 of shape (n, D).
    """
    squared_norms = np.vecdot(frames, frames)
    min_distances = np.full(len(frames), np.inf)
    centre_indices = np.empty(n_clusters, np.intp)
    candidate_count = 2 + int(math.log(n_clusters))
    candidates = np.array([int(rng.random_sample() * len(frames))])
    for cluster_index in range(n_clusters):
        if cluster_index > 0:
            cumulative_distances = min_distances.cumsum()
            draws = rng.random_sample(candidate_count) * cumulative_distances[-1]
            candidates = cumulative_distances.searchsorted(draws)
        products = frames[candidates] @ frames.T
        centre_indices[cluster_index] = _choose_centre(
            candidates, products, squared_norms, min_distances
        )
    return centre_indices


def run_kmeans(
    frames: np.ndarray, n_clusters: int, max_iterations: int, rng: RandomState
) -> np.ndarray:
    """Cluster zero-mean float64 `frames` (n, D) by Lloyd's algorithm, and return labels (n,).

    The loop stops after `max_iterations`, or when the centres' shift is within `TOLERANCE`.
    """
    centres = frames[kmeans_plusplus(frames, n_clusters, rng)]
    labels = np.empty(len(frames), np.intp)
    tolerance = TOLERANCE * np.einsum("td,td", frames, frames) / frames.size
    squared_shift = np.inf
    for _ in range(max_iterations + 1):
        deviation_sums, counts = np.zeros(centres.shape), np.zeros(n_clusters)
        half_norms = np.vecdot(centres, centres) / 2
        for start in range(0, len(frames), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            products = frames[chunk] @ centres.T
            _assign_clusters(
                frames[chunk], centres, half_norms, products, labels[chunk], deviation_sums, counts
            )
        if squared_shift <= tolerance:
            break
        shifts = deviation_sums / np.maximum(counts, 1)[:, None]
        centres += shifts
        squared_shift = float(np.square(shifts).sum())
    return labels


@compiled
def _choose_centre(
    candidates: np.ndarray,
    products: np.ndarray,
    squared_norms: np.ndarray,
    min_distances: np.ndarray,
) -> int:
    """Return the candidate centre that minimizes the total squared distance to the centres.

    `products` holds the dot products of `candidates` with the frames, and is overwritten with the
    `min_distances` that each candidate would give. `squared_norms` (n,) are those of the frames.
    `min_distances`, each frame's squared distance to its nearest centre, is updated in place.
    """
    best_index, min_distance_sum = 0, np.inf
    for candidate_index in range(len(candidates)):
        candidate_norm, distance_sum = squared_norms[candidates[candidate_index]], 0.0
        for frame_index in range(len(squared_norms)):
            distance = max(
                candidate_norm
                + squared_norms[frame_index]
                - 2 * products[candidate_index, frame_index],
                0.0,
            )
            products[candidate_index, frame_index] = min(distance, min_distances[frame_index])
            distance_sum += products[candidate_index, frame_index]
        if distance_sum < min_distance_sum:
            best_index, min_distance_sum = candidate_index, distance_sum
    for frame_index in range(len(squared_norms)):
        min_distances[frame_index] = products[best_index, frame_index]
    return candidates[best_index]


@compiled
def _assign_clusters(
    frames: np.ndarray,
    centres: np.ndarray,
    half_norms: np.ndarray,
    products: np.ndarray,
    labels: np.ndarray,
    deviation_sums: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Store each frame's nearest centre in `labels`, and update `counts` and `deviation_sums`.

    `products` holds the dot products of `frames` with `centres`, and `half_norms` half of each
    centre's squared norm.
    """
    n_clusters, n_features = centres.shape
    for frame_index in range(len(frames)):
        label, min_distance = 0, np.inf
        for cluster_index in range(n_clusters):
            distance = half_norms[cluster_index] - products[frame_index, cluster_index]
            if distance < min_distance:
                label, min_distance = cluster_index, distance
        labels[frame_index] = label
        counts[label] += 1
        for feature_index in range(n_features):
            deviation_sums[label, feature_index] += (
                frames[frame_index, feature_index] - centres[label, feature_index]
            )
