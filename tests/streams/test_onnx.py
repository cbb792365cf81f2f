"""Systems that are fused with an external network."""

import json
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import soxr
from onnx_models import DIMENSIONS, NEMO_METADATA, build_network, save_network

import speakerid as sid
from speakerid.calibration import CALIBRATIONS
from speakerid.calibration.network import NetworkCalibration, compute_cohort_impostor_scores
from speakerid.calibration.network_cohort import compute_wccn
from speakerid.data.synthetic import SyntheticSpeaker
from speakerid.formats.campplus_v2 import read_campplus_calibration
from speakerid.formats.records import restore_part
from speakerid.scoring import networks
from speakerid.scoring.fusion import FusedStream
from speakerid.scoring.normalization import Cohort
from speakerid.streams import OnnxStream
from speakerid.streams.base import l2_normalize
from speakerid.streams.network import Network

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")


@pytest.fixture(scope="module")
def network_path(tmp_path_factory):
    return save_network(build_network(), tmp_path_factory.mktemp("network") / "small.onnx")


@pytest.fixture(scope="module")
def small_model_path(background_corpus, build_shared):
    """An uncalibrated ISV model with one stream."""

    def train(directory):
        options = {"frontends": [{"high": 3900}], "n_components": 16}
        sid.train(background_corpus, out=directory / "model.sid", **options)

    return build_shared("one-stream", train) / "model.sid"


@pytest.fixture(scope="module")
def fused_system(small_model_path, network_path):
    return sid.load(small_model_path, network=network_path)


@pytest.fixture(scope="module")
def clips(speaker_corpus):
    """Two clips of one speaker, and one of another."""
    names = "voice2-01/day1/01.wav", "voice2-01/day2/01.wav", "voice2-02/day1/01.wav"
    return [speaker_corpus / name for name in names]


@pytest.fixture(scope="module")
def corpus_33_speakers(build_corpus):
    return build_corpus(speakers=33, sessions=3, clips=1, seconds=2, seed=3)


@pytest.fixture
def embedded_windows(monkeypatch):
    """The duration and the sample rate of each call of `Network.embed`."""
    windows, embed = [], Network.embed

    def record_window(self, samples, rate):
        windows.append(SimpleNamespace(seconds=len(samples) / rate, rate=rate))
        return embed(self, samples, rate)

    monkeypatch.setattr(Network, "embed", record_window)
    return windows


@pytest.mark.parametrize(
    "metadata",
    [
        {},
        {"sample_rate": "8000"},
        {"framework": "wespeaker", "normalize_samples": "0"},
        NEMO_METADATA,
    ],
    ids=["3d-speaker", "8 kHz", "wespeaker", "nemo"],
)
def test_each_kind_of_export_is_fused(metadata, calibrated_system, clips, tmp_path, capfd):
    path = save_network(build_network(**metadata), tmp_path / "network.onnx")
    fused = calibrated_system.with_network(path)
    assert (fused.method, fused.calibration) == ("isv + onnx", None)
    assert fused.describe()["network"]["cohort"] is None
    target, nontarget = (fused.compare(clips[0], clip).score for clip in clips[1:])
    assert target > nontarget and target != calibrated_system.compare(*clips[:2]).score
    assert not capfd.readouterr().err


def test_a_network_inside_a_model_file_is_validated(fused_system, clips):
    invalid_network = Network(build_network(language=None).SerializeToString())
    stream = replace(fused_system.fusion.find_stream(OnnxStream), network=invalid_network)
    fusion = networks.replace_network_stream(fused_system.fusion, FusedStream(stream))
    with pytest.raises(sid.SpeakerIdError, match="lacks language"):
        sid.System.read(sid.System(fusion).to_bytes()).embed(clips[0])


def test_a_missing_file_and_a_model_without_audio_are_rejected(
    cli, network_path, clips, fused_system
):
    result = cli("compare", *clips[:2], "--network", "nowhere.onnx")
    assert result.status == 2 and "nowhere.onnx: cannot read" in result.err
    with pytest.raises(sid.SpeakerIdError, match="needs audio"):
        sid.System.from_ubm(fused_system.ubm).with_network(network_path)


