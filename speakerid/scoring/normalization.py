"""Z-, T-, S- and adaptive S-norm: standardizing a score by impostor scores from a cohort."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from speakerid.errors import require
from speakerid.streams import Stream

Norm = Literal["z", "t", "s", "adaptive-s"]
MIN_COHORT_SIZE = 12


@dataclass(frozen=True, eq=False)
class Cohort:
    """The impostor models that normalize the scores of one stream.

    Attributes
    ----------
    norm
        Z-norm uses the model's cohort scores, T-norm the probe's, and S-norm averages the two.
    models
        (n_members, ...): the members, as the stream's `model` returns them.
    frames
        (n_members, n_frames, n_features): the members' probes, for an asymmetric stream only.
    nearest_share, min_nearest
        Adaptive S-norm keeps this fraction of the highest cohort scores, and at least this many.
    """

    norm: Norm
    models: np.ndarray
    frames: np.ndarray | None = None
    nearest_share: float = 0.3
    min_nearest: int = 50

    def __post_init__(self) -> None:
        require(
            len(self.models) >= MIN_COHORT_SIZE,
            f"the cohort has {len(self.models)} models; expected at least {MIN_COHORT_SIZE}",
        )

    @property
    def z_weight(self) -> float:
        """The weight of the Z-normalized score. The T-normalized score has ``1 - z_weight``."""
        return {"z": 1.0, "t": 0.0}.get(self.norm, 0.5)

    def compute_probe_moments(self, stream: Stream, probe: np.ndarray) -> tuple[float, float]:
        """Return the mean and standard deviation of a probe's scores against the cohort."""
        return self.compute_moments(stream.score(self.models, np.arange(len(self.models)), probe))

    def compute_model_moments(self, stream: Stream, model: np.ndarray) -> tuple[float, float]:
        """Return the mean and standard deviation of the cohort's scores against a model."""
        if self.frames is None:
            return self.compute_probe_moments(stream, model)
        model_indices = np.zeros(1, int)
        scores = [stream.score(model[None], model_indices, probe) for probe in self._probes]
        return self.compute_moments(np.concatenate(scores))

    def compute_moments(self, scores: np.ndarray) -> tuple[float, float]:
        """Return the mean and standard deviation of the cohort scores that `norm` selects."""
        if self.norm == "adaptive-s":
            top_count = max(round(self.nearest_share * len(scores)), self.min_nearest)
            scores = np.sort(scores)[-top_count:]
        mean = float(scores.sum()) / len(scores)
        variance = float(scores @ scores) / len(scores) - mean**2
        return mean, max(variance, 1e-12) ** 0.5

    @cached_property
    def _probes(self) -> np.ndarray:
        """(n_members, n_frames, n_features): `frames` as float32."""
        return np.asarray(self.frames, np.float32)


def normalize_scores(
    scores: np.ndarray,
    model_moments: np.ndarray,
    probe_moments: np.ndarray,
    z_weight: np.ndarray | float,
) -> np.ndarray:
    """Return the weighted mean of the Z- and T-normalized scores.

    Parameters
    ----------
    scores
        Raw scores of any shape.
    model_moments, probe_moments
        (..., 2): the cohort mean and standard deviation, broadcastable against `scores`.
    z_weight
        1 for Z-norm, 0 for T-norm and 0.5 for S-norm.
    """
    z_scores = (scores - model_moments[..., 0]) / model_moments[..., 1]
    t_scores = (scores - probe_moments[..., 0]) / probe_moments[..., 1]
    return z_weight * z_scores + (1 - z_weight) * t_scores
