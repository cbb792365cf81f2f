"""Reading and upgrading format 1 databases and a format 1 model of precomputed features."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import soundfile

import speakerid as sid
from speakerid.data import kaldi
from speakerid.data.synthetic import SyntheticSpeaker

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")
FIXTURE_DIRECTORY = Path(__file__).with_name("1")
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
for_both_methods = pytest.mark.parametrize("name", ["gmm-ubm.db", "isv.db"])


@pytest.fixture(autouse=True)
def write_clips(tmp_path, monkeypatch):
    """`ann` was enrolled from enrolled.flac and a call, and `Ann` from other.flac."""
    monkeypatch.chdir(tmp_path)
    for name, speaker_seed, seed in ("enrolled", 5, 0), ("test", 5, 1), ("other", 6, 0):
        soundfile.write(
            f"{name}.flac", SyntheticSpeaker.from_seed(speaker_seed).synthesize(1.5, seed), 16_000
        )


def copy_database(name):
    return sid.SpeakerDatabase(shutil.copy(FIXTURE_DIRECTORY / name, name))


def get_scores(db):
    return {candidate.speaker: candidate.score for candidate in db.identify("test.flac").candidates}


def get_version(db):
    with closing(sqlite3.connect(db.path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def test_feature_model_reproduces_its_score():
    rng = np.random.default_rng(1)
    kaldi.write_features("feats.ark", [(name, rng.normal(0.5, 1, (200, 4))) for name in "ab"])
    decision = sid.load(FIXTURE_DIRECTORY / "features.sid").compare(
        *sid.read_recordings("feats.scp")
    )
    assert decision.score == pytest.approx(EXPECTED["features.sid"], abs=1e-3)


@for_both_methods
def test_reading_reproduces_scores_without_writing(name):
    db = copy_database(name)
    db.path.chmod(0o444)
    assert get_scores(db) == pytest.approx(EXPECTED[name], abs=0.01)
    assert [(speaker.name, speaker.recordings) for speaker in db.speakers()] == [
        ("Ann", 1),
        ("ann", 2),
    ]
    (group,) = db.recordings("ann")
    assert "format 1" in group.source and db.gmm("ann").n_components == 4
    assert db.path.read_bytes() == (FIXTURE_DIRECTORY / name).read_bytes()


@for_both_methods
def test_write_upgrades_file_and_keeps_all_speakers(name):
    db = copy_database(name)
    initial_state = get_scores(db), db.speakers(), db.recordings("ann")
    assert db.enroll("ann", "enrolled.flac").repeated == 1
    (new_id,) = db.enroll("ann", "test.flac").recordings
    assert get_version(db) == 2 and db.enroll("ann", "enrolled.flac").repeated == 1
    db.remove_recording("ann", new_id)  # Rebuilds the model from format 1's statistics.
    assert (db.speakers(), db.recordings("ann")) == initial_state[1:]
    assert get_scores(sid.SpeakerDatabase(name)) == pytest.approx(initial_state[0], abs=1e-4)


def test_new_speech_adds_to_format_1_statistics():
    db = copy_database("isv.db")
    db.enroll("ann", "test.flac")
    expected = EXPECTED["isv.db after test.flac"]
    assert db.verify("ann", "other.flac").score == pytest.approx(expected, abs=0.01)


def test_names_differing_in_case_stay_distinct_until_merged():
    db = copy_database("isv.db")
    assert db.enroll("Ann", "test.flac").added == 1
    db.merge("Ann", "ann")
    assert [(speaker.name, speaker.recordings) for speaker in db.speakers()] == [("ann", 4)]


def test_move_reports_missing_paths(cli):
    db = copy_database("isv.db")
    db.enroll("ann", "test.flac")
    result = cli(
        "speakers",
        "move",
        "--db",
        db.path,
        "--model",
        FIXTURE_DIRECTORY / "isv.sid",
        "--out",
        "new",
    )
    assert result.status == 2 and result.err.count("stored no paths") == 2
    assert [speaker.recordings for speaker in sid.SpeakerDatabase("new").speakers()] == [1]


KILLED_UPGRADE_SCRIPT = """
import os, speakerid as sid
from speakerid.formats.database import Tables

put_speaker_model = Tables.put_speaker_model

def put_and_kill(self, name, data):
    self.connection.execute("PRAGMA cache_size = 1")  # Forces changes to be written to the file.
    put_speaker_model(self, name, data)
    if len(self.list_names()) == 2:
        os.kill(os.getpid(), 9)

Tables.put_speaker_model = put_and_kill
sid.SpeakerDatabase("isv.db").rename("ann", "annie")
"""


def test_killed_upgrade_rolls_back():
    db = copy_database("isv.db")
    assert (
        subprocess.run([sys.executable, "-c", KILLED_UPGRADE_SCRIPT]).returncode == -signal.SIGKILL
    )
    assert db.path.read_bytes() != (FIXTURE_DIRECTORY / "isv.db").read_bytes()
    assert get_scores(db) == pytest.approx(EXPECTED["isv.db"], abs=0.01) and get_version(db) == 1
    db.rename("ann", "annie")
    assert get_version(db) == 2
