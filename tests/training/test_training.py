import filecmp
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import soxr
from conftest import compute_checksum

import speakerid as sid

SMALL_GMM_UBM = {"method": "gmm-ubm", "n_components": 16}
TWO_STREAM_ISV = {"frontends": [{}, {"high": 3900}], "n_components": 8}


def compute_eer(system, split):
    scores = system.score(split.trials, enroll=split.enroll, test=split.test)
    return sid.evaluate(scores, intervals=False).eer


@pytest.fixture
def corpus_copy(background_corpus, tmp_path):
    return shutil.copytree(background_corpus, tmp_path / "corpus")


def test_the_default_method_recognizes_unseen_speakers(system, split):
    assert compute_eer(system, split) < 0.1
    assert system.describe()["training"]["speakers"] == 16
    assert system.score_kind == "normalized"


@pytest.mark.parametrize(
    "options",
    [
        SMALL_GMM_UBM,
        SMALL_GMM_UBM
        | {"start": "kmeans", "top": None, "adapt": ("means", "weights", "variances")},
        *(SMALL_GMM_UBM | {"norm": norm} for norm in ("z", "t", "s", "adaptive-s")),
        SMALL_GMM_UBM
        | {"frontends": [{"normalization": "warp"}, {"scale": "linear"}], "augment": True},
        {"method": "ivector", "n_components": 16},
    ],
    ids=str,
)
def test_each_method_works_after_saving(background_corpus, split, options, speech, tmp_path):
    sid.train(background_corpus, **options).save(tmp_path / "model.sid")
    system = sid.load(tmp_path / "model.sid")
    assert compute_eer(system, split) < 0.2
    long, short = (system.embed((samples, 16_000)) for samples in (speech, speech[:20_000]))
    assert long.shape == short.shape
    assert np.linalg.norm(long) == pytest.approx(1, abs=1e-4)


def test_only_the_seed_determines_the_model(small_corpus, small_shards, tmp_path):
    expected = compute_checksum(sid.train(small_corpus, jobs=1, **TWO_STREAM_ISV))
    corpus_copy = shutil.copytree(small_corpus, tmp_path / "corpus")
    reversed_recordings = sid.read_recordings(corpus_copy)[::-1]
    assert compute_checksum(sid.train(reversed_recordings, jobs=3, **TWO_STREAM_ISV)) == expected
    assert compute_checksum(sid.train(small_corpus, seed=1, **TWO_STREAM_ISV)) != expected


def test_unlabelled_recordings_are_sufficient(background_corpus, split, tmp_path):
    for index, path in enumerate(sorted(background_corpus.rglob("*.wav"))):
        shutil.copy(path, tmp_path / f"{index}.wav")
    system = sid.train(tmp_path)
    assert system.training.speakers == 0
    assert compute_eer(system, split) < 0.15


def test_one_recording_gives_a_model_without_a_cohort(background_corpus):
    system = sid.train(next(background_corpus.rglob("*.wav")))
    assert system.score_kind == "raw" and system.ubm.n_components == 4


@pytest.mark.parametrize("rate", [8000, 16_000])
def test_telephone_audio_trains_only_narrowband_streams(corpus_copy, split, rate):
    for path in corpus_copy.rglob("*.wav"):
        narrowband = soxr.resample(soundfile.read(path)[0], 16_000, 8000)
        soundfile.write(path, soxr.resample(narrowband, 8000, rate), rate)
    system = sid.train(corpus_copy, n_components=16)
    assert system.describe()["rate"] == rate
    assert all(fused.stream.frontend.is_narrow for fused in system.fusion.streams)
    assert compute_eer(system, split) < 0.15


def test_given_noises_and_impulse_responses_are_used(background_corpus, tmp_path):
    rng = np.random.default_rng(0)
    noise_path, response_path = tmp_path / "fan.wav", tmp_path / "hall.wav"
    soundfile.write(noise_path, rng.uniform(-1, 1, 9000), 22_050)
    soundfile.write(response_path, 0.99 ** np.arange(999) * rng.random(999), 48_000)
    checksums = {
        compute_checksum(sid.train(background_corpus, **SMALL_GMM_UBM, **options))
        for options in (
            {"augment": True},
            {"noise": noise_path},
            {"impulse_responses": response_path},
        )
    }
    assert len(checksums) == 3


def test_unusable_files_are_skipped_up_to_max_unusable_fraction(corpus_copy, cli, tmp_path):
    paths, model_path = sorted(corpus_copy.rglob("*.wav")), tmp_path / "model.sid"
    paths[0].write_text("<html>")
    soundfile.write(paths[1], np.zeros(9000), 8000)
    result = cli("train", corpus_copy, "--method", "gmm-ubm", "--out", model_path)
    assert result.status == 0 and str(paths[0]) in result.err and str(paths[1]) in result.err

    saved_bytes = model_path.read_bytes()
    for path in paths[2:9]:
        soundfile.write(path, np.zeros(9000), 8000)
    result = cli("train", corpus_copy, "--method", "gmm-ubm", "--out", model_path)
    assert result.status == 2 and "too many" in result.err
    assert model_path.read_bytes() == saved_bytes


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--components", 9000, "--frontend", "deltas=0"], "9,000"),
        (["--method", "xvector"], "xvector"),
        (["--relevance", 4], "gmm-ubm"),
        (["--method", "gmm-ubm", "--relevance", "inf"], "relevance is inf"),
        (["--method", "gmm-ubm", "--adapt", "medians"], "medians"),
        (["--frontend", "colour=red"], "colour"),
        (["--noise", "nowhere"], "nowhere"),
        (["--jobs", 0], "jobs"),
    ],
)
def test_invalid_options_leave_no_files(
    background_corpus, cli, tmp_path, private_cache, options, expected_message
):
    result = cli("train", background_corpus, "--out", tmp_path / "model.sid", *options)
    assert result.status == 2 and expected_message in result.err.splitlines()[-1]
    assert not list(tmp_path.iterdir()) and not list(private_cache.glob("*"))


def test_training_resumes_after_a_kill(small_corpus, cli, tmp_path, private_cache):
    frontends = "--frontend", "deltas=1", "--frontend", "high=3900"
    arguments = ["train", small_corpus, "--components", "16", *frontends, "--out"]
    command = [sys.executable, "-m", "speakerid", *arguments, tmp_path / "resumed.sid"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if line.startswith(b"UBM 1 of"))
        process.send_signal(signal.SIGKILL)
    assert not list(tmp_path.iterdir())

    resumed = subprocess.run(command, capture_output=True, check=True)
    assert b"Resuming" in resumed.stderr and not list(private_cache.glob("*"))
    assert cli(*arguments, tmp_path / "uninterrupted.sid").status == 0
    assert filecmp.cmp(tmp_path / "resumed.sid", tmp_path / "uninterrupted.sid", shallow=False)
