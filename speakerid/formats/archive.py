"""The model container: an uncompressed zip of one JSON document and its ``.npy`` arrays.

The content is a tree of dictionaries, lists, numbers, strings and arrays. Nothing is pickled.
"""

import io
import json
import math
import zipfile
from typing import IO, Any

import numpy as np

from speakerid.errors import SpeakerIdError
from speakerid.files import PathLike
from speakerid.formats.records import to_builtins

VERSION = 3
_DOCUMENT_NAME = "speakerid.json"
_MAX_DOCUMENT_BYTES = 1 << 22  # Parsed JSON takes many times the memory of its text.
_ZIP_HEADER_BYTES = 30  # The local file header, up to the file name.


def dumps(content: object, version: int = VERSION) -> bytes:
    """Serialize records, dataclasses and arrays. The output is deterministic.

    Raises
    ------
    SpeakerIdError
        If `content` has a non-finite array, or its JSON exceeds `_MAX_DOCUMENT_BYTES`.
    """
    arrays: dict[str, np.ndarray] = {}

    def add_array(array: np.ndarray) -> dict[str, str]:
        if not _is_storable(array):
            raise SpeakerIdError(
                f"cannot save an array of dtype {array.dtype} and shape {array.shape}; "
                "expected finite numbers in native byte order"
            )
        name = f"{len(arrays)}.npy"
        arrays[name] = np.asarray(array, order="C")
        return {"array": name}

    document = {"version": version, "content": to_builtins(content)}
    text = json.dumps(document, indent=1, default=add_array, allow_nan=False)
    if len(text) > _MAX_DOCUMENT_BYTES:
        raise SpeakerIdError(
            f"cannot save {len(text):,} bytes of JSON; expected at most {_MAX_DOCUMENT_BYTES:,}"
        )
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr(_create_entry(_DOCUMENT_NAME), text)
        for name, array in arrays.items():
            needs_zip64 = array.nbytes > 1 << 30
            with archive.open(_create_entry(name), "w", force_zip64=needs_zip64) as member:
                np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)
    return output.getvalue()


def read(file: IO[bytes], name: PathLike) -> tuple[int, Any]:
    """Return the format version and the content tree of a seekable file.

    Raises
    ------
    SpeakerIdError
        If the file is of another type, corrupt or too new. The message starts with `name`.
    """
    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    # The first member's name has a fixed offset, so a truncated model is recognized too.
    header = file.read(_ZIP_HEADER_BYTES + len(_DOCUMENT_NAME))
    if header[_ZIP_HEADER_BYTES:] != _DOCUMENT_NAME.encode():
        cause = "is not a speakerid model" if file_size else "is empty"
        raise SpeakerIdError(f"{name}: {cause}")
    try:
        with zipfile.ZipFile(file) as archive:
            _check_member_sizes(archive, file_size)
            text = archive.read(_DOCUMENT_NAME)
            version = json.loads(text)["version"]
            if version <= VERSION:
                return version, _parse_document(text, archive)["content"]
    except Exception as error:  # The zip, JSON and .npy parsers raise many exception types.
        raise SpeakerIdError(
            f"{name}: is truncated or corrupt ({error!r:.100}); copy or create it again"
        ) from None
    raise SpeakerIdError(
        f"{name}: has format {version}, from a newer speakerid; "
        f"expected format {VERSION} or lower. Upgrade speakerid to read the file"
    )


def _create_entry(name: str) -> zipfile.ZipInfo:
    """Return an entry whose metadata depends on neither the time nor the platform."""
    entry = zipfile.ZipInfo(name)
    entry.create_system = 3  # Unix.
    return entry


def _check_member_sizes(archive: zipfile.ZipFile, file_size: int) -> None:
    """Raise ValueError if reading could take more memory than `file_size`."""
    members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("a zip member is compressed; expected ZIP_STORED")
    if sum(max(member.file_size, member.compress_size) for member in members) > file_size:
        raise ValueError(f"the total size of the zip members exceeds file_size={file_size}")
    if archive.getinfo(_DOCUMENT_NAME).file_size > _MAX_DOCUMENT_BYTES:
        raise ValueError(f"{_DOCUMENT_NAME} exceeds {_MAX_DOCUMENT_BYTES:,} bytes")


def _parse_document(text: bytes, archive: zipfile.ZipFile) -> Any:
    """Parse the JSON `text`, replacing each array reference with its array from `archive`."""
    arrays = {entry.filename: _read_array(archive, entry) for entry in archive.infolist()[1:]}

    def resolve_array(node: dict[str, Any]) -> Any:
        return arrays[node["array"]] if node.keys() == {"array"} else node

    return json.loads(
        text,
        object_hook=resolve_array,
        parse_float=_parse_finite_float,
        parse_constant=_parse_finite_float,
    )


def _parse_finite_float(text: str) -> float:
    """Parse a JSON number. Raises `ValueError` for NaN or infinity."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"the JSON number {text} is not finite; expected a finite number")
    return number


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    """Read one ``.npy`` member. Raises `ValueError` for a bad header or non-finite values."""
    with archive.open(entry) as member:
        npy_version = np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        # Validate the header before NumPy allocates the size that it declares.
        if (
            npy_version != (1, 0)
            or member.tell() + math.prod(shape) * dtype.itemsize != entry.file_size
            or max(shape, default=0) > max(entry.file_size, 1 << 16)
        ):
            raise ValueError(
                f"{entry.filename} has .npy version {npy_version}, shape {shape} and dtype "
                f"{dtype}; expected version (1, 0) and an array that fills {entry.file_size} bytes"
            )
        member.seek(0)
        array = np.lib.format.read_array(member, allow_pickle=False)
    if not _is_storable(array):
        raise ValueError(
            f"{entry.filename} has non-finite values or an unsupported dtype ({array.dtype}); "
            "expected finite numbers in native byte order"
        )
    return array


def _is_storable(array: np.ndarray) -> bool:
    """Return whether `array` has finite floats, integers or booleans in native byte order."""
    if array.dtype.kind == "f" and array.dtype.isnative and array.itemsize <= 8:
        return bool(np.isfinite(array).all())
    return array.dtype.kind in "iub" and array.dtype.isnative
