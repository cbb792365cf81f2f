"""Initial mixtures for EM."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.random import RandomState

from speakerid.gmm.em import EM, Step, split_components
from speakerid.gmm.model import DIAGONAL_TYPES, Mixture, Statistics
from speakerid.gmm.sampling import MIN_SAMPLE_SIZE, MinibatchSampler
from speakerid.gmm.update import maximize, pack_covariances
lazy from speakerid.gmm.kmeans import kmeans_plusplus, run_kmeans

INIT_METHODS = ("kmeans", "k-means++", "split", "random", "random_from_data")
GROWTH_FACTOR = 1.5
ITERATIONS_PER_SPLIT = 8
MIN_BATCH_SIZE, BATCH_SIZE_PER_COMPONENT = 4_000, 60
# Beyond this ratio of standard deviations, Euclidean distance ignores the small-scale features.
MAX_SCALE_RATIO = 30
STD_SAMPLE_SIZE = 2_000


def initialize_mixture(
    frames: np.ndarray,
    n_components: int,
    covariance_type: str,
    method: str,
    em: EM,
    rng: RandomState,
) -> Mixture:
    """Create a mixture from which to start EM.

    Parameters
    ----------
    frames
        A sample of the data, shape (n, D).
    n_components, covariance_type
        The component count and the covariance type of the returned mixture.
    method
        One of `INIT_METHODS`.
    em
        Provides the variance regularization, and runs the iterations of "split".
    rng
        The random number generator.
    """
    if method == "split":
        return _initialize_by_splitting(frames, n_components, covariance_type, em, rng)
    mean = np.einsum("td->d", frames, dtype=np.float64) / len(frames)
    feature_spaces = [np.subtract(frames, mean, order="C")]  # Centring preserves precision.
    stds = estimate_feature_stds(frames)
    stds[stds == 0] = stds.max() or 1
    if method == "kmeans" and stds.max() > MAX_SCALE_RATIO * stds.min():
        feature_spaces.append(feature_spaces[0] / stds)
    mixtures = []
    for features in feature_spaces:
        cluster_indices = _choose_clusters(features, n_components, method, rng)
        clusters = (frames.take(indices, axis=0) for indices in cluster_indices)
        mixtures.append(_fit_clusters(clusters, covariance_type, em))
    if len(mixtures) == 1:
        return mixtures[0]
    return max(mixtures, key=lambda mixture: mixture.log_likelihoods(frames).sum())


def create_unit_mixture(means: np.ndarray, covariance_type: str) -> Mixture:
    """Return the mixture with `means` (K, D), equal weights and identity covariances."""
    n_components, n_features = means.shape
    if covariance_type in DIAGONAL_TYPES:
        identities = np.ones(means.shape)
    else:
        identities = np.eye(n_features)[None].repeat(n_components, axis=0)
    weights = np.full(n_components, 1 / n_components)
    return Mixture(weights, means, pack_covariances(identities, covariance_type), covariance_type)


def estimate_feature_stds(frames: np.ndarray) -> np.ndarray:
    """Estimate standard deviations (D,) on a subset of `frames`. A constant feature gives 0."""
    stride = 1 + len(frames) // STD_SAMPLE_SIZE
    deviations = frames[::stride].T.astype(np.float64, order="C")
    with np.errstate(all="ignore"):  # Non-finite values are rejected later.
        deviations -= deviations[:, :1].copy()
        deviations -= deviations.sum(axis=1, keepdims=True) / deviations.shape[1]
        return np.sqrt(np.vecdot(deviations, deviations) / deviations.shape[1])


def _choose_clusters(
    frames: np.ndarray, n_clusters: int, method: str, rng: RandomState
) -> Iterable[np.ndarray]:
    """Return, for each component, the indices of the frames from which it is initialized."""
    if method == "kmeans":
        max_iterations = 300 if n_clusters <= 32 else 30  # EM refines a large codebook faster.
        labels = run_kmeans(frames, n_clusters, max_iterations, rng)
        return (np.flatnonzero(labels == cluster_index) for cluster_index in range(n_clusters))
    if method == "k-means++":
        return kmeans_plusplus(frames, n_clusters, rng)[:, None]
    if method == "random":
        return np.array_split(rng.permutation(len(frames)), n_clusters)
    return rng.choice(len(frames), n_clusters, replace=False)[:, None]


def _initialize_by_splitting(
    frames: np.ndarray, n_components: int, covariance_type: str, em: EM, rng: RandomState
) -> Mixture:
    """Grow a mixture from one Gaussian, alternating splits with minibatch EM iterations.

    Each split multiplies the component count by about `GROWTH_FACTOR`, and is followed by
    `ITERATIONS_PER_SPLIT` iterations.
    """
    component_counts = [n_components]
    while component_counts[-1] > 1:
        last_count = component_counts[-1]
        component_counts.append(min(math.ceil(last_count / GROWTH_FACTOR), last_count - 1))
    sampler = MinibatchSampler(frames, rng)
    mixture = _fit_clusters([sampler.draw(MIN_SAMPLE_SIZE)], covariance_type, em)
    for component_count in reversed(component_counts[:-1]):
        mixture = split_components(mixture, component_count - mixture.n_components, rng)
        batch_size = max(BATCH_SIZE_PER_COMPONENT * component_count, MIN_BATCH_SIZE)
        for _ in range(ITERATIONS_PER_SPLIT):
            minibatch = sampler.draw_blocks(batch_size)
            mixture = em.run_iteration(minibatch, Step(mixture=mixture)).mixture
    return mixture


def _fit_clusters(clusters: Iterable[np.ndarray], covariance_type: str, em: EM) -> Mixture:
    """Fit one Gaussian to each array of frames, with a weight proportional to its length."""
    counts, means, first_order_stats, second_order_stats = [], [], [], []
    for cluster in clusters:
        deviations = cluster.T.astype(np.float64, order="C")
        mean = deviations.sum(axis=1) / max(len(cluster), 1)
        deviations -= mean[:, None]
        counts.append(len(cluster))
        means.append(mean)
        first_order_stats.append(deviations.sum(axis=1))
        if covariance_type in DIAGONAL_TYPES:
            second_order_stats.append(np.vecdot(deviations, deviations))
        else:
            second_order_stats.append(deviations @ deviations.T)
    second_order = (
        np.sum(second_order_stats, axis=0)
        if covariance_type == "tied"
        else np.array(second_order_stats)
    )
    statistics = Statistics(
        sum(counts), 0.0, np.array(counts, float), np.array(first_order_stats), second_order
    )
    unit_mixture = create_unit_mixture(np.array(means), covariance_type)
    mixture, _ = maximize(unit_mixture, statistics, ridge=em.ridge, floor=em.floor)
    return mixture
