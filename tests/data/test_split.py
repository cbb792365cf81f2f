import itertools
import shutil

import pytest

from speakerid.data.recordings import Catalog, Recording, read_recordings
from speakerid.data.split import split_trials
from speakerid.data.trials import read_trials
from speakerid.errors import SpeakerIdError, SpeakerIdWarning

pytestmark = pytest.mark.filterwarnings("error::speakerid.errors.SpeakerIdWarning")


def write_placeholder_files(directory, *levels):
    """Write files with distinct content. They need not be audio, as no samples are decoded."""
    for parts in itertools.product(*levels):
        path = directory.joinpath(*parts).with_suffix(".wav")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(parts))
    return directory


def get_rows(trials):
    pairs = zip(trials.model_index, trials.test_index, trials.labels, strict=True)
    return [(trials.models[model], trials.tests[test], label) for model, test, label in pairs]


def test_trials_command_writes_consistent_lists(tmp_path, cli):
    data = write_placeholder_files(
        tmp_path / "data", ["Ann Lee", "007", "-x,y"], "abc", ["01", "02"]
    )
    write_placeholder_files(data, ["007"], "a", ["007"])
    result = cli("trials", data, "--out", tmp_path / "out")
    assert (result.status, result.err) == (0, "") and "across sessions" in result.out
    enroll, test = (
        Catalog(read_recordings(tmp_path / "out" / n)) for n in ("enroll.csv", "test.csv")
    )
    trials = get_rows(read_trials(tmp_path / "out/trials.txt"))
    assert len(trials) == 3 * len(test.recordings) == 3 * (19 - len(enroll.recordings))
    for model, name, label in trials:
        enrollment, [clip] = enroll.find(model), test.find(name)
        assert clip.path.exists() and label == (clip.speaker == model == enrollment[0].speaker)
        assert not label or clip.session not in {recording.session for recording in enrollment}
    result = cli("trials", tmp_path / "out/test.csv", "--out", tmp_path / "out")
    assert result.status == 2 and "also an input" in result.err


def test_split_depends_only_on_seed(tmp_path):
    data = write_placeholder_files(tmp_path / "data", "pqr", "abcd", "12")
    moved = shutil.copytree(data, tmp_path / "moved")
    assert get_rows(split_trials(data).trials) == get_rows(split_trials(moved).trials)
    assert get_rows(split_trials(data).trials) != get_rows(split_trials(data, seed=1).trials)


def test_unknown_sessions_warn(tmp_path):
    with pytest.warns(SpeakerIdWarning, match="no two recording sessions are known for p, q"):
        split = split_trials(write_placeholder_files(tmp_path, "pq", "1234"))
    assert (len(split.enroll), len(split.test), split.cross_session) == (4, 4, False)


def test_single_session_speaker_is_only_an_impostor(tmp_path):
    write_placeholder_files(tmp_path, "q", "a", "123")
    split = split_trials(write_placeholder_files(tmp_path, "p", "ab", "1"))
    assert split.cross_session and split.trials.models == ("p",)
    assert (len(split.trials), split.trials.labels.sum()) == (4, 1)


@pytest.mark.parametrize("seed", range(8))
def test_enrollment_and_test_share_no_file(seed, tmp_path):
    write_placeholder_files(tmp_path, "pq", "abcd", "12")
    shutil.copy(tmp_path / "p/a/1.wav", tmp_path / "p/b/copy.wav")
    shutil.copy(tmp_path / "p/c/1.wav", tmp_path / "q/c/mislabelled.wav")
    recordings = read_recordings(tmp_path)
    call = write_placeholder_files(tmp_path, ["call"]) / "call.wav"
    for index, (speaker, session) in enumerate(itertools.product("pq", "abcd")):
        recordings.append(
            Recording(f"turn{index}", call, speaker, session, start=index, end=index + 1)
        )
    with pytest.warns(SpeakerIdWarning, match="different speakers: mislabelled, p/c/1.wav"):
        split = split_trials(recordings, seed=seed)
    enrolled, tested = (
        {recording.path.read_bytes() for recording in recordings}
        for recordings in (split.enroll, split.test)
    )
    assert tested and not enrolled & tested


@pytest.mark.parametrize(("max_trials", "test_count"), [(500, 40), (100, 10)])
def test_sampling_keeps_target_trials(max_trials, test_count, tmp_path):
    split = split_trials(
        write_placeholder_files(tmp_path, map(str, range(20)), "ab", "xy"), max_trials=max_trials
    )
    assert 0.9 * max_trials < len(split.trials) <= max_trials and not len(split.trials.repeats())
    assert split.trials.labels.sum() == len(split.test) == test_count


def write_manifest_with_sexes(directory, **sexes):
    write_placeholder_files(directory, sexes, "ab", "12")
    lines = [
        f"{path.relative_to(directory)},{name},{path.parent.name},{sex}"
        for name, sex in sexes.items()
        for path in directory.glob(f"{name}/*/*.wav")
    ]
    (directory / "all.csv").write_text("\n".join(["path,speaker,session,Sex", *lines]))
    return directory / "all.csv"


def test_same_sex_selects_matching_nontargets(tmp_path, cli):
    data = write_manifest_with_sexes(tmp_path, f1="F", f2="female", f3="f", m1="m", m2="Male")
    assert cli("trials", data, "--out", tmp_path / "out", "--same-sex").status == 0
    expected = [row for row in get_rows(split_trials(data).trials) if row[0][0] == row[1][0]]
    assert get_rows(read_trials(tmp_path / "out/trials.txt")) == expected
    assert len(expected) == 2 * (3 * 3 + 2 * 2)


def test_same_sex_sampling_respects_max_trials(tmp_path):
    data = write_manifest_with_sexes(
        tmp_path, **{f"{sex}{n}": sex for sex in "fm" for n in range(14)}
    )
    split = split_trials(data, same_sex=True, max_trials=600)
    assert 500 < len(split.trials) <= 600 and split.trials.labels.sum() == len(split.test)
    assert all(model[0] == test[0] for model, test, _ in get_rows(split.trials))


@pytest.mark.parametrize(
    ("second_sex", "message"), [("", "sex of q is not given"), ("m", "no impostors")]
)
def test_same_sex_requires_sexes_and_impostors(second_sex, message, tmp_path):
    with pytest.raises(SpeakerIdError, match=message):
        split_trials(write_manifest_with_sexes(tmp_path, p="f", q=second_sex), same_sex=True)


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        (["123"], "need speakers"),
        (["p", "12"], "two speakers"),
        (["pq", "1"], "two different files"),
    ],
)
def test_insufficient_data_is_rejected(levels, message, tmp_path):
    with pytest.raises(SpeakerIdError, match=message):
        split_trials(write_placeholder_files(tmp_path, *levels))
