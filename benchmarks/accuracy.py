"""Equal error rates in percent, on the full trial lists. A rejected clip has the lowest score.

    SPEAKERID_TEST_DATA=DIRECTORY python benchmarks/accuracy.py [PART...]

The parts are `pretrained`, `short`, `streams`, `methods` and `stages`. MODEL names a model file to
measure in place of the pretrained one.
"""

import os
from functools import partial

import numpy as np
from common import prepare_wav_directory, print_header, print_row, run_benchmarks
from trial_sets import SHORT_TRIAL_SETS, TRIAL_SETS, score_trial_set

import speakerid as sid
from speakerid.parallel import Workers
from speakerid.streams import EmbeddingStream
from speakerid.training.settings import WIDEBAND_FRONTENDS

METHODS = {
    "`--method gmm-ubm`": {"method": "gmm-ubm"},
    "`--method ivector`": {"method": "ivector"},
    "`--method isv`": {},
}
ISV_STAGES = {
    "One ISV stream": {"frontends": WIDEBAND_FRONTENDS[:1], "augment": False, "norm": "none"},
    "with augmentation": {"frontends": WIDEBAND_FRONTENDS[:1], "norm": "none"},
    "and adaptive S-norm": {"frontends": WIDEBAND_FRONTENDS[:1]},
}


def print_eers(label, scored_sets, compute_scores, half=None):
    """Print a row with the EER of ``compute_scores(trials)`` in each set."""
    eers = []
    for scored_set in scored_sets:
        scores = np.zeros(len(scored_set.labels))
        scores[scored_set.is_scored] = compute_scores(
            scored_set.trials.select(scored_set.is_scored)
        )
        eers.append(scored_set.compute_eer(scores, half))
    print_row(label, *(f"{eer:.2f}" for eer in eers))


def measure_pretrained(trial_sets):
    system = sid.load(os.environ.get("MODEL"))
    scored_sets = [score_trial_set(system, trial_set) for trial_set in trial_sets.values()]
    print_header("speakers", *trial_sets)
    for label, half in ("All", None), ("First half", 0), ("Second half", 1):
        print_eers(label, scored_sets, system.calibration.to_llr, half)
    print_eers("All, uncalibrated", scored_sets, lambda trials: trials.scores)


def fuse_streams(stream_mask, trials):
    """Return the weighted mean score of the streams in the (n_streams,) `stream_mask`."""
    weights = trials.weights * stream_mask
    return np.vecdot(trials.stream_scores, weights) / weights.sum(axis=1)


def measure_streams():
    """Print the uncalibrated EERs of subsets of the pretrained model's streams."""
    system = sid.load(os.environ.get("MODEL"))
    scored_sets = [score_trial_set(system, trial_set) for trial_set in TRIAL_SETS.values()]
    streams = [fused.stream for fused in system.fusion.streams]
    is_network = np.array([isinstance(stream, EmbeddingStream) for stream in streams])
    masks = {"All": np.ones_like(is_network), "The network": is_network, "The GMMs": ~is_network}
    for index in np.flatnonzero(~is_network):
        masks[f"Without GMM stream {index + 1}"] = np.arange(len(streams)) != index
    print_header("streams", *TRIAL_SETS)
    for label, mask in masks.items():
        print_eers(label, scored_sets, partial(fuse_streams, mask))


def measure_trained_systems(options_by_label):
    """Train each system on the background set, without calibration."""
    print_header("system", *TRIAL_SETS)
    for label, options in options_by_label.items():
        system = sid.train(prepare_wav_directory("background"), calibrate=False, **options)
        scored_sets = [score_trial_set(system, trial_set) for trial_set in TRIAL_SETS.values()]
        print_eers(label, scored_sets, lambda trials: trials.scores)


if __name__ == "__main__":
    Workers.may_fork = True
    run_benchmarks(
        {
            "pretrained": lambda: measure_pretrained(TRIAL_SETS),
            "short": lambda: measure_pretrained(SHORT_TRIAL_SETS),
            "streams": measure_streams,
            "methods": lambda: measure_trained_systems(METHODS),
            "stages": lambda: measure_trained_systems(ISV_STAGES),
        }
    )
