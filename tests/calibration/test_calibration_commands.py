import json

import numpy as np
import pytest

import speakerid as sid


def test_unmeasured_rate_is_marked_as_extrapolated(cli, model_path, speaker_corpus):
    command = "compare", *sorted(speaker_corpus.rglob("*.wav"))[:2], "--model", model_path, "--json"
    measured, extrapolated = cli(*command, "--far", 0.1), cli(*command, "--far", 1e-6)
    assert not json.loads(measured.out)["extrapolated"] and not measured.err
    assert json.loads(extrapolated.out)["extrapolated"] and "extrapolated" in extrapolated.err
    assert json.loads(extrapolated.out)["threshold"] > json.loads(measured.out)["threshold"]
    assert cli(*command, "--far", 1).status == 2


def test_uncalibrated_model_gives_score_without_decision(cli, system, speaker_corpus, tmp_path):
    system.save(tmp_path / "model.sid")
    clip = next(speaker_corpus.rglob("*.wav"))
    result = cli("compare", clip, clip, "--model", tmp_path / "model.sid", "--json")
    decision = json.loads(result.out)
    assert decision["score"] > 3
    assert decision["llr"] is decision["threshold"] is decision["accepted"] is None
    assert result.status == 2 and "speakerid calibrate" in result.err


@pytest.mark.usefixtures("one_simulated_channel")
def test_gmm_ubm_can_be_calibrated(cli, background_corpus, trial_arguments, split, tmp_path):
    raw_path, calibrated_path = tmp_path / "raw.sid", tmp_path / "calibrated.sid"
    sid.train(background_corpus, method="gmm-ubm", n_components=16).save(raw_path)
    result = cli("calibrate", *trial_arguments, "--model", raw_path, "--out", calibrated_path)
    assert result.status == 0 and "48 target" in result.out
    scores = sid.load(calibrated_path).score(split.trials, enroll=split.enroll, test=split.test)
    assert sid.evaluate(scores, intervals=False).cllr < 0.6


def test_too_few_trials_raise(system, split):
    with pytest.raises(sid.SpeakerIdError, match="at least 30 target"):
        system.calibrate(split.trials.select(np.arange(99)), enroll=split.enroll, test=split.test)
