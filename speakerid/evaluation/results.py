"""The metrics of one system, and the paired test of two systems."""

import math
import zlib
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Self

import numpy as np

from speakerid.data.scores import ScoreKind, Scores
from speakerid.errors import Remedy, SpeakerIdError
from speakerid.evaluation import metrics
from speakerid.evaluation.bootstrap import BootstrapDistribution, bootstrap_metrics
from speakerid.evaluation.grouping import Partition, TrialSpeakers
from speakerid.evaluation.metrics import Costs, Roc
from speakerid.files import PathLike

type Interval = tuple[float, float]
INTERVAL_METRICS = ("eer", "min_dcf", "act_dcf", "cllr", "min_cllr")
_MAX_BOOTSTRAPPED_GROUPS = 12  # A breakdown with more groups has no confidence intervals.


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """The metrics of one system, computed on first use. Rates are fractions.

    Attributes
    ----------
    name
        The system's label in tables and plots.
    scores
        The labelled scores, sorted by name. A missing score that counts as rejected is -inf.
    seed
        The bootstrap seed, or None for no confidence intervals.
    partitions
        The groups of `breakdown`, by column title.
    sources
        The input paths, by role.
    is_default_name
        Whether `name` may be replaced by the settings that distinguish the system from others.
    varied_settings
        The settings that `name` lists, if it was generated from them.
    """

    name: str
    scores: Scores
    is_llr: bool
    costs: Costs
    far: tuple[float, ...]
    primary_priors: tuple[float, ...]
    top: int
    seed: int | None
    speakers: TrialSpeakers
    partitions: dict[str, Partition] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    is_default_name: bool = False
    varied_settings: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Evaluation of {self.name}: EER {self.eer:.2%}, minDCF {self.min_dcf:.3f}>"

    @property
    def has_trial_names(self) -> bool:
        """Whether the trials have model and test names."""
        return self.scores.trials.named

    @property
    def labels(self) -> np.ndarray:
        """A boolean array of shape (n_trials,), true for target trials."""
        assert self.scores.trials.labels is not None
        return self.scores.trials.labels

    @property
    def scores_by_class(self) -> tuple[np.ndarray, np.ndarray]:
        """The target scores and the nontarget scores."""
        return self.scores.values[self.labels], self.scores.values[~self.labels]

    @cached_property
    def roc(self) -> Roc:
        """The receiver operating characteristic of the scores."""
        return Roc.from_scores(*self.scores_by_class)

    @property
    def targets(self) -> int:
        """The number of target trials."""
        return int(np.count_nonzero(self.labels))

    @property
    def nontargets(self) -> int:
        """The number of nontarget trials."""
        return len(self.labels) - self.targets

    @property
    def missing(self) -> int:
        """The number of trials that have no score and count as rejected."""
        return int(np.isinf(self.scores.values).sum())

    @property
    def eer(self) -> float:
        """The equal error rate."""
        return self.roc.compute_eer()

    @property
    def eer_threshold(self) -> float:
        """The score threshold at the equal error rate."""
        return self.roc.get_threshold(self.roc.find_eer_point())

    @property
    def eer_rocch(self) -> float:
        """The equal error rate of the ROC convex hull."""
        return self.roc.convex_hull.compute_eer()

    @property
    def eer_interval(self) -> Interval | None:
        """The 95% confidence interval of the EER, or None."""
        return self.interval("eer")

    @property
    def min_dcf(self) -> float:
        """The minimum normalized detection cost."""
        return self.roc.compute_min_dcf(self.costs)

    @property
    def min_cllr(self) -> float:
        """Cllr in bits after optimal monotonic calibration."""
        return self.roc.compute_min_cllr()

    @cached_property
    def act_dcf(self) -> float | None:
        """The normalized DCF at the Bayes threshold; None unless the scores are LLRs."""
        if not self.is_llr:
            return None
        return metrics.act_dcf(*self.scores_by_class, **asdict(self.costs))

    @cached_property
    def primary_cost(self) -> float | None:
        """NIST's primary cost; None unless the scores are LLRs."""
        if not self.is_llr:
            return None
        return metrics.primary_cost(*self.scores_by_class, self.primary_priors)

    @property
    def min_primary_cost(self) -> float:
        """The mean minDCF over `primary_priors`."""
        return fmean(self.roc.compute_min_dcf(Costs(prior)) for prior in self.primary_priors)

    @cached_property
    def cllr(self) -> float | None:
        """Cllr in bits; None unless the scores are LLRs and every target trial has a score."""
        cost = metrics.cllr(*self.scores_by_class) if self.is_llr else math.inf
        return cost if math.isfinite(cost) else None

    @property
    def miss_at_far(self) -> dict[float, float]:
        """The miss rate at each false-accept rate in `far`."""
        return {far: float(self.roc.miss_rates[self.roc.find_far_point(far)]) for far in self.far}

    @cached_property
    def identification(self) -> dict[int, float] | None:
        """The top-1 and top-N accuracy; None unless every test is scored against every model."""
        trials = self.scores.trials
        model_count, test_count = len(trials.models), len(trials.tests)
        if len(trials) != model_count * test_count or model_count < 2:
            return None
        scores = self.scores.values.reshape(model_count, test_count).T
        labels = self.labels.reshape(model_count, test_count).T
        return {n: metrics.compute_top_n_accuracy(scores, labels, n) for n in sorted({1, self.top})}

    @cached_property
    def bootstrap(self) -> BootstrapDistribution | None:
        """The bootstrap distribution of the metrics, or None if `seed` is None."""
        if self.seed is None:
            return None
        values = self.scores.values
        return bootstrap_metrics(values, self.labels, self.speakers, self.costs, self.seed)

    def interval(self, metric: str) -> Interval | None:
        """Return the 95% confidence interval of one of `INTERVAL_METRICS`, if there is one."""
        _check_metric(metric)
        if getattr(self, metric) is None or self.bootstrap is None:
            return None
        return self.bootstrap.compute_interval(metric)

    @cached_property
    def breakdown(self) -> dict[str, dict[str, Self]]:
        """The results of each group of trials, by manifest column and value."""
        breakdown: dict[str, dict[str, Self]] = {}
        for title, partition in self.partitions.items():
            seed = self.seed if len(partition.values) <= _MAX_BOOTSTRAPPED_GROUPS else None
            breakdown[title] = {
                value: self._select_trials(partition.value_index == index, value, seed)
                for index, value in enumerate(partition.values)
            }
        return breakdown

    def _select_trials(self, mask: np.ndarray, name: str, seed: int | None) -> Self:
        """Return the results of the trials in the (n_trials,) boolean `mask`, labelled `name`."""
        scores, speakers = self.scores.select(mask), self.speakers.select(mask)
        return replace(self, name=name, scores=scores, speakers=speakers, seed=seed, partitions={})

    def to_dict(self, baseline: Results | None = None) -> dict[str, Any]:
        """Return the object of ``speakerid evaluate --json``, with tests against `baseline`."""
        fields: dict[str, Any] = {
            "name": self.name,
            "targets": self.targets,
            "nontargets": self.nontargets,
        }
        if not (self.targets and self.nontargets):  # A breakdown group may have only one class.
            return fields
        for metric in INTERVAL_METRICS:
            fields[metric] = getattr(self, metric)
            fields[f"{metric}_interval"] = self.interval(metric)
        bootstrap = self.bootstrap if self.has_trial_names else None
        fields |= {
            "eer_rocch": self.eer_rocch,
            "eer_threshold": self.eer_threshold if math.isfinite(self.eer_threshold) else None,
            "primary_cost": self.primary_cost,
            "min_primary_cost": self.min_primary_cost,
            "primary_priors": self.primary_priors,
            "model": self.scores.model,
            "settings": self.scores.settings,
            "miss_at_far": self.miss_at_far,
            "identification": self.identification,
            "missing": self.missing,
            "speakers": bootstrap.speaker_count if bootstrap else None,
            **asdict(self.costs),
        }
        if self.breakdown:
            fields["breakdown"] = {
                title: [group.to_dict() for group in groups.values()]
                for title, groups in self.breakdown.items()
            }
        if baseline:
            fields["comparison"] = {
                metric: asdict(comparison)
                for metric in INTERVAL_METRICS
                if (comparison := compare(baseline, self, metric))
            }
        return fields

    def export(self, path: PathLike, format: str = "compute-eer") -> None:
        """Write the labelled scores. A missing score is written as a value below all others."""
        values = self.scores.values
        min_score = values[np.isfinite(values)].min()
        finite_values = np.maximum(values, min_score - 1 - abs(min_score))
        kind: ScoreKind = "llr" if self.is_llr and not self.missing else "unknown"
        Scores(self.scores.trials, finite_values, kind).write(path, format)


