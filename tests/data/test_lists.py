import os
import pickle
import shutil
import subprocess
import unicodedata
import warnings
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from speakerid.data import tables
from speakerid.data.recordings import Catalog, Recording, read_recordings
from speakerid.data.scores import SCORE_FORMATS, Scores, read_scores
from speakerid.data.trials import TRIAL_FORMATS, Trials, read_trials
from speakerid.errors import SpeakerIdError, SpeakerIdWarning
from speakerid.evaluation import evaluate

ROWS = [("007", "u1", True), ("007", "NA", False), ("1", "u1", False)]
VALUES = [1.75, -0.5, 3e-9]
TRIALS = "007 u1 target\n007 NA nontarget\n1 u1 nontarget\n"
SCORES = "007 u1 1.75\n007 NA -0.5\n1 u1 3e-9\n"


def get_rows(trials):
    labels = [None] * len(trials) if trials.labels is None else trials.labels.tolist()
    return [(*trials.names(index), label) for index, label in enumerate(labels)]


@pytest.fixture
def write_list_file(tmp_path):
    def write_text(text):
        (tmp_path / "list.txt").write_bytes(text.encode())
        return tmp_path / "list.txt"

    return write_text


@pytest.mark.parametrize(
    "text",
    [
        TRIALS,
        "\ufeff" + TRIALS.replace("\n", " \r\n\r\n").replace("target", "TARGET"),
        "# a comment\n" + TRIALS.replace(" ", " \t "),
        "1 007 u1\n0 007 NA\n0 1 u1\n",
        "007,u1,1\n007,NA,0\n1,u1,0\n",
        "segmentid\tside\tmodelid\ttargettype\tgender\nu1\ta\t007\ttarget\tf\n"
        "NA\ta\t007\tnontarget\tf\nu1\ta\t1\tnontarget\tf\n",
        "Dev trials;;\n;;\nModel; Test; Label\n007;u1;TRUE\n007;NA;FALSE\n1;u1;FALSE",
    ],
)
def test_trial_formats_give_same_rows(write_list_file, text):
    assert get_rows(read_trials(write_list_file(text))) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        SCORES,
        SCORES.replace(".", ","),
        SCORES.replace(".", ",").replace(" ", ";"),
        "Results of SRE 2019\nmodel, test, score\n" + SCORES.replace(" ", ", "),
        "1.75 007 u1\n-0.5 007 NA\n3e-9 1 u1\n",
        "007 u1 1.75 target\n007 NA -0.5 nontarget\n1 u1 3e-9 nontarget\n",
        "modelid segmentid LLR\n".replace(" ", "\t") + SCORES.replace(" ", "\t"),
    ],
)
def test_score_formats_give_same_values(write_list_file, text):
    scores = read_scores(write_list_file(text))
    assert [row[:2] for row in get_rows(scores.trials)] == [row[:2] for row in ROWS]
    assert scores.values.tolist() == VALUES
    assert scores.kind == ("llr" if "LLR" in text else "unknown")


@pytest.mark.parametrize("text", ["1.5 target\n-1 nontarget\n", "1 1.5\n-1 -1\n", "1 1,5\n-1 -1\n"])
def test_unnamed_scores_cannot_be_joined(write_list_file, text):
    scores = read_scores(write_list_file(text))
    assert (scores.values.tolist(), scores.trials.labels.tolist()) == ([1.5, -1], [True, False])
    with pytest.raises(SpeakerIdError, match="name no trials"):
        scores.for_trials(Trials.from_rows(ROWS))


def test_numeric_speakers_do_not_imply_voxceleb(write_list_file):
    assert get_rows(read_trials(write_list_file("1 a target\n0 b nontarget\n")))[0] == (
        "1",
        "a",
        True,
    )
    assert read_scores(write_list_file("19 26 0.5\n26 19 1\n")).values.tolist() == [0.5, 1]


def test_format_resolves_ambiguous_list(write_list_file):
    path = write_list_file("1 a 0\n0 b 1\n")
    with pytest.raises(SpeakerIdError, match=r"line 1: .* could be .* pass format="):
        read_trials(path)
    assert get_rows(read_trials(path, "kaldi"))[0] == ("1", "a", False)
    assert get_rows(read_trials(path, "voxceleb"))[0] == ("a", "0", True)


