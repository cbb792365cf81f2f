"""The BLAS thread limit, with overlapping holders."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import OpenBLASController, threadpool_info, threadpool_limits

from speakerid import GaussianMixture
from speakerid.parallel import Workers, limit_blas_threads


def get_thread_counts():
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def two_blas_threads():
    with threadpool_limits(2, "blas"):
        # Otherwise threadpoolctl would ignore the changes that other threads make.
        OpenBLASController.clear_controlling_thread()
        yield


def test_limit_is_restored_by_a_thread_that_did_not_set_it():
    has_entered, may_exit = threading.Event(), threading.Event()

    def hold_limit():
        with limit_blas_threads():
            has_entered.set()
            may_exit.wait(30)

    with ThreadPoolExecutor(1) as pool:
        with limit_blas_threads():
            future = pool.submit(hold_limit)
            assert has_entered.wait(30)
        counts_while_held = get_thread_counts()
        may_exit.set()
        future.result()
    assert counts_while_held == {1}
    assert get_thread_counts() == {2}


def test_limit_is_restored_after_an_exception():
    with pytest.raises(ZeroDivisionError), limit_blas_threads():
        raise ZeroDivisionError
    assert get_thread_counts() == {2}


def test_limit_is_held_until_the_last_overlapping_map_ends():
    first, second = (Workers(2).map(abs, range(9)) for _ in range(2))
    next(first), next(second)
    list(first)
    assert get_thread_counts() == {1}
    list(second)
    assert get_thread_counts() == {2}


def test_concurrent_fits_restore_the_thread_count():
    rows = np.random.default_rng(0).normal(size=(10_000, 3))
    estimators = [GaussianMixture(3, tol=1, random_state=seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda estimator: estimator.fit(rows), estimators))
        assert get_thread_counts() == {2}
