"""Scenes: groups of same-sex speakers whose recordings all share a sound, a room or a device."""

import csv
import importlib.util
import pickle
import sys
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from common import ROOT, WORK_DIRECTORY, get_speech_directory, prepare_wav_directory
from devices import DEVICE_FAULTS, DISTORTIONS
from scipy import signal

import speakerid as sid

sys.path.append(str(ROOT / "recipes"))
from pretrained_corpora import HALVES, get_half, get_speaker, list_sounds

INTERFERENCE_KINDS = (
    *("beep", "chime", "hold-music", "event", "music", "ambience"),
    *("talker", "buzz", "upsampled", "tinny", "room", "denoised"),
)
CORPORA = "foreign", "voices", "words", "actors", "telephone"
EFFECTS = DEVICE_FAULTS | DISTORTIONS
MAX_CLIPS_PER_SPEAKER = 6
MAX_MALE_PITCH = 160  # In hertz.


class Scene(NamedTuple):
    """`name` is "clean", a kind of interference, an effect or a corpus."""

    name: str
    half: int
    seed: int
    model_paths: dict[str, list[Path]]
    clip_paths: list[Path]


def list_dev_scenes(names):
    """Return a scene for each name, half and sex of the dev speakers."""
    rng, scenes = np.random.default_rng(0), []
    manifest = (get_speech_directory() / "dev-enroll.csv").read_text().splitlines()
    sexes = {row["speaker"]: row["sex"] for row in csv.DictReader(manifest)}
    directories = sorted(prepare_wav_directory("dev/enroll").iterdir())
    clips = sorted(prepare_wav_directory("dev/test").iterdir())
    for seed, (half, sex) in enumerate((half, sex) for half in HALVES for sex in "fm"):
        model_paths, clip_paths = {}, []
        for speaker in sorted(sexes):
            if (get_half(speaker), sexes[speaker]) == (half, sex):
                directory = rng.choice(_select_speaker(directories, speaker))
                model_paths[directory.name] = sorted(directory.iterdir())
                speaker_clips = rng.permutation(_select_speaker(clips, speaker))
                clip_paths += list(speaker_clips[:MAX_CLIPS_PER_SPEAKER])
        scenes += [Scene(name, half, seed, model_paths, clip_paths) for name in names]
    return scenes


def list_corpus_scenes():
    """Return a scene for each corpus, half and sex. The sex is estimated from the pitch."""
    scenes = []
    for corpus in CORPORA:
        directories = sorted(prepare_wav_directory(f"{corpus}/enroll").iterdir())
        clips = sorted(prepare_wav_directory(f"{corpus}/test").rglob("*.wav"))
        groups = {}
        for directory in directories:
            paths = sorted(directory.iterdir())
            key = get_half(directory.name), estimate_pitch(paths[:4]) > MAX_MALE_PITCH
            groups.setdefault(key, {})[directory.name] = paths
        for (half, _), model_paths in sorted(groups.items()):
            clip_paths = [clip for clip in clips if get_speaker(clip.name) in model_paths]
            scenes.append(Scene(corpus, half, 0, model_paths, clip_paths))
    return scenes


def estimate_pitch(paths):
    """Return the median pitch in hertz of the loudest frames, by autocorrelation."""
    recordings = [soundfile.read(path) for path in paths]
    samples, rate = np.concatenate([samples for samples, _ in recordings]), recordings[0][1]
    samples = signal.sosfilt(signal.butter(4, [60, 900], "band", fs=rate, output="sos"), samples)
    frame_length = rate // 20
    frames = samples[: len(samples) // frame_length * frame_length].reshape(-1, frame_length)
    frames = frames[np.argsort(frames.var(axis=1))[-len(frames) // 4 :]]
    correlations = np.fft.irfft(np.abs(np.fft.rfft(frames, 2 * frame_length)) ** 2)
    min_lag, max_lag = rate // 400, rate // 70
    return rate / np.median(min_lag + correlations[:, min_lag:max_lag].argmax(axis=1))


def accumulate_scene(system, scene):
    """Return the statistics of a scene's models and of its clips. Rejected audio has 0 seconds.

    They are cached for the system's streams, so that another calibration takes seconds to try.
    """
    fusion = system.fusion
    key = zlib.crc32(repr(scene).encode() + system.fingerprint)
    cache_path = WORK_DIRECTORY / "scenes" / f"{scene.name}-{key:08x}.pickle"
    if cache_path.exists():
        return pickle.loads(cache_path.read_bytes())

    def build_model(paths):
        results = [fusion.try_accumulate(_read_audio(scene, path)) for path in paths]
        usable = [result for result in results if not isinstance(result, sid.AudioError)]
        return fusion.model(fusion.pool(usable))

    entries = scene.model_paths.values(), [[path] for path in scene.clip_paths]
    models = [fusion.empty_model.stack(map(build_model, paths), len(paths)) for paths in entries]
    cache_path.parent.mkdir(exist_ok=True)
    cache_path.write_bytes(pickle.dumps(models))
    return models


@cache
def load_interference_script():
    """Import the test data's interfere.py, restricted to the sounds that no training used."""
    path = get_speech_directory() / "interfere.py"
    specification = importlib.util.spec_from_file_location("interfere", path)
    script = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(script)
    sounds, script.SOUNDS = script.SOUNDS, WORK_DIRECTORY / "test-sounds"
    noises, impulse_responses = list_sounds(sounds, "test")
    for path in noises + impulse_responses:
        if not (link := script.SOUNDS / path.relative_to(sounds)).is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
    return script


def _select_speaker(paths, speaker):
    return [path for path in paths if get_speaker(path.name) == speaker]


def _read_audio(scene, path):
    if scene.name not in (*INTERFERENCE_KINDS, *EFFECTS):
        return path
    samples, rate = soundfile.read(path)
    if scene.name in INTERFERENCE_KINDS:
        samples = load_interference_script().interfere(scene.name, samples, scene.seed, path.stem)
    else:
        seeds = scene.seed, [scene.seed, zlib.crc32(path.stem.encode())]
        samples = EFFECTS[scene.name](samples, *map(np.random.default_rng, seeds))
        samples = 0.7 * samples / np.abs(samples).max()
    return np.rint(32767 * samples).astype(np.int16), rate
