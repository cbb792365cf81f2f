"""The training speech of the embedding model, as one array of samples grouped by speaker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from scipy import ndimage

SAMPLE_RATE = 16000
FRAME_LENGTH = 320  # Samples in a frame of the pause detector.
SPEECH_RANGE_DB = 28
MARGIN_FRAMES = 7


def remove_pauses(samples: np.ndarray) -> np.ndarray:
    """Shorten every pause to 0.3 s, drop isolated clicks, and scale the peak to 0.7.

    Parameters
    ----------
    samples : (n_samples,) float32
        Mono audio at `SAMPLE_RATE`.

    Returns
    -------
    (n_kept_samples,) float32
        Empty if the audio is silent or shorter than 0.2 s.
    """
    frame_count = len(samples) // FRAME_LENGTH
    if frame_count < 10 or not samples.any():
        return samples[:0]
    frames = samples[: frame_count * FRAME_LENGTH].reshape(frame_count, FRAME_LENGTH)
    energy_db = 10 * np.log10(frames.var(axis=1) + 1e-12)
    energy_db = ndimage.median_filter(energy_db, 5)  # A click is shorter than half of this filter.
    noise_db, speech_db = np.percentile(energy_db, [5, 97])
    threshold_db = max(speech_db - SPEECH_RANGE_DB, min(noise_db + 6, speech_db - 10))
    kept_mask = ndimage.maximum_filter1d(energy_db >= threshold_db, 2 * MARGIN_FRAMES + 1)
    speech = frames[kept_mask].ravel()
    return speech * np.float32(0.7 / max(np.abs(speech).max(), 1e-6))


@dataclass(frozen=True)
class TrainingSet:
    """Speaker ``i`` has ``samples[offsets[i]:offsets[i + 1]]``.

    Attributes
    ----------
    samples : (n_samples,) int16
    offsets : (n_speakers + 1,) int64
    sounds : (n_sound_samples,) int16
        Music, events and ambience, concatenated, for augmentation. It may be empty.
    """

    samples: np.ndarray
    offsets: np.ndarray
    sounds: np.ndarray

    @classmethod
    def from_speakers(cls, speakers: list[np.ndarray], sounds: list[np.ndarray]) -> Self:
        """Concatenate the float32 speech of each speaker, and the float32 sounds."""
        offsets = np.cumsum([0, *map(len, speakers)])
        return cls(_concatenate_as_int16(speakers), offsets, _concatenate_as_int16(sounds))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file that `save` wrote."""
        with np.load(path) as arrays:
            return cls(**arrays)

    def save(self, path: Path) -> None:
        """Write an uncompressed ``.npz`` file."""
        with path.open("wb") as file:
            np.savez(file, samples=self.samples, offsets=self.offsets, sounds=self.sounds)


def _concatenate_as_int16(signals: list[np.ndarray]) -> np.ndarray:
    quantized = [(np.clip(signal, -1, 1) * 32767).astype(np.int16) for signal in signals]
    return np.concatenate([np.zeros(0, np.int16), *quantized])
