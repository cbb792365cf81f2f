"""Applying a calibration. docs/calibration.md has the equations.

The stream weights, the impostor quantiles and the LLR are linear in `CalibrationFeatures`.
Field names are those of the stored records, in which a *level* is a standardized score.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from speakerid.calibration.acoustics import MEASURE_NAMES
from speakerid.calibration.features import CalibrationFeatures, apply_weights, check_shape
from speakerid.calibration.signatures import AcousticFeatures
from speakerid.errors import require
from speakerid.formats.calibration import MlpCalibrationRecord
from speakerid.formats.records import Storable
from speakerid.scoring.auxiliary import AuxiliaryFeatures
from speakerid.scoring.calibration import Calibration, GalleryOffset
from speakerid.scoring.stats import ScoredTrials

FULL_DECREASE_MODEL_COUNT = 20  # With fewer competing models, `max_drop` shrinks in proportion.


@dataclass(frozen=True, eq=False)
class ImpostorQuantileModel:
    """The upper quantiles of the impostor scores.

    Attributes
    ----------
    weights
        (2, n_features): predict the location and the log scale that standardize a score.
    rates, levels
        Decreasing false-accept rates, and the standardized score that gives each.
    """

    weights: np.ndarray
    rates: np.ndarray
    levels: np.ndarray

    def __post_init__(self) -> None:
        check_shape("rates", self.rates, (self.rates.size,))
        check_shape("levels", self.levels, self.rates.shape)
        require(
            self.rates.size > 2 and (np.diff([1, *self.rates, 0]) < 0).all(),
            f"calibration.rates has {self.rates.size} values; "
            "expected at least 3, strictly decreasing and between 0 and 1",
        )

    def predict_location_and_scale(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n,) location and scale of the impostor scores for (n, F) `features`."""
        location, log_scale = apply_weights(features, self.weights)
        return location, np.exp(log_scale)

    def compute_quantile(self, far: float) -> float:
        """Return the standardized score that the fraction `far` of impostors exceed."""
        if far >= self.rates[-1]:
            return float(np.interp(-np.log(far), -np.log(self.rates), self.levels))
        # Extrapolate with an exponential tail.
        middle_index = len(self.rates) // 2
        log_ratio = np.log(self.rates[middle_index] / self.rates[-1])
        slope = (self.levels[-1] - self.levels[middle_index]) / log_ratio
        return float(self.levels[-1] + slope * np.log(self.rates[-1] / far))


