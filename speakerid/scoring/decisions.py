"""Decisions from scores, at a given false-accept rate or threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from speakerid.errors import require
from speakerid.scoring.answers import Candidate, Identification
from speakerid.scoring.calibration import CalibratedTrials, Calibration, GalleryOffset
from speakerid.scoring.fusion import Fusion
from speakerid.scoring.gallery import estimate_gallery_offset, select_gallery_sample
from speakerid.scoring.stats import SpeakerModels

DEFAULT_FAR, MIN_FAR = 0.01, 1e-9
MAX_THRESHOLD = 1e6
UNCALIBRATED_ADVICE = (
    "for decisions, fit thresholds to labelled trials with `speakerid calibrate`; "
    "pass threshold=... to set one yourself"
)


@dataclass(frozen=True)
class Criterion:
    """The rule by which the best candidate is accepted.

    Attributes
    ----------
    far
        The probability that an impostor is accepted as any of the speakers.
    threshold
        The minimum accepted fused score. It overrides `far`.
    closed_set
        Always accept the best candidate, because the speaker is known to be enrolled.
    top
        The number of candidates to list.
    """

    far: float = DEFAULT_FAR
    threshold: float | None = None
    closed_set: bool = False
    top: int = 1

    def __post_init__(self) -> None:
        message = f"far (the false-accept rate) must be a fraction from 1e-9 to 0.5, not {self.far}"
        require(MIN_FAR <= self.far <= 0.5, message)
        require(self.top >= 1, f"top must be at least 1, not {self.top}")
        if self.threshold is not None:
            message = f"threshold must be a finite number from -1e6 to 1e6, not {self.threshold}"
            require(abs(self.threshold) <= MAX_THRESHOLD, message)
            message = f"closed_set=True and threshold={self.threshold:g} are mutually exclusive"
            require(not self.closed_set, message)

    def with_far(self, far: float) -> Self:
        """Return a copy whose false-accept rate is ``max(far, MIN_FAR)``."""
        return replace(self, far=max(far, MIN_FAR))

    def split_across_trials(self, trial_count: int) -> Self:
        """Apply the Šidák correction: return the criterion for one of `trial_count` trials."""
        if trial_count < 2:
            return self
        return self.with_far(-math.expm1(math.log1p(-self.far) / trial_count))


class Probe(NamedTuple):
    """The result of `Fusion.probe`, with the recording's name and warnings."""

    voice: SpeakerModels
    name: str = ""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Gallery:
    """Named speaker models, with the fusion and calibration that score them."""

    fusion: Fusion
    calibration: Calibration | None
    names: Sequence[str]
    models: SpeakerModels
    offset: GalleryOffset = field(default_factory=GalleryOffset)

    @classmethod
    def of(
        cls,
        fusion: Fusion,
        calibration: Calibration | None,
        names: Sequence[str],
        models: SpeakerModels,
    ) -> Self:
        """Create a gallery, and estimate its `GalleryOffset` from a sample of `models`."""
        sample = models[select_gallery_sample(len(models), calibration)]
        offset = estimate_gallery_offset(fusion, calibration, sample)
        return cls(fusion, calibration, names, models, offset)

    def identify(self, probe: Probe, criterion: Criterion) -> Identification:
        """Rank the speakers, and accept the best one if it meets `criterion`."""
        calibration = self.calibration
        trials = self.fusion.score(self.models, probe.voice)
        calibrated = calibration.apply(trials) if calibration else None
        llrs = None
        if calibrated and calibration and calibration.has_llrs:
            llrs = calibrated.to_llr(trials.scores)

        if criterion.threshold is not None or not calibrated:
            ranking_scores = trials.scores
        else:
            ranking_scores = calibrated.standardized_scores if llrs is None else llrs
        top_indices = np.argsort(-ranking_scores, kind="stable")[: criterion.top].tolist()
        candidates = self._build_candidates(top_indices, trials.scores, llrs)
        best_index = top_indices[0]

        threshold, extrapolated = self._compute_threshold(calibrated, best_index, criterion)
        is_accepted = criterion.closed_set or (
            threshold is not None and trials.scores[best_index] >= threshold
        )
        if calibrated and llrs is not None and threshold is not None:
            threshold = calibrated.to_llr(threshold)[best_index].item()  # Reported as an LLR.

        return Identification(
            file=probe.name,
            speaker=candidates[0].speaker if is_accepted else None,
            candidates=candidates,
            threshold=threshold,
            score_threshold=criterion.threshold,
            extrapolated=extrapolated,
            speech_seconds=round(float(probe.voice.seconds[0]), 2),
            narrowband=bool(trials.is_narrow[best_index]),
            warnings=probe.warnings,
        )

    def _build_candidates(
        self, indices: Sequence[int], scores: np.ndarray, llrs: np.ndarray | None
    ) -> tuple[Candidate, ...]:
        """Return the speakers at `indices`, with their entries in the (n,) `scores` and `llrs`."""
        candidates = []
        for index in indices:
            llr = None if llrs is None else llrs[index].item()
            candidates.append(Candidate(self.names[index], scores[index].item(), llr))
        return tuple(candidates)

    def _compute_threshold(
        self, calibrated: CalibratedTrials | None, trial_index: int, criterion: Criterion
    ) -> tuple[float | None, bool]:
        """Return a trial's fused-score threshold or None, and whether it is extrapolated."""
        uses_far = criterion.threshold is None and not criterion.closed_set
        if not (calibrated and self.calibration and uses_far):
            return criterion.threshold, False
        trial_far = criterion.split_across_trials(len(self.models)).far
        threshold = calibrated.compute_threshold(trial_index, trial_far, self.offset)
        return threshold, trial_far < self.calibration.lowest_far
