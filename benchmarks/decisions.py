"""False accepts and misses of the pretrained model, for speakers that calibration has not seen.

    SPEAKERID_TEST_DATA=DIRECTORY python benchmarks/decisions.py [PART...]

The parts are `interference`, `devices`, `distortions`, `corpora` and `ablations`. The model is
calibrated again on one half of the speakers and measured on the other, both ways round, at a
requested false-accept rate of 1%. With SHIPPED=1 the packaged calibration is measured instead.
"""

import os
import sys
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np
from common import ROOT, get_speech_directory, print_header, print_row, run_benchmarks
from devices import DEVICE_FAULTS, DISTORTIONS
from scenes import (
    CORPORA,
    INTERFERENCE_KINDS,
    accumulate_scene,
    list_corpus_scenes,
    list_dev_scenes,
    load_interference_script,
)

import speakerid as sid
from speakerid.parallel import Workers
from speakerid.scoring.decisions import Criterion, Gallery, Probe

sys.path.append(str(ROOT / "recipes"))
from build_pretrained import fit_pretrained_calibration, load_calibration_sets
from pretrained_corpora import HALVES, get_speaker

FAR = 0.01
GALLERY_SIZES = 2, 4, 8
GALLERY_COUNT = 6  # Of each size in a scene.
MAX_IMPOSTOR_CLIPS = 50  # For each gallery.


@cache
def fit_held_out_calibrations(system):
    """Return, for each half of the speakers, the calibration that the other half gives."""
    if os.environ.get("SHIPPED"):
        return [system.calibration] * len(HALVES)
    speech = get_speech_directory()
    halves = load_calibration_sets(system, speech, speech.parent / "sounds")
    return [fit_pretrained_calibration(system.fusion, half) for half in reversed(halves)]


def get_session(scene, name):
    """Return the chapter of a dev clip. In the other corpora each clip counts as a session."""
    return name if scene.name in CORPORA else "-".join(name.split("-")[:2])


def compare_clips(fusion, calibration, scene, clips):
    """Return whether `compare` accepts each pair of clips, for impostors and for targets."""
    speakers = np.array([get_speaker(path.stem) for path in scene.clip_paths])
    sessions = np.array([get_session(scene, path.stem) for path in scene.clip_paths])
    has_speech, outcomes = clips.seconds > 0, defaultdict(list)
    for index in range(1, len(speakers)):
        accepted = np.zeros(index, bool)
        if has_speech[index] and len(model_indices := np.flatnonzero(has_speech[:index])):
            trials = fusion.score(clips, clips[index : index + 1], model_indices)
            thresholds = calibration.apply(trials).compute_thresholds(FAR, FAR)
            accepted[model_indices] = trials.scores >= thresholds
        is_target = speakers[:index] == speakers[index]
        outcomes["impostor pairs"] += list(accepted[~is_target])
        outcomes["target pairs"] += list(
            accepted[is_target & (sessions[:index] != sessions[index])]
        )
    return outcomes


def identify_clips(fusion, calibration, scene, models, clips):
    """Enroll random galleries. Return whether each impostor is named, and each target correctly."""
    rng, outcomes = np.random.default_rng(scene.seed), defaultdict(list)
    names = list(scene.model_paths)
    speakers = np.array([get_speaker(path.stem) for path in scene.clip_paths])
    for size, _ in product(GALLERY_SIZES, range(GALLERY_COUNT)):
        members = rng.permutation(len(names))[:size]
        enrolled = members[models.seconds[members] > 0]
        enrolled_names = [names[index] for index in enrolled]
        gallery = Gallery.of(fusion, calibration, enrolled_names, models[enrolled])
        is_enrolled = np.isin(speakers, [get_speaker(names[index]) for index in members])
        impostors = rng.permutation(np.flatnonzero(~is_enrolled))[:MAX_IMPOSTOR_CLIPS]
        for index in (*impostors, *np.flatnonzero(is_enrolled)):
            name = None
            if clips.seconds[index] and len(enrolled):
                name = gallery.identify(Probe(clips[index : index + 1]), Criterion(FAR)).speaker
            if not is_enrolled[index]:
                outcomes[size].append(name is not None)
            elif get_session(scene, scene.clip_paths[index].stem) not in names:
                outcomes["identified"].append(bool(name) and get_speaker(name) == speakers[index])
    return outcomes


