"""The Gaussian mixture model and its sufficient statistics."""

import math
import operator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from numpy.typing import ArrayLike

from speakerid.errors import SpeakerIdError
from speakerid.kernels.memory import allocate_aligned
lazy from speakerid.gmm.dense_kernel import accumulate_dense, evaluate_frames
lazy from speakerid.gmm.gaussian_selection import Screen, allocate_selection_buffers, build_screen
lazy from speakerid.gmm.sparse_kernel import accumulate_sparse
lazy from speakerid.gmm.tables import Tables, invert_cholesky
lazy from speakerid.gmm.tiles import allocate_tile_buffers

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")
DIAGONAL_TYPES = ("diag", "spherical")
LOG_2 = math.log(2)
MIN_WEIGHT = np.finfo(float).tiny  # Keeps the logarithm of a zero weight finite.
WEIGHT_SUM_TOLERANCE = 1e-4
CHUNK_SIZE = 32_768  # Frames that are summed in their own dtype before conversion to float64.
# Posteriors more than this many nats below a frame's largest are pruned from the statistics. In
# float64, the pruned posteriors are smaller than the rounding error.
PRUNING_BEAMS = {np.float32: 9.0, np.float64: 37.0}


@dataclass(frozen=True, eq=False)
class Statistics:
    """The sufficient statistics of frames under a mixture. Instances are added with ``+``.

    They are centred on the means of the mixture that accumulated them. Below, ``p`` is the
    posterior of component k and ``d = frame - means[k]``.

    Attributes
    ----------
    n_frames
        The number of frames.
    log_likelihood
        The total over the frames, in nats.
    counts
        Shape (K,): the sum of ``p``.
    first
        Shape (K, D): the sum of ``p * d``.
    second
        The sum of ``p * d**2``, shape (K, D), for diagonal covariances; of ``p * outer(d, d)``,
        shape (K, D, D), for full ones; and that sum over all components, shape (D, D), for tied
        ones. None if accumulated with ``second_order=False``.
    """

    n_frames: int
    log_likelihood: float
    counts: np.ndarray
    first: np.ndarray
    second: np.ndarray | None = None

    def __add__(self, other: Statistics) -> Statistics:
        """Return the statistics of the union of both sets of frames."""
        return Statistics(
            self.n_frames + other.n_frames,
            self.log_likelihood + other.log_likelihood,
            self.counts + other.counts,
            self.first + other.first,
            None if self.second is None or other.second is None else self.second + other.second,
        )


