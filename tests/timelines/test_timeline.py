"""`Timeline` and its output formats."""

import base64
import csv
import io
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from speakerid import Segment, SpeakerIdError, SpeakerIdWarning, Timeline
from speakerid.data.audio import as_source
from speakerid.timelines.cues import Cue
from speakerid.timelines.text import format_timestamp
from speakerid.timelines.timeline import SUFFIXES, format_timelines
from speakerid.timelines.transcripts import parse_transcript

#  ann  0-------4       6---8
#  bob        3-----5
TIMELINE = Timeline(
    "in/our talk.wav", (Segment(0, 4, "ann"), Segment(3, 5, "Bob Lee"), Segment(6, 8, "ann")), 20
)
MARKUP = '<script>alert(1)</script> & {\\an8} --> "x"\n\n1'
TWO_SPEAKER_CUE = Cue(
    1, 5, "Is 42? Yes.", words=(Cue(1, 2, "Is"), Cue(2, 2.5, "42"), Cue(4.1, 4.9, "Yes"))
)


def render_timeline(timeline, suffix):
    return format_timelines([timeline], suffix)


@pytest.mark.parametrize(
    "times", [(1, 1), (2, 1), (-1, 1), (0, np.nan), (0, np.inf), (0, 1e300), (0, 10**400)]
)
def test_segment_rejects_invalid_times(times):
    with pytest.raises(SpeakerIdError, match="start < end"):
        Segment(*times)


@pytest.mark.parametrize("times", [(2, 1), (-1, 1), (np.nan, 1), (0, np.inf), (0, 1e300)])
def test_cue_rejects_invalid_times(times):
    with pytest.raises(SpeakerIdError, match="start <= end"):
        Cue(*times, "text")


def test_format_timestamp():
    assert format_timestamp(3723.4567) == "01:02:03.457"
    assert format_timestamp(59.9996) == "00:01:00.000"
    assert format_timestamp(59.96, decimals=0) == "00:00:59"


def test_talk_time_includes_overlap():
    assert TIMELINE.talk_time == {"ann": 6, "Bob Lee": 2}
    assert "ann      00:00:06.0   75%" in str(TIMELINE)


def test_alone_excludes_overlap_on_the_same_channel():
    assert TIMELINE.alone("ann") == [Segment(0, 3, "ann"), Segment(6, 8, "ann")]
    assert TIMELINE.alone("Bob_Lee") == [Segment(4, 5, "Bob Lee")]
    turns = Segment(0, 4, "ann", 1), Segment(3, 5, "bob", 2)
    assert Timeline("call", turns).alone("bob") == [turns[1]]


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 6), st.sampled_from("abc"))))
def test_alone_matches_a_per_second_reference(intervals):
    turns = [Segment(start, start + length, name) for start, length, name in sorted(intervals)]
    timeline = Timeline("file", tuple(turns))
    active = [{turn.speaker for turn in turns if turn.start <= t < turn.end} for t in range(26)]
    for speaker in timeline.speakers:
        actual = [t for turn in timeline.alone(speaker) for t in range(turn.start, turn.end)]
        assert actual == [t for t in range(26) if active[t] == {speaker}]


def test_rename_swaps_names_in_turns_cues_and_words():
    timeline = TIMELINE.with_transcript([TWO_SPEAKER_CUE])
    renamed = timeline.rename_speakers({"ann": "Bob Lee", "Bob_Lee": "ann"})
    assert renamed.talk_time == {"Bob Lee": 6, "ann": 2}
    assert renamed.transcript[0].speaker == "Bob Lee"
    assert [cue.speaker for cue in renamed.split_cues()] == ["Bob Lee", "ann"]


def test_rename_merges_speakers_without_counting_overlap_twice():
    assert TIMELINE.rename_speakers({"Bob Lee": "ann"}).talk_time == {"ann": 7}


@pytest.mark.parametrize("name", ["", "a\x1bb", "unknown", "Unknown", "<NA>"])
def test_rename_rejects_invalid_and_reserved_names(name):
    with pytest.raises(SpeakerIdError) as raised:
        TIMELINE.rename_speakers({"ann": name})
    assert raised.value.code == "bad-name"


def test_cue_gets_speaker_with_largest_overlap_or_nearest_turn():
    intervals = (0, 4.5), (3.5, 5.5), (5.6, 5.9), (7, 7), (12, 13)
    cues = TIMELINE.with_transcript([Cue(*interval, "") for interval in intervals]).transcript
    assert [cue.speaker for cue in cues] == ["ann", "Bob Lee", "ann", "ann", None]


def test_transcript_longer_than_recording_warns():
    with pytest.warns(SpeakerIdWarning, match="another recording"):
        timeline = TIMELINE.with_transcript([Cue(30, 31, "")])
    assert "another recording" in timeline.warnings[0]


