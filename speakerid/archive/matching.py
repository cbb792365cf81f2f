"""Matching of stored clusters: the search for an enrolled speaker, and speaker linking."""

import math
from itertools import batched

from speakerid.archive.extraction import ClusterModels
from speakerid.archive.sketches import SketchTable, compute_sketch
from speakerid.archive.store import IndexStore
from speakerid.diarization.identification import verify_part
from speakerid.scoring.decisions import Criterion, Gallery, Probe
from speakerid.system import System

MAX_FAR = 0.5
SEARCH_BATCH_SIZE = 32
LINK_SHORTLIST_SIZE = 16
LINK_FAR = 0.01  # The probability that a new speaker's cluster gets an existing label.


def identify_models(gallery: Gallery, cluster: ClusterModels, criterion: Criterion) -> str | None:
    """Return the speaker who matches `cluster.whole` and at least half of its parts, or None.

    The pooled model of several speakers has higher nontarget scores than their individual models.
    Scoring `cluster.parts` separately rejects such a false match of `cluster.whole`.
    """
    speaker = gallery.identify(Probe(cluster.whole), criterion).speaker
    if speaker is None or criterion.threshold is not None:
        return speaker
    required_match_count = math.ceil(len(cluster.parts) / 2)
    for part in cluster.parts:
        if required_match_count and verify_part(gallery, speaker, Probe(part), criterion):
            required_match_count -= 1
    return None if required_match_count else speaker


def search_clusters(store: IndexStore, gallery: Gallery, criterion: Criterion) -> list[int]:
    """Return the ids of the clusters that match the gallery's first speaker.

    The step-up procedure of Benjamini and Hochberg (1995) accepts the largest set of k out of n
    clusters that each pass at a false-accept rate of ``criterion.far * k / n``. An absent speaker
    then matches anywhere with probability ``criterion.far``, and that is also the expected
    fraction of false matches among those of a speaker who is present.
    """
    sketch_table = store.load_sketches()
    matcher = _RankMatcher(store, gallery, criterion, cluster_count=len(sketch_table))

    # Extend the shortlist in order of sketch similarity, until a whole batch has no match.
    shortlist: list[int] = []
    query_sketch = compute_sketch(gallery.fusion, gallery.models[:1])
    for ranked_ids in sketch_table.rank_clusters(query_sketch):
        for batch in batched(ranked_ids, SEARCH_BATCH_SIZE, strict=False):
            rank = len(shortlist) + len(batch)
            if not any(matcher.is_match(cluster_id, rank) for cluster_id in batch):
                break
            shortlist += batch

    # Shrink the shortlist until each of its k clusters passes at rank k.
    while True:
        rank = len(shortlist)
        shortlist = [cluster_id for cluster_id in shortlist if matcher.is_match(cluster_id, rank)]
        if len(shortlist) == rank:
            return shortlist


class _RankMatcher:
    """Tests clusters against the gallery's first speaker at Benjamini-Hochberg thresholds.

    A cluster that matches at one rank matches at all higher ranks, so results are memoized.
    """

    def __init__(
        self, store: IndexStore, gallery: Gallery, criterion: Criterion, cluster_count: int
    ) -> None:
        self._store = store
        self._gallery = gallery
        self._criterion = criterion
        self._cluster_count = cluster_count
        self._min_passing_ranks: dict[int, int] = {}
        self._max_failing_ranks: dict[int, int] = {}

    def is_match(self, cluster_id: int, rank: int) -> bool:
        """Return whether the cluster matches at the rate ``far * rank / cluster_count``."""
        if rank >= self._min_passing_ranks.get(cluster_id, math.inf):
            return True
        if rank <= self._max_failing_ranks.get(cluster_id, 0):
            return False
        gallery = self._gallery
        trial_far = self._criterion.far * rank / self._cluster_count
        # `Gallery` divides `far` by its speaker count, but only its first speaker is a target.
        criterion = self._criterion.with_far(min(trial_far * len(gallery.names), MAX_FAR))
        cluster = self._store.load_cluster_models(gallery.fusion, cluster_id)
        if identify_models(gallery, cluster, criterion) == gallery.names[0]:
            self._min_passing_ranks[cluster_id] = rank
            return True
        self._max_failing_ranks[cluster_id] = rank
        return False


def link_cluster(
    store: IndexStore, system: System, sketch_table: SketchTable, cluster: ClusterModels
) -> int | None:
    """Return the speaker id of the stored cluster that matches `cluster` best, or None.

    Only the `LINK_SHORTLIST_SIZE` most similar sketches of each band in `sketch_table` are scored.
    The false-accept rate over all stored speakers is `LINK_FAR`.
    """
    fusion = system.fusion
    speaker_ids: dict[int, int] = {}
    for ranked_ids in sketch_table.rank_clusters(compute_sketch(fusion, cluster.whole)):
        for cluster_id in ranked_ids[:LINK_SHORTLIST_SIZE]:
            if (speaker_id := store.get_speaker_id(cluster_id)) is not None:
                speaker_ids[cluster_id] = speaker_id
    if not speaker_ids:
        return None
    models = (store.load_cluster_models(fusion, cluster_id).whole for cluster_id in speaker_ids)
    stacked_models = fusion.empty_model.stack(models, len(speaker_ids))
    gallery = Gallery(fusion, system.calibration, list(map(str, speaker_ids)), stacked_models)
    # Bonferroni correction: the shortlist was selected from all stored speakers.
    far = LINK_FAR * min(len(speaker_ids) / store.count_speakers(), 1)
    matched_cluster_name = identify_models(gallery, cluster, Criterion().with_far(far))
    return None if matched_cluster_name is None else speaker_ids[int(matched_cluster_name)]
