"""Compiled operations on a tile: a group of consecutive frames, one in each SIMD lane.

A score is ``log2(weight * density)`` of one component at one frame, as in `Tables`. In shapes, K is
the number of components, L the number of lanes and W the padded number of features.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray as Array

from speakerid.gmm.tables import Tables
from speakerid.kernels import simd
from speakerid.kernels.jit import compiled
from speakerid.kernels.memory import allocate_aligned
from speakerid.kernels.simd import load, store

MIN_EXPONENT = -100.0  # 2**-100 is negligible in sums, and avoids slow subnormal arithmetic.
MAX_SCORE_ROW = -1  # The last row of `scores` holds each frame's maximum score.
SUM_ROW, SCRATCH_ROW = 0, 1  # The rows of `density_sums`.


def allocate_tile_buffers(tables: Tables) -> tuple[Array, Array, Array, Array]:
    """Allocate the work arrays of one kernel call, in the dtype of `tables`.

    Returns
    -------
    rows
        Shape (L, W): one centred frame in each row.
    columns
        Shape (W, L): the transpose of `rows`.
    scores
        Shape (K + 1, L). The last row holds each frame's maximum score.
    density_sums
        Shape (2, L): each frame's sum of relative densities, and a row of scratch space.
    """
    n_components, width = tables.means.shape
    dtype = tables.means.dtype
    lane_count = simd.VECTOR_BYTES // dtype.itemsize
    memory = allocate_aligned(2 * width + n_components + 3, lane_count, dtype)
    rows, columns = memory[:width].reshape(lane_count, width), memory[width : 2 * width]
    scores, density_sums = memory[2 * width : -2], memory[-2:]
    return rows, columns, scores, density_sums


@compiled
def transpose_tile(frames: Array, start: int, centre: Array, rows: Array, columns: Array) -> int:
    """Load the tile at ``frames[start]``, subtract `centre`, and return the tile's frame count.

    `rows` (L, W) receives the centred frames, and `columns` (W, L) their transpose.
    """
    lane_count, width = rows.shape
    tile_length = min(lane_count, len(frames) - start)
    for feature_offset in range(0, width, lane_count):
        for lane in range(tile_length):
            store(
                rows,
                lane,
                feature_offset,
                simd.load_masked(frames, start + lane, feature_offset)
                - load(centre, 0, feature_offset),
            )
    square_size = simd.VECTOR_BYTES // simd.REGISTERS_PER_VECTOR // rows.itemsize
    for lane in range(0, lane_count, square_size):
        for feature_offset in range(0, frames.shape[1], square_size):
            simd.transpose_square(rows, lane, feature_offset, columns)
    return tile_length


@compiled
def score_tile(
    frames: Array,
    next_start: int,
    columns: Array,
    scales: Array,
    shifts: Array,
    constants: Array,
    scores: Array,
) -> None:
    """Compute the base-2 weighted log-density of every component at each frame of a tile.

    Parameters
    ----------
    frames, next_start
        All frames, shape (n, D), and the index of the next tile, which is only prefetched.
    columns
        The tile's centred frames, one in each column, shape (W, L).
    scales, shifts, constants
        The components' whitening transforms and log normalizers. See `Tables`.
    scores
        Output of shape (K + 1, L). The last row receives each frame's maximum log-density.
    """
    n_components, n_features = shifts.shape
    max_score = simd.full(scores, -np.inf)
    for component_index in range(n_components):
        # The next tile is `n_features` vectors long, and one is prefetched in each iteration.
        if component_index < n_features:
            simd.prefetch(frames, next_start, component_index * columns.shape[1])
        log_density = simd.full(scores, constants[component_index])
        for feature_index in range(n_features):
            if scales.ndim == 2:  # Diagonal covariances. numba compiles only one branch.
                whitened = (
                    load(columns, feature_index, 0) * scales[component_index, feature_index]
                    + shifts[component_index, feature_index]
                )
            else:
                whitened = simd.full(columns, shifts[component_index, feature_index])
                for input_index in range(feature_index + 1):
                    whitened = (
                        whitened
                        + load(columns, input_index, 0)
                        * scales[component_index, feature_index, input_index]
                    )
            log_density = log_density - whitened * whitened
        store(scores, component_index, 0, log_density)
        max_score = simd.maximum(log_density, max_score)
    store(scores, n_components, 0, max_score)


@compiled
def compute_clipped_exp2(exponent: Any) -> Any:
    """Return ``2**max(exponent, MIN_EXPONENT)`` for a vector."""
    return simd.exp2(simd.maximum(exponent, MIN_EXPONENT))


@compiled
def exponentiate_scores(scores: Array, density_sums: Array) -> None:
    """Convert base-2 `scores` (K + 1, L) in place to densities relative to each frame's maximum.

    The last row of `scores` must hold the maxima. `SUM_ROW` of `density_sums` receives the sum of
    each frame's relative densities.
    """
    max_score = load(scores, len(scores) - 1, 0)
    density_sum = simd.full(scores, 0.0)
    for component_index in range(len(scores) - 1):
        density = compute_clipped_exp2(load(scores, component_index, 0) - max_score)
        store(scores, component_index, 0, density)
        density_sum = density_sum + density
    store(density_sums, SUM_ROW, 0, density_sum)


@compiled
def sum_log_likelihoods(scores: Array, density_sums: Array, tile_length: int) -> float:
    """Return the total base-2 log-likelihood of the first `tile_length` frames of a tile.

    `scores` and `density_sums` are the outputs of `exponentiate_scores`. A frame's log-likelihood
    is its maximum score plus the logarithm of its density sum, and multiplying the sums first
    needs only one logarithm.
    """
    max_score_sum, density_product = 0.0, 1.0
    for lane in range(tile_length):
        max_score_sum += scores[MAX_SCORE_ROW, lane]
        density_product *= density_sums[SUM_ROW, lane]
    return max_score_sum + math.log2(density_product)
