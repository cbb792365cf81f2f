"""Simulated rooms, noises, devices and telephone lines, for training and calibration."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import soxr
from numpy.random import Generator

from speakerid.augmentation import effects
from speakerid.augmentation.effects import db_to_amplitude, sample_log_uniform
from speakerid.data.audio import describe, read_pieces
from speakerid.data.recordings import Data, Recording, read_recordings

MAX_RESPONSE_SECONDS = 0.7
EXCERPT_SECONDS = 10  # The length of a recorded sound that one channel uses.
MIN_BABBLE_SNR_DB = 9  # At a lower SNR, the speaker label is ambiguous.
# Each codec's sample rate and `soundfile.write` options.
CODECS = (
    (16_000, {"format": "MP3", "bitrate_mode": "CONSTANT"}),
    (16_000, {"format": "OGG", "subtype": "VORBIS"}),
    (8000, {"format": "WAV", "subtype": "GSM610"}),
)

type Sounds = tuple[Recording, ...]
type Effect = Callable[[np.ndarray, Generator], np.ndarray]
"""Transforms samples. The generator supplies the per-recording randomness within a channel."""


def read_sounds(data: Data | None) -> Sounds:
    """Return the recordings in `data` as excerpts that start `EXCERPT_SECONDS` apart.

    Raises `AudioError` if a file is unreadable.
    """
    if data is None:
        return ()
    excerpts = []
    for sound in read_recordings(data):
        n_excerpts = max(int((describe(sound).seconds or 0) / EXCERPT_SECONDS), 1)
        starts = (sound.start or 0) + EXCERPT_SECONDS * np.arange(n_excerpts)
        excerpts += [replace(sound, start=float(start)) for start in starts]
    return tuple(excerpts)


def truncate_recording(recording: Recording, seconds: float) -> Recording:
    """Return the first `seconds` of `recording`, or all of a shorter one."""
    end = min((recording.start or 0) + seconds, recording.end or np.inf)
    return replace(recording, end=end, strict=False)


def change_speed(samples: np.ndarray, speed: float, quality: str = "MQ") -> np.ndarray:
    """Scale the tempo, pitch and formants of `samples` by `speed`, with soxr's `quality` preset."""
    return samples if speed == 1 else soxr.resample(samples, speed, 1, quality=quality)


@dataclass(frozen=True)
class Channel:
    """A fixed chain of effects that can be applied to any number of recordings."""

    effects: tuple[Effect, ...] = ()

    def __call__(self, samples: np.ndarray, rng: Generator) -> np.ndarray:
        """Apply the effects to (n_samples,) `samples`, and scale the peak to 0.5."""
        for effect in self.effects:
            samples = effect(samples, rng)
        return (samples / (np.abs(samples).max() + 1e-20) / 2).astype(np.float32)


