"""Mixture fitting with multiple initializations, and selection of the component count by BIC."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from speakerid.errors import SpeakerIdError, format_truncated_list, warn
from speakerid.gmm.em import EM, Blocks, Step, split_into_blocks
from speakerid.gmm.initialization import initialize_mixture
from speakerid.gmm.model import DIAGONAL_TYPES, Mixture, check_covariance_type
from speakerid.gmm.sampling import get_sample_size, sample_frames
from speakerid.parallel import Workers

# k-means favors clusters of similar size; the other methods also find small ones.
INIT_METHOD_CYCLE = ("kmeans", "k-means++", "random_from_data", "k-means++")
MAX_COUNTS_WITHOUT_IMPROVEMENT = 3
# For full and tied covariances, memory is quadratic in the column count, and time cubic.
MAX_COLUMNS, MAX_COVARIANCE_ENTRIES = 1_000, 20_000_000
MAX_FINAL_ITERATIONS = 5_000
FINAL_RIDGE_FRACTION = 1e-6


def fit_best_mixture(
    rows: np.ndarray,
    n_components: int | None = None,
    *,
    covariance_type: str = "full",
    n_starts: int = 20,
    max_components: int = 20,
    tolerance: float = 1e-12,
    seed: int = 0,
    on_step: Callable[[Step], object] | None = None,
) -> Step:
    """Fit a mixture by EM from `n_starts` initializations, and refine the most likely result.

    Each initialization runs at most 40 iterations on a sample of `rows`. The one with the highest
    log-likelihood then runs to convergence on all the rows.

    Parameters
    ----------
    rows
        Observations of shape (n, D).
    n_components
        The number of components. None selects the number with the lowest BIC.
    covariance_type
        "full", "tied", "diag" or "spherical".
    n_starts
        The number of initializations for each component count.
    max_components
        The largest component count that the BIC search evaluates.
    tolerance
        The final EM run stops when the log-likelihood changes by less than this, in nats per row.
    seed
        The random seed for sampling and initialization.
    on_step
        Called with a `Step` after each iteration of the final EM run.

    Returns
    -------
    Step
        The last iteration. Components are sorted by their mean in the first column.

    Raises
    ------
    SpeakerIdError
        If there are too many columns, fewer distinct rows than components, or non-finite values.
    """
    max_component_count = n_components or max_components
    _check_column_count(rows.shape[1], max_component_count, covariance_type)
    blocks, workers = split_into_blocks(rows), Workers()
    rng = np.random.RandomState(np.random.MT19937(seed))
    sample = sample_frames(blocks, get_sample_size(max_component_count), rng, workers)
    distinct_row_count = len(np.unique(sample, axis=0))
    if distinct_row_count < (n_components or 1):
        raise SpeakerIdError(
            f"{distinct_row_count} distinct rows are too few for {n_components} components; "
            "use more data or fewer components"
        )
    # A component that collapses onto one value has unbounded likelihood. During the search, this
    # ridge limits each density to the reciprocal of the median gap between distinct values.
    ridge = np.array([_compute_median_gap(column) for column in sample.T]) ** 2 / (2 * math.pi)
    search_em = EM(workers, max_iterations=40, tolerance=1e-4, ridge=ridge)
    comparison_em = replace(search_em, max_iterations=200, tolerance=1e-6)

    def search_initializations(component_count: int) -> Step:
        """Return a `Step` with the mixture with the highest log-likelihood on `sample`."""
        final_steps = []
        start_count = n_starts if component_count > 1 else 1
        for init_method in islice(cycle(INIT_METHOD_CYCLE), start_count):
            initial_mixture = initialize_mixture(
                sample, component_count, covariance_type, init_method, search_em, rng
            )
            final_steps.append(
                search_em.run(split_into_blocks(sample), Step(mixture=initial_mixture))
            )
        return Step(mixture=max(final_steps, key=lambda step: step.log_likelihood).mixture)

    def fit_candidate_mixture(component_count: int) -> Mixture:
        """Refine the best initialization on all the rows, so that its BIC can be compared."""
        return comparison_em.run(blocks, search_initializations(component_count)).mixture

    if n_components:
        mixture = search_initializations(n_components).mixture
    else:
        mixture = _select_by_bic(
            fit_candidate_mixture, rows, min(max_components, distinct_row_count)
        )
        if mixture.n_components == max_components:
            warn(
                f"BIC was still decreasing at the maximum of {max_components} components; "
                "a larger mixture may have a lower BIC"
            )

    return _run_to_convergence(mixture, blocks, workers, ridge, tolerance, on_step)


def _run_to_convergence(
    mixture: Mixture,
    blocks: Blocks,
    workers: Workers,
    ridge: np.ndarray,
    tolerance: float,
    on_step: Callable[[Step], object] | None,
) -> Step:
    """Run EM from `mixture` with a fraction of the search's (D,) `ridge`, and sort the result."""
    # With linearly dependent columns, rounding errors make the log-likelihood oscillate after the
    # parameters have converged, so EM also stops when the parameter change is below a tolerance.
    change_tolerance = 1e-10 * min(math.sqrt(ridge.min()), 1)
    final_ridge = FINAL_RIDGE_FRACTION * ridge
    final_em = EM(workers, MAX_FINAL_ITERATIONS, tolerance, change_tolerance, ridge=final_ridge)
    step = final_em.run(blocks, Step(mixture=mixture), on_step)
    mixture = step.mixture.select(step.mixture.means[:, 0].argsort())
    _warn_about_zero_variances(mixture, final_ridge)
    return replace(step, mixture=mixture)


