"""The options of ``score`` and ``calibrate`` that change a model."""

import pytest

import speakerid as sid


def test_score_overrides_map_settings(cli, background_corpus, split, trial_arguments, tmp_path):
    options = {"method": "gmm-ubm", "n_components": 8, "calibrate": False}
    sid.train(background_corpus, out=tmp_path / "ubm.sid", **options)
    retrained = sid.train(
        background_corpus, relevance=2, adapt=("means", "variances"), top=None, **options
    )
    expected = retrained.score(split.trials, enroll=split.enroll, test=split.test)

    map_options = "--relevance", 2, "--adapt", "means,variances", "--top", 0
    paths = "--model", tmp_path / "ubm.sid", "--out", tmp_path / "scores.txt"
    assert cli("score", *trial_arguments, *paths, *map_options).status == 0
    actual = sid.read_scores(tmp_path / "scores.txt").for_trials(split.trials)
    assert actual.values == pytest.approx(expected.values)
    assert (actual.settings["relevance"], actual.settings["top"]) == ("2", "all")


def test_score_rejects_map_settings_for_other_methods(cli, model_path, trial_arguments, tmp_path):
    paths = "--model", model_path, "--out", tmp_path / "scores.txt"
    result = cli("score", *trial_arguments, *paths, "--relevance", 4)
    assert (result.status, list(tmp_path.iterdir())) == (2, [])
    assert "gmm-ubm" in result.err


@pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")
@pytest.mark.usefixtures("one_simulated_channel")
def test_calibrate_needs_force_to_remove_the_llrs_of_a_database(
    cli, model_path, split, trial_arguments, tmp_path
):
    database_path, trials_path = tmp_path / "speakers.db", tmp_path / "nontargets.txt"
    sid.SpeakerDatabase(database_path, model_path).enroll("ann", split.enroll[0])
    is_selected = ~split.trials.labels & (split.trials.test_index % 4 == 0)
    split.trials.select(is_selected).write(trials_path)
    command = "calibrate", trials_path, *trial_arguments[1:], "--db", database_path

    result = cli(*command)
    assert (result.status, result.out) == (2, "")
    assert "LLRs" in result.err and "--force" in result.err
    assert sid.SpeakerDatabase(database_path).system.score_kind == "llr"

    assert cli(*command, "--force").status == 0
    assert sid.SpeakerDatabase(database_path).system.score_kind != "llr"
