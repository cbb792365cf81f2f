"""Files of each released format keep their results.

Never regenerate the fixture files. Add a directory for each new format.
"""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile

import speakerid as sid
from speakerid.data.audio import as_source
from speakerid.data.synthetic import SyntheticSpeaker
from speakerid.diarization.settings import DiarizationSettings
from speakerid.features.vad import EnergyVad, LearnedVad
from speakerid.formats import database_v1, model_v2

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")
FORMATS = Path(__file__).parent
MODEL_NAMES = "gmm-ubm.sid", "isv.sid", "ivector.sid"
FINGERPRINTS = {
    "1/features.sid": "d7e39d448e2b5c04",
    "1/gmm-ubm.sid": "2e73ceb75fc37669",
    "1/isv.sid": "e1d56d54b9f91680",
    "1/ivector.sid": "42bddedde03d0083",
    "2/gmm-ubm.sid": "79ba0cfff06e8ce1",
    "2/isv.sid": "0771946f3c5c5aed",
    "2/ivector.sid": "3b096c34869c94da",
}


@pytest.fixture
def clips(tmp_path):
    """The synthetic enrollment and test recordings with which the files were created."""
    paths = tmp_path / "enrolled.flac", tmp_path / "test.flac"
    for seed, path in enumerate(paths):
        soundfile.write(path, SyntheticSpeaker.from_seed(5).synthesize(1.5, seed), 16_000)
    return paths


def read_expected(version, name, tolerance):
    expected = json.loads((FORMATS / str(version) / "expected.json").read_text())
    return pytest.approx(expected[name], abs=tolerance)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_model_of_format_1_keeps_its_score(name, clips):
    system = sid.load(FORMATS / "1" / name)
    if system.calibration:  # Loading replaces the model's energy VAD with the learned VAD.
        assert isinstance(system.fusion.preprocessor.vad, LearnedVad)
        assert system.compare(*clips).score == read_expected(1, name, 0.5)
        preprocessor = replace(
            system.fusion.preprocessor, vad=EnergyVad(), tones="mains", keep_margin=True
        )
        system = replace(system, fusion=replace(system.fusion, preprocessor=preprocessor))
    assert system.compare(*clips).score == read_expected(1, name, 0.03)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_model_of_format_2_keeps_its_score(name, clips):
    system = sid.load(FORMATS / "2" / name)
    assert system.compare(*clips).score == read_expected(2, name, 0.03)
    assert system.diarization == DiarizationSettings()


def test_a_calibration_of_format_2_keeps_its_results_when_saved_again(clips):
    released = sid.load(FORMATS / "2" / "isv.sid")
    decision = released.compare(*clips)
    assert decision.llr == read_expected(2, "isv.sid llr", 0.03)
    assert decision.threshold == read_expected(2, "isv.sid threshold", 0.03)
    assert sid.System.read(released.to_bytes()).compare(*clips) == decision


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_a_released_model_keeps_its_fingerprint(name):
    system = sid.load(FORMATS / name)
    assert system.fingerprint.hex().startswith(FINGERPRINTS[name])
    assert sid.System.read(system.to_bytes()).fingerprint == system.fingerprint


def test_a_released_voiceprint_works_with_and_without_its_calibration(clips):
    system, voiceprint = sid.load(FORMATS / "2" / "isv.sid"), np.load(FORMATS / "2/voiceprint.npy")
    assert system.compare(voiceprint, clips[1]).llr == read_expected(2, "isv.sid llr", 0.03)
    uncalibrated = replace(system, calibration=None)
    assert uncalibrated.compare(voiceprint, clips[1]).score == read_expected(2, "isv.sid", 0.03)


def test_a_voiceprint_of_another_model_names_that_model(clips):
    system, voiceprint = sid.load(FORMATS / "1" / "isv.sid"), np.load(FORMATS / "2/voiceprint.npy")
    with pytest.raises(sid.SpeakerIdError, match="fingerprint 0771946f instead of e1d56d54; load"):
        system.compare(voiceprint, clips[1])
    voiceprint[4:12] = list(model_v2.PRETRAINED_FINGERPRINT)
    with pytest.raises(sid.SpeakerIdError, match=r"git show 988443d:speakerid/starter\.sid"):
        system.compare(voiceprint, clips[1])


@pytest.mark.parametrize(("version", "tolerance"), [(1, 0.5), (2, 0.03)])
def test_a_released_database_keeps_its_llr_and_accepts_enrollment(
    version, tolerance, clips, tmp_path
):
    database = sid.SpeakerDatabase(shutil.copy(FORMATS / str(version) / "speakers.db", tmp_path))
    assert database.verify("ann", clips[1]).llr == read_expected(version, "speakers.db", tolerance)
    enrollment = database.enroll("ann", clips[1])
    assert enrollment.total_seconds > enrollment.speech_seconds
    assert database.speakers()[0].recordings == 2


def test_a_database_of_format_2_keeps_its_gallery_threshold(clips, tmp_path):
    database = sid.SpeakerDatabase(shutil.copy(FORMATS / "2" / "speakers.db", tmp_path))
    assert database.identify(clips[1]).threshold == read_expected(2, "speakers.db threshold", 0.03)


def test_digests_of_format_1_hash_every_251st_sample():
    samples = np.random.default_rng(0).integers(-9000, 9000, 20_000, np.int16)
    floats = (samples[::251] / 32768).astype("<f4")
    digest = database_v1.compute_digest(as_source((samples, 22_050)), None)
    assert digest == hashlib.sha256(floats.tobytes()).digest()
