"""Collect the training speech of the embedding model from public corpora, or from your own.

    python recipes/neural/prepare_embedding.py --common-voice cv-corpus/en \\
        --speech-commands speech_commands --librispeech LibriTTS_R/train-clean-360 \\
        --speakers AudioMNIST/data --sounds music/ --sounds noise/ --out speech.npz

Each corpus is read as its makers publish it, and each option may be repeated.
"""

import csv
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from embedding_data import SAMPLE_RATE, TrainingSet, remove_pauses

import speakerid as sid
from speakerid.data.audio import read_pieces
from speakerid.parallel import Workers

MIN_SPEECH_SECONDS = 1.5  # For each speaker.

type PathsBySpeaker = dict[str, list[Path]]


def list_common_voice(directory: Path) -> PathsBySpeaker:
    """List one language's clips by the first 12 digits of their client id."""
    paths = defaultdict(list)
    for name in "validated.tsv", "other.tsv":
        with (directory / name).open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
                paths[row["client_id"][:12]].append(directory / "clips" / row["path"])
    return paths


def list_speech_commands(directory: Path) -> PathsBySpeaker:
    """List the clips ``<word>/<speaker>_nohash_<n>.wav``."""
    paths = defaultdict(list)
    for path in sorted(directory.glob("*/*_nohash_*.wav")):
        paths[path.name.partition("_")[0]].append(path)
    return paths


def list_speaker_directories(directory: Path, prefix: str = "") -> PathsBySpeaker:
    """List the clips ``<speaker>/**/<clip>``."""
    paths = defaultdict(list)
    for recording in sid.read_recordings(directory):
        paths[f"{prefix}{recording.speaker}"].append(recording.path)
    return paths


def read_speech(paths: list[Path]) -> np.ndarray:
    """Concatenate the clips without their pauses. Unreadable clips are skipped."""
    chunks = [np.zeros(0, np.float32)]
    for path in paths:
        try:
            chunks += map(remove_pauses, read_pieces(path, SAMPLE_RATE))
        except sid.AudioError as error:
            print(f"skipped {error}")
    return np.concatenate(chunks)


def prepare_embedding(
    out: Annotated[Path, typer.Option(help="The .npz file to write.")],
    common_voice: Annotated[list[Path] | None, typer.Option(help="One language.")] = None,
    speech_commands: list[Path] | None = None,
    librispeech: Annotated[
        list[Path] | None, typer.Option(help="A subset of LibriSpeech or LibriTTS(-R).")
    ] = None,
    speakers: Annotated[
        list[Path] | None, typer.Option(help="A directory with a subdirectory for each speaker.")
    ] = None,
    sounds: Annotated[
        list[Path] | None, typer.Option(help="Music and noise for augmentation.")
    ] = None,
    exclude: Annotated[Path | None, typer.Option(help="Speaker ids to skip, one a line.")] = None,
    max_clips: Annotated[int, typer.Option(help="For each speaker and corpus.")] = 40,
) -> None:
    """Write the input of train_embedding.py."""
    corpora = [
        *map(list_common_voice, common_voice or []),
        *map(list_speech_commands, speech_commands or []),
        *map(list_speaker_directories, librispeech or []),  # These corpora share their ids.
        *(list_speaker_directories(directory, f"{directory}/") for directory in speakers or []),
    ]
    excluded_speakers = set(exclude.read_text().split()) if exclude else set()
    rng = np.random.default_rng(0)
    paths_by_speaker: PathsBySpeaker = defaultdict(list)
    for corpus in corpora:
        for speaker in sorted(corpus.keys() - excluded_speakers):
            indices = rng.permutation(len(corpus[speaker]))[:max_clips]
            paths_by_speaker[speaker] += [corpus[speaker][index] for index in indices]

    signals = Workers().map(read_speech, list(paths_by_speaker.values()), "Reading")
    speech = [signal for signal in signals if len(signal) > MIN_SPEECH_SECONDS * SAMPLE_RATE]
    if len(speech) < 2:
        raise typer.BadParameter(f"found {len(speech)} speakers; expected at least 2")
    sound_paths = [recording.path for recording in sid.read_recordings(sounds)] if sounds else []
    training_set = TrainingSet.from_speakers(speech, [read_speech(sound_paths)])
    training_set.save(out)
    print(f"{len(speech):,} speakers, {len(training_set.samples) / SAMPLE_RATE / 3600:.1f} hours")


if __name__ == "__main__":
    typer.run(prepare_embedding)
