"""Channel selection: finding the channels of a recording that contain distinct speech.

Channels are never downmixed, since a delay or a polarity inversion would cancel the speech. They
are compared by their log band energies, which change little with gain, delay or microphone.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from speakerid.errors import SpeakerIdError

_FRAME_SECONDS = 0.032
_BAND_EDGES_HZ = np.array([150, 350, 550, 800, 1050, 1300, 1600, 1900, 2250, 2600, 3000, 3400])
_SPEECH_MARGIN_DB = 12  # Relative to the noise floor, or to another channel's energy.
_NOISE_FLOOR_RADIUS_FRAMES = 20
_MAX_DELAY_FRAMES = 16
_MIN_REVERB_DECAY_DB_PER_FRAME = 2.5
_CHANNEL_ALIASES = {"a": 1, "b": 2, "l": 1, "r": 2, "left": 1, "right": 2}


@dataclass(frozen=True)
class _ChannelActivity:
    """Speech activity of one channel."""

    energies: np.ndarray  # (n_frames, n_bands), in dB.
    speech_mask: np.ndarray  # (n_frames,)
    # Sort key: the total SNR of the speech frames, with the variance of the SNR as a tie-breaker.
    clarity: tuple[float, float]


def parse_channel(channel: int | str | None) -> int | None:
    """Convert ``1``, ``2``, ..., ``A``, ``B``, ``left`` or ``right`` to a 1-based channel number.

    Raises
    ------
    SpeakerIdError
        If `channel` is neither one of these nor None.
    """
    if channel is None:
        return None
    text = str(channel).strip().lower().removesuffix(".0")
    if text in _CHANNEL_ALIASES:
        return _CHANNEL_ALIASES[text]
    if text.isdecimal() and len(text) < 5 and int(text) > 0:
        return int(text)
    if text.removeprefix("-").isdecimal():
        raise SpeakerIdError(
            f"channel {channel}: channels count from 1; expected a channel number from 1 to 9999"
        )
    raise SpeakerIdError(
        f"channel {channel!r} is neither an integer nor a channel name; expected A, B, left, "
        "right or a channel number (channels count from 1)"
    )


def find_speech_channels(chunks: Iterable[np.ndarray], rate: int) -> list[int]:
    """Find the channel with the clearest speech, and each channel with different speech.

    Parameters
    ----------
    chunks
        Consecutive parts of the recording, each of shape (n_samples, n_channels).
    rate
        The sample rate, in Hz.

    Returns
    -------
    list of int
        At least one 1-based channel number, in ascending order.
    """
    chunk_energies = [
        _compute_band_energies(chunk, rate) for chunk in chunks if len(chunk) > rate // 10
    ]
    if not chunk_energies:
        return [1]
    energies = np.concatenate(chunk_energies, axis=1)
    # Floor the energies at 55 dB below the channel's peak and 80 dB below the overall peak,
    # because modulated quantization noise could be detected as speech.
    peaks = energies.max(axis=(1, 2), keepdims=True)
    np.maximum(energies, np.maximum(peaks - 55, peaks.max() - 80), out=energies)
    channels = dict(enumerate(map(_detect_speech, energies), start=1))
    selected_numbers: list[int] = []
    for number in sorted(channels, key=lambda number: channels[number].clarity, reverse=True):
        if all(
            _has_distinct_speech(channels[number], channels[selected_number])
            for selected_number in selected_numbers
        ):
            selected_numbers.append(number)
    return sorted(selected_numbers)


def _compute_band_energies(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return (n_channels, n_frames, n_bands) energies in dB, as float16 to limit memory."""
    frame_length = round(_FRAME_SECONDS * rate)
    edge_bins = np.round(_BAND_EDGES_HZ * min(1, rate / 7000) * _FRAME_SECONDS).astype(int)
    window = np.hanning(frame_length).astype(np.float32)
    energies = []
    for signal in samples[: len(samples) // frame_length * frame_length].T:
        signal = np.nan_to_num(signal, posinf=0, neginf=0)
        peak = float(np.abs(signal).max()) or 1.0
        frames = (signal / peak).reshape(-1, frame_length)
        spectra = np.fft.rfft(frames * window)[:, : edge_bins[-1]]
        power = np.add.reduceat(np.abs(spectra) ** 2, edge_bins[:-1], axis=1)
        gain_db = 20 * np.log10(peak) if signal.any() else -np.inf
        # The -7000 dB floor is below any float64 signal, and keeps digital silence finite.
        energies.append(np.maximum(10 * np.log10(power + 1e-12) + gain_db, -7000))
    return np.array(energies, np.float16)


def _detect_speech(energies: np.ndarray) -> _ChannelActivity:
    """Detect speech frames in (n_frames, n_bands) `energies`, in dB.

    A frame is speech if at least two bands exceed the local noise floor by `_SPEECH_MARGIN_DB`
    in it and in both adjacent frames. This excludes stationary noise, hum and clicks.
    """
    energies_db = energies.astype(np.float32)
    local_minima = _apply_sliding_extremum(np.minimum, energies_db, _NOISE_FLOOR_RADIUS_FRAMES)
    noise_floor = _apply_sliding_extremum(np.maximum, local_minima, _NOISE_FLOOR_RADIUS_FRAMES)
    snr = _apply_sliding_extremum(np.minimum, energies_db - noise_floor, 1)
    speech_mask = (snr > _SPEECH_MARGIN_DB).sum(axis=1) >= 2
    return _ChannelActivity(energies, speech_mask, (snr[speech_mask].sum(), snr.var()))


def _has_distinct_speech(channel: _ChannelActivity, reference: _ChannelActivity) -> bool:
    """Return whether `channel` has speech that is not a delayed, filtered copy of `reference`.

    A speech frame is distinct if at least two bands exceed the predicted crosstalk by
    `_SPEECH_MARGIN_DB`.
    """
    if not channel.speech_mask.any():
        return False
    energies = channel.energies.astype(np.float32)
    crosstalk_energies = _predict_crosstalk(energies, reference)
    exceeds_crosstalk = (energies > crosstalk_energies + _SPEECH_MARGIN_DB).sum(axis=1) >= 2
    distinct_mask = channel.speech_mask & exceeds_crosstalk
    # Require over 0.3 s of distinct speech in a 5 s window, to reject transients and breath noise.
    frame_counts = np.convolve(distinct_mask, np.ones(round(5 / _FRAME_SECONDS)))
    return bool(frame_counts.max() * _FRAME_SECONDS > 0.3)


def _predict_crosstalk(energies: np.ndarray, reference: _ChannelActivity) -> np.ndarray:
    """Return the (n_frames, n_bands) energies in dB that `reference` can cause in a channel.

    The delay and the per-band gains are estimated from that channel's `energies`.
    """
    reference_energies = reference.energies.astype(np.float32)
    onsets = np.diff(energies.mean(axis=1))
    reference_onsets = np.diff(reference_energies.mean(axis=1))
    correlation = np.correlate(np.pad(onsets, _MAX_DELAY_FRAMES), reference_onsets)
    delay = int(correlation.argmax()) - _MAX_DELAY_FRAMES
    reference_energies = np.roll(reference_energies, delay, axis=0)
    reference_mask = np.roll(reference.speech_mask, delay)

    # Estimate per-band gains below the median, as `reference_mask` also includes crosstalk frames.
    reference_energies += np.quantile((energies - reference_energies)[reference_mask], 0.45, axis=0)
    predicted_energies = _apply_sliding_extremum(np.maximum, reference_energies, 1)
    for lag in range(2, 16):
        reverberation = reference_energies[:-lag] - _MIN_REVERB_DECAY_DB_PER_FRAME * lag
        np.maximum(predicted_energies[lag:], reverberation, out=predicted_energies[lag:])
    return predicted_energies


def _apply_sliding_extremum(extremum: np.ufunc, values: np.ndarray, radius: int) -> np.ndarray:
    """Apply `np.minimum` or `np.maximum` over a window of ±`radius` frames along axis 0."""
    result = values.copy()
    for shift in range(1, radius + 1):
        extremum(result[shift:], values[:-shift], out=result[shift:])
        extremum(result[:-shift], values[shift:], out=result[:-shift])
    return result
