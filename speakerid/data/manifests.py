"""Reading and writing CSV and TSV manifests of recordings."""

import os
from collections.abc import Sequence
from pathlib import Path

from speakerid.data.catalog import MAX_TIME_SECONDS, Recording, assign_default_ids
from speakerid.data.channels import parse_channel
from speakerid.data.paths import PathResolver, decode_path, encode_path, normalize_path
from speakerid.data.tables import TextTable, check_name, read_table, write_table
from speakerid.errors import SpeakerIdError
from speakerid.files import is_stream

_NAME_COLUMNS = ("id", "speaker", "session", "model")
_STANDARD_COLUMNS = ("id", "path", "speaker", "session", "model", "start", "end", "channel")
_END_OF_FILE = -1


def read_manifest(path: Path) -> list[Recording]:
    """Read a table with a ``path`` column. Its paths are relative to the manifest's directory.

    Raises
    ------
    SpeakerIdError
        If a row is invalid. The message names its line.
    """
    table = read_table(path, header={"path"})
    if "path" not in table.columns:
        raise SpeakerIdError(f"{path}: a manifest needs a header row with a column named path")
    columns = {name: table.get_names(name) for name in table.columns if name}
    starts = _read_times(table, "start", default=0)
    ends = _read_times(table, "end", default=_END_OF_FILE)
    directory = path.absolute().parent
    directory_prefix = f"{normalize_path(directory.as_posix())}/"
    resolver = PathResolver(directory)
    recordings = []
    for row_index, path_cell in enumerate(table.get_strings("path")):
        cells = {name: column[row_index] for name, column in columns.items()}
        with table.locate_errors(row_index):
            start, end = parse_time_range(starts[row_index], ends[row_index])
            audio_path = decode_path(path_cell)
            recording = Recording(
                cells.get("id", ""),
                resolver.resolve_path(audio_path),
                speaker=cells.get("speaker") or None,
                session=cells.get("session") or None,
                model=cells.get("model") or None,
                start=start,
                end=end,
                channel=parse_channel(cells.get("channel") or None),
                relative=normalize_path(audio_path).removeprefix(directory_prefix),
                columns=cells,
            )
        recordings.append(recording)
    recordings = assign_default_ids(recordings)
    _check_repeated_ids(table, recordings)
    return recordings


def write_manifest(
    path: Path, recordings: list[Recording], columns: Sequence[str] = _STANDARD_COLUMNS
) -> None:
    """Write a manifest from which `read_manifest` returns the same recordings.

    Parameters
    ----------
    path
        The output file. Audio paths are relative to its directory, or absolute if it is a stream.
    recordings
        Recordings of audio files. See `check_manifest_compatible`.
    columns
        The fields to write, followed by `Recording.columns`. Empty columns are omitted.

    Raises
    ------
    SpeakerIdError
        If a recording cannot be represented, or the file cannot be written.
    """
    check_manifest_compatible(recordings)
    directory = None if is_stream(path) else path.parent.resolve()
    rows = []
    for recording in recordings:
        audio_directory = recording.path.parent.resolve()
        if directory is not None:
            audio_directory = Path(os.path.relpath(audio_directory, directory))
        row = {name: getattr(recording, name) for name in columns}
        row["path"] = encode_path(audio_directory / recording.path.name)
        rows.append(
            row | {name: cell for name, cell in recording.columns.items() if name not in row}
        )
    header = list({name: None for row in rows for name in row if row[name] is not None})
    write_table(path, ([row.get(name) for name in header] for row in rows), header)


def check_manifest_compatible(recordings: Sequence[Recording]) -> None:
    """Raise `SpeakerIdError` unless a manifest can represent each of `recordings`."""
    for recording in recordings:
        if not is_audio_file(recording):
            raise SpeakerIdError(
                f"{recording.id}: a manifest can list only audio files, not commands or archives"
            )
        for column in _NAME_COLUMNS:
            check_name(getattr(recording, column) or "", column)


def is_audio_file(recording: Recording) -> bool:
    """Return whether `recording.path` is an audio file, not a Kaldi list or archive."""
    return not (recording.command or recording.features) and recording.offset is None


def parse_time_range(start: float, end: float) -> tuple[float | None, float | None]:
    """Validate times in seconds. A `start` of 0 and an `end` of -1 become None."""
    is_valid_end = end == _END_OF_FILE or start < end <= MAX_TIME_SECONDS
    if not (0 <= start <= MAX_TIME_SECONDS and is_valid_end):
        raise SpeakerIdError(
            f"start {start:g} and end {end:g} are invalid; expected seconds with "
            f"0 <= start < end <= {MAX_TIME_SECONDS:g}, or an end of -1 for the end of the file"
        )
    return start or None, None if end == _END_OF_FILE else end


def _read_times(table: TextTable, column: str, default: float) -> list[float]:
    """Return the seconds in `column`, using `default` for an empty cell or a missing column."""
    if column not in table.columns:
        return [default] * len(table)
    return table.parse_numbers(column, default=default).tolist()


def _check_repeated_ids(table: TextTable, recordings: list[Recording]) -> None:
    """Raise `SpeakerIdError` if two rows have the same id but different audio or speakers."""
    first_row_indices: dict[str, int] = {}
    for row_index, recording in enumerate(recordings):
        first_index = first_row_indices.setdefault(recording.id, row_index)
        if first_index == row_index:
            continue
        first_recording, first_line = recordings[first_index], table.line_numbers[first_index]
        if recording.source != first_recording.source:
            raise table.make_error(
                row_index, f"{recording.id} has different audio on line {first_line}"
            )
        if recording.speaker != first_recording.speaker:
            message = f"{recording.id} has a different speaker on line {first_line}"
            raise table.make_error(row_index, message)
