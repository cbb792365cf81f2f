"""Scheduling of the jobs that process uploads.

A short recording is processed on a thread of the server. A long recording is processed in a
low-priority worker process, which does not compete with short requests for the CPU or the GIL,
and which can be killed when the client disconnects.
"""

import asyncio
import math
import os
import signal
import warnings
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from anyio import CancelScope, CapacityLimiter, to_process, to_thread
from starlette.requests import ClientDisconnect, Request

from speakerid.data.audio import Source, describe
from speakerid.errors import AudioError, SpeakerIdWarning
from speakerid.parallel import limit_blas_threads
from speakerid.speakers import SpeakerDatabase
from speakerid.system import System

MAX_SHORT_SECONDS = 60
WORKER_NICENESS = 10

type Job[Result] = Callable[[SpeakerDatabase], Result]


class JobScheduler:
    """Run jobs on one database, at most one per core in each queue."""

    def __init__(self, database: SpeakerDatabase) -> None:
        self._database = database
        create_limiter = partial(CapacityLimiter, os.process_cpu_count() or 1)
        self._thread_limiters: dict[object, CapacityLimiter] = defaultdict(create_limiter)
        self._process_limiter = create_limiter()

    async def run[Result](self, job: Job[Result], audio: Source, queue: object) -> Result:
        """Return ``job(database)``.

        Parameters
        ----------
        job
            A picklable function with a picklable result.
        audio
            The recording that the job processes. Its duration selects a thread or a process.
        queue
            A hashable key. Short jobs wait only for short jobs with the same key.
        """

        def run_if_short() -> list[Result]:
            """Return a list with the job's result, or an empty list if the audio is long."""
            return [job(self._database)] if _is_short(audio) else []

        if results := await to_thread.run_sync(run_if_short, limiter=self._thread_limiters[queue]):
            return results[0]
        model_data = await to_thread.run_sync(self._serialize_unsaved_model)
        return await to_process.run_sync(
            partial(_run_in_worker, job, self._database.path.absolute(), model_data),
            cancellable=True,
            limiter=self._process_limiter,
        )

    def _serialize_unsaved_model(self) -> bytes | None:
        """Serialize the model if the database is empty, because its file may not exist yet."""
        return None if self._database.speakers() else self._database.system.to_bytes()


async def cancel_on_disconnect[Result](request: Request, work: Awaitable[Result]) -> Result:
    """Await `work`, or cancel it and raise `ClientDisconnect`. The body must have been read."""
    with CancelScope() as scope:

        async def watch_connection() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            scope.cancel()

        watcher = asyncio.create_task(watch_connection())
        try:
            return await work
        finally:
            watcher.cancel()
    raise ClientDisconnect


def _is_short(audio: Source) -> bool:
    """Return whether `audio` lasts at most `MAX_SHORT_SECONDS`.

    Raises `AudioError` if it is unreadable or longer than `audio.max_seconds`.
    """
    max_seconds = min(MAX_SHORT_SECONDS, audio.max_seconds or math.inf)
    try:
        describe(replace(audio, max_seconds=max_seconds))
    except AudioError as error:
        if error.code != "too-long":
            raise
        describe(audio)  # Raises if the duration also exceeds `audio.max_seconds`.
        return False
    return True


def _run_in_worker[Result](job: Job[Result], path: Path, model_data: bytes | None) -> Result:
    """Open the database at `path` in a worker process, and return ``job(database)``.

    `model_data` is the serialized model of a database that has no speakers yet, otherwise None.
    """
    _initialize_worker()
    if model_data:
        database = SpeakerDatabase(path, System.read(model_data))
    else:
        database = _open_cached_database(path)
    with limit_blas_threads():
        return job(database)


@cache
def _initialize_worker() -> None:
    """Lower the process's priority, and ignore SIGINT and warnings. Runs once per process."""
    if os.name == "posix":
        os.nice(WORKER_NICENESS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the server lets jobs finish.
    warnings.simplefilter("ignore", SpeakerIdWarning)


@cache
def _open_cached_database(path: Path) -> SpeakerDatabase:
    return SpeakerDatabase(path)
