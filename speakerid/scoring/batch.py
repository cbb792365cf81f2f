"""Scoring a trial list. Each model is built once, and each test is read once per model batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from speakerid.data.recordings import Catalog, Recording
from speakerid.data.trials import Trials
from speakerid.errors import AudioError, warn
from speakerid.features.utterance import Preprocessor
from speakerid.parallel import Workers
from speakerid.scoring.calibration import Calibration
from speakerid.scoring.fusion import Fusion, Role
from speakerid.scoring.stats import RecordingStats, SpeakerModels

MAX_MODEL_BYTES = 400 << 20  # Models beyond this size are scored in further batches.


@dataclass
class _Diagnostics:
    """A worker's warnings, and its error messages by recording id."""

    warnings: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def report(self, failures: dict[str, str]) -> None:
        """Issue the warnings in this process, and add the errors to `failures`."""
        for message in self.warnings:
            warn(message)
        failures |= self.failures


def score_trials(
    fusion: Fusion,
    calibration: Calibration | None,
    trials: Trials,
    enroll: Catalog,
    test: Catalog,
    workers: Workers,
) -> tuple[np.ndarray, dict[str, str]]:
    """Score every trial.

    Returns
    -------
    scores
        (n_trials,): LLRs if `calibration` has them, otherwise fused scores. A trial whose model or
        test is unusable has NaN.
    failures
        The error message of each unusable recording, by its id.
    """
    enrollments = [enroll.find(name) for name in trials.models]
    tests = [test.find(name) for name in trials.tests]
    paths = [recording.path for group in (*enrollments, *tests) for recording in group]
    workers.check_paths_visible(paths)

    if not (calibration and calibration.has_llrs):
        fusion = _disable_unused_upsampling_detection(fusion)
    scores = np.full(len(trials), np.nan)
    failures: dict[str, str] = {}
    batch_size = max(MAX_MODEL_BYTES // fusion.empty_model.nbytes, 1)
    for start in range(0, len(enrollments), batch_size):
        models = _build_models(fusion, enrollments[start : start + batch_size], workers, failures)
        is_usable = np.zeros(len(enrollments), bool)
        is_usable[start : start + batch_size] = models.seconds > 0
        trial_groups = _group_by_test(trials, np.flatnonzero(is_usable[trials.model_index]))
        tasks = [
            (tests[trials.test_index[group[0]]], trials.model_index[group] - np.intp(start))
            for group in trial_groups
        ]
        score_test = partial(_score_test, fusion, calibration, models)
        results = workers.map(score_test, tasks, "Scoring", batch=16, fork=True)
        for (test_scores, diagnostics), group in zip(results, trial_groups, strict=True):
            scores[group] = test_scores
            diagnostics.report(failures)
    return scores, failures


def _disable_unused_upsampling_detection(fusion: Fusion) -> Fusion:
    """Return `fusion` without `find_upsampling` if both bands have the same fusion weights.

    A fused score then does not depend on the band, although an LLR still does.
    """
    if not isinstance(fusion.preprocessor, Preprocessor) or not np.array_equal(*fusion.weights):
        return fusion
    return replace(fusion, preprocessor=replace(fusion.preprocessor, find_upsampling=False))


def _group_by_test(trials: Trials, trial_indices: np.ndarray) -> list[np.ndarray]:
    """Split `trial_indices` into one array for each test."""
    order = trial_indices[np.argsort(trials.test_index[trial_indices], kind="stable")]
    boundaries = np.flatnonzero(np.diff(trials.test_index[order])) + 1
    return np.split(order, boundaries) if len(order) else []


def _build_models(
    fusion: Fusion,
    enrollments: Sequence[list[Recording]],
    workers: Workers,
    failures: dict[str, str],
) -> SpeakerModels:
    """Build one model for each enrollment in parallel, and add any errors to `failures`."""

    def iter_models() -> Iterator[SpeakerModels]:
        build_model = partial(_build_model, fusion)
        for model, diagnostics in workers.map(
            build_model, enrollments, "Enrolling", batch=4, fork=True
        ):
            diagnostics.report(failures)
            yield model

    return fusion.empty_model.stack(iter_models(), len(enrollments))


def _build_model(fusion: Fusion, recordings: list[Recording]) -> tuple[SpeakerModels, _Diagnostics]:
    """Build one speaker model from the pooled statistics of the usable `recordings`."""
    diagnostics = _Diagnostics()

    def iter_recording_stats() -> Iterator[RecordingStats]:
        for recording in recordings:
            result = fusion.try_accumulate(recording)
            if isinstance(result, AudioError):
                diagnostics.failures[recording.id] = str(result)
            else:
                diagnostics.warnings += result.warnings
                yield result

    return fusion.model(fusion.pool(iter_recording_stats())), diagnostics


def _score_test(
    fusion: Fusion,
    calibration: Calibration | None,
    models: SpeakerModels,
    task: tuple[list[Recording], np.ndarray],
) -> tuple[np.ndarray | float, _Diagnostics]:
    """Score one test against several models.

    `task` holds the test's recordings and the (n,) indices into `models`. The scores have shape
    (n,), or are a single NaN if a recording is unusable.
    """
    recordings, model_indices = task
    # Pooled statistics may be classified as narrowband even if some recordings are wideband.
    role = Role.TEST if len(recordings) > 1 else Role.for_test(models, model_indices)
    try:
        recording_stats = [fusion.accumulate(recording, role=role) for recording in recordings]
    except AudioError as error:
        return np.nan, _Diagnostics(failures={recordings[0].id: str(error)})
    trials = fusion.score(models, fusion.probe(fusion.pool(recording_stats)), model_indices)
    scores = calibration.to_llr(trials) if calibration and calibration.has_llrs else trials.scores
    return scores, _Diagnostics(
        [message for stats in recording_stats for message in stats.warnings]
    )
