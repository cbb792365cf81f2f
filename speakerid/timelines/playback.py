"""A compressed copy of a recording that any browser can play."""

import io

import numpy as np
import soundfile

from speakerid.data.audio import Audio, read_pieces, speech_channels

SAMPLE_RATE = 16_000
COMPRESSION_LEVEL = 0.86  # 32 kbit/s. The bit rate is constant, so that a browser seeks exactly.
PEAK_AMPLITUDE = 0.9


def encode_mp3(audio: Audio) -> bytes:
    """Mix the channels of `audio` that contain speech, and return them as mono MP3 data.

    The mix is resampled to `SAMPLE_RATE`, and scaled so that its peak is at most `PEAK_AMPLITUDE`.
    """
    channels = speech_channels(audio)
    peak_sum = 0.0
    for channel in channels:
        chunks = read_pieces(audio, SAMPLE_RATE, channel=channel)
        peak_sum += max(np.abs(chunk).max() for chunk in chunks)
    gain = np.float32(PEAK_AMPLITUDE / (peak_sum + 1e-9))

    buffer = io.BytesIO()
    readers = [read_pieces(audio, SAMPLE_RATE, channel=channel) for channel in channels]
    with soundfile.SoundFile(
        buffer,
        "w",
        SAMPLE_RATE,
        channels=1,
        format="MP3",
        bitrate_mode="CONSTANT",
        compression_level=COMPRESSION_LEVEL,
    ) as encoder:
        for channel_chunks in zip(*readers, strict=True):
            encoder.write(gain * np.sum(channel_chunks, axis=0))
    return buffer.getvalue()
