"""The on-disk cache of frames, statistics and checkpoints that bounds the memory of training."""

import hashlib
import logging
import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
lazy from filelock import FileLock, Timeout

from speakerid.cache import MAX_AGE_DAYS, delete_stale_stores, get_cache_directory
from speakerid.errors import SpeakerIdError
from speakerid.files import PathLike, atomic_write
from speakerid.formats import archive

BLOCK_BYTES = 6 << 20
VERSION = 5  # Increment when the same audio and settings produce different contents.

log = logging.getLogger(__name__)


def compute_cache_key(*parts: object) -> str:
    """Return a hash of the `repr` of `parts`, the inputs on which a cached result depends."""
    return hashlib.sha256(repr((VERSION, parts)).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class StoredArray:
    """A reference to an array at a byte `offset` of a file. ``np.asarray`` loads it."""

    path: str
    offset: int
    shape: tuple[int, ...]
    dtype: str

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def is_complete(self) -> bool:
        """Whether the file exists and contains the whole array."""
        end = self.offset + math.prod(self.shape) * np.dtype(self.dtype).itemsize
        return Path(self.path).is_file() and Path(self.path).stat().st_size >= end

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Read the array from its file. Raise `SpeakerIdError` if the file is missing or short."""
        try:
            values = np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=self.offset)
            return np.asarray(values.reshape(self.shape), dtype)
        except (OSError, ValueError) as error:
            directory = Path(self.path).parent
            raise SpeakerIdError(
                f"{directory}: the feature store is corrupt; "
                "delete the directory to recompute the features"
            ) from error


class ArrayWriter:
    """Buffers rows by key, and writes them to one file in blocks of about `BLOCK_BYTES`."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, str(path)
        self._buffers: dict[str, list[np.ndarray]] = defaultdict(list)
        self._blocks: dict[str, tuple[StoredArray, ...]] = defaultdict(tuple)

    def add(self, key: str, rows: np.ndarray) -> None:
        """Append `rows` along the first axis of the array named `key`."""
        self._buffers[key].append(rows)
        if sum(buffered_rows.nbytes for buffered_rows in self._buffers[key]) >= BLOCK_BYTES:
            self._flush_buffer(key)

    def blocks(self) -> dict[str, tuple[StoredArray, ...]]:
        """Flush the buffers, and return the blocks of each key."""
        for key in list(self._buffers):
            self._flush_buffer(key)
        return dict(self._blocks)

    def _flush_buffer(self, key: str) -> None:
        """Write the buffered rows of `key` to the file as one block, and record its location."""
        rows = np.concatenate(self._buffers.pop(key))
        block = StoredArray(self._path, self._file.tell(), rows.shape, rows.dtype.str)
        self._blocks[key] += (block,)
        self._file.write(rows.data)


@dataclass
class Store:
    """A directory of results by cache key. Each result is written atomically."""

    directory: Path
    keep_on_exit: bool = False
    """Prevents deletion while the store contains results that have not been saved elsewhere."""

    def get[Value](self, key: str, kind: type[Value]) -> Value | None:
        """Return the result under `key` as type `kind`, or None if it is absent or invalid."""
        with suppress(OSError, ValueError), (self.directory / f"{key}.sid").open("rb") as file:
            return msgspec.convert(archive.read(file, key)[1], kind)
        return None

    def put(self, key: str, value: object) -> None:
        """Store `value`, a tree of dataclasses, numbers and arrays, under `key`."""
        with atomic_write(self.directory / f"{key}.sid", private=True) as temporary_path:
            temporary_path.write_bytes(archive.dumps(value))

    def get_or_compute[Value](
        self, key: str, kind: type[Value], compute: Callable[[], Value]
    ) -> Value:
        """Return the result under `key`, computing and storing it if it is absent."""
        if (value := self.get(key, kind)) is None:
            self.put(key, value := compute())
        return value

    @contextmanager
    def open_array_writer(self, key: str) -> Iterator[ArrayWriter]:
        """Yield a writer whose file appears only if the block exits without an exception."""
        path = self.directory / f"{key}.blocks"
        with atomic_write(path, private=True) as temporary_path, temporary_path.open("wb") as file:
            yield ArrayWriter(file, path)


@contextmanager
def open_store(directory: PathLike | None, run_key: str) -> Iterator[Store]:
    """Yield a store in `directory`, which is kept, or a temporary one if that is None.

    The temporary store is named by `run_key`. It survives an interruption, so that the run can
    resume, and is deleted after a normal exit or a `SpeakerIdError` unless `keep_on_exit` is set.
    """
    if directory is not None:
        Path(directory).mkdir(0o700, parents=True, exist_ok=True)
        log.info("Features are cached in %s; delete that directory to clear them.", directory)
        yield Store(Path(directory).absolute())
        return
    delete_stale_stores()
    run_directory = get_cache_directory() / run_key
    run_directory.mkdir(exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(run_directory / "lock", timeout=0))
        except Timeout:  # The same training is running in another process.
            run_directory = Path(tempfile.mkdtemp(dir=run_directory.parent))
            stack.enter_context(FileLock(run_directory / "lock"))
        if any(run_directory.glob("*.sid")):
            log.info("Resuming an interrupted run.")
        log.info("Features are cached in %s until training ends.", run_directory)
        log.info("To resume an interrupted run, repeat it within %d days.", MAX_AGE_DAYS)
        store = Store(run_directory)
        try:
            yield store
        except SpeakerIdError:
            if not store.keep_on_exit:
                shutil.rmtree(run_directory, ignore_errors=True)
            raise
    if not store.keep_on_exit:
        shutil.rmtree(run_directory, ignore_errors=True)
