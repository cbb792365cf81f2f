import numpy as np
import pytest
import scipy.signal
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st
from signals import RATE, create_utterance, synthesize_noise, synthesize_tone

import speakerid as sid
from speakerid.data.synthetic import SyntheticSpeaker
from speakerid.features.energy import estimate_noise_floor
from speakerid.features.frontend import create_preprocessor
from speakerid.features.utterance import Preprocessor, Utterance
from speakerid.features.vad import EnergyVad, LearnedVad
from speakerid.features.vad_network import (
    LOOK_AHEAD,
    LOOK_BACK,
    N_BANDS,
    N_INPUTS,
    RESIDUAL_TAPS,
    PackedNetwork,
    compute_inputs,
)
from speakerid.formats.records import to_builtins


def synthesize_melody(seconds):
    """Return plucked notes with five harmonics."""
    pitches = 220 * 2 ** (np.random.default_rng(0).integers(0, 15, int(4 * seconds)) / 12)
    envelope = np.exp(-np.arange(RATE // 4) / 2500)
    notes = [
        sum(synthesize_tone(0.25, harmonic * pitch) / harmonic for harmonic in range(1, 6))
        * envelope
        for pitch in pitches
    ]
    return np.concatenate(notes)


NONSPEECH_SIGNALS = {
    "silence": np.zeros(RATE),
    "a constant": np.full(RATE, 0.3),
    "white noise": synthesize_noise(30),
    "brown noise": scipy.signal.lfilter([1], [1, -0.99], synthesize_noise(30)),
    "noise that fades in": synthesize_noise(3) * np.linspace(0, 1, 3 * RATE),
    "noise between silences": np.pad(synthesize_noise(3), RATE),
    "a burst of noise": np.pad(synthesize_noise(0.8), RATE),
    "a tone": synthesize_tone(3, 440),
    "a tone in noise": synthesize_tone(3, 440) + synthesize_noise(3, 0.1),
    "beeps": np.tile(np.pad(synthesize_tone(0.15, 1000), 2000), 6),
    "dialling": np.tile(np.pad(synthesize_tone(0.1, 697) + synthesize_tone(0.1, 1336), 800), 9),
    "hum": synthesize_tone(3, 50) + synthesize_tone(3, 150) / 2,
    "a click": np.pad([1.0], RATE),
    "a twentieth of a second": synthesize_noise(0.05),
}


@pytest.mark.parametrize("vad", ["learned", "energy"])
@pytest.mark.parametrize("name", NONSPEECH_SIGNALS)
def test_nonspeech_is_rejected(name, vad):
    with pytest.raises(sid.AudioError, match=r"silent|no speech|too short") as error:
        sid.Frontend()(NONSPEECH_SIGNALS[name], RATE, vad=vad)
    assert error.value.code == "no-speech"


def test_only_the_learned_vad_rejects_music():
    melody = synthesize_melody(20)
    assert create_utterance(melody).rejection_reason
    assert not create_utterance(melody, "energy").rejection_reason


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 48_000])
def test_speech_is_detected_at_any_rate(speech, rate):
    resampled = create_utterance(soxr.resample(speech, RATE, rate), rate=rate)
    assert resampled.speech_seconds == pytest.approx(
        create_utterance(speech).speech_seconds, abs=0.25
    )
    assert resampled.speech_seconds > 2.5


def test_synthetic_speakers_are_accepted():
    assert not any(
        create_utterance(SyntheticSpeaker.from_seed(seed).synthesize(1, seed)).rejection_reason
        for seed in range(40)
    )


def test_speech_at_0_db_snr_is_kept(speech):
    assert len(sid.Frontend()(speech + synthesize_noise(4, speech.std()), RATE)) > 150


def test_speech_over_music_is_kept(speech):
    assert create_utterance(speech + synthesize_melody(4) * speech.std() / 2).speech_seconds > 2.5


@pytest.mark.parametrize(
    "sound",
    [synthesize_tone(1, 1000), synthesize_melody(1), synthesize_noise(1)],
    ids=["beep", "tune", "hiss"],
)
@pytest.mark.parametrize("gain", [1, 10])
def test_adjacent_sound_is_removed_and_does_not_set_the_level(speech, sound, gain):
    sound = sound * gain * speech.std() / sound.std()
    isolated, combined = create_utterance(speech), create_utterance(np.r_[sound, speech, sound])
    context_indices, kept_indices = combined.select_speech_frames(35, combined.framing)
    assert context_indices[kept_indices].min() >= 95 and context_indices[kept_indices].max() <= 510
    assert combined.speech_seconds == pytest.approx(isolated.speech_seconds, abs=0.3)
    gain_db = np.median(combined.loudness[100:500] - isolated.loudness)
    assert combined.level - gain_db == pytest.approx(isolated.level, abs=1)


@pytest.mark.parametrize("vad", ["learned", "energy"])
@pytest.mark.parametrize("level", [0, 1e-4, 3e-3])
def test_long_silence_around_speech_is_removed(speech, level, vad):
    padded = np.pad(speech, 20 * RATE) + synthesize_noise(44, level)
    assert create_utterance(padded, vad).speech_seconds == pytest.approx(
        create_utterance(speech, vad).speech_seconds, abs=1.1
    )


