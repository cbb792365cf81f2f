"""A source-filter vocoder that turns read speech into shouts, whispers and singing."""

import numpy as np
from numpy.random import Generator
from scipy import fft, ndimage, signal
from vad_synthesis import N_SAMPLES, RATE, normalize_variance, sample_random_contour

from speakerid.augmentation.effects import sample_log_uniform

N_FFT, HOP = 256, 64
FRAME_RATE = RATE / HOP
WINDOW = signal.get_window("hann", N_FFT).astype(np.float32)
MAJOR_SCALE = np.array([-5, -3, -1, 0, 2, 4, 5, 7, 9, 11, 12])  # Semitones from the tonic.


def transfer_envelope(
    speech: np.ndarray, source: np.ndarray, formant_scale: float, tilt: float
) -> np.ndarray:
    """Apply the spectral envelope of `speech` to `source`. Both have shape (n_samples,).

    Formant frequencies are multiplied by `formant_scale`. `tilt` is the exponent of a high-pass
    slope below 1,250 Hz.
    """
    envelopes = _estimate_envelopes(_compute_stft(speech))
    bins = np.arange(envelopes.shape[1])
    warped = envelopes[:, np.minimum(bins / formant_scale, bins[-1]).round().astype(int)]
    highpass = (np.minimum(bins / 40, 1) ** tilt).astype(np.float32)
    return _apply_envelopes(source, warped * highpass)


