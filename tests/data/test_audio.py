import csv
import hashlib
import io
import os
import subprocess
import sys
import tracemalloc
from functools import cache
from itertools import pairwise
from pathlib import Path

import audio_kinds
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from speakerid.data import audio, decoders
from speakerid.data.audio import AudioInfo, describe, read_blocks, read_pieces, speech_channels
from speakerid.data.catalog import MAX_TIME_SECONDS
from speakerid.data.decoders import base
from speakerid.data.decoders.wav import read_short_wav
from speakerid.data.recordings import Recording
from speakerid.data.synthetic import SyntheticSpeaker
from speakerid.errors import AudioError, SpeakerIdError

RATE = audio_kinds.RATE
SPEECH = np.round(SyntheticSpeaker.from_seed(0).synthesize(4, 0) * 32768) / 32768
OTHER_SPEECH = SyntheticSpeaker.from_seed(1).synthesize(4, 1)


@cache
def get_file_bytes(name):
    return audio_kinds.BUILDERS[name](SPEECH)


def write_file(directory, name, data=None):
    (directory / name).write_bytes(get_file_bytes(name) if data is None else data)
    return directory / name


def read_samples(source, **options):
    return np.concatenate(list(read_pieces(source, RATE, **options)))


def compute_correlation(samples, reference):
    """Return the peak normalized cross-correlation, which ignores gain, polarity and delay."""
    size = len(samples) + len(reference)
    declicked = (np.clip(signal, *np.sort(signal)[[100, -100]]) for signal in (samples, reference))
    a, b = (np.float64(signal) - signal.mean() for signal in declicked)
    products = np.fft.irfft(np.fft.rfft(a, size) * np.fft.rfft(b, size).conj())
    return np.abs(products).max() / np.linalg.norm(a) / np.linalg.norm(b)


def check_outcome(path, outcome, reference):
    reader = read_pieces(path, RATE)
    if path.name in audio_kinds.NO_SPEECH:
        assert np.isfinite(next(reader)).all()
    elif outcome == "refuse":
        with pytest.raises(AudioError) as raised:
            list(reader)
        assert str(raised.value).startswith(f"{path}: ") and "\n" not in str(raised.value)
    else:
        [samples] = reader
        assert samples.dtype == np.float32 and 1e-6 < np.abs(samples).max() < 1e6
        assert reader.is_truncated == bool(reader.warnings) == (outcome == "partial")
        min_correlation = {"same": 0.9999, "close": 0.55, "narrow": 0.8, "partial": 0.7}[outcome]
        assert compute_correlation(samples, reference) > min_correlation
        assert outcome != "same" or len(samples) == len(reference)


@pytest.mark.parametrize("name", audio_kinds.EXPECTED)
def test_generated_files_give_expected_outcome(name, tmp_path, capfd):
    check_outcome(path := write_file(tmp_path, name), audio_kinds.EXPECTED[name], SPEECH)
    if audio_kinds.EXPECTED[name] != "refuse":
        np.testing.assert_array_equal(read_samples(get_file_bytes(name)), read_samples(path))
    assert capfd.readouterr().err == ""


def test_reference_files_give_expected_outcome(test_data):
    directory = test_data / "inputs" / "audio"
    reference = soundfile.read(directory / "reference.wav")[0]
    for row in csv.DictReader((directory / "expected.csv").read_text().splitlines()):
        assert audio_kinds.EXPECTED[row["file"]] == row["expect"]
        check_outcome(directory / row["file"], row["expect"], reference)


@pytest.mark.parametrize(
    ("name", "info"),
    [
        ("reference.wav", AudioInfo(16000, 1, 4.0)),
        ("48k-stereo.mp3", AudioInfo(48000, 2, 4.0)),
        ("browser.webm", AudioInfo(48000, 1, None)),
        ("voice-note.opus", AudioInfo(16000, 1, pytest.approx(4, abs=0.01))),
    ],
)
def test_describe_reads_header(name, info, tmp_path):
    assert describe(write_file(tmp_path, name)) == info


@pytest.mark.parametrize(
    "samples",
    [
        np.float64(SPEECH),
        np.int16(SPEECH * 32768),
        np.int32(SPEECH * 2.0**31),
        np.uint16(SPEECH * 32768 + 32768),
        SPEECH.astype(">f4"),
        SPEECH[:, None],
        np.column_stack([0 * SPEECH, SPEECH]),
        np.stack([0 * SPEECH, SPEECH]),
    ],
)
def test_arrays_of_any_dtype_and_layout_are_read(samples):
    before = samples.copy()
    np.testing.assert_array_equal(read_samples((samples, RATE)), SPEECH)
    np.testing.assert_array_equal(samples, before)


