"""Detection metrics of target and nontarget scores.

A trial is accepted if its score is at or above the threshold. Tied scores form one operating
point. A score of minus infinity marks a trial that is rejected at every threshold.

Each metric function is named after its metric. It takes the score arrays `targets` and
`nontargets`, and raises `SpeakerIdError` if either is empty or contains NaN. Rates are fractions.

>>> eer([1, 3], [0, 2]), eer_rocch([1, 3], [0, 2]), min_dcf([1, 3], [0, 2])
(0.5, 0.25, 0.5)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.optimize import isotonic_regression

from speakerid.errors import SpeakerIdError

PRIMARY_PRIORS = 0.01, 0.005  # NIST SRE 2016 to 2019, telephone speech. SRE 2021: 0.01 and 0.05.


@dataclass(frozen=True)
class Costs:
    """The parameters of the detection cost function (DCF).

    Attributes
    ----------
    p_target
        The prior probability of a target trial.
    c_miss, c_fa
        The costs of a miss and of a false accept.
    """

    p_target: float = 0.01
    c_miss: float = 1.0
    c_fa: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.p_target < 1:
            raise SpeakerIdError(f"p_target is {self.p_target}; expected a prior between 0 and 1")
        for name, cost in ("c_miss", self.c_miss), ("c_fa", self.c_fa):
            if not 0 < cost < math.inf:
                raise SpeakerIdError(f"{name} is {cost}; expected a positive, finite cost")
        miss_weight, false_accept_weight = self._weights
        if not 1e-100 * miss_weight < false_accept_weight < 1e100 * miss_weight:
            raise SpeakerIdError(
                f"p_target={self.p_target}, c_miss={self.c_miss} and c_fa={self.c_fa} are out of "
                "range; expected prior-weighted costs within a factor of 1e100 of each other"
            )

    @property
    def _weights(self) -> tuple[float, float]:
        """The prior-weighted costs of a miss and of a false accept."""
        return self.c_miss * self.p_target, self.c_fa * (1 - self.p_target)

    @property
    def threshold(self) -> float:
        """The Bayes threshold for natural-log LLRs."""
        miss_weight, false_accept_weight = self._weights
        return math.log(false_accept_weight / miss_weight)

    def compute_dcf(self, miss_rate: ArrayLike, false_accept_rate: ArrayLike) -> np.ndarray:
        """Return the elementwise DCF, normalized by the cost of the best constant decision."""
        miss_weight, false_accept_weight = self._weights
        cost = miss_weight * np.asarray(miss_rate)
        cost = cost + false_accept_weight * np.asarray(false_accept_rate)
        return cost / min(miss_weight, false_accept_weight)


@dataclass(frozen=True, eq=False)
class Roc:
    """A receiver operating characteristic, stored as a histogram of each class's scores.

    Operating point ``i`` accepts bin ``i`` and all higher bins. Point ``n_bins`` accepts nothing.

    Attributes
    ----------
    edges : ndarray of shape (n_bins,)
        The lowest score of each bin, in ascending order.
    target_counts, nontarget_counts : ndarray of shape (n_bins,)
        The number, or total weight, of the trials in each bin.
    """

    edges: np.ndarray
    target_counts: np.ndarray
    nontarget_counts: np.ndarray

    @classmethod
    def from_scores(cls, targets: ArrayLike, nontargets: ArrayLike) -> Roc:
        """Build the exact ROC, with one bin for each straight segment of the curve."""
        targets, nontargets = map(np.sort, _validate_scores(targets, nontargets))
        # The ROC has vertices only at a target score and at the next higher nontarget score.
        target_values = np.unique(targets)
        next_indices = np.searchsorted(nontargets, target_values, side="right")
        next_nontargets = nontargets[next_indices[next_indices < len(nontargets)]]
        edges = np.unique(np.concatenate([nontargets[:1], target_values, next_nontargets]))
        target_counts, nontarget_counts = (
            np.diff(np.searchsorted(scores, edges), append=len(scores))
            for scores in (targets, nontargets)
        )
        return cls(edges, target_counts, nontarget_counts)

    @cached_property
    def miss_rates(self) -> np.ndarray:
        """The miss rate at each operating point, of shape (n_bins + 1,)."""
        rejected_counts = np.concatenate([[0], np.cumsum(self.target_counts)])
        return rejected_counts / rejected_counts[-1]

    @cached_property
    def false_accept_rates(self) -> np.ndarray:
        """The false-accept rate at each operating point, of shape (n_bins + 1,)."""
        accepted_counts = np.concatenate([np.cumsum(self.nontarget_counts[::-1])[::-1], [0]])
        return accepted_counts / accepted_counts[0]

    @cached_property
    def convex_hull(self) -> Roc:
        """The ROC convex hull, by the pool-adjacent-violators algorithm."""
        bin_totals = self.target_counts + self.nontarget_counts
        nonempty_bins = np.flatnonzero(bin_totals)
        target_fractions = self.target_counts[nonempty_bins] / bin_totals[nonempty_bins]
        regression = isotonic_regression(target_fractions, weights=bin_totals[nonempty_bins])
        block_starts = nonempty_bins[regression.blocks[:-1]]
        return Roc(
            self.edges[block_starts],
            np.add.reduceat(self.target_counts, block_starts),
            np.add.reduceat(self.nontarget_counts, block_starts),
        )

    def get_threshold(self, point: int) -> float:
        """Return the threshold of an operating point; infinity if it accepts nothing."""
        return float(self.edges[point]) if point < len(self.edges) else math.inf

    def find_eer_point(self) -> int:
        """Return the first operating point whose miss rate reaches its false-accept rate."""
        return int(np.argmax(self.miss_rates >= self.false_accept_rates))

    def find_min_dcf_point(self, costs: Costs) -> int:
        """Return the operating point with the lowest DCF."""
        return int(np.argmin(costs.compute_dcf(self.miss_rates, self.false_accept_rates)))

    def find_far_point(self, far: float) -> int:
        """Return the operating point with the fewest misses and a false-accept rate <= `far`."""
        if not 0 <= far <= 1:
            raise SpeakerIdError(f"far is {far}; expected a false-accept rate between 0 and 1")
        return int(np.argmax(self.false_accept_rates <= far))

    def compute_eer(self) -> float:
        """Interpolate the equal error rate between the two adjacent operating points."""
        point = self.find_eer_point()
        segment = slice(point - 1, point + 1)
        miss_rates = self.miss_rates[segment]
        return float(np.interp(0, miss_rates - self.false_accept_rates[segment], miss_rates))

    def compute_min_dcf(self, costs: Costs) -> float:
        """Return the lowest normalized DCF of any operating point."""
        return float(costs.compute_dcf(self.miss_rates, self.false_accept_rates).min())

    def compute_min_cllr(self) -> float:
        """Return Cllr, in bits, of the LLRs that the convex hull assigns to its bins."""
        target_mass = np.diff(self.convex_hull.miss_rates)
        nontarget_mass = -np.diff(self.convex_hull.false_accept_rates)
        # A bin with one class has an infinite LLR and zero loss.
        has_both_classes = (target_mass > 0) & (nontarget_mass > 0)
        target_mass = target_mass[has_both_classes]
        nontarget_mass = nontarget_mass[has_both_classes]
        llrs = np.log(target_mass / nontarget_mass)
        target_loss = target_mass @ compute_log_loss(llrs)
        nontarget_loss = nontarget_mass @ compute_log_loss(-llrs)
        return float(target_loss + nontarget_loss) / 2


def compute_log_loss(llrs: np.ndarray) -> np.ndarray:
    """Return the loss in bits of each natural-log LLR of a target trial.

    For nontarget trials, negate `llrs`.
    """
    return np.logaddexp(0, -llrs) / math.log(2)


def eer(targets: ArrayLike, nontargets: ArrayLike) -> float:
    """Return the equal error rate, with the ROC interpolated linearly between operating points."""
    return Roc.from_scores(targets, nontargets).compute_eer()


def eer_rocch(targets: ArrayLike, nontargets: ArrayLike) -> float:
    """Return the equal error rate of the ROC convex hull (Brümmer and de Villiers, 2011)."""
    return Roc.from_scores(targets, nontargets).convex_hull.compute_eer()


def min_dcf(targets: ArrayLike, nontargets: ArrayLike, **costs: float) -> float:
    """Return the normalized DCF at the best threshold. `costs` are fields of `Costs`."""
    return Roc.from_scores(targets, nontargets).compute_min_dcf(Costs(**costs))


def act_dcf(targets: ArrayLike, nontargets: ArrayLike, **costs: float) -> float:
    """Return the normalized DCF of LLRs at the Bayes threshold. `costs` are fields of `Costs`."""
    parameters = Costs(**costs)
    error_rates = compute_error_rates(targets, nontargets, parameters.threshold)
    return float(parameters.compute_dcf(*error_rates))


def primary_cost(
    targets: ArrayLike, nontargets: ArrayLike, priors: Sequence[float] = PRIMARY_PRIORS
) -> float:
    """Return NIST's primary cost of LLRs: the mean of `act_dcf` over the target `priors`."""
    return fmean(act_dcf(targets, nontargets, p_target=prior) for prior in priors)


