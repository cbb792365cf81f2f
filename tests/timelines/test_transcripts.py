"""Parsing transcripts, and aligning words with text."""

import json
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerid import SpeakerIdError, SpeakerIdWarning
from speakerid.timelines.cues import Cue, partition_text
from speakerid.timelines.transcripts import parse_transcript, read_transcript

WORDS = [("It", 0, 0.5), ("is", 0.5, 1), ("unbelievable", 1, 2), ("Yes", 3, 4)]
TOKENS = [(" It", 0, 0.5), (" is", 0.5, 1), (" unbel", 1, 1.5), ("ievable", 1.5, 2), (".", 2, 2)]
TOKENS += [(" Yes", 3, 4), (".", 4, 4)]
TEXT = " It is unbelievable. Yes."
SEGMENT = {"start": 0, "end": 4, "text": TEXT}


def make_words(tokens):
    return [{"word": text, "start": start, "end": end} for text, start, end in tokens]


def make_whisper_cpp_entry(text, start, end):
    return {"text": text, "offsets": {"from": 1000 * start, "to": 1000 * end}}


def parse_json(document):
    return parse_transcript(json.dumps(document))


def list_words(cues):
    return [(word.text.rstrip("."), word.start, word.end) for cue in cues for word in cue.words]


@pytest.mark.parametrize(
    "text",
    [
        "1\n00:00:01,000 --> 00:00:02,500\n<i>R&D,</i>\n1 < 2\n\n"
        '2\n01:00:00,000 --> 01:00:01,000\n<font color="red">42</font>',
        "\ufeff1\r\n0:0:1.0-->0:0:2.5\r\n{\\an8}R&D,\r\n1 < 2\r\n"
        "2\r\n1:00:00 --> 1:00:01\r\n42\r\n",
        "1\r\r\n00:00:01,000 --> 00:00:02,500\r\r\nR&D,\r\r\n1 < 2\r\r\n\r\r\n"
        "2\r\r\n01:00:00,000 --> 01:00:01,000\r\r\n42",
        "WEBVTT\n\nNOTE hi\n\nfirst\n00:01.000 --> 00:02.500 line:0\n<v Old>R&amp;D,\n1 &lt; 2\n\n"
        "NOTE\n10:00 \u2013 break\n\nlast\n01:00:00,000 --> 01:00:01,000\n<c.loud>42</c>\n",
        '{"segments": [{"start": 1, "end": 2.5, "text": " R&D,\\n1 < 2"},'
        '{"start": 3600, "end": 3601, "text": "42", "tokens": [1]}]}',
        '{"chunks": [{"timestamp": [1, 2.5], "text": " R&D,\\n1 < 2"},'
        '{"timestamp": [3600, 3601], "text": "42"}]}',
    ],
)
def test_formats_give_equal_cues(tmp_path, text):
    (path := tmp_path / "transcript.txt").write_bytes(text.encode())
    expected = Cue(1, 2.5, "R&D,\n1 < 2"), Cue(3600, 3601, "42")
    assert read_transcript(path) == parse_transcript(text.encode()) == expected


WHISPER_CPP_TOKENS = [make_whisper_cpp_entry(*token) for token in TOKENS]
WORD_LEVEL_DOCUMENTS = {
    "whisperx": {"segments": [SEGMENT | {"words": make_words(WORDS)}], "word_segments": [{}]},
    "openai": {"segments": [SEGMENT], "words": make_words(WORDS)},
    "openai-words-only": {"text": TEXT, "words": make_words(WORDS)},
    "openai-empty-segments": {"text": TEXT, "segments": [], "words": make_words(WORDS)},
    "whisper-cpp-server": {"segments": [SEGMENT | {"words": make_words(TOKENS)}]},
    "whisper-cpp-max-len-1": {"transcription": WHISPER_CPP_TOKENS},
    "whisper-cpp-full": {
        "transcription": [
            make_whisper_cpp_entry(TEXT, 0, 4)
            | {"tokens": [{"text": "[_BEG_]"}, *WHISPER_CPP_TOKENS, {"text": "[_TT_200]"}]}
        ]
    },
    "transformers": {
        "text": TEXT,
        "chunks": [{"text": f" {text}", "timestamp": times} for text, *times in WORDS],
    },
}


