"""Run the examples in the README and the manual, and check the results that they state.

Each page runs from top to bottom in its own copy of `example_files`.

- In ``sh`` and ``console`` blocks, a ``speakerid`` or ``python recipes/...`` command must exit with
  status 0, unless it ends in a comment such as ``# exit status 1``.
- In ``console`` blocks, the lines after a ``$`` command are its expected output (standard output,
  then standard error). They must occur in that order; other lines may come between them.
  ``...`` matches any text, and the amount of whitespace is ignored.
- ``python`` blocks run in one namespace for the page, and state results with ``assert``.
- ``py`` blocks are only compiled, and ``text`` blocks are ignored.
"""

import re
import runpy
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from audio_kinds import encode_with_ffmpeg

from speakerid.cli import build_command

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("d*/*.md"))]
EXAMPLE_PAGES = [page for page in PAGES if page.name != "CHANGELOG.md"]
# These pages need real speech, because the pretrained model treats synthetic voices as distorted.
PRETRAINED_MODEL_PAGES = [
    "README",
    "architecture",
    "archive",
    "live",
    "network",
    "speakers",
    "timelines",
]
# Commands with one of these need a cluster, a download or hours of CPU time.
SKIPPED_COMMAND_MARKERS = (
    "--scheduler",
    "recipes/librispeech.py",
    "recipes/select_speech.py",
    "recipes/ablations.py",
    "recipes/build_",
    "recipes/neural/",
)


@dataclass
class ExampleCommand:
    arguments: list[str]
    expected_status: int
    expected_lines: list[str] = field(default_factory=list)


def parse_commands(block, language):
    """Return the runnable commands of an ``sh`` or ``console`` block."""
    commands, current_command = [], None
    for line in block.replace("\\\n", " ").splitlines():
        if language == "console" and not line.startswith("$ "):
            if current_command and line.strip():
                current_command.expected_lines.append(line)
            continue
        line, current_command = line.removeprefix("$ "), None
        is_runnable = line.startswith(("speakerid ", "python recipes/"))
        if is_runnable and not any(marker in line for marker in SKIPPED_COMMAND_MARKERS):
            status_match = re.search(r"#.*exit status (\d)", line, re.I)
            status = int(status_match[1]) if status_match else 0
            current_command = ExampleCommand(shlex.split(line, comments=True), status)
            commands.append(current_command)
    return commands


def find_missing_line(expected_lines, output):
    """Return the first expected line that `output` lacks, given their order, or None."""
    actual_lines = iter(" ".join(line.split()) for line in output.splitlines())
    for expected_line in expected_lines:
        literals = " ".join(expected_line.split()).split("...")
        pattern = ".*".join(map(re.escape, literals))
        if literals != ["", ""] and not any(re.fullmatch(pattern, line) for line in actual_lines):
            return expected_line
    return None


def get_page_id(page):
    return str(page.relative_to(ROOT))


def write_household(directory, ann, bob):
    """Write the recordings of two speakers, each given as its enrollment paths and test paths."""
    for name, (enroll_paths, _) in {"ann": ann, "bob": bob}.items():
        (directory / "family" / name).mkdir(parents=True)
        for index, path in enumerate(enroll_paths, 1):
            soundfile.write(directory / f"family/{name}/{index:02}.wav", *soundfile.read(path))
    clips = [soundfile.read(path)[0] for _, test_paths in (ann, bob) for path in test_paths]
    soundfile.write(directory / "call.wav", clips[0], 16_000)
    (directory / "doorbell.m4a").write_bytes(encode_with_ffmpeg(clips[2], "ipod", "aac"))
    soundfile.write(directory / "meeting.wav", np.concatenate(clips), 16_000)
    (directory / "meeting.srt").write_text("1\n00:00:00,500 --> 00:00:02,500\nShall we start?\n")


def replace_household_with_readers(directory, test_data):
    """Replace the synthetic household with two readers, tested on another session."""
    shutil.rmtree(directory / "family")
    dev = test_data / "speech/dev"
    speakers = [
        (sorted((dev / "enroll" / model).iterdir()), sorted(dev.glob(f"test/{session}-*"))[:4])
        for model, session in (("1462-170138", "1462-170142"), ("1272-128104", "1272-135031"))
    ]
    write_household(directory, *speakers)


