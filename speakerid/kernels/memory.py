"""Allocation of the aligned arrays on which the SIMD kernels work."""

import numpy as np
from numpy.typing import DTypeLike

CACHE_LINE_BYTES = 64


def allocate_aligned(row_count: int, column_count: int, dtype: DTypeLike) -> np.ndarray:
    """Return a zero matrix that starts on a cache line, so that no vector load straddles two."""
    byte_count = row_count * column_count * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES
    return np.ndarray((row_count, column_count), dtype, buffer, offset)
