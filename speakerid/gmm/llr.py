"""Log-likelihood ratios (LLRs) between MAP-adapted models and their UBM."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from speakerid.errors import SpeakerIdError
from speakerid.gmm.model import LOG_2, Mixture, check_finite, split_into_chunks
from speakerid.kernels.memory import allocate_aligned
lazy from speakerid.gmm.gaussian_selection import allocate_selection_buffers
lazy from speakerid.gmm.llr_kernel import find_top_components, score_adapted_models
lazy from speakerid.gmm.tables import Tables
lazy from speakerid.gmm.tiles import allocate_tile_buffers
lazy from speakerid.kernels.simd import LANES, REGISTER_LANES

MAX_SCORES_PER_CHUNK = 8_192  # Limits frame count times `top`, to bound memory use.
TABLE_ALIGNMENT = 64  # A multiple of the float32 lane count of every CPU.


def ratio_table(ubm: Mixture, model: Mixture) -> np.ndarray:
    """Convert a model adapted from `ubm` to the format that `llr_scores` takes.

    For one component, ``log2(model / ubm)`` is linear in ``[1, x, x**2]``, where x is the frame
    minus ``ubm.centre``. The table holds the coefficients of that function.

    Parameters
    ----------
    ubm, model
        Diagonal mixtures with K components in D dimensions.

    Returns
    -------
    numpy.ndarray
        float32, K rows. A row has ``1 + D`` coefficients, or ``1 + 2 * D`` if the variances were
        adapted, and is zero-padded to a multiple of 64.

    Raises
    ------
    SpeakerIdError
        If a mixture is not diagonal, or their shapes differ.
    """
    _check_diagonal("ubm", ubm)
    _check_diagonal("model", model)
    if model.means.shape != ubm.means.shape:
        raise SpeakerIdError(
            f"model.means has shape {model.means.shape}; expected the UBM's shape {ubm.means.shape}"
        )
    difference = _compute_coefficients(model, ubm.centre) - _compute_coefficients(ubm, ubm.centre)
    table = difference / LOG_2
    if np.array_equal(model.variances, ubm.variances):
        table = table[:, : 1 + ubm.n_features]
    return np.pad(table.astype(np.float32), [(0, 0), (0, -table.shape[1] % TABLE_ALIGNMENT)])


def llr_scores(
    ubm: Mixture, frames: ArrayLike, models: np.ndarray, which: ArrayLike, *, top: int | None = 5
) -> np.ndarray:
    """Score one utterance against adapted models by the mean log-likelihood ratio per frame.

    Parameters
    ----------
    ubm
        The diagonal mixture from which the models were adapted.
    frames
        Shape (n, D), with n at least 1.
    models
        ``np.stack([ratio_table(ubm, model) for model in ...])``.
    which
        The M indices of `models` to score.
    top
        The number of highest-scoring UBM components of each frame over which both likelihoods are
        summed. None uses all of them.

    Returns
    -------
    numpy.ndarray
        Shape (M,), in nats per frame.

    Raises
    ------
    SpeakerIdError
        If a shape is wrong, `top` is below 1, or `frames` is empty or not finite.
    """
    frames = np.asarray(frames)
    chunk_totals = _iter_chunk_llrs(ubm, frames, models, which, top, per_frame=False)
    return np.sum(list(chunk_totals), axis=0)[:, 0] / len(frames)


def compute_frame_llrs(
    ubm: Mixture, frames: ArrayLike, models: np.ndarray, which: ArrayLike, *, top: int | None = 5
) -> np.ndarray:
    """Compute the log-likelihood ratio of each frame against adapted models.

    The parameters and exceptions are those of `llr_scores`.

    Returns
    -------
    numpy.ndarray
        Shape (M, n), in nats. The mean of each row is the result of `llr_scores`.
    """
    return np.hstack(list(_iter_chunk_llrs(ubm, frames, models, which, top, per_frame=True)))


def _iter_chunk_llrs(
    ubm: Mixture,
    frames: ArrayLike,
    models: np.ndarray,
    requested_indices: ArrayLike,
    top: int | None,
    per_frame: bool,
) -> Iterator[np.ndarray]:
    """Yield the LLRs in nats of each chunk of frames, for the M models at `requested_indices`.

    The shape is (M, chunk length) if `per_frame`, and otherwise (M, 1), the totals. The other
    parameters are those of `llr_scores`.
    """
    frames, tables = ubm.prepare(frames)
    _check_scoring_arguments(ubm, frames, models, top)
    models = np.ascontiguousarray(models, np.float32)
    # NumPy indexing validates `requested_indices`, because the kernel has no bounds checks.
    model_indices = np.arange(len(models))[np.asarray(requested_indices, np.intp)]
    top = min(top or ubm.n_components, ubm.n_components)
    partial_sums = allocate_aligned(LANES, REGISTER_LANES, np.float32)
    work_buffer = allocate_aligned(top + 2, LANES, np.float32)
    scores, density_sums = work_buffer[:-1], work_buffer[-1:]
    for chunk in split_into_chunks(frames, max(MAX_SCORES_PER_CHUNK // top, TABLE_ALIGNMENT)):
        top_components, top_scores = _select_top_components(ubm, tables, chunk, top)
        log_likelihoods = np.zeros((len(model_indices), len(chunk) if per_frame else 1))
        score_adapted_models(
            _compute_terms(chunk, ubm.centre, models.shape[2]),
            top_components,
            top_scores,
            models,
            model_indices,
            partial_sums,
            scores,
            density_sums,
            log_likelihoods,
        )
        ubm_log_likelihoods = np.log2(np.exp2(top_scores).sum(axis=0, dtype=np.float64))
        log_likelihoods -= ubm_log_likelihoods if per_frame else ubm_log_likelihoods.sum()
        yield LOG_2 * log_likelihoods


def _select_top_components(
    ubm: Mixture, tables: Tables, frames: np.ndarray, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's `top` components and their scores relative to the maximum, (top, n)."""
    tile_buffers = allocate_tile_buffers(tables)
    top_components = np.zeros((len(frames), top), np.uint32)
    top_scores = np.full((len(frames), top), -np.inf, np.float32)
    find_top_components(
        tables.convert_frames(frames),
        ubm.screen(tables),
        tables,
        tile_buffers,
        allocate_selection_buffers(tables),
        allocate_aligned(top, len(tile_buffers[0]), tables.means.dtype),
        top_components,
        top_scores,
    )
    check_finite(float(top_scores.sum()))
    # Each frame's maximum cancels in the ratio, and subtracting it preserves float32 precision.
    transposed_scores = top_scores.T.copy()
    return top_components.T.copy(), transposed_scores - transposed_scores.max(axis=0)


