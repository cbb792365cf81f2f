from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import soundfile
from synthetic_conversations import RATE, synthesize_conversation, synthesize_speech

import speakerid as sid
from speakerid.diarization.identification import identify_cluster
from speakerid.scoring.decisions import Criterion

FAR = 0.05  # Divided among three clusters, a lower rate is below the calibration's range.


@pytest.fixture
def database(tmp_path, calibrated_system):
    database = sid.SpeakerDatabase(tmp_path / "speakers.db", calibrated_system)
    database.enroll_all({name: (synthesize_speech(name, 15, 99), RATE) for name in ("ann", "dee")})
    return database


@pytest.fixture(scope="module")
def mixed_audio():
    return synthesize_conversation("bob ann cy bob ann cy")[0], RATE


def expect_three_speaker_warning():
    return pytest.warns(sid.SpeakerIdWarning, match=r"several voices \(about 3\)")


def test_best_matching_cluster_is_reported_with_a_warning(database, mixed_audio):
    with expect_three_speaker_warning():
        present, absent = (database.verify(name, mixed_audio, far=FAR) for name in ("ann", "dee"))
        identification = database.identify(mixed_audio, far=FAR)
    assert present and not absent and identification.speaker == "ann"
    assert present.speech_seconds < 9
    assert all(
        "several voices" in result.warnings[0] for result in (present, absent, identification)
    )


def test_far_is_divided_among_clusters(database, mixed_audio):
    with expect_three_speaker_warning():
        mixed_result = database.verify("ann", mixed_audio)
    only_ann = np.concatenate([synthesize_speech("ann", 4, 1), synthesize_speech("ann", 4, 4)])
    assert mixed_result.threshold > database.verify("ann", (only_ann, RATE)).threshold


def test_compare_accepts_multiple_speakers_in_either_recording(calibrated_system, mixed_audio):
    ann, dee = ((synthesize_speech(name, 8, 99), RATE) for name in ("ann", "dee"))
    compare = partial(calibrated_system.compare, far=FAR)
    with expect_three_speaker_warning():
        assert compare(mixed_audio, ann) and compare(ann, mixed_audio)
        assert not compare(mixed_audio, dee) and not compare(dee, mixed_audio)


def test_voiceprint_rejects_multiple_speakers(calibrated_system, mixed_audio):
    with pytest.raises(sid.AudioError, match="several voices"):
        calibrated_system.voiceprint(mixed_audio)


@pytest.mark.parametrize("seconds", [4, 20, 130])
def test_single_speaker_recording_is_scored_unsegmented(database, seconds):
    audio, fusion = (synthesize_speech("ann", seconds), RATE), database.system.fusion
    result = database.verify("ann", audio)
    expected = fusion.score(
        database.gallery("ann").models, fusion.probe(fusion.accumulate(audio).stats)
    )
    assert (result.score, result.warnings) == (pytest.approx(expected.scores[0]), ())


@pytest.mark.parametrize("quiet_first", [False, True])
@pytest.mark.parametrize("half", [60, 62.5])
def test_leakage_is_ignored_at_any_length(database, half, quiet_first):
    halves = [synthesize_speech(name, half) for name in ("dee", "ann")]
    halves[1] = halves[1] / 1000
    audio = np.concatenate(halves[::-1] if quiet_first else halves), RATE
    assert not database.verify("ann", audio) and database.identify(audio).speaker == "dee"


def test_enroll_rejects_a_conversation(database, mixed_audio):
    with pytest.raises(sid.AudioError, match=r"several voices.*diarize it") as error_info:
        database.enroll("bob", mixed_audio)
    assert error_info.value.code == "several-voices" and len(database.speakers()) == 2
    assert database.enroll("everyone", mixed_audio, force=True).speech_seconds > 18


def test_enroll_keeps_only_the_dominant_speaker(database, tmp_path):
    samples, _ = synthesize_conversation("bob bob bob bob ann bob bob bob", seconds=6)
    soundfile.write(file := tmp_path / "interview.wav", samples, RATE)
    with pytest.warns(sid.SpeakerIdWarning, match="only the dominant speaker"):
        report = database.enroll("bob", file)
    total_seconds = database.system.fusion.accumulate(file).stats.seconds
    assert report.speech_seconds == pytest.approx(total_seconds * 7 / 8, abs=1.5)
    assert database.enroll("bob", file).repeated == 1
    database.remove("ann", "dee")  # They were enrolled from arrays, so they cannot be moved.
    (moved_report,) = database.move(tmp_path / "moved.db", database.system)
    assert moved_report.speech_seconds == report.speech_seconds


def test_cluster_is_rejected_if_its_parts_do_not_match(database):
    def build_cluster(name, seconds, seed):
        return database.system.diarizer.diarize(
            (synthesize_speech(name, seconds, seed), RATE)
        ).clusters[0]

    ann, gallery = build_cluster("ann", 15, 0), database.gallery("ann")
    impostor_stats = [build_cluster(name, 4, 1).stats for name in ("bob", "cy", "dee")]
    assert identify_cluster(gallery, ann + build_cluster("ann", 4, 1), Criterion())
    assert not identify_cluster(gallery, replace(ann, parts=impostor_stats), Criterion())
