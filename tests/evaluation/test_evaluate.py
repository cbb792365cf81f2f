import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtr
from simulated_scores import add_noise, simulate_scores

import speakerid as sid
from speakerid.data.scores import Scores
from speakerid.data.tables import write_table
from speakerid.data.trials import Trials
from speakerid.errors import SpeakerIdError, SpeakerIdWarning
from speakerid.evaluation import bootstrap, compare, metrics

TRUE_EER = ndtr(-1.25)  # Both classes of `simulate_scores` have variance 1, and lie 2.5 apart.


@pytest.fixture(autouse=True)
def reduced_resample_count(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 200)


def test_intervals_cover_the_true_eer(monkeypatch):
    for name in "compute_min_cllr", "compute_min_dcf":  # Slow, and unused here.
        monkeypatch.setattr(metrics.Roc, name, lambda *_: 0.0)
    intervals = np.array([sid.evaluate(simulate_scores(seed)).eer_interval for seed in range(150)])
    assert 0.90 <= np.mean((intervals[:, 0] <= TRUE_EER) & (intervals[:, 1] >= TRUE_EER)) <= 0.98


def test_resamples_match_naive_bootstrap(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 3)
    result = sid.evaluate(simulate_scores(0, 8), llr=True, p_target=0.3)
    model, test, labels = result.speakers.model_speaker, result.speakers.test_speaker, result.labels
    rng = np.random.default_rng(0)
    rng.random(len(labels), np.float32)  # Consumed by the subsampling.
    for run in range(3):
        speaker_counts = np.bincount(rng.integers(8, size=8), minlength=8)
        copies = np.where(
            labels, speaker_counts[model], speaker_counts[model] * speaker_counts[test]
        )
        classes = [np.repeat(result.scores.values[k], copies[k]) for k in (labels, ~labels)]
        for metric, values in result.bootstrap.values.items():
            costs = {"p_target": 0.3} if "dcf" in metric else {}
            assert values[run] == pytest.approx(getattr(metrics, metric)(*classes, **costs))


def test_subsampling_preserves_interval(monkeypatch):
    scores = simulate_scores(0, 60, 20)
    exact_interval = sid.evaluate(scores).eer_interval
    monkeypatch.setattr(bootstrap, "EXACT_TRIAL_COUNT", 3000)
    assert sid.evaluate(scores).eer_interval == pytest.approx(exact_interval, abs=0.003)


def test_results_are_invariant_to_row_order(tmp_path):
    scores = simulate_scores(0, 10)
    scores = replace(scores, values=scores.values.round(1), kind="llr")
    rng = np.random.default_rng(0)
    scores.select(rng.permutation(len(scores))).write(tmp_path / "scores")
    scores.trials.select(rng.permutation(len(scores))).write(tmp_path / "trials")
    shuffled = sid.evaluate(tmp_path / "scores", tmp_path / "trials")
    assert shuffled.to_dict() == sid.evaluate(scores).to_dict()


def test_paired_test_detects_difference_despite_overlapping_intervals():
    scores = simulate_scores(0, clips=20)
    baseline, worse = sid.evaluate(scores), sid.evaluate(add_noise(scores, 0.5))
    assert worse.eer_interval[0] < baseline.eer_interval[1]
    test = compare(baseline, worse)
    assert test.difference == worse.eer - baseline.eer
    assert test.interval[0] > 0
    assert test.p_value < 0.05
    assert compare(baseline, baseline).p_value == 1
    with pytest.raises(SpeakerIdError, match="cannot be compared"):
        compare(baseline, sid.evaluate(scores.select(np.arange(1, len(scores)))))


def test_cllr_requires_llrs():
    scores = simulate_scores(0, 5)
    assert (sid.evaluate(scores).cllr, sid.evaluate(scores).act_dcf) == (None, None)
    result = sid.evaluate(scores, llr=True)
    assert result.cllr == metrics.cllr(*result.scores_by_class)
    with pytest.raises(SpeakerIdError, match="not LLRs"):
        sid.evaluate(replace(scores, kind="raw"), llr=True)


def test_failed_trials_are_never_dropped():
    trials = Trials.from_rows([("a", "a1", 1), ("b", "b1", 1), ("a", "b1", 0), ("b", "a1", 0)])
    scores = Scores(trials, [5, np.nan, np.nan, 0], "llr", {"b1": "b1.wav: is silent"})
    with pytest.raises(SpeakerIdError, match=r"2 of 4 trials: b b1, a b1 .*is silent"):
        sid.evaluate(scores)
    with pytest.warns(SpeakerIdWarning, match="rejected"):
        result = sid.evaluate(scores, missing="reject")
    assert (result.eer, result.act_dcf, result.cllr, result.missing) == (0.5, 0.5, None, 2)
    assert result.identification == {1: 0.5, 5: 0.5}
    json.dumps(result.to_dict(), allow_nan=False)