def cllr(targets: ArrayLike, nontargets: ArrayLike) -> float:
    """Return the cross-entropy of natural-log LLRs in bits (Brümmer and du Preez, 2006)."""
    targets, nontargets = _validate_scores(targets, nontargets)
    return float(compute_log_loss(targets).mean() + compute_log_loss(-nontargets).mean()) / 2


def min_cllr(targets: ArrayLike, nontargets: ArrayLike) -> float:
    """Return `cllr` after the optimal monotonic calibration."""
    return Roc.from_scores(targets, nontargets).compute_min_cllr()


def miss_at_far(targets: ArrayLike, nontargets: ArrayLike, far: float) -> float:
    """Return the lowest miss rate of any threshold whose false-accept rate is at most `far`."""
    roc = Roc.from_scores(targets, nontargets)
    return float(roc.miss_rates[roc.find_far_point(far)])


def compute_error_rates(
    targets: ArrayLike, nontargets: ArrayLike, threshold: float
) -> tuple[float, float]:
    """Return the miss rate and the false-accept rate at `threshold`."""
    targets, nontargets = _validate_scores(targets, nontargets)
    return float(np.mean(targets < threshold)), float(np.mean(nontargets >= threshold))


def compute_top_n_accuracy(scores: np.ndarray, labels: np.ndarray, n: int) -> float:
    """Return the closed-set identification accuracy.

    Parameters
    ----------
    scores : ndarray of shape (n_tests, n_models)
    labels : bool ndarray of shape (n_tests, n_models)
        True for target trials. Rows without a target are ignored.
    n
        A test is correct if a target model is among its `n` highest scores. Ties count as errors.
    """
    target_scores = np.where(labels, scores, -np.inf).max(axis=1)
    target_ranks = ((scores >= target_scores[:, None]) & ~labels).sum(axis=1)
    is_correct = (target_ranks < n) & np.isfinite(target_scores)
    return float(np.mean(is_correct[labels.any(axis=1)]))


def _validate_scores(targets: ArrayLike, nontargets: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return both classes as 1-D float64 arrays, which must be non-empty and free of NaN."""
    targets = np.asarray(targets, np.float64).ravel()
    nontargets = np.asarray(nontargets, np.float64).ravel()
    if not (len(targets) and len(nontargets)):
        raise SpeakerIdError(
            f"got {len(targets):,} targets and {len(nontargets):,} nontargets; "
            "error rates need at least one trial of each class"
        )
    for name, scores in ("targets", targets), ("nontargets", nontargets):
        if np.isnan(scores).any():
            index = np.isnan(scores).argmax()
            raise SpeakerIdError(f"{name} contains NaN at index {index}; expected numeric scores")
    return targets, nontargets
