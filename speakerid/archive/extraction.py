"""Extraction of the speaker models that an index stores. Only this module calls the diarizer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from speakerid.data.audio import Audio
from speakerid.diarization.identification import build_timeline
from speakerid.scoring.stats import SpeakerModels
from speakerid.system import System
from speakerid.timelines.timeline import Segment, Timeline
lazy from speakerid.diarization.clusters import select_evenly

MAX_PART_COUNT = 3


@dataclass(frozen=True, eq=False)
class ClusterModels:
    """The speaker models of one diarization cluster, which are scored as probes.

    Attributes
    ----------
    whole
        The model of all the cluster's speech, as a batch of one.
    parts
        Up to `MAX_PART_COUNT` models of excerpts, used to detect a cluster of several speakers.
    """

    whole: SpeakerModels
    parts: Sequence[SpeakerModels] = ()


@dataclass(frozen=True, eq=False)
class ExtractedCluster:
    """A cluster's models, and its turns without a speaker name."""

    models: ClusterModels
    turns: Sequence[Segment]


def extract_clusters(system: System, audio: Audio) -> tuple[Timeline, list[ExtractedCluster]]:
    """Diarize `audio`, and return its timeline and its clusters in order of first turn."""
    diarization = system.diarizer.diarize(audio)
    labels = [str(index) for index in range(len(diarization.clusters))]
    timeline = build_timeline(diarization, labels)
    clusters = []
    for label, cluster in zip(labels, diarization.clusters, strict=True):
        turns = [replace(turn, speaker=None) for turn in timeline.segments if turn.speaker == label]
        # A single part is omitted, because its model would equal the cluster's model.
        part_stats = select_evenly(cluster.parts, MAX_PART_COUNT) if len(cluster.parts) > 1 else []
        parts = [system.fusion.model(stats) for stats in part_stats]
        if turns:
            models = ClusterModels(system.fusion.model(cluster.stats), parts)
            clusters.append(ExtractedCluster(models, turns))
    return timeline, sorted(clusters, key=lambda cluster: cluster.turns[0].start)