@pytest.fixture(scope="session")
def example_files(tmp_path_factory, background_corpus, speaker_corpus, calibrated_system, split):
    """A directory with the input files that the examples name."""
    directory = tmp_path_factory.mktemp("examples") / "files"
    directory.mkdir()
    (directory / "corpus").symlink_to(background_corpus)
    (directory / "people").symlink_to(speaker_corpus)
    sessions = [
        [sorted(day.iterdir()) for day in sorted((speaker_corpus / speaker).iterdir())]
        for speaker in ("voice2-01", "voice2-02")
    ]
    write_household(directory, *((days[0], days[1] + days[2]) for days in sessions))
    numbers = np.random.default_rng(0).normal([0, 5, 10, 20], size=(99, 4))
    np.savetxt(directory / "numbers.txt", numbers.ravel())
    scores = calibrated_system.score(split.trials, enroll=split.enroll, test=split.test)
    for name in "scores.txt", "old.txt", "new.txt":
        scores.write(directory / name)
    return directory


@pytest.fixture
def run_command(cli, capsys, monkeypatch):
    """Run a ``speakerid`` or ``python`` command line in this process."""

    def run(program, *arguments):
        if program == "speakerid":
            return cli(*arguments)
        monkeypatch.setattr(sys, "argv", list(arguments))
        capsys.readouterr()
        status = 0
        try:
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        except SystemExit as exit_request:
            status = exit_request.code or 0
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


def read_code_blocks(page):
    """Return the ``(language, code)`` pairs of a page, with a local path for each hub URL."""
    text = re.sub(r"hf://\S+\.onnx", "campplus.onnx", page.read_text())
    return re.findall(r"^```(sh|console|python|py)\n(.*?)^```", text, re.M | re.S)


@pytest.mark.parametrize("page", list(filter(read_code_blocks, EXAMPLE_PAGES)), ids=get_page_id)
@pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")
def test_examples_give_stated_results(
    page, example_files, split, run_command, tmp_path, monkeypatch, request
):
    shutil.copytree(example_files, tmp_path, symlinks=True, dirs_exist_ok=True)
    if page.stem in PRETRAINED_MODEL_PAGES:
        replace_household_with_readers(tmp_path, request.getfixturevalue("test_data"))
    monkeypatch.chdir(tmp_path)
    split.write(".")
    namespace = {}
    for language, block in read_code_blocks(page):
        if "campplus.onnx" in block and not Path("campplus.onnx").exists():
            network_path = request.getfixturevalue("test_data") / "networks/campplus.onnx"
            Path("campplus.onnx").symlink_to(network_path)
        if language in ("python", "py"):
            code = compile(block, page.name, "exec")
            if language == "python":
                exec(code, namespace)
            continue
        for command in parse_commands(block, language):
            result = run_command(*command.arguments)
            output = f"{result.out}\n{result.err}"
            transcript = f"$ {shlex.join(command.arguments)}\n{output}"
            assert result.status == command.expected_status, transcript
            assert find_missing_line(command.expected_lines, output) is None, transcript


def test_console_block_states_status_and_output():
    block = "$ speakerid verify ann a.wav  # exit status 1\nrejected ...\n$ ls\na.wav\n"
    [command] = parse_commands(block, "console")
    assert command == ExampleCommand(["speakerid", "verify", "ann", "a.wav"], 1, ["rejected ..."])
    assert find_missing_line(["a  ...", "...", "c"], "a 1\nb\nc") is None
    assert find_missing_line(["c", "a ..."], "a 1\nb\nc") == "a ..."


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{path}#{anchor}"


def test_api_reference_matches_docstrings():
    expected = runpy.run_path(str(ROOT / "docs/build_api.py"))["render_page"]()
    is_current = expected == (ROOT / "docs/api.md").read_text()
    assert is_current, "run python docs/build_api.py"


def test_every_command_and_option_has_help(cli):
    for name, command in build_command().commands.items():
        assert command.help and "<" not in cli(name, "--help").out, name
        for parameter in command.params:
            assert parameter.help, (name, parameter.name)
