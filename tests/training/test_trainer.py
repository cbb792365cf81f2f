"""Calibration during training, and the reuse and cleanup of the feature store."""

import os
import shutil
import time

import numpy as np
import pytest
import soundfile
from conftest import compute_checksum
from filelock import FileLock

import speakerid as sid
from speakerid.features.vad import LearnedVad
from speakerid.training import held_out, stages, streams, trainer

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")
SMALL_GMM_UBM = {"method": "gmm-ubm", "n_components": 16}


@pytest.fixture(scope="module")
def corpus_20_speakers(build_corpus):
    return build_corpus(speakers=20, sessions=1, clips=2, seconds=3, seed=4)


def record_calls(monkeypatch, owner, name):
    """Return a list that receives the positional arguments of each call of `owner.name`."""
    calls, function = [], getattr(owner, name)

    def record_call(*arguments, **options):
        calls.append(arguments)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, record_call)
    return calls


@pytest.fixture
def frame_extractions(monkeypatch):
    return record_calls(monkeypatch, stages.FrameStage, "process_group")


def test_20_speakers_give_thresholds_without_llrs(
    corpus_20_speakers, speaker_corpus, tmp_path, frame_extractions
):
    system = sid.train(corpus_20_speakers, **SMALL_GMM_UBM)
    assert len(frame_extractions) == 20  # Calibration extracts no training features again.
    database = sid.SpeakerDatabase(tmp_path / "home.db", system)
    database.enroll("ann", [speaker_corpus / "voice2-01/day1", speaker_corpus / "voice2-01/day2"])
    targets, impostors = [], []
    for path in speaker_corpus.glob("*/day4/*.wav"):
        decision = database.verify("ann", path, far=0.05)
        assert decision.llr is None and decision.accepted == (decision.score >= decision.threshold)
        (targets if "voice2-01" in path.parts else impostors).append(decision.accepted)
    assert any(targets)
    assert len(impostors) == 22 and sum(impostors) <= 5


def test_calibration_does_not_change_the_fusion(corpus_20_speakers):
    calibrated, uncalibrated = (
        sid.train(corpus_20_speakers, calibrate=flag, **SMALL_GMM_UBM) for flag in (True, False)
    )
    assert calibrated.fingerprint == uncalibrated.fingerprint
    assert calibrated.calibration and not uncalibrated.calibration
    assert "20 labelled speakers" not in uncalibrated.summary()
    assert "speakerid calibrate" in uncalibrated.summary()


@pytest.mark.usefixtures("one_simulated_channel")
def test_held_out_speakers_are_not_in_the_calibrated_cohort(corpus_20_speakers, monkeypatch):
    calls = record_calls(monkeypatch, trainer, "train_calibration")
    system = sid.train(corpus_20_speakers, norm="s", **SMALL_GMM_UBM)
    reduced_fusion, trials = calls[0][:2]
    assert len(system.fusion.streams[0].cohort.models) == 20
    assert len(reduced_fusion.streams[0].cohort.models) == 20 - len(trials.models) == 12


def test_too_few_speakers_get_advice_on_thresholds(cli, background_corpus, tmp_path):
    result = cli("train", background_corpus, "--method", "gmm-ubm", "--out", tmp_path / "ubm.sid")
    for advice in "20 labelled speakers", "calibrate", "--threshold":
        assert advice in result.out


@pytest.mark.usefixtures("one_simulated_channel")
def test_llrs_need_several_sessions(build_corpus, monkeypatch):
    monkeypatch.setattr(held_out, "MIN_MULTI_SESSION_SPEAKERS", 12)
    corpus = build_corpus(speakers=36, sessions=2, clips=3, seconds=1.5, seed=3)
    options = {"frontends": [{"deltas": 1}], "n_components": 8}
    system = sid.train(corpus, augment=False, **options)
    assert system.calibration.has_llrs and system.training.speakers == 36
    assert system.calibration.describe()["targets"] == 36
    one_session = [item for item in sid.read_recordings(corpus) if item.session == "day1"]
    assert not sid.train(one_session, **options).calibration.has_llrs


def test_training_resumes_after_a_failed_save(
    background_corpus, tmp_path, monkeypatch, frame_extractions, private_cache
):
    def fail_to_save(*_):
        raise sid.SpeakerIdError("cannot write: No space left on device")

    path = tmp_path / "ubm.sid"
    with monkeypatch.context() as patch, pytest.raises(sid.SpeakerIdError, match="No space"):
        patch.setattr(sid.System, "save", fail_to_save)
        sid.train(background_corpus, out=path, **SMALL_GMM_UBM)
    frame_extractions.clear()
    sid.train(background_corpus, out=path, **SMALL_GMM_UBM)
    assert not frame_extractions and sid.load(path) and not list(private_cache.glob("*"))


