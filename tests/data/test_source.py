import io
import os
import pickle
from array import array
from concurrent.futures import ThreadPoolExecutor

import audio_kinds
import numpy as np
import pytest

from speakerid.data.audio import as_source, describe, get_audio_name, is_audio, read_blocks
from speakerid.data.synthetic import SyntheticSpeaker
from speakerid.errors import AudioError

RATE = audio_kinds.RATE
INTEGERS = np.int16(SyntheticSpeaker.from_seed(0).synthesize(2, 0) * 32768)
SPEECH = INTEGERS / 32768
PCM = INTEGERS.astype("<i2").tobytes()


def read_samples(audio):
    return np.concatenate(list(read_blocks(audio, RATE)))


@pytest.mark.parametrize("input_type", [bytes, bytearray, memoryview, io.BytesIO])
def test_file_in_memory_is_decoded(input_type):
    audio = input_type(audio_kinds.encode_flac(SPEECH))
    assert is_audio(audio) and not is_audio([audio, audio]) and not is_audio((audio, audio))
    assert describe(audio).seconds == 2
    np.testing.assert_array_equal(read_samples(audio), SPEECH)


def test_file_object_is_rewound_and_left_open(tmp_path):
    with (tmp_path / "a.wav").open("w+b") as file:
        file.write(audio_kinds.encode_with_soundfile(SPEECH))
        np.testing.assert_array_equal(read_samples(file), SPEECH)
        assert not file.closed and get_audio_name(file) == str(tmp_path / "a.wav")


def test_pipe_becomes_rereadable_picklable_source():
    def write_to_pipe(descriptor):
        with os.fdopen(descriptor, "wb") as pipe:
            pipe.write(audio_kinds.BUILDERS["lossless.m4a"](SPEECH))  # The MP4 index is at the end.

    read_descriptor, write_descriptor = os.pipe()
    with ThreadPoolExecutor() as pool, os.fdopen(read_descriptor, "rb") as pipe:
        pool.submit(write_to_pipe, write_descriptor)
        source = as_source(pipe, "standard input")
    assert get_audio_name(source) == "standard input" and as_source(source) is source
    for copy in (source, source, pickle.loads(pickle.dumps(source))):
        np.testing.assert_array_equal(read_samples(copy), SPEECH)


def test_source_name_is_never_opened(tmp_path):
    (path := tmp_path / "real.wav").write_bytes(audio_kinds.encode_with_soundfile(SPEECH))
    with pytest.raises(AudioError, match=f"^{path}: is not audio"):
        read_samples(as_source(b"<html>", str(path)))


@pytest.mark.parametrize(
    "samples",
    [PCM, bytearray(PCM), memoryview(PCM), memoryview(np.float32(SPEECH)), array("h", INTEGERS)],
    ids=lambda samples: type(samples).__name__,
)
def test_bytes_with_rate_are_pcm16(samples):
    np.testing.assert_array_equal(read_samples((samples, RATE)), SPEECH)


# The bytes FF FB are also an MP3 sync word.
@pytest.mark.parametrize("first_sample", [b"\0\0", b"\xff\xff", b"\xff\xfb"])
def test_raw_pcm_requires_rate(first_sample, tmp_path):
    (path := tmp_path / "speech.pcm").write_bytes(first_sample + PCM)
    np.testing.assert_array_equal(read_samples(as_source(path, raw_rate=RATE))[1:], SPEECH)
    with pytest.raises(AudioError, match="pass raw_rate="):
        read_samples(path)


@pytest.mark.parametrize("name", ["44k.flac", "no-length.mp3", "bare.aac", "browser.webm"])
def test_header_overrides_raw_rate(name):
    data = audio_kinds.BUILDERS[name](SPEECH)
    np.testing.assert_array_equal(read_samples(as_source(data, raw_rate=8000)), read_samples(data))


def test_corrupt_file_is_not_read_as_raw_pcm():
    with pytest.raises(AudioError, match="is corrupt"):
        read_samples(as_source(audio_kinds.BUILDERS["no-index.m4a"](SPEECH), raw_rate=RATE))


@pytest.mark.parametrize("name", ["reference.wav", "browser.webm", "no-length.mp3", "bare.aac"])
def test_max_seconds_rejects_before_first_block(name):
    data = audio_kinds.BUILDERS[name](np.tile(SPEECH, 4))
    np.testing.assert_array_equal(read_samples(as_source(data, max_seconds=9)), read_samples(data))
    with pytest.raises(AudioError, match="longer than the limit of 7 s") as raised:
        next(read_blocks(as_source(data, max_seconds=7), RATE))
    assert raised.value.code == "too-long"
