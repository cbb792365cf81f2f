"""Audio tracks as channels, and sample positions on the container's clock."""

import io
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
import pytest
import soxr

from speakerid.data.audio import as_source, describe, read_pieces, speech_channels
from speakerid.data.decoders.clock import MAX_SILENCE_SECONDS, TrackClock
from speakerid.data.recordings import Recording
from speakerid.data.synthetic import SyntheticSpeaker
from speakerid.errors import AudioError

RATE = 16_000
FIRST = SyntheticSpeaker.from_seed(0).synthesize(3, 0)
SECOND = SyntheticSpeaker.from_seed(1).synthesize(3, 1)


@dataclass
class Track:
    samples: np.ndarray
    offset: float = 0
    gap: float = 0  # Seconds added to the timestamps from 1.5 s on.
    rate: int = RATE


def encode_tracks(container, codec, *tracks, video=False, **options):
    """Return a file whose audio packets have the timestamps that `tracks` specify."""
    with av.open(file := io.BytesIO(), "w", container, options=options) as output:
        streams = [output.add_stream(codec, track.rate, layout="mono") for track in tracks]
        if video:
            video_stream = output.add_stream("mpeg4", rate=1, width=16, height=16)
            image = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            output.mux(video_stream.encode(image) + video_stream.encode(None))
        for stream, track in zip(streams, tracks, strict=True):
            samples = soxr.resample(track.samples, RATE, track.rate)
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate, frame.time_base, frame.pts = track.rate, Fraction(1, track.rate), 0
            for packet in stream.encode(frame) + stream.encode(None):
                shift = track.offset + track.gap * (packet.pts * packet.time_base >= 1.5)
                packet.pts = packet.dts = packet.pts + round(shift / packet.time_base)
                output.mux(packet)
    return file.getvalue()


def read_samples(audio, **options):
    reader = read_pieces(audio, RATE, **options)
    return np.concatenate(list(reader)), reader.warnings


def locate_excerpt(samples, original, start):
    """Return the time in `samples` of the second of `original` that begins at `start`."""
    excerpt = original[round(start * RATE) :][:RATE]
    size = len(samples) + RATE
    spectrum = np.fft.rfft(samples, size) * np.fft.rfft(excerpt, size).conj()
    return np.fft.irfft(spectrum, size).argmax() / RATE


@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("matroska", "libopus")])
def test_audio_tracks_are_channels(container, codec):
    data = encode_tracks(container, codec, Track(FIRST), Track(SECOND), video=True)
    assert describe(data).channels == 2 and speech_channels(data) == [1, 2]
    for channel, original in (1, FIRST), (2, SECOND):
        samples, warnings = read_samples(data, channel=channel)
        assert np.corrcoef(samples[: len(original)], original)[0, 1] > 0.9 and not warnings
    with pytest.raises(AudioError) as raised:
        read_samples(data)
    assert raised.value.code == "several-channels"


def test_tracks_with_different_rates_offsets_and_lengths_are_aligned():
    tracks = Track(FIRST, rate=8000), Track(SECOND, offset=4, rate=24_000)
    data = encode_tracks("matroska", "flac", *tracks)
    assert describe(data).rate == 24_000
    for channel, original, expected in (1, FIRST, 1), (2, SECOND, 5):
        samples, warnings = read_samples(data, channel=channel)
        assert len(samples) / RATE == pytest.approx(7, abs=0.01) and not warnings
        assert locate_excerpt(samples, original, 1) == pytest.approx(expected, abs=0.002)


def test_silent_first_track_is_not_selected():
    data = encode_tracks("mp4", "aac", Track(0 * FIRST), Track(SECOND))
    assert np.corrcoef(read_samples(data)[0][: len(SECOND)], SECOND)[0, 1] > 0.9


def test_track_with_unknown_codec_is_skipped_with_warning():
    data = encode_tracks("matroska", "flac", Track(FIRST), Track(SECOND))
    samples, [warning] = read_samples(data.replace(b"A_FLAC", b"A_NONE", 1))
    np.testing.assert_allclose(samples, SECOND, atol=1e-4)
    assert "skipped audio track 1" in warning