@pytest.mark.parametrize(
    ("source", "message", "code"),
    [
        (SPEECH, r"\(samples, rate\)", "invalid"),
        ((RATE, SPEECH), r"\(samples, rate\)", "invalid"),
        (io.StringIO("RIFF"), 'mode "rb"', "invalid"),
        ((SPEECH, 16), "rate of 16 Hz", "unsupported"),
        ((SPEECH, 10**400), "expected 4000 to 384000 Hz", "unsupported"),
        ((SPEECH, float("nan")), "rate of nan", "unsupported"),
        ((SPEECH[:0], RATE), "no samples", "empty"),
        (b"", "^the audio in memory: is an empty file$", "empty"),
        ((SPEECH + 0j, RATE), "real numbers", "unreadable"),
        ((SPEECH * np.nan, RATE), "NaN", "not-finite"),
        ((np.zeros((100, 100)), RATE), "100 channels", "unsupported"),
        ((np.c_[SPEECH, OTHER_SPEECH], RATE), "different speech", "several-channels"),
        ((np.broadcast_to(0.0, 49 * 3600 * RATE), RATE), "limit of 48 hours", "too-long"),
        ("nowhere.wav", "^nowhere.wav: no such file$", "not-found"),
        ("a\0.wav", "no such file$", "not-found"),
        (".", "is a directory", "unreadable"),
    ],
)
def test_invalid_input_raises_error_code(source, message, code):
    with pytest.raises(SpeakerIdError, match=message) as raised:
        read_samples(source)
    assert raised.value.code == code


def test_urls_and_playlists_are_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path, "a.mp3", get_file_bytes("mp3-named.wav"))
    write_file(tmp_path, "concat:b.mp3", get_file_bytes("no-length.mp3"))
    write_file(tmp_path, "list.ffconcat", b"ffconcat version 1.0\nfile a.mp3\n")
    write_file(
        tmp_path,
        "list.m3u8",
        b"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\na.mp3\n#EXT-X-ENDLIST\n",
    )
    os.mkfifo("pipe.wav")
    assert compute_correlation(read_samples("concat:b.mp3"), SPEECH) > 0.9
    for name in ("list.ffconcat", "list.m3u8", "concat:a.mp3", "file:a.mp3", "pipe.wav"):
        with pytest.raises(AudioError):
            read_samples(name)
    for playlist in ("list.ffconcat", "list.m3u8"):
        text = (tmp_path / playlist).read_bytes()
        for upload in (text, text.replace(b"a.mp3", bytes(tmp_path / "a.mp3"))):
            with pytest.raises(AudioError, match="not audio in a known format"):
                read_samples(upload)


@pytest.mark.parametrize(
    ("seconds", "lengths"), [(120, [120]), (121, [60, 61]), (250, [60, 60, 60, 70])]
)
def test_chunks_are_independent_of_container(seconds, lengths, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "BLOCK_SAMPLES", 100_003)
    samples = np.resize(SPEECH, seconds * 4000)
    soundfile.write(tmp_path / "a.wav", samples, 4000)
    write_file(
        tmp_path, "b.wav", audio_kinds.set_wav_data_size((tmp_path / "a.wav").read_bytes(), 0)
    )
    expected = list(read_pieces((samples, 4000), 8000))
    assert [len(chunk) / 8000 for chunk in expected] == lengths
    for name in ("a.wav", "b.wav"):
        for actual_chunk, expected_chunk in zip(
            read_pieces(tmp_path / name, 8000), expected, strict=True
        ):
            np.testing.assert_array_equal(actual_chunk, expected_chunk)


@pytest.mark.parametrize(("input_rate", "rate"), [(4000, 8000), (11_025, 4000)])
def test_blockwise_resampling_matches_single_pass(input_rate, rate):
    samples = np.resize(OTHER_SPEECH, 130 * input_rate)
    expected = soxr.resample(samples, input_rate, rate)
    for reader in (read_blocks, read_pieces):
        resampled = np.concatenate(list(reader((samples, input_rate), rate)))
        np.testing.assert_allclose(resampled, expected, atol=1e-6)


def test_blocks_are_yielded_before_decoding_ends():
    samples = np.resize(OTHER_SPEECH, 100 * RATE)
    samples[-1] = np.nan
    blocks = read_blocks((samples, RATE), RATE)
    first = next(blocks)
    np.testing.assert_array_equal(first, samples[: len(first)])
    with pytest.raises(AudioError, match="NaN"):
        list(blocks)


