"""`Workers` on a Dask cluster."""

import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

lazy import distributed

from speakerid.errors import SpeakerIdError, format_truncated_list
from speakerid.parallel import Workers

CONNECT_TIMEOUT_SECONDS = 5
WORKER_TIMEOUT_SECONDS = 3600  # Workers may wait in the queue of a batch system.
CHECKED_PATH_COUNT = 100

log = logging.getLogger(__name__)


@contextmanager
def open_workers(jobs: int | None = None, scheduler: Any = None) -> Iterator[Workers]:
    """Yield local workers, or those of a Dask cluster.

    Parameters
    ----------
    jobs
        The number of local workers. It is ignored for a cluster.
    scheduler
        A scheduler's address, a `distributed.Client`, or None to work locally.

    Raises
    ------
    SpeakerIdError
        If Dask is not installed, the scheduler is unreachable, or a task repeatedly kills workers.
    """
    if scheduler is None:
        yield Workers(jobs)
        return
    try:
        client_class = distributed.Client
    except ImportError:
        raise SpeakerIdError(
            f"scheduler={scheduler!r} requires Dask, which is not installed; "
            "install the [cluster] extra"
        ) from None
    with ExitStack() as stack:
        client = scheduler
        if isinstance(scheduler, str):
            try:
                client = client_class(
                    scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
                )
            except (OSError, ValueError) as error:
                raise SpeakerIdError(
                    f"{scheduler}: cannot connect to a Dask scheduler "
                    f"(timeout {CONNECT_TIMEOUT_SECONDS} s)"
                ) from error
            stack.enter_context(client)
        try:
            yield DaskWorkers(client)
        except distributed.KilledWorker as error:
            raise SpeakerIdError(f"a task repeatedly killed its Dask worker: {error}") from None


class DaskWorkers(Workers):
    """Runs `map` and `sum` on the cluster of a `distributed.Client`."""

    def __init__(self, client: Any) -> None:
        """Wait up to `WORKER_TIMEOUT_SECONDS` for the cluster of `client` to have a worker."""
        if not client.nthreads():
            log.warning("Waiting for a worker to join the cluster.")
            try:
                client.wait_for_workers(1, WORKER_TIMEOUT_SECONDS)
            except TimeoutError:
                raise SpeakerIdError(
                    f"no worker joined the cluster within {WORKER_TIMEOUT_SECONDS} s"
                ) from None
        self._client = client
        super().__init__(self._count_threads())

    def check_paths_visible(self, paths: Sequence[Path]) -> None:
        """Raise `SpeakerIdError` if a worker cannot access a sample of the existing `paths`."""
        stride = 1 + len(paths) // CHECKED_PATH_COUNT
        sampled_paths = [path for path in paths[::stride] if path.exists()]
        missing_paths_by_worker = self._client.run(
            _find_missing_paths, sampled_paths, on_error="return"
        )
        for address, missing_paths in missing_paths_by_worker.items():
            if isinstance(missing_paths, list) and missing_paths:
                raise SpeakerIdError(
                    f"the worker at {address} cannot access "
                    f"{format_truncated_list(missing_paths, max_count=1)}; the audio and the "
                    "feature store must be on shared storage, under the same paths"
                )

    def _iter_results[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], batch: int, fork: bool
    ) -> Iterator[Result]:
        """Yield ``function(item)`` in order, computed on the cluster. `fork` is ignored."""
        self.jobs = self._count_threads()  # Workers may have joined or left.
        with _SingleFunctionExecutor(self._client) as executor:
            yield from self._map_batches(executor, function, items, batch)

    def _count_threads(self) -> int:
        """Return the total thread count of the cluster's workers, and at least 1."""
        return max(sum(self._client.nthreads().values()), 1)


class _SingleFunctionExecutor(Executor):
    """Submits calls of one function, which is transferred to each worker only once."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._function_future = None

    def submit(self, function: Callable[..., Any], /, *args: Any, **_: Any) -> Any:
        """Submit ``function(*args)``. Every call must pass the same `function`."""
        # Unlike scattered data, a task's result is recomputed if the worker that holds it dies.
        if self._function_future is None:
            self._function_future = self._submit_task(_OpaqueValue.unwrap, _OpaqueValue(function))
        return self._submit_task(_call_with_opaque_args, self._function_future, _OpaqueValue(args))

    def _submit_task(self, function: Callable[..., Any], *args: Any) -> Any:
        """Submit ``function(*args)`` under a unique key, and return its future."""
        return self._client.submit(function, *args, key=f"speakerid-{uuid.uuid4().hex}")


class _OpaqueValue:
    """A wrapper that stops Dask from traversing and rebuilding lists and dataclasses."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def unwrap(self) -> Any:
        """Return the wrapped value, of any type."""
        return self._value


def _call_with_opaque_args(function: Callable[..., Any], args: _OpaqueValue) -> Any:
    """Call `function` with the argument tuple that `args` wraps."""
    return function(*args.unwrap())


def _find_missing_paths(paths: list[Path]) -> list[Path]:
    """Return the elements of `paths` that do not exist on the calling worker."""
    return [path for path in paths if not path.exists()]
