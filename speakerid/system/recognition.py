"""Comparing, identifying and embedding single recordings or voiceprints."""

import math
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from speakerid.data.audio import Audio
from speakerid.diarization.identification import (
    emit_warnings,
    identify_recording,
    make_multiple_speakers_error,
)
from speakerid.errors import SpeakerIdError
from speakerid.scoring.answers import Decision, Identification
from speakerid.scoring.calibration import Calibration
from speakerid.scoring.decisions import Criterion, Gallery, Probe
from speakerid.scoring.description import get_method
from speakerid.scoring.fusion import Fusion, Role
from speakerid.scoring.stats import RecordingStats
from speakerid.scoring.voiceprints import decode_voiceprint, encode_voiceprint, is_voiceprint
from speakerid.streams.base import l2_normalize

Channel = int | str | None
AudioOrVoiceprint = Audio | np.ndarray


class Recognizer(Protocol):
    """The members of `System` that recognition uses."""

    @property
    def fusion(self) -> Fusion:
        """The streams that score trials, with their preprocessor and weights."""

    @property
    def calibration(self) -> Calibration | None:
        """The map from scores to thresholds and LLRs, or None if the model is uncalibrated."""

    @property
    def fingerprint(self) -> bytes:
        """The hash that identifies the model with which a voiceprint is compatible."""

    def accumulate(
        self, audio: Audio, *, channel: Channel = None, role: Role = Role.ANY
    ) -> RecordingStats:
        """Return the statistics of `audio`.

        `channel` selects the audio channel, and `role` limits the statistics to those that its use
        in a trial requires.
        """


def compare_speakers(
    system: Recognizer,
    enrollment: AudioOrVoiceprint,
    test: AudioOrVoiceprint,
    criterion: Criterion,
    channel: Channel,
) -> Decision:
    """Decide whether `test` matches any speaker in `enrollment`."""
    probes = _build_probes(system, enrollment, channel)
    models = system.fusion.empty_model.stack((probe.voice for probe in probes), len(probes))
    names = [str(index) for index in range(len(probes))]
    gallery = Gallery(system.fusion, system.calibration, names, models)
    decision = identify_speaker(system, gallery, test, criterion, channel).as_decision()
    return replace(decision, warnings=probes[0].warnings + decision.warnings)


def identify_speaker(
    system: Recognizer,
    gallery: Gallery,
    test: AudioOrVoiceprint,
    criterion: Criterion,
    channel: Channel,
) -> Identification:
    """Score `test` against each speaker model in `gallery`, and apply `criterion`."""
    if not is_voiceprint(test):
        recording = system.accumulate(test, channel=channel, role=Role.for_test(gallery.models))
        return identify_recording(gallery, recording, criterion)
    if not system.fusion.is_symmetric:
        raise SpeakerIdError(
            "the test input must be audio, not a voiceprint: "
            f"the method {get_method(system.fusion)} "
            "scores feature frames, which a voiceprint does not contain"
        )
    return gallery.identify(_build_probes(system, test, channel)[0], criterion)


def create_voiceprint(system: Recognizer, audio: Audio, channel: Channel) -> np.ndarray:
    """Return the speaker model of `audio`, serialized as a uint8 array of shape (n_bytes,).

    Raises `AudioError` if the recording has multiple speakers.
    """
    recording = system.accumulate(audio, channel=channel)
    if recording.clusters:
        advice = "a voiceprint needs a recording of one speaker"
        raise make_multiple_speakers_error(recording, recording.clusters, advice)
    emit_warnings(recording)
    return encode_voiceprint(system.fusion.model(recording.stats), system.fingerprint)


def compute_embedding(fusion: Fusion, audio: Audio, channel: Channel) -> np.ndarray:
    """Return the L2-normalized concatenation of the streams' embeddings, shape (n_dimensions,).

    Each embedding is scaled by the square root of its fusion weight, so that the cosine similarity
    of two results is the weighted mean of the streams' cosine similarities.
    """
    recording = fusion.accumulate(audio, channel=channel)
    emit_warnings(recording)
    embeddings = []
    for fused, stats in zip(fusion.streams, recording.stats.streams, strict=True):
        wideband_weight = fused.wideband_weight if recording.stats.wideband_seconds else 0
        weight = max(fused.narrowband_weight, wideband_weight)
        embeddings.append(fused.stream.embed(stats) * math.sqrt(weight))
    return l2_normalize(np.concatenate(embeddings)).astype(np.float32)


def _build_probes(system: Recognizer, source: Any, channel: Channel) -> list[Probe]:
    """Return one probe for a voiceprint, or one for each speaker detected in a recording."""
    if is_voiceprint(source):
        model = decode_voiceprint(source, system.fusion, system.fingerprint)
        return [Probe(model, "the voiceprint")]
    recording = system.accumulate(source, channel=channel)
    warnings = emit_warnings(recording)
    # Use only each cluster's longest part: a cluster may merge several speakers, and a model
    # of their pooled statistics causes false accepts.
    speaker_stats = [cluster.longest_utterance_stats for cluster in recording.clusters]
    return [
        Probe(system.fusion.model(stats), recording.name, warnings)
        for stats in speaker_stats or [recording.stats]
    ]