@pytest.mark.parametrize("exponent", [-100, 0, 100])
def test_extreme_level_is_scaled_by_one_gain(exponent, monkeypatch):
    monkeypatch.setattr(base, "BLOCK_SAMPLES", 1000)
    samples = np.r_[np.zeros(2000), np.full(2000, 1e-12), 0.9 * SPEECH / np.abs(SPEECH).max()]
    np.testing.assert_array_equal(
        read_samples((np.ldexp(samples, exponent), RATE)), np.float32(samples)
    )


def compute_digest(source, rate=RATE, reader=read_pieces):
    list(samples := reader(source, rate, digest=True))
    return samples.digest.digest()


def test_digest_depends_only_on_samples(monkeypatch):
    expected = hashlib.sha256((SPEECH + 0).astype("<f4").tobytes()).digest()
    monkeypatch.setattr(base, "BLOCK_SAMPLES", 9973)
    for name in ("reference.wav", "pcm24.wav", "float.wav", "clip.flac", "lossless.m4a"):
        assert (
            compute_digest(get_file_bytes(name))
            == compute_digest(get_file_bytes(name), 8000, read_blocks)
            == expected
        )
    assert compute_digest((audio_kinds.replace_one_sample(SPEECH, 0.5), RATE)) != expected
    assert not hasattr(read_pieces((SPEECH, RATE), RATE), "digest")


@pytest.mark.parametrize("trailer", [b"", b"LIST\4\0\0\0INFO"])
def test_short_wav_fast_path_matches_decoder(trailer, tmp_path):
    data = audio_kinds.encode_with_soundfile(np.clip(8 * SPEECH, -1, 1)) + trailer
    path = write_file(tmp_path, "short.wav", data)
    assert read_short_wav(str(path), RATE) is not None and read_short_wav(str(path), 8000) is None
    actual, expected = (read_pieces(source, RATE, digest=True) for source in (path, data))
    np.testing.assert_array_equal(list(actual), list(expected), strict=True)
    assert (actual.seconds, actual.clipped) == (expected.seconds, expected.clipped)
    assert actual.digest.digest() == expected.digest.digest() and actual.clipped > 0


def test_shorten_sphere_is_decoded_unless_mu_law(tmp_path):
    path = write_file(tmp_path, "shorten.sph")
    np.testing.assert_array_equal(read_samples(Recording("end", path, start=3)), SPEECH[3 * RATE :])
    with pytest.raises(AudioError, match=r"shorten.*sph2pipe") as raised:
        read_samples(get_file_bytes("shorten-mu-law.sph"))
    assert raised.value.code == "unsupported"


def test_wav_is_read_from_kaldi_archive(tmp_path):
    first, second = (
        b"u1 " + audio_kinds.encode_with_soundfile(OTHER_SPEECH),
        b"u2 " + get_file_bytes("reference.wav"),
    )
    path = write_file(
        tmp_path,
        "audio.ark",
        first + second + b"u3 " + audio_kinds.encode_with_soundfile(OTHER_SPEECH),
    )
    np.testing.assert_array_equal(
        read_samples(Recording("u2", path, offset=len(first) + 3)), SPEECH
    )
    with pytest.raises(AudioError, match=r"^u2 \(in .*\): has no WAV header at byte 5$"):
        read_samples(Recording("u2", path, offset=5))


def test_memory_is_independent_of_duration(tmp_path):
    with soundfile.SoundFile(path := tmp_path / "long.wav", "w", 4000, 1, "PCM_U8") as file:
        for _ in range(900):
            file.write(SPEECH)
    tracemalloc.start()
    sample_count = sum(len(chunk) for chunk in read_pieces(path, 4000))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sample_count == 4 * 3600 * 4000
    # One byte per sample is a quarter of the size of the float32 array.
    assert peak_bytes < sample_count


@pytest.mark.parametrize(
    "name",
    ["reference.wav", "clip.flac", "streamed.flac", "stereo.flac", "mp3-named.wav", "no-length.mp3",
     "vorbis.ogg", "voice-note.opus", "video.mp4", "bare.aac", "lossless.m4a",
     "recorder-crashed.wav"],
)  # fmt: skip
@pytest.mark.parametrize(("start", "end"), [(None, 1.0), (0.5, 2.0), (2.5, 3.25), (2.5, None)])
def test_segment_equals_slice_of_full_decode(name, start, end, tmp_path):
    path = write_file(tmp_path, name)
    expected = read_samples(path)[round((start or 0) * RATE) : end and round(end * RATE)]
    segment = read_samples(Recording("part", path, start=start, end=end))
    assert np.linalg.norm(segment - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["reference.wav", "voice-note.opus"])
