"""Estimation and subtraction of mains hum, for audio whose other tones must be kept.

A harmonic model of 50 or 60 Hz leaves no audible residual, even if the audio contains only hum.
`tones` fits each sinusoid separately, and the energy VAD would classify its residual as speech.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from speakerid.kernels.jit import compiled

MAINS_FREQUENCIES_HZ = (50, 60)
N_HARMONICS = 20
N_SEARCH_HARMONICS = 7  # The number of harmonics used to estimate the mains frequency.
CHUNK_SECONDS = 4  # The mains frequency is assumed constant for this long.
MIN_RELATIVE_POWER = 1e-4  # Relative to the loudest speech.
MIN_AUTOCORRELATION = 0.15
BATCH_CYCLES = 16
SILENCE_CHECK_STRIDE = 29  # A cycle is digital silence if samples this far apart are all equal.
MIN_SIGNIFICANCE = 30  # The ratio of a harmonic's power to the variance of its estimate.


def remove_hum(samples: np.ndarray, rate: int) -> None:
    """Subtract any mains hum in place from (n_samples,) float32 `samples` at `rate` Hz.

    Each chunk of about `CHUNK_SECONDS` is fitted if its pauses exceed `MIN_AUTOCORRELATION`.
    """
    n_chunks = max(round(len(samples) / rate / CHUNK_SECONDS), 1)
    chunk_size = -(-len(samples) // n_chunks)
    if chunk_size < rate // 2:
        return
    decimation = rate // 1000
    decimated_rate = rate / decimation
    for start in range(0, len(samples), chunk_size):
        chunk = samples[start : start + chunk_size]
        decimated, weights, autocorrelation = _analyze_pauses(
            chunk, decimation, round(decimated_rate / 10)
        )
        if autocorrelation > MIN_AUTOCORRELATION:
            _subtract_hum(
                chunk, _estimate_mains_frequency(decimated * weights, decimated_rate) / rate
            )


def _estimate_mains_frequency(samples: np.ndarray, rate: float) -> float:
    """Return the mains frequency in Hz, from a zero-padded FFT of `samples` at `rate` Hz."""
    n_fft = 4 << len(samples).bit_length()
    spectrum = np.fft.rfft(samples.astype(np.float32), n_fft, norm="forward")
    return _search_fundamental(spectrum, n_fft / rate)


@compiled
def _search_fundamental(spectrum: np.ndarray, bins_per_hz: float) -> float:
    """Return the frequency near 50 or 60 Hz whose harmonics have the most power."""
    band = spectrum[: int((MAINS_FREQUENCIES_HZ[-1] + 1) * N_SEARCH_HARMONICS * bins_per_hz) + 2]
    power = band.real**2 + band.imag**2
    best_power, best_hz = -np.inf, 0.0
    for nominal_hz in MAINS_FREQUENCIES_HZ:
        for candidate_hz in np.arange(nominal_hz - 0.5, nominal_hz + 0.5, 0.002):
            total_power = 0.0
            for harmonic in range(1, N_SEARCH_HARMONICS + 1):
                # Parabolic interpolation through three bins.
                position = harmonic * candidate_hz * bins_per_hz
                bin_index = int(position + 0.5)
                left, center, right = power[bin_index - 1], power[bin_index], power[bin_index + 1]
                offset, curvature = position - bin_index, right + left - 2 * center
                total_power += center + offset * (right - left + offset * curvature) / 2
            if total_power > best_power:
                best_power, best_hz = total_power, candidate_hz
    return best_hz


def _subtract_hum(samples: np.ndarray, frequency: float) -> None:
    """Subtract the stationary part of each harmonic of `frequency`, in cycles per sample."""
    period = round(1 / frequency)
    basis, pseudoinverse = _build_harmonic_basis(frequency)
    n_cycles = -(-len(samples) // period)
    # On small batches, BLAS neither copies the operands nor starts its threads.
    padding = np.zeros(-len(samples) % (BATCH_CYCLES * period), np.float32)
    batches = np.concatenate([samples, padding]).reshape(-1, BATCH_CYCLES, period)
    amplitudes = (batches @ pseudoinverse).view(np.complex64).reshape(-1, N_HARMONICS)[:n_cycles]
    phasors = _compute_phasors(n_cycles, period * frequency)
    fitted_amplitudes = _fit_amplitudes(amplitudes * phasors, batches.reshape(-1, period))
    _subtract_harmonics(samples, fitted_amplitudes * phasors.conj(), basis)


@compiled
def _subtract_harmonics(samples: np.ndarray, amplitudes: np.ndarray, basis: np.ndarray) -> None:
    """Subtract a sum of harmonics in place from each mains cycle of (n_samples,) `samples`.

    `amplitudes` is complex, of shape (n_cycles, N_HARMONICS). `basis` has one period of each
    harmonic's cosine and sine, shape (2 * N_HARMONICS, period).
    """
    period = basis.shape[1]
    for cycle_index in range(len(amplitudes)):
        cycle = samples[cycle_index * period : (cycle_index + 1) * period]
        for harmonic in range(N_HARMONICS):
            amplitude = amplitudes[cycle_index, harmonic]
            cosine, sine = amplitude.real, amplitude.imag
            if not (cosine or sine):  # Most harmonics are absent.
                continue
            for sample_index in range(len(cycle)):
                cycle[sample_index] -= (
                    cosine * basis[2 * harmonic, sample_index]
                    + sine * basis[2 * harmonic + 1, sample_index]
                )


@lru_cache(maxsize=64)
def _build_harmonic_basis(frequency: float) -> tuple[np.ndarray, np.ndarray]:
    """Return one period of each harmonic's cosine and sine, and the pseudoinverse of that basis."""
    basis = _compute_phasors(round(1 / frequency), frequency).view(np.float32)
    # The period is rounded to whole samples, so the basis is not orthogonal.
    return basis.T.copy(), basis @ np.linalg.inv(basis.T @ basis)


