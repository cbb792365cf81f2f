"""Factor analysis of Baum-Welch statistics, which ISV and i-vectors share.

A clip's means are the UBM's plus ``loadings @ factors``, with standard normal factors (Kenny,
Boulianne and Dumouchel, 2005). K is the number of components, D of features and R of factors.

*Whitened statistics* are (..., K, 1 + D) float32: each component's count, followed by its centred
first-order sum in units of its standard deviation.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from speakerid.errors import require
from speakerid.gmm import Mixture, Statistics, adapt
from speakerid.gmm.update import maximize
from speakerid.kernels.jit import compiled
from speakerid.parallel import Workers
from speakerid.streams.gmm import GmmStream, pack_statistics, unpack_statistics

TEMPERATURE = 2
MAX_RANK = 1000
MAX_RANK_PER_FEATURE = 50  # The Gram matrices take R / D times the memory of the loadings.


@dataclass(frozen=True, eq=False)
class Alignment:
    """Frame alignment by tempered UBM posteriors, which is more robust to noise and short clips.

    Attributes
    ----------
    soft
        A mixture whose posteriors are the UBM's to the power of ``1 / TEMPERATURE``, renormalized.
    centres
        The weight, mean and variance of the training frames that align to each component.
    """

    soft: Mixture
    centres: Mixture

    def __post_init__(self) -> None:
        shapes = self.soft.covariances.shape, self.centres.covariances.shape
        require(
            shapes[0] == shapes[1] and self.soft.covariance_type == "diag",
            f"alignment.soft and alignment.centres have covariance shapes {shapes}; "
            "expected diagonal covariances of equal shape",
        )

    @classmethod
    def train(cls, ubm: Mixture, blocks: Sequence[Any], workers: Workers) -> Alignment:
        """Temper `ubm`, and estimate `centres` on blocks of (n_frames, D) frames."""
        # These weights make each component's weighted density proportional to the UBM's, raised
        # to the power 1 / TEMPERATURE.
        log_weights = ubm.log_peaks / TEMPERATURE + np.log(ubm.variances).sum(axis=1) / 2
        weights = np.exp(log_weights - log_weights.max())
        tempered_ubm = Mixture(weights / weights.sum(), ubm.means, ubm.variances * TEMPERATURE)
        statistics = workers.sum(tempered_ubm.statistics, blocks)
        return cls(tempered_ubm, maximize(tempered_ubm, statistics, ridge=1e-10, floor=0.01)[0])

    def accumulate(self, frames: np.ndarray) -> Statistics:
        """Return the zeroth- and first-order statistics of (n_frames, D) frames."""
        return self.soft.statistics(frames, second_order=False)

    def whiten_statistics(self, statistics: Statistics) -> np.ndarray:
        """Return the (K, 1 + D) whitened statistics, relative to `centres`."""
        counts = statistics.counts[:, None]
        first_order = (statistics.first + counts * self._mean_offsets) * self.centres.whiteners
        return np.concatenate([counts, first_order], axis=1, dtype=np.float32)

    @cached_property
    def _mean_offsets(self) -> np.ndarray:
        """(K, D): the means of `soft` minus those of `centres`."""
        return self.soft.means - self.centres.means


@dataclass(frozen=True, eq=False)
class Subspace:
    """Factor loadings, quantized to int8 because reading them dominates the time per clip.

    Attributes
    ----------
    levels
        (R, K, D) int8: the quantized loadings.
    steps
        (K, D) float32: their quantization steps.
    """

    levels: np.ndarray
    steps: np.ndarray

    def __post_init__(self) -> None:
        levels, steps = self.levels, self.steps
        require(
            levels.ndim == 3 and levels.size and levels.shape[1:] == steps.shape,
            f"subspace.levels has shape {levels.shape}; expected (rank, *{steps.shape})",
        )
        require(
            (levels.dtype, steps.dtype) == ("i1", "f4"),
            f"the subspace has dtypes {levels.dtype} and {steps.dtype}; expected int8 and float32",
        )
        max_rank = min(MAX_RANK, MAX_RANK_PER_FEATURE * steps.shape[1])
        require(self.rank <= max_rank, f"rank is {self.rank}; expected at most {max_rank}")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Subspace, (self.levels, self.steps)  # Without the cached Gram matrices.

    @classmethod
    def from_loadings(cls, loadings: np.ndarray) -> Subspace:
        """Quantize (K, D, R) loadings."""
        steps = (np.abs(loadings).max(axis=2) / 127 + 1e-20).astype(np.float32)
        return cls(np.rint(loadings.transpose(2, 0, 1) / steps).astype(np.int8, order="C"), steps)

    @property
    def rank(self) -> int:
        """R: the dimension of the subspace."""
        return len(self.levels)

    @property
    def loadings(self) -> np.ndarray:
        """(K, D, R): the dequantized loadings."""
        return (self.levels * self.steps).transpose(1, 2, 0)

    @cached_property
    def gram_triangles(self) -> np.ndarray:
        """(K, R * (R + 1) / 2): the packed lower triangle of each component's Gram matrix."""
        loadings = self.loadings
        return np.ascontiguousarray((loadings.mT @ loadings)[:, np.tri(self.rank, dtype=bool)])

    def estimate_factors(self, whitened: np.ndarray, prior_precision: float = 1) -> np.ndarray:
        """Return the (R,) posterior mean of the factors, given one clip's whitened statistics."""
        # einsum, unlike a matrix product, never starts BLAS threads.
        packed_precision = np.einsum("k,kt->t", whitened[:, 0].copy(), self.gram_triangles)
        first_order = (whitened[:, 1:] * self.steps).ravel()
        factors = np.empty(self.rank, np.float32)
        _solve_factors(
            packed_precision, float(prior_precision), self._flat_levels, first_order, factors
        )
        return factors

    def compute_offsets(self, factors: np.ndarray) -> np.ndarray:
        """Return ``loadings @ factors``: the (K, D) offsets of the whitened means."""
        offsets = np.zeros(self.steps.size, np.float32)
        _add_weighted_rows(factors, self._flat_levels, offsets)
        return offsets.reshape(self.steps.shape) * self.steps

    def accumulate_moments(self, block: Any) -> FactorMoments:
        """Run the E step on (n_clips, K, 1 + D) whitened statistics."""
        whitened = np.asarray(block, np.float32)
        counts, first_order = whitened[..., 0].copy(), whitened[..., 1:].reshape(len(whitened), -1)
        precisions = _unpack_symmetric(counts @ self.gram_triangles, self.rank)
        covariances = np.linalg.inv(precisions + np.eye(self.rank, dtype=np.float32))
        projections = first_order @ self.loadings.reshape(-1, self.rank)
        factors = (covariances @ projections[..., None])[..., 0]
        second_moments = covariances + factors[:, :, None] * factors[:, None]
        triangles = second_moments[:, np.tri(self.rank, dtype=bool)]
        cross_moments = (first_order.T @ factors).reshape(*self.steps.shape, self.rank)
        return FactorMoments(
            len(whitened),
            second_moments.sum(axis=0, dtype=np.float64),
            (counts.T @ triangles).astype(np.float64),
            cross_moments.astype(np.float64),
        )

    @property
    def _flat_levels(self) -> np.ndarray:
        """(R, K * D): `levels` with one row for each factor."""
        return self.levels.reshape(self.rank, -1)


