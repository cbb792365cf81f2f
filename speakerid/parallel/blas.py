"""A limit on BLAS threads that several Python threads can hold at the same time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy from threadpoolctl import OpenBLASController, get_cached_controller


class _SharedLimit:
    """A reference-counted limit on the libraries whose thread count is process-wide.

    threadpoolctl's own context manager cannot overlap between threads: it ignores every change to
    OpenBLAS, including a restore, unless it comes from the thread that made the first change.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Garbage collection can finalize a holder at any point.
        self._holder_count = 0
        self._original_counts: dict[str, tuple[Any, int]] = {}

    def acquire(self, libraries: list[Any]) -> None:
        """Add a holder, and limit each of `libraries` to one thread, saving its thread count."""
        with self._lock:
            self._holder_count += 1
            for library in libraries:  # An import may have added a library since the last call.
                if library.filepath not in self._original_counts:
                    self._original_counts[library.filepath] = library, library.num_threads
                    _set_shared_thread_count(library, 1)

    def release(self) -> None:
        """Remove a holder, and restore the saved thread counts if no holder remains."""
        with self._lock:
            self._holder_count -= 1
            while self._original_counts and not self._holder_count:
                _, (library, thread_count) = self._original_counts.popitem()
                _set_shared_thread_count(library, thread_count)


_shared_limit = _SharedLimit()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, so that it does not compete with the workers for cores.

    Calls may nest, and may overlap between threads. The previous thread count is restored when the
    last of them exits.
    """
    libraries = [
        library for library in get_cached_controller().lib_controllers if library.user_api == "blas"
    ]
    local_counts = [
        (library, library.num_threads) for library in libraries if _is_thread_local(library)
    ]
    _shared_limit.acquire([library for library in libraries if not _is_thread_local(library)])
    try:
        for library, _ in local_counts:
            library.set_num_threads(1)
        yield
    finally:
        for library, thread_count in local_counts:
            library.set_num_threads(thread_count)
        _shared_limit.release()


def _is_thread_local(library: Any) -> bool:
    """Return whether threadpoolctl sets the library's thread count for the calling thread only."""
    if library.internal_api == "openblas":
        return library.threading_layer == "openmp"
    return library.internal_api == "mkl"


def _set_shared_thread_count(library: Any, thread_count: int) -> None:
    """Set the process-wide thread count of the BLAS `library`."""
    library.set_num_threads(thread_count)
    OpenBLASController.clear_controlling_thread()  # Lets any thread make the next change.
