"""The short-time power spectrum."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from speakerid.features.fft import FftPlan
from speakerid.kernels.jit import compiled

# glibc returns freed memory to the system until it has once freed a larger block. The page faults
# of reallocating each file's arrays would otherwise take a third of the frontend's time.
np.empty(16 << 20, np.uint8)


@dataclass(frozen=True)
class Framing:
    """How samples are split into frames, in seconds. Frame t is centered at ``(t + 0.5) * hop``."""

    rate: int
    window: float = 0.025
    hop: float = 0.01
    preemphasis: float = 0.97

    @cached_property
    def hop_samples(self) -> int:
        """The hop in whole samples."""
        return round(self.hop * self.rate)

    @cached_property
    def hamming(self) -> np.ndarray:
        """The analysis window, float32."""
        return np.hamming(round(self.window * self.rate)).astype(np.float32)

    @cached_property
    def n_fft(self) -> int:
        """The smallest FFT size of the form 2**n or 25 * 2**n that is at least the window size."""
        window_size = len(self.hamming)
        return min(factor << max((window_size - 1) // factor, 1).bit_length() for factor in (1, 25))

    @cached_property
    def bin_frequencies(self) -> np.ndarray:
        """The frequency in Hz of each row of the spectrum."""
        return np.fft.rfftfreq(self.n_fft, 1 / self.rate)

    def get_bins(self, low: float, high: float) -> slice:
        """Return the rows of the spectrum from `low` to `high` Hz."""
        return slice(round(low * self.n_fft / self.rate), round(high * self.n_fft / self.rate))


def build_triangular_filters(frequencies: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return filter weights at `frequencies`, shape (len(frequencies), len(edges) - 2).

    Filter k rises from 0 at ``edges[k]`` to 1 at ``edges[k + 1]``, and ends at ``edges[k + 2]``.
    """
    filters = [np.interp(frequencies, edges[k : k + 3], [0, 1, 0]) for k in range(len(edges) - 2)]
    return np.column_stack(filters)


class SparseFilters:
    """Applies (n_bins, n_filters) `weights` to power spectra, skipping each filter's zero bins."""

    def __init__(self, weights: np.ndarray) -> None:
        self._weights = np.ascontiguousarray(weights.T, np.float32)
        is_nonzero = self._weights > 0
        ends = len(weights) - is_nonzero[:, ::-1].argmax(axis=1)
        self._bin_ranges = np.column_stack([is_nonzero.argmax(axis=1), ends])

    def apply(self, power: np.ndarray, gain: float = 1.0) -> np.ndarray:
        """Map (n_bins, n_frames) `power` to (n_filters, n_frames) energies, times `gain`."""
        energies = np.zeros((len(self._weights), power.shape[1]), np.float32)
        _accumulate_energies(power, self._weights, self._bin_ranges, gain, energies)
        return energies


def compute_power_spectrum(samples: np.ndarray, framing: Framing) -> np.ndarray:
    """Return ``|FFT / n_fft|**2`` of each pre-emphasized, Hamming-windowed frame.

    Parameters
    ----------
    samples
        Shape (n_samples,), float32, at ``framing.rate``.
    framing
        The window, hop and pre-emphasis.

    Returns
    -------
    np.ndarray
        Shape (n_fft // 2 + 1, n_frames), float32. Time is the last axis, so that later steps
        vectorize over frames.
    """
    plan = _build_fft_plan(framing)
    return plan.compute_power(samples, framing.hop_samples, framing.preemphasis)


@lru_cache(maxsize=64)
def _build_fft_plan(framing: Framing) -> FftPlan:
    """Return the cached FFT plan for the window and FFT size of `framing`."""
    return FftPlan(framing.hamming, framing.n_fft)


@compiled
def _accumulate_energies(
    power: np.ndarray,
    weights: np.ndarray,
    bin_ranges: np.ndarray,
    gain: float,
    energies: np.ndarray,
) -> None:
    """Add the filter outputs of `power` (n_bins, n_frames), times `gain`, to `energies`.

    `weights` has shape (n_filters, n_bins), `energies` has shape (n_filters, n_frames), and
    `bin_ranges` (n_filters, 2) has the start and end of each filter's nonzero bins.
    """
    for filter_index in range(len(weights)):
        for bin_index in range(bin_ranges[filter_index, 0], bin_ranges[filter_index, 1]):
            weight = np.float32(weights[filter_index, bin_index] * gain)
            for frame_index in range(energies.shape[1]):
                energies[filter_index, frame_index] += weight * power[bin_index, frame_index]
