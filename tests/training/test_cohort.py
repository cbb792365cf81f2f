import numpy as np

import speakerid as sid
from speakerid.training import cohort


def test_channel_models_are_appended_at_the_min_speaker_count(build_corpus, monkeypatch):
    corpus = build_corpus(speakers=15, sessions=1, clips=1, seconds=2, seed=5)

    def train_cohort(jobs):
        system = sid.train(corpus, n_components=8, frontends=[{"high": 3900}], jobs=jobs)
        return system.fusion.streams[0].cohort.models.astype(float)

    speaker_models = train_cohort(jobs=1)
    monkeypatch.setattr(cohort, "MIN_SPEAKERS_FOR_CHANNELS", 15)
    models = train_cohort(jobs=1)
    assert len(models) == len(speaker_models) + 5
    assert np.array_equal(models[: len(speaker_models)], speaker_models)
    assert np.array_equal(models, train_cohort(jobs=2))
    expected_norm = np.linalg.norm(speaker_models[0])
    np.testing.assert_allclose(np.linalg.norm(models, axis=1), expected_norm, rtol=0.02)
