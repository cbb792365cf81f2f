"""The recipes that train the embedding model. They skip unless PyTorch is installed."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import soundfile

from speakerid.features.spectrum import Framing, compute_power_spectrum
from speakerid.streams.embedding_model import EmbeddingModel


@pytest.fixture
def import_recipe(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "recipes" / "neural")
    return importlib.import_module


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="the neural extra is not installed")


@pytest.fixture
def train(torch, import_recipe, monkeypatch, speech, tmp_path):
    """Train for a few small steps on three speakers, and return the path of the weights."""
    recipe = import_recipe("train_embedding")
    monkeypatch.setattr(recipe, "CROP_SECONDS", (0.8,))
    monkeypatch.setattr(recipe, "CHECKPOINT_INTERVAL", 2)
    training_set = recipe.TrainingSet.from_speakers(np.array_split(speech, 3), [speech[::-1]])
    training_set.save(tmp_path / "speech.npz")

    def run(name, **options):
        recipe.train_embedding(tmp_path / "speech.npz", tmp_path / name, batch_size=9, **options)
        return tmp_path / name

    return run


def test_public_corpora_are_grouped_by_speaker(import_recipe, speech, tmp_path):
    names = [f"commands/{word}/{speaker}_nohash_0.wav" for word in ("go", "no") for speaker in "ab"]
    names += ["voice/clips/1.mp3", "voice/clips/2.mp3", "libri/7/1/7-1.wav", "tts/7/2/7_2.wav"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / name, np.pad(speech[:40_000], 32_000), 16_000, format="WAV")
    for name, row in ("validated", "x\t1.mp3"), ("other", "y\t2.mp3"):
        (tmp_path / "voice" / f"{name}.tsv").write_text(f"client_id\tpath\n{row}\n")
    (tmp_path / "excluded.txt").write_text("y\n")
    import_recipe("prepare_embedding").prepare_embedding(
        tmp_path / "speech.npz",
        common_voice=[tmp_path / "voice"],
        speech_commands=[tmp_path / "commands"],
        librispeech=[tmp_path / "libri", tmp_path / "tts"],
        exclude=tmp_path / "excluded.txt",
    )
    lengths = np.diff(np.load(tmp_path / "speech.npz")["offsets"])
    assert lengths.tolist() == [lengths[0] * count for count in (1, 2, 2, 2)]
    assert 30_000 < lengths[0] < 46_000


def test_package_and_pytorch_give_same_embedding(torch, import_recipe, train, speech):
    path, recipe = train("weights.npz", steps=2), import_recipe("embedding_model")
    samples = np.pad(speech[:32_000], (1, 159))
    model = recipe.EmbeddingModel().eval()
    model.import_arrays(np.load(path))
    with torch.no_grad():
        expected = model(recipe.LogMelFrontend(1.0)(torch.from_numpy(samples)[None]))[0].numpy()

    network = EmbeddingModel.load(path)
    energies = compute_power_spectrum(samples, Framing(16_000)).T @ network.filters
    statistics = network.compute_frame_statistics(network.compute_inputs(energies))
    actual = network.project(statistics.sum(axis=0))
    np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())


def test_export_folds_batch_normalization(torch, import_recipe):
    recipe = import_recipe("embedding_model")
    torch.manual_seed(0)
    features = torch.randn(4, 30, recipe.FILTER_COUNT) + 1
    model, folded = recipe.EmbeddingModel(), recipe.EmbeddingModel().eval()
    with torch.no_grad():
        model(features)  # Moves the running statistics away from their initial values.
        folded.import_arrays(model.export_arrays())
        np.testing.assert_allclose(folded(features), model.eval()(features), atol=2e-3)


def test_interrupted_training_resumes_to_same_weights(import_recipe, train, monkeypatch):
    expected = np.load(train("whole.npz", steps=3))
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(import_recipe("embedding_model").EmbeddingModel, "export_arrays")
        train("resumed.npz", steps=3)
    actual = np.load(train("resumed.npz", steps=3))
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)


def test_fine_tuning_starts_from_given_weights(train):
    initial_path = train("initial.npz", steps=1)
    tuned_path = train("tuned.npz", steps=1, initial_weights=initial_path, seed=1)
    initial, tuned = np.load(initial_path)["projection"], np.load(tuned_path)["projection"]
    assert 0 < np.abs(tuned - initial).max() < 0.01


def test_pitch_change_keeps_formant(torch, import_recipe):
    frequencies = np.arange(1, 40) * 100.0
    torch.manual_seed(0)
    amplitudes = 0.15 + np.exp(-(((frequencies - 1500) / 300) ** 2))  # Within the gain limit.
    times = np.arange(16_000) / 16_000
    resampled = amplitudes @ np.sin(2 * np.pi * 1.3 * np.outer(frequencies, times))
    crops = torch.from_numpy(resampled.astype(np.float32))[None]
    restored = import_recipe("embedding_batches").restore_formants(crops, torch.tensor([[1.3]]))
    peak_frequency = np.abs(np.fft.rfft(restored[0].numpy())).argmax()
    assert peak_frequency % 130 == 0 and abs(peak_frequency - 1500) < 200  # It was at 1,950 Hz.
