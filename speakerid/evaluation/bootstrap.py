"""Confidence intervals from a bootstrap over speakers.

Trials that share a speaker are correlated, so speakers are resampled instead of trials. The weight
of a target trial is its speaker's count in the resample, and that of a nontarget trial is the
product of its two speakers' counts.
"""

from dataclasses import dataclass

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.special import ndtr, ndtri, stdtr, stdtrit

from speakerid.evaluation.grouping import TrialSpeakers
from speakerid.evaluation.metrics import Costs, Roc, compute_log_loss

RESAMPLE_COUNT = 1000
EXACT_TRIAL_COUNT = 50_000  # The number of hardest trials per class exempt from subsampling.
_MAX_LOG_LOSS = 1e30  # Replaces an infinite loss, which a weight of zero would turn into NaN.


@dataclass(frozen=True, eq=False)
class BootstrapDistribution:
    """The value of each metric in each resample.

    Evaluations with equal trials and seed use equal resamples, so their values are paired.

    Attributes
    ----------
    values
        An array of shape (n_resamples,) for each metric name.
    speaker_count
        The number of speakers with target trials.
    """

    values: dict[str, np.ndarray]
    speaker_count: int

    def compute_interval(self, metric: str) -> tuple[float, float]:
        """Return the 95% confidence interval of `metric`, clipped at zero."""
        low, high = self.compute_percentile_interval(self.values[metric])
        return max(low, 0.0), high

    def compute_percentile_interval(self, values: np.ndarray) -> tuple[float, float]:
        """Return the 95% expanded percentile interval (Hesterberg, 2015) of `values`.

        The expansion corrects the plain percentile interval, which is too narrow for few speakers.
        """
        speaker_count = self.speaker_count
        tail_probability = ndtr(
            np.sqrt(speaker_count / (speaker_count - 1)) * stdtrit(speaker_count - 1, 0.025)
        )
        low, high = np.quantile(values, [tail_probability, 1 - tail_probability])
        return float(low), float(high)

    def compute_p_value(self, differences: np.ndarray) -> float:
        """Return the two-sided p-value of `differences`, by inverting the percentile interval."""
        speaker_count = self.speaker_count
        tail_count = min(np.sum(differences <= 0), np.sum(differences >= 0))
        tail_probability = min((tail_count + 1) / (len(differences) + 1), 0.5)
        t_statistic = ndtri(tail_probability) * np.sqrt((speaker_count - 1) / speaker_count)
        return float(2 * stdtr(speaker_count - 1, t_statistic))


def bootstrap_metrics(
    scores: np.ndarray, labels: np.ndarray, speakers: TrialSpeakers, costs: Costs, seed: int
) -> BootstrapDistribution | None:
    """Compute EER, minDCF, actual DCF, Cllr and minCllr on `RESAMPLE_COUNT` resamples.

    Parameters
    ----------
    scores : ndarray of shape (n_trials,)
    labels : bool ndarray of shape (n_trials,)
        True for target trials.
    speakers
        The model speaker and the test speaker of each trial.
    costs
        The DCF parameters.
    seed
        The random seed of the resampling.

    Returns
    -------
    BootstrapDistribution or None
        None if fewer than two speakers have target trials.
    """
    target_speaker_count = len(np.unique(speakers.model_speaker[labels]))
    if target_speaker_count < 2:
        return None
    rng = np.random.default_rng(seed)
    pair_totals = _SpeakerPairTotals(scores, labels, speakers, costs, rng)
    speaker_count = pair_totals.speaker_count
    resamples = []
    for _ in range(RESAMPLE_COUNT):
        speaker_indices = rng.integers(speaker_count, size=speaker_count)
        speaker_counts = np.bincount(speaker_indices, minlength=speaker_count)
        if resample := pair_totals.compute_metrics(speaker_counts.astype(float)):
            resamples.append(resample)

    # Trial subsampling biases all resamples equally. Estimate the bias with unit speaker weights,
    # and subtract it.
    exact_metrics = _compute_roc_metrics(Roc.from_scores(scores[labels], scores[~labels]), costs)
    values = {}
    for metric, estimate in pair_totals.compute_metrics(np.ones(speaker_count)).items():
        offset = exact_metrics.get(metric, estimate) - estimate
        values[metric] = np.array([resample[metric] for resample in resamples]) + offset
    return BootstrapDistribution(values, target_speaker_count)


