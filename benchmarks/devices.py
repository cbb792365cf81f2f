"""Faults of devices and lines, and severe distortions, to apply to both recordings of a trial.

Each function takes (n_samples,) `samples` at 16 kHz, the random generator `group_rng` that a group
of speakers shares, and the clip's own generator `clip_rng`.
"""

import common
import numpy as np
import soxr
from scipy import signal

RATE = 16_000
PACKET_LENGTH = RATE // 50


def _apply_codec(codec, samples):
    """Encode and decode `samples` with `codec`, and resample the result to `RATE`."""
    decoded, rate = codec(samples * 0.5 / np.abs(samples).max(), RATE, None)
    return decoded if rate == RATE else soxr.resample(decoded, rate, RATE)


def encode_mp3(samples, group_rng, clip_rng):
    return _apply_codec(common.apply_mp3, samples)


def encode_gsm(samples, group_rng, clip_rng):
    return _apply_codec(common.apply_gsm, samples)


def clip_heavily(samples, group_rng, clip_rng):
    return samples.clip(-samples.std(), samples.std())


def quantize_to_five_bits(samples, group_rng, clip_rng):
    return np.round(samples / np.abs(samples).max() * 16)


def drop_samples(samples, group_rng, clip_rng):
    """Resample from 22,050 Hz by taking the nearest sample, with no filter."""
    positions = np.arange(len(samples) - 2) * 22_050 / RATE
    return soxr.resample(samples, RATE, 22_050)[positions.astype(int)]


def apply_gain_control(samples, group_rng, clip_rng):
    """Apply automatic gain control: divide by the exponentially smoothed RMS."""
    power = signal.lfilter([0.002], [1, -0.998], samples**2)
    return samples / np.sqrt(power + 1e-3 * samples.var())


def apply_noise_gate(samples, group_rng, clip_rng):
    """Mute the samples whose 20 ms RMS is below 0.3 times the clip's RMS."""
    level = np.sqrt(np.convolve(samples**2, np.ones(PACKET_LENGTH) / PACKET_LENGTH, "same"))
    return samples * (level > 0.3 * samples.std())


def simulate_packet_loss(samples, group_rng, clip_rng):
    """Mute a random 12% of the 20 ms packets."""
    is_received = clip_rng.random(len(samples) // PACKET_LENGTH + 1) > 0.12
    return samples * np.repeat(is_received, PACKET_LENGTH)[: len(samples)]


def add_fan_noise(samples, group_rng, clip_rng):
    """Add low-pass noise with four resonances, at an SNR of 8 dB."""
    noise = signal.lfilter([1], [1, -0.9], clip_rng.normal(size=len(samples)))
    for frequency in group_rng.uniform(300, 4000, 4):
        noise = noise + 4 * signal.lfilter(*signal.iirpeak(frequency, 8, fs=RATE), noise)
    return samples + noise * samples.std() / noise.std() * 10 ** (-8 / 20)


def decrease_speed(samples, group_rng, clip_rng):
    """Resample to 0.75 times the speed and pitch."""
    return soxr.resample(samples, 0.75, 1)


def increase_speed(samples, group_rng, clip_rng):
    """Resample to 1.5 times the speed and pitch."""
    return soxr.resample(samples, 1.5, 1)


def reverse_time(samples, group_rng, clip_rng):
    return samples[::-1]


def apply_sample_and_hold(samples, group_rng, clip_rng):
    """Decimate by 4 without a filter, and repeat each sample 4 times."""
    return np.repeat(samples[::4], 4)


def apply_ring_modulation(samples, group_rng, clip_rng):
    """Multiply by a sine carrier of 100 to 500 Hz."""
    frequency = group_rng.uniform(100, 500)
    return samples * np.sin(2 * np.pi * frequency / RATE * np.arange(len(samples)))


def randomize_phase(samples, group_rng, clip_rng):
    """Replace the phase of short frames, which turns a voice into a whisper."""
    magnitudes = np.abs(signal.stft(samples, nperseg=128)[2])
    return signal.istft(magnitudes * np.exp(2j * np.pi * clip_rng.random(magnitudes.shape)))[1]


DEVICE_FAULTS = {
    "mp3": encode_mp3,
    "gsm": encode_gsm,
    "clipping": clip_heavily,
    "five-bits": quantize_to_five_bits,
    "dropped-samples": drop_samples,
    "gain-control": apply_gain_control,
    "noise-gate": apply_noise_gate,
    "lost-packets": simulate_packet_loss,
    "fan": add_fan_noise,
}
# Ring modulation and random phase are unlike any distortion that calibration simulates.
DISTORTIONS = {
    "slow": decrease_speed,
    "fast": increase_speed,
    "reversed": reverse_time,
    "held-samples": apply_sample_and_hold,
    "ring-modulation": apply_ring_modulation,
    "random-phase": randomize_phase,
}
