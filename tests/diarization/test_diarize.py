import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import soxr
from synthetic_conversations import RATE, compute_der, synthesize_conversation, synthesize_speech

import speakerid as sid
from speakerid.diarization import segmentation
from speakerid.diarization.identification import build_timeline
from speakerid.diarization.merging import compute_gallery_evidence, compute_posteriors

TURN_ORDER = "ann bob cy bob ann cy ann bob cy"


@pytest.fixture(scope="module")
def three_speakers():
    return synthesize_conversation(TURN_ORDER)


@pytest.fixture
def file(three_speakers, tmp_path):
    soundfile.write(path := tmp_path / "our talk.wav", three_speakers[0], RATE)
    return path


@pytest.fixture
def database(tmp_path, calibrated_system):
    """A database whose model knows synthetic voices, which the pretrained one never matches."""
    database = sid.SpeakerDatabase(tmp_path / "speakers.db", calibrated_system)
    for name in "ann", "dee":
        database.enroll(name, (synthesize_speech(name, 15, 99), RATE))
    return database


def test_turns_and_speaker_count_are_estimated(three_speakers):
    samples, reference = three_speakers
    timeline = sid.load().diarize((samples, RATE))
    assert timeline.speakers == ["unknown-1", "unknown-2", "unknown-3"]
    assert timeline.duration == pytest.approx(reference.duration)
    assert compute_der(reference, timeline) < 0.05
    assert timeline == sid.load().diarize((samples, RATE))


def test_telephone_audio_is_diarized(three_speakers):
    timeline = sid.load().diarize((soxr.resample(three_speakers[0], RATE, 8000), 8000))
    assert compute_der(three_speakers[1], timeline) < 0.05


@pytest.mark.parametrize("speakers", [1, 2, 3, 4])
def test_exact_speaker_count_is_respected(three_speakers, speakers):
    timeline = sid.load().diarize((three_speakers[0], RATE), speakers=speakers)
    assert len(timeline.speakers) == speakers


@pytest.mark.parametrize("speakers", [0, -1, 1.5, 1000])
def test_invalid_speaker_count_is_rejected(three_speakers, speakers):
    with pytest.raises(sid.SpeakerIdError, match="number of speakers"):
        sid.load().diarize((three_speakers[0], RATE), speakers=speakers)


@pytest.mark.parametrize("seconds", [0.5, 1, 2, 5, 30])
def test_single_speaker_gives_one_cluster(seconds):
    assert sid.load().diarize((synthesize_speech("ann", seconds), RATE)).speakers == ["unknown-1"]


@pytest.mark.parametrize("seconds", [0.5, 1.5, 3])
def test_short_audio_gives_fewer_speakers_than_requested(seconds):
    timeline = sid.load().diarize((synthesize_speech("ann", seconds), RATE), speakers=5)
    assert 1 <= len(timeline.speakers) < 5


@pytest.mark.parametrize("level", [0, 0.1])
def test_silence_and_noise_give_an_empty_timeline(level):
    timeline = sid.load().diarize((np.random.default_rng(0).normal(0, level, 5 * RATE), RATE))
    assert (timeline.segments, timeline.duration, bool(timeline)) == ((), 5, False)


@pytest.mark.parametrize("method", ["gmm-ubm", "ivector"])
def test_uncalibrated_system_diarizes(three_speakers, background_corpus, method):
    system = sid.train(background_corpus, method=method, n_components=8, augment=False)
    assert system.calibration is None
    samples, reference = three_speakers
    assert compute_der(reference, system.diarize((samples, RATE), speakers=3)) < 0.05
    assert len(system.diarize((samples, RATE)).speakers) == 3


@pytest.mark.parametrize("speakers", [None, 3])
def test_clusters_are_linked_across_blocks(monkeypatch, speakers):
    monkeypatch.setattr(segmentation, "BLOCK_SECONDS", 40)
    samples, reference = synthesize_conversation("ann bob " * 8 + "ann cy bob " * 6)
    timeline = sid.load().diarize((samples, RATE), speakers=speakers)
    assert len(timeline.speakers) == 3
    assert compute_der(reference, timeline) < 0.05


@pytest.mark.parametrize("order", ["ann", "ann bob cy bob ann cy"])
def test_repeated_audio_is_not_clustered_by_content(order):
    samples, reference = synthesize_conversation(order, seconds=8 if order == "ann" else 4)
    timeline = sid.load().diarize((np.tile(samples[:-37], 4), RATE))
    shifts = np.arange(4) * (len(samples) - 37) / RATE
    turns = (
        sid.Segment(turn.start + shift, turn.end + shift, turn.speaker)
        for shift in shifts
        for turn in reference.segments
    )
    assert len(timeline.speakers) == len(reference.speakers)
    assert compute_der(sid.Timeline("", tuple(turns)), timeline) < 0.1


