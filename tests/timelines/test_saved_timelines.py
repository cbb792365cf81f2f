"""Reading JSON and RTTM timelines, and `diarize --timeline`."""

import json
from dataclasses import replace

import pytest
import soundfile
from pyannote.database.util import load_rttm

from speakerid import Segment, SpeakerIdError, Timeline
from speakerid.timelines.cues import Cue
from speakerid.timelines.reading import parse_timeline, parse_timelines, read_timeline
from speakerid.timelines.timeline import format_timelines, write_timelines

TURNS = Segment(0, 4, "ann"), Segment(3, 5, "Bob Lee"), Segment(6, 8, "ann")
TIMELINE = Timeline("in/our talk.wav", TURNS, 20)


def make_rttm_line(channel=1, onset=0, duration=1, name="x", confidence="<NA>"):
    return f"SPEAKER a {channel} {onset} {duration} <NA> <NA> {name} {confidence} <NA>\n"


@pytest.fixture
def json_path(tmp_path):
    TIMELINE.write(path := tmp_path / "saved.json")
    return path


def test_rttm_agrees_with_pyannote(tmp_path):
    timeline = replace(TIMELINE, segments=(*TURNS, Segment(9, 10, "Bob_Lee")))
    timeline.write(path := tmp_path / "talk.rttm")
    tracks = load_rttm(path)["our_talk"].itertracks(yield_label=True)
    expected = [(0, 4, "ann"), (3, 5, "Bob_Lee_"), (6, 8, "ann"), (9, 10, "Bob_Lee")]
    assert [(turn.start, turn.end, name) for turn, _, name in tracks] == expected
    segments = read_timeline(path, "elsewhere/our talk.mp3").segments
    assert segments == tuple(Segment(*fields) for fields in expected)


@pytest.mark.parametrize("suffix", [".rttm", ".json"])
def test_recording_is_selected_by_path(tmp_path, suffix):
    other = Timeline("out/our talk.wav", (Segment(1, 2, "cy"),))
    write_timelines(path := tmp_path / f"all{suffix}", [TIMELINE, other])
    assert read_timeline(path, other.file).speakers == ["cy"]
    with pytest.raises(SpeakerIdError, match="expected exactly one"):
        read_timeline(path)


@pytest.mark.parametrize("suffix", [".rttm", ".json"])
def test_timeline_of_another_recording_is_rejected(tmp_path, suffix):
    TIMELINE.write(path := tmp_path / f"talk{suffix}")
    assert read_timeline(path, "moved/our talk.flac").speakers[0] == "ann"
    with pytest.raises(SpeakerIdError, match="not of third"):
        read_timeline(path, "third.wav")


def test_json_timeline_distinguishes_files_with_the_same_name(tmp_path):
    for directory, content in ("day1", b"1"), ("copy", b"1"), ("day2", b"2"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "talk.wav").write_bytes(content)
    replace(TIMELINE, file=str(tmp_path / "day1/talk.wav")).write(path := tmp_path / "saved.json")
    assert read_timeline(path, tmp_path / "copy/talk.wav").segments == TURNS
    with pytest.raises(SpeakerIdError, match="not of"):
        read_timeline(path, tmp_path / "day2/talk.wav")


def test_rttm_variants_of_other_tools_are_parsed():
    text = (
        "\ufeff;; comment\r\nSPKR-INFO a 1 <NA> <NA> <NA> unknown x <NA>\r\n\r\n"
        "SPEAKER\ta 0  2,5 1 <NA> <NA> x <NA>\r\nSPEAKER a 0 0 1 <NA> <NA> y 1e-05 <NA>\r\n"
    )
    assert parse_timeline(text.encode()).segments == (Segment(0, 1, "y"), Segment(2.5, 3.5, "x"))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [("1", [None]), ("0", [None]), ("2", [2]), ("12", [1, 2]), ("01", [1, 2]), ("AB", [1, 2])],
)
def test_rttm_channel_field_is_normalized(fields, expected):
    timeline = parse_timeline("".join(map(make_rttm_line, fields)))
    assert [turn.channel for turn in timeline.segments] == expected


def test_rttm_round_trip_keeps_file_id_and_channel():
    text = "SPEAKER ES2004a.Mix-Headset 2 6.490 5.630 <NA> <NA> unknown-2 <NA> <NA>\n"
    assert format_timelines(parse_timelines(text), ".rttm") == text


