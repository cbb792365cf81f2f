"""The compiled loops of top-C scoring. Shapes and scores are as in `tiles`."""

import math
from typing import Any

import numpy as np
from numpy import ndarray as Array

from speakerid.gmm.gaussian_selection import (
    ERROR_ROW,
    Screen,
    approximate_scores,
    quantize_tile,
    score_candidates,
    select_candidates,
)
from speakerid.gmm.tables import Tables
from speakerid.gmm.tiles import (
    SUM_ROW,
    exponentiate_scores,
    score_tile,
    sum_log_likelihoods,
    transpose_tile,
)
from speakerid.kernels import simd
from speakerid.kernels.jit import compiled
from speakerid.kernels.memory import CACHE_LINE_BYTES
from speakerid.kernels.simd import LANES, REGISTERS_PER_VECTOR, load, store

# `_compute_cutoff` partitions the components into this many groups for each of the C ranks, so
# that two of a frame's top components are rarely in the same group.
GROUPS_PER_RANK = 6


@compiled
def find_top_components(
    frames: Array,
    screen: Screen | None,
    tables: Tables,
    tile_buffers: tuple[Array, Array, Array, Array],
    selection_buffers: tuple[Array, Array, Array, Array, Array],
    top_bounds: Array,
    top_components: Array,
    top_scores: Array,
) -> None:
    """Find the C highest-scoring components of each frame, in no particular order.

    Parameters
    ----------
    frames
        Shape (n, D), from `Tables.convert_frames`.
    screen
        The quantized mixture, or None to score all the components exactly.
    tables
        The mixture's parameters.
    tile_buffers, selection_buffers
        The work arrays from `allocate_tile_buffers` and `allocate_selection_buffers`.
    top_bounds
        A work array of shape (C, L).
    top_components, top_scores
        Outputs of shape (n, C). `top_scores` must initially be ``-inf``.
    """
    centre, _, scales, shifts, constants = tables
    rows, columns, scores, _ = tile_buffers
    packed_terms, frame_scales, masks, candidates, candidate_scores = selection_buffers
    lane_count = np.uint64(simd.VECTOR_BYTES // rows.itemsize)
    for start in range(0, len(frames), len(rows)):
        tile_length = transpose_tile(frames, start, centre, rows, columns)
        next_start = start + tile_length
        if screen is None:
            steps = constants  # A finite placeholder: it is multiplied by zero error bounds.
            score_tile(frames, next_start, columns, scales, shifts, constants, scores)
        else:
            steps = screen.steps
            quantize_tile(columns, screen, packed_terms, frame_scales)
            approximate_scores(frames, next_start, packed_terms, frame_scales, screen, scores)
        cutoff = _compute_cutoff(scores, frame_scales, steps, top_bounds)
        candidate_count, _ = select_candidates(
            scores, frame_scales, steps, cutoff, tile_length, masks, candidates
        )
        score_candidates(rows, candidates, candidate_count, tables, candidate_scores)
        for candidate_index in range(candidate_count):
            component_index = candidates[candidate_index] // lane_count
            frame_index = np.uint64(start) + candidates[candidate_index] % lane_count
            # Replace the frame's lowest score if the candidate's is higher, or NaN.
            min_rank, min_score = 0, top_scores[frame_index, 0]
            for rank in range(1, top_scores.shape[1]):
                if top_scores[frame_index, rank] < min_score:
                    min_rank, min_score = rank, top_scores[frame_index, rank]
            if not candidate_scores[0, candidate_index] <= min_score:
                top_components[frame_index, min_rank] = component_index
                top_scores[frame_index, min_rank] = candidate_scores[0, candidate_index]


@compiled
def _compute_cutoff(scores: Array, frame_scales: Array, steps: Array, top_bounds: Array) -> Any:
    """Return a vector of lower bounds on each frame's C-th highest score.

    The components are split into groups, and the bound is the C-th highest of the groups' maximum
    `scores` (K + 1, L) minus their error bounds. `top_bounds` is a work array of shape (C, L).
    """
    n_components, top_count = len(steps), len(top_bounds)
    for rank in range(top_count):
        store(top_bounds, rank, 0, simd.full(scores, -np.inf))
    group_count = GROUPS_PER_RANK * top_count if top_count < n_components else 0
    for group in range(group_count):
        group_max = simd.full(scores, -np.inf)
        for component_index in range(group, n_components, group_count):
            lower_bound = (
                load(scores, component_index, 0)
                - load(frame_scales, ERROR_ROW, 0) * steps[component_index]
            )
            group_max = simd.maximum(lower_bound, group_max)
        for rank in range(top_count):  # Insertion into the sorted `top_bounds`.
            previous_bound = load(top_bounds, rank, 0)
            store(top_bounds, rank, 0, simd.maximum(previous_bound, group_max))
            group_max = simd.minimum(previous_bound, group_max)
    return load(top_bounds, top_count - 1, 0)


@compiled
def score_adapted_models(
    terms: Array,
    top_components: Array,
    top_scores: Array,
    models: Array,
    model_indices: Array,
    partial_sums: Array,
    scores: Array,
    density_sums: Array,
    log_likelihoods: Array,
) -> None:
    """Compute base-2 log-likelihoods under ``models[model_indices]``, on the top components.

    A model's score is the UBM's plus the dot product of `terms` with a row of its ratio table.

    Parameters
    ----------
    terms
        Shape (n, table width): ``[1, x, x**2]`` for each frame.
    top_components, top_scores
        Shape (C, n): the transposed outputs of `find_top_components`.
    models, model_indices
        Stacked ratio tables, and the M indices to score.
    partial_sums
        A work array of shape (L, `simd.REGISTER_LANES`), whose row sums are the dot products.
    scores, density_sums
        The work arrays of `exponentiate_scores`, of shapes (C + 1, L) and (1, L).
    log_likelihoods
        Output, initially zero: shape (M, n) for each frame's value, or (M, 1) for the total.
    """
    n_frames, width = terms.shape
    top_count = max_score_row = len(top_components)
    last_line_index = models.strides[0] // CACHE_LINE_BYTES - 1
    for output_index in range(len(model_indices)):
        table = models[model_indices[output_index]]
        next_table = models[model_indices[min(output_index + 1, len(model_indices) - 1)]]
        line_index = 0
        for start in range(0, n_frames, LANES):
            tile_length = min(LANES, n_frames - start)
            max_score = simd.full(scores, -np.inf)
            for rank in range(top_count):
                for lane in range(tile_length):
                    # The tables exceed the L2 cache, so the next one is prefetched incrementally.
                    simd.prefetch_cache_line(next_table, min(line_index, last_line_index))
                    line_index += 1
                    frame_index = np.uintp(start + lane)
                    component_index = top_components[rank, frame_index]
                    products = load(terms, frame_index, 0) * load(table, component_index, 0)
                    for term_offset in range(LANES, width, LANES):
                        coefficients = load(table, component_index, term_offset)
                        products = products + load(terms, frame_index, term_offset) * coefficients
                    simd.store_register_sum(partial_sums, lane, products)
                score = simd.load_masked(top_scores, rank, start) + _sum_rows(partial_sums)
                store(scores, rank, 0, score)
                max_score = simd.maximum(score, max_score)
            store(scores, max_score_row, 0, max_score)
            exponentiate_scores(scores, density_sums)
            if log_likelihoods.shape[1] == 1:
                total = sum_log_likelihoods(scores, density_sums, tile_length)
                log_likelihoods[output_index, 0] += total
            else:
                for lane in range(tile_length):
                    log_sum = math.log2(density_sums[SUM_ROW, lane])
                    log_likelihoods[output_index, start + lane] = (
                        scores[max_score_row, lane] + log_sum
                    )


@compiled
def _sum_rows(matrix: Array) -> Any:
    """Return the vector of the row sums of `matrix` (L, `simd.REGISTER_LANES`), overwriting it.

    A vector spans `REGISTERS_PER_VECTOR` rows. Each round adds adjacent elements and packs the sums
    into the first half of the remaining rows, which takes fewer shuffles than a sum for each row.
    """
    row_count = LANES
    while row_count > REGISTERS_PER_VECTOR:
        row_count //= 2
        for row in range(0, row_count, REGISTERS_PER_VECTOR):
            first, second = (
                load(matrix, 2 * row, 0),
                load(matrix, 2 * row + REGISTERS_PER_VECTOR, 0),
            )
            store(matrix, row, 0, simd.add_adjacent_lanes(first, second))
    return load(matrix, 0, 0)