@dataclass(frozen=True)
class Augmenter:
    """Samples random channels at `rate` Hz. Recorded sounds supplement the synthetic ones."""

    rate: int
    noises: Sounds = ()
    impulse_responses: Sounds = ()
    babble_recordings: Sounds = ()
    """Speech to use as background noise."""

    def sample_channel(self, rng: Generator, *, telephone: bool = False) -> Channel:
        """Draw one or more effects in signal order, ending in a telephone line if requested."""
        stages = (
            (0.35, self.sample_reverberation),
            (0.55, self._sample_background),
            (0.1, self._sample_background),
            (0.6, self._sample_microphone),
            (0.06, self._sample_clipping),
            (0.15, self._sample_noise_suppressor),
            (0.1, self._sample_simulated_codec),
        )
        chain: list[Effect] = []
        while not chain:
            chain = [
                sample_effect(rng)
                for probability, sample_effect in stages
                if rng.random() < probability
            ]
            if telephone:
                chain.append(self._sample_telephone_line(rng))
        return Channel(tuple(chain))

    def sample_single_effect_channel(self, rng: Generator, *, telephone: bool = False) -> Channel:
        """Draw a channel with exactly one effect, which is a telephone line if `telephone`."""
        if telephone:
            return Channel((self._sample_telephone_line(rng),))
        samplers = (
            self.sample_reverberation,
            *[self._sample_background] * 3,
            self._sample_microphone,
            self._sample_small_device,
            self._sample_clipping,
            self._sample_gain_control,
            self._sample_noise_suppressor,
            self._sample_converter,
            self._sample_simulated_codec,
            self._sample_real_codec,
        )
        return Channel((samplers[rng.integers(len(samplers))](rng),))

    def sample_reverberation(self, rng: Generator) -> Effect:
        """Draw an effect that applies a recorded or a synthetic room impulse response."""
        n_samples = int(MAX_RESPONSE_SECONDS * self.rate)
        if self.impulse_responses and rng.random() < 0.3:
            response = self._read_random_sound(self.impulse_responses, rng)
            onset_index = max(int(np.abs(response).argmax()) - 16, 0)
            return partial(
                effects.apply_impulse_response, response[onset_index : onset_index + n_samples]
            )
        return partial(effects.apply_impulse_response, self._synthesize_response(n_samples, rng))

    def _synthesize_response(self, n_samples: int, rng: Generator) -> np.ndarray:
        """Return an (n_samples,) room impulse response with early reflections and a diffuse tail.

        The RT60 is 0.1 to 1 s in the low band, and shorter in the high band.
        """
        times = np.arange(n_samples, dtype=np.float32) / self.rate
        noise = rng.standard_normal(n_samples, np.float32)
        noise[rng.integers(1, n_samples // 14, 8)] *= rng.uniform(1, 15)
        corner_hz, rt60 = sample_log_uniform(rng, 400, 4000), rng.uniform(0.1, 1.0)
        low_band = effects.apply_filter(
            lambda frequencies: 1 / (1 + (frequencies / corner_hz) ** 2), self.rate, noise, rng
        )
        high_band_rt60 = rt60 * rng.uniform(0.4, 1)
        response = low_band * db_to_amplitude(-60 * times / rt60)
        response += (noise - low_band) * db_to_amplitude(-60 * times / high_band_rt60)
        response *= db_to_amplitude(rng.uniform(-14, 10)) / np.linalg.norm(response)
        response[0] = 1  # The direct path.
        return response

    def _sample_background(self, rng: Generator) -> Effect:
        """Draw additive babble, recorded noise or synthetic noise, at an SNR of 4 to 26 dB."""
        selector, snr_db = rng.random(), rng.uniform(4, 26)
        if selector < 0.15 and self.babble_recordings:
            noise = self._sample_babble(rng)
            snr_db = max(snr_db, MIN_BABBLE_SNR_DB)
        elif 0.15 <= selector < 0.62 and self.noises:
            noise = self._read_random_sound(self.noises, rng)
        else:
            synthesizers = (
                *[effects.synthesize_colored_noise] * 3,
                effects.synthesize_drone,
                effects.synthesize_notes,
            )
            noise = synthesizers[rng.integers(len(synthesizers))](self.rate, rng)
        return partial(effects.add_noise, noise, db_to_amplitude(-snr_db))

    def _sample_babble(self, rng: Generator) -> np.ndarray:
        """Return the sum of one, two or five RMS-normalized excerpts of `babble_recordings`."""
        n_speakers = rng.choice([1, 1, 2, 5])
        sources = [self._read_random_sound(self.babble_recordings, rng) for _ in range(n_speakers)]
        n_samples = max(map(len, sources))
        looped = [np.resize(source / effects.compute_rms(source), n_samples) for source in sources]
        return np.sum(looped, axis=0)

    def _sample_microphone(self, rng: Generator) -> Effect:
        """Draw a random frequency response, in 40% of cases with a limited passband."""
        equalizer = effects.sample_equalizer(self.rate, rng)
        if rng.random() < 0.6:
            return partial(effects.apply_filter, equalizer, self.rate)
        passband = effects.sample_device_response(rng.random(), rng)

        def compute_gains(frequencies: np.ndarray) -> np.ndarray:
            return np.sqrt(equalizer(frequencies)) * passband(frequencies)

        return partial(effects.apply_filter, compute_gains, self.rate)

    def _sample_small_device(self, rng: Generator) -> Effect:
        """Draw a band-pass filter that simulates a small microphone or loudspeaker."""
        passband = effects.sample_device_response(rng.uniform(0.4, 1.1), rng)
        return partial(effects.apply_filter, passband, self.rate)

    def _sample_clipping(self, rng: Generator) -> Effect:
        """Draw hard or soft clipping at 1.2 to 5 times the RMS amplitude."""
        return partial(effects.clip_samples, rng.uniform(1.2, 5), rng.random() < 0.5)

    def _sample_gain_control(self, rng: Generator) -> Effect:
        """Draw automatic gain control with a window of 20 to 300 ms."""
        window_length = int(self.rate * sample_log_uniform(rng, 0.02, 0.3))
        strength, floor = rng.uniform(0.5, 1), db_to_amplitude(-rng.uniform(15, 40))
        return partial(effects.compress_dynamics, window_length, strength, floor)

    def _sample_converter(self, rng: Generator) -> Effect:
        """Draw an effect that reduces the bit depth, or resamples by nearest neighbor."""
        if rng.random() < 0.3:
            return partial(effects.quantize_samples, 2 ** rng.uniform(3.5, 7))
        return partial(effects.resample_with_imaging, sample_log_uniform(rng, 0.65, 3), True)

    def _sample_real_codec(self, rng: Generator) -> Effect:
        """Draw an effect that encodes and decodes with one of `CODECS` at a low bit rate."""
        codec_rate, options = CODECS[rng.choice(len(CODECS), p=[0.5, 0.15, 0.35])]
        if options["format"] == "WAV":
            return partial(effects.transcode, self.rate, codec_rate, options)
        quality = {"compression_level": rng.uniform(0.85, 0.99)}
        return partial(effects.transcode, self.rate, codec_rate, options | quality)

    def _sample_noise_suppressor(self, rng: Generator) -> Effect:
        """Draw additive noise followed by spectral subtraction, which also removes weak speech."""
        noise = effects.synthesize_colored_noise(self.rate, rng)
        add_noise = partial(effects.add_noise, noise, db_to_amplitude(-rng.uniform(8, 35)))
        oversubtraction, min_gain = rng.uniform(1, 5), db_to_amplitude(-rng.uniform(8, 40))
        suppress = partial(effects.suppress_noise, oversubtraction, min_gain, rng.uniform(0.5, 2))
        window_length = self.rate // 1000 * int(rng.choice([16, 20, 32, 40]))
        return Channel((add_noise, partial(effects.transform_stft, suppress, window_length)))

    def _sample_simulated_codec(self, rng: Generator) -> Effect:
        """Draw an effect that simulates codec artifacts: imaging or spectral quantization."""
        if rng.random() < 0.3:
            ratio, use_nearest = rng.uniform(0.6, 0.95), rng.random() < 0.5
            return partial(effects.resample_with_imaging, ratio, use_nearest)
        relative_step, min_step = rng.uniform(0.5, 2), db_to_amplitude(-rng.uniform(25, 50))
        quantize = partial(effects.quantize_spectra, relative_step, min_step)
        window_length = self.rate // 1000 * int(rng.choice([20, 40, 64]))
        return partial(effects.transform_stft, quantize, window_length)

    def _sample_telephone_line(self, rng: Generator) -> Effect:
        """Draw a band-pass filter with random edges that approximates the telephone band."""
        passband = effects.build_bandpass(rng.uniform(60, 400), 4000, int(rng.integers(2, 6)))
        cutoff_hz = rng.uniform(3200, 3900)

        def compute_gains(frequencies: np.ndarray) -> np.ndarray:
            return passband(frequencies) * np.clip((cutoff_hz - frequencies) / 400 + 0.5, 0, 1)

        return partial(effects.apply_filter, compute_gains, self.rate)

    def _read_random_sound(self, sounds: Sounds, rng: Generator) -> np.ndarray:
        """Read the start of one of `sounds` at a random speed from 0.75 to 1.33."""
        excerpt = truncate_recording(sounds[rng.integers(len(sounds))], EXCERPT_SECONDS)
        samples = next(read_pieces(excerpt, self.rate))
        return change_speed(samples, sample_log_uniform(rng, 0.75, 1.33), quality="QQ")
