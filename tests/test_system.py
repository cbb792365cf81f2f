"""The description, MAP settings and frame scores of a system."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

import speakerid as sid

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")
ISV_PATH = Path(__file__).parent / "formats" / "2" / "isv.sid"
SMALL_GMM_UBM = {"method": "gmm-ubm", "n_components": 8}


@pytest.fixture(scope="module")
def gmm_ubm(background_corpus):
    return sid.train(background_corpus, **SMALL_GMM_UBM)


@pytest.fixture(scope="module")
def clips(speaker_corpus):
    return [speaker_corpus / "voice2-01" / day / "01.wav" for day in ("day1", "day2")]


def test_info_shows_map_settings_only_for_gmm_ubm(cli, gmm_ubm, tmp_path):
    path = tmp_path / "ubm.sid"
    gmm_ubm.with_map_settings(relevance=4, adapt=["means", "weights"], top=None).save(path)
    text = cli("info", path).out
    for expected in "means, weights, with relevance 4", "all components", "n_cepstra=20":
        assert expected in text
    for inapplicable in "rank", "Streams", "Score normalization", "None":
        assert inapplicable not in text
    settings = json.loads(cli("info", path, "--json").out)
    assert (settings["relevance"], settings["top"]) == (4, None)
    assert settings["adapt"] == ["means", "weights"]

    text = cli("info", ISV_PATH).out
    assert "rank 3" in text and "high=3900" in text and "relevance" not in text


@pytest.mark.parametrize(
    ("norm", "settings"),
    [
        ("none", {"relevance": 3, "adapt": ("means", "variances"), "top": None}),
        ("z", {"relevance": 3, "adapt": ("means", "variances")}),
        ("s", {"top": 2}),
    ],
)
def test_changing_map_settings_equals_training_with_them(background_corpus, clips, norm, settings):
    original = sid.train(background_corpus, norm=norm, **SMALL_GMM_UBM)
    expected = sid.train(background_corpus, norm=norm, **SMALL_GMM_UBM, **settings).compare(*clips)
    assert original.with_map_settings(**settings).compare(*clips).score == expected.score
    assert original.compare(*clips).score != expected.score


@pytest.mark.usefixtures("one_simulated_channel")
def test_only_a_change_of_map_settings_removes_the_calibration(gmm_ubm, split):
    calibrated = gmm_ubm.calibrate(split.trials, enroll=split.enroll, test=split.test)
    assert calibrated.with_map_settings(relevance=10, adapt="means") is calibrated
    with pytest.warns(sid.SpeakerIdWarning, match="not LLRs"):
        assert calibrated.with_map_settings(relevance=8).score_kind == "raw"


def test_inapplicable_map_settings_are_rejected(gmm_ubm, background_corpus):
    t_norm = sid.train(background_corpus, norm="t", **SMALL_GMM_UBM)
    for system, settings, message in [
        (sid.load(ISV_PATH), {"relevance": 4}, "only to the method gmm-ubm, not isv"),
        (t_norm, {"relevance": 4}, "t-norm cohort were adapted with relevance 10"),
        (gmm_ubm, {"relevance": 0}, "relevance is 0"),
        (gmm_ubm, {"rank": 4}, "'rank' is not a MAP setting"),
    ]:
        with pytest.raises(sid.SpeakerIdError, match=message):
            system.with_map_settings(**settings)


def test_frame_scores_are_likelihood_ratios_at_the_times_of_speech(gmm_ubm, clips):
    exact = gmm_ubm.with_map_settings(top=None)
    samples, rate = soundfile.read(clips[1])
    test = np.concatenate([np.zeros(2 * rate), samples]), rate
    llrs, times = exact.score_frames(clips[0], test)

    frames = exact.frontend.read(test, vad=exact.fusion.preprocessor)
    speaker = exact.first_gmm.gmm(exact.fusion.accumulate(clips[0]).stats.streams[0])
    expected = speaker.log_likelihoods(frames) - exact.ubm.log_likelihoods(frames)
    np.testing.assert_allclose(llrs, expected, atol=0.01)
    assert llrs.mean() == pytest.approx(exact.compare(clips[0], test).score, abs=1e-4)
    assert times.shape == llrs.shape and (np.diff(times) > 0).all()
    assert times[0] > 1.9 and times[-1] < 5


def test_frame_scores_pool_a_directory_and_need_gmm_ubm(gmm_ubm, clips):
    directory = clips[0].parent
    expected = gmm_ubm.score_frames(sorted(directory.iterdir()), clips[1]).llrs
    np.testing.assert_array_equal(gmm_ubm.score_frames(directory, clips[1]).llrs, expected)
    with pytest.raises(sid.SpeakerIdError, match="need the method gmm-ubm, not isv"):
        sid.load(ISV_PATH).score_frames(*clips)
