"""Training examples for the VAD, mixed from tracks.

The energies of uncorrelated sources add, so scenes are mixed from precomputed band energies.
That is about thirty times faster than mixing samples, and every scene is new.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from vad_tracks import Track

from speakerid.augmentation.effects import sample_log_uniform
from speakerid.features.vad_network import BAND_EDGES, N_BANDS, STRIDE

BATCH_FRAMES = 6400
MAX_BATCH_SCENES = 48
WORD_WEIGHT = 4  # An isolated word has few frames.
SOUND_WEIGHT = 2  # A false alarm costs more than a missed frame.
MIN_SOUND_ENERGY = 0.003  # Relative to a loud frame.
COLLAR_FRAMES = 4  # Quiet frames this close to speech have unreliable labels, and no weight.

_BAND_CENTERS = BAND_EDGES[1:-1].astype(np.float32)
_EQUALIZER_BASIS = np.cos(np.outer(np.arange(1, 9), np.linspace(0, np.pi, N_BANDS)), dtype="f4")


@dataclass(frozen=True)
class TrainingData:
    """The tracks from which scenes are mixed."""

    sentences: list[Track]
    words: list[Track]
    singing: list[Track]
    music: list[Track]
    sounds: list[Track]
    noises: list[Track]
    """Stationary noise floors."""


@dataclass
class Scene:
    """One example, or a batch of them along a leading axis."""

    energies: np.ndarray
    """(n_frames, N_BANDS)."""
    labels: np.ndarray
    """(n_frames,), true for speech."""
    weights: np.ndarray
    """(n_frames,) loss weights."""


def sample_batch(data: TrainingData, rng: Generator) -> Scene:
    """Return a batch of scenes of one random length from 0.14 to 4 s."""
    seconds = sample_log_uniform(rng, 0.14, 1.5) if rng.random() < 0.25 else rng.uniform(1.5, 4)
    n_frames = STRIDE * round(100 * seconds / STRIDE)
    n_scenes = min(BATCH_FRAMES // n_frames, MAX_BATCH_SCENES)
    scenes = [_sample_scene(data, n_frames, rng) for _ in range(n_scenes)]
    return Scene(
        np.array([scene.energies for scene in scenes], np.float32),
        np.array([scene.labels for scene in scenes], np.float32),
        np.array([scene.weights for scene in scenes], np.float32),
    )


def _sample_scene(data: TrainingData, n_frames: int, rng: Generator) -> Scene:
    """Return a random speech, song or nonspeech scene of `n_frames`, with noise and filters."""
    selector = rng.random()
    if selector < 0.62:
        scene = _mix_speech(data, n_frames, rng)
    elif selector < 0.68 and n_frames >= 150:  # A melody needs at least 1.5 s.
        scene = _mix_song(data, n_frames, rng)
    else:
        scene = _mix_sounds(data, n_frames, rng)
    scene.energies = _apply_noise_and_filters(scene.energies, data, rng)
    return scene


def _mix_speech(data: TrainingData, n_frames: int, rng: Generator) -> Scene:
    """Return a scene of one phrase or word, with optional adjacent and background sounds."""
    is_word = rng.random() < (0.75 if n_frames < 150 else 0.25)
    sample_speech = _sample_word if is_word else _sample_phrase
    speech_energies, speech_labels = sample_speech(data, n_frames, rng)
    start = int(rng.integers(n_frames - len(speech_labels) + 1))
    end = start + len(speech_labels)
    energies, adjacent_energies = np.zeros((2, n_frames, N_BANDS), np.float32)
    labels = np.zeros(n_frames, bool)
    energies[start:end] = speech_energies * _sample_equalizer(rng)
    labels[start:end] = speech_labels

    if not is_word and rng.random() < 0.1:  # Overlapping speakers.
        other_track = _sample_element(data.sentences, rng)
        other_energies, other_labels = _crop_track(other_track, n_frames, rng)
        energies += other_energies * _db_to_power(rng.uniform(-15, 0))
        labels |= other_labels
    else:
        gap_frames = rng.choice([0, 0, 5, 20])
        leading_frames = adjacent_energies[: max(start - gap_frames, 0)]
        trailing_frames = adjacent_energies[end + gap_frames :]
        for frames in leading_frames, trailing_frames:
            if len(frames) and rng.random() < (0.2 if is_word else 0.6):
                tracks = data.noises if rng.random() < 0.1 else data.sounds
                frames += _sample_energies(tracks, len(frames), (-15, 30), rng)
    selector = rng.random()
    if selector < (0.06 if is_word else 0.33):
        energies += _sample_energies(data.music, n_frames, (-20, 0), rng)
    elif selector < (0.15 if is_word else 0.5):
        energies += _sample_energies(data.sounds, n_frames, (-30, -2), rng)

    weights = _compute_loss_weights(labels, adjacent_energies, WORD_WEIGHT if is_word else 1)
    return Scene(energies + adjacent_energies, labels, weights)


def _compute_loss_weights(
    labels: np.ndarray, sound_energies: np.ndarray, speech_weight: int
) -> np.ndarray:
    """Return (n_frames,) loss weights, which are zero for silent frames in the speech collar."""
    collar_window = np.ones(2 * COLLAR_FRAMES + 1)
    is_collar = np.convolve(labels, collar_window)[COLLAR_FRAMES:-COLLAR_FRAMES] > 0
    weights = np.where(sound_energies.sum(axis=1) > MIN_SOUND_ENERGY, SOUND_WEIGHT, ~is_collar)
    weights[labels] = speech_weight
    return weights


def _mix_song(data: TrainingData, n_frames: int, rng: Generator) -> Scene:
    """Return a scene of singing with accompaniment, labelled as nonspeech."""
    singing = _sample_energies(data.singing, n_frames, (0, 0), rng)
    music = _sample_energies(data.music, n_frames, (-20, 0), rng)
    return Scene(singing + music, np.zeros(n_frames, bool), np.ones(n_frames))


def _mix_sounds(data: TrainingData, n_frames: int, rng: Generator) -> Scene:
    """Return a nonspeech scene of one sound, with an optional background sound."""
    n_sound_frames = n_frames
    if rng.random() < 0.35:
        n_sound_frames = min(round(sample_log_uniform(rng, 25, 300)), n_frames)
    start = int(rng.integers(n_frames - n_sound_frames + 1))
    energies = np.zeros((n_frames, N_BANDS), np.float32)
    energies[start : start + n_sound_frames] = _sample_energies(
        data.sounds, n_sound_frames, (0, 0), rng
    )
    weights = np.where(energies.sum(axis=1) > MIN_SOUND_ENERGY, SOUND_WEIGHT, 1)
    if rng.random() < 0.3:
        energies += _sample_energies(data.sounds, n_frames, (-30, 0), rng)
    return Scene(energies, np.zeros(n_frames, bool), weights)


def _apply_noise_and_filters(
    energies: np.ndarray, data: TrainingData, rng: Generator
) -> np.ndarray:
    """Randomly apply noise, denoising, a band-pass and a tilt to (n_frames, N_BANDS) `energies`."""
    selector = rng.random()
    if selector < 0.06:
        energies = energies + _sample_white_noise(energies, data, rng)
    elif selector < 0.8:
        min_db = -65 if rng.random() < 0.5 else -30
        noise = _sample_energies(data.noises, len(energies), (min_db, -6), rng)
        if rng.random() < 0.2:  # High-frequency noise, which masks all but the first formant.
            noise *= (_BAND_CENTERS / 500) ** rng.uniform(0.5, 1.8)
        energies = energies + noise
    if rng.random() < 0.08:  # Spectral subtraction.
        noise_floor = np.sort(energies[::3], axis=0)[len(energies) // 10] * rng.uniform(1, 4)
        residual = energies * _db_to_power(rng.uniform(-30, -10))
        energies = np.maximum(energies - noise_floor, residual)
    if rng.random() < 0.3:
        energies = energies * _sample_bandpass(rng)
    return energies * (_BAND_CENTERS / 1000) ** rng.normal(0, 0.6)


def _sample_white_noise(energies: np.ndarray, data: TrainingData, rng: Generator) -> np.ndarray:
    """Return white noise at an SNR of -2 to 10 dB relative to `energies`."""
    noise, _ = _crop_track(_sample_element(data.noises, rng), len(energies), rng)
    emphasis = (_BAND_CENTERS / 1000) ** 1.5  # The pre-emphasis of `compute_band_energies`.
    bandwidths = np.gradient(_BAND_CENTERS)
    power = (energies / emphasis).sum(axis=1).mean() * _db_to_power(-rng.uniform(-2, 10))
    return noise / noise.mean(axis=0) * (power * emphasis * bandwidths / bandwidths.sum())


def _sample_phrase(
    data: TrainingData, max_frames: int, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the band energies and labels of a sentence excerpt of at most `max_frames`."""
    n_frames = max_frames
    if rng.random() < 0.65:
        n_frames = min(round(sample_log_uniform(rng, 70, 300)), max_frames)
    return _crop_track(_sample_element(data.sentences, rng), n_frames, rng)


