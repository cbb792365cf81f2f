"""Voiceprints: a serialized speaker model, prefixed with the fingerprint of its system."""

from typing import TypeIs

import numpy as np

from speakerid.errors import SpeakerIdError
from speakerid.formats import model_v2
from speakerid.scoring.fusion import Fusion
from speakerid.scoring.packing import pack_model, unpack_model
from speakerid.scoring.stats import SpeakerModels

MAGIC = b"spID"
FINGERPRINT_BYTES = 8


def is_voiceprint(value: object) -> TypeIs[np.ndarray]:
    """Return whether `value` is a voiceprint, and not audio."""
    return isinstance(value, np.ndarray) and value.ravel()[: len(MAGIC)].tobytes() == MAGIC


def encode_voiceprint(model: SpeakerModels, fingerprint: bytes) -> np.ndarray:
    """Serialize a speaker model as a uint8 vector."""
    data = MAGIC + fingerprint[:FINGERPRINT_BYTES] + pack_model(model)
    return np.frombuffer(bytearray(data), np.uint8)


def decode_voiceprint(voiceprint: np.ndarray, fusion: Fusion, fingerprint: bytes) -> SpeakerModels:
    """Deserialize a voiceprint. Raises `SpeakerIdError` if its fingerprint is not `fingerprint`."""
    data = voiceprint.tobytes().removeprefix(MAGIC)
    actual, expected = data[:FINGERPRINT_BYTES], fingerprint[:FINGERPRINT_BYTES]
    if actual == expected:
        return unpack_model(fusion, data[FINGERPRINT_BYTES:])
    advice = "load that model, or create the voiceprint again"
    if actual == model_v2.PRETRAINED_FINGERPRINT:
        advice = (
            "that is the previous pretrained model, which "
            f"`{model_v2.PRETRAINED_MODEL_COMMAND}` restores in a clone of the project"
        )
    raise SpeakerIdError(
        f"the voiceprint was made with another model, of fingerprint {actual.hex()[:8]} "
        f"instead of {expected.hex()[:8]}; {advice}"
    )