class _SpeakerPairTotals:
    """Score histograms and losses for each pair of model speaker and test speaker.

    All trials of a pair have the same weight in a resample, so a resample is a matrix product.
    """

    def __init__(
        self,
        scores: np.ndarray,
        labels: np.ndarray,
        speakers: TrialSpeakers,
        costs: Costs,
        rng: np.random.Generator,
    ) -> None:
        """Accumulate the totals from a sample of the (n_trials,) `scores` and `labels`."""
        self.costs = costs
        is_present = np.zeros(max(speakers.model_speaker.max(), speakers.test_speaker.max()) + 1)
        is_present[speakers.model_speaker] = is_present[speakers.test_speaker] = 1
        self.speaker_count = int(is_present.sum())
        compact_index = np.cumsum(is_present, dtype=np.int64) - 1

        trial_indices, weights = _sample_trials_by_difficulty(scores, labels, rng)
        scores, labels = scores[trial_indices], labels[trial_indices]
        model_speaker = compact_index[speakers.model_speaker[trial_indices]]
        test_speaker = compact_index[speakers.test_speaker[trial_indices]]
        pair_keys = model_speaker * self.speaker_count + test_speaker
        pairs, pair_index = np.unique(pair_keys, return_inverse=True)
        self.model_speaker, self.test_speaker = np.divmod(pairs, self.speaker_count)
        self.is_same_speaker = self.model_speaker == self.test_speaker

        # The rows are the ROC's target bins, followed by its nontarget bins.
        self.edges = Roc.from_scores(scores[labels], scores[~labels]).edges
        bin_count = len(self.edges)
        bin_indices = np.searchsorted(self.edges, scores, side="right") - 1
        rows = bin_indices + bin_count * ~labels
        self.histograms = csr_array((weights, (rows, pair_index)), (2 * bin_count, len(pairs)))

        is_error = (scores >= costs.threshold) != labels
        log_loss = compute_log_loss(np.where(labels, scores, -scores)).clip(max=_MAX_LOG_LOSS)
        # Shape (4, n_pairs): misses, false accepts, target log loss and nontarget log loss.
        self.losses = np.array(
            [
                np.bincount(pair_index, weights * loss * class_mask, len(pairs))
                for loss in (is_error, log_loss)
                for class_mask in (labels, ~labels)
            ]
        )

    def compute_metrics(self, speaker_counts: np.ndarray) -> dict[str, float]:
        """Return the metrics of the resample that has speaker i ``speaker_counts[i]`` times.

        The result is empty if the resample has no target or no nontarget trials.
        """
        test_counts = np.where(self.is_same_speaker, 1, speaker_counts[self.test_speaker])
        pair_weights = speaker_counts[self.model_speaker] * test_counts
        target_counts, nontarget_counts = (self.histograms @ pair_weights).reshape(2, -1)
        class_totals = target_counts.sum(), nontarget_counts.sum()
        if not all(class_totals):
            return {}
        error_rates, log_losses = (self.losses @ pair_weights).reshape(2, 2) / class_totals
        roc = Roc(self.edges, target_counts, nontarget_counts)
        return _compute_roc_metrics(roc, self.costs) | {
            "act_dcf": float(self.costs.compute_dcf(*error_rates)),
            "cllr": log_losses.mean(),
        }


def _compute_roc_metrics(roc: Roc, costs: Costs) -> dict[str, float]:
    """Return the EER, minDCF and minCllr of `roc`, by metric name."""
    return {
        "eer": roc.compute_eer(),
        "min_dcf": roc.compute_min_dcf(costs),
        "min_cllr": roc.compute_min_cllr(),
    }


def _sample_trials_by_difficulty(
    scores: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and importance weights of a sample that grows with log(n_trials).

    The trial of rank ``r`` in its class, hardest first, is kept with probability of about
    ``EXACT_TRIAL_COUNT / r``. The error rate at any threshold is therefore estimated from all
    errors, or from at least `EXACT_TRIAL_COUNT` of them.
    """
    # The hardest trials are the lowest-scoring targets and the highest-scoring nontargets.
    uniform_draws = rng.random(len(scores), np.float32)
    weights = np.empty(len(scores), np.float32)
    for class_mask, sign in (labels, 1), (~labels, -1):
        margins = sign * scores[class_mask]
        stratum_edges = np.sort(margins)[EXACT_TRIAL_COUNT::EXACT_TRIAL_COUNT]
        weights[class_mask] = 1 + np.searchsorted(stratum_edges, margins, side="right")
    indices = np.flatnonzero(uniform_draws * weights < 1)
    return indices, weights[indices].astype(float)
