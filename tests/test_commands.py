"""End-to-end commands: `demo`, `check`, error messages, a full disk and a read-only install."""

import json
import os
import resource
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import audio_kinds
import pytest
import soundfile

import speakerid as sid
from speakerid.cli.messages import format_error
from speakerid.errors import Remedy
from speakerid.files import atomic_write

ROOT = Path(__file__).parents[1]


def test_demo_runs_pipeline_and_rejects_foreign_directory(cli, tmp_path):
    result = cli("demo", "--out", tmp_path / "demo")
    assert result.status == 0 and "synthetic" in result.out
    scores_path, trials_path = tmp_path / "demo/scores.txt", tmp_path / "demo/trials.txt"
    assert sid.evaluate(scores_path, trials_path, intervals=False).eer < 0.1
    assert "<img" in (tmp_path / "demo/report.html").read_text()
    result = cli("demo", "--out", tmp_path)
    assert result.status == 2 and "not empty" in result.err


def test_check_lists_each_problem_type(cli, speech, tmp_path):
    directory = tmp_path / "ann"
    directory.mkdir()
    for file_name in "reference.wav", "tagged.wav", "text.wav", "silence.flac", "cut-off.wav":
        audio_kinds.write_test_file(file_name, directory, speech)
    soundfile.write(directory / "loud.wav", (20 * speech).clip(-1, 1), 16_000)
    result = cli("check", tmp_path, "--json")
    report = json.loads(result.out)
    assert (result.status, report["recordings"], report["speakers"]) == (2, 6, 1)
    assert report["seconds"] == pytest.approx(4 * 4 + 2.8, abs=0.1)
    expected_files = {
        "unreadable": "text.wav",
        "silent": "silence.flac",
        "clipped": "loud.wav",
        "cut_off": "cut-off.wav",
        "duplicate": "tagged.wav",
    }
    for problem_type, file_name in expected_files.items():
        (message,) = report["problems"][problem_type]
        assert file_name in message


@pytest.mark.parametrize(
    "parameter, value, expected",
    [
        ("allow_commands", True, "--allow-commands"),
        ("calibrate", False, "--no-calibrate"),
        ("raw_rate", None, "--rate"),
        ("channel", 2, "--channel 2"),
        ("vad", "energy", "--vad energy"),
    ],
)
def test_remedy_is_rendered_as_option(parameter, value, expected):
    error = sid.SpeakerIdError("a.wav: failed", remedy=Remedy(parameter, "to fix it", value))
    assert format_error(error) == f"a.wav: failed; give {expected} to fix it"


def test_enrollment_recipe_identifies_clip(model_path, speaker_corpus, tmp_path, capsys):
    clip = speaker_corpus / "voice2-03/day1/01.wav"
    recipe = runpy.run_path(str(ROOT / "recipes/enroll_speakers.py"))
    recipe["enroll_and_identify"](speaker_corpus, [clip], tmp_path / "home.db", model_path)
    assert f"{clip}: voice2-03" in capsys.readouterr().out


def run_with_file_size_limit(max_bytes, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "speakerid", *arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes)),
        capture_output=True,
        text=True,
    )


def test_full_disk_leaves_no_partial_file(
    cli, model_path, speaker_corpus, trial_arguments, tmp_path
):
    scores_path, clip = tmp_path / "scores.txt", speaker_corpus / "voice2-01/day1/01.wav"
    scores_path.write_text("previous")
    db = sid.SpeakerDatabase(tmp_path / "home.db", model_path)
    db.enroll_all({"ann": speaker_corpus / "voice2-01", "bob": speaker_corpus / "voice2-02"})
    expected, db_size = db.verify("ann", clip), db.path.stat().st_size
    score = "score", *trial_arguments, "--model", model_path, "--out", scores_path
    enroll = "enroll", speaker_corpus / "voice2-03", "--name", "cy", "--db", db.path
    move = "speakers", "move", "--db", db.path, "--model", model_path, "--out", tmp_path / "new.db"
    # Fills numba's cache, which the limited processes cannot write.
    db.system.score(trial_arguments[0], enroll=trial_arguments[2], test=trial_arguments[4], jobs=1)

    for max_bytes, command in (2000, score), (db_size, enroll), (db_size - 20_000, move):
        result = run_with_file_size_limit(max_bytes, *command)
        assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "new.db: " in result.stderr and "ann: enrolled" in result.stdout
    assert scores_path.read_text() == "previous" and db.verify("ann", clip) == expected
    assert {path.name for path in tmp_path.iterdir()} == {"scores.txt", "home.db"}
    assert cli(*move).status == 0


def test_interrupted_write_keeps_previous_file(tmp_path):
    path = tmp_path / "model.sid"
    path.write_text("previous")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert path.read_text() == "previous" and list(tmp_path.iterdir()) == [path]


def test_wheel_runs_with_read_only_package_and_user_directory(background_corpus, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site_directory, user_directory = tmp_path / "site", tmp_path / "home"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_directory)
    for name in "assets/pretrained.sid", "py.typed", "evaluation/report.html":
        assert (site_directory / "speakerid" / name).is_file()
    # A file at the path of a directory prevents writing even for the superuser.
    for package in list(site_directory.rglob("__init__.py")):
        package.with_name("__pycache__").touch()
    user_directory.touch()
    environment = {
        "PYTHONPATH": site_directory,
        "HOME": user_directory,
        "TMPDIR": tmp_path,
        "PATH": os.defpath,
    }
    options = "--method", "gmm-ubm", "--components", "8", "--out", "model.sid"
    command = [sys.executable, "-m", "speakerid", "train", background_corpus, *options]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert sid.load(tmp_path / "model.sid").ubm.n_components == 8
    shutil.rmtree(site_directory)
