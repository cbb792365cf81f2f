import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from speakerid.training.blocks import LabelledBlocks
from speakerid.training.reader import SPEEDS

RUNS = st.lists(st.tuples(st.integers(0, 11), st.integers(0, 4)), min_size=1, max_size=4)


@given(st.lists(RUNS, min_size=1, max_size=4), st.sets(st.integers(0, 3)))
def test_excluding_speakers_keeps_exactly_the_other_rows(block_runs, excluded):
    runs = np.concatenate(block_runs)
    labels = np.repeat(*runs.T)
    rows = np.arange(len(labels))
    block_sizes = [sum(count for _, count in block) for block in block_runs]
    blocks = np.split(rows, np.cumsum(block_sizes)[:-1])

    selected = LabelledBlocks(blocks, runs).exclude_speakers(excluded)

    is_kept = ~np.isin(labels // len(SPEEDS), list(excluded))
    assert [row for block in selected.blocks for row in np.asarray(block)] == list(rows[is_kept])
    assert list(selected.labels) == list(labels[is_kept])
    assert selected.row_count == sum(map(len, selected.blocks)) == is_kept.sum()
