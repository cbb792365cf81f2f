"""The compiled E step for large diagonal mixtures, on the candidates of `gaussian_selection`.

The loops over candidates have no data-dependent branches: a misprediction costs more than
processing one candidate.
"""

import math

import numpy as np
from numpy import ndarray as Array

from speakerid.gmm.gaussian_selection import (
    Screen,
    approximate_scores,
    quantize_tile,
    score_candidates,
    select_candidates,
)
from speakerid.gmm.tables import Tables
from speakerid.gmm.tiles import (
    MAX_SCORE_ROW,
    SCRATCH_ROW,
    SUM_ROW,
    compute_clipped_exp2,
    sum_log_likelihoods,
    transpose_tile,
)
from speakerid.kernels import simd
from speakerid.kernels.jit import compiled
from speakerid.kernels.simd import LANES, load, store

MAX_CANDIDATE_FRACTION = 0.15  # With more candidates, the dense kernel is faster.


@compiled
def accumulate_sparse(
    frames: Array,
    screen: Screen,
    tables: Tables,
    tile_buffers: tuple[Array, Array, Array, Array],
    selection_buffers: tuple[Array, Array, Array, Array, Array],
    min_density: float,
    counts: Array,
    moments: Array,
) -> tuple[int, float]:
    """Add sufficient statistics to `counts` and `moments`, using Gaussian selection.

    Accumulation stops at the first tile that is not finite or exceeds its quantization error
    bound, or once more than `MAX_CANDIDATE_FRACTION` of the components per frame are candidates.
    `screen` is the quantized mixture, and `selection_buffers` the result of
    `allocate_selection_buffers`. The other parameters are those of `accumulate_dense`.

    Returns
    -------
    processed_count
        The number of leading frames that were accumulated.
    log_likelihood
        Their total base-2 log-likelihood.
    """
    rows, columns, scores, density_sums = tile_buffers
    packed_terms, frame_scales, masks, candidates, candidate_scores = selection_buffers
    max_score_row = len(counts)
    max_candidates_per_frame = MAX_CANDIDATE_FRACTION * len(counts)
    log_likelihood, start, total_candidates = 0.0, 0, 0
    # The allowance of two tiles keeps a few outlier frames at the start from ending the loop.
    while start < len(frames) and total_candidates < max_candidates_per_frame * (start + 2 * LANES):
        tile_length = transpose_tile(frames, start, tables.centre, rows, columns)
        if not quantize_tile(columns, screen, packed_terms, frame_scales):
            break
        approximate_scores(frames, start + tile_length, packed_terms, frame_scales, screen, scores)
        lower_bound = load(scores, max_score_row, 0)
        cutoff = lower_bound + math.log2(min_density)
        candidate_count, pruned_density = select_candidates(
            scores, frame_scales, screen.steps, cutoff, tile_length, masks, candidates
        )
        score_candidates(rows, candidates, candidate_count, tables, candidate_scores)

        # Replace each frame's lower bound by the exact maximum over its candidates.
        store(scores, max_score_row, 0, simd.full(scores, -np.inf))
        for candidate_index in range(candidate_count):
            frame_index = candidates[candidate_index] % np.uint64(LANES)
            score = candidate_scores[0, candidate_index]
            previous_max = scores[max_score_row, frame_index]
            scores[max_score_row, frame_index] = score if score > previous_max else previous_max
        max_score = load(scores, max_score_row, 0)
        if simd.mask_not_less(lower_bound - 1, max_score, tile_length):
            break  # A quantization error exceeded its bound, so the cutoff was too high.
        start += tile_length
        total_candidates += candidate_count

        store(density_sums, SUM_ROW, 0, pruned_density * compute_clipped_exp2(cutoff - max_score))
        kept_count = _exponentiate_and_prune(
            candidates, candidate_count, candidate_scores, scores, min_density, density_sums
        )
        log_likelihood += sum_log_likelihoods(scores, density_sums, tile_length)
        normalizers = simd.full(density_sums, 1.0) / load(density_sums, SUM_ROW, 0)
        store(density_sums, SCRATCH_ROW, 0, normalizers)
        _add_candidates(
            rows,
            candidates,
            kept_count,
            candidate_scores,
            density_sums,
            tables.means,
            counts,
            moments,
        )
    return start, log_likelihood


