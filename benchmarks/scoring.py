"""Top-5 GMM-UBM scoring, against a loop over scikit-learn's mixtures.

python benchmarks/scoring.py
"""

import copy
from functools import cache

import numpy as np
import sklearn.mixture
from common import (
    CORE_COUNT,
    TIMING_COLUMNS,
    load_background_frames,
    measure_seconds,
    print_parallel_speedup,
    print_timing,
    run_benchmarks,
)
from em import create_estimator

from speakerid.gmm import adapt, llr_scores, ratio_table, train_ubm
from speakerid.gmm.em import split_into_blocks
from speakerid.gmm.model import split_into_chunks
from speakerid.parallel import Workers


@cache
def build_trials():
    """Return a UBM, 174 models, and 1,316 clips with 86 model indices each, as in the dev list."""
    frames = load_background_frames()
    ubm = train_ubm(split_into_blocks(frames), 512, max_passes=1)
    speakers = [
        adapt(ubm, ubm.statistics(enrollment))
        for enrollment in split_into_chunks(frames, 2_000)[:174]
    ]
    rng = np.random.default_rng(0)
    trials = [(clip, rng.choice(174, 86, False)) for clip in split_into_chunks(frames, 360)[:1_316]]
    return ubm, speakers, trials


@cache
def time_sklearn_loop():
    """Return the seconds of scikit-learn's `score` on all trials, extrapolated from 20 clips."""
    ubm, speakers, trials = build_trials()
    ubm_estimator = create_estimator(sklearn.mixture.GaussianMixture, ubm, 1).fit(
        load_background_frames()[:50_000]
    )
    estimators = [copy.copy(ubm_estimator) for _ in speakers]
    for speaker_estimator, speaker in zip(estimators, speakers, strict=True):
        speaker_estimator.means_ = speaker.means.astype(np.float32)
    subset_seconds = measure_seconds(
        lambda: [
            estimators[index].score(clip)
            for clip, model_indices in trials[:20]
            for index in model_indices
        ]
    )
    return subset_seconds * len(trials) / 20


def compare_scoring():
    """Print the speedup of top-5 scoring over scikit-learn, and the parallel speedup."""
    ubm, speakers, trials = build_trials()
    ratio_tables = np.stack([ratio_table(ubm, speaker) for speaker in speakers])

    def score_trial(trial):
        frames, model_indices = trial
        return llr_scores(ubm, frames, ratio_tables, model_indices)

    def score_trials(jobs=CORE_COUNT):
        return list(Workers(jobs).map(score_trial, trials, batch=16))

    print_timing(
        "GMM-UBM scoring: a scikit-learn loop",
        "200x, goal 400x",
        measure_seconds(score_trials),
        time_sklearn_loop(),
    )
    print_parallel_speedup(score_trials, rounds=3)


if __name__ == "__main__":
    run_benchmarks({"scoring": compare_scoring}, TIMING_COLUMNS)
