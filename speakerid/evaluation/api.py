"""`evaluate`, which joins scores to trials, and the `Evaluation` that it returns."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from speakerid.data.scores import Scores, read_scores
from speakerid.data.trials import Trials, read_trials
from speakerid.errors import Remedy, SpeakerIdError, format_truncated_list, warn
from speakerid.evaluation.grouping import infer_speakers, partition_trials, read_metadata
from speakerid.evaluation.labels import label_systems
from speakerid.evaluation.metrics import PRIMARY_PRIORS, Costs
from speakerid.evaluation.results import Results
from speakerid.evaluation.summary import format_summary
from speakerid.files import PathLike
lazy from speakerid.data.recordings import Data
lazy from speakerid.evaluation.export import write_results_table
lazy from speakerid.evaluation.plots import save_plot
lazy from speakerid.evaluation.report import write_report

log = logging.getLogger(__name__)


class Evaluation(Results):
    """The metrics of one system, as attributes with the names of their JSON keys.

    Each method accepts `others`: further evaluations to compare with this one as the baseline.
    """

    def summary(self, *others: Results) -> str:
        """Return the text that ``speakerid evaluate`` prints."""
        return format_summary(label_systems([self, *others]))

    def write_report(self, path: PathLike, *others: Results, title: str | None = None) -> None:
        """Write a self-contained HTML report."""
        write_report(path, label_systems([self, *others]), title)

    def write_table(self, path: PathLike, *others: Results) -> None:
        """Write the table of all systems as ``.csv``, ``.md`` or ``.tex``."""
        write_results_table(path, label_systems([self, *others]))

    def save_plot(self, path: PathLike, *others: Results, kind: str = "det") -> None:
        """Save a "det", "scores", "tippett" or "calibration" plot as PNG, SVG or PDF."""
        save_plot(path, kind, label_systems([self, *others]))


def evaluate(
    scores: Scores | PathLike,
    trials: Trials | PathLike | None = None,
    *,
    llr: bool = False,
    missing: str = "error",
    p_target: float = Costs.p_target,
    c_miss: float = Costs.c_miss,
    c_fa: float = Costs.c_fa,
    far: Sequence[float] = (0.01, 0.001),
    primary_priors: Sequence[float] = PRIMARY_PRIORS,
    top: int = 5,
    enroll: Data | None = None,
    test: Data | None = None,
    by: Sequence[str] | None = None,
    intervals: bool = True,
    seed: int = 0,
    name: str | None = None,
) -> Evaluation:
    """Compute detection metrics and their confidence intervals from scores.

    Parameters
    ----------
    trials
        The labelled trials, unless `scores` has labels.
    llr
        Declare that scores of unknown kind are natural-log LLRs.
    missing
        Whether a trial without a score is an "error" or counts as a "reject".
    p_target, c_miss, c_fa
        The target prior and the costs of the DCF.
    far
        False-accept rates at which to report the miss rate.
    primary_priors
        The target priors of NIST's primary cost.
    top
        The N of top-N identification accuracy.
    enroll, test
        The recordings, for their speaker labels and manifest columns.
    by
        Manifest columns for the breakdown; by default, those with 2 to 6 values.
    intervals, seed
        Whether to run the bootstrap, and its seed.
    name
        The system's label; by default, its distinguishing settings or its file name.

    Raises
    ------
    SpeakerIdError
        If an option is out of range, or a score or label is missing or invalid.
    """
    costs = Costs(p_target, c_miss, c_fa)
    _check_options(top, seed, primary_priors, missing)
    if isinstance(scores, Scores):
        scores.check(name or scores.source or "scores", allow_nan=True)
    else:
        scores = read_scores(scores)
    label = name or Path(scores.source or "scores").name
    if llr and scores.kind in ("raw", "normalized"):
        raise SpeakerIdError(
            f"{label}: the scores are {scores.kind} scores, not LLRs; calibrate the model for LLRs"
        )
    if not (trials is None or isinstance(trials, Trials)):
        trials = read_trials(trials)
    inputs_by_role = {
        "Scores": scores.source,
        "Trials": (scores.trials if trials is None else trials).source,
        "Enrollment": enroll,
        "Test": test,
    }
    scores = _sort_scores(_join_labels(scores, trials, missing, label))
    trials = scores.trials

    if not trials.named and (enroll or test):
        raise SpeakerIdError(
            f"{label}: the trials have no model or test names, so they cannot be matched to the "
            "enrollment or test recordings"
        )
    metadata = read_metadata(trials.models, enroll), read_metadata(trials.tests, test)
    speakers = infer_speakers(trials, *metadata)
    evaluation = Evaluation(
        name=label,
        scores=scores,
        is_llr=llr or scores.kind == "llr",
        costs=costs,
        far=tuple(far),
        primary_priors=tuple(primary_priors),
        top=top,
        seed=seed if intervals else None,
        speakers=speakers,
        partitions=partition_trials(
            trials, speakers, *metadata, [by] if isinstance(by, str) else by
        ),
        sources={
            role: str(path)
            for role, path in inputs_by_role.items()
            if isinstance(path, str | os.PathLike)
        },
        is_default_name=not name,
    )
    # Raise now for invalid scores, rates or priors, instead of on first attribute access.
    _ = evaluation.miss_at_far, evaluation.min_primary_cost
    return evaluation


def _check_options(top: int, seed: int, primary_priors: Sequence[float], missing: str) -> None:
    """Raise `SpeakerIdError` if one of these options of `evaluate` is out of range."""
    if top < 1:
        raise SpeakerIdError(f"top is {top}; expected at least 1")
    if seed < 0:
        raise SpeakerIdError(f"seed is {seed}; expected at least 0")
    if not primary_priors:
        raise SpeakerIdError("primary_priors is empty; expected at least one target prior")
    if missing not in ("error", "reject"):
        raise SpeakerIdError(f"missing is {missing!r}; expected 'error' or 'reject'")


def _join_labels(scores: Scores, trials: Trials | None, missing: str, name: str) -> Scores:
    """Return `scores` aligned to `trials`. Missing scores are -inf if `missing` is 'reject'."""
    input_score_count = np.count_nonzero(~np.isnan(scores.values))
    if trials is not None:
        scores = scores.for_trials(trials)
    elif scores.trials.labels is None:
        remedy = Remedy("trials", "to name a labelled trial list")
        raise SpeakerIdError(f"{name}: has no target or nontarget labels", remedy=remedy)

    missing_indices = np.flatnonzero(np.isnan(scores.values))
    if len(missing_indices) == len(scores):
        example = f" (such as {scores.trials.describe(missing_indices[:1])})" if len(scores) else ""
        raise SpeakerIdError(
            f"{name}: no trial in the trial list{example} has a score", "missing-scores"
        )
    if len(missing_indices):
        cause = (
            f"{name}: no score for {len(missing_indices):,} of {len(scores):,} trials: "
            f"{scores.trials.describe(missing_indices)}"
        )
        if scores.failed:
            cause += f" ({format_truncated_list(list(scores.failed.values()), max_count=2)})"
        if missing == "error":
            remedy = Remedy("missing", "to count them as rejected", "reject")
            raise SpeakerIdError(cause, "missing-scores", remedy=remedy)
        warn(f"{cause}; they count as rejected")
        scores = replace(scores, values=np.nan_to_num(scores.values, nan=-np.inf))
    if scores.trials.labels is None:
        raise SpeakerIdError(
            "the trial list has no labels; expected target or nontarget in each row"
        )
    if unused_count := input_score_count - (len(scores) - len(missing_indices)):
        log.info("%s: skipped %s scores that are not in the trial list", name, f"{unused_count:,}")
    return scores


def _sort_scores(scores: Scores) -> Scores:
    """Sort labelled `scores` canonically, so that results are independent of the row order."""
    if not scores.trials.named:
        assert scores.trials.labels is not None
        return scores.select(np.lexsort([scores.trials.labels, scores.values]))
    sorted_trials, order = scores.trials.in_name_order()
    return replace(scores, trials=sorted_trials, values=scores.values[order])