@compiled
def _exponentiate_and_prune(
    candidates: Array,
    candidate_count: int,
    candidate_scores: Array,
    tile_scores: Array,
    min_density: float,
    density_sums: Array,
) -> int:
    """Convert the candidates' log-densities to relative densities, and prune small ones in place.

    Parameters
    ----------
    candidates
        (component, frame) pairs, each encoded as ``component_index * LANES + frame_index``.
    candidate_count
        The number of valid entries in `candidates`.
    candidate_scores
        Row 0 holds each candidate's base-2 weighted log-density. It receives the densities of the
        kept candidates, relative to their frame's maximum.
    tile_scores
        Shape (K + 1, LANES). Only the last row, each frame's maximum log-density, is read.
    min_density
        The relative density that a candidate must exceed to be kept.
    density_sums
        Shape (2, LANES). Every relative density, kept or pruned, is added to `SUM_ROW`.

    Returns
    -------
    int
        The number of kept candidates, which are moved to the start of `candidates`.
    """
    for candidate_index in range(candidate_count):
        frame_index = candidates[candidate_index] % np.uint64(LANES)
        candidate_scores[0, candidate_index] -= tile_scores[MAX_SCORE_ROW, frame_index]
    for candidate_index in range(0, candidate_count, LANES):
        store(
            candidate_scores,
            0,
            candidate_index,
            compute_clipped_exp2(load(candidate_scores, 0, candidate_index)),
        )
    kept_count = np.uint64(0)
    for candidate_index in range(candidate_count):
        candidate, density = candidates[candidate_index], candidate_scores[0, candidate_index]
        density_sums[SUM_ROW, candidate % np.uint64(LANES)] += density
        # Branchless compaction: the next iteration overwrites a pruned candidate.
        candidates[kept_count] = candidate
        candidate_scores[0, kept_count] = density
        kept_count += np.uint64(density > np.float32(min_density))
    return np.int64(kept_count)  # type: ignore[return-value]


@compiled
def _add_candidates(
    rows: Array,
    candidates: Array,
    candidate_count: int,
    densities: Array,
    density_sums: Array,
    means: Array,
    counts: Array,
    moments: Array,
) -> None:
    """Add each candidate's posterior to `counts`, and its weighted deviation to `moments`.

    `rows` holds the tile's centred frames. A posterior is the candidate's entry in `densities`
    times its frame's normalizer in `SCRATCH_ROW` of `density_sums`. `counts` and `moments` are as
    in `accumulate_dense`.
    """
    rows_per_component = len(moments) // len(counts)
    for feature_offset in range(0, rows.shape[1], LANES):
        for candidate_index in range(candidate_count):
            component_index = candidates[candidate_index] // np.uint64(LANES)
            frame_index = candidates[candidate_index] % np.uint64(LANES)
            posterior = densities[0, candidate_index] * density_sums[SCRATCH_ROW, frame_index]
            moment_row = np.int64(component_index) * rows_per_component
            deviation = load(rows, frame_index, feature_offset) - load(
                means, component_index, feature_offset
            )
            weighted_deviation = deviation * posterior
            store(
                moments,
                moment_row,
                feature_offset,
                load(moments, moment_row, feature_offset) + weighted_deviation,
            )
            if rows_per_component == 2:
                second_order = (
                    load(moments, moment_row + 1, feature_offset) + weighted_deviation * deviation
                )
                store(moments, moment_row + 1, feature_offset, second_order)
            if feature_offset == 0:
                counts[component_index] += posterior
