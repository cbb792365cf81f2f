"""The archive index: updates, linking, search and the commands."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import speakerid as sid
from speakerid.archive import ArchiveIndex, IndexUpdate, matching, update
from speakerid.archive.extraction import ClusterModels
from speakerid.archive.sketches import SketchTable, compute_sketch
from speakerid.scoring.decisions import Criterion, Gallery
from speakerid.scoring.sketches import SKETCH_SIZE

SAMPLE_RATE = 16_000


def concatenate_clips(output_path, clip_paths):
    samples = np.concatenate([soundfile.read(path)[0] for path in sorted(clip_paths)])
    soundfile.write(output_path, samples, SAMPLE_RATE)


def count_recordings(index):
    return {speaker.label: speaker.recordings for speaker in index.list_speakers()}


def list_file_names(timelines):
    return [Path(timeline.file).name for timeline in timelines]


@pytest.fixture(scope="module")
def speaker_directories(speaker_corpus):
    return dict(zip(("ann", "bob", "cy"), sorted(speaker_corpus.iterdir()), strict=False))


@pytest.fixture(scope="module")
def database(tmp_path_factory, calibrated_system, speaker_directories):
    database = sid.SpeakerDatabase(tmp_path_factory.mktemp("db") / "home.db", calibrated_system)
    for name, directory in speaker_directories.items():
        database.enroll(name, [directory / "day1", directory / "day2"], force=True)
    return database


@pytest.fixture
def audio_directory(tmp_path, speaker_directories):
    """Two recordings of ann and one of bob, from other sessions than their enrollments."""
    (directory := tmp_path / "audio").mkdir()
    for name, day in ("ann", 3), ("ann", 4), ("bob", 3):
        clip_paths = speaker_directories[name].glob(f"day{day}/*")
        concatenate_clips(directory / f"{name}{day}.wav", clip_paths)
    return directory


@pytest.fixture
def index(tmp_path, audio_directory, calibrated_system):
    index = ArchiveIndex(tmp_path / "archive.db")
    assert index.update(audio_directory, model=calibrated_system) == IndexUpdate(added=3)
    return index


def test_speakers_are_linked_and_talk_time_is_totalled(index):
    assert count_recordings(index) == {"speaker-1": 2, "speaker-2": 1}
    timelines = index.find("speaker-1")
    assert list_file_names(timelines) == ["ann3.wav", "ann4.wav"]
    total_seconds = sum(timeline.talk_time["speaker-1"] for timeline in timelines)
    assert index.list_speakers()[0].talk_seconds == pytest.approx(total_seconds)
    assert index.path.stat().st_mode & 0o777 == 0o600


def test_index_search_equals_database_find(index, database, audio_directory):
    expected = database.find("ann", sorted(audio_directory.glob("ann*")))
    shutil.rmtree(audio_directory)
    assert index.find("ann", database) == expected
    assert index.find("cy", database) == []
    assert index.find("ann", database, threshold=1e6) == []
    assert [speaker.name for speaker in index.list_speakers(database)] == ["ann", "bob"]


def test_touched_and_moved_files_are_not_diarized(index, audio_directory, monkeypatch):
    monkeypatch.setattr(update, "extract_clusters", lambda *_: pytest.fail("diarized again"))
    (audio_directory / "ann3.wav").touch()
    (audio_directory / "bob3.wav").rename(audio_directory / os.fsdecode(b" caf\xe9.wav"))
    assert index.update(audio_directory) == IndexUpdate(unchanged=3)
    assert list_file_names(index.find("speaker-2")) == [os.fsdecode(b" caf\xe9.wav")]
    monkeypatch.setattr(update, "_hash_file", lambda path: pytest.fail("hashed again"))
    assert index.update(audio_directory) == IndexUpdate(unchanged=3)


def test_edited_file_keeps_its_label(index, audio_directory):
    samples, _ = soundfile.read(path := audio_directory / "bob3.wav")
    soundfile.write(path, np.pad(samples, (2 * SAMPLE_RATE, 0)), SAMPLE_RATE)
    assert index.update(audio_directory) == IndexUpdate(changed=1, unchanged=2)
    (timeline,) = index.find("speaker-2")
    assert timeline.segments[0].start > 1.5


def test_deleted_file_is_removed_and_its_label_is_not_reused(
    index, audio_directory, speaker_directories
):
    (audio_directory / "bob3.wav").unlink()
    assert index.update(audio_directory) == IndexUpdate(unchanged=2, removed=1)
    concatenate_clips(audio_directory / "cy.wav", speaker_directories["cy"].glob("day3/*"))
    index.update(audio_directory)
    assert count_recordings(index) == {"speaker-1": 2, "speaker-3": 1}


def test_update_keeps_recordings_of_other_origins(index, audio_directory, speaker_directories):
    shutil.rmtree(audio_directory)
    assert index.update(speaker_directories["cy"] / "day3/01.wav") == IndexUpdate(added=1)
    assert len(index.find("speaker-1")) == 2


def test_edited_manifest_replaces_its_excerpts(index, audio_directory):
    manifest_path = audio_directory.with_name("manifest.csv")
    for end, expected in (4, IndexUpdate(added=1)), (5, IndexUpdate(added=1, removed=1)):
        manifest_path.write_text(f"path,start,end\naudio/bob3.wav,1,{end}\n")
        assert index.update(manifest_path) == expected


def test_unusable_file_is_skipped_and_stale_turns_are_deleted(index, audio_directory):
    (audio_directory / "bob3.wav").write_text("not audio")
    with pytest.warns(sid.SpeakerIdWarning, match="bob3.wav"):
        report = index.update(audio_directory)
    assert (report.unchanged, report.removed, len(report.left_out)) == (2, 1, 1)
    assert count_recordings(index) == {"speaker-1": 2}


def test_update_resumes_after_kill_inside_a_transaction(tmp_path, audio_directory, model_path):
    script = """
