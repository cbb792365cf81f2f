"""Speaker clusters: the intervals and statistics that remain after a block's audio is freed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from speakerid.data.audio import Source
from speakerid.diarization.intervals import intervals_to_mask, merge_intervals
from speakerid.diarization.segmentation import Block
from speakerid.features.utterance import FRAMES_PER_SECOND, Utterance
from speakerid.scoring.fusion import Fusion
from speakerid.scoring.stats import SpeakerModels, SpeakerStats
from speakerid.timelines.timeline import Segment

MAX_PARTS, MIN_PART_SECONDS = 7, 2
SAMPLE_FRAMES, SAMPLE_RUN_FRAMES = 3000, 200


@dataclass(frozen=True, eq=False)
class SpeakerCluster:
    """Speech that is attributed to one speaker. Clusters merge with ``+``.

    Attributes
    ----------
    intervals
        (n, 2): the start and end of each speech interval, in frames of 10 ms.
    parts
        The statistics of up to `MAX_PARTS` of the utterances that are pooled in `stats`.
    sample
        Up to `SAMPLE_FRAMES` rows of `Block.features`, to compare clusters across blocks.
    """

    fusion: Fusion
    intervals: np.ndarray
    stats: SpeakerStats
    parts: Sequence[SpeakerStats]
    sample: np.ndarray
    level_db: float
    channel: int | None = None

    @classmethod
    def from_block(
        cls, fusion: Fusion, block: Block, mask: np.ndarray, utterances: Iterable[Utterance]
    ) -> Self:
        """Create the cluster of the subsegments in the (S,) `mask`, whose audio is `utterances`."""
        row_mask = intervals_to_mask(block.rows[mask], len(block.features))
        utterance_stats = list(map(fusion.accumulate_utterance, utterances))
        return cls(
            fusion,
            block.get_intervals(mask),
            sum(utterance_stats, fusion.empty),
            [stats for stats in utterance_stats if stats.seconds >= MIN_PART_SECONDS],
            _sample_frames(block.features[row_mask]),
            float(np.quantile(block.levels_db[row_mask], 0.9)),
        )

    @cached_property
    def model(self) -> SpeakerModels:
        """The speaker model of the pooled statistics."""
        return self.fusion.model(self.stats)

    @cached_property
    def probe(self) -> SpeakerModels:
        """The pooled statistics, prepared for scoring as a test utterance."""
        return self.fusion.probe(self.stats, self.model)

    @property
    def longest_utterance_stats(self) -> SpeakerStats:
        """The statistics of the utterance with the most speech, or `stats` if `parts` is empty."""
        return max(self.parts, key=lambda part: part.seconds, default=self.stats)

    @property
    def segments(self) -> list[Segment]:
        """The intervals as segments in seconds, without a speaker name."""
        times = self.intervals / FRAMES_PER_SECOND
        return [Segment(start, end, None, self.channel) for start, end in times.tolist()]

    def __add__(self, other: Self) -> SpeakerCluster:
        """Merge two clusters. Each contributes `parts` in proportion to its speech duration."""
        parts = [*self.parts, *other.parts]
        if len(parts) > MAX_PARTS:
            fraction = self.stats.seconds / (self.stats.seconds + other.stats.seconds)
            part_count = round(MAX_PARTS * fraction)
            parts = select_evenly(self.parts, part_count)
            parts += select_evenly(other.parts, MAX_PARTS - part_count)
        return SpeakerCluster(
            self.fusion,
            merge_intervals(np.concatenate([self.intervals, other.intervals])),
            self.stats + other.stats,
            parts,
            _sample_frames(concatenate_samples([self, other])),
            max(self.level_db, other.level_db),
            self.channel,
        )


@dataclass(frozen=True, eq=False)
class Diarization:
    """The speaker clusters of a recording. `duration` is in seconds."""

    audio: Source
    clusters: list[SpeakerCluster]
    duration: float
    warnings: tuple[str, ...]


def concatenate_samples(clusters: Sequence[SpeakerCluster]) -> np.ndarray:
    """Concatenate the clusters' `sample` frames, truncated to the smallest filter count."""
    n_filters = min(cluster.sample.shape[1] for cluster in clusters)
    return np.concatenate([cluster.sample[:, :n_filters] for cluster in clusters])


def select_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` evenly spaced `items`."""
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def _sample_frames(frames: np.ndarray) -> np.ndarray:
    """Keep at most `SAMPLE_FRAMES` rows, in evenly spaced runs that are longer than a window."""
    if len(frames) <= SAMPLE_FRAMES:
        return frames
    starts = np.linspace(0, len(frames) - SAMPLE_RUN_FRAMES, SAMPLE_FRAMES // SAMPLE_RUN_FRAMES)
    return frames[(starts.astype(int)[:, None] + np.arange(SAMPLE_RUN_FRAMES)).ravel()]
