"""Kaldi's binary and text formats: ``DiagGmm`` models and feature archives."""

import io
import mmap
import re
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
lazy from kaldiio.matio import read_matrix_or_vector, write_array, write_array_ascii

from speakerid.data.catalog import Recording, normalize_unicode
from speakerid.errors import AudioError, SpeakerIdError
from speakerid.files import PathLike, atomic_write, is_stream, make_read_error

_BINARY_MARKER = b"\0B"
_MAX_FEATURE_MAGNITUDE = 1e18  # Its square fits in float32.
# kaldiio validates its input with assertions, struct and NumPy.
_PARSE_ERRORS = (AssertionError, struct.error, ValueError, OverflowError, IndexError)
_NON_WHITESPACE = re.compile(rb"\s*\S")
_TOKEN = re.compile(rb"\s*(\S{1,4096})(?:\s|$)")
_TEXT_ARRAY = re.compile(rb"\s*\[([^\]]*)\]")


def is_diag_gmm(path: PathLike) -> bool:
    """Return whether `path` is a file that starts with Kaldi's ``<DiagGMM>`` token."""
    try:
        with Path(path).open("rb") as file:
            return file.read(16).removeprefix(_BINARY_MARKER).startswith(b"<DiagGMM")
    except OSError:
        return False


def read_diag_gmm(path: PathLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Read a text or binary ``DiagGmm``.

    Returns
    -------
    weights : ndarray of shape (n_components,)
    means, variances : ndarray of shape (n_components, n_features)

    Raises
    ------
    SpeakerIdError
        If the file is unreadable or malformed, or its parameters are not a valid mixture.
    """
    try:
        with _memory_map(Path(path)) as file:
            is_binary = _skip_binary_marker(file)
            if _read_token(file) not in ("<DiagGMM>", "<DiagGMMBegin>"):
                raise ValueError("expected the token <DiagGMM> at the start of the file")
            arrays = {}
            while (token := _read_token(file)) not in ("</DiagGMM>", "<DiagGMMEnd>"):
                arrays[token] = _read_array(file, is_binary).astype(np.float64)
        weights = arrays["<WEIGHTS>"].ravel()
        precisions = arrays["<INV_VARS>"]
        scaled_means = arrays["<MEANS_INVVARS>"]
    except OSError as error:
        raise make_read_error(path, error) from None
    except KeyError as error:
        message = f"{path}: is not a valid Kaldi DiagGmm: the token {error.args[0]} is missing"
        raise SpeakerIdError(message, "unreadable") from error
    except _PARSE_ERRORS as error:
        message = f"{path}: is not a valid Kaldi DiagGmm: {_format_parse_error(error)}"
        raise SpeakerIdError(message, "unreadable") from error
    _check_gmm_parameters(path, weights, scaled_means, precisions)
    return weights / weights.sum(), scaled_means / precisions, 1 / precisions


def write_diag_gmm(
    path: PathLike,
    weights: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
    *,
    binary: bool = True,
) -> None:
    """Write a ``DiagGmm`` in float32, as Kaldi's ``DiagGmm::Write`` does.

    Parameters
    ----------
    path
        The output file.
    weights : ndarray of shape (n_components,)
    means, variances : ndarray of shape (n_components, n_features)
    binary
        Use Kaldi's binary format instead of its text format.
    """
    normalization_terms = np.log(2 * np.pi * variances) + means**2 / variances
    arrays = {
        b"<GCONSTS> ": np.log(weights) - normalization_terms.sum(axis=1) / 2,
        b"<WEIGHTS> ": weights,
        b"<MEANS_INVVARS> ": means / variances,
        b"<INV_VARS> ": 1 / variances,
    }
    serialize_array = write_array if binary else write_array_ascii
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(_BINARY_MARKER + b"<DiagGMM> " if binary else b"<DiagGMM>\n")
        for token, values in arrays.items():
            buffer = io.BytesIO()
            serialize_array(buffer, values.astype(np.float32))
            file.write(token + buffer.getvalue().removeprefix(_BINARY_MARKER))
        file.write(b"</DiagGMM> " if binary else b"</DiagGMM>\n")


def get_feature_paths(path: PathLike) -> list[Path]:
    """Return the files that `write_features` writes: an ``.ark`` and its ``.scp``, or an ``.npz``.

    If `path` is a stream, no ``.scp`` is written. A stream with no extension is an ``.ark``.

    Raises
    ------
    SpeakerIdError
        If `path` has another extension.
    """
    path = Path(path)
    if path.suffix == ".npz" or (path.suffix != ".scp" and is_stream(path)):
        return [path]
    if path.suffix not in (".ark", ".scp"):
        raise SpeakerIdError(f"{path}: expected an .ark or .scp file for Kaldi, or .npz for NumPy")
    return [path.with_suffix(".ark"), path.with_suffix(".scp")]


def to_kaldi_key(name: str) -> str:
    """Replace the whitespace in `name`, which a Kaldi key cannot contain, with underscores."""
    return re.sub(r"\s", "_", name)


def write_features(path: PathLike, features: Iterable[tuple[str, np.ndarray]]) -> None:
    """Write features as float32, one utterance at a time.

    Parameters
    ----------
    path
        The output file. See `get_feature_paths`.
    features
        Pairs of an id and an (n_frames, n_features) array. `to_kaldi_key` converts ids for Kaldi.

    Raises
    ------
    SpeakerIdError
        If two utterances have the same key, or writing fails. Existing files are then unchanged.
    """
    archive_path, *scp_paths = get_feature_paths(path)
    if archive_path.suffix == ".npz":
        _write_npz(archive_path, _iter_unique_entries(features))
        return
    entries = _iter_unique_entries((to_kaldi_key(name), frames) for name, frames in features)
    if not scp_paths:
        _write_ark(archive_path, entries, io.StringIO())
        return
    with (
        atomic_write(scp_paths[0]) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="\n") as scp,
    ):
        _write_ark(archive_path, entries, scp)


def index_archive(path: Path) -> list[tuple[str, int]]:
    """Return the key and the byte offset of each matrix in a feature archive.

    Raises
    ------
    SpeakerIdError
        If the archive is unreadable or malformed.
    """
    entries, key = [], ""
    try:
        with _memory_map(path) as file:
            while _NON_WHITESPACE.match(file, file.tell()):
                key = normalize_unicode(_read_token(file))
                entries.append((key, file.tell()))
                _read_matrix(file)
    except _PARSE_ERRORS as error:
        location = f" at key {key[:80]!r}" if key else ""
        cause = _format_parse_error(error)
        message = f"{path}: is not a valid Kaldi feature archive{location}: {cause}"
        raise SpeakerIdError(message, "unreadable") from error
    except OSError as error:
        raise make_read_error(path, error) from None
    return entries


def read_features(recording: Recording) -> np.ndarray:
    """Read a recording's features from its Kaldi archive.

    Returns
    -------
    ndarray of shape (n_frames, n_features)
        float32. If `recording.vad` is set, only the speech frames.

    Raises
    ------
    AudioError
        If the entry is unreadable, empty or not finite, or does not match its VAD decisions.
    """
    name = f"{recording.id} (in {recording.path})"
    if recording.features is None:
        raise AudioError(f"{name}: is audio; expected features")
    frames = _read_entry(name, recording.path, recording.features, _read_matrix)
    if recording.vad:
        vad_path, vad_location = recording.vad
        vad_name = f"{recording.id} (in {vad_path})"
        is_speech = _read_entry(vad_name, vad_path, vad_location, _read_vector) != 0
        if len(is_speech) != len(frames):
            raise AudioError(
                f"{name}: has {len(frames):,} frames, but vad.scp marks {len(is_speech):,} "
                "frames; recompute or remove vad.scp"
            )
        if not is_speech.any():
            raise AudioError(f"{name}: vad.scp marks none of its frames as speech", "no-speech")
        frames = frames[is_speech]
    if not frames.size:
        raise AudioError(f"{name}: has no frames; expected at least one", "no-speech")
    if not np.abs(frames).max() < _MAX_FEATURE_MAGNITUDE:
        raise AudioError(
            f"{name}: has a feature of magnitude {np.abs(frames).max():g}; expected finite "
            f"features of magnitude below {_MAX_FEATURE_MAGNITUDE:g}"
        )
    return np.array(frames, np.float32, order="C")


def is_wav_entry(archive_path: Path, offset: int) -> bool:
    """Return whether the archive entry at `offset` is a WAV file, as ``wav-copy`` writes."""
    try:
        with _memory_map(archive_path) as file:
            return file[offset : offset + 4] in (b"RIFF", b"RIFX")
    except OSError, ValueError:  # The error is raised later, when the entry is read.
        return False


def _check_gmm_parameters(
    path: PathLike, weights: np.ndarray, scaled_means: np.ndarray, precisions: np.ndarray
) -> None:
    """Raise `SpeakerIdError` unless the arrays read from `path` define a valid diagonal GMM."""
    is_matrix = precisions.ndim == 2 and precisions.size > 0
    if not (
        is_matrix and precisions.shape == scaled_means.shape and len(precisions) == len(weights)
    ):
        raise SpeakerIdError(
            f"{path}: weights, means and variances have shapes {weights.shape}, "
            f"{scaled_means.shape} and {precisions.shape}; expected (k,), (k, d) and (k, d)"
        )
    arrays = {"<WEIGHTS>": weights, "<MEANS_INVVARS>": scaled_means, "<INV_VARS>": precisions}
    for token, values in arrays.items():
        if not np.isfinite(values).all():
            raise SpeakerIdError(f"{path}: {token} has a non-finite value; expected finite values")
    if precisions.min() <= 1e-38:
        raise SpeakerIdError(
            f"{path}: component {precisions.min(axis=1).argmin()} has an inverse variance of "
            f"{precisions.min():g}; expected positive variances below 1e38"
        )
    if weights.min() < 0 or abs(weights.sum() - 1) >= 0.01:
        raise SpeakerIdError(
            f"{path}: weights have sum {weights.sum():g} and minimum {weights.min():g}; expected "
            "non-negative weights with sum 1"
        )


def _iter_unique_entries(
    features: Iterable[tuple[str, np.ndarray]],
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield ``(key, float32 frames)`` pairs. Raise `SpeakerIdError` on a duplicate key."""
    keys = set()
    for key, frames in features:
        if key in keys:
            raise SpeakerIdError(f"two recordings have the key {key}; recording ids must be unique")
        keys.add(key)
        yield key, np.ascontiguousarray(frames, np.float32)


def _write_npz(path: Path, entries: Iterable[tuple[str, np.ndarray]]) -> None:
    """Write ``(key, frames)`` pairs to an ``.npz`` file, one array at a time."""
    with atomic_write(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for key, frames in entries:
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, frames)


def _write_ark(path: Path, entries: Iterable[tuple[str, np.ndarray]], scp: io.TextIOBase) -> None:
    """Write ``(key, frames)`` pairs to a Kaldi archive, and their byte offsets to `scp`."""
    absolute_path = path.absolute()
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as archive:
        for key, frames in entries:
            archive.write(f"{key} ".encode())
            scp.write(f"{key} {absolute_path}:{archive.tell()}\n")
            write_array(archive, frames)
        scp.flush()  # Raise any write error of `scp` before the archive is replaced.


def _read_entry(
    name: str, archive_path: Path, location: str, read_array: Callable[[mmap.mmap], np.ndarray]
) -> np.ndarray:
    """Read the array at `location`, which is ``offset`` or ``offset[rows,columns]``."""
    offset, _, ranges = location.rstrip("]").partition("[")
    try:
        with _memory_map(archive_path) as file:
            file.seek(int(offset))
            return read_array(file)[tuple(_parse_range(text) for text in ranges.split(","))]
    except OSError as error:
        read_error = make_read_error(name, error)
        raise AudioError(read_error.cause, read_error.code) from None
    except _PARSE_ERRORS as error:
        cause = _format_parse_error(error)
        raise AudioError(f"{name}: has no valid array at offset {location}: {cause}") from error


def _format_parse_error(error: Exception) -> str:
    """Return up to 200 characters of the message of `error`. kaldiio's assertions have none."""
    return str(error)[:200] or "invalid binary array header"


@contextmanager
def _memory_map(path: Path) -> Iterator[mmap.mmap]:
    """Memory-map a regular file, so that reads are bounded by the file size, not by its headers."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        yield mapped


def _consume_pattern(file: mmap.mmap, pattern: re.Pattern[bytes]) -> bytes:
    """Advance past `pattern`, and return its first group."""
    match = pattern.match(file, file.tell())
    if not match:
        raise ValueError(f"expected pattern {pattern.pattern!r} at byte {file.tell()}")
    file.seek(match.end())
    return match[1]


def _read_token(file: mmap.mmap) -> str:
    """Read the next whitespace-delimited token."""
    return _consume_pattern(file, _TOKEN).decode()


def _skip_binary_marker(file: mmap.mmap) -> bool:
    """Advance past a binary marker, and return whether there was one."""
    marker_end = file.tell() + len(_BINARY_MARKER)
    is_binary = file[file.tell() : marker_end] == _BINARY_MARKER
    if is_binary:
        file.seek(marker_end)
    return is_binary


def _read_matrix(file: mmap.mmap) -> np.ndarray:
    """Read a binary or text matrix. Raise `ValueError` if the array is not two-dimensional."""
    matrix = _read_array(file, _skip_binary_marker(file))
    if matrix.ndim != 2:
        raise ValueError(f"the array has {matrix.ndim} dimensions; expected 2")
    return matrix


def _read_vector(file: mmap.mmap) -> np.ndarray:
    """Read a binary or text array, and flatten it to one dimension."""
    return _read_array(file, _skip_binary_marker(file)).ravel()


def _read_array(file: mmap.mmap, is_binary: bool) -> np.ndarray:
    """Read a matrix or a vector. kaldiio's general loader is unsafe, as it also unpickles."""
    if not is_binary:
        rows = _consume_pattern(file, _TEXT_ARRAY).strip().splitlines()
        return np.array([row.split() for row in rows], np.float64, ndmin=2)
    with np.errstate(all="ignore"):
        return np.asarray(read_matrix_or_vector(_BinaryArrayReader(file)))


class _BinaryArrayReader:
    """A bounds-checked reader that first returns the binary marker that kaldiio expects."""

    def __init__(self, file: mmap.mmap) -> None:
        self._file = file
        self._has_returned_marker = False

    def read(self, size: int) -> bytes:
        """Return the binary marker on the first call, and the next `size` bytes on later calls."""
        if not self._has_returned_marker:
            self._has_returned_marker = True
            return _BINARY_MARKER
        if not 0 <= size <= len(self._file) - self._file.tell():
            raise ValueError(f"cannot read {size} bytes at offset {self._file.tell()}")
        return self._file.read(size)


def _parse_range(text: str) -> slice:
    """Parse Kaldi's inclusive ``first:last`` range."""
    if text in ("", ":"):
        return slice(None)
    first, last = map(int, text.split(":"))
    return slice(first, last + 1)
