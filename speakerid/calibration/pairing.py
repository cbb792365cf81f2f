"""Sampling the models and tests of a trial list into batches in which every pair can be scored.

The trial labels imply which entries have the same speaker and which have different speakers. This
also labels pairs that are not listed, such as two tests or two models.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import batched, chain, zip_longest

import numpy as np
lazy from scipy.sparse import coo_array, csr_array
lazy from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from speakerid.data.recordings import Catalog, Recording
from speakerid.data.trials import Trials

BATCH_SIZE = 160
CONSECUTIVE_ENTRIES = 3  # Adjacent entries per speaker, so that batches contain target pairs.
TARGET, NONTARGET, UNKNOWN = 1, -1, 0

type Entry = list[Recording]
"""The recordings of one model or one test."""


@dataclass(frozen=True, eq=False)
class TrialBatch:
    """Entries and the (n, n) `labels` of their pairs: `TARGET`, `NONTARGET` or `UNKNOWN`."""

    index: int
    entries: list[Entry]
    labels: np.ndarray


def sample_trial_batches(
    trials: Trials, enroll: Catalog, test: Catalog, max_recordings: int, rng: np.random.Generator
) -> list[TrialBatch]:
    """Sample about `max_recordings` recordings, with as many speakers as possible in each batch."""
    trials = trials.in_name_order()[0]  # The result must not depend on the order of the rows.
    assert trials.labels is not None
    entries, speakers = list_entries_and_speakers(trials, enroll, test)
    nontarget_speakers = speakers[_list_entry_pairs(trials)[:, ~trials.labels]]
    nontarget_graph = _build_undirected_graph(nontarget_speakers, speakers.max() + 1)

    indices_by_speaker = defaultdict(list)
    for index in rng.permutation(len(entries)):
        indices_by_speaker[speakers[index]].append(index)
    # Reverse Cuthill-McKee ordering places speakers that share nontarget trials in one batch.
    speaker_order = reverse_cuthill_mckee(nontarget_graph, symmetric_mode=True)
    runs_by_speaker = [
        batched(indices_by_speaker[speaker], CONSECUTIVE_ENTRIES, strict=False)
        for speaker in speaker_order
    ]
    # Take one run of entries from each speaker in round-robin order.
    rounds = zip_longest(*runs_by_speaker, fillvalue=())
    entry_order = np.concatenate([list(chain(*round_runs)) for round_runs in rounds])
    recording_counts = np.cumsum([len(entries[index]) for index in entry_order])
    entry_order = entry_order[
        : max(np.searchsorted(recording_counts, max_recordings) + 1, BATCH_SIZE)
    ]

    batches = []
    batch_count = max(round(len(entry_order) / BATCH_SIZE), 1)
    for batch_index, indices in enumerate(np.array_split(entry_order, batch_count)):
        batch_entries, batch_speakers = [entries[index] for index in indices], speakers[indices]
        is_nontarget = nontarget_graph[batch_speakers][:, batch_speakers].toarray()
        is_same_speaker = batch_speakers[:, None] == batch_speakers
        labels = np.where(is_nontarget & ~is_same_speaker, NONTARGET, UNKNOWN)
        if trials.labels.any():
            labels[is_same_speaker & ~is_nontarget & ~_mask_same_session(batch_entries)] = TARGET
        batches.append(TrialBatch(batch_index, batch_entries, labels))
    return batches


def list_entries_and_speakers(
    trials: Trials, enroll: Catalog, test: Catalog
) -> tuple[list[Entry], np.ndarray]:
    """Return the models and then the tests of a labelled list, and their (n,) speaker indices.

    Two entries have the same speaker if they form a target trial or share a recording.
    """
    entries: list[Entry] = [*map(enroll.find, trials.models), *map(test.find, trials.tests)]
    first_index_by_source: dict[object, int] = {}
    shared_recording_pairs = [
        (index, first_index_by_source.setdefault(recording.source, index))
        for index, entry in enumerate(entries)
        for recording in entry
    ]
    target_pairs = _list_entry_pairs(trials)[:, trials.labels]
    edges = np.hstack([target_pairs, np.transpose(shared_recording_pairs)])
    return entries, connected_components(_build_undirected_graph(edges, len(entries)))[1]


def _list_entry_pairs(trials: Trials) -> np.ndarray:
    """Return the (2, n_trials) entry indices of each trial's model and test."""
    return np.stack([trials.model_index, trials.test_index + len(trials.models)])


def _build_undirected_graph(edges: np.ndarray, node_count: int) -> csr_array:
    """Return the symmetric boolean adjacency matrix of the (2, n_edges) `edges`."""
    shape = node_count, node_count
    directed = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=shape)
    return (directed + directed.T).tocsr()


def _mask_same_session(entries: list[Entry]) -> np.ndarray:
    """Return an (n, n) mask of same-session pairs, whose target scores would be inflated."""
    indices_by_session = defaultdict(list)
    for index, entry in enumerate(entries):
        for recording in entry:
            key = (recording.speaker, recording.session) if recording.session else recording.source
            indices_by_session[key].append(index)
    mask = np.zeros((len(entries), len(entries)), bool)
    for indices in indices_by_session.values():
        mask[np.ix_(indices, indices)] = True
    return mask
