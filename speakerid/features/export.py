"""Export of features as Kaldi archives or NumPy files."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from speakerid.data.kaldi import to_kaldi_key, write_features
from speakerid.data.recordings import Data, Recording, read_recordings
from speakerid.errors import AudioError, SpeakerIdError, warn
from speakerid.features.frontend import Frontend
from speakerid.features.utterance import Preprocessor, Vad
from speakerid.files import PathLike, atomic_write, is_stream
from speakerid.parallel import Workers

SMALL_FILE_BYTES = 2 << 20
SMALL_FILE_BATCH_SIZE = 32


def export_features(
    data: Data,
    frontend: Frontend,
    path: PathLike,
    *,
    vad: Vad | Preprocessor | None = None,
    jobs: int | None = None,
) -> list[str]:
    """Write the frames of each recording. Unusable recordings are skipped with a warning.

    Parameters
    ----------
    data
        The recordings, in any form that `read_recordings` accepts.
    frontend
        The feature settings.
    path
        An ``.ark``, ``.scp`` or ``.npz`` file. Beside ``feats.scp``, ``utt2spk`` and ``spk2utt``
        are written too if neither exists.
    vad
        As in `Frontend.read`.
    jobs
        The number of workers; by default one per core.

    Returns
    -------
    list[str]
        The ids of the skipped recordings.

    Raises
    ------
    SpeakerIdError
        If every recording is skipped.
    """
    recordings = read_recordings(data)
    skipped_ids: list[str] = []
    # A worker holds the frames of its whole batch in memory.
    batch_size = SMALL_FILE_BATCH_SIZE if all(map(_is_small_file, recordings)) else 1

    def iter_frames() -> Iterator[tuple[str, np.ndarray]]:
        """Yield the id and the frames of each usable recording, and record the skipped ids."""
        read_frames = partial(_try_read_frames, frontend, vad)
        results = Workers(jobs).map(read_frames, recordings, "Reading", batch=batch_size, fork=True)
        for result, recording in zip(results, recordings, strict=True):
            if isinstance(result, AudioError):
                skipped_ids.append(recording.id)
                warn(f"skipped {result}")
            else:
                yield recording.id, result
        if len(skipped_ids) == len(recordings):
            raise SpeakerIdError(
                f"none of the {len(recordings):,} recordings can be used; "
                "the warnings give the reason for each recording"
            )

    write_features(path, iter_frames())
    if Path(path).stem == "feats" and Path(path).suffix != ".npz" and not is_stream(path):
        skipped_id_set = set(skipped_ids)
        exported_recordings = [
            recording for recording in recordings if recording.id not in skipped_id_set
        ]
        _write_speaker_tables(Path(path).parent, exported_recordings)
    return skipped_ids


def _is_small_file(recording: Recording) -> bool:
    """Return whether the file of `recording` is smaller than `SMALL_FILE_BYTES` or unreadable."""
    try:
        return recording.path.stat().st_size < SMALL_FILE_BYTES
    except OSError, ValueError:  # The error is reported later, when the file is read.
        return True


def _try_read_frames(
    frontend: Frontend, vad: Vad | Preprocessor | None, recording: Recording
) -> np.ndarray | AudioError:
    """Return the frames of `recording`, or the `AudioError` that reading it raises."""
    try:
        return frontend.read(recording, vad=vad)
    except AudioError as error:
        return error


def _write_speaker_tables(directory: Path, recordings: list[Recording]) -> None:
    """Write ``utt2spk`` and ``spk2utt``, unless either exists or no recording has a label."""
    utt2spk = {
        to_kaldi_key(recording.id): to_kaldi_key(label)
        for recording in recordings
        if (label := recording.model or recording.speaker)
    }
    if not utt2spk or (directory / "utt2spk").exists() or (directory / "spk2utt").exists():
        return
    utterances_by_speaker = defaultdict(list)
    for utterance_id, speaker in sorted(utt2spk.items()):
        utterances_by_speaker[speaker].append(utterance_id)
    spk2utt = {speaker: " ".join(ids) for speaker, ids in utterances_by_speaker.items()}
    for name, table in ("utt2spk", utt2spk), ("spk2utt", spk2utt):
        text = "".join(f"{key} {table[key]}\n" for key in sorted(table))
        with atomic_write(directory / name) as temporary_path:
            temporary_path.write_bytes(text.encode())
