"""The embedding model in PyTorch, and its conversion to the arrays that speakerid runs.

Every layer sees a bounded context and the pooling weights are not normalized across frames. The
frame features of a recording are therefore computed once, and any window is pooled by sums.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from embedding_data import SAMPLE_RATE
from torch import Tensor, nn
from torch.nn import functional

WINDOW_LENGTH, HOP_LENGTH, PREEMPHASIS = 400, 160, 0.97
FILTER_COUNT = 64
ENERGY_FLOOR = 1e-6  # Relative to the mean filter energy.
VARIANCE_FLOOR = 1e-4
EMBEDDING_SIZE = 192


class LayerShape(NamedTuple):
    """A convolution over (time, frequency), followed by batch normalization and a ReLU.

    A layer with `residual` adds the input of the preceding layer before its ReLU. A kernel that
    spans all the frequencies is not padded, and leaves one frequency.
    """

    time_size: int
    frequency_size: int
    channel_count: int
    stride: int = 1
    dilation: int = 1
    residual: bool = False


LAYERS = (
    LayerShape(5, 5, 32, stride=2),
    LayerShape(3, 3, 32, stride=2),
    LayerShape(3, 3, 32),
    LayerShape(3, 3, 32, residual=True),
    LayerShape(3, 3, 32),
    LayerShape(3, 3, 32, residual=True),
    LayerShape(1, 16, 256),
    LayerShape(3, 1, 256),
    LayerShape(1, 1, 256, residual=True),
    LayerShape(3, 1, 256, dilation=2),
    LayerShape(1, 1, 256, residual=True),
    LayerShape(3, 1, 256, dilation=3),
    LayerShape(1, 1, 256, residual=True),
    LayerShape(1, 1, 512),
)
ATTENTION_LAYER = LayerShape(1, 1, 64)


def build_mel_filters() -> np.ndarray:
    """Return (n_bins, FILTER_COUNT) triangular filters from 40 to 7,600 Hz."""
    low_mel, high_mel = np.log1p(np.array([40, 7600]) / 700)
    edges = 700 * np.expm1(np.linspace(low_mel, high_mel, FILTER_COUNT + 2))
    frequencies = np.fft.rfftfreq(WINDOW_LENGTH, 1 / SAMPLE_RATE)
    filters = [
        np.interp(frequencies, edges[index : index + 3], [0, 1, 0]) for index in range(FILTER_COUNT)
    ]
    return np.column_stack(filters).astype(np.float32)


class LogMelFrontend(nn.Module):
    """Log mel energies from the same spectrum that speakerid's MFCCs use."""

    def __init__(self, mean_weight: float) -> None:
        super().__init__()
        self.mean_weight = mean_weight
        self.register_buffer("window", torch.hamming_window(WINDOW_LENGTH, periodic=False))
        self.register_buffer("filters", torch.from_numpy(build_mel_filters()))

    def forward(self, samples: Tensor) -> Tensor:
        """Map (batch, n_samples) to (batch, n_frames, FILTER_COUNT)."""
        emphasized = samples[:, 1:] - PREEMPHASIS * samples[:, :-1]
        margin = (WINDOW_LENGTH - HOP_LENGTH) // 2
        padded = functional.pad(emphasized, (margin + 1, margin))
        spectrum = torch.fft.rfft(padded.unfold(1, WINDOW_LENGTH, HOP_LENGTH) * self.window)
        energies = spectrum.abs().square() @ self.filters
        energies = energies / (energies.mean(dim=(1, 2), keepdim=True) + 1e-20)
        features = torch.log(energies + ENERGY_FLOOR)
        return features - self.mean_weight * features.mean(dim=1, keepdim=True)


