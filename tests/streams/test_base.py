import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from speakerid.streams.base import compute_int8_dot_products


@settings(max_examples=30)
@given(st.integers(1, 1100), st.lists(st.integers(0, 4), max_size=6), st.integers(0, 99))
def test_int8_dot_products_are_exact_at_any_length(length, indices, seed):
    rows = np.random.default_rng(seed).integers(-128, 128, (6, length), np.int8)
    models, probe, indices = rows[:5], rows[5], np.array(indices, int)
    expected = models[indices].astype(int) @ probe
    assert (compute_int8_dot_products(models, indices, probe) == expected).all()


def test_int8_dot_products_do_not_saturate():
    row = np.full(200_000, -128, np.int8)
    assert compute_int8_dot_products(row[None], np.zeros(1, int), row) == 128**2 * len(row)
