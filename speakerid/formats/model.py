"""The records of model format 3. docs/files.md describes the container.

Shapes: K components, D features, R factors. Times are in seconds and frequencies in hertz.
"""

from typing import Literal

from numpy import ndarray as Array

from speakerid.formats.diarization import DiarizationRecord
from speakerid.formats.features import FrontendRecord, PrecomputedFeaturesRecord, PreprocessorRecord
from speakerid.formats.records import AnyPart, Part, Record


class MixtureRecord(Record, frozen=True):
    weights: Array  # (K,)
    means: Array  # (K, D)
    covariances: Array  # (K, D)
    covariance_type: Literal["diag"]


class GmmUbmRecord(Part, frozen=True, tag="gmm-ubm"):
    frontend: FrontendRecord | PrecomputedFeaturesRecord
    ubm: MixtureRecord
    relevance: float
    top: int | None
    adapt: tuple[str, ...]
    max_frames: int


class AlignmentRecord(Record, frozen=True):
    soft: MixtureRecord
    centres: MixtureRecord


class SubspaceRecord(Record, frozen=True):
    levels: Array  # (R, K, D) int8
    steps: Array  # (K, D) float32


class IsvRecord(Part, frozen=True, tag="isv"):
    frontend: FrontendRecord | PrecomputedFeaturesRecord
    ubm: MixtureRecord
    alignment: AlignmentRecord
    subspace: SubspaceRecord
    relevance: float
    prior_precision: float
    levels_per_std: float


class PldaRecord(Record, frozen=True):
    mean: Array  # (R,)
    lda: Array  # (R, dimensions)
    between: Array  # (dimensions,)


class IVectorRecord(Part, frozen=True, tag="ivector"):
    frontend: FrontendRecord | PrecomputedFeaturesRecord
    ubm: MixtureRecord
    alignment: AlignmentRecord
    subspace: SubspaceRecord
    plda: PldaRecord


class OnnxRecord(Part, frozen=True, tag="onnx"):
    network: Array  # The bytes of the ONNX file.
    centre: Array  # (embedding,)
    whitening: Array  # (embedding, embedding)
    max_window_seconds: float
    min_gap_seconds: float
    min_level: float


class CohortRecord(Record, frozen=True):
    norm: str
    models: Array  # One row for each member, as the stream's `model` returns it.
    frames: Array | None  # (members, frames, D)
    nearest_share: float
    min_nearest: int


class KnownNetworkRecord(Record, frozen=True):
    """The packaged backend for the network with this signature. It is not part of a model."""

    signature: Array
    centre: Array
    whitening: Array
    cohort: CohortRecord


class FusedStreamRecord(Record, frozen=True):
    stream: AnyPart
    cohort: CohortRecord | None
    wideband_weight: float
    narrowband_weight: float


class FusionRecord(Record, frozen=True):
    preprocessor: PreprocessorRecord | PrecomputedFeaturesRecord
    streams: tuple[FusedStreamRecord, ...]
    enough_wideband_seconds: float


class TrainingRecord(Record, frozen=True):
    recordings: int
    speakers: int
    speech_seconds: float
    augmented: bool
    seed: int


class ModelRecord(Record, frozen=True):
    fusion: FusionRecord
    calibration: AnyPart | None
    training: TrainingRecord | None
    credit: str
    diarization: DiarizationRecord | None = None
