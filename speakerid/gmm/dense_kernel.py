"""The compiled E step that scores every component. Shapes and scores are as in `tiles`."""

import math

from numpy import ndarray as Array

from speakerid.gmm.tables import Tables
from speakerid.gmm.tiles import (
    MAX_SCORE_ROW,
    SCRATCH_ROW,
    SUM_ROW,
    exponentiate_scores,
    score_tile,
    sum_log_likelihoods,
    transpose_tile,
)
from speakerid.kernels import simd
from speakerid.kernels.jit import compiled
from speakerid.kernels.simd import load, store


@compiled
def evaluate_frames(
    frames: Array,
    tables: Tables,
    tile_buffers: tuple[Array, Array, Array, Array],
    log_likelihoods: Array,
    posteriors: Array,
) -> None:
    """Fill the base-2 `log_likelihoods` (n,) and the `posteriors` (n, K) of `frames`.

    If `posteriors` has shape (n, 0), no posteriors are computed.
    """
    centre, _, scales, shifts, constants = tables
    rows, columns, scores, density_sums = tile_buffers
    for start in range(0, len(frames), len(rows)):
        tile_length = transpose_tile(frames, start, centre, rows, columns)
        score_tile(frames, start + tile_length, columns, scales, shifts, constants, scores)
        exponentiate_scores(scores, density_sums)
        for lane in range(tile_length):
            density_sum = density_sums[SUM_ROW, lane]
            log_likelihoods[start + lane] = scores[MAX_SCORE_ROW, lane] + math.log2(density_sum)
            for component_index in range(posteriors.shape[1]):
                posteriors[start + lane, component_index] = (
                    scores[component_index, lane] / density_sum
                )


@compiled
def accumulate_dense(
    frames: Array,
    weights: Array | None,
    tables: Tables,
    tile_buffers: tuple[Array, Array, Array, Array],
    min_density: float,
    counts: Array,
    moments: Array,
) -> float:
    """Add the frames' sufficient statistics to `counts` and `moments`.

    Parameters
    ----------
    frames
        Shape (n, D), from `Tables.convert_frames`.
    weights
        Frame weights of shape (n,), or None.
    tables, tile_buffers
        The mixture, and the result of `allocate_tile_buffers`.
    min_density
        A posterior is pruned if it is below this fraction of the frame's largest.
    counts
        Shape (K,): the zeroth-order statistics.
    moments
        Shape (K * R, W). Each component has R rows: its first-order statistics, followed by no
        second-order row, one (the diagonal) or D (the full matrix).

    Returns
    -------
    float
        The frames' total base-2 log-likelihood.
    """
    centre, means, scales, shifts, constants = tables
    rows, columns, scores, density_sums = tile_buffers
    rows_per_component = len(moments) // len(counts)
    log_likelihood = 0.0
    for start in range(0, len(frames), len(rows)):
        tile_length = transpose_tile(frames, start, centre, rows, columns)
        score_tile(frames, start + tile_length, columns, scales, shifts, constants, scores)
        exponentiate_scores(scores, density_sums)
        if weights is None:
            log_likelihood += sum_log_likelihoods(scores, density_sums, tile_length)
        else:
            for lane in range(tile_length):
                log_likelihood += weights[start + lane] * (
                    scores[MAX_SCORE_ROW, lane] + math.log2(density_sums[SUM_ROW, lane])
                )
                # Dividing the normalizer multiplies the frame's posteriors by its weight.
                density_sums[SUM_ROW, lane] /= weights[start + lane]
        normalizers = simd.full(density_sums, 1.0) / load(density_sums, SUM_ROW, 0)
        for component_index in range(len(counts)):
            density = load(scores, component_index, 0)
            frame_mask = simd.mask_not_less(density, simd.full(scores, min_density), tile_length)
            if frame_mask:
                store(density_sums, SCRATCH_ROW, 0, density * normalizers)
                counts[component_index] += _add_moments(
                    rows,
                    density_sums,
                    frame_mask,
                    means,
                    component_index,
                    rows_per_component,
                    moments,
                )
                if rows_per_component > 2:
                    _add_outer_products(
                        rows, density_sums, frame_mask, means, scales, component_index, moments
                    )
    return log_likelihood


@compiled
def _add_moments(
    rows: Array,
    density_sums: Array,
    frame_mask: int,
    means: Array,
    component_index: int,
    rows_per_component: int,
    moments: Array,
) -> float:
    """Add the frames in the bit mask `frame_mask` to the `moments` of one component.

    `rows` (L, W) holds the tile's centred frames, and `SCRATCH_ROW` of `density_sums` their
    posteriors. Diagonal second-order statistics are added if `rows_per_component` is 2. Returns
    the sum of the posteriors.
    """
    first_row = component_index * rows_per_component
    posterior_sum = 0.0
    for feature_offset in range(0, rows.shape[1], len(rows)):
        mean = load(means, component_index, feature_offset)
        first_order, second_order = simd.full(rows, 0.0), simd.full(rows, 0.0)
        remaining_mask, posterior_sum = frame_mask, 0.0
        while remaining_mask:
            frame_index = simd.count_trailing_zeros(remaining_mask)
            remaining_mask &= remaining_mask - 1  # Clears the lowest set bit.
            deviation = load(rows, frame_index, feature_offset) - mean
            weighted_deviation = deviation * density_sums[SCRATCH_ROW, frame_index]
            first_order = first_order + weighted_deviation
            second_order = second_order + weighted_deviation * deviation
            posterior_sum += density_sums[SCRATCH_ROW, frame_index]
        store(
            moments,
            first_row,
            feature_offset,
            load(moments, first_row, feature_offset) + first_order,
        )
        if rows_per_component == 2:
            store(
                moments,
                first_row + 1,
                feature_offset,
                load(moments, first_row + 1, feature_offset) + second_order,
            )
    return posterior_sum


@compiled
def _add_outer_products(
    rows: Array,
    density_sums: Array,
    frame_mask: int,
    means: Array,
    scales: Array,
    component_index: int,
    moments: Array,
) -> None:
    """Add the frames in `frame_mask` to one component's full second-order statistics.

    `rows` (L, W) holds the tile's centred frames, and `SCRATCH_ROW` of `density_sums` their
    posteriors. `scales` is used only to distinguish full from diagonal covariances.
    """
    if scales.ndim == 2:  # For a diagonal mixture, numba then skips compiling the loops.
        return
    rows_per_component = len(moments) // len(means)
    for feature_offset in range(0, rows.shape[1], len(rows)):
        mean = load(means, component_index, feature_offset)
        for feature_index in range(rows_per_component - 1):
            moment_row = component_index * rows_per_component + 1 + feature_index
            second_order = load(moments, moment_row, feature_offset)
            remaining_mask = frame_mask
            while remaining_mask:
                frame_index = simd.count_trailing_zeros(remaining_mask)
                remaining_mask &= remaining_mask - 1  # Clears the lowest set bit.
                deviation = rows[frame_index, feature_index] - means[component_index, feature_index]
                weight = density_sums[SCRATCH_ROW, frame_index] * deviation
                second_order = (
                    second_order + (load(rows, frame_index, feature_offset) - mean) * weight
                )
            store(moments, moment_row, feature_offset, second_order)
