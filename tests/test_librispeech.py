import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from speakerid.data.audio import describe
from speakerid.data.recordings import read_recordings
from speakerid.data.trials import read_trials
from speakerid.errors import SpeakerIdWarning

RECIPE = Path(__file__).parents[1] / "recipes" / "librispeech.py"
CORPUS = Path("LibriSpeech").absolute()
recipe = runpy.run_path(str(RECIPE))
LISTS = {
    name: recipe["read_protocol_list"](CORPUS, name)
    for name in ("background", "dev-enroll", "dev-test")
}


@pytest.fixture(scope="module")
def trials():
    return recipe["create_dev_trials"](LISTS["dev-enroll"], LISTS["dev-test"])


def test_dev_protocol_has_documented_size_and_no_overlap(trials):
    assert (len(trials), trials.labels.sum(), len(trials.models)) == (113_182, 2782, 174)
    background, enroll, test = LISTS.values()
    assert not {recording.speaker for recording in background} & {
        recording.speaker for recording in enroll + test
    }
    assert not {recording.path for recording in enroll} & {recording.path for recording in test}


def test_generated_trials_match_published_list(trials, test_data, tmp_path):
    trials.write(tmp_path / "trials.txt")
    assert (tmp_path / "trials.txt").read_bytes() == (
        test_data / "speech/dev-trials.txt"
    ).read_bytes()


@pytest.mark.parametrize("name", LISTS)
def test_protocol_lists_match_published_clips(name, test_data):
    published = read_recordings(test_data / "speech" / f"{name}.csv")
    for index, (actual, expected) in enumerate(
        zip(read_recordings(LISTS[name]), published, strict=True)
    ):
        assert (actual.speaker, actual.session, actual.model) == (
            expected.speaker,
            expected.session,
            expected.model,
        )
        assert actual.path == CORPUS / expected.columns["source"]
        assert actual.start == float(expected.columns["source_start"])
        if index % 25 == 0:
            assert actual.end - actual.start == pytest.approx(describe(expected).seconds, abs=0.01)


def test_incomplete_corpus_is_rejected_before_any_output(tmp_path):
    process = subprocess.run(
        [sys.executable, RECIPE, "."], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 2 and "needs train-clean-100" in process.stderr
    assert not list(tmp_path.iterdir())


@pytest.fixture
def corpus_directory(tmp_path, speaker_corpus):
    """Speakers 0 to 7 in test-clean and 8 to 11 in train-other-500. Even numbers are female."""
    lines = [";ID |SEX| SUBSET |MINUTES| NAME"]
    for speaker, speaker_directory in enumerate(sorted(speaker_corpus.iterdir())):
        subset = "test-clean" if speaker < 8 else "train-other-500"
        lines.append(f"{speaker}  | {'FM'[speaker % 2]} | {subset} | 8.02 | |A|Name")
        for chapter, clip in enumerate(sorted(speaker_directory.glob("day[12]/01.wav"))):
            directory = tmp_path / "LibriSpeech" / subset / str(speaker) / str(chapter)
            directory.mkdir(parents=True)
            (directory / f"{speaker}-{chapter}-0000.flac").symlink_to(clip)
            (directory / f"{speaker}-{chapter}.trans.txt").write_text("WORDS")
    (tmp_path / "LibriSpeech/SPEAKERS.TXT").write_text("\n".join(lines))
    return tmp_path / "LibriSpeech"


def get_speaker_numbers(recordings):
    return sorted({int(recording.speaker) for recording in recordings})


@pytest.mark.parametrize(
    ("directory", "train", "test", "trained", "tested"),
    [
        ("", [], [], range(8, 12), range(8)),
        ("", ["test-clean"], ["train-other-500"], range(8), range(8, 12)),
        ("", ["test-clean"], ["test-clean"], [2, 3, 6, 7], [0, 1, 4, 5]),
        ("test-clean", [], [], [2, 3, 6, 7], [0, 1, 4, 5]),
    ],
)
def test_protocol_is_created_from_any_subsets(
    corpus_directory, directory, train, test, trained, tested
):
    background, split = recipe["create_protocol"](corpus_directory / directory, train, test)
    assert (get_speaker_numbers(background), get_speaker_numbers(split.test)) == (
        list(trained),
        list(tested),
    )
    assert split.cross_session and len(split.trials) == len(tested) ** 2 / 2


def test_missing_speaker_metadata_warns(corpus_directory):
    (corpus_directory / "SPEAKERS.TXT").unlink()
    with pytest.warns(SpeakerIdWarning, match="SPEAKERS.TXT"):
        assert len(recipe["create_protocol"](corpus_directory, [], [])[1].trials) == 8 * 8


@pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")
def test_recipe_runs_on_one_subset(corpus_directory, tmp_path, capsys):
    recipe["run_experiment"](
        corpus_directory / "test-clean", tmp_path / "out", method="gmm-ubm", n_components=4
    )
    assert "EER" in capsys.readouterr().out
    assert len(read_trials(tmp_path / "out/trials.txt")) == 8