def test_open_ended_cue_extends_to_last_turn():
    (cue,) = TIMELINE.with_transcript([Cue(5.1, 5.1, "Bye", is_open_ended=True)]).transcript
    assert (cue.end, cue.speaker) == (8, "ann")


def test_cue_with_two_speakers_is_split_at_word_times():
    timeline = TIMELINE.with_transcript([TWO_SPEAKER_CUE])
    assert render_timeline(timeline, ".srt") == (
        "1\n00:00:01,000 --> 00:00:02,500\nann: Is 42?\n\n"
        "2\n00:00:04,100 --> 00:00:04,900\nBob Lee: Yes.\n\n"
    )
    assert render_timeline(timeline, ".vtt") == (
        "WEBVTT\n\n00:00:01.000 --> 00:00:02.500\n<v ann>Is 42?\n\n"
        "00:00:04.100 --> 00:00:04.900\n<v Bob Lee>Yes.\n"
    )
    assert str(timeline).endswith("00:00:04.10  00:00:04.90  Bob Lee  Yes.")
    (cue,) = json.loads(render_timeline(timeline, ".json"))["segments"]
    assert [item["speaker"] for item in (cue, *cue["words"])] == ["ann"] * 3 + ["Bob Lee"]
    assert cue["parts"][1] == {"start": 4.1, "end": 4.9, "speaker": "Bob Lee", "text": "Yes."}


def test_captions_without_transcript_show_names():
    expected = tuple(Cue(turn.start, turn.end, turn.speaker) for turn in TIMELINE.segments)
    for suffix in ".srt", ".vtt":
        assert parse_transcript(render_timeline(TIMELINE, suffix)) == expected


def test_plain_text_has_one_paragraph_per_turn():
    cues = Cue(0, 1, "Hello\nthere."), TWO_SPEAKER_CUE, Cue(6, 8, "Good.")
    assert render_timeline(TIMELINE.with_transcript(cues), ".txt") == (
        "[00:00:00 - 00:00:02] ann: Hello there. Is 42?\n\n"
        "[00:00:04 - 00:00:04] Bob Lee: Yes.\n\n"
        "[00:00:06 - 00:00:08] ann: Good.\n"
    )
    assert format_timelines([TIMELINE, TIMELINE], ".txt").count("in/our talk.wav\n") == 2


def test_csv_escapes_formulas_and_keeps_channels():
    timeline = Timeline("@call.wav", (Segment(0, 2, "=1+1", 2),))
    transcribed = timeline.with_transcript([Cue(0, 1, '\t-HYPERLINK("x", 1)')])
    rows = list(csv.reader(io.StringIO(format_timelines([timeline, transcribed], ".csv"))))
    assert rows == [
        ["file", "start", "end", "speaker", "channel", "text"],
        ["'@call.wav", "0.000", "2.000", "'=1+1", "2", ""],
        ["'@call.wav", "0.000", "1.000", "'=1+1", "2", '\'-HYPERLINK("x", 1)'],
    ]


def test_markup_in_names_and_text_is_escaped():
    timeline = Timeline(MARKUP, (Segment(0, 1, MARKUP),)).with_transcript([Cue(0, 1, MARKUP)])
    for suffix in ".vtt", ".srt", ".html":
        text = render_timeline(timeline, suffix)
        assert "<script>alert" not in text
        assert text.count("-->") == (suffix != ".html")
    assert parse_transcript(render_timeline(timeline, ".vtt")) == (
        Cue(0, 1, MARKUP.replace("\n\n", "\n")),
    )
    assert "{\\" not in render_timeline(timeline, ".srt")
    assert len(render_timeline(timeline, ".rttm").split()) == 10


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_control_characters_do_not_reach_output(tmp_path, suffix):
    text = "a\x1b[2Jb\x00\x07\x9b\udce9c"
    timeline = Timeline(text, (Segment(0, 1, text),)).with_transcript([Cue(0, 1, text)])
    timeline.write(path := tmp_path / f"out{suffix}")
    assert not re.search("[\x00\x07\x1b\x9b]", path.read_text() + str(timeline))


def test_html_embeds_audio_and_has_no_external_reference(speech):
    page = render_timeline(replace(TIMELINE, audio=as_source((speech, 16_000))), ".html")
    (url,) = re.findall(r'(?:src|href)="([^"]*)"', page)
    mp3 = base64.b64decode(url.removeprefix("data:audio/mpeg;base64,"))
    assert soundfile.info(io.BytesIO(mp3)).duration == pytest.approx(4, abs=0.2)
    assert "00:06 · 75%" in page
    assert "http" not in page.replace("http-equiv", "").replace(url, "")
