"""The live listener and the ``listen`` command."""

import io
import json
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

import speakerid as sid
from speakerid.cli import listen as listen_command
from speakerid.live import tracking
from speakerid.live.pcm import ChunkDecoder
from speakerid.live.turns import Turn
from speakerid.scoring.fusion import Fusion

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")
RATE = 16_000
PAUSE = np.zeros(RATE, np.int16)
ANN, BOB = 1, 2  # Speaker numbers in `speaker_corpus`.


@pytest.fixture(scope="module")
def read_speech(speaker_corpus):
    """A function that returns the 6 s of one speaker and day as int16 samples."""

    def read_samples(speaker_number, day=4):
        paths = sorted((speaker_corpus / f"voice2-{speaker_number:02}/day{day}").iterdir())
        return np.concatenate([soundfile.read(path, dtype="int16")[0] for path in paths])

    return read_samples


def create_database(path, system, read_speech):
    database = sid.SpeakerDatabase(path, system)
    for name, number in ("ann", ANN), ("bob", BOB):
        database.enroll(name, [(read_speech(number, day), RATE) for day in (1, 2, 3)])
    return database


@pytest.fixture(scope="module")
def db(calibrated_system, read_speech, tmp_path_factory):
    path = tmp_path_factory.mktemp("live") / "home.db"
    return create_database(path, calibrated_system, read_speech)


def collect_events(db, chunks, rate=RATE, far=0.05, **options):
    listener = db.listen(rate, far=far, **options)
    return [event for chunk in chunks for event in listener.feed(chunk)] + listener.close()


def insert_pauses(segments):
    return [chunk for segment in segments for chunk in (PAUSE, segment)]


def summarize_events(events):
    return [event.speaker if event.event == "speaker" else event.event for event in events]


def get_segment_speakers(events):
    return [event.speaker or event.label for event in events if event.event == "end"]


def test_enrolled_speakers_are_identified_and_impostor_is_not(db, read_speech):
    events = collect_events(db, insert_pauses(map(read_speech, (ANN, 7, BOB))))
    assert get_segment_speakers(events) == ["ann", "unknown-1", "bob"]
    start_times = [event.time for event in events if event.event == "start"]
    assert start_times == pytest.approx([1, 8, 15], abs=0.2)
    assert next(event.time for event in events if event.speaker == "ann") < 4
    assert [event.time for event in events] == sorted(event.time for event in events)


def test_change_to_impostor_is_detected_within_two_seconds(db, read_speech):
    events = collect_events(db, [read_speech(ANN), read_speech(7)])
    assert "ann" in summarize_events(events) and summarize_events(events).count("start") == 1
    assert not any(event.speaker for event in events if event.time > 8)
    assert any(event.event == "speaker" and 6 < event.time < 8 for event in events)


def test_adjacent_impostor_is_not_identified_as_previous_speaker(db, read_speech):
    target_speech, delays, final_names = read_speech(ANN), [], []
    for number in range(3, 13):
        events = collect_events(db, [target_speech, read_speech(number)])
        assert summarize_events(events)[:3] == ["start", "ann", None]
        delays.append(events[2].time - len(target_speech) / RATE)
        final_names.append(events[-1].speaker)
    assert min(delays) > 0 and np.median(delays) < 2 and max(delays) < 4
    assert sum(map(bool, final_names)) <= 1  # Ten impostor trials at a false-accept rate of 5%.


def test_unknown_speakers_keep_their_labels(db, read_speech):
    turns = (7, 1), (9, 1), (ANN, 4), (7, 2), (9, 2), (7, 3)
    events = collect_events(db, insert_pauses(read_speech(*turn) for turn in turns), far=0.01)
    first, second = "unknown-1", "unknown-2"
    assert get_segment_speakers(events) == [first, second, "ann", first, second, first]
    assert not any(event.speaker and event.label for event in events)


def test_eviction_bounds_clusters_and_keeps_largest(calibrated_system, read_speech, monkeypatch):
    monkeypatch.setattr(tracking, "MAX_CLUSTERS", 3)
    monkeypatch.setattr(tracking, "MAX_IDENTIFIED_CLUSTERS", 1)
    fusion = calibrated_system.fusion

    def create_turn(samples):
        return tracking.OnlineSpeaker.from_stats(fusion, fusion.accumulate((samples, RATE)).stats)

    tracker = tracking.SpeakerTracker(fusion, calibrated_system.calibration)
    tracker.add_turn(create_turn(read_speech(7)), "largest")
    for number in 3, 5, 9, 11:
        tracker.add_turn(create_turn(read_speech(number)[: 3 * RATE]), f"speaker {number}")
    labels = [cluster.label for cluster in tracker._clusters]
    assert (len(labels), labels[0], labels[-1]) == (3, "largest", "speaker 11")


