"""`Workers`: an ordered parallel map and sum, on local threads or processes."""

import atexit
import gc
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from itertools import chain
from pathlib import Path
from typing import ClassVar
lazy from concurrent.futures import Executor, ThreadPoolExecutor

lazy from tqdm import tqdm

from speakerid.errors import SpeakerIdError
from speakerid.parallel.blas import limit_blas_threads
from speakerid.parallel.processes import call_worker_function, open_forked_pool, open_spawned_pool

MIN_ITEMS_TO_FORK = 16
# The estimated remaining CPU time above which processes are spawned. Each new interpreter takes
# 1 s to import the package.
MIN_SECONDS_TO_SPAWN = 5
TIMED_ITEMS_PER_JOB = 4
GC_THRESHOLD = 200_000


class Workers:
    """Applies a function to items in parallel.

    Results keep the order of the items, so sums do not depend on the number of workers. Only a few
    results are buffered, so memory does not grow with the number of items.

    Parameters
    ----------
    jobs
        The number of workers. None means one for each core.
    """

    may_fork: ClassVar[bool] = False
    """Whether workers may be forked. Only the application can know that this is safe: a child
    deadlocks if it needs one of its parent's threads, such as those that Polars starts."""

    def __init__(self, jobs: int | None = None) -> None:
        if jobs is not None and jobs < 1:
            raise SpeakerIdError(f"jobs must be at least 1, not {jobs}")
        self.jobs = jobs or os.process_cpu_count() or 1

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        progress: str = "",
        *,
        batch: int = 1,
        fork: bool = False,
    ) -> Iterator[Result]:
        """Yield ``function(item)`` for each of `items`, in order.

        Parameters
        ----------
        function
            Must be thread-safe. Worker processes also need picklable items and results.
        progress
            The label of a progress bar, which is shown if standard error is a terminal.
        batch
            The maximum number of items in one task. Larger values reduce dispatch overhead.
        fork
            Allow worker processes, which are faster for a `function` that mostly holds the GIL.
        """
        results = self._iter_results(function, items, batch, fork)
        if progress and len(items) > 1 and sys.stderr and sys.stderr.isatty():
            if self.may_fork:
                tqdm.monitor_interval = 0  # The monitor thread would prevent forking.
            return iter(tqdm(results, progress, total=len(items), leave=False))
        return results

    def sum[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], progress: str = ""
    ) -> Result:
        """Return the sum of ``function(item)``, added in the order of `items`.

        `items` must have at least one element. `progress` is the label of a progress bar.
        """
        return reduce(operator.add, self.map(function, items, progress))

    def check_paths_visible(self, paths: Sequence[Path]) -> None:
        """Raise `SpeakerIdError` if a worker cannot access `paths`. Local workers always can."""

    def _iter_results[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], batch: int, fork: bool
    ) -> Iterator[Result]:
        """Yield ``function(item)`` in order, computed serially, in threads or in processes.

        Processes need `fork` and at least `MIN_ITEMS_TO_FORK` items. See `map` for `batch`.
        """
        with limit_blas_threads() if len(items) > 1 else nullcontext():
            if len(items) <= 1 or self.jobs == 1:
                yield from map(function, items)
            elif not fork or len(items) < MIN_ITEMS_TO_FORK:
                yield from self._map_in_threads(function, items, batch)
            elif self._can_fork():
                yield function(items[0])  # The workers then inherit the compiled kernels.
                with open_forked_pool(min(self.jobs, len(items)), function) as pool:
                    yield from self._map_batches(pool, call_worker_function, items[1:], batch)
            else:
                yield from self._map_in_threads_or_processes(function, items, batch)

    def _map_in_threads[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], batch: int
    ) -> Iterator[Result]:
        """Yield ``function(item)`` in order, computed in a pool of `jobs` threads."""
        with ThreadPoolExecutor(self.jobs) as pool:
            yield from self._map_batches(pool, function, items, batch)

    def _map_in_threads_or_processes[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], batch: int
    ) -> Iterator[Result]:
        """Map `function` over `items`, choosing threads or processes by the measured CPU time.

        The first items run in threads. The remaining items run in spawned processes if their
        estimated CPU time exceeds `MIN_SECONDS_TO_SPAWN`.
        """
        timed_count = TIMED_ITEMS_PER_JOB * self.jobs
        timed_items, remaining_items = items[:timed_count], items[timed_count:]
        durations = []
        for result, seconds in self._map_in_threads(partial(_time_call, function), timed_items, 1):
            durations.append(seconds)
            yield result
        median_seconds = sorted(durations)[len(durations) // 2]
        if median_seconds * len(remaining_items) > MIN_SECONDS_TO_SPAWN:
            with open_spawned_pool(min(self.jobs, len(remaining_items)), function) as pool:
                if pool:
                    yield from self._map_batches(pool, call_worker_function, remaining_items, batch)
                    return
        yield from self._map_in_threads(function, remaining_items, batch)

    def _map_batches[Item, Result](
        self,
        executor: Executor,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        batch: int,
    ) -> Iterator[Result]:
        """Submit `items` to `executor` in batches of at most `batch`, and iterate the results."""
        batches = self._iter_batches(items, batch)
        results = executor.map(partial(_run_batch, function), batches, buffersize=2 * self.jobs + 1)
        return chain.from_iterable(results)

    def _iter_batches[Item](self, items: Sequence[Item], max_size: int) -> Iterator[Sequence[Item]]:
        """Yield batches of at most `max_size` items. The last are smaller, for load balancing."""
        start = 0
        while start < len(items):
            batch_size = max(min(max_size, (len(items) - start) // (2 * self.jobs)), 1)
            yield items[start : start + batch_size]
            start += batch_size

    def _can_fork(self) -> bool:
        """Return whether forking is enabled, the platform is Linux and only one thread runs."""
        # A child process would deadlock on a lock that another thread held at the time of the fork.
        return self.may_fork and sys.platform == "linux" and threading.active_count() == 1


def configure_batch_process() -> None:
    """Set `Workers.may_fork` and reduce garbage collection, for a program that starts no threads.

    The settings are process-wide, so only a program's entry point should call this.
    """
    # Imports allocate many long-lived objects. At the default threshold, garbage collection of
    # these objects takes 20% of a short command's run time.
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    Workers.may_fork = True


def _run_batch[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Run one task, in a worker thread, a worker process or a Dask worker."""
    with limit_blas_threads():
        return [function(item) for item in items]


def _time_call[Item, Result](
    function: Callable[[Item], Result], item: Item
) -> tuple[Result, float]:
    """Return ``function(item)`` and the CPU seconds that it took."""
    start = time.thread_time()
    return function(item), time.thread_time() - start
