"""Detection of narrowband speech from its spectrum, regardless of the sample rate.

`power` is a power spectrum of shape (n_bins, n_frames), and `is_speech` a mask of shape
(n_frames,). Bands are pairs of frequencies in Hz.
"""

import math

import numpy as np

from speakerid.features.spectrum import Framing

type Band = tuple[int, int]

VOICE_BAND = (250, 3500)
UPPER_BAND = (5000, 7000)
MIN_WIDEBAND_RATE = 2 * UPPER_BAND[1]

# The bands on either side of the Nyquist frequency of 11 and 12 kHz audio.
PASSBAND, STOPBAND = (4000, 5000), (6200, 7000)
STOPBAND_DB = -30  # `STOPBAND` relative to `PASSBAND`. Wideband speech stays above this.

# For each common source rate, a band that has a strong spectral image after unfiltered resampling.
MIRRORED_BANDS = {8000: (1400, 3400), 11_025: (3600, 5200), 12_000: (4500, 5700)}
MIN_MIRROR_CORRELATION = 0.18
MIN_CORRELATION_MARGIN = 0.1  # The required excess over other folding frequencies.
MAX_PITCH_HZ = 600
MAX_FRAMES = 64


def measure_upper_band_db(power: np.ndarray, framing: Framing, is_speech: np.ndarray) -> float:
    """Return the level of the speech in `UPPER_BAND` relative to `VOICE_BAND`, in dB."""
    return _compute_band_ratio_db(power, framing, is_speech, UPPER_BAND, VOICE_BAND)


def has_stopband(power: np.ndarray, framing: Framing, is_speech: np.ndarray) -> bool:
    """Return whether the speech was upsampled from 12 kHz or less with an anti-imaging filter.

    The criterion is that `STOPBAND` relative to `PASSBAND` is below `STOPBAND_DB`.
    """
    return _compute_band_ratio_db(power, framing, is_speech, STOPBAND, PASSBAND) < STOPBAND_DB


def is_mirrored(power: np.ndarray, framing: Framing, is_speech: np.ndarray) -> bool:
    """Return whether the upper band of the speech is a spectral image of a lower band.

    Each of `MIRRORED_BANDS` is tested on at most `MAX_FRAMES` evenly spaced speech frames.
    """
    speech_indices = np.flatnonzero(is_speech)
    if not len(speech_indices):
        return False
    power = power.take(speech_indices[:: len(speech_indices) // MAX_FRAMES + 1], axis=1)
    # Differencing across frequency and subtracting the mean over time removes the channel's
    # frequency response and stationary tones.
    fine_structure = np.diff(np.log(power + np.float32(1e-30)), axis=0)
    fine_structure -= fine_structure.mean(axis=1, keepdims=True)
    return any(
        _has_spectral_image(fine_structure, framing, source_rate, band)
        for source_rate, band in MIRRORED_BANDS.items()
    )


def _compute_band_ratio_db(
    power: np.ndarray, framing: Framing, is_speech: np.ndarray, band: Band, reference_band: Band
) -> float:
    """Return the mean amplitude density of `band` relative to `reference_band`, in dB."""

    def sum_amplitudes(low_hz: int, high_hz: int) -> float:
        band_power = power[framing.get_bins(low_hz, high_hz)].sum(axis=0)[is_speech]
        return np.sqrt(band_power / (high_hz - low_hz)).sum() + 1e-20

    return 20 * math.log10(sum_amplitudes(*band) / sum_amplitudes(*reference_band))


def _has_spectral_image(
    fine_structure: np.ndarray, framing: Framing, source_rate: int, band: Band
) -> bool:
    """Return whether each frequency f in `band` correlates with ``source_rate - f``.

    The correlation must exceed `MIN_MIRROR_CORRELATION`, and exceed that at nearby folding
    frequencies by `MIN_CORRELATION_MARGIN`.
    """
    bins = framing.get_bins(*band)
    fold_bin = round(source_rate * framing.n_fft / framing.rate)
    correlation = _correlate_with_image(fine_structure, bins, fold_bin)
    if correlation <= MIN_MIRROR_CORRELATION:
        return False
    # The harmonics of a constant pitch are also symmetric, but about many folding frequencies, so
    # the highest correlation at nearby folding frequencies is the baseline.
    shifts = range(2, framing.get_bins(0, MAX_PITCH_HZ).stop)
    baseline = max(
        _correlate_with_image(fine_structure, bins, fold_bin - shift) for shift in shifts
    )
    return correlation - baseline > MIN_CORRELATION_MARGIN


def _correlate_with_image(fine_structure: np.ndarray, bins: slice, fold_bin: int) -> float:
    """Return the correlation of `fine_structure` in `bins` with bins ``fold_bin - bins``."""
    original = fine_structure[bins]
    image = fine_structure[fold_bin - bins.stop : fold_bin - bins.start]
    norm_product = math.sqrt(np.vdot(original, original) * np.vdot(image, image))
    # Mirroring reverses both the order and the sign of the differences.
    return -float(np.vecdot(original, image[::-1]).sum()) / (norm_product + 1e-20)
