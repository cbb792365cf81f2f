"""The rejection rates of the enrollment check, for target and for impostor recordings.

    SPEAKERID_TEST_DATA=DIRECTORY python benchmarks/enrollment.py [SET...]

Each sampled model of a trial list is enrolled, and the test clip of each of its sampled trials is
then added to it. A model's statistics are the same for one recording as for several, so the result
holds for both. The last two columns check a first enrollment, with and without an impostor's clip.
"""

import random
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
from common import get_speech_directory, print_row, run_benchmarks

import speakerid as sid
from speakerid.data.recordings import Catalog
from speakerid.parallel import Workers, limit_blas_threads
from speakerid.speakers.checks import CandidateRecording, SpeakerCheck

SETS = "dev", "telephone", "words"
MAX_MODELS, MAX_TRIALS_PER_CLASS = 80, 5
COLUMNS = (
    "set",
    "own clips rejected",
    "impostor clips rejected",
    "first enrollment: own clips rejected",
    "first enrollment: impostor clips rejected",
)


def sample_trials(set_name):
    """Return a random subset of a trial list, as ``{model: (target ids, nontarget ids)}``."""
    trials = defaultdict(lambda: ([], []))
    for line in (get_speech_directory() / f"{set_name}-trials.txt").read_text().splitlines():
        model, test_id, label = line.split()
        target_ids, nontarget_ids = trials[model]
        if label == "target":
            target_ids.append(test_id)
        else:
            nontarget_ids.append(test_id)
    rng = random.Random(0)

    def sample_ids(ids, max_count):
        return rng.sample(sorted(ids), min(max_count, len(ids)))

    return {
        model: tuple(sample_ids(test_ids, MAX_TRIALS_PER_CLASS) for test_ids in trials[model])
        for model in sample_ids(trials, MAX_MODELS)
    }


def accumulate_trials(system, set_name):
    """Return the statistics of each model's enrollment, target and nontarget recordings."""
    set_directory = get_speech_directory() / set_name
    enroll_catalog = Catalog(sid.read_recordings(set_directory / "enroll"))
    test_catalog = Catalog(sid.read_recordings(set_directory / "test"))
    groups = []
    for model, (target_ids, nontarget_ids) in sample_trials(set_name).items():
        targets = [test_catalog.find(test_id)[0] for test_id in target_ids]
        nontargets = [test_catalog.find(test_id)[0] for test_id in nontarget_ids]
        groups.append((enroll_catalog.find(model), targets, nontargets))
    all_recordings = [recording for group in groups for subset in group for recording in subset]
    stats_by_id = accumulate_recordings(system, all_recordings)

    def get_usable_stats(recordings):
        return [
            stats_by_id[recording.id] for recording in recordings if recording.id in stats_by_id
        ]

    return [list(map(get_usable_stats, group)) for group in groups]


def accumulate_recordings(system, recordings):
    """Return the statistics of each distinct, usable recording, by its id."""
    recordings_by_id = {recording.id: recording for recording in recordings}
    results = Workers().map(system.fusion.try_accumulate, list(recordings_by_id.values()))
    return {
        recording_id: result
        for recording_id, result in zip(recordings_by_id, results, strict=True)
        if not isinstance(result, sid.AudioError)
    }


def find_rejections(system, enrolled_stats, recordings):
    """Return whether the consistency check rejects each of `recordings`."""
    candidates = [CandidateRecording(system.fusion, recording) for recording in recordings]
    SpeakerCheck(system, "speaker", enrolled_stats, candidates).check_consistency()
    return [candidate.error is not None for candidate in candidates]


@limit_blas_threads()
def compute_rejection_rates(system, groups):
    """Return the formatted rejection rates of target and impostor clips, in `COLUMNS` order.

    Each clip is checked as an addition to an enrolled speaker, and in an initial enrollment.
    """
    added_targets, added_impostors, initial_targets, initial_impostors = [], [], [], []
    for enrollment, targets, nontargets in groups:
        if not (enrollment and nontargets):
            continue
        enrolled_stats = system.fusion.pool(enrollment)
        for recording in targets:
            added_targets += find_rejections(system, enrolled_stats, [recording])
        for recording in nontargets:
            added_impostors += find_rejections(system, enrolled_stats, [recording])
        initial_targets += find_rejections(system, system.fusion.empty, enrollment)
        mixed_recordings = [nontargets[0], *enrollment]
        initial_impostors += find_rejections(system, system.fusion.empty, mixed_recordings)[:1]
    columns = added_targets, added_impostors, initial_targets, initial_impostors
    return [f"{np.mean(column):.1%} of {len(column)}" for column in columns]


def measure_set(set_name):
    """Print the table row of the trial list `set_name`."""
    system = sid.load()
    with warnings.catch_warnings(action="ignore"):
        groups = accumulate_trials(system, set_name)
    print_row(f"`{set_name}`", *compute_rejection_rates(system, groups))


if __name__ == "__main__":
    run_benchmarks({set_name: partial(measure_set, set_name) for set_name in SETS}, COLUMNS)
