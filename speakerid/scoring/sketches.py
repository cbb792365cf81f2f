"""Count sketches: short random projections of the streams' vectors that preserve cosines."""

import hashlib
import math
from collections.abc import Iterable
from functools import cache

import numpy as np

from speakerid.streams.base import l2_normalize

SKETCH_SIZE = 2048


def project_vectors(vectors: Iterable[np.ndarray], weights: Iterable[float]) -> np.ndarray:
    """Return the (SKETCH_SIZE,) count sketch of the streams' `vectors`, scaled by `weights`."""
    weighted_vectors = []
    for vector, weight in zip(vectors, weights, strict=True):
        # Impostor cosines have a standard deviation of about 1 / sqrt(dimension). Dividing by it
        # gives each stream the weight that it has in the fusion of normalized scores.
        cosine_weight = weight * math.sqrt(min(vector.size, SKETCH_SIZE))
        unit_vector = l2_normalize(vector.ravel().astype(np.float32))
        weighted_vectors.append(unit_vector * math.sqrt(cosine_weight))
    concatenated = np.concatenate(weighted_vectors)
    signed = concatenated * _get_signs(len(concatenated))
    padded = np.pad(signed, (0, -len(signed) % SKETCH_SIZE))
    return padded.reshape(-1, SKETCH_SIZE).sum(axis=0)


@cache
def _get_signs(count: int) -> np.ndarray:
    """Return `count` pseudorandom signs from a hash, which is stable across NumPy releases."""
    random_bytes = np.frombuffer(hashlib.shake_128(b"speakerid sketch").digest(count), np.uint8)
    return np.where(random_bytes & 1, np.float32(1), np.float32(-1))
