"""Test signals for the feature tests."""

import numpy as np

from speakerid.features.frontend import create_preprocessor
from speakerid.features.utterance import Utterance
from speakerid.features.vad import resolve_vad

RATE = 16_000


def create_utterance(samples, vad="learned", rate=RATE):
    return Utterance(np.asarray(samples, np.float32), create_preprocessor(rate, resolve_vad(vad)))


def synthesize_noise(seconds, std=1.0, seed=0):
    return std * np.random.default_rng(seed).standard_normal(int(seconds * RATE), np.float32)


def synthesize_tone(seconds, frequency):
    return np.sin(2 * np.pi * frequency * np.arange(int(seconds * RATE)) / RATE).astype(np.float32)
