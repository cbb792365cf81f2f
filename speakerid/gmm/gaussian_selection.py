"""Gaussian selection: finding each frame's highest-scoring components in 8-bit arithmetic.

A diagonal component's score is linear in a frame's *terms*: its features and their squares. Terms
and coefficients are quantized to bytes, so one instruction handles four of them in each lane. The
quantization error follows from the step sizes. Every component that may be near the maximum, given
that error, is a *candidate*, and is scored again in floating point. A candidate is stored as
``component * lane_count + frame``. Shapes and scores are as in `tiles`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from speakerid.gmm.tables import Tables
from speakerid.gmm.tiles import MIN_EXPONENT
from speakerid.kernels import simd
from speakerid.kernels.jit import compiled
from speakerid.kernels.memory import allocate_aligned
from speakerid.kernels.simd import LANES, load, store

MIN_COMPONENTS, MIN_FEATURES = 256, 32  # For a smaller mixture, exact scoring is as fast.
MAX_TERM, MAX_COEFFICIENT = 127, 63  # A sum of two products must fit in int16.
ZERO_POINT = 128  # The unsigned byte that encodes a term of 0.
# Without VNNI, the even and the odd features each have one int16 accumulator. By the Cauchy-Schwarz
# inequality it cannot overflow if the norms of its terms and coefficients multiply to at most this.
MAX_ACCUMULATOR = np.inf if simd.HAS_VNNI else 32_767.0
ERROR_BOUND_FACTOR = 4 / 12**0.5  # Four standard deviations of a uniform rounding error.
STEP_ROW, ERROR_ROW = 0, 1  # The rows of `frame_scales`.
COMPONENT_COLUMN, MASK_COLUMN = 0, 1  # The columns of `masks`.


class Screen(NamedTuple):
    """A diagonal mixture quantized for Gaussian selection. P is half of D, rounded up.

    The approximate score of component k is ``offsets[k] + steps[k] * frame_step * dot_product``,
    where the dot product is that of the quantized terms and coefficients.

    Attributes
    ----------
    term_parameters
        Shape (2 * P, 4): each feature's mean, linear scale, quadratic scale and quadratic offset.
    coefficients
        Shape (K, P), int32. Each holds the four int8 coefficients of two features.
    initial_sums
        Shape (K,), int32: the accumulator value that cancels `ZERO_POINT`.
    steps, offsets
        Shape (K,).
    mean_squared_norm
        The mean over the components of the squared norm of the quantized coefficients.
    max_term_norm
        The largest norm of one accumulator's terms, in steps, that cannot cause an overflow.
    """

    term_parameters: Array
    coefficients: Array
    initial_sums: Array
    steps: Array
    offsets: Array
    mean_squared_norm: float
    max_term_norm: float


def build_screen(weights: Array, tables: Tables) -> Screen | None:
    """Quantize a diagonal mixture, or return None if selection would not be faster.

    Selection needs `MIN_COMPONENTS`, `MIN_FEATURES` and a CPU with an int8 multiply-add.

    Parameters
    ----------
    weights
        The mixture weights, shape (K,).
    tables
        The mixture's float32 tables.
    """
    n_components, n_features = tables.shifts.shape
    if n_components < MIN_COMPONENTS or n_features < MIN_FEATURES:
        return None
    if not simd.HAS_INT8_MULTIPLY_ADD:
        return None
    means = tables.means[:, :n_features].astype(float)
    precisions = tables.scales[:, :n_features].astype(float) ** 2  # Times log2(e) / 2.
    data_means = weights @ means
    means -= data_means
    data_variances = weights @ (means**2 + np.log2(np.e) / 2 / precisions)

    # With x relative to `data_means`, the terms are x and x**2 - data_variances.
    linear, quadratic = 2 * precisions * means, -precisions
    offsets = tables.constants - np.vecdot(precisions, means**2 + data_variances)
    linear_scales = _compute_term_scales(weights, linear, data_variances**0.5)
    quadratic_scales = _compute_term_scales(weights, quadratic, 2 * data_variances)
    term_parameters = np.zeros((n_features + n_features % 2, 4), np.float32)
    term_parameters[:n_features] = np.column_stack(
        [data_means, linear_scales, quadratic_scales, quadratic_scales * data_variances]
    )
    coefficient_pairs = np.zeros((n_components, len(term_parameters), 2))
    coefficient_pairs[:, :n_features, 0] = linear / linear_scales
    coefficient_pairs[:, :n_features, 1] = quadratic / quadratic_scales
    coefficients = coefficient_pairs.reshape(n_components, -1)

    # The steps keep coefficient norms within sqrt(MAX_ACCUMULATOR), about the limit on term norms.
    steps = np.maximum(
        np.abs(coefficients).max(axis=1) / MAX_COEFFICIENT,
        np.sqrt(np.maximum(*_sum_by_accumulator(coefficients**2).T) / MAX_ACCUMULATOR),
    )
    quantized = np.rint(coefficients / steps[:, None])
    squared_norms = _sum_by_accumulator(quantized**2)
    max_rounding_norm = np.sqrt(len(term_parameters)) / 2
    return Screen(
        term_parameters=term_parameters,
        coefficients=quantized.astype(np.int8).view(np.int32),
        initial_sums=_compute_initial_sums(quantized),
        steps=steps.astype(np.float32),
        offsets=offsets.astype(np.float32),
        mean_squared_norm=float(squared_norms.sum() / n_components),
        max_term_norm=float(MAX_ACCUMULATOR / np.sqrt(squared_norms.max()) - max_rounding_norm),
    )


def _compute_term_scales(weights: Array, coefficients: Array, term_magnitudes: Array) -> Array:
    """Return the per-feature scales (D,) that minimize the quantization error.

    Terms are multiplied by the scales and `coefficients` (K, D) are divided by them, so that both
    have the same magnitude. `term_magnitudes` (D,) is the typical magnitude of each term.
    """
    mean_squared_products = weights @ coefficients**2 * term_magnitudes**2
    return (mean_squared_products + 1e-6) ** 0.25 / term_magnitudes


def _sum_by_accumulator(values: Array) -> Array:
    """Sum per-term `values` (K, 4 * P) over the even and over the odd features: shape (K, 2)."""
    feature_parities = np.arange(values.shape[1]) // 2 % 2
    return values @ np.eye(2)[feature_parities]


def _compute_initial_sums(quantized: Array) -> Array:
    """Return the accumulators (K,) that cancel `ZERO_POINT`, in `multiply_add_int8`'s format."""
    sums = -ZERO_POINT * _sum_by_accumulator(quantized).astype(np.int64)
    if simd.HAS_VNNI:
        return sums.sum(axis=1).astype(np.int32)
    return sums.astype(np.int16).view(np.int32).ravel()  # Wraps around, as the accumulators do.


