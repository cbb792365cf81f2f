"""Simulated rooms, noises, devices and codecs, applied to a whole batch on its device.

Each effect maps (n, n_samples) crops of about unit RMS to the same shape, with separate random
parameters for each crop. The frontend normalizes the level, so effects need not preserve it.
"""

import math
from collections.abc import Callable

import torch
from embedding_data import SAMPLE_RATE
from torch import Tensor
from torch.nn import functional

STFT_SIZE = 512


def simulate_channels(crops: Tensor, sounds: Tensor) -> Tensor:
    """Apply each effect to a random subset of the crops, in the order of a real signal chain."""
    effects = [
        (0.12, add_babble),
        (0.40, add_reverberation),
        (0.30 if len(sounds) else 0, lambda subset: add_recorded_sound(subset, sounds)),
        (0.35, add_colored_noise),
        (0.04, add_buzz),
        (0.40, equalize),
        (0.06, clip),
        (0.08, modulate_gain),
        (0.10, suppress_noise),
        (0.15, add_coding_noise),
        (0.10, limit_band),
        (0.25, limit_to_telephone_band),
        (0.03, hold_samples),
    ]
    crops = normalize_rms(crops)
    for fraction, effect in effects:
        selected = torch.rand(len(crops), device=crops.device).argsort()
        selected = selected[: round(fraction * len(crops))]
        if len(selected):
            crops[selected] = normalize_rms(effect(crops[selected]))
    return crops


def sample_uniform(crops: Tensor, low: float, high: float, count: int = 1) -> Tensor:
    """Return (n, count) uniform random numbers on the device of `crops`."""
    return crops.new_empty(len(crops), count).uniform_(low, high)


def normalize_rms(signals: Tensor) -> Tensor:
    """Scale each row to unit RMS."""
    return functional.rms_norm(signals, signals.shape[-1:], eps=1e-12)


def apply_spectral_gain(crops: Tensor, compute_gain: Callable[[Tensor], Tensor]) -> Tensor:
    """Multiply the STFT by a function of its power, both (n, n_frames, n_bins)."""
    hop_length = STFT_SIZE // 2
    window = torch.hann_window(STFT_SIZE, device=crops.device).sqrt()
    frames = functional.pad(crops, (hop_length, STFT_SIZE)).unfold(1, STFT_SIZE, hop_length)
    spectrum = torch.fft.rfft(frames * window)
    frames = torch.fft.irfft(spectrum * compute_gain(spectrum.abs().square())) * window
    overlapped = frames[:, :-1, hop_length:] + frames[:, 1:, :hop_length]
    return overlapped.flatten(1)[:, : crops.shape[1]]


def add_babble(crops: Tensor) -> Tensor:
    """Add one to three of the other crops as background talkers."""
    talkers = crops.roll(1, 0)
    for shift in (2, 3):
        talkers = talkers + crops.roll(shift, 0) * sample_uniform(crops, -1, 1).clamp(min=0)
    return _mix(crops, talkers, 9, 24)


def add_reverberation(crops: Tensor) -> Tensor:
    """Convolve with sparse early reflections and a tail whose high frequencies decay faster."""
    response_length = SAMPLE_RATE // 2
    times = torch.arange(response_length, device=crops.device) / SAMPLE_RATE
    rt60 = sample_uniform(crops, math.log(0.12), math.log(1.1)).exp()
    density = (0.01 + (times / sample_uniform(crops, 0.005, 0.06)) ** 2).clamp(max=1)
    noise = crops.new_empty(len(crops), response_length).normal_()
    reflections = noise * (torch.rand_like(noise) < density) * density.clamp(min=0.1).rsqrt()
    low_band = functional.avg_pool1d(reflections[:, None], 5, 1, 2)[:, 0]
    high_band_rt60 = rt60 * sample_uniform(crops, 0.4, 1)
    tail = low_band * torch.exp(-6.9 * times / rt60)
    tail += (reflections - low_band) * torch.exp(-6.9 * times / high_band_rt60)
    direct_to_reverberant_db = sample_uniform(crops, -8, 14)
    response = functional.normalize(tail) * 10 ** (-direct_to_reverberant_db / 20)
    response[:, 0] = 1
    fft_size = crops.shape[1] + response_length
    spectrum = torch.fft.rfft(crops, fft_size) * torch.fft.rfft(response, fft_size)
    return torch.fft.irfft(spectrum, fft_size)[:, : crops.shape[1]]


def add_recorded_sound(crops: Tensor, sounds: Tensor) -> Tensor:
    """Add an equalized excerpt of the (n_sound_samples,) int16 `sounds`."""
    starts = torch.randint(len(sounds), (len(crops), 1), device=crops.device)
    indices = (starts + torch.arange(crops.shape[1], device=crops.device)) % len(sounds)
    return _mix(crops, equalize(sounds[indices].float()), 2, 24)


def add_colored_noise(crops: Tensor) -> Tensor:
    """Add stationary noise with a random spectral slope and shape."""
    slope = (_get_frequencies(crops) + 100) ** sample_uniform(crops, -1.2, 0.2)
    noise = _apply_filter(torch.randn_like(crops), slope * _sample_equalizer(crops))
    return _mix(crops, noise, 3, 32)


def add_buzz(crops: Tensor) -> Tensor:
    """Add a stationary harmonic sound, by tiling one random period."""
    periods = sample_uniform(crops, 30, 330).long()
    indices = torch.arange(crops.shape[1], device=crops.device) % periods
    return _mix(crops, equalize(torch.randn_like(crops).gather(1, indices)), 8, 28)