@dataclass(frozen=True, eq=False)
class Mixture:
    """An immutable mixture of K Gaussians in D dimensions, with float64 parameters.

    Methods take frames of shape (n, D), and raise `SpeakerIdError` for another shape, NaN or
    infinity.

    Parameters
    ----------
    weights
        Shape (K,), non-negative, with sum 1.
    means
        Shape (K, D).
    covariances
        Shape (K, D) for "diag", (K, D, D) for "full", (D, D) for "tied", (K,) for "spherical".
    covariance_type
        "diag", "full", "tied" or "spherical".

    Raises
    ------
    SpeakerIdError
        If a parameter is invalid. The code is "singular" for covariances that are not positive
        definite.
    """

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    covariance_type: str = "diag"

    def __post_init__(self) -> None:
        """Validate the parameters, and store them as read-only float64 arrays."""
        check_covariance_type(self.covariance_type)
        if np.ndim(self.means) != 2 or not np.size(self.means):
            raise SpeakerIdError(
                f"means has shape {np.shape(self.means)}; expected (n_components, n_features)"
            )
        n_components, n_features = np.shape(self.means)
        covariance_shapes = {
            "full": (n_components, n_features, n_features),
            "tied": (n_features, n_features),
            "diag": (n_components, n_features),
            "spherical": (n_components,),
        }
        self._freeze_parameter("weights", (n_components,))
        self._freeze_parameter("means", (n_components, n_features))
        self._freeze_parameter("covariances", covariance_shapes[self.covariance_type])
        if self.weights.min() < 0 or abs(self.weights.sum() - 1) > WEIGHT_SUM_TOLERANCE:
            raise SpeakerIdError(
                f"weights has minimum {self.weights.min():g} and sum {self.weights.sum():g}; "
                "expected non-negative values that add up to 1"
            )
        if not self.is_diagonal:
            _ = self.whiteners  # The Cholesky decomposition validates the matrices.
        elif self.covariances.min() <= 0:
            raise SpeakerIdError(
                f"covariances has minimum {self.covariances.min():g}; expected positive variances",
                "singular",
            )

    def _freeze_parameter(self, name: str, expected_shape: tuple[int, ...]) -> None:
        """Validate the field `name`, and replace it by a read-only float64 copy."""
        values = np.array(getattr(self, name), np.float64, order="C")
        if values.shape != expected_shape:
            raise SpeakerIdError(f"{name} has shape {values.shape}; expected {expected_shape}")
        if not np.isfinite(values).all():
            raise SpeakerIdError(f"{name} contains NaN or infinity; expected finite values")
        values.setflags(write=False)
        object.__setattr__(self, name, values)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # Cached tables are not pickled: they are large and specific to the CPU.
        return Mixture, (self.weights, self.means, self.covariances, self.covariance_type)

    @property
    def n_components(self) -> int:
        """The number of components, K."""
        return self.means.shape[0]

    @property
    def n_features(self) -> int:
        """The number of dimensions, D."""
        return self.means.shape[1]

    @property
    def is_diagonal(self) -> bool:
        """Whether `covariance_type` is "diag" or "spherical"."""
        return self.covariance_type in DIAGONAL_TYPES

    @cached_property
    def component_covariances(self) -> np.ndarray:
        """The covariance of each component: shape (K, D) if diagonal, otherwise (K, D, D)."""
        if self.covariance_type == "spherical":
            return self.covariances[:, None].repeat(self.n_features, axis=1)
        if self.covariance_type == "tied":
            return self.covariances[None].repeat(self.n_components, axis=0)
        return self.covariances

    @cached_property
    def variances(self) -> np.ndarray:
        """The diagonal of each component's covariance, shape (K, D)."""
        return get_diagonals(self.component_covariances)

    @cached_property
    def centre(self) -> np.ndarray:
        """The mean with the largest weight, shape (D,). Frames are centred on it for precision."""
        return self.means[self.weights.argmax()]

    @cached_property
    def whiteners(self) -> np.ndarray:
        """Inverse standard deviations (K, D) if diagonal, or inverse Cholesky factors (K, D, D)."""
        if self.is_diagonal:
            return 1 / np.sqrt(self.variances)
        matrices = self.covariances.reshape(-1, self.n_features, self.n_features)
        inverses = np.zeros(matrices.shape)
        if not invert_cholesky(matrices, inverses):
            # `invert_cholesky` stops at the first invalid matrix, before its last diagonal entry.
            invalid_index = np.argmax(inverses[:, -1, -1] == 0)
            name = "covariances" if self.covariances.ndim == 2 else f"covariances[{invalid_index}]"
            raise SpeakerIdError(f"{name} must be symmetric and positive definite", "singular")
        return inverses.repeat(self.n_components // len(inverses), axis=0)

    @cached_property
    def log_peaks(self) -> np.ndarray:
        """The logarithm of each component's weighted density at its mean, shape (K,)."""
        return (
            np.log(np.maximum(self.weights, MIN_WEIGHT))
            + np.log(get_diagonals(self.whiteners)).sum(axis=1)
            - self.n_features / 2 * math.log(2 * math.pi)
        )

    def select(self, components: np.ndarray) -> Mixture:
        """Return a mixture of the components at the given indices, with renormalized weights."""
        weights = self.weights[components]
        is_tied = self.covariance_type == "tied"
        covariances = self.covariances if is_tied else self.covariances[components]
        return Mixture(
            weights / weights.sum(), self.means[components], covariances, self.covariance_type
        )

    def log_likelihoods(self, frames: ArrayLike) -> np.ndarray:
        """Return the log-density of each frame in nats, shape (n,)."""
        log_likelihoods, _ = self._evaluate_frames(frames, with_posteriors=False)
        return log_likelihoods

    def posteriors(self, frames: ArrayLike) -> np.ndarray:
        """Return the posterior probability of each component at each frame, shape (n, K)."""
        _, posteriors = self._evaluate_frames(frames, with_posteriors=True)
        return posteriors

    def statistics(
        self, frames: ArrayLike, *, second_order: bool = True, weights: ArrayLike | None = None
    ) -> Statistics:
        """Accumulate the sufficient statistics of `frames`: the E step.

        Parameters
        ----------
        frames
            Shape (n, D).
        second_order
            Whether to accumulate `Statistics.second`, which only covariance updates need.
        weights
            Non-negative frame weights of shape (n,). They scale every statistic but `n_frames`.
        """
        frames, tables = self.prepare(frames)
        frame_weights = None if weights is None else _validate_weights(weights, len(frames))

        def accumulate_chunk(start: int) -> Statistics:
            chunk = slice(start, start + CHUNK_SIZE)
            chunk_weights = None if frame_weights is None else frame_weights[chunk]
            chunk_frames = tables.convert_frames(frames[chunk])
            return self._accumulate_statistics(chunk_frames, chunk_weights, tables, second_order)

        return reduce(operator.add, map(accumulate_chunk, range(0, len(frames) or 1, CHUNK_SIZE)))

    def prepare(self, frames: ArrayLike) -> tuple[np.ndarray, Tables]:
        """Return `frames` as an array of validated shape, and the kernel tables for its dtype."""
        frames = np.asarray(frames)
        if frames.ndim != 2 or frames.shape[1] != self.n_features:
            raise SpeakerIdError(
                f"frames must have shape (n, {self.n_features}), not {frames.shape}"
            )
        return frames, self._float32_tables if frames.dtype == np.float32 else self._float64_tables

    def screen(self, tables: Tables) -> Screen | None:
        """Return the quantized mixture for `tables` from `prepare`, or None if it is not used."""
        return self._screen if tables.centre.dtype == np.float32 else None

    def _accumulate_statistics(
        self, frames: np.ndarray, weights: np.ndarray | None, tables: Tables, second_order: bool
    ) -> Statistics:
        """Accumulate the statistics of at most `CHUNK_SIZE` converted frames."""
        is_tied = self.covariance_type == "tied"
        use_scatter = is_tied and weights is None and tables.is_well_conditioned
        if use_scatter or not second_order:
            rows_per_component = 1
        else:
            rows_per_component = 2 if self.is_diagonal else 1 + self.n_features
        width = tables.means.shape[1]
        counts = np.zeros(self.n_components)
        moments = allocate_aligned(self.n_components * rows_per_component, width, frames.dtype)
        log_likelihood = self._run_kernels(frames, weights, tables, counts, moments)
        check_finite(log_likelihood)

        moments = moments.reshape(self.n_components, rows_per_component, width)
        moments = moments[:, :, : self.n_features].astype(np.float64)
        first_order_stats = moments[:, 0]
        if not second_order:
            second_order_stats = None
        elif use_scatter:
            second_order_stats = self._compute_tied_scatter(frames, counts, first_order_stats)
        elif is_tied:
            second_order_stats = moments[:, 1:].sum(axis=0)
        else:
            second_order_stats = moments[:, 1] if self.is_diagonal else moments[:, 1:]
        return Statistics(
            len(frames), log_likelihood, counts, first_order_stats, second_order_stats
        )

    def _run_kernels(
        self,
        frames: np.ndarray,
        weights: np.ndarray | None,
        tables: Tables,
        counts: np.ndarray,
        moments: np.ndarray,
    ) -> float:
        """Add `frames` to `counts` and `moments`, and return their log-likelihood in nats."""
        tile_buffers = allocate_tile_buffers(tables)
        min_density = math.exp(-PRUNING_BEAMS[frames.dtype.type])
        start, log_likelihood = 0, 0.0
        if weights is None and (screen := self.screen(tables)):
            buffers = tile_buffers, allocate_selection_buffers(tables)
            start, log_likelihood = accumulate_sparse(
                frames, screen, tables, *buffers, min_density, counts, moments
            )
        if start < len(frames):
            log_likelihood += accumulate_dense(
                frames[start:], weights, tables, tile_buffers, min_density, counts, moments
            )
        return LOG_2 * log_likelihood

    def _compute_tied_scatter(
        self, frames: np.ndarray, counts: np.ndarray, first_order_stats: np.ndarray
    ) -> np.ndarray:
        """Compute the tied second-order statistic from one scatter matrix of all the frames."""
        centred_means, centred_frames = self.means - self.centre, frames - self.centre
        cross_terms = centred_means.T @ (first_order_stats + counts[:, None] * centred_means / 2)
        return centred_frames.T @ centred_frames - cross_terms - cross_terms.T

    def _evaluate_frames(
        self, frames: ArrayLike, with_posteriors: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-likelihoods (n,) and the posteriors, (n, K) or (n, 0)."""
        frames, tables = self.prepare(frames)
        tile_buffers = allocate_tile_buffers(tables)
        log_likelihoods = np.empty(len(frames))
        posteriors = np.empty((len(frames), self.n_components if with_posteriors else 0))
        for start in range(0, len(frames), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            chunk_frames = tables.convert_frames(frames[chunk])
            evaluate_frames(
                chunk_frames, tables, tile_buffers, log_likelihoods[chunk], posteriors[chunk]
            )
        check_finite(log_likelihoods.sum())
        return LOG_2 * log_likelihoods, posteriors

    @cached_property
    def _float64_tables(self) -> Tables:
        """The kernel tables in double precision."""
        return Tables.from_parameters(self.centre, self.means, self.whiteners, self.log_peaks)

    @cached_property
    def _float32_tables(self) -> Tables:
        """The tables for float32 frames, or the float64 tables if float32 would be inaccurate."""
        if self.is_diagonal:
            with np.errstate(all="ignore"):
                centre = self.centre.astype(np.float32)
                tables = Tables.from_parameters(centre, self.means, self.whiteners, self.log_peaks)
            if tables.is_well_conditioned:
                return tables
        return self._float64_tables

    @cached_property
    def _screen(self) -> Screen | None:
        """The quantized mixture for Gaussian selection, or None if `build_screen` returns None."""
        return build_screen(self.weights, self._float32_tables)


def split_into_chunks(frames: np.ndarray, size: int = CHUNK_SIZE) -> list[np.ndarray]:
    """Split `frames` into views of at most `size` rows."""
    return [frames[start : start + size] for start in range(0, len(frames), size)]


def get_diagonals(covariances: np.ndarray) -> np.ndarray:
    """Return the diagonals (K, D) of covariances of shape (K, D, D) or (K, D)."""
    return covariances if covariances.ndim == 2 else covariances.diagonal(axis1=1, axis2=2)


def check_covariance_type(covariance_type: str) -> None:
    """Raise `SpeakerIdError` unless `covariance_type` is in `COVARIANCE_TYPES`."""
    if covariance_type not in COVARIANCE_TYPES:
        raise SpeakerIdError(
            f"covariance_type {covariance_type!r} is not one of {', '.join(COVARIANCE_TYPES)}"
        )


def check_finite(total: float) -> None:
    """Raise `SpeakerIdError` unless `total`, a sum that depends on all input values, is finite."""
    if not math.isfinite(total):
        raise SpeakerIdError(
            "the input contains NaN, infinity or values too large to square; expected finite values"
        )


def _validate_weights(weights: ArrayLike, n_frames: int) -> np.ndarray:
    """Return frame weights as a float64 array of shape (n_frames,)."""
    weights = np.array(weights, np.float64)
    if weights.shape != (n_frames,):
        raise SpeakerIdError(f"weights has shape {weights.shape}; expected ({n_frames},)")
    if not (weights >= 0).all():
        raise SpeakerIdError(f"weights has minimum {weights.min():g}; expected non-negative values")
    return weights