def test_network_has_a_finite_receptive_field_and_is_gain_invariant():
    rng, layers = np.random.default_rng(0), LearnedVad().layers
    energies, unrelated_energies = rng.lognormal(0, 2, (2, 400, N_BANDS)).astype(np.float32)
    expected = PackedNetwork(layers).compute_logits(compute_inputs(energies))
    for frame in range(200, 204):
        receptive_field = slice(frame - LOOK_BACK, frame + LOOK_AHEAD + 1)
        modified_energies = unrelated_energies.copy()
        modified_energies[receptive_field] = energies[receptive_field] / 1e6
        logit = PackedNetwork(layers).compute_logits(compute_inputs(modified_energies))[frame]
        assert logit == pytest.approx(expected[frame], abs=1e-3)
    assert LOOK_AHEAD <= 40


@pytest.mark.parametrize("n_frames", [4, 8, 12, 100, 304])
def test_kernel_matches_numpy_reference(n_frames):
    inputs = np.random.default_rng(0).standard_normal((n_frames, N_INPUTS), np.float32)
    layers = LearnedVad().layers

    def apply_affine(values, weights):
        return values.reshape(-1, len(weights) - 1) @ weights[:-1] + weights[-1]

    values = inputs.astype(np.float64)
    for weights in layers[:2]:
        values = apply_affine(values, weights).clip(0)
    for weights, taps in zip(layers[2:-1], RESIDUAL_TAPS, strict=True):
        context = values.take(np.add.outer(range(len(values)), taps), axis=0, mode="clip")
        values = values + apply_affine(context, weights).clip(0)
    expected = apply_affine(values, layers[-1]).ravel()
    np.testing.assert_allclose(
        PackedNetwork(layers).compute_logits(inputs), expected, rtol=1e-4, atol=1e-3
    )


def test_energy_gating_restores_weak_frames_but_not_interference():
    # Three segments: interference (speech probability 0), a vowel (0.9) and a consonant (0.2).
    samples = synthesize_noise(3, 1e-3)
    probabilities = np.zeros(300, np.float32)
    for start, end, gain, probability in (70, 90, 1, 0), (100, 130, 1, 0.9), (130, 150, 0.3, 0.2):
        samples[160 * start : 160 * end] *= 1000 * gain
        probabilities[start:end] = probability

    def select_frames(**settings):
        preprocessor = Preprocessor(RATE, LearnedVad(), **settings)
        gated = Utterance(samples, preprocessor, speech_probabilities=probabilities)
        context_indices, kept_indices = gated.select_speech_frames(80, gated.framing)
        return context_indices[kept_indices].tolist()

    assert select_frames() == list(range(100, 130))
    assert select_frames(energy_gating=True) == list(range(100, 151))


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 99))
def test_noise_floor_matches_its_definition(n_frames, width, seed):
    energies = np.random.default_rng(seed).standard_normal(n_frames, np.float32)
    width = min(width, n_frames)
    padding = width // 2 if n_frames > 2 * width else 0
    starts = range(-padding, n_frames - width + padding + 1)
    expected = [
        max(
            energies[max(start, 0) : start + width].min()
            for start in starts
            if start <= t < start + width
        )
        for t in range(n_frames)
    ]
    assert estimate_noise_floor(energies, width).tolist() == expected


def test_version_1_record_omits_newer_fields():
    stored = to_builtins(Preprocessor(RATE, EnergyVad()).store())
    assert not {"version", "energy_gating"} & stored.keys()
    stored = to_builtins(create_preprocessor(RATE, LearnedVad()).store())
    assert (stored["version"], stored["energy_gating"]) == (2, True)


def test_model_stores_its_vad_weights(background_corpus, speech, tmp_path):
    *hidden_layers, output_layer = LearnedVad().layers
    accept_all = LearnedVad(
        (*hidden_layers, np.vstack([0 * output_layer[:-1], 0 * output_layer[-1] + 9]))
    )
    options = {"method": "gmm-ubm", "n_components": 2, "calibrate": False, "jobs": 1}
    sid.train(background_corpus, vad=accept_all, **options).save(tmp_path / "accept-all.sid")
    result = sid.load(tmp_path / "accept-all.sid").compare(
        (speech, RATE), (synthesize_noise(2), RATE)
    )
    assert result.speech_seconds == 2


@pytest.mark.parametrize("name", ["chime", "buzz", "upsampled"])
def test_shared_sound_does_not_cause_a_false_accept(test_data, name):
    pair = (test_data / "inputs" / "failing" / f"{name}-{suffix}.flac" for suffix in "ab")
    result = sid.load().compare(*pair)
    assert not result.accepted and result.narrowband == (name == "upsampled")


def test_real_digits_are_accepted_and_real_events_rejected(test_data):
    def measure_rejection_rate(paths):
        clips = map(soundfile.read, paths)
        return np.mean(
            [bool(create_utterance(samples, rate=rate).rejection_reason) for samples, rate in clips]
        )

    assert measure_rejection_rate(sorted((test_data / "speech" / "digits").rglob("*.wav"))) <= 0.02
    assert (
        measure_rejection_rate(sorted((test_data / "sounds" / "events").rglob("*.opus"))[::8])
        >= 0.9
    )