import os, signal, sys
from speakerid.archive import ArchiveIndex
from speakerid.archive.store import IndexStore

insert_cluster = IndexStore.insert_cluster

def insert_and_kill(store, fusion, recording_id, *arguments):
    insert_cluster(store, fusion, recording_id, *arguments)
    if recording_id == 2:
        os.kill(os.getpid(), signal.SIGKILL)

IndexStore.insert_cluster = insert_and_kill
ArchiveIndex(sys.argv[1]).update(sys.argv[2], model=sys.argv[3], jobs=1)
"""
    index = ArchiveIndex(tmp_path / "archive.db")
    command = [sys.executable, "-c", script, index.path, audio_directory, model_path]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert count_recordings(index) == {"speaker-1": 1}
    assert index.update(audio_directory) == IndexUpdate(added=2, unchanged=1)
    assert count_recordings(index) == {"speaker-1": 2, "speaker-2": 1}


@pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")
def test_unsuitable_models_are_rejected(index, tmp_path, audio_directory, system):
    with pytest.raises(sid.SpeakerIdError, match="another model"):
        index.update(audio_directory, model=sid.load())
    pretrained_database = sid.SpeakerDatabase(tmp_path / "other.db")
    pretrained_database.enroll("ann", audio_directory / "ann3.wav", force=True)
    with pytest.raises(sid.SpeakerIdError, match="another model"):
        index.find("ann", pretrained_database)
    new_index = ArchiveIndex(tmp_path / "new.db")
    with pytest.raises(sid.SpeakerIdError, match="no calibration"):
        new_index.update(audio_directory, model=system)
    with pytest.raises(sid.SpeakerIdError, match="scores test frames"):
        new_index.update(audio_directory, model=sid.System.from_ubm(system.ubm, system.frontend))
    assert not new_index.path.exists()


def test_other_files_are_not_overwritten(audio_directory, database):
    for path in database.path, audio_directory / "ann3.wav":
        content = path.read_bytes()
        with pytest.raises(sid.SpeakerIdError, match="is not an archive index"):
            ArchiveIndex(path).update(audio_directory)
        assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE cluster_data SET checksum = 0", "fails its checksum"),
        ("UPDATE cluster_data SET turns = x'c1'", "is corrupt"),
        ("UPDATE cluster_sketch SET sketch = x'00'", "is truncated"),
        ("CREATE TABLE extra (value)", "schema was altered"),
        ("PRAGMA user_version = 2", "format version 2"),
    ],
)
def test_corrupt_index_is_reported(index, database, statement, message):
    with closing(sqlite3.connect(index.path, autocommit=True)) as connection:
        connection.execute(statement)
    with pytest.raises(sid.SpeakerIdError, match=message):
        index.find("ann", database)


@pytest.mark.parametrize("match_count", [0, 1, 5, 100])
def test_search_agrees_with_benjamini_hochberg(monkeypatch, match_count):
    rng = np.random.default_rng(match_count)
    p_values = rng.uniform(size=1000)
    p_values[:match_count] = rng.uniform(0, 0.9e-5 * match_count, match_count)
    p_values.sort()
    passing_ranks = np.flatnonzero(p_values <= 0.01 * np.arange(1, 1001) / 1000)
    expected = list(range(passing_ranks.max(initial=-1) + 1))
    assert len(expected) >= match_count

    def identify_by_p_value(gallery, cluster_id, criterion):
        return "ann" if p_values[cluster_id] <= criterion.far else None

    monkeypatch.setattr(matching, "identify_models", identify_by_p_value)
    sketches = np.zeros((1000, SKETCH_SIZE), np.int8)  # Ties keep the order of the p-values.
    store = SimpleNamespace(
        load_sketches=lambda: SketchTable(np.arange(1000), np.zeros(1000, bool), sketches),
        load_cluster_models=lambda fusion, cluster_id: cluster_id,
    )
    gallery = SimpleNamespace(fusion=None, names=["ann"], models=[None])
    monkeypatch.setattr(matching, "compute_sketch", lambda fusion, model: sketches[0])
    assert matching.search_clusters(store, gallery, Criterion(0.01)) == expected


def test_cluster_is_rejected_if_most_parts_are_other_speakers(database):
    ann, bob = (database.gallery(name).models for name in ("ann", "bob"))
    gallery = Gallery(database.system.fusion, database.system.calibration, ["ann"], ann)
    for parts, expected in ([ann, bob, ann], "ann"), ([ann, bob, bob], None):
        assert matching.identify_models(gallery, ClusterModels(ann, parts), Criterion()) == expected


def test_sketch_preserves_cosines_of_long_vectors():
    rng = np.random.default_rng(0)
    first, noise = rng.normal(size=(2, 1, 30_000))
    fusion = SimpleNamespace(weights=np.ones((2, 1)))
    sketches = [
        compute_sketch(fusion, SimpleNamespace(vectors=[vector])).astype(float)
        for vector in (first, 0.6 * first + 0.8 * noise)
    ]
    assert np.corrcoef(sketches)[0, 1] == pytest.approx(0.6, abs=0.05)


def test_index_and_find_commands(cli, tmp_path, audio_directory, database):
    index_path = audio_directory / "archive.db"
    result = cli("index", audio_directory, "--out", index_path, "--db", database.path)
    assert result.status == 0 and "3 added" in result.out
    result = cli("index", audio_directory, "--out", index_path, "--json")
    assert json.loads(result.out)["unchanged"] == 3

    rows = cli("index", "--list", index_path, "--db", database.path).out.splitlines()
    assert rows[1].split()[:2] == ["speaker-1", "2"] and rows[1].endswith("ann")

    search_options = "--index", index_path, "--db", database.path, "--far", 0.1
    result = cli("find", "bob", *search_options)
    assert result.status == 0 and "bob3.wav: bob speaks for" in result.out
    assert cli("find", "cy", *search_options).status == 1
    assert len(cli("find", "speaker-1", "--index", index_path, "--json").out.splitlines()) == 2
    assert "give --db" in cli("find", "ann", "--index", index_path).err
    assert cli("find", "ann", audio_directory, *search_options).status == 2
    assert cli("index", audio_directory).status == 2
    assert "no such archive index" in cli("index", "--list", tmp_path / "mistyped.db").err


def test_real_speakers_are_linked_and_found_across_sessions(test_data, tmp_path):
    chapters = {
        name: sorted((test_data / "speech/dev/enroll").glob(f"{name}-*"))
        for name in ("116", "1272", "1462")
    }
    (directory := tmp_path / "audio").mkdir()
    samples = {
        (name, chapter): np.concatenate(
            [soundfile.read(path)[0] for path in sorted(chapters[name][chapter].iterdir())]
        )
        for name, chapter in (("1272", 1), ("1462", 1), ("1272", 2))
    }
    conversation = np.concatenate([samples["1272", 1], samples["1462", 1]])
    soundfile.write(directory / "conversation.wav", conversation, SAMPLE_RATE)
    soundfile.write(directory / "lecture.wav", samples["1272", 2], SAMPLE_RATE)
    database = sid.SpeakerDatabase(tmp_path / "readers.db")
    for name, paths in chapters.items():
        database.enroll(name, paths[0])

    index = ArchiveIndex(tmp_path / "archive.db")
    index.update(directory)
    assert count_recordings(index) == {"speaker-1": 2, "speaker-2": 1}
    assert [len(index.find(name, database)) for name in chapters] == [0, 2, 1]