def test_among_and_closed_set_restrict_candidates(db, read_speech):
    chunks = insert_pauses(map(read_speech, (ANN, BOB)))
    assert get_segment_speakers(collect_events(db, chunks, among=["bob"])) == ["unknown-1", "bob"]
    events = collect_events(db, chunks, among=["bob"], closed_set=True)
    assert set(summarize_events(events)) == {"start", "bob", "end"}
    with pytest.raises(sid.SpeakerIdError, match="'eve' is not enrolled"):
        db.listen(RATE, among=["eve"])


def test_uncalibrated_model_needs_threshold_or_closed_set(system, read_speech, tmp_path):
    db = create_database(tmp_path / "home.db", system, read_speech)
    with pytest.raises(sid.SpeakerIdError, match=r"not calibrated.*pass threshold="):
        db.listen(RATE)
    chunks = [read_speech(ANN), read_speech(BOB)]
    events = collect_events(db, chunks, closed_set=True)
    assert summarize_events(events) == ["start", "ann", "bob", "end"]
    score = db.verify("ann", (chunks[0], RATE)).score
    assert collect_events(db, chunks[:1], threshold=score / 2)[-1].speaker == "ann"
    assert not any(event.speaker for event in collect_events(db, chunks[:1], threshold=score + 9))


@settings(max_examples=5)
@given(st.integers(33, 30_000), st.sampled_from([8000, 16_000, 44_100]))
def test_events_do_not_depend_on_chunk_size(db, read_speech, byte_count, rate):
    samples = soxr.resample(np.concatenate([read_speech(ANN)[:50_000], PAUSE]), RATE, rate)
    data = samples.tobytes()
    chunks = (data[start : start + byte_count] for start in range(0, len(data), byte_count))
    expected = collect_events(db, [samples / 32768], rate)
    assert expected and collect_events(db, chunks, rate) == expected


def test_live_audio_and_single_clips_use_one_blas_thread(db, read_speech, monkeypatch):
    thread_counts, accumulate = set(), Fusion.accumulate_utterance

    def record_thread_count(*arguments, **options):
        pools = (pool for pool in threadpool_info() if pool["user_api"] == "blas")
        thread_counts.update(pool["num_threads"] for pool in pools)
        return accumulate(*arguments, **options)

    monkeypatch.setattr(Fusion, "accumulate_utterance", record_thread_count)
    clip = read_speech(ANN)[: 3 * RATE]
    with threadpool_limits(2, "blas"):
        listener = db.listen(RATE)
        listener.feed(clip)
        listener.close()
        db.identify((clip, RATE))
    assert thread_counts == {1}


def test_interim_decisions_share_one_false_accept_rate():
    turn, total_far = Turn(0, 0.01), 0
    for turn.decision_count in range(10_000):
        far = turn.allocate_far()
        assert far > 0
        total_far += far
    assert total_far + turn.remaining_far == pytest.approx(0.01) and turn.remaining_far > 0


def test_listener_reloads_gallery_after_database_write(
    calibrated_system, speaker_corpus, read_speech, tmp_path
):
    listener = sid.SpeakerDatabase(tmp_path / "new.db", calibrated_system).listen(RATE, far=0.05)
    speech = np.concatenate([read_speech(ANN), PAUSE])
    assert set(summarize_events(listener.feed(speech))) == {"start", None, "end"}
    writer = sid.SpeakerDatabase(tmp_path / "new.db", calibrated_system)
    writer.enroll("ann", speaker_corpus / "voice2-01")
    assert "ann" in summarize_events(listener.feed(speech))
    restricted_listener = writer.listen(RATE, among=["ann"])
    writer.remove("ann")
    for current_listener in listener, restricted_listener:
        assert "ann" not in summarize_events(current_listener.feed(speech))


def test_noise_emits_no_event_and_uses_constant_memory(db):
    listener, noise = db.listen(RATE), np.random.default_rng(0).normal(0, 1e-3, 10 * RATE)
    listener.feed(noise)
    tracemalloc.start()
    events = [event for _ in range(6) for event in listener.feed(noise)]
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert not events and allocated_bytes < 1.5e6  # The samples of one minute take 3.8 MB.


