"""Test files in many audio formats and conditions, each built from one clean utterance.

``write_test_file(name, directory, samples)`` writes the file ``name`` from a few seconds of 16 kHz
speech. ``EXPECTED[name]`` is its expected outcome: the ``same`` score as the clean utterance, a
``close`` score, ``narrow`` (telephone band), ``partial`` (scored with a warning) or ``refuse``.
The rejected files in ``NO_SPEECH`` decode correctly, and are rejected by the VAD.
"""

import io
from fractions import Fraction

import av
import numpy as np
import soundfile
import soxr

RATE = 16_000


def encode_with_soundfile(samples, format="WAV", subtype="PCM_16", rate=RATE, **options):
    """Return the bytes of a file that libsndfile encodes."""
    samples = samples if rate == RATE else soxr.resample(samples, RATE, rate)
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format, **options)
    return file.getvalue()


def encode_with_ffmpeg(
    samples, container, codec, rate=48_000, video=False, bit_rate=64_000, **options
):
    """Return the bytes of a file that FFmpeg encodes. `samples=None` gives no audio track."""
    with av.open(file := io.BytesIO(), "w", container, options=options) as output:
        streams = []
        if video:
            video_stream = output.add_stream("mpeg4", rate=1, width=16, height=16)
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            streams.append((video_stream, frame))
        if samples is not None:
            samples = soxr.resample(np.float32(samples), RATE, rate)
            layout = "mono" if samples.ndim == 1 else "stereo"
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), 0
            streams.append(
                (output.add_stream(codec, rate, layout=layout, bit_rate=bit_rate), frame)
            )
        for stream, frame in streams:
            output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def encode_shorten_sphere(samples, coding="pcm"):
    """Return SPHERE with shorten version 2 compression, using the first-difference predictor."""

    def encode_rice(value, width):
        return "0" * (value >> width) + "1" + format(value, f"0{width}b")[-width:]

    differences = np.diff(np.round(samples * 32768).astype(int), prepend=0)
    folded = np.where(differences < 0, 2 * ~differences + 1, 2 * differences).tolist()
    # Little-endian 16-bit, one channel, blocks of 250, and no prediction, means or skipped bytes.
    bits = [encode_rice(8, 2) + encode_rice(field, 8) for field in (5, 1, 250, 0, 0, 0)]
    for first in range(0, len(folded), 250):
        bits += [
            encode_rice(1, 2),
            encode_rice(9, 3),
            *(encode_rice(value, 10) for value in folded[first : first + 250]),
        ]
    stream = "".join(bits) + encode_rice(4, 2) + "0" * 32
    coding = f"{coding},embedded-shorten-v2.00"
    header = (
        f"NIST_1A\n   1024\nchannel_count -i 1\nsample_count -i {len(samples)}\n"
        f"sample_rate -i {RATE}\nsample_n_bytes -i 2\nsample_byte_format -s2 01\n"
        f"sample_coding -s{len(coding)} {coding}\nend_head\n"
    )
    body = np.packbits(np.frombuffer(stream.encode(), np.uint8) - ord("0")).tobytes()
    return header.encode().ljust(1024) + b"ajkg\2" + body


def encode_mp3(samples, rate=RATE, **options):
    return encode_with_ffmpeg(samples, "mp3", "libmp3lame", rate, **options)


def encode_float_wav(samples):
    return encode_with_soundfile(samples, subtype="FLOAT")


def encode_flac(samples):
    return encode_with_soundfile(samples, "FLAC")


def encode_stereo_flac(left, right):
    return encode_flac(np.column_stack([left, right]))


def set_wav_data_size(wav, size):
    return (
        wav[:4]
        + min(size + 36, 2**32 - 1).to_bytes(4, "little")
        + wav[8:40]
        + size.to_bytes(4, "little")
        + wav[44:]
    )


