"""Sample-level normalization: DC removal, click removal and peak normalization."""

import numpy as np

from speakerid.kernels.jit import compiled

BLOCKS_PER_SECOND = 500
CONTEXT_BLOCKS = 12  # Click detection compares a block with this many blocks on each side.
MAGNITUDE_MASK = 0x7FFFFFFF  # Clears the sign bit of a float32.


def normalize_samples(samples: np.ndarray, rate: int, click_ratio: float) -> np.ndarray:
    """Remove the DC offset and clicks, and scale the peak to 1.

    Parameters
    ----------
    samples
        Shape (n_samples,). They are not modified.
    rate
        The sample rate in Hz.
    click_ratio
        A block of 2 ms is zeroed if its peak is this many times that of every block around it.

    Returns
    -------
    np.ndarray
        Shape (n_samples,), float32.
    """
    cleaned = np.array(samples, np.float32)
    block_size = rate // BLOCKS_PER_SECOND
    n_blocks = -(-len(cleaned) // block_size)
    peaks = np.zeros(n_blocks + 2 * CONTEXT_BLOCKS, np.float32)
    # Positive floats sort like their int32 bit patterns, and an integer maximum is vectorized.
    sample_bits, peak_bits = cleaned.view(np.int32), peaks.view(np.int32)
    _clean_and_scale_samples(cleaned, sample_bits, peaks, peak_bits, block_size, float(click_ratio))
    return cleaned


@compiled
def _clean_and_scale_samples(
    samples: np.ndarray,
    sample_bits: np.ndarray,
    padded_peaks: np.ndarray,
    peak_bits: np.ndarray,
    block_size: int,
    click_ratio: float,
) -> None:
    """Remove the DC offset and clicks from (n_samples,) `samples`, and scale their peak to 1.

    `padded_peaks` is a zeroed work array for the peak of each block of `block_size` samples, with
    `CONTEXT_BLOCKS` of padding at each end. `sample_bits` and `peak_bits` are int32 views of
    `samples` and `padded_peaks`. See `normalize_samples` for `click_ratio`.
    """
    sample_sum, n_nonzero = np.float32(0), 0
    for sample_index in range(len(samples)):
        sample_sum += samples[sample_index]
        n_nonzero += samples[sample_index] != 0  # Digital silence has no offset.
    dc_offset = np.float32(sample_sum / max(n_nonzero, 1))
    for sample_index in range(len(samples)):
        samples[sample_index] -= dc_offset

    for block_index in range(len(peak_bits) - 2 * CONTEXT_BLOCKS):
        block = sample_bits[block_index * block_size : (block_index + 1) * block_size]
        peak = np.int32(0)
        for sample_index in range(len(block)):
            peak = max(peak, np.int32(block[sample_index] & MAGNITUDE_MASK))
        peak_bits[CONTEXT_BLOCKS + block_index] = peak

    # Zero each block that exceeds all its neighbors by `click_ratio`; find the remaining peak.
    max_peak = 1e-30  # Avoids division by zero for digital silence.
    for center in range(CONTEXT_BLOCKS, len(padded_peaks) - CONTEXT_BLOCKS):
        max_neighbor_peak = padded_peaks[center] / click_ratio
        distance = 2  # A click may extend into the adjacent block.
        while (
            distance <= CONTEXT_BLOCKS
            and padded_peaks[center - distance] < max_neighbor_peak
            and padded_peaks[center + distance] < max_neighbor_peak
        ):
            distance += 1
        if distance > CONTEXT_BLOCKS:
            start = (center - CONTEXT_BLOCKS) * block_size
            for sample_index in range(start, min(start + block_size, len(samples))):
                samples[sample_index] = 0
        elif padded_peaks[center] > max_peak:
            max_peak = padded_peaks[center]

    gain = np.float32(1 / max_peak)
    for sample_index in range(len(samples)):
        samples[sample_index] *= gain