@compiled
def _compute_phasors(n_steps: int, frequency: float) -> np.ndarray:
    """Return ``exp(-2j * pi * frequency * harmonic * step)``, shape (n_steps, N_HARMONICS)."""
    phasors = np.empty((n_steps, N_HARMONICS), np.complex64)
    current_phasors = np.ones(N_HARMONICS, np.complex128)
    rotations = np.exp(-2j * np.pi * frequency * np.arange(1, N_HARMONICS + 1))
    for step in range(n_steps):
        for harmonic in range(N_HARMONICS):
            phasors[step, harmonic] = current_phasors[harmonic]
            current_phasors[harmonic] *= rotations[harmonic]
    return phasors


@compiled
def _fit_amplitudes(amplitudes: np.ndarray, cycles: np.ndarray) -> np.ndarray:
    """Return a robust linear fit over time to each harmonic's complex amplitude.

    `amplitudes` and the result have shape (n_cycles, N_HARMONICS). The result is zero for harmonics
    below `MIN_SIGNIFICANCE`, and for the rows of `cycles` that are digital silence.
    """
    n_cycles = len(amplitudes)
    has_signal, is_usable, times = np.zeros((3, n_cycles), np.float32)
    for cycle_index in range(n_cycles):
        times[cycle_index] = 2 * cycle_index / (n_cycles - 1) - 1
        for sample in cycles[cycle_index, ::SILENCE_CHECK_STRIDE]:  # Digital silence has no hum.
            if sample != cycles[cycle_index, 0]:
                has_signal[cycle_index] = 1
    for cycle_index in range(1, n_cycles - 1):
        is_usable[cycle_index] = (
            has_signal[cycle_index - 1] * has_signal[cycle_index] * has_signal[cycle_index + 1]
        )
    fitted_amplitudes = np.zeros_like(amplitudes)
    for harmonic in range(N_HARMONICS):
        harmonic_amplitudes = amplitudes[:, harmonic].copy()
        intercept = slope = np.complex64(0)
        for _ in range(4):  # Iteratively reweighted least squares.
            weights = _compute_regression_weights(
                harmonic_amplitudes, intercept, slope, times, is_usable
            )
            intercept, slope, significance = _fit_line(harmonic_amplitudes, times, weights)
        if significance > MIN_SIGNIFICANCE:
            for cycle_index in range(n_cycles):
                fitted_amplitudes[cycle_index, harmonic] = has_signal[cycle_index] * (
                    intercept + slope * times[cycle_index]
                )
    return fitted_amplitudes