def test_databases_and_models_keep_a_copy_of_the_network(
    cli, small_model_path, clips, tmp_path, monkeypatch
):
    temporary_directory, database_path = tmp_path / "temporary", tmp_path / "speakers.db"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    network_path = save_network(build_network(seed=5), tmp_path / "network.onnx")
    system = sid.load(small_model_path, network=network_path)
    system.save(tmp_path / "fused.sid")
    options = "--db", database_path, "--model", small_model_path, "--network", network_path
    assert cli("enroll", clips[0], "--name", "ann", *options).status == 0
    network_path.unlink()

    expected = system.compare(*clips[:2]).score
    options = "--db", database_path, "--threshold", expected - 0.01, "--json"
    result = cli("verify", "ann", clips[1], *options)
    assert result.status == 0 and json.loads(result.out)["score"] == pytest.approx(expected, 1e-3)
    assert sid.load(tmp_path / "fused.sid").compare(*clips[:2]).score == expected
    assert not list(temporary_directory.iterdir())


def test_a_database_accepts_only_exports_of_its_network(fused_system, clips, tmp_path):
    path = tmp_path / "speakers.db"
    sid.SpeakerDatabase(path, fused_system).enroll("ann", clips[0])
    export = save_network(build_network(language="another word"), tmp_path / "export.onnx")
    assert sid.SpeakerDatabase(path, network=export).verify("ann", clips[1], threshold=-99)
    other = save_network(build_network(seed=1), tmp_path / "other.onnx")
    with pytest.raises(sid.SpeakerIdError, match="model or network"):
        sid.SpeakerDatabase(path, network=other)


def test_moving_a_database_adds_a_network(
    cli, small_model_path, network_path, fused_system, clips, tmp_path
):
    old_path, new_path = tmp_path / "old.db", tmp_path / "new.db"
    sid.SpeakerDatabase(old_path, small_model_path).enroll("ann", clips[0])
    result = cli("verify", "ann", clips[1], "--db", old_path, "--network", network_path)
    assert result.status == 2 and "speakers move" in result.err
    options = "--model", small_model_path, "--network", network_path
    assert cli("speakers", "move", "--db", old_path, "--out", new_path, *options).status == 0
    score = sid.SpeakerDatabase(new_path).verify("ann", clips[1]).score
    assert score == pytest.approx(fused_system.compare(*clips[:2]).score, 1e-3)


def test_removing_a_recording_restores_the_score(fused_system, clips, tmp_path):
    database = sid.SpeakerDatabase(tmp_path / "speakers.db", fused_system)
    database.enroll("ann", clips[0])
    expected = database.verify("ann", clips[1]).score
    (recording_id,) = database.enroll("ann", clips[2], force=True).recordings
    assert database.verify("ann", clips[1]).score != expected
    database.remove_recording("ann", recording_id)
    assert database.verify("ann", clips[1]).score == expected


def test_probe_audio_is_embedded_once(fused_system, clips, speech, tmp_path, embedded_windows):
    database = sid.SpeakerDatabase(tmp_path / "speakers.db", fused_system)
    database.enroll("ann", clips[0])
    database.enroll("bob", (speech[::2], 8000))
    embedded_windows.clear()
    database.identify(clips[1])
    assert len(embedded_windows) == 1


def test_only_speech_is_embedded_in_short_windows(fused_system, embedded_windows):
    speech = SyntheticSpeaker.from_seed(1).synthesize(25, 0)
    fused_system.embed((np.concatenate([np.zeros(20 * 16_000), speech]), 16_000))
    durations = [window.seconds for window in embedded_windows]
    assert max(durations) <= 10 and 20 < sum(durations) < 26


def test_only_the_given_segments_are_embedded(fused_system, embedded_windows, tmp_path):
    audio = SyntheticSpeaker.from_seed(1).synthesize(8, 0), 16_000
    database = sid.SpeakerDatabase(tmp_path / "speakers.db", fused_system)
    database.enroll("ann", audio, segments=[sid.Segment(2, 5)])
    assert 2 < max(window.seconds for window in embedded_windows) <= 3


def test_audio_with_a_spectral_image_is_downsampled(fused_system, speech, embedded_windows):
    call = soxr.resample(speech, 2, 1)
    interpolated = np.interp(np.arange(len(speech)) / 2, np.arange(len(call)), call)
    for samples in speech, interpolated:
        fused_system.embed((samples, 16_000))
    assert [window.rate for window in embedded_windows] == [16_000, 8000]


