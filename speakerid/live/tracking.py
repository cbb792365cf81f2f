"""Online clustering of the speakers of a live stream.

A short turn matches an earlier turn of the same stream far better than an enrollment from another
session. A cluster pools its turns, so it is identified more reliably than a single turn.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from speakerid.scoring.answers import Identification
from speakerid.scoring.calibration import Calibration
from speakerid.scoring.decisions import Criterion, Gallery, Probe
from speakerid.scoring.fusion import Fusion
from speakerid.scoring.stats import SpeakerModels, SpeakerStats

MAX_CLUSTERS = 64
MAX_IDENTIFIED_CLUSTERS = 8  # The number of most recent clusters that can identify a turn.
MIN_TURN_SECONDS = 1.5  # A turn with less speech is not clustered.
MAX_CLUSTER_SECONDS = 120  # Limits the speech of a cluster, and thus GMM-UBM's stored frames.
# Stricter than `LABEL_CRITERION`, because a false merge can cause a false accept.
MERGE_CRITERION = Criterion(0.01)
MIN_LABEL_LLR, NEW_SPEAKER_LLR = 0.0, -2.0
LABEL_CRITERION = Criterion(0.1)  # For a calibration without LLRs.


class LabelMatch(NamedTuple):
    """The label that a turn matches. With neither field set, the evidence is inconclusive."""

    label: str | None
    is_new_speaker: bool


@dataclass(frozen=True, eq=False)
class OnlineSpeaker:
    """Speech of one speaker, prepared both as a model and as a probe."""

    stats: SpeakerStats
    model: SpeakerModels
    probe: Probe
    label: str | None = None
    """``unknown-N`` for a cluster whose turns were reported under that label."""

    @classmethod
    def from_stats(cls, fusion: Fusion, stats: SpeakerStats) -> OnlineSpeaker:
        """Build the speaker model and the probe from `stats`."""
        model = fusion.model(stats)
        return cls(stats, model, Probe(fusion.probe(stats, model)))


class SpeakerTracker:
    """Groups completed turns into at most `MAX_CLUSTERS` speaker clusters."""

    def __init__(self, fusion: Fusion, calibration: Calibration) -> None:
        self._fusion, self._calibration = fusion, calibration
        self._clusters: list[OnlineSpeaker] = []  # Ordered by their last turn.
        self._label_count = 0
        self._cached_gallery_models: SpeakerModels | None = None
        self._identifications: dict[OnlineSpeaker, Identification] = {}

    def add_turn(self, turn: OnlineSpeaker, label: str | None) -> None:
        """Merge `turn` into the cluster that it matches under `MERGE_CRITERION`, or add a cluster.

        A turn shorter than `MIN_TURN_SECONDS` is ignored, and a cluster stops growing at
        `MAX_CLUSTER_SECONDS`. `label` is assigned to a cluster that has none.
        """
        if turn.stats.seconds < MIN_TURN_SECONDS:
            return
        if cluster := self._find_match(turn, self._clusters, MERGE_CRITERION):
            self._clusters.remove(cluster)
            label = cluster.label or label
            if cluster.stats.seconds < MAX_CLUSTER_SECONDS:
                turn = OnlineSpeaker.from_stats(self._fusion, cluster.stats + turn.stats)
            else:
                turn = cluster
        elif len(self._clusters) == MAX_CLUSTERS:
            self._evict_cluster()
        self._clusters.append(OnlineSpeaker(turn.stats, turn.model, turn.probe, label))

    def match_label(self, turn: OnlineSpeaker) -> LabelMatch:
        """Return the label of the cluster that matches `turn`, and whether it is a new speaker.

        A match requires an LLR of at least `MIN_LABEL_LLR`, and a new speaker an LLR below
        `NEW_SPEAKER_LLR`. Without LLRs, `LABEL_CRITERION` decides both.
        """
        labelled_clusters = [cluster for cluster in self._clusters if cluster.label]
        if not labelled_clusters:
            return LabelMatch(None, is_new_speaker=True)
        result = self._create_gallery(labelled_clusters).identify(turn.probe, LABEL_CRITERION)
        best_candidate = result.candidates[0]
        llr = best_candidate.llr
        is_match = bool(result) if llr is None else llr >= MIN_LABEL_LLR
        if is_match:
            best_cluster = labelled_clusters[int(best_candidate.speaker)]
            return LabelMatch(best_cluster.label, is_new_speaker=False)
        return LabelMatch(None, is_new_speaker=llr is None or llr < NEW_SPEAKER_LLR)

    def create_label(self, enrolled_names: Collection[str]) -> str:
        """Return the next ``unknown-N`` that is not in `enrolled_names`."""
        while True:
            self._label_count += 1
            label = f"unknown-{self._label_count}"
            if label not in enrolled_names:
                return label

    def identify_by_cluster(
        self, turn: OnlineSpeaker, gallery: Gallery, criterion: Criterion, match_far: float
    ) -> Identification | None:
        """Return the identification of a recent cluster that `turn` matches at `match_far`.

        Each cluster is tested against the gallery once, by `criterion`.
        """
        if gallery.models is not self._cached_gallery_models:
            self._cached_gallery_models, self._identifications = gallery.models, {}
        cached, self._identifications = self._identifications, {}
        for cluster in self._clusters[-MAX_IDENTIFIED_CLUSTERS:]:
            if cluster in cached:
                self._identifications[cluster] = cached[cluster]
            else:
                self._identifications[cluster] = gallery.identify(cluster.probe, criterion)
        identified = [cluster for cluster, result in self._identifications.items() if result]
        match = self._find_match(turn, identified, criterion.with_far(match_far))
        return self._identifications[match] if match else None

    def _find_match(
        self, turn: OnlineSpeaker, clusters: Sequence[OnlineSpeaker], criterion: Criterion
    ) -> OnlineSpeaker | None:
        """Return the cluster as which `turn` is identified under `criterion`, or None."""
        if not clusters:
            return None
        index = self._create_gallery(clusters).identify(turn.probe, criterion).speaker
        return None if index is None else clusters[int(index)]

    def _create_gallery(self, clusters: Sequence[OnlineSpeaker]) -> Gallery:
        """Create a gallery whose names are indices into `clusters`."""
        cluster_models = (cluster.model for cluster in clusters)
        models = self._fusion.empty_model.stack(cluster_models, len(clusters))
        indices = [str(index) for index in range(len(clusters))]
        return Gallery(self._fusion, self._calibration, indices, models)

    def _evict_cluster(self) -> None:
        """Remove the cluster with the least speech, excluding the most recent clusters.

        A cluster with a unique label is removed only if no other cluster is eligible.
        """
        label_counts = Counter(cluster.label for cluster in self._clusters)

        def get_retention_priority(cluster: OnlineSpeaker) -> tuple[bool, float]:
            is_last_of_label = cluster.label is not None and label_counts[cluster.label] == 1
            return is_last_of_label, cluster.stats.seconds

        older_clusters = self._clusters[:-MAX_IDENTIFIED_CLUSTERS]
        self._clusters.remove(min(older_clusters, key=get_retention_priority))
