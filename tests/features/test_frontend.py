from dataclasses import replace
from types import SimpleNamespace

import librosa
import numpy as np
import pytest
import scipy.fft
import scipy.signal
import scipy.stats
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st
from signals import RATE, create_utterance, synthesize_noise, synthesize_tone

from speakerid import AudioError, Frontend, SpeakerIdError, System
from speakerid.features.cmvn import normalize_frames
from speakerid.features.frontend import create_preprocessor
from speakerid.features.mfcc import build_dct_matrix
from speakerid.features.spectrum import Framing, compute_power_spectrum
from speakerid.features.vad import NoVad
from speakerid.gmm import Mixture

RAW = {"speech_range": None, "normalization": "none"}


def compute_cepstra(power, **settings):
    """Return the cepstra of a (n_frames, n_bins) power spectrum."""
    utterance = SimpleNamespace(compute_power=lambda _: np.ascontiguousarray(power.T), level=0.0)
    return Frontend(deltas=0, **RAW, **settings).frames(utterance)


def compute_librosa_power(samples):
    emphasized = librosa.effects.preemphasis(samples, zi=0)
    emphasized[0] = 0
    # Our frame t is centred half a hop later than librosa's.
    padded = np.pad(emphasized, (200 - 80, 200))
    frames = librosa.stft(padded, n_fft=400, hop_length=160, window=np.hamming(400), center=False)
    return np.abs(frames[:, : len(samples) // 160] / 400) ** 2


def test_input_samples_are_not_modified(speech):
    samples = speech + np.float32(0.1)
    Frontend()(samples, RATE), create_utterance(samples)
    assert np.array_equal(samples, speech + np.float32(0.1))


def test_cepstra_match_librosa(speech):
    utterance = create_utterance(speech, "energy")
    mel = librosa.feature.melspectrogram(
        S=compute_librosa_power(utterance.cleaned),
        sr=RATE,
        n_mels=40,
        fmin=20,
        fmax=7600,
        htk=True,
        norm=None,
    )
    expected = librosa.feature.mfcc(
        S=np.log(mel / 10 ** (utterance.level / 10) + 3e-7), n_mfcc=20
    ).T
    actual = Frontend(deltas=0, **RAW)(speech, RATE)
    np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_the_linear_scale_has_evenly_spaced_triangles():
    weights = Frontend(scale="linear", low=0, high=8000, n_filters=24).filters.weights
    expected = np.maximum(1 - np.abs(np.arange(201)[:, None] - 8 * np.arange(1, 25)) / 8, 0)
    np.testing.assert_allclose(weights, expected, atol=1e-3)


def test_root_compression_and_log_energy_match_their_definitions():
    power = np.random.default_rng(0).uniform(1, 9, (30, 201)).astype(np.float32)
    energies = power @ Frontend().filters.weights
    expected = scipy.fft.dct(energies**0.2 / (energies**0.2).mean(axis=0), norm="ortho")[:, :20]
    expected[:, 0] = np.log(energies.sum(axis=1))
    np.testing.assert_allclose(compute_cepstra(power, root=0.2, energy=True), expected, atol=1e-4)


def test_denoising_subtracts_the_noise_estimate_and_applies_the_floor():
    power = np.ones((9, 201), np.float32) * np.float32([[2], [3], *[[12]] * 7])
    residual = np.ones_like(power) * np.float32([[0.2], [1], *[[10]] * 7])
    np.testing.assert_allclose(
        compute_cepstra(power, denoise=True), compute_cepstra(residual), atol=1e-4
    )


def test_deltas_match_librosa(speech):
    frames = Frontend(**RAW)(speech, RATE)
    assert frames.shape == (400, 60) and frames.dtype == np.float32
    for start in 0, 20:
        deltas = librosa.feature.delta(
            frames[:, start : start + 20], width=5, axis=0, mode="nearest"
        )
        np.testing.assert_allclose(frames[:, start + 20 : start + 40], deltas, atol=1e-4)


@given(st.integers(2, 60), st.integers(2, 40), st.integers(0, 99))
def test_normalizations_match_their_definitions(n, width, seed):
    frames = np.random.default_rng(seed).normal(3, 2, (n, 3)).astype(np.float32)
    window_size = min(width, n)
    windows = np.stack(
        [
            frames[np.clip(t - window_size // 2, 0, n - window_size) :][:window_size]
            for t in range(n)
        ]
    )
    ranks = (windows < frames[:, None]).sum(axis=1)
    for method, expected in {
        "none": frames,
        "mean": frames - frames.mean(axis=0),
        "mean-variance": (frames - frames.mean(axis=0)) / (frames.std(axis=0) + 1e-4),
        "sliding": (frames - windows.mean(axis=1)) / (windows.std(axis=1) + 1e-4),
        "warp": scipy.stats.norm.ppf((ranks + 0.5) / window_size),
    }.items():
        normalize_frames(actual := frames.copy(), method, width)
        np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("gain, offset", [(1e-3, 0), (-1, 0), (32768, 0), (1, 0.2)])
def test_level_polarity_and_offset_do_not_affect_frames(speech, gain, offset):
    frontend = Frontend(normalization="none")
    changed = frontend(speech * gain + offset, RATE)
    np.testing.assert_allclose(changed, frontend(speech, RATE), atol=0.02)


def test_frames_do_not_depend_on_the_input_sample_rate(speech):
    frontend = Frontend(high=7000, speech_range=None)
    difference = frontend(soxr.resample(speech, RATE, 44_100), 44_100) - frontend(speech, RATE)
    assert np.abs(difference).mean() < 0.02


def test_nonspeech_is_rejected_unless_speech_selection_is_disabled():
    whistle = np.tile(np.pad(synthesize_tone(0.5, 1000), 2000), 3)
    with pytest.raises(AudioError, match="no speech"):
        Frontend()(whistle, RATE)
    assert len(Frontend()(whistle, RATE, vad="none")) == pytest.approx(150, abs=10)
    assert len(Frontend(speech_range=None)(whistle, RATE)) == 225
    with pytest.raises(SpeakerIdError, match="learned, energy, none"):
        Frontend()(whistle, RATE, vad="silero")


def test_commands_accept_a_vad_option(cli, tmp_path):
    (directory := tmp_path / "sounds").mkdir()
    soundfile.write(directory / "fan.wav", synthesize_noise(2, 0.1), RATE)
    assert cli("check", directory).status == 2
    assert cli("check", directory, "--vad", "none").status == 0
    assert cli("features", directory, "--out", tmp_path / "a.npz").status == 2
    assert cli("features", directory, "--out", tmp_path / "a.npz", "--vad", "none").status == 0
    assert np.load(tmp_path / "a.npz")["fan"].shape == (200, 60)


def test_export_uses_the_preprocessor_of_the_model(cli, tmp_path):
    ubm = Mixture(np.ones(1), np.zeros((1, 60)), np.ones((1, 60)))
    system = System.from_ubm(ubm, Frontend())
    fusion = replace(system.fusion, preprocessor=create_preprocessor(RATE, NoVad()))
    replace(system, fusion=fusion).save(model := tmp_path / "model.sid")
    soundfile.write(path := tmp_path / "fan.wav", synthesize_noise(2, 0.1), RATE)
    assert cli("features", path, "--model", model, "--out", tmp_path / "a.npz").status == 0


@pytest.mark.parametrize("settings", [{}, {"hop": 0.015}, {"rate": 8000}])
def test_frame_times_locate_the_frames_in_the_recording(speech, settings):
    samples = np.pad(speech, (2 * RATE, RATE)) + synthesize_noise(7, 1e-4)
    frontend = Frontend(deltas=0, normalization="none", **settings)
    frames, times = frontend.read_with_times((samples, RATE))
    assert np.array_equal(frames, frontend(samples, RATE))
    assert 1.95 < times[0] < 2.2 and 5.5 < times[-1] < 6.05
    unselected = replace(frontend, speech_range=None).read_with_times(
        (samples, RATE), vad="learned"
    )
    np.testing.assert_allclose(
        frames, unselected.frames[np.isin(unselected.times, times)], atol=1e-3
    )


def test_frame_times_continue_across_chunks():
    samples = synthesize_noise(121)
    _, times = Frontend(rate=8000, **RAW).read_with_times((samples, RATE), vad="none")
    np.testing.assert_allclose(times, (np.arange(12_100) + 0.5) / 100)


def test_unprocessed_frames_match_librosa(speech):
    mel = librosa.feature.melspectrogram(
        S=compute_librosa_power(speech), sr=RATE, n_mels=40, fmin=20, fmax=7600, htk=True, norm=None
    )
    expected = librosa.feature.mfcc(S=np.log(mel + 3e-7 * mel.max()), n_mfcc=20).T
    frontend = Frontend(deltas=0, normalization="none")
    np.testing.assert_allclose(frontend.read_unprocessed((speech, RATE)), expected, atol=5e-3)
    assert np.isfinite(frontend.read_unprocessed((np.zeros(RATE), RATE))).all()


@given(
    st.sampled_from([4000, 8000, 11_025, 16_000, 48_000]),
    st.integers(2, 100),
    st.floats(0, 1),
    st.integers(1, 20_000),
)
def test_power_spectrum_matches_numpy(rate, window_ms, hop_fraction, n_samples):
    framing = Framing(rate, window_ms / 1000, max(hop_fraction * window_ms, 2) / 1000)
    hop, window = framing.hop_samples, framing.hamming
    samples = np.random.default_rng(0).standard_normal(n_samples, np.float32)
    emphasized = np.r_[0, samples[1:] - 0.97 * samples[:-1].astype(float)]
    padded = np.pad(emphasized, ((len(window) - hop) // 2, len(window)))
    frames = [padded[t * hop :][: len(window)] * window for t in range(max(n_samples // hop, 1))]
    expected = np.abs(np.fft.rfft(frames, framing.n_fft, norm="forward")).T
    np.testing.assert_allclose(compute_power_spectrum(samples, framing) ** 0.5, expected, atol=1e-6)


def test_dct_matrix_matches_scipy():
    expected = scipy.fft.dct(np.eye(24), norm="ortho", axis=0)[:13]
    np.testing.assert_allclose(build_dct_matrix(13, 24), expected, atol=1e-6)


def test_frontends_share_one_spectrum(speech):
    utterance = create_utterance(speech)
    assert utterance.compute_power(Frontend().framing) is utterance.compute_power(
        Frontend(scale="linear").framing
    )


def test_saved_filters_are_used_until_the_settings_change():
    frontend = Frontend()
    customized = replace(
        frontend, filters=replace(frontend.filters, weights=frontend.filters.weights * 2)
    )
    loaded = Frontend.restore(customized.store())
    assert loaded.filters.weights.max() > 1.5
    assert replace(loaded, n_filters=30).filters.weights.shape == (201, 30)


@pytest.mark.parametrize(
    "settings",
    [{"high": 9000}, {"n_cepstra": 41}, {"scale": "bark"}, {"hop": 0}, {"n_filters": 256},
     {"normalization": "cmvn"}, {"deltas": 1.5}, {"low": "x"}, {"colour": 1}, {"floor": 0},
     {"speech_range": "x"}, {"scale": None}, {"normalization_window": float("inf")}],
)  # fmt: skip
def test_invalid_setting_is_named_in_the_error(settings):
    with pytest.raises(SpeakerIdError, match=next(iter(settings))):
        Frontend.from_settings(settings)
