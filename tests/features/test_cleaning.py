from dataclasses import replace

import numpy as np
import pytest
import scipy.signal
import soxr
from signals import RATE, create_utterance, synthesize_noise, synthesize_tone

from speakerid.data.synthetic import SyntheticSpeaker
from speakerid.features.frontend import create_preprocessor
from speakerid.features.utterance import Utterance
from speakerid.features.vad import EnergyVad, LearnedVad, resolve_vad


def measure_residual_db(speech, added, preprocessor):
    """Return the level of `added` that remains after cleaning, independent of the gain."""
    cleaned = preprocessor.clean_samples(speech + added)
    gain = np.linalg.lstsq(np.column_stack([speech, added]), cleaned)[0][0]
    return 20 * np.log10((cleaned / gain - speech).std() / added.std())


def synthesize_buzz(frequency, n_harmonics, seconds=4):
    rng, times = np.random.default_rng(0), np.arange(seconds * RATE) / RATE
    phases = 2 * np.pi * np.outer(frequency * np.arange(1, n_harmonics + 1), times)
    buzz = rng.uniform(0.2, 1, n_harmonics) @ np.sin(phases + rng.uniform(0, 7, (n_harmonics, 1)))
    return (buzz / buzz.std()).astype(np.float32)


@pytest.mark.parametrize("vad", ["learned", "energy"])
@pytest.mark.parametrize("mains, harmonics", [(50, [1]), (60.1, [1, 2, 3]), (49.9, [1, 3, 5, 9])])
@pytest.mark.parametrize("level", [3, 0.3])
def test_hum_is_removed(speech, vad, mains, harmonics, level):
    hum = sum(synthesize_tone(4, mains * n) / n for n in harmonics) * level * speech.std()
    assert measure_residual_db(speech, hum, create_preprocessor(RATE, resolve_vad(vad))) < -15


def test_mains_removal_keeps_other_tones(speech):
    whistle = synthesize_tone(4, 437) * speech.std()
    assert measure_residual_db(speech, whistle, create_preprocessor(RATE, EnergyVad())) > -1


@pytest.mark.parametrize(
    "frequency, n_harmonics", [(50.02, 120), (59.9, 40), (217, 15), (5432.1, 1)]
)
def test_buzz_and_whine_are_removed_at_any_pitch(speech, frequency, n_harmonics):
    buzz = synthesize_buzz(frequency, n_harmonics) * speech.std() / 4
    assert measure_residual_db(speech, buzz, create_preprocessor(RATE, LearnedVad())) < -18


def test_buzz_is_removed_from_long_audio_and_not_added_to_digital_silence(speech):
    long_speech = np.tile(speech, 3)
    cleaned = create_utterance(
        np.pad(long_speech + synthesize_buzz(60, 30, 12) * long_speech.std(), RATE)
    ).cleaned
    assert np.corrcoef(cleaned[RATE:-RATE], long_speech)[0, 1] > 0.98
    assert np.ptp(cleaned[: RATE - 400]) == np.ptp(cleaned[400 - RATE :]) == 0


def test_speech_without_tones_is_unchanged(speech):
    noisy = speech + synthesize_noise(4, speech.std() / 10)
    assert np.corrcoef(create_utterance(noisy).cleaned, noisy)[0, 1] > 0.9999


def test_clicks_are_removed(speech):
    clicked = speech / 100
    clicked[[5000, 30_000, 30_001]] = 1, -1, 1
    difference = create_utterance(clicked).cleaned - create_utterance(speech).cleaned
    assert difference.std() < 0.1 * create_utterance(speech).cleaned.std()


def resample_twice(speech, source_rate, target_rate, method):
    samples = soxr.resample(speech, RATE, source_rate)
    times = np.arange(len(samples) * target_rate // source_rate) * source_rate / target_rate
    if method == "linear":
        samples = np.interp(times, np.arange(len(samples)), samples)
    elif method == "hold":
        samples = samples[times.astype(int)]
    elif method == "zeros":
        samples = samples[times.astype(int)] * (np.diff(times.astype(int), prepend=-1) > 0)
    else:
        samples = soxr.resample(samples, source_rate, target_rate)
    return soxr.resample(samples, target_rate, RATE)


@pytest.mark.parametrize("method", ["linear", "hold", "zeros", "sinc"])
@pytest.mark.parametrize("target_rate", [16_000, 44_100, 48_000])
@pytest.mark.parametrize("source_rate", [8000, 11_025])
def test_upsampled_audio_is_narrowband(speech, source_rate, target_rate, method):
    assert create_utterance(resample_twice(speech, source_rate, target_rate, method)).is_narrow


def test_bandwidth_is_measured_on_speech_frames(speech):
    bandpass = scipy.signal.butter(6, [300, 3400], "bandpass", fs=RATE, output="sos")
    filtered = scipy.signal.sosfilt(bandpass, speech)
    assert not create_utterance(speech).is_narrow
    assert not create_utterance(speech + synthesize_buzz(100, 79) * speech.std() / 3).is_narrow
    assert create_utterance(filtered).is_narrow
    assert create_utterance(np.r_[synthesize_noise(1, speech.std()), filtered]).is_narrow


def test_upsampling_detection_can_be_disabled(speech):
    mirrored = create_utterance(resample_twice(speech, 8000, RATE, "hold"))
    settings = replace(mirrored.preprocessor, find_upsampling=False)
    assert not Utterance(mirrored.samples, settings).is_narrow


def test_constant_pitch_is_rarely_classified_as_upsampled():
    clips = (SyntheticSpeaker.from_seed(seed).synthesize(3, 0) for seed in range(40))
    assert sum(create_utterance(samples).is_narrow for samples in clips) <= 4
