"""The per-user cache directory, which contains the feature store of each running training job."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path
lazy from filelock import FileLock

from speakerid.errors import Remedy, SpeakerIdError

MAX_AGE_DAYS = 7
_USER_ID = os.getuid() if hasattr(os, "getuid") else 0


def get_cache_directory() -> Path:
    """Return the user's cache directory, created with mode 0700.

    If the home directory is read-only, the cache is in the system's temporary directory.

    Raises
    ------
    SpeakerIdError
        If neither location is writable.
    """
    candidates = _get_candidate_directories()
    for directory in candidates:
        with suppress(OSError):
            directory.mkdir(0o700, parents=True, exist_ok=True)
            if _is_owned_by_user(directory) and os.access(directory, os.W_OK):
                directory.chmod(0o700)
                return directory
    raise SpeakerIdError(
        f"cannot write the feature store in {candidates[0]} or {candidates[1]}",
        remedy=Remedy("store", "to choose another directory"),
    )


def delete_stale_stores() -> None:
    """Delete unlocked feature stores older than `MAX_AGE_DAYS`, as features are personal data."""
    min_modification_time = time.time() - MAX_AGE_DAYS * 86_400
    for directory in _get_candidate_directories():
        for lock_path in directory.glob("*/lock"):
            with suppress(OSError):  # Includes the timeout on a lock that is held.
                is_stale = lock_path.parent.stat().st_mtime < min_modification_time
                if is_stale and _is_owned_by_user(directory):
                    with FileLock(lock_path, timeout=0):
                        shutil.rmtree(lock_path.parent)


def _get_candidate_directories() -> tuple[Path, Path]:
    """Return the user's cache directory, and the fallback in the temporary directory."""
    return user_cache_path("speakerid"), Path(tempfile.gettempdir(), f"speakerid-{_USER_ID}")


def _is_owned_by_user(directory: Path) -> bool:
    """Return whether the current user owns `directory`, without following a symlink."""
    return directory.lstat().st_uid == _USER_ID
