"""Reading Kaldi data directories: ``wav.scp``, ``feats.scp``, ``segments``, ``utt2spk``..."""

import re
from dataclasses import replace
from pathlib import Path

from speakerid.data.catalog import Recording
from speakerid.data.channels import parse_channel
from speakerid.data.kaldi import index_archive, is_wav_entry
from speakerid.data.manifests import parse_time_range
from speakerid.data.paths import PathResolver, decode_path, normalize_path
from speakerid.data.tables import TextTable, read_key_value_lines
from speakerid.errors import Remedy, SpeakerIdError, format_truncated_list, warn

# archive:offset, with an optional [rows,columns] range.
_ARCHIVE_ENTRY = re.compile(r"(.+):(\d{1,18}(?:\[[\d:,]*\])?)")


def read_kaldi_list(path: Path, allow_commands: bool) -> list[Recording]:
    """Read an ``.scp`` or ``.ark`` file, with the metadata files in its directory.

    Raises
    ------
    SpeakerIdError
        If a file is malformed, or has a shell command and `allow_commands` is false.
    """
    if path.suffix.lower() == ".ark":
        entries = index_archive(path)
        recordings = [Recording(key, path, features=str(offset)) for key, offset in entries]
    else:
        recordings = _read_scp(path, allow_commands)
    segments_path = path.with_name("segments")
    if segments_path.exists() and not any(recording.features for recording in recordings):
        recordings = _read_segments(segments_path, recordings)
    recordings = _attach_speakers(recordings, path)
    if path.stem == "feats" and (vad_path := path.with_name("vad.scp")).exists():
        return _attach_vad(recordings, vad_path)
    return recordings


def _read_scp(path: Path, allow_commands: bool) -> list[Recording]:
    """Return one recording for each entry of the ``.scp`` file `path`."""
    # Kaldi's paths are relative to the recipe's directory, which is above the data directory.
    resolver = PathResolver(Path.cwd(), *path.absolute().parents)
    table = _read_mapping_table(path)
    recordings = []
    for row_index, (key, value) in enumerate(zip(*_get_keys_and_values(table), strict=True)):
        with table.locate_errors(row_index):
            recordings.append(_parse_scp_entry(path, key, value, resolver, allow_commands))
    return recordings


def _parse_scp_entry(
    scp_path: Path, key: str, value: str, resolver: PathResolver, allow_commands: bool
) -> Recording:
    """Convert a command, an archive entry or a file path to a recording."""
    is_array_list = scp_path.name in ("feats.scp", "vad.scp")
    if value.endswith("|") and not is_array_list:
        if not allow_commands:
            remedy = Remedy("allow_commands", "to run it, if you trust this file", True)
            raise SpeakerIdError(
                f"entry {key} is a shell command", "command-not-allowed", remedy=remedy
            )
        return Recording(key, scp_path, command=value[:-1].strip())
    if match := _ARCHIVE_ENTRY.fullmatch(value):
        archive_path, location = resolver.resolve_path(decode_path(match[1])), match[2]
        can_be_wav = location.isdecimal() and not is_array_list
        if can_be_wav and (scp_path.name == "wav.scp" or is_wav_entry(archive_path, int(location))):
            return Recording(key, archive_path, offset=int(location))
        return Recording(key, archive_path, features=location)
    if is_array_list:
        raise SpeakerIdError(f"expected archive:offset as copy-feats writes, found {value[:80]!r}")
    audio_path = decode_path(value.strip('"'))
    return Recording(key, resolver.resolve_path(audio_path), relative=normalize_path(audio_path))


def _read_segments(path: Path, recordings: list[Recording]) -> list[Recording]:
    """Return the utterances that the ``segments`` file `path` defines within `recordings`."""
    recordings_by_id = {recording.id: recording for recording in recordings}
    table = _read_mapping_table(path)
    segments = []
    rows = zip(table.get_names(0), table.get_names(1), strict=True)
    for row_index, (utterance_id, fields_text) in enumerate(rows):
        with table.locate_errors(row_index):
            segments.append(_parse_segment(utterance_id, fields_text, recordings_by_id))
    return segments


