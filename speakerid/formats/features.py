"""The model file's records of the preprocessor, the VADs and the frontends."""

from pathlib import Path
from typing import Literal

from numpy import ndarray as Array

from speakerid.formats.records import AnyPart, Part, Record

# Calibrated models of format 1 store no VAD, and use these weights.
V1_VAD_WEIGHTS_PATH = Path(__file__).parents[1] / "assets" / "vad-v1.npz"


class LearnedVadRecord(Part, frozen=True, tag="learned"):
    layers: tuple[Array, ...]  # Each (inputs + 1, outputs). Empty in a model of format 1.


class EnergyVadRecord(Part, frozen=True, tag="energy"):
    rise_db: float
    steady_seconds: float
    max_tonal_share: float


class NoVadRecord(Part, frozen=True, tag="none"):
    pass


class PreprocessorRecord(Part, frozen=True, tag="audio", omit_defaults=True):
    """Defaults are omitted from the file, so that older models keep their fingerprints."""

    rate: int
    vad: AnyPart
    click_ratio: float
    tones: Literal["all", "mains", "none"]
    margin_seconds: float
    keep_margin: bool
    min_seconds: float
    narrowband_db: float
    find_upsampling: bool
    energy_gating: bool = False
    version: Literal[1, 2] = 1


class PrecomputedFeaturesRecord(Part, frozen=True, tag="precomputed"):
    n_features: int


class FilterBankRecord(Record, frozen=True):
    design: tuple[float, ...]  # Rate, FFT size, filters, lowest, highest and corner frequency.
    weights: Array  # (bins, filters)


class FrontendRecord(Part, frozen=True, tag="mfcc"):
    rate: int
    window: float
    hop: float
    preemphasis: float
    n_filters: int
    low: float
    high: float | None
    scale: Literal["mel", "linear"] | float
    denoise: bool
    root: float
    n_cepstra: int
    energy: bool
    deltas: int
    speech_range: float | None
    normalization: str
    normalization_window: float
    floor: float
    denoise_floor: float
    filters: FilterBankRecord
