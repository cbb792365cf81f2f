"""Extending a calibration to an external network by a fixed rule, without fitting.

The base system's score is standardized by its own calibration, and the network's by the impostor
scores within its cohort. Their weighted mean replaces the base system's standardized score, but
exceeds it only by a limited gain: on a channel that model and test share and the cohort lacks, the
network's impostor scores rise far above the cohort's. Only the base calibration models that.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from speakerid.calibration.model import MlpCalibration
from speakerid.calibration.signatures import AcousticFeatures
from speakerid.errors import require
from speakerid.formats.calibration import MlpCalibrationRecord
from speakerid.formats.records import Part, Storable
from speakerid.scoring.auxiliary import AuxiliaryFeatures
from speakerid.scoring.calibration import Calibration, GalleryOffset
from speakerid.scoring.fusion import FusedStream, Fusion
from speakerid.scoring.networks import get_network_stream
from speakerid.scoring.normalization import normalize_scores
from speakerid.scoring.stats import ScoredTrials
from speakerid.streams import OnnxStream, Stream

# The cohort's pairs are of both sexes, so half these rates gives the rates of same-sex impostors.
LOCATION_RATE, SCALE_RATE = 0.1 / 2, 0.01 / 2
# One unit is a factor of 10 in the false-accept rate. The second limit applies if both recordings
# are telephone-band, which raises CAM++'s impostor scores fourfold.
MAX_GAIN, MAX_NARROWBAND_GAIN = 1.0, math.log10(2)


class NetworkCalibrationRecord(Part, frozen=True, tag="network"):
    base: MlpCalibrationRecord
    stream_index: int
    location: float
    scale: float


class BaseStreamFeatures(AcousticFeatures):
    """Excludes the network from the quality measures, to match the base calibration's fit."""

    def __init__(self, streams: Sequence[Stream], band_mask: np.ndarray) -> None:
        is_base = [not isinstance(stream, OnnxStream) for stream in streams]
        super().__init__(streams, band_mask & is_base)


@dataclass(frozen=True, eq=False)
class NetworkCalibration(Storable, Calibration):
    """The calibration of a system to which a network with a cohort was added.

    Attributes
    ----------
    base
        The calibration of the system without the network.
    stream_index
        The network's index in the fusion.
    location, scale
        The parameters that standardize the network's normalized score.
    """

    base: MlpCalibration
    stream_index: int
    location: float
    scale: float

    record = NetworkCalibrationRecord

    def __post_init__(self) -> None:
        require(self.scale > 0, f"calibration.scale is {self.scale}; expected a number above 0")

    @classmethod
    def from_cohort(cls, base: MlpCalibration, fusion: Fusion) -> NetworkCalibration:
        """Extend `base` to `fusion`, whose network must have a cohort."""
        network_stream = get_network_stream(fusion)
        assert network_stream
        scores = compute_cohort_impostor_scores(network_stream)
        location, upper_quantile = np.quantile(scores, [1 - LOCATION_RATE, 1 - SCALE_RATE]).tolist()
        return cls(base, fusion.streams.index(network_stream), location, upper_quantile - location)

    @property
    def has_llrs(self) -> bool:
        """Whether scores can be converted to log-likelihood ratios."""
        return self.base.has_llrs

    @property
    def lowest_far(self) -> float:
        """The lowest false-accept rate whose threshold is not extrapolated."""
        return self.base.lowest_far

    @property
    def gallery_sample_size(self) -> int:
        """The maximum number of enrolled speakers from which the gallery offset is estimated."""
        return self.base.gallery_sample_size

    @property
    def auxiliary_type(self) -> type[AuxiliaryFeatures]:
        """The class that computes the side information for this calibration."""
        return BaseStreamFeatures

    def apply(self, trials: ScoredTrials) -> NetworkCalibratedTrials:
        """Bind this calibration to `trials`, for computing their LLRs and thresholds."""
        return NetworkCalibratedTrials(self, trials)

    def estimate_gallery_offset(self, trials: ScoredTrials) -> float | None:
        """Return the base calibration's gallery offset for `trials` between enrolled speakers."""
        return self.base.estimate_gallery_offset(_remove_stream(trials, self.stream_index))

    def describe(self) -> dict[str, Any]:
        """Return the target and nontarget trial counts and `lowest_far`, by name."""
        return self.base.describe()


class NetworkCalibratedTrials:
    """The `CalibratedTrials` of a `NetworkCalibration`."""

    def __init__(self, calibration: NetworkCalibration, trials: ScoredTrials) -> None:
        index = calibration.stream_index
        base_trials = _remove_stream(trials, index)
        self._base = calibration.base.apply(base_trials)
        network_scores = (trials.stream_scores[:, index] - calibration.location) / calibration.scale
        differences = network_scores - self._base.standardized_scores
        both_narrow = trials.model_quality["narrowband"] * trials.test_quality["narrowband"] > 0
        max_gains = np.where(both_narrow, MAX_NARROWBAND_GAIN, MAX_GAIN)
        gains = np.minimum(trials.weights[:, index] * differences, max_gains)
        self.standardized_scores = self._base.standardized_scores + gains
        # The base calibration maps these scores to the combined standardized scores.
        equivalent_scores = base_trials.scores + self._base.scales * gains
        self._score_offsets = trials.scores - equivalent_scores

    def to_llr(self, scores: np.ndarray | float) -> np.ndarray:
        """Map the trials' fused `scores`, a scalar or (n_trials,), to (n_trials,) LLRs."""
        return self._base.to_llr(scores - self._score_offsets)

    def compute_thresholds(self, far: float, shared_far: float | None) -> np.ndarray:
        """Return each trial's fused score threshold, as `MlpCalibratedTrials` does."""
        return self._base.compute_thresholds(far, shared_far) + self._score_offsets

    def compute_threshold(self, index: int, far: float, offset: GalleryOffset) -> float:
        """Return the fused score threshold of trial `index` at the false-accept rate `far`."""
        return self._base.compute_threshold(index, far, offset) + float(self._score_offsets[index])


def _remove_stream(trials: ScoredTrials, stream_index: int) -> ScoredTrials:
    """Return `trials` as a fusion without the stream at `stream_index` would score them."""
    stream_count = trials.weights.shape[1]
    require(
        0 <= stream_index < stream_count,
        f"calibration.stream_index is {stream_index}; expected 0 to {stream_count - 1}",
    )
    stream_scores = np.delete(trials.stream_scores, stream_index, axis=1)
    weights = np.delete(trials.weights, stream_index, axis=1)
    weights /= weights.sum(axis=1, keepdims=True)
    scores = np.vecdot(stream_scores, weights)
    return trials._replace(scores=scores, stream_scores=stream_scores, weights=weights)


def compute_cohort_impostor_scores(fused: FusedStream) -> np.ndarray:
    """Return the normalized scores of all pairs of an `OnnxStream`'s cohort members.

    Each member is normalized by the cohort without itself.
    """
    cohort = fused.cohort
    assert cohort
    member_count, dimensions = cohort.models.shape
    scores = (cohort.models @ cohort.models.T).astype(float) * math.sqrt(dimensions)
    moments = np.array(
        [cohort.compute_moments(np.delete(row, index)) for index, row in enumerate(scores)]
    )
    rows, columns = np.triu_indices(member_count, 1)
    return normalize_scores(scores[rows, columns], moments[rows], moments[columns], cohort.z_weight)
