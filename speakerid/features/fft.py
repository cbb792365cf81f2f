"""A windowed real FFT that transforms one frame per SIMD lane.

NumPy's FFT uses four lanes, and took half of the frontend's time. Here a mixed-radix FFT of half
the size and its real-input postprocessing are tabulated as sparse linear stages, which one small
kernel applies to `LANES` frames at once.
"""

import threading

import numpy as np

from speakerid.kernels.jit import compiled
from speakerid.kernels.memory import allocate_aligned
from speakerid.kernels.simd import (
    LANES,
    REGISTER_LANES,
    full,
    load,
    store,
    store_masked,
    transpose_square,
)

RADICES = (4, 2, 5)


class FftPlan:
    """Computes power spectra of size `n_fft`, an even product of twos and fives, with `window`."""

    def __init__(self, window: np.ndarray, n_fft: int) -> None:
        """Precompute the FFT stages, with `window` folded into the weights of the first stage."""
        self._n_fft = n_fft
        self._window_size = len(window)
        self._thread_state = threading.local()
        stages = _build_stages(np.pad(window, (0, n_fft - len(window))))
        self._stage_shapes = np.array([sources.shape for sources, _ in stages])
        self._sources = np.concatenate([sources.ravel() for sources, _ in stages])
        weights = np.concatenate([weights.reshape(-1, 4) for _, weights in stages])
        self._weights = weights.astype(np.float32)

    def compute_power(self, samples: np.ndarray, hop: int, preemphasis: float) -> np.ndarray:
        """Return ``|FFT / n_fft|**2`` of frames centered at ``(t + 0.5) * hop`` samples.

        `samples` has shape (n_samples,), and is zero-padded at both ends. The result has shape
        (n_fft // 2 + 1, n_frames).
        """
        power = np.empty((self._n_fft // 2 + 1, max(len(samples) // hop, 1)), np.float32)
        hop_blocks = np.empty((LANES + (self._n_fft + REGISTER_LANES) // hop, hop), np.float32)
        if not hasattr(self._thread_state, "buffer"):
            row_count = 2 * (self._n_fft + REGISTER_LANES)
            self._thread_state.buffer = allocate_aligned(row_count, LANES, np.float32)
        work_arrays = hop_blocks.ravel(), hop_blocks, self._thread_state.buffer
        first_sample = -((self._window_size - hop) // 2)
        plan = self._stage_shapes, self._sources, self._weights
        _compute_power(samples, first_sample, float(preemphasis), *plan, *work_arrays, power)
        return power


def _build_stages(window: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each stage's source indices (n_outputs, n_terms) and weights (..., 2, 2).

    Complex input i holds samples 2i and 2i + 1. Each complex output is a sum of `n_terms` inputs,
    whose real and imaginary parts are multiplied by a 2 x 2 matrix.
    """
    half_size = len(window) // 2
    stages = []
    # positions[k, s] is the index of bin k of the DFT of the decimated sequence s.
    positions = np.arange(half_size)[None, :]
    while positions.shape[1] > 1:
        n_bins, n_sequences = positions.shape
        radix = next(radix for radix in RADICES if n_sequences % radix == 0)
        n_sequences //= radix
        # The outputs of one butterfly are adjacent, so that their inputs stay in the L1 cache.
        old_bin, sequence, branch, term = np.indices((n_bins, n_sequences, radix, radix))
        sources = positions[old_bin, sequence + term * n_sequences]
        twiddles = np.exp(-2j * np.pi * term * (old_bin + branch * n_bins) / (n_bins * radix))
        stages.append((sources.reshape(-1, radix), _to_real_matrices(twiddles.reshape(-1, radix))))
        outputs = np.arange(half_size).reshape(n_bins, n_sequences, radix)
        positions = outputs.transpose(2, 0, 1).reshape(-1, n_sequences)

    # Bin k of the real FFT combines bin k of the complex one with the conjugate of bin -k.
    bins = np.arange(half_size + 1)
    sources = positions[np.column_stack([bins, -bins]) % half_size, 0]
    rotations = 1j * np.exp(-1j * np.pi * bins / half_size)
    weights = _to_real_matrices(np.column_stack([1 - rotations, 1 + rotations]) / (4 * half_size))
    weights[:, 1, :, 1] *= -1
    stages.append((sources, weights))

    first_sources, first_weights = stages[0]
    first_weights *= window.reshape(-1, 1, 2)[first_sources]
    return stages


def _to_real_matrices(factors: np.ndarray) -> np.ndarray:
    """Return the (..., 2, 2) matrices that multiply (real, imaginary) pairs by `factors`."""
    entries = [factors.real, -factors.imag, factors.imag, factors.real]
    return np.stack(entries, axis=-1).reshape(*factors.shape, 2, 2)


@compiled
def _compute_power(
    samples: np.ndarray,
    first_sample: int,
    preemphasis: float,
    stage_shapes: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    emphasized: np.ndarray,
    hop_blocks: np.ndarray,
    buffer: np.ndarray,
    power: np.ndarray,
) -> None:
    """Fill `power` (n_bins, n_frames) with the power spectra of the pre-emphasized `samples`.

    Parameters
    ----------
    first_sample
        The index in `samples` at which frame 0 starts. It may be negative.
    stage_shapes, sources, weights
        The concatenated stages from `_build_stages`.
    emphasized, hop_blocks
        Two views of a work array for the samples of `LANES` frames: flat, and with one hop per row.
    buffer
        A work array with one frame per column. The stages alternate between its two halves.
    """
    hop, half_rows = hop_blocks.shape[1], len(buffer) // 2
    n_fft, n_frames = 2 * (len(power) - 1), power.shape[1]
    for first_frame in range(0, n_frames, LANES):
        _apply_preemphasis(samples, first_sample + first_frame * hop, preemphasis, emphasized)
        # Frame t starts at row t of `hop_blocks`, and continues into the following rows.
        for sample_index in range(0, n_fft, REGISTER_LANES):
            for lane in range(0, LANES, REGISTER_LANES):
                transpose_square(hop_blocks, lane, sample_index, buffer)

        # Apply each sparse stage to all lanes. Rows alternate between real and imaginary parts.
        input_row, term_index = 0, 0
        for stage_index in range(len(stage_shapes)):
            output_row = half_rows - input_row
            for output_index in range(stage_shapes[stage_index, 0]):
                real = imaginary = full(buffer, 0)
                for _ in range(stage_shapes[stage_index, 1]):
                    input_real = load(buffer, input_row + 2 * sources[term_index], 0)
                    input_imaginary = load(buffer, input_row + 2 * sources[term_index] + 1, 0)
                    real = (
                        real
                        + input_real * weights[term_index, 0]
                        + input_imaginary * weights[term_index, 1]
                    )
                    imaginary = (
                        imaginary
                        + input_real * weights[term_index, 2]
                        + input_imaginary * weights[term_index, 3]
                    )
                    term_index += 1
                store(buffer, output_row + 2 * output_index, 0, real)
                store(buffer, output_row + 2 * output_index + 1, 0, imaginary)
            input_row = output_row

        for bin_index in range(len(power)):
            real = load(buffer, input_row + 2 * bin_index, 0)
            imaginary = load(buffer, input_row + 2 * bin_index + 1, 0)
            store_masked(power, bin_index, first_frame, real * real + imaginary * imaginary)


@compiled
def _apply_preemphasis(
    samples: np.ndarray, start: int, coefficient: float, emphasized: np.ndarray
) -> None:
    """Set ``emphasized[i]`` to ``samples[start + i] - coefficient * samples[start + i - 1]``.

    An output is zero if either of its two indices is outside `samples`.
    """
    valid_start = min(max(1 - start, 0), len(emphasized))
    valid_end = max(min(len(samples) - start, len(emphasized)), valid_start)
    for index in range(valid_start):
        emphasized[index] = 0
    # Unsigned indices avoid numba's check for negative indices, which prevents vectorization.
    for index in range(valid_start, valid_end):
        scaled_previous = np.float32(coefficient) * samples[np.uint64(start + index - 1)]
        emphasized[np.uint64(index)] = samples[np.uint64(start + index)] - scaled_previous
    for index in range(valid_end, len(emphasized)):
        emphasized[np.uint64(index)] = 0
