"""Output files: atomic replacement, streams, and checks that protect existing data."""

import os
import re
import secrets
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
lazy import shutil
lazy import tempfile

from speakerid.errors import SpeakerIdError

PathLike = str | os.PathLike[str]

_MAX_SYMLINK_DEPTH = 40
_SQLITE_SIGNATURE = b"SQLite format 3\0"


@contextmanager
def atomic_write(path: PathLike, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary file whose content is written to `path` only if the block succeeds.

    A regular file is replaced atomically. A stream (see `is_stream`) receives the content at its
    current position, and is never truncated or replaced.

    Parameters
    ----------
    path
        The output path. Missing parent directories are created.
    private
        If true, a regular file is created with mode 0600.

    Raises
    ------
    SpeakerIdError
        If `path` is a directory, a block device or a database, or if writing fails.
    """
    try:
        _check_overwritable(path)
        writer = _write_to_stream(path) if is_stream(path) else _replace_file(path, private)
        with writer as temporary_path:
            yield temporary_path
    except OSError as error:
        raise SpeakerIdError(f"{path}: cannot write: {error.strerror or error}") from error
    except UnicodeEncodeError as error:
        context = error.object[max(error.start - 40, 0) : error.end + 40]
        raise SpeakerIdError(f"{path}: cannot encode {context!r} as {error.encoding}") from error


def is_stream(path: PathLike) -> bool:
    """Return whether `path` is a pipe, a socket, a character device or a file descriptor.

    ``/dev/stdout`` and ``/dev/fd/N`` are streams even when they are redirected to a regular file.
    Callers must not create a sidecar file for a stream.
    """
    path = Path(path)
    if path.is_fifo() or path.is_char_device() or path.is_socket():
        return True
    return _find_descriptor(path) is not None


def check_output(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> None:
    """Check an output path before any expensive work starts.

    Raises
    ------
    SpeakerIdError
        If `path` is one of `inputs`, is a directory, a block device or a database, or is in a
        directory that is not writable.
    """
    _check_overwritable(path)
    output_path = Path(path)
    if output_path.is_file():
        output_status = output_path.stat()
        if any(_is_same_file(output_status, input_path) for input_path in inputs if input_path):
            raise SpeakerIdError(f"{path}: is also an input; choose another output file")
    elif not output_path.exists():
        directory = next(parent for parent in output_path.absolute().parents if parent.exists())
        if not (directory.is_dir() and os.access(directory, os.W_OK)):
            raise SpeakerIdError(
                f"{path}: cannot write in {directory}, which is not a writable directory"
            )


def is_database(path: PathLike) -> bool:
    """Return whether `path` is an SQLite file, such as a speaker database."""
    with suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(len(_SQLITE_SIGNATURE)) == _SQLITE_SIGNATURE
    return False


def make_read_error(path: PathLike, error: OSError) -> SpeakerIdError:
    """Convert an `OSError` from reading `path` to an error with a stable code."""
    code = "not-found" if isinstance(error, FileNotFoundError) else "unreadable"
    return SpeakerIdError(f"{path}: cannot read: {error.strerror or error}", code)


@contextmanager
def _replace_file(path: PathLike, private: bool) -> Iterator[Path]:
    """Yield a temporary file in the directory of `path`, then rename it to `path`."""
    target_path = Path(os.path.realpath(path))
    temporary_path = target_path.with_name(f".{secrets.token_hex(6)}.part{target_path.suffix}")
    try:
        target_path.parent.mkdir(parents=True, exist_ok=True)
        mode = target_path.stat().st_mode if target_path.exists() else 0o666
        temporary_path.touch(mode=0o600 if private else mode)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    finally:
        if os.path.lexists(temporary_path):
            temporary_path.unlink()


@contextmanager
def _write_to_stream(path: PathLike) -> Iterator[Path]:
    """Yield a seekable temporary file, then copy it to the stream `path`."""
    with tempfile.TemporaryDirectory(prefix="speakerid-output-") as directory:
        temporary_path = Path(directory, f"output{Path(path).suffix}")
        temporary_path.touch()
        yield temporary_path
        if sys.stdout is not None:
            sys.stdout.flush()  # Text that was printed earlier must precede the content.
        # Reopening /dev/stdout by name would lose the descriptor's offset and append mode.
        descriptor = _find_descriptor(Path(path))
        descriptor = os.open(path, os.O_WRONLY) if descriptor is None else os.dup(descriptor)
        with os.fdopen(descriptor, "wb") as stream, temporary_path.open("rb") as content:
            shutil.copyfileobj(content, stream)


def _find_descriptor(path: Path) -> int | None:
    """Return the file descriptor of this process that `path` names, directly or by symlinks."""
    descriptor_pattern = rf"/(?:dev|proc/{os.getpid()}(?:/task/\d+)?)/fd/(\d{{1,9}})"
    for _ in range(_MAX_SYMLINK_DEPTH):
        path = Path(os.path.realpath(path.parent), path.name)
        if match := re.fullmatch(descriptor_pattern, path.as_posix()):
            return int(match[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _check_overwritable(path: PathLike) -> None:
    """Raise `SpeakerIdError` if `path` is a directory, a block device or a database."""
    if Path(path).is_dir():
        raise SpeakerIdError(f"{path}: is a directory; expected an output file")
    if Path(path).is_block_device():
        raise SpeakerIdError(f"{path}: is a block device; choose another output file")
    if is_database(path):
        raise SpeakerIdError(f"{path}: is a database; choose another output file")


def _is_same_file(status: os.stat_result, path: PathLike) -> bool:
    """Return whether `path` exists and has the device and inode of `status`."""
    try:
        return os.path.samestat(status, os.stat(path))  # noqa: PTH116 - Path objects are slower.
    except OSError, ValueError:
        return False
