"""The noise sources and signal transforms of which simulated channels consist.

Samples are mono float32 of shape (n_samples,). A transform takes its settings first, then the
samples and a generator, so that `functools.partial` turns it into a `channels.Effect`.
"""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.random import Generator
lazy from scipy import fft, ndimage

N_CODEC_BANDS = 16
NOISE_SECONDS = 4  # The length of a synthetic noise, which is looped.

type FrequencyResponse = Callable[[np.ndarray], np.ndarray]
"""Maps frequencies in Hz to amplitude gains."""


def synthesize_colored_noise(rate: int, rng: Generator) -> np.ndarray:
    """Return noise with a tilt from white to brown, amplitude-modulated with probability 0.5."""
    frequencies = fft.rfftfreq(NOISE_SECONDS * rate, 1 / rate).astype(np.float32)
    tilt = (frequencies + 100) ** -max(rng.uniform(-0.2, 1.1), 0)
    gains = tilt * sample_equalizer(rate, rng)(frequencies)
    white_spectrum = (rng.random(2 * len(frequencies), np.float32) - 0.5).view(np.complex64)
    noise = fft.irfft(gains * white_spectrum)
    std_db = max(rng.uniform(-6, 6), 0)
    envelope = db_to_amplitude(rng.normal(0, std_db, rng.integers(3, 40)))
    positions = np.linspace(0, len(envelope) - 1, NOISE_SECONDS * rate)
    return noise * np.interp(positions, np.arange(len(envelope)), envelope)