def allocate_selection_buffers(tables: Tables) -> tuple[Array, Array, Array, Array, Array]:
    """Allocate the work arrays of one kernel call.

    Returns
    -------
    packed_terms
        Shape (W / 2, L), int32: the quantized terms.
    frame_scales
        Shape (2, L): each frame's quantization step, and its error bound in component steps.
    masks
        Shape (K + 2, 2), int64: a component index, and one bit for each of its candidates. The
        two extra rows let `select_candidates` read ahead without a bounds check.
    candidates
        Shape (K * L,), uint32.
    candidate_scores
        Shape (1, K * L).
    """
    n_components, width = tables.means.shape
    dtype = tables.means.dtype
    lane_count = simd.VECTOR_BYTES // dtype.itemsize
    return (
        allocate_aligned(width // 2, LANES, np.int32),
        allocate_aligned(2, lane_count, dtype),
        np.zeros((n_components + 2, 2), np.int64),
        np.empty(n_components * lane_count, np.uint32),
        allocate_aligned(1, n_components * lane_count, dtype),
    )


@compiled
def quantize_tile(columns: Array, screen: Screen, packed_terms: Array, frame_scales: Array) -> bool:
    """Quantize the terms of the tile in `columns` to bytes, and return whether all are finite.

    Parameters
    ----------
    columns
        Shape (W, L): the centred frames, one in each column.
    screen
        The quantized mixture, whose `term_parameters` scale the linear and quadratic terms.
    packed_terms, frame_scales
        Outputs: the quantized terms, and each frame's quantization step and error bound. See
        `allocate_selection_buffers` for their shapes.
    """
    parameters = screen.term_parameters
    # First pass: the largest term and the norms of the terms determine the quantization step.
    max_square = simd.full(columns, 1e-30)
    even_squared_norm, odd_squared_norm = simd.full(columns, 0.0), simd.full(columns, 0.0)
    for feature_index in range(len(parameters)):
        centred = load(columns, feature_index, 0) - parameters[feature_index, 0]
        linear = centred * parameters[feature_index, 1]
        quadratic = centred * parameters[feature_index, 2] * centred - parameters[feature_index, 3]
        max_square = simd.maximum(max_square, simd.maximum(linear * linear, quadratic * quadratic))
        # The two sums swap at each feature. They are used symmetrically, so either order works.
        squared_norm = even_squared_norm + linear * linear + quadratic * quadratic
        even_squared_norm, odd_squared_norm = odd_squared_norm, squared_norm
    step = simd.maximum(
        simd.sqrt(max_square) / MAX_TERM,
        simd.sqrt(simd.maximum(even_squared_norm, odd_squared_norm)) / screen.max_term_norm,
    )
    error_variance = even_squared_norm + odd_squared_norm + step * step * screen.mean_squared_norm
    error_bound = simd.sqrt(error_variance) * ERROR_BOUND_FACTOR
    store(frame_scales, STEP_ROW, 0, step)
    store(frame_scales, ERROR_ROW, 0, error_bound)

    # Second pass: quantize the four terms of each feature pair, and pack them into one int32.
    inverse_step = simd.full(columns, 1.0) / step
    for pair in range(len(parameters) // 2):
        even, odd = 2 * pair, 2 * pair + 1
        even_centred = load(columns, even, 0) - parameters[even, 0]
        odd_centred = load(columns, odd, 0) - parameters[odd, 0]
        even_quadratic = even_centred * parameters[even, 2] * even_centred - parameters[even, 3]
        odd_quadratic = odd_centred * parameters[odd, 2] * odd_centred - parameters[odd, 3]
        terms = (
            even_centred * parameters[even, 1] * inverse_step + ZERO_POINT,
            even_quadratic * inverse_step + ZERO_POINT,
            odd_centred * parameters[odd, 1] * inverse_step + ZERO_POINT,
            odd_quadratic * inverse_step + ZERO_POINT,
        )
        store(packed_terms, pair, 0, simd.pack_uint8(terms))
    return not simd.mask_not_less(error_bound, simd.full(columns, np.inf), LANES)


@compiled
def approximate_scores(
    frames: Array,
    next_start: int,
    packed_terms: Array,
    frame_scales: Array,
    screen: Screen,
    scores: Array,
) -> None:
    """Fill `scores` with approximations of `score_tile`, computed from the quantized terms.

    The last row of `scores` receives a lower bound on each frame's maximum score. The next tile, at
    ``frames[next_start]``, is prefetched.
    """
    _, coefficients, initial_sums, steps, offsets, _, _ = screen
    n_components, pair_count = coefficients.shape
    store(scores, n_components, 0, simd.full(scores, -np.inf))
    # Two components are scored together, so that they share each load of the terms.
    for first_component in range(0, n_components, 2):
        if first_component < 2 * frames.shape[1]:
            simd.prefetch(frames, next_start, first_component // 2 * LANES)
        second_component = min(first_component + 1, n_components - 1)
        first_sums = simd.full(packed_terms, initial_sums[first_component])
        second_sums = simd.full(packed_terms, initial_sums[second_component])
        for pair in range(pair_count):
            terms = load(packed_terms, pair, 0)
            first_sums = simd.multiply_add_int8(
                first_sums, terms, coefficients[first_component, pair]
            )
            second_sums = simd.multiply_add_int8(
                second_sums, terms, coefficients[second_component, pair]
            )
        frame_step, error_bound = load(frame_scales, STEP_ROW, 0), load(frame_scales, ERROR_ROW, 0)
        first_products = simd.accumulator_to_float32(first_sums) * frame_step
        second_products = simd.accumulator_to_float32(second_sums) * frame_step
        first_score = first_products * steps[first_component] + offsets[first_component]
        second_score = second_products * steps[second_component] + offsets[second_component]
        lower_bound = simd.maximum(
            first_score - error_bound * steps[first_component],
            second_score - error_bound * steps[second_component],
        )
        store(scores, first_component, 0, first_score)
        store(scores, second_component, 0, second_score)
        store(scores, n_components, 0, simd.maximum(load(scores, n_components, 0), lower_bound))


@compiled
def select_candidates(
    scores: Array,
    frame_scales: Array,
    steps: Array,
    cutoff: Any,
    tile_length: int,
    masks: Array,
    candidates: Array,
) -> tuple[int, Any]:
    """Fill `candidates` with the (component, frame) pairs whose score may reach `cutoff`.

    Parameters
    ----------
    scores
        The approximate scores, shape (K + 1, L).
    frame_scales, steps
        The error bound of a score is ``frame_scales[ERROR_ROW, frame] * steps[component]``.
    cutoff
        A vector of each frame's minimum score.
    tile_length
        The number of valid frames.
    masks, candidates
        A work array and the output, from `allocate_selection_buffers`.

    Returns
    -------
    candidate_count
        The number of candidates.
    pruned_density
        A vector of the other components' total density, relative to ``2**cutoff``.
    """
    # Branchless compaction: a component without candidates is overwritten by the next one.
    pruned_density = simd.full(scores, 0.0)
    mask_count, candidate_count = np.uint64(0), 0
    for component_index in range(len(steps)):
        score = load(scores, component_index, 0)
        upper_bound = score + load(frame_scales, ERROR_ROW, 0) * steps[component_index]
        density = simd.approximate_exp2(simd.maximum(score - cutoff, MIN_EXPONENT))
        pruned_density = pruned_density + simd.where_greater(density, cutoff, upper_bound)
        frame_mask = simd.mask_not_less(upper_bound, cutoff, tile_length)
        masks[mask_count, COMPONENT_COLUMN] = component_index
        masks[mask_count, MASK_COLUMN] = frame_mask
        mask_count += np.uint64(frame_mask != 0)
        candidate_count += simd.count_set_bits(frame_mask)

    # Write one candidate for each set bit. The loop is branchless to avoid mispredictions.
    mask_index, frame_mask = np.uint64(0), masks[0, MASK_COLUMN]
    for candidate_index in range(candidate_count):
        frame_index = simd.count_trailing_zeros(frame_mask)
        first_candidate = masks[mask_index, COMPONENT_COLUMN] * scores.shape[1]
        candidates[candidate_index] = first_candidate + frame_index
        frame_mask &= frame_mask - 1  # Clears the lowest set bit.
        is_exhausted = frame_mask == 0
        # Load the next mask if this one is exhausted: -1 has all bits set, and -0 has none.
        frame_mask |= masks[mask_index + np.uint64(1), MASK_COLUMN] & -np.int64(is_exhausted)
        mask_index += np.uint64(is_exhausted)
    return candidate_count, pruned_density


@compiled
def score_candidates(
    rows: Array, candidates: Array, candidate_count: int, tables: Tables, candidate_scores: Array
) -> None:
    """Compute the exact base-2 weighted log-density of each (component, frame) candidate.

    Parameters
    ----------
    rows
        The tile's centred frames, shape (L, W).
    candidates, candidate_count
        The candidates from `select_candidates`, and the number of valid entries.
    tables
        The parameters of the diagonal mixture.
    candidate_scores
        Output of shape (1, K * L). Column i receives the score of ``candidates[i]``.
    """
    _, means, scales, _, constants = tables
    lane_count = simd.VECTOR_BYTES // rows.itemsize
    for candidate_index in range(candidate_count):
        component_index = candidates[candidate_index] // np.uint64(lane_count)
        frame_index = candidates[candidate_index] % np.uint64(lane_count)
        squared_distance = simd.full(rows, 0.0)
        for feature_index in range(0, rows.shape[1], lane_count):
            features = load(rows, frame_index, feature_index)
            deviation = features - load(means, component_index, feature_index)
            whitened = deviation * load(scales, component_index, feature_index)
            squared_distance = squared_distance + whitened * whitened
        score = constants[component_index] - simd.sum_lanes(squared_distance)
        candidate_scores[0, candidate_index] = score
