"""The PyTorch recipe that trains the VAD."""

import importlib
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from signals import synthesize_noise

from speakerid.data.synthetic import SyntheticSpeaker
from speakerid.features.vad import LearnedVad
from speakerid.features.vad_network import N_INPUTS, PackedNetwork

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def recipe():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "recipes" / "neural")
        return importlib.import_module("train_vad")


def test_training_network_matches_the_inference_kernel(recipe):
    layers = LearnedVad().layers
    inputs = np.random.default_rng(0).standard_normal((100, N_INPUTS), np.float32)
    logits = recipe.VadNetwork(layers)(torch.from_numpy(inputs[None]))[0].detach()
    np.testing.assert_allclose(
        logits, PackedNetwork(layers).compute_logits(inputs), rtol=1e-4, atol=1e-3
    )


def test_training_lowers_the_loss_and_resumes(recipe, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    corpus = [(SyntheticSpeaker.from_seed(seed).synthesize(3, 0), 16_000) for seed in range(3)]
    noise = [synthesize_noise(1)]
    sounds = {"events": noise, "music": noise, "ambience": noise, "rooms": []}
    data = recipe.create_training_data([corpus], sounds, 16, rng)
    batch = recipe.sample_batch(data, rng)
    options = Namespace(work=tmp_path, device="cpu", steps=10, seed=0, learning_rate=0.03)
    monkeypatch.setattr(recipe, "CHECKPOINT_STEPS", 10)

    network, resumed = (recipe.VadNetwork(recipe.initialize_layers(None, 0)) for _ in range(2))
    initial_loss = recipe.compute_loss(network, batch, "cpu")
    recipe.train_network(network, data, options)
    final_loss = recipe.compute_loss(network, batch, "cpu")
    assert final_loss < 0.9 * initial_loss
    monkeypatch.setattr(recipe, "sample_batch", None)  # The resumed run must not sample any batch.
    recipe.train_network(resumed, data, options)
    assert recipe.compute_loss(resumed, batch, "cpu") == final_loss