def synthesize_drone(rate: int, rng: Generator) -> np.ndarray:
    """Return a stationary harmonic signal with a random pitch, which simulates machine noise."""
    spectrum = np.zeros(NOISE_SECONDS * rate // 2 + 1, np.complex64)
    max_pitch_hz = 130 if rng.random() < 0.6 else 1500
    pitch_bin = int(NOISE_SECONDS * sample_log_uniform(rng, 40, max_pitch_hz))
    n_harmonics = int(sample_log_uniform(rng, 3, 120))
    bins = np.arange(pitch_bin, len(spectrum), pitch_bin)[:n_harmonics]
    amplitudes = rng.standard_normal(2 * len(bins)).view(complex)
    spectrum[bins] = amplitudes * bins ** -rng.uniform(0, 1)
    return fft.irfft(spectrum)


def synthesize_notes(rate: int, rng: Generator) -> np.ndarray:
    """Return `NOISE_SECONDS` of random notes of one timbre at `rate` Hz, to simulate music."""
    sound = np.zeros(NOISE_SECONDS * rate, np.float32)
    times = np.arange(int(rng.uniform(0.2, 1.2) * rate), dtype=np.float32) / rate
    envelope = np.exp(-times * rng.uniform(0, 8)) * np.minimum(times[::-1] * 30, 1)
    harmonics = rng.normal(size=6) / np.arange(1, 7)
    wavetable = fft.irfft(np.r_[0, harmonics], 256).astype(np.float32)
    for pitch_hz in sample_log_uniform(rng, 80, 250) * 2 ** (rng.integers(0, 24, 24) / 12):
        phases = (times * np.float32(len(wavetable) * pitch_hz)).astype(int) % len(wavetable)
        start = rng.integers(len(sound) - len(times))
        sound[start : start + len(times)] += wavetable[phases] * envelope
    return sound


def sample_equalizer(rate: int, rng: Generator) -> FrequencyResponse:
    """Return a piecewise linear frequency response with random gains, up to ``rate / 2`` Hz."""
    knots = np.linspace(0, 1, rng.integers(4, 32)) ** 2 * rate / 2
    gains = db_to_amplitude(rng.normal(0, rng.uniform(1, 7), len(knots)))
    return lambda frequencies: np.interp(frequencies, knots, gains).astype(np.float32)


def sample_device_response(severity: float, rng: Generator) -> FrequencyResponse:
    """Return a random band-pass response: about 100-8000 Hz at `severity` 0, 700-2300 Hz at 1."""
    low_hz = 100 * 7**severity * sample_log_uniform(rng, 0.7, 1.4)
    high_hz = 8000 / 3.5**severity * sample_log_uniform(rng, 0.7, 1.4)
    return build_bandpass(low_hz, high_hz, int(rng.integers(2, 10)))


def build_bandpass(low_hz: float, high_hz: float, order: int) -> FrequencyResponse:
    """Return a band-pass response with a roll-off of ``6 * order`` dB per octave."""

    def compute_gains(frequencies: np.ndarray) -> np.ndarray:
        low_ratio, high_ratio = (frequencies / low_hz) ** order, (frequencies / high_hz) ** order
        return low_ratio / (1 + low_ratio) / (1 + high_ratio)

    return compute_gains


def apply_filter(
    response: FrequencyResponse, rate: int, samples: np.ndarray, _: Generator
) -> np.ndarray:
    """Filter `samples` at `rate` Hz with the zero-phase frequency response `response`."""
    n_fft = fft.next_fast_len(len(samples) + rate // 20, real=True)
    gains = response(fft.rfftfreq(n_fft, 1 / rate).astype(np.float32))
    return fft.irfft(fft.rfft(samples, n_fft) * gains, n_fft)[: len(samples)]


def apply_impulse_response(response: np.ndarray, samples: np.ndarray, _: Generator) -> np.ndarray:
    """Convolve with `response`, keeping the length of `samples`."""
    n_fft = fft.next_fast_len(len(samples) + len(response), real=True)
    return fft.irfft(fft.rfft(samples, n_fft) * fft.rfft(response, n_fft), n_fft)[: len(samples)]


def add_noise(noise: np.ndarray, gain: float, samples: np.ndarray, rng: Generator) -> np.ndarray:
    """Add a random excerpt of `noise` at `gain` times the RMS of `samples`."""
    excerpt = np.resize(np.roll(noise, rng.integers(len(noise))), len(samples)).astype(np.float32)
    noise_rms = max(compute_rms(excerpt), compute_rms(noise) / 2)  # Caps a quiet excerpt's gain.
    return samples + excerpt * (gain * compute_rms(samples) / noise_rms)


def clip_samples(limit: float, is_soft: bool, samples: np.ndarray, _: Generator) -> np.ndarray:
    """Scale `samples` by ``1 / (limit * RMS)`` and clip them to [-1, 1], by tanh if `is_soft`."""
    scaled = samples / (limit * compute_rms(samples))
    return np.tanh(scaled) if is_soft else scaled.clip(-1, 1)


def compress_dynamics(
    window_length: int, strength: float, floor: float, samples: np.ndarray, _: Generator
) -> np.ndarray:
    """Apply dynamic range compression: divide `samples` by ``local_rms**strength``.

    The local RMS is measured over `window_length` samples, and is at least `floor` times the
    overall RMS.
    """
    power = ndimage.uniform_filter1d(samples**2, window_length).clip(0)
    power = power + (floor * compute_rms(samples)) ** 2
    return samples / power ** (strength / 2)


def quantize_samples(n_steps: float, samples: np.ndarray, _: Generator) -> np.ndarray:
    """Scale the peak of `samples` to `n_steps`, and round them to integers."""
    return np.rint(samples * (n_steps / (np.abs(samples).max() + 1e-20)))


def transcode(
    rate: int, codec_rate: int, options: dict[str, Any], samples: np.ndarray, _: Generator
) -> np.ndarray:
    """Encode `samples` at `codec_rate` with `soundfile.write` `options`, and decode to `rate`."""
    scaled = soxr.resample(samples, rate, codec_rate) / (2 * np.abs(samples).max() + 1e-20)
    encoded = io.BytesIO()
    soundfile.write(encoded, scaled, codec_rate, **options)
    decoded = soundfile.read(io.BytesIO(encoded.getvalue()), dtype="float32")[0]
    return soxr.resample(decoded, codec_rate, rate)


def resample_with_imaging(
    ratio: float, use_nearest: bool, samples: np.ndarray, _: Generator
) -> np.ndarray:
    """Resample by `ratio`, and back by nearest-neighbor or linear interpolation."""
    resampled = soxr.resample(samples, 1, ratio, quality="LQ")
    positions = np.arange(len(samples)) * ratio
    if use_nearest:
        positions = positions.round()
    return np.interp(positions, np.arange(len(resampled)), resampled).astype(np.float32)


def transform_stft(
    transform: Callable[[np.ndarray], np.ndarray],
    window_length: int,
    samples: np.ndarray,
    _: Generator,
) -> np.ndarray:
    """Apply `transform` to the (n_frames, n_bins) STFT of `samples`, and invert the STFT.

    Sine windows of `window_length` samples overlap by 50%.
    """
    hop = window_length // 2
    blocks = np.pad(samples, (hop, hop + -len(samples) % hop)).reshape(-1, hop)
    window = np.sin(
        np.pi * (np.arange(window_length, dtype=np.float32) + 0.5) / window_length
    ).astype(np.float32)
    spectra = fft.rfft(np.hstack([blocks[:-1], blocks[1:]]) * window)
    frames = fft.irfft(transform(spectra)) * window
    return (frames[1:, :hop] + frames[:-1, hop:]).ravel()[: len(samples)]


def suppress_noise(
    oversubtraction: float, min_gain: float, exponent: float, spectra: np.ndarray
) -> np.ndarray:
    """Apply spectral subtraction to (n_frames, n_bins) `spectra`.

    The noise power is the mean of the quietest sixth of the frames, times `oversubtraction`. The
    gains are raised to `exponent` and floored at `min_gain`.
    """
    power = np.abs(spectra) ** 2 + 1e-20
    noise_indices = np.argsort(power.sum(axis=1))[: len(power) // 6 + 1]
    gains = np.maximum(1 - oversubtraction * power[noise_indices].mean(axis=0) / power, 0)
    return spectra * np.maximum(gains**exponent, min_gain)


def quantize_spectra(relative_step: float, min_step: float, spectra: np.ndarray) -> np.ndarray:
    """Quantize (n_frames, n_bins) `spectra` by band, to simulate a low-bitrate codec.

    A band's step is `relative_step` times its magnitude plus `min_step` times the peak magnitude.
    """
    n_bins = spectra.shape[1] // N_CODEC_BANDS * N_CODEC_BANDS
    bands = spectra[:, :n_bins].reshape(len(spectra), N_CODEC_BANDS, -1)
    levels = np.abs(bands).mean(axis=2, keepdims=True)
    steps = relative_step * levels + min_step * levels.max() + 1e-20
    quantized = (np.round(bands / steps) * steps).reshape(len(spectra), -1)
    return np.pad(quantized, [(0, 0), (0, spectra.shape[1] - n_bins)])


def db_to_amplitude[T: (float, np.ndarray)](decibels: T) -> T:
    """Convert decibels to an amplitude ratio."""
    return 10 ** (decibels / 20)


def compute_rms(samples: np.ndarray) -> float:
    """Return the root mean square of `samples`, with a lower bound of 1e-20."""
    return max(float(np.sqrt(samples @ samples / len(samples))), 1e-20)


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Draw a value from `low` to `high` whose logarithm is uniform."""
    return float(low * (high / low) ** rng.random())