@compiled
def _compute_regression_weights(
    values: np.ndarray,
    intercept: np.complex64,
    slope: np.complex64,
    times: np.ndarray,
    is_usable: np.ndarray,
) -> np.ndarray:
    """Return each cycle's regression weight: the inverse residual variance over seven cycles.

    The weights are highest in speech pauses, and zero where `is_usable` is zero.
    """
    n_cycles = len(values)
    # The squared residuals, edge-padded by three cycles, are overwritten in order by the weights.
    work_buffer = np.empty(n_cycles + 6, np.float32)
    for cycle_index in range(n_cycles):
        residual = values[cycle_index] - intercept - slope * times[cycle_index]
        work_buffer[cycle_index + 3] = residual.real**2 + residual.imag**2
    work_buffer[:3], work_buffer[n_cycles + 3 :] = work_buffer[3], work_buffer[n_cycles + 2]
    for cycle_index in range(n_cycles):
        variance = np.float32(1e-14)
        for offset in range(7):
            variance += work_buffer[cycle_index + offset] / np.float32(7)
        work_buffer[cycle_index] = is_usable[cycle_index] / variance
    return work_buffer[:n_cycles]


@compiled
def _fit_line(values: np.ndarray, times: np.ndarray, weights: np.ndarray) -> tuple[Any, Any, float]:
    """Fit a line to complex `values` over `times` by weighted least squares.

    Returns the complex64 intercept and slope, and the significance, which is the squared magnitude
    of the weighted mean divided by the variance of that mean.
    """
    weight_sum, time_sum, square_sum, mean, product_sum = 1e-30, 0.0, 0.0, 0j, 0j
    for index in range(len(values)):
        weight, time = np.float64(weights[index]), times[index]
        weight_sum += weight
        time_sum += weight * time
        square_sum += weight * time**2
        mean += weight * values[index]
        product_sum += weight * time * values[index]
    mean *= 1 / weight_sum
    regularized_scatter = square_sum - time_sum**2 / weight_sum + weight_sum / 100
    slope = (product_sum - time_sum * mean) * (1 / regularized_scatter)
    intercept = mean - slope * (time_sum / weight_sum)
    return np.complex64(intercept), np.complex64(slope), abs(mean) ** 2 * weight_sum


@compiled
def _analyze_pauses(
    samples: np.ndarray, decimation: int, lag: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Measure the periodicity of the low-power parts of (n_samples,) `samples`.

    Parameters
    ----------
    decimation
        The number of consecutive samples that are summed into one decimated sample.
    lag
        The autocorrelation lag in decimated samples: 0.1 s, a multiple of both mains periods.

    Returns
    -------
    decimated, weights
        Shape (n_samples // decimation,). The weights are the inverse local power.
    autocorrelation
        The weighted autocorrelation at `lag`: near 1 for hum, and near 0 for noise.
    """
    decimated = np.zeros(len(samples) // decimation, np.float32)
    for sample_index in range(len(decimated)):
        block = samples[sample_index * decimation : (sample_index + 1) * decimation]
        block_sum = np.float32(0)
        for offset in range(decimation):
            block_sum += block[offset]
        decimated[sample_index] = block_sum
    weights = np.zeros(len(decimated))
    correlation_sum, weight_sum = 0.0, 1e-30
    max_power = max_weight = 0.0
    for start in range(0, len(decimated) - lag, lag):
        start = min(start, len(decimated) - 2 * lag)
        current, delayed = decimated[start : start + lag], decimated[start + lag : start + 2 * lag]
        power, lag_product, n_repeats = 1e-12, 0.0, 0
        for sample_index in range(1, lag):
            power += (current[sample_index] ** 2 + delayed[sample_index] ** 2) / 2
            lag_product += current[sample_index] * delayed[sample_index]
            n_repeats += (current[sample_index] == current[sample_index - 1]) + (
                delayed[sample_index] == delayed[sample_index - 1]
            )
        max_power = max(max_power, power)
        if n_repeats < lag // 4:  # More repeated values indicate digital silence.
            for sample_index in range(start, start + 2 * lag):
                weights[sample_index] += 1 / power
                max_weight = max(max_weight, weights[sample_index])
            correlation_sum += lag_product / power**2
            weight_sum += 1 / power
    # The quietest block bounds the hum's power. Hum below `MIN_RELATIVE_POWER` is ignored.
    is_significant = max_weight * MIN_RELATIVE_POWER * max_power < 1
    return decimated, weights, correlation_sum / weight_sum * is_significant