def synthesize_call(crosstalk):
    """Return stereo samples, ann left and bob right, and the reference. 12 s to 16 s overlap."""
    channels = np.random.default_rng(0).normal(0, 1e-4, (2, 20 * RATE))
    turns = [sid.Segment(0, 5, "ann"), sid.Segment(6, 16, "bob"), sid.Segment(12, 20, "ann")]
    for index, turn in enumerate(turns):
        speech = synthesize_speech(turn.speaker, turn.duration, index)
        channels[index % 2, turn.start * RATE : turn.end * RATE] += 0.05 * speech / speech.std()
    delayed_other_channels = np.roll(channels[::-1], 800, axis=1)
    samples = (channels + crosstalk * delayed_other_channels).T
    return samples, sid.Timeline("", tuple(turns))


@pytest.mark.parametrize("crosstalk", [0, 0.08])
def test_channels_are_diarized_without_crosstalk(crosstalk):
    samples, reference = synthesize_call(crosstalk)
    timeline = sid.load().diarize((samples, RATE))
    assert {(segment.speaker, segment.channel) for segment in timeline.segments} == {
        ("unknown-1", 1),
        ("unknown-2", 2),
    }
    assert compute_der(reference, timeline) < 0.05


def test_channel_is_enrolled_from_rttm(tmp_path, model_path, cli):
    soundfile.write(file := tmp_path / "call.wav", synthesize_call(0)[0], RATE)
    rttm, database = tmp_path / "call.rttm", tmp_path / "speakers.db"
    assert cli("diarize", file, "--out", rttm).status == 0
    options = "--label", "unknown-2", "--name", "bob", "--db", database, "--model", model_path
    assert cli("enroll", file, "--rttm", rttm, *options).status == 0
    assert sid.SpeakerDatabase(database).diarize(file).speakers == ["unknown-1", "bob"]


def test_enrolled_speakers_are_identified(three_speakers, database):
    assert database.diarize((three_speakers[0], RATE)).speakers == ["ann", "unknown-1", "unknown-2"]


def test_unknown_labels_skip_names_from_an_older_database(three_speakers):
    diarization = sid.load().diarizer.diarize((three_speakers[0], RATE))
    timeline = build_timeline(diarization, reserved_names=["unknown-1"])
    assert timeline.speakers == ["unknown-2", "unknown-3", "unknown-4"]


def test_uncalibrated_identification_requires_a_threshold(three_speakers, tmp_path):
    database = sid.SpeakerDatabase(tmp_path / "raw.db", replace(sid.load(), calibration=None))
    database.enroll("ann", (synthesize_speech("ann", 15, 99), RATE))
    with pytest.raises(sid.SpeakerIdError, match="no names"):
        database.diarize((three_speakers[0], RATE))
    assert database.diarize((three_speakers[0], RATE), threshold=-99).speakers == ["ann"]


def test_find_returns_the_speakers_turns_per_file(three_speakers, file, database):
    soundfile.write(file.with_name("without.wav"), synthesize_speech("bob", 8), RATE)
    file.with_name("broken.wav").write_bytes(b"RIFF")
    with pytest.warns(sid.SpeakerIdWarning, match="skipped .*broken.wav"):
        with_ann, without = database.find("ann", file.parent)
    reference = replace(three_speakers[1], segments=tuple(three_speakers[1].alone("ann")))
    assert with_ann.speakers == ["ann"] and compute_der(reference, with_ann) < 0.05
    assert not without and not database.find("dee", file)[0]


def test_find_command_reports_turns_and_exit_status(file, database, cli):
    result = cli("find", "ann", file, "--db", database.path, "--json")
    timeline = json.loads(result.out)
    assert (result.status, timeline["file"], len(timeline["segments"])) == (0, str(file), 3)
    assert set(timeline["segments"][0]) == {"start", "end", "speaker"}
    assert "ann speaks for 1" in cli("find", "ann", file, "--db", database.path).out
    result = cli("find", "dee", file, "--db", database.path)
    assert (result.status, result.out) == (1, f"{file}: not found\n")
    assert cli("find", "eve", file, "--db", database.path).status == 2


