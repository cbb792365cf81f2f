"""Stage 1: cut a recording into blocks of a few minutes, and their speech into subsegments.

Times are indices of 10 ms frames from the start of the recording.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np

from speakerid.diarization.intervals import indices_to_intervals, intervals_to_mask, merge_intervals
from speakerid.diarization.repeats import find_first_occurrences
from speakerid.features.energy import dilate_mask
from speakerid.features.spectrum import Framing, SparseFilters, build_triangular_filters
from speakerid.features.utterance import FRAMES_PER_SECOND, Utterance

BLOCK_SECONDS = 240  # The last block includes the remainder, so it can be 50% longer.
SUBSEGMENT_FRAMES, MIN_SUBSEGMENT_FRAMES = 20, 7
MIN_PAUSE_FRAMES = 17

N_FILTERS, N_NARROWBAND_FILTERS = 60, 41
FILTER_CORNER_HZ = 1500  # The filter spacing is linear below this and logarithmic above.

# Ranges below the speech level, in dB.
LOUD_RANGE_DB, SPEECH_RANGE_DB, LEAKAGE_RANGE_DB, ENERGY_FLOOR_DB = 22, 40, 45, 65
MIN_REFERENCE_SECONDS = 2  # A shorter sound does not set the recording's speech level.

# Hysteresis on the VAD's probabilities.
LOW_PROBABILITY, HIGH_PROBABILITY_IF_LOUD, HIGH_PROBABILITY = 0.08, 0.85, 0.985
MIN_ODDS_PER_SECOND, MAX_MIN_ODDS = 1.7, 19
MAX_EXTENSION_FRAMES, MAX_GAP_FRAMES, MIN_CONFIDENT_FRAMES = 150, 50, 5


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive utterances, with their speech cut into S subsegments of about 0.2 s.

    A subsegment has one speaker and contains no pause. Repeated audio counts once.

    Attributes
    ----------
    features
        (n_frames, n_filters): log filterbank energies of the speech, without normalization,
        because level and channel help to separate the speakers of one recording.
    levels_db
        (n_frames,): the energy of each row of `features`.
    times, rows
        (S, 2): each subsegment's interval in the recording, and in the rows of `features`.
    all_times, originals
        (A, 2) and (A,): the intervals including repeats, and each one's subsegment index.
    """

    utterances: Sequence[Utterance]
    features: np.ndarray
    levels_db: np.ndarray
    times: np.ndarray
    rows: np.ndarray
    all_times: np.ndarray
    originals: np.ndarray

    @property
    def follows_pause(self) -> np.ndarray:
        """(S,) bool: whether a pause precedes each subsegment."""
        return np.append(True, self.times[1:, 0] > self.times[:-1, 1])

    def get_intervals(self, mask: np.ndarray) -> np.ndarray:
        """Return the (n, 2) times of the subsegments in the (S,) `mask`, and of their repeats."""
        return merge_intervals(self.all_times[mask[self.originals]])

    def restrict_utterances(self, mask: np.ndarray) -> Iterator[Utterance]:
        """Yield the utterances that have speech in the (S,) `mask`, restricted to that speech."""
        for utterance in self.utterances:
            intervals = self.times[mask] - get_start_frame(utterance)
            frame_mask = intervals_to_mask(intervals, len(utterance.loudness))
            if frame_mask.any():
                restricted = utterance.restrict_to_frames(frame_mask)
                if not restricted.rejection_reason:
                    yield restricted


def batch_utterances(utterances: Iterable[Utterance]) -> Iterator[list[Utterance]]:
    """Group consecutive utterances into batches of about `BLOCK_SECONDS`, one for each block.

    A batch is yielded only when two more utterances follow it, so that the recording's last
    utterance, which may be short, is appended to the preceding batch.
    """
    batch: list[Utterance] = []
    for utterance in utterances:
        if sum(previous.seconds for previous in batch[:-1]) >= BLOCK_SECONDS:
            yield batch[:-1]
            batch = batch[-1:]
        batch.append(utterance)
    if batch:
        yield batch