@pytest.mark.parametrize("name", WORD_LEVEL_DOCUMENTS)
def test_recognizer_json_gives_whole_words_and_punctuated_text(name):
    cues = parse_json(WORD_LEVEL_DOCUMENTS[name])
    assert list_words(cues) == WORDS
    assert " ".join(cue.text for cue in cues) == TEXT.strip()


def test_top_level_words_are_assigned_to_segments():
    segments = [{"start": 0, "end": 2.5, "text": "a"}, {"start": 2.5, "end": 4, "text": "b"}]
    cues = parse_json({"segments": segments, "words": make_words(WORDS)})
    assert [len(cue.words) for cue in cues] == [3, 1]


def test_untimed_word_follows_previous_word():
    words = [*make_words(WORDS[:2]), {"word": "42"}]
    assert list_words(parse_json([SEGMENT | {"words": words}]))[-1] == ("42", 1, 1)


def test_tokens_of_unspaced_script_stay_separate():
    words = make_words([(" 你好", 0, 1), ("。", 1, 1), ("再见", 2, 3)])
    (cue,) = parse_json([{"start": 0, "end": 3, "text": "你好。再见", "words": words}])
    assert [word.text for word in cue.words] == ["你好。", "再见"]


def test_null_end_becomes_next_start_or_is_open_ended():
    chunks = [{"timestamp": [start, None], "text": " two words"} for start in (0, 3)]
    first, last = parse_json({"chunks": chunks})
    assert (first.end, first.is_open_ended, last.end, last.is_open_ended) == (3, False, 3, True)


@pytest.mark.parametrize(
    "text",
    [
        "1\n00:00:02,000 --> 00:00:01,000\nx\n\n2\n00:00:03,000 --> 00:00:04,000\ny",
        "WEBVTT\n\n00:02.000 --> 00:01.000\nx\n\n00:03.000 --> 00:04.000\ny",
        '[{"start": 2, "end": 1, "text": "x"}, {"start": 3, "end": 4, "text": "y"}]',
    ],
)
def test_reversed_times_warn_and_keep_text(text):
    with pytest.warns(SpeakerIdWarning, match="before"):
        assert parse_transcript(text) == (Cue(2, 2, "x"), Cue(3, 4, "y"))


@pytest.mark.parametrize("is_numbered", [False, True])
@pytest.mark.parametrize(
    "text",
    ["if a<b and c>d", "my code is\n4711", "42", "A --> B", "9:30\u201310:00", "1:00 --> 2:00"],
)
def test_srt_text_that_resembles_syntax_is_kept(text, is_numbered):
    block = "1\n" * is_numbered + f"00:00:01,000 --> 00:00:02,000\n{text}\n\n"
    assert parse_transcript(block * 2) == (Cue(1, 2, text),) * 2


def test_youtube_rolling_captions_give_each_word_once():
    text = (
        "WEBVTT\nKind: captions\nLanguage: en\n\n"
        "00:00.000 --> 00:02.000 align:start\n \nno<00:01.000><c> way</c>\n\n"
        "00:02.000 --> 00:02.010\nno way\n \n\n"
        "00:02.010 --> 00:04.000\nno way\nno<00:03.000><c> way</c>\n\n"
        "00:04.000 --> 00:05.000\nno way\nbye\n"
    )
    cues = parse_transcript(text)
    assert [cue.text for cue in cues] == ["no way", "no way", "bye"]
    assert list_words(cues) == [("no", 0, 1), ("way", 1, 2), ("no", 2.01, 3), ("way", 3, 4)]


def test_terminal_color_codes_are_removed():
    (cue,) = parse_transcript("00:00:01,000 --> 00:00:02,000\n\x1b[32mgreen\x1b[0m\x07 text")
    assert cue.text.split() == ["green", "text"]