TOOLKIT_TEMPLATES = {
    "wespeaker": "{model} {test} {score} {word} 11.2 9.7 0.31 0.28",
    "speechbrain": "{model} {test} {digit} {score}",
    "bob-bio 4": "{model} {real} {test} {score}",
    "bob-bio 5": "{model} {model}-m {real} {test} {score}",
    "bob-bio csv": "probe_subject_id probe_key bio_ref_subject_id score\n"
    "{real} {test} {model} {score}",
    "bob-bio key": "bio_ref_subject_id probe_subject_id key score\n{model} {real} {test} {score}",
    "bob-bio bare": "bio_ref_subject_id probe_subject_id score\n{model} {real} {score}",
}
TRANSFORMS = {
    "clean": lambda text: text,
    "commas": lambda text: text.replace(" ", ","),
    "semicolons": lambda text: text.replace(" ", ";").replace(".", ","),
    "tabs and capitals": lambda text: text.replace(" ", "\t").upper(),
    "empty rows": lambda text: text.replace("\n", "\r\n\r\n"),
    "title": lambda text: "Scores of the dev set\n\n" + text,
}


@pytest.mark.filterwarnings("ignore:.*skipped as a title")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("template", TOOLKIT_TEMPLATES.values(), ids=TOOLKIT_TEMPLATES)
@pytest.mark.parametrize("speakers", [("ann", "bob"), ("1", "0")], ids=["words", "digits"])
def test_other_toolkit_scores_are_read(write_list_file, template, transform, speakers):
    *lines, pattern = template.split("\n")
    for (model, real), score in zip(product(speakers, speakers), [1.5, 0.5, 2.5, 3.5], strict=True):
        label = {"digit": int(model == real), "word": "target" if model == real else "nontarget"}
        lines.append(pattern.format(model=model, real=real, test=f"{real}-x", score=score, **label))
    scores = read_scores(write_list_file(transform("\n".join(lines))))
    assert scores.values.tolist() == [1.5, 0.5, 2.5, 3.5]
    assert scores.trials.labels.tolist() == [True, False, False, True] and scores.trials.named


def test_bob_bio_allows_repeated_name_pairs(write_list_file):
    scores = read_scores(write_list_file("ann ann a1 1.5\nann ann a1 2.5\nann bob b1 0.5\n"))
    assert (scores.values.tolist(), scores.trials.labels.tolist()) == ([1.5, 2.5, 0.5], [1, 1, 0])


def test_corrupt_speechbrain_list_is_not_read_as_bob_bio(write_list_file):
    with pytest.raises(SpeakerIdError, match="line 3: 'l' is not a label"):
        read_scores(write_list_file("a a1 1 1.5\na b1 0 0.5\nb b1 l 2.5\n"))


SIDES = "modelid\tsegmentid\tside\nm\tx\ta\nm\tx\tB\n"


def test_nist_sides_round_trip_and_join_plain_scores(write_list_file, tmp_path):
    trials = pickle.loads(pickle.dumps(read_trials(write_list_file(SIDES))))
    assert trials.tests == ("x", "x-b")
    scores = read_scores(write_list_file("m x-b 2.5\nm x 1.5\n")).for_trials(trials)
    scores.write(tmp_path / "out.txt", "nist")
    written = (tmp_path / "out.txt").read_text().replace("\t", " ")
    assert written == "modelid segmentid side score\nm x a 1.5\nm x b 2.5\n"


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        ("x.sph,", [("x.sph", 1), ("x.sph", 2)]),
        ("x.sph,1", [("x.sph", 1), ("x.sph", 2)]),
        ("x.sph,1\nx.sph,2", [("x.sph", 1), ("x.sph", 2)]),
        ("x.wav,\nx-b.wav,1", [("x.wav", 1), ("x-b.wav", 1)]),
        ("x-a.wav,\nx-b.wav,", [("x-a.wav", 1), ("x-b.wav", 2)]),
    ],
)
def test_nist_side_is_channel_or_separate_recording(write_list_file, manifest, expected):
    catalog = Catalog(read_recordings(write_list_file("path,channel\n" + manifest)))
    recordings = [
        recording
        for name in read_trials(write_list_file(SIDES)).tests
        for recording in catalog.find(name)
    ]
    assert [(recording.path.name, recording.channel) for recording in recordings] == expected


