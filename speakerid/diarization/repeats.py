"""Detection of audio that is played more than once, such as a recorded prompt or a loop.

A repeat is more similar to its original than any two utterances of one speaker are, so clustering
would group a loop by its words. Repeats are therefore excluded, and get their original's label.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from speakerid.streams.base import l2_normalize

CONTOUR_FRAMES = 128
MAX_SLOPE_DB = 5  # Limits the influence of a single onset on the correlation.
MIN_CORRELATION = 0.9
QUERY_STEP = 4  # In subsegments.
QUERIES_PER_CHUNK = 64


def find_first_occurrences(energies_db: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return, for each subsegment, the index of the first subsegment with the same audio.

    `energies_db` has shape (n_frames,), and `centers` (S,) holds each subsegment's central frame.
    """
    lags = _find_lags(energies_db, centers[::QUERY_STEP]).repeat(QUERY_STEP)[: len(centers)]
    originals = np.searchsorted((centers[1:] + centers[:-1]) / 2, centers - lags)
    # Pointer jumping resolves a repeat of a repeat to the first occurrence.
    while (originals != originals[originals]).any():
        originals = originals[originals]
    return originals


def _find_lags(energies_db: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Return, for each of the (n,) `frames`, the lag to an earlier copy of its energy contour.

    `energies_db` has shape (n_frames,). A copy is a window of `CONTOUR_FRAMES` energy deltas whose
    cosine similarity exceeds `MIN_CORRELATION`. The lag is in frames, or 0 if there is no copy.
    """
    lags, radius = np.zeros(len(frames), np.int64), CONTOUR_FRAMES // 2
    if len(energies_db) < 2 * CONTOUR_FRAMES or not len(frames):
        return lags
    deltas = np.tanh((energies_db[2:] - energies_db[:-2]) / MAX_SLOPE_DB)
    deltas = np.pad(deltas, (radius + 1, radius))
    contours = l2_normalize(sliding_window_view(deltas, CONTOUR_FRAMES)[:, ::2])
    for start in range(0, len(frames), QUERIES_PER_CHUNK):
        queries = frames[start : start + QUERIES_PER_CHUNK]
        matches = contours[queries] @ contours[: queries[-1] + 1].T > MIN_CORRELATION
        first_matches = matches.argmax(axis=1)
        is_repeat = matches.any(axis=1) & (first_matches < queries - radius)
        lags[start : start + len(queries)] = is_repeat * (queries - first_matches)
    # Unlike a spurious match, a repeat has the same lag at a neighboring query.
    is_consistent = abs(np.diff(lags)) <= 2
    return lags * (np.append(False, is_consistent) | np.append(is_consistent, False))