def equalize(crops: Tensor) -> Tensor:
    """Apply a random microphone response."""
    return _apply_filter(crops, _sample_equalizer(crops))


def clip(crops: Tensor) -> Tensor:
    """Clip, between hard and soft."""
    driven = crops * sample_uniform(crops, 0.25, 1.5)
    return torch.lerp(driven.clamp(-1, 1), driven.tanh(), sample_uniform(crops, 0, 1))


def modulate_gain(crops: Tensor) -> Tensor:
    """Compress or expand the dynamic range, and drop packets of 20 ms."""
    packets = crops.view(len(crops), -1, SAMPLE_RATE // 50)
    power = functional.avg_pool1d(packets.square().mean(2)[:, None], 3, 1, 1)
    gain = (power + 1e-3) ** sample_uniform(crops, -0.4, 0.3)[:, None]
    gain = functional.interpolate(gain, crops.shape[1], mode="linear").view_as(packets)
    loss_rate = sample_uniform(crops, -0.1, 0.1)
    is_received = sample_uniform(crops, 0, 1, packets.shape[1]) > loss_rate
    return (packets * gain * is_received[..., None]).flatten(1)


def suppress_noise(crops: Tensor) -> Tensor:
    """Apply spectral subtraction to the crop and some added noise."""
    subtraction_factor = sample_uniform(crops, 2, 20)[:, None]
    min_gain = 10 ** sample_uniform(crops, -4, -1)[:, None]

    def compute_gain(power: Tensor) -> Tensor:
        quantile = power.kthvalue(power.shape[1] // 8 + 1, dim=1, keepdim=True).values
        noise_power = functional.avg_pool1d(quantile, 9, 1, 4)
        return torch.maximum(1 - subtraction_factor * noise_power / (power + 1e-9), min_gain).sqrt()

    return apply_spectral_gain(_mix(crops, torch.randn_like(crops), 12, 45), compute_gain)


def add_coding_noise(crops: Tensor) -> Tensor:
    """Imitate a lossy codec: noise that follows the spectral envelope, and spectral holes."""
    noise_ratio = 10 ** sample_uniform(crops, -1.2, -0.3)[:, None]
    hole_ratio = 10 ** sample_uniform(crops, -7, -2.5)[:, None]

    def compute_gain(power: Tensor) -> Tensor:
        envelope = functional.avg_pool1d(power, 13, 1, 6)
        noise = torch.randn_like(power, dtype=torch.complex64)
        gain = 1 + noise * noise_ratio * (envelope / (power + 1e-9)).sqrt()
        return gain * (power > hole_ratio * power.mean(2, keepdim=True))

    return apply_spectral_gain(crops, compute_gain)


def limit_band(crops: Tensor) -> Tensor:
    """Apply the band limits of a small loudspeaker or a low bit rate."""
    low_cutoff = sample_uniform(crops, math.log(50), math.log(700)).exp()
    high_cutoff = sample_uniform(crops, 2000, 7500)
    return _apply_filter(crops, _compute_bandpass(crops, low_cutoff, high_cutoff))


def limit_to_telephone_band(crops: Tensor) -> Tensor:
    """Apply a telephone's band limits, its companding noise and its 8 kHz sample rate."""
    low_cutoff, high_cutoff = sample_uniform(crops, 30, 380), sample_uniform(crops, 3100, 4800)
    crops = _apply_filter(crops, _compute_bandpass(crops, low_cutoff, high_cutoff))
    crops = crops * (1 + torch.randn_like(crops) * sample_uniform(crops, 0, 0.03))
    transition = (_get_frequencies(crops) - sample_uniform(crops, 3600, 3950)) / 25
    return _apply_filter(crops, torch.sigmoid(-transition))


def hold_samples(crops: Tensor) -> Tensor:
    """Resample down and up again with no anti-aliasing filter."""
    factors = sample_uniform(crops, 1.1, 2.6)
    indices = torch.arange(crops.shape[1], device=crops.device)
    return crops.gather(1, ((indices / factors).floor() * factors).long())


def _mix(crops: Tensor, noise: Tensor, min_snr_db: float, max_snr_db: float) -> Tensor:
    snr_db = sample_uniform(crops, min_snr_db, max_snr_db)
    return crops + normalize_rms(noise) * 10 ** (-snr_db / 20)


def _get_frequencies(crops: Tensor) -> Tensor:
    return torch.fft.rfftfreq(crops.shape[1], 1 / SAMPLE_RATE, device=crops.device)


def _apply_filter(crops: Tensor, gains: Tensor) -> Tensor:
    return torch.fft.irfft(torch.fft.rfft(crops) * gains, crops.shape[1])


def _sample_equalizer(crops: Tensor) -> Tensor:
    """Return (n, n_bins) gains that are smooth on a mel-like scale."""
    orders = torch.arange(1, 17, device=crops.device)
    positions = torch.log1p(_get_frequencies(crops) / 300) / math.log1p(SAMPLE_RATE / 600)
    basis = torch.cos(math.pi * orders[:, None] * positions)
    coefficients = crops.new_empty(len(crops), len(orders)).normal_() / orders**0.8
    return 10 ** (coefficients * sample_uniform(crops, 1, 8) @ basis / 20)


def _compute_bandpass(crops: Tensor, low_cutoff: Tensor, high_cutoff: Tensor) -> Tensor:
    """Return (n, n_bins) Butterworth gains of a random order."""
    frequencies = _get_frequencies(crops) + 1
    high_pass = 1 + (low_cutoff / frequencies) ** sample_uniform(crops, 3, 12)
    low_pass = 1 + (frequencies / high_cutoff) ** sample_uniform(crops, 8, 30)
    return (high_pass * low_pass).rsqrt()
