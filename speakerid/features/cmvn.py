"""Feature normalization. Each function modifies (n_frames, n_features) float32 frames in place."""

import math

import numpy as np
lazy from scipy.special import ndtri

from speakerid.kernels.jit import compiled

STD_EPSILON = 1e-4  # Keeps a constant feature at zero.
MEAN_ROW, SCALE_ROW = 0, 1  # The rows of `moments`.


def normalize_frames(frames: np.ndarray, method: str, width: int) -> None:
    """Apply the `Frontend.normalization` named `method`, with a window of `width` frames."""
    if method == "sliding":
        apply_sliding_cmvn(frames, width)
    elif method == "warp":
        apply_feature_warping(frames, width)
    elif method != "none":
        apply_cmvn(frames, normalize_variance=method == "mean-variance")


def apply_cmvn(frames: np.ndarray, *, normalize_variance: bool) -> None:
    """Subtract each feature's mean, and optionally divide by its standard deviation."""
    _standardize_frames(frames, np.zeros((2, frames.shape[1]), np.float32), normalize_variance)


@compiled
def _standardize_frames(frames: np.ndarray, moments: np.ndarray, normalize_variance: bool) -> None:
    """Center (n_frames, n_features) `frames` in place, and scale them if `normalize_variance`.

    `moments` is a zeroed (2, n_features) work array. `MEAN_ROW` receives the means, and
    `SCALE_ROW` the variances and then the inverse standard deviations.
    """
    n_frames, n_features = frames.shape
    frame_weight = np.float32(1 / n_frames)
    for frame_index in range(n_frames):
        for feature_index in range(n_features):
            moments[MEAN_ROW, feature_index] += frame_weight * frames[frame_index, feature_index]
    for frame_index in range(n_frames):
        for feature_index in range(n_features):
            frames[frame_index, feature_index] -= moments[MEAN_ROW, feature_index]
            moments[SCALE_ROW, feature_index] += (
                frame_weight
                * frames[frame_index, feature_index]
                * frames[frame_index, feature_index]
            )
    if normalize_variance:
        for feature_index in range(n_features):
            moments[SCALE_ROW, feature_index] = 1 / (
                math.sqrt(moments[SCALE_ROW, feature_index]) + STD_EPSILON
            )
        for frame_index in range(n_frames):
            for feature_index in range(n_features):
                frames[frame_index, feature_index] *= moments[SCALE_ROW, feature_index]


def apply_sliding_cmvn(frames: np.ndarray, width: int) -> None:
    """Standardize each frame by the mean and variance of the `width` frames around it."""
    width = min(width, len(frames))
    starts = np.clip(np.arange(len(frames)) - width // 2, 0, len(frames) - width)
    padded = np.pad(frames.astype(np.float64), [(1, 0), (0, 0)])

    def average_windows(values: np.ndarray) -> np.ndarray:
        """Return each window's mean of `values` (1 + n_frames, n_features), whose row 0 is zero."""
        cumulative_sums = values.cumsum(axis=0)
        return (cumulative_sums[starts + width] - cumulative_sums[starts]) / width

    means = average_windows(padded)
    variances = np.maximum(average_windows(padded**2) - means**2, 0)
    frames[:] = (frames - means) / (np.sqrt(variances) + STD_EPSILON)


def apply_feature_warping(frames: np.ndarray, width: int) -> None:
    """Map each value's rank in a window of `width` frames to a standard normal quantile.

    See Pelecanos and Sridharan (2001).
    """
    width = min(width, len(frames))
    quantiles = ndtri((np.arange(width) + 0.5) / width)
    frames[:] = quantiles[_compute_sliding_ranks(frames, width)]


@compiled
def _compute_sliding_ranks(frames: np.ndarray, width: int) -> np.ndarray:
    """Return each value's rank in its feature, within a sliding window of `width` frames."""
    ranks = np.zeros(frames.shape, np.int32)
    for frame_index in range(len(frames)):
        start = min(max(frame_index - width // 2, 0), len(frames) - width)
        for neighbor_index in range(start, start + width):
            for feature_index in range(frames.shape[1]):
                ranks[frame_index, feature_index] += (
                    frames[neighbor_index, feature_index] < frames[frame_index, feature_index]
                )
    return ranks