@dataclass(frozen=True)
class GalleryRule:
    """The threshold shift for a gallery of similar speakers, in standardized score units.

    Attributes
    ----------
    max_compared
        The maximum number of speakers on which the similarity is estimated.
    min_trusted
        With at least this many speakers, the shared-channel quantiles do not apply.
    leniency
        Among N speakers, the shared-channel rate is multiplied by ``(N - 1) ** leniency``.
    usual_likeness, gain
        The shift is `gain` times the similarity's excess over `usual_likeness`.
    max_doubt
        The upper limit of the uncertainty margin, 1 / N, that is added to the similarity.
    same_person
        Scores above this value indicate duplicate enrollments, and are ignored if they are rare.
    max_rise, max_drop
        The maximum increase and decrease of the threshold.
    """

    max_compared: int = 24
    min_trusted: int | None = None
    leniency: float = 1.25
    usual_likeness: float = -0.5
    gain: float = 1.2
    max_doubt: float = 0.2
    same_person: float = 4
    max_rise: float = 4
    max_drop: float = 1.2

    def estimate_similarity(self, scores: np.ndarray) -> float | None:
        """Return the mean of the upper half of the (n,) standardized `scores`, or None if empty.

        The lower half consists mostly of cross-sex trials.
        """
        is_duplicate = scores >= self.same_person
        if is_duplicate.sum() <= max(len(scores) // 4, 1):
            scores = scores[~is_duplicate]
        return float(np.sort(scores)[len(scores) // 2 :].mean()) if len(scores) else None

    def compute_shift(self, offset: GalleryOffset, competing_scores: np.ndarray) -> float:
        """Return the threshold shift, given the probe's scores against the other speakers."""
        if offset.value is None:
            return 0
        similarity = offset.value
        if (probe_similarity := self.estimate_similarity(competing_scores)) is not None:
            similarity = (similarity + probe_similarity) / 2
        margin = min(1 / offset.speaker_count, self.max_doubt)
        shift = self.gain * (similarity - self.usual_likeness + margin)
        min_shift = -self.max_drop * min(len(competing_scores) / FULL_DECREASE_MODEL_COUNT, 1)
        return min(max(shift, min_shift), self.max_rise)


@dataclass(frozen=True)
class DistortionRule:
    """The threshold increase for distorted recordings, in standardized score units.

    The penalty is `gain` times the excess of their mean distortion log odds over `min_log_odds`.
    It shrinks in proportion if either has less speech than `full_seconds`, because the detector's
    false alarms are mostly on single words.
    """

    gain: float = 1.2
    min_log_odds: float = 0.75
    full_seconds: float = 2

    def compute_penalties(self, trials: ScoredTrials) -> np.ndarray | float:
        """Return the (n,) penalties, or 0 if no stream measures distortion."""
        model, test = trials.model_quality, trials.test_quality
        if "distortion" not in (model.dtype.names or ()):
            return 0
        log_odds = (model["distortion"] + test["distortion"]) / 2
        reliability = np.minimum(model["seconds"], test["seconds"]) / self.full_seconds
        return self.gain * np.fmax(log_odds - self.min_log_odds, 0) * reliability.clip(max=1)


@dataclass(frozen=True, eq=False)
class MlpCalibration(Storable, Calibration):
    """Stream weights, impostor quantiles and LLRs, predicted from a trial's side information.

    Attributes
    ----------
    usual, conservative
        The impostor quantiles for independent channels and for a shared channel.
    llr_weights
        (3, n_features): the LLR's slope by standardized score, its offset and its slope by score.
    stream_weights
        (n_streams, n_features): the logarithm of a factor on each stream's weight.
    sharing_weights
        (n_contrasts,): predict the interpolation weight of `conservative`.
    min_slope
        The lower limit of the LLR's slope, which keeps the LLR monotonic.
    """

    terms: CalibrationFeatures
    usual: ImpostorQuantileModel
    conservative: ImpostorQuantileModel | None
    llr_weights: np.ndarray | None
    stream_weights: np.ndarray | None
    targets: int
    nontargets: int
    sharing_weights: np.ndarray | None = None
    min_slope: float = 0.05
    gallery: GalleryRule = field(default_factory=GalleryRule)
    distortion: DistortionRule = field(default_factory=DistortionRule)

    record = MlpCalibrationRecord

    def __post_init__(self) -> None:
        feature_count = len(self.terms)
        check_shape("usual.weights", self.usual.weights, (2, feature_count))
        if self.conservative:
            check_shape("conservative.weights", self.conservative.weights, (2, feature_count))
        check_shape("llr_weights", self.llr_weights, (3, feature_count))
        if self.stream_weights is not None:
            expected_shape = len(self.stream_weights), feature_count
            check_shape("stream_weights", self.stream_weights, expected_shape)

    @property
    def has_llrs(self) -> bool:
        return self.llr_weights is not None

    @property
    def lowest_far(self) -> float:
        return float(self.usual.rates[-1])

    @property
    def gallery_sample_size(self) -> int:
        return self.gallery.max_compared

    @property
    def auxiliary_type(self) -> type[AuxiliaryFeatures]:
        """`AcousticFeatures` if the features use its measures or embeddings."""
        is_needed = self.terms.signatures or set(self.terms.measures) & set(MEASURE_NAMES)
        return AcousticFeatures if is_needed else AuxiliaryFeatures

    def apply(self, trials: ScoredTrials) -> MlpCalibratedTrials:
        return MlpCalibratedTrials(self, trials)

    def estimate_gallery_offset(self, trials: ScoredTrials) -> float | None:
        return self.gallery.estimate_similarity(self.standardize_scores(trials))

    def describe(self) -> dict[str, Any]:
        lowest_far = float(f"{self.lowest_far:.2g}")
        return {"targets": self.targets, "nontargets": self.nontargets, "lowest_far": lowest_far}


class MlpCalibratedTrials:
    """The `CalibratedTrials` of an `MlpCalibration`.

    Attributes
    ----------
    scales
        (n,): the difference in fused score that equals one standardized unit.
    """

    def __init__(self, calibration: MlpCalibration, trials: ScoredTrials) -> None:
        self._calibration, self._trials = calibration, trials
        self._features = calibration.terms(trials)
        self._score_corrections = self._compute_score_corrections()
        self._penalties = calibration.distortion.compute_penalties(trials)
        location, self.scales = calibration.usual.predict_location_and_scale(self._features)
        self._location = location - self._score_corrections
        self.standardized_scores = (trials.scores - self._location) / self.scales

    def to_llr(self, scores: np.ndarray | float) -> np.ndarray:
        """Return the (n,) LLRs of fused `scores`, by a per-trial affine map of positive slope."""
        weights = self._calibration.llr_weights
        assert weights is not None
        standardized_slope, offset, score_slope = apply_weights(self._features, weights)
        slope = standardized_slope + score_slope * self.scales
        slope = np.maximum(slope, self._calibration.min_slope)
        intercept = offset + score_slope * (self._location + self._score_corrections)
        llrs = intercept + slope * (scores - self._location) / self.scales
        return llrs / (1 + self._penalties)  # Distorted audio is weak evidence either way.

    def compute_threshold(self, index: int, far: float, offset: GalleryOffset) -> float:
        """Return the fused-score threshold of trial `index`, adjusted for the gallery offset."""
        rule = self._calibration.gallery
        competing_scores = np.delete(self.standardized_scores, index)
        shared_far: float | None = far * max(len(competing_scores), 1) ** rule.leniency
        if offset.value is not None and offset.speaker_count >= (rule.min_trusted or math.inf):
            shared_far = None
        shift = rule.compute_shift(offset, competing_scores)
        return self.compute_thresholds(far, shared_far, shift)[index].item()

    def compute_thresholds(
        self, far: float, shared_far: float | None, shift: float = 0
    ) -> np.ndarray:
        """Return each trial's fused-score threshold, shape (n,).

        The independent-channel threshold is set at the rate `far`, plus `shift` standardized units.
        If `shared_far` is given, it is raised towards the shared-channel threshold at that rate.
        The distortion penalty is added last.
        """
        quantile = self._calibration.usual.compute_quantile(far)
        thresholds = self._location + (quantile + shift) * self.scales
        if shared_far and (shared_channel_model := self._calibration.conservative):
            location, scale = shared_channel_model.predict_location_and_scale(self._features)
            shared_quantile = shared_channel_model.compute_quantile(shared_far)
            shared_thresholds = location - self._score_corrections + shared_quantile * scale
            increase = np.maximum(shared_thresholds - thresholds, 0)
            thresholds += self._predict_shared_weights() * increase
        return thresholds + self._penalties * self.scales

    def _predict_shared_weights(self) -> np.ndarray | float:
        """Return the (n,) interpolation weights of the shared-channel thresholds, from 0 to 1."""
        if (weights := self._calibration.sharing_weights) is None:
            return 1
        contrasts = self._calibration.terms.compute_contrasts(self._trials)
        check_shape("sharing_weights", weights, contrasts.shape[1:])
        return np.vecdot(contrasts, weights).clip(0, 1)

    def _compute_score_corrections(self) -> np.ndarray | float:
        """Return the change in each fused score that results from per-trial stream weights."""
        trials, stream_weights = self._trials, self._calibration.stream_weights
        if stream_weights is None:
            return 0
        expected_shape = trials.weights.shape[1], self._features.shape[1]
        check_shape("stream_weights", stream_weights, expected_shape)
        weights = rescale_weights(trials.weights, apply_weights(self._features, stream_weights).T)
        return np.vecdot(weights - trials.weights, trials.stream_scores)


def rescale_weights(weights: np.ndarray, log_factors: np.ndarray) -> np.ndarray:
    """Multiply (n_trials, n_streams) weights by ``exp(log_factors)``, and renormalize the rows."""
    rescaled = weights * np.exp(log_factors.clip(-20, 20))
    return rescaled / rescaled.sum(axis=1, keepdims=True)
