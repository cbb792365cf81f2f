"""Enrolling and recognizing through `SpeakerDatabase`, and the integrity of its file."""

import io
import json
import pickle
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

import speakerid as sid
from speakerid.data.recordings import Catalog

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")
ANN, BOB = "voice2-01", "voice2-02"


@pytest.fixture(scope="module")
def ann(speaker_corpus):
    return sorted((speaker_corpus / ANN).rglob("*.wav"))


@pytest.fixture(scope="module")
def bob(speaker_corpus):
    return sorted((speaker_corpus / BOB).rglob("*.wav"))


@pytest.fixture(scope="module")
def full_db(calibrated_system, split, tmp_path_factory):
    """All twelve speakers of `split`. Tests must not modify it."""
    database = sid.SpeakerDatabase(tmp_path_factory.mktemp("db") / "all.db", calibrated_system)
    reports = database.enroll_all(Catalog(split.enroll).models())
    assert not any(report.left_out for report in reports)
    return database


@pytest.fixture
def db(calibrated_system, tmp_path):
    return sid.SpeakerDatabase(tmp_path / "speakers.db", calibrated_system)


def test_trial_has_same_llr_in_every_interface(cli, full_db, calibrated_system, split, db):
    clip = split.test[0]
    trial = sid.Trials.from_rows([(ANN, clip.id)])
    (expected,) = calibrated_system.score(trial, enroll=split.enroll, test=split.test).values
    for recording in Catalog(split.enroll).models()[ANN][::-1]:
        db.enroll(ANN, recording)
    printed = json.loads(cli("verify", ANN, clip.path, "--db", full_db.path, "--json").out)
    candidates = full_db.identify(clip, top=99).candidates
    llrs = [
        full_db.verify(ANN, clip).llr,
        db.verify(ANN, clip).llr,
        printed["llr"],
        next(candidate.llr for candidate in candidates if candidate.speaker == ANN),
    ]
    assert llrs == pytest.approx([expected] * 4, abs=1e-6)


def test_identify_accepts_targets_and_rejects_impostors(full_db, split, background_corpus):
    is_correct = [full_db.identify(clip, far=0.05).speaker == clip.speaker for clip in split.test]
    impostor_names = [full_db.identify(path).speaker for path in background_corpus.rglob("*.wav")]
    assert np.mean(is_correct) > 0.6
    assert impostor_names.count(None) >= len(impostor_names) - 3


def test_threshold_rises_with_candidate_count(full_db, split):
    clip = split.test[0]
    result = full_db.identify(clip)
    best = result.candidates[0].speaker
    verification = full_db.verify(best, clip)
    assert result.threshold > verification.threshold
    assert full_db.identify(clip, among=[best, best]).as_decision() == verification


def test_among_restricts_candidates(cli, db, ann, bob, speaker_corpus):
    db.enroll_all({"ann": ann[:4], "bob": bob[:4], "Lee, Cy": speaker_corpus / "voice2-03/day1"})

    def list_candidates(*options):
        result = cli("identify", ann[7], "--db", db.path, "--json", *options)
        return {candidate["speaker"] for candidate in json.loads(result.out)["candidates"]}

    assert list_candidates("--among", "ann, bob") == {"ann", "bob"}
    assert list_candidates("--among", "Lee, Cy", "--among", "bob") == {"Lee, Cy", "bob"}
    assert db.identify(ann[7], among="bob", closed_set=True).speaker == "bob"
    assert "'eve' is not enrolled" in cli("identify", ann[7], "--db", db.path, "--among", "eve").err
    with pytest.raises(sid.SpeakerIdError, match="among is empty"):
        db.identify(ann[7], among=[])


def test_threshold_and_closed_set_work_without_calibration(cli, db, system, ann, bob, tmp_path):
    uncalibrated = sid.SpeakerDatabase(tmp_path / "uncalibrated.db", system)
    for database in uncalibrated, db:
        database.enroll_all({"ann": ann[:4], "bob": bob[:4]})
        score = database.verify("ann", ann[7]).score
        for command in ("verify", "ann"), ("identify",):
            arguments = *command, ann[7], "--db", database.path, "--threshold"
            assert cli(*arguments, score - 0.01).status == 0
            result = cli(*arguments, score + 0.01)
            assert result.status == 1
            assert f"(score {score:.2f}, threshold {score + 0.01:.2f}," in result.out
        result = cli("identify", bob[7], "--db", database.path, "--closed-set")
        assert result.out.split()[1] == "bob"
    assert uncalibrated.verify("ann", ann[7], threshold=1.5).threshold == 1.5
    decision = db.verify("ann", ann[7], threshold=score)
    assert decision.accepted and decision.score_threshold == score
    assert decision.threshold == pytest.approx(decision.llr)
    assert not system.compare(ann[0], bob[0], threshold=score)