def test_timeline_label_is_enrolled(file, database, cli):
    rttm = file.with_suffix(".rttm")
    assert "3 speakers" in cli("diarize", file, "--db", database.path, "--out", rttm).out
    assert sid.read_timeline(rttm).speakers == ["ann", "unknown-1", "unknown-2"]
    options = "--rttm", rttm, "--name", "cy", "--db", database.path
    assert "only ann, unknown-1" in cli("enroll", file, *options, "--label", "unknown-9").err
    assert "--label" in cli("enroll", file, *options).err
    assert cli("enroll", file, *options, "--label", "unknown-2").status == 0
    assert database.identify((synthesize_speech("cy", 4, 77), RATE)).speaker == "cy"
    assert database.diarize(file).speakers == ["ann", "unknown-1", "cy"]


def test_transcript_gets_speaker_names(file, database, cli):
    srt, out = file.with_suffix(".srt"), file.with_suffix(".vtt")
    srt.write_text("1\n00:00:01,000 --> 00:00:03,000\nHi\n\n2\n00:00:05,000 --> 00:00:08,000\nYo\n")
    options = "--db", database.path, "--transcript", srt
    assert cli("diarize", file, *options, "--out", out).status == 0
    assert [line for line in out.read_text().splitlines() if "<" in line] == [
        "<v ann>Hi",
        "<v unknown-1>Yo",
    ]
    assert "is also an input" in cli("diarize", file, *options, "--out", srt).err
    assert "one recording" in cli("diarize", file, file, *options).err


def test_command_continues_after_a_missing_file(file, cli):
    out = file.with_suffix(".json")
    result = cli("diarize", file.with_name("gone.wav"), file, "--json", "--out", out)
    error_record, timeline = map(json.loads, result.out.splitlines())
    assert (result.status, error_record["code"]) == (2, "not-found")
    assert json.loads(out.read_text()) == timeline and len(timeline["segments"]) == 9


def test_command_validates_arguments_first(file, cli):
    assert ".rttm, .vtt" in cli("diarize", file, "--out", file.with_suffix(".docx")).err
    assert "one recording" in cli("diarize", file, file, "--out", file.with_suffix(".srt")).err
    assert cli("diarize", file, "--db", file.with_name("mistyped.db")).status == 2


@pytest.mark.parametrize(("bounds", "expected"), [((4, None), 4), ((None, 2), 2), ((2, 5), 3)])
def test_speaker_count_stays_within_bounds(file, cli, bounds, expected):
    pairs = zip(["--min-speakers", "--max-speakers"], bounds, strict=True)
    options = [f"{option}={value}" for option, value in pairs if value]
    assert len(json.loads(cli("diarize", file, "--json", *options).out)["speakers"]) == expected


def test_contradictory_speaker_counts_are_rejected(file):
    with pytest.raises(sid.SpeakerIdError, match="min_speakers is 3; expected at most"):
        sid.load().diarize(file, min_speakers=3, max_speakers=2)
    with pytest.raises(sid.SpeakerIdError, match="exact count"):
        sid.load().diarize(file, speakers=2, max_speakers=3)


def test_selected_channel_is_set_on_segments():
    timeline = sid.load().diarize((synthesize_call(0)[0], RATE), channel="right")
    assert {segment.channel for segment in timeline.segments} == {2}


def test_delayed_echo_is_not_counted_as_a_speaker():
    samples, reference = synthesize_call(0)
    samples[:, 0] += 0.3 * np.roll(samples[:, 1], RATE // 4)
    timeline = sid.load().diarize((samples, RATE))
    assert len(timeline.speakers) == 2
    assert compute_der(reference, timeline) < 0.05


def test_gallery_evidence_separates_clusters_of_different_identities():
    ann, bob, unknown = (
        compute_posteriors(np.array(llrs)) for llrs in ([9, -9], [-9, 9], [-9, -9])
    )
    evidence = compute_gallery_evidence(np.array([ann, ann, bob, unknown, unknown]))
    np.testing.assert_allclose(evidence, [1, *[-4] * 8, 0], atol=0.01)


def test_settings_are_saved_with_the_model(system, tmp_path):
    weights = system.diarization.basic_weights | {"bias": 3.5}
    settings = replace(system.diarization, basic_weights=weights)
    replace(system, diarization=settings).save(tmp_path / "model.zip")
    assert sid.load(tmp_path / "model.zip").diarization == settings


def test_der_on_read_speech_is_below_ten_percent(test_data, tmp_path):
    script = test_data / "speech/converse.py"
    subprocess.run([sys.executable, "-B", script, "readers", tmp_path, "2", "5"], check=True)
    files = sorted(tmp_path.glob("*.wav"))
    error_rates = [
        compute_der(sid.read_timeline(path.with_suffix(".rttm")), sid.load().diarize(path))
        for path in files
    ]
    assert np.mean(error_rates) < 0.1
    assert not sid.load().diarize(test_data / "sounds/music/hungarian-dance.opus")
