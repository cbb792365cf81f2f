"""Time and peak memory of whole commands, on an input and on ten times that input.

    SPEAKERID_TEST_DATA=DIRECTORY python benchmarks/scale.py [BENCHMARK...]

`ubm` and `default` train, `features` trains on Kaldi features, `trials` scores, `long` compares a
ten-hour file, and `interfaces` times each main step through the CLI and through Python. Linear
time is a time ratio of at most 10, and flat memory is a memory ratio near 1.

The large inputs repeat the corpus. They need up to 20 GB of disk, and are deleted afterwards.
"""

import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from common import (
    COMMAND,
    WORK_DIRECTORY,
    get_speech_directory,
    list_background_clips,
    load_background_frames,
    measure_command,
    prepare_wav_directory,
    print_row,
    run_benchmarks,
)

import speakerid as sid
from speakerid.data import kaldi

COLUMNS = "workload", "time", "peak memory", "time ratio", "memory ratio"
SCALE_FACTOR = 10


@contextmanager
def create_temporary_directory():
    """Yield a directory under `WORK_DIRECTORY` that is deleted on exit."""
    with tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as name:
        yield Path(name)


def print_measurement(workload, command, baseline=None):
    """Run `command`, print its row with ratios to `baseline`, and return its seconds and MB."""
    measurement = seconds, megabytes = measure_command(*command, statuses=(0, 1))
    ratios = (
        [f"{ratio:.2f}" for ratio in np.divide(measurement, baseline)] if baseline else ["", ""]
    )
    print_row(workload, f"{seconds:.1f} s", f"{megabytes:,.0f} MB", *ratios)
    return measurement


def measure_scaling(prepare_input):
    """Time the command that ``prepare_input(directory, scale)`` returns, at both scales."""
    baseline = None
    for scale in 1, SCALE_FACTOR:
        with create_temporary_directory() as directory:
            workload, arguments = prepare_input(directory, scale)
            baseline = print_measurement(workload, [*COMMAND, *arguments], baseline)


def write_repeated_manifest(path, clips, copy_count):
    """Write a manifest of `copy_count` copies of `clips`, with distinct ids and speakers."""
    rows = [
        f"{copy}-{clip.stem},{clip},{copy}-{clip.parent.name}\n"
        for copy in range(copy_count)
        for clip in clips
    ]
    path.write_text("id,path,speaker\n" + "".join(rows))
    return path


def prepare_training(method, directory, scale):
    """Write a manifest of `scale` copies of the corpus; return a label and CLI arguments."""
    clips = sorted(prepare_wav_directory("background").glob("*/*"))
    manifest = write_repeated_manifest(directory / "list.csv", clips, scale)
    hours = scale * sum(soundfile.info(clip).duration for clip in clips) / 3600
    arguments = "train", manifest, "--method", method, "--out", directory / "model.sid"
    return f"`train --method {method}`, {hours:.3g} hours of audio", arguments


def prepare_feature_training(directory, scale):
    """Write ``10 * scale`` hours of Kaldi features; return a label and CLI arguments."""
    frames, hours = load_background_frames(), 10 * scale
    clips = frames[: len(frames) // 1000 * 1000].reshape(-1, 1000, frames.shape[1])  # 10 s each.
    entries = ((f"clip{index}", clips[index % len(clips)]) for index in range(360 * hours))
    kaldi.write_features(directory / "feats.ark", entries)
    options = "--method", "gmm-ubm", "--out", directory / "model.sid"
    workload = f"`train --method gmm-ubm`, {hours} hours of features"
    return workload, ("train", directory / "feats.scp", *options)


def prepare_scoring(directory, scale):
    """Write a list of `scale` million trials; return a label and CLI arguments."""
    model_count = 1000
    clips = sorted(prepare_wav_directory("dev/test").iterdir())[:model_count]
    manifest = write_repeated_manifest(directory / "list.csv", clips, scale)
    ids = tuple(f"{copy}-{clip.stem}" for copy in range(scale) for clip in clips)
    trial_indices = np.arange(model_count * len(ids), dtype=np.int32)
    test_index, model_index = np.divmod(trial_indices, model_count)
    sid.Trials(ids[:model_count], ids, model_index, test_index).write(directory / "trials.txt")
    options = "--enroll", manifest, "--test", manifest, "--out", directory / "scores.txt"
    workload = f"`score`, {model_count:,} models against {len(ids):,} recordings"
    return workload, ("score", directory / "trials.txt", *options)


def prepare_long_recording(directory, scale):
    """Write a WAV file of about `scale` hours; return a label and CLI arguments."""
    clips = list_background_clips()
    with soundfile.SoundFile(directory / "long.wav", "w", 16_000, 1) as file:
        for clip in clips[::2] * scale:
            file.write(soundfile.read(clip, dtype="int16")[0])
        hours = file.frames / 16_000 / 3600
    return f"`compare`, a file of {hours:.1f} hours", ("compare", clips[0], file.name)


def compare_interfaces():
    """Time each main step as a command and as a Python program, with ratios of Python to CLI."""
    background = str(prepare_wav_directory("background"))
    enroll, test = (str(prepare_wav_directory(f"dev/{name}")) for name in ("enroll", "test"))
    trials = str(get_speech_directory() / "dev-trials.txt")
    cli_inputs = trials, "--enroll", enroll, "--test", test
    python_inputs = f"{trials!r}, enroll={enroll!r}, test={test!r}"
    speakers = f"Catalog(sid.read_recordings({enroll!r})).models()"
    imports = "import sys, speakerid as sid; from speakerid.data.recordings import Catalog"
    # Each command ends with its output option, and each program takes its output as an argument.
    steps = {
        "`score`, the dev trials": (
            ("score", *cli_inputs, "--out"),
            f"sid.load().score({python_inputs}).write(sys.argv[1])",
        ),
        "`enroll`, the dev models": (
            ("enroll", "--from", enroll, "--force", "--db"),
            f"sid.SpeakerDatabase(sys.argv[1]).enroll_all({speakers}, force=True)",
        ),
        "`calibrate`, the dev trials": (
            ("calibrate", *cli_inputs, "--out"),
            f"sid.load().calibrate({python_inputs}).save(sys.argv[1])",
        ),
        "`train`, the background set": (
            ("train", background, "--out"),
            f"sid.train({background!r}, out=sys.argv[1])",
        ),
    }
    for workload, (arguments, program) in steps.items():
        with create_temporary_directory() as directory:
            command = *COMMAND, *arguments, directory / "cli-output"
            baseline = print_measurement(f"{workload}: CLI", command)
            command = sys.executable, "-c", f"{imports}; {program}", directory / "python-output"
            print_measurement(f"{workload}: Python", command, baseline)


if __name__ == "__main__":
    preparers = {
        "ubm": partial(prepare_training, "gmm-ubm"),
        "features": prepare_feature_training,
        "trials": prepare_scoring,
        "long": prepare_long_recording,
        "default": partial(prepare_training, "isv"),
    }
    benchmarks = {name: partial(measure_scaling, prepare) for name, prepare in preparers.items()}
    run_benchmarks(benchmarks | {"interfaces": compare_interfaces}, COLUMNS)
