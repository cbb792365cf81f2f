"""Time `speakerid evaluate` on text files, and measure the coverage of its confidence intervals.

    python benchmarks/evaluation.py [million] [many] [coverage] [dev]

Score files are shuffled, so that the join to the trials is timed too. Only `dev` needs
SPEAKERID_TEST_DATA.
"""

import sys
from functools import partial

import numpy as np
from common import (
    COMMAND,
    TIMING_COLUMNS,
    WORK_DIRECTORY,
    get_speech_directory,
    measure_command,
    measure_interleaved,
    print_row,
    print_timing,
    run_benchmarks,
)
from scipy.special import ndtr

import speakerid as sid
from speakerid.data.scores import Scores
from speakerid.data.trials import Trials

CLASS_SEPARATION = 3.0  # Between the class means, in standard deviations.
SIMULATION_COUNT = 400
SCORES_PATH, TRIALS_PATH = WORK_DIRECTORY / "scores.txt", WORK_DIRECTORY / "trials.txt"
EVALUATE_COMMAND = *COMMAND, "evaluate", SCORES_PATH, "--trials", TRIALS_PATH, "--json"
REPORT_OPTION = "--report", WORK_DIRECTORY / "report.html"
REFERENCE_SCRIPT = f"""
import numpy as np
from sklearn.metrics import roc_curve
scores = {{}}
for line in open({str(SCORES_PATH)!r}):
    model, test, score = line.split()
    scores[model, test] = float(score)
values, labels = [], []
for line in open({str(TRIALS_PATH)!r}):
    model, test, label = line.split()
    values.append(scores[model, test])
    labels.append(label == "target")
false_accept_rates, hit_rates, _ = roc_curve(labels, values)
eer = np.interp(0, false_accept_rates + hit_rates - 1, false_accept_rates)
"""


def simulate_scores(speaker_count, clip_count, seed=0):
    """Return Gaussian scores of `speaker_count` models against `clip_count` clips per speaker.

    Random speaker effects account for half of the variance of target and nontarget scores.
    """
    rng = np.random.default_rng(seed)
    test_count = speaker_count * clip_count
    trial_indices = np.arange(speaker_count * test_count, dtype=np.int32)
    model_index, test_index = np.divmod(trial_indices, test_count)
    test_speaker = test_index // clip_count
    target_effect, model_effect, test_effect = rng.normal(size=(3, speaker_count))
    pair_effect = rng.normal(size=(speaker_count, speaker_count))
    effects = (model_effect[:, None] + test_effect + pair_effect) / np.sqrt(3)
    np.fill_diagonal(effects, target_effect + CLASS_SEPARATION * np.sqrt(2))
    values = (effects[model_index, test_speaker] + rng.normal(size=len(model_index))) / np.sqrt(2)
    models = tuple(f"id{speaker:05}" for speaker in range(speaker_count))
    tests = tuple(f"{model}-clip-{clip:05}" for model in models for clip in range(clip_count))
    labels = model_index == test_speaker
    return Scores(Trials(models, tests, model_index, test_index, labels), values)


def write_scores_and_trials(scores):
    """Write the shuffled scores to `SCORES_PATH`, and their trials to `TRIALS_PATH`."""
    scores.select(np.random.default_rng(0).permutation(len(scores))).write(SCORES_PATH)
    scores.trials.write(TRIALS_PATH)


def benchmark_million_trials():
    """Time the EER of one million trials against `REFERENCE_SCRIPT`."""

    def compute_eer():
        return sid.evaluate(SCORES_PATH, TRIALS_PATH, intervals=False).to_dict()["eer"]

    def compute_reference_eer():
        exec(REFERENCE_SCRIPT, namespace := {})
        return namespace["eer"]

    write_scores_and_trials(simulate_scores(250, 16))
    assert abs(compute_eer() - compute_reference_eer()) < 1e-9
    times = measure_interleaved(
        partial(measure_command, *EVALUATE_COMMAND, "--no-intervals"),
        partial(measure_command, sys.executable, "-c", REFERENCE_SCRIPT),
        rounds=2,
    )
    print_timing("1 million trials, no intervals: a Python join and `roc_curve`", "1x", *times)
    times = measure_interleaved(compute_eer, compute_reference_eer, rounds=2)
    print_timing("The same in process", "1x", *times)


def benchmark_ten_million_trials():
    """Print the time and peak memory of evaluating ten million trials with a report."""
    write_scores_and_trials(simulate_scores(1000, 10))
    seconds, megabytes = measure_command(*EVALUATE_COMMAND, *REPORT_OPTION)
    workload = "10 million trials, with intervals and the report"
    print_row(workload, "under 2,000 MB", f"{seconds:.1f} s, {megabytes:.0f} MB", "", "")


def measure_interval_coverage():
    """Print the fraction of simulated 95% confidence intervals that contain the true EER."""
    true_eer = ndtr(-CLASS_SEPARATION / 2)
    for speaker_count in 20, 60:
        intervals = [
            sid.evaluate(simulate_scores(speaker_count, 10, seed)).eer_interval
            for seed in range(SIMULATION_COUNT)
        ]
        coverage = np.mean([low <= true_eer <= high for low, high in intervals])
        workload = f"95% intervals that cover the true EER, {speaker_count} speakers"
        print_row(workload, "90% to 98%", f"{coverage:.1%} of {SIMULATION_COUNT}", "", "")


def benchmark_dev_report():
    """Time the HTML report of simulated scores on the dev trial list."""
    speech_directory = get_speech_directory()
    trials = sid.read_trials(speech_directory / "dev-trials.txt")
    values = np.random.default_rng(0).normal(CLASS_SEPARATION * (trials.labels - 0.5))
    write_scores_and_trials(Scores(trials, CLASS_SEPARATION * values, "llr"))
    manifest_options = (
        "--enroll",
        speech_directory / "dev-enroll.csv",
        "--test",
        speech_directory / "dev-test.csv",
    )
    seconds, _ = measure_command(*EVALUATE_COMMAND, *manifest_options, *REPORT_OPTION)
    workload = "The dev trials, with intervals and the report"
    print_row(workload, "a few seconds", f"{seconds:.1f} s", "", "")


if __name__ == "__main__":
    benchmarks = {
        "million": benchmark_million_trials,
        "many": benchmark_ten_million_trials,
        "coverage": measure_interval_coverage,
        "dev": benchmark_dev_report,
    }
    run_benchmarks(benchmarks, TIMING_COLUMNS)