def _parse_segment(
    utterance_id: str, fields_text: str, recordings_by_id: dict[str, Recording]
) -> Recording:
    """Return the segment that `fields_text`, ``recording start end [channel]``, defines."""
    try:
        recording_id, start_text, end_text, *channel_fields = fields_text.split()
        times = [float(text.replace(",", ".")) for text in (start_text, end_text)]
        # Kaldi's channels are 0-based, and -1 means unspecified.
        channel = int(" ".join(channel_fields)) + 1 if channel_fields else 0
    except ValueError:
        raise SpeakerIdError(
            f"invalid segment {utterance_id}; expected: utterance recording start end [channel], "
            f"with numeric times and an integer channel; found {fields_text[:80]!r} after the id"
        ) from None
    if recording_id not in recordings_by_id:
        raise SpeakerIdError(
            f"{recording_id} is not in wav.scp; expected segment {utterance_id} to name a "
            "listed recording"
        )
    start, end = parse_time_range(*times)
    return replace(
        recordings_by_id[recording_id],
        id=utterance_id,
        session=recording_id,
        start=start,
        end=end,
        channel=parse_channel(channel or None),
        strict=True,
    )


def _attach_speakers(recordings: list[Recording], list_path: Path) -> list[Recording]:
    """Set speakers from ``utt2spk`` or ``spk2utt``, and their sex from ``spk2gender``."""
    if (path := list_path.with_name("utt2spk")).exists():
        speakers = _read_mapping(path)
    elif (path := list_path.with_name("spk2utt")).exists():
        speakers = _read_spk2utt(path)
    else:
        return recordings
    ids = [recording.id for recording in recordings]
    if unlabelled_ids := [key for key in ids if key not in speakers]:
        raise SpeakerIdError(f"{path}: has no speaker for {format_truncated_list(unlabelled_ids)}")
    extra_ids = sorted(speakers.keys() - ids)
    if extra_ids and list_path.name in ("wav.scp", "feats.scp"):  # Other lists may be subsets.
        warn(f"{path}: skipped utterances with no recording: {format_truncated_list(extra_ids)}")
    sex_path = list_path.with_name("spk2gender")
    sexes = _read_mapping(sex_path) if sex_path.exists() else {}
    columns = {speaker: {"sex": sex} for speaker, sex in sexes.items()}
    return [
        replace(recording, speaker=speakers[key], columns=columns.get(speakers[key], {}))
        for key, recording in zip(ids, recordings, strict=True)
    ]


def _attach_vad(recordings: list[Recording], path: Path) -> list[Recording]:
    """Attach the entries of the ``vad.scp`` file `path`, skipping recordings that have none."""
    entries = {
        entry.id: (entry.path, str(entry.features))
        for entry in _read_scp(path, allow_commands=False)
    }
    if missing_ids := [recording.id for recording in recordings if recording.id not in entries]:
        warn(f"{path}: skipped utterances with no VAD entry: {format_truncated_list(missing_ids)}")
    return [
        replace(recording, vad=entries[recording.id])
        for recording in recordings
        if recording.id in entries
    ]


def _read_spk2utt(path: Path) -> dict[str, str]:
    """Read a ``spk2utt`` file as a mapping from utterance id to speaker."""
    table = _read_mapping_table(path)
    speaker_by_utterance: dict[str, str] = {}
    rows = zip(table.get_names(0), table.get_names(1), strict=True)
    for row_index, (speaker, utterance_ids) in enumerate(rows):
        for utterance_id in utterance_ids.split():
            if speaker_by_utterance.setdefault(utterance_id, speaker) != speaker:
                raise table.make_error(
                    row_index,
                    f"utterance {utterance_id} is listed under speaker {speaker} and speaker "
                    f"{speaker_by_utterance[utterance_id]}; expected one speaker",
                )
    return speaker_by_utterance


def _read_mapping(path: Path) -> dict[str, str]:
    """Read ``key value`` lines as a dictionary of NFC-normalized strings."""
    table = _read_mapping_table(path)
    return dict(zip(table.get_names(0), table.get_names(1), strict=True))


def _read_mapping_table(path: Path) -> TextTable:
    """Read ``key value`` lines, checking that each key has exactly one value."""
    table = read_key_value_lines(path)
    values: dict[str, str] = {}
    for row_index, (key, value) in enumerate(zip(*_get_keys_and_values(table), strict=True)):
        if not value:
            raise table.make_error(row_index, f"expected a key and a value, found only {key}")
        if values.setdefault(key, value) != value:
            raise table.make_error(row_index, f"{key} is listed twice, with different values")
    return table


def _get_keys_and_values(table: TextTable) -> tuple[list[str], list[str]]:
    """Return NFC keys and unnormalized values, as a value may be a path."""
    return table.get_names(0), table.get_strings(1)
