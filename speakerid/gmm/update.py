"""Parameter updates from sufficient statistics: maximum likelihood (the M step) and MAP."""

import numpy as np

from speakerid.errors import SpeakerIdError
from speakerid.gmm.model import Mixture, Statistics, get_diagonals

# Added to each count, so that a component without frames keeps its parameters.
COUNT_EPSILON = 1e-100
# Variances are increased by this fraction of the second moments, which exceeds the rounding error.
ROUNDING_MARGIN = 1e-13
# The minimum variance after MAP adaptation, as a fraction of the prior's.
MAP_VARIANCE_FLOOR = 1e-6


def maximize(
    mixture: Mixture, statistics: Statistics, *, ridge: np.ndarray | float = 0, floor: float = 0
) -> tuple[Mixture, int]:
    """Compute the maximum-likelihood update of `mixture`: the M step.

    Parameters
    ----------
    mixture
        The mixture that accumulated `statistics`.
    statistics
        Statistics accumulated with ``second_order=True``.
    ridge
        Added to every variance: a scalar, or shape (D,).
    floor
        The minimum variance, as a fraction of the data's variance in the same dimension.

    Returns
    -------
    mixture
        The updated mixture.
    floored_count
        The number of components with a floored variance.
    """
    counts = statistics.counts + COUNT_EPSILON
    weights = counts / counts.sum()
    mean_shifts = statistics.first / counts[:, None]
    means = mixture.means + mean_shifts
    covariances = _estimate_covariances(mixture, statistics, COUNT_EPSILON, mean_shifts)
    variance_increments, floored_count = np.atleast_2d(ridge), 0
    if floor:
        variances = get_diagonals(covariances)
        data_variances = weights @ (variances + (means - weights @ means) ** 2)
        deficits = np.maximum(floor * data_variances - variances, 0)
        variance_increments = variance_increments + deficits
        floored_count = int(deficits.any(axis=1).sum())
    covariances = _add_to_diagonals(covariances, variance_increments)
    covariances = pack_covariances(covariances, mixture.covariance_type)
    return Mixture(weights, means, covariances, mixture.covariance_type), floored_count


def adapt(
    mixture: Mixture,
    statistics: Statistics,
    *,
    relevance: float = 16,
    means: bool = True,
    weights: bool = False,
    variances: bool = False,
) -> Mixture:
    """MAP-adapt a mixture, by equations 11 to 14 of Reynolds, Quatieri and Dunn (2000).

    Parameters
    ----------
    mixture
        The prior, usually a UBM.
    statistics
        The result of ``mixture.statistics(frames)``.
    relevance
        The relevance factor: the count at which the data and the prior have equal weight.
    means, weights, variances
        Which parameters to adapt. `variances` needs second-order statistics.

    Returns
    -------
    Mixture
        The adapted mixture.

    Raises
    ------
    SpeakerIdError
        If `relevance` is negative or not finite, or `statistics` does not match `mixture`.
    """
    if not 0 <= relevance < np.inf:
        raise SpeakerIdError(f"relevance must be a finite number, 0 or more, not {relevance}")
    if statistics.first.shape != mixture.means.shape:
        raise SpeakerIdError(
            f"statistics.first has shape {statistics.first.shape}; "
            f"expected that of mixture.means, {mixture.means.shape}"
        )
    relevance = max(relevance, COUNT_EPSILON)
    counts = statistics.counts + relevance
    mean_shifts = statistics.first / counts[:, None] if means else np.zeros_like(mixture.means)
    new_weights, covariances = mixture.weights, mixture.covariances
    if weights:
        alpha = statistics.counts / counts
        data_weights = statistics.counts / max(statistics.n_frames, 1)
        new_weights = alpha * data_weights + relevance / counts * mixture.weights
        new_weights /= new_weights.sum()
    if variances:
        covariances = _estimate_covariances(mixture, statistics, relevance, mean_shifts)
        min_variances = MAP_VARIANCE_FLOOR * mixture.variances
        deficits = np.maximum(min_variances - get_diagonals(covariances), 0)
        covariances = _add_to_diagonals(covariances, deficits)
        covariances = pack_covariances(covariances, mixture.covariance_type)
    return Mixture(new_weights, mixture.means + mean_shifts, covariances, mixture.covariance_type)


def pack_covariances(covariances: np.ndarray, covariance_type: str) -> np.ndarray:
    """Convert `covariances` (K, D) or (K, D, D) to the shape that `covariance_type` requires."""
    if covariance_type == "spherical":
        return covariances.mean(axis=1)
    return covariances[0] if covariance_type == "tied" else covariances


def _estimate_covariances(
    mixture: Mixture, statistics: Statistics, prior_count: float, mean_shifts: np.ndarray
) -> np.ndarray:
    """Estimate the covariances about ``mixture.means + mean_shifts``.

    Each component's current covariance counts as `prior_count` additional frames. The result has
    shape (K, D) if diagonal, (K, D, D) if full, and (1, D, D) if tied.
    """
    if statistics.second is None:
        raise SpeakerIdError(
            "statistics.second is None; a variance update needs second_order=True statistics"
        )
    counts = (statistics.counts + prior_count)[:, None]
    if mixture.is_diagonal:
        shift_scatter = counts * mean_shifts**2
    else:
        counts = counts[:, None]
        shift_scatter = counts * mean_shifts[:, :, None] * mean_shifts[:, None, :]
    prior_scatter = prior_count * mixture.component_covariances
    if mixture.covariance_type == "tied":
        counts = counts.sum(axis=0, keepdims=True)
        shift_scatter = shift_scatter.sum(axis=0, keepdims=True)
        prior_scatter = prior_scatter.sum(axis=0, keepdims=True)
    second_moments = (statistics.second + prior_scatter) / counts
    covariances = second_moments - shift_scatter / counts
    if not mixture.is_diagonal:
        covariances = (covariances + covariances.mT) / 2
    margins = ROUNDING_MARGIN * np.abs(get_diagonals(second_moments))
    return _add_to_diagonals(covariances, margins - np.minimum(get_diagonals(covariances), 0))


def _add_to_diagonals(covariances: np.ndarray, increments: np.ndarray) -> np.ndarray:
    """Add `increments` (K, D) to the variances of `covariances`, (K, D) or (K, D, D)."""
    if covariances.ndim == 2:
        return covariances + increments
    return covariances + increments[:, :, None] * np.eye(covariances.shape[1])
