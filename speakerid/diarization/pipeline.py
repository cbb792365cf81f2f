"""The diarization pipeline: cluster each block of a recording, then link the blocks' clusters."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from speakerid.data.audio import Audio, Source, as_source, speech_channels
from speakerid.data.channels import parse_channel
from speakerid.diarization.settings import CountRange, DiarizationSettings
from speakerid.errors import AudioError, SpeakerIdError, warn
from speakerid.features.utterance import Preprocessor, Utterance
from speakerid.parallel import Workers, limit_blas_threads
from speakerid.scoring.calibration import Calibration
from speakerid.scoring.decisions import Gallery
from speakerid.scoring.fusion import Fusion
lazy from speakerid.diarization.channels import (
    find_direct_frames,
    merge_duplicate_clusters,
    remove_crosstalk,
)
lazy from speakerid.diarization.clustering import cluster_windows
lazy from speakerid.diarization.clusters import Diarization, SpeakerCluster
lazy from speakerid.diarization.embeddings import Windows, build_windows
lazy from speakerid.diarization.merging import Merger, Partition, find_network
lazy from speakerid.diarization.resegmentation import resegment
lazy from speakerid.diarization.segmentation import (
    Block,
    batch_utterances,
    build_block,
    compute_leakage_level,
)
lazy from speakerid.streams.embedding import EmbeddingStream

MAX_CONCURRENT_BLOCKS = 2  # Each takes about 250 MB with a network.
SHORT_BLOCK_WINDOWS = 60
ANY_COUNT = CountRange()


@dataclass(frozen=True, eq=False)
class Diarizer:
    """Finds the speaker clusters of recordings.

    Attributes
    ----------
    gallery
        Enrolled speakers, whose scores are additional evidence for merging clusters.
    is_check
        Report only clearly distinct speakers, and do not run an external network on the windows.
    """

    fusion: Fusion
    calibration: Calibration | None
    settings: DiarizationSettings
    gallery: Gallery | None = None
    is_check: bool = False

    def with_gallery(self, gallery: Gallery | None) -> Diarizer:
        """Return a copy that uses the speakers of `gallery` as evidence for merging clusters."""
        return replace(self, gallery=gallery)

    def diarize(
        self, audio: Audio, counts: CountRange = ANY_COUNT, channel: int | str | None = None
    ) -> Diarization:
        """Cluster the speech of one `channel` or, by default, of each channel that has speech.

        A recording without speech has no clusters. An unreadable one raises `AudioError`.
        """
        preprocessor = self.fusion.preprocessor
        if not isinstance(preprocessor, Preprocessor):
            raise SpeakerIdError(
                "diarization needs audio, but this model takes precomputed features"
            )
        audio = as_source(audio)
        selected_channel = parse_channel(channel) or audio.channel
        channels = [] if selected_channel else speech_channels(audio)
        if len(channels) > 1:
            return self._diarize_channels(preprocessor, audio, counts, channels)
        return self._diarize_channel(preprocessor, audio, counts, selected_channel)

    def check_speakers(
        self, utterances: Iterator[Utterance]
    ) -> tuple[list[SpeakerCluster], list[Utterance]]:
        """Detect multiple speakers in a recording that should have one. Implements `SpeakerCheck`.

        Return the clusters, longest first, and the utterances that were not clustered. A single
        utterance of one speaker is returned unclustered, so that the fusion accumulates only the
        streams that it needs.
        """
        checker = replace(self, is_check=True)
        first_utterances = list(islice(utterances, 2))
        clusters: list[SpeakerCluster] = []
        if len(first_utterances) > 1:
            clusters = checker._cluster_utterances(chain(first_utterances, utterances), ANY_COUNT)
        elif first_utterances[0].speech_seconds >= self.settings.min_checked_seconds:
            block = build_block(first_utterances)
            clusters = _remove_leakage(checker._split_block(block, ANY_COUNT))
        clusters.sort(key=lambda cluster: -cluster.stats.seconds)
        return clusters, [] if clusters else first_utterances[:1]

    def create_merger(self) -> Merger:
        """Return the merger for this diarizer's settings."""
        threshold = self.settings.check_log_odds if self.is_check else 0
        return Merger(self.fusion, self.calibration, self.settings, self.gallery, threshold)

    def propose_clusters(
        self, block: Block, min_count: int = 1, is_strict: bool = False
    ) -> tuple[Windows, Partition]:
        """Overcluster a block that has speech, and return its windows and clusters.

        A speaker with little speech has few graph edges, so a short block needs less separation
        unless `is_strict` is set. The partition has no clusters if all labels are equal.
        """
        network = find_network(self.fusion)
        stream = network.stream if network else None
        if self.is_check:
            stream = self.fusion.find_stream(EmbeddingStream)
        windows = build_windows(block, stream)
        min_separation = 1 if is_strict else min(len(windows) / SHORT_BLOCK_WINDOWS, 1)
        labels = cluster_windows(windows, min_count, min_separation)
        clusters = self._build_clusters(block, labels) if labels.any() else []
        return windows, Partition(labels, clusters)

    def _diarize_channels(
        self, preprocessor: Preprocessor, audio: Source, counts: CountRange, channels: list[int]
    ) -> Diarization:
        """Diarize each of `channels` without its crosstalk, and combine their clusters.

        If there are fewer than `counts.minimum` clusters, the channel with the most speech is
        diarized again with a higher count.
        """
        masks = dict(zip(channels, find_direct_frames(audio, channels), strict=True))
        channel_counts = CountRange(1, max(counts.maximum - len(channels) + 1, 1))
        results = {
            channel: self._diarize_channel(preprocessor, audio, channel_counts, channel, mask)
            for channel, mask in masks.items()
        }
        missing_count = counts.minimum - sum(len(result.clusters) for result in results.values())
        if missing_count > 0:
            channel = max(channels, key=lambda number: _sum_seconds(results[number].clusters))
            count = len(results[channel].clusters) + missing_count
            results[channel] = self._diarize_channel(
                preprocessor, audio, CountRange(count, count), channel, masks[channel]
            )
        cluster_lists = (result.clusters for result in results.values())
        clusters = merge_duplicate_clusters(chain.from_iterable(cluster_lists))
        clusters = self.create_merger().reduce(clusters, counts.maximum)
        longest_result = max(results.values(), key=lambda result: result.duration)
        return replace(longest_result, clusters=clusters)

    def _diarize_channel(
        self,
        preprocessor: Preprocessor,
        audio: Source,
        counts: CountRange,
        channel: int | None,
        is_direct: np.ndarray | None = None,
    ) -> Diarization:
        """Diarize one channel, restricted to the (n_frames,) mask `is_direct` if it is given."""
        reader = preprocessor.read_utterances(audio, channel=channel)
        utterances = reader if is_direct is None else remove_crosstalk(reader, is_direct)
        try:
            clusters = self._cluster_utterances(utterances, counts)
        except AudioError as error:
            if error.code != "no-speech":
                error.file = audio.name
                raise
            clusters = []
        clusters = [replace(cluster, channel=channel) for cluster in clusters]
        source = reader.source
        for message in source.warnings:
            warn(message)
        return Diarization(audio, clusters, round(source.seconds, 3), tuple(source.warnings))

    def _cluster_utterances(
        self, utterances: Iterable[Utterance], counts: CountRange
    ) -> list[SpeakerCluster]:
        """Cluster blocks of `utterances` in parallel, and link their clusters in time order."""

        def cluster_batch(batch: Sequence[Utterance]) -> list[SpeakerCluster]:
            block = build_block(batch)
            if (clusters := self._split_block(block, counts)) or not len(block.times):
                return clusters
            mask = np.ones(len(block.times), bool)
            return [SpeakerCluster.from_block(self.fusion, block, mask, block.utterances)]

        merger = self.create_merger()
        clusters: list[SpeakerCluster] = []
        jobs = min(Workers().jobs, MAX_CONCURRENT_BLOCKS)
        with limit_blas_threads(), ThreadPoolExecutor(jobs) as pool:
            batches = batch_utterances(utterances)
            for block_clusters in pool.map(cluster_batch, batches, buffersize=jobs):
                if clusters:
                    clusters = merger.link(clusters, block_clusters, counts.minimum)
                else:
                    clusters = block_clusters
        if counts.minimum == 1:
            clusters = _remove_leakage(clusters)
        return merger.reduce(clusters, counts.maximum)

    def _split_block(self, block: Block, counts: CountRange) -> list[SpeakerCluster]:
        """Return a block's clusters if it has several, and otherwise an empty list."""
        if len(block.times) < 2 or counts.maximum == 1:
            return []
        merger = self.create_merger()
        windows, partition = self.propose_clusters(block, counts.minimum, self.is_check)
        labels, clusters = merger.merge(windows, partition, counts)
        if windows.embeddings is None and len(windows) < SHORT_BLOCK_WINDOWS and not self.is_check:
            # Without a network, impure small clusters can cause different speakers to merge.
            _, partition = self.propose_clusters(block, counts.minimum, is_strict=True)
            partition = merger.merge(windows, partition, counts)
            if len(partition.clusters) >= len(clusters):
                labels, clusters = partition
        if len(clusters) < 2:
            return []
        labels = resegment(windows, labels, len(clusters))
        # Few subsegments change their label, so the statistics are not accumulated again.
        return [
            replace(cluster, intervals=block.get_intervals(labels == label))
            for label, cluster in enumerate(clusters)
        ]

    def _build_clusters(self, block: Block, labels: np.ndarray) -> list[SpeakerCluster]:
        """Return a cluster for each label in the (S,) `labels`."""
        masks = labels == np.unique(labels)[:, None]
        return [
            SpeakerCluster.from_block(self.fusion, block, mask, block.restrict_utterances(mask))
            for mask in masks
        ]


def _sum_seconds(clusters: Iterable[SpeakerCluster]) -> float:
    """Return the total speech duration of `clusters` in seconds."""
    return sum(cluster.stats.seconds for cluster in clusters)


def _remove_leakage(clusters: list[SpeakerCluster]) -> list[SpeakerCluster]:
    """Remove the clusters whose level is so far below the loudest that they are leakage."""
    durations = [cluster.stats.seconds for cluster in clusters]
    min_level_db = compute_leakage_level([cluster.level_db for cluster in clusters], durations)
    return [cluster for cluster in clusters if cluster.level_db > min_level_db]
