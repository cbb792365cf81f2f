"""The MessagePack records of statistics and speaker models."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Self

import msgspec
import numpy as np

from speakerid.errors import SpeakerIdError
from speakerid.formats.records import Record


class ArrayRecord(Record, frozen=True):
    """A little-endian, C-ordered array."""

    dtype: Literal["|i1", "|u1", "<i2", "<i4", "<i8", "<f2", "<f4", "<f8"]
    shape: tuple[int, ...]
    data: memoryview

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        """Serialize `array` as its dtype, shape and bytes in C order."""
        return cls(array.dtype.str, array.shape, memoryview(array.tobytes()))  # type: ignore[arg-type]

    def to_array(self, template: np.ndarray) -> np.ndarray:
        """Return the array. Raises `ValueError` unless it has the shape and dtype of `template`."""
        if (self.dtype, self.shape) != (template.dtype.str, template.shape):
            raise ValueError(
                f"an array has shape {self.shape} and dtype {self.dtype}; "
                f"expected {template.shape} and {template.dtype.str}"
            )
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class StatsRecord(Record, frozen=True):
    """The statistics of one recording."""

    streams: list[dict[str, ArrayRecord]]  # The result of each stream's `pack`.
    seconds: float
    wideband_seconds: float
    measures: dict[str, tuple[float, float]]  # (duration-weighted sum, duration) per measure.
    signatures: dict[str, ArrayRecord] = msgspec.field(default_factory=dict)  # Sums over time.


class SpeakerModelRecord(Record, frozen=True):
    """The model of one speaker, prepared for scoring."""

    vectors: list[ArrayRecord]  # One for each stream.
    moments: ArrayRecord  # (streams, 2): mean and standard deviation against the cohort.
    quality: tuple[dict[str, float], dict[str, float]]  # In wideband and narrowband trials.
    signatures: ArrayRecord | None = None  # The utterance and stream signatures, concatenated.


@contextmanager
def translate_decoding_errors(description: str) -> Iterator[None]:
    """Convert a decoding or shape error in the block to a `SpeakerIdError` about `description`."""
    try:
        yield
    except (ValueError, LookupError, msgspec.DecodeError) as error:
        raise SpeakerIdError(f"{description} is incompatible with the model: {error}") from None
