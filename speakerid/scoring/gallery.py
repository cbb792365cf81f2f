"""Estimating a gallery's offset from the scores between its enrolled speakers.

Speakers who share a room, a microphone or an accent score high against each other, and so do
impostors who are recorded in the same conditions.
"""

import math

import numpy as np

from speakerid.scoring.calibration import Calibration, GalleryOffset
from speakerid.scoring.fusion import Fusion
from speakerid.scoring.stats import ScoredTrials, SpeakerModels

# The number of other enrolled speakers that a search scores to estimate the channel's effect.
MAX_COMPETING_MODELS = 20


def select_gallery_sample(speaker_count: int, calibration: Calibration | None) -> slice:
    """Return a slice that selects evenly spaced speakers, for `estimate_gallery_offset`."""
    if not (calibration and calibration.gallery_sample_size and speaker_count):
        return slice(0)
    return slice(None, None, math.ceil(speaker_count / calibration.gallery_sample_size))


def estimate_gallery_offset(
    fusion: Fusion, calibration: Calibration | None, models: SpeakerModels
) -> GalleryOffset:
    """Estimate the `GalleryOffset` from the scores of all pairs of `models`.

    Its value is None without a calibration, for an asymmetric fusion, or for fewer than 2 models.
    """
    if not (calibration and fusion.is_symmetric and len(models) > 1):
        return GalleryOffset()
    trials = ScoredTrials.concatenate(
        fusion.score(models, models[index : index + 1], np.arange(index))
        for index in range(1, len(models))
    )
    return GalleryOffset(len(models), calibration.estimate_gallery_offset(trials))
