"""Stage 6: identify the clusters among enrolled speakers, and build the timeline."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from speakerid.errors import AudioError, require, warn
from speakerid.scoring.answers import Identification
from speakerid.scoring.decisions import UNCALIBRATED_ADVICE, Criterion, Gallery, Probe
from speakerid.scoring.stats import RecordingStats
from speakerid.timelines.timeline import Segment, Timeline
lazy from speakerid.diarization.clusters import Diarization, SpeakerCluster

MAX_PAUSE_SECONDS = 1  # The longest pause within a turn.
MIN_MATCHING_FRACTION = 2 / 3  # Of the speech in the parts of a cluster that gets a name.


def build_timeline(
    diarization: Diarization,
    names: Sequence[str | None] | None = None,
    reserved_names: Collection[str] = (),
) -> Timeline:
    """Return the timeline in which each cluster is labelled with its entry of `names`.

    Clusters without a name are labelled ``unknown-1``, ``unknown-2``... in order of their first
    turn. Labels in `reserved_names` are skipped.
    """
    clusters = diarization.clusters
    pairs = zip(clusters, names or [None] * len(clusters), strict=True)
    labels = (label for index in count(1) if (label := f"unknown-{index}") not in reserved_names)
    segments: list[Segment] = []
    for cluster, name in sorted(pairs, key=lambda pair: pair[0].intervals.min()):
        speaker = name or next(labels)
        segments += (replace(segment, speaker=speaker) for segment in cluster.segments)
    audio, turns = diarization.audio, _join_turns(segments)
    return Timeline(audio.name, turns, diarization.duration, diarization.warnings, audio=audio)


def build_identified_timeline(
    diarization: Diarization, gallery: Gallery, criterion: Criterion
) -> Timeline:
    """Name the clusters that match the gallery's speakers. `criterion` applies to each cluster."""
    require(
        gallery.calibration or criterion.threshold is not None,
        "the model is not calibrated and threshold is None, so no names can be assigned: "
        f"{UNCALIBRATED_ADVICE}",
    )
    results = [identify_cluster(gallery, cluster, criterion) for cluster in diarization.clusters]
    return build_timeline(diarization, [result.speaker for result in results], gallery.names)


def find_speaker_turns(
    diarization: Diarization, gallery: Gallery, name: str, criterion: Criterion
) -> Timeline:
    """Return the turns of the gallery's speaker `name`. `criterion` applies to the recording."""
    # Each cluster is a trial, and its false accepts are spread over all enrolled speakers.
    trial_count = math.ceil(len(diarization.clusters) / len(gallery.names))
    cluster_criterion = criterion.split_across_trials(trial_count)
    timeline = build_identified_timeline(diarization, gallery, cluster_criterion)
    turns = tuple(turn for turn in timeline.segments if turn.speaker == name)
    return replace(timeline, segments=turns)


def identify_recording(
    gallery: Gallery, recording: RecordingStats, criterion: Criterion
) -> Identification:
    """Identify a recording's speaker. With several clusters, return the best cluster's result."""
    warnings, clusters = emit_warnings(recording), recording.clusters
    if not clusters:
        probe = Probe(gallery.fusion.probe(recording.stats), recording.name, warnings)
        return gallery.identify(probe, criterion)
    criterion = criterion.split_across_trials(len(clusters))
    results = (identify_cluster(gallery, cluster, criterion) for cluster in clusters)
    best = max(results, key=lambda result: (bool(result), result.candidates[0].ranking_score))
    return replace(best, file=recording.name, warnings=warnings)


def identify_cluster(
    gallery: Gallery, cluster: SpeakerCluster, criterion: Criterion
) -> Identification:
    """Identify a cluster, and accept only if most of its parts also match that speaker.

    A cluster that pools several speakers scores higher against a nontarget model than each of them
    does, which can cause a false accept. If the check fails, the result for the first non-matching
    part is returned.
    """
    result = gallery.identify(Probe(cluster.probe), criterion)
    uses_far = criterion.threshold is None and not criterion.closed_set
    if result.speaker is None or not uses_far or len(cluster.parts) < 2:
        return result
    probes = [Probe(gallery.fusion.probe(part)) for part in cluster.parts]
    matches = [verify_part(gallery, result.speaker, probe, criterion) for probe in probes]
    if (
        np.average(matches, weights=[part.seconds for part in cluster.parts])
        >= MIN_MATCHING_FRACTION
    ):
        return result
    return gallery.identify(probes[matches.index(False)], criterion)


def verify_part(gallery: Gallery, name: str, probe: Probe, criterion: Criterion) -> bool:
    """Return whether `probe`, one part of a cluster, is accepted as the speaker `name`.

    A part is short, so its false-accept rate is relaxed: 5% if `criterion.far` is 1%.
    """
    index = gallery.names.index(name)
    target_gallery = replace(gallery, names=[name], models=gallery.models[index : index + 1])
    relaxed_far = max(math.sqrt(criterion.far) / 2, criterion.far)
    return bool(target_gallery.identify(probe, Criterion(relaxed_far)))


def emit_warnings(recording: RecordingStats) -> tuple[str, ...]:
    """Issue and return a recording's warnings, including one for multiple speakers."""
    warnings = recording.warnings
    if recording.clusters:
        note = "the result is for the best match; diarize the recording to see all speakers"
        warnings += (str(make_multiple_speakers_error(recording, recording.clusters, note)),)
    for message in warnings:
        warn(message)
    return warnings


def make_multiple_speakers_error(
    recording: RecordingStats, clusters: Sequence[SpeakerCluster], note: str
) -> AudioError:
    """Create the error with the code ``several-voices``. Its message ends in `note`."""
    message = f"{recording.name}: has several voices (about {len(clusters)}); {note}"
    error = AudioError(message, "several-voices")
    error.file = recording.name
    return error


def _join_turns(segments: Iterable[Segment]) -> tuple[Segment, ...]:
    """Join a speaker's consecutive segments on a channel across short pauses."""
    turns: list[Segment] = []
    last_indices: dict[int | None, int] = {}
    for segment in sorted(segments, key=lambda segment: segment.start):
        if (index := last_indices.get(segment.channel)) is not None:
            last_turn = turns[index]
            pause_seconds = segment.start - last_turn.end
            if last_turn.speaker == segment.speaker and pause_seconds <= MAX_PAUSE_SECONDS:
                turns[index] = replace(last_turn, end=max(segment.end, last_turn.end))
                continue
        last_indices[segment.channel] = len(turns)
        turns.append(segment)
    return tuple(turns)
