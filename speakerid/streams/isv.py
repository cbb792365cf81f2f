"""Inter-session variability modelling (Vogt and Sridharan, 2008), with cosine scoring.

The subspace spans the variation between one speaker's recordings. The session factors of the model
and of the test are estimated separately, and their supervector offsets are subtracted.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from speakerid.errors import require
from speakerid.formats.model import IsvRecord
from speakerid.gmm import Statistics
from speakerid.streams.base import compute_int8_dot_products, l2_normalize
from speakerid.streams.subspace import SubspaceStream


@dataclass(frozen=True, eq=False)
class Isv(SubspaceStream):
    """A stream whose models are session-compensated supervectors in int8.

    Attributes
    ----------
    relevance
        The MAP relevance factor: above this occupancy count, a component's offset is attributed
        mostly to the speaker instead of the session.
    prior_precision
        The precision of the session factors' prior. It exceeds 1 because the subspace is trained
        mostly on simulated sessions.
    levels_per_std
        The number of quantization steps in one standard deviation of a model.
    """

    relevance: float = 2.0
    prior_precision: float = 2.0
    levels_per_std: float = 16.0

    record = IsvRecord

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "relevance", "prior_precision", "levels_per_std":
            value = getattr(self, name)
            require(value > 0, f"{name} is {value}; expected a number above 0")

    def embed(self, stats: Statistics) -> np.ndarray:
        """Return the (K * D,) speaker model as an L2-normalized float32 vector."""
        return l2_normalize(self.model(stats).astype(np.float32))

    def model(self, stats: Statistics) -> np.ndarray:
        """Return the speaker's (K * D,) supervector offset, length-normalized and quantized."""
        if not stats.n_frames:
            return np.zeros(self.ubm.means.size, np.int8)
        whitened, session_factors = _estimate_session(self, stats)
        counts, first_order = whitened[:, :1], whitened[:, 1:]
        compensated = first_order - counts * self.subspace.compute_offsets(session_factors)
        return self.quantize((compensated * (counts + 1) ** -0.5).ravel())

    def quantize(self, vector: np.ndarray) -> np.ndarray:
        """Scale `vector` to an RMS of `levels_per_std`, and round it to int8."""
        scale = self.levels_per_std * math.sqrt(len(vector) / (vector @ vector + 1e-30))
        return np.rint(vector * scale).clip(-127, 127).astype(np.int8)

    def signatures(self, stats: Statistics) -> dict[str, np.ndarray]:
        """Return the base class's auxiliary embeddings and the (R,) session factors."""
        return super().signatures(stats) | {"session": _estimate_session(self, stats)[1]}

    def score(self, models: np.ndarray, which: np.ndarray, probe: np.ndarray) -> np.ndarray:
        """Return the cosine similarity of `probe` and each model whose index is in `which`."""
        # The kernel does not check bounds.
        require(
            models.shape[1:] == probe.shape,
            f"the models have shape {models.shape[1:]}; expected {probe.shape}, like the probe",
        )
        squared_length = self.levels_per_std**2 * len(probe)
        return compute_int8_dot_products(models, which, probe) / squared_length


@lru_cache(maxsize=8)  # `signatures` is called with the same statistics as `model`.
def _estimate_session(stream: Isv, stats: Statistics) -> tuple[np.ndarray, np.ndarray]:
    """Return the (K, 1 + D) whitened statistics and the (R,) posterior mean session factors."""
    whitened = stream.alignment.whiten_statistics(stats)
    if not stats.n_frames:  # Avoids computing the Gram matrices of an unused stream.
        return whitened, np.zeros(stream.subspace.rank, np.float32)
    discounted = whitened * (stream.relevance / (stream.relevance + whitened[:, :1]))
    return whitened, stream.subspace.estimate_factors(discounted, stream.prior_precision)


def subtract_speaker_mean(whitened: np.ndarray) -> np.ndarray:
    """Centre one speaker's (n_clips, K, 1 + D) whitened statistics on that speaker's means."""
    total = whitened.sum(axis=0)
    means = total / (total[:, :1] + 1e-3)
    means[:, 0] = 0  # Column 0 holds the counts, which are not centred.
    return whitened - whitened[..., :1] * means
