"""Arrays in the feature store whose rows are labelled by speaker."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from speakerid.features.store import StoredArray
from speakerid.training.reader import SPEEDS
from speakerid.training.stages import ShardResult


@dataclass(frozen=True, eq=False)
class RowSelection:
    """The rows of a stored array that lie in (n, 2) half-open `ranges`. ``np.asarray`` reads it."""

    array: StoredArray
    ranges: np.ndarray

    def __len__(self) -> int:
        return int(np.diff(self.ranges).sum())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        rows = np.asarray(self.array, dtype)
        return np.concatenate([rows[start:stop] for start, stop in self.ranges])


@dataclass(frozen=True, eq=False)
class LabelledBlocks:
    """Blocks of rows, with run-length encoded labels.

    Attributes
    ----------
    runs
        (n_runs, 2): the label and the row count of each run. A label is
        ``len(SPEEDS) * speaker_index + speed_index``.
    """

    blocks: Sequence[Any]
    runs: np.ndarray

    @classmethod
    def from_results(cls, results: Sequence[ShardResult], name: str) -> Self:
        """Collect the blocks stored under `name` in `results`, with their labels."""
        runs: list[Any] = [np.zeros((0, 2), int), *collect_blocks(results, f"{name}-runs")]
        return cls(collect_blocks(results, name), np.concatenate(runs))

    @property
    def row_count(self) -> int:
        """The total number of rows in all blocks."""
        return int(self.runs[:, 1].sum())

    @property
    def labels(self) -> np.ndarray:
        """(row_count,): the label of each row."""
        return np.repeat(*self.runs.T)

    def exclude_speakers(self, speaker_indices: Collection[int]) -> LabelledBlocks:
        """Return lazy views of the blocks that omit the rows of `speaker_indices`."""
        if not speaker_indices:
            return self
        labels, row_counts = self.runs.T
        is_kept = ~np.isin(labels // len(SPEEDS), list(speaker_indices))
        stops = np.cumsum(row_counts)[is_kept]
        starts = stops - row_counts[is_kept]
        selections, offset = [], 0
        for block in self.blocks:
            # No run crosses the boundary of a block.
            first_run, stop_run = np.searchsorted(starts, [offset, offset + len(block)])
            block_runs = slice(first_run, stop_run)
            ranges = np.column_stack([starts[block_runs], stops[block_runs]]) - offset
            if len(selection := RowSelection(block, ranges)):
                selections.append(selection)
            offset += len(block)
        return LabelledBlocks(selections, self.runs[is_kept])


def collect_blocks(results: Sequence[ShardResult], name: str) -> list[StoredArray]:
    """Return the blocks stored under `name` in all `results`, in shard order."""
    return [block for result in results for block in result.blocks.get(name, ())]
