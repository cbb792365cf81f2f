"""Reynolds' system: MAP-adapted mixtures, scored by the mean log-likelihood ratio per frame."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Literal, Self, get_args

import numpy as np

from speakerid.errors import require
from speakerid.formats.model import GmmUbmRecord
from speakerid.gmm import Mixture, Statistics, adapt, llr_scores, ratio_table
from speakerid.streams.base import l2_normalize
from speakerid.streams.gmm import GmmStream, pack_statistics, unpack_statistics

Parameter = Literal["means", "weights", "variances"]


@dataclass(frozen=True, eq=False)
class FrameStats:
    """The statistics for a speaker model, and the frames for a probe.

    `frames` holds every `stride`-th frame. Addition doubles `stride` if `max_frames` is exceeded.
    """

    statistics: Statistics
    frames: np.ndarray
    max_frames: int
    stride: int = 1

    def __add__(self, other: Self) -> Self:
        stride = max(self.stride, other.stride)
        frames = np.concatenate(
            [stats.frames[:: stride // stats.stride] for stats in (self, other)]
        )
        if len(frames) > self.max_frames:
            frames, stride = frames[::2].copy(), 2 * stride
        statistics = self.statistics + other.statistics
        return replace(self, statistics=statistics, frames=frames, stride=stride)


@dataclass(frozen=True, eq=False)
class GmmUbm(GmmStream):
    """The GMM-UBM stream of Reynolds, Quatieri and Dunn (2000).

    Attributes
    ----------
    relevance
        The relevance factor of MAP adaptation. The default has a lower dev EER than the paper's 16.
    top
        The number of highest-scoring UBM components that are evaluated per frame. None means all.
    adapt
        The parameters that MAP adapts.
    max_frames
        A test utterance with more frames is uniformly subsampled.
    """

    relevance: float = 10
    top: int | None = 5
    adapt: tuple[Parameter, ...] = ("means",)
    max_frames: int = 200_000

    record = GmmUbmRecord
    is_symmetric = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "adapt", parse_parameters(self.adapt))
        check_map_settings(self.relevance, self.top)

    @cached_property
    def empty(self) -> FrameStats:
        """The zero statistics, without frames: the identity element of ``+``."""
        second_order = self.zero_statistics.first if "variances" in self.adapt else None
        frames = np.empty((0, self.ubm.n_features), np.float32)
        return FrameStats(
            replace(self.zero_statistics, second=second_order), frames, self.max_frames
        )

    def accumulate(self, utterance: Any, *, probe_only: bool = False) -> FrameStats:
        """Return the utterance's frames and, unless `probe_only`, its Baum-Welch statistics."""
        frames = self.frontend.frames(utterance)
        return replace(self.empty, frames=frames) if probe_only else self.statistics(frames)

    def statistics(self, frames: np.ndarray) -> FrameStats:
        """Return the Baum-Welch statistics of (n_frames, n_features) `frames`, with the frames."""
        statistics = self.ubm.statistics(frames, second_order="variances" in self.adapt)
        return FrameStats(statistics, frames, self.max_frames)

    def gmm(self, stats: FrameStats) -> Mixture:
        """Return the UBM, MAP-adapted to `stats` in the parameters that `adapt` names."""
        adapt_flags = {name: name in self.adapt for name in get_args(Parameter)}
        return adapt(self.ubm, stats.statistics, relevance=self.relevance, **adapt_flags)

    def model(self, stats: FrameStats) -> np.ndarray:
        """Return the adapted mixture as a table of log-likelihood ratio coefficients."""
        return ratio_table(self.ubm, self.gmm(stats))

    def probe(self, stats: FrameStats) -> np.ndarray:
        """Return the (n_frames, n_features) test frames."""
        return stats.frames

    def score(self, models: np.ndarray, which: np.ndarray, probe: np.ndarray) -> np.ndarray:
        """Return the mean per-frame LLR of `probe` for each model index in `which`."""
        return llr_scores(self.ubm, probe, models, which, top=self.top)

    def embed(self, stats: FrameStats) -> np.ndarray:
        """Return the L2-normalized offset of the mean supervector from the UBM's.

        The offsets are scaled as in the linear kernel of Campbell, Sturim and Reynolds (2006).
        """
        offsets = stats.statistics.first / (stats.statistics.counts + self.relevance)[:, None]
        scaled_offsets = offsets * self.ubm.whiteners * np.sqrt(self.ubm.weights)[:, None]
        return l2_normalize(scaled_offsets.ravel())

    def quality(self, stats: FrameStats) -> dict[str, float]:
        """Return no quality measures, because this stream computes none."""
        return {}

    def pack(self, stats: FrameStats) -> dict[str, np.ndarray]:
        """Return the Baum-Welch statistics as named arrays. The frames are not stored."""
        return pack_statistics(stats.statistics)

    def unpack(self, arrays: Mapping[str, np.ndarray]) -> FrameStats:
        """Rebuild the statistics, without frames, from the arrays that `pack` returns."""
        return replace(self.empty, statistics=unpack_statistics(arrays))


def parse_parameters(names: Any) -> tuple[Parameter, ...]:
    """Validate the `adapt` setting: a sequence of parameter names, or a comma-separated string."""
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",")]
    require(
        len(names) and set(names) <= set(get_args(Parameter)),
        f"adapt is {list(names)}; expected one or more of means, weights and variances",
    )
    return tuple(names)


def check_map_settings(relevance: float, top: int | None) -> None:
    """Raise `SpeakerIdError` if `relevance` or `top` is out of range."""
    require(0 < relevance < math.inf, f"relevance is {relevance}; expected a finite number above 0")
    require(
        top is None or (isinstance(top, Integral) and top >= 1),
        f"top is {top}; expected an integer of at least 1",
    )