@pytest.mark.parametrize(
    "chunk, message",
    [(np.zeros((9, 2)), "one channel"), (np.array([np.nan]), "NaN"), ("x", "bytes")],
)
def test_invalid_chunk_raises_and_stream_continues(db, read_speech, chunk, message):
    listener = db.listen(RATE, far=0.05)
    with pytest.raises(sid.AudioError, match=message):
        listener.feed(chunk)
    assert "ann" in summarize_events(listener.feed(read_speech(ANN)) + listener.close())
    with pytest.raises(sid.SpeakerIdError, match="closed"):
        listener.feed(b"")


def encode_raw(samples, subtype, endian="LITTLE"):
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, subtype, endian, "RAW")
    return file.getvalue()


@pytest.mark.parametrize("subtype", ["FLOAT", "DOUBLE", "PCM_32", "PCM_24", "PCM_U8", "ULAW", "BE"])
@pytest.mark.parametrize("gain", [1, 0.73])  # A gain fills the low bits of the wider encodings.
def test_other_encodings_are_reported(read_speech, subtype, gain):
    samples = np.concatenate([PAUSE, read_speech(ANN)]) / 32768 * gain
    data = encode_raw(samples, "PCM_16", "BIG") if subtype == "BE" else encode_raw(samples, subtype)
    with pytest.raises(sid.AudioError, match="not 16-bit PCM") as caught:
        ChunkDecoder().decode(data)
    assert caught.value.code == "unsupported"


@pytest.mark.parametrize("gain", [0.001, 1, 10, 1000])
@pytest.mark.parametrize("rate", [8000, 48_000])
def test_quiet_and_clipped_pcm_is_accepted(read_speech, gain, rate):
    samples = soxr.resample(np.concatenate([PAUSE, read_speech(ANN)]) / 32768, RATE, rate)
    data = encode_raw((gain * samples).clip(-1, 1), "PCM_16")
    assert len(ChunkDecoder().decode(data)) == len(samples)


def test_command_reads_standard_input(cli, db, speaker_corpus, read_speech, monkeypatch):
    def run_listen(data, *options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
        return cli("listen", "-", "--db", db.path, "--far", 0.05, *options)

    speech = read_speech(BOB)
    result = run_listen(speech.tobytes(), "--rate", RATE, "--json")
    printed = list(map(json.loads, result.out.splitlines()))
    assert printed == [event.to_dict() for event in collect_events(db, [speech])]
    assert result.status == 0 and printed[-1]["speaker"] == "bob"
    options = "--rate", RATE, "--among", "ann"
    assert " unknown-1\n" in run_listen(speech.tobytes(), *options, "--threshold", 99).out
    assert " ann\n" in run_listen(speech.tobytes(), *options, "--closed-set").out

    assert "--rate" in run_listen(b"\0\0").err
    wav_file = next(speaker_corpus.rglob("*.wav")).read_bytes()
    assert "ffmpeg" in run_listen(wav_file, "--rate", RATE).err
    assert "rate is 10 Hz" in run_listen(b"\0\0", "--rate", 10).err
    result = run_listen(encode_raw(speech / 32768, "FLOAT"), "--rate", RATE)
    assert (result.status, result.out) == (2, "") and "not 16-bit PCM" in result.err


class PortAudioError(Exception):
    pass


@pytest.mark.parametrize("device_rate", [RATE, 44_100])
@pytest.mark.parametrize("final_error", [KeyboardInterrupt, PortAudioError])
def test_command_reads_microphone(cli, db, read_speech, monkeypatch, device_rate, final_error):
    class Microphone(io.BytesIO):
        def __init__(self, rate, *, device, **_):
            assert device == 3
            if rate != device_rate:
                raise PortAudioError("Invalid sample rate")
            super().__init__(soxr.resample(read_speech(ANN), RATE, rate).tobytes())

        def read(self, frame_count):
            if not (data := super().read(2 * frame_count)):
                raise final_error
            return data, False

    sounddevice = SimpleNamespace(
        RawInputStream=Microphone,
        PortAudioError=PortAudioError,
        query_devices=lambda device, kind: {"default_samplerate": float(device_rate)},
    )
    monkeypatch.setattr(listen_command, "find_spec", lambda name: True)
    monkeypatch.setitem(vars(listen_command), "sounddevice", sounddevice)
    result = cli("listen", "--db", db.path, "--device", 3, "--far", 0.05)
    assert " ann\n" in result.out and result.out.endswith("pause\n")
    is_disconnected = final_error is PortAudioError
    assert result.status == (2 if is_disconnected else 0)
    assert ("microphone was disconnected" in result.err) == is_disconnected


def test_missing_sounddevice_error_names_microphone_extra(cli, db, monkeypatch):
    monkeypatch.setattr(listen_command, "find_spec", lambda name: None)
    assert "[microphone]" in cli("listen", "--db", db.path).err
