"""Database management: listing, removing, merging and renaming, migration and recalibration."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import speakerid as sid
from speakerid.gmm import adapt
from speakerid.speakers.management import check_recalibration

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")


@pytest.fixture
def ann(speaker_corpus):
    return sorted((speaker_corpus / "voice2-01").rglob("*.wav"))


@pytest.fixture
def bob(speaker_corpus):
    return sorted((speaker_corpus / "voice2-02").rglob("*.wav"))


@pytest.fixture
def create_database(calibrated_system, tmp_path):
    def create_and_enroll(file_name, model=calibrated_system, **speakers):
        db = sid.SpeakerDatabase(tmp_path / file_name, model)
        db.enroll_all(speakers, force=True)
        return db

    return create_and_enroll


def test_removed_recording_is_erased(cli, create_database, ann, bob):
    db = create_database("home.db", ann=[bob[0], *ann[:3]], bob=bob[1:3])
    lines = cli("speakers", "show", "ann", "--db", db.path, "--json").out.splitlines()
    rows = {row["source"]: row for row in map(json.loads, lines)}
    assert rows.keys() == set(map(str, [bob[0], *ann[:3]]))
    impostor_row = rows[str(bob[0])]
    assert 2 < impostor_row["speech_seconds"] <= 3
    with closing(sqlite3.connect(db.path)) as connection:
        query = "SELECT data FROM stats JOIN recording ON recording = key WHERE id = ?"
        (stats,) = connection.execute(query, [impostor_row["recording"]]).fetchone()
        (model,) = connection.execute("SELECT data FROM voice WHERE person = 1").fetchone()
    fragments = stats[600:630], stats[5000:5030], model[600:630], bytes(bob[0])
    assert all(fragment in db.path.read_bytes() for fragment in fragments)

    command = "speakers", "remove", "ann", "--db", db.path, "--recording", impostor_row["recording"]
    assert cli(*command).status == 0
    assert not any(fragment in db.path.read_bytes() for fragment in fragments)
    reference = create_database("reference.db", bob=bob[1:3], ann=ann[2::-1])
    assert db.identify(ann[7]) == reference.identify(ann[7])
    assert db.speakers() == reference.speakers()
    assert "ann has no recording" in cli(*command).err


def test_removing_last_recording_removes_speaker(create_database, ann, bob):
    db = create_database("home.db", ann=ann[0], bob=bob[0])
    recording_id = db.recordings("ann")[0].recording
    with pytest.raises(sid.SpeakerIdError) as caught:
        db.remove_recording("ann", recording_id, keep_speaker=True)
    assert caught.value.code == "last-recording" and len(db.speakers()) == 2
    db.remove_recording("ann", recording_id)
    assert [speaker.name for speaker in db.speakers()] == ["bob"]


def test_show_reports_whether_speech_is_sufficient(cli, create_database, ann):
    db = create_database("home.db", ann=ann[0])
    command = "speakers", "show", "ann", "--db", db.path
    summary = cli(*command).out.splitlines()[-1]
    assert "is not enough" in summary and "at least 10 s" in summary and "another day" in summary
    assert json.loads(cli(*command, "--json").out)["enough_speech"] is False
    db.enroll("ann", ann[1:])
    assert cli(*command).out.endswith("is enough; add speech to reach the recommended 30 s\n")


def test_file_growth_per_speaker_and_recording_is_bounded(ann, bob, tmp_path):
    db = sid.SpeakerDatabase(tmp_path / "home.db")
    db.enroll("ann", ann[:2])
    initial_size = db.path.stat().st_size
    assert db.enroll("ann", ann[2:], force=True).added == 6
    size_with_recordings = db.path.stat().st_size
    assert size_with_recordings - initial_size < 6 * 370_000
    # A new speaker stores one model and one copy of the recording's statistics.
    db.enroll_all({f"bob {index}": path for index, path in enumerate(bob)}, force=True)
    assert db.path.stat().st_size - size_with_recordings < len(bob) * 400_000


def test_merge_equals_enrolling_all_recordings(cli, create_database, ann, bob):
    db = create_database("home.db", ann=ann[:3], annie=ann[2:5], bob=bob[:2])
    assert cli("speakers", "merge", "annie", "ann", "--db", db.path).status == 0
    reference = create_database("reference.db", ann=ann[:5], bob=bob[:2])
    assert db.identify(ann[7]) == reference.identify(ann[7])
    assert db.speakers() == reference.speakers()
    assert cli("speakers", "merge", "ann", "ann", "--db", db.path).status == 2


def test_merge_of_different_speakers_needs_force(cli, create_database, ann, bob):
    db = create_database("home.db", ann=ann[:3], bob=bob[:3])
    command = "speakers", "merge", "bob", "ann", "--db", db.path
    result = cli(*command)
    assert result.status == 2 and "bob does not match ann" in result.err
    assert "give --force" in result.err and len(db.speakers()) == 2
    assert cli(*command, "--force").status == 0 and len(db.recordings("ann")) == 6


@pytest.mark.usefixtures("one_simulated_channel")
def test_gmm_ubm_merge_check_reads_audio_files(create_database, system, split, ann, bob):
    gmm_ubm = sid.System.from_ubm(system.ubm, system.frontend)
    gmm_ubm = gmm_ubm.calibrate(split.trials, enroll=split.enroll, test=split.test)
    speakers = {"ann": ann[:4], "annie": ann[4:7], "bob": bob[:4], "upload": ann[7].read_bytes()}
    db = create_database("home.db", gmm_ubm, **speakers)
    for name, code in ("bob", "other-speaker"), ("upload", "not-found"):
        with pytest.raises(sid.SpeakerIdError) as caught:
            db.merge(name, "ann")
        assert (caught.value.code, caught.value.remedy.parameter) == (code, "force")
    db.merge("annie", "ann")
    assert len(db.recordings("ann")) == 7


def test_move_enrolls_again_and_reports_unavailable_audio(
    cli, create_database, system, ann, bob, tmp_path
):
    kept, deleted, changed = (
        shutil.copy(ann[index], tmp_path / f"{index}.wav") for index in range(3)
    )
    db = create_database("home.db", ann=[kept, deleted, changed], bob=[bob[0].read_bytes()])
    db.enroll("segment", bob[1], segments=[sid.Segment(0.5, 2)], force=True)
    deleted.unlink()
    shutil.copy(ann[5], changed)
    content, new_system = db.path.read_bytes(), sid.System.from_ubm(system.ubm, system.frontend)
    new_system.save(tmp_path / "new.sid")
    command = "speakers", "move", "--db", db.path, "--model", tmp_path / "new.sid", "--out"
    result = cli(*command, tmp_path / "new.db")
    assert result.status == 2 and db.path.read_bytes() == content
    for message in "1.wav: no such file", "2.wav: has changed", "was not enrolled from a file":
        assert message in result.err

    moved = sid.SpeakerDatabase(tmp_path / "new.db")
    reference = create_database("reference.db", new_system, ann=kept)
    reference.enroll("segment", bob[1], segments=[sid.Segment(0.5, 2)], force=True)
    assert moved.identify(ann[7]) == reference.identify(ann[7])
    assert moved.speakers()[1].speech_seconds <= 1.5
    assert moved.path.stat().st_mode & 0o777 == 0o600
    assert "already exists" in cli(*command, db.path).err


@pytest.mark.parametrize(
    "name", ["ann lee", "ANN LEE", "Ann\u200b Lee", "Ann\u00a0Lee", "Ann  Lee\ufe0f"]
)
def test_confusable_name_is_rejected(create_database, ann, bob, name):
    db = create_database("home.db", **{"Ann Lee": ann[0], "bob": bob[0]})
    for operation in lambda: db.enroll(name, ann[1]), lambda: db.rename("bob", name):
        with pytest.raises(sid.SpeakerIdError, match="enrolled 'Ann Lee'") as caught:
            operation()
        assert caught.value.code == "name-taken"
    db.rename("Ann Lee", name)
    assert len(db.speakers()) == 2


@pytest.mark.parametrize(
    "name, message",
    [
        ("..", "reserved"),
        (".", "reserved"),
        ("Unknown", "reserved"),
        ("unknown-12", "reserved"),
        ("<NA>", "reserved"),
        ("Jos\udce9", "not valid UTF-8"),
        ("Jos\ufffd", "not valid UTF-8"),
        ("a\tb", "control character"),
        ("\u200b", "no visible character"),
        (" ", "0 characters"),
    ],
)
def test_invalid_name_is_rejected(create_database, ann, bob, name, message):
    db = create_database("home.db", ann=ann[0])
    for operation in lambda: db.enroll(name, bob[0], force=True), lambda: db.rename("ann", name):
        with pytest.raises(sid.SpeakerIdError, match=message) as caught:
            operation()
        assert caught.value.code == "bad-name"
    assert [speaker.name for speaker in db.speakers()] == ["ann"]


def test_rename_does_not_change_thresholds(create_database, background_corpus, speaker_corpus, ann):
    directories = [*sorted(background_corpus.iterdir()), *sorted(speaker_corpus.iterdir())]
    speakers = {directory.name: next(directory.rglob("*.wav")) for directory in directories}
    db = create_database("many.db", **speakers)
    expected = db.verify("voice2-01", ann[7])
    db.rename("voice1-02", "zoe")
    assert len(speakers) > db.system.calibration.gallery_sample_size
    assert db.verify("voice2-01", ann[7]) == expected


def test_analyze_and_vacuum_preserve_results(create_database, ann):
    db = create_database("home.db", ann=ann[:2])
    expected = db.verify("ann", ann[7])
    with closing(sqlite3.connect(db.path, isolation_level=None)) as connection:
        connection.executescript("ANALYZE; VACUUM")
    assert sid.SpeakerDatabase(db.path).verify("ann", ann[7]) == expected


def test_no_command_overwrites_database(
    cli, create_database, ann, trial_arguments, model_path, background_corpus, tmp_path
):
    for file_name in "home.db", "home.npz", "home.html":
        create_database(file_name, ann=ann[0])
    content, scores_path = (tmp_path / "home.db").read_bytes(), tmp_path / "scores"
    assert cli("score", *trial_arguments, "--model", model_path, "--out", scores_path).status == 0
    for *command, file_name in (
        ("train", background_corpus, "--out", "home.db"),
        ("score", *trial_arguments, "--out", "home.db"),
        ("calibrate", *trial_arguments, "--out", "home.db"),
        ("export", model_path, "--out", "home.db"),
        ("features", ann[0], "--out", "home.npz"),
        ("evaluate", scores_path, "--trials", trial_arguments[0], "--report", "home.html"),
    ):
        result = cli(*command, tmp_path / file_name)
        assert result.status == 2 and "is a database" in result.err
    with pytest.raises(sid.SpeakerIdError, match="is a database"):
        sid.load(model_path).save(tmp_path / "home.db")
    assert (tmp_path / "home.db").read_bytes() == content


@pytest.mark.usefixtures("one_simulated_channel")
def test_open_database_reloads_new_calibration(
    cli, create_database, system, trial_arguments, ann, bob
):
    db = create_database("home.db", system, ann=ann[:4], bob=bob[:4])
    assert db.verify("ann", ann[7]).accepted is None
    new_model_path = db.path.with_name("calibrated.sid")
    assert cli("calibrate", *trial_arguments, "--db", db.path, "--out", new_model_path).status == 0
    expected = create_database("new.db", new_model_path, ann=ann[:4], bob=bob[:4]).verify(
        "ann", ann[7]
    )
    assert db.verify("ann", ann[7]) == expected and expected.accepted


def test_weaker_calibration_needs_force(create_database, calibrated_system, ann):
    db = create_database("home.db", ann=ann[:2])
    uncalibrated = replace(calibrated_system, calibration=None)
    with pytest.raises(sid.SpeakerIdError, match="pass force=True") as caught:
        db.recalibrate(uncalibrated)
    assert caught.value.code == "weaker-calibration" and db.verify("ann", ann[7]).accepted
    with pytest.warns(sid.SpeakerIdWarning, match="degrades"):
        db.recalibrate(uncalibrated, force=True)
    assert db.verify("ann", ann[7]).accepted is None


def test_recalibration_check_reports_each_regression():
    def create_calibration(has_llrs, lowest_far):
        return SimpleNamespace(has_llrs=has_llrs, lowest_far=lowest_far)

    current = create_calibration(True, 1e-4)
    with pytest.raises(sid.SpeakerIdError, match="target trials for LLRs"):
        check_recalibration(current, create_calibration(False, 1e-5), force=False)
    with pytest.raises(sid.SpeakerIdError, match=r"down to 0\.05"):
        check_recalibration(current, create_calibration(True, 0.05), force=False)
    with pytest.warns(sid.SpeakerIdWarning, match=r"down to 0\.002"):
        check_recalibration(current, create_calibration(True, 0.002), force=False)


def test_speaker_gmm_is_map_adapted_ubm(create_database, system, ann, bob):
    gmm_ubm = sid.System.from_ubm(system.ubm, system.frontend, relevance=8)
    frames = np.concatenate([system.frontend.read(path) for path in ann])
    expected = adapt(system.ubm, system.ubm.statistics(frames), relevance=8)
    actual = create_database("ubm.db", gmm_ubm, ann=ann).gmm("ann")
    np.testing.assert_allclose(actual.means, expected.means, atol=0.01)
    db = create_database("isv.db", ann=ann, bob=bob)
    target, nontarget = (db.gmm(name).log_likelihoods(frames).mean() for name in ("ann", "bob"))
    assert target > nontarget