def _compute_terms(frames: np.ndarray, centre: np.ndarray, width: int) -> np.ndarray:
    """Return ``[1, x, x**2]`` for ``x = frames - centre``, zero-padded to `width` columns.

    The squares are omitted if `width` has too few columns for them.
    """
    n_features = frames.shape[1]
    terms = allocate_aligned(len(frames), width, np.float32)
    terms[:, 0] = 1
    linear_terms = terms[:, 1 : 1 + n_features]
    linear_terms[:] = frames - centre
    if width > 2 * n_features:
        terms[:, 1 + n_features : 1 + 2 * n_features] = linear_terms**2
    return terms


def _compute_coefficients(mixture: Mixture, centre: np.ndarray) -> np.ndarray:
    """Return the coefficients of ``[1, x, x**2]`` in each component's weighted log-density."""
    means, precisions = mixture.means - centre, 1 / mixture.variances
    constants = mixture.log_peaks - (means**2 * precisions).sum(axis=1) / 2
    return np.column_stack([constants, means * precisions, -precisions / 2])


def _check_diagonal(name: str, mixture: Mixture) -> None:
    """Raise `SpeakerIdError`, naming the parameter `name`, unless `mixture` is diagonal."""
    if not mixture.is_diagonal:
        raise SpeakerIdError(
            f"{name}.covariance_type is {mixture.covariance_type!r}; expected 'diag' or 'spherical'"
        )


def _check_scoring_arguments(
    ubm: Mixture, frames: np.ndarray, models: np.ndarray, top: int | None
) -> None:
    """Raise `SpeakerIdError` if one of these arguments of `llr_scores` is invalid."""
    if top is not None and top < 1:
        raise SpeakerIdError(f"top must be at least 1, not {top}")
    if not len(frames):
        raise SpeakerIdError(f"frames has shape {frames.shape}; expected at least one frame")
    _check_diagonal("ubm", ubm)
    if (
        models.ndim != 3
        or models.shape[1] != ubm.n_components
        or models.shape[2] % TABLE_ALIGNMENT
        or models.shape[2] <= ubm.n_features
    ):
        raise SpeakerIdError(
            f"models has shape {models.shape}; expected stacked results of ratio_table for a UBM "
            f"with {ubm.n_components} components and {ubm.n_features} features"
        )
