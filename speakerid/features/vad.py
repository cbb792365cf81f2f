"""Voice activity detectors. Each returns the speech probability of every 10 ms frame."""

import hashlib
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from speakerid.errors import SpeakerIdError, require
from speakerid.features import vad_network
from speakerid.features.bandwidth import VOICE_BAND
from speakerid.features.energy import estimate_noise_floor, estimate_speech_level
from speakerid.features.utterance import FRAMES_PER_SECOND, Utterance, Vad
from speakerid.formats.features import (
    V1_VAD_WEIGHTS_PATH,
    EnergyVadRecord,
    LearnedVadRecord,
    NoVadRecord,
)
from speakerid.formats.records import Storable

WEIGHTS_PATH = Path(__file__).parents[1] / "assets" / "vad.npz"

# A frame is tonal if all but its strongest bins contain less than this fraction of its power.
N_TONAL_BINS = 10
MAX_RESIDUAL_FRACTION = 0.003
MAX_TONALITY_FRAMES = 16
LOUD_RANGE_DB = 10


@dataclass(frozen=True, eq=False, repr=False)
class LearnedVad(Storable):
    """A small convolutional network that separates speech from music, tones, animals and noise."""

    layers: tuple[np.ndarray, ...] = ()
    """Weights with the shapes `vad_network.LAYER_SHAPES`; by default, the packaged ones."""

    record = LearnedVadRecord

    def __post_init__(self) -> None:
        """Load the default weights if `layers` is empty, and validate their shapes."""
        layers = self.layers or _load_layers(WEIGHTS_PATH)
        shapes = [np.shape(weights) for weights in layers]
        require(
            shapes == vad_network.LAYER_SHAPES,
            f"the VAD's layers have shapes {shapes}; expected {vad_network.LAYER_SHAPES}",
        )
        layers = tuple(np.ascontiguousarray(weights, np.float32) for weights in layers)
        object.__setattr__(self, "layers", layers)

    def __repr__(self) -> str:
        # Cache keys are built from `repr`, so it must be equal across processes.
        digest = hashlib.sha256(b"".join(weights.tobytes() for weights in self.layers))
        return f"LearnedVad({digest.hexdigest()[:16]})"

    def __call__(self, utterance: Utterance) -> np.ndarray:
        """Return the network's speech probability for each frame, shape (n_frames,)."""
        power = utterance.compute_power(utterance.framing)
        energies = vad_network.compute_band_energies(power, utterance.framing)
        logits = self._network.compute_logits(vad_network.compute_inputs(energies))
        return 0.5 + 0.5 * np.tanh(0.5 * logits[: len(energies)])  # A sigmoid without overflow.

    @cached_property
    def _network(self) -> vad_network.PackedNetwork:
        """The `layers` in the memory layout of the inference kernel."""
        return vad_network.PackedNetwork(self.layers)

    @classmethod
    def restore(cls, record: LearnedVadRecord) -> Self:
        """Rebuild a stored VAD. A record without layers comes from a model of format 1."""
        return cls(record.layers or _load_layers(V1_VAD_WEIGHTS_PATH))


@dataclass(frozen=True)
class EnergyVad(Storable):
    """Classifies a frame as speech if its energy exceeds the noise floor."""

    rise_db: float = 4
    """The minimum energy above the noise floor."""
    steady_seconds: float = 1
    """A sound whose level persists for this many seconds is classified as noise."""
    max_tonal_share: float = 0.7
    """An utterance has no speech if a larger fraction of its loud frames are pure tones."""

    record = EnergyVadRecord

    def __post_init__(self) -> None:
        """Raise `SpeakerIdError` if `steady_seconds` is out of range."""
        require(
            0.1 <= self.steady_seconds <= 60,
            f"steady_seconds is {self.steady_seconds}; expected 0.1 to 60",
        )

    def __call__(self, utterance: Utterance) -> np.ndarray:
        """Return 1 for speech frames and 0 for the others, shape (n_frames,)."""
        smoothed_db = utterance.smoothed_loudness
        steady_frames = round(self.steady_seconds * FRAMES_PER_SECOND)
        threshold_db = estimate_noise_floor(smoothed_db, steady_frames) + self.rise_db
        is_active = np.minimum(smoothed_db, utterance.loudness) > threshold_db
        is_loud = utterance.loudness > estimate_speech_level(smoothed_db, is_active) - LOUD_RANGE_DB
        tonal_fraction = _measure_tonal_fraction(utterance.get_band_power(*VOICE_BAND), is_loud)
        if tonal_fraction > self.max_tonal_share or _has_constant_level(smoothed_db[is_active]):
            is_active[:] = False
        return is_active.astype(np.float32)


@dataclass(frozen=True)
class NoVad(Storable):
    """Classifies every frame as speech, for use with nonspeech audio."""

    record = NoVadRecord

    def __call__(self, utterance: Utterance) -> np.ndarray:
        """Return a speech probability of 1 for every frame, shape (n_frames,)."""
        return np.ones_like(utterance.loudness)


VADS: dict[str, Any] = {"learned": LearnedVad, "energy": EnergyVad, "none": NoVad}
"""The VAD classes that a model file can hold, by record tag. Register custom classes here."""


def resolve_vad(vad: str | Vad) -> Vad:
    """Instantiate the class named `vad` in `VADS`, or return `vad` if it is an instance.

    Raises
    ------
    SpeakerIdError
        If the name is not registered.
    """
    if not isinstance(vad, str):
        return vad
    if vad not in VADS:
        raise SpeakerIdError(f"vad must be one of {', '.join(VADS)}, not {vad!r}")
    return VADS[vad]()


@cache
def _load_layers(path: Path) -> tuple[np.ndarray, ...]:
    """Load the weight matrices in the ``.npz`` file `path` as float32."""
    with np.load(path) as arrays:
        return tuple(weights.astype(np.float32) for weights in arrays.values())


def _has_constant_level(energies_db: np.ndarray) -> bool:
    """Return whether the 30th and 90th percentiles are within 1 dB, as in bursts of noise."""
    n_frames = len(energies_db)
    sorted_db = np.sort(energies_db)
    return bool(n_frames > 30 and sorted_db[n_frames * 9 // 10] - sorted_db[n_frames * 3 // 10] < 1)


def _measure_tonal_fraction(power: np.ndarray, is_loud: np.ndarray) -> float:
    """Return the fraction of tonal frames in a sample of the loud frames of `power`.

    `power` has shape (n_bins, n_frames) and the mask `is_loud` (n_frames,). A frame is tonal if
    less than `MAX_RESIDUAL_FRACTION` of its power is outside its `N_TONAL_BINS` strongest bins.
    """
    loud_indices = np.flatnonzero(is_loud)
    sorted_power = np.sort(power.T[loud_indices[:: len(loud_indices) // MAX_TONALITY_FRAMES + 1]])
    residual_power = sorted_power[:, :-N_TONAL_BINS].sum(axis=1)
    is_tonal = residual_power < MAX_RESIDUAL_FRACTION * sorted_power.sum(axis=1)
    return int(np.count_nonzero(is_tonal)) / max(len(sorted_power), 1)