def truncate_file(data):
    return data[: len(data) * 7 // 10]


def generate_noise(samples, level):
    return np.random.default_rng(0).normal(0, level * samples.std(), len(samples))


def generate_tone(samples, frequency, level):
    return level * np.sin(2 * np.pi * frequency * np.arange(len(samples)) / RATE)


def rotate_samples(samples):
    return np.roll(samples, len(samples) // 2)


def pad_with_silence(samples, before, after):
    return np.pad(samples, (before * RATE, after * RATE))


def replace_one_sample(samples, value):
    return np.where(np.arange(len(samples)) == len(samples) // 3, value, samples)


def limit_to_telephone_band(samples):
    return soxr.resample(soxr.resample(samples, RATE, 8000), 8000, RATE)


_BUILDERS_BY_OUTCOME = {
    "same": {
        "reference.wav": encode_with_soundfile,
        "UPPER CASE.WAV": encode_with_soundfile,
        "no extension": encode_with_soundfile,
        "wav-named.raw": encode_with_soundfile,
        "pcm24.wav": lambda x: encode_with_soundfile(x, "WAVEX", "PCM_24"),
        "pcm32.wav": lambda x: encode_with_soundfile(x, subtype="PCM_32"),
        "big-endian.wav": lambda x: encode_with_soundfile(x, endian="BIG"),
        "rf64.wav": lambda x: encode_with_soundfile(x, "RF64"),
        "float.wav": encode_float_wav,
        "float-int-range.wav": lambda x: encode_float_wav(x * 32768),
        "float-huge.wav": lambda x: encode_float_wav(x * 2.0**100),
        "double-tiny.wav": lambda x: encode_with_soundfile(
            np.float64(x) * 2.0**-300, subtype="DOUBLE"
        ),
        "quiet.wav": lambda x: encode_float_wav(x / 100),
        "inverted.wav": lambda x: encode_with_soundfile(-x),
        "sphere.wav": lambda x: encode_with_soundfile(x, "NIST"),
        "shorten.sph": encode_shorten_sphere,
        "clip.aiff": lambda x: encode_with_soundfile(x, "AIFF"),
        "clip.au": lambda x: encode_with_soundfile(x, "AU"),
        "clip.caf": lambda x: encode_with_soundfile(x, "CAF"),
        "clip.flac": encode_flac,
        "lossless.m4a": lambda x: encode_with_ffmpeg(x, "ipod", "alac", RATE),
        "streamed.wav": lambda x: set_wav_data_size(encode_with_soundfile(x), 2**32 - 1),
        "streamed.flac": lambda x: encode_flac(x)[:22] + bytes(4) + encode_flac(x)[26:],
        "length-zero.wav": lambda x: set_wav_data_size(encode_with_soundfile(x), 0),
        "recorder-crashed.wav": lambda x: set_wav_data_size(encode_with_soundfile(x), 8000),
        "tagged.wav": lambda x: (
            encode_with_soundfile(x) + b"id3 " + (400).to_bytes(4, "little") + bytes(400)
        ),
        "stereo.flac": lambda x: encode_stereo_flac(x, x),
        "stereo-silent-left.flac": lambda x: encode_stereo_flac(0 * x, x),
        "stereo-noisy-left.flac": lambda x: encode_stereo_flac(generate_noise(x, 2), x),
        "stereo-hum-left.flac": lambda x: encode_stereo_flac(
            generate_tone(x, 50, 0.5) + generate_tone(x, 350, 0.1), x
        ),
        "stereo-opposite.flac": lambda x: encode_stereo_flac(x, -x),
        "eight-channels.wav": lambda x: encode_with_soundfile(np.outer(x, np.arange(8) == 5)),
    },
    "close": {
        "stereo-delayed.flac": lambda x: encode_stereo_flac(x, np.pad(0.5 * x, (400, 0))[: len(x)]),
        "dc-offset.flac": lambda x: encode_flac(0.7 * x + 0.2),
        "hum.flac": lambda x: encode_flac(0.7 * x + generate_tone(x, 50, x.std())),
        "zero-padded.flac": lambda x: encode_flac(pad_with_silence(x, 20, 13)),
        "click.flac": lambda x: encode_with_soundfile(
            replace_one_sample(x / 30, 0.999), "FLAC", "PCM_24"
        ),
        "44k.flac": lambda x: encode_with_soundfile(x, "FLAC", rate=44_100),
        "96k.wav": lambda x: encode_with_soundfile(x, subtype="PCM_24", rate=96_000),
        "mu-law.sph": lambda x: encode_with_soundfile(x, "NIST", "ULAW"),
        "48k-stereo.mp3": lambda x: encode_mp3(np.column_stack([x, x]), 48_000, bit_rate=128_000),
        "mp3-named.wav": encode_mp3,
        "mp3-inside.wav": lambda x: encode_with_ffmpeg(x, "wav", "libmp3lame", RATE),
        "no-length.mp3": lambda x: encode_mp3(x, write_xing="0"),
        "vorbis.ogg": lambda x: encode_with_soundfile(x, "OGG", "VORBIS", compression_level=0.2),
        "voice-note.opus": lambda x: encode_with_ffmpeg(x, "ogg", "libopus", RATE),
        "memo.m4a": lambda x: encode_with_ffmpeg(x, "ipod", "aac", 44_100, bit_rate=96_000),
        "dictation.wma": lambda x: encode_with_ffmpeg(x, "asf", "wmav2", 44_100, bit_rate=128_000),
        "latin-1-tag.m4a": lambda x: encode_with_ffmpeg(x, "ipod", "aac", RATE).replace(
            b"Lavf", b"L\xe4vf"
        ),
        "bare.aac": lambda x: encode_with_ffmpeg(x, "adts", "aac", RATE),
        "browser.webm": lambda x: encode_with_ffmpeg(x, "webm", "libopus", live="1"),
        "video.mp4": lambda x: encode_with_ffmpeg(x, "mp4", "aac", RATE, video=True),
    },
    "narrow": {
        "alaw-8k.wav": lambda x: encode_with_soundfile(x, subtype="ALAW", rate=8000),
        "gsm-8k.wav": lambda x: encode_with_soundfile(x, subtype="GSM610", rate=8000),
        "adpcm-8k.wav": lambda x: encode_with_soundfile(x, subtype="IMA_ADPCM", rate=8000),
        "upsampled-phone.flac": lambda x: encode_flac(limit_to_telephone_band(x)),
    },
    "partial": {
        "cut-off.wav": lambda x: truncate_file(encode_with_soundfile(x)),
        "cut-off-rf64.wav": lambda x: truncate_file(encode_with_soundfile(x, "RF64")),
        "cut-off.aiff": lambda x: truncate_file(encode_with_soundfile(x, "AIFF")),
        "cut-off.au": lambda x: truncate_file(encode_with_soundfile(x, "AU")),
        "cut-off.sph": lambda x: truncate_file(encode_with_soundfile(x, "NIST")),
        "cut-off.flac": lambda x: truncate_file(encode_flac(x)),
        "cut-off.mp3": lambda x: truncate_file(encode_mp3(x)),
        "cut-off.opus": lambda x: truncate_file(
            encode_with_ffmpeg(x, "ogg", "libopus", RATE, page_duration="200000")
        ),
        "cut-off.webm": lambda x: truncate_file(encode_with_ffmpeg(x, "webm", "libopus", RATE)),
    },
    "refuse": {
        "empty.wav": lambda x: b"",
        "text.wav": lambda x: b"<html>404 Not Found</html>\n",
        "no-samples.wav": lambda x: encode_with_soundfile(x[:0]),
        "nan.wav": lambda x: encode_float_wav(replace_one_sample(x, np.nan)),
        "infinite.wav": lambda x: encode_float_wav(replace_one_sample(x, -np.inf)),
        "no-index.m4a": lambda x: truncate_file(encode_with_ffmpeg(x, "ipod", "aac", RATE)),
        "mute-video.mp4": lambda x: encode_with_ffmpeg(None, "mp4", None, video=True),
        "shorten-mu-law.sph": lambda x: encode_shorten_sphere(x[:250], "ulaw"),
        "1-khz.wav": lambda x: encode_with_soundfile(x, rate=1000),
        "call.flac": lambda x: encode_stereo_flac(
            pad_with_silence(x, 0, 4), pad_with_silence(rotate_samples(x), 4, 0)
        ),
        "both-at-once.flac": lambda x: encode_stereo_flac(x, rotate_samples(x)),
    },
    "no speech": {
        "50ms.wav": lambda x: encode_with_soundfile(x[RATE : RATE + 800]),
        "silence.flac": lambda x: encode_flac(0 * x),
        "hiss.flac": lambda x: encode_flac(generate_noise(x, 1)),
        "tone.flac": lambda x: encode_flac(generate_tone(x, 440, 0.3)),
    },
}
BUILDERS = {
    name: builder
    for builders in _BUILDERS_BY_OUTCOME.values()
    for name, builder in builders.items()
}
NO_SPEECH = set(_BUILDERS_BY_OUTCOME["no speech"])
EXPECTED = {
    name: outcome for outcome, builders in _BUILDERS_BY_OUTCOME.items() for name in builders
}
EXPECTED |= dict.fromkeys(NO_SPEECH, "refuse")


def write_test_file(name, directory, samples):
    path = directory / name
    path.write_bytes(BUILDERS[name](samples))
    return path
