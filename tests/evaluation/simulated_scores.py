"""Scores with known statistics, for the evaluation tests."""

from dataclasses import replace

import numpy as np

from speakerid.data.scores import Scores
from speakerid.data.trials import Trials


def simulate_scores(seed, speakers=30, clips=8):
    """Simulate a full score matrix with per-speaker and per-speaker-pair random effects."""
    rng = np.random.default_rng(seed)
    model, test = np.divmod(np.arange(speakers**2 * clips, dtype=np.int32), speakers * clips)
    test_speaker = test // clips
    target_effect, model_effect, test_effect = rng.normal(size=(3, speakers))
    pair = rng.normal(size=(speakers, speakers))[model, test_speaker]
    impostor = (model_effect[model] + test_effect[test_speaker] + pair) / np.sqrt(3)
    effect = np.where(model == test_speaker, target_effect[model], impostor)
    values = 2.5 * (model == test_speaker) + (effect + rng.normal(size=len(model))) / np.sqrt(2)
    models = tuple(f"s{i}" for i in range(speakers))
    tests = tuple(f"s{i // clips}-{i % clips}" for i in range(speakers * clips))
    return Scores(Trials(models, tests, model, test, model == test_speaker), values)


def add_noise(scores, standard_deviation, seed=1):
    noise = np.random.default_rng(seed).normal(0, standard_deviation, len(scores))
    return replace(scores, values=scores.values + noise)
