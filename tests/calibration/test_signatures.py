"""The auxiliary features of a calibration, as a stored model computes them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import soundfile
import soxr

import speakerid as sid
from speakerid.augmentation.channels import change_speed
from speakerid.calibration import acoustics
from speakerid.calibration.features import gather_inputs
from speakerid.calibration.signatures import AcousticFeatures
from speakerid.scoring.stats import ScoredTrials, SpeakerStats

FORMATS = Path(__file__).parents[1] / "formats"
SYSTEM = sid.load(FORMATS / "2" / "isv.sid")


@pytest.fixture(scope="module")
def clips(speaker_corpus):
    """One clip of each of two speakers."""
    directories = sorted(speaker_corpus.iterdir())[:2]
    return [soundfile.read(min(directory.rglob("*.wav")))[0] for directory in directories]


def score_pair(first, second):
    fusion = SYSTEM.fusion
    model, probe = (
        fusion.model(fusion.accumulate((samples, 16_000)).stats) for samples in (first, second)
    )
    return fusion.score(model, probe)


def reverberate(samples, seed):
    response = np.random.default_rng(seed).normal(size=200) * np.exp(-np.arange(200) / 60)
    return scipy.signal.fftconvolve(samples, response) / 20


def test_features_are_computed_only_for_a_calibration_that_uses_them(clips):
    def detect_features(system):
        stats = system.fusion.accumulate((clips[0], 16_000)).stats
        return "crest_db" in stats.measures, system.fusion.model(stats).signatures.size > 0

    assert detect_features(SYSTEM) == (True, True)
    assert detect_features(replace(SYSTEM, calibration=None)) == (False, False)
    assert detect_features(sid.load(FORMATS / "1" / "isv.sid")) == (False, False)


def test_fine_structure_depends_on_the_room_and_not_the_speaker(clips):
    same_room = score_pair(reverberate(clips[0], 0), reverberate(clips[1], 0))
    same_speaker = score_pair(reverberate(clips[0], 0), reverberate(clips[0], 1))
    assert same_room.signature_similarity["ripple"] > 0.6
    assert abs(same_speaker.signature_similarity["ripple"]) < 0.4


def test_the_cepstral_trajectory_depends_on_the_text(clips):
    assert score_pair(clips[0], change_speed(clips[0], 1.1)).signature_similarity["contour"] > 0.6
    assert abs(score_pair(clips[0], clips[1]).signature_similarity["contour"]) < 0.4


def test_noise_reduces_the_dynamic_range_mostly_in_its_band(clips):
    sections = scipy.signal.butter(8, 4500, "highpass", fs=16_000, output="sos")
    noise = scipy.signal.sosfilt(sections, np.random.default_rng(0).normal(size=len(clips[0])))
    trial = score_pair(clips[0], clips[0] + noise * clips[0].std() / 3)
    high, low = (
        trial.model_quality[name] - trial.test_quality[name]
        for name in ("high_range_db", "low_range_db")
    )
    assert high > 15 and high > 2 * low


def test_clipping_lowers_the_crest_factor_and_gain_changes_no_measure(clips):
    limit = clips[0].std()
    clipped = score_pair(clips[0], clips[0].clip(-limit, limit))
    assert clipped.model_quality["crest_db"] - clipped.test_quality["crest_db"] > 5
    attenuated = score_pair(clips[0], clips[0] / 8)
    for name in acoustics.MEASURE_NAMES:
        assert attenuated.test_quality[name] == pytest.approx(
            attenuated.model_quality[name], abs=0.2
        )


def test_aliasing_correlates_the_high_band_with_the_low_band(clips):
    lowpassed = scipy.signal.lfilter(*scipy.signal.butter(2, 700, fs=16_000), clips[0])
    nearest_indices = np.arange(len(lowpassed) - 1) * 22_050 // 16_000
    trial = score_pair(lowpassed, soxr.resample(lowpassed, 16_000, 22_050)[nearest_indices])
    assert trial.test_quality["high_tilt_db"] > trial.model_quality["high_tilt_db"] + 5
    assert trial.test_quality["high_freedom_db"] < trial.model_quality["high_freedom_db"]


def test_disagreement_is_the_weighted_deviation_of_the_stream_scores():
    stream_scores, weights = np.array([[1.0, 5, 0], [3, 3, 0]]), np.array([[0.75, 0.25, 0]] * 2)
    no_fields = np.zeros(2, np.dtype([]))
    scores = np.vecdot(stream_scores, weights)
    trials = ScoredTrials(scores, stream_scores, weights, no_fields, no_fields, no_fields)
    np.testing.assert_allclose(gather_inputs(trials, (), ("disagreement",))[0, :, 0], [3**0.5, 0])


def test_similarity_is_the_mean_cosine_of_the_sources_in_the_band():
    class IdentityStream:
        def __init__(self):
            self.empty = {"a": np.zeros(2), "b": np.zeros(1)}

        def signatures(self, stats):
            return stats

    class Features(AcousticFeatures):
        signature_sizes = {"a": 2}  # noqa: RUF012

    features = Features([IdentityStream()], band_mask=np.array([[True], [False]]))

    def pack_signatures(utterance_a, stream_a, stream_b):
        stream_stats = {"a": np.array(stream_a), "b": np.array(stream_b)}
        stats = SpeakerStats((stream_stats,), signatures={"a": np.array(utterance_a)})
        return features.pack_signatures(stats, [True])

    model, probe = pack_signatures([3, 4], [1, 0], [-2]), pack_signatures([6, 8], [0, 1], [5])
    similarity = features.compare_signatures(model[None], np.array([0, 0]), probe, np.array([0, 1]))
    np.testing.assert_allclose(similarity.tolist(), [(0.5, -1), (1, 0)], atol=0.01)