def test_vtt_text_outside_a_cue_warns():
    with pytest.warns(SpeakerIdWarning, match="line 6: skipped 'stray'"):
        assert len(parse_transcript("WEBVTT\n\n00:01.000 --> 00:02.000\nx\n\nstray\n")) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Just the words.", "no timed text"),
        ("1\n00:00:01,000 -> 00:00:02,000\nx", "line 2"),
        (f"1\n{'9' * 400}:00:01,000 --> 00:00:02,000\nx", "line 2"),
        ("WEBVTT\n\n00:01.000 -> 00:02.000\nx", "line 3"),
        ("1\n00:00:01,000 --> 00:00:02,000\ncafé".encode("cp1252"), "UTF-8"),
        ('{"text": "x"}', '"segments"'),
        ('{"text": "x", "segments": []}', "no timestamps"),
        ('{"segments": [{"start": 0, "end": NaN, "text": ""}]}', "segment 1 has the time nan"),
        ('{"segments": [{"start": 0, "end": 1e300, "text": ""}]}', "segment 1 has the time"),
        ('{"words": [{"start": -1, "end": 1, "word": "x"}]}', "word 1 has the time -1"),
        ('{"segments": [{"text": "x"}]}', "segment 1 has no start"),
        ('{"segments": [1]}', "segment 1 is not an object"),
        ('{"segments": [', "not valid JSON"),
    ],
)
def test_malformed_transcript_is_rejected(content, message):
    with pytest.raises(SpeakerIdError, match=message):
        parse_transcript(content)


@pytest.mark.parametrize(
    ("text", "phrases", "expected"),
    [
        ('Are you there? "Yes."', ["Are you there", "Yes"], ["Are you there?", ' "Yes."']),
        ("No, no. No!", ["no no", "no"], ["No, no.", " No!"]),
        ("Is it Anne? Yeah, it is.", ["Is it Ann", "Yes it is"], ["Is it Anne?", " Yeah, it is."]),
        ("你好。再见", ["你好", "再见"], ["你好。", "再见"]),
    ],
)
def test_partition_text_returns_expected_substrings(text, phrases, expected):
    assert partition_text(text, phrases) == expected


@given(st.text("ab ,好"), st.lists(st.text("ab ,好"), min_size=1))
def test_partition_text_loses_no_character(text, phrases):
    substrings = partition_text(text, phrases)
    assert len(substrings) == len(phrases) and "".join(substrings) == text


@pytest.mark.parametrize(
    ("name", "text", "word_count", "warning_count"),
    [
        ("backwards.srt", "one two three", 0, 1),
        ("empty-segments.json", "one two three four", 4, 0),
        ("no-cue-numbers.srt", "if a<b and c>d then x my code is\n4711 A --> B", 0, 0),
        ("one-reversed-word.json", "Yes I am.", 3, 1),
        ("openai-words-and-segments.json", "Are you there? Yes I am.", 6, 0),
        ("openai-words-only.json", "Are you there?", 3, 0),
        ("time-in-note.vtt", "Hello", 0, 0),
        ("time-range-in-text.srt", "The meeting is from\n9:30\u201310:00 tomorrow.", 0, 0),
        ("transformers-chunks.json", "Are you there? Yes I am.", 0, 0),
        ("whisper-cpp-server-tokens.json", "It is unbelievable. Yes.", 4, 0),
        ("whisper-cpp.json", "Are you there? Yes I am.", 0, 0),
        ("youtube-auto.vtt", "are you there yes I am", 6, 0),
    ],
)
def test_reference_transcripts_are_parsed(test_data, name, text, word_count, warning_count):
    with warnings.catch_warnings(record=True, action="always") as recorded:
        cues = read_transcript(test_data / "inputs/transcripts" / name)
    assert " ".join(cue.text for cue in cues) == text
    assert (len(list_words(cues)), len(recorded)) == (word_count, warning_count)