def test_identification_requires_full_score_matrix():
    scores = simulate_scores(0, 6)
    best = scores.values.reshape(6, -1).argmax(axis=0)
    assert sid.evaluate(scores).identification[1] == np.mean(best == np.repeat(range(6), 8))
    assert sid.evaluate(scores.select(np.arange(1, len(scores)))).identification is None


def test_file_used_as_model_and_test_has_one_speaker():
    rows = [("a1", "a2", 1), ("a2", "a3", 1), ("b1", "b2", 1), ("a3", "b1", 0)]
    assert sid.evaluate(Scores(Trials.from_rows(rows), [3, 1, 2, 0])).bootstrap.speaker_count == 2


@pytest.fixture
def input_directory(tmp_path, monkeypatch):
    """Two score files, their trials and manifests, in the working directory."""
    monkeypatch.chdir(tmp_path)
    scores = simulate_scores(0, 8)
    scores.write("a.txt")
    add_noise(scores, 2).write("b.txt")
    scores.trials.write("trials.txt")
    for path, names in ("enroll.csv", scores.trials.models), ("test.csv", scores.trials.tests):
        attributes = [("f", "hall"), ("m", "den"), ("F", "hall"), ("male", "den")]
        rows = [(f"{name}.wav", f"<b>{name[1]}", *attributes[int(name[1]) % 4]) for name in names]
        write_table(path, rows, ["path", "speaker", "sex", "room"])
    return tmp_path


def test_breakdown_by_a_manifest_column(input_directory):
    result = sid.evaluate("a.txt", "trials.txt", enroll="enroll.csv", test="test.csv")
    assert list(result.breakdown) == ["sex", "room (model)", "room (test)"]
    scores = simulate_scores(0, 8)
    hall = sid.evaluate(scores.select(scores.trials.model_index % 2 == 0))
    assert result.breakdown["room (model)"]["hall"].eer == hall.eer


@pytest.mark.parametrize("manifests", [["enroll", "test"], ["enroll"], ["test"]])
def test_breakdown_by_sex_uses_same_sex_trials(input_directory, manifests):
    result = sid.evaluate("a.txt", "trials.txt", **{side: f"{side}.csv" for side in manifests})
    scores = simulate_scores(0, 8)
    model, test_speaker = scores.trials.model_index, scores.trials.test_index // 8
    assert list(result.breakdown["sex"]) == ["f", "m"]
    for parity, group in enumerate(result.breakdown["sex"].values()):
        expected = sid.evaluate(scores.select((model % 2 == parity) & (test_speaker % 2 == parity)))
        assert (group.targets, group.nontargets, group.eer) == (32, 96, expected.eer)


def test_report_lists_model_and_input_files(cli, input_directory):
    replace(simulate_scores(0, 8), kind="raw", model="isv <1234>").write("a.txt")
    options = "--trials trials.txt --enroll enroll.csv --test test.csv --report r.html --json"
    run = cli("evaluate", "a.txt", "b.txt", *options.split(), "--no-intervals")
    assert [json.loads(line)["model"] for line in run.out.splitlines()] == ["isv <1234>", None]
    sources = re.findall(r"<dt>(\w+)</dt><dd>(.*)</dd>", (input_directory / "r.html").read_text())
    assert sources[:6] == [
        ("Model", "isv &lt;1234&gt;"),
        ("Scores", "a.txt"),
        ("Trials", "trials.txt"),
        ("Enrollment", "enroll.csv"),
        ("Test", "test.csv"),
        ("Model", "Not recorded with the scores"),
    ]
    shutil.copy("b.txt", "a.txt")
    assert sid.evaluate("a.txt", "trials.txt").scores.model is None


def test_primary_cost_matches_worked_example(cli, tmp_path):
    # The thresholds ln(19), ln(99) and ln(199) are 2.9, 4.6 and 5.3.
    path = tmp_path / "llrs.txt"
    path.write_text(
        "6 target\n5 target\n4 target\n3 target\n4.8 nontarget\n" + "0 nontarget\n" * 99
    )
    result = json.loads(cli("evaluate", path, "--llr", "--json", "--no-intervals").out)
    assert result["primary_cost"] == pytest.approx(((0.5 + 99 * 0.01) + 0.75) / 2)
    assert result["min_primary_cost"] == pytest.approx(0.5)
    options = "--llr --json --no-intervals --primary-prior 0.01 --primary-prior 0.05"
    result = json.loads(cli("evaluate", path, *options.split()).out)
    assert result["primary_cost"] == pytest.approx(((0.5 + 99 * 0.01) + 19 * 0.01) / 2)
    assert result["min_primary_cost"] == pytest.approx((0.5 + 19 * 0.01) / 2)
    assert sid.evaluate(path).primary_cost is None


