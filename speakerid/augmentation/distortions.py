"""Severe distortions that move audio outside the distribution of a model's training data.

They reduce speaker discrimination, which raises impostor scores. They train the distortion
detector and extend the embedding stream's cohort.
"""

from functools import partial

import numpy as np
lazy from scipy import signal

from speakerid.augmentation import effects
from speakerid.augmentation.channels import Channel, change_speed


def sample_distortion(rng: np.random.Generator) -> Channel:
    """Return a channel with one random distortion."""
    speed = np.exp(rng.choice([-1, 1]) * rng.uniform(0.22, 0.8))
    distortions = (
        partial(apply_speed_change, speed),
        partial(apply_speed_change, speed),
        reverse_time,
        partial(hold_samples, rng.uniform(2, 6)),
        partial(shift_frequencies, rng.uniform(-0.02, 0.04)),
        partial(rectify_samples, rng.uniform(-1, 0.3)),
        partial(add_comb_resonance, int(rng.integers(20, 400)), rng.uniform(0.7, 0.95)),
        partial(effects.clip_samples, rng.uniform(0.02, 0.7), False),
        partial(modulate_amplitude, effects.sample_log_uniform(rng, 0.0005, 0.004)),
        partial(effects.transform_stft, remove_phase, 2 * int(rng.integers(32, 256))),
    )
    return Channel((distortions[rng.integers(len(distortions))],))


def apply_speed_change(speed: float, samples: np.ndarray, _: np.random.Generator) -> np.ndarray:
    """Apply `change_speed` as a channel effect, which simulates an incorrect sample rate."""
    return change_speed(samples, speed, quality="LQ")


def reverse_time(samples: np.ndarray, _: np.random.Generator) -> np.ndarray:
    """Return a time-reversed copy of `samples`."""
    return samples[::-1].copy()


def hold_samples(factor: float, samples: np.ndarray, _: np.random.Generator) -> np.ndarray:
    """Apply a zero-order hold: repeat every `factor`-th sample until the next one."""
    return samples[(np.arange(len(samples)) // factor * factor).astype(int)]


def shift_frequencies(offset: float, samples: np.ndarray, _: np.random.Generator) -> np.ndarray:
    """Shift all frequencies by `offset` cycles per sample, by single-sideband modulation."""
    carrier = np.exp(2j * np.pi * offset * np.arange(len(samples)))
    return (signal.hilbert(samples) * carrier).real.astype(np.float32)


def modulate_amplitude(frequency: float, samples: np.ndarray, _: np.random.Generator) -> np.ndarray:
    """Apply a full-depth tremolo at `frequency` cycles per sample."""
    gains = 1 + np.sin(2 * np.pi * frequency * np.arange(len(samples)))
    return samples * gains.astype(np.float32)


def remove_phase(spectra: np.ndarray) -> np.ndarray:
    """Center each of the (n_frames, n_bins) frames on one pulse, which makes the pitch constant."""
    magnitudes = np.abs(spectra)
    magnitudes[:, 1::2] *= -1  # A delay of half a frame.
    return magnitudes


def rectify_samples(
    negative_gain: float, samples: np.ndarray, _: np.random.Generator
) -> np.ndarray:
    """Multiply the negative samples by `negative_gain`."""
    return np.where(samples < 0, samples * np.float32(negative_gain), samples)


def add_comb_resonance(
    delay: int, feedback: float, samples: np.ndarray, _: np.random.Generator
) -> np.ndarray:
    """Apply a feedback comb filter with a delay of `delay` samples and gain `feedback`."""
    periods = np.pad(samples, (0, -len(samples) % delay)).reshape(-1, delay)
    filtered = signal.lfilter([1], [1, -feedback], periods, axis=0)
    return filtered.ravel()[: len(samples)].astype(np.float32)
