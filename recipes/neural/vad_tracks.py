"""Single-source tracks for VAD training: augmented speech, singing and other sounds."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import soundfile
import soxr
from numpy.random import Generator
from scipy import ndimage, signal
from vad_synthesis import N_SAMPLES, RATE, synthesize_impulse_response
from vad_vocoder import synthesize_intonation, synthesize_singing, transfer_envelope

from speakerid.augmentation.effects import sample_log_uniform
from speakerid.features.spectrum import Framing, compute_power_spectrum
from speakerid.features.vad_network import compute_band_energies

HOP = RATE // 100
MIN_SNR_DB = 22  # Below this, energy does not give reliable speech labels.
VOWEL_RANGE_DB, CONSONANT_RANGE_DB = 20, 38  # Relative to the peak speech level.
MAX_GAP_FRAMES = 21  # Shorter pauses are labelled as speech.
MAX_WORD_SECONDS = 1.2  # A shorter recording is an isolated word.

type ImpulseResponses = Sequence[np.ndarray]


@dataclass(frozen=True)
class SpeakingStyle:
    """A style's sampling probability, and the range of its pitch factor."""

    probability: float
    min_pitch_factor: float
    max_pitch_factor: float


STYLES = {
    "neutral": SpeakingStyle(0.52, 0.85, 1.15),
    "child": SpeakingStyle(0.1, 1.15, 1.5),
    "shouted": SpeakingStyle(0.16, 1.2, 1.85),
    "breathy": SpeakingStyle(0.09, 1, 1.7),
    "whispered": SpeakingStyle(0.06, 0.9, 1.1),
    "vocoded": SpeakingStyle(0.07, 0.95, 1.1),
}


@dataclass(frozen=True, eq=False)
class Track:
    """The band energies and frame labels of one source."""

    energies: np.ndarray
    """(n_frames, N_BANDS), scaled so that a loud frame sums to about 1."""
    is_speech: np.ndarray
    loud_frames: np.ndarray
    """Indices of the frames whose energy is at least 0.1."""
    words: tuple[slice, ...] = ()
    """Frame ranges that can serve as isolated words."""


def create_track(samples: np.ndarray, time_stretch: float = 1) -> Track:
    """Return the nonspeech `Track` of `samples`, time-stretched by `time_stretch`."""
    energies = _compute_energies(samples, time_stretch)
    return _normalize_track(energies, np.zeros(len(energies), bool))


def create_speech_track(
    samples: np.ndarray, impulse_responses: ImpulseResponses, rng: Generator
) -> Track | None:
    """Apply a random speaking style and channel. Return None if the SNR is too low to label."""
    is_speech = _label_speech(samples)
    if is_speech is None:
        return None
    is_isolated_word = len(samples) < MAX_WORD_SECONDS * RATE
    style_name = rng.choice(list(STYLES), p=[style.probability for style in STYLES.values()])
    pitch_factor = rng.uniform(
        STYLES[style_name].min_pitch_factor, STYLES[style_name].max_pitch_factor
    )
    # One whispered or screamed syllable is indistinguishable from a sneeze or a bark.
    is_ambiguous = style_name == "whispered" or pitch_factor > 1.35
    if is_isolated_word and is_ambiguous:
        style_name, pitch_factor = "neutral", 1
    samples = _apply_channel(
        _apply_style(samples, style_name, pitch_factor, rng), impulse_responses, rng
    )
    # Compensate for the tempo change of resampling, and randomize the speaking rate.
    time_stretch = pitch_factor * sample_log_uniform(rng, 0.8, 1.25 if is_isolated_word else 1.6)
    energies = _compute_energies(samples, time_stretch)
    label_indices = np.linspace(0, len(is_speech) - 1, len(energies)).round().astype(int)
    track = _normalize_track(energies, is_speech[label_indices])
    if is_isolated_word:
        return replace(track, words=(slice(0, len(energies)),))
    return track if is_ambiguous else replace(track, words=_find_syllables(track))


def create_singing_track(speech: np.ndarray, responses: ImpulseResponses, rng: Generator) -> Track:
    """Turn `speech` into unaccompanied singing, which is labelled as nonspeech."""
    return create_track(_apply_channel(synthesize_singing(speech, rng), responses, rng))


def create_sound_track(samples: np.ndarray, responses: ImpulseResponses, rng: Generator) -> Track:
    """Crop a nonspeech sound, and randomize its speed, direction, channel and tempo."""
    speed = sample_log_uniform(rng, 0.65, 2) if rng.random() < 0.7 else 1
    samples = crop_randomly(samples, int(N_SAMPLES * speed), rng)
    samples = soxr.resample(samples, speed, 1, quality="LQ")
    if rng.random() < 0.25:
        samples = samples[::-1]
    time_stretch = sample_log_uniform(rng, 0.35, 1.8) if rng.random() < 0.6 else 1
    return create_track(_apply_channel(samples, responses, rng), time_stretch)


def crop_randomly(samples: np.ndarray, max_samples: int, rng: Generator) -> np.ndarray:
    """Return a random excerpt of at most `max_samples`."""
    start = rng.integers(max(len(samples) - max_samples, 0) + 1)
    return samples[start : start + max_samples]