def test_quiet_audio_is_amplified_to_min_level(fused_system, speech):
    louder, quieter = (
        fused_system.embed((speech * gain, 16_000))[-DIMENSIONS:] for gain in (1e-2, 1e-4)
    )
    np.testing.assert_allclose(louder, quieter, atol=0.01 * np.abs(louder).max())


def test_threads_forks_and_pickles_give_the_same_scores(
    fused_system, clips, split, trial_arguments, tmp_path
):
    copy = pickle.loads(pickle.dumps(fused_system))
    with ThreadPoolExecutor(4) as threads:
        scores = set(threads.map(lambda _: copy.compare(*clips[:2]).score, range(12)))
    assert scores == {fused_system.compare(*clips[:2]).score}

    fused_system.save(tmp_path / "fused.sid")
    options = "--model", tmp_path / "fused.sid", "--jobs", "2", "--out", tmp_path / "scores.txt"
    command = [sys.executable, "-m", "speakerid", "score", *trial_arguments, *options]
    subprocess.run(command, check=True)
    expected = fused_system.score(split.trials, enroll=split.enroll, test=split.test, jobs=1).values
    np.testing.assert_allclose(np.loadtxt(tmp_path / "scores.txt", usecols=2), expected, atol=1e-3)


def test_wccn_whitens_the_within_speaker_covariance():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(4, 4))
    groups = [10 * rng.normal(size=4) + rng.normal(size=(3, 4)) @ mixing for _ in range(50)]
    whitened = np.array(groups) @ compute_wccn(groups, shrinkage=0)
    covariance = sum(np.cov(group.T) for group in whitened)
    np.testing.assert_allclose(covariance / covariance[0, 0], np.eye(4), atol=1e-9)
    shrunk = compute_wccn(groups, shrinkage=1e6)
    np.testing.assert_allclose(shrunk / shrunk[0, 0], np.eye(4), atol=1e-5)


@pytest.mark.usefixtures("one_simulated_channel")
def test_calibration_builds_a_cohort_from_other_speakers(
    cli, model_path, network_path, corpus_33_speakers, clips, tmp_path
):
    split, fused_path = sid.split_trials(corpus_33_speakers), tmp_path / "fused.sid"
    split.write(tmp_path)
    lists = "--enroll", tmp_path / "enroll.csv", "--test", tmp_path / "test.csv"
    options = "--model", model_path, "--network", network_path, "--out", fused_path
    assert cli("calibrate", tmp_path / "trials.txt", *lists, *options).status == 0
    assert "cohort of 33" in cli("info", fused_path).out  # 11 speakers at three speeds.
    fused = sid.load(fused_path)
    assert fused.calibration.describe()["targets"] == split.trials.labels.sum() * 22 // 33
    assert [fused.compare(clips[0], clip).accepted for clip in clips[1:]] == [True, False]
    assert sid.load(fused_path, network=network_path).calibration


@pytest.mark.usefixtures("one_simulated_channel")
def test_a_database_with_a_network_can_be_calibrated(
    cli, fused_system, trial_arguments, clips, tmp_path
):
    path = tmp_path / "speakers.db"
    sid.SpeakerDatabase(path, fused_system).enroll("ann", clips[0])
    assert cli("verify", "ann", clips[1], "--db", path).status == 2
    assert cli("calibrate", *trial_arguments, "--db", path).status == 0
    results = [cli("verify", "ann", clip, "--db", path) for clip in clips[1:]]
    assert [result.status for result in results] == [0, 1]


def test_training_with_a_network_gives_a_cohort_and_thresholds(
    cli, network_path, corpus_33_speakers, clips, tmp_path
):
    options = "--method", "gmm-ubm", "--components", "8", "--norm", "s", "--network", network_path
    assert cli("train", corpus_33_speakers, *options, "--out", tmp_path / "model.sid").status == 0
    system = sid.load(tmp_path / "model.sid")
    assert system.method == "gmm-ubm + onnx"
    assert system.describe()["network"]["cohort"] == 22 * 3  # Without the held-out speakers.
    assert [system.compare(clips[0], clip).accepted for clip in clips[::2]] == [True, False]