class ConvolutionLayer(nn.Module):
    """One `LayerShape`. The kernel is stored as a matrix, which the Muon optimizer requires."""

    def __init__(self, shape: LayerShape, input_channel_count: int) -> None:
        super().__init__()
        self.shape = shape
        input_size = shape.time_size * shape.frequency_size * input_channel_count
        self.weight = nn.Parameter(torch.randn(shape.channel_count, input_size) / input_size**0.5)
        self.normalization = nn.BatchNorm2d(shape.channel_count)
        if shape.residual:
            nn.init.constant_(self.normalization.weight, 0.3)

    def forward(self, inputs: Tensor, skip: Tensor | None = None) -> Tensor:
        """Map (batch, channels, time, frequency) to the same layout."""
        shape = self.shape
        kernel = self.weight.view(shape.channel_count, shape.time_size, shape.frequency_size, -1)
        spans_frequencies = shape.frequency_size == inputs.shape[3]
        frequency_padding = 0 if spans_frequencies else shape.frequency_size // 2
        outputs = functional.conv2d(
            inputs,
            kernel.permute(0, 3, 1, 2),
            stride=shape.stride,
            padding=(shape.dilation * (shape.time_size // 2), frequency_padding),
            dilation=(shape.dilation, 1),
        )
        outputs = self.normalization(outputs)
        return functional.relu(outputs + skip if shape.residual else outputs)


class EmbeddingModel(nn.Module):
    """Convolutions, attentive statistics pooling and a linear projection."""

    def __init__(self, layers: tuple[LayerShape, ...] = LAYERS) -> None:
        super().__init__()
        channel_counts = [1, *(shape.channel_count for shape in layers)]
        feature_count = channel_counts[-1]
        self.layers = nn.ModuleList(
            ConvolutionLayer(shape, count)
            for shape, count in zip(layers, channel_counts[:-1], strict=True)
        )
        self.attention_hidden = ConvolutionLayer(ATTENTION_LAYER, feature_count)
        self.attention_output = nn.Linear(ATTENTION_LAYER.channel_count, feature_count)
        self.pooled_normalization = nn.BatchNorm1d(2 * feature_count, affine=False)
        self.projection = nn.Linear(2 * feature_count, EMBEDDING_SIZE)

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, n_frames, FILTER_COUNT) to (batch, EMBEDDING_SIZE)."""
        return self.project(self.accumulate(features))

    def accumulate(self, features: Tensor) -> Tensor:
        """Return (3, batch, channels): weighted sums of 1, the frame features and their squares."""
        values = features[..., None].permute(0, 3, 1, 2)
        previous_inputs = None
        for layer in self.layers:
            values, previous_inputs = layer(values, previous_inputs), values
        hidden = self.attention_hidden(values)[..., 0].transpose(1, 2)
        weights = torch.sigmoid(self.attention_output(hidden).float())
        frames = values[..., 0].transpose(1, 2).float()
        weighted_frames = weights * frames
        return torch.stack(
            [weights.sum(1), weighted_frames.sum(1), (weighted_frames * frames).sum(1)]
        )

    def project(self, sums: Tensor) -> Tensor:
        """Map the result of `accumulate` to (batch, EMBEDDING_SIZE)."""
        means, mean_squares = sums[1:] / (sums[0] + 1e-6)
        deviations = ((mean_squares - means.square()).clamp(min=0) + VARIANCE_FLOOR).sqrt()
        return self.projection(self.pooled_normalization(torch.cat([means, deviations], dim=1)))

    @torch.no_grad()
    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return each layer as (inputs + 1, outputs), with the bias in the last row.

        Batch normalization is folded into the weights.
        """
        layers = {}
        for name, layer in self._list_convolutions().items():
            normalization = layer.normalization
            scale = normalization.weight / (normalization.running_var + normalization.eps).sqrt()
            bias = normalization.bias - scale * normalization.running_mean
            layers[name] = layer.weight.T * scale, bias
        layers["attention_output"] = self.attention_output.weight.T, self.attention_output.bias
        normalization = self.pooled_normalization
        weight = self.projection.weight / (normalization.running_var + normalization.eps).sqrt()
        layers["projection"] = weight.T, self.projection.bias - weight @ normalization.running_mean
        return {name: torch.vstack(parts).half().cpu().numpy() for name, parts in layers.items()}

    @torch.no_grad()
    def import_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Load the result of `export_arrays`. Batch normalization must then stay in eval mode."""
        convolutions = self._list_convolutions()
        linear_layers = {"attention_output": self.attention_output, "projection": self.projection}
        for name, layer in (convolutions | linear_layers).items():
            array = torch.from_numpy(arrays[name]).float()
            layer.weight.copy_(array[:-1].T)
            if name in convolutions:
                layer.normalization.reset_parameters()
                layer.normalization.bias.copy_(array[-1])
            else:
                layer.bias.copy_(array[-1])
        self.pooled_normalization.reset_running_stats()

    def _list_convolutions(self) -> dict[str, ConvolutionLayer]:
        layers = {f"layer_{index}": layer for index, layer in enumerate(self.layers)}
        return layers | {"attention_hidden": self.attention_hidden}
