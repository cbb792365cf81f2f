"""I-vectors (Dehak et al., 2011), with length normalization, LDA and PLDA."""

from dataclasses import dataclass

import numpy as np

from speakerid.errors import require
from speakerid.formats.model import IVectorRecord
from speakerid.gmm import Statistics
from speakerid.streams.base import l2_normalize
from speakerid.streams.plda import Plda
from speakerid.streams.subspace import SubspaceStream


@dataclass(frozen=True, eq=False)
class IVector(SubspaceStream):
    """A stream whose models are i-vectors, projected into the space of `plda`."""

    plda: Plda

    record = IVectorRecord

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            len(self.plda.mean) == self.subspace.rank,
            f"plda.mean has length {len(self.plda.mean)}; expected the rank, {self.subspace.rank}",
        )

    def model(self, stats: Statistics) -> np.ndarray:
        """Return the length-normalized i-vector of `stats`, projected into the PLDA space."""
        ivector = self.subspace.estimate_factors(self.alignment.whiten_statistics(stats))
        return self.plda.project(l2_normalize(ivector)).astype(np.float32)

    def score(self, models: np.ndarray, which: np.ndarray, probe: np.ndarray) -> np.ndarray:
        """Return the PLDA LLR of `probe` and each model whose index is in `which`."""
        return self.plda.compute_llrs(models[which], probe)

    def embed(self, stats: Statistics) -> np.ndarray:
        """Return the projected i-vector, L2-normalized."""
        return l2_normalize(self.model(stats))