@pytest.mark.parametrize("threshold", ["nan", "inf", "1e308", "-1e308"])
def test_extreme_threshold_is_rejected(cli, full_db, ann, threshold):
    result = cli("identify", ann[7], "--db", full_db.path, "--json", f"--threshold={threshold}")
    assert (result.status, result.out) == (2, "")
    assert "threshold" in result.err and "Traceback" not in result.err


def test_identical_samples_are_enrolled_once(db, ann, tmp_path):
    report = db.enroll("ann", [ann[0], ann[0]])
    assert (report.added, report.repeated) == (1, 1)
    content = db.path.read_bytes()
    soundfile.write(tmp_path / "copy.flac", *soundfile.read(ann[0], dtype="int16"))
    report = db.enroll("ann", tmp_path / "copy.flac")
    assert (report.is_new, report.added, report.repeated) == (False, 0, 1)
    assert db.speakers()[0].recordings == 1 and db.path.read_bytes()[100:] == content[100:]
    assert "also enrolled as ann" in " ".join(db.enroll("bob", ann[0], force=True).warnings)


def test_trial_is_narrowband_if_enrollment_or_test_is(db, ann):
    clips = [soundfile.read(path, dtype="int16")[0] for path in ann]
    narrowband_clips = [(soxr.resample(samples, 16_000, 8000), 8000) for samples in clips]
    stereo_test = np.column_stack([clips[-1]] * 2), 16_000
    db.enroll("ann", narrowband_clips[:2])
    assert db.verify("ann", stereo_test).narrowband
    assert "telephone-band" in db.assess_speaker("ann").advice[-1]
    db.enroll("ann", [(samples, 16_000) for samples in clips[2:6]])
    decision = db.verify("ann", stereo_test)
    assert decision.accepted and not decision.narrowband
    assert db.verify("ann", narrowband_clips[-1]).narrowband
    with pytest.raises(sid.SpeakerIdError, match="rate"):
        db.enroll("ann", clips[0])


def test_enrollment_warns_of_short_clipped_and_missing_audio(db, ann, tmp_path):
    samples = soundfile.read(ann[0])[0]
    soundfile.write(tmp_path / "loud.wav", (samples / samples.std()).clip(-1, 1), 16_000)
    with pytest.warns(sid.SpeakerIdWarning) as caught:
        report = db.enroll("ann", [tmp_path / "loud.wav", tmp_path / "missing.wav"])
    messages = " ".join(str(warning.message) for warning in caught)
    assert (report.added, report.codes) == (1, ["not-found"])
    for expected in "is clipped", "has only", "missing.wav: no such file":
        assert expected in messages


@pytest.mark.parametrize("name", ["007", "Robert'); DROP TABLE speakers;--", "李 明", "Zoe\u0308"])
def test_name_is_stored_in_nfc_form(db, ann, name):
    db.enroll(name, ann[0])
    normalized_name = name.replace("e\u0308", "ë")
    assert [speaker.name for speaker in db.speakers()] == [normalized_name]
    assert db.verify(normalized_name, ann[0]).accepted


