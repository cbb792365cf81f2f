"""Clustering of recordings by speaker, with average linkage on calibrated scores.

Scoring all pairs of 50,000 recordings is too slow. Large sets are therefore partitioned into
buckets by their sketches, and exemplars of the buckets' clusters are then clustered again.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet, cut_tree, linkage

from speakerid.data.catalog import Recording
from speakerid.diarization.identification import make_multiple_speakers_error
from speakerid.diarization.pipeline import Diarizer
from speakerid.errors import AudioError, Remedy, SpeakerIdError, require, warn
from speakerid.parallel import Workers
from speakerid.scoring.sketches import SKETCH_SIZE, project_vectors
from speakerid.scoring.stats import SpeakerModels, SpeakerStats
from speakerid.streams.base import l2_normalize

MIN_STANDARDIZED_SCORE = 1.0  # 1% of impostors exceed it.
N_EXEMPLARS, N_NEIGHBORS = 4, 5
ROWS_PER_CHUNK = 512

type Group = list[Recording]


@dataclass(frozen=True, eq=False)
class Grouper:
    """Clusters recordings with the fusion and the calibration of `diarizer`."""

    diarizer: Diarizer
    workers: Workers
    bucket_size: int = 1500
    _warnings: set[str] = field(default_factory=set)

    def label(self, recordings: Sequence[Recording], speakers: int | None) -> list[Recording]:
        """Cluster `recordings`, and return the usable ones with `speaker` set to their cluster.

        The clusters are named ``voice-1``, ``voice-2``... in order of decreasing size. `speakers`
        is the number of clusters, or None to estimate it.
        """
        if speakers is None and not self.diarizer.calibration:
            remedy = Remedy("speakers", "to set it")
            cause = "a model without calibration cannot estimate the number of speakers"
            raise SpeakerIdError(cause, remedy=remedy)
        require(
            speakers is None or 1 <= speakers <= len(recordings),
            f"speakers is {speakers}; expected 1 to {len(recordings):,}, the number of recordings",
        )
        groups = sorted(self._cluster(recordings, speakers), key=len, reverse=True)
        require(groups, f"none of the recordings is usable; all {len(recordings):,} were skipped")
        digit_count = len(str(len(groups)))
        names = {
            key: f"voice-{index + 1:0{digit_count}}" for key, index in _index_groups(groups).items()
        }
        return [
            _set_speaker(recording, names[id(recording)])
            for recording in recordings
            if id(recording) in names
        ]

    def _cluster(self, recordings: Sequence[Recording], count: int | None) -> list[Group]:
        """Return `count` groups of recordings, or an estimated number if `count` is None.

        A set above `bucket_size` is clustered per bucket, and the groups are merged by recursively
        clustering their exemplars.
        """
        if len(recordings) <= self.bucket_size:
            return self._cluster_bucket(recordings, count or 1, count or len(recordings))
        groups = []
        for bucket in self._partition(recordings):
            min_count = math.ceil((count or 1) * len(bucket) / len(recordings))
            max_count = max(min_count, len(bucket) // (2 * N_EXEMPLARS)) if count else len(bucket)
            groups += self._cluster_bucket(bucket, min_count, max_count)
        exemplar_lists = [group[:: math.ceil(len(group) / N_EXEMPLARS)] for group in groups]
        all_exemplars = [recording for exemplars in exemplar_lists for recording in exemplars]
        # Recurse only if the exemplars are substantially fewer than the recordings.
        if len(all_exemplars) > 0.75 * len(recordings):
            return groups  # The groups are small, so the buckets have split few speakers.
        labels = _index_groups(self._cluster(all_exemplars, count))
        merged_groups: dict[int | None, Group] = defaultdict(list)
        for group, exemplars in zip(groups, exemplar_lists, strict=True):
            votes = Counter(labels.get(id(recording)) for recording in exemplars)
            merged_groups[votes.most_common(1)[0][0]] += group
        return list(merged_groups.values())

    def _cluster_bucket(
        self, recordings: Sequence[Recording], min_count: int, max_count: int
    ) -> list[Group]:
        """Score all pairs of `recordings`, and cluster them by average linkage.

        The dendrogram is cut at `MIN_STANDARDIZED_SCORE`, with the number of groups limited to the
        range from `min_count` to `max_count`.
        """
        fusion, calibration = self.diarizer.fusion, self.diarizer.calibration

        def build_model_and_probe(stats: SpeakerStats) -> tuple[SpeakerModels, SpeakerModels]:
            model = fusion.model(stats)
            return model, fusion.probe(stats, model)

        results = list(self._map_usable(recordings, build_model_and_probe))
        usable_recordings = [recording for recording, _ in results]
        if len(usable_recordings) < 2:
            return [[recording] for recording in usable_recordings]
        models = fusion.empty_model.stack(
            (model for _, (model, _) in results), len(usable_recordings)
        )
        probes = [probe for _, (_, probe) in results]

        def score_row(index: int) -> np.ndarray:
            trials = fusion.score(
                models, probes[index], np.arange(index + 1, len(usable_recordings))
            )
            return calibration.standardize_scores(trials) if calibration else trials.scores

        scores = np.concatenate(
            list(self.workers.map(score_row, range(len(usable_recordings) - 1)))
        )
        tree = linkage(scores.max() - scores, "average")
        merge_scores = scores.max() - tree[:, 2]
        group_count = 1 + int(np.count_nonzero(merge_scores < MIN_STANDARDIZED_SCORE))
        group_count = min(max(group_count, min_count), max_count, len(usable_recordings))
        labels = cut_tree(tree, group_count)[:, 0]
        member_lists = (np.flatnonzero(labels == label) for label in np.unique(labels))
        return [[usable_recordings[index] for index in members] for members in member_lists]

    def _partition(self, recordings: Sequence[Recording]) -> list[Group]:
        """Split `recordings` into buckets of at most `bucket_size`, by sketch similarity."""
        usable, sketches = [], np.empty((len(recordings), SKETCH_SIZE), np.float32)
        for index, (recording, sketch) in enumerate(
            self._map_usable(recordings, self._compute_sketch)
        ):
            usable.append(recording)
            sketches[index] = sketch
        components = DisjointSet(range(len(usable)))
        for first, second in _find_nearest_pairs(sketches[: len(usable)], self.workers):
            if components.subset_size(first) + components.subset_size(second) <= self.bucket_size:
                components.merge(first, second)
        buckets: list[Group] = []
        for members in components.subsets():
            if not buckets or len(buckets[-1]) + len(members) > self.bucket_size:
                buckets.append([])
            buckets[-1] += [usable[index] for index in sorted(members)]
        return buckets

    def _compute_sketch(self, stats: SpeakerStats) -> np.ndarray:
        """Return the (SKETCH_SIZE,) unit-length projection of the streams' embeddings."""
        fusion = self.diarizer.fusion
        pairs = zip(fusion.streams, stats.streams, strict=True)
        embeddings = [fused.stream.embed(stream_stats) for fused, stream_stats in pairs]
        weights = fusion.weights[int(fusion.is_narrow(stats))]
        return l2_normalize(project_vectors(embeddings, weights))

    def _map_usable[T](
        self, recordings: Sequence[Recording], function: Callable[[SpeakerStats], T]
    ) -> Iterator[tuple[Recording, T]]:
        """Apply `function` to the statistics of each usable recording's dominant speaker."""

        def process_recording(recording: Recording) -> tuple[T | None, str]:
            check = self.diarizer.check_speakers
            result = self.diarizer.fusion.try_accumulate(recording, speaker_check=check)
            if isinstance(result, AudioError):
                return None, f"skipped {result}"
            note = "it is grouped by its dominant speaker"
            error = result.clusters and make_multiple_speakers_error(result, result.clusters, note)
            return function(result.stats), str(error or "")

        results = self.workers.map(process_recording, recordings, "Reading", batch=16, fork=True)
        for recording, (value, warning) in zip(recordings, results, strict=True):
            if warning and warning not in self._warnings:  # A large set is read more than once.
                self._warnings.add(warning)
                warn(warning)
            if value is not None:
                yield recording, value


