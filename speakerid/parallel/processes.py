"""Pools of worker processes that each store one function, so that only the items are pickled."""

import gc
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
lazy import multiprocessing
lazy from concurrent.futures import Executor, ProcessPoolExecutor

lazy import cloudpickle
lazy from joblib.externals import loky

# The limit on the array bytes copied to all the workers together. Functions with larger arrays
# mostly release the GIL, so they run in threads.
MAX_COPIED_BYTES = 1 << 30
PARENT_POLL_SECONDS = 0.2

_worker_function: Callable[[Any], Any]  # Set by `_initialize_worker`.


def call_worker_function(item: Any) -> Any:
    """In a worker process, apply the function with which its pool was opened to `item`."""
    return _worker_function(item)


@contextmanager
def open_forked_pool(process_count: int, function: Callable[[Any], Any]) -> Iterator[Executor]:
    """Fork workers, which share this process's memory and need no copy of `function`."""
    context = multiprocessing.get_context("fork")
    initializer = partial(_initialize_worker, function, os.getpid())
    with ProcessPoolExecutor(process_count, context, initializer) as pool:
        # Python warns about the idle threads of BLAS and Polars, which the workers never use.
        with warnings.catch_warnings(action="ignore"):
            pool.submit(int)  # The first task starts the processes.
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def open_spawned_pool(
    process_count: int, function: Callable[[Any], Any]
) -> Iterator[Executor | None]:
    """Spawn workers that do not import `__main__`, and yield their pool.

    Yields None if `function` cannot be pickled, if `process_count` copies of its arrays exceed
    `MAX_COPIED_BYTES`, or if the interpreter cannot spawn processes.
    """
    with ExitStack() as stack:
        running_pool = None
        # `function` may not be picklable, or an embedded interpreter may be unable to spawn.
        with suppress(Exception):
            copied_bytes = process_count * _count_array_bytes(function)
            if copied_bytes <= MAX_COPIED_BYTES and not hasattr(sys, "frozen"):
                pickled_function = cloudpickle.dumps(function)
                initializer = partial(_initialize_spawned_worker, pickled_function, os.getpid())
                pool = loky.ProcessPoolExecutor(process_count, initializer=initializer)
                stack.enter_context(pool)
                pool.submit(int).result()
                running_pool = pool
        yield running_pool


def _count_array_bytes(function: Callable[[Any], Any]) -> int:
    """Return the size of the arrays that `function` references, without copying them."""
    buffers: list[pickle.PickleBuffer] = []
    cloudpickle.dumps(function, buffer_callback=buffers.append)
    return sum(memoryview(buffer).nbytes for buffer in buffers)


def _initialize_spawned_worker(pickled_function: bytes, parent_pid: int) -> None:
    """Unpickle the worker function, and call `_initialize_worker` with it."""
    _initialize_worker(pickle.loads(pickled_function), parent_pid)


def _initialize_worker(function: Callable[[Any], Any], parent_pid: int) -> None:
    """Store `function` for this worker, and make the worker exit when `parent_pid` does."""
    global _worker_function
    _worker_function = function
    gc.freeze()  # Objects inherited from the parent must not be finalized here.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    if os.name == "posix":
        threading.Thread(target=_exit_when_orphaned, args=(parent_pid,), daemon=True).start()


def _exit_when_orphaned(parent_pid: int) -> None:
    """Poll the parent process id, and exit this worker once it differs from `parent_pid`."""
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)
