"""Baum-Welch statistics of subsegments, on a mixture that is fitted to the recording itself.

Centering on that mixture removes what the speakers share, such as the room or background music.
Frames are softly aligned by their first cepstra only, so that the components represent phonetic
classes and not speakers. The statistics keep all cepstra.
"""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.vq import vq

from speakerid.features.mfcc import build_dct_matrix
from speakerid.gmm import Mixture

CEPSTRA_PER_FILTER = 0.9
N_ALIGNMENT_CEPSTRA = 6
MIN_COMPONENTS, MAX_COMPONENTS, FRAMES_PER_COMPONENT = 4, 32, 100
MAX_KMEANS_FRAMES, KMEANS_ITERATIONS = 3000, 5
ALIGNMENT_VARIANCE = 1.4  # Relative to the variance of all frames.
VARIANCE_FLOOR = 0.05


@dataclass(frozen=True, eq=False)
class SubsegmentStats:
    """The statistics of S subsegments, for K components and D cepstra, in float32.

    Attributes
    ----------
    counts
        (S, K): the zeroth-order statistics.
    first
        (S, K, D): the first-order statistics, centered and whitened for each component.
    """

    counts: np.ndarray
    first: np.ndarray

    def __len__(self) -> int:
        return len(self.counts)


def accumulate_subsegments(features: np.ndarray, rows: np.ndarray) -> SubsegmentStats:
    """Fit a mixture to (n_frames, n_filters) `features`, and return per-subsegment statistics.

    `rows` is (S, 2): the start and end frame of each subsegment in `features`.
    """
    n_filters = features.shape[1]
    dct_matrix = build_dct_matrix(round(CEPSTRA_PER_FILTER * n_filters), n_filters)
    cepstra = (features - features.mean(axis=0)) @ dct_matrix.T
    cepstra /= cepstra.std(axis=0) + np.float32(1e-6)
    posteriors = _align_frames(np.ascontiguousarray(cepstra[:, :N_ALIGNMENT_CEPSTRA]))
    weights = (posteriors / (posteriors.sum(axis=0) + np.float32(1e-3))).T
    residuals = cepstra - posteriors @ (weights @ cepstra)
    cepstra = cepstra @ _compute_whitening(residuals)
    means = weights @ cepstra
    deviations = np.sqrt(np.maximum(weights @ cepstra**2 - means**2, VARIANCE_FLOOR))

    # Subsegments are padded to equal length with frames of zero weight.
    indices = rows[:, :1] + np.arange(np.diff(rows).max())
    is_inside, indices = indices < rows[:, 1:], np.minimum(indices, len(features) - 1)
    padded_posteriors = posteriors[indices] * is_inside[..., None]
    counts = padded_posteriors.sum(axis=1)
    first_order = padded_posteriors.mT @ cepstra[indices] - counts[..., None] * means
    return SubsegmentStats(counts, first_order / deviations)


def refine_centroids(points: np.ndarray, centroids: np.ndarray, iterations: int) -> np.ndarray:
    """Return the (K, D) `centroids` after k-means iterations on the (n, D) `points`.

    Unlike SciPy's `kmeans2`, this removes empty clusters without a warning.
    """
    for _ in range(iterations):
        labels = vq(points, centroids)[0]
        centroids = np.array([points[labels == label].mean(axis=0) for label in np.unique(labels)])
    return centroids


def _align_frames(frames: np.ndarray) -> np.ndarray:
    """Return the (n_frames, K) posteriors of equal spherical Gaussians at the k-means centroids."""
    n_components = min(max(len(frames) // FRAMES_PER_COMPONENT, MIN_COMPONENTS), MAX_COMPONENTS)
    sampled_frames = frames[:: max(len(frames) // MAX_KMEANS_FRAMES, 1)]
    means = sampled_frames[np.random.default_rng(0).permutation(len(sampled_frames))[:n_components]]
    means = refine_centroids(sampled_frames, means, KMEANS_ITERATIONS)
    weights = np.full(len(means), 1 / len(means))
    mixture = Mixture(weights, means, np.full(means.shape, ALIGNMENT_VARIANCE))
    # Subnormal numbers would slow down the matrix products.
    return np.maximum(mixture.posteriors(frames), 1e-12).astype(np.float32)


def _compute_whitening(residuals: np.ndarray) -> np.ndarray:
    """Return the (D, D) matrix that decorrelates the residuals' sums over three frames."""
    sums = residuals[:-2] + residuals[1:-1] + residuals[2:]
    variances, axes = np.linalg.eigh(sums.T @ sums / np.float32(len(sums)))
    return axes / np.sqrt(variances + 0.01 * variances.mean() + np.float32(1e-6)) @ axes.T
