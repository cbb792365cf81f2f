"""Conversations between synthetic speakers, and the diarization error rate."""

from dataclasses import replace
from functools import cache

import numpy as np
from pyannote.core import Annotation, Segment, Timeline
from pyannote.metrics.diarization import DiarizationErrorRate

import speakerid as sid
from speakerid.data.synthetic import SyntheticSpeaker

RATE = 16_000
# The pitch in Hz and the formant scale.
SPEAKERS = {"ann": (240, 1.2), "bob": (90, 0.8), "cy": (150, 1), "dee": (115, 1.15)}


@cache
def synthesize_speech(name, seconds, seed=0):
    if seconds > 30:
        return np.resize(synthesize_speech(name, 15, seed), round(seconds * RATE))
    index, (pitch, scale) = list(SPEAKERS).index(name), SPEAKERS[name]
    formants = SyntheticSpeaker.from_seed(1).formants * scale
    speaker = replace(SyntheticSpeaker.from_seed(index), pitch=pitch, formants=formants)
    return speaker.synthesize(seconds, seed, session=index)


def synthesize_conversation(order, seconds=4, pause=0.4):
    """Return the samples and the reference timeline of turns by the speakers in `order`."""
    chunks, turns = [], []
    for index, name in enumerate(order.split()):
        chunks += synthesize_speech(name, seconds, index), np.zeros(round(pause * RATE), np.float32)
        start = index * (seconds + pause)
        turns.append(sid.Segment(start, start + seconds, name))
    samples = np.concatenate(chunks)
    samples += np.random.default_rng(0).normal(0, 1e-4, len(samples)).astype(np.float32)
    return samples, sid.Timeline("reference", tuple(turns), len(samples) / RATE)


def compute_der(reference, hypothesis):
    """Return the diarization error rate of two timelines, with a collar of 0.25 s per side."""

    def to_annotation(timeline):
        annotation = Annotation()
        for track, turn in enumerate(timeline.segments):
            annotation[Segment(turn.start, turn.end), track] = turn.speaker
        return annotation

    extent = Timeline([Segment(0, hypothesis.duration)])
    metric = DiarizationErrorRate(collar=0.5)
    return metric(to_annotation(reference), to_annotation(hypothesis), uem=extent)
