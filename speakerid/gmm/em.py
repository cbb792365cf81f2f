"""The EM loop: accumulate statistics for each block, add them, and update the mixture."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from speakerid.gmm.model import CHUNK_SIZE, Mixture, Statistics
from speakerid.gmm.update import maximize
from speakerid.parallel import Workers

# A block supports len(), and np.asarray() converts it to frames (n, D), possibly by reading a file.
Blocks = Sequence[Any]

MIN_BLOCK_SIZE = 4_096  # In frames. For smaller blocks, thread dispatch overhead dominates.
TARGET_BLOCK_COUNT = 8


@dataclass(frozen=True)
class WeightedBlock:
    """Frames (n, D) with weights (n,). The mean weight over all blocks must be 1."""

    frames: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Progress:
    """The summary of one EM iteration. `str` formats it as one line.

    Attributes
    ----------
    number
        The iteration number, from 1.
    log_likelihood
        The mean per frame, under the mixture before this iteration's update.
    gain
        The increase in `log_likelihood` since the previous iteration.
    change
        The sum of the absolute changes in weights, means and standard deviations.
    floored, reseeded
        The numbers of components that had a variance floored, and that were reinitialized.
    converged
        Whether a stopping tolerance was reached.
    """

    number: int = 0
    log_likelihood: float = -np.inf
    gain: float = np.inf
    change: float = np.inf
    floored: int = 0
    reseeded: int = 0
    converged: bool = False

    def __str__(self) -> str:
        parts = [f"iteration {self.number}: log-likelihood {self.log_likelihood:.6f}"]
        if np.isfinite(self.gain):
            parts.append(f"gain {self.gain:.3g}")
        parts.append(f"change {self.change:.3g}")
        if self.floored:
            parts.append(f"{self.floored} floored")
        if self.reseeded:
            parts.append(f"{self.reseeded} re-seeded")
        return ", ".join(parts)


@dataclass(frozen=True, kw_only=True)
class Step(Progress):
    """A checkpoint: the `Progress` of an iteration and the updated `mixture`."""

    mixture: Mixture

    @property
    def progress(self) -> Progress:
        """This step's fields as a `Progress`, without `mixture`."""
        return Progress(*(getattr(self, field.name) for field in fields(Progress)))


@dataclass(frozen=True)
class EM:
    """The settings of an EM run.

    Attributes
    ----------
    workers
        The workers that accumulate the statistics of the blocks.
    max_iterations
        The maximum `Step.number`.
    tolerance, change_tolerance
        EM stops when the absolute `Progress.gain`, or `Progress.change`, is below its tolerance.
    ridge, floor
        The variance regularization of `maximize`.
    min_count
        A component whose zeroth-order statistic is below this is dropped, and is replaced by
        splitting a component with a large weight.
    """

    workers: Workers
    max_iterations: int
    tolerance: float = 0
    change_tolerance: float = 0
    ridge: np.ndarray | float = 0
    floor: float = 0
    min_count: float = 0

    def run(
        self, blocks: Blocks, step: Step, on_step: Callable[[Step], object] | None = None
    ) -> Step:
        """Iterate from `step`, call `on_step` after each iteration, and return the last step."""
        while step.number < self.max_iterations and not step.converged:
            step = self.run_iteration(blocks, step)
            if on_step:
                on_step(step)
        return step

    def run_iteration(self, blocks: Blocks, step: Step) -> Step:
        """Return the step that follows `step` after one E step and one M step on `blocks`."""
        statistics = self.workers.sum(partial(_accumulate_block, step.mixture), blocks)
        mixture, floored_count = maximize(
            step.mixture, statistics, ridge=self.ridge, floor=self.floor
        )
        low_count_indices = np.flatnonzero(statistics.counts < self.min_count)
        dropped_indices = low_count_indices[: mixture.n_components // 2]
        if len(dropped_indices):
            rng = np.random.RandomState(step.number)
            mixture = split_components(mixture, len(dropped_indices), rng, dropped_indices)
        log_likelihood = statistics.log_likelihood / statistics.n_frames
        gain = log_likelihood - step.log_likelihood
        change = _compute_parameter_change(step.mixture, mixture)
        is_within_tolerance = abs(gain) < self.tolerance or change < self.change_tolerance
        return Step(
            number=step.number + 1,
            log_likelihood=log_likelihood,
            gain=gain,
            change=change,
            floored=floored_count,
            reseeded=len(dropped_indices),
            converged=bool(is_within_tolerance and not len(dropped_indices)),
            mixture=mixture,
        )


def split_into_blocks(frames: np.ndarray) -> list[np.ndarray]:
    """Split `frames` into views for parallel work. The result does not depend on the core count.

    There are up to `TARGET_BLOCK_COUNT` blocks of about `MIN_BLOCK_SIZE` rows or more, or as many
    as are needed to keep each within `CHUNK_SIZE` rows.
    """
    block_count = min(len(frames) // MIN_BLOCK_SIZE, TARGET_BLOCK_COUNT)
    block_count = max(block_count, math.ceil(len(frames) / CHUNK_SIZE))
    if block_count <= 1:
        return [frames]
    return np.array_split(frames, block_count + block_count % 2)


def split_components(
    mixture: Mixture,
    split_count: int,
    rng: np.random.RandomState,
    dropped_indices: Sequence[int] | np.ndarray = (),
) -> Mixture:
    """Drop the components `dropped_indices`, and split the `split_count` with the largest weights.

    The two new means are one standard deviation from the original, in opposite random directions.
    """
    kept_indices = np.setdiff1d(np.arange(mixture.n_components), dropped_indices)
    parent_indices = np.argsort(-mixture.weights[kept_indices], kind="stable")[:split_count]
    expanded_mixture = mixture.select(np.concatenate([kept_indices, kept_indices[parent_indices]]))
    child_indices = slice(len(kept_indices), None)
    signs = rng.choice([-1, 1], (split_count, mixture.n_features))
    offsets = signs * np.sqrt(expanded_mixture.variances[parent_indices] / mixture.n_features)
    weights, means = expanded_mixture.weights.copy(), expanded_mixture.means.copy()
    weights[parent_indices] /= 2
    weights[child_indices] /= 2
    means[parent_indices] += offsets
    means[child_indices] -= offsets
    return replace(expanded_mixture, weights=weights / weights.sum(), means=means)


def _accumulate_block(mixture: Mixture, block: Any) -> Statistics:
    """Return the sufficient statistics of `block` under `mixture`, with any frame weights."""
    if isinstance(block, WeightedBlock):
        return mixture.statistics(block.frames, weights=block.weights)
    return mixture.statistics(block)


def _compute_parameter_change(previous: Mixture, current: Mixture) -> float:
    """Return the sum of the absolute changes in weights, means and standard deviations."""
    differences = (
        current.weights - previous.weights,
        current.means - previous.means,
        np.sqrt(current.variances) - np.sqrt(previous.variances),
    )
    return float(np.abs(np.concatenate(differences, axis=None)).sum())