def test_training_resumes_after_a_failed_calibration(
    corpus_20_speakers, tmp_path, monkeypatch, frame_extractions
):
    def fail_to_calibrate(*_):
        raise sid.SpeakerIdError("a worker was killed")

    with monkeypatch.context() as patch, pytest.warns(sid.SpeakerIdWarning, match="was killed"):
        patch.setattr(trainer, "train_calibration", fail_to_calibrate)
        sid.train(corpus_20_speakers, out=tmp_path / "ubm.sid", **SMALL_GMM_UBM)
    assert sid.load(tmp_path / "ubm.sid").calibration is None
    frame_extractions.clear()
    assert sid.train(corpus_20_speakers, **SMALL_GMM_UBM).calibration
    assert not frame_extractions


def test_cache_keys_do_not_depend_on_object_identity(
    background_corpus, tmp_path, frame_extractions
):
    first_vad, second_vad = LearnedVad(), LearnedVad()  # As in two processes.
    sid.train(background_corpus, vad=first_vad, store=tmp_path, **SMALL_GMM_UBM)
    frame_extractions.clear()
    sid.train(background_corpus, vad=second_vad, store=tmp_path, **SMALL_GMM_UBM)
    assert not frame_extractions


def test_other_settings_reuse_the_ubm_and_give_the_same_model(
    background_corpus, tmp_path, monkeypatch
):
    ubm_trainings = record_calls(monkeypatch, streams, "train_ubm")
    sid.train(background_corpus, store=tmp_path, norm="s", **SMALL_GMM_UBM)
    options = SMALL_GMM_UBM | {"relevance": 4, "top": 2, "adapt": ["variances"], "norm": "t"}
    reused = sid.train(background_corpus, store=tmp_path, **options)
    assert len(ubm_trainings) == 1
    assert compute_checksum(reused) == compute_checksum(sid.train(background_corpus, **options))


def test_another_rank_reuses_the_statistics(background_corpus, tmp_path, monkeypatch):
    options = {"n_components": 4, "frontends": [{"deltas": 0}], "augment": False}
    sid.train(background_corpus, store=tmp_path, rank=2, **options)
    accumulations = record_calls(monkeypatch, stages.StatisticsStage, "process_group")
    reused = sid.train(background_corpus, store=tmp_path, rank=3, **options)
    assert not accumulations
    expected = sid.train(background_corpus, rank=3, **options)
    assert compute_checksum(reused) == compute_checksum(expected)


def test_the_store_detects_changed_inputs(background_corpus, tmp_path, frame_extractions):
    corpus, store = shutil.copytree(background_corpus, tmp_path / "corpus"), tmp_path / "store"

    def train(**options):
        frame_extractions.clear()
        return compute_checksum(sid.train(corpus, store=store, **SMALL_GMM_UBM | options))

    first = train()
    assert frame_extractions
    assert train() == first and not frame_extractions
    assert train(n_components=8) != first and not frame_extractions
    assert train(frontends=[{"deltas": 1}]) != first and frame_extractions
    for path in store.glob("*.blocks"):
        os.truncate(path, 100)
    assert train() == first and frame_extractions
    # Other samples with the same size and modification time, as after `cp -p`.
    path = next(corpus.rglob("*.wav"))
    stat = path.stat()
    soundfile.write(path, np.flip(soundfile.read(path)[0]), 16_000)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert train() != first and frame_extractions


def test_only_old_and_unlocked_stores_are_deleted(background_corpus, private_cache):
    for name, age_days in ("stale", 8), ("locked", 8), ("recent", 1):
        directory = private_cache / name
        directory.mkdir(parents=True)
        (directory / "lock").touch()
        os.utime(directory, (time.time() - age_days * 86_400,) * 2)
    with FileLock(private_cache / "locked" / "lock"):
        sid.train(background_corpus, **SMALL_GMM_UBM)
    assert {path.name for path in private_cache.iterdir()} == {"locked", "recent"}
    shutil.rmtree(private_cache)


def test_files_with_speaker_data_are_private(background_corpus, tmp_path):
    store, model_path = tmp_path / "store", tmp_path / "model.sid"
    store.mkdir(0o755)
    model_path.touch(0o644)
    sid.train(background_corpus, store=store, out=model_path, norm="s", **SMALL_GMM_UBM)
    assert {path.stat().st_mode & 0o777 for path in (model_path, *store.iterdir())} == {0o600}


@pytest.mark.usefixtures("one_simulated_channel")
def test_a_missing_recording_does_not_remove_its_model_from_calibration(
    background_corpus, split, tmp_path
):
    system = sid.train(background_corpus, **SMALL_GMM_UBM)
    missing = sid.Recording("missing", tmp_path / "missing.wav", speaker=split.enroll[0].speaker)
    with pytest.warns(sid.SpeakerIdWarning, match="missing.wav: no such file"):
        calibrated = system.calibrate(
            split.trials, enroll=[*split.enroll, missing], test=split.test
        )
    counts = calibrated.calibration.describe()
    assert counts["targets"] == split.trials.labels.sum()
    assert counts["nontargets"] == (~split.trials.labels).sum()
