"""Synthetic nonspeech sounds for VAD training: tones, music, animal calls, machines and impacts.

The recorded sounds cover few classes, so each generator here samples wide parameter ranges.
Every signal is mono at `RATE`.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import fft, ndimage, signal

from speakerid.augmentation.effects import sample_log_uniform

RATE = 8000  # The VAD uses only the telephone band.
SECONDS = 5
N_SAMPLES = SECONDS * RATE
WAVETABLE_SIZE = 4096


def synthesize_sound(rng: Generator) -> np.ndarray:
    """Return `N_SAMPLES` of a randomly selected sound class."""
    sampling_weights = {
        _synthesize_beeps: 6,
        _synthesize_chimes: 6,
        synthesize_music: 20,
        _synthesize_animal_calls: 20,
        _synthesize_barks: 24,
        _synthesize_drone: 7,
        _synthesize_modulated_noise: 7,
        _synthesize_impacts: 10,
    }
    probabilities = np.array(list(sampling_weights.values())) / sum(sampling_weights.values())
    synthesize = list(sampling_weights)[rng.choice(len(sampling_weights), p=probabilities)]
    return synthesize(rng).astype(np.float32)


def synthesize_stationary_noise(rng: Generator, n_samples: int = N_SAMPLES) -> np.ndarray:
    """Return unit-variance noise with a random spectral envelope."""
    return _apply_random_resonances(rng.standard_normal(n_samples, np.float32), rng, (0, 2))


def synthesize_impulse_response(rng: Generator) -> np.ndarray:
    """Return a direct path and a diffuse tail with an RT60 of 0.15 to 1.6 s."""
    response = rng.standard_normal(RATE) * 1000 ** (-_get_sample_times(1) / rng.uniform(0.15, 1.6))
    response *= sample_log_uniform(rng, 0.2, 5) / np.linalg.norm(response)
    response[0] = 1
    return response.astype(np.float32)


def synthesize_music(rng: Generator) -> np.ndarray:
    """Return `N_SAMPLES` of music with one to three instruments and optional percussion."""
    beat_seconds = sample_log_uniform(rng, 0.1, 0.5)
    parts = [
        _synthesize_melody(beat_seconds * rng.choice([1, 1, 2, 4]), rng)
        for _ in range(rng.integers(1, 4))
    ]
    if rng.random() < 0.4:
        parts.append(_synthesize_impacts(rng, beat_seconds * rng.choice([1, 2])))
    return sum(normalize_variance(part) * sample_log_uniform(rng, 0.3, 1) for part in parts)


def sample_random_contour(n_samples: int, n_knots: int, rng: Generator) -> np.ndarray:
    """Interpolate `n_knots` standard normal values linearly over `n_samples`."""
    knots = np.linspace(0, n_samples, n_knots)
    return np.interp(np.arange(n_samples), knots, rng.normal(size=n_knots))


def normalize_variance(samples: np.ndarray) -> np.ndarray:
    """Scale `samples` to unit variance."""
    return samples / (np.std(samples) + 1e-12)


def _synthesize_beeps(rng: Generator) -> np.ndarray:
    """Return `N_SAMPLES` of repeated tones that simulate alarms, dial tones or key tones."""
    frequencies = [sample_log_uniform(rng, 200, 3500) for _ in range(rng.integers(1, 6))]
    seconds = sample_log_uniform(rng, 0.05, 2)
    n_tones = rng.integers(1, 3)
    harmonics = _sample_harmonics(rng, 6)
    square_wave = np.sign(np.sin(sample_log_uniform(rng, 20, 200) * _get_sample_times(seconds)))
    modulation = 1 + rng.choice([0, 0, 0.1]) * square_wave

    def synthesize_beep() -> np.ndarray:
        return sum(
            _render_wavetable(rng.choice(frequencies) * modulation, harmonics)
            for _ in range(n_tones)
        )

    return _repeat_event(synthesize_beep, seconds * rng.uniform(1, 3), 0, rng)


def _synthesize_chimes(rng: Generator) -> np.ndarray:
    """Return `N_SAMPLES` of decaying inharmonic partials, which simulate bells and chimes."""
    partial_ratios = np.r_[1, rng.uniform(1.2, 6, rng.integers(0, 6))]
    root_hz = sample_log_uniform(rng, 200, 1500)
    decay_seconds = sample_log_uniform(rng, 0.05, 0.8)
    times = _get_sample_times(min(5 * decay_seconds, 2))

    def synthesize_strike() -> np.ndarray:
        pitch_hz = root_hz * 2 ** (rng.integers(-5, 8) / 12)
        partials = [
            np.sin(np.float32(2 * np.pi * pitch_hz * ratio) * times)
            * np.exp(-times * ratio / decay_seconds)
            for ratio in partial_ratios
            if pitch_hz * ratio < RATE / 2
        ]
        return rng.uniform(0.2, 1, len(partials)) @ np.array(partials)

    return _repeat_event(synthesize_strike, sample_log_uniform(rng, 0.1, 1.5), 0.3, rng)


def _synthesize_melody(beat_seconds: float, rng: Generator) -> np.ndarray:
    """Return `N_SAMPLES` of one instrument with random attack, decay, vibrato and portamento."""
    root_hz = sample_log_uniform(rng, 60, 900)
    harmonics = _sample_harmonics(rng, 40)
    attack_seconds = sample_log_uniform(rng, 0.003, 0.12)
    decay_seconds = sample_log_uniform(rng, 0.08, 5)
    vibrato_depth = rng.choice([0, 0.005, 0.02])
    portamento_depth = rng.choice([0, 0, 0.08])
    chord_semitones = np.array([0, 4, 7][: rng.choice([1, 1, 1, 2, 3])])
    brightness_exponent = rng.choice([0, 1, 2])  # Upper harmonics grow with the amplitude.

    def synthesize_note() -> np.ndarray:
        times = _get_sample_times(beat_seconds * rng.choice([0.6, 1, 1, 2, 3]))
        portamento = portamento_depth * rng.normal() * np.exp(-times / 0.04)
        modulation = 1 + vibrato_depth * np.sin(35 * times) - portamento
        ramps = np.minimum(np.minimum(times, times[::-1]) / attack_seconds, 1)
        envelope = ramps * np.exp(-times / decay_seconds)
        pitches_hz = root_hz * 2 ** ((rng.integers(-6, 8) + chord_semitones) / 12)
        full_band = sum(_render_wavetable(pitch * modulation, harmonics) for pitch in pitches_hz)
        low_band = _render_wavetable(pitches_hz[0] * modulation, harmonics[:2])
        note = envelope * (low_band + (full_band - low_band) * envelope**brightness_exponent)
        is_rest = rng.random() < 0.15
        return 0 * note if is_rest else note

    notes = _repeat_event(synthesize_note, beat_seconds, 0, rng)
    return _apply_random_resonances(notes, rng, (0, 2))


def _synthesize_animal_calls(rng: Generator) -> np.ndarray:
    """Return `N_SAMPLES` of short high-pitched chirps, or of longer lower-pitched calls."""
    if rng.random() < 0.25:
        pitch_hz, seconds = sample_log_uniform(rng, 1000, 3500), sample_log_uniform(rng, 0.03, 0.4)
        return _synthesize_vocalizations(pitch_hz, seconds, 0.3, rng)
    pitch_hz, seconds = sample_log_uniform(rng, 300, 1100), sample_log_uniform(rng, 0.2, 1.8)
    return _synthesize_vocalizations(pitch_hz, seconds, 1, rng)


def _synthesize_barks(rng: Generator) -> np.ndarray:
    """Return `N_SAMPLES` of short noisy vocalizations, reverberant with probability 0.5."""
    pitch_hz, seconds = sample_log_uniform(rng, 230, 800), sample_log_uniform(rng, 0.1, 0.35)
    barks = _synthesize_vocalizations(pitch_hz, seconds, 4, rng)
    if rng.random() < 0.5:
        return barks
    return signal.fftconvolve(barks, synthesize_impulse_response(rng))[:N_SAMPLES]


def _synthesize_vocalizations(
    pitch_hz: float, seconds: float, max_noise_gain: float, rng: Generator
) -> np.ndarray:
    """Return `N_SAMPLES` of repeated calls with a rise-fall pitch contour and fixed formants.

    Each call has a pitch near `pitch_hz` and a duration near `seconds`. `max_noise_gain` bounds
    the amplitude of the aspiration noise relative to the voiced source.
    """
    harmonics = _sample_harmonics(rng, 14, max_rolloff=1.2)
    pitch_range = rng.uniform(0, 0.9)
    jitter = sample_log_uniform(rng, 0.003, 0.15)
    noise_gain = max_noise_gain * sample_log_uniform(rng, 0.02, 1)
    subharmonic_gain = rng.choice([0, 0.3, 0.8])
    peak_position = rng.uniform(0.08, 0.6)
    n_knots = int(rng.integers(2, 8))
    envelope_exponent = sample_log_uniform(rng, 0.3, 2.5)

    def synthesize_call() -> np.ndarray:
        n_samples = int(RATE * seconds * rng.uniform(0.7, 1.3))
        knots = [0, peak_position * n_samples, n_samples]
        rise_fall_contour = np.sin(np.interp(np.arange(n_samples), knots, [0, np.pi / 2, 3.14]))
        log_pitch = pitch_range * (rise_fall_contour - 0.7)
        log_pitch += 0.07 * sample_random_contour(n_samples, n_knots, rng)
        log_pitch += jitter * sample_random_contour(n_samples, n_samples // 30 + 2, rng)
        frequencies = pitch_hz * rng.uniform(0.9, 1.1) * np.exp(log_pitch)
        subharmonic = subharmonic_gain * _render_wavetable(frequencies / 2, np.ones(1))
        voiced = normalize_variance(_render_wavetable(frequencies, harmonics) * (1 + subharmonic))
        shimmer = np.exp(0.3 * sample_random_contour(n_samples, n_knots, rng))
        source = voiced + noise_gain * rng.standard_normal(n_samples)
        return source * rise_fall_contour**envelope_exponent * shimmer

    calls = _repeat_event(synthesize_call, seconds * sample_log_uniform(rng, 1.1, 6), 0.4, rng)
    # Simulate mouth opening: the gain of the upper band rises with the short-time power.
    power = np.abs(ndimage.uniform_filter1d(calls**2, RATE // 50))
    mouth_opening = (power / (power.max() + 1e-20)) ** rng.choice([0, 0.3, 0.7])
    calls = _apply_random_resonances(calls, rng, (1, 3))
    lowpass = signal.butter(2, sample_log_uniform(rng, 400, 1200), fs=RATE, output="sos")
    low_band = signal.sosfilt(lowpass, calls)
    return low_band + mouth_opening * (calls - low_band)


def _synthesize_drone(rng: Generator) -> np.ndarray:
    """Return `N_SAMPLES` of a sustained harmonic tone in noise, simulating a motor or a siren."""
    glide_depth = rng.choice([0, 0, 0.02, 0.3])
    contour = sample_random_contour(N_SAMPLES, int(rng.integers(2, 12)), rng)
    if rng.random() < 0.3:
        contour = np.sin(sample_log_uniform(rng, 1, 30) * _get_sample_times(SECONDS))
    pitch_hz = sample_log_uniform(rng, 45, 1200 if glide_depth else 250)
    harmonics = _sample_harmonics(rng, 80, max_rolloff=1.2)
    drone = _render_wavetable(pitch_hz * np.exp(glide_depth * contour), harmonics)
    noise = sample_log_uniform(rng, 0.003, 1) * _synthesize_modulated_noise(rng)
    return _apply_random_resonances(drone, rng, (0, 2)) + noise


def _synthesize_modulated_noise(rng: Generator) -> np.ndarray:
    """Return `N_SAMPLES` of amplitude-modulated noise, simulating wind, water or traffic."""
    n_knots, modulation_depth = round(sample_log_uniform(rng, 3, 100)), rng.uniform(0, 1.5)
    noise = np.zeros(N_SAMPLES)
    for _ in range(2):
        envelope = np.exp(modulation_depth * sample_random_contour(N_SAMPLES, n_knots, rng))
        noise += synthesize_stationary_noise(rng) * envelope
    return normalize_variance(noise)


def _synthesize_impacts(rng: Generator, beat_seconds: float | None = None) -> np.ndarray:
    """Return `N_SAMPLES` of decaying noise bursts, with a period of `beat_seconds` if given."""
    interval_seconds = beat_seconds or sample_log_uniform(rng, 0.01, 1)
    impacts = []
    for _ in range(rng.integers(1, 4)):
        decay_seconds = sample_log_uniform(rng, 0.002, min(0.15, 2 * interval_seconds))
        times = _get_sample_times(6 * decay_seconds)
        resonance = np.sin(2 * np.pi * sample_log_uniform(rng, 60, 3000) * times)
        source = synthesize_stationary_noise(rng, len(times)) + resonance * rng.choice([0, 1, 5])
        impacts.append(source * np.exp(-times / decay_seconds))

    def sample_impact() -> np.ndarray:
        return impacts[rng.integers(len(impacts))] * rng.uniform(0.3, 1)

    jitter = 0 if beat_seconds or rng.random() < 0.5 else 0.7
    return _repeat_event(sample_impact, interval_seconds, jitter, rng)


def _repeat_event(
    synthesize: Callable[[], np.ndarray], interval_seconds: float, jitter: float, rng: Generator
) -> np.ndarray:
    """Return `N_SAMPLES` of overlap-added events, each generated by calling `synthesize`.

    The onset intervals are log-normal, with median `interval_seconds` and sigma `jitter`.
    """
    samples = np.zeros(N_SAMPLES, np.float32)
    start = rng.integers(RATE // 4)
    while start < N_SAMPLES:
        event = synthesize()[: N_SAMPLES - start]
        samples[start : start + len(event)] += event
        start += int(RATE * interval_seconds * rng.lognormal(0, jitter)) + 1
    return samples


def _sample_harmonics(rng: Generator, max_harmonics: int, max_rolloff: float = 2.5) -> np.ndarray:
    """Return random harmonic amplitudes with a power-law roll-off of exponent <= `max_rolloff`."""
    harmonic_numbers = np.arange(
        1, sample_log_uniform(rng, 1 + max_harmonics / 10, max_harmonics + 1)
    )
    amplitudes = harmonic_numbers ** -rng.uniform(0, max_rolloff) * rng.lognormal(
        0, 0.6, len(harmonic_numbers)
    )
    amplitudes[1::2] *= rng.choice([1, 1, 0.05])
    return amplitudes


def _render_wavetable(frequencies: np.ndarray, harmonics: np.ndarray) -> np.ndarray:
    """Return (n_samples,) audio with the instantaneous pitch `frequencies` (n_samples,), in Hz.

    `harmonics` are the amplitudes of the harmonics. Those above the Nyquist frequency are omitted.
    """
    harmonics = harmonics[: max(int(RATE / 2 / np.mean(frequencies)), 1)]
    table = fft.irfft(np.r_[0, harmonics * -1j], WAVETABLE_SIZE, norm="forward").astype(np.float32)
    phases = np.cumsum(frequencies * (WAVETABLE_SIZE / RATE), dtype=np.float64)
    return table[phases.astype(np.int64) % WAVETABLE_SIZE]


def _apply_random_resonances(
    samples: np.ndarray, rng: Generator, count_range: tuple[int, int]
) -> np.ndarray:
    """Apply random resonances and a spectral tilt, and normalize the variance."""
    n_fft = fft.next_fast_len(len(samples), real=True)
    frequencies = fft.rfftfreq(n_fft, 1 / RATE).astype(np.float32)
    gains = np.full_like(frequencies, sample_log_uniform(rng, 0.03, 0.5))
    for _ in range(rng.integers(*count_range, endpoint=True)):
        center_hz = sample_log_uniform(rng, 300, 3500)
        bandwidth_hz = center_hz * sample_log_uniform(rng, 0.05, 0.4)
        gains += 1 / (1 + ((frequencies - center_hz) / bandwidth_hz) ** 2)
    gains *= (frequencies + 100) ** rng.uniform(-1, 0.2)
    return normalize_variance(fft.irfft(fft.rfft(samples, n_fft) * gains, n_fft)[: len(samples)])


def _get_sample_times(seconds: float) -> np.ndarray:
    """Return the time in seconds of each sample of a signal of length `seconds`."""
    return np.arange(int(seconds * RATE), dtype=np.float32) / RATE