def _index_groups(groups: Sequence[Group]) -> dict[int, int]:
    """Map the `id` of each recording to the index of its group."""
    return {id(recording): index for index, group in enumerate(groups) for recording in group}


def _set_speaker(recording: Recording, speaker: str) -> Recording:
    """Return a copy of `recording` with `speaker` set and no `model`, which would override it."""
    columns = {name: value for name, value in recording.columns.items() if name != "model"}
    return replace(recording, speaker=speaker, model=None, columns=columns)


def _find_nearest_pairs(vectors: np.ndarray, workers: Workers) -> list[list[int]]:
    """Return index pairs of nearest neighbors in (n, D) unit `vectors`, by descending cosine."""
    neighbor_count = min(N_NEIGHBORS, len(vectors) - 1)
    if neighbor_count < 1:
        return []

    def search_chunk(start: int) -> tuple[np.ndarray, np.ndarray]:
        cosines = vectors[start : start + ROWS_PER_CHUNK] @ vectors.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        neighbors = np.argpartition(cosines, -neighbor_count)[:, -neighbor_count:].copy()
        return neighbors, np.take_along_axis(cosines, neighbors, axis=1)

    chunks = workers.map(search_chunk, range(0, len(vectors), ROWS_PER_CHUNK), "Comparing")
    neighbors, cosines = map(np.concatenate, zip(*chunks, strict=True))
    pairs = np.column_stack([np.arange(len(vectors)).repeat(neighbor_count), neighbors.ravel()])
    return pairs[np.argsort(-cosines.ravel(), kind="stable")].tolist()
