"""The stored form of `MlpCalibration`. F is the number of regression features."""

from msgspec import UNSET, UnsetType
from numpy import ndarray as Array

from speakerid.formats.records import Part, Record


class FeaturesRecord(Record, frozen=True):
    measures: tuple[str, ...]
    signatures: tuple[str, ...]
    low: Array  # (n_measures + n_signatures,)
    high: Array
    hidden: Array | None  # (n_hidden_units, n_polynomial_features)


class ImpostorQuantilesRecord(Record, frozen=True):
    weights: Array  # (2, F)
    rates: Array
    levels: Array


class GalleryRuleRecord(Record, frozen=True):
    max_compared: int
    min_trusted: int | None
    leniency: float
    max_doubt: float
    usual_likeness: float
    gain: float
    same_person: float
    max_rise: float
    max_drop: float


class DistortionRuleRecord(Record, frozen=True):
    gain: float
    min_log_odds: float
    full_seconds: float


class MlpCalibrationRecord(Part, frozen=True, tag="mlp"):
    terms: FeaturesRecord
    usual: ImpostorQuantilesRecord
    conservative: ImpostorQuantilesRecord | None
    llr_weights: Array | None  # (3, F)
    stream_weights: Array | None  # (n_streams, F)
    targets: int
    nontargets: int
    sharing_weights: Array | None  # (n_contrasts,)
    min_slope: float
    gallery: GalleryRuleRecord
    distortion: DistortionRuleRecord | UnsetType = UNSET
