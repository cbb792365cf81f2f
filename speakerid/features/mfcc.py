"""The steps from a power spectrum to cepstra with deltas."""

import numpy as np

from speakerid.kernels.jit import compiled

DELTA_RADIUS = 2  # Deltas are regression slopes over five frames.


def build_dct_matrix(n_cepstra: int, n_filters: int) -> np.ndarray:
    """Return the first rows of the orthonormal DCT-II, shape (n_cepstra, n_filters), float32."""
    angles = np.outer(np.arange(n_cepstra), np.arange(n_filters) + 0.5)
    basis = np.cos(np.pi * angles / n_filters)
    return (basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32)


def subtract_noise(energies: np.ndarray, min_fraction: float) -> np.ndarray:
    """Subtract the mean of the quietest tenth of the frames from (n_filters, n_frames) `energies`.

    At least `min_fraction` of each energy remains.
    """
    rank = energies.shape[1] // 10
    # Quantizing to 1/256 octave keeps rounding errors from selecting among equal frames.
    quantized_totals = energies.sum(axis=0).view(np.int32) >> 15
    is_noise = quantized_totals <= np.partition(quantized_totals, rank)[rank]
    noise = energies @ (is_noise / np.count_nonzero(is_noise)).astype(np.float32)
    return np.maximum(energies - noise[:, None], np.float32(min_fraction) * energies)


def append_deltas(cepstra: np.ndarray, n_orders: int, kept_indices: np.ndarray) -> np.ndarray:
    """Append deltas to cepstra, and select frames.

    Parameters
    ----------
    cepstra
        Shape (n_cepstra, n_frames).
    n_orders
        1 for deltas, 2 for double deltas too, and so on.
    kept_indices
        The frames to return, shape (n_kept,).

    Returns
    -------
    np.ndarray
        Shape (n_kept, n_cepstra * (1 + n_orders)), float32.
    """
    n_cepstra, n_frames = cepstra.shape
    padded = np.empty((n_cepstra * (n_orders + 1), n_frames + 2 * DELTA_RADIUS), np.float32)
    padded[:n_cepstra, DELTA_RADIUS:-DELTA_RADIUS] = cepstra
    frames = np.empty((len(kept_indices), len(padded)), np.float32)
    _fill_deltas(padded, n_cepstra, kept_indices, frames)
    return frames


@compiled
def _fill_deltas(
    padded_features: np.ndarray, n_cepstra: int, kept_indices: np.ndarray, frames: np.ndarray
) -> None:
    """Compute the deltas of `padded_features` in place, and copy the kept frames to `frames`.

    `padded_features` has shape (n_features, n_frames + 2 * DELTA_RADIUS), with the cepstra in its
    first `n_cepstra` rows. Each later row receives the regression slope of the row `n_cepstra`
    above it. The output `frames` has shape (len(kept_indices), n_features).
    """
    n_frames = padded_features.shape[1] - 2 * DELTA_RADIUS
    for feature_index in range(len(padded_features)):
        row = padded_features[feature_index]
        if feature_index >= n_cepstra:
            source_row = padded_features[feature_index - n_cepstra]
            for frame_index in range(n_frames):
                inner_difference = source_row[frame_index + 3] - source_row[frame_index + 1]
                outer_difference = source_row[frame_index + 4] - source_row[frame_index]
                row[frame_index + 2] = (
                    np.float32(0.1) * inner_difference + np.float32(0.2) * outer_difference
                )
        row[0] = row[1] = row[2]  # Pad by repeating the first and the last frame.
        row[n_frames + 2] = row[n_frames + 3] = row[n_frames + 1]
    for frame_index in range(len(kept_indices)):
        for feature_index in range(len(padded_features)):
            frames[frame_index, feature_index] = padded_features[
                feature_index, np.uint64(kept_indices[frame_index] + DELTA_RADIUS)
            ]
