"""The diarizer's settings: the parameters saved with a model, and speaker count bounds."""

import math
from dataclasses import dataclass, field
from typing import Self

from speakerid.errors import require
from speakerid.formats.diarization import MergeWeights

MAX_REQUIRED_SPEAKERS = 100

EMBEDDING_WEIGHTS: MergeWeights = {
    "bias": 1.38,
    "cosine": 5.82,
    "network_score": 0.49,
    "weighted_link_ratio": -0.52,
    "weighted_d_prime": -0.39,
    "weighted_alternations": -0.82,
    "log_direct_changes": 2.39,
    "log_pause_changes": -1.65,
    "log_cluster_count": -1.2,
}
NETWORK_WEIGHTS: MergeWeights = {
    "bias": 0,
    "cosine": 12.8,
    "link_ratio": -0.5,
    "d_prime": -0.45,
    "other_d_prime": 0.45,
    "log_seconds": -1.7,
    "log_alternations": -0.4,
}
SCORE_WEIGHTS: MergeWeights = {
    "bias": 14.8,
    "link_ratio": -1.8,
    "d_prime": -1.5,
    "other_d_prime": 0.6,
    "log_seconds": -1.25,
    "log_alternations": -2.4,
    "low_score": -0.65,
    "very_low_score": -1.3,
    "alternating_low_score": -0.35,
}
BASIC_WEIGHTS: MergeWeights = {
    "bias": 16.6,
    "link_ratio": -3.2,
    "d_prime": -1.9,
    "other_d_prime": 1.6,
    "log_seconds": -0.8,
    "log_alternations": -2,
    "low_llr": -1,
}


@dataclass(frozen=True)
class DiarizationSettings:
    """The decision parameters, which recipes/fit_diarization.py refits to a model.

    The defaults apply to a model that has none stored.

    Attributes
    ----------
    network_weights
        For a model with an external network that has a cohort.
    embedding_weights
        For a model with speakerid's own network and a cohort, such as the pretrained one.
    score_weights
        For a model of ISV streams whose scores are normalized by a large cohort.
    basic_weights
        For any other model.
    check_log_odds
        The check for multiple speakers reports only clusters whose log odds are below this.
    min_checked_seconds
        The minimum duration of speech that is checked for multiple speakers.
    """

    network_weights: MergeWeights = field(default_factory=NETWORK_WEIGHTS.copy)
    embedding_weights: MergeWeights = field(default_factory=EMBEDDING_WEIGHTS.copy)
    score_weights: MergeWeights = field(default_factory=SCORE_WEIGHTS.copy)
    basic_weights: MergeWeights = field(default_factory=BASIC_WEIGHTS.copy)
    check_log_odds: float = -1.0
    min_checked_seconds: float = 5.0


@dataclass(frozen=True)
class CountRange:
    """Inclusive bounds on the number of speakers."""

    minimum: int = 1
    maximum: float = math.inf

    @classmethod
    def from_options(
        cls, speakers: int | None, min_speakers: int | None, max_speakers: int | None
    ) -> Self:
        """Validate the parameters of `System.diarize`, or raise `SpeakerIdError`."""
        options = {"speakers": speakers, "min_speakers": min_speakers, "max_speakers": max_speakers}
        for name, value in options.items():
            require(
                value is None or value in range(1, MAX_REQUIRED_SPEAKERS + 1),
                f"{name} is {value}; expected a number of speakers "
                f"from 1 to {MAX_REQUIRED_SPEAKERS}",
            )
        require(
            not (speakers and (min_speakers or max_speakers)),
            f"speakers is {speakers}, an exact count, with {min_speakers=} and {max_speakers=}; "
            "expected either the count or its bounds",
        )
        minimum, maximum = speakers or min_speakers or 1, speakers or max_speakers or math.inf
        require(
            minimum <= maximum,
            f"min_speakers is {minimum}; expected at most max_speakers, which is {maximum}",
        )
        return cls(int(minimum), maximum)