@pytest.fixture(scope="module")
def network_with_cohort(network_path):
    models = l2_normalize(np.random.default_rng(0).normal(size=(60, DIMENSIONS))).astype(np.float32)
    cohort = Cohort("adaptive-s", models, min_nearest=20)
    return FusedStream(OnnxStream.from_network(Network.open(network_path)), cohort)


def test_cohort_impostor_scores_exclude_the_scored_member(network_with_cohort):
    stream, models = network_with_cohort.stream, network_with_cohort.cohort.models
    raw_score, z_scores = stream.score(models, np.array([0]), models[1]).item(), []
    for index in 0, 1:
        others = np.delete(np.arange(len(models)), index)
        highest = np.sort(stream.score(models, others, models[index]))[-20:]
        z_scores.append((raw_score - highest.mean()) / highest.std())
    scores = compute_cohort_impostor_scores(network_with_cohort)
    assert len(scores) == 60 * 59 / 2 and scores[0] == pytest.approx(np.mean(z_scores), abs=1e-4)


def test_network_calibration_averages_standardized_scores_with_capped_gain(
    calibrated_system, network_with_cohort, clips
):
    fusion = networks.replace_network_stream(calibrated_system.fusion, network_with_cohort)
    calibration = NetworkCalibration.from_cohort(calibrated_system.calibration, fusion)
    fused = sid.System.read(sid.System(fusion, calibration).to_bytes())

    def score_trial(system, test):
        model, probe = (system.fusion.model(system.accumulate(c).stats) for c in (clips[0], test))
        return system.fusion.score(model, probe)

    for test in clips[1:]:
        base_trial = score_trial(calibrated_system, test)
        base = calibration.base.standardize_scores(base_trial)
        trial = score_trial(fused, test)
        network = (trial.stream_scores[:, -1] - calibration.location) / calibration.scale
        standardized = fused.calibration.standardize_scores(trial)
        assert standardized == pytest.approx(min((base + 2 * network) / 3, base + 1))
        inflated_scores = trial.stream_scores + 100 * np.eye(len(fusion.streams))[-1]
        inflated = trial._replace(
            scores=np.vecdot(inflated_scores, trial.weights), stream_scores=inflated_scores
        )
        assert fused.calibration.standardize_scores(inflated) == pytest.approx(base + 1)
        decision = fused.compare(clips[0], test, far=0.05)
        base_calibrated = calibration.base.apply(base_trial)
        base_threshold = base_calibrated.compute_thresholds(0.05, 0.05)
        base_margin = (base_trial.scores - base_threshold) / base_calibrated.scales
        assert decision.accepted == (base_margin + standardized - base >= 0)
        assert decision.accepted == (decision.llr >= decision.threshold)

        for quality in inflated.model_quality, inflated.test_quality:
            quality["narrowband"] = 1
        base_trial = base_trial._replace(
            model_quality=inflated.model_quality, test_quality=inflated.test_quality
        )
        expected = calibration.base.standardize_scores(base_trial) + np.log10(2)
        assert fused.calibration.standardize_scores(inflated) == pytest.approx(expected)


def test_the_released_model_keeps_its_calibration_with_campplus():
    assert len(restore_part(read_campplus_calibration(), CALIBRATIONS).stream_weights) == 11


def test_any_export_of_campplus_identifies_real_speakers(test_data, small_model_path, tmp_path):
    model = onnx.load(test_data / "networks/campplus.onnx")
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "count_include_pad":
                attribute.i = 1
    export_path = save_network(model, tmp_path / "export.onnx")
    database = sid.SpeakerDatabase(tmp_path / "speakers.db", network=export_path)
    directories = {
        path.name.split("-")[0]: path for path in sorted(test_data.glob("speech/dev/enroll/*"))
    }
    enrolled, impostors = list(directories)[:4], list(directories)[4:12]
    database.enroll_all({name: directories[name] for name in enrolled})
    for name in enrolled + impostors:
        clip = min(test_data.glob(f"speech/dev/test/{name}-*"))
        assert database.identify(clip).speaker == (name if name in enrolled else None)

    uncalibrated = sid.load(small_model_path, network=export_path)
    assert uncalibrated.describe()["network"]["cohort"] and not uncalibrated.calibration
