"""The spectral quality measures and auxiliary embeddings that calibration uses.

Stored calibrations were fitted to these values, so the constants must not change.
"""

import math
from functools import cache
from itertools import pairwise

import numpy as np

from speakerid.features.spectrum import Framing
from speakerid.features.utterance import Utterance

BAND_EDGES_HZ = (
    *(60, 180, 300, 450, 620, 800, 1000, 1250),
    *(1550, 1900, 2300, 2800, 3400, 4200, 5500, 7000),
)
REGIONS = {"bass": slice(0, 2), "low": slice(2, 6), "middle": slice(6, 12), "high": slice(13, 15)}
TELEPHONE_BANDS, VOWEL_BANDS, UPPER_BANDS = slice(2, 12), slice(1, 7), slice(9, 12)
TRAJECTORY_STEPS, TRAJECTORY_CEPSTRA = 12, 6
SPEECH_RANGE_DB = 25
DECAY_FRAMES = 5
FINE_STRUCTURE_START_HZ, FINE_STRUCTURE_BINS, SMOOTHING_BINS = 880, 70, 7

# Model files store these names, so they must not change.
MEASURE_NAMES = (
    *(f"{region}_range_db" for region in REGIONS),
    *(f"{region}_level_db" for region in REGIONS),
    "fall_db",
    "pause_flutter_db",
    "ripple_db",
    "crest_db",
    "valley_db",
    "roughness_db",
    "middle_freedom_db",
    "high_freedom_db",
    "high_tilt_db",
)
SIGNATURE_SIZES = {
    "contour": TRAJECTORY_STEPS * TRAJECTORY_CEPSTRA,
    "ripple": FINE_STRUCTURE_BINS - SMOOTHING_BINS + 1,
}

_DCT_BASIS = np.cos(np.outer(np.arange(TRAJECTORY_CEPSTRA), (np.arange(10) + 0.5) * np.pi / 10))


def analyze_utterance(utterance: Utterance) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Return the measures of `MEASURE_NAMES` and the signatures of `SIGNATURE_SIZES`."""
    framing = utterance.framing
    context_indices, loud_indices = utterance.select_speech_frames(SPEECH_RANGE_DB, framing)
    if not len(loud_indices):
        return {}, {}
    power = utterance.compute_power(framing)
    energies = np.stack([power[bins].sum(axis=0) for bins in _get_band_bins(framing)])
    band_db = 10 * np.log10(energies[:, context_indices] * 10 ** (-utterance.level / 10) + 1e-9)
    first_bin = framing.get_bins(FINE_STRUCTURE_START_HZ, FINE_STRUCTURE_START_HZ).start
    fine_structure_bins = slice(first_bin, first_bin + FINE_STRUCTURE_BINS)
    bin_power = power[fine_structure_bins].take(context_indices[loud_indices], axis=1)
    bin_db = 10 * np.log10(bin_power + 1e-20)
    fine_structure = _compute_fine_structure(bin_db)

    measures = _measure_dynamics(band_db) | _measure_distortion(band_db[:, loud_indices], bin_db)
    measures["ripple_db"] = float(fine_structure.std())
    measures["crest_db"] = 20 * math.log10(np.abs(utterance.cleaned).max()) - utterance.level
    trajectory = _compute_cepstral_trajectory(band_db[TELEPHONE_BANDS][:, loud_indices])
    return measures, {"contour": trajectory, "ripple": fine_structure}


def _measure_dynamics(band_db: np.ndarray) -> dict[str, float]:
    """Measure level, dynamic range, decay and noise from (n_bands, n_frames) band levels."""
    frame_count = band_db.shape[1]
    # The 10th and 90th percentiles of each band's level.
    floors, peaks = np.sort(band_db)[:, [frame_count // 10, frame_count * 9 // 10]].T
    ranges, levels = (peaks - floors).tolist(), peaks.tolist()
    measures = {}
    for region, bands in REGIONS.items():
        measures[f"{region}_range_db"] = sum(ranges[bands]) / len(ranges[bands])
        measures[f"{region}_level_db"] = sum(levels[bands]) / len(levels[bands])

    # The 95th percentile of the level decay over `DECAY_FRAMES`, which reverberation reduces.
    frame_db = band_db[TELEPHONE_BANDS].mean(axis=0)
    decays = np.sort(np.append(frame_db[:-DECAY_FRAMES] - frame_db[DECAY_FRAMES:], 0))
    measures["fall_db"] = float(decays[len(decays) * 19 // 20])
    # The level variation in the quietest sixth of the frames, which is low for stationary noise.
    pause_db = band_db[TELEPHONE_BANDS][:, np.argsort(frame_db)[: frame_count // 6 + 1]]
    measures["pause_flutter_db"] = float(pause_db.std(axis=1).mean())
    return measures


def _measure_distortion(band_db: np.ndarray, bin_db: np.ndarray) -> dict[str, float]:
    """Measure the spectral effects of clipping, codecs and aliasing.

    `band_db` is (n_bands, n_frames) and `bin_db` is (n_bins, n_frames): the levels of loud frames.
    """
    vowel_db = band_db[VOWEL_BANDS].max(axis=0)
    vowel_frames = np.argsort(vowel_db)[len(vowel_db) // 2 :]
    middle_db = band_db[UPPER_BANDS].mean(axis=0) - vowel_db
    high_db = band_db[REGIONS["high"]].mean(axis=0) - vowel_db
    return {
        "valley_db": float(bin_db.max(axis=0).mean() - bin_db.mean()),
        "roughness_db": float(np.abs(np.diff(bin_db, axis=0)).mean()),
        "middle_freedom_db": float(middle_db[vowel_frames].std()),
        "high_freedom_db": float(high_db[vowel_frames].std()),
        "high_tilt_db": float(np.sort(high_db)[len(high_db) // 10]),
    }


def _compute_cepstral_trajectory(band_db: np.ndarray) -> np.ndarray:
    """Return the flattened (TRAJECTORY_CEPSTRA, TRAJECTORY_STEPS) time-normalized cepstra.

    `band_db` is (n_bands, n_frames). Utterances of the same text have similar trajectories.
    """
    frame_count = band_db.shape[1]
    starts = np.arange(TRAJECTORY_STEPS) * frame_count // TRAJECTORY_STEPS
    lengths = np.diff(starts, append=frame_count).clip(1)
    cepstra = _DCT_BASIS @ np.add.reduceat(band_db, starts, axis=1) / lengths
    cepstra -= cepstra.mean(axis=1, keepdims=True)
    return (cepstra / (np.linalg.norm(cepstra, axis=1, keepdims=True) + 1e-9)).ravel()


def _compute_fine_structure(bin_db: np.ndarray) -> np.ndarray:
    """Return the mean of the (n_bins, n_frames) log spectra minus its moving average over bins.

    This spectral fine structure depends mostly on the room's impulse response.
    """
    mean_db = bin_db.mean(axis=1).astype(float)
    smoothed = np.convolve(mean_db, np.full(SMOOTHING_BINS, 1 / SMOOTHING_BINS), "valid")
    return mean_db[SMOOTHING_BINS // 2 :][: len(smoothed)] - smoothed


@cache
def _get_band_bins(framing: Framing) -> list[slice]:
    """Return the FFT bins of each band. A band above the Nyquist frequency is empty."""
    edge_bins = np.searchsorted(framing.bin_frequencies, BAND_EDGES_HZ)
    return [slice(start, stop) for start, stop in pairwise(edge_bins)]