def test_segment_past_end_warns_or_raises(name, tmp_path):
    path = write_file(tmp_path, name)
    reader = read_pieces(Recording("u", path, start=3, end=9), RATE)
    assert len(next(reader)) == RATE and not list(reader)
    assert reader.warnings == [f"u (in {path}): ends before 9 s; using the 1.0 s available"]
    with pytest.raises(AudioError, match="ends before 7 s"):
        read_samples(Recording("u", path, start=7))
    assert len(read_samples(Recording("u", path, start=3, end=4.4, strict=True))) == RATE
    with pytest.raises(AudioError, match="ends before 9 s") as raised:
        read_samples(Recording("u", path, start=3, end=9, strict=True))
    assert raised.value.code == "past-end"


@pytest.mark.parametrize("name", ["reference.wav", "clip.flac", "mp3-named.wav", "browser.webm"])
def test_largest_times_do_not_overflow(name, tmp_path):
    path = write_file(tmp_path, name)
    assert len(read_samples(Recording("u", path, end=MAX_TIME_SECONDS))) == len(read_samples(path))
    with pytest.raises(AudioError, match=r"ends before 1e\+12 s"):
        read_samples(Recording("u", path, start=MAX_TIME_SECONDS))


def test_concatenated_files_are_read_completely(tmp_path):
    parts = [
        audio_kinds.encode_mp3(SPEECH, rate, write_xing="0", id3v2_version="0")
        for rate in (RATE, 24000)
    ]
    assert len(
        read_samples(write_file(tmp_path, "a.mp3", b"".join(parts)))
    ) / RATE == pytest.approx(8, abs=0.3)
    chained = get_file_bytes("voice-note.opus") + audio_kinds.encode_with_ffmpeg(
        OTHER_SPEECH, "ogg", "libopus", RATE
    )
    assert len(read_samples(write_file(tmp_path, "a.opus", chained))) / RATE == pytest.approx(
        8, abs=0.3
    )


def test_channel_is_selected_by_number_or_alias(tmp_path):
    path = write_file(tmp_path, "call.flac", audio_kinds.encode_stereo_flac(OTHER_SPEECH, SPEECH))
    with pytest.raises(
        AudioError, match=r"channels 1 and 2 contain different speech.*pass channel="
    ):
        read_samples(path)
    for channel in (2, "2", "B", "b", "Right"):
        np.testing.assert_array_equal(read_samples(path, channel=channel), SPEECH)
    np.testing.assert_allclose(
        read_samples(Recording("a", path, channel=1), channel=2), OTHER_SPEECH, atol=1e-4
    )
    np.testing.assert_array_equal(read_samples((SPEECH, RATE), channel=2), SPEECH)
    for channel, message in [(0, "count from 1"), ("both", "count from 1"), (3, "no channel 3")]:
        with pytest.raises(SpeakerIdError, match=message):
            read_samples(path, channel=channel)


def test_speech_channels_lists_distinct_speech(tmp_path):
    assert speech_channels((SPEECH, RATE)) == [1]
    assert speech_channels((np.c_[0 * SPEECH, SPEECH], RATE)) == [2]
    assert speech_channels((np.c_[OTHER_SPEECH, 0 * SPEECH, SPEECH, OTHER_SPEECH], RATE)) == [1, 3]
    assert speech_channels(path := write_file(tmp_path, "call.flac")) == [1, 2]
    assert speech_channels(Recording("b", path, channel=2)) == [2]


def test_late_quiet_speaker_is_detected_despite_crosstalk(tmp_path, monkeypatch):
    monkeypatch.setattr(audio, "MAX_BUFFERED_SAMPLES", 1000)  # Forces a second decoding pass.
    left = audio_kinds.pad_with_silence(np.tile(SPEECH, 32), 0, 2)
    right = 0.05 * left + audio_kinds.generate_noise(left, 0.005)
    np.testing.assert_array_equal(
        read_samples(
            write_file(tmp_path, "a.wav", audio_kinds.encode_with_soundfile(np.c_[left, right]))
        ),
        left,
    )
    right[-2 * RATE :] += 0.1 * OTHER_SPEECH[: 2 * RATE]
    with pytest.raises(AudioError, match="different speech"):
        next(read_pieces((np.c_[left, right], RATE), RATE))


