"""Samples of bounded size, on which mixtures are initialized."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import RandomState

from speakerid.gmm.em import Blocks, split_into_blocks
from speakerid.gmm.model import check_finite
from speakerid.parallel import Workers

MIN_SAMPLE_SIZE = 20_000
SAMPLE_SIZE_PER_COMPONENT = 300


def get_sample_size(n_components: int) -> int:
    """Return the number of frames to sample for initializing `n_components` components."""
    return max(SAMPLE_SIZE_PER_COMPONENT * n_components, MIN_SAMPLE_SIZE)


def sample_frames(blocks: Blocks, size: int, rng: RandomState, workers: Workers) -> np.ndarray:
    """Draw about `size` frames, taking the same fraction of each block.

    All the frames are returned if `blocks` contains fewer than `size`.
    Raises `SpeakerIdError` if the sample contains NaN, infinity or values whose squares overflow.
    """
    fraction = min(size / sum(map(len, blocks)), 1)
    seed = rng.randint(2**31) if fraction < 1 else 0
    sample_size = sum(math.ceil(fraction * len(block)) for block in blocks)
    frames, start = np.empty((0, 0)), 0
    for block_sample in workers.map(partial(_sample_block, fraction, seed), blocks):
        if not start:  # Filling one array needs half the memory of `np.concatenate`.
            frames = np.empty((sample_size, *block_sample.shape[1:]), block_sample.dtype)
        frames = frames.astype(np.result_type(frames, block_sample), copy=False)
        frames[start : start + len(block_sample)] = block_sample
        start += len(block_sample)
    max_magnitude = max(float(frames.max()), -float(frames.min()))
    check_finite(max_magnitude * max_magnitude * frames.size)
    return frames


def resample_by_weight(frames: np.ndarray, weights: np.ndarray, max_size: int) -> np.ndarray:
    """Return at most `max_size` unweighted frames, by systematic resampling with `weights` (n,)."""
    are_integers = np.array_equal(weights, weights.round())
    weight_per_copy = 1 if are_integers else float(weights[weights > 0].min())
    cumulative_weights = weights.cumsum()
    total_weight = float(cumulative_weights[-1])
    sample_size = round(min(total_weight / weight_per_copy, max_size))
    sample_positions = (np.arange(sample_size) + 0.5) * (total_weight / sample_size)
    return frames[cumulative_weights.searchsorted(sample_positions)]


class MinibatchSampler:
    """Draws minibatches of `frames` (n, D) by cycling through one random permutation.

    Attributes
    ----------
    drawn_count
        The total number of frames returned so far.
    """

    def __init__(self, frames: np.ndarray, rng: RandomState) -> None:
        self._frames = frames
        self._permutation = rng.permutation(len(frames))
        self.drawn_count = 0

    def draw(self, size: int) -> np.ndarray:
        """Return the next `size` frames, or all the frames if there are at most `size`."""
        indices = self._draw_indices(size)
        return self._frames if indices is None else self._frames.take(indices, axis=0)

    def draw_blocks(self, size: int) -> Blocks:
        """Return the minibatch of `draw` as lazy blocks, whose frames the EM workers copy."""
        indices = self._draw_indices(size)
        if indices is None:
            return split_into_blocks(self._frames)
        return [_IndexedBlock(self._frames, block) for block in split_into_blocks(indices)]

    def _draw_indices(self, size: int) -> np.ndarray | None:
        """Return the next `size` frame indices, or None if there are at most `size` frames."""
        start = self.drawn_count % len(self._frames)
        self.drawn_count += min(size, len(self._frames))
        if size >= len(self._frames):
            return None
        indices = self._permutation.take(np.arange(start, start + size), mode="wrap")
        return np.sort(indices)  # Sorted reads are faster.


@dataclass(frozen=True, eq=False)
class _IndexedBlock:
    """The rows `indices` of `frames` (n, D). ``np.asarray`` copies them."""

    frames: np.ndarray
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.frames.take(self.indices, axis=0), dtype)


def _sample_block(fraction: float, seed: int, block: Any) -> np.ndarray:
    """Return a random `fraction` of the frames of `block`, in their original order."""
    if fraction == 1:
        return np.asarray(block)
    rng = np.random.default_rng([seed, len(block)])
    indices = rng.choice(len(block), math.ceil(fraction * len(block)), replace=False)
    return np.asarray(block).take(np.sort(indices), axis=0)