def _unpack_symmetric(triangles: np.ndarray, size: int) -> np.ndarray:
    """Expand (n, size * (size + 1) / 2) packed lower triangles to (n, size, size) matrices."""
    indices = np.zeros((size, size), int)
    indices[np.tri(size, dtype=bool)] = np.arange(triangles.shape[1])
    return triangles.take(np.maximum(indices, indices.T), axis=1)


@compiled
def _solve_factors(
    packed_precision: np.ndarray,
    prior_precision: float,
    levels: np.ndarray,
    first_order: np.ndarray,
    factors: np.ndarray,
) -> None:
    """Solve ``(prior_precision * I + P) @ factors = levels @ first_order`` for the (R,) `factors`.

    `packed_precision` is the packed lower triangle of the (R, R) matrix P, and is overwritten by
    the Cholesky factor. `levels` is (R, K * D) int8, and `first_order` is (K * D,).
    """
    rank = len(factors)
    for i in range(rank):  # Factorization and forward substitution.
        row = packed_precision[i * (i + 1) // 2 :]
        row[i] += prior_precision
        for j in range(i + 1):
            pivot_row, residual = packed_precision[j * (j + 1) // 2 :], row[j]
            for k in range(j):
                residual -= row[k] * pivot_row[k]
            row[j] = residual / pivot_row[j] if j < i else np.sqrt(residual)
        projection = np.float32(0)
        for k in range(len(first_order)):
            projection += np.float32(levels[i, k]) * first_order[k]
        for j in range(i):
            projection -= row[j] * factors[j]
        factors[i] = projection / row[i]
    for i in range(rank - 1, -1, -1):  # Back substitution.
        row = packed_precision[i * (i + 1) // 2 :]
        factors[i] /= row[i]
        for j in range(i):
            factors[j] -= row[j] * factors[i]


@compiled
def _add_weighted_rows(factors: np.ndarray, levels: np.ndarray, total: np.ndarray) -> None:
    """Add ``factors @ levels`` to `total` in place, without converting `levels` to float.

    `factors` is (R,), `levels` is (R, K * D) int8, and `total` is (K * D,).
    """
    for row in range(len(factors)):
        factor = factors[row]
        for column in range(len(total)):
            total[column] += factor * np.float32(levels[row, column])


@dataclass(frozen=True, eq=False)
class FactorMoments:
    """The E-step accumulators for the M step, summed over clips. Instances support ``+``.

    Attributes
    ----------
    second
        (R, R): the factors' second moments.
    weighted_second
        (K, R * (R + 1) / 2): their packed triangles, weighted by each component's count.
    cross
        (K, D, R): the products of the first-order statistics and the factors.
    """

    clip_count: int
    second: np.ndarray
    weighted_second: np.ndarray
    cross: np.ndarray

    def __add__(self, other: FactorMoments) -> FactorMoments:
        return FactorMoments(
            self.clip_count + other.clip_count,
            self.second + other.second,
            self.weighted_second + other.weighted_second,
            self.cross + other.cross,
        )

    def maximize(self) -> Subspace:
        """Run the M step and the minimum-divergence step, which restores the standard prior."""
        rank = len(self.second)
        ridge = 1e-3 * np.eye(rank)  # Keeps the system solvable for components with zero count.
        second_moments = _unpack_symmetric(self.weighted_second, rank) + ridge
        loadings = np.linalg.solve(second_moments, self.cross.mT).mT
        return Subspace.from_loadings(loadings @ np.linalg.cholesky(self.second / self.clip_count))


def train_subspace(
    blocks: Sequence[Any], rank: int, iterations: int, seed: int, workers: Workers
) -> Subspace:
    """Train a subspace by EM on blocks of (n_clips, K, 1 + D) whitened statistics."""
    n_components, row_length = np.shape(blocks[0])[1:]
    rng = np.random.default_rng(seed)
    initial_loadings = rng.standard_normal((n_components, row_length - 1, rank), np.float32) / 100
    subspace = Subspace.from_loadings(initial_loadings)
    for _ in range(iterations):
        moments = workers.sum(subspace.accumulate_moments, blocks, "Training a subspace")
        subspace = moments.maximize()
    return subspace


@dataclass(frozen=True, eq=False)
class SubspaceStream(GmmStream):
    """The base class of symmetric streams that use factor analysis."""

    alignment: Alignment
    subspace: Subspace

    is_symmetric = True

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes = self.alignment.soft.means.shape, self.subspace.steps.shape
        require(
            set(shapes) == {self.ubm.means.shape},
            f"the alignment and the subspace have shapes {shapes}; "
            f"expected {self.ubm.means.shape}, like the UBM",
        )

    @property
    def empty(self) -> Statistics:
        """The zero statistics: the identity element of ``+``."""
        return self.zero_statistics

    def accumulate(self, utterance: Any, *, probe_only: bool = False) -> Statistics:
        """Return the utterance's zeroth- and first-order Baum-Welch statistics."""
        return self.statistics(self.frontend.frames(utterance))

    def statistics(self, frames: np.ndarray) -> Statistics:
        """Return the Baum-Welch statistics of (n_frames, D) `frames`, aligned by `alignment`."""
        return self.alignment.accumulate(frames)

    @abstractmethod
    def model(self, stats: Statistics) -> np.ndarray:
        """Return the speaker model of the Baum-Welch `stats`, as a vector of constant length."""

    def probe(self, stats: Statistics) -> np.ndarray:
        """Return the same vector as `model`, because scoring is symmetric."""
        return self.model(stats)

    def quality(self, stats: Statistics) -> dict[str, float]:
        """Return the mean frame log-likelihood, and the log KL divergence of the occupancy.

        The divergence compares the normalized component counts with those of the training data.
        """
        divergence = _compute_kl_divergence(stats.counts, self.alignment.centres.weights)
        return {
            "log_likelihood": stats.log_likelihood / max(stats.n_frames, 1),
            "log_count_divergence": math.log(divergence + 1e-3),
        }

    def signatures(self, stats: Statistics) -> dict[str, np.ndarray]:
        """Return the (K,) difference of the square roots of the occupancy and the weights."""
        occupancy = stats.counts / (stats.counts.sum() + 1e-9)
        return {"counts": np.sqrt(occupancy) - np.sqrt(self.alignment.centres.weights)}

    def pack(self, stats: Statistics) -> dict[str, np.ndarray]:
        """Return the Baum-Welch `stats` as named arrays, for storage in a database."""
        return pack_statistics(stats)

    def unpack(self, arrays: Mapping[str, np.ndarray]) -> Statistics:
        """Rebuild the statistics from the arrays that `pack` returns."""
        return unpack_statistics(arrays)

    def gmm(self, stats: Statistics) -> Mixture:
        """Return the mixture `alignment.centres` with its means MAP-adapted to `stats`."""
        centres = self.alignment.centres
        first_order = self.alignment.whiten_statistics(stats)[:, 1:] / centres.whiteners
        return adapt(centres, replace(stats, first=first_order))


def _compute_kl_divergence(counts: np.ndarray, weights: np.ndarray) -> float:
    """Return the Kullback-Leibler divergence of the normalized `counts` from `weights`."""
    occupancy = counts / max(counts.sum(), 1e-30)
    return max(float(occupancy @ np.log(occupancy / (weights + 1e-12) + 1e-12)), 0.0)