def test_both_call_channels_are_scored_and_mono_file_lacks_side_b(
    write_list_file, system, speaker_corpus, tmp_path
):
    ann, bob = sorted(speaker_corpus.glob("*/day1/01.wav"))[:2]
    (left, rate), (right, _) = soundfile.read(ann), soundfile.read(bob)
    soundfile.write(tmp_path / "x.sph", np.stack([left, right], 1), rate, format="NIST")
    enroll = [Recording("m", ann)]
    sides = system.score(write_list_file(SIDES), enroll=enroll, test=tmp_path / "x.sph", jobs=1)
    mono_recordings = [Recording("x", ann), Recording("x-b", bob)]
    expected = system.score(write_list_file(SIDES), enroll=enroll, test=mono_recordings, jobs=1)
    np.testing.assert_allclose(sides.values, expected.values, atol=0.01)
    with pytest.warns(SpeakerIdWarning, match="no channel 2"):
        mono = system.score(write_list_file(SIDES), enroll=enroll, test=mono_recordings[:1], jobs=1)
    assert np.isnan(mono.values).tolist() == [False, True]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (None, "not-found"),
        ("a\0b", "unreadable"),
        ("1 a 0\n0 b 1\n", "ambiguous"),
        (SIDES + "m\tx-b\ta\n", "ambiguous"),
        ("a b c d\n", "invalid"),
    ],
)
def test_list_errors_have_codes(write_list_file, tmp_path, text, code):
    with pytest.raises(SpeakerIdError) as raised:
        read_trials(write_list_file(text) if text else tmp_path / "none.txt")
    assert raised.value.code == code


def test_title_is_skipped_with_warning(write_list_file):
    with pytest.warns(SpeakerIdWarning, match="line 1"):
        assert get_rows(read_trials(write_list_file("My dev trials\n" + TRIALS))) == ROWS


def test_duplicate_trial_is_removed_with_warning(write_list_file):
    with pytest.warns(SpeakerIdWarning, match="007 u1"):
        assert get_rows(read_trials(write_list_file(TRIALS + "007 u1 target\n"))) == ROWS


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_trials, "007 u9 targt\n" + TRIALS, "line 1: 'targt' is not a label"),
        (read_trials, "007 u9\n" + TRIALS, "line 1: expected 3 cells"),
        (read_trials, TRIALS + "1 u2", "line 4: expected 3 cells"),
        (read_trials, TRIALS + "007 u1 nontarget", "both target and nontarget: 007 u1"),
        (read_trials, TRIALS + "model test label\n" + TRIALS, "line 4"),
        (read_trials, "model,test\n", "no rows"),
        (read_trials, "model,test\na,\n", "line 2: '' is not a name"),
        (read_trials, SCORES, "line 1"),
        (read_scores, "a b target\nc d target\n", "line 1: expected"),
        (read_scores, SCORES + "a b nan\na c -inf\n", "2 non-finite scores: a b, a c"),
        (read_scores, SCORES + "1 u1 0.2\n", "1 repeated score: 1 u1"),
        (read_scores, SCORES + "a b NA\n", "line 4: 'NA' is not a number"),
        (read_scores, "ann bob b1 0.5\nAnn ann a1 1.5\n", "line 2: 'Ann' differs only in case"),
        (read_scores, "model,test,score\na,b,1,5\n", "line 2: expected 3 cells"),
    ],
)
def test_malformed_list_error_names_line_and_cause(write_list_file, read, text, message):
    with pytest.raises(SpeakerIdError, match=message):
        read(write_list_file(text))


def test_name_indices_are_consistent_across_blocks(write_list_file, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_CHARACTERS", 100)
    expected = [(f"m{i % 7}", f"t{i % 31}", i % 2 == 0) for i in range(200)]
    assert (
        get_rows(read_trials(write_list_file("".join(f"{m} {t} {k}\n" for m, t, k in expected))))
        == expected
    )


def test_list_is_read_from_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, SCORES.encode())
    os.close(write_descriptor)
    with os.fdopen(read_descriptor):
        assert read_scores(f"/dev/fd/{read_descriptor}").values.tolist() == VALUES


def test_scores_join_by_name(write_list_file):
    trials = Trials.from_rows([("Zoë", "a/1.wav"), ("bo", "a/1.wav"), ("bo", "b.wav")])
    text = unicodedata.normalize("NFD", "x y 9.5\nbo a\\1.wav 2\nZoë a\\1.wav 1\n")
    np.testing.assert_equal(
        read_scores(write_list_file(text)).for_trials(trials).values, [1, 2, np.nan]
    )


