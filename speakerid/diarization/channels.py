"""Removal of crosstalk and echo from recordings that have speech on several channels."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from speakerid.data.audio import Audio, read_pieces
from speakerid.diarization.clusters import SpeakerCluster
from speakerid.diarization.intervals import merge_intervals
from speakerid.diarization.segmentation import get_start_frame
from speakerid.features.utterance import FRAMES_PER_SECOND, Utterance

RATE = 8000
CROSSTALK_DB = 8  # Speech that is this much weaker than another channel counts as crosstalk.
HOLD_FRAMES, LOOKAHEAD_FRAMES = 30, 5
ECHO_DB = 3  # Replaces CROSSTALK_DB on a channel in which an echo is detected.
MIN_ECHO_FRAMES, MAX_ECHO_FRAMES = 3, 100
MIN_DUPLICATE_OVERLAP = 0.7  # Intersection over union.


def find_direct_frames(audio: Audio, channels: Sequence[int]) -> list[np.ndarray]:
    """Return an (n_frames,) mask for each of `channels`: the frames that are not crosstalk.

    A frame is crosstalk if the channel's sliding peak level is at least `CROSSTALK_DB` below that
    of another channel, or `ECHO_DB` below if an echo is detected.
    """
    levels = [_measure_levels(audio, channel) for channel in channels]
    frame_count = max(map(len, levels))  # Audio tracks can differ in length.
    levels = [np.pad(level, (0, frame_count - len(level)), "minimum") for level in levels]
    masks = []
    for index, level in enumerate(levels):
        other_level = np.max(levels[:index] + levels[index + 1 :], axis=0)
        delay = _estimate_echo_delay(level, other_level)
        other_peaks = _compute_sliding_max(other_level, HOLD_FRAMES + (delay or 0))
        margin_db = CROSSTALK_DB if delay is None else ECHO_DB
        masks.append(_compute_sliding_max(level, HOLD_FRAMES) > other_peaks - margin_db)
    return masks


def remove_crosstalk(utterances: Iterable[Utterance], is_direct: np.ndarray) -> Iterator[Utterance]:
    """Restrict `utterances` to the frames in the (n_frames,) mask `is_direct`.

    An utterance that is no longer usable is skipped.
    """
    for utterance in utterances:
        frames = get_start_frame(utterance) + np.arange(len(utterance.loudness))
        restricted = utterance.restrict_to_frames(is_direct.take(frames, mode="clip"))
        if not restricted.rejection_reason:
            yield restricted


def merge_duplicate_clusters(clusters: Iterable[SpeakerCluster]) -> list[SpeakerCluster]:
    """Merge the clusters of one speaker who is recorded on several channels.

    Two clusters merge if their intervals' intersection over union exceeds `MIN_DUPLICATE_OVERLAP`.
    """
    distinct: list[SpeakerCluster] = []
    for cluster in clusters:
        for index, other in enumerate(distinct):
            if _measure_overlap(cluster.intervals, other.intervals) > MIN_DUPLICATE_OVERLAP:
                distinct[index] = other + cluster
                break
        else:
            distinct.append(cluster)
    return distinct


def _measure_overlap(first: np.ndarray, second: np.ndarray) -> float:
    """Return the intersection over union of two (n, 2) arrays of disjoint intervals."""
    union = np.diff(merge_intervals(np.concatenate([first, second]))).sum()
    return float((np.diff(first).sum() + np.diff(second).sum() - union) / union)


def _measure_levels(audio: Audio, channel: int) -> np.ndarray:
    """Return the (n_frames,) energies in dB. Differencing the samples suppresses hum and DC."""
    frame_length, energies = RATE // FRAMES_PER_SECOND, []
    for samples in read_pieces(audio, RATE, channel=channel):
        frames = np.diff(
            samples[: len(samples) // frame_length * frame_length].reshape(-1, frame_length)
        )
        energies.append(np.vecdot(frames, frames))
    return 10 * np.log10(np.concatenate(energies) + 1e-20)


def _estimate_echo_delay(level: np.ndarray, source_level: np.ndarray) -> int | None:
    """Return the lag in frames of `level` behind `source_level`, or None if there is no echo.

    Both are (n_frames,) energies in dB. The lag maximizes the cross-correlation of their deltas.
    """
    deltas, source_deltas = np.tanh(np.diff([level, source_level], prepend=0) / 5)
    correlations = np.correlate(np.pad(deltas, (0, MAX_ECHO_FRAMES)), source_deltas)
    is_significant = correlations.max() > 5 * correlations.std()
    delay = int(correlations.argmax())
    return delay if is_significant and delay >= MIN_ECHO_FRAMES else None


def _compute_sliding_max(levels: np.ndarray, hold_frames: int) -> np.ndarray:
    """Return the sliding maximum of the (n_frames,) `levels`.

    The window of frame t spans ``t - hold_frames`` to ``t + LOOKAHEAD_FRAMES``.
    """
    padded = np.pad(levels, (hold_frames, LOOKAHEAD_FRAMES), "edge")
    return sliding_window_view(padded, hold_frames + LOOKAHEAD_FRAMES + 1).max(axis=1)