def _sample_word(
    data: TrainingData, max_frames: int, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the band energies and labels of a recorded word, or of syllables of a sentence."""
    if data.words and rng.random() < 0.7:
        track = _sample_element(data.words, rng)
        return _crop_track(track, min(max_frames, len(track.energies)), rng)
    track = _sample_element(data.sentences, rng)
    if not track.words:
        return _crop_track(track, max_frames, rng)
    word = _sample_element(track.words, rng)
    energies = track.energies[word][:max_frames]
    positions = np.arange(1, len(energies) + 1, dtype=np.float32)
    fade = np.minimum(positions / rng.uniform(1, 5), positions[::-1] / rng.uniform(1, 10))
    return energies * np.minimum(fade, 1)[:, None] ** 3, track.is_speech[word][:max_frames]


def _sample_energies(
    tracks: list[Track], n_frames: int, gain_range_db: tuple[float, float], rng: Generator
) -> np.ndarray:
    """Return (n_frames, N_BANDS) energies of one of `tracks`, with a random equalizer and gain."""
    energies, _ = _crop_track(_sample_element(tracks, rng), n_frames, rng)
    return energies * (_sample_equalizer(rng) * _db_to_power(rng.uniform(*gain_range_db)))


def _crop_track(track: Track, n_frames: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the energies and labels of `n_frames` around a loud frame, repeating a short track."""
    start = _sample_element(track.loud_frames, rng) - int(n_frames * rng.uniform(0.25, 0.75))
    indices = np.arange(n_frames) + max(min(start, len(track.energies) - n_frames), 0)
    return track.energies.take(indices, 0, mode="wrap"), track.is_speech.take(indices, mode="wrap")


def _sample_equalizer(rng: Generator) -> np.ndarray:
    """Return (N_BANDS,) smooth random power gains with mean 1."""
    coefficients = rng.standard_normal(len(_EQUALIZER_BASIS), np.float32) * rng.uniform(0.1, 0.6)
    coefficients[0] *= 2
    gains = np.exp(coefficients @ _EQUALIZER_BASIS)
    return gains * (N_BANDS / gains.sum())


def _sample_bandpass(rng: Generator) -> np.ndarray:
    """Return the (N_BANDS,) power gains of a band-pass filter with random cutoffs and order."""
    low_hz = sample_log_uniform(rng, 120, 800)
    high_hz = 4200 - sample_log_uniform(rng, 300, 2500)
    order = int(rng.integers(4, 13))
    highpass = 1 / (1 + (low_hz / _BAND_CENTERS) ** order)
    return highpass / (1 + (_BAND_CENTERS / high_hz) ** (2 * order))


def _sample_element[Item](items: Sequence[Item], rng: Generator) -> Item:
    """Return a uniformly sampled element of `items`."""
    return items[int(rng.random() * len(items))]


def _db_to_power(decibels: float) -> np.float32:
    """Convert decibels to a power ratio."""
    return np.float32(10 ** (decibels / 10))