def build_block(utterances: Sequence[Utterance]) -> Block:
    """Detect the speech in one or more consecutive utterances, and cut it into subsegments."""
    utterances = _remove_leakage(utterances)
    columns = zip(*map(_analyze_frames, utterances), strict=True)
    frame_times, is_speech, is_used, contour_db, levels_db, features = map(np.concatenate, columns)
    used_times = frame_times[is_used]
    narrowband_seconds = sum(
        utterance.speech_seconds for utterance in utterances if utterance.is_narrow
    )
    if narrowband_seconds > sum(utterance.speech_seconds for utterance in utterances) / 2:
        features = features[:, :N_NARROWBAND_FILTERS]

    padding = np.array([-1, 1]) * (MIN_PAUSE_FRAMES // 2)
    segments = indices_to_intervals(frame_times[is_speech], MIN_PAUSE_FRAMES) + padding
    all_times = _cut_subsegments(segments.clip(frame_times[0], frame_times[-1]), used_times)
    centers = np.searchsorted(frame_times, all_times.sum(axis=1) // 2)
    first_occurrences = find_first_occurrences(contour_db, centers)
    distinct_indices, originals = np.unique(first_occurrences, return_inverse=True)
    times = all_times[distinct_indices]
    rows = np.searchsorted(used_times, times)
    return Block(utterances, features, levels_db[is_used], times, rows, all_times, originals)


def detect_speech(utterance: Utterance) -> np.ndarray:
    """Return the (n_frames,) speech mask for diarization, by hysteresis on the VAD probabilities.

    The VAD has false negatives on reverberant speech, laughter and overlap. Its mask is therefore
    extended by up to `MAX_EXTENSION_FRAMES`, to loud frames (within `LOUD_RANGE_DB` of the speech
    level) with a probability above `LOW_PROBABILITY`. Gaps below `MAX_GAP_FRAMES` do not end a
    segment. A segment is kept if at least `MIN_CONFIDENT_FRAMES` of its frames exceed
    `HIGH_PROBABILITY`, or `HIGH_PROBABILITY_IF_LOUD` for loud frames. Singing and music reach the
    latter by chance in a long segment, so its peak odds must also exceed `MIN_ODDS_PER_SECOND`
    times its duration, or `MAX_MIN_ODDS`.
    """
    probabilities = utterance.speech_probabilities
    is_loud = utterance.smoothed_loudness > utterance.level - LOUD_RANGE_DB
    is_near_speech = dilate_mask(utterance.is_speech, MAX_EXTENSION_FRAMES)
    is_likely = utterance.is_speech | (is_near_speech & is_loud & (probabilities > LOW_PROBABILITY))
    segments = indices_to_intervals(np.flatnonzero(is_likely), MAX_GAP_FRAMES)
    is_confident = probabilities > np.where(is_loud, HIGH_PROBABILITY_IF_LOUD, HIGH_PROBABILITY)
    for start, end in segments:
        min_odds = min(MIN_ODDS_PER_SECOND * (end - start) / FRAMES_PER_SECOND, MAX_MIN_ODDS)
        is_peak = is_confident[start:end] & (probabilities[start:end] > min_odds / (1 + min_odds))
        if np.count_nonzero(is_peak) < MIN_CONFIDENT_FRAMES:
            is_likely[start:end] = False
    return is_likely


def compute_leakage_level(levels_db: Sequence[float], durations: Sequence[float]) -> float:
    """Return the level in dB below which speech is classified as leakage (crosstalk).

    `levels_db` is the level of each speech source, and `durations` its length in seconds. The
    result is `LEAKAGE_RANGE_DB` below the loudest source that is longer than
    `MIN_REFERENCE_SECONDS`, or -inf if there is none.
    """
    is_reference = np.array(durations) > MIN_REFERENCE_SECONDS
    return float(np.max(levels_db, where=is_reference, initial=-np.inf)) - LEAKAGE_RANGE_DB


def get_start_frame(utterance: Utterance) -> int:
    """Return the index of the utterance's first frame in the recording."""
    return round(utterance.offset * FRAMES_PER_SECOND)


def _analyze_frames(utterance: Utterance) -> tuple[np.ndarray, ...]:
    """Return the per-frame arrays of one utterance for `build_block`.

    They are the (n_frames,) frame times, speech mask, used-frame mask, energy contour in dB and
    levels in dB, followed by the (n_used_frames, N_FILTERS) log filterbank energies.
    """
    gain_db, level_db = _measure_gain_db(utterance), utterance.level
    is_speech = detect_speech(utterance)
    is_used = is_speech & (utterance.loudness > level_db - SPEECH_RANGE_DB)
    power_spectra = utterance.compute_power(utterance.framing)
    energies = _get_filters(utterance.framing).apply(power_spectra).T[is_used]
    energies += 10 ** ((level_db - ENERGY_FLOOR_DB) / 10)
    features = np.log(energies) + np.float32(gain_db * math.log(10) / 10)
    frame_times = get_start_frame(utterance) + np.arange(len(is_speech))
    contour_db = np.maximum(utterance.smoothed_loudness, level_db - SPEECH_RANGE_DB)
    return frame_times, is_speech, is_used, contour_db, utterance.loudness + gain_db, features


def _cut_subsegments(segments: np.ndarray, used_times: np.ndarray) -> np.ndarray:
    """Cut the (n, 2) `segments` into (S, 2) subsegments of about `SUBSEGMENT_FRAMES` frames.

    Only the frames in the sorted `used_times` are counted.
    """
    subsegments: list[tuple[int, int]] = []
    for start, end in segments:
        times = used_times[np.searchsorted(used_times, start) : np.searchsorted(used_times, end)]
        if len(times) >= MIN_SUBSEGMENT_FRAMES:
            subsegment_count = max(round(len(times) / SUBSEGMENT_FRAMES), 1)
            boundaries = times[np.arange(1, subsegment_count) * len(times) // subsegment_count]
            subsegments += pairwise([start, *boundaries, end])
    return np.array(subsegments, np.int64).reshape(-1, 2)


def _remove_leakage(utterances: Sequence[Utterance]) -> list[Utterance]:
    """Remove speech that is more than `LEAKAGE_RANGE_DB` below the loudest utterance's level."""
    levels_db = [utterance.level + _measure_gain_db(utterance) for utterance in utterances]
    durations = [utterance.speech_seconds for utterance in utterances]
    min_level_db = compute_leakage_level(levels_db, durations)
    audible_utterances = []
    for utterance, level_db in zip(utterances, levels_db, strict=True):
        if level_db <= min_level_db:
            is_audible = utterance.loudness - utterance.level > min_level_db - level_db
            utterance = utterance.restrict_to_frames(is_audible)
        if not utterance.rejection_reason:
            audible_utterances.append(utterance)
    return audible_utterances


def _measure_gain_db(utterance: Utterance) -> float:
    """Return the gain that undoes the utterance's peak normalization."""
    samples, cleaned = utterance.samples, utterance.cleaned
    return 20 * math.log10(abs(float(samples @ cleaned) / float(cleaned @ cleaned)) + 1e-30)


@cache
def _get_filters(framing: Framing) -> SparseFilters:
    """Return the triangular filterbank from 20 to 7600 Hz for the FFT bins of `framing`."""
    edges = np.geomspace(20 + FILTER_CORNER_HZ, 7600 + FILTER_CORNER_HZ, N_FILTERS + 2)
    weights = build_triangular_filters(framing.bin_frequencies, edges - FILTER_CORNER_HZ)
    return SparseFilters(weights)
