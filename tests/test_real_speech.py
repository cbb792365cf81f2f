"""End-to-end tests on real speech. They skip unless SPEAKERID_TEST_DATA is set."""

import csv
import json
import runpy
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import audio_kinds
import pytest
import soundfile

import speakerid as sid
from speakerid.data.recordings import Catalog

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")
REFERENCE_MODEL = "1272-128104"


@pytest.fixture(scope="module")
def dev(test_data):
    speech = test_data / "speech"
    return SimpleNamespace(
        trials=speech / "dev-trials.txt", enroll=speech / "dev/enroll", test=speech / "dev/test"
    )


def test_gmm_ubm_recipe_eer_on_dev_protocol(cli, test_data, dev, tmp_path):
    background = test_data / "speech/background"
    model, scores = tmp_path / "ubm.sid", tmp_path / "scores.txt"
    cli("train", background, "--method", "gmm-ubm", "--components", 512, "--out", model)
    recordings = "--enroll", dev.enroll, "--test", dev.test
    cli("score", dev.trials, "--model", model, *recordings, "--out", scores)
    result = json.loads(cli("evaluate", scores, "--trials", dev.trials, "--json").out)
    assert result["eer"] <= 0.068 and result["targets"] == 2782

    recipe = runpy.run_path(str(Path(__file__).parents[1] / "recipes/train_ubm.py"))
    recipe["train_model"](background, tmp_path / "recipe.sid", 512, calibrate=False, seed=0)
    assert (sid.load(tmp_path / "recipe.sid").ubm.means == sid.load(model).ubm.means).all()


def test_pretrained_error_rates_on_dev_protocol(dev):
    scores = sid.load().score(dev.trials, enroll=dev.enroll, test=dev.test)
    result = sid.evaluate(scores, intervals=False)
    assert result.eer <= 0.043
    assert result.min_dcf <= 0.3
    assert result.cllr - result.min_cllr <= 0.05


def test_galleries_with_one_accent_accept_few_impostors(test_data, tmp_path):
    system, directory = sid.load(), test_data / "speech/foreign"
    enrollments = list(Catalog(sid.read_recordings(directory / "enroll")).models().items())
    clips = sid.read_recordings(directory / "test")
    voiceprints = []
    for clip in clips:
        with suppress(sid.AudioError):  # A rejected clip counts as a miss.
            voiceprints.append((clip.speaker, system.voiceprint(clip)))
    results = []
    for index in range(6):  # Each speaker is enrolled in one gallery of ten.
        db = sid.SpeakerDatabase(tmp_path / f"{index}.db")
        db.enroll_all(dict(enrollments[index::6]))
        results += [(speaker, db.identify(vector).speaker) for speaker, vector in voiceprints]
    assert sum(expected == actual for expected, actual in results) >= 0.75 * len(clips)
    error_count = sum(actual not in (expected, None) for expected, actual in results)
    assert error_count <= 0.03 * len(results)


@pytest.mark.parametrize(
    "distort",
    [
        pytest.param(lambda samples: (samples, 24_000), id="wrong sample rate"),
        pytest.param(lambda samples: (samples[::-1], 16_000), id="reversed"),
        pytest.param(lambda samples: (samples[::3].repeat(3), 16_000), id="held samples"),
    ],
)
def test_distorted_recordings_of_different_speakers_do_not_match(dev, distort):
    system, paths_by_speaker, voiceprints = sid.load(), {}, []
    for path in sorted(dev.test.iterdir()):
        paths_by_speaker.setdefault(path.name.split("-")[0], path)
    for path in list(paths_by_speaker.values())[:20]:
        with suppress(sid.AudioError):  # Rejecting the audio is also correct.
            voiceprints.append(system.voiceprint(distort(soundfile.read(path)[0])))
    accepted = [system.compare(*pair).accepted for pair in combinations(voiceprints, 2)]
    assert len(accepted) > 50 and sum(accepted) <= 0.05 * len(accepted)


def test_single_digits_rank_true_speaker_first(test_data, tmp_path):
    db, directory = sid.SpeakerDatabase(tmp_path / "digits.db"), test_data / "speech/digits"
    for speaker_directory in (directory / "enroll").iterdir():
        db.enroll(speaker_directory.name, speaker_directory)
    clips = sid.read_recordings(directory / "test")
    is_correct = [db.identify(clip).candidates[0].speaker == clip.speaker for clip in clips]
    assert sum(is_correct) >= 0.8 * len(clips)


@pytest.fixture(scope="module")
def reference(dev, test_data, tmp_path_factory):
    """A database of the reference clip's speaker, and the decision on that clip."""
    db = sid.SpeakerDatabase(tmp_path_factory.mktemp("reference") / "one.db")
    db.enroll(REFERENCE_MODEL, dev.enroll / REFERENCE_MODEL)
    decision = db.verify(REFERENCE_MODEL, test_data / "inputs/audio/reference.wav")
    return SimpleNamespace(db=db, decision=decision)


def check_outcome(cli, reference, path, expected):
    result = cli("verify", REFERENCE_MODEL, path, "--db", reference.db.path, "--json")
    decision = json.loads(result.out)
    if expected == "refuse":
        assert result.status == 2 and "llr" not in decision
        assert path.name in result.err and result.err.count("\n") == 1
        return
    assert decision["narrowband"] == (expected == "narrow"), path.name
    assert ("truncated" in result.err) == (expected == "partial"), path.name
    if expected in ("same", "close"):
        reference_llr = reference.decision.llr
        tolerance = 0.1 if expected == "same" else max(abs(reference_llr) / 4, 1.5)
        assert decision["llr"] == pytest.approx(reference_llr, abs=tolerance), path.name
        assert decision["accepted"] == reference.decision.accepted


def test_sample_files_give_expected_outcomes(cli, reference, test_data):
    directory = test_data / "inputs/audio"
    rows = list(csv.DictReader((directory / "expected.csv").read_text().splitlines()))
    assert rows and reference.decision.accepted
    for row in rows:
        check_outcome(cli, reference, directory / row["file"], row["expect"])


@pytest.mark.parametrize("name", audio_kinds.EXPECTED)
def test_generated_file_gives_expected_outcome(cli, reference, test_data, tmp_path, name):
    samples, _ = soundfile.read(test_data / "inputs/audio/reference.wav")
    path = audio_kinds.write_test_file(name, tmp_path, samples)
    check_outcome(cli, reference, path, audio_kinds.EXPECTED[name])
