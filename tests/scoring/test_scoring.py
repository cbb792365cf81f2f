import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import soxr

import speakerid as sid
from speakerid.scoring import batch
from speakerid.scoring.fusion import Role


def score_split(system, split, **options):
    return system.score(split.trials, enroll=split.enroll, test=split.test, **options)


def test_the_cli_and_python_give_the_same_scores(
    cli, trial_arguments, model_path, calibrated_system, split, tmp_path
):
    path = tmp_path / "scores"
    assert cli("score", *trial_arguments, "--model", model_path, "--out", path).status == 0
    scores = sid.read_scores(path)
    assert scores.kind == "llr" and scores.settings["method"] == "isv"
    assert np.array_equal(scores.values, score_split(calibrated_system, split).values)
    result = cli("evaluate", path, "--trials", trial_arguments[0], "--json")
    assert json.loads(result.out)["cllr"] < 0.5


def test_scores_are_independent_of_worker_count_and_batch_size(system, split, monkeypatch):
    split = replace(split, trials=split.trials.select(split.trials.test_index < 12))
    expected = score_split(system, split, jobs=1).values
    monkeypatch.setattr(batch, "MAX_MODEL_BYTES", 5 * system.fusion.empty_model.nbytes)
    assert np.array_equal(score_split(system, split, jobs=3).values, expected)


def test_trials_between_files_match_compare(calibrated_system, speaker_corpus):
    first, second = "voice2-01/day1/01.wav", "voice2-01/day2/01.wav"
    trials = sid.Trials.from_rows([(first, second), (second, first)])
    scores = calibrated_system.score(trials, enroll=speaker_corpus, test=speaker_corpus).values
    decision = calibrated_system.compare(speaker_corpus / first, speaker_corpus / second)
    assert scores[0] == pytest.approx(decision.llr)
    assert scores[1] == pytest.approx(scores[0], abs=0.05)


def test_unusable_clips_are_listed_and_the_rest_scored(cli, speaker_corpus, model_path, tmp_path):
    tests = shutil.copytree(speaker_corpus / "voice2-01" / "day1", tmp_path / "test")
    soundfile.write(tests / "quiet.wav", np.zeros(9000), 8000)
    trials_path, scores_path = tmp_path / "trials", tmp_path / "scores"
    options = "--enroll", speaker_corpus, "--test", tests, "--model", model_path
    trials_path.write_text("voice2-01 01\nvoice2-01 quiet\nvoice2-02 02\n")
    result = cli("score", trials_path, *options, "--out", scores_path)
    assert result.status == 2 and "quiet.wav: is silent" in result.err
    assert sid.read_scores(scores_path).trials.tests == ("01", "02")

    saved_bytes = scores_path.read_bytes()
    trials_path.write_text("voice2-01 01\nnobody 02\n")
    result = cli("score", trials_path, *options, "--out", scores_path)
    assert result.status == 2 and "nobody" in result.err
    assert scores_path.read_bytes() == saved_bytes


def test_score_command_does_not_overwrite_input_files(
    cli, trial_arguments, model_path, speaker_corpus
):
    audio_path = next(speaker_corpus.rglob("*.wav"))
    for path in trial_arguments[0], trial_arguments[2], model_path, audio_path:
        saved_bytes = path.read_bytes()
        result = cli("score", *trial_arguments, "--model", model_path, "--out", path)
        assert result.status == 2 and "also an input" in result.err
        assert path.read_bytes() == saved_bytes


def test_only_narrowband_streams_score_a_trial_with_telephone_audio(system, speech, speaker_corpus):
    wideband, call = next(speaker_corpus.rglob("*.wav")), (soxr.resample(speech, 2, 1), 8000)
    streams = tuple(fused for fused in system.fusion.streams if fused.stream.frontend.is_narrow)
    expected = sid.System(replace(system.fusion, streams=streams)).compare(call, wideband).score
    for decision in system.compare(call, wideband), system.compare(wideband, call):
        assert decision.narrowband and decision.score == pytest.approx(expected, abs=0.02)
    assert not system.compare((speech, 16_000), wideband).narrowband


def test_wideband_test_role_skips_streams_without_changing_scores(system, speech, speaker_corpus):
    fusion = system.fusion
    model = fusion.model(fusion.accumulate(next(speaker_corpus.rglob("*.wav"))).stats)
    assert Role.for_test(model) is Role.WIDEBAND_TEST
    stats = {role: fusion.accumulate((speech, 16_000), role=role).stats for role in Role}
    assert len({fusion.score(model, fusion.probe(stats[role])).scores.item() for role in Role}) == 1
    is_accumulated = [stream.n_frames > 0 for stream in stats[Role.WIDEBAND_TEST].streams]
    assert is_accumulated == [fused.wideband_weight > 0 for fused in fusion.streams]


def test_precomputed_features_score_like_their_audio(
    cli, background_corpus, split, trial_arguments, tmp_path
):
    sources = {"train": background_corpus, "enroll": trial_arguments[2], "test": trial_arguments[4]}
    for name, data in sources.items():
        assert cli("features", data, "--out", tmp_path / name / "feats.scp").status == 0
    feature_lists = {"enroll": tmp_path / "enroll", "test": tmp_path / "test"}
    from_features, from_audio = (
        sid.train(data, method="gmm-ubm", n_components=8)
        for data in (tmp_path / "train", background_corpus)
    )
    frames = np.concatenate([*map(sid.Frontend().read, background_corpus.rglob("*.wav"))])
    expected = from_audio.ubm.log_likelihoods(frames).mean()
    assert from_features.ubm.log_likelihoods(frames).mean() == pytest.approx(expected, abs=0.3)
    assert from_features.training.speakers == 16

    from_audio.save(tmp_path / "model.sid")
    assert cli("export", tmp_path / "model.sid", "--out", tmp_path / "final.dubm").status == 0
    kaldi_system = sid.load(tmp_path / "final.dubm")
    scores = kaldi_system.score(split.trials, **feature_lists)
    np.testing.assert_allclose(scores.values, score_split(from_audio, split).values, atol=1e-3)
    with pytest.raises(sid.AudioError, match="no frontend"):
        kaldi_system.embed(split.test[0])

    scores = sid.train(tmp_path / "train", n_components=8).score(split.trials, **feature_lists)
    assert sid.evaluate(scores, intervals=False).eer < 0.25