def test_channel_selection_on_real_speech(test_data):
    paths = sorted((test_data / "speech/dev/test").iterdir())[::130]
    clips = [read_samples(path) for path in paths]
    echo = np.random.default_rng(0).normal(0, 0.03, 8000) * np.geomspace(1, 1e-3, 8000)
    for speech, other in pairwise(clips):
        reverberant = np.fft.irfft(np.fft.rfft(speech, 2**17) * np.fft.rfft(echo, 2**17))[
            : len(speech)
        ]
        for second in (
            reverberant + audio_kinds.generate_noise(speech, 0.1),
            audio_kinds.generate_noise(speech, 3),
        ):
            np.testing.assert_array_equal(read_samples((np.c_[second, speech], RATE)), speech)
        with pytest.raises(AudioError, match="different speech"):
            read_samples((np.c_[speech, other], RATE))


def test_noisy_speech_is_preferred_to_silent_channel():
    noisy = np.float32(SPEECH + audio_kinds.generate_noise(SPEECH, 4))
    np.testing.assert_array_equal(read_samples((np.c_[0 * noisy, noisy], RATE)), noisy)


@pytest.mark.parametrize("scale", [1, 0.01, 32768])
def test_clipped_fraction_is_independent_of_gain(scale):
    limit = np.quantile(np.abs(SPEECH), 0.95)
    for samples, fraction in [(SPEECH, 0), (np.clip(SPEECH / limit, -1, 1), 0.05)]:
        list(reader := read_pieces((samples * scale, RATE), 8000))
        assert reader.clipped == pytest.approx(fraction, abs=0.002) and reader.seconds == 4


def test_command_output_is_decoded_and_failure_is_reported(tmp_path):
    path = write_file(tmp_path, "reference.wav")
    np.testing.assert_array_equal(
        read_samples(Recording("u", tmp_path, command=f"cat '{path}'")), SPEECH
    )
    with pytest.raises(AudioError, match=r"status 3: no sox$"):
        read_samples(Recording("u", tmp_path, command="echo no sox >&2; exit 3"))


def test_command_output_is_closed_before_decoding_and_then_deleted(tmp_path, monkeypatch):
    """Windows cannot reopen or delete a temporary file that is still open."""
    path = write_file(tmp_path, "reference.wav")
    outputs, run_process, open_binary = [], subprocess.run, decoders.open_binary

    def record_output(*arguments, stdout, **options):
        outputs.append(stdout)
        return run_process(*arguments, stdout=stdout, **options)

    def open_closed_file(file):
        assert outputs[0].closed
        return open_binary(file)

    monkeypatch.setattr(subprocess, "run", record_output)
    monkeypatch.setattr(decoders, "open_binary", open_closed_file)
    assert len(read_samples(Recording("u", tmp_path, command=f"cat '{path}'"))) == len(SPEECH)
    assert not Path(outputs[0].name).parent.exists()


def test_pcm_wav_imports_no_large_library(tmp_path):
    script = (
        "import sys; from speakerid.data import audio, recordings;"
        "list(audio.read_pieces(recordings.read_recordings(sys.argv[1])[0], 8000));"
        "print(*{'av', 'scipy', 'polars', 'kaldiio'} & sys.modules.keys())"
    )
    path = write_file(tmp_path, "reference.wav")
    assert subprocess.check_output([sys.executable, "-c", script, path]).strip() == b""


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@settings(max_examples=200)
@given(
    name=st.sampled_from(sorted(set(audio_kinds.EXPECTED) - {"empty.wav", "zero-padded.flac"})),
    changes=st.lists(st.tuples(st.integers(0, 99) | st.integers(0, 9999), st.integers(0, 255))),
    length=st.integers(0, 30_000),
    start=st.sampled_from([None, 1.5, "in memory"]),
)
def test_corrupt_files_give_samples_or_audio_error(tmp_path_factory, name, changes, length, start):
    data = bytearray(get_file_bytes(name))
    for index, value in changes:
        data[index % len(data)] = value
    path = write_file(
        tmp_path_factory.getbasetemp(), "corrupt.wav", data[:length] if length % 2 else data
    )
    try:
        with path.open("rb") as file:
            samples = read_samples(
                file if start == "in memory" else Recording("corrupt", path, start=start)
            )
    except AudioError as error:
        assert str(path) in str(error)
    else:
        assert np.isfinite(samples).all()
