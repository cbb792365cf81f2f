"""Count sketches of speaker models: short vectors whose cosines select the trials to score."""

from dataclasses import dataclass

import numpy as np

from speakerid.scoring.fusion import Fusion
from speakerid.scoring.sketches import project_vectors
from speakerid.scoring.stats import SpeakerModels

ROWS_PER_CHUNK = 256  # The float32 copy of a chunk stays in the CPU cache.


@dataclass(frozen=True, eq=False)
class SketchTable:
    """The sketches of n clusters.

    Attributes
    ----------
    cluster_ids
        (n,) int64, ascending.
    is_narrow
        (n,) bool: whether each cluster is telephone-band speech.
    sketches
        (n, SKETCH_SIZE) int8.
    """

    cluster_ids: np.ndarray
    is_narrow: np.ndarray
    sketches: np.ndarray

    def __len__(self) -> int:
        return len(self.cluster_ids)

    def concatenate(self, other: SketchTable) -> SketchTable:
        """Return a table with the rows of this table followed by those of `other`."""
        return SketchTable(
            np.concatenate([self.cluster_ids, other.cluster_ids]),
            np.concatenate([self.is_narrow, other.is_narrow]),
            np.concatenate([self.sketches, other.sketches]),
        )

    def rank_clusters(self, query: np.ndarray) -> list[list[int]]:
        """Return the wideband and the narrowband cluster ids, by descending cosine with `query`.

        The bands are ranked separately, because narrowband sketches lack the wideband streams
        and so have lower cosines with a wideband query.
        """
        similarities = np.empty(len(self), np.float32)
        query = query.astype(np.float32)
        for start in range(0, len(self), ROWS_PER_CHUNK):
            chunk = self.sketches[start : start + ROWS_PER_CHUNK].astype(np.float32)
            norms = np.sqrt(np.vecdot(chunk, chunk)) + 1e-9
            similarities[start : start + ROWS_PER_CHUNK] = np.vecdot(chunk, query) / norms
        order = np.argsort(-similarities, kind="stable")
        cluster_ids, is_narrow = self.cluster_ids[order], self.is_narrow[order]
        return [cluster_ids[~is_narrow].tolist(), cluster_ids[is_narrow].tolist()]


def compute_sketch(fusion: Fusion, model: SpeakerModels) -> np.ndarray:
    """Return the (SKETCH_SIZE,) int8 sketch of a batch of one speaker model.

    The projection is quantized so that its largest magnitude is 127.
    """
    sketch = project_vectors(model.vectors, fusion.weights.max(axis=0))
    return np.rint(sketch * (127 / (np.abs(sketch).max() + 1e-30))).astype(np.int8)
