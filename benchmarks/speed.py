"""The speed targets, each measured beside its reference on the same cores.

    SPEAKERID_TEST_DATA=DIRECTORY python benchmarks/speed.py [--fraction F] [BENCHMARK...]

Kaldi is used if it is on the PATH. Without the speech corpus, synthetic speech replaces the
background set, and the `pipeline` benchmark is skipped.
"""

import argparse
import math
import sys
import tempfile
from functools import partial
from pathlib import Path

import em
import frontend
import numpy as np
import startup
from common import (
    COMMAND,
    CORE_COUNT,
    HAS_KALDI,
    HAS_SPEECH,
    ROOT,
    TARGET_COLUMNS,
    WORK_DIRECTORY,
    get_speech_directory,
    measure_command,
    measure_interleaved,
    prepare_background,
    prepare_wav_directory,
    print_header,
    print_row,
    print_target,
)
from peer_pipelines import (
    COMPONENT_COUNT,
    Stopwatch,
    TimeLimitExceeded,
    Workload,
    run_kaldi_pipeline,
    run_scikit_learn_pipeline,
)
from threadpoolctl import threadpool_info

import speakerid as sid


def sample_background(directory, fraction):
    """Return a directory with links to `fraction` of the background speakers' files."""
    speaker_directories = sorted(path for path in prepare_background().iterdir() if path.is_dir())
    for speaker_directory in speaker_directories[: math.ceil(fraction * len(speaker_directories))]:
        (link_directory := directory / "background" / speaker_directory.name).mkdir(parents=True)
        for index, path in enumerate(sorted(speaker_directory.rglob("*.wav"))):
            (link_directory / f"{speaker_directory.name}-{index}.wav").symlink_to(path)
    return directory / "background"


def sample_dev_workload(directory, background, fraction):
    """Return the dev protocol, with `fraction` of its test recordings."""
    trials = sid.read_trials(get_speech_directory() / "dev-trials.txt")
    is_sampled = np.random.default_rng(0).random(len(trials.tests)) < fraction
    trials.select(is_sampled[trials.test_index]).write(directory / "trials.txt")
    enroll, test = prepare_wav_directory("dev/enroll"), prepare_wav_directory("dev/test")
    return Workload(background, enroll, test, directory / "trials.txt")


def train_with_recipe(background, model_path, *options):
    recipe = ROOT / "recipes" / "train_ubm.py"
    options = "--out", model_path, "--components", COMPONENT_COUNT, *options
    measure_command(sys.executable, recipe, background, *options)


def run_speakerid_pipeline(workload, directory, stopwatch, *training_options):
    """Run the recipe, `score` and `evaluate` as three processes, and return the EER."""
    model_path, scores_path = directory / "ubm.sid", directory / "scores.txt"
    with stopwatch.measure("features and UBM"):
        train_with_recipe(workload.background, model_path, *training_options)
    with stopwatch.measure("enrollment and scoring"):
        inputs = workload.trials, "--enroll", workload.enroll, "--test", workload.test
        measure_command(*COMMAND, "score", *inputs, "--model", model_path, "--out", scores_path)
    with stopwatch.measure("EER"):
        options = "--trials", workload.trials, "--no-intervals"
        measure_command(*COMMAND, "evaluate", scores_path, *options)
    return sid.evaluate(scores_path, workload.trials, intervals=False).eer


def describe_run(name, stopwatch, outcome):
    stages = (f"{stage} {seconds:.1f} s" for stage, seconds in stopwatch.stage_seconds.items())
    return f"- {name}: {', '.join(stages)}; {outcome}."


def benchmark_thresholds(directory, background):
    train = partial(train_with_recipe, background, directory / "ubm.sid")
    times = measure_interleaved(train, partial(train, "--no-calibrate"), rounds=3)
    title = "`recipes/train_ubm.py` with thresholds, over the same without"
    print_target(title, *times, required=1.5, goal=1.2, is_overhead=True)


def benchmark_pipeline(directory, background, fraction):
    """Print the rows of the whole pipeline, and return a line of details on each run."""
    workload, details = sample_dev_workload(directory, background, fraction), []
    seconds = {}
    for name, options in ("without thresholds", ["--no-calibrate"]), ("with thresholds", []):
        stopwatches = Stopwatch(), Stopwatch()  # The first run may include compilation.
        for stopwatch in stopwatches:
            eer = run_speakerid_pipeline(workload, directory, stopwatch, *options)
        fastest = min(stopwatches, key=lambda stopwatch: stopwatch.total_seconds)
        seconds[name] = fastest.total_seconds
        details.append(describe_run(f"speakerid, {name}", fastest, f"EER {eer:.2%}"))

    # The usually faster peer runs first, because its time limits that of the other.
    peers = {"Kaldi": run_kaldi_pipeline} if HAS_KALDI else {}
    peers["librosa with scikit-learn"] = run_scikit_learn_pipeline
    peer_name, peer_seconds = None, math.inf
    for name, run_pipeline in peers.items():
        stopwatch = Stopwatch(limit_seconds=peer_seconds)
        try:
            eer, gap = run_pipeline(workload, Path(tempfile.mkdtemp(dir=directory)), stopwatch)
        except TimeLimitExceeded:
            outcome = f"stopped there, already slower than {peer_name}"
        else:
            peer_name, peer_seconds = name, stopwatch.total_seconds
            outcome = f"EER {eer:.2%}; log-likelihood per frame {gap:+.3f} from speakerid's UBM"
        details.append(describe_run(name, stopwatch, outcome))

    title = f"Audio to EER, without thresholds, against the faster peer ({peer_name})"
    print_target(title, seconds["without thresholds"], peer_seconds, required=20, goal=40)
    default_seconds = seconds["with thresholds"]
    cells = f"{default_seconds:.3g} s", f"{peer_seconds:.3g} s"
    title = "The same with thresholds (the default), which the peer does not fit"
    print_row(title, *cells, f"{peer_seconds / default_seconds:.2f}x", "", "", "")
    return details


def main():
    modules = {"frontend": frontend, "em": em, "startup": startup}
    all_names = ["thresholds", "pipeline", *modules]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", choices=all_names, help="by default, all")
    parser.add_argument(
        "--fraction",
        type=float,
        default=1,
        help="the fraction of the corpus for `thresholds` and `pipeline`; the targets apply to 1",
    )
    arguments = parser.parse_args()
    if not 0.1 <= arguments.fraction <= 1:
        parser.error(f"--fraction is {arguments.fraction}; expected a value from 0.1 to 1")
    names = arguments.names or all_names

    blas = next(library for library in threadpool_info() if library["user_api"] == "blas")
    print(f"{CORE_COUNT} cores; {blas['internal_api']} for {blas.get('architecture', 'this CPU')}.")
    if not HAS_SPEECH:
        print("SPEAKERID_TEST_DATA is not set: the speech is synthetic and `pipeline` is skipped.")
    if not HAS_KALDI:
        print("Kaldi is not on the PATH, so the comparisons with it are skipped.")
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    print_header(*TARGET_COLUMNS)
    details = []
    with tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as directory_name:
        directory = Path(directory_name)
        background = sample_background(directory, arguments.fraction)
        if "thresholds" in names:
            benchmark_thresholds(directory, background)
        if "pipeline" in names and HAS_SPEECH:
            details = benchmark_pipeline(directory, background, arguments.fraction)
    for name, module in modules.items():
        if name in names:
            module.print_target_rows()
    print("", *details, sep="\n")


if __name__ == "__main__":
    main()
