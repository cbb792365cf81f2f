"""The interface between scoring and a calibration, which maps scores to LLRs and thresholds."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from speakerid.formats.records import Part
from speakerid.scoring.auxiliary import AuxiliaryFeatures
from speakerid.scoring.stats import ScoredTrials


@dataclass(frozen=True)
class GalleryOffset:
    """The amount by which scores between enrolled speakers exceed typical impostor scores.

    Attributes
    ----------
    speaker_count
        The number of speakers from which `value` was estimated.
    value
        The result of `Calibration.estimate_gallery_offset`, or None if there is no estimate.
    """

    speaker_count: int = 0
    value: float | None = None


class CalibratedTrials(Protocol):
    """A calibration applied to n trials."""

    @property
    def standardized_scores(self) -> np.ndarray:
        """(n,): the scores, scaled so that 10% of impostors exceed 0 and 1% exceed 1."""

    def to_llr(self, scores: np.ndarray | float) -> np.ndarray:
        """Return the (n,) natural-log LLRs that the trials would have with these fused scores."""

    def compute_threshold(self, index: int, far: float, offset: GalleryOffset) -> float:
        """Return the fused-score threshold of trial `index`.

        The trials are those of one probe against a gallery. `far` is the false-accept rate of a
        single trial, already corrected for the number of speakers.
        """


class Calibration(Protocol):
    """A model of impostor and target scores. To be loaded, it must be listed in `CALIBRATIONS`."""

    record: ClassVar[Any]
    """The `Part` subclass that serializes the calibration. Its tag identifies the type."""

    @property
    def has_llrs(self) -> bool:
        """Whether the calibration was fitted with target trials, which LLRs require."""

    @property
    def lowest_far(self) -> float:
        """The lowest measured false-accept rate. Thresholds for lower rates are extrapolated."""

    @property
    def gallery_sample_size(self) -> int:
        """The maximum number of enrolled speakers to compare for the gallery offset."""

    @property
    def auxiliary_type(self) -> type[AuxiliaryFeatures]:
        """The `AuxiliaryFeatures` class whose side information this calibration requires."""
        return AuxiliaryFeatures

    def apply(self, trials: ScoredTrials) -> CalibratedTrials:
        """Compute the trials' calibration features, from which LLRs and thresholds are derived."""

    def estimate_gallery_offset(self, trials: ScoredTrials) -> float | None:
        """Estimate `GalleryOffset.value` from the trials between all pairs of enrolled speakers."""

    def describe(self) -> dict[str, Any]:
        """Return JSON data with at least the keys `targets`, `nontargets` and `lowest_far`."""

    def store(self) -> Part:
        """Return the record for a model file."""

    def to_llr(self, trials: ScoredTrials) -> np.ndarray:
        """Return the (n,) natural-log LLRs of the trials. Requires `has_llrs`."""
        return self.apply(trials).to_llr(trials.scores)

    def standardize_scores(self, trials: ScoredTrials) -> np.ndarray:
        """Return `CalibratedTrials.standardized_scores` of the trials."""
        return self.apply(trials).standardized_scores
