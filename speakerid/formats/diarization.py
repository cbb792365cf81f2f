"""The diarization settings in a model file."""

from typing import Literal

from msgspec import UNSET, UnsetType

from speakerid.formats.records import Record

MergeFeature = Literal[
    "bias",
    "link_ratio",
    "d_prime",
    "other_d_prime",
    "log_seconds",
    "log_alternations",
    "log_direct_changes",
    "log_pause_changes",
    "log_cluster_count",
    "weighted_link_ratio",
    "weighted_d_prime",
    "weighted_alternations",
    "low_score",
    "very_low_score",
    "alternating_low_score",
    "low_llr",
    "cosine",
    "network_score",
]
MergeWeights = dict[MergeFeature, float]
"""The logistic regression weights of the features that `Merger.measure_pairs` computes."""


class DiarizationRecord(Record, frozen=True):
    """The fields of `DiarizationSettings`. Models of formats 1 and 2 get its defaults."""

    score_weights: MergeWeights
    network_weights: MergeWeights
    basic_weights: MergeWeights
    check_log_odds: float
    min_checked_seconds: float
    embedding_weights: MergeWeights | UnsetType = UNSET