def synthesize_singing(speech: np.ndarray, rng: Generator) -> np.ndarray:
    """Vocode `speech` as singing: each syllable is a note of a major scale, with vibrato."""
    envelopes = _estimate_envelopes(_compute_stft(speech))
    levels_db = 10 * np.log10(ndimage.uniform_filter1d((envelopes**2).sum(axis=1), 3).clip(1e-12))
    is_audible = levels_db > levels_db.max() - 35
    envelopes, levels_db = envelopes[is_audible], levels_db[is_audible]
    boundaries = signal.find_peaks(-levels_db, prominence=4, distance=10)[0]

    beat_frames = FRAME_RATE * sample_log_uniform(rng, 0.18, 0.45)
    scale_degree = rng.integers(2, 8)
    frame_indices, semitones = [], []
    for syllable in np.split(np.arange(len(envelopes)), boundaries):
        n_frames = round(beat_frames * rng.choice([1, 1, 1, 1, 2, 2, 3, 4]))
        frame_indices.append(_sustain_vowel(syllable, levels_db[syllable], n_frames))
        scale_degree = np.clip(scale_degree + rng.integers(-2, 3), 0, len(MAJOR_SCALE) - 1)
        semitones.append(np.full(n_frames, MAJOR_SCALE[scale_degree], float))
    source_indices = np.concatenate(frame_indices)[: N_SAMPLES // HOP]
    pitch_semitones = np.concatenate(semitones)[: len(source_indices)]

    pitch_semitones = ndimage.uniform_filter1d(pitch_semitones, rng.integers(3, 14))  # Portamento.
    vibrato_phases = 2 * np.pi * rng.uniform(4.5, 7) * np.arange(len(pitch_semitones)) / FRAME_RATE
    pitch_semitones += rng.choice([0, 0.15, 0.3, 0.7]) * np.sin(vibrato_phases)
    pitch_semitones += rng.uniform(0.03, 0.3) * sample_random_contour(len(pitch_semitones), 40, rng)
    # Compress the dynamic range, which is smaller in singing than in speech.
    gains = 10 ** (
        (levels_db.max() - levels_db[source_indices]).clip(0, 15) * rng.uniform(0, 0.7) / 20
    )
    pitch_hz = sample_log_uniform(rng, 120, 400) * 2 ** (pitch_semitones / 12)
    return _vocode(envelopes[source_indices] * gains[:, None], pitch_hz, rng)


def synthesize_intonation(speech: np.ndarray, rng: Generator) -> np.ndarray:
    """Vocode `speech` with unchanged timing and a random pitch contour around 90 to 350 Hz.

    These positive examples keep the VAD from recognizing singing by the vocoder's artifacts.
    """
    envelopes = _estimate_envelopes(_compute_stft(speech))[N_FFT // HOP // 2 :]
    n_knots = int(len(envelopes) / FRAME_RATE * rng.uniform(4, 8)) + 2
    contour = rng.uniform(1.5, 3.5) * sample_random_contour(len(envelopes), n_knots, rng)
    pitch_hz = sample_log_uniform(rng, 90, 350) * 2 ** (contour / 12)
    return _vocode(envelopes, pitch_hz, rng)[: len(speech)]


def _sustain_vowel(syllable: np.ndarray, levels_db: np.ndarray, n_frames: int) -> np.ndarray:
    """Resample the frame indices `syllable` to `n_frames`, stretching mainly the loudest frames."""
    vowel_weights = 10 ** ((levels_db - levels_db.max()) / 5)
    extra_frames = max(n_frames - len(syllable), 0)
    durations = 1 + extra_frames * vowel_weights / vowel_weights.sum()
    end_positions = np.cumsum(durations)
    return syllable[
        np.searchsorted(end_positions, np.linspace(0, end_positions[-1], n_frames, endpoint=False))
    ]


def _vocode(envelopes: np.ndarray, pitch_hz: np.ndarray, rng: Generator) -> np.ndarray:
    """Excite (n_frames, n_bins) `envelopes` with pulses at `pitch_hz`, or noise where unvoiced."""
    n_samples = len(envelopes) * HOP
    frame_positions = np.arange(n_samples) / HOP
    frame_indices = np.arange(len(envelopes))
    frequencies = np.interp(frame_positions, frame_indices, pitch_hz)
    half_phases = np.pi * np.cumsum(frequencies) / RATE
    n_harmonics = np.floor(RATE / 2 / frequencies)
    pulses = np.sin((2 * n_harmonics + 1) * half_phases) / (np.sin(half_phases) + 1e-9) - 1

    power = envelopes**2
    low_band_fraction = power[:, : N_FFT // 5].sum(axis=1) / power.sum(axis=1)
    voicing = np.interp(frame_positions, frame_indices, (2.5 * low_band_fraction - 0.5).clip(0, 1))
    noise = rng.standard_normal(n_samples) * (1 - voicing + sample_log_uniform(rng, 0.02, 0.3))
    source = (normalize_variance(pulses) * voicing + noise).astype(np.float32)
    # The STFT pads each end by one window.
    n_padding_frames = N_FFT // HOP // 2
    padded_envelopes = np.pad(envelopes, [(n_padding_frames, n_padding_frames + 1), (0, 0)], "edge")
    return _apply_envelopes(source, padded_envelopes.astype(np.float32))


def _compute_stft(samples: np.ndarray) -> np.ndarray:
    """Return the (n_frames, n_bins) STFT of `samples`, zero-padded by `N_FFT` at each end."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, N_FFT), N_FFT)[::HOP]
    return fft.rfft(frames * WINDOW)


def _estimate_envelopes(spectra: np.ndarray) -> np.ndarray:
    """Smooth the magnitudes of (n_frames, n_bins) `spectra` across the harmonics."""
    power = ndimage.uniform_filter1d(np.abs(spectra) ** 2, 9, axis=1)
    return np.sqrt(np.abs(ndimage.uniform_filter1d(power, 5, axis=1)) + 1e-14)


def _apply_envelopes(source: np.ndarray, envelopes: np.ndarray) -> np.ndarray:
    """Replace the spectral envelopes of `source`, and resynthesize by overlap-add."""
    spectra = _compute_stft(source)
    frames = fft.irfft(spectra * (envelopes / _estimate_envelopes(spectra))) * WINDOW
    frame_segments = frames.reshape(len(frames), -1, HOP)
    overlap_added = sum(
        np.roll(frame_segments[:, index], index, axis=0) for index in range(N_FFT // HOP)
    )
    return np.ravel(overlap_added)[N_FFT : N_FFT + len(source)].astype(np.float32)