def _apply_style(
    samples: np.ndarray, style_name: str, pitch_factor: float, rng: Generator
) -> np.ndarray:
    """Shift the pitch of `samples` by `pitch_factor`, and simulate the style `style_name`."""
    samples = soxr.resample(samples, pitch_factor, 1, quality="LQ")
    if style_name == "vocoded":
        return synthesize_intonation(samples, rng)
    if style_name in ("shouted", "breathy"):  # Compensate for the formant shift.
        formant_scale = rng.uniform(1, 1.2) / pitch_factor
        samples = transfer_envelope(samples, samples, formant_scale, rng.uniform(0, 0.9))
    if style_name in ("whispered", "breathy"):
        noise = rng.standard_normal(len(samples), np.float32)
        whisper = transfer_envelope(samples, noise, rng.uniform(1, 1.12), rng.uniform(0.5, 1.5))
        voiced_gain = rng.uniform(0.3, 1.5) if style_name == "breathy" else 0
        samples = whisper + voiced_gain * samples
    return samples


def _apply_channel(samples: np.ndarray, responses: ImpulseResponses, rng: Generator) -> np.ndarray:
    """Randomly apply reverberation, clipping and a codec to (n_samples,) `samples`."""
    if rng.random() < 0.42:
        if responses and rng.random() < 0.3:
            response = responses[rng.integers(len(responses))]
            response = response[np.abs(response).argmax() :][:RATE]
        else:
            response = synthesize_impulse_response(rng)
        samples = signal.fftconvolve(samples, response)[: len(samples)]
    samples = samples / (np.abs(samples).max() + 1e-20)
    if rng.random() < 0.15:
        samples = np.clip(samples * sample_log_uniform(rng, 1.5, 15), -1, 1)
    if rng.random() < 0.12:
        encoded = io.BytesIO()
        subtype = rng.choice(["GSM610", "ULAW", "PCM_U8"])
        soundfile.write(encoded, samples * 0.7, RATE, subtype, format="WAV")
        decoded, _ = soundfile.read(io.BytesIO(encoded.getvalue()), dtype="float32")
        samples = decoded[: len(samples)]
    return samples


def _compute_energies(samples: np.ndarray, time_stretch: float = 1) -> np.ndarray:
    """Return (n_frames, N_BANDS) band energies, with the hop divided by `time_stretch`."""
    samples = np.ascontiguousarray(samples / (np.abs(samples).max() + 1e-20), np.float32)
    framing = Framing(RATE, hop=min(round(HOP / time_stretch), 2 * HOP) / RATE)
    power = compute_power_spectrum(samples, framing)
    return np.ascontiguousarray(compute_band_energies(power, framing))


def _normalize_track(energies: np.ndarray, is_speech: np.ndarray) -> Track:
    """Return a `Track` of (n_frames, N_BANDS) `energies`, scaled so loud frames sum to about 1."""
    frame_energies = energies.sum(axis=1)
    reference_energy = (
        np.quantile(frame_energies[frame_energies >= frame_energies.max() / 1000], 0.85) + 1e-30
    )
    is_loud = frame_energies >= min(reference_energy / 10, frame_energies.max())
    if (is_loud & is_speech).any():
        is_loud &= is_speech
    return Track(energies / np.float32(reference_energy), is_speech, np.flatnonzero(is_loud))


def _find_syllables(track: Track) -> tuple[slice, ...]:
    """Return the frame ranges of syllables and syllable pairs, delimited by energy minima.

    Ranges adjacent to a pause are listed three times, to oversample natural onsets and offsets.
    """
    levels_db = 10 * np.log10(ndimage.uniform_filter1d(track.energies.sum(axis=1), 3).clip(1e-5))
    minima = signal.find_peaks(-levels_db, prominence=7)[0]
    pause_edges = np.flatnonzero(np.diff(track.is_speech, prepend=False, append=False))
    boundaries = np.union1d(minima[track.is_speech[minima]], pause_edges)
    syllables = []
    for start, end in [*pairwise(boundaries), *zip(boundaries, boundaries[2:], strict=False)]:
        if 10 <= end - start <= 80 and track.is_speech[start] and levels_db[start:end].max() > -5:
            n_copies = 3 if start in pause_edges or end in pause_edges else 1
            syllables += [slice(start, end)] * n_copies
    return tuple(syllables)


def _label_speech(samples: np.ndarray) -> np.ndarray | None:
    """Return an (n_frames,) speech mask, or None if the SNR is too low or there is no vowel.

    Vowels are detected by an energy threshold, and extended to the adjacent audible frames.
    """
    levels_db = 10 * np.log10(_compute_energies(samples)[:, 2:].sum(axis=1) + 1e-20)
    noise_db, peak_db = np.quantile(ndimage.uniform_filter1d(levels_db, 3), [0.04, 0.97])
    if peak_db - noise_db < MIN_SNR_DB:
        return None
    is_loud = levels_db > max(peak_db - VOWEL_RANGE_DB, noise_db + 12)
    is_vowel = ndimage.binary_opening(is_loud, np.ones(7))  # Removes clicks.
    if not is_vowel.any():
        return None
    is_audible = levels_db > max(peak_db - CONSONANT_RANGE_DB, noise_db + 8)
    is_candidate = _fill_gaps(is_audible, 9) & ndimage.maximum_filter1d(is_vowel, 41)
    return _fill_gaps(ndimage.binary_propagation(is_vowel, mask=is_candidate), MAX_GAP_FRAMES)


def _fill_gaps(mask: np.ndarray, width: int) -> np.ndarray:
    """Return the boolean `mask` with gaps shorter than `width` frames set to true."""
    return mask | ndimage.binary_closing(mask, np.ones(width))
