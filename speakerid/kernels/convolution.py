"""The compiled loop of a convolutional layer with channels-last inputs."""

import numpy as np

from speakerid.kernels import simd
from speakerid.kernels.jit import compiled

# Positions that share each load of the weights. AVX-512 has registers for twice as many.
POSITION_COUNT = 6 if simd.LANES == 64 else 3


@compiled
def add_convolution(
    inputs: np.ndarray,
    starts: np.ndarray,
    tap_offsets: np.ndarray,
    weights: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Add a convolution to `outputs`, and apply a ReLU.

    Parameters
    ----------
    inputs : (n_values,) float32
        The flattened input activations.
    starts : (n_positions,) int64
        The index in `inputs` at which each output position's patch starts.
    tap_offsets : (n_taps,) int64
        A patch is `n_taps` contiguous runs of `inputs`, at these offsets from its start.
    weights : (n_taps * run_length + 1, n_channels) float32
        The last row is the bias. `n_channels` is a multiple of `simd.LANES`.
    outputs : (n_positions, n_channels) float32
        Updated in place: the initial values are added before the ReLU.
    """
    last_position = len(outputs) - 1
    run_length = (len(weights) - 1) // len(tap_offsets)
    for column in range(0, outputs.shape[1], simd.LANES):
        bias = simd.load(weights, len(weights) - 1, column)
        for position0 in range(0, len(outputs), POSITION_COUNT):
            # Positions past the end repeat the last one, and store the same value.
            position1, position2, position3 = (
                min(position0 + 1, last_position),
                min(position0 + 2, last_position),
                min(position0 + 3, last_position),
            )
            position4, position5 = (
                min(position0 + 4, last_position),
                min(position0 + 5, last_position),
            )
            sum0 = bias + simd.load(outputs, position0, column)
            sum1 = bias + simd.load(outputs, position1, column)
            sum2 = bias + simd.load(outputs, position2, column)
            sum3 = bias + simd.load(outputs, position3, column)
            sum4 = bias + simd.load(outputs, position4, column)
            sum5 = bias + simd.load(outputs, position5, column)
            for tap in range(len(tap_offsets)):
                for run_offset in range(run_length):
                    weight = simd.load(weights, tap * run_length + run_offset, column)
                    offset = tap_offsets[tap] + run_offset
                    # Unsigned indices avoid numba's wraparound check for negative indices.
                    sum0 = sum0 + weight * inputs[np.uint64(starts[position0] + offset)]
                    sum1 = sum1 + weight * inputs[np.uint64(starts[position1] + offset)]
                    sum2 = sum2 + weight * inputs[np.uint64(starts[position2] + offset)]
                    sum3 = sum3 + weight * inputs[np.uint64(starts[position3] + offset)]
                    sum4 = sum4 + weight * inputs[np.uint64(starts[position4] + offset)]
                    sum5 = sum5 + weight * inputs[np.uint64(starts[position5] + offset)]
            zero = simd.full(weights, 0)
            simd.store(outputs, position0, column, simd.maximum(sum0, zero))
            simd.store(outputs, position1, column, simd.maximum(sum1, zero))
            simd.store(outputs, position2, column, simd.maximum(sum2, zero))
            if POSITION_COUNT == 6:  # Otherwise the compiler removes these sums.
                simd.store(outputs, position3, column, simd.maximum(sum3, zero))
                simd.store(outputs, position4, column, simd.maximum(sum4, zero))
                simd.store(outputs, position5, column, simd.maximum(sum5, zero))
