"""Selecting the training speakers on which a new system is calibrated, and their trials."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from speakerid.augmentation.channels import truncate_recording
from speakerid.calibration.training import MIN_TARGETS
from speakerid.data.recordings import Recording
from speakerid.data.split import split_trials
from speakerid.data.trials import Trials
from speakerid.system import MIN_SPEAKERS_TO_CALIBRATE
from speakerid.training.corpus import get_speaker_name

MIN_HELD_OUT, MAX_HELD_OUT = 8, 200
MIN_MULTI_SESSION_SPEAKERS = 30  # The held-out speakers required to fit LLRs.
MAX_IMPOSTORS = 100  # The held-out speakers used when only thresholds are fitted.
MAX_RECORDINGS = 3  # Per impostor speaker.
MAX_RECORDING_SECONDS = 20


class HeldOutSet(NamedTuple):
    """Held-out speakers, with the trials between them."""

    speakers: set[str]
    trials: Trials
    enroll: list[Recording]
    test: list[Recording]


def select_held_out_set(recordings: Sequence[Recording], seed: int) -> HeldOutSet | None:
    """Select the speakers to hold out for calibration, and build their trials.

    A third of the labelled speakers is requested, clipped to `MIN_HELD_OUT` to `MAX_HELD_OUT`.
    Returns None for fewer than `MIN_SPEAKERS_TO_CALIBRATE` speakers. Same-session target scores are
    inflated, so target trials are included only if at least `MIN_MULTI_SESSION_SPEAKERS` speakers
    have several sessions.
    """
    recordings_by_speaker: dict[str, list[Recording]] = defaultdict(list)
    for recording in recordings:
        if name := get_speaker_name(recording):
            recordings_by_speaker[name].append(replace(recording, speaker=name, model=None))
    if len(recordings_by_speaker) < MIN_SPEAKERS_TO_CALIBRATE:
        return None
    names = list(recordings_by_speaker)
    names = [names[index] for index in np.random.default_rng(seed).permutation(len(names))]
    held_out_count = min(max(len(names) // 3, MIN_HELD_OUT), MAX_HELD_OUT)

    multi_session_names = [
        name for name in names if _count_sessions(recordings_by_speaker[name]) > 1
    ][:held_out_count]
    if len(multi_session_names) >= MIN_MULTI_SESSION_SPEAKERS:
        selected = [
            recording for name in multi_session_names for recording in recordings_by_speaker[name]
        ]
        split = split_trials(selected, seed=seed)
        if split.trials.labels is not None and split.trials.labels.sum() >= MIN_TARGETS:
            return HeldOutSet(set(multi_session_names), split.trials, split.enroll, split.test)

    held_out_count = min(held_out_count, MAX_IMPOSTORS)
    speakers = {
        name: recordings_by_speaker[name][:MAX_RECORDINGS] for name in names[:held_out_count]
    }
    return _build_impostor_set(speakers)


def _count_sessions(recordings: list[Recording]) -> int:
    """Count the distinct session labels of `recordings`, ignoring None."""
    return len({recording.session for recording in recordings} - {None})


def _build_impostor_set(speakers: dict[str, list[Recording]]) -> HeldOutSet:
    """Pair each speaker's model with the clips of every other speaker."""
    clips = []
    for index, recordings in enumerate(speakers.values()):
        clips += _create_clips(f"speaker {index}", recordings)
    models = sorted({str(clip.speaker) for clip in clips})
    rows = ((model, clip.id, False) for model in models for clip in clips if clip.speaker != model)
    return HeldOutSet(set(speakers), Trials.from_rows(rows), clips, clips)


def _create_clips(speaker: str, recordings: list[Recording]) -> list[Recording]:
    """Relabel `recordings` as clips of `speaker`, and truncate audio to `MAX_RECORDING_SECONDS`."""
    clips = []
    for index, recording in enumerate(recordings):
        clip = recording
        if not recording.features:
            clip = truncate_recording(recording, MAX_RECORDING_SECONDS)
        clips.append(replace(clip, id=f"{speaker} clip {index}", speaker=speaker, relative=None))
    return clips
