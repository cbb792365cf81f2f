"""Inference with speakerid's own embedding model, which `recipes/neural` trains.

The model is a convolutional network with attentive statistics pooling (Okabe and others, 2018).
Its receptive field is bounded and its attention weights are not normalized across frames, so
the pooled statistics of any window are a sum over frames.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from speakerid.errors import require
from speakerid.files import PathLike
from speakerid.kernels import simd
from speakerid.kernels.convolution import add_convolution
from speakerid.kernels.memory import allocate_aligned


@dataclass(frozen=True, eq=False)
class ConvolutionLayer:
    """A zero-padded convolution over (time, frequency), followed by a ReLU.

    Attributes
    ----------
    weights
        (time_size * frequency_size * n_input_channels + 1, n_channels). The last row is the bias.
    frequency_size
        A kernel that spans all the frequencies is not padded, and leaves one frequency.
    dilation
        The dilation of the time axis. `stride` applies to both axes.
    residual
        Whether the input of the preceding layer is added before the ReLU.
    """

    weights: np.ndarray
    time_size: int
    frequency_size: int
    stride: int
    dilation: int
    residual: bool

    def __post_init__(self) -> None:
        sizes = self.time_size, self.frequency_size, self.stride, self.dilation
        require(
            min(sizes) >= 1 and max(sizes) <= 128,
            f"time_size, frequency_size, stride and dilation are {sizes}; expected 1 to 128",
        )
        require(
            self.weights.ndim == 2 and self.weights.shape[1] % 32 == 0,
            f"layer weights have shape {self.weights.shape}; expected a multiple of 32 columns",
        )

    def apply(self, inputs: np.ndarray, skip: np.ndarray | None = None) -> np.ndarray:
        """Apply the convolution and the ReLU to `inputs`.

        `inputs` and the result are float32 arrays of shape (n_frames, n_frequencies, n_channels).
        If `residual` is set, `skip` is added before the ReLU and has the shape of the result.
        """
        frame_count, frequency_count, input_channel_count = inputs.shape
        patch_size = self.time_size * self.frequency_size * input_channel_count
        time_padding = self.dilation * (self.time_size // 2)
        if self.frequency_size == frequency_count:
            frequency_padding, output_frequency_count = 0, 1
        else:
            frequency_padding = self.frequency_size // 2
            output_frequency_count = -(-frequency_count // self.stride)
        # The compiled kernel has no bounds checks, and the weights may come from an untrusted file.
        require(
            len(self.weights) == patch_size + 1
            and output_frequency_count % self._group_size == 0
            and self.frequency_size <= frequency_count,
            f"layer weights of shape {self.weights.shape} cannot apply to inputs {inputs.shape}; "
            f"expected {patch_size + 1} weight rows, at least {self.frequency_size} input "
            f"frequencies and a multiple of {self._group_size} output frequencies",
        )
        padded_shape = frame_count + 2 * time_padding + 1, frequency_count + 2 * frequency_padding
        padded = np.zeros((*padded_shape, input_channel_count), np.float32)
        padded[time_padding:][:frame_count, frequency_padding:][:, :frequency_count] = inputs

        # The kernel reads the flattened input: a patch begins at an element offset in `starts`,
        # and each time tap at an additional offset in `tap_offsets`.
        frame_size = padded[0].size
        frame_starts = np.arange(0, frame_count, self.stride) * frame_size
        group_starts = np.arange(0, output_frequency_count, self._group_size)
        starts = np.add.outer(frame_starts, group_starts * self.stride * input_channel_count)
        tap_offsets = np.arange(self.time_size) * self.dilation * frame_size
        outputs = np.zeros(
            (len(frame_starts), output_frequency_count, self.weights.shape[1]), np.float32
        )
        if self.residual:
            outputs[:] = skip
        grouped_outputs = outputs.reshape(starts.size, -1)
        add_convolution(
            padded.ravel(), starts.ravel(), tap_offsets, self._grouped_weights, grouped_outputs
        )
        return outputs

    @property
    def _group_size(self) -> int:
        """The number of adjacent output frequencies that fill a whole number of SIMD vectors."""
        return 1 if self.weights.shape[1] % simd.LANES == 0 else 2

    @cached_property
    def _grouped_weights(self) -> np.ndarray:
        """The weights, rearranged so that one output row holds `_group_size` frequencies."""
        channel_count, group_size = self.weights.shape[1], self._group_size
        kernel = self.weights[:-1].reshape(self.time_size, self.frequency_size, -1, channel_count)
        width = self.frequency_size + self.stride * (group_size - 1)
        grouped = np.zeros(
            (self.time_size, width, kernel.shape[2], group_size, channel_count), np.float32
        )
        for index in range(group_size):
            grouped[:, index * self.stride :][:, : self.frequency_size, :, index] = kernel
        rows = grouped.reshape(-1, group_size * channel_count)
        weights = allocate_aligned(len(rows) + 1, rows.shape[1], np.dtype(np.float32))
        weights[:-1], weights[-1] = rows, np.tile(self.weights[-1], group_size)
        return weights


@dataclass(frozen=True, eq=False)
class EmbeddingModel:
    """The weights of the network. C is its number of frame features, and D the embedding size.

    Attributes
    ----------
    filters
        (n_bins, n_filters): the mel filter bank, for the standard spectrum at 16 kHz.
    layers
        The convolutions that map log mel energies to frame features.
    attention_hidden, attention_output
        The layers that compute the attention logits. `attention_output` is (n_hidden + 1, C).
    projection
        (2 * C + 1, D): from the pooled means and standard deviations to the embedding.
    mean_weight
        The fraction of the sliding mean of the log energies that is subtracted.
    energy_floor
        Added to the filter energies, relative to their mean.
    normalization_frames
        The length of the sliding window over which the level is normalized.
    """

    filters: np.ndarray
    layers: tuple[ConvolutionLayer, ...]
    attention_hidden: ConvolutionLayer
    attention_output: np.ndarray
    projection: np.ndarray
    mean_weight: float = 1
    energy_floor: float = 1e-6
    variance_floor: float = 1e-4
    normalization_frames: int = 300

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read the ``.npz`` file that ``recipes/neural/train_embedding.py`` writes."""
        with np.load(Path(path)) as arrays:
            layers = []
            for index, shape in enumerate(arrays["shapes"].tolist()):
                time_size, frequency_size, _, stride, dilation, residual = shape
                weights = arrays[f"layer_{index}"]
                sizes = time_size, frequency_size, stride, dilation
                layers.append(ConvolutionLayer(weights, *sizes, residual=bool(residual)))
            return cls(
                filters=arrays["filters"],
                layers=tuple(layers),
                attention_hidden=ConvolutionLayer(arrays["attention_hidden"], 1, 1, 1, 1, False),
                attention_output=arrays["attention_output"],
                projection=arrays["projection"],
                mean_weight=float(arrays["mean_weight"]),
            )

    @property
    def feature_count(self) -> int:
        """C: the number of frame features."""
        return self.attention_output.shape[1]

    @property
    def embedding_size(self) -> int:
        """D: the length of an embedding."""
        return self.projection.shape[1]

    @property
    def frame_stride(self) -> int:
        """The number of input frames in each step of the frame features."""
        return int(np.prod([layer.stride for layer in self.layers]))

    def compute_inputs(self, energies: np.ndarray) -> np.ndarray:
        """Convert (n_frames, n_filters) filter energies to normalized log energies."""
        levels = _compute_sliding_mean(energies.mean(axis=1), self.normalization_frames)
        inputs = energies / (levels[:, None] + 1e-30).astype(np.float32)
        inputs = np.log(inputs + np.float32(self.energy_floor))
        if self.mean_weight:
            inputs -= self.mean_weight * _compute_sliding_mean(inputs, self.normalization_frames)
        return inputs

    def compute_frame_statistics(self, inputs: np.ndarray) -> np.ndarray:
        """Run the network on (n_frames, n_filters) inputs.

        Returns
        -------
        (ceil(n_frames / frame_stride), 3, C) float32
            For each step: the attention weights w, ``w * features`` and ``w * features**2``.
            `project` takes their sum over any set of steps.
        """
        activations, previous_inputs = inputs[..., None], None
        for layer in self.layers:
            activations, previous_inputs = layer.apply(activations, previous_inputs), activations
        hidden = self.attention_hidden.apply(activations)[:, 0]
        logits = hidden @ self._attention_output_weights[:-1] + self._attention_output_weights[-1]
        statistics = np.empty((len(activations), 3, self.feature_count), np.float32)
        statistics[:, 0] = 1 / (1 + np.exp(-np.maximum(logits, -60)))
        np.multiply(statistics[:, 0], activations[:, 0], out=statistics[:, 1])
        np.multiply(statistics[:, 1], activations[:, 0], out=statistics[:, 2])
        return statistics

    def pool(self, sums: np.ndarray) -> np.ndarray:
        """Convert (..., 3, C) summed statistics to (..., 2 * C) means and standard deviations."""
        weights = sums[..., 0, :] + 1e-6
        means = sums[..., 1, :] / weights
        variances = np.maximum(sums[..., 2, :] / weights - means**2, 0)
        deviations = np.sqrt(variances + self.variance_floor)
        return np.concatenate([means, deviations], axis=-1, dtype=np.float32)

    def project(self, sums: np.ndarray) -> np.ndarray:
        """Convert (..., 3, C) summed statistics to (..., D) unnormalized embeddings."""
        return self.pool(sums) @ self._projection[:-1] + self._projection[-1]

    @cached_property
    def _attention_output_weights(self) -> np.ndarray:
        """(n_hidden + 1, C): the float32 weights of the attention logits, with the bias last."""
        return self.attention_output.astype(np.float32)

    @cached_property
    def _projection(self) -> np.ndarray:
        """(2 * C + 1, D): `projection` as float32. The last row is the bias."""
        return self.projection.astype(np.float32)


def _compute_sliding_mean(values: np.ndarray, window_length: int) -> np.ndarray:
    """Average along axis 0 over a centered window, shifted to stay within the array bounds."""
    length = min(window_length, len(values))
    prefix_sums = np.cumulative_sum(values, axis=0, dtype=float, include_initial=True)
    starts = (np.arange(len(values)) - length // 2).clip(0, len(values) - length)
    return (prefix_sums[starts + length] - prefix_sums[starts]) / length