def test_file_is_private_and_removal_erases_data(db, ann, bob):
    for name, paths in ("secret-name", ann), ("bob", bob):
        for path in paths[:2]:
            db.enroll(name, path)
    db.rename("secret-name", "other-secret")
    with closing(sqlite3.connect(db.path)) as connection:
        queries = "SELECT data FROM stats", "SELECT data FROM voice"
        blobs = [connection.execute(query).fetchone()[0] for query in queries]
    fragments = [b"secret"]
    for blob in blobs:
        fragments += [blob[offset : offset + 24] for offset in (600, len(blob) // 2)]
    assert all(fragment in db.path.read_bytes() for fragment in fragments)
    db.remove("other-secret")
    assert not any(fragment in db.path.read_bytes() for fragment in fragments)
    assert db.path.stat().st_mode & 0o777 == 0o600 and list(db.path.parent.iterdir()) == [db.path]
    assert db.identify(bob[0]).speaker == "bob"


def test_enroll_all_continues_after_failed_speaker(db, ann, bob, tmp_path):
    speakers = {"ann": ann, "missing": tmp_path / "missing.wav", "bob": bob}
    speaker_counts = []
    reports = db.enroll_all(speakers, on_done=lambda _: speaker_counts.append(len(db.speakers())))
    assert [(report.added, report.has_failed) for report in reports] == [(8, 0), (0, 1), (8, 0)]
    assert speaker_counts == [1, 1, 2] and "missing.wav: no such file" in str(reports[1])
    assert db.identify(bob[0]).speaker == "bob"


def test_cli_enrolls_manages_and_identifies(cli, model_path, system, speaker_corpus, ann, tmp_path):
    db_path, clip = tmp_path / "speakers.db", ann[0]

    def run_command(*arguments):
        return cli(*arguments, "--db", db_path)

    assert "no such database; add a speaker with `speakerid" in run_command("identify", clip).err
    assert "--name" in run_command("enroll", clip, "--model", model_path).err
    assert not db_path.exists()
    result = run_command("enroll", speaker_corpus, "--model", model_path)
    assert result.out.count("enrolled with") == 12
    assert "already enrolled" in run_command("enroll", clip, "--name", ANN).out
    assert run_command("speakers", "rename", ANN, BOB).status == 2
    assert run_command("speakers", "rename", ANN, "ann").status == 0
    assert run_command("speakers", "remove", BOB, "nobody").status == 2
    assert run_command("speakers", "list").out.startswith("ann\t8 recordings")
    assert json.loads(cli("info", db_path, "--json").out)["speakers"] == 12
    assert [run_command("verify", name, clip).status for name in ("ann", BOB, ANN)] == [0, 1, 2]

    result = run_command("identify", tmp_path / "missing.wav", clip, "--json", "--top", 2)
    error, identification = map(json.loads, result.out.splitlines())
    assert result.status == 2 and error.keys() == {"file", "error", "code"}
    assert identification["speaker"] == "ann" and len(identification["candidates"]) == 2

    system.save(tmp_path / "uncalibrated.sid")
    result = run_command("verify", "ann", clip, "--model", tmp_path / "uncalibrated.sid")
    assert result.status == 0 and "keeps its own calibration" in result.err
    sid.System.from_ubm(system.ubm, system.frontend).save(tmp_path / "other.sid")
    result = run_command("enroll", speaker_corpus, "--model", tmp_path / "other.sid")
    assert result.status == 2 and "another model" in result.err and "speakers move" in result.err


def test_json_errors_have_file_and_code(cli, full_db, model_path, ann, tmp_path):
    silence, text, directory = tmp_path / "silence.wav", tmp_path / "text.wav", tmp_path / "empty"
    soundfile.write(silence, np.zeros(9000), 8000)
    text.write_text("<html>")
    directory.mkdir()
    paths = silence, text, tmp_path / "missing.wav", directory, ann[0]
    result = cli("identify", *paths, "--db", full_db.path, "--json")
    *errors, identification = map(json.loads, result.out.splitlines())
    assert [error["code"] for error in errors[:3]] == ["no-speech", "unreadable", "not-found"]
    assert (result.status, errors[3]["file"], identification["speaker"]) == (2, str(directory), ANN)
    result = cli("compare", silence, ann[0], "--model", model_path, "--json")
    assert json.loads(result.out)["file"] == str(silence)


def test_error_cause_omits_database_path(full_db, db, ann, tmp_path):
    (tmp_path / "notes.db").write_text("not a database")
    for operation in (
        lambda: full_db.verify("eve", ann[0]),
        lambda: full_db.rename(ANN, BOB),
        lambda: db.identify(ann[0]),
        lambda: sid.SpeakerDatabase(tmp_path / "notes.db"),
    ):
        with pytest.raises(sid.SpeakerIdError) as caught:
            operation()
        error = pickle.loads(pickle.dumps(caught.value))
        assert str(error) == f"{error.path}: {error.cause}"
        assert ".db" not in error.cause and "`" not in error.cause and "--" not in error.cause


def test_bytes_stdin_and_file_give_same_llr(cli, db, ann, tmp_path, monkeypatch):
    def run_with_input(data, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return cli(*arguments, "-", "--db", db.path, "--json")

    db.enroll("ann", [ann[0].read_bytes(), io.BytesIO(ann[1].read_bytes())])
    pcm = soundfile.read(ann[2], dtype="int16")[0].tobytes()
    assert run_with_input(pcm, "enroll", "--name", "ann", "--rate", 16_000).status == 0
    reference = sid.SpeakerDatabase(tmp_path / "files.db", db.system)
    reference.enroll("ann", ann[:3])
    expected = pytest.approx(reference.verify("ann", ann[2]).llr, abs=1e-6)
    assert db.verify("ann", ann[2].read_bytes()).llr == expected
    assert json.loads(run_with_input(ann[2].read_bytes(), "verify", "ann").out)["llr"] == expected
    assert json.loads(run_with_input(pcm, "verify", "ann", "--rate", 16_000).out)["llr"] == expected
    result = run_with_input(pcm, "identify")
    assert "give --rate" in result.err and "give --rate" in json.loads(result.out)["error"]


def test_voiceprint_and_its_audio_give_same_llr(full_db, calibrated_system, ann, tmp_path):
    voiceprints = [calibrated_system.voiceprint(path) for path in (ann[0], ann[7])]
    np.save(tmp_path / "voiceprints.npy", voiceprints)
    first, second = np.load(tmp_path / "voiceprints.npy")
    actual = calibrated_system.compare(first, second)
    expected = calibrated_system.compare(ann[0], ann[7])
    assert (actual.llr, actual.threshold) == pytest.approx((expected.llr, expected.threshold))
    assert full_db.verify(ANN, second).llr == pytest.approx(full_db.verify(ANN, ann[7]).llr)
    with pytest.raises(sid.SpeakerIdError, match="another model"):
        sid.load().compare(first, second)


@pytest.mark.parametrize(
    "statement, message",
    [
        ("PRAGMA user_version = 3", "newer"),
        ("PRAGMA application_id = 7", "not a speaker database"),
        ("UPDATE voice SET data = zeroblob(length(data))", "altered"),
        ("CREATE TRIGGER t AFTER UPDATE ON state BEGIN SELECT 1; END", "altered"),
        ("UPDATE model SET data = substr(data, 1, 5000)", "truncated"),
    ],
)
def test_altered_database_is_rejected(full_db, split, tmp_path, statement, message):
    path = shutil.copy(full_db.path, tmp_path)
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)
    with pytest.raises(sid.SpeakerIdError, match=message):
        sid.SpeakerDatabase(path).identify(split.test[0])


def test_other_file_types_are_not_modified(cli, speaker_corpus, model_path, tmp_path):
    path = tmp_path / "notes"
    for content in b"my notes", b"x", model_path.read_bytes():
        path.write_bytes(content)
        assert "not a speaker database" in cli("enroll", speaker_corpus, "--db", path).err
        assert path.read_bytes() == content


@given(st.data())
def test_corruption_raises_or_leaves_llr_unchanged(full_db, split, tmp_path_factory, data):
    content, path = full_db.path.read_bytes(), tmp_path_factory.getbasetemp() / "corrupt.db"
    offset = data.draw(st.integers(1, len(content) - 1) | st.integers(15_000, 16_400))
    is_truncated = data.draw(st.booleans())
    path.write_bytes(content[:offset] + (b"" if is_truncated else b"\xff" + content[offset + 1 :]))
    try:
        llr = sid.SpeakerDatabase(path).verify(ANN, split.test[0]).llr
    except sid.SpeakerIdError as error:
        assert str(path) in str(error)
    else:
        assert llr == full_db.verify(ANN, split.test[0]).llr


ENROLLMENT_SCRIPT = """
import sys, warnings, speakerid as sid
warnings.simplefilter("ignore")
path, model, prefix, count, *clips = sys.argv[1:]
db = sid.SpeakerDatabase(path, model)
for index in range(int(count)):
    db.enroll(f"{prefix}{index}", clips, force=True)
    db.enroll("shared", clips, force=True)
    print(flush=True)
"""


def start_enrollment(db, model_path, prefix, count, clips):
    arguments = [db.path, model_path, prefix, str(count), *clips]
    command = [sys.executable, "-c", ENROLLMENT_SCRIPT, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def test_kill_leaves_each_speaker_complete_or_absent(db, model_path, ann):
    for attempt, delay in enumerate(np.random.default_rng(0).uniform(0, 0.1, 5)):
        with start_enrollment(db, model_path, f"try{attempt}-", 9999, ann[:2]) as process:
            process.stdout.readline()
            time.sleep(delay)
            process.kill()
        assert {speaker.recordings for speaker in db.speakers()} == {2}
        assert len({candidate.llr for candidate in db.identify(ann[0], top=999).candidates}) == 1


def test_four_processes_enroll_while_another_verifies(db, model_path, ann):
    processes = [
        start_enrollment(db, model_path, f"p{index}-", 6, ann[index : index + 2])
        for index in range(4)
    ]
    processes[0].stdout.readline()
    while any(process.poll() is None for process in processes):
        assert db.verify("p0-0", ann[0]).score > 3
        time.sleep(0.02)
    for process in processes:
        process.communicate()
        assert process.returncode == 0
    counts = {speaker.name: speaker.recordings for speaker in db.speakers()}
    assert counts.pop("shared") == 5 and list(counts.values()) == [2] * 24
    db.enroll("serial", ann[:5], force=True)
    assert db.verify("shared", ann[7]).llr == pytest.approx(db.verify("serial", ann[7]).llr)
