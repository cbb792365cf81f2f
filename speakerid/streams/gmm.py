"""The base class of streams that have a frontend and a UBM."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from speakerid.errors import require
from speakerid.features.frontend import Frontend
from speakerid.features.precomputed import PrecomputedFeatures
from speakerid.formats.features import FrontendRecord
from speakerid.formats.records import Part, Storable, from_record, to_record
from speakerid.gmm import Mixture, Statistics


@runtime_checkable
class FrameSource(Protocol):
    """A `Frontend` or `PrecomputedFeatures`."""

    @property
    def n_features(self) -> int:
        """The dimension of a feature vector."""

    @property
    def is_narrow(self) -> bool:
        """Whether the features are narrowband (telephone-band)."""

    def frames(self, utterance: Any) -> np.ndarray:
        """Return the (n_frames, n_features) feature vectors of the utterance's speech.

        `utterance` is an `Utterance` for a `Frontend`, and a `FeatureUtterance` for
        `PrecomputedFeatures`.
        """

    def store(self) -> Part:
        """Return the record of the feature settings for a model file."""


@dataclass(frozen=True, eq=False)
class GmmStream(Storable, ABC):
    """A stream that accumulates Baum-Welch statistics of a frontend's frames."""

    frontend: FrameSource
    ubm: Mixture

    def __post_init__(self) -> None:
        require(
            self.ubm.covariance_type == "diag",
            f"the UBM has covariance_type {self.ubm.covariance_type!r}; expected diagonal ('diag')",
        )
        require(
            self.frontend.n_features == self.ubm.n_features,
            f"the frontend has {self.frontend.n_features} features; "
            f"expected {self.ubm.n_features}, like the UBM",
        )

    @cached_property
    def zero_statistics(self) -> Statistics:
        """All-zero Baum-Welch statistics of orders 0 and 1."""
        return Statistics(0, 0.0, np.zeros_like(self.ubm.weights), np.zeros_like(self.ubm.means))

    @abstractmethod
    def statistics(self, frames: np.ndarray) -> Any:
        """Return the statistics of (n_frames, n_features) `frames`.

        The type depends on the subclass: `FrameStats` for `GmmUbm`, otherwise `Statistics`.
        """

    @abstractmethod
    def gmm(self, stats: Any) -> Mixture:
        """Return the speaker's MAP-adapted mixture. `stats` is a result of `statistics`."""

    def signatures(self, stats: Any) -> dict[str, np.ndarray]:
        """Return the auxiliary embeddings for calibration. The base class has none."""
        return {}

    def store(self) -> Part:
        """Return the record of the stream and its frontend for a model file."""
        return to_record(self, self.record, frontend=self.frontend.store())

    @classmethod
    def restore(cls, record: Any) -> Self:
        """Deserialize the record that `store` returns."""
        has_audio = isinstance(record.frontend, FrontendRecord)
        frontend_type = Frontend if has_audio else PrecomputedFeatures
        return from_record(record, cls, frontend=frontend_type.restore(record.frontend))


def pack_statistics(statistics: Statistics) -> dict[str, np.ndarray]:
    """Return the statistics as named arrays, with the sums in float32."""
    arrays: dict[str, np.ndarray] = {
        "n_frames": np.array(statistics.n_frames, np.float64),
        "log_likelihood": np.array(statistics.log_likelihood, np.float64),
        "counts": statistics.counts.astype(np.float32),
        "first": statistics.first.astype(np.float32),
    }
    if statistics.second is not None:
        arrays["second"] = statistics.second.astype(np.float32)
    return arrays


def unpack_statistics(arrays: Mapping[str, np.ndarray]) -> Statistics:
    """Rebuild float64 statistics from the arrays that `pack_statistics` returns."""
    return Statistics(
        int(arrays["n_frames"]),
        float(arrays["log_likelihood"]),
        arrays["counts"].astype(np.float64),
        arrays["first"].astype(np.float64),
        arrays["second"].astype(np.float64) if "second" in arrays else None,
    )