@pytest.mark.parametrize(
    ("container", "codec", "video"),
    [
        ("matroska", "flac", True),
        ("matroska", "flac", False),
        ("webm", "libopus", False),
        ("mp4", "aac", True),
        ("mp4", "aac", False),
        ("mpegts", "mp2", True),
    ],
)
def test_start_offset_and_gap_are_filled_with_silence(container, codec, video):
    data = encode_tracks(container, codec, Track(FIRST, offset=5, gap=8), video=video)
    samples, warnings = read_samples(data)
    assert locate_excerpt(samples, FIRST, 0.2) == pytest.approx(5.2, abs=0.04)
    assert locate_excerpt(samples, FIRST, 1.9) == pytest.approx(14.9, abs=0.04)
    assert not samples[: 4 * RATE].any() and not samples[7 * RATE : 14 * RATE].any()
    assert len(samples) / RATE == pytest.approx(16, abs=0.15) and not warnings


@pytest.mark.parametrize(("start", "end"), [(1, 6), (5.5, 16), (9, 15), (15, None), (15.7, None)])
def test_segment_follows_container_clock(start, end, tmp_path):
    path = tmp_path / "gap.mkv"
    path.write_bytes(encode_tracks("matroska", "flac", Track(FIRST, offset=5, gap=8), video=True))
    expected = read_samples(path)[0][round(start * RATE) : end and end * RATE]
    samples, warnings = read_samples(Recording("segment", path, start=start, end=end))
    np.testing.assert_array_equal(samples, expected)
    assert not warnings


@pytest.mark.parametrize(
    ("container", "codec", "offset"),
    [("mpegts", "mp2", 3000), ("ogg", "libopus", 3000), ("matroska", "flac", 1.7e9)],
)
def test_start_timestamp_of_live_capture_is_time_zero(container, codec, offset):
    samples, warnings = read_samples(encode_tracks(container, codec, Track(FIRST, offset=offset)))
    assert len(samples) / RATE == pytest.approx(3, abs=0.1) and not warnings


def test_ogg_flac_capture_gets_no_gap_after_first_page():
    samples, _ = read_samples(encode_tracks("ogg", "flac", Track(FIRST, offset=3000)))
    np.testing.assert_allclose(samples, FIRST, atol=1e-4)


def test_invalid_timestamp_jump_is_ignored_with_warning():
    data = encode_tracks("matroska", "flac", Track(FIRST, gap=1e7), live="1")
    samples, [warning] = read_samples(data)
    np.testing.assert_allclose(samples, FIRST, atol=1e-4)
    assert "invalid timestamp jump of 10,000,000.0 s" in warning


def test_gaps_count_towards_max_seconds_before_decoding():
    data = encode_tracks("webm", "libopus", Track(FIRST, gap=3000), live="1")
    with pytest.raises(AudioError, match="longer than the limit of 600 s"):
        next(read_pieces(as_source(data, max_seconds=600), RATE))


@pytest.mark.parametrize(
    ("timestamps", "expected_gaps"),
    [
        pytest.param([0, 1.05, 1.97, 3], [0, 0, 0, 0], id="jitter"),
        pytest.param([0, 1.06, 2.12, 3.12], [0, 0, 0.12, 0], id="accumulated loss"),
        pytest.param([0, 1, 2, 0, 1, 4], [0, 0, 0, 0, 0, 2], id="reset"),
        pytest.param([0, 1e9, 2, 5], [0, 0, 0, 2], id="outlier"),
        pytest.param([0, None, 3], [0, 0, 1], id="missing"),
        pytest.param([MAX_SILENCE_SECONDS, 20_000], [MAX_SILENCE_SECONDS, 0], id="total limit"),
    ],
)
def test_clock_gaps_for_one_second_frames(timestamps, expected_gaps):
    clock = TrackClock(0)
    assert [clock.advance(timestamp, 1) for timestamp in timestamps] == pytest.approx(expected_gaps)


def test_real_containers_follow_clock(test_data):
    directory = test_data / "inputs" / "conversations"
    original = read_samples(directory / "two.flac")[0]
    for name, shifts in ("late.mkv", (5, 5)), ("gap.webm", (0, 8)):
        samples, warnings = read_samples(directory / name)
        for start, shift in zip((2, 24), shifts, strict=True):
            assert locate_excerpt(samples, original, start) == pytest.approx(
                start + shift, abs=0.03
            )
        assert not warnings
    assert speech_channels(directory / "tracks.mp4") == [1, 2]
