"""Recordings of real speech with music, singing, short replies or little speech per speaker."""

import numpy as np
import pytest

import speakerid as sid


@pytest.fixture
def directory(test_data):
    return test_data / "inputs/conversations"


def test_singing_is_not_speech(directory):
    timeline = sid.load().diarize(directory / "hold-song.wav")
    assert len(timeline.speakers) == 2
    assert not [turn for turn in timeline.segments if turn.end > 10.8 and turn.start < 40.4]


def test_six_speakers_with_one_turn_each_are_counted(directory):
    assert len(sid.load().diarize(directory / "six.flac").speakers) == 6


def test_short_replies_go_to_the_second_speaker(directory):
    timeline = sid.load().diarize(directory / "replies.flac", speakers=2)
    replies = [(turn.start, turn.end) for turn in timeline.segments if turn.speaker == "unknown-2"]
    np.testing.assert_allclose(replies, [(8.3, 9), (17.6, 18.3), (26.9, 27.6)], atol=0.4)


def test_speakers_over_music_are_counted(directory):
    assert len(sid.load().diarize(directory / "music-bed.flac").speakers) == 3


def test_enroll_rejects_a_conversation_over_music(directory, tmp_path):
    with pytest.raises(sid.AudioError) as error_info:
        sid.SpeakerDatabase(tmp_path / "speakers.db").enroll("ann", directory / "music-bed.flac")
    assert error_info.value.code == "several-voices"