@dataclass(frozen=True)
class Comparison:
    """A paired test of one metric.

    Attributes
    ----------
    difference
        The second system's value minus the first's. Negative means that the second is better.
    interval
        The 95% confidence interval of `difference`.
    p_value
        Two-sided, and not corrected for multiple comparisons.
    """

    difference: float
    interval: Interval
    p_value: float


def compare(first: Results, second: Results, metric: str = "eer") -> Comparison | None:
    """Test whether two systems differ in `metric`, by a paired bootstrap over speakers.

    Returns
    -------
    Comparison or None
        None if the trials have no names, or either system has no interval for `metric`.

    Raises
    ------
    SpeakerIdError
        If the systems were evaluated on different trials or with different options.
    """
    _check_metric(metric)
    if not all(system.has_trial_names and system.interval(metric) for system in (first, second)):
        return None
    assert first.bootstrap and second.bootstrap
    if _get_resampling_key(first) != _get_resampling_key(second):
        raise SpeakerIdError(
            f"{first.name} and {second.name} cannot be compared, because they were evaluated with "
            "different trials, speaker labels, costs or seeds",
            remedy=Remedy("trials", "to evaluate both on one trial list"),
        )
    differences = second.bootstrap.values[metric] - first.bootstrap.values[metric]
    return Comparison(
        getattr(second, metric) - getattr(first, metric),
        first.bootstrap.compute_percentile_interval(differences),
        first.bootstrap.compute_p_value(differences),
    )


def _check_metric(metric: str) -> None:
    """Raise `SpeakerIdError` unless `metric` is one of `INTERVAL_METRICS`."""
    if metric not in INTERVAL_METRICS:
        raise SpeakerIdError(f"metric is {metric!r}; expected one of {', '.join(INTERVAL_METRICS)}")


def _get_resampling_key(results: Results) -> tuple[object, ...]:
    """Return a key that is equal for evaluations with identical bootstrap resamples."""
    trials, speakers = results.scores.trials, results.speakers
    arrays = trials.pairs(), results.labels, speakers.model_speaker, speakers.test_speaker
    checksums = [zlib.crc32(array.data) for array in arrays]
    return results.seed, results.costs, trials.models, trials.tests, checksums