def compute_bic(mixture: Mixture, rows: np.ndarray) -> float:
    """Return the Bayesian information criterion of `mixture` on `rows` (n, D). Lower is better."""
    n_components, n_features = mixture.means.shape
    triangle_size = n_features * (n_features + 1) // 2
    covariance_parameter_counts = {
        "full": n_components * triangle_size,
        "tied": triangle_size,
        "diag": n_components * n_features,
        "spherical": n_components,
    }
    parameter_count = n_components - 1 + n_components * n_features
    parameter_count += covariance_parameter_counts[mixture.covariance_type]
    return parameter_count * math.log(len(rows)) - 2 * float(mixture.log_likelihoods(rows).sum())


def _select_by_bic(
    fit_mixture: Callable[[int], Mixture], rows: np.ndarray, max_components: int
) -> Mixture:
    """Fit mixtures of 1 to `max_components` components, and return the one with the lowest BIC.

    `fit_mixture` takes a component count. The search stops early after
    `MAX_COUNTS_WITHOUT_IMPROVEMENT` consecutive counts that do not lower the BIC on `rows`.
    """
    best_mixture = fit_mixture(1)
    best_bic = compute_bic(best_mixture, rows)
    for component_count in range(2, max_components + 1):
        mixture = fit_mixture(component_count)
        if (bic := compute_bic(mixture, rows)) < best_bic:
            best_mixture, best_bic = mixture, bic
        if component_count - best_mixture.n_components >= MAX_COUNTS_WITHOUT_IMPROVEMENT:
            break
    return best_mixture


def _warn_about_zero_variances(mixture: Mixture, ridge: np.ndarray) -> None:
    """Warn about the components that have a variance below twice the (D,) `ridge`."""
    component_indices = np.flatnonzero((mixture.variances < 2 * ridge).any(axis=1))
    if len(component_indices):
        warn(
            f"component {format_truncated_list((component_indices + 1).tolist())}: a column is "
            "constant within the component, so its reported standard deviation comes only from "
            "the variance regularization"
        )


def _check_column_count(column_count: int, n_components: int, covariance_type: str) -> None:
    """Raise `SpeakerIdError` if `column_count` is too large for full or tied covariances.

    The limits are `MAX_COLUMNS`, and `MAX_COVARIANCE_ENTRIES` over all `n_components`.
    """
    check_covariance_type(covariance_type)
    max_column_count = min(MAX_COLUMNS, math.isqrt(MAX_COVARIANCE_ENTRIES // n_components))
    if covariance_type not in DIAGONAL_TYPES and column_count > max_column_count:
        raise SpeakerIdError(
            f"{column_count:,} columns are too many: the limit is {max_column_count:,} for "
            f"{n_components} components with {covariance_type} covariances; use diag covariances, "
            "or check that each row is one observation",
            "too-large",
        )


def _compute_median_gap(column: np.ndarray) -> float:
    """Return the median difference between adjacent distinct values, or 1 if all are equal."""
    gaps = np.diff(np.unique(column))
    return float(np.median(gaps)) if len(gaps) else 1.0
