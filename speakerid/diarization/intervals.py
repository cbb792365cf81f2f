"""Half-open intervals of frame indices, as (n, 2) integer arrays of starts and ends."""

import numpy as np


def merge_intervals(intervals: np.ndarray, min_gap: int = 1) -> np.ndarray:
    """Sort `intervals`, and merge those that overlap or are less than `min_gap` apart."""
    if not len(intervals):
        return intervals
    intervals = intervals[np.argsort(intervals[:, 0], kind="stable")]
    starts, ends = intervals[:, 0], np.maximum.accumulate(intervals[:, 1])
    has_gap = starts[1:] - ends[:-1] >= min_gap
    return np.column_stack([starts[np.append(True, has_gap)], ends[np.append(has_gap, True)]])


def indices_to_intervals(indices: np.ndarray, min_gap: int = 1) -> np.ndarray:
    """Return the runs of `indices`, bridging gaps shorter than `min_gap`."""
    return merge_intervals(np.column_stack([indices, indices + 1]), min_gap)


def intervals_to_mask(intervals: np.ndarray, length: int) -> np.ndarray:
    """Return the (length,) mask of the indices that lie in any of `intervals`."""
    starts, ends = np.clip(intervals, 0, length).T
    changes = np.bincount(starts, minlength=length + 1) - np.bincount(ends, minlength=length + 1)
    return np.cumsum(changes)[:length] > 0