def test_select_drops_unused_names():
    selected = Trials.from_rows(ROWS).select(np.array([False, False, True]))
    assert (selected.models, selected.tests, get_rows(selected)) == (("1",), ("u1",), ROWS[2:])


def test_default_format_omits_nan_scores(tmp_path):
    Scores(Trials.from_rows(ROWS), [1 / 3, np.nan, 2], "llr").write(tmp_path / "s.txt")
    assert (tmp_path / "s.txt").read_text() == "007 u1 0.3333333333333333\n1 u1 2.0\n"


def test_sidecar_is_ignored_after_values_change(tmp_path):
    path = tmp_path / "s.txt"
    Scores(Trials.from_rows(ROWS), VALUES, "llr").write(path)
    path.write_text("\n".join(reversed(path.read_text().splitlines())))
    assert read_scores(path).kind == "llr"
    path.write_text(SCORES.replace("1.75", "1.5"))
    assert read_scores(path).kind == "unknown"
    Scores(Trials.from_rows(ROWS), VALUES, "raw").write(path)
    assert list(tmp_path.iterdir()) == [path]


def test_sidecar_preserves_model_and_settings(tmp_path):
    path, settings = tmp_path / "s.txt", {"relevance": "16"}
    Scores(Trials.from_rows(ROWS), VALUES, "raw", model="gmm-ubm", settings=settings).write(path)
    scores = read_scores(path)
    assert (scores.model, scores.settings) == ("gmm-ubm", settings)


def test_scores_appended_to_descriptor_keep_file_and_get_no_sidecar(tmp_path):
    path = tmp_path / "all.txt"
    path.write_text("earlier\n")
    with path.open("a") as file:
        Scores(Trials.from_rows(ROWS), VALUES, "llr").write(f"/dev/fd/{file.fileno()}")
    assert path.read_text() == "earlier\n" + SCORES
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", [" ann", "ann ", "a\tb", "a\rb", "Zo\udceb"], ids=ascii)
def test_name_that_would_not_round_trip_is_rejected(name, tmp_path):
    with pytest.raises(SpeakerIdError, match=r"model .* cannot be written to a list"):
        Trials.from_rows([(name, "u1", True)]).write(tmp_path / "trials.txt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", ["txt", "csv"])
def test_every_format_round_trips(tmp_path, suffix):
    special_rows = [("Ann Lee", "a,b.wav", True), ("=1+1", 'say "hi"', False), ("#", "c;d", False)]
    trials, path = Trials.from_rows(special_rows), tmp_path / f"list.{suffix}"
    for format in TRIAL_FORMATS:
        trials.write(path, format)
        assert get_rows(read_trials(path)) == special_rows
    for format in SCORE_FORMATS:
        Scores(trials, VALUES).write(path, format)
        scores = read_scores(path)
        assert scores.values.tolist() == VALUES
        assert scores.trials.models in (trials.models, ("",))


@pytest.mark.skipif(not shutil.which("compute-eer"), reason="Kaldi is not installed")
def test_kaldi_compute_eer_reads_export(tmp_path):
    trials = Trials.from_rows((f"m{i}", f"t{i}", i % 2) for i in range(4000))
    result = evaluate(Scores(trials, np.random.default_rng(0).normal(2 * trials.labels)))
    result.export(tmp_path / "export.txt")
    kaldi = subprocess.run(
        ["compute-eer", tmp_path / "export.txt"], capture_output=True, check=True
    )
    assert float(kaldi.stdout) / 100 == pytest.approx(result.eer, abs=0.001)


@settings(max_examples=150)
@given(
    st.sampled_from(
        [TRIALS, SCORES, "model,test,score,label\na,b,1.5,1\na,c,0,0\n", "1 2\n-1 .5\n"]
    ),
    st.lists(
        st.tuples(st.integers(0, 50), st.integers(0, 6), st.text(' \n\t,;"#.-1e\0é', max_size=3))
    ),
)
def test_corrupt_lists_give_result_or_speakerid_error(tmp_path_factory, text, edits):
    for index, length, new in edits[:4]:
        text = text[:index] + new + text[index + length :]
    path = tmp_path_factory.getbasetemp() / "corrupt.txt"
    path.write_text(text, encoding="utf-8")
    with warnings.catch_warnings(action="ignore", category=SpeakerIdWarning):
        with suppress(SpeakerIdError):
            assert all(model and test for model, test, _ in get_rows(read_trials(path)))
        with suppress(SpeakerIdError):
            assert 0 <= evaluate(path, intervals=False).eer <= 1
