"""Calibrating a fusion on a trial list."""

from dataclasses import replace

import numpy as np

from speakerid.calibration.fitting import fit_mlp_calibration
from speakerid.calibration.model import MlpCalibration
from speakerid.calibration.pairing import sample_trial_batches
from speakerid.calibration.regression import FitOptions
from speakerid.calibration.signatures import AcousticFeatures
from speakerid.calibration.simulation import (
    CalibrationSet,
    Condition,
    SimulationSettings,
    score_simulated_trials,
)
from speakerid.data.recordings import Catalog
from speakerid.data.trials import Trials
from speakerid.errors import SpeakerIdError
from speakerid.parallel import Workers, limit_blas_threads
from speakerid.scoring.fusion import Fusion

MIN_TARGETS, MIN_NONTARGETS = 30, 300
MIN_NONTARGETS_WITHOUT_LLRS = 50
MIN_FALSE_ACCEPTS = 10  # A rate counts as measured if this many listed trials exceed its threshold.


def train_calibration(
    fusion: Fusion,
    trials: Trials,
    enroll: Catalog,
    test: Catalog,
    settings: SimulationSettings,
    workers: Workers,
) -> MlpCalibration:
    """Score a labelled trial list through simulated channels, and fit a calibration to it.

    Raises
    ------
    SpeakerIdError
        If the trials have no labels, or too few of them can be scored.
    """
    calibration_set = build_calibration_set(fusion, trials, enroll, test, settings, workers)
    return fit_calibration(calibration_set, FitOptions(settings.seed), trials.labels)


def build_calibration_set(
    fusion: Fusion,
    trials: Trials,
    enroll: Catalog,
    test: Catalog,
    settings: SimulationSettings,
    workers: Workers,
) -> CalibrationSet:
    """Sample `trials` and score them through simulated channels, for `fit_calibration`."""
    if trials.labels is None:
        raise SpeakerIdError(
            "the trials have no labels; calibration needs trials that are "
            "labelled target or nontarget"
        )
    _count_trials(trials.labels)  # Raises before the slow scoring if there are too few trials.
    rng = np.random.default_rng(settings.seed)
    batches = sample_trial_batches(trials, enroll, test, settings.max_recordings, rng)
    fusion = replace(fusion, auxiliary_type=AcousticFeatures)
    return score_simulated_trials(fusion, batches, settings, workers)


@limit_blas_threads()
def fit_calibration(
    calibration_set: CalibrationSet, options: FitOptions, listed_labels: np.ndarray | None = None
) -> MlpCalibration:
    """Fit the thresholds and, if there are target trials, the LLRs.

    Parameters
    ----------
    listed_labels
        (n,) bool: the labels of the user's list. They limit the trial counts that are reported,
        because more pairs of the same recordings add little information.
    """
    target_count, nontarget_count = _count_independent_trials(calibration_set, listed_labels)
    measured_rates = np.geomspace(0.5, MIN_FALSE_ACCEPTS / nontarget_count, 24)
    return fit_mlp_calibration(
        calibration_set, target_count, nontarget_count, measured_rates, options
    )


def _count_independent_trials(
    calibration_set: CalibrationSet, listed_labels: np.ndarray | None
) -> list[int]:
    """Count the unaugmented targets and nontargets, capped at the counts in `listed_labels`."""
    is_as_recorded = calibration_set.conditions == Condition.AS_RECORDED
    counts = _count_trials(calibration_set.labels[is_as_recorded])
    listed_counts = counts if listed_labels is None else _count_trials(listed_labels)
    return np.minimum(counts, listed_counts).tolist()


def _count_trials(labels: np.ndarray) -> tuple[int, int]:
    """Return the target and nontarget counts. Raises `SpeakerIdError` if either is too low."""
    target_count, nontarget_count = int(labels.sum()), int((~labels).sum())
    if target_count:
        is_sufficient = target_count >= MIN_TARGETS and nontarget_count >= MIN_NONTARGETS
    else:
        is_sufficient = nontarget_count >= MIN_NONTARGETS_WITHOUT_LLRS
    if not is_sufficient:
        raise SpeakerIdError(
            f"calibration needs at least {MIN_TARGETS} target and {MIN_NONTARGETS} nontarget "
            f"trials that can be scored, but there are {target_count:,} target and "
            f"{nontarget_count:,} nontarget trials"
        )
    return target_count, nontarget_count
