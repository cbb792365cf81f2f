"""Operations on frame energies and frame masks, shared by the VADs and the frame selection."""

import math

import numpy as np

from speakerid.kernels.jit import compiled

SMOOTHING_RADIUS = 2
MIN_POWER = 1e-20


def compute_frame_energies(power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the frame energies in dB of `power` (n_bins, n_frames), and their moving average."""
    energies_db = np.zeros(power.shape[1], np.float32)
    smoothed_db = np.empty_like(energies_db)
    _fill_energies(power, energies_db, smoothed_db)
    return energies_db, smoothed_db


@compiled
def _fill_energies(power: np.ndarray, energies_db: np.ndarray, smoothed_db: np.ndarray) -> None:
    """Compute the frame energies in dB of `power` (n_bins, n_frames), and their moving average.

    The outputs `energies_db`, which must be zeroed, and `smoothed_db` have shape (n_frames,).
    """
    n_frames = len(energies_db)
    for bin_index in range(len(power)):
        for frame_index in range(n_frames):
            energies_db[frame_index] += power[bin_index, frame_index]
    for frame_index in range(n_frames):
        energies_db[frame_index] = 10 * math.log10(energies_db[frame_index] + MIN_POWER)
    for frame_index in range(n_frames):
        window_sum = 0.0
        for neighbor_index in range(
            frame_index - SMOOTHING_RADIUS, frame_index + SMOOTHING_RADIUS + 1
        ):
            window_sum += energies_db[min(max(neighbor_index, 0), n_frames - 1)]
        smoothed_db[frame_index] = window_sum / (2 * SMOOTHING_RADIUS + 1)


def estimate_speech_level(energies_db: np.ndarray, is_speech: np.ndarray) -> float:
    """Return the 90th percentile of `energies_db` in speech, or the maximum without speech."""
    speech_db = energies_db[is_speech]
    speech_db.sort()
    return float(speech_db[len(speech_db) * 9 // 10] if len(speech_db) else energies_db.max())


def estimate_noise_floor(energies_db: np.ndarray, width: int) -> np.ndarray:
    """Track stationary noise by a morphological opening, which follows its onsets and fades.

    Parameters
    ----------
    energies_db
        Frame energies in dB, shape (n_frames,).
    width
        The number of frames for which an energy level must persist to be classified as noise.

    Returns
    -------
    np.ndarray
        The noise floor in dB, shape (n_frames,).
    """
    n_frames = len(energies_db)
    if n_frames <= width:
        return energies_db[energies_db.argmin()].repeat(n_frames)
    # The padding lets noise at either end of a long recording persist for only `width / 2` frames.
    padding = width // 2 if n_frames > 2 * width else 0
    eroded = _compute_sliding_min(energies_db, width, padding)
    return -_compute_sliding_min(-eroded, width, width - 1)[padding : padding + n_frames]


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Return the (n_frames,) `mask` with each true run extended by `radius` frames at both ends."""
    dilated = np.zeros(len(mask), bool)
    _fill_dilated_mask(mask, radius, dilated)
    return dilated


@compiled
def _fill_dilated_mask(mask: np.ndarray, radius: int, dilated: np.ndarray) -> None:
    """Set the (n_frames,) output `dilated` to true within `radius` of each true frame of `mask`."""
    end = 0
    for frame_index in range(len(mask)):
        if mask[frame_index]:
            start, end = max(frame_index - radius, end), min(frame_index + radius + 1, len(mask))
            for neighbor_index in range(start, end):
                dilated[neighbor_index] = True


def _compute_sliding_min(values: np.ndarray, width: int, padding: int) -> np.ndarray:
    """Return the minimum of each window of `width` values, padding each end with infinity."""
    infinities = np.full(padding, np.inf, np.float32)
    minima = np.concatenate([infinities, values, infinities])
    current_width = 1
    while current_width < width:  # Each iteration merges two overlapping windows.
        shift = min(current_width, width - current_width)
        minima = np.minimum(minima[:-shift], minima[shift:])
        current_width += shift
    return minima