def test_speaker_named_na_differs_from_missing_speaker():
    timeline = Timeline("a", (Segment(0, 2, "<NA>"), Segment(1, 3)))
    restored = parse_timeline(format_timelines([timeline], ".rttm"))
    assert [turn.speaker for turn in restored.segments] == ["<NA>_", None]
    assert restored.alone("<NA>_") == [Segment(0, 1, "<NA>_")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_rttm_line(name="Ann", confidence="Lee"), "line 1: expected"),
        (make_rttm_line(confidence=0) + make_rttm_line(confidence=1), "line 2: expected"),
        (make_rttm_line(confidence=2), "line 1: expected"),
        ("SPEAKER a 1 0 1", "line 1: expected"),
        ("\n" + make_rttm_line(onset=2, duration=-1), "line 2: invalid onset '2' or duration '-1'"),
        (make_rttm_line(duration=1e300), "line 1: invalid onset"),
        (make_rttm_line(onset="nan"), "line 1: invalid onset"),
        ("start,end,speaker\n0,1,x", "no SPEAKER lines"),
        ('{"file": "a", "segments": [{"start": 0, "end": 1e300}]}', r"segments\[0\].end"),
        ('{"file": "a", "segments": [{"start": NaN, "end": 1}]}', r"segments\[0\].start"),
        ('{"file": "a", "segments": [{"start": 2, "end": 1}]}', "start=2.0 and end=1.0"),
        ('{"file": "a", "segments": [], "duration": Infinity}', "duration"),
        ('{"segments": []}', "`file`"),
        ('{"file": ', "not a valid JSON timeline"),
        ("[]", "no timeline"),
    ],
)
def test_malformed_timeline_is_rejected(text, message):
    with pytest.raises(SpeakerIdError, match=message):
        parse_timeline(text)


def test_json_round_trip_keeps_transcript_and_channels():
    call = Timeline("call.wav", (Segment(0, 2, "ann", 1), Segment(2, 4, "bob", 2)), 5, ("clipped",))
    call = call.with_transcript([Cue(1, 3, "a b", words=(Cue(1, 2, "a"), Cue(2, 3, "b")))])
    assert parse_timelines(format_timelines([call, TIMELINE], ".json")) == [call, TIMELINE]
    assert parse_timeline(json.dumps(call.to_dict(), indent=2)) == call


def test_cli_renames_and_writes_several_formats(cli, json_path):
    rttm_path, csv_path = json_path.with_suffix(".rttm"), json_path.with_suffix(".csv")
    outputs = "--out", rttm_path, "--out", csv_path
    result = cli("diarize", "--timeline", json_path, "--rename", "Bob Lee=cy", *outputs, "--json")
    assert result.status == 0
    assert json.loads(result.out)["speakers"] == {"ann": 6, "cy": 2}
    assert read_timeline(rttm_path).speakers == ["ann", "cy"]
    assert "3.000,5.000,cy" in csv_path.read_text()


def test_cli_attaches_audio_and_transcript_to_saved_timeline(cli, json_path, tmp_path, speech):
    soundfile.write(audio_path := tmp_path / "our talk.wav", speech, 16_000)
    (srt_path := tmp_path / "talk.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nHello\n")
    options = "--timeline", json_path, "--transcript", srt_path, "--out", tmp_path / "talk.html"
    assert cli("diarize", audio_path, *options).status == 0
    page = (tmp_path / "talk.html").read_text()
    assert "data:audio/mpeg" in page and "Hello" in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--rename", "cy=dee"], "has no speaker cy"),
        (["--rename", "ann"], "expected OLD=NEW"),
        (["--rename", "ann=a", "--rename", "ann=b"], "twice"),
        (["--speakers", 2], "does not diarize"),
        (["--out", "talk.docx"], "unknown timeline format"),
        (["other.wav"], "not of other.wav"),
    ],
)
def test_cli_rejects_invalid_options_before_writing(cli, json_path, options, message):
    output_path = json_path.with_suffix(".txt")
    result = cli("diarize", "--timeline", json_path, "--out", output_path, *options)
    assert result.status == 2 and message in result.err
    assert not output_path.exists()


def test_cli_requires_input_and_does_not_overwrite_it(cli, json_path):
    assert "give AUDIO or --timeline" in cli("diarize").err
    assert cli("diarize", "--timeline", json_path, "--out", json_path).status == 2


def test_reference_rttm_files_are_parsed(test_data):
    directory = test_data / "inputs/transcripts"
    assert read_timeline(directory / "channel-2-only.rttm").segments[0].channel == 2
    assert read_timeline(directory / "confidence-exponent.rttm").speakers == ["ann", "bob"]
    with pytest.raises(SpeakerIdError, match="no space"):
        read_timeline(directory / "space-in-name-9-fields.rttm")
