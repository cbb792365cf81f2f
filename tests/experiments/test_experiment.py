import csv
import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import soxr

import speakerid as sid
from speakerid.evaluation import bootstrap
from speakerid.experiments import cached_scoring, runner
from speakerid.experiments.cached_scoring import CachedScorer
from speakerid.features.store import Store
from speakerid.gmm.em import EM


@pytest.fixture(autouse=True)
def reduced_resample_count(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 20)


@pytest.fixture
def no_output_plots(monkeypatch):
    monkeypatch.setattr(runner, "_write_results", lambda experiment: None)


@pytest.fixture
def evaluation_corpus(speaker_corpus, tmp_path):
    """A writable copy of 4 speakers, each with 2 sessions of 2 recordings."""
    for path in speaker_corpus.glob("voice2-0[1-4]/day[12]"):
        shutil.copytree(path, tmp_path / "speakers" / path.relative_to(speaker_corpus))
    return tmp_path / "speakers"


@pytest.fixture
def call_counts(monkeypatch):
    """Count the calls of the frontend, statistics accumulation, EM and `System.score`."""
    counts = Counter()

    def count_calls(owner, name, key):
        function = getattr(owner, name)

        def call(*arguments, **options):
            counts[key] += 1
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, call)

    count_calls(sid.Frontend, "frames", "frames")
    count_calls(cached_scoring, "_accumulate_statistics", "statistics")
    count_calls(EM, "run", "em")
    count_calls(sid.System, "score", "scoring")
    return counts


def test_command_reuses_features_ubms_and_statistics(
    cli, background_corpus, evaluation_corpus, tmp_path, call_counts
):
    for component_count in 4, 8:
        sid.train(
            background_corpus,
            method="gmm-ubm",
            n_components=component_count,
            calibrate=False,
            jobs=1,
        )
    em_count, training_frames_count = call_counts["em"], call_counts["frames"] // 2
    call_counts.clear()

    directory = tmp_path / "results"
    command = "experiment", background_corpus, evaluation_corpus, "--out", directory, "--jobs", 1
    command += "--vary", "components=4,8", "--vary", "relevance=2,16", "--set", "top=2", "--json"
    result = cli(*command)
    assert result.status == 0, result.err
    assert call_counts == {
        "frames": training_frames_count + 16,
        "em": em_count,
        "statistics": 2 * 8,
        "scoring": 4,
    }
    systems = list(map(json.loads, result.out.splitlines()))
    assert [system["name"] for system in systems] == [
        f"components={component_count}, relevance={relevance}"
        for component_count in (4, 8)
        for relevance in (2, 16)
    ]
    assert {system["settings"]["top"] for system in systems} == {"2"}
    rows = list(csv.DictReader((directory / "results.csv").read_text().splitlines()))
    assert [float(row["eer"]) for row in rows] == [system["eer"] for system in systems]
    assert "\n8 & 16 & " in (directory / "results.tex").read_text()
    assert "EER against relevance" in (directory / "report.html").read_text()
    assert (directory / "plots/eer-by-components.pdf").read_bytes().startswith(b"%PDF")

    expected = sid.load(directory / "models/components-8_relevance-2.sid").score(
        directory / "trials.txt", enroll=directory / "enroll.csv", test=directory / "test.csv"
    )
    actual = sid.read_scores(directory / "scores/components-8_relevance-2.txt")
    assert actual.for_trials(expected.trials).values == pytest.approx(expected.values, abs=1e-5)


@pytest.mark.usefixtures("no_output_plots")
def test_interrupted_run_resumes(background_corpus, evaluation_corpus, tmp_path, call_counts):
    def run_grid():
        corpora = background_corpus, evaluation_corpus
        grid = {"relevance": [2, 8, 32]}
        return sid.run_experiment(*corpora, vary=grid, components=4, out=tmp_path / "out", jobs=1)

    def evaluate_or_interrupt(*arguments, **options):
        if call_counts["scoring"] == 2:
            raise KeyboardInterrupt
        return sid.evaluate(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "evaluate", evaluate_or_interrupt)
        run_grid()
    call_counts.clear()
    assert len(run_grid().evaluations) == 3
    assert call_counts == {"scoring": 1}


