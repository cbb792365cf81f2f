from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerid.diarization.intervals import intervals_to_mask, merge_intervals
from speakerid.diarization.resegmentation import (
    HELD_OUT_RADIUS,
    RELEVANCE,
    compute_held_out_llrs,
    decode_viterbi,
)
from speakerid.diarization.statistics import SubsegmentStats


@pytest.mark.parametrize("subsegment_count", [3, 30])
def test_llrs_match_map_models_without_the_surrounding_subsegments(subsegment_count):
    rng, indices = np.random.default_rng(0), np.arange(subsegment_count)
    counts = rng.uniform(0, 9, (subsegment_count, 3)).astype(np.float32)
    first = rng.normal(0, 25, (subsegment_count, 3, 4)).astype(np.float32)
    labels = rng.permutation(indices % 3)
    expected = np.zeros((subsegment_count, 3))
    for index, label in np.ndindex(expected.shape):
        mask = (labels == label) & (abs(indices - index) > HELD_OUT_RADIUS)
        map_means = first[mask].sum(axis=0) / (counts[mask].sum(axis=0)[:, None] + RELEVANCE)
        count = counts[index][:, None]
        mean = first[index] / count  # The LLR depends on the frames only through their mean.
        expected[index, label] = np.sum(count * (mean**2 - (mean - map_means) ** 2) / 2)
    actual = compute_held_out_llrs(SubsegmentStats(counts, first), labels)
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_viterbi_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    scores, penalties = rng.normal(0, 2, (8, 3)), rng.uniform(0, 3, 8)
    paths = np.array(list(product(range(3), repeat=8)))
    totals = scores[np.arange(8), paths].sum(axis=1) - (np.diff(paths) != 0) @ penalties[1:]
    np.testing.assert_array_equal(decode_viterbi(scores, penalties), paths[totals.argmax()])


@given(st.lists(st.tuples(st.integers(-5, 40), st.integers(1, 9))))
def test_merged_intervals_cover_the_same_frames(pairs):
    intervals = np.array([(start, start + length) for start, length in pairs], int).reshape(-1, 2)
    expected = [any(start <= frame < end for start, end in intervals) for frame in range(30)]
    merged = merge_intervals(intervals)
    assert intervals_to_mask(intervals, 30).tolist() == expected
    assert intervals_to_mask(merged, 30).tolist() == expected
    assert (np.diff(merged.ravel()) > 0).all()
