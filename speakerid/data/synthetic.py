"""A source-filter synthesizer that generates speakers for the demo and the tests.

A glottal pulse train and noise pass through time-varying formant resonances. The output has the
rhythm and spectrum of speech, and no linguistic content.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
lazy import soundfile
lazy import soxr

from speakerid.files import PathLike, atomic_write

_RATE = 16_000
_HOP_LENGTH = 160
_FREQUENCIES_HZ = np.fft.rfftfreq(2 * _HOP_LENGTH, 1 / _RATE)
# Approximate F1 to F3 of an adult male's vowels.
_VOWEL_FORMANTS_HZ = np.array(
    [
        [270, 2290, 3010],  # heed
        [390, 1990, 2550],  # hid
        [530, 1840, 2480],  # head
        [660, 1720, 2410],  # had
        [730, 1090, 2440],  # hod
        [570, 840, 2410],  # hawed
        [300, 870, 2240],  # who'd
        [490, 1350, 1690],  # heard
    ]
)
_HIGH_FORMANTS_HZ = np.array([3400, 4400, 5500, 6600])  # The same for all vowels.
_FRICATIVE_PEAKS_HZ = np.array([2900, 4600, 6400])
_TRANSITION_SECONDS = 0.035


@dataclass(frozen=True, eq=False)
class SyntheticSpeaker:
    """The synthesizer parameters of one speaker."""

    pitch: float
    """The mean fundamental frequency, in Hz."""
    formants: np.ndarray
    """In Hz, of shape (n_vowels, 7)."""
    fricatives: np.ndarray
    """The spectral peak of each fricative, in Hz."""
    syllable_seconds: float
    brightness: float
    """The spectral tilt: the exponent of the power law of amplitude against frequency."""
    breathiness: float
    """The amplitude of aspiration noise, relative to the pulse train."""

    @classmethod
    def from_seed(cls, seed: int) -> SyntheticSpeaker:
        """Return a speaker with random parameters that are determined by `seed`."""
        rng = np.random.default_rng(seed)
        vocal_tract_size = rng.uniform(-1, 1)  # Lowers both the pitch and the formants.
        formant_scale = 1.07 - 0.1 * vocal_tract_size
        high_formants = _HIGH_FORMANTS_HZ * rng.lognormal(0, 0.04, 4)
        vowel_count = len(_VOWEL_FORMANTS_HZ)
        formants = np.hstack([_VOWEL_FORMANTS_HZ, np.tile(high_formants, (vowel_count, 1))])
        return cls(
            pitch=155 * np.exp(-0.4 * vocal_tract_size + rng.normal(0, 0.1)),
            formants=formants * formant_scale * rng.lognormal(0, 0.05, formants.shape),
            fricatives=_FRICATIVE_PEAKS_HZ * rng.lognormal(0, 0.08, 3),
            syllable_seconds=rng.uniform(0.12, 0.18),
            brightness=rng.uniform(-1.2, -0.8),
            breathiness=rng.uniform(0.03, 0.15),
        )

    def synthesize(
        self, seconds: float, seed: int, rate: int = _RATE, *, session: int | None = None
    ) -> np.ndarray:
        """Synthesize an utterance.

        Parameters
        ----------
        seconds
            The duration.
        seed
            Seeds the sequence of syllables.
        rate
            The sample rate, in Hz.
        session
            Seeds the pitch offset, gain, noise and microphone response. If None, `seed` is used.

        Returns
        -------
        ndarray of shape (round(seconds * rate),)
            float32 samples.
        """
        rng = np.random.default_rng([seed, round(1000 * self.pitch)])
        session_rng = rng if session is None else np.random.default_rng(session)
        pitch_scale, formant_scale, gain, noise_gain = session_rng.lognormal(
            0, [0.05, 0.012, 0.3, 0.3]
        )
        log_gains = session_rng.normal(0, 0.2, 9)
        microphone_response = np.exp(np.interp(_FREQUENCIES_HZ, np.linspace(0, 8000, 9), log_gains))

        tracks = self._sample_parameter_tracks(round(seconds * _RATE / _HOP_LENGTH) + 2, rng)
        voicing, frication, intonation, fricative_peak = tracks[:, :4].T[:, :, None]
        spectral_tilt = (1 + _FREQUENCIES_HZ / 200) ** self.brightness
        vocal_tract_response = (
            _compute_formant_response(formant_scale * tracks[:, 4:]) * spectral_tilt
        )
        fricative_response = 0.04 / (1 + ((_FREQUENCIES_HZ - fricative_peak) / 900) ** 2)
        pulses = _generate_pulse_train(
            np.repeat(self.pitch * pitch_scale * intonation, _HOP_LENGTH)
        )
        noise = rng.normal(size=len(pulses))
        excitation = pulses + self.breathiness * noise
        samples = _apply_time_varying_filter(
            excitation, voicing * vocal_tract_response * microphone_response
        )
        samples += _apply_time_varying_filter(
            noise, frication * fricative_response * microphone_response
        )
        samples *= 0.3 * min(gain, 3) / np.abs(samples).max()
        samples += rng.normal(0, 1e-4 * noise_gain, len(samples))
        if rate != _RATE:
            samples = soxr.resample(samples, _RATE, rate)
        return samples[: round(seconds * rate)].astype(np.float32)

    def _sample_parameter_tracks(self, frame_count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample the synthesizer's parameter trajectories for a random sequence of syllables.

        The result has shape (frame_count, 11). Its columns are the voicing and frication gains,
        the pitch factor, the fricative peak in Hz, and 7 formant frequencies in Hz.
        """
        times, targets, time = [], [], 0.02
        while time < frame_count * _HOP_LENGTH / _RATE:
            for syllable_index in range(rng.integers(3, 8)):  # One phrase, with falling pitch.
                formants = rng.choice(self.formants) * rng.lognormal(0, 0.03, 7)
                intonation = rng.lognormal(0.12 - 0.04 * syllable_index, 0.07)
                articulation = [intonation, rng.choice(self.fricatives), *formants]
                consonant = (0, 1, 0.07) if rng.random() < 0.4 else (0.04, 0, 0.02)
                vowel = (rng.uniform(0.4, 1), 0, self.syllable_seconds * rng.uniform(0.4, 1.3))
                for voicing, frication, duration in (consonant, vowel):
                    times += [time, time + duration]
                    targets += [[voicing, frication, *articulation]] * 2
                    time += duration + _TRANSITION_SECONDS
            pause_seconds = rng.uniform(0.1, 0.35)
            times += [time, time + pause_seconds]
            targets += [[0, 0, *articulation]] * 2
            time += pause_seconds + _TRANSITION_SECONDS
        frame_times = np.arange(frame_count) * _HOP_LENGTH / _RATE
        tracks = [np.interp(frame_times, times, track) for track in np.array(targets).T]
        return np.column_stack(tracks)


