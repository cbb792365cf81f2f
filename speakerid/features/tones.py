"""Estimation and subtraction of stationary tones, such as mains hum, buzz and fan whine.

A tone is phase-coherent for seconds, and speech is not. The tone is therefore estimated in the
frames without speech at its frequency, and subtracted from all frames, without a notch filter.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

WINDOW_SECONDS = 0.096  # The shortest window that resolves the harmonics of 50 Hz.
OVERLAP = 2  # The number of frames that contain each sample.
CHUNK_SECONDS = 4  # A tone's frequency is assumed constant for this long.
MIN_SECONDS = 0.8

# Tone detection, in `_has_tones`.
N_QUIET_BLOCKS = 4
MIN_PROMINENCE = 5  # The power ratio of a tone to the bins two away from it.
MIN_RELATIVE_POWER = 3e-5  # Relative to the loudest block. Weaker tones are ignored.
FULL_WEIGHT_BIN = 50  # Below this bin (500 Hz), pre-emphasis attenuates tones, so weights fall.

# Tone estimation, in `_estimate_tones`.
N_ITERATIONS = 3
DRIFT_STD_FRAMES = 9  # The std of the Gaussian window that smooths amplitude and phase.
MAX_RELATIVE_RESIDUAL = 0.35  # A tone explains a frame if residual / fitted is below this.
MIN_EXPLAINED_FRACTION = 0.15  # The fraction of the frames that a tone must explain.
MAX_BIN_OFFSET = 0.9


class Tones(NamedTuple):
    """Sinusoids with constant frequencies and slowly varying amplitudes."""

    frequencies: np.ndarray
    """Radians per sample, shape (n_tones,)."""
    amplitudes: np.ndarray
    """Complex, shape (n_frames, n_tones)."""


def remove_tones(samples: np.ndarray, rate: int) -> None:
    """Subtract stationary tones in place. Audio shorter than `MIN_SECONDS` is unchanged.

    Parameters
    ----------
    samples
        Shape (n_samples,), float32.
    rate
        The sample rate in Hz.
    """
    if len(samples) < MIN_SECONDS * rate:
        return
    hop = round(WINDOW_SECONDS * rate / OVERLAP)
    n_chunks = max(round(len(samples) / rate / CHUNK_SECONDS), 1)
    chunk_size = -(-len(samples) // n_chunks)
    for start in range(0, len(samples), chunk_size):
        chunk = samples[start : start + chunk_size]
        if _has_tones(chunk, OVERLAP * hop):
            tones = _estimate_tones(chunk, hop)
            if len(tones.frequencies):
                _subtract_tones(chunk, hop, tones)


def _has_tones(samples: np.ndarray, block_size: int) -> bool:
    """Return whether the quietest blocks share narrow spectral peaks of significant power.

    A peak must have `MIN_PROMINENCE` in each of the `N_QUIET_BLOCKS` nonsilent blocks of lowest
    energy. The peaks' weighted power must exceed `MIN_RELATIVE_POWER` times the loudest block's.
    """
    blocks = samples[: len(samples) // block_size * block_size].reshape(-1, block_size)
    energies = np.vecdot(blocks, blocks)
    sorted_indices = energies.argsort()
    quiet_indices = sorted_indices[_get_nonsilent_mask(blocks)[sorted_indices]][:N_QUIET_BLOCKS]
    if len(quiet_indices) < N_QUIET_BLOCKS:
        return False
    power = np.abs(_compute_spectra(blocks[quiet_indices])) ** 2
    min_power = power.min(axis=0)[2:-2]
    mean_power = power.sum(axis=0) / N_QUIET_BLOCKS
    neighbor_power = np.maximum(mean_power[:-4], mean_power[4:])
    peak_indices = np.flatnonzero(min_power > MIN_PROMINENCE * neighbor_power)
    weights = np.minimum((peak_indices + 2) / FULL_WEIGHT_BIN, 1) ** 1.5
    tone_power = min_power[peak_indices] @ weights
    return bool(tone_power > MIN_RELATIVE_POWER * energies[sorted_indices[-1]] / block_size)


def _estimate_tones(samples: np.ndarray, hop: int) -> Tones:
    """Fit a sinusoid to each peak of the noise floor of `samples`, in frames `hop` apart.

    Return the sinusoids that explain more than `MIN_EXPLAINED_FRACTION` of the frames.
    """
    window_size = OVERLAP * hop
    frames = sliding_window_view(samples, window_size)[::hop]
    has_signal = _get_nonsilent_mask(frames)
    spectra = _compute_spectra(frames)
    noise_floor, bins = _find_noise_floor_peaks(spectra[has_signal])
    observed = spectra[:, bins]

    # Iteratively reweighted least squares: frames with a large residual contain speech.
    frame_indices = np.arange(len(frames))[:, None]
    n_fft = 4 << len(frames).bit_length()
    residual_smoother = _build_gaussian_smoother(len(frames), 1)
    drift_smoother = _build_gaussian_smoother(len(frames), DRIFT_STD_FRAMES)
    padded = np.zeros((len(bins), n_fft), np.complex64)  # NumPy's own padding disables SIMD.
    fitted = np.zeros_like(observed)
    for _ in range(N_ITERATIONS):
        variances = residual_smoother @ np.abs(observed - fitted) ** 2
        variances = variances + 1e-3 * noise_floor[bins] ** 2 + 1e-20
        weights = has_signal[:, None] * (variances.min(axis=0) / variances)
        padded[:, : len(frames)] = (observed * weights).T
        cycles_per_frame = np.abs(np.fft.fft(padded, norm="forward")).argmax(axis=1) / n_fft
        carriers = _compute_phasors(2 * np.pi * cycles_per_frame * frame_indices)
        demodulated = weights * observed * carriers.conj()
        amplitudes = drift_smoother @ demodulated / (drift_smoother @ weights + 1e-20)
        fitted = amplitudes * carriers

    # The phase advance determines a frequency modulo the frame rate; the bin resolves the rest.
    bin_offsets = (cycles_per_frame * OVERLAP - bins + OVERLAP / 2) % OVERLAP - OVERLAP / 2
    is_explained = np.abs(observed - fitted) < MAX_RELATIVE_RESIDUAL * np.abs(fitted)
    is_tone = is_explained[has_signal].mean(axis=0) > MIN_EXPLAINED_FRACTION
    is_tone &= np.abs(bin_offsets) < MAX_BIN_OFFSET
    bins, bin_offsets = bins[is_tone], bin_offsets[is_tone]
    window_gains = np.sinc(bin_offsets) / (1 - bin_offsets**2) * np.exp(1j * np.pi * bin_offsets)
    frequencies = 2 * np.pi * (bins + bin_offsets) / window_size
    return Tones(frequencies, 2 * amplitudes[:, is_tone] / window_gains)


def _find_noise_floor_peaks(spectra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n_bins,) noise floor of (n_frames, n_bins) `spectra`, and its peak bins.

    The noise floor of a bin is the mean of the lowest fifth of its magnitudes.
    """
    magnitudes = np.sort(np.abs(spectra).T)
    noise_floor = magnitudes[:, : magnitudes.shape[1] // 5 + 1].mean(axis=1)
    neighborhoods = sliding_window_view(noise_floor, 5)
    # Column 2 is the centre bin, and columns 0 and 4 are two bins away from it.
    is_prominent = neighborhoods[:, 2] > 1.5 * neighborhoods[:, ::4].mean(axis=1)
    peak_bins = 2 + np.flatnonzero((neighborhoods.argmax(axis=1) == 2) & is_prominent)
    return noise_floor, peak_bins


def _subtract_tones(samples: np.ndarray, hop: int, tones: Tones) -> None:
    """Synthesize `tones` in blocks of `hop` samples, and subtract them from `samples` in place."""
    blocks = np.pad(samples, (0, -len(samples) % hop), mode="reflect").reshape(-1, hop)
    block_indices = np.arange(len(blocks))
    amplitudes = tones.amplitudes.take(block_indices - OVERLAP // 2, axis=0, mode="clip")
    block_phasors = amplitudes * _compute_phasors(np.outer(block_indices * hop, tones.frequencies))
    block_phasors *= _get_nonsilent_mask(blocks)[:, None]
    sample_phasors = _compute_phasors(-np.outer(np.arange(hop), tones.frequencies))
    # A product of the interleaved parts gives the real part of the complex one, at half the cost.
    interleaved = block_phasors.astype(np.complex64, "C").view(np.float32)
    samples -= (interleaved @ sample_phasors.view(np.float32).T).ravel()[: len(samples)]


def _compute_spectra(frames: np.ndarray) -> np.ndarray:
    """Return the (n_frames, n_bins) spectra of Hann-windowed (n_frames, n_samples) `frames`."""
    return np.fft.rfft(frames * _build_hann_window(frames.shape[1]), norm="forward")


def _compute_phasors(radians: np.ndarray) -> np.ndarray:
    """Return ``exp(1j * radians)`` in single precision, which is several times faster."""
    cycles = radians / (2 * np.pi)
    angles = (2 * np.pi * (cycles - cycles.round())).astype(np.float32)
    return np.cos(angles) + 1j * np.sin(angles)


def _get_nonsilent_mask(frames: np.ndarray) -> np.ndarray:
    """Return the mask of the frames that neither start nor end in digital silence."""
    start_varies = (frames[:, 1:9] != frames[:, :1]).any(axis=1)
    end_varies = (frames[:, -9:-1] != frames[:, -1:]).any(axis=1)
    return start_varies & end_varies


@lru_cache(maxsize=4)
def _build_gaussian_smoother(n_frames: int, std_frames: float) -> np.ndarray:
    """Return the (n_frames, n_frames) matrix of a Gaussian moving average."""
    distances = np.subtract.outer(np.arange(n_frames), np.arange(n_frames)) / std_frames
    weights = np.exp(-(distances**2) / 2) * (np.abs(distances) < 5)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


@cache
def _build_hann_window(size: int) -> np.ndarray:
    """Return a periodic Hann window with a mean of 1, which preserves a tone's amplitude."""
    return 2 * np.hanning(size + 1)[:-1].astype(np.float32)
