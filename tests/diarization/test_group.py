import shutil

import pytest
import soundfile
from sklearn.metrics import adjusted_rand_score
from synthetic_conversations import RATE, SPEAKERS, synthesize_conversation, synthesize_speech

import speakerid as sid
from speakerid.diarization.grouping import Grouper
from speakerid.parallel import Workers


@pytest.fixture(scope="module")
def clip_directory(tmp_path_factory):
    """Five recordings of each of four speakers, in one flat directory."""
    directory = tmp_path_factory.mktemp("memos")
    for name in SPEAKERS:
        for seed in range(5):
            soundfile.write(
                directory / f"{seed} {name}.wav", synthesize_speech(name, 4, seed), RATE
            )
    return directory


def compute_rand_index(grouped):
    reference = [recording.path.stem.split()[1] for recording in grouped]
    return adjusted_rand_score(reference, [recording.speaker for recording in grouped])


@pytest.mark.parametrize("bucket_size", [1500, 30])
def test_speaker_count_is_estimated(test_data, bucket_size):
    clips = sid.read_recordings(test_data / "speech/dev-test.csv")
    selected_speakers = sorted({recording.speaker for recording in clips})[:4]
    clips = [clip for clip in clips if clip.speaker in selected_speakers]
    grouped = Grouper(sid.load().diarizer, Workers(), bucket_size).label(clips, None)
    reference = [clip.speaker for clip in clips]
    assert adjusted_rand_score(reference, [recording.speaker for recording in grouped]) > 0.75


def test_result_is_independent_of_worker_count(calibrated_system, clip_directory):
    assert calibrated_system.group(clip_directory) == calibrated_system.group(
        clip_directory, jobs=1
    )


def test_uncalibrated_model_requires_speaker_count(system, clip_directory):
    with pytest.raises(sid.SpeakerIdError, match=r"number of speakers.*speakers="):
        system.group(clip_directory)
    assert compute_rand_index(system.group(clip_directory, speakers=4)) == 1
    with pytest.raises(sid.SpeakerIdError, match="speakers is 21; expected 1 to 20"):
        system.group(clip_directory, speakers=21)


def test_clusters_are_merged_across_buckets(calibrated_system, clip_directory):
    paths = [*clip_directory.glob("*ann.wav"), *clip_directory.glob("*bob.wav")]
    recordings = [
        sid.Recording(f"{path}{index}", path, start=index / 10)
        for path in paths
        for index in range(8)
    ]
    grouper = Grouper(calibrated_system.diarizer, Workers(), bucket_size=30)
    grouped = grouper.label(recordings, 2)
    assert len(grouped) == 80 and compute_rand_index(grouped) == 1


def test_single_recording_gives_one_group(calibrated_system, clip_directory):
    grouped = calibrated_system.group(clip_directory / "0 ann.wav")
    assert [recording.speaker for recording in grouped] == ["voice-1"]


def test_manifest_can_be_enrolled(clip_directory, model_path, tmp_path, cli):
    input_directory = shutil.copytree(clip_directory, tmp_path / "inbox")
    (input_directory / "broken.wav").write_bytes(b"RIFF")
    out, database = tmp_path / "lists/voices.csv", tmp_path / "speakers.db"
    result = cli("group", input_directory, "--out", out, "--model", model_path, "--speakers", 4)
    assert result.status == 2 and "skipped" in result.err and "20 recordings of 4" in result.out
    assert out.read_text().splitlines()[0] == "path,speaker"
    assert cli("enroll", out, "--db", database, "--model", model_path).status == 0
    assert [speaker.recordings for speaker in sid.SpeakerDatabase(database).speakers()] == [5] * 4
    assert "is also an input" in cli("group", out, "--out", out).err


def test_recording_with_several_speakers_gives_one_warning(calibrated_system, tmp_path):
    for name in "ann", "bob":
        soundfile.write(tmp_path / f"{name}.wav", synthesize_speech(name, 6), RATE)
    soundfile.write(tmp_path / "call.wav", synthesize_conversation("ann bob ann bob ann")[0], RATE)
    with pytest.warns(sid.SpeakerIdWarning, match="call.wav: has several voices") as caught:
        ann, bob, call = calibrated_system.group(tmp_path, speakers=2)
    assert len(caught) == 1
    assert call.speaker == ann.speaker != bob.speaker