def evaluate_scene(system, calibrations, scene):
    models, clips = accumulate_scene(system, scene)
    arguments = system.fusion, calibrations[scene.half], scene
    return compare_clips(*arguments, clips) | identify_clips(*arguments, models, clips)


def measure_rates(system, calibrations, scenes):
    """Return the rate of each outcome, for each name among the scenes."""
    load_interference_script()  # Before the workers fork.
    outcomes = defaultdict(lambda: defaultdict(list))
    results = Workers().map(
        partial(evaluate_scene, system, calibrations), scenes, "Scenes", fork=True
    )
    for scene, result in zip(scenes, results, strict=True):
        for key, values in result.items():
            outcomes[scene.name][key] += values
    return {
        name: {key: np.mean(values) for key, values in scene_outcomes.items()}
        for name, scene_outcomes in outcomes.items()
    }


def print_rates(system, scenes):
    rates = measure_rates(system, fit_held_out_calibrations(system), scenes)
    print_header(
        "on both recordings",
        "`compare`: impostors",
        "targets",
        "`identify`: impostors, with 2 / 4 / 8 enrolled",
        "targets",
    )
    for name, rate in rates.items():
        print_row(
            name,
            f"{rate['impostor pairs']:.1%}",
            f"{rate['target pairs']:.0%}",
            " / ".join(f"{rate[size]:.1%}" for size in GALLERY_SIZES),
            f"{rate['identified']:.0%}",
        )
    return rates


def measure_interference(system):
    rates = print_rates(system, list_dev_scenes(("clean", *INTERFERENCE_KINDS)))
    identified = np.mean([rates[kind]["identified"] for kind in INTERFERENCE_KINDS])
    print(f"\nTargets identified, on average over the twelve kinds: {identified:.0%}")


def measure_ablations(system):
    """Remove one term of the calibration at a time."""
    scenes = list_dev_scenes(("clean", *INTERFERENCE_KINDS, *DEVICE_FAULTS, *DISTORTIONS))
    scenes += list_corpus_scenes()
    complete = fit_held_out_calibrations(system)
    variants = {
        "nothing": complete,
        "the distortion penalty": [
            replace(fit, distortion=replace(fit.distortion, gain=0)) for fit in complete
        ],
        "the shared-channel quantiles": [replace(fit, conservative=None) for fit in complete],
        "the gallery offset": [
            replace(fit, gallery=replace(fit.gallery, max_compared=0)) for fit in complete
        ],
    }
    print_header("without", "rates over 3%", "highest rate", "targets identified")
    for name, calibrations in variants.items():
        rates = measure_rates(system, calibrations, scenes).values()
        keys = "impostor pairs", *GALLERY_SIZES
        false_accepts = np.array([rate[key] for rate in rates for key in keys])
        print_row(
            name,
            f"{np.sum(false_accepts > 0.03)} of {len(false_accepts)}",
            f"{false_accepts.max():.1%}",
            f"{np.mean([rate['identified'] for rate in rates]):.1%}",
        )


if __name__ == "__main__":
    Workers.may_fork = True
    pretrained = sid.load(os.environ.get("MODEL"))
    run_benchmarks(
        {
            "interference": lambda: measure_interference(pretrained),
            "devices": lambda: print_rates(pretrained, list_dev_scenes(DEVICE_FAULTS)),
            "distortions": lambda: print_rates(pretrained, list_dev_scenes(DISTORTIONS)),
            "corpora": lambda: print_rates(pretrained, list_corpus_scenes()),
            "ablations": lambda: measure_ablations(pretrained),
        }
    )
