"""Fixtures for the whole suite. Corpora and models are built once, and shared by xdist workers."""

import os
import shutil
import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings

import speakerid as sid
from speakerid.calibration import training as calibration_training
from speakerid.calibration.simulation import NO_GROUP, CalibrationSet, Condition
from speakerid.cli import build_command, main
from speakerid.data.synthetic import SyntheticSpeaker, write_corpus

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

build_cached_command = cache(build_command)


def pytest_configure():
    # xdist workers and the processes that tests start inherit this environment. Without cached
    # bytecode each of them compiles the package, and idle threads that spin slow the other workers.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def create_calibration_set(trials, labels):
    """Return a calibration set of trials that were scored without a simulated channel."""
    zeros = np.zeros(len(labels), int)
    return CalibrationSet(trials, labels, zeros + Condition.AS_RECORDED, zeros, zeros + NO_GROUP)


def compute_checksum(system):
    """Return a CRC of the model file. pytest would take hours to show a diff of the bytes."""
    return zlib.crc32(system.to_bytes())


@pytest.fixture(scope="session")
def test_data():
    """The directory with real speech (`speech/`) and unusual input files (`inputs/`)."""
    if not os.environ.get("SPEAKERID_TEST_DATA"):
        pytest.skip("SPEAKERID_TEST_DATA is not set")
    return Path(os.environ["SPEAKERID_TEST_DATA"]).resolve()


@pytest.fixture
def cli(capsys, monkeypatch):
    """A function that runs the CLI in this process, and returns its `status`, `out` and `err`."""
    monkeypatch.setattr("speakerid.cli.build_command", build_cached_command)

    def run_cli(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code or 0, out=out, err=err)

    return run_cli


@pytest.fixture
def one_simulated_channel(monkeypatch):
    """Calibrate with one simulated channel per entry instead of four, which halves the time."""
    score_trials = calibration_training.score_simulated_trials

    def score_with_one_channel(fusion, batches, simulation, workers):
        simulation = replace(simulation, channels_per_entry=min(simulation.channels_per_entry, 1))
        return score_trials(fusion, batches, simulation, workers)

    monkeypatch.setattr(calibration_training, "score_simulated_trials", score_with_one_channel)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The package's cache directory, redirected to a temporary one for each worker."""
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory))
        yield directory / "speakerid"


@pytest.fixture(scope="session")
def build_shared(tmp_path_factory):
    """A function `(name, build)` that returns a directory which `build(directory)` has filled.

    `build` runs once for each name in a test run, in whichever worker asks first. Tests must not
    modify the directory.
    """
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def build_once(name, build):
        directory, marker = root / f"shared-{name}", root / f"shared-{name}.done"
        with FileLock(root / f"shared-{name}.lock"):
            if not marker.exists():
                shutil.rmtree(directory, ignore_errors=True)  # Left by a build that failed.
                directory.mkdir()
                build(directory)
                marker.touch()
        return directory

    return build_once


@pytest.fixture(scope="session")
def build_corpus(build_shared):
    """A function that returns a shared synthetic corpus. It takes the options of `write_corpus`."""

    def build(**options):
        name = "-".join(f"{key}{value}" for key, value in sorted(options.items()))
        return build_shared(name, lambda directory: write_corpus(directory, **options))

    return build


@pytest.fixture(scope="session")
def speech():
    """Four seconds of synthetic speech at 16 kHz."""
    return SyntheticSpeaker.from_seed(1).synthesize(4, 0)


@pytest.fixture(scope="session")
def background_corpus(build_corpus):
    """16 synthetic speakers for training."""
    return build_corpus(speakers=16, sessions=2, clips=1, seconds=5, seed=1)


@pytest.fixture(scope="session")
def small_corpus(build_corpus):
    """6 synthetic speakers, for tests that compare trained models and measure no accuracy."""
    return build_corpus(speakers=6, sessions=2, clips=1, seconds=2, seed=6)


@pytest.fixture
def small_shards(monkeypatch):
    """Make each speaker of `small_corpus` a separate task of training."""
    monkeypatch.setattr("speakerid.training.corpus.SHARD_SECONDS", 4)


@pytest.fixture(scope="session")
def speaker_corpus(build_corpus):
    """12 other synthetic speakers, as voice2-<nn>/day<n>/<nn>.wav."""
    return build_corpus(speakers=12, sessions=4, clips=2, seconds=3, seed=2)


@pytest.fixture(scope="session")
def split(speaker_corpus):
    """The enrollment list, test list and trials of `speaker_corpus`."""
    return sid.split_trials(speaker_corpus)


@pytest.fixture(scope="session")
def trial_arguments(split, build_shared):
    """The arguments of `speakerid score` and `calibrate` for `split`."""
    lists = build_shared("lists", split.write)
    return [lists / "trials.txt", "--enroll", lists / "enroll.csv", "--test", lists / "test.csv"]


@pytest.fixture(scope="session")
def system(background_corpus, build_shared):
    """The default method with 16 components, without calibration."""

    def train(directory):
        sid.train(background_corpus, n_components=16, out=directory / "model.sid")

    return sid.load(build_shared("uncalibrated", train) / "model.sid")


@pytest.fixture(scope="session")
def model_path(system, split, build_shared):
    """The model file of `system`, calibrated on `split`."""

    def calibrate(directory):
        calibrated = system.calibrate(split.trials, enroll=split.enroll, test=split.test)
        calibrated.save(directory / "model.sid")

    return build_shared("calibrated", calibrate) / "model.sid"


@pytest.fixture(scope="session")
def calibrated_system(model_path):
    return sid.load(model_path)