@pytest.mark.usefixtures("no_output_plots")
def test_changed_audio_invalidates_cache_and_unusable_audio_is_rejected(
    background_corpus, evaluation_corpus, tmp_path
):
    split = sid.split_trials(evaluation_corpus)
    options = {"trials": split.trials, "enroll": split.enroll, "test": split.test, "components": 4}
    [before] = sid.run_experiment(background_corpus, out=tmp_path / "out", **options).evaluations
    soundfile.write(split.test[0].path, np.zeros(16_000), 16_000)
    with pytest.warns(sid.SpeakerIdWarning) as caught:
        [after] = sid.run_experiment(background_corpus, out=tmp_path / "out", **options).evaluations
    assert (before.name, before.missing, after.missing) == ("gmm-ubm", 0, 4)
    assert "count as rejected" in str(caught[-1].message)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "gmm-ubm", "adapt": ("means", "variances"), "norm": "s"},
        {"method": "isv", "augment": False, "frontends": [{}, {"high": 3900, "n_filters": 24}]},
    ],
    ids=lambda options: options["method"],
)
def test_cached_scores_match_system_score(background_corpus, evaluation_corpus, tmp_path, options):
    split = sid.split_trials(evaluation_corpus)
    for recording in split.enroll[0], split.test[-1]:  # Resample two recordings to 8 kHz.
        samples, rate = soundfile.read(recording.path)
        soundfile.write(recording.path, soxr.resample(samples, rate, 8000), 8000)
    enroll = [*split.enroll, replace(split.enroll[-1], id="duplicate")]
    system = sid.train(background_corpus, n_components=8, calibrate=False, **options)
    expected = system.score(split.trials, enroll=enroll, test=split.test)
    actual = CachedScorer(split.trials, enroll, split.test, Store(tmp_path)).score(system)
    assert actual.values == pytest.approx(expected.values, abs=1e-3)
    assert (actual.kind, actual.model) == (expected.kind, expected.model)


@pytest.mark.usefixtures("no_output_plots")
def test_dask_scores_equal_local_scores(background_corpus, evaluation_corpus, tmp_path):
    distributed = pytest.importorskip("distributed")

    def score_grid(name, **options):
        corpora = background_corpus, evaluation_corpus
        experiment = sid.run_experiment(*corpora, components=4, out=tmp_path / name, **options)
        return experiment.evaluations[0].scores.values

    with distributed.Client(processes=False, n_workers=2, dashboard_address=None) as client:
        actual = score_grid("dask", scheduler=client)
    assert actual == pytest.approx(score_grid("local"))


@pytest.mark.usefixtures("no_output_plots")
def test_several_grids_are_labelled_against_the_baseline(
    background_corpus, evaluation_corpus, tmp_path
):
    grids = [{"top": [5, 1]}, {"relevance": [10, 4]}]  # 5 and 10 are the defaults.
    experiment = sid.run_experiment(
        background_corpus, evaluation_corpus, vary=grids, components=8, out=tmp_path / "out"
    )
    assert [result.name for result in experiment.evaluations] == [
        "baseline",
        "top=1",
        "relevance=4",
    ]
    assert experiment.evaluations[1].varied_settings == {"top": "1", "relevance": "10"}


@pytest.mark.usefixtures("no_output_plots")
def test_training_on_evaluation_audio_warns(evaluation_corpus, tmp_path):
    with pytest.warns(sid.SpeakerIdWarning, match="16 enrollment or test recordings are also"):
        sid.run_experiment(evaluation_corpus, evaluation_corpus, components=4, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--vary relevance", "expected one KEY=VALUES"),
        ("--vary relevance=4,top=1", "expected one KEY=VALUES"),
        ("--vary relevance=4,x", "relevance is 'x'; expected a number"),
        ("--set top=1,2", "--set top has 2 values (1, 2); expected exactly one"),
        ("--set top=1 --vary top=2,3", "both --set and --vary"),
        ("--test speakers", "either speakers, or all three"),
        ("--out .", "report.html: the path exists and was not created by an earlier experiment"),
    ],
)
def test_invalid_options_write_nothing(
    cli, background_corpus, evaluation_corpus, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report.html").write_text("another report")
    result = cli("experiment", background_corpus, "speakers", "--out", "out", *options.split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "speakers"]
