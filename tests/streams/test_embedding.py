from dataclasses import replace

import numpy as np
import pytest

import speakerid as sid
from speakerid.features.frontend import create_preprocessor
from speakerid.features.utterance import Utterance
from speakerid.features.vad import EnergyVad
from speakerid.scoring.fusion import FusedStream, Fusion
from speakerid.streams.embedding import EmbeddingStream
from speakerid.streams.embedding_model import ConvolutionLayer, EmbeddingModel


def sample_weights(rng, input_size, output_size):
    return (rng.normal(size=(input_size + 1, output_size)) / input_size**0.5).astype(np.float16)


def compute_reference_convolution(layer, inputs):
    """Compute one output position at a time, with explicit bounds checks."""
    frame_count, frequency_count, _ = inputs.shape
    kernel = layer.weights[:-1].astype(float)
    kernel = kernel.reshape(layer.time_size, layer.frequency_size, -1, kernel.shape[1])
    centers = range(0, frequency_count, layer.stride)
    if layer.frequency_size == frequency_count:
        centers = [frequency_count // 2]
    times = range(0, frame_count, layer.stride)
    outputs = np.zeros((len(times), len(centers), kernel.shape[3])) + layer.weights[-1]
    for row, column, i, j in np.ndindex(*outputs.shape[:2], *kernel.shape[:2]):
        time = times[row] + (i - layer.time_size // 2) * layer.dilation
        frequency = centers[column] + j - layer.frequency_size // 2
        if 0 <= time < frame_count and 0 <= frequency < frequency_count:
            outputs[row, column] += inputs[time, frequency] @ kernel[i, j]
    return outputs


@pytest.mark.parametrize("frame_count", [1, 2, 7, 20])
@pytest.mark.parametrize(
    ("time_size", "frequency_size", "channel_count", "stride", "dilation", "residual"),
    [
        (5, 5, 32, 2, 1, False),
        (3, 3, 32, 1, 1, True),
        (3, 3, 64, 2, 1, False),
        (1, 8, 128, 1, 1, False),
        (3, 1, 64, 1, 3, True),
    ],
)
def test_convolution_matches_reference(
    frame_count, time_size, frequency_size, channel_count, stride, dilation, residual
):
    rng = np.random.default_rng(frame_count)
    weights = sample_weights(rng, time_size * frequency_size * 3, channel_count)
    layer = ConvolutionLayer(weights, time_size, frequency_size, stride, dilation, residual)
    inputs = rng.standard_normal((frame_count, 8, 3), np.float32)
    expected = compute_reference_convolution(layer, inputs)
    skip = rng.standard_normal(expected.shape, np.float32)
    expected = np.maximum(expected + residual * skip, 0)
    np.testing.assert_allclose(layer.apply(inputs, skip), expected, atol=1e-5)


def test_layer_rejects_inputs_of_wrong_shape():
    layer = ConvolutionLayer(np.zeros((28, 64), np.float16), 3, 3, 1, 1, False)
    with pytest.raises(sid.SpeakerIdError, match=r"\(28, 64\) cannot apply to inputs \(5, 8, 2\)"):
        layer.apply(np.zeros((5, 8, 2), np.float32))


@pytest.fixture(scope="module")
def stream():
    rng = np.random.default_rng(0)
    layers = (
        ConvolutionLayer(sample_weights(rng, 9, 32), 3, 3, 2, 1, False),
        ConvolutionLayer(sample_weights(rng, 4 * 32, 64), 1, 4, 1, 1, False),
    )
    network = EmbeddingModel(
        filters=rng.random((201, 8), np.float32) ** 30,
        layers=layers,
        attention_hidden=ConvolutionLayer(sample_weights(rng, 64, 64), 1, 1, 1, 1, False),
        attention_output=sample_weights(rng, 64, 64),
        projection=sample_weights(rng, 128, 48),
    )
    return EmbeddingStream.from_network(network)


@pytest.fixture(scope="module")
def preprocessor():
    return create_preprocessor(16000, EnergyVad())


def test_window_sums_give_weighted_mean_and_deviation(stream, preprocessor, speech):
    window = stream.compute_frame_statistics(Utterance(speech, preprocessor)).values[10:40]
    weights = window[:, 0].astype(float)
    features = window[:, 1] / weights
    means = np.average(features, axis=0, weights=weights)
    variances = np.average((features - means) ** 2, axis=0, weights=weights)
    pooled = stream.network.pool(window[:12].sum(axis=0) + window[12:].sum(axis=0))
    np.testing.assert_allclose(pooled, np.r_[means, np.sqrt(variances + 1e-4)], atol=1e-3)


def test_embedding_ignores_gain_and_long_pauses(stream, preprocessor, speech):
    def embed(samples):
        return stream.embed(stream.accumulate(Utterance(samples, preprocessor)))

    padded = Utterance(np.pad(speech, 48_000), preprocessor)
    frame_indices = stream.compute_frame_statistics(padded).frame_indices
    assert frame_indices.min() > 280 and frame_indices.max() < 720
    np.testing.assert_allclose(embed(speech / 50), embed(speech), atol=1e-3)
    assert not stream.embed(stream.empty).any()


def test_saved_stream_gives_same_score(stream, preprocessor, speech, tmp_path):
    system = sid.System(Fusion(preprocessor, (FusedStream(stream),)))
    system.save(tmp_path / "model.sid")
    first, second = (speech[:30_000], 16000), (speech[30_000:], 16000)
    score = system.compare(first, second).score
    assert score == pytest.approx(system.embed(first) @ system.embed(second), abs=0.01)
    assert sid.load(tmp_path / "model.sid").compare(first, second).score == score


def test_other_sample_rate_raises(stream, preprocessor, speech):
    with pytest.raises(sid.SpeakerIdError, match="needs 16000 Hz, not 8000 Hz"):
        stream.accumulate(Utterance(speech, replace(preprocessor, rate=8000)))
