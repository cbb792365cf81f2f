"""Conversion of the chunks of a live stream to samples."""

import numpy as np

from speakerid.errors import AudioError

Chunk = bytes | bytearray | memoryview | np.ndarray

CHECK_BLOCK_SAMPLES = 4000
MAX_VALID_BLOCKS = 40  # The encoding check stops after this many valid blocks.
MAX_EXCESS_INVALID_BLOCKS = 4
# The mean difference of successive samples, relative to full scale. Speech stays far below this
# unless it is clipped, and another encoding read as 16-bit PCM is well above it.
MAX_MEAN_STEP = 0.2
MIN_CLIPPED_FRACTION = 0.005


class ChunkDecoder:
    """Decodes arrays or 16-bit PCM bytes, and detects a byte stream in another encoding."""

    def __init__(self) -> None:
        self._partial_sample = b""
        self._unchecked_samples = np.zeros(0, np.int16)
        self._invalid_block_count = 0
        self._valid_block_count = 0

    def decode(self, chunk: Chunk) -> np.ndarray:
        """Return the float32 samples of `chunk`, shape (n,). Raises `AudioError` if invalid."""
        if isinstance(chunk, bytes | bytearray | memoryview) and memoryview(chunk).itemsize == 1:
            data = self._partial_sample + bytes(chunk)
            sample_count = len(data) // 2
            self._partial_sample = data[2 * sample_count :]
            chunk = np.frombuffer(data, "<i2", sample_count)
            self._check_encoding(chunk)
        samples = np.asarray(chunk)
        if samples.dtype.kind not in "if" or samples.shape[1:] not in ((), (1,)):
            raise AudioError(
                f"the chunk has dtype {samples.dtype} and shape {samples.shape}; expected 16-bit "
                "PCM bytes, or a signed integer or float array with one channel"
            )
        if not np.isfinite(samples).all():
            raise AudioError("the chunk has samples that are NaN or infinite", "not-finite")
        scale = 2.0 ** (1 - 8 * samples.itemsize) if samples.dtype.kind == "i" else 1
        return samples.ravel().astype(np.float32) * np.float32(scale)

    def _check_encoding(self, samples: np.ndarray) -> None:
        """Raise `AudioError` if the start of the stream is not 16-bit PCM.

        `samples` are tested in blocks of `CHECK_BLOCK_SAMPLES`. The check fails once invalid blocks
        outnumber valid blocks by `MAX_EXCESS_INVALID_BLOCKS`, and stops after `MAX_VALID_BLOCKS`
        valid blocks.
        """
        if self._valid_block_count >= MAX_VALID_BLOCKS:
            return
        samples = np.concatenate([self._unchecked_samples, samples])
        checked_count = len(samples) - len(samples) % CHECK_BLOCK_SAMPLES
        self._unchecked_samples = samples[checked_count:].copy()
        for block in samples[:checked_count].reshape(-1, CHECK_BLOCK_SAMPLES):
            if block.min() == block.max():  # Digital silence is valid in every encoding.
                continue
            if _is_other_encoding(block):
                self._invalid_block_count += 1
            else:
                self._valid_block_count += 1
            if self._valid_block_count >= MAX_VALID_BLOCKS:
                return
            if self._invalid_block_count >= self._valid_block_count + MAX_EXCESS_INVALID_BLOCKS:
                raise AudioError(
                    "the input is not 16-bit PCM; expected signed little-endian mono samples "
                    "(ffmpeg's `-f s16le -ac 1`)",
                    "unsupported",
                )


def _is_other_encoding(block: np.ndarray) -> bool:
    """Return whether the int16 `block` is probably another encoding, decoded as 16-bit PCM.

    It is if it has 32-bit zero padding, or if the mean sample difference exceeds `MAX_MEAN_STEP`
    while less than `MIN_CLIPPED_FRACTION` of the samples are clipped.
    """
    if not block[::2].any() and block[1::2].std() > 1:  # 16-bit samples padded to 32 bits.
        return True
    mean_difference = np.abs(np.diff(block / 32768)).mean()
    clipped_fraction = min(np.mean(block == 32767), np.mean(block <= -32767))
    return bool(mean_difference > MAX_MEAN_STEP and clipped_fraction < MIN_CLIPPED_FRACTION)
