"""The manifest that `speakerid group` writes."""

import os

import soundfile

import speakerid as sid


def test_unusual_file_names_are_read_back(cli, tmp_path, speech):
    (directory := tmp_path / "audio").mkdir()
    names = " leading space.wav", os.fsdecode(b"caf\xe9.wav"), "=1+1.wav"
    for index, name in enumerate(names):
        with (directory / name).open("wb") as file:
            soundfile.write(file, speech[160 * index :], 16_000, format="WAV")
    result = cli("group", directory, "--out", manifest_path := directory / "speakers.csv")
    assert result.status == 0, result.err
    recordings = sid.read_recordings(manifest_path)
    assert {recording.path for recording in recordings} == {directory / name for name in names}
    assert {recording.speaker for recording in recordings} == {"voice-1"}
