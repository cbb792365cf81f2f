"""The enrollment checks, which reject recordings that belong to another speaker."""

import json
import shutil
from itertools import permutations

import pytest
import soundfile

import speakerid as sid
from speakerid.speakers import enrollment

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")


@pytest.fixture(scope="module")
def ann(speaker_corpus):
    return sorted((speaker_corpus / "voice2-01").rglob("*.wav"))


@pytest.fixture(scope="module")
def bob(calibrated_system, speaker_corpus, ann):
    """The clips of the speaker who scores lowest against `ann`."""
    directory = min(
        speaker_corpus.iterdir(),
        key=lambda path: calibrated_system.compare(ann[0], path / "day1/01.wav").llr,
    )
    return sorted(directory.rglob("*.wav"))


@pytest.fixture
def db(calibrated_system, tmp_path):
    return sid.SpeakerDatabase(tmp_path / "speakers.db", calibrated_system)


def get_sources(db, name):
    return {recording.source for recording in db.recordings(name)}


def read_excerpt(path, start_seconds, seconds):
    samples, rate = soundfile.read(path)
    return samples[round(start_seconds * rate) :][: round(seconds * rate)], rate


@pytest.mark.parametrize("enrolled_count", [0, 1, 4])
def test_impostor_is_skipped_unless_forced(cli, db, model_path, ann, bob, enrolled_count):
    if enrolled_count:
        db.enroll("ann", ann[:enrolled_count])
    clips = *bob[:2], *ann[enrolled_count:]
    command = "enroll", *clips, "--name", "ann", "--db", db.path, "--model", model_path
    result = cli(*command, "--json")
    assert result.status == 2 and result.err.count("give --force to enroll it anyway") == 2
    report = json.loads(result.out)
    assert report["codes"] == ["other-speaker"] * 2 and "give --force" in report["left_out"][0]
    assert get_sources(db, "ann") == set(map(str, ann))
    result = cli(*command, "--force")
    assert result.status == 0 and result.err.count("does not match") == 2
    assert len(db.recordings("ann")) == 10


def test_model_of_one_recording_rejects_impostor(db, ann, bob):
    db.enroll("ann", ann[0])
    with pytest.raises(sid.AudioError, match="pass force=True") as caught:
        db.enroll("ann", [bob[0]])
    assert (caught.value.code, caught.value.file) == ("other-speaker", str(bob[0]))
    with pytest.raises(sid.AudioError, match="cannot enroll ann"):
        db.enroll("ann", [*bob, bob[0]])  # Impostor clips are the majority.
    assert db.enroll("ann", ann[7]).added == 1


def test_result_does_not_depend_on_file_order(db, ann, bob):
    for clips in permutations([ann[0], ann[4], bob[0]]):
        db.enroll("ann", clips)
        assert get_sources(db, "ann") == {str(ann[0]), str(ann[4])}
        db.remove("ann")


def test_two_speakers_without_majority_are_rejected(db, ann, bob):
    for clips in permutations([ann[0], bob[0]]):
        with pytest.raises(sid.AudioError, match="none has a majority"):
            db.enroll("ann", clips)
    assert not db.speakers()


def test_enrolled_speaker_is_rejected_under_new_name(db, ann, bob):
    db.enroll_all({"ann": ann[:6], "bob": bob[:6]})
    with pytest.raises(sid.AudioError, match="identified as ann, who is already enrolled"):
        db.enroll("annie", ann[6:])
    assert db.enroll("annie", ann[6:], force=True).added == 2


@pytest.mark.parametrize("is_one_call", [False, True])
def test_other_enrolled_speaker_is_rejected(db, ann, speaker_corpus, monkeypatch, is_one_call):
    bob = sorted((speaker_corpus / "voice2-02").rglob("*.wav"))
    # Disable the consistency check, to simulate speakers that it cannot separate.
    monkeypatch.setattr(enrollment.SpeakerCheck, "check_consistency", lambda self: None)
    if is_one_call:
        report = db.enroll_all({"ann": [*ann[:6], bob[7]], "bob": bob[:6]})[0]
    else:
        db.enroll_all({"ann": ann[:4], "bob": bob[:6]})
        assert db.identify(bob[7]).speaker == "bob"
        report = db.enroll("ann", [*ann[4:6], bob[7]])
    (error,) = report.errors
    assert error.cause == f"{bob[7]}: is identified as bob, not as ann"
    assert get_sources(db, "ann") == set(map(str, ann[:6]))


def test_too_little_speech_is_rejected_unless_pooled(db, ann, bob):
    words = [read_excerpt(path, 1, 0.6) for path in ann]
    with pytest.raises(sid.AudioError, match="too little speech") as caught:
        db.enroll("ann", words[0])
    assert caught.value.code == "no-speech" and not db.speakers()
    assert db.enroll("ann", words).added == 8
    with pytest.raises(sid.AudioError):
        db.enroll("ann", read_excerpt(bob[0], 1, 0.6))
    assert db.enroll("bob", read_excerpt(bob[0], 1, 0.6), force=True).added == 1


def test_speaker_is_split_over_batches(db, ann, bob, monkeypatch):
    monkeypatch.setattr(enrollment, "MAX_BATCH_RECORDINGS", 3)
    reports = db.enroll_all({"bob": bob[:2], "ann": [*ann[:6], bob[7], *ann[6:]]})
    assert [(report.added, report.is_new) for report in reports] == [(2, True), (8, True)]
    assert reports[1].codes == ["other-speaker"]
    assert reports[1].total_seconds == pytest.approx(db.speakers()[0].speech_seconds, abs=0.01)


def test_session_directories_are_not_speaker_names(cli, model_path, speaker_corpus, tmp_path):
    options = "--db", tmp_path / "speakers.db", "--model", model_path
    result = cli("enroll", speaker_corpus / "voice2-01", *options)
    assert result.status == 2 and "--name" in result.err and not options[1].exists()
    for day, room in (1, "kitchen"), (2, "office"):
        shutil.copytree(speaker_corpus / f"voice2-01/day{day}", tmp_path / "ann" / room)
    result = cli("enroll", tmp_path / "ann", *options)
    assert result.status == 0 and "office: may be the same speaker as kitchen" in result.err


@pytest.mark.parametrize("suffix", [".rttm", ".json"])
def test_timeline_must_name_the_recording(cli, db, model_path, ann, tmp_path, suffix):
    meeting, other = (shutil.copy(ann[0], tmp_path / name) for name in ("meeting.wav", "other.wav"))
    timeline_path = tmp_path / f"turns{suffix}"
    sid.Timeline(str(meeting), (sid.Segment(0, 2.5, "unknown-1"),), 3).write(timeline_path)
    options = "--rttm", timeline_path, "--label", "unknown-1", "--name", "ann", "--db", db.path
    result = cli("enroll", other, *options, "--model", model_path)
    assert result.status == 2 and "meeting" in result.err and not db.speakers()
    assert cli("enroll", meeting, *options, "--model", model_path).status == 0
    assert 1.5 < db.speakers()[0].speech_seconds <= 2.5


def test_real_single_word_clips_enroll_together(test_data, tmp_path):
    db = sid.SpeakerDatabase(tmp_path / "speakers.db")
    directories = sorted((test_data / "speech/words/enroll").iterdir())[:6]
    reports = db.enroll_all({directory.name: directory for directory in directories})
    assert not any(report.has_failed or "other-speaker" in report.codes for report in reports)
