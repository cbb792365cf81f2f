"""The network of `LearnedVad`: dilated convolutions over the band energies below 3.9 kHz.

Its inputs are each frame's spectral shape and the changes of level, so it is gain-invariant.
Stored models depend on every constant here: another architecture needs another VAD class.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from speakerid.features.spectrum import Framing, SparseFilters, build_triangular_filters
from speakerid.kernels.jit import compiled
from speakerid.kernels.memory import allocate_aligned
from speakerid.kernels.simd import LANES, full, load, maximum, store

# Bands of 40 Hz resolve the pitch harmonics, and wider ones above 1,160 Hz the formants.
BAND_EDGES = np.r_[np.arange(40, 1160, 40), np.geomspace(1160, 3900, 22)]
N_BANDS = len(BAND_EDGES) - 2
LEVEL_LAGS = (-48, -24, -12, -6, -3, -1, 2, 5)  # Offsets of the frames whose level is compared.
N_INPUTS = N_BANDS + len(LEVEL_LAGS)
MIN_BAND_FRACTION = 1e-5  # Relative to frame energy. Weaker bands are codec noise and leakage.
MAX_LOG_LEVEL_CHANGE = 10  # In natural-log power: 43 dB.
MIN_FRAME_ENERGY = 1e-18

WIDTH = 64  # A multiple of the SIMD vector length on every CPU.
N_STRIDED_LAYERS = 2  # Each has a kernel size and a stride of 2.
STRIDE = 2**N_STRIDED_LAYERS  # Frames per step of the residual layers.
RESIDUAL_TAPS = ((-1, 0, 1), (-2, 0, 2), (-4, 0, 4), (-8, -4, 0), (-16, -8, 0))

# The receptive field, in frames.
LOOK_AHEAD = STRIDE * sum(map(max, RESIDUAL_TAPS)) + STRIDE - 1 + max(LEVEL_LAGS)
LOOK_BACK = -STRIDE * sum(map(min, RESIDUAL_TAPS)) + STRIDE - 1 - min(LEVEL_LAGS)

# The last row of each layer is its bias.
LAYER_SHAPES = [
    (2 * N_INPUTS + 1, WIDTH),
    *[(2 * WIDTH + 1, WIDTH)] * (N_STRIDED_LAYERS - 1),
    *[(len(taps) * WIDTH + 1, WIDTH) for taps in RESIDUAL_TAPS],
    (WIDTH + 1, STRIDE),
]
_LEVEL_LAGS = np.array(LEVEL_LAGS)
_TAPS = ((0, 1, 0),) * N_STRIDED_LAYERS + RESIDUAL_TAPS  # Strided layers use only two taps.


class PackedNetwork:
    """The weights of `LAYER_SHAPES`, laid out for the inference kernel."""

    def __init__(self, layers: Sequence[np.ndarray]) -> None:
        self._hidden_weights = allocate_aligned(sum(map(len, layers[:-1])), WIDTH, np.float32)
        np.concatenate(layers[:-1], out=self._hidden_weights)
        self._output_weights, self._output_bias = layers[-1][:-1], layers[-1][-1]
        self._taps = np.array(_TAPS)

    def compute_logits(self, inputs: np.ndarray) -> np.ndarray:
        """Map (n_padded, N_INPUTS) float32 `inputs` to the (n_padded,) log odds of speech."""
        buffers = np.empty((2, len(inputs) // 2, WIDTH), np.float32)
        _apply_hidden_layers(inputs, self._hidden_weights, self._taps, buffers)
        activations = buffers[(len(_TAPS) - 1) % 2, : len(inputs) // STRIDE]
        return (activations @ self._output_weights + self._output_bias).ravel()


def compute_band_energies(power: np.ndarray, framing: Framing) -> np.ndarray:
    """Map a (n_bins, n_frames) power spectrum at any rate to (n_frames, N_BANDS) energies."""
    return _build_filters(framing).apply(power).T


def compute_inputs(energies: np.ndarray) -> np.ndarray:
    """Map (n_frames, N_BANDS) float32 energies to (n_padded, N_INPUTS) network inputs.

    The last frame is repeated until `n_padded` is a multiple of `STRIDE`.
    """
    n_frames = len(energies)
    frame_energies = energies.sum(axis=1, initial=MIN_FRAME_ENERGY)
    log_energies = np.add(energies.T, MIN_BAND_FRACTION * frame_energies, order="C")
    np.log(log_energies, out=log_energies)
    inputs = np.empty((n_frames + -n_frames % STRIDE, N_INPUTS), np.float32)
    compressed_totals = frame_energies ** (4 / MAX_LOG_LEVEL_CHANGE)
    _fill_inputs(log_energies, np.log(frame_energies), compressed_totals, _LEVEL_LAGS, inputs)
    return inputs


@compiled
def _fill_inputs(
    log_energies: np.ndarray,
    log_totals: np.ndarray,
    compressed_totals: np.ndarray,
    lags: np.ndarray,
    inputs: np.ndarray,
) -> None:
    """Write each frame's spectral shape and level changes to `inputs` (n_padded, N_INPUTS).

    `log_energies` has shape (N_BANDS, n_frames). `log_totals` and `compressed_totals` are the
    (n_frames,) frame energies after log and power-law compression, and `lags` are frame offsets.
    The outputs are scaled to about unit variance.
    """
    last_frame = len(log_totals) - 1
    for input_index in range(len(inputs)):
        frame_index = np.uint64(min(input_index, last_frame))
        for band in range(N_BANDS):
            log_fraction = log_energies[band, frame_index] - log_totals[frame_index]
            inputs[input_index, band] = np.float32(0.4) * log_fraction + np.float32(2.2)
        current_energy = compressed_totals[frame_index]
        for lag_index in range(len(lags)):
            lagged_energy = compressed_totals[
                np.uint64(min(max(input_index + lags[lag_index], 0), last_frame))
            ]
            # Equals 3 * tanh(2 * log level change / MAX_LOG_LEVEL_CHANGE).
            inputs[input_index, N_BANDS + lag_index] = (
                np.float32(3) * (lagged_energy - current_energy) / (lagged_energy + current_energy)
            )


@compiled
def _apply_hidden_layers(
    inputs: np.ndarray, weights: np.ndarray, taps: np.ndarray, buffers: np.ndarray
) -> None:
    """Apply the convolutional layers, with ReLUs and edge padding, to `inputs`.

    Three time steps are computed together, so that they share each load of the weights.

    Parameters
    ----------
    inputs
        Shape (n_padded, N_INPUTS).
    weights
        The layers' weight matrices, stacked along the first axis, with `WIDTH` columns.
    taps
        Shape (n_layers, 3): the time offsets of each layer's kernel.
    buffers
        Shape (2, n_padded // 2, WIDTH). Layer i writes its output to ``buffers[i % 2]``.
    """
    n_steps, first_row = len(inputs), 0
    zero = full(weights, 0)
    for layer in range(len(taps)):
        is_residual = layer >= N_STRIDED_LAYERS
        n_taps, stride = (3, 1) if is_residual else (2, 2)
        outputs, n_inputs, last_input = buffers[layer % 2], inputs.shape[1], n_steps - 1
        n_steps //= stride
        bias_row = first_row + n_taps * n_inputs
        for column in range(0, WIDTH, LANES):
            for step0 in range(0, n_steps, 3):
                step1, step2 = min(step0 + 1, n_steps - 1), min(step0 + 2, n_steps - 1)
                sum0 = sum1 = sum2 = load(weights, bias_row, column)
                for tap in range(n_taps):
                    row0 = np.uint64(min(max(step0 * stride + taps[layer, tap], 0), last_input))
                    row1 = np.uint64(min(max(step1 * stride + taps[layer, tap], 0), last_input))
                    row2 = np.uint64(min(max(step2 * stride + taps[layer, tap], 0), last_input))
                    for input_channel in range(n_inputs):
                        weight = load(weights, first_row + tap * n_inputs + input_channel, column)
                        sum0 = sum0 + weight * inputs[row0, input_channel]
                        sum1 = sum1 + weight * inputs[row1, input_channel]
                        sum2 = sum2 + weight * inputs[row2, input_channel]
                sum0, sum1, sum2 = maximum(sum0, zero), maximum(sum1, zero), maximum(sum2, zero)
                if is_residual:
                    sum0 = sum0 + load(inputs, step0, column)
                    sum1 = sum1 + load(inputs, step1, column)
                    sum2 = sum2 + load(inputs, step2, column)
                store(outputs, step0, column, sum0)
                store(outputs, step1, column, sum1)
                store(outputs, step2, column, sum2)
        inputs, first_row = outputs, bias_row + 1


@cache
def _build_filters(framing: Framing) -> SparseFilters:
    """Return band filters that also equalize the pre-emphasis across sample rates."""
    frequencies = framing.bin_frequencies[framing.bin_frequencies < BAND_EDGES[-1]]
    response = 1 - framing.preemphasis * np.exp(-2j * np.pi * frequencies / framing.rate)
    gains = (frequencies / 1000) ** 1.5 / np.abs(response) ** 2
    return SparseFilters(build_triangular_filters(frequencies, BAND_EDGES) * gains[:, None])