def write_corpus(
    output_directory: PathLike,
    *,
    speakers: int,
    sessions: int,
    clips: int,
    seconds: float,
    seed: int,
    rate: int = _RATE,
) -> Path:
    """Write a synthetic corpus as ``<speaker>/<session>/NN.wav``, and return its directory.

    Parameters
    ----------
    output_directory
        The root of the corpus.
    speakers, sessions, clips
        The number of speakers, of sessions per speaker, and of files per session.
    seconds
        The duration of each file.
    seed
        The random seed. It determines the speakers, and is part of their names.
    rate
        The sample rate, in Hz.
    """
    for speaker_index in range(speakers):
        rng = np.random.default_rng([seed, speaker_index])
        speaker = SyntheticSpeaker.from_seed(int(rng.integers(1 << 62)))
        for session_number in range(1, sessions + 1):
            session_seed = int(rng.integers(1 << 62))
            directory = Path(
                output_directory, f"voice{seed}-{speaker_index + 1:02}", f"day{session_number}"
            )
            for clip_number in range(1, clips + 1):
                clip_seed = session_seed + clip_number
                samples = speaker.synthesize(seconds, clip_seed, rate, session=session_seed)
                with (
                    atomic_write(directory / f"{clip_number:02}.wav") as temporary_path,
                    temporary_path.open("wb") as file,
                ):
                    soundfile.write(file, samples, rate, format="WAV")
    return Path(output_directory)


def _generate_pulse_train(pitch: np.ndarray) -> np.ndarray:
    """Return a band-limited pulse train of unit power, for a per-sample `pitch` in Hz."""
    half_phase = np.pi * np.cumsum(pitch) / _RATE
    harmonic_count = np.floor(_RATE / 2 / pitch)
    dirichlet_kernel = np.sin((2 * harmonic_count + 1) * half_phase) / np.sin(half_phase)
    return (dirichlet_kernel - 1) / np.sqrt(2 * harmonic_count)


def _compute_formant_response(formants: np.ndarray) -> np.ndarray:
    """Return the (n_frames, n_bins) magnitude response for (n_frames, 7) formants in Hz."""
    response = np.full((len(formants), len(_FREQUENCIES_HZ)), 0.02)
    for frequency in formants.T[:, :, None]:
        response += 1 / (1 + ((_FREQUENCIES_HZ - frequency) / (50 + 0.025 * frequency)) ** 2)
    return response


def _apply_time_varying_filter(signal: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Filter `signal` by (n_frames, n_bins) `gains`, with 50% overlap-add."""
    frame_length = 2 * _HOP_LENGTH
    window = np.sin(np.pi * (np.arange(frame_length) + 0.5) / frame_length)
    padded = np.pad(signal, (_HOP_LENGTH, 0))
    frames = np.lib.stride_tricks.sliding_window_view(padded, frame_length)[::_HOP_LENGTH]
    frames = np.fft.irfft(np.fft.rfft(frames * window) * gains) * window
    return (frames[:-1, _HOP_LENGTH:] + frames[1:, :_HOP_LENGTH]).ravel()