def test_speaker_labels_that_contradict_trials_are_ignored(input_directory):
    (input_directory / "test.csv").write_text(
        re.sub(r"<b>\d", "clean", (input_directory / "test.csv").read_text())
    )
    with pytest.warns(SpeakerIdWarning, match="speaker labels are ignored"):
        assert sid.evaluate("a.txt", "trials.txt", test="test.csv").bootstrap.speaker_count == 8


def test_command_prints_json(cli, input_directory):
    run = cli("evaluate", "a.txt", "b.txt", "--trials", "trials.txt", "--json")
    first, second = map(json.loads, run.out.splitlines())
    assert first["eer_interval"][0] < first["eer"] < first["eer_interval"][1]
    assert (first["targets"], first["nontargets"], first["cllr"]) == (64, 448, None)
    assert second["comparison"]["eer"]["difference"] == second["eer"] - first["eer"]


def test_report_is_self_contained_and_escapes_names(cli, input_directory):
    (input_directory / "b.txt").rename("<script>$_^$.txt")
    options = "--trials trials.txt --enroll enroll.csv --test test.csv --llr --report r.html"
    run = cli("evaluate", "a.txt", "<script>$_^$.txt", *options.split())
    page = (input_directory / "r.html").read_text()
    assert re.search(r"a.txt +(\S+%)", run.out)[1] in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 4
    assert "&lt;script&gt;" in page
    assert "&lt;b&gt;" in page
    assert "<script" not in page


def test_plots_are_saved_in_each_format(cli, input_directory):
    options = "--llr --plot p.png --plot-scores p.svg --plot-tippett p.pdf --no-intervals"
    assert cli("evaluate", "a.txt", "--trials", "trials.txt", *options.split()).status == 0
    for name, start in ("p.png", b"\x89PNG"), ("p.svg", b"<?xml"), ("p.pdf", b"%PDF"):
        assert (input_directory / name).read_bytes().startswith(start)


@pytest.mark.parametrize("values", [[1, 1, 1, 1], [2, 2, 0, 0], [0, 0, 2, 2], [1e300, 1, 0, 0]])
def test_report_handles_degenerate_scores(tmp_path, values):
    trials = Trials.from_rows([("a", "a1", 1), ("b", "b1", 1), ("a", "b1", 0), ("b", "a1", 0)])
    result = sid.evaluate(Scores(trials, values))
    result.write_report(tmp_path / "r.html")
    assert f"{result.eer:.2%}" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--trials"),
        ("--trials nowhere.txt", "nowhere.txt: cannot read"),
        ("--trials trials.txt --export a.txt", "also an input"),
        ("--trials trials.txt --plot p.gif", ".png"),
        ("--trials trials.txt --plot p.png --plot-tippett t.png", "needs LLRs"),
        ("--trials trials.txt --test test.csv --by age", "no recording has a column 'age'"),
        ("--trials trials.txt --far 5", "between 0 and 1"),
        ("--trials trials.txt --format sidekit", "sidekit"),
        ("--trials trials.txt --plot p.png --export e.txt --export-format sidekit", "sidekit"),
        ("--trials trials.txt --plot p.png --table t.xlsx", "expected .csv, .md or .tex"),
        ("--trials trials.txt --table t.md --table t.md", "two outputs"),
        ("--trials trials.txt --label a --label b", "expected 1, one for each score file"),
        ("b.txt --trials trials.txt --label a --label a", "distinct"),
    ],
)
def test_invalid_options_write_nothing(cli, input_directory, options, message):
    before = set(input_directory.iterdir())
    run = cli("evaluate", "a.txt", *options.split())
    assert (run.status, run.out, set(input_directory.iterdir())) == (2, "", before)
    assert message in run.err


def test_missing_scores_fail_or_count_as_rejected(cli, input_directory):
    (input_directory / "a.txt").write_text(
        (input_directory / "a.txt").read_text().split("\n", 7)[7]
    )
    run = cli("evaluate", "a.txt", "--trials", "trials.txt")
    assert run.status == 2
    assert "no score for 7 of 512 trials: s0 s0-0, s0 s0-1" in run.err
    options = "--trials trials.txt --missing reject --json --llr --report r.html --export e.txt"
    result = json.loads(cli("evaluate", "a.txt", *options.split()).out)
    assert (result["targets"], result["missing"]) == (64, 7)
    assert sid.evaluate("e.txt").eer == result["eer"]
