"""Simulated conversations with reference turns, to fit and to measure the diarizer.

The speakers are one half of each calibration corpus (`pretrained_corpora.get_half`).
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from pretrained_corpora import get_half, get_speaker, list_sounds, read_corpus
from scipy.signal import lfilter

import speakerid as sid
from speakerid.augmentation import effects
from speakerid.augmentation.channels import Augmenter, read_sounds
from speakerid.data.audio import read_pieces
from speakerid.features.energy import dilate_mask

RATE = 16_000
FRAME_SAMPLES = RATE // 100
PAUSE_RANGE_DB, PAUSE_MARGIN_FRAMES = 28, 12
CUT_SEARCH_FRAMES = 25
MIN_TURN_FRAMES = 60
MAX_TILT_POLE, MAX_TURN_GAIN_DB = 0.7, 8


class Scenario(NamedTuple):
    """The parameters of a conversation type. Successive conversations cycle through `corpora`."""

    corpora: tuple[str, ...]
    speaker_counts: tuple[int, int]
    seconds_per_speaker: tuple[float, float] = (8, 25)
    median_turn_seconds: float = 3
    channel: str = "any"
    varies_turns: bool = False
    max_sessions: int = 1


MIXED_CORPORA = "dev", "foreign", "dev", "voices"
SCENARIOS = {
    "one speaker": Scenario((*MIXED_CORPORA, "telephone"), (1, 1), (6, 50)),
    "two to six speakers": Scenario(MIXED_CORPORA, (2, 6)),
    "short turns": Scenario(MIXED_CORPORA, (2, 4), median_turn_seconds=1.2),
    "4 to 6 s per speaker": Scenario(MIXED_CORPORA, (2, 7), (4, 6), median_turn_seconds=5),
    "music 8 dB down": Scenario(("dev", "dev", "foreign"), (1, 4), (12, 25), channel="music"),
    "telephone calls": Scenario(("telephone",), (2, 2), (12, 20), channel="clean"),
    "12 to 20 speakers": Scenario(("dev",), (12, 20), (9, 14), 4, channel="clean"),
    "long, in a room": Scenario(("dev", "dev", "foreign"), (1, 5), (20, 50), channel="room"),
    "varying level and tilt": Scenario(MIXED_CORPORA, (1, 4), (15, 30), varies_turns=True),
    "two sessions per speaker": Scenario(("dev",), (1, 4), (20, 40), max_sessions=2),
}


class Conversation(NamedTuple):
    """(n_samples,) samples at `RATE`, and the reference turns."""

    samples: np.ndarray
    turns: list[sid.Segment]


type Sessions = list[list[sid.Recording]]


def read_sessions(speech: Path, corpus_name: str, half: int) -> dict[str, Sessions]:
    """Return the recordings of each speaker in `half`, by session, the largest session first."""
    corpus = read_corpus(speech, corpus_name)
    sessions = defaultdict(lambda: defaultdict(list))
    # Only the manifests of `dev` say which test clips share a session.
    for recording in corpus.enroll + (corpus.test if corpus_name == "dev" else []):
        speaker = get_speaker(recording.speaker)
        if get_half(speaker) == half:
            sessions[speaker][recording.session if corpus_name == "dev" else None].append(recording)
    return {
        speaker: sorted(recordings.values(), key=len, reverse=True)
        for speaker, recordings in sorted(sessions.items())
    }


@dataclass(frozen=True)
class Simulator:
    """Builds conversations. Half 0 has the training sounds, and half 1 the test sounds."""

    corpora: dict[str, dict[str, Sessions]]
    augmenter: Augmenter
    music_paths: list[Path]

    @classmethod
    def from_directories(cls, speech: Path, sounds: Path, half: int) -> Simulator:
        """Load the speakers and sounds of the training (0) or test (1) `half`."""
        names = {name for scenario in SCENARIOS.values() for name in scenario.corpora}
        noises, impulse_responses = list_sounds(sounds, ("train", "test")[half])
        return cls(
            {name: read_sessions(speech, name, half) for name in names},
            Augmenter(RATE, impulse_responses=read_sounds(impulse_responses)),
            [path for path in noises if path.parent.name == "music" and "song" not in path.name],
        )

    def simulate(self, scenario_name: str, index: int) -> Conversation:
        """Return conversation number `index` of a scenario. The result is deterministic."""
        scenario = SCENARIOS[scenario_name]
        rng = np.random.default_rng([list(SCENARIOS).index(scenario_name), index])
        corpus = self.corpora[scenario.corpora[index % len(scenario.corpora)]]
        speaker_count = rng.integers(*scenario.speaker_counts, endpoint=True)
        turn_queues = {}
        for speaker in rng.permutation(list(corpus))[:speaker_count].tolist():
            seconds = rng.uniform(*scenario.seconds_per_speaker)
            sessions = corpus[speaker][: scenario.max_sessions]
            frames = np.concatenate(
                [read_speech_frames(clips, seconds / len(sessions), rng) for clips in sessions]
            )
            queue = cut_turns(frames, scenario.median_turn_seconds, rng)
            if scenario.varies_turns:
                queue = [perturb_turn(samples, rng) for samples in queue]
            turn_queues[speaker] = queue
        samples, turns = interleave_turns(turn_queues, rng)
        return Conversation(self._apply_channel(samples, scenario.channel, rng), turns)

    def _apply_channel(self, samples: np.ndarray, channel: str, rng: Generator) -> np.ndarray:
        """Apply the condition `channel` to `samples`, and normalize the peak to 0.5."""
        if channel == "music":
            music_path = self.music_paths[rng.integers(len(self.music_paths))]
            music = next(read_pieces(music_path, RATE))
            samples = effects.add_noise(music, effects.db_to_amplitude(-8.0), samples, rng)
        elif channel == "room":
            samples = self.augmenter.sample_reverberation(rng)(samples, rng)
            noise = effects.synthesize_colored_noise(RATE, rng)
            gain = effects.db_to_amplitude(-rng.uniform(15, 30))
            samples = effects.add_noise(noise, gain, samples, rng)
        elif channel == "any" and rng.random() < 0.5:
            samples = self.augmenter.sample_channel(rng, telephone=rng.random() < 0.2)(samples, rng)
        return samples / np.abs(samples).max() / 2


def read_speech_frames(clips: list[sid.Recording], seconds: float, rng: Generator) -> np.ndarray:
    """Return up to `seconds` of (n_frames, FRAME_SAMPLES) speech, with long pauses shortened."""
    chunks, frame_count = [], round(seconds * 100)
    for index in rng.permutation(len(clips)):
        samples = next(read_pieces(clips[index], RATE))
        frames = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
        energies_db = 10 * np.log10(frames.var(axis=1) + 1e-12)
        noise_db, speech_db = np.quantile(energies_db, [0.1, 0.95])
        is_loud = energies_db > max(speech_db - PAUSE_RANGE_DB, min(noise_db + 8, speech_db - 8))
        chunks.append(frames[dilate_mask(is_loud, PAUSE_MARGIN_FRAMES)])
        if sum(map(len, chunks)) >= frame_count:
            break
    frames = np.concatenate(chunks)[:frame_count]
    return frames * (effects.db_to_amplitude(rng.uniform(-29, -23)) / frames.std())


def cut_turns(frames: np.ndarray, median_seconds: float, rng: Generator) -> list[np.ndarray]:
    """Cut speech into turns of log-normal duration, at local minima of the energy."""
    turns = []
    while True:
        length = max(round(100 * rng.lognormal(np.log(median_seconds), 0.6)), MIN_TURN_FRAMES)
        if length + MIN_TURN_FRAMES > len(frames):
            return [*turns, frames.ravel()]
        candidates = np.arange(length - CUT_SEARCH_FRAMES, length + CUT_SEARCH_FRAMES)
        end = candidates[frames[candidates].var(axis=1).argmin()]
        turns.append(frames[:end].ravel())
        frames = frames[end:]


def perturb_turn(samples: np.ndarray, rng: Generator) -> np.ndarray:
    """Apply a random spectral tilt and gain, as a change of vocal effort or of distance does."""
    filtered = lfilter([1], [1, rng.uniform(-MAX_TILT_POLE, MAX_TILT_POLE)], samples)
    gain = effects.db_to_amplitude(rng.uniform(-MAX_TURN_GAIN_DB, MAX_TURN_GAIN_DB))
    return filtered * (gain * samples.std() / filtered.std())


def interleave_turns(turn_queues: dict[str, list[np.ndarray]], rng: Generator) -> Conversation:
    """Concatenate the speakers' turns in random speaker order, with gaps of up to 0.6 s."""
    chunks, turns, speaker, start = [], [], None, 0.0
    while remaining := [name for name, queue in turn_queues.items() if queue]:
        candidates = [name for name in remaining if name != speaker] or remaining
        speaker = candidates[rng.integers(len(candidates))]
        speech, gap = turn_queues[speaker].pop(0), np.zeros(rng.integers(int(0.6 * RATE)))
        chunks += speech, gap
        turns.append(sid.Segment(start, start + len(speech) / RATE, speaker))
        start += (len(speech) + len(gap)) / RATE
    return Conversation(np.concatenate(chunks, dtype=np.float32), turns)
